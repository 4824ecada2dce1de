"""Scanned stacks, and the layer slices (unstacked leaves, or layers of a stacked one) that get
labels.

A stack is a subtree whose leaves store the parameters of scanned layers along one or more axes.
"""

import collections
import dataclasses
import functools
import itertools
import math
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optax_discriminative._tree import naming
from optax_discriminative._tree import patterns as patterns_lib
from optax_discriminative._tree import roles as roles_lib
from optax_discriminative._utils import paths as paths_lib
from optax_discriminative._utils.paths import Path, Shape

type Stacked = Mapping[Any, int | Sequence[int]] | None  # The keys are patterns: see `Rules`.
# A leaf's layer axes: none, one, or those of a nested scan from the outermost in.
Axes = tuple[int, ...]
DeclaredStacks = tuple[tuple[patterns_lib.Pattern, Axes], ...]


def flatten_in_layer_order(values: np.ndarray, axes: Axes) -> np.ndarray:
    """Lists an array that varies only along `axes` layer by layer."""
    return np.moveaxis(values, axes, range(len(axes))).ravel()


def broadcast_over_layers(values: np.ndarray, shape: Shape, axes: Axes) -> np.ndarray:
    """Turns a value for each layer into an array that broadcasts over `shape`."""
    lengths = [shape[axis] for axis in axes] + [1] * (len(shape) - len(axes))
    return np.moveaxis(values.reshape(lengths), range(len(axes)), axes)


def get_layer_shape(shape: Shape, axes: Axes) -> Shape:
    return tuple(size for i, size in enumerate(shape) if i not in axes)


def _check_axes(pattern: object, value: object) -> Axes:
    if value is ...:
        raise ValueError(f"Replace the ... for {pattern!r} in `stacked` with its layer axis.")
    axes = list(value) if paths_lib.is_list(value) else [value]
    numeric = [a for a in axes if isinstance(a, numbers.Integral) and not isinstance(a, bool)]
    if not axes or len(numeric) < len(axes):
        raise TypeError(
            f"`stacked[{pattern!r}]` must be an int axis, or (outer, inner) for a nested scan, "
            f"but is {value!r}."
        )
    return tuple(map(int, numeric))


def check_stacked(stacked: Stacked) -> DeclaredStacks | None:
    """Validates `stacked`.

    None, which means that the stacks are inherited or detected, stays None.
    """
    if stacked is None:
        return None
    if not hasattr(stacked, "items"):
        raise TypeError(
            f"`stacked` maps patterns to layer axes, as in {{'layers': 0}}, but got {stacked!r}."
        )
    return tuple(
        (patterns_lib.check_pattern(pattern, "stacked"), _check_axes(pattern, axes))
        for pattern, axes in stacked.items()
    )


def format_declared_stacks(declared: DeclaredStacks) -> dict[patterns_lib.Pattern, int | Axes]:
    """Returns the `stacked` argument that gives `declared`, for error messages to print."""
    return {pattern: axes if len(axes) > 1 else axes[0] for pattern, axes in declared}


class SharedAxis(NamedTuple):
    """A module whose leaves all have an extra axis, one of `axes`, that no stack explains."""

    module: Path
    axes: Axes

    def contains(self, leaf: Path) -> bool:
        return leaf[: len(self.module)] == self.module

    def __str__(self) -> str:
        return (
            "All leaves of "
            f"{paths_lib.format_paths([self.module]) if self.module else 'the parameters'} share "
            f"an axis ({' or '.join(map(str, self.axes))}) that is not declared in `stacked`. It "
            "may contain scanned layers, the members of an ensemble, or copies for pmap."
        )

    def make_error(self, what_depends: str) -> ValueError:
        return ValueError(
            f"{self} {what_depends} depends on that. To treat each slice as a layer, pass "
            f"stacked={{{patterns_lib.make_pattern(self.module)!r}: axis}}, with (outer, inner) "
            "for a nested scan. To treat each array as one layer, pass stacked={}. Of copies for "
            "pmap, pass one."
        )


