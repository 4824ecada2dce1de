"""Resolves labels, selectors and rules to one value for each leaf."""

import collections
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence, Set
from typing import Any, ClassVar, NamedTuple, Protocol, TypeGuard

import jax
import numpy as np

from optax_discriminative._tree import patterns as patterns_lib
from optax_discriminative._tree import stacks
from optax_discriminative._tree.leaves import Leaves, PerLeaf
from optax_discriminative._utils import paths
from optax_discriminative._utils.paths import Path, PyTree, Shape


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, PyTree]]


# What users pass. A tree's root is a dict, a list, an array or a dataclass, such as a module.
_Container = Collection[PyTree] | jax.Array | _Dataclass
type LabelFn = Callable[[PyTree], PyTree]
type Labels = str | int | _Container | LabelFn
type Selector = bool | patterns_lib.Pattern | _Container | LabelFn

# What one leaf gets: one value, or an array of them that broadcasts over the leaf.
Label = Hashable | np.ndarray
Mask = bool | np.ndarray


class ResolvedLabels(NamedTuple):
    """A label for each leaf, and all labels in the label tree, which may have more leaves."""

    values: PerLeaf[Label]
    all_labels: list[Label]

    def list_distinct(self) -> list[Hashable]:
        return list(dict.fromkeys(x for value in self.all_labels for x in flatten_label(value)))


def flatten_label(label: Label) -> list[Hashable]:
    """Returns the labels of one leaf's slices."""
    return label.ravel().tolist() if isinstance(label, np.ndarray) else [label]


def map_label(function: Callable[[Hashable], Hashable], label: Label) -> Label:
    """Applies `function` to one leaf's label, slice by slice if it is an array."""
    if not isinstance(label, np.ndarray):
        return function(label)
    return np.array([function(x) for x in flatten_label(label)]).reshape(label.shape)


def collapse_mask(mask: Mask) -> Mask:
    """Returns a bool in place of an array whose elements are all equal."""
    return mask if np.any(mask) and not np.all(mask) else bool(np.all(mask))


def index_labels(label: Label, all_labels: Sequence[Hashable]) -> np.ndarray:
    """Returns the index in `all_labels` of each of a leaf's labels."""
    index = {item: i for i, item in enumerate(all_labels)}
    shape = label.shape if isinstance(label, np.ndarray) else ()
    return np.array([index[item] for item in flatten_label(label)], np.int32).reshape(shape)


def find_varying_axes(*values: object) -> tuple[int, ...]:
    """Returns the axes along which any of these per-leaf values varies."""
    shapes = [getattr(value, "shape", ()) for value in values]
    return tuple(sorted({i for shape in shapes for i, size in enumerate(shape) if size > 1}))


def is_function(value: object) -> TypeGuard[LabelFn]:
    """Returns whether `value` is a function, and not a callable pytree such as an Equinox
    module.
    """
    if isinstance(value, jax.tree_util.Partial):
        return True
    return callable(value) and jax.tree_util.all_leaves([value])


def check_labels(labels: object, argument: str) -> None:
    for item in labels if isinstance(labels, list | tuple) else [labels]:
        if isinstance(item, type) or item is ... or "nnx.filterlib" in type(item).__module__:
            raise TypeError(
                f"`{argument}` got {item!r}, which looks like an NNX filter. Those are not "
                "supported: pass path patterns such as 'backbone', or a function params -> tree."
            )
    if inspect.isfunction(labels):
        try:
            inspect.signature(labels).bind(None)
        except TypeError:
            raise TypeError(
                f"`{argument}` must take the whole tree, params -> tree, but {labels!r} takes "
                f"{inspect.signature(labels)}. Wrap it in jax.tree.map_with_path, or use patterns."
            ) from None


def _check_label(value: PyTree, path: Path, shape: Shape | None, argument: str) -> Label:
    if isinstance(value, jax.core.Tracer) or not hasattr(value, "__array__"):
        return value
    array = np.asarray(value)
    if array.ndim == 0:
        return array.item()
    if shape is not None and (
        array.ndim != len(shape)
        or any(n not in (1, size) for n, size in zip(array.shape, shape, strict=True))
    ):
        raise ValueError(
            f"`{argument}` gives {paths.join_path(path)!r}, of shape {shape}, an array of shape "
            f"{array.shape}. It must have the leaf's rank, and size 1 where it does not vary."
        )
    return array


