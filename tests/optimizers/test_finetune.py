import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_discriminative as od
from tests.helpers import (
    assert_close,
    compute_update,
    fill_like,
    make_abstract_tree,
    make_train_step,
    make_vit,
    make_vit_shapes,
    sample_gradients,
    train_steps,
)

MLP = {f"Dense_{i}": {"kernel": jnp.ones((1, 1)), "bias": jnp.ones(1)} for i in range(2)}


@pytest.mark.parametrize("scale", [1.0, 1e-8])
def test_finetune_equals_clipped_adamw_times_multipliers(scale):
    rate = optax.warmup_cosine_decay_schedule(0, 0.1, 2, 10)
    actual = od.finetune(
        rate, weight_decay=0.1, wd_mask=True, clip_norm=1.0, lr_mults={"head": 3.0}
    )
    reference = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(rate, weight_decay=0.1),
        optax.masked(optax.scale(3.0), lambda p: {name: name == "head" for name in p}),
    )
    grads = jax.tree.map(lambda g: scale * g, sample_gradients(make_vit(1), 10))
    assert_close(
        train_steps(actual, make_vit(1), grads)[0], train_steps(reference, make_vit(1), grads)[0]
    )


@pytest.mark.parametrize(
    ("options", "shrinks"),
    [
        ({}, [0.1 * 0.5 * 0.2 * 0.3, 0.1 * 0.3]),
        ({"wd_scaling": "global"}, [0.1 * 0.3, 0.1 * 0.3]),
        ({"wd_mults": {"Dense_1": 2.0}, "min_scale": 0.8}, [0.1 * 0.8 * 0.2 * 0.3, 0.1 * 0.3 * 2]),
    ],
)
def test_finetune_weight_decay_per_step(options, shrinks):
    tx = od.finetune(0.1, layer_decay=0.5, lr_mults={"Dense_0": 0.2}, weight_decay=0.3, **options)
    updates = compute_update(tx, MLP, fill_like(MLP, 0.0))
    assert [-layer["kernel"].item() for layer in updates.values()] == pytest.approx(shrinks)
    assert not any(layer["bias"] for layer in updates.values())


@pytest.mark.parametrize(
    ("direction", "reference"),
    [
        (optax.scale_by_lion(), optax.lion(0.1, weight_decay=0.0)),
        (optax.trace(0.9), optax.sgd(0.1, 0.9)),
    ],
)
def test_finetune_accepts_other_directions(direction, reference):
    assert_close(
        train_steps(od.finetune(0.1, direction=direction), MLP)[0], train_steps(reference, MLP)[0]
    )


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adam(1e-3),
        optax.sgd(optax.linear_schedule(0.0, 1.0, 1000)),
        optax.adamw(1e-3, mask=od.select("Dense_0")),
        optax.MultiSteps(optax.adam(1e-3), 2),
        od.lamb(1e-3),
    ],
)
def test_finetune_raises_for_complete_optimizer_as_direction(optimizer):
    with pytest.raises(ValueError, match="increase the loss"):
        jax.eval_shape(od.finetune(0.1, direction=optimizer).init, MLP)


def test_finetune_state_layout_depends_only_on_direction_and_frozen():
    schedule = optax.constant_schedule(0.5)
    elaborate = od.finetune(
        schedule,
        layer_decay=schedule,
        weight_decay=schedule,
        lr_mults={"bias": schedule},
        clip_norm=1,
    )
    assert_close(elaborate.init(MLP), od.finetune(0.1, weight_decay=0.5).init(MLP))


def test_finetune_keeps_moments_of_small_float16_gradients():
    params = {"w": jnp.ones(1, jnp.float16)}
    assert compute_update(od.finetune(0.125), params, fill_like(params, 1e-4))["w"] == -0.125


def test_finetune_clipping_norm_does_not_overflow_in_float16():
    params, tx = jnp.ones(4, jnp.float16), od.finetune(1.0, direction=optax.identity(), clip_norm=1)
    assert compute_update(tx, params, 1000 * params).tolist() == [-0.5] * 4


def test_finetune_compiled_size_is_linear_in_leaf_count():
    def length(depth):
        params, tx = (
            make_abstract_tree(make_vit_shapes(depth)),
            od.finetune(0.1, layer_decay=0.9, clip_norm=1.0),
        )
        return len(
            jax.jit(make_train_step(tx)).lower(params, tx.init(params), params).compile().as_text()
        )

    assert length(16) < 4 * length(4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rate": "1e-3"}, "YAML"),
        ({"learning_rate": np.inf}, "finite"),
        ({"weight_decay": -0.1}, "weight_decay"),
        ({"layer_decay": 75}, "layer_decay"),
        ({"clip_norm": 0}, "clip_norm"),
        ({"wd_scaling": "local"}, "'layer' or 'global'"),
        ({"frozen": "Dense_2"}, "`frozen` matches no parameter"),
        ({"lr_mults": {"haed": 2}}, "`lr_mults` matches no parameter"),
        ({"wd_mults": {"haed": 2}}, "`wd_mults` matches no parameter"),
        ({"wd_mask": "haed"}, "`wd_mask` matches no parameter"),
    ],
)
def test_finetune_invalid_arguments_raise(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        od.finetune(**{"learning_rate": 0.1} | options).init(MLP)
