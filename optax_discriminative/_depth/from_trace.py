"""`trace_depth`, and the numbering of layers in a graph, which Keras's depths also use."""

import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, NoReturn

import jax
import numpy as np

from optax_discriminative._depth import dataflow, module_tree, sequences
from optax_discriminative._depth.module_tree import ModuleNode
from optax_discriminative._jaxpr.traversal import AnyJaxpr
from optax_discriminative._tree import patterns, stacks
from optax_discriminative._tree.leaves import Leaves
from optax_discriminative._tree.stacks import Stacked
from optax_discriminative._utils import paths as paths_lib
from optax_discriminative._utils.paths import Path, PyTree


def number_from_output(sources: Sequence[Collection[int]], is_block: Sequence[bool]) -> list[int]:
    """The depth of each block, and for any other layer that of the block below it, or 0.

    Branches are aligned at the output, so a short tower starts higher than a long one.

    Args:
        sources: For each layer in running order, the indices of those that it reads.
        is_block: Whether each layer counts.
    """
    blocks_after = [0] * len(sources)
    for layer in reversed(range(len(sources))):
        for source in sources[layer]:
            blocks_after[source] = max(blocks_after[source], blocks_after[layer] + is_block[layer])
    pairs = zip(blocks_after, is_block, strict=True)
    height = max((after + is_counted for after, is_counted in pairs), default=0)
    return [height - after for after in blocks_after]


def _is_matrix(leaf: ModuleNode) -> bool:
    return leaf.rank == 2 or sum(size > 1 for size in leaf.shape or ()) > 1


def _list_matrices(*modules: ModuleNode) -> list[ModuleNode]:
    return [leaf for module in modules for leaf in module.leaves if _is_matrix(leaf)]


def _is_composite(module: ModuleNode) -> bool:
    return module.is_scanned or len(_list_matrices(module)) > 1


def _repeats_block(sibling_group: module_tree.SiblingGroup) -> bool:
    def has_several_layers(module: ModuleNode) -> bool:
        return module.is_scanned or len({leaf.parent for leaf in _list_matrices(module)}) > 1

    blocks = list(filter(has_several_layers, sibling_group))
    designs = [module_tree.get_relative_paths(block, _list_matrices(block)) for block in blocks]
    return module_tree.is_majority(blocks, sibling_group) and module_tree.are_similar(designs)


def _filter_blocks(sibling_group: module_tree.SiblingGroup) -> list[ModuleNode]:
    composite = list(filter(_is_composite, sibling_group))
    if len(composite) > 1:
        return composite
    return list(filter(_list_matrices, sibling_group)) or sibling_group


def _find_lone_blocks(root: ModuleNode, blocks: list[ModuleNode]) -> list[ModuleNode]:
    """Returns the first modules without siblings that are numbered like the other `blocks`, if
    there are any.
    """
    templates = {module_tree.mask_numbers(block.name) for block in blocks}

    def is_lone_block(node: ModuleNode) -> bool:
        is_first = (
            module_tree.parse_numbers(node.name)[-1:] in ((0,), (1,))
            and len(node.sibling_group) == 1
        )
        has_similar_name = not templates or module_tree.mask_numbers(node.name) in templates
        return is_first and has_similar_name and _is_composite(node)

    others = root.find_subtrees_excluding(blocks)
    return [n for module in others for n in module.walk(stop_at=is_lone_block) if is_lone_block(n)]


def _find_single_layers(root: ModuleNode) -> list[ModuleNode]:
    """Returns the innermost modules.

    A parameter whose siblings are modules, such as a class token, counts as one.
    """

    def is_layer(node: ModuleNode) -> bool:
        return node is not root and not node.submodules

    return list(filter(is_layer, root.walk(stop_at=is_layer)))


class FoundBlocks(NamedTuple):
    """The blocks in running order. If they are not numbered, each module is one."""

    groups: list[dataflow.SliceSet]
    are_numbered: bool


