"""Every state class. Their names and fields are the stored format."""

import sys
from typing import NamedTuple, TypeAlias

import jax
import optax
from optax import contrib

from optax_discriminative._utils.numerics import Factor

# The states below contain these, so that tools for Optax's states can read them.
AdamMoments: TypeAlias = optax.ScaleByAdamState  # noqa: UP040
MuonMomentum: TypeAlias = contrib.MuonState  # noqa: UP040
StepCount = optax.ScaleByScheduleState


class CompactState(NamedTuple):
    """The inner state, which stores only the trainable slices.

    Attributes:
        inner_state: As in `FrozenState`, but with shorter arrays.
        slices: A key for each sliced leaf, such as `layers/kernel[axis=0,of=32,keep=24:32]`,
            and one for their number, since some loaders ignore extra keys. The values are 0.
            With many index ranges, the key has their checksum and the value lists them.
    """

    inner_state: optax.OptState
    slices: dict[str, jax.Array]


class ScaleByLayerMultState(NamedTuple):
    """The step count, for multipliers that follow a schedule."""

    count: jax.Array  # type: ignore[assignment]


class RescalableState(NamedTuple):
    """The factor that `rescale` last set, or 1."""

    lr_scale: jax.Array


class RecordState(NamedTuple):
    """Two numbers of the last update, for logging.

    Attributes:
        hyperparams: Stores the `"learning_rate"`, where trainers look for an injected one.
        grad_norm: The norm of the gradients that train, before clipping.
    """

    hyperparams: dict[str, jax.Array]
    grad_norm: jax.Array


class AverageState(NamedTuple):
    """The states of the earlier stages, and the exponential moving average.

    Attributes:
        inner_state: The states of the update rule and of rounding.
        updates_seen: How many updates are in the average.
        average: It is debiased already. It starts as the weights, which is right for a leaf that
            `migrate_state` adds: that leaf has not been updated.
    """

    inner_state: optax.OptState
    updates_seen: jax.Array
    average: optax.Params


class FinetuneState(NamedTuple):
    """The step count, what `rescale` has set, and the states of the stages.

    `weight_decay` shows the value of the last update, or the one that `rescale` has set. It is
    read only if `overrides_weight_decay` is true.
    """

    count: jax.Array  # type: ignore[assignment]
    lr_scale: Factor
    weight_decay: Factor
    overrides_weight_decay: jax.Array
    inner_state: optax.OptState


class InitialWeightsState(NamedTuple):
    """The direction's state, and the weights before the first update.

    Attributes:
        inner_state: The direction's state.
        weights: They have an `optax.MaskedNode` for each leaf that is frozen or does not decay.
        is_taken: Whether the first update has run. A trainer may load its weights after `init`.
    """

    inner_state: optax.OptState
    weights: optax.Params
    is_taken: jax.Array | bool = True  # It is missing from older pickles.


class AdamState(NamedTuple):
    """Adam's state.

    The magnitude of `moments.nu` is the second moment; its sign is the restart flag.

    Attributes:
        moments: The count and the moments.
        restart: The count at which the flagged elements were empty.
        restart_weights: `1 - b1 ** age` and `1 - b2 ** age` for the flagged elements, then for
            the others, as of the last update. `clear_restart_flags` needs them to clear the flags.
    """

    moments: AdamMoments
    restart: jax.Array
    restart_weights: tuple[jax.Array, ...]


class MuonAndAdamState(NamedTuple):
    """Muon's and Adam's states. Each has an `optax.MaskedNode` for the other's parameters."""

    muon: MuonMomentum
    adam: AdamState


class ZeroStartState(NamedTuple):
    """The moments, and a flag for each layer that trains.

    The flags are one array, so that `optax.tree_map_params` and Flax do not mistake them for
    parameters.

    Attributes:
        inner_state: The moments.
        is_zero: Whether an update has found the layer's weights to be all 0.
        layers: For each flag, a checksum of its leaf's path and its number in its stack. They let
            `migrate_state` copy the flags to other frozen layers.
    """

    inner_state: optax.OptState
    is_zero: jax.Array
    layers: jax.Array


# Two classes, so that `migrate_state` never confuses the two types of buffer.
class LarsVelocityState(NamedTuple):
    """A running sum of updates, learning rate and sign included."""

    velocity: optax.Updates


class LarsMomentumState(NamedTuple):
    """A running sum of scaled gradients, before the learning rate."""

    momentum: optax.Updates


class AccumulationState(NamedTuple):
    """The number of micro-batches since the last update, and the sum of their gradients."""

    micro_step: jax.Array
    total: optax.Updates
    inner_state: optax.OptState


class WeightedAccumulationState(NamedTuple):
    """`AccumulationState` for weighted micro-batches: `total` is the weighted sum, and `weight` the
    sum of the weights.
    """

    micro_step: jax.Array
    total: optax.Updates
    weight: jax.Array
    inner_state: optax.OptState


class FrozenState(NamedTuple):
    """The inner state, with `optax.MaskedNode` for each entirely frozen leaf."""

    inner_state: optax.OptState


class ExactRoundingState(NamedTuple):
    """16 more bits of each weight, with `optax.MaskedNode` for each leaf that needs none."""

    low_bits: optax.Updates


class KahanState(NamedTuple):
    """No transformation has this state. Pickles name it here, and `upgrade_state` reads it."""

    remainder: optax.Updates


class StochasticRoundingState(NamedTuple):
    """The number of updates so far, from which the noise is drawn."""

    count: jax.Array  # type: ignore[assignment]


class TrainBetweenState(NamedTuple):
    """The number of updates so far."""

    count: jax.Array  # type: ignore[assignment]


# A pickle names the module that defined each class when it was saved. The modules that still exist
# import their classes from here, and this module takes the names of those that do not.
for _name in (
    "_optimizers.average",
    "_optimizers.initial_weights",
    "_optimizers.state",
    "_optimizers.zero_start",
    "_transforms.rescalable",
    "_tree.compact_state",
):
    sys.modules[f"optax_discriminative.{_name}"] = sys.modules[__name__]
