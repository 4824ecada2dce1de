"""The `UpdateContext`, which wrappers pass to the transformations and label functions that they
call.

It cannot be an argument, since Optax's wrappers and users' functions do not forward one.
"""

import dataclasses
import functools
from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple, Self

import jax
import numpy as np

from optax_discriminative._tree import slices, stack_detection
from optax_discriminative._tree import stacks as stacks_lib
from optax_discriminative._tree.slices import SliceSpec
from optax_discriminative._utils import paths
from optax_discriminative._utils.paths import Path, PyTree, Shape

# Each sliced leaf's rank, and its slice specs from the outermost wrapper inwards.
SliceSpecsByPath = Mapping[Path, tuple[int, tuple[SliceSpec, ...]]]


class _Declaration(NamedTuple):
    """Stacks, and the tree on which they were declared."""

    stacking: stacks_lib.Stacking
    spec: paths.TreeSpec


@dataclasses.dataclass(frozen=True)
class UpdateContext:
    """The values that enclosing wrappers have set for the current call.

    Attributes:
        declaration: The stacks to inherit, or None outside any wrapper.
        slice_specs: The items of a `SliceSpecsByPath`.
        frozen_masks: The mask of each partly frozen leaf, once for each wrapper that freezes it.
        probe: The `annotations.Probe` under which an optimizer is being measured, if any.
    """

    declaration: _Declaration | None = None
    slice_specs: frozenset[tuple[Path, tuple[int, tuple[SliceSpec, ...]]]] = frozenset()
    frozen_masks: tuple[tuple[Path, "_HashableMask"], ...] = ()
    probe: Hashable = None

    def __hash__(self) -> int:
        """Returns a cached hash, since JAX hashes the context for every traced operation."""
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.declaration, self.slice_specs, self.frozen_masks, self.probe))


_EMPTY_CONTEXT = UpdateContext()
# Unlike a context variable, this is part of jit's cache key, so a jitted callee is retraced.
_current_context = jax.make_user_context(_EMPTY_CONTEXT)


def get_context() -> UpdateContext:
    return _current_context.value


def override_context(**changes: PyTree) -> AbstractContextManager[None]:
    """Returns a context manager that replaces the fields in `changes` of the current context."""
    return _current_context(dataclasses.replace(get_context(), **changes))


def get_active_slices(tree_spec: paths.TreeSpec) -> list[tuple[SliceSpec, ...]]:
    """Returns, for each leaf, the slice specs that gave it its shape."""
    specs_by_path = dict(get_context().slice_specs)

    def get_leaf_specs(path: Path, shape: Shape | None) -> tuple[SliceSpec, ...]:
        rank, slice_specs = specs_by_path.get(path, (None, ()))
        return (
            slice_specs
            if shape and len(shape) == rank and slices.get_full_shape(shape, slice_specs)
            else ()
        )

    return list(map(get_leaf_specs, tree_spec.paths, tree_spec.shapes))


def get_unsliced_spec(tree_spec: paths.TreeSpec) -> paths.TreeSpec:
    if not get_context().slice_specs:
        return tree_spec
    return paths.TreeSpec(
        tree_spec.paths,
        tuple(map(slices.get_full_shape, tree_spec.shapes, get_active_slices(tree_spec))),
    )


def activate_slices(slice_specs: SliceSpecsByPath) -> AbstractContextManager[None]:
    merged = {**dict(get_context().slice_specs), **slice_specs}
    return override_context(slice_specs=frozenset(merged.items()))


# It names no tree, so that all unrolled models share the entries of jit's cache.
_NO_STACKS = _Declaration(stacks_lib.Stacking(), paths.TreeSpec((), ()))


def activate_stacks(
    stacking: stacks_lib.Stacking, tree_spec: paths.TreeSpec
) -> AbstractContextManager[None]:
    declaration = _Declaration(stacking, tree_spec) if any(stacking) else _NO_STACKS
    return override_context(declaration=declaration)


def _keeps_its_rank(index: int, declared_on: paths.TreeSpec, tree_spec: paths.TreeSpec) -> bool:
    path, declared_shape = declared_on.paths[index], declared_on.shapes[index]
    if path not in tree_spec.index:
        return False
    current_shape = tree_spec.shapes[tree_spec.index[path]]
    return (
        declared_shape is None or current_shape is None or len(declared_shape) == len(current_shape)
    )


