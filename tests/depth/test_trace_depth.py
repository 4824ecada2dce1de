import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import optax_discriminative as od
from optax_discriminative.examples._vit import Config, ViT
from tests.helpers import assert_equal, flatten_paths
from tests.models import IDS, Block, LinenScanned, NnxBlock, NnxScanned

pytestmark = pytest.mark.every_case

X, IMAGE = jnp.ones((2, 8)), jnp.ones((1, 8, 8, 3))


def group_by_module(depths):
    """The one depth, or list of depths, of each top-level module."""
    result = {}
    for path, depth in flatten_paths(depths).items():
        depth = np.ravel(depth).tolist() if np.ndim(depth) else depth
        assert result.setdefault(path.split("/")[0], depth) == depth, path
    return result


def trace_linen_depths(forward, *inputs, **options):
    """The depths of a linen model, given as a module or as its compact `__call__`."""
    model = forward
    if not isinstance(model, nn.Module):
        model = type("Model", (nn.Module,), {"__call__": nn.compact(forward)})()
    variables = model.init(jax.random.key(0), *inputs)

    def apply(params, *inputs):
        return model.apply(variables | {"params": params}, *inputs, mutable=["batch_stats"])[0]

    return group_by_module(od.trace_depth(apply, variables["params"], *inputs, **options))


def run_blocks(x, name, count, case=Block):
    for i in range(count):
        x, _ = case(name=f"{name}_{i}")(x)
    return x


def test_trace_depth_of_tied_and_unused_weights():
    def forward(self, ids):
        embed = nn.Embed(10, 8, name="tied")
        self.param("unused", nn.initializers.ones, (3,))
        return embed.attend(nn.LayerNorm(name="n")(run_blocks(embed(ids), "b", 2, nn.remat(Block))))

    assert trace_linen_depths(forward, IDS) == {"tied": 0, "unused": 0, "b_0": 1, "b_1": 2, "n": 3}


def test_trace_depth_ignores_misleading_names():
    def forward(self, x):
        x = nn.Dense(8, name="head")(x)
        for i in (2, 0, 1):
            x, _ = Block(name=f"layer_{i}")(x)
        return nn.Dense(8, name="embedding")(x)

    assert trace_linen_depths(forward, X) == {
        "head": 0,
        "layer_2": 1,
        "layer_0": 2,
        "layer_1": 3,
        "embedding": 4,
    }


def test_trace_depth_with_batch_norm_and_two_layer_types():
    def forward(self, x):
        for _ in range(2):
            x = nn.relu(nn.BatchNorm(use_running_average=False)(nn.Conv(8, (3, 3))(x)))
        return nn.Dense(2)(nn.Dense(8)(x.mean((1, 2))))  # The outer one is named first.

    expected = {"Conv_0": 1, "BatchNorm_0": 2, "Conv_1": 2, "BatchNorm_1": 3}
    assert trace_linen_depths(forward, IMAGE) == expected | {"Dense_1": 3, "Dense_0": 4}


def test_trace_depth_treats_unnumbered_modules_as_layers():
    def forward(self, x):
        return nn.Dense(8, name="a")(nn.Dense(8, name="z")(nn.Dense(8, name="m")(x)))

    assert trace_linen_depths(forward, X) == {"m": 1, "z": 2, "a": 3}


def test_trace_depth_orders_decoder_after_encoder():
    def forward(self, source, target):
        memory = nn.LayerNorm(name="between")(
            run_blocks(nn.Embed(10, 8, name="s")(source), "foo", 2)
        )
        y = nn.Embed(10, 8, name="t")(target)
        for i in range(2):
            y = nn.MultiHeadDotProductAttention(2, name=f"bar_{i}")(y, memory)
        return nn.Dense(10, name="out")(y)

    expected = {"s": 0, "foo_0": 1, "foo_1": 2, "between": 3, "t": 3, "bar_0": 3, "bar_1": 4}
    assert trace_linen_depths(forward, IDS, IDS) == expected | {"out": 5}


