"""Micro-batches against the whole batch that they make up."""

import functools

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import optax_discriminative as od
from tests.helpers import (
    assert_close,
    assert_equal,
    collect_updates,
    make_small_vit,
    make_train_step,
    sample_gradients,
    sample_like,
    train_steps,
)
from tests.sharding import make_mesh

PARAMS = sample_like({"embed": jnp.ones((8, 8)), "head": jnp.ones((8, 4))})
RATE = optax.linear_schedule(0.1, 0.0, 5)
X, Y = (sample_like(jnp.ones((3, 4, 8, n)), seed) for seed, n in ((1, 8), (2, 4)))
# For each of 3 updates and 4 micro-batches, which of 8 tokens count. One micro-batch has none.
TOKENS = np.arange(8) < np.array([[8, 1, 0, 3], [2, 2, 7, 1], [5, 8, 1, 1]])[..., None]
OPTIONS = {"weight_decay": 0.1, "clip_norm": 0.5}
WEIGHTED = {
    "finetune": (od.finetune(RATE, accumulate=4, weigh_batches=True, **OPTIONS), od.finetune),
    "lamb": (od.lamb(RATE, accumulate=4, weigh_batches=True, **OPTIONS), od.lamb),
    "accumulate": (od.accumulate(od.finetune(RATE, **OPTIONS), 4, weigh_batches=True), od.finetune),
}


def compute_mean_loss(params, x, y, counts):
    errors = ((jnp.tanh(x @ params["embed"]) @ params["head"] - y) ** 2).sum(-1)
    return (errors * counts).sum() / counts.sum()


@functools.partial(jax.jit, static_argnums=0)
def run_step(tx, params, state, x, y, counts):
    grads = jax.grad(compute_mean_loss)(params, x, y, counts)
    updates, state = tx.update(grads, state, params, batch_weight=counts.sum())
    return optax.apply_updates(params, updates), state


def train_on_micro_batches(tx, params, state, calls, to_device=lambda x: x):
    for call in calls:
        batch = [to_device(array[divmod(call, 4)]) for array in (X, Y, TOKENS)]
        params, state = run_step(tx, params, state, *batch)
    return params, state


def train_on_full_batches(tx):
    params, state, whole_step = PARAMS, tx.init(PARAMS), jax.jit(make_train_step(tx))
    for batch in zip(X, Y, TOKENS, strict=True):
        params, state = whole_step(params, state, jax.grad(compute_mean_loss)(params, *batch))
    return params


@pytest.mark.parametrize("name", WEIGHTED)
def test_accumulate_weighted_equals_full_batch_sharded_and_resumed(name):
    tx, make = WEIGHTED[name]
    expected = train_on_full_batches(make(RATE, **OPTIONS))
    assert_close(
        train_on_micro_batches(tx, PARAMS, tx.init(PARAMS), range(12))[0], expected, atol=1e-5
    )

    def split(tree):
        return jax.device_put(tree, jax.NamedSharding(make_mesh(), P("x")))

    params, state = train_on_micro_batches(
        tx, split(PARAMS), tx.init(split(PARAMS)), range(6), split
    )
    state = flax.serialization.from_bytes(tx.init(PARAMS), flax.serialization.to_bytes(state))
    state = od.rescale(od.migrate_state(state, tx, params), lr_scale=1.0, step=1)
    assert od.describe(tx, params, state=state).step == 8
    assert_close(
        train_on_micro_batches(tx, params, state, range(6, 12), split)[0], expected, atol=1e-5
    )


def test_accumulate_gives_zero_update_for_zero_total_weight():
    tx = od.finetune(0.1, accumulate=2, weigh_batches=True, weight_decay=0.5)
    state, nans = tx.init(PARAMS), jax.tree.map(lambda x: x * np.nan, PARAMS)
    for _ in range(2):
        updates, state = tx.update(nans, state, PARAMS, batch_weight=0)
        assert_equal(updates, jax.tree.map(np.zeros_like, PARAMS))
    assert_equal(state, tx.init(PARAMS))


@pytest.mark.parametrize(
    "tx", [od.finetune(RATE, wd_mask=False, accumulate=3), od.accumulate(optax.adam(RATE), 3)]
)
def test_accumulate_flush_applies_partial_sum(tx):
    micro, params, state = sample_gradients(PARAMS, 6), PARAMS, tx.init(PARAMS)
    for grads, flush in zip(micro, [False, True, False, False, False, True], strict=True):
        updates, state = jax.jit(tx.update)(grads, state, params, flush=flush)
        params = optax.apply_updates(params, updates)
    batches = [micro[:2], micro[2:5], micro[5:]]
    means = [jax.tree.map(lambda *g: sum(g) / len(g), *batch) for batch in batches]
    assert_close(params, train_steps(optax.adam(RATE), PARAMS, means)[0])


