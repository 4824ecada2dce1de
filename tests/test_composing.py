"""Faults that show only in a chain, outside jit, or with arguments from a config file."""

import collections
import gc
import logging
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import optax_discriminative as od
from tests.catalogue import TRANSFORMATIONS
from tests.helpers import (
    assert_close,
    assert_equal,
    make_small_vit,
    sample_like,
    stack_blocks,
    train_steps,
    train_unfused,
)
from tests.models import NnxTree
from tests.sharding import make_mesh

PARAMS, STACKED = stack_blocks(make_small_vit(depth=2)), {"blocks": 0}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_update_does_not_recompile_outside_jit(name, caplog):
    tx = TRANSFORMATIONS[name](stacked=STACKED)
    params, state = train_steps(tx, PARAMS, 2, wrap=lambda f: f)
    with caplog.at_level(logging.WARNING), jax.log_compiles():
        tx.update(PARAMS, state, params)
    assert not [record for record in caplog.records if "Compiling" in record.getMessage()]


@pytest.mark.parametrize(
    "tx", [od.scale_by_trust_ratio(), od.lamb(0.1), od.finetune(0.1, clip_norm=1.0)]
)
def test_update_reduces_only_scalars_under_in_shardings(tx):
    split, w = jax.NamedSharding(make_mesh(), P(None, "x")), np.ones((64, 8), np.float32)
    step = jax.jit(lambda g, w: tx.update(g, tx.init(w), w)[0], in_shardings=(split, split))
    sent = re.findall(r"= (.*?) all-reduce\(", step.lower(w, w).compile().as_text())
    assert set(re.findall(r"\[(.*?)\]", " ".join(sent))) == {""}


@pytest.mark.parametrize("compact", [False, True])
def test_with_frozen_excludes_frozen_slices_from_line_search(compact):
    start = sample_like(jnp.ones((3, 4)))

    def loss(w, power):
        return ((w[0] * w[1:]) ** power).sum()

    def steps(tx, loss, w):
        state = tx.init(w)
        for _ in range(3):
            value, grad = jax.value_and_grad(loss)(w, 2)
            updates, state = tx.update(
                grad, state, w, value=value, grad=grad, value_fn=loss, power=2
            )
            w = optax.apply_updates(w, updates)
        return w

    tx = od.with_frozen(optax.lbfgs(), np.arange(3)[:, None] < 1, compact=compact)
    expected = steps(
        optax.lbfgs(), lambda w, power: loss(jnp.concatenate([start[:1], w]), power), start[1:]
    )
    assert_close(steps(tx, loss, start), jnp.concatenate([start[:1], expected]), atol=1e-5)


@pytest.mark.parametrize(
    "tx",
    [
        od.finetune(0.1, layer_decay=0.5),
        od.finetune(0.1, weight_decay=0.1),
        od.lars(0.1),
        od.gradual_unfreeze(2),
        optax.adamw(0.1, mask=od.weight_decay_mask()),
    ],
)
def test_update_raises_for_flattened_parameters(tx):
    with pytest.raises(ValueError, match=r"optax\.flatten"):
        optax.flatten(tx).init(PARAMS)


def test_update_accepts_flattening_without_effect():
    assert_close(
        train_steps(optax.flatten(od.finetune(0.1)), PARAMS)[0],
        train_steps(optax.adam(0.1), PARAMS)[0],
    )


@pytest.mark.parametrize(
    "direction",
    [optax.MultiSteps(optax.sgd(0.1), 1000), optax.adam(optax.linear_schedule(0.0, 1.0, 10, 500))],
)
def test_finetune_raises_for_delayed_optimizer_as_direction(direction):
    with pytest.raises(ValueError, match="complete optimizer"):
        jax.eval_shape(od.finetune(0.1, direction=direction).init, PARAMS)


