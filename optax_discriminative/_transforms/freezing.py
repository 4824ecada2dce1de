"""Freezing that also applies to weight decay, momentum and clipping."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_discriminative._introspection import annotations, rounded_updates
from optax_discriminative._states import CompactState, FrozenState
from optax_discriminative._transforms import sharded_update
from optax_discriminative._tree import context, selectors, slices
from optax_discriminative._tree import stacks as stacks_lib
from optax_discriminative._tree.leaves import Leaves, PerLeaf
from optax_discriminative._tree.selectors import Selection, Selector
from optax_discriminative._tree.slices import SliceSpec
from optax_discriminative._tree.stacks import Stacked
from optax_discriminative._utils import numerics, paths, validation
from optax_discriminative._utils.paths import Path, PyTree
from optax_discriminative._utils.validation import UpdateFn


@dataclasses.dataclass(frozen=True)
class _Trainable:
    """The trainable elements of `leaves`, with a slice spec for each leaf where that saves state.

    `full_masks` are the frozen masks before the slicing of any enclosing `with_frozen`.
    """

    leaves: Leaves
    full_masks: PerLeaf[selectors.Mask]
    frozen: PerLeaf[selectors.Mask]
    slice_specs: PerLeaf[SliceSpec | None]

    @property
    def specs_by_path(self) -> dict[Path, SliceSpec]:
        return {
            path: slice_spec
            for path, slice_spec in self.leaves.index_by_path(self.slice_specs).items()
            if slice_spec
        }

    @property
    def remaining_masks(self) -> PerLeaf[selectors.Mask]:
        """The frozen masks over the kept slices.

        Slicing a nested scan may keep some frozen layers.
        """
        return self.frozen.map(
            lambda mask, slice_spec: (
                slices.slice_broadcastable(mask, (slice_spec,)) if slice_spec else mask
            ),
            self.slice_specs,
        )

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Sets the stacks, the slice specs and the frozen masks in the context of the inner
        optimizer.
        """
        leaves = self.leaves
        rows = zip(leaves.paths, leaves.values, leaves.slice_specs, self.slice_specs, strict=True)
        slice_specs = {
            path: (x.ndim, (*outer, slice_spec))
            for path, x, outer, slice_spec in rows
            if slice_spec
        }
        masks = zip(leaves.paths, self.full_masks, self.remaining_masks, strict=True)
        partly = {path: np.asarray(full_mask) for path, full_mask, left in masks if np.ndim(left)}
        with (
            leaves.activate_stacks(),
            context.activate_slices(slice_specs),
            context.activate_masks(partly),
        ):
            yield

    def select_params(self, params: PyTree) -> PyTree:
        def slice_leaf(x: jax.Array, slice_spec: SliceSpec | None) -> jax.Array:
            return (
                rounded_updates.copy_registration(x, slices.take_slices(x, slice_spec))
                if slice_spec
                else x
            )

        kept = self.leaves.map(slice_leaf, params, self.slice_specs)
        return self.leaves.mask_leaves(
            slices.fit_variable_shardings(kept, self.specs_by_path), self.frozen
        )

    def select_gradients(self, gradients: PyTree) -> PyTree:
        def zero_frozen(g: jax.Array, frozen: selectors.Mask) -> jax.Array:
            return rounded_updates.copy_registration(g, numerics.zero_where(g, frozen))

        return self.leaves.map(zero_frozen, self.select_params(gradients), self.remaining_masks)

    def restore_updates(self, gradients: PyTree, inner_updates: PyTree) -> PyTree:
        """Returns an update for each gradient: that of `inner_updates`, and 0 for all frozen
        elements.
        """

        def restore_leaf(
            w: jax.Array,
            g: jax.Array | None,
            u: jax.Array | None,
            frozen: selectors.Mask,
            slice_spec: SliceSpec | None,
        ) -> jax.Array | None:
            if u is not None and not paths.is_masked(u):
                kept = numerics.zero_where(u, frozen)
                return rounded_updates.copy_registration(
                    u, slices.restore_slices(kept, slice_spec, like=w) if slice_spec else kept
                )
            if g is None or paths.is_masked(g):
                return None
            # The gradient of an integer leaf, such as a quantized weight, has the dtype float0.
            return jnp.zeros_like(w if getattr(g, "dtype", None) == jax.dtypes.float0 else g)

        leaves = self.leaves
        leaf_grads, inner_updates = leaves.align(gradients), leaves.align(inner_updates)
        return leaves.map(
            restore_leaf,
            leaves.values,
            leaf_grads,
            inner_updates,
            self.remaining_masks,
            self.slice_specs,
            into=gradients,
        )

    def adapt_extra_args(self, extra_args: Mapping[str, PyTree]) -> dict[str, object]:
        """Adapts the extra arguments to the trainable parameters.

        Line searches, Sophia and SAM take a gradient or functions of all the parameters.
        """

        def restrict_to_trainable(
            function: Callable[..., PyTree], finish: Callable[[PyTree], PyTree]
        ) -> Callable[..., PyTree]:
            @functools.wraps(function)  # Optax passes on the keywords that its signature names.
            def wrapped(trained: PyTree, *args: object, **kwargs: object) -> PyTree:
                return finish(function(self._merge_params(trained), *args, **kwargs))

            return wrapped

        finishes = {
            "value_fn": lambda x: x,
            "obj_fn": lambda x: x,
            "grad_fn": self.select_gradients,
        }
        adapted: dict[str, object] = {
            name: restrict_to_trainable(extra_args[name], finish)
            for name, finish in finishes.items()
            if callable(extra_args.get(name))
        }
        if (
            "grad" in extra_args
            and jax.tree.structure(extra_args["grad"], is_leaf=paths.is_masked)
            == self.leaves.treedef
        ):
            adapted["grad"] = self.select_gradients(extra_args["grad"])
        return {**extra_args, **adapted}

    def _merge_params(self, trained: PyTree) -> PyTree:
        def merge_leaf(
            x: jax.Array, w: jax.Array, frozen: selectors.Mask, slice_spec: SliceSpec | None
        ) -> jax.Array:
            return (
                x
                if frozen is False
                else jnp.where(
                    frozen,
                    w,
                    slices.restore_slices(x, slice_spec, like=w) if slice_spec else x,
                )
            )

        leaves = self.leaves
        return leaves.map(
            merge_leaf, trained, leaves.values, self.frozen, self.slice_specs, into=leaves.tree
        )

    def check(self, state: FrozenState | CompactState) -> None:
        stored, needed = (
            set(getattr(state, "slices", ())),
            set(slices.encode_slice_specs(self.specs_by_path)),
        )
        if stored != needed:
            stored_text, needed_text = (
                next((repr(key) for key in sorted(a - b) if "[" in key), "whole leaves")
                for a, b in ((stored, needed), (needed, stored))
            )
            raise ValueError(
                f"The state is for another `frozen` or `compact`: it stores {stored_text} "
                f"where this optimizer needs {needed_text}. Convert it with od.migrate_state, or "
                "if an earlier release saved it for this optimizer, with od.upgrade_state."
            )


