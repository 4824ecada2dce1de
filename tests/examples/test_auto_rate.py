"""`--lr auto`."""

import re
import shutil

import pytest

import optax_discriminative as od
from tests.examples.runs import read_metrics, run_example

pytestmark = pytest.mark.end_to_end


def test_auto_lr_trains_with_result_and_does_not_search_on_resume(
    flags, auto_lr_run, tmp_path, monkeypatch
):
    shutil.copytree(auto_lr_run, tmp_path, dirs_exist_ok=True)
    printed, settings = (auto_lr_run / "printed").read_text(), read_metrics(auto_lr_run)["settings"]
    rate, mult = map(float, re.search(r"finetune\((.+?),.*'head': (.+?)}", printed).groups())
    assert (settings["lr"], settings["head_mult"]) == pytest.approx((rate * mult, mult))
    assert re.search(rf"head.*{rate * mult:.2e}", printed)

    monkeypatch.delattr(od, "find_rates")
    for again in ([*flags, "--lr", "auto"], []):
        assert run_example(tmp_path, *again, "--resume") == 0
        assert read_metrics(tmp_path)["settings"] == settings


def test_auto_lr_repeats_interrupted_search(flags, tmp_path, capsys, monkeypatch):
    def full_disk(*_, **__):
        raise OSError("searched")

    monkeypatch.setattr(od, "find_rates", full_disk)
    for more in ([*flags, "--lr", "auto"], ["--resume"]):
        assert run_example(tmp_path, *more) == 2
        assert "searched" in capsys.readouterr().err
    assert run_example(tmp_path, "--resume", "--lr", 0.003) == 0


def test_auto_lr_requires_adamw(tmp_path, capsys):
    assert run_example(tmp_path, "--lr", "auto", "--optimizer", "lars") == 2
    assert "--lr auto is for adamw" in capsys.readouterr().err
