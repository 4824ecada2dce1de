"""Builds the state of the new optimizer with the right shardings, and reads what it freezes."""

import collections
import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_discriminative._introspection import annotations, dry_run, state_tree
from optax_discriminative._introspection.state_tree import StateLeaf
from optax_discriminative._jaxpr import traversal
from optax_discriminative._states import CompactState
from optax_discriminative._tree import selectors, slices, stacks
from optax_discriminative._tree.leaves import Leaves
from optax_discriminative._tree.slices import SliceSpec
from optax_discriminative._utils import nnx as nnx_lib
from optax_discriminative._utils import paths
from optax_discriminative._utils import sharding as sharding_lib
from optax_discriminative._utils.paths import Path, PyTree, Shape

OptionalSharding = jax.sharding.Sharding | None


def _make_init_fn(tx: optax.GradientTransformation, is_boxed: bool) -> optax.TransformInitFn:
    if not is_boxed:
        return tx.init
    nnx = nnx_lib.get_nnx()
    return lambda params: nnx.Optimizer(params, tx, wrt=nnx.Variable).opt_state


def _get_committed_sharding(x: object) -> OptionalSharding:
    return getattr(x, "sharding", None) if getattr(x, "committed", True) else None


class TargetState:
    """The state of `tx`, of which only the leaves that are not copied are ever allocated.

    If it `is_boxed`, its arrays are in variables, as those of an `nnx.Optimizer` are.

    Attributes:
        template: The state, abstract except for its recorded slices.
        state_leaves: Its leaves.
    """

    def __init__(self, tx: optax.GradientTransformation, params: Leaves, is_boxed: bool) -> None:
        self._params, self._init = params, _make_init_fn(tx, is_boxed)
        param_shardings = list(map(_get_committed_sharding, params.values))
        meshes = [
            sharding.mesh for sharding in param_shardings if isinstance(sharding, jax.NamedSharding)
        ]
        self._replicated = sharding_lib.make_replicated_sharding(meshes[0]) if meshes else None

        traced, self.template = jax.make_jaxpr(self._init, return_shape=True)(params.tree)
        self.state_leaves = state_tree.flatten_state(self.template, params)
        stored_indices = [
            i
            for i, state_leaf in enumerate(self.state_leaves)
            if not paths.is_masked(state_leaf.value)
        ]
        # The shardings that `init` itself requests, as NNX does for `optimizer_sharding`.
        requested = map(self._make_concrete, traversal.find_requested_shardings(traced))
        self._requested_shardings = dict(zip(stored_indices, requested, strict=True))

        range_lists = [i for i in stored_indices if _is_range_list(self.state_leaves[i])]
        if range_lists:
            leaves = _replace_items(
                [state_leaf.value for state_leaf in self.state_leaves],
                self._init_leaves(range_lists, {}),
            )
            self.template = state_tree.replace_leaves(self.template, leaves)
            self.state_leaves = state_tree.flatten_state(self.template, params)

    def _make_concrete(self, sharding: object) -> OptionalSharding:
        if not isinstance(sharding, jax.sharding.Sharding):
            return None
        if not isinstance(sharding, jax.NamedSharding) or isinstance(
            sharding.mesh, jax.sharding.Mesh
        ):
            return sharding
        if self._replicated is None:
            return None
        return jax.NamedSharding(
            self._replicated.mesh, sharding.spec, memory_kind=sharding.memory_kind
        )

    def get_sharding(self, i: int) -> OptionalSharding:
        """Returns the sharding that `init` requests for leaf `i`, or else its parameter's, or
        else replication.
        """
        state_leaf, param_sharding = self.state_leaves[i], None
        if state_leaf.param_index is not None and state_leaf.has_param_shape(self._params):
            param_sharding = _get_committed_sharding(self._params.values[state_leaf.param_index])
        for slice_spec in state_leaf.slice_specs:
            if isinstance(param_sharding, jax.NamedSharding):
                param_sharding = slices.fit_sharding(
                    param_sharding, slice_spec.axis, len(slice_spec.kept)
                )
        return self._requested_shardings[i] or param_sharding or self._replicated

    def _init_leaves(
        self, indices: list[int], numbers: Mapping[int, float]
    ) -> dict[int, jax.Array]:
        params = self._params
        arrays = {
            i: x for i, x in enumerate(params.values) if isinstance(x, jax.Array | np.ndarray)
        }

        def init_leaves(
            arrays: dict[int, PyTree], scalars: dict[int, jax.Array]
        ) -> dict[int, jax.Array]:
            state = self._init(params.unflatten(_replace_items(list(params.values), arrays)))
            leaves = _replace_items(jax.tree.leaves(state, is_leaf=paths.is_masked), scalars)
            return {i: leaves[i] for i in indices}

        scalars = {i: np.asarray(x, self.state_leaves[i].value.dtype) for i, x in numbers.items()}
        return jax.jit(init_leaves, out_shardings={i: self.get_sharding(i) for i in indices})(
            arrays, scalars
        )

    def _convert_leaf(self, i: int, old: PyTree) -> PyTree:
        """Returns an old array with the dtype and the sharding of the new leaf `i`."""
        value: PyTree = old if hasattr(old, "dtype") else np.asarray(old)
        dtype = self.state_leaves[i].value.dtype
        if value.dtype != dtype:
            value = sharding_lib.move_to_device(value)
            if not jnp.issubdtype(dtype, jnp.complexfloating):
                value = value.real
            value = value.astype(dtype)
        requested_sharding = self._requested_shardings[i]
        if requested_sharding is None or _has_sharding(value, requested_sharding):
            return value
        return jax.device_put(value, requested_sharding)

    def build(self, copied: Mapping[int, StateLeaf], numbers: Mapping[int, float]) -> PyTree:
        """Returns the state with the `copied` arrays, `numbers` for some scalars, and otherwise
        initial values.
        """
        leaves = {i: self._convert_leaf(i, old.value) for i, old in copied.items()}
        leaves |= self._init_leaves(
            [i for i in self._requested_shardings if i not in copied], numbers
        )
        return state_tree.replace_leaves(
            self.template, _replace_items([e.value for e in self.state_leaves], leaves)
        )


