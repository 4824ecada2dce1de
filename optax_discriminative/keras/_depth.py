"""Infers the depth of each weight from the call graph of a Keras model."""

import collections
import dataclasses
import enum
import functools
import graphlib
import itertools
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import keras

from optax_discriminative._depth import dataflow, from_names, from_trace
from optax_discriminative._tree import naming
from optax_discriminative._utils.paths import Path
from optax_discriminative.keras import _private_api, _weights

# Weights of these names are tables or gains, whatever their rank.
_NO_KERNEL = re.compile("alpha|beta|bias|embed|gamma|pos|scale|token")
# Layers and operations, by the names of their classes.
_UPSAMPLES = re.compile("UpSampling|Conv.*Transpose|Resiz|DepthToSpace")
_GATES = re.compile("Multiply|Divide|Dot|Matmul|Einsum|Attention|Where")
_CONCATENATES = re.compile("Concat|Stack")


class Join(enum.Enum):
    """How a call combines several inputs. An unknown operation counts as a sum."""

    SUM = enum.auto()
    CONCATENATION = enum.auto()
    GATE = enum.auto()

    @classmethod
    def from_operation(cls, operation: keras.Operation) -> "Join":
        type_name = type(operation).__name__
        if _GATES.search(type_name):
            return cls.GATE
        return cls.CONCATENATION if _CONCATENATES.search(type_name) else cls.SUM


@dataclasses.dataclass(eq=False)
class Vertex:
    """One call, at or after the first that has weights.

    Attributes:
        inputs: The vertices that feed it.
        layers: Its layers that directly own weights.
        name: The name that the model's author gave it, if any.
        join: How it joins its inputs, if it has several.
        upsamples: Whether it raises the resolution, as the decoder of a U-Net does.
    """

    inputs: list["Vertex"]
    layers: list[keras.Layer]
    name: str = ""
    join: Join = Join.GATE
    upsamples: bool = False

    @functools.cached_property
    def kernel_count(self) -> int:
        """The number of its layers that are dense, convolutional or similar."""
        return sum(map(_has_kernel, self.layers))


# For each tensor that goes into a call or comes out of it, the vertices that it comes from.
Tensors = list[list[Vertex]]


def _flatten_tensors(tensors: Tensors) -> list[Vertex]:
    return list(dict.fromkeys(itertools.chain(*tensors)))


def _has_kernel(layer: keras.Layer) -> bool:
    return any(
        x.ndim > 1 and not _NO_KERNEL.search(x.name)
        for x in _private_api.list_direct_and_quantized_weights(layer)
    )


def _list_weighted_layers(layer: keras.Layer) -> list[keras.Layer]:
    inner = (
        weighted_layer
        for sublayer in _private_api.list_sublayers(layer)
        for weighted_layer in _list_weighted_layers(sublayer)
    )
    return [layer, *inner] if _private_api.list_direct_and_quantized_weights(layer) else list(inner)


def _contains_blocks(layer: keras.Layer) -> bool:
    """Returns whether there are numbered siblings in a layer that each contain several kernels."""
    sibling_groups = collections.Counter(
        re.sub(r"_?\d+", "", sublayer.name)
        for sublayer in _private_api.list_sublayers(layer)
        if sum(map(_has_kernel, _list_weighted_layers(sublayer))) > 1
        and not naming.has_word(sublayer.name, naming.SUBLAYER)
    )
    return max(sibling_groups.values(), default=0) > 1 or any(
        map(_contains_blocks, _private_api.list_sublayers(layer))
    )


def _get_attribute_names(layer: keras.Layer) -> dict[int, str]:
    """Returns the attribute that stores each sublayer of `layer`, such as 'blocks/3'."""
    if isinstance(layer, keras.Sequential):
        return {id(sublayer): f"layers/{i}" for i, sublayer in enumerate(layer.layers)}
    names_by_id: dict[int, str] = {}
    for name, value in vars(layer).items():
        if name in ("_layers", "_operations"):
            continue
        if isinstance(value, Mapping | list | tuple):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            names_by_id |= {id(sublayer): f"{name}/{key}" for key, sublayer in items}
        else:
            names_by_id[id(value)] = name
    return names_by_id