def test_trace_depth_aligns_towers_at_output():
    def forward(self, x, y):
        x = run_blocks(nn.Dense(8, name="x")(x), "foo", 3)
        y = run_blocks(nn.Dense(8, name="y")(y), "bar", 2)
        return x @ y.T * self.param("t", nn.initializers.ones, ())

    expected = {"x": 0, "foo_0": 1, "foo_1": 2, "foo_2": 3, "y": 1, "bar_0": 2, "bar_1": 3, "t": 4}
    assert trace_linen_depths(forward, X, X) == expected


def test_trace_depth_of_u_net():
    def forward(self, x):
        x, skips = nn.Conv(8, (3, 3), name="entry")(x), []
        for i in range(2):
            skips.append(x := Block(name=f"down_{i}")(x)[0])
            x = nn.avg_pool(x, (2, 2), (2, 2))
        x = nn.Conv(8, (3, 3), name="middle")(x)
        for i in (1, 0):
            x, _ = Block(name=f"up_{i}")(x.repeat(2, 1).repeat(2, 2) + skips[i])
        return nn.Conv(3, (1, 1), name="exit")(x)

    expected = {"entry": 0, "down_0": 1, "down_1": 2, "middle": 3, "up_1": 3, "up_0": 4, "exit": 5}
    assert trace_linen_depths(forward, IMAGE) == expected


@pytest.mark.parametrize(("axis", "reverse"), [(0, False), (1, False), (0, True)])
def test_trace_depth_of_linen_scan_with_suggested_argument(axis, reverse):
    model = LinenScanned(axis, reverse)
    with pytest.raises(ValueError, match="not declared") as error:
        trace_linen_depths(model, IDS, stacked={})
    stacked = eval(re.search(r"stacked=(.*)", str(error.value))[1])
    layers = [3, 2, 1] if reverse else [1, 2, 3]
    for declaration in (stacked, None):
        assert trace_linen_depths(model, IDS, stacked=declaration) == {
            "embed": 0,
            "blocks": layers,
            "head": 4,
        }


def trace_nnx_depths(model, *inputs, **options):
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def apply(params, rest, *inputs):
        return nnx.merge(graph, params, rest)(*inputs)

    return group_by_module(
        nnx.to_pure_dict(od.trace_depth(apply, params, rest, *inputs, **options))
    )


def test_trace_depth_of_nnx_scan():
    depths = trace_nnx_depths(NnxScanned(), IDS, stacked={"blocks": 0})
    assert depths == {"embed": 0, "blocks": [1, 2, 3], "head": 4}


def test_trace_depth_of_nnx_model_with_batch_norm_dropout_and_tied_embedding():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.foo, self.bar = nnx.Embed(10, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
            self.b0, self.b1 = NnxBlock(rngs), NnxBlock(rngs)
            self.dropout = nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, ids):
            return self.foo.attend(self.bar(self.b1(self.b0(self.dropout(self.foo(ids))))))

    assert trace_nnx_depths(Model(nnx.Rngs(0)), IDS) == {"foo": 0, "b0": 1, "b1": 2, "bar": 3}


