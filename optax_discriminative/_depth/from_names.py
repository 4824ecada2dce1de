"""`label_by_depth` and `explain_depth`, which apply the depth rules to each module."""

import dataclasses
import functools
import numbers
import re
import textwrap
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from optax_discriminative._depth import (
    block_rules,
    module_tree,
    network_rules,
    placement_rules,
    rule_engine,
    sequences,
)
from optax_discriminative._depth.module_tree import Boundary, ModuleNode
from optax_discriminative._depth.placement_rules import ModuleContext
from optax_discriminative._depth.rule_engine import Ambiguity, RuleResult, rule
from optax_discriminative._tree import labels, naming, selectors
from optax_discriminative._tree import patterns as patterns_lib
from optax_discriminative._tree import stacks as stacks_lib
from optax_discriminative._tree.leaves import Leaves
from optax_discriminative._tree.selectors import LabelFn, Rules
from optax_discriminative._tree.stacks import Stacked
from optax_discriminative._utils import nnx
from optax_discriminative._utils import paths as paths_lib
from optax_discriminative._utils.paths import Path, PyTree

# A module and its depth. A later result for a submodule applies to that submodule.
Assignment = tuple[ModuleNode, RuleResult[int]]

_NO_RULE: RuleResult[int] = RuleResult(None)
_SINGLE_LAYER = rule_engine.Reason("single layer", "A model of one layer has one depth.")
_NO_BLOCKS = rule_engine.Reason(
    "model without blocks", "With no blocks, the head follows the stem directly."
)
_SHARED_ADAPTERS_RESULT: RuleResult[int] = RuleResult(
    None,
    (
        rule_engine.Reason(
            "adapters of a shared part", "A part that blocks share may contain an adapter for each."
        ),
    ),
    "It is stored in one block, but its adapters may each serve another.",
)

PLACEMENT_RULES: tuple[rule_engine.Rule[ModuleContext, int], ...] = (
    *placement_rules.IN_SEQUENCE_RULES,
    *placement_rules.PARALLEL_LIST_RULES,
    placement_rules.apply_sampler_rules,
    *placement_rules.TOKEN_RULES,
    network_rules.apply_connector_rules,
    *network_rules.OTHER_INPUT_RULES,
    network_rules.apply_stem_and_head_rules,
    network_rules.match_connector_by_widths,
)


@rule("connector stored in a stem")
def match_connector_stored_in_stem(module_context: ModuleContext) -> rule_engine.Answer[int]:
    """A language model's embedder may also store the projection of another network's output."""
    if not module_context.module.has_word(naming.MULTIMODAL):
        return None
    return network_rules.apply_connector_rules(module_context) or Ambiguity(
        "It is named as a connector, but not between which networks."
    )


@rule("output table stored in a stem")
def match_output_table_stored_in_stem(module_context: ModuleContext) -> int | None:
    """A language model's embedder may also store its untied output table."""
    module = module_context.module
    if module.has_word(naming.EMBEDDING) and module.boundary is Boundary.HEAD:
        return sequences.get_depth_after(module.enclosing_module.blocks)
    return None


STEM_CHILD_RULES: tuple[rule_engine.Rule[ModuleContext, int], ...] = (
    match_connector_stored_in_stem,
    match_output_table_stored_in_stem,
)


def _assign_module_depth(
    module: ModuleNode, networks: list[sequences.Network]
) -> Iterator[Assignment]:
    child_contexts = [ModuleContext(child, networks) for child in module.children.values()]
    is_parallel_list = any(
        rule_engine.apply_rules(placement_rules.PARALLEL_LIST_RULES, child)
        for child in child_contexts
    )
    result = _NO_RULE
    if not is_parallel_list:
        result = (
            rule_engine.apply_rules(PLACEMENT_RULES, ModuleContext(module, networks)) or _NO_RULE
        )
    yield module, result

    if is_parallel_list or (result.value is None and module_tree.is_wrapper(module.name)):
        for child in child_contexts:
            yield from _assign_module_depth(child.module, networks)
    elif module.boundary is Boundary.STEM:
        for child in child_contexts:
            if child_result := rule_engine.apply_rules(STEM_CHILD_RULES, child):
                yield child.module, child_result


