"""Rules that decide whether a module outside the blocks is a stem or a head."""

import dataclasses
import functools
from collections.abc import Callable

from optax_discriminative._depth import module_tree, rule_engine
from optax_discriminative._depth.module_tree import Boundary, ModuleNode
from optax_discriminative._depth.rule_engine import Ambiguity, RuleResult, rule
from optax_discriminative._tree import naming, roles


@dataclasses.dataclass(frozen=True)
class BoundaryCandidate:
    """A module outside the blocks of its network.

    Attributes:
        module: The module.
        first: The network's first block.
        last: Its last block.
        get_sibling_boundary: Returns whether a sibling is a stem or a head, if that is known.
    """

    module: ModuleNode
    first: ModuleNode
    last: ModuleNode
    get_sibling_boundary: Callable[[ModuleNode], Boundary | None]

    @functools.cached_property
    def siblings(self) -> list[ModuleNode]:
        """The sibling modules, except those that are or contain the blocks."""
        taken = {
            module_tree.mask_numbers(node.name)
            for node in self.first.ancestors + self.last.ancestors
        }
        return [
            node
            for node in self.module.siblings
            if module_tree.mask_numbers(node.name) not in taken
        ]

    @property
    def is_norm(self) -> bool:
        return naming.is_norm(self.module.name) and not module_tree.has_matrix(self.module)

    @property
    def matches_only_last_block(self) -> bool:
        return module_tree.shares_width(self.module, self.last) and not module_tree.shares_width(
            self.module, self.first
        )


def _is_table(module: ModuleNode) -> bool:
    return [leaf.name for leaf in module.leaves] == ["embedding"]


@rule("tied table")
def match_tied_table(module: ModuleNode) -> Boundary | None:
    """In a model with no other stem, a table that is named as the head is also the input."""
    if not _is_table(module) or module.boundary is not Boundary.HEAD:
        return None
    others = (node for node in module.root.walk() if node not in module.leaves)
    return None if any(node.boundary is Boundary.STEM for node in others) else Boundary.STEM


@rule("named as a stem")
def match_named_as_stem(module: ModuleNode) -> Boundary | None:
    """Embeddings, tokens and what is called stem or input run before the blocks."""
    return Boundary.STEM if module.boundary is Boundary.STEM else None


@rule("named as a head")
def match_named_as_head(module: ModuleNode) -> Boundary | None:
    """Classifiers, poolers and what is called head, final or output run after the blocks."""
    return Boundary.HEAD if module.boundary is Boundary.HEAD else None


@rule("shared table")
def match_shared_table(module: ModuleNode) -> Boundary | None:
    """A table that is called 'shared' is the input embedding of an encoder and a decoder."""
    is_shared = module.name == "shared" or (
        _is_table(module) and naming.has_only_words(module.name, naming.SHARED)
    )
    return Boundary.STEM if is_shared else None


@rule("encoder without blocks")
def match_encoder_without_blocks(module: ModuleNode) -> Boundary | None:
    """An encoder with no blocks, such as a prompt encoder, prepares an input for those that do."""
    may_be_a_tower = module_tree.get_modality(module.name) is not None
    return (
        Boundary.STEM
        if module_tree.get_last_word(module.name) == "encoder" and not may_be_a_tower
        else None
    )


@rule("named by its submodules")
def match_named_by_submodules(module: ModuleNode) -> Boundary | None:
    """A module that contains only heads is a head, and one that contains only stems is a stem."""
    boundaries = {submodule.boundary for submodule in module.submodules}
    if len(boundaries) == 1 and all(
        naming.has_word(name, naming.HEAD | naming.STEM) for name in module.children
    ):
        return boundaries.pop()
    return None


NAME_RULES: tuple[rule_engine.Rule[ModuleNode, Boundary], ...] = (
    match_tied_table,
    match_named_as_stem,
    match_named_as_head,
    match_shared_table,
    match_encoder_without_blocks,
    match_named_by_submodules,
)


def get_named_boundary(module: ModuleNode) -> Boundary | None:
    return rule_engine.get_value(rule_engine.apply_rules(NAME_RULES, module))


def _find_sibling_convolutions(norm: BoundaryCandidate) -> list[ModuleNode]:
    return [node for node in norm.siblings if node.has_word(naming.CONV)]


