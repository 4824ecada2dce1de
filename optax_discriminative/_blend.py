"""`blend`, which moves fine-tuned weights back towards the pretrained ones."""

import importlib
import logging
import math
import sys
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from optax_discriminative._depth import selectors
from optax_discriminative._tree import roles, stacks
from optax_discriminative._tree.leaves import Leaves, PerLeaf
from optax_discriminative._tree.selectors import Labels
from optax_discriminative._tree.stacks import Stacked
from optax_discriminative._utils import nnx, numerics, paths, validation
from optax_discriminative._utils.numerics import Factor
from optax_discriminative._utils.paths import Path, PyTree
from optax_discriminative._utils.validation import Scalar

_logger = logging.getLogger("optax_discriminative")


@jax.jit
def _interpolate(w0: jax.Array, w: jax.Array, k: Factor) -> jax.Array:
    start, end = (
        w0.astype(numerics.get_compute_dtype(w.dtype)),
        w.astype(numerics.get_compute_dtype(w.dtype)),
    )
    blended = start + numerics.cast_factor(k, start.dtype) * (end - start)
    # The interpolation may round a `k` of 1, and would turn a mask's -inf into NaN.
    return jnp.where((k == 1) | (start == end), w, blended.astype(w.dtype))


def _shard_like(w: jax.Array, w0: jax.Array) -> jax.Array:
    is_committed = isinstance(w, jax.Array) and not isinstance(w, jax.core.Tracer) and w.committed
    return jax.device_put(w0, w.sharding) if is_committed else w0


def _is_weight(x: PyTree) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact)


def _compute_fractions(
    leaves: Leaves, top: Scalar, bottom: Scalar | None, depth: Labels | None
) -> PerLeaf[Factor | Scalar]:
    """Returns the fraction of its change that each leaf keeps."""
    if bottom is None:
        if depth is not None:
            validation.warn_user("`depth` has no effect without `bottom`.")
        return PerLeaf([top] * len(leaves))
    depths = selectors.make_depth_reader(depth, "depth")(leaves)
    return depths.leaf_depths.map(
        lambda leaf_depth: top + (bottom - top) * ((depths.top - leaf_depth) / max(depths.top, 1))
    )


def _compute_factor_fractions(
    fractions: list[Factor | Scalar], start: list[jax.Array], end: list[jax.Array], path: Path
) -> tuple[jax.Array, jax.Array]:
    """Returns the fractions of an adapter's `A` and `B` at which their product keeps the requested
    one.

    A factor that began at zero is scaled by the fraction, and the other stays as it was trained.
    """
    a_was_zero, b_was_zero = (~jnp.any(w0 != 0) for w0 in start)
    both_changed = jnp.any(start[0] != end[0]) & jnp.any(start[1] != end[1])

    def compute_fraction(k: Factor | Scalar, stays: jax.Array) -> jax.Array:
        is_between = jnp.asarray((k != 0) & (k != 1))
        is_impossible = both_changed & ~a_was_zero & ~b_was_zero & is_between.any()
        if not isinstance(is_impossible, jax.core.Tracer) and is_impossible:
            raise ValueError(
                f"Neither factor of the adapter at {paths.format_paths([path])} is zero in "
                "`initial`, so a blend of the two products needs twice the rank. Merge the "
                "adapters into the weights of both models, and blend those."
            )
        k = jnp.where(is_impossible, jnp.nan, k)  # Under jit, there is no other way to report it.
        return jnp.where(stays & is_between, 1, k)

    return compute_fraction(fractions[0], stays=b_was_zero), compute_fraction(
        fractions[1], stays=a_was_zero & ~b_was_zero
    )


def _add_statistics(
    model: PyTree, leaves: Leaves, fractions: Mapping[Path, Factor | Scalar], top: Scalar
) -> tuple[Leaves, dict[Path, Factor | Scalar]]:
    """Adds a module's running statistics, each with the fraction of a parameter in the same
    module.
    """
    if not nnx.is_module(model):
        return leaves, dict(fractions)
    all_leaves = Leaves.from_tree(nnx.get_params_including(model, nnx.get_nnx().BatchStat))
    fractions_by_module = {
        path[:n]: k for path, k in fractions.items() for n in range(1, len(path) + 1)
    }

    def find_fraction(path: Path) -> Factor | Scalar:
        ancestors = (path[:n] for n in range(len(path), 0, -1))
        return next(
            (fractions_by_module[module] for module in ancestors if module in fractions_by_module),
            top,
        )

    return all_leaves, {path: find_fraction(path) for path in all_leaves.paths}


def _has_added_tokens(parameter: roles.Parameter, old: paths.Shape, new: paths.Shape) -> bool:
    """Returns whether `parameter` is a token table to which rows were appended."""
    is_table = parameter.role is roles.Role.EMBEDDING and parameter.is_matrix and len(new) == 2
    return is_table and old[1:] == new[1:] and old[0] < new[0]


