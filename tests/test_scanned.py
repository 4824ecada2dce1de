"""A stacked model gets the updates of the unrolled one."""

import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings

import optax_discriminative as od
from tests.helpers import (
    assert_close,
    make_small_vit,
    sample_gradients,
    sample_like,
    stack_blocks,
    train_steps,
    train_unfused,
)
from tests.models import IDS, LinenScanned, NnxScanned, train_nnx


def make_layer_decay(stacked, layer_index):
    return od.layerwise_decay(0.7, od.label_by_depth(stacked=stacked))


def make_decay_mask(stacked, layer_index):
    mask = od.weight_decay_mask(exclude=f"blocks/[:{layer_index}]/*/kernel", stacked=stacked)
    return od.finetune(0.1, weight_decay=0.5, wd_mask=mask, stacked=stacked)


def make_masked_adamw(stacked, layer_index):
    return optax.adamw(0.1, weight_decay=0.5, mask=od.weight_decay_mask(stacked=stacked))


def make_multipliers(stacked, layer_index):
    return od.scale_by_layer_mult(
        {"blocks": 0.5, f"blocks/[{layer_index}:]/**/bias": 3.0}, stacked=stacked
    )


def make_frozen_slices(stacked, layer_index):
    inner = optax.chain(
        optax.clip_by_global_norm(1.0), od.lamb(0.1, weight_decay=0.1, stacked=stacked)
    )
    return od.with_frozen(inner, f"blocks/[:{layer_index}]", stacked=stacked)


def make_windows(stacked, layer_index):
    return od.train_between(
        {f"blocks/[:{layer_index}]": (1, None)}, warmup_steps=2, stacked=stacked
    )


def make_trust_ratio(stacked, layer_index):
    return od.scale_by_trust_ratio(mask=f"blocks/[{layer_index}:]", stacked=stacked)


def make_shared_trust_ratio(stacked, layer_index):
    return od.scale_by_trust_ratio(labels=od.label_by_depth(stacked=stacked), stacked=stacked)


def make_lars(stacked, layer_index):
    return od.lars(1.0, 0.1, trust_coefficient=0.1, stacked=stacked)


def make_adafactor(stacked, layer_index):
    tx = optax.adafactor(0.1, min_dim_size_to_factor=4, momentum=0.9)
    return od.per_layer(tx, stacked) if stacked else tx


def make_muon(stacked, layer_index):
    tx = optax.contrib.muon(0.1)
    return od.per_layer(tx, stacked) if stacked else tx


CASES = [
    make_layer_decay,
    make_decay_mask,
    make_masked_adamw,
    make_multipliers,
    make_frozen_slices,
    make_windows,
]
CASES += [make_trust_ratio, make_shared_trust_ratio, make_lars, make_adafactor, make_muon]


@pytest.mark.parametrize("make", CASES)
@settings(max_examples=2)
@given(depth=st.integers(2, 4), seed=st.integers(0, 999), data=st.data())
def test_scanned_on_axis_0_or_1_equals_unrolled(make, depth, seed, data):
    layer_index, params = data.draw(st.integers(1, depth - 1)), make_small_vit(depth, seed)
    grads = [sample_like(params, seed + i) for i in (1, 2)]
    expected = train_unfused(make(None, layer_index), params, grads)
    for axis in (0, 1):
        tx = make({"blocks": axis}, layer_index)
        result = train_steps(
            tx, stack_blocks(params, axis), [stack_blocks(g, axis) for g in grads]
        )[0]
        assert_close(result, stack_blocks(expected, axis), atol=1e-5)


def unstack_blocks(tree, axis):
    layers = {
        str(i): jax.tree.map(lambda x, i=i: np.asarray(x).take(i, axis), tree["blocks"])
        for i in range(3)
    }
    return tree | {"blocks": layers}


def train_unrolled(make, params, grads, axis=0):
    result = train_unfused(
        make(None, 1), unstack_blocks(params, axis), [unstack_blocks(g, axis) for g in grads]
    )
    return stack_blocks(result, axis)


@pytest.fixture(scope="module")
def linen_scan():
    """Its parameters, and their real gradients for one step."""
    model = LinenScanned(axis=1)
    params = sample_like(jax.eval_shape(model.init, jax.random.key(0), IDS)["params"], scale=0.3)
    gradient = jax.jit(jax.grad(lambda p: jnp.sum(model.apply({"params": p}, IDS) ** 2)))
    return params, [gradient(params)]


@pytest.mark.parametrize("make", CASES)
def test_scanned_linen_model_equals_unrolled(make, linen_scan):
    params, grads = linen_scan
    result = train_steps(make({"blocks": 1}, 1), params, grads)[0]
    assert_close(result, train_unrolled(make, params, grads, axis=1), atol=1e-4)


@pytest.mark.parametrize("make", CASES)
def test_scanned_nnx_model_equals_unrolled(make):
    model = NnxScanned()
    params = nnx.to_pure_dict(nnx.state(model))
    grads = sample_gradients(params, 2)
    train_nnx(model, nnx.Optimizer(model, make({"blocks": 0}, 1), wrt=nnx.Param), grads)
    assert_close(nnx.to_pure_dict(nnx.state(model)), train_unrolled(make, params, grads), atol=1e-5)


@pytest.mark.parametrize("make", [make_layer_decay, make_frozen_slices, make_adafactor])
def test_scanned_on_last_axis_equals_unrolled(make):
    params, grads = make_small_vit(), sample_gradients(make_small_vit(), 2)
    result = train_steps(
        make({"blocks": -1}, 1), stack_blocks(params, -1), [stack_blocks(g, -1) for g in grads]
    )[0]
    assert_close(result, stack_blocks(train_unfused(make(None, 1), params, grads), -1), atol=1e-5)


def test_per_layer_handles_stacks_of_different_lengths():
    def scanned(tree):
        return stack_blocks(stack_blocks(tree, 0), 1, "more")

    params, tx = (
        make_small_vit(2) | {"more": make_small_vit(3, seed=1)["blocks"]},
        make_adafactor(None, None),
    )
    grads = sample_gradients(params, 2)
    result = train_steps(
        od.per_layer(tx, {"blocks": 0, "more": 1}), scanned(params), [*map(scanned, grads)]
    )
    assert_close(result[0], scanned(train_unfused(tx, params, grads)), atol=1e-5)


def test_per_layer_keeps_scalar_counts_and_parameter_layout():
    params, tx = stack_blocks(make_small_vit(), 1), optax.adam(0.1)
    assert_close(train_steps(od.per_layer(tx, {"blocks": 1}), params), train_steps(tx, params))


def test_per_layer_raises_for_global_clipping():
    with pytest.raises(ValueError, match="outside per_layer"):
        train_steps(
            od.per_layer(optax.clip_by_global_norm(1.0), {"blocks": 0}),
            stack_blocks(make_small_vit()),
        )


def test_per_layer_propagates_inner_error():
    tx, params = (
        od.per_layer(optax.add_decayed_weights(0.1), {"blocks": 0}),
        stack_blocks(make_small_vit()),
    )
    with pytest.raises(ValueError, match="requires the current value of parameters"):
        tx.update(params, tx.init(params))
