"""Fine-tunes a small model with the structure of openpi's pi0.5.

Two scanned Linen networks stand behind `nnx.bridge`, and the action expert runs in the second scan.
"""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import optax_discriminative as od
from benchmarks.flops import matmul_flops
from tests.helpers import assert_close, assert_equal, flatten_paths

LAYERS, IMAGE, TEXT, EXPERT, ACTION = 5, 12, 16, 8, 3
draw = np.random.default_rng(0).normal
BATCH = draw(size=(2, 4, 4, 3)), np.arange(6).reshape(2, 3), draw(size=(2, 2, ACTION))


def scan_block(block, name):
    axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
    return nn.scan(nn.remat(block), length=LAYERS, **axes)(name=name)


class ImageBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.Dense(IMAGE)(nn.gelu(nn.Dense(24)(nn.LayerNorm()(x)))), None


class Image(nn.Module):
    @nn.compact
    def __call__(self, pixels):
        x = nn.Conv(IMAGE, (2, 2), 2, name="embedding")(pixels).reshape(len(pixels), -1, IMAGE)
        x += self.param("pos_embedding", nn.initializers.normal(), (1, *x.shape[1:]))
        x, _ = scan_block(ImageBlock, "encoderblock")(x, None)
        return nn.Dense(TEXT, name="head")(nn.LayerNorm(name="encoder_norm")(x))


class TwoExperts(nn.Module):
    @nn.compact
    def __call__(self, streams, _):
        prefix, suffix = streams
        prefix += nn.Dense(TEXT, name="mlp")(jnp.tanh(nn.RMSNorm(name="norm")(prefix)))
        seen = nn.Dense(EXPERT, name="kv")(prefix.mean(1, keepdims=True))
        suffix += nn.Dense(EXPERT, name="mlp_1")(jnp.tanh(nn.RMSNorm(name="norm_1")(suffix) + seen))
        return (prefix, suffix), None


class Language(nn.Module):
    @nn.compact
    def __call__(self, patches, ids, suffix):
        prefix = jnp.concatenate([patches, nn.Embed(10, TEXT, name="embedder")(ids)], 1)
        (_, suffix), _ = scan_block(TwoExperts, "layers")((prefix, suffix), None)
        return nn.RMSNorm(name="final_norm_1")(suffix)


class Policy(nnx.Module):
    def __init__(self):
        rngs, (pixels, ids, _) = nnx.Rngs(0), BATCH
        img, llm = (nnx.bridge.ToNNX(module) for module in (Image(), Language()))
        img.lazy_init(pixels, rngs=rngs)
        llm.lazy_init(jnp.ones((2, 4, TEXT)), ids, jnp.ones((2, 2, EXPERT)), rngs=rngs)
        self.PaliGemma = nnx.Dict(img=img, llm=llm)
        self.action_in_proj = nnx.Linear(ACTION, EXPERT, rngs=rngs)
        self.time_mlp_in = nnx.Linear(EXPERT, EXPERT, rngs=rngs)
        self.time_mlp_out = nnx.Linear(EXPERT, EXPERT, rngs=rngs)
        self.action_out_proj = nnx.Linear(EXPERT, ACTION, rngs=rngs)

    def loss(self, pixels, ids, actions):
        time = self.time_mlp_out(jnp.tanh(self.time_mlp_in(jnp.linspace(0, 1, EXPERT))))
        suffix = self.action_in_proj(actions / 2) + time
        suffix = self.PaliGemma.llm(self.PaliGemma.img(pixels), ids, suffix)
        return jnp.mean((self.action_out_proj(suffix) - actions) ** 2)


@pytest.fixture(scope="module")
def split_model():
    return nnx.split(Policy(), nnx.Param, ...)


def make_optimizer():
    return od.finetune(
        1e-2,
        b2=0.95,
        clip_norm=1.0,
        lr_mults={"llm": 0.2, "llm/**/*_1": 1},  # The action expert's modules end in _1.
        frozen=["img", "embedder", "llm/layers/[:-2]"],
        ema=0.99,
    )


def make_step(split_model, tx, skip=True):
    def step(params, opt_state):
        loss_fn = od.skip_frozen(Policy.loss, tx) if skip else Policy.loss
        differentiated = nnx.value_and_grad(loss_fn, argnums=nnx.DiffState(0, nnx.Param))
        loss, grads = differentiated(nnx.merge(split_model[0], params, split_model[2]), *BATCH)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss, optax.tree.norm(grads)

    return jax.jit(step)


