import jax
import numpy as np
import optax
import pytest

import optax_discriminative as od
from tests.helpers import (
    compute_depths,
    compute_update,
    fill_like,
    flatten_paths,
    make_abstract_tree,
    make_block_shapes,
    make_blocks,
    make_dense_shapes,
    make_norm_shapes,
)

ENDS = {"embed/embedding": (10, 8), **make_norm_shapes("final_norm"), **make_dense_shapes("head")}
PLAIN = make_abstract_tree(ENDS | make_blocks("layers/{}", 4))


def add_layer_axes(name, *lengths):
    return {path: (*lengths, *shape) for path, shape in make_block_shapes(name).items()}


CYCLE = ENDS | {k: x for i in range(3) for k, x in add_layer_axes(f"layers/layers_{i}", 2).items()}


def get_selected_layers(selector, shapes):
    """For each stack, whether its layers are selected."""
    masks = flatten_paths(selector(make_abstract_tree(shapes)))
    leaf = list(make_block_shapes(""))[-1]
    return [np.ravel(mask).tolist() for path, mask in masks.items() if path.endswith(leaf)]


@pytest.mark.parametrize(
    ("n", "selected"), [(0, 0), (1, 1), (3, 3), (9, 6), (-1, 5), (-3, 3), (-9, 0)]
)
def test_below_depth_selects_lowest_depths(n, selected):
    masks, depths = (
        flatten_paths(od.below_depth(n)(PLAIN)),
        flatten_paths(od.label_by_depth()(PLAIN)),
    )
    assert {depths[path] for path, mask in masks.items() if mask} == set(range(selected))


def test_below_depth_counts_layers_of_cycle():
    result = get_selected_layers(od.below_depth(5, stacked={"layers": 0}), CYCLE)
    assert result == [[True, True], [True, False], [True, False]]


def test_below_depth_counts_layers_of_nested_scan():
    result = get_selected_layers(
        od.below_depth(-3, stacked={"layers": (0, 1)}), ENDS | add_layer_axes("layers", 2, 3)
    )
    assert result == [[True] * 4 + [False] * 2]


@pytest.mark.parametrize("dense_layers", [1, 3])
def test_below_depth_counts_dense_and_expert_layers(dense_layers):
    """DeepSeek in MaxText, whose last norm stands next to two stacks."""
    stacks = add_layer_axes("decoder/dense_layers", dense_layers) | add_layer_axes(
        "decoder/moe_layers", 3
    )
    ends = {"token_embedder/embedding": (10, 8), **make_norm_shapes("decoder/decoder_norm")}
    shapes, stacked = ends | stacks | make_dense_shapes("decoder/logits_dense"), {"*_layers": 0}
    depths = compute_depths(shapes, od.label_by_depth(stacked=stacked))
    assert depths["decoder/decoder_norm/scale"] == dense_layers + 4
    in_dense, in_experts = get_selected_layers(od.below_depth(-3, stacked=stacked), shapes)
    assert all(in_dense) and in_experts == [True, False, False]


def test_below_depth_negative_n_counts_from_top():
    params, depth = (
        make_abstract_tree({"a": (2,), "b": (2,), "c": (2,)}),
        {"a": 0, "b": 10, "c": 20},
    )
    assert od.below_depth(-2, depth)(params) == {"a": True, "b": False, "c": False}


@pytest.mark.parametrize("make", [od.finetune, od.lamb, od.lars])
def test_below_depth_as_frozen_uses_optimizer_depths(make):
    params = fill_like(make_abstract_tree({"a": (2, 2), "b": (2, 2)}))
    updates = compute_update(make(0.1, frozen=od.below_depth(-1), depth={"a": 1, "b": 0}), params)
    assert updates["a"].all() and not updates["b"].any()


@pytest.mark.parametrize("n", [1.5, "3", None, True])
def test_below_depth_requires_integer(n):
    with pytest.raises((TypeError, ValueError), match="`n`"):
        od.below_depth(n)


def test_below_depth_error_under_inject_hyperparams_names_static_args():
    with pytest.raises(TypeError, match="static_args"):
        optax.inject_hyperparams(od.finetune)(0.1, frozen=od.below_depth(1)).init(fill_like(PLAIN))


@pytest.mark.parametrize(
    ("pattern", "stack"),
    [("layers/[:5]", "layers"), ("layers/[-3:]", "layers"), ("layers_*/[:5]", "layers/layers_*")],
)
def test_pattern_slice_past_end_of_cycle_raises(pattern, stack):
    tx = od.finetune(0.1, frozen=pattern, stacked={stack: 0})
    for _ in range(2):  # A cache must not swallow the error.
        with pytest.raises(ValueError, match="below_depth"):
            jax.eval_shape(lambda params: tx.init(params), make_abstract_tree(CYCLE))


@pytest.mark.parametrize(
    ("pattern", "shapes"),
    [("layers/[:2]", CYCLE), ("layers_[:9]", CYCLE), ("layers/[:9]", add_layer_axes("layers", 2))],
)
def test_pattern_slice_within_range_does_not_warn(pattern, shapes):
    assert get_selected_layers(od.select(pattern, stacked={"layers": 0}), shapes)[0] == [True]
