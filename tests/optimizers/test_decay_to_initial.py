import flax.serialization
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
    fill_like,
    flatten_paths,
    make_small_vit,
    make_train_step,
    sample_gradients,
    sample_like,
    stack_blocks,
    train_steps,
)

STACKED = {"blocks": 0}
LOWER = ["patch_embed", "blocks/[:1]"]


def make_optimizer(rate=0.1, weight_decay=2.0, **options):
    return od.finetune(rate, weight_decay=weight_decay, decay_to="initial", **options)


def get_initial_weights(state):
    return optax.tree.get(state, "InitialWeightsState").weights


def get_stored_copies(state):
    return {
        path: x
        for path, x in flatten_paths(get_initial_weights(state)).items()
        if hasattr(x, "shape")
    }


@pytest.mark.parametrize("wd_scaling", ["layer", "global"])
def test_decay_to_initial_matches_numpy_reference(wd_scaling, strict):
    params, grads = make_small_vit(), sample_gradients(make_small_vit(), 5)
    tx = make_optimizer(lr_mults={"head": 3.0}, wd_mults={"blocks": 0.5}, wd_scaling=wd_scaling)
    for path, actual in flatten_paths(train_steps(tx, params, grads)[0]).items():
        w = w0 = np.float64(flatten_paths(params)[path])
        m, mu, nu = 3.0 if "head" in path else 1.0, 0.0, 0.0
        k = path.endswith("kernel") * (0.5 if "blocks" in path else 1.0)
        k *= m if wd_scaling == "layer" else 1.0
        for t, g in enumerate((np.float64(flatten_paths(g)[path]) for g in grads), 1):
            mu, nu = 0.9 * mu + 0.1 * g, 0.999 * nu + 0.001 * g**2
            d = mu / (1 - 0.9**t) / (np.sqrt(nu / (1 - 0.999**t)) + 1e-8)
            w = w - 0.1 * (m * d + 2.0 * k * (w - w0))
        np.testing.assert_allclose(actual, w, atol=2e-5)


@pytest.mark.parametrize(("dtype", "rounding"), [("float32", None), ("bfloat16", "exact")])
def test_decay_to_initial_matches_closed_form_over_many_steps(dtype, rounding):
    """Under a constant gradient, `w - w0` nears `-1 / weight_decay` as a geometric series."""
    rate, weight_decay, steps = 2e-5, 10.0, 10_000
    params = {"kernel": jnp.full((2, 2), 0.25, dtype)}
    step = make_train_step(tx := make_optimizer(rate, weight_decay, rounding=rounding))
    end, _ = jax.lax.fori_loop(
        0, steps, lambda _, current: step(*current, fill_like(params)), (params, tx.init(params))
    )
    expected = 0.25 - (1 - (1 - rate * weight_decay) ** steps) / weight_decay
    np.testing.assert_allclose(np.float32(end["kernel"]), expected, atol=1e-3 if rounding else 1e-4)


@pytest.mark.parametrize("compact", [False, True])
def test_decay_to_initial_scanned_equals_unrolled(compact):
    options = {"layer_decay": 0.5, "frozen": LOWER, "wd_mask": "blocks/[:2]", "accumulate": 2}
    grads = sample_gradients(make_small_vit(), 6)
    expected, _ = train_steps(make_optimizer(**options), make_small_vit(), grads)
    tx = make_optimizer(**options, stacked=STACKED, compact=compact)
    assert_close(
        train_steps(tx, stack_blocks(make_small_vit()), list(map(stack_blocks, grads)))[0],
        stack_blocks(expected),
    )


def test_decay_to_initial_copies_only_trainable_decayed_leaves_in_their_dtype():
    params = optax.tree.cast(stack_blocks(make_small_vit()), jnp.bfloat16)
    tx = make_optimizer(frozen=LOWER, stacked=STACKED, compact=True, rounding="exact")
    copies = get_stored_copies(tx.init(params))
    expected = {
        f"blocks/{name}/kernel": params["blocks"][name]["kernel"][1:] for name in ("up", "down")
    }
    assert_equal(copies, expected | {"head/kernel": params["head"]["kernel"]})
    assert {x.dtype for x in copies.values()} == {np.dtype(jnp.bfloat16)}


@pytest.mark.parametrize("wrap", [lambda init: init, jax.jit])
def test_decay_to_initial_allows_donating_parameters_and_state(wrap):
    tx, params = make_optimizer(), make_small_vit()
    state, step = wrap(tx.init)(params), jax.jit(make_train_step(tx), donate_argnums=(0, 1))
    for grads in sample_gradients(make_small_vit(), 3):
        params, state = step(params, state, grads)
    assert_equal(params, train_steps(tx, make_small_vit())[0])


def test_decay_to_initial_resume_equals_uninterrupted_run():
    tx, grads = make_optimizer(), sample_gradients(make_small_vit(), 4)
    params, state = train_steps(tx, make_small_vit(), grads[:2])
    for template in (tx.init(params), tx.init(jax.eval_shape(make_small_vit))):
        restored = flax.serialization.from_bytes(template, flax.serialization.to_bytes(state))
        assert_equal(
            train_steps(tx, params, grads[2:], restored)[0],
            train_steps(tx, make_small_vit(), grads)[0],
        )


