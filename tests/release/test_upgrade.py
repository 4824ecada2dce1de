"""The changelog's steps, from checkpoints that release 0.3.0 saved with each library."""

import functools
import shutil

import equinox
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from etils import epath
from flax import nnx
from jax.sharding import PartitionSpec as P

import optax_discriminative as od
from scripts.make_checkpoints import ARCHIVE, optimizers
from scripts.make_format_files import make_bfloat16_waves
from tests.helpers import (
    DATA,
    assert_close,
    assert_equal,
    fill_like,
    make_abstract_tree,
    sample_like,
    train_steps,
)
from tests.models import NnxTree, train_nnx
from tests.sharding import make_mesh, shard_tree

GRADIENTS = make_bfloat16_waves(0.7)
every = pytest.mark.parametrize("name", optimizers())


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkpoints")
    shutil.unpack_archive(DATA / "format_3" / ARCHIVE, directory)
    return directory


def read_snapshot(directory, name):
    return flax.serialization.msgpack_restore((directory / f"{name}.msgpack").read_bytes())


def restore_with_flax(directory, name, template=None):
    saved = read_snapshot(directory, name)["state"]
    return saved if template is None else flax.serialization.from_state_dict(template, saved)


def restore_with_orbax(directory, name, template=None):
    if template is None:
        template = ocp.StandardCheckpointHandler().metadata(epath.Path(directory, name)).tree
        template = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), template)
    return ocp.StandardCheckpointer().restore(directory / name, template)


def restore_with_equinox(directory, name, template=None):
    if template is not None:
        return equinox.tree_deserialise_leaves(directory / f"{name}.eqx", template)
    with open(directory / f"{name}.eqx", "rb") as file:
        saved = []
        while file.peek(1):
            saved.append(jnp.load(file))
    return saved


loaders = pytest.mark.parametrize(
    "load", [restore_with_flax, restore_with_orbax, restore_with_equinox]
)


def assert_takes_the_recorded_step(tx, state, saved):
    """That step was not rounded, so it is the weights that agree, to a bfloat16 value's gap."""
    params = jax.tree.map(jnp.asarray, saved["params"])
    steps = tx.update(GRADIENTS, state, params)[0]
    assert_close(steps, saved["next_update"], rtol=2**-5, atol=2**-7)
    assert_close(
        *(optax.apply_updates(params, x) for x in (steps, saved["next_update"])), atol=2**-6
    )


@every
@loaders
def test_upgrade_state_accepts_state_restored_without_template(load, name, directory):
    saved, tx = read_snapshot(directory, name), optimizers()[name]
    state = od.upgrade_state(load(directory, name), tx, saved["params"])
    assert_takes_the_recorded_step(tx, state, saved)


@loaders
def test_old_layout_template_restores_and_migrates(load, directory):
    saved, new = read_snapshot(directory, "finetune"), optimizers()["finetune"]
    old = optimizers(rounding="nearest", compact=False)["finetune"]
    state = load(directory, "finetune", old.init(saved["params"]))
    assert_equal(old.update(GRADIENTS, state, saved["params"])[0], saved["next_update"])
    assert_takes_the_recorded_step(new, od.migrate_state(state, new, saved["params"]), saved)


@every
@loaders
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_new_layout_template_never_loads_partially(load, name, directory):
    template = optimizers()[name].init(read_snapshot(directory, name)["params"])
    with pytest.raises((ValueError, RuntimeError, KeyError)):
        load(directory, name, template)


@loaders
@pytest.mark.parametrize(
    "tx",
    [od.finetune(0.1), od.lars(0.1), optax.chain(optimizers()["finetune"], od.rescalable())],
)
def test_upgrade_state_raises_for_another_optimizer(load, tx, directory):
    with pytest.raises(ValueError, match="Pass the optimizer and the model that it was saved for"):
        od.upgrade_state(
            load(directory, "finetune"), tx, read_snapshot(directory, "finetune")["params"]
        )


def test_upgrade_state_shards_state_like_parameters(directory):
    saved = read_snapshot(directory, "lamb")
    params = shard_tree(
        saved["params"], make_mesh(), lambda path, x: P("x" if "embed" in path else None)
    )
    state = od.upgrade_state(saved["state"], optimizers()["lamb"], params)
    for field in ("mu", "low_bits"):
        array = optax.tree.get(state, field)["embed"]["embedding"]
        assert array.sharding == params["embed"]["embedding"].sharding


def test_upgrade_state_accepts_nnx_optimizer(directory):
    saved, tx = read_snapshot(directory, "finetune"), optimizers()["finetune"]
    params = jax.tree.map(jnp.asarray, saved["params"])
    model = NnxTree(params)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    optimizer.opt_state = od.upgrade_state(saved["state"], optimizer, model)
    train_nnx(model, optimizer, [GRADIENTS])
    expected, _ = train_steps(tx, params, [GRADIENTS], od.upgrade_state(saved["state"], tx, params))
    assert_equal(nnx.to_pure_dict(nnx.state(model)), expected)


