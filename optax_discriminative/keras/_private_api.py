"""The only module that accesses Keras's private attributes."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import keras
from keras.src.models import cloning
from keras.src.trainers import compile_utils, data_adapters
from keras.src.utils import naming

from optax_discriminative._utils.paths import PyTree


def list_sublayers(layer: keras.Layer) -> list[keras.Layer]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def list_all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """Returns `layer` and all layers nested in it."""
    return list(layer._flatten_layers())


def list_direct_variables(layer: keras.Layer) -> list[keras.Variable]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def list_direct_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the variables created as trainable, even if now frozen. Statistics are excluded."""
    return [
        *layer._trainable_variables,
        *(x for x in layer._non_trainable_variables if x.trainable),
    ]


def list_direct_and_quantized_weights(layer: keras.Layer) -> list[keras.Variable]:
    fixed = (x for x in layer._non_trainable_variables if not x.trainable)
    return [
        *list_direct_weights(layer),
        *(x for x in fixed if x.name.endswith(("kernel", "embeddings"))),
    ]


def has_automatic_name(layer: keras.Layer) -> bool:
    """Returns whether its name is like `dense_3`, which shows only the order of creation."""
    number = layer.name.removeprefix(naming.to_snake_case(type(layer).__name__))
    return not number or number.removeprefix("_").isdigit()


class LayerCall(NamedTuple):
    """One use of an operation in a functional model. `index` distinguishes its uses."""

    operation: keras.Operation
    index: int  # type: ignore[assignment]


def get_producer(tensor: keras.KerasTensor) -> LayerCall:
    operation, index, _ = tensor._keras_history
    return LayerCall(operation, index)


def get_output_index(tensor: keras.KerasTensor) -> int:
    """Returns the index of `tensor` among the outputs of its call."""
    return int(tensor._keras_history.tensor_index)


def get_inputs(call: LayerCall) -> list[keras.KerasTensor]:
    return list(call.operation._inbound_nodes[call.index].input_tensors)


def get_layout(variable: keras.Variable) -> object:
    """Returns the sharding of `variable`, or None."""
    return variable._layout


def initialize_view(view: keras.Variable, variable: keras.Variable, dtype: str) -> None:
    """Gives `view` the name, shape, layout and constraint of `variable`, and no value."""
    vars(view).update(vars(variable), _dtype=dtype, _value=None, _autocast=False)


def get_schedule(
    optimizer: keras.Optimizer,
) -> keras.optimizers.schedules.LearningRateSchedule | None:
    rate = optimizer._learning_rate
    return rate if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule) else None


class NominalHyperparams(NamedTuple):
    """The learning rate factor and weight decay that a Keras optimizer applies to a variable."""

    rate: float
    weight_decay: float


def get_nominal_hyperparams(
    optimizer: keras.Optimizer, variable: keras.Variable
) -> NominalHyperparams:
    decays = not optimizer._is_excluded_from_weight_decay(variable)
    rate, decay = 1.0, optimizer.weight_decay
    if isinstance(optimizer, keras.optimizers.Muon) and optimizer._should_use_adamw(variable):
        rate, decay = optimizer.adam_lr_ratio, optimizer.adam_weight_decay
    return NominalHyperparams(float(rate), float(decay or 0) * decays)


def list_suboptimizers(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """Returns the optimizers of a `MultiOptimizer`, or else `optimizer` itself."""
    return list(getattr(optimizer, "optimizers", [optimizer]))


def get_suboptimizer(optimizer: keras.Optimizer, variable: keras.Variable) -> keras.Optimizer:
    return optimizer._optimizer_map(variable) if hasattr(optimizer, "optimizers") else optimizer


def set_variable_identity(
    optimizer: keras.Optimizer, real: Callable[[keras.Variable], object]
) -> None:
    """Makes `optimizer` treat variables as identical if `real` returns the same object for them."""
    optimizer._var_key = lambda variable: id(real(variable))


def remove_wrapper_settings(wrapper: keras.Optimizer, settings: Sequence[str]) -> None:
    """Removes `settings`, the step count and the variables from a wrapping optimizer."""
    for name in (*settings, "_iterations"):
        del vars(wrapper)[name]
    del wrapper._variables[:]


def set_built(wrapper: keras.Optimizer, variables: Sequence[keras.Variable]) -> None:
    vars(wrapper).update(_trainable_variables=list(variables), built=True)


def list_added_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Returns the variables of `optimizer`, excluding those of any optimizer that it wraps."""
    return list(optimizer._variables)


def list_moving_averages(optimizer: keras.Optimizer) -> list[tuple[keras.Variable, keras.Variable]]:
    """Returns each variable with its average under `use_ema`."""
    averages = optimizer._model_variables_moving_average if optimizer.use_ema else []
    pairs = zip(optimizer._trainable_variables, averages, strict=False)
    return [(variable, average) for variable, average in pairs if average is not None]


def retrace_train_function(model: keras.Model) -> None:
    """Drops the model's compiled step, also in the middle of a `fit`."""
    if model.train_function is not None:
        model.jax_state_sync()
        model.train_function = None
        model.make_train_function()


def wrap_cloning(
    wrap: Callable[[Callable[..., keras.Model]], Callable[..., keras.Model]],
) -> None:
    """Wraps `clone_model` and its callees, since a program may have imported it by name."""
    cloning._clone_sequential_model = wrap(cloning._clone_sequential_model)
    cloning._clone_functional_model = wrap(cloning._clone_functional_model)
    keras.models.clone_model = wrap(cloning.clone_model)


def wrap_loading(scope: Callable[[keras.Model], AbstractContextManager[object]]) -> None:
    """Enters `scope(model)` while Keras makes a loaded model's optimizer from its config."""
    compile_from_config = keras.Model.compile_from_config

    @functools.wraps(compile_from_config)
    def wrapped(model: keras.Model, config: PyTree) -> None:
        with scope(model):
            compile_from_config(model, config)

    keras.Model.compile_from_config = wrapped


def are_arrays(x: PyTree) -> bool:
    """Returns whether `x` consists of arrays that `fit` would batch, as opposed to a dataset."""
    first = keras.tree.flatten(x)[0]
    return hasattr(first, "shape") or isinstance(first, str | int | float)


def iter_epoch(x: PyTree, as_numpy: bool, **options: PyTree) -> Iterator[PyTree]:
    """Yields the batches of any input of `fit`. Arrays are shuffled, and a dataset is not."""
    shuffle = isinstance(x, keras.utils.PyDataset) or are_arrays(x)
    adapter = data_adapters.get_data_adapter(x, shuffle=shuffle, **options)
    adapter.on_epoch_begin()
    yield from adapter.get_numpy_iterator() if as_numpy else adapter.get_jax_iterator()
    adapter.on_epoch_end()


def compile_loss(model: keras.Model, loss: PyTree, weights: PyTree) -> keras.Loss:
    """Returns the loss object that `compile` builds from `loss` and `weights`."""
    names = getattr(model, "output_names", None)
    return compile_utils.CompileLoss(loss, weights, output_names=names)
