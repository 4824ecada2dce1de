"""Determines each layer's update for a unit gradient and weight, analytically or by probing."""

import bisect
import collections
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_discriminative._introspection import annotations, dry_run, state_schema
from optax_discriminative._introspection.state_tree import StateLeaf
from optax_discriminative._jaxpr import traversal
from optax_discriminative._optimizers.base import Optimizer
from optax_discriminative._reporting import estimates, traced_optimizer
from optax_discriminative._states import FinetuneState
from optax_discriminative._tree import context, selectors, stacks
from optax_discriminative._tree.leaves import Leaves
from optax_discriminative._tree.slices import SliceSpec
from optax_discriminative._utils import paths as paths_lib
from optax_discriminative._utils.paths import Path, Shape

# How many calls to wait for a nonzero update, or for an update of several calls to end.
MAX_UPDATE_CALLS = 2_000


class ProbeResult(NamedTuple):
    """The result of one probed update.

    Attributes:
        calls: The call that ends it.
        updates: Each slice's largest update.
        second_moments: For each state with second moments, each slice's largest of those, or 0.
    """

    calls: jax.Array
    updates: jax.Array
    second_moments: list[jax.Array]


class _Carry(NamedTuple):
    """The loop state. `updates` are summed over the calls of one update until it is complete."""

    calls: jax.Array
    is_accumulating: jax.Array
    updates: jax.Array
    weights: list[jax.Array]
    state: list[jax.Array]


def _cast_like(new: jax.Array, old: jax.Array) -> jax.Array:
    return new if new.dtype == old.dtype else new.astype(old.dtype)


def _make_mixed_signs(shape: Shape) -> np.ndarray:
    index = np.arange(math.prod(shape)).reshape(shape)
    return np.where(index % 4 == 1, -1, 1)


def _make_probe_state(
    traced: traced_optimizer.TracedOptimizer,
    weights: list[jax.Array],
    saved: traced_optimizer.SavedSettings,
    selector: estimates.UpdateSelector,
) -> list[jax.Array]:
    seen: collections.Counter[traced_optimizer.StateKey] = collections.Counter()
    state = []
    for state_leaf, x in zip(
        traced.state_leaves,
        traversal.evaluate_deduplicated(traced.init, weights),
        strict=True,
    ):
        key = state_leaf.key
        if seen[key] < len(saved.values.get(key, ())):
            saved_value, is_step_count = (
                saved.values[key][seen[key]],
                saved.is_step_count[key][seen[key]],
            )
            seen[key] += 1
            x = x if saved_value is None or np.shape(saved_value) != np.shape(x) else saved_value
            if is_step_count:
                x = (jnp.where(selector.from_start, 0, x) + selector.skip).astype(
                    jnp.result_type(x)
                )
        state.append(x)
    return state


