import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_discriminative as od
from tests.helpers import (
    assert_equal,
    compute_update,
    fill_like,
    make_vit,
    stack_blocks,
    train_steps,
)

PAIR = {"frozen": jnp.ones((1, 1)), "trained": jnp.ones((1, 1))}


@pytest.mark.parametrize(
    "tx",
    [
        od.with_frozen(optax.adamw(1e-2, weight_decay=0.1), "frozen"),
        od.finetune(1e-2, weight_decay=0.1, frozen="frozen"),
    ],
)
def test_with_frozen_excludes_frozen_leaves_from_weight_decay(tx):
    params, _ = train_steps(tx, PAIR, [PAIR] * 100)
    assert params["frozen"] == 1.0
    assert params["trained"] < 0.1


@pytest.mark.parametrize("frozen_gradient", [1000.0, np.nan])
@pytest.mark.parametrize("sliced", [False, True])
def test_with_frozen_excludes_frozen_gradients_from_clipping_norm(frozen_gradient, sliced):
    grads = {"0": jnp.array([frozen_gradient]), "1": jnp.array([0.5])}
    grads = {"layers": jnp.stack(list(grads.values())) if sliced else grads}
    options = {"frozen": "layers/[:1]", "stacked": {"layers": 0} if sliced else None}
    for tx in (
        od.with_frozen(optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1.0)), **options),
        od.finetune(1.0, direction=optax.identity(), clip_norm=1.0, **options),
    ):
        assert np.ravel(jax.tree.leaves(compute_update(tx, fill_like(grads), grads))).tolist() == [
            0.0,
            -0.5,
        ]


def test_with_frozen_omits_backward_pass_and_moments():
    params = {f"layer_{i}": jnp.ones((128, 128)) for i in range(6)}

    def loss(params, x):
        for w in params.values():
            x = jnp.tanh(x @ w)
        return x.sum()

    def cost(frozen):
        tx = od.finetune(0.1, frozen=frozen, clip_norm=1.0)
        step = jax.jit(lambda p, s, x: tx.update(jax.grad(loss)(p, x), s, p))
        state = tx.init(params)
        flops = step.lower(params, state, jnp.ones((64, 128))).compile().cost_analysis()["flops"]
        return flops, sum(x.size for x in jax.tree.leaves(state) if x.ndim)

    (flops, moments), (all_flops, all_moments) = cost("layer_[:5]"), cost(None)
    assert flops < 0.45 * all_flops  # 7 of 17 matrix products are left.
    assert (moments, all_moments) == (2 * 128**2, 12 * 128**2)


@pytest.mark.parametrize(
    "frozen",
    [
        "frozen",
        ["frozen"],
        {"frozen": True, "trained": False},
        od.select(exclude="trained"),
        lambda p: {name: name == "frozen" for name in p},
    ],
)
def test_with_frozen_accepts_every_selector_form(frozen):
    params = {"frozen": {"a": jnp.ones(1), "b": jnp.ones(1)}, "trained": {"a": jnp.ones(1)}}
    tx = od.with_frozen(optax.trace(0.9), frozen)
    assert [u.item() for u in jax.tree.leaves(compute_update(tx, params))] == [0, 0, 1]
    assert tx.init(params).inner_state.trace["frozen"] == dict.fromkeys("ab", optax.MaskedNode())


def test_with_frozen_freezes_table_rows():
    params, rows = {"table": jnp.ones((3, 2))}, {"table": np.array([[True], [True], [False]])}
    table = train_steps(od.with_frozen(optax.adamw(0.1, weight_decay=0.5), rows), params)[0][
        "table"
    ]
    assert (table[:2] == 1).all()
    assert (table[2] != 1).all()


def test_with_frozen_freezes_entire_stack():
    params = stack_blocks(make_vit())
    tx = od.with_frozen(od.lamb(0.1, stacked={"blocks": 0}), "blocks")
    assert_equal(train_steps(tx, params)[0]["blocks"], params["blocks"])


def test_with_frozen_freezes_integer_leaves():
    params = {"quantized": jnp.ones(2, jnp.int8), "scale": jnp.ones(2)}
    grads = jax.grad(lambda p: (p["quantized"] * p["scale"]).sum(), allow_int=True)(params)
    result, _ = train_steps(od.finetune(0.5, frozen="quantized"), params, [grads], wrap=lambda f: f)
    assert result["quantized"].dtype == jnp.int8
    assert result["quantized"].tolist() == [1, 1]
    assert result["scale"].tolist() == pytest.approx([0.5, 0.5], rel=1e-4)


def test_with_frozen_forwards_extra_args():
    tx = od.with_frozen(optax.polyak_sgd(), "frozen")
    updates, _ = tx.update(PAIR, tx.init(PAIR), PAIR, value=0.25)
    assert (updates["frozen"], updates["trained"]) == (0, -0.25)


def test_with_frozen_raises_for_uncalled_optimizer():
    with pytest.raises(TypeError, match="Call it first"):
        od.with_frozen(optax.adam, "frozen")
