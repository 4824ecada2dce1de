"""A state whose meaning we do not know is never taken for harmless."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import optax_discriminative as od
from tests.helpers import assert_equal, sample_like, train_steps

pytestmark = pytest.mark.every_case

PARAMS = sample_like({name: jnp.ones((4, 4)) for name in ("backbone", "head")})
LABELS = {"backbone": 0, "head": 1}


class ScaleByScheduleState(NamedTuple):
    """Someone's own class, which only shares its name with one of Optax's."""

    steps: jax.Array
    rates: optax.Updates
    inner: optax.OptState


def wrap_in_custom_state(inner):
    def init(params):
        return ScaleByScheduleState(
            jnp.int32(0), jax.tree.map(jnp.ones_like, params), inner.init(params)
        )

    def update(grads, state, params=None):
        steps, inner_state = inner.update(grads, state.inner, params)
        rates = jax.tree.map(lambda rate: 0.5 * rate, state.rates)
        state = ScaleByScheduleState(state.steps + 1, rates, inner_state)
        return jax.tree.map(jnp.multiply, rates, steps), state

    return optax.GradientTransformation(init, update)


UNKNOWN = {"homemade": wrap_in_custom_state(optax.sgd(0.1))} | {
    name: getattr(contrib, name)(0.1)
    for name in ("prodigy", "dadapt_adamw", "galore", "madgrad", "dowg")
    if hasattr(contrib, name)
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_migrate_state_raises_only_for_unfreezing_within_unknown_state(name):
    old, new = (od.with_frozen(UNKNOWN[name], frozen) for frozen in ("backbone", False))
    params, state = train_steps(old, PARAMS)
    assert_equal(od.migrate_state(state, old, params), state)
    with pytest.raises(ValueError, match=r"does not know .*'backbone'"):
        od.migrate_state(state, new, params)


def test_migrate_state_raises_for_unfreezing_slices_under_prodigy():
    params, stacked = {"layers": sample_like(jnp.ones((3, 4)))}, {"layers": 0}
    old, new = (od.with_frozen(contrib.prodigy(), f, stacked=stacked) for f in ("layers/0", False))
    with pytest.raises(ValueError, match=r"does not know .*ProdigyState"):
        od.migrate_state(train_steps(old, params)[1], new, params)


@pytest.mark.parametrize(
    "tx",
    [
        contrib.ademamix(lambda _: 1e-3, alpha=optax.linear_schedule(0, 5, 100)),
        contrib.simplified_ademamix(lambda _: 1e-3),
        wrap_in_custom_state(optax.sgd(lambda _: 0.1)),
    ],
)
def test_rescale_names_count_that_step_cannot_set(tx):
    with pytest.raises(ValueError, match="cannot set the count of"):
        od.rescale(tx.init(PARAMS), step=1000)


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax.masked(od.finetune(1.0), True), optax.masked(od.rescalable(), True)),
        optax.chain(od.finetune(1.0), optax.masked(od.rescalable(), od.select("backbone"))),
        wrap_in_custom_state(od.finetune(1.0)),
    ],
)
def test_rescale_raises_if_scale_may_not_apply_once(tx):
    with pytest.raises(ValueError, match=r"would not scale the updates of .* exactly once"):
        od.rescale(tx.init(PARAMS), lr_scale=0.1)


@pytest.mark.parametrize("tx", [optax.rprop(1e-2), optax.adadelta(1.0), UNKNOWN["homemade"]])
def test_describe_reports_nan_if_rate_depends_on_saved_arrays(tx):
    with pytest.warns(UserWarning, match="cannot be measured"):
        rates = od.layer_rates(tx, train_steps(tx, PARAMS)[1], PARAMS, LABELS)
    assert np.isnan(list(rates.values())).all()


@pytest.mark.parametrize(
    ("b1", "zero_gradient_steps", "restarts"), [(0.9, 150, True), (0.5, 20, False), (0, 1, False)]
)
def test_migrate_state_restarts_and_logs_row_only_after_long_pause(
    b1, zero_gradient_steps, restarts, caplog
):
    params, tx = {"embed": jnp.ones((3, 8))}, od.finetune(1e-3, b1=b1)
    grads = [params] * 20 + [{"embed": params["embed"].at[0].set(0)}] * zero_gradient_steps
    state = train_steps(tx, params, grads)[1]
    nu = optax.tree.get(od.migrate_state(state, tx, params), "nu")["embed"]
    assert (not nu[0].any(), "restarts Adam" in caplog.text) == (restarts, restarts)


def test_migrate_state_does_not_treat_weight_decay_count_as_step():
    """It is 0 in a state that Optax 0.2.6 saved."""
    old = optax.adamw(0.1, weight_decay=lambda _: 0.1)
    adam, decay, rate = train_steps(old, PARAMS, 5)[1]
    saved = adam, decay._replace(count=jnp.int32(0)), rate
    assert od.migrate_state(saved, od.finetune(0.1), PARAMS).count == 5
