"""`muon` against its reference in NumPy, and which weights it takes for matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from optax.contrib import MuonDimensionNumbers

import optax_discriminative as od
from tests.helpers import (
    add_prefix,
    assert_close,
    compute_update,
    flatten_paths,
    make_abstract_tree,
    make_dense_shapes,
    make_norm_shapes,
    make_small_vit,
    make_train_step,
    nest_paths,
    optimized_jit,
    sample_gradients,
    sample_like,
    stack_blocks,
    train_steps,
)

WIDTH = 12


def orthogonalize_reference(x):
    x = x / (np.linalg.norm(x) + 1e-8)
    u, s, vt = np.linalg.svd(x, full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return u * s @ vt * 0.2 * max(x.shape) ** 0.5


def run_reference_muon(w, grads, rate, decay, beta=0.95):
    w, mu = np.float64(w), 0.0
    for t, g in enumerate(np.float64(grads), 1):
        mu = beta * mu + (1 - beta) * g
        ahead = beta * mu / (1 - beta ** (t + 1)) + (1 - beta) * g / (1 - beta**t)
        w = w - rate * (orthogonalize_reference(ahead) + decay * w)
    return w


@pytest.mark.parametrize("layout", [lambda x: x, stack_blocks, lambda x: stack_blocks(x, 1)])
def test_muon_matches_reference_for_matrices_and_adamw_otherwise(layout):
    params, options = make_small_vit(), {"weight_decay": 0.1, "layer_decay": 0.5, "b2": 0.9}
    grads = sample_gradients(params, 3)
    expected = flatten_paths(train_steps(od.finetune(0.1, **options), params, grads)[0])
    for path in [path for path in expected if "blocks" in path and "kernel" in path]:
        rate = 0.1 * 0.5 ** (3 - int(path.split("/")[1]))
        expected[path] = run_reference_muon(
            flatten_paths(params)[path], [flatten_paths(g)[path] for g in grads], rate, 0.1
        )
    result = train_steps(od.muon(0.1, **options), layout(params), map(layout, grads))[0]
    assert_close(result, layout(nest_paths(expected)), atol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_muon_matches_reference_over_many_steps(dtype):
    rng = np.random.default_rng(0)
    start = jnp.asarray(rng.uniform(0.25, 0.5, (4, 6)), dtype)
    grads = np.float32(rng.normal(size=(4, 6)) + rng.normal(size=(3000, 4, 6)))
    tx = od.muon(1e-4, weight_decay=0.1, matrices={"**": MuonDimensionNumbers()})
    run = optimized_jit(
        lambda w: jax.lax.scan(
            lambda current, g: (make_train_step(tx)(*current, g), None), (w, tx.init(w)), grads
        )
    )
    expected = run_reference_muon(start, grads, 1e-4, 0.1)
    assert_close(run(start)[0][0], expected, rtol=1e-4 if dtype == jnp.float32 else 2**-8)


# A block's weights, each with the axes of its one side and those along which matrices lie, or None.
FLAX = {
    "attn/query/kernel": ((WIDTH, 2, 4), (0,), ()),
    "attn/out/kernel": ((2, 4, WIDTH), (2,), ()),
    "attn/query/bias": ((2, 4), None, ()),
}
GEMMA = {
    "attn/q_einsum/w": ((2, WIDTH, 4), (1,), ()),
    "attn/kv_einsum/w": ((2, 2, WIDTH, 4), (2,), (0,)),
    "attn/attn_vec_einsum/w": ((2, 4, WIDTH), (2,), ()),
    "mlp/gating_einsum": ((2, WIDTH, 16), (1,), (0,)),
}
TUNIX = {
    "attn/k_proj/w": ((WIDTH, 1, WIDTH), (0,), ()),
    "attn/o_proj/w": ((2, WIDTH, WIDTH), (2,), ()),
    "attn/q_proj/w_lora_a": ((WIDTH, 2), (0,), ()),
    "attn/q_proj/w_lora_b": ((2, 3, 4), (0,), ()),
    "mlp/gate_proj/kernel": ((WIDTH, 16), (0,), ()),
}
EXPERTS = {
    "MoeBlock_0/gate/kernel": ((WIDTH, 3), None, ()),
    "MoeBlock_0/wi_0": ((3, WIDTH, 16), (1,), (0,)),
    "shared/gate/kernel": ((WIDTH, 16), (0,), ()),
    "mlp/router/kernel": ((WIDTH, 3), None, ()),
    "mlp/up_proj": ((3, WIDTH, 16), (1,), (0,)),
    "sparse/gate/weight": ((3, WIDTH), None, ()),
    "sparse/experts/0/gate/weight": ((16, WIDTH), (0,), ()),
}
CONVOLUTIONS = {
    "Conv_0/kernel": ((3, 3, 4, WIDTH), (3,), ()),
    "Conv_1/kernel": ((3, 3, 1, WIDTH), None, ()),
    "shortcut/weight": ((WIDTH, 4, 3, 3), (0,), ()),
    "conv_dw/weight": ((WIDTH, 1, 3, 3), None, ()),
    "conv1d/kernel": ((3, 4, WIDTH), (2,), ()),
    "relative_attention_bias/embedding": ((5, 2), None, ()),
}


def make_model(shapes):
    layer = shapes | make_norm_shapes("norm", WIDTH)
    ends = {"embed/embedding": (20, WIDTH)} | make_dense_shapes("head", WIDTH, 5)
    return sample_like(
        make_abstract_tree(ends | add_prefix("blocks/0", layer) | add_prefix("blocks/1", layer))
    )


@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.parametrize("cases", [FLAX, GEMMA, TUNIX, EXPERTS, CONVOLUTIONS])
def test_muon_reshapes_each_weight_type_to_matrices(cases, scanned):
    params = make_model({name: shape for name, (shape, *_) in cases.items()})
    expected = flatten_paths(compute_update(od.finetune(1.0), params, params))
    for path, g in flatten_paths(params).items():
        _, side, apart = cases.get(path.split("/", 2)[-1], (None, None, ()))
        if side:
            front = np.moveaxis(np.float64(g), (*apart, *side), range(len(apart) + 1))
            matrices = front.reshape(g.shape[apart[0]] if apart else 1, g.shape[side[0]], -1)
            steps = -np.reshape([orthogonalize_reference(x) for x in matrices], front.shape)
            expected[path] = np.moveaxis(steps, range(len(apart) + 1), (*apart, *side))
    layout, stacked = (
        ((lambda x: stack_blocks(x, 1)), {"blocks": 1}) if scanned else (lambda x: x, None)
    )
    steps = compute_update(od.muon(1.0, stacked=stacked), layout(params), layout(params))
    assert_close(steps, layout(nest_paths(expected)), atol=1e-4)


def find_matrix_paths(tx, params):
    return {row.path.split("/", 2)[-1] for row in od.describe(tx, params).rows if row.muon}


def test_muon_raises_for_ambiguous_axes_unless_rules_resolve_them():
    params = make_model(
        {"mixer/kernel": (3, 4, 5), "mixer/bias": (4, 5)} | make_dense_shapes("fc", WIDTH, WIDTH)
    )
    with pytest.raises(ValueError, match=r"'blocks/0/mixer/kernel'.*\(3, 4, 5\).*matrices="):
        od.muon(0.1).init(params)
    rules = {"mixer": MuonDimensionNumbers(0, (1, 2)), "fc": False, "head": MuonDimensionNumbers()}
    assert find_matrix_paths(od.muon(0.1, matrices=rules), params) == {"mixer/kernel", "kernel"}
    scanned = stack_blocks(params, 1)
    step = compute_update(od.muon(1.0, matrices=rules, stacked={"blocks": 1}), scanned, scanned)
    expected = -orthogonalize_reference(
        np.reshape(params["blocks"]["1"]["mixer"]["kernel"], (3, 20))
    )
    assert_close(step["blocks"]["mixer"]["kernel"][:, 1].reshape(3, 20), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "params", "message"),
    [
        ({"matrices": {"up": True}}, make_small_vit(), "MuonDimensionNumbers or False"),
        (
            {"matrices": {"up": MuonDimensionNumbers(1, 2)}},
            stack_blocks(make_small_vit()),
            "no layer axis",
        ),
        ({"matrices": {"blocks/0": False}}, stack_blocks(make_small_vit()), "one rule"),
        ({"momentum": 1.0}, make_small_vit(), "`momentum`"),
        (
            {},
            make_abstract_tree({"embed/embedding": (9, 8)} | make_dense_shapes("head")),
            "would be AdamW",
        ),
    ],
)
def test_muon_invalid_arguments_raise(options, params, message):
    with pytest.raises((TypeError, ValueError), match=message):
        od.muon(0.1, **options).init(params)


def test_muon_is_reported_by_describe_in_chain():
    params, options = stack_blocks(make_small_vit()), {"layer_decay": 0.5, "weight_decay": 0.1}
    expected = [
        (r.lr, r.weight_decay) for r in od.describe(od.finetune(0.1, **options), params).rows
    ]
    tx = od.muon(0.1, **options)
    for same in tx, optax.apply_if_finite(tx, 3):
        report = od.describe(same, params)
        assert_close([(row.lr, row.weight_decay) for row in report.rows], expected, rtol=1e-3)
        assert {row.path for row in report.rows if row.muon} == {
            "blocks/up/kernel",
            "blocks/down/kernel",
        }
        assert "Muon" in str(report) and "2 of 3 arrays" in str(report) and not report.warnings


def test_muon_migrates_between_frozen_masks_and_from_adam():
    params = stack_blocks(make_small_vit())
    first, second = od.muon(0.1, frozen="blocks/[:2]"), od.muon(0.1)
    params, state = train_steps(first, params)
    migrated = od.migrate_state(state, second, params)
    before, after = (
        compute_next_update(*x, params)["blocks"] for x in ((first, state), (second, migrated))
    )
    assert_close(*(jax.tree.map(lambda x: x[2], steps) for steps in (before, after)))
    initial = compute_update(second, params, params)["blocks"]
    assert_close(*(jax.tree.map(lambda x: x[0], steps) for steps in (initial, after)), atol=1e-4)

    adam = od.finetune(0.1)
    state = train_steps(adam, params)[1]
    steps = compute_next_update(second, od.migrate_state(state, second, params), params)
    assert_close(steps["head"], compute_next_update(adam, state, params)["head"])


def compute_next_update(tx, state, params):
    return tx.update(params, state, params)[0]


class Tiny(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed, self.head = nnx.Embed(9, 8, rngs=rngs), nnx.Linear(8, 3, rngs=rngs)
        self.block_0, self.block_1 = (nnx.MultiHeadAttention(2, 8, rngs=rngs) for _ in range(2))


def test_muon_in_nnx_optimizer_equals_plain_tree():
    model, tx = Tiny(), od.muon(0.1, ema=0.9)
    params, optimizer = nnx.to_pure_dict(nnx.state(model)), nnx.Optimizer(model, tx, wrt=nnx.Param)
    grads = sample_like(nnx.state(model))
    nnx.jit(lambda m, o: o.update(m, grads))(model, optimizer)
    expected = train_steps(tx, params, [nnx.to_pure_dict(grads)])[0]
    assert_close(nnx.to_pure_dict(nnx.state(model)), expected, atol=1e-5)
    assert sum(row.muon for row in od.describe(optimizer, model).rows) == 8
