"""The steps of both optimizers, in `fit`."""

import inspect

import keras
import numpy as np
import optax
import pytest
from keras import layers, optimizers

import optax_discriminative as od
from optax_discriminative import keras as odk
from tests.helpers import assert_close, assert_equal
from tests.with_keras.models import X, Y, fit_model, get_values, make_transfer_model, seed_weights

WRAPPERS = ("LossScaleOptimizer", "MultiOptimizer", "Optimizer")
UNSUPPORTED = ("Ftrl",)
SHIPPED = [
    name
    for name, case in inspect.getmembers(optimizers, inspect.isclass)
    if issubclass(case, keras.Optimizer) and name not in WRAPPERS + UNSUPPORTED
]
FACTORS = [0.25 * 0.5] * 2 + [0.5 * 3.0] * 2 + [1.0] * 2
BOTH = {
    "Layerwise": lambda model, rate, **base: odk.Layerwise(
        model, optimizers.SGD(rate, momentum=0.5, **base), layer_decay=0.5
    ),
    "Finetune": lambda model, rate, **base: odk.Finetune(
        model, rate, direction=optax.trace(0.5), layer_decay=0.5, **base
    ),
}


def set_lr_mults(model):
    """With a layer decay of 0.5, these give FACTORS."""
    model.get_layer("backbone").lr_mult = 3.0
    model.get_layer("backbone").get_layer("first").lr_mult = np.float32(0.5)
    return model


def apply_fixed_gradients(model, optimizer, steps):
    """The change of each weight under fixed gradients."""
    rng, start = np.random.default_rng(2), get_values(model)
    for _ in range(steps):
        grads = [keras.ops.array(rng.normal(size=x.shape), "float32") for x in model.weights]
        optimizer.apply(grads, model.trainable_variables)
    return [after - before for after, before in zip(get_values(model), start, strict=True)]


def scale_by_factors(steps):
    return [factor * step for factor, step in zip(FACTORS, steps, strict=True)]


@pytest.mark.parametrize("name", SHIPPED)
def test_layerwise_without_multipliers_equals_inner_optimizer(name):
    model, make = make_transfer_model(), lambda: getattr(optimizers, name)(0.01, weight_decay=0.1)
    assert_equal(
        fit_model(model, odk.Layerwise(model, make())), fit_model(make_transfer_model(), make())
    )


@pytest.mark.parametrize("name", SHIPPED)
def test_layerwise_scales_first_update(name):
    model, make = (
        set_lr_mults(make_transfer_model()),
        lambda: getattr(optimizers, name)(0.1, weight_decay=0.1),
    )
    scaled = apply_fixed_gradients(model, odk.Layerwise(model, make(), layer_decay=0.5), 1)
    assert_close(
        scaled, scale_by_factors(apply_fixed_gradients(make_transfer_model(), make(), 1)), atol=1e-6
    )


@pytest.mark.parametrize("name", sorted(set(SHIPPED) - {"Adafactor", "AdamW", "Lamb", "Muon"}))
def test_layerwise_scales_later_updates(name):
    """The steps of those four depend on the weights, which differ after the first."""
    model, make = set_lr_mults(make_transfer_model()), lambda: getattr(optimizers, name)(0.1)
    scaled = apply_fixed_gradients(model, odk.Layerwise(model, make(), layer_decay=0.5), 10)
    assert_close(
        scaled,
        scale_by_factors(apply_fixed_gradients(make_transfer_model(), make(), 10)),
        atol=1e-5,
    )


@pytest.mark.parametrize("inner", ["ftrl", optimizers.Ftrl(0.1)])
def test_layerwise_raises_for_ftrl(inner):
    with pytest.raises(TypeError, match="Use Adagrad"):
        odk.Layerwise(set_lr_mults(make_transfer_model()), inner)


def test_layerwise_loads_saved_ftrl():
    config = odk.Layerwise(make_transfer_model(), "sgd").get_config()
    config["optimizer"] = keras.saving.serialize_keras_object(optimizers.Ftrl(0.1))
    assert isinstance(odk.Layerwise.from_config(config).inner_optimizer, optimizers.Ftrl)


def test_layerwise_scales_multi_optimizer():
    def make():
        by_path = {".*bias": optimizers.SGD(0.1)}
        return optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.Adam(0.1), by_path))

    model = set_lr_mults(make_transfer_model())
    scaled = apply_fixed_gradients(model, odk.Layerwise(model, make(), layer_decay=0.5), 2)
    assert_close(
        scaled, scale_by_factors(apply_fixed_gradients(make_transfer_model(), make(), 2)), atol=1e-6
    )