class Graph:
    """What is upstream of each layer slice, in the order of first use, and which slices reach the
    output.
    """

    def __init__(self, upstream: Mapping[int, dataflow.SliceSet], live: dataflow.SliceSet) -> None:
        self._upstream, self._live = upstream, live

    def _get_live_slices(self, *modules: ModuleNode) -> dataflow.SliceSet:
        return (
            dataflow.make_bitset(leaf.slice_index for module in modules for leaf in module.leaves)
            & self._live
        )

    def _get_upstream(self, group: dataflow.SliceSet) -> dataflow.SliceSet:
        return dataflow.union_bitsets(
            self._upstream.get(layer_slice, 0) for layer_slice in dataflow.list_bits(group)
        )

    def _is_in_series(self, sibling_group: module_tree.SiblingGroup) -> bool:
        """Returns whether some member reads another."""
        group_slices = self._get_live_slices(*sibling_group)
        return any(
            self._get_upstream(member_slices) & group_slices & ~member_slices
            for member_slices in map(self._get_live_slices, sibling_group)
        )

    def _find_stage_sequences(self, member: ModuleNode) -> list[module_tree.SiblingGroup]:
        """Returns the uninterrupted sequences of similar blocks that make up most of `member`."""
        block_sequences = list(
            filter(_repeats_block, module_tree.find_outermost_groups(member, self._is_in_series))
        )
        blocks = [block for block_sequence in block_sequences for block in block_sequence]
        inside = self._get_live_slices(*blocks)
        others_that_feed_them = self._get_live_slices(member) & ~inside & self._get_upstream(inside)
        has_something_among_them = self._get_upstream(others_that_feed_them) & inside
        if has_something_among_them or not module_tree.is_majority(
            _list_matrices(*blocks), _list_matrices(member)
        ):
            return []
        return block_sequences

    def _expand_stages(self, sibling_group: module_tree.SiblingGroup) -> list[ModuleNode]:
        """Returns the members of a run, or the blocks in them if they are stages."""
        inner = {
            member: [
                b
                for block_sequence in self._find_stage_sequences(member)
                for b in self._expand_stages(block_sequence)
            ]
            for member in sibling_group
        }
        if not any(inner.values()):
            return _filter_blocks(sibling_group)

        def position(node: ModuleNode) -> str:
            return module_tree.mask_numbers(
                paths_lib.join_path(node.path[len(sibling_group[0].path) :])
            )

        positions = {position(block) for member_slices in inner.values() for block in member_slices}
        blocks = []
        for member in sibling_group:
            if inner[member]:
                blocks += inner[member]
            else:  # A stage of one block has it where the others have theirs.
                lone = [node for node in member.walk() if position(node) in positions]
                blocks += filter(_is_composite, lone or [member])
        return blocks

    def _sort_blocks(self, modules: Iterable[ModuleNode]) -> list[dataflow.SliceSet]:
        """Sorts blocks by use, and merges those that are interleaved, as an adapter's and its
        base's are.
        """
        use_order = {layer_slice: time for time, layer_slice in enumerate(self._upstream)}
        groups = dict.fromkeys(filter(None, map(self._get_live_slices, modules)))
        ordered: list[dataflow.SliceSet] = []
        for group in sorted(
            groups,
            key=lambda member_slices: max(
                use_order.get(u, 0) for u in dataflow.list_bits(member_slices)
            ),
        ):
            previous = ordered[-1] if ordered else 0
            if self._get_upstream(previous) & group and self._get_upstream(group) & previous:
                group |= ordered.pop()
            ordered.append(group)
        return ordered

    def find_blocks(self, root: ModuleNode) -> FoundBlocks:
        block_sequences = [
            self._expand_stages(sibling_group)
            for sibling_group in module_tree.find_outermost_groups(root, self._is_in_series)
        ]
        blocks = [
            block
            for block_sequence in block_sequences
            if any(map(_is_composite, block_sequence))
            for block in block_sequence
        ]
        blocks += _find_lone_blocks(root, blocks)
        if not blocks:
            layer_sequences = [
                block_sequence
                for block_sequence in block_sequences
                if _list_matrices(*block_sequence)
            ] or block_sequences
            blocks = [layer for block_sequence in layer_sequences for layer in block_sequence]
        if blocks:
            return FoundBlocks(self._sort_blocks(blocks), are_numbered=True)
        return FoundBlocks(self._sort_blocks(_find_single_layers(root)), are_numbered=False)

    def compute_depths(self, blocks: list[dataflow.SliceSet]) -> dict[int, int]:
        """Numbers `blocks` back from the output, along the longest path, and assigns depths to the
        rest.
        """
        upstream = {block: self._get_upstream(block) for block in blocks}
        sources = [
            [i for i, earlier in enumerate(blocks[:index]) if upstream[block] & earlier]
            for index, block in enumerate(blocks)
        ]
        counted = number_from_output(sources, [True] * len(blocks))
        depth_by_block, top = (
            dict(zip(blocks, counted, strict=True)),
            1 + max(counted, default=0),
        )
        depths = {
            layer_slice: depth
            for block, depth in depth_by_block.items()
            for layer_slice in dataflow.list_bits(block)
        }

        in_blocks = dataflow.union_bitsets(blocks)
        lowest_first = sorted(blocks, key=depth_by_block.__getitem__)
        for layer_slice in dataflow.list_bits(self._live & ~in_blocks):
            fed = next(
                (block for block in lowest_first if upstream[block] >> layer_slice & 1), None
            )
            if fed is None:
                depths[layer_slice] = top
            elif upstream[fed] & in_blocks & ~fed:  # It is between two blocks.
                depths[layer_slice] = depth_by_block[fed]
            else:
                depths[layer_slice] = depth_by_block[fed] - 1
        return depths


