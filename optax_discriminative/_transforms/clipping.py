"""Gradient clipping, and squared norms by leaf, layer or label, across the shards of a leaf."""

from collections.abc import Hashable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optax_discriminative._introspection import annotations
from optax_discriminative._states import RecordState
from optax_discriminative._tree import selectors
from optax_discriminative._tree.leaves import Leaves, PerLeaf
from optax_discriminative._utils import numerics, paths, sharding
from optax_discriminative._utils.numerics import Factor
from optax_discriminative._utils.paths import PyTree
from optax_discriminative._utils.validation import Scalar

type AxisName = Hashable | Sequence[Hashable] | None


def sum_squares(x: jax.Array, keep: Iterable[int] = ()) -> jax.Array:
    """Sums `|x|^2` in at least float32. With axes to `keep`, the result broadcasts to `x`."""
    x, keep = numerics.promote_to_float32(x), tuple(keep)
    if jnp.iscomplexobj(x):
        return sum_squares(x.real, keep) + sum_squares(x.imag, keep)
    return jnp.sum(x * x, [i for i in range(x.ndim) if i not in keep], keepdims=bool(keep))


def compute_safe_sqrt(squares: jax.Array) -> jax.Array:
    """Returns a square root whose gradient at 0 is 0 instead of NaN."""
    is_zero = squares == 0
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, squares)))


def sum_by_label(
    sums: PerLeaf[jax.Array | None], labels: PerLeaf[selectors.Label]
) -> tuple[list[Hashable], jax.Array]:
    """Returns the distinct labels and their totals.

    `sums` keep the axes along which labels vary.
    """
    present = [
        (total, leaf_labels)
        for total, leaf_labels in zip(sums, labels, strict=True)
        if total is not None
    ]
    distinct = list(
        dict.fromkeys(
            label for _, leaf_labels in present for label in selectors.flatten_label(leaf_labels)
        )
    )
    scalar_sums: dict[Hashable, list[jax.Array]] = {}
    vectors = []
    for total, leaf_labels in present:
        if isinstance(leaf_labels, np.ndarray):
            vectors.append(
                _sum_segments(total, selectors.index_labels(leaf_labels, distinct), len(distinct))
            )
        else:
            scalar_sums.setdefault(leaf_labels, []).append(jnp.sum(total))
    totals = [sum(terms[1:], terms[0]) for terms in scalar_sums.values()]
    index = {label: i for i, label in enumerate(scalar_sums)}
    or_zero = np.array([index.get(label, len(totals)) for label in distinct], np.int32)
    return distinct, sum(vectors, jnp.take(jnp.asarray([*totals, 0.0]), or_zero, mode="clip"))


def _sum_segments(values: jax.Array, position: np.ndarray, count: int) -> jax.Array:
    """Returns a segment sum, as a masked reduction, which needs no annotations under any
    sharding.
    """
    segments = jnp.arange(count, dtype=position.dtype).reshape(-1, *(1,) * position.ndim)
    selected = jnp.where(segments == position[None], values[None], 0)
    return jnp.sum(selected, tuple(range(1, selected.ndim)))


def sum_over_axes(x: jax.Array, names: Iterable[Hashable]) -> jax.Array:
    ordered = tuple(sorted(names, key=str))
    return jax.lax.psum(x, ordered) if ordered else x


class ShardAxes:
    """The mapped axes over which parameters may be split.

    Args:
        axis_name: A name, several, or None.
        scale_free: Whether counting a replicated leaf once per device would be harmless.
    """

    def __init__(self, axis_name: AxisName, *, scale_free: bool) -> None:
        names = axis_name if paths.is_list(axis_name) else [axis_name]
        self.names = frozenset(names) - {None}
        try:
            self.tracked = all(
                sharding.get_varying_mesh_axes(jax.lax.axis_index(name)) for name in self.names
            )
        except NameError as error:
            raise ValueError(
                f"`axis_name` is {axis_name!r}, but the update does not run in a shard_map with "
                "such an axis. Under jit and data-parallel pmap, leave `axis_name` out."
            ) from error
        if not (self.tracked or scale_free):
            raise ValueError(
                "With `eps`, `min_norm`, `labels` or `clip_norm`, split leaves must be "
                "distinguished from replicated ones, which needs shard_map(check_vma=True). Under "
                "data-parallel pmap, leave `axis_name` out."
            )

    def sum_over_shards(self, squares: jax.Array, param: jax.Array) -> jax.Array:
        """Sums `squares` over the devices across which `param` is sharded."""
        return sum_over_axes(
            squares,
            self.names & sharding.get_varying_mesh_axes(param) if self.tracked else self.names,
        )


def make_record_state(learning_rate: Factor, grad_norm: Factor) -> RecordState:
    rate, norm = (jnp.array(x, jnp.float32) for x in (learning_rate, grad_norm))
    return RecordState({"learning_rate": rate}, norm)


def _compute_global_norm(gradients: PyTree, params: PyTree) -> jax.Array:
    def squares(g: jax.Array, w: jax.Array) -> jax.Array:
        return sum_over_axes(
            sum_squares(g), sharding.get_varying_mesh_axes(g) & sharding.get_varying_mesh_axes(w)
        )

    sums = [
        x
        for x in Leaves.from_tree(params).map_to_values(squares, gradients, params)
        if x is not None
    ]
    return compute_safe_sqrt(sum(sums[1:], sums[0])) if sums else jnp.zeros([], jnp.float32)


def clip_gradients(
    gradients: PyTree, params: PyTree, max_norm: Scalar | None
) -> tuple[PyTree, jax.Array]:
    """Returns `gradients` clipped to `max_norm`, if that is given, and their norm before clipping.

    Unlike in Optax, the norm is computed in at least float32 and across all shards.
    """
    norm = _compute_global_norm(gradients, params)
    if max_norm is None:
        return gradients, norm
    limit = numerics.cast_factor(max_norm, norm.dtype)
    factor = limit / jnp.maximum(norm, limit)
    if annotations.is_probed():
        # The norm of dummy gradients is unrelated to that of real ones.
        factor = jnp.maximum(factor, 1)
    return jax.tree.map(lambda g: numerics.scale_update(g, factor), gradients), norm
