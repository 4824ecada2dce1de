"""Rules for modules in a model of several networks: connectors, further inputs, and each network's
stem and head.
"""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from optax_discriminative._depth import module_tree, rule_engine, sequences, stem_head_rules
from optax_discriminative._depth.module_tree import Boundary, ModuleNode
from optax_discriminative._depth.placement_rules import ModuleContext
from optax_discriminative._depth.rule_engine import Ambiguity, RuleResult, rule
from optax_discriminative._tree import naming


class Junction(NamedTuple):
    """A module, the roles of the networks that could feed a connector, and the other networks."""

    module: ModuleNode
    sources: set[module_tree.NetworkRole]
    targets: list[sequences.Network]
    has_several_networks: bool

    @property
    def follows_readers_only(self) -> bool:
        return self.sources == {module_tree.NetworkRole.READER}

    @property
    def is_named_as_connector(self) -> bool:
        return module_tree.get_network_role(self.module.name) is module_tree.NetworkRole.CONNECTOR


@rule("queries of a decoder")
def match_queries_of_decoder(junction: Junction) -> int | None:
    """Learned queries are the input of a decoder, not of the encoder before it."""
    module = junction.module
    decoders = sequences.merge_blocks(
        network.blocks for network in junction.targets if network.role
    )
    are_queries = module.boundary is Boundary.STEM and module.has_word(naming.QUERY)
    if are_queries and decoders and junction.has_several_networks:
        return sequences.get_depth_before(decoders)
    return None


@rule("connector to nothing")
def match_connector_to_nothing(junction: Junction) -> int | None:
    """A projector with no network after it is the head."""
    if junction.is_named_as_connector and junction.sources and not junction.targets:
        return sequences.get_depth_after(junction.module.enclosing_module.blocks)
    return None


@rule("projection for the language model")
def match_projection_for_language_model(junction: Junction) -> int | None:
    """A 'language_projection' feeds the last network, past any resampler before it."""
    module = junction.module
    is_named_so = module.has_word(naming.PROJECTION) and module.has_word(naming.LANGUAGE)
    if is_named_so and junction.follows_readers_only and junction.targets:
        return max(sequences.get_depth_before(network.blocks) for network in junction.targets)
    return None


@rule("connector between networks")
def match_connector_between_networks(junction: Junction) -> int | None:
    """A projector or connector joins the first block of the network that it feeds."""
    module = junction.module
    if not junction.sources or len(junction.targets) != 1:
        return None
    # As 'vision_projection' is, between a vision encoder and a language model.
    is_named_for_a_reader = module_tree.get_modality(module.name) not in (None, naming.TEXT)
    connects_reader = is_named_for_a_reader and junction.follows_readers_only
    if not (junction.is_named_as_connector or connects_reader):
        return None
    fed = junction.targets[0].blocks
    is_stem_layer = module.boundary is Boundary.STEM and not naming.is_norm(module.name)
    may_be_the_readers_stem = is_stem_layer and not module_tree.shares_width(module, fed[0])
    return None if may_be_the_readers_stem else sequences.get_depth_before(fed)


CONNECTOR_RULES: tuple[rule_engine.Rule[Junction, int], ...] = (
    match_queries_of_decoder,
    match_connector_to_nothing,
    match_projection_for_language_model,
    match_connector_between_networks,
)


def apply_connector_rules(module_context: ModuleContext) -> RuleResult[int] | None:
    module, networks = module_context.module, module_context.networks
    if module.has_word(naming.HEAD) or module_tree.reads_image(module):
        return None
    sources = {
        network.role
        for network in networks
        if network.role and network.role < module_tree.NetworkRole.CONNECTOR
    }
    targets = [network for network in networks if network.role not in sources]
    return rule_engine.apply_rules(
        CONNECTOR_RULES, Junction(module, sources, targets, len(networks) > 1)
    )


