"""`migrate_state`, which also keeps zero or stale Adam moments from overshooting under an old
count.
"""

import collections
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_discriminative import _states
from optax_discriminative._introspection import state_schema, state_tree
from optax_discriminative._introspection.state_tree import StateLeaf
from optax_discriminative._migration import matching, rescale
from optax_discriminative._migration import target as target_lib
from optax_discriminative._optimizers import layer_adaptation
from optax_discriminative._states import AdamState, ZeroStartState
from optax_discriminative._transforms import adam as adam_lib
from optax_discriminative._tree import patterns as patterns_lib
from optax_discriminative._tree import selectors, slices, stacks
from optax_discriminative._tree.leaves import Leaves
from optax_discriminative._tree.slices import SliceSpec
from optax_discriminative._utils import nnx, numerics, sharding, validation
from optax_discriminative._utils import paths as paths_lib
from optax_discriminative._utils.paths import Path, PyTree

# After 3 / (1 - b2) steps of ramp, with b2 = 0.999, no update is over 1.03 times the learning rate.
_RAMP_STEPS = 3000
# With no gradient, |mu| / sqrt(nu) falls by about b1 a step. It counts as stale after this many.
_STALE_STEPS = 87
_DEFAULT_B1 = 0.9
# Fewer elements than this can all be as small by chance, so they must be stale twice as long.
# Zero elements, such as those of a stack's frozen layers, do not count.
_MIN_ELEMENTS = 4
_ENTIRE_LEAF: stacks.Axes = ()


class History(NamedTuple):
    """What is known of the run so far.

    Attributes:
        had_masks: Whether its optimizer could freeze anything.
        same_layout: Whether its state is laid out like the new one.
        step: How many updates it has taken.
    """

    had_masks: bool
    same_layout: bool
    step: int


def map_adams(function: Callable[[AdamState], AdamState], state: PyTree) -> PyTree:
    root = state_tree.parse_state_tree(state)
    adams = [state_node for state_node in root.iter_states() if state_node.state_type is AdamState]
    return root.replace_nodes({adam: function(adam.value) for adam in adams})


@functools.partial(jax.jit, static_argnames="divisions")
def _find_stale_slices(
    mu: jax.Array | None,
    nu: jax.Array,
    frozen: selectors.Mask,
    stale: float,
    divisions: tuple[stacks.Axes, ...],
) -> jax.Array:
    """Returns the slices that have long had a zero gradient, unless `frozen`.

    Without `mu`, those that always had.

    Each of the `divisions` names the axes along which the leaf is sliced.
    """
    stale_mask = jnp.zeros((1,) * nu.ndim, bool)
    for axes in divisions:
        within_a_slice = tuple(axis for axis in range(nu.ndim) if axis not in axes)
        is_stale = nu == 0
        if mu is not None:
            is_few = jnp.count_nonzero(nu, within_a_slice, keepdims=True) < _MIN_ELEMENTS
            limit = jnp.where(is_few, stale**2, stale) * jnp.sqrt(
                abs(numerics.promote_to_float32(nu))
            )
            is_stale |= abs(numerics.promote_to_float32(mu)).astype(limit.dtype) < limit
        stale_mask |= jnp.all(is_stale, within_a_slice, keepdims=True)
    return stale_mask & jnp.logical_not(frozen)


@dataclasses.dataclass(frozen=True)
class _Moments:
    """One parameter's moments in an optimizer like Adam, whose count has begun."""

    mu: StateLeaf | None
    nu: StateLeaf
    optimizer_info: target_lib.OptimizerInfo

    @property
    def layers(self) -> list[stacks.Axes]:
        """The entire leaf, and its layers if it is a stack."""
        axes = self.optimizer_info.axes.get(self.nu.path)
        return [_ENTIRE_LEAF] if axes is None else [_ENTIRE_LEAF, axes]

    @property
    def rows(self) -> list[stacks.Axes]:
        return [(axis,) for axis in range(self.nu.value.ndim)]

    @property
    def elements(self) -> list[stacks.Axes]:
        return [tuple(range(self.nu.value.ndim))]

    def _find_mask(self, mu: jax.Array | None, divisions: list[stacks.Axes]) -> jax.Array | None:
        frozen = slices.slice_broadcastable(
            self.optimizer_info.frozen.get(self.nu.path, False), self.nu.slice_specs
        )
        b1 = (
            _DEFAULT_B1
            if self.optimizer_info.b1 is None
            else min(self.optimizer_info.b1, _DEFAULT_B1)
        )
        stale_mask = _find_stale_slices(
            mu, sharding.move_to_device(self.nu.value), frozen, b1**_STALE_STEPS, tuple(divisions)
        )
        return (
            stale_mask if self.nu.value.size and sharding.read_scalar(jnp.any(stale_mask)) else None
        )

    def find_zero(self, divisions: list[stacks.Axes]) -> jax.Array | None:
        return self._find_mask(None, divisions)

    def find_zero_or_stale(self, divisions: list[stacks.Axes]) -> jax.Array | None:
        return self._find_mask(
            None if self.mu is None else sharding.move_to_device(self.mu.value), divisions
        )