def get_reference_factor(path, x):
    if "/img/" in path or "embedder" in path:
        return np.zeros(x.shape, np.float32)
    factor = np.full(x.shape, 0.2 if "/llm/" in path and "_1/" not in path else 1, np.float32)
    if "/layers/" in path:
        factor[:-2] = 0
    return factor


def test_finetune_equals_reference_adam_with_factors_and_average(split_model):
    params = split_model[1]
    factors = [
        get_reference_factor(*leaf) for leaf in flatten_paths(nnx.to_pure_dict(params)).items()
    ]
    factors = jax.tree.unflatten(jax.tree.structure(params), factors)
    by_hand = optax.chain(
        optax.stateless(lambda g, _: jax.tree.map(lambda g, k: g * (k > 0), g, factors)),
        optax.clip_by_global_norm(1.0),
        optax.adam(1e-2, b2=0.95),
        optax.stateless(lambda u, _: jax.tree.map(jnp.multiply, u, factors)),
    )
    runs = []
    for tx, skip in (make_optimizer(), True), (by_hand, False):
        step, history = make_step(split_model, tx, skip), [(params, tx.init(params))]
        for _ in range(6):
            history.append(step(*history[-1][:2]))
        runs.append(history[1:])
    actual, expected = runs
    assert actual[-1][2] < 0.7 * actual[0][2]
    assert_close(actual[-1][0], expected[-1][0], atol=1e-4)
    is_changed = jax.tree.map(
        lambda a, b, k: (a != b)[k == 0].any(), actual[-1][0], params, factors
    )
    assert not any(jax.tree.leaves(is_changed))

    coefficients = 0.99 ** np.arange(6)[::-1]
    average = jax.tree.map(lambda *w: np.average(w, 0, coefficients), *(row[0] for row in expected))
    assert_close(
        od.averaged(actual[-1][1], actual[-1][0]), jax.tree.map(np.float32, average), atol=1e-4
    )


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_resume_equals_uninterrupted_run(split_model, tmp_path):
    step = make_step(split_model, tx := make_optimizer())
    halfway = step(split_model[1], tx.init(split_model[1]))[:2]
    handlers = {"train_state": ocp.PyTreeCheckpointHandler()}
    with ocp.CheckpointManager(tmp_path, item_handlers=handlers) as manager:
        manager.save(1, {"train_state": halfway})
        manager.wait_until_finished()
        template = jax.eval_shape(lambda: halfway)
        restored = manager.restore(1, items={"train_state": template})
    assert_equal(step(*restored["train_state"]), step(*halfway))


def test_skip_frozen_saves_flops(split_model):
    arguments = split_model[1], (tx := make_optimizer()).init(split_model[1])
    cheap, plain = (
        matmul_flops(make_step(split_model, tx, skip), *arguments) for skip in (True, False)
    )
    assert cheap < 0.6 * plain


def test_label_by_depth_equals_trace_depth(split_model):
    graph, params, rest = split_model
    traced = od.trace_depth(
        lambda params, *batch: nnx.merge(graph, params, rest).loss(*batch), params, *BATCH
    )
    assert_equal(od.label_by_depth()(params), traced)


def test_selectors_match_expected_parameters(split_model):
    def rates(**options):
        report = od.describe(od.finetune(1.0, **options), split_model[1])
        return {(row.path, row.layer): row.lr for row in report.rows if not row.frozen}

    slow_vit = rates(lr_mults={"img": 0.1})
    top_four = rates(
        frozen=["img/*embedding", "embedder", "encoderblock/[:-4]", "llm/layers/[:-4]"]
    )
    expert = rates(frozen=od.select("PaliGemma", exclude="llm/**/*_1"))
    decayed = rates(layer_decay=0.95)
    accumulated = rates(accumulate=4)
    assert slow_vit == pytest.approx({x: 0.1 if "/img/" in x[0] else 1 for x in accumulated})
    assert set(top_four) == {x for x in accumulated if x[1] != 0 and "embed" not in x[0]}
    assert set(expert) == {x for x in accumulated if re.search("^action|^time|llm/.*_1/", x[0])}
    assert decayed["action_out_proj/kernel", None] == pytest.approx(1)
    assert decayed["time_mlp_in/kernel", None] == pytest.approx(0.95**LAYERS)
