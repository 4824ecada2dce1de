"""The tree of modules, and what their names and shapes indicate.

The words are in `_tree/naming.py`.
"""

import collections
import enum
import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from optax_discriminative._tree import naming, patterns, roles, stacks
from optax_discriminative._tree.roles import Kernel
from optax_discriminative._utils import paths as paths_lib
from optax_discriminative._utils.paths import Path, Shape


class Boundary(enum.Enum):
    """The stem runs before a network's blocks, and the head after them."""

    STEM = "stem"
    HEAD = "head"


class NetworkRole(enum.IntEnum):
    """What a network does in a model of several, in running order."""

    READER = 1  # Encodes one kind of input, such as images or text.
    BACKBONE = 2
    ENCODER = 3
    CONNECTOR = 4
    DECODER = 5


CODERS = (NetworkRole.ENCODER, NetworkRole.DECODER)
# A name with the words of several roles has the first: a 'vision_projector' is a connector.
_WORDS_OF_ROLES = {
    NetworkRole.CONNECTOR: naming.CONNECTOR,
    NetworkRole.DECODER: naming.DECODER,
    NetworkRole.READER: frozenset().union(*naming.MODALITIES),
    NetworkRole.BACKBONE: naming.BACKBONE,
    NetworkRole.ENCODER: naming.ENCODER,
}


def get_network_role(name: str) -> NetworkRole | None:
    for role, words in _WORDS_OF_ROLES.items():
        if naming.has_word(name, words):
            return role
    return None


def get_modality(name: str) -> naming.Words | None:
    """Returns the input modality that `name` indicates, if it indicates exactly one."""
    matches = [
        modality_words
        for modality_words in naming.MODALITIES
        if naming.has_word(name, modality_words)
    ]
    return matches[0] if len(matches) == 1 else None


def mask_numbers(name: str) -> str:
    """Returns `name` with '#' for each number."""
    return re.sub(r"\d+", "#", name)


