"""The example's flags, and its `--predict` command."""

import argparse
import dataclasses
import json
import math
import os
import pathlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, NoReturn, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
import optax
from etils import epath

from optax_discriminative.examples import _config, _data, _old_formats, _pretrained, _runtime
from optax_discriminative.examples._config import Settings
from optax_discriminative.examples._errors import UserError

_FOR_PREDICTING = {"model", "image_size", "batch_size", "dtype", "scan"}


class Command(NamedTuple):
    """What to do. With paths to `predict`, nothing is trained."""

    settings: Settings
    output_directory: epath.Path
    cluster: _runtime.Cluster | None = None
    predict: Sequence[str] = ()


class _Options(TypedDict, total=False):
    action: str | type[argparse.Action]
    choices: list[str]
    default: str
    metavar: str
    nargs: str
    type: Callable[[str], object]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def _make_number_parser(
    number_type: type, low: float, high: float = math.inf
) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if math.isfinite(value := number_type(text)) and low <= value <= high:
                return value
        except ValueError:
            pass
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        noun = "a whole number" if number_type is int else "a number"
        raise argparse.ArgumentTypeError(f"expected {noun} {bounds}, but got {text!r}")

    return parse


def _parse_learning_rate(text: str) -> float | str:
    return text if text == "auto" else _make_number_parser(float, 0)(text)


def _parse_address(text: str) -> str:
    if not (match := re.fullmatch(r"[^/\s]+:(\d{1,5})", text)) or not 0 < int(match[1]) < 2**16:
        raise argparse.ArgumentTypeError(f"expected HOST:PORT, such as 10.0.0.1:8476, not {text!r}")
    return text


def _parse_local_path(text: str) -> str:
    if re.match(r"\w{2,}://", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a directory. Mount it, and pass its path"
        )
    return str(pathlib.Path(text).expanduser().resolve())


def _parse_output_path(text: str) -> str:
    return text if re.match(r"gs://[^/]", text) else _parse_local_path(text)


def _parse_model(text: str) -> str:
    return _parse_local_path(text) if pathlib.Path(text).expanduser().is_dir() else text


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="python -m optax_discriminative.examples.finetune_vit",
        description="Fine-tunes a pretrained ViT with layer-wise learning-rate decay.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )

    def add_flag(
        flag: str, text: str, default_text: object = None, **options: Unpack[_Options]
    ) -> None:
        default_text = default_text or getattr(Settings, flag[2:].replace("-", "_"), None)
        group.add_argument(
            flag,
            help=f"{text} (default: {default_text})" if default_text else text,
            **options,
        )

    def format_defaults(field: str) -> str:
        return ", ".join(
            f"{getattr(defaults, field):g} for {name}"
            for name, defaults in _config.OPTIMIZER_DEFAULTS.items()
        )

    count, non_negative, amount = (
        _make_number_parser(int, 1),
        _make_number_parser(int, 0),
        _make_number_parser(float, 0),
    )
    dtypes = ["float32", "bfloat16"]

    group = parser.add_argument_group("model and data")
    add_flag(
        "--model", "a ViT or DINOv2 model: a Hugging Face name or a directory", type=_parse_model
    )
    add_flag(
        "--data", "a directory of images per class", "digits", type=_parse_local_path, metavar="DIR"
    )
    sizes = "the model's own, but four patches for the digits"
    add_flag("--image-size", "the side of the images in pixels", sizes, type=count)
    add_flag("--augment", "crop and flip at random", action=argparse.BooleanOptionalAction)
    add_flag("--seed", "the seed of the data order and the crops", "0", type=non_negative)
    add_flag("--predict", "classify images and directories with --model", nargs="+", metavar="PATH")

    group = parser.add_argument_group("optimizer")
    add_flag("--optimizer", "the optimizer", choices=list(_config.OPTIMIZER_DEFAULTS))
    rates = f"--head-mult times {format_defaults('learning_rate')}"
    add_flag(
        "--lr", "the head's peak learning rate, or auto to search", rates, type=_parse_learning_rate
    )
    add_flag(
        "--head-mult",
        "how many times as fast the head learns as the top of the backbone",
        format_defaults("head_mult"),
        type=_make_number_parser(float, 1e-6),
    )
    add_flag(
        "--layer-decay",
        "the factor on the learning rate per layer",
        type=_make_number_parser(float, 0, 1),
    )
    add_flag("--weight-decay", "the weight decay", format_defaults("weight_decay"), type=amount)
    add_flag(
        "--ema",
        "evaluate and export an average of the weights with this decay, such as 0.99; 0 for none",
        type=_make_number_parser(float, 0, 0.999999),
    )
    add_flag(
        "--frozen",
        "what not to train, such as embeddings 'blocks/[:6]'; with no pattern, nothing",
        nargs="*",
        action="extend",
        metavar="PATTERN",
    )
    add_flag("--steps", "the number of updates, counted from the start of the run", type=count)
    add_flag("--batch-size", "the number of images per update, over all devices", type=count)

    group = parser.add_argument_group("memory and speed")
    add_flag("--scan", "stack the blocks and scan over them", action="store_true")
    add_flag("--accumulate", "the number of micro-batches into which a batch is split", type=count)
    add_flag("--dtype", "the dtype of the computation", "that of the weights", choices=dtypes)
    add_flag("--param-dtype", "the dtype of the weights", choices=dtypes)
    add_flag(
        "--rounding",
        "how small updates to bfloat16 weights are preserved",
        choices=["exact", "stochastic"],
    )

    group = parser.add_argument_group("devices and hosts")
    add_flag("--parallel", "replicate under pmap, or shard under jit", choices=["pmap", "jit"])
    add_flag("--distributed", "join the hosts that the environment names", action="store_true")
    add_flag(
        "--coordinator",
        "instead, where process 0 listens",
        type=_parse_address,
        metavar="HOST:PORT",
    )
    add_flag("--num-processes", "with --coordinator, how many there are", type=count, metavar="N")
    add_flag(
        "--process-id",
        "with --coordinator, which this is, from 0",
        type=non_negative,
        metavar="I",
    )

    group = parser.add_argument_group("results and resuming")
    output_directory = "runs/finetune_vit"
    add_flag(
        "--out",
        "the directory or gs:// path for results",
        output_directory,
        default=output_directory,
        type=_parse_output_path,
        metavar="DIR",
    )
    add_flag("--save-every", "the number of updates between checkpoints", type=count)
    add_flag("--eval-every", "the same for evaluations", "an epoch, and 100 or more", type=count)
    add_flag(
        "--log-every",
        "the same for each layer's learning rate and drift; 0 for none",
        type=non_negative,
    )
    add_flag("--resume", "continue the run in --out, with its flags", action="store_true")
    add_flag("--lr-scale", "a factor on the learning rate; it replaces an earlier one", type=amount)
    return parser