def _find_shared_adapters(block: ModuleNode) -> list[ModuleNode]:
    shared = [submodule for submodule in block.submodules if submodule.has_word(naming.SHARED)]
    return [
        n
        for submodule in shared
        for n in submodule.walk()
        if (n.has_word(naming.ADAPTER) or naming.is_lora(n.name)) and n.sibling_groups
    ]


def assign_depths_with_blocks(
    tree: ModuleNode, block_sequences: list[sequences.BlockSequence]
) -> Iterator[Assignment]:
    """Assigns a depth to each module of a tree whose blocks are numbered."""
    for block_sequence in block_sequences:
        for block in block_sequence.blocks:
            yield block, RuleResult(block.depth, block_sequence.reasons)
            for adapters in _find_shared_adapters(block):
                yield adapters, _SHARED_ADAPTERS_RESULT
    get_networks = functools.cache(lambda module: sequences.find_networks(module, block_sequences))
    for module in tree.find_subtrees_excluding(tree.blocks):
        yield from _assign_module_depth(module, get_networks(module.enclosing_module))


def get_top_modules(tree: ModuleNode) -> list[ModuleNode]:
    """Returns the children, below any wrappers that contain a single module."""
    while len(tree.children) == 1 and tree.submodules:
        tree = tree.submodules[0]
    return list(tree.children.values())


def assign_depths_without_blocks(tree: ModuleNode, bottom: int, top: int) -> Iterator[Assignment]:
    """Assigns depths to a single layer, or to a stem and a head."""
    modules = get_top_modules(tree)
    is_one_layer = all(module.is_leaf and module.name.lower() in naming.STOCK for module in modules)
    if is_one_layer or len(tree.leaves) == 1:
        yield tree, RuleResult(bottom, (_SINGLE_LAYER,))
        return
    for module in modules:
        if module.boundary is None:
            yield module, RuleResult(None, (), "No blocks were found, and it is no stem or head.")
        else:
            yield (
                module,
                RuleResult(top if module.boundary is Boundary.HEAD else bottom, (_NO_BLOCKS,)),
            )


def assign_towerless_depths(
    root: ModuleNode, bottoms: Mapping[ModuleNode, int], top: int
) -> Iterator[Assignment]:
    """Assigns depths to the modules that `towers` omits.

    `bottoms` has the depth of each tower's stem.
    """
    in_towers = {leaf.slice_index for tower in bottoms for leaf in tower.leaves}
    for module in root.find_subtrees_excluding(
        [leaf for leaf in root.leaves if leaf.slice_index in in_towers]
    ):
        yield (
            module,
            rule_engine.apply_rules(
                network_rules.TOWERLESS_RULES, network_rules.TowerlessModule(module, bottoms, top)
            )
            or _NO_RULE,
        )


_OVERRIDE = rule_engine.Reason("override", "The `overrides` argument gives this depth.")
_BACKBONE = rule_engine.Reason(
    "backbone", "A backbone with no numbered blocks counts as one block."
)

# What `overrides` gives each layer slice that it matches: a depth, "stem" or "head".
Overrides = Mapping[int, int | str]


class DepthArguments(NamedTuple):
    """The arguments of `label_by_depth` except `stacked`, validated and hashable."""

    blocks: tuple[patterns_lib.Pattern, ...]
    towers: tuple[tuple[patterns_lib.Pattern, ...], ...]
    overrides: selectors.ParsedRules[int | str]


