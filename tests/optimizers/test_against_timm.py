"""The reference values come from scripts/make_timm_reference.py."""

import math

import numpy as np
import optax
import pytest

import optax_discriminative as od
from tests.helpers import DATA, assert_close, train_steps

REFERENCE = dict(np.load(DATA / "timm_reference.npz"))
RATE = optax.linear_schedule(0.02, 0.0, 20)
LARS = {"variant": "timm", "trust_coefficient": 0.02, "eps": 1e-8}


def unflatten_vector(vector):
    shapes = [tuple(map(int, shape.split(","))) for shape in REFERENCE["shapes"]]
    segments = np.split(vector, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
    return {
        str(n): x.reshape(s) for n, x, s in zip(REFERENCE["names"], segments, shapes, strict=True)
    }


@pytest.mark.parametrize(
    ("name", "tx"),
    [
        ("adamw", od.finetune(RATE, layer_decay=0.75, weight_decay=0.05)),
        (
            "adamw",
            optax.chain(
                optax.adamw(RATE, weight_decay=0.05, mask=od.weight_decay_mask()),
                od.layerwise_decay(0.75),
            ),
        ),
        ("lars", od.lars(RATE, 0.05, **LARS)),
        ("lars_nesterov_clip", od.lars(RATE, 0.05, nesterov=True, clip=True, **LARS)),
    ],
)
def test_finetune_matches_timm_for_twenty_steps(name, tx):
    a, b = REFERENCE["gradients"]
    grads = [unflatten_vector(math.cos(step) * a + math.sin(step) * b) for step in range(20)]
    result, _ = train_steps(tx, unflatten_vector(REFERENCE["start"]), grads)
    assert_close(result, unflatten_vector(REFERENCE[name]), rtol=0, atol=1e-5)
