import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optax_discriminative as od
from tests.helpers import (
    assert_close,
    assert_equal,
    collect_updates,
    eval_suggested_call,
    fill_like,
    make_small_vit,
    sample_gradients,
    sample_like,
    stack_blocks,
    train_steps,
)
from tests.models import NnxTree, train_nnx
from tests.sharding import get_fsdp_spec, make_mesh, shard_tree

PARAMS = make_small_vit(2)
RATE = optax.linear_schedule(0.1, 0.0, 20)
EARLY, LATE = sample_gradients(PARAMS, 3), sample_gradients(PARAMS, 3, start=3)
ADAMW = optax.adamw(RATE, weight_decay=0.1, mask=od.weight_decay_mask())
PAIR = {"backbone": jnp.ones(1), "head": jnp.ones(1)}


def make_optimizer(**options):
    return od.finetune(RATE, weight_decay=0.1, **options)


def train_with_migration(old, new, params=PARAMS, early=EARLY, late=LATE):
    params, state = train_steps(old, params, early)
    return train_steps(new, params, late, od.migrate_state(state, new, params))[0]


def get_moments(state):
    return {field: optax.tree_utils.tree_get(state, field) for field in ("mu", "nu")}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (ADAMW, make_optimizer()),
        (make_optimizer(), ADAMW),
        (ADAMW, optax.chain(optax.clip(100.0), optax.apply_if_finite(ADAMW, 1), od.rescalable())),
        (ADAMW, optax.MultiSteps(make_optimizer(), 1)),
        (optax.MultiSteps(ADAMW, 1), make_optimizer()),
    ],
)
def test_migrate_state_equals_uninterrupted_run(old, new):
    assert_close(train_with_migration(old, new), train_steps(ADAMW, PARAMS, EARLY + LATE)[0])


def test_migrate_state_drops_and_logs_moments_of_frozen_leaves(caplog):
    result = train_with_migration(make_optimizer(), make_optimizer(frozen="blocks"))
    expected = train_steps(ADAMW, PARAMS, EARLY + LATE)[0] | {
        "blocks": train_steps(ADAMW, PARAMS, EARLY)[0]["blocks"]
    }
    assert_close(result, expected)
    assert "dropped: ScaleByAdamState.mu for 'blocks/0" in caplog.text


@pytest.mark.parametrize("scanned", [False, True])
def test_migrate_state_reinitializes_adam_for_unfrozen_layer(scanned):
    form, stacked = (stack_blocks, {"blocks": 0}) if scanned else (lambda tree: tree, None)
    old, new = (od.finetune(0.1, frozen=f, stacked=stacked) for f in ("blocks/[:1]", None))
    result = train_with_migration(old, new, form(PARAMS), map(form, EARLY), map(form, LATE))
    expected = train_steps(optax.adam(0.1), PARAMS, EARLY + LATE)[0]
    expected["blocks"]["0"] = train_steps(optax.adam(0.1), PARAMS, LATE)[0]["blocks"]["0"]
    assert_close(result, form(expected), atol=1e-5)


@pytest.mark.parametrize("start", [1_000, 10_000])
@pytest.mark.parametrize(
    "make", [od.finetune, lambda lr, frozen=False: od.with_frozen(od.lamb(lr), frozen)]
)
def test_migrate_state_avoids_overshoot_of_unfrozen_leaf(start, make):
    _, state = collect_updates(make(1.0, frozen="backbone"), PAIR, start)
    steps, _ = collect_updates(make(1.0), PAIR, 3000, od.migrate_state(state, make(1.0), PAIR))
    np.testing.assert_allclose([steps["backbone"], steps["head"]], 1.0, rtol=1e-3)


def test_migrate_state_avoids_overshoot_after_staged_unfreezing_and_switch_to_optax():
    params, state = dict.fromkeys("abc", jnp.ones(1)), None
    stages = [od.finetune(1.0, frozen=list(frozen)) for frozen in ("ab", "a", "")]
    for tx, length in zip([*stages, optax.adam(1.0)], [5000, 20, 20, 2000], strict=True):
        steps, state = collect_updates(
            tx, params, length, state and od.migrate_state(state, tx, params)
        )
        assert max(x.max() for x in steps.values()) < 1.01
    np.testing.assert_allclose(list(steps.values()), 1.0, rtol=1e-2)


@pytest.mark.parametrize("stacked", [None, {"layers": 0}])
def test_migrate_state_warning_suggests_call_that_avoids_overshoot(stacked):
    params = {"layers": jnp.ones((2, 1)) if stacked else {"0": jnp.ones(1), "1": jnp.ones(1)}}
    old, new = (od.with_frozen(optax.adam(1.0), f, stacked=stacked) for f in ("layers/[:1]", False))
    _, state = collect_updates(old, params, 10_000)
    with pytest.warns(UserWarning, match="overshoot") as warned:
        untamed = od.migrate_state(state, new, params)
    assert np.max(jax.tree.leaves(collect_updates(new, params, 100, untamed)[0])) > 6
    tamed = optax.chain(new, eval_suggested_call(warned.pop(UserWarning).message))
    with pytest.warns(UserWarning, match="overshoot"):
        state = od.migrate_state(state, tamed, params)
    assert np.max(jax.tree.leaves(collect_updates(tamed, params, 5000, state)[0])) < 1.05


