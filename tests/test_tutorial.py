"""The tutorial's code, on a small model in the lesson's layout. `make tutorial` uses DINOv2."""

import re
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples import lesson
from tests.helpers import ROOT
from tests.manual import run_page_unchecked

WIDTH = 128


def load_pretrained(classes):
    normal = np.random.default_rng(0).standard_normal
    return {
        "embeddings": {"weight": jnp.asarray(normal((64, WIDTH)) / 8)},
        "layers": {"weight": jnp.asarray(normal((12, WIDTH, WIDTH)) / WIDTH)},
        "norm": {"weight": jnp.ones(WIDTH), "bias": jnp.zeros(WIDTH)},
        "head": {"weight": jnp.zeros((classes, WIDTH)), "bias": jnp.zeros(classes)},
    }


def vit(params, grey):
    x = grey.reshape(-1, 64) @ params["embeddings"]["weight"]
    x, _ = jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w["weight"]), None), x, params["layers"])
    return lesson.dense(params["head"], lesson.norm(params["norm"], x))


@pytest.mark.end_to_end
def test_tutorial_trains_saves_and_resumes(monkeypatch, tmp_path):
    monkeypatch.setattr(lesson, "load_pretrained", load_pretrained)
    monkeypatch.setattr(lesson, "vit", vit)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    names = run_page_unchecked(ROOT / "docs" / "tutorial.md")
    assert names["state"].count == 60
    is_changed = names["params"]["layers"]["weight"] != load_pretrained(10)["layers"]["weight"]
    assert is_changed.any(axis=(1, 2)).tolist() == [False] * 6 + [True] * 6


def test_tutorial_can_be_entered_at_python_prompt():
    assert not re.search(r"\n\n +\S", (ROOT / "docs" / "tutorial.md").read_text("utf-8"))
