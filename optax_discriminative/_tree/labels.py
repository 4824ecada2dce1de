"""Label functions that use paths and shapes."""

from collections.abc import Callable, Sequence

import numpy as np

from optax_discriminative._tree import patterns as patterns_lib
from optax_discriminative._tree import roles, selectors, stacks
from optax_discriminative._tree.leaves import Leaves
from optax_discriminative._tree.selectors import LabelFn, Rules, Selection, Selector
from optax_discriminative._tree.stacks import Stacked
from optax_discriminative._utils import paths
from optax_discriminative._utils.paths import PyTree

_NOTHING_DECAYS = "they would be taken for a bias, which gets no weight decay and no trust ratio"


def check_not_step_count(name: str, params: PyTree) -> None:
    dtype = getattr(params, "dtype", None)
    is_count = isinstance(dtype, np.dtype) and dtype.kind in "iu" and params.shape == ()
    if is_count or isinstance(params, int):
        raise TypeError(
            f"od.{name}(...) was called with a step count instead of parameters. "
            "optax.inject_hyperparams takes every function for a schedule: name this "
            "argument in `static_args`, as in static_args=('mask',)."
        )


def make_label_fn(
    name: str,
    declared: stacks.DeclaredStacks | None,
    label_slices: Callable[[stacks.Layout], Sequence[object]],
    if_flattened: str = "",
) -> LabelFn:
    """Makes a `params -> tree` function from one that labels each layer slice of a layout.

    `if_flattened` describes the consequence, for the error that is raised if the parameters are one
    vector.
    """

    def label_fn(params: PyTree) -> PyTree:
        check_not_step_count(name, params)
        leaves = Leaves.from_tree(params, declared)
        is_vector = getattr(params, "ndim", None) == 1 and params.size > 1
        if if_flattened and is_vector and not leaves.stacks:
            raise ValueError(
                f"The parameters are one vector, as under optax.flatten, so {if_flattened}. Use "
                f"this optimizer on the tree of parameters, or pass a constant in place of {name}."
            )
        return leaves.unflatten(leaves.label_layers(label_slices))

    label_fn.__name__ = label_fn.__qualname__ = name
    return label_fn


def label_by_path(
    rules: Rules[object], *, default: object = None, stacked: Stacked = None
) -> LabelFn:
    """Labels each parameter by the rule that matches its path.

    Args:
        rules: A dict from patterns to labels, where the narrowest rule wins, or a list of
            pairs, where the first match wins.
        default: The label of what no rule matches. With None, that is an error.
        stacked: Scanned subtrees, `{pattern: layer axis}`, so that patterns can select slices.

    Returns:
        A function `params -> tree of labels`, which also serves `optax.partition`.

    Examples:
        >>> params = {"backbone": {"w": jnp.ones(2)}, "head": {"w": jnp.ones(2)}}
        >>> od.label_by_path({"backbone": "slow"}, default="fast")(params)
        {'backbone': {'w': 'slow'}, 'head': {'w': 'fast'}}
    """
    parsed = selectors.parse_rules(rules, "rules")

    def label_slices(layout: stacks.Layout) -> list[object]:
        winners = parsed.match_rules(layout)
        if default is None and (
            unmatched := layout.get_paths(np.flatnonzero(winners == selectors.UNMATCHED))
        ):
            raise ValueError(
                f"No rule matches {paths.format_paths(unmatched)}. Add a rule, or pass `default`."
            )
        return [default if i == selectors.UNMATCHED else parsed.values[i] for i in winners]

    return make_label_fn("label_by_path", stacks.check_stacked(stacked), label_slices)


