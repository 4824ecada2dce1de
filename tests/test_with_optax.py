"""Optax's optimizers and wrappers, around and inside those of this package, and migrated to one
another.

Each combination gives the right step or a clear message.
"""

import functools
import inspect
import itertools
import logging
import warnings

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_discriminative as od
from tests.helpers import assert_close, assert_equal, is_parameter_shaped, sample_like

PARAMS = jax.tree.map(
    lambda x: 1 + abs(x),
    sample_like({name: {"kernel": jnp.ones((4, 4))} for name in ("Dense_0", "Dense_1")}),
)
HEAD = {"Dense_1": PARAMS["Dense_1"]}
RATE = 0.01


def compute_loss(params):
    return sum((x**2).sum() for x in jax.tree.leaves(params)) / 2


def compute_head_loss(params):
    return compute_loss(params["Dense_1"])


def _build(function):
    arguments = inspect.signature(function).parameters
    kwargs = {"learning_rate": RATE, "key": jax.random.key(0), "memory_size": 2}
    return function(**{name: value for name, value in kwargs.items() if name in arguments})


def _list_optimizers(module, *left_out):
    """Every whole optimizer of a module, which is what takes a learning rate."""
    result = {name: getattr(module, name) for name in dir(module) if name not in left_out}
    return {
        name: _build(f)
        for name, f in result.items()
        if inspect.isfunction(f) and not name.startswith(("scale_by", "_"))
        if {"learning_rate", "max_learning_rate"} & set(inspect.signature(f).parameters)
    }


with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    # DP-SGD takes a gradient for each example, and schedule_free is a wrapper.
    OPTIMIZERS = _list_optimizers(optax) | _list_optimizers(optax.contrib, "dpsgd", "schedule_free")
OPTIMIZERS |= {
    "momentum": optax.sgd(RATE, 0.9),
    "rmsprop with momentum": optax.rmsprop(RATE, momentum=0.9),
    "lbfgs with a line search": optax.lbfgs(memory_size=2),
    "backtracking": optax.chain(optax.sgd(0.1), optax.scale_by_backtracking_linesearch(8)),
}
WRAPPERS = {
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 2).gradient_transformation(),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 2),
    "masked": lambda tx: optax.masked(tx, lambda p: jax.tree.map(lambda _: True, p)),
    "partition": lambda tx: optax.partition({0: tx}, lambda p: jax.tree.map(lambda _: 0, p)),
    "named_chain": lambda tx: optax.named_chain(("clip", optax.clip(9.0)), ("tx", tx)),
    "inject_hyperparams": lambda tx: optax.inject_hyperparams(lambda unused: tx)(0.0),
    "conditionally_mask": lambda tx: optax.conditionally_mask(tx, lambda step: step % 2 == 0),
    "conditionally_transform": lambda tx: optax.conditionally_transform(tx, lambda step: step >= 0),
    "selective_transform": lambda tx: optax.selective_transform(tx, freeze_mask=False),
    "flatten": optax.flatten,
    "ema": lambda tx: optax.chain(tx, optax.ema(0.5)),
    "apply_every": lambda tx: optax.chain(tx, optax.apply_every(2)),
    "reduce_on_plateau": lambda tx: optax.chain(tx, optax.contrib.reduce_on_plateau()),
    "schedule_free": lambda tx: optax.contrib.schedule_free(tx, RATE),
    "mechanize": optax.contrib.mechanize,
    "sam": lambda tx: optax.contrib.sam(
        tx, optax.chain(optax.contrib.normalize(), optax.sgd(0.01))
    ),
    "split_real_and_imaginary": optax.contrib.split_real_and_imaginary,
}


def make_extra_args(name, params, objective):
    if "lbfgs" in name or name == "backtracking":
        return {
            "value": objective(params),
            "grad": jax.grad(objective)(params),
            "value_fn": objective,
        }
    return {"sophia": {"obj_fn": objective}, "sam": {}}.get(name, {"value": objective(params)})


def make_trainer(name, tx, objective=compute_loss):
    """Four steps from given parameters and state."""

    @jax.jit
    def step(params, state):
        extra, full = make_extra_args(name, params, objective), optax.with_extra_args_support(tx)
        updates, state = full.update(jax.grad(objective)(params), state, params, **extra)
        return optax.apply_updates(params, updates), state

    return lambda *carry: step(*step(*step(*step(*carry))))


def train_optimizer(name, tx, params=PARAMS, objective=compute_loss):
    return make_trainer(name, tx, objective)(params, tx.init(params))


def capture_diagnostics(function, *args):
    """What `function` returns, or None if it raises, and whether it said anything."""
    records, logger = [], logging.getLogger("optax_discriminative")
    logger.addFilter(note := lambda record: records.append(record))
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            return function(*args), bool(records or caught)
    except ValueError:
        assert "optax_discriminative" in inspect.trace()[-1].filename
        return None, True
    finally:
        logger.removeFilter(note)


def test_optimizer_lists_cover_optax():
    assert {"adamw", "lion", "muon", "prodigy", "polyak_sgd", "sophia"} <= set(OPTIMIZERS)


@pytest.mark.parametrize("name", [*OPTIMIZERS, *WRAPPERS])
def test_with_frozen_equals_training_without_frozen_leaf(name):
    tx = OPTIMIZERS.get(name) or WRAPPERS[name](optax.adam(RATE))
    result, _ = train_optimizer(name, od.with_frozen(tx, "Dense_0"), objective=compute_head_loss)
    assert_equal(result.pop("Dense_0"), PARAMS["Dense_0"])
    if name in ("sophia", "noisy_sgd"):  # These draw their noise by a leaf's position.
        assert compute_head_loss(result) < compute_head_loss(PARAMS)
    else:
        assert_close(result, train_optimizer(name, tx, HEAD, compute_head_loss)[0], rtol=1e-4)


