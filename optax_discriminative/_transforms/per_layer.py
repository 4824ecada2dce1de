"""Runs a per-leaf transformation on each layer of a scanned stack."""

import re
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import optax

from optax_discriminative._introspection import annotations, rounded_updates, state_tree
from optax_discriminative._transforms import sharded_update
from optax_discriminative._tree import stacks
from optax_discriminative._tree.leaves import Leaves, PerLeaf
from optax_discriminative._tree.stacks import Stacked
from optax_discriminative._utils import paths, validation
from optax_discriminative._utils.paths import Path, PyTree, Shape

# The stack that an array is mapped with (its root and lengths), and along which axes.
Mapped = tuple[tuple[Path, Shape], stacks.Axes] | None
# The message with which `vmap` rejects shardings.
_VMAP_SHARDING_ERROR = re.compile("passed to vmap .* sharded|PartitionSpec.* has duplicate entries")


def _get_inner_axis(axes: stacks.Axes, level: int) -> int:
    """Returns the index of a nested scan's axis at `level` after the outer ones are removed."""
    return axes[level] - sum(outer < axes[level] for outer in axes[:level])


def _vmap_stacks(
    function: Callable[[list[PyTree]], list[PyTree]],
    inputs: Sequence[Mapped],
    outputs: Sequence[Mapped],
) -> Callable[[list[PyTree]], list[PyTree]]:
    """Nests one `vmap` per layer axis, so that `function` sees one layer of each stack."""
    for stack in dict.fromkeys(mapped[0] for mapped in inputs if mapped):
        for level in reversed(range(len(stack[1]))):
            in_axes, out_axes = (
                [_get_inner_axis(m[1], level) if m and m[0] == stack else None for m in side]
                for side in (inputs, outputs)
            )
            function = jax.vmap(function, in_axes=(in_axes,), out_axes=out_axes)

    def call_checked(leaves: list[PyTree]) -> list[PyTree]:
        try:
            return function(leaves)
        except Exception as error:
            if _VMAP_SHARDING_ERROR.search(str(error)):
                raise ValueError(
                    "A stack's layers are split over an axis of an Explicit mesh. per_layer then "
                    "needs all that stack's leaves and their state split in this way, and no other "
                    "leaf split over that axis. Shard them so, or make the mesh's axes Auto."
                ) from error
            if "out_axes" not in str(error):
                raise
            raise ValueError(
                "per_layer needs a transformation that treats each leaf on its own, but `inner` "
                "mixes them, as global clipping does. Chain that transformation outside per_layer."
            ) from error

    return call_checked


def _map_param_axes(params: Leaves) -> list[Mapped]:
    """Returns the stack and the layer axes of each parameter.

    The compact layout may leave the leaves of one stack with different lengths.
    """
    rows = zip(params.layout.stacks, params.layer_axes, params.values, strict=True)
    return [
        ((stack.root, tuple(x.shape[axis] for axis in axes)), axes) if stack and axes else None
        for stack, axes, x in rows
    ]


def _map_state_axes(state: PyTree, params: Leaves, mapped: list[Mapped]) -> list[Mapped]:
    """Returns the layer axes of each state leaf: its parameter's if it has that shape, or else the
    leading axes.
    """
    result: list[Mapped] = []
    for state_leaf in state_tree.flatten_state(state, params):
        if (
            state_leaf.param_index is None
            or paths.is_masked(state_leaf.value)
            or not (param_mapping := mapped[state_leaf.param_index])
        ):
            result.append(None)
        else:
            same = state_leaf.value.shape == params.spec.shapes[state_leaf.param_index]
            result.append(
                param_mapping if same else (param_mapping[0], tuple(range(len(param_mapping[1]))))
            )
    return result


def _flatten_with_masked(tree: PyTree) -> list[PyTree]:
    return jax.tree.leaves(tree, is_leaf=paths.is_masked)


