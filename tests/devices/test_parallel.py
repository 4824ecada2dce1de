"""Every transformation gives the one-device result on four devices."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optax_discriminative as od
from tests.catalogue import ROUNDING_NOISE, TRANSFORMATIONS
from tests.helpers import (
    assert_close,
    compute_update,
    is_parameter_shaped,
    make_train_step,
    sample_gradients,
    train_steps,
)
from tests.models import NnxTree, train_nnx
from tests.sharding import (
    PARAMS,
    STACKED,
    get_fsdp_spec,
    get_layer_spec,
    get_mixed_spec,
    get_two_axis_spec,
    make_mesh,
    make_specs,
    make_square_mesh,
    shard_tree,
)

GRADS = sample_gradients(PARAMS, 2)
every = pytest.mark.parametrize("name", TRANSFORMATIONS)


def build_transformation(name, **options):
    return TRANSFORMATIONS[name](stacked=STACKED, **options)


@functools.cache
def compute_reference(name):
    return jax.device_get(train_steps(build_transformation(name), PARAMS, GRADS)[0])


@every
def test_update_under_pmap_equals_one_device(name):
    tx, gradient_scales = build_transformation(name), np.array([0.5, 1.5, 2.0, 0.0], np.float32)

    def run(shard, params, grads):
        mean = jax.lax.pmean(jax.tree.map(lambda g: shard * g, grads), "batch")
        return train_steps(tx, params, mean)[0]

    pmapped = jax.pmap(run, "batch", in_axes=(0, None, None), devices=jax.devices("cpu"))
    result = jax.device_get(pmapped(gradient_scales, PARAMS, GRADS))
    assert_close(result, jax.tree.map(lambda x: np.stack([x] * 4), compute_reference(name)))


# Where layers are split, the first replicates its state, and the second raises `each_way` on an
# Explicit mesh. Each has a test of that below.
OTHER_SPECS = {"finetune_large": [get_fsdp_spec], "per_layer": [get_fsdp_spec, get_layer_spec]}
SPECS = [(name, s) for name in TRANSFORMATIONS for s in OTHER_SPECS.get(name, [get_two_axis_spec])]


@pytest.mark.parametrize(("name", "spec_of"), SPECS)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_update_under_jit_keeps_shardings_without_gathering(name, spec_of, axis_type):
    tx, mesh = build_transformation(name), make_mesh(axis_type)
    params, *grads = (shard_tree(tree, mesh, spec_of) for tree in (PARAMS, *GRADS))
    with jax.set_mesh(mesh):
        state = tx.init(params)
        expected = [jax.NamedSharding(mesh, s) for s in jax.tree.leaves(make_specs(state, spec_of))]
        step = jax.jit(make_train_step(tx))
        text = step.lower(params, state, grads[0]).compile().as_text()
        result, last_state = train_steps(tx, params, grads, state, wrap=lambda _: step)
    assert_close(result, compute_reference(name))
    for tree in (state, last_state):
        for leaf, sharding in zip(jax.tree.leaves(tree), expected, strict=True):
            assert not leaf.ndim or leaf.sharding.is_equivalent_to(sharding, leaf.ndim)
    if name == "muon":  # It multiplies whole matrices.
        return
    for shape in re.findall(r"\[([\d,]*)\]\S* all-(?:gather|to-all)", text):
        assert np.prod(np.fromstring(shape, int, sep=",")) <= 4  # At most a number per layer.


def get_zero1_spec(path, x):
    """ZeRO-1: what `fsdp` splits along "x" is split along "y" too, within each layer."""
    within = range("blocks" in path, x.ndim - 1)
    axis = next((i for i in within if x.shape[i] % 2 == 0), None)
    if axis is None:
        return P(*[None] * (x.ndim - 1), ("x", "y"))
    return P(*["y" if i == axis else None for i in range(x.ndim - 1)], "x")


@every
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_update_with_state_sharded_more_finely_than_weights(name, axis_type):
    tx, mesh = build_transformation(name), make_square_mesh(axis_type)
    params, *grads = (shard_tree(tree, mesh, get_fsdp_spec) for tree in (PARAMS, *GRADS))
    state = shard_tree(tx.init(PARAMS), mesh, get_zero1_spec)
    layout = jax.tree.map(lambda x: x.sharding, (params, state))
    # With Auto axes the caller specifies how results are split. With Explicit ones, we must keep
    # that.
    step = jax.jit(
        make_train_step(tx), **({"out_shardings": layout} if axis_type is AxisType.Auto else {})
    )
    with jax.set_mesh(mesh):
        result = train_steps(tx, params, grads, state, wrap=lambda _: step)
    assert_close(result[0], compute_reference(name))
    for x, sharding in zip(jax.tree.leaves(result), jax.tree.leaves(layout), strict=True):
        assert x.sharding.is_equivalent_to(sharding, x.ndim)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("make", [od.finetune, od.lars, od.lamb, od.muon])
def test_nnx_optimizer_shards_moments_low_bits_and_average(make, axis_type):
    tx = make(0.01, ema=0.9, accumulate=2, frozen="blocks/[:2]")
    params = {"blocks": {"kernel": jax.random.normal(jax.random.key(0), (4, 8, 8), jnp.bfloat16)}}
    grads = sample_gradients(params, 4)

    def module(tree):
        model = NnxTree(tree)
        model.blocks.kernel = nnx.Param(
            jax.device_put(tree["blocks"]["kernel"], P(None, None, "x")),
            out_sharding=(None, None, "x"),
            optimizer_sharding=(None, "y", "x"),
        )
        return model

    with jax.set_mesh(make_square_mesh(axis_type)):
        model = module(params)
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for tree in grads:
            nnx.jit(nnx.Optimizer.update)(optimizer, model, nnx.state(module(tree)))
        mean = od.averaged(optimizer, model, dtype=jnp.float32).blocks.kernel[...]
    weights, state = train_steps(tx, params, grads)
    assert_close(mean, od.averaged(state, weights, dtype=jnp.float32)["blocks"]["kernel"])
    held = [x for x in jax.tree.leaves(optimizer.opt_state) if x.ndim == 3]
    assert {x.dtype for x in held} == {jnp.dtype("float32"), jnp.dtype("int16")}
    assert {x.addressable_data(0).shape for x in held} == {(2, 4, 4)}


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_init_replicates_state_of_three_layers_on_four_devices(axis_type):
    tx = build_transformation("finetune_large")
    with jax.set_mesh(mesh := make_mesh(axis_type)):
        params, grads = shard_tree((PARAMS, GRADS), mesh, get_layer_spec)
        state = tx.init(params)
        result, _ = train_steps(tx, params, grads, state)
    assert_close(result, compute_reference("finetune_large"))
    assert all(leaf.is_fully_replicated for leaf in jax.tree.leaves(state))


def test_layer_stats_on_explicit_mesh():
    stats = jax.jit(functools.partial(od.layer_stats, stacked=STACKED))
    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit)):
        result = stats(*shard_tree((GRADS[0], PARAMS), mesh, get_two_axis_spec))
    assert_close(result, stats(GRADS[0], PARAMS))


def test_per_layer_requires_auto_mesh_for_stack_sharded_on_two_axes():
    def run(axis_type):
        with jax.set_mesh(mesh := make_mesh(axis_type)):
            return train_steps(
                build_transformation("per_layer"),
                *shard_tree((PARAMS, GRADS), mesh, get_two_axis_spec),
            )[0]

    with pytest.raises(ValueError, match="make the mesh's axes Auto"):
        run(AxisType.Explicit)
    assert_close(run(AxisType.Auto), compute_reference("per_layer"))


def train_under_shard_map(tx, spec_of, **options):
    specs = make_specs(PARAMS, spec_of)
    mapped = jax.shard_map(
        lambda params, grads: train_steps(tx, params, grads)[0],
        mesh=make_mesh(AxisType.Auto),
        in_specs=(specs, [specs] * len(GRADS)),
        out_specs=specs,
        **options,
    )
    return jax.jit(mapped)(PARAMS, GRADS)


def test_muon_raises_for_matrix_split_by_shard_map():
    with pytest.raises(ValueError, match="outside the shard_map"):
        train_under_shard_map(build_transformation("muon"), get_mixed_spec)
    assert_close(
        train_under_shard_map(build_transformation("muon"), lambda *_: P()),
        compute_reference("muon"),
    )


@pytest.mark.parametrize("name", [name for name in TRANSFORMATIONS if name != "muon"])
def test_update_under_shard_map_equals_one_device(name):
    # The noise is that of one device only if leaves are split along axis 0.
    tolerance = {"atol": ROUNDING_NOISE} if name == "round_updates_stochastic" else {}
    assert_close(
        train_under_shard_map(build_transformation(name, axis_name="x"), get_mixed_spec),
        compute_reference(name),
        **tolerance,
    )


@pytest.mark.parametrize("spec", [P("x"), P(("x", "y")), P(None, "y"), P()])
def test_stochastic_rounding_differs_between_shards(spec):
    mesh = make_square_mesh()
    w = jnp.ones((8, 256), jnp.bfloat16)
    step = functools.partial(compute_update, od.finetune(2e-3, rounding="stochastic"))
    split = jax.shard_map(step, mesh=mesh, in_specs=(spec, spec), out_specs=spec)
    steps = np.asarray(jax.jit(split)(w, w), np.float32)
    if spec == P(None, "y"):
        assert abs(np.corrcoef(steps[:, :128].ravel(), steps[:, 128:].ravel())[0, 1]) < 0.1
    else:
        assert_close(steps, step(w, w), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["lars", "lamb"])
def test_update_under_shard_map_without_replication_tracking(name):
    assert_close(
        train_under_shard_map(
            build_transformation(name, axis_name="x"), get_mixed_spec, check_vma=False
        ),
        compute_reference(name),
    )


@pytest.mark.parametrize(
    "tx",
    [od.scale_by_trust_ratio(eps=0.1, axis_name="x"), od.lamb(0.1, clip_norm=1.0, axis_name="x")],
)
def test_update_raises_if_it_needs_replication_tracking(tx):
    with pytest.raises(ValueError, match="check_vma=True"):
        train_under_shard_map(tx, get_mixed_spec, check_vma=False)


def test_update_under_shard_map_over_two_axes():
    mesh = make_square_mesh()
    specs = {"both": P("x", "y"), "one": P(None, "y"), "none": P()}
    params, grads = sample_gradients(dict.fromkeys(specs, jnp.ones((4, 4))), 2)
    tx = od.lars(0.1, eps=0.5, axis_name=["x", "y"])
    mapped = jax.shard_map(
        functools.partial(compute_update, tx), mesh=mesh, in_specs=(specs,) * 2, out_specs=specs
    )
    assert_close(
        jax.jit(mapped)(params, grads), compute_update(od.lars(0.1, eps=0.5), params, grads), atol=0
    )


@every
def test_update_of_sharded_nnx_optimizer(name):
    mesh = make_mesh(AxisType.Auto)
    with jax.set_mesh(mesh):
        model = NnxTree(shard_tree(PARAMS, mesh, get_fsdp_spec), annotate=True)
        optimizer = nnx.Optimizer(model, build_transformation(name), wrt=nnx.Param)
        for grads in GRADS:
            train_nnx(model, optimizer, [shard_tree(grads, mesh, get_fsdp_spec)], annotate=True)
    assert_close(nnx.to_pure_dict(nnx.state(model)), compute_reference(name))
    for path, x in jax.tree.leaves_with_path(optimizer.opt_state):
        assert not (is_parameter_shaped(path, x) and x.sharding.is_fully_replicated)


@pytest.mark.parametrize("case", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(("frozen", "is_split"), [(5, False), (4, True)])
@pytest.mark.parametrize("make", [od.finetune, od.lamb])
def test_nnx_optimizer_accepts_indivisible_trainable_slices(make, frozen, is_split, case):
    params = {"blocks": {"kernel": jnp.ones((8, 4, 4))}}
    tx = make(0.01, frozen=f"blocks/[:{frozen}]")
    with jax.set_mesh(mesh := make_mesh(case)):
        model = NnxTree(shard_tree(params, mesh, get_layer_spec), annotate=True)
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        train_nnx(model, optimizer, [shard_tree(params, mesh, get_layer_spec)], annotate=True)
    kernel_values = np.asarray(nnx.state(model)["blocks"]["kernel"][...])[:, 0, 0]
    np.testing.assert_allclose(kernel_values, np.where(np.arange(8) < frozen, 1, 0.99), rtol=1e-5)
    moment = optax.tree.get(optimizer.opt_state, "mu")["blocks"]["kernel"][...]
    assert (len(moment), moment.sharding.is_fully_replicated) == (8 - frozen, not is_split)
