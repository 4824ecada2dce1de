"""Traces an optimizer's `init` and `update`, and analyzes the jaxprs and a saved state."""

import collections
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core

from optax_discriminative._introspection import annotations, state_schema, state_tree
from optax_discriminative._introspection.state_tree import StateLeaf
from optax_discriminative._jaxpr import primitives, traversal
from optax_discriminative._jaxpr.traversal import AnyJaxpr
from optax_discriminative._states import (
    AdamState,
    ExactRoundingState,
    InitialWeightsState,
    WeightedAccumulationState,
)
from optax_discriminative._tree import selectors
from optax_discriminative._tree.leaves import Leaves
from optax_discriminative._utils import paths as paths_lib
from optax_discriminative._utils.paths import Path, PyTree


def _zero_initial_weights(state_leaf: StateLeaf) -> PyTree:
    """Sets initial weights to 0, so that decay towards them is measured like ordinary decay."""
    if state_leaf.is_field(InitialWeightsState, "is_taken"):
        return np.True_
    return (
        optax.tree.zeros_like(state_leaf.value)
        if state_schema.is_initial_weight(state_leaf)
        else state_leaf.value
    )


class TracedOptimizer:
    """The jaxprs of an optimizer at the parameters' shapes, in float32. Nothing is computed.

    Attributes:
        tx: The optimizer.
        param_leaves: The parameters.
        weights: Their shapes, in float32.
        state_leaves: The leaves of a new state.
    """

    def __init__(
        self,
        tx: optax.GradientTransformationExtraArgs,
        param_leaves: Leaves,
        extra_args: Mapping[str, object],
        probe: annotations.Probe | None = None,
    ) -> None:
        self.tx, self.param_leaves, self.extra_args = tx, param_leaves, extra_args
        shapes = [
            jax.ShapeDtypeStruct(shape or (), np.float32) for shape in param_leaves.spec.shapes
        ]
        self.weights = param_leaves.unflatten(shapes)
        self.init, state = jax.make_jaxpr(self._init_state, return_shape=True)(shapes)
        self.state_leaves = [
            e
            for e in state_tree.flatten_state(state, param_leaves)
            if not paths_lib.is_masked(e.value)
        ]
        if any(
            state_leaf.state_type is WeightedAccumulationState for state_leaf in self.state_leaves
        ):
            self.extra_args = {"batch_weight": 1.0, **extra_args}
        try:
            with annotations.activate_probe(probe or annotations.Probe()):
                self.update: core.ClosedJaxpr = jax.make_jaxpr(self._call_update)(
                    shapes, shapes, state
                )
        except (TypeError, AttributeError, LookupError, NameError) as error:
            raise ValueError(
                f"`tx.update` cannot be traced on a gradient for each parameter: {error}\n"
                "If it needs further keywords, pass them in `extra_args`. If it is a wrapper with "
                "parameters of its own, as optax.lookahead is, pass the optimizer inside it. If it "
                "names a mapped axis, pass one that is built without that name."
            ) from error

    def _init_state(self, weights: list[jax.Array]) -> optax.OptState:
        state = self.tx.init(self.param_leaves.unflatten(weights))
        return state_tree.replace_leaves(
            state,
            list(map(_zero_initial_weights, state_tree.flatten_state(state, self.param_leaves))),
        )

    def _call_update(
        self, gradients: list[jax.Array], weights: list[jax.Array], state: optax.OptState
    ) -> tuple[list[jax.Array], optax.OptState]:
        """Calls `tx.update`, and returns a real float32 update for each leaf."""
        param_leaves = self.param_leaves
        updates, state = self.tx.update(
            param_leaves.unflatten(gradients),
            state,
            param_leaves.unflatten(weights),
            **self.extra_args,
        )

        def to_float32_update(update: jax.Array, w: jax.Array) -> jax.Array:
            if getattr(update, "dtype", None) == np.float32 and update.shape == w.shape:
                return update
            return jnp.full(
                w.shape, 0 if paths_lib.is_absent(update) else jnp.real(update), np.float32
            )

        return list(map(to_float32_update, param_leaves.align(updates), weights)), state

    @functools.cached_property
    def update_annotations(self) -> list[annotations.Annotation]:
        return list(annotations.iter_annotations(self.update))

    def list_intermediate_annotations(self) -> list[annotations.Annotation]:
        """Returns the annotations on values that are not outputs of `update`."""
        output_ids = set(map(id, self.update.jaxpr.outvars))
        equations = traversal.iter_nested_equations(*self.update.jaxpr.eqns)
        candidates = (
            annotations.get_annotation(eqn)
            for eqn in equations
            if output_ids.isdisjoint(map(id, eqn.outvars))
        )
        return list(filter(None, candidates))

    @functools.cached_property
    def frozen_masks(self) -> list[selectors.Mask]:
        """Each leaf's frozen mask, as declared by this package's transformations."""
        return list(
            annotations.merge_frozen_masks(
                annotations.iter_annotations(self.init), self.param_leaves
            ).values()
        )

    @property
    def has_phases(self) -> bool:
        """Whether an update may take several calls."""
        return any(map(state_schema.is_phase, self.state_leaves))

    @functools.cached_property
    def stores_weights(self) -> bool:
        """Whether the state is initialized from the weights, which must then follow the updates."""
        return any(traversal.find_used_inputs(self.init))

    @functools.cached_property
    def is_forwarded(self) -> list[bool]:
        """Whether `update` returns each state leaf unchanged."""
        return traversal.find_forwarded_inputs(self.update, len(self.state_leaves))

    def find_float_constants(self) -> list[frozenset[float]]:
        """Returns, for each leaf, the float constants that its first update depends on."""
        no_constants = [frozenset[float]()] * len(self.param_leaves)
        state_constants = traversal.trace_float_constants(self.init, no_constants)
        return traversal.trace_float_constants(
            self.update, [*no_constants, *no_constants, *state_constants]
        )[: len(self.param_leaves)]


