"""Interprets a jaxpr to find the order in which a model uses its parameters.

A set of layer slices is stored as the bits of an int, since a large model has many sets and slices.
"""

import dataclasses
import functools
import itertools
import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Self

import jax
import numpy as np
from jax.extend import core

from optax_discriminative._depth import module_tree
from optax_discriminative._jaxpr import axes, primitives, traversal
from optax_discriminative._jaxpr.traversal import AnyJaxpr, Atom
from optax_discriminative._tree import stacks as stacks_lib
from optax_discriminative._utils.paths import Path, PyTree, Shape

SliceSet = int


def list_bits(group: SliceSet) -> list[int]:
    """Returns the indices in a bitset, in ascending order."""
    return [bit.start() for bit in re.finditer("1", f"{group:b}"[::-1])]


def make_bitset(layer_slices: Iterable[int]) -> SliceSet:
    return union_bitsets(1 << layer_slice for layer_slice in layer_slices)


def union_bitsets(groups: Iterable[SliceSet]) -> SliceSet:
    return functools.reduce(operator.or_, groups, 0)


# Parameters that are joined along a longer axis than this are weights side by side, not layers.
_MAX_CONCATENATED_LAYERS = 1024


def _make_scalar_grid(group: SliceSet) -> np.ndarray:
    return np.array(group, object)


@dataclasses.dataclass(frozen=True, eq=False)
class Origin:
    """The parameters and inputs from which one variable was computed.

    Attributes:
        grid: The group that each slice was computed from. It is a scalar, or has the variable's
            rank and broadcasts over it.
        is_active: Whether it depends on the input. If not, it is at most parameters rearranged.
        is_one_slice: Whether it is one slice of a leaf that is no declared stack.
        mixed_by: The operation through which the slices were mixed, if any.
        value: Computes it, if it depends on neither input nor parameters, as a loop's index may.
    """

    grid: np.ndarray = dataclasses.field(default_factory=lambda: _make_scalar_grid(0))
    is_active: bool = False
    is_one_slice: bool = False
    mixed_by: str = ""
    value: Callable[[], np.ndarray] | None = None

    @classmethod
    def make_activation(cls, layer_slices: SliceSet = 0) -> Self:
        return cls(_make_scalar_grid(layer_slices), is_active=True)

    @functools.cached_property
    def layer_slices(self) -> SliceSet:
        return union_bitsets(self.grid.flat)

    @property
    def varying_axes(self) -> list[int]:
        return [axis for axis, length in enumerate(self.grid.shape) if length > 1]

    def slice_at_step(self, step: int) -> "Origin":
        """Returns the origin of its slice for one step of a scan."""
        grid = self.grid[step % len(self.grid), ...] if self.grid.ndim else self.grid
        compute_full = self.value
        value = None if compute_full is None else lambda: compute_full()[step]
        return dataclasses.replace(self, grid=grid, value=value)


def merge_origins(origins: Sequence[Origin], grid: np.ndarray | None = None) -> Origin:
    """Returns the origin of a value computed from all `origins`.

    Without a `grid`, each element has all their slices.
    """
    return Origin(
        _make_scalar_grid(union_bitsets(origin.layer_slices for origin in origins))
        if grid is None
        else grid,
        is_active=any(origin.is_active for origin in origins),
        is_one_slice=any(origin.is_one_slice for origin in origins),
        mixed_by=next((origin.mixed_by for origin in origins if origin.mixed_by), ""),
    )


def join_alternatives(*origins: Origin) -> Origin:
    """Returns the origin of a value that is one of `origins`, as after a `cond` or any iteration of
    a loop.
    """
    if all(origin is origins[0] for origin in origins):
        return origins[0]
    if any(origin.is_active for origin in origins):
        return merge_origins(origins)
    return merge_origins(origins, _overlay_grids([origin.grid for origin in origins]))


def _overlay_grids(grids: Sequence[np.ndarray]) -> np.ndarray:
    return np.asarray(functools.reduce(lambda a, b: np.asarray(a | b, object), grids), object)


def _reshape_grid(origin: Origin, old: Shape, new: Shape) -> np.ndarray | None:
    """Returns the grid after a reshape that regroups the layer axes only among themselves."""
    start, stop = origin.varying_axes[0], origin.varying_axes[-1] + 1
    for first, last in itertools.combinations(range(len(new) + 1), 2):
        same_start = math.prod(new[:first]) == math.prod(old[:start])
        if same_start and math.prod(new[first:last]) == math.prod(old[start:stop]):
            layers = origin.grid.reshape(origin.grid.shape[start:stop])
            shape = (1,) * first + new[first:last] + (1,) * (len(new) - last)
            return np.broadcast_to(layers, old[start:stop]).reshape(shape)
    return None


