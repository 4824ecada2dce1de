"""The report of `describe`: its rows, table, plot and memory summary."""

import collections
import dataclasses
import html
import math
import re
import textwrap
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING

import jax
import numpy as np
import optax

from optax_discriminative._introspection import state_schema, state_tree
from optax_discriminative._introspection.state_tree import StateLeaf
from optax_discriminative._migration import target
from optax_discriminative._states import CompactState, ExactRoundingState
from optax_discriminative._tree import selectors
from optax_discriminative._tree.leaves import Leaves
from optax_discriminative._tree.slices import SliceSpec
from optax_discriminative._utils import paths as paths_lib
from optax_discriminative._utils.paths import Path, PyTree

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_HEADERS = ("parameters", "arrays", "size", "lr", "lr mult", "weight decay", "Muon")
_MAX_LINE_COUNT = 40
_NAME_WIDTH = 44


@dataclasses.dataclass(frozen=True)
class Row:
    """The learning rate and weight decay of one leaf, or of one slice of a stacked leaf.

    Attributes:
        path: The leaf's path, joined with `/`.
        layer: The index of the slice, or None for an unstacked leaf.
        shape: The shape of the leaf or slice.
        label: Its label, by default its depth.
        lr: Its update per layer slice gradient. Negative if it increases the loss, and NaN if it
            cannot be measured. If only a part of it trains, the update of that part.
        lr_mult: The size of `lr` relative to the largest.
        weight_decay: Its shrink per step divided by `lr`, or None where that is not separable.
        frozen: Whether it is never updated, at any step.
        frozen_size: How many of its elements are never updated, such as those of frozen token rows.
        muon: Whether `od.muon` treats it as a matrix. `lr` is then the learning rate times its
            multiplier.
    """

    path: str
    layer: int | None
    shape: tuple[int, ...]
    label: Hashable
    lr: float
    lr_mult: float
    weight_decay: float | None
    frozen: bool
    frozen_size: int = 0
    muon: bool = False


def format_group_name(rows: list[Row]) -> str:
    """Returns a short name for `rows`: their common subtree, or their first few subtrees."""
    paths = [paths_lib.split_path(row.path) for row in rows]
    shared = paths_lib.find_common_prefix(paths)
    children = list(dict.fromkeys(paths_lib.join_path(path[len(shared) :][:1]) for path in paths))
    name = paths_lib.join_path(shared)
    if not shared:
        name = ", ".join(children[:3]) + (", ..." if len(children) > 3 else "")
    if layers := sorted({row.layer for row in rows if row.layer is not None}):
        name += f" [{layers[0]}]" if len(layers) == 1 else f" [{layers[0]}..{layers[-1]}]"
    name = paths_lib.escape_unprintable(name)
    return name if len(name) <= _NAME_WIDTH else "..." + name[3 - _NAME_WIDTH :]


def _summarize_decay(rows: list[Row]) -> str:
    if rows[0].frozen:
        return ""
    values = ("n/a" if row.weight_decay is None else f"{row.weight_decay:.3g}" for row in rows)
    counts = collections.Counter(values)
    if len(counts) == 1:
        return next(iter(counts))
    del counts["0"]
    listed = [f"{value} ({count} of {len(rows)} arrays)" for value, count in counts.items()]
    return ", ".join(listed[:2]) + (", ..." if len(listed) > 2 else "")


