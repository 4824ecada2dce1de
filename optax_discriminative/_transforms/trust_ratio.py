"""The trust ratio of LARS and LAMB."""

import functools
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import optax

from optax_discriminative._introspection import annotations, rounded_updates
from optax_discriminative._transforms import clipping, multipliers
from optax_discriminative._tree import selectors
from optax_discriminative._tree import stacks as stacks_lib
from optax_discriminative._tree.leaves import Leaves, PerLeaf
from optax_discriminative._tree.selectors import Labels, Selection, Selector
from optax_discriminative._tree.stacks import Stacked
from optax_discriminative._utils import numerics, validation
from optax_discriminative._utils import paths as paths_lib
from optax_discriminative._utils.numerics import Factor
from optax_discriminative._utils.paths import PyTree
from optax_discriminative._utils.validation import Scalar


def compute_trust_ratio(
    param_squares: jax.Array,
    update_squares: jax.Array,
    *,
    min_norm: Scalar = 0.0,
    coefficient: Scalar = 1.0,
    eps: Scalar = 0.0,
    weight_decay: Scalar = 0.0,
    max_ratio: Scalar | None = None,
) -> jax.Array:
    """Returns `c * |w| / (|u| + weight_decay * |w| + eps)`, and 1 where either norm is 0."""
    number = functools.partial(numerics.cast_factor, dtype=param_squares.dtype)
    w = jnp.maximum(clipping.compute_safe_sqrt(param_squares), number(min_norm))
    u = jnp.maximum(clipping.compute_safe_sqrt(update_squares.astype(w.dtype)), number(min_norm))
    is_zero = (w == 0) | (u == 0)
    denominator = jnp.where(is_zero, 1, u + number(weight_decay) * w + number(eps))
    ratio = number(coefficient) * w / denominator
    if max_ratio is not None:
        ratio = jnp.minimum(ratio, number(max_ratio))
    return jnp.where(is_zero, 1, ratio)


def select_factor(mask: selectors.Mask, value: Factor, otherwise: float) -> Factor:
    if isinstance(mask, bool):
        return value if mask else otherwise
    return jnp.where(mask, value, otherwise)


def check_layers_unambiguous(leaves: Leaves, adapted: PerLeaf[selectors.Mask]) -> None:
    """Raises ValueError if an ambiguous axis decides whether an adapted leaf has several ratios."""
    rows = zip(leaves.paths, leaves.values, adapted, strict=True)
    paths = [path for path, x, mask in rows if mask is not False and not paths_lib.is_masked(x)]
    for ambiguity in leaves.stacking.ambiguities:
        if any(map(ambiguity.contains, paths)):
            raise ambiguity.make_error("Whether each slice has a separate trust ratio")