class ProbeModel:
    """The model with at most `size` elements on each axis, except for each leaf's `full_axes`."""

    def __init__(
        self,
        traced: traced_optimizer.TracedOptimizer,
        slices: estimates.SliceLayout,
        full_axes: Sequence[Collection[int]],
        size: int,
        *,
        mixed_signs: bool,
    ) -> None:
        self._traced, self._slices = traced, slices
        self._slice_specs: dict[Path, tuple[int, tuple[SliceSpec, ...]]] = {}
        self.shapes: list[Shape] = []
        param_leaves = traced.param_leaves
        for path, shape, full in zip(
            param_leaves.paths, param_leaves.spec.shapes, full_axes, strict=True
        ):
            real = shape or ()
            selected = tuple(n if axis in full else min(n, size) for axis, n in enumerate(real))
            slice_specs = [
                SliceSpec(axis, n, ((0, size),))
                for axis, n in enumerate(real)
                if n != selected[axis]
            ]
            self.shapes.append(selected)
            self._slice_specs[path] = len(real), tuple(slice_specs)
        self._signs = _make_mixed_signs if mixed_signs else np.ones
        self.get_traced = functools.cache(self._trace)

    def _trace(self, probe: annotations.Probe) -> traced_optimizer.TracedOptimizer:
        """Traces the optimizer at the reduced shapes."""
        real = self._traced
        shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in self.shapes)
        with context.activate_slices(self._slice_specs):
            return traced_optimizer.TracedOptimizer(
                real.tx,
                Leaves.from_tree(real.param_leaves.unflatten(shapes)),
                real.extra_args,
                probe,
            )

    def _apply_signs(self, values: Sequence[jax.Array]) -> list[jax.Array]:
        signs = functools.cache(lambda shape: self._signs(shape).astype(np.float32))
        return list(
            map(paths_lib.memoize_by_identity(jnp.multiply), values, map(signs, self.shapes))
        )

    def _advance(
        self, traced: traced_optimizer.TracedOptimizer, gradients: list[jax.Array], carry: _Carry
    ) -> _Carry:
        weights, is_accumulating = carry.weights, carry.is_accumulating
        results = traversal.evaluate_deduplicated(
            traced.update, [*gradients, *weights, *carry.state]
        )
        updates, state = results[: len(weights)], results[len(weights) :]
        slice_updates = self._slices.concatenate_shared(self._apply_signs(updates))
        total_updates = jnp.where(is_accumulating, carry.updates, 0) + slice_updates
        state = list(map(paths_lib.memoize_by_identity(_cast_like), state, carry.state))
        if traced.stores_weights:
            weights = list(map(paths_lib.memoize_by_identity(jnp.add), weights, updates))
        if traced.has_phases:
            phases = [
                x
                for state_leaf, x in zip(traced.state_leaves, state, strict=True)
                if state_schema.is_phase(state_leaf)
            ]
            is_accumulating = functools.reduce(jnp.logical_or, [jnp.any(x != 0) for x in phases])
        return _Carry(carry.calls + 1, is_accumulating, total_updates, weights, state)

    def _get_second_moments(
        self, state_leaves: list[StateLeaf], state: list[jax.Array]
    ) -> list[jax.Array]:
        by_state: dict[Path, list[jax.Array]] = {}
        zeros = list(map(functools.cache(jnp.zeros), self.shapes))
        for state_leaf, x in zip(state_leaves, state, strict=True):
            if (
                state_leaf.field
                == state_schema.get_state_schema(state_leaf.state_type).second_moment
                and state_leaf.param_index is not None
            ):
                selected = by_state.setdefault(state_leaf.state_path, zeros.copy())
                if x.shape == self.shapes[state_leaf.param_index]:
                    selected[state_leaf.param_index] = x
        return [abs(self._slices.concatenate_shared(selected)) for selected in by_state.values()]

    def run_update(
        self,
        magnitudes: jax.Array,
        saved: traced_optimizer.SavedSettings,
        selector: estimates.UpdateSelector,
        probe: annotations.Probe,
    ) -> ProbeResult:
        """Runs an update on gradients and weights of the two `magnitudes`. It must be traced."""
        traced = self.get_traced(probe)
        gradients, weights = (self._apply_signs([size] * len(self.shapes)) for size in magnitudes)

        def should_continue(carry: _Carry) -> jax.Array:
            return carry.calls < selector.calls + jnp.where(
                carry.is_accumulating, MAX_UPDATE_CALLS, 0
            )

        state = _make_probe_state(traced, weights, saved, selector)
        first = _Carry(jnp.int32(0), jnp.bool_(False), jnp.zeros(len(self._slices)), weights, state)
        last = traversal.run_deduplicated_loop(
            should_continue, functools.partial(self._advance, traced, gradients), first
        )
        return ProbeResult(
            last.calls, last.updates, self._get_second_moments(traced.state_leaves, last.state)
        )


_LARGER_SIZE, _MAX_ELEMENT_COUNT = 3, 2**21
# The sizes of the dummy values. The update is read at 1, or below if it is clipped there.
# The two largest give a probe model the norms of a real model.
_SCALES = 4.0 ** np.array([10, 9, *range(0, -10, -1)], np.float32)
_LARGEST, _UNIT, _SMALLEST = 0, 2, -1
# The gradient and the weight of each experiment, in the order of `UnitUpdates`.
_EXPERIMENTS = _SCALES[:, None, None] * np.array([[1, 0], [0, 1], [1, 1]], np.float32)
_TOLERANCE = 1e-3
# A component of an update that is this much smaller than the largest changes no figure in a report.
_NEGLIGIBLE = 1e-5
# An update that is a difference of weights near 1 is no more exact than this.
_NOISE = 2.0**-22
_SHAPE_DEPENDENCE = "the arrays' shapes"