def _check_cluster(named: _runtime.Cluster, *, detect: bool) -> _runtime.Cluster | None:
    if named == _runtime.Cluster():
        return named if detect else None
    if named.coordinator is None or named.num_processes is None or named.process_id is None:
        raise UserError("--coordinator, --num-processes and --process-id go together. Pass all.")
    if named.process_id >= named.num_processes:
        raise UserError(f"--process-id counts from 0, so it must be below {named.num_processes}.")
    return named


def parse_command(argv: Sequence[str] | None) -> Command:
    """Parses the flags, which on resume default to those of the run."""
    flags = vars(_build_parser().parse_args(argv))
    output_directory = _runtime.parse_output_directory(flags.pop("out"))
    if paths := flags.pop("predict", None):
        if unused := sorted(flags.keys() - _FOR_PREDICTING):
            raise UserError(f"--{unused[0].replace('_', '-')} is not for --predict. Leave it out.")
        if "model" not in flags:
            raise UserError("--predict needs --model: the directory `model` in a run's --out.")
        return Command(_config.apply_defaults(flags), output_directory, predict=paths)
    named = _runtime.Cluster(*(flags.pop(name, None) for name in _runtime.Cluster._fields))
    cluster = _check_cluster(named, detect=flags.pop("distributed", False))
    if flags.pop("resume", False):
        settings = _config.load_resumed_settings(
            output_directory, flags, _old_formats.parse_settings
        )
    else:
        settings = _config.make_new_settings(output_directory, flags)
    if "rounding" in flags and settings.param_dtype == "float32":
        raise UserError("--rounding is for 16-bit weights. Pass --param-dtype bfloat16 too.")
    if settings.search == "due" and "head_mult" in flags:
        raise UserError("--lr auto chooses the head's multiplier. Leave out --head-mult.")
    if settings.search == "due" and settings.optimizer != "adamw":
        raise UserError(f"--lr auto is for adamw. With {settings.optimizer}, pass a number.")
    return Command(settings, output_directory, cluster)


def _list_image_files(paths: Sequence[str]) -> Iterator[str]:
    for path in map(os.path.expanduser, paths):
        if not os.path.exists(path):
            raise UserError(f"{path!r} does not exist. Pass images, or directories of them.")
        if not (images := list(_data.find_images(path)) if os.path.isdir(path) else [path]):
            raise UserError(f"{path!r} contains no images. Pass images, or directories of them.")
        yield from images


def run_prediction(settings: Settings, paths: Sequence[str]) -> None:
    files = list(_list_image_files(paths))
    settings = dataclasses.replace(
        settings, scan=True, batch_size=min(settings.batch_size, len(files))
    )
    source = _pretrained.load_model(settings)
    if not source.classes:
        raise UserError(
            f"{settings.model} has no classes. Pass the directory `model` in a run's --out."
        )

    @jax.jit
    def classify(params: optax.Params, images: np.ndarray) -> tuple[jax.Array, jax.Array]:
        probabilities = jax.nn.softmax(jnp.asarray(source.model.apply({"params": params}, images)))
        return probabilities.argmax(-1), probabilities.max(-1)

    params = jax.device_put(source.params)
    as_in_transformers = source.preprocessor.framing._replace(decodes_in_full=True)
    loader = _data.Loader(settings, source.size, as_in_transformers)
    for i, batch in enumerate(
        loader.iter_ordered_batches(_data.ImageSet(files, np.zeros(len(files), np.int32)))
    ):
        labels, probabilities = jax.device_get(classify(params, batch.images))
        for j in np.flatnonzero(batch.weights):
            line = {
                "path": files[i * settings.batch_size + j],
                "label": source.classes[labels[j]],
            }
            print(json.dumps(line | {"probability": float(probabilities[j])}), flush=True)
    if loader.unreadable:
        raise UserError(f"{len(loader.unreadable)} image(s) could not be read. Replace them.")
