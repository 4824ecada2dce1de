"""Rules for a module outside the blocks that is numbered like them, or is a sampler or a class
token.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from optax_discriminative._depth import module_tree, rule_engine, sequences, stem_head_rules
from optax_discriminative._depth.module_tree import Boundary, ModuleNode
from optax_discriminative._depth.rule_engine import Ambiguity, RuleResult, rule
from optax_discriminative._tree import naming


def _is_named_after(
    module: ModuleNode, network: sequences.Network, networks: list[sequences.Network]
) -> bool:
    if network_modality := module_tree.get_modality(network.name):
        return module_tree.get_modality(module.name) is network_modality
    has_its_role = (
        network.role in module_tree.CODERS
        and module_tree.get_network_role(module.name) is network.role
    )
    if has_its_role and not naming.has_word(network.name, naming.LANGUAGE):
        return True
    if module_tree.is_blocks(network.name):
        return False
    shared = set(naming.split_words(module.name)) & module_tree.get_specific_words(network.name)
    in_every_name = {
        word for word in shared if all(word in naming.split_words(n.name) for n in networks)
    }
    return bool(shared - in_every_name - naming.AFTER - naming.EMBEDDING)


@dataclasses.dataclass(frozen=True)
class ModuleContext:
    """A module, and the networks in its smallest enclosing module that contains blocks."""

    module: ModuleNode
    networks: list[sequences.Network]

    @functools.cached_property
    def owners(self) -> list[sequences.Network]:
        """The networks that it is named after, or with no role, or the one it feeds, or all."""
        module, networks = self.module, self.networks
        if named_networks := [n for n in networks if _is_named_after(module, n, networks)]:
            return named_networks
        without_a_role = [network for network in networks if network.role is None]
        if without_a_role and not module.has_word(naming.HEAD):
            return without_a_role
        if stem_head_rules.get_named_boundary(
            module
        ) is Boundary.STEM and not module_tree.reads_image(module):
            fed = [n for n in networks if module_tree.has_stream_width(module, n.blocks[0])]
            if len(fed) == 1:
                return fed
        return networks

    @functools.cached_property
    def blocks(self) -> sequences.Blocks:
        """The owners' blocks."""
        return (
            sequences.merge_blocks(network.blocks for network in self.owners)
            or self.module.enclosing_module.blocks
        )

    @property
    def first(self) -> ModuleNode:
        return self.blocks[0]

    @property
    def last(self) -> ModuleNode:
        return max(self.blocks, key=lambda block: block.depth)

    @property
    def has_one_owner(self) -> bool:
        """Whether it belongs to one network.

        Sequences that no dedicated module wraps form one network.
        """

        def is_subnetwork(network: sequences.Network) -> bool:
            is_bare = module_tree.is_blocks(network.name) and network.role is None
            return is_bare or naming.has_word(network.name, naming.LATER | naming.MIXTURE)

        return len(self.owners) == 1 or all(map(is_subnetwork, self.owners))

    @property
    def owners_are_towers(self) -> bool:
        if self.has_one_owner:
            return False
        return all(
            sequences.get_depth_after(network.blocks) == sequences.get_depth_after(self.blocks)
            for network in self.owners
        )

    @property
    def owners_have_stems(self) -> bool:
        return bool(self.owners) and all(network.stems for network in self.owners)


def _get_sibling_index(module: ModuleNode) -> int:
    return module.sibling_group.index(module)


def _get_first_blocks(members: module_tree.SiblingGroup) -> sequences.Blocks:
    return next((member.blocks for member in members if member.blocks), [])


def _get_blocks_before(module: ModuleNode) -> sequences.Blocks:
    return _get_first_blocks(module.sibling_group[_get_sibling_index(module) :: -1])


def _get_blocks_after(module: ModuleNode) -> sequences.Blocks:
    return _get_first_blocks(module.sibling_group[_get_sibling_index(module) :])


@rule("bias after its kernel")
def match_bias_after_kernel(module_context: ModuleContext) -> int | None:
    """In a bare list of arrays, a vector belongs to the layer before it."""
    earlier = _get_blocks_before(module_context.module)
    if (
        earlier
        and not earlier[-1].is_composite
        and not module_tree.has_matrix(module_context.module)
    ):
        return earlier[-1].depth
    return None


@rule("numbered among the blocks")
def match_numbered_among_blocks(module_context: ModuleContext) -> int | None:
    """A single layer in a sequence of blocks joins the next block, or follows the last."""
    if later := _get_blocks_after(module_context.module):
        return sequences.get_depth_before(later)
    if earlier := _get_blocks_before(module_context.module):
        return sequences.get_depth_after(earlier)
    return None


IN_SEQUENCE_RULES: tuple[rule_engine.Rule[ModuleContext, int], ...] = (
    match_bias_after_kernel,
    match_numbered_among_blocks,
)


class _Pairing(NamedTuple):
    """The members of a sequence, paired with a sibling group that has as many members, or one
    fewer.
    """

    members: module_tree.SiblingGroup
    are_blocks: bool
    is_one_short: bool


