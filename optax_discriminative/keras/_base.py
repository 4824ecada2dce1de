"""The base class of the Keras optimizers, their placeholder after a failed save, and
`RateLogger`.
"""

import contextlib
import contextvars
import dataclasses
import functools
import json
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from typing import NoReturn, Self

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax

from optax_discriminative._reporting import describe, metrics
from optax_discriminative._reporting import report as report_lib
from optax_discriminative._tree.selectors import Labels
from optax_discriminative._utils import numerics, paths, validation
from optax_discriminative._utils.paths import PyTree
from optax_discriminative._utils.validation import ScalarOrSchedule
from optax_discriminative.keras import _config, _lr_mult, _private_api, _weights
from optax_discriminative.keras._config import Arguments

# The only key in the config of such an optimizer.
CAUSE = "cause"


@keras.saving.register_keras_serializable("optax_discriminative")
class Unsaved(keras.optimizers.Optimizer):
    """Lets the model load, predict and be saved again, but raises an error at a training step."""

    def __init__(self, cause: str) -> None:
        super().__init__(0.0, name="unsaved")
        self._cause = cause

    def _raise_unsaved(self) -> NoReturn:
        raise ValueError(
            f"The model was saved without its optimizer's settings. {self._cause} Compile it with "
            "a new optimizer. To continue with the saved state too, make that optimizer as "
            "before, compile with it, and then call model.load_weights on the file."
        )

    def apply(
        self,
        grads: Sequence[jax.Array],
        trainable_variables: Sequence[keras.Variable] | None = None,
    ) -> NoReturn:
        self._raise_unsaved()

    def stateless_apply(
        self,
        optimizer_variables: Sequence[jax.Array],
        grads: Sequence[jax.Array],
        trainable_variables: Sequence[jax.Array],
    ) -> NoReturn:
        self._raise_unsaved()

    def load_own_variables(self, store: Mapping[str, object]) -> None:
        """Ignores the file's state, which belongs to the optimizer that this one replaces."""

    def get_config(self) -> dict[str, str]:
        return {CAUSE: self._cause}


# The learning rate of a Keras optimizer, which may be one member of a `MultiOptimizer`.
LearningRateFn = Callable[[keras.Optimizer], ScalarOrSchedule]

_TRAINABLE_KEY, _NONFINITE_COUNT_KEY = "what_trains", "bad_batches"
_live_optimizers: "weakref.WeakSet[ModelOptimizer]" = weakref.WeakSet()
_being_loaded: contextvars.ContextVar[keras.Model | None] = contextvars.ContextVar(
    "model", default=None
)


