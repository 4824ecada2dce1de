"""Trains on a directory of images, exports the model, and uses it."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from optax_discriminative.examples import _pretrained, finetune_vit
from optax_discriminative.examples._config import Settings
from tests.examples.runs import list_saved_steps, read_metrics, read_saved_state, run_example
from tests.helpers import assert_close, assert_equal

pytestmark = pytest.mark.end_to_end

COLOURS = {"<b>blå": (0, 0, 200), 'red "ish"': (200, 0, 0)}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for split, count in {"Training Data": 60, "Testing Data": 3}.items():
        for name, colour in COLOURS.items():
            (root / split / name).mkdir(parents=True)
            for i in range(count):
                pixels = (rng.integers(0, 50, (11, 14, 3)) + colour).astype(np.uint8)
                Image.fromarray(pixels).save(root / split / name / f"{i}.jpg")
    return root


@pytest.fixture(scope="module")
def trained_run(flags, photos, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    assert run_example(out, *flags, "--data", photos, "--image-size", 8, "--log-every", 0) == 0
    return out


def run_predict(capsys, model, *paths):
    status = finetune_vit._main(["--model", str(model), "--predict", *map(str, paths)])
    out, err = capsys.readouterr()
    return status, [json.loads(line) for line in out.splitlines()], err


def test_predict_classifies_images_and_directories(
    trained_run, photos, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    one = photos / "Training Data" / "<b>blå" / "7.jpg"
    status, lines, err = run_predict(capsys, trained_run / "model", photos / "Testing Data", one)
    assert (status, err, list(tmp_path.iterdir())) == (0, "", [])
    paths = [*sorted(photos.glob("Testing Data/*/*")), one]
    assert [(x["path"], x["label"]) for x in lines] == [(str(p), p.parent.name) for p in paths]
    assert all(list(x) == ["path", "label", "probability"] for x in lines)
    assert all(0.5 < x["probability"] <= 1 for x in lines)

    (tmp_path / "truncated.jpg").write_bytes(one.read_bytes()[:-40])
    status, others, err = run_predict(capsys, trained_run / "model", "truncated.jpg", *paths[1:])
    assert (status, others) == (2, lines[1:])
    assert "Cannot read 'truncated.jpg'" in err


def test_exported_model_has_trained_weights_and_can_be_finetuned(trained_run):
    s, params = Settings(model=str(trained_run / "model")), read_saved_state(trained_run)["params"]
    again, other = _pretrained.load_model(s, list(COLOURS)), _pretrained.load_model(s, ["a", "b"])
    assert again.size == other.size == 8
    assert_close(again.params, params, atol=1e-7)
    assert not other.params["head"]["kernel"].any()
    assert_equal(other.params["blocks"], params["blocks"])


def test_predict_invalid_input_raises(trained_run, tiny_models, photos, tmp_path, capsys):
    for model, path, message in [
        (trained_run / "model", tmp_path / "none.png", "does not exist"),
        (trained_run / "model", tmp_path, "contains no images"),
        (tiny_models / "dinov2", photos, "has no classes"),
        (trained_run, photos, "the directory `model` of a run's --out"),
    ]:
        status, lines, err = run_predict(capsys, model, path)
        assert (status, lines) == (2, [])
        assert message in err


def test_predict_names_unreadable_images_and_continues(
    trained_run, photos, flags, tmp_path, capsys
):
    data, out = shutil.copytree(photos, tmp_path / "data"), tmp_path / "out"
    shutil.copytree(trained_run / "model", out / "model")
    weights = (out / "model" / "model.safetensors").read_bytes()
    files = sorted(data.glob("Training Data/*/*"))
    for file in files[::2]:
        file.write_text("<html>")
    assert run_example(out, *flags, "--model", out / "model", "--data", data, "--log-every", 0) == 2
    assert (
        f"Too many images cannot be read. The run is saved at step {list_saved_steps(out)[0]}."
        in (capsys.readouterr().err)
    )

    shutil.copytree(photos, data, dirs_exist_ok=True)
    files[5].write_bytes(b"")
    assert run_example(out, "--resume") == 0
    assert capsys.readouterr().err.count(f"Cannot read {str(files[5])!r}") == 1
    assert read_metrics(out)["test_accuracy"] == 1
    assert (out / "model" / "model.safetensors").read_bytes() == weights
    assert (out / "model-2" / "model.safetensors").read_bytes() != weights
