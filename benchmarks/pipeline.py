"""The example's input pipeline alone, on JPEGs of 224 pixels.

Each figure comes from a new process. Its peak memory is read from Linux's /proc, since `getrusage`
would count the parent's.
"""

import json
import os
import pathlib
import subprocess
import sys
import tempfile

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from benchmarks.common import print_table

SIZE, BATCH, STEPS, ROUNDS = 224, 32, 150, 3
PROGRAM = """
import json, re, sys, time
import jax
from optax_discriminative.examples import _data, _images
from optax_discriminative.examples._config import Settings
directory, size, batch, steps, augment = sys.argv[1], *map(int, sys.argv[2:])
jax.devices()
begun = time.perf_counter()
s = Settings(batch_size=batch, steps=steps, augment=bool(augment))
loader = _data.Loader(s, size, _images.Framing())
batches = loader.iter_training_batches(_data.load_directory(directory).train)
next(batches)
first = time.perf_counter()
rate = batch * sum(1 for _ in batches) / (time.perf_counter() - first)
peak = int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]) / 1e3
print(json.dumps([first - begun, rate, peak]))
"""


def write_images(directory: pathlib.Path, count: int) -> None:
    """Ten classes of links to 100 crops of scikit-learn's two photographs."""
    rng, photos = np.random.default_rng(0), load_sample_images().images
    for i in range(count):
        (path := directory / str(i % 10) / f"{i}.jpg").parent.mkdir(parents=True, exist_ok=True)
        if i < 100:
            top, left = rng.integers(200, size=2)
            crop = photos[i % 2][top : top + SIZE, left : left + SIZE]
            Image.fromarray(crop).save(path, quality=90)
        else:
            os.link(directory / str(i % 10) / f"{i % 100}.jpg", path)


def measure(directory: pathlib.Path, augment: bool) -> list[float]:
    arguments = map(str, (directory, SIZE, BATCH, STEPS, int(augment)))
    return json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM, *arguments]))


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for count, rounds in ((10_000, ROUNDS), (100_000, 1)):
            write_images(directory := pathlib.Path(scratch, str(count)), count)
            for augment in (False, True):
                start, rate, peak = np.median(
                    [measure(directory, augment) for _ in range(rounds)], 0
                )
                rows.append(
                    {
                        "Images": f"{count:,}",
                        "`--augment`": "yes" if augment else "no",
                        "First batch, s": f"{start:.1f}",
                        "Images a second": f"{rate:,.0f}",
                        "Peak memory, MB": f"{peak:.0f}",
                    }
                )
    print_table("The input pipeline", rows)


if __name__ == "__main__":
    main()
