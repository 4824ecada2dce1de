"""`Finetune`."""

import dataclasses
import re
from collections.abc import MutableMapping, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
from keras.optimizers.schedules import LearningRateSchedule

from optax_discriminative._optimizers import finetune
from optax_discriminative._tree import labels
from optax_discriminative._utils import validation
from optax_discriminative._utils.paths import PyTree
from optax_discriminative._utils.validation import ScalarOrSchedule
from optax_discriminative.keras import _base, _config, _private_api, _weights
from optax_discriminative.keras._config import Arguments

_UNSUPPORTED_ARGUMENTS = {
    "weigh_batches": "`weigh_batches` needs each batch's weight, which `fit` does not pass.",
    "ema": "In Keras, average the weights with use_ema=True and ema_momentum, in place of `ema`.",
}


class _PerUpdateSchedule(LearningRateSchedule):
    """Any schedule, as one of Keras's that advances once in `every` calls."""

    def __init__(self, schedule: optax.Schedule, every: int) -> None:
        self.schedule, self.every = schedule, every

    def __call__(self, step: keras.Variable) -> jax.Array:
        return keras.ops.convert_to_tensor(
            self.schedule(keras.ops.convert_to_tensor(step) // self.every)
        )

    def get_config(self) -> Arguments:
        if not isinstance(self.schedule, LearningRateSchedule):
            raise _config.make_unsavable_error("learning_rate", "a Python function")
        return {}


@dataclasses.dataclass
class _Averages:
    """Each weight, with its average in at least float32, in a class whose variables Keras does not
    track.
    """

    pairs: list[tuple[keras.Variable, keras.Variable]]


@keras.saving.register_keras_serializable("optax_discriminative")
class Finetune(_base.ModelOptimizer):
    """`od.finetune` as a Keras optimizer: AdamW with layer decay, multipliers and freezing.

    A layer's `lr_mult` multiplies with `lr_mults` and layer decay. Depths come from the model's
    graph, and layers with `trainable=False` keep their depth in it.

    Args:
        model: The built model that you will compile with this optimizer.
        learning_rate: The learning rate at the top: a number, or a schedule of Keras's or Optax's.
        skip_nonfinite: Up to this many batches in a row apply no update if a gradient is not
            finite.
        **finetune_args: The arguments of `od.finetune`, and those of every Keras optimizer, such
            as `use_ema`. Patterns match paths such as `backbone/block1_conv/kernel`.

    Examples:
        >>> layers = [keras.layers.Dense(2, name=name) for name in ("body", "head")]
        >>> model = keras.Sequential([keras.Input((2,)), *layers])
        >>> model.compile(odk.Finetune(model, 1.0, layer_decay=0.5), "mse")
        >>> {name: round(rate, 3) for name, rate in model.optimizer.layer_rates().items()}
        {'body': 0.5, 'head': 1.0}
    """

    use_ema: bool

    def __init__(
        self,
        model: keras.Model,
        learning_rate: ScalarOrSchedule,
        *,
        skip_nonfinite: int | None = None,
        **finetune_args: PyTree,
    ) -> None:
        weights = _weights.ModelWeights.from_model(model)
        core_args = {name: x for name, x in finetune_args.items() if name in finetune.KEYWORD_NAMES}
        for name, message in _UNSUPPORTED_ARGUMENTS.items():
            if core_args.get(name) not in (None, False):
                raise ValueError(message)
        validation.check_number(learning_rate, "learning_rate", schedule=True)
        every = core_args.get("accumulate") or 1
        lr = (
            _PerUpdateSchedule(learning_rate, every)
            if callable(learning_rate)
            else float(learning_rate)
        )
        super().__init__(lr, **{k: x for k, x in finetune_args.items() if k not in core_args})
        self._set_up(
            _config.OptimizerSetup(weights, _config.resolve_arguments(weights, core_args)),
            skip_nonfinite,
        )
        self._every, self._user_wd_mask = every, self._setup.arguments.get("wd_mask")
        self._state: _weights.StateVariables | None = None
        self._averages: _Averages = _Averages([])
        # Checks the arguments.
        jax.eval_shape(self._build_transformation(1.0).init, weights.get_abstract_leaves().tree)

    @property
    def iterations(self) -> keras.Variable | jax.Array:
        """The number of updates, as under Keras's own accumulation."""
        calls = super().iterations
        return calls if self._every == 1 else keras.ops.floor_divide(calls, self._every)

    @property
    def learning_rate(self) -> keras.Variable | jax.Array:
        return super().learning_rate

    @learning_rate.setter
    def learning_rate(self, lr: ScalarOrSchedule) -> None:
        by_update = _PerUpdateSchedule(lr, self._every) if callable(lr) else lr
        keras.Optimizer.learning_rate.fset(self, by_update)

    @property
    def weight_decay(self) -> ScalarOrSchedule | None:
        return self._setup.arguments.get("weight_decay")

    @weight_decay.setter
    def weight_decay(self, decay: ScalarOrSchedule | None) -> None:
        validation.check_number(decay, "weight_decay", schedule=True, optional=True)
        if "_setup" in vars(self):  # Keras's constructor sets it to None.
            self._setup.arguments["weight_decay"] = 0.0 if decay is None else decay

    def exclude_from_weight_decay(
        self,
        var_list: Sequence[keras.Variable] | None = None,
        var_names: Sequence[str] | None = None,
    ) -> None:
        """Takes these variables out of `wd_mask`, with which they are saved."""
        super().exclude_from_weight_decay(var_list, var_names)
        weights = self._setup.weights
        listed = set(weights.get_indices(var_list or ()))
        masks = list(
            labels.make_decay_selection(self._user_wd_mask, "wd_mask").resolve(
                weights.get_abstract_leaves()
            )
        )
        for i, spec in enumerate(weights.specs):
            if i in listed or any(re.search(name, spec.path[-1]) for name in var_names or ()):
                masks[i] = False
        self._setup.arguments["wd_mask"] = _config.PerWeightValues(weights, masks)

    def _build_transformation(self, lr: ScalarOrSchedule) -> optax.GradientTransformation:
        return finetune.build_finetune(self._setup.build_config(lr))

    def _to_optax(self, rate_of: _base.LearningRateFn) -> optax.GradientTransformation:
        return self._build_transformation(rate_of(self))

    def _get_optax_state(self, tx: optax.GradientTransformation) -> optax.OptState:
        if self._state is not None:
            return self._state.read(self.iterations)
        count = keras.ops.convert_to_tensor(self.iterations, "int32")
        return tx.init(self._setup.weights.get_values())._replace(count=count)

    def _list_optimizers(self) -> list[keras.Optimizer]:
        return [self]

    def _get_update_schedule(self, optimizer: keras.Optimizer) -> ScalarOrSchedule:
        return _base.get_update_schedule(self, self._every)

    def _build(self, variables: Sequence[keras.Variable]) -> None:
        keras.Optimizer.build(self, variables)
        self._state = _weights.StateVariables(
            self, self._build_transformation(1.0), self._setup.weights
        )
        self._averages = _Averages(
            [
                (
                    weight,
                    self._add_low_bits(average, weight)
                    if _weights.is_low_precision(average)
                    else average,
                )
                for weight, average in _private_api.list_moving_averages(self)
            ]
        )

    def _apply_update(
        self, grads: Sequence[jax.Array], variables: Sequence[keras.Variable]
    ) -> None:
        """Leaves out what is frozen, so that no clipping reads it and `jit` drops its gradient."""
        masks, indices = self._setup.get_frozen_masks(), self._setup.weights.get_indices(variables)
        rows = zip(grads, variables, indices, strict=True)
        kept = [(g, x) for g, x, i in rows if masks[i] is not True or x.overwrite_with_gradient]
        keras.Optimizer.apply(self, [g for g, _ in kept], [x for _, x in kept])

    # Keras has no public hooks for the stages of an update, so the next four are its private ones.

    def _apply_weight_decay(self, variables: Sequence[keras.Variable]) -> None:
        """Does nothing, since weight decay is part of the update."""

    def _clip_gradients(self, grads: Sequence[jax.Array]) -> Sequence[jax.Array]:
        """Returns `grads` unchanged.

        Keras's clipping is part of the update, so that it follows `accumulate`.
        """
        return grads

    def _backend_update_step(
        self, grads: Sequence[jax.Array], variables: Sequence[keras.Variable], lr: keras.Variable
    ) -> None:
        def clip_as_keras(gradients: PyTree) -> PyTree:
            leaves, treedef = jax.tree.flatten(gradients)
            clipped = keras.Optimizer._clip_gradients(self, leaves) if leaves else leaves
            return jax.tree.unflatten(treedef, clipped)

        assert self._state is not None
        config = self._setup.build_config(lambda _: keras.ops.convert_to_tensor(lr))
        tx = finetune.build_finetune(dataclasses.replace(config, extra_clipping=clip_as_keras))
        updates = self._state.compute_updates(tx, grads, variables, self.iterations)
        for update, variable in zip(updates, variables, strict=True):
            variable.assign(optax.apply_updates(variable.value, update))

    def _backend_apply_gradients(
        self, grads: Sequence[jax.Array], variables: Sequence[keras.Variable]
    ) -> None:
        """Applies the gradients, and updates the averages itself.

        Keras would average in the weights' dtype, and at every micro-batch.
        """
        uses_ema, self.use_ema = self.use_ema, False
        try:
            super()._backend_apply_gradients(grads, variables)
        finally:
            self.use_ema = uses_ema
        if uses_ema:
            self._advance_averages()

    def _advance_averages(self) -> None:
        if not self._averages.pairs:
            raise ValueError("`use_ema` was set after the optimizer was built. Make a new one.")
        calls, updates = map(keras.ops.convert_to_tensor, (super().iterations, self.iterations))
        ends_an_update = (calls + 1) % self._every == 0
        coefficient = jnp.where(ends_an_update, 1 - self.ema_momentum, 0)
        for weight, average in self._averages.pairs:
            new = jnp.asarray(weight.value, average.dtype)
            average.assign(
                jnp.where(updates == 0, new, average + coefficient * (new - average.value))
            )
            if self.ema_overwrite_frequency:
                is_due = ends_an_update & ((updates + 1) % self.ema_overwrite_frequency == 0)
                weight.assign(jnp.where(is_due, average.value, new))

    def _get_numbered_variables(self) -> list[keras.Variable]:
        """Returns the variables that are saved by index, which precede the named extras."""
        return self.variables[: len(self.variables) - len(self._setup.extras)]

    def save_own_variables(self, store: MutableMapping[str, np.ndarray]) -> None:
        for i, variable in enumerate(self._get_numbered_variables()):
            store[str(i)] = variable.numpy()
        self._save_extras(store)

    def load_own_variables(self, store: _weights.Store) -> None:
        saved = _weights.list_numbered_variables(store)
        if not saved or not self._matches_trainable_weights(store):
            return
        if len(saved) > len(self.variables):
            self._build_for_loading()
        if self._state is not None:
            saved = self._state.upgrade_variables(
                saved, len(self._get_numbered_variables()) - len(self._state)
            )
        if len(saved) == len(self._get_numbered_variables()):
            self._load_extras(store)
            saved += [variable.value for variable in self._setup.extras.values()]
        super().load_own_variables(_weights.to_store(saved))

    def _make_config(self, base_config: Arguments) -> Arguments:
        del base_config["weight_decay"]  # It is among the arguments.
        if isinstance(schedule := _private_api.get_schedule(self), _PerUpdateSchedule):
            base_config["learning_rate"] = keras.saving.serialize_keras_object(schedule.schedule)
        return base_config

    @classmethod
    def _from_config(cls, config: Arguments, custom_objects: Arguments | None) -> Self:
        weights, arguments = _config.deserialize_config(config)
        lr = keras.saving.deserialize_keras_object(config.pop("learning_rate"), custom_objects)
        return cls(weights, lr, **arguments, **config)
