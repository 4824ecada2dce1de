"""Matches each leaf of a new state to the leaves of an old one."""

import collections
import dataclasses
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optax_discriminative._introspection import state_schema
from optax_discriminative._introspection.state_tree import StateLeaf
from optax_discriminative._migration import target
from optax_discriminative._states import AdamState, FinetuneState, RecordState
from optax_discriminative._utils import paths, sharding
from optax_discriminative._utils.paths import Path

_SEPARATE_HINT = "Migrate the states of the transformations separately."
# The scalars of these states are bookkeeping, which a migration preserves without logging.
_BOOKKEEPING = (AdamState, RecordState, *state_schema.SCALE_STATES)


@dataclasses.dataclass
class MigrationPlan:
    """The sources of a new state's leaves, by their index in the flattened state.

    Attributes:
        copied: The old leaf from which a leaf is copied.
        resliced: The old leaf, where the two store different slices of their parameter.
        values: The number that a scalar starts at.
        lr_scale: The old scale, if one was set.
        reinitialized: New leaves that start from `init`.
        dropped: Old leaves that have no counterpart in the new state.
    """

    copied: dict[int, StateLeaf] = dataclasses.field(default_factory=dict)
    resliced: dict[int, StateLeaf] = dataclasses.field(default_factory=dict)
    values: dict[int, float] = dataclasses.field(default_factory=dict)
    lr_scale: float | None = None
    reinitialized: list[StateLeaf] = dataclasses.field(default_factory=list)
    dropped: list[StateLeaf] = dataclasses.field(default_factory=list)


class KeyedState:
    """The leaves of the old or the new state, each with its matching key."""

    def __init__(self, state_leaves: list[StateLeaf], keys: Sequence[Hashable]) -> None:
        self.state_leaves, self.keys = state_leaves, keys
        self._leaves_by_key: dict[Hashable, list[StateLeaf]] = collections.defaultdict(list)
        for state_leaf, key in zip(state_leaves, keys, strict=True):
            if not paths.is_masked(state_leaf.value):
                self._leaves_by_key[key].append(state_leaf)

    def get_leaves(self, key: Hashable) -> list[StateLeaf]:
        """Returns the leaves that have the matching key `key`."""
        return self._leaves_by_key[key]

    def contains(self, *state_types: type) -> bool:
        return any(state_leaf.state_type in state_types for state_leaf in self.state_leaves)


def _get_single_value(values: Sequence[float], description: str, fix: str) -> float | None:
    if len(set(values)) > 1:
        raise ValueError(f"The old state's {description} disagree: {sorted(set(values))}. {fix}")
    return values[0] if values else None


def _is_number(state_leaf: StateLeaf) -> bool:
    is_key = jnp.issubdtype(state_leaf.value.dtype, jax.dtypes.extended)
    return state_leaf.param_index is None and state_leaf.value.shape == () and not is_key


def _is_scale(state_leaf: StateLeaf) -> bool:
    return state_leaf.state_type in state_schema.SCALE_STATES and state_leaf.field == "lr_scale"


def _is_decay_override(state_leaf: StateLeaf) -> bool:
    """Returns whether `state_leaf` records that `rescale` has set the weight decay."""
    return state_leaf.is_field(FinetuneState, "overrides_weight_decay") and bool(
        sharding.read_scalar(state_leaf.value)
    )


def _should_log(state_leaf: StateLeaf) -> bool:
    """Returns whether to log that `state_leaf` is dropped or reinitialized."""
    return not (
        state_schema.is_step_count(state_leaf)
        or state_schema.is_setting(state_leaf)
        or state_leaf.state_type in _BOOKKEEPING
    )


