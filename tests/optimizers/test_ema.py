"""`ema` and `averaged`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optax_discriminative as od
from tests import sharding
from tests.helpers import (
    assert_close,
    assert_equal,
    make_small_vit,
    make_train_step,
    optimized_jit,
    sample_gradients,
    stack_blocks,
    train_steps,
)

PARAMS, FROZEN = stack_blocks(make_small_vit()), ["patch_embed", "blocks/1"]


def collect_trajectory(tx, params, grads, state=None):
    """The weights after each call, and the last state."""
    state, step, seen = (
        tx.init(params) if state is None else state,
        jax.jit(make_train_step(tx)),
        [],
    )
    for g in grads:
        params, state = step(params, state, g)
        seen.append(params)
    return seen, state


def compute_weighted_mean(trees, ema):
    weights = np.float64(ema) ** np.arange(len(trees))[::-1]
    return jax.tree.map(lambda *x: np.average(np.float64(x), 0, weights), *trees)


@pytest.mark.parametrize("params", [PARAMS, make_small_vit()])
@pytest.mark.parametrize(
    "options", [{"ema": 0.0}, {"compact": False}, {"accumulate": 2}, {"ema": 0.999}]
)
@pytest.mark.parametrize("make", [od.finetune, od.lars, od.lamb, od.muon])
def test_ema_equals_weighted_mean_of_weights(make, options, params):
    options = {"ema": 0.5, "frozen": FROZEN, "weight_decay": 0.1} | options
    tx, every, grads = (
        make(0.1, **options),
        options.get("accumulate", 1),
        sample_gradients(params, 5),
    )
    seen, state = collect_trajectory(tx, params, grads)
    average = od.averaged(state, seen[-1])
    assert_close(average, compute_weighted_mean(seen[every - 1 :: every], options["ema"]))
    assert_equal(average["patch_embed"], params["patch_embed"])
    assert_close(seen[-1], train_steps(make(0.1, **options | {"ema": None}), params, grads)[0])


def test_ema_stores_only_trainable_parameters():
    tx, plain = (od.finetune(0.1, frozen=FROZEN, ema=ema) for ema in (0.9, None))
    params, state = train_steps(tx, PARAMS)
    sizes = [sum(x.size for x in jax.tree.leaves(s)) for s in (state, plain.init(PARAMS))]
    assert sizes[0] - sizes[1] == optax.tree.size(optax.tree.get(state, "mu")) + 1
    average = od.averaged(state, params)
    assert_equal(jax.jit(od.averaged)(state, average), average)


def test_ema_uses_weights_loaded_after_init():
    tx = od.finetune(0.1, ema=0.9)
    state = tx.init(jax.tree.map(lambda x: x * np.nan, PARAMS))
    assert_equal(od.averaged(state, PARAMS), PARAMS)
    seen, state = collect_trajectory(tx, PARAMS, sample_gradients(PARAMS, 2), state)
    assert_close(od.averaged(state, seen[-1]), compute_weighted_mean(seen, 0.9))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("ema", [0.999, 0.9999])
def test_ema_of_16_bit_weights_matches_float32(ema, dtype):
    rng = np.random.default_rng(0)
    start = jnp.asarray(rng.uniform(0.25, 0.5, (8, 8)), dtype)
    grads = np.float32(rng.normal(0.5, 1, (5000, 8, 8)))
    tx = od.finetune(1e-5, ema=ema)

    @optimized_jit
    def run(params):
        def step(current, g):
            current = make_train_step(tx)(*current, g)
            return current, current[0]

        return jax.lax.scan(step, (params, tx.init(params)), grads)

    (params, state), _ = run(start)
    expected = compute_weighted_mean(list(np.asarray(run(start.astype(jnp.float32))[1])), ema)
    min_change = abs(expected - np.float64(start)).min()
    average = od.averaged(state, params, dtype=jnp.float32)
    assert min_change > 5e-3 and abs(average - expected).max() < 1e-3 * min_change
    assert_equal(od.averaged(state, params), average.astype(dtype))


@pytest.mark.parametrize("compact", [None, False])
def test_ema_continues_through_unfreezing_and_rescale(compact):
    grads, first = (
        sample_gradients(PARAMS, 5),
        od.finetune(0.1, frozen=FROZEN, ema=0.8, compact=compact),
    )
    before, state = collect_trajectory(first, PARAMS, grads[:3])
    second = od.lamb(0.1, ema=0.8)
    state = od.rescale(od.migrate_state(state, second, before[-1]), lr_scale=0.5, step=100)
    after, state = collect_trajectory(second, before[-1], grads[3:], state)
    assert_close(od.averaged(state, after[-1]), compute_weighted_mean(before + after, 0.8))


def test_ema_starts_at_resume_if_added():
    params, state = train_steps(od.finetune(0.1), PARAMS)
    tx = od.finetune(0.1, ema=0.8)
    with pytest.raises(ValueError, match="migrate_state"):
        tx.update(params, state, params)
    seen, state = collect_trajectory(
        tx, params, sample_gradients(params, 2), od.migrate_state(state, tx, params)
    )
    assert_close(od.averaged(state, seen[-1]), compute_weighted_mean(seen, 0.8))


def test_averaged_is_sharded_like_parameters():
    params = sharding.shard_tree(sharding.PARAMS, sharding.make_mesh(), sharding.get_layer_spec)
    tx = od.finetune(0.1, ema=0.9, frozen="blocks/[:1]", stacked={"blocks": 0})
    params, state = train_steps(tx, params)
    for new, old in zip(*map(jax.tree.leaves, (od.averaged(state, params), params)), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)


def test_averaged_copies_nnx_module():
    model = nnx.LoRALinear(2, 2, lora_rank=1, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, od.finetune(0.5, ema=0.5), wrt=nnx.LoRAParam)
    for _ in range(2):
        optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model, nnx.LoRAParam)))
    for state in optimizer, optimizer.opt_state:
        copy = od.averaged(state, model, dtype="float32")
        assert_close(copy.lora.lora_b[...], np.full((1, 2), -(0.25 + 1) / 1.5), rtol=1e-4)
        assert_equal(copy.kernel[...], model.kernel[...])
        assert (copy.kernel.dtype, model.kernel.dtype) == (jnp.float32, jnp.bfloat16)
    assert_close(model.lora.lora_b[...], np.full((1, 2), -1), rtol=1e-4)


def test_ema_does_not_change_described_rates():
    tx = od.finetune(0.1, layer_decay=0.5, ema=0.9)
    reports = [od.describe(x, PARAMS) for x in (tx, optax.apply_if_finite(tx, 3))]
    assert_close(*([row.lr for row in report.rows] for report in reports), rtol=1e-4)
    assert not reports[1].warnings


@pytest.mark.parametrize("transformation", [od.layerwise_decay(0.5), od.gradual_unfreeze(2)])
def test_scaling_averaged_updates_raises(transformation):
    with pytest.raises(ValueError, match="`ema` has already included"):
        train_steps(
            optax.chain(od.finetune(0.1, ema=0.9, frozen=FROZEN, accumulate=2), transformation),
            PARAMS,
        )


def test_ema_invalid_arguments_raise():
    for ema in 1.0, -0.1, 1 - 1e-9:
        with pytest.raises(ValueError, match="`ema`"):
            od.finetune(0.1, ema=ema)
    with pytest.raises(ValueError, match="hyperparam_dtype"):
        optax.inject_hyperparams(od.finetune)(0.1, ema=0.999).init(jnp.ones(2, jnp.bfloat16))
    with pytest.raises(ValueError, match="no average"):
        od.averaged(od.finetune(0.1).init(PARAMS), PARAMS)
    with pytest.raises(ValueError, match="matches no parameter"):
        od.averaged(od.finetune(0.1, ema=0.9).init(PARAMS), make_small_vit())
