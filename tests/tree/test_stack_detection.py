"""Which stacks names and shapes show, and what happens where they are ambiguous."""

import jax
import numpy as np
import optax
import pytest

import optax_discriminative as od
from optax_discriminative._tree.leaves import Leaves
from tests.helpers import (
    assert_close,
    compute_update,
    fill_like,
    make_abstract_tree,
    make_block_shapes,
    make_blocks,
    make_dense_shapes,
    make_norm_shapes,
)

ENDS = {"embed/embedding": (10, 8)} | make_dense_shapes("head", 8, 4)


def add_axis(shapes, length, axis=0):
    return {path: (*s[:axis], length, *s[axis:]) for path, s in shapes.items()}


def make_lora_shapes(name):
    return {f"{name}/lora_a": (8, 2), f"{name}/lora_b": (2, 8)}


def make_expert_shapes(name):
    return add_axis(
        make_dense_shapes(f"{name}/up", 8, 16) | make_dense_shapes(f"{name}/down", 16, 8), 5
    )


HEADS = {f"{x}/kernel": (8, 2, 4) for x in "qkv"} | {f"{x}/bias": (2, 4) for x in "qkv"}

STACKS = {
    "layers": (ENDS | add_axis(make_block_shapes("layers"), 3), {"/layers": 0}),
    "on axis 1": (
        ENDS | add_axis(make_block_shapes("decoder/layers"), 3, 1),
        {"/decoder/layers": 1},
    ),
    "a single layer": (ENDS | add_axis(make_block_shapes("layers"), 1), {"/layers": 0}),
    "a single layer on axis 1": (
        ENDS | add_axis(make_block_shapes("layers"), 1, 1),
        {"/layers": 1},
    ),
    "named as its one block": (
        ENDS | add_axis(make_block_shapes("encoderblock"), 3),
        {"/encoderblock": 0},
    ),
    "Linen's name": (ENDS | add_axis(make_block_shapes("ScanMlp_0"), 3), {"/ScanMlp_0": 0}),
    "GPT-2's name": (ENDS | add_axis(make_block_shapes("h"), 3), {"/h": 0}),
    "square, and longer than wide": (add_axis(make_dense_shapes("layers"), 20), {"/layers": 0}),
    "square, on axis 1": (
        add_axis(make_norm_shapes("blocks/norm") | {"blocks/w": (8, 8)}, 3, 1),
        {"/blocks": 1},
    ),
    "with a depthwise kernel of rank 2": (
        add_axis({"layers/conv1d/kernel": (4, 8), "layers/norm/scale": (8,)}, 3),
        {"/layers": 0},
    ),
    "as long as wide": (ENDS | add_axis(make_dense_shapes("layers"), 8), {"/layers": 0}),
    "one array": (ENDS | {"layers": (3, 8, 8)}, {"/layers": 0}),
    "adapters alone": (add_axis(make_lora_shapes("layers/q"), 3, 1), {"/layers": 1}),
    "adapters of a cycle": (
        add_axis(
            make_lora_shapes("layers/layers_0/q") | make_lora_shapes("layers/layers_1/q"), 3, 1
        ),
        {"/layers": 1},
    ),
    "biases alone": (add_axis({"layers/q/bias": (8,), "layers/up/bias": (16,)}, 3), {"/layers": 0}),
    "with experts": (
        ENDS | add_axis(make_norm_shapes("layers/norm") | make_expert_shapes("layers/moe"), 3),
        {"/layers": 0},
    ),
    "with heads": (add_axis({f"layers/attn/{k}": s for k, s in HEADS.items()}, 3), {"/layers": 0}),
    "two, equally long": (
        add_axis(make_block_shapes("dense_layers") | make_block_shapes("moe_layers"), 3),
        {"/dense_layers": 0, "/moe_layers": 0},
    ),
    "one in each stage": (
        ENDS
        | add_axis(make_block_shapes("stage_0/blocks"), 2)
        | add_axis(make_block_shapes("stage_1/blocks"), 3),
        {"/stage_0/blocks": 0, "/stage_1/blocks": 0},
    ),
    "in a tower that is called an expert": (
        ENDS | add_axis(make_block_shapes("action_expert/layers"), 3),
        {"/action_expert/layers": 0},
    ),
}
NO_STACKS = {
    "unrolled": ENDS | make_blocks("layers/{}", 3),
    "experts in a block": ENDS
    | make_norm_shapes("layers_0/norm")
    | make_expert_shapes("layers_0/moe"),
    "experts alone": make_expert_shapes("layers/0/experts")
    | make_expert_shapes("layers/1/experts"),
    "experts in a list": ENDS | make_expert_shapes("experts/layers_0"),
    "experts named as a block": ENDS | make_expert_shapes("MoeBlock_0"),
    "adapters for each head": add_axis(
        make_lora_shapes("layers/0/q") | make_lora_shapes("layers/1/q"), 4
    ),
    "an attention": ENDS | {f"block/{k}": s for k, s in HEADS.items()},
    "a convolution with no bias": ENDS | {"block/kernel": (3, 3, 8, 8)},
    "convolutions in one dimension": {f"conv_layers/{x}/kernel": (3, 8, 8) for x in "ab"},
    "a projection to heads": ENDS | {"output_layer/kernel": (8, 2, 4)},
}
AMBIGUOUS_TREES = {
    "an ensemble": add_axis(
        make_dense_shapes("VmapCritic_0/Dense_0") | make_dense_shapes("VmapCritic_0/Dense_1"), 5
    ),
    "an ensemble next to a network": ENDS | add_axis(make_block_shapes("critic"), 5),
    "an ensemble of a list": ENDS
    | add_axis(make_dense_shapes("critic/layers/0") | make_dense_shapes("critic/layers/1"), 5),
    "an ensemble of numbered layers": add_axis(
        make_dense_shapes("layers_0") | make_dense_shapes("layers_1"), 5
    ),
    "an ensemble of blocks": ENDS | add_axis(make_block_shapes("VmapBlock_0"), 5),
    "copies for pmap": add_axis(ENDS | make_blocks("layers_{}", 2), 4),
    "copies of a scanned model": add_axis(ENDS | add_axis(make_block_shapes("layers"), 3), 4),
    "a nested scan": ENDS | add_axis(add_axis(make_block_shapes("layers"), 3), 2),
    "a scan in a part of a stack": ENDS
    | add_axis(
        make_block_shapes("layers/last_layer")
        | add_axis(make_block_shapes("layers/other_layers"), 3, 1),
        2,
        1,
    ),
}