def _iter_named_layers(layer: keras.Layer, path: Path) -> Iterator[tuple[Path, keras.Layer]]:
    """Yields the layers in `layer`. One with an automatic name takes its attribute's name."""
    yield path, layer
    sublayers, attributes = _private_api.list_sublayers(layer), _get_attribute_names(layer)
    names = [
        attributes.get(id(sublayer), "unnamed")
        if _private_api.has_automatic_name(sublayer)
        else sublayer.name
        for sublayer in sublayers
    ]
    for name, sublayer in zip(_weights.deduplicate_names(names), sublayers, strict=True):
        yield from _iter_named_layers(sublayer, (*path, name))


def _build_chain_from_names(layer: keras.Layer, inputs: list[Vertex]) -> list[Vertex]:
    """Adds a vertex for each depth of a layer that has no graph, and returns the last."""
    owners, shapes = {}, {}
    for path, sublayer in _iter_named_layers(layer, ()):
        weights = _private_api.list_direct_and_quantized_weights(sublayer)
        for name, x in zip(
            _weights.deduplicate_names(x.name for x in weights), weights, strict=True
        ):
            key = "/".join((*path, name))
            owners[key], shapes[key] = sublayer, jax.ShapeDtypeStruct(x.shape, x.dtype)
    try:
        depths = from_names.label_by_depth()(shapes)
    except from_names.AmbiguousDepthError as error:
        raise ValueError(
            f"{layer.name!r} is subclassed, so it has no graph, and its depths are inferred from "
            f"names. {error.causes}\nName its sublayers like embed, block_0, block_1 and head, or "
            "pass depth=od.label_by_path({pattern: depth, ...})."
        ) from None
    for depth, keys in itertools.groupby(sorted(depths, key=depths.get), depths.get):
        layers = list(dict.fromkeys(owners[key] for key in keys))
        inputs = [Vertex(inputs, layers, f"{layer.name}_block_{depth}")]
    return inputs


def _sort_calls(model: keras.Function) -> list[_private_api.LayerCall]:
    """Returns the calls in topological order, without recursion, since a model may be deep."""
    starts = set(map(_private_api.get_producer, model.inputs))
    done: dict[_private_api.LayerCall, None] = {}
    waiting = list(map(_private_api.get_producer, model.outputs))
    while waiting:
        call = waiting[-1]
        sources = (
            [] if call in starts else map(_private_api.get_producer, _private_api.get_inputs(call))
        )
        if missing := [source for source in sources if source not in done]:
            waiting += missing
        else:
            done[waiting.pop()] = None
    return list(done)


def _expand_functional(model: keras.Function, inputs: Tensors) -> Tensors:
    if len(inputs) != len(model.inputs):  # It was also called with a mask, or by a wrapper.
        inputs = [_flatten_tensors(inputs)] * len(model.inputs)
    input_vertices = dict(zip(map(id, model.inputs), inputs, strict=True))
    results = {
        _private_api.get_producer(x): [vertices]
        for x, vertices in zip(model.inputs, inputs, strict=True)
    }

    def find_origin(tensor: keras.KerasTensor) -> list[Vertex]:
        if id(tensor) in input_vertices:
            return input_vertices[id(tensor)]
        vertices = results[_private_api.get_producer(tensor)]
        return vertices[min(_private_api.get_output_index(tensor), len(vertices) - 1)]

    for call in _sort_calls(model):
        if call not in results:
            results[call] = _add_call(
                call.operation, list(map(find_origin, _private_api.get_inputs(call)))
            )
    return list(map(find_origin, model.outputs))


def _add_call(operation: keras.Operation, tensors: Tensors) -> Tensors:
    """Adds a call to the graph. One list of vertices represents all of its results."""
    if isinstance(operation, keras.Sequential):
        for layer in operation.layers:
            tensors = _add_call(layer, tensors)
        return tensors
    if isinstance(operation, keras.Function):
        return _expand_functional(operation, tensors)

    inputs, upsamples = (
        _flatten_tensors(tensors),
        bool(_UPSAMPLES.search(type(operation).__name__)),
    )
    layers = _list_weighted_layers(operation) if isinstance(operation, keras.Layer) else []
    if not layers:
        matters = len(inputs) > 1 or (inputs and upsamples)
        return [
            [Vertex(inputs, [], "", Join.from_operation(operation), upsamples)]
            if matters
            else inputs
        ]
    sublayers = [
        sublayer
        for sublayer in _private_api.list_sublayers(operation)
        if _list_weighted_layers(sublayer)
    ]
    has_direct_weights = bool(_private_api.list_direct_and_quantized_weights(operation))
    if len(sublayers) == 1 and isinstance(sublayers[0], keras.Model) and not has_direct_weights:
        # A wrapper, such as TimeDistributed.
        return [_flatten_tensors(_add_call(sublayers[0], tensors))]
    if isinstance(operation, keras.Model) or _contains_blocks(operation):
        return [_build_chain_from_names(operation, inputs)]
    name = "" if _private_api.has_automatic_name(operation) else operation.name
    return [[Vertex(inputs, layers, name, upsamples=upsamples)]]