def test_layerwise_accumulates_small_updates():
    """Scaling the difference of two float32 weights must not lose a step of 1e-6 of their size."""

    def changed(make):
        layer = layers.Dense(
            1, use_bias=False, kernel_initializer=keras.initializers.Constant(0.02)
        )
        model = keras.Sequential([keras.Input((1,)), layer])
        layer.lr_mult = 0.01
        model.compile(make(model), lambda _, predicted: predicted, steps_per_execution=100)
        model.fit(np.ones((3000, 1)), np.ones((3000, 1)), batch_size=1, verbose=0)
        return 0.02 - get_values(model)[0].item()

    for make in (
        lambda m: odk.Layerwise(m, optimizers.Adam(1e-5)),
        lambda m: odk.Finetune(m, 1e-5),
    ):
        assert changed(make) == pytest.approx(3000 * 1e-7, rel=0.01)


def test_layerwise_with_optax_matches_numpy_reference():
    model = set_lr_mults(make_transfer_model())
    optimizer = odk.Layerwise(model, optax.sgd(0.1, momentum=0.5), layer_decay=0.5)
    optimizer.learning_rate = 2.0
    rng, shapes = np.random.default_rng(2), [x.shape for x in model.weights]
    first, second = ([rng.normal(size=shape) for shape in shapes] for _ in range(2))
    expected = [-0.2 * (1.5 * a + b) for a, b in zip(first, second, strict=True)]
    assert_close(apply_fixed_gradients(model, optimizer, 2), scale_by_factors(expected))


def test_layerwise_lars_includes_frozen_layers():
    model = make_transfer_model()
    model.get_layer("backbone").get_layer("first").trainable = False
    start = get_values(model)
    after = fit_model(model, odk.Layerwise(model, od.lars(1.0, lr_mults={"first": 2, "/fc": 0})))
    changed = [not np.array_equal(a, b) for a, b in zip(start, after, strict=True)]
    assert changed == [False, False, True, True, False, False]


def test_finetune_equals_keras_adamw():
    model, rate = make_transfer_model(), optimizers.schedules.CosineDecay(0.01, 20)
    actual = odk.Finetune(model, rate, weight_decay=0.1, eps=1e-12, clip_norm=0.5)
    expected = optimizers.AdamW(rate, weight_decay=0.1, epsilon=1e-12, global_clipnorm=0.5)
    expected.exclude_from_weight_decay(var_names=["bias"])
    assert_close(
        fit_model(model, actual, 4), fit_model(make_transfer_model(), expected, 4), atol=1e-5
    )


def test_finetune_multiplies_lr_mult_with_rules_and_schedules():
    model = set_lr_mults(make_transfer_model())
    lr_mults = {"backbone": optimizers.schedules.ExponentialDecay(2.0, 1, 1.0), "/fc": 2.0}
    scaled = apply_fixed_gradients(
        model, odk.Finetune(model, 0.05, layer_decay=0.5, lr_mults=lr_mults), 3
    )
    plain = make_transfer_model()
    assert_close(
        scaled,
        scale_by_factors(apply_fixed_gradients(plain, odk.Finetune(plain, 0.1), 3)),
        atol=1e-6,
    )


def test_frozen_layers_keep_their_depths():
    blocks = [layers.Dense(4, name=f"block_{i}") for i in range(4)]
    model = seed_weights(
        keras.Sequential([keras.Input((4,)), *blocks, layers.Dense(2, name="head")])
    )
    blocks[1].trainable = blocks[2].trainable = False
    rates = odk.Finetune(model, 1.0, layer_decay=0.5).layer_rates()
    assert list(rates.values()) == pytest.approx([1 / 16, 0, 0, 1 / 2, 1], rel=1e-4)
    blocks[0].trainable, blocks[1].trainable = False, True
    rates = odk.Finetune(model, 1.0, frozen="block_[:1]").layer_rates()
    assert list(rates.values()) == pytest.approx([0, 1, 0, 1, 1], rel=1e-4)