def format_count(count: float) -> str:
    for suffix, size in (("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= size:
            return f"{count / size:.1f}{suffix}"
    return str(count)


def group_rows(rows: list[Row], modules: Mapping[str, Path]) -> list[list[Row]]:
    """Groups rows by learning rate and label. Rows without a label are grouped by `modules`."""
    groups = collections.defaultdict(list)
    for row in rows:
        module = modules.get(row.path) if row.label is None else None
        groups[row.label, module, f"{row.lr:.3g}", row.frozen].append(row)
    if all(isinstance(row.label, int) for row in rows):
        return sorted(groups.values(), key=lambda group: (group[0].label, group[0].lr))
    return list(groups.values())


def _continues_sequence(sequence: list[list[Row]], group: list[Row]) -> bool:
    """Returns whether `group` is the next depth, with the same learning rate ratio as
    `sequence`.
    """
    last, row = sequence[-1][0], group[0]
    if not isinstance(last.label, int) or row.label != last.label + 1:
        return False
    if not (abs(last.lr) > 0 and abs(row.lr) > 0):
        return str(last.lr) == str(row.lr)
    return len(sequence) == 1 or math.isclose(
        row.lr / last.lr, last.lr / sequence[-2][0].lr, rel_tol=1e-3
    )


def _fold_groups(groups: list[list[Row]]) -> list[list[list[Row]]]:
    """Combines consecutive similar layers. A layer with different settings ends its sequence."""
    sequences: list[list[list[Row]]] = []
    open_sequences: dict[Hashable, list[list[Row]]] = {}
    for group in groups:
        signature = frozenset(
            (re.sub(r"\d+", "", row.path), row.shape, row.frozen_size, _summarize_decay([row]))
            for row in group
        )
        sequence = open_sequences.get(signature)
        if not sequence or not _continues_sequence(sequence, group):
            # Any two learning rates have a factor, so the second of a pair may belong to the next
            # run.
            restarts = sequence and len(sequence) == 2 and _continues_sequence(sequence[1:], group)
            sequences.append([sequence.pop()] if sequence and restarts else [])
            open_sequences[signature] = sequences[-1]
        open_sequences[signature].append(group)
    return [
        folded
        for sequence in sequences
        for folded in ([sequence] if len(sequence) > 2 else [[g] for g in sequence])
    ]


def _format_line(sequence: list[list[Row]]) -> tuple[str, ...]:
    rows, ends = (
        [row for group in sequence for row in group],
        (sequence[0][0], sequence[-1][0]),
    )

    def format_range(values: list[object], spec: str = "") -> str:
        texts = ("n/a" if x != x else format(x, spec) for x in values)
        return paths_lib.escape_unprintable("..".join(dict.fromkeys(texts)))

    name = format_group_name(rows)
    if len(sequence) > 1 and ends[0].layer is None:
        last_name = format_group_name(sequence[-1]).rpartition("/")[2]
        name = f"{format_group_name(sequence[0])}..{last_name}"
    frozen = sum(row.frozen_size for row in rows)
    partly = f" ({format_count(frozen)} frozen)" if frozen and not ends[0].frozen else ""
    return (
        "" if ends[0].label is None else format_range([str(row.label) for row in ends]),
        name + partly,
        str(len(rows)),
        format_count(sum(math.prod(row.shape) for row in rows)),
        "frozen" if ends[0].frozen else format_range([row.lr for row in ends], ".2e"),
        "" if ends[0].frozen else format_range([row.lr_mult for row in ends], ".3g"),
        _summarize_decay(rows),
        f"{matrices} of {len(rows)} arrays" if (matrices := sum(row.muon for row in rows)) else "",
    )


def _find_common_suffix(sequence: list[list[Row]]) -> str:
    """Returns the common suffix of the paths, from the start of a word, such as '/lora_b'."""
    backwards = [
        tuple(re.findall(r"[/_][^/_]*", row.path)[::-1]) for rows in sequence for row in rows
    ]
    return paths_lib.escape_unprintable("".join(paths_lib.find_common_prefix(backwards)[::-1]))


def _find_first_submodule(sequence: list[list[Row]]) -> str:
    """Returns the first module within the subtree that names a line."""
    paths = [paths_lib.split_path(row.path) for group in sequence for row in group]
    return paths_lib.escape_unprintable(
        paths_lib.join_path(paths[0][len(paths_lib.find_common_prefix(paths)) :][:1])
    )


def _format_lines(sequences: list[list[list[Row]]]) -> list[tuple[str, ...]]:
    """Formats the lines, and disambiguates equal names by first submodule or by suffix."""
    lines = list(map(_format_line, sequences))
    duplicate_counts = collections.Counter(line[:2] for line in lines)
    labels_of_name = collections.Counter(name for _, name in duplicate_counts)
    for i, (label, name, *rest) in enumerate(lines):
        if duplicate_counts[label, name] > 1 and (suffix := _find_common_suffix(sequences[i])):
            lines[i] = (label, f"{name}: *{suffix}", *rest)
        elif labels_of_name[name] > 1 and (submodule := _find_first_submodule(sequences[i])):
            lines[i] = (label, f"{name}: {submodule}, ...", *rest)
    return lines


def format_table(groups: list[list[Row]], style: str, label_header: str) -> str:
    """Returns a line for each group, or for each sequence of similar layers if there are many."""
    import tabulate

    lines = _format_lines(
        _fold_groups(groups) if len(groups) > _MAX_LINE_COUNT else [[g] for g in groups]
    )
    if style != "html" and len(lines) > _MAX_LINE_COUNT:
        half = _MAX_LINE_COUNT // 2
        gap = ("...", f"{len(lines) - 2 * half} more lines: see .rows", "", "", "", "", "", "")
        lines = [*lines[:half], gap, *lines[-half:]]
    has_muon = any(row.muon for group in groups for row in group)
    shown = slice(None if has_muon else -1)
    headers, lines = (label_header, *_HEADERS)[shown], [line[shown] for line in lines]
    align = ("left", "left", "right", "right", "right", "right", "left", "left")[shown]
    colalign = align if lines else None
    return str(tabulate.tabulate(lines, headers, style, disable_numparse=True, colalign=colalign))


def get_or_create_axes(ax: "Axes | None") -> "Axes":
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plotting needs Matplotlib: pip install matplotlib") from error
    return pyplot.subplots(figsize=(6.4, 3.4), layout="constrained")[1] if ax is None else ax


def plot_rates(points: list[tuple[int | str, float]], ax: "Axes | None") -> "Axes":
    """Plots `(label, rate)` pairs on a log scale, with a learning rate of 0 as a cross at the
    bottom.
    """
    ax = get_or_create_axes(ax)
    labels = list(dict.fromkeys(label for label, _ in points))
    by_depth = all(isinstance(label, int) for label in labels)
    x_by_label = {label: label if by_depth else i for i, label in enumerate(labels)}
    nonzero_points = [(x_by_label[label], abs(rate)) for label, rate in points if rate]
    zero_positions = [x_by_label[label] for label, rate in points if not rate]
    if nonzero_points:
        one_each = len({x for x, _ in nonzero_points}) == len(nonzero_points)
        ax.semilogy(*zip(*nonzero_points, strict=True), "o-" if by_depth and one_each else "o")
    if zero_positions:
        bottom = ax.get_xaxis_transform()
        ax.plot(
            zero_positions,
            [0.03] * len(zero_positions),
            "x",
            color="grey",
            label="rate 0",
            transform=bottom,
            clip_on=False,
        )
        ax.legend(loc="upper left")
    if by_depth:
        ax.locator_params("x", integer=True)
    else:
        names = [str(label) for label in labels]
        ax.set_xticks(range(len(names)), names, rotation=30, ha="right", parse_math=False)
    ax.set(xlabel="depth" if by_depth else "", ylabel="learning rate")
    ax.grid(alpha=0.3)
    return ax


@dataclasses.dataclass(frozen=True)
class Finding:
    """A warning: its stable `code`, a `message` with the fix, and the `paths` it is about."""

    code: str
    message: str
    paths: tuple[str, ...]

    def __str__(self) -> str:
        return f"[{self.code}] {self.message}"


def _format_bytes(count: int) -> str:
    for suffix, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {suffix}"
    return f"{count} bytes"


@dataclasses.dataclass(frozen=True)
class Memory:
    """Sizes in bytes.

    Attributes:
        total: The size of the state.
        per_device: The part of it on one device.
        initial_weights: The part that `decay_to="initial"` takes.
        hint: A change, and what it would save.
    """

    total: int
    per_device: int | None
    initial_weights: int
    hint: tuple[str, int] | None


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What each parameter gets. It prints as a table, grouped by label and learning rate.

    Attributes:
        rows: A row per leaf, or per slice of a stacked leaf.
        warnings: What looks wrong with the chain.
        step: The call of `update` that ends the reported update, counted from the start of the run.
    """

    rows: list[Row]
    warnings: list[Finding]
    step: int
    _memory: Memory | None = dataclasses.field(default=None, kw_only=True)
    _accumulates: bool = dataclasses.field(default=False, kw_only=True)
    _counts_from_the_start: bool = dataclasses.field(default=True, kw_only=True)
    # The module of each path, by which rows with no label are grouped.
    _modules: dict[str, Path] = dataclasses.field(default_factory=dict, kw_only=True)
    _label_header: str = dataclasses.field(default="label", kw_only=True)

    @property
    def state_bytes(self) -> int:
        """The size of the optimizer's state, in its real dtypes."""
        return self._memory.total if self._memory else 0

    @property
    def state_bytes_per_device(self) -> int | None:
        """The part of it on each device, or None if no parameter has a `NamedSharding`."""
        return self._memory.per_device if self._memory else None

    @property
    def _groups(self) -> list[list[Row]]:
        return group_rows(self.rows, self._modules)

    def _format_summary(self) -> list[str]:
        total = format_count(sum(math.prod(row.shape) for row in self.rows))
        frozen = format_count(sum(row.frozen_size for row in self.rows))
        state, each = _format_bytes(self.state_bytes), self.state_bytes_per_device
        state += "" if each is None else f", {_format_bytes(each)} per device"
        when = "the update that ends with micro-batch" if self._accumulates else "update"
        since = "" if self._counts_from_the_start else " after this state"
        lines = [
            f"{total} parameters, {frozen} frozen. Optimizer state: {state}.",
            f'Measured at {when} {self.step}{since}. "lr mult" is the lr over the largest lr.',
        ]
        if self._modules and self._label_header == "depth":
            lines.append(
                "The depth column is empty, since names and shapes leave the depths ambiguous. "
                "od.explain_depth(params) reports why."
            )
        if copy := self._memory and self._memory.initial_weights:
            lines.append(
                "Weight decay pulls towards the initial weights, whose copy is "
                f"{_format_bytes(copy)} of the state."
            )
        if hint := self._memory and self._memory.hint:
            lines.append(f"Hint: {hint[0]} would save {_format_bytes(hint[1])}.")
        return lines

    def __repr__(self) -> str:
        notes = [*self._format_summary(), *(f"Warning {w}" for w in self.warnings)]
        wrapped = (textwrap.fill(note, 100, subsequent_indent="  ") for note in notes)
        return "\n".join([format_table(self._groups, "simple", self._label_header), *wrapped])

    def _repr_html_(self) -> str:
        warnings = "".join(f"<p><b>Warning</b> {html.escape(str(w))}</p>" for w in self.warnings)
        summary = "".join(f"<p>{html.escape(line)}</p>" for line in self._format_summary())
        # Not every notebook pads a table's cells.
        spaced = '<table style="border-collapse: separate; border-spacing: 1em 0">'
        table = format_table(self._groups, "html", self._label_header).replace("<table>", spaced, 1)
        # The classes stop Jupyter from reading dollar signs in names as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}{summary}{warnings}</div>'

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws the learning rate by label, which is by depth unless `labels` was given.

        Args:
            ax: The Matplotlib axes to draw on. The default is a new figure's.

        Returns:
            The axes.
        """

        def position(rows: list[Row]) -> int | str:
            label = format_group_name(rows) if rows[0].label is None else rows[0].label
            return label if isinstance(label, int) else paths_lib.escape_unprintable(str(label))

        known = [rows for rows in self._groups if not math.isnan(rows[0].lr)]
        return plot_rates([(position(rows), rows[0].lr) for rows in known], ax)


_MIN_HINT_FRACTION = 0.1
_COMPACT = "compact=True"
# For a buffer outside with_frozen, what would put it inside.
_FIXES: dict[type | None, str] = {
    state_schema.MultiSteps: "finetune's accumulate= in place of optax.MultiSteps",
    ExactRoundingState: "finetune's built-in rounding in place of round_updates",
}
_FREEZE = "with_frozen around the entire optimizer"


def _count_bytes(state_leaf: StateLeaf, sharding: object = None) -> int:
    shape = np.shape(state_leaf.value)
    if isinstance(sharding, jax.sharding.Sharding):
        shape = sharding.shard_shape(shape)
    dtype = getattr(state_leaf.value, "dtype", None) or jax.numpy.result_type(state_leaf.value)
    return math.prod(shape) * dtype.itemsize


def _compute_droppable_fraction(frozen: selectors.Mask) -> float:
    """Returns the fraction of a leaf that needs no state: all, or its frozen slices on one axis."""
    mask = selectors.collapse_mask(frozen)
    slice_spec = SliceSpec.from_mask(mask)
    return float(mask is True if slice_spec is None else slice_spec.dropped.mean())


def _suggest_memory_saving(
    state_leaves: list[StateLeaf], param_leaves: Leaves, frozen: list[selectors.Mask]
) -> tuple[str, int] | None:
    """Returns the change that would remove the most state of frozen elements, and the bytes
    saved.
    """
    freezes = any(state_leaf.is_in(*state_schema.FREEZING) for state_leaf in state_leaves)
    is_compact = any(state_leaf.is_in(CompactState) for state_leaf in state_leaves)
    savings: dict[str, float] = collections.defaultdict(float)
    for state_leaf in state_leaves:
        if (
            state_leaf.param_index is None
            or state_leaf.slice_specs
            or not state_leaf.has_param_shape(param_leaves)
        ):
            continue
        fraction = _compute_droppable_fraction(frozen[state_leaf.param_index])
        change = _FIXES.get(state_leaf.state_type, _FREEZE) if freezes else _FREEZE
        if state_leaf.is_in(*state_schema.FREEZING) and fraction < 1:
            change = _COMPACT
        elif fraction < 1 and not is_compact:
            change += f" and {_COMPACT}"
        savings[change] += fraction * _count_bytes(state_leaf)
    # Two changes save what each would alone, too.
    totals = {
        both: sum(x for one, x in savings.items() if one in both)
        for both in savings
        if savings[both]
    }
    best = max(totals, key=totals.__getitem__, default=None)
    if best is None or totals[best] < _MIN_HINT_FRACTION * sum(map(_count_bytes, state_leaves)):
        return None
    return best, round(totals[best])


def measure_memory(
    tx: optax.GradientTransformation,
    param_leaves: Leaves,
    state: PyTree,
    frozen: list[selectors.Mask],
) -> Memory:
    """Counts the bytes of `state`, or of an initial state if it is None."""
    initial = target.TargetState(tx, param_leaves, is_boxed=False)
    state_leaves = (
        initial.state_leaves if state is None else state_tree.flatten_state(state, param_leaves)
    )
    stored = {
        i: state_leaf
        for i, state_leaf in enumerate(state_leaves)
        if not paths_lib.is_masked(state_leaf.value)
    }

    def get_named_sharding(x: PyTree) -> jax.NamedSharding | None:
        return (
            array_sharding
            if isinstance(array_sharding := getattr(x, "sharding", None), jax.NamedSharding)
            else None
        )

    by_shape = {np.shape(x): get_named_sharding(x) for x in param_leaves.values}

    def get_sharding(i: int, state_leaf: StateLeaf) -> object:
        # A wrapper may have renamed a moment.
        if state_leaf.param_index is None and np.ndim(state_leaf.value):
            return get_named_sharding(state_leaf.value) or by_shape.get(np.shape(state_leaf.value))
        return get_named_sharding(state_leaf.value) or (
            initial.get_sharding(i) if i < len(initial.state_leaves) else None
        )

    is_sharded = any(
        map(
            get_named_sharding,
            [
                *param_leaves.values,
                *(state_leaf.value for state_leaf in stored.values()),
            ],
        )
    )
    return Memory(
        sum(map(_count_bytes, stored.values())),
        sum(
            _count_bytes(state_leaf, get_sharding(i, state_leaf))
            for i, state_leaf in stored.items()
        )
        if is_sharded
        else None,
        sum(
            _count_bytes(state_leaf)
            for state_leaf in stored.values()
            if state_schema.is_initial_weight(state_leaf)
        ),
        _suggest_memory_saving(list(stored.values()), param_leaves, frozen),
    )
