"""Per-layer learning rates and update statistics, for logging."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_discriminative._depth import from_names
from optax_discriminative._introspection import annotations, state_tree
from optax_discriminative._reporting import describe, estimates, measurement, traced_optimizer
from optax_discriminative._transforms import clipping
from optax_discriminative._tree import selectors
from optax_discriminative._tree import stacks as stacks_lib
from optax_discriminative._tree.leaves import Leaves, PerLeaf
from optax_discriminative._tree.selectors import Labels
from optax_discriminative._tree.stacks import Stacked
from optax_discriminative._utils import nnx, numerics, paths, sharding, validation
from optax_discriminative._utils.paths import PyTree, Shape

_NUMBERS = (jax.Array, np.ndarray, np.generic, int, float)


@dataclasses.dataclass(frozen=True)
class _Request:
    """The static arguments of `layer_rates`. Equal requests share one compiled function.

    Attributes:
        labels: Each leaf's label, as a shape and its elements.
        treedef: The structure of the state and the extra arguments.
        leaves: Their leaves, with the moments abstract and None for the other arrays.
    """

    tx: optax.GradientTransformation
    params: jax.tree_util.PyTreeDef
    shapes: tuple[Shape | None, ...]
    labels: tuple[tuple[Shape, tuple[Hashable, ...]], ...] | None
    stacks: stacks_lib.DeclaredStacks | None
    treedef: jax.tree_util.PyTreeDef
    leaves: tuple[Hashable, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Result:
    rates: list[jax.Array]
    labels: tuple[Hashable, ...] = dataclasses.field(metadata={"static": True})


def _flatten_labels(
    labels: PerLeaf[selectors.Label],
) -> tuple[tuple[Shape, tuple[Hashable, ...]], ...]:
    return tuple(
        (getattr(label, "shape", ()), tuple(selectors.flatten_label(label))) for label in labels
    )


def _unflatten_labels(
    labels: tuple[tuple[Shape, tuple[Hashable, ...]], ...],
) -> PerLeaf[selectors.Label]:
    return PerLeaf(
        np.fromiter(values, object).reshape(shape) if shape else values[0]
        for shape, values in labels
    )


def _resolve_labels(
    labels: Labels,
    tx: optax.GradientTransformation,
    param_leaves: Leaves,
    stacks: stacks_lib.DeclaredStacks | None,
) -> PerLeaf[selectors.Label]:
    if stacks is None and selectors.is_function(labels):
        stacks = _get_optimizer_stacks(tx, param_leaves.treedef, param_leaves.spec)
    return selectors.resolve_labels(
        labels, Leaves.from_tree(param_leaves.tree, stacks), "labels"
    ).values


def _make_abstract_leaves(
    treedef: jax.tree_util.PyTreeDef, shapes: tuple[Shape | None, ...]
) -> Leaves:
    leaves = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    return Leaves.from_tree(jax.tree.unflatten(treedef, leaves))


@functools.lru_cache(maxsize=16)
def _get_optimizer_stacks(
    tx: optax.GradientTransformation, treedef: jax.tree_util.PyTreeDef, tree_spec: paths.TreeSpec
) -> stacks_lib.DeclaredStacks | None:
    param_leaves = _make_abstract_leaves(treedef, tree_spec.shapes)
    return describe.find_declared_stacks(
        annotations.collect_init_annotations(tx, param_leaves.tree), param_leaves
    )


def _select_state_and_params(state: optax.OptState, model: PyTree) -> tuple[optax.OptState, PyTree]:
    """Returns the state, and the subset of a module's parameters (such as `LoRAParam`) it is
    for.
    """
    state, params = nnx.get_state_and_params(state, model)
    if subsets := nnx.list_param_subsets(model)[1:]:
        state_leaves = state_tree.flatten_state(state, Leaves.from_tree(nnx.get_params(model)))
        state_paths = {
            state_leaf.path for state_leaf in state_leaves if state_leaf.param_index is not None
        }
        params = next(
            (subset for subset in subsets if state_paths == set(Leaves.from_tree(subset).paths)),
            params,
        )
    return state, params


@functools.partial(jax.jit, static_argnums=0)
def _compute_rates(request: _Request, arrays: dict[int, jax.Array]) -> _Result:
    leaves = [arrays.get(i, x) for i, x in enumerate(request.leaves)]
    state, extra_args = jax.tree.unflatten(request.treedef, leaves)
    param_leaves, tx = (
        _make_abstract_leaves(request.params, request.shapes),
        validation.check_transformation(request.tx, "tx"),
    )
    traced = traced_optimizer.TracedOptimizer(tx, param_leaves, extra_args)
    stacks = (
        describe.find_declared_stacks(traced.update_annotations, param_leaves)
        if request.stacks is None
        else request.stacks
    )
    model = Leaves.from_tree(param_leaves.tree, stacks)
    if request.labels is None:
        labels = describe.make_default_labels(traced, model)
    else:
        labels = _unflatten_labels(request.labels)
    slices = describe.build_slice_layout(traced, model, labels)
    estimator = measurement.make_estimator(
        traced, slices, traced_optimizer.read_saved_settings(traced, state), has_state=True
    )
    slices, (_, unit_updates) = (
        estimator.slices,
        estimator.estimate(estimates.UpdateSelector()),
    )
    lr = jnp.where(slices.make_mask(estimator.causes), jnp.nan, unit_updates.lr)

    indices_by_label: dict[Hashable, list[int]] = {}
    for leaf, (label, axes) in enumerate(zip(labels, slices.axes, strict=True)):
        indices = range(len(slices))[slices.get_range(leaf)]
        for slice_index, name in zip(
            indices, describe.get_slice_labels(label, axes, len(indices)), strict=True
        ):
            indices_by_label.setdefault(name, []).append(slice_index)
    if not indices_by_label:
        return _Result([], ())
    width = max(map(len, indices_by_label.values()))
    table = np.array([np.resize(indices, width) for indices in indices_by_label.values()])
    return _Result(
        list(jnp.asarray(estimates.select_largest_magnitude(lr[table], 1))),
        tuple(indices_by_label),
    )


def _warn_of_unknown_rates(rates: Mapping[Hashable, jax.Array]) -> None:
    """Warns about NaN learning rates. Traced values cannot be checked."""
    known = {label: x for label, x in rates.items() if not isinstance(x, jax.core.Tracer)}
    if unknown := [label for label, x in known.items() if np.isnan(np.asarray(x))]:
        validation.warn_user(
            f"The learning rate of {unknown[:5]} cannot be measured, so it is NaN. od.describe "
            "reports for which leaves, and why. To see the others, give those a separate label."
        )


def _abstract_if_large(x: PyTree) -> PyTree:
    return (
        jax.ShapeDtypeStruct(x.shape, x.dtype)
        if np.size(x) > traced_optimizer.MAX_SETTING_SIZE
        else x
    )


def layer_rates(
    tx: optax.GradientTransformation,
    state: optax.OptState,
    params: PyTree,
    labels: Labels | None = None,
    *,
    stacked: Stacked = None,
    extra_args: Mapping[str, object] | None = None,
) -> dict[Hashable, jax.Array]:
    """Measures the learning rate that each layer gets at the next update. It can be jitted.

    The learning rate is `describe`'s `lr`, so it follows schedules, multipliers, windows and
    `rescale`, in any chain. Between micro-batches it is that of the update to come. It reads only
    the scalars of `state` and the shapes of `params`, so its cost is negligible.

    Args:
        tx: The optimizer.
        state: Its state, or the `nnx.Optimizer` that contains it.
        params: The parameters, or an NNX module. They may be abstract.
        labels: The label that defines a layer, as a tree or a function. The default is depth, as in
            `describe`.
        stacked: Scanned subtrees, `{pattern: layer axis}`, if `tx` declares none and none
            are found.
        extra_args: Further keywords that `tx.update` needs.

    Returns:
        `{label: rate}`, with the largest learning rate among a label's leaves. A learning rate that
        cannot be measured, such as L-BFGS's, is NaN, and outside `jit` there is a warning.

    Examples:
        >>> params = {f"Dense_{i}": {"kernel": jnp.ones((2, 2))} for i in range(3)}
        >>> tx = od.finetune(0.1, layer_decay=0.5)
        >>> state = od.rescale(tx.init(params), lr_scale=2.0)
        >>> rates = od.layer_rates(tx, state, params)
        >>> {depth: round(rate.item(), 3) for depth, rate in rates.items()}
        {1: 0.05, 2: 0.1, 3: 0.2}
    """
    validation.check_transformation(tx, "tx")
    selectors.check_labels(labels, "labels")
    state, params = _select_state_and_params(state, params)
    param_leaves = Leaves.from_tree(params)
    param_leaves.require_shapes()
    leaves, treedef = jax.tree.flatten(
        (jax.tree.map(_abstract_if_large, state), dict(extra_args or {}))
    )
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, _NUMBERS)}
    others = [None if i in arrays else x for i, x in enumerate(leaves)]
    stacks = stacks_lib.check_stacked(stacked)
    flat_labels = (
        None
        if labels is None
        else _flatten_labels(_resolve_labels(labels, tx, param_leaves, stacks))
    )
    request = _Request(
        tx,
        param_leaves.treedef,
        param_leaves.spec.shapes,
        flat_labels,
        stacks,
        treedef,
        (*others,),
    )
    result = _compute_rates(request, arrays)
    rates = dict(zip(result.labels, result.rates, strict=True))
    _warn_of_unknown_rates(rates)
    return rates


def _divide_or_zero(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))


def _subtract_in_float32(start: jax.Array, current: jax.Array) -> jax.Array:
    return numerics.promote_to_float32(current) - jnp.asarray(
        start, numerics.promote_to_float32(current).dtype
    )


def _align_initial_weights(leaves: Leaves, initial: PyTree) -> PerLeaf[jax.Array | None]:
    """Returns the leaves of `initial` by path.

    It may omit some and add others, such as an old head.
    """
    by_path = {path: x for path, x in paths.flatten_with_paths(initial) if not paths.is_absent(x)}
    shapes = leaves.index_by_path(leaves.spec.shapes)
    if shapes and by_path.keys().isdisjoint(shapes):
        raise ValueError(
            f"`initial` has none of the parameters, such as {paths.format_paths(shapes, 3)}. Pass "
            "the same model, from the same root."
        )
    if mismatched := [p for p, x in by_path.items() if shapes.get(p) not in (None, np.shape(x))]:
        raise ValueError(
            f"`initial` has another shape than the parameters at {paths.format_paths(mismatched)}. "
            "Pass the weights that training began with, or leave these leaves out."
        )
    return PerLeaf(None if shapes[path] is None else by_path.get(path) for path in leaves.paths)


def layer_stats(
    updates: PyTree,
    params: PyTree,
    labels: Labels | None = None,
    *,
    initial: PyTree = None,
    stacked: Stacked = None,
) -> dict[Hashable, dict[str, jax.Array]]:
    """Computes the norm of each layer's update and weights, and their ratio. It can be jitted.

    Args:
        updates: The updates of one training step.
        params: The parameters, or an NNX module.
        labels: The label that defines a layer, as a tree or a function. The default is
            `label_by_depth()`.
        initial: The weights that training began with, such as the pretrained ones. A leaf that
            it does not have, such as a new head, is excluded from the drift.
        stacked: Scanned subtrees, `{pattern: layer axis}`.

    Returns:
        `{label: {"update_norm", "param_norm", "ratio"}}`, in at least float32. The ratio is 0
        where the weights are all 0. `initial` adds `"drift"`, which is `|w - w0| / |w0|`, and
        likewise 0 where `w0` is all 0.

    Examples:
        >>> params, updates = {"w": jnp.array([3.0, 4.0])}, {"w": jnp.array([0.0, 0.5])}
        >>> print(od.layer_stats(updates, params, labels="all")["all"]["ratio"])
        0.1
    """
    selectors.check_labels(labels, "labels")
    nnx.check_no_shared_variables(initial, params)
    updates, params, initial = map(nnx.get_params, (updates, params, initial))
    leaves = Leaves.from_tree(params, stacks_lib.check_stacked(stacked))
    layers = selectors.resolve_labels(
        from_names.label_by_depth() if labels is None else labels, leaves, "labels"
    ).values
    updates = leaves.map_to_values(
        lambda w, u: jnp.zeros_like(w) if paths.is_absent(u) else u, params, leaves.align(updates)
    )

    def sum_squares(x: jax.Array, u: jax.Array, w: jax.Array, label: selectors.Label) -> jax.Array:
        return clipping.sum_over_axes(
            clipping.sum_squares(x, selectors.find_varying_axes(label)),
            sharding.get_varying_mesh_axes(u) & sharding.get_varying_mesh_axes(w),
        )

    def compute_norms(tree: PyTree) -> dict[Hashable, jax.Array]:
        label_names, totals = clipping.sum_by_label(
            leaves.map_to_values(sum_squares, tree, updates, params, layers), layers
        )
        return dict(zip(label_names, clipping.compute_safe_sqrt(totals), strict=True))

    u, w = compute_norms(updates), compute_norms(params)
    stats = {
        k: {"update_norm": u[k], "param_norm": w[k], "ratio": _divide_or_zero(u[k], w[k])}
        for k in w
    }
    if initial is not None:
        start = _align_initial_weights(leaves, initial)
        drift_norms, w0 = (
            compute_norms(leaves.map_to_values(_subtract_in_float32, start, params)),
            compute_norms(start),
        )
        for label, label_stats in stats.items():
            if label in w0:
                label_stats["drift"] = _divide_or_zero(drift_norms[label], w0[label])
            else:
                label_stats["drift"] = jnp.zeros_like(w[label])
    return stats