@pytest.mark.parametrize("case", BOTH)
def test_optimizer_supports_clipping_accumulation_and_averaging(case):
    """Two micro-batches are averaged and clipped, and the average of the weights is scaled."""
    model, rng = set_lr_mults(make_transfer_model()), np.random.default_rng(2)
    options = {"gradient_accumulation_steps": 2, "use_ema": True, "ema_momentum": 0.5}
    optimizer, start = BOTH[case](model, 0.1, clipvalue=0.3, **options), get_values(model)
    first, second = ([rng.normal(size=x.shape) for x in start] for _ in range(2))
    step = [-0.1 * np.clip((a + b) / 2, -0.3, 0.3) for a, b in zip(first, second, strict=True)]
    assert_close(apply_fixed_gradients(model, optimizer, 2), scale_by_factors(step))

    plain = make_transfer_model()
    reference = optimizers.SGD(0.1, momentum=0.5, clipvalue=0.3, **options)
    model = set_lr_mults(make_transfer_model())
    optimizer = BOTH[case](model, 0.1, clipvalue=0.3, **options)
    for trained_model, model_optimizer in ((plain, reference), (model, optimizer)):
        apply_fixed_gradients(trained_model, model_optimizer, 5)
        model_optimizer.finalize_variable_values(trained_model.trainable_variables)
    actual, expected = (
        [a - b for a, b in zip(get_values(m), start, strict=True)] for m in (model, plain)
    )
    assert_close(actual, scale_by_factors(expected))


def test_finetune_accumulate_counts_updates():
    split, full, rate = (
        make_transfer_model(),
        make_transfer_model(),
        optax.linear_schedule(0.1, 0.0, 4),
    )
    actual = fit_model(split, odk.Finetune(split, rate, accumulate=2), 2, batch_size=4)
    assert_close(actual, fit_model(full, odk.Finetune(full, rate), 2, batch_size=8), atol=1e-5)


@pytest.mark.parametrize("case", BOTH)
def test_constraints_apply_after_scaled_update(case):
    model = set_lr_mults(make_transfer_model(kernel_constraint=keras.constraints.UnitNorm()))
    kernel = fit_model(model, BOTH[case](model, 0.1))[0]
    np.testing.assert_allclose(np.linalg.norm(kernel, axis=0), 1, atol=1e-5)


@pytest.mark.parametrize("case", BOTH)
def test_callbacks_set_and_log_learning_rate(case):
    model = make_transfer_model()
    model.compile(BOTH[case](model, 0.1), "mse")
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
        keras.callbacks.ReduceLROnPlateau("loss", 0.1, patience=0, min_delta=1e9),
    ]
    logged = model.fit(X, Y, epochs=3, verbose=0, callbacks=callbacks).history["learning_rate"]
    np.testing.assert_allclose(logged, [0.05, 0.025, 0.00125], rtol=1e-5)
    rates = model.optimizer.layer_rates()
    assert rates["backbone/fc"] == pytest.approx(rates["fc"] / 2)

    initial = make_transfer_model()
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: 0.01)
    model = make_transfer_model()
    expected = fit_model(initial, BOTH[case](initial, 0.01))
    assert_close(fit_model(model, BOTH[case](model, 0.5), callbacks=[scheduler]), expected)


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
@pytest.mark.parametrize("case", BOTH)
def test_mixed_precision_matches_float32(case, policy):
    def run():
        model = set_lr_mults(make_transfer_model())
        optimizer = BOTH[case](model, 0.1, use_ema=True, ema_momentum=0.5)
        swap = keras.callbacks.SwapEMAWeights(swap_on_epoch=True)
        return model, fit_model(model, optimizer, callbacks=[swap])

    _, expected = run()
    keras.config.set_dtype_policy(policy)
    model, actual = run()
    assert isinstance(model.optimizer, optimizers.LossScaleOptimizer) == (policy == "mixed_float16")
    assert_close(actual, expected, rtol=0, atol=5e-3)
    assert (
        max(
            abs(a - b).max() for a, b in zip(actual, get_values(make_transfer_model()), strict=True)
        )
        > 0.05
    )


@pytest.mark.parametrize("case", BOTH)
def test_fp8_scales_are_overwritten_as_in_keras(case):
    def run(make):
        model = make_transfer_model()
        model.get_layer("fc").lr_mult = 0.1
        model.get_layer("fc").quantize("float8")
        fit_model(model, make(model), batch_size=16)
        return [x.numpy() for x in model.weights if x.overwrite_with_gradient]

    expected = run(lambda model: optimizers.SGD(0.1))
    assert len(expected) == 6
    assert_close(run(lambda model: BOTH[case](model, 0.1)), expected)


