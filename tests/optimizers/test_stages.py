"""`lars` and `lamb` with `finetune`'s keywords equal the chain of separate transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_discriminative as od
from tests.helpers import (
    assert_close,
    assert_equal,
    make_small_vit,
    sample_gradients,
    stack_blocks,
    train_steps,
    train_unfused,
)

PARAMS, RATE = make_small_vit(3), optax.linear_schedule(0.3, 0.1, 4)
GRADS = sample_gradients(PARAMS, 6)
FROZEN, MULTS = ["patch_embed", "blocks/[:1]"], {"head": 3.0, "blocks/2": 0.5}
_lars = functools.partial(od.lars, RATE, 0.1, trust_coefficient=0.1)
OPTIMIZERS = {
    "lamb": functools.partial(od.lamb, RATE, weight_decay=0.1),
    "lars": _lars,
    "lars_mae": functools.partial(_lars, variant="mae", nesterov=True, clip=True),
}
every = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


def build_with_keywords(make, **more):
    decay = {"layer_decay": 0.5, "min_scale": 0.2, "lr_mults": MULTS}
    return make(frozen=FROZEN, clip_norm=5.0, accumulate=2, **decay, **more)


def build_as_chain(make, *last):
    links = optax.chain(
        optax.clip_by_global_norm(5.0),
        make(),
        od.layerwise_decay(0.5, od.label_by_depth()(PARAMS), min_scale=0.2),
        od.scale_by_layer_mult(MULTS),
        *last,
    )
    return od.with_frozen(optax.MultiSteps(links, 2), FROZEN)


@every
def test_optimizer_equals_chain_unrolled_scanned_and_compact(make):
    expected = train_steps(build_as_chain(make), PARAMS, GRADS)[0]
    assert_close(train_steps(build_with_keywords(make), PARAMS, GRADS)[0], expected, atol=1e-5)
    for axis, compact in [(0, False), (1, True)]:
        tx = build_with_keywords(make, stacked={"blocks": axis}, compact=compact)
        result = train_steps(
            tx, stack_blocks(PARAMS, axis), [stack_blocks(g, axis) for g in GRADS]
        )[0]
        assert_close(result, stack_blocks(expected, axis), atol=1e-5)


@every
def test_rescale_scales_final_update(make):
    tx = build_with_keywords(make)
    result = train_steps(tx, PARAMS, GRADS, od.rescale(tx.init(PARAMS), lr_scale=0.25))[0]
    assert_close(
        result, train_steps(build_as_chain(make, optax.scale(0.25)), PARAMS, GRADS)[0], atol=1e-5
    )


@pytest.mark.parametrize("make", [od.lamb, functools.partial(od.lars, trust_coefficient=0.1)])
def test_optimizer_accumulates_small_bfloat16_updates(make):
    def weights_after(dtype):
        tx, w = make(1e-4), jnp.ones((2, 2), dtype)

        def step(current, _):
            updates, state = tx.update(jnp.ones((2, 2)), current[1], current[0])
            return (optax.apply_updates(current[0], updates), state), None

        return jax.lax.scan(step, (w, tx.init(w)), length=3000)[0][0]

    expected = weights_after(jnp.float32)
    assert expected[0, 0] < 0.8
    assert_close(weights_after(jnp.bfloat16), expected, atol=2**-8)


@every
def test_optimizer_state_is_independent_of_multipliers_and_clipping(make):
    tx = make(layer_decay=0.5, lr_mults=MULTS, clip_norm=1.0, accumulate=1)
    assert_equal(tx.init(PARAMS), make().init(PARAMS))


@every
def test_optimizer_state_migrates_to_frozen_layers(make):
    params, state = train_steps(make(), PARAMS, GRADS[:3])
    new = make(frozen="head")
    result = train_steps(new, params, GRADS[3:], od.migrate_state(state, new, params))[0]
    assert_close(result, train_unfused(make(), PARAMS, GRADS) | {"head": params["head"]})


def _count_equations(tx, layers):
    def count(jaxpr):
        inner = [v for eqn in jaxpr.eqns for v in eqn.params.values() if hasattr(v, "eqns")]
        return len(jaxpr.eqns) + sum(map(count, inner))

    params = {"embed": np.ones((2, 2)), "layers": {"kernel": np.ones((layers, 2, 2))}}
    return count(jax.make_jaxpr(tx.update)(params, tx.init(params), params))


STACKED = {"layers": 0}
DEPTH = od.label_by_depth(stacked=STACKED)


@pytest.mark.parametrize(
    "tx",
    [
        od.gradual_unfreeze(2, DEPTH, warmup_steps=3),
        od.train_between({d: (d, 2 * d) for d in range(9)}, DEPTH),
        od.layerwise_decay(RATE, DEPTH, min_scale=0.1),
        od.scale_by_layer_mult({"layers/[:3]": RATE}, stacked=STACKED),
        od.scale_by_trust_ratio(labels=DEPTH, stacked=STACKED),
        od.lamb(RATE, layer_decay=RATE, frozen="layers/[:3]", stacked=STACKED),
    ],
)
def test_optimizer_equation_count_is_independent_of_stack_length(tx):
    assert _count_equations(tx, layers=100) == _count_equations(tx, layers=10)
