"""`Layer.lr_mult`, which applies to nested layers, and is saved and cloned with its model.

A model that is built on `base.input` and `base.output` contains the layers of `base`, and not
`base`. So a setting is propagated to each layer when it is made, with its scope size: the number of
layers that it was for. The setting with the smallest scope is the nearest.
"""

import functools
import json
import math
import numbers
import pathlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import keras

from optax_discriminative.keras import _private_api

_FILE = "lr_mult.json"
# The scope size of a value restored from a saved optimizer. Any setting replaces it.
_UNKNOWN_SCOPE_SIZE = 1e9
# It is called with the layers whose `lr_mult` has changed, the outermost first, and may raise.
Listener = Callable[[list[keras.Layer]], None]


class Setting(NamedTuple):
    scope_size: float
    value: float | None


NONE = Setting(math.inf, None)


class _Settings(NamedTuple):
    """The settings that apply to a layer, nearest first, and the scope size of its explicit one."""

    nearest_first: tuple[Setting, ...] = ()
    explicit_scope_size: float | None = None


def _get_settings(layer: keras.Layer) -> _Settings:
    return vars(layer).get("_lr_mult_settings", _Settings())


def _store_settings(layer: keras.Layer, settings: _Settings) -> None:
    vars(layer)["_lr_mult_settings"] = settings  # Keras would rebuild a tuple that is assigned.


def _propagate_setting(layer: keras.Layer, value: float | None) -> list[keras.Layer]:
    layers, before = _private_api.list_all_layers(layer), _get_settings(layer).explicit_scope_size
    scope_size = len(layers) if before is None else before
    new = [] if value is None else [Setting(scope_size, value)]
    for sublayer in layers:
        settings = _get_settings(sublayer)
        others = [
            setting
            for setting in settings.nearest_first
            if setting.scope_size not in (scope_size, _UNKNOWN_SCOPE_SIZE)
        ]
        _store_settings(sublayer, settings._replace(nearest_first=tuple(sorted(others + new))))
    _store_settings(
        layer,
        _get_settings(layer)._replace(explicit_scope_size=None if value is None else scope_size),
    )
    return layers


def get_nearest_setting(layer: keras.Layer) -> Setting:
    if "lr_mult" in vars(layer):  # It was set before this module was imported.
        _propagate_setting(layer, vars(layer).pop("lr_mult"))
    return next(iter(_get_settings(layer).nearest_first), NONE)


def restore_setting(layer: keras.Layer, value: float) -> None:
    if get_nearest_setting(layer).value is None and value != 1:
        _store_settings(layer, _Settings((Setting(_UNKNOWN_SCOPE_SIZE, value),)))


def has_explicit_setting(layer: keras.Layer) -> bool:
    return get_nearest_setting(layer).scope_size == _get_settings(layer).explicit_scope_size


def check_lr_mult(value: object, layer: keras.Layer) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(
            f"The `lr_mult` of the layer {layer.name!r} must be a number, but is {value!r}. For a "
            "schedule, use the optimizer's `lr_mults`."
        )
    if not 0 <= float(value) < math.inf:
        raise ValueError(
            f"The `lr_mult` of the layer {layer.name!r} must be a finite number of at least 0, but "
            f"is {value!r}."
        )


def _get_lr_mult(layer: keras.Layer) -> float | None:
    return get_nearest_setting(layer).value


def _set_lr_mult(listener: Listener, layer: keras.Layer, value: float | None = None) -> None:
    before = _get_lr_mult(layer) if has_explicit_setting(layer) else None
    layers = _propagate_setting(layer, value)
    try:
        listener(layers)
    except (TypeError, ValueError):
        _propagate_setting(layer, before)
        raise


def _save_settings(layer: keras.Layer, directory: str) -> None:
    """Saves the settings as an asset, which Keras ignores if this module is not imported."""
    get_nearest_setting(layer)
    settings, explicit_scope_size = _get_settings(layer)
    numeric = [
        (scope_size, float(x or 0)) for scope_size, x in settings if isinstance(x, numbers.Real)
    ]
    if numeric:
        pathlib.Path(directory, _FILE).write_text(
            json.dumps([numeric, explicit_scope_size]), "utf-8"
        )


def _load_settings(layer: keras.Layer, directory: str | None) -> None:
    if directory is not None and (file := pathlib.Path(directory, _FILE)).exists():
        settings, explicit_scope_size = json.loads(file.read_text("utf-8"))
        _store_settings(layer, _Settings(tuple(Setting(*x) for x in settings), explicit_scope_size))


def _match_layers(old: keras.Layer, new: keras.Layer) -> Iterator[tuple[keras.Layer, keras.Layer]]:
    """Pairs layers by name, or by position, since a layer may have renamed its sublayers."""
    yield old, new
    before, after = _private_api.list_sublayers(old), _private_api.list_sublayers(new)
    by_name = {sublayer.name: sublayer for sublayer in after}
    have_same_types = list(map(type, before)) == list(map(type, after))
    for i, sublayer in enumerate(before):
        if (counterpart := after[i] if have_same_types else by_name.get(sublayer.name)) is not None:
            yield from _match_layers(sublayer, counterpart)


def _preserve_settings(clone: Callable[..., keras.Model]) -> Callable[..., keras.Model]:
    @functools.wraps(clone)
    def wrapped(model: keras.Model, *args: object, **kwargs: object) -> keras.Model:
        copy = clone(model, *args, **kwargs)
        for old, new in _match_layers(model, copy):
            if _get_lr_mult(old) is not None:
                _store_settings(new, _get_settings(old))
        return copy

    return wrapped


def add_to_keras(listener: Listener) -> None:
    setter = functools.partial(_set_lr_mult, listener)
    keras.Layer.lr_mult = property(
        _get_lr_mult, setter, setter, "The factor on this layer's learning rate."
    )
    keras.Layer.save_assets, keras.Layer.load_assets = _save_settings, _load_settings
    _private_api.wrap_cloning(_preserve_settings)
