"""Random models of real Linen, NNX, Haiku and Equinox layers, with known roles and depths."""

import functools
import random
from typing import NamedTuple

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from optax_discriminative._tree.roles import Role
from optax_discriminative._utils.paths import flatten_with_paths

KEY = jax.random.key(0)
WIDTHS = (6, 8, 12, 16)
NORMS = ("layer_norm", "rms_norm", "group_norm", "batch_norm")


class Layer(NamedTuple):
    """A layer's arguments. `rank` is the number of spatial axes of its input."""

    layer_type: str
    inputs: int
    outputs: int
    has_bias: bool = True
    rank: int = 1
    window: int = 3


def init_linen(layer):
    layer_type, inputs, outputs, has_bias, rank, window = layer
    conv = functools.partial(nn.Conv, outputs, (window,) * rank, use_bias=has_bias)
    module = {
        "dense": lambda: nn.Dense(outputs, use_bias=has_bias),
        "conv": conv,
        "depthwise": lambda: conv(feature_group_count=inputs),
        "attention": lambda: nn.MultiHeadDotProductAttention(2, use_bias=has_bias),
        "embedding": lambda: nn.Embed(inputs, outputs),
        "layer_norm": lambda: nn.LayerNorm(use_bias=has_bias),
        "rms_norm": nn.RMSNorm,
        "group_norm": lambda: nn.GroupNorm(2),
        "batch_norm": lambda: nn.BatchNorm(use_running_average=True),
    }[layer_type]()
    x = jnp.zeros((1, *[4] * rank, inputs), int if layer_type == "embedding" else float)
    return module.init(KEY, x)["params"]


def init_nnx(layer):
    layer_type, inputs, outputs, has_bias, rank, window = layer
    conv = functools.partial(nnx.Conv, inputs, outputs, (window,) * rank, use_bias=has_bias)
    module = {
        "dense": functools.partial(nnx.Linear, inputs, outputs, use_bias=has_bias),
        "lora": functools.partial(nnx.LoRALinear, inputs, outputs, lora_rank=2, use_bias=has_bias),
        "conv": conv,
        "depthwise": functools.partial(conv, feature_group_count=inputs),
        "attention": functools.partial(nnx.MultiHeadAttention, 2, inputs, use_bias=has_bias),
        "embedding": functools.partial(nnx.Embed, inputs, outputs),
        "layer_norm": functools.partial(nnx.LayerNorm, inputs, use_bias=has_bias),
        "rms_norm": functools.partial(nnx.RMSNorm, inputs),
        "group_norm": functools.partial(nnx.GroupNorm, inputs, 2),
        "batch_norm": functools.partial(nnx.BatchNorm, inputs),
    }[layer_type](rngs=nnx.Rngs(0))
    return nnx.state(module, (nnx.Param, nnx.BatchStat))