@pytest.mark.parametrize("name", [*TRANSFORMATIONS, "direction"])
def test_update_leaks_no_tracer(name):
    def first_update(x):
        make = TRANSFORMATIONS.get(
            name, lambda x: od.finetune(0.1, direction=optax.scale_by_adam(x))
        )
        return make(x).update(
            make_small_vit(2), make(x).init(make_small_vit(2)), make_small_vit(2)
        )[0]

    gc.freeze()  # The check collects garbage after each trace, which would walk all of pytest.
    with jax.checking_leaks():
        assert jax.eval_shape(first_update, 0.5)["head"]["bias"].shape == (4,)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_update_accepts_hijax_variables(name):
    tx = TRANSFORMATIONS[name](stacked=STACKED)
    with nnx.var_defaults(hijax=True):
        model = NnxTree(PARAMS)
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for _ in range(2):
            optimizer.update(model, nnx.with_vars(NnxTree(PARAMS), hijax=False))
    result = nnx.to_pure_dict(nnx.state(nnx.with_vars(model, hijax=False)))
    assert_close(result, train_unfused(tx, PARAMS, [PARAMS] * 2))


def convert_to_config_containers(value):
    """In containers that are neither lists nor dicts, nor known to JAX."""
    if isinstance(value, dict):
        return collections.UserDict(
            {key: convert_to_config_containers(item) for key, item in value.items()}
        )
    return (
        collections.UserList(map(convert_to_config_containers, value))
        if isinstance(value, list)
        else value
    )


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (
            od.finetune,
            {"learning_rate": 0.1, "frozen": ["head", "blocks/[:1]"], "stacked": STACKED},
        ),
        (od.finetune, {"learning_rate": 0.1, "lr_mults": [["head", 2.0], ["**", 0.5]]}),
        (od.finetune, {"learning_rate": 0.1, "frozen": {name: name == "head" for name in PARAMS}}),
        (od.finetune, {"learning_rate": 0.1, "layer_decay": [["blocks", 0.5]], "stacked": STACKED}),
        (od.train_between, {"windows": {"head": [1, None]}}),
        (
            od.scale_by_layer_mult,
            {
                "multipliers": {"a": 0.5},
                "labels": {name: name[-1] for name in PARAMS} | {"head": "a"},
            },
        ),
        (
            lambda **kw: od.layerwise_decay(0.5, od.label_by_depth(**kw)),
            {"blocks": ["blocks"], "stacked": STACKED},
        ),
    ],
)
def test_rules_accept_any_mapping_or_sequence(function, arguments):
    configured = function(**convert_to_config_containers(arguments))
    assert_equal(
        train_steps(configured, PARAMS, 2)[0], train_steps(function(**arguments), PARAMS, 2)[0]
    )


def test_pattern_with_regex_syntax_as_string():
    def build(regex):
        stacked = types.MappingProxyType({regex("blocks/.*"): 0})
        return od.finetune(
            0.1, frozen=regex(r"blocks/0/.*"), lr_mults={regex(".*/bias$"): 2.0}, stacked=stacked
        )

    assert_equal(
        train_steps(build(lambda text: "re:" + text), PARAMS)[0],
        train_steps(build(re.compile), PARAMS)[0],
    )
    with pytest.raises(ValueError, match="not a valid regex"):
        od.select("re:(")


@pytest.mark.parametrize("bounds", [":0", "1:1", "3:2", "-1:-2", "-2:0", "0:1:-1"])
def test_pattern_with_empty_slice_bounds_matches_nothing(bounds):
    pattern = f"blocks/[{bounds}]"
    tx = od.finetune(0.1, frozen=pattern, lr_mults={pattern: 3.0}, stacked=STACKED)
    assert_equal(train_steps(tx, PARAMS)[0], train_steps(od.finetune(0.1), PARAMS)[0])


@pytest.mark.parametrize("bounds", ["5:", "1:-1", "-9:-8"])
def test_pattern_with_slice_beyond_model_raises(bounds):
    with pytest.raises(ValueError, match="matches no parameter"):
        od.select(f"blocks/[{bounds}]", stacked=STACKED)(PARAMS)


@pytest.mark.parametrize(
    "build",
    [
        lambda: od.finetune(0.1, min_scale=0.1),
        lambda: od.finetune(0.1, depth=od.label_by_depth()),
        lambda: od.scale_by_layer_mult(lambda params: params, default=0.5),
    ],
)
def test_argument_without_effect_warns(build):
    with pytest.warns(UserWarning, match="no effect"):
        build()
