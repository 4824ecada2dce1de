"""Each recipe in docs/recipes.md against what its source does, worked out here in NumPy."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.linalg import norm

import optax_discriminative as od
from tests.helpers import (
    ROOT,
    assert_close,
    assert_equal,
    collect_updates,
    fill_like,
    flatten_paths,
    make_abstract_tree,
    make_vit,
    make_vit_shapes,
    sample_gradients,
    sample_like,
    train_steps,
    train_unfused,
)
from tests.manual import run_page

NAMES = ["patch_embed", *(f"blocks/{i}" for i in range(12)), "head"]
STEP, DEPTH = np.arange(800)[:, None], np.arange(14)[None, :]
RATE = 1e-3 * np.where(STEP < 100, STEP / 100, (1 + np.cos(np.pi * (STEP - 100) / 900)) / 2)
DECAY = 0.75 ** (13 - DEPTH)


@pytest.fixture(scope="module")
def recipes():
    return run_page(ROOT / "docs" / "recipes.md")


def measure_updates(tx, names):
    """With weights and gradients of 1, AdamW's step is its rate times `1 + weight_decay`."""
    params = fill_like(make_abstract_tree({f"{name}/kernel": (1, 1) for name in names}))
    steps = flatten_paths(collect_updates(tx, params, len(STEP))[0])
    return np.stack([steps[f"{name}/kernel"] for name in names], axis=1)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mae", RATE * DECAY * 1.05),
        ("fastai", np.tile([1e-5] * 7 + [1e-4] * 6 + [1e-3], (len(STEP), 1))),
        ("ulmfit", RATE / 2.6 ** (13 - DEPTH) * (STEP // 100 >= 13 - DEPTH)),
        ("probe_then_tune", RATE * np.where(DEPTH == 13, 1, np.clip((STEP - 199) / 50, 0, 1))),
        ("progressive", RATE * ((STEP // 50 <= DEPTH) | (DEPTH == 13))),
    ],
)
def test_recipe_for_vit(recipes, name, expected):
    assert_close(measure_updates(recipes[name], NAMES), expected, rtol=1e-4, atol=0)


def test_recipe_for_convnext(recipes):
    groups = {f"downsample_layers/{i}": group for i, group in enumerate([0, 2, 3, 12])}
    for stage, blocks in enumerate([[1] * 3, [2] * 3, np.repeat(range(3, 12), 3), [12] * 3]):
        groups |= {f"stages/{stage}/{i}": group for i, group in enumerate(blocks)}
    groups |= {"norm": 13, "head": 13}
    expected = RATE * 0.8 ** (13 - np.array([*groups.values()]))
    assert_close(measure_updates(recipes["convnext"], groups), expected, rtol=1e-4, atol=0)


def test_recipe_for_lora_plus(recipes):
    model = recipes["model"]
    before = nnx.to_pure_dict(nnx.state(model))
    recipes["lora_plus"].update(model, fill_like(nnx.state(model, nnx.LoRAParam)))
    changes = jax.tree.map(lambda a, b: (a - b).mean(), before, nnx.to_pure_dict(nnx.state(model)))
    expected = {"kernel": 0, "bias": 0, "lora": {"lora_a": 1e-4, "lora_b": 16e-4}}
    assert_close(changes, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("rate", "reference"),
    [
        (0.1, lambda step: 0.1),
        (
            optax.polynomial_schedule(0.1, 0.01, 2, 8),
            lambda step: 0.01 + 0.09 * (1 - step / 8) ** 2,
        ),
    ],
)
@pytest.mark.parametrize(("name", "momentum"), [("paddle_sgd", 0.0), ("paddle_momentum", 0.9)])
def test_recipe_for_first_paddle_lars(recipes, rate, reference, name, momentum):
    start = sample_like(jnp.ones((4, 3)))
    grads, w, v = sample_gradients(start, 6), np.asarray(start, np.float64), 0.0
    for step, g in enumerate(np.asarray(grads, np.float64)):
        v = momentum * v + g
        w = w - reference(step) * norm(w) / (norm(g) + 0.3 * norm(w)) * v
    assert_close(train_steps(recipes[name](rate, k=0.3), start, grads)[0], w)


TABLES = {f"blocks/{i}/attn/relative_position_bias_table": (9, 2) for i in range(12)}
SCALES = {f"blocks/{i}/ls1/gamma": (8,) for i in range(12)}
VIT = sample_like(
    make_abstract_tree(make_vit_shapes(12) | TABLES | SCALES | {"mask_token": (1, 8)})
)
TOKENS = ("cls_token", "mask_token", "pos_embed")


def run_reference_adamw(params, grads, rate, shrink, b2=0.999, clock=0):
    """Each step is `rate(name, t)` times Adam's, and takes `shrink(name, w, t)` of each weight."""
    result = {}
    for name, w in flatten_paths(params).items():
        w, m, v = np.asarray(w, np.float64), 0.0, 0.0
        for n, tree in enumerate(grads, start=1):
            g, t = np.asarray(flatten_paths(tree)[name], np.float64), clock + n - 1
            m, v = 0.9 * m + 0.1 * g, b2 * v + (1 - b2) * g**2
            adam = m / (1 - 0.9**n) / (np.sqrt(v / (1 - b2**n)) + 1e-8)
            w = w * (1 - shrink(name, w, t)) - rate(name, t) * adam
        result[name] = w
    return result


def assert_follows(recipes, tx, rate, decay, params=VIT, **options):
    """Three steps from step 500, with zero gradients for half, so that weight decay shows alone."""
    grads = [
        jax.tree.map(lambda g: g * (np.arange(g.shape[-1]) % 2), g)
        for g in sample_gradients(params, 3)
    ]
    result = flatten_paths(
        train_unfused(tx, params, grads, recipes["from_weights"](tx, params, 500))
    )
    expected = run_reference_adamw(params, grads, rate, decay, clock=500, **options)
    assert_close(result, expected, rtol=3e-7, atol=2e-8)


def get_layer_index(name):
    if name.startswith((*TOKENS, "patch_embed")):
        return 0
    return int(name.split("/")[1]) + 1 if name.startswith("blocks") else 13


def test_recipe_for_mae_and_beit(recipes):
    def rate(name, t):
        return RATE[t, 0] * 0.75 ** (13 - get_layer_index(name))

    def decay(name, w, t):
        return 0 if w.ndim == 1 or name in TOKENS else 0.05 * rate(name, t)

    assert_follows(recipes, recipes["beit"](), rate, decay)
    shared = sample_like(make_abstract_tree({"rel_pos_bias/relative_position_bias_table": (9, 2)}))
    assert get_layer_index("rel_pos_bias/relative_position_bias_table") == 13
    assert_follows(recipes, recipes["beit"](shared_table=True), rate, decay, make_vit(12) | shared)
    assert_follows(recipes, recipes["mae"], rate, decay, make_vit(12))


def test_recipe_for_dinov2(recipes):
    def rate(name, t):
        return (
            RATE[t, 0] * 0.9 ** (13 - get_layer_index(name)) * (0.2 if "patch_embed" in name else 1)
        )

    def decay(name, w, t):
        exempt = name.endswith("/bias") or "norm" in name or "gamma" in name
        return 0 if exempt else rate(name, t) * (0.4 - 0.18 * (1 + np.cos(np.pi * t / 1000)))

    assert_follows(recipes, recipes["dinov2"], rate, decay)


@pytest.mark.parametrize(("floor", "cut_off"), [(0.1, 0.0), (0.0, 0.1), (0.2, 0.1), (0.05, 0.1)])
def test_recipe_for_timm(recipes, floor, cut_off):
    def rate(name, t):
        scale = max(
            floor, 0.75 ** (13 - (12 if name.startswith("norm") else get_layer_index(name)))
        )
        return 0 if scale < cut_off else RATE[t, 0] * scale

    def decay(name, w, t):
        return 0 if w.ndim == 1 or name in TOKENS else 0.05 * rate(name, t)

    assert_follows(recipes, recipes["timm"](floor, cut_off), rate, decay, make_vit(12))


def decay_linearly(step):
    return 1 - step / 1000


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"wd_mults": [("head/.*", 100.0), (".*/up/bias", 0.0), (".*/(kernel|bias)", 2.0)]},
        {"lr_mults": [("head/bias", 0.1), ("head/.*", 0.5)]},
        {"schedule": [("head/.*", {}), (".*", None)]},
        {"schedule": [("blocks/0/.*", None), (".*", {})]},
    ],
)
def test_recipe_for_big_vision(recipes, config):
    def first(key, name, default, otherwise):
        return next(
            (x for regex, x in config.get(key, default) if re.fullmatch(regex, name)), otherwise
        )

    def shape(name, t):
        return 0 if first("schedule", name, [], {}) is None else decay_linearly(t)

    assert_follows(
        recipes,
        recipes["big_vision"](1e-3, decay_linearly, 1e-4, **config),
        lambda name, t: shape(name, t) * 1e-3 * first("lr_mults", name, [], 1),
        lambda name, w, t: shape(name, t) * 1e-4 * first("wd_mults", name, [(".*/kernel$", 1)], 0),
        make_vit(2),
    )