def _find_layers_of_same_width(norm: BoundaryCandidate) -> list[ModuleNode]:
    norm_widths = module_tree.get_widths(norm.module)
    return [
        n
        for n in norm.siblings
        if any(k.fan_out in norm_widths for k in module_tree.list_kernels(n))
    ]


def _find_other_norms(norm: BoundaryCandidate) -> list[ModuleNode]:
    """Returns the sibling norms that could have the same function.

    A layer norm never has a batch norm's.
    """
    others = [node for node in norm.siblings if naming.is_norm(node.name)]
    if norm.module.has_word(naming.BATCH):
        return [node for node in others if node.has_word(naming.BATCH)]
    return others


def _get_common_boundary(layers: list[ModuleNode], norm: BoundaryCandidate) -> Boundary | Ambiguity:
    boundaries = {norm.get_sibling_boundary(layer) for layer in layers}
    boundary = boundaries.pop() if len(boundaries) == 1 else None
    return boundary or Ambiguity("It belongs to a layer whose depth is not known.")


def _is_convolution_without_bias(module: ModuleNode) -> bool:
    has_vector = any(x.rank == 1 or x.is_bias for x in module.parameters)
    return not has_vector and all(
        kernel.spatial_axes for kernel in module_tree.list_kernels(module)
    )


@rule("norm numbered like a convolution")
def match_norm_numbered_like_convolution(norm: BoundaryCandidate) -> rule_engine.Answer[Boundary]:
    """'bn1' normalizes 'conv1', so it has the same depth."""
    number = module_tree.parse_numbers(norm.module.name)
    is_numbered_automatically = "_" in norm.module.name  # 'BatchNorm_0' is unrelated to 'Conv_0'.
    if not number or is_numbered_automatically:
        return None
    convolutions = [
        node
        for node in _find_sibling_convolutions(norm)
        if module_tree.parse_numbers(node.name) == number
    ]
    return _get_common_boundary(convolutions, norm) if convolutions else None


@rule("norm after a convolution without bias")
def match_norm_after_convolution_without_bias(
    norm: BoundaryCandidate,
) -> rule_engine.Answer[Boundary]:
    """A convolution does without a bias when a norm follows it."""
    if _find_sibling_convolutions(norm) or not module_tree.is_plain_norm(norm.module.name):
        module_tree.require_shapes(norm.module, norm.last)  # From here on, its width decides.
    if _find_other_norms(norm):
        return None
    layers = _find_layers_of_same_width(norm)
    if not norm.module.has_word(naming.BATCH):
        # A head or a token needs the only layer norm as the final one.
        others = [
            n for n in norm.siblings if n not in layers and not naming.is_position_table(n.name)
        ]
        if others and not _find_sibling_convolutions(norm):
            return None
        biases_are_usual = any(kernel.has_bias for kernel in module_tree.list_kernels(norm.first))
        if not biases_are_usual:
            return None
    convolutions = [layer for layer in layers if _is_convolution_without_bias(layer)]
    return _get_common_boundary(convolutions, norm) if convolutions else None


@rule("norm of the layer of its width")
def match_norm_of_layer_of_width(norm: BoundaryCandidate) -> rule_engine.Answer[Boundary]:
    """A norm that is named for a convolution, or does not fit the last block, follows a layer."""
    if norm.module.has_word(naming.CONV) or not module_tree.shares_width(norm.module, norm.last):
        return _get_common_boundary(_find_layers_of_same_width(norm), norm)
    return None


def _is_only_norm_of_sibling_network(norm: BoundaryCandidate) -> bool:
    """Returns whether a norm is named after a sibling that contains nothing but the blocks."""
    words = module_tree.get_specific_words(norm.module.name)
    networks = [
        node for node in norm.module.siblings if node.blocks and node in norm.last.ancestors
    ]
    similar_norms = [
        node
        for node in norm.module.siblings
        if naming.is_norm(node.name) and words <= module_tree.get_specific_words(node.name)
    ]
    return not similar_norms and any(
        words == module_tree.get_specific_words(network.name) != set()
        and not network.find_subtrees_excluding(network.blocks)
        for network in networks
    )


