import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optax_discriminative as od
from tests.helpers import (
    assert_close,
    compute_update,
    fill_like,
    flatten_paths,
    make_abstract_tree,
    make_vit,
    stack_blocks,
)

TREE = make_abstract_tree(
    dict.fromkeys(["body/a/kernel", "body/a/bias", "body/b/kernel", "head/bias"], (2,))
)


def compute_labels(rules, **kwargs):
    return list(flatten_paths(od.label_by_path(rules, **kwargs)(TREE)).values())


@pytest.mark.parametrize("items", [*itertools.permutations([("body", 1), ("a", 2), ("a/bias", 3)])])
def test_label_by_path_most_specific_dict_rule_takes_precedence(items):
    assert compute_labels(dict(items), default=0) == [3, 2, 1, 0]
    assert compute_labels(types.MappingProxyType(dict(items)), default=0) == [3, 2, 1, 0]


def test_label_by_path_raises_for_conflicting_partial_overlap():
    with pytest.raises(ValueError, match=r"disagree on 'body/a/bias'.*list of pairs"):
        compute_labels({"body": 1, "bias": 2})
    assert compute_labels({"body": 1, "bias": 1}) == [1, 1, 1, 1]
    assert compute_labels({"body": 1, "bias": 2, "a/bias": 3}) == [3, 1, 1, 2]
    assert compute_labels([["bias", 2], ["body", 1]]) == [2, 1, 1, 2]


@pytest.mark.parametrize("rules", [[("body", 1), ("a", 2)], {"body": 1, "a": 2, "b": 3}])
def test_label_by_path_raises_for_shadowed_rule(rules):
    with pytest.raises(ValueError, match="shadowed"):
        compute_labels(rules, default=0)


def test_label_by_path_raises_for_unmatched_leaf_without_default():
    with pytest.raises(ValueError, match=r"No rule matches 'head/bias'.*default"):
        compute_labels({"body": 1})


def test_select_applies_exclude():
    assert list(flatten_paths(od.select("a", "head", exclude="kernel")(TREE)).values()) == [
        1,
        0,
        0,
        1,
    ]
    assert all(jax.tree.leaves(od.select()(TREE)))


@pytest.mark.parametrize(("axis", "shape"), [(0, (3, 1, 1)), (1, (1, 3, 1))])
def test_slice_labels_are_numpy_arrays_of_leaf_rank(axis, shape):
    selected = od.select("blocks/[:2]", "norm", stacked={"blocks": axis})(
        stack_blocks(make_vit(), axis)
    )
    mask = selected["blocks"]["up"]["kernel"]
    assert isinstance(mask, np.ndarray)
    assert (mask.shape, mask.ravel().tolist()) == (shape, [True, True, False])
    assert selected["blocks"]["norm"]["scale"] is True


@pytest.mark.parametrize(
    ("path", "shape", "decays"),
    [
        ("LayerNorm_0/scale", (8,), False),
        ("layer_norm/weight", (8,), False),
        ("q_norm/scale", (4, 8), False),
        ("layer_norm/weight", (4, 8), False),
        ("query/bias", (4, 8), False),
        ("cls_token", (1, 1, 8), False),
        ("cls", (1, 1, 8), False),
        ("register_tokens", (1, 4, 8), False),
        ("embeddings/mask_token", (1, 8), False),
        ("pos_embed", (1, 5, 8), False),
        ("position_embeddings/embedding", (16, 8), False),
        ("attn/relative_position_bias_table", (9, 4), False),
        ("rotary_emb/cos_cached", (16, 4), False),
        ("attn/freqs_cis", (16, 4), False),
        ("pos_encoder/pe", (16, 1, 4), False),
        ("rope/cache", (16, 4), False),
        ("freq_proj/kernel", (8, 4), True),
        ("query/kernel", (8, 4, 2), True),
        ("token_embedding/embedding", (16, 8), True),
        ("patch_embed/proj/weight", (8, 3, 2, 2), True),
        ("norm_proj/weight", (8, 8), True),
        ("token_mixing/kernel", (8, 8), True),
        ("query/lora_b", (2, 8), True),
        ("query/lora/B", (2, 8), True),
        ("conv/b", (8, 1, 1), False),
        ("mixer/A_log", (8, 4), False),
        ("rwkv/time_decay", (2, 4), False),
        ("cls_Spatial", (1, 1, 8), False),
        ("attn/bias/0", (2, 4), False),
        ("attn/bias/array", (2, 4), False),
        ("q_norm/weight/array", (2, 4), False),
        ("query/weight/array", (8, 4), True),
        ("decay_proj/kernel", (8, 4), True),
        ("to_one_channel/kernel", (1, 1, 8, 1), True),
    ],
)
def test_decay_mask_selects_only_weight_matrices(path, shape, decays):
    assert flatten_paths(od.weight_decay_mask()(make_abstract_tree({path: shape})))[path] is decays


