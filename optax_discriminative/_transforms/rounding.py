"""Preserves updates that are smaller than the spacing of 16-bit floats."""

import math
import zlib
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_discriminative._introspection import annotations, rounded_updates
from optax_discriminative._states import ExactRoundingState, StochasticRoundingState
from optax_discriminative._states import KahanState as KahanState  # Pickles name it here.
from optax_discriminative._transforms import sharded_update
from optax_discriminative._tree import slices
from optax_discriminative._tree.leaves import Leaves, PerLeaf
from optax_discriminative._tree.slices import SliceSpec
from optax_discriminative._utils import numerics, paths, sharding, validation, xla
from optax_discriminative._utils.paths import Path, PyTree, Shape


def _mix_bits(x: jax.Array) -> jax.Array:
    """Applies the finalizer of Austin Appleby's MurmurHash3."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def generate_random_bits(
    words: Sequence[int | jax.Array],
    shape: Shape,
    slice_specs: Sequence[SliceSpec],
    shard: int | jax.Array,
) -> jax.Array:
    """Returns 32 bits for each element that `slice_specs` keep of shard number `shard`, of `shape`.

    They are a hash of `words` and of the element's index in the full array. Unlike
    `jax.random.bits`, that fuses into the update, and does not change when slices are dropped.
    Shards are taken to follow each other along axis 0.
    """
    salt = jnp.zeros([], jnp.uint32)
    for word in words:
        bits = word.astype(jnp.uint32) if isinstance(word, jax.Array) else np.uint32(word)
        salt = _mix_bits(salt + bits + np.uint32(0x9E3779B9))
    first_index = jnp.asarray(shard, jnp.uint32) * np.uint32(math.prod(shape) % 2**32)
    flat_index = first_index.reshape((1,) * len(shape))
    for axis, size in enumerate(shape):
        index = jnp.arange(size, dtype=jnp.uint32)
        for slice_spec in slice_specs:
            index = index[slice_spec.kept] if slice_spec.axis == axis else index
        stride = np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        flat_index += (index * stride).reshape(
            slices.resize_axis((1,) * len(shape), axis, len(index))
        )
    return _mix_bits((flat_index * np.uint32(0x9E3779B9) + salt) ^ _mix_bits(salt))


Method = Literal["exact", "stochastic"]
# An optimizer may also leave its updates unchanged, for `apply_updates` to round.
Rounding = Method | Literal["nearest"]
METHODS = ("exact", "stochastic")
_MISSING_STATE_ERROR = (
    "The parameters are rounded, but `state` has no state for that rounding, such as an "
    "ExactRoundingState. If an earlier release saved it, open it with od.upgrade_state. If it is "
    "for other dtypes or another `rounding`, convert it with od.migrate_state."
)


def _compute_update_to(target: jax.Array, w: jax.Array, update: jax.Array) -> jax.Array:
    """Returns the update from `w` to `target`, as a value of the weight's dtype, stored in
    float32.
    """
    return jnp.where(
        update == 0, 0, numerics.round_to_nearest(target - numerics.promote_to_float32(w), w.dtype)
    )


@jax.jit
def _round_exactly(u: jax.Array, w: jax.Array, bits: jax.Array) -> tuple[jax.Array, jax.Array]:
    start, dtype = numerics.promote_to_float32(w), w.dtype
    target = numerics.add_low_bits(start, bits, dtype) + u.astype(jnp.float32)
    # An update that is large relative to its weight is itself rounded, and may miss by a little.
    reached = numerics.round_to_nearest(
        start + _compute_update_to(numerics.round_half_away_from_zero(target, dtype), w, u),
        dtype,
    )
    exact = xla.materialize_on_cpu(
        numerics.add_low_bits(reached, numerics.compute_low_bits(target, reached, dtype), dtype)
    )
    weight = numerics.round_half_away_from_zero(exact, dtype)
    return numerics.round_to_nearest(weight - start, dtype).astype(
        u.dtype
    ), numerics.compute_low_bits(exact, weight, dtype)


def _build_exact_rounding() -> optax.GradientTransformationExtraArgs:
    def init_fn(params: PyTree) -> ExactRoundingState:
        leaves = Leaves.from_tree(params)
        low_precision = leaves.mask_leaves(
            params, leaves.values.map(lambda w: not numerics.is_low_precision(w))
        )
        return ExactRoundingState(
            jax.tree.map(lambda w: jnp.zeros_like(w, jnp.int16), low_precision)
        )

    def update_fn(
        updates: PyTree, state: ExactRoundingState, params: PyTree = None, **extra_args: object
    ) -> tuple[PyTree, ExactRoundingState]:
        if not isinstance(state, ExactRoundingState):
            raise ValueError(_MISSING_STATE_ERROR)
        leaves, low_precision = _select_low_precision_updates(updates, params)
        # Weight decay gives frozen elements updates, which must not accumulate.
        low_precision, (bits,) = (
            leaves.map_to_values(numerics.zero_where, low_precision, leaves.frozen),
            state,
        )
        updates, bits = leaves.map_pairs(
            _round_exactly, low_precision, params, bits, into=(updates, bits)
        )
        return annotate_rounded(leaves, updates), ExactRoundingState(bits)

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


def _build_stochastic_rounding(seed: int | jax.Array) -> optax.GradientTransformationExtraArgs:
    def update_fn(
        updates: PyTree, state: StochasticRoundingState, params: PyTree = None, **extra_args: object
    ) -> tuple[PyTree, StochasticRoundingState]:
        leaves, low_precision = _select_low_precision_updates(updates, params)

        def round_leaf(u: jax.Array, w: jax.Array, leaf: int) -> jax.Array:
            name = zlib.crc32(paths.join_path(leaves.paths[leaf]).encode())
            shape = leaves.unsliced.spec.shapes[leaf] or ()
            shard = sharding.get_shard_index(
                sharding.get_varying_mesh_axes(u) & sharding.get_varying_mesh_axes(w)
            )
            bits = generate_random_bits(
                (seed, state.count, name), shape, leaves.slice_specs[leaf], shard
            )
            target = numerics.round_stochastically(
                numerics.promote_to_float32(w) + u.astype(jnp.float32), w.dtype, bits
            )
            return _compute_update_to(target, w, u).astype(u.dtype)

        updates = leaves.map(
            round_leaf, low_precision, params, PerLeaf(range(len(leaves))), into=updates
        )
        return annotate_rounded(leaves, updates), StochasticRoundingState(
            optax.safe_increment(state.count)
        )

    return optax.GradientTransformationExtraArgs(
        lambda params: StochasticRoundingState(validation.make_zero_count()), update_fn
    )


def _select_low_precision_updates(
    updates: PyTree, params: PyTree
) -> tuple[Leaves, PerLeaf[jax.Array | None]]:
    leaves = Leaves.from_tree(validation.require_params(params, "round_updates"))
    low_precision = leaves.map_to_values(
        lambda u, w: u if numerics.is_low_precision(w) else None, updates, params
    )
    for path, update in leaves.index_by_path(low_precision).items():
        if rounded_updates.get_rounding_source(update):
            raise rounded_updates.make_scaling_error("round_updates", path)
    return leaves, low_precision


def annotate_rounded(leaves: Leaves, updates: PyTree) -> PyTree:
    def finish(u: jax.Array, w: jax.Array, path: Path) -> jax.Array:
        source = rounded_updates.RoundedBy.ROUND_UPDATES if numerics.is_low_precision(w) else None
        return rounded_updates.register_rounded(
            annotations.annotate(u, annotations.Rounded(path)), source
        )

    return leaves.map(finish, updates, leaves.values, PerLeaf(leaves.paths))


def resolve_method(rounding: Rounding | None, params: PyTree) -> Method | None:
    """Returns the method for an optimizer's `rounding`, or None if its updates are not rounded."""
    if rounding is None:
        return (
            "exact"
            if any(map(numerics.is_low_precision, Leaves.from_tree(params).values))
            else None
        )
    return None if rounding == "nearest" else rounding