def detect_stacking(shapes):
    return Leaves.from_tree(make_abstract_tree(shapes), None).stacking


@pytest.mark.parametrize("name", STACKS)
def test_stack_detection_finds_stack(name):
    shapes, expected = STACKS[name]
    stacks, ambiguities = detect_stacking(shapes)
    assert ({pattern: axis for pattern, (axis,) in stacks}, ambiguities) == (expected, ())


@pytest.mark.parametrize("name", NO_STACKS)
def test_stack_detection_finds_nothing_in_unrolled_model(name):
    assert detect_stacking(NO_STACKS[name]) == ((), ())


@pytest.mark.parametrize("name", AMBIGUOUS_TREES)
@pytest.mark.parametrize(
    "make",
    [
        lambda **stacked: od.finetune(0.1, layer_decay=0.5, **stacked),
        lambda **stacked: od.lamb(0.1, **stacked),
        od.scale_by_trust_ratio,
    ],
)
def test_stack_detection_raises_if_result_depends_on_ambiguous_axis(make, name):
    with pytest.raises(ValueError, match=r"(?s)share an axis.*ensemble.*pmap.*stacked=\{\}"):
        make().init(make_abstract_tree(AMBIGUOUS_TREES[name]))


@pytest.mark.parametrize("name", AMBIGUOUS_TREES)
def test_stack_detection_accepts_irrelevant_ambiguous_axis(name):
    params = fill_like(make_abstract_tree(AMBIGUOUS_TREES[name]))
    is_kernel = jax.tree.map_with_path(
        lambda path, _: path[-1].key not in ("bias", "scale"), params
    )
    expected = compute_update(optax.adamw(0.1, weight_decay=0.5, mask=is_kernel), params)
    assert_close(compute_update(od.finetune(0.1, weight_decay=0.5), params), expected)


def test_decay_mask_raises_for_unknown_vector_with_ambiguous_axis():
    params = make_abstract_tree(add_axis(make_block_shapes("critic") | {"critic/alpha": (8,)}, 5))
    od.finetune(0.1).init(params)
    with pytest.raises(ValueError, match="get no weight decay"):
        od.finetune(0.1, weight_decay=0.1).init(params)
    assert od.weight_decay_mask(stacked={"critic": 0})(params)["critic"]["alpha"] is False


def test_empty_stacked_gives_ensemble_members_equal_depths():
    params = fill_like(make_abstract_tree(AMBIGUOUS_TREES["an ensemble"]))
    steps = compute_update(od.finetune(1.0, layer_decay=0.5, stacked={}), params)["VmapCritic_0"]
    np.testing.assert_allclose(steps["Dense_0"]["kernel"], -0.5, rtol=1e-4)
    np.testing.assert_allclose(steps["Dense_1"]["kernel"], -1.0, rtol=1e-4)


def test_stacked_raises_if_it_omits_a_stack():
    params = make_abstract_tree(
        add_axis(make_block_shapes("encoder/layers"), 2)
        | add_axis(make_block_shapes("decoder/layers"), 3)
    )
    with pytest.raises(ValueError, match="'decoder/layers' share an axis"):
        od.lars(0.1, stacked={"encoder/layers": 0}).init(params)


def test_stack_detection_raises_for_length_of_masked_stack():
    tx = optax.masked(od.layerwise_decay(0.5), od.select(exclude="layers"))
    params = fill_like(make_abstract_tree(STACKS["layers"][0]))
    with pytest.raises(ValueError, match="masks it"):
        tx.init(params)
    assert compute_update(od.with_frozen(tx, False), params)["embed"]["embedding"][0, 0] == 0.5**4
