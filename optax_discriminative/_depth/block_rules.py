"""Rules that find a model's blocks and order its networks, and the `blocks` and `towers` arguments
that override them.
"""

import collections
import dataclasses
import enum
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from optax_discriminative._depth import module_tree, rule_engine, sequences
from optax_discriminative._depth.module_tree import Boundary, ModuleNode
from optax_discriminative._depth.rule_engine import Ambiguity, RuleResult, rule
from optax_discriminative._tree import naming, patterns, stacks
from optax_discriminative._utils import paths as paths_lib
from optax_discriminative._utils.paths import Path

_LISTED = rule_engine.Reason("listed block", "The `blocks` argument names these, in this order.")


def build_tower_trees(
    layout: stacks.Layout, paths: sequences.Paths, towers: Sequence[Sequence[patterns.Pattern]]
) -> list[ModuleNode]:
    """Returns a tree for each item of `towers`."""
    hits = [stacks.match_any_pattern(layout, tower, "towers") for tower in towers]
    twice = [
        path
        for layer_slice, path in paths.items()
        if sum(tower_hits[layer_slice] for tower_hits in hits) > 1
    ]
    if twice:
        raise ValueError(
            f"{paths_lib.format_paths(twice)} is in two `towers`. Narrow their patterns."
        )
    return [
        module_tree.build_tree(layout, {u: path for u, path in paths.items() if tower_hits[u]})
        for tower_hits in hits
    ]


def make_sequence_pattern(block_sequence: sequences.BlockSequence) -> patterns.Pattern:
    """Returns the item of `blocks` that names `block_sequence`."""
    first = block_sequence.members[0]
    container = first.path[:-1]
    pattern = patterns.make_pattern(
        (*container, module_tree.mask_numbers(block_sequence.members[-1].name))
    )
    is_list = bool(container) and first.name.isdigit()
    if first.is_scanned or is_list or not isinstance(pattern, str):
        return patterns.make_pattern(container)
    if len(block_sequence.members) == 1:
        return patterns.make_pattern(first.path)
    start, _, end = pattern.rpartition("#")
    return f"{start.replace('#', '*')}[:]{end}"


def _find_matched_modules(
    root: ModuleNode, layout: stacks.Layout, pattern: patterns.Pattern
) -> list[ModuleNode]:
    hits = stacks.match_pattern(layout, pattern, "blocks")
    if not isinstance(pattern, str):  # A regex matches whole paths, and so names no module.
        return root.find_subtrees_excluding(
            [leaf for leaf in root.leaves if leaf.slice_index not in hits]
        )
    matcher = patterns.Matcher(
        pattern, patterns.make_child_lookup(leaf.path for leaf in root.leaves)
    )
    paths = {matcher(leaf.path) for leaf in root.leaves if leaf.slice_index in hits}
    return [node for node in root.walk() if node.path in paths]


def _find_sequence_within(
    module: ModuleNode, pattern: patterns.Pattern
) -> sequences.BlockSequence | None:
    """Returns the sequence of a module that is a container of blocks, or None if it is one
    block.
    """
    inner = find_blocks(module)
    contains_blocks = any(
        module_tree.filter_composite(block_sequence.blocks) for block_sequence in inner
    )
    if len(inner) == 1:
        is_list = inner[0].members[0].name.isdigit()
        if contains_blocks or is_list or not module_tree.parse_numbers(module.name):
            return inner[0]
    if contains_blocks:
        raise ValueError(
            f"The entry {pattern!r} of `blocks` contains several sequences of blocks. List each, "
            "in running order: "
            f"{[make_sequence_pattern(block_sequence) for block_sequence in inner]}."
        )
    children = list(module.children.values())
    is_list = bool(children) and all(child.name.isdigit() for child in children)
    if is_list and not module_tree.parse_numbers(module.name):
        return sequences.build_sequence(children[0].sibling_group)
    return None


def _strip_numbers(path: Path) -> Path:
    return tuple(module_tree.mask_numbers(name).removesuffix("_#") for name in path)


