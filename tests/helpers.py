"""Small trees, and functions that run and compare transformations."""

import functools
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util
from jax.extend.core import jaxpr_as_fun

import optax_discriminative as od

ROOT = pathlib.Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
FUNCTIONS = [name for name in od.__all__ if name.islower()]
# quick_compiles.py turns XLA's optimizations off, which suits all but a program that runs for long.
optimized_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 1})


def nest_paths(leaves_by_path):
    return traverse_util.unflatten_dict(dict(leaves_by_path), sep="/")


def flatten_paths(tree):
    return traverse_util.flatten_dict(tree, sep="/")


def make_abstract_tree(shapes):
    """A tree of `ShapeDtypeStruct`s from `{"a/b": shape}`."""
    return nest_paths({path: jax.ShapeDtypeStruct(s, jnp.float32) for path, s in shapes.items()})


def add_prefix(prefix, shapes):
    return {f"{prefix}/{path}": shape for path, shape in shapes.items()}


def make_dense_shapes(name, fan_in=8, fan_out=8):
    return {f"{name}/kernel": (fan_in, fan_out), f"{name}/bias": (fan_out,)}


def make_norm_shapes(name, width=8):
    return {f"{name}/scale": (width,), f"{name}/bias": (width,)}


def make_block_shapes(name, width=8):
    return add_prefix(
        name,
        make_norm_shapes("norm", width)
        | make_dense_shapes("up", width, 16)
        | make_dense_shapes("down", 16, width),
    )


def make_blocks(name, count, width=8):
    """`name` contains `{}` for the number."""
    return {k: v for i in range(count) for k, v in make_block_shapes(name.format(i), width).items()}


def make_vit_shapes(depth=3):
    stem = {"cls_token": (1, 1, 8), "pos_embed": (1, 4, 8)} | make_dense_shapes(
        "patch_embed", 12, 8
    )
    return (
        stem
        | make_blocks("blocks/{}", depth)
        | make_norm_shapes("norm")
        | make_dense_shapes("head", 8, 4)
    )


def sample_like(tree, seed=0, scale=1.0):
    rng = np.random.default_rng(seed)

    def draw(x):
        values = rng.standard_normal(x.shape)
        if jnp.issubdtype(x.dtype, jnp.complexfloating):
            values = values + 1j * rng.standard_normal(x.shape)
        return jnp.asarray(np.asarray(scale * values).astype(x.dtype))

    return jax.tree.map(draw, tree)


def make_vit(depth=3, seed=0):
    return sample_like(make_abstract_tree(make_vit_shapes(depth)), seed)


def make_small_vit(depth=3, seed=0):
    """Fewer leaves, of the same ranks. A test's time goes into compiling for each leaf."""
    shapes = {"pos_embed": (1, 4, 8), "patch_embed/kernel": (12, 8)} | make_dense_shapes(
        "head", 8, 4
    )
    for i in range(depth):
        shapes |= make_dense_shapes(f"blocks/{i}/up", 8, 16) | {f"blocks/{i}/down/kernel": (16, 8)}
    return sample_like(make_abstract_tree(shapes), seed)


def fill_like(tree, value=1.0):
    return jax.tree.map(lambda x: jnp.asarray(np.full(x.shape, value, x.dtype)), tree)


def stack_blocks(tree, axis=0, name="blocks"):
    """The scanned form of a tree whose blocks are `name/0`, `name/1` and so on."""
    layers = [tree[name][str(i)] for i in range(len(tree[name]))]
    return tree | {name: jax.tree.map(lambda *xs: jnp.asarray(np.stack(xs, axis)), *layers)}


def make_train_step(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def run_unfused(function):
    """Traces as `jax.jit` does, but runs each operation alone, so that tests share their compiles.

    It serves for a reference, and to test what is decided while tracing. Rounding, sharding and
    donation depend on how XLA compiles the whole program, so their tests need `jax.jit`.
    """

    def run(*args):
        jaxpr, outputs = jax.make_jaxpr(function, return_shape=True)(*args)
        return jax.tree.structure(outputs).unflatten(jaxpr_as_fun(jaxpr)(*jax.tree.leaves(args)))

    return run


def sample_gradients(params, steps, start=0):
    return [sample_like(params, seed=100 + i) for i in range(start, start + steps)]


def train_steps(tx, params, grads=3, state=None, wrap=jax.jit):
    """Takes a step for each of `grads`, which may be a count. Returns parameters and state."""
    state, step = tx.init(params) if state is None else state, wrap(make_train_step(tx))
    for g in sample_gradients(params, grads) if isinstance(grads, int) else grads:
        params, state = step(params, state, g)
    return params, state


def train_unfused(tx, params, grads=3, state=None):
    """The parameters after `train`, run `op_by_op`."""
    return train_steps(tx, params, grads, state, run_unfused)[0]


def compute_update(tx, params, grads=None):
    """The first update, by default for gradients of 1."""
    grads = fill_like(params) if grads is None else grads
    return jax.jit(tx.update)(grads, tx.init(params), params)[0]


def collect_updates(tx, params, steps, state=None):
    """Each leaf's largest update at each step, for constant weights and gradients of 1."""

    def step(state, _):
        updates, state = tx.update(jax.tree.map(jnp.ones_like, params), state, params)
        return state, jax.tree.map(lambda u: abs(u).max(), updates)

    state, sizes = jax.lax.scan(step, tx.init(params) if state is None else state, length=steps)
    return jax.device_get(sizes), state


def _promote_to_64_bits(x):
    return np.asarray(x).astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, a), b in pairs:
        assert np.shape(a) == np.shape(b), path
        np.testing.assert_allclose(
            _promote_to_64_bits(a), _promote_to_64_bits(b), rtol, atol, False, str(path)
        )


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def compute_depths(shapes, labels=None):
    tree = flatten_paths((labels or od.label_by_depth())(make_abstract_tree(shapes)))
    return {path: np.ravel(d).tolist() if np.ndim(d) else d for path, d in tree.items()}


def eval_suggested_call(message):
    """Evaluates the `od....(...)` call that a message prints."""
    return eval(re.search(r"^    (od\..*)$", str(message), re.MULTILINE)[1], {"od": od, "re": re})


def is_parameter_shaped(path, leaf):
    """Whether a state's leaf is shaped like a parameter. LAMB has one array of flags for all."""
    return leaf.ndim > 0 and not re.search(r"\.(is_zero|layers)\b", jax.tree_util.keystr(path))
