"""`describe`, which reports each parameter's learning rate and diagnoses the optimizer chain."""

import collections
import contextlib
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_discriminative._depth import selectors
from optax_discriminative._introspection import annotations, state_schema, state_tree
from optax_discriminative._reporting import estimates, measurement, report, traced_optimizer
from optax_discriminative._reporting.report import Finding
from optax_discriminative._tree import patterns
from optax_discriminative._tree import selectors as selectors_lib
from optax_discriminative._tree import stacks as stacks_lib
from optax_discriminative._tree.leaves import Leaves, PerLeaf
from optax_discriminative._tree.selectors import Labels
from optax_discriminative._tree.stacks import Stacked
from optax_discriminative._utils import nnx, numerics, validation
from optax_discriminative._utils import paths as paths_lib
from optax_discriminative._utils.nnx import NnxOptimizer
from optax_discriminative._utils.paths import Path, PyTree


def _declare_stacks(
    axes: dict[Path, stacks_lib.Axes], param_leaves: Leaves
) -> stacks_lib.DeclaredStacks | None:
    """Declares the stacks that these axes imply, if any."""
    axes = {
        path: group for path, group in axes.items() if group and path in param_leaves.spec.index
    }

    def find_shared_axes(paths: list[Path]) -> stacks_lib.Axes:
        """Returns each axis, counted from the front if these leaves agree on that, else from the
        back.
        """
        rank = len(param_leaves.spec.shapes[param_leaves.spec.index[paths[0]]] or ())
        axis_groups = zip(*(axes[path] for path in paths), strict=False)
        return tuple(group[0] if len(set(group)) == 1 else group[0] - rank for group in axis_groups)

    subtrees = paths_lib.find_largest_subtrees(axes, param_leaves.paths).values()
    return (
        tuple(
            (
                patterns.make_pattern(paths_lib.find_common_prefix(group)),
                find_shared_axes(group),
            )
            for group in subtrees
        )
        or None
    )


def find_declared_stacks(
    traced_annotations: Iterable[annotations.Annotation], param_leaves: Leaves
) -> stacks_lib.DeclaredStacks | None:
    """Returns the stacks that an optimizer has on these leaves, as it declared them if possible."""
    structures = [
        annotation
        for annotation in traced_annotations
        if isinstance(annotation, annotations.Structure) and annotation.stacks
    ]
    declarations = {annotation.declared for annotation in structures}
    if len(declarations) == 1 and structures[0].stacks.keys() <= param_leaves.spec.index.keys():
        return declarations.pop()
    return _declare_stacks(annotations.merge_structures(structures).stacks, param_leaves)


def _list_depth_annotations(
    traced_annotations: Iterable[annotations.Annotation],
) -> list[annotations.Depths]:
    return list(
        {
            id(annotation.labels): annotation
            for annotation in traced_annotations
            if isinstance(annotation, annotations.Depths)
        }.values()
    )


def _read_depths(depths: annotations.Depths, param_leaves: Leaves) -> selectors.ModelDepths:
    return selectors.make_depth_reader(depths.labels, "depth")(
        Leaves.from_tree(param_leaves.tree, depths.stacks)
    )


def make_default_labels(
    traced: traced_optimizer.TracedOptimizer, model: Leaves
) -> PerLeaf[selectors_lib.Label]:
    """Returns the optimizer's depths, or else the inferred ones. `model` may include frozen leaves.

    Raises:
        ValueError: The error of `label_by_depth`, if neither is known.
    """
    used, param_leaves = (
        _list_depth_annotations(traced.update_annotations),
        traced.param_leaves,
    )
    optimizer_depths = used if len(used) == 1 else []
    by_name = annotations.Depths(None, model.stacks or None)
    by_factors = annotations.Depths(
        None,
        _declare_stacks(annotations.merge_structures(traced.update_annotations).axes, param_leaves),
    )
    for depths in (*optimizer_depths, by_name, by_factors):
        with contextlib.suppress(ValueError):
            return _read_depths(depths, model).leaf_depths
    for depths in optimizer_depths:
        return PerLeaf(
            map(
                param_leaves.index_by_path(_read_depths(depths, param_leaves).leaf_depths).get,
                model.paths,
            )
        )
    return _read_depths(by_name, model).leaf_depths