def _propagate_grid(eqn: core.JaxprEqn, operand: int, origin: Origin) -> np.ndarray | None:
    """Returns an operand's grid over the result of an operation that keeps its slices apart."""
    result = traversal.get_shape(eqn.outvars[0])
    if not origin.varying_axes:
        return _make_scalar_grid(origin.layer_slices)
    if axes.is_plain_reshape(eqn):
        return _reshape_grid(origin, traversal.get_shape(eqn.invars[0]), result)
    mappings = [axes.map_axis(eqn, operand, axis) for axis in origin.varying_axes]
    destinations = [mapping.output for mapping in mappings if mapping]
    if len(destinations) < len(mappings):
        return None
    layers = origin.grid.squeeze()
    padded = layers.reshape(layers.shape + (1,) * (len(result) - layers.ndim))
    return np.moveaxis(padded, range(layers.ndim), destinations)


def _select_grids(eqn: core.JaxprEqn, operands: Sequence[Origin]) -> list[np.ndarray] | None:
    """Returns each result's grid, for an operation that selects slices of its first operand."""

    def get_known_value(operand: int) -> np.ndarray | None:
        value = operands[operand].value
        return None if value is None else value()

    grids = [operands[0].grid] * len(eqn.outvars)
    for axis in reversed(operands[0].varying_axes):
        selections = axes.find_selections(eqn, axis, get_known_value)
        if selections is not None:
            indices = [
                list(selection.slices) if selection.keeps_axis else selection.slices[0]
                for selection in selections
            ]
            grids = [
                np.asarray(g.take(i, axis), object) for g, i in zip(grids, indices, strict=True)
            ]
        elif axes.map_axis(eqn, 0, axis) is None:
            return None
    ranks_match = all(
        g.ndim == len(traversal.get_shape(var)) for g, var in zip(grids, eqn.outvars, strict=True)
    )
    return grids if ranks_match else None


def _concatenate_grids(
    eqn: core.JaxprEqn, operands: Sequence[Origin], axis: int
) -> np.ndarray | None:
    """Returns the grid of operands that are set side by side, as layers are by `jnp.stack`."""
    result = traversal.get_shape(eqn.outvars[0])
    if result[axis] > _MAX_CONCATENATED_LAYERS:
        return None
    segments = []
    for var, origin in zip(eqn.invars, operands, strict=True):
        shape = traversal.get_shape(var)
        grid = origin.grid if origin.grid.ndim else origin.grid.reshape((1,) * len(shape))
        if len(shape) < len(result):
            segments.append(np.expand_dims(grid, axis))
        else:
            segments += [grid.take([i % grid.shape[axis]], axis) for i in range(shape[axis])]
    return np.concatenate(np.broadcast_arrays(*segments), axis) if segments else None


def _compute_output_grids(
    eqn: core.JaxprEqn, operands: Sequence[Origin]
) -> list[np.ndarray] | None:
    axis = axes.get_concatenation_axis(eqn)
    if axis is not None and (grid := _concatenate_grids(eqn, operands, axis)) is not None:
        return [grid]
    propagated = [_propagate_grid(eqn, i, origin) for i, origin in enumerate(operands)]
    grids = [grid for grid in propagated if grid is not None]
    if len(grids) == len(operands):
        return [_overlay_grids(grids)] * len(eqn.outvars)
    others_have_params = any(origin.layer_slices for origin in operands[1:])
    return None if others_have_params else _select_grids(eqn, operands)


def propagate_param_origins(eqn: core.JaxprEqn, operands: Sequence[Origin]) -> list[Origin]:
    """Returns the origins of the results of an operation on parameters alone."""
    grids = _compute_output_grids(eqn, operands)
    if grids is None:
        mixed = dataclasses.replace(
            merge_origins(operands), mixed_by=primitives.get_display_name(eqn)
        )
        return [mixed] * len(eqn.outvars)
    results = [merge_origins(operands, grid) for grid in grids]
    if not operands[0].varying_axes and axes.takes_one_slice(eqn):
        return [dataclasses.replace(result, is_one_slice=True) for result in results]
    return results


