"""`Leaves`, which flattens a tree and maps over it by path, and `PerLeaf`, a value for each
leaf.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Self

import jax
import numpy as np
import optax

from optax_discriminative._tree import context, slices
from optax_discriminative._tree import stacks as stacks_lib
from optax_discriminative._tree.roles import Role
from optax_discriminative._tree.slices import SliceSpec
from optax_discriminative._utils import paths as paths_lib
from optax_discriminative._utils.paths import Path, PyTree


class PerLeaf[T]:
    """A value for each of a tree's `Leaves`, in their order."""

    def __init__(self, values: Iterable[T]) -> None:
        self._values = tuple(values)

    def __iter__(self) -> Iterator[T]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, index: int) -> T:
        return self._values[index]

    def map[U](self, function: Callable[..., U], *others: "PerLeaf[object]") -> "PerLeaf[U]":
        """Applies `function` leaf by leaf. Leaves with the same arguments share one result."""
        memoized = paths_lib.memoize_by_identity(function)
        return PerLeaf(memoized(*row) for row in zip(self, *others, strict=True))


@dataclasses.dataclass(frozen=True)
class Leaves:
    """A tree's leaves, to which other trees are matched by path, whatever their containers.

    An `optax.MaskedNode` counts as a leaf, and None does not.

    Attributes:
        tree: The tree itself.
        treedef: Its containers.
        values: Its leaves.
        spec: Their paths and shapes.
        stacking: The scanned subtrees that were declared, inherited or found.
    """

    tree: PyTree
    treedef: jax.tree_util.PyTreeDef
    values: PerLeaf[PyTree]
    spec: paths_lib.TreeSpec
    stacking: stacks_lib.Stacking

    @classmethod
    def from_tree(cls, tree: PyTree, stacks: stacks_lib.DeclaredStacks | None = ()) -> Self:
        """Flattens `tree`. If `stacks` is None, the stacks are inherited or detected."""
        named = paths_lib.flatten_with_paths(tree)
        tree_spec = paths_lib.TreeSpec(
            paths=tuple(path for path, _ in named),
            shapes=tuple(
                None if paths_lib.is_masked(x) else tuple(getattr(x, "shape", ())) for _, x in named
            ),
        )
        if len(tree_spec.index) < len(named):
            duplicates = [
                path for i, path in enumerate(tree_spec.paths) if tree_spec.index[path] != i
            ]
            raise ValueError(
                f"Several leaves have the path {paths_lib.format_paths(duplicates)}, since keys "
                "are split at '/' and '.'. Rename one of them."
            )
        treedef = jax.tree.structure(tree, is_leaf=paths_lib.is_masked)
        values = PerLeaf(x for _, x in named)
        return cls(
            tree,
            treedef,
            values,
            tree_spec,
            context.get_stacking(context.get_unsliced_spec(tree_spec), stacks),
        )

    def __len__(self) -> int:
        return len(self.values)

    @property
    def paths(self) -> tuple[Path, ...]:
        return self.spec.paths

    @property
    def stacks(self) -> stacks_lib.DeclaredStacks:
        return self.stacking.stacks

    @functools.cached_property
    def slice_specs(self) -> PerLeaf[tuple[SliceSpec, ...]]:
        """The slices of each leaf that an enclosing `with_frozen(compact=True)` has kept."""
        return PerLeaf(context.get_active_slices(self.spec))

    @functools.cached_property
    def unsliced(self) -> "Leaves":
        """The leaves before any slicing. Those that were sliced are abstract."""
        if not any(self.slice_specs):
            return self

        def restore_shape(x: jax.Array, slice_specs: tuple[SliceSpec, ...]) -> PyTree:
            return (
                jax.ShapeDtypeStruct(slices.get_full_shape(x.shape, slice_specs), x.dtype)
                if slice_specs
                else x
            )

        unsliced = Leaves.from_tree(self.map(restore_shape, self.tree, self.slice_specs))
        return dataclasses.replace(unsliced, stacking=self.stacking)

    @functools.cached_property
    def frozen(self) -> PerLeaf[bool | np.ndarray]:
        """The elements of each leaf that an enclosing `with_frozen` freezes, or False."""
        return self.take_trainable_slices(PerLeaf(context.get_active_masks(self.unsliced.spec)))

    def take_trainable_slices[U](self, values: PerLeaf[U]) -> PerLeaf[U]:
        """Slices `values`, which broadcast over the unsliced leaves, so that they broadcast over
        these.
        """
        return (
            values.map(slices.slice_broadcastable, self.slice_specs)
            if any(self.slice_specs)
            else values
        )

    @functools.cached_property
    def layout(self) -> stacks_lib.Layout:
        return stacks_lib.build_layout(
            context.restore_masked_stack_shapes(self.unsliced.spec, self.stacks), *self.stacking
        )

    @property
    def layer_axes(self) -> PerLeaf[stacks_lib.Axes]:
        """The layer axes of each leaf. A masked one has none."""
        pairs = zip(self.values, self.layout.axes, strict=True)
        return PerLeaf(() if paths_lib.is_masked(x) else axes for x, axes in pairs)

    @functools.cached_property
    def is_statistic(self) -> PerLeaf[bool]:
        """Whether each leaf is a running statistic, which is not trainable."""
        parameters = self.layout.roles
        return PerLeaf(parameters[path].role is Role.STATISTIC for path in self.paths)

    def activate_stacks(self) -> AbstractContextManager[None]:
        """Returns a context in which label functions and transformations inherit these stacks."""
        return context.activate_stacks(self.stacking, self.layout.spec)

    def label_layers[U](
        self, label_slices: Callable[[stacks_lib.Layout], Sequence[U]]
    ) -> PerLeaf[U | np.ndarray]:
        """Gathers a value for each layer into a scalar or broadcastable array for each leaf."""
        return self.take_trainable_slices(
            PerLeaf(self.layout.gather_by_leaf(label_slices(self.layout)) if self else ())
        )

    def index_by_path[U](self, values: Iterable[U]) -> dict[Path, U]:
        return dict(zip(self.paths, values, strict=True))

    def require_shapes(self) -> None:
        if masked := [
            path for path, x in self.index_by_path(self.values).items() if paths_lib.is_masked(x)
        ]:
            raise ValueError(paths_lib.format_masked_shape_error(masked))

    def align(self, other: PyTree) -> PerLeaf[PyTree]:
        """Returns the leaves of `other` at these paths, and None where it has none."""
        if isinstance(other, PerLeaf):
            return other
        values, treedef = jax.tree.flatten(other, is_leaf=paths_lib.is_masked)
        if treedef == self.treedef:
            return PerLeaf(values)
        by_path = dict(paths_lib.flatten_with_paths(other))
        if extra := [path for path in by_path if path not in self.spec.index]:
            raise ValueError(
                f"The parameters have no leaf at {paths_lib.format_paths(extra)}. {_SAME_MODEL}"
            )
        return PerLeaf(by_path.get(path) for path in self.paths)

    def unflatten(self, values: Iterable[object], into: PyTree = ...) -> PyTree:
        """Puts a value per leaf into this tree's containers, or into those of `into`."""
        values = list(values)
        treedef = (
            self.treedef if into is ... else jax.tree.structure(into, is_leaf=paths_lib.is_masked)
        )
        if treedef != self.treedef:
            values = [
                values[self.spec.index[path]] for path, _ in paths_lib.flatten_with_paths(into)
            ]
        return jax.tree.unflatten(treedef, values)

    def map_to_values[U](
        self, function: Callable[..., U], first: PyTree, *rest: PyTree
    ) -> PerLeaf[U | None]:
        """Applies `function` across trees and `PerLeaf`s.

        The result is None where `first` has no leaf.
        """
        columns = [self.align(tree) for tree in (first, *rest)]
        required = [c for c, tree in zip(columns[1:], rest, strict=True) if c is not tree]
        present = [not paths_lib.is_absent(x) for x in columns[0]]
        for column in required:
            rows = zip(self.paths, present, column, strict=True)
            if missing := [path for path, needed, x in rows if needed and paths_lib.is_absent(x)]:
                raise ValueError(
                    f"There is an update for {paths_lib.format_paths(missing)}, but no state or "
                    f"parameter. {_SAME_MODEL} After a change of `frozen`, use od.migrate_state."
                )
        flagged_rows = zip(present, zip(*columns, strict=True), strict=True)
        return PerLeaf(function(*row) if needed else None for needed, row in flagged_rows)

    def map(
        self, function: Callable[..., object], first: PyTree, *rest: PyTree, into: PyTree = ...
    ) -> PyTree:
        """Applies `function` like `jax.tree.map`, but matches trees and `PerLeaf`s by path.

        The result is `into`, by default `first`, with a new value wherever `first` has a leaf.
        If `into` is missing one of those, the result comes in this tree's containers.
        """
        into = first if into is ... else into
        pairs = list(zip(self.map_to_values(function, first, *rest), self.align(into), strict=True))
        has_all_leaves = all(new is None or old is not None for new, old in pairs)
        values = (old if new is None else new for new, old in pairs)
        return self.unflatten(values, into if has_all_leaves else self.tree)

    def map_pairs(
        self,
        function: Callable[..., tuple[object, object]],
        first: PyTree,
        *rest: PyTree,
        into: tuple[PyTree, PyTree],
    ) -> tuple[PyTree, PyTree]:
        """Applies `map` for a function with two results, such as an update and a new moment."""
        pairs = self.map_to_values(function, first, *rest)
        firsts = self.map(lambda pair: pair[0], pairs, into=into[0])
        return firsts, self.map(lambda pair: pair[1], pairs, into=into[1])

    def mask_leaves(self, tree: PyTree, masked: PerLeaf[object]) -> PyTree:
        """Returns `tree` with an `optax.MaskedNode` for each leaf where `masked` is True."""
        masked_tree = self.map(
            lambda x, is_masked: optax.MaskedNode() if is_masked is True else x,
            tree,
            masked,
        )
        # The node replaces a leaf's box too: saved NNX states have that structure.
        boxes = paths_lib.get_box_types()
        return jax.tree.map(
            lambda node: next(
                filter(paths_lib.is_masked, jax.tree.leaves(node, is_leaf=paths_lib.is_masked)),
                node,
            ),
            masked_tree,
            is_leaf=lambda node: isinstance(node, boxes),
        )


_SAME_MODEL = "Pass updates, parameters and a state that come from the same model."
