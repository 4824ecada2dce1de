"""The part that LARS and LAMB share: a trust ratio for each layer.

A trust ratio keeps an update proportional to its weights, so a layer that starts at zero, such as a
new head or LoRA's `B`, would hardly learn. LAMB flags such layers during its updates, since a
trainer may load the weights after `init`.
"""

import dataclasses
import zlib
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_discriminative._introspection import annotations
from optax_discriminative._optimizers import base
from optax_discriminative._optimizers.base import (
    Optimizer,
    OptimizerConfig,
    StepHyperparams,
    UpdateRule,
)
from optax_discriminative._states import ZeroStartState
from optax_discriminative._transforms import clipping, multipliers, trust_ratio
from optax_discriminative._tree import labels, selectors, stacks
from optax_discriminative._tree.leaves import Leaves, PerLeaf
from optax_discriminative._tree.selectors import Selector
from optax_discriminative._utils import numerics, paths, sharding, xla
from optax_discriminative._utils.numerics import Factor
from optax_discriminative._utils.paths import Path, PyTree, Shape


def _hash_path(path: Path) -> int:
    return zlib.crc32(paths.join_path(path).encode()) >> 1


def _number_layers(leaves: Leaves) -> dict[Path, np.ndarray]:
    """Returns the numbers of each leaf's layers, shaped like its norms, by path in sorted order."""
    numbers = {}
    rows = zip(
        leaves.paths, leaves.unsliced.values, leaves.layer_axes, leaves.slice_specs, strict=True
    )
    for path, full, axes, slice_specs in rows:
        if paths.is_masked(full):
            continue
        indices = np.zeros((), np.int32)
        if axes:
            count = np.prod([full.shape[axis] for axis in axes])
            indices = stacks.broadcast_over_layers(
                np.arange(count, dtype=np.int32), full.shape, axes
            )
        for slice_spec in slice_specs:
            indices = (
                indices.take(slice_spec.kept, slice_spec.axis)
                if slice_spec.axis in axes
                else indices
            )
        numbers[path] = indices
    return dict(sorted(numbers.items()))


def init_zero_flags(leaves: Leaves, moments: optax.OptState) -> ZeroStartState:
    layers = [np.zeros((0, 2), np.int32)]
    for path, numbers in _number_layers(leaves).items():
        layers.append(np.stack([np.full(numbers.size, _hash_path(path)), numbers.ravel()], 1))
    table = np.concatenate(layers)
    return ZeroStartState(moments, jnp.zeros(len(table), bool), jnp.asarray(table, jnp.int32))


def _find_frozen_layers(leaves: Leaves, leaf: int) -> np.ndarray:
    mask, axes = np.asarray(leaves.frozen[leaf]), leaves.layer_axes[leaf]
    within_a_layer = tuple(i for i in range(mask.ndim) if i not in axes)
    return mask.all(within_a_layer, keepdims=True) if axes else np.asarray(mask.all())


def update_zero_flags(
    leaves: Leaves, state: ZeroStartState, squares: PerLeaf[jax.Array | None]
) -> tuple[PerLeaf[jax.Array | None], jax.Array]:
    """Returns each leaf's flags and their concatenation, given the squared norms of the adapted
    leaves.
    """
    shapes: dict[Path, Shape] = {path: x.shape for path, x in _number_layers(leaves).items()}
    sizes = [int(np.prod(shape)) for shape in shapes.values()]
    if state.is_zero.shape != (sum(sizes),):
        raise ValueError(
            "The state is for other layers than the trainable ones. Convert it with "
            "od.migrate_state."
        )
    flags_by_path: dict[Path, jax.Array] = {}
    all_flags = [state.is_zero[:0]]
    for path, before in zip(shapes, jnp.split(state.is_zero, np.cumsum(sizes)), strict=False):
        leaf = leaves.spec.index[path]
        if (norms := squares[leaf]) is None:
            all_flags.append(before)
            continue
        is_zero = sharding.replicate(norms == 0)
        if np.any(frozen := _find_frozen_layers(leaves, leaf)):
            is_zero &= ~frozen  # They only look like zero, since norms leave them out.
        flags_by_path[path] = before.reshape(shapes[path]) | is_zero
        all_flags.append(flags_by_path[path].ravel())
    return PerLeaf(map(flags_by_path.get, leaves.paths)), sharding.replicate(
        jnp.concatenate(all_flags)
    )


