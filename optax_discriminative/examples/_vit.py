"""A Flax Vision Transformer that covers ViT and DINOv2, with its `transformers` config and weight
layout.
"""

import dataclasses
import json
import math
import pathlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from etils import epath
from flax import traverse_util
from pydantic import JsonValue, PositiveFloat, PositiveInt

from optax_discriminative.examples import _runtime
from optax_discriminative.examples._errors import UserError


@dataclasses.dataclass(frozen=True)
class Config:
    """The architecture, and the pixel statistics that its weights expect.

    Layers compute in `dtype`. The residual stream, norms, softmax and head stay in float32.
    """

    width: int
    depth: int
    heads: int
    mlp_width: int
    patch: int
    eps: float = 1e-6
    layer_scale: bool = False
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)
    dtype: str = "float32"


class Embeddings(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        config, small = self.config, nn.initializers.normal(0.02)
        pixels = (images / 255.0 - jnp.array([[[config.mean]]])) / jnp.array([[[config.std]]])
        conv = nn.Conv(
            config.width,
            (config.patch,) * 2,
            config.patch,
            "VALID",
            dtype=config.dtype,
            name="patch_embed",
        )
        patches = conv(pixels).reshape(len(images), -1, config.width).astype(jnp.float32)
        token = self.param("cls_token", small, (1, 1, config.width))
        x = jnp.concatenate([jnp.repeat(token, len(images), axis=0), patches], axis=1)
        return x + self.param("pos_embed", small, (1, x.shape[1], config.width))


class Block(nn.Module):
    """A pre-norm block. It returns a pair, which is what `nn.scan` expects."""

    config: Config

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, None]:
        config = self.config

        def scaled(y: jax.Array, name: str) -> jax.Array:
            if not config.layer_scale:
                return y
            return y * self.param(name, nn.initializers.ones, (config.width,))[None, None]

        y = nn.LayerNorm(config.eps, use_fast_variance=False, name="norm1")(x)
        attention = nn.MultiHeadDotProductAttention(
            config.heads, config.dtype, force_fp32_for_softmax=True, name="attention"
        )
        x += scaled(attention(y), "layer_scale1")
        y = nn.LayerNorm(config.eps, use_fast_variance=False, name="norm2")(x)
        y = nn.gelu(
            nn.Dense(config.mlp_width, dtype=config.dtype, name="fc1")(y), approximate=False
        )
        return x + scaled(
            nn.Dense(config.width, dtype=config.dtype, name="fc2")(y), "layer_scale2"
        ), None


class Unrolled(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, None]:
        for i in range(self.config.depth):
            x, _ = Block(self.config, name=str(i))(x)
        return x, None


class ViT(nn.Module):
    """Takes RGB images with values from 0 to 255. Without `classes`, it returns the tokens.

    The blocks are `blocks/0`, `blocks/1` and so on. With `scan` they are one stack, `blocks`,
    so a pattern such as `blocks/[:6]` means the same in both forms.
    """

    config: Config
    classes: int | None = None
    scan: bool = False

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        config = self.config
        blocks: Callable[..., Block | Unrolled] = Unrolled
        if self.scan:
            blocks = nn.scan(
                Block,
                variable_axes={"params": 0},
                split_rngs={"params": True},
                length=config.depth,
            )
        x, _ = blocks(config, name="blocks")(Embeddings(config, name="embeddings")(images))
        x = nn.LayerNorm(config.eps, use_fast_variance=False, name="norm")(x)
        if self.classes is None:
            return x
        features = jnp.concatenate([x[:, 0], x[:, 1:].mean(axis=1)], axis=-1)
        return nn.Dense(self.classes, kernel_init=nn.initializers.zeros, name="head")(features)


Shape = tuple[int, ...]
NamedArrays = dict[str, np.ndarray]

POSITIONS = "embeddings.position_embeddings"
# What the two formats call the sublayers of a block.
_SUBLAYER_NAMES = {
    "vit": ("layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"),
    "dinov2": ("norm1", "norm2", "mlp.fc1", "mlp.fc2"),
}


class Tensor(NamedTuple):
    """Maps the parameter `path` to the `transformers` tensor `name`, of `shape`, transposed by
    `axes` and reshaped to `flax_shape`.
    """

    path: str
    name: str
    shape: Shape
    axes: Shape
    flax_shape: Shape


