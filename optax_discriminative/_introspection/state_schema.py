"""What the fields of Optax's state classes and of this package's mean, and which leaves count
steps.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator

import jax
import numpy as np
import optax
from optax import contrib, schedules
from optax.schedules import _inject
from optax.transforms import _adding

from optax_discriminative._introspection.state_tree import StateLeaf, StateNode
from optax_discriminative._states import (
    AccumulationState,
    AdamState,
    AverageState,
    CompactState,
    ExactRoundingState,
    FinetuneState,
    FrozenState,
    InitialWeightsState,
    LarsMomentumState,
    LarsVelocityState,
    MuonAndAdamState,
    RecordState,
    RescalableState,
    ScaleByLayerMultState,
    StochasticRoundingState,
    TrainBetweenState,
    WeightedAccumulationState,
    ZeroStartState,
)
from optax_discriminative._tree.leaves import Leaves
from optax_discriminative._utils import paths as paths_lib
from optax_discriminative._utils import sharding
from optax_discriminative._utils.paths import Path

Masked = optax.MaskedState
MultiSteps = optax.MultiStepsState
Partition = optax.PartitionState

_NOT_CORE = ("optax.contrib", "optax.experimental")

HYPERPARAMS = "hyperparams"
PARTITIONS = "inner_states"
# The fields in which states average squared gradients.
SECOND_MOMENTS = ("nu", "v", "v_row", "v_col", "e_g", "sum_of_squares")
# The fields that contain one integer, whatever it counts.
COUNTERS = ("count", "gradient_step")


@dataclasses.dataclass(frozen=True)
class StateSchema:
    """The meaning of a state class's fields. Most attributes name one of its fields, or are None.

    Attributes:
        step_count: The training step, which a schedule or a window reads.
        age: Counts the updates that its moments have seen.
        phase: Counts the calls that make one update, and is 0 between two updates.
        first_moment: Averages gradients.
        second_moment: Averages their squares, and divides the update.
        settings: The constructor's arguments that it keeps.
        other_basis: Contains an optimizer that works on projected gradients.
        probe: Contains an optimizer that only finds the point at which a gradient is taken.
        age_is_bias_correction_only: Whether the age is known to serve nothing but the moments.
        schedule_reads_age: Whether its schedule has no step count to read but the age.
        is_scale_equivariant: Whether scaling its input scales its output, or what it wraps.
        averages_its_input: Whether its meaning depends on what comes before it in a chain.
        accumulates: Whether what it wraps is stepped once for several calls.
        adapts_learning_rate: Whether the learning rate is stored in its per-parameter arrays.
        count_may_be_stale: Whether its step count is 0 in a state that Optax 0.2.6 saved.
        is_complete: Whether this schema describes the state completely. If not, it may be
            impossible to reinitialize only some parameters, and any of its counters may drive a
            schedule.
    """

    step_count: str | None = None
    age: str | None = None
    phase: str | None = None
    first_moment: str | None = None
    second_moment: str | None = None
    settings: tuple[str, ...] = ()
    other_basis: str | None = None
    probe: str | None = None
    age_is_bias_correction_only: bool = False
    schedule_reads_age: bool = False
    is_scale_equivariant: bool = False
    averages_its_input: bool = False
    accumulates: bool = False
    adapts_learning_rate: bool = False
    count_may_be_stale: bool = False
    is_complete: bool = True


def make_counter_schema(field: str = "count") -> StateSchema:
    """Returns the schema of a state that has a step count and no moments."""
    return StateSchema(step_count=field, is_scale_equivariant=True)


PASSIVE = StateSchema(is_scale_equivariant=True)
ACCUMULATING = StateSchema(phase="micro_step", accumulates=True)


_INJECTED = dataclasses.replace(make_counter_schema(), settings=(HYPERPARAMS,))
_SCHEDULED_BY_AGE = StateSchema(age="count", schedule_reads_age=True, is_complete=False)
# Their first moment includes the learning rate, so its size does not show how long its gradient has
# been zero.
_ADAM_WITH_ADAPTIVE_LEARNING_RATE = dataclasses.replace(
    _SCHEDULED_BY_AGE, second_moment="exp_avg_sq"
)

# The classes that `_infer_schema` would misread.
_OPTAX_SCHEMAS: dict[type, StateSchema] = {
    _adding.WeightDecaySchedule: dataclasses.replace(
        make_counter_schema(), count_may_be_stale=True
    ),
    _inject.WrappedScheduleState: make_counter_schema(),
    optax.AddNoiseState: make_counter_schema(),
    optax.ApplyEvery: StateSchema(phase="count", is_scale_equivariant=True),
    optax.ApplyIfFiniteState: PASSIVE,
    optax.ConditionallyMaskState: make_counter_schema("step"),
    optax.ConditionallyTransformState: make_counter_schema("step"),
    optax.EmaState: StateSchema(
        age="count",
        age_is_bias_correction_only=True,
        is_scale_equivariant=True,
        averages_its_input=True,
    ),
    optax.EmptyState: PASSIVE,
    optax.FactoredState: StateSchema(
        age="count", second_moment="v", age_is_bias_correction_only=True
    ),
    optax.MaskedState: PASSIVE,
    optax.MultiStepsState: StateSchema(
        step_count="gradient_step", phase="mini_step", is_scale_equivariant=True, accumulates=True
    ),
    optax.PartitionState: PASSIVE,
    optax.ScaleByAdaDeltaState: StateSchema(adapts_learning_rate=True),
    optax.ScaleByLBFGSState: StateSchema(
        age="count", age_is_bias_correction_only=True, is_complete=False
    ),
    optax.ScaleByRpropState: StateSchema(adapts_learning_rate=True),
    optax.ScaleByAdanState: StateSchema(
        age="t", first_moment="m", second_moment="n", age_is_bias_correction_only=True
    ),
    optax.ScaleByScheduleState: make_counter_schema(),
    optax.SnapshotState: PASSIVE,
    optax.TraceState: StateSchema(averages_its_input=True),
    optax.ZeroNansState: PASSIVE,
    optax.MonitorState: PASSIVE,
    schedules.InjectHyperparamsState: _INJECTED,
    schedules.InjectStatefulHyperparamsState: _INJECTED,
    contrib.DAdaptAdamWState: _ADAM_WITH_ADAPTIVE_LEARNING_RATE,
    contrib.MechanicState: StateSchema(age="count", is_complete=False),
    contrib.MomoAdamState: _ADAM_WITH_ADAPTIVE_LEARNING_RATE,
    contrib.MomoState: _SCHEDULED_BY_AGE,
    contrib.MuonState: StateSchema(age="count", settings=("ns_coeffs",)),
    contrib.ProdigyState: _ADAM_WITH_ADAPTIVE_LEARNING_RATE,
    contrib.ReduceLROnPlateauState: PASSIVE,  # Its count wraps around.
    contrib.SAMState: StateSchema(phase="steps_since_sync", probe="adv_state"),
    contrib.ScaleByAdemamixState: StateSchema(
        age="count", first_moment="m1", second_moment="nu", schedule_reads_age=True
    ),
    contrib.ScaleBySimplifiedAdEMAMixState: StateSchema(
        age="t", first_moment="m", second_moment="n", schedule_reads_age=True
    ),
    contrib.SplitRealAndImaginaryState: PASSIVE,
    contrib.ScheduleFreeState: StateSchema(settings=("b1",), schedule_reads_age=True),
    contrib.GaLoreState: StateSchema(
        age="count", other_basis="base_optimizer_state", is_complete=False
    ),
    contrib.MadgradState: _SCHEDULED_BY_AGE,
}


def _infer_schema(state_type: type) -> StateSchema:
    """Infers a schema from the names that Optax's Adam and its relatives give their fields."""

    def find_first_field(*names: str) -> str | None:
        return next((name for name in names if name in getattr(state_type, "_fields", ())), None)

    # All of Optax's core that is not in the table keeps to these names, or has no such field.
    module = state_type.__module__
    is_core = module.startswith("optax.") and not module.startswith(_NOT_CORE)
    return StateSchema(
        age=find_first_field("count", "t"),
        first_moment=find_first_field("mu"),
        second_moment=find_first_field("nu"),
        settings=(HYPERPARAMS,),
        age_is_bias_correction_only=is_core,
        is_complete=is_core,
    )