def migrate_zero_flags(
    old: list[ZeroStartState], new: ZeroStartState, reinitialized: Collection[Path]
) -> ZeroStartState:
    """Returns `new` with the flags that the `old` states have for its layers, except for
    `reinitialized` leaves.
    """

    def list_layers(state: ZeroStartState) -> list[tuple[int, int]]:
        return [(leaf, number) for leaf, number in sharding.fetch_to_host(state.layers).tolist()]

    reset_hashes = set(map(_hash_path, reinitialized))
    at_zero = {
        layer
        for state in old
        for layer, flag in zip(
            list_layers(state), sharding.fetch_to_host(state.is_zero), strict=True
        )
        if flag and layer[0] not in reset_hashes
    }
    flags = np.array([layer in at_zero for layer in list_layers(new)], bool)
    return new._replace(is_zero=sharding.fill_like(new.is_zero, flags))


@dataclasses.dataclass(frozen=True)
class Layer:
    """A leaf, or the layers that are stacked in one, at one update.

    Attributes:
        adapts: Whether it (or which of its slices) gets a ratio and weight decay.
        wd: Its weight decay.
        scale: The factor on its final update.
        axes: Its layer axes.
        shards: The mapped axes over which it may be split.
        w_squares: `‖w‖²`, unless nothing of it adapts.
        started_at_zero: Whether it (or which of its slices) gets no ratio, or None if that is not
            tracked.
    """

    adapts: selectors.Mask
    wd: Factor
    scale: Factor
    axes: stacks.Axes
    shards: clipping.ShardAxes
    w_squares: jax.Array | None
    started_at_zero: jax.Array | None

    def compute_ratio_and_direction(
        self,
        compute_ratio: Callable[..., jax.Array],
        w: jax.Array,
        d: xla.RecomputedArray,
        norm_input: xla.RecomputedArray,
    ) -> tuple[Factor, jax.Array]:
        """Returns `compute_ratio(‖w‖², ‖norm_of‖²)`, which is 1 where it does not adapt, and
        `d`.
        """
        if self.w_squares is None:
            return 1.0, d.evaluate()
        other_squares = self.shards.sum_over_shards(
            clipping.sum_squares(norm_input.evaluate_after(self.w_squares), self.axes), w
        )
        w_squares = self.w_squares
        if self.started_at_zero is not None:
            w_squares = w_squares * (~self.started_at_zero).astype(w_squares.dtype)
        ratio = compute_ratio(w_squares, other_squares)  # It is 1 for a norm of 0.
        return trust_ratio.select_factor(self.adapts, ratio, 1.0), d.evaluate_after(ratio)


def _compute_param_squares(
    hyperparams: StepHyperparams, leaves: Leaves, shards: clipping.ShardAxes
) -> PerLeaf[jax.Array | None]:
    def squares(
        w: jax.Array, wd_multiplier: float | np.ndarray, axes: stacks.Axes
    ) -> jax.Array | None:
        return (
            None
            if numerics.is_exactly(wd_multiplier, 0.0)
            else shards.sum_over_shards(clipping.sum_squares(w, axes), w)
        )

    return leaves.map_to_values(
        squares,
        leaves.tree,
        leaves.take_trainable_slices(hyperparams.wd_multipliers),
        leaves.layer_axes,
    )