def _get_paths(layout: stacks.Layout, group: dataflow.SliceSet) -> list[Path]:
    return [
        layout.spec.paths[layout.layer_slices[layer_slice].leaf]
        for layer_slice in dataflow.list_bits(group)
    ]


def _find_layer_axis(layout: stacks.Layout, group: dataflow.SliceSet, length: int) -> int | None:
    """Returns the only axis on which all these whole leaves have `length` slices."""
    layer_slices = [layout.layer_slices[layer_slice] for layer_slice in dataflow.list_bits(group)]
    sizes = [
        set(lengths)
        for lengths in zip(*(layer_slice.shape or () for layer_slice in layer_slices), strict=False)
    ]
    axes = [axis for axis, lengths in enumerate(sizes) if lengths == {length}]
    return axes[0] if len(axes) == 1 and layer_slices[0].layer is None else None


def _raise_undeclared_stack(
    layout: stacks.Layout,
    declared: stacks.DeclaredStacks,
    group: dataflow.SliceSet,
    axis: int | None,
) -> NoReturn:
    paths = _get_paths(layout, group)
    axis_or_placeholder = ... if axis is None else axis
    stacked = stacks.format_declared_stacks(declared) | {
        patterns.make_pattern(paths_lib.find_common_prefix(paths)): axis_or_placeholder
    }
    raise ValueError(
        f"The model runs {paths_lib.format_paths(paths)} slice by slice, as a stack that is not "
        "declared. If it first stacks or reshapes them, use label_by_depth. Otherwise pass their "
        f"layer axis, or (outer, inner) if nested:\n    stacked={stacked}".replace(
            ": Ellipsis", ": ..."
        )
    )


def check_order_known(
    flow: dataflow.Dataflow, layout: stacks.Layout, declared: stacks.DeclaredStacks
) -> None:
    for group, length in flow.undeclared_scans:
        _raise_undeclared_stack(layout, declared, group, _find_layer_axis(layout, group, length))
    for operation, group in flow.opaque_uses.items():
        raise ValueError(
            f"The model passes {paths_lib.format_paths(_get_paths(layout, group))} to "
            f"`{operation}`, and trace_depth cannot see in what order that uses them. Trace a "
            "version of the model without that operation, or use label_by_depth."
        )


