"""Expected depths are written out from the BEiT convention, by the prefix that they cover."""

import random
import re

import jax.numpy as jnp
import optax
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
    compute_update,
    eval_suggested_call,
    fill_like,
    flatten_paths,
    make_abstract_tree,
    make_block_shapes,
    make_blocks,
    make_dense_shapes,
    make_norm_shapes,
    make_vit_shapes,
)


def make_staged_shapes(downsampled):
    shapes = (
        make_dense_shapes("patch_embed", 12, 8)
        | make_norm_shapes("norm", 32)
        | make_dense_shapes("head", 32, 5)
    )
    for stage, width in enumerate([8, 24, 32]):
        shapes |= make_blocks(f"stages/{stage}/blocks/{{}}", 2, width)
    for stage, sizes in zip(downsampled, [(8, 24), (24, 32)], strict=True):
        shapes |= make_conv_shapes(f"stages/{stage}/downsample", *sizes)
    return shapes


STAGES = {"patch_embed": 0, "norm": 7, "head": 7} | {
    f"stages/{s}/blocks/{b}": 1 + 2 * s + b for s in range(3) for b in range(2)
}
TWO_TOWERS = add_prefix("vision", EMBED | make_blocks("layers_{}", 4)) | add_prefix(
    "text", EMBED | make_blocks("layers_{}", 2)
)

KNOWN = {
    "mlp": (
        {k: v for i in range(12) for k, v in make_dense_shapes(f"params/Dense_{i}").items()},
        number_blocks("params/Dense_{}", 12),
    ),
    "gaps in the numbers": (
        make_dense_shapes("layers_0")
        | make_dense_shapes("layers_2")
        | make_dense_shapes("layers_10"),
        {"layers_0": 1, "layers_2": 2, "layers_10": 3},
    ),
    "a sequence with a norm": (
        make_dense_shapes("layers_0")
        | make_norm_shapes("layers_1")
        | make_dense_shapes("layers_2"),
        number_blocks("layers_{}", 3),
    ),
    "three classes, and three channels": (
        make_conv_shapes("conv_init", 3, 8)
        | make_residual_shapes("blocks/0", 8)
        | make_dense_shapes("Dense_1", 8, 3),
        {"conv_init": 0, "blocks": 1, "Dense_1": 2},
    ),
    "copies of a layer that is not square": (
        make_dense_shapes("Dense_0", 4, 6) | make_dense_shapes("Dense_1", 4, 6),
        number_blocks("Dense_{}", 2),
    ),
    "backbone and head": (make_dense_shapes("backbone") | HEAD, {"backbone": 1, "head": 2}),
    "vit": (
        make_vit_shapes(12) | {"register_tokens": (1, 4, 8)},
        dict.fromkeys(["cls_token", "pos_embed", "patch_embed", "register_tokens"], 0)
        | number_blocks("blocks/{}", 12)
        | {"norm": 13, "head": 13},
    ),
    "bert": (
        add_prefix(
            "bert/embeddings",
            {"word_embeddings/embedding": (50, 8)} | make_norm_shapes("LayerNorm"),
        )
        | make_blocks("bert/encoder/layer/{}", 3)
        | make_dense_shapes("bert/pooler/dense")
        | make_dense_shapes("classifier", 8, 2),
        {"bert/embeddings": 0, "bert/pooler": 4, "classifier": 4}
        | number_blocks("bert/encoder/layer/{}", 3),
    ),
    "gpt": (
        {"wte/embedding": (50, 8), "wpe/embedding": (9, 8)}
        | make_blocks("h/{}", 3)
        | make_norm_shapes("ln_f"),
        {"wte": 0, "wpe": 0, "ln_f": 4} | number_blocks("h/{}", 3),
    ),
    "resnet": (
        make_conv_shapes("conv1", 3, 8)
        | make_norm_shapes("bn1")
        | {
            k: v
            for s in (1, 2)
            for b in (0, 1)
            for k, v in make_residual_shapes(f"layer{s}/{b}", 8).items()
        }
        | make_dense_shapes("fc", 8, 5),
        {"conv1": 0, "bn1": 0, "fc": 5}
        | number_blocks("layer1/{}", 2)
        | number_blocks("layer2/{}", 2, 3),
    ),
    "downsamplers that start stages": (
        make_staged_shapes([1, 2]),
        STAGES | {"stages/1/downsample": 3, "stages/2/downsample": 5},
    ),
    "downsamplers that end stages": (
        make_staged_shapes([0, 1]),
        STAGES | {"stages/0/downsample": 3, "stages/1/downsample": 5},
    ),
    "encoder and decoder": (
        {"shared/embedding": (50, 8)}
        | add_prefix("encoder", make_blocks("layers/{}", 2) | make_norm_shapes("final_norm"))
        | add_prefix("decoder", make_blocks("layers/{}", 3) | make_norm_shapes("final_norm")),
        {"shared": 0, "encoder/final_norm": 3, "decoder/final_norm": 6}
        | number_blocks("encoder/layers/{}", 2)
        | number_blocks("decoder/layers/{}", 3, 3),
    ),
    "towers": (
        TWO_TOWERS | make_dense_shapes("text_projection") | {"logit_scale": ()},
        {"vision/embed": 0, "text/embed": 2, "text_projection": 5, "logit_scale": 5}
        | number_blocks("vision/layers_{}", 4)
        | number_blocks("text/layers_{}", 2, 3),
    ),
    "one shared layer": (
        EMBED | make_block_shapes("encoder/layer_groups/0/layers/0") | HEAD,
        {"embed": 0, "encoder": 1, "head": 2},
    ),
    "experts are not layers": (
        EMBED
        | make_blocks("layers_0/experts/{}", 4)
        | make_blocks("layers_1/experts/{}", 4)
        | HEAD,
        {"embed": 0, "layers_0": 1, "layers_1": 2, "head": 3},
    ),
}

