"""The update path that `finetune`, `muon`, `lars` and `lamb` share.

An `Optimizer` is an `UpdateRule` and an `OptimizerConfig`. A gradient passes through these stages,
of which all but the rule are optional:

    freeze -> accumulate -> clip -> update rule -> windows -> round -> cast -> average
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_discriminative._depth import selectors
from optax_discriminative._introspection import annotations, dry_run, rounded_updates
from optax_discriminative._states import AverageState, FinetuneState
from optax_discriminative._transforms import (
    accumulation,
    clipping,
    ema,
    freezing,
    multipliers,
    windows,
)
from optax_discriminative._transforms import rounding as rounding_lib
from optax_discriminative._transforms.multipliers import Multipliers
from optax_discriminative._tree import stacks
from optax_discriminative._tree.leaves import Leaves, PerLeaf
from optax_discriminative._tree.selectors import LabelFn, Labels, Rules, Selection, Selector
from optax_discriminative._tree.stacks import Stacked
from optax_discriminative._utils import numerics, validation
from optax_discriminative._utils.numerics import Factor
from optax_discriminative._utils.paths import PyTree
from optax_discriminative._utils.validation import Scalar, ScalarOrSchedule, UpdateFn

_MIN_CLIP_NORM = float(np.finfo(np.float32).tiny)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class OptimizerConfig:
    """The arguments that all four optimizers take, as `finetune` documents them, and three more.

    Attributes:
        extra_multipliers: Further learning rate multipliers, such as Keras's `lr_mult`.
        extra_clipping: A function that is applied to the gradients after `clip_norm`.
        rule_reads_depth: Whether the update rule itself uses `depth`.
    """

    learning_rate: ScalarOrSchedule
    weight_decay: ScalarOrSchedule = 0.0
    layer_decay: ScalarOrSchedule | Rules[ScalarOrSchedule] | None = None
    depth: Labels | None = None
    min_scale: Scalar | None = None
    lr_mults: Rules[ScalarOrSchedule] | LabelFn | None = None
    head_mult: ScalarOrSchedule | None = None
    frozen: Selector | None = None
    windows: optax.GradientTransformation | None = None
    ema: Scalar | None = None
    clip_norm: Scalar | None = None
    accumulate: int | None = None
    compact: bool | None = None
    rounding: rounding_lib.Rounding | None = None
    weigh_batches: bool = False
    record: bool = False
    stacked: Stacked = None

    extra_multipliers: Multipliers = multipliers.ONE
    extra_clipping: Callable[[PyTree], PyTree] | None = None
    rule_reads_depth: bool = False

    def __post_init__(self) -> None:
        validation.check_number(self.learning_rate, "learning_rate", schedule=True)
        validation.check_number(self.weight_decay, "weight_decay", schedule=True)
        validation.check_number(self.min_scale, "min_scale", high=1.0, optional=True)
        validation.check_number(self.clip_norm, "clip_norm", low=_MIN_CLIP_NORM, optional=True)
        ema.check_ema(self.ema)
        accumulation.check_every(self.accumulate, "accumulate", optional=True)
        validation.check_choice(self.rounding, "rounding", (*rounding_lib.METHODS, "nearest", None))
        validation.check_flag(False if self.compact is None else self.compact, "compact")
        validation.check_flag(self.weigh_batches, "weigh_batches")
        validation.check_flag(self.record, "record")
        if accumulation.needs_buffer(self.accumulate):
            dry_run.check_not_injected(self.learning_rate, self.weight_decay)
        # Building these validates the remaining arguments.
        _ = self.freeze_spec, self.lr_multipliers, self.window_multipliers
        if self.layer_decay is None:
            self._warn_if_depth_is_unused()

    def _warn_if_depth_is_unused(self) -> None:
        is_depth_used = (
            self.rule_reads_depth
            or self.head_mult is not None
            or selectors.needs_depths(self.frozen)
            or (
                self.windows is not None
                and windows.Windows.from_transformation(self.windows).inherits_depths
            )
        )
        has_min_scale = self.min_scale is not None and not validation.is_equal_or_traced(
            self.min_scale, 0
        )
        if has_min_scale or (self.depth is not None and not is_depth_used):
            validation.warn_user("`depth` and `min_scale` have no effect without `layer_decay`.")

    @functools.cached_property
    def freeze_spec(self) -> freezing.FreezeSpec:
        frozen = selectors.bind_depths(self.frozen, self.depth)
        selection = Selection(False if frozen is None else frozen, "frozen")
        return freezing.FreezeSpec(selection, stacks.check_stacked(self.stacked), self.compact)

    @functools.cached_property
    def lr_multipliers(self) -> Multipliers:
        """The product of `extra_multipliers`, `lr_mults`, `head_mult` and layer decay."""
        result = self.extra_multipliers
        if self.lr_mults is not None:
            result *= multipliers.make_rule_multipliers(self.lr_mults, "lr_mults")
        if self.head_mult is not None:
            result *= multipliers.make_head_multipliers(self.head_mult, self.depth)
        if self.layer_decay is not None:
            min_scale = 0.0 if self.min_scale is None else self.min_scale
            result *= multipliers.make_depth_multipliers(
                self.layer_decay, self.depth, min_scale, ("layer_decay", "depth")
            )
        return result

    @functools.cached_property
    def window_multipliers(self) -> Multipliers:
        """The factors from 0 to 1 by which `windows` scales each update. Statistics have 0."""
        if self.windows is None:
            return multipliers.ZERO_FOR_STATISTICS
        timed = windows.Windows.from_transformation(self.windows)
        return multipliers.ZERO_FOR_STATISTICS * timed.make_multipliers(
            self.depth, self.freeze_spec.frozen
        )

    @property
    def accumulates_gradients(self) -> bool:
        return accumulation.needs_buffer(self.accumulate) or self.weigh_batches

    @property
    def micro_batch_count(self) -> int:
        return 1 if self.accumulate is None else self.accumulate


class StepHyperparams(NamedTuple):
    """Hyperparameters evaluated at `step_count`.

    Attributes:
        all_params: All parameters, including the frozen ones.
        step_count: The number of earlier updates.
        learning_rate: The learning rate, as given or scheduled.
        lr_scale: The factor on the whole update that `rescale` has set.
        weight_decay: The weight decay, as given, scheduled or set by `rescale`.
        lr_multipliers: Each leaf's multiplier on its update.
        wd_multipliers: Each leaf's multiplier on its weight decay.
        window_multipliers: Each leaf's multiplier from `windows`.
    """

    all_params: Leaves
    step_count: jax.Array
    learning_rate: Factor
    lr_scale: Factor
    weight_decay: Factor
    lr_multipliers: PerLeaf[Factor]
    wd_multipliers: PerLeaf[Factor]
    window_multipliers: PerLeaf[Factor]


UnitUpdateFn = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array, jax.Array]]


class UpdateRule(NamedTuple):
    """The part that differs between optimizers. It sees only the trainable parameters.

    Attributes:
        name: The optimizer's public name.
        init: `(all_params, params) -> state`. Labels are resolved on `all_params`.
        update: `(hyperparams, gradients, state, params, **extra_args) -> (updates, state)`, with
            updates in at least float32.
        wd_multipliers: The multipliers on weight decay.
        compute_unit_updates: Maps a learning rate, and its product with the weight decay, to the
            update for a unit gradient, for a unit weight, and for both. If it is None, `describe`
            measures those.
    """

    name: str
    init: Callable[[Leaves, PyTree], optax.OptState]
    update: UpdateFn
    wd_multipliers: Multipliers
    compute_unit_updates: UnitUpdateFn | None = None


def _zero_if_statistic(gradient: jax.Array, param: jax.Array, is_statistic: bool) -> jax.Array:
    # The gradient of an integer counter has the dtype float0, which supports no arithmetic.
    return jnp.zeros_like(param) if is_statistic else gradient


def _cast_update(update: jax.Array, gradient: jax.Array, param: jax.Array) -> jax.Array:
    rounded_by = rounded_updates.get_rounding_source(update) and rounded_updates.RoundedBy.OPTIMIZER
    return rounded_updates.register_rounded(
        update.astype(numerics.get_update_dtype(gradient, param)), rounded_by
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Optimizer:
    """A complete optimizer, whose state is a `FinetuneState`."""

    rule: UpdateRule
    config: OptimizerConfig

    @classmethod
    def from_transformation(cls, tx: optax.GradientTransformation) -> Self | None:
        """Returns the optimizer that `tx` is, or None if `tx` is wrapped or is anything else."""
        optimizer = validation.get_update_owner(tx)
        return optimizer if isinstance(optimizer, cls) and tx.init == optimizer.init else None

    def to_transformation(self) -> optax.GradientTransformationExtraArgs:
        return optax.GradientTransformationExtraArgs(self.init, self.update)

    def init(self, params: PyTree) -> FinetuneState:
        config = self.config
        all_params = Leaves.from_tree(params, config.freeze_spec.stacks)
        (self.rule.wd_multipliers * config.lr_multipliers * config.window_multipliers).check(
            all_params
        )
        if callable(config.learning_rate):
            annotations.add_annotation(annotations.ScheduledLearningRate())
        init_stages = functools.partial(self._init_stages, all_params)
        return self.wrap_state(
            freezing.init_trainable_params(init_stages, config.freeze_spec, params)
        )

    def wrap_state(self, inner_state: optax.OptState) -> FinetuneState:
        """Returns the state at step 0, with `inner_state` as the state of the stages."""
        return FinetuneState(
            count=validation.make_zero_count(),
            lr_scale=jnp.ones([], jnp.float32),
            weight_decay=jnp.array(
                validation.evaluate_schedule(
                    self.config.weight_decay, validation.make_zero_count()
                ),
                jnp.float32,
            ),
            overrides_weight_decay=jnp.zeros([], bool),
            inner_state=inner_state,
        )

    def _init_stages(self, all_params: Leaves, params: PyTree) -> optax.OptState:
        """Returns the nested states of the stages, for the trainable `params`."""
        config = self.config
        clip_state: optax.OptState = optax.EmptyState()
        if config.record:
            clip_state = clipping.make_record_state(
                validation.evaluate_schedule(config.learning_rate, validation.make_zero_count()),
                0.0,
            )
        state: optax.OptState = clip_state, self.rule.init(all_params, params)
        if method := rounding_lib.resolve_method(config.rounding, params):
            state = state, rounding_lib.round_updates(method).init(params)
        if config.ema is not None:
            state = ema.init_average(state, params)
        if config.accumulates_gradients:
            state = accumulation.init_accumulation(
                state, config.micro_batch_count, config.weigh_batches, params
            )
        return state

    def update(
        self, updates: PyTree, state: FinetuneState, params: PyTree = None, **extra_args: object
    ) -> tuple[PyTree, FinetuneState]:
        config, name = self.config, self.rule.name
        if not isinstance(state, FinetuneState):
            raise ValueError(
                f"`state` must be the FinetuneState of {name}, but is a {type(state).__name__}. If "
                "an earlier release saved it, open it with od.upgrade_state. If it is another "
                "optimizer's, use od.migrate_state."
            )
        all_params = Leaves.from_tree(
            validation.require_params(params, name), config.freeze_spec.stacks
        )
        hyperparams = self.compute_hyperparams(state, all_params)

        update_fn = functools.partial(self.apply_stages, hyperparams)
        if config.accumulates_gradients:
            update_fn = functools.partial(
                accumulation.accumulate_gradients, update_fn, config.micro_batch_count
            )
        new_updates, inner_state = freezing.mask_frozen_params(
            update_fn, config.freeze_spec, updates, state.inner_state, params, **extra_args
        )

        new_state = state._replace(
            count=self._compute_next_count(state, extra_args),
            weight_decay=jnp.asarray(hyperparams.weight_decay, jnp.float32),
            inner_state=inner_state,
        )
        factors = hyperparams.lr_multipliers.map(
            numerics.multiply_factors, hyperparams.window_multipliers
        )
        is_scheduled = config.lr_multipliers.is_scheduled or config.window_multipliers.is_scheduled
        annotated = annotations.annotate_scaled(
            new_updates, name, all_params, factors, is_scheduled=is_scheduled
        )
        return annotated, new_state

    def evaluate_schedules(self, state: FinetuneState) -> tuple[Factor, Factor]:
        """Returns the learning rate and the weight decay at `state.count`."""
        learning_rate = validation.evaluate_schedule(self.config.learning_rate, state.count)
        scheduled_decay = validation.evaluate_schedule(self.config.weight_decay, state.count)
        dtype = numerics.promote_to_float32(learning_rate).dtype
        weight_decay = jnp.where(
            state.overrides_weight_decay,
            jnp.asarray(state.weight_decay, dtype),
            jnp.asarray(scheduled_decay, dtype),
        )
        return learning_rate, weight_decay

    def compute_hyperparams(self, state: FinetuneState, all_params: Leaves) -> StepHyperparams:
        learning_rate, weight_decay = self.evaluate_schedules(state)
        return StepHyperparams(
            all_params=all_params,
            step_count=state.count,
            learning_rate=learning_rate,
            lr_scale=state.lr_scale,
            weight_decay=weight_decay,
            lr_multipliers=self.config.lr_multipliers.evaluate(all_params, state.count),
            wd_multipliers=self.rule.wd_multipliers.evaluate(all_params, state.count),
            window_multipliers=self.config.window_multipliers.evaluate(all_params, state.count),
        )

    def apply_stages(
        self,
        hyperparams: StepHyperparams,
        gradients: PyTree,
        state: PyTree,
        params: PyTree,
        /,
        **extra_args: object,
    ) -> tuple[PyTree, optax.OptState]:
        """Turns the gradients of the trainable `params` into their updates."""
        config, leaves = self.config, Leaves.from_tree(params)
        if isinstance(state, AverageState) != (config.ema is not None):
            raise ValueError(
                f"`ema` is {config.ema}, but `state` was made "
                f"{'with' if config.ema is None else 'without'} an average. Convert it with "
                "od.migrate_state."
            )
        stage_states = state if config.ema is None else state.inner_state
        (clip_state, rule_state), rounding_state, method = rounding_lib.split_state(
            stage_states, config.rounding, params
        )

        # Clip. Running statistics count in no norm.
        is_statistic = hyperparams.all_params.is_statistic
        gradients = leaves.map(_zero_if_statistic, gradients, params, is_statistic)
        clipped = gradients
        if config.clip_norm is not None or config.record:
            clipped, norm = clipping.clip_gradients(clipped, params, config.clip_norm)
        if config.record:
            learning_rate = numerics.multiply_factors(
                hyperparams.lr_scale, hyperparams.learning_rate
            )
            clip_state = clipping.make_record_state(learning_rate, norm)
        if config.extra_clipping is not None:
            clipped = config.extra_clipping(clipped)

        # Apply the update rule, and then the windows.
        updates, rule_state = self.rule.update(
            hyperparams, clipped, rule_state, params, **extra_args
        )
        updates = leaves.map(
            windows.apply_window_factor,
            updates,
            leaves.take_trainable_slices(hyperparams.window_multipliers),
        )
        new_state: optax.OptState = clip_state, rule_state

        # Round for 16-bit parameters, and cast to the caller's dtype.
        if method is not None:
            updates, rounding_state = rounding_lib.round_updates(method).update(
                updates, rounding_state, params
            )
            new_state = new_state, rounding_state
        elif config.rounding is None:
            # `describe` reads these annotations on float32 dummies.
            updates = rounding_lib.annotate_rounded(leaves, updates)
        updates = leaves.map(_cast_update, updates, gradients, params)

        # Average the parameters.
        if config.ema is not None:
            return ema.update_average(
                config.ema, updates, state._replace(inner_state=new_state), params
            )
        return updates, new_state

    def _compute_next_count(
        self, state: FinetuneState, extra_args: Mapping[str, object]
    ) -> jax.Array:
        """Returns the step count after this call, which under accumulation may apply no update."""
        next_count = optax.safe_increment(state.count)
        if not self.config.accumulates_gradients:
            return next_count
        accumulation_state = state.inner_state.inner_state
        progress = accumulation.compute_progress(
            accumulation_state, self.config.micro_batch_count, extra_args
        )
        return jnp.where(progress.applies_update, next_count, state.count)
