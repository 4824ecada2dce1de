"""Annotations that this package's transformations add to a jaxpr, for code that inspects an
optimizer.

An annotation compiles to nothing and, unlike a keyword argument, no wrapper can drop it.
"""

import dataclasses
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core

from optax_discriminative._introspection import rounded_updates
from optax_discriminative._jaxpr import traversal
from optax_discriminative._jaxpr.traversal import AnyJaxpr
from optax_discriminative._tree import context, selectors
from optax_discriminative._tree import stacks as stacks_lib
from optax_discriminative._tree.leaves import Leaves, PerLeaf
from optax_discriminative._tree.selectors import Labels
from optax_discriminative._utils import numerics, paths
from optax_discriminative._utils.numerics import Factor
from optax_discriminative._utils.paths import Path, PyTree

PERTURBATION = 0.5


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """The structure that a transformation assumes for the parameters.

    Attributes:
        stacks: The layer axes of each leaf in a declared stack.
        varying: The axis along which a leaf's multiplier varies.
        frozen: The mask of each leaf that is frozen in part.
        declared: The `stacked` that it was given or inherited.
    """

    stacks: dict[Path, stacks_lib.Axes] = dataclasses.field(default_factory=dict)
    varying: dict[Path, stacks_lib.Axes] = dataclasses.field(default_factory=dict)
    frozen: dict[Path, np.ndarray] = dataclasses.field(default_factory=dict)
    declared: stacks_lib.DeclaredStacks = ()

    @property
    def axes(self) -> dict[Path, stacks_lib.Axes]:
        return self.varying | self.stacks


@dataclasses.dataclass(frozen=True, eq=False)
class Frozen:
    """The masks of a `with_frozen`, over the unsliced leaves."""

    masks: dict[Path, selectors.Mask]


@dataclasses.dataclass(frozen=True, eq=False)
class Depths:
    """The source of a transformation's depths. If `labels` is None, that is `label_by_depth`."""

    labels: Labels | None
    stacks: stacks_lib.DeclaredStacks | None


@dataclasses.dataclass(frozen=True)
class Scaled:
    """An update that has been multiplied.

    Attributes:
        multiplier: The transformation that did it, and a number that distinguishes those with the
            same name.
        path: The parameter.
        is_scheduled: Whether the factor changes with the step.
        has_ramp: Whether it rises through fractions at some time.
    """

    multiplier: tuple[str, int]
    path: Path
    is_scheduled: bool
    has_ramp: bool


@dataclasses.dataclass(frozen=True)
class Rounded:
    """An update that `round_updates` has seen."""

    path: Path


@dataclasses.dataclass(frozen=True)
class Orthogonalized:
    """A parameter that `muon` treats as a matrix."""

    path: Path


@dataclasses.dataclass(frozen=True)
class Accumulating:
    """How many micro-batches make an update, unless that is traced."""

    every: int | None


@dataclasses.dataclass(frozen=True)
class FirstMomentDecay:
    """The `b1` of this package's Adam."""

    b1: float


@dataclasses.dataclass(frozen=True)
class ScheduledLearningRate:
    """Indicates that one of this package's optimizers has a learning rate schedule."""


Annotation = (
    Structure
    | Frozen
    | Depths
    | Scaled
    | Rounded
    | Orthogonalized
    | Accumulating
    | FirstMomentDecay
    | ScheduledLearningRate
)


@dataclasses.dataclass(eq=False)
class Probe:
    """How this package's transformations behave while they are measured.

    Under any probe, they do not clip, and `muon` does not orthogonalize.

    Attributes:
        perturbed: The multiplier whose factors are to be `PERTURBATION` times as large.
        flags_rounding: Whether each rounded update becomes -1, to detect a later change.
    """

    perturbed: tuple[str, int] | None = None
    flags_rounding: bool = False

    def apply(self, x: jax.Array, annotation: Annotation) -> jax.Array:
        if isinstance(annotation, Scaled) and annotation.multiplier == self.perturbed:
            return x * PERTURBATION
        if isinstance(annotation, Rounded) and self.flags_rounding:
            return jnp.where(x != 0, -1, x)
        return x


def activate_probe(probe: Probe | None) -> AbstractContextManager[None]:
    return context.override_context(probe=probe)


def is_probed() -> bool:
    return context.get_context().probe is not None


