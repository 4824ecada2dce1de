"""`Layerwise`, which scales each layer's update under a Keras or Optax optimizer."""

import contextlib
import functools
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax

from optax_discriminative._states import ScaleByLayerMultState
from optax_discriminative._transforms import freezing, multipliers
from optax_discriminative._transforms.multipliers import Multipliers
from optax_discriminative._tree.leaves import Leaves, PerLeaf
from optax_discriminative._tree.selectors import LabelFn, Labels, Rules
from optax_discriminative._utils import numerics, paths, validation
from optax_discriminative._utils.numerics import Factor
from optax_discriminative._utils.paths import PyTree
from optax_discriminative._utils.validation import Scalar, ScalarOrSchedule
from optax_discriminative.keras import _base, _config, _private_api, _weights
from optax_discriminative.keras._config import Arguments

_OPTAX_DECAY_MESSAGE = (
    "An Optax transformation has its own weight decay, and its own mask. Set them there."
)


class OptaxOptimizer(keras.optimizers.Optimizer):
    """Wraps an Optax transformation. `learning_rate` scales its updates, for Keras's callbacks."""

    def __init__(self, tx: optax.GradientTransformation, weights: _weights.ModelWeights) -> None:
        super().__init__(1.0, name="optax")
        # Keras would rebuild a named tuple that is assigned in the usual way.
        object.__setattr__(self, "tx", validation.check_transformation(tx, "optimizer"))
        self._weights = weights
        self.state: _weights.StateVariables | None = None

    def _build_transformation(self) -> optax.GradientTransformation:
        weights = self._weights
        return freezing.with_frozen(
            self.tx,
            weights.build_tree(not is_trainable for is_trainable in weights.get_trainable_mask()),
        )

    def build(self, variables: Sequence[keras.Variable]) -> None:
        super().build(variables)
        self.state = _weights.StateVariables(self, self._build_transformation(), self._weights)

    @property
    def step(self) -> keras.Variable | None:
        """The count for the transformation's schedules, or None if it accumulates gradients."""
        return None if self.state is not None and self.state.accumulates else super().iterations

    @property
    def iterations(self) -> keras.Variable | jax.Array:
        """The step count. It is read-only under gradient accumulation, as in Keras."""
        count = super().iterations
        return keras.ops.convert_to_tensor(count) if self.step is None else count

    def _backend_update_step(
        self, grads: Sequence[jax.Array], variables: Sequence[keras.Variable], rate: keras.Variable
    ) -> None:
        assert self.state is not None
        updates = self.state.compute_updates(
            self._build_transformation(), grads, variables, self.step
        )
        for update, variable in zip(updates, variables, strict=True):
            self.update_step(update, variable, rate)

    def update_step(self, step: jax.Array, variable: keras.Variable, rate: keras.Variable) -> None:
        scaled = numerics.scale_array(keras.ops.convert_to_tensor(rate), step)
        variable.assign(optax.apply_updates(variable.value, scaled))

    def load_own_variables(self, store: _weights.Store) -> None:
        saved = _weights.list_numbered_variables(store)
        if self.state is not None:
            saved = self.state.upgrade_variables(saved, len(self.variables) - len(self.state))
        super().load_own_variables(_weights.to_store(saved))

    def __setattr__(self, name: str, value: object) -> None:
        if name == "weight_decay" and value is not None:
            raise ValueError(_OPTAX_DECAY_MESSAGE)
        super().__setattr__(name, value)

    def exclude_from_weight_decay(
        self,
        var_list: Sequence[keras.Variable] | None = None,
        var_names: Sequence[str] | None = None,
    ) -> None:
        raise ValueError(_OPTAX_DECAY_MESSAGE)

    def get_config(self) -> Arguments:
        raise _config.make_unsavable_error("optimizer", "an Optax transformation")


# What every Keras optimizer is set up with. `Layerwise` delegates them.
_SETTINGS = tuple(
    name
    for name in keras.optimizers.Optimizer(0.0).get_config()
    if name not in ("name", "learning_rate")
)