class ModelOptimizer(keras.optimizers.Optimizer):
    """An optimizer that has a reference to the model whose weights it trains."""

    _setup: _config.OptimizerSetup
    _skip_nonfinite: int | None = None
    _on_gradient_norm: Callable[[jax.Array], None] | None = None

    def _apply_update(
        self, grads: Sequence[jax.Array], variables: Sequence[keras.Variable]
    ) -> None:
        raise NotImplementedError

    def _build(self, variables: Sequence[keras.Variable]) -> None:
        raise NotImplementedError

    def _to_optax(self, get_lr: LearningRateFn) -> optax.GradientTransformation:
        """Returns a transformation of all weights that gives this optimizer's updates at the
        learning rates of `get_lr`.
        """
        raise NotImplementedError

    def _get_optax_state(self, tx: optax.GradientTransformation) -> optax.OptState:
        """Returns the current state for a `tx` from `_to_optax`."""
        raise NotImplementedError

    def _list_optimizers(self) -> list[keras.Optimizer]:
        """Returns the optimizers whose `learning_rate` is used."""
        raise NotImplementedError

    def _get_update_schedule(self, optimizer: keras.Optimizer) -> ScalarOrSchedule:
        return get_update_schedule(optimizer)

    def _make_config(self, base_config: Arguments) -> Arguments:
        """Returns its config without the `OptimizerSetup`, given the one that every Keras optimizer
        has.
        """
        raise NotImplementedError

    @classmethod
    def _from_config(cls, config: Arguments, custom_objects: Arguments | None) -> Self:
        raise NotImplementedError

    def _get_built_variables(self) -> list[keras.Variable] | None:
        """Returns the variables that it has once built, or None if only the Optax state shows their
        size.
        """
        return self.variables if self.built else None

    def _set_up(self, setup: _config.OptimizerSetup, skip_nonfinite: int | None) -> None:
        validation.check_number(
            skip_nonfinite, "skip_nonfinite", high=2**31 - 1, integer=True, optional=True
        )
        self._setup, self._skip_nonfinite = setup, skip_nonfinite and int(skip_nonfinite)
        setup.check_batch_norms()
        _live_optimizers.add(self)

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        self._setup.weights.bind(variables)
        self._build(list(variables))
        if self._skip_nonfinite:
            counter = self.add_variable((), dtype="int32", name=_NONFINITE_COUNT_KEY)
            self._setup.extras[_NONFINITE_COUNT_KEY] = counter

    def _add_low_bits(
        self, low_precision: keras.Variable, weight: keras.Variable
    ) -> _weights.Float32View:
        """Adds 16 bits to a weight, or to its average."""
        name = f"low_bits_{self._setup.weights.get_indices([weight])[0]}"
        bits = self.add_variable(
            weight.shape, dtype="int16", layout=_private_api.get_layout(weight), name=name
        )
        self._setup.extras[name] = bits
        return _weights.Float32View(low_precision, bits)

    def apply(
        self,
        grads: Sequence[jax.Array],
        trainable_variables: Sequence[keras.Variable] | None = None,
    ) -> None:
        if not len(grads):
            return
        weights = self._setup.weights
        passed_variables = (
            weights.get_bound_variables() if trainable_variables is None else trainable_variables
        )
        variables = list(passed_variables)
        self.build(variables)
        frozen = self._setup.get_frozen_masks()
        rows = zip(grads, weights.get_indices(variables), strict=True)
        trainable_grads = [
            numerics.promote_to_float32(g)
            for g, i in rows
            if g is not None and frozen[i] is not True
        ]
        if self._on_gradient_norm is not None:
            norm = optax.tree.norm(trainable_grads) / (self.loss_scale_factor or 1)
            jax.debug.callback(self._on_gradient_norm, norm)
        with self._revert_if_nonfinite(trainable_grads, variables):
            self._apply_update(grads, variables)

    @contextlib.contextmanager
    def _revert_if_nonfinite(
        self, grads: Sequence[jax.Array], variables: Sequence[keras.Variable]
    ) -> Iterator[None]:
        if not self._skip_nonfinite:
            yield
            return
        nonfinite_count = self._setup.extras[_NONFINITE_COUNT_KEY]
        is_finite = jnp.all(jnp.array([jnp.isfinite(g).all() for g in grads], bool))
        count = jnp.where(is_finite, 0, optax.safe_increment(nonfinite_count.value))
        before = [(x, x.value) for x in (*variables, *self.variables)]
        yield
        for variable, value in before:
            variable.assign(
                jnp.where(is_finite | (count > self._skip_nonfinite), variable.value, value)
            )
        nonfinite_count.assign(count)

    def stateless_apply(
        self,
        optimizer_variables: Sequence[jax.Array],
        grads: Sequence[jax.Array],
        trainable_variables: Sequence[jax.Array],
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        self._setup.weights.check_binding(len(grads))
        return super().stateless_apply(optimizer_variables, grads, trainable_variables)

    def finalize_variable_values(self, var_list: Sequence[keras.Variable]) -> None:
        """Assigns each weight a copy of its average, since the next step donates both."""
        for optimizer in self._list_optimizers():
            for variable, average in (
                _private_api.list_moving_averages(optimizer) if optimizer.built else ()
            ):
                variable.assign(jnp.copy(average.value))

    def _save_extras(self, store: MutableMapping[str, np.ndarray]) -> None:
        if self.built:
            store[_TRAINABLE_KEY] = self._setup.summarize_trainable()
        for name, variable in self._setup.extras.items():
            store[name] = variable.numpy()

    def _matches_trainable_weights(self, store: _weights.Store) -> bool:
        """Returns whether the state in `store` is for the weights that this optimizer trains.

        Keras matches a state by position, which is right only if the same weights train.
        """
        current = self._setup.summarize_trainable()
        saved = store[_TRAINABLE_KEY] if _TRAINABLE_KEY in list(store.keys()) else current
        if saved[0] == current[0] and saved[1] != current[1]:
            raise ValueError(
                "The file's optimizer trained other layers than this one does. To resume, freeze "
                "the same layers. To reinitialize the optimizer, call load_weights before compile."
            )
        # As for a second stage, where Keras's own optimizers give the same warning.
        if saved[0] != current[0]:
            validation.warn_user(
                f"Skipping variable loading for optimizer {self.name!r}, because it trains "
                f"{current[0]} weights, and the saved one {saved[0]}."
            )
        return bool(saved[0] == current[0])

    def _build_for_loading(self) -> None:
        if (model := self._setup.weights.model) is not None:
            self.build(model.trainable_variables)

    def _load_extras(self, store: _weights.Store) -> None:
        for name, variable in self._setup.extras.items():
            variable.assign(
                store[name] if name in list(store.keys()) else jnp.zeros_like(variable.value)
            )

    def get_config(self) -> Arguments:
        """Returns the config.

        It never raises: Keras has truncated the file by now, so an error would destroy a model.
        """
        try:
            self._setup.weights.check_binding()
            config = self._make_config(super().get_config()) | self._setup.get_config()
            json.dumps(keras.saving.serialize_keras_object(config))
        except Exception as error:  # A user's schedule or optimizer may raise anything.
            return {CAUSE: str(error)}
        return config | {"skip_nonfinite": self._skip_nonfinite}

    @classmethod
    def from_config(
        cls, config: Arguments, custom_objects: Arguments | None = None
    ) -> keras.Optimizer:
        if CAUSE in config:
            return Unsaved(config[CAUSE])
        optimizer = cls._from_config(dict(config), custom_objects)
        if (model := _being_loaded.get()) is not None:
            optimizer._setup.weights.attach(model)
        return optimizer

    def describe(
        self, *, labels: Labels | None = None, step: int | None = None
    ) -> report_lib.Report:
        """Shows the learning rate and weight decay of each weight, as `od.describe` does.

        Args:
            labels: What to group by. The default is depth.
            step: How many updates to look ahead. The default is the next that changes a weight.

        Returns:
            A report. Layers with `trainable=False` show as frozen.
        """
        setup, tx = self._setup, self._to_optax(self._get_update_schedule)
        header = "depth" if labels is None else "label"
        labels = setup.arguments.get("depth") if labels is None else labels
        state = self._get_optax_state(tx)
        report = describe.describe(
            tx, setup.weights.get_values(), state=state, step=step, labels=labels
        )
        report = dataclasses.replace(report, _label_header=header)
        if (variables := self._get_built_variables()) is None:
            return report
        total = sum(math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in variables)
        copy = report._memory.initial_weights if report._memory else 0
        return dataclasses.replace(report, _memory=report_lib.Memory(total, None, copy, None))

    def layer_rates(self, labels: Labels | None = None) -> dict[Hashable, float]:
        """The learning rate that each layer gets at the next update, for logging.

        Args:
            labels: What makes a layer. The default is the path of Keras's layer.

        Returns:
            `{label: rate}`, with the largest learning rate among a label's weights.
        """
        weights, cache = self._setup.weights, self._setup.unit_rate_cache
        if labels is None:
            labels = weights.build_tree(
                paths.join_path(x.path[:-1] or x.path) for x in weights.specs
            )
        largest: dict[Hashable, float] = {}
        for optimizer in self._list_optimizers():
            key = tuple(weights.get_trainable_mask()), weights.get_lr_mults(), id(optimizer)
            tx = cache.setdefault(
                key, self._to_optax(functools.partial(_get_indicator_rate, optimizer))
            )
            factors = metrics.layer_rates(
                tx, self._get_optax_state(tx), weights.get_abstract_leaves().tree, labels
            )
            lr = float(keras.ops.convert_to_numpy(optimizer.learning_rate))
            for label, factor in factors.items():
                largest[label] = max(lr * float(factor), largest.get(label, 0.0), key=abs)
        return largest


def _get_indicator_rate(selected: keras.Optimizer, optimizer: keras.Optimizer) -> float:
    return float(optimizer is selected)


def get_update_schedule(optimizer: keras.Optimizer, calls: int = 1) -> ScalarOrSchedule:
    """Returns an optimizer's learning rate by update.

    Keras's schedules count `calls` micro-batches for each.
    """
    schedule: PyTree = _private_api.get_schedule(optimizer)
    if schedule is None:
        return float(keras.ops.convert_to_numpy(optimizer.learning_rate))
    calls *= optimizer.gradient_accumulation_steps or 1
    return lambda count: schedule((count + 1) * calls - 1)


def get_model_optimizer(model: keras.Model) -> ModelOptimizer | None:
    """Returns the model's `ModelOptimizer`, also under loss scaling, or None."""
    optimizer = getattr(model, "optimizer", None)
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        optimizer = optimizer.inner_optimizer
    return optimizer if isinstance(optimizer, ModelOptimizer) else None


def handle_lr_mult_change(layers: list[keras.Layer]) -> None:
    """Applies a new `lr_mult` from the next step on.

    It is validated now, since an error within a step would lose the weights.
    """
    for optimizer in list(_live_optimizers):
        weights = optimizer._setup.weights
        if not any(
            weights.contains(x) for layer in layers for x in _private_api.list_direct_weights(layer)
        ):
            continue
        weights.invalidate_lr_mults()
        if weights.model is not None and get_model_optimizer(weights.model) is optimizer:
            values = [(x, _lr_mult.get_nearest_setting(x).value) for x in layers]
            _lr_mult.check_lr_mult(values[0][1], layers[0])
            _config.check_statistics_frozen(
                [x for x, value in values if _config.is_batch_norm(x) and value == 0]
            )
            _private_api.retrace_train_function(weights.model)


@contextlib.contextmanager
def activate_loaded_model(model: keras.Model) -> Iterator[None]:
    """Passes `model` to the optimizer that is built from its config in this context."""
    token = _being_loaded.set(model)
    try:
        yield
    finally:
        _being_loaded.reset(token)


class _RunningMean:
    """A mean to which the compiled step adds.

    The optimizer keeps it, so that a later `fit` reuses the step.
    """

    def __init__(self) -> None:
        self._total, self._count = 0.0, 0

    def __call__(self, value: jax.Array) -> None:
        self._total, self._count = self._total + float(value), self._count + 1

    def pop_mean(self) -> float:
        """Returns the mean since the last call, and resets it."""
        jax.effects_barrier()
        mean = self._total / self._count if self._count else math.nan
        self._total, self._count = 0.0, 0
        return mean


class RateLogger(keras.callbacks.Callback):
    """Adds the learning rate of each depth and the gradients' norm to the logs of each epoch.

    List it before the callbacks that write logs, such as `CSVLogger` and `TensorBoard`.
    `lr_depth_3` is the largest learning rate at depth 3, for the next update. Where depths are not
    known, each layer has an entry. `grad_norm` is the epoch's mean of each batch's norm, over the
    trainable weights and before clipping.

    Examples:
        >>> layers = [keras.layers.Dense(2, name=name) for name in ("body", "head")]
        >>> model = keras.Sequential([keras.Input((2,)), *layers])
        >>> model.compile(odk.Finetune(model, 0.1, layer_decay=0.5), "mse")
        >>> x = jax.numpy.ones((4, 2))
        >>> sorted(model.fit(x, x, verbose=0, callbacks=[odk.RateLogger()]).history)
        ['grad_norm', 'loss', 'lr_depth_1', 'lr_depth_2']
    """

    def _get_optimizer(self) -> ModelOptimizer:
        if (optimizer := get_model_optimizer(self.model)) is None:
            raise TypeError("RateLogger needs a model that is compiled with Finetune or Layerwise.")
        return optimizer

    def on_train_begin(self, logs: dict[str, float] | None = None) -> None:
        optimizer = self._get_optimizer()
        if not isinstance(norms := optimizer._on_gradient_norm, _RunningMean):
            norms = optimizer._on_gradient_norm = _RunningMean()
            _private_api.retrace_train_function(self.model)
        self._norms = norms

    def on_epoch_begin(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        self._norms.pop_mean()

    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        optimizer = self._get_optimizer()
        depths = optimizer._setup.arguments.get("depth")
        prefix = "lr_" if depths is None else "lr_depth_"
        if logs is not None:
            logs |= {f"{prefix}{x}": lr for x, lr in optimizer.layer_rates(depths).items()}
            logs["grad_norm"] = self._norms.pop_mean()
