"""One model gets the same updates, whatever contains its parameters."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.core import freeze, unfreeze
from flax.training.train_state import TrainState

import optax_discriminative as od
from tests.catalogue import ROUNDING_NOISE, TRANSFORMATIONS
from tests.helpers import (
    assert_close,
    flatten_paths,
    make_small_vit,
    nest_paths,
    run_unfused,
    sample_gradients,
    train_unfused,
)
from tests.models import NnxTree, train_nnx

PARAMS = make_small_vit(depth=2)
GRADS = sample_gradients(PARAMS, 3)


def make_converting_trainer(into, back):
    return lambda tx: back(train_unfused(tx, into(PARAMS), list(map(into, GRADS))))


def train_with_train_state(tx):
    state = TrainState.create(apply_fn=None, params=PARAMS, tx=tx)
    step = run_unfused(lambda state, grads: state.apply_gradients(grads=grads))
    for grads in GRADS:
        state = step(state, grads)
    return state.params


def train_with_nnx_optimizer(tx):
    model = NnxTree(PARAMS)
    train_nnx(model, nnx.Optimizer(model, tx, wrt=nnx.Param), GRADS)
    return nnx.to_pure_dict(nnx.state(model))


def box_leaves(tree):
    return jax.tree.map(lambda x: nn.Partitioned(x, ("model", None, None)[: x.ndim]), tree)


def to_haiku(tree):
    modules = {}
    for path, leaf in flatten_paths(tree).items():
        module, _, name = path.rpartition("/")
        modules.setdefault(module or "~", {})[name] = leaf
    return modules


def from_haiku(modules):
    leaves_by_path = {
        f"{module}/{name}": x for module, xs in modules.items() for name, x in xs.items()
    }
    return nest_paths({path.removeprefix("~/"): x for path, x in leaves_by_path.items()})


class EquinoxViT(eqx.Module):
    pos_embed: jax.Array
    patch_embed: dict
    blocks: list
    head: dict

    def __call__(self, x):
        return x


def to_equinox(tree):
    return EquinoxViT(**tree | {"blocks": list(tree["blocks"].values())})


def from_equinox(model):
    return vars(model) | {"blocks": {str(i): block for i, block in enumerate(model.blocks)}}


CONTAINERS = {
    "FrozenDict": make_converting_trainer(freeze, unfreeze),
    "TrainState": train_with_train_state,
    "nnx.Optimizer": train_with_nnx_optimizer,
    "Partitioned": make_converting_trainer(box_leaves, nn.unbox),
    "Haiku": make_converting_trainer(to_haiku, from_haiku),
    "Equinox": make_converting_trainer(to_equinox, from_equinox),
    "safetensors": make_converting_trainer(
        lambda tree: {path.replace("/", "."): x for path, x in flatten_paths(tree).items()},
        lambda leaves_by_path: nest_paths(
            {name.replace(".", "/"): x for name, x in leaves_by_path.items()}
        ),
    ),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_update_is_equal_for_every_container_type(name):
    tx = TRANSFORMATIONS[name]()
    expected = train_unfused(tx, PARAMS, GRADS)
    for container, run in CONTAINERS.items():
        # Noise is drawn by a leaf's path, and Haiku keeps some under '~'.
        other_noise = (name, container) == ("round_updates_stochastic", "Haiku")
        tolerance = {"atol": ROUNDING_NOISE} if other_noise else {}
        assert_close({container: run(tx)}, {container: expected}, **tolerance)


def test_update_of_haiku_mlp():
    model = hk.transform(lambda x: hk.nets.MLP([4] * 12)(x))
    params = model.init(jax.random.key(0), jnp.ones((1, 4)))
    depths = od.label_by_depth()(params)
    assert [depths[f"mlp/~/linear_{i}"]["w"] for i in range(12)] == list(range(1, 13))
    assert od.weight_decay_mask()(params)["mlp/~/linear_3"] == {"w": True, "b": False}


def test_update_of_equinox_mlp_with_module_as_labels():
    params = eqx.filter(eqx.nn.MLP(4, 4, 4, 2, key=jax.random.key(0)), eqx.is_array)
    tx = od.layerwise_decay(0.5, od.label_by_depth()(params))
    updates, _ = tx.update(params, tx.init(params), params)
    for layer, scaled, factor in zip(params.layers, updates.layers, [0.25, 0.5, 1], strict=True):
        np.testing.assert_allclose(scaled.weight, factor * layer.weight)


def test_path_keeps_parameter_named_value():
    model = NnxTree({"attention": {"value": jnp.ones(1), "key": jnp.ones(1)}})
    tx = optax.chain(optax.sgd(1.0), od.scale_by_layer_mult({"value": 0.25}))
    grads = {"attention": {"value": jnp.ones(1), "key": jnp.ones(1)}}
    train_nnx(model, nnx.Optimizer(model, tx, wrt=nnx.Param), [grads])
    assert (model.attention.value[0], model.attention.key[0]) == (0.75, 0.0)


def test_with_frozen_accepts_nnx_param_of_none():
    model = NnxTree({"body": jnp.ones(1), "head": jnp.ones(1)})
    model.bias = nnx.Param(None)
    tx, params = od.with_frozen(optax.adam(0.5), "body"), nnx.state(model)
    pure = nnx.as_pure
    updates, _ = tx.update(pure(params), pure(tx.init(params)), pure(params))
    assert (updates["body"][0], updates["head"][0]) == (0.0, pytest.approx(-0.5, rel=1e-4))


def test_labels_accept_another_container_type():
    tx = od.layerwise_decay(0.5, freeze(od.label_by_depth()(PARAMS)))
    assert_close(
        train_with_nnx_optimizer(tx), train_unfused(od.layerwise_decay(0.5), PARAMS, GRADS)
    )
