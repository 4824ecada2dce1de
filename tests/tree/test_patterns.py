import fnmatch
import re

import hypothesis.strategies as st
import jax.numpy as jnp
import pytest
from hypothesis import given

import optax_discriminative as od
from tests.helpers import flatten_paths, make_abstract_tree, nest_paths

PATHS = [
    "model/backbone/layer_1/attn/bias",
    "model/backbone/layer_1/attn/kernel",
    "model/backbone/layer_2/mlp/kernel",
    "model/backbone/layer_10/mlp/kernel",
    "model/head/bias",
]


def find_matches(pattern, paths=PATHS):
    selected = flatten_paths(od.select(pattern)(make_abstract_tree(dict.fromkeys(paths, ()))))
    return {path for path in paths if selected[path]}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("backbone", [0, 1, 2, 3]),
        ("bias", [0, 4]),
        ("layer_1", [0, 1]),
        ("layer_1*", [0, 1, 3]),
        ("mlp.kernel", [2, 3]),
        ("backbone/**/bias", [0]),
        ("backbone/*/mlp", [2, 3]),
        ("/model/head", [4]),
        ("layer_[:2]", [0, 1, 2]),
        ("layer_[-1:]", [3]),
        ("layer_[::2]/*/kernel", [1, 3]),
        (re.compile(r".*/layer_\d/.*kernel"), [1, 2]),
    ],
)
def test_pattern_matches_expected_paths(pattern, expected):
    assert find_matches(pattern) == {PATHS[i] for i in expected}


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (".*/kernel$", r"re\.compile"),
        ("attn|mlp", r"re\.compile"),
        ("layer_[0-11]", "no character classes"),
        ("layer_[1]", "one Python slice"),
        ("layer_[::0]", "one Python slice"),
        ("layer**", "whole component"),
        ("", "empty"),
        ("/backbone", "matches no parameter"),
        ("layer", "matches no parameter"),
        ("layer_[5:]", "matches no parameter"),
        (re.compile("kernel"), "whole '/'-joined path"),
    ],
)
def test_invalid_patterns_raise(pattern, message):
    with pytest.raises(ValueError, match=message):
        find_matches(pattern)


def test_misspelled_pattern_raises_at_init_with_suggestion():
    tx = od.scale_by_layer_mult({"bakbone": 0.1})
    with pytest.raises(ValueError, match=r"'bakbone'.*nearest paths are 'model/backbone"):
        tx.init(nest_paths(dict.fromkeys(PATHS, jnp.ones(1))))


def test_duplicate_paths_raise():
    with pytest.raises(ValueError, match="Several leaves have the path 'a/b'"):
        od.select()({"a.b": jnp.ones(1), "a": {"b": jnp.ones(1)}})


def test_pattern_slice_counts_unnumbered_sibling_first():
    assert find_matches("linear_[:2]", ["linear/w", "linear_1/w", "linear_2/w"]) == {
        "linear/w",
        "linear_1/w",
    }


NAMES = st.sampled_from(["a", "b", "ab", "a_1", "a_10"])
TREES = st.sets(
    st.lists(NAMES, min_size=1, max_size=4).map(lambda p: "/".join([*p, "w"])), min_size=1
)
COMPONENTS = st.lists(NAMES | st.sampled_from(["*", "**", "a*", "*b", "w"]), min_size=1, max_size=4)


def starts_with(path, components):
    if not components:
        return True
    if components[0] == "**":
        return any(starts_with(path[i:], components[1:]) for i in range(len(path) + 1))
    return (
        bool(path)
        and fnmatch.fnmatchcase(path[0], components[0])
        and starts_with(path[1:], components[1:])
    )


@given(TREES, COMPONENTS, st.booleans())
def test_pattern_matcher_equals_brute_force(paths, components, anchored):
    expected = {
        p
        for p in paths
        if starts_with(p.split("/"), components if anchored else ["**", *components])
    }
    pattern = "/" * anchored + "/".join(components)
    if expected:
        assert find_matches(pattern, paths) == expected
    else:
        with pytest.raises(ValueError, match="matches no parameter"):
            find_matches(pattern, paths)


@given(st.sets(st.integers(0, 120), min_size=1), st.slices(8), st.sampled_from(["h/", "block_"]))
def test_pattern_brackets_slice_in_numeric_order(numbers, picks, prefix):
    paths = [f"{prefix}{n}/w" for n in sorted(numbers)]
    bounds = ":".join("" if n is None else str(n) for n in (picks.start, picks.stop, picks.step))
    assert find_matches([f"{prefix}[{bounds}]"] if paths[picks] else [], paths) == set(paths[picks])


@given(st.text("ab1/.*[]:-$\\(", max_size=8))
def test_pattern_matches_or_raises_value_error_for_any_text(pattern):
    try:
        assert find_matches(pattern, ["a/b1/w", "b/1/w"])
    except ValueError as error:
        assert repr(pattern) in str(error)