def _list_reduction_sizes(shapes: Iterable[Shape]) -> set[float]:
    """Returns the element counts that a mean over an array of one of `shapes` may divide by."""
    axis_subsets = (itertools.combinations(s, n) for s in set(shapes) for n in range(len(s) + 1))
    return {0.0, *map(math.prod, itertools.chain.from_iterable(axis_subsets))}


def _find_constant_axes(traced: traced_optimizer.TracedOptimizer) -> dict[Path, stacks.Axes]:
    """Returns the axis of each leaf along which a constant array of the optimizer may vary."""
    lines = {
        x.shape
        for x in traversal.find_constants(traced.update)
        if len(selectors.find_varying_axes(x)) == 1
    }
    return {
        path: (int(np.argmax(line)),)
        for path, shape in traced.param_leaves.index_by_path(
            traced.param_leaves.spec.shapes
        ).items()
        for line in sorted(lines)
        if shape and len(shape) == len(line) and shape[np.argmax(line)] == max(line)
    }


class ProbingEstimator:
    """A `RateEstimator` that runs any optimizer on two probe models."""

    def __init__(
        self,
        traced: traced_optimizer.TracedOptimizer,
        slices: estimates.SliceLayout,
        saved: traced_optimizer.SavedSettings,
        has_state: bool,
    ) -> None:
        self._traced, self._saved = traced, saved
        self._compiled = functools.cache(
            lambda probe: jax.jit(functools.partial(self._run_experiments, probe))
        )
        self._compiled_scale = jax.jit(self._select_scale)
        self._compiled_read = jax.jit(self._normalize_updates)
        self._default_probe = annotations.Probe()
        self._probe_models: list[ProbeModel] = []
        declared_axes = dict(zip(traced.param_leaves.paths, slices.axes, strict=True))
        sliced_axes = {path: selected for path, selected in declared_axes.items() if selected}
        self.causes = self._build_probe_models(sliced_axes)
        if not self._probe_models:  # It may contain an array with a factor for each slice.
            self.causes = self._build_probe_models(_find_constant_axes(traced) | sliced_axes)
        if not self._probe_models:
            self.slices = slices
        self.causes |= dict.fromkeys(
            traced_optimizer.find_leaves_under_update_norm(traced), "a norm of the updates"
        )
        if has_state:
            self.causes |= {
                path: f"the moments in {name}" for path, name in saved.opaque_states.items()
            }

    def _build_probe_models(self, axes: Mapping[Path, stacks.Axes]) -> dict[Path, str]:
        """Builds the probe models if the optimizer runs on them, and returns the `causes`."""
        traced, param_leaves = self._traced, self._traced.param_leaves
        self.slices = estimates.SliceLayout(param_leaves, axes)
        if any(map(callable, traced.extra_args.values())):
            return dict.fromkeys(param_leaves.paths, "a function in `extra_args`")
        pairs = zip(self.slices.axes, traced.frozen_masks, strict=True)
        full = [{*selected, *selectors.find_varying_axes(mask)} for selected, mask in pairs]
        shapes = [shape or () for shape in param_leaves.spec.shapes]
        smaller, larger = self._make_probe_model_pair(shapes, full)
        if sum(map(math.prod, larger.shapes)) > _MAX_ELEMENT_COUNT:
            return dict.fromkeys(param_leaves.paths, "masks that are too large to probe")
        try:
            smaller.get_traced(self._default_probe)
            numbers = larger.get_traced(self._default_probe).find_float_constants()
        except dry_run.INCOMPATIBILITY_ERRORS:
            return dict.fromkeys(param_leaves.paths, _SHAPE_DEPENDENCE)
        self._probe_models = [smaller, larger]
        # Python code that looks at a shape, as a mask may, leaves other constants in the update.
        sizes = _list_reduction_sizes([*shapes, *larger.shapes])
        rows = zip(param_leaves.paths, traced.find_float_constants(), numbers, strict=True)
        return {path: _SHAPE_DEPENDENCE for path, real, small in rows if (real ^ small) - sizes}

    def _make_probe_model_pair(
        self, shapes: Sequence[Shape], full: Sequence[Collection[int]]
    ) -> tuple[ProbeModel, ProbeModel]:
        pairs = zip(shapes, full, strict=True)
        lengths = [
            n for shape, selected in pairs for axis, n in enumerate(shape) if axis not in selected
        ]
        size = min(max([2, *lengths]), _LARGER_SIZE)
        make = functools.partial(ProbeModel, self._traced, self.slices, full)
        return make(size - 1, mixed_signs=False), make(size, mixed_signs=True)

    def _run_experiments(
        self, probe: annotations.Probe, selector: estimates.UpdateSelector
    ) -> list[ProbeResult]:
        """Runs every experiment on each probe model.

        A probe that alters an update needs only one.
        """
        probe_results = []
        for probe_model in (
            self._probe_models if probe is self._default_probe else self._probe_models[:1]
        ):
            run = functools.partial(
                probe_model.run_update, saved=self._saved, selector=selector, probe=probe
            )
            batched = jax.vmap(run)(_EXPERIMENTS.reshape(-1, 2))
            probe_results.append(jax.tree.map(lambda x: x.reshape(-1, 3, *x.shape[1:]), batched))
        return probe_results

    def _get_results(
        self, selector: estimates.UpdateSelector, probe: annotations.Probe | None = None
    ) -> list[ProbeResult]:
        return self._compiled(probe or self._default_probe)(jax.tree.map(np.asarray, selector))

    def _select_scale(self, smaller: jax.Array, larger: jax.Array) -> jax.Array:
        """Returns, for each slice, the index of the scale at which its updates are valid, or -1."""
        smaller, larger = (updates / _SCALES[:, None, None] for updates in (smaller, larger))
        negligible = _NEGLIGIBLE * abs(larger).max(1, keepdims=True)
        tolerance = _TOLERANCE * abs(larger) + negligible + _NOISE * self._traced.stores_weights
        are_close = abs(smaller - larger) <= tolerance
        ignores_size = are_close[_UNIT].all(0) & are_close[_LARGEST, 0]
        is_as_smallest = abs(larger - larger[_SMALLEST]) <= tolerance
        is_linear = (are_close & is_as_smallest).all(1).at[:_UNIT].set(False)
        # Clipping leaves small gradients as they are, and gives all large ones the same update.
        largest, next_largest = larger[:_UNIT, 0] * _SCALES[:_UNIT, None]
        is_capped = jnp.isclose(largest, next_largest, _TOLERANCE, 0)
        is_clipped = is_capped & is_linear[_SMALLEST - 1] & ~self._has_second_moments
        return jnp.where(ignores_size, _UNIT, jnp.where(is_clipped, jnp.argmax(is_linear, 0), -1))

    @functools.cached_property
    def _has_second_moments(self) -> np.ndarray:
        """Whether each slice has second moments, whose epsilon makes small updates look linear."""
        selected = [
            e.param_index
            for e in self._traced.state_leaves
            if e.field in state_schema.SECOND_MOMENTS
        ]
        paths = self._traced.param_leaves.paths
        return self.slices.make_mask(
            paths if None in selected else (paths[i or 0] for i in selected)
        )

    def _normalize_updates(self, updates: jax.Array, scale: jax.Array) -> estimates.UnitUpdates:
        per_unit = jnp.take_along_axis(updates / _SCALES[:, None, None], scale[None, None], 0)[0]
        gradient, weight, both = jnp.where((scale >= 0) & jnp.isfinite(per_unit), per_unit, jnp.nan)
        is_noise = abs(weight) < _NOISE * self._traced.stores_weights
        return estimates.UnitUpdates(gradient, jnp.where(is_noise, 0, weight), both)

    def estimate(
        self, selector: estimates.UpdateSelector, probe: annotations.Probe | None = None
    ) -> tuple[int | jax.Array, estimates.UnitUpdates]:
        if not self._probe_models:
            return selector.calls, estimates.UnitUpdates(*jnp.full((3, len(self.slices)), jnp.nan))
        smaller, larger = self._get_results(selector)
        scale = self._compiled_scale(smaller.updates, larger.updates)
        shown = smaller if probe is None else self._get_results(selector, probe)[0]
        return smaller.calls[_UNIT, 0], self._compiled_read(shown.updates, scale)

    def get_raw_updates(
        self, selector: estimates.UpdateSelector, probe: annotations.Probe
    ) -> np.ndarray:
        """Returns each slice's update for a unit gradient and weight, even if it is not
        measurable.
        """
        probe_results = self._get_results(selector, probe)
        return np.asarray(
            probe_results[0].updates[_UNIT, 2] if probe_results else np.zeros(len(self.slices))
        )

    def get_squared_gradients(self, selector: estimates.UpdateSelector) -> list[np.ndarray]:
        """Returns each state's second moments for a gradient that is too small to be clipped."""
        probe_results = self._get_results(selector)
        return [
            np.asarray(x[_SMALLEST, 0])
            for x in (probe_results[0].second_moments if probe_results else ())
        ]