MAX_SETTING_SIZE = 4096
# A state leaf's class, field and path. Leaves with equal keys are matched in order.
StateKey = tuple[type | None, str, Path]


class SavedSettings(NamedTuple):
    """The values by which a saved state differs from an initial state, excluding moments.

    Attributes:
        values: The values of the state leaves with each key, or None for a reinitialized one.
        is_step_count: Whether each of those leaves is a step count.
        opaque_states: For each leaf whose learning rate may depend on the moments of a state, that
            state's name.
    """

    values: dict[StateKey, list[PyTree]]
    is_step_count: dict[StateKey, list[bool]]
    opaque_states: dict[Path, str]


def _align_saved_values(traced: TracedOptimizer, state: PyTree) -> list[PyTree]:
    """Returns the value in `state` of each state leaf of `traced`."""
    # The dummy values are float32, so they have no extra bits, and no transformation that stores
    # them.
    all_state_leaves = state_tree.flatten_state(state, traced.param_leaves)
    state_leaves = [
        e
        for e in all_state_leaves
        if not paths_lib.is_masked(e.value) and e.state_type is not ExactRoundingState
    ]
    actual, expected = (
        collections.Counter((e.ancestors, e.path, np.shape(e.value)) for e in side)
        for side in (state_leaves, traced.state_leaves)
    )
    if actual != expected:
        state_schema.check_restored(all_state_leaves, traced.param_leaves)
        raise ValueError(
            "`state` must have the structure of `tx.init(params)`, but differs. Convert it with "
            "od.migrate_state first."
        )
    values = collections.defaultdict(list)
    for state_leaf in state_leaves:
        values[state_leaf.ancestors, state_leaf.path].append(state_leaf.value)
    return [
        values[state_leaf.ancestors, state_leaf.path].pop(0) for state_leaf in traced.state_leaves
    ]


def _read_small_array(x: PyTree, state_leaf: StateLeaf) -> PyTree:
    """Returns `x` as a small array that any computation can use, or None if it is not one."""
    is_key = jnp.issubdtype(state_leaf.value.dtype, jax.dtypes.extended)
    if x is None or isinstance(x, jax.ShapeDtypeStruct) or is_key or np.size(x) > MAX_SETTING_SIZE:
        return None
    if isinstance(x, jax.core.Tracer):
        return jnp.asarray(x, state_leaf.value.dtype)
    replicated = isinstance(x, jax.Array) and x.is_fully_replicated
    return np.asarray(x.addressable_data(0) if replicated else x, state_leaf.value.dtype)


def _count_pending_micro_steps(state_leaves: list[StateLeaf], values: list[PyTree]) -> PyTree:
    micro_step = state_schema.find_micro_step(state_leaves)
    micro_steps = (
        _read_small_array(x, e)
        for e, x in zip(state_leaves, values, strict=True)
        if e is micro_step
    )
    return next((calls for calls in micro_steps if calls is not None), 0)


def _group_moments_by_state(traced: TracedOptimizer) -> dict[Path, list[StateLeaf]]:
    """Returns the moments of each state that has any, even if a wrapper has reshaped them."""
    moments = collections.defaultdict(list)
    for state_leaf, is_unchanged in zip(traced.state_leaves, traced.is_forwarded, strict=True):
        is_array = state_leaf.param_index is not None or bool(state_leaf.value.shape)
        if is_array and not is_unchanged and not state_schema.is_setting(state_leaf):
            moments[state_leaf.state_path].append(state_leaf)
    return moments


