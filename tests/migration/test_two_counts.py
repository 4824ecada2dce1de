"""What is chained after an accumulation counts micro-batches, and what is inside it updates."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_discriminative as od
from tests.helpers import collect_updates

PAIR = {"backbone": jnp.ones(2), "head": jnp.ones(2)}
ACCUMULATING = od.finetune(0.1, accumulate=4)


def make_window(start):
    return od.train_between({"backbone": (start, None)})


# Both open the backbone at update 12.
CHAINED = optax.chain(ACCUMULATING, make_window(12 * 4))
INSIDE = od.accumulate(optax.chain(od.finetune(0.1), make_window(12)), 4)


def get_state_after(tx, calls):
    return collect_updates(tx, PAIR, calls)[1]


def count_calls_until_backbone_update(tx, state):
    return int(np.argmax(collect_updates(tx, PAIR, 64, state)[0]["backbone"] > 0)) + 1


@pytest.mark.parametrize("new", [CHAINED, INSIDE])
@pytest.mark.parametrize(
    ("old", "calls", "under_way"),
    [(ACCUMULATING, 42, 2), (CHAINED, 42, 2), (INSIDE, 42, 2), (optax.adam(0.1), 10, 0)],
)
def test_migrate_state_keeps_window_start_under_accumulation(old, calls, under_way, new):
    state = od.migrate_state(get_state_after(old, calls), new, PAIR)
    assert count_calls_until_backbone_update(new, state) == 3 * 4 - under_way


def test_migrate_state_raises_for_unknown_micro_batch_count():
    inner = optax.MultiSteps(optax.adam(0.1), 4).gradient_transformation()
    with pytest.raises(ValueError, match=r"TrainBetweenState\.count counts micro-batches"):
        od.migrate_state(get_state_after(inner, 8), optax.chain(inner, make_window(48)), PAIR)


@pytest.mark.parametrize("tx", [CHAINED, INSIDE])
@pytest.mark.parametrize("step", [0, 10, 11])
def test_rescale_sets_call_and_update_counts_separately(tx, step):
    state = od.rescale(get_state_after(tx, 41), step=step)
    assert count_calls_until_backbone_update(tx, state) == (13 - step) * 4 - 1


def test_rescale_raises_for_unknown_micro_batch_count():
    with pytest.raises(ValueError, match="counts micro-batches"):
        od.rescale(CHAINED.init(PAIR), step=10)


@pytest.mark.parametrize("calls", [4, 5, 7])
@pytest.mark.parametrize(
    "inner", [ACCUMULATING, optax.MultiSteps(optax.adam(0.1), 4).gradient_transformation()]
)
def test_layer_rates_reports_next_update_between_micro_batches(inner, calls):
    tx = optax.chain(inner, od.train_between({"backbone": (0, None)}, warmup_steps=20))
    state, expected = get_state_after(tx, calls), pytest.approx(0.1 * 8 / 20, rel=1e-3)
    assert od.layer_rates(tx, state, PAIR, {"backbone": 0, "head": 1})[0] == expected
    assert od.describe(tx, PAIR, state=state).rows[0].lr == expected


def test_describe_distinguishes_micro_batches_from_updates():
    assert "the update that ends with micro-batch 100." in str(
        od.describe(ACCUMULATING, PAIR, step=98)
    ).replace("\n ", "")


@pytest.mark.parametrize("compact", [None, False])
@pytest.mark.parametrize("frozen", ["layers/[:2]", "layers"])
def test_migrate_state_unfreezes_only_between_updates(frozen, compact):
    params = {"layers": jnp.ones((4, 2)), "head": jnp.ones(2)}
    old, new = (
        od.finetune(1.0, accumulate=4, frozen=f, stacked={"layers": 0}, compact=compact)
        for f in (frozen, "layers/0")
    )
    with pytest.raises(ValueError, match="incomplete accumulation"):
        od.migrate_state(collect_updates(old, params, 3)[1], new, params)
    assert od.migrate_state(collect_updates(old, params, 4)[1], new, params).count == 1
