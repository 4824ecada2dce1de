"""`skip_frozen` on what Flax emits: the same gradients, for half the work."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optax_discriminative as od
from benchmarks.flops import matmul_flops
from tests.helpers import assert_close, assert_equal, sample_like
from tests.models import IDS, Block, NnxBlock
from tests.sharding import make_mesh, shard_tree

FROZEN = ["embed", "layers/[:9]"]


def make_linen_model(axis, remat):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, ids):
            block = nn.remat(Block) if remat else Block
            scan = nn.scan(
                block, variable_axes={"params": axis}, split_rngs={"params": True}, length=12
            )
            x, _ = scan(name="layers")(nn.Embed(10, 8, name="embed")(ids), None)
            return nn.Dense(2, name="head")(x)

    params = sample_like(jax.eval_shape(Model().init, jax.random.key(0), IDS)["params"], scale=0.3)
    return lambda params, ids: (jax.jit(Model().apply)({"params": params}, ids) ** 2).mean(), params


class Scanned(nnx.Module):
    def __init__(self, axis=0, remat=False, block=NnxBlock):
        rngs, self.axis, self.remat = nnx.Rngs(0), axis, remat
        self.embed, self.head = nnx.Embed(10, 8, rngs=rngs), nnx.Linear(8, 2, rngs=rngs)
        self.layers = nnx.vmap(lambda key: block(nnx.Rngs(key)), out_axes=axis)(
            jax.random.split(rngs(), 12)
        )

    def __call__(self, ids, times=1):
        def step(x, layer):
            return layer(x)

        step = nnx.remat(step) if self.remat else step
        x = self.embed(ids)
        for _ in range(times):
            x = nnx.scan(step, in_axes=(nnx.Carry, self.axis), out_axes=nnx.Carry)(x, self.layers)
        return self.head(x)


def make_nnx_model(axis, remat, times=1):
    graphdef, params = nnx.split(nnx.eval_shape(lambda: Scanned(axis, remat)))
    params = sample_like(params, scale=0.3)
    return lambda params, ids: (nnx.merge(graphdef, params)(ids, times) ** 2).mean(), params


def zero_frozen_gradients(grads, stacked):
    masks = od.select(FROZEN, stacked=stacked)(grads)
    return jax.tree.map(lambda g, mask: np.where(mask, 0, g), grads, masks)


def assert_same_gradients(actual, plain, stacked):
    assert_close(actual, zero_frozen_gradients(plain, stacked), rtol=1e-4, atol=1e-5)
    assert_equal(actual, zero_frozen_gradients(actual, stacked))


@pytest.mark.parametrize("build", [make_linen_model, make_nnx_model])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("remat", [False, True])
def test_skip_frozen_halves_matmuls_for_nine_of_twelve_frozen_layers(build, axis, remat):
    (loss, params), stacked = build(axis, remat), {"layers": axis}
    plain, cheap = map(jax.value_and_grad, (loss, od.skip_frozen(loss, FROZEN, stacked=stacked)))
    assert matmul_flops(cheap, params, IDS) <= 0.52 * matmul_flops(plain, params, IDS)
    (value, grads), (expected, plain_grads) = (jax.jit(f)(params, IDS) for f in (cheap, plain))
    assert value == pytest.approx(float(expected), rel=1e-5)
    assert_same_gradients(grads, plain_grads, stacked)


def test_count_flops_multiplies_by_scan_length():
    def chain(x, ws):
        return jax.lax.scan(lambda x, w: (x @ w, None), x, ws)[0]

    assert matmul_flops(chain, jnp.ones((2, 3)), jnp.ones((5, 3, 3))) == 5 * 2 * math.prod(
        (2, 3, 3)
    )


@pytest.mark.parametrize("remat", [False, True])
def test_skip_frozen_skips_each_use_of_shared_stack(remat):
    loss, params = make_nnx_model(0, remat, times=2)
    cheap = jax.grad(od.skip_frozen(loss, FROZEN, stacked={"layers": 0}))
    # In the second pass, frozen layers still propagate the gradient.
    assert matmul_flops(cheap, params, IDS) < 0.7 * matmul_flops(jax.grad(loss), params, IDS)
    assert_same_gradients(
        jax.jit(cheap)(params, IDS), jax.jit(jax.grad(loss))(params, IDS), {"layers": 0}
    )


class NoisyBlock(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.norm = nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return x + 0.1 * self.dropout(self.norm(self.linear(x)))


@pytest.mark.parametrize("frozen", [FROZEN, "embed"])
def test_skip_frozen_preserves_nnx_rng_streams_and_statistics(frozen):
    def loss(model, ids, *, rngs):
        return (model(ids) ** 2).mean() * jax.random.uniform(rngs())

    def two_steps(loss):
        model, rngs = Scanned(block=NoisyBlock), nnx.Rngs(1)
        step = nnx.jit(lambda m, r: nnx.value_and_grad(lambda m, r: loss(m, IDS, rngs=r))(m, r))
        (first, _), (second, grads) = step(model, rngs), step(model, rngs)
        counts = nnx.state((model, rngs), nnx.Any(nnx.BatchStat, nnx.RngCount))
        return first, second, grads["head"], counts

    assert_close(
        two_steps(od.skip_frozen(loss, frozen, stacked={"layers": 0})), two_steps(loss), 1e-4
    )


def test_skip_frozen_preserves_linen_dropout_masks():
    class Noisy(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            x = x + nn.Dropout(0.5, deterministic=False)(nn.Dense(4)(x))
            return x, x.sum()

    model = nn.scan(
        Noisy, variable_axes={"params": 0}, split_rngs={"params": True, "dropout": True}, length=4
    )()
    x, key = jnp.ones((2, 4)), jax.random.key(0)
    params = model.init({"params": key, "dropout": key}, x, None)["params"]

    def apply(params, key):
        return model.apply({"params": params}, x, None, rngs={"dropout": key})

    cheap = od.skip_frozen(apply, "Dense_0/[:2]", stacked={"Dense_0": 0})
    assert_close(jax.jit(cheap)(params, key), apply(params, key))


def make_spec_fn(axis):
    return lambda path, x: P(*[None] * (axis % x.ndim), "x") if "layers" in path else P()


@pytest.mark.parametrize("axis", [0, -1])
def test_skip_frozen_under_sharded_jit_with_constraints(axis):
    (loss, params), mesh = make_linen_model(0, True), make_mesh()
    sharded = shard_tree(params, mesh, make_spec_fn(axis))
    shardings = jax.tree.map(lambda x: x.sharding, sharded)

    def constrained(params, ids):
        inner = jax.jit(loss, in_shardings=(shardings, None))
        return inner(jax.lax.with_sharding_constraint(params, shardings), ids)

    cheap = jax.grad(od.skip_frozen(constrained, FROZEN, stacked={"layers": 0}))
    assert matmul_flops(cheap, sharded, IDS) <= 0.52 * matmul_flops(jax.grad(loss), params, IDS)
    assert_same_gradients(
        jax.jit(cheap)(sharded, IDS), jax.jit(jax.grad(loss))(params, IDS), {"layers": 0}
    )


def scan_gains(params, x):
    return jax.lax.scan(lambda x, w: (jnp.sin(x * w), None), x, params["layers"])[0].sum()


GAINS = sample_like({"embed": jnp.ones(1), "layers": jnp.ones((12, 4))})


@pytest.mark.parametrize("axis", [0, -1])
def test_skip_frozen_on_explicit_mesh(axis):
    mesh = make_mesh(AxisType.Explicit)

    def loss(params, x):
        return scan_gains({"layers": jax.sharding.reshard(params["layers"], P(None, "x"))}, x)

    with jax.set_mesh(mesh):
        x = jax.device_put(jnp.ones(4), jax.NamedSharding(mesh, P("x")))
        cheap = jax.grad(od.skip_frozen(loss, FROZEN, stacked={"layers": 0}))
        grads = jax.jit(cheap)(shard_tree(GAINS, mesh, make_spec_fn(axis)), x)
    assert_same_gradients(
        jax.device_get(grads), jax.grad(scan_gains)(GAINS, jnp.ones(4)), {"layers": 0}
    )


def test_skip_frozen_inside_pmap_and_shard_map():
    xs, cheap = (
        sample_like(jnp.ones((4, 4))),
        od.skip_frozen(scan_gains, FROZEN, stacked={"layers": 0}),
    )
    expected = jax.grad(lambda p: jax.vmap(scan_gains, (None, 0))(p, xs).sum())(GAINS)
    pmapped = jax.pmap(
        lambda x: jax.lax.psum(jax.grad(cheap)(GAINS, x), "i"), "i", devices=jax.devices("cpu")
    )(xs)
    assert_same_gradients(
        jax.tree.map(lambda g: np.asarray(g)[0], pmapped), expected, {"layers": 0}
    )
    mapped = jax.shard_map(
        lambda p, x: jax.grad(cheap)(p, x[0]),
        mesh=make_mesh(),
        in_specs=(P(), P("x")),
        out_specs=P(),
    )
    assert_same_gradients(jax.jit(mapped)(GAINS, xs), expected, {"layers": 0})
