import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optax_discriminative as od
from tests.helpers import (
    assert_close,
    assert_equal,
    collect_updates,
    fill_like,
    make_small_vit,
    make_train_step,
    run_unfused,
    sample_gradients,
    train_steps,
)
from tests.models import NnxTree, train_nnx
from tests.sharding import get_fsdp_spec, make_mesh, shard_tree

PARAMS = make_small_vit(1)
RATE = optax.linear_schedule(0.1, 0.0, 10)
TX = od.finetune(RATE, layer_decay=0.5, weight_decay=0.1)
HEAD = od.label_by_path({"head": 1}, default=0)


def compute_next_update(tx, state):
    return run_unfused(tx.update)(fill_like(PARAMS), state, PARAMS)[0]


def scale_tree(factor, tree):
    return jax.tree.map(lambda x: factor * x, tree)


@pytest.mark.parametrize(
    "tx",
    [
        TX,
        optax.chain(optax.adamw(RATE), od.rescalable()),
        optax.chain(TX, od.rescalable()),
        optax.apply_if_finite(optax.chain(optax.zero_nans(), TX), 3),
        optax.chain(optax.MultiSteps(TX, 4), od.rescalable()),
        optax.MultiSteps(TX, 4),
        optax.chain(od.rescalable(), TX),
        optax.chain(od.rescalable(), optax.adam(0.1), od.rescalable(), od.layerwise_decay(0.5)),
        optax.partition({0: TX, 1: optax.set_to_zero()}, od.label_by_path({"up": 1}, default=0)),
        optax.chain(optax.partition({0: TX, 1: optax.adam(0.1)}, HEAD), od.rescalable()),
        optax.named_chain(("tested", TX), ("last", od.rescalable())),
        optax.inject_hyperparams(lambda rate: od.finetune(rate))(0.1),
        optax.partition(
            {0: od.finetune(0.1), 1: od.finetune(0.2)}, od.label_by_path({"head": 1}, default=0)
        ),
    ],
)
def test_rescale_is_idempotent(tx):
    state = train_steps(tx, PARAMS)[1]
    half = scale_tree(0.5, compute_next_update(tx, state))
    assert half["head"]["kernel"].all()
    for _ in range(2):
        state = od.rescale(pickle.loads(pickle.dumps(jax.device_get(state))), lr_scale=0.5)
        assert_close(compute_next_update(tx, state), half, atol=0)


@pytest.mark.parametrize("decay", [0.0, 0.3])
def test_rescale_weight_decay_keeps_mask_moments_and_schedule(decay):
    state = train_steps(TX, PARAMS)[1]
    expected = compute_next_update(od.finetune(RATE, layer_decay=0.5, weight_decay=decay), state)
    assert_close(compute_next_update(TX, od.rescale(state, weight_decay=decay)), expected, atol=0)


def test_rescale_none_keeps_override_and_reset_clears_it():
    state = train_steps(TX, PARAMS)[1]
    both = od.rescale(state, lr_scale=0.5, weight_decay=0.3)
    assert_equal(od.rescale(od.rescale(state, weight_decay=0.3), lr_scale=0.5), both)
    assert_equal(od.rescale(both), both)

    def going_on(state):
        """The state shows the constructor's weight decay again once it has taken a step."""
        return train_steps(TX, PARAMS, 1, state)

    assert_equal(going_on(od.rescale(both, reset=True)), going_on(state))
    assert_equal(
        going_on(od.rescale(both, lr_scale=0.1, reset=True)),
        going_on(od.rescale(state, lr_scale=0.1)),
    )


@pytest.mark.parametrize(
    "to_device", [lambda tree: tree, lambda tree: shard_tree(tree, make_mesh(), get_fsdp_spec)]
)
def test_rescale_keeps_sharding_without_retracing(to_device):
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(make_train_step(TX), n=1))
    grads = to_device(PARAMS)
    params, state = step(*to_device((PARAMS, TX.init(PARAMS))), grads)
    scaled = od.rescale(state, lr_scale=0, weight_decay=np.float64(0.2))
    assert_equal(step(params, scaled, grads)[0], params)
    assert [x.sharding for x in jax.tree.leaves(scaled)] == [
        x.sharding for x in jax.tree.leaves(state)
    ]


def test_rescale_accepts_state_replicated_for_pmap():
    chex.clear_trace_counter()
    step = jax.pmap(
        chex.assert_max_traces(make_train_step(TX), n=1), "batch", devices=jax.devices("cpu")
    )
    replicate = jax.pmap(lambda _, x: x, "batch", in_axes=(0, None), devices=jax.devices("cpu"))
    params, state, grads = replicate(np.arange(4), (PARAMS, TX.init(PARAMS), PARAMS))
    params, state = step(params, state, grads)
    assert_equal(step(params, od.rescale(state, lr_scale=0.0), grads)[0], params)


def test_rescale_accepts_nnx_optimizer():
    model = NnxTree(PARAMS)
    optimizer = nnx.Optimizer(model, od.finetune(0.2), wrt=nnx.Param)
    optimizer.opt_state = od.rescale(optimizer.opt_state, lr_scale=0.5)
    train_nnx(model, optimizer, sample_gradients(PARAMS, 3))
    assert_close(nnx.to_pure_dict(nnx.state(model)), train_steps(optax.adam(0.1), PARAMS)[0])