def build_slice_layout(
    traced: traced_optimizer.TracedOptimizer, model: Leaves, labels: PerLeaf[selectors_lib.Label]
) -> estimates.SliceLayout:
    """Returns a slice for each layer of a stack, and wherever labels or multipliers vary by
    index.
    """
    param_leaves = traced.param_leaves
    shapes = param_leaves.index_by_path(param_leaves.spec.shapes)
    axes = {
        path: leaf_axes
        for path, leaf_axes in model.index_by_path(model.layer_axes).items()
        if leaf_axes
    }
    for path, label in model.index_by_path(labels).items():
        if (
            len(
                varying := selectors_lib.find_varying_axes(label)
                if isinstance(label, np.ndarray)
                else ()
            )
            == 1
        ):
            axes.setdefault(path, varying)
    for path, leaf_axes in annotations.merge_structures(traced.update_annotations).axes.items():
        if max(leaf_axes) < len(shapes.get(path) or ()):
            axes.setdefault(path, leaf_axes)
    return estimates.SliceLayout(param_leaves, axes)


def get_slice_labels(
    label: selectors_lib.Label, axes: stacks_lib.Axes, count: int
) -> list[Hashable]:
    values = selectors_lib.flatten_label(
        stacks_lib.flatten_in_layer_order(label, axes) if isinstance(label, np.ndarray) else label
    )
    return values if len(values) == count else values[:1] * count


def find_row_modules(model: Leaves) -> dict[str, Path]:
    """Returns each leaf's stack, or else its largest module outside the stacks, to group rows
    by.
    """
    roots = {
        path: stack.root
        for path, stack in model.index_by_path(model.layout.stacks).items()
        if stack
    }
    below_the_top = len(paths_lib.find_common_prefix(model.paths)) + 1 if model.paths else 0
    others = [path for path in model.paths if path not in roots]
    for module, paths in paths_lib.find_largest_subtrees(others, model.paths).items():
        roots |= {path: path[: max(len(module), below_the_top)] for path in paths}
    return {paths_lib.join_path(path): module for path, module in roots.items()}


def check_depth_renumbering(
    traced_annotations: Iterable[annotations.Annotation], trained: Leaves, model: Leaves
) -> Iterator[Finding]:
    """Yields a finding if the depths of the trainable leaves differ from those in the full
    model.
    """
    for depths in _list_depth_annotations(traced_annotations):
        try:
            trained_depths, model_depths = (
                _read_depths(depths, trained),
                _read_depths(depths, model),
            )
        except ValueError:
            continue
        in_the_model = model.index_by_path(model_depths.leaf_depths)
        pairs = trained.index_by_path(trained_depths.leaf_depths).items()
        renumbered = [path for path, depth in pairs if np.any(depth != in_the_model[path])]
        if paths := list(trained.paths) if model_depths.top > trained_depths.top else renumbered:
            stacked = (
                f"stacked={stacks_lib.format_declared_stacks(depths.stacks)}"
                if depths.stacks
                else ""
            )
            labels = f"od.label_by_depth({stacked})" if depths.labels is None else "your_depths"
            yield Finding(
                "depths-renumbered",
                "`wrt` excludes entire layers from the optimizer, which counts the depth of "
                f"{paths_lib.format_paths(paths, 3)} without them. Pass the full model's: "
                f"depth={labels}(nnx.state(model, nnx.Param)).",
                tuple(map(paths_lib.join_path, paths)),
            )
            return


# A warm-up starts small, and a window may open late. These step offsets are probed too.
_LOOK_AHEAD_STEPS = tuple(4**k for k in range(1, 9))


def _find_rounded_paths(measured: measurement.Measurement) -> set[Path]:
    return {
        annotation.path
        for annotation in measured.traced.update_annotations
        if isinstance(annotation, annotations.Rounded)
    }


