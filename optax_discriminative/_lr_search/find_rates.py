"""`find_rates`, its result, and its plan: the head, the trainable groups and the layer decay."""

import ast
import contextlib
import dataclasses
import itertools
import logging
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, ClassVar

import jax
import numpy as np
import optax

from optax_discriminative import _skip_frozen
from optax_discriminative._depth import selectors as selectors_lib
from optax_discriminative._lr_search import search
from optax_discriminative._lr_search import trials as trials_lib
from optax_discriminative._optimizers import finetune
from optax_discriminative._reporting import report as report_lib
from optax_discriminative._transforms import multipliers
from optax_discriminative._transforms.multipliers import Multipliers
from optax_discriminative._tree import patterns as patterns_lib
from optax_discriminative._tree import selectors, stacks
from optax_discriminative._tree.leaves import Leaves, PerLeaf
from optax_discriminative._tree.selectors import Rules, Selection, Selector
from optax_discriminative._tree.stacks import Stacked
from optax_discriminative._utils import nnx, validation
from optax_discriminative._utils import paths as paths_lib
from optax_discriminative._utils.paths import Path, PyTree
from optax_discriminative._utils.validation import ScalarOrSchedule

if TYPE_CHECKING:
    from matplotlib.axes import Axes


# BEiT's decay for 12 layers. A deeper model gets the decay that slows its stem by as much.
_DECAY, _AT_DEPTH = 0.75, 13


@dataclasses.dataclass(frozen=True)
class Plan:
    """The setup of a search. `arguments` are the caller's for `finetune`, with a `layer_decay`.

    Attributes:
        groups: Which of "head" and "backbone" train.
        head: Patterns for the head, if it needs a multiplier.
    """

    groups: tuple[str, ...]
    head: tuple[str, ...]
    arguments: Mapping[str, PyTree]

    def make_lr_mults(self, setting: trials_lib.Setting) -> Rules[ScalarOrSchedule]:
        user_rules = self.arguments.get("lr_mults") or {}
        pairs = selectors.list_pairs(user_rules, "lr_mults") + [
            (pattern, setting.head_mult) for pattern in self.head
        ]
        return dict(pairs) if hasattr(user_rules, "items") else pairs


def _read_depths(leaves: Leaves, arguments: Mapping[str, PyTree]) -> selectors_lib.ModelDepths:
    return selectors_lib.make_depth_reader(arguments.get("depth"), "depth")(leaves)


def _find_default_head(
    leaves: Leaves, arguments: Mapping[str, PyTree], all_params: PyTree
) -> list[Path]:
    """Returns the head of the whole model, if its depths are known: `wrt` may leave the head
    out.
    """
    if all_params is not None:
        model = Leaves.from_tree(all_params, stacks.check_stacked(arguments.get("stacked")))
        with contextlib.suppress(ValueError):
            return selectors_lib.find_head_paths(model, _read_depths(model, arguments))
    return selectors_lib.find_head_paths(leaves, _read_depths(leaves, arguments))


def get_frozen_selector(arguments: Mapping[str, PyTree]) -> Selector:
    frozen = selectors_lib.bind_depths(arguments.get("frozen"), arguments.get("depth"))
    return False if frozen is None else frozen


def _expand_to_layer_slices(leaves: Leaves, masks: PerLeaf[selectors.Mask]) -> np.ndarray:
    """Returns whether each unstacked leaf, or each layer of a stack, is in the head."""
    selected: list[bool] = []
    for path, mask, axes, stack in zip(
        leaves.paths, masks, leaves.layer_axes, leaves.layout.stacks, strict=True
    ):
        layers = (stack and stack.length) or 1
        if np.ndim(mask) and any(n > 1 for i, n in enumerate(np.shape(mask)) if i not in axes):
            raise ValueError(
                f"`head` takes a part of {paths_lib.format_paths([path])}. It must be whole "
                "parameters, or whole layers of a stack."
            )
        mask_array = np.asarray(mask)
        selected += (
            stacks.flatten_in_layer_order(mask_array, axes).tolist()
            if mask_array.ndim
            else [mask_array.item()] * layers
        )
    return np.array(selected)


def _make_patterns(leaves: Leaves, selected: np.ndarray) -> tuple[str, ...]:
    """Returns a pattern for each largest subtree that is chosen throughout."""
    paths = [layer_slice.path for layer_slice in leaves.layout.layer_slices]
    patterns = map(
        patterns_lib.make_pattern,
        paths_lib.find_largest_subtrees(itertools.compress(paths, selected), paths),
    )
    return tuple(p if isinstance(p, str) else f"re:{p.pattern}" for p in patterns)


