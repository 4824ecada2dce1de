"""Each public member of Keras's optimizers works on `Layerwise` and `Finetune` too, or raises."""

import functools

import keras
import numpy as np
import optax
import pytest
from keras import optimizers

from optax_discriminative import keras as odk
from tests.helpers import assert_close
from tests.with_keras.models import fit_model, get_values, make_transfer_model

RATE = optimizers.schedules.PolynomialDecay(0.1, 20, 0.01)
# Each takes the steps of `optimizers.SGD(0.1)`.
PACKAGE_OPTIMIZERS = {
    "Finetune": lambda m: odk.Finetune(m, 0.1, direction=optax.identity(), wd_mask=True),
    "Layerwise": lambda m: odk.Layerwise(m, optimizers.SGD(0.1)),
    "Layerwise of Optax": lambda m: odk.Layerwise(m, optax.sgd(1.0)),
}


def make_setter(**settings):
    def use(optimizer, model):
        for name, value in settings.items():
            setattr(optimizer, name, value)
            assert name == "learning_rate" or getattr(optimizer, name) == value

    return use


def make_unit_gradients(model):
    return [keras.ops.ones(x.shape) for x in model.trainable_variables]


def build_first(use):
    def after_building(optimizer, model):
        optimizer.build(model.trainable_variables)
        return use(optimizer, model)

    return after_building


def exclude_variables(optimizer, model):
    optimizer.weight_decay = 0.5
    optimizer.exclude_from_weight_decay([model.get_layer("fc").kernel], ["bias"])


def set_later_step(optimizer, model):
    optimizer.learning_rate = RATE
    optimizer.build(model.trainable_variables)
    optimizer.iterations.assign(10)


def finalize_averages(optimizer, model):
    make_setter(use_ema=True, ema_momentum=0.5)(optimizer, model)
    for _ in range(3):
        optimizer.apply(make_unit_gradients(model), model.trainable_variables)
    optimizer.finalize_variable_values(model.trainable_variables)
    for variable in model.trainable_variables:  # Keras's own share them with their averages.
        variable.assign(variable.numpy())


@build_first
def apply_stateless(optimizer, model):
    state, weights = ([x.value for x in item] for item in (optimizer.variables, model.weights))
    return optimizer.stateless_apply(state, make_unit_gradients(model), weights)[0]


def make_round_trip(read, write):
    @build_first
    def use(optimizer, model):
        optimizer.apply(make_unit_gradients(model))
        saved = read(optimizer)
        optimizer.apply(make_unit_gradients(model))
        write(optimizer, saved)

    return use


def list_stores(optimizer):
    """A wrapped optimizer is saved by itself."""
    result = {item: {} for item in (optimizer, getattr(optimizer, "inner_optimizer", optimizer))}
    for item, store in result.items():
        item.save_own_variables(store)
    return result


def make_variable_adder(add):
    @build_first
    def use(optimizer, model):
        new = keras.tree.flatten(add(optimizer, model.weights[0]))[0]
        return new.numpy(), any(x is new for x in optimizer.variables)

    return use


def make_assigner(name):
    return lambda optimizer, model: getattr(optimizer, name)(model.weights[1], np.full(4, 0.5))


def rebuild_from_config(optimizer, model):
    optimizer.clipvalue = 0.01
    return type(optimizer).from_config(optimizer.get_config()).clipvalue


USES = {
    "add_optimizer_variables": make_variable_adder(
        lambda o, x: o.add_optimizer_variables([x], "more")
    ),
    "add_variable": make_variable_adder(lambda o, x: o.add_variable((2,), "ones")),
    "add_variable_from_reference": make_variable_adder(
        lambda o, x: o.add_variable_from_reference(x)
    ),
    "apply": lambda o, m: o.apply(make_unit_gradients(m), m.trainable_variables),
    "apply_gradients": lambda o, m: o.apply_gradients(
        zip(make_unit_gradients(m), m.weights, strict=True)
    ).numpy(),
    **{name: make_assigner(name) for name in ("assign", "assign_add", "assign_sub")},
    "build built": build_first(lambda o, m: o.built),
    "clipnorm": make_setter(clipnorm=0.1),
    "clipvalue": make_setter(clipvalue=0.01),
    "ema_overwrite_frequency": make_setter(
        use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=3
    ),
    "exclude_from_weight_decay": exclude_variables,
    "finalize_variable_values": finalize_averages,
    "get_config from_config": rebuild_from_config,
    "global_clipnorm": make_setter(global_clipnorm=0.1),
    "gradient_accumulation_steps": make_setter(gradient_accumulation_steps=2),
    "iterations": set_later_step,
    "learning_rate": make_setter(learning_rate=0.05),
    "loss_scale_factor scale_loss": make_setter(loss_scale_factor=64.0),
    "name": make_setter(name="mine"),
    "save_own_variables load_own_variables": make_round_trip(
        list_stores,
        lambda o, saved: [item.load_own_variables(store) for item, store in saved.items()],
    ),
    "set_weights variables": make_round_trip(
        lambda o: [x.numpy() for x in o.variables], lambda o, saved: o.set_weights(saved)
    ),
    "stateless_apply": apply_stateless,
    "update_step": build_first(
        lambda o, m: o.update_step(make_unit_gradients(m)[0], m.weights[0], 0.1)
    ),
    "use_ema ema_momentum": make_setter(use_ema=True, ema_momentum=0.5),
    "weight_decay": make_setter(weight_decay=0.5),
}
UNSUPPORTED = {
    *((case, "update_step") for case in PACKAGE_OPTIMIZERS),
    ("Layerwise of Optax", "weight_decay"),
    ("Layerwise of Optax", "exclude_from_weight_decay"),
}
# A file cannot store an Optax transformation, and `Unsaved` raises at its first step.
UNSAVED = {(case, "get_config from_config") for case in ("Finetune", "Layerwise of Optax")}