def _match_initial_weights(
    initial: PyTree, weights: Mapping[Path, jax.Array], parameters: roles.Classification
) -> dict[Path, jax.Array]:
    """Returns the values that `initial` has for these weights."""
    initial_weights = dict(
        paths.flatten_with_paths(
            nnx.get_nnx().state(initial) if nnx.is_module(initial) else initial
        )
    )
    start = {}
    for path, w in weights.items():
        w0: PyTree = initial_weights.get(path)
        if not _is_weight(w0):
            continue
        if np.shape(w0) == w.shape:
            start[path] = _shard_like(w, w0)
        elif _has_added_tokens(parameters[path], np.shape(w0), w.shape):
            start[path] = _shard_like(w, jnp.concatenate([w0, w[len(w0) :]]))
    are_adapters = all(parameters[path].is_in_adapter for path in weights)
    if not (start or (weights and are_adapters)):
        raise ValueError(
            "`initial` and `params` share no weight. One has "
            f"{paths.format_paths(initial_weights, 3)}, and the other "
            f"{paths.format_paths(weights, 3)}. Pass trees with the same paths and shapes."
        )
    return start


def _check_unmatched(
    weights: Mapping[Path, jax.Array], start: Mapping[Path, jax.Array], parameters: Leaves
) -> None:
    unmatched = [path for path in weights if path not in start]
    blended = {path[:-1] for path in start}
    statistics = [path for path in unmatched if path not in parameters.spec.index]
    if missing := [path for path in statistics if path[:-1] in blended]:
        raise ValueError(
            f"`initial` is missing the running statistics {paths.format_paths(missing)}, "
            "without which the blend would keep the tuned ones. Pass a copy of the whole "
            "pretrained module or state."
        )
    if unmatched:
        _logger.warning(
            "blend: `initial` has no weight of that path and shape, so these stay as trained: %s",
            paths.format_paths(unmatched),
        )


def blend[Model](
    initial: PyTree,
    params: Model,
    top: Scalar,
    *,
    bottom: Scalar | None = None,
    depth: Labels | None = None,
    stacked: Stacked = None,
) -> Model:
    """Keeps only a fraction `k` of what fine-tuning changed: `initial + k * (params - initial)`.

    A smaller fraction recovers some of what the model forgot, with no further training. A LoRA
    keeps that fraction of the product of its factors, even if `initial` has no adapters. Running
    statistics are blended too, and so are the old rows of an enlarged token table. Any other leaf
    that `initial` does not have, or has in another shape, such as a new head, stays as it was
    trained, and is logged. Integers stay too.

    Args:
        initial: The pretrained parameters, NNX module or Keras model. They are matched by path.
            Of a model that is yet to train, take a copy, since training changes its state.
        params: The fine-tuned parameters, NNX module or Keras model.
        top: `k` for the top layer, and without `bottom` for all. 1 gives `params`, and 0 `initial`.
        bottom: `k` at depth 0. Between that and the top, `k` is linear in depth.
        depth: Int depths, as a tree or a function. The default is `label_by_depth()`.
        stacked: Scanned subtrees, `{pattern: layer axis}`.

    Returns:
        A new tree or model like `params`, with its dtypes and shardings.

    Raises:
        ValueError: If the two have no weight in common, or share their variables.

    Examples:
        >>> initial = {name: jnp.zeros(1) for name in ("embed", "block_0", "head")}
        >>> params = jax.tree.map(jnp.ones_like, initial)
        >>> blended = od.blend(initial, params, 1.0, bottom=0.5)
        >>> [blended[name].item() for name in initial]
        [0.5, 0.75, 1.0]

    References:
        Wortsman et al., [WiSE-FT](https://arxiv.org/abs/2109.01903), 2021, for one `k`.

        Wang et al., [LiNeS](https://arxiv.org/abs/2410.17146), 2024, for a `k` by depth.
    """
    validation.check_number(top, "top", low=-math.inf)
    validation.check_number(bottom, "bottom", low=-math.inf, optional=True)
    if "keras" in sys.modules and isinstance(params, sys.modules["keras"].Model):
        keras_blend = importlib.import_module("optax_discriminative.keras._blend")
        return keras_blend.blend_models(initial, params, top, bottom, depth)
    nnx.check_no_shared_variables(initial, params)
    parameters = Leaves.from_tree(nnx.get_params(params), stacks.check_stacked(stacked))
    param_fractions = parameters.index_by_path(_compute_fractions(parameters, top, bottom, depth))
    leaves, fractions = _add_statistics(params, parameters, param_fractions, top)
    weights = {path: w for path, w in leaves.index_by_path(leaves.values).items() if _is_weight(w)}
    classification = Leaves.from_tree(leaves.tree, parameters.stacks).layout.roles
    start = _match_initial_weights(initial, weights, classification)

    for a, b in classification.factor_pairs.items():
        if a not in weights or b not in weights:
            continue
        if a not in start or b not in start:  # A model with no adapter is one whose `B` is zero.
            start[a], start[b] = weights[a], jnp.zeros_like(weights[b])
        fractions[a], fractions[b] = _compute_factor_fractions(
            [fractions[a], fractions[b]], [start[a], start[b]], [weights[a], weights[b]], a
        )
    _check_unmatched(weights, start, parameters)

    def blended(path: Path, w: jax.Array) -> jax.Array:
        if path not in start:
            return w
        new = _interpolate(start[path], w, fractions[path])
        # A fraction outside [0, 1] could make a variance negative.
        is_variance = classification[path].is_variance
        return jnp.maximum(new, jnp.minimum(start[path], w).astype(w.dtype)) if is_variance else new

    return nnx.replace_variables(
        params, leaves.unflatten(map(blended, leaves.paths, leaves.values))
    )
