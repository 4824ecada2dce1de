"""Parses patterns and matches them against paths."""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeGuard

from optax_discriminative._utils import paths as paths_lib
from optax_discriminative._utils.paths import Path

Pattern = str | re.Pattern[str]
Patterns = Pattern | Iterable[Pattern]
# Given the path to a parent, the names of its children.
Children = Callable[[Path], Sequence[str]]

_REGEX_PREFIX = "re:"
_REGEX_SIGNS = re.compile(r"[\\^$|()+?{}]|^\.\*|/\.\*|\.\*[^./*]")
_SLICED = re.compile(r"([^\[\]]*)\[(-?\d+)?:(-?\d+)?(?::(-?[1-9]\d*)?)?\]([^\[\]]*)")


def is_pattern(value: object) -> TypeGuard[Pattern]:
    return isinstance(value, str | re.Pattern)


def _glob_to_regex(text: str) -> str:
    return ".*".join(re.escape(literal) for literal in text.split("*"))


@dataclasses.dataclass(frozen=True)
class _Component:
    """One component of a pattern. With `index_slice`, `regex` has groups around a number."""

    text: str
    regex: re.Pattern[str]
    index_slice: slice | None = None


def _parse_component(text: str, pattern: str) -> _Component:
    if "**" in text and text != "**":
        raise ValueError(
            f"In the pattern {pattern!r}, '**' must be a whole component, as in 'a/**/b'. "
            "Use '*' within a component."
        )
    if "[" not in text and "]" not in text:
        return _Component(text, re.compile(_glob_to_regex(text), re.DOTALL))
    if not (sliced := _SLICED.fullmatch(text)):
        raise ValueError(
            f"In the pattern {pattern!r}, brackets must contain one Python slice, such as "
            "'layer_[0:12]', '[3:4]' or '[-1:]'. There are no character classes; for those, pass "
            "re.compile(...)."
        )
    before, *bounds, after = sliced.groups()
    regex = re.compile(
        rf"({_glob_to_regex(before)})(?<!\d)(\d+)(?!\d)({_glob_to_regex(after)})", re.DOTALL
    )
    return _Component(text, regex, slice(*(int(bound) if bound else None for bound in bounds)))


@functools.lru_cache(maxsize=1024)
def _parse_pattern(pattern: str) -> tuple[_Component, ...]:
    if _REGEX_SIGNS.search(pattern):
        raise ValueError(
            f"The pattern {pattern!r} looks like a regular expression, but a string is a sequence "
            f"of path components. Pass re.compile({pattern!r}) or {_REGEX_PREFIX + pattern!r}, "
            "which must match the whole path."
        )
    if not paths_lib.split_path(pattern):
        raise ValueError(f"The pattern {pattern!r} is empty. '**' matches everything.")
    return tuple(_parse_component(text, pattern) for text in paths_lib.split_path(pattern))


def check_pattern(pattern: object, argument: str) -> Pattern:
    """Checks a pattern, and compiles one that is a regex as text."""
    if pattern is ...:  # From the call that an error message suggested.
        raise ValueError(f"Replace the ... in `{argument}` with patterns.")
    if not is_pattern(pattern):
        raise TypeError(
            f"`{argument}` takes patterns, which are strings such as 'backbone' or compiled "
            f"regexes, but got {pattern!r}."
        )
    if isinstance(pattern, str) and pattern.startswith(_REGEX_PREFIX):
        try:
            return re.compile(pattern.removeprefix(_REGEX_PREFIX))
        except re.error as error:
            raise ValueError(
                f"{pattern!r} in `{argument}` is not a valid regex: {error}."
            ) from None
    if isinstance(pattern, str):
        _parse_pattern(pattern)
    return pattern


def get_literal_names(pattern: Pattern) -> Path:
    """Returns the components of a pattern that has no wildcard and no slice, or else ()."""
    is_literal = isinstance(pattern, str) and "*" not in pattern and "[" not in pattern
    return paths_lib.split_path(str(pattern)) if is_literal else ()


def has_empty_slice(pattern: Pattern) -> bool:
    """Returns whether a slice in `pattern`, such as `[:0]`, is empty for any number of layers."""
    slices = (
        [component.index_slice for component in _parse_pattern(pattern) if component.index_slice]
        if isinstance(pattern, str)
        else []
    )
    for index_slice in slices:
        bounds = [abs(bound or 0) for bound in (index_slice.start, index_slice.stop)]
        if not any(range(length)[index_slice] for length in (1, *bounds, sum(bounds) + 2)):
            return True
    return False


