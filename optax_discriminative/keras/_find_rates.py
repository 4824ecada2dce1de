"""`find_rates` for a Keras model."""

import dataclasses
import operator
from collections.abc import Iterable, Iterator
from typing import ClassVar

import jax
import jax.numpy as jnp
import keras
import numpy as np

from optax_discriminative._lr_search import find_rates as find_rates_lib
from optax_discriminative._lr_search import search as search_lib
from optax_discriminative._lr_search import trials
from optax_discriminative._optimizers import finetune
from optax_discriminative._tree.selectors import Labels, Selector
from optax_discriminative._utils.paths import PyTree
from optax_discriminative.keras import _config, _finetune, _private_api, _weights

_SEARCH_ARGUMENTS = "head", "steps", "progress"


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class _KerasRates(find_rates_lib.Rates):
    _model: keras.Model
    _call: ClassVar[str] = "odk.Finetune(model, "

    def optimizer(self, run_steps: int | None = None) -> _finetune.Finetune:
        peak, run_steps = self._get_peak_and_length(run_steps)
        warm_up = search_lib.get_warm_up_steps(run_steps)
        # Unlike Optax's schedule, this one can be saved with the model.
        schedule = keras.optimizers.schedules.CosineDecay(
            0.0, run_steps - warm_up, warmup_target=peak, warmup_steps=warm_up
        )
        return _finetune.Finetune(self._model, schedule, **self._get_arguments())


def _convert_strings(x: PyTree) -> PyTree:
    return x.tolist() if isinstance(x, np.ndarray) and x.dtype.kind in "USO" else x


@dataclasses.dataclass
class _Batches:
    """The batches that `fit` passes to its step.

    One pass is an epoch, or several for a small data set.

    Attributes:
        model: A task of `keras_hub` prepares each batch itself.
        x: The data.
        options: The other arguments of `fit` that define the batches.
    """

    model: keras.Model
    x: PyTree
    options: dict[str, PyTree]

    def _iter_raw_batches(self, is_a_task: bool) -> Iterator[PyTree]:
        if not (is_a_task and _private_api.are_arrays(self.x)):
            return _private_api.iter_epoch(self.x, as_numpy=is_a_task, **self.options)
        # Keras cannot batch texts, so it batches their indices.
        data = jax.tree.map(np.asarray, self.x, is_leaf=lambda x: isinstance(x, list))
        numbers = np.arange(len(jax.tree.leaves(data)[0]))
        batches = map(
            keras.utils.unpack_x_y_sample_weight,
            _private_api.iter_epoch(numbers, as_numpy=True, **self.options),
        )
        return ((jax.tree.map(operator.itemgetter(i), data), *rest) for i, *rest in batches)

    def _iter_epoch(self) -> Iterator[PyTree]:
        prepare, size = getattr(self.model, "preprocess_samples", None), 0
        for batch in self._iter_raw_batches(is_a_task=prepare is not None):
            batch_size = len(jax.tree.leaves(batch)[0])
            if batch_size < size and _private_api.are_arrays(self.x):
                return  # What is left over would be compiled for again.
            size, inputs = batch_size, keras.utils.unpack_x_y_sample_weight(batch)
            if prepare is not None:
                prepared = prepare(*jax.tree.map(_convert_strings, inputs))
                prepared = jax.tree.map(keras.ops.convert_to_numpy, prepared)
                inputs = keras.utils.unpack_x_y_sample_weight(prepared)
            yield inputs

    def __iter__(self) -> Iterator[PyTree]:
        count = 0
        while count < trials.MIN_BATCH_COUNT:
            before = count
            for batch in self._iter_epoch():
                count += 1
                yield batch
            if count == before or isinstance(self.x, Iterator):
                return


def _build_loss(model: keras.Model, loss: PyTree, batch: PyTree) -> None:
    """Builds the loss.

    Keras makes a loss's variables at its first use, which must not be traced.
    """
    x, y, sample_weight = batch
    with keras.StatelessScope():
        shapes = jax.eval_shape(model, x)
    predicted = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
    with keras.StatelessScope():
        if loss is None:
            model.compute_loss(x, y, predicted, sample_weight)
        else:
            loss(y, predicted, sample_weight)


def _build_objective(
    model: keras.Model, weights: _weights.ModelWeights, loss: PyTree
) -> trials.Objective:
    trained = list(weights.variables.values())
    trained_ids = set(map(id, trained))
    others = [x for x in model.non_trainable_variables if id(x) not in trained_ids]

    def evaluate(
        params: PyTree, fixed: None, running: list[jax.Array], batch: PyTree
    ) -> tuple[jax.Array, list[jax.Array]]:
        x, y, sample_weight = batch
        values = zip([*trained, *others], [*jax.tree.leaves(params), *running], strict=True)
        with keras.StatelessScope(list(values), collect_losses=True) as scope:
            predicted = model(x, training=True)
            if loss is None:
                value = model.compute_loss(x, y, predicted, sample_weight)
            else:
                value = loss(y, predicted, sample_weight) + sum(model.losses)
        return value, [scope.get_current_value(variable) for variable in others]

    params = weights.build_tree(x.value for x in trained)
    return trials.Objective(params, None, [x.value for x in others], evaluate)


