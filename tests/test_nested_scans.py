"""Six layers in a nested scan, or in a scanned cycle, get what the unrolled six do."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_discriminative as od
from benchmarks.flops import matmul_flops
from tests.helpers import (
    assert_close,
    assert_equal,
    make_small_vit,
    sample_gradients,
    sample_like,
    stack_blocks,
    train_steps,
    train_unfused,
)
from tests.test_scanned import CASES

UNROLLED = make_small_vit(6)
AXES = [(0, 1), (1, 0), (-1, 0)]


def nest_scans(tree, axes=(0, 1)):
    """Three rounds of two layers."""

    def nest(x):
        return jnp.moveaxis(x.reshape(3, 2, *x.shape[1:]), (0, 1), axes)

    return tree | {"blocks": jax.tree.map(nest, stack_blocks(tree)["blocks"])}


def make_cyclic(tree):
    """As MaxText has it: `blocks_0` contains the first, third and fifth layer, on axis 1."""
    return tree | {
        "blocks": {
            f"blocks_{i}": jax.tree.map(lambda x, i=i: x[:, i::2], stack_blocks(tree, 1)["blocks"])
            for i in range(2)
        }
    }


def assert_as_unrolled(tx, unrolled_tx, scanned):
    grads = sample_gradients(UNROLLED, 2)
    result, state = train_steps(tx, scanned(UNROLLED), [*map(scanned, grads)])
    assert_close(result, scanned(train_unfused(unrolled_tx, UNROLLED, grads)), atol=1e-5)
    return state


@pytest.mark.parametrize(("make", "axes"), [(m, AXES[i % 3]) for i, m in enumerate(CASES)])
def test_nested_scan_equals_unrolled_for_every_transformation(make, axes):
    assert_as_unrolled(
        make({"blocks": axes}, 3), make(None, 3), lambda tree: nest_scans(tree, axes)
    )


def make_lamb(frozen, stacked=None, compact=False):
    decay = od.layerwise_decay(0.7, od.label_by_depth(stacked=stacked))
    inner = optax.chain(od.lamb(0.1, weight_decay=0.1, stacked=stacked), decay)
    return od.with_frozen(inner, frozen, stacked=stacked, compact=compact)


@pytest.mark.parametrize(("count", "rounds_kept"), [(3, 2), (4, 1)])
@pytest.mark.parametrize("axes", AXES[:2])
def test_nested_scan_compact_state_keeps_trainable_iterations(axes, count, rounds_kept):
    frozen = f"blocks/[:{count}]"
    tx = make_lamb(frozen, {"blocks": list(axes)}, compact=True)
    state = assert_as_unrolled(tx, make_lamb(frozen), lambda tree: nest_scans(tree, axes))
    moments = jax.tree.leaves(optax.tree_utils.tree_get(state, "mu")["blocks"])
    assert {x.shape[axes[0]] for x in moments} == {rounds_kept}


@pytest.mark.parametrize("pattern", ["blocks", "blocks/blocks_*"])
def test_nested_scan_with_first_iteration_frozen(pattern):
    frozen = "blocks/[:1]" if pattern == "blocks" else "blocks_*/[:1]"
    assert_as_unrolled(
        make_lamb(frozen, {pattern: 1}, compact=True), make_lamb("blocks/[:2]"), make_cyclic
    )


def make_local_and_global(tree):
    """As MaxText's Qwen3-Next: each of two rounds scans over two layers, and then runs one more."""
    rounds = jax.tree.map(lambda x: x.reshape(2, 3, *x.shape[1:]), stack_blocks(tree)["blocks"])
    local = jax.tree.map(lambda x: jnp.moveaxis(x[:, :2], (0, 1), (1, 2)), rounds)
    last = jax.tree.map(lambda x: jnp.moveaxis(x[:, 2], 0, 1), rounds)
    return tree | {"blocks": {"local_layers": local, "global_layer": last}}


@pytest.mark.parametrize("make", [od.finetune, od.lamb, od.muon])
def test_nested_scan_is_detected_without_declaration(make):
    tx = make(0.1, layer_decay=0.7, weight_decay=0.1, frozen=od.below_depth(-3))
    assert_as_unrolled(tx, tx, make_local_and_global)


def test_nested_scan_unfreezing_equals_unrolled():
    def resumed(scanned, **options):
        before, after = (
            od.finetune(0.1, layer_decay=0.7, frozen=f"blocks/[:{n}]", **options) for n in (5, 1)
        )
        grads = [*map(scanned, sample_gradients(UNROLLED, 4))]
        params, state = train_steps(before, scanned(UNROLLED), grads[:2])
        return train_steps(after, params, grads[2:], od.migrate_state(state, after, params))[0]

    result = resumed(nest_scans, stacked={"blocks": (0, 1)}, compact=True)
    assert_close(result, nest_scans(resumed(lambda tree: tree)), atol=1e-5)


@pytest.mark.parametrize("axes", AXES)
def test_nested_scan_has_describe_row_for_each_layer(axes):
    tx = od.finetune(1.0, layer_decay=0.5, frozen="blocks/[:3]", stacked={"blocks": axes})
    params = nest_scans(UNROLLED, axes)
    rows = [row for row in od.describe(tx, params).rows if row.path == "blocks/up/kernel"]
    assert [(row.layer, row.label) for row in rows] == [(i, i + 1) for i in range(6)]
    assert [row.lr for row in rows] == pytest.approx([0, 0, 0, 1 / 8, 1 / 4, 1 / 2], rel=1e-4)
    rates = od.layer_rates(tx, tx.init(params), params)
    assert [rates[i + 1] for i in range(6)] == pytest.approx([row.lr for row in rows], rel=1e-4)


def compute_nested_loss(params, x):
    def layer(x, w):
        return jnp.tanh(x @ w), None

    def run_round(x, ws):
        return jax.lax.scan(layer, x, ws)[0], None

    return jax.lax.scan(run_round, x, params["layers"])[0].sum()


@pytest.mark.parametrize("count", [9, 10])
def test_skip_frozen_skips_entire_iterations(count):
    params, x = sample_like({"layers": jnp.ones((4, 3, 8, 8))}, scale=0.4), jnp.ones((2, 8))
    plain = jax.grad(compute_nested_loss)
    cheap = jax.grad(
        od.skip_frozen(compute_nested_loss, f"layers/[:{count}]", stacked={"layers": (0, 1)})
    )
    grads, expected = (f(params, x)["layers"].reshape(12, 8, 8) for f in (cheap, plain))
    assert_equal(grads[:count], np.zeros((count, 8, 8), np.float32))
    assert_close(grads[count:], expected[count:], atol=1e-5)
    assert matmul_flops(cheap, params, x) <= 0.52 * matmul_flops(plain, params, x)


@pytest.mark.parametrize("axes", [(0, 1), (1, 0)])
def test_trace_depth_follows_nested_scan(axes):
    def apply(params, x):
        return compute_nested_loss({"layers": jnp.moveaxis(params["layers"], axes, (0, 1))}, x)

    params = {"layers": jnp.moveaxis(jnp.ones((2, 3, 8, 8)), (0, 1), axes)}
    depths = od.trace_depth(apply, params, jnp.ones(8), stacked={"layers": axes})["layers"]
    assert np.moveaxis(depths, axes, (0, 1)).ravel().tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("axes", "message"), [((0, 0), "repeats"), ((0, 9), "out of range"), ((), "outer, inner")]
)
def test_nested_scan_invalid_axes_raise(axes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        od.select("blocks", stacked={"blocks": axes})(nest_scans(UNROLLED))