def _annotate_frozen(trainable: _Trainable) -> None:
    """Annotates the frozen masks of the leaves that are not masked.

    A leaf that is masked here may train in another part of the optimizer.
    """
    leaves = trainable.leaves
    rows = zip(leaves.paths, leaves.values, trainable.full_masks, strict=True)
    annotations.add_annotation(
        annotations.Frozen({path: mask for path, x, mask in rows if not paths.is_masked(x)})
    )


class FreezeSpec(NamedTuple):
    """The validated arguments of `with_frozen`. A `compact` of None slices only layer axes."""

    frozen: Selection
    stacks: stacks_lib.DeclaredStacks | None
    compact: bool | None


def _find_trainable(spec: FreezeSpec, params: PyTree) -> _Trainable:
    def find_slices(
        x: jax.Array, mask: selectors.Mask, layer_axes: stacks_lib.Axes
    ) -> SliceSpec | None:
        if spec.compact is None:
            return SliceSpec.from_mask(mask, layer_axes)
        return SliceSpec.from_mask(mask) if spec.compact else None

    leaves = Leaves.from_tree(params, spec.stacks)
    full_masks = spec.frozen.resolve(leaves.unsliced)
    masks = leaves.take_trainable_slices(full_masks)
    annotations.annotate_structure(leaves, frozen=masks)
    slice_specs = leaves.map_to_values(find_slices, params, masks, leaves.layer_axes)
    return _Trainable(leaves, full_masks, masks, slice_specs)


