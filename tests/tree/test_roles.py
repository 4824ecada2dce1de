"""Parameter roles, and the features that read them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_discriminative as od
from optax_discriminative._tree import patterns
from optax_discriminative._tree.leaves import Leaves
from tests.helpers import (
    add_prefix,
    assert_close,
    assert_equal,
    compute_depths,
    compute_update,
    fill_like,
    flatten_paths,
    make_abstract_tree,
    make_blocks,
    make_dense_shapes,
    sample_like,
    train_steps,
)

EMBEDDING_AND_HEAD = {"embed/embedding": (9, 8)} | make_dense_shapes("head", 8, 3)
STAGE = {"fc1/kernel": (8, 16), "fc1/bias": (16,), "fc2/kernel": (16, 8), "norm/scale": (8,)}


def sample_params(shapes, seed=0):
    return sample_like(make_abstract_tree(shapes), seed)


def make_stack(name, length):
    return add_prefix(name, {path: (length, *shape) for path, shape in STAGE.items()})


def make_transformer(extra_shapes):
    blocks = [add_prefix(f"layers_{i}", STAGE | extra_shapes) for i in range(2)]
    return EMBEDDING_AND_HEAD | blocks[0] | blocks[1]


def describe_rows(tx, params):
    return {row.path: row for row in od.describe(tx, params).rows}


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_layer_decay_treats_equinox_convolutions_as_unstacked(rank):
    conv = eqx.filter(eqx.nn.Conv(rank, 8, 8, 3, key=jax.random.key(0)), eqx.is_array)
    block = {"conv1": conv, "conv2": conv}
    params = {"stem": conv, "block1": block, "block2": block, "head": {"kernel": jnp.ones((8, 3))}}
    update = compute_update(od.layerwise_decay(0.75), params)["block1"]["conv1"]
    np.testing.assert_allclose(update.weight, 0.75**2, rtol=1e-6)


@pytest.mark.parametrize(
    "shapes",
    [
        make_stack("stages/0", 2) | make_stack("stages/1", 6),
        make_stack("blocks", 2) | make_stack("predictor", 6),
        make_stack("blocks", 2) | make_stack("head/trunk", 6),
    ],
)
def test_lamb_raises_for_unnamed_stack_until_it_is_declared(shapes):
    params = sample_params(EMBEDDING_AND_HEAD | shapes)
    with pytest.raises(ValueError, match="share an axis"):
        od.lamb(0.01).init(params)
    modules = {path.rsplit("/", 2)[0]: 0 for path in shapes}
    params = jax.tree.map(lambda w: w.at[0].multiply(0.1), params)
    updates = flatten_paths(compute_update(od.lamb(0.01, stacked=modules), params))
    for path in (path for path in shapes if path.endswith("kernel")):
        ratio = np.linalg.norm(updates[path][0]) / np.linalg.norm(flatten_paths(params)[path][0])
        assert ratio == pytest.approx(0.01, 1e-3)


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ({"q_proj/lora_magnitude": (1, 8)}, set()),
        (
            {"q/kernel": (8, 8), "q/A": (8, 1), "q/b": (1, 8), "q/m": (1, 8)},
            {"q/kernel", "q/A", "q/b"},
        ),
        ({"spatial_pos_emb/emb_var": (256, 8)}, set()),
        ({"pooling_query": (1, 8), "mixer/res_beta": (4, 4)}, set()),
        ({"pos_embed/weight": (8, 1, 3, 3), "pos_embed/bias": (8,)}, {"pos_embed/weight"}),
        ({"ada_norm/weight": (16, 8), "ada_norm/bias": (16,)}, {"ada_norm/weight"}),
        ({"bn/mean": (1, 1, 8), "bn/scale": (1, 1, 8), "batch_stats/x/cov": (8, 8)}, set()),
    ],
)
def test_weight_decay_mask_selects_only_matrices(shapes, expected):
    mask = flatten_paths(od.weight_decay_mask()(make_abstract_tree(shapes)))
    assert {path for path in shapes if mask[path]} == expected


@pytest.mark.parametrize("make_optimizer", [od.finetune, od.lars, od.lamb, od.muon])
@pytest.mark.parametrize(
    "names",
    [
        ("bn/running_mean", "bn/running_var"),
        ("bn/moving_mean", "bn/moving_variance"),
        ("BatchNorm_0/mean", "BatchNorm_0/var"),
    ],
)
def test_optimizer_ignores_running_statistics(make_optimizer, names):
    params = sample_params(make_transformer(dict.fromkeys(names, (8,))))
    statistics = ["/".join(name.split("/")[-2:]) for name in names]
    is_statistic = od.select(statistics)(params)
    grads = jax.tree.map(lambda g, skip: g * (np.nan if skip else 1), params, is_statistic)
    options = {"clip_norm": 0.1, "weight_decay": 0.1, "record": True}
    actual, state = train_steps(make_optimizer(0.1, **options), params, [grads])
    reference = make_optimizer(0.1, frozen=statistics, **options)
    expected, expected_state = train_steps(reference, params, [grads])
    assert_close(actual, expected)
    assert_close(*(optax.tree.get(x, "grad_norm") for x in (state, expected_state)))
    for name in statistics:
        assert_equal(*(flatten_paths(x)[f"layers_0/{name}"] for x in (actual, params)))


def test_finetune_trains_parameters_of_distribution():
    params = fill_like(make_abstract_tree({"prior/mean": (2,), "prior/var": (2,), "log_var": (2,)}))
    assert all(map(np.all, jax.tree.leaves(compute_update(od.finetune(0.1), params))))


FACTOR_PATHS = [
    ("LoRADense_0/A", "LoRADense_0/B"),
    ("q/loraA", "q/loraB"),
    ("q/LORA_DOWN", "q/LORA_UP"),
    ("down_proj_lora_a", "down_proj_lora_b"),
    ("q/lora_A/default/kernel", "q/lora_B/default/kernel"),
    ("q/qlora/Dense_0/kernel", "q/qlora/Dense_1/kernel"),
    ("lora/layers_0/q/a", "lora/layers_0/q/b"),
    ("base/left", "base/right"),
]


@pytest.mark.parametrize(("a_path", "b_path"), FACTOR_PATHS)
def test_blend_scales_product_of_factors_in_any_spelling(a_path, b_path):
    shapes = {"base/kernel": (8, 8), a_path: (8, 2), b_path: (2, 8)}
    initial, tuned = (flatten_paths(sample_params(shapes, seed)) for seed in (0, 1))
    actual = od.blend(initial | {b_path: jnp.zeros((2, 8))}, tuned, 0.5)
    assert_close(actual[a_path] @ actual[b_path], 0.5 * tuned[a_path] @ tuned[b_path])


@pytest.mark.parametrize(
    "shapes",
    [
        {"q_proj/kernel": (8, 8), "k_proj/kernel": (8, 2), "o_proj/kernel": (2, 8)},
        {"adapter/down/kernel": (8, 2), "adapter/up/kernel": (2, 8)},
        {"exploration/a": (8, 2), "exploration/b": (2, 8)},
    ],
)
def test_classify_pairs_no_sibling_layers(shapes):
    assert Leaves.from_tree(make_abstract_tree(shapes)).layout.roles.factor_pairs == {}


def test_label_by_depth_preserves_dora_layer_indices():
    adapter = {"q/lora_a": (8, 2), "q/lora_b": (2, 8), "q/magnitude": (8,)}
    shapes = {f"layers_{i}/{path}": shape for i in (3, 7, 11) for path, shape in adapter.items()}
    depths = compute_depths(shapes)
    assert [depths[f"layers_{i}/q/magnitude"] for i in (3, 7, 11)] == [4, 8, 12]


@pytest.mark.parametrize(
    ("base", "adapter"),
    [
        ("base/", "lora/layers_{}/fc1/"),
        ("", "lora/layers_{}/fc1/"),
        ("model/transformer/", "LoRA/layers_{}/fc1/kernel/"),
        ("model/", "model/lora_params/layers_{}_fc1/"),
        ("", "lora/{}/fc1/"),
        ("", "adapters/layers_{}/"),
        ("", "lora_{}/"),
        ("", "adapter_{}/"),
        ("", "delta/layers_{}/fc1/lora_"),
        ("", "lora/layers_{}_fc1_"),
    ],
)
def test_label_by_depth_assigns_separate_adapters_to_their_layers(base, adapter):
    shapes = {base + path: shape for path, shape in make_transformer({}).items()}
    factors = {"a": (8, 2), "b": (2, 16)}
    shapes |= {adapter.format(i) + name: x for i in range(2) for name, x in factors.items()}
    depths = compute_depths(shapes)
    assert [depths[adapter.format(i) + name] for i in range(2) for name in "ab"] == [1, 1, 2, 2]
    assert depths[f"{base}head/kernel"] == 3


def test_trace_depth_assigns_separate_adapters_to_their_blocks():
    block = {"attn/kernel": (8, 8), "mlp/kernel": (8, 8)}
    shapes = {f"base/h/{i}/{path}": shape for i in range(3) for path, shape in block.items()}
    shapes |= {f"lora/h/{i}/attn/lora_{x}": (8, 8) for i in range(3) for x in "ab"}

    def apply_model(params, x):
        for block, adapter in zip(*(params[k]["h"].values() for k in params), strict=True):
            x = (
                x @ block["attn"]["kernel"]
                + x @ adapter["attn"]["lora_a"] @ adapter["attn"]["lora_b"]
            )
            x = x @ block["mlp"]["kernel"]
        return x

    depths = flatten_paths(od.trace_depth(apply_model, make_abstract_tree(shapes), jnp.ones(8)))
    assert depths == {path: int(path.split("/")[2]) + 1 for path in shapes}


@pytest.mark.parametrize("path", ["embed/embedding", "model/embed_tokens/weight"])
def test_blend_interpolates_old_rows_of_enlarged_table_but_not_head(path):
    initial = {path: jnp.zeros((6, 4)), "head/weight": jnp.zeros((3, 4))}
    tuned = {path: jnp.ones((8, 4)), "head/weight": jnp.ones((5, 4))}
    actual = od.blend(initial, tuned, 0.25)
    assert actual[path][:, 0].tolist() == [0.25] * 6 + [1, 1]
    assert_equal(actual["head/weight"], tuned["head/weight"])


def test_blend_gives_linen_statistics_the_depth_of_their_norm():
    weights = {"conv/kernel": (3, 3, 4, 4), "bn/scale": (4,)}
    shapes = {f"params/block_{i}/{path}": x for i in range(2) for path, x in weights.items()}
    tree = make_abstract_tree(shapes | {f"batch_stats/block_{i}/bn/mean": (4,) for i in range(2)})
    actual = flatten_paths(od.blend(fill_like(tree, 0.0), fill_like(tree), 1.0, bottom=0.0))
    assert actual["batch_stats/block_0/bn/mean"][0] == actual["params/block_0/bn/scale"][0] == 0.5


def test_blend_bounds_only_running_variances():
    initial, tuned = {"log_var": 0.0, "bn/var": 2.0}, {"log_var": -1.0, "bn/var": 0.5}
    actual = od.blend(*(jax.tree.map(jnp.array, x) for x in (initial, tuned)), 1.5)
    assert actual == {"log_var": -1.5, "bn/var": 0.5}


def orthogonalize_reference(g):
    """Returns Muon's update for a wide matrix, at a learning rate of 1."""
    x = np.asarray(g, np.float64) / np.linalg.norm(g)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return -0.2 * max(g.shape) ** 0.5 * x


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("path", "shape", "get_matrix"),
    [
        ("moe/linear_v/w", (4, 8, 16), lambda w: w[0]),
        ("self_attention/o_a_proj/kernel", (4, 8, 16), lambda w: w[0]),
        ("conv/w", (16, 8, 3, 3), lambda w: w.reshape(16, -1)),
        ("conv/w", (3, 3, 8, 16), lambda w: w.reshape(-1, 16).T),
        ("conv/w", (16, 8, 3), lambda w: w.reshape(16, -1)),
    ],
)
def test_muon_orthogonalizes_experts_groups_and_convolutions(path, shape, get_matrix):
    params = sample_params(make_transformer({path: shape}))
    update = flatten_paths(compute_update(od.muon(1.0), params, params))[f"layers_0/{path}"]
    expected = orthogonalize_reference(get_matrix(flatten_paths(params)[f"layers_0/{path}"]))
    np.testing.assert_allclose(get_matrix(update), expected, atol=1e-4)