@rule("connector by its widths")
def match_connector_by_widths(module_context: ModuleContext) -> int | None:
    """A layer at the edge of its network that has a neighbouring network's width connects them."""
    kernels = module_tree.list_kernels(module_context.module)
    firsts = [network.blocks[0] for network in module_context.owners]
    lasts = [network.blocks[-1] for network in module_context.owners]
    every_block = module_context.module.root.blocks
    depths = set()
    for earlier, later in [
        *itertools.product(lasts, every_block),
        *itertools.product(every_block, firsts),
    ]:
        are_neighbours = (
            sequences.get_depth_after([earlier]) == later.depth and not later.follows_no_block
        )
        if not (kernels and are_neighbours):
            continue
        only_earlier = module_tree.get_stream_widths(earlier) - module_tree.get_stream_widths(later)
        only_later = module_tree.get_stream_widths(later) - module_tree.get_stream_widths(earlier)
        # It must show the width of whichever of the two is not its own network's.
        reads = later not in firsts or any(k.fan_in in only_earlier for k in kernels)
        writes = earlier not in lasts or any(k.fan_out in only_later for k in kernels)
        if reads and writes:
            depths.add(later.depth)
    return depths.pop() if len(depths) == 1 else None


def _find_sequence_of_width(
    module_context: ModuleContext, module: ModuleNode
) -> sequences.BlockSequence | None:
    """Returns the sequence whose blocks have the width that a layer writes, if there is exactly
    one.
    """
    kernel = module_tree.get_single_kernel(module)
    block_sequences = [
        block_sequence
        for network in module_context.networks
        for block_sequence in network.sequences
    ]
    fed = [
        block_sequence
        for block_sequence in block_sequences
        if kernel and kernel.fan_out in module_tree.get_widths(block_sequence.blocks[0])
    ]
    return fed[0] if len(fed) == 1 else None


def _find_projection_target(
    module_context: ModuleContext, module: ModuleNode
) -> sequences.BlockSequence | None:
    is_of_an_input = module.has_word(naming.INPUT) or naming.has_only_words(
        module.name, naming.OBSERVED | naming.PROJECTION
    )
    kernel, block_sequence = (
        module_tree.get_single_kernel(module),
        _find_sequence_of_width(module_context, module),
    )
    if not (kernel and block_sequence and is_of_an_input and module.has_word(naming.PROJECTION)):
        return None
    # A layer that reads the blocks' own width may as well begin a head.
    return (
        None
        if kernel.fan_in
        in module_tree.get_stream_widths(block_sequence.blocks[-1]) | {kernel.fan_out}
        else block_sequence
    )


@rule("projection of an input")
def match_projection_of_input(module_context: ModuleContext) -> int | None:
    """What is named as an input's projection feeds the blocks that have its width."""
    block_sequence = _find_projection_target(module_context, module_context.module)
    return sequences.get_depth_before(block_sequence.blocks) if block_sequence else None


@rule("time embedding")
def match_time_embedding(module_context: ModuleContext) -> int | None:
    """An MLP that is named for the time of a diffusion or a flow feeds the blocks of its width."""
    module = module_context.module
    is_named_so = module.has_word(naming.TIME) and module.has_word(naming.EMBEDDING | {"mlp"})
    block_sequence = _find_sequence_of_width(module_context, module) if is_named_so else None
    return sequences.get_depth_before(block_sequence.blocks) if block_sequence else None


@rule("projection back to an input")
def match_projection_back_to_input(module_context: ModuleContext) -> int | None:
    """An output projection that mirrors an input's projection follows the blocks that it feeds."""
    module, kernel = (
        module_context.module,
        module_tree.get_single_kernel(module_context.module),
    )
    if not (kernel and module.has_word(naming.OUTPUT) and module.has_word(naming.PROJECTION)):
        return None
    for sibling in module.siblings:
        block_sequence, other = (
            _find_projection_target(module_context, sibling),
            module_tree.get_single_kernel(sibling),
        )
        if (
            block_sequence
            and other
            and (other.fan_in, other.fan_out) == (kernel.fan_out, kernel.fan_in)
        ):
            return sequences.get_depth_after(block_sequence.blocks)
    return None


OTHER_INPUT_RULES: tuple[rule_engine.Rule[ModuleContext, int], ...] = (
    match_projection_of_input,
    match_time_embedding,
    match_projection_back_to_input,
)


