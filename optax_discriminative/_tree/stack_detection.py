"""Detects stacks: axes that are left over in every layer of a module."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from optax_discriminative._tree import naming, roles, stacks
from optax_discriminative._tree import patterns as patterns_lib
from optax_discriminative._utils import paths as paths_lib
from optax_discriminative._utils.paths import Path, Shape

_Shapes = Mapping[Path, Shape]


class _Candidate(NamedTuple):
    """A module whose leaves share an axis. `axes` are those that it could be."""

    module: Path
    axes: stacks.Axes
    is_stack: bool


def _find_shared_axes(shapes: _Shapes) -> stacks.Axes:
    """Returns which of axes 0 and 1, where frameworks put the layers, have one length in all
    `shapes`.
    """
    sizes = [set(lengths) for lengths in zip(*shapes.values(), strict=False)][:2]
    return tuple(
        axis for axis, lengths in enumerate(sizes) if len(lengths) == 1 and min(lengths) > 0
    )


def _find_layer_axes(shapes: _Shapes) -> stacks.Axes:
    """Returns the shared axis that contains the layers, or both if the shapes are ambiguous."""
    axes = _find_shared_axes(shapes)
    may_share_window = all(len(shape) > 3 for shape in shapes.values())
    if len(axes) < 2 or may_share_window:
        return axes
    # A layer returns to the width that it read, so that width shows on a later axis too.
    first, second, *_ = next(iter(shapes.values()))
    widths = {size for shape in shapes.values() for size in shape[2:]}
    if (first in widths) != (second in widths):
        return (1,) if first in widths else (0,)
    return (0,) if first <= second else axes


@dataclasses.dataclass(frozen=True)
class _Module:
    """A subtree. `shapes` are those of its leaves that no wrapper masks."""

    path: Path
    leaves: list[Path]
    shapes: _Shapes
    parameters: roles.Classification

    @property
    def name(self) -> str:
        return self.path[-1] if self.path else ""

    def list_children(self) -> list["_Module"]:
        by_path = collections.defaultdict(list)
        for leaf in self.leaves:
            if leaf != self.path:
                by_path[leaf[: len(self.path) + 1]].append(leaf)
        return [
            _Module(
                path,
                child_leaves,
                {leaf: self.shapes[leaf] for leaf in child_leaves if leaf in self.shapes},
                self.parameters,
            )
            for path, child_leaves in by_path.items()
        ]

    def _is_under_word(self, leaf: Path, words: naming.Words) -> bool:
        return any(naming.has_word(name, words) for name in leaf[len(self.path) :])

    def _is_in_numbered_block(self, leaf: Path) -> bool:
        return any(map(naming.is_numbered_block, leaf[len(self.path) :]))

    def collect_spare_axis_counts(self) -> set[int]:
        """Returns the nonzero numbers of axes that its vectors have beyond those of one layer."""
        return {
            self.parameters[leaf].spare_axis_count
            for leaf in self.shapes
            if not self._is_under_word(leaf, naming.SIDE_BY_SIDE)
        } - {0}

    def _is_only_padded(self, axis: int) -> bool:
        """Returns whether its vectors' spare axes are padding, and not a stack of one layer."""
        parameters = [self.parameters[leaf] for leaf in self.shapes]
        vectors = [x.shape or () for x in parameters if x.spare_axis_count]
        if {len(shape) == 2 and 1 in shape for shape in vectors} != {True}:
            return False
        has_plain_matrix = any(x.has_lowest_rank and x.is_matrix for x in parameters)
        return has_plain_matrix or vectors[0][axis] > 1

    def _is_stacked_matrix(self, leaf: Path, shape: Shape) -> bool:
        """Returns whether `leaf` is a stack of matrices.

        Convolutions, and the attentions and experts of unrolled blocks, have such ranks too.
        """
        is_square_window = len(shape) > 3 and shape[0] == shape[1]
        if len(shape) < 3 or is_square_window or naming.has_word(self.name, naming.CONV):
            return False
        if self._is_under_word(leaf, naming.CONV):
            return False
        if self._is_in_numbered_block(leaf):
            member_name = leaf[len(self.path)]
            return naming.is_cycle_member(self.name, member_name) and _find_shared_axes(
                self.shapes
            ) == (1,)
        if naming.is_many_layers(self.name):
            return True
        return (
            len(shape) == 3
            and len(self.leaves) > 1
            and not self._is_under_word(leaf, naming.SIDE_BY_SIDE)
        )

    def has_stacked_ranks(self) -> bool:
        """Returns whether the ranks indicate a stack, for a module with no vectors, such as one of
        adapters.
        """
        leaves = self.shapes.items()
        if naming.is_numbered_block(self.name) or any(
            self.parameters[leaf].has_lowest_rank for leaf in self.shapes
        ):
            return False
        is_only_biases = all(self.parameters[leaf].is_bias for leaf in self.shapes)
        if is_only_biases and naming.is_many_layers(self.name):
            return not any(map(self._is_in_numbered_block, self.shapes))
        return any(self._is_stacked_matrix(*leaf) for leaf in leaves)

    def _detect_ambiguous_stack(self, axes: stacks.Axes) -> _Candidate | None:
        """Returns a candidate for arrays that are valid both with and without a layer axis."""
        parameters = [self.parameters[leaf] for leaf in self.shapes]
        if naming.is_numbered_block(self.name) or any(map(self._is_in_numbered_block, self.shapes)):
            return None
        is_plural = naming.is_many_layers(self.name)
        if all(x.kernel and x.rank > 3 for x in parameters):
            if naming.has_word(self.name, naming.SCAN):
                return _Candidate(self.path, axes, len(axes) == 1)
            may_be_unrolled = not is_plural or self.name.endswith("layers")
            are_convolutions = may_be_unrolled and all(x.has_cubic_window for x in parameters)
            return None if are_convolutions else _Candidate(self.path, axes, False)
        # A 'weight' with two axes is a matrix, or the stacked gain of a norm with any name.
        may_be_stacked = all(
            (x.name, x.rank) == ("weight", 2) or not x.has_lowest_rank for x in parameters
        )
        has_matrices = any(x.rank > 2 and not x.is_usual_convolution for x in parameters)
        is_one_layer = len(parameters) == 1 or naming.has_word(self.name, naming.CONV)
        if may_be_stacked and has_matrices and not is_one_layer:
            return _Candidate(self.path, axes, False)
        return None

    def detect_named_stack(self) -> _Candidate | None:
        """Returns the candidate that the shapes indicate, if any, for a module that is named as
        layers.
        """
        if not self.shapes:  # Whatever needs the length of a masked stack raises an error.
            is_unrolled = any(map(self._is_in_numbered_block, self.leaves))
            is_stack = naming.is_many_layers(self.name) and not is_unrolled
            return _Candidate(self.path, (0,), True) if is_stack else None
        if any(self.parameters[leaf].excludes_stack for leaf in self.shapes):
            return None
        if not (axes := _find_layer_axes(self.shapes)) or self._is_only_padded(axes[0]):
            return None
        spare_counts = self.collect_spare_axis_counts()
        if not spare_counts and not self.has_stacked_ranks():
            return self._detect_ambiguous_stack(axes)
        # The members of a list are the layers, and a gain with two extra axes is in two scans.
        is_list = any(child.name.isdigit() for child in self.list_children())
        is_scanned_once = not spare_counts or 1 in spare_counts
        return _Candidate(self.path, axes, len(axes) == 1 and is_scanned_once and not is_list)

    def detect_vectorized_module(self, inner: list[_Candidate]) -> _Candidate | None:
        """Returns a candidate if all leaves share an axis, including those outside the `inner`
        stacks.
        """
        if not (axes := _find_shared_axes(self.shapes)):
            return None
        # Equally long numbered blocks may be the layers of a vectorized network.
        inner_stacks = [
            x.module for x in inner if x.is_stack and not naming.is_numbered_block(x.module[-1])
        ]
        outside = {
            leaf: shape
            for leaf, shape in self.shapes.items()
            if not any(leaf[: len(stack)] == stack for stack in inner_stacks)
        }
        has_matrix = any(len(shape) > 2 and shape[axes[0]] > 1 for shape in outside.values())
        parameters = [self.parameters[leaf] for leaf in outside]
        # An array with the shape of a stacked gain may be the gain of a norm with any name.
        gain_shapes = {x.shape for x in parameters if x.is_gain and x.spare_axis_count}
        are_plain = (x.has_lowest_rank and x.shape not in gain_shapes for x in parameters)
        if not has_matrix or any(are_plain) or any(x.excludes_stack for x in parameters):
            return None
        return (
            _Candidate(self.path, axes, False)
            if inner or self.collect_spare_axis_counts()
            else None
        )


