"""Traverses and evaluates jaxprs."""

import enum
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax._src.interpreters import ad
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from optax_discriminative._jaxpr import primitives
from optax_discriminative._utils import paths
from optax_discriminative._utils.paths import PyTree

AnyJaxpr = core.Jaxpr | core.ClosedJaxpr


def find_requested_shardings(closed: AnyJaxpr) -> list[object]:
    """Returns, for each output, the sharding that its last operation requests, or None."""
    jaxpr = unwrap_jaxpr(closed)
    requested: dict[int, object] = {}
    for eqn in jaxpr.eqns:
        name = primitives.get_name(eqn)
        if name == "device_put":
            requested.update(zip(map(id, eqn.outvars), eqn.params["devices"], strict=True))
        elif name == "sharding_constraint":
            requested[id(eqn.outvars[0])] = eqn.params["sharding"]
        elif name == "reshard":
            requested[id(eqn.outvars[0])] = eqn.params["dst_sharding"]
    return [requested.get(id(var)) for var in jaxpr.outvars]


Atom = core.Var | core.Literal


def get_shape(var: Atom) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())


def get_dtype(var: Atom) -> np.dtype:
    return getattr(var.aval, "dtype", np.dtype(bool))


def is_array(var: Atom) -> bool:
    return isinstance(var.aval, jax.core.ShapedArray)


def is_ref(var: Atom) -> bool:
    """Returns whether a variable is a mutable array, as `jax.new_ref` makes."""
    return hasattr(var.aval, "inner_aval")


def is_differentiated(tree: PyTree) -> bool:
    """Returns whether the innermost transformation takes a derivative by one of these leaves."""
    return any(isinstance(x, ad.JVPTracer | ad.LinearizeTracer) for x in jax.tree.leaves(tree))


def unwrap_jaxpr(jaxpr: AnyJaxpr) -> core.Jaxpr:
    return jaxpr.jaxpr if isinstance(jaxpr, core.ClosedJaxpr) else jaxpr