def _build_layers(
    hyperparams: StepHyperparams,
    leaves: Leaves,
    shards: clipping.ShardAxes,
    squares: PerLeaf[jax.Array | None],
    started_at_zero: PerLeaf[jax.Array | None],
) -> PerLeaf[Layer]:
    hoist = xla.make_hoisting_identity(hyperparams.step_count)
    adapts = leaves.take_trainable_slices(hyperparams.wd_multipliers).map(
        lambda wd_multiplier: wd_multiplier != 0
    )
    decays = adapts.map(
        lambda is_adapted: trust_ratio.select_factor(is_adapted, hyperparams.weight_decay, 0.0)
    )
    scales = leaves.take_trainable_slices(hyperparams.lr_multipliers).map(
        lambda lr_multiplier: numerics.multiply_factors(
            hyperparams.lr_scale,
            lr_multiplier if numerics.is_exactly(lr_multiplier, 1.0) else hoist(lr_multiplier),
        )
    )
    leaf_shards = PerLeaf([shards] * len(leaves))
    return adapts.map(
        Layer, decays, scales, leaves.layer_axes, leaf_shards, squares, started_at_zero
    )


# Takes the hyperparameters, the parameters, their layers, the gradients and the state.
LayerUpdateFn = Callable[
    [StepHyperparams, Leaves, PerLeaf[Layer], PyTree, PyTree], tuple[PyTree, PyTree]
]


def build_layer_adaptive_optimizer(
    name: str,
    init: Callable[[PyTree], optax.OptState],
    update_layers: LayerUpdateFn,
    config: OptimizerConfig,
    *,
    adapt_mask: Selector | None,
    axis_name: clipping.AxisName,
    ratio_is_scale_free: bool,
    skips_zero_starts: bool = False,
    unit_updates: base.UnitUpdateFn | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Returns an optimizer whose update rule has a trust ratio for each layer."""
    adapted = labels.make_decay_selection(adapt_mask, "adapt_mask")
    scale_free = ratio_is_scale_free and config.clip_norm is None

    def init_fn(model: Leaves, params: PyTree) -> optax.OptState:
        leaves = Leaves.from_tree(params, None)
        # For `migrate_state`, which cannot trace an update that needs a mesh.
        annotations.annotate_structure(leaves)
        trust_ratio.check_layers_unambiguous(leaves, adapted.resolve(model))
        return init_zero_flags(leaves, init(params)) if skips_zero_starts else init(params)

    def update_fn(
        hyperparams: StepHyperparams,
        gradients: PyTree,
        state: PyTree,
        params: PyTree,
        **extra_args: object,
    ) -> tuple[PyTree, PyTree]:
        if isinstance(state, ZeroStartState) != skips_zero_starts:
            raise ValueError(
                "The state is for another `adapt_mask`. Convert it with od.migrate_state, or if "
                "an earlier release saved it, open it with od.upgrade_state."
            )
        # Frozen elements count in no norm. Their gradients are 0 already.
        param_leaves = Leaves.from_tree(params, None)
        leaves = Leaves.from_tree(
            param_leaves.map(numerics.zero_where, params, param_leaves.frozen), None
        )
        shards = clipping.ShardAxes(axis_name, scale_free=scale_free)
        squares = _compute_param_squares(hyperparams, leaves, shards)
        if not skips_zero_starts:
            layers = _build_layers(
                hyperparams, leaves, shards, squares, PerLeaf([None] * len(leaves))
            )
            return update_layers(hyperparams, leaves, layers, gradients, state)
        started_at_zero, flags = update_zero_flags(leaves, state, squares)
        layers = _build_layers(hyperparams, leaves, shards, squares, started_at_zero)
        updates, moments = update_layers(hyperparams, leaves, layers, gradients, state.inner_state)
        return updates, state._replace(inner_state=moments, is_zero=flags)

    rule = UpdateRule(
        name, init_fn, update_fn, multipliers.make_mask_multipliers(adapted), unit_updates
    )
    return Optimizer(rule, config).to_transformation()
