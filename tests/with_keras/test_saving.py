import functools
import json
import re
import subprocess
import sys
import zipfile

import jax
import keras
import numpy as np
import optax
import pytest
from keras import layers, optimizers

import optax_discriminative as od
from optax_discriminative import keras as odk
from scripts import make_keras_files
from tests.helpers import DATA, assert_close, assert_equal
from tests.with_keras.models import fit_model, get_values, make_transfer_model, seed_weights

RATE = optimizers.schedules.CosineDecay(0.05, 20)


def compute_multipliers(params):
    return jax.tree.map(lambda x: 3 - x.ndim, params)


SAVABLE = {
    "Layerwise": lambda model: odk.Layerwise(
        model,
        optimizers.AdamW(RATE, clipnorm=1.0),
        layer_decay={"backbone": 0.5},
        lr_mults=[(re.compile(".*bias"), 2.0), ("fc", RATE)],
        depth=compute_multipliers,
        min_scale=0.1,
    ),
    "Finetune": lambda model, **more: odk.Finetune(
        model,
        RATE,
        layer_decay=0.5,
        lr_mults=compute_multipliers,
        weight_decay=RATE,
        wd_mask=od.weight_decay_mask(exclude="/fc"),
        frozen=lambda p: jax.tree.map(lambda x: x.ndim == 2 and np.arange(4)[:, None] < 1, p),
        compact=True,
        mu_dtype=jax.numpy.bfloat16,
        accumulate=3,
        record=True,
        clipvalue=0.1,
        **more,
    ),
}
SAVABLE["Finetune_to_initial"] = functools.partial(SAVABLE["Finetune"], decay_to="initial")


def compile_model(case):
    model = make_transfer_model()
    model.get_layer("backbone").lr_mult = 0.3
    model.get_layer("backbone").get_layer("first").trainable = False
    model.compile(SAVABLE[case](model), "mse")
    return model


@pytest.mark.parametrize("case", SAVABLE)
def test_load_model_equals_uninterrupted_run(case, tmp_path):
    model = compile_model(case)
    fit_model(model)
    loaded = model
    for _ in range(2):  # A loaded optimizer has no model, and must save all the same.
        loaded.save(tmp_path / "model.keras")
        loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.optimizer.describe().rows == model.optimizer.describe().rows
    assert_equal(fit_model(loaded), fit_model(model))


@pytest.mark.parametrize("case", SAVABLE)
def test_load_model_reads_format_3(case):
    """Each file is `compile_model(case)` after one `fit`, saved with Keras 3.12 or 3.16.

    That release clipped each micro-batch, so the run to compare with does so too.
    """
    loaded, model = (
        keras.saving.load_model(DATA / "format_3" / f"{case}.keras"),
        compile_model(case),
    )
    if case != "Layerwise":
        model.optimizer._clip_gradients = lambda grads: [g.clip(-0.1, 0.1) for g in grads]
    fit_model(model)
    states = [[x.numpy() for x in candidate.optimizer.variables] for candidate in (loaded, model)]
    assert_close(*states, rtol=2**-7, atol=1e-4)
    assert_close(get_values(loaded), get_values(model), atol=1e-4)
    assert_close(fit_model(loaded), fit_model(compile_copy(model, case)), atol=1e-4)
    assert loaded.get_layer("backbone").get_layer("fc").lr_mult == 0.3


def load_arrays(name):
    with np.load(DATA / "format_4" / f"{name}.npz") as arrays:
        return list(arrays.values())


def test_format_4_float32_model_continues_in_fit():
    model = keras.saving.load_model(DATA / "format_4" / "Finetune.keras")
    assert_close(make_keras_files.after_an_epoch(model), load_arrays("Finetune_after_an_epoch"))


@pytest.mark.parametrize("name", make_keras_files.CASES)
def test_format_4_model_reproduces_the_saved_epoch_from_its_gradients(name):
    """XLA rounds a bfloat16 backward pass differently in each version, so it is not recomputed."""
    model = keras.saving.load_model(DATA / "format_4" / f"{name}.keras")
    optimizer, variables = model.optimizer, model.trainable_variables
    for grads in zip(*load_arrays(f"{name}_gradients"), strict=True):
        optimizer.apply([jax.numpy.asarray(grad) for grad in grads], variables)
    optimizer.finalize_variable_values(variables)
    compare = assert_equal if "bfloat16" in name else assert_close
    compare(get_values(model), load_arrays(f"{name}_after_an_epoch"))
    assert model.layers[1].lr_mult == 0.3


