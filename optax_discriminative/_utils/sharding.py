"""Reads and sets shardings, on Auto and on Explicit meshes."""

from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from optax_discriminative._utils.paths import PyTree


def replace_spec(sharding: jax.NamedSharding, *names: object) -> jax.NamedSharding:
    return jax.NamedSharding(sharding.mesh, PartitionSpec(*names), memory_kind=sharding.memory_kind)


def make_replicated_sharding(
    mesh: jax.sharding.Mesh | jax.sharding.AbstractMesh,
) -> jax.NamedSharding:
    return jax.NamedSharding(mesh, PartitionSpec())


def get_explicit_spec(x: jax.Array) -> tuple[object, ...]:
    """Returns, for each axis of `x`, the axes of an Explicit mesh along which it is sharded."""
    return tuple(jax.typeof(x).sharding.spec)


def is_explicitly_sharded(x: jax.Array) -> bool:
    return any(get_explicit_spec(x))


def constrain_sharding(x: jax.Array, sharding: jax.sharding.Sharding) -> jax.Array:
    """Returns `x` with `sharding`, on an Auto or an Explicit mesh."""
    axis_types = sharding.mesh.axis_types if isinstance(sharding, jax.NamedSharding) else ()
    if jax.sharding.AxisType.Explicit not in axis_types:
        return jax.lax.with_sharding_constraint(x, sharding)
    return jax.sharding.reshard(x, sharding)


def use_auto_axes[T](function: Callable[..., T], shardings: PyTree) -> Callable[..., T]:
    """Wraps `function` for an Explicit mesh, so that its results have `shardings`.

    The compiler then shards its operations, which JAX would otherwise require to be annotated.
    """
    return jax.sharding.auto_axes(function, out_sharding=shardings)


def read_scalar(field: PyTree) -> float:
    """Returns the Python value of a scalar field, which may be boxed or replicated."""
    (leaf,) = jax.tree.leaves(field)
    return np.asarray(leaf.addressable_data(0) if isinstance(leaf, jax.Array) else leaf).item()


def fetch_to_host(field: PyTree) -> np.ndarray:
    """Returns the values of a small array, which may be boxed, or sharded across several hosts."""
    (array,) = jax.tree.leaves(field)
    is_spread = isinstance(array, jax.Array) and not array.is_fully_addressable
    if is_spread and isinstance(array.sharding, jax.NamedSharding):
        array = jax.device_put(array, make_replicated_sharding(array.sharding.mesh))
        return np.asarray(array.addressable_data(0))
    return np.asarray(array)


def _get_default_memory_kind(x: jax.Array) -> str:
    return x.addressable_shards[0].device.default_memory().kind


def get_offload_memory_kind(x: jax.Array) -> str | None:
    """Returns the memory kind of `x`, or None if that is its device's default."""
    return None if x.sharding.memory_kind == _get_default_memory_kind(x) else x.sharding.memory_kind


def move_to_device(x: PyTree) -> PyTree:
    """Returns `x` in device memory, if it was offloaded to the host."""
    if not isinstance(x, jax.Array) or get_offload_memory_kind(x) is None:
        return x
    return jax.device_put(x, x.sharding.with_memory_kind(_get_default_memory_kind(x)))


def fill_like(field: PyTree, value: ArrayLike) -> PyTree:
    """Returns `field` filled with `value`, with the same box, shape, dtype and sharding."""

    def fill(old: ArrayLike) -> ArrayLike:
        if isinstance(old, jax.core.Tracer) or isinstance(value, jax.core.Tracer):
            return jnp.full_like(old, value)
        new = np.full(np.shape(old), value, jnp.result_type(old))
        if not isinstance(old, jax.Array):
            return new
        if not old.committed:
            return jnp.asarray(new)
        return jax.make_array_from_callback(new.shape, old.sharding, lambda index: new[index])

    return jax.tree.map(fill, field)


def get_varying_mesh_axes(x: jax.Array) -> frozenset[Hashable]:
    """Returns the `shard_map` axes along which `x` differs from device to device, if JAX tracks
    them.
    """
    return frozenset(jax.typeof(x).manual_axis_type.varying)


def get_shard_index(names: frozenset[Hashable]) -> int | jax.Array:
    """Returns this device's index along the `shard_map` axes `names`, taken in the mesh's order."""
    in_order = tuple(name for name in jax.sharding.get_abstract_mesh().axis_names if name in names)
    return jax.lax.axis_index(in_order) if in_order else 0


def replicate(x: jax.Array) -> jax.Array:
    """Returns `x`, replicated on each device of its mesh."""
    typed = jax.typeof(x).sharding
    replicated = replace_spec(typed)
    if is_explicitly_sharded(x):
        return use_auto_axes(lambda x: x, replicated)(x)
    is_auto = set(typed.mesh.axis_types) == {jax.sharding.AxisType.Auto}
    if is_auto and isinstance(x, jax.core.Tracer):
        return jax.lax.with_sharding_constraint(x, replicated)
    return x


def shard_results_like[T](results: PyTree, function: Callable[..., T]) -> Callable[..., T]:
    """Wraps `function` so that, on an Explicit mesh, its results are sharded like `results`.

    The compiler shards its operations.
    """
    if not any(map(is_explicitly_sharded, jax.tree.leaves(results))):
        return function
    return use_auto_axes(function, jax.tree.map(lambda x: jax.typeof(x).sharding, results))
