"""The exponential moving average of the parameters that `ema` keeps, and `averaged`, which reads
it.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from optax_discriminative._introspection import rounded_updates, state_schema, state_tree
from optax_discriminative._introspection.state_tree import StateLeaf
from optax_discriminative._states import AverageState, ExactRoundingState
from optax_discriminative._tree import selectors, slices
from optax_discriminative._tree.leaves import Leaves
from optax_discriminative._utils import nnx, numerics, paths, validation, xla
from optax_discriminative._utils.nnx import NnxOptimizer
from optax_discriminative._utils.paths import Path, PyTree
from optax_discriminative._utils.validation import Scalar


def check_ema(ema: Scalar | None) -> None:
    if numerics.is_low_precision(ema):
        raise ValueError(
            "`ema` has only 16 bits, in which 0.999 becomes 1 and the average NaN. "
            f"{validation.INJECTED_DTYPE_HINT}"
        )
    validation.check_number(ema, "ema", high=1.0 - 1e-7, optional=True)


def _copy_as_float32(w: jax.Array | jax.ShapeDtypeStruct) -> jax.Array | jax.ShapeDtypeStruct:
    # An abstract weight stays abstract, since zeros in its place would be mistaken for real
    # weights.
    if isinstance(w, jax.ShapeDtypeStruct):
        return numerics.promote_abstract_array(w)
    return jnp.array(w, numerics.get_compute_dtype(jnp.result_type(w)))


def _compute_newest_coefficient(ema: Scalar, count: jax.Array) -> jax.Array:
    """Returns `(1 - ema) / (1 - ema ** count)`, without the cancellation in either difference."""
    complement = jnp.asarray(1 - validation.evaluate_schedule(ema, None))
    coefficient = complement / -jnp.expm1(count.astype(complement.dtype) * jnp.log1p(-complement))
    return jnp.where(count == 1, 1, coefficient)


def _compute_updated_param(
    w: jax.Array, update: jax.Array | None, bits: jax.Array | None
) -> jax.Array:
    new = (
        numerics.promote_to_float32(w)
        if update is None or paths.is_masked(update)
        else numerics.add_scaled(w, 1.0, update)
    )
    if not numerics.is_low_precision(w):
        return new
    new = numerics.round_to_nearest(new, w.dtype)
    return (
        new if bits is None or paths.is_masked(bits) else numerics.add_low_bits(new, bits, w.dtype)
    )


def init_average(inner_state: optax.OptState, params: PyTree) -> AverageState:
    return AverageState(
        inner_state, validation.make_zero_count(), jax.tree.map(_copy_as_float32, params)
    )


def update_average(
    decay: Scalar, updates: PyTree, state: AverageState, params: PyTree
) -> tuple[PyTree, AverageState]:
    """Adds `params + updates` to the average. `state.inner_state` must already be the new one."""
    leaves, count = Leaves.from_tree(params), optax.safe_increment(state.updates_seen)
    coefficient = xla.make_hoisting_identity(count)(_compute_newest_coefficient(decay, count))
    rounding_state = state.inner_state[-1]
    has_low_bits = isinstance(rounding_state, ExactRoundingState)
    low_bits = leaves.align(rounding_state.low_bits if has_low_bits else None)

    def update_leaf(
        average: jax.Array,
        w: jax.Array,
        update: jax.Array | None,
        bits: jax.Array | None,
        frozen: selectors.Mask,
    ) -> jax.Array:
        new_param = _compute_updated_param(w, update, bits)
        mixed = numerics.add_scaled(average, coefficient, new_param - average)
        new_average = jnp.where(coefficient == 1, new_param, mixed)
        return (
            new_average
            if frozen is False
            else jnp.where(frozen, numerics.promote_to_float32(w), new_average)
        )

    averages = leaves.map(
        update_leaf, state.average, params, leaves.align(updates), low_bits, leaves.frozen
    )
    new_state = AverageState(state.inner_state, count, averages)
    return leaves.map(rounded_updates.register_averaged, updates), new_state


def _merge_average(state_leaf: StateLeaf, w: jax.Array) -> jax.Array:
    """Returns the average in the slices that the state stores, and `w` in the others."""

    def restore_level(w: jax.Array, level: int) -> jax.Array:
        if level == len(state_leaf.slice_specs):
            return state_leaf.value
        slice_spec = state_leaf.slice_specs[level]
        kept = restore_level(slices.take_slices(w, slice_spec), level + 1)
        dropped = np.expand_dims(
            slice_spec.dropped, [i for i in range(w.ndim) if i != slice_spec.axis]
        )
        return jnp.where(
            dropped,
            numerics.promote_to_float32(w),
            slices.restore_slices(kept, slice_spec, like=w),
        )

    return restore_level(w, 0)


def averaged[Model](
    state: optax.OptState | NnxOptimizer, params: Model, *, dtype: DTypeLike | None = None
) -> Model:
    """The model with the average of its weights, which an optimizer with `ema` has kept.

    After `t` updates, that is the mean of the weights after updates 1 to `t`, where the `i`-th
    counts `ema ** (t - i)`. It can be jitted.

    Args:
        state: The optimizer's state, in any chain, or an `nnx.Optimizer`.
        params: The parameters, or an NNX module. What is frozen comes from here.
        dtype: The dtype of all floating-point parameters. By default, each keeps its own.

    Returns:
        A new tree or module like `params`. It shares the frozen arrays with `params`.

    Raises:
        ValueError: If the state has no average, or has one of another model.

    Examples:
        >>> params = jnp.zeros((1, 1))
        >>> tx = od.finetune(1.0, ema=0.5)
        >>> state = tx.init(params)
        >>> for _ in range(2):
        ...     updates, state = tx.update(-jnp.ones((1, 1)), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> round(params.item(), 2), round(od.averaged(state, params).item(), 2)
        (2.0, 1.67)
    """
    target_dtype = None if dtype is None else validation.parse_float_dtype(dtype, "dtype")
    opt_state, trained = nnx.get_state_and_params(state, params)
    leaves = Leaves.from_tree(trained)
    state_leaves = state_tree.flatten_state(opt_state, leaves)
    counts = {
        e.state_path: e.value for e in state_leaves if e.is_field(AverageState, "updates_seen")
    }
    if not counts:
        raise ValueError(
            "The state has no average of the weights. Build the optimizer with ema=0.999. If the "
            "state was loaded with no template, open it with od.upgrade_state."
        )
    averages = [
        e for e in state_leaves if state_schema.is_average(e) and not paths.is_masked(e.value)
    ]
    if unmatched := [
        state_leaf.path for state_leaf in averages if not state_leaf.has_param_shape(leaves)
    ]:
        raise ValueError(
            f"The state's average of {paths.format_paths(unmatched)} matches no parameter. Pass "
            "the parameters that the optimizer trains. If its frozen slices are scattered, call "
            "this outside jit."
        )
    by_path = {leaves.paths[state_leaf.param_index or 0]: state_leaf for state_leaf in averages}

    def read_average(path: Path, w: jax.Array) -> jax.Array:
        if not (hasattr(w, "dtype") and jnp.issubdtype(w.dtype, jnp.inexact)):
            return w
        leaf_dtype = w.dtype if target_dtype is None or jnp.iscomplexobj(w) else target_dtype
        if (state_leaf := by_path.get(path)) is None:
            return w.astype(leaf_dtype)
        has_begun = jnp.any(counts[state_leaf.state_path] > 0)
        return jnp.where(
            has_begun, _merge_average(state_leaf, w), numerics.promote_to_float32(w)
        ).astype(leaf_dtype)

    model = Leaves.from_tree(
        nnx.get_params_including(params, state.wrt if nnx.is_optimizer(state) else None)
    )
    return nnx.replace_variables(
        params, model.unflatten(map(read_average, model.paths, model.values))
    )