class BoundaryContext(NamedTuple):
    """A module's context, and whether it is a stem or a head, which may be ambiguous."""

    module_context: ModuleContext
    boundary: RuleResult[Boundary]

    def make_result(self, depth: int) -> RuleResult[int]:
        """Returns `depth`, with the rule that found the boundary."""
        return RuleResult(depth, self.boundary.reasons)


def _produces_output(module: ModuleNode, networks: list[sequences.Network]) -> bool:
    """Returns whether a head gives the model's output, and so precedes no network."""
    if module.has_word(naming.HEAD) or module.name in naming.HEAD_NAMES:
        return True
    if kernel := module_tree.get_single_kernel(module):
        last = sequences.merge_blocks(network.blocks for network in networks)[-1]
        could_feed_one = any(
            kernel.fan_out in module_tree.get_stream_widths(n.blocks[0]) for n in networks
        )
        return kernel.fan_in in module_tree.get_widths(last) and not could_feed_one
    if not module.has_word(naming.OUTPUT):
        return False
    # 'norm_out' has the depth of 'conv_out'.
    layers = [
        node
        for node in module.siblings
        if node.has_word(naming.OUTPUT) and module_tree.get_single_kernel(node)
    ]
    return any(_produces_output(layer, networks) for layer in layers)


def _belongs_to_towers(module_context: ModuleContext) -> bool:
    if module_context.owners_are_towers:
        return True
    is_one_of_several = len(module_context.owners) == 1 < len(module_context.networks)
    return is_one_of_several and module_tree.get_modality(module_context.owners[0].name) is not None


def _reads_the_input_of_all(module_context: ModuleContext) -> bool:
    """Returns whether a stem that several networks own runs before all of them."""
    module = module_context.module
    if module_context.owners_are_towers:
        start_level = all(
            sequences.get_depth_before(n.blocks)
            == sequences.get_depth_before(module_context.blocks)
            for n in module_context.owners
        )
        if not start_level:
            return False
    if module_tree.reads_image(module):
        return True
    # A backbone reads the image by itself, so a sibling table may be for what comes later.
    if any(network.role is module_tree.NetworkRole.BACKBONE for network in module_context.owners):
        return False
    is_table = module.has_word(naming.LOOKUP) and not module_tree.get_single_kernel(module)
    return is_table or module.has_word(naming.STEM)


@rule("pooler after a shared encoder")
def match_pooler_after_shared_encoder(boundary_context: BoundaryContext) -> int | None:
    """A pooled vector feeds no further encoder, so a pooler follows the last one of its width."""
    module_context = boundary_context.module_context
    if not module_context.module.has_word(naming.POOLER):
        return None
    later = sequences.merge_blocks(
        network.blocks
        for network in module_context.networks
        if network.role is module_tree.NetworkRole.ENCODER
        and network.blocks[0].depth > module_context.last.depth
        and module_tree.has_stream_width(module_context.module, network.blocks[-1])
    )
    return sequences.get_depth_after(later) if later else None


@rule("head")
def match_head(boundary_context: BoundaryContext) -> RuleResult[int] | None:
    """A head follows the last block of its network."""
    module_context = boundary_context.module_context
    if boundary_context.boundary.value is not Boundary.HEAD:
        return None
    if (
        module_context.has_one_owner
        or module_context.owners_are_towers
        or _produces_output(module_context.module, module_context.owners)
    ):
        return boundary_context.make_result(sequences.get_depth_after(module_context.blocks))
    return None


@rule("projection of a tower")
def match_projection_of_tower(boundary_context: BoundaryContext) -> int | None:
    """A tower that has a stem of its own ends in its projection into the shared space."""
    module_context = boundary_context.module_context
    is_projection = (
        module_context.module.has_word(naming.PROJECTION)
        and boundary_context.boundary.value is not Boundary.STEM
    )
    if is_projection and module_context.owners_have_stems and _belongs_to_towers(module_context):
        return sequences.get_depth_after(module_context.blocks)
    return None


@rule("scalar of a contrastive loss")
def match_scalar_of_contrastive_loss(boundary_context: BoundaryContext) -> int | None:
    """The temperature and the bias of a contrastive loss act on the towers' outputs."""
    module_context = boundary_context.module_context
    if module_tree.is_loss_scalar(module_context.module.name) and _belongs_to_towers(
        module_context
    ):
        return sequences.get_depth_after(module_context.blocks)
    return None


