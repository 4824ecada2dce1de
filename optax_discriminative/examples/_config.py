"""A run's settings, and the record of them that lets it be resumed."""

import dataclasses
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, cast

from etils import epath

from optax_discriminative.examples import _runtime
from optax_discriminative.examples._errors import UserError


class OptimizerDefaults(NamedTuple):
    """An optimizer's defaults. `learning_rate` is that of the top of the backbone."""

    learning_rate: float
    head_mult: float
    weight_decay: float


OPTIMIZER_DEFAULTS = {
    "adamw": OptimizerDefaults(3e-4, 10.0, 0.05),
    "lamb": OptimizerDefaults(3e-3, 10.0, 0.05),
    # No trust ratio shrinks the head's steps, so at this learning rate they are large already.
    "lars": OptimizerDefaults(0.3, 1.0, 1e-4),
}
# What decides the parameters' shapes, the state's layout or the order of the data.
_FIXED = ("model", "data", "image_size", "scan", "optimizer", "batch_size", "seed", "param_dtype")
_AUTO = ("lr", "auto")

Fields = Mapping[str, object]


@dataclasses.dataclass(frozen=True)
class Settings:
    """A field for each flag, with its default, and four that no flag sets.

    Attributes:
        format: A run keeps the format that it began in. `_old_formats` implements the differences.
        compact: The optimizer's argument.
        search: The status of `--lr auto`. What it finds goes into `lr` and `head_mult`.
        export: The name of the directory that the trained model goes to.
    """

    lr: float = OPTIMIZER_DEFAULTS["adamw"].learning_rate * OPTIMIZER_DEFAULTS["adamw"].head_mult
    weight_decay: float = OPTIMIZER_DEFAULTS["adamw"].weight_decay
    model: str = "facebook/dinov2-small"
    data: str | None = None
    image_size: int | None = None
    scan: bool = False
    optimizer: str = "adamw"
    layer_decay: float = 0.75
    frozen: Sequence[str] = ()
    lr_scale: float = 1.0
    steps: int = 60
    batch_size: int = 32
    seed: int = 0
    parallel: str = "pmap"
    save_every: int = 100
    augment: bool = False
    accumulate: int = 1
    dtype: str | None = None
    param_dtype: str = "float32"
    rounding: Literal["exact", "stochastic"] = "exact"
    eval_every: int | None = None
    log_every: int = 10
    format: int = 5
    compact: bool | None = None
    search: Literal["due", "done"] | None = None
    head_mult: float = OPTIMIZER_DEFAULTS["adamw"].head_mult
    ema: float = 0.0
    export: str = _runtime.MODEL


def merge_settings(*layers: Fields) -> Settings:
    """Returns the settings from `layers`, of which later ones take precedence."""
    fields = {name: value for layer in layers for name, value in layer.items()}
    return Settings(**fields)  # type: ignore[arg-type]


def _apply_flags(settings: Settings, flags: Fields) -> Settings:
    """Returns `settings` with `flags` applied. A run searches for its learning rates only once."""
    if "lr" in flags and settings.search != "done":
        flags = {**flags, "search": "due" if flags["lr"] == "auto" else None}
    return merge_settings(
        dataclasses.asdict(settings), {k: v for k, v in flags.items() if (k, v) != _AUTO}
    )


def apply_defaults(flags: Fields) -> Settings:
    defaults = OPTIMIZER_DEFAULTS[str(flags.get("optimizer", Settings.optimizer))]
    head_mult = cast(float, flags.get("head_mult", defaults.head_mult))
    lr = round(defaults.learning_rate * head_mult, 12)
    return _apply_flags(Settings(lr, defaults.weight_decay, head_mult=head_mult), flags)


def _choose_export_name(existing_names: set[str]) -> Fields:
    """Returns an `export` field that names no existing directory.

    A model that is in --out already is the user's, and may be the one that the run reads.
    """
    names = itertools.chain([_runtime.MODEL], (f"{_runtime.MODEL}-{i}" for i in itertools.count(2)))
    return {"export": next(name for name in names if name not in existing_names)}


def make_new_settings(output_directory: epath.Path, flags: Fields) -> Settings:
    existing_names = _runtime.list_names(output_directory)
    if existing_names & {_runtime.RECORD, _runtime.METRICS, _runtime.PLOT, _runtime.CHECKPOINTS}:
        raise UserError(
            f"{output_directory} contains another run. Pass --resume to continue it, or a new "
            "--out."
        )
    return apply_defaults({**flags, **_choose_export_name(existing_names)})


def load_resumed_settings(
    output_directory: epath.Path, flags: Fields, from_record: Callable[[Fields], Settings]
) -> Settings:
    export = _choose_export_name(_runtime.list_names(output_directory))
    try:
        saved = from_record(
            {**export, **json.loads((output_directory / _runtime.RECORD).read_bytes())}
        )
    except (OSError, ValueError, TypeError) as error:
        raise UserError(
            f"{output_directory} contains no run to resume ({error}). Check --out, or leave "
            "out --resume."
        ) from error
    for name in _FIXED:
        if flags.get(name, old := getattr(saved, name)) != old:
            raise UserError(
                f"--{name.replace('_', '-')} is {flags[name]}, but the run in {output_directory} "
                f"has {old}, and it cannot change on resume. Leave the flag out, or start a new "
                "run."
            )
    return _apply_flags(saved, flags)
