"""Updates a state that is sharded differently from the parameters, as in ZeRO-1."""

import jax
import optax

from optax_discriminative._introspection import rounded_updates, state_tree
from optax_discriminative._tree.leaves import Leaves, PerLeaf
from optax_discriminative._utils import paths, sharding
from optax_discriminative._utils.paths import PyTree
from optax_discriminative._utils.validation import UpdateFn


def _reshard_like(x: jax.Array | None, template: jax.Array | None) -> jax.Array | None:
    if (
        x is None
        or template is None
        or paths.is_absent(x)
        or sharding.get_explicit_spec(x) == sharding.get_explicit_spec(template)
    ):
        return x
    return rounded_updates.copy_registration(
        x, sharding.use_auto_axes(lambda x: x, jax.typeof(template).sharding)(x)
    )


def _find_finest_sharded(arrays: list[jax.Array]) -> jax.Array | None:
    """Returns the array that is sharded along the most mesh axes, or None if all are sharded
    identically.
    """
    if len(arrays) == 1 or len(set(map(sharding.get_explicit_spec, arrays))) == 1:
        return None
    return max(arrays, key=lambda x: len(jax.tree.leaves(sharding.get_explicit_spec(x))))


def shard_update_like_state(inner_update: UpdateFn) -> UpdateFn:
    """Wraps `inner_update`, so that each device updates the shard of the state that it stores.

    The updates are then sharded like the parameters, and the state keeps its sharding. On a mesh
    with Auto axes the compiler does all that. On an Explicit one, JAX declines to mix the two
    layouts.
    """

    def update_fn(
        updates: PyTree, state: optax.OptState, params: PyTree = None, **extra_args: object
    ) -> tuple[PyTree, optax.OptState]:
        if not any(map(sharding.is_explicitly_sharded, jax.tree.leaves((state, params)))):
            return inner_update(updates, state, params, **extra_args)
        leaves = Leaves.from_tree(updates if params is None else params)
        state_leaves = state_tree.flatten_state(state, leaves)
        owners = [
            state_leaf.param_index
            if state_leaf.has_param_shape(leaves) and not state_leaf.slice_specs
            else None
            for state_leaf in state_leaves
        ]
        arrays = [[w] for w in leaves.values]
        for state_leaf, owner in zip(state_leaves, owners, strict=True):
            if owner is not None:
                arrays[owner].append(state_leaf.value)
        finest = PerLeaf(map(_find_finest_sharded, arrays))
        if all(x is None for x in finest):
            return inner_update(updates, state, params, **extra_args)

        old = [state_leaf.value for state_leaf in state_leaves]
        leaf_shardings = [None if owner is None else finest[owner] for owner in owners]
        new_updates, state = inner_update(
            leaves.map(_reshard_like, updates, finest),
            state_tree.replace_leaves(state, list(map(_reshard_like, old, leaf_shardings))),
            leaves.map(_reshard_like, params, finest),
            **extra_args,
        )
        new = [state_leaf.value for state_leaf in state_tree.flatten_state(state, leaves)]
        state = state_tree.replace_leaves(state, list(map(_reshard_like, new, old)))
        return leaves.map(_reshard_like, new_updates, leaves.values), state

    return update_fn
