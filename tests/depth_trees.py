"""Parts of parameter trees, as shapes by path, for the tests of depth."""

from tests.helpers import (
    add_prefix,
    make_block_shapes,
    make_blocks,
    make_dense_shapes,
    make_norm_shapes,
)

EMBED = {"embed/embedding": (50, 8)}
HEAD = make_dense_shapes("head", 8, 5)
BODY = EMBED | make_blocks("blocks/{}", 2) | HEAD


def make_conv_shapes(name, fan_in, fan_out):
    return {f"{name}/kernel": (3, 3, fan_in, fan_out)}


def add_layer_axis(name, count, axis=0):
    return {path: (*s[:axis], count, *s[axis:]) for path, s in make_block_shapes(name).items()}


def number_blocks(name, count, start=1):
    return {name.format(i): start + i for i in range(count)}


def make_residual_shapes(name, width):
    shapes = (
        make_conv_shapes("conv1", width, width)
        | make_norm_shapes("bn1", width)
        | make_conv_shapes("conv2", width, width)
    )
    return add_prefix(name, shapes)


def expand_depths(shapes, expected):
    def depth(path):
        return expected[max((p for p in expected if f"{path}/".startswith(f"{p}/")), key=len)]

    return {path: depth(path) for path in shapes}