def test_upgrade_state_applies_trailing_scale_before_rounding():
    params = {"w": jnp.ones(1, jnp.bfloat16)}
    old, new = (
        optax.chain(od.finetune(2.0**-10, rounding=x), od.rescalable()) for x in ("nearest", None)
    )
    state = od.upgrade_state(od.rescale(old.init(params), lr_scale=0.25), new, params)
    assert float(train_steps(new, params, [params] * 512, state)[0]["w"][0]) == 0.875


def test_upgrade_state_slices_frozen_layers_of_reshaped_direction_state():
    params = {"layers": {"kernel": jnp.ones((3, 4, 5))}}
    factored = od.per_layer(optax.scale_by_factored_rms(min_dim_size_to_factor=2), None)
    old, new = (
        od.finetune(0.1, direction=factored, frozen="layers/0", compact=x) for x in (False, None)
    )
    state = train_steps(old, params)[1]
    upgraded = od.upgrade_state(jax.tree.leaves(state), new, params)
    assert_close(
        *(tx.update(fill_like(params), s, params)[0] for tx, s in [(new, upgraded), (old, state)])
    )


def train_and_save(tx, params):
    _, state = train_steps(tx, params, 3)
    return state, flax.serialization.msgpack_restore(flax.serialization.to_bytes(state))


def make_reclassified_params():
    block = {"conv_1d/w": (4, 64), "mlp/w": (8, 8), "mlp/lora/a": (8, 2), "mlp/lora/b": (2, 8)}
    block |= {
        "mlp/lora_magnitude": (1, 8),
        "pos_embed/weight": (8, 1, 3, 3),
        "pos_embed/bias": (8,),
    }
    shapes = {f"layers_{i}/{path}": shape for i in range(2) for path, shape in block.items()}
    return sample_like(make_abstract_tree(shapes | {"embed/embedding": (9, 8)}))


def test_upgrade_state_moves_reclassified_leaves_between_muon_and_adam(caplog):
    params, tx = make_reclassified_params(), od.muon(0.1)
    earlier = {"conv_1d": optax.contrib.MuonDimensionNumbers(0, 1), "lora/b": False}
    old, saved = train_and_save(od.muon(0.1, matrices=earlier), params)
    state = od.upgrade_state(saved, tx, params)
    before, after = (optax.tree.get(x, "MuonAndAdamState") for x in (old, state))
    old_mlp, new_mlp = before.adam.moments.mu["layers_0"]["mlp"], after.muon.mu["layers_0"]["mlp"]
    assert_equal(new_mlp["lora"]["b"], old_mlp["lora"]["b"])
    assert_equal(new_mlp["w"], before.muon.mu["layers_0"]["mlp"]["w"])
    assert "conv_1d/w' had Muon and now get AdamW" in caplog.text
    updates = [tx.update(params, x, params)[0]["layers_0"] for x in (state, tx.init(params))]
    assert_close(updates[0]["conv_1d"], updates[1]["conv_1d"], rtol=1e-4)


def test_upgrade_state_follows_changed_decay_mask():
    params = make_reclassified_params()
    make = functools.partial(od.finetune, 0.1, weight_decay=0.1, decay_to="initial")
    earlier = od.weight_decay_mask(include="lora_magnitude", exclude="pos_embed")
    old, saved = train_and_save(make(wd_mask=earlier), params)
    current = jax.tree.map(lambda w: 2 * w, params)
    state = od.upgrade_state(saved, make(), current)
    weights = optax.tree.get(state, "InitialWeightsState").weights["layers_0"]
    assert_equal(weights["mlp"]["w"], params["layers_0"]["mlp"]["w"])
    assert_equal(weights["pos_embed"]["weight"], current["layers_0"]["pos_embed"]["weight"])
    assert weights["mlp"]["lora_magnitude"] == optax.MaskedNode()
    assert_equal(optax.tree.get(state, "nu"), optax.tree.get(old, "nu"))


@pytest.mark.parametrize("is_flat", [False, True])
def test_upgrade_state_merges_flags_of_false_stack(is_flat):
    conv = {"weight": jnp.ones((4, 4, 3)), "bias": jnp.ones((4, 1))}
    params = {"block1": {"conv1": conv, "conv2": jax.tree.map(jnp.zeros_like, conv)}}
    old, saved = train_and_save(od.lamb(0.1, stacked={"block1": 0}), params)
    state = od.upgrade_state(jax.tree.leaves(old) if is_flat else saved, od.lamb(0.1), params)
    assert optax.tree.get(state, "is_zero").tolist() == [False, False, False, True]
    assert_equal(optax.tree.get(state, "nu"), optax.tree.get(old, "nu"))