@functools.cache
def get_optax_schema(state_type: type) -> StateSchema:
    return _OPTAX_SCHEMAS.get(state_type) or _infer_schema(state_type)


# The states that contain the scale which `rescale` sets.
SCALE_STATES = (FinetuneState, RescalableState)
FREEZING = (FrozenState, CompactState)
ROUNDING = (ExactRoundingState, StochasticRoundingState)

# A transformation's index and the length of its chain. None is within `finetune`, outside any
# chain.
_Position = tuple[int, int] | None
_FIRST = (0, 0)

_PACKAGE_SCHEMAS: dict[type | None, StateSchema] = {
    None: StateSchema(),
    AccumulationState: ACCUMULATING,
    AdamState: StateSchema(),
    AverageState: StateSchema(
        age="updates_seen", age_is_bias_correction_only=True, is_scale_equivariant=True
    ),
    CompactState: StateSchema(settings=("slices",), is_scale_equivariant=True),
    ExactRoundingState: PASSIVE,
    FinetuneState: StateSchema(
        step_count="count", settings=("lr_scale",), is_scale_equivariant=True
    ),
    FrozenState: PASSIVE,
    InitialWeightsState: PASSIVE,
    LarsMomentumState: StateSchema(),
    LarsVelocityState: StateSchema(),
    MuonAndAdamState: StateSchema(),
    RecordState: PASSIVE,
    RescalableState: StateSchema(settings=("lr_scale",), is_scale_equivariant=True),
    ScaleByLayerMultState: make_counter_schema(),
    StochasticRoundingState: StateSchema(
        age="count", age_is_bias_correction_only=True, is_scale_equivariant=True
    ),
    TrainBetweenState: make_counter_schema(),
    WeightedAccumulationState: ACCUMULATING,
    ZeroStartState: StateSchema(settings=("is_zero", "layers"), is_scale_equivariant=True),
}


