import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.linalg import norm

import optax_discriminative as od
from tests.helpers import (
    assert_close,
    compute_update,
    fill_like,
    make_small_vit,
    sample_gradients,
    sample_like,
    train_steps,
    train_unfused,
)

VARIANTS = ["paper", "timm", "optax", "mae"]
W = sample_like(jnp.ones((6, 5)))


def get_learning_rate(step):
    return 0.3 / (1 + step) ** 2


def run_reference_lars(w, grads, variant, nesterov=False, clip=False, wd=0.1, c=0.05, eps=0.01):
    w, v = np.asarray(w, np.float64), 0.0
    for step, g in enumerate(np.asarray(grads, np.float64)):
        lr, d = get_learning_rate(step), g + wd * w
        r = (
            c
            * norm(w)
            / ((norm(g) + wd * norm(w) if variant in ("paper", "timm") else norm(d)) + eps)
        )
        r = min(r / lr, 1) if clip else r
        inside, outside = (lr, 1) if variant in ("paper", "optax") else (1, lr)
        v = 0.9 * v + inside * r * d
        w = w - outside * (inside * r * d + 0.9 * v if nesterov else v)
    return w


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("options", [{}, {"nesterov": True}, {"clip": True}])
def test_lars_matches_reference_under_schedule(variant, options):
    tx = od.lars(
        get_learning_rate, 0.1, variant=variant, trust_coefficient=0.05, eps=0.01, **options
    )
    grads = sample_gradients(W, 6)
    assert_close(train_steps(tx, W, grads)[0], run_reference_lars(W, grads, variant, **options))


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("mask", [True, od.weight_decay_mask()])
def test_lars_optax_variant_equals_optax_lars(nesterov, mask):
    params, shared = (
        make_small_vit(1) | {"zero": jnp.zeros((2, 2))},
        {"trust_coefficient": 0.1, "nesterov": nesterov},
    )
    actual = od.lars(
        get_learning_rate, 0.1, variant="optax", adapt_mask=True if mask is True else None, **shared
    )
    expected = optax.lars(
        get_learning_rate, 0.1, weight_decay_mask=mask, trust_ratio_mask=mask, **shared
    )
    assert_close(train_steps(actual, params, 5)[0], train_unfused(expected, params, 5))


@pytest.mark.parametrize(
    "options", [{}, {"b1": 0.5, "b2": 0.9, "eps": 0.1}, {"b1": 0.0, "b2": 0.0}]
)
def test_lamb_equals_optax_lamb(options):
    params = make_small_vit(1) | {"zero": jnp.zeros((2, 2))}
    actual = od.lamb(get_learning_rate, weight_decay=0.1, adapt_mask=True, **options)
    expected = optax.lamb(get_learning_rate, weight_decay=0.1, **options)
    assert_close(train_steps(actual, params, 5)[0], train_unfused(expected, params, 5))


def test_lamb_caps_trust_ratio():
    assert_close(
        compute_update(od.lamb(0.1, max_ratio=10), fill_like(W, 100.0)),
        fill_like(W, -1.0),
        rtol=1e-4,
    )


def test_lamb_updates_zero_bias_like_adam():
    params = {"bias": jnp.zeros(4), "kernel": W}
    actual, adam = (
        train_steps(tx, params, 20)[0] for tx in (od.lamb(0.01, weight_decay=0.1), optax.adam(0.01))
    )
    assert_close(actual["bias"], adam["bias"])


@pytest.mark.parametrize("variant", VARIANTS)
def test_trust_ratio_is_1_for_zero_norm(variant):
    zero, tx = jnp.zeros_like(W), od.lars(0.5, variant=variant)
    assert_close(compute_update(tx, zero, W), -0.5 * W)
    assert_close(compute_update(tx, W, zero), zero)
    assert_close(compute_update(od.lars(0.0, variant=variant, clip=True), W, W), zero)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_lars_and_lamb_handle_large_half_precision_leaves(variant, dtype):
    w, g = (sample_like(jnp.ones((512, 512), dtype), seed, scale=10.0) for seed in (0, 1))
    tx = od.lars(
        get_learning_rate,
        0.1,
        variant=variant,
        trust_coefficient=0.05,
        eps=0.01,
        rounding="nearest",
    )
    expected = run_reference_lars(w, [g], variant) - np.asarray(w, np.float64)
    assert_close(compute_update(tx, w, g), expected, rtol=jnp.finfo(dtype).eps)


def test_lars_is_accurate_if_gradient_nearly_cancels_decay():
    w = sample_like(jnp.ones((64, 64)))
    g = -0.5 * w + 1e-5 * sample_like(w, 1)
    tx = od.lars(get_learning_rate, 0.5, variant="optax", trust_coefficient=0.05)
    expected = run_reference_lars(w, [g], "optax", wd=0.5, eps=0.0) - np.asarray(w, np.float64)
    assert_close(compute_update(tx, w, g), expected, atol=1e-8)


def test_lamb_is_accurate_if_direction_nearly_cancels_decay():
    w = -1 + 1e-3 * sample_like(jnp.ones((64, 64)))
    step = compute_update(od.lamb(0.1, weight_decay=1.0), w)
    assert norm(step) == pytest.approx(0.1 * norm(w), rel=1e-4)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: od.lars(0.1, variant="torch"), "one of"),
        (lambda: od.lars(0.1, momentum=9), "momentum"),
        (lambda: od.lars(0.1, adapt_mask="haed"), "matches no parameter"),
        (lambda: od.lamb(0.1, b2=1.0), "b2"),
        (lambda: od.lamb(-0.1), "learning_rate"),
    ],
)
def test_lars_and_lamb_invalid_arguments_raise(build, message):
    with pytest.raises(ValueError, match=message):
        build().init(make_small_vit(1))
