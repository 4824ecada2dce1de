"""Evaluates a jaxpr with a stack's frozen and trainable layers in separate arrays, for
`skip_frozen`.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from optax_discriminative._jaxpr import axes, primitives, traversal
from optax_discriminative._jaxpr.traversal import AnyJaxpr, Atom
from optax_discriminative._tree import slices as slices_lib
from optax_discriminative._tree.slices import SliceSpec
from optax_discriminative._utils import sharding as sharding_lib

# Neighbouring slices that are all frozen or all trainable: a start and a stop.
Span = tuple[int, int]


@dataclasses.dataclass(frozen=True, eq=False)
class Tracked:
    """An array. Using `full` is always correct: no gradient reaches a frozen slice through it."""

    full: jax.Array

    def get_segment(self, axis: int, start: int, stop: int) -> jax.Array:
        """Returns the slices from `start` to `stop` along `axis`."""
        return slices_lib.take_slices(
            self.full, SliceSpec(axis, self.full.shape[axis], ((start, stop),))
        )


class Constant(Tracked):
    """An array that has no gradient at all."""


@dataclasses.dataclass(frozen=True, eq=False)
class Joined(Tracked):
    """The result of a `Split` that an operation had to use as one array.

    Attributes:
        length: How many slices it had.
        has_matrices: Whether each was a matrix or more, as layers are and a table's rows are not.
        operation: The name of that operation.
    """

    length: int
    has_matrices: bool
    operation: str


@dataclasses.dataclass(frozen=True, eq=False)
class Split(Tracked):
    """A stack whose spans of frozen and trainable slices are computed separately.

    Attributes:
        axis: Its layer axis.
        frozen: Whether each slice has no gradient.
        edges: Where spans start and stop, in increasing order.
        compute: Computes the slices from `start` to `stop`, which are in one span, from those
            slices of the parameters alone.
        is_parameter: Whether it is more than a scan's output, so that a fallback deserves a
            warning.
    """

    axis: int
    frozen: np.ndarray
    edges: tuple[int, ...]
    compute: Callable[[int, int], jax.Array]
    is_parameter: bool = True

    def get_segment(self, axis: int, start: int, stop: int) -> jax.Array:
        if axis != self.axis:
            return super().get_segment(axis, start, stop)
        if self.frozen[start:stop].all():
            return jax.lax.stop_gradient(super().get_segment(axis, start, stop))
        return self.compute(start, stop)

    def precompute_spans(self) -> "Split":
        """Returns a copy with its spans computed, so that a loop sums a gradient only for those
        spans.
        """
        spans = [(a, b) for a, b in itertools.pairwise(self.edges) if not self.frozen[a:b].all()]
        segments = {span: self.compute(*span) for span in spans}
        return dataclasses.replace(self, compute=make_segment_lookup(segments, self.axis))


def make_segment_lookup(
    segments: Mapping[Span, jax.Array], axis: int
) -> Callable[[int, int], jax.Array]:
    def compute(start: int, stop: int) -> jax.Array:
        first, last = next((a, b) for a, b in segments if a <= start and stop <= b)
        return Tracked(segments[first, last]).get_segment(axis, start - first, stop - first)

    return compute


def to_joined(value: Tracked, operation: str) -> Joined | None:
    """Returns the `Joined` that results if `operation` uses `value` as one array, or None."""
    if isinstance(value, Split) and value.is_parameter:
        return Joined(value.full, len(value.frozen), value.full.ndim > 2, operation)
    return value if isinstance(value, Joined) else None


def wrap_value(var: Atom, x: jax.Array) -> Tracked:
    """Wraps an array of which only the type is known."""
    is_discrete = traversal.is_array(var) and not jnp.issubdtype(
        traversal.get_dtype(var), jnp.inexact
    )
    return Constant(x) if is_discrete else Tracked(x)


def merge_edges(splits: Iterable[Split]) -> tuple[int, ...]:
    return tuple(sorted({edge for split in splits for edge in split.edges}))


def get_frozen_slices(value: Tracked, axis: int | None) -> np.ndarray:
    """Returns whether each slice along `axis` has no gradient, or one bool for all of them."""
    if isinstance(value, Split) and value.axis == axis:
        return value.frozen
    return np.array([isinstance(value, Constant)])


def wrap_parameter(x: jax.Array, frozen: bool | np.ndarray) -> Tracked:
    """Wraps a parameter of which `frozen` freezes all or some elements."""
    stopped = jax.lax.stop_gradient(x)
    if frozen is True:
        return Constant(stopped)
    full, slice_spec = jnp.where(frozen, stopped, x), SliceSpec.from_mask(frozen)
    if slice_spec is None:
        return Tracked(full)
    edges = tuple(sorted({0, slice_spec.length, *itertools.chain(*slice_spec.ranges)}))

    def compute(start: int, stop: int) -> jax.Array:
        segment = Tracked(x).get_segment(slice_spec.axis, start, stop)
        # Some layers of a nested scan's cycle.
        segment_mask = np.take(frozen, range(start, stop), slice_spec.axis)
        return (
            jnp.where(segment_mask, jax.lax.stop_gradient(segment), segment)
            if segment_mask.any()
            else segment
        )

    return Split(full, slice_spec.axis, slice_spec.dropped, edges, compute)


def _find_joined_inputs(eqn: core.JaxprEqn, inputs: Sequence[Tracked]) -> list[Joined]:
    name = primitives.get_display_name(eqn)
    return list(filter(None, (to_joined(x, name) for x in inputs)))


def can_split_scan(eqn: core.JaxprEqn, scan: traversal.Scan) -> bool:
    """Returns whether a scan can be split into one scan for each span.

    JAX fails to differentiate a frozen span that writes to a ref.
    """
    has_gradient = [
        jnp.issubdtype(traversal.get_dtype(var), jnp.inexact)
        for var in eqn.invars
        if traversal.is_ref(var)
    ]
    return all(map(traversal.is_array, scan.split(eqn.invars)[2])) and not any(has_gradient)


def find_scan_fallbacks(
    eqn: core.JaxprEqn, scan: traversal.Scan, inputs: Sequence[Tracked]
) -> Iterator[str]:
    """Yields the operations that made a scan receive a stack as one array."""
    if not can_split_scan(eqn, scan):
        inputs = [to_joined(x, "a scan with a ref") or x for x in inputs]
    constants, carry, scanned = scan.split(inputs)
    for x in scanned:
        if not isinstance(x, Joined) or scan.length < 2:
            continue
        if x.has_matrices or x.length % scan.length == 0:
            yield x.operation
    # A constant that is still split is followed into the body. The carry is not.
    full: list[Tracked] = [x for x in constants if isinstance(x, Joined)]
    full += [x for x in carry if isinstance(x, Split)]
    for joined_value in filter(None, (to_joined(x, "a scan's carry") for x in full)):
        if joined_value.has_matrices or joined_value.length == scan.length:
            yield joined_value.operation


def find_fallbacks(
    eqn: core.JaxprEqn, inputs: Sequence[Tracked], loops: Sequence[int]
) -> Iterator[str]:
    """Yields the operations that cause a fallback in an opaque equation, within scans of the
    lengths `loops`.
    """
    if not _find_joined_inputs(eqn, inputs):
        return
    # It may receive the full model and use only its head.
    if isinstance(call := traversal.parse_call(eqn), traversal.Call):
        inputs = list(itertools.compress(inputs, traversal.find_used_inputs(call.body)))
    _, *nested = traversal.iter_nested_equations(eqn)
    inner_loops = [
        loop
        for loop in map(traversal.parse_call, nested)
        if isinstance(loop, traversal.Scan | traversal.While)
    ]
    lengths = [*loops, *(loop.length for loop in inner_loops if isinstance(loop, traversal.Scan))]
    indexes_in_loop = bool(loops) and primitives.get_name(eqn) in primitives.INDEXING
    runs_layers = indexes_in_loop or any(map(primitives.is_product, nested)) or bool(inner_loops)
    for joined_value in _find_joined_inputs(eqn, inputs):
        if joined_value.length in lengths or (joined_value.has_matrices and runs_layers):
            yield joined_value.operation


def wrap_unsplit_outputs(
    eqn: core.JaxprEqn, inputs: Sequence[Tracked], full_arrays: Sequence[jax.Array]
) -> list[Tracked]:
    """Wraps the outputs of an equation that no `Split` passes through.

    Stack-shaped outputs become `Joined`.
    """
    outputs = list(map(wrap_value, eqn.outvars, full_arrays))
    reads_no_activation = all(isinstance(x, Constant | Split | Joined) for x in inputs)
    for joined_value in _find_joined_inputs(eqn, inputs):
        for i, var in enumerate(eqn.outvars):
            shape = traversal.get_shape(var)
            is_the_stack = (
                joined_value.length in shape or math.prod(shape) == joined_value.full.size
            )
            is_some_layers = joined_value.has_matrices and reads_no_activation and len(shape) > 2
            if (is_the_stack or is_some_layers) and not isinstance(outputs[i], Constant):
                outputs[i] = dataclasses.replace(joined_value, full=full_arrays[i])
    return outputs


def _resize_params(
    params: Mapping[str, object], mapping: axes.AxisMapping, length: int
) -> dict[str, object]:
    """Returns an operation's parameters, for a segment of `length` slices."""

    def adjusted(name: str, value: object) -> object:
        if isinstance(value, jax.NamedSharding):
            return slices_lib.fit_sharding(value, mapping.output, length)
        if name == mapping.sizes and isinstance(value, tuple):
            return slices_lib.resize_axis(value, mapping.output, length)
        return value

    return {name: adjusted(name, value) for name, value in params.items()}


