"""Runs the code in a page of the docs."""

import contextlib
import io
import pathlib
import re
import sys

BLOCKS = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.MULTILINE | re.DOTALL)


def read_blocks(path, section=None):
    """Returns the code and expected output of each Python block in a page, or in one section."""
    text = path.read_text(encoding="utf-8")
    if section is not None:
        text = text.split(f"\n## {section}\n")[1].split("\n## ")[0]
    return BLOCKS.findall(text)


def run_page(path, section=None):
    """Runs the Python blocks in order, checks what they print, and returns their namespace."""
    namespace = {}
    for code, expected in read_blocks(path, section):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, str(path), "exec"), namespace)
        assert printed.getvalue().split() == expected.split()
    return namespace


def run_page_unchecked(path, section=None, **variables):
    """Runs the Python blocks without checking their output, which depends on the machine."""
    code = "".join(code for code, _ in read_blocks(path, section))
    exec(compile(code, str(path), "exec"), variables)
    return variables


if __name__ == "__main__":
    run_page_unchecked(pathlib.Path(sys.argv[1]), *sys.argv[2:])
