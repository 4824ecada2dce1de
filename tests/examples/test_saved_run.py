"""Runs that releases saved after 4 steps, with the losses that they resumed to."""

import json
import shutil

import pytest

from optax_discriminative.examples import finetune_vit
from scripts.make_example_runs import RESUMED_LOSSES, RUNS
from tests.helpers import DATA

pytestmark = pytest.mark.end_to_end


@pytest.mark.parametrize(
    "run", [f"{directory}/{name}" for directory in RUNS for name in RUNS[directory]]
)
def test_resume_reproduces_run_of_earlier_release(run, tiny_models, tmp_path, monkeypatch):
    shutil.unpack_archive(DATA / f"{run}.zip", tmp_path)
    monkeypatch.chdir(tiny_models)  # The run names its model by a relative path.
    assert finetune_vit._main(["--out", str(tmp_path), "--resume", "--steps", "8"]) == 0
    expected = json.loads((tmp_path / RESUMED_LOSSES).read_text())
    losses = json.loads((tmp_path / "metrics.json").read_text())["losses"]
    # That release narrowed each step to bfloat16 before rounding it at random, so a few weights
    # now round the other way.
    rounds_at_random = run == "format_2/example_run_lars"
    assert losses == pytest.approx(expected, rel=3e-4 if rounds_at_random else 1e-4)


def test_resume_keeps_checkpoint_of_older_orbax(tiny_models, tmp_path, monkeypatch, capsys):
    shutil.unpack_archive(DATA / "format_1/example_run.zip", tmp_path)
    for file in list(tmp_path.rglob("commit_success.txt")):
        file.unlink()
    for name in ("6.orbax-checkpoint-tmp-3", "7", "my notes"):
        (tmp_path / "checkpoints" / name).mkdir()
    monkeypatch.chdir(tiny_models)
    assert finetune_vit._main(["--out", str(tmp_path), "--resume", "--log-every", "0"]) == 0
    assert "Resuming at step 4" in capsys.readouterr().out
    assert {path.name for path in (tmp_path / "checkpoints").iterdir()} == {"4", "my notes"}