CNN = (
    make_conv_shapes("stem", 24, 8)
    | make_residual_shapes("blocks/0", 8)
    | make_residual_shapes("blocks/1", 32)
)
UNKNOWABLE = {
    "an invented leaf": BODY | {"frobnicator": (8, 8)},
    "an odd name": BODY | {"gate(x)*/kernel": (8, 8)},
    "a second layer that could read the image": CNN
    | make_conv_shapes("stem", 3, 8)
    | make_conv_shapes("conv_0", 3, 24),
    "an input layer that only matches the output": CNN | make_conv_shapes("in_conv", 32, 64),
    "a lone RMS norm named for the embedding": BODY | {"embedding_norm/scale": (8,)},
    "an embedding's norm before attention without biases, as in BigBird-Pegasus": BODY
    | make_norm_shapes("layernorm_embedding")
    | {f"blocks/{i}/query/kernel": (8, 8) for i in range(2)},
    "adapters for later layers in a shared one, as in Zamba2": BODY
    | {f"blocks/0/shared/adapters/{i}/kernel": (8, 2) for i in range(2)},
    "blocks with no role next to a tower, under a contrastive loss": make_blocks(
        "vision/layers/{}", 2
    )
    | make_blocks("layers/{}", 2)
    | {"logit_scale": ()},
    "a network with no role next to a decoder": make_blocks("foo/layers/{}", 2)
    | make_blocks("decoder/layers/{}", 2),
    "a small tower with no blocks": BODY
    | make_dense_shapes("text_encoder/a")
    | make_dense_shapes("text_encoder/b"),
    "a network of plain layers next to blocks without biases": EMBED
    | {f"blocks/{i}/{name}/kernel": (8, 8) for i in range(2) for name in "ab"}
    | add_prefix("foo", EMBED | make_dense_shapes("a") | make_norm_shapes("norm")),
    "a head that reads the image": BODY | make_conv_shapes("head_in", 3, 8),
    "a token that matches only the last block": CNN | {"cls_token": (1, 1, 32)},
    "a stem's norm next to a network that has a stem": add_prefix("model", BODY)
    | make_norm_shapes("pre_norm"),
    "a norm that may follow convolutional positions": BODY
    | make_norm_shapes("norm")
    | make_conv_shapes("pos_conv_embed", 8, 8)
    | {"pos_conv_embed/bias": (8,)},
    "a plain layer next to plain layers": make_dense_shapes("fc_0")
    | make_dense_shapes("fc_1")
    | make_dense_shapes("foo", 8, 5),
    "a layer that may end the head, next to a stem": CNN | make_conv_shapes("conv", 6, 8),
    "two runs in each stage": EMBED
    | {
        path: shape
        for name in ("0/blocks", "0/layers", "1/blocks", "1/layers")
        for path, shape in make_blocks(f"stages/{name}/{{}}", 2).items()
    },
    "a square projection": BODY | make_dense_shapes("proj"),
    "an automatically named norm": BODY | make_norm_shapes("LayerNorm_0"),
    "two unnamed stacks": BODY | make_blocks("foo/layers/{}", 2),
    "a stack with two possible axes": EMBED | {"layers/scale": (9, 3), "layers/w": (9, 3, 8)},
    "towers that attend to each other": TWO_TOWERS
    | make_block_shapes("text/layers_0/cross_attention"),
    "layers that do not feed each other": make_dense_shapes("Dense_0", 8, 16)
    | make_dense_shapes("Dense_1", 8, 4),
    "a table next to a backbone": make_blocks("backbone/layers/{}", 2)
    | make_blocks("encoder/layers/{}", 2)
    | {"level_embed": (4, 8)},
    "a depthwise convolution for each stage": make_staged_shapes([1, 2])
    | {f"foo/{i}/kernel": (3, 3, 1, width) for i, width in enumerate([8, 24, 32])},
    "a pair of numbered networks": add_prefix("net_0", BODY) | add_prefix("net_1", BODY),
    "several ambiguities at once": EMBED
    | add_layer_axis("foo", 3)
    | add_layer_axis("bar", 2)
    | {"baz": (8, 8)},
    "no numbers": make_dense_shapes("alpha") | make_dense_shapes("omega"),
}


