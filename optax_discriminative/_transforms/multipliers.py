"""`Multipliers`, which give each leaf a factor, and the transformations that apply them."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_discriminative._depth import selectors
from optax_discriminative._introspection import annotations, rounded_updates
from optax_discriminative._states import RescalableState, ScaleByLayerMultState
from optax_discriminative._tree import selectors as selectors_lib
from optax_discriminative._tree import stacks as stacks_lib
from optax_discriminative._tree.leaves import Leaves, PerLeaf
from optax_discriminative._tree.selectors import LabelFn, Labels, Rules, Selection
from optax_discriminative._tree.stacks import Stacked
from optax_discriminative._utils import numerics, paths, validation
from optax_discriminative._utils.numerics import Factor
from optax_discriminative._utils.paths import Path, PyTree
from optax_discriminative._utils.validation import Scalar, ScalarOrSchedule


def _make_no_head_error(leaves: Leaves, depths: selectors.ModelDepths) -> ValueError:
    top = selectors.find_top_paths(leaves, depths)
    cause = (
        f"its top depth, {paths.format_paths(top, 3)}, is a block or has only norms and biases"
        if top
        else "these parameters are only adapters"
    )
    return ValueError(
        f"`head_mult` finds no head: {cause}. A model whose embedding is tied to its output has "
        "none, so leave `head_mult` out. To speed up other parameters, name them in `lr_mults`."
    )


@dataclasses.dataclass(frozen=True)
class Multipliers:
    """A function that gives each leaf a factor. Instances compose with `*`.

    Attributes:
        compute: Takes the leaves and the step count.
        is_scheduled: Whether the factors depend on the step count.
    """

    compute: Callable[[Leaves, jax.Array], PerLeaf[Factor]]
    is_scheduled: bool = False

    def evaluate(self, leaves: Leaves, count: jax.Array) -> PerLeaf[Factor]:
        return self.compute(leaves, count) if leaves else PerLeaf(())

    def __mul__(self, other: "Multipliers") -> "Multipliers":
        return Multipliers(
            lambda leaves, count: self.evaluate(leaves, count).map(
                numerics.multiply_factors, other.evaluate(leaves, count)
            ),
            self.is_scheduled or other.is_scheduled,
        )

    def check(self, leaves: Leaves) -> None:
        """Raises whatever error the first update would, without computing anything."""
        count = jax.ShapeDtypeStruct((), jnp.int32)
        jax.eval_shape(lambda step: len(self.evaluate(leaves, step)), count)


def make_head_multipliers(head_mult: ScalarOrSchedule, depth: Labels | None) -> Multipliers:
    validation.check_number(head_mult, "head_mult", schedule=True)
    read_depths = selectors.make_depth_reader(depth, "depth")

    def compute(leaves: Leaves, count: jax.Array) -> PerLeaf[Factor]:
        depths, factor = read_depths(leaves), validation.evaluate_schedule(head_mult, count)
        if not (head := set(selectors.find_head_paths(leaves, depths))):
            raise _make_no_head_error(leaves, depths)
        return PerLeaf(factor if path in head else 1.0 for path in leaves.paths)

    return Multipliers(compute, is_scheduled=callable(head_mult))


ONE = Multipliers(lambda leaves, count: PerLeaf([1.0] * len(leaves)))


def make_mask_multipliers(selection: Selection) -> Multipliers:
    """Returns multipliers that are 1 for the selected elements, and 0 for the rest."""
    return Multipliers(lambda leaves, count: selection.resolve(leaves).map(lambda mask: mask * 1.0))


def _compute_statistics_factors(leaves: Leaves, count: jax.Array) -> PerLeaf[Factor]:
    return leaves.is_statistic.map(lambda is_statistic: 0.0 if is_statistic else 1.0)


# Running statistics are not trainable.
ZERO_FOR_STATISTICS = Multipliers(_compute_statistics_factors)


def gather_factors(values: Sequence[Factor], indices: np.ndarray) -> Factor:
    """Returns the scalar `values` at `indices`, in one operation whatever their number."""
    if all(isinstance(value, float) for value in values):
        return np.asarray(values)[indices]
    vector = jnp.asarray(values)
    return jnp.take(vector, indices.ravel(), mode="clip").reshape(indices.shape)


def vectorize_over_labels(
    compute_factor: Callable[..., Factor],
) -> Callable[[selectors_lib.Label], Factor]:
    """Extends a function of one label to a leaf's array of them, computing each result once."""
    compute_cached = functools.cache(compute_factor)

    def compute_for_layers(labels: np.ndarray) -> Factor:
        distinct = list(dict.fromkeys(selectors_lib.flatten_label(labels)))
        return gather_factors(
            [compute_cached(label) for label in distinct],
            selectors_lib.index_labels(labels, distinct),
        )

    return memoize_by_value(
        lambda label: (
            compute_for_layers(label) if isinstance(label, np.ndarray) else compute_cached(label)
        )
    )


