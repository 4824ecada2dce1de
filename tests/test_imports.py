"""Imports go one way, and only designated packages name JAX's primitives and Optax's states."""

import ast
import re

import pytest

from tests.helpers import ROOT

PACKAGE = ROOT / "optax_discriminative"
# Each of these imports only from those before it.
IMPORT_ORDER = [
    "_utils",
    "_states",
    "_tree",
    "_jaxpr",
    "_introspection",
    "_depth",
    "_transforms",
    "_optimizers",
    "_skip_frozen",
    "_blend",
    "_migration",
    "_reporting",
    "_lr_search",
    "keras",
    "examples",
]
SOURCES = sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"})
# A pattern, and the only packages of the core whose code may match it.
RESTRICTED = {
    "primitive": (r"\.primitive\b|eqn\.params\b|get_(params|name)\(eqn|jax\._src", {"_jaxpr"}),
    "Optax state class": (
        r"optax\.[\w.]*(?<!Opt)(?<!Empty)State\b",
        {"_states", "_introspection"},
    ),
    "class name": (r"__name__ *(==|!=|in|not in)\s", set()),
}


def get_package(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def find_imported_packages(path):
    nodes = [x for x in ast.walk(ast.parse(path.read_text())) if isinstance(x, ast.ImportFrom)]
    names = [f"{node.module}.{alias.name}".split(".") for node in nodes for alias in node.names]
    return {components[1] for components in names if components[0] == "optax_discriminative"}


def read_code(path):
    """Returns a file's text without its comments and docstrings."""
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return ast.unparse(tree)


def test_contributing_page_lists_every_package_in_import_order():
    page = (ROOT / "docs" / "contributing.md").read_text()
    assert re.findall(r"^\| `(\w+)(?:/|\.py)` \|", page, re.MULTILINE) == IMPORT_ORDER
    assert set(map(get_package, SOURCES)) == set(IMPORT_ORDER)


def test_packages_import_only_from_earlier_packages():
    for path in SOURCES:
        package = get_package(path)
        earlier = [] if package == "examples" else IMPORT_ORDER[: IMPORT_ORDER.index(package)]
        assert find_imported_packages(path) <= {package, *earlier}, path


@pytest.mark.parametrize("subject", RESTRICTED)
def test_only_designated_packages_name_internals(subject):
    pattern, allowed = RESTRICTED[subject]
    others = [path for path in SOURCES if get_package(path) not in {*allowed, "keras", "examples"}]
    assert [path.name for path in others if re.search(pattern, read_code(path))] == []