def build_vertices(model: keras.Model) -> list[Vertex]:
    """Returns the vertices of the call graph of `model` in topological order."""
    sources: dict[Vertex, list[Vertex]] = {}
    waiting = _flatten_tensors(_add_call(model, []))
    while waiting:
        if (vertex := waiting.pop()) not in sources:
            sources[vertex] = vertex.inputs
            waiting += vertex.inputs
    return list(graphlib.TopologicalSorter(sources).static_order())


# No block has a longer path of kernels. A transformer's has 6 or 7, and an Inception's 5.
_LONGEST_BLOCK = 8
# A cell that reads the two before it, as in NASNet, has short branches that cross and join.
_LONGEST_CELL, _JOINS_IN_A_CELL = 4, 3

Subgraph = list[Vertex]  # Each vertex comes after those that feed it.


def count_longest_path(subgraph: Iterable[Vertex]) -> int:
    """Returns the largest number of kernels on any path through `subgraph`."""
    path_lengths: dict[Vertex, int] = {}
    for vertex in subgraph:
        path_lengths[vertex] = vertex.kernel_count + max(
            (path_lengths.get(x, 0) for x in vertex.inputs), default=0
        )
    return max(path_lengths.values(), default=0)


class _Graph:
    """The call graph. A set of vertices is represented as an int bitset."""

    def __init__(self, order: Sequence[Vertex]) -> None:
        self._order = order
        self.bit = {vertex: 1 << i for i, vertex in enumerate(order)}
        self.ancestors: dict[Vertex, int] = {}  # Each vertex, and all that it depends on.
        self.readers: dict[Vertex, int] = collections.defaultdict(int)
        for vertex in order:
            self.ancestors[vertex] = dataflow.union_bitsets(
                [self.bit[vertex], *map(self.ancestors.__getitem__, vertex.inputs)]
            )
            for source in vertex.inputs:
                self.readers[source] |= self.bit[vertex]

    def iter_reversed(self, vertices: int) -> Iterator[Vertex]:
        while vertices:
            last = self._order[vertices.bit_length() - 1]
            vertices ^= self.bit[last]
            yield last

    def get_subgraph(self, vertices: int) -> Subgraph:
        return list(self.iter_reversed(vertices))[::-1]

    def find_common_ancestors(self, join: Vertex) -> int:
        return functools.reduce(operator.and_, (self.ancestors[x] for x in join.inputs))

    def find_forks(self, join: Vertex) -> int:
        """Returns the last vertices on which all inputs of `join` depend."""
        left, forks = self.find_common_ancestors(join), 0
        while left:
            fork = next(self.iter_reversed(left))
            left, forks = left & ~self.ancestors[fork], forks | self.bit[fork]
        return forks


class _Region(NamedTuple):
    """A join, and all vertices between it and its fork.

    Attributes:
        vertices: Those, without the fork.
        is_residual_unit: Whether it is a residual or a dense unit, so that a skip over it is a long
            one.
    """

    vertices: int
    is_residual_unit: bool


def _find_region(graph: _Graph, join: Vertex) -> _Region:
    forks = graph.find_forks(join)
    before = graph.iter_reversed(graph.ancestors[join] & ~graph.find_common_ancestors(join))
    subgraph = [x for x in before if graph.ancestors[x] & forks][::-1]
    has_a_shortcut = any(graph.bit[x] & forks for x in join.inputs)
    is_residual_unit = (has_a_shortcut and join.join is not Join.GATE) or (
        join.join is Join.SUM and count_longest_path(subgraph) > 1
    )
    return _Region(
        dataflow.union_bitsets(map(graph.bit.__getitem__, subgraph)),
        is_residual_unit and count_longest_path(subgraph) > 0,
    )