@pytest.mark.parametrize("name", KNOWN)
def test_label_by_depth_returns_expected_depths(name):
    shapes, expected = KNOWN[name]
    assert compute_depths(shapes) == expand_depths(shapes, expected)


@pytest.mark.parametrize("name", KNOWN)
def test_label_by_depth_ignores_tree_order_and_wrappers(name):
    shapes = list(KNOWN[name][0].items())
    random.Random(0).shuffle(shapes)
    assert compute_depths(add_prefix("model", dict(shapes))) == add_prefix(
        "model", compute_depths(dict(shapes))
    )


@pytest.mark.parametrize("name", UNKNOWABLE)
def test_label_by_depth_error_suggests_call_with_placeholders(name):
    with pytest.raises(ValueError, match="trace_depth") as error:
        compute_depths(UNKNOWABLE[name])
    with pytest.raises(ValueError, match=r"Replace the \.\.\."):
        eval_suggested_call(error.value)


def test_label_by_depth_suggested_call_keeps_arguments():
    shapes = BODY | {"foo": (8,), "gate(x)*": (8,)}
    with pytest.raises(ValueError, match="fill in each") as error:
        compute_depths(shapes, od.label_by_depth(overrides={"foo": 1}))
    got = compute_depths(shapes, eval_suggested_call(str(error.value).replace("...", "'head'")))
    assert (got["foo"], got["gate(x)*"]) == (1, 3)


@pytest.mark.parametrize(("name", "axis"), [("layers", 0), ("layers", 1), ("foo", 0)])
def test_label_by_depth_detects_named_stack_or_suggests_declaration(name, axis):
    shapes, labels = EMBED | add_layer_axis(name, 3, axis) | HEAD, None
    if name == "foo":
        with pytest.raises(ValueError, match="not declared") as error:
            compute_depths(shapes)
        labels = eval_suggested_call(str(error.value).replace("...", str(axis)))
    expected = expand_depths(shapes, {"embed": 0, name: [1, 2, 3], "head": 4})
    assert compute_depths(shapes, labels) == expected


