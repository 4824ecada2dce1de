import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optax_discriminative as od
from tests.helpers import assert_equal, make_train_step, sample_like, train_steps
from tests.models import NnxTree, train_nnx
from tests.sharding import get_fsdp_spec, make_mesh, shard_tree

methods = pytest.mark.parametrize("method", ["exact", "stochastic"])
dtypes = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])


def run_updates(tx, params, steps, gradient=1.0):
    def step(carry, _):
        return make_train_step(tx)(
            *carry, jax.tree.map(lambda w: jnp.full_like(w, gradient), params)
        ), None

    params, _ = jax.lax.scan(step, (params, tx.init(params)), length=steps)[0]
    return jax.tree.map(lambda w: np.asarray(w, np.float64), params)


@methods
@dtypes
@pytest.mark.parametrize("compact", [False, True])
def test_round_updates_accumulates_small_updates_except_on_frozen_leaves(
    method, dtype, compact, strict
):
    params = {"embed": jnp.full(8, 0.02, dtype), "layers": jnp.full((2, 1024), 0.02, dtype)}
    start = float(params["embed"][0])
    options = {"frozen": ["embed", "layers/0"], "stacked": {"layers": 0}, "compact": compact}
    result = run_updates(od.finetune(1e-5, rounding=method, **options), params, 1000)
    assert result["layers"][1].mean() == pytest.approx(start - 0.01, abs=1.5e-4)
    assert (result["embed"] == start).all()
    assert (result["layers"][0] == start).all()


def test_nearest_rounding_drops_small_updates():
    params = {"w": jnp.full(2, 0.02, jnp.bfloat16)}
    assert (
        run_updates(od.finetune(1e-5, rounding="nearest"), params, 100)["w"] == params["w"]
    ).all()


@dtypes
def test_round_updates_exact_tracks_sum_within_one_spacing(dtype):
    rng = np.random.default_rng(0)
    w = (rng.standard_normal(256) * 10.0 ** rng.uniform(-6, 2, 256)).astype(dtype)
    steps = (
        rng.standard_normal((50, 256)) * 10.0 ** rng.uniform(-3, 0.5, 256) * abs(w.astype(float))
    )
    result, _ = train_steps(
        od.round_updates(), jnp.asarray(w), list(jnp.asarray(steps, jnp.float32))
    )
    path = w.astype(float) + steps.cumsum(0)
    info = jnp.finfo(dtype)
    gap = abs(path).max(0) * float(info.eps) + 25 * float(info.smallest_subnormal)
    assert (abs(np.asarray(result, float) - path[-1]) <= gap).all()


@dtypes
@pytest.mark.parametrize("start", [1.0, -0.37, 1e-6])
def test_round_updates_stochastic_is_unbiased(dtype, start):
    w = np.full(20_000, start, dtype)
    gap = float(np.nextafter(w[0], dtype(9))) - float(w[0])
    grads = [jnp.full(w.shape, 0.3 * gap)]
    changes = (
        np.asarray(train_steps(od.round_updates("stochastic"), jnp.asarray(w), grads)[0], float)
        - float(w[0])
    ) / gap
    assert set(changes) == {0.0, 1.0}
    assert changes.mean() == pytest.approx(0.3, abs=0.015)
    assert abs(np.corrcoef(changes[1:], changes[:-1])[0, 1]) < 0.03


def test_round_updates_noise_differs_by_seed_step_and_leaf():
    params = dict.fromkeys("ab", jnp.ones(4096, jnp.bfloat16))
    grads = jax.tree.map(lambda w: jnp.full(w.shape, 2.0**-8), params)
    draws = []
    for seed in (None, 2**32 - 1):
        tx = od.round_updates("stochastic", seed=seed)
        state = tx.init(params)
        for _ in range(2):
            updates, state = tx.update(grads, state, params)
            draws += updates.values()
    assert abs(np.corrcoef(draws) - np.eye(8)).max() < 0.06