def test_recipe_for_composer_with_two_resumes(recipes):
    def shape(step):
        return 1 - step / 10

    tx, params = recipes["composer"](0.01, shape, 1e-3), make_vit(1)
    grads, state, result = sample_gradients(params, 6), tx.init(params), params
    for stage in range(3):
        result, state = train_steps(tx, result, grads[2 * stage : 2 * stage + 2], state)
        state = recipes["global_lr_scaling"](state, shape, 0.5, wd_pct=0.2)
    peaks = [0.01, 0.005, 0.0025]
    decays = [1e-3, 0.2 * peaks[1] * shape(2), 0.2 * peaks[2] * shape(4)]
    expected = run_reference_adamw(
        params,
        grads,
        lambda _, t: peaks[t // 2] * shape(t),
        lambda _, w, t: decays[t // 2] * shape(t),
        0.95,
    )
    assert_close(flatten_paths(result), expected)


def test_recipe_for_paddle_lars_momentum(recipes):
    params = sample_like({"kernel": jnp.ones((4, 3)), "bias": jnp.ones(3)})
    grads = [sample_like(params, seed, 1e-3) for seed in (1, 2, 3)]
    result = train_steps(recipes["paddle_lars"](2.0, 0.9), params, grads)[0]
    for name, start in params.items():
        w, v = np.asarray(start, np.float64), 0.0
        for g in (np.asarray(tree[name], np.float64) for tree in grads):
            v = 0.9 * v + 2.0 * 0.001 * norm(w) / (norm(g) + 5e-4 * norm(w)) * (g + 5e-4 * w)
            w = w - v
        assert_close(result[name], w)


def test_recipe_for_paddle_lars_without_decay_equals_momentum(recipes):
    params, tx = make_vit(1), recipes["paddle_lars"](0.1, 0.9, lars_weight_decay=0.0)
    assert_close(train_steps(tx, params)[0], train_steps(optax.sgd(0.1, 0.9), params)[0])


def test_recipe_for_new_token_rows(recipes):
    params = sample_like(
        {"embed": jnp.ones((1002, 4)), "blocks": jnp.ones((4, 4)), "head": jnp.ones((4, 2))}
    )
    result, state = train_steps(recipes["new_tokens"], params)
    rows = run_reference_adamw(params, sample_gradients(params, 3), lambda *_: 1e-3, lambda *_: 0)[
        "embed"
    ][1000:]
    assert_close(result["embed"][1000:], rows)
    assert_equal(
        result | {"embed": result["embed"][:1000]}, params | {"embed": params["embed"][:1000]}
    )
    assert {x.shape for x in jax.tree.leaves(state)} == {(), (2, 4)}


def test_recipe_for_frozen_tower(recipes):
    params = {"image": make_vit(1), "text": make_vit(1, seed=1)}
    grads = sample_gradients(params, 3)
    alone = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(recipes["schedule"], weight_decay=0.05, mask=od.weight_decay_mask()),
    )
    expected = params | {"text": train_steps(alone, params["text"], [g["text"] for g in grads])[0]}
    assert_close(
        train_steps(recipes["locked_image"], params, grads)[0], expected, rtol=3e-7, atol=2e-8
    )


def test_recipe_for_mup(recipes):
    def width(name):
        return 4 if name.startswith("blocks") and name.endswith("kernel") else 1

    def rate(name, t):
        return RATE[t, 0] / width(name)

    def decay(name, w, t):
        return rate(name, t) * 0.05 * width(name) * name.endswith("kernel")

    assert_follows(recipes, recipes["mup"](4), rate, decay, make_vit(2))


def test_recipe_for_second_stage():
    params, second = make_vit(1), od.finetune(optax.linear_schedule(0.0, 0.3, 3))
    grads = sample_gradients(params, 6)
    result, state = train_steps(od.finetune(0.1), params, grads[:3])
    state = od.migrate_state(od.rescale(state, lr_scale=0.5), second, result)
    state = od.rescale(state, step=0, reset=True)
    expected = run_reference_adamw(
        params, grads, lambda _, t: 0.1 if t < 3 else 0.1 * (t - 3), lambda *_: 0
    )
    assert_close(
        flatten_paths(train_steps(second, result, grads[3:], state)[0]), expected, atol=1e-5
    )
