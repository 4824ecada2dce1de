"""Adapters for NNX's modules and optimizers, which can exist only if NNX is already imported."""

import sys
from collections.abc import Callable, Mapping
from types import EllipsisType, ModuleType
from typing import NamedTuple, Protocol, TypeGuard

import jax
import optax

from optax_discriminative._utils import paths
from optax_discriminative._utils.paths import PyTree

# An NNX filter, such as `nnx.LoRAParam`.
Filter = (
    type | str | bool | EllipsisType | Callable[..., bool] | tuple["Filter", ...] | list["Filter"]
)


class NnxOptimizer(Protocol):
    """The attributes of an `nnx.Optimizer` that this package uses."""

    tx: optax.GradientTransformation
    opt_state: optax.OptState
    wrt: Filter


def get_nnx() -> ModuleType:
    return sys.modules["flax.nnx"]


def is_module(x: object) -> bool:
    return "flax.nnx" in sys.modules and isinstance(x, get_nnx().Module)


def is_optimizer(x: object) -> TypeGuard[NnxOptimizer]:
    return "flax.nnx" in sys.modules and isinstance(x, get_nnx().Optimizer)


def flatten_state(state: PyTree) -> dict[tuple[object, ...], PyTree]:
    """Returns the variables of an `nnx.State`, by their paths."""
    return dict(get_nnx().traversals.flatten_mapping(state.raw_mapping))


def unflatten_state(variables: Mapping[tuple[object, ...], PyTree]) -> PyTree:
    nnx = get_nnx()
    return nnx.State(nnx.traversals.unflatten_mapping(dict(variables)))


def has_optimizer_variables(state: PyTree) -> bool:
    """Returns whether the arrays of `state` are wrapped in the variables of an `nnx.Optimizer`."""
    boxes = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, paths.get_variable_types()))
    opt_state_type = getattr(sys.modules.get("flax.nnx"), "OptState", ())
    return any(isinstance(box, opt_state_type) for box in boxes)


def contains_modules(tree: PyTree) -> bool:
    """Returns whether a state was made from a module itself, taken as a pytree."""
    return any(map(is_module, jax.tree.leaves(tree, is_leaf=is_module)))


def get_params(model: PyTree, wrt: Filter | None = None) -> PyTree:
    """Returns the variables of a module that `wrt` selects, by default `nnx.Param`, or a tree
    unchanged.
    """
    if wrt is None:
        return get_nnx().state(model, get_nnx().Param) if is_module(model) else model
    if not is_module(model):
        raise TypeError(
            "`wrt` selects the variables of an NNX module, but the parameters are a "
            f"{type(model).__name__}. Pass the module, or leave `wrt` out and use `frozen`."
        )
    selected = get_nnx().state(model, wrt)
    if not jax.tree.leaves(selected):
        raise ValueError(f"`wrt` is {wrt!r}, which selects no variable of the model.")
    return selected


def get_params_including(model: PyTree, more: Filter | None) -> PyTree:
    """Returns a module's parameters and its variables that `more` selects, or a tree unchanged."""
    if more is None or not is_module(model):
        return get_params(model)
    return get_params(model, (get_nnx().Param, more))


def replace_variables(model: PyTree, variables: PyTree) -> PyTree:
    """Returns a copy of a module with `variables` in it. For a tree, it returns `variables`."""
    if not is_module(model):
        return variables
    copy = get_nnx().clone(model)
    get_nnx().update(copy, variables)
    return copy


def check_no_shared_variables(initial: PyTree, params: PyTree) -> None:
    """Raises ValueError if `initial` shares an NNX variable with `params`.

    NNX changes a variable in place, so a state that shares one contains no earlier value.
    """
    if "flax.nnx" not in sys.modules:
        return
    variable = get_nnx().Variable

    def collect_ids(tree: PyTree) -> set[int]:
        nodes = jax.tree.leaves(get_params(tree), is_leaf=lambda x: isinstance(x, variable))
        return {id(node) for node in nodes if isinstance(node, variable)}

    if collect_ids(initial) & collect_ids(params):
        raise ValueError(
            "`initial` shares its variables with the model, as nnx.state(model) does, so training "
            "has changed it too. Load the pretrained weights again, or take a copy before "
            "training: initial = jax.tree.map(jnp.copy, nnx.state(model))."
        )


def get_state_and_params(
    state: optax.OptState | NnxOptimizer, model: PyTree
) -> tuple[optax.OptState, PyTree]:
    """Returns an optimizer's state, and the parameters that it is for."""
    if is_optimizer(state):
        return state.opt_state, get_params(model, state.wrt) if is_module(model) else model
    return state, model if contains_modules(state) else get_params(model)


def list_param_subsets(model: PyTree) -> list[PyTree]:
    """Returns the trees that an optimizer may have received: all parameters, or a subclass such as
    `LoRAParam`.
    """
    all_params = get_params(model)
    if not is_module(model):
        return [all_params]
    nnx = get_nnx()
    variables = flatten_state(all_params).values()
    variable_types = dict.fromkeys(map(type, variables))
    subclasses = [
        variable_type
        for variable_type in variable_types
        if variable_type is not nnx.Param and len(variable_types) > 1
    ]
    return [all_params, *(nnx.state(model, variable_type) for variable_type in subclasses)]