def test_decay_mask_selects_both_lora_factors():
    mask = od.weight_decay_mask()(make_abstract_tree({"lora/a": (8, 2), "lora/b": (2, 8)}))
    assert mask == {"lora": {"a": True, "b": True}}


def test_decay_mask_accepts_exceptions():
    mask = od.weight_decay_mask(exclude=["head", "blocks"], include=["cls_token", "1/up/kernel"])
    decayed = {path for path, decays in flatten_paths(mask(make_vit())).items() if decays}
    assert decayed == {"cls_token", "blocks/1/up/kernel", "patch_embed/kernel"}


def test_label_functions_work_in_optax():
    params = fill_like(
        make_abstract_tree({"body/kernel": (1, 1), "body/bias": (1,), "head/kernel": (1, 1)})
    )

    def steps(tx):
        return [u.item() for u in jax.tree.leaves(compute_update(tx, params))]

    groups = {"slow": optax.sgd(0.5), "fast": optax.sgd(2.0)}
    by_path = od.label_by_path({"body": "slow"}, default="fast")
    assert steps(optax.partition(groups, by_path)) == [-0.5, -0.5, -2.0]
    assert steps(optax.masked(optax.scale(3.0), od.select("head"))) == [1.0, 1.0, 3.0]
    adamw = optax.adamw(1.0, weight_decay=0.5, mask=od.weight_decay_mask())
    assert steps(adamw) == pytest.approx([-1.0, -1.5, -1.5], rel=1e-4)


@pytest.mark.parametrize("mask", [od.weight_decay_mask(), od.select("kernel"), od.label_by_depth()])
def test_mask_under_inject_hyperparams_error_names_static_args(mask):
    with pytest.raises(TypeError, match="static_args"):
        optax.inject_hyperparams(optax.adamw)(0.1, mask=mask).init(make_vit())


def test_mask_works_in_static_args():
    options = {"weight_decay": 0.5, "mask": od.weight_decay_mask()}
    injected = optax.inject_hyperparams(optax.adamw, static_args="mask")(0.1, **options)
    assert_close(
        compute_update(injected, make_vit()),
        compute_update(optax.adamw(0.1, **options), make_vit()),
        rtol=1e-4,
    )


@pytest.mark.parametrize(
    ("selector", "error", "message"),
    [
        (nnx.Param, TypeError, "NNX filter"),
        (nnx.PathContains("head"), TypeError, "NNX filter"),
        (lambda path, leaf: True, TypeError, "whole tree"),
        (["head", 3], TypeError, "takes patterns"),
        ({"head": True}, ValueError, "has no value for 'blocks/0"),
        (lambda p: jax.tree.map(lambda x: 1.0, p), TypeError, "tree of concrete bools"),
        (lambda p: jax.tree.map(lambda x: np.ones(7, bool), p), ValueError, "leaf's rank"),
    ],
)
def test_invalid_selectors_raise(selector, error, message):
    with pytest.raises(error, match=message):
        od.with_frozen(optax.sgd(1.0), selector).init(make_vit())


@pytest.mark.parametrize(
    ("stacked", "error", "message"),
    [
        ("blocks", TypeError, "maps patterns to layer axes"),
        ({"blocks": "0"}, TypeError, "int axis"),
        ({"layers": 0}, ValueError, "matches no parameter"),
        ({"blocks": 2}, ValueError, "out of range"),
        ({"blocks": 1}, ValueError, "differ in length"),
        ({"blocks": 0, "up": 1}, ValueError, "two layer axes"),
    ],
)
def test_invalid_stacked_raises(stacked, error, message):
    with pytest.raises(error, match=message):
        od.weight_decay_mask(stacked=stacked)(stack_blocks(make_vit()))


def test_label_functions_read_no_values():
    def masks(params):
        return jax.tree.map(jnp.asarray, od.weight_decay_mask()(params))

    assert_close(jax.jit(masks)(make_vit()), od.weight_decay_mask()(make_vit()))


@pytest.mark.parametrize(("bias", "decays"), [((2, 6, 6), False), ((2, 1, 1), True)])
def test_decay_mask_treats_weight_with_same_shape_bias_as_gain(bias, decays):
    layer = make_abstract_tree({"layers/0/weight": (2, 6, 6), "layers/0/bias": bias})
    assert od.weight_decay_mask()(layer)["layers"]["0"] == {"weight": decays, "bias": False}
