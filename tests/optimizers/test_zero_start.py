"""Under `lamb`, a layer that starts at zero follows AdamW for the whole run."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_discriminative as od
from tests.helpers import (
    assert_close,
    fill_like,
    make_train_step,
    sample_gradients,
    sample_like,
    train_steps,
)

ADAMW = optax.adamw(0.01, eps=1e-6, weight_decay=0.1)
WITH_RATIO = optax.lamb(0.01, weight_decay=0.1)


def make_lamb(**options):
    return od.lamb(0.01, weight_decay=0.1, **options)


def make_stack_with_zeros(*layers):
    kernel = np.array(sample_like(jnp.ones((4, 3, 3))))
    kernel[list(layers)] = 0
    return {"layers": {"kernel": jnp.asarray(kernel)}}


def train_each_slice(references, params, grads):
    slices = [
        train_steps(tx, params["layers"]["kernel"][i], [g["layers"]["kernel"][i] for g in grads])[0]
        for i, tx in enumerate(references)
    ]
    return {"layers": {"kernel": np.stack(slices)}}


def test_zero_flags_make_head_learn_as_under_adamw():
    x = jax.random.normal(jax.random.key(0), (256, 8))
    y = x @ jax.random.normal(jax.random.key(1), (8, 4))
    rate = optax.warmup_cosine_decay_schedule(0.0, 3e-3, 200, 2000)

    def loss(params):
        return jnp.mean((x @ params["head"]["kernel"] - y) ** 2)

    def trained(tx):
        start = {"head": {"kernel": jnp.zeros((8, 4))}}

        def step(current, _):
            return make_train_step(tx)(*current, jax.grad(loss)(current[0])), None

        return jax.lax.scan(step, (start, tx.init(start)), length=2000)[0][0]

    actual = trained(od.lamb(rate, weight_decay=0.01))
    assert_close(actual, trained(optax.adamw(rate, eps=1e-6, weight_decay=0.01)), atol=1e-4)
    assert loss(actual) < 0.05 * jnp.mean(y**2)


@pytest.mark.parametrize("options", [{}, {"frozen": "layers/0"}])
def test_zero_flags_are_set_per_slice_at_first_update(options):
    params, tx = make_stack_with_zeros(1, 3), make_lamb(**options)
    grads, first = sample_gradients(params, 3), optax.set_to_zero() if options else WITH_RATIO
    result, _ = train_steps(tx, params, grads, tx.init(fill_like(params, 0.0)))
    assert_close(result, train_each_slice([first, ADAMW, WITH_RATIO, ADAMW], params, grads))


def test_zero_flags_yield_to_explicit_mask():
    params = make_stack_with_zeros(1)
    grads = sample_gradients(params, 3)
    result, _ = train_steps(make_lamb(adapt_mask=od.weight_decay_mask()), params, grads)
    assert_close(result, train_each_slice([WITH_RATIO] * 4, params, grads))


@pytest.mark.parametrize("compact", [None, False])
def test_zero_flags_are_preserved_by_migration_and_set_for_unfrozen_layers(compact):
    params = make_stack_with_zeros(1, 3)
    grads = sample_gradients(params, 5)
    params, state = train_steps(make_lamb(frozen="layers/[:2]", compact=compact), params, grads[:2])
    result, _ = train_steps(
        make_lamb(), params, grads[2:], od.migrate_state(state, make_lamb(), params)
    )
    late = train_each_slice([WITH_RATIO, ADAMW], make_stack_with_zeros(1, 3), grads[2:])
    early = train_each_slice([WITH_RATIO, ADAMW] * 2, make_stack_with_zeros(1, 3), grads)
    assert_close(result["layers"]["kernel"][:2], late["layers"]["kernel"], atol=1e-5)
    assert_close(result["layers"]["kernel"][2:], early["layers"]["kernel"][2:])


def test_zero_flags_are_reset_for_resized_head():
    old = {"body": jnp.ones((2, 2)), "head": jnp.zeros((2, 2))}
    new = old | {"head": jnp.full((2, 3), 5.0)}
    state = od.migrate_state(train_steps(make_lamb(), old)[1], make_lamb(), new)
    assert_close(make_lamb().update(fill_like(new), state, new)[0]["head"], jnp.full((2, 3), -0.05))
