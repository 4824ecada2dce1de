"""Which slices of a leaf the compact layout keeps, and how to take and restore them.

Inside `with_frozen(compact=True)`, a transformation gets shorter arrays. `Leaves` reads the active
slice specs from the context, so that labels are still computed on the full model.
"""

import dataclasses
import functools
import itertools
import math
import re
import sys
import zlib
from collections.abc import Callable, Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_discriminative._states import CompactState
from optax_discriminative._utils import paths
from optax_discriminative._utils import sharding as sharding_lib
from optax_discriminative._utils.paths import Path, PyTree, Shape


@dataclasses.dataclass(frozen=True)
class SliceSpec:
    """The index `ranges`, each `(start, stop)`, that are kept of the `length` slices along
    `axis`.
    """

    axis: int
    length: int
    ranges: tuple[tuple[int, int], ...]

    @classmethod
    def from_mask(
        cls, frozen: bool | np.ndarray, candidate_axes: tuple[int, ...] | None = None
    ) -> Self | None:
        """Returns the slices that `frozen` does not entirely cover, on the axis with the fewest of
        them.

        `candidate_axes` are the axes to choose from, by default all.
        """
        if not isinstance(frozen, np.ndarray) or candidate_axes == ():
            return None
        axes = range(frozen.ndim)
        frozen_by_axis = [
            np.ravel(frozen.all(tuple(i for i in axes if i != axis))) for axis in axes
        ]
        axis = max(sorted(candidate_axes or axes), key=lambda axis: frozen_by_axis[axis].mean())
        if not (is_frozen := frozen_by_axis[axis]).any():
            return None
        edges = np.flatnonzero(np.diff(is_frozen, prepend=True, append=True)).tolist()
        return cls(axis, len(is_frozen), tuple(zip(edges[::2], edges[1::2], strict=True)))

    @functools.cached_property
    def kept(self) -> np.ndarray:
        return np.fromiter(itertools.chain(*itertools.starmap(range, self.ranges)), np.int32)

    @property
    def dropped(self) -> np.ndarray:
        """Whether each slice is dropped."""
        return np.isin(np.arange(self.length), self.kept, invert=True)

    def get_sliced_shape(self, shape: Shape) -> Shape:
        return resize_axis(shape, self.axis, len(self.kept))


