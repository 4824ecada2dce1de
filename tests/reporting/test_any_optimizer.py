"""Each number that `describe` gives for Optax's optimizers is that of a real update."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_discriminative as od
from tests.helpers import make_abstract_tree, make_dense_shapes
from tests.test_with_optax import OPTIMIZERS, RATE, WRAPPERS, compute_loss, make_extra_args

pytestmark = pytest.mark.many_cases

ONES = {"Dense_0": {"bias": jnp.ones(6)}, "Dense_1": {"kernel": jnp.ones((4, 6))}}
SIGNS = jax.tree.map(lambda x: np.random.default_rng(0).choice(np.float32([-1, 1]), x.shape), ONES)
DECAYED = od.finetune(RATE, layer_decay=0.5, weight_decay=0.1)
EVERYTHING = OPTIMIZERS | {name: wrap(DECAYED) for name, wrap in WRAPPERS.items()}
EVERYTHING["flatten"] = optax.flatten(optax.adamw(RATE))
# These keep a copy of the weights, which goes wrong unless the weights follow the updates.
FOLLOWED = ("cocob", "dog", "dowg", "madgrad", "mechanize", "prodigy", "sam", "schedule_free")
CALLS = {"MultiSteps": 2, "apply_every": 2, "sam": 2}
NOT_MEASURABLE = {
    "muon",
    "noisy_sgd",
    "sophia",
    "galore",
    "lbfgs",
    "lbfgs with a line search",
    "backtracking",
}
# Their steps depend on a norm that grows with the model.
NOT_MEASURABLE |= {"dadapt_adamw", "dog", "dowg", "mechanize", "momo", "momo_adam", "novograd"}
NOT_MEASURABLE |= {"polyak_sgd", "prodigy", "sam"}


def compute_real_updates(name):
    """The last of the real updates, for gradients of random signs and weights of the same signs."""
    tx = optax.with_extra_args_support(EVERYTHING[name])

    @jax.jit
    def call(gradient, params, state):
        grads = jax.tree.map(lambda s: gradient * s, SIGNS)
        return tx.update(grads, state, params, **make_extra_args(name, SIGNS, compute_loss))

    def run(calls, gradient, weight):
        params, steps = jax.tree.map(lambda s: weight * s, SIGNS), []
        state = tx.init(params)
        for _ in range(calls):
            updates, state = call(gradient, params, state)
            params = optax.apply_updates(params, updates) if name.startswith(FOLLOWED) else params
            steps.append(jax.device_get(updates))
        last = jax.tree.map(lambda s, *u: s * sum(u), SIGNS, *steps[-CALLS.get(name, 1) :])
        return jax.tree.leaves(last)

    return run


@pytest.mark.parametrize("name", EVERYTHING)
def test_describe_matches_real_updates(name):
    run = compute_real_updates(name)
    for step in (None, 4):
        report = od.describe(
            EVERYTHING[name], ONES, step=step, extra_args=make_extra_args(name, ONES, compute_loss)
        )
        unknown = {row.path for row in report.rows if math.isnan(row.lr)}
        assert [(w.code, set(w.paths)) for w in report.warnings] == [
            ("not-measurable", unknown)
        ] * bool(unknown)
        assert not unknown or name in NOT_MEASURABLE
        with_weights, without = run(report.step, 1.0, 1.0), run(report.step, 1.0, 0.0)
        for row, both, alone in zip(report.rows, with_weights, without, strict=True):
            assert not row.frozen
            if row.path not in unknown:
                shrink = row.weight_decay or 0
                np.testing.assert_allclose(both, -row.lr * (1 + shrink), rtol=2e-3, atol=2e-7)
                if row.weight_decay is not None:
                    np.testing.assert_allclose(alone, -row.lr, rtol=2e-3, atol=2e-7)
    state = EVERYTHING[name].init(ONES)
    assert report.state_bytes == sum(jnp.asarray(x).nbytes for x in jax.tree.leaves(state))


@pytest.mark.parametrize("name", EVERYTHING)
def test_describe_reports_frozen_leaves_of_large_model(name):
    big = make_abstract_tree(
        make_dense_shapes("Dense_0", 2**15, 3 * 2**14)
        | make_dense_shapes("Dense_1", 2**15, 3 * 2**14)
    )
    extra = {
        key: x for key, x in make_extra_args(name, ONES, compute_loss).items() if key != "grad"
    }
    if "value_fn" in extra:
        with pytest.raises(ValueError, match="extra_args"):
            od.describe(EVERYTHING[name], big, extra_args=extra)
        return
    report = od.describe(od.with_frozen(EVERYTHING[name], "Dense_0"), big, extra_args=extra)
    assert [row.frozen for row in report.rows] == [True, True, False, False]
    assert name in NOT_MEASURABLE or all(row.lr >= 0 for row in report.rows)


@pytest.mark.parametrize(
    "tx",
    [
        optax.contrib.dpsgd(0.1, 1.0, 1.0, 0),
        optax.chain(optax.centralize(), optax.sgd(0.1)),
        optax.chain(optax.stateless_with_tree_map(lambda g, _: g - g.mean() / 2), optax.sgd(0.1)),
    ],
)
def test_describe_reports_nan_if_uniform_gradients_would_mislead(tx):
    report = od.describe(tx, {"kernel": jnp.ones((4, 4))})
    ((row,), (warning,)) = report.rows, report.warnings
    assert (math.isnan(row.lr), row.weight_decay, row.frozen) == (True, None, False)
    assert (warning.code, str(report).splitlines()[2].split()[-3:]) == (
        "not-measurable",
        ["n/a"] * 3,
    )


@pytest.mark.parametrize("tx", [optax.lookahead(optax.sgd(0.1), 2, 0.5), optax.polyak_sgd()])
def test_describe_raises_if_update_needs_more_than_gradients(tx):
    with pytest.raises(ValueError, match=r"cannot be traced(.|\n)*extra_args.*lookahead"):
        od.describe(tx, ONES)