class Inference(NamedTuple):
    """The results of the rules for a tree. Its depths are valid only if `is_unambiguous`.

    Attributes:
        layout: The tree.
        results: The depth of each of its layer slices, and why. It is empty if there are
            `undeclared`.
        undeclared: The shared axes that may contain layers.
        ambiguous_sequences: The sequences whose order is not known.
        unassigned: The modules that have no depth, each with a result that states what is missing.
        base_model_depths: If its blocks are adapters alone, all depths of the model that they
            adapt.
    """

    layout: stacks_lib.Layout
    results: list[RuleResult[int]]
    undeclared: list[stacks_lib.SharedAxis]
    ambiguous_sequences: list[sequences.BlockSequence]
    unassigned: dict[Path, RuleResult[int]]
    base_model_depths: range = range(0)

    @property
    def is_unambiguous(self) -> bool:
        return not (self.undeclared or self.ambiguous_sequences or self.unassigned)


def _are_all_overridden(modules: Sequence[ModuleNode], overridden: Container[int]) -> bool:
    return all(leaf.slice_index in overridden for module in modules for leaf in module.leaves)


def _find_sequences(tree: ModuleNode, overrides: Overrides) -> list[sequences.BlockSequence]:
    block_sequences = block_rules.find_blocks(tree)
    # An entirely overridden sequence must not make the others' order ambiguous.
    if len(block_sequences) > 1:
        block_sequences = [
            block_sequence
            for block_sequence in block_sequences
            if not _are_all_overridden(block_sequence.members, overrides)
        ]
    if block_sequences:
        return block_sequences
    bodies = [
        module
        for module in get_top_modules(tree)
        if naming.has_only_words(module.name, naming.BODY | {"model"})
    ]
    if len(bodies) == 1 and len(tree.leaves) > 1:
        return [sequences.BlockSequence(bodies, bodies, reasons=(_BACKBONE,))]
    return []


def _number_blocks(
    trees: list[ModuleNode],
    layout: stacks_lib.Layout,
    listed: Sequence[patterns_lib.Pattern],
    overrides: Overrides,
) -> dict[ModuleNode, list[sequences.BlockSequence]]:
    """Finds the sequences of each of the parallel `trees`, and assigns depths to their blocks."""
    block_sequences, towers = {}, []
    for tree in trees:
        block_sequences[tree] = block_rules.find_listed_sequences(tree, layout, listed)
        if block_sequences[tree]:
            towers.append(block_rules.number_in_order(block_sequences[tree]))
        else:
            block_sequences[tree] = _find_sequences(tree, overrides)
            towers.append(block_rules.arrange_sequences(tree, block_sequences[tree]))
    for block in sequences.number_blocks([towers]):
        for node in block.ancestors:
            node.blocks.append(block)
    return block_sequences


def _find_stem_depth(leaf: ModuleNode, bottoms: Mapping[ModuleNode, int]) -> int:
    for node in leaf.ancestors:
        if node.blocks and node.blocks[0].follows_no_block:
            return sequences.get_depth_before(node.blocks)
    return bottoms.get(leaf.root, 0)


def _apply_overrides(
    tree: ModuleNode, overrides: Overrides, bottoms: Mapping[ModuleNode, int], top: int
) -> Iterator[Assignment]:
    for leaf in tree.leaves:
        override = overrides.get(leaf.slice_index)
        if override == "stem":
            yield leaf, RuleResult(_find_stem_depth(leaf, bottoms), (_OVERRIDE,))
        elif override == "head":
            yield leaf, RuleResult(top, (_OVERRIDE,))
        elif isinstance(override, int):
            yield leaf, RuleResult(override, (_OVERRIDE,))


def _assign_all_depths(
    root: ModuleNode,
    block_sequences: Mapping[ModuleNode, list[sequences.BlockSequence]],
    overrides: Overrides,
) -> Iterator[Assignment]:
    """Assigns a depth to every module.

    `block_sequences` is by tree, which is `root` or each tower.
    """
    height = max((tree.blocks[-1].depth for tree in block_sequences if tree.blocks), default=0)
    override_depths = [depth for depth in overrides.values() if isinstance(depth, int)]
    top = 1 + (height or max(override_depths, default=0))
    bottoms = {
        tree: sequences.get_depth_before(tree.blocks) if tree.blocks else height
        for tree in block_sequences
    }

    if root not in block_sequences:
        yield from assign_towerless_depths(root, bottoms, top)
    for tree, tree_sequences in block_sequences.items():
        if tree_sequences:
            yield from assign_depths_with_blocks(tree, tree_sequences)
        else:
            yield from assign_depths_without_blocks(tree, bottoms[tree], top)
    for tree in dict.fromkeys([root, *block_sequences]):
        yield from _apply_overrides(tree, overrides, bottoms, top)


def _find_unassigned(
    root: ModuleNode, layout: stacks_lib.Layout, results: list[RuleResult[int]]
) -> dict[Path, RuleResult[int]]:
    """Returns the largest modules without a depth, by the paths that they have in the user's
    tree.
    """
    assigned = [leaf for leaf in root.leaves if results[leaf.slice_index].value is not None]
    unassigned: dict[Path, RuleResult[int]] = {}
    for module in root.find_subtrees_excluding(assigned) if assigned else get_top_modules(root):
        for leaf in module.leaves:
            path = layout.layer_slices[leaf.slice_index].path
            was_regrouped = path[: len(module.path)] != module.path
            unassigned.setdefault(path if was_regrouped else module.path, results[leaf.slice_index])
    return unassigned


def infer_depths(layout: stacks_lib.Layout, arguments: DepthArguments) -> Inference:
    layout.require_lengths()
    winners = enumerate(arguments.overrides.match_rules(layout).tolist())
    overrides = {
        layer_slice: arguments.overrides.values[i]
        for layer_slice, i in winners
        if i != selectors.UNMATCHED
    }
    paths = sequences.regroup_paths(layout, keep_modules=bool(arguments.blocks))
    root = module_tree.build_tree(layout, paths)

    inferred_paths = [
        layout.spec.paths[x.leaf] for i, x in enumerate(layout.layer_slices) if i not in overrides
    ]
    undeclared = [
        ambiguity
        for ambiguity in layout.ambiguities
        if any(map(ambiguity.contains, inferred_paths))
    ]
    if undeclared:
        return Inference(layout, [], undeclared, [], {})

    trees = block_rules.build_tower_trees(layout, paths, arguments.towers) or [root]
    block_sequences = _number_blocks(trees, layout, arguments.blocks, overrides)
    results_by_slice = {}
    for module, result in _assign_all_depths(root, block_sequences, overrides):
        for leaf in module.leaves:
            results_by_slice[leaf.slice_index] = result
    results = [results_by_slice[layer_slice] for layer_slice in paths]
    ambiguous = [
        block_sequence
        for tree_sequences in block_sequences.values()
        for block_sequence in tree_sequences
        if block_sequence.ambiguity and not _are_all_overridden(block_sequence.members, overrides)
    ]
    blocks = [block for tree in trees for block in tree.blocks]
    head = 1 + max((block.depth for block in blocks), default=0)
    base_depths = range(head + 1 if blocks and all(block.is_adapters for block in blocks) else 0)
    return Inference(
        layout,
        results,
        [],
        ambiguous,
        _find_unassigned(root, layout, results),
        base_depths,
    )


_MAX_MODULES_LISTED = 8


def describe_ambiguity(result: RuleResult[int]) -> str:
    return result.ambiguity or "No rule matches its name or its shape."


def _format_suggested_call(arguments: DepthArguments, inference: Inference) -> str:
    """Returns the call with `arguments`, and `...` for each value that is ambiguous."""
    overrides = arguments.overrides
    placeholders = [(patterns_lib.make_pattern(path), ...) for path in inference.unassigned]
    pairs = [*zip(overrides.patterns, overrides.values, strict=True), *placeholders]
    placeholder_axes = {
        patterns_lib.make_pattern(ambiguity.module): ... for ambiguity in inference.undeclared
    }
    kwargs = {
        "stacked": stacks_lib.format_declared_stacks(inference.layout.declared) | placeholder_axes,
        "towers": [tower[0] if len(tower) == 1 else list(tower) for tower in arguments.towers],
        "blocks": [*arguments.blocks, ...]
        if inference.ambiguous_sequences
        else list(arguments.blocks),
        "overrides": pairs if overrides.ordered else dict(pairs),
    }
    text = ", ".join(f"{name}={value!r}" for name, value in kwargs.items() if value)
    return f"od.label_by_depth({re.sub(r'Ellipsis(?=[]),}])', '...', text)})"