@methods
def test_round_updates_preserves_zero_nan_and_float32_updates(method):
    params = {"bfloat16": jnp.ones(3, jnp.bfloat16), "float32": jnp.ones(3)}
    tx, small = od.round_updates(method), dict.fromkeys(params, jnp.full(3, 3e-3))
    state = jax.tree.map(
        lambda x: x + 1, tx.init(params)
    )  # A remainder that would change a weight.
    dtypes = {"exact": jnp.int16, "stochastic": jnp.int32}
    assert [x.dtype for x in jax.tree.leaves(state)] == [dtypes[method]]
    updates, _ = tx.update(small | {"bfloat16": jnp.array([0.0, jnp.nan, jnp.inf])}, state, params)
    np.testing.assert_array_equal(updates["bfloat16"], [0.0, np.nan, np.inf])
    assert_equal(updates["float32"], small["float32"])


LOW_PRECISION = sample_like({"a": jnp.ones((4, 8), jnp.bfloat16), "b": jnp.ones(4, jnp.float16)})
GRADS = [sample_like(LOW_PRECISION, seed, 1e-3) for seed in (1, 2, 3)]


@methods
def test_round_updates_is_equal_across_devices_and_containers(method):
    tx = od.round_updates(method)
    expected = jax.device_get(train_steps(tx, LOW_PRECISION, GRADS)[0])
    assert (expected["a"] != LOW_PRECISION["a"]).any()
    replicas = jax.pmap(
        lambda _: train_steps(tx, LOW_PRECISION, GRADS)[0], devices=jax.devices("cpu")
    )(np.arange(4))
    assert_equal(replicas, jax.tree.map(lambda x: np.stack([x] * 4), expected))
    for axis_type in (AxisType.Auto, AxisType.Explicit):
        with jax.set_mesh(mesh := make_mesh(axis_type)):
            assert_equal(
                train_steps(tx, *shard_tree((LOW_PRECISION, GRADS), mesh, get_fsdp_spec))[0],
                expected,
            )
    mapped = jax.shard_map(
        lambda *a: train_steps(tx, *a)[0], mesh=make_mesh(), in_specs=P("x"), out_specs=P("x")
    )
    assert_equal(jax.jit(mapped)(LOW_PRECISION, GRADS), expected)
    model = NnxTree(LOW_PRECISION)
    train_nnx(model, nnx.Optimizer(model, tx, wrt=nnx.Param), GRADS)
    assert_equal(nnx.to_pure_dict(nnx.state(model)), expected)


@methods
def test_round_updates_suppresses_underflow_finding(method):
    params = {"w": jnp.full((2, 2), 0.02, jnp.bfloat16)}
    unrounded = od.describe(od.finetune(1e-5, rounding="nearest"), params)
    assert [w.code for w in unrounded.warnings] == ["bf16-underflow"]
    for tx in (
        od.finetune(1e-5),
        od.finetune(1e-5, rounding=method),
        optax.chain(optax.adam(1e-5), od.round_updates(method)),
    ):
        report = od.describe(tx, params, state=tx.init(params))
        assert (report.warnings, report.rows[0].lr) == ([], pytest.approx(1e-5, rel=1e-3))


def test_round_updates_invalid_arguments_raise():
    with pytest.raises(ValueError, match="'exact' or 'stochastic'"):
        od.round_updates("nearest")
    with pytest.raises(ValueError, match="`rounding` must be"):
        od.finetune(0.1, rounding=True)
    with pytest.raises(ValueError, match="'nearest' or None, but is 'kahan'"):
        od.finetune(0.1, rounding="kahan")
    float32_params = optax.tree.cast(LOW_PRECISION, jnp.float32)
    with pytest.raises(ValueError, match="for other dtypes"):
        od.finetune(0.1).update(LOW_PRECISION, od.finetune(0.1).init(float32_params), LOW_PRECISION)
    with pytest.raises(ValueError, match="needs the parameters"):
        od.round_updates().update(LOW_PRECISION, od.round_updates().init(LOW_PRECISION))
