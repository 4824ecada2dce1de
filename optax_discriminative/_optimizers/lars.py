"""LARS, in the four forms that are in use."""

import dataclasses
import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_discriminative._optimizers import layer_adaptation
from optax_discriminative._optimizers.base import OptimizerConfig, StepHyperparams
from optax_discriminative._states import LarsMomentumState, LarsVelocityState
from optax_discriminative._transforms import clipping, trust_ratio
from optax_discriminative._transforms import rounding as rounding_lib
from optax_discriminative._tree.leaves import Leaves, PerLeaf
from optax_discriminative._tree.selectors import LabelFn, Labels, Rules, Selector
from optax_discriminative._tree.stacks import Stacked
from optax_discriminative._utils import numerics, validation, xla
from optax_discriminative._utils.numerics import Factor
from optax_discriminative._utils.paths import PyTree
from optax_discriminative._utils.validation import Scalar, ScalarOrSchedule

_Buffer = LarsVelocityState | LarsMomentumState


class _Variant(NamedTuple):
    norm_includes_decay: bool
    buffer_includes_lr: bool


_VARIANTS = {
    "paper": _Variant(norm_includes_decay=False, buffer_includes_lr=True),
    "timm": _Variant(norm_includes_decay=False, buffer_includes_lr=False),
    "optax": _Variant(norm_includes_decay=True, buffer_includes_lr=True),
    "mae": _Variant(norm_includes_decay=True, buffer_includes_lr=False),
}


def _clip_ratio(ratio: jax.Array, lr: Factor) -> jax.Array:
    """Returns `min(ratio / lr, 1)`, also where `lr` is 0."""
    lr = jnp.asarray(lr, ratio.dtype)
    return jnp.where(ratio < lr, ratio / jnp.where(ratio < lr, lr, 1), 1)


@dataclasses.dataclass(frozen=True)
class _Lars:
    """The update rule in the docstring of `lars`."""

    variant: _Variant
    momentum: Scalar
    nesterov: bool
    trust_coefficient: Scalar
    eps: Scalar
    clip: bool

    def _wrap_buffer(self, v: PyTree) -> _Buffer:
        return LarsVelocityState(v) if self.variant.buffer_includes_lr else LarsMomentumState(v)

    def init(self, params: PyTree) -> _Buffer:
        return self._wrap_buffer(jax.tree.map(numerics.make_compute_zeros, params))

    def _compute_ratio(
        self, hyperparams: StepHyperparams, w_squares: jax.Array, other_squares: jax.Array
    ) -> jax.Array:
        wd = 0.0 if self.variant.norm_includes_decay else hyperparams.weight_decay
        r = trust_ratio.compute_trust_ratio(
            w_squares,
            other_squares,
            coefficient=self.trust_coefficient,
            eps=self.eps,
            weight_decay=wd,
        )
        return _clip_ratio(r, hyperparams.learning_rate) if self.clip else r

    def update(
        self,
        hyperparams: StepHyperparams,
        leaves: Leaves,
        layers: PerLeaf[layer_adaptation.Layer],
        grads: PyTree,
        state: _Buffer,
    ) -> tuple[PyTree, _Buffer]:
        lr_before_buffer = -hyperparams.learning_rate if self.variant.buffer_includes_lr else 1.0
        lr_after_buffer = 1.0 if self.variant.buffer_includes_lr else -hyperparams.learning_rate

        def update_leaf(
            g: jax.Array, w: jax.Array, v: jax.Array, layer: layer_adaptation.Layer
        ) -> tuple[jax.Array, jax.Array]:
            g = jnp.asarray(g, v.dtype)
            with_decay = xla.RecomputedArray(lambda wd: numerics.add_scaled(g, wd, w), (layer.wd,))
            norm_input = (
                with_decay
                if self.variant.norm_includes_decay
                else xla.RecomputedArray(lambda: g, ())
            )
            r, d = layer.compute_ratio_and_direction(
                functools.partial(self._compute_ratio, hyperparams), w, with_decay, norm_input
            )
            increment = numerics.scale_array(numerics.multiply_factors(lr_before_buffer, r), d)
            v = numerics.scale_array(self.momentum, v) + increment
            lookahead = numerics.add_scaled(increment, self.momentum, v) if self.nesterov else v
            return numerics.scale_array(
                numerics.multiply_factors(lr_after_buffer, layer.scale), lookahead
            ), v

        (v,) = state
        updates, v = leaves.map_pairs(update_leaf, grads, leaves.tree, v, layers, into=(grads, v))
        return updates, self._wrap_buffer(v)


def lars(
    learning_rate: ScalarOrSchedule,
    weight_decay: ScalarOrSchedule = 0.0,
    *,
    variant: Literal["paper", "timm", "optax", "mae"] = "paper",
    momentum: Scalar = 0.9,
    nesterov: bool = False,
    trust_coefficient: Scalar = 0.001,
    eps: Scalar = 0.0,
    clip: bool = False,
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
    """SGD with momentum, where each layer's update is in proportion to its weights.

    With `d = g + wd * w` and `c = trust_coefficient`, each `variant` has its ratio and its update:

    - `"paper"`, as in MLPerf and Paddle: `r = c * ‖w‖ / (‖g‖ + wd * ‖w‖ + eps)`, and then
      `v = mu * v + lr * r * d; w -= v`.
    - `"timm"`, as with its `always_adapt=True`: the same ratio, and then
      `v = mu * v + r * d; w -= lr * v`.
    - `"optax"`, as in `optax.lars`: `r = c * ‖w‖ / (‖d‖ + eps)`, with the paper's update.
    - `"mae"`, as in MAE and MoCo v3: that ratio, with timm's update.

    `r` is 1 where either norm is 0. Norms and `v` are at least float32.

    Args:
        learning_rate: A number or a schedule.
        weight_decay: A number or a schedule.
        variant: One of the four above.
        momentum: The decay `mu` of `v`.
        nesterov: Whether to use Nesterov momentum.
        trust_coefficient: The `c` above.
        eps: Added to the ratio's denominator.
        clip: Whether to use LARC's `r = min(r / lr, 1)`.
        adapt_mask: A selector for what gets both the ratio and weight decay. The default is
            `weight_decay_mask()`. `True` is everything, as in Optax.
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
        >>> params, grads = {"w": jnp.array([[3.0, 4.0]])}, {"w": jnp.array([[0.0, 100.0]])}
        >>> tx = od.lars(1.0, trust_coefficient=0.1)
        >>> print(optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])["w"])
        [[3.  3.5]]

    References:
        You et al., [Large Batch Training of Convolutional
        Networks](https://arxiv.org/abs/1708.03888), 2017.
    """
    if variant not in _VARIANTS:
        raise ValueError(f"`variant` must be one of {list(_VARIANTS)}, but is {variant!r}.")
    validation.check_number(momentum, "momentum", high=1.0)
    validation.check_number(trust_coefficient, "trust_coefficient")
    validation.check_number(eps, "eps")
    lars_rule = _Lars(_VARIANTS[variant], momentum, nesterov, trust_coefficient, eps, clip)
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
        "lars",
        lars_rule.init,
        lars_rule.update,
        config,
        adapt_mask=adapt_mask,
        axis_name=axis_name,
        ratio_is_scale_free=validation.is_equal_or_traced(eps, 0),
    )
