"""Loads and saves ViT and DINOv2 models and their preprocessing, in the format of Hugging Face
`transformers`.
"""

import dataclasses
import json
import logging
import math
import operator
import pathlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, NamedTuple

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pydantic
import safetensors.numpy
from etils import epath
from huggingface_hub import constants, errors
from PIL import Image
from pydantic import JsonValue, PositiveFloat, PositiveInt

from optax_discriminative.examples import _images, _runtime, _vit
from optax_discriminative.examples._config import Settings
from optax_discriminative.examples._errors import UserError

PREPROCESSOR_FILE = "preprocessor_config.json"

_Channels = Annotated[list[float], pydantic.Field(min_length=1, max_length=3)] | float | None
_Size = PositiveInt | dict[str, PositiveInt | None]
_Statistics = tuple[tuple[float, ...], tuple[float, ...]]

_HALVES = (0.5,) * 3, (0.5,) * 3
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


class Preprocessor(NamedTuple):
    """The model's own `size` of images, if it is known, and statistics for pixels from 0 to 1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    framing: _images.Framing
    size: int | None = None


class _Normalizing(_runtime.StrictFields):
    do_normalize: bool | None = True
    image_mean: _Channels = None
    image_std: _Channels = None


class _Processing(_Normalizing):
    do_resize: bool = True
    size: _Size
    resample: Annotated[int, pydantic.Field(ge=0, le=5)]
    do_center_crop: bool
    crop_size: _Size = 224
    do_pad: bool = False
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255


class _Defaults(NamedTuple):
    """What a class of `transformers` assumes. `squashes` is its reading of one number as `size`."""

    size: int
    squashes: bool
    resample: Image.Resampling
    do_center_crop: bool
    statistics: _Statistics


_CLASSES = {
    "ViT": _Defaults(224, True, Image.Resampling.BILINEAR, False, _HALVES),
    "DeiT": _Defaults(256, True, Image.Resampling.BICUBIC, True, _HALVES),
    "Bit": _Defaults(224, False, Image.Resampling.BICUBIC, True, _CLIP),
    "CLIP": _Defaults(224, False, Image.Resampling.BICUBIC, True, _CLIP),
}


def _make_field_error(path: pathlib.Path, field: str, value: object, expected: str) -> UserError:
    return UserError(
        f"The field {field!r} of {path} has {json.dumps(value)}, which this example cannot "
        f"follow. It takes {expected}. Change the field, in a copy of the model's directory."
    )


def _expand_channels(value: _Channels, default: tuple[float, ...]) -> tuple[float, ...]:
    values = default if value is None else tuple(value) if isinstance(value, list) else (value,)
    return values * 3 if len(values) == 1 else values


def _parse_statistics(fields: _Normalizing, usual: _Statistics, path: pathlib.Path) -> _Statistics:
    if fields.do_normalize is False:
        return (0.0,) * 3, (1.0,) * 3
    mean, std = map(_expand_channels, (fields.image_mean, fields.image_std), usual)
    if len(mean) != 3 or len(std) != 3 or not all(std):
        raise UserError(
            f"'image_mean' and 'image_std' in {path} must have a value for each of three "
            f"channels, and no deviation of 0, but are {mean} and {std}."
        )
    return mean, std


def _get_class_defaults(
    fields_present: Mapping[str, JsonValue], model_type: str, path: pathlib.Path
) -> _Defaults:
    for field in ("image_processor_type", "feature_extractor_type"):
        if field in fields_present:
            processor_name = (
                str(fields_present[field]).split("ImageProcessor")[0].split("FeatureExtractor")[0]
            )
            if processor_name not in _CLASSES:
                raise _make_field_error(
                    path, field, fields_present[field], f"the processors of {list(_CLASSES)}"
                )
            return _CLASSES[processor_name]
    return _CLASSES["ViT" if model_type == "vit" else "Bit"]


def _parse_side(size: _Size, field: str, path: pathlib.Path) -> tuple[int, bool | None]:
    """Returns a length, and whether it applies to both sides, which one number does not specify."""
    if isinstance(size, int):
        return size, None
    lengths = {name: length for name, length in size.items() if length}
    if lengths.keys() == {"shortest_edge"} and field == "size":
        return lengths["shortest_edge"], False
    if lengths.keys() == {"height", "width"} and lengths["height"] == lengths["width"]:
        return lengths["height"], True
    raise _make_field_error(path, field, size, 'a square, or a "size" with only a "shortest_edge"')


def _parse_preprocessor(
    raw: dict[str, JsonValue], model_type: str, path: pathlib.Path
) -> Preprocessor:
    fields_present = {name: value for name, value in raw.items() if value is not None}
    defaults = _get_class_defaults(fields_present, model_type, path)
    steps = _runtime.validate_fields(_Processing, defaults._asdict() | fields_present, path)
    if not steps.do_resize:
        raise _make_field_error(
            path, "do_resize", False, "images of any size, and must resize them"
        )
    if steps.do_pad:
        raise _make_field_error(path, "do_pad", True, "no padding")

    resized, squashes = _parse_side(steps.size, "size", path)
    squashes = defaults.squashes if squashes is None else squashes
    if not (squashes or steps.do_center_crop):
        raise _make_field_error(path, "do_center_crop", False, "squares, so it must crop or squash")
    size = _parse_side(steps.crop_size, "crop_size", path)[0] if steps.do_center_crop else resized
    if size > resized:
        raise _make_field_error(path, "crop_size", steps.crop_size, 'a crop no larger than "size"')

    # The network divides by 255, so any other factor goes into the statistics.
    white = 255 * steps.rescale_factor if steps.do_rescale else 255
    mean, std = (
        tuple(x / white for x in xs) for xs in _parse_statistics(steps, defaults.statistics, path)
    )
    framing = _images.Framing(squashes, resized / size, Image.Resampling(steps.resample))
    return Preprocessor(mean, std, framing, size)


def read_statistics(directory: pathlib.Path, model_type: str) -> Preprocessor:
    """Returns the middle square, with the file's mean and deviation, or else the usual ones."""
    path = directory / PREPROCESSOR_FILE
    fields = _runtime.validate_fields(
        _Normalizing, _runtime.read_json(path) if path.exists() else {}, path
    )
    mean, std = _parse_statistics(fields, _HALVES if model_type == "vit" else _IMAGENET, path)
    return Preprocessor(mean, std, _images.Framing())


