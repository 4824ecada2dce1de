"""`record=True`, and the faults of using `optax.inject_hyperparams` in its place."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_discriminative as od
from tests.helpers import assert_close, assert_equal, train_steps

pytestmark = pytest.mark.every_case

PARAMS = {"embed": jnp.ones((2, 2)), "head": jnp.ones((2, 2))}
RATE, inject = optax.linear_schedule(0.1, 0.0, 10), optax.inject_hyperparams


def read_record(state):
    return [optax.tree.get(state, name) for name in ("learning_rate", "grad_norm")]


@pytest.mark.parametrize("make", [od.finetune, od.lars, od.lamb])
@pytest.mark.parametrize("clip_norm", [None, 0.1])
def test_record_state_stores_last_learning_rate_and_norm(make, clip_norm):
    options = {
        "lr_mults": {"head": 9.0},
        "frozen": "embed",
        "accumulate": 2,
        "clip_norm": clip_norm,
    }
    tx, plain = make(RATE, record=True, **options), make(RATE, **options)
    grads = [jax.tree.map(lambda x, g=g: g * x, PARAMS) for g in (9.0, 9.0, 1.0, 2.0, 50.0)]
    params, state = train_steps(tx, PARAMS, grads, od.rescale(tx.init(PARAMS), lr_scale=0.5))
    assert_close(read_record(state), [0.5 * 0.09, 2 * 1.5])
    expected = train_steps(plain, PARAMS, grads, od.rescale(plain.init(PARAMS), lr_scale=0.5))[0]
    assert_close(params, expected)


def test_migrate_state_adds_and_drops_record_silently(caplog):
    plain, tx = od.finetune(RATE), od.finetune(RATE, record=True)
    state = od.migrate_state(train_steps(plain, PARAMS)[1], tx, PARAMS)
    state = train_steps(tx, PARAMS, 1, state)[1]
    assert read_record(state)[0] == pytest.approx(0.07)
    assert_equal(od.migrate_state(state, tx, PARAMS), state)
    assert od.migrate_state(state, plain, PARAMS).count == 4
    assert od.describe(tx, PARAMS, state=state).rows[0].lr == pytest.approx(0.06, rel=1e-4)
    assert not caplog.records


@pytest.mark.parametrize(
    "tx",
    [
        inject(od.finetune)(RATE, accumulate=4),
        inject(od.lamb, static_args="accumulate")(0.1, weight_decay=RATE, accumulate=4),
        inject(lambda rate: od.accumulate(optax.adam(rate), 4))(RATE),
        inject(od.finetune)(0.1, accumulate=2),
    ],
)
def test_inject_hyperparams_around_accumulation_raises(tx):
    with pytest.raises(ValueError, match=r"inject_hyperparams .* every micro-batch"):
        jax.jit(tx.init)(PARAMS)


@pytest.mark.parametrize(
    ("tx", "rates"),
    [
        (od.accumulate(inject(od.finetune)(0.1), 2), [0.1, 0.1]),
        (od.accumulate(inject(optax.adam)(RATE), 2), [0.1, 0.09]),
        (od.accumulate(inject(od.finetune)(RATE), 2), [0.1, 0.09]),
    ],
)
def test_inject_hyperparams_with_correct_count_does_not_warn(tx, rates):
    assert_close(
        train_steps(tx, PARAMS, [PARAMS] * 4)[0]["head"], np.full((2, 2), 1 - sum(rates)), 1e-4
    )


@pytest.mark.parametrize("make", [od.finetune, od.lamb])
def test_inject_hyperparams_bfloat16_b2_error_names_fix(make):
    params = {"kernel": jnp.ones((2, 2), jnp.bfloat16)}
    tx = inject(make)(2**-4, b2=0.999)
    for init in (tx.init, jax.jit(tx.init)):
        with pytest.raises(ValueError, match="hyperparam_dtype"):
            init(params)
    cured = inject(make, hyperparam_dtype=jnp.float32)(2**-4, b2=0.999)
    assert train_steps(cured, params, [params])[0]["kernel"][0, 0] == 1 - 2**-4