def _map_unchanged(path: str, name: str, *shape: int) -> Tensor:
    return Tensor(path, name, shape, tuple(range(len(shape))), shape)


def _map_norm(path: str, name: str, width: int) -> Iterator[Tensor]:
    yield _map_unchanged(f"{path}/scale", f"{name}.weight", width)
    yield _map_unchanged(f"{path}/bias", f"{name}.bias", width)


def _map_dense(path: str, name: str, inputs: Shape, outputs: Shape) -> Iterator[Tensor]:
    shape = math.prod(outputs), math.prod(inputs)
    yield Tensor(f"{path}/kernel", f"{name}.weight", shape, (1, 0), inputs + outputs)
    yield Tensor(f"{path}/bias", f"{name}.bias", shape[:1], (0,), outputs)


def _map_block(path: str, name: str, model_type: str, config: Config) -> Iterator[Tensor]:
    norm1, norm2, fc1, fc2 = (f"{name}.{sublayer}" for sublayer in _SUBLAYER_NAMES[model_type])
    width, hidden, heads = (
        (config.width,),
        (config.mlp_width,),
        (config.heads, config.width // config.heads),
    )
    yield from _map_norm(f"{path}/norm1", norm1, config.width)
    for n in ("query", "key", "value"):
        yield from _map_dense(
            f"{path}/attention/{n}", f"{name}.attention.attention.{n}", width, heads
        )
    yield from _map_dense(f"{path}/attention/out", f"{name}.attention.output.dense", heads, width)
    yield from _map_norm(f"{path}/norm2", norm2, config.width)
    yield from _map_dense(f"{path}/fc1", fc1, width, hidden)
    yield from _map_dense(f"{path}/fc2", fc2, hidden, width)
    for n in ("layer_scale1", "layer_scale2") if config.layer_scale else ():
        yield _map_unchanged(f"{path}/{n}", f"{name}.{n}.lambda1", config.width)


def list_tensors(model_type: str, config: Config, side: int, classes: int = 0) -> Iterator[Tensor]:
    """Yields the tensors of an unrolled model for images that are `side` patches wide."""
    path, name, p = (
        "embeddings/patch_embed",
        "embeddings.patch_embeddings.projection",
        config.patch,
    )
    yield Tensor(
        f"{path}/kernel",
        f"{name}.weight",
        (config.width, 3, p, p),
        (2, 3, 1, 0),
        (p, p, 3, config.width),
    )
    yield _map_unchanged(f"{path}/bias", f"{name}.bias", config.width)
    yield _map_unchanged("embeddings/cls_token", "embeddings.cls_token", 1, 1, config.width)
    yield _map_unchanged("embeddings/pos_embed", POSITIONS, 1, 1 + side**2, config.width)
    for i in range(config.depth):
        yield from _map_block(f"blocks/{i}", f"encoder.layer.{i}", model_type, config)
    yield from _map_norm("norm", "layernorm", config.width)
    if classes:
        yield from _map_dense("head", "classifier", (2 * config.width,), (classes,))


def to_params(weights: NamedArrays, table: list[Tensor]) -> dict[str, dict[str, object]]:
    arrays = {t.path: weights[t.name].transpose(t.axes).reshape(t.flax_shape) for t in table}
    return traverse_util.unflatten_dict(arrays, "/")


def from_params(params: Mapping[str, object], table: list[Tensor]) -> NamedArrays:
    arrays = traverse_util.flatten_dict(params, sep="/")
    weights = {}
    for tensor in table:
        transposed = np.reshape(arrays[tensor.path], [tensor.shape[i] for i in tensor.axes])
        weights[tensor.name] = transposed.transpose(np.argsort(tensor.axes).tolist())
    return weights


def _make_bicubic_matrix(old: int, new: int) -> np.ndarray:
    """Returns the matrix of PyTorch's bicubic resizing, whose kernel is sharper than
    `jax.image`'s.
    """
    a, matrix = -0.75, np.zeros((new, old))
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    for offset in range(-1, 3):
        taps = np.floor(centres).astype(int) + offset
        t = abs(centres - taps)
        weights = np.where(t <= 1, ((a + 2) * t - a - 3) * t * t + 1, a * (t - 1) * (t - 2) ** 2)
        np.add.at(matrix, (np.arange(new), taps.clip(0, old - 1)), weights)
    return matrix


def resize_positions(table: np.ndarray, side: int) -> np.ndarray:
    old = math.isqrt(table.shape[1] - 1)
    matrix, grid = _make_bicubic_matrix(old, side), table[0, 1:].reshape(old, old, -1)
    grid = np.einsum("ia,jb,abd->ijd", matrix, matrix, grid, optimize=True)
    return np.concatenate([table[:, :1], grid.reshape(1, side * side, -1)], axis=1, dtype="f4")


CONFIG = "config.json"
_EXPORTER = "optax_discriminative"
# What would be untrue of the trained model.
_OUTDATED = ("_name_or_path", "dtype", "torch_dtype", "num_labels", "problem_type")


class _ModelType(_runtime.StrictFields):
    model_type: str
    hidden_act: str = "gelu"
    use_swiglu_ffn: pydantic.StrictBool | int | None = None


class _Architecture(_ModelType):
    """The defaults here and in the subclasses are those of `transformers`."""

    hidden_size: PositiveInt = 768
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    id2label: dict[str, str | int] | None = None
    exported_by: str | None = None


class _ViTConfig(_Architecture):
    patch_size: PositiveInt = 16
    layer_norm_eps: pydantic.NonNegativeFloat = 1e-12
    intermediate_size: PositiveInt = 3072


class _DINOv2(_Architecture):
    patch_size: PositiveInt = 14
    layer_norm_eps: pydantic.NonNegativeFloat = 1e-6
    mlp_ratio: PositiveFloat = 4

    @property
    def intermediate_size(self) -> int:
        return int(self.mlp_ratio * self.hidden_size)


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """The contents of config.json.

    Attributes:
        model_type: 'vit' or 'dinov2'.
        network: The architecture.
        labels: The name of each class, by its number as text.
        is_export: Whether this example wrote the model.
        raw: All of config.json.
    """

    model_type: str
    network: Config
    labels: dict[str, str | int]
    is_export: bool
    raw: dict[str, JsonValue]


def read_config(directory: pathlib.Path) -> ModelConfig:
    raw = _runtime.read_json(path := directory / CONFIG)
    header = _runtime.validate_fields(_ModelType, raw, path)
    for field, is_supported in {
        "model_type": header.model_type in ("vit", "dinov2"),
        "hidden_act": header.hidden_act == "gelu",
        "use_swiglu_ffn": not header.use_swiglu_ffn,
    }.items():
        if not is_supported:
            raise UserError(
                f"The field {field!r} of {path} has {json.dumps(raw[field])}, which this example "
                'cannot run. It takes a "vit" or a "dinov2" with "gelu" and without SwiGLU, such '
                "as facebook/dinov2-small."
            )
    is_vit = header.model_type == "vit"
    fields = (
        _runtime.validate_fields(_ViTConfig, raw, path)
        if is_vit
        else _runtime.validate_fields(_DINOv2, raw, path)
    )
    if fields.hidden_size % fields.num_attention_heads:
        raise UserError(f"'num_attention_heads' in {path} must divide 'hidden_size'.")
    network = Config(
        width=fields.hidden_size,
        depth=fields.num_hidden_layers,
        heads=fields.num_attention_heads,
        mlp_width=fields.intermediate_size,
        patch=fields.patch_size,
        eps=fields.layer_norm_eps,
        layer_scale=not is_vit,
    )
    return ModelConfig(
        fields.model_type,
        network,
        fields.id2label or {},
        fields.exported_by == _EXPORTER,
        raw,
    )


def write_config(
    config: ModelConfig, classes: Sequence[str], size: int, directory: epath.Path
) -> None:
    # The head reads the class token and the mean patch, as only DINOv2's does in `transformers`.
    architecture = "ViTModel" if config.model_type == "vit" else "Dinov2ForImageClassification"
    changed = {
        "architectures": [architecture],
        "image_size": size,
        "qkv_bias": True,
        "id2label": dict(enumerate(classes)),
        "label2id": {name: i for i, name in enumerate(classes)},
        "exported_by": _EXPORTER,
    }
    kept = {name: value for name, value in config.raw.items() if name not in _OUTDATED}
    _runtime.write_json(directory / CONFIG, kept | changed)