def read_preprocessor(directory: pathlib.Path, model_type: str) -> Preprocessor:
    path = directory / PREPROCESSOR_FILE
    raw = _runtime.read_json(path) if path.exists() else {}
    return (
        _parse_preprocessor(raw, model_type, path)
        if raw
        else read_statistics(directory, model_type)
    )


def write_preprocessor(preprocessor: Preprocessor, size: int, directory: epath.Path) -> None:
    """Describes how the trained model's held-out images were prepared."""
    framing = preprocessor.framing
    sides = ("height", "width") if framing.squashes else ("shortest_edge",)
    steps = {
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": True,
        "do_resize": True,
        "size": dict.fromkeys(sides, round(size * framing.zoom)),
        "resample": int(framing.resample),
        "do_center_crop": True,
        "crop_size": {"height": size, "width": size},
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": preprocessor.mean,
        "image_std": preprocessor.std,
    }
    _runtime.write_json(directory / PREPROCESSOR_FILE, steps)


_WEIGHTS_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_HEAD, _HEAD_BIAS, _MASK_TOKEN = "classifier.weight", "classifier.bias", "embeddings.mask_token"


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """A model for images of `size` pixels. `unused` are weights that `transformers` expects."""

    model: _vit.ViT
    params: optax.Params
    size: int
    classes: Sequence[str]
    config: _vit.ModelConfig
    preprocessor: Preprocessor
    unused: _vit.NamedArrays