@functools.lru_cache(maxsize=64)
def _find_remaining_stacks(
    declaration: _Declaration, tree_spec: paths.TreeSpec
) -> stacks_lib.Stacking:
    """Returns the declared stacks that a tree still has.

    `per_layer` or `optax.flatten` may remove one.
    """
    (stacks, ambiguities), declared_on = declaration

    def is_present(module: Path) -> bool:
        return any(path[: len(module)] == module for path in tree_spec.paths)

    if declared_on.paths and declared_on.index.keys().isdisjoint(tree_spec.paths):
        # Another tree, such as a part of the model.
        return stack_detection.resolve_stacking(tree_spec, None)
    kept = tuple(
        (pattern, axes)
        for pattern, axes in stacks
        if all(
            _keeps_its_rank(i, declared_on, tree_spec)
            for i in stacks_lib.find_stack_roots(declared_on, pattern)
        )
    )
    return stacks_lib.Stacking(
        kept,
        tuple(ambiguity for ambiguity in ambiguities if is_present(ambiguity.module)),
    )


def get_stacking(
    tree_spec: paths.TreeSpec, declared: stacks_lib.DeclaredStacks | None
) -> stacks_lib.Stacking:
    """Returns the `declared` stacks.

    For None, it returns a wrapper's, or else the detected ones.
    """
    declaration = get_context().declaration
    if declared is None and declaration is not None:
        return _find_remaining_stacks(declaration, tree_spec)
    return stack_detection.resolve_stacking(tree_spec, declared)


def restore_masked_stack_shapes(
    tree_spec: paths.TreeSpec, stacks: stacks_lib.DeclaredStacks
) -> paths.TreeSpec:
    """Adds to `tree_spec` the shapes of each entirely masked stack, if the wrapper recorded them.

    Depths and slices need the length of a stack even if all of it is frozen.
    """
    declaration = get_context().declaration
    if declaration is None or not stacks:
        return tree_spec
    seen = dict(zip(declaration.spec.paths, declaration.spec.shapes, strict=True))
    rows = zip(
        tree_spec.paths,
        tree_spec.shapes,
        stacks_lib.build_layout(tree_spec, stacks).stacks,
        strict=True,
    )
    shapes = tuple(
        seen.get(path) if stack is not None and stack.length is None else shape
        for path, shape, stack in rows
    )
    return (
        tree_spec if shapes == tree_spec.shapes else dataclasses.replace(tree_spec, shapes=shapes)
    )


@dataclasses.dataclass(frozen=True)
class _HashableMask:
    """An array of bools that can be part of the key of jit's cache."""

    shape: Shape
    data: bytes

    @classmethod
    def from_array(cls, mask: np.ndarray) -> Self:
        return cls(mask.shape, mask.tobytes())

    def to_array(self, shape: Shape | None) -> bool | np.ndarray:
        """Returns the mask for a leaf of `shape`, or False if a wrapper such as `per_layer` has
        reshaped it.
        """
        if shape is None or len(shape) != len(self.shape):
            return False
        is_compatible = all(
            mask_size in (1, size) for mask_size, size in zip(self.shape, shape, strict=True)
        )
        return is_compatible and np.frombuffer(self.data, bool).reshape(self.shape)


def get_active_masks(full_spec: paths.TreeSpec) -> list[bool | np.ndarray]:
    """Returns, for each unsliced leaf, the mask of its frozen elements, or False."""
    masks: dict[Path, bool | np.ndarray] = dict.fromkeys(full_spec.paths, False)
    for path, mask in get_context().frozen_masks:
        if path in masks:
            masks[path] = masks[path] | mask.to_array(full_spec.shapes[full_spec.index[path]])
    return list(masks.values())


def activate_masks(masks: Mapping[Path, np.ndarray]) -> AbstractContextManager[None]:
    new_masks = tuple((path, _HashableMask.from_array(mask)) for path, mask in masks.items())
    return override_context(frozen_masks=get_context().frozen_masks + new_masks)
