"""A field is preserved only where it is the same quantity, and no stale moments remain."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import optax_discriminative as od
from tests.helpers import (
    assert_close,
    assert_equal,
    collect_updates,
    sample_gradients,
    sample_like,
    train_steps,
)
from tests.sharding import make_mesh

PAIR = {"backbone": jnp.ones((2, 2)), "head": jnp.ones((2, 2))}
RATE = optax.linear_schedule(0.1, 0.0, 200)


def run_updates(tx, steps, state=None, params=PAIR, grads=None, **extra_args):
    """The last state, and all updates."""

    def step(state, _):
        return tx.update(params if grads is None else grads, state, params, **extra_args)[::-1]

    return jax.lax.scan(step, tx.init(params) if state is None else state, length=steps)


def find_peak_update(updates):
    return max(float(abs(u).max()) for u in jax.tree.leaves(updates))


@pytest.mark.parametrize(
    "transformation", [optax.contrib.reduce_on_plateau(accumulation_size=7), optax.apply_every(3)]
)
def test_migrate_state_does_not_treat_cyclic_counter_as_step(transformation):
    old = optax.chain(optax.adam(1.0), transformation)
    state = run_updates(old, 100, value=np.float32(1))[0]
    assert od.migrate_state(state, od.finetune(RATE), PAIR).count == 100
    added = od.migrate_state(run_updates(optax.adam(1.0), 100)[0], old, PAIR)
    assert added[1].count == 0


FIRST = [
    optax.sgd(0.1, 0.9),
    optax.sgd(RATE, 0.9),
    optax.chain(optax.clip(9.0), optax.sgd(0.1, 0.9)),
    optax.chain(
        optax.masked(optax.trace(0.9), lambda p: jax.tree.map(lambda _: True, p)), optax.scale(-0.1)
    ),
    od.finetune(0.1, direction=optax.trace(0.9)),
    od.finetune(0.1, direction=optax.trace(0.9), clip_norm=9.0, record=True),
]
POSITIONS = [
    FIRST,
    [optax.lars(0.1), optax.lars(RATE)],
    [optax.chain(optax.scale(-0.1), optax.trace(0.9))],
    [optax.chain(optax.clip(9.0), optax.trace(0.9), optax.scale(-0.1))],
]


@pytest.mark.parametrize("old", list(itertools.chain(*POSITIONS)))
def test_migrate_state_copies_momentum_only_to_same_chain_position(old, caplog):
    state = run_updates(old, 20)[0]
    for equivalent in POSITIONS:
        for new in equivalent:
            caplog.clear()
            migrated = od.migrate_state(state, new, PAIR, step=20)
            trace, preserved = (
                optax.tree_utils.tree_get(migrated, "trace")["head"],
                old in equivalent,
            )
            assert_equal(trace, optax.tree_utils.tree_get(state, "trace")["head"] * preserved)
            assert ("reinitializes: TraceState" in caplog.text) != preserved


def test_migrate_state_reinitializes_unrelated_average_and_its_count():
    old, new = (
        optax.chain(scale, optax.ema(0.9), optax.scale(-1.0))
        for scale in (optax.scale_by_rms(), optax.identity())
    )
    assert_equal(od.migrate_state(run_updates(old, 5)[0], new, PAIR), new.init(PAIR))


def test_migrate_state_takes_settings_from_new_optimizer():
    old, new = (optax.contrib.schedule_free_adamw(0.1, b1=b1) for b1 in (0.9, 0.5))
    assert od.migrate_state(run_updates(old, 3)[0], new, PAIR).b1 == 0.5
    old, new = (optax.contrib.muon(0.1, ns_coeffs=c) for c in ((3.0, -4.0, 2.0), (1.5, -0.5, 0.0)))
    coefficients = optax.tree_utils.tree_get(
        od.migrate_state(run_updates(old, 3)[0], new, PAIR), "ns_coeffs"
    )
    assert coefficients.tolist() == [1.5, -0.5, 0.0]
    old, new = (optax.contrib.momo(lower_bound=bound) for bound in (-1.0, -2.0))
    assert od.migrate_state(old.init(PAIR), new, PAIR).lb == -2.0


def test_migrate_state_raises_for_unused_step():
    tx = od.finetune(RATE)
    with pytest.raises(ValueError, match=r"od\.rescale\(state, step="):
        od.migrate_state(run_updates(tx, 100)[0], tx, PAIR, step=0)


def test_migrate_state_resets_age_of_reinitialized_adam():
    labels = {"backbone": 0, "head": 1}
    old, new = (
        optax.partition({0: tx, 1: optax.adam(1.0)}, labels)
        for tx in (optax.set_to_zero(), optax.adam(1.0))
    )
    state = od.migrate_state(run_updates(old, 5000)[0], new, PAIR)
    assert find_peak_update(run_updates(new, 50, state)[1]) == pytest.approx(1.0, rel=1e-3)


TABLE = {"table": jnp.ones((6, 4)), "head": jnp.ones(4)}
MASKS = {
    "a leaf": np.ones((1, 1), bool),
    "rows": np.arange(6)[:, None] < 4,
    "columns": np.arange(4)[None, :] < 1,
    "elements": np.eye(6, 4, dtype=bool),
}


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("trained_first", [0, 50])
def test_migrate_state_avoids_overshoot_from_zero_or_stale_moments(mask, trained_first):
    old, new = od.finetune(1.0, frozen={"table": mask, "head": False}), od.finetune(1.0)
    state = run_updates(new, trained_first, params=TABLE)[0]
    if mask.all():
        old = optax.chain(optax.freeze({"table": True, "head": False}), new)
        state = (old.init(TABLE)[0], state)
    state = od.migrate_state(run_updates(old, 5000, state, TABLE)[0], new, TABLE)
    np.testing.assert_allclose(run_updates(new, 50, state, TABLE)[1]["table"], -1.0, rtol=1e-3)


def test_migrate_state_avoids_overshoot_from_manually_masked_rows():
    grads = TABLE | {"table": jnp.where(MASKS["rows"], 0.0, TABLE["table"])}
    state = od.migrate_state(
        run_updates(optax.adam(1.0), 5000, None, TABLE, grads)[0], od.finetune(1.0), TABLE
    )
    assert find_peak_update(run_updates(od.finetune(1.0), 50, state, TABLE)[1]) < 1.001


@pytest.mark.parametrize("tx", [optax.adam(0.1), od.finetune(0.1)])
def test_migrate_state_keeps_moments_of_sparse_rows_and_noisy_gradients(tx):
    params = sample_like({"table": jnp.ones((6, 4)), "bias": jnp.ones(20_000)})
    grads = [g | {"table": g["table"].at[:4].set(0)} for g in sample_gradients(params, 3)]
    state = train_steps(tx, params, grads)[1]
    assert_equal(
        train_steps(tx, params, grads, od.migrate_state(state, tx, params))[0],
        train_steps(tx, params, grads, state)[0],
    )


@pytest.mark.parametrize("layers_that_train", [1, 2])
def test_migrate_state_excludes_frozen_layers_from_staleness_test(layers_that_train, caplog):
    params = sample_like({"bias": jnp.ones((6, 8))})
    tx = od.finetune(0.1, frozen=f"bias/[:{6 - layers_that_train}]", stacked={"bias": 0})
    first = sample_gradients(params, 1)[0]
    # In one column, the second gradient all but cancels the momentum, as happens by chance.
    second = {"bias": first["bias"].at[:, 0].multiply(-0.89999)}
    state = train_steps(tx, params, [first, second])[1]
    assert_equal(od.migrate_state(state, tx, params), state)
    assert not caplog.text


def test_migrate_state_warns_after_optax_freeze_is_removed():
    def adam(frozen):
        return optax.chain(optax.freeze({"backbone": frozen, "head": False}), optax.adam(1.0))

    state = run_updates(adam(True), 500)[0]
    assert_equal(od.migrate_state(state, adam(True), PAIR), state)
    with pytest.warns(UserWarning, match="'backbone' have zero or stale moments"):
        od.migrate_state(state, adam(False), PAIR)


def test_restart_flags_survive_adding_zeros():
    new = od.finetune(1.0)
    state = od.migrate_state(run_updates(od.finetune(1.0, frozen="backbone"), 5000)[0], new, PAIR)
    summed = jax.tree.map(lambda x: np.stack([x, np.zeros_like(x)]).sum(0, dtype=x.dtype), state)
    assert_equal(run_updates(new, 30, summed)[1], run_updates(new, 30, state)[1])


@pytest.mark.parametrize("count", [0, 4])
def test_restart_flags_give_plain_adam_after_count_reset(count):
    new = od.finetune(1.0)
    state = od.migrate_state(run_updates(od.finetune(1.0, frozen="backbone"), 5)[0], new, PAIR)
    state = jax.tree.map_with_path(
        lambda path, x: jnp.int32(count) if str(path[-1]) == ".count" else x,
        run_updates(new, 2, state)[0],
    )
    mu, nu = (optax.tree_utils.tree_get(state, name) for name in ("mu", "nu"))
    plain = optax.ScaleByAdamState(jnp.int32(count), mu, jax.tree.map(abs, nu)), optax.EmptyState()
    state, updates = run_updates(new, 3, state)
    plain, expected = run_updates(optax.adam(1.0), 3, plain)
    assert_close(updates, expected, rtol=1e-4)
    assert_close(od.migrate_state(state, optax.adam(1.0), PAIR), plain)


@pytest.mark.parametrize("compact", [False, True])
def test_migrate_state_keeps_offloaded_state_on_host(compact):
    if "pinned_host" not in [memory.kind for memory in jax.devices()[0].addressable_memories()]:
        pytest.skip("This device has no host memory of its own.")
    device = jax.NamedSharding(make_mesh(), P())
    params, host = jax.device_put(PAIR, device), device.with_memory_kind("pinned_host")
    old = od.finetune(0.1, frozen=["backbone", "head/0"], stacked={"head": 0}, compact=compact)
    state, new = train_steps(old, params)[1], od.finetune(0.1, frozen="head/1", stacked={"head": 0})
    expected = od.migrate_state(state, new, params)
    migrated = od.migrate_state(
        jax.tree.map(lambda x: jax.device_put(x, host) if x.ndim else x, state), new, params
    )
    assert all(
        (x.sharding.memory_kind == "pinned_host") == bool(x.ndim) for x in jax.tree.leaves(migrated)
    )
    assert_equal(migrated, expected)


def test_migrate_state_uses_sharding_requested_by_init():
    split = jax.NamedSharding(make_mesh(), P("x"))

    def init(params):
        return optax.TraceState(
            jax.lax.with_sharding_constraint(jax.tree.map(jnp.zeros_like, params), split)
        )

    params = jax.device_put(dict.fromkeys("ab", jnp.ones(4)), jax.NamedSharding(make_mesh(), P()))
    old = collect_updates(od.with_frozen(optax.trace(0.5), "a"), params, 2)[1]
    migrated = od.migrate_state(
        old, optax.GradientTransformation(init, optax.trace(0.5).update), params
    )
    assert [x.sharding.is_equivalent_to(split, 1) for x in migrated.trace.values()] == [True, True]
    assert [x[0] for x in migrated.trace.values()] == [0.0, 1.5]


def test_migrate_state_keeps_nnx_optimizer_sharding():
    metadata = {"out_sharding": (None, None), "optimizer_sharding": ("x", None)}
    with jax.set_mesh(make_mesh()):
        model = nnx.Linear(4, 4, kernel_metadata=metadata, rngs=nnx.Rngs(0))
        old = nnx.Optimizer(model, od.finetune(0.1, frozen="kernel"), wrt=nnx.Param)
        migrated = od.migrate_state(old.opt_state, od.finetune(0.1), nnx.state(model, nnx.Param))
    assert [x.sharding.shard_shape(x.shape) for x in jax.tree.leaves(migrated) if x.ndim == 2] == [
        (1, 4)
    ] * 2