def compile_copy(model, case):
    copy = compile_model(case)
    copy.set_weights(model.get_weights())
    copy.optimizer.build(copy.trainable_variables)
    copy.optimizer.set_weights([x.numpy() for x in model.optimizer.variables])
    return copy


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
def test_load_model_saved_before_training_decays_towards_loaded_weights(tmp_path):
    model = compile_model("Finetune_to_initial")
    model.save(tmp_path / "model.keras")
    assert_equal(fit_model(keras.saving.load_model(tmp_path / "model.keras")), fit_model(model))


@pytest.mark.end_to_end
def test_load_model_needs_only_module_import(tmp_path):
    compile_model("Finetune").save(tmp_path / "model.keras")
    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        saved = json.loads(archive.read("config.json"))["compile_config"]["optimizer"]
    assert saved["module"] == "optax_discriminative.keras"
    code = f"""if True:
        import sys, optax_discriminative
        assert "keras" not in sys.modules
        import keras, optax_discriminative.keras
        model = keras.saving.load_model({str(tmp_path / "model.keras")!r})
        print(type(model.optimizer).__name__)"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["Finetune"]


def make_numbered_model(first):
    """Keras names these from `dense_<first>` on, and 'dense_10' sorts before 'dense_8'."""
    keras.backend.clear_session(free_memory=False)
    for _ in range(first):
        layers.Dense(1)
    return seed_weights(keras.Sequential([keras.Input((4,)), *map(layers.Dense, (4, 4, 4, 2))]))


UNSAVABLE = {
    "optimizer": lambda model: odk.Layerwise(model, optax.adam(0.1), layer_decay=0.5),
    "direction": lambda model: odk.Finetune(model, 0.1, direction=optax.scale_by_lion()),
    "learning_rate": lambda model: odk.Finetune(model, optax.linear_schedule(0.1, 0, 9)),
    "lr_mults": lambda model: odk.Finetune(model, 0.1, lr_mults={"bias": lambda n: 1 / (1 + n)}),
}


@pytest.mark.parametrize("file", ["model.keras", "run.weights.h5"])
@pytest.mark.parametrize("argument", UNSAVABLE)
def test_save_keeps_state_of_optimizer_with_python_callables(argument, file, tmp_path):
    model = make_numbered_model(0)
    fit_model(model, UNSAVABLE[argument](model))
    (model.save if file == "model.keras" else model.save_weights)(tmp_path / file)

    second = make_numbered_model(8)
    second.compile(UNSAVABLE[argument](second), "mse")
    second.load_weights(tmp_path / file)
    assert_equal(fit_model(second), fit_model(model))


def assert_loads_and_refuses_a_step(model, file, cause):
    x = np.ones((2, 4))
    loaded = model
    for _ in range(2):
        loaded.save(file)
        loaded = keras.saving.load_model(file)
    assert_close(loaded(x), model(x))
    with pytest.raises(ValueError, match=f"(?s){cause}.*Compile it with a new optimizer"):
        loaded.fit(x, np.array(model(x)), verbose=0)


class WithoutConfig(optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.1


@pytest.mark.parametrize(
    ("cause", "make"),
    [
        *UNSAVABLE.items(),
        ("get_config", lambda model: odk.Finetune(model, 0.1, weight_decay=WithoutConfig())),
        ("get_config", lambda model: odk.Layerwise(model, optimizers.SGD(WithoutConfig()))),
    ],
)
def test_save_succeeds_with_unserializable_optimizer(cause, make, tmp_path):
    model, file = make_numbered_model(0), tmp_path / "best.keras"
    fit_model(model, make(model), callbacks=[keras.callbacks.ModelCheckpoint(file)])
    assert_equal(keras.saving.load_model(file).get_weights(), model.get_weights())
    assert_loads_and_refuses_a_step(model, file, cause)


CHANGES = {
    "enable_lora": lambda model: model.layers[1].enable_lora(2),
    "add": lambda model: model.add(layers.Dense(2)),
    "pop": lambda model: model.pop(),
    "trainable": lambda model: setattr(model.layers[0], "trainable", False),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    "make", [lambda m: odk.Finetune(m, 0.1), lambda m: odk.Layerwise(m, "adam")]
)
def test_save_succeeds_after_model_changed(make, change, tmp_path):
    model = make_numbered_model(0)
    fit_model(model, make(model))
    CHANGES[change](model)
    assert_loads_and_refuses_a_step(model, tmp_path / "model.keras", "optimizer was")


class Interrupt(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 1:
            raise KeyboardInterrupt


@pytest.mark.parametrize("case", SAVABLE)
def test_backup_and_restore_equals_uninterrupted_run(case, tmp_path):
    def run(*callbacks):
        return fit_model(compile_model(case), epochs=2, callbacks=list(callbacks))

    with pytest.raises(KeyboardInterrupt):
        run(keras.callbacks.BackupAndRestore(tmp_path), Interrupt())
    assert_equal(run(keras.callbacks.BackupAndRestore(tmp_path)), run())


@pytest.mark.filterwarnings("ignore:Skipping variable loading")  # As with Keras's own optimizers.
@pytest.mark.parametrize("case", SAVABLE)
def test_load_model_keeps_multipliers_under_loss_scaling(case, tmp_path):
    keras.config.set_dtype_policy("mixed_float16")
    model = compile_model(case)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_equal(fit_model(loaded), fit_model(model))


LOW_PRECISION = {
    "Layerwise": lambda m, **more: odk.Layerwise(m, optimizers.Adam(1e-4, use_ema=True), **more),
    "Finetune": lambda m, **more: odk.Finetune(m, 1e-4, use_ema=True, **more),
}


def make_model_with_windows(case):
    """All that format 4 adds to a file."""
    model = make_transfer_model(dtype="bfloat16")
    model.get_layer("backbone").lr_mult = 0.3
    options = {"head_mult": 2, "windows": od.gradual_unfreeze(3, warmup_steps=2)}
    model.compile(LOW_PRECISION[case](model, skip_nonfinite=2, **options), "mse")
    return model


def get_state(model):
    return get_values(model), [x.numpy() for x in model.optimizer.variables]


@pytest.mark.parametrize("file", ["model.keras", "run.weights.h5"])
@pytest.mark.parametrize("case", LOW_PRECISION)
def test_load_model_restores_windows_low_bits_and_averages(case, file, tmp_path):
    model, second = make_model_with_windows(case), make_model_with_windows(case)
    fit_model(model)
    if file == "model.keras":
        model.save(tmp_path / file)
        second = keras.saving.load_model(tmp_path / file)
    else:
        model.save_weights(tmp_path / file)
        second.load_weights(tmp_path / file)
    for candidate in model, second:
        fit_model(candidate, epochs=2)
    assert_equal(get_state(second), get_state(model))


def test_load_model_keeps_single_frozen_variable(tmp_path):
    model = make_transfer_model()
    model.get_layer("fc").bias.trainable = False
    fit_model(model, odk.Finetune(model, 0.1))
    model.save(tmp_path / "model.keras")
    assert_equal(fit_model(keras.saving.load_model(tmp_path / "model.keras")), fit_model(model))


@pytest.mark.parametrize("case", LOW_PRECISION)
def test_load_model_restores_state_only_for_same_trainable_weights(case, tmp_path):
    def with_frozen(*indices):
        model = make_numbered_model(0)
        for i in indices:
            model.layers[i].trainable = False
        model.compile(LOW_PRECISION[case](model), "mse")
        return model

    first, swapped, unfrozen = with_frozen(0), with_frozen(1), with_frozen()
    fit_model(first)
    first.save_weights(file := tmp_path / "run.weights.h5")
    swapped.optimizer.build(swapped.trainable_variables)
    with pytest.raises(ValueError, match="trained other layers"):
        swapped.load_weights(file)
    with pytest.warns(UserWarning, match="Skipping variable loading"):
        unfrozen.load_weights(file)
    for model in swapped, unfrozen:
        assert model.optimizer.iterations == 0
        assert_equal(get_values(model), get_values(first))


def test_load_model_restores_state_with_prng_key(tmp_path):
    def noisy():
        model, tx = make_transfer_model(), optax.noisy_sgd(0.1, key=jax.random.key(0))
        model.compile(odk.Layerwise(model, tx), "mse")
        return model

    model, second = noisy(), noisy()
    fit_model(model)
    model.save_weights(tmp_path / "run.weights.h5")
    second.load_weights(tmp_path / "run.weights.h5")
    assert_equal(fit_model(second), fit_model(model))