def _find_new_head(weights: _weights.ModelWeights, depth: Labels | None) -> Selector | None:
    """Returns the head, without the end of a nested backbone that shares its depth, or False for
    none.
    """
    assert weights.model is not None
    nested = {layer.name for layer in weights.model.layers if isinstance(layer, keras.Model)}
    head = _config.find_head_weights(weights, depth)
    pairs = zip(weights.specs, head, strict=True)
    is_new = [is_head and spec.path[0] not in nested for spec, is_head in pairs]
    return weights.build_tree(is_new if any(is_new) else head) if any(head) else False


def find_rates(
    model: keras.Model,
    x: PyTree,
    y: PyTree = None,
    *,
    run_steps: int,
    loss: PyTree = None,
    loss_weights: PyTree = None,
    batch_size: int | None = None,
    sample_weight: PyTree = None,
    class_weight: dict[int, float] | None = None,
    **find_rates_args: PyTree,
) -> find_rates_lib.Rates:
    """Suggests the learning rates for `Finetune`, as `od.find_rates` does.

    The model stays as it was.

    Args:
        model: The built model. Each layer's `trainable` and `lr_mult` count.
        x: Anything that `fit` takes: arrays, or a dataset of batches. The preprocessor of a
            `keras_hub` task is applied.
        y: The targets, if `x` is arrays.
        run_steps: The number of updates in the run that the learning rates are for.
        loss: As in `compile`. The default is the one that the model is compiled with.
        loss_weights: Those of `loss`, for several outputs.
        batch_size: For arrays. The default is 32, as in `fit`.
        sample_weight: As in `fit`.
        class_weight: As in `fit`.
        **find_rates_args: `head`, `steps` and `progress`, and the other arguments
            that you will give `Finetune`.

    Returns:
        `Rates`, which print as the call to `Finetune`. Their `optimizer` is a `Finetune`.

    Examples:
        >>> x = jax.random.normal(jax.random.key(0), (1000, 4))
        >>> layers = [keras.layers.Dense(4, name=name) for name in ("body", "head")]
        >>> model = keras.Sequential([keras.Input((4,)), *layers])
        >>> odk.find_rates(model, x, x, run_steps=60, loss="mse")  # doctest: +ELLIPSIS
        odk.Finetune(model, ..., layer_decay=0.75, lr_mults={'/head': ...})
    """
    weights = _weights.ModelWeights.from_model(model)
    if loss is None and (loss_weights is not None or not model.compiled):
        raise ValueError("find_rates needs a loss. Pass `loss`, or compile the model first.")
    loss = None if loss is None else _private_api.compile_loss(model, loss, loss_weights)
    search = {name: find_rates_args.pop(name, None) for name in _SEARCH_ARGUMENTS}
    _finetune.Finetune(model, 1.0, **find_rates_args)  # Checks the arguments.
    core_args = {name: x for name, x in find_rates_args.items() if name in finetune.KEYWORD_NAMES}
    if search["head"] is None:
        search["head"] = _find_new_head(weights, core_args.get("depth"))
    arguments = _config.resolve_arguments(weights, core_args)
    arguments.pop("windows", None)  # The learning rates are for when all are open.
    arguments["frozen"] = weights.build_tree(
        _config.OptimizerSetup(weights, arguments).get_frozen_masks()
    )
    if "layer_decay" in core_args:
        arguments["layer_decay"] = core_args["layer_decay"]
    if "global_clipnorm" in find_rates_args:
        arguments.setdefault("clip_norm", find_rates_args["global_clipnorm"])

    options = {"sample_weight": sample_weight, "class_weight": class_weight}
    batches: Iterable[PyTree] = _Batches(model, x, options | {"y": y, "batch_size": batch_size})
    if isinstance(x, Iterator):
        batches = iter(batches)  # It cannot be read again.
    if first := next(iter(batches), None):
        _build_loss(model, loss, first)

    objective, factors = (
        _build_objective(model, weights, loss),
        _config.make_weight_multipliers(weights.get_lr_mults()),
    )
    rates = find_rates_lib.search_rates(
        objective, batches, arguments, run_steps=run_steps, factors=factors, **search
    )
    suggested = rates.learning_rate, rates.lr_mults, rates.layer_decay
    return _KerasRates(*suggested, find_rates_args, rates._search_result, model)
