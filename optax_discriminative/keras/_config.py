"""Resolves an optimizer's arguments on the model, so that its config needs no model or function."""

import dataclasses
import itertools
import re
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import jax
import keras
import numpy as np
import optax
from keras.optimizers.schedules import LearningRateSchedule

from optax_discriminative._depth import selectors
from optax_discriminative._optimizers import finetune
from optax_discriminative._transforms import windows as windows_lib
from optax_discriminative._transforms.multipliers import Multipliers
from optax_discriminative._tree import naming, stacks
from optax_discriminative._tree import selectors as selectors_lib
from optax_discriminative._tree.leaves import Leaves, PerLeaf
from optax_discriminative._tree.selectors import Labels, Selection
from optax_discriminative._utils import numerics, paths, validation
from optax_discriminative._utils.numerics import Factor
from optax_discriminative._utils.paths import PyTree
from optax_discriminative._utils.validation import ScalarOrSchedule
from optax_discriminative.keras import _depth, _lr_mult, _private_api, _weights

Arguments = dict[str, PyTree]


@dataclasses.dataclass(frozen=True, eq=False)
class PerWeightValues:
    """A label function that has been resolved."""

    weights: _weights.ModelWeights
    values: Sequence[PyTree]

    def __call__(self, params: PyTree) -> PyTree:
        return self.weights.build_tree(self.values)


def _needs_depths(kwargs: Arguments) -> bool:
    windows = kwargs.get("windows")
    return (
        any(kwargs.get(name) is not None for name in ("layer_decay", "head_mult"))
        or selectors.needs_depths(kwargs.get("frozen"))
        or (
            windows is not None and windows_lib.Windows.from_transformation(windows).inherits_depths
        )
    )


def _resolve_depths(
    weights: _weights.ModelWeights, leaves: Leaves, kwargs: Arguments
) -> PerWeightValues | None:
    """Returns the depth of each weight, or None if the graph is ambiguous and nothing depends on
    depths.
    """
    if kwargs.get("depth") is not None:
        return PerWeightValues(
            weights,
            list(selectors.make_depth_reader(kwargs["depth"], "depth")(leaves).leaf_depths),
        )
    if weights.model is None:
        return None
    try:
        return PerWeightValues(weights, _depth.infer_graph_depths(weights).weight_depths)
    except ValueError:
        if _needs_depths(kwargs):
            raise
        return None


def find_head_weights(weights: _weights.ModelWeights, depth: Labels | None) -> list[bool]:
    """Returns whether each weight is in the head: the top depth, except its norms."""
    if depth is not None:
        leaves = weights.get_abstract_leaves()
        head = set(
            selectors.find_head_paths(leaves, selectors.make_depth_reader(depth, "depth")(leaves))
        )
        return [path in head for path in leaves.paths]
    depths, ends_in_a_block = _depth.infer_graph_depths(weights)
    norms = (
        x for x in _private_api.list_all_layers(weights.model) if naming.is_norm(type(x).__name__)
    )
    of_norms = set(
        weights.get_indices(x for norm in norms for x in _private_api.list_direct_weights(norm))
    )
    top = max(depths)
    is_head = [depth == top and i not in of_norms for i, depth in enumerate(depths)]
    has_a_matrix = any(len(x.shape) > 1 for x in itertools.compress(weights.specs, is_head))
    return is_head if has_a_matrix and not ends_in_a_block else [False] * len(depths)


def _resolve_head_mult(weights: _weights.ModelWeights, kwargs: Arguments) -> PerWeightValues:
    validation.check_number(kwargs["head_mult"], "head_mult", schedule=True)
    if not any(head := find_head_weights(weights, kwargs.get("depth"))):
        raise ValueError(
            "`head_mult` finds no head: the model ends in a block or a norm, as under a tied "
            "embedding. Leave `head_mult` out, and set the `lr_mult` of any layer to speed up."
        )
    return PerWeightValues(weights, [kwargs["head_mult"] if is_head else 1.0 for is_head in head])


def _resolve_windows(
    weights: _weights.ModelWeights, leaves: Leaves, arguments: Arguments
) -> PerWeightValues:
    """Returns each weight's start, stop and warm-up length."""
    windows = windows_lib.Windows.from_transformation(arguments["windows"])
    frozen = Selection(weights.build_tree(get_frozen_masks(weights, arguments)), "frozen")
    table, rows = windows.build_table(leaves, arguments["depth"], frozen)
    if any(isinstance(row, np.ndarray) for row in rows):
        raise ValueError("In Keras, `windows` must give each variable one window for all of it.")
    return PerWeightValues(
        weights,
        [[*table[selectors_lib.flatten_label(row)[0]], windows.warmup_steps] for row in rows],
    )


