"""Recognizes an update that is already rounded or averaged, which later transformations must not
scale.

Optax passes only arrays, so weak tables record these updates by identity. That works through
`optax.chain`, `masked` and `partition`. A wrapper that makes new arrays defeats it, which
`describe` reports.
"""

import enum
import weakref

import jax

from optax_discriminative._utils import paths
from optax_discriminative._utils.paths import Path


class RoundedBy(enum.Enum):
    """What rounded an update.

    `rescale` applies its factor in an optimizer that rounds, and not after it.
    """

    OPTIMIZER = enum.auto()
    ROUND_UPDATES = enum.auto()


_rounded: dict[RoundedBy, weakref.WeakValueDictionary[int, jax.Array]] = {
    by: weakref.WeakValueDictionary() for by in RoundedBy
}
_averaged: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()


def get_rounding_source(update: object) -> RoundedBy | None:
    return next(
        (source for source, updates in _rounded.items() if id(update) in updates),
        None,
    )


def register_rounded(update: jax.Array, source: RoundedBy | None) -> jax.Array:
    """Returns `update`, after registering it as rounded, unless `source` is None."""
    if source is not None:
        _rounded[source][id(update)] = update
    return update


def register_averaged(update: jax.Array) -> jax.Array:
    """Returns `update`, after registering it as included in an average of the parameters."""
    _averaged[id(update)] = update
    return update


def copy_registration(old: object, new: jax.Array) -> jax.Array:
    """Returns `new`, which has the values of `old` or zeros, registered as `old` is."""
    return register_rounded(
        register_averaged(new) if id(old) in _averaged else new, get_rounding_source(old)
    )


def check_not_averaged(update: object, name: str, path: Path) -> None:
    if id(update) in _averaged:
        raise ValueError(
            f"{name} would change the update of {paths.format_paths([path])}, which the "
            "optimizer's `ema` has already included, so the average would not match the "
            "parameters. Pass the factor to the optimizer itself, as `lr_mults`, `layer_decay` or "
            "`windows`."
        )


def make_scaling_error(name: str, path: Path) -> ValueError:
    return ValueError(
        f"{name} would change the update of {paths.format_paths([path])}, which is already "
        "rounded for a 16-bit weight, so that small updates would be lost. Pass any factor to the "
        "optimizer itself, as `lr_mults` or `layer_decay`. Or give the optimizer "
        'rounding="nearest", and end the chain with one od.round_updates().'
    )
