"""A small tree for each rule of `label_by_depth`, with the depths that its model has."""

import numpy as np
import pytest

import optax_discriminative as od
from tests.depth_trees import (
    BODY,
    EMBED,
    HEAD,
    add_layer_axis,
    expand_depths,
    make_conv_shapes,
    make_residual_shapes,
    number_blocks,
)
from tests.helpers import (
    add_prefix,
    compute_depths,
    make_block_shapes,
    make_blocks,
    make_dense_shapes,
    make_norm_shapes,
)


def merge_shapes(make, numbers):
    return {path: shape for i in numbers for path, shape in make(i).items()}


def make_attention_shapes(name):
    return add_prefix(
        name,
        make_norm_shapes("norm")
        | make_dense_shapes("attn/qkv", 8, 24)
        | make_dense_shapes("mlp/fc", 8, 8),
    )


def make_stage_shapes(i):
    return make_blocks(f"stages/{i}/blocks/{{}}", 2, WIDTHS[i])


WIDTHS = (8, 24, 32)
PATCHES = make_conv_shapes("patch_embed", 3, 8)
IN_BODY = {"embed": 0, "head": 3} | number_blocks("blocks/{}", 2)
IN_STAGES = {f"stages/{s}/blocks/{b}": 1 + 2 * s + b for s in range(3) for b in range(2)}
VISION = add_prefix(
    "vision_tower", PATCHES | make_blocks("layers/{}", 2) | make_norm_shapes("post_norm")
)
IN_VISION = {"vision_tower/patch_embed": 0, "vision_tower/post_norm": 3}
IN_VISION |= number_blocks("vision_tower/layers/{}", 2)
CODERS = make_blocks("encoder/layers/{}", 2) | make_blocks("decoder/layers/{}", 2)
IN_CODERS = number_blocks("encoder/layers/{}", 2) | number_blocks("decoder/layers/{}", 2, 3)


def make_consecutive_stacks(first, second):
    shapes = EMBED | make_blocks(f"{first}/{{}}", 2) | make_blocks(f"{second}/{{}}", 2) | HEAD
    depths = number_blocks(f"{first}/{{}}", 2) | number_blocks(f"{second}/{{}}", 2, 3)
    return shapes, depths | {"embed": 0, "head": 5}


def make_rms_block_shapes(name, count):
    """Blocks with RMS norms and no biases."""
    return {p: shape for p, shape in make_blocks(name, count).items() if not p.endswith("bias")}


def make_conv1d_shapes(name, fan_in, fan_out):
    return {f"{name}/kernel": (3, fan_in, fan_out), f"{name}/bias": (fan_out,)}


def make_post_norm_shapes(i):
    return add_prefix(
        f"layer/{i}",
        make_dense_shapes("intermediate")
        | make_dense_shapes("output/dense")
        | make_norm_shapes("output/ln"),
    )


WIDENING = (
    make_conv_shapes("stem", 3, 8)
    | make_residual_shapes("blocks/0", 8)
    | make_residual_shapes("blocks/1", 32)
)
IN_WIDENING = {"stem": 0} | number_blocks("blocks/{}", 2)
WIDER_DECODER = VISION | make_blocks("decoder/layers/{}", 2, 24)
IN_WIDER_DECODER = IN_VISION | number_blocks("decoder/layers/{}", 2, 3)
TOWERS = VISION | add_prefix("text", EMBED | make_blocks("layers/{}", 2))
IN_TOWERS = IN_VISION | {"text/embed": 0} | number_blocks("text/layers/{}", 2)