def test_muon_selects_both_factors_and_no_depthwise_kernel():
    expected = {"conv_1d/w": False, "filter/kernel": False, "mlp/lora/a": True, "mlp/lora/b": True}
    shapes = dict(zip(expected, [(4, 64), (5, 1, 8), (8, 2), (2, 8)], strict=True))
    rows = describe_rows(od.muon(1.0), make_abstract_tree(make_transformer(shapes)))
    assert {path: rows[f"layers_0/{path}"].muon for path in expected} == expected


def test_muon_matrices_argument_overrides_inference():
    shapes = {"mix/bias": (4, 4), "mix/scale": (4,), "q/kernel": (8, 2, 4), "q/bias": (2, 4)}
    make_spec = optax.contrib.MuonDimensionNumbers
    tx = od.muon(1.0, matrices={"mix/bias": make_spec(0, 1), "q": make_spec(0, (1, 2))})
    rows = describe_rows(tx, make_abstract_tree(make_transformer(shapes)))
    assert [rows[f"layers_0/{path}"].muon for path in shapes] == [True, False, True, False]


def test_head_mult_scales_output_layers_of_two_mlps():
    shapes = {}
    for name, output_count in ("actor", 6), ("critic", 1):
        for i, sizes in enumerate([(17, 64), (64, 64), (64, output_count)]):
            shapes |= make_dense_shapes(f"{name}/Dense_{i}", *sizes)
    tx = od.finetune(1.0, depth=od.label_by_depth(towers=["actor", "critic"]), head_mult=10)
    rows = describe_rows(tx, make_abstract_tree(shapes))
    assert {path for path in rows if rows[path].lr > 5} == {p for p in shapes if "Dense_2" in p}


