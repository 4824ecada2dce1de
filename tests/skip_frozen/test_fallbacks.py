"""`skip_frozen` leaves a program as it was, and saves work or warns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import core
from jax.interpreters import mlir

import optax_discriminative as od
from benchmarks.flops import matmul_flops
from tests.helpers import assert_close, sample_like

pytestmark = pytest.mark.every_case

STACK, X = sample_like(jnp.ones((8, 3, 3)), scale=0.7), jnp.ones((2, 3))
FROZEN = np.arange(8)[:, None, None] < 6


def run_scan(stack, x):
    return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0]


def make_gradient_fns(model):
    """The gradient with `skip_frozen`, after checking it against the plain one, and that one."""
    plain = jax.grad(lambda stack: model(stack, X).sum())
    cheap = jax.grad(od.skip_frozen(lambda stack: model(stack, X).sum(), FROZEN))
    assert_close(jax.jit(cheap)(STACK), np.where(FROZEN, 0, jax.jit(plain)(STACK)), atol=1e-5)
    return cheap, plain


def run_in_pairs(stack, x):
    pairs = (jax.lax.slice_in_dim(stack, start, None, 2) for start in (0, 1))
    return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w[0]) @ w[1], None), x, tuple(pairs))[0]


def run_platform_dependent(stack, x):
    kernel = core.Primitive("for_tpus_only")
    kernel.def_abstract_eval(lambda a: a)
    mlir.register_lowering(kernel, lambda _, a: [a], platform="tpu")
    jax.interpreters.ad.deflinear2(kernel, lambda g, _: [g])
    return jax.lax.platform_dependent(
        stack, x, tpu=lambda *a: kernel.bind(run_scan(*a)), default=run_scan
    )


def run_in_loop(stack, x):
    for w in stack:
        x = jnp.tanh(x @ w)
    return x


def run_with_head_reading_stack(stack, x):
    @jax.custom_vjp
    def head(stack, x):
        return x @ x.T

    def backward(saved, g):
        return jnp.zeros_like(saved[0]), (g + g.T) @ saved[1]

    head.defvjp(lambda *inputs: (head(*inputs), inputs), backward)
    return head(stack, run_scan(stack, x))


@pytest.mark.parametrize(
    "model",
    [
        run_in_pairs,
        run_platform_dependent,
        run_in_loop,
        jax.checkpoint(run_scan),
        run_with_head_reading_stack,
    ],
)
def test_skip_frozen_saves_flops(model):
    cheap, plain = make_gradient_fns(model)
    assert matmul_flops(cheap, STACK) < 0.7 * matmul_flops(plain, STACK)


def run_with_ref(stack, x):
    seen = jax.new_ref(jnp.zeros(8))

    def layer(x, step):
        seen[step[1]] = (x := jnp.tanh(x @ step[0])).sum()
        return x, None

    jax.lax.scan(layer, x, (stack, jnp.arange(8)))
    return seen[...]


@pytest.mark.parametrize(
    "model",
    [
        lambda s, x: jax.lax.fori_loop(0, 7, lambda i, x: jnp.tanh(x @ s[i]), x) @ s[7],
        lambda s, x: run_scan(s[jnp.arange(5) + 3], x),
        lambda s, x: run_scan(jnp.concatenate([s, s[5:]]), x),
        run_with_ref,
    ],
)
def test_skip_frozen_warns_on_fallback(model):
    with pytest.warns(UserWarning, match="cannot keep a stack's frozen layers apart"):
        make_gradient_fns(model)


def test_skip_frozen_does_not_warn_for_penalty_in_micro_batch_loop():
    def model(stack, x):
        return jax.lax.map(lambda row: run_scan(stack, row) + jnp.sum(stack**2), x)

    make_gradient_fns(model)