def _apply_by_segment(
    eqn: core.JaxprEqn,
    inputs: Sequence[Tracked],
    full_arrays: Sequence[jax.Array],
    mapping: axes.AxisMapping,
) -> list[Tracked]:
    with_axes = list(zip(inputs, mapping.inputs, strict=True))
    splits = [x for x, axis in with_axes if isinstance(x, Split) and x.axis == axis]
    frozen = functools.reduce(np.logical_and, (get_frozen_slices(x, axis) for x, axis in with_axes))

    def compute(output: int, start: int, stop: int) -> jax.Array:
        operands = [x.full if a is None else x.get_segment(a, start, stop) for x, a in with_axes]
        # Under `jax_remat3`, its primitive is tied to one shape.
        if primitives.get_name(eqn) == "name":
            return checkpoint_name(operands[0], primitives.get_params(eqn)["name"])
        with eqn.ctx.manager:
            result = eqn.primitive.bind(
                *operands, **_resize_params(eqn.params, mapping, stop - start)
            )
        return result[output] if eqn.primitive.multiple_results else result

    edges, is_parameter = merge_edges(splits), any(x.is_parameter for x in splits)
    return [
        Split(full, mapping.output, frozen, edges, functools.partial(compute, i), is_parameter)
        for i, full in enumerate(full_arrays)
    ]


