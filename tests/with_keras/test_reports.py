"""What the optimizers show, what they suggest, and what they say of a mistake."""

import csv
import doctest
import os
import subprocess
import sys

import jax
import keras
import numpy as np
import optax
import pytest
from keras import layers, optimizers

from optax_discriminative import keras as odk
from tests.helpers import assert_equal
from tests.with_keras.models import X, Y, fit_model, get_values, make_transfer_model, seed_weights

RATE = optimizers.schedules.PolynomialDecay(0.1, 8, 0.0)
OPTIMIZERS = {
    "Finetune": lambda m: odk.Finetune(m, RATE, weight_decay=0.01, wd_mask=True, layer_decay=0.5),
    "Keras's": lambda m: odk.Layerwise(m, optimizers.AdamW(RATE, 0.01), layer_decay=0.5),
    "Optax's": lambda m: odk.Layerwise(m, optax.adamw(RATE, weight_decay=0.01), layer_decay=0.5),
}


@pytest.mark.parametrize("case", OPTIMIZERS)
def test_reports_use_keras_names_and_follow_schedule(case):
    model = make_transfer_model()
    model.get_layer("backbone").lr_mult = 0.1
    model.get_layer("backbone").get_layer("first").trainable = False
    optimizer = OPTIMIZERS[case](model)
    assert 0 <= optimizer.describe().state_bytes - 8 * 30 < 50  # Two moments, and scalars.
    fit_model(model, optimizer)
    expected = {"backbone/first": 0.0, "backbone/fc": 0.0025, "fc": 0.05}
    assert model.optimizer.layer_rates() == pytest.approx(expected, rel=1e-3)
    report = model.optimizer.describe()
    assert [row.path for row in report.rows] == [
        f"{n}/{x}" for n in expected for x in ("kernel", "bias")
    ]
    assert [row.lr for row in report.rows[::2]] == pytest.approx(list(expected.values()), rel=1e-3)
    assert [(row.label, row.frozen) for row in report.rows[::2]] == [
        (1, True),
        (2, False),
        (3, False),
    ]
    assert report.rows[-1].weight_decay == pytest.approx(0.01, rel=0.02)
    assert not report.warnings and report.state_bytes >= 8 * 30


def test_describe_distinguishes_blocks_of_flat_backbone():
    body = [
        layers.Dense(4, name=f"block{i}_{suffix}") for i in range(2) for suffix in ("up", "down")
    ]
    model = keras.Sequential([keras.Input((4,)), keras.Sequential(body, name="backbone")])
    table = str(odk.Finetune(model, 0.1).describe())
    assert "backbone: block0_up, ..." in table and "backbone: block1_up, ..." in table


@pytest.mark.parametrize("compiled", [False, True])
def test_find_rates_suggested_call_trains_model(compiled):
    x = np.random.default_rng(0).normal(size=(650, 4)).astype(np.float32)
    y = np.tanh(2 * x[:, :2])
    body = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.1), layers.ReLU()]
    backbone = keras.Sequential(body, name="backbone")
    model = seed_weights(
        keras.Sequential([keras.Input((4,)), backbone, layers.Dense(2, name="head")])
    )
    if compiled:
        model.compile(loss="mse")
    before = get_values(model)
    rates = odk.find_rates(
        model, x, y, loss=None if compiled else "mse", run_steps=60, batch_size=64, clip_norm=1.0
    )
    assert_equal(get_values(model), before)
    assert list(rates.lr_mults) == ["/head"] and "clip_norm=1.0" in repr(rates)
    model.compile(eval(repr(rates), {"odk": odk, "model": model}), "mse")
    losses = model.fit(x, y, 64, epochs=20, verbose=0).history["loss"]
    assert losses[-1] < 0.3 * np.mean(y**2)


def test_find_rates_optimizer_is_saved_with_model(tmp_path):
    x = np.random.default_rng(0).normal(size=(1600, 4)).astype(np.float32)
    y, body = np.tanh(2 * x[:, :2]), layers.Dense(8, "relu", name="body")
    model = seed_weights(keras.Sequential([keras.Input((4,)), body, layers.Dense(2, name="head")]))
    rates = odk.find_rates(model, x, y, loss="mse", run_steps=250, weight_decay=0.01)
    model.compile(rates.optimizer(), "mse")
    model.fit(x, y, verbose=0)
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    expected = optax.warmup_cosine_decay_schedule(0.0, rates.learning_rate, 25, 250)(50)
    assert float(model.optimizer.learning_rate) == pytest.approx(float(expected), rel=1e-5)
    assert model.fit(x, y, epochs=4, verbose=0).history["loss"][-1] < 0.1 * np.mean(y**2)


@pytest.mark.parametrize("name", odk.__all__)
def test_docstring_examples_pass(name):
    names = {"jax": jax, "keras": keras, "odk": odk}
    examples = doctest.DocTestFinder(recurse=False).find(getattr(odk, name), globs=names)
    failed, attempted = doctest.DocTestRunner().run(examples[0])
    assert attempted and not failed


@pytest.mark.end_to_end
@pytest.mark.parametrize("backend", ["numpy", "tensorflow"])
def test_import_under_another_backend_raises(backend):
    command = [sys.executable, "-c", "import optax_discriminative.keras"]
    environment = os.environ | {"KERAS_BACKEND": backend}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert 'os.environ["KERAS_BACKEND"] = "jax"' in result.stderr.splitlines()[-1]