def _iter_pairings(module_context: ModuleContext) -> Iterator[_Pairing]:
    module = module_context.module
    is_sibling_of_sequences = module.name.isdigit() or module.parent is module.enclosing_module
    if len(module.sibling_group) < 2 or not is_sibling_of_sequences:
        return
    for network in module_context.networks:
        for block_sequence in network.sequences:
            members = [member for member in block_sequence.members if member.blocks]
            missing_count = len(members) - len(module.sibling_group)
            if missing_count in (0, 1) and module.enclosing_module in members[0].ancestors[1:3]:
                yield _Pairing(members, members == block_sequence.blocks, missing_count == 1)


def _find_paired_stages(module_context: ModuleContext) -> list[module_tree.SiblingGroup]:
    """Returns the sequences of stages that have exactly as many members as the module's sibling
    group.
    """
    return [
        p.members for p in _iter_pairings(module_context) if not p.are_blocks and not p.is_one_short
    ]


def _could_normalize(module: ModuleNode, member: ModuleNode) -> bool:
    return not module_tree.has_matrix(module) and module_tree.shares_width(
        module, member.blocks[-1]
    )


@rule("attention for each block")
def match_attention_for_each_block(module_context: ModuleContext) -> int | None:
    """An attention that has the number of a block is part of that block."""
    module = module_context.module
    if not naming.has_word(module_tree.get_group_name(module.sibling_group), naming.ATTENTION):
        return None
    for pairing in _iter_pairings(module_context):
        block = pairing.members[_get_sibling_index(module)]
        if pairing.are_blocks and module_tree.parse_numbers(
            module.name
        ) == module_tree.parse_numbers(block.name):
            return block.depth
    return None


@rule("norm for each block")
def match_norm_for_each_block(module_context: ModuleContext) -> int | None:
    """In a list with a norm for each block, the n-th norm is part of the n-th block."""
    module = module_context.module
    for pairing in _iter_pairings(module_context):
        block = pairing.members[_get_sibling_index(module)]
        # Next to two complete blocks, two norms may as well be those of the stem and the head.
        is_no_coincidence = not pairing.is_one_short and len(module.sibling_group) > 2
        is_unambiguous = is_no_coincidence or not block.is_composite
        if pairing.are_blocks and is_unambiguous and _could_normalize(module, block):
            return block.depth
    return None


@rule("downsampler for each stage")
def match_downsampler_for_each_stage(module_context: ModuleContext) -> int | None:
    """Each of a list of downsamplers feeds a stage. If the list is one short, not the first."""
    for pairing in _iter_pairings(module_context):
        if not pairing.are_blocks and sequences.are_downsamplers(
            module_context.module.sibling_group
        ):
            fed = pairing.members[1:] if pairing.is_one_short else pairing.members
            return sequences.get_depth_before(fed[_get_sibling_index(module_context.module)].blocks)
    return None


@rule("embedding for each stage")
def match_embedding_for_each_stage(module_context: ModuleContext) -> int | None:
    """In a pyramid, each stage begins with a patch embedding that writes that stage's width."""
    sibling_group = module_context.module.sibling_group
    for stages in _find_paired_stages(module_context):
        only_first_reads_image = module_tree.reads_image(
            sibling_group[0]
        ) and not module_tree.reads_image(sibling_group[1])
        embeds = (
            naming.has_word(module_tree.get_group_name(sibling_group), naming.EMBEDDING)
            or only_first_reads_image
        )
        # The layers of a stem may happen to be as many as the stages, but have other widths.
        first_blocks = [stage.blocks[0] for stage in stages]
        if embeds and all(map(module_tree.has_stream_width, sibling_group, first_blocks)):
            return sequences.get_depth_before(
                stages[_get_sibling_index(module_context.module)].blocks
            )
    return None


@rule("norm for each stage")
def match_norm_for_each_stage(module_context: ModuleContext) -> int | None:
    """Norms that have the widths of the stages, one each, follow their stages."""
    module = module_context.module
    if not naming.is_norm(module_tree.get_group_name(module.sibling_group)):
        return None
    for stages in _find_paired_stages(module_context):
        stage = stages[_get_sibling_index(module)]
        last_blocks = [other_stage.blocks[-1] for other_stage in stages]
        all_match = all(map(module_tree.has_stream_width, module.sibling_group, last_blocks))
        if all_match and _could_normalize(module, stage):
            return sequences.get_depth_after(stage.blocks)
    return None


PARALLEL_LIST_RULES: tuple[rule_engine.Rule[ModuleContext, int], ...] = (
    match_attention_for_each_block,
    match_norm_for_each_block,
    match_downsampler_for_each_stage,
    match_embedding_for_each_stage,
    match_norm_for_each_stage,
)


_AMBIGUOUS_SAMPLER = Ambiguity("Its widths do not show whether it begins or ends its stage.")


class Sampler(NamedTuple):
    """A sampler, all stages, and those that have a sampler of its name."""

    module: ModuleNode
    stages: module_tree.SiblingGroup
    stages_with_one: module_tree.SiblingGroup