def find_zero_layers(
    state_leaf: StateLeaf, optimizer_info: target_lib.OptimizerInfo
) -> jax.Array | None:
    """Returns a mask of the trainable layers in which `state_leaf` is all 0, or None if there
    are none.
    """
    moments = _Moments(None, state_leaf, optimizer_info)
    return moments.find_zero(moments.layers)


def _iter_moments(
    state: PyTree, params: Leaves, optimizer_info: target_lib.OptimizerInfo
) -> Iterator[_Moments]:
    state_leaves = [
        state_leaf
        for state_leaf in state_tree.flatten_state(state, params)
        if not paths_lib.is_masked(state_leaf.value)
    ]
    by_key = {
        (state_leaf.state_path, state_leaf.field, state_leaf.path): state_leaf
        for state_leaf in state_leaves
    }
    begun = {
        state_leaf.state_path
        for state_leaf in state_leaves
        if state_schema.is_age(state_leaf) and sharding.read_scalar(state_leaf.value)
    }
    for state_leaf in state_leaves:
        schema = state_schema.get_state_schema(state_leaf.state_type)
        is_second_moment = state_leaf.field == schema.second_moment and state_leaf.has_param_shape(
            params
        )
        if (
            is_second_moment
            and state_leaf.state_path in begun
            and state_leaf.path not in optimizer_info.ignored
        ):
            mu = by_key.get((state_leaf.state_path, schema.first_moment or "", state_leaf.path))
            yield _Moments(mu, state_leaf, optimizer_info)


def _find_restart_mask(moments: _Moments, history: History) -> jax.Array | None:
    """Returns the mask of the elements in which this package's Adam restarts, if any."""
    if history.had_masks:
        return moments.find_zero_or_stale(moments.layers + moments.rows + moments.elements)
    stale_mask = moments.find_zero_or_stale(moments.layers)
    if stale_mask is None and not history.same_layout:
        return moments.find_zero(moments.rows)
    return stale_mask


def _find_overshoot_mask(moments: _Moments, history: History) -> selectors.Mask:
    """Returns where another optimizer's updates may overshoot: in some layers of a leaf, or in
    the leaf.
    """
    stale_mask = moments.find_zero_or_stale(moments.layers)
    if stale_mask is not None:
        layers = sharding.fetch_to_host(stale_mask)
        return True if layers.all() else _unslice_mask(layers, moments.nu.slice_specs)
    return history.had_masks and moments.find_zero(moments.rows) is not None


def restart_stale_moments(
    state: PyTree, params: Leaves, optimizer_info: target_lib.OptimizerInfo, history: History
) -> PyTree:
    """Restarts this package's Adam where its moments are stale, and warns where another optimizer's
    are.

    Rare tokens leave rows with zero gradients in any run. So rows count only if the old optimizer
    had masks, or for this package's Adam, if the optimizer has changed and they are entirely zero.
    """
    restart_masks: dict[Path, jax.Array] = {}
    overshoot_masks: dict[Path, selectors.Mask] = {}
    for moments in _iter_moments(state, params, optimizer_info):
        if moments.nu.wrapper is AdamState:
            if (stale_mask := _find_restart_mask(moments, history)) is not None:
                restart_masks[moments.nu.path] = stale_mask
        elif (mask := _find_overshoot_mask(moments, history)) is not False:
            overshoot_masks[moments.nu.path] = mask
    if restart_masks:
        _logger.warning(
            "migrate_state: restarts Adam where it has long had no gradient, in all or part of %s",
            paths_lib.format_paths(restart_masks),
        )
    if overshoot_masks:
        _warn_of_overshoot(overshoot_masks, params, history.step)
    return map_adams(lambda adam: adam_lib.restart_moments(adam, restart_masks), state)