def _resolve_inner_optimizer(identifier: PyTree, weights: _weights.ModelWeights) -> keras.Optimizer:
    if validation.is_transformation(identifier):
        return OptaxOptimizer(identifier, weights)
    optimizer = keras.optimizers.get(identifier)
    if optimizer is None:
        raise TypeError("`optimizer` must be one of Keras's, its name, or an Optax transformation.")
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        raise TypeError(
            "Loss scaling goes outside: LossScaleOptimizer(Layerwise(model, optimizer)). Under "
            "mixed_float16, `compile` adds it by itself."
        )
    if isinstance(optimizer, _base.ModelOptimizer):
        raise TypeError(
            f"{type(optimizer).__name__} applies `lr_mult` and takes these arguments itself, so "
            "compile with it alone."
        )
    is_being_loaded = weights.model is None  # A saved run continues as it began.
    has_ftrl = any(
        isinstance(suboptimizer, keras.optimizers.Ftrl)
        for suboptimizer in _private_api.list_suboptimizers(optimizer)
    )
    if has_ftrl and not is_being_loaded:
        raise TypeError(
            "Ftrl computes the weights from scratch at each step, so a multiplier would only "
            "delay them. Use Adagrad, whose updates are similar, or compile with Ftrl alone."
        )
    return optimizer


@contextlib.contextmanager
def _scale_updates(
    optimizer: keras.Optimizer, scale: Callable[[keras.Variable], Factor]
) -> Iterator[None]:
    """Calls `scale` after each variable's update, before constraints and averages are applied."""
    update_step = optimizer.update_step

    def scaled_step(gradient: jax.Array, variable: keras.Variable, rate: keras.Variable) -> None:
        if isinstance(optimizer, keras.optimizers.ScheduleFreeAdamW):
            # It also updates a copy of the weights, which only the learning rate scales.
            factor = scale(variable)  # So far, only weight decay has changed it.
            update_step(gradient, variable, factor * keras.ops.convert_to_tensor(rate))
        else:
            update_step(gradient, variable, rate)
            scale(variable)

    optimizer.update_step = scaled_step
    try:
        yield
    finally:
        del optimizer.update_step