def fetch_model(source: str) -> pathlib.Path:
    """Returns the directory with the model's files, downloaded first if `source` is a name on the
    hub.
    """
    if (directory := pathlib.Path(source).expanduser()).is_dir():
        return directory
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    # The HTTP client overflows on a timeout of more than 24 days, which some proxies recommend.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 86_400)
    try:
        files = [_vit.CONFIG, PREPROCESSOR_FILE, "model*.safetensors", _INDEX]
        return pathlib.Path(huggingface_hub.snapshot_download(source, allow_patterns=files))
    except errors.GatedRepoError as error:
        raise UserError(
            f"{source!r} is a gated model. Accept its terms at https://huggingface.co/{source}, "
            "and log in with `hf auth login` or set HF_TOKEN."
        ) from error
    except Exception as error:  # Which classes it raises depends on its version and HTTP client.
        cause = (str(error).strip() or repr(error)).splitlines()[0]
        raise UserError(
            f"{source!r} is not a directory, and downloading it failed ({cause}). Check the name "
            "and the connection, or pass a directory with config.json and model.safetensors."
        ) from error


def _find_weight_files(directory: pathlib.Path) -> list[pathlib.Path]:
    """Returns the safetensors files of the model.

    Other files may be backups, so they count only where there is no choice.
    """
    if (directory / _WEIGHTS_FILE).exists():
        return [directory / _WEIGHTS_FILE]
    if (index := directory / _INDEX).exists():
        if not isinstance(shards := _runtime.read_json(index).get("weight_map"), dict):
            raise UserError(f"{index} is missing the field 'weight_map'. Download it again.")
        return sorted({directory / str(name) for name in shards.values()})
    candidates = sorted(directory.glob("model*.safetensors"))
    shard_counts = {
        f: int(m[1]) for f in candidates if (m := re.fullmatch(r"model-\d+-of-(\d+)", f.stem))
    }
    if set(shard_counts.values()) == {len(shard_counts)}:
        return list(shard_counts)
    if len(candidates) != 1:
        others = (
            f", but {[file.name for file in candidates]}. Rename the one to use"
            if candidates
            else ""
        )
        raise UserError(f"{directory} contains no {_WEIGHTS_FILE} and no {_INDEX}{others}.")
    _runtime.print_warning(
        f"{directory} contains no {_WEIGHTS_FILE}, so {candidates[0].name} is read."
    )
    return candidates


def _read_weights(directory: pathlib.Path, model_type: str) -> _vit.NamedArrays:
    weights: _vit.NamedArrays = {}
    for file in _find_weight_files(directory):
        try:
            weights |= safetensors.numpy.load_file(file)
        except (OSError, safetensors.SafetensorError) as error:
            raise UserError(f"Cannot read {file} ({error}). Download it again.") from error
    return {k.removeprefix(f"{model_type}."): np.asarray(x, np.float32) for k, x in weights.items()}


def _check_weights(
    weights: _vit.NamedArrays, table: list[_vit.Tensor], depth: int, directory: pathlib.Path
) -> None:
    fix = (
        f"Check 'num_hidden_layers', 'hidden_size', 'patch_size' and the MLP's width in "
        f"{directory / _vit.CONFIG}."
    )
    for tensor in table:
        if tensor.name not in weights:
            raise UserError(f"The weights in {directory} do not contain {tensor.name!r}. {fix}")
        if (shape := weights[tensor.name].shape) != tensor.shape:
            raise UserError(f"{tensor.name!r} has the shape {shape}, not {tensor.shape}. {fix}")
    if any(name.startswith(f"encoder.layer.{depth}.") for name in weights):
        _runtime.print_warning(f"Only the first {depth} layers in {directory} are used. {fix}")


def _get_head_classes(weights: _vit.NamedArrays, config: _vit.ModelConfig) -> list[str]:
    """Returns the classes of the model's head, which is padded with zeros if it reads only the
    class token.
    """
    if _HEAD not in weights:
        return []
    if weights[_HEAD].shape[1:] == (config.network.width,):
        weights[_HEAD] = np.concatenate([weights[_HEAD], np.zeros_like(weights[_HEAD])], axis=1)
    return [str(config.labels.get(str(i), f"LABEL_{i}")) for i in range(len(weights[_HEAD]))]