def _take_indices(x: jax.Array, axis: int, slices: Sequence[int]) -> jax.Array:
    """Returns the `slices` of `x` along `axis`, using the simplest operation that selects them."""
    first, last = slices[0], slices[-1]
    if list(slices) == list(range(first, last + 1)):
        is_all = len(slices) == x.shape[axis]
        return x if is_all else Tracked(x).get_segment(axis, first, last + 1)
    if list(slices) == list(range(first, last - 1, -1)):
        return jax.lax.rev(_take_indices(x, axis, slices[::-1]), [axis])
    return jnp.take(x, np.asarray(slices), axis, mode="clip")


def _wrap_selection(
    x: Split, full: jax.Array, selections: Mapping[int, axes.SliceSelection]
) -> Tracked:
    """Wraps `full`, which contains the `selections` of `x`, by axis."""
    layers = np.asarray(selections[x.axis].slices, int)
    frozen = x.frozen[layers]
    if frozen.all() or not full.size:
        return Constant(jax.lax.stop_gradient(full))
    span_of_each = np.searchsorted(x.edges, layers, "right")
    edges = (0, *(np.flatnonzero(np.diff(span_of_each)) + 1).tolist(), len(layers))

    def compute(start: int, stop: int) -> jax.Array:
        layer_indices = layers[start:stop]
        lowest = int(layer_indices.min())
        segment = x.get_segment(x.axis, lowest, int(layer_indices.max()) + 1)
        for axis, selection in selections.items():
            segment = _take_indices(
                segment,
                axis,
                (layer_indices - lowest).tolist() if axis == x.axis else selection.slices,
            )
        return segment if selections[x.axis].keeps_axis else segment.squeeze(x.axis)

    if len(edges) == 2:
        return Tracked(compute(0, len(layers)))
    return dataclasses.replace(x, full=full, frozen=frozen, edges=edges, compute=compute)