class Stacking(NamedTuple):
    """A tree's stacks, and its ambiguous shared axes. `stacked={}` leaves none ambiguous."""

    stacks: DeclaredStacks = ()
    ambiguities: tuple[SharedAxis, ...] = ()


class Stack(NamedTuple):
    """A scanned subtree. Its length is None if all its leaves are masked."""

    root: Path
    axes: Axes
    length: int | None


class LayerSlice(NamedTuple):
    """A leaf, or one layer of a stacked leaf, as the unrolled model would have it."""

    leaf: int
    layer: int | None
    path: Path
    shape: Shape | None


def find_stack_roots(
    tree_spec: paths_lib.TreeSpec, pattern: patterns_lib.Pattern
) -> dict[int, Path]:
    """Returns the root of the stack in which `pattern` puts each leaf, by the leaf's index."""
    # 'layers/*' declares the one stack 'layers', not one for each of its children.
    trimmed = re.sub(r"(?<=[^/.])([/.]\*+)+$", "", pattern) if isinstance(pattern, str) else pattern
    children = patterns_lib.make_child_lookup(tree_spec.paths)
    matches, match_root = (
        patterns_lib.Matcher(pattern, children),
        patterns_lib.Matcher(trimmed, children),
    )
    paths = {i: path for i, path in enumerate(tree_spec.paths) if matches(path) is not None}
    if not paths and not patterns_lib.has_empty_slice(pattern):
        raise patterns_lib.make_no_match_error(pattern, tree_spec.paths, "stacked")
    if isinstance(pattern, str):
        return {i: match_root(path) or () for i, path in paths.items()}
    # A regex matches whole paths: a stack is a largest subtree that matches throughout.
    subtrees = paths_lib.find_largest_subtrees(paths.values(), tree_spec.paths).values()
    roots: dict[int, Path] = {}
    for members in subtrees:
        roots |= dict.fromkeys(
            (tree_spec.index[path] for path in members), paths_lib.find_common_prefix(members)
        )
    return roots


def _measure_stack(
    tree_spec: paths_lib.TreeSpec, root: Path, axes: Axes, members: list[int]
) -> Stack:
    lengths, named = {}, " and ".join(map(str, axes))
    for i in members:
        path, shape = tree_spec.paths[i], tree_spec.shapes[i]
        if shape is None:
            continue
        if len({axis % len(shape) for axis in axes if -len(shape) <= axis < len(shape)}) < len(
            axes
        ):
            raise ValueError(
                f"`stacked` puts the layers of {paths_lib.join_path(path)!r} on axis {named}, "
                f"which is out of range for its shape {shape}, or repeats. Correct the axis, or "
                "make the pattern more specific."
            )
        sizes = tuple(shape[axis] for axis in axes)
        lengths[sizes] = f"{paths_lib.join_path(path)!r} has {' by '.join(map(str, sizes))}"
    if len(lengths) > 1:
        raise ValueError(
            f"The leaves of the stack {paths_lib.join_path(root)!r} differ in length on axis "
            f"{named}: {', '.join(lengths.values())}. Correct the axis in `stacked`, or make the "
            "pattern more specific."
        )
    return Stack(root, axes, next(map(math.prod, lengths), None))