def _list_selectors(
    measured: measurement.Measurement, look_ahead: bool
) -> list[estimates.UpdateSelector]:
    return [
        estimates.UpdateSelector(measured.calls, skip)
        for skip in (0, *(_LOOK_AHEAD_STEPS if look_ahead else ()))
    ]


@jax.jit
def _rounds_away(param: jax.Array, update: jax.Array) -> jax.Array:
    """Returns whether most weights are unchanged in some slice that has a nonzero update."""
    info, size = jnp.finfo(param.dtype), abs(param.astype(jnp.float32))
    is_unchanged = jax.lax.reduce_precision(size + update, info.nexp, info.nmant) == size
    within_a_slice = tuple(axis for axis, length in enumerate(update.shape) if length == 1)
    return jnp.any(
        (jnp.mean(is_unchanged, within_a_slice, jnp.float32, keepdims=True) > 0.5) & (update > 0)
    )


def find_underflowing_leaves(measured: measurement.Measurement, look_ahead: bool) -> list[Path]:
    """Returns the concrete, unrounded 16-bit leaves in which even the largest update underflows."""
    slices, param_leaves, rounded = (
        measured.slices,
        measured.traced.param_leaves,
        _find_rounded_paths(measured),
    )
    suspects = [
        i
        for i, (path, x) in enumerate(param_leaves.index_by_path(param_leaves.values).items())
        if isinstance(x, jax.Array | np.ndarray) and x.dtype in (jnp.bfloat16, jnp.float16)
        if path not in rounded
    ]
    largest = np.zeros(len(slices), np.float32)
    for selector in _list_selectors(measured, look_ahead):
        if suspects:
            largest = np.fmax(largest, np.abs(measured.measure(selector).lr)).astype(np.float32)
            suspects = [
                i
                for i in suspects
                if _rounds_away(param_leaves.values[i], slices.broadcast_to_leaf(i, largest))
            ]
    return [param_leaves.paths[i] for i in suspects]


def _find_ramped_after_rounding(measured: measurement.Measurement) -> set[Path]:
    """Returns the leaves with a ramp after rounding, which the probed steps might all miss."""
    rounded, ramped = set(), set()
    for annotation in measured.traced.update_annotations:
        if isinstance(annotation, annotations.Rounded):
            rounded.add(annotation.path)
            ramped.discard(annotation.path)
        elif (
            isinstance(annotation, annotations.Scaled)
            and annotation.has_ramp
            and annotation.path in rounded
        ):
            ramped.add(annotation.path)
    return ramped


def find_rescaled_rounded_leaves(measured: measurement.Measurement, look_ahead: bool) -> list[Path]:
    """Returns the 16-bit leaves whose rounded update is changed by a later transformation."""
    param_leaves, paths, probing_estimator = (
        measured.traced.param_leaves,
        _find_rounded_paths(measured),
        measured.estimator,
    )
    rounded = [
        p
        for p, x in param_leaves.index_by_path(param_leaves.values).items()
        if numerics.is_low_precision(x) and p in paths
    ]
    if not rounded or not isinstance(probing_estimator, measurement.ProbingEstimator):
        return []
    undone = _find_ramped_after_rounding(measured) if look_ahead else set()
    probe = annotations.Probe(flags_rounding=True)
    for selector in _list_selectors(measured, look_ahead):
        unit_updates = np.nan_to_num(probing_estimator.get_raw_updates(selector, probe))
        undone.update(measured.slices.select_paths(~np.isin(unit_updates, (0, -1))))
    return [path for path in rounded if path in undone]


_TOLERANCE = 0.02


def _make_finding(code: str, paths: list[Path], message: str) -> Iterator[Finding]:
    if paths:
        yield Finding(
            code,
            message.replace("{paths}", paths_lib.format_paths(paths, 3)),
            tuple(map(paths_lib.join_path, paths)),
        )