def _propagate_selection(
    eqn: core.JaxprEqn, x: Split, full_arrays: Sequence[jax.Array]
) -> list[Tracked] | None:
    """Propagates a selection or permutation of the layers that is known at trace time."""

    def literal(operand: int) -> np.ndarray | None:
        var = eqn.invars[operand]
        return np.asarray(var.val) if isinstance(var, core.Literal) else None

    by_axis = {}
    for axis in range(x.full.ndim):
        selections = axes.find_selections(eqn, axis, literal)
        if selections is not None:
            by_axis[axis] = selections
        elif axis == x.axis or axes.map_axis(eqn, 0, axis) is None:
            return None
    return [
        _wrap_selection(x, full, {axis: selections[i] for axis, selections in by_axis.items()})
        for i, full in enumerate(full_arrays)
    ]


def _apply_barrier(x: Tracked, full: jax.Array) -> Tracked:
    if not isinstance(x, Split):
        return dataclasses.replace(x, full=full)

    def compute(start: int, stop: int) -> jax.Array:
        return jax.lax.optimization_barrier(x.compute(start, stop))

    return dataclasses.replace(x, full=full, compute=compute)


def propagate_splits(
    eqn: core.JaxprEqn, inputs: Sequence[Tracked], full_arrays: Sequence[jax.Array]
) -> list[Tracked] | None:
    """Returns the outputs of `eqn`, whose values are `full_arrays`, as splits, or None if that is
    not possible.
    """
    splits = [(i, x) for i, x in enumerate(inputs) if isinstance(x, Split)]
    if not splits or not full_arrays:
        return None
    if primitives.get_name(eqn) == "optimization_barrier":
        return list(map(_apply_barrier, inputs, full_arrays))
    operand, split = max(splits, key=lambda pair: pair[1].is_parameter)
    if mapping := axes.map_axis(eqn, operand, split.axis):
        return _apply_by_segment(eqn, inputs, full_arrays, mapping)
    return _propagate_selection(eqn, split, full_arrays) if operand == 0 else None


Arrays = list[jax.Array]
# Runs the bodies of a call or a conditional, each given as a function of no arguments.
Transform = Callable[[list[Callable[[], Arrays]]], Arrays]


def _get_full_arrays(values: Sequence[Tracked]) -> Arrays:
    return [value.full for value in values]


def _make_remat_transform(eqn: core.JaxprEqn) -> Transform:
    params = primitives.get_params(eqn)
    prevent_cse = bool(np.any(params.get("prevent_cse", True)))
    remat = functools.partial(jax.checkpoint, policy=params["policy"], prevent_cse=prevent_cse)
    return lambda bodies: remat(bodies[0])()