def test_accumulate_inner_transformations_count_updates():
    chain = optax.chain(optax.sgd(RATE), od.train_between({"embed": (2, None)}))
    steps = collect_updates(od.accumulate(chain, 3), PARAMS, 9)[0]
    assert_close(steps["head"], np.kron([0.1, 0.08, 0.06], [0, 0, 1]))
    assert_close(steps["embed"], np.kron([0.0, 0.0, 0.06], [0, 0, 1]))


def test_accumulate_sums_bfloat16_in_float32_and_keeps_state_dtypes():
    params, tx = jnp.ones(1, jnp.bfloat16), od.accumulate(optax.sgd(1.0, momentum=0.9), 3)
    state = tx.init(params)
    for g in (768.0, 0.75, -768.0):
        updates, state = tx.update(jnp.full(1, g, jnp.bfloat16), state)
    assert (updates.dtype, updates[0]) == (jnp.bfloat16, -0.25)
    assert state.inner_state[0].trace.dtype == jnp.bfloat16


@pytest.mark.parametrize(
    "tx",
    [
        od.finetune(0.1, weight_decay=0.5, accumulate=2),
        od.accumulate(optax.adamw(0.1, weight_decay=0.5), 2),
    ],
)
def test_accumulate_treats_missing_gradient_as_zero(tx):
    params = dict.fromkeys(("first", "second", "never"), jnp.ones((2, 2)))
    reference, state = optax.adamw(0.1, weight_decay=0.5), tx.init(params)
    expected_state = reference.init(params)
    for g in (1.0, -3.0):
        for head in ("first", "second"):
            grads = dict.fromkeys(params) | {head: jnp.full((2, 2), g)}
            updates, state = jax.jit(tx.update)(grads, state, params)
        means = jax.tree.map(lambda x, g=g: x * g / 2, params)
        expected, expected_state = reference.update(means, expected_state, params)
        assert_close(updates, expected | {"never": np.zeros((2, 2))})


def test_accumulate_passes_frozen_integer_leaf():
    params = {"base": jnp.ones(2, jnp.int8), "adapter": jnp.ones(2)}
    grads = jax.grad(lambda p: p["adapter"] @ p["base"], allow_int=True)(params)
    tx = od.accumulate(od.finetune(0.5, frozen="base"), 1)
    result = optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])
    assert_close(result, {"base": np.ones(2), "adapter": np.full(2, 0.5)}, rtol=1e-4)


@pytest.mark.parametrize(
    ("tx", "kwargs", "message"),
    [
        (od.finetune(0.1, accumulate=2), {"batch_weight": 3}, "weigh_batches=True"),
        (od.accumulate(optax.sgd(0.1), 2), {"batch_weight": 3}, "weigh_batches=True"),
        (od.finetune(0.1, weigh_batches=True), {}, "needs each micro-batch's weight"),
        (od.finetune(0.1, weigh_batches=True), {"batch_weight": -1}, "at least 0"),
        (od.finetune(0.1, weigh_batches=True), {"batch_weight": jnp.ones(2)}, "a number"),
        (od.finetune(0.1, accumulate=2), {"flush": jnp.ones(2, bool)}, "one bool"),
    ],
)
def test_accumulate_invalid_arguments_raise(tx, kwargs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tx.update(PARAMS, tx.init(PARAMS), PARAMS, **kwargs)


def test_accumulate_composes_with_apply_if_finite():
    params = make_small_vit()
    plain = od.finetune(0.1, layer_decay=0.5, clip_norm=1.0, accumulate=2, ema=0.5)
    tx, good = optax.apply_if_finite(plain, 3), sample_gradients(params, 4)
    bad = jax.tree.map(lambda g: g * np.nan, good[0])
    result, state = train_steps(tx, params, [good[0], bad, *good[1:3], bad, good[3]])
    expected, expected_state = train_steps(plain, params, good)
    assert_close(result, expected)
    assert_close(od.averaged(state, result), od.averaged(expected_state, expected))
    assert od.layer_rates(tx, od.rescale(state, lr_scale=0.5), params)[4] == pytest.approx(
        0.05, 1e-3
    )
