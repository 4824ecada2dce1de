"""Counts a function's matrix products. XLA's own count takes a loop's body once."""

import math
from collections.abc import Callable

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from optax_discriminative._jaxpr.traversal import AnyJaxpr, get_shape, unwrap_jaxpr


def _count(jaxpr: core.Jaxpr) -> int:
    total = 0
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "dot_general":
            (summed, _), _ = eqn.params["dimension_numbers"]
            depth = math.prod(get_shape(eqn.invars[0])[axis] for axis in summed)
            total += 2 * depth * math.prod(get_shape(eqn.outvars[0]))
        inner = [*eqn.params.values(), *eqn.params.get("branches", ())]
        within = sum(_count(unwrap_jaxpr(x)) for x in inner if isinstance(x, AnyJaxpr))
        total += within * (eqn.params["length"] if eqn.primitive.name == "scan" else 1)
    return total


def matmul_flops(function: Callable[..., object], *args: object) -> int:
    """The FLOPs of the products that the results depend on, times the lengths of their scans."""
    jaxpr = unwrap_jaxpr(jax.make_jaxpr(function)(*args))
    return _count(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])