def test_label_by_depth_assigns_norm_to_its_sibling_projector():
    shapes = make_blocks("layer_{}", 2, 8) | make_blocks("vision_encoder/encoderblock_{}", 2, 12)
    shapes |= {
        "vision_encoder/embedding/kernel": (2, 2, 3, 12),
        "embedder/input_embedding": (50, 8),
    }
    connector = {
        "embedder/mm_input_projection/w": (12, 8),
        "embedder/mm_soft_embedding_norm/scale": (12,),
    }
    depths = compute_depths(shapes | connector)
    assert [depths[path] for path in connector] == [3, 3]


def test_label_by_depth_orders_pooler_after_auxiliary_encoder():
    shapes = make_dense_shapes("vision_encoder/patch_embed", 12, 8)
    shapes |= make_dense_shapes("contrastive_vision_pooler", 8, 8)
    for name, count in ("vision_encoder", 4), ("auxiliary_encoder", 2), ("text_encoder", 3):
        shapes |= make_blocks(f"{name}/layers/{{}}", count, 8)
    assert compute_depths(shapes)["contrastive_vision_pooler/kernel"] == 7


def test_label_by_depth_assigns_final_norm_to_network_of_its_name():
    shapes = make_blocks("spatial_encoder/layers/{}", 2, 8) | make_blocks(
        "temporal_encoder/layers/{}", 2, 8
    )
    depths = compute_depths(shapes | {"spatial_ln/scale": (8,), "temporal_ln/scale": (8,)})
    assert (depths["spatial_ln/scale"], depths["temporal_ln/scale"]) == (3, 5)