def init_trainable_params(
    inner_init: Callable[[PyTree], optax.OptState], spec: FreezeSpec, params: PyTree
) -> FrozenState | CompactState:
    """Calls `inner_init` on the trainable parameters, and records their slices in the state."""
    arrays = paths.unwrap_variables(params)
    trainable = _find_trainable(spec, arrays)
    _annotate_frozen(trainable)
    trainable_params, slice_specs = trainable.select_params(arrays), trainable.specs_by_path
    with trainable.activate():
        inner_state = inner_init(trainable_params)
    return (
        slices.make_compact_state(inner_state, slice_specs)
        if slice_specs
        else FrozenState(inner_state)
    )


def mask_frozen_params(
    inner_update: UpdateFn,
    spec: FreezeSpec,
    gradients: PyTree,
    state: FrozenState | CompactState,
    params: PyTree,
    /,
    **extra_args: object,
) -> tuple[PyTree, FrozenState | CompactState]:
    """Calls `inner_update` on the trainable parameters, and returns zeros for the frozen ones."""
    trainable = _find_trainable(spec, gradients if params is None else params)
    trainable.check(state)
    trainable_grads = trainable.select_gradients(gradients)
    trainable_params = None if params is None else trainable.select_params(params)
    inner_args = trainable.adapt_extra_args(extra_args)
    with trainable.activate():
        updates, inner_state = sharded_update.shard_update_like_state(inner_update)(
            trainable_grads, state.inner_state, trainable_params, **inner_args
        )
    return trainable.restore_updates(gradients, updates), state._replace(inner_state=inner_state)


def with_frozen(
    inner: optax.GradientTransformation,
    frozen: Selector,
    *,
    stacked: Stacked = None,
    compact: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` on all but the frozen parameters, whose updates are exactly 0.

    Frozen gradients affect nothing, even if they are NaN, and even a clipping norm in `inner`.
    A entirely frozen leaf has no state, and `compact` saves that of frozen slices. To save the
    backward pass too, wrap the loss in `skip_frozen`.

    Args:
        inner: The whole optimizer, with its clipping and weight decay.
        frozen: A pattern, a list of patterns, a tree (or prefix) of bools or of broadcastable
            masks, or a function `params -> such a tree`.
        stacked: Scanned subtrees, `{pattern: layer axis}`, so that patterns can select slices.
            By default they are found. This package's transformations in `inner` inherit them.
        compact: Whether to keep no state for frozen slices of a stack or rows of a table. A leaf is
            sliced along one axis, and `inner` then gets shorter arrays. The updates stay the same
            if it is from this package, or works elementwise; any other norm over a leaf sees only
            the trainable slices. `migrate_state` converts a state to another mask or layout.

    Returns:
        A `GradientTransformationExtraArgs`.

    Examples:
        >>> params = {"backbone": jnp.ones(1), "head": jnp.ones(1)}
        >>> tx = od.with_frozen(optax.adamw(0.1, weight_decay=0.5), "backbone")
        >>> updates, _ = tx.update(params, tx.init(params), params)
        >>> {name: round(u.item(), 3) for name, u in updates.items()}
        {'backbone': 0.0, 'head': -0.15}
    """
    tx, stacks = validation.check_transformation(inner, "inner"), stacks_lib.check_stacked(stacked)
    validation.check_flag(compact, "compact")
    spec = FreezeSpec(Selection(frozen, "frozen"), stacks, compact)

    def init_fn(params: PyTree) -> FrozenState | CompactState:
        return init_trainable_params(tx.init, spec, params)

    def update_fn(
        updates: PyTree,
        state: FrozenState | CompactState,
        params: PyTree = None,
        **extra_args: object,
    ) -> tuple[PyTree, FrozenState | CompactState]:
        return mask_frozen_params(tx.update, spec, updates, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)