class _Planner:
    """Fills a `MigrationPlan`: first the arrays, then the scalars, which follow them."""

    def __init__(self, old: KeyedState, new: KeyedState) -> None:
        self.plan = MigrationPlan()
        self._old, self._new = old, new
        self._resized: list[StateLeaf] = []
        self._used: set[int] = set()  # The ids of the old leaves that are matched.
        self._moment_state_paths = state_schema.find_moment_state_paths(new.state_leaves)
        # For each new state, the old ones that its arrays come from.
        self._sources: dict[Path, set[Path]] = collections.defaultdict(set)

    def _get_candidates(self, index: int) -> list[StateLeaf]:
        return self._old.get_leaves(self._new.keys[index])

    def _get_duplicates(self, index: int) -> list[StateLeaf]:
        """Returns the new leaves with the same key as leaf `index`, including itself."""
        return self._new.get_leaves(self._new.keys[index])

    def _match_by_state_path(self, index: int) -> StateLeaf | None:
        """Returns the old leaf at the same state path, if all leaves with its key have kept
        their paths.
        """
        by_state_path = {
            candidate.state_path: candidate for candidate in self._get_candidates(index)
        }
        old_state_paths = [candidate.state_path for candidate in self._get_candidates(index)]
        if old_state_paths != [duplicate.state_path for duplicate in self._get_duplicates(index)]:
            return None
        return by_state_path[self._new.state_leaves[index].state_path]

    def _find_source(self, index: int) -> StateLeaf:
        state_leaf, candidates = self._new.state_leaves[index], self._get_candidates(index)
        duplicates = self._get_duplicates(index)
        if len(candidates) == len(duplicates) == 1:
            return candidates[0]
        if source := self._match_by_state_path(index):
            return source
        location = f" for {paths.format_paths([state_leaf.path])}" if state_leaf.path else ""
        raise ValueError(
            f"{state_leaf.name}{location} occurs {len(candidates)} time(s) in the old state and "
            f"{len(duplicates)} in the new, so it is ambiguous which belongs to which. "
            f"{_SEPARATE_HINT}"
        )

    def keep_constructor_value(self, index: int) -> None:
        self._used.update(map(id, self._get_candidates(index)))

    def match_array(self, index: int) -> None:
        state_leaf = self._new.state_leaves[index]
        if not self._get_candidates(index):
            self.plan.reinitialized.append(state_leaf)
            return
        source = self._find_source(index)
        if source.slice_specs != state_leaf.slice_specs:
            self.plan.resliced[index] = source
        elif np.shape(source.value) == state_leaf.value.shape:
            self.plan.copied[index] = source
        else:
            self._resized.append(state_leaf)
            return
        self._used.add(id(source))
        if state_leaf.param_index is not None:
            self._sources[state_leaf.state_path].add(source.state_path)

    def check_same_model(self) -> None:
        resized_modules = {state_leaf.path[:-1] or state_leaf.path for state_leaf in self._resized}
        if len(resized_modules) > 1 and not self._sources:
            raise ValueError(
                "Every parameter in the old state has another shape now, such as "
                f"{paths.format_paths((e.path for e in self._resized), 3)}. It seems to be of "
                "another model: use new_tx.init(params)."
            )

    def _read_old_values(self, index: int, state_paths: set[Path] | None = None) -> list[float]:
        """Returns the values that a scalar could take, from `state_paths` only if those are
        given.
        """
        same = self._match_by_state_path(index)
        candidates = [same] if same else self._get_candidates(index)
        if state_paths is not None:
            candidates = [
                candidate for candidate in candidates if candidate.state_path in state_paths
            ]
        self._used.update(map(id, candidates))
        return [sharding.read_scalar(candidate.value) for candidate in candidates]

    def match_step_count(self, index: int, step: int | None, every: int | None) -> None:
        state_leaf, old, values = (
            self._new.state_leaves[index],
            self._old.state_leaves,
            self._read_old_values(index),
        )
        value = (
            step
            if step in values
            else _get_single_value(values, f"{state_leaf.name} values", _SEPARATE_HINT)
        )
        if value is None and state_schema.make_call_counter_test(self._new.state_leaves)(
            state_leaf
        ):
            value = state_schema.get_initial_call_count(state_leaf, old, step, every)
        elif value is None:
            value = state_schema.get_initial_step_count(state_schema.read_step_counts(old), step)
        self.plan.values[index] = value

    def match_number(self, index: int) -> None:
        """Matches a scalar.

        One that accompanies moments, such as their age, is copied or reinitialized with them.
        """
        state_leaf = self._new.state_leaves[index]
        accompanies_moments = state_leaf.state_path in self._moment_state_paths
        values = self._read_old_values(
            index, self._sources[state_leaf.state_path] if accompanies_moments else None
        )
        value = _get_single_value(values, f"{state_leaf.name} values", _SEPARATE_HINT)
        if value is not None:
            self.plan.values[index] = value
        elif not accompanies_moments:
            self.plan.reinitialized.append(state_leaf)

    def _should_log_dropped(self, state_leaf: StateLeaf) -> bool:
        """Returns whether to log that the old `state_leaf` is dropped."""
        if _is_scale(state_leaf):
            return sharding.read_scalar(state_leaf.value) != 1 and not self._new.contains(
                *state_schema.SCALE_STATES
            )
        if _is_decay_override(state_leaf):
            return not self._new.contains(FinetuneState)
        return _should_log(state_leaf) and id(state_leaf) not in self._used

    def finish(self) -> MigrationPlan:
        old = [
            state_leaf
            for state_leaf in self._old.state_leaves
            if not paths.is_masked(state_leaf.value)
        ]
        scales = [
            sharding.read_scalar(state_leaf.value) for state_leaf in old if _is_scale(state_leaf)
        ]
        set_scales = [scale for scale in scales if scale != 1]
        self.plan.lr_scale = _get_single_value(
            set_scales, "scales", "Set one with od.rescale first."
        )
        self.plan.reinitialized = list(filter(_should_log, self.plan.reinitialized + self._resized))
        # A scalar that accompanies moments is not logged separately.
        with_moments = state_schema.find_moment_state_paths(self._old.state_leaves)
        notable = [e for e in old if e.param_index is not None or e.state_path not in with_moments]
        self.plan.dropped = list(filter(self._should_log_dropped, notable))
        return self.plan


def match_states(
    old: KeyedState, new: KeyedState, optimizer_info: target.OptimizerInfo, step: int | None
) -> MigrationPlan:
    """Returns the migration plan.

    `optimizer_info` is the new optimizer's, and `step` the user's argument.
    """
    state_schema.check_step_agrees(state_schema.read_step_counts(old.state_leaves), step)
    weight_decay_is_overridden = any(map(_is_decay_override, old.state_leaves))

    def is_constructor_value(index: int, state_leaf: StateLeaf) -> bool:
        if state_leaf.is_field(FinetuneState, "weight_decay"):
            return not weight_decay_is_overridden
        if state_leaf.state_type in _BOOKKEEPING:
            return state_schema.is_setting(state_leaf)
        return state_schema.is_setting(state_leaf) or (
            index in optimizer_info.constant and state_leaf.param_index is None
        )

    planner, numbers = _Planner(old, new), []
    for index, state_leaf in enumerate(new.state_leaves):
        if paths.is_masked(state_leaf.value):
            continue
        if is_constructor_value(index, state_leaf):
            planner.keep_constructor_value(index)
        elif _is_number(state_leaf):
            numbers.append(index)
        else:
            planner.match_array(index)
    planner.check_same_model()

    for index in numbers:
        if state_schema.is_step_count(new.state_leaves[index]):
            planner.match_step_count(index, step, optimizer_info.every)
        else:
            planner.match_number(index)
    return planner.finish()