def init_haiku(layer):
    layer_type, inputs, outputs, has_bias, rank, window = layer
    conv = functools.partial(hk.ConvND, rank, outputs, window, with_bias=has_bias)

    def apply_layer(x):
        if layer_type == "attention":
            init = hk.initializers.Constant(0)
            return hk.MultiHeadAttention(2, inputs // 2, w_init=init, with_bias=has_bias)(x, x, x)
        return {
            "dense": lambda: hk.Linear(outputs, with_bias=has_bias),
            "conv": conv,
            "depthwise": lambda: conv(feature_group_count=inputs),
            "embedding": lambda: hk.Embed(inputs, outputs),
            "layer_norm": lambda: hk.LayerNorm(-1, True, has_bias),
            "rms_norm": lambda: hk.RMSNorm(-1),
            "group_norm": lambda: hk.GroupNorm(2),
            "batch_norm": lambda: functools.partial(
                hk.BatchNorm(True, True, 0.9), is_training=True
            ),
        }[layer_type]()(x)

    x = jnp.zeros((1, *[4] * rank, inputs), int if layer_type == "embedding" else float)
    params, _ = hk.transform_with_state(apply_layer).init(KEY, x)
    if layer_type == "attention":
        return {name.partition("/")[2]: arrays for name, arrays in params.items()}
    (arrays,) = params.values()
    return arrays


def init_equinox(layer):
    layer_type, inputs, outputs, has_bias, rank, window = layer
    conv = functools.partial(eqx.nn.Conv, rank, inputs, outputs, window, use_bias=has_bias, key=KEY)
    module = {
        "dense": lambda: eqx.nn.Linear(inputs, outputs, use_bias=has_bias, key=KEY),
        "conv": conv,
        "depthwise": lambda: conv(groups=inputs),
        "attention": lambda: eqx.nn.MultiheadAttention(
            2, inputs, use_output_bias=has_bias, key=KEY
        ),
        "embedding": lambda: eqx.nn.Embedding(inputs, outputs, key=KEY),
        "layer_norm": lambda: eqx.nn.LayerNorm(inputs, use_bias=has_bias),
        "rms_norm": lambda: eqx.nn.RMSNorm(inputs, use_bias=False),
        "group_norm": lambda: eqx.nn.GroupNorm(2, inputs),
        "batch_norm": lambda: eqx.nn.GroupNorm(1, inputs),  # Its BatchNorm has a separate state.
    }[layer_type]()
    return eqx.filter(module, eqx.is_array)


FRAMEWORKS = {"linen": init_linen, "nnx": init_nnx, "haiku": init_haiku, "equinox": init_equinox}


def get_expected_role(layer_type, name):
    if layer_type in NORMS:
        return Role.STATISTIC if name in ("mean", "var") else Role.NORM
    if name in ("bias", "b"):
        return Role.BIAS
    if name.startswith("lora"):
        return Role.ADAPTER
    return Role.EMBEDDING if layer_type == "embedding" else Role.KERNEL


@functools.cache
def list_arrays(framework, layer):
    """Returns the path, shape and role of each array of a real layer."""
    arrays = flatten_with_paths(jax.eval_shape(lambda: FRAMEWORKS[framework](layer)))
    return [(path, x.shape, get_expected_role(layer.layer_type, path[-1])) for path, x in arrays]


class Expected(NamedTuple):
    """One array of a model. A stacked one has a depth for each layer."""

    shape: tuple[int, ...]
    role: Role
    depths: list[int]


class Model(NamedTuple):
    arrays: dict[str, Expected]
    has_indicative_names: bool

    @property
    def params(self):
        return {path: jax.ShapeDtypeStruct(x.shape, np.float32) for path, x in self.arrays.items()}


LAYER_NAMES = {
    "dense": ("Dense_{}", "fc{}", "linear_{}", "proj{}"),
    "lora": ("LoRALinear_{}", "fc{}"),
    "conv": ("Conv_{}", "conv{}"),
    "depthwise": ("dwconv{}", "depthwise_{}"),
    "attention": ("attn{}", "attention_{}", "SelfAttention_{}"),
    "layer_norm": ("LayerNorm_{}", "norm{}", "ln_{}"),
    "rms_norm": ("RMSNorm_{}", "norm{}"),
    "group_norm": ("GroupNorm_{}", "gn{}"),
    "batch_norm": ("BatchNorm_{}", "bn{}"),
}
OPAQUE_NAMES = ("alpha_part", "mixer", "refine", "cell", "filter", "lift", "squash", "spread")
CONTAINER_NAMES = {
    "list": ("blocks", "layers", "h"),
    "siblings": ("block_", "layer", "Block_", "encoderblock_"),
    "scan": ("blocks", "layers", "ScanBlock_0", "encoderblock"),
}


def sample_block(rng, framework, width, rank, block_count):
    """Returns the layers of a block that returns to its input width."""
    has_bias, hidden, window = rng.random() < 0.7, width * rng.choice((1, 2)), rng.choice((1, 3, 5))
    if window == block_count and not has_bias:  # Its stack would equal one convolution.
        window += 1
    dense = "lora" if framework == "nnx" and rng.random() < 0.3 else "dense"
    mlp = [Layer(dense, width, hidden, has_bias), Layer(dense, hidden, width, has_bias)]
    conv = functools.partial(Layer, has_bias=has_bias, rank=rank, window=window)
    layers = rng.choice(
        [
            mlp,
            [Layer("attention", width, width, has_bias), *mlp],
            [conv("conv", width, hidden), conv("conv", hidden, width)],
            [conv("depthwise", width, width), *mlp],
        ]
    )
    norm = Layer(rng.choice(NORMS), width, width, has_bias, rng.choice((0, rank)))
    return layers + [norm] * rng.choice((0, 1, 1, 2))


def sample_model(seed):
    rng = random.Random(seed)
    framework, storage = rng.choice(list(FRAMEWORKS)), rng.choice(list(CONTAINER_NAMES))
    width, rank, block_count = rng.choice(WIDTHS), rng.choice((1, 2, 3)), rng.choice((2, 3, 5, 6))
    has_indicative_names, arrays = rng.random() < 0.75, {}

    def choose_name(*names):
        return rng.choice(names if has_indicative_names or rng.random() < 0.5 else OPAQUE_NAMES)

    def add_layer(module, layer, depths, axis=None):
        for path, shape, role in list_arrays(framework, layer):
            if axis is not None:  # As `nn.scan`, `nnx.scan` and `eqx.filter_vmap` store layers.
                shape = (*shape[:axis], len(depths), *shape[axis:])
            arrays["/".join((module, *path))] = Expected(shape, role, depths)

    if rng.random() < 0.5:
        add_layer(rng.choice(("embed", "wte", "Embed_0")), Layer("embedding", 50, width), [0])
    else:
        stem = Layer("conv", 3, width, rank=rank)
        add_layer(choose_name("stem", "patch_embed", "conv_in") + "_first", stem, [0])

    block = sample_block(rng, framework, width, rank, block_count)
    names = [choose_name(*LAYER_NAMES[layer.layer_type]) for layer in block]
    names = [
        name.format(i) if "{" in name else f"{name}_{'vwxyz'[i]}x" for i, name in enumerate(names)
    ]
    container = choose_name(*CONTAINER_NAMES[storage])
    has_named_norm = any(
        x.layer_type in NORMS and "x" not in name for name, x in zip(names, block, strict=True)
    )
    if not (block[0].has_bias or has_named_norm):  # With no vector, only the name shows a stack.
        container = rng.choice(CONTAINER_NAMES[storage])
    axis = rng.choice((0, 0, 1)) if framework in ("linen", "nnx") else 0
    for name, layer in zip(names, block, strict=True):
        if storage == "scan":
            add_layer(f"{container}/{name}", layer, list(range(1, block_count + 1)), axis)
            continue
        for i in range(block_count):
            add_layer(f"{container}{'/' * (storage == 'list')}{i}/{name}", layer, [i + 1])

    top = [block_count + 1]
    if rng.random() < 0.5:
        norm = Layer(rng.choice(NORMS[:2]), width, width)
        add_layer(rng.choice(("norm", "final_norm", "ln_f")), norm, top)
    head = Layer("dense", width, rng.choice((1, 10)), rng.random() < 0.7)
    add_layer(choose_name("head", "classifier", "lm_head") + "_proj", head, top)
    return Model(arrays, has_indicative_names)
