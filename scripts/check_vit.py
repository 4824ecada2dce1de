"""Checks the example's Flax ViT, and the models that it exports, against `transformers`.

It needs torch, transformers and the network, so the tests leave it out. Run `make check-vit`.
"""

import json
import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import jax
import numpy as np
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images

from optax_discriminative.examples import _pretrained, finetune_vit
from optax_discriminative.examples._config import Settings

CLASSIFIER = "google/vit-base-patch16-224"
MODELS = {"facebook/dinov2-small": 56, CLASSIFIER: 64}
TOLERANCE = 1e-3
# Pillow and torchvision round the pixels of a resized image differently.
TOLERANCE_FROM_FILES = 1e-2
TOLERANCE_ON_IMAGENET = 2e-2  # Of a thousand classes, several can be nearly as likely.

# What was compared, the largest difference, and the most that it may be.
Finding = tuple[str, float, float]


def outputs(name: str, s: Settings, *, classify: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Our logits or tokens, and those of `transformers` in float64, for the same random pixels."""
    source = _pretrained.load_model(s, None if classify else ())
    images = np.random.default_rng(0).integers(0, 256, (2, source.size, source.size, 3), np.uint8)
    ours = np.asarray(jax.jit(source.model.apply)({"params": source.params}, images))

    processor = transformers.AutoImageProcessor.from_pretrained(name)
    pixels = processor(list(images), do_resize=False, do_center_crop=False, return_tensors="pt")
    pixels = pixels.to(torch.float64)
    if classify:
        classifier = transformers.AutoModelForImageClassification.from_pretrained(name).double()
        return ours, classifier(**pixels).logits.numpy()
    reference = transformers.AutoModel.from_pretrained(name).double()
    resizes = reference.config.model_type == "vit" and reference.config.image_size != source.size
    options = {"interpolate_pos_encoding": True} if resizes else {}
    return ours, reference(**pixels, **options).last_hidden_state.numpy()


def difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    return float(np.abs(ours - theirs).max())


def write_photos(directory: pathlib.Path) -> None:
    """scikit-learn's two photographs as two classes: whole, at a camera's size, and in parts."""
    for name, photo in zip(("temple", "flower"), load_sample_images().images, strict=True):
        (directory / name).mkdir(parents=True)
        Image.fromarray(photo).save(directory / name / "whole.jpg")
        Image.fromarray(photo).resize((3001, 2003)).save(directory / name / "large.jpg")
        for i in range(10):
            part = photo[20 * i : 20 * i + 150 + 9 * i, 40 * i : 40 * i + 230 - 11 * i]
            Image.fromarray(part).save(directory / name / f"{i}.png")


def example(*flags: object) -> str:
    command = [sys.executable, "-m", finetune_vit.__name__, *map(str, flags)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def from_pipeline(model: str, data: pathlib.Path) -> float:
    """How far the probabilities of `--predict` lie from those of `transformers.pipeline`."""
    lines = [json.loads(line) for line in example("--model", model, "--predict", data).splitlines()]
    classify = transformers.pipeline("image-classification", model)
    odds = [{x["label"]: x["score"] for x in classify(line["path"])} for line in lines]
    return max(abs(x["probability"] - p[x["label"]]) for x, p in zip(lines, odds, strict=True))


def check_export(name: str, data: pathlib.Path, directory: pathlib.Path) -> Iterator[Finding]:
    short = ("--scan", "--steps", 4, "--batch-size", 8, "--log-every", 0)
    example("--model", name, "--data", data, "--out", directory / "run", *short)
    s = Settings(model=(model := str(directory / "run" / "model")), scan=True)
    yield "the export's tokens", difference(*outputs(model, s)), TOLERANCE
    if transformers.AutoConfig.from_pretrained(model).model_type == "vit":
        return
    yield "the export's logits", difference(*outputs(model, s, classify=True)), TOLERANCE
    yield "the export's --predict", from_pipeline(model, data), TOLERANCE_FROM_FILES


def check(name: str) -> Iterator[Finding]:
    for size, scan in ((224, False), (MODELS[name], True)):
        s = Settings(model=name, image_size=size, scan=scan)
        yield f"tokens at {size} px, scan={scan}", difference(*outputs(name, s)), TOLERANCE
    with tempfile.TemporaryDirectory() as directory:
        write_photos(data := pathlib.Path(directory, "photos"))
        if name == CLASSIFIER:
            yield "--predict", from_pipeline(name, data), TOLERANCE_ON_IMAGENET
        yield from check_export(name, data, pathlib.Path(directory))


def main() -> None:
    jax.config.update("jax_default_matmul_precision", "highest")
    torch.set_grad_enabled(False)
    passed = True
    for name in MODELS:
        for what, error, limit in check(name):
            print(f"{name}, {what}: largest difference {error:.1e}", flush=True)
            passed &= error < limit
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
