"""Divergence, damaged checkpoints and unreadable images must not lose a trained model."""

import math
import shutil

import numpy as np
import pytest
from PIL import Image

from optax_discriminative.examples import _train
from tests.examples import faults
from tests.examples.runs import list_saved_steps, read_metrics, read_saved_state, run_example
from tests.helpers import assert_equal

end_to_end = pytest.mark.end_to_end


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ([0.7, 0.6, 0.9, 0.3], None),
        ([0.7, 0.6, math.nan], 2),
        ([0.7, 0.6, 500.0, 1e9, math.inf], 2),
        ([0.7, 500.0, *[0.69] * 100], 1),  # It has collapsed to a constant prediction.
        ([0.7, 500.0, *[0.2] * 20], None),
        ([0.7, 500.0, *[0.2] * 20, math.nan], 22),
        ([0.7, *[0.01] * 30, 9.0], None),  # One batch is mislabelled.
    ],
)
def test_find_divergence(losses, expected):
    assert _train.find_divergence(losses, np.array([0, 1])) == expected


def write_classes(directory, image_count):
    rng = np.random.default_rng(0)
    for channel, name in enumerate(["cat", "dog"]):
        (directory / name).mkdir(parents=True)
        for index in range(image_count):
            pixels = rng.integers(0, 80, (20, 20, 3), np.uint8)
            pixels[..., channel] += 170
            Image.fromarray(pixels).save(directory / name / f"{index}.png")
    return directory


@pytest.fixture(scope="module")
def base_flags(tiny_models):
    return ["--model", tiny_models / "dinov2", "--batch-size", 4, "--scan", "--log-every", 0]


@pytest.fixture(scope="module")
def shared_run(base_flags, tmp_path_factory):
    root = tmp_path_factory.mktemp("recovery")
    data = write_classes(root / "data", 15)
    assert (
        run_example(root / "run", *base_flags, "--data", data, "--steps", 6, "--save-every", 4) == 0
    )
    assert read_metrics(root / "run")["test_accuracy"] == 1
    return root / "run"


@pytest.fixture
def finished_run(shared_run, tmp_path, capsys):
    capsys.readouterr()
    return shutil.copytree(shared_run, tmp_path / "run")


def read_export(directory):
    return (directory / "model" / "model.safetensors").read_bytes()


@end_to_end
@pytest.mark.parametrize("deleted", ["checkpoints", "checkpoints/6"])
def test_resume_does_not_replace_the_export_with_a_less_trained_model(
    shared_run, finished_run, capsys, deleted
):
    shutil.rmtree(finished_run / deleted)
    assert run_example(finished_run, "--resume", "--steps", 5) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert ("no checkpoint" if deleted == "checkpoints" else "Pass --steps 6 or more") in line
    assert read_export(finished_run) == read_export(shared_run)


@end_to_end
@pytest.mark.parametrize(("step_count", "lr"), [(7, 1e25), (7, 1e4), (60, 1e3), (30, 30)])
def test_resume_after_divergence_continues_from_before_it(
    shared_run, finished_run, capsys, step_count, lr
):
    flags = ["--resume", "--steps", step_count, "--save-every", 2]
    assert run_example(finished_run, *flags, "--lr", lr) == 2
    assert "a lower --lr to continue from step 6." in capsys.readouterr().err.splitlines()[-1]
    assert read_export(finished_run) == read_export(shared_run)
    assert_equal(read_saved_state(finished_run), read_saved_state(shared_run))
    assert run_example(finished_run, *flags, "--lr", 1e-3) == 0
    assert read_metrics(finished_run)["test_accuracy"] == 1


@end_to_end
@pytest.mark.parametrize("pattern", ["notes/metadata", "state/_METADATA", "state/**/d/*", "**/*"])
def test_resume_skips_a_truncated_checkpoint(shared_run, finished_run, capsys, pattern):
    def truncate_files(step):
        for path in (finished_run / "checkpoints" / str(step)).glob(pattern):
            if path.is_file():
                path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])

    truncate_files(6)
    assert run_example(finished_run, "--resume") == 0
    assert "The checkpoint of step 4 is used." in capsys.readouterr().err
    assert_equal(read_saved_state(finished_run), read_saved_state(shared_run))

    truncate_files(4)
    truncate_files(6)
    assert run_example(finished_run, "--resume") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "No older checkpoint is readable" in line
    assert list_saved_steps(finished_run) == [4, 6]


@pytest.mark.parametrize("pattern", ["*/*.png", "dog/*.png"])
def test_class_without_a_readable_image_raises(base_flags, tmp_path, capsys, pattern):
    write_classes(tmp_path / "data/val", 2)
    for path in write_classes(tmp_path / "data/train", 15).glob(pattern):
        path.write_bytes(b"")
    assert run_example(tmp_path / "run", *base_flags, "--data", tmp_path / "data") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "No training image of the class" in line
    assert not (tmp_path / "run").exists()


@end_to_end
def test_run_stops_if_a_small_data_set_disappears(base_flags, tmp_path, capsys, monkeypatch):
    write_classes(tmp_path / "data/val", 2)
    train_directory = write_classes(tmp_path / "data/train", 15)
    monkeypatch.setattr(faults, "inject_fault", lambda _: shutil.rmtree(train_directory))
    faults.inject_at_step(1, "DELETE", patch=monkeypatch.setattr)
    assert run_example(tmp_path / "run", *base_flags, "--data", tmp_path / "data") == 2
    assert "Too many images cannot be read" in capsys.readouterr().err
    assert not (tmp_path / "run/model").exists()