def build_windows(window_values: PerWeightValues) -> optax.GradientTransformation:
    labels = [f"{start}:{stop}" for start, stop, _ in window_values.values]
    table = {
        label: (start, stop)
        for label, (start, stop, _) in zip(labels, window_values.values, strict=True)
    }
    return windows_lib.train_between(
        table,
        PerWeightValues(window_values.weights, labels),
        warmup_steps=window_values.values[0][2],
    )


def resolve_arguments(weights: _weights.ModelWeights, kwargs: Arguments) -> Arguments:
    """Returns `kwargs` with the graph's depths, and values in place of selectors and label
    functions.
    """
    leaves = Leaves.from_tree(
        weights.get_abstract_leaves().tree, stacks.check_stacked(kwargs.get("stacked"))
    )
    arguments: Arguments = kwargs | {"depth": _resolve_depths(weights, leaves, kwargs)}
    arguments["frozen"] = selectors.bind_depths(kwargs.get("frozen"), arguments["depth"])
    for name in ("frozen", "wd_mask"):
        if arguments.get(name) is not None:
            masks = Selection(arguments[name], name).resolve(leaves)
            arguments[name] = PerWeightValues(weights, list(masks))
    for name in ("lr_mults", "wd_mults"):
        if selectors_lib.is_function(arguments.get(name)):
            factors = selectors_lib.resolve_labels(arguments[name], leaves, name).values
            arguments[name] = PerWeightValues(weights, list(factors))
    if not isinstance(kwargs.get("head_mult"), PerWeightValues | None):
        arguments["head_mult"] = _resolve_head_mult(weights, kwargs)
    if not isinstance(kwargs.get("windows"), PerWeightValues | None):
        arguments["windows"] = _resolve_windows(weights, leaves, arguments)
    return {name: value for name, value in arguments.items() if value is not None}


def get_frozen_masks(weights: _weights.ModelWeights, arguments: Arguments) -> list[PyTree]:
    """Returns the mask of each weight that `frozen` or Keras's `trainable` freezes."""
    masks = frozen.values if (frozen := arguments.get("frozen")) else [False] * len(weights.specs)
    return [
        mask if is_trainable else True
        for mask, is_trainable in zip(masks, weights.get_trainable_mask(), strict=True)
    ]


def make_unsavable_error(argument: str, what: str) -> TypeError:
    return TypeError(f"Its `{argument}` is {what}, which a file cannot store.")


def _serialize_value(value: PyTree, argument: str) -> PyTree:
    if isinstance(value, PerWeightValues):
        return {"for_each_weight": [_serialize_value(x, argument) for x in value.values]}
    if isinstance(value, re.Pattern) and value == re.compile(value.pattern):
        return f"re:{value.pattern}"
    if argument == "mu_dtype":
        return np.dtype(value).name
    if isinstance(value, np.generic | np.ndarray | jax.Array):
        return np.asarray(value) if value.ndim else value.item()
    if isinstance(value, str | int | float | LearningRateSchedule | None):
        return value
    if hasattr(value, "items"):
        return {"rules": [_serialize_value(pair, argument) for pair in value.items()]}
    if paths.is_list(value) and argument != "direction":
        return [_serialize_value(x, argument) for x in value]
    raise make_unsavable_error(argument, "Python code")


def serialize_arguments(arguments: Arguments) -> Arguments:
    return {name: _serialize_value(value, name) for name, value in arguments.items()}


def deserialize_config(config: Arguments) -> tuple[_weights.ModelWeights, Arguments]:
    """Removes the weights and the arguments from an optimizer's config, and returns them."""
    load: Callable[[PyTree], PyTree] = keras.saving.deserialize_keras_object
    weights = _weights.ModelWeights.from_config(load(config.pop("weights")))

    def argument(saved: PyTree) -> PyTree:
        if not isinstance(saved, Mapping):
            return saved
        if "rules" in saved:
            return dict(saved["rules"])
        return PerWeightValues(weights, saved["for_each_weight"])

    arguments = {name: argument(x) for name, x in load(config.pop("arguments")).items()}
    if arguments.get("rounding") == "kahan":  # Its remainders are upgraded with the state.
        arguments["rounding"] = "exact"
    return weights, arguments


