import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_discriminative as od
from tests.helpers import assert_close, collect_updates, compute_update, sample_like

ONE = jnp.ones(1)
PAIR = {"backbone": {"stem": ONE, "rest": ONE}, "head": ONE}
MLP = {f"Dense_{i}": {"kernel": ONE} for i in range(3)}


def measure_factors(tx, params=PAIR):
    return pytest.approx([u.item() for u in jax.tree.leaves(compute_update(tx, params))])


@pytest.mark.parametrize(
    "tx",
    [
        od.scale_by_layer_mult({"backbone": 0.5, "stem": 0.1}, default=2.0),
        od.scale_by_layer_mult([("stem", 0.1), ("backbone", 0.5), ("**", 2)]),
        od.scale_by_layer_mult(lambda p: {"backbone": {"stem": 0.1, "rest": 0.5}, "head": 2.0}),
        od.scale_by_layer_mult(
            {0: 0.1, "b": np.float32(0.5)},
            {"backbone": {"stem": 0, "rest": "b"}, "head": "c"},
            default=2,
        ),
        od.scale_by_layer_mult(
            {"a": 0.1, "b": 0.5, "c": 2.0},
            od.label_by_path({"stem": "a", "rest": "b"}, default="c"),
        ),
    ],
)
def test_scale_by_layer_mult_accepts_every_multiplier_form(tx):
    assert measure_factors(tx) == [0.5, 0.1, 2.0]


def test_scale_by_layer_mult_applies_label_prefix_to_subtree():
    assert measure_factors(od.scale_by_layer_mult({"a": 0.1}, {"backbone": "a", "head": "b"})) == [
        0.1,
        0.1,
        1,
    ]


def test_scale_by_layer_mult_evaluates_schedules_at_step_count():
    steps, _ = collect_updates(
        od.scale_by_layer_mult({"head": optax.linear_schedule(0, 1, 2)}), PAIR, 4
    )
    assert steps["head"].tolist() == [0, 0.5, 1, 1]
    steps, _ = collect_updates(od.layerwise_decay(optax.linear_schedule(0.5, 1, 2)), MLP, 3)
    assert steps["Dense_0"]["kernel"].tolist() == pytest.approx([0.25, 0.5625, 1])


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.sgd(0.1, 0.9),
        optax.adamw(0.1, weight_decay=0.1),
        optax.lion(0.1),
        optax.lars(0.1, 0.1),
        optax.lamb(0.1, weight_decay=0.1),
        od.lars(0.1, 0.1),
        od.lamb(0.1, weight_decay=0.1),
    ],
)
def test_scale_by_layer_mult_scales_update_of_any_optimizer(optimizer):
    params, grads = (dict.fromkeys("xy", sample_like(jnp.ones((4, 4)), seed)) for seed in (0, 1))
    updates = compute_update(
        optax.chain(optimizer, od.scale_by_layer_mult({"x": 0.01})), params, grads
    )
    assert_close(updates["x"], 0.01 * updates["y"], atol=0)
    assert_close(updates["y"], compute_update(optimizer, params, grads)["y"], atol=0)


@pytest.mark.parametrize(
    ("decay", "floor", "expected"),
    [(0.8, 0.0, [0.64, 0.8, 1]), (0.5, 0.3, [0.3, 0.5, 1]), (0, 0, [0, 0, 1]), (1, 0, [1, 1, 1])],
)
def test_layerwise_decay_scales_by_depth(decay, floor, expected):
    assert measure_factors(od.layerwise_decay(decay, min_scale=floor), MLP) == expected


def test_layerwise_decay_rules_leave_unmatched_leaves_at_1():
    assert measure_factors(od.layerwise_decay({"Dense_0": 0.5}), MLP) == [0.25, 1, 1]


def test_scale_by_layer_mult_applies_tiny_multiplier_in_float32():
    params = {"w": jnp.full(1, 1000, jnp.float16)}
    assert compute_update(od.scale_by_layer_mult({"w": 1e-8}), params, params)["w"] == np.float16(
        1e-5
    )


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: od.scale_by_layer_mult({"head": -1}), ValueError, "at least 0"),
        (lambda: od.scale_by_layer_mult({"head": np.nan}), ValueError, "finite"),
        (lambda: od.scale_by_layer_mult({"head": "1e-1"}), TypeError, "YAML"),
        (lambda: od.scale_by_layer_mult(0.1), TypeError, "dict or a list of pairs"),
        (lambda: od.scale_by_layer_mult(lambda p: -1.0), ValueError, "at least 0"),
        (lambda: od.scale_by_layer_mult({"b": 1}, "a"), ValueError, "has the label 'b'"),
        (lambda: od.layerwise_decay(1.5), ValueError, r"in \[0, 1\]"),
        (lambda: od.layerwise_decay(0.5, min_scale=2), ValueError, "min_scale"),
        (lambda: od.layerwise_decay(0.5, "slow"), TypeError, "int depths"),
    ],
)
def test_scale_by_layer_mult_invalid_arguments_raise(build, error, message):
    with pytest.raises(error, match=message):
        build().init(PAIR)