@rule("norm that matches only the last block")
def match_norm_that_matches_only_last_block(
    norm: BoundaryCandidate,
) -> rule_engine.Answer[Boundary]:
    """A numbered or specially named norm is the final one only if its width proves it."""
    if module_tree.is_plain_norm(norm.module.name) or _is_only_norm_of_sibling_network(norm):
        return None
    if not norm.matches_only_last_block:
        return Ambiguity("It is a norm that matches both the first block and the last.")
    if any(
        norm.get_sibling_boundary(layer) is not Boundary.HEAD
        for layer in _find_layers_of_same_width(norm)
    ):
        return Ambiguity("It is a norm that matches both the last block and a sibling layer.")
    return Boundary.HEAD


@rule("norm before post norm blocks")
def match_norm_before_post_norm_blocks(norm: BoundaryCandidate) -> rule_engine.Answer[Boundary]:
    """Blocks that each end in a norm, as BERT's do, need one before them and none after."""
    if not any(naming.is_norm(n.name) and n.path[-2] == "output" for n in norm.last.walk()):
        return None
    if norm.siblings:
        return Ambiguity(
            "The blocks end in norms of their own, so it may follow any sibling module."
        )
    return Boundary.STEM


@rule("norm with relative or convolutional positions")
def match_norm_with_relative_or_convolutional_positions(
    norm: BoundaryCandidate,
) -> Ambiguity | None:
    """Models with such position embeddings have their one norm first or last, by variant."""
    if any(
        n.has_word(naming.EMBEDDING) and n.has_word(naming.RELATIVE | naming.CONV)
        for n in norm.siblings
    ):
        return Ambiguity("It may follow the position embedding, or the last block.")
    return None


@rule("two norms that could be final")
def match_two_norms_that_could_be_final(norm: BoundaryCandidate) -> Ambiguity | None:
    """A network has one final norm."""
    role = module_tree.get_network_role(norm.module.name)
    for other in _find_other_norms(norm):
        is_as_plain = not other.has_word(naming.BATCH) and not module_tree.get_specific_words(
            other.name
        )
        is_named_as_final = other.boundary is Boundary.HEAD and not other.has_word(naming.SUBLAYER)
        is_alternative = is_named_as_final or (
            is_as_plain and module_tree.get_network_role(other.name) is role
        )
        if is_alternative and module_tree.shares_width(other, norm.last):
            return Ambiguity(f"Either it or {other.name!r} may be the final norm.")
    return None


@rule("final norm")
def match_final_norm(norm: BoundaryCandidate) -> Boundary:
    """Pre-norm blocks end in one plain norm."""
    return Boundary.HEAD


NORM_RULES: tuple[rule_engine.Rule[BoundaryCandidate, Boundary], ...] = (
    match_norm_numbered_like_convolution,
    match_norm_after_convolution_without_bias,
    match_norm_of_layer_of_width,
    match_norm_that_matches_only_last_block,
    match_norm_before_post_norm_blocks,
    match_norm_with_relative_or_convolutional_positions,
    match_two_norms_that_could_be_final,
    match_final_norm,
)


def _is_plain(layer: BoundaryCandidate) -> bool:
    """Returns whether its name specifies only the layer type, like 'Dense_0'."""
    return naming.has_only_words(layer.module.name, naming.LAYER)


def _find_sibling_stems(layer: BoundaryCandidate) -> list[ModuleNode]:
    return [node for node in layer.siblings if node.has_word(naming.STEM)]


def _get_layer_kernel(layer: BoundaryCandidate) -> roles.Kernel | None:
    """Returns the kernel of a module that is unambiguously one layer, and not a table."""
    kernel = module_tree.get_single_kernel(layer.module)
    if kernel is None or not (_is_plain(layer) or kernel.has_bias):
        return None
    module_tree.require_shapes(layer.first, layer.last)
    return kernel


def _find_possible_boundaries(kernel: roles.Kernel, layer: BoundaryCandidate) -> set[Boundary]:
    """Returns the stem if `kernel` writes a width of the first block, and the head if it reads one
    of the last.
    """
    boundaries: set[Boundary] = set()
    # If both fit, one of the two may be just the hidden width of an MLP.
    for measure in (module_tree.get_widths, module_tree.get_stream_widths):
        boundaries = set()
        if kernel.fan_out in measure(layer.first):
            boundaries.add(Boundary.STEM)
        if kernel.fan_in in measure(layer.last):
            boundaries.add(Boundary.HEAD)
        if len(boundaries) < 2:
            break
    return boundaries