def _check_user_rules(leaves: Leaves, rules: PyTree, in_head: np.ndarray) -> None:
    if selectors.is_function(rules):
        raise TypeError(
            "find_rates adds the head's rule to `lr_mults`, so pass rules, not a function."
        )
    patterns = patterns_lib.parse_patterns(
        [key for key, _ in selectors.list_pairs(rules, "lr_mults")], "lr_mults"
    )
    if (both := stacks.match_any_pattern(leaves.layout, patterns, "lr_mults") & in_head).any():
        raise ValueError(
            "`lr_mults` covers "
            f"{paths_lib.format_paths(leaves.layout.get_paths(np.flatnonzero(both)))}, in the "
            "head, whose multiplier find_rates chooses. Leave the head out of these rules."
        )


def make_plan(
    params: PyTree, head: Selector | None, arguments: Mapping[str, PyTree], all_params: PyTree
) -> Plan:
    """Returns the plan of a search.

    `all_params` is a module's parameters, if `params` may be only some.
    """
    leaves = Leaves.from_tree(params, stacks.check_stacked(arguments.get("stacked")))
    frozen = Selection(get_frozen_selector(arguments), "frozen")
    is_trainable = frozen.resolve(leaves).map(np.logical_not)
    if not any(map(np.any, is_trainable)):
        raise ValueError("No parameter trains, so there is no learning rate to find. Freeze less.")

    decay = None
    try:
        top = _read_depths(leaves, arguments).top
        decay = round(_DECAY ** min(1, _AT_DEPTH / top), 2) if top else None
    except ValueError as error:
        if head is None:
            error.add_note("find_rates also works without depths, if you name the `head`.")
        if head is None or any(
            arguments.get(name) is not None for name in ("depth", "layer_decay")
        ):
            raise
    if head is None:
        paths = _find_default_head(leaves, arguments, all_params)
        masks: PerLeaf[selectors.Mask] = PerLeaf(path in paths for path in leaves.paths)
    else:
        masks = Selection(head, "head").resolve(leaves)
        if head is not False and not any(map(np.any, masks)):
            raise ValueError("`head` selects nothing. Name the new layers, or leave it out.")

    masks_by_group = {"head": masks, "backbone": masks.map(np.logical_not)}
    groups = tuple(
        p
        for p, group_masks in masks_by_group.items()
        if any(map(np.any, group_masks.map(np.logical_and, is_trainable)))
    )
    in_head = _expand_to_layer_slices(leaves, masks) & (len(groups) > 1)
    if arguments.get("lr_mults") is not None:
        _check_user_rules(leaves, arguments["lr_mults"], in_head)
    patterns = (
        (head,) if isinstance(head, str) and in_head.any() else _make_patterns(leaves, in_head)
    )
    return Plan(
        groups,
        patterns,
        {"layer_decay": decay if "backbone" in groups else None, **arguments},
    )


