"""A model's preprocessor_config.json, against Pillow and NumPy step by step."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from optax_discriminative.examples import _images, _old_formats, _pretrained
from optax_discriminative.examples._config import Settings
from optax_discriminative.examples._errors import UserError

PHOTO = np.random.default_rng(0).integers(0, 256, (40, 67, 3), np.uint8)
BILINEAR, BICUBIC = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
BIT = {"image_processor_type": "BitImageProcessor", "crop_size": 16, **HALVES}
DEIT = {"feature_extractor_type": "DeiTFeatureExtractor", "crop_size": {"height": 16, "width": 16}}


def write_and_read_preprocessor(directory, fields, format=3):
    (directory / _pretrained.PREPROCESSOR_FILE).write_text(json.dumps(fields))
    return _old_formats.read_preprocessor(format, directory, "vit")


def preprocess_image(preprocessor, size=16):
    pixels = _images.read_image(PHOTO, size, None, preprocessor.framing)
    return (pixels / 255 - preprocessor.mean) / preprocessor.std


def preprocess_reference(resized, resample, factor, size=16):
    left, top = ((length - size) // 2 for length in resized)
    pixels = np.asarray(Image.fromarray(PHOTO).resize(resized, resample))
    return (pixels[top : top + size, left : left + size] * factor - 0.5) / 0.5


@pytest.mark.parametrize(
    ("fields", "resized", "resample", "factor"),
    [
        ({"size": 16}, (16, 16), BILINEAR, 1 / 255),
        ({"size": {"height": 16, "width": 16}, "resample": 3}, (16, 16), BICUBIC, 1 / 255),
        ({"size": 16, "do_rescale": False, "do_center_crop": None}, (16, 16), BILINEAR, 1.0),
        ({"size": 16, "rescale_factor": 1 / 127.5}, (16, 16), BILINEAR, 1 / 127.5),
        (BIT | {"size": {"shortest_edge": 20}}, (33, 20), BICUBIC, 1 / 255),
        (BIT | {"size": 20}, (33, 20), BICUBIC, 1 / 255),
        (DEIT | {"size": 20}, (20, 20), BICUBIC, 1 / 255),
    ],
)
def test_preprocessor_follows_config_and_round_trips_through_export(
    tmp_path, fields, resized, resample, factor
):
    preprocessor = write_and_read_preprocessor(tmp_path, fields)
    assert preprocessor.size == 16
    one_level = 2.01 * factor
    assert (
        abs(preprocess_image(preprocessor) - preprocess_reference(resized, resample, factor)).max()
        <= one_level
    )
    _pretrained.write_preprocessor(preprocessor, 16, tmp_path)
    assert _pretrained.read_preprocessor(tmp_path, "vit") == preprocessor


def test_preprocessor_keeps_crop_fraction_at_another_size(tmp_path):
    actual = preprocess_image(write_and_read_preprocessor(tmp_path, BIT | {"size": 20}), 8)
    assert abs(actual - preprocess_reference((16, 10), BICUBIC, 1 / 255, 8)).max() <= 2.01 / 255


def test_preprocessor_keeps_center_square_for_old_run(tmp_path):
    old = write_and_read_preprocessor(
        tmp_path, {"size": 16, "do_rescale": False, "do_resize": False}, format=2
    )
    _pretrained.write_preprocessor(old, 16, tmp_path)
    for preprocessor in (old, _pretrained.read_preprocessor(tmp_path, "vit")):
        assert (
            abs(
                preprocess_image(preprocessor) - preprocess_reference((26, 16), BICUBIC, 1 / 255)
            ).max()
            <= 2.01 / 255
        )


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"image_processor_type": "ConvNextImageProcessor"}, "image_processor_type"),
        ({"do_resize": False}, "do_resize"),
        ({"do_pad": True}, "do_pad"),
        ({"size": {"height": 16, "width": 32}}, "size"),
        ({"size": {"shortest_edge": 16, "longest_edge": 32}}, "size"),
        ({"size": {"shortest_edge": 16}}, "do_center_crop"),
        (BIT | {"size": 12}, "crop_size"),
        ({"resample": 9}, "resample"),
        ({"image_mean": [0.5, float("nan"), 0.5]}, "image_mean"),
        ({"image_std": float("inf")}, "image_std"),
        ({"rescale_factor": float("inf")}, "rescale_factor"),
        ({"rescale_factor": "1/255"}, "rescale_factor"),
    ],
)
def test_preprocessor_error_names_unsupported_field(tmp_path, fields, name):
    with pytest.raises(UserError, match=f"The field '{name}' of .*preprocessor_config"):
        write_and_read_preprocessor(tmp_path, fields)


@pytest.mark.parametrize(
    ("settings", "size"),
    [({"data": "photos"}, 224), ({}, 16), ({"data": "photos", "image_size": 32}, 32)],
)
def test_preprocessor_defaults_to_model_image_size(tiny_models, tmp_path, settings, size):
    directory = shutil.copytree(tiny_models / "dinov2", tmp_path / "model")
    write_and_read_preprocessor(
        directory, {"size": 256, "crop_size": 224, "do_center_crop": True, "image_std": 0.25}
    )
    source = _pretrained.load_model(Settings(model=str(directory), **settings), ["a", "b"])
    assert (source.size, source.model.config.std) == (size, (0.25,) * 3)
