"""Expressions that control how XLA fuses and schedules an update. None of them changes a value.

An update is bound by memory traffic, so the aim is one fused pass over each leaf, with no
temporary of a parameter's size, in kernels that are quick to compile.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_discriminative._utils import numerics, paths
from optax_discriminative._utils.numerics import Factor


def _make_opaque_one(non_negative: jax.Array) -> jax.Array:
    """Returns 1, in a form that the compiler cannot fold and that depends on `non_negative`."""
    return jnp.where(non_negative < 0, 0.0, 1.0)


def _is_on_cpu() -> jax.Array:
    return jax.lax.platform_dependent(cpu=lambda: True, default=lambda: False)


@jax.jit
def _make_opaque_one_on_cpu(non_negative: jax.Array) -> jax.Array:
    """Returns `_make_opaque_one` on a CPU, and a constant 1 on any other backend."""
    return jnp.where(_is_on_cpu() & (non_negative < 0), 0.0, 1.0)


def materialize_on_cpu(x: jax.Array) -> jax.Array:
    """Returns `x`, which the CPU backend then writes to memory instead of recomputing in each
    consumer.

    That backend's kernels have one output. If two of them overwrite arrays that both read, it
    first copies both arrays. It never repeats a division, so this one ends the shared work.
    """
    return x / jnp.where(_is_on_cpu() & jnp.isnan(x), 2, 1).astype(x.dtype)


def make_hoisting_identity(count: jax.Array) -> Callable[[ArrayLike], jax.Array]:
    """Returns an identity function for factors, whose result XLA passes to kernels as an argument.

    XLA copies cheap scalar arithmetic, constants included, into every kernel that uses the
    result, but it stops at a quotient or a remainder. Kernels then stay small, and layers with
    different multipliers share them instead of each compiling its own. A factor that ends in a
    division needs no such help.
    """
    one = jax.lax.rem(_make_opaque_one(count), 2.0)
    return paths.memoize_by_identity(
        lambda x: numerics.promote_to_float32(x) / one.astype(numerics.promote_to_float32(x).dtype)
    )


def add_dependency(non_negative: jax.Array, factor: jax.Array) -> jax.Array:
    """Returns `factor`, for a kernel that must not start before those that read `non_negative`.

    The CPU runtime starts kernels in the order in which their operands become ready. If only one
    of a leaf's two moments waits for a scalar, all of the other kind run first, and each gradient
    is fetched from memory twice.
    """
    return factor * _make_opaque_one_on_cpu(non_negative).astype(factor.dtype)


@dataclasses.dataclass(frozen=True)
class RecomputedArray:
    """The parameter-sized array `compute(*factors)`, which each consumer computes separately.

    XLA merges equal expressions, and its CPU backend writes a result with several consumers to
    memory. Computing it again inside each consumer is faster, so each gets factors that XLA takes
    for new values. The TPU compiler does that by itself, and without this help it can take both
    norms of a trust ratio in one pass.
    """

    compute: Callable[..., jax.Array]
    factors: tuple[Factor, ...]

    def evaluate(self) -> jax.Array:
        """Returns the array, for its only consumer."""
        return self.compute(*self.factors)

    def evaluate_after(self, non_negative: jax.Array) -> jax.Array:
        """Returns the array, for a consumer that runs once `non_negative` is available."""
        one = _make_opaque_one_on_cpu(non_negative)

        def make_opaque(factor: Factor) -> Factor:
            if numerics.is_exactly(factor, 0.0):
                return factor
            return factor * (one.astype(factor.dtype) if isinstance(factor, jax.Array) else one)

        return self.compute(*map(make_opaque, self.factors))


def scale_by_sign(x: jax.Array, negative: jax.Array, positive: jax.Array) -> jax.Array:
    """Returns `|x|` times `negative` or `positive`, by the sign of each element.

    Neither factor is negative.

    With a select instead, XLA gives LAMB temporaries of the size of the parameters.
    """
    return jnp.maximum(-negative * x, positive * x)