def _find_candidates(
    module: _Module, known: frozenset[Path], in_block: bool
) -> Iterator[_Candidate]:
    """Searches a module. The `known` stacks have had their layer axes taken away.

    Within a block, a shared axis with no name is that of experts or heads.
    """
    name = module.name
    if module.path in known:
        if (axes := _find_shared_axes(module.shapes)) and module.collect_spare_axis_counts():
            yield _Candidate(module.path, axes, False)
            return
    elif naming.is_layers(name) and (candidate := module.detect_named_stack()):
        is_ensemble = any(naming.has_word(outer, naming.ENSEMBLE) for outer in module.path)
        is_of_experts = any(naming.has_word(outer, naming.EXPERTS) for outer in module.path)
        if not is_of_experts or (candidate.is_stack and naming.is_many_layers(name)):
            yield candidate._replace(is_stack=candidate.is_stack and not is_ensemble)
        return

    in_block = in_block or module.path in known or naming.has_word(name, naming.SIDE_BY_SIDE)
    is_stage = name.isdigit() and naming.has_word("".join(module.path[-2:-1]), naming.STAGE)
    is_block = naming.is_numbered_block(name) and not is_stage
    children = module.list_children()
    inner = [x for child in children for x in _find_candidates(child, known, in_block or is_block)]
    vectorized = None if in_block or len(children) < 2 else module.detect_vectorized_module(inner)
    yield from [vectorized] if vectorized else inner