@rule("sampler missing from the first stage")
def match_sampler_missing_from_first_stage(sampler: Sampler) -> rule_engine.Answer[int]:
    """There is one sampler between each two stages.

    If the first has none, each begins its stage.
    """
    if sampler.stages_with_one != sampler.stages[1:]:
        return None
    blocks = sampler.module.enclosing_module.blocks
    return (
        sequences.get_depth_before(blocks)
        if module_tree.shares_width(sampler.module, blocks[0])
        else _AMBIGUOUS_SAMPLER
    )


@rule("sampler missing from the last stage")
def match_sampler_missing_from_last_stage(sampler: Sampler) -> int | None:
    """There is one sampler between each two stages. If the last has none, each ends its stage."""
    if sampler.stages_with_one != sampler.stages[:-1]:
        return None
    return sequences.get_depth_after(sampler.module.enclosing_module.blocks)


@rule("sampler of an encoder or decoder")
def match_sampler_of_encoder_or_decoder(sampler: Sampler) -> int | None:
    """In a U-Net's encoder and decoder, each stage ends in its sampler."""
    if (
        module_tree.get_network_role(module_tree.get_group_name(sampler.stages))
        not in module_tree.CODERS
    ):
        return None
    return sequences.get_depth_after(sampler.module.enclosing_module.blocks)


@rule("sampler that reads the stage before")
def match_sampler_that_reads_stage_before(sampler: Sampler) -> rule_engine.Answer[int]:
    """A sampler with a width of the stage before, and none of the next, begins its stage."""
    module, _, stages = sampler
    blocks = module.enclosing_module.blocks
    module_tree.require_shapes(module, blocks[0])
    # Among all widths, those of a stage's MLPs may be mistaken for a neighbouring stage's.
    for measure in (module_tree.get_widths, module_tree.get_stream_widths):
        stage_widths = {stage: measure(stage.blocks[0]) for stage in stages}
        foreign = {
            s: module_tree.get_widths(s.children[module.name]) - stage_widths[s] for s in stages
        }
        neighbours = list(itertools.pairwise(stages))
        may_write_the_next = any(
            foreign[earlier] & stage_widths[later] for earlier, later in neighbours
        )
        if may_write_the_next:
            continue
        reads_the_previous = any(
            foreign[later] & stage_widths[earlier] for earlier, later in neighbours
        )
        return sequences.get_depth_before(blocks) if reads_the_previous else _AMBIGUOUS_SAMPLER
    return _AMBIGUOUS_SAMPLER


SAMPLER_RULES: tuple[rule_engine.Rule[Sampler, int], ...] = (
    match_sampler_missing_from_first_stage,
    match_sampler_missing_from_last_stage,
    match_sampler_of_encoder_or_decoder,
    match_sampler_that_reads_stage_before,
)


def apply_sampler_rules(module_context: ModuleContext) -> RuleResult[int] | None:
    module = module_context.module
    stages = [stage for stage in module.enclosing_module.sibling_group if stage.blocks]
    if len(stages) < 2 or not module.has_word(naming.DOWNSAMPLER | naming.POOL):
        return None
    stages_with_one = [stage for stage in stages if module.name in stage.children]
    return rule_engine.apply_rules(SAMPLER_RULES, Sampler(module, stages, stages_with_one))


def _is_class_token(module: ModuleNode) -> bool:
    return module.is_leaf and module.has_word(naming.CLASS)


def _has_positions_for_patches_only(table: ModuleNode) -> bool:
    """Returns whether a table of shape (1, positions, width) covers a square grid and nothing
    more.
    """
    shape = table.shape or ()
    if not naming.is_position_table(table.name) or len(shape) != 3:
        return False
    return math.isqrt(shape[1]) ** 2 == shape[1]


@rule("class token without a position")
def match_class_token_without_position(module_context: ModuleContext) -> int | None:
    """A class token that has no position embedding joins where the type of block changes."""
    if not _is_class_token(module_context.module) or len(module_context.networks) != 1:
        return None
    if not any(map(_has_positions_for_patches_only, module_context.module.siblings)):
        return None
    neighbours = itertools.pairwise(module_context.networks[0].blocks)
    changes = [
        later
        for earlier, later in neighbours
        if module_tree.get_structure(earlier) != module_tree.get_structure(later)
    ]
    return sequences.get_depth_before(changes) if len(changes) == 1 else None


@rule("class token with dedicated blocks")
def match_class_token_with_dedicated_blocks(module_context: ModuleContext) -> int | None:
    """A class token joins the blocks that are named for it, such as 'blocks_token_only'."""
    if not _is_class_token(module_context.module):
        return None
    named_for_it = [
        network
        for network in module_context.networks
        if naming.has_word(network.name, naming.LATER)
    ]
    return sequences.get_depth_before(named_for_it[0].blocks) if len(named_for_it) == 1 else None


TOKEN_RULES: tuple[rule_engine.Rule[ModuleContext, int], ...] = (
    match_class_token_without_position,
    match_class_token_with_dedicated_blocks,
)
