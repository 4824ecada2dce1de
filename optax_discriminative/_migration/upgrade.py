"""`upgrade_state`, the only code that reads the state layouts of earlier releases.

Each layout function rearranges the leaves of a current state as an earlier release stored them.
docs/checkpoints.md lists the formats.
"""

import dataclasses
import itertools
from collections.abc import Callable, Container, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_discriminative import _states
from optax_discriminative._introspection import state_schema, state_tree
from optax_discriminative._introspection.state_tree import StateLeaf, StateNode
from optax_discriminative._migration import migrate, reclassified, rescale
from optax_discriminative._migration import target as target_lib
from optax_discriminative._states import (
    ExactRoundingState,
    FinetuneState,
    FrozenState,
    InitialWeightsState,
    KahanState,
    RescalableState,
    ZeroStartState,
)
from optax_discriminative._tree import slices
from optax_discriminative._tree.leaves import Leaves
from optax_discriminative._tree.slices import SliceSpec
from optax_discriminative._utils import nnx, numerics, paths, sharding, validation
from optax_discriminative._utils.nnx import NnxOptimizer
from optax_discriminative._utils.paths import Path, PyTree

# The path of each leaf that a layout has, in the order of its leaves.
SavedLeaves = list[tuple[Path, PyTree]]


def _replace_nodes(
    state: PyTree, predicate: Callable[[PyTree], bool], replace: Callable[..., PyTree]
) -> PyTree:
    return jax.tree.map(
        lambda node: replace(node) if predicate(node) else node, state, is_leaf=predicate
    )


def _keep_layout(state: PyTree) -> PyTree:
    return state


def _use_kahan_rounding(state: PyTree) -> PyTree:
    return _replace_nodes(
        state, lambda x: isinstance(x, ExactRoundingState), lambda x: KahanState(*x)
    )


def _drop_rounding(state: FinetuneState) -> FinetuneState:
    def ends_in_rounding(node: PyTree) -> bool:
        return type(node) is tuple and len(node) == 2 and isinstance(node[1], ExactRoundingState)

    return _replace_nodes(state, ends_in_rounding, lambda chain: chain[0])


def _drop_slice_record(state: FinetuneState) -> FinetuneState:
    """Returns the layout without recorded slices, whose arrays were also unsliced."""
    return state._replace(inner_state=FrozenState(state.inner_state.inner_state))


def _drop_flags(state: FinetuneState) -> FinetuneState:
    def without(node: ZeroStartState | InitialWeightsState) -> PyTree:
        if isinstance(node, ZeroStartState):
            return node.inner_state
        return node._replace(is_taken=None)  # type: ignore[arg-type]

    return _replace_nodes(
        state, lambda x: isinstance(x, ZeroStartState | InitialWeightsState), without
    )


def _drop_stages(state: FinetuneState) -> PyTree:
    """Returns the short layout of `lars` and `lamb`.

    With no stage that has a state, `lars` and `lamb` kept only a count and their moments.
    """
    stages = state.inner_state.inner_state
    if type(stages) is tuple and isinstance(stages[0], optax.EmptyState):
        return _states.StepCount(state.count), stages[1]
    return state


_CHOICES = (
    (_keep_layout, _use_kahan_rounding, _drop_rounding),
    (_keep_layout, _drop_slice_record),
    (_keep_layout, _drop_flags),
    (_keep_layout, _drop_stages),
)


def _iter_optimizer_layouts(state: FinetuneState) -> Iterator[PyTree]:
    for changes in itertools.product(*_CHOICES):
        form = state
        for change in changes:
            form = change(form)
        yield form


