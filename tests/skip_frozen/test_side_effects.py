"""What a function does to its NNX modules and FP8 scales happens under `skip_frozen` too."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import optax_discriminative as od
from tests.helpers import assert_close

# Flax is moving from `sow` and `pop` to `nnx.capture`, but trainers still use them.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

FROZEN = {"frozen": "layers/[:2]", "stacked": {"layers": 0}}


class Model(nnx.Module):
    def __init__(self):
        self.layers, self.calls = nnx.Param(jnp.stack([jnp.eye(2)] * 4)), 0

    def __call__(self):
        y = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), jnp.ones(2), self.layers[...])[0]
        self.sow(nnx.Intermediate, "aux", jnp.sum(y**2))
        return y.sum()


def test_skip_frozen_propagates_popped_variable():
    def loss(model):
        return 0.1 * model() + nnx.pop(model, nnx.Intermediate)["aux"][0]

    def third_gradient(fn):
        model, grad = Model(), nnx.jit(nnx.grad(fn))
        model()
        return [grad(model) for _ in range(3)][-1]["layers"][3], hasattr(model, "aux")

    assert_close(third_gradient(od.skip_frozen(loss, **FROZEN)), third_gradient(loss))


def test_skip_frozen_propagates_assigned_attribute():
    def loss(model):
        model.calls += 1
        return model.calls * model()

    model, skipping = Model(), od.skip_frozen(loss, **FROZEN)
    first, second = skipping(model), skipping(model)
    assert (model.calls, second) == (2, pytest.approx(2 * first))


def test_skip_frozen_raises_for_new_submodule():
    def loss(model):
        model.extra = Model()
        return model()

    with pytest.raises(ValueError, match="attribute 'extra' of a Model"):
        od.skip_frozen(loss, **FROZEN)(Model())


def test_skip_frozen_updates_fp8_scales_of_frozen_layer():
    dense = [nn.Dense(8, dot_general_cls=nn.Fp8DirectDotGeneralOp) for _ in range(2)]
    model, x = nn.Sequential(dense), jax.random.normal(jax.random.key(0), (4, 8))
    variables = jax.jit(model.init)(jax.random.key(1), x)

    def loss(variables):
        return jnp.mean(model.apply(variables, x) ** 2)

    plain, cheap = (
        jax.jit(jax.grad(f))(variables) for f in (loss, od.skip_frozen(loss, "layers_0"))
    )
    assert_close(cheap["_overwrite_with_gradient"], plain["_overwrite_with_gradient"])
    assert not cheap["params"]["layers_0"]["kernel"].any()