def per_layer(
    inner: optax.GradientTransformation, stacked: Stacked
) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` on each slice of a stack as on a layer of its own.

    Use it for transformations that look at a whole leaf, such as Muon, Adafactor and adaptive
    clipping. Other leaves are treated as usual. The state has the structure of `inner`'s:
    counts stay scalar, state shaped like a parameter keeps that parameter's layout, and any
    other per-leaf state has the layers on axis 0.

    Args:
        inner: A transformation that treats each leaf on its own. Its masks and labels see one
            layer's shapes. Global clipping goes outside.
        stacked: Scanned subtrees, `{pattern: layer axis}`. None inherits a wrapper's, or
            else finds them.

    Returns:
        A `GradientTransformationExtraArgs`.

    Examples:
        >>> grads = {"layers": {"w": jnp.array([[0.5, 0.5], [4.0, 4.0]])}}
        >>> tx = od.per_layer(optax.clip_by_block_rms(1.0), {"layers": 0})
        >>> tx.update(grads, tx.init(grads))[0]["layers"]["w"].tolist()
        [[0.5, 0.5], [1.0, 1.0]]
    """
    tx, declared = validation.check_transformation(inner, "inner"), stacks.check_stacked(stacked)

    def init_layers(param_leaves: Leaves, params: PyTree) -> optax.OptState:
        mapped = _map_param_axes(param_leaves)
        annotations.annotate_structure(param_leaves)
        if not any(mapped):
            return tx.init(params)
        leaves = [
            jnp.zeros_like(x) if isinstance(x, jax.ShapeDtypeStruct) else x
            for x in param_leaves.values
        ]

        def drop_layer_axes(leaves: list[PyTree]) -> PyTree:
            pairs = zip(leaves, mapped, strict=True)
            return param_leaves.unflatten(x.sum(m[1], x.dtype) if m else x for x, m in pairs)

        one_layer = Leaves.from_tree(jax.eval_shape(drop_layer_axes, leaves))
        template = jax.eval_shape(tx.init, one_layer.tree)
        outputs = _map_state_axes(template, one_layer, mapped)
        init = _vmap_stacks(
            lambda xs: _flatten_with_masked(tx.init(param_leaves.unflatten(xs))), mapped, outputs
        )
        state = init(leaves)
        for i, state_leaf in enumerate(state_tree.flatten_state(template, one_layer)):
            if outputs[i] and state_leaf.param_index is not None:
                # vmap broadcasts a constant. Adding it to zeros gives it the parameter's sharding.
                param = leaves[state_leaf.param_index]
                if state[i].shape == param.shape:
                    state[i] = jnp.zeros_like(param, state[i].dtype) + state[i]
        return state_tree.replace_leaves(template, state)

    def init_fn(params: PyTree) -> optax.OptState:
        param_leaves = Leaves.from_tree(paths.unwrap_variables(params), declared)
        for ambiguity in param_leaves.stacking.ambiguities if declared is None else ():
            raise ambiguity.make_error("What per_layer treats as a layer")
        with param_leaves.activate_stacks():
            return init_layers(param_leaves, params)

    def update_fn(
        updates: PyTree, state: optax.OptState, params: PyTree = None, **extra_args: object
    ) -> tuple[PyTree, optax.OptState]:
        param_leaves = Leaves.from_tree(updates if params is None else params, declared)
        mapped, count = _map_param_axes(param_leaves), len(param_leaves)
        mapped_updates = param_leaves.map_to_values(lambda _, m: m, updates, PerLeaf(mapped))
        outputs = [*mapped_updates, *_map_state_axes(state, param_leaves, mapped)]

        rounding_sources: list[rounded_updates.RoundedBy | None] = []

        def update(leaves: list[PyTree]) -> list[PyTree]:
            new_updates, new_state = tx.update(
                param_leaves.unflatten(leaves[:count], updates),
                state_tree.replace_leaves(state, leaves[count : len(outputs)]),
                None if params is None else param_leaves.unflatten(leaves[len(outputs) :]),
                **extra_args,
            )
            rounding_sources.extend(
                map(rounded_updates.get_rounding_source, param_leaves.align(new_updates))
            )
            return [*param_leaves.align(new_updates), *_flatten_with_masked(new_state)]

        run = _vmap_stacks(update, outputs + mapped, outputs)
        with param_leaves.activate_stacks():
            leaves = run(
                [
                    *param_leaves.align(updates),
                    *_flatten_with_masked(state),
                    *param_leaves.values,
                ]
            )
        annotations.annotate_structure(param_leaves)
        new_leaves = map(rounded_updates.register_rounded, leaves[:count], rounding_sources)
        return param_leaves.unflatten(new_leaves, updates), state_tree.replace_leaves(
            state, leaves[count:]
        )

    return optax.GradientTransformationExtraArgs(
        init_fn, sharded_update.shard_update_like_state(update_fn)
    )
