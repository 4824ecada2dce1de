"""Saves half-trained Keras models into a directory, for tests/with_keras/test_saving.py.

Usage: KERAS_BACKEND=jax python -m scripts.make_keras_files tests/data/format_N

Each comes with the weights after one more epoch, and the gradients of that epoch. Existing files
are not rewritten: they represent users' models.
"""

import pathlib
import sys

import jax
import keras
import numpy as np

import optax_discriminative as od
from optax_discriminative import keras as odk

X = np.sin(np.arange(64, dtype=np.float32)).reshape(16, 4)
RATE = keras.optimizers.schedules.CosineDecay(0.05, 20)
TIMED = {"head_mult": 2.0, "windows": od.gradual_unfreeze(3), "skip_nonfinite": 2}
# The dtype of the weights, and the optimizer for a model.
CASES = {
    "Finetune": ("float32", lambda model: odk.Finetune(model, RATE, accumulate=3, **TIMED)),
    "Finetune_bfloat16": ("bfloat16", lambda model: odk.Finetune(model, RATE, use_ema=True)),
    "Layerwise_bfloat16": (
        "bfloat16",
        lambda model: odk.Layerwise(model, keras.optimizers.AdamW(RATE), layer_decay=0.5, **TIMED),
    ),
}


def after_an_epoch(model: keras.Model) -> list[np.ndarray]:
    model.fit(X, X[:, :2], batch_size=4, shuffle=False, verbose=0)
    return [np.asarray(weights, np.float32) for weights in model.get_weights()]


def record_gradients(model: keras.Model) -> list[np.ndarray]:
    """Trains for an epoch, and returns each variable's gradients, stacked over the steps."""
    steps = []
    apply = model.optimizer.stateless_apply

    def append_step(*grads: jax.Array) -> None:
        steps.append([np.asarray(grad) for grad in grads])

    def record_and_apply(state: list, grads: list, variables: list) -> tuple[list, list]:
        jax.debug.callback(append_step, *(grad.astype("float32") for grad in grads))
        return apply(state, grads, variables)

    vars(model.optimizer)["stateless_apply"] = record_and_apply  # Layerwise forwards `setattr`.
    after_an_epoch(model)
    return [np.stack(grads) for grads in zip(*steps, strict=True)]


def save(name: str, directory: pathlib.Path) -> None:
    dtype, optimizer_for = CASES[name]
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(width, "tanh", dtype=dtype) for width in (4, 4, 2)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    layers[1].lr_mult = 0.3
    model.compile(optimizer_for(model), "mse")
    after_an_epoch(model)
    model.save(directory / f"{name}.keras")
    np.savez(directory / f"{name}_after_an_epoch.npz", *after_an_epoch(model))


def main(directory: str) -> None:
    for name in CASES:
        if not pathlib.Path(directory, f"{name}.keras").exists():
            save(name, pathlib.Path(directory))
        if not (path := pathlib.Path(directory, f"{name}_gradients.npz")).exists():
            model = keras.saving.load_model(pathlib.Path(directory, f"{name}.keras"))
            np.savez(path, *record_gradients(model))


if __name__ == "__main__":
    main(*sys.argv[1:])
