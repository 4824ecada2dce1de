"""Four CPU devices (besides any accelerator), and JAX's strict checks."""

import collections
import gc
import os
import random

import hypothesis
import jax
import pytest

pytest_plugins = "tests.quick_compiles"

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ["KERAS_BACKEND"] = "jax"
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--cases",
        type=int,
        help="run at most this many cases of each test, unless a marker asks for more",
    )


def pytest_collection_modifyitems(config, items):
    if not (limit := config.getoption("--cases")):
        return
    by_test, kept = collections.defaultdict(list), set()
    for item in items:
        by_test[item.nodeid.partition("[")[0]].append(item)
    for name, cases in by_test.items():
        marked = {marker.name for marker in cases[0].iter_markers()}
        expected = 12 * limit if "many_cases" in marked else limit
        count = len(cases) if "every_case" in marked else min(expected, len(cases))
        # Each version of JAX draws its own cases, and the same ones every time.
        kept.update(random.Random(name + jax.__version__).sample(cases, count))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_collection_finish():
    """Hides the imported modules from the garbage collector, which would walk them repeatedly.

    In its first run, Hypothesis asks the collector what refers to its random generator, and warns
    if the referrer is hidden. So that run comes first.
    """
    hypothesis.find(hypothesis.strategies.booleans(), bool)
    gc.freeze()


@pytest.fixture
def strict():
    """Makes implicit dtype and rank promotion errors."""
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield
