"""Follows one axis of an operand, such as a stack's layers, through an operation."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend import core

from optax_discriminative._jaxpr import primitives, traversal

# Gives the value of an equation's operand, by its index, if that is known while tracing.
KnownOperand = Callable[[int], np.ndarray | None]


class AxisMapping(NamedTuple):
    """The location of an axis in an operation that processes each of its slices independently.

    Attributes:
        inputs: The axis in each input, or None for an input that all slices share.
        output: The axis in each output.
        sizes: The name of the parameter that states the output's length on that axis, if any.
    """

    inputs: Sequence[int | None]
    output: int
    sizes: str | None = None


class SliceSelection(NamedTuple):
    """The slices along an axis that one output contains, and whether it still has that axis."""

    slices: Sequence[int]
    keeps_axis: bool = True


def _shift_axis(axis: int, removed: Sequence[int]) -> int:
    """Returns the index of `axis` after the `removed` axes are deleted."""
    return axis - sum(other < axis for other in removed)


def _map_through_product(eqn: core.JaxprEqn, side: int, axis: int) -> AxisMapping | None:
    summed, batch = eqn.params["dimension_numbers"]
    if axis in summed[side]:
        return None
    if axis in batch[side]:
        batch_index = list(batch[side]).index(axis)
        return AxisMapping([batch[0][batch_index], batch[1][batch_index]], batch_index)
    # The result has the batch axes, then the left operand's free ones, then the right one's.
    among_free = _shift_axis(axis, [*summed[side], *batch[side]])
    if side == 0:
        return AxisMapping([axis, None], len(batch[0]) + among_free)
    return AxisMapping(
        [None, axis], len(traversal.get_shape(eqn.invars[0])) - len(summed[0]) + among_free
    )


def is_plain_reshape(eqn: core.JaxprEqn) -> bool:
    return primitives.get_name(eqn) == "reshape" and eqn.params["dimensions"] is None


def _map_through_reshape(eqn: core.JaxprEqn, axis: int) -> AxisMapping | None:
    old, new = traversal.get_shape(eqn.invars[0]), traversal.get_shape(eqn.outvars[0])
    for candidate, length in enumerate(new):
        if length == old[axis] and math.prod(new[:candidate]) == math.prod(old[:axis]):
            return AxisMapping([axis], candidate, "new_sizes")
    return None


def get_concatenation_axis(eqn: core.JaxprEqn) -> int | None:
    """Returns the axis of the result along which `eqn` concatenates or stacks its operands, if it
    does.
    """
    key = {"concatenate": "dimension", "stack": "axis"}.get(primitives.get_name(eqn))
    return None if key is None else eqn.params[key]


def map_axis(eqn: core.JaxprEqn, operand: int, axis: int) -> AxisMapping | None:
    """Maps `axis` of one operand to the outputs.

    Returns None if `eqn` mixes or selects its slices.
    """
    name, params = primitives.get_name(eqn), eqn.params
    shapes, result = (
        [traversal.get_shape(var) for var in eqn.invars],
        traversal.get_shape(eqn.outvars[0]),
    )
    length = shapes[operand][axis]
    if (
        name in primitives.ELEMENTWISE
        and len(eqn.outvars) == 1
        and len(result) == len(shapes[operand])
    ):
        return AxisMapping(
            [axis if s[axis : axis + 1] == (length,) else None for s in shapes], axis
        )
    if name == "dot_general":
        return _map_through_product(eqn, operand, axis)
    if name == "transpose":
        return AxisMapping([axis], list(params["permutation"]).index(axis))
    if name == "broadcast_in_dim":
        return AxisMapping([axis], params["broadcast_dimensions"][axis], "shape")
    if is_plain_reshape(eqn):
        return _map_through_reshape(eqn, axis)
    if name in primitives.REDUCTIONS or name == "squeeze":
        removed = params["dimensions" if name == "squeeze" else "axes"]
        return None if axis in removed else AxisMapping([axis], _shift_axis(axis, removed))
    if name == "slice" and result[axis] == length:
        return AxisMapping([axis], axis, "limit_indices")
    if name == "concatenate" and params["dimension"] != axis:
        return AxisMapping([axis] * len(shapes), axis)
    if name == "stack":
        return AxisMapping([axis] * len(shapes), axis + (params["axis"] <= axis))
    if name == "split" and params["axis"] != axis:
        return AxisMapping([axis], axis)
    if name == "unstack" and params["axis"] != axis:
        return AxisMapping([axis], _shift_axis(axis, [params["axis"]]))
    if name == "rev" and axis not in params["dimensions"]:
        return AxisMapping([axis], axis)
    return None


def _find_gather_selection(
    eqn: core.JaxprEqn, axis: int, get_known_operand: KnownOperand
) -> list[SliceSelection] | None:
    """Returns the selection of a gather from `jnp.take` with known indices, all in range, or
    None.
    """
    numbers = eqn.params["dimension_numbers"]
    shape, result = traversal.get_shape(eqn.invars[0]), traversal.get_shape(eqn.outvars[0])
    if not numbers.start_index_map == numbers.collapsed_slice_dims == (axis,):
        return None
    indices = get_known_operand(1)
    if indices is None or not np.all((indices >= 0) & (indices < shape[axis])):
        return None
    before, after = shape[:axis], shape[axis + 1 :]
    if indices.size == 1 and result == (*before, *after):
        return [SliceSelection(indices.ravel().tolist(), keeps_axis=False)]
    others = tuple(i for i in range(len(shape)) if i != axis)
    if result == (*before, indices.size, *after) and numbers.offset_dims == others:
        return [SliceSelection(indices.ravel().tolist())]
    return None


def find_selections(
    eqn: core.JaxprEqn, axis: int, get_known_operand: KnownOperand
) -> list[SliceSelection] | None:
    """Returns the slices of the first operand along `axis` that each output contains, or None if
    unknown.
    """
    name, params = primitives.get_name(eqn), eqn.params
    length = traversal.get_shape(eqn.invars[0])[axis]
    if name == "rev" and axis in params["dimensions"]:
        return [SliceSelection(range(length)[::-1])]
    if name == "split" and params["axis"] == axis:
        edges = itertools.accumulate(map(int, params["sizes"]), initial=0)
        return [SliceSelection(range(start, stop)) for start, stop in itertools.pairwise(edges)]
    if name == "unstack" and params["axis"] == axis:
        return [SliceSelection(range(i, i + 1), keeps_axis=False) for i in range(length)]
    if name == "slice":
        stride = params["strides"][axis] if params["strides"] else 1
        return [
            SliceSelection(
                range(params["start_indices"][axis], params["limit_indices"][axis], stride)
            )
        ]
    if name == "dynamic_slice":
        size = traversal.get_shape(eqn.outvars[0])[axis]
        start_index = np.zeros((), int) if size == length else get_known_operand(1 + axis)
        if start_index is None:
            return None
        start = int(np.clip(start_index, 0, length - size))
        return [SliceSelection(range(start, start + size))]
    if name == "gather":
        return _find_gather_selection(eqn, axis, get_known_operand)
    return None


def takes_one_slice(eqn: core.JaxprEqn) -> bool:
    """Returns whether an output is one of several slices of the first operand, along any axis."""

    def any_index(operand: int) -> np.ndarray:
        return np.zeros(traversal.get_shape(eqn.invars[operand]), int)

    axes = [axis for axis, length in enumerate(traversal.get_shape(eqn.invars[0])) if length > 1]
    selections = [
        selection for axis in axes for selection in find_selections(eqn, axis, any_index) or ()
    ]
    return any(len(selection.slices) == 1 for selection in selections)
