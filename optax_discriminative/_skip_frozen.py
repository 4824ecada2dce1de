"""`skip_frozen`, which omits the backward pass of frozen parameters."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_discriminative._introspection import annotations
from optax_discriminative._jaxpr import scan_splitting, traversal
from optax_discriminative._tree import selectors
from optax_discriminative._tree import stacks as stacks_lib
from optax_discriminative._tree.leaves import Leaves, PerLeaf
from optax_discriminative._tree.selectors import Selection, Selector
from optax_discriminative._tree.stacks import Stacked
from optax_discriminative._utils import nnx as nnx_lib
from optax_discriminative._utils import validation
from optax_discriminative._utils.nnx import NnxOptimizer
from optax_discriminative._utils.paths import Path, PyTree


def _read_frozen_masks(
    tx: optax.GradientTransformation, params: PyTree
) -> dict[Path, selectors.Mask]:
    return annotations.merge_frozen_masks(
        annotations.collect_init_annotations(tx, params), Leaves.from_tree(params)
    )


def _list_candidate_trees(model: PyTree) -> list[PyTree]:
    """Returns the trees that the optimizer may have been initialised on."""
    trees = nnx_lib.list_param_subsets(model)
    if nnx_lib.is_module(model):
        nnx = nnx_lib.get_nnx()
        trees.append(
            nnx.state(model, nnx.All(nnx.Param, lambda _, x: traversal.is_differentiated(x)))
        )
    by_paths = {Leaves.from_tree(tree).paths: tree for tree in trees}
    return [tree for paths, tree in by_paths.items() if paths]


def _intersect_frozen_masks(
    tx: optax.GradientTransformation, model: PyTree
) -> dict[Path, selectors.Mask]:
    """Returns what is frozen whichever subset of a module `tx` trains, on which its depths
    depend.
    """
    candidate_masks, errors = [], []
    for params in _list_candidate_trees(model):
        try:
            candidate_masks.append(_read_frozen_masks(tx, params))
        except ValueError as error:  # Then this is not the optimizer's tree.
            errors.append(error)
    if errors and not candidate_masks:
        raise errors[0]
    masks: dict[Path, list[selectors.Mask]] = {}
    for masks_by_path in candidate_masks:
        for path, mask in masks_by_path.items():
            masks.setdefault(path, []).append(mask)
    return {
        path: functools.reduce(lambda a, b: a & b, leaf_masks) for path, leaf_masks in masks.items()
    }


def get_optimizer_masks(
    tx: optax.GradientTransformation, wrt: nnx_lib.Filter | None, model: PyTree, leaves: Leaves
) -> PerLeaf[selectors.Mask]:
    """Returns the mask of each of the model's `leaves`.

    `wrt` is what `tx` trains, if that is known.
    """
    if wrt is not None and nnx_lib.is_module(model):
        masks = _read_frozen_masks(tx, nnx_lib.get_params(model, wrt))
    else:
        masks = _intersect_frozen_masks(tx, model)
    if not any(map(np.any, masks.values())):
        validation.warn_user(
            "skip_frozen skips nothing, since the optimizer declares nothing frozen. Use its "
            "`frozen` or od.with_frozen: a window, a learning rate of 0 and optax.set_to_zero do "
            "not count."
        )
    return PerLeaf(selectors.collapse_mask(masks.get(path, False)) for path in leaves.paths)


# Flax returns the new FP8 scales in this collection as their gradients, which must never be zeroed.
_OVERWRITTEN = "_overwrite_with_gradient"


def _wrap_frozen(x: PyTree, mask: selectors.Mask, path: Path) -> scan_splitting.Tracked | None:
    if _OVERWRITTEN in path:
        return None
    is_float = isinstance(x, jax.Array | np.ndarray) and jnp.issubdtype(x.dtype, jnp.inexact)
    return scan_splitting.wrap_parameter(x, mask) if is_float and mask is not False else None


def _call_with_frozen[R](
    function: Callable[[PyTree], R],
    leaves: Leaves,
    values: PerLeaf[scan_splitting.Tracked | None],
    interpreter: scan_splitting.Interpreter,
) -> R:
    """Returns `function(params)`, with `values` in place of the entirely or partly frozen
    leaves.
    """
    frozen_values = {i: value for i, value in enumerate(values) if value is not None}

    def call_on_arrays(*arrays: jax.Array) -> R:
        replaced = dict(zip(frozen_values, arrays, strict=True))
        return function(leaves.unflatten(replaced.get(i, x) for i, x in enumerate(leaves.values)))

    full_arrays = [value.full for value in frozen_values.values()]
    if not any(isinstance(value, scan_splitting.Split) for value in values):
        return call_on_arrays(*full_arrays)

    # The other arguments are closed over, and outputs that are not arrays are returned unchanged.
    traced = []

    def array_outputs(*arrays: jax.Array) -> list[jax.Array]:
        traced.append(jax.tree.flatten(call_on_arrays(*arrays)))
        return [x for x in traced[0][0] if isinstance(x, jax.Array)]

    results = iter(
        interpreter.run(jax.make_jaxpr(array_outputs)(*full_arrays), list(frozen_values.values()))
    )
    outputs, treedef = traced.pop()
    outputs = [jnp.asarray(next(results).full) if isinstance(x, jax.Array) else x for x in outputs]
    return jax.tree.unflatten(treedef, outputs)


def _make_mask_reader(frozen: PyTree) -> Callable[[PyTree, Leaves], PerLeaf[selectors.Mask]]:
    """Returns a function from the model and its leaves to what is frozen of each."""
    if nnx_lib.is_optimizer(frozen):
        return functools.partial(get_optimizer_masks, frozen.tx, frozen.wrt)
    if validation.is_transformation(frozen):
        return functools.partial(get_optimizer_masks, frozen, None)
    selection = Selection(frozen, "frozen")
    return lambda model, leaves: selection.resolve(leaves)


def skip_frozen[**P, R](
    fn: Callable[P, R],
    frozen: optax.GradientTransformation | NnxOptimizer | Selector,
    *,
    stacked: Stacked = None,
) -> Callable[P, R]:
    """Returns `fn`, but with no backward pass for frozen parameters, even inside a `scan`.

    The values are those of `fn`. Under any `jax.grad`, so are the gradients of the trainable
    parameters, and those of what is frozen are exactly 0. A scan over a partly frozen stack becomes
    one scan for each range of frozen or trainable layers, and the model is not edited. Use it under
    `jax.jit`.

    If a stack meets an operation that mixes its layers before the scan, the result is still
    right, but the frozen layers cost what the others do. A warning then names the operation.

    Args:
        fn: A function `fn(params, *args, **kwargs)`, such as a loss. `params` may be an NNX
            module, whose `nnx.Param` variables are then the parameters.
        frozen: The optimizer, as a transformation or an `nnx.Optimizer`. What `frozen` or
            `with_frozen` declare anywhere in it is skipped, and if that is nothing, there is a
            warning. A selector serves too, but then give the optimizer the same one: weight decay
            and momentum change a parameter even if its gradient is 0.
        stacked: Scanned subtrees, `{pattern: layer axis}`, for a selector's patterns.

    Returns:
        A function with the arguments and results of `fn`.

    Examples:
        >>> def loss(params, x):
        ...     return jax.lax.scan(lambda x, w: (w * x, None), x, params["layers"])[0]
        >>> tx = od.finetune(1e-3, frozen="layers/[:2]", stacked={"layers": 0})
        >>> cheap = od.skip_frozen(loss, tx)
        >>> print(jax.grad(cheap)({"layers": jnp.array([2.0, 3.0, 4.0])}, 1.0)["layers"])
        [0. 0. 6.]
    """
    if not callable(fn):
        raise TypeError(f"`fn` must be a function of the parameters, but is {fn!r}.")
    stacks, read_masks = stacks_lib.check_stacked(stacked), _make_mask_reader(frozen)
    fallbacks: list[str] = []

    def warn_once(operation: str) -> None:
        if not fallbacks:
            fallbacks.append(operation)
            validation.warn_user(
                f"skip_frozen cannot keep a stack's frozen layers apart through `{operation}`, so "
                "a scan runs their backward pass. The gradients are still right. To save that "
                "work, scan over the stack itself and move the operation into the scan's body. "
                "For a shard_map, call skip_frozen inside it."
            )

    @functools.wraps(fn, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        if not args:
            raise TypeError("Pass the parameters as the first positional argument.")
        call = nnx_lib.make_pure_call(fn, args[0], args[1:], kwargs)
        leaves = Leaves.from_tree(call.params, stacks)
        masks = read_masks(args[0], leaves)
        values = leaves.map_to_values(_wrap_frozen, call.params, masks, PerLeaf(leaves.paths))
        return call.finish(
            _call_with_frozen(call.function, leaves, values, scan_splitting.Interpreter(warn_once))
        )

    return wrapped