def test_label_by_depth_does_not_treat_convolution_as_stack():
    with pytest.raises(ValueError, match="do not show where 'body_exit' runs"):
        compute_depths(BODY | {"body_exit/weight": (8, 8, 3, 3), "body_exit/bias": (8,)})


def test_label_by_depth_assigns_registers_to_stem_and_raises_for_unknown_leaf():
    shapes = make_vit_shapes(12) | {"register_tokens": (1, 4, 8)}
    assert compute_depths(shapes)["register_tokens"] == 0
    with pytest.raises(ValueError, match="'frobnicator'"):
        compute_depths(shapes | {"frobnicator": (8,)})


def measure_multipliers(shapes, tx):
    return {
        p: u.ravel()[0].item()
        for p, u in flatten_paths(compute_update(tx, fill_like(make_abstract_tree(shapes)))).items()
    }


@pytest.mark.parametrize("pooler", [{}, make_dense_shapes("pooler")])
def test_label_by_depth_exponents_ignore_pooler(pooler):
    got = measure_multipliers(
        EMBED | make_blocks("layer/{}", 12) | pooler | HEAD, od.layerwise_decay(0.75)
    )
    paths = ["head/bias", "layer/11/up/bias", "layer/0/up/bias", "embed/embedding"]
    assert [got[path] for path in paths] == pytest.approx([1, 0.75, 0.75**12, 0.75**13])


def test_layerwise_decay_is_separate_for_each_tower():
    shapes = add_prefix("vision", EMBED | make_blocks("layers_{}", 24) | HEAD)
    shapes |= add_prefix("text", EMBED | make_blocks("layers_{}", 12) | HEAD)
    paths = ["vision/layers_23/up/bias", "text/layers_11/up/bias", "text/embed/embedding"]
    got = measure_multipliers(shapes, od.layerwise_decay(0.75))
    assert [got[path] for path in paths] == pytest.approx([0.75, 0.75, 0.75**13])
    got = measure_multipliers(shapes, od.layerwise_decay({"vision": 0.9, "text": 0.5}))
    assert [got[path] for path in paths] == pytest.approx([0.9, 0.5, 0.5**13])


def test_label_by_depth_blocks_argument_sets_order():
    shapes = make_blocks("foo/{}", 2) | make_block_shapes("bar") | make_blocks("baz/{}", 2)
    labels = od.label_by_depth(blocks=["foo", "bar", "baz"])
    expected = number_blocks("foo/{}", 2) | {"bar": 3} | number_blocks("baz/{}", 2, 4)
    assert compute_depths(shapes, labels) == expand_depths(shapes, expected)


def test_label_by_depth_towers_argument_sets_parallel_subtrees():
    shapes = add_prefix("foo", EMBED | add_layer_axis("layers", 3)) | add_prefix("bar", BODY)
    labels = od.label_by_depth(towers=["foo", "bar"], stacked={"foo/layers": 0})
    expected = {"foo/embed": 0, "foo/layers": [1, 2, 3], "bar/embed": 1, "bar/head": 4}
    assert compute_depths(shapes, labels) == expand_depths(
        shapes, expected | number_blocks("bar/blocks/{}", 2, 2)
    )


def test_label_by_depth_assigns_modules_outside_towers_to_head_or_stem():
    shapes = (
        make_blocks("vision/{}", 3)
        | make_blocks("text/{}", 2)
        | {"t": ()}
        | make_dense_shapes("proj")
    )
    shapes |= {"text_embed/embedding": (50, 8)}
    labels = od.label_by_depth(towers=["vision", "text"])
    expected = number_blocks("vision/{}", 3) | number_blocks("text/{}", 2, 2)
    expected |= {"text_embed": 1, "t": 4, "proj": 4}
    assert compute_depths(shapes, labels) == expand_depths(shapes, expected)
    with pytest.raises(ValueError, match="where 'embed' runs"):
        compute_depths(shapes | EMBED, labels)


def test_label_by_depth_gives_shorter_tower_separate_stem():
    labels = od.label_by_depth(overrides={"text/foo": "stem"})
    assert compute_depths(TWO_TOWERS | {"text/foo": (8,)}, labels)["text/foo"] == 2