def test_migrate_state_reinitializes_resized_head(caplog):
    params, state = train_steps(make_optimizer(), PARAMS, EARLY)
    resized = params | {"head": sample_like({"kernel": jnp.ones((8, 7)), "bias": jnp.ones(7)})}
    migrated = od.migrate_state(state, make_optimizer(), resized)
    for field, tree in get_moments(state).items():
        assert_equal(get_moments(migrated)[field], tree | {"head": fill_like(resized["head"], 0.0)})
    assert "reinitializes: ScaleByAdamState.nu for 'head/bias', 'head/kernel'" in caplog.text


def test_migrate_state_starts_new_counts_at_old_or_explicit_step():
    gate = od.train_between({"backbone": (5, None)})
    for old, step in ((optax.adam(1.0), None), (optax.sgd(1.0, 0.9), 3)):
        new = optax.chain(old, gate)
        state = od.migrate_state(collect_updates(old, PAIR, 3)[1], new, PAIR, step=step)
        assert (collect_updates(new, PAIR, 4, state)[0]["backbone"] > 0).tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    "new", [od.finetune(1.0, frozen="backbone"), optax.chain(optax.adam(1.0), od.rescalable())]
)
def test_migrate_state_preserves_override(new):
    state = od.migrate_state(od.rescale(od.finetune(1.0).init(PAIR), lr_scale=0.25), new, PAIR)
    assert collect_updates(new, PAIR, 1, state)[0]["head"] == pytest.approx(0.25, rel=1e-4)


def test_migrate_state_merges_partitioned_moments():
    old = optax.partition(
        {0: optax.adam(0.1), 1: optax.adam(0.1)}, od.label_by_path({"head": 1}, default=0)
    )
    assert_close(
        train_with_migration(old, od.finetune(0.1)),
        train_steps(optax.adam(0.1), PARAMS, EARLY + LATE)[0],
    )


def test_migrate_state_keeps_shardings_and_buffers():
    old, params = make_optimizer(frozen="head"), shard_tree(PARAMS, make_mesh(), get_fsdp_spec)
    params, state = train_steps(old, params, EARLY)
    before = jax.device_get(train_steps(old, params, LATE, state))
    migrated = get_moments(od.migrate_state(state, make_optimizer(), params))
    assert migrated["mu"]["pos_embed"] is get_moments(state)["mu"]["pos_embed"]
    for tree in migrated.values():
        for leaf, param in zip(jax.tree.leaves(tree), jax.tree.leaves(params), strict=True):
            assert leaf.sharding.is_equivalent_to(param.sharding, param.ndim)
    assert_equal(train_steps(old, params, LATE, state), before)


def test_migrate_state_accepts_nnx_optimizer():
    model, old, new = (
        NnxTree(PARAMS),
        make_optimizer(frozen="blocks"),
        make_optimizer(frozen="head"),
    )
    first, second = (nnx.Optimizer(model, tx, wrt=nnx.Param) for tx in (old, new))
    train_nnx(model, first, EARLY)
    second.opt_state = od.migrate_state(first.opt_state, new, nnx.state(model, nnx.Param))
    train_nnx(model, second, LATE)
    assert_close(nnx.to_pure_dict(nnx.state(model)), train_with_migration(old, new))


STATE = train_steps(ADAMW, PARAMS, 2)[1]


@pytest.mark.parametrize(
    ("state", "new", "options", "message"),
    [
        (STATE, make_optimizer(frozen="bakbone"), {}, "matches no parameter"),
        (STATE, make_optimizer(), {"step": 7}, "old state is at step"),
        (STATE, make_optimizer(), {"params": {"model": PARAMS}}, "same root"),
        (
            STATE,
            make_optimizer(),
            {"params": jax.tree.map(lambda x: x[..., :1], PARAMS)},
            "another model",
        ),
        (STATE, optax.chain(optax.scale_by_adam(), ADAMW), {}, "ambiguous"),
        (flax.serialization.to_state_dict(STATE), make_optimizer(), {}, "only plain containers"),
        (jax.tree.map(lambda x: x[None], STATE), make_optimizer(), {}, "replicated for pmap"),
        (optax.sgd(0.1, 0.9).init(PARAMS), make_optimizer(), {}, "Pass `step`"),
        ((STATE, optax.ScaleByScheduleState(jnp.int32(9))), ADAMW, {}, "disagree"),
    ],
)
def test_migrate_state_raises_for_mismatch(state, new, options, message):
    with pytest.raises(ValueError, match=message):
        od.migrate_state(state, new, **{"params": PARAMS} | options)
