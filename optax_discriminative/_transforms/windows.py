"""Timed freezing: parameters that train only during a window of steps."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_discriminative._depth import selectors as selectors_lib
from optax_discriminative._states import TrainBetweenState
from optax_discriminative._transforms import multipliers
from optax_discriminative._transforms.multipliers import Multipliers
from optax_discriminative._tree import selectors
from optax_discriminative._tree import stacks as stacks_lib
from optax_discriminative._tree.leaves import Leaves, PerLeaf
from optax_discriminative._tree.selectors import Labels, Rules, Selection
from optax_discriminative._tree.stacks import Stacked
from optax_discriminative._utils import numerics, paths, validation
from optax_discriminative._utils.numerics import Factor
from optax_discriminative._utils.paths import PyTree
from optax_discriminative._utils.validation import Scalar

Window = Sequence[Scalar | None]

_LAST_STEP = 2**31 - 1


def _check_steps(value: Scalar, argument: str, low: int = 0) -> None:
    validation.check_number(value, argument, low=low, high=_LAST_STEP, integer=True)


def _check_window(window: object, argument: str) -> None:
    if not paths.is_list(window) or len(window) != 2:
        raise TypeError(
            f"`{argument}` must be a pair (start, stop), such as (100, None), but is {window!r}."
        )
    for bound in window:
        if bound is not None:
            _check_steps(bound, argument)
    if all(isinstance(bound, int | float) for bound in window) and window[1] < window[0]:
        raise ValueError(f"`{argument}` stops before it starts: {window!r}. Swap the two.")


def _compute_ramp(count: jax.Array, start: Scalar, warmup_steps: Scalar) -> jax.Array:
    """Returns 0 before `start`, and then a ramp up to 1.

    `start` may have a value for each layer.
    """
    since = numerics.promote_to_float32(count - jnp.asarray(start, count.dtype)) + 1
    ramp = jnp.maximum(jnp.asarray(warmup_steps, since.dtype), 1)
    return jnp.where(since >= ramp, 1, jnp.maximum(since, 0) / ramp)


def _compute_window_factor(
    count: jax.Array,
    windows: Mapping[Hashable, Window],
    rows: selectors.Label,
    warmup_steps: Scalar,
) -> Factor:
    """Returns the factor of a leaf whose layers have these `rows` of `windows`."""
    used = list(dict.fromkeys(selectors.flatten_label(rows)))
    starts, stops = zip(*(windows[row] for row in used), strict=True)
    indices = selectors.index_labels(rows, used)

    def gather_bounds(bounds: Sequence[Scalar | None]) -> tuple[np.ndarray, Factor]:
        """Returns whether each layer has the bound, and its value if so."""
        is_given = np.array([bound is not None for bound in bounds])[indices]
        steps = [0 if bound is None else bound for bound in bounds]
        if any(isinstance(step, jax.Array) for step in steps):
            return is_given, multipliers.gather_factors(
                [jnp.asarray(step, count.dtype) for step in steps], indices
            )
        return is_given, jnp.asarray(np.array(steps, count.dtype)[indices])

    factor: Factor = 1.0
    if any(start is not None for start in starts):
        has_start, start = gather_bounds(starts)
        factor = jnp.where(has_start, _compute_ramp(count, start, warmup_steps), 1)
    if any(stop is not None for stop in stops):
        has_stop, stop = gather_bounds(stops)
        factor = numerics.promote_to_float32(jnp.where(has_stop & (count >= stop), 0.0, factor))
    return factor


def apply_window_factor(update: jax.Array, factor: Factor) -> jax.Array:
    if isinstance(factor, float):
        return update if factor else jnp.zeros_like(update)
    # A product alone would let a NaN through outside the window.
    return jnp.where(factor > 0, numerics.scale_update(update, factor), 0)


class WindowTable(NamedTuple):
    """Some windows, and the row of them that each leaf or layer has."""

    windows: Mapping[Hashable, Window]
    rows: PerLeaf[selectors.Label]


@dataclasses.dataclass(frozen=True, eq=False)
class Windows:
    """The implementation of `train_between` and `gradual_unfreeze`, in a chain or as an optimizer's
    stage.

    Attributes:
        name: The public function's name.
        resolve: Takes the leaves, the depths that it inherits, and the masks of what is frozen.
        stacks: The stacks that it declares.
        warmup_steps: The length of each ramp.
        inherits_depths: Whether it reads the depths that it inherits.
    """

    name: str
    resolve: Callable[[Leaves, Labels | None, PerLeaf[selectors.Mask]], WindowTable]
    stacks: stacks_lib.DeclaredStacks | None
    warmup_steps: Scalar
    inherits_depths: bool = False

    @classmethod
    def from_transformation(cls, tx: object) -> Self:
        windows = validation.get_update_owner(tx)
        if not isinstance(windows, cls):
            raise TypeError(
                "`windows` must be od.train_between(...) or od.gradual_unfreeze(...), not wrapped "
                f"in anything, but is a {type(tx).__name__}. Chain any other transformation "
                "instead."
            )
        return windows

    def build_table(
        self, param_leaves: Leaves, depth: Labels | None, frozen: Selection | None
    ) -> WindowTable:
        """Returns the windows within an optimizer that has this `depth` and `frozen`."""
        leaves = (
            param_leaves
            if self.stacks is None
            else Leaves.from_tree(param_leaves.tree, self.stacks)
        )
        masks = param_leaves.frozen.map(np.logical_or, param_leaves.values.map(paths.is_masked))
        if frozen is not None:
            masks = masks.map(
                np.logical_or,
                param_leaves.take_trainable_slices(frozen.resolve(param_leaves.unsliced)),
            )
        return self.resolve(leaves, depth, masks)

    def make_multipliers(
        self, depth: Labels | None = None, frozen: Selection | None = None
    ) -> Multipliers:
        def compute(leaves: Leaves, count: jax.Array) -> PerLeaf[Factor]:
            windows, rows = self.build_table(leaves, depth, frozen)
            factor = multipliers.memoize_by_value(
                lambda leaf_rows: _compute_window_factor(
                    count, windows, leaf_rows, self.warmup_steps
                )
            )
            return rows.map(factor)

        return Multipliers(compute, is_scheduled=True)

    def _build_scaling(self) -> optax.GradientTransformationExtraArgs:
        has_ramp = not (
            validation.is_equal_or_traced(self.warmup_steps, 0)
            or validation.is_equal_or_traced(self.warmup_steps, 1)
        )
        return multipliers.make_scaling_transformation(
            self.name,
            self.make_multipliers(),
            TrainBetweenState,
            self.stacks,
            apply_window_factor,
            has_ramp,
        )

    def update(
        self, updates: PyTree, state: optax.OptState, params: PyTree = None, **extra_args: object
    ) -> tuple[PyTree, optax.OptState]:
        return self._build_scaling().update(updates, state, params)

    def to_transformation(self) -> optax.GradientTransformationExtraArgs:
        return optax.GradientTransformationExtraArgs(self._build_scaling().init, self.update)


def train_between(
    windows: Rules[Window],
    labels: Labels | None = None,
    *,
    warmup_steps: int = 0,
    stacked: Stacked = None,
) -> optax.GradientTransformationExtraArgs:
    """Lets parameters train only within a window of steps.

    Outside its window an update is exactly 0. Inside, it is multiplied by
    `min(1, (step - start + 1) / warmup_steps)`. Steps count optimizer updates, from 0. Pass it to
    one of this package's optimizers as `windows`, or chain it after any other. A parameter's
    moments are updated outside its window too.

    Args:
        windows: Rules from patterns, or with `labels` a dict from labels, to `(start, stop)`.
            `stop` is exclusive, and either may be None. Unmatched parameters always train.
        labels: A tree of labels (or a prefix of one), or a function `params -> tree`.
        warmup_steps: The length of the ramp. A window whose `start` is None has no ramp.
        stacked: Scanned subtrees, `{pattern: layer axis}`, so that patterns can select slices.

    Returns:
        A `GradientTransformationExtraArgs`.

    Examples:
        >>> params = {"backbone": jnp.ones(1), "head": jnp.ones(1)}
        >>> tx = od.train_between({"backbone": (1, None)}, warmup_steps=2)
        >>> state = tx.init(params)
        >>> for _ in range(3):
        ...     updates, state = tx.update(params, state)
        ...     print(updates["backbone"], updates["head"])
        [0.] [1.]
        [0.5] [1.]
        [1.] [1.]
    """
    _check_steps(warmup_steps, "warmup_steps")
    stacks, table = (
        stacks_lib.check_stacked(stacked),
        selectors.parse_table(windows, labels, "windows"),
    )
    for key, window in table.pairs:
        _check_window(window, f"windows[{key!r}]")
    by_row: dict[Hashable, Window] = {row: window for row, (_, window) in enumerate(table.pairs)}
    by_row[selectors.UNMATCHED] = (None, None)

    def resolve(
        leaves: Leaves, depth: Labels | None, frozen: PerLeaf[selectors.Mask]
    ) -> WindowTable:
        return WindowTable(by_row, table.match_rows(leaves))

    return Windows("train_between", resolve, stacks, warmup_steps).to_transformation()


def _find_trainable_depths(
    depths: PerLeaf[selectors.Label], frozen: PerLeaf[selectors.Mask]
) -> np.ndarray:
    """Returns, in ascending order, the depths at which some element is not frozen."""
    trainable_depths: set[int] = set()
    for depth, mask in zip(depths, frozen, strict=True):
        element_depths, is_frozen = np.broadcast_arrays(np.asarray(depth), mask)
        trainable_depths.update(element_depths[~is_frozen].tolist())
    return np.array(sorted(trainable_depths))


def gradual_unfreeze(
    every: int,
    labels: Labels | None = None,
    *,
    layers: int | None = None,
    warmup_steps: int = 0,
    stacked: Stacked = None,
) -> optax.GradientTransformationExtraArgs:
    """Trains the top depth first, and unfreezes the next one down every `every` steps.

    It is `train_between` with the window `(k * every, None)` for the `k`-th depth from the
    top. Pass it to one of this package's optimizers as `windows`, or chain it after any other.
    Depths at which nothing trains are skipped, if it is inside the optimizer or `with_frozen` that
    freezes them.

    Args:
        every: The number of updates between two unfreezings.
        labels: Int depths, as a tree or a function. The default is the optimizer's `depth`, or
            else `label_by_depth()`.
        layers: How many depths are unfrozen at a time. None is 1.
        warmup_steps: The length of each depth's ramp.
        stacked: Scanned subtrees, `{pattern: layer axis}`.

    Returns:
        A `GradientTransformationExtraArgs`.

    Examples:
        >>> params = {f"Dense_{i}": {"kernel": jnp.ones(1)} for i in range(3)}
        >>> tx = od.gradual_unfreeze(every=1)
        >>> state = tx.init(params)
        >>> for _ in range(2):
        ...     updates, state = tx.update(params, state)
        ...     print([u.item() for u in jax.tree.leaves(updates)])
        [0.0, 0.0, 1.0]
        [0.0, 1.0, 1.0]

    References:
        Howard and Ruder, [ULMFiT](https://arxiv.org/abs/1801.06146), 2018.
    """
    _check_steps(every, "every", low=1)
    _check_steps(warmup_steps, "warmup_steps")
    at_a_time = 1 if layers is None else layers
    _check_steps(at_a_time, "layers", low=1)
    selectors.check_labels(labels, "labels")

    def compute_start(above: int) -> Scalar:
        """Returns the step at which a depth is unfrozen that has `above` trainable depths above
        it.
        """
        if isinstance(every, jax.Array) or isinstance(at_a_time, jax.Array):
            return above // jnp.asarray(at_a_time, jnp.int32) * jnp.asarray(every, jnp.int32)
        return min(above // int(at_a_time) * int(every), _LAST_STEP)

    def resolve(
        leaves: Leaves, depth: Labels | None, frozen: PerLeaf[selectors.Mask]
    ) -> WindowTable:
        depth_source = (depth, "depth") if labels is None else (labels, "labels")
        depths = selectors_lib.make_depth_reader(*depth_source)(leaves)
        training = _find_trainable_depths(depths.leaf_depths, frozen)
        above = len(training) - np.searchsorted(training, depths.labelled, "right")
        pairs = zip(depths.labelled, above.tolist(), strict=True)
        return WindowTable(
            {layer_depth: (compute_start(count), None) for layer_depth, count in pairs},
            depths.leaf_depths,
        )

    stacks = stacks_lib.check_stacked(stacked)
    windows = Windows("gradual_unfreeze", resolve, stacks, warmup_steps, labels is None)
    return windows.to_transformation()