RULES = {
    "a boxed leaf is that leaf": (
        {f"{path}/0": shape for path, shape in (BODY | make_norm_shapes("norm")).items()},
        IN_BODY | {"norm": 3},
    ),
    "flat Keras names contain blocks": (
        make_conv_shapes("stem_conv", 3, 8)
        | merge_shapes(
            lambda b: (
                make_conv_shapes(f"block{b}_expand", 8, 8)
                | make_conv_shapes(f"block{b}_project", 8, 8)
            ),
            ["1a", "1b", "2a"],
        )
        | make_dense_shapes("predictions", 8, 5),
        {"stem_conv": 0, "predictions": 4}
        | {
            f"block{b}_{suffix}": i + 1
            for i, b in enumerate(["1a", "1b", "2a"])
            for suffix in ("expand", "project")
        },
    ),
    "adapters next to their base": (
        add_prefix("base", BODY) | {f"lora/blocks/{i}/up/a": (8, 2) for i in range(2)},
        add_prefix("base", IN_BODY) | number_blocks("lora/blocks/{}", 2),
    ),
    "adapters without their base": (
        {f"layers/{i}/q/lora_{suffix}": (8, 2) for i in range(3) for suffix in "ab"},
        number_blocks("layers/{}", 3),
    ),
    "numbered layers of a head are no blocks": (
        EMBED
        | make_blocks("blocks/{}", 2)
        | make_dense_shapes("head/layers/0")
        | make_dense_shapes("head/layers/1"),
        IN_BODY,
    ),
    "numbered layers of a stem are no blocks": (
        make_conv_shapes("stem/0", 3, 8)
        | make_conv_shapes("stem/1", 8, 8)
        | make_blocks("blocks/{}", 2)
        | HEAD,
        IN_BODY | {"stem": 0},
    ),
    "sublayers that are numbered are no blocks": (
        BODY | make_blocks("head_of/attn_{}", 2) | make_blocks("neck/level_{}", 2),
        IN_BODY | {"head_of": 3, "neck": 3},
    ),
    "a head's blocks yield to the backbone's": (
        EMBED | make_blocks("blocks/{}", 2) | make_blocks("head/blocks/{}", 3),
        IN_BODY,
    ),
    "numbered norms are no layers": (
        merge_shapes(lambda i: make_dense_shapes(f"fc{i}") | make_norm_shapes(f"bn{i}"), range(2)),
        number_blocks("fc{}", 2) | number_blocks("bn{}", 2),
    ),
    "a run of one block": (
        EMBED | make_blocks("blocks/{}", 1) | make_norm_shapes("norm") | HEAD,
        {"embed": 0, "blocks/0": 1, "norm": 2, "head": 2},
    ),
    "a number in a network's name makes no run": (
        add_prefix("dinov2", BODY),
        add_prefix("dinov2", IN_BODY),
    ),
    "a lone layer": (make_dense_shapes("foo"), {"foo": 0}),
    "a stem and a head, with nothing between": (EMBED | HEAD, {"embed": 0, "head": 1}),
    "the two parts of a normalised weight are one layer": (
        {
            f"layers/{i}/block/{j}/weight/original{k}": (8, 8 if k else 1, 1)
            for i in range(2)
            for j in range(2)
            for k in range(2)
        },
        number_blocks("layers/{}", 2),
    ),
    "named blocks within the blocks of a stage count": (
        merge_shapes(
            lambda s: make_blocks(f"stages/{s // 2}/groups/{s % 2}/blocks/{{}}", 2), range(4)
        ),
        {f"stages/{i // 4}/groups/{i // 2 % 2}/blocks/{i % 2}": i + 1 for i in range(8)},
    ),
    "a stage of one block": (
        PATCHES
        | make_blocks("stages/0/blocks/{}", 2)
        | make_block_shapes("stages/1")
        | make_dense_shapes("stages/1/out")
        | HEAD,
        {"patch_embed": 0, "stages/1": 3, "head": 4} | number_blocks("stages/0/blocks/{}", 2),
    ),
    "a u-net": (
        make_blocks("down_blocks/{}", 2)
        | make_block_shapes("mid_block")
        | make_blocks("up_blocks/{}", 2),
        number_blocks("down_blocks/{}", 2) | {"mid_block": 3} | number_blocks("up_blocks/{}", 2, 3),
    ),
    "a u-net with stages on one side": (
        make_blocks("down/{}", 2)
        | make_blocks("up/0/blocks/{}", 2)
        | make_blocks("up/1/blocks/{}", 2),
        number_blocks("down/{}", 2)
        | number_blocks("up/0/blocks/{}", 2, 3)
        | number_blocks("up/1/blocks/{}", 2, 5),
    ),
    "a backbone feeds an encoder": (
        make_blocks("backbone/layers/{}", 2) | make_blocks("encoder/layers/{}", 2),
        number_blocks("backbone/layers/{}", 2) | number_blocks("encoder/layers/{}", 2, 3),
    ),
    "a language model follows a vision tower": (
        VISION | add_prefix("language_model", BODY) | make_dense_shapes("multi_modal_projector"),
        IN_VISION
        | {"multi_modal_projector": 3, "language_model/embed": 3, "language_model/head": 5}
        | number_blocks("language_model/blocks/{}", 2, 3),
    ),
    "text that a connector leads to is a language model": (
        VISION | make_blocks("text_model/layers/{}", 3) | make_dense_shapes("connector"),
        IN_VISION | {"connector": 3} | number_blocks("text_model/layers/{}", 3, 3),
    ),
    "networks that each read the image are towers": (
        add_prefix("foo", PATCHES | make_blocks("blocks/{}", 1))
        | add_prefix("bar", PATCHES | make_blocks("blocks/{}", 2)),
        {"foo/patch_embed": 1, "foo/blocks": 2, "bar/patch_embed": 0}
        | number_blocks("bar/blocks/{}", 2),
    ),
    "a multimodal network follows the towers of a contrastive loss": (
        TOWERS | make_blocks("multimodal/layers/{}", 2) | {"logit_scale": ()},
        IN_TOWERS | number_blocks("multimodal/layers/{}", 2, 3) | {"logit_scale": 5},
    ),
    "experts follow dense layers": make_consecutive_stacks("dense_layers", "moe_layers"),
    "single blocks follow double blocks": make_consecutive_stacks("double_blocks", "single_blocks"),
    "time follows space": make_consecutive_stacks("spatial_blocks", "temporal_blocks"),
    "dense layers follow convolutions of an image": (
        make_conv_shapes("Conv_0", 3, 8)
        | make_conv_shapes("Conv_1", 8, 8)
        | make_dense_shapes("Dense_0")
        | make_dense_shapes("Dense_1"),
        number_blocks("Conv_{}", 2) | number_blocks("Dense_{}", 2, 3),
    ),
    "lists of sublayers are one run": (
        EMBED | make_blocks("attentions/{}", 2) | make_blocks("ffns/{}", 2) | HEAD,
        {"embed": 0, "head": 3} | number_blocks("attentions/{}", 2) | number_blocks("ffns/{}", 2),
    ),
    "a dual encoder": (
        add_prefix("query_encoder", BODY)
        | add_prefix("passage_encoder", EMBED | make_blocks("blocks/{}", 3)),
        {"query_encoder/embed": 1, "query_encoder/head": 4, "passage_encoder/embed": 0}
        | number_blocks("query_encoder/blocks/{}", 2, 2)
        | number_blocks("passage_encoder/blocks/{}", 3),
    ),
    "a lone layer in a run joins the next block": (
        EMBED
        | make_block_shapes("layers/0")
        | make_dense_shapes("layers/1")
        | make_block_shapes("layers/2")
        | HEAD,
        {"embed": 0, "layers/0": 1, "layers/1": 2, "layers/2": 2, "head": 3},
    ),
    "a bias in a bare list joins its kernel": (
        {"0": (4, 4), "1": (4,), "2": (4, 2), "3": (2,)},
        {"0": 1, "1": 1, "2": 2, "3": 2},
    ),
    "a list of downsamplers": (
        PATCHES
        | merge_shapes(make_stage_shapes, range(3))
        | merge_shapes(
            lambda i: make_conv_shapes(f"downsample_layers/{i}", *WIDTHS[i : i + 2]), range(2)
        ),
        IN_STAGES | {"patch_embed": 0, "downsample_layers/0": 3, "downsample_layers/1": 5},
    ),
    "an embedding for each stage": (
        merge_shapes(make_stage_shapes, range(3))
        | merge_shapes(
            lambda i: make_conv_shapes(f"patch_embeds/{i}", (3, *WIDTHS)[i], WIDTHS[i]), range(3)
        ),
        IN_STAGES | {"patch_embeds/0": 0, "patch_embeds/1": 3, "patch_embeds/2": 5},
    ),
    "a stem of as many layers as there are stages": (
        merge_shapes(make_stage_shapes, range(3))
        | merge_shapes(lambda i: make_conv_shapes(f"stem/{i}", (3, 8, 8)[i], 8), range(3)),
        IN_STAGES | {"stem": 0},
    ),
    "a norm for each stage": (
        PATCHES
        | merge_shapes(make_stage_shapes, range(3))
        | merge_shapes(lambda i: make_norm_shapes(f"norm{i}", WIDTHS[i]), range(3)),
        IN_STAGES | {"patch_embed": 0, "norm0": 3, "norm1": 5, "norm2": 7},
    ),
    "the norms of a stem that are as many as the stages": (
        merge_shapes(lambda s: make_blocks(f"stages/{s}/blocks/{{}}", 2, 24), range(2))
        | (
            make_conv_shapes("conv0", 3, 6)
            | make_norm_shapes("norm0", 6)
            | make_conv_shapes("conv1", 6, 24)
            | make_norm_shapes("norm1", 24)
        ),
        dict.fromkeys(["conv0", "norm0", "conv1", "norm1"], 0)
        | {f"stages/{i // 2}/blocks/{i % 2}": i + 1 for i in range(4)},
    ),
    "an attention that is numbered like a block is part of it": (
        BODY | merge_shapes(lambda i: make_block_shapes(f"cross_attn/{i}"), range(2)),
        IN_BODY | number_blocks("cross_attn/{}", 2),
    ),
    "an upsampler has the width of the stage before, though the next one's MLPs have it too": (
        merge_shapes(lambda s: make_blocks(f"stages/{s}/blocks/{{}}", 2, (8, 6)[s]), range(2))
        | (
            make_conv_shapes("stages/0/upsample", 16, 8)
            | make_conv_shapes("stages/1/upsample", 8, 6)
        )
        | make_dense_shapes("stages/1/blocks/0/mlp", 6, 32)
        | make_conv_shapes("stages/0/upsample", 32, 8),
        {f"stages/{i // 2}/blocks/{i % 2}": i + 1 for i in range(4)}
        | {"stages/0/upsample": 0, "stages/1/upsample": 3},
    ),
    "a norm for each block": (
        EMBED
        | make_blocks("blocks/{}", 3)
        | merge_shapes(lambda i: make_norm_shapes(f"norms/{i}"), range(3)),
        {"embed": 0} | number_blocks("blocks/{}", 3) | number_blocks("norms/{}", 3),
    ),
    "a downsampler that the first stage lacks runs first, whatever its widths": (
        PATCHES
        | merge_shapes(lambda i: make_blocks(f"stages/{i}/blocks/{{}}", 2), range(3))
        | merge_shapes(lambda i: make_conv_shapes(f"stages/{i}/downsample", 8, 8), (1, 2)),
        IN_STAGES | {"patch_embed": 0, "stages/1/downsample": 3, "stages/2/downsample": 5},
    ),
    "a downsampler in every stage is placed by its widths": (
        merge_shapes(make_stage_shapes, range(3))
        | merge_shapes(
            lambda i: make_conv_shapes(f"stages/{i}/downsample", (6, *WIDTHS)[i], WIDTHS[i]),
            range(3),
        ),
        IN_STAGES | {"stages/0/downsample": 0, "stages/1/downsample": 3, "stages/2/downsample": 5},
    ),
    "a u-net's stages end in their samplers, whatever their widths": (
        merge_shapes(lambda s: make_blocks(f"down_blocks/{s}/resnets/{{}}", 2), range(2))
        | merge_shapes(lambda s: make_conv_shapes(f"down_blocks/{s}/downsample", 8, 8), range(2)),
        {f"down_blocks/{i // 2}/resnets/{i % 2}": i + 1 for i in range(4)}
        | {"down_blocks/0/downsample": 3, "down_blocks/1/downsample": 5},
    ),
    "a class token joins the blocks that are named for it": (
        PATCHES
        | {"cls_token": (1, 1, 8)}
        | make_blocks("blocks/{}", 2)
        | make_blocks("blocks_token_only/{}", 2),
        {"patch_embed": 0, "cls_token": 3}
        | number_blocks("blocks/{}", 2)
        | number_blocks("blocks_token_only/{}", 2, 3),
    ),
    "a class token with no position joins where the blocks change, as in ConViT": (
        PATCHES
        | {"cls_token": (1, 1, 8), "pos_embed": (1, 16, 8)}
        | make_blocks("blocks/{}", 2)
        | make_attention_shapes("blocks/2"),
        {"patch_embed": 0, "pos_embed": 0, "cls_token": 3} | number_blocks("blocks/{}", 3),
    ),
    "a class token with a position is stem": (
        PATCHES
        | {"cls_token": (1, 1, 8), "pos_embed": (1, 17, 8)}
        | make_blocks("blocks/{}", 2)
        | make_attention_shapes("blocks/2"),
        {"patch_embed": 0, "pos_embed": 0, "cls_token": 0} | number_blocks("blocks/{}", 3),
    ),
    "queries join their decoder": (
        CODERS | {"query_embed/embedding": (5, 8)},
        IN_CODERS | {"query_embed": 3},
    ),
    "a layer between two widths connects their networks": (
        make_blocks("encoder/layers/{}", 2)
        | make_blocks("decoder/layers/{}", 2, 24)
        | make_dense_shapes("foo", 8, 24),
        IN_CODERS | {"foo": 3},
    ),
    "a layer that writes the next network's width ends its own": (
        WIDER_DECODER
        | make_dense_shapes("vision_tower/adapter/a", 8, 6)
        | make_dense_shapes("vision_tower/adapter/b", 6, 24),
        IN_WIDER_DECODER | {"vision_tower/adapter": 3},
    ),
    "a layer that reads the last network's width starts its own": (
        WIDER_DECODER
        | make_dense_shapes("decoder/foo/a", 8, 6)
        | make_dense_shapes("decoder/foo/b", 6, 24),
        IN_WIDER_DECODER | {"decoder/foo": 3},
    ),
    "a connector with nothing after it is the head": (
        VISION | make_dense_shapes("connector"),
        IN_VISION | {"connector": 3},
    ),
    "a projection for the language model skips the connectors before it": (
        VISION
        | make_blocks("qformer/layers/{}", 2)
        | make_dense_shapes("language_projection")
        | make_blocks("language_model/layers/{}", 2),
        IN_VISION
        | number_blocks("qformer/layers/{}", 2, 3)
        | {"language_projection": 5}
        | number_blocks("language_model/layers/{}", 2, 5),
    ),
    "a stem may store the connector from another network": (
        VISION
        | make_blocks("layers/{}", 2)
        | add_prefix("embedder", EMBED | make_dense_shapes("mm_projection")),
        IN_VISION | {"embedder": 3} | number_blocks("layers/{}", 2, 3),
    ),
    "a stem goes with the only network that it can feed, as SAM's prompt encoder does": (
        WIDER_DECODER
        | make_conv_shapes("prompt_encoder/a", 1, 4)
        | make_conv_shapes("prompt_encoder/b", 4, 24),
        IN_WIDER_DECODER | {"prompt_encoder": 3},
    ),
    "a tower's projection and the temperature follow the towers": (
        TOWERS | make_dense_shapes("text_projection") | {"t": (1,)},
        IN_TOWERS | {"text_projection": 3, "t": 3},
    ),
    "an output layer and its norm follow the last network": (
        CODERS
        | make_conv_shapes("conv_in", 3, 8)
        | make_conv_shapes("conv_out", 8, 3)
        | make_norm_shapes("conv_norm_out"),
        IN_CODERS | {"conv_in": 0, "conv_out": 5, "conv_norm_out": 5},
    ),
    "what Haiku keeps under '~' is assigned leaf by leaf": (
        BODY | {"~/pos_embed": (4, 8), "~/logit_scale": ()},
        IN_BODY | {"~/pos_embed": 0, "~/logit_scale": 3},
    ),
    "a module goes with the network that it is named after": (
        CODERS
        | make_norm_shapes("encoder_norm")
        | make_norm_shapes("decoder_norm")
        | {"decoder_pos_embed": (1, 4, 8)},
        IN_CODERS | {"encoder_norm": 3, "decoder_pos_embed": 3, "decoder_norm": 5},
    ),
    "a stem may store an untied output table": (
        {"embedder/input_embedding": (50, 8), "embedder/output_embedding": (50, 8)}
        | make_blocks("blocks/{}", 2),
        IN_BODY | {"embedder/input_embedding": 0, "embedder/output_embedding": 3},
    ),
    "a narrow table feeds its network's own stem": (
        {"embeddings/word/weight": (50, 6), "encoder/embedding_mapping_in/weight": (8, 6)}
        | make_blocks("encoder/layers/{}", 2),
        {"embeddings": 0, "encoder/embedding_mapping_in": 0}
        | number_blocks("encoder/layers/{}", 2),
    ),
    "the only table is the input, whatever it is called": (
        {"lm_head/embedding": (50, 8)} | make_blocks("blocks/{}", 2),
        IN_BODY | {"lm_head": 0},
    ),
    "a norm follows the only layer without a bias, as in SAM 3": (
        PATCHES | make_norm_shapes("layer_norm") | make_blocks("blocks/{}", 2),
        IN_BODY | {"patch_embed": 0, "layer_norm": 0},
    ),
    "but next to a head, that norm is the final one": (
        PATCHES | make_norm_shapes("layer_norm") | make_blocks("blocks/{}", 2) | HEAD,
        IN_BODY | {"patch_embed": 0, "layer_norm": 3},
    ),
    "a batch norm goes with the convolution, and leaves the layer norm to be final": (
        make_conv_shapes("conv", 3, 8)
        | make_norm_shapes("group_norm")
        | make_norm_shapes("layer_norm")
        | make_blocks("blocks/{}", 2),
        IN_BODY | {"conv": 0, "group_norm": 0, "layer_norm": 3},
    ),
    "a norm that matches only the last block follows it": (
        WIDENING | make_norm_shapes("BatchNorm_0", 32),
        IN_WIDENING | {"BatchNorm_0": 3},
    ),
    "a head's norm of another width is not a candidate": (
        BODY | make_norm_shapes("norm") | make_norm_shapes("post_norm", 5),
        IN_BODY | {"norm": 3, "post_norm": 3},
    ),
    "the only norm next to post-norm blocks comes first": (
        make_norm_shapes("layernorm") | merge_shapes(make_post_norm_shapes, range(2)),
        {"layernorm": 0} | number_blocks("layer/{}", 2),
    ),
    "blocks without biases end in the only module that has a norm": (
        EMBED | make_rms_block_shapes("blocks/{}", 2) | make_rms_block_shapes("foo", 1),
        IN_BODY | {"foo": 3},
    ),
    "a module that is wider than the first block ends a network that widens": (
        WIDENING | make_norm_shapes("norm5", 40),
        IN_WIDENING | {"norm5": 3},
    ),
    "a numbered layer goes on from the one before": (
        make_conv1d_shapes("conv1", 6, 8)
        | make_conv1d_shapes("conv2", 8, 8)
        | make_attention_shapes("blocks/0")
        | make_attention_shapes("blocks/1"),
        IN_BODY | {"conv1": 0, "conv2": 0},
    ),
    "a module whose parts are all heads is one": (
        EMBED | make_blocks("blocks/{}", 2) | make_dense_shapes("joint/head"),
        IN_BODY | {"joint": 3},
    ),
    "tokens and latents are stem, and what is called final is head": (
        BODY | {"score_token/weight": (1, 8), "latents": (4, 8)} | make_block_shapes("final_attn"),
        IN_BODY | {"score_token": 0, "latents": 0, "final_attn": 3},
    ),
    "a convolution of an image comes before a stem that cannot read it": (
        make_conv_shapes("conv_0", 3, 24) | WIDENING | make_conv_shapes("stem", 24, 8),
        IN_WIDENING | {"conv_0": 0},
    ),
    "any other plain norm is the final one": (
        PATCHES
        | {"patch_embed/bias": (8,)}
        | make_norm_shapes("layer_norm")
        | make_blocks("blocks/{}", 2),
        IN_BODY | {"patch_embed": 0, "layer_norm": 3},
    ),
    "a layer is at the end that its shape matches": (
        make_dense_shapes("foo", 6, 8)
        | make_blocks("blocks/{}", 2)
        | make_dense_shapes("bar", 8, 5),
        IN_BODY | {"foo": 0, "bar": 3},
    ),
    "an input for every layer is stem, whatever its width": (
        BODY | make_dense_shapes("per_layer_projection", 8, 6),
        IN_BODY | {"per_layer_projection": 0},
    ),
    "a layer that writes the width of the MLPs does not feed them": (
        EMBED | make_blocks("blocks/{}", 2) | make_dense_shapes("foo", 8, 16),
        IN_BODY | {"foo": 3},
    ),
    "a convolution of an image is stem": (
        make_conv_shapes("foo", 3, 8)
        | make_residual_shapes("blocks/0", 8)
        | make_residual_shapes("blocks/1", 8),
        IN_BODY | {"foo": 0},
    ),
}