def iter_node_layouts(state_node: StateNode) -> Iterator[list[SavedLeaves]]:
    """Yields, for each node of a state, the layouts that it may have, with the current one
    first.
    """
    if state_node.state_type is FinetuneState:
        forms = list(_iter_optimizer_layouts(state_node.value))
    elif state_node.state_type is ExactRoundingState:
        forms = [state_node.value, _use_kahan_rounding(state_node.value)]
    elif state_node.children:
        for member in state_node.children.values():
            yield from iter_node_layouts(member)
        return
    else:
        forms = [state_node.value]
    layouts = (
        tuple(
            ((*state_node.state_path, *path), x)
            for path, x in paths.flatten_with_paths(form, stop=lambda _: False)
        )
        for form in forms
    )
    yield [list(layout) for layout in dict.fromkeys(layouts)]


_Array = jax.Array | np.ndarray
# The saved array of each state leaf that has one, by the leaf's index.
_ByIndex = dict[int, _Array]
_MatchFn = Callable[[int, _Array], bool]

_SAME_OPTIMIZER_HINT = (
    "Pass the optimizer and the model that it was saved for. For other frozen layers or another "
    "chain, od.migrate_state follows."
)


def _to_array(x: PyTree) -> _Array:
    return x if isinstance(x, _Array) else np.asarray(x, jnp.result_type(x))


def _is_dtype_compatible(state_leaf: StateLeaf, saved: _Array) -> bool:
    """Returns whether `saved` has a dtype that `state_leaf` can take.

    The width of a moment depends on the release, this package's or Optax's.
    """
    dtype = state_leaf.value.dtype
    if state_leaf.state_type is ExactRoundingState:
        return saved.dtype == dtype or numerics.is_low_precision(saved)
    if dtype == np.dtype(bool):  # optax.contrib.sam makes an int of it.
        return saved.dtype in (bool, np.int32)
    return saved.dtype == dtype or all(
        jnp.issubdtype(x, jnp.floating) for x in (dtype, saved.dtype)
    )


def _find_missing_slice_spec(
    state_leaf: StateLeaf, saved: _Array, params: Leaves
) -> SliceSpec | None:
    """Returns the slice spec that gives `saved` the shape of `state_leaf`, if it was saved with its
    frozen layers.
    """
    if (
        state_leaf.param_index is None
        or not state_leaf.slice_specs
        or saved.shape == state_leaf.value.shape
    ):
        return None
    full = dataclasses.replace(state_leaf, value=saved, slice_specs=state_leaf.slice_specs[:-1])
    slice_specs = target_lib.locate_slice_axes(
        full, state_leaf, params.spec.shapes[state_leaf.param_index] or ()
    )
    return None if slice_specs is None else slice_specs[1][-1]


def _match_by_path(
    remaining: reclassified.SavedArrays,
    node_layouts: list[list[SavedLeaves]],
    matches: _MatchFn,
    optional: Container[int],
) -> _ByIndex:
    """Consumes the `remaining` arrays. The leaves with an index in `optional` may have none."""

    def get_saved_path(path: Path) -> Path:
        """Returns `path` as it was saved: a loader with no template turns each Flax box into a
        dict.
        """
        return path if path in remaining else (*path, "value")

    def is_matched(path: Path, index: int) -> bool:
        return matches(index, remaining[path]) if path in remaining else index in optional

    def find_mismatches(layout: SavedLeaves) -> list[Path]:
        return [p for p, i in layout if not is_matched(get_saved_path(p), i)]

    matched: _ByIndex = {}
    for layouts in node_layouts:
        best = min(layouts, key=lambda layout: (len(find_mismatches(layout)), -len(layout)))
        if missing := find_mismatches(best):
            raise ValueError(
                "The saved state has no array of the right shape and dtype for "
                f"{paths.format_paths(missing, 3)}. It contains "
                f"{paths.format_paths(remaining, 3) or 'no more'}. {_SAME_OPTIMIZER_HINT}"
            )
        saved_paths = {i: get_saved_path(path) for path, i in best}
        matched |= {i: remaining.pop(path) for i, path in saved_paths.items() if path in remaining}
    if remaining:
        raise ValueError(
            f"The optimizer has no leaf for the saved {paths.format_paths(remaining, 3)}. "
            f"{_SAME_OPTIMIZER_HINT}"
        )
    return matched