def _make_cond_transform(eqn: core.JaxprEqn, index: jax.Array) -> Transform:
    platforms_of_branches = eqn.params.get("branches_platforms")
    if platforms_of_branches is None:
        return functools.partial(jax.lax.switch, index)

    def by_platform(bodies: list[Callable[[], Arrays]]) -> Arrays:
        named: dict[str, Callable[[], Arrays]] = {}
        for platforms, body in zip(platforms_of_branches, bodies, strict=True):
            named |= dict.fromkeys(platforms or ["default"], body)
        return jax.lax.platform_dependent(**named)

    return by_platform


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """Runs jaxprs on `Tracked` values.

    Attributes:
        on_fallback: Takes the name of an operation that made the layers run from a full stack.
        loops: The lengths of the scans around what is being run.
    """

    on_fallback: Callable[[str], None]
    loops: tuple[int, ...] = ()

    def run(self, closed: AnyJaxpr, inputs: Sequence[Tracked]) -> list[Tracked]:
        def constant(var: Atom, x: jax.Array) -> Tracked:
            return Constant(x) if isinstance(var, core.Literal) else wrap_value(var, x)

        return traversal.interpret(closed, inputs, constant, self._apply)

    def _report(self, operations: Iterable[str]) -> None:
        for operation in operations:
            self.on_fallback(operation)

    def _apply(self, eqn: core.JaxprEqn, jaxpr: core.Jaxpr, inputs: list[Tracked]) -> list[Tracked]:
        call = traversal.parse_call(eqn)
        if isinstance(call, traversal.Scan):
            self._report(find_scan_fallbacks(eqn, call, inputs))
        if any(isinstance(x, Split) for x in inputs):
            with eqn.ctx.manager:
                if (outputs := self._enter(eqn, inputs)) is not None:
                    return outputs

        full_arrays = traversal.evaluate_equation(eqn, jaxpr, _get_full_arrays(inputs))
        if not eqn.effects and all(isinstance(x, Constant) for x in inputs):
            pairs = zip(eqn.outvars, full_arrays, strict=True)
            return [Constant(x) if traversal.is_array(var) else Tracked(x) for var, x in pairs]
        if isinstance(call, traversal.Scan):
            return list(map(wrap_value, eqn.outvars, full_arrays))
        if outputs := propagate_splits(eqn, inputs, full_arrays):
            return outputs
        self._report(find_fallbacks(eqn, inputs, self.loops))
        return wrap_unsplit_outputs(eqn, inputs, full_arrays)

    def _enter(self, eqn: core.JaxprEqn, inputs: list[Tracked]) -> list[Tracked] | None:
        """Propagates splits into an operation that contains a jaxpr.

        Returns None if that is not possible.
        """
        params = primitives.get_params(eqn)
        match traversal.parse_call(eqn):
            case traversal.Call(body, traversal.CallKind.PLAIN):
                inputs = self._constrain_all(inputs, params.get("in_shardings"))
                return self._constrain_all(self.run(body, inputs), params.get("out_shardings"))
            case traversal.Call(body, traversal.CallKind.REMAT) if not params.get("differentiated"):
                return self._run_transformed(eqn, [body], inputs, _make_remat_transform(eqn))
            case traversal.Cond(branches):
                return self._run_transformed(
                    eqn, branches, inputs[1:], _make_cond_transform(eqn, inputs[0].full)
                )
            case traversal.Scan() as scan if can_split_scan(eqn, scan):
                return self._scan(eqn, scan, inputs)
        return None

    def _constrain_all(
        self, values: list[Tracked], shardings: Sequence[object] | None
    ) -> list[Tracked]:
        return values if shardings is None else list(map(self._constrain, values, shardings))

    def _constrain(self, value: Tracked, sharding: object) -> Tracked:
        if not isinstance(sharding, jax.sharding.Sharding):
            return value
        return self.run(
            jax.make_jaxpr(lambda x: sharding_lib.constrain_sharding(x, sharding))(value.full),
            [value],
        )[0]

    def _run_transformed(
        self,
        eqn: core.JaxprEqn,
        bodies: Sequence[AnyJaxpr],
        inputs: list[Tracked],
        transform: Transform,
    ) -> list[Tracked]:
        """Runs `bodies` under `transform`, which returns only full arrays."""
        joined_value: dict[int, Joined] = {}

        def call(body: AnyJaxpr) -> Arrays:
            outputs = self.run(body, inputs)
            for i, output in enumerate(outputs):
                if joined := to_joined(output, primitives.get_name(eqn)):
                    joined_value[i] = joined
            return _get_full_arrays(outputs)

        full_arrays = transform([functools.partial(call, body) for body in bodies])
        return [
            dataclasses.replace(joined_value[i], full=x)
            if i in joined_value
            else wrap_value(eqn.outvars[i], x)
            for i, x in enumerate(full_arrays)
        ]

    def _scan(
        self, eqn: core.JaxprEqn, scan: traversal.Scan, inputs: list[Tracked]
    ) -> list[Tracked]:
        constants, start, scanned = scan.split(inputs)
        constants = [x.precompute_spans() if isinstance(x, Split) else x for x in constants]
        stacks = [x for x in scanned if isinstance(x, Split) and x.axis == 0]
        edges = merge_edges(stacks) or (0, scan.length)
        spans = list(itertools.pairwise(edges))
        carry, outputs = _get_full_arrays(start), {}
        for span in reversed(spans) if scan.reverse else spans:
            carry, outputs[span] = self._scan_span(eqn, scan, constants, carry, scanned, span)

        def stacked(i: int) -> Tracked:
            segments = {span: outputs[span][i] for span in spans}
            full = jax.lax.concatenate(list(segments.values()), 0)
            if len(spans) == 1:
                return Tracked(full)
            # NNX returns a stack's parameters as outputs, and a second call scans over those.
            none_frozen = np.zeros(scan.length, bool)
            return Split(
                full,
                0,
                none_frozen,
                edges,
                make_segment_lookup(segments, 0),
                is_parameter=False,
            )

        stacked_count = len(eqn.outvars) - len(carry)
        return [*map(wrap_value, eqn.outvars, carry), *map(stacked, range(stacked_count))]

    def _scan_span(
        self,
        eqn: core.JaxprEqn,
        scan: traversal.Scan,
        constants: list[Tracked],
        carry: Arrays,
        scanned: list[Tracked],
        span: Span,
    ) -> tuple[Arrays, Arrays]:
        """Scans over one span.

        Frozen layers are indexed in place, since a slice would copy them.
        """
        start, stop = span
        inner = dataclasses.replace(self, loops=(*self.loops, scan.length))
        in_place, segments = {}, {}
        for i, x in enumerate(scanned):
            frozen = np.broadcast_to(get_frozen_slices(x, 0), scan.length)[start:stop]
            if frozen.size and frozen.all():
                in_place[i] = jax.lax.stop_gradient(x.full)
            else:
                segments[i] = x.get_segment(0, start, stop)

        def body(
            carry: Arrays, step: tuple[jax.Array, dict[int, jax.Array]]
        ) -> tuple[Arrays, Arrays]:
            index, sliced = step

            def get_layer(i: int) -> Tracked:
                if i in sliced:
                    return Tracked(sliced[i])
                return Constant(jax.lax.dynamic_index_in_dim(in_place[i], index, keepdims=False))

            operands = [*constants, *map(Tracked, carry), *map(get_layer, range(len(scanned)))]
            outputs = _get_full_arrays(inner.run(scan.body, operands))
            return outputs[: len(carry)], outputs[len(carry) :]

        steps = jnp.arange(start, stop, dtype=jnp.uint32), segments
        return jax.lax.scan(body, carry, steps, reverse=scan.reverse, unroll=eqn.params["unroll"])
