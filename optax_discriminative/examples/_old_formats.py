"""The behaviour that runs from earlier releases need, so that they continue as they began.

Each format differs from the next:

1. It shuffles with NumPy, recognizes splits only by their exact names, crops images at fractions of
   a pixel, and keeps state for frozen slices.
2. It takes only the statistics from a model's preprocessing, and guesses the range of a 16-bit
   image. Its LARS and LAMB are chains.
3. It contains images out by their position, and reads the directories that file servers add.
4. It contains out the same file names in every class, and merges class names that are not UTF-8.
"""

import functools
import pathlib

import grain
import numpy as np
import optax

import optax_discriminative as od
from optax_discriminative.examples import (
    _checkpoints,
    _config,
    _data,
    _images,
    _pretrained,
    _trainer,
)
from optax_discriminative.examples._config import Settings
from optax_discriminative.examples._trainer import State

_HELD_OUT = ("test", "val", "valid", "validation")


def parse_settings(record: _config.Fields) -> Settings:
    """Returns the settings in a run's record.

    Kahan rounding continues as exact rounding, with its remainders.
    """
    of_format_1 = {} if "format" in record else {"format": 1, "compact": False, "head_mult": 1.0}
    rounding = {"rounding": "exact"} if record.get("rounding") == "kahan" else {}
    return _config.merge_settings(of_format_1, record, rounding)


def _find_splits_by_exact_name(
    root: str, images: list[str], listing: _data.Listing
) -> _data.Splits:
    outer, inner = _data.group_two_levels(root, images, listing)
    named = {name.lower(): classes for name, classes in inner.items() if classes}
    if "train" not in named:
        return outer, None
    return named["train"], next((named[name] for name in _HELD_OUT if name in named), None)


def load_dataset(settings: Settings) -> _data.Dataset:
    if settings.data is None:
        return _data.load_digits_dataset()
    if settings.format > 4:
        return _data.load_directory(settings.data)
    listing = _data.Listing(decode_errors="replace")
    if settings.format == 4:
        return _data.load_directory(settings.data, listing, hold_out=_data.hold_out_by_name)
    splits = _find_splits_by_exact_name if settings.format == 1 else _data.find_splits
    listing = listing._replace(skipped=frozenset({"__MACOSX"}))
    return _data.load_directory(settings.data, listing, splits, _data.hold_out_by_index)


def _guess_white_level(values: np.ndarray) -> float:
    return next((top for top in (1, 255, 65535) if values.max() <= top), values.max())


def read_preprocessor(
    format: int, directory: pathlib.Path, model_type: str
) -> _pretrained.Preprocessor:
    if format > 2:
        return _pretrained.read_preprocessor(directory, model_type)
    crop = _images.get_center_square if format == 1 else None
    framing = _images.Framing(crop=crop, white=_guess_white_level)
    return _pretrained.read_statistics(directory, model_type)._replace(framing=framing)


@functools.lru_cache(maxsize=2)
def _get_numpy_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def shuffle_indices(settings: Settings, count: int) -> grain.MapDataset[int]:
    if settings.format > 1:
        return _data.shuffle_indices(settings, count)
    indices = grain.MapDataset.range(settings.steps * settings.batch_size)
    return indices.map(lambda i: _get_numpy_order(count, settings.seed, i // count)[i % count])


def _build_format_2_chain(settings: Settings) -> optax.GradientTransformation:
    """Returns LARS or LAMB as a chain, to upgrade its state. It never applies an update."""

    def freeze(tx: optax.GradientTransformation) -> optax.GradientTransformation:
        return od.with_frozen(tx, settings.frozen, compact=settings.format > 1)

    optimizer = od.lars if settings.optimizer == "lars" else od.lamb
    rule = optimizer(settings.lr, adapt_mask=True, rounding="nearest")
    clipping = layer_decay = optax.identity()  # These had no state.
    inner: optax.GradientTransformation = optax.chain(clipping, rule)
    if settings.accumulate > 1:
        inner = optax.MultiSteps(inner, settings.accumulate).gradient_transformation()
    transformations = [freeze(inner), layer_decay, od.rescalable()]
    if settings.param_dtype != "float32":
        transformations.append(freeze(od.round_updates(settings.rounding)))
    return optax.chain(*transformations)


def upgrade_checkpoint(
    metadata: _checkpoints.CheckpointMetadata,
    tx: optax.GradientTransformation,
    params: optax.Params,
    checkpoint: _checkpoints.Checkpoint,
    trainer: _trainer.Trainer,
) -> State:
    """Returns a checkpoint of an earlier layout, with the state of `tx`, the optimizer that saved
    it.
    """
    template = State(params, checkpoint.read_optimizer_shapes())
    params, saved = checkpoint.read_state(trainer.make_abstract(template))
    settings = parse_settings(metadata["settings"])
    if "state_format" in metadata or settings.optimizer == "adamw":
        return State(params, od.upgrade_state(saved, tx, params))
    return State(
        params,
        od.migrate_state(
            od.upgrade_state(saved, _build_format_2_chain(settings), params), tx, params
        ),
    )
