"""Adam's settings and accumulation, and the features for large models together."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_discriminative as od
from tests.helpers import (
    assert_close,
    assert_equal,
    collect_updates,
    make_train_step,
    sample_gradients,
    train_steps,
)
from tests.sharding import PARAMS, STACKED

RATE, FROZEN = optax.linear_schedule(0.1, 0.0, 4), ["patch_embed", "blocks/[:2]"]
MICRO = sample_gradients(PARAMS, 9)


def average_micro_batches(grads):
    return [
        jax.tree.map(lambda *g: sum(x.astype(jnp.float32) for x in g) / 3, *grads[i : i + 3])
        for i in range(0, len(grads), 3)
    ]


def cast_to_bfloat16(tree):
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16), tree)


def make_optimizer(**options):
    usual = {"layer_decay": 0.5, "weight_decay": 0.1, "clip_norm": 1.0, "frozen": FROZEN}
    return od.finetune(RATE, stacked=STACKED, **usual | options)


@pytest.mark.parametrize(("mu_dtype", "atol"), [(None, 1e-6), (jnp.bfloat16, 3e-3)])
def test_finetune_adam_settings_match_optax(mu_dtype, atol):
    settings = {"b1": 0.8, "b2": 0.9, "eps": 0.1, "mu_dtype": mu_dtype}
    result, state = train_steps(od.finetune(0.1, **settings), PARAMS)
    assert_close(result, train_steps(optax.adam(0.1, **settings), PARAMS)[0], atol=atol)
    dtypes = [optax.tree_utils.tree_get(state, name)["pos_embed"].dtype for name in ("mu", "nu")]
    assert dtypes == [mu_dtype or jnp.float32, jnp.float32]


@pytest.mark.parametrize(
    "options",
    [
        {"eps": 1e-6},
        {"direction": optax.scale_by_adam(eps=1e-6)},
        {"direction": optax.scale_by_rms(0.999)},
    ],
)
def test_finetune_slow_moment_does_not_stall_in_bfloat16(options):
    tx = od.finetune(1e-3, rounding="nearest", **options)
    sizes, _ = collect_updates(tx, cast_to_bfloat16({"w": jnp.ones(1)}), 8000)
    assert float(sizes["w"][-1]) == pytest.approx(1e-3, rel=2**-8)


@pytest.mark.parametrize("rounding", ["exact", "stochastic"])
def test_finetune_combines_all_options_on_bfloat16(rounding):
    params, micro = cast_to_bfloat16((PARAMS, MICRO))
    result, _ = train_steps(
        make_optimizer(accumulate=3, compact=True, rounding=rounding), params, micro
    )
    expected, _ = train_steps(
        make_optimizer(rounding=rounding), params, average_micro_batches(micro)
    )
    pairs = zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True)
    assert np.concatenate([np.ravel(a == b) for a, b in pairs]).mean() > 0.995
    exact, _ = train_steps(
        make_optimizer(),
        jax.tree.map(lambda x: x.astype(jnp.float32), params),
        average_micro_batches(micro),
    )
    assert_close(result, exact, rtol=2**-5, atol=2e-3)


def test_finetune_accumulates_in_float32_with_zero_intermediate_updates():
    params, tx = (
        cast_to_bfloat16({"w": jnp.ones(2)}),
        od.finetune(1.0, direction=optax.identity(), accumulate=3),
    )
    state, seen = tx.init(params), []
    for g in ([768.0, np.nan], [0.75, 1.0], [-768.0, 1.0]):
        updates, state = tx.update(cast_to_bfloat16({"w": jnp.array(g)}), state, params)
        seen.append(np.asarray(updates["w"], float))
    np.testing.assert_array_equal(seen, [[0, 0], [0, 0], [-0.25, np.nan]])


def test_finetune_neither_stores_nor_reads_frozen_leaves():
    tx, params = (
        od.finetune(0.1, frozen="a", accumulate=2),
        cast_to_bfloat16({"a": jnp.ones(5), "b": jnp.ones(3)}),
    )
    assert {x.shape for x in jax.tree.leaves(tx.init(params))} == {(), (3,)}
    compiled = jax.jit(tx.update).lower(params, tx.init(params), params).compile()
    assert (
        "[5]" not in compiled.as_text().partition("entry_computation_layout")[2].partition("->")[0]
    )


def test_migrate_state_and_rescale_between_micro_batches():
    old, new = make_optimizer(accumulate=3), make_optimizer(accumulate=3, compact=True)
    params, state = train_steps(old, PARAMS, MICRO[:4])
    state = od.rescale(od.migrate_state(state, new, params), lr_scale=0.5)
    first, plain = train_steps(make_optimizer(), PARAMS, average_micro_batches(MICRO)[:1])
    expected, _ = train_steps(
        make_optimizer(), first, average_micro_batches(MICRO)[1:], od.rescale(plain, lr_scale=0.5)
    )
    assert_close(train_steps(new, params, MICRO[4:], state)[0], expected)


def test_finetune_accepts_schedule_for_accumulate():
    tx = optax.inject_hyperparams(od.finetune, static_args=("learning_rate", "weight_decay"))(
        0.1, accumulate=lambda call: jnp.where(call < 2, 1, 3)
    )
    is_updated = collect_updates(tx, {"w": jnp.ones(1)}, 8)[0]["w"] > 0
    assert is_updated.tolist() == [1, 1, 0, 0, 1, 0, 0, 1]


@pytest.mark.parametrize("optimizer", [od.lars, od.lamb])
@pytest.mark.parametrize("method", ["exact", "stochastic"])
def test_lars_and_lamb_compose_with_compact_rounding_and_accumulation(optimizer, method):
    inner = optax.chain(
        optimizer(0.05, weight_decay=0.1, stacked=STACKED, rounding="nearest"),
        od.train_between({"blocks/3": (1, None)}, stacked=STACKED),
    )
    large = optax.chain(optax.MultiSteps(inner, 3), od.round_updates(method))
    tx = od.with_frozen(large, FROZEN, stacked=STACKED, compact=True)
    params = cast_to_bfloat16(PARAMS)
    float32_params = jax.tree.map(lambda x: x.astype(jnp.float32), params)
    state, step = tx.init(params), jax.jit(make_train_step(tx))
    result = params
    # Multiples of one gradient, since optax.MultiSteps would lose a small mean in bfloat16.
    micro = cast_to_bfloat16(
        [jax.tree.map(lambda x, k=k: k * x, g) for g in MICRO[:3] for k in (2, 0, 1)]
    )
    for grads in micro:
        result, state = step(result, state, grads)
    expected, _ = train_steps(
        od.with_frozen(inner, FROZEN, stacked=STACKED), float32_params, average_micro_batches(micro)
    )
    assert_close(result, expected, rtol=2**-5, atol=2e-2)
    assert_equal(result["blocks"]["up"]["kernel"][:2], params["blocks"]["up"]["kernel"][:2])
    assert_close(
        train_steps(tx, PARAMS, MICRO)[0],
        train_steps(
            od.with_frozen(inner, FROZEN, stacked=STACKED), PARAMS, average_micro_batches(MICRO)
        )[0],
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"b1": 0.9, "direction": optax.scale_by_lion()}, "`b1` sets finetune's own Adam"),
        ({"mu_dtype": "bfloat16", "direction": optax.trace(0.9)}, "`mu_dtype` sets"),
        ({"b2": 1.0}, "`b2` must be"),
        ({"mu_dtype": "half precision"}, "float dtype"),
        ({"mu_dtype": jnp.int8}, "float dtype"),
        ({"accumulate": 0}, "at least 1|in \\[1"),
        ({"accumulate": 2.5}, "an int"),
        ({"compact": "false"}, "True or False"),
    ],
)
def test_finetune_invalid_large_model_options_raise(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        od.finetune(0.1, **options)