def _match_in_order(
    saved: Sequence[_Array], node_layouts: list[list[SavedLeaves]], matches: _MatchFn
) -> Iterator[_ByIndex]:
    """Yields each assignment of a flat list of arrays to the layouts that uses all of them."""
    if not node_layouts:
        yield from [] if saved else [{}]
        return
    for indices in dict.fromkeys(tuple(i for _, i in layout) for layout in node_layouts[0]):
        assigned = dict(zip(indices, saved, strict=False))
        if len(assigned) == len(indices) and all(matches(i, x) for i, x in assigned.items()):
            for rest in _match_in_order(saved[len(assigned) :], node_layouts[1:], matches):
                yield assigned | rest


def _match_saved_arrays(
    saved: PyTree, target: target_lib.TargetState, params: Leaves
) -> tuple[_ByIndex, bool]:
    """Returns the saved array of each leaf, and whether any of Adam's moments are reinitialized."""

    def matches(index: int, x: _Array) -> bool:
        state_leaf = target.state_leaves[index]
        has_its_shape = (
            x.shape == state_leaf.value.shape
            or _find_missing_slice_spec(state_leaf, x, params) is not None
        )
        is_flag_table = state_leaf.state_type is ZeroStartState and x.ndim == state_leaf.value.ndim
        return (has_its_shape or is_flag_table) and _is_dtype_compatible(state_leaf, x)

    indices = [
        e.value if paths.is_masked(e.value) else i for i, e in enumerate(target.state_leaves)
    ]
    node_layouts = list(
        iter_node_layouts(
            state_tree.parse_state_tree(state_tree.replace_leaves(target.template, indices))
        )
    )
    if not (isinstance(saved, list) and jax.tree_util.all_leaves(saved)):
        rows = paths.flatten_with_paths(saved)
        arrays = {path: _to_array(x) for path, x in rows if not paths.is_masked(x)}
        expected = {
            path: target.state_leaves[i]
            for layouts in node_layouts
            for path, i in layouts[0]
            if not paths.is_masked(i)
        }
        has_new_moments = reclassified.convert_muon_routes(arrays, expected, params)
        reclassified.drop_unused_initial_weights(arrays, expected)
        # A leaf that did not decay before starts from its current value.
        optional = {
            i for i, x in enumerate(target.state_leaves) if state_schema.is_initial_weight(x)
        }
        return _match_by_path(arrays, node_layouts, matches, optional), has_new_moments
    for matched in _match_in_order(list(map(_to_array, saved)), node_layouts, matches):
        return matched, False
    raise ValueError(
        f"The {len(saved)} saved arrays are not a state of this optimizer, in any release's "
        "layout. Leave out those of the parameters, if the file has them too. "
        f"{_SAME_OPTIMIZER_HINT}"
    )


def _convert_remainder(remainder: _Array, state_leaf: StateLeaf, params: Leaves) -> jax.Array:
    w = params.values[state_leaf.param_index or 0]
    if not isinstance(w, _Array):
        raise ValueError("A remainder of Kahan rounding needs the saved weights, not their shapes.")
    for slice_spec in state_leaf.slice_specs:
        w = slices.take_slices(w, slice_spec)
    return numerics.compute_low_bits(
        numerics.promote_to_float32(w) + numerics.promote_to_float32(remainder),
        numerics.promote_to_float32(w),
        w.dtype,
    )


def _convert_array(
    x: _Array, index: int, target: target_lib.TargetState, params: Leaves
) -> StateLeaf:
    state_leaf = target.state_leaves[index]
    if slice_spec := _find_missing_slice_spec(state_leaf, x, params):
        x = slices.take_slices(x, slice_spec)
    if state_leaf.state_type is ExactRoundingState and numerics.is_low_precision(x):
        x = _convert_remainder(x, state_leaf, params)
    if not isinstance(getattr(x, "sharding", None), jax.NamedSharding):
        x = jax.device_put(x, target.get_sharding(index))
    return dataclasses.replace(state_leaf, value=x)