@pytest.mark.parametrize(
    "shapes",
    [
        make_blocks("foo/{}", 2) | make_blocks("bar/{}", 3),
        make_blocks("foo_{}", 2) | make_blocks("bar_{}", 3),
        make_blocks("foo/layer_{}", 2) | make_blocks("bar(x)/layer_{}", 3),
    ],
)
def test_label_by_depth_accepts_sequences_from_error_as_blocks(shapes):
    with pytest.raises(ValueError, match="order") as error:
        compute_depths(shapes)
    bar, foo = eval(re.search(r"members of (.*) run in", str(error.value))[1])
    depths = compute_depths(shapes, od.label_by_depth(blocks=[foo, bar]))
    assert [depths[path] for path in shapes if path.endswith("up/bias")] == [1, 2, 3, 4, 5]


def test_label_by_depth_numbers_consecutive_stacks():
    shapes = (
        EMBED
        | add_layer_axis("encoder/layers", 2)
        | add_layer_axis("decoder/layers", 3, axis=1)
        | HEAD
    )
    labels = od.label_by_depth(stacked={"encoder/layers": 0, "decoder/layers": 1})
    expected = {"embed": 0, "encoder": [1, 2], "decoder": [3, 4, 5], "head": 6}
    assert compute_depths(shapes, labels) == expand_depths(shapes, expected)


def test_label_by_depth_overrides_take_precedence():
    shapes = BODY | {"foo": (8,), "bar": (8,), "baz": (8,)}
    overrides = {"foo": "stem", "bar": "head", "baz": 2, "embed": 1}
    expected = {"foo": 0, "bar": 3, "baz": 2, "embed": 1, "head": 3} | number_blocks("blocks/{}", 2)
    assert compute_depths(shapes, od.label_by_depth(overrides=overrides)) == expand_depths(
        shapes, expected
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"overrides": {"head": "top"}}, "'stem', 'head' or an int"),
        ({"overrides": {"head": -1}}, "at least 0"),
        ({"overrides": {"haed": 1}}, "matches no parameter"),
        ({"blocks": ["blocks", "blocks/0"]}, "twice"),
        ({"towers": ["blocks", "blocks/0"]}, "two `towers`"),
        ({"blocks": 3}, "list of patterns"),
        ({"blocks": {"blocks/0", "blocks/1"}}, "in order"),
        ({"towers": 3}, "`towers` takes patterns"),
        ({"blocks": ["/*"]}, "one by one"),
    ],
)
def test_label_by_depth_invalid_arguments_raise(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compute_depths(BODY, od.label_by_depth(**options))


@pytest.mark.parametrize("frozen", ["head", "blocks/1", "blocks/[:2]", "embed"])
def test_layerwise_decay_is_unchanged_by_freezing_another_layer(frozen):
    shapes = EMBED | make_blocks("blocks/{}", 4) | HEAD
    full = measure_multipliers(shapes, od.layerwise_decay(0.5))
    got = measure_multipliers(shapes, od.with_frozen(od.layerwise_decay(0.5), frozen))
    assert all(got[path] in (0, full[path]) for path in shapes)
    assert 0 < sum(value == 0 for value in got.values()) < len(shapes)


def test_label_by_depth_raises_for_masked_stack():
    inner = od.layerwise_decay(0.5, od.label_by_depth(stacked={"layers": 0}))
    params = fill_like(make_abstract_tree(EMBED | add_layer_axis("layers", 3) | HEAD))
    with pytest.raises(ValueError, match="Chain this transformation outside"):
        optax.masked(inner, od.select(exclude="layers")).init(params)


def test_label_by_depth_of_full_model_applies_to_adapters():
    adapters = {"blocks": {"0": {"up": {"lora_a": jnp.ones(1)}}}}
    full = od.label_by_depth()(make_abstract_tree(BODY | {"blocks/0/up/lora_a": (8, 2)}))
    assert (
        flatten_paths(compute_update(od.layerwise_decay(0.5, full), adapters))["blocks/0/up/lora_a"]
        == 0.25
    )
