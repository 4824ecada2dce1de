"""LAMB."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import optax

from optax_discriminative._optimizers import layer_adaptation
from optax_discriminative._optimizers.base import OptimizerConfig, StepHyperparams
from optax_discriminative._states import AdamState
from optax_discriminative._transforms import adam, clipping, trust_ratio
from optax_discriminative._transforms import rounding as rounding_lib
from optax_discriminative._tree.leaves import Leaves, PerLeaf
from optax_discriminative._tree.selectors import LabelFn, Labels, Rules, Selector
from optax_discriminative._tree.stacks import Stacked
from optax_discriminative._utils import numerics, validation, xla
from optax_discriminative._utils.numerics import Factor
from optax_discriminative._utils.paths import PyTree
from optax_discriminative._utils.validation import Scalar, ScalarOrSchedule


@dataclasses.dataclass(frozen=True)
class _Lamb:
    """The update rule in the docstring of `lamb`."""

    b1: Scalar
    b2: Scalar
    eps: Scalar
    max_ratio: Scalar | None

    def update(
        self,
        hyperparams: StepHyperparams,
        leaves: Leaves,
        layers: PerLeaf[layer_adaptation.Layer],
        grads: PyTree,
        state: AdamState,
    ) -> tuple[PyTree, AdamState]:
        state, corrections = adam.update_adam(leaves, grads, state, self.b1, self.b2, self.eps)
        compute_ratio = functools.partial(trust_ratio.compute_trust_ratio, max_ratio=self.max_ratio)

        def update_leaf(
            g: jax.Array, w: jax.Array, mu: jax.Array, nu: jax.Array, layer: layer_adaptation.Layer
        ) -> jax.Array:
            def adam_with_decay(wd: Factor, *corrections: jax.Array) -> jax.Array:
                return numerics.add_scaled(adam.compute_adam_direction(mu, nu, *corrections), wd, w)

            direction = xla.RecomputedArray(adam_with_decay, (layer.wd, *corrections))
            ratio, d = layer.compute_ratio_and_direction(
                compute_ratio, w, direction, norm_input=direction
            )
            return numerics.scale_array(
                numerics.multiply_factors(
                    numerics.multiply_factors(-hyperparams.learning_rate, layer.scale), ratio
                ),
                d,
            )

        _, mu, nu = state.moments
        return leaves.map(update_leaf, grads, leaves.tree, mu, nu, layers), state


def _compute_unit_updates(
    lr_factor: jax.Array, decay_factor: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the unit updates.

    On unit weights, the ratio gives any update the size of the learning rate.
    """
    return -lr_factor, jnp.where(decay_factor == 0, 0, -lr_factor), -lr_factor


def lamb(
    learning_rate: ScalarOrSchedule,
    *,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-6,
    weight_decay: ScalarOrSchedule = 0.0,
    max_ratio: Scalar | None = None,
    adapt_mask: Selector | None = None,
    stacked: Stacked = None,
    axis_name: clipping.AxisName = None,
    layer_decay: ScalarOrSchedule | Rules[ScalarOrSchedule] | None = None,
    depth: Labels | None = None,
    min_scale: Scalar | None = None,
    lr_mults: Rules[ScalarOrSchedule] | LabelFn | None = None,
    frozen: Selector | None = None,
    clip_norm: Scalar | None = None,
    accumulate: int | None = None,
    compact: bool | None = None,
    rounding: rounding_lib.Rounding | None = None,
    weigh_batches: bool = False,
    record: bool = False,
    head_mult: ScalarOrSchedule | None = None,
    windows: optax.GradientTransformation | None = None,
    ema: Scalar | None = None,
) -> optax.GradientTransformationExtraArgs:
    """AdamW, where each layer's update is in proportion to its weights.

    With `d = adam(g) + wd * w`, the update is `-lr * d * ‖w‖ / ‖d‖`. The ratio is 1 where either
    norm is 0. Norms and moments are at least float32.

    Args:
        learning_rate: A number or a schedule.
        b1: The decay of the first moment.
        b2: The decay of the second moment.
        eps: Added to the root of the second moment.
        weight_decay: A number or a schedule.
        max_ratio: A cap on the ratio.
        adapt_mask: A selector for what gets both the ratio and weight decay; the rest follows
            Adam. The default is `weight_decay_mask()`, but a layer that starts at zero, such as a
            new head, gets only the decay. `True` is everything, as in Optax.
        stacked: Scanned subtrees, `{pattern: layer axis}`, which by default are found. Each slice
            has its own ratio.
        axis_name: The `shard_map` axes over which parameters are split.
        layer_decay: As in `finetune`, like all that follow. It scales the finished update.
        depth: Each parameter's depth. The default is `label_by_depth()`.
        min_scale: The floor on layer decay.
        lr_mults: Rules from patterns to multipliers on the finished update, or a function.
        frozen: A selector for what never changes. It counts in no norm.
        clip_norm: The largest global norm of the gradients that are not frozen.
        accumulate: How many micro-batches make one update.
        compact: Which frozen slices keep no state. By default, the layers of a stack.
        rounding: How small updates are preserved on 16-bit weights. By default, exactly.
        weigh_batches: Whether `update` takes a `batch_weight` for each micro-batch.
        record: Whether the state keeps the last learning rate and gradient norm, for logging.
        head_mult: A multiplier on the head's finished update.
        windows: When parameters train: `train_between(...)` or `gradual_unfreeze(...)`.
        ema: The decay of an average of the weights, which `averaged` reads.

    Returns:
        A `GradientTransformationExtraArgs`.

    Examples:
        >>> params = {"kernel": jnp.full((1, 1), 5.0), "bias": jnp.full(1, 5.0)}
        >>> tx = od.lamb(0.1)
        >>> updates, _ = tx.update(params, tx.init(params), params)
        >>> {name: round(u.item(), 3) for name, u in updates.items()}
        {'bias': -0.1, 'kernel': -0.5}

    References:
        You et al., [Large Batch Optimization for Deep
        Learning](https://arxiv.org/abs/1904.00962), 2019.
    """
    adam.check_adam(b1, b2, eps)
    validation.check_number(max_ratio, "max_ratio", optional=True)
    config = OptimizerConfig(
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
    )
    return layer_adaptation.build_layer_adaptive_optimizer(
        "lamb",
        adam.init_adam,
        _Lamb(b1, b2, eps, max_ratio).update,
        config,
        adapt_mask=adapt_mask,
        axis_name=axis_name,
        ratio_is_scale_free=True,
        skips_zero_starts=adapt_mask is None,
        unit_updates=_compute_unit_updates,
    )