def write_state(optimizer: NnxOptimizer, state: optax.OptState) -> None:
    """Writes `state` into the existing variables of `optimizer`, which a cached step may
    reference.
    """
    nnx = get_nnx()
    nnx.update(optimizer.opt_state, nnx.state(state))


_DELETED = object()
_INTERNAL_PREFIXES = ("_pytree__", "_object__")  # NNX's own attributes.


class AttributeEdit(NamedTuple):
    module: object
    name: str
    value: object

    def apply(self) -> None:
        if self.value is _DELETED:
            delattr(self.module, self.name)
        else:
            setattr(self.module, self.name, self.value)


def _get_attributes(module: object) -> dict[str, object]:
    return {name: x for name, x in vars(module).items() if not name.startswith(_INTERNAL_PREFIXES)}


def _find_edits(
    nnx: ModuleType, original: object, before: dict[str, object], after: dict[str, object]
) -> list[AttributeEdit]:
    edits = [AttributeEdit(original, name, _DELETED) for name in before if name not in after]
    for name, value in after.items():
        # Variables and arrays are copied back with the state.
        if value is before.get(name, _DELETED) or isinstance(value, nnx.Variable | jax.Array):
            continue
        children = jax.tree.leaves(value, is_leaf=lambda x: isinstance(x, nnx.Module))
        if any(isinstance(child, nnx.Module | jax.Array) for child in children):
            raise ValueError(
                f"The function stores a module, or a container of arrays, in the attribute "
                f"{name!r} of a {type(original).__name__}, and skip_frozen cannot repeat that on "
                "your model. Do it outside the function, or keep the arrays in an nnx.Variable."
            )
        edits.append(AttributeEdit(original, name, value))
    return edits


def watch_attributes(
    nnx: ModuleType, originals: PyTree, copies: PyTree
) -> Callable[[], list[AttributeEdit]]:
    """Returns a function that lists the edits to the originals which would match the copies."""

    def collect_modules(objects: PyTree) -> list[object]:
        return [node for _, node in nnx.iter_graph(objects) if isinstance(node, nnx.Module)]

    pairs = zip(collect_modules(originals), collect_modules(copies), strict=True)
    watched = [(original, copy, _get_attributes(copy)) for original, copy in pairs]
    return lambda: [
        edit
        for original, copy, before in watched
        for edit in _find_edits(nnx, original, before, _get_attributes(copy))
    ]


class PureCall(NamedTuple):
    """`finish(function(params))` is the call, with whatever it changes in its arguments."""

    params: PyTree
    function: Callable[[PyTree], PyTree]
    finish: Callable[[PyTree], PyTree]


def make_pure_call(
    fn: Callable[..., PyTree], params: PyTree, args: PyTree, kwargs: PyTree
) -> PureCall:
    if nnx := sys.modules.get("flax.nnx"):
        return _make_nnx_call(nnx, fn, params, (args, kwargs))
    return _make_plain_call(fn, params, args, kwargs)


def _make_plain_call(
    fn: Callable[..., PyTree], params: PyTree, args: PyTree, kwargs: PyTree
) -> PureCall:
    return PureCall(params, lambda params: fn(params, *args, **kwargs), lambda result: result)


def _make_nnx_call(
    nnx: ModuleType, fn: Callable[..., PyTree], params: PyTree, rest: PyTree
) -> PureCall:
    """Returns a call that runs on copies, and then copies their changes, such as RNG counts,
    back.
    """

    def is_object(x: object) -> bool:
        return isinstance(x, nnx.Module | nnx.Rngs | nnx.RngStream | nnx.Variable)

    leaves, treedef = jax.tree.flatten(rest, is_leaf=is_object)
    is_model = isinstance(params, nnx.Module)
    # Listed first, the model keeps the paths of the variables that it shares with other arguments.
    objects = [params] * is_model + [x for x in leaves if is_object(x)]
    if not objects:
        return _make_plain_call(fn, params, *rest)

    is_weight = nnx.All(nnx.Param, lambda path, _: is_model and path[0] == 0)
    graphdef, weights, others = nnx.split(objects, is_weight, ...)

    def collect_arrays(objects: PyTree) -> dict[tuple[object, ...], list[object]]:
        return {path: jax.tree.leaves(x) for path, x in flatten_state(nnx.state(objects)).items()}

    edits: list[AttributeEdit] = []

    def function(params: PyTree) -> PyTree:
        states = nnx.State({0: params.raw_mapping} if is_model else {}), others
        copies = nnx.merge(graphdef, *jax.tree.map(lambda x: x, states))
        before, unused = collect_arrays(copies), iter(copies)
        first = next(unused) if is_model else params
        copied = [next(unused) if is_object(x) else x for x in leaves]
        args, kwargs = jax.tree.unflatten(treedef, copied)
        watch = watch_attributes(nnx, objects, copies)
        result = fn(first, *args, **kwargs)
        edits[:] = watch()
        changed = {
            path: x
            for path, x in flatten_state(nnx.state(copies)).items()
            if list(map(id, jax.tree.leaves(x))) != list(map(id, before.get(path, [])))
        }
        return result, unflatten_state(changed)

    def finish(outputs: PyTree) -> PyTree:
        result, changed = outputs
        for edit in edits:
            edit.apply()
        nnx.update(objects, changed)
        return result

    return PureCall(weights.get(0, nnx.State({})) if is_model else params, function, finish)