def test_lora_adapters_use_their_multipliers():
    model = make_transfer_model()
    model.get_layer("backbone").get_layer("first").enable_lora(2)
    optimizer = odk.Finetune(model, 0.1, layer_decay=0.5, lr_mults={"lora_kernel_b": 16})
    rates = {row.path: row.lr for row in optimizer.describe().rows if "first" in row.path}
    assert rates == pytest.approx(
        {
            "backbone/first/kernel": 0,
            "backbone/first/bias": 0.025,
            "backbone/first/lora_kernel_a": 0.025,
            "backbone/first/lora_kernel_b": 0.4,
        },
        rel=1e-4,
    )
    fit_model(model, optimizer, batch_size=16)
    changed = abs(model.get_layer("backbone").get_layer("first").lora_kernel_b.numpy())
    np.testing.assert_allclose(changed, 0.4, rtol=1e-3)


@pytest.mark.parametrize("case", BOTH)
def test_optimizer_trains_second_stage(case):
    model = make_transfer_model()
    start, backbone = get_values(model), model.get_layer("backbone")
    backbone.trainable = False
    first = BOTH[case](model, 0.1)
    assert_equal(fit_model(model, first)[:4], start[:4])
    backbone.trainable = True
    backbone.get_layer("first").trainable = model.get_layer("fc").trainable = False
    with pytest.raises(ValueError, match="change of `trainable`"):
        fit_model(model, first)
    model = make_transfer_model()
    model.get_layer("backbone").trainable = False
    fit_model(model, BOTH[case](model, 0.1))
    model.get_layer("backbone").trainable = True
    assert not np.array_equal(fit_model(model, BOTH[case](model, 0.1))[0], start[0])


def make_data_parallel(devices):
    return keras.distribution.DataParallel(devices=devices)


def make_model_parallel(devices):
    mesh = keras.distribution.DeviceMesh((1, 2), ("batch", "model"), devices)
    layouts = keras.distribution.LayoutMap(mesh)
    layouts[".*first/kernel"] = (None, "model")
    return keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch")


@pytest.mark.parametrize("distribution", [make_data_parallel, make_model_parallel])
@pytest.mark.parametrize("case", [*BOTH, "lars"])
def test_fit_on_two_devices_equals_one(case, distribution):
    def run():
        model = set_lr_mults(make_transfer_model())
        optimizer = BOTH[case](model, 0.1) if case in BOTH else odk.Layerwise(model, od.lars(1.0))
        return optimizer, fit_model(model, optimizer)

    _, expected = run()
    with distribution(keras.distribution.list_devices()[:2]).scope():
        optimizer, actual = run()
    assert_close(actual, expected)
    moments = [x.value for x in optimizer.variables if x.shape == (4, 4)]
    first = (4, 2) if distribution is make_model_parallel else (4, 4)
    assert [x.addressable_data(0).shape for x in moments] == [first, (4, 4)]
    assert all(len(x.sharding.device_set) == 2 for x in moments)


def test_decay_to_initial_uses_weights_at_first_fit():
    model, plain = make_transfer_model(), make_transfer_model()
    options = {"direction": optax.identity(), "weight_decay": 3.0, "decay_to": "initial"}
    model.compile(odk.Finetune(model, 0.1, **options), "mse")
    start = [w + 0.5 for w in get_values(model)]
    model.set_weights(start)
    expected = start
    plain.compile(keras.optimizers.SGD(0.1), "mse")
    for _ in range(3):
        plain.set_weights(expected)
        rows = zip(fit_model(plain, batch_size=16), expected, start, strict=True)
        expected = [changed - 0.3 * (w.ndim == 2) * (w - w0) for changed, w, w0 in rows]
    assert_close(fit_model(model, epochs=3, batch_size=16), expected)


@pytest.mark.parametrize(
    "make", [lambda m: odk.Finetune(m, 0.1), lambda m: odk.Layerwise(m, od.lars(1.0))]
)
def test_optimizer_builds_large_weight_under_distribution(make):
    """From 250 MiB over all devices on, Keras jits a variable's initializer."""
    with keras.distribution.DataParallel().scope():
        rows = 1 + 250 * 2**20 // (4 * 256 * len(keras.distribution.list_devices()))
        table = layers.Embedding(rows, 256, embeddings_initializer="zeros")
        model = keras.Sequential([keras.Input((1,), dtype="int32"), table])
        (optimizer := make(model)).build(model.trainable_variables)
    assert any(x.shape == (rows, 256) for x in optimizer.variables)


