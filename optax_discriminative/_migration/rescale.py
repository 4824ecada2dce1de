"""`rescale`, which sets a new learning rate scale, weight decay or step count in a state."""

import jax.numpy as jnp
import optax

from optax_discriminative._introspection import state_schema, state_tree
from optax_discriminative._introspection.state_tree import StateLeaf, StateNode
from optax_discriminative._states import FinetuneState, RescalableState
from optax_discriminative._tree.leaves import Leaves
from optax_discriminative._utils import nnx, paths, sharding, validation
from optax_discriminative._utils.validation import Scalar

_STATELESS_GROUP = [state_schema.Masked, optax.EmptyState]  # As under `optax.set_to_zero`.


class UnsupportedChainError(Exception):
    """Names the transformation that a new value would miss, or might apply to twice."""


def _contains_state_type(state_node: StateNode, state_types: tuple[type, ...]) -> bool:
    return any(state_type in state_types for state_type in state_node.list_state_types())


def _check_scale_equivariant(member: StateNode) -> None:
    """Raises unless a transformation without a scale state neither adds updates nor normalizes
    them.
    """
    if member.state_type is state_schema.Masked and member.list_state_types() != _STATELESS_GROUP:
        raise UnsupportedChainError("an optimizer under another optax.masked")
    for state_type in member.list_state_types():
        if not state_schema.get_state_schema(state_type).is_scale_equivariant:
            raise UnsupportedChainError(f"the transformation with a {state_type.__name__}")


def _select_in_partition(
    groups: dict[object, StateNode], state_types: tuple[type, ...]
) -> list[StateNode]:
    for label, group in groups.items():
        if (
            not _contains_state_type(group, state_types)
            and group.list_state_types() != _STATELESS_GROUP
        ):
            raise UnsupportedChainError(f"the partition {label!r}")
    return list(groups.values())


def _select_in_chain(members: list[StateNode], state_types: tuple[type, ...]) -> list[StateNode]:
    candidates = [member for member in members if _contains_state_type(member, state_types)]
    # A factor after rounding would undo the rounding.
    rounds = any(
        state_type in state_schema.ROUNDING
        for member in candidates
        for state_type in member.list_state_types()
    )
    if candidates[-1].state_type is RescalableState and not rounds:
        candidates, members = (
            candidates[-1:],
            members[members.index(candidates[-1]) :],
        )
    else:
        candidates = [member for member in candidates if member.state_type is not RescalableState]
    # This package's optimizers are in parallel, under masks or as separate ones. Scales may be in
    # series.
    if len(candidates) > 1 and any(
        _contains_state_type(member, (RescalableState,)) for member in candidates
    ):
        raise UnsupportedChainError("a chain with several scales")
    for member in members:
        if not _contains_state_type(member, state_types):
            _check_scale_equivariant(member)
    return candidates


def find_states_to_set(state_node: StateNode, state_types: tuple[type, ...]) -> list[StateNode]:
    """Returns the states, among those of `state_types`, in which to set a new value.

    Raises:
        OutOfReach: If it would not apply to some update exactly once.
    """
    if state_node.state_type in state_types:
        return [state_node]
    if not _contains_state_type(state_node, state_types):
        return []
    inner, schema = (
        list(state_node.children.values()),
        state_schema.get_state_schema(state_node.state_type),
    )
    if state_node.state_type is state_schema.Partition:
        inner = _select_in_partition(state_node[state_schema.PARTITIONS].children, state_types)
    elif state_node.is_chain:
        inner = _select_in_chain(inner, state_types)
    elif schema.probe:
        inner.remove(state_node[schema.probe])
    # A named tuple with the parameters in it is a training state, and wraps nothing.
    elif state_node.state_type and not schema.is_complete and "params" not in state_node.children:
        raise UnsupportedChainError(f"what {state_node.state_type.__name__} wraps")
    return [target for child in inner for target in find_states_to_set(child, state_types)]


# The new value of each field that changes.
_Changes = dict[StateNode, Scalar]

_RESTORE_HINT = (
    "If it is a checkpoint of plain dicts, restore it into the structure of tx.init(params) "
    "first; with NNX, pass the optimizer."
)


def _may_drive_schedule(state_leaf: StateLeaf) -> bool:
    """Returns whether `state_leaf` may be a count that a schedule reads, although it is not a
    step count.
    """
    schema = state_schema.get_state_schema(state_leaf.state_type)
    if (
        paths.is_masked(state_leaf.value)
        or state_leaf.path
        or state_schema.is_step_count(state_leaf)
    ):
        return False
    is_integer = jnp.issubdtype(jnp.result_type(state_leaf.value), jnp.integer)
    is_unknown = not (schema.is_complete or schema.age_is_bias_correction_only)
    return is_integer and (schema.schedule_reads_age or is_unknown)


def _set_step(state: optax.OptState, step: int) -> optax.OptState:
    state_leaves = state_tree.flatten_state(state, Leaves.from_tree({}))
    if not any(map(state_schema.is_step_count, state_leaves)):
        raise ValueError(
            "`step` sets the step count of schedules and windows, but the state has no count "
            f"other than that for bias correction. Shift the schedule instead. {_RESTORE_HINT}"
        )
    if missed := [
        e.state_type.__name__ for e in state_leaves if e.state_type and _may_drive_schedule(e)
    ]:
        raise ValueError(
            f"`step` cannot set the count of {', '.join(dict.fromkeys(missed))}, which a schedule "
            "may read, since it may also be for bias correction. Shift the schedules instead."
        )
    leaves = [state_leaf.value for state_leaf in state_leaves]
    for index, value in state_schema.compute_counts_at(step, state_leaves).items():
        leaves[index] = sharding.fill_like(leaves[index], value)
    return state_tree.replace_leaves(state, leaves)