def _find_named_sequence(
    root: ModuleNode, layout: stacks.Layout, pattern: patterns.Pattern
) -> sequences.BlockSequence | None:
    modules = _find_matched_modules(root, layout, pattern)
    if not modules:
        return None
    selects_members = isinstance(pattern, str) and "[" in pattern
    if len(modules) == 1 and not selects_members:
        return _find_sequence_within(modules[0], pattern) or sequences.build_sequence(modules)
    if len({_strip_numbers(module.path) for module in modules}) > 1:
        raise ValueError(
            f"The entry {pattern!r} of `blocks` matches "
            f"{paths_lib.format_paths(m.path for m in modules)}, whose order their numbers do not "
            "give. List them one by one, in running order."
        )
    return sequences.build_sequence(
        sorted(
            modules, key=lambda module: module_tree.parse_numbers(paths_lib.join_path(module.path))
        )
    )


def find_listed_sequences(
    root: ModuleNode, layout: stacks.Layout, blocks: Sequence[patterns.Pattern]
) -> list[sequences.BlockSequence]:
    """Returns the sequences that `blocks` names within `root`, in its order."""
    named = (_find_named_sequence(root, layout, pattern) for pattern in blocks)
    block_sequences = [
        sequences.BlockSequence(block_sequence.members, block_sequence.blocks, reasons=(_LISTED,))
        for block_sequence in named
        if block_sequence
    ]
    members = [member for block_sequence in block_sequences for member in block_sequence.members]
    counts = collections.Counter(leaf.path for member in members for leaf in member.leaves)
    if twice := [path for path, count in counts.items() if count > 1]:
        raise ValueError(
            f"`blocks` lists {paths_lib.format_paths(twice)} twice. Narrow its patterns."
        )
    return block_sequences


class Priority(enum.IntEnum):
    """How strongly a sequence qualifies as the model's blocks, in ascending order."""

    NONE = 0
    NORMS = 1
    LAYERS = 2
    STEM_OR_HEAD_BLOCKS = 3
    SUBLAYERS = 4
    BLOCKS = 5


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A sequence, and the tree in which it was found."""

    sequence: sequences.BlockSequence
    root: ModuleNode

    @property
    def name(self) -> str:
        return module_tree.get_group_name(self.sequence.members)

    @property
    def is_named_as_blocks(self) -> bool:
        """Whether it is several composite modules, with a name such as 'layers'."""
        is_several = len(self.sequence.members) > 1
        return (
            is_several
            and module_tree.is_blocks(self.name)
            and bool(module_tree.filter_composite(self.sequence.blocks))
        )

    @property
    def boundary(self) -> Boundary | None:
        """Whether the outermost enclosing module with such a name is named as a stem or a head."""
        enclosing = self.sequence.members[0].ancestors[: -len(self.root.ancestors)]
        for node in reversed(enclosing):
            # A module with no siblings is the whole model, and 'decoder' may be a network.
            if (
                node.siblings
                and node.name != "decoder"
                and (boundary := module_tree.get_boundary(node.name))
            ):
                return boundary
        return None


@rule("scanned layers")
def match_scanned_layers(candidate: Candidate) -> Priority | None:
    """The layers of a scanned stack are blocks, in the order of their index."""
    return Priority.BLOCKS if candidate.sequence.members[0].is_scanned else None


@rule("numbered blocks")
def match_numbered_blocks(candidate: Candidate) -> Priority | None:
    """Numbered siblings that are named as blocks or stages run in the order of their numbers."""
    if candidate.is_named_as_blocks and candidate.boundary is not Boundary.HEAD:
        return Priority.BLOCKS
    return None


@rule("numbered modules of a stem or head")
def match_numbered_modules_of_stem_or_head(candidate: Candidate) -> Priority | None:
    """What is numbered in a stem, a head or a list of downsamplers yields to the body's blocks."""
    if candidate.boundary is None and not sequences.are_downsamplers(candidate.sequence.members):
        return None
    return Priority.STEM_OR_HEAD_BLOCKS if candidate.is_named_as_blocks else Priority.NONE


@rule("numbered layers")
def match_numbered_layers(candidate: Candidate) -> Priority | None:
    """In a network with no larger blocks, such as an MLP, each layer is a block."""
    if module_tree.filter_composite(candidate.sequence.blocks):
        return None
    has_matrices = any(map(module_tree.has_matrix, candidate.sequence.members))
    return Priority.LAYERS if has_matrices else Priority.NORMS