def _unslice_mask(mask: bool | np.ndarray, slice_specs: tuple[SliceSpec, ...]) -> bool | np.ndarray:
    """Converts a mask over the kept slices to one over all slices."""
    for slice_spec in reversed(slice_specs):
        if isinstance(mask, np.ndarray) and mask.shape[slice_spec.axis] == len(slice_spec.kept):
            full = np.zeros(
                slices.resize_axis(mask.shape, slice_spec.axis, slice_spec.length), bool
            )
            full[(slice(None),) * slice_spec.axis + (slice_spec.kept,)] = mask
            mask = full
    return mask


def _warn_of_overshoot(stale_masks: dict[Path, selectors.Mask], params: Leaves, step: int) -> None:
    full_paths = {path for path, mask in stale_masks.items() if mask is True}
    patterns = [
        patterns_lib.make_pattern(root)
        for root in paths_lib.find_largest_subtrees(sorted(full_paths), params.paths)
    ]
    stacked = {}
    for path, mask in stale_masks.items():
        if isinstance(mask, np.ndarray):
            stacked[patterns_lib.make_pattern(path)] = int(np.argmax(mask.shape))
            patterns += [
                patterns_lib.make_pattern((*path, str(layer))) for layer in np.flatnonzero(mask)
            ]
    windows = dict.fromkeys(patterns, (step, None))
    declared = f", stacked={stacked!r}" if stacked else ""
    validation.warn_user(
        f"{paths_lib.format_paths(stale_masks)} have zero or stale moments under an old step "
        "count, so their updates can overshoot to as much as 6.6 times the learning rate. "
        "od.finetune and od.lamb avoid that. With this optimizer, chain the following after it, "
        f"and migrate to that chain:\n    od.train_between({windows!r}, "
        f"warmup_steps={_RAMP_STEPS}{declared})"
    )


def _has_some_zero_layers(
    state_leaf: StateLeaf, params: Leaves, optimizer_info: target_lib.OptimizerInfo
) -> bool:
    if not (
        state_leaf.has_param_shape(params)
        and state_leaf.is_in(*state_schema.FREEZING)
        and state_leaf.path in optimizer_info.axes
    ):
        return False
    return find_zero_layers(state_leaf, optimizer_info) is not None and bool(
        np.any(state_leaf.value != 0)
    )


def check_no_partial_reinitialization(
    state_leaves: list[StateLeaf],
    copied: list[int],
    reinitialized: list[StateLeaf],
    params: Leaves,
    optimizer_info: target_lib.OptimizerInfo,
) -> None:
    """Raises ValueError if a state with an unknown schema would be reinitialized for only some
    parameters.
    """
    copied_paths = {state_leaves[index].state_path for index in copied}
    reinitialized_keys = {(state_leaf.state_path, state_leaf.key) for state_leaf in reinitialized}
    ambiguous: dict[type, list[StateLeaf]] = {}
    for state_leaf in state_leaves:
        if (
            state_leaf.state_type is None
            or state_leaf.param_index is None
            or state_schema.get_state_schema(state_leaf.state_type).is_complete
        ):
            continue
        is_reinitialized = (state_leaf.state_path, state_leaf.key) in reinitialized_keys
        if state_leaf.state_path in copied_paths and (
            is_reinitialized or _has_some_zero_layers(state_leaf, params, optimizer_info)
        ):
            ambiguous.setdefault(state_leaf.state_type, []).append(state_leaf)
    for state_type, state_type_leaves in ambiguous.items():
        raise ValueError(
            f"migrate_state does not know how the fields of {state_type.__name__} depend on "
            "each other. They would be reinitialized for "
            f"{paths_lib.format_paths(e.path for e in state_type_leaves)} while the rest "
            "continues, and those could get updates that are too large, or zero. Start from "
            "new_tx.init(params), with its schedules shifted to the present step."
        )