def _list_causes(inference: Inference) -> Iterator[str]:
    for shared in inference.undeclared:
        yield (
            f"{shared} Give the axis of layers, or (outer, inner) for a nested scan. For an "
            "ensemble, pass stacked={}. Of copies, pass one."
        )
    for ambiguity in dict.fromkeys(
        block_sequence.ambiguity for block_sequence in inference.ambiguous_sequences
    ):
        patterns = [
            block_rules.make_sequence_pattern(block_sequence)
            for block_sequence in inference.ambiguous_sequences
            if block_sequence.ambiguity == ambiguity
        ]
        yield (
            f"The members of {patterns} {ambiguity}. List all sequences of blocks in `blocks`, "
            "in order, or those side by side in `towers`. Omit a sequence of parallel branches "
            "after the blocks, such as the levels of a feature pyramid, and give it 'head' in "
            "`overrides`."
        )
    if inference.unassigned:
        named = list(inference.unassigned.items())[:_MAX_MODULES_LISTED]
        details = [
            f"\n  {paths_lib.format_paths([path])}: {describe_ambiguity(rule_result)}"
            for path, rule_result in named
        ]
        yield (
            "The names and shapes do not show where "
            f"{paths_lib.format_paths(inference.unassigned, _MAX_MODULES_LISTED)} runs. Give each "
            "'stem' (before the first block), 'head' (after the last) or a depth."
            + "".join(details)
        )


class AmbiguousDepthError(ValueError):
    """The error for a tree whose depths are ambiguous. `causes` is its text without the fix."""

    causes: str


def make_ambiguity_error(arguments: DepthArguments, inference: Inference) -> AmbiguousDepthError:
    listed = "".join(f"\n- {cause}" for cause in _list_causes(inference))
    causes = f"label_by_depth cannot determine the depths:{listed}"
    error = AmbiguousDepthError(
        f"{causes}\n"
        "Use od.trace_depth(apply_fn, params, inputs), which reads the order from the model. Or "
        "fill in each ... and pass this as `labels` (to finetune, as `depth`, along with any "
        "`stacked`):\n"
        f"    {_format_suggested_call(arguments, inference)}"
    )
    error.causes = causes
    return error


_LINE_WIDTH = 100


def _get_final_results(inference: Inference) -> list[RuleResult[int]]:
    """Returns each layer slice's result, with an ambiguity in place of a depth that depends on
    one.
    """
    if inference.undeclared:
        waiting = RuleResult[int](None, (), "A shared axis must be explained first.")
        return [waiting] * len(inference.layout.layer_slices)
    results = list(inference.results)
    if inference.ambiguous_sequences:  # Any depth may shift when the blocks are put in order.
        waiting = RuleResult[int](None, (), "Its depth depends on the order of the blocks.")
        results = [
            result if result.value is None else RuleResult(None, result.reasons, waiting.ambiguity)
            for result in results
        ]
    for block_sequence in inference.ambiguous_sequences:
        ambiguity = RuleResult[int](
            None, block_sequence.reasons, f"These blocks {block_sequence.ambiguity}."
        )
        for member in block_sequence.members:
            for leaf in member.leaves:
                results[leaf.slice_index] = ambiguity
    return results


def _group_modules(
    node: ModuleNode, results: list[RuleResult[int]]
) -> Iterator[tuple[ModuleNode, RuleResult[int]]]:
    """Yields the largest modules below `node` whose leaves all have the same result."""
    for child in node.children.values():
        child_results = {results[leaf.slice_index] for leaf in child.leaves}
        if len(child_results) == 1:
            yield child, child_results.pop()
        else:
            yield from _group_modules(child, results)


