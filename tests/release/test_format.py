"""States that a release saved keep opening. These files are never rewritten."""

import pickle
import subprocess
import sys

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_discriminative as od
from scripts.make_format_files import BFLOAT16_CASES, CASES, GRADIENTS, make_bfloat16_waves
from tests.helpers import DATA, assert_close, assert_equal

pytestmark = pytest.mark.every_case

ALL = {"format_1": CASES} | BFLOAT16_CASES
every = pytest.mark.parametrize(("directory", "name"), [(f, name) for f in ALL for name in ALL[f]])
# These had Kahan rounding or none, so a weight may now land on the neighbouring bfloat16 value.
ROUNDED_OTHERWISE = {
    ("format_3", "lamb_with_stages"),
    ("format_2", "with_frozen_compact"),
    ("format_3", "lars_with_stages"),
    ("format_3", "finetune_to_initial"),
}


def restore_msgpack(directory, name):
    return flax.serialization.msgpack_restore((DATA / directory / f"{name}.msgpack").read_bytes())


def load_pickle(directory, name):
    files = (pickle.loads(file.read_bytes()) for file in (DATA / directory).glob("*.pickle"))
    return next(states[name] for states in files if name in states)


def load_as_list(directory, name):
    saved = load_pickle(directory, name)
    return saved | {"state": jax.tree.leaves(saved["state"])}


def get_types(state):
    return jax.tree.structure(state), [(x.shape, x.dtype) for x in jax.tree.leaves(state)]


@pytest.mark.parametrize("directory", ALL)
def test_every_format_file_has_test_case(directory):
    assert {file.stem for file in (DATA / directory).glob("*.msgpack")} == set(ALL[directory])


def test_pickles_of_every_format_load_in_new_process():
    files = sorted(DATA.glob("format_*/*.pickle"))
    assert {file.parent.name for file in files} >= {f"format_{n}" for n in range(1, 5)}
    code = "import pickle, sys; [pickle.load(open(path, 'rb')) for path in sys.argv[1:]]"
    subprocess.run([sys.executable, "-c", code, *files], check=True)


@every
@pytest.mark.parametrize("load", [restore_msgpack, load_pickle, load_as_list])
def test_saved_state_loads_and_reproduces_recorded_update(load, directory, name):
    saved, tx = load(directory, name), ALL[directory][name]
    params = saved["params"]
    state = od.upgrade_state(saved["state"], tx, params)
    assert get_types(state) == get_types(tx.init(params))
    assert_equal(od.upgrade_state(state, tx, params), state)
    if directory == "format_1":
        assert_close(tx.update(GRADIENTS, state, params)[0], saved["next_update"])
        return
    steps = tx.update(make_bfloat16_waves(0.7), state, params)[0], saved["next_update"]
    if (directory, name) in ROUNDED_OTHERWISE:
        steps = [optax.apply_updates(params, jax.tree.map(jnp.asarray, x)) for x in steps]
    assert_close(*steps, rtol=2**-7)


@pytest.mark.parametrize("name", ["finetune", "finetune_unfrozen", "finetune_lion", "with_frozen"])
def test_saved_state_of_float32_finetune_restores_by_template(name):
    saved, tx = restore_msgpack("format_1", name), CASES[name]
    state = flax.serialization.from_state_dict(tx.init(saved["params"]), saved["state"])
    assert_equal(flax.serialization.to_state_dict(state), saved["state"])
    assert get_types(state) == get_types(tx.init(saved["params"]))


def test_upgrade_state_converts_kahan_remainder_to_low_bits():
    saved, tx = (
        load_pickle("format_2", "round_updates_kahan"),
        ALL["format_2"]["round_updates_kahan"],
    )
    state = od.upgrade_state(saved["state"], tx, saved["params"])
    trees = saved["params"], saved["state"][1].remainder, state[1].low_bits
    for w, remainder, bits in zip(*map(jax.tree.leaves, trees), strict=True):
        full = (np.float32(w).view(np.int32) + np.asarray(bits)).view(np.float32)
        assert remainder.any()
        np.testing.assert_allclose(full, np.float32(w) + np.float32(remainder), rtol=2e-7)
