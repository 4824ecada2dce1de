"""`lr_mult` behaves like `trainable`, and what is frozen stays so."""

import copy
import pickle
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers, optimizers
from keras.models import clone_model

import optax_discriminative as od
from optax_discriminative import keras as odk
from tests.helpers import assert_close, assert_equal
from tests.with_keras.models import X, fit_model, get_values, make_transfer_model, seed_weights

BOTH = {
    "Layerwise": lambda model, **more: odk.Layerwise(model, optimizers.SGD(0.1), **more),
    "Finetune": lambda model, **more: odk.Finetune(model, 0.1, **more),
}


def get_rates(model):
    return list(odk.Layerwise(model, optimizers.SGD(1.0)).layer_rates().values())


def extend_base_model():
    inputs = keras.Input((4,))
    base = keras.Model(inputs, layers.Dense(4, name="b")(layers.Dense(4, name="a")(inputs)))
    return base, keras.Model(base.input, layers.Dense(2, name="head")(base.output))


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_lr_mult_of_nearest_enclosing_layer_applies(order):
    base, model = extend_base_model()
    settings = [(model.get_layer("a"), 0.125), (base, 0.25), (model, 0.5)]
    for i in order:
        settings[i][0].lr_mult = settings[i][1]
    assert get_rates(model) == [0.125, 0.25, 0.5]
    assert model.get_layer("b").lr_mult == 0.25
    base.lr_mult = None
    assert get_rates(model) == [0.125, 0.5, 0.5]


def save_and_load(model, directory):
    model.save(directory / "model.keras")
    return keras.saving.load_model(directory / "model.keras")


COPIES = {
    "saved": save_and_load,
    "deepcopy": lambda model, _: copy.deepcopy(model),
    "pickle": lambda model, _: pickle.loads(pickle.dumps(model)),
    "clone_model": lambda model, _: clone_model(model),
}


@pytest.mark.parametrize("how", COPIES)
def test_lr_mult_survives_saving_and_cloning(how, tmp_path):
    base, flattened = extend_base_model()
    nested = make_transfer_model()
    base.lr_mult = nested.get_layer("backbone").lr_mult = 0.25
    nested.get_layer("backbone").get_layer("first").lr_mult = np.float32(0.5)
    flattened, second = (COPIES[how](model, tmp_path) for model in (flattened, nested))
    assert (get_rates(flattened), get_rates(second)) == ([0.25, 0.25, 1], [0.5, 0.25, 1])
    second.get_layer("backbone").lr_mult = 2
    assert (get_rates(nested), get_rates(second)) == ([0.5, 0.25, 1], [0.5, 2, 1])


@pytest.mark.end_to_end
def test_lr_mult_is_compatible_with_plain_keras(tmp_path):
    model = make_transfer_model()
    model.get_layer("backbone").lr_mult = 0.25
    model.save(tmp_path / "model.keras")
    code = f"""if True:
        import keras
        model = keras.saving.load_model({str(tmp_path / "model.keras")!r})
        model.get_layer("backbone").lr_mult = 0.5
        from optax_discriminative import keras as odk
        print(*odk.Finetune(model, 1.0).layer_rates().values())"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "0.5 0.5 1.0\n"


@pytest.mark.parametrize("when", ["compiled", "fitted", "loaded", "in a callback"])
@pytest.mark.parametrize("case", BOTH)
def test_lr_mult_change_applies_from_next_step(case, when, tmp_path):
    model, seen = make_transfer_model(), []
    model.compile(BOTH[case](model), "mse")
    if when != "compiled":
        fit_model(model)
    if when == "loaded":
        model = save_and_load(model, tmp_path)

    def stop(batch=1, logs=None):
        if batch == 1:
            model.get_layer("backbone").lr_mult = 0
            seen.extend(get_values(model))

    class Stop(keras.callbacks.Callback):
        on_train_batch_begin = staticmethod(stop)

    if when != "in a callback":
        stop()
    after = fit_model(model, callbacks=[Stop()] if when == "in a callback" else [])
    assert_equal(after[:4], seen[:4])
    assert not np.array_equal(after[4], seen[4])
    assert model.optimizer.layer_rates()["backbone/fc"] == 0


def test_lr_mult_raises_for_conflict_on_shared_layer():
    shared, inputs = layers.Dense(4), keras.Input((4,))
    left, right = (keras.Sequential([shared]) for _ in range(2))
    left.lr_mult, right.lr_mult = 0.5, 0.25
    model = keras.Model(inputs, left(inputs) + right(inputs))
    with pytest.raises(ValueError, match="shared by layers"):
        get_rates(model)
    shared.lr_mult = 2
    assert get_rates(model) == [2]


def make_model_with_norm(**options):
    body = [layers.Dense(4), layers.BatchNormalization(name="norm", **options)]
    backbone = keras.Sequential(body, name="backbone")
    return backbone, seed_weights(keras.Sequential([keras.Input((4,)), backbone, layers.Dense(2)]))


def freeze_with_lr_mult(model):
    model.get_layer("backbone").lr_mult = 0
    return odk.Layerwise(model, "adam")


def freeze_after_compiling(model):
    model.compile(optimizer := odk.Finetune(model, 0.1), "mse")
    model.get_layer("backbone").lr_mult = 0
    return optimizer


@pytest.mark.parametrize("options", [{}, {"center": False, "scale": False}])
@pytest.mark.parametrize(
    "make",
    [
        lambda model: odk.Finetune(model, 0.1, frozen="backbone"),
        lambda model: odk.Layerwise(model, "adam", lr_mults={"backbone": 0}),
        lambda model: odk.Layerwise(model, "adam", windows=od.gradual_unfreeze(100)),
        freeze_with_lr_mult,
        freeze_after_compiling,
    ],
)
def test_freezing_batch_norm_with_updating_statistics_raises(make, options):
    with pytest.raises(ValueError, match="trainable=False"):
        make(make_model_with_norm(**options)[1])
    backbone, model = make_model_with_norm(**options)
    backbone.get_layer("norm").trainable = False
    before = backbone(X)
    fit_model(model, make(model))
    assert_equal(backbone(X), before)


def test_blend_handles_statistics_and_nested_backbone():
    (_, pretrained), (backbone, tuned) = make_model_with_norm(), make_model_with_norm()
    start, end = get_values(pretrained), fit_model(tuned, odk.Finetune(tuned, 0.1))
    expected = [a + 0.25 * (b - a) for a, b in zip(start, end, strict=True)]
    assert_close(get_values(od.blend(pretrained, tuned, 0.25)), expected)
    assert_close(get_values(od.blend(pretrained.layers[0], tuned, 0.25)), expected[:6] + end[6:])
    assert_close(get_values(od.blend(pretrained, tuned, 1.0, bottom=-0.5)), expected[:6] + end[6:])
    assert_equal(get_values(tuned), end)
    with pytest.raises(ValueError, match="training has changed it"):
        od.blend(backbone, tuned, 0.5)


def test_blend_scales_lora_by_fraction():
    pretrained, tuned = make_transfer_model(), make_transfer_model()
    tuned.get_layer("backbone").trainable = False
    tuned.get_layer("fc").enable_lora(1)
    fit_model(tuned, odk.Finetune(tuned, 0.1))
    assert_close(od.blend(pretrained, tuned, 0.5)(X), (pretrained(X) + tuned(X)) / 2)