def test_rescale_applies_to_all_separate_optimizers_or_raises():
    state = TX.init(PARAMS)
    half = od.rescale(state, lr_scale=0.5)
    assert_equal(od.rescale((state, state), lr_scale=0.5), (half, half))
    nested = optax.chain(TX, optax.chain(optax.identity(), od.rescalable()))
    with pytest.raises(ValueError, match="several scales"):
        od.rescale(nested.init(PARAMS), lr_scale=0.5)


def test_rescale_under_jit():
    state = jax.jit(od.rescale)(TX.init(PARAMS), lr_scale=jnp.float32(0.5))
    assert_equal(state, od.rescale(TX.init(PARAMS), lr_scale=0.5))


@pytest.mark.parametrize(
    ("tx", "options", "message"),
    [
        (optax.adam(0.1), {"lr_scale": 0.5}, r"Chain od\.rescalable\(\) last"),
        (od.rescalable(), {"weight_decay": 0.1}, r"needs the state of od\.finetune"),
        (TX, {"lr_scale": -1}, "at least 0"),
        (TX, {"lr_scale": np.nan}, "finite"),
    ],
)
def test_rescale_invalid_arguments_raise(tx, options, message):
    with pytest.raises(ValueError, match=message):
        od.rescale(tx.init(PARAMS), **options)


BODY = od.select(exclude="head")


@pytest.mark.parametrize(
    ("tx", "missed"),
    [
        (optax.partition({0: TX, 1: optax.adam(0.1)}, HEAD), "partition 1"),
        (optax.partition({0: TX, 1: optax.sgd(0.1)}, HEAD), "partition 1"),
        (
            optax.chain(optax.masked(TX, BODY), optax.masked(optax.sgd(0.1), od.select("head"))),
            "masked",
        ),
        (optax.chain(od.rescalable(), optax.adam(0.1)), "ScaleByAdamState"),
        (
            optax.chain(optax.chain(optax.clip(1.0), od.rescalable()), optax.lion(0.1)),
            "ScaleByLionState",
        ),
        (optax.chain(od.rescalable(), optax.lars(0.1)), "TraceState"),
        (optax.contrib.mechanize(TX), "Mechanic"),
    ],
)
def test_rescale_lr_scale_error_names_unsupported_transformation(tx, missed):
    with pytest.raises(ValueError, match=f"would not scale the updates of .*{missed}"):
        od.rescale(tx.init(PARAMS), lr_scale=0.5)


def test_rescale_weight_decay_error_names_unsupported_transformation():
    tx = optax.chain(optax.partition({0: TX, 1: optax.adamw(0.1)}, HEAD), od.rescalable())
    with pytest.raises(ValueError, match="not apply to the partition 1"):
        od.rescale(tx.init(PARAMS), weight_decay=0.5)


def test_rescale_applies_scale_before_rounding():
    params = {"w": jnp.ones(1, jnp.bfloat16)}
    tx = optax.chain(od.finetune(2.0**-10), od.rescalable())
    state = od.rescale(tx.init(params), lr_scale=0.25)
    assert float(train_steps(tx, params, [params] * 512, state)[0]["w"][0]) == 0.875


def test_rescale_state_shows_active_weight_decay():
    def shown(state):
        return float(optax.tree_utils.tree_get(state, "weight_decay"))

    tx = od.finetune(0.1, weight_decay=optax.linear_schedule(0.5, 0.0, 4))
    state = train_steps(tx, PARAMS, 2)[1]
    assert (shown(tx.init(PARAMS)), shown(state)) == (0.5, 0.375)
    assert shown(train_steps(tx, PARAMS, 1, od.rescale(state, weight_decay=0.25))[1]) == 0.25
    assert shown(od.migrate_state(state, od.finetune(0.1, weight_decay=2.0), PARAMS)) == 2.0


@pytest.mark.parametrize(
    "make",
    [
        od.finetune,
        od.lamb,
        optax.adam,
        lambda rate: optax.inject_hyperparams(optax.adam)(rate),
        lambda rate: optax.MultiSteps(
            optax.chain(optax.adam(1.0), od.scale_by_layer_mult({"w": rate})), 1
        ),
    ],
)
@pytest.mark.parametrize("step", [0, 7])
def test_rescale_step_sets_schedule_and_keeps_moment_age(make, step):
    tx, params = make(RATE), {"w": jnp.ones(1)}
    state = od.rescale(collect_updates(tx, params, 5)[1], step=step)
    expected = 0.1 * (1 - np.arange(step, step + 2) / 10)
    np.testing.assert_allclose(collect_updates(tx, params, 2, state)[0]["w"], expected, rtol=1e-4)


def test_rescale_raises_if_step_cannot_be_set():
    with pytest.raises(ValueError, match="has no count"):
        od.rescale(optax.adam(0.1).init(PARAMS), step=3)
    with pytest.raises(ValueError, match="ProdigyState"):
        od.rescale(
            optax.chain(optax.contrib.prodigy(RATE), optax.scale_by_schedule(RATE)).init(PARAMS),
            step=3,
        )
