"""Compares a model's depths with the order in which it first uses its parameters."""

import collections
from typing import NamedTuple

import jax
import numpy as np

import optax_discriminative as od
from optax_discriminative._depth.dataflow import list_bits


class Recorded(NamedTuple):
    """A model's parameters. Each run lists those first used together, and those upstream."""

    name: str
    shapes: dict[str, tuple[int, ...]]
    runs: list[list[tuple[int, int]]]


def faults(model: Recorded, depths: list[int]) -> list[str]:
    """Where a parameter has a lower depth than one that feeds it."""
    names, uses = list(model.shapes), [use for run in model.runs for use in run]
    at_depth: dict[int, int] = collections.defaultdict(int)
    for i, depth in enumerate(depths):
        at_depth[depth] |= 1 << i
    found = []
    for first, upstream in uses:
        above = [depth for depth, members in at_depth.items() if members & upstream]
        for i in (i for i in list_bits(first) if max(above, default=0) > depths[i]):
            # A table that the blocks share, as of relative positions, is stem by BEiT's rule,
            # though it is first read in the midst of the first block.
            is_stem = min(above) >= depths[i] == max(above) - 1
            if not (is_stem and any(f & at_depth[max(above)] and up >> i & 1 for f, up in uses)):
                found.append(f"{names[i]} has depth {depths[i]}, but follows depth {max(above)}")
    return found


def judge(model: Recorded) -> tuple[str, str]:
    """The result on a model, and for any but a right one its first reason."""
    tree = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in model.shapes.items()}
    try:
        depths = od.label_by_depth()(tree)
    except ValueError as error:
        return "ambiguous", str(error).splitlines()[1].removeprefix("- ")
    if wrong := faults(model, [depths[name] for name in tree]):
        return "wrong", wrong[0]
    used = {i for run in model.runs for first, _ in run for i in list_bits(first)}
    return (
        "correct" if len(used) >= 0.9 * len(tree) else "labelled, ran in part or not at all"
    ), ""