@pytest.mark.parametrize("rule", RULES)
def test_label_by_depth_matches_expected_depths(rule):
    shapes, expected = RULES[rule]
    assert compute_depths(shapes) == expand_depths(shapes, expected)


def test_label_by_depth_interleaves_cycle_before_remainder():
    shapes = EMBED | merge_shapes(
        lambda i: add_layer_axis(f"layers/layers_{i}", 2, axis=1), range(3)
    )
    shapes |= make_blocks("layers_remainder/layers_{}", 2) | HEAD
    expected = {"embed": 0, "head": 9} | number_blocks("layers_remainder/layers_{}", 2, 7)
    expected |= {f"layers/layers_{i}": [1 + i, 4 + i] for i in range(3)}
    labels = od.label_by_depth(stacked={"layers/layers_*": 1})
    assert compute_depths(shapes, labels) == expand_depths(shapes, expected)


def make_layer_shapes(name, *lengths, mlp="mlp", axis=1):
    """A transformer's layer, in scans of these lengths."""
    shapes = {"norm/scale": (8,), "attention/kernel": (8, 8), f"{mlp}/wi/kernel": (8, 16)}
    shapes[f"{mlp}/wo/kernel"] = (16, 8)
    return {f"{name}/{path}": (*s[:axis], *lengths, *s[axis:]) for path, s in shapes.items()}


