"""`trace_depth` through calls and operations: it is correct, or it raises."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_discriminative as od
from tests.helpers import make_abstract_tree

pytestmark = pytest.mark.every_case

X, STACKED = jnp.ones((3, 4)), {"layers": 0}
SCANNED = make_abstract_tree({"embed": (4, 4), "layers": (4, 4, 4), "mid": (4, 4), "head": (4, 2)})
UNROLLED = make_abstract_tree(dict.fromkeys(("embed", "l_0/w", "l_1/w", "l_2/w", "head"), (4, 4)))


def run_loop(h, layers):
    for w in layers:
        h = jnp.tanh(h @ w)
    return h


def run_scan(h, layers):
    return jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), h, layers)[0]


def run_indexed_loop(h, layers, index):
    return jax.lax.fori_loop(0, 4, lambda i, h: h @ layers[index(i)], h)


def trace_stack_depths(body, **stacked):
    def apply(p, x):
        return body(x @ p["embed"], p["layers"], p["mid"]) @ p["head"]

    depths = od.trace_depth(apply, SCANNED, X, **stacked)
    return np.ravel(depths["layers"]).tolist(), depths["mid"]


# Each takes the activations, the stack and one more layer. It is paired with the expected depths.
BODIES = {
    "a for loop": (lambda h, w, m: run_loop(h @ m, w), [1, 2, 3, 4], 0),
    "unstacked, backwards": (
        lambda h, w, m: run_loop(h, jnp.unstack(w)[::-1]) @ m,
        [4, 3, 2, 1],
        5,
    ),
    "split": (lambda h, w, m: run_loop(h @ m, [x[0] for x in jnp.split(w, 4)]), [1, 2, 3, 4], 0),
    "two halves": (lambda h, w, m: run_scan(run_scan(h, w[:2]) @ m, w[2:]), [1, 2, 3, 4], 3),
    "odd, then even": (lambda h, w, m: run_scan(run_scan(h, w[1::2]), w[::2]) @ m, [3, 1, 4, 2], 5),
    "permuted": (lambda h, w, m: run_scan(h @ m, w[np.array([2, 0, 3, 1])]), [2, 4, 1, 3], 0),
    "rolled": (lambda h, w, m: run_scan(h @ m, jnp.roll(w, 1, 0)), [2, 3, 4, 1], 0),
    "transposed": (
        lambda h, w, m: run_loop(h @ m, jnp.unstack(w.T, axis=2)[::-1]),
        [4, 3, 2, 1],
        0,
    ),
    "regrouped": (
        lambda h, w, m: run_loop(run_loop(h @ m, w.reshape(2, 2, 4, 4)[1]), w[:2]),
        [3, 4, 1, 2],
        0,
    ),
    "indexed from the top": (
        lambda h, w, m: run_indexed_loop(h @ m, w, lambda i: 3 - i),
        [4, 3, 2, 1],
        0,
    ),
}


@pytest.mark.parametrize("name", BODIES)
def test_trace_depth_orders_layers_by_execution(name):
    body, layers, mid = BODIES[name]
    assert trace_stack_depths(body, stacked=STACKED) == (layers, mid)


@pytest.mark.parametrize("name", BODIES)
def test_trace_depth_raises_for_undeclared_stack(name):
    with pytest.raises(ValueError, match="not declared"):
        trace_stack_depths(BODIES[name][0], stacked={})


@pytest.mark.parametrize(
    ("body", "operation"),
    [
        (lambda h, w, m: run_scan(h @ m, jnp.cumsum(w, 0)), "cumsum"),
        (
            lambda h, w, m: run_indexed_loop(h @ m, w, lambda i: jnp.argmax(h @ m) + i),
            "dynamic_slice",
        ),
    ],
)
def test_trace_depth_raises_for_untraceable_order(body, operation):
    with pytest.raises(
        ValueError, match=f"cannot distinguish the layers of 'layers' .*{operation}"
    ):
        trace_stack_depths(body, stacked=STACKED)


def trace_block_depths(run):
    def apply(p, x):
        return run(x @ p["embed"], [p[f"l_{i}"]["w"] for i in range(3)]) @ p["head"]

    depths = od.trace_depth(apply, UNROLLED, X)
    return [depths["embed"], *(depths[f"l_{i}"]["w"] for i in range(3)), depths["head"]]


def run_in_custom_vjp(h, layers):
    function = jax.custom_vjp(run_loop)
    function.defvjp(lambda *args: jax.vjp(run_loop, *args), lambda vjp, g: vjp(g))
    return function(h, layers)


def run_after_debug_print(h, layers):
    jax.debug.print("{} {}", h, layers[::-1])
    return run_loop(h, layers)


def run_through_ref(h, layers):
    ref = jax.new_ref(jnp.zeros_like(h))
    ref[...] = h
    for w in layers:
        ref[...] = ref[...] @ w
    return ref[...]


@pytest.mark.parametrize(
    "run",
    [
        jax.checkpoint(run_loop),
        jax.custom_batching.sequential_vmap(run_loop),
        run_in_custom_vjp,
        run_after_debug_print,
        run_through_ref,
        lambda h, layers: run_scan(h, jnp.stack(layers)),
        lambda h, layers: run_loop(h, jnp.stack(layers)),
    ],
)
def test_trace_depth_orders_blocks_inside_call(run):
    assert trace_block_depths(run) == [0, 1, 2, 3, 4]


def test_trace_depth_raises_for_blocks_inside_opaque_operation():
    with pytest.raises(ValueError, match="to `pure_callback`, and trace_depth cannot see"):
        trace_block_depths(lambda h, layers: jax.pure_callback(run_loop, X, h, layers))

    def one_each(h, layers):
        for w in layers:
            h = jax.pure_callback(np.matmul, X, h, w)
        return h

    assert trace_block_depths(one_each) == [0, 1, 2, 3, 4]