def check_no_looped_stacks(
    flow: dataflow.Dataflow,
    layout: stacks.Layout,
    declared: stacks.DeclaredStacks,
    blocks: FoundBlocks,
) -> None:
    """Raises ValueError if the model loops over the slices of an undeclared stack.

    Within a numbered block, matrices that are used one after another are not layers.
    """
    looped = (
        flow.looped & ~dataflow.union_bitsets(blocks.groups) if blocks.are_numbered else flow.looped
    )
    if any(
        len(layout.layer_slices[layer_slice].shape or ()) > 2
        for layer_slice in dataflow.list_bits(looped)
    ):
        _raise_undeclared_stack(layout, declared, looped, None)


def check_stack_order_known(flow: dataflow.Dataflow, layout: stacks.Layout) -> None:
    """Raises ValueError if the trace does not show the order of a stack's layers.

    One leaf that is used layer by layer is enough to show the order of its stack.
    """
    stack_by_slice = {
        layer_slice: layout.stacks[layout.layer_slices[layer_slice].leaf]
        for layer_slice in flow.upstream
    }
    seen_in_order = {
        stack
        for layer_slice, stack in stack_by_slice.items()
        if layer_slice not in flow.assumed_order
    }
    guessed = {
        stack_by_slice[layer_slice]: operation
        for layer_slice, operation in flow.assumed_order.items()
    }
    for stack, operation in guessed.items():
        if stack is not None and stack not in seen_in_order:
            raise ValueError(
                "trace_depth cannot distinguish the layers of "
                f"{paths_lib.format_paths([stack.root])} through `{operation}`. If they run in "
                "the order of their index, with nothing between them, use label_by_depth. "
                "Otherwise trace a version without that operation."
            )
    if flow.undeclared_in_scans:
        raise ValueError(
            "A scan runs over "
            f"{paths_lib.format_paths(_get_paths(layout, flow.undeclared_in_scans))} along with a "
            "stack, so each of their slices needs a depth. Declare them all in `stacked`."
        )


_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)


def _make_apply_fn(model: Callable[..., PyTree]) -> tuple[Callable[..., PyTree], PyTree]:
    """Returns a function of the parameters, a state and the inputs, and that state."""
    nnx = sys.modules.get("flax.nnx")
    if not (nnx and isinstance(model, nnx.Module)):
        return (lambda params, state, args, kwargs: model(params, *args, **kwargs)), ()
    graph, variables = nnx.split(model)

    def call(params: PyTree, state: PyTree, args: PyTree, kwargs: PyTree) -> PyTree:
        copy = nnx.merge(graph, state)
        nnx.update(copy, params)
        return copy(*args, **kwargs)

    return call, variables


def _make_param_origins(layout: stacks.Layout) -> list[dataflow.Origin]:
    groups: list[list[int]] = [[] for _ in layout.spec.paths]
    for index, layer_slice in enumerate(layout.layer_slices):
        groups[layer_slice.leaf].append(1 << index)
    origins = []
    for leaf_bits, shape, axes in zip(groups, layout.spec.shapes, layout.axes, strict=True):
        layers = np.array(leaf_bits, object)
        grid = (
            stacks.broadcast_over_layers(layers, shape or (), axes)
            if len(leaf_bits) > 1
            else layers.reshape(())
        )
        origins.append(dataflow.Origin(grid))
    return origins