@rule("second stem of a network")
def match_second_stem_of_network(boundary_context: BoundaryContext) -> Ambiguity | None:
    """Next to a network that has a stem, a norm may be its last, and a table must feed it."""
    module_context, module = (
        boundary_context.module_context,
        boundary_context.module_context.module,
    )
    if boundary_context.boundary.value is not Boundary.STEM or not module_context.owners_have_stems:
        return None
    if naming.is_norm(module.name):
        if module_tree.shares_width(module, module_context.last):
            return Ambiguity("The network has a stem of its own, so this norm may follow it.")
        return None
    network_stems = [
        stem
        for stem in module_context.owners[0].stems
        if module_tree.shares_width(stem, module_context.first)
    ]
    if module.has_word(naming.TABLE) and not any(
        module_tree.shares_width(module, x) for x in [module_context.first, *network_stems]
    ):
        return Ambiguity(
            "It is a table that matches neither the network's stem nor its first block."
        )
    return None


@rule("stem")
def match_stem(boundary_context: BoundaryContext) -> RuleResult[int] | None:
    """A stem precedes the first block of its network."""
    module_context = boundary_context.module_context
    if boundary_context.boundary.value is Boundary.STEM and (
        module_context.has_one_owner or _reads_the_input_of_all(module_context)
    ):
        return boundary_context.make_result(sequences.get_depth_before(module_context.blocks))
    return None


@rule("stem or head of an unknown network")
def match_stem_or_head_of_unknown_network(
    boundary_context: BoundaryContext,
) -> rule_engine.Answer[int]:
    """One network's head, or the next one's stem, is in the middle of the model."""
    if boundary_context.boundary.value is None:
        return RuleResult(
            None, boundary_context.boundary.reasons, boundary_context.boundary.ambiguity
        )
    return Ambiguity(
        f"It is a {boundary_context.boundary.value.value}, but the tree does not show of which "
        "network."
    )


STEM_AND_HEAD_RULES: tuple[rule_engine.Rule[BoundaryContext, int], ...] = (
    match_pooler_after_shared_encoder,
    match_head,
    match_projection_of_tower,
    match_scalar_of_contrastive_loss,
    match_second_stem_of_network,
    match_stem,
    match_stem_or_head_of_unknown_network,
)


def apply_stem_and_head_rules(module_context: ModuleContext) -> RuleResult[int] | None:
    boundary = stem_head_rules.find_boundary(
        module_context.module, module_context.first, module_context.last
    ) or RuleResult(None)
    return rule_engine.apply_rules(STEM_AND_HEAD_RULES, BoundaryContext(module_context, boundary))


class TowerlessModule(NamedTuple):
    """A module in no tower, the depth of each tower's stem, and that of their heads."""

    module: ModuleNode
    bottoms: Mapping[ModuleNode, int]
    top: int


@rule("head of the towers")
def match_head_of_towers(towerless: TowerlessModule) -> int | None:
    """Heads, projections and the temperature of the loss follow all towers."""
    module = towerless.module
    is_projection = module.has_word(naming.PROJECTION) and module.boundary is None
    if module.boundary is Boundary.HEAD or is_projection or module_tree.is_loss_scalar(module.name):
        return towerless.top
    return None


@rule("stem of a tower")
def match_stem_of_tower(towerless: TowerlessModule) -> rule_engine.Answer[int]:
    """A stem precedes the tower of its input modality, or all towers if they are equally deep."""
    module = towerless.module
    if module.boundary is not Boundary.STEM or module.has_word(naming.PROJECTION):
        return None
    input_modality = module_tree.get_modality(module.name)
    bottoms = {
        bottom
        for tower, bottom in towerless.bottoms.items()
        if input_modality is None
        or input_modality in map(module_tree.get_modality, tower.leaves[0].path)
    }
    if len(bottoms) != 1:
        return Ambiguity("It is a stem, but the tree does not show of which tower.")
    return bottoms.pop()


TOWERLESS_RULES: tuple[rule_engine.Rule[TowerlessModule, int], ...] = (
    match_head_of_towers,
    match_stem_of_tower,
)