def scale_by_trust_ratio(
    min_norm: Scalar = 0.0,
    trust_coefficient: Scalar = 1.0,
    eps: Scalar = 0.0,
    *,
    weight_decay: Scalar = 0.0,
    max_ratio: Scalar | None = None,
    mask: Selector | None = None,
    labels: Labels | None = None,
    stacked: Stacked = None,
    axis_name: clipping.AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """Scales each update by the ratio of its parameter's norm to its own.

    The factor is `trust_coefficient * |w| / (|u| + weight_decay * |w| + eps)`, and 1 where
    either norm is 0. Norms are taken in at least float32, and leave out what an enclosing
    `with_frozen` freezes. The first three arguments are those of `optax.scale_by_trust_ratio`.

    Args:
        min_norm: A floor on both norms.
        trust_coefficient: A multiplier on the ratio.
        eps: Added to the denominator.
        weight_decay: Enters the denominator only. It decays nothing.
        max_ratio: A cap on the factor.
        mask: A selector for the parameters to scale. The default is all of them.
        labels: Leaves and slices with one label share one ratio, from their joint norms.
        stacked: Scanned subtrees, `{pattern: layer axis}`. Without `labels`, each slice has its
            own ratio.
        axis_name: The `shard_map` axes over which parameters are split. Leave it out under
            `jit` and data-parallel `pmap`.

    Returns:
        A `GradientTransformationExtraArgs`.

    Examples:
        >>> params, grads = {"w": jnp.array([3.0, 4.0])}, {"w": jnp.array([0.0, 0.5])}
        >>> tx = od.scale_by_trust_ratio()
        >>> print(tx.update(grads, tx.init(params), params)[0]["w"])
        [0. 5.]

    References:
        You et al., [Large Batch Training of Convolutional
        Networks](https://arxiv.org/abs/1708.03888), 2017.
    """
    validation.check_number(min_norm, "min_norm")
    validation.check_number(trust_coefficient, "trust_coefficient")
    validation.check_number(eps, "eps")
    validation.check_number(weight_decay, "weight_decay")
    validation.check_number(max_ratio, "max_ratio", optional=True)
    selectors.check_labels(labels, "labels")
    stacks, selection = (
        stacks_lib.check_stacked(stacked),
        Selection(True if mask is None else mask, "mask"),
    )
    compute_ratio = functools.partial(
        compute_trust_ratio,
        min_norm=min_norm,
        coefficient=trust_coefficient,
        eps=eps,
        weight_decay=weight_decay,
        max_ratio=max_ratio,
    )

    def init_fn(params: PyTree) -> optax.EmptyState:
        leaves = Leaves.from_tree(params, stacks)
        masks = selection.resolve(leaves)
        if labels is None:
            check_layers_unambiguous(leaves, masks)
        else:
            selectors.resolve_labels(labels, leaves, "labels")
        # For `migrate_state`, which cannot trace an update that needs a mesh.
        annotations.annotate_structure(leaves)
        return optax.EmptyState()

    def update_fn(
        updates: PyTree, state: optax.EmptyState, params: PyTree = None, **extra_args: object
    ) -> tuple[PyTree, optax.EmptyState]:
        leaves = Leaves.from_tree(validation.require_params(params, "scale_by_trust_ratio"), stacks)
        annotations.annotate_structure(leaves)
        masks = selection.resolve(leaves)
        shards = clipping.ShardAxes(
            axis_name,
            scale_free=labels is None
            and validation.is_equal_or_traced(eps, 0)
            and validation.is_equal_or_traced(min_norm, 0),
        )
        adapted = leaves.map_to_values(lambda u, mask: None if mask is False else u, updates, masks)
        for path, update in leaves.index_by_path(adapted).items():
            if rounded_updates.get_rounding_source(update):
                raise rounded_updates.make_scaling_error("scale_by_trust_ratio", path)
            rounded_updates.check_not_averaged(update, "scale_by_trust_ratio", path)
        u, w = (
            leaves.map_to_values(numerics.zero_where, x, leaves.frozen) for x in (adapted, params)
        )
        if labels is None:
            ratios = _compute_layer_ratios(compute_ratio, leaves, u, w, shards)
        else:
            groups = selectors.resolve_labels(labels, leaves, "labels").values
            ratios = _compute_group_ratios(compute_ratio, leaves, u, w, shards, masks, groups)
        factors = leaves.map_to_values(
            lambda ratio, mask: select_factor(mask, ratio, 1.0), ratios, masks
        )
        return leaves.map(numerics.scale_update, adapted, factors, into=updates), state

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


def _compute_layer_ratios(
    compute_ratio: Callable[..., jax.Array],
    params: Leaves,
    updates: PyTree,
    weights: PyTree,
    shards: clipping.ShardAxes,
) -> PerLeaf[Factor | None]:
    def ratio(u: jax.Array, w: jax.Array, keep: stacks_lib.Axes) -> jax.Array:
        return compute_ratio(
            *(shards.sum_over_shards(clipping.sum_squares(x, keep), w) for x in (w, u))
        )

    return params.map_to_values(ratio, updates, weights, params.layer_axes)


def _compute_group_ratios(
    compute_ratio: Callable[..., jax.Array],
    params: Leaves,
    updates: PyTree,
    weights: PyTree,
    shards: clipping.ShardAxes,
    masks: PerLeaf[selectors.Mask],
    labels: PerLeaf[selectors.Label],
) -> PerLeaf[Factor | None]:
    def squares(
        _: jax.Array, x: jax.Array, w: jax.Array, mask: selectors.Mask, label: selectors.Label
    ) -> jax.Array:
        selected = select_factor(
            mask, clipping.sum_squares(x, selectors.find_varying_axes(label, mask)), 0.0
        )
        return shards.sum_over_shards(jnp.asarray(selected), w)

    def totals(tree: PyTree) -> tuple[list[Hashable], jax.Array]:
        return clipping.sum_by_label(
            params.map_to_values(squares, updates, tree, params.tree, masks, labels), labels
        )

    (distinct, w), (_, u) = totals(weights), totals(updates)
    ratios = compute_ratio(w, u)

    def ratio(label: selectors.Label) -> jax.Array:
        position = selectors.index_labels(label, distinct)
        return jnp.take(ratios, position.ravel(), mode="clip").reshape(position.shape)

    memoized_ratio = multipliers.memoize_by_value(ratio)
    return params.map_to_values(lambda _, label: memoized_ratio(label), updates, labels)