def assert_decoder_has(layers, expected, labels=None):
    shapes, top = EMBED | layers | HEAD, max(np.max(depths) for depths in expected.values()) + 1
    result = compute_depths(shapes, labels or od.label_by_depth())
    assert result == expand_depths(shapes, expected | {"embed": 0, "head": top})


@pytest.mark.parametrize("mlps", [("mlp", "moe"), ("SparseMoEBlock_0",) * 2])
def test_label_by_depth_accepts_cycle_of_dissimilar_layers(mlps):
    layers = merge_shapes(
        lambda i: make_layer_shapes(f"layers/layers_{i}", 3, mlp=mlps[i]), range(2)
    )
    assert_decoder_has(layers, {"layers/layers_0": [1, 3, 5], "layers/layers_1": [2, 4, 6]})


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize(("rounds", "local", "axis"), [(2, 3, 1), (3, 3, 1), (1, 5, 1), (3, 2, 0)])
def test_label_by_depth_orders_local_layers_before_global_layer(rounds, local, axis, declared):
    layers = make_layer_shapes("layers/local_layers", rounds, local, axis=axis)
    layers |= make_layer_shapes("layers/global_layer", rounds, axis=axis)
    numbers = np.arange(rounds * (local + 1)).reshape(rounds, -1) + 1
    expected = {
        "layers/local_layers": numbers[:, :-1].ravel().tolist(),
        "layers/global_layer": numbers[:, -1].squeeze().tolist(),
    }
    assert_decoder_has(layers, expected, declared and od.label_by_depth(stacked={"layers": axis}))


