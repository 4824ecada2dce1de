"""Arithmetic in at least float32, and the bit layout of 16-bit floats.

Every cast is explicit, for JAX's strict dtype promotion.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

# A Python float, a scalar array, or an array that broadcasts over a leaf's layers or rows.
Factor = float | np.ndarray | jax.Array


def get_compute_dtype(dtype: DTypeLike) -> np.dtype:
    """Returns `dtype`, or float32 if that is more precise."""
    canonical = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    return (
        canonical
        if jnp.issubdtype(canonical, jnp.inexact) and canonical.itemsize >= 4
        else np.dtype("f4")
    )


def get_real_dtype(dtype: DTypeLike) -> np.dtype:
    return np.finfo(get_compute_dtype(dtype)).dtype


def promote_to_float32(x: ArrayLike) -> jax.Array:
    return jnp.asarray(x, get_compute_dtype(jnp.result_type(x)))


def promote_abstract_array(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, get_compute_dtype(x.dtype), sharding=x.sharding)


def make_compute_zeros(x: jax.Array) -> jax.Array:
    return jnp.zeros_like(x, get_compute_dtype(jnp.result_type(x)))


def cast_factor(x: ArrayLike, dtype: DTypeLike) -> float | jax.Array:
    """Converts a factor to `dtype`. A Python number is weakly typed, and is returned unchanged."""
    return x if type(x) is float or type(x) is int else jnp.asarray(x, dtype)


def get_update_dtype(gradient: jax.Array, param: jax.Array) -> np.dtype:
    """Returns the dtype of an update, which is the more precise of the gradient's and the
    parameter's.
    """
    return max(jnp.result_type(gradient), jnp.result_type(param), key=lambda d: d.itemsize)


def is_exactly(factor: object, number: float) -> bool:
    """Returns whether `factor` is known to equal `number` at trace time."""
    return isinstance(factor, float) and factor == number


def is_zero_or_one(factor: Factor) -> bool:
    """Returns whether each element of `factor` is known to be 0 or 1 at trace time."""
    return not isinstance(factor, jax.Array) and bool(np.all((factor == 0) | (factor == 1)))


def multiply_factors(a: Factor, b: Factor) -> Factor:
    """Returns `a * b`, which stays on the host if both factors are there."""
    if is_exactly(a, 0.0) or is_exactly(b, 1.0):
        return a
    if is_exactly(b, 0.0) or is_exactly(a, 1.0):
        return b
    if dtypes := [x.dtype for x in (a, b) if isinstance(x, jax.Array)]:
        dtype = np.result_type(*dtypes)
        return cast_factor(a, dtype) * cast_factor(b, dtype)
    return a * b


def scale_array(factor: ArrayLike, x: jax.Array) -> jax.Array:
    """Returns `factor * x` in at least float32."""
    x = promote_to_float32(x)
    return x if is_exactly(factor, 1.0) else cast_factor(factor, x.dtype) * x


def add_scaled(x: jax.Array, factor: ArrayLike, y: jax.Array) -> jax.Array:
    """Returns `x + factor * y` in at least float32.

    If `factor` is the Python float 0.0, `y` is ignored, so its NaNs do not propagate.
    """
    x = promote_to_float32(x)
    return x if is_exactly(factor, 0.0) else x + scale_array(factor, jnp.asarray(y, x.dtype))


def scale_update(update: jax.Array, factor: Factor) -> jax.Array:
    """Returns `update * factor`, rounded back to the dtype of `update`."""
    if is_exactly(factor, 1.0):
        return update
    return scale_array(factor, update).astype(jnp.result_type(update))


def zero_where(x: jax.Array, mask: bool | np.ndarray) -> jax.Array:
    """Returns `x` with 0 where `mask` is true, even in place of a NaN."""
    return x if mask is False else jnp.where(mask, 0, x)


def is_low_precision(x: object) -> bool:
    """Returns whether `x` is an array of floats with fewer than 32 bits."""
    dtype = getattr(x, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


_FLOAT32 = np.finfo(np.float32)


def _has_subnormals(dtype: np.dtype) -> bool:
    """Returns whether `dtype` keeps subnormal values.

    Hardware flushes those of bfloat16 and float32.
    """
    return jnp.finfo(dtype).nexp < _FLOAT32.nexp


def _round_subnormals(
    rounded: jax.Array, x: jax.Array, dtype: np.dtype, to_int: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """Corrects `rounded` near 0, where the values of a dtype such as float16 are evenly spaced."""
    if not _has_subnormals(dtype):
        return rounded
    info = jnp.finfo(dtype)
    spacing = float(info.smallest_subnormal)
    return jnp.where(abs(x) < float(info.tiny), to_int(x / spacing) * spacing, rounded)


def round_to_nearest(x: jax.Array, dtype: np.dtype) -> jax.Array:
    rounded = jax.lax.reduce_precision(x, _FLOAT32.nexp, jnp.finfo(dtype).nmant)
    return _round_subnormals(rounded, x, dtype, jnp.round)


def round_stochastically(x: jax.Array, dtype: np.dtype, bits: jax.Array) -> jax.Array:
    """Returns one of the two neighbours of `x` in `dtype`, chosen by random `bits` so that the mean
    is `x`.
    """
    discarded_bits = np.uint32(2 ** (_FLOAT32.nmant - jnp.finfo(dtype).nmant) - 1)
    noisy = jax.lax.bitcast_convert_type(x, jnp.uint32) + (bits & discarded_bits)
    rounded = jax.lax.bitcast_convert_type(noisy & ~discarded_bits, jnp.float32)

    def to_int(y: jax.Array) -> jax.Array:
        uniform = (bits >> 8).astype(jnp.float32) / 2**24
        return jnp.floor(y) + (uniform < y - jnp.floor(y)).astype(jnp.float32)

    return jnp.where(jnp.isnan(x), x, _round_subnormals(rounded, x, dtype, to_int))


def round_half_away_from_zero(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Rounds `x` to `dtype`, with ties away from 0, so that the remainder always fits in 16
    bits.
    """
    # As noise, these bits add half a spacing, both among normal values and among subnormal ones.
    half = np.uint32(2**31 + 2 ** (_FLOAT32.nmant - jnp.finfo(dtype).nmant - 1))
    return round_stochastically(x, dtype, jnp.asarray(half))