def _call_label_fn(function: LabelFn, leaves: Leaves, argument: str, label_masked: bool) -> Leaves:
    tree = Leaves.from_tree(function(leaves.tree))
    masked = [path for path, x in tree.index_by_path(tree.values).items() if paths.is_masked(x)]
    if not masked:
        return tree
    # jax.tree.map skips masked leaves, so call it again with placeholders that have no shape.
    placeholders = leaves.unflatten(object() if paths.is_masked(x) else x for x in leaves.values)
    try:
        return Leaves.from_tree(function(placeholders))
    except (AttributeError, TypeError) as error:
        if label_masked:
            raise ValueError(f"`{argument}`: {paths.format_masked_shape_error(masked)}") from error
        return tree


def resolve_labels(
    labels: Labels | Selector, leaves: Leaves, argument: str, *, label_masked: bool = False
) -> ResolvedLabels:
    """Matches a label tree, or a prefix of one, to `leaves` by path.

    A masked leaf without a label gets None, unless `label_masked` makes that an error.
    """
    if not leaves:
        return ResolvedLabels(PerLeaf(()), [])
    if leaves.unsliced is not leaves:
        full_labels = resolve_labels(labels, leaves.unsliced, argument, label_masked=label_masked)
        return full_labels._replace(values=leaves.take_trainable_slices(full_labels.values))
    if is_function(labels):
        with leaves.activate_stacks():
            tree = _call_label_fn(labels, leaves, argument, label_masked)
    else:
        tree = Leaves.from_tree(paths.convert_config_containers(labels))
    labels_by_path = {
        path: x for path, x in tree.index_by_path(tree.values).items() if not paths.is_masked(x)
    }
    values, missing = [], []
    for path, shape in leaves.index_by_path(leaves.spec.shapes).items():
        prefix = next(
            (path[:n] for n in range(len(path), -1, -1) if path[:n] in labels_by_path), None
        )
        values.append(
            None if prefix is None else _check_label(labels_by_path[prefix], path, shape, argument)
        )
        if prefix is None and (shape is not None or label_masked):
            missing.append(path)
    if missing:
        raise ValueError(
            f"`{argument}` has no value for {paths.format_paths(missing)}. A tree is matched to "
            "the parameters by path and must cover them all; this one has "
            f"{paths.format_paths(labels_by_path, 3)}."
        )
    all_labels = [_check_label(x, path, None, argument) for path, x in labels_by_path.items()]
    return ResolvedLabels(PerLeaf(values), all_labels)


def _is_patterns(selector: Selector) -> bool:
    if paths.is_list(selector) or isinstance(selector, Set):
        return not selector or any(patterns_lib.is_pattern(item) for item in selector)
    return patterns_lib.is_pattern(selector)


@dataclasses.dataclass(frozen=True)
class Selection:
    """A validated selector, and the name of the argument that it was passed as."""

    selector: Selector
    argument: str

    def __post_init__(self) -> None:
        check_labels(self.selector, self.argument)
        if _is_patterns(self.selector):
            patterns_lib.parse_patterns(self.selector, self.argument)

    def resolve(self, leaves: Leaves) -> PerLeaf[Mask]:
        """Returns a bool for each leaf, or a broadcastable array for a partly selected leaf."""
        if _is_patterns(self.selector):
            patterns = patterns_lib.parse_patterns(self.selector, self.argument)
            return leaves.label_layers(
                lambda tree_layout: stacks.match_any_pattern(
                    tree_layout, patterns, self.argument
                ).tolist()
            )
        values = resolve_labels(self.selector, leaves, self.argument).values
        return PerLeaf(map(self._convert_to_mask, leaves.paths, values))

    def _convert_to_mask(self, path: Path, value: Label) -> Mask:
        if isinstance(value, np.ndarray) and value.dtype == bool:
            return collapse_mask(value)
        if value is None or isinstance(value, bool):
            return bool(value)
        raise TypeError(
            f"`{self.argument}` must be patterns or a tree of concrete bools, but gives {value!r} "
            f"for {paths.join_path(path)!r}. od.select(...) builds such a tree."
        )


UNMATCHED = -1

# The keys are patterns or labels. A `Mapping` is invariant in them, so a union would reject a
# plain `dict[str, T]`.
type Rules[T] = Mapping[Any, T] | Sequence[tuple[Hashable, T]]


def list_pairs[T](mapping: Rules[T], argument: str) -> list[tuple[Hashable, T]]:
    """Returns the items of a mapping, or of a list of pairs."""
    if hasattr(mapping, "items"):
        return list(mapping.items())
    if paths.is_list(mapping) and all(paths.is_list(pair) and len(pair) == 2 for pair in mapping):
        return [(key, value) for key, value in mapping]
    raise TypeError(f"`{argument}` must be a dict or a list of pairs, but is {mapping!r}.")


def _are_equal(a: object, b: object) -> bool:
    if isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
        return a is b
    return bool(a == b)


