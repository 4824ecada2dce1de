"""What mypy makes of a user's calls."""

import doctest
import re
import subprocess
import sys

import pytest

import optax_discriminative as od
from tests.helpers import FUNCTIONS, ROOT
from tests.manual import read_blocks

IMPORTS = """import re, jax, jax.numpy as jnp, numpy as np, optax, optax_discriminative as od
from flax import nnx
"""
STATE = "state = od.finetune(1e-3).init({})\n"
WRONG = [
    'od.finetune(1e-3, layer_decay="0.75")',
    'od.finetune(1e-3, clip_norm="1.0")',
    "od.finetune(1e-3, frozen=3.5)",
    'od.finetune(1e-3, stacked="layers")',
    'od.finetune(1e-3, wd_mults={"head": "ten"})',
    'od.finetune("1e-3")',
    'od.finetune(1e-3, lr_mults=[("head", None)])',
    "od.lars(1e-3, momentum=[0.9])",
    'od.lars(1e-3, variant="torch")',
    "od.lamb(1e-3, adapt_mask=1.0)",
    'od.rescale(state, weight_decay="half")',
    'od.scale_by_trust_ratio(eps="1e-6")',
    "od.scale_by_layer_mult(0.1)",
    "od.layerwise_decay(0.5, labels=0.5)",
    'od.train_between({"head": 100})',
    "od.with_frozen(optax.adam(0.1), None)",
    "od.select(3)",
    'od.label_by_depth(overrides={"neck": 1.5})',
    'od.per_layer(optax.adam(0.1), {"layers": "0"})',
]
RIGHT = """
def schedule(step: int) -> float:
    return 0.1

def build(rate: od.ScalarOrSchedule, clip: od.Scalar, frozen: od.Selector, depth: od.Labels,
          mults: od.Rules[float], stacked: od.Stacked, model: nnx.Module) -> None:
    od.finetune(rate, clip_norm=clip, frozen=frozen, depth=depth, lr_mults=mults, stacked=stacked)
    od.with_frozen(optax.adam(0.1), nnx.state(model))

names, stacks, rules = ["embed", "head"], {"layers": 0}, {"head": 2.0}
od.finetune(schedule, frozen=names, stacked=stacks, lr_mults=rules, clip_norm=1)
od.finetune(np.float32(0.1), frozen={re.compile("a"), "b"}, weight_decay=jnp.array(0.1))
od.finetune(0.1, lr_mults=[("head", schedule), (re.compile(".*"), 1)], wd_mask=True)
od.finetune(0.1, stacked={"a": 0, re.compile("b"): 1}, layer_decay={"text": 0.9})
od.scale_by_layer_mult({0: 0.1, 1: schedule}, od.label_by_depth())
od.train_between({"head": (None, 10), "body": [10, None]})
od.lars(0.1, axis_name=["x", "y"], adapt_mask=lambda params: params)
"""


USER_VARIABLES = {"Tunix": "from your_script import config, lora_model, model, old_directory\n"}
SECTIONS = {"trainers": ["NNX", "Tunix", "MaxText"]}


def iter_manual_sources():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for section in SECTIONS.get(page.stem, [None]):
            code = "".join(code for code, _ in read_blocks(page, section))
            yield section or page.stem, USER_VARIABLES.get(section, "") + code
    for name in FUNCTIONS:
        examples = doctest.DocTestParser().get_examples(getattr(od, name).__doc__)
        yield name, IMPORTS + "".join(example.source for example in examples)


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """The file, line and text of each error."""
    directory = tmp_path_factory.mktemp("user")
    files = {"wrong": IMPORTS + STATE + "\n".join(WRONG), "right": IMPORTS + RIGHT}
    files |= {"manual_" + name.replace("-", "_"): code for name, code in iter_manual_sources()}
    for name, code in files.items():
        (directory / f"{name}.py").write_text(code, "utf-8")
    flags = ["--config-file=", "--ignore-missing-imports", "--check-untyped-defs"]
    flags += ["--follow-imports=silent", f"--cache-dir={sys.prefix}/mypy_test_cache"]
    command = [sys.executable, "-m", "mypy", *flags, *map(str, directory.glob("*.py"))]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1, result.stdout + result.stderr
    return re.findall(r"(\w+)\.py:(\d+): error: (.*)", result.stdout)


@pytest.mark.end_to_end
def test_type_checker_rejects_invalid_calls_and_accepts_valid_ones(errors):
    first = (IMPORTS + STATE).count("\n") + 1
    assert {WRONG[int(line) - first] for file, line, _ in errors if file == "wrong"} == set(WRONG)
    assert [error for error in errors if error[0] != "wrong"] == []