def _bitcast_to_int(x: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(x, jnp.int32)


def _count_dropped_bits(dtype: np.dtype) -> int:
    """Returns how many of float32's bits an 8-bit float with 16 extra bits cannot store."""
    return max(0, _FLOAT32.nmant - jnp.finfo(dtype).nmant - 16)


def _is_evenly_spaced(rounded: jax.Array, dtype: np.dtype) -> jax.Array:
    return abs(rounded) <= float(jnp.finfo(dtype).tiny)


def _get_subnormal_resolution(dtype: np.dtype) -> float:
    """Returns the value of one count of the low bits among the subnormal values."""
    return float(jnp.finfo(dtype).smallest_subnormal) / 2**16


def compute_low_bits(x: jax.Array, rounded: jax.Array, dtype: np.dtype) -> jax.Array:
    """Returns the signed number of float32 values from `rounded` to `x`, clipped to half a
    spacing.
    """
    dropped = _count_dropped_bits(dtype)
    half_spacing = 2 ** (_FLOAT32.nmant - jnp.finfo(dtype).nmant - dropped - 1)
    bits = jnp.clip(
        (_bitcast_to_int(abs(x)) - _bitcast_to_int(abs(rounded))) >> dropped,
        -half_spacing,
        half_spacing - 1,
    )
    if _has_subnormals(dtype):
        max_count = np.iinfo(np.int16).max
        measured = jnp.clip(
            jnp.round((x - rounded) / _get_subnormal_resolution(dtype)),
            -max_count,
            max_count,
        )
        bits = jnp.where(_is_evenly_spaced(rounded, dtype), measured.astype(jnp.int32), bits)
    return bits.astype(jnp.int16)


def add_low_bits(rounded: jax.Array, bits: jax.Array, dtype: np.dtype) -> jax.Array:
    """Returns the float32 value for which `compute_low_bits` gave `bits`."""
    counted = _bitcast_to_int(rounded) + (bits.astype(jnp.int32) << _count_dropped_bits(dtype))
    value = jax.lax.bitcast_convert_type(counted, jnp.float32)
    if not _has_subnormals(dtype):
        return jnp.where(rounded == 0, rounded, value)  # Counting down from 0 would give a NaN.
    measured = rounded + bits.astype(jnp.float32) * _get_subnormal_resolution(dtype)
    return jnp.where(_is_evenly_spaced(rounded, dtype), measured, value)
