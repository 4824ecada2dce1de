"""Round trips through real Orbax and Flax msgpack files."""

import flax.serialization
import jax
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import PartitionSpec as P

import optax_discriminative as od
from tests.helpers import assert_equal, fill_like, make_small_vit, sample_gradients, train_steps
from tests.models import NnxTree, train_nnx
from tests.sharding import get_fsdp_spec, make_mesh, shard_tree

PARAMS = make_small_vit(1)
GRADS = sample_gradients(PARAMS, 5)
RATE = optax.linear_schedule(0.1, 0.0, 10)


def build_optimizer():
    return optax.chain(
        od.finetune(RATE, layer_decay=0.5, weight_decay=0.1, frozen="patch_embed", clip_norm=1.0),
        od.train_between({"blocks": (2, None)}, warmup_steps=2),
    )


def round_trip_orbax(path, saved, like):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, saved)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path, like)


def round_trip_msgpack(path, saved, like):
    path.write_bytes(flax.serialization.to_bytes(saved))
    restored = flax.serialization.from_bytes(like, path.read_bytes())
    return jax.tree.map(lambda x, old: jax.device_put(x, old.sharding), restored, like)


PLACEMENTS = {
    "replicated": lambda tree: shard_tree(tree, make_mesh(), lambda path, x: P()),
    "sharded": lambda tree: shard_tree(tree, make_mesh(), get_fsdp_spec),
}
_apply = jax.jit(lambda state, grads: state.apply_gradients(grads=grads))


class Linen:
    def __init__(self, params, to_device):
        state = TrainState.create(apply_fn=None, params=params, tx=build_optimizer())
        self.to_device, self.arrays = to_device, to_device(jax.tree.map(jax.numpy.asarray, state))

    def train(self, grads):
        for tree in grads:
            self.arrays = _apply(self.arrays, self.to_device(tree))


class Nnx:
    def __init__(self, params, to_device):
        model = NnxTree(params)
        self.to_device, self.pair = (
            to_device,
            (model, nnx.Optimizer(model, build_optimizer(), wrt=nnx.Param)),
        )
        self.arrays = to_device(self.arrays)

    @property
    def arrays(self):
        return nnx.to_pure_dict(nnx.state(self.pair))

    @arrays.setter
    def arrays(self, arrays):
        state = nnx.state(self.pair)
        nnx.replace_by_pure_dict(state, arrays)
        nnx.update(self.pair, state)

    def train(self, grads):
        train_nnx(*self.pair, map(self.to_device, grads))


@pytest.mark.parametrize("round_trip", [round_trip_orbax, round_trip_msgpack])
@pytest.mark.parametrize("run", [Linen, Nnx])
@pytest.mark.parametrize("to_device", PLACEMENTS)
@pytest.mark.end_to_end
def test_resume_around_unfreezing_equals_uninterrupted_run(round_trip, run, to_device, tmp_path):
    uninterrupted, saved = run(PARAMS, PLACEMENTS[to_device]), {}
    for step, grads in enumerate(GRADS):
        saved[step] = uninterrupted.arrays
        uninterrupted.train([grads])
    for step in (1, 2, 3):
        resumed = run(fill_like(PARAMS, 0.0), PLACEMENTS[to_device])
        arrays = jax.tree.unflatten(
            jax.tree.structure(resumed.arrays), jax.tree.leaves(saved[step])
        )
        resumed.arrays = round_trip(tmp_path / str(step), arrays, resumed.arrays)
        resumed.train(GRADS[step:])
        assert_equal(jax.tree.leaves(resumed.arrays), jax.tree.leaves(uninterrupted.arrays))


@pytest.mark.parametrize("round_trip", [round_trip_orbax, round_trip_msgpack])
def test_resume_with_previously_frozen_leaf_trainable(round_trip, tmp_path):
    old, new = od.finetune(0.1, frozen="blocks"), od.finetune(0.1)
    params, state = train_steps(old, PARAMS, GRADS)
    migrated = od.migrate_state(round_trip(tmp_path / "old", state, old.init(PARAMS)), new, params)
    result = train_steps(new, params, GRADS, migrated)[0]
    assert_equal(result | {"blocks": 0}, train_steps(old, params, GRADS, state)[0] | {"blocks": 0})
    # The marks on restarted moments, which are negative zeros at first, are saved too.
    again = round_trip(tmp_path / "new", migrated, new.init(PARAMS))
    assert_equal(train_steps(new, params, GRADS, again)[0], result)