def memoize_by_value(
    compute_factor: Callable[..., Factor],
) -> Callable[[selectors_lib.Label], Factor]:
    """Memoizes a function of a leaf's label, so that the leaves of a stack share one factor."""
    cache: dict[Hashable, Factor] = {}

    def factor(label: selectors_lib.Label) -> Factor:
        key = getattr(label, "shape", None), *selectors_lib.flatten_label(label)
        if key not in cache:
            cache[key] = compute_factor(label)
        return cache[key]

    return factor


def make_scaling_transformation(
    name: str,
    multipliers: Multipliers,
    state_class: Callable[[jax.Array], optax.OptState],
    stacks: stacks_lib.DeclaredStacks | None,
    apply: Callable[[jax.Array, Factor], jax.Array] = numerics.scale_update,
    has_ramp: bool | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Multiplies each update by its factor. Like Optax, it counts steps only for a schedule.

    `has_ramp` is for windows, whose factor is otherwise 0 or 1, and specifies whether they warm up.
    """

    def scale_leaf(update: jax.Array, factor: Factor, path: Path) -> jax.Array:
        if rounded_updates.get_rounding_source(update) and not (
            has_ramp is False or numerics.is_zero_or_one(factor)
        ):
            raise rounded_updates.make_scaling_error(name, path)
        if not numerics.is_exactly(factor, 1.0):
            rounded_updates.check_not_averaged(update, name, path)
        return rounded_updates.copy_registration(update, apply(update, factor))

    def init_fn(params: PyTree) -> optax.OptState:
        leaves = Leaves.from_tree(params, stacks)
        multipliers.check(leaves)
        annotations.annotate_structure(leaves)
        return (
            state_class(validation.make_zero_count())
            if multipliers.is_scheduled
            else optax.EmptyState()
        )

    def update_fn(
        updates: PyTree, state: optax.OptState, params: PyTree = None, **extra_args: object
    ) -> tuple[PyTree, optax.OptState]:
        leaves = Leaves.from_tree(updates if params is None else params, stacks)
        count = state.count if multipliers.is_scheduled else validation.make_zero_count()
        factors = multipliers.evaluate(leaves, count)
        if multipliers.is_scheduled:
            state = state_class(optax.safe_increment(count))
        updates = leaves.map(scale_leaf, updates, factors, PerLeaf(leaves.paths))
        timing = {"is_scheduled": multipliers.is_scheduled, "has_ramp": bool(has_ramp)}
        return annotations.annotate_scaled(updates, name, leaves, factors, **timing), state

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


def _make_function_multipliers(function: LabelFn, argument: str) -> Multipliers:
    selectors_lib.check_labels(function, argument)

    def factor(path: Path, value: PyTree) -> Factor:
        if value is None:
            return 1.0
        for number in selectors_lib.flatten_label(value):
            validation.check_number(number, f"{argument}[{paths.join_path(path)!r}]")
        return (
            value.astype(float)
            if isinstance(value, np.ndarray)
            else validation.evaluate_schedule(value, None)
        )

    def compute(leaves: Leaves, count: jax.Array) -> PerLeaf[Factor]:
        return PerLeaf(
            map(
                factor,
                leaves.paths,
                selectors_lib.resolve_labels(function, leaves, argument).values,
            )
        )

    return Multipliers(compute)


def make_rule_multipliers(
    rules: Rules[ScalarOrSchedule] | LabelFn,
    argument: str,
    labels: Labels | None = None,
    default: ScalarOrSchedule = 1.0,
) -> Multipliers:
    """Returns the multipliers of `scale_by_layer_mult`.

    `argument` names `rules` in error messages.
    """
    validation.check_number(default, "default", schedule=True)
    if selectors_lib.is_function(rules) and labels is None:
        if not validation.is_equal_or_traced(default, 1):
            validation.warn_user("`default` has no effect: a function gives every multiplier.")
        return _make_function_multipliers(rules, argument)
    table = selectors_lib.parse_table(rules, labels, argument)  # type: ignore[arg-type]
    for key, value in table.pairs:
        validation.check_number(value, f"{argument}[{key!r}]", schedule=True)
    values = {selectors_lib.UNMATCHED: default} | {
        row: value for row, (_, value) in enumerate(table.pairs)
    }

    def compute(leaves: Leaves, count: jax.Array) -> PerLeaf[Factor]:
        return table.match_rows(leaves).map(
            vectorize_over_labels(lambda row: validation.evaluate_schedule(values[row], count))
        )

    return Multipliers(compute, is_scheduled=any(map(callable, values.values())))


def _compute_decay_factor(
    decay_rate: float | jax.Array, distance: int | np.ndarray, floor: float | jax.Array
) -> Factor:
    """Returns `max(floor, rate ** distance)`, for one layer or for all of a stack at once."""
    if not isinstance(distance, np.ndarray):
        power: Factor = decay_rate ** int(distance)
    elif isinstance(decay_rate, float):
        power = decay_rate ** distance.astype(float)
    else:
        power = decay_rate ** jnp.asarray(distance.astype(float), decay_rate.dtype)
    if isinstance(power, jax.Array) or isinstance(floor, jax.Array):
        return jnp.maximum(floor, power)
    return np.maximum(floor, power) if isinstance(power, np.ndarray) else max(floor, power)


def make_depth_multipliers(
    decay: ScalarOrSchedule | Rules[ScalarOrSchedule],
    labels: Labels | None,
    min_scale: Scalar,
    arguments: tuple[str, str],
) -> Multipliers:
    """Returns the multipliers of `layerwise_decay`.

    `arguments` name `decay` and `labels` in error messages.
    """
    validation.check_number(min_scale, "min_scale", high=1.0)
    read_depths, table = (
        selectors.make_depth_reader(labels, arguments[1]),
        _parse_decay_table(decay, arguments[0]),
    )

    def compute(leaves: Leaves, count: jax.Array) -> PerLeaf[Factor]:
        depths, floor = read_depths(leaves), validation.evaluate_schedule(min_scale, None)

        def make_decay_fn(
            decay_rate: float | jax.Array,
        ) -> Callable[[selectors_lib.Label], Factor]:
            return memoize_by_value(
                lambda depth: _compute_decay_factor(decay_rate, depths.top - depth, floor)
            )

        rules = [
            make_decay_fn(validation.evaluate_schedule(decay_rate, count))
            for _, decay_rate in table.pairs
        ]

        def factor(rows: int | np.ndarray, depth: selectors_lib.Label) -> Factor:
            if not isinstance(rows, np.ndarray):
                return 1.0 if rows == selectors_lib.UNMATCHED else rules[rows](depth)
            matched_rows = [
                row for row in np.unique(rows).tolist() if row != selectors_lib.UNMATCHED
            ]
            return jnp.select(
                [rows == row for row in matched_rows],
                [rules[row](depth) for row in matched_rows],
                1.0,
            )

        return table.match_rows(leaves).map(factor, depths.leaf_depths)

    return Multipliers(
        compute, is_scheduled=any(callable(decay_rate) for _, decay_rate in table.pairs)
    )


def _parse_decay_table(decay: PyTree, argument: str) -> selectors_lib.LookupTable[ScalarOrSchedule]:
    if not (hasattr(decay, "items") or paths.is_list(decay)):
        validation.check_number(decay, argument, high=1.0, schedule=True)
        return selectors_lib.LookupTable([(None, decay)], lambda leaves: PerLeaf([0] * len(leaves)))
    table: selectors_lib.LookupTable[ScalarOrSchedule] = selectors_lib.parse_table(
        decay, None, argument
    )
    for key, decay_rate in table.pairs:
        validation.check_number(decay_rate, f"{argument}[{key!r}]", high=1.0, schedule=True)
    return table


def scale_by_layer_mult(
    multipliers: Rules[ScalarOrSchedule] | LabelFn,
    labels: Labels | None = None,
    *,
    default: ScalarOrSchedule = 1.0,
    stacked: Stacked = None,
) -> optax.GradientTransformationExtraArgs:
    """Multiplies each parameter's update by its own factor.

    Chain it after the optimizer. Before Adam, Lion, LARS or LAMB it has no effect, because
    they normalize the gradient.

    Args:
        multipliers: With `labels`, a dict from labels to numbers or schedules. Without, rules
            from patterns to numbers or schedules, or a function `params -> tree of numbers`.
        labels: A tree of labels (or a prefix of one), or a function `params -> tree`.
        default: The factor of the parameters that `multipliers` leaves out.
        stacked: Scanned subtrees, `{pattern: layer axis}`, so that patterns can select slices.

    Returns:
        A `GradientTransformationExtraArgs`.

    Examples:
        >>> params = {"backbone": jnp.ones(1), "head": jnp.ones(1)}
        >>> tx = optax.chain(optax.sgd(1.0), od.scale_by_layer_mult({"backbone": 0.1}))
        >>> updates, _ = tx.update(params, tx.init(params))
        >>> print(updates["backbone"], updates["head"])
        [-0.1] [-1.]
    """
    stacks, lr_multipliers = (
        stacks_lib.check_stacked(stacked),
        make_rule_multipliers(multipliers, "multipliers", labels, default),
    )
    return make_scaling_transformation(
        "scale_by_layer_mult", lr_multipliers, ScaleByLayerMultState, stacks
    )


def layerwise_decay(
    decay: ScalarOrSchedule | Rules[ScalarOrSchedule],
    labels: Labels | None = None,
    *,
    min_scale: Scalar = 0.0,
    stacked: Stacked = None,
) -> optax.GradientTransformationExtraArgs:
    """Scales updates down by a constant factor for each layer below the top.

    The multiplier is `max(min_scale, decay ** (largest depth - depth))`. Chain it after the
    optimizer.

    Args:
        decay: A number in [0, 1], a schedule, or rules from patterns to either. Rules give
            each tower its own decay, and leave unmatched parameters at 1.
        labels: Int depths, as a tree or a function. The default is `label_by_depth()`.
        min_scale: The smallest multiplier.
        stacked: Scanned subtrees, `{pattern: layer axis}`.

    Returns:
        A `GradientTransformationExtraArgs`.

    Examples:
        >>> params = {f"Dense_{i}": {"kernel": jnp.ones(1)} for i in range(3)}
        >>> tx = od.layerwise_decay(0.8)
        >>> updates, _ = tx.update(params, tx.init(params))
        >>> [round(u.item(), 2) for u in jax.tree.leaves(updates)]
        [0.64, 0.8, 1.0]

    References:
        Bao et al., [BEiT](https://arxiv.org/abs/2106.08254), 2021.
    """
    lr_multipliers = make_depth_multipliers(decay, labels, min_scale, ("decay", "labels"))
    return make_scaling_transformation(
        "layerwise_decay",
        lr_multipliers,
        ScaleByLayerMultState,
        stacks_lib.check_stacked(stacked),
    )


def rescalable() -> optax.GradientTransformationExtraArgs:
    """Lets `rescale` change the learning rate of any optimizer.

    Chain it last, or just before `round_updates`.

    Returns:
        A `GradientTransformationExtraArgs` that multiplies updates by the state's `lr_scale`.

    Examples:
        >>> params = jnp.ones(1)
        >>> tx = optax.chain(optax.sgd(1.0), od.rescalable())
        >>> state = od.rescale(tx.init(params), lr_scale=0.5)
        >>> print(tx.update(params, state)[0])
        [-0.5]
    """

    def init_fn(params: PyTree) -> RescalableState:
        return RescalableState(jnp.ones([], jnp.float32))

    def update_fn(
        updates: PyTree, state: RescalableState, params: PyTree = None, **extra_args: object
    ) -> tuple[PyTree, RescalableState]:
        leaves = Leaves.from_tree(updates)
        for path, update in leaves.index_by_path(leaves.values).items():
            if (
                rounded_updates.get_rounding_source(update)
                is rounded_updates.RoundedBy.ROUND_UPDATES
            ):
                raise rounded_updates.make_scaling_error("rescalable", path)
        scales = PerLeaf([state.lr_scale] * len(leaves))
        scaled = leaves.map(
            lambda u: rounded_updates.copy_registration(
                u, numerics.scale_update(u, state.lr_scale)
            ),
            updates,
        )
        return annotations.annotate_scaled(scaled, "rescalable", leaves, scales), state

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)