def test_trace_depth_does_not_mutate_nnx_module():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.foo, self.bar = nnx.Embed(10, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
            self.b0, self.b1 = NnxBlock(rngs), NnxBlock(rngs)

        def __call__(self, *, ids, swap):
            first, second = (self.b1, self.b0) if swap else (self.b0, self.b1)
            return self.bar(second(first(self.foo(ids))))

    model = Model(nnx.Rngs(0))
    before = jax.tree.map(np.array, nnx.state(model))
    depths = od.trace_depth(model, nnx.state(model, nnx.Param), ids=IDS, swap=True)
    assert group_by_module(nnx.to_pure_dict(depths)) == {"foo": 0, "b1": 1, "b0": 2, "bar": 3}
    assert_equal(nnx.state(model), before)


@pytest.mark.parametrize(
    "words",
    [
        ("embed", "stage", "block", "up", "down", "head"),
        ("head", "expert", "branch", "bias", "norm", "embed"),
        ("norm", "downsample", "mlp", "lora_a", "lora_b", "patch_embed"),
        ("foo", "bar", "baz", "qux", "quux", "corge"),
    ],
)
def test_trace_depth_ignores_words_in_names(words):
    first, stage, block, up, down, last = words
    layer = {"w": jnp.ones((8, 8))}
    inner = {f"{block}_{i}": {up: layer, down: layer} for i in range(2)}
    params = {first: layer, f"{stage}_0": inner, f"{stage}_1": inner, last: layer}
    order = [(f"{stage}_{s}", f"{block}_{b}") for s in range(2) for b in range(2)]

    def apply(p, x):
        x = x @ p[first]["w"]
        for s, b in order:
            x += x @ p[s][b][up]["w"] @ p[s][b][down]["w"]
        return x @ p[last]["w"]

    depths = od.trace_depth(apply, params, X)
    assert [depths[s][b][w]["w"] for s, b in order for w in (up, down)] == [1, 1, 2, 2, 3, 3, 4, 4]
    assert (depths[first]["w"], depths[last]["w"]) == (0, 5)


def test_trace_depth_requires_stacked_for_python_loop():
    params = {"a": jnp.ones((8, 8)), "b": {"w": jnp.ones((3, 8, 8))}}

    def apply(p, x):
        x = x @ p["a"]
        for i in range(3):
            x = jnp.tanh(x @ p["b"]["w"][i])
        return x

    with pytest.raises(ValueError, match="not declared"):
        od.trace_depth(apply, params, X)
    assert group_by_module(od.trace_depth(apply, params, X, stacked={"b": 0})) == {
        "a": 0,
        "b": [1, 2, 3],
    }


def test_trace_depth_assigns_separate_adapters_to_their_blocks():
    base = {f"b{i}": dict.fromkeys("uv", jnp.ones((8, 8))) for i in range(2)}
    extra = {f"b{i}": {"p": jnp.ones((8, 2)), "q": jnp.ones((2, 8))} for i in range(2)}

    def apply(p, x):
        for base_block, more in zip(p["foo"].values(), p["bar"].values(), strict=True):
            x = x @ base_block["u"]
            x = (x + x @ more["p"] @ more["q"]) @ base_block["v"]
        return x

    depths = od.trace_depth(apply, {"foo": base, "bar": extra}, X)
    assert group_by_module(depths["foo"]) == group_by_module(depths["bar"]) == {"b0": 1, "b1": 2}


def test_trace_depth_follows_jit_custom_vjp_and_control_flow():
    matmul = jax.custom_vjp(jnp.matmul)
    matmul.defvjp(lambda x, w: (x @ w, None), lambda _, g: (g, g))

    def apply(p, x):
        x = jax.jit(matmul)(x, p["c"].astype(jnp.bfloat16).T)
        x = jax.lax.cond(x.sum() > 0, lambda: x @ p["a"], lambda: x)
        return jax.lax.while_loop(lambda x: x.sum() < 1, lambda x: x @ p["b"], x)

    assert od.trace_depth(apply, dict.fromkeys("abc", jnp.eye(8)), X) == {"c": 1, "a": 2, "b": 3}


@pytest.mark.parametrize("scan", [False, True])
def test_trace_depth_matches_label_by_depth_on_7b_vit_without_allocating(scan):
    config = Config(width=8192, depth=9, heads=8, mlp_width=32768, patch=4, layer_scale=True)
    model, stacked = ViT(config, 10, scan), {"blocks": 0} if scan else None
    params = jax.eval_shape(model.init, jax.random.key(0), IMAGE)
    before = sum(x.nbytes for x in jax.live_arrays())
    depths = od.trace_depth(model.apply, params, IMAGE, stacked=stacked)
    assert sum(x.nbytes for x in jax.live_arrays()) - before < 1000
    assert_equal(depths, od.label_by_depth(stacked=stacked)(params))


def test_trace_depth_raises_for_unused_parameters_or_missing_input():
    params = {"w": jnp.ones(8)}
    with pytest.raises(ValueError, match="closes over"):
        od.trace_depth(lambda _, x: x * params["w"], params, X)
    with pytest.raises(ValueError, match="example arrays"):
        od.trace_depth(lambda p: p["w"], params)