def _gathers_several_levels(graph: _Graph, join: Vertex, subgraph: Subgraph) -> bool:
    """Returns whether `join` reads a layer of `subgraph`, and also a later one that it feeds."""
    inputs = [x for x in join.inputs if x in subgraph]
    return any(
        x.kernel_count
        and graph.ancestors[x] & graph.bit[early]
        and graph.ancestors[late] & graph.bit[x]
        for early in inputs
        for late in inputs
        for x in subgraph
        if x is not early
    )


def _is_block_region(graph: _Graph, join: Vertex, regions: dict[Vertex, _Region]) -> bool:
    """Returns whether the paths to `join` form one block, as opposed to a long skip connection."""
    subgraph = graph.get_subgraph(regions[join].vertices)
    if not 0 < count_longest_path(subgraph) <= _LONGEST_BLOCK:
        return False
    # A pyramid's levels are also read outside the join, where a block's branches are not.
    others = ~regions[join].vertices
    branch_is_a_level = any(graph.readers[x] & others for x in join.inputs if x in subgraph)
    passes_an_upsampling = any(x.upsamples for x in subgraph)
    passes_residual_unit = any(regions[x].is_residual_unit for x in subgraph[:-1] if x in regions)
    composites = itertools.combinations((x for x in subgraph if x.kernel_count > 1), 2)
    passes_blocks_in_a_row = any(
        graph.ancestors[late] & graph.bit[early] for early, late in composites
    )
    return not (
        branch_is_a_level
        or passes_an_upsampling
        or passes_residual_unit
        or passes_blocks_in_a_row
        or _gathers_several_levels(graph, join, subgraph)
    )


def _find_cell(graph: _Graph, join: Vertex, ends_of_cells: int) -> int:
    """Returns the vertices that only the concatenation `join` reads, if they form a cell, or 0."""
    cell, outside = graph.bit[join], graph.find_common_ancestors(join) | ends_of_cells
    for vertex in graph.iter_reversed(graph.ancestors[join] & ~outside & ~cell):
        if not graph.readers[vertex] & ~cell:
            cell |= graph.bit[vertex]
    subgraph = graph.get_subgraph(cell)
    branches = [graph.ancestors[x] & cell for x in join.inputs]
    is_a_cell = (
        any(a & b for a, b in itertools.combinations(branches, 2))
        and sum(len(x.inputs) > 1 for x in subgraph) > _JOINS_IN_A_CELL
        and count_longest_path(subgraph) <= _LONGEST_CELL
        and not any(x.upsamples or not x.inputs for x in subgraph)
    )
    return cell if is_a_cell else 0


def _select_outermost(blocks: Iterable[int]) -> list[int]:
    """Returns the outermost blocks. Two that partly overlap are both discarded."""
    distinct = set(blocks)
    clean = [a for a in distinct if all(a & b in (0, a, b) for b in distinct)]
    return [a for a in clean if not any(a & b == a != b for b in clean)]


def split_into_subgraphs(order: Sequence[Vertex]) -> list[Subgraph]:
    """Returns each block, and each other vertex alone, in topological order."""
    graph, joins = _Graph(order), [vertex for vertex in order if len(vertex.inputs) > 1]
    regions = {join: _find_region(graph, join) for join in joins}
    blocks, cells, ends_of_cells = [], 0, 0
    for join in joins:
        is_wide = join.join is Join.CONCATENATION and len(join.inputs) > 2
        if is_wide and (cell := _find_cell(graph, join, ends_of_cells)):
            cells, ends_of_cells = cells | cell, ends_of_cells | graph.bit[join]
            blocks.append(cell)
    short = (regions[join].vertices for join in joins if _is_block_region(graph, join, regions))
    blocks = _select_outermost([*blocks, *(block for block in short if not block & cells)])
    taken = dataflow.union_bitsets(blocks)
    subgraphs = [
        *map(graph.get_subgraph, blocks),
        *([x] for x in order if not graph.bit[x] & taken),
    ]
    return _sort_subgraphs(subgraphs, order)


def list_predecessors(subgraphs: Sequence[Subgraph]) -> list[list[int]]:
    """Returns, for each subgraph, the indices of the subgraphs that feed it."""
    index = {vertex: i for i, subgraph in enumerate(subgraphs) for vertex in subgraph}
    return [
        sorted({index[source] for vertex in subgraph for source in vertex.inputs} - {i})
        for i, subgraph in enumerate(subgraphs)
    ]