def _trace_model(
    model: Callable[..., PyTree], param_leaves: Leaves, inputs: PyTree
) -> tuple[AnyJaxpr, list[dataflow.Origin]]:
    """Returns the model's jaxpr, and the origin of each of its arguments.

    Only arrays are traced.
    """
    function, state = _make_apply_fn(model)
    leaves, treedef = jax.tree.flatten((param_leaves.tree, state, *inputs))
    origins = _make_param_origins(param_leaves.layout)
    origins += [dataflow.Origin() for _ in jax.tree.leaves(state)]
    origins += [dataflow.Origin.make_activation() for _ in jax.tree.leaves(inputs)]
    traced = [i for i, leaf in enumerate(leaves) if isinstance(leaf, _ARRAYS)]

    def call(*arrays: jax.Array) -> list[jax.Array]:
        traced_arrays = dict(zip(traced, arrays, strict=True))
        arguments = jax.tree.unflatten(
            treedef, [traced_arrays.get(i, x) for i, x in enumerate(leaves)]
        )
        return [x for x in jax.tree.leaves(function(*arguments)) if isinstance(x, jax.Array)]

    return jax.make_jaxpr(call)(*(leaves[i] for i in traced)), [origins[i] for i in traced]


def trace_depth(
    apply_fn: Callable[..., PyTree],
    params: PyTree,
    *args: PyTree,
    stacked: Stacked = None,
    **kwargs: PyTree,
) -> PyTree:
    """Labels each parameter with its depth, from the order in which the model uses it.

    The model is traced abstractly, so nothing is computed or allocated. Numbered siblings are
    the blocks; if there are none, each module is a layer. What feeds the first block is stem,
    what reads the last is head, and what is between two blocks joins the later. Parallel
    branches are aligned at the output. A tied weight takes its first use, an unused one 0.
    The words in names are ignored, except that a separate tree of adapters joins its blocks.

    Args:
        apply_fn: The model, called as `apply_fn(params, *args, **kwargs)`. An NNX module is
            called as `module(*args, **kwargs)`, on a copy that contains `params`.
        params: The parameters, which may be abstract, as from `jax.eval_shape`.
        *args: Example inputs. Arrays may be abstract; other values are passed as they are.
        stacked: Scanned subtrees, `{pattern: layer axis}`.
        **kwargs: Further inputs and options, treated like `args`.

    Returns:
        A tree of depths like `params`, to pass as `labels` or as `finetune`'s `depth`.

    Examples:
        >>> params = {"foo": {"w": jnp.eye(2)}, "bar": {"w": jnp.eye(2)}}
        >>> od.trace_depth(lambda p, x: x @ p["foo"]["w"] @ p["bar"]["w"], params, jnp.ones(2))
        {'bar': {'w': 2}, 'foo': {'w': 1}}
    """
    param_leaves = Leaves.from_tree(params, stacks.check_stacked(stacked))
    declared = param_leaves.stacks
    param_leaves.require_shapes()
    layout = param_leaves.layout
    jaxpr, origins = _trace_model(apply_fn, param_leaves, (args, kwargs))
    if not any(origin.is_active for origin in origins):
        raise ValueError(
            "trace_depth follows the model's input, but got none. Pass example arrays after "
            "the parameters: trace_depth(apply_fn, params, inputs)."
        )
    flow = dataflow.Dataflow(layout)
    live = flow.record_use(flow.run(jaxpr, origins), "the model's output").layer_slices
    check_order_known(flow, layout, declared)
    if param_leaves.values and not live:
        raise ValueError(
            "The output of `apply_fn` depends on no parameter. It must compute with the "
            "`params` that it is passed, not with a copy that it closes over."
        )
    graph = Graph(flow.upstream, live)
    paths = {index: layer_slice.path for index, layer_slice in enumerate(layout.layer_slices)}
    paths |= sequences.merge_mirrored_trees(layout, paths)
    blocks = graph.find_blocks(module_tree.build_tree(layout, paths))
    check_no_looped_stacks(flow, layout, declared, blocks)
    check_stack_order_known(flow, layout)
    depths = graph.compute_depths(blocks.groups)
    return param_leaves.unflatten(
        layout.gather_by_leaf([depths.get(u, 0) for u in range(len(layout.layer_slices))])
    )
