"""Keeps each result of a long benchmark as it comes, so that it can be stopped and resumed."""

import json
import pathlib
from collections.abc import Callable


def remembered(file: pathlib.Path, run: Callable[[], list[float]], *key: object) -> list[float]:
    """The result that `file` has for `key`, or else that of `run`, which is then added to it."""
    name = json.dumps(key)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch()
    known = dict(line.split("\t") for line in file.read_text().splitlines())
    if name not in known:
        known[name] = json.dumps(run())
        with file.open("a") as opened:
            opened.write(f"{name}\t{known[name]}\n")
    return json.loads(known[name])