def select(
    *patterns: patterns_lib.Patterns, exclude: patterns_lib.Patterns = (), stacked: Stacked = None
) -> LabelFn:
    """Selects the parameters that match any pattern.

    Args:
        *patterns: What to select. None at all selects everything.
        exclude: Patterns to leave out.
        stacked: Scanned subtrees, `{pattern: layer axis}`, so that patterns can select slices.

    Returns:
        A function `params -> tree of bools`, which also serves `optax.masked`.

    Examples:
        >>> params = {"backbone": {"w": jnp.ones(2)}, "head": {"w": jnp.ones(2)}}
        >>> od.select(exclude="head")(params)
        {'backbone': {'w': True}, 'head': {'w': False}}
    """
    included = [
        p for item in patterns or ["**"] for p in patterns_lib.parse_patterns(item, "patterns")
    ]
    excluded = patterns_lib.parse_patterns(exclude, "exclude")

    def label_slices(layout: stacks.Layout) -> list[bool]:
        selected = stacks.match_any_pattern(
            layout, included, "patterns"
        ) & ~stacks.match_any_pattern(layout, excluded, "exclude")
        return selected.tolist()

    return make_label_fn("select", stacks.check_stacked(stacked), label_slices)


def _find_matrices(layout: stacks.Layout, ambiguity: stacks.SharedAxis | None) -> np.ndarray:
    """Returns which layer slices are matrices, if the axis in `ambiguity` indexes layers."""
    tree_spec = layout.layer_spec
    if ambiguity is not None:
        shapes = (
            stacks.get_layer_shape(shape, ambiguity.axes[:1])
            if shape and ambiguity.contains(path)
            else shape
            for path, shape in zip(tree_spec.paths, tree_spec.shapes, strict=True)
        )
        tree_spec = paths.TreeSpec(tree_spec.paths, tuple(shapes))
    parameters = roles.classify(tree_spec)
    return np.array([parameters[tree_spec.paths[x.leaf]].is_matrix for x in layout.layer_slices])


def weight_decay_mask(
    *,
    exclude: patterns_lib.Patterns = (),
    include: patterns_lib.Patterns = (),
    stacked: Stacked = None,
) -> LabelFn:
    """Selects the parameters that should get weight decay.

    It leaves out biases, gains, running statistics, DoRA's magnitudes and state-space rates of any
    rank, vectors (also with unit axes, or one per layer of a stack), class, register and mask
    tokens, and all position tables.

    Args:
        exclude: Patterns for further leaves not to decay.
        include: Patterns for leaves to decay all the same. They win over `exclude`.
        stacked: Scanned subtrees, `{pattern: layer axis}`.

    Returns:
        A function `params -> tree of bools`, which also serves `optax.adamw(mask=)`.

    Examples:
        >>> params = {"query": {"kernel": jnp.ones((8, 2, 4)), "bias": jnp.ones((2, 4))}}
        >>> od.weight_decay_mask()(params)
        {'query': {'bias': False, 'kernel': True}}
    """
    return _make_decay_mask(exclude, include, stacked, used=True)


def _make_decay_mask(
    exclude: patterns_lib.Patterns, include: patterns_lib.Patterns, stacked: Stacked, *, used: bool
) -> LabelFn:
    """Returns `weight_decay_mask`.

    If it is not `used`, it raises no error for an ambiguous tree.
    """
    exclude_patterns, include_patterns = (
        patterns_lib.parse_patterns(exclude, "exclude"),
        patterns_lib.parse_patterns(include, "include"),
    )

    def label_slices(layout: stacks.Layout) -> list[bool]:
        excluded = stacks.match_any_pattern(layout, exclude_patterns, "exclude")
        included = stacks.match_any_pattern(layout, include_patterns, "include")

        def compute_mask(ambiguity: stacks.SharedAxis | None) -> list[bool]:
            return (_find_matrices(layout, ambiguity) & ~excluded | included).tolist()

        mask = compute_mask(None)
        for ambiguity in layout.ambiguities if used else ():
            if compute_mask(ambiguity) != mask:
                raise ambiguity.make_error("Which of them are vectors, and get no weight decay,")
        return mask

    if_flattened = _NOTHING_DECAYS if used else ""
    return make_label_fn(
        "weight_decay_mask", stacks.check_stacked(stacked), label_slices, if_flattened
    )


def make_decay_selection(
    selector: Selector | None, argument: str, *, used: bool = True
) -> Selection:
    """Returns the selection of `selector`, which defaults to `weight_decay_mask()`."""
    if selector is None:
        selector = _make_decay_mask((), (), None, used=used)
    return Selection(selector, argument)