def make_weight_multipliers(values: Sequence[PyTree]) -> Multipliers:
    """Returns multipliers from a number or a schedule for each weight."""

    def compute(leaves: Leaves, count: jax.Array) -> PerLeaf[Factor]:
        return PerLeaf(values).map(lambda value: validation.evaluate_schedule(value, count))

    return Multipliers(compute, is_scheduled=any(map(callable, values)))


def check_statistics_frozen(norms: Sequence[keras.Layer]) -> None:
    if names := [norm.name for norm in norms if norm.trainable]:
        raise ValueError(
            f"The BatchNormalization {names[:3]} is frozen by `frozen`, `windows` or a multiplier "
            "of 0, but an optimizer cannot stop its moving statistics. First set "
            "`trainable=False` on such layers. To let the statistics adapt, let those layers "
            "train."
        )


def is_batch_norm(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.layers.BatchNormalization)


@dataclasses.dataclass
class OptimizerSetup:
    """An optimizer's model and arguments, in a class whose variables Keras does not track.

    Attributes:
        weights: The model's weights.
        arguments: The arguments for the core, resolved on the model.
        extras: The variables that are saved under a name, and may be missing from a file.
        unit_rate_cache: The optimizer as `layer_rates` has measured it, by what that depended on.
    """

    weights: _weights.ModelWeights
    arguments: Arguments
    extras: dict[str, keras.Variable] = dataclasses.field(default_factory=dict)
    unit_rate_cache: dict[Hashable, optax.GradientTransformation] = dataclasses.field(
        default_factory=dict
    )

    def get_config(self) -> Arguments:
        return {
            "weights": self.weights.get_config(),
            "arguments": serialize_arguments(self.arguments),
        }

    def get_frozen_masks(self) -> list[PyTree]:
        return get_frozen_masks(self.weights, self.arguments)

    def build_config(self, learning_rate: ScalarOrSchedule = 1.0) -> finetune.FinetuneConfig:
        """Returns the core's config, with each `lr_mult` and `head_mult` as extra multipliers."""
        arguments = self.arguments | {"frozen": self.weights.build_tree(self.get_frozen_masks())}
        extra_multipliers = make_weight_multipliers(self.weights.get_lr_mults())
        if "head_mult" in arguments:
            extra_multipliers *= make_weight_multipliers(arguments.pop("head_mult").values)
        if "windows" in arguments:
            arguments["windows"] = build_windows(arguments["windows"])
        if "layer_decay" not in arguments:  # The reports need depths, but the core would warn.
            arguments.pop("depth", None)
        return finetune.FinetuneConfig(
            learning_rate=learning_rate, extra_multipliers=extra_multipliers, **arguments
        )

    def summarize_trainable(self) -> np.ndarray:
        """Returns the number of trainable weights, and a checksum of which they are."""
        masks = self.get_frozen_masks()
        checksum = zlib.crc32(b"".join(np.asarray(mask, bool).tobytes() for mask in masks))
        return np.array([sum(mask is not True for mask in masks), checksum], np.uint32)

    def check_batch_norms(self) -> None:
        weights = self.weights
        if weights.model is None:
            return
        factors = self.build_config().lr_multipliers.evaluate(
            weights.get_abstract_leaves(), validation.make_zero_count()
        )
        window_values = self.arguments["windows"].values if "windows" in self.arguments else None
        frozen = self.get_frozen_masks()

        def is_not_updated(i: int) -> bool:
            has_window = window_values is not None and bool(
                window_values[i][0] or window_values[i][1] is not None
            )
            return frozen[i] is True or numerics.is_exactly(factors[i], 0.0) or has_window

        def find_frozen_norms(layer: keras.Layer, parent: keras.Layer) -> Iterator[keras.Layer]:
            if is_batch_norm(layer):
                # One with neither a gain nor a bias follows its parent layer.
                layer_weights = _private_api.list_direct_weights(layer) or [
                    x
                    for y in _private_api.list_all_layers(parent)
                    for x in _private_api.list_direct_weights(y)
                ]
                is_frozen = bool(layer_weights) and all(
                    map(is_not_updated, weights.get_indices(layer_weights))
                )
                if is_frozen or _lr_mult.get_nearest_setting(layer).value == 0:
                    yield layer
            for sublayer in _private_api.list_sublayers(layer):
                yield from find_frozen_norms(sublayer, layer)

        check_statistics_frozen(list(find_frozen_norms(weights.model, weights.model)))
