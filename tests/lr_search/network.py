"""A small network that is pretrained on digits, and a task for it: the same digits, upside down."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

from tests.helpers import optimized_jit

WIDTH, TRAIN, STEPS = 40, 1200, 60
_digits, _order = load_digits(), np.random.default_rng(3).permutation(1797)
UPRIGHT, LABELS = np.float32(_digits.images[_order] / 16), np.int32(_digits.target[_order])
IMAGES = UPRIGHT[:, ::-1, ::-1]


def compute_logits(params, images, scale=1.0):
    def layer(x, w):
        return x + jax.nn.gelu(x @ w["kernel"] + w["bias"]), None

    x = images.reshape(len(images), -1) @ params["embed"]["kernel"]
    if "kernel" in params["layers"]:
        x, _ = jax.lax.scan(layer, x, params["layers"])
    else:
        x = functools.reduce(lambda x, w: layer(x, w)[0], params["layers"].values(), x)
    return scale * x @ params["head"]["kernel"] + params["head"]["bias"]


def compute_loss(params, batch, scale=1.0):
    images, labels = batch
    scores = jnp.float32(compute_logits(params, images, scale))
    return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()


def sample_batches(count=100, seed=0, size=32, images=IMAGES):
    chosen = np.random.default_rng(seed).integers(TRAIN, size=(count, size))
    return [(images[i], LABELS[i]) for i in chosen]


def train_network(tx, params, data, scale=1.0):
    def step(current, batch):
        updates, state = tx.update(
            jax.grad(compute_loss)(current[0], batch, scale), current[1], current[0]
        )
        return (optax.apply_updates(current[0], updates), state), None

    return jax.lax.scan(step, (params, tx.init(params)), data)[0][0]


def stack_batches(data):
    return jax.tree.map(lambda *xs: np.stack(xs), *data)


@functools.cache
def make_pretrained():
    """Its head is new, and all zeros."""
    rng = np.random.default_rng(0)

    def dense(rows, columns):
        kernel = np.float32(rng.normal(size=(rows, columns)) / rows**0.5)
        return {"kernel": kernel, "bias": np.zeros(columns, np.float32)}

    params = {
        "embed": {"kernel": dense(64, WIDTH)["kernel"]},
        "layers": {str(i): dense(WIDTH, WIDTH) for i in range(2)},
        "head": dense(WIDTH, 10),
    }
    params = train_network(
        optax.adam(3e-3), params, stack_batches(sample_batches(300, images=UPRIGHT))
    )
    return params | {"head": jax.tree.map(jnp.zeros_like, params["head"])}


@optimized_jit
def measure_accuracy(params, rate, head_rate, decay, scale):
    """Held-out accuracy in percent, as the mean of three runs with Optax's transformations."""
    shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, STEPS // 10, STEPS)
    rates = {"embed": rate * decay**3, "0": rate * decay**2, "1": rate * decay, "head": head_rate}
    labels = {"embed": "embed", "layers": {"0": "0", "1": "1"}, "head": "head"}
    transforms = {k: optax.chain(optax.adam(shape), optax.scale(x)) for k, x in rates.items()}

    def run(data):
        tuned = train_network(optax.partition(transforms, labels), params, data, scale)
        return jnp.mean(compute_logits(tuned, IMAGES[TRAIN:], scale).argmax(-1) == LABELS[TRAIN:])

    runs = stack_batches([stack_batches(sample_batches(STEPS, seed)) for seed in (1, 2, 3)])
    return 100 * jax.lax.map(run, runs).mean()