def _format_argument(name: str, value: object) -> str:
    try:
        ast.literal_eval(text := repr(value))
    except (ValueError, SyntaxError):
        return f"{name}={name}"
    return f"{name}={text}"


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Rates:
    """What `find_rates` suggests.

    It prints as the call to `finetune`, or as the reason why there is none.

    In that call, an argument that cannot be written out, such as a function, appears as its name.

    Attributes:
        learning_rate: The peak learning rate of the backbone, before layer decay. It is None if the
            curves showed nothing.
        lr_mults: The head's multiplier, with any rules that you gave. It is None in that case too.
        layer_decay: The decay that the learning rates go with.
    """

    learning_rate: float | None
    lr_mults: Rules[ScalarOrSchedule] | None
    layer_decay: ScalarOrSchedule | Rules[ScalarOrSchedule] | None
    _user_arguments: Mapping[str, object]
    _search_result: search.SearchResult
    _call: ClassVar[str] = "od.finetune("

    def __repr__(self) -> str:
        if self.learning_rate is None:
            return f"find_rates suggests no learning rate: {self._search_result.failure_reason}"
        items = self._get_arguments().items()
        code = [_format_argument(name, value) for name, value in items if value is not None]
        return f"{self._call}{', '.join([repr(self.learning_rate), *code])})"

    def _get_arguments(self) -> dict[str, PyTree]:
        suggested = {"layer_decay": self.layer_decay, "lr_mults": self.lr_mults or None}
        return {**suggested, **self._user_arguments, **suggested}

    def _get_peak_and_length(self, run_steps: int | None) -> tuple[float, int]:
        """Returns the peak learning rate and the length of a run, by default the one that was
        searched for.
        """
        validation.check_number(run_steps, "run_steps", low=1, integer=True, optional=True)
        if self.learning_rate is None:
            raise ValueError(f"There is no optimizer, since {self}")
        search_result = (
            self._search_result
            if run_steps is None
            else self._search_result.adjust_to_length(int(run_steps))
        )
        return self.learning_rate * (
            search_result.rates[-1] / self._search_result.rates[-1]
        ), search_result.run_steps

    def optimizer(self, run_steps: int | None = None) -> optax.GradientTransformation:
        """`finetune` with these learning rates, and with the arguments that the search was given.

        The learning rate rises from 0 during the first tenth of the run, and then falls to 0 along
        a cosine. After a search on a Keras model, the result is a `Finetune` for that model.

        Args:
            run_steps: The number of updates in the run. The default is that of the search. For
                another, the learning rates are adjusted as the search itself would.

        Raises:
            ValueError: If the search suggests no learning rate.
        """
        return finetune.finetune(
            search.make_schedule(*self._get_peak_and_length(run_steps)), **self._get_arguments()
        )

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Plots the loss against each learning rate tried, and marks the suggestions.

        It needs Matplotlib.

        Args:
            ax: The axes to draw on. By default, those of a new figure.

        Returns:
            The axes.
        """
        ax, (curves, rates, ambiguity, *_) = report_lib.get_or_create_axes(ax), self._search_result
        for i, curve in enumerate(curves):
            ax.semilogx(curve.rates, curve.smooth, color=f"C{i}", label=curve.name)
        limits = ax.get_ylim()  # Divergence would squeeze the rest into a line.
        for i, curve in enumerate(curves):
            ax.plot(curve.rates, curve.losses, ".", color=f"C{i}", alpha=0.35)
        for i, rate in enumerate(rates):
            ax.axvline(rate, color=f"C{i}", linestyle="--", label=f"{rate:.1e}")
        margin = 0.3 * (limits[1] - limits[0])
        ax.set(xlabel="learning rate", ylabel="loss", ylim=(limits[0] - margin, limits[1] + margin))
        ax.set_title("No learning rate is suggested" if ambiguity else "")
        ax.grid(alpha=0.3)
        if curves:
            ax.legend(ncols=2)
        return ax


_STEPS = 100
_FORWARDED_ARGUMENTS = finetune.KEYWORD_NAMES - {"head_mult"}
_logger = logging.getLogger("optax_discriminative")


def _make_progress_reporter(
    progress: bool | Callable[[int, int], object] | None, steps: int
) -> Callable[[int], None]:
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise TypeError(f"`progress` must be a bool or a function, but is {progress!r}.")

    def report(step_count: int) -> None:
        if callable(progress):
            progress(step_count, steps)
        elif progress and step_count % 10 == 0:
            print(f"find_rates: step {step_count} of at most {steps}", file=sys.stderr)

    return report


def _round_significant(x: float) -> float:
    return float(f"{x:.2g}")


def _skip_frozen_gradients(
    objective: trials_lib.Objective, frozen: Selector, stacked: Stacked
) -> trials_lib.Objective:
    def loss(params: PyTree, *rest: PyTree) -> tuple[jax.Array, PyTree]:
        return _skip_frozen.skip_frozen(
            lambda p: objective.loss(p, *rest), frozen, stacked=stacked
        )(params)

    return objective._replace(loss=loss)


def search_rates[Batch](
    objective: trials_lib.Objective,
    batches: Iterable[Batch],
    finetune_args: Mapping[str, PyTree],
    *,
    head: Selector | None,
    run_steps: int,
    steps: int | None,
    progress: bool | Callable[[int, int], object] | None,
    all_params: PyTree = None,
    factors: Multipliers = multipliers.ONE,
) -> Rates:
    """Runs the search.

    `all_params` is as in `make_plan`, and `factors` are the model's own multipliers.
    """
    validation.check_number(
        steps, "steps", low=trials_lib.MIN_BATCH_COUNT, integer=True, optional=True
    )
    validation.check_number(run_steps, "run_steps", low=1, integer=True)
    if unknown := finetune_args.keys() - _FORWARDED_ARGUMENTS:
        raise TypeError(
            f"find_rates cannot take `{min(unknown)}`. It chooses the learning rate and the "
            "head's multiplier, and forwards the other keyword arguments of od.finetune."
        )
    steps = int(steps or max(_STEPS, run_steps))
    planned = make_plan(objective.params, head, finetune_args, all_params)
    arguments = planned.arguments

    def optimizer(setting: trials_lib.Setting) -> optax.GradientTransformation:
        # The batches come without weights, which would hardly change the learning rates. Windows
        # are timed for the whole run, so the learning rates are found for when all are open.
        overrides: dict[str, PyTree] = {
            "learning_rate": lambda _: setting.learning_rate,
            "lr_mults": planned.make_lr_mults(setting),
            "weigh_batches": False,
            "windows": None,
            "ema": None,
        }
        config = finetune.FinetuneConfig(**{**arguments, **overrides}, extra_multipliers=factors)
        return finetune.build_finetune(config)

    optimizer(trials_lib.Setting(1.0))  # Checks the arguments before any batch is read.
    if arguments.get("frozen") is not None:
        objective = _skip_frozen_gradients(
            objective, get_frozen_selector(arguments), arguments.get("stacked")
        )
    size = int(arguments.get("accumulate") or 1)
    updates = trials_lib.BatchSource(
        batches, size, steps, search.get_short_run_length(planned.groups, steps, run_steps)
    )
    trials = trials_lib.Trials(
        objective, optimizer, updates.sample, _make_progress_reporter(progress, steps)
    )

    search_result = search.search_rates(trials, updates, planned.groups, steps, run_steps)
    if search_result.failure_reason:
        _logger.warning(
            "%s",
            rates := Rates(None, None, arguments["layer_decay"], arguments, search_result),
        )
        return rates
    rate = _round_significant(search_result.rates[-1])
    lr_mults = planned.make_lr_mults(
        trials_lib.Setting(
            rate, _round_significant(search_result.rates[0] / search_result.rates[-1])
        )
    )
    return Rates(rate, lr_mults, arguments["layer_decay"], arguments, search_result)


def find_rates[Batch](
    loss_fn: Callable[[PyTree, Batch], jax.Array | tuple[jax.Array, PyTree]],
    params: PyTree,
    batches: Iterable[Batch],
    *,
    run_steps: int,
    head: Selector | None = None,
    steps: int | None = None,
    progress: bool | Callable[[int, int], object] | None = None,
    has_aux: bool = False,
    wrt: nnx.Filter | None = None,
    **finetune_args: object,
) -> Rates:
    """Suggests a learning rate for the backbone, a multiplier for the head, and a layer decay.

    Two range tests train a copy of `params` at rising learning rates: first the head alone, then
    the backbone with it. Each proposes a fraction of the learning rate at which the loss increases
    again. With 200 or more `steps`, a few short runs at neighbouring learning rates then decide.
    The layer decay is not searched: it is 0.75, or gentler for more than 12 layers. The step is
    compiled once, if the batches have one shape, and `params` stay as they are.

    Args:
        loss_fn: `loss_fn(params, batch)`, which returns a scalar. Put any RNG key in the batch,
            unless a module stores it.
        params: The parameters to start from, or an NNX module, of which `loss_fn` gets a copy.
            They may be sharded.
        batches: Shuffled training batches, of the size that you will train with. A list or a
            loader is read again if it ends.
        run_steps: The number of updates in the run that the learning rates are for. A short run's
            learning rates can make a long one diverge.
        head: A selector for the new layers, or False for none. The default is the head of
            `finetune`'s `head_mult`, if there is one. If it is given, a model whose depths are
            ambiguous gets no layer decay instead of an error.
        steps: The most updates that the search takes, at least 20. The default is 100, or
            `run_steps` if that is more.
        progress: True prints to stderr. A function is called as `progress(taken, steps)`.
        has_aux: Whether `loss_fn` returns a pair `(loss, aux)`.
        wrt: An NNX filter for the trainable parameters. The default is `nnx.Param`.
        **finetune_args: The other arguments that you will give `finetune`. A `layer_decay` is
            kept, even None, and so are rules in `lr_mults` for other parameters than the head.

    Returns:
        `Rates`. If the loss does not clearly decrease, its `learning_rate` is None, and a warning
        is logged.

    Examples:
        >>> x = jax.random.normal(jax.random.key(0), (100, 32, 8))
        >>> params = {"embed": jnp.eye(8), "head": jnp.zeros(8)}
        >>> def loss(p, x):
        ...     return jnp.mean((jnp.tanh(x @ p["embed"]) @ p["head"] - x[:, 0]) ** 2)
        >>> od.find_rates(loss, params, x, run_steps=60, head="head")  # doctest: +ELLIPSIS
        od.finetune(..., lr_mults={'head': ...})

    References:
        Smith, [Cyclical Learning Rates](https://arxiv.org/abs/1506.01186), 2017.
    """
    validation.check_flag(has_aux, "has_aux")
    objective = trials_lib.build_objective(loss_fn, params, wrt, has_aux)
    all_params = None if wrt is None else nnx.get_params(params)
    return search_rates(
        objective,
        batches,
        finetune_args,
        head=head,
        steps=steps,
        run_steps=run_steps,
        progress=progress,
        all_params=all_params,
    )