def get_state_schema(state_type: type | None) -> StateSchema:
    return (
        _PACKAGE_SCHEMAS[state_type]
        if state_type is None or state_type in _PACKAGE_SCHEMAS
        else get_optax_schema(state_type)
    )


def _is_scalar_field(state_leaf: StateLeaf, field: str | None) -> bool:
    return (
        state_leaf.field == field
        and not state_leaf.path
        and not paths_lib.is_masked(state_leaf.value)
    )


def is_step_count(state_leaf: StateLeaf) -> bool:
    """Returns whether `state_leaf` is the training step that a schedule or a window reads."""
    return _is_scalar_field(state_leaf, get_state_schema(state_leaf.state_type).step_count)


def is_age(state_leaf: StateLeaf) -> bool:
    """Returns whether `state_leaf` counts the updates that some moments have seen."""
    return _is_scalar_field(state_leaf, get_state_schema(state_leaf.state_type).age)


def is_phase(state_leaf: StateLeaf) -> bool:
    """Returns whether `state_leaf` counts the calls within one update."""
    return _is_scalar_field(state_leaf, get_state_schema(state_leaf.state_type).phase)


def is_counter(state_leaf: StateLeaf) -> bool:
    """Returns whether `state_leaf` is named as a count of any kind."""
    return any(_is_scalar_field(state_leaf, field) for field in COUNTERS)


def is_setting(state_leaf: StateLeaf) -> bool:
    """Returns whether `state_leaf` is set by the optimizer's constructor, or by `rescale`."""
    return state_leaf.field in get_state_schema(state_leaf.state_type).settings


def stores_weights(state_leaf: StateLeaf) -> bool:
    """Returns whether `state_leaf` stores weights, and not a statistic of the gradients."""
    return is_initial_weight(state_leaf) or is_average(state_leaf)


def find_micro_step(state_leaves: list[StateLeaf]) -> StateLeaf | None:
    """Returns the leaf that counts the micro-batches of the incomplete accumulation, if any."""
    return next(
        (e for e in state_leaves if is_phase(e) and get_state_schema(e.state_type).accumulates),
        None,
    )


def make_call_counter_test(state_leaves: list[StateLeaf]) -> Callable[[StateLeaf], bool]:
    """Returns a predicate for the leaves that are outside the state's accumulation, if it has
    one.
    """
    accumulations = [
        e for e in state_leaves if is_phase(e) and get_state_schema(e.state_type).accumulates
    ]
    # `finetune` counts the updates of the accumulation that is one of its stages.
    with_stage = {
        e.state_path[:-2]
        for e in accumulations
        if e.ancestors[-3:-2] == ((FinetuneState, "inner_state"),)
    }

    def is_outside(state_leaf: StateLeaf) -> bool:
        if not accumulations or (
            state_leaf.state_type is FinetuneState and state_leaf.state_path in with_stage
        ):
            return False
        return not any(
            get_state_schema(state_type).accumulates for state_type, _ in state_leaf.ancestors
        )

    return is_outside


def find_moment_state_paths(state_leaves: list[StateLeaf]) -> set[Path]:
    """Returns the paths of the states that contain per-parameter arrays."""
    return {
        state_leaf.state_path for state_leaf in state_leaves if state_leaf.param_index is not None
    }