class AnalyticEstimator:
    """A `RateEstimator` for one of this package's optimizers, outside any chain."""

    def __init__(
        self,
        optimizer: Optimizer,
        traced: traced_optimizer.TracedOptimizer,
        slices: estimates.SliceLayout,
        saved: traced_optimizer.SavedSettings,
    ) -> None:
        self.slices = slices
        self.causes: dict[Path, str] = {}
        self._optimizer, self._leaves = (
            optimizer,
            Leaves.from_tree(traced.weights, optimizer.config.freeze_spec.stacks),
        )
        self._is_trainable = slices.concatenate(
            ~np.asarray(mask, bool) for mask in traced.frozen_masks
        )
        self._factors: tuple[estimates.Vector, estimates.Vector] | None = None
        selected = {
            field: value
            for (state_type, field, _), (value, *_) in saved.values.items()
            if state_type is FinetuneState and value is not None
        }
        self._state = optimizer.wrap_state(())._replace(**selected)

    def _evaluate_multipliers(self, count: jax.Array) -> tuple[estimates.Vector, estimates.Vector]:
        """Returns the learning rate multipliers and the weight decay multipliers at `count`."""
        window_multipliers = self._optimizer.config.window_multipliers
        m, k = (
            self._optimizer.config.lr_multipliers * window_multipliers,
            self._optimizer.rule.wd_multipliers * window_multipliers,
        )
        if self._factors is None or (m * k).is_scheduled:
            step, decay = (self.slices.concatenate(x.evaluate(self._leaves, count)) for x in (m, k))
            self._factors = self._is_trainable * step, self._is_trainable * decay
        return self._factors

    def estimate(self, selector: estimates.UpdateSelector) -> tuple[int, estimates.UnitUpdates]:
        optimizer, state = self._optimizer, self._state
        micro_batch_count = int(optimizer.config.micro_batch_count)
        before = (selector.calls - 1) // micro_batch_count
        count = jnp.asarray(
            (0 if selector.from_start else state.count) + selector.skip + before, jnp.int32
        )
        lr, wd = optimizer.evaluate_schedules(state._replace(count=count))
        m, k = self._evaluate_multipliers(count)
        rate = jnp.asarray(lr * state.lr_scale, jnp.float32)
        assert optimizer.rule.compute_unit_updates is not None
        updates = optimizer.rule.compute_unit_updates(
            rate * m, rate * jnp.asarray(wd, jnp.float32) * k
        )
        return (before + 1) * micro_batch_count, estimates.UnitUpdates(*updates)