def parse_patterns(patterns: object, argument: str) -> tuple[Pattern, ...]:
    """Validates one pattern or a collection of them, and returns a tuple."""
    if patterns is None:
        return ()
    if is_pattern(patterns) or not isinstance(patterns, Iterable):
        return (check_pattern(patterns, argument),)
    return tuple(check_pattern(pattern, argument) for pattern in patterns)


def make_pattern(path: Path) -> Pattern:
    """Returns a pattern that matches exactly the subtree at `path`, for error messages to
    suggest.
    """
    if not path:
        return "**"
    text = paths_lib.join_path(path)
    if _REGEX_SIGNS.search(text) or re.search(r"[*\[\]]", text):
        return re.compile(re.escape(text) + "(/.*)?")
    return "/" + text


def make_no_match_error(pattern: Pattern, paths: Sequence[Path], argument: str) -> ValueError:
    text = pattern if isinstance(pattern, str) else re.sub(r"[^\w/]+", "/", pattern.pattern)
    hint = ""
    if not isinstance(pattern, str):
        hint = " A regex must match the whole '/'-joined path."
    elif "[" in pattern:
        hint = " To slice a scanned stack, declare it with `stacked`."
    return ValueError(
        f"The pattern {pattern!r} in `{argument}` matches no parameter. The nearest paths are "
        f"{paths_lib.format_nearest_paths(text, paths)}.{hint}"
    )


def make_child_lookup(paths: Iterable[Path]) -> Children:
    """Returns a function that lists a path's children.

    Its index is built lazily, since only slices need it.
    """

    @functools.cache
    def build_index() -> dict[Path, dict[str, None]]:
        names: dict[Path, dict[str, None]] = collections.defaultdict(dict)
        for path in paths:
            for i, name in enumerate(path):
                names[path[:i]][name] = None
        return names

    return lambda parent: list(build_index()[parent])


class Matcher:
    """Matches one pattern against the paths of one tree."""

    def __init__(self, pattern: Pattern, children: Children) -> None:
        self._pattern = pattern
        self._components = _parse_pattern(pattern) if isinstance(pattern, str) else ()
        self._children = children
        self._selected: dict[tuple[int, Path], set[str]] = {}

    def __call__(self, path: Path) -> Path | None:
        """Returns the shortest prefix of `path` that contains a match, or None."""
        if not isinstance(self._pattern, str):
            return path if self._pattern.fullmatch(paths_lib.join_path(path)) else None
        # The positions in `path` at which the components so far can end, in increasing order.
        ends: Sequence[int] = [0] if self._pattern.startswith("/") else range(len(path) + 1)
        for i, component in enumerate(self._components):
            if component.text == "**":
                ends = range(ends[0], len(path) + 1)
            else:
                ends = [
                    position + 1
                    for position in ends
                    if position < len(path) and self._matches_component(i, path, position)
                ]
            if not ends:
                return None
        return path[: ends[0]]

    def get_largest_bound(self, parent: Path) -> int:
        """Returns the largest bound of a slice that has been applied to the bare numbers under
        `parent`.
        """
        bounds = [
            abs(bound or 0)
            for i, component in enumerate(self._components)
            if component.index_slice is not None
            and (i, parent) in self._selected
            and component.regex.fullmatch("0")
            for bound in (component.index_slice.start, component.index_slice.stop)
        ]
        return max(bounds, default=0)

    def _matches_component(self, i: int, path: Path, position: int) -> bool:
        component = self._components[i]
        if component.index_slice is None:
            return component.regex.fullmatch(path[position]) is not None
        key = (i, path[:position])
        if key not in self._selected:
            self._selected[key] = _slice_siblings(
                component.regex, component.index_slice, self._children(path[:position])
            )
        return path[position] in self._selected[key]


def _slice_siblings(regex: re.Pattern[str], index_slice: slice, names: Sequence[str]) -> set[str]:
    """Applies `index_slice` to each group of numbered siblings, in numeric order."""
    sibling_groups = collections.defaultdict(list)
    for name in names:
        if match := regex.fullmatch(name):
            sibling_groups[match[1], match[3]].append((int(match[2]), name))
    selected: set[str] = set()
    for members in sibling_groups.values():
        ordered = [name for _, name in sorted(members)]
        selected.update((find_unnumbered_sibling(ordered[0], names) + ordered)[index_slice])
    return selected


def find_unnumbered_sibling(lowest: str, siblings: Iterable[str]) -> list[str]:
    """Finds `linear` from `linear_1`, since Haiku and Keras leave the first sibling unnumbered."""
    bare = lowest.removesuffix("_1")
    return [bare] if bare != lowest and bare in siblings else []
