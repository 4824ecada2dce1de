"""Finds sequences of blocks and the networks that contain them, and numbers the blocks.

It first regroups the parameters that belong to one layer but are stored apart.
"""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from optax_discriminative._depth import module_tree, rule_engine
from optax_discriminative._depth.module_tree import Boundary, ModuleNode
from optax_discriminative._tree import naming, roles, stacks
from optax_discriminative._utils import paths as paths_lib
from optax_discriminative._utils.paths import Path

# A path for each of some layer slices, by the layer slice's index.
Paths = dict[int, Path]

_FLAT_BLOCK = re.compile(r"(?P<block>.*block_?\d+)(?P<letter>[a-z]?)_(?P<part>.+)")


def _interleave_cycles(layout: stacks.Layout) -> Paths:
    """Returns paths in which slice 2 of the stack `layers/layers_0` is `layers/2/layers_0`."""
    lengths = collections.defaultdict(set)
    new_paths: dict[Path, Paths] = collections.defaultdict(dict)
    for index, layer_slice in enumerate(layout.layer_slices):
        stack = layout.stacks[layer_slice.leaf]
        if stack is None or len(stack.root) < 2 or not naming.is_cycle_member(*stack.root[-2:]):
            continue
        cycle, member = stack.root[:-1], stack.root[-1]
        iteration, *inside = layer_slice.path[len(stack.root) :]
        lengths[cycle].add(stack.length)
        new_paths[cycle][index] = (*cycle, iteration, member, *inside)

    paths: Paths = {}
    for cycle, cycle_paths in new_paths.items():
        if len(lengths[cycle]) == 1:  # Stacks that alternate are equally long.
            paths |= cycle_paths
    return paths