@rule("convolution of an image")
def match_convolution_of_image(layer: BoundaryCandidate) -> rule_engine.Answer[Boundary]:
    """A convolution with as few input channels as an image has reads the image."""
    if _is_plain(layer):
        module_tree.require_shapes(layer.module)
    if not module_tree.reads_image(layer.module):
        return None
    if any(map(module_tree.reads_image, _find_sibling_stems(layer))):
        return Ambiguity("It could read the image, but so could its sibling stem.")
    return Boundary.STEM


@rule("layer that continues the previous one")
def match_layer_that_continues_previous_one(
    layer: BoundaryCandidate,
) -> rule_engine.Answer[Boundary]:
    """'conv2' has the depth of 'conv1' if it reads that one's output, and could not read the
    blocks'.
    """
    kernel = _get_layer_kernel(layer)
    position = layer.module.sibling_group.index(layer.module)
    if kernel is None or position == 0:
        return None
    previous = layer.module.sibling_group[position - 1]
    previous_kernel = module_tree.get_single_kernel(previous)
    if previous_kernel is None or previous_kernel.fan_out != kernel.fan_in:
        return None
    boundary = layer.get_sibling_boundary(previous)
    could_read_the_blocks = Boundary.HEAD in _find_possible_boundaries(kernel, layer)
    # Speech models convolve along time before their attention blocks, and not after.
    has_attention = any(naming.has_word(name, naming.ATTENTION) for name in layer.first.children)
    is_front_end = kernel.spatial_axes == 1 and has_attention
    if boundary is Boundary.HEAD or is_front_end or not could_read_the_blocks:
        return boundary or Ambiguity(f"It follows {previous.name!r}, whose depth is not known.")
    return None


@rule("layer that matches one boundary")
def match_layer_that_matches_one_boundary(layer: BoundaryCandidate) -> rule_engine.Answer[Boundary]:
    """A layer that only writes the blocks' width is a stem, and one that only reads it a head."""
    kernel = _get_layer_kernel(layer)
    if kernel is None:
        return None
    boundaries = _find_possible_boundaries(kernel, layer)
    if len(boundaries) != 1:
        matching = "both ends" if boundaries else "neither end"
        return Ambiguity(
            f"Its name is not that of a stem or a head, and its widths match {matching}."
        )
    boundary = boundaries.pop()

    # If another layer has its outer width, the two may be a pair at either end.
    outer_width = kernel.fan_in if boundary is Boundary.STEM else kernel.fan_out
    partners = [
        node
        for node in layer.siblings
        if node not in layer.module.sibling_group
        and module_tree.has_matrix(node)
        and outer_width in module_tree.get_widths(node)
    ]
    for partner in partners:
        if not module_tree.reads_image(partner) and get_named_boundary(partner) is not boundary:
            return Ambiguity(f"It may form a pair with {partner.name!r}, at either end.")
    if (
        boundary is Boundary.STEM
        and _is_plain(layer)
        and _find_sibling_stems(layer)
        and not partners
    ):
        return Ambiguity("It could feed the first block, but cannot read its sibling stem.")
    return boundary


LAYER_RULES: tuple[rule_engine.Rule[BoundaryCandidate, Boundary], ...] = (
    match_convolution_of_image,
    match_layer_that_continues_previous_one,
    match_layer_that_matches_one_boundary,
)


def _is_stem_by_name_alone(module: ModuleNode) -> bool:
    return get_named_boundary(module) is Boundary.STEM and not module_tree.reads_image(module)


@rule("head that reads an image")
def match_head_that_reads_image(candidate: BoundaryCandidate) -> Ambiguity | None:
    """A layer with the input channels of an image is no head, whatever it is called."""
    module = candidate.module
    if (
        get_named_boundary(module) is Boundary.HEAD
        and module_tree.get_single_kernel(module)
        and module_tree.reads_image(module)
    ):
        return Ambiguity("It is named as a head, but has the input channels of an image.")
    return None


@rule("only norm named for the embedding")
def match_only_norm_named_for_embedding(candidate: BoundaryCandidate) -> Ambiguity | None:
    """Blocks without biases are pre-norm, and end in a norm, which some call 'embedding_norm'."""
    module = candidate.module
    if not (
        naming.is_norm(module.name)
        and module.has_word(naming.EMBEDDING)
        and _is_stem_by_name_alone(module)
    ):
        return None
    is_rms_norm = len(module.leaves) == 1
    blocks_have_no_biases = not all(
        kernel.has_bias for kernel in module_tree.list_kernels(candidate.first)
    )
    is_the_only_norm = not any(naming.is_norm(node.name) for node in module.siblings)
    if is_the_only_norm and (is_rms_norm or blocks_have_no_biases):
        return Ambiguity("It is named for the embedding, but may be the final norm.")
    return None


