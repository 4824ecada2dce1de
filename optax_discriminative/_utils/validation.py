"""Types, checks and evaluation of the numbers, schedules and transformations that users pass."""

import contextlib
import math
import numbers
import os
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

from optax_discriminative._utils import numerics
from optax_discriminative._utils.paths import PyTree

# A number, or a scalar array. `optax.inject_hyperparams` passes tracers.
type Scalar = float | np.number | np.ndarray | jax.Array
type ScalarOrSchedule = Scalar | Callable[..., ArrayLike]

# The `update` of a `GradientTransformationExtraArgs`.
UpdateFn = Callable[..., tuple[PyTree, PyTree]]

INJECTED_DTYPE_HINT = (
    "optax.inject_hyperparams rounds numbers to the weights' dtype, unless you pass it "
    "hyperparam_dtype=jnp.float32. To log the learning rate, record=True does without it."
)


def check_number(
    value: object,
    argument: str,
    *,
    low: float = 0.0,
    high: float = math.inf,
    integer: bool = False,
    schedule: bool = False,
    optional: bool = False,
) -> None:
    """Validates a scalar unless it is traced.

    `schedule` also allows a function, and `optional` None.
    """
    if (schedule and callable(value)) or (optional and value is None):
        return
    number = value
    if isinstance(value, jax.Array | np.ndarray | np.number) and value.shape == ():
        if isinstance(value, jax.core.Tracer):
            return
        number = value.item()
    expected_type = ("an int" if integer else "a number") + (" or a schedule" if schedule else "")
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        hint = " YAML reads 1e-1 as text: write 1.0e-1." if isinstance(number, str) else ""
        raise TypeError(f"`{argument}` must be {expected_type}, but is {value!r}.{hint}")
    float_value = float(number)
    if not (math.isfinite(float_value) and low <= float_value <= high) or (
        integer and float_value % 1
    ):
        bounds = f"of at least {low:g}" if high == math.inf else f"in [{low:g}, {high:g}]"
        hint = f" {INJECTED_DTYPE_HINT}" if numerics.is_low_precision(value) else ""
        raise ValueError(
            f"`{argument}` must be finite: {expected_type} {bounds}, but is {value!r}.{hint}"
        )


def check_choice(value: object, argument: str, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        listed = f"{', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}"
        raise ValueError(f"`{argument}` must be {listed}, but is {value!r}.")


def check_flag(value: object, argument: str) -> None:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"`{argument}` must be True or False, but is {value!r}.")


def parse_float_dtype(value: DTypeLike, argument: str) -> np.dtype:
    with contextlib.suppress(TypeError):
        if jnp.issubdtype(dtype := jnp.dtype(value), jnp.floating):
            return np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    raise TypeError(f"`{argument}` must be a float dtype, such as 'bfloat16', but is {value!r}.")


def is_transformation(value: object) -> bool:
    return callable(getattr(value, "init", None)) and callable(getattr(value, "update", None))


def get_update_owner(tx: object) -> object:
    """Returns the object whose bound method `tx.update` is, or None.

    Unlike an attribute of `tx`, this survives code that rebuilds the named tuple.
    """
    return getattr(getattr(tx, "update", None), "__self__", None)


def check_transformation(
    value: optax.GradientTransformation, argument: str
) -> optax.GradientTransformationExtraArgs:
    if not is_transformation(value):
        hint = " Call it first, as in optax.scale_by_adam()." if callable(value) else ""
        raise TypeError(f"`{argument}` must be a GradientTransformation, but is {value!r}.{hint}")
    if isinstance(value, optax.MultiSteps):
        value = optax.GradientTransformationExtraArgs(value.init, value.update)
    return optax.with_extra_args_support(value)


def require_params(params: PyTree, name: str) -> PyTree:
    if params is None:
        raise ValueError(f"{name} needs the parameters: call update(updates, state, params).")
    return params


def evaluate_schedule(value: ScalarOrSchedule, count: jax.Array | None) -> float | jax.Array:
    """Returns a number, or a schedule's value at `count`, as a Python float or in at least
    float32.
    """
    result: PyTree = value(count) if callable(value) else value
    return numerics.promote_to_float32(result) if isinstance(result, jax.Array) else float(result)


def is_equal_or_traced(value: object, number: float) -> bool:
    """Returns whether `value` equals `number` or is a tracer. A schedule gives False."""
    return isinstance(value, jax.core.Tracer) or (not callable(value) and bool(value == number))


def make_zero_count() -> jax.Array:
    return jnp.zeros([], jnp.int32)


def warn_user(message: str) -> None:
    """Issues a `UserWarning` that points at the nearest caller outside this package."""
    package_directory = os.path.dirname(os.path.dirname(__file__))
    warnings.warn(message, skip_file_prefixes=(package_directory + os.sep,))