def _check_multiplier_effects(
    measured: measurement.Measurement, probing_estimator: measurement.ProbingEstimator
) -> Iterator[Finding]:
    """Yields a finding for each multiplier whose perturbation does not change the update."""
    paths_by_multiplier = collections.defaultdict(list)
    for annotation in measured.traced.list_intermediate_annotations():
        if isinstance(annotation, annotations.Scaled):
            paths_by_multiplier[annotation.multiplier].append(annotation.path)
    unit_updates = measured.unit_updates
    for multiplier, paths in paths_by_multiplier.items():
        probe = annotations.Probe(perturbed=multiplier)
        perturbed = probing_estimator.estimate(estimates.UpdateSelector(measured.calls), probe)[1]
        is_same = abs(np.asarray(perturbed.lr) - unit_updates.lr) < _TOLERANCE * np.abs(
            unit_updates.lr
        )
        is_same &= measured.slices.make_mask(paths)
        yield from _make_finding(
            "no-effect",
            measured.slices.select_paths(is_same),
            f"{multiplier[0]} does not scale the update of {{paths}}: a later transformation "
            "normalizes it away. Chain it after the optimizer.",
        )


def _check_second_moments(
    measured: measurement.Measurement, probing_estimator: measurement.ProbingEstimator
) -> Iterator[Finding]:
    """Yields a finding if second moments differ, although all probe gradients have one
    magnitude.
    """
    is_outlier = np.zeros(len(measured.slices), bool)
    for squares in probing_estimator.get_squared_gradients(
        estimates.UpdateSelector(measured.calls)
    ):
        if (is_nonzero := (squares > 0) & ~np.isnan(np.asarray(measured.unit_updates.lr))).any():
            median = np.quantile(squares[is_nonzero], 0.5, method="higher")
            is_outlier |= is_nonzero & ~np.isclose(squares, median, _TOLERANCE, 0)
    yield from _make_finding(
        "no-effect",
        measured.slices.select_paths(is_outlier),
        "The gradients of {paths} are scaled unlike the others, but a later transformation "
        "normalizes that away. Chain the factors after the optimizer.",
    )


def _check_effects(measured: measurement.Measurement) -> list[Finding]:
    """Returns the "no-effect" findings. An optimizer with analytic updates has none."""
    if not isinstance(probing_estimator := measured.estimator, measurement.ProbingEstimator):
        return []
    findings = list(_check_multiplier_effects(measured, probing_estimator))
    return findings or list(_check_second_moments(measured, probing_estimator))


def _check_measurable(measured: measurement.Measurement) -> Iterator[Finding]:
    by_cause = collections.defaultdict(list)
    for path in measured.slices.select_paths(np.isnan(np.asarray(measured.unit_updates.lr))):
        usual = "the other elements of the gradient, on their number, or on randomness"
        by_cause[measured.estimator.causes.get(path, usual)].append(path)
    for cause, paths in by_cause.items():
        yield from _make_finding(
            "not-measurable",
            paths,
            f"The learning rate of {{paths}} is n/a, since it depends on {cause}. od.layer_stats "
            "shows the size of real updates.",
        )


