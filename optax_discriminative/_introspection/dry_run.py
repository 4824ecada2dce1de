"""Runs or traces an unknown transformation on dummy values, to detect what it does."""

import contextlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_discriminative import _states
from optax_discriminative._introspection import annotations, state_tree
from optax_discriminative._jaxpr import traversal
from optax_discriminative._utils import paths
from optax_discriminative._utils.paths import PyTree

_LARGEST_AXIS = 2
# A wrapper such as `optax.MultiSteps` may wait this long before its first update.
_MIN_STEPS, _MAX_STEPS = 3, 100_000
# What a transformation raises when it needs other parameters, arguments or a mesh.
INCOMPATIBILITY_ERRORS = (
    AssertionError,
    ValueError,
    TypeError,
    LookupError,
    NameError,
    AttributeError,
    jax.errors.UnexpectedTracerError,
)


def _compute_dummy_loss(params: PyTree) -> jax.Array:
    return jnp.asarray(optax.tree_utils.tree_norm(params, squared=True) / 2, jnp.float32)


ExtraArgsFn = Callable[[PyTree], dict[str, object]]
# The keywords that optimizers require. Some reject unknown ones.
_EXTRA_ARGS: tuple[ExtraArgsFn, ...] = (
    lambda params: {},
    lambda params: {"value": np.float32(1)},
    lambda params: {"value": np.float32(1), "batch_weight": np.float32(1)},
    lambda params: {"value": np.float32(1), "grad": params, "value_fn": _compute_dummy_loss},
    lambda params: {"obj_fn": _compute_dummy_loss},
)


def try_extra_args[T](attempt: Callable[[ExtraArgsFn], T]) -> T | None:
    """Returns the result of `attempt` for the first set of extra arguments with which it runs, or
    None.
    """
    for extra_args in _EXTRA_ARGS:
        with contextlib.suppress(*INCOMPATIBILITY_ERRORS):
            return attempt(extra_args)
    return None


def shrink_params(params: PyTree) -> PyTree:
    return jax.tree.map(
        lambda x: np.ones([min(n, _LARGEST_AXIS) for n in np.shape(x)], np.float32), params
    )


def is_descending(tx: optax.GradientTransformationExtraArgs, params: PyTree) -> bool | None:
    """Returns whether the first update of `tx` opposes the gradient, or None if it cannot run on
    `params`.
    """

    def run(params: PyTree, extra_args: ExtraArgsFn) -> jax.Array:
        # Some optimizers subtract old weights from new ones, which would lose a tiny first update.
        weights = jax.tree.map(lambda x: x * 2.0**-20, params)

        def step(carry: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
            count, is_nonzero, is_negative, state = carry
            updates, state = tx.update(params, state, weights, **extra_args(params))
            for u in jax.tree.leaves(updates):
                # At the start of a warm-up the update is -0.0, which still has its sign.
                is_nonzero, is_negative = (
                    is_nonzero | jnp.any(u != 0),
                    is_negative | jnp.all(jnp.signbit(u)),
                )
            return count + 1, is_nonzero, is_negative, state

        def should_continue(carry: tuple[PyTree, ...]) -> jax.Array:
            return carry[0] < jnp.where(carry[1], _MIN_STEPS, _MAX_STEPS)

        first: tuple[PyTree, ...] = (0, False, False, tx.init(weights))
        return jax.lax.while_loop(should_continue, step, first)[2]

    with jax.core.eval_context():  # The caller may be in the middle of a trace.
        result = try_extra_args(lambda extra: jax.jit(lambda p: run(p, extra))(params))
        return None if result is None else bool(result)


def check_not_injected(*values: object) -> None:
    if any(isinstance(value, jax.Array) for value in values):
        raise ValueError(
            "Under accumulation, a learning rate or a weight decay must be a Python number or a "
            "schedule, but one is a JAX array, as optax.inject_hyperparams passes. That advances "
            "its schedules at every micro-batch, not at every update. Put it inside the "
            "accumulation, od.accumulate(injected_optimizer, every), or name both in its "
            "`static_args`, or leave it out and log the learning rate with record=True. For a "
            "constant, pass float(learning rate), or if it is traced, lambda _: learning rate."
        )


def check_optimizer_not_injected(tx: optax.GradientTransformationExtraArgs, params: PyTree) -> None:
    """Raises ValueError if `tx` closes over a scalar array, unless it has its own schedule."""
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(np.shape(x), jnp.float32), paths.unwrap_variables(params)
    )
    init, state = jax.make_jaxpr(tx.init, return_shape=True)(shapes)
    if _states.StepCount in state_tree.parse_state_tree(
        state
    ).list_state_types() or annotations.ScheduledLearningRate() in annotations.iter_annotations(
        init
    ):
        return

    def find_scalars(extra_args: ExtraArgsFn) -> list[object]:
        def update(weights: PyTree, state: PyTree) -> PyTree:
            return tx.update(weights, state, weights, **extra_args(weights))

        arrays = traversal.find_constants(jax.make_jaxpr(update)(shapes, state))
        return [x for x in arrays if not x.shape and jnp.issubdtype(x.dtype, jnp.floating)]

    check_not_injected(*(try_extra_args(find_scalars) or ()))