def _sort_subgraphs(subgraphs: list[Subgraph], order: Sequence[Vertex]) -> list[Subgraph]:
    sources = dict(enumerate(list_predecessors(subgraphs)))
    try:
        return [subgraphs[i] for i in graphlib.TopologicalSorter(sources).static_order()]
    except graphlib.CycleError as error:
        # Blocks that read each other's intermediate values, as in co-attention, are one.
        cycle = set(error.args[1])
        in_the_cycle = {vertex for i in cycle for vertex in subgraphs[i]}
        joined = [vertex for vertex in order if vertex in in_the_cycle]
        others = [subgraph for i, subgraph in enumerate(subgraphs) if i not in cycle]
        return _sort_subgraphs([joined, *others], order)


_BLOCK_NAME = re.compile(r".*(block|cell|layer|unit)s?_?\d+[a-z]?(?![a-z\d])", re.IGNORECASE)
_UP_TO_A_NUMBER = re.compile(r"\D*\d+[a-z]?(?![a-z\d])", re.IGNORECASE)
_DEPTHWISE = (keras.layers.DepthwiseConv1D, keras.layers.DepthwiseConv2D)


def _count_kernels(subgraph: Subgraph) -> int:
    return sum(node.kernel_count for node in subgraph)


def _list_layers(subgraph: Subgraph) -> list[keras.Layer]:
    return [layer for node in subgraph for layer in node.layers]


def _match_prefixes(subgraph: Subgraph, pattern: re.Pattern[str]) -> set[str]:
    return {match[0] for node in subgraph if (match := pattern.match(node.name))}


def _have_same_block_name(before: Subgraph, after: Subgraph) -> bool:
    """Returns True for 'block2a_dwconv' and 'block2a_project', but not 'stage1_res1' and
    'stage1_res2'.
    """
    subgraphs = before, after
    are_composite = all(_count_kernels(subgraph) > 1 for subgraph in subgraphs)
    names_before, names_after = (
        {re.sub(r"\d+", "", node.name) for node in subgraph} for subgraph in subgraphs
    )
    is_a_repeat = names_before == names_after
    names_before, names_after = (_match_prefixes(subgraph, _BLOCK_NAME) for subgraph in subgraphs)
    if names_before or names_after:
        return not names_before.isdisjoint(names_after) and not (is_a_repeat and are_composite)
    names_before, names_after = (
        _match_prefixes(subgraph, _UP_TO_A_NUMBER) for subgraph in subgraphs
    )
    return not names_before.isdisjoint(names_after) and not (is_a_repeat or are_composite)


def _has_attention(subgraph: Subgraph) -> bool:
    return any(
        naming.has_word(sublayer.path.replace("/", "_"), naming.ATTENTION)
        for layer in _list_layers(subgraph)
        for sublayer in _private_api.list_direct_and_quantized_weights(layer)
    )


def _continues_block(block: Sequence[Subgraph], subgraph: Subgraph) -> bool:
    """Returns whether `subgraph` belongs to the `block` that precedes it."""
    if not _list_layers(subgraph):
        return False
    if _have_same_block_name(block[-1], subgraph):
        return True
    last = next((sublayer for sublayer in reversed(block) if _count_kernels(sublayer)), [])
    is_one_layer = len(last) == 1 and _count_kernels(last) == 1
    # A norm belongs to the layer before it, but a final norm to the head.
    if not _count_kernels(subgraph):
        return is_one_layer
    # A depthwise convolution mixes no channels, so it is half of a layer.
    return is_one_layer and isinstance(last[0].layers[0], _DEPTHWISE)


def _is_attention_only(block: Subgraph) -> bool:
    return _count_kernels(block) == 4 and all(_has_attention([x]) for x in block if x.kernel_count)


def _merge_into_blocks(subgraphs: Sequence[Subgraph]) -> list[Subgraph]:
    """Merges each subgraph with its only predecessor's block, separately on each branch of a
    fork.
    """
    chains: list[list[int]] = []  # For each subgraph, those of its block that lead up to it.
    for i, sources in enumerate(list_predecessors(subgraphs)):
        chain = chains[sources[0]] if len(sources) == 1 else []
        chains.append(
            [*chain, i]
            if chain and _continues_block([subgraphs[j] for j in chain], subgraphs[i])
            else [i]
        )
    return _group_by_first(subgraphs, [chain[0] for chain in chains])