_LINEAR_SEARCH_UPDATE_COUNT = 4
# A slice with a zero update at all of these step counts is considered frozen.
_STEP_COUNTS = (0, *(4**k for k in range(16)))


def make_estimator(
    traced: traced_optimizer.TracedOptimizer,
    slices: estimates.SliceLayout,
    saved: traced_optimizer.SavedSettings,
    has_state: bool,
) -> estimates.RateEstimator:
    optimizer = Optimizer.from_transformation(traced.tx)
    if optimizer is not None and optimizer.rule.compute_unit_updates is not None:
        return AnalyticEstimator(optimizer, traced, slices, saved)
    return ProbingEstimator(traced, slices, saved, has_state)


class Measurement:
    """The unit updates of the update that `describe` reports.

    Attributes:
        traced: The optimizer.
        estimator: The source of the unit updates.
        slices: The layout of the unit updates.
        calls: How many calls of `update` it takes to finish that update.
        unit_updates: The unit updates.
        frozen_masks: Where each leaf is never updated.
    """

    def __init__(
        self,
        traced: traced_optimizer.TracedOptimizer,
        estimator: estimates.RateEstimator,
        saved: traced_optimizer.SavedSettings,
        step: int | None,
    ) -> None:
        self.traced, self.estimator, self.slices = traced, estimator, estimator.slices
        self._estimate = functools.cache(self._estimate_on_host)
        self._is_unmeasurable = self.slices.make_mask(estimator.causes)
        self.calls = self.find_last_call(step or self._find_first_nonzero_update())
        self.unit_updates = self.measure(estimates.UpdateSelector(self.calls))
        self.frozen_masks = self._find_frozen_masks(saved)

    def _estimate_on_host(
        self, selector: estimates.UpdateSelector
    ) -> tuple[int, estimates.UnitUpdates]:
        calls, unit_updates = self.estimator.estimate(selector)
        return int(calls), estimates.UnitUpdates(*(np.asarray(x, float) for x in unit_updates))

    def measure(self, selector: estimates.UpdateSelector) -> estimates.UnitUpdates:
        updates = self._estimate(selector)[1]
        return estimates.UnitUpdates(*(np.where(self._is_unmeasurable, np.nan, x) for x in updates))

    def find_last_call(self, call: int) -> int:
        """Returns the last call of the update that `call` belongs to."""
        return self._estimate(estimates.UpdateSelector(call))[0]

    def _find_first_nonzero_update(self) -> int:
        def is_updated(call: int) -> bool:
            return not self._estimate(estimates.UpdateSelector(call))[
                1
            ].is_zero_update.all() or not len(self.slices)

        call = 1
        for _ in range(_LINEAR_SEARCH_UPDATE_COUNT):
            if is_updated(call):
                return call
            call = self.find_last_call(call) + 1
        low = high = call
        while not is_updated(high):
            if high >= MAX_UPDATE_CALLS:
                return 1
            low, high = high + 1, min(2 * high, MAX_UPDATE_CALLS)
        return low + bisect.bisect_left(range(low, high), True, key=is_updated)

    def _find_frozen_masks(self, saved: traced_optimizer.SavedSettings) -> list[selectors.Mask]:
        """Returns the frozen masks.

        A zero update is frozen if so declared, or if it is always zero.
        """
        slices, declared = self.slices, self.traced.frozen_masks
        is_declared = slices.concatenate(~np.asarray(mask, bool) for mask in declared) == 0
        # Windows and schedules may open between any two step counts, and an opaque state too.
        scheduled = [
            m.path
            for m in self.traced.update_annotations
            if isinstance(m, annotations.Scaled) and m.is_scheduled
        ]
        is_always_zero = self.unit_updates.is_zero_update & ~is_declared
        is_always_zero &= ~slices.make_mask([*scheduled, *saved.opaque_states])
        for count in _STEP_COUNTS:
            if is_always_zero.any():
                is_always_zero &= self.measure(
                    estimates.UpdateSelector(skip=count, from_start=True)
                ).is_zero_update
        # What is chained after a `with_frozen` may still update it.
        is_updated = (
            is_declared
            & ~self.unit_updates.is_zero_update
            & ~np.isnan(np.asarray(self.unit_updates.both))
        )
        return [
            mask & ~slices.broadcast_to_leaf(i, is_updated)
            | slices.broadcast_to_leaf(i, is_always_zero)
            for i, mask in enumerate(declared)
        ]
