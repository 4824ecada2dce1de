"""`muon`, which orthogonalizes the updates of the matrices in the blocks.

Muon treats a matrix and its transpose identically. So only the two groups of axes matter, and not
which of them contains the inputs.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike
from optax.contrib import MuonDimensionNumbers

from optax_discriminative import _states
from optax_discriminative._depth import selectors
from optax_discriminative._introspection import annotations
from optax_discriminative._optimizers import finetune
from optax_discriminative._states import MuonAndAdamState
from optax_discriminative._transforms import rounding as rounding_lib
from optax_discriminative._tree import labels, roles
from optax_discriminative._tree import selectors as selectors_lib
from optax_discriminative._tree.leaves import Leaves, PerLeaf
from optax_discriminative._tree.roles import Matrix
from optax_discriminative._tree.selectors import LabelFn, Labels, Rules, Selection, Selector
from optax_discriminative._tree.stacks import Stacked
from optax_discriminative._utils import numerics, paths, sharding, validation
from optax_discriminative._utils.paths import Path, PyTree, Shape
from optax_discriminative._utils.validation import Scalar, ScalarOrSchedule

type MatrixSpec = MuonDimensionNumbers | Literal[False]


def _check_matrix_spec(spec: MatrixSpec, path: Path, shape: Shape) -> Matrix | None:
    if spec is False:
        return None
    sides = [np.ravel(side).tolist() for side in spec]
    axes = [axis for side in sides for axis in side]
    are_in_range = all(isinstance(axis, int) and -len(shape) <= axis < len(shape) for axis in axes)
    if not (all(sides) and are_in_range and len({axis % len(shape) for axis in axes}) == len(axes)):
        raise ValueError(
            f"`matrices` gives {paths.join_path(path)!r} {spec!r}, but one layer of it has the "
            f"shape {shape}. Name each axis at most once, and count no layer axis."
        )
    first, second = (tuple(axis % len(shape) for axis in side) for side in sides)
    return first, second


def _find_block_paths(model: Leaves, depth: Labels | None) -> set[Path]:
    depths = selectors.make_depth_reader(depth, "depth")(model)
    pairs = model.index_by_path(depths.leaf_depths).items()
    return {path for path, leaf_depth in pairs if np.all(np.asarray(leaf_depth) > 0)} - set(
        selectors.find_head_paths(model, depths)
    )


def _infer_matrices(
    model: Leaves,
    shapes: Mapping[Path, Shape],
    unmatched_paths: list[Path],
    depth: Labels | None,
) -> dict[Path, Matrix | None]:
    """Returns the matrices among the weights that no rule matches."""
    decays = model.index_by_path(Selection(labels.weight_decay_mask(), "matrices").resolve(model))
    weights = [path for path in unmatched_paths if np.any(decays[path])]
    inside = _find_block_paths(model, depth) if weights else set()
    inferred, ambiguous = {}, []
    for path in filter(inside.__contains__, weights):
        try:
            matrix = model.layout.roles.find_matrix_axes(path)
        except roles.AmbiguousAxesError:
            ambiguous.append(path)
            continue
        sides = [math.prod(shapes[path][axis] for axis in side) for side in matrix or ()]
        inferred[path] = None if 1 in sides else matrix
    if ambiguous:
        raise ValueError(
            "muon cannot distinguish the inputs from the outputs of "
            f"{paths.format_paths(ambiguous)}. One layer of the first has the shape "
            f"{shapes[ambiguous[0]]}. Specify the axes, as in "
            f"matrices={{{paths.join_path(ambiguous[0])!r}: optax.contrib.MuonDimensionNumbers(0, "
            "(1, 2))}, or give it False, for AdamW."
        )
    return inferred


def _is_excluded_vector(
    model: Leaves, path: Path, rows_by_path: Mapping[Path, selectors_lib.Label]
) -> bool:
    """Returns whether `path` is a bias or a gain that no rule of `matrices` selects
    specifically.
    """
    parameter, rows = model.layout.roles[path], rows_by_path[path]
    if parameter.is_weight:
        return False
    # A rule that matches the layer's other arrays too is meant for its kernel.
    siblings = (
        rows_by_path.get((*path[:-1], name)) for name in parameter.layer if name != path[-1]
    )
    is_shared_rule = any(
        np.array_equal(np.unique(np.asarray(rows)), np.unique(np.asarray(x)))
        for x in siblings
        if x is not None
    )
    return is_shared_rule or bool(np.all(np.asarray(rows) == selectors_lib.UNMATCHED))


def make_matrix_finder(
    matrices: Rules[MatrixSpec] | None, depth: Labels | None
) -> Callable[[Leaves], PerLeaf[Matrix | None]]:
    """Returns a function that gives each leaf of a model its matrix axes, or None."""
    selectors_lib.check_labels(depth, "depth")
    table = selectors_lib.parse_table({} if matrices is None else matrices, None, "matrices")
    for pattern, spec in table.pairs:
        if spec is not False and not isinstance(spec, MuonDimensionNumbers):
            raise TypeError(
                f"`matrices[{pattern!r}]` must be an optax.contrib.MuonDimensionNumbers or False, "
                f"but is {spec!r}."
            )

    def find(leaves: Leaves) -> PerLeaf[Matrix | None]:
        model = leaves.unsliced
        layer_axes, full_shapes = (
            model.index_by_path(model.layer_axes),
            model.index_by_path(model.spec.shapes),
        )
        layer_shapes = model.index_by_path(model.layout.layer_spec.shapes)
        shapes = {
            path: layer_shapes[path] or () for path, x in full_shapes.items() if x is not None
        }
        rows_by_path = model.index_by_path(table.match_rows(model))
        axes_by_path, unmatched_paths = {}, []
        for path, rows in rows_by_path.items():
            if len(shapes.get(path, ())) < 2 or _is_excluded_vector(model, path, rows_by_path):
                continue
            row, *others = np.unique(np.asarray(rows)).tolist()
            if others:
                raise ValueError(
                    f"`matrices` treats the layers of {paths.join_path(path)!r} differently, but "
                    "they are one array. Give them one rule."
                )
            if row == selectors_lib.UNMATCHED:
                unmatched_paths.append(path)
            else:
                axes_by_path[path] = _check_matrix_spec(table.pairs[row][1], path, shapes[path])
        for ambiguity in model.stacking.ambiguities:
            if any(map(ambiguity.contains, unmatched_paths)):
                raise ambiguity.make_error("Which of their axes make a matrix")
        axes_by_path |= _infer_matrices(model, shapes, unmatched_paths, depth)
        if unmatched_paths and matrices is None and len(shapes) == len(model):
            _check_any_matrix(axes_by_path, unmatched_paths)

        def add_layer_axes(path: Path) -> Matrix | None:
            if (matrix := axes_by_path.get(path)) is None:
                return None
            inner_axes = [
                i for i in range(len(full_shapes[path] or ())) if i not in layer_axes[path]
            ]
            return tuple(inner_axes[i] for i in matrix[0]), tuple(inner_axes[i] for i in matrix[1])

        return PerLeaf(map(add_layer_axes, model.paths))

    return find


def _check_any_matrix(axes_by_path: Mapping[Path, Matrix | None], candidates: list[Path]) -> None:
    if not any(axes_by_path.values()):
        raise ValueError(
            "muon finds no matrix inside a block, and would be AdamW. It skipped "
            f"{paths.format_paths(candidates)}. Name the matrices, as in matrices={{pattern: "
            "optax.contrib.MuonDimensionNumbers(0, 1)}, or use od.finetune."
        )


_RMS = 0.2  # The RMS of an update, as is typical of AdamW. Moonlight's value.


# It is jitted so that leaves of one shape share one trace.
@functools.partial(jax.jit, static_argnames="matrix")
def _orthogonalize(
    g: jax.Array, mu: jax.Array, count: jax.Array, momentum: jax.Array, matrix: Matrix
) -> tuple[jax.Array, jax.Array]:
    """Applies Optax's Muon to one leaf, and returns its direction and its new momentum."""
    tx = optax.contrib.scale_by_muon(
        beta=momentum, weight_dimension_numbers=MuonDimensionNumbers(*matrix)
    )
    with jax.numpy_dtype_promotion("standard"):
        d, state = tx.update(g, tx.init(None)._replace(count=count, mu=mu))
    return d, state.mu