def _plan_scale_changes(root: StateNode, lr_scale: Scalar) -> _Changes:
    changes: _Changes = {
        state["lr_scale"]: 1.0
        for state in root.iter_states()
        if state.state_type in state_schema.SCALE_STATES
    }
    if isinstance(lr_scale, int | float) and lr_scale == 1:
        return changes
    try:
        selected = find_states_to_set(root, state_schema.SCALE_STATES)
    except UnsupportedChainError as unsupported:
        raise ValueError(
            f"`lr_scale` would not scale the updates of {unsupported} exactly once. Chain one "
            "od.rescalable() last, after the entire optimizer, and convert the state with "
            "od.migrate_state. If one partition rounds 16-bit weights, chain one after each other "
            "partition. Rescale the states of separate optimizers separately."
        ) from None
    return changes | {state["lr_scale"]: lr_scale for state in selected}


def _plan_weight_decay_changes(root: StateNode, weight_decay: Scalar | None) -> _Changes:
    """Returns the changes that set `weight_decay`. None restores the constructor's value."""
    changes: _Changes = {}
    for state in root.iter_states():
        if state.state_type is FinetuneState:
            changes[state["weight_decay"]] = 0.0 if weight_decay is None else weight_decay
            changes[state["overrides_weight_decay"]] = weight_decay is not None
    if weight_decay is None:
        return changes
    if not changes:
        raise ValueError(
            "`weight_decay` needs the state of od.finetune, od.lars or od.lamb. Build another "
            "optimizer again with the new weight decay: the state remains compatible."
        )
    try:
        find_states_to_set(root, (FinetuneState,))
    except UnsupportedChainError as unsupported:
        raise ValueError(
            f"`weight_decay` would not apply to {unsupported}. Build the optimizer again with "
            "the new weight decay: the state remains compatible."
        ) from None
    return changes


def rescale(
    opt_state: optax.OptState,
    *,
    lr_scale: Scalar | None = None,
    weight_decay: Scalar | None = None,
    reset: bool = False,
    step: int | None = None,
) -> optax.OptState:
    """Returns the state with a new scale on the learning rate, a new weight decay or a new step.

    It sets and never multiplies, so resuming twice does not compound. Moments and the decay
    mask stay as they are, and nothing is recompiled. An override is saved with the state, and
    applies until it is reset.

    The scale goes to the last `rescalable` of a chain, or else to each of this package's
    optimizers, within partitions and Optax's usual wrappers. If a stateful transformation would
    miss it or undo it, that is an error.

    Args:
        opt_state: A state that contains `finetune`, `lars`, `lamb` or `rescalable`, at any depth.
            `step` alone needs none. An `nnx.Optimizer` is changed in place, and returned.
        lr_scale: The factor on the whole update, weight decay included. None keeps it.
        weight_decay: Replaces the `weight_decay` of `finetune`, `lars` or `lamb`. None keeps it.
        reset: Whether to go back to the constructor's values first.
        step: The step count that schedules and `train_between` read. Adam's bias correction keeps
            its own count. None keeps it.

    Returns:
        A state of the same structure and sharding. A plain `opt_state` is left as it was.

    Examples:
        >>> params = {"kernel": jnp.ones((1, 1))}
        >>> tx = od.finetune(0.1)
        >>> state = od.rescale(od.rescale(tx.init(params), lr_scale=0.5), lr_scale=0.5)
        >>> round(tx.update(params, state, params)[0]["kernel"].item(), 3)
        -0.05
    """
    validation.check_number(lr_scale, "lr_scale", optional=True)
    validation.check_number(weight_decay, "weight_decay", optional=True)
    validation.check_number(step, "step", high=2**31 - 1, integer=True, optional=True)
    if nnx.is_optimizer(opt_state):
        changed = rescale(
            opt_state.opt_state,
            lr_scale=lr_scale,
            weight_decay=weight_decay,
            reset=reset,
            step=step,
        )
        nnx.write_state(opt_state, changed)
        return opt_state
    if step is not None:
        opt_state = _set_step(opt_state, step)
        if lr_scale is None and weight_decay is None and not reset:
            return opt_state
    root = state_tree.parse_state_tree(opt_state)
    changes: _Changes = {}
    if not any(state_type in state_schema.SCALE_STATES for state_type in root.list_state_types()):
        raise ValueError(
            "`opt_state` must contain the state of finetune, muon, lars, lamb or rescalable, but "
            "has none. Chain od.rescalable() last, and convert the state with od.migrate_state. "
            f"{_RESTORE_HINT}"
        )
    if weight_decay is not None or reset:
        changes |= _plan_weight_decay_changes(root, weight_decay)
    if lr_scale is not None or reset:
        changes |= _plan_scale_changes(root, 1.0 if lr_scale is None else lr_scale)
    return root.replace_nodes(
        {
            state_node: sharding.fill_like(state_node.value, value)
            for state_node, value in changes.items()
        }
    )
