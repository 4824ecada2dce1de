"""The estimated updates of an optimizer, as vectors with one element for each layer slice."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from optax_discriminative._tree import stacks
from optax_discriminative._tree.leaves import Leaves
from optax_discriminative._utils import paths as paths_lib
from optax_discriminative._utils.numerics import Factor
from optax_discriminative._utils.paths import Path, Shape

Vector = np.ndarray | jax.Array


def select_largest_magnitude(values: Vector, axis: int) -> Vector:
    """Returns the value of largest magnitude along `axis`, with its sign."""
    high, low = values.max(axis), values.min(axis)
    return values.__array_namespace__().where(high >= -low, high, low)


def _reduce_per_slice(value: Factor, lengths: Shape, axes: stacks.Axes) -> Vector:
    numpy = jnp if isinstance(value, jax.core.Tracer) else np
    if not np.ndim(value) or not np.size(value):
        return numpy.full(math.prod(lengths), numpy.sum(value), np.float32)
    layers_first = numpy.moveaxis(numpy.asarray(value, np.float32), axes, tuple(range(len(axes))))
    largest = select_largest_magnitude(
        layers_first.reshape(*layers_first.shape[: len(axes)], -1), -1
    )
    return numpy.broadcast_to(largest, lengths).ravel()


class SliceLayout:
    """The layout of a vector with one element for each leaf, or for each layer of a stack.

    Attributes:
        leaves: The parameters.
        axes: The axes along which each leaf is sliced, if any.
    """

    def __init__(self, leaves: Leaves, axes: Mapping[Path, stacks.Axes]) -> None:
        self.leaves, self.axes = leaves, [axes.get(path, ()) for path in leaves.paths]
        self._shapes = [shape or () for shape in leaves.spec.shapes]
        lengths = (
            tuple(s[i] for i in selected)
            for s, selected in zip(self._shapes, self.axes, strict=True)
        )
        self._lengths = list(lengths)
        self._starts = list(itertools.accumulate(map(math.prod, self._lengths), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def get_range(self, leaf: int) -> slice:
        return slice(self._starts[leaf], self._starts[leaf + 1])

    def concatenate(self, values: Iterable[Factor]) -> Vector:
        """Returns the largest value in each slice, from `values` that broadcast over each leaf."""
        rows = zip(values, self._lengths, self.axes, strict=True)
        segments = [
            np.zeros(0, np.float32),
            *itertools.starmap(paths_lib.memoize_by_identity(_reduce_per_slice), rows),
        ]
        is_traced = any(isinstance(segment, jax.core.Tracer) for segment in segments)
        return (jnp if is_traced else np).concatenate(segments)

    def concatenate_shared(self, arrays: Sequence[jax.Array]) -> jax.Array:
        """Computes `concatenate` for small arrays that are often identical.

        It compiles much faster.
        """
        starts: dict[int, int] = {}
        param_leaves, indices_in_arrays, segments, size = (
            [jnp.zeros(0)],
            [np.zeros(0, int)],
            [np.zeros(0, int)],
            0,
        )
        for leaf, (x, axes) in enumerate(zip(arrays, self.axes, strict=True)):
            if id(x) not in starts:
                starts[id(x)], size = size, size + x.size
                param_leaves.append(x.ravel())
            selected = np.moveaxis(
                np.arange(x.size).reshape(x.shape), axes, range(len(axes))
            ).ravel()
            indices = np.arange(self._starts[leaf], self._starts[leaf + 1])
            indices_in_arrays.append(starts[id(x)] + selected)
            segments.append(np.repeat(indices, x.size // max(len(indices), 1)))
        values = jnp.concatenate(param_leaves)[np.concatenate(indices_in_arrays)]
        high, low = (
            jnp.zeros(len(self), values.dtype).at[np.concatenate(segments)].max(sign * values)
            for sign in (1, -1)
        )
        return jnp.where(high >= low, high, -low)

    def make_mask(self, paths: Iterable[Path]) -> np.ndarray:
        """Returns, for each slice, whether it belongs to a leaf in `paths`."""
        selected = set(paths)
        return (
            np.repeat([path in selected for path in self.leaves.paths], np.diff(self._starts)) > 0
        )

    def select_paths(self, selected: Vector) -> list[Path]:
        """Returns the paths of the leaves that have a selected slice."""
        return [
            path for i, path in enumerate(self.leaves.paths) if selected[self.get_range(i)].any()
        ]

    def broadcast_to_leaf(self, leaf: int, vector: Vector) -> np.ndarray:
        """Returns a leaf's segment of `vector`, shaped to broadcast over the leaf."""
        return stacks.broadcast_over_layers(
            np.asarray(vector)[self.get_range(leaf)], self._shapes[leaf], self.axes[leaf]
        )


class UnitUpdates(NamedTuple):
    """Each slice's update for a unit gradient, for a unit weight, and for both. NaN is unknown."""

    gradient: Vector
    weight: Vector
    both: Vector

    @property
    def is_separable(self) -> Vector:
        """Whether the update is the sum of a gradient term and a weight decay term."""
        gradient, weight, both = self
        numpy = jnp if isinstance(both, jax.Array) else np
        return numpy.abs(both - gradient - weight) <= 1e-4 * (
            numpy.abs(gradient) + numpy.abs(weight)
        )

    @property
    def only_decays(self) -> Vector:
        return (self.gradient == 0) & (self.weight != 0) & self.is_separable

    @property
    def is_zero_update(self) -> Vector:
        return (self.gradient == 0) & (self.weight == 0) & (self.both == 0)

    @property
    def lr(self) -> Vector:
        """The gradient term, or the entire update where it is not separable."""
        where = self.both.__array_namespace__().where
        return 0.0 - where(self.is_separable, self.gradient, self.both)


class UpdateSelector(NamedTuple):
    """Selects the update to measure.

    Attributes:
        calls: The update is the one that this call of `update` belongs to, counted from the state.
        skip: How far the step counts are set ahead first.
        from_start: Whether they are set back to 0 before that.
    """

    calls: int = 1
    skip: int = 0
    from_start: bool = False


class RateEstimator(Protocol):
    """An optimizer in a particular state, whose unit updates can be estimated.

    Attributes:
        slices: The layout of its estimates.
        causes: For the leaves that are known to be unmeasurable, the cause.
    """

    slices: SliceLayout
    causes: dict[Path, str]

    def estimate(self, selector: UpdateSelector) -> tuple[int | jax.Array, UnitUpdates]:
        """Returns the call that completes the update, and its unit updates. It can be traced."""