@dataclasses.dataclass(frozen=True)
class _MuonAndAdam:
    """The direction for one model, whose leaves have these `matrices`."""

    momentum: Scalar
    mu_dtype: np.dtype | None
    adam: optax.GradientTransformationExtraArgs
    matrices: PerLeaf[Matrix | None]

    def _partition(self, leaves: Leaves, tree: PyTree) -> tuple[PyTree, PyTree]:
        """Returns the leaves of `tree` for Muon, and those for Adam."""
        for_adam = self.matrices.map(lambda matrix: matrix is None)
        return leaves.mask_leaves(tree, for_adam), leaves.mask_leaves(
            tree, for_adam.map(lambda x: not x)
        )

    def init(self, params: PyTree) -> MuonAndAdamState:
        for_muon, for_adam = self._partition(Leaves.from_tree(params), params)
        mu = jax.tree.map(
            lambda w: jnp.zeros_like(w, self.mu_dtype or numerics.get_compute_dtype(w.dtype)),
            for_muon,
        )
        # Those are always Optax's defaults.
        muon = _states.MuonMomentum(validation.make_zero_count(), mu, ns_coeffs=None)
        return MuonAndAdamState(muon, self.adam.init(for_adam))

    def update(
        self, gradients: PyTree, state: MuonAndAdamState, params: PyTree, **extra_args: object
    ) -> tuple[PyTree, MuonAndAdamState]:
        if not isinstance(state, MuonAndAdamState):
            raise ValueError(
                "The direction's state must be a MuonAndAdamState, but is a "
                f"{type(state).__name__}. Convert it with od.migrate_state."
            )
        leaves = Leaves.from_tree(params)
        for_muon, for_adam = self._partition(leaves, gradients)
        adam_direction, adam = self.adam.update(
            for_adam, state.adam, self._partition(leaves, params)[1]
        )

        def update_leaf(
            g: jax.Array,
            mu: jax.Array,
            w: jax.Array,
            full: jax.Array,
            matrix: Matrix,
            path: Path,
        ) -> tuple[jax.Array, jax.Array]:
            _check_not_sharded(w, path)
            annotations.add_annotation(annotations.Orthogonalized(path))
            g = g.astype(numerics.get_compute_dtype(mu.dtype))
            # Elements that do not mix can be measured, and show the learning rate.
            if annotations.is_probed():
                return jnp.sign(g), g.astype(mu.dtype)
            momentum = jnp.asarray(self.momentum, numerics.get_real_dtype(g.dtype))
            orthogonalize = sharding.shard_results_like(
                (mu, mu), functools.partial(_orthogonalize, matrix=matrix)
            )
            d, new_mu = orthogonalize(
                g, numerics.promote_to_float32(mu), state.muon.count, momentum
            )
            size = max(math.prod(full.shape[i] for i in axes) for axes in matrix)
            return numerics.scale_array(_RMS * size**0.5, d), new_mu.astype(mu.dtype)

        per_leaf = leaves.unsliced.values, self.matrices, PerLeaf(leaves.paths)
        d = leaves.map(lambda d: d, adam_direction, into=gradients)
        d, mu = leaves.map_pairs(
            update_leaf, for_muon, state.muon.mu, params, *per_leaf, into=(d, state.muon.mu)
        )
        muon = state.muon._replace(count=optax.safe_increment(state.muon.count), mu=mu)
        return d, MuonAndAdamState(muon, adam)