@rule("numbered sublayers")
def match_numbered_sublayers(candidate: Candidate) -> Priority | None:
    """Numbered attentions, MLPs or parts of a connector count only if there are no whole blocks."""
    name, path = candidate.name, candidate.sequence.members[0].path
    is_in_a_connector = module_tree.NetworkRole.CONNECTOR in map(
        module_tree.get_network_role, path
    ) and not module_tree.is_blocks(name)
    is_sublayer = naming.has_word(name, naming.SUBLAYER) and not module_tree.get_last_word(
        name
    ).endswith(naming.BLOCK_ENDINGS)
    return Priority.SUBLAYERS if is_in_a_connector or is_sublayer else None


@rule("numbered modules")
def match_numbered_modules(candidate: Candidate) -> Priority:
    """Numbered siblings of several layers each are blocks, whatever they are called."""
    return Priority.BLOCKS


BLOCK_RULES: tuple[rule_engine.Rule[Candidate, Priority], ...] = (
    match_scanned_layers,
    match_numbered_blocks,
    match_numbered_modules_of_stem_or_head,
    match_numbered_layers,
    match_numbered_sublayers,
    match_numbered_modules,
)


def find_blocks(root: ModuleNode) -> list[sequences.BlockSequence]:
    """Returns the sequences with the highest priority, and those that continue a scan."""
    priorities = {}
    for block_sequence in sequences.find_all_sequences(root):
        result = rule_engine.apply_rules(
            BLOCK_RULES, Candidate(block_sequence, root)
        ) or RuleResult(Priority.NONE)
        block_sequence.reasons = result.reasons
        priorities[block_sequence] = result.value or Priority.NONE
    strongest = max([Priority.NORMS, *priorities.values()])
    scanned = [
        module_tree.get_structure(block_sequence.blocks[-1])
        for block_sequence in priorities
        if block_sequence.blocks[-1].is_scanned
    ]
    return [
        block_sequence
        for block_sequence in priorities
        if priorities[block_sequence] == strongest
        or module_tree.get_structure(block_sequence.blocks[-1]) in scanned
    ]


# Networks in running order. Those of one step run side by side.
Steps = list[list[sequences.Network]]

_UNKNOWN_ORDER = "run in an order that their names do not give"


class NetworkGroup(NamedTuple):
    """A module, and the two or more networks in it."""

    module: ModuleNode
    networks: list[sequences.Network]


def _are_towers(networks: list[sequences.Network]) -> bool:
    """Returns whether each network reads an input of its own."""
    modalities = {module_tree.get_modality(network.name) for network in networks} - {None}
    if len(modalities) == len(networks):
        return True
    if all(naming.has_word(network.name, naming.TOWER) for network in networks):
        return True
    return all(any(map(module_tree.reads_image, network.stems)) for network in networks)


def _continues_network(second: sequences.Network, first: sequences.Network) -> bool:
    for early, late in naming.SEQUELS:
        if not naming.has_word(second.name, late) or naming.has_word(first.name, late):
            continue
        if early is None:
            return True
        # Convolutions come before dense layers only if they read the input.
        if naming.has_word(first.name, early) and (
            early != naming.CONV or module_tree.reads_image(first.blocks[0])
        ):
            return True
    return False


@rule("lists of sublayers")
def match_lists_of_sublayers(network_group: NetworkGroup) -> Steps | None:
    """A list of attentions and an equally long list of MLPs contain the two halves of each
    block.
    """
    sibling_groups = [
        block_sequence.members
        for network in network_group.networks
        for block_sequence in network.sequences
    ]
    equally_long = len({len(sibling_group) for sibling_group in sibling_groups}) == 1
    if equally_long and all(
        naming.has_word(module_tree.get_group_name(sibling_group), naming.SUBLAYER)
        for sibling_group in sibling_groups
    ):
        return [network_group.networks]
    return None


@rule("two parts of one network")
def match_consecutive_subnetworks(network_group: NetworkGroup) -> Steps | None:
    """Some pairs have a usual order, such as dense layers before experts, or space before time."""
    if len(network_group.networks) != 2:
        return None
    for first, second in itertools.permutations(network_group.networks):
        if _continues_network(second, first):
            return [[first], [second]]
    return None


@rule("prefix and suffix")
def match_prefix_and_suffix(network_group: NetworkGroup) -> Steps | None:
    """Layers that do not fit into a scan run before or after it, as their names or numbers
    indicate.
    """
    networks = network_group.networks
    by_side = {
        naming.has_word(n.name, naming.SUFFIX) - naming.has_word(n.name, naming.PREFIX): n
        for n in networks
    }
    if len(by_side) < len(networks) or not all(module_tree.is_blocks(n.name) for n in networks):
        return None
    return [[by_side[side]] for side in sorted(by_side)]