def _find_opaque_states(
    traced: TracedOptimizer, moments: dict[Path, list[StateLeaf]]
) -> dict[Path, str]:
    opaque: dict[Path, str] = {}
    for state_moments in moments.values():
        state_type, schema = (
            state_moments[0].state_type,
            state_schema.get_state_schema(state_moments[0].state_type),
        )
        if (
            state_type
            and schema.is_complete
            and not (schema.adapts_learning_rate or schema.schedule_reads_age)
        ):
            continue
        paths = [
            traced.param_leaves.paths[e.param_index]
            for e in state_moments
            if e.param_index is not None
        ]
        opaque |= dict.fromkeys(
            paths or traced.param_leaves.paths,
            state_type.__name__ if state_type else "the state",
        )
    return opaque


def read_saved_settings(traced: TracedOptimizer, state: PyTree) -> SavedSettings:
    """Reads the settings in `state`, which may be None. An incomplete accumulation is replayed."""
    state_leaves, moments = traced.state_leaves, _group_moments_by_state(traced)
    values = [None] * len(state_leaves) if state is None else _align_saved_values(traced, state)
    pending_micro_steps, counts_calls = (
        _count_pending_micro_steps(state_leaves, values),
        state_schema.make_call_counter_test(state_leaves),
    )
    saved = SavedSettings({}, {}, _find_opaque_states(traced, moments))
    for state_leaf, x, is_unchanged in zip(state_leaves, values, traced.is_forwarded, strict=True):
        belongs_to_moments = state_leaf.state_path in moments and not (
            is_unchanged or state_schema.is_setting(state_leaf)
        )
        if state_schema.is_phase(state_leaf) or state_leaf.state_type in (
            AdamState,
            InitialWeightsState,
        ):
            belongs_to_moments = True
        is_step_count = state_schema.is_step_count(state_leaf) or (
            state_schema.is_counter(state_leaf) and not belongs_to_moments
        )
        value = (
            _read_small_array(x, state_leaf) if is_step_count or not belongs_to_moments else None
        )
        if (
            value is not None
            and state_schema.is_step_count(state_leaf)
            and counts_calls(state_leaf)
        ):
            value = value - pending_micro_steps
        saved.values.setdefault(state_leaf.key, []).append(value)
        saved.is_step_count.setdefault(state_leaf.key, []).append(is_step_count)
    return saved


class _Source(NamedTuple):
    """A leaf's weights or moments, and whether a value depends on them through a reduction."""

    leaf: int
    is_moment: bool
    is_summed: bool = False


_Sources = frozenset[_Source]
_NONE = _Sources()
# The sign of a gradient is an update of a fixed size, as Adam's is, though it has no moments.
_SIGN = _Source(leaf=-1, is_moment=True)


def _propagate_sources(jaxpr: AnyJaxpr, inputs: list[_Sources]) -> list[_Sources]:
    return traversal.interpret(jaxpr, inputs, lambda var, value: _NONE, _propagate_through_equation)


def _propagate_through_equation(
    eqn: core.JaxprEqn, _: core.Jaxpr, operands: list[_Sources]
) -> list[_Sources]:
    call = traversal.parse_call(eqn)
    if isinstance(call, traversal.Call):
        return _propagate_sources(call.body, operands)
    if isinstance(call, traversal.Cond):
        results = (_propagate_sources(branch, operands[1:]) for branch in call.branches)
        return [operands[0].union(*branch_sources) for branch_sources in zip(*results, strict=True)]
    sources = _NONE.union(*operands)
    if primitives.is_sign(eqn) and not any(source.is_moment for source in sources):
        sources |= {_SIGN}
    if primitives.is_sum(eqn):
        sources = frozenset(source._replace(is_summed=True) for source in sources)
    return [sources] * len(eqn.outvars)


def find_leaves_under_update_norm(traced: TracedOptimizer) -> list[Path]:
    paths = traced.param_leaves.paths
    weights = [frozenset([_Source(leaf, is_moment=False)]) for leaf in range(len(paths))]
    state = [
        # The mean of some micro-batches is still a gradient.
        _NONE
        if state_leaf.param_index is None
        or state_schema.get_state_schema(state_leaf.state_type).accumulates
        else frozenset([_Source(state_leaf.param_index, is_moment=True)])
        for state_leaf in traced.state_leaves
    ]
    update_sources = _propagate_sources(traced.update, [_NONE] * len(paths) + weights + state)

    def depends_on_update_norm(leaf: int) -> bool:
        summed = {
            source.leaf for source in update_sources[leaf] if source.is_moment and source.is_summed
        }
        is_in_a_ratio = _Source(leaf, is_moment=False, is_summed=True) in update_sources[leaf]
        return bool(summed - {leaf} if is_in_a_ratio else summed)

    return [path for leaf, path in enumerate(paths) if depends_on_update_norm(leaf)]