def _trace_back(subgraphs: Sequence[Subgraph], sources: Sequence[list[int]], i: int) -> list[int]:
    """Returns the chain of sole predecessors of subgraph `i`, back to the first with a kernel."""
    chain = []
    while len(sources[i]) == 1:
        (i,) = sources[i]
        chain.append(i)
        if _count_kernels(subgraphs[i]):
            break
    return chain


def _merge_feed_forward_halves(subgraphs: Sequence[Subgraph]) -> list[Subgraph]:
    """Merges a residual attention and the MLP that follows it into one block."""
    sources, firsts = list_predecessors(subgraphs), list(range(len(subgraphs)))
    for i, subgraph in enumerate(subgraphs):
        is_an_mlp = _count_kernels(subgraph) in (2, 3) and not _has_attention(subgraph)
        chain = _trace_back(subgraphs, sources, i) if is_an_mlp else []
        if chain and _is_attention_only(subgraphs[chain[-1]]):
            for j in (i, *chain):
                firsts[j] = chain[-1]
    return _group_by_first(subgraphs, firsts)


def _group_by_first(subgraphs: Sequence[Subgraph], firsts: Sequence[int]) -> list[Subgraph]:
    blocks: dict[int, Subgraph] = collections.defaultdict(list)
    for subgraph, first in zip(subgraphs, firsts, strict=True):
        blocks[first] += subgraph
    return list(blocks.values())


def _assign_depths(groups: Sequence[Subgraph]) -> list[int]:
    """Returns each group's depth: 0 before the first block, and the top after the last.

    A layer between two blocks joins the later. Branches are aligned at the output. Where a path
    has more single layers than any has larger blocks, each layer is a block.
    """
    sizes, sources = list(map(_count_kernels, groups)), list_predecessors(groups)
    larger, single = (
        max(from_trace.number_from_output(sources, [min(size, 2) == n for size in sizes]))
        for n in (2, 1)
    )
    is_block = [size >= (2 if larger >= single else 1) for size in sizes]
    follows_a_block = [False] * len(groups)
    for i, predecessors in enumerate(sources):
        follows_a_block[i] = any(is_block[j] or follows_a_block[j] for j in predecessors)
    counted = from_trace.number_from_output(sources, is_block)
    height = max(counted)

    def get_depth(i: int) -> int:
        is_stem = not follows_a_block[i] and counted[i] < height
        return counted[i] + (0 if is_block[i] or is_stem else 1)

    return list(map(get_depth, range(len(groups))))


class GraphDepths(NamedTuple):
    """Each weight's depth, and whether the top is one more of the model's blocks, and no head."""

    weight_depths: list[int]
    ends_in_a_block: bool


def _get_block_signature(group: Subgraph) -> tuple[object, ...]:
    """Returns what two blocks of the same type have in common."""
    type_names = sorted(type(layer).__name__ for layer in _list_layers(group))
    return (*type_names, any(len(vertex.inputs) > 1 for vertex in group))


def infer_graph_depths(weights: _weights.ModelWeights) -> GraphDepths:
    """Infers the depths. A shared weight has that of its first use, and an unused one the top."""
    groups = _merge_feed_forward_halves(
        _merge_into_blocks(split_into_subgraphs(build_vertices(weights.model)))
    )
    if not groups:
        return GraphDepths([0] * len(weights.specs), ends_in_a_block=False)
    group_depths = [
        (g, depth)
        for g, depth in zip(groups, _assign_depths(groups), strict=True)
        if _list_layers(g)
    ]
    top = max(depth for _, depth in group_depths)
    depths_by_id: dict[int, int] = {}
    for group, depth in group_depths:
        for variable in (
            x for layer in _list_layers(group) for x in _private_api.list_direct_weights(layer)
        ):
            # An untied embedding keeps the output's projection too, as `reverse_embeddings`.
            if "reverse" not in naming.split_words(variable.name):
                depths_by_id[id(variable)] = min(depth, depths_by_id.get(id(variable), depth))
    lower = {
        _get_block_signature(group)
        for group, depth in group_depths
        if depth < top and _count_kernels(group) > 1
    }
    last = [group for group, depth in group_depths if depth == top and _count_kernels(group)]
    return GraphDepths(
        [depths_by_id.get(id(variable), top) for variable in weights.variables.values()],
        ends_in_a_block=bool(last) and all(_get_block_signature(group) in lower for group in last),
    )