@pytest.mark.parametrize("stacked", [None, {"layers": 1}])
@pytest.mark.parametrize("inner", [(), (3,)])
def test_label_by_depth_raises_for_cycle_of_unknown_order(inner, stacked):
    layers = make_layer_shapes("layers/odd_layers", 2, *inner) | make_layer_shapes(
        "layers/even_layer", 2
    )
    with pytest.raises(ValueError, match="cannot determine the depths"):
        compute_depths(EMBED | layers | HEAD, od.label_by_depth(stacked=stacked))


def test_label_by_depth_raises_for_cycle_with_extra_sublayer():
    layers = make_layer_shapes("layers/local_layers", 2, 3) | make_layer_shapes(
        "layers/global_layer", 2
    )
    with pytest.raises(ValueError, match="cannot determine the depths"):
        compute_depths(EMBED | layers | make_layer_shapes("layers/post_layer", 2) | HEAD)


def test_label_by_depth_places_scan_in_gap_of_sibling_numbers():
    layers = make_layer_shapes("layers_0") | merge_shapes(
        lambda i: make_layer_shapes(f"scanned_blocks/layers_{i}", 2), range(2)
    )
    expected = {"layers_0": 1, "scanned_blocks/layers_0": [2, 4], "scanned_blocks/layers_1": [3, 5]}
    assert_decoder_has(layers, expected)
    assert_decoder_has(layers | make_layer_shapes("layers_5"), expected | {"layers_5": 6})
    with pytest.raises(ValueError, match="cannot determine the depths"):
        compute_depths(EMBED | layers | make_layer_shapes("layers_3") | HEAD)


