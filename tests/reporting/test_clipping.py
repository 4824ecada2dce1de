"""`describe` leaves out clipping by the gradients' norm, however it is written."""

import math

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_discriminative as od

pytestmark = pytest.mark.every_case

PARAMS = {"backbone": jnp.ones((4, 4)), "head": jnp.ones((4, 4))}
NORMS = {
    "optax": optax.tree.norm,
    "of norms": lambda g: jnp.linalg.norm(jnp.stack([jnp.linalg.norm(x) for x in g.values()])),
    "vdot": lambda g: sum(jnp.vdot(x, x) for x in g.values()) ** 0.5,
}
FACTORS = {
    "minimum": lambda n: jnp.minimum(1.0, 0.5 / (n + 1e-6)),
    "maximum": lambda n: 0.5 / jnp.maximum(n, 0.5),
    "clip": lambda n: jnp.clip(0.5 / n, 0.0, 1.0),
    "where": lambda n: jnp.where(n > 0.5, 0.5 / n, 1.0),
    "cond": lambda n: jax.lax.cond(n <= 0.5, lambda: 1.0, lambda: 0.5 / n),
    "guarded": lambda n: 1 / jnp.maximum(1.0, jnp.maximum(n, 1e-8) / 0.5),
}


def make_scaling(factor):
    return optax.stateless(lambda g, _: jax.tree.map(lambda x: x * factor(g), g))


def measure_rate(tx, params=PARAMS, **options):
    return od.describe(tx, params, **options).rows[0].lr


@pytest.mark.parametrize(
    ("norm", "factor"),
    [*(("optax", f) for f in FACTORS), *((n, "minimum") for n in list(NORMS)[1:])],
)
def test_describe_reports_rate_of_unclipped_gradients(norm, factor):
    tx = optax.chain(make_scaling(lambda g: FACTORS[factor](NORMS[norm](g))), optax.sgd(0.1))
    assert measure_rate(tx) == pytest.approx(0.1)
    assert measure_rate(tx, {"only": PARAMS["head"]}) == pytest.approx(0.1)


def test_describe_ignores_clipping_in_wrappers_and_at_later_steps():
    clip = make_scaling(lambda g: FACTORS["clip"](optax.tree.norm(g)))
    sgd = optax.sgd(lambda step: 0.1 * jnp.clip(step / jnp.float32(10), 0.0, 1.0))
    tx = optax.apply_if_finite(od.accumulate(optax.chain(clip, sgd), 2), 1)
    assert measure_rate(tx, step=12) == pytest.approx(0.05)
    state = od.rescale(tx.init(PARAMS), step=3)
    assert od.layer_rates(tx, state, PARAMS, "all")["all"] == pytest.approx(0.03)


def test_describe_applies_elementwise_clip_to_unit_gradient():
    largest = make_scaling(lambda g: FACTORS["minimum"](jnp.max(jnp.abs(g["head"]))))
    for clip in (largest, optax.clip(0.5)):
        assert measure_rate(optax.chain(clip, optax.sgd(0.1))) == pytest.approx(0.05, 1e-4)


@pytest.mark.parametrize("limit", [1e-3, 1.0, 1e3])
def test_describe_is_independent_of_clipping_threshold(limit):
    assert measure_rate(
        optax.chain(optax.clip_by_global_norm(limit), optax.sgd(0.1))
    ) == pytest.approx(0.1)


def test_describe_does_not_treat_division_guard_as_clipping():
    normalise = make_scaling(lambda g: 1 / jnp.maximum(optax.tree.norm(g), 1e-8))
    assert math.isnan(measure_rate(optax.chain(normalise, optax.sgd(0.1))))


@pytest.mark.parametrize("make", [optax.adam, optax.sign_sgd, optax.lion, optax.lamb, od.finetune])
def test_describe_reports_nan_for_size_dependent_update_clipping(make):
    large = {name: jax.ShapeDtypeStruct((4096, 4096), jnp.float32) for name in PARAMS}
    tx = optax.chain(make(1e-3), optax.clip_by_global_norm(1.0))
    for wrapped in (tx, optax.MultiSteps(tx, 2)):
        assert math.isnan(measure_rate(wrapped, large))
    first = optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1.0), make(1e-3)), 2)
    assert measure_rate(first, large) == pytest.approx(1e-3, 1e-3)


def test_describe_reports_multiplier_normalized_at_later_step():
    tx = optax.chain(od.scale_by_layer_mult({"backbone": 0.1}), optax.radam(1e-3))
    assert [warning.code for warning in od.describe(tx, PARAMS).warnings] == ["no-effect"]
