import doctest
import inspect
import re

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_discriminative as od
from tests.helpers import FUNCTIONS, ROOT
from tests.manual import read_blocks, run_page

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES.remove(ROOT / "docs" / "tutorial.md")  # It has separate tests, as Tunix and MaxText do.
SECTIONS = {"trainers.md": "NNX"}


@pytest.mark.parametrize("page", list(filter(read_blocks, PAGES)), ids=lambda p: p.name)
def test_docs_code_blocks_print_documented_output(page):
    assert run_page(page, SECTIONS.get(page.name))["od"] is od


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstring_examples_pass(name):
    names = {"jax": jax, "jnp": jnp, "optax": optax, "od": od}
    (example,) = doctest.DocTestFinder().find(getattr(od, name), globs=names)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


def test_api_reference_is_complete():
    text = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert sorted(re.findall(r"^\.\. \w+:: (\w+)$", text, re.MULTILINE)) == sorted(od.__all__)
    for name in re.findall(r"^\.\. auto\w+:: (\w+)$", text, re.MULTILINE):
        summary = inspect.getdoc(getattr(od, name)).split("\n\n")[0].replace("\n", " ")
        assert f"| `{name}` | {summary} |" in text


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.name)
def test_notebook_outputs_contain_no_installation_path(path):
    text = path.read_text("utf-8")
    assert '"output_type"' in text
    assert "site-packages" not in text