def _iter_chain_positions(
    state_node: StateNode, position: _Position = _FIRST
) -> Iterator[tuple[Path, _Position]]:
    """Yields each state's position in its innermost enclosing chain."""
    if state_node.state_type is not None:
        yield state_node.state_path, position
    # The chain of `finetune`'s stages is not the user's, and its direction takes gradients.
    are_stages = state_node.is_chain and position is None
    for index, child in enumerate(state_node.children.values()):
        if state_node.state_type is FinetuneState:
            position = None
        elif state_node.is_chain:
            position = _FIRST if are_stages or not index else (index, len(state_node.children))
        yield from _iter_chain_positions(child, position)


def _find_gradient_wrappers(state_leaf: StateLeaf) -> frozenset[tuple[type, str]]:
    """Returns the enclosing wrappers within which gradients are not those of the parameters."""
    return frozenset(
        (state_type, field)
        for state_type, field in state_leaf.ancestors
        if field in (get_state_schema(state_type).other_basis, get_state_schema(state_type).probe)
    )


def compute_matching_keys(state_leaves: list[StateLeaf], root: StateNode) -> list[Hashable]:
    """Returns a key for each state leaf. An old leaf is copied only to a new one with the same key.

    An average may contain gradients, as in `optax.sgd`, or updates, as in `optax.lars`, and its
    state does not specify which. So its key has its position, and the moments that come before it.
    """
    positions = dict(_iter_chain_positions(root))
    upstream: dict[int | None, set[type | None]] = collections.defaultdict(set)
    keys: list[Hashable] = []
    is_outside = make_call_counter_test(state_leaves)
    for state_leaf in state_leaves:
        averaged_input = None
        if (
            get_state_schema(state_leaf.state_type).averages_its_input
            and state_leaf.param_index is not None
        ):
            averaged_input = (
                positions[state_leaf.state_path] or _FIRST,
                frozenset(upstream[state_leaf.param_index]),
            )
        is_count_of_calls = is_step_count(state_leaf) and is_outside(state_leaf)
        keys.append(
            (
                state_leaf.key,
                _find_gradient_wrappers(state_leaf),
                averaged_input,
                is_count_of_calls,
            )
        )
        # The mean of some micro-batches is still a gradient, and weights are no history.
        is_history = not (
            get_state_schema(state_leaf.state_type).accumulates or stores_weights(state_leaf)
        )
        if is_history and not paths_lib.is_masked(state_leaf.value):
            upstream[state_leaf.param_index].add(state_leaf.state_type)
    return keys


def _is_moment(state_leaf: StateLeaf) -> bool:
    has_shape = paths_lib.is_masked(state_leaf.value) or np.ndim(state_leaf.value) > 0
    return bool(state_leaf.path) and has_shape and not is_setting(state_leaf)


def check_restored(state_leaves: list[StateLeaf], params: Leaves) -> None:
    """Raises ValueError unless a state has its classes, is not replicated, and belongs to
    `params`.
    """
    if state_leaves and all(state_leaf.state_type is None for state_leaf in state_leaves):
        raise ValueError(
            "The optimizer state must consist of named tuples, as tx.init returns them, but has "
            "only plain containers, as after loading without a template. Restore the checkpoint "
            "into the structure of the old optimizer's init(params); with NNX, pass "
            "optimizer.opt_state."
        )
    if any(is_counter(state_leaf) and np.ndim(state_leaf.value) for state_leaf in state_leaves):
        raise ValueError(
            "The state's counts are not scalars, so it seems to be replicated for pmap. Pass one "
            "copy of it and of the parameters, as jax.tree.map(lambda x: x[0], state) gives."
        )
    paths = [state_leaf.path for state_leaf in state_leaves if _is_moment(state_leaf)]
    param_indices = params.spec.index
    if paths and not any(path in param_indices or path[:-1] in param_indices for path in paths):
        raise ValueError(
            f"The state is for {paths_lib.format_paths(paths, 3)}, but the parameters are "
            f"{paths_lib.format_paths(params.paths, 3)}. Pass the same model, from the same root."
        )


_RESCALE_HINT = "To set schedules and windows to another step, call od.rescale(state, step=...)."
_ACCUMULATE_HINT = "Put the whole chain inside od.accumulate, where all of it counts updates."


def _read_distinct_values(counts: list[StateLeaf]) -> list[int]:
    return sorted({int(sharding.read_scalar(state_leaf.value)) for state_leaf in counts})