def _interleave_inner_scans(layout: stacks.Layout) -> Paths:
    """Returns paths in which `layers/global_layer`, after three `layers/local_layers`, is
    `layers/layers_3`.
    """
    cycles: dict[Path, dict[stacks.Stack, int]] = collections.defaultdict(dict)
    for stack, shape in zip(layout.stacks, layout.spec.shapes, strict=True):
        if stack and shape and stack.root and naming.get_cycle_position(stack.root[-1]) is not None:
            cycles[stack.root[:-1]][stack] = shape[stack.axes[0]]

    members: dict[stacks.Stack, range] = {}
    for cycle_lengths in cycles.values():
        if len(set(cycle_lengths.values())) > 1 or all(
            len(stack.axes) == 1 for stack in cycle_lengths
        ):
            continue
        start = 0
        for stack in sorted(
            cycle_lengths, key=lambda stack: naming.get_cycle_position(stack.root[-1]) or 0
        ):
            members[stack] = range(start, start + (stack.length or 0) // cycle_lengths[stack])
            start = members[stack].stop

    paths: Paths = {}
    for index, layer_slice in enumerate(layout.layer_slices):
        stack = layout.stacks[layer_slice.leaf]
        if stack and stack in members and layer_slice.layer is not None:
            iteration, member = divmod(layer_slice.layer, len(members[stack]))
            inside = layer_slice.path[len(stack.root) + 1 :]
            paths[index] = (
                *stack.root[:-1],
                str(iteration),
                f"layers_{members[stack][member]}",
                *inside,
            )
    return paths


def _count_scanned_layers(scan: Path, paths: Paths) -> int:
    """Returns the number of layers in a stack, each of whose slices is a layer or a cycle of
    them.
    """
    members = {
        path[len(scan) : len(scan) + 2] for path in paths.values() if path[: len(scan)] == scan
    }
    is_cycle = all(naming.is_numbered_block(member[-1]) for member in members)
    return len(members if is_cycle else {member[0] for member in members})


def _name_unscanned_layers(siblings: set[str], scanned: int) -> dict[str, Path]:
    """Returns a new name for each sibling of a scan, if their numbers leave a gap of exactly its
    length.
    """
    ordered = sorted(siblings, key=module_tree.parse_numbers)
    numbers = [module_tree.parse_numbers(name)[-1] for name in ordered]
    before = sum(number == i for i, number in enumerate(numbers))
    if numbers[before:] != [scanned + i for i in range(before, len(numbers))]:
        return {}
    sides = {"prefix_layers": ordered[:before], "suffix_layers": ordered[before:]}
    return {name: (side, str(i)) for side, names in sides.items() for i, name in enumerate(names)}


def _separate_unscanned_layers(layout: stacks.Layout, paths: Paths) -> Paths:
    """Returns paths in which, around `scanned_blocks` of 8 layers, `layers_0` is a prefix and
    `layers_9` a suffix.
    """
    new_paths: Paths = {}
    for scan in {stack.root for stack in layout.stacks if stack and stack.root}:
        if not (
            naming.has_word(scan[-1], naming.SCAN)
            and naming.has_only_words(scan[-1], naming.SCAN | set(naming.BLOCK_ENDINGS))
        ):
            continue
        parent, level = scan[:-1], len(scan) - 1
        relative_paths = {
            index: path[level:] for index, path in paths.items() if path[:level] == parent
        }
        siblings = {
            path[0] for path in relative_paths.values() if naming.is_numbered_block(path[0])
        }
        sides = _name_unscanned_layers(siblings, _count_scanned_layers(scan, paths))
        for index, (name, *inside) in relative_paths.items():
            if name in sides:
                new_paths[index] = (*parent, *sides[name], *inside)
    return new_paths


def _unbox_leaves(paths: Paths) -> Paths:
    """Returns paths in which `kernel/value`, if it has no sibling, is `kernel`."""
    sizes = collections.Counter(path[:-1] for path in paths.values())
    return {
        index: naming.strip_box_key(path) for index, path in paths.items() if sizes[path[:-1]] == 1
    }


def _nest_flat_blocks(paths: Paths) -> Paths:
    """Returns paths in which Keras's `conv2_block1_0_bn` is `conv2_block1/0_bn`, and `block2b_bn`
    is `block2_2/bn`.
    """
    nested: Paths = {}
    sublayer_names = set()
    for index, path in paths.items():
        match = _FLAT_BLOCK.fullmatch(path[-2]) if len(path) > 1 else None
        if match is None:
            continue
        block = match["block"]
        if match["letter"]:
            block += f"_{ord(match['letter']) - ord('a') + 1}"
        nested[index] = (*path[:-2], block, match["part"], path[-1])
        sublayer_names.add(module_tree.mask_numbers(match["part"]))
    # With one kind of part, the whole name is that of a block.
    return nested if len(sublayer_names) > 1 else {}


def _tokenize(path: Path) -> tuple[str, ...]:
    """Returns the words and numbers of `path`, which are equal for 'h/0/q' and 'h_0_q'."""
    return tuple(re.findall(r"\d+|[^\W\d_]+", "/".join(path)))


def _find_mirror_roots(layout: stacks.Layout, paths: Paths) -> dict[int, Path]:
    """Returns the root of the separate tree of each adapter or statistic outside the blocks."""

    def may_be_mirrored(index: int) -> bool:
        parameter = layout.roles[layout.spec.paths[layout.layer_slices[index].leaf]]
        if not parameter.is_in_adapter:
            return parameter.role is roles.Role.STATISTIC
        # A lone 'adapter' of ordinary layers is a network, which connects two others.
        return "adapter" not in paths[index] or parameter.is_next_to_factors

    candidates = [path for index, path in paths.items() if may_be_mirrored(index)]
    subtrees = paths_lib.find_largest_subtrees(candidates, paths.values()) if candidates else {}
    roots = {
        path: root
        for root, members in subtrees.items()
        if root and not any(map(naming.is_numbered_block, root))
        for path in members
    }
    return {index: roots[path] for index, path in paths.items() if path in roots}


def merge_mirrored_trees(layout: stacks.Layout, paths: Paths) -> Paths:
    """Returns paths that put separately stored adapters and statistics into their layers.

    Given `base/layers_0`, `lora/layers_0/a` becomes a leaf of `base/layers_0`.
    """
    if not (roots := _find_mirror_roots(layout, paths)):
        return {}
    modules_by_suffix = collections.defaultdict(set)
    for module in {p[:n] for i, p in paths.items() if i not in roots for n in range(1, len(p))}:
        for start in range(len(module)):
            modules_by_suffix[_tokenize(module[start:])].add(module)
        if naming.is_numbered_block(module[-1]):  # For a list of adapters, one for each block.
            modules_by_suffix[_tokenize(module)[-1:]].add(module)

    def find_module(parent: Path, tokens: tuple[str, ...]) -> Path | None:
        """Returns the outermost module in `parent` that ends in the longest prefix of `tokens`."""
        for end in reversed(range(1, len(tokens))):
            matches = [x for x in modules_by_suffix[tokens[:end]] if x[: len(parent)] == parent]
            outermost = [x for x in matches if len(x) == min(map(len, matches))]
            if len(outermost) == 1:
                return outermost[0]
        return None

    tokens_by_index, numbers_by_parent = {}, collections.defaultdict(set)
    for index, root in roots.items():
        # The number of a root such as 'lora_3' is that of its block.
        numbers = filter(str.isdigit, _tokenize(root[-1:]))
        tokens_by_index[index] = tokens = (*numbers, *_tokenize(paths[index][len(root) :]))
        if tokens and tokens[0].isdigit():
            numbers_by_parent[root[:-1]].add(tokens[0])

    block_numbers = {key[0] for key in modules_by_suffix if len(key) == 1 and key[0].isdigit()}
    new_paths: Paths = {}
    for index, tokens in tokens_by_index.items():
        parent = roots[index][:-1]
        # The numbers of a shorter list need not be those of the blocks.
        if tokens and tokens[0].isdigit() and numbers_by_parent[parent] != block_numbers:
            continue
        if target := find_module(parent, tokens):
            # Leaves of different blocks get equal names, by which blocks are compared.
            name = "_".join(paths[index][len(parent) :])
            block_number = next(filter(str.isdigit, reversed(_tokenize(target))), "")
            new_paths[index] = (*target, name.replace(block_number, "", 1))
    return new_paths


def regroup_paths(layout: stacks.Layout, *, keep_modules: bool) -> Paths:
    """Returns a path for each layer slice.

    With `keep_modules`, patterns still find the modules that they name.
    """
    paths = {index: layer_slice.path for index, layer_slice in enumerate(layout.layer_slices)}
    paths |= _interleave_cycles(layout)
    paths |= _interleave_inner_scans(layout)
    paths |= _unbox_leaves(paths)
    if not keep_modules:
        paths |= _separate_unscanned_layers(layout, paths)
        paths |= _nest_flat_blocks(paths)
    return paths | merge_mirrored_trees(layout, paths)


# Blocks in the order of their depths.
Blocks = list[ModuleNode]


def merge_blocks(groups: Iterable[Blocks]) -> Blocks:
    return sorted(itertools.chain(*groups), key=lambda block: block.depth)


def get_depth_before(blocks: Blocks) -> int:
    """Returns the depth of what feeds `blocks`: one less for a stem, and the first block's for a
    connector.
    """
    first = blocks[0]
    return first.depth - 1 if first.follows_no_block else first.depth


def get_depth_after(blocks: Blocks) -> int:
    return blocks[-1].depth + 1


def number_blocks(steps: Iterable[Sequence[Blocks]]) -> Blocks:
    """Numbers the blocks of consecutive `steps`.

    The towers of one step are aligned at the output.
    """
    counted: Blocks = []
    for step in steps:
        towers = [tower for tower in step if tower]
        below = counted[-1].depth if counted else 0
        height = max((tower[-1].depth for tower in towers), default=0)
        for tower in towers:
            shift = below + height - tower[-1].depth
            for block in tower:
                block.depth += shift
                if counted:
                    block.follows_no_block = False
        counted += merge_blocks(towers)
    return counted


# A member with no sequence in it, among stages, is a block only if it has this many weights.
_MIN_BLOCK_WEIGHTS = 3


@dataclasses.dataclass(eq=False)
class BlockSequence:
    """Numbered siblings that are applied one after another.

    Attributes:
        members: The siblings, in order.
        blocks: The blocks that they are or contain.
        ambiguity: The evidence against that order, as a phrase about the members.
        reasons: Why these are the model's blocks, and why they have their depths.
    """

    members: module_tree.SiblingGroup
    blocks: list[ModuleNode]
    ambiguity: str = ""
    reasons: tuple[rule_engine.Reason, ...] = ()


def are_downsamplers(sibling_group: module_tree.SiblingGroup) -> bool:
    """Returns whether siblings are connectors between stages, unlike the blocks of a U-Net's
    contracting path.
    """
    name = module_tree.get_group_name(sibling_group)
    is_contracting_path = module_tree.get_network_role(
        name
    ) is not None and module_tree.is_majority(
        module_tree.filter_composite(sibling_group), sibling_group
    )
    return naming.has_word(name, naming.DOWNSAMPLER) and not is_contracting_path


def _is_list(sibling_group: module_tree.SiblingGroup) -> bool:
    return (
        len(sibling_group) > 1
        or module_tree.is_blocks(module_tree.get_group_name(sibling_group))
        or sibling_group[0].name.isdigit()
    )


def _cannot_contain_blocks(node: ModuleNode) -> bool:
    return node.has_word(naming.PART) or node.boundary is not None


def _consists_of_group(sibling_group: module_tree.SiblingGroup, member: ModuleNode) -> bool:
    """Returns whether a member consists of this sibling group, and perhaps a downsampler."""
    if sibling_group[0].parent is not member:
        return False
    return all(
        node in sibling_group or node.has_word(naming.DOWNSAMPLER)
        for node in member.children.values()
    )


def _is_transformer_layer(module: ModuleNode) -> bool:
    """Returns whether a module has both halves of a transformer's layer, and so is no half
    itself.
    """
    halves = [submodule for submodule in module.submodules if module_tree.has_matrix(submodule)]
    return {submodule.has_word(naming.FEED_FORWARD) for submodule in halves} == {True, False}


def _repeats_block(sibling_group: module_tree.SiblingGroup) -> bool:
    blocks = module_tree.filter_composite(sibling_group)
    if not blocks:
        return False
    compared = blocks if module_tree.is_majority(blocks, sibling_group) else sibling_group
    return module_tree.are_similar(
        [module_tree.get_relative_paths(module, module.weights) for module in compared]
    )


def _are_inner_blocks(
    sibling_group: module_tree.SiblingGroup,
    member: ModuleNode,
    *,
    is_stage: bool,
    in_stage: bool,
) -> bool:
    """Returns whether a sibling group within a member is blocks, and not the parts of one block."""
    name = module_tree.get_group_name(sibling_group)
    if naming.has_word(name, naming.PART):
        return False
    # The layers of a cycle need not be similar: that they differ is why they are scanned together.
    if (
        member.is_scanned
        and _consists_of_group(sibling_group, member)
        and all(map(_is_transformer_layer, sibling_group))
    ):
        return True
    # Within the blocks of a stage, only the word 'block' opens a further level.
    if in_stage and not naming.has_word(name, naming.BLOCK_WORDS):
        return False
    is_all_of_it = _consists_of_group(sibling_group, member) and (
        len(sibling_group) > 1 or is_stage
    )
    if not (module_tree.is_blocks(name) or is_all_of_it):
        return False
    return _repeats_block(sibling_group) or (is_stage and not sibling_group[0].is_leaf)


def find_inner_sequences(
    member: ModuleNode, *, is_stage: bool = False, in_stage: bool = False
) -> Iterator[BlockSequence]:
    """Yields the block sequences within a member of a sequence.

    Args:
        member: The module to look in.
        is_stage: Whether its siblings show it to be a stage. Its blocks then need not be similar.
        in_stage: Whether it is in a stage itself.
    """
    for sibling_group in module_tree.find_outermost_groups(
        member, _is_list, skips=_cannot_contain_blocks
    ):
        if sibling_group[0].is_scanned or _are_inner_blocks(
            sibling_group, member, is_stage=is_stage, in_stage=in_stage
        ):
            yield build_sequence(sibling_group, in_stage=True)


def _build_block_sequence(sibling_group: module_tree.SiblingGroup) -> BlockSequence:
    """Returns the sequence of members that are blocks themselves."""
    without_bare_biases = [
        m for m in sibling_group if m.is_scanned or m.children or module_tree.has_matrix(m)
    ]
    blocks = without_bare_biases or sibling_group
    # A lone layer among blocks only connects them.
    if len(module_tree.filter_composite(sibling_group)) > 1:
        blocks = [member for member in blocks if member.is_composite or member.submodules]
    ambiguity = "" if module_tree.are_sequential(blocks) else "do not feed each other"
    inner = [submodule for submodule in blocks[0].submodules if naming.is_layers(submodule.name)]
    if blocks[0].is_scanned and sum(map(_is_transformer_layer, inner)) > 1:
        ambiguity = "each contain several layers, in an order that their names do not give"
    return BlockSequence(sibling_group, blocks, ambiguity)


def _build_stage_sequence(
    sibling_group: module_tree.SiblingGroup, inner: dict[ModuleNode, list[BlockSequence]]
) -> BlockSequence:
    """Returns the sequence of members that contain blocks."""
    sizes = [
        len(block.weights)
        for block_sequences in inner.values()
        for block_sequence in block_sequences
        for block in block_sequence.blocks
    ]
    size_of_a_block = max(min(sizes), _MIN_BLOCK_WEIGHTS)
    combined = BlockSequence(sibling_group, [])
    for member in sibling_group:
        block_sequences = inner[member] or list(find_inner_sequences(member, is_stage=True))
        if len(block_sequences) > 1 or any(
            block_sequence.ambiguity for block_sequence in block_sequences
        ):
            combined.ambiguity = "contain blocks in an unknown order"
        for block_sequence in block_sequences:
            combined.blocks += block_sequence.blocks
        if not block_sequences and len(member.weights) >= size_of_a_block:
            combined.blocks.append(member)
    return combined


def build_sequence(
    sibling_group: module_tree.SiblingGroup, *, in_stage: bool = False
) -> BlockSequence:
    """Returns the sequence of a sibling group, whose members are stages if they contain sequences
    themselves.
    """
    inner = {
        member: list(find_inner_sequences(member, in_stage=in_stage)) for member in sibling_group
    }
    all_have_sequences = all(inner.values())
    any_has_several_blocks = any(
        len(block_sequence.blocks) > 1
        for block_sequences in inner.values()
        for block_sequence in block_sequences
    )
    if all_have_sequences or any_has_several_blocks:
        return _build_stage_sequence(sibling_group, inner)
    return _build_block_sequence(sibling_group)


def _is_in_series(sibling_group: module_tree.SiblingGroup) -> bool:
    """Returns whether numbered siblings are layers, rather than networks or branches side by
    side.
    """
    name, first = module_tree.get_group_name(sibling_group), sibling_group[0]
    if len(sibling_group) == 1:  # 'layers/0' is a model of one block, but 'dinov2' is just a name.
        is_first_block = module_tree.is_blocks(name) and module_tree.parse_numbers(first.name) in (
            (0,),
            (1,),
        )
        is_adapted_block = module_tree.is_blocks(name) and first.is_adapters
        is_block = is_first_block or is_adapted_block
        return is_block and all(
            len(block_sequence.blocks) < 2 for block_sequence in find_inner_sequences(first)
        )
    is_tower_of_blocks = naming.has_word(name, naming.TOWER) and naming.is_many_layers(name)
    if naming.has_word(name, naming.PARALLEL | naming.NECK) and not is_tower_of_blocks:
        return False
    if module_tree.is_blocks(name):
        return True
    is_pair_of_networks = (
        len(sibling_group) == 2 and first.has_word(naming.NETWORK) and first.is_composite
    )
    have_stems = any(
        submodule.boundary is Boundary.STEM
        for member in sibling_group
        for submodule in member.submodules
    )
    return not (is_pair_of_networks or have_stems)


def find_all_sequences(root: ModuleNode) -> list[BlockSequence]:
    """Returns every outermost sequence in a tree, whether of blocks or not."""
    return [
        build_sequence(sibling_group)
        for sibling_group in module_tree.find_outermost_groups(root, _is_in_series)
    ]


class Network(NamedTuple):
    """A module that contains sequences, or a sequence that no dedicated module wraps.

    Attributes:
        node: That module, or the sequence's first member.
        sequences: Its sequences.
        name: The name that best indicates its function.
        role: The role that this name indicates.
        blocks: The blocks of its sequences.
        stems: The modules in it that are named as stems.
    """

    node: ModuleNode
    sequences: list[BlockSequence]
    name: str
    role: module_tree.NetworkRole | None
    blocks: Blocks
    stems: list[ModuleNode]


def _find_network_name(node: ModuleNode, block_sequences: list[BlockSequence]) -> str:
    """Returns the first name on the path to `block_sequences` that is not a wrapper's, if it has a
    role.

    Any transformer may call its blocks an encoder, so names further down do not count.
    """
    inner_names = paths_lib.find_common_prefix(
        [block_sequence.members[0].path for block_sequence in block_sequences]
    )[len(node.path) - 1 :]
    first = next(
        (name for name in inner_names if not naming.has_only_words(name, naming.WRAPPER)), ""
    )
    return first if module_tree.get_network_role(first) else node.name


def _build_network(node: ModuleNode, block_sequences: list[BlockSequence]) -> Network:
    name = _find_network_name(node, block_sequences)
    role = module_tree.get_network_role(name)
    if role is None and module_tree.get_boundary(name) is Boundary.STEM:
        role = module_tree.NetworkRole.READER
    other_modules = node.find_subtrees_excluding(
        [member for block_sequence in block_sequences for member in block_sequence.members]
    )
    stems = [
        submodule
        for other in other_modules
        for submodule in other.walk()
        if submodule.boundary is Boundary.STEM
    ]
    return Network(
        node,
        block_sequences,
        name,
        role,
        merge_blocks(block_sequence.blocks for block_sequence in block_sequences),
        stems,
    )


def is_contrastive(module: ModuleNode) -> bool:
    """Returns whether a module stores the temperature of a contrastive loss."""
    return any(module_tree.is_loss_scalar(n.name) for n in module.children.values() if n.is_leaf)


def _is_text_language_model(module: ModuleNode, networks: list[Network]) -> bool:
    """Returns whether the text network among `networks` is a language model.

    Text after a connector is a language model, unless a contrastive loss makes it a tower.
    """
    if is_contrastive(module) or any(
        network.role is module_tree.NetworkRole.DECODER for network in networks
    ):
        return False
    nearby = list(module.children)
    for network in networks:
        nearby += [name for name in network.node.children if not naming.has_word(name, naming.NECK)]
    return any(
        module_tree.get_network_role(name) is module_tree.NetworkRole.CONNECTOR
        and not module_tree.get_modality(name)
        for name in nearby
    )


def find_networks(module: ModuleNode, block_sequences: Iterable[BlockSequence]) -> list[Network]:
    """Returns a network for each child of `module` that contains or starts some of the
    `block_sequences`.
    """
    sequences_by_child = collections.defaultdict(list)
    for block_sequence in block_sequences:
        ancestors = block_sequence.members[0].ancestors
        if module in ancestors[1:]:
            sequences_by_child[ancestors[ancestors.index(module) - 1]].append(block_sequence)
    networks = [
        _build_network(child, child_sequences)
        for child, child_sequences in sequences_by_child.items()
    ]
    if not _is_text_language_model(module, networks):
        return networks
    return [
        network._replace(role=module_tree.NetworkRole.DECODER)
        if module_tree.get_modality(network.name) is naming.TEXT
        else network
        for network in networks
    ]
