"""A scanned model, and functions that split it over four devices."""

import jax
import numpy as np
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from tests.helpers import is_parameter_shaped, make_small_vit, stack_blocks

PARAMS, STACKED = stack_blocks(make_small_vit(depth=4)), {"blocks": 0}


def make_mesh(axis_type=AxisType.Auto, shape=(4,)):
    devices, names = np.reshape(jax.devices("cpu"), shape), ("x", "y")[: len(shape)]
    return jax.sharding.Mesh(devices, names, axis_types=(axis_type,) * len(shape))


def make_square_mesh(axis_type=AxisType.Auto):
    return make_mesh(axis_type, (2, 2))


def get_fsdp_spec(path, x):
    return P(*[None] * (x.ndim - 1), "x")


def get_layer_spec(path, x):
    return P("x") if "blocks" in path else P()


def get_two_axis_spec(path, x):
    """A stack has leaves that are split by layer, and one that is split within each layer."""
    return get_layer_spec(path, x) if "up" in path or "head" in path else get_fsdp_spec(path, x)


def get_mixed_spec(path, x):
    return P() if "down" in path or "bias" in path else get_fsdp_spec(path, x)


def make_specs(tree, spec_of):
    return jax.tree.map_with_path(
        lambda path, x: (
            spec_of(jax.tree_util.keystr(path), x) if is_parameter_shaped(path, x) else P()
        ),
        tree,
    )


def shard_tree(tree, mesh, spec_of):
    def put(x, spec):
        x = np.asarray(x)
        return jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, spec), x.__getitem__)

    return jax.tree.map(put, tree, make_specs(tree, spec_of))