U_NET = ["conv_tower_blocks", "transformer_blocks", "deconv_tower_blocks"]


@pytest.mark.parametrize("blocks", [None, U_NET])
def test_label_by_depth_expands_convolutional_towers(blocks):
    shapes = EMBEDDING_AND_HEAD | make_blocks("transformer_blocks/{}", 2, 8)
    shapes |= {
        f"{t}/{i}/{x}/kernel": (5, 8, 8)
        for t in U_NET[::2]
        for i in range(3)
        for x in ("conv", "res")
    }
    depths = compute_depths(shapes, od.label_by_depth(blocks=blocks))
    actual = [depths[f"{tower}/{i}/conv/kernel"] for tower in U_NET[::2] for i in range(3)]
    assert actual == [1, 2, 3, 6, 7, 8]


def make_pyramid_shapes(name):
    shapes = {"net/patch_embed/kernel": (4, 4, 3, 8)} | make_blocks("net/blocks/{}", 3, 8)
    level = {"lateral/kernel": (1, 1, 8, 6), "output/kernel": (3, 3, 6, 6)}
    return shapes | {
        f"{name}_{i}/{path}": shape for i in range(2, 6) for path, shape in level.items()
    }


@pytest.mark.parametrize("name", ["simfp", "fpn", "pyramid_level"])
def test_label_by_depth_assigns_all_pyramid_levels_to_head(name):
    depths = compute_depths(make_pyramid_shapes(name))
    assert {depth for path, depth in depths.items() if path.startswith(name)} == {4}


def test_label_by_depth_error_suggests_override_for_parallel_levels():
    shapes = make_pyramid_shapes("scale")
    with pytest.raises(ValueError, match=r"feature pyramid.*'head' in `overrides`"):
        compute_depths(shapes)
    labels = od.label_by_depth(blocks=["net/blocks"], overrides={"scale_*": "head"})
    depths = compute_depths(shapes, labels)
    assert {depth for path, depth in depths.items() if path.startswith("scale")} == {4}


def test_exact_paths_are_each_compared_with_one_leaf(monkeypatch):
    params = make_abstract_tree({f"unique_{i}/m{j}/w": (2,) for i in range(20) for j in range(20)})
    rules = {f"/{path}": i for i, path in enumerate(flatten_paths(params))}
    calls, match = [], patterns.Matcher.__call__
    monkeypatch.setattr(patterns.Matcher, "__call__", lambda *args: calls.append(1) or match(*args))
    labels = flatten_paths(od.label_by_path(rules)(params))
    assert labels == {path[1:]: i for path, i in rules.items()}
    assert len(calls) == len(rules)


def test_finetune_keeps_integer_batch_counter():
    params = {"bn": {"weight": jnp.ones(2), "num_batches_tracked": jnp.array(3)}}
    grads = jax.grad(lambda p: p["bn"]["weight"].sum(), allow_int=True)(params)
    updates = compute_update(od.finetune(0.1, clip_norm=1.0), params, grads)
    assert_close(
        optax.apply_updates(params, updates)["bn"],
        {"weight": jnp.full(2, 0.9), "num_batches_tracked": 3},
    )