def _select_counts(state_leaves: list[StateLeaf], *, of_calls: bool) -> list[StateLeaf]:
    """Returns the most reliable counts of calls or of updates: step counts, or else the ages of
    moments.
    """
    is_call_counter = make_call_counter_test(state_leaves)
    matching = [
        state_leaf for state_leaf in state_leaves if is_call_counter(state_leaf) == of_calls
    ]
    step_counts = list(filter(is_step_count, matching))
    reliable = [
        state_leaf
        for state_leaf in step_counts
        if not get_state_schema(state_leaf.state_type).count_may_be_stale
    ]
    return reliable or list(filter(is_age, matching)) or step_counts


def read_step_counts(state_leaves: list[StateLeaf]) -> list[int]:
    """Returns the distinct numbers of updates that a state records."""
    counts = _select_counts(state_leaves, of_calls=False)
    return _read_distinct_values(
        [
            e
            for e in counts
            if sharding.read_scalar(e.value)
            or not get_state_schema(e.state_type).count_may_be_stale
        ]
    )


def get_initial_step_count(step_counts: list[int], step: int | None) -> int:
    """Returns the start of an update count that the old state does not have.

    `step` is the user's argument.
    """
    if step is not None:
        return step
    if not step_counts:
        raise ValueError(
            "The new optimizer counts steps, but the old state has no count. Pass `step`, the "
            "number of updates so far."
        )
    if len(step_counts) > 1:
        raise ValueError(
            f"The old state's counts disagree: {step_counts}. Pass `step` to specify where new "
            "schedules start."
        )
    return step_counts[0]


def get_initial_call_count(
    new: StateLeaf, old: list[StateLeaf], step: int | None, every: int | None
) -> int:
    """Returns the start of a new count of calls.

    `every` is the new optimizer's, if that is known.
    """
    calls = _read_distinct_values(_select_counts(old, of_calls=True))
    if len(calls) == 1:
        return calls[0]
    updates = get_initial_step_count(read_step_counts(old), step)
    micro_step = find_micro_step(old)
    if every is not None:
        return updates * every + (
            0 if micro_step is None else int(sharding.read_scalar(micro_step.value))
        )
    if updates:
        raise ValueError(
            f"{new.name} counts micro-batches, but it is not known how many of them made the "
            f"{updates} updates so far. {_ACCUMULATE_HINT}"
        )
    return 0


def check_step_agrees(step_counts: list[int], step: int | None) -> None:
    if step is not None and step_counts and step not in step_counts:
        raise ValueError(
            f"`step` is {step}, but the old state is at step {step_counts}. Leave `step` out. "
            f"{_RESCALE_HINT}"
        )


def _read_first_replica(state_leaf: StateLeaf) -> int:
    """Returns the value of a count, which may be replicated for `pmap`."""
    return int(
        np.ravel(state_leaf.value)[0]
        if np.ndim(state_leaf.value)
        else sharding.read_scalar(state_leaf.value)
    )


def _extrapolate_call_count(
    step: int, count: StateLeaf, state_leaves: list[StateLeaf]
) -> int | None:
    """Returns the value of a call count at update `step`, extrapolated from its current value, or
    None.
    """
    micro_step = find_micro_step(state_leaves)
    updates = _select_counts(state_leaves, of_calls=False)
    if micro_step is None or isinstance(count.value, jax.core.Tracer):
        return None
    pending_micro_steps = _read_first_replica(micro_step)
    if not isinstance(step, jax.core.Tracer) and step == 0:
        return pending_micro_steps
    present = _read_first_replica(updates[0]) if updates else 0
    every, rest = divmod(_read_first_replica(count) - pending_micro_steps, max(present, 1))
    return step * every + pending_micro_steps if present and every and not rest else None


def compute_counts_at(step: int, state_leaves: list[StateLeaf]) -> dict[int, int]:
    """Returns the value of each step count at update `step`, by the leaf's index."""
    by_calls, values = make_call_counter_test(state_leaves), {}
    for index, state_leaf in enumerate(state_leaves):
        if not is_step_count(state_leaf):
            continue
        value = (
            _extrapolate_call_count(step, state_leaf, state_leaves)
            if by_calls(state_leaf)
            else step
        )
        if value is None:
            raise ValueError(
                f"`step` is a number of updates, but {state_leaf.name} counts micro-batches, and "
                f"the state does not show how many make an update. {_ACCUMULATE_HINT}"
            )
        values[index] = value
    return values


def is_average(state_leaf: StateLeaf) -> bool:
    return state_leaf.is_field(AverageState, "average")


def is_initial_weight(state_leaf: StateLeaf) -> bool:
    return state_leaf.is_field(InitialWeightsState, "weights")