@rule("stem that matches only the last block")
def match_stem_that_matches_only_last_block(candidate: BoundaryCandidate) -> Ambiguity | None:
    """A stem writes the width of the first block."""
    module = candidate.module
    if not _is_stem_by_name_alone(module):
        return None
    ambiguity = Ambiguity(
        "It is named as a stem, but has the width of the last block, not the first."
    )
    if module.is_leaf and naming.is_token(module.name):
        return ambiguity if candidate.matches_only_last_block else None
    kernel = module_tree.get_single_kernel(module)
    if (
        kernel is None
        or module_tree.is_input_for_every_block(module.name)
        or module_tree.find_masked_leaves(candidate.first)
    ):
        return None
    reads_the_last = kernel.fan_in in module_tree.get_widths(candidate.last)
    feeds_the_first = kernel.fan_out in module_tree.get_widths(candidate.first)
    return ambiguity if reads_the_last and not feeds_the_first else None


def apply_name_rules(candidate: BoundaryCandidate) -> RuleResult[Boundary] | None:
    return rule_engine.apply_rules(NAME_RULES, candidate.module)


@rule("layer among plain layers")
def match_layer_among_plain_layers(candidate: BoundaryCandidate) -> Ambiguity | None:
    """Where each block is a single layer, one more layer could be at any depth."""
    if candidate.is_norm or candidate.first.is_composite or candidate.last.is_composite:
        return None
    return Ambiguity("It has no number, and could be between any two of the numbered layers.")


def apply_shape_rules(candidate: BoundaryCandidate) -> RuleResult[Boundary] | None:
    return rule_engine.apply_rules(NORM_RULES if candidate.is_norm else LAYER_RULES, candidate)


def _may_read_an_input(module: ModuleNode) -> bool:
    """Returns whether a module may be a small network of its own."""
    has_a_stem = any(node.boundary is Boundary.STEM for node in module.walk())
    return has_a_stem or module_tree.get_network_role(module.name) is not None


@rule("wider than the first block")
def match_wider_than_first_block(candidate: BoundaryCandidate) -> Boundary | None:
    """A network that widens can have a wide module only at its end."""
    first, module_widths, last = (
        module_tree.get_widths(node) for node in (candidate.first, candidate.module, candidate.last)
    )
    if not (first and module_widths and last) or _may_read_an_input(candidate.module):
        return None
    network_widens = max(last) > max(first)
    return Boundary.HEAD if network_widens and min(module_widths) > max(first) else None


@rule("module with the final norm")
def match_module_with_final_norm(candidate: BoundaryCandidate) -> Boundary | None:
    """Blocks without biases end in a norm, which must be in the only module that has one."""

    def has_a_norm(module: ModuleNode) -> bool:
        return any(parameter.is_gain for parameter in module.parameters)

    module = candidate.module
    blocks_have_biases = any(leaf.name == "bias" for leaf in candidate.first.leaves)
    if blocks_have_biases or not module.is_composite or _may_read_an_input(module):
        return None
    return (
        Boundary.HEAD
        if has_a_norm(module) and not any(map(has_a_norm, candidate.siblings))
        else None
    )


BOUNDARY_RULES: tuple[rule_engine.Rule[BoundaryCandidate, Boundary], ...] = (
    match_head_that_reads_image,
    match_only_norm_named_for_embedding,
    match_stem_that_matches_only_last_block,
    apply_name_rules,
    match_layer_among_plain_layers,
    apply_shape_rules,
    match_wider_than_first_block,
    match_module_with_final_norm,
)


def find_boundary(
    module: ModuleNode, first: ModuleNode, last: ModuleNode
) -> RuleResult[Boundary] | None:
    """Returns whether `module` is the stem or the head of the blocks from `first` to `last`."""

    def get_sibling_boundary(other: ModuleNode) -> Boundary | None:
        return rule_engine.get_value(find_boundary(other, first, last))

    return rule_engine.apply_rules(
        BOUNDARY_RULES, BoundaryCandidate(module, first, last, get_sibling_boundary)
    )