def diagnose(measured: measurement.Measurement, look_ahead: bool) -> Iterator[Finding]:
    unit_updates, paths_where = measured.unit_updates, measured.slices.select_paths
    yield from _check_measurable(measured)
    yield from _check_effects(measured)
    yield from _make_finding(
        "all-frozen",
        list(measured.traced.param_leaves.paths) if all(map(np.all, measured.frozen_masks)) else [],
        "No parameter is ever updated. Check what the patterns for freezing match, and the "
        "learning rate.",
    )
    yield from _make_finding(
        "weights-grow",
        paths_where(
            unit_updates.is_separable & (unit_updates.weight > 0) & (unit_updates.gradient <= 0)
        ),
        "Weight decay makes {paths} grow. Chain optax.add_decayed_weights before the learning "
        "rate, which flips the sign, or use optax.adamw or od.finetune.",
    )
    yield from _make_finding(
        "frozen-decays",
        paths_where(unit_updates.only_decays),
        "Gradients do not update {paths}, but weight decay still does. Wrap the entire optimizer "
        "in od.with_frozen, or chain the transformation that zeroes them after it.",
    )
    yield from _make_finding(
        "ascent",
        paths_where(unit_updates.lr < 0),
        "The update of {paths} follows the gradient, and so increases the loss. optax.masked lets "
        "raw gradients through where its mask is False: to freeze, use od.with_frozen. Otherwise "
        "the chain is missing its negative learning rate, or has two.",
    )
    yield from _make_finding(
        "rounding-undone",
        find_rescaled_rounded_leaves(measured, look_ahead),
        "A later transformation changes the rounded update of {paths}, so small updates are lost "
        "again. Give the optimizer rounding='nearest', and end the chain with od.round_updates().",
    )
    yield from _make_finding(
        "bf16-underflow",
        find_underflowing_leaves(measured, look_ahead),
        "The update of {paths} is under half the gap between neighbouring 16-bit (bfloat16 or "
        "float16) values for most of the weights, so it is rounded away and they never change. "
        "End the chain with od.round_updates(), or keep the weights in float32.",
    )


_MAX_UPDATE_COUNT = 1_000_000


@runtime_checkable
class TrainState(Protocol):
    """The attributes that `describe` reads from Flax's `TrainState` or a similar class."""

    tx: optax.GradientTransformation
    opt_state: optax.OptState
    params: PyTree


def _compute_frozen_fractions(mask: selectors_lib.Mask, axes: stacks_lib.Axes) -> np.ndarray:
    """Returns the fraction of elements that is frozen in each slice."""
    layers_first = np.moveaxis(np.asarray(mask), axes, range(len(axes)))
    return np.ravel(layers_first.mean(tuple(range(len(axes), layers_first.ndim))))


def _build_rows(
    measured: measurement.Measurement, labels: PerLeaf[selectors_lib.Label]
) -> Iterator[report.Row]:
    slices, param_leaves, unit_updates = (
        measured.slices,
        measured.traced.param_leaves,
        measured.unit_updates,
    )
    rates, separable = np.asarray(unit_updates.lr), unit_updates.is_separable
    largest = float(np.nanmax(abs(rates), initial=0.0)) or 1.0
    matrices = {
        annotation.path
        for annotation in measured.traced.update_annotations
        if isinstance(annotation, annotations.Orthogonalized)
    }
    for leaf, (path, axes) in enumerate(zip(param_leaves.paths, slices.axes, strict=True)):
        slice_indices = range(len(slices))[slices.get_range(leaf)]
        shape = stacks_lib.get_layer_shape(param_leaves.spec.shapes[leaf] or (), axes)
        slice_labels = get_slice_labels(labels[leaf], axes, len(slice_indices))
        fractions = _compute_frozen_fractions(measured.frozen_masks[leaf], axes).tolist()
        for i, (slice_index, label, fraction) in enumerate(
            zip(slice_indices, slice_labels, fractions, strict=True)
        ):
            lr, frozen = float(rates[slice_index]), fraction == 1
            decay = (
                float(0.0 - unit_updates.weight[slice_index] / lr)
                if separable[slice_index] and lr
                else None
            )
            yield report.Row(
                path=paths_lib.join_path(path),
                layer=i if axes else None,
                shape=shape,
                label=label,
                lr=0.0 if frozen else lr,
                lr_mult=0.0 if frozen else abs(lr) / largest,
                weight_decay=0.0 if frozen else decay,
                frozen=frozen,
                frozen_size=round(fraction * math.prod(shape)),
                muon=path in matrices and not frozen,
            )


