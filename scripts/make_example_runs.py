"""Saves short runs of the installed example into a directory, for tests/examples/test_saved_run.py.

Usage: python -m scripts.make_example_runs tests/data/format_N

Files that exist are left alone: they stand for users' runs.
"""

import contextlib
import json
import pathlib
import shutil
import sys
import tempfile

import numpy as np
import safetensors.numpy

from optax_discriminative.examples import finetune_vit

DATA = pathlib.Path(__file__).resolve().parents[1] / "tests" / "data"
RESUMED_LOSSES = "losses_when_resumed_to_8.json"
_LARGE = "--scan --frozen embeddings blocks/[:1] --accumulate 2 --param-dtype bfloat16"
# The flags of each run, by the directory of its format.
RUNS = {
    "format_1": {
        "example_run": "--lr 0.003 --frozen embeddings",
        "example_run_lars": "--optimizer lars --frozen embeddings --lr-scale 0.5",
    },
    "format_2": {
        "example_run": f"--lr 0.003 {_LARGE}",
        "example_run_lamb": f"--optimizer lamb --lr-scale 0.5 {_LARGE}",
        "example_run_lars": "--optimizer lars --param-dtype bfloat16 --rounding stochastic",
    },
    "format_3": {
        "example_run": f"--head-mult 10 --rounding exact {_LARGE}",
        "example_run_lamb": "--optimizer lamb --frozen embeddings --lr-scale 0.5",
    },
    "format_4": {
        "example_run": f"--ema 0.9 {_LARGE}",
        "example_run_lamb": "--optimizer lamb --frozen embeddings --lr-scale 0.5",
    },
}


def write_tiny_model(kind: str, directory: pathlib.Path) -> None:
    """Writes a model that scripts/make_tiny_vits.py saved, as `transformers` would."""
    saved = dict(np.load(DATA / f"tiny_{kind}.npz"))
    directory.mkdir()
    (directory / "config.json").write_text(str(saved.pop("config")))
    weights = {name: x for name, x in saved.items() if "." in name}
    safetensors.numpy.save_file(weights, directory / "model.safetensors")


def save_run(flags: str, archive: pathlib.Path) -> None:
    """Archives a run of 4 steps, with the losses that it gives when it is resumed to 8."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_tiny_model("dinov2", pathlib.Path("dinov2"))
        start = ["--out", "run", "--model", "dinov2", "--steps", "4", *flags.split()]
        assert finetune_vit._main(start) == 0
        shutil.copytree("run", "resumed")
        assert finetune_vit._main(["--out", "resumed", "--resume", "--steps", "8"]) == 0
        losses = json.loads(pathlib.Path("resumed/metrics.json").read_text())["losses"]
        pathlib.Path("run", RESUMED_LOSSES).write_text(json.dumps(losses))
        # The archive must name no machine: the logs do, and so do absolute paths.
        shutil.copytree("run", "kept", ignore=shutil.ignore_patterns("*.png", "tensorboard"))
        for pattern in ("*.json", "checkpoints/*/notes/metadata", "**/commit_success.txt"):
            for file in pathlib.Path("kept").glob(pattern):
                file.write_text(file.read_text().replace(f"{pathlib.Path.cwd()}/", ""))
        shutil.make_archive(str(archive.with_suffix("")), "zip", "kept")


def main(directory: str) -> None:
    root = pathlib.Path(directory).resolve()
    for name, flags in RUNS[root.name].items():
        archive = root / f"{name}.zip"
        if not archive.exists():
            save_run(flags, archive)


if __name__ == "__main__":
    main(*sys.argv[1:])