# After two iterations, all that one iteration of a loop reads is upstream of all that the next
# reads.
_MIN_ITERATIONS = 2


def _make_constant_origin(var: Atom, array: PyTree) -> Origin:
    return Origin(value=None if isinstance(array, jax.core.Tracer) else lambda: np.asarray(array))


def _propagate_constants(
    eqn: core.JaxprEqn, within: core.Jaxpr, operands: list[Origin]
) -> list[Origin]:
    """Returns the origins of an operation on no parameter.

    Their values are computed only if they index one.
    """
    values = [origin.value for origin in operands if origin.value]
    if len(values) < len(operands) or not (primitives.is_atomic(eqn) or not operands):
        return [Origin() for _ in eqn.outvars]

    @functools.cache
    def result(index: int) -> np.ndarray:
        with jax.core.eval_context():
            return np.asarray(
                traversal.evaluate_equation(eqn, within, [value() for value in values])[index]
            )

    return [Origin(value=functools.partial(result, i)) for i in range(len(eqn.outvars))]


class Dataflow:
    """Interprets a jaxpr on `Origin`s.

    Attributes:
        upstream: What is upstream of each layer slice's first use, in the order of those uses.
        undeclared_scans: The unstacked leaves that a scan runs over, with its length.
        undeclared_in_scans: The leaves for which the scan also runs over a declared stack.
        looped: The layer slices of which one slice is used downstream of another, as a stack's are.
        assumed_order: The layers that are first used all at once, each with the operation that
            caused it.
        opaque_uses: The layer slices that go into one operation that is opaque, by its name.
    """

    def __init__(self, layout: stacks_lib.Layout) -> None:
        self._layout = layout
        self._used: SliceSet = 0
        self._in_stacks = make_bitset(
            i for i, layer_slice in enumerate(layout.layer_slices) if layer_slice.layer is not None
        )
        self._contents_of_refs: dict[Origin, Origin] = {}
        self.upstream: dict[int, SliceSet] = {}
        self.undeclared_scans: list[tuple[SliceSet, int]] = []
        self.undeclared_in_scans: SliceSet = 0
        self.looped: SliceSet = 0
        self.assumed_order: dict[int, str] = {}
        self.opaque_uses: dict[str, SliceSet] = {}

    def run(self, jaxpr: AnyJaxpr, inputs: Sequence[Origin]) -> list[Origin]:
        return traversal.interpret(jaxpr, inputs, _make_constant_origin, self._apply)

    def record_use(self, operands: Sequence[Origin], operation: str) -> Origin:
        """Records an operation that computes an activation from `operands`."""
        weights = [origin for origin in operands if not origin.is_active]
        in_activations = union_bitsets(
            origin.layer_slices for origin in operands if origin.is_active
        )
        in_weights = union_bitsets(origin.layer_slices for origin in weights)
        self.looped |= in_activations & union_bitsets(
            x.layer_slices for x in weights if x.is_one_slice
        )

        upstream = (in_activations | in_weights) & self._used
        for layers in self._group_by_leaf(in_weights & ~self._used):
            # Several layers of a stack at once are taken to run in the order of their index.
            for position, layer_slice in enumerate(layers):
                self.upstream[layer_slice] = upstream | make_bitset(layers[:position])
            if len(layers) > 1:
                self.assumed_order |= dict.fromkeys(
                    layers, merge_origins(weights).mixed_by or operation
                )
        self._used |= in_weights
        return Origin.make_activation(in_activations | in_weights)

    def _group_by_leaf(self, group: SliceSet) -> list[list[int]]:
        leaves = itertools.groupby(
            list_bits(group), lambda layer_slice: self._layout.layer_slices[layer_slice].leaf
        )
        return [list(layers) for _, layers in leaves]

    def _find_modules(self, group: SliceSet) -> frozenset[Path]:
        """Returns each layer slice's first numbered module, or else its parent module."""
        modules = set()
        for layer_slice in list_bits(group):
            path = self._layout.layer_slices[layer_slice].path
            numbered = (
                path[: i + 1] for i, name in enumerate(path) if module_tree.parse_numbers(name)
            )
            modules.add(next(numbered, path[:-1] or path))
        return frozenset(modules)

    def _apply(self, eqn: core.JaxprEqn, within: core.Jaxpr, inputs: list[Origin]) -> list[Origin]:
        match traversal.parse_call(eqn):
            case traversal.Call(body):
                return self.run(body, inputs)
            case traversal.Cond(branches):
                return list(
                    map(join_alternatives, *(self.run(branch, inputs[1:]) for branch in branches))
                )
            case traversal.Scan() as scan:
                return self._apply_scan(scan, inputs, len(eqn.outvars))
            case traversal.While() as loop:
                return self._apply_while(loop, inputs)

        operands = [self._contents_of_refs.get(origin, origin) for origin in inputs]
        refs = [
            origin for var, origin in zip(eqn.invars, inputs, strict=True) if traversal.is_ref(var)
        ]
        if refs and len(operands) > len(refs):  # It may write to them.
            self._contents_of_refs |= dict.fromkeys(refs, merge_origins(operands))
        return self._apply_primitive(eqn, within, operands) if eqn.outvars else []

    def _apply_primitive(
        self, eqn: core.JaxprEqn, within: core.Jaxpr, operands: list[Origin]
    ) -> list[Origin]:
        if any(origin.is_active for origin in operands) or self._applies_layer(eqn, operands):
            name = primitives.get_display_name(eqn)
            if not primitives.is_atomic(eqn):
                self._record_opaque_use(name, operands)
            return [self.record_use(operands, name)] * len(eqn.outvars)
        if any(origin.layer_slices for origin in operands):
            return propagate_param_origins(eqn, operands)
        return _propagate_constants(eqn, within, operands)

    def _applies_layer(self, eqn: core.JaxprEqn, operands: list[Origin]) -> bool:
        """Returns whether `eqn` applies one module's weights to another's.

        A layer that reads learned queries or prompts is used, although no input reaches it.
        """
        if not primitives.is_product(eqn) or not all(origin.layer_slices for origin in operands):
            return False
        return self._find_modules(operands[0].layer_slices) != self._find_modules(
            operands[1].layer_slices
        )

    def _record_opaque_use(self, operation: str, operands: list[Origin]) -> None:
        slices = [group for x in operands if not x.is_active for group in x.grid.flat]
        new = [group & ~self._used & ~self._in_stacks for group in slices]
        if len({self._find_modules(group) for group in new if group}) > 1:
            self.opaque_uses.setdefault(operation, union_bitsets(new))

    def _apply_while(self, loop: traversal.While, operands: list[Origin]) -> list[Origin]:
        _, constants, carry = loop.split(operands)
        carry = [dataclasses.replace(origin, value=None) for origin in carry]
        for _iteration in range(_MIN_ITERATIONS):
            carry = list(map(join_alternatives, carry, self.run(loop.body, constants + carry)))
        return carry

    def _record_undeclared_scan(self, scanned: list[Origin], length: int) -> None:
        weights = [origin for origin in scanned if origin.layer_slices and not origin.is_active]
        unsliced = union_bitsets(
            origin.layer_slices for origin in weights if 0 not in origin.varying_axes
        )
        if length < 2 or not unsliced:
            return
        has_several_layers = any(len(layers) > 1 for layers in self._group_by_leaf(unsliced))
        if has_several_layers or any(0 in origin.varying_axes for origin in weights):
            self.undeclared_in_scans |= unsliced & ~self._in_stacks
        else:
            self.undeclared_scans.append((unsliced, length))

    def _apply_scan(
        self, scan: traversal.Scan, operands: list[Origin], result_count: int
    ) -> list[Origin]:
        constants, carry, scanned = scan.split(operands)
        self._record_undeclared_scan(scanned, scan.length)
        runs_over_layers = any(0 in origin.varying_axes for origin in scanned)
        # The body may index these itself. It cannot need more iterations for that than they have
        # layer slices.
        stacks = union_bitsets(
            origin.layer_slices for origin in constants + carry if origin.varying_axes
        )
        outputs: dict[int, list[Origin]] = {}
        for iteration, step in enumerate(scan.steps):
            may_use_layer = bool(stacks & ~self._used) and iteration < stacks.bit_count()
            if iteration >= _MIN_ITERATIONS and not (runs_over_layers or may_use_layer):
                carry = [dataclasses.replace(origin, value=None) for origin in carry]
                break
            results = self.run(
                scan.body, constants + carry + [x.slice_at_step(step) for x in scanned]
            )
            carry, outputs[step] = results[: len(carry)], results[len(carry) :]
        by_step = [outputs[step] for step in sorted(outputs)]
        columns = [[row[i] for row in by_step] for i in range(result_count - len(carry))]
        return carry + [merge_origins(column) for column in columns]