def _build_untrained_rows(
    model: Leaves, trained: Leaves, labels: PerLeaf[selectors_lib.Label]
) -> Iterator[report.Row]:
    """Yields a frozen row for each leaf or slice that is not passed to the optimizer."""
    for path, shape, axes, label in zip(
        model.paths, model.spec.shapes, model.layer_axes, labels, strict=True
    ):
        if path in trained.spec.index or shape is None:
            continue
        axes = axes or selectors_lib.find_varying_axes(label)
        layer_shape, count = (
            stacks_lib.get_layer_shape(shape, axes),
            math.prod(shape[axis] for axis in axes),
        )
        for i, slice_label in enumerate(get_slice_labels(label, axes, count)):
            yield report.Row(
                paths_lib.join_path(path),
                i if axes else None,
                layer_shape,
                slice_label,
                0.0,
                0.0,
                0.0,
                True,
                math.prod(layer_shape),
            )


def _check_not_replicated(param_leaves: Leaves) -> None:
    """Raises ValueError if the parameters are equal copies along their first axis, as for
    `pmap`.
    """
    lengths = {(shape or ())[:1] for shape in param_leaves.spec.shapes}
    if len(lengths) != 1 or lengths == {()}:
        return
    ((count,),) = lengths
    ambiguities = Leaves.from_tree(param_leaves.tree, None).stacking.ambiguities
    is_ambiguous = any(
        0 in ambiguity.axes and all(map(ambiguity.contains, param_leaves.paths))
        for ambiguity in ambiguities
    )
    is_on_all_devices = count > 1 and all(
        isinstance(x, jax.Array) and x.sharding.num_devices == count for x in param_leaves.values
    )
    if not (is_ambiguous or is_on_all_devices):
        return
    sample = min(param_leaves.values, key=lambda x: (x.ndim < 3, x.size))
    if isinstance(sample, jax.ShapeDtypeStruct):
        are_copies = count == jax.local_device_count() > 1
    else:
        are_copies = (is_ambiguous or sample.ndim > 2) and bool((sample[:1] == sample).all())
    if are_copies:
        raise ValueError(
            f"The parameters seem to be {count} copies, as for pmap. Pass one copy of them, and of "
            "any state, as jax.tree.map(lambda x: x[0], params) gives. For an ensemble, pass "
            "stacked={}."
        )


def _read_step_count(state: optax.OptState, param_leaves: Leaves) -> int | None:
    """Returns the step count in `state`, or None if it has none."""
    if state is None:
        return 0
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(state)):
        return None
    return max(
        state_schema.read_step_counts(state_tree.flatten_state(state, param_leaves)),
        default=None,
    )


def _check_step(step: int | None) -> None:
    validation.check_number(step, "step", integer=True, optional=True)
    if step is not None and step > _MAX_UPDATE_COUNT:
        raise ValueError(
            f"{step:,} updates are over describe's budget of {_MAX_UPDATE_COUNT:,}. Pass a "
            "checkpoint's `state`, or set the step of one with od.rescale(step=)."
        )


def _resolve_labels(
    labels: Labels | None, traced: traced_optimizer.TracedOptimizer, model: Leaves
) -> PerLeaf[selectors_lib.Label]:
    if labels is not None:
        return selectors_lib.resolve_labels(labels, model, "labels").values
    try:
        return make_default_labels(traced, model)
    except ValueError:
        return PerLeaf([None] * len(model))