def _get_sort_key(row: tuple[ModuleNode, RuleResult[int]]) -> tuple[object, ...]:
    module, result = row
    name = paths_lib.join_path(module.path)
    return (
        result.value is None,
        result.value or 0,
        module_tree.mask_numbers(name),
        module_tree.parse_numbers(name),
    )


def _format_row(module: ModuleNode, result: RuleResult[int]) -> tuple[str, str, str]:
    name = paths_lib.escape_unprintable(paths_lib.join_path(module.path))
    if result.value is None:
        return name, "?", describe_ambiguity(result)
    return name, str(result.value), ", ".join(reason.label for reason in result.reasons)


def format_explanation(arguments: DepthArguments, inference: Inference) -> str:
    import tabulate

    results = _get_final_results(inference)
    root = module_tree.build_tree(inference.layout)
    rows = sorted(_group_modules(root, results), key=_get_sort_key)
    if root.is_leaf and results:  # The parameters are one bare array.
        rows = [(root, results[0])]
    table = tabulate.tabulate(
        [_format_row(*row) for row in rows],
        ("module", "depth", "rule"),
        disable_numparse=True,
        colalign=("left", "right", "left") if rows else None,
    )
    used = dict.fromkeys(
        r for _, rule_result in rows if rule_result.value is not None for r in rule_result.reasons
    )
    descriptions = [
        textwrap.fill(f"{r.label}: {r.description}", _LINE_WIDTH, subsequent_indent="  ")
        for r in used
    ]
    sections = [
        table,
        "\n".join(descriptions),
        "" if inference.is_unambiguous else str(make_ambiguity_error(arguments, inference)),
    ]
    return "\n\n".join(filter(None, sections))


@functools.lru_cache(maxsize=32)
def _infer_depths_or_raise(arguments: DepthArguments, layout: stacks_lib.Layout) -> Inference:
    inference = infer_depths(layout, arguments)
    if not inference.is_unambiguous:
        raise make_ambiguity_error(arguments, inference)
    return inference


@dataclasses.dataclass(frozen=True, eq=False)
class DepthsByName:
    """What `label_by_depth` returns."""

    arguments: DepthArguments
    stacks: stacks_lib.DeclaredStacks | None

    def __call__(self, params: PyTree) -> PyTree:
        def depths(layout: stacks_lib.Layout) -> list[int | None]:
            return [
                result.value for result in _infer_depths_or_raise(self.arguments, layout).results
            ]

        label = labels.make_label_fn(
            "label_by_depth", self.stacks, depths, "they would have one depth"
        )
        return label(params)

    def get_base_model_depths(self, leaves: Leaves) -> range:
        """Returns all depths of the adapted model, up to the head, if `leaves` are only
        adapters.
        """
        with leaves.activate_stacks():
            layout = Leaves.from_tree(leaves.unsliced.tree, self.stacks).layout
        return _infer_depths_or_raise(self.arguments, layout).base_model_depths


def _check_override(pattern: patterns_lib.Pattern, value: object) -> int | str:
    if isinstance(value, str) and value in ("stem", "head"):
        return value
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0:
        return int(value)
    fix = "Replace the ..." if value is ... else f"Replace {value!r}"
    raise ValueError(f"{fix} for {pattern!r} with 'stem', 'head' or an int of at least 0.")


def _parse_arguments(
    blocks: patterns_lib.Patterns | None,
    towers: patterns_lib.Pattern | Sequence[patterns_lib.Patterns] | None,
    overrides: Rules[int | str] | None,
) -> DepthArguments:
    if not (blocks is None or paths_lib.is_list(blocks) or patterns_lib.is_pattern(blocks)):
        raise TypeError(f"`blocks` must be a list of patterns, in order, but is {blocks!r}.")
    listed = towers if paths_lib.is_list(towers) else patterns_lib.parse_patterns(towers, "towers")
    rules = selectors.parse_rules({} if overrides is None else overrides, "overrides")
    return DepthArguments(
        patterns_lib.parse_patterns(blocks, "blocks"),
        tuple(patterns_lib.parse_patterns(tower, "towers") for tower in listed if tower != []),
        dataclasses.replace(
            rules, values=tuple(map(_check_override, rules.patterns, rules.values))
        ),
    )