def _assign_stacks(
    tree_spec: paths_lib.TreeSpec, declared: DeclaredStacks
) -> tuple[Stack | None, ...]:
    assigned: dict[int, tuple[Path, Axes]] = {}
    for pattern, axes in declared if tree_spec.paths else ():
        for i, root in find_stack_roots(tree_spec, pattern).items():
            if i in assigned and assigned[i][1] != axes:
                raise ValueError(
                    f"`stacked` gives {paths_lib.format_paths([tree_spec.paths[i]])} two layer "
                    "axes. Use patterns that do not overlap, and declare a nested scan as "
                    "{pattern: (outer, inner)}."
                )
            assigned[i] = min(assigned.get(i, (root, axes)), (root, axes))
    members = collections.defaultdict(list)
    for i, key in assigned.items():
        members[key].append(i)
    stacks = {key: _measure_stack(tree_spec, *key, leaves) for key, leaves in members.items()}
    return tuple(
        stacks[assigned[i]] if i in assigned else None for i in range(len(tree_spec.paths))
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """A tree spec, the declared stacks, each leaf's stack or None, and the ambiguous axes."""

    spec: paths_lib.TreeSpec
    declared: DeclaredStacks
    stacks: tuple[Stack | None, ...]
    ambiguities: tuple[SharedAxis, ...]

    @functools.cached_property
    def axes(self) -> tuple[Axes, ...]:
        """The layer axes of each leaf. A masked one has none."""
        return tuple(
            tuple(axis % len(shape) for axis in stack.axes) if stack and shape else ()
            for stack, shape in zip(self.stacks, self.spec.shapes, strict=True)
        )

    @functools.cached_property
    def layer_slices(self) -> tuple[LayerSlice, ...]:
        layer_slices = []
        for i, (path, shape) in enumerate(zip(self.spec.paths, self.spec.shapes, strict=True)):
            stack = self.stacks[i]
            if stack is None or not stack.length:
                layer_slices.append(LayerSlice(i, None, path, shape))
                continue
            shape = shape and get_layer_shape(shape, self.axes[i])
            inside = path[len(stack.root) :]
            layer_slices += [
                LayerSlice(i, n, (*stack.root, str(n), *inside), shape) for n in range(stack.length)
            ]
        return tuple(layer_slices)

    @functools.cached_property
    def layer_spec(self) -> paths_lib.TreeSpec:
        """The shape of one layer of each leaf."""
        rows = zip(self.spec.shapes, self.axes, strict=True)
        shapes = (shape and get_layer_shape(shape, axes) for shape, axes in rows)
        return paths_lib.TreeSpec(self.spec.paths, tuple(shapes))

    @functools.cached_property
    def roles(self) -> roles_lib.Classification:
        return roles_lib.classify(self.layer_spec)

    @functools.cached_property
    def slices_by_subpath(self) -> Mapping[Path, list[int]]:
        """The layer slices whose stacked or unrolled path contains each run of consecutive
        names.
        """
        index = collections.defaultdict(list)
        for i, layer_slice in enumerate(self.layer_slices):
            for path in {layer_slice.path, self.spec.paths[layer_slice.leaf]}:
                for start, stop in itertools.combinations(range(len(path) + 1), 2):
                    index[path[start:stop]].append(i)
        return index

    @functools.cached_property
    def child_lookups(self) -> tuple[patterns_lib.Children, patterns_lib.Children]:
        """The children of each module, in the stacked and in the unrolled tree."""
        unrolled = (layer_slice.path for layer_slice in self.layer_slices)
        make_lookup = patterns_lib.make_child_lookup
        return make_lookup(self.spec.paths), make_lookup(unrolled)

    def get_paths(self, slice_indices: Iterable[int]) -> list[Path]:
        return [self.spec.paths[self.layer_slices[i].leaf] for i in sorted(slice_indices)]

    def require_lengths(self) -> None:
        if masked := [stack.root for stack in self.stacks if stack and stack.length is None]:
            raise ValueError(paths_lib.format_masked_shape_error(masked))

    def gather_by_leaf[T](self, values: Sequence[T]) -> list[T | np.ndarray]:
        """Turns a value per layer slice into a scalar or broadcastable array per leaf."""
        slices: list[list[T]] = [[] for _ in self.stacks]
        for layer_slice, value in zip(self.layer_slices, values, strict=True):
            slices[layer_slice.leaf].append(value)
        return [self._collapse(i, layers) for i, layers in enumerate(slices)]

    def _collapse[T](self, leaf: int, layers: list[T]) -> T | np.ndarray:
        if all(value == layers[0] for value in layers[1:]):
            return layers[0]
        shape = self.spec.shapes[leaf]
        if len({type(value) for value in layers}) == 1 and np.array(layers[:1]).ndim == 1:
            array = np.array(layers)
        else:
            array = np.fromiter(layers, dtype=object)
        return array if shape is None else broadcast_over_layers(array, shape, self.axes[leaf])


@functools.lru_cache(maxsize=64)
def build_layout(
    tree_spec: paths_lib.TreeSpec,
    declared: DeclaredStacks,
    ambiguities: tuple[SharedAxis, ...] = (),
) -> Layout:
    return Layout(tree_spec, declared, _assign_stacks(tree_spec, declared), ambiguities)


def _find_overrun_cycle(matcher: patterns_lib.Matcher, layout: Layout) -> Stack | None:
    """Returns a stack that scans a cycle of layers and is shorter than a slice of the pattern, if
    any.
    """
    for path, stack in zip(layout.spec.paths, layout.stacks, strict=True):
        if (
            stack is None
            or not stack.length
            or matcher.get_largest_bound(stack.root) <= stack.length
        ):
            continue
        end = len(stack.root)
        adjacent_names = itertools.pairwise(path[max(end - 2, 0) : end + 1])
        if any(naming.is_cycle_member(*pair) for pair in adjacent_names):
            return stack
    return None


@functools.lru_cache(maxsize=256)
def _match_cached(
    layout: Layout, pattern: patterns_lib.Pattern
) -> tuple[frozenset[int], Stack | None]:
    stacked, unrolled = (patterns_lib.Matcher(pattern, lookup) for lookup in layout.child_lookups)
    matches_leaf = functools.cache(lambda leaf: stacked(layout.spec.paths[leaf]) is not None)

    def matches(layer_slice: LayerSlice) -> bool:
        if matches_leaf(layer_slice.leaf):
            return True
        return layer_slice.layer is not None and unrolled(layer_slice.path) is not None

    # The index makes one exact path for each leaf take linear time in total.
    candidates: Iterable[int] = range(len(layout.layer_slices))
    if names := patterns_lib.get_literal_names(pattern):
        candidates = layout.slices_by_subpath.get(names, ())
    hits = frozenset(i for i in candidates if matches(layout.layer_slices[i]))
    return hits, None if names else _find_overrun_cycle(unrolled, layout)


def match_pattern(layout: Layout, pattern: patterns_lib.Pattern, argument: str) -> frozenset[int]:
    """Returns the indices of the layer slices that `pattern` matches, as stacked or as unrolled.

    No match is an error.
    """
    hits, cycle = _match_cached(layout, pattern)
    if cycle is not None:
        raise ValueError(
            f"The slice in {pattern!r}, in `{argument}`, extends past the end of "
            f"{paths_lib.join_path(cycle.root)!r}. That stack belongs to a cycle of several "
            f"layers, so its {cycle.length} slices count cycles, not layers. To count layers, use "
            "od.below_depth."
        )
    paths = layout.spec.paths
    if paths and not hits and not patterns_lib.has_empty_slice(pattern):
        if isinstance(pattern, str) and re.search(r"[\[\d]", pattern):
            layout.require_lengths()
        raise patterns_lib.make_no_match_error(pattern, paths, argument)
    return hits


def match_any_pattern(
    layout: Layout, patterns: Sequence[patterns_lib.Pattern], argument: str
) -> np.ndarray:
    """Returns, for each layer slice, whether any of `patterns` matches it."""
    hits = np.zeros(len(layout.layer_slices), dtype=bool)
    for pattern in patterns:
        hits[list(match_pattern(layout, pattern, argument))] = True
    return hits