def load_model(
    settings: Settings,
    classes: Sequence[str] | None = None,
    preprocessor_fn: Callable[[pathlib.Path, str], Preprocessor] = read_preprocessor,
) -> Pretrained:
    """Reads `settings.model`, to train it on `classes` or, without them, to use it as it is.

    A head to train starts at zero, unless this example exported it for the same classes.
    """
    directory = fetch_model(settings.model)
    try:
        config = _vit.read_config(directory)
        preprocessor = preprocessor_fn(directory, config.model_type)
    except OSError as error:
        raise UserError(
            f"Cannot read the model in {directory}: {error}. It needs the config.json and "
            f"{_WEIGHTS_FILE} of a ViT or DINOv2 model, as in the directory `model` of a run's "
            "--out."
        ) from error
    architecture, weights = config.network, _read_weights(directory, config.model_type)
    side = (
        math.isqrt(weights[_vit.POSITIONS].size // architecture.width)
        if _vit.POSITIONS in weights
        else 0
    )
    native_size = preprocessor.size or side * architecture.patch
    # The digits have 8 x 8 pixels, so a larger size would only cost time.
    is_for_digits = classes is not None and settings.data is None and not config.is_export
    size = settings.image_size or (4 * architecture.patch if is_for_digits else native_size)

    head_classes = _get_head_classes(weights, config)
    if classes is not None and (list(classes) != head_classes or not config.is_export):
        head_classes = list(classes)
        weights[_HEAD] = np.zeros((len(head_classes), 2 * architecture.width), np.float32)
        weights[_HEAD_BIAS] = np.zeros(len(head_classes), np.float32)
    table = list(_vit.list_tensors(config.model_type, architecture, side, len(head_classes)))
    # A model may have no biases for its queries, keys and values.
    for tensor in (t for t in table if re.search(r"(query|key|value)\.bias$", t.name)):
        weights.setdefault(tensor.name, np.zeros(tensor.shape, np.float32))
    _check_weights(weights, table, architecture.depth, directory)
    if size % architecture.patch:
        raise UserError(f"--image-size must be a multiple of the patch size, {architecture.patch}.")

    weights[_vit.POSITIONS] = _vit.resize_positions(
        weights[_vit.POSITIONS], size // architecture.patch
    )
    table = list(
        _vit.list_tensors(
            config.model_type, architecture, size // architecture.patch, len(head_classes)
        )
    )
    params = _vit.to_params(weights, table)
    if settings.scan:
        blocks = [params["blocks"][str(i)] for i in range(architecture.depth)]
        params["blocks"] = jax.tree.map(lambda *xs: np.stack(xs), *blocks)
    params = jax.tree.map(lambda x: np.asarray(x, jnp.dtype(settings.param_dtype)), params)
    network = dataclasses.replace(
        architecture,
        mean=preprocessor.mean,
        std=preprocessor.std,
        dtype=settings.dtype or settings.param_dtype,
    )
    model = _vit.ViT(network, len(head_classes) or None, settings.scan)
    unused = {name: x for name, x in weights.items() if name == _MASK_TOKEN}
    return Pretrained(model, params, size, head_classes, config, preprocessor, unused)


def save_model(source: Pretrained, params: optax.Params, directory: epath.Path) -> None:
    """Writes `source` with other parameters, in float32."""
    model_type, architecture = source.config.model_type, source.config.network
    tree = jax.tree.map(np.asarray, params)
    if source.model.scan:
        layers = {str(i): operator.itemgetter(i) for i in range(architecture.depth)}
        tree["blocks"] = {
            name: jax.tree.map(get_layer, tree["blocks"]) for name, get_layer in layers.items()
        }
    table = list(
        _vit.list_tensors(
            model_type,
            architecture,
            source.size // architecture.patch,
            len(source.classes),
        )
    )
    weights = {
        name if name in (_HEAD, _HEAD_BIAS) else f"{model_type}.{name}": np.ascontiguousarray(
            x, "f4"
        )
        for name, x in (_vit.from_params(tree, table) | source.unused).items()
    }
    directory.mkdir(exist_ok=True)
    _runtime.write_atomically(
        directory / _WEIGHTS_FILE, safetensors.numpy.save(weights, {"format": "pt"})
    )
    _vit.write_config(source.config, source.classes, source.size, directory)
    write_preprocessor(source.preprocessor, source.size, directory)