def test_label_by_depth_orders_numbered_segments_with_cycles():
    layers = make_layer_shapes("segments_0/layers_0", 2) | merge_shapes(
        lambda i: make_layer_shapes(f"segments_1/layers_{i}", 2), (0, 1)
    )
    expected = {"segments_0": [1, 2], "segments_1/layers_0": [3, 5], "segments_1/layers_1": [4, 6]}
    assert_decoder_has(layers, expected)


def test_label_by_depth_orders_prefix_and_suffix_layers():
    layers = (
        make_layer_shapes("suffix_layers/0")
        | make_layer_shapes("prefix_layers/0")
        | make_layer_shapes("layers", 2)
    )
    assert_decoder_has(layers, {"prefix_layers": 1, "layers": [2, 3], "suffix_layers": 4})


POLICY = add_prefix(
    "vlm", VISION | make_blocks("llm/layers/{}", 2, 24) | {"llm/embed/embedding": (50, 24)}
)


def test_label_by_depth_assigns_input_projection_to_network_of_same_width():
    inputs = make_dense_shapes("action_in_proj", 5, 24) | make_dense_shapes("state_proj", 7, 24)
    inputs |= make_dense_shapes("time_mlp_in", 48, 24) | make_dense_shapes("time_mlp_out", 24, 24)
    depths = compute_depths(POLICY | inputs | make_dense_shapes("action_out_proj", 24, 5))
    assert {depths[path] for path in inputs} == {depths["vlm/llm/layers/0/up/kernel"]} == {3}
    assert depths["action_out_proj/kernel"] == 5


def test_label_by_depth_does_not_treat_output_projection_as_input():
    depths = compute_depths(
        POLICY
        | make_dense_shapes("reward_in_proj", 24, 24)
        | make_dense_shapes("reward_out_proj", 24, 24)
    )
    assert depths["reward_in_proj/kernel"] == depths["reward_out_proj/kernel"] == 5
