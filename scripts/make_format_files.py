"""Saves a small state of each stateful transformation into a directory, for tests/release.

Files that exist are left alone: they stand for users' checkpoints. Each case is today's spelling of
the optimizer that saved its file.
"""

import functools
import pathlib
import pickle
import sys

import flax.serialization
import jax
import numpy as np
import optax

import optax_discriminative as od

RATE, STACKED = optax.linear_schedule(0.5, 0.1, 10), {"layers": 0}
DEPTH = od.label_by_depth(stacked=STACKED)
CASES = {
    "scale_by_layer_mult": od.scale_by_layer_mult({"head": RATE}),
    "layerwise_decay": od.layerwise_decay(RATE, DEPTH),
    "with_frozen": od.with_frozen(optax.adam(RATE), ["embed", "layers/[:1]"], stacked=STACKED),
    "train_between": od.train_between({"embed": (2, None)}, warmup_steps=4),
    "gradual_unfreeze": od.gradual_unfreeze(2, DEPTH),
    "per_layer": od.per_layer(optax.adafactor(RATE, min_dim_size_to_factor=2), STACKED),
    "rescalable": optax.chain(optax.sgd(RATE), od.rescalable()),
    "finetune": od.finetune(RATE, layer_decay=0.5, frozen="embed", clip_norm=1.0, stacked=STACKED),
    "finetune_unfrozen": od.finetune(RATE, stacked=STACKED),
    "finetune_lion": od.finetune(RATE, direction=optax.scale_by_lion(), stacked=STACKED),
    "lars_velocity": od.lars(RATE, 0.1, stacked=STACKED),
    "lars_momentum": od.lars(RATE, 0.1, variant="timm", stacked=STACKED),
    "lamb": od.lamb(RATE, weight_decay=0.1, stacked=STACKED),
}
FROZEN = ["embed", "layers/[:1]"]
# From format 2 on, states are saved for bfloat16 weights and between two micro-batches.
LARGE_CASES = {
    "with_frozen_compact": od.with_frozen(
        od.lamb(RATE, stacked=STACKED), FROZEN, stacked=STACKED, compact=True
    ),
    "with_frozen_many_rows": od.with_frozen(
        optax.sgd(RATE, 0.9),
        {"embed": np.arange(20)[:, None] % 2 == 0, "layers": True, "head": False},
        compact=True,
    ),
    "round_updates_kahan": optax.chain(optax.sgd(1e-3), od.round_updates()),
    "round_updates_stochastic": optax.chain(
        optax.sgd(1e-3), od.round_updates("stochastic", seed=1)
    ),
    "finetune_large": od.finetune(
        RATE,
        frozen=FROZEN,
        stacked=STACKED,
        mu_dtype="bfloat16",
        accumulate=2,
        compact=True,
    ),
}


def _with_batch_weights(tx: optax.GradientTransformation) -> optax.GradientTransformation:
    return optax.GradientTransformation(tx.init, functools.partial(tx.update, batch_weight=3.0))


FORMAT_3_CASES = {
    "lamb_with_stages": od.lamb(RATE, frozen=FROZEN, stacked=STACKED, accumulate=2, compact=True),
    "lars_with_stages": od.lars(RATE, 0.1, layer_decay=0.5, frozen="embed", stacked=STACKED),
    "round_updates_exact": optax.chain(optax.sgd(1e-3), od.round_updates("exact")),
    "accumulate": od.accumulate(optax.adam(RATE), 2),
    "finetune_to_initial": od.finetune(
        RATE, weight_decay=0.5, decay_to="initial", frozen=FROZEN, stacked=STACKED, compact=True
    ),
    "finetune_weighted": _with_batch_weights(
        od.finetune(
            RATE,
            frozen=FROZEN,
            stacked=STACKED,
            accumulate=2,
            compact=True,
            rounding="exact",
            weigh_batches=True,
            record=True,
        )
    ),
}
FORMAT_4_CASES = {
    "finetune_to_initial": od.finetune(RATE, weight_decay=0.5, decay_to="initial", frozen=FROZEN),
    "lamb": od.lamb(RATE, frozen=FROZEN),
    "lars": od.lars(RATE),
    "finetune_averaged": od.finetune(RATE, frozen=FROZEN, ema=0.9, accumulate=2),
    "muon": od.muon(RATE, frozen=FROZEN, windows=od.gradual_unfreeze(2)),
}
BFLOAT16_CASES = {"format_2": LARGE_CASES, "format_3": FORMAT_3_CASES, "format_4": FORMAT_4_CASES}


def waves(phase: float, rows: int = 4) -> dict:
    def wave(*shape: int) -> np.ndarray:
        return np.sin(phase * np.arange(1, np.prod(shape) + 1), dtype=np.float32).reshape(shape)

    layers = {"kernel": wave(2, 3, 3), "bias": wave(2, 3)}
    return {"embed": {"embedding": wave(rows, 3)}, "layers": layers, "head": {"kernel": wave(3, 2)}}


def make_bfloat16_waves(phase: float) -> dict:
    return jax.tree.map(lambda x: x.astype(jax.numpy.bfloat16), waves(phase, rows=20))


GRADIENTS = waves(0.7)


def snapshot(name: str) -> dict:
    params, tx = waves(1.0), CASES[name]
    first = CASES[name.removesuffix("_unfrozen")]
    state = first.init(params)
    for step in range(3):
        if step == 2 and first is not tx:
            state, first = od.migrate_state(state, tx, params), tx
        updates, state = first.update(waves(step + 2.0), state, params)
        params = optax.apply_updates(params, updates)
    if name in ("rescalable", "finetune"):
        state = od.rescale(state, lr_scale=0.5, weight_decay=0.2 if name == "finetune" else None)
    next_update, _ = tx.update(GRADIENTS, state, params)
    return jax.device_get({"params": params, "state": state, "next_update": next_update})


def make_bfloat16_snapshot(tx: optax.GradientTransformation) -> dict:
    params = make_bfloat16_waves(1.0)
    state = tx.init(params)
    for step in range(3):
        updates, state = tx.update(make_bfloat16_waves(step + 2.0), state, params)
        params = optax.apply_updates(params, updates)
    next_update, _ = tx.update(make_bfloat16_waves(0.7), state, params)
    return jax.device_get({"params": params, "state": state, "next_update": next_update})


def main(directory: str) -> None:
    root = pathlib.Path(directory)
    root.mkdir(parents=True, exist_ok=True)
    if root.name in BFLOAT16_CASES:
        snapshots = {
            name: make_bfloat16_snapshot(tx) for name, tx in BFLOAT16_CASES[root.name].items()
        }
    else:
        snapshots = {name: snapshot(name) for name in CASES}
    contents = {f"{name}.msgpack": flax.serialization.to_bytes(x) for name, x in snapshots.items()}
    pickled = {name for file in root.glob("*.pickle") for name in pickle.loads(file.read_bytes())}
    for name in snapshots.keys() - pickled:
        contents[f"{name}.pickle"] = pickle.dumps({name: snapshots[name]}, protocol=4)
    for name, content in contents.items():
        if not (root / name).exists():
            (root / name).write_bytes(content)


if __name__ == "__main__":
    main(*sys.argv[1:])