def _is_range_list(state_leaf: StateLeaf) -> bool:
    return state_leaf.is_field(CompactState, "slices") and bool(state_leaf.value.shape)


def _has_sharding(x: jax.Array, sharding: jax.sharding.Sharding) -> bool:
    """Returns whether `x` has `sharding`, in any memory kind."""
    actual = _get_committed_sharding(x)
    if actual is None:
        return False
    return sharding.with_memory_kind(actual.memory_kind or "device").is_equivalent_to(
        actual, x.ndim
    )


def _replace_items(values: list[PyTree], replacements: Mapping[int, PyTree]) -> list[PyTree]:
    return [replacements.get(i, value) for i, value in enumerate(values)]


def offload_like(old: list[StateLeaf], state: PyTree, params: Leaves) -> PyTree:
    """Offloads each array to the host if all corresponding arrays of the `old` state are there."""

    memories_by_field = collections.defaultdict(set)
    memories_by_size = collections.defaultdict(set)
    for state_leaf in old:
        if isinstance(state_leaf.value, jax.Array):
            memories_by_field[state_leaf.state_type, state_leaf.field].add(
                sharding_lib.get_offload_memory_kind(state_leaf.value)
            )
            memories_by_size[state_leaf.param_index is None].add(
                sharding_lib.get_offload_memory_kind(state_leaf.value)
            )

    def offload_leaf(state_leaf: StateLeaf) -> PyTree:
        x = state_leaf.value
        old_memories = (
            memories_by_field[state_leaf.state_type, state_leaf.field]
            or memories_by_size[state_leaf.param_index is None]
        )
        memory = next(iter(old_memories)) if len(old_memories) == 1 else None
        if (
            memory is None
            or not isinstance(x, jax.Array)
            or sharding_lib.get_offload_memory_kind(x) == memory
        ):
            return x
        return jax.device_put(x, x.sharding.with_memory_kind(memory))

    return state_tree.replace_leaves(
        state, list(map(offload_leaf, state_tree.flatten_state(state, params)))
    )


SliceSpecs = tuple[SliceSpec, ...]


def _replace_axis(axis: int, slice_specs: SliceSpecs) -> SliceSpecs:
    return tuple(dataclasses.replace(slice_spec, axis=axis) for slice_spec in slice_specs)


def locate_slice_axes(
    old: StateLeaf, new: StateLeaf, param: Shape
) -> tuple[SliceSpecs, SliceSpecs] | None:
    """Returns the slice specs of both leaves, on the axis where their arrays have the slices, or
    None if ambiguous.
    """
    before, after = np.shape(old.value), new.value.shape
    if (
        slices.get_full_shape(before, old.slice_specs)
        == param
        == slices.get_full_shape(after, new.slice_specs)
    ):
        return old.slice_specs, new.slice_specs

    # State of another shape, such as Adafactor's, has the slices on the axis whose length matches
    # their number.
    sliced_axes = {slice_spec.axis for slice_spec in old.slice_specs + new.slice_specs}
    if len(sliced_axes) != 1:
        return None
    length = param[sliced_axes.pop()]
    matches = []
    for axis in range(len(after)):
        old_specs, new_specs = (
            _replace_axis(axis, old.slice_specs),
            _replace_axis(axis, new.slice_specs),
        )
        full = slices.get_full_shape(after, new_specs)
        if full and full == slices.get_full_shape(before, old_specs) and full[axis] == length:
            matches.append((old_specs, new_specs))
    return matches[0] if len(matches) == 1 else None


def _make_kept_mask(slice_specs: SliceSpecs, rank: int) -> np.ndarray:
    """Returns a mask over the full array, of the slices that `slice_specs` keep."""
    kept = np.ones((1,) * rank, bool)
    for slice_spec in reversed(slice_specs):
        position_among_kept = np.maximum(np.cumsum(~slice_spec.dropped) - 1, 0)
        kept = kept.take(position_among_kept % kept.shape[slice_spec.axis], slice_spec.axis)
        kept = kept & ~slice_spec.dropped.reshape(
            slices.resize_axis((1,) * rank, slice_spec.axis, -1)
        )
    return kept