def _search_tree(
    tree_spec: paths_lib.TreeSpec, declared: stacks.DeclaredStacks
) -> list[_Candidate]:
    """Returns the candidates that remain outside or inside the `declared` stacks."""
    layout = stacks.build_layout(tree_spec, declared)
    rows = zip(tree_spec.paths, layout.layer_spec.shapes, strict=True)
    shapes = {path: shape for path, shape in rows if shape is not None}
    known = frozenset(stack.root for stack in layout.stacks if stack)
    return list(
        _find_candidates(_Module((), list(tree_spec.paths), shapes, layout.roles), known, False)
    )


def _split_inner_scans(
    tree_spec: paths_lib.TreeSpec, declared: stacks.DeclaredStacks
) -> stacks.DeclaredStacks:
    """Splits a stack whose cycles each scan over local layers, and then run a global one.

    The inner scan becomes a nested stack, and its sibling layer a stack of its own.
    """
    inner = {x.module: x.axes[0] for x in _search_tree(tree_spec, declared) if x.is_stack}
    if not inner:
        return declared
    axes_by_root: dict[Path, stacks.Axes] = {}
    for root, axes, _ in dict.fromkeys(
        filter(None, stacks.build_layout(tree_spec, declared).stacks)
    ):
        members = [path[: len(root) + 1] for path in tree_spec.paths if path[: len(root)] == root]
        members_alternate = all(
            naming.get_cycle_position(member[-1]) is not None for member in members
        )
        if not members_alternate or inner.keys().isdisjoint(members) or axes not in ((0,), (1,)):
            axes_by_root[root] = axes
            continue
        for member in members:
            # `inner` counts the axes other than the outer one.
            second = [inner[member] + (inner[member] >= axes[0])] if member in inner else []
            axes_by_root[member] = (*axes, *second)
    if inner.keys().isdisjoint(axes_by_root):
        return declared
    return tuple((patterns_lib.make_pattern(module), axes) for module, axes in axes_by_root.items())


@functools.lru_cache(maxsize=64)
def resolve_stacking(
    tree_spec: paths_lib.TreeSpec, declared: stacks.DeclaredStacks | None
) -> stacks.Stacking:
    """Returns the `declared` stacks, or for None the detected ones, with the remaining
    ambiguities.
    """
    if declared == ():
        return stacks.Stacking()
    if declared is None:
        candidates = _search_tree(tree_spec, ())
        declared = tuple(
            (patterns_lib.make_pattern(x.module), x.axes) for x in candidates if x.is_stack
        )
    declared = _split_inner_scans(tree_spec, declared)
    ambiguities = (stacks.SharedAxis(x.module, x.axes) for x in _search_tree(tree_spec, declared))
    return stacks.Stacking(declared, tuple(ambiguities))