@functools.lru_cache(maxsize=4096)
def parse_numbers(name: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", name))


def get_last_word(name: str) -> str:
    words = naming.split_words(name)
    return words[-1] if words else ""


def _get_first_word(name: str) -> str:
    words = naming.split_words(name)
    return words[0] if words else ""


def get_specific_words(name: str) -> set[str]:
    """Returns the words of `name` that specify more than the layer type."""
    return {
        word
        for word in naming.split_words(name)
        if word not in naming.FILLER and not naming.is_norm_word(word)
    }


def is_plain_norm(name: str) -> bool:
    """Returns whether a norm's name specifies only that it is a layer norm, like 'encoder_norm'."""
    return not (
        get_specific_words(name) or parse_numbers(name) or naming.has_word(name, naming.BATCH)
    )


@functools.lru_cache(maxsize=4096)
def is_blocks(name: str) -> bool:
    """Returns whether a name is that of a block, a stage, or a container of them."""
    if naming.has_word(name, naming.STAGE):
        return True
    if naming.is_norm(name) or naming.has_word(name, naming.SUBLAYER):
        return False
    last = get_last_word(name)
    return (
        last.endswith(naming.BLOCK_ENDINGS)
        or last in naming.BLOCK
        or _get_first_word(name) == "scan"
    )


def is_loss_scalar(name: str) -> bool:
    """Returns whether a leaf is the temperature or bias of a contrastive loss."""
    return naming.has_only_words(name, naming.LOSS_SCALAR) or "logit" in naming.split_words(name)


def is_input_for_every_block(name: str) -> bool:
    """Returns whether a module feeds every block, as Gemma 3n's 'per_layer_projection' does."""
    return naming.split_words(name)[:2] == ("per", "layer") or "altup" in naming.split_words(name)


def is_wrapper(name: str) -> bool:
    return name == "~" or naming.has_only_words(name, naming.WRAPPER)  # '~' is Haiku's.


def _get_embedding_boundary(name: str, is_leaf: bool) -> Boundary | None:
    if naming.has_word(name, naming.OUTPUT):
        serves_both_ends = naming.has_word(name, naming.BEFORE)
        return None if serves_both_ends else Boundary.HEAD
    if naming.has_word(name, naming.AFTER):
        return None
    # Detectors call their output layers 'class_embed' and 'bbox_embed'.
    may_detect = (
        not is_leaf
        and naming.has_word(name, naming.DETECTED)
        and "embeddings" not in naming.split_words(name)
    )
    return None if may_detect else Boundary.STEM


def _is_learned_input(name: str, is_leaf: bool) -> bool:
    """Returns whether a name is that of a token or a query, which joins the model's input."""
    if not (is_leaf or naming.has_word(name, naming.TOKEN)):
        return False
    return (
        naming.is_token(name)
        or naming.has_word(name, naming.CLASS)
        or naming.has_only_words(name, naming.QUERY - naming.DETECTED)
    )


def _get_positional_boundary(name: str) -> Boundary | None:
    """Returns the boundary of a name such as 'pre_norm' or 'conv_out', which specifies nothing
    else.
    """
    specific_words = get_specific_words(name) - naming.SUBJECTS - naming.BIAS - naming.GAIN
    if not specific_words:
        return None
    if naming.is_norm(name) and naming.has_word(name, naming.CONV) and "post" in specific_words:
        return None  # 'post_conv_norm' follows a convolution, wherever that is.
    if specific_words <= naming.BEFORE:
        return Boundary.STEM
    if specific_words <= naming.AFTER:
        return Boundary.HEAD
    return None


@functools.lru_cache(maxsize=4096)
def get_boundary(name: str, *, is_leaf: bool = False) -> Boundary | None:
    """Returns whether `name` alone indicates a stem or a head, or None for neither."""
    is_token_module = not is_leaf and get_last_word(name) == "token"
    if is_token_module and not naming.has_word(name, naming.OUTPUT):
        return Boundary.STEM

    is_position_embedding = naming.has_word(name, naming.EMBEDDING) and naming.has_word(
        name, naming.POSITION
    )
    if naming.has_word(name, naming.HEAD) and not is_position_embedding:
        return None if naming.has_word(name, naming.STEM) else Boundary.HEAD
    if naming.has_word(name, naming.NECK):
        return Boundary.HEAD
    if naming.has_word(name, naming.STEM) or is_input_for_every_block(name):
        return Boundary.STEM
    if naming.has_word(name, naming.EMBEDDING) or naming.is_position_table(name):
        return _get_embedding_boundary(name, is_leaf)
    if naming.has_word(name, naming.LAST) or _get_first_word(name) == "output":
        return Boundary.HEAD
    if _is_learned_input(name, is_leaf):
        return Boundary.STEM
    if name in naming.HEAD_NAMES or _get_first_word(name) == "vocab":
        return Boundary.HEAD
    return _get_positional_boundary(name)


# Siblings whose names differ only in their numbers, in numeric order.
SiblingGroup = list["ModuleNode"]
NodeTest = Callable[["ModuleNode"], bool]

# Two modules are similar if they share more than this fraction of the smaller one's leaves.
_MIN_COMMON_FRACTION = 0.6


def _match_nothing(node: "ModuleNode") -> bool:
    return False


class ModuleNode:
    """A module or a parameter. The children of a declared stack are its layers.

    Attributes:
        ancestors: The node, its parent, and so on up to the root.
        leaves: The parameters in it.
        parameter: A parameter's classification. It is None for a module.
        shape: A parameter's shape. It is None for a module, and where a wrapper masks it.
        slice_index: A parameter's index among the layout's layer slices.
        is_scanned: Whether it is one layer of a declared stack.
        depth: A block's depth, once the blocks are counted.
        follows_no_block: Whether a block is the first on its path from the input.
        blocks: The blocks that it is or contains, by depth, once they are counted.
    """

    def __init__(self, name: str = "", parent: "ModuleNode | None" = None) -> None:
        self.name = name
        self.parent = parent
        self.children: dict[str, ModuleNode] = {}
        self.path: Path = (*parent.path, name) if parent else ()
        self.ancestors: list[ModuleNode] = [self, *parent.ancestors] if parent else [self]
        self.leaves: list[ModuleNode] = []
        self.parameter: roles.Parameter | None = None
        self.shape: Shape | None = None
        self.slice_index = -1
        self.is_scanned = False
        self.depth = 1
        self.follows_no_block = True
        self.blocks: list[ModuleNode] = []

    def has_word(self, words: naming.Words) -> bool:
        """Returns whether its name has one of the words."""
        return naming.has_word(self.name, words)

    @property
    def is_leaf(self) -> bool:
        return not self.children

    @property
    def rank(self) -> int:
        return len(self.shape or ())

    @property
    def root(self) -> "ModuleNode":
        return self.ancestors[-1]

    @property
    def siblings(self) -> list["ModuleNode"]:
        if self.parent is None:
            return []
        return [node for node in self.parent.children.values() if node is not self]

    @property
    def submodules(self) -> list["ModuleNode"]:
        return [child for child in self.children.values() if child.children]

    @property
    def parameters(self) -> list[roles.Parameter]:
        """The classification of each of its leaves."""
        return [leaf.parameter for leaf in self.leaves if leaf.parameter]

    @functools.cached_property
    def weights(self) -> list["ModuleNode"]:
        """The leaves that are neither biases nor in a norm. Adapters count only if all are."""
        candidates = [leaf for leaf in self.leaves if leaf.parameter and leaf.parameter.is_weight]
        base = [leaf for leaf in candidates if not leaf.is_adapters]
        return base or candidates

    @functools.cached_property
    def sibling_groups(self) -> dict["ModuleNode", SiblingGroup]:
        """The sibling group of each numbered child."""
        by_template = collections.defaultdict(list)
        for name in sorted(filter(parse_numbers, self.children), key=parse_numbers):
            by_template[mask_numbers(name)].append(self.children[name])
        for members in list(by_template.values()):
            for name in patterns.find_unnumbered_sibling(members[0].name, self.children):
                members.insert(0, self.children[name])
                by_template.pop(mask_numbers(name), None)
        return {
            member: sibling_group
            for sibling_group in by_template.values()
            for member in sibling_group
        }

    @property
    def sibling_group(self) -> SiblingGroup:
        if self.parent is None:
            return [self]
        return self.parent.sibling_groups.get(self, [self])

    @functools.cached_property
    def is_adapters(self) -> bool:
        """Whether it contains adapters alone, without the weights that they adapt."""
        return all(parameter.is_in_adapter for parameter in self.parameters)

    @property
    def is_composite(self) -> bool:
        """Whether it is more than a single layer."""
        return self.is_scanned or len(self.weights) > 1

    @property
    def boundary(self) -> Boundary | None:
        """Whether its name alone indicates a stem or a head."""
        return get_boundary(self.name, is_leaf=self.is_leaf)

    @property
    def enclosing_module(self) -> "ModuleNode":
        """The smallest enclosing module that contains blocks."""
        return next(node for node in self.ancestors if node.blocks)

    def walk(self, stop_at: NodeTest = _match_nothing) -> Iterator["ModuleNode"]:
        """Yields the node and its descendants, except those below a node for which `stop_at` is
        true.
        """
        yield self
        if not stop_at(self):
            for child in self.children.values():
                yield from child.walk(stop_at)

    def find_subtrees_excluding(self, excluded: Collection["ModuleNode"]) -> list["ModuleNode"]:
        """Returns the largest subtrees that contain none of `excluded`."""
        enclosing = {ancestor for node in excluded for ancestor in node.ancestors}
        inside = set(excluded)
        reached = self.walk(stop_at=lambda node: node in inside or node not in enclosing)
        return [node for node in reached if node not in enclosing]


def build_tree(layout: stacks.Layout, paths: Mapping[int, Path] | None = None) -> ModuleNode:
    """Returns the tree of all layer slices, or of those to which `paths` gives a path."""
    if paths is None:
        paths = {index: layer_slice.path for index, layer_slice in enumerate(layout.layer_slices)}
    root = ModuleNode()
    for index, path in paths.items():
        layer_slice = layout.layer_slices[index]
        stack = None if layer_slice.layer is None else layout.stacks[layer_slice.leaf]
        node = root
        for level, name in enumerate(path):
            if name not in node.children:
                node.children[name] = ModuleNode(name, node)
            node = node.children[name]
            if stack is not None and level == len(stack.root):
                node.is_scanned = True
        node.slice_index = index
        node.shape = layer_slice.shape
        node.parameter = layout.roles[layout.spec.paths[layer_slice.leaf]]
        for ancestor in node.ancestors:
            ancestor.leaves.append(node)
    return root


def find_outermost_groups(
    node: ModuleNode, accepts: Callable[[SiblingGroup], bool], skips: NodeTest = _match_nothing
) -> Iterator[SiblingGroup]:
    """Yields the stacks and accepted sibling groups below `node` that are in no other, nor in a
    skipped node.
    """
    groups = [
        sibling_group
        for member, sibling_group in node.sibling_groups.items()
        if member is sibling_group[0] and (member.is_scanned or accepts(sibling_group))
    ]
    yield from groups
    for child in node.submodules:
        if child.sibling_group not in groups and not skips(child):
            yield from find_outermost_groups(child, accepts, skips)


def get_group_name(sibling_group: SiblingGroup) -> str:
    """Returns the name of a sibling group: its members', or its container's if they are bare
    numbers.
    """
    for name in reversed(sibling_group[0].path[-2:]):
        if naming.split_words(name):
            return name
    return ""


def filter_composite(modules: Iterable[ModuleNode]) -> list[ModuleNode]:
    return [module for module in modules if module.is_composite]


def is_majority(subset: Collection[object], superset: Collection[object]) -> bool:
    return 2 * len(subset) > len(superset)


def get_relative_paths(module: ModuleNode, leaves: Iterable[ModuleNode]) -> set[Path]:
    return {leaf.path[len(module.path) :] for leaf in leaves}


def get_structure(module: ModuleNode) -> set[Path]:
    """Returns the relative paths of a module's leaves, which all blocks of one type share."""
    return get_relative_paths(module, module.leaves)


def are_similar(contents: Sequence[set[Path]]) -> bool:
    """Returns whether most modules contain nearly the same leaves as their predecessor."""
    pairs = list(itertools.pairwise(contents))
    similar = [(a, b) for a, b in pairs if len(a & b) > _MIN_COMMON_FRACTION * min(len(a), len(b))]
    return not pairs or is_majority(similar, pairs)


_COLOUR_CHANNELS = frozenset({3, 4})


def _get_kernel(leaf: ModuleNode) -> Kernel | None:
    return leaf.parameter.kernel if leaf.parameter else None


def list_kernels(module: ModuleNode) -> list[Kernel]:
    return list(filter(None, map(_get_kernel, module.weights)))


def get_single_kernel(module: ModuleNode) -> Kernel | None:
    """Returns the kernel of a module that is one layer."""
    matrices = [leaf for leaf in module.weights if leaf.rank > 1]
    return _get_kernel(matrices[0]) if len(matrices) == 1 else None


def reads_image(module: ModuleNode) -> bool:
    """Returns whether a module has a convolution that widens a few input channels."""
    module_kernels = list_kernels(module)
    channels = set(_COLOUR_CHANNELS)
    # In a larger module, a kernel with one input channel is a depthwise one.
    is_small = len(module_kernels) == 1 or (
        len(module_kernels) == 2 and all(k.spatial_axes > 1 for k in module_kernels)
    )
    if is_small:
        channels.add(1)
    channels -= {kernel.fan_out for kernel in module_kernels}
    return any(
        kernel.spatial_axes and kernel.fan_in in channels and kernel.fan_out > max(_COLOUR_CHANNELS)
        for kernel in module_kernels
    )


def has_matrix(module: ModuleNode) -> bool:
    """Returns whether a module is more than a norm or a bias.

    Where shapes are masked, names decide.
    """
    return any(leaf.shape is None or leaf.rank > 1 for leaf in module.weights)


def find_masked_leaves(*nodes: ModuleNode) -> list[ModuleNode]:
    """Returns the leaves whose shapes a wrapper masks."""
    return [leaf for node in nodes for leaf in node.leaves if leaf.shape is None]


def require_shapes(*nodes: ModuleNode) -> None:
    """Raises ValueError if any shape in `nodes` is masked."""
    if leaves := find_masked_leaves(*nodes):
        raise ValueError(paths_lib.format_masked_shape_error(leaf.path for leaf in leaves))


def get_widths(module: ModuleNode) -> set[int]:
    """Returns every size that a module's input or output could have."""
    sizes = set()
    for leaf in module.leaves:
        kernel = _get_kernel(leaf)
        if kernel and kernel.spatial_axes > 1:
            sizes |= {kernel.fan_in, kernel.fan_out}
        else:
            sizes |= set(leaf.shape or ())
    return sizes - {1}


def get_stream_widths(block: ModuleNode) -> set[int]:
    """Returns the widths of the residual stream through a block: those of its norms, if it has
    any.
    """
    if block.is_adapters:  # An adapter's shorter side is its rank.
        return {max(leaf.shape) for leaf in block.leaves if leaf.shape}
    of_norms = {x.shape[-1] for x in block.parameters if x.shape and x.is_gain}
    return of_norms or get_widths(block)


def shares_width(module: ModuleNode, block: ModuleNode) -> bool:
    """Returns whether two modules have a width in common, or might because a shape is masked."""
    return bool(find_masked_leaves(module, block) or get_widths(module) & get_widths(block))


def has_stream_width(module: ModuleNode, block: ModuleNode) -> bool:
    """Returns whether `module` has the width of the residual stream of `block`, or might because a
    shape is masked.
    """
    return bool(find_masked_leaves(module, block) or get_widths(module) & get_stream_widths(block))


def _can_read(layer: Kernel, previous: Kernel) -> bool:
    is_grouped = layer.spatial_axes > 0 and previous.fan_out % layer.fan_in == 0
    return previous.fan_out == layer.fan_in or is_grouped


def are_sequential(layers: Sequence[ModuleNode]) -> bool:
    """Returns False if a layer cannot read its predecessor, but could read an earlier layer, or
    feed it.
    """
    layer_kernels = [get_single_kernel(layer) for layer in layers]
    if len(set(layer_kernels)) == 1:
        return True  # What is between copies of a layer may have no weights.
    earlier_inputs = set()
    for previous, layer in itertools.pairwise(layer_kernels):
        if previous is None or layer is None:
            continue
        earlier_inputs.add(previous.fan_in)
        matches_elsewhere = layer.fan_in in earlier_inputs or layer.fan_out == previous.fan_in
        if matches_elsewhere and not _can_read(layer, previous):
            return False
    return True