def reslice_array(
    old: StateLeaf, new: StateLeaf, param: Shape, frozen: selectors.Mask = False
) -> jax.Array | None:
    """Returns the array of `new`, with the values of `old` in the slices that both store and that
    are not `frozen`.

    It is None if the slices cannot be found in the arrays.
    """
    slice_specs = locate_slice_axes(old, new, param)
    if slice_specs is None:
        return None
    old_specs, new_specs = slice_specs
    is_copied = slices.slice_broadcastable(
        _make_kept_mask(old_specs, new.value.ndim) & np.logical_not(frozen), new_specs
    )

    def merge_arrays(x: jax.Array, initial: jax.Array) -> jax.Array:
        for slice_spec in reversed(old_specs):
            x = slices.restore_slices(x, slice_spec, like=x)
        for slice_spec in new_specs:
            x = slices.take_slices(x, slice_spec)
        return jnp.where(is_copied, x.astype(initial.dtype), initial)

    out_sharding = new.value.sharding if new.value.committed else None
    return jax.jit(merge_arrays, out_shardings=out_sharding)(
        sharding_lib.move_to_device(old.value), new.value
    )


@dataclasses.dataclass(frozen=True)
class OptimizerInfo:
    """What tracing shows of an optimizer. It is incomplete if the update cannot be traced here.

    Attributes:
        axes: The layer axes of each stacked parameter.
        frozen: The mask of each parameter that it freezes in part.
        ignored: The parameters whose gradients it never reads.
        constant: The state leaves, by index, that its update returns unchanged.
        every: How many micro-batches make an update, if it accumulates and that is known.
        b1: The decay of its first moment, if it has this package's Adam.
    """

    axes: dict[Path, stacks.Axes]
    frozen: dict[Path, np.ndarray]
    ignored: frozenset[Path] = frozenset()
    constant: frozenset[int] = frozenset()
    every: int | None = None
    b1: float | None = None


def _inspect_update(
    tx: optax.GradientTransformationExtraArgs, params: Leaves, extra_args: dry_run.ExtraArgsFn
) -> OptimizerInfo:
    def update(gradients: PyTree, weights: PyTree, state: PyTree) -> PyTree:
        return tx.update(gradients, state, weights, **extra_args(weights))

    state = jax.eval_shape(tx.init, params.tree)
    jaxpr = jax.make_jaxpr(update)(params.tree, params.tree, state)
    unmasked = [
        path for path, x in params.index_by_path(params.values).items() if not paths.is_masked(x)
    ]
    is_read = dict(zip(unmasked, traversal.find_used_inputs(jaxpr), strict=False))
    stored_indices = [
        i
        for i, state_leaf in enumerate(state_tree.flatten_state(state, params))
        if not paths.is_masked(state_leaf.value)
    ]
    is_constant = dict(
        zip(
            stored_indices,
            traversal.find_forwarded_inputs(jaxpr, len(stored_indices)),
            strict=True,
        )
    )
    traced_annotations = list(annotations.iter_annotations(jaxpr))
    structure = annotations.merge_structures(traced_annotations)
    return OptimizerInfo(
        structure.axes,
        structure.frozen,
        ignored=frozenset(path for path in unmasked if not is_read[path]),
        constant=frozenset(i for i in stored_indices if is_constant[i]),
        b1=min(
            (
                annotation.b1
                for annotation in traced_annotations
                if isinstance(annotation, annotations.FirstMomentDecay)
            ),
            default=None,
        ),
    )


def inspect_optimizer(tx: optax.GradientTransformationExtraArgs, params: Leaves) -> OptimizerInfo:
    optimizer_info = dry_run.try_extra_args(
        lambda extra_args: _inspect_update(tx, params, extra_args)
    )
    traced_annotations = list(annotations.iter_annotations(jax.make_jaxpr(tx.init)(params.tree)))
    if optimizer_info is None:
        at_init = annotations.merge_structures(traced_annotations)
        optimizer_info = OptimizerInfo(at_init.axes, at_init.frozen)
    sizes = {
        annotation.every
        for annotation in traced_annotations
        if isinstance(annotation, annotations.Accumulating)
    }
    if len(sizes) == 1:
        optimizer_info = dataclasses.replace(optimizer_info, every=sizes.pop())
    # Another library's optimizer declares no stacks, and any slice may have had zero gradients.
    model = Leaves.from_tree(params.tree, None)
    for path, axes in model.index_by_path(model.layer_axes).items():
        ambiguous_axes = [
            ambiguity.axes[:1]
            for ambiguity in model.stacking.ambiguities
            if ambiguity.contains(path)
        ]
        if axes or ambiguous_axes:
            optimizer_info.axes.setdefault(path, axes or ambiguous_axes[0])
    return optimizer_info