SIXTEEN_BITS = {
    "Adam": lambda m: odk.Layerwise(
        m, optimizers.AdamW(1e-4, 0.1, use_ema=True, ema_momentum=0.999)
    ),
    "SGD": lambda m: odk.Layerwise(m, optimizers.SGD(1e-5, momentum=0.9)),
    "lamb": lambda m: odk.Layerwise(m, od.lamb(1e-4)),
    "Finetune": lambda m: odk.Finetune(m, 1e-4, use_ema=True, ema_momentum=0.999),
}


@pytest.mark.parametrize(
    ("dtype", "lr_mult"), [("bfloat16", 0.25), ("bfloat16", 4), ("float16", 1)]
)
@pytest.mark.parametrize("case", SIXTEEN_BITS)
def test_16_bit_weights_and_average_match_float32(case, dtype, lr_mult):
    def changed(dtype):
        layer = layers.Dense(1, use_bias=False, kernel_initializer="ones", dtype=dtype)
        model, data = keras.Sequential([keras.Input((1,)), layer]), np.ones((200, 1))
        layer.lr_mult = lr_mult
        model.compile(SIXTEEN_BITS[case](model), lambda _, y: y, steps_per_execution=100)
        swap = [] if case in ("SGD", "lamb") else [keras.callbacks.SwapEMAWeights()]
        model.fit(data, data, 1, 10, 0, swap, validation_data=(data[:1], data[:1]))
        return 1 - get_values(model)[0].item()

    assert changed(dtype) == pytest.approx(expected := changed("float32"), abs=2**-8)
    assert expected > 0.02


@pytest.mark.parametrize("case", BOTH)
def test_second_fit_continues_average(case):
    model = make_transfer_model()
    first = fit_model(model, BOTH[case](model, 0.1, use_ema=True, ema_momentum=0.5))
    assert not np.array_equal(fit_model(model)[0], first[0])


MAKERS = {
    "Finetune": lambda m, **more: odk.Finetune(m, 0.1, direction=optax.identity(), **more),
    "Layerwise": lambda m, **more: odk.Layerwise(m, optimizers.SGD(0.1), **more),
    "Layerwise of Optax": lambda m, **more: odk.Layerwise(m, optax.sgd(0.1), **more),
}


@pytest.mark.parametrize("case", MAKERS)
def test_optimizer_applies_head_mult_and_windows(case):
    model, plain = make_transfer_model(), make_transfer_model()
    optimizer = MAKERS[case](model, head_mult=3, windows=od.gradual_unfreeze(2))
    reference = optimizers.SGD(0.1)
    for step in range(5):
        factors = np.repeat([step >= 4, step >= 2, 3], 2)
        expected = [
            k * x for k, x in zip(factors, apply_fixed_gradients(plain, reference, 1), strict=True)
        ]
        assert_close(apply_fixed_gradients(model, optimizer, 1), expected)


def test_head_mult_excludes_norms_and_raises_without_head():
    inputs = keras.Input((4,))
    x = layers.Dense(4)(inputs)
    for _ in range(2):
        x += layers.Dense(4)(layers.Dense(4)(x))
    normed = layers.LayerNormalization(name="final")(x)
    model = keras.Model(inputs, [layers.Dense(4, name=name)(normed) for name in "ab"])
    rates = odk.Finetune(model, 1.0, head_mult=10).layer_rates()
    assert {name for name, rate in rates.items() if rate > 1} == {"a", "b"}
    for end in x, normed:
        with pytest.raises(ValueError, match="finds no head"):
            odk.Layerwise(keras.Model(inputs, end), "sgd", head_mult=10)


@pytest.mark.parametrize("case", MAKERS)
def test_skip_nonfinite_skips_limited_consecutive_batches(case):
    def after(order):
        model, bad = make_transfer_model(), np.full_like(X[:4], np.nan)
        model.compile(MAKERS[case](model, skip_nonfinite=2, layer_decay=0.5), "mse")
        x = np.concatenate([bad if is_bad else X[:4] for is_bad in order])
        model.fit(x, np.tile(Y[:4], (len(order), 1)), 4, verbose=0, shuffle=False)
        return get_values(model), int(model.optimizer.iterations)

    assert_equal(after([0, 1, 1, 0, 1, 1, 0]), after([0, 0, 0]))
    assert np.isnan(after([0, 1, 1, 1])[0][0]).all()