def check_accumulation_complete(
    state_leaves: list[StateLeaf],
    reinitialized: list[StateLeaf],
    params: Leaves,
    optimizer_info: target_lib.OptimizerInfo,
) -> None:
    """Raises ValueError if parameters are unfrozen partway through gradient accumulation."""
    micro_step = state_schema.find_micro_step(state_leaves)
    if micro_step is None or not sharding.read_scalar(micro_step.value):
        return
    reinitialized_keys = {(state_leaf.state_path, state_leaf.key) for state_leaf in reinitialized}
    missed = [
        state_leaf.path
        for state_leaf in state_leaves
        if state_leaf.state_path == micro_step.state_path and state_leaf.has_param_shape(params)
        if (state_leaf.state_path, state_leaf.key) in reinitialized_keys
        or _has_some_zero_layers(state_leaf, params, optimizer_info)
    ]
    if missed:
        raise ValueError(
            "`old_state` has an incomplete accumulation, and all or some layers of "
            f"{paths_lib.format_paths(missed)} have missed its first micro-batches, so their mean "
            "gradient would be too small. Finish that update with the old optimizer, as with "
            "flush=True, and migrate then."
        )


_logger = logging.getLogger("optax_discriminative")


def _log_leaves(action: str, state_leaves: list[StateLeaf]) -> None:
    paths_by_name = collections.defaultdict(list)
    for state_leaf in state_leaves:
        paths_by_name[state_leaf.name].append(state_leaf.path)
    for name, paths in paths_by_name.items():
        listed = f" for {paths_lib.format_paths(paths)}" if any(paths) else ""
        _logger.warning("migrate_state: %s: %s%s", action, name, listed)


def _has_single_package_adam(state_leaves: list[StateLeaf]) -> bool:
    ages = [
        state_leaf
        for state_leaf in state_leaves
        if state_leaf.state_type is _states.AdamMoments and state_schema.is_age(state_leaf)
    ]
    return len(ages) == 1 and ages[0].wrapper is AdamState


def _get_frozen_mask(
    state_leaf: StateLeaf, params: Leaves, optimizer_info: target_lib.OptimizerInfo
) -> selectors.Mask:
    """Returns the slices of `state_leaf` that the new optimizer stores although it freezes them.

    A copy or an average of their weights would be wrong as zeros, so those are left alone.
    """
    if (
        state_leaf.has_param_shape(params)
        and state_leaf.is_in(*state_schema.FREEZING)
        and not state_schema.stores_weights(state_leaf)
    ):
        return optimizer_info.frozen.get(state_leaf.path, False)
    return False


def _has_nonzero_values(old: StateLeaf, frozen: selectors.Mask) -> bool:
    mask = slices.slice_broadcastable(frozen, old.slice_specs)
    return mask is not False and bool(
        sharding.read_scalar(jnp.any((sharding.move_to_device(old.value) != 0) & mask))
    )


def _apply_plan(
    plan: matching.MigrationPlan,
    target: target_lib.TargetState,
    params: Leaves,
    optimizer_info: target_lib.OptimizerInfo,
) -> PyTree:
    """Builds the state from `plan`.

    A leaf that proves incompatible is added to `plan.reinitialized`.
    """
    # Newly frozen slices lose their state, as frozen leaves and the compact layout do.
    for index, old in list(plan.copied.items()):
        if _has_nonzero_values(
            old, _get_frozen_mask(target.state_leaves[index], params, optimizer_info)
        ):
            plan.resliced[index] = plan.copied.pop(index)

    state = target.build(plan.copied, plan.values)
    state_leaves = state_tree.flatten_state(state, params)
    leaves = [state_leaf.value for state_leaf in state_leaves]
    for index, old in plan.resliced.items():
        new = state_leaves[index]
        param_shape = params.spec.shapes[old.param_index or 0] or ()
        resliced = target_lib.reslice_array(
            old, new, param_shape, _get_frozen_mask(new, params, optimizer_info)
        )
        if resliced is None:
            plan.reinitialized.append(new)
        else:
            leaves[index] = resliced
    return state_tree.replace_leaves(state, leaves)


def _migrate_zero_starts(
    old_state: PyTree, state: PyTree, reinitialized: list[StateLeaf]
) -> PyTree:
    """Copies the zero-start flags of the layers whose moments are preserved."""
    root, state_type = state_tree.parse_state_tree(state), ZeroStartState
    old = [
        state_node.value
        for state_node in state_tree.parse_state_tree(old_state).iter_states()
        if state_node.state_type is state_type
    ]
    restarted = {
        state_leaf.path
        for state_leaf in reinitialized
        if state_leaf.state_type is _states.AdamMoments
    }
    new = [state_node for state_node in root.iter_states() if state_node.state_type is state_type]
    return root.replace_nodes(
        {
            state_node: layer_adaptation.migrate_zero_flags(old, state_node.value, restarted)
            for state_node in new
        }
    )


