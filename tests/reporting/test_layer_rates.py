import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_discriminative as od
from tests.helpers import (
    assert_close,
    fill_like,
    make_abstract_tree,
    make_small_vit,
    make_train_step,
    stack_blocks,
)
from tests.sharding import get_fsdp_spec, make_mesh, shard_tree

PARAMS, WARMUP = make_small_vit(2), optax.linear_schedule(0.0, 0.1, 10)
DECAYED = {"layer_decay": 0.5, "weight_decay": 0.1, "clip_norm": 0.1}


def compute_expected_rates(rate):
    return {depth: rate * 0.5 ** (3 - depth) for depth in range(4)}


@pytest.mark.parametrize(
    ("tx", "calls"),
    [
        (od.finetune(WARMUP, **DECAYED), 1),
        (od.finetune(WARMUP, accumulate=3, **DECAYED), 3),
        (optax.MultiSteps(od.finetune(WARMUP, **DECAYED), 2), 2),
        (optax.inject_hyperparams(od.finetune)(WARMUP, **DECAYED), 1),
        (optax.apply_if_finite(od.finetune(WARMUP, **DECAYED), 1), 1),
        (
            optax.chain(
                optax.clip_by_global_norm(0.1),
                optax.sgd(WARMUP, 0.9),
                od.layerwise_decay(0.5),
                od.rescalable(),
            ),
            1,
        ),
    ],
)
def test_layer_rates_follows_schedule_and_rescale(tx, calls):
    rates, step = jax.jit(functools.partial(od.layer_rates, tx)), jax.jit(make_train_step(tx))
    params, state = PARAMS, tx.init(PARAMS)
    for call in range(3 * calls):
        assert_close(
            rates(state, params), compute_expected_rates(0.01 * (call // calls)), rtol=1e-4
        )
        params, state = step(params, state, PARAMS)
    assert_close(
        rates(od.rescale(state, lr_scale=2.0), params), compute_expected_rates(0.06), rtol=1e-4
    )


def test_layer_rates_matches_real_updates_with_windows_on_sharded_stack():
    stacked = {"blocks": 0}
    windows = od.train_between({"blocks/[1:2]": (1, 3)}, warmup_steps=2, stacked=stacked)
    tx = od.with_frozen(
        optax.chain(optax.adam(0.1), windows), "blocks/[:1]", stacked=stacked, compact=True
    )
    params = shard_tree(stack_blocks(make_small_vit(3)), make_mesh(), get_fsdp_spec)
    state = tx.init(params)
    for _ in range(4):
        rates = od.layer_rates(tx, state, params)
        updates, state = tx.update(fill_like(params), state, params)
        real = -updates["blocks"]["up"]["kernel"][:, 0, 0]
        assert_close(np.array([rates[depth] for depth in (1, 2, 3)]), real, rtol=1e-4)


def test_layer_rates_accepts_labels_and_extra_args_under_pmap():
    tx = optax.chain(
        od.finetune(0.1, lr_mults={"head/bias": 3.0}), optax.contrib.reduce_on_plateau()
    )
    labels = od.label_by_path({"head": "new"}, default="old")

    def rates(value, state):
        return od.layer_rates(tx, state, PARAMS, labels, extra_args={"value": value})

    result = jax.pmap(rates, in_axes=(0, None))(jnp.ones(2), tx.init(PARAMS))
    assert_close(result, {"new": np.full(2, 0.3), "old": np.full(2, 0.1)}, rtol=1e-4)


def test_layer_rates_allocates_no_parameter_sized_array():
    tx = optax.chain(od.lamb(WARMUP), od.layerwise_decay(0.5))

    def memory(width):
        params = make_abstract_tree({f"layers_{i}/kernel": (width, width) for i in range(3)})
        rates = jax.jit(functools.partial(od.layer_rates, tx))
        used = rates.lower(jax.eval_shape(tx.init, params), params).compile().memory_analysis()
        return used.argument_size_in_bytes + used.temp_size_in_bytes

    assert memory(8192) == memory(128) < 128 * 128 * 4


def test_layer_rates_compiles_once_outside_jit(caplog):
    tx = od.finetune(WARMUP, layer_decay=0.5)
    states = [od.rescale(tx.init(PARAMS), step=step) for step in (1, 5)]
    od.layer_rates(tx, states[0], PARAMS)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        rates = od.layer_rates(tx, states[1], PARAMS)
    assert not caplog.records
    assert_close(rates, compute_expected_rates(0.05), rtol=1e-4)


def test_layer_rates_warns_and_returns_nan_if_not_measurable():
    tx, labels = optax.contrib.muon(0.1), od.label_by_path({"bias": "bias"}, default="rest")
    with pytest.warns(UserWarning, match="cannot be measured"):
        rates = od.layer_rates(tx, tx.init(PARAMS), PARAMS, labels)
    assert np.isnan(rates["rest"])
    assert rates["bias"] > 0
