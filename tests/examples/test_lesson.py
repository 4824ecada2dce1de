"""CI runs the lesson itself. These tests need no download."""

import ast
import json

from tests.helpers import ROOT

LESSON = (ROOT / "examples" / "lesson.py").read_text()


def test_lesson_uses_only_public_api():
    assert [line for line in LESSON.splitlines() if "optax_discriminative" in line] == [
        "import optax_discriminative as od"
    ]
    assert "od._" not in LESSON


def test_lesson_matches_first_notebook():
    cells = json.loads((ROOT / "notebooks" / "1_finetune_vit.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    notebook = [ast.unparse(node) for node in ast.parse(code).body]
    notebook.remove("report.plot()")
    _, *definitions, main = ast.parse(LESSON).body
    assert notebook == [ast.unparse(node) for node in definitions + main.body]