def resize_axis(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def get_full_shape(shape: Shape | None, slice_specs: tuple[SliceSpec, ...]) -> Shape | None:
    """Returns the shape that `slice_specs`, outermost first, turn into `shape`, or None if there is
    none.
    """
    for slice_spec in reversed(slice_specs):
        if shape is None or shape[slice_spec.axis : slice_spec.axis + 1] != (len(slice_spec.kept),):
            return None
        shape = resize_axis(shape, slice_spec.axis, slice_spec.length)
    return shape


def slice_broadcastable(value: PyTree, slice_specs: tuple[SliceSpec, ...]) -> PyTree:
    """Slices a value that broadcasts over a leaf.

    If the remaining elements are equal, it becomes a scalar.
    """
    for slice_spec in slice_specs:
        if getattr(value, "shape", ())[slice_spec.axis : slice_spec.axis + 1] == (
            slice_spec.length,
        ):
            value = value.take(slice_spec.kept, slice_spec.axis)
    if slice_specs and isinstance(value, np.ndarray) and (value == value.flat[0:1]).all():
        return value.item(0)
    return value


# Up to this many ranges use slices and pads, which XLA can cancel. More use a gather.
_MAX_STATIC_SLICES = 8


def fit_sharding(sharding: jax.NamedSharding, axis: int, length: int) -> jax.NamedSharding:
    """Returns `sharding`, but replicated along `axis` if `length` does not divide among its
    devices.
    """
    spec = list(sharding.spec)
    names = jax.tree.leaves(spec[axis : axis + 1])
    if length % math.prod(sharding.mesh.shape[name] for name in names) == 0:
        return sharding
    return sharding_lib.replace_spec(sharding, *spec[:axis], None, *spec[axis + 1 :])


def _apply_sharded_like(
    like: jax.Array,
    axis: int,
    length: int,
    function: Callable[[jax.Array], jax.Array],
    x: jax.Array,
) -> jax.Array:
    """Returns `function(x)`, which has `length` slices along `axis`, sharded as `like` is."""
    if sharding_lib.is_explicitly_sharded(like):
        function = sharding_lib.use_auto_axes(
            function, fit_sharding(jax.typeof(like).sharding, axis, length)
        )
    concrete_sharding = (
        None if isinstance(like, jax.core.Tracer) else getattr(like, "sharding", None)
    )
    if not isinstance(concrete_sharding, jax.NamedSharding):
        return function(x)
    return jax.jit(function, out_shardings=fit_sharding(concrete_sharding, axis, length))(x)


def take_slices(x: PyTree, slice_spec: SliceSpec) -> PyTree:
    """Returns the kept slices of `x`, which may be abstract."""
    if isinstance(x, jax.ShapeDtypeStruct):
        sharding = x.sharding
        if isinstance(sharding, jax.NamedSharding):
            sharding = fit_sharding(sharding, slice_spec.axis, len(slice_spec.kept))
        return jax.ShapeDtypeStruct(
            slice_spec.get_sliced_shape(x.shape), x.dtype, sharding=sharding
        )
    if x.dtype == jax.dtypes.float0:
        return np.zeros(slice_spec.get_sliced_shape(x.shape), x.dtype)

    def gather_kept(x: jax.Array) -> jax.Array:
        if len(slice_spec.ranges) > _MAX_STATIC_SLICES:
            return jnp.take(x, slice_spec.kept, slice_spec.axis, mode="clip")
        segments = [
            jax.lax.slice_in_dim(x, *index_range, axis=slice_spec.axis)
            for index_range in slice_spec.ranges
        ]
        return jax.lax.concatenate(segments, slice_spec.axis)

    return _apply_sharded_like(x, slice_spec.axis, len(slice_spec.kept), gather_kept, x)


def restore_slices(x: jax.Array, slice_spec: SliceSpec, like: jax.Array) -> jax.Array:
    """Inverts `take_slices(like, spec)`, with zeros for the dropped slices."""

    def pad_dropped(x: jax.Array) -> jax.Array:
        if len(slice_spec.ranges) > _MAX_STATIC_SLICES:
            dropped = slice_spec.dropped.reshape(resize_axis((1,) * x.ndim, slice_spec.axis, -1))
            source = np.maximum(np.cumsum(~slice_spec.dropped) - 1, 0)
            return jnp.where(dropped, 0, jnp.take(x, source, slice_spec.axis, mode="clip"))
        segments: list[jax.Array] = []
        taken = 0
        ends = [start for start, _ in slice_spec.ranges[1:]] + [slice_spec.length]
        for (start, stop), end in zip(slice_spec.ranges, ends, strict=True):
            segment = jax.lax.slice_in_dim(x, taken, taken + stop - start, axis=slice_spec.axis)
            widths = [(0, 0, 0)] * x.ndim
            widths[slice_spec.axis] = (0 if segments else start, end - stop, 0)
            segments.append(jax.lax.pad(segment, np.zeros((), x.dtype), widths))
            taken += stop - start
        return jax.lax.concatenate(segments, slice_spec.axis)

    return _apply_sharded_like(like, slice_spec.axis, slice_spec.length, pad_dropped, x)


# The metadata from which `nnx.Optimizer` shards a state.
_SHARDINGS = ("out_sharding", "optimizer_sharding")


def _count_devices(axis: int, names: tuple[object, ...], metadata: Mapping[str, PyTree]) -> int:
    mesh = metadata.get("mesh") or jax.sharding.get_abstract_mesh()
    spec = sys.modules["flax.core.spmd"].get_pspec(names, metadata.get("sharding_rules"))
    return math.prod(mesh.shape.get(name, 1) for name in jax.tree.leaves(spec[axis : axis + 1]))


def _fit_variable(variable: PyTree, slice_spec: SliceSpec) -> PyTree:
    metadata, changes = variable.get_metadata(), {}
    for key in _SHARDINGS:
        annotation = metadata.get(key)
        is_named_sharding = isinstance(annotation, jax.NamedSharding)
        names = tuple(annotation.spec if is_named_sharding else annotation or ())
        mesh_metadata = {**metadata, "mesh": annotation.mesh} if is_named_sharding else metadata
        if names and len(slice_spec.kept) % _count_devices(slice_spec.axis, names, mesh_metadata):
            names = (*names[: slice_spec.axis], None, *names[slice_spec.axis + 1 :])
            changes[key] = (
                sharding_lib.replace_spec(annotation, *names) if is_named_sharding else names
            )
    return variable.replace(*jax.tree.leaves(variable), **changes) if changes else variable


def fit_variable_shardings(tree: PyTree, slice_specs: Mapping[Path, SliceSpec]) -> PyTree:
    """Replicates the variables of `tree` along each sliced axis that does not divide among the
    devices.
    """
    variables = paths.get_variable_types()
    if not variables or not slice_specs:
        return tree

    def fit(keys: tuple[object, ...], node: PyTree) -> PyTree:
        slice_spec = slice_specs.get(sum(map(paths.get_key_names, keys), ()))
        return (
            _fit_variable(node, slice_spec) if slice_spec and isinstance(node, variables) else node
        )

    return jax.tree.map_with_path(fit, tree, is_leaf=lambda node: isinstance(node, variables))


# Checkpoints make file names of keys, so a key cannot list any number of ranges.
_MAX_RANGES_PER_KEY = 8
_KEY = re.compile(r"(.*)\[axis=(\d+),of=(\d+),(keep|crc)=([\d:+]+)\]", re.DOTALL)


def encode_slice_specs(slice_specs: Mapping[Path, SliceSpec]) -> dict[str, np.ndarray]:
    """Returns the `slices` field of a `CompactState` with `slice_specs`."""
    zero: np.ndarray = np.zeros((), np.int32)
    slices = {f"{len(slice_specs)} cut": zero} if slice_specs else {}
    for path, slice_spec in slice_specs.items():
        ranges, value = "keep=" + "+".join(f"{a}:{b}" for a, b in slice_spec.ranges), zero
        if len(slice_spec.ranges) > _MAX_RANGES_PER_KEY:
            ranges, value = (
                f"crc={zlib.crc32(ranges.encode())}",
                np.array(slice_spec.ranges, np.int32),
            )
        slices[
            f"{paths.join_path(path)}[axis={slice_spec.axis},of={slice_spec.length},{ranges}]"
        ] = value
    return slices


def decode_slice_specs(state: CompactState) -> dict[Path, SliceSpec]:
    """Returns the slice specs that `state` records.

    In an abstract state, one with many ranges has none.
    """
    slice_specs = {}
    for key, value in state.slices.items():
        if match := _KEY.fullmatch(key):
            path, axis, length, form, text = match.groups()
            (listed,) = jax.tree.leaves(value)
            if form == "keep":
                ranges = [map(int, index_range.split(":")) for index_range in text.split("+")]
            elif isinstance(listed, jax.ShapeDtypeStruct | jax.core.Tracer):
                ranges = []
            else:
                ranges = np.asarray(listed).reshape(-1, 2).tolist()
            slice_specs[paths.split_path(path)] = SliceSpec(
                int(axis), int(length), tuple((a, b) for a, b in ranges)
            )
    return slice_specs


def make_compact_state(
    inner_state: optax.OptState, slice_specs: Mapping[Path, SliceSpec]
) -> CompactState:
    return CompactState(
        inner_state, {key: jnp.array(x) for key, x in encode_slice_specs(slice_specs).items()}
    )
