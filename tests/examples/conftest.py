import contextlib
import io

import pytest

from scripts.make_example_runs import write_tiny_model
from tests.examples.runs import STEPS, run_example


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """Directories with the tiny models that scripts/make_tiny_vits.py saved from `transformers`."""
    root = tmp_path_factory.mktemp("models")
    for case in ("dinov2", "vit"):
        write_tiny_model(case, root / case)
    return root


@pytest.fixture(scope="session")
def flags(tiny_models):
    """A short run of a tiny model on the real digits."""
    return ["--model", tiny_models / "dinov2", "--steps", STEPS, "--save-every", 4, "--lr", 0.003]


@pytest.fixture(scope="session")
def uninterrupted_run(flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    assert run_example(out, *flags, "--eval-every", 5) == 0
    return out


@pytest.fixture(scope="session")
def auto_lr_run(flags, tmp_path_factory):
    """A run with `--lr auto`. What it printed is in the file `printed`."""
    out = tmp_path_factory.mktemp("found")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert run_example(out, *flags, "--lr", "auto", "--log-every", 0) == 0
    (out / "printed").write_text(printed.getvalue())
    return out