def describe(
    tx: optax.GradientTransformation | NnxOptimizer | TrainState,
    params: PyTree = None,
    *,
    state: optax.OptState | None = None,
    step: int | None = None,
    labels: Labels | None = None,
    stacked: Stacked = None,
    extra_args: Mapping[str, object] | None = None,
    wrt: nnx.Filter | None = None,
) -> report.Report:
    """Measures the learning rate and weight decay that each parameter really gets.

    It runs `tx`, which may be any Optax chain, on a reduced-shape copy of the model whose weights
    and gradients have the size 1. So it shows what happens, not what was meant, and the model may
    be of any size. `finetune`, `lamb` and `muon` compute them analytically instead. Clipping of the
    gradients by their global norm is left out.

    Args:
        tx: The optimizer. An `nnx.Optimizer` also brings its `state` and `wrt`, and a
            `TrainState` its `state` and `params`.
        params: The parameters, or an NNX module. They may be abstract, but then underflow goes
            unchecked. With named shardings, the report also gives the state's size on each device.
        state: A state of `tx`. Its step and overrides are used, and its moments are not.
        step: How often to call `update`, from `state` if there is one, and at most a million
            times. The last update is reported, after all its micro-batches. The default is to
            continue until an update is nonzero, which gets past a warm-up's 0.
        labels: What to group by. The default is depth, as `tx` or else `label_by_depth` counts it.
        stacked: Scanned subtrees, `{pattern: layer axis}`, if `tx` declares none and none
            are found.
        extra_args: Further keywords that `tx.update` needs.
        wrt: An NNX filter for the trainable parameters. The module's other parameters show as
            frozen.

    Returns:
        A report that prints as a table, renders in notebooks, and has `.plot()`. It has a
        `Row` for each array in `rows`, a `Finding` for each problem in `warnings`, and the state's
        size in `state_bytes` and `state_bytes_per_device`.

    Examples:
        >>> params = {"backbone": jnp.ones(2), "head": jnp.ones(2)}
        >>> tx = optax.chain(od.scale_by_layer_mult({"backbone": 0.1}), optax.adam(1e-3))
        >>> report = od.describe(tx, params)
        >>> [round(row.lr_mult, 3) for row in report.rows], [w.code for w in report.warnings]
        ([1.0, 1.0], ['no-effect'])
    """
    if nnx.is_optimizer(tx):
        wrt = tx.wrt if wrt is None and nnx.is_module(params) else wrt
    elif isinstance(tx, TrainState) and params is None:
        params = tx.params
    if nnx.is_optimizer(tx) or isinstance(tx, TrainState):
        tx, state = tx.tx, tx.opt_state if state is None else state
    tx = validation.check_transformation(tx, "tx")
    _check_step(step)
    selectors_lib.check_labels(labels, "labels")
    if params is None:
        raise TypeError("describe needs the parameters, or the module: describe(tx, params).")
    param_leaves = Leaves.from_tree(
        params if nnx.contains_modules(state) else nnx.get_params(params, wrt)
    )
    param_leaves.require_shapes()
    if stacked is None:
        _check_not_replicated(param_leaves)
    all_params = param_leaves.tree if wrt is None else nnx.get_params_including(params, wrt)
    traced = traced_optimizer.TracedOptimizer(tx, param_leaves, extra_args or {})
    stacks = (
        find_declared_stacks(traced.update_annotations, param_leaves)
        if stacked is None
        else stacks_lib.check_stacked(stacked)
    )
    model = Leaves.from_tree(all_params, stacks)
    values, saved = (
        _resolve_labels(labels, traced, model),
        traced_optimizer.read_saved_settings(traced, state),
    )
    slices = build_slice_layout(traced, model, values)
    estimator = measurement.make_estimator(traced, slices, saved, has_state=state is not None)
    measured = measurement.Measurement(
        traced, estimator, saved, None if step is None else max(int(step), 1)
    )

    rows = list(
        _build_rows(measured, PerLeaf(map(model.index_by_path(values).get, param_leaves.paths)))
    )
    findings = list(diagnose(measured, look_ahead=step is None))
    if len(model) > len(param_leaves):
        position = {paths_lib.join_path(path): i for i, path in enumerate(model.paths)}
        rows += _build_untrained_rows(model, param_leaves, values)
        rows.sort(key=lambda row: position[row.path])
        findings += check_depth_renumbering(traced.update_annotations, param_leaves, model)
    before = _read_step_count(state, param_leaves)
    return report.Report(
        rows=rows,
        warnings=findings,
        step=(before or 0) * measured.find_last_call(1) + measured.calls,
        _memory=report.measure_memory(tx, param_leaves, state, measured.frozen_masks),
        _accumulates=traced.has_phases,
        _counts_from_the_start=before is not None,
        _label_header="depth" if labels is None else "label",
        _modules=find_row_modules(model) if any(row.label is None for row in rows) else {},
    )
