import importlib
import pkgutil
import re

import jax.numpy as jnp
import pytest

import optax_discriminative as od
from optax_discriminative import _depth
from optax_discriminative._depth.rule_engine import REASONS
from tests.depth.test_depth_rules import RULES, TOWERS, WIDER_DECODER
from tests.depth.test_label_by_depth import KNOWN, UNKNOWABLE
from tests.depth_trees import BODY, EMBED, HEAD, add_layer_axis, expand_depths, make_conv_shapes
from tests.helpers import (
    add_prefix,
    compute_depths,
    make_abstract_tree,
    make_blocks,
    make_dense_shapes,
    make_norm_shapes,
)


def parse_table(shapes, **arguments):
    """The depth and the rule of each module."""
    lines = (
        od.explain_depth(make_abstract_tree(shapes), **arguments).split("\n\n")[0].splitlines()[2:]
    )
    return {name: (depth, rule) for name, depth, rule in (line.split(None, 2) for line in lines)}


def test_explain_depth_names_rule_for_each_module():
    shapes = (
        make_conv_shapes("conv1", 3, 8)
        | make_norm_shapes("bn1")
        | make_blocks("blocks/{}", 2)
        | make_norm_shapes("norm")
        | HEAD
    )
    assert parse_table(shapes | {"gate": (8,)}, overrides={"gate": 2}) == {
        "bn1": ("0", "norm numbered like a convolution"),
        "conv1": ("0", "convolution of an image"),
        "blocks/0": ("1", "numbered blocks"),
        "blocks/1": ("2", "numbered blocks"),
        "gate": ("2", "override"),
        "head": ("3", "named as a head"),
        "norm": ("3", "final norm"),
    }
    assert "final norm: Pre-norm blocks end in one plain norm." in od.explain_depth(
        make_abstract_tree(shapes)
    )


def test_explain_depth_shows_reason_for_block_order():
    assert parse_table(TOWERS)["text/layers/0"] == ("1", "numbered blocks, towers")
    assert parse_table(WIDER_DECODER)["decoder/layers/0"] == (
        "3",
        "numbered blocks, networks by role",
    )
    assert parse_table(BODY, blocks=["blocks"])["blocks/1"] == ("2", "listed block")
    stack = parse_table(EMBED | add_layer_axis("layers", 12) | HEAD, stacked={"layers": 0})
    assert list(stack) == ["embed", *(f"layers/{i}" for i in range(12)), "head"]


@pytest.mark.parametrize("name", [*KNOWN, *RULES])
def test_explain_depth_matches_label_by_depth(name):
    shapes, expected = (KNOWN | RULES)[name]
    shown = {module: int(depth) for module, (depth, _) in parse_table(shapes).items()}
    assert expand_depths(shapes, shown) == expand_depths(shapes, expected)


@pytest.mark.parametrize("name", UNKNOWABLE)
def test_explain_depth_shows_ambiguities_before_error(name):
    with pytest.raises(ValueError, match="cannot determine the depths") as error:
        compute_depths(UNKNOWABLE[name])
    assert od.explain_depth(make_abstract_tree(UNKNOWABLE[name])).endswith(str(error.value))
    assert "?" in [depth for depth, _ in parse_table(UNKNOWABLE[name]).values()]


def test_explain_depth_names_missing_information():
    shapes, missing = BODY | make_dense_shapes("proj"), "its widths match both ends"
    assert parse_table(shapes)["head"] == ("3", "named as a head")
    assert missing in parse_table(shapes)["proj"][1]
    with pytest.raises(ValueError, match=f"'proj': .*{missing}"):
        compute_depths(shapes)


def test_explain_depth_omits_depths_with_unknown_order():
    rows = parse_table(EMBED | make_blocks("foo/{}", 2) | make_blocks("bar/{}", 2) | HEAD)
    assert {depth for depth, _ in rows.values()} == {"?"}


def test_explain_depth_formats_unusual_trees_and_names():
    assert "single layer" in od.explain_depth(jnp.ones((2, 2)))
    assert od.explain_depth({}).startswith("module")
    assert "a\\nb/embed" in parse_table(add_prefix("a\nb", BODY))


def _list_rules():
    modules = pkgutil.walk_packages(_depth.__path__, f"{_depth.__name__}.")
    names = [vars(importlib.import_module(module.name)) for module in modules]
    lists = [
        rules for namespace in names for name, rules in namespace.items() if name.endswith("_RULES")
    ]
    # The others only delegate to another list.
    return {rule for rules in lists for rule in rules if not re.match("apply_", rule.__name__)}


def test_every_depth_rule_has_description():
    assert len(_list_rules()) > 50
    assert [rule for rule in _list_rules() if not REASONS[rule].description.endswith(".")] == []