def _summarize_history(old: list[StateLeaf], new: list[StateLeaf], step: int | None) -> History:
    return History(
        had_masks=any(state_leaf.is_in(*state_schema.FREEZING) for state_leaf in old),
        same_layout=[(e.state_path, e.key) for e in old] == [(e.state_path, e.key) for e in new],
        step=max(state_schema.read_step_counts(old), default=0) if step is None else step,
    )


def migrate_state(
    old_state: optax.OptState,
    new_tx: optax.GradientTransformation,
    params: PyTree,
    *,
    step: int | None = None,
) -> optax.OptState:
    """Returns a state for `new_tx` that keeps all it can of `old_state`.

    Use it to freeze or unfreeze parameters on resume, to add a transformation, to move from
    `optax.adamw` to `finetune`, or after resizing a head.

    An array is copied if the new state has one of the same class, field and parameter, whatever
    the wrappers. That of `optax.trace` or `optax.ema` must also keep its position in its chain. The
    step count and what `rescale` has set are copied too, and settings come from `new_tx`. The rest
    is reinitialized, which is logged. An array that matches two leaves is an error.

    Zero or stale Adam moments under an old count make updates overshoot. `finetune` and `lamb`
    correct for that. For other optimizers a warning prints a `train_between` call that prevents it.

    Args:
        old_state: The old state, restored into the structure of the old optimizer's `init`. An
            `nnx.Optimizer` represents its state, and its `wrt` then selects the parameters.
        new_tx: The optimizer to continue with.
        params: The parameters to continue with, or an NNX module.
        step: Where new schedules and `train_between` start, if `old_state` has no count. To move
            the step count of a state that has one, use `rescale`.

    Returns:
        A state like `new_tx.init(params)`. Preserved arrays are shared with `old_state`, so
        donating one state invalidates both.

    Raises:
        ValueError: If the states cannot be matched without guessing, or if a state of unknown
            meaning would be reinitialized for only some parameters.

    Examples:
        >>> params = {"backbone": jnp.ones(1), "head": jnp.ones(1)}
        >>> old_tx, new_tx = optax.adamw(0.1), od.finetune(0.1, frozen="backbone")
        >>> _, old_state = old_tx.update(params, old_tx.init(params), params)
        >>> int(od.migrate_state(old_state, new_tx, params).count)
        1
    """
    tx = validation.check_transformation(new_tx, "new_tx")
    validation.check_number(step, "step", high=2**31 - 1, integer=True, optional=True)
    if step is not None:
        step = int(step)
    old_state, params = nnx.get_state_and_params(old_state, params)
    leaves = Leaves.from_tree(params)
    target = target_lib.TargetState(tx, leaves, nnx.has_optimizer_variables(old_state))
    saved, new = state_tree.flatten_state(old_state, leaves), target.state_leaves
    state_schema.check_restored(saved, leaves)

    # The restart flags can be read only by the one Adam that they were made for.
    if not (_has_single_package_adam(saved) and _has_single_package_adam(new)):
        old_state = map_adams(adam_lib.clear_restart_flags, old_state)
    old = state_tree.flatten_state(old_state, leaves)

    optimizer_info = target_lib.inspect_optimizer(tx, leaves)
    plan = matching.match_states(
        matching.KeyedState(
            old, state_schema.compute_matching_keys(old, state_tree.parse_state_tree(old_state))
        ),
        matching.KeyedState(
            new,
            state_schema.compute_matching_keys(new, state_tree.parse_state_tree(target.template)),
        ),
        optimizer_info,
        step,
    )
    state = _apply_plan(plan, target, leaves, optimizer_info)
    if plan.lr_scale is not None and any(
        state_leaf.state_type in state_schema.SCALE_STATES for state_leaf in new
    ):
        state = rescale.rescale(state, lr_scale=plan.lr_scale)
    state_leaves = state_tree.flatten_state(state, leaves)
    check_no_partial_reinitialization(
        state_leaves,
        [*plan.copied, *plan.resliced],
        plan.reinitialized,
        leaves,
        optimizer_info,
    )
    check_accumulation_complete(state_leaves, plan.reinitialized, leaves, optimizer_info)
    _log_leaves("dropped", plan.dropped)
    _log_leaves("reinitializes", plan.reinitialized)
    state = _migrate_zero_starts(old_state, state, plan.reinitialized)

    state = restart_stale_moments(state, leaves, optimizer_info, _summarize_history(old, new, step))
    return target_lib.offload_like(saved, state, leaves)
