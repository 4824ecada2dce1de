"""A Keras model's weights as a pytree, and an Optax state as Keras variables."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
from jax.typing import ArrayLike

from optax_discriminative._introspection import state_schema, state_tree
from optax_discriminative._introspection.state_tree import StateLeaf
from optax_discriminative._migration import upgrade
from optax_discriminative._tree.leaves import Leaves
from optax_discriminative._utils import numerics, paths
from optax_discriminative._utils.paths import Path, PyTree
from optax_discriminative.keras import _lr_mult, _private_api


def is_low_precision(variable: keras.Variable) -> bool:
    return numerics.is_low_precision(jax.ShapeDtypeStruct((), variable.dtype))


class Float32View(keras.Variable):
    """A 16-bit variable and its low bits, which Keras's optimizers treat as one float32
    variable.
    """

    def __init__(self, low_precision_variable: keras.Variable, bits: keras.Variable) -> None:
        _private_api.initialize_view(self, low_precision_variable, "float32")
        self.low_precision_variable, self.bits = low_precision_variable, bits

    @property
    def value(self) -> jax.Array:
        near = jnp.asarray(self.low_precision_variable.value, jnp.float32)
        return numerics.add_low_bits(
            near, self.bits.value, np.dtype(self.low_precision_variable.dtype)
        )

    def assign(self, value: ArrayLike) -> jax.Array:
        full, dtype = (
            keras.ops.convert_to_tensor(value, "float32"),
            np.dtype(self.low_precision_variable.dtype),
        )
        near = numerics.round_half_away_from_zero(full, dtype)
        self.low_precision_variable.assign(near.astype(dtype))
        self.bits.assign(numerics.compute_low_bits(full, near, dtype))
        return full


class WeightSpec(NamedTuple):
    """The description of one variable that a saved optimizer stores.

    Attributes:
        path: The names of the enclosing layers, followed by the variable's name.
        shape: Its shape.
        dtype: Its dtype.
        lr_mult: That of the nearest enclosing layer that has one.
        is_overwritten: Whether Keras replaces it with its gradient, as it does FP8 scales.
    """

    path: Path
    shape: tuple[int, ...]
    dtype: str
    lr_mult: float
    is_overwritten: bool


def deduplicate_names(names: Iterable[str]) -> Iterator[str]:
    """Yields `names` with a number appended to repeats, since Keras allows equal sublayer names."""
    taken: set[str] = set()
    numbers: collections.Counter[str] = collections.Counter()
    for name in names:
        selected = name
        while selected in taken:
            numbers[name] += 1
            selected = f"{name}_{numbers[name]}"
        taken.add(selected)
        yield selected


class _VariablePath(NamedTuple):
    """One path from the model to a variable.

    Attributes:
        path: The names on it.
        nearest: The `lr_mult` that applies to the variable.
        explicit_value: The last one that was set on a layer of this path, if any.
    """

    path: Path = ()
    nearest: _lr_mult.Setting = _lr_mult.NONE
    explicit_value: object = None


def _iter_variable_paths(
    layer: keras.Layer, variable_path: _VariablePath
) -> Iterator[tuple[keras.Variable, _VariablePath]]:
    setting = _lr_mult.get_nearest_setting(layer)
    _lr_mult.check_lr_mult(setting.value, layer)
    if _lr_mult.has_explicit_setting(layer):
        variable_path = variable_path._replace(nearest=setting, explicit_value=setting.value)
    elif setting.scope_size < variable_path.nearest.scope_size:
        variable_path = variable_path._replace(nearest=setting)
    children = [*_private_api.list_direct_weights(layer), *_private_api.list_sublayers(layer)]
    for name, child in zip(
        deduplicate_names(child.name for child in children), children, strict=True
    ):
        child_path = variable_path._replace(path=(*variable_path.path, name))
        yield from (
            [(child, child_path)]
            if isinstance(child, keras.Variable)
            else _iter_variable_paths(child, child_path)
        )


def _list_weights(model: keras.Model) -> list[tuple[keras.Variable, WeightSpec]]:
    """Lists the weights. A shared variable has its first path and the nearest `lr_mult` on any."""
    paths_by_id: dict[int, tuple[keras.Variable, list[_VariablePath]]] = {}
    for variable, variable_path in _iter_variable_paths(model, _VariablePath()):
        paths_by_id.setdefault(id(variable), (variable, []))[1].append(variable_path)

    def make_spec(variable: keras.Variable, variable_paths: list[_VariablePath]) -> WeightSpec:
        if len({variable_path.explicit_value for variable_path in variable_paths} - {None}) > 1:
            raise ValueError(
                f"{paths.join_path(variable_paths[0].path)!r} is shared by layers whose "
                "`lr_mult`s differ. Set one on the shared layer itself."
            )
        value = min(variable_path.nearest for variable_path in variable_paths).value
        shape, lr_mult = tuple(map(int, variable.shape)), 1.0 if value is None else float(value)
        is_overwritten = variable.overwrite_with_gradient
        return WeightSpec(variable_paths[0].path, shape, variable.dtype, lr_mult, is_overwritten)

    return [
        (variable, make_spec(variable, variable_paths))
        for variable, variable_paths in paths_by_id.values()
    ]


class ModelWeights:
    """All of a model's weights, trainable or not, so that each layer keeps its index.

    An optimizer that is made from its config alone has no model, and has only the variables
    that it is built for.

    Attributes:
        specs: The weights, in an order that does not depend on their names.
        model: The model, or None.
        variables: The known variables, by their index in `specs`.
        views: Float32 views of 16-bit variables. It is None if those are updated directly.
    """

    def __init__(
        self,
        specs: Sequence[WeightSpec],
        model: keras.Model | None,
        saved_trainable: Sequence[int],
    ) -> None:
        self.specs, self.model = list(specs), model
        self.variables: dict[int, keras.Variable] = {}
        self.views: dict[int, Float32View] | None = None
        self._index: dict[int, int] = {}
        self._has_stale_lr_mults = False
        self._saved_trainable = list(saved_trainable)
        self._bound: list[int] | None = None
        self._trainable_when_bound: list[int] = []

    @classmethod
    def from_model(cls, model: "keras.Model | Self") -> Self:
        if isinstance(model, cls):
            return model
        if not isinstance(model, keras.Model):
            raise TypeError(f"The first argument must be the keras.Model, but is {model!r}.")
        specs = _list_weights(model) if model.built else []
        if not specs:
            raise ValueError(
                f"The model {model.name!r} has no weights yet. Build it first: start it with a "
                "keras.Input, or call it on a batch."
            )
        weights = cls([weight for _, weight in specs], model, ())
        weights._register_variables(enumerate(variable for variable, _ in specs))
        return weights

    def _register_variables(self, variables: Iterable[tuple[int, keras.Variable]]) -> None:
        self.variables = dict(variables)
        self._index = {id(variable): i for i, variable in self.variables.items()}

    def contains(self, variable: keras.Variable) -> bool:
        return id(variable) in self._index

    def attach(self, model: keras.Model) -> None:
        """Links saved weights to the loaded `model`, and restores what Keras does not save."""
        variables = [variable for variable, _ in _list_weights(model)] if model.built else []
        if [tuple(x.shape) for x in variables] != [spec.shape for spec in self.specs]:
            return
        self.model, trainable = model, set(self._saved_trainable)
        self._register_variables(enumerate(variables))
        for i, variable in self.variables.items():
            variable.trainable = i in trainable
        for layer in _private_api.list_all_layers(model):
            for i in self.get_indices(_private_api.list_direct_weights(layer)[:1]):
                _lr_mult.restore_setting(layer, self.specs[i].lr_mult)

    def get_config(self) -> dict[str, PyTree]:
        self._read_lr_mults()
        specs = [spec._asdict() | {"path": paths.join_path(spec.path)} for spec in self.specs]
        return {"entries": specs, "trainable": self._get_trainable_indices()}

    @classmethod
    def from_config(cls, config: Mapping[str, PyTree]) -> Self:
        def parse_spec(saved: dict[str, PyTree]) -> WeightSpec:
            path, shape = tuple(saved["path"].split("/")), tuple(saved["shape"])
            return WeightSpec(**saved)._replace(path=path, shape=shape)

        return cls(list(map(parse_spec, config["entries"])), None, config["trainable"])

    def build_tree(self, values: Iterable[object]) -> PyTree:
        """Nests one value for each weight. A plain dict would sort `dense_10` before `dense_8`."""
        root: PyTree = collections.OrderedDict()
        for spec, value in zip(self.specs, values, strict=True):
            node = root
            for name in spec.path[:-1]:
                node = node.setdefault(name, collections.OrderedDict())
            node[spec.path[-1]] = value
        return root

    def get_abstract_leaves(self) -> Leaves:
        def shape_of(spec: WeightSpec) -> jax.ShapeDtypeStruct:
            shape = jax.ShapeDtypeStruct(spec.shape, spec.dtype)
            is_widened = self.views is not None and numerics.is_low_precision(shape)
            return numerics.promote_abstract_array(shape) if is_widened else shape

        return Leaves.from_tree(self.build_tree(map(shape_of, self.specs)))

    def get_values(self) -> PyTree:
        """Returns the values of the trainable weights, and only the shapes of the others."""

        def value(i: int) -> jax.Array:
            if self.views is None:
                return self.variables[i].value
            return numerics.promote_to_float32(self.views.get(i, self.variables[i]).value)

        pairs = enumerate(
            zip(self.get_abstract_leaves().values, self.get_trainable_mask(), strict=True)
        )
        return self.build_tree(
            value(i) if trains and i in self.variables else shape for i, (shape, trains) in pairs
        )

    def invalidate_lr_mults(self) -> None:
        self._has_stale_lr_mults = True

    def _read_lr_mults(self) -> None:
        if self._has_stale_lr_mults and self.model is not None:
            for variable, weight in _list_weights(self.model):
                if (i := self._index.get(id(variable))) is not None:
                    self.specs[i] = self.specs[i]._replace(lr_mult=weight.lr_mult)
        self._has_stale_lr_mults = False

    def get_lr_mults(self) -> tuple[float, ...]:
        self._read_lr_mults()
        return tuple(spec.lr_mult for spec in self.specs)

    def get_indices(self, variables: Iterable[keras.Variable]) -> list[int]:
        real = [x.low_precision_variable if isinstance(x, Float32View) else x for x in variables]
        if unknown := [variable.path for variable in real if not self.contains(variable)]:
            raise ValueError(
                f"The optimizer was made for another model, or before {unknown[0]!r} was added, as "
                "by enable_lora. Make a new one for the model that you compile."
            )
        return [self._index[id(variable)] for variable in real]

    def _get_trainable_indices(self) -> list[int]:
        if self.model is None:
            return self._saved_trainable
        return self.get_indices(self.model.trainable_variables)

    def get_trainable_mask(self) -> list[bool]:
        """Returns, for each weight, whether Keras passes a gradient to the optimizer."""
        trainable = set(self._get_trainable_indices() if self._bound is None else self._bound)
        return [i in trainable and not x.is_overwritten for i, x in enumerate(self.specs)]

    def bind(self, variables: Sequence[keras.Variable]) -> None:
        """Records the variables that the optimizer is built for."""
        if self.model is None:
            saved = [self.specs[i].shape for i in self._saved_trainable]
            if saved != [tuple(variable.shape) for variable in variables]:
                raise ValueError(
                    "The saved optimizer was made for another model, or other trainable layers. "
                    "Load the model with compile=False, and make a new optimizer for it."
                )
            self._register_variables(zip(self._saved_trainable, variables, strict=True))
        self._bound, self._trainable_when_bound = (
            self.get_indices(variables),
            self._get_trainable_indices(),
        )

    def get_bound_variables(self) -> list[keras.Variable]:
        if self._bound is None:
            raise ValueError("The optimizer is not built yet, so pass the variables too.")
        return [self.variables[i] for i in self._bound]

    def check_binding(self, gradient_count: int | None = None) -> None:
        if self._bound is None:
            return
        has_changed = self._get_trainable_indices() != self._trainable_when_bound
        if has_changed or gradient_count not in (None, len(self._bound)):
            raise ValueError(
                "The optimizer was built for other variables than those that train now. After a "
                "change of `trainable`, or for another model, compile with a new optimizer."
            )


# A saved optimizer's variables, by their number.
Store = Mapping[str, jax.Array | np.ndarray]


def list_numbered_variables(store: Store) -> list[ArrayLike]:
    """Returns the saved variables that Keras matches by position."""
    count = sum(map(str.isdigit, store.keys()))
    return [np.asarray(store[str(i)]) for i in range(count)]


def to_store(variables: Sequence[ArrayLike]) -> dict[str, ArrayLike]:
    return {str(i): x for i, x in enumerate(variables)}


def _is_prng_key(x: jax.Array) -> bool:
    return jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key)


def _unwrap_prng_key(x: jax.Array) -> jax.Array:
    """Returns `x` as a numeric array, since Keras has no dtype for a PRNG key."""
    return jax.random.key_data(x) if _is_prng_key(x) else jnp.asarray(x)


class StateVariables:
    """A variable for each leaf of a state. One of its weight's shape is sharded like that.

    Attributes:
        accumulates: Whether an update may take several calls.
    """

    def __init__(
        self, optimizer: keras.Optimizer, tx: optax.GradientTransformation, weights: ModelWeights
    ) -> None:
        self._tx, self._weights = tx, weights
        params = Leaves.from_tree(weights.get_values())
        state = tx.init(params.tree)

        def add(number: int, spec: StateLeaf) -> keras.Variable:
            value, layout = _unwrap_prng_key(spec.value), None
            if spec.param_index is not None and spec.has_param_shape(params):
                layout = _private_api.get_layout(weights.variables[spec.param_index])
            variable = optimizer.add_variable(
                value.shape, dtype=value.dtype.name, layout=layout, name=f"state_{number}"
            )
            variable.assign(value.copy())  # Keras donates them, so none may be shared.
            return variable

        specs = [
            spec
            for spec in state_tree.flatten_state(state, params)
            if not paths.is_masked(spec.value)
        ]
        self._variables = [add(number, spec) for number, spec in enumerate(specs)]
        self._treedef = jax.tree.structure(state)
        self._step_counts = [i for i, spec in enumerate(specs) if state_schema.is_step_count(spec)]
        self._key_implementations = {
            i: jax.random.key_impl(e.value) for i, e in enumerate(specs) if _is_prng_key(e.value)
        }
        self.accumulates = any(map(state_schema.is_phase, specs))

    def __len__(self) -> int:
        return len(self._variables)

    def read(self, step: ArrayLike | None) -> optax.OptState:
        """Returns the state, with `step` in its step counts, since users set the count in Keras."""
        leaves = [x.value for x in self._variables]
        for i in self._step_counts if step is not None else ():
            leaves[i] = jnp.full_like(leaves[i], keras.ops.convert_to_tensor(step))
        for i, implementation in self._key_implementations.items():
            leaves[i] = jax.random.wrap_key_data(leaves[i], impl=implementation)
        return jax.tree.unflatten(self._treedef, leaves)

    def upgrade_variables(self, saved: list[ArrayLike], before: int) -> list[ArrayLike]:
        """Converts an optimizer's saved variables to the current layout.

        The count is first, and the state follows `before` of them. A list that matches no release's
        layout is left for Keras to report.
        """
        has_stepped = bool(saved) and saved[0] != 0
        params = self._weights.get_values()
        try:
            state = upgrade.upgrade_state(saved[before:], self._tx, params)
        except ValueError:
            return saved
        # Before any step, a copy of the weights may be of random ones.
        leaves = jax.tree.leaves(state if has_stepped else self._tx.init(params))
        return [*saved[:before], *map(_unwrap_prng_key, leaves)]

    def _write(self, state: optax.OptState) -> None:
        for variable, value in zip(self._variables, jax.tree.leaves(state), strict=True):
            variable.assign(_unwrap_prng_key(value))

    def compute_updates(
        self,
        tx: optax.GradientTransformation,
        grads: Sequence[jax.Array],
        variables: Sequence[keras.Variable],
        step: ArrayLike | None,
    ) -> list[jax.Array]:
        """Updates the state, and returns the updates of `variables`. `tx` freezes all others."""
        weights = self._weights
        grads_by_index = dict(zip(weights.get_indices(variables), grads, strict=True))
        gradients = (grads_by_index.get(i, optax.MaskedNode()) for i in range(len(weights.specs)))
        params = Leaves.from_tree(weights.get_values())
        updates, state = tx.update(weights.build_tree(gradients), self.read(step), params.tree)
        self._write(state)
        aligned_updates = params.align(updates)
        return [aligned_updates[i] for i in grads_by_index]
