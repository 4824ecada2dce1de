"""Parameter paths that do not depend on the container types, and helpers for pytrees."""

import dataclasses
import difflib
import functools
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeGuard

import jax
import optax

Path = tuple[str, ...]
Shape = tuple[int, ...]
PyTree = Any  # No static type can say what JAX takes for a tree, or for a leaf of one.

_SEPARATORS = re.compile(r"[/.]")


def join_path(path: Path) -> str:
    return "/".join(path)


@functools.lru_cache(maxsize=4096)
def split_path(text: str) -> Path:
    return tuple(part for part in _SEPARATORS.split(text) if part)


def format_paths(paths: Iterable[Path], max_count: int = 5) -> str:
    """Formats at most `max_count` of `paths` for an error message."""
    names = [repr(join_path(path)) for path in dict.fromkeys(paths)]
    rest = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + rest


def escape_unprintable(text: str) -> str:
    """Returns `text` with escapes for the characters that would break a line of a table."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def format_nearest_paths(text: str, paths: Sequence[Path]) -> str:
    """Formats the three of `paths` that are most similar to `text`."""
    names = {name for path in paths for name in path}
    close = [
        set(difflib.get_close_matches(part, names, n=1, cutoff=0.5)) for part in split_path(text)
    ]
    ranked = sorted(paths, key=lambda path: -sum(not c.isdisjoint(path) for c in close))
    return format_paths(ranked[:3])


def find_common_prefix(paths: Sequence[Path]) -> Path:
    first, last = min(paths), max(paths)
    same = [a == b for a, b in zip(first, last, strict=False)] + [False]
    return first[: same.index(False)]


def find_largest_subtrees(
    selected: Iterable[Path], all_paths: Iterable[Path]
) -> dict[Path, list[Path]]:
    """Returns the largest subtrees of `all_paths` whose leaves are all `selected`, with those
    leaves.
    """
    selected_set = dict.fromkeys(selected)
    mixed = {path[:n] for path in all_paths if path not in selected_set for n in range(len(path))}
    subtrees: dict[Path, list[Path]] = {}
    for path in selected_set:
        root = next(path[:n] for n in range(len(path) + 1) if path[:n] not in mixed)
        subtrees.setdefault(root, []).append(path)
    return subtrees


def is_masked(leaf: object) -> bool:
    return isinstance(leaf, optax.MaskedNode)


def is_absent(leaf: object) -> bool:
    return leaf is None or is_masked(leaf)


def get_box_types() -> tuple[type[PyTree], ...]:
    """Returns Flax's box classes.

    A tree can contain a box only if its module is already imported.
    """
    linen = sys.modules.get("flax.core.meta")
    return (*([linen.AxisMetadata] if linen else ()), *get_variable_types())


def get_variable_types() -> tuple[type[PyTree], ...]:
    """Returns the class of NNX's variables, if NNX is imported."""
    return (sys.modules["flax.nnx.variablelib"].Variable,) if "flax.nnx" in sys.modules else ()


def unwrap_variables(params: PyTree) -> PyTree:
    """Returns `params` with each NNX hijax variable replaced by its array."""
    boxes = get_box_types()
    return jax.tree.map(lambda x: x[...] if isinstance(x, boxes) else x, params)


def get_key_names(key: object) -> Path:
    """Returns the path components that a pytree key represents."""
    for attribute in ("key", "name", "idx"):
        if hasattr(key, attribute):
            key = getattr(key, attribute)
            break
    return split_path("/".join(map(str, key)) if isinstance(key, tuple) else str(key))


def flatten_with_paths(
    tree: PyTree, stop: Callable[[object], bool] = is_masked
) -> list[tuple[Path, PyTree]]:
    """Pairs each leaf with its path, in flattening order.

    Nodes for which `stop` is true are leaves.
    """
    boxes = get_box_types()
    pairs: list[tuple[Path, PyTree]] = []

    def is_box(node: object) -> bool:
        """Returns whether `node` is a box with children. An NNX hijax variable is itself a leaf."""
        return isinstance(node, boxes) and not jax.tree_util.all_leaves([node])

    def visit(root: PyTree, prefix: Path, skip: int) -> None:
        def is_leaf(node: object) -> bool:
            return stop(node) or (node is not root and is_box(node))

        for keys, leaf in jax.tree.flatten_with_path(root, is_leaf=is_leaf)[0]:
            path = sum(map(get_key_names, keys[skip:]), prefix)
            if is_box(leaf):
                visit(leaf, path, skip=1)
            else:
                pairs.append((path, leaf))

    visit(tree, (), skip=int(is_box(tree)))
    return pairs


@dataclasses.dataclass(frozen=True)
class TreeSpec:
    """A tree's paths and shapes, which are all that labels may depend on.

    A masked leaf's shape is None.
    """

    paths: tuple[Path, ...]
    shapes: tuple[Shape | None, ...]

    def __hash__(self) -> int:
        """Returns a cached hash, since this is part of jit's cache key, which is looked up for each
        leaf.
        """
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.paths, self.shapes))

    @functools.cached_property
    def index(self) -> dict[Path, int]:
        return {path: i for i, path in enumerate(self.paths)}


def format_masked_shape_error(paths: Iterable[Path]) -> str:
    return (
        f"The shape of {format_paths(paths)} is needed here, but an enclosing with_frozen, "
        "optax.masked or optax.partition masks it. Chain this transformation outside it."
    )


def is_list(value: object) -> TypeGuard[Sequence[PyTree]]:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def convert_config_containers(value: PyTree) -> PyTree:
    """Converts each mapping or sequence that JAX would treat as a leaf to a dict or list."""

    def convert(leaf: PyTree) -> PyTree:
        if callable(getattr(leaf, "items", None)):
            return {key: convert_config_containers(item) for key, item in leaf.items()}
        if is_list(leaf):
            return [convert_config_containers(item) for item in leaf]
        return leaf

    return jax.tree.map(convert, value)


def memoize_by_identity[U](function: Callable[..., U]) -> Callable[..., U]:
    """Memoizes `function`, comparing Python scalars by value and arrays by identity."""
    cache: dict[tuple[object, ...], tuple[U, tuple[object, ...]]] = {}

    def memoized(*values: object) -> U:
        key = tuple((type(v), v) if isinstance(v, int | float) else id(v) for v in values)
        if key not in cache:
            cache[key] = function(*values), values  # The references prevent reuse of their ids.
        return cache[key][0]

    return memoized