@rule("convolutional U-Net")
def match_convolutional_u_net(network_group: NetworkGroup) -> Steps | None:
    """Convolutions and the deconvolutions that mirror them enclose the remaining network."""
    by_side = {
        naming.has_word(n.name, naming.DECONV) - naming.has_word(n.name, naming.CONV): n
        for n in network_group.networks
    }
    if len(by_side) < len(network_group.networks) or not {-1, 1} <= by_side.keys():
        return None
    are_mirrored = len(by_side[-1].blocks) == len(by_side[1].blocks)
    return [[by_side[side]] for side in sorted(by_side)] if are_mirrored else None


@rule("towers")
def match_towers(network_group: NetworkGroup) -> rule_engine.Answer[Steps]:
    """Encoders of separate inputs run side by side, so each decays from its own top."""
    module, networks = network_group
    roles = {network.role for network in networks} - {None}
    if len(roles) > 1 or not _are_towers(networks):
        return None
    one_reads_another = any(
        p.has_word(naming.FUSION) for node in module.walk() for p in node.submodules
    )
    if one_reads_another:
        return Ambiguity(_UNKNOWN_ORDER)
    return [networks]


@rule("networks by role")
def match_networks_by_role(network_group: NetworkGroup) -> rule_engine.Answer[Steps]:
    """Data flows from each input's reader through backbone, encoder and connector to a decoder."""
    by_role = collections.defaultdict(list)
    for network in network_group.networks:
        if network.role is None:
            # Plain 'layers' read the readers and backbones, and feed a decoder, like an encoder.
            is_body = module_tree.is_blocks(network.name) or naming.has_only_words(
                network.name, naming.BODY
            )
            if not is_body or sequences.is_contrastive(network_group.module):
                return Ambiguity(_UNKNOWN_ORDER)
        by_role[network.role or module_tree.NetworkRole.ENCODER].append(network)
    for role, networks in by_role.items():
        if len(networks) > 1 and not (
            role is module_tree.NetworkRole.READER and _are_towers(networks)
        ):
            return Ambiguity(_UNKNOWN_ORDER)
    return [by_role[role] for role in sorted(by_role)]


ORDER_RULES: tuple[rule_engine.Rule[NetworkGroup, Steps], ...] = (
    match_lists_of_sublayers,
    match_consecutive_subnetworks,
    match_prefix_and_suffix,
    match_convolutional_u_net,
    match_towers,
    match_networks_by_role,
)


def _count_skipped_layers(block: ModuleNode) -> int:
    """Returns how many numbers a block of adapters skips, since its preceding sibling or since
    0.
    """
    if not block.is_adapters or len(module_tree.parse_numbers(block.name)) != 1:
        return 0
    (block_number,) = module_tree.parse_numbers(block.name)
    lower = [
        n
        for sibling in block.sibling_group
        for n in module_tree.parse_numbers(sibling.name)
        if n < block_number
    ]
    return block_number - max(lower, default=-1) - 1


def number_in_order(block_sequences: Sequence[sequences.BlockSequence]) -> sequences.Blocks:
    for block_sequence in block_sequences:
        for block in block_sequence.blocks:
            block.depth += _count_skipped_layers(block)
    return sequences.number_blocks(
        [[block]] for block_sequence in block_sequences for block in block_sequence.blocks
    )


def arrange_sequences(
    module: ModuleNode, block_sequences: Sequence[sequences.BlockSequence]
) -> sequences.Blocks:
    """Numbers the blocks of `block_sequences` in `module`.

    Sequences of unknown order are flagged as ambiguous.
    """
    if len(block_sequences) < 2:
        return number_in_order(block_sequences)
    networks = sequences.find_networks(module, block_sequences)
    result = RuleResult([networks])
    if len(networks) > 1:
        result = rule_engine.apply_rules(ORDER_RULES, NetworkGroup(module, networks)) or result
    for block_sequence in block_sequences:
        block_sequence.ambiguity = result.ambiguity or block_sequence.ambiguity
        block_sequence.reasons += result.reasons
    steps = result.value or [networks]
    return sequences.number_blocks(
        [arrange_sequences(network.node, network.sequences) for network in step] for step in steps
    )