def label_by_depth(
    *,
    blocks: patterns_lib.Patterns | None = None,
    towers: patterns_lib.Pattern | Sequence[patterns_lib.Patterns] | None = None,
    stacked: Stacked = None,
    overrides: Rules[int | str] | None = None,
) -> LabelFn:
    """Labels each parameter with its depth, as BEiT and MAE count it.

    All that runs before the first block has depth 0, the `i`-th block `i + 1`, and what
    follows the last of `N` blocks `N + 1`. Stages count on, a decoder follows its encoder,
    and parallel encoders end at the same depth. Where names and shapes are ambiguous, the
    function raises a `ValueError` that states what is missing, and prints a call with `...` for it.
    `explain_depth` shows how each depth was found.

    In blocks of adapters alone, numbers keep their gaps, since the layers without adapters still
    run. Layer decay and `below_depth` then assume a head above the last block.

    Args:
        blocks: Patterns for the containers of blocks (or for the blocks), in running order.
        towers: For each network that runs in parallel with another, such as CLIP's two encoders, a
            pattern or a list of patterns.
        stacked: Scanned subtrees, `{pattern: layer axis}`.
        overrides: Rules from patterns to a depth, `"stem"` or `"head"`. They override inference.

    Returns:
        A function `params -> tree of ints`. A stacked leaf gets an array, with a depth per layer.

    Examples:
        >>> layer = {"kernel": jnp.ones((2, 2))}
        >>> params = {"embed": layer, "layers_0": layer, "layers_1": layer, "head": layer}
        >>> {name: d["kernel"] for name, d in od.label_by_depth()(params).items()}
        {'embed': 0, 'head': 3, 'layers_0': 1, 'layers_1': 2}

    References:
        Bao et al., [BEiT](https://arxiv.org/abs/2106.08254), 2021.
    """
    return DepthsByName(
        _parse_arguments(blocks, towers, overrides), stacks_lib.check_stacked(stacked)
    )


def explain_depth(
    params: PyTree,
    *,
    blocks: patterns_lib.Patterns | None = None,
    towers: patterns_lib.Pattern | Sequence[patterns_lib.Patterns] | None = None,
    stacked: Stacked = None,
    overrides: Rules[int | str] | None = None,
) -> str:
    """Shows each module, the depth that `label_by_depth` gives it, and the rule that decided.

    It also serves a tree that `label_by_depth` rejects. An ambiguous module then has `?` for its
    depth and states what is missing, and the error message follows the table.

    Args:
        params: The parameters, or an NNX module. They may be abstract.
        blocks: As in `label_by_depth`, like the next three.
        towers: For each network that runs in parallel with another, such as CLIP's two encoders, a
            pattern or a list of patterns.
        stacked: Scanned subtrees, `{pattern: layer axis}`.
        overrides: Rules from patterns to a depth, `"stem"` or `"head"`.

    Returns:
        A table to print, and below it the fact about networks that each rule rests on.

    Examples:
        >>> layer = {"kernel": jnp.ones((2, 2))}
        >>> print(od.explain_depth({"embed": layer, "fc_0": layer, "fc_1": layer}))
        module      depth  rule
        --------  -------  ---------------
        embed           0  named as a stem
        fc_0            1  numbered layers
        fc_1            2  numbered layers
        <BLANKLINE>
        named as a stem: Embeddings, tokens and what is called stem or input run before the blocks.
        numbered layers: In a network with no larger blocks, such as an MLP, each layer is a block.
    """
    leaves = Leaves.from_tree(nnx.get_params(params), stacks_lib.check_stacked(stacked))
    arguments = _parse_arguments(blocks, towers, overrides)
    return format_explanation(arguments, infer_depths(leaves.layout, arguments))
