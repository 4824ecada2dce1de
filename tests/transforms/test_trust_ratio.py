import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.linalg import norm

import optax_discriminative as od
from tests.helpers import assert_close, compute_update, make_small_vit, sample_like

W = {"a": jnp.array([3.0, 0.0]), "b": jnp.array([0.0, 4.0])}
U = {"a": jnp.array([0.6, 0.0]), "b": jnp.array([0.0, 0.1])}


@pytest.mark.parametrize("args", [(), (2.0,), (0.0, 0.01), (0.5, 0.1, 0.3)])
def test_trust_ratio_equals_optax(args):
    params = make_small_vit() | {
        "zero": jnp.zeros(3),
        "unchanged": jnp.ones(3),
        "scalar": jnp.float32(2),
    }
    grads = sample_like(params, 1) | {"unchanged": jnp.zeros(3)}
    expected = compute_update(optax.scale_by_trust_ratio(*args), params, grads)
    assert_close(compute_update(od.scale_by_trust_ratio(*args), params, grads), expected)


@pytest.mark.parametrize(
    ("options", "a", "b"),
    [
        ({"weight_decay": 0.1, "eps": 0.5}, 3 / (0.6 + 0.3 + 0.5), 4 / (0.1 + 0.4 + 0.5)),
        ({"max_ratio": 10}, 5, 10),
        ({"mask": "a"}, 5, 1),
        ({"labels": "together"}, 5 / 0.37**0.5, 5 / 0.37**0.5),
        ({"labels": "together", "mask": "a"}, 5, 1),
    ],
)
def test_trust_ratio_matches_reference(options, a, b):
    assert_close(
        compute_update(od.scale_by_trust_ratio(**options), W, U), {"a": a * U["a"], "b": b * U["b"]}
    )


def test_trust_ratio_does_not_overflow_in_float16():
    params, grads = (jnp.full((1024, 1024), value, jnp.float16) for value in (0.5, 0.01))
    assert (compute_update(od.scale_by_trust_ratio(), params, grads) == 0.5).all()


@pytest.mark.parametrize("shape", [(4_000_000,), (2, 2_000_000), (1000, 4000), (2_000_000, 2)])
def test_trust_ratio_is_accurate_for_large_leaves(shape):
    params, grads = sample_like(jnp.empty(shape)), jnp.full(shape, 0.1)
    expected = norm(np.asarray(params, np.float64)) / np.sqrt(params.size)
    assert compute_update(od.scale_by_trust_ratio(), params, grads).max() == pytest.approx(
        expected, rel=3e-5
    )


def test_trust_ratio_is_differentiable_at_zero():
    tx = od.scale_by_trust_ratio()
    derivative = jax.grad(lambda w, u: tx.update(u, tx.init(w), w)[0].sum(), (0, 1))
    zeros, ones = jnp.zeros((2, 2)), jnp.ones((2, 2))
    assert_close(derivative(zeros, zeros), (zeros, ones))
    assert_close(derivative(ones, 3 * ones), (ones, zeros))


def test_trust_ratio_raises_for_missing_parameters_or_unbound_axis():
    with pytest.raises(ValueError, match="needs the parameters"):
        od.scale_by_trust_ratio().update(U, optax.EmptyState())
    with pytest.raises(ValueError, match="leave `axis_name` out"):
        compute_update(od.scale_by_trust_ratio(axis_name="model"), W, U)
