"""Reads depth labels, and selects parameters by depth: `below_depth` and the head."""

import collections
import dataclasses
import math
import numbers
import re
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from optax_discriminative._depth import from_names
from optax_discriminative._introspection import annotations
from optax_discriminative._tree import labels as labels_lib
from optax_discriminative._tree import roles, selectors
from optax_discriminative._tree import stacks as stacks_lib
from optax_discriminative._tree.leaves import Leaves, PerLeaf
from optax_discriminative._tree.selectors import LabelFn, Labels, Selector
from optax_discriminative._tree.stacks import Stacked
from optax_discriminative._utils import paths, validation
from optax_discriminative._utils.paths import Path, PyTree, Shape


class ModelDepths(NamedTuple):
    """A model's depths.

    Attributes:
        leaf_depths: The depth of each leaf.
        labelled: The depths that occur in the labels, in descending order.
        all_depths: `labelled`, and the depths of the layers that a tree of adapters omits.
    """

    leaf_depths: PerLeaf[selectors.Label]
    labelled: list[int]
    all_depths: list[int]

    @property
    def top(self) -> int:
        return self.all_depths[0]


def make_depth_reader(labels: Labels | None, argument: str) -> Callable[[Leaves], ModelDepths]:
    """Returns a function that reads the depths of some leaves, including the masked ones."""
    selectors.check_labels(labels, argument)
    source = from_names.label_by_depth() if labels is None else labels

    def convert_to_int(depth: Hashable, leaves: Leaves, resolved: selectors.ResolvedLabels) -> int:
        if isinstance(depth, numbers.Integral) and not isinstance(depth, bool):
            return int(depth)
        pairs = leaves.index_by_path(resolved.values).items()
        location = next(
            (
                f" for {paths.join_path(p)!r}"
                for p, v in pairs
                if depth in selectors.flatten_label(v)
            ),
            "",
        )
        raise TypeError(
            f"`{argument}` must be int depths, but gives {depth!r}{location}. For named "
            "groups, use scale_by_layer_mult."
        )

    def read(leaves: Leaves) -> ModelDepths:
        resolved = selectors.resolve_labels(source, leaves, argument, label_masked=True)
        annotations.add_annotation(annotations.Depths(labels, leaves.stacks))
        labelled = {convert_to_int(depth, leaves, resolved) for depth in resolved.list_distinct()}
        unseen = (
            source.get_base_model_depths(leaves)
            if leaves and isinstance(source, from_names.DepthsByName)
            else ()
        )
        all_depths = labelled.union(unseen)
        return ModelDepths(resolved.values, sorted(labelled)[::-1], sorted(all_depths)[::-1])

    return read


@dataclasses.dataclass(frozen=True, eq=False)
class _BelowDepth:
    n: int
    depth: Labels | None
    stacks: stacks_lib.DeclaredStacks | None

    def __call__(self, params: PyTree) -> PyTree:
        labels_lib.check_not_step_count("below_depth", params)
        leaves = Leaves.from_tree(params, self.stacks)
        depths = make_depth_reader(self.depth, "depth")(leaves)
        limit = self.n if self.n >= 0 else min(depths.all_depths[: -self.n], default=0)
        if depths.labelled and depths.labelled[0] < min(limit, depths.top):
            raise ValueError(
                f"below_depth({self.n}) selects every adapter, so none would train. The head "
                f"counts, though it has none: the top adapters have depth {depths.labelled[0]}, "
                "and below_depth(-2) leaves them."
            )
        return leaves.unflatten(depths.leaf_depths.map(lambda depth: depth < limit))


def needs_depths(selector: Selector | None) -> bool:
    """Returns whether `selector` is a `below_depth` that was given no depths."""
    return isinstance(selector, _BelowDepth) and selector.depth is None


def bind_depths(selector: Selector | None, depth: Labels | None) -> Selector | None:
    """Returns `selector`, with an optimizer's depths if it needs some."""
    if isinstance(selector, _BelowDepth) and needs_depths(selector):
        return dataclasses.replace(selector, depth=depth)
    return selector


def below_depth(n: int, depth: Labels | None = None, *, stacked: Stacked = None) -> LabelFn:
    """Selects what has a depth below `n`, such as the layers to freeze.

    It counts layers in any model, through cycles, nested scans and several stacks. The stem has
    depth 0 and the first block 1, so `below_depth(5)` is the stem and four blocks.

    Args:
        n: The lowest depth that is not selected. A negative `n` leaves the top `-n` depths, so as
            `frozen`, -3 trains the head and two blocks.
        depth: Int depths, as a tree or a function. The default is the `depth` of the optimizer
            whose `frozen` this is, or else `label_by_depth()`.
        stacked: Scanned subtrees, `{pattern: layer axis}`. The default is to inherit them.

    Returns:
        A function `params -> tree of bools`.

    Examples:
        >>> layer = {"kernel": jnp.ones((2, 2))}
        >>> params = {"embed": layer, "layers_0": layer, "layers_1": layer, "head": layer}
        >>> {name: x["kernel"] for name, x in od.below_depth(-2)(params).items()}
        {'embed': True, 'head': False, 'layers_0': True, 'layers_1': False}
    """
    validation.check_number(n, "n", low=-math.inf, integer=True)
    selectors.check_labels(depth, "depth")
    return _BelowDepth(int(n), depth, stacks_lib.check_stacked(stacked))


def _get_numbered_module(path: Path) -> Path:
    """Returns `path` up to its last numbered module."""
    ends = [i + 1 for i, name in enumerate(path[:-1]) if re.search(r"\d", name)]
    return path[: max(ends, default=0)]


def _repeats_lower_depth(top: dict[Path, Shape | None], lower: dict[Path, Shape | None]) -> bool:
    """Returns whether these weights are a block.

    The last layer of an MLP is not: it has its own shape.
    """
    shapes_by_name = collections.defaultdict(set)
    for path, shape in lower.items():
        shapes_by_name[re.sub(r"\d+", "", paths.join_path(path))].add(shape)
    lower_shapes = {path: shapes_by_name[re.sub(r"\d+", "", paths.join_path(path))] for path in top}
    # Each of several networks may end in a single layer.
    networks = {_get_numbered_module(path)[:-1] for path in top}
    if len(networks) < len(top):
        return all(lower_shapes.values())
    return all(shape in lower_shapes[path] for path, shape in top.items())


def find_top_paths(leaves: Leaves, depths: ModelDepths) -> dict[Path, selectors.Label]:
    pairs = leaves.index_by_path(depths.leaf_depths).items()
    return {path: depth for path, depth in pairs if np.any(depth == depths.top)}


def find_head_paths(leaves: Leaves, depths: ModelDepths) -> list[Path]:
    """Returns the paths of the head.

    There are none if the top is a block, or only norms and biases.
    """
    shapes = leaves.index_by_path(leaves.unsliced.spec.shapes)
    parameters = leaves.layout.roles
    at_the_top = find_top_paths(leaves, depths)
    weights = {path: shapes[path] for path in at_the_top if parameters[path].is_weight}
    lower = {path: shape for path, shape in shapes.items() if path not in at_the_top}
    is_in_a_stack = any(len(selectors.flatten_label(depth)) > 1 for depth in at_the_top.values())
    if not weights or is_in_a_stack or _repeats_lower_depth(weights, lower):
        return []
    return [*weights, *(path for path in at_the_top if parameters[path].role is roles.Role.BIAS)]
