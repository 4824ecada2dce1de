"""Saves states with each library that users save them with, for tests/release/test_upgrade.py.

Usage, with a release installed: python -m scripts.make_checkpoints tests/data/format_N

Files that exist are left alone: they stand for users' checkpoints.
"""

import pathlib
import shutil
import sys
import tempfile

import equinox
import flax.serialization
import jax
import optax
import orbax.checkpoint as ocp

import optax_discriminative as od
from scripts.make_format_files import FROZEN, RATE, STACKED, make_bfloat16_snapshot

ARCHIVE = "checkpoints.zip"


def optimizers(**options: object) -> dict[str, optax.GradientTransformation]:
    """The shortest calls of release 0.3.0. `options` go to each `finetune`."""
    towards_initial = od.finetune(
        RATE, direction=optax.scale_by_adam(), weight_decay=0.5, decay_to="initial", **options
    )
    parts = {"head": towards_initial, "layers": od.lars(RATE, stacked=STACKED)}
    parts["embed"] = optax.adam(RATE)
    labels = od.label_by_path({name: name for name in parts})
    return {
        "finetune": od.finetune(RATE, layer_decay=0.5, frozen=FROZEN, stacked=STACKED, **options),
        "lamb": od.lamb(RATE, weight_decay=0.1, stacked=STACKED),
        "partition": optax.chain(optax.clip(0.5), optax.partition(parts, labels)),
    }


def save(name: str, tx: optax.GradientTransformation, directory: pathlib.Path) -> None:
    snapshot = make_bfloat16_snapshot(tx)
    (directory / f"{name}.msgpack").write_bytes(flax.serialization.to_bytes(snapshot))
    equinox.tree_serialise_leaves(directory / f"{name}.eqx", jax.device_put(snapshot["state"]))
    with ocp.StandardCheckpointer() as saver:
        saver.save(directory / name, snapshot["state"])


def main(directory: str) -> None:
    archive = pathlib.Path(directory, ARCHIVE).resolve()
    if archive.exists():
        return
    with tempfile.TemporaryDirectory() as scratch:
        for name, tx in optimizers().items():
            save(name, tx, pathlib.Path(scratch))
        for file in pathlib.Path(scratch).rglob("commit_success.txt"):
            file.write_text("")  # It would name this machine's directory.
        shutil.make_archive(str(archive.with_suffix("")), "zip", scratch)


if __name__ == "__main__":
    main(*sys.argv[1:])