def _check_not_sharded(w: jax.Array, path: Path) -> None:
    if sharding.get_varying_mesh_axes(w):
        raise ValueError(
            f"Muon needs all of {paths.format_paths([path])}, but shard_map has split it. Update "
            "the parameters outside the shard_map, under jit, where they may be sharded in any "
            "way."
        )


def muon(
    learning_rate: ScalarOrSchedule,
    *,
    momentum: Scalar = 0.95,
    matrices: Rules[MuonDimensionNumbers | Literal[False]] | None = None,
    layer_decay: ScalarOrSchedule | Rules[ScalarOrSchedule] | None = None,
    depth: Labels | None = None,
    min_scale: Scalar = 0.0,
    lr_mults: Rules[ScalarOrSchedule] | LabelFn | None = None,
    weight_decay: ScalarOrSchedule = 0.0,
    wd_mask: Selector | None = None,
    wd_mults: Rules[ScalarOrSchedule] | LabelFn | None = None,
    wd_scaling: Literal["layer", "global"] = "layer",
    frozen: Selector | None = None,
    clip_norm: Scalar | None = None,
    stacked: Stacked = None,
    b1: Scalar | None = None,
    b2: Scalar | None = None,
    eps: Scalar | None = None,
    mu_dtype: DTypeLike | None = None,
    accumulate: int | None = None,
    compact: bool | None = None,
    rounding: rounding_lib.Rounding | None = None,
    weigh_batches: bool = False,
    record: bool = False,
    decay_to: Literal["zero", "initial"] = "zero",
    head_mult: ScalarOrSchedule | None = None,
    windows: optax.GradientTransformation | None = None,
    ema: Scalar | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`finetune`, with Muon for the matrices inside the blocks and AdamW for all else.

    A matrix's direction is its Nesterov momentum, orthogonalized by Optax and multiplied by
    `0.2 * sqrt(max(inputs, outputs))`. That gives it the size of AdamW's, so one learning rate and
    one weight decay serve both. `describe` shows which weights get Muon.

    A scanned layer or an expert is a matrix of its own, an attention's heads are merged, and a
    convolution is flattened. Embeddings, the head, routers and depthwise kernels are not matrices.
    Where names and shapes leave the axes ambiguous, `init` raises an error.

    Args:
        learning_rate: A number or a schedule.
        momentum: The decay of Muon's momentum.
        matrices: Rules from patterns to an `optax.contrib.MuonDimensionNumbers`, which does not
            count layer axes, or to False for AdamW. They override inference.
        layer_decay: As in `finetune`, like all that follow.
        depth: Each parameter's depth, which also distinguishes the blocks from the stem and the
            head.
        min_scale: The floor on layer decay.
        lr_mults: Multipliers by pattern, or a function.
        weight_decay: Decoupled weight decay: a number or a schedule.
        wd_mask: What decays. The default is `weight_decay_mask()`.
        wd_mults: Multipliers on weight decay.
        wd_scaling: Whether the multipliers on the learning rate scale weight decay too.
        frozen: A selector for what never changes.
        clip_norm: The largest global norm of the gradients that are not frozen.
        stacked: Scanned subtrees, `{pattern: layer axis}`, which by default are found.
        b1: The decay of Adam's first moment.
        b2: The decay of Adam's second moment.
        eps: Added to the root of Adam's second moment.
        mu_dtype: The dtype of Muon's momentum, and of Adam's first moment.
        accumulate: How many micro-batches make one update.
        compact: Which frozen slices keep no state. By default, the layers of a stack.
        rounding: How small updates are preserved on 16-bit weights. By default, exactly.
        weigh_batches: Whether `update` takes a `batch_weight` for each micro-batch.
        record: Whether the state keeps the last learning rate and gradient norm, for logging.
        decay_to: What weight decay pulls towards.
        head_mult: A multiplier for the head.
        windows: When parameters train: `train_between(...)` or `gradual_unfreeze(...)`.
        ema: The decay of an average of the weights, which `averaged` reads.

    Returns:
        A `GradientTransformationExtraArgs`.

    Examples:
        >>> layer = {"kernel": jnp.ones((4, 4))}
        >>> params = {"embed": layer, "layers_0": layer, "layers_1": layer, "head": layer}
        >>> [row.path for row in od.describe(od.muon(1e-3), params).rows if row.muon]
        ['layers_0/kernel', 'layers_1/kernel']

    References:
        Jordan et al., [Muon](https://kellerjordan.github.io/posts/muon/), 2024.

        Liu et al., [Muon is Scalable for LLM Training](https://arxiv.org/abs/2502.16982), 2025.
    """
    validation.check_number(momentum, "momentum", high=1.0 - 1e-7)
    config = finetune.FinetuneConfig(
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        layer_decay=layer_decay,
        depth=depth,
        min_scale=min_scale,
        lr_mults=lr_mults,
        head_mult=head_mult,
        frozen=frozen,
        windows=windows,
        ema=ema,
        clip_norm=clip_norm,
        accumulate=accumulate,
        compact=compact,
        rounding=rounding,
        weigh_batches=weigh_batches,
        record=record,
        stacked=stacked,
        wd_mask=wd_mask,
        wd_mults=wd_mults,
        wd_scaling=wd_scaling,
        decay_to=decay_to,
        b1=b1,
        b2=b2,
        eps=eps,
        mu_dtype=mu_dtype,
        rule_reads_depth=True,
    )
    adam = finetune.build_direction(config)
    moment_dtype = None if mu_dtype is None else validation.parse_float_dtype(mu_dtype, "mu_dtype")
    find_matrices = make_matrix_finder(matrices, depth)

    def direction(model: Leaves) -> optax.GradientTransformationExtraArgs:
        both = _MuonAndAdam(momentum, moment_dtype, adam, find_matrices(model))
        return optax.GradientTransformationExtraArgs(both.init, both.update)

    return finetune.build_decoupled_optimizer("muon", direction, config)