def test_every_public_optimizer_member_is_tested():
    public = {name for name in dir(keras.Optimizer(0.1)) if not name.startswith("_")}
    assert public == {name for names in USES for name in names.split()}


def run_case(make, use):
    model = make_transfer_model()
    optimizer = make(model)
    optimizer.learning_rate = 0.1
    result = USES[use](optimizer, model)
    return result, fit_model(model, optimizer), int(optimizer.iterations)


@functools.cache
def run_reference_case(use):
    return run_case(lambda model: optimizers.SGD(0.1), use)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("case", PACKAGE_OPTIMIZERS)
def test_optimizer_member_matches_keras_or_raises(case, use):
    if (case, use) in UNSUPPORTED:
        with pytest.raises((ValueError, NotImplementedError)):
            run_case(PACKAGE_OPTIMIZERS[case], use)
    elif (case, use) in UNSAVED:
        assert run_case(PACKAGE_OPTIMIZERS[case], use)[0] is None
    else:
        assert_close(run_case(PACKAGE_OPTIMIZERS[case], use), run_reference_case(use))


def test_layerwise_forwards_subclass_setting():
    model = make_transfer_model()
    optimizer = odk.Layerwise(model, optimizers.Adam(0.1))
    optimizer.beta_1 = 0.5
    assert optimizer.beta_1 == 0.5
    assert_close(
        fit_model(model, optimizer), fit_model(make_transfer_model(), optimizers.Adam(0.1, 0.5))
    )


@pytest.mark.parametrize("case", ["Finetune", "Layerwise", "Optax"])
def test_setting_iterations_advances_every_schedule(case):
    model, thaw = (
        make_transfer_model(),
        optimizers.schedules.PiecewiseConstantDecay([99], [0.0, 1.0]),
    )
    optimizer = {
        "Finetune": lambda: odk.Finetune(
            model, 0.1, direction=optax.identity(), lr_mults={"**": thaw}
        ),
        "Layerwise": lambda: odk.Layerwise(model, optimizers.SGD(0.1), lr_mults={"**": thaw}),
        "Optax": lambda: odk.Layerwise(model, optax.sgd(lambda step: 0.1 * thaw(step))),
    }[case]()
    optimizer.build(model.trainable_variables)
    optimizer.iterations.assign(200)
    assert optimizer.layer_rates()["fc"] == pytest.approx(0.1)
    assert_close(fit_model(model, optimizer), fit_model(make_transfer_model(), optimizers.SGD(0.1)))


@pytest.mark.parametrize(
    "settings",
    [
        {"global_clipnorm": 0.1},
        {"clipnorm": 0.1},
        {"clipvalue": 0.05},
        {"use_ema": True, "ema_momentum": 0.8},
        {"use_ema": True, "ema_momentum": 0.8, "ema_overwrite_frequency": 3},
    ],
)
def test_optimizer_clips_and_averages_updates_under_accumulate(settings):
    model = make_transfer_model()
    optimizer = odk.Finetune(model, 0.1, direction=optax.identity(), accumulate=2, **settings)
    optimizer.learning_rate = RATE
    expected = fit_model(make_transfer_model(), optimizers.SGD(RATE, **settings), 4, batch_size=8)
    assert_close(fit_model(model, optimizer, 4), expected)
    assert optimizer.iterations == 8


def test_exclude_from_weight_decay_is_saved(tmp_path):
    model = make_transfer_model()
    optimizer = odk.Finetune(model, 0.1, weight_decay=0.5)
    optimizer.exclude_from_weight_decay([model.get_layer("fc").kernel])
    fit_model(model, optimizer)
    model.save(tmp_path / "model.keras")
    rows = keras.saving.load_model(tmp_path / "model.keras").optimizer.describe().rows
    assert [row.weight_decay for row in rows] == pytest.approx([0.5, 0, 0.5, 0, 0, 0])


def test_layerwise_forwards_to_each_suboptimizer():
    model, adam, sgd = make_transfer_model(), optimizers.Adam(0.01), optimizers.SGD(0.1)
    both = optimizers.MultiOptimizer(optimizers.OptimizerMap(adam, {".*first.*": sgd}))
    optimizer = odk.Layerwise(model, both, lr_mults={"backbone": 0.5})
    optimizer.clipvalue = 1.0
    plateau = keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=0, min_delta=1e9)
    fit_model(model, optimizer, 2, callbacks=[plateau, odk.RateLogger()])
    expected = [0.025, 0.0025, 0.005]
    assert list(optimizer.layer_rates().values()) == pytest.approx(expected)
    assert [row.lr for row in optimizer.describe().rows[::2]] == pytest.approx(expected)
    assert adam.clipvalue == sgd.clipvalue == 1.0


def test_reports_show_adam_rate_of_muon():
    model = make_transfer_model()
    optimizer = odk.Layerwise(model, optimizers.Muon(0.1, adam_lr_ratio=0.1, weight_decay=None))
    shown = [row.lr for row in optimizer.describe().rows]
    assert shown == pytest.approx([0.1, 0.01] * 3)
    start = get_values(model)
    assert abs(fit_model(model, optimizer, batch_size=16)[1] - start[1]) == pytest.approx(
        [0.01] * 4, rel=0.05
    )