MISTAKES = {
    "Build it first": lambda: odk.Layerwise(keras.Sequential([layers.Dense(1)]), "adam"),
    "must be the keras.Model": lambda: odk.Finetune(1e-3, make_transfer_model()),
    "another model": lambda: fit_model(
        make_transfer_model(), odk.Layerwise(make_transfer_model(), "adam")
    ),
    "Loss scaling goes outside": lambda: odk.Layerwise(
        make_transfer_model(), optimizers.LossScaleOptimizer(optimizers.SGD())
    ),
    "matches no parameter": lambda: odk.Finetune(make_transfer_model(), 0.1, lr_mults={"head": 2}),
    "`fit` does not pass": lambda: odk.Finetune(make_transfer_model(), 0.1, weigh_batches=True),
    "use_ema=True": lambda: odk.Finetune(make_transfer_model(), 0.1, ema=0.9),
    "needs a loss": lambda: odk.find_rates(make_transfer_model(), X, Y, run_steps=60),
    "compile with it alone": lambda: odk.Layerwise(
        m := make_transfer_model(), odk.Finetune(m, 0.1)
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_invalid_arguments_raise(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()


@pytest.mark.parametrize("value", ["0.1", True, -1, float("nan"), lambda step: 1])
def test_lr_mult_requires_number(value):
    model = make_transfer_model()
    model.get_layer("backbone").lr_mult = value
    with pytest.raises((TypeError, ValueError), match="`lr_mult` of the layer 'backbone'"):
        odk.Layerwise(model, "adam")


def test_layerwise_raises_if_optimizer_bypasses_update_step():
    class Direct(optimizers.SGD):
        def _backend_update_step(self, grads, variables, rate):
            for gradient, variable in zip(grads, variables, strict=True):
                variable.assign_sub(rate * gradient)

    model = make_transfer_model()
    with pytest.raises(TypeError, match="outside its `update_step`"):
        fit_model(model, odk.Layerwise(model, Direct(), layer_decay=0.5))


def test_find_rates_accepts_any_batch_size_without_building_optimizer():
    sizes, model = set(), make_transfer_model()

    class Bucketed(keras.utils.PyDataset):
        def __len__(self):
            return 24

        def __getitem__(self, i):
            return X[: 16 - i % 3], Y[: 16 - i % 3]

    def loss(y, predicted):
        sizes.add(len(y))
        return keras.losses.mean_squared_error(y, predicted)

    model.compile("adam", loss)
    odk.find_rates(model, Bucketed(), run_steps=20, steps=20)
    assert sizes == {14, 15, 16} and not model.optimizer.built


def test_find_rates_accepts_losses_of_several_outputs():
    inputs, x = keras.Input((4,)), np.random.default_rng(0).normal(size=(640, 4))
    features = layers.Dense(8, "relu")(inputs)
    model = seed_weights(keras.Model(inputs, {n: layers.Dense(2, name=n)(features) for n in "ab"}))
    data = x, {"a": x[:, :2], "b": x[:, 2:]}
    losses = {"loss": {"a": "mse", "b": "mae"}, "loss_weights": {"a": 1.0, "b": 3.0}}
    options = {"run_steps": 60, "use_ema": True, "sample_weight": np.full(640, 2.0)}
    keras.utils.set_random_seed(0)
    explicit = odk.find_rates(model, *data, **losses, **options)
    model.compile(**losses)
    keras.utils.set_random_seed(0)
    assert repr(odk.find_rates(model, *data, **options)) == repr(explicit)
    assert set(explicit.lr_mults) == {"/a", "/b"} and explicit.optimizer().use_ema


def test_find_rates_applies_task_preprocessor():
    class Task(keras.Sequential):
        """Like those of keras_hub, whose `fit` calls this on each batch."""

        def preprocess_samples(self, x, y=None, sample_weight=None):
            return np.float32([[text.count(c) for c in "ab"] for text in x]), y

    model = Task([keras.Input((2,)), layers.Dense(4), layers.Dense(1)])
    counts = np.random.default_rng(0).integers(1, 5, (640, 2))
    texts = np.array(["a" * a + "b" * b for a, b in counts])
    assert odk.find_rates(model, texts, counts[:, 0], loss="mse", run_steps=60).learning_rate


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
@pytest.mark.parametrize("case", OPTIMIZERS)
def test_rate_logger_writes_rates_and_gradient_norm_to_csv(case, policy, tmp_path):
    keras.config.set_dtype_policy(policy)
    model, file = make_transfer_model(), tmp_path / "log.csv"
    fit_model(model, OPTIMIZERS[case](model), batch_size=16)

    def loss(weights):
        return ((model.stateless_call(weights, [], X)[0] - Y) ** 2).mean()

    norm = optax.tree.norm(jax.grad(loss)([x.value for x in model.trainable_variables]))
    fit_model(model, batch_size=16, callbacks=[odk.RateLogger(), keras.callbacks.CSVLogger(file)])
    (row,) = csv.DictReader(file.read_text().splitlines())
    assert float(row["grad_norm"]) == pytest.approx(float(norm), rel=0.01)
    rate = float(RATE(int(model.optimizer.iterations)))
    logged = [float(row[f"lr_depth_{depth}"]) for depth in (1, 2, 3)]
    assert logged == pytest.approx([rate / 4, rate / 2, rate], rel=1e-3)