def interpret[T](
    closed: AnyJaxpr,
    inputs: Sequence[T],
    constant: Callable[[Atom, PyTree], T],
    apply: Callable[[core.JaxprEqn, core.Jaxpr, list[T]], Sequence[T]],
) -> list[T]:
    """Evaluates a jaxpr on abstract values of the caller's type, which `constant` makes from
    arrays.
    """
    jaxpr = unwrap_jaxpr(closed)
    consts = zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True)
    environment = {var: constant(var, x) for var, x in consts}
    environment.update(zip(jaxpr.invars, inputs, strict=True))

    def read(var: Atom) -> T:
        return constant(var, var.val) if isinstance(var, core.Literal) else environment[var]

    for eqn in jaxpr.eqns:
        results = apply(eqn, jaxpr, [read(var) for var in eqn.invars])
        environment.update(zip(eqn.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


def iter_inner_jaxprs(eqn: core.JaxprEqn) -> Iterator[core.Jaxpr]:
    for value in primitives.get_params(eqn).values():
        for inner in value if isinstance(value, tuple | list) else [value]:
            if isinstance(inner, AnyJaxpr):
                yield unwrap_jaxpr(inner)


def iter_nested_equations(*equations: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    """Yields `equations`, and those of all jaxprs within them, recursively."""
    for eqn in equations:
        yield eqn
        for inner in iter_inner_jaxprs(eqn):
            yield from iter_nested_equations(*inner.eqns)


def evaluate_equation(
    eqn: core.JaxprEqn, within: core.Jaxpr, inputs: Sequence[jax.Array | np.ndarray]
) -> list[jax.Array]:
    """Runs one equation of the jaxpr `within`, whatever its primitive."""
    pairs = zip(eqn.invars, inputs, strict=True)
    values = {var: x for var, x in pairs if not isinstance(var, core.Literal)}
    single_equation = within.replace(
        constvars=[], invars=list(values), outvars=eqn.outvars, eqns=[eqn]
    )
    return jax.core.eval_jaxpr(single_equation, [], *values.values())


def find_used_inputs(closed: AnyJaxpr) -> list[bool]:
    """Returns whether the outputs may depend on each input."""
    jaxpr = unwrap_jaxpr(closed)
    needed = set(map(id, jaxpr.outvars))
    for eqn in reversed(jaxpr.eqns):
        if not needed.isdisjoint(map(id, eqn.outvars)):
            needed.update(map(id, eqn.invars))
    return [id(var) in needed for var in jaxpr.invars]


def find_forwarded_inputs(closed: AnyJaxpr, count: int) -> list[bool]:
    """Returns whether each of the last `count` inputs is also the output at the same index from the
    end.
    """
    jaxpr = unwrap_jaxpr(closed)
    inputs = jaxpr.invars[len(jaxpr.invars) - count :]
    outputs = jaxpr.outvars[len(jaxpr.outvars) - count :]
    return [a is b for a, b in zip(inputs, outputs, strict=True)]


def find_constants(closed: core.ClosedJaxpr) -> list[jax.Array | np.ndarray]:
    """Returns the values that a traced function closes over."""
    atoms = (var for eqn in closed.jaxpr.eqns for var in eqn.invars)
    literals = [
        np.asarray(var.val) for var in atoms if isinstance(var, core.Literal) and get_shape(var)
    ]
    return [*closed.consts, *literals]


def _get_float_constant(var: Atom, value: PyTree) -> frozenset[float]:
    is_known = not isinstance(value, jax.core.Tracer) and not get_shape(var)
    is_float = is_known and jax.numpy.issubdtype(get_dtype(var), np.floating)
    return frozenset([float(value)] if is_float and np.isfinite(value) else [])


def trace_float_constants(
    closed: core.ClosedJaxpr, inputs: Sequence[frozenset[float]]
) -> list[frozenset[float]]:
    """Returns, for each output, the constant floats that it may depend on, given those of each
    input.
    """

    @functools.cache
    def collect_literals(inner: core.Jaxpr) -> frozenset[float]:
        atoms = (var for eqn in iter_nested_equations(*inner.eqns) for var in eqn.invars)
        literals = (var for var in atoms if isinstance(var, core.Literal))
        return frozenset[float]().union(*(_get_float_constant(var, var.val) for var in literals))

    def apply(
        eqn: core.JaxprEqn, _: core.Jaxpr, operands: list[frozenset[float]]
    ) -> list[frozenset[float]]:
        return [
            frozenset[float]().union(*operands, *map(collect_literals, iter_inner_jaxprs(eqn)))
        ] * len(eqn.outvars)

    return interpret(closed, inputs, _get_float_constant, apply)


class CallKind(enum.Enum):
    """What a call does in addition to running its body."""

    PLAIN = enum.auto()
    REMAT = enum.auto()
    CUSTOM_RULE = enum.auto()  # Its values are the body's, but a transformation of it may differ.
    PER_DEVICE = enum.auto()  # The body sees one device's shard of each array.


# Each call's kind, and the parameter that contains its body.
_CALLS = {
    "closed_call": (CallKind.PLAIN, "call_jaxpr"),
    "custom_jvp_call": (CallKind.CUSTOM_RULE, "call_jaxpr"),
    "custom_partitioning": (CallKind.CUSTOM_RULE, "call"),
    "custom_vjp_call": (CallKind.CUSTOM_RULE, "call_jaxpr"),
    "custom_vmap_call": (CallKind.CUSTOM_RULE, "call"),
    "jit": (CallKind.PLAIN, "jaxpr"),
    "remat": (CallKind.REMAT, "jaxpr"),
    "shard_map": (CallKind.PER_DEVICE, "jaxpr"),
}


class Call(NamedTuple):
    """An equation whose operands and results are those of `body`."""

    body: AnyJaxpr
    kind: CallKind


class Cond(NamedTuple):
    """The first operand selects the branch, which takes the others."""

    branches: Sequence[AnyJaxpr]


class Scan(NamedTuple):
    body: AnyJaxpr
    length: int
    reverse: bool
    constant_count: int
    carry_count: int

    def split[T](self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Splits the operands into constants, carry and scanned inputs."""
        start, stop = self.constant_count, self.constant_count + self.carry_count
        return list(operands[:start]), list(operands[start:stop]), list(operands[stop:])

    @property
    def steps(self) -> range:
        """The indices of the slices, in the order in which they are run."""
        return range(self.length)[::-1] if self.reverse else range(self.length)


class While(NamedTuple):
    condition: AnyJaxpr
    body: AnyJaxpr
    condition_constant_count: int
    body_constant_count: int

    def split[T](self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Splits the operands into the condition's constants, the body's constants, and the
        carry.
        """
        start = self.condition_constant_count
        stop = start + self.body_constant_count
        return list(operands[:start]), list(operands[start:stop]), list(operands[stop:])


def _count_sliced(outer: Sequence[Atom], inner: Sequence[Atom]) -> int:
    return sum(len(get_shape(a)) != len(get_shape(b)) for a, b in zip(outer, inner, strict=True))


def _parse_scan(eqn: core.JaxprEqn) -> Scan:
    """Parses a `scan` equation.

    Versions of JAX record the three counts differently, but the ranks show them on all.
    """
    body = eqn.params["jaxpr"]
    scanned_count = _count_sliced(eqn.invars, unwrap_jaxpr(body).invars)
    carry_count = len(eqn.outvars) - _count_sliced(eqn.outvars, unwrap_jaxpr(body).outvars)
    constant_count = len(eqn.invars) - carry_count - scanned_count
    return Scan(body, eqn.params["length"], eqn.params["reverse"], constant_count, carry_count)


def parse_call(eqn: core.JaxprEqn) -> Call | Cond | Scan | While | None:
    """Parses an equation that runs jaxprs. Returns None for any other, and for an unknown call."""
    name, params = primitives.get_name(eqn), primitives.get_params(eqn)
    if name == "cond":
        return Cond(params["branches"])
    if name == "scan":
        return _parse_scan(eqn)
    if name == "while":
        counts = params["cond_nconsts"], params["body_nconsts"]
        return While(params["cond_jaxpr"], params["body_jaxpr"], *counts)
    if name not in _CALLS:
        return None
    kind, key = _CALLS[name]
    body = params.get(key)
    if not isinstance(body, AnyJaxpr):
        return None
    counts = len(unwrap_jaxpr(body).invars), len(unwrap_jaxpr(body).outvars)
    return Call(body, kind) if counts == (len(eqn.invars), len(eqn.outvars)) else None


class _TaggedName(str):
    """A name that equals only itself, so that no cache confuses two tags."""

    tag: object
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__


def add_tag(x: PyTree, tag: object) -> PyTree:
    name = _TaggedName("optax_discriminative")
    name.tag = tag
    return checkpoint_name(x, name)


def get_tag(eqn: core.JaxprEqn) -> object:
    name = primitives.get_params(eqn).get("name")
    return name.tag if isinstance(name, _TaggedName) else None


def evaluate_deduplicated(closed: AnyJaxpr, inputs: Sequence[PyTree]) -> list[PyTree]:
    """Evaluates a jaxpr with common subexpressions eliminated, so that equal outputs are one
    object.
    """
    constants: dict[Hashable, np.ndarray] = {}
    results: dict[Hashable, list[PyTree]] = {}
    select = paths.memoize_by_identity(jax.lax.select_n)

    def constant(var: Atom, value: PyTree) -> PyTree:
        if isinstance(value, jax.Array):
            return value
        value = np.asarray(value, get_dtype(var))
        return constants.setdefault((value.dtype, value.shape, value.tobytes()), value)

    def run(eqn: core.JaxprEqn, within: core.Jaxpr, operands: list[PyTree]) -> list[PyTree]:
        call = parse_call(eqn)
        if isinstance(call, Call) and call.kind is not CallKind.PER_DEVICE:
            return interpret(call.body, operands, constant, apply)
        if isinstance(call, Cond):
            branch_outputs = [
                interpret(branch, operands[1:], constant, apply) for branch in call.branches
            ]
            return list(map(functools.partial(select, operands[0]), *branch_outputs))
        return evaluate_equation(eqn, within, operands)

    def apply(eqn: core.JaxprEqn, within: core.Jaxpr, operands: list[PyTree]) -> list[PyTree]:
        if get_tag(eqn) is not None:
            return operands
        params = [(k, tuple(x) if isinstance(x, list) else x) for k, x in eqn.params.items()]
        key = eqn.primitive, *params, *map(id, operands)
        if key not in results:
            results[key] = run(eqn, within, operands)
        return results[key]

    return interpret(closed, inputs, constant, apply)


def _find_first_indices(keys: Sequence[Hashable]) -> list[int]:
    """Returns, for each key, the index of its first occurrence."""
    first: dict[Hashable, int] = {}
    return [first.setdefault(key, index) for index, key in enumerate(keys)]


def run_deduplicated_loop[T](
    cond_fn: Callable[[T], jax.Array], body: Callable[[T], T], start: T
) -> T:
    """Runs `jax.lax.while_loop`, with one carry for all the leaves that stay identical."""
    leaves, treedef = jax.tree.flatten(start)
    sources = new_sources = _find_first_indices(list(map(id, leaves)))

    def unflatten_carry(carry: dict[int, PyTree]) -> T:
        return jax.tree.unflatten(treedef, [carry[source] for source in sources])

    def step(carry: dict[int, PyTree]) -> dict[int, PyTree]:
        nonlocal new_sources
        after = jax.tree.leaves(body(unflatten_carry(carry)))
        new_sources = _find_first_indices(list(zip(sources, map(id, after), strict=True)))
        return {source: after[source] for source in carry}

    while True:  # Leaves that start out identical may differ in any later iteration.
        carry = {source: leaves[source] for source in sources}
        # A new function, which JAX has not cached.
        jax.eval_shape(lambda loop_carry: step(loop_carry), carry)
        if new_sources == sources:
            return unflatten_carry(
                jax.lax.while_loop(
                    lambda loop_carry: cond_fn(unflatten_carry(loop_carry)), step, carry
                )
            )
        sources = new_sources