def annotate(x: jax.Array, annotation: Annotation) -> jax.Array:
    probe = context.get_context().probe
    value = probe.apply(x, annotation) if isinstance(probe, Probe) else x
    return rounded_updates.copy_registration(x, traversal.add_tag(value, annotation))


def add_annotation(annotation: Annotation) -> None:
    """Adds an annotation that refers to no value."""
    traversal.add_tag(np.zeros((), np.float32), annotation)


def get_annotation(eqn: core.JaxprEqn) -> Annotation | None:
    tag = traversal.get_tag(eqn)
    return tag if isinstance(tag, Annotation) else None


def iter_annotations(jaxpr: AnyJaxpr) -> Iterator[Annotation]:
    return filter(
        None,
        map(get_annotation, traversal.iter_nested_equations(*traversal.unwrap_jaxpr(jaxpr).eqns)),
    )


def collect_init_annotations(tx: optax.GradientTransformation, params: PyTree) -> list[Annotation]:
    """Returns the annotations of `tx.init` on the shapes of `params`, without its warnings."""

    def make_abstract(x: PyTree) -> jax.ShapeDtypeStruct | None:
        """Returns None for the functions and flags of an Equinox model, which no optimizer
        receives.
        """
        if isinstance(x, float):
            return jax.ShapeDtypeStruct((), np.float32)
        return jax.ShapeDtypeStruct(x.shape, x.dtype) if hasattr(x, "dtype") else None

    with warnings.catch_warnings(action="ignore"):
        jaxpr = jax.make_jaxpr(lambda p: tx.init(p))(
            jax.tree.map(make_abstract, paths.unwrap_variables(params))
        )
    return list(iter_annotations(jaxpr))


def merge_structures(annotations: Iterable[Annotation]) -> Structure:
    merged = Structure()
    for annotation in annotations:
        if isinstance(annotation, Structure):
            merged.stacks.update(annotation.stacks)
            merged.varying.update(annotation.varying)
            merged.frozen.update(annotation.frozen)
    return merged


def merge_frozen_masks(
    annotations: Iterable[Annotation], leaves: Leaves
) -> dict[Path, selectors.Mask]:
    """Returns the union of the frozen masks, except those of leaves that `per_layer` has
    reshaped.
    """
    shapes = leaves.index_by_path(leaves.spec.shapes)
    masks: dict[Path, selectors.Mask] = dict.fromkeys(leaves.paths, False)
    for annotation in annotations:
        for path, mask in annotation.masks.items() if isinstance(annotation, Frozen) else ():
            if path in shapes and np.ndim(mask) in (0, len(shapes[path] or ())):
                masks[path] = masks[path] | mask
    return masks


def annotate_structure(
    leaves: Leaves, *, frozen: Iterable[selectors.Mask] = (), factors: Iterable[Factor] = ()
) -> None:
    stacks = zip(leaves.paths, leaves.layer_axes if leaves.stacks else (), strict=False)
    varying = zip(leaves.paths, map(selectors.find_varying_axes, factors), strict=False)
    masks = zip(leaves.paths, frozen, strict=False)
    structure = Structure(
        {path: axes for path, axes in stacks if axes},
        {path: axes for path, axes in varying if len(axes) == 1},
        {path: mask for path, mask in masks if isinstance(mask, np.ndarray)},
        leaves.stacks,
    )
    if structure.axes or structure.frozen:
        add_annotation(structure)


def annotate_scaled(
    updates: PyTree,
    name: str,
    leaves: Leaves,
    factors: PerLeaf[Factor],
    *,
    is_scheduled: bool = False,
    has_ramp: bool = False,
) -> PyTree:
    """Returns `updates`, which the transformation `name` has multiplied by `factors`."""
    annotate_structure(leaves, factors=factors)
    by_path = {
        p: x for p, x in leaves.index_by_path(factors).items() if not numerics.is_zero_or_one(x)
    }
    static_factors = tuple(
        (path, x if isinstance(x, float) else None) for path, x in by_path.items()
    )
    multiplier = name, hash(static_factors)

    def annotate_leaf(update: jax.Array, path: Path) -> jax.Array:
        if path not in by_path:
            return update
        may_change = is_scheduled and isinstance(by_path[path], jax.Array)
        return annotate(update, Scaled(multiplier, path, may_change, has_ramp))

    return leaves.map(annotate_leaf, updates, PerLeaf(leaves.paths))
