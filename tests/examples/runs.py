"""Functions that run the example, and to read what it wrote."""

import json
import os
import subprocess
import sys

import jax
import numpy as np
import orbax.checkpoint as ocp
from PIL import Image

from optax_discriminative.examples import finetune_vit
from tests.helpers import ROOT, assert_close

STEPS = 12


def write_images(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (9, 5), "red").save(root / name)


def run_example(out, *flags):
    return finetune_vit._main(["--out", str(out), *map(str, flags)])


def spawn_example(out, *flags, fault=None, devices=4):
    """A process of its own. `fault` contains the arguments of `tests.examples.faults`."""
    module = ["tests.examples.faults", *fault.split()] if fault else [finetune_vit.__name__]
    direct = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
    return subprocess.Popen(
        [sys.executable, "-m", *module, "--out", str(out), *map(str, flags)],
        cwd=ROOT,
        env=direct
        | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices), "TPU_SKIP_MDS_QUERY": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for_processes(*processes):
    try:
        outputs = [process.communicate(timeout=400) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [
        subprocess.CompletedProcess(process.args, process.returncode, *output)
        for process, output in zip(processes, outputs, strict=True)
    ]


def read_metrics(out):
    return json.loads((out / "metrics.json").read_text())


def list_saved_steps(out):
    return sorted(int(path.parent.name) for path in out.glob("checkpoints/*/commit_success.txt"))


def read_saved_state(out):
    """The newest state, in NumPy arrays."""
    with ocp.PyTreeCheckpointer() as checkpointer:
        path = out / "checkpoints" / str(max(list_saved_steps(out))) / "state"
        as_numpy = ocp.RestoreArgs(restore_type=np.ndarray)
        tree = checkpointer.metadata(path).item_metadata.tree
        return checkpointer.restore(path, restore_args=jax.tree.map(lambda _: as_numpy, tree))


def assert_same_training(params, expected):
    """The key's bias has no true gradient, so Adam changes it by rounding noise."""

    def real(tree):
        return [x for path, x in jax.tree.leaves_with_path(tree) if "key" not in str(path[-2].key)]

    assert_close(real(params), real(expected), atol=1e-4)