def _move_scale_before_rounding(state: optax.OptState, params: Leaves) -> optax.OptState:
    """Moves the factor of a later `rescalable` into an optimizer whose updates are now rounded."""
    state_leaves = state_tree.flatten_state(state, params)
    scales = {
        sharding.read_scalar(e.value) for e in state_leaves if e.state_type is RescalableState
    } - {1.0}
    return rescale.rescale(state, lr_scale=scales.pop()) if scales else state


def _restore_zero_flags(state: optax.OptState, tables: list[_Array]) -> optax.OptState:
    """Sets the flags of each `ZeroStartState` from its saved `is_zero` and `layers` in `tables`."""
    pairs = zip(tables[::2], tables[1::2], strict=True)

    def restore(node: ZeroStartState) -> ZeroStartState:
        return reclassified.convert_zero_flags(*next(pairs), node)

    if not tables:
        return state
    return _replace_nodes(state, lambda node: isinstance(node, ZeroStartState), restore)


def upgrade_state(
    saved: PyTree, tx: optax.GradientTransformation | NnxOptimizer, params: PyTree
) -> optax.OptState:
    """Opens a state that any release saved for this optimizer. A current state passes through.

    Every moment, count and remainder of rounding is preserved, and the run keeps its trust
    ratios and its initial weights. For other frozen layers or another chain, `migrate_state`
    follows.

    Args:
        saved: The state as a loader returns it with no template: the nested dicts of Orbax or of
            `flax.serialization.msgpack_restore`, an unpickled state, or the flat list of leaves
            that Equinox saves. It may also contain Optax's states.
        tx: The optimizer that it was saved for. An `nnx.Optimizer` also brings its `wrt`.
        params: The parameters that were saved with it, or an NNX module.

    Returns:
        A state like `tx.init(params)`. For a module, it is one for `nnx.Optimizer.opt_state`.

    Raises:
        ValueError: If an array matches no leaf of the state, or one is missing.

    Examples:
        >>> params = {"kernel": jnp.ones((2, 2))}
        >>> saved = [{"count": 7}, {"velocity": {"kernel": jnp.zeros((2, 2))}}]
        >>> int(od.upgrade_state(saved, od.lars(0.1), params).count)
        7
    """
    is_boxed, wrt = nnx.is_module(params) or nnx.is_optimizer(tx), None
    if nnx.is_optimizer(tx):
        tx, wrt = tx.tx, tx.wrt if nnx.is_module(params) else None
    leaves = Leaves.from_tree(nnx.get_params(params, wrt))
    target = target_lib.TargetState(validation.check_transformation(tx, "tx"), leaves, is_boxed)

    matched, has_new_moments = _match_saved_arrays(saved, target, leaves)
    flag_tables = [
        matched.pop(i)
        for i, state_leaf in enumerate(target.state_leaves)
        if state_leaf.state_type is ZeroStartState and i in matched
    ]
    new = {
        i: e
        for i, e in enumerate(target.state_leaves)
        if i not in matched and not paths.is_masked(e.value)
    }
    # The saved copy of the initial weights stays, and is not taken again.
    flags = {
        i: True
        for i, state_leaf in new.items()
        if state_leaf.is_field(InitialWeightsState, "is_taken")
    }
    state = target.build(
        {i: _convert_array(x, i, target, leaves) for i, x in matched.items()}, flags
    )
    state = _restore_zero_flags(state, flag_tables)
    if has_new_moments:  # This restarts their bias correction.
        state = migrate.migrate_state(state, tx, leaves.tree)
    if any(state_leaf.state_type is ExactRoundingState for state_leaf in new.values()):
        return _move_scale_before_rounding(state, leaves)
    return state
