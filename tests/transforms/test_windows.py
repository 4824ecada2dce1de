import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_discriminative as od
from tests.helpers import (
    assert_close,
    assert_equal,
    collect_updates,
    compute_update,
    fill_like,
    flatten_paths,
    make_abstract_tree,
    make_small_vit,
    make_train_step,
    make_vit,
    make_vit_shapes,
    stack_blocks,
    train_unfused,
)

PAIR = {"backbone": jnp.ones(1), "head": jnp.ones(1)}


@pytest.mark.parametrize(
    ("window", "warmup", "expected"),
    [
        ((2, 4), 0, [0, 0, 1, 1, 0, 0]),
        ([None, 3], 4, [1, 1, 1, 0, 0, 0]),
        ((1, None), 4, [0, 0.25, 0.5, 0.75, 1, 1]),
        ((2, 2), 0, [0] * 6),
        ((None, None), 0, [1] * 6),
    ],
)
def test_train_between_applies_windows_and_ramps(window, warmup, expected):
    by_label = od.train_between({"b": window}, {"backbone": "b", "head": "h"}, warmup_steps=warmup)
    for tx in (od.train_between({"backbone": window}, warmup_steps=warmup), by_label):
        steps, _ = collect_updates(tx, PAIR, 6)
        assert (steps["backbone"].tolist(), steps["head"].tolist()) == (expected, [1] * 6)


def test_train_between_zeroes_nan_outside_window():
    assert (
        compute_update(od.train_between({"head": (1, None)}), PAIR, fill_like(PAIR, np.nan))["head"]
        == 0
    )


def test_gradual_unfreeze_opens_one_slice_at_a_time():
    params = fill_like(stack_blocks(make_vit(2)))
    tx = od.gradual_unfreeze(2, od.label_by_depth(stacked={"blocks": 0}))
    state, seen = tx.init(params), []
    for _ in range(7):
        u, state = tx.update(params, state)
        seen.append([u["cls_token"].max(), *u["blocks"]["up"]["bias"][:, 0], u["head"]["bias"][0]])
    assert np.array(seen).tolist() == [[step >= s for s in (6, 4, 2, 0)] for step in range(7)]


@pytest.mark.parametrize("start", [1_000, 10_000])
def test_gradual_unfreeze_causes_no_overshoot(start):
    for gate in (od.train_between({"backbone": (start, None)}), od.gradual_unfreeze(start)):
        steps = collect_updates(optax.chain(optax.adam(1.0), gate), PAIR, start + 500)[0][
            "backbone"
        ]
        assert not steps[:start].any()
        assert 0.95 < steps[start:].min() <= steps.max() < 1.05


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: od.train_between({"head": 100}), "pair"),
        (lambda: od.train_between({"head": (5, 2)}), "stops before it starts"),
        (lambda: od.train_between({"head": (0.5, None)}), "an int"),
        (lambda: od.train_between({"haed": (1, None)}), "nearest paths are 'head'"),
        (lambda: od.train_between({}, warmup_steps=-1), "warmup_steps"),
        (lambda: od.gradual_unfreeze(0), "every"),
    ],
)
def test_windows_invalid_arguments_raise(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build().init(PAIR)


OPTIMIZERS = {"finetune": od.finetune, "lars": od.lars, "lamb": od.lamb, "muon": od.muon}


@pytest.mark.parametrize("layout", [lambda tree: tree, stack_blocks])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_windows_argument_equals_chain_without_extra_state(name, layout):
    params, make = layout(make_small_vit()), OPTIMIZERS[name]
    windows = od.train_between({"blocks/[1:]": (1, 3), "head": (2, None)}, warmup_steps=2)
    inside = make(0.1, weight_decay=0.1, windows=windows)
    chained = optax.chain(make(0.1, weight_decay=0.1), windows)
    assert_close(train_unfused(inside, params, 4), train_unfused(chained, params, 4))
    assert_equal(inside.init(params), chained.init(params)[0])


def find_first_update_steps(tx, params, steps):
    """The step at which each leaf is first updated."""
    sizes = flatten_paths(collect_updates(tx, params, steps)[0])
    return {path: int(np.argmax(x > 0)) for path, x in sizes.items() if x.any()}


@pytest.mark.parametrize(
    ("layers", "expected"), [(None, [6, 4, 2, 0]), (2, [2, 2, 0, 0]), (3, [2, 0, 0, 0])]
)
def test_gradual_unfreeze_skips_depths_without_adapters(layers, expected):
    adapters = [f"blocks/{i}/up/lora_a" for i in (0, 1, 4, 5)]
    params = fill_like(make_abstract_tree(make_vit_shapes(6) | dict.fromkeys(adapters, (8, 2))))
    windows, frozen = od.gradual_unfreeze(2, layers=layers), od.select(exclude="lora_a")
    inside = od.finetune(0.1, frozen=frozen, windows=windows)
    wrapped = od.with_frozen(optax.chain(optax.adam(0.1), windows), frozen)
    for tx in inside, wrapped:
        assert find_first_update_steps(tx, params, 8) == dict(zip(adapters, expected, strict=True))


@pytest.mark.parametrize("compact", [None, False])
def test_gradual_unfreeze_skips_frozen_layers_of_stack(compact):
    params = fill_like(stack_blocks(make_vit(4)))
    frozen = ["head", "/norm", "blocks/2"]
    tx = od.finetune(0.1, frozen=frozen, windows=od.gradual_unfreeze(1), compact=compact)
    state, seen = tx.init(params), []
    for _ in range(3):
        u, state = jax.jit(tx.update)(params, state, params)
        seen.append((u["blocks"]["up"]["bias"][:, 0] != 0).tolist())
    assert seen == [[0, 0, 0, 1], [0, 1, 0, 1], [1, 1, 0, 1]]


def test_windows_inherit_depths_count_updates_and_follow_rescale():
    windows, depth = od.gradual_unfreeze(2), {"backbone": 1, "head": 0}
    tx = od.finetune(0.1, depth=depth, windows=windows, accumulate=3)
    assert find_first_update_steps(tx, PAIR, 12) == {"backbone": 2, "head": 8}
    later = od.rescale(tx.init(PAIR), step=2)
    assert od.layer_rates(tx, tx.init(PAIR), PAIR) == pytest.approx({1: 0.1, 0: 0})
    assert od.layer_rates(tx, later, PAIR) == pytest.approx({1: 0.1, 0: 0.1})
    for same in tx, optax.chain(tx):
        report = od.describe(same, PAIR)
        assert [(row.lr > 0, row.frozen) for row in report.rows] == [(True, False), (False, False)]
        assert not report.warnings


def test_windows_apply_ramp_before_rounding():
    windows = od.train_between({"backbone": (500, None)}, warmup_steps=1000)
    tx = od.finetune(1e-4, windows=windows)

    def step(current, _):
        return make_train_step(tx)(*current, fill_like(PAIR)), None

    params = optax.tree.cast(PAIR, jnp.bfloat16)
    (migrated, _), _ = jax.lax.scan(step, (params, tx.init(params)), length=3000)
    assert_close(migrated, {"backbone": np.full(1, 0.8), "head": np.full(1, 0.7)}, rtol=2**-8)
    assert not od.describe(tx, params).warnings


@pytest.mark.parametrize("other", [optax.scale(0.5), optax.chain(od.gradual_unfreeze(1)), {}])
def test_windows_argument_rejects_other_transformations(other):
    with pytest.raises(TypeError, match="`windows` must be"):
        od.finetune(0.1, windows=other)
