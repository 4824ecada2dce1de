"""The numerical promises, against NumPy, on JAX's default device and with its default settings.

`make test-device` runs this file alone, without the other tests' settings and helpers.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.linalg import norm

import optax_discriminative as od

LAYERS, WIDTH = 4, 16
SHAPES = {"embed": (24, WIDTH), "layers": (LAYERS, WIDTH, WIDTH), "head": (WIDTH, 8)}
STACKED = {"layers": 0}
MULTIPLIERS = {"embed": 0.5**5, "layers": 0.5 ** np.arange(4, 0, -1)[:, None, None], "head": 1.0}
DEPTHS = {"embed": 0, "layers": np.arange(1, 5)[:, None, None], "head": 5}
LAYER_DECAY = {"layer_decay": 0.5, "depth": DEPTHS, "stacked": STACKED}


def sample_normal(seed, scale=1.0, steps=()):
    rng = np.random.default_rng(seed)
    return {k: np.float32(scale * rng.normal(size=(*steps, *s))) for k, s in SHAPES.items()}


WEIGHTS = sample_normal(0, 0.05)


def train_steps(tx, params, grads, state=None):
    """The weights and the state after a step for each gradient, in one compiled loop."""

    def step(carry, gradient):
        updates, state = tx.update(gradient, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    state = tx.init(params) if state is None else state
    return jax.jit(lambda *carry: jax.lax.scan(step, carry, grads)[0])(params, state)


def iter_adam_directions(grads, eps=1e-8):
    mu = nu = 0.0
    for age, g in enumerate(np.float64(grads), 1):
        mu, nu = 0.9 * mu + 0.1 * g, 0.999 * nu + 0.001 * g**2
        yield mu / (1 - 0.9**age) / (np.sqrt(nu / (1 - 0.999**age)) + eps)


def run_reference_adamw(w, grads, rate, decay):
    w = np.float64(w)
    for direction in iter_adam_directions(grads):
        w = w - rate * (direction + decay * w)
    return w


def compute_layer_norms(x):
    return norm(x, axis=(-2, -1), keepdims=True)


def assert_changes_close(actual, expected, start, tolerance=1e-3):
    """The error is a small fraction of the total change of each layer."""
    error, distance = (compute_layer_norms(np.float64(x) - expected) for x in (actual, start))
    np.testing.assert_array_less(error, tolerance * distance)


def test_finetune_matches_reference():
    grads = sample_normal(1, steps=(3000,))
    tx = od.finetune(1e-3, weight_decay=0.05, wd_mask=True, clip_norm=30.0, **LAYER_DECAY)
    norms = np.sqrt(sum(np.square(np.float64(g)).reshape(3000, -1).sum(1) for g in grads.values()))
    assert norms.min() > 30
    for name, w in train_steps(tx, WEIGHTS, grads)[0].items():
        clipped = (grads[name].T * 30 / norms).T
        expected = run_reference_adamw(WEIGHTS[name], clipped, 1e-3 * MULTIPLIERS[name], 0.05)
        assert_changes_close(w, expected, WEIGHTS[name])


def test_lamb_matches_reference_in_each_layer_of_stack():
    grads = sample_normal(2, steps=(2000,))
    tx = od.lamb(1e-3, weight_decay=0.01, adapt_mask=True, stacked=STACKED)
    for name, actual in train_steps(tx, WEIGHTS, grads)[0].items():
        w = np.float64(WEIGHTS[name])
        for direction in iter_adam_directions(grads[name], eps=1e-6):
            step = direction + 0.01 * w
            w = w - 1e-3 * compute_layer_norms(w) / compute_layer_norms(step) * step
        assert_changes_close(actual, w, WEIGHTS[name])


def test_lars_matches_reference_in_each_layer_of_stack():
    grads = sample_normal(3, steps=(2000,))
    tx = od.lars(0.5, 1e-4, adapt_mask=True, stacked=STACKED)
    for name, actual in train_steps(tx, WEIGHTS, grads)[0].items():
        w, velocity = np.float64(WEIGHTS[name]), 0.0
        for g in np.float64(grads[name]):
            ratio = (
                1e-3
                * compute_layer_norms(w)
                / (compute_layer_norms(g) + 1e-4 * compute_layer_norms(w))
            )
            velocity = 0.9 * velocity + 0.5 * ratio * (g + 1e-4 * w)
            w = w - velocity
        assert_changes_close(actual, w, WEIGHTS[name])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_finetune_preserves_small_updates_of_16_bit_weights(dtype):
    params = jax.tree.map(lambda x: jnp.asarray(x, dtype), WEIGHTS)
    grads = jax.tree.map(lambda x: jnp.asarray(x + 1, dtype), sample_normal(4, steps=(5000,)))
    trained = train_steps(od.finetune(1e-5, weight_decay=0.1, wd_mask=True), params, grads)[0]
    for name, w in trained.items():
        expected = run_reference_adamw(np.float32(params[name]), np.float32(grads[name]), 1e-5, 0.1)
        half_a_gap = float(jnp.finfo(dtype).eps) / 2 * abs(expected)
        assert w.dtype == dtype
        np.testing.assert_array_less(abs(np.float32(w) - expected), half_a_gap + 2e-5)


def test_unfrozen_layers_match_reinitialized_adam():
    old, new = (
        od.finetune(1e-3, frozen=["embed", "layers/[:2]"], stacked=STACKED),
        od.finetune(1e-3),
    )
    first, second = sample_normal(5, steps=(3000,)), sample_normal(6, steps=(200,))
    params, state = train_steps(old, WEIGHTS, first)
    trained = train_steps(new, params, second, od.migrate_state(state, new, params))[0]
    for name, index in (("embed", ...), ("layers", slice(2))):
        expected = run_reference_adamw(WEIGHTS[name], second[name], 1e-3, 0.0)
        assert_changes_close(trained[name][index], expected[index], WEIGHTS[name][index])
    expected = run_reference_adamw(
        WEIGHTS["layers"], np.concatenate([first["layers"], second["layers"]]), 1e-3, 0
    )
    assert_changes_close(trained["layers"][2:], expected[2:], WEIGHTS["layers"][2:])


@pytest.mark.parametrize("make", [od.finetune, od.lamb, od.lars])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_frozen_weights_are_bitwise_unchanged(make, dtype):
    params, grads = jax.tree.map(
        lambda x: x.astype(dtype), (WEIGHTS, sample_normal(7, steps=(1000,)))
    )
    grads["embed"][:], grads["layers"][:, :2] = np.nan, np.inf
    frozen = ["embed", "layers/[:2]"]
    tx = make(0.01, weight_decay=0.1, frozen=frozen, clip_norm=1.0, stacked=STACKED)
    trained = jax.device_get(train_steps(tx, params, grads)[0])
    assert trained["embed"].tobytes() == params["embed"].tobytes()
    assert trained["layers"][:2].tobytes() == params["layers"][:2].tobytes()
    assert (compute_layer_norms(np.float32(trained["layers"] - params["layers"])[2:]) > 0).all()


def test_skip_frozen_matches_backpropagation():
    def loss(params, x):
        def layer(h, w):
            return h + jnp.tanh(h @ w), None

        h = jax.lax.scan(layer, x @ params["embed"], params["layers"])[0]
        return jnp.sum(jnp.square(h @ params["head"])) / 2

    x = np.float32(np.random.default_rng(8).normal(size=(32, 24)))
    tx = od.finetune(1e-3, frozen=["embed", "layers/[:2]"], stacked=STACKED)
    actual = jax.jit(jax.grad(od.skip_frozen(loss, tx)))(WEIGHTS, x)

    inputs = [np.float64(x) @ WEIGHTS["embed"]]
    for w in WEIGHTS["layers"]:
        inputs.append(inputs[-1] + np.tanh(inputs[-1] @ w))
    output = inputs[-1] @ WEIGHTS["head"]
    # By default, a TPU multiplies matrices in bfloat16, and a GPU in TensorFloat-32.
    tolerance = 1e-5 if jax.default_backend() == "cpu" else 2e-2
    assert_changes_close(actual["head"], inputs[-1].T @ output, 0, tolerance)
    back = output @ WEIGHTS["head"].T
    for i in (3, 2):
        inner = back * (1 - np.tanh(inputs[i] @ WEIGHTS["layers"][i]) ** 2)
        assert_changes_close(actual["layers"][i], inputs[i].T @ inner, 0, tolerance)
        back = back + inner @ WEIGHTS["layers"][i].T
    assert not np.any(actual["embed"]) and not np.any(actual["layers"][:2])


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="This is claimed only for a CPU.")
@pytest.mark.parametrize(
    "tx", [od.lars(0.1, 0.1), od.lars(0.1, 0.1, variant="optax"), od.lamb(0.1, weight_decay=0.1)]
)
def test_trust_ratio_step_does_not_copy_parameters(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = {str(i): jax.ShapeDtypeStruct((256, 512), jnp.float32) for i in range(8)}
    traced = jax.jit(step, donate_argnums=(0, 1)).lower(
        params, jax.eval_shape(tx.init, params), params
    )
    assert traced.compile().memory_analysis().temp_size_in_bytes < 2 * 8 * 256 * 512