@pytest.mark.parametrize("was_compact", [False, True])
@pytest.mark.parametrize("compact", [False, True])
def test_decay_to_initial_extends_copy_on_unfreezing(was_compact, compact):
    start = stack_blocks(make_small_vit())
    params, state = train_steps(
        make_optimizer(frozen=LOWER, stacked=STACKED, compact=was_compact), start
    )
    new = make_optimizer(frozen="blocks/[2:]", stacked=STACKED, compact=compact)
    assert_equal(
        get_stored_copies(od.migrate_state(state, new, params)), get_stored_copies(new.init(start))
    )


def test_decay_to_initial_toggle_requires_migration_and_keeps_moments(caplog):
    plain, anchored = od.finetune(0.1, weight_decay=2.0), make_optimizer()
    for old, new, log_text in (plain, anchored, "reinitializes"), (anchored, plain, "dropped"):
        params, state = train_steps(old, make_small_vit())
        with pytest.raises(ValueError, match=r"`decay_to` is .*migrate_state"):
            new.update(params, state, params)
        migrated = od.migrate_state(state, new, params)
        assert_equal(*(optax.tree.get(x, "nu") for x in (migrated, state)))
        assert f"{log_text}: InitialWeightsState.weights" in caplog.text


def test_decay_to_initial_raises_if_mask_exceeds_stored_copy():
    params = make_small_vit()
    with pytest.raises(ValueError, match=r"no initial weights for .*bias.*migrate_state"):
        make_optimizer(wd_mask=True).update(params, make_optimizer().init(params), params)


def test_decay_to_initial_follows_rescale():
    tx, start = make_optimizer(), {"kernel": jnp.ones((1, 1))}
    state = tx.update(fill_like(start, 0.0), tx.init(start), start)[1]
    state = od.rescale(state, step=0, lr_scale=0.5, weight_decay=4.0)
    updates, _ = tx.update(fill_like(start, 0.0), state, fill_like(start, 3.0))
    assert_close(updates, fill_like(start, -0.1 * 0.5 * 4.0 * (3 - 1)))


@pytest.mark.parametrize("wrap", [lambda init: init, jax.jit])
def test_decay_to_initial_copy_is_sharded_like_weights(wrap):
    mesh, tx = sharding.make_mesh(), make_optimizer(stacked=STACKED)
    params = sharding.shard_tree(sharding.PARAMS, mesh, sharding.get_fsdp_spec)
    state = wrap(tx.init)(params)
    for path, copy in get_stored_copies(state).items():
        assert copy.sharding.is_equivalent_to(flatten_paths(params)[path].sharding, copy.ndim)
    assert_close(train_steps(tx, params, state=state)[0], train_steps(tx, sharding.PARAMS)[0])


@pytest.mark.parametrize("accumulate", [None, 2])
@pytest.mark.parametrize("with_state", [False, True])
def test_decay_to_initial_is_reported_by_describe(accumulate, with_state):
    params = stack_blocks(make_small_vit())
    options = {"layer_decay": 0.5, "frozen": LOWER, "stacked": STACKED, "compact": True}
    options |= {"weight_decay": 0.3, "accumulate": accumulate}
    tx, plain = make_optimizer(**options), od.describe(od.finetune(0.1, **options), params)
    report = od.describe(tx, params, state=train_steps(tx, params, 2)[1] if with_state else None)
    assert_close(*([(row.lr, row.weight_decay) for row in r.rows] for r in (report, plain)))
    assert {round(row.weight_decay, 4) for row in report.rows} == {0.0, 0.3}
    assert report.state_bytes - plain.state_bytes == 4 * (2 * 2 * 8 * 16 + 8 * 4) + 1  # And a flag.
    assert "towards the initial weights, whose copy is 2.2 kB" in str(report)
    assert not report.warnings


def test_decay_to_initial_in_nnx_optimizer():
    model = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, make_optimizer(), wrt=nnx.Param)
    model.kernel[...] += 5.0  # As a trainer loads its checkpoint.
    start = np.array(model.kernel[...])
    for shift in (0.0, 1.0):
        model.kernel[...] += shift
        nnx.jit(nnx.Optimizer.update)(optimizer, model, fill_like(nnx.state(model), 0.0))
    assert_close(model.kernel[...], start + 0.8)


def test_decay_to_default_is_unchanged_and_invalid_values_raise():
    params = sample_like(make_small_vit())
    assert optax.tree.get(od.finetune(0.1).init(params), "InitialWeightsState") is None
    with pytest.raises(ValueError, match="`decay_to` must be 'zero' or 'initial'"):
        od.finetune(0.1, decay_to="pretrained")
    with pytest.warns(UserWarning, match="no effect without `weight_decay`"):
        od.finetune(0.1, decay_to="initial")
