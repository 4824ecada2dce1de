"""Gradient accumulation."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_discriminative._introspection import annotations, dry_run, rounded_updates, state_tree
from optax_discriminative._states import AccumulationState, WeightedAccumulationState
from optax_discriminative._transforms import sharded_update
from optax_discriminative._tree.leaves import Leaves, PerLeaf
from optax_discriminative._utils import numerics, paths, validation
from optax_discriminative._utils.paths import PyTree
from optax_discriminative._utils.validation import UpdateFn

AnyAccumulationState = AccumulationState | WeightedAccumulationState


class Progress(NamedTuple):
    """The state of an accumulation after this call's micro-batch is counted.

    Attributes:
        micro_batch_count: How many micro-batches it has.
        batch_weight: The weight of this one, or None if they are not weighted.
        weight: The sum of their weights, which are 1 by default.
        is_last: Whether this is its last.
    """

    micro_batch_count: jax.Array
    batch_weight: jax.Array | None
    weight: jax.Array
    is_last: jax.Array

    @property
    def applies_update(self) -> jax.Array:
        return self.is_last & (self.weight != 0)


def check_every(every: int | None, argument: str, *, optional: bool = False) -> None:
    validation.check_number(every, argument, low=1, high=2**31 - 1, integer=True, optional=optional)


def needs_buffer(every: int | None) -> bool:
    """Returns whether `every` needs a buffer.

    An array may change, under `optax.inject_hyperparams`.
    """
    return every is not None and (isinstance(every, jax.Array) or every != 1)


def _parse_batch_weight(state: AnyAccumulationState, batch_weight: PyTree) -> jax.Array | None:
    if not isinstance(state, WeightedAccumulationState):
        if batch_weight is not None:
            raise ValueError(
                "`update` got a `batch_weight`, but this accumulation gives all micro-batches the "
                "same weight. Build the optimizer with weigh_batches=True."
            )
        return None
    if batch_weight is None:
        raise ValueError(
            "With weigh_batches=True, `update` needs each micro-batch's weight, such as its number "
            "of tokens: tx.update(grads, state, params, batch_weight=tokens)."
        )
    validation.check_number(batch_weight, "batch_weight")
    return jnp.asarray(batch_weight, jnp.float32)


def compute_progress(
    state: AnyAccumulationState, every: int, extra_args: Mapping[str, PyTree]
) -> Progress:
    flush = jnp.asarray(extra_args.get("flush", False), bool)
    if flush.shape:
        raise ValueError(f"`flush` must be one bool, but has the shape {flush.shape}.")
    micro_batch_count = state.micro_step + 1
    is_last = flush | (micro_batch_count >= jnp.asarray(every, micro_batch_count.dtype))
    batch_weight = _parse_batch_weight(state, extra_args.get("batch_weight"))
    if isinstance(state, WeightedAccumulationState) and batch_weight is not None:
        return Progress(micro_batch_count, batch_weight, state.weight + batch_weight, is_last)
    return Progress(micro_batch_count, None, micro_batch_count.astype(float), is_last)


def _get_gradient(leaf: PyTree) -> jax.Array | None:
    """Returns `leaf`, or None if it is absent or a float0, as the gradient of a quantized weight
    is.
    """
    return None if paths.is_absent(leaf) or jnp.result_type(leaf) == jax.dtypes.float0 else leaf


def _add_gradient(
    batch_weight: jax.Array | None, total: jax.Array, g: jax.Array | None
) -> jax.Array:
    if g is None:
        return total
    g = g.astype(total.dtype)
    if batch_weight is None:
        return total + g
    # A batch with no tokens has a gradient of 0 / 0.
    return total + jnp.where(batch_weight == 0, 0, numerics.scale_array(batch_weight, g))


def _select_state(
    leaves: Leaves,
    is_updated: PerLeaf[jax.Array],
    applies_update: jax.Array,
    new: PyTree,
    old: PyTree,
) -> PyTree:
    """Returns `new` where an update is applied and `old` elsewhere, in the dtypes of `old`.

    A select works in place. The branches of a `cond` would each copy the state.
    """
    selected = []
    for state_leaf, value in zip(
        state_tree.flatten_state(old, leaves), jax.tree.leaves(new, paths.is_masked), strict=True
    ):
        if not paths.is_masked(value):
            is_new = (
                applies_update
                if state_leaf.param_index is None
                else is_updated[state_leaf.param_index]
            )
            dtype = jax.typeof(state_leaf.value).dtype
            value = value if jax.typeof(value).dtype == dtype else jnp.asarray(value, dtype)
            value = jnp.where(is_new, value, state_leaf.value)
        selected.append(value)
    return state_tree.replace_leaves(new, selected)


def accumulate(
    inner: optax.GradientTransformation, every: int, *, weigh_batches: bool = False
) -> optax.GradientTransformationExtraArgs:
    """Gives `inner` the mean gradient of `every` micro-batches, and returns zeros in between.

    All in `inner` counts updates, so its schedules and windows share one step count. Unlike
    `optax.MultiSteps`, it always sums in at least float32, and lets no NaN through between updates.

    `update` takes two more keywords, whose values may be traced. `flush=True` ends the update with
    this micro-batch, as at the end of an epoch. `batch_weight` is for `weigh_batches`.

    A gradient of None counts as 0. A parameter that has no other throughout an update is not
    changed.

    Args:
        inner: The whole optimizer.
        every: How many micro-batches make one update.
        weigh_batches: Whether `inner` receives `sum(batch_weight * grads) / sum(batch_weight)`. If
            each loss is a mean over `batch_weight` tokens, that is the gradient of the whole batch.
            A weight of 0 adds nothing, even if its gradient is NaN. If all are 0, no update is
            applied.

    Returns:
        A `GradientTransformationExtraArgs`.

    Examples:
        >>> params = jnp.zeros(1)
        >>> tx = od.accumulate(optax.sgd(1.0), 2, weigh_batches=True)
        >>> state = tx.init(params)
        >>> for gradient, tokens in [(1.0, 30), (5.0, 10)]:
        ...     grads = jnp.full(1, gradient)
        ...     updates, state = tx.update(grads, state, params, batch_weight=tokens)
        ...     print(updates)
        [0.]
        [-2.]
    """
    tx = validation.check_transformation(inner, "inner")
    check_every(every, "every")
    validation.check_flag(weigh_batches, "weigh_batches")

    def init_fn(params: PyTree) -> AnyAccumulationState:
        if needs_buffer(every):
            dry_run.check_optimizer_not_injected(tx, params)
        return init_accumulation(tx.init(params), every, weigh_batches, params)

    def update_fn(
        updates: PyTree, state: AnyAccumulationState, params: PyTree = None, **extra_args: object
    ) -> tuple[PyTree, AnyAccumulationState]:
        return accumulate_gradients(tx.update, every, updates, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(
        init_fn, sharded_update.shard_update_like_state(update_fn)
    )


def init_accumulation(
    inner_state: optax.OptState, every: int, weigh_batches: bool, params: PyTree
) -> AnyAccumulationState:
    known_every = None if isinstance(every, jax.core.Tracer) else int(every)
    annotations.add_annotation(annotations.Accumulating(known_every))
    total = jax.tree.map(numerics.make_compute_zeros, paths.unwrap_variables(params))
    if weigh_batches:
        weight = jnp.zeros([], jnp.float32)
        return WeightedAccumulationState(validation.make_zero_count(), total, weight, inner_state)
    return AccumulationState(validation.make_zero_count(), total, inner_state)


def accumulate_gradients(
    inner_update: UpdateFn,
    every: int,
    gradients: PyTree,
    state: AnyAccumulationState,
    params: PyTree,
    /,
    **extra_args: object,
) -> tuple[PyTree, AnyAccumulationState]:
    """Adds `gradients` to the sum, and applies `inner_update` to the mean every `every` calls."""
    progress = compute_progress(state, every, extra_args)
    leaves = Leaves.from_tree(state.total if params is None else params)
    leaf_grads = leaves.align(gradients).map(_get_gradient)
    totals = leaves.map_to_values(
        functools.partial(_add_gradient, progress.batch_weight), state.total, leaf_grads
    )
    inverse_weight = 1 / jnp.where(progress.weight == 0, 1, progress.weight)
    mean = leaves.map(
        lambda total: numerics.scale_array(inverse_weight, total), totals, into=gradients
    )
    inner_args = {k: x for k, x in extra_args.items() if k not in ("batch_weight", "flush")}
    updates, inner_state = inner_update(mean, state.inner_state, params, **inner_args)
    applies_update = progress.applies_update

    def should_update(g: jax.Array | None, total: jax.Array | None) -> jax.Array:
        if g is None and total is not None:  # An earlier micro-batch may have had a gradient.
            return applies_update & jnp.any(total != 0)
        return applies_update

    def select_update(
        update: jax.Array, g: jax.Array | None, w: jax.Array, is_updated: jax.Array
    ) -> jax.Array:
        template = w if g is None else g
        dtype = (
            jnp.result_type(template) if params is None else numerics.get_update_dtype(template, w)
        )
        return rounded_updates.copy_registration(
            update, jnp.where(is_updated, update, 0).astype(dtype)
        )

    is_updated = PerLeaf(map(should_update, leaf_grads, totals))
    new_state = state._replace(
        micro_step=jnp.where(progress.is_last, 0, progress.micro_batch_count),
        total=leaves.map(lambda x: jnp.where(progress.is_last, 0, x), totals, into=state.total),
        inner_state=_select_state(
            leaves, is_updated, applies_update, inner_state, state.inner_state
        ),
    )
    if isinstance(new_state, WeightedAccumulationState):
        new_state = new_state._replace(weight=jnp.where(progress.is_last, 0, progress.weight))
    return leaves.map(select_update, updates, leaf_grads, leaves.values, is_updated), new_state
