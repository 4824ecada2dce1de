"""Adam with moments in at least float32, some of which may be younger than its count.

A parameter that starts to train at step 10,000 has empty moments, but the shared count no
longer corrects their bias, and its updates overshoot up to 6.6 times. So the state also records
the count at the last restart, and flags the elements that restarted then. The flag is the sign
bit of the second moment, which is otherwise unused: it costs no memory and no kernel, can
single out slices of a stack, and is sharded and saved along with the moment.

Only this module reads or writes the flag.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from optax_discriminative import _states
from optax_discriminative._introspection import annotations
from optax_discriminative._states import AdamState
from optax_discriminative._tree.leaves import Leaves, PerLeaf
from optax_discriminative._utils import numerics, paths, sharding, validation, xla
from optax_discriminative._utils.paths import Path, PyTree
from optax_discriminative._utils.validation import Scalar


def init_adam(params: PyTree, mu_dtype: np.dtype | None = None) -> AdamState:
    def first_moment(x: jax.Array) -> jax.Array:
        if mu_dtype is None or jnp.issubdtype(jnp.result_type(x), jnp.complexfloating):
            return numerics.make_compute_zeros(x)
        return jnp.zeros_like(x, mu_dtype)

    moments = _states.AdamMoments(
        count=validation.make_zero_count(),
        mu=jax.tree.map(first_moment, params),
        nu=jax.tree.map(
            lambda x: jnp.zeros_like(x, numerics.get_real_dtype(jnp.result_type(x))), params
        ),
    )
    return AdamState(
        moments, validation.make_zero_count(), tuple(jnp.zeros([], jnp.float32) for _ in range(4))
    )


def _is_flagged(nu: jax.Array, zero_is_flagged: jax.Array) -> jax.Array:
    """Returns whether the sign bit is set.

    After a restart any 0 counts too: a sum turns -0.0 into 0.0.
    """
    bits = jax.lax.bitcast_convert_type(nu, f"int{8 * nu.dtype.itemsize}")
    return bits < zero_is_flagged.astype(bits.dtype)


# These are jitted so that leaves of one shape share one trace.
@jax.jit
def _update_mu(g: jax.Array, mu: jax.Array, b1: jax.Array, complement: jax.Array) -> jax.Array:
    mu = numerics.promote_to_float32(mu)
    return numerics.scale_array(complement, g.astype(mu.dtype)) + numerics.scale_array(b1, mu)


@jax.jit
def _update_nu(
    g: jax.Array,
    mu: jax.Array,
    nu: jax.Array,
    b2: jax.Array,
    complement: jax.Array,
    restarted: jax.Array,
) -> jax.Array:
    g = g.astype(mu.dtype if jnp.iscomplexobj(mu) else nu.dtype)
    square = numerics.cast_factor(complement, nu.dtype) * (g * g.conj()).real
    return (
        jax.lax.select(_is_flagged(nu, restarted), -square, square)
        + numerics.cast_factor(b2, nu.dtype) * nu
    )


@jax.jit
def compute_adam_direction(mu: jax.Array, nu: jax.Array, *corrections: jax.Array) -> jax.Array:
    """Returns `(mu / c1) / (sqrt(nu / c2) + eps)`, where `c1` and `c2` correct for each element's
    age.

    `eps` is corrected by the shared count, which can only shorten a flagged element's first
    updates.
    """
    flagged, unflagged, eps = (term.astype(nu.dtype) for term in corrections)
    return mu / (jnp.sqrt(xla.scale_by_sign(nu, flagged, unflagged)) + eps).astype(mu.dtype)


def _pair_with_complement(decay: Scalar) -> tuple[jax.Array, jax.Array]:
    """Returns `decay` and `1 - decay`.

    For a Python number, the difference is taken before any rounding.
    """
    value = validation.evaluate_schedule(decay, None)
    return jnp.asarray(value), jnp.asarray(1 - value)


def _compute_bias_correction(decay: jax.Array, age: jax.Array) -> jax.Array:
    """Returns the sum of the coefficients in an average of `age` values."""
    return 1 - decay ** age.astype(decay.dtype)


def update_adam(
    leaves: Leaves, gradients: PyTree, state: AdamState, b1: Scalar, b2: Scalar, eps: Scalar
) -> tuple[AdamState, tuple[jax.Array, ...]]:
    """Returns the new state, and the corrections that `compute_adam_direction` takes."""
    count, mu, nu = state.moments
    count = optax.safe_increment(count)
    # If the count was set back to before the restart, nothing is younger than it.
    restart = jnp.where(state.restart < count, state.restart, 0)
    if not isinstance(b1, jax.core.Tracer):
        annotations.add_annotation(annotations.FirstMomentDecay(float(b1)))
    (b1, rest1), (b2, rest2) = _pair_with_complement(b1), _pair_with_complement(b2)
    young1, young2 = (
        _compute_bias_correction(b1, count - restart),
        _compute_bias_correction(b2, count - restart),
    )
    old1, old2 = _compute_bias_correction(b1, count), _compute_bias_correction(b2, count)
    hoist = xla.make_hoisting_identity(count)
    corrections = (
        young1**2 / young2,
        old1**2 / old2,
        hoist(old1 * numerics.cast_factor(eps, old1.dtype)),
    )

    restarted = hoist(jnp.minimum(restart, 1))
    b1 = xla.add_dependency(restarted, b1)
    moments = _states.AdamMoments(
        count=count,
        mu=leaves.map(lambda *x: _update_mu(*x, b1, rest1), gradients, mu, into=mu),
        nu=leaves.map(lambda *x: _update_nu(*x, b2, rest2, restarted), gradients, mu, nu, into=nu),
    )
    weights = tuple(weight.astype(jnp.float32) for weight in (young1, young2, old1, old2))
    return AdamState(moments, restart, weights), corrections


def check_adam(b1: Scalar, b2: Scalar, eps: Scalar) -> None:
    if numerics.is_low_precision(b1) or numerics.is_low_precision(b2):
        raise ValueError(
            "Adam's b1 or b2 has only 16 bits, in which 0.999 becomes 1 and every update NaN. "
            f"{validation.INJECTED_DTYPE_HINT}"
        )
    validation.check_number(b1, "b1", high=1.0 - 1e-7)
    validation.check_number(b2, "b2", high=1.0 - 1e-7)
    validation.check_number(eps, "eps")


def scale_by_adam(
    b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8, mu_dtype: DTypeLike | None = None
) -> optax.GradientTransformation:
    """Returns `optax.scale_by_adam` with an `AdamState`. Its updates are at least float32."""
    check_adam(b1, b2, eps)
    moment_dtype = None if mu_dtype is None else validation.parse_float_dtype(mu_dtype, "mu_dtype")

    def update_fn(
        updates: PyTree, state: AdamState, params: PyTree = None
    ) -> tuple[PyTree, AdamState]:
        leaves, old_mu = Leaves.from_tree(updates if params is None else params), state.moments.mu
        state, corrections = update_adam(leaves, updates, state, b1, b2, eps)
        _, mu, nu = state.moments
        updates = leaves.map(
            lambda _, *x: compute_adam_direction(*x, *corrections), updates, mu, nu
        )
        if moment_dtype is not None:
            mu = leaves.map(lambda new, old: new.astype(old.dtype), mu, old_mu)
        return updates, state._replace(moments=state.moments._replace(mu=mu))

    return optax.GradientTransformation(lambda params: init_adam(params, moment_dtype), update_fn)


def _set_restart(count: int, state: AdamState, mu: PyTree, nu: PyTree) -> AdamState:
    moments = state.moments._replace(mu=mu, nu=nu)
    return AdamState(
        moments,
        sharding.fill_like(state.restart, count),
        sharding.fill_like(state.restart_weights, 0.0),
    )


def clear_restart_flags(state: AdamState) -> AdamState:
    """Returns the state with unflagged moments that match the shared count and have the same
    unbiased values.
    """
    young1, young2, old1, old2 = map(sharding.read_scalar, state.restart_weights)
    first, second = (old1 / young1, old2 / young2) if young2 else (1.0, 1.0)
    _, mu, nu = state.moments
    leaves = Leaves.from_tree(nu)

    def read_flags(nu: jax.Array) -> jax.Array | None:
        flagged = jnp.signbit(sharding.move_to_device(nu))
        return flagged if sharding.read_scalar(jnp.any(flagged)) else None

    flags = leaves.map_to_values(read_flags, nu)
    mu = leaves.map(
        lambda flagged, x: sharding.move_to_device(x) * jnp.where(flagged, first, 1),
        flags,
        mu,
        into=mu,
    )
    nu = leaves.map(
        lambda flagged, x: abs(sharding.move_to_device(x)) * jnp.where(flagged, second, 1),
        flags,
        nu,
        into=nu,
    )
    return _set_restart(0, state, mu, nu)


def restart_moments(state: AdamState, stale_masks: Mapping[Path, jax.Array]) -> AdamState:
    """Returns the state with the elements in `stale_masks` zeroed, and their bias correction
    restarted.
    """
    leaves, count = (
        Leaves.from_tree(state.moments.nu),
        int(sharding.read_scalar(state.moments.count)),
    )
    pairs = leaves.index_by_path(leaves.values).items()
    masks = PerLeaf(None if paths.is_absent(nu) else stale_masks.get(path) for path, nu in pairs)
    if not count or all(mask is None for mask in masks):
        return state
    if sharding.read_scalar(state.restart) != count:
        state = clear_restart_flags(state)
    _, mu, nu = state.moments
    mu = leaves.map(
        lambda mask, x: jnp.where(mask, 0, sharding.move_to_device(x)), masks, mu, into=mu
    )
    nu = leaves.map(
        lambda mask, x: jnp.where(mask, -0.0, sharding.move_to_device(x)), masks, nu, into=nu
    )
    return _set_restart(count, state, mu, nu)
