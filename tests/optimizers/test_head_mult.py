import jax
import optax
import pytest

import optax_discriminative as od
from tests.helpers import (
    assert_close,
    compute_update,
    make_abstract_tree,
    make_blocks,
    make_dense_shapes,
    make_norm_shapes,
    make_small_vit,
    stack_blocks,
)

BODY = {"embed/embedding": (50, 8)} | make_blocks("blocks/{}", 3)


def find_scaled_paths(params, **options):
    rows = od.describe(od.finetune(1.0, head_mult=10, **options), params).rows
    assert {round(row.lr, 4) for row in rows} == {1, 10}
    return {row.path for row in rows if row.lr > 1}


@pytest.mark.parametrize(
    ("head", "norms"),
    [
        (make_dense_shapes("head", 8, 5), make_norm_shapes("norm")),
        (make_dense_shapes("logits", 8, 5) | make_dense_shapes("pooler/dense"), {}),
        (
            make_dense_shapes("predictions/dense") | {"predictions/bias": (50,)},
            make_norm_shapes("predictions/LayerNorm"),
        ),
        ({"lm_head/kernel": (8, 50)}, {"final_norm/w": (8,)}),
        (
            {"head/1/weight": (5, 8), "head/1/bias": (5,)},
            {"head/0/weight": (8,), "head/0/bias": (8,)},
        ),
    ],
)
def test_head_mult_scales_top_depth_except_norms(head, norms):
    params = make_abstract_tree(BODY | head | norms)
    assert find_scaled_paths(params) == set(head)


def test_head_mult_scales_last_layer_of_mlp():
    params = make_abstract_tree(
        make_dense_shapes("Dense_0", 4, 8)
        | make_dense_shapes("Dense_1")
        | make_dense_shapes("Dense_2", 8, 3)
    )
    assert find_scaled_paths(params) == set(make_dense_shapes("Dense_2"))


def test_head_mult_uses_optimizer_depths():
    params = make_abstract_tree(make_dense_shapes("a") | make_dense_shapes("b", 8, 2))
    assert find_scaled_paths(params, depth={"a": 0, "b": 1}) == set(make_dense_shapes("b"))


@pytest.mark.parametrize("make", [od.finetune, od.lars, od.lamb, od.muon])
@pytest.mark.parametrize("params", [make_small_vit(), stack_blocks(make_small_vit())])
def test_head_mult_equals_multiplier_by_name(make, params):
    options = {"layer_decay": 0.5, "weight_decay": 0.1}
    actual = make(0.1, head_mult=optax.constant_schedule(4.0), lr_mults={"bias": 2}, **options)
    by_name = optax.chain(
        make(0.1, lr_mults={"bias": 2}, **options), od.scale_by_layer_mult({"head": 4})
    )
    assert_close(compute_update(actual, params), compute_update(by_name, params))


def make_scanned_params(shapes):
    params = make_abstract_tree(shapes)
    layer = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((3, *x.shape), x.dtype), params["blocks"]["0"]
    )
    return params | {"blocks": layer}


@pytest.mark.parametrize(
    "params",
    [
        make_abstract_tree(BODY),
        make_scanned_params(BODY),
        make_abstract_tree(BODY | make_norm_shapes("ln_f")),
        make_scanned_params(BODY | make_norm_shapes("ln_f")),
        make_abstract_tree(BODY | make_norm_shapes("ln_f") | {"final_logits_bias": (1, 50)}),
        make_abstract_tree({f"layers/{i}/q/lora_{x}": (8, 8) for i in range(3) for x in "ab"}),
    ],
)
def test_head_mult_raises_for_model_without_head(params):
    with pytest.raises(ValueError, match=r"finds no head.*leave `head_mult` out"):
        od.finetune(0.1, head_mult=10).init(params)
