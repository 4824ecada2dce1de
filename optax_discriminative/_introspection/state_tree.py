"""Traverses an optimizer state, as nested `StateNode`s or as a flat list of `StateLeaf`s."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from optax_discriminative._states import CompactState
from optax_discriminative._tree import slices
from optax_discriminative._tree.leaves import Leaves
from optax_discriminative._tree.slices import SliceSpec
from optax_discriminative._utils import paths
from optax_discriminative._utils.paths import Path, PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class StateNode:
    """A state, one of its fields, or a member of a container of states.

    Attributes:
        value: The state, field or member.
        state_type: Its class, if it is a state.
        state_path: The path to it from the root.
        children: A state's fields by name, or a container's members by key. It is empty for a tree
            that contains no state, such as one of moments.
    """

    value: PyTree
    state_type: type | None
    state_path: Path
    children: dict[object, "StateNode"]

    def __getitem__(self, key: object) -> "StateNode":
        return self.children[key]

    @property
    def is_chain(self) -> bool:
        """Whether it may be the state of `optax.chain` or `optax.named_chain`."""
        return type(self.value) in (tuple, list) or isinstance(self.value, dict)

    def iter_states(self) -> Iterator["StateNode"]:
        """Yields the states in this node, including empty ones, in the order in which a chain
        applies them.
        """
        if self.state_type is not None:
            yield self
        for state_node in self.children.values():
            yield from state_node.iter_states()

    def list_state_types(self) -> list[type]:
        return [type(state.value) for state in self.iter_states()]

    def replace_nodes(self, changes: Mapping["StateNode", PyTree]) -> PyTree:
        """Returns the value, with the nodes in `changes` replaced."""
        if self in changes:
            return changes[self]
        if not self.children:
            return self.value
        treedef = jax.tree.structure(self.value, is_leaf=lambda child: child is not self.value)
        return jax.tree.unflatten(
            treedef,
            [state_node.replace_nodes(changes) for state_node in self.children.values()],
        )


def parse_state_tree(state: PyTree, not_states: Collection[type] = ()) -> StateNode:
    """Parses `state`, in which every named tuple is a state, except instances of `not_states`."""

    def is_state(node: object) -> bool:
        is_named_tuple = isinstance(node, tuple) and hasattr(node, "_fields")
        return is_named_tuple and not paths.is_masked(node) and type(node) not in not_states

    def visit(node: PyTree, state_path: Path) -> StateNode:
        child_nodes = {}
        if any(map(is_state, jax.tree.leaves(node, is_leaf=is_state))):
            children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
            for (key,), child in children:
                name = getattr(key, "name", getattr(key, "key", key))
                child_nodes[name] = visit(child, (*state_path, *paths.get_key_names(key)))
        return StateNode(node, type(node) if is_state(node) else None, state_path, child_nodes)

    return visit(state, ())


@dataclasses.dataclass(frozen=True)
class StateLeaf:
    """One leaf of a state, possibly a masked one.

    Attributes:
        ancestors: The state classes that enclose it, outermost first, each with the field that
            leads to it.
        path: The path to it from the innermost of those fields.
        state_path: The path from the root to the innermost of those states.
        param_index: The index of the parameter it belongs to, if any.
        value: The leaf itself.
        slice_specs: The slices that enclosing compact states keep of that parameter, outermost
            first.
    """

    ancestors: tuple[tuple[type, str], ...]
    path: Path
    state_path: Path
    param_index: int | None
    value: PyTree
    slice_specs: tuple[SliceSpec, ...]

    @property
    def state_type(self) -> type | None:
        """The innermost enclosing state class, if any."""
        return self.ancestors[-1][0] if self.ancestors else None

    @property
    def field(self) -> str:
        return self.ancestors[-1][1] if self.ancestors else ""

    @property
    def wrapper(self) -> type | None:
        """The state class that encloses `state_type`, if any."""
        return self.ancestors[-2][0] if len(self.ancestors) > 1 else None

    @property
    def key(self) -> tuple[type | None, str, Path]:
        return self.state_type, self.field, self.path

    @property
    def name(self) -> str:
        """The name to use in error messages."""
        return f"{self.state_type.__name__}.{self.field}" if self.state_type else "state"

    def is_field(self, state_type: type, field: str) -> bool:
        return self.state_type is state_type and self.field == field

    def is_in(self, *state_types: type) -> bool:
        return any(state_type in state_types for state_type, _ in self.ancestors)

    def has_param_shape(self, params: Leaves) -> bool:
        """Returns whether it has a value for each element of its parameter, or of the kept
        slices.
        """
        if self.param_index is None or paths.is_masked(self.value):
            return False
        return (
            slices.get_full_shape(np.shape(self.value), self.slice_specs)
            == params.spec.shapes[self.param_index]
        )


def _iter_node_types(treedef: jax.tree_util.PyTreeDef) -> Iterator[type]:
    if (data := treedef.node_data()) is not None:
        yield data[0]
        for child in treedef.children():
            yield from _iter_node_types(child)


def _find_param_index(path: Path, value: PyTree, params: Leaves) -> int | None:
    """Returns the index of the parameter whose path is the longest prefix, or else suffix, of
    `path`.
    """
    index = params.spec.index
    is_scalar = not paths.is_masked(value) and np.ndim(value) == 0
    if is_scalar and not jnp.issubdtype(jnp.result_type(value), jnp.inexact):
        return None
    if () in index:  # The parameters are one bare array.
        return None if is_scalar and params.spec.shapes[0] else 0
    sizes = range(len(path), 0, -1)
    for candidate in [path[:n] for n in sizes] + [path[-n:] for n in sizes]:
        if candidate in index:
            return index[candidate]
    return None


def flatten_state(state: PyTree, params: Leaves) -> list[StateLeaf]:
    """Lists the leaves of `state` in flattening order, masked ones included."""
    state_leaves = []

    def visit(
        state_node: StateNode,
        ancestors: tuple[tuple[type, str], ...],
        state_path: Path,
        slice_specs: list[dict[Path, SliceSpec]],
    ) -> None:
        """Appends the leaves of `state_node`.

        `state_path` is that of the innermost enclosing state.
        """
        if state_node.state_type is not None:
            inner_specs = (
                [*slice_specs, slices.decode_slice_specs(state_node.value)]
                if state_node.state_type is CompactState
                else slice_specs
            )
            for field, child in state_node.children.items():
                visit(
                    child,
                    (*ancestors, (state_node.state_type, str(field))),
                    state_node.state_path,
                    inner_specs,
                )
            return
        if state_node.children:
            for member in state_node.children.values():
                visit(member, ancestors, state_path, slice_specs)
            return
        below_the_field = (
            state_node.state_path[len(state_path) + 1 :] if ancestors else state_node.state_path
        )
        is_slice_record = ancestors[-1:] == ((CompactState, "slices"),)
        for inside, value in paths.flatten_with_paths(state_node.value):
            path = (*below_the_field, *inside)
            param = None if is_slice_record else _find_param_index(path, value, params)
            leaf_specs = (
                []
                if param is None
                else [specs_by_path.get(params.paths[param]) for specs_by_path in slice_specs]
            )
            state_leaves.append(
                StateLeaf(
                    ancestors,
                    path,
                    state_path,
                    param,
                    value,
                    tuple(filter(None, leaf_specs)),
                )
            )

    visit(parse_state_tree(state, not_states=set(_iter_node_types(params.treedef))), (), (), [])
    return state_leaves


def replace_leaves(state: PyTree, leaves: list[PyTree]) -> PyTree:
    """Rebuilds `state` from a value for each of its leaves."""
    return jax.tree.unflatten(jax.tree.structure(state, is_leaf=paths.is_masked), leaves)
