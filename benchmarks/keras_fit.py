"""Times a step of Keras's `fit` on a small transformer, under our optimizers and Keras's own."""

import os
import statistics
import time
from collections.abc import Callable

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np
from keras import layers, optimizers

import optax_discriminative as od
from benchmarks.common import print_table
from optax_discriminative import keras as odk

BLOCKS, FROZEN, WIDTH, TOKENS, BATCH = 8, 6, 192, 32, 4
STEPS, ROUNDS, COMPILATIONS = 8, 15, 3
RATE, DECAY = 1e-4, 0.75


def transformer() -> keras.Model:
    x = inputs = keras.Input((TOKENS, 48))
    x = layers.Dense(WIDTH, name="embed")(x)
    for i in range(BLOCKS):
        y = layers.LayerNormalization(name=f"block{i}_norm1")(x)
        x += layers.MultiHeadAttention(3, WIDTH // 3, name=f"block{i}_attention")(y, y)
        y = layers.LayerNormalization(name=f"block{i}_norm2")(x)
        y = layers.Dense(4 * WIDTH, "gelu", name=f"block{i}_up")(y)
        x += layers.Dense(WIDTH, name=f"block{i}_down")(y)
    return keras.Model(inputs, layers.Dense(1, name="head")(keras.ops.mean(x, 1)))


def adamw(model: keras.Model) -> keras.Optimizer:
    return optimizers.AdamW(RATE, 0.05)


def one_for_each_depth(model: keras.Model) -> keras.Optimizer:
    patterns = ["embed/.*", *(f"block{i}_.*" for i in range(BLOCKS))]
    rates = {pattern: RATE * DECAY ** (BLOCKS + 1 - i) for i, pattern in enumerate(patterns)}
    by_path = {pattern: optimizers.AdamW(rate, 0.05) for pattern, rate in rates.items()}
    return optimizers.MultiOptimizer(optimizers.OptimizerMap(adamw(model), by_path))


def not_trainable(model: keras.Model) -> keras.Optimizer:
    lower = ("embed", *(f"block{i}_" for i in range(FROZEN)))
    for layer in model.layers:
        layer.trainable = not layer.name.startswith(lower)
    return adamw(model)


def finetune(model: keras.Model) -> keras.Optimizer:
    return odk.Finetune(model, RATE, weight_decay=0.05, layer_decay=DECAY)


def layerwise(model: keras.Model) -> keras.Optimizer:
    return odk.Layerwise(model, adamw(model), layer_decay=DECAY)


def frozen(model: keras.Model) -> keras.Optimizer:
    return odk.Finetune(model, RATE, weight_decay=0.05, frozen=od.below_depth(FROZEN + 1))


# Each optimizer, and the peer that it is compared with.
OPTIMIZERS: dict[str, tuple[Callable[[keras.Model], keras.Optimizer], str]] = {
    "AdamW": (adamw, "AdamW"),
    "Finetune": (finetune, "AdamW"),
    "Layerwise": (layerwise, "AdamW"),
    "MultiOptimizer": (one_for_each_depth, "AdamW"),
    "trainable=False": (not_trainable, "trainable=False"),
    "frozen=": (frozen, "trainable=False"),
}


def seconds_to_fit(model: keras.Model, steps: int) -> float:
    x = np.random.default_rng(0).normal(size=(steps * BATCH, TOKENS, 48)).astype(np.float32)
    start = time.perf_counter()
    model.fit(x, x[:, 0, :1], BATCH, verbose=0)
    return time.perf_counter() - start


def main() -> None:
    models: dict[str, keras.Model] = {}
    starts, steps = ({name: [] for name in OPTIMIZERS} for _ in range(2))
    for _ in range(COMPILATIONS):
        for name, (make, _) in OPTIMIZERS.items():
            model = models[name] = transformer()
            start = time.perf_counter()
            model.compile(make(model), "mse")
            seconds_to_fit(model, 1)
            starts[name].append(time.perf_counter() - start)
    for _ in range(ROUNDS):
        for name, model in models.items():
            steps[name].append(seconds_to_fit(model, STEPS) / STEPS)

    def over(times: dict[str, list[float]], name: str, peer: str) -> str:
        return f"{statistics.median(np.divide(times[name], times[peer])):.2f}"

    rows = [
        {
            "optimizer": name,
            "peer": peer,
            "step, ms": f"{statistics.median(steps[name]) * 1e3:.0f}",
            "over the peer's": over(steps, name, peer),
            "first step, s": f"{statistics.median(starts[name]):.1f}",
            "over the peer's first": over(starts, name, peer),
        }
        for name, (_, peer) in OPTIMIZERS.items()
    ]
    print_table(f"A step of fit in Keras {keras.__version__}", rows)


if __name__ == "__main__":
    main()