@keras.saving.register_keras_serializable("optax_discriminative")
class Layerwise(_base.ModelOptimizer):
    """Scales each layer's update, weight decay included, under any optimizer.

    The factor is the product of the layer's `lr_mult` and the multipliers below. The wrapped
    optimizer keeps its own learning rate, schedule, clipping, accumulation and averaging, and gets
    whatever is set on this one. It sees 16-bit weights as float32, so that small updates are not
    lost.

    Args:
        model: The built model that you will compile with this optimizer.
        optimizer: One of Keras's, its name, or an Optax transformation. For the last,
            `learning_rate` is a factor on its updates that starts at 1.
        layer_decay: As in `od.finetune`, like the next five.
        lr_mults: Rules from patterns to multipliers, or a function.
        depth: The default is the depth of each block in the model's graph.
        min_scale: The floor on layer decay.
        head_mult: A multiplier for the top depth, apart from its norms.
        windows: When layers train: `od.train_between(...)` or `od.gradual_unfreeze(...)`.
        skip_nonfinite: Up to this many batches in a row are skipped if a gradient is not finite.

    Examples:
        >>> layers = [keras.layers.Dense(2, name=name) for name in ("body", "head")]
        >>> model = keras.Sequential([keras.Input((2,)), *layers])
        >>> model.get_layer("body").lr_mult = 0.05
        >>> model.compile(odk.Layerwise(model, keras.optimizers.SGD(1.0)), "mse")
        >>> {name: round(rate, 3) for name, rate in model.optimizer.layer_rates().items()}
        {'body': 0.05, 'head': 1.0}
    """

    def __init__(
        self,
        model: keras.Model,
        optimizer: keras.Optimizer | str | optax.GradientTransformation,
        *,
        layer_decay: ScalarOrSchedule | Rules[ScalarOrSchedule] | None = None,
        lr_mults: Rules[ScalarOrSchedule] | LabelFn | None = None,
        depth: Labels | None = None,
        min_scale: Scalar | None = None,
        head_mult: ScalarOrSchedule | None = None,
        windows: optax.GradientTransformation | None = None,
        skip_nonfinite: int | None = None,
    ) -> None:
        weights = _weights.ModelWeights.from_model(model)
        weights.views = {}
        inner = _resolve_inner_optimizer(optimizer, weights)
        super().__init__(0.0)
        _private_api.remove_wrapper_settings(self, _SETTINGS)
        kwargs: Arguments = {
            "layer_decay": layer_decay,
            "lr_mults": lr_mults,
            "min_scale": min_scale,
            "depth": depth,
            "head_mult": head_mult,
            "windows": windows,
        }
        self._set_up(
            _config.OptimizerSetup(weights, _config.resolve_arguments(weights, kwargs)),
            skip_nonfinite,
        )
        self._get_multipliers().check(weights.get_abstract_leaves())
        self._loads_its_state = True
        self.inner_optimizer = inner
        for suboptimizer in {inner, *_private_api.list_suboptimizers(inner)}:
            suboptimizer.load_own_variables = functools.partial(self._load_into, suboptimizer)

    def __getattr__(self, name: str) -> PyTree:
        if name.startswith("__") or "inner_optimizer" not in vars(self):
            raise AttributeError(name)
        return getattr(self.inner_optimizer, name)

    def __setattr__(self, name: str, value: object) -> None:
        inner = vars(self).get("inner_optimizer")
        is_wrapper_attribute = inner is None or name in vars(self) or name.startswith("_")
        if is_wrapper_attribute or not (name == "learning_rate" or hasattr(inner, name)):
            super().__setattr__(name, value)
        elif name in _SETTINGS and name != "loss_scale_factor":
            # A MultiOptimizer would take it, and pass it to none.
            for suboptimizer in _private_api.list_suboptimizers(inner):
                setattr(suboptimizer, name, value)
            setattr(inner, name, value)
        else:
            setattr(inner, name, value)

    def _get_multipliers(self) -> Multipliers:
        config = self._setup.build_config()
        return config.lr_multipliers * config.window_multipliers

    def _get_views(self, variables: Sequence[keras.Variable]) -> list[keras.Variable]:
        weights = self._setup.weights
        pairs = zip(weights.get_indices(variables), variables, strict=True)
        return [(weights.views or {}).get(i, variable) for i, variable in pairs]

    def _build(self, variables: Sequence[keras.Variable]) -> None:
        weights, inner = self._setup.weights, self.inner_optimizer
        pairs = zip(weights.get_indices(variables), variables, strict=True)
        low_precision = {
            i: x for i, x in pairs if _weights.is_low_precision(x) and not x.overwrite_with_gradient
        }
        if low_precision and inner.built:
            raise ValueError(
                "The optimizer is built for 16-bit weights already, so its moments would stall. "
                "Pass Layerwise a new one."
            )
        weights.views = {i: self._add_low_bits(x, x) for i, x in low_precision.items()}
        for suboptimizer in (
            {inner, *_private_api.list_suboptimizers(inner)} if low_precision else ()
        ):
            _private_api.set_variable_identity(
                suboptimizer,
                lambda x: x.low_precision_variable if isinstance(x, _weights.Float32View) else x,
            )
        if not inner.built:
            inner.build(self._get_views(variables))
        _private_api.set_built(self, variables)

    def _apply_update(
        self, grads: Sequence[jax.Array], variables: Sequence[keras.Variable]
    ) -> None:
        weights, inner = self._setup.weights, self.inner_optimizer
        factors = self._get_multipliers().evaluate(
            weights.get_abstract_leaves(), self._get_step_count()
        )
        variables = self._get_views(variables)
        grads = [None if g is None else numerics.promote_to_float32(g) for g in grads]
        rows = zip(grads, variables, weights.get_indices(variables), strict=True)
        unscaled = {
            id(x): (i, x.value)
            for g, x, i in rows
            if g is not None
            and not x.overwrite_with_gradient
            and not numerics.is_exactly(factors[i], 1.0)
        }

        def scale(variable: keras.Variable) -> Factor:
            if id(variable) not in unscaled:
                return 1.0
            i, start = unscaled.pop(id(variable))
            step = numerics.scale_array(factors[i], variable.value - start)
            variable.assign(start + jnp.where(factors[i] == 0, 0, step))  # Even for a NaN.
            return factors[i]

        with contextlib.ExitStack() as stack:
            for optimizer in _private_api.list_suboptimizers(inner):
                stack.enter_context(_scale_updates(optimizer, scale))
            inner.apply(grads, variables)
        if missed := [weights.specs[i].path for i, _ in unscaled.values()]:
            raise TypeError(
                f"{type(inner).__name__} changes {paths.format_paths(missed, 3)} outside its "
                "`update_step`, so Layerwise cannot scale that update. Use one that implements "
                "`update_step`."
            )

    def _get_step_count(self) -> jax.Array:
        return keras.ops.convert_to_tensor(self.iterations)

    def _list_optimizers(self) -> list[keras.Optimizer]:
        return _private_api.list_suboptimizers(self.inner_optimizer)

    def _to_optax(self, get_learning_rate: _base.LearningRateFn) -> optax.GradientTransformation:
        weights, inner = self._setup.weights, self.inner_optimizer
        at_rate_one = (
            inner.tx if isinstance(inner, OptaxOptimizer) else self._make_nominal_transformation()
        )
        rates = {
            i: get_learning_rate(_private_api.get_suboptimizer(inner, x))
            for i, x in weights.variables.items()
        }
        if not rates:
            rates = dict.fromkeys(range(len(weights.specs)), get_learning_rate(inner))
        by_weight = _config.make_weight_multipliers(
            [rates.get(i, 0.0) for i in range(len(weights.specs))]
        )
        return optax.chain(
            freezing.with_frozen(at_rate_one, weights.build_tree(self._setup.get_frozen_masks())),
            multipliers.make_scaling_transformation(
                "Layerwise", by_weight * self._get_multipliers(), ScaleByLayerMultState, ()
            ),
        )

    def _make_nominal_transformation(self) -> optax.GradientTransformation:
        """Represents a Keras optimizer in reports, which show its nominal learning rate and
        decay.
        """
        weights, inner = self._setup.weights, self.inner_optimizer
        known = {
            i: _private_api.get_nominal_hyperparams(_private_api.get_suboptimizer(inner, x), x)
            for i, x in weights.variables.items()
        }
        of_weights = PerLeaf(
            known.get(i, _private_api.NominalHyperparams(1.0, 0.0))
            for i in range(len(weights.specs))
        )

        def compute_update(
            g: jax.Array, w: jax.Array, nominal: _private_api.NominalHyperparams
        ) -> jax.Array:
            return -nominal.rate * g - nominal.weight_decay * w

        return optax.stateless(
            lambda grads, params: Leaves.from_tree(params).map(
                compute_update, grads, params, of_weights
            )
        )

    def _get_optax_state(self, tx: optax.GradientTransformation) -> optax.OptState:
        inner, count = self.inner_optimizer, jnp.asarray(self._get_step_count(), jnp.int32)
        weights = self._setup.weights
        first, counts = jax.eval_shape(tx.init, weights.get_abstract_leaves().tree)
        if isinstance(inner, OptaxOptimizer):  # The placeholder for any other has no state.
            state = inner.state
            first = tx.init(weights.get_values())[0] if state is None else state.read(inner.step)
        return first, jax.tree.map(lambda _: count, counts)

    def _get_built_variables(self) -> list[keras.Variable] | None:
        inner, model = self.inner_optimizer, self._setup.weights.model
        if self.built or model is None or isinstance(inner, OptaxOptimizer):
            return super()._get_built_variables()
        with contextlib.suppress(NotImplementedError, TypeError):  # It may have no config.
            copy = Layerwise(model, type(inner).from_config(inner.get_config()))
            with keras.StatelessScope(initialize_variables=False):
                copy.build(model.trainable_variables)
            return copy.variables
        return None

    @property
    def variables(self) -> list[keras.Variable]:
        return [*self.inner_optimizer.variables, *_private_api.list_added_variables(self)]

    @property
    def iterations(self) -> keras.Variable:
        return self.inner_optimizer.iterations

    @property
    def learning_rate(self) -> keras.Variable:
        return self.inner_optimizer.learning_rate

    def exclude_from_weight_decay(
        self,
        var_list: Sequence[keras.Variable] | None = None,
        var_names: Sequence[str] | None = None,
    ) -> None:
        for suboptimizer in _private_api.list_suboptimizers(self.inner_optimizer):
            suboptimizer.exclude_from_weight_decay(var_list, var_names)

    def set_weights(self, weights: Sequence[jax.Array]) -> None:
        count = len(self.inner_optimizer.variables)
        self.inner_optimizer.set_weights(weights[:count])
        super().set_weights(weights[count:])

    def save_own_variables(self, store: MutableMapping[str, np.ndarray]) -> None:
        """Keras finds `inner_optimizer`, and saves that by itself."""
        self._save_extras(store)

    def load_own_variables(self, store: _weights.Store) -> None:
        self._loads_its_state = False  # It stays so if the next line raises.
        self._loads_its_state = self._matches_trainable_weights(store)
        if self._loads_its_state:
            if store.keys():
                self._build_for_loading()
            self._load_extras(store)

    def _load_into(self, optimizer: keras.Optimizer, store: _weights.Store) -> None:
        """Keras loads the wrapped optimizer after this one, and not through it."""
        if self._loads_its_state and store.keys():
            if len(store.keys()) > len(optimizer.variables):
                self._build_for_loading()
            type(optimizer).load_own_variables(optimizer, store)

    def _make_config(self, of_keras: Arguments) -> Arguments:
        return {"optimizer": keras.saving.serialize_keras_object(self.inner_optimizer)}

    @classmethod
    def _from_config(cls, config: Arguments, custom_objects: Arguments | None) -> Self:
        weights, arguments = _config.deserialize_config(config)
        inner = keras.saving.deserialize_keras_object(config["optimizer"], custom_objects)
        return cls(weights, inner, skip_nonfinite=config.get("skip_nonfinite"), **arguments)