def split_state(
    state: PyTree, rounding: Rounding | None, params: PyTree
) -> tuple[PyTree, PyTree, Method | None]:
    """Returns the state of the earlier stages, the state of rounding, and the rounding method.

    The state decides whether the default rounds, since `describe` passes float32 parameters with
    a state for 16-bit ones.
    """
    is_exact = rounding is None and isinstance(state[-1], ExactRoundingState)
    method = "exact" if is_exact else resolve_method(rounding, params)
    if method is None:
        return state, None, None
    if not isinstance(state[-1], ExactRoundingState | StochasticRoundingState):
        raise ValueError(_MISSING_STATE_ERROR)
    return state[0], state[1], method


def round_updates(
    method: Method = "exact", *, seed: int | None = None
) -> optax.GradientTransformationExtraArgs:
    """Preserves small updates to bfloat16 and float16 weights. Chain it last.

    An update under half the spacing between a weight and its neighbour is rounded away when it is
    applied. This turns each update into one that lands on a 16-bit value, and is right over many
    steps. Other leaves pass through with no state. An update of exactly 0 never changes a weight.
    `finetune`, `lars` and `lamb` do this by themselves.

    Args:
        method: `"exact"` keeps 16 more bits for each weight. With a bfloat16 weight they make a
            float32, so updates add up as they do there. `"stochastic"` rounds up or down at random,
            in proportion to the distances, and keeps only a count. It rounds identically on every
            replica and under any `jit` sharding.
        seed: The seed of `"stochastic"`. None is 0.

    Returns:
        A `GradientTransformationExtraArgs`.

    Examples:
        >>> params = jnp.ones(1, jnp.bfloat16)
        >>> tx = optax.chain(optax.sgd(1e-3), od.round_updates())
        >>> state = tx.init(params)
        >>> for _ in range(250):
        ...     updates, state = tx.update(jnp.ones(1), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> params.item()
        0.75

    References:
        Zamirai et al., [Revisiting BFloat16 Training](https://arxiv.org/abs/2010.06192), 2020.
    """
    validation.check_choice(method, "method", METHODS)
    validation.check_number(seed, "seed", high=2**32 - 1, integer=True, optional=True)
    if method == "stochastic":
        return _build_stochastic_rounding(0 if seed is None else seed)
    exact = _build_exact_rounding()
    return optax.GradientTransformationExtraArgs(
        exact.init, sharded_update.shard_update_like_state(exact.update)
    )
