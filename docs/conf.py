"""Sphinx's settings. Its source is the repository's root, so links work there as on the site."""

import importlib.metadata
import os
import re

from sphinx.application import Sphinx

os.environ["KERAS_BACKEND"] = "jax"

project = "optax_discriminative"
release = importlib.metadata.version(project)
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon", "myst_nb", "sphinx_external_toc"]

include_patterns = ["*.md", "docs", "docs/*.md", "notebooks", "notebooks/*.ipynb"]
include_patterns += ["benchmarks", "benchmarks/README.md"]
external_toc_path = "docs/_toc.yml"
myst_heading_anchors = 3
nb_execution_mode = "off"  # The notebooks store their outputs.

default_role = "code"
add_module_names = False
autodoc_typehints = "none"
napoleon_use_ivar = True

html_theme = "sphinx_book_theme"
html_title = f"{project} {release}"
html_show_copyright = False
html_theme_options = {"show_toc_level": 2, "footer_content_items": [], "navbar_persistent": []}


def convert_markdown(*arguments: list[str]) -> None:
    """The docstrings write code and links in Markdown. The last argument contains their lines."""
    text = re.sub(r"`([^`]+)`", r"``\1``", "\n".join(lines := arguments[-1]))
    lines[:] = re.sub(r"\[([^]]+)]\((https:\S+)\)", r"`\1 <\2>`__", text).split("\n")


def hide_constructor(app: Sphinx, what: str, name: str, *_: object) -> tuple[str, None] | None:
    """Users get the core's classes as results, and never make them."""
    return ("", None) if what == "class" and ".keras." not in name else None


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-docstring", convert_markdown, priority=0)
    app.connect("autodoc-process-signature", hide_constructor)