@pytest.mark.parametrize("name", [*OPTIMIZERS, *WRAPPERS])
def test_finetune_raises_for_every_complete_optimizer_as_direction(name):
    tx = OPTIMIZERS.get(name) or WRAPPERS[name](optax.adam(RATE))
    with pytest.raises(ValueError, match="complete optimizer"):
        od.finetune(RATE, direction=tx).init(PARAMS)


@pytest.mark.parametrize("name", WRAPPERS)
def test_optax_wrappers_accept_finetune_and_rescale(name):
    def by_hand(scale):
        half = optax.masked(optax.scale(0.5), {"Dense_0": True, "Dense_1": False})
        return optax.chain(optax.adamw(scale * RATE, weight_decay=0.1), half)

    tx = WRAPPERS[name](od.finetune(RATE, layer_decay=0.5, weight_decay=0.1))
    for scale in (1.0, 0.25):
        result, said = capture_diagnostics(
            lambda s=scale: make_trainer(name, tx)(PARAMS, od.rescale(tx.init(PARAMS), lr_scale=s))[
                0
            ]
        )
        assert said == (name == "flatten" or (name, scale) == ("mechanize", 0.25))
        if not said:
            assert_close(result, train_optimizer(name, WRAPPERS[name](by_hand(scale)))[0])


@functools.cache
def train_family(name):
    """An optimizer, its compiled steps, and its parameters and state after four of them."""
    tx = FAMILIES[name]
    steps = make_trainer(name, tx)
    return tx, steps, steps(PARAMS, tx.init(PARAMS))


def _select_distinct_layouts(optimizers):
    layouts = {}
    for name, tx in sorted(optimizers.items()):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            state = jax.eval_shape(tx.init, PARAMS)
        layout = frozenset(
            str(path[-3:]) + _find_state_class(state, path)
            for path, _ in jax.tree.leaves_with_path(state)
        )
        layouts.setdefault((layout, "lars" in name), (name, tx))
    return dict(layouts.values())


def _find_state_class(state, path):
    """The innermost state class on the way to a leaf."""
    name = ""
    for key in path:
        name = type(state).__name__ if hasattr(state, "_fields") else name
        state = (
            getattr(state, key.name)
            if hasattr(key, "name")
            else state[getattr(key, "idx", None) if hasattr(key, "idx") else key.key]
        )
    return name


PACKAGE_OPTIMIZERS = {
    "od.finetune": od.finetune(RATE),
    "od.lars": od.lars(RATE),
    "od.lamb": od.lamb(RATE),
}
FAMILIES = (
    _select_distinct_layouts(OPTIMIZERS)
    | PACKAGE_OPTIMIZERS
    | {name: wrap(optax.adam(RATE)) for name, wrap in WRAPPERS.items()}
)


@pytest.mark.parametrize("name", FAMILIES)
def test_migrate_state_to_same_optimizer_is_silent_identity(name):
    tx, steps, (params, state) = train_family(name)
    migrated, said = capture_diagnostics(od.migrate_state, state, tx, params)
    assert not said
    assert_equal(steps(params, migrated)[0], steps(params, state)[0])


def _collect_moments(state):
    """A state's arrays of a parameter's rank, by class, field and parameter."""
    result = {}
    for path, x in jax.tree.leaves_with_path(state):
        if x.ndim > 1 and is_parameter_shaped(path, x):
            field = next(key.name for key in reversed(path) if hasattr(key, "name"))
            names = [getattr(key, "key", None) for key in path]
            module = next((name for name in names if name in PARAMS), None)
            result.setdefault((_find_state_class(state, path), field, module), []).append(x)
    return result


def _is_same_quantity(key, old, new):
    """Whether moments with one key are the same quantity in two optimizers.

    See docs/checkpoints.md.
    """
    owner = key[0]
    if owner == "TraceState":
        return {old, new} <= {"momentum", "backtracking"} or old == new
    return "galore" not in (old, new) or old == new


def _list_migration_pairs():
    """Each optimizer to and from Adam, with which most states share a field, and on to the next."""
    others = [name for name in FAMILIES if name != "od.finetune"]
    through_adam = [pair for name in others for pair in [(name, "od.finetune"), ("od.lamb", name)]]
    return list(dict.fromkeys([*through_adam, *itertools.pairwise(others)]))


@pytest.mark.parametrize(("old", "new"), _list_migration_pairs())
def test_migrate_state_copies_matching_leaves_and_logs_others(old, new, caplog):
    (_, _, (params, state)), (tx, steps, _) = train_family(old), train_family(new)
    before, initial = _collect_moments(state), _collect_moments(tx.init(params))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*overshoot")
        try:
            migrated = od.migrate_state(state, tx, params)
        except ValueError as error:
            assert "Pass `step`" in str(error)
            migrated = od.migrate_state(state, tx, params, step=4)

    preserved = {key for key in before.keys() & initial.keys() if _is_same_quantity(key, old, new)}
    for key, arrays in _collect_moments(migrated).items():
        assert_equal(arrays, before[key] if key in preserved else initial[key])
    for what, keys in {"dropped": before, "reinitializes": initial}.items():
        for owner, field, _ in keys.keys() - preserved:
            assert f"{what}: {owner}.{field}" in caplog.text

    gain, reinitialized_gain = (
        compute_loss(params) - compute_loss(steps(params, s)[0])
        for s in (migrated, tx.init(params))
    )
    assert 0 <= gain <= 2 * reinitialized_gain + 1e-4