@dataclasses.dataclass(frozen=True)
class ParsedRules[T]:
    """Patterns with values. If `ordered` the first match wins, else the narrowest."""

    patterns: tuple[patterns_lib.Pattern, ...]
    values: tuple[T, ...]
    ordered: bool
    argument: str

    def match_rules(self, layout: stacks.Layout) -> np.ndarray:
        """Returns the index of the rule that applies to each layer slice, or `UNMATCHED`."""
        hits = [stacks.match_pattern(layout, pattern, self.argument) for pattern in self.patterns]
        decided = (
            self._resolve_by_order(hits)
            if self.ordered
            else self._resolve_by_specificity(hits, layout)
        )
        winners = np.full(len(layout.layer_slices), UNMATCHED)
        for i, layer_slices in enumerate(decided):
            if hits[i] and not layer_slices:
                matched = paths.format_paths(layout.get_paths(hits[i]))
                raise ValueError(
                    f"The pattern {self.patterns[i]!r} in `{self.argument}` has no effect: it is "
                    f"shadowed by other rules on all it matches ({matched}). Remove it, or put it "
                    "first in a list of pairs."
                )
            winners[list(layer_slices)] = i
        return winners

    def _resolve_by_order(self, hits: list[frozenset[int]]) -> list[set[int]]:
        taken: set[int] = set()
        decided = []
        for layer_slices in hits:
            decided.append(set(layer_slices) - taken)
            taken |= layer_slices
        return decided

    def _resolve_by_specificity(
        self, hits: list[frozenset[int]], layout: stacks.Layout
    ) -> list[set[int]]:
        rules_by_slice = collections.defaultdict(list)
        for i, layer_slices in enumerate(hits):
            for layer_slice in layer_slices:
                rules_by_slice[layer_slice].append(i)
        groups = set(map(tuple, rules_by_slice.values()))
        overlaps = sorted({pair for group in groups for pair in itertools.permutations(group, 2)})
        decided = list(map(set, hits))
        for i, j in overlaps:
            if hits[j] < hits[i]:
                decided[i] -= hits[j]
        for i, j in overlaps:
            both = decided[i] & decided[j]
            if both and not _are_equal(self.values[i], self.values[j]):
                raise ValueError(
                    f"The rules {self.patterns[i]!r} and {self.patterns[j]!r} in "
                    f"`{self.argument}` overlap and disagree on "
                    f"{paths.format_paths(layout.get_paths(both))}, and neither is narrower. Pass "
                    "a list of pairs, [(pattern, value), ...], where the first match wins."
                )
        return decided


def parse_rules[T](rules: Rules[T], argument: str) -> ParsedRules[T]:
    pairs = list_pairs(rules, argument)
    return ParsedRules(
        patterns=tuple(patterns_lib.check_pattern(pattern, argument) for pattern, _ in pairs),
        values=tuple(value for _, value in pairs),
        ordered=not hasattr(rules, "items"),
        argument=argument,
    )


@dataclasses.dataclass(frozen=True)
class LookupTable[T]:
    """Keys with values. `match_rows` gives each leaf's index among them, or `UNMATCHED`."""

    pairs: list[tuple[Hashable, T]]
    match_rows: Callable[[Leaves], PerLeaf[Label]]


def parse_table[T](mapping: Rules[T], labels: Labels | None, argument: str) -> LookupTable[T]:
    """Reads `mapping` as rules, or as keyed by label if there are `labels`."""
    pairs = list_pairs(mapping, argument)
    if labels is None:
        rules = parse_rules(mapping, argument)
        return LookupTable(
            pairs,
            lambda leaves: leaves.label_layers(
                lambda tree_layout: rules.match_rules(tree_layout).tolist()
            ),
        )

    check_labels(labels, "labels")
    row_by_key = {key: row for row, (key, _) in enumerate(pairs)}
    if len(row_by_key) < len(pairs):
        raise ValueError(f"`{argument}` lists a label twice: {[key for key, _ in pairs]}.")

    def match_labels(leaves: Leaves) -> PerLeaf[Label]:
        resolved = resolve_labels(labels, leaves, "labels")
        present_labels = resolved.list_distinct()
        complete = all(value is not None for value in resolved.values)
        if complete and (unused := [key for key in row_by_key if key not in present_labels]):
            raise ValueError(
                f"No parameter has the label {', '.join(map(repr, unused))} of `{argument}`. "
                f"Their labels are {present_labels[:20]}. Correct the key, or remove it."
            )
        return resolved.values.map(lambda v: map_label(lambda x: row_by_key.get(x, UNMATCHED), v))

    return LookupTable(pairs, match_labels)
