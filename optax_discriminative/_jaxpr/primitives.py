"""Classifies JAX's primitives, and reads their names and parameters."""

from collections.abc import Mapping

from jax._src import ad_checkpoint, hijax
from jax.extend import core

from optax_discriminative._utils.paths import PyTree

_RENAMED = {"remat2": "remat"}
# Under flags such as `jax_remat3`, one primitive represents many operations, which it stores as
# objects.
_WRAPPED_OPERATIONS = {
    ad_checkpoint.RematTraced: "remat",
    ad_checkpoint.CheckpointName: "name",
    getattr(hijax, "CustomJVPTraced", None): "custom_jvp_call",  # JAX 0.11.0 does not have it.
    hijax.CustomVJPTraced: "custom_vjp_call",
}


def _make_name_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These return their operands' values, perhaps on another device.
IDENTITIES = _make_name_set("""
    copy device_put layout_constraint name optimization_barrier pbroadcast pvary reshard
    sharding_constraint stop_gradient
""")
# Each element of the result depends only on the same element of each operand.
ELEMENTWISE = IDENTITIES | _make_name_set("""
    abs acos acosh add add_any and asin asinh atan atan2 atanh bitcast_convert_type cbrt ceil clamp
    complex conj convert_element_type cos cosh div eq erf erf_inv erfc exp exp2 expm1 floor ge gt
    imag integer_pow is_finite le log log1p logistic lt max min mul ne neg nextafter not or pow real
    reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical
    sign sin sinh sqrt square sub tan tanh xor
""")
REDUCTIONS = _make_name_set("reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum")
# These select elements of their first operand.
INDEXING = _make_name_set("dynamic_slice gather rev slice tile")
# These only move elements, and combine none.
REARRANGING = INDEXING | _make_name_set("""
    broadcast_in_dim concatenate dynamic_update_slice pad reshape scatter split squeeze stack
    transpose unstack
""")
_PRODUCTS = _make_name_set("conv_general_dilated dot_general")


def get_name(eqn: core.JaxprEqn) -> str:
    wrapped = eqn.params.get("_prim")
    if wrapped is not None:
        return _WRAPPED_OPERATIONS.get(type(wrapped), type(wrapped).__name__)
    return _RENAMED.get(eqn.primitive.name, eqn.primitive.name)


def get_params(eqn: core.JaxprEqn) -> Mapping[str, PyTree]:
    wrapped = eqn.params.get("_prim")
    if wrapped is None:
        return eqn.params
    if "traced" in wrapped.params:
        return {**wrapped.params, "call_jaxpr": wrapped.params["traced"].jaxpr}
    return wrapped.params


def get_display_name(eqn: core.JaxprEqn) -> str:
    """Returns the name of a jitted function, or else of the primitive."""
    return eqn.params["name"] if get_name(eqn) == "jit" else get_name(eqn)


def is_product(eqn: core.JaxprEqn) -> bool:
    """Returns whether an equation is a matrix product or a convolution."""
    return get_name(eqn) in _PRODUCTS


def is_sign(eqn: core.JaxprEqn) -> bool:
    return get_name(eqn) == "sign"


def is_sum(eqn: core.JaxprEqn) -> bool:
    """Returns whether an equation adds up elements of an array."""
    return get_name(eqn) == "reduce_sum" or is_product(eqn)


def is_atomic(eqn: core.JaxprEqn) -> bool:
    """Returns whether an equation is known to read its operands at once, as a custom kernel may
    not.
    """
    name = get_name(eqn)
    return name in ELEMENTWISE or name in REDUCTIONS or name in REARRANGING or name in _PRODUCTS
