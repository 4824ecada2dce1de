"""`finetune`, and the decoupled weight decay that it shares with `muon`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from optax_discriminative._introspection import dry_run
from optax_discriminative._optimizers.base import (
    Optimizer,
    OptimizerConfig,
    StepHyperparams,
    UpdateRule,
)
from optax_discriminative._states import FinetuneState as FinetuneState  # Pickles name it here.
from optax_discriminative._states import InitialWeightsState
from optax_discriminative._transforms import adam as adam_lib
from optax_discriminative._transforms import multipliers
from optax_discriminative._transforms import rounding as rounding_lib
from optax_discriminative._tree import labels, selectors
from optax_discriminative._tree.leaves import Leaves, PerLeaf
from optax_discriminative._tree.selectors import LabelFn, Labels, Rules, Selector
from optax_discriminative._tree.stacks import Stacked
from optax_discriminative._utils import numerics, paths, validation, xla
from optax_discriminative._utils.numerics import Factor
from optax_discriminative._utils.paths import PyTree
from optax_discriminative._utils.validation import Scalar, ScalarOrSchedule


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class FinetuneConfig(OptimizerConfig):
    """All arguments of `finetune`."""

    direction: optax.GradientTransformation | None = None
    wd_mask: Selector | None = None
    wd_mults: Rules[ScalarOrSchedule] | LabelFn | None = None
    wd_scaling: Literal["layer", "global"] = "layer"
    decay_to: Literal["zero", "initial"] = "zero"
    b1: Scalar | None = None
    b2: Scalar | None = None
    eps: Scalar | None = None
    mu_dtype: DTypeLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        validation.check_choice(self.wd_scaling, "wd_scaling", ("layer", "global"))
        validation.check_choice(self.decay_to, "decay_to", ("zero", "initial"))
        has_no_decay = isinstance(self.weight_decay, int | float) and self.weight_decay == 0
        if self.decay_to == "initial" and has_no_decay:
            validation.warn_user("`decay_to` has no effect without `weight_decay`.")


# The keyword arguments of `finetune`, which Keras and `find_rates` accept and forward.
KEYWORD_NAMES = frozenset(field.name for field in dataclasses.fields(FinetuneConfig)) - {
    "learning_rate",
    "extra_multipliers",
    "extra_clipping",
    "rule_reads_depth",
}


def init_initial_params(
    inner_state: optax.OptState, params: PyTree, decays: PerLeaf[selectors.Mask]
) -> InitialWeightsState:
    """Returns a state with a copy of `params`, which is correct for a leaf that `migrate_state`
    adds.
    """

    def copy(w: jax.Array | jax.ShapeDtypeStruct) -> jax.Array | jax.ShapeDtypeStruct:
        # An abstract weight stays abstract, since zeros in its place would be mistaken for real
        # weights.
        return w if isinstance(w, jax.ShapeDtypeStruct) else jnp.array(w, jnp.result_type(w))

    never_decays = decays.map(lambda mask: mask is False)
    weights = jax.tree.map(copy, Leaves.from_tree(params).mask_leaves(params, never_decays))
    return InitialWeightsState(inner_state, weights, jnp.zeros([], bool))


def pack_initial_params(inner_state: optax.OptState, weights: optax.Params) -> InitialWeightsState:
    return InitialWeightsState(inner_state, weights, jnp.ones([], bool))


def unpack_initial_params(
    state: optax.OptState, params: PyTree, decay_to: str
) -> tuple[optax.OptState, optax.Params | None]:
    """Returns the direction's state, and the initial parameters, or None unless `decay_to` is
    "initial".
    """
    has_weights = isinstance(state, InitialWeightsState)
    if has_weights != (decay_to == "initial"):
        raise ValueError(
            f"`decay_to` is {decay_to!r}, but `state` was made with the other value. Convert it "
            "with od.migrate_state."
        )
    if not has_weights:
        return state, None

    def select_initial(w0: jax.Array, w: jax.Array) -> jax.Array:
        return jnp.where(jnp.asarray(state.is_taken, bool), w0, w.astype(w0.dtype))

    return state.inner_state, Leaves.from_tree(params).map(select_initial, state.weights, params)


def align_initial_params(
    initial: optax.Params | None, leaves: Leaves, decay_factors: PerLeaf[Factor | None]
) -> PerLeaf[jax.Array | None]:
    """Returns the initial value of each leaf, or None where there is none."""
    if initial is None:
        return PerLeaf([None] * len(leaves))
    aligned = leaves.align(initial).map(lambda w0: None if paths.is_masked(w0) else w0)
    rows = zip(leaves.paths, leaves.values, decay_factors, aligned, strict=True)
    decaying = {
        path: w0
        for path, w, decay_factor, w0 in rows
        if decay_factor is not None and not paths.is_masked(w)
    }
    if missing := [path for path, w0 in decaying.items() if w0 is None]:
        raise ValueError(
            f"The state has no initial weights for {paths.format_paths(missing)}, so it is for "
            "another `wd_mask`. Convert it with od.migrate_state."
        )
    return aligned


def _check_not_optimizer(direction: optax.GradientTransformationExtraArgs, params: PyTree) -> None:
    # If its masks or labels need the real tree, a small copy of that may do.
    matrix = {"kernel": np.ones((2, 2), np.float32)}
    is_optimizer = dry_run.is_descending(direction, matrix)
    if is_optimizer is None:
        is_optimizer = dry_run.is_descending(direction, dry_run.shrink_params(params))
    if is_optimizer:
        raise ValueError(
            "`direction` is a complete optimizer with its own learning rate, so finetune would "
            "flip its sign and increase the loss. Pass the transformation without the learning "
            "rate, such as optax.scale_by_adam() or optax.trace(0.9), or chain the optimizer with "
            "od.layerwise_decay instead."
        )


def _promote_tree(tree: PyTree) -> PyTree:
    def promote_leaf(x: PyTree) -> PyTree:
        if not numerics.is_low_precision(x):
            return x
        return (
            numerics.promote_abstract_array(x)
            if isinstance(x, jax.ShapeDtypeStruct)
            else numerics.promote_to_float32(x)
        )

    return jax.tree.map(promote_leaf, tree)


def build_direction(config: FinetuneConfig) -> optax.GradientTransformationExtraArgs:
    """Returns Adam with the configured settings, or else `config.direction`, which is validated at
    `init`.

    The latter receives float32 arrays, since a slow average stalls in 16 bits and the updates then
    grow.
    """
    direction = config.direction
    adam = {"b1": config.b1, "b2": config.b2, "eps": config.eps, "mu_dtype": config.mu_dtype}
    adam_args: dict[str, PyTree] = {
        name: value for name, value in adam.items() if value is not None
    }
    if direction is None:
        return optax.with_extra_args_support(adam_lib.scale_by_adam(**adam_args))
    if adam_args:
        raise ValueError(
            f"`{next(iter(adam_args))}` sets finetune's own Adam, which `direction` replaces. "
            "Leave one of the two out."
        )
    tx = validation.check_transformation(direction, "direction")

    def init_fn(params: PyTree) -> optax.OptState:
        if jax.tree.leaves(params):
            _check_not_optimizer(tx, params)
        return tx.init(_promote_tree(params))

    def update_fn(
        updates: PyTree, state: optax.OptState, params: PyTree, **extra_args: object
    ) -> tuple[PyTree, optax.OptState]:
        return tx.update(_promote_tree(updates), state, _promote_tree(params), **extra_args)

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


# Takes the whole model, to resolve labels on.
Direction = Callable[[Leaves], optax.GradientTransformationExtraArgs]


@jax.jit  # Leaves of one shape then share one trace.
def _compute_leaf_update(
    d: jax.Array,
    g: jax.Array,
    w: jax.Array,
    w0: jax.Array | None,
    lr_factor: Factor,
    decay_factor: Factor | None,
) -> jax.Array:
    update = numerics.scale_array(
        lr_factor, d.astype(numerics.get_compute_dtype(numerics.get_update_dtype(g, w)))
    )
    if decay_factor is None:
        return update
    return numerics.add_scaled(
        update, decay_factor, w if w0 is None else numerics.add_scaled(w, -1.0, w0)
    )


def compute_decoupled_update(
    direction: Direction,
    decay_to: str,
    hyperparams: StepHyperparams,
    gradients: PyTree,
    state: optax.OptState,
    params: PyTree,
    **extra_args: object,
) -> tuple[PyTree, optax.OptState]:
    """Returns `-lr * (m * d + wd * k * (w - w0))`, with `d` from `direction`.

    By default `w0` is 0.
    """
    state, initial = unpack_initial_params(state, params, decay_to)
    d, state = direction(hyperparams.all_params).update(gradients, state, params, **extra_args)
    leaves, hoist = Leaves.from_tree(params), xla.make_hoisting_identity(hyperparams.step_count)
    lr = numerics.scale_array(
        hyperparams.lr_scale, numerics.promote_to_float32(hyperparams.learning_rate)
    )
    signed_lr, decay = (
        hoist(-lr),
        hoist(numerics.scale_array(hyperparams.weight_decay, -lr)),
    )

    def compute_decay_factor(wd_multiplier: Factor) -> Factor | None:
        return (
            None
            if numerics.is_exactly(wd_multiplier, 0.0)
            else numerics.multiply_factors(decay, hoist(wd_multiplier))
        )

    lr_factors = leaves.take_trainable_slices(hyperparams.lr_multipliers).map(
        lambda lr_multiplier: numerics.multiply_factors(signed_lr, hoist(lr_multiplier))
    )
    decay_factors = leaves.take_trainable_slices(hyperparams.wd_multipliers).map(
        compute_decay_factor
    )
    w0 = align_initial_params(initial, leaves, decay_factors)
    updates = leaves.map(
        _compute_leaf_update,
        d,
        gradients,
        params,
        w0,
        lr_factors,
        decay_factors,
        into=gradients,
    )
    return updates, state if initial is None else pack_initial_params(state, initial)


def _compute_unit_updates(
    lr_factor: jax.Array, decay_factor: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    return -lr_factor, -decay_factor, -lr_factor - decay_factor


def build_decoupled_optimizer(
    name: str, direction: Direction, config: FinetuneConfig
) -> optax.GradientTransformationExtraArgs:
    """Returns an optimizer that follows `direction` and applies decoupled weight decay."""
    has_decay = not validation.is_equal_or_traced(config.weight_decay, 0)
    decays = labels.make_decay_selection(config.wd_mask, "wd_mask", used=has_decay)
    wd_multipliers = multipliers.make_mask_multipliers(decays)
    if config.wd_mults is not None:
        wd_multipliers *= multipliers.make_rule_multipliers(config.wd_mults, "wd_mults")
    if config.wd_scaling == "layer":
        wd_multipliers *= config.lr_multipliers

    def init_fn(all_params: Leaves, params: PyTree) -> optax.OptState:
        state = direction(all_params).init(params)
        if config.decay_to == "zero":
            return state
        return init_initial_params(state, params, decays.resolve(all_params))

    update_fn = functools.partial(compute_decoupled_update, direction, config.decay_to)
    # The size of a user's direction is unknown, so `describe` has to measure it.
    unit_updates = _compute_unit_updates if config.direction is None else None
    rule = UpdateRule(name, init_fn, update_fn, wd_multipliers, unit_updates)
    return Optimizer(rule, config).to_transformation()


def build_finetune(config: FinetuneConfig) -> optax.GradientTransformationExtraArgs:
    direction = build_direction(config)
    return build_decoupled_optimizer("finetune", lambda all_params: direction, config)


def finetune(
    learning_rate: ScalarOrSchedule,
    *,
    direction: optax.GradientTransformation | None = None,
    layer_decay: ScalarOrSchedule | Rules[ScalarOrSchedule] | None = None,
    depth: Labels | None = None,
    min_scale: Scalar = 0.0,
    lr_mults: Rules[ScalarOrSchedule] | LabelFn | None = None,
    weight_decay: ScalarOrSchedule = 0.0,
    wd_mask: Selector | None = None,
    wd_mults: Rules[ScalarOrSchedule] | LabelFn | None = None,
    wd_scaling: Literal["layer", "global"] = "layer",
    frozen: Selector | None = None,
    clip_norm: Scalar | None = None,
    stacked: Stacked = None,
    b1: Scalar | None = None,
    b2: Scalar | None = None,
    eps: Scalar | None = None,
    mu_dtype: DTypeLike | None = None,
    accumulate: int | None = None,
    compact: bool | None = None,
    rounding: rounding_lib.Rounding | None = None,
    weigh_batches: bool = False,
    record: bool = False,
    decay_to: Literal["zero", "initial"] = "zero",
    head_mult: ScalarOrSchedule | None = None,
    windows: optax.GradientTransformation | None = None,
    ema: Scalar | None = None,
) -> optax.GradientTransformationExtraArgs:
    """AdamW with layer-wise decay, multipliers, freezing and clipping, in the right order.

    The gradients of the parameters that train are clipped and turned into a direction `d`.
    With `m` the product of layer decay, `head_mult` and `lr_mults`, the update is
    `-lr(t) * m * (d + weight_decay * w)`. All labels are resolved on the full tree.

    A checkpoint loads under any other learning rate, schedule, decay, clipping or multipliers, and
    `rescale` works on it. `direction`, `frozen`, `ema` and the arguments from `mu_dtype` to
    `decay_to` decide its state's structure.

    Args:
        learning_rate: The learning rate at the top of the model: a number or a schedule.
        direction: A transformation with no learning rate, such as `optax.scale_by_lion()`. The
            default is Adam. Its state is at least float32.
        layer_decay: Each layer's learning rate over that of the layer above it, as in
            `layerwise_decay`.
        depth: Each parameter's depth, as a tree or a function. The default is `label_by_depth()`.
        min_scale: The floor on layer decay.
        lr_mults: Multipliers by pattern, such as `{"embed": 0.1}`, or a function
            `params -> tree of numbers`.
        weight_decay: Decoupled weight decay: a number or a schedule.
        wd_mask: What decays, in the form of `frozen`. The default is `weight_decay_mask()`.
        wd_mults: Multipliers on weight decay, in the form of `lr_mults`.
        wd_scaling: `"layer"` shrinks weights by `lr(t) * m * weight_decay` per update, as MAE and
            timm do. `"global"` leaves `m` out, as big_vision does.
        frozen: What never changes: patterns such as `["embed", "layers/[:6]"]`, a tree of bools, or
            a function that gives one, such as `below_depth(-3)`.
        clip_norm: The largest global norm of the gradients that are not frozen.
        stacked: Scanned subtrees, `{pattern: layer axis}`. By default they are found, and `{}`
            specifies that there are none. Selectors, labels and `direction` inherit them.
        b1: The decay of Adam's first moment, by default 0.9. Like the next three, it cannot be
            combined with `direction`.
        b2: The decay of the second moment, by default 0.999.
        eps: Added to the root of the second moment, by default 1e-8.
        mu_dtype: The dtype in which the first moment is kept. The second stays float32.
        accumulate: How many micro-batches make one update, as in `od.accumulate`, whose `flush`
            works here too. Only the trainable parameters has a buffer. Clipping sees the average,
            and this optimizer's schedules count updates.
        compact: By default, frozen layers of a stack keep no state. With True, nor do frozen rows,
            as in `with_frozen`. With False, only entirely frozen leaves keep none.
        rounding: How small updates are preserved on 16-bit weights: a method of `round_updates`, by
            default `"exact"`. `"nearest"` leaves the updates unchanged, for a chain that ends in
            `round_updates`.
        weigh_batches: Whether `update` takes a `batch_weight` for each micro-batch, such as its
            number of tokens, and uses the weighted mean.
        record: Whether the state keeps two numbers of the last update, for logging:
            `learning_rate`, after the schedule and `rescale` and before any multiplier, and
            `grad_norm`, before clipping. `optax.tree.get(state, name)` finds them.
        decay_to: What weight decay pulls towards. `"initial"` shrinks `w - w0` in place of `w`,
            where `w0` is the weight at the first update. The state stores a copy of each leaf that
            is trainable and that `wd_mask` selects.
        head_mult: A multiplier for the head, whatever its name: the top depth, apart from its
            norms. That includes a pretrained pooler. For a model with no head, as under a tied
            embedding, it is an error.
        windows: When parameters train: `train_between(...)` or `gradual_unfreeze(...)`. They count
            updates, inherit `depth`, and add no state.
        ema: The decay of an average of the weights that train, such as 0.999. It is kept in
            float32, and `averaged` reads it.

    Returns:
        A `GradientTransformationExtraArgs`.

    Examples:
        >>> layer = {"kernel": jnp.ones((1, 1))}
        >>> params = {"embed": layer, "layers_0": layer, "layers_1": layer, "head": layer}
        >>> tx = od.finetune(0.1, layer_decay=0.5, frozen="embed")
        >>> updates, _ = tx.update(params, tx.init(params), params)
        >>> {name: round(u["kernel"].item(), 3) for name, u in updates.items()}
        {'embed': 0.0, 'head': -0.1, 'layers_0': -0.025, 'layers_1': -0.05}
    """
    config = FinetuneConfig(
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        layer_decay=layer_decay,
        depth=depth,
        min_scale=min_scale,
        lr_mults=lr_mults,
        head_mult=head_mult,
        frozen=frozen,
        windows=windows,
        ema=ema,
        clip_norm=clip_norm,
        accumulate=accumulate,
        compact=compact,
        rounding=rounding,
        weigh_batches=weigh_batches,
        record=record,
        stacked=stacked,
        direction=direction,
        wd_mask=wd_mask,
        wd_mults=wd_mults,
        wd_scaling=wd_scaling,
        decay_to=decay_to,
        b1=b1,
        b2=b2,
        eps=eps,
        mu_dtype=mu_dtype,
    )
    return build_finetune(config)
