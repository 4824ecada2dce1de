"""The learning rate search: range tests propose learning rates, and short runs compare them."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import optax

from optax_discriminative._lr_search import trials as trials_lib

_SMOOTHING_WIDTH = 0.07  # The width of the smoothing, as a fraction of the steps.
_REBOUND_FRACTION = 0.5  # The fraction of the loss decrease that is undone at the threshold.
_MIN_STDERRS = 4.0  # Standard errors.
_MAX_P_VALUE = 0.002  # The chance that noise alone passes the test by ranks.


@dataclasses.dataclass(frozen=True)
class Curve:
    """A loss for each learning rate, on a new batch before the update. It is NaN after divergence.

    Attributes:
        start: Losses of the parameters before any significant training.
    """

    name: str
    rates: np.ndarray
    losses: np.ndarray
    start: np.ndarray

    @functools.cached_property
    def _capped(self) -> np.ndarray:
        """The losses, with each diverged value capped at the loss of a bad batch."""
        cap = max(self.start.max(), 2 * self.start.mean() - np.nanmin(self.losses))
        return np.fmin(self.losses, cap)

    @functools.cached_property
    def smooth(self) -> np.ndarray:
        positions = np.linspace(0, 1, len(self.losses))
        weights = np.exp(-0.5 * ((positions[:, None] - positions) / _SMOOTHING_WIDTH) ** 2)
        return weights @ self._capped / weights.sum(axis=1)

    @property
    def divergence_threshold(self) -> float:
        """The learning rate above which the loss stays well above its minimum."""
        lowest = self.smooth.argmin()
        loss_decrease = self.start.mean() - self.smooth[lowest]
        level = self.smooth[lowest] + max(_REBOUND_FRACTION * loss_decrease, self.start.std())
        return float(self.rates[lowest + np.cumsum(level - self._capped[lowest:]).argmax()])

    @property
    def loss_decrease(self) -> float:
        """The fraction of the initial loss that is removed at the minimum."""
        return float((self.start.mean() - self.smooth.min()) / abs(self.start.mean()))

    @property
    def decreases(self) -> bool:
        """Whether some quarter of the curve is significantly below `start`."""
        start, size = self.start, max(4, len(self.losses) // 4)
        groups = np.lib.stride_tricks.sliding_window_view(self._capped, size)
        errors = np.sqrt(start.var(ddof=1) / len(start) + groups.var(axis=1, ddof=1) / size)
        by_means = np.any(start.mean() - groups.mean(axis=1) > _MIN_STDERRS * errors)
        # One hard batch at the start inflates the errors, but changes no rank.
        chance = len(groups) / math.comb(len(start) + size, size)
        by_ranks = chance < _MAX_P_VALUE and groups.max(axis=1).min() < start.min()
        return bool(by_means or by_ranks)


CALIBRATION_STEPS = 60  # The length of the runs on which the fractions below were chosen.
_SPAN = 0.01, 50.0  # The learning rates of a test, over its center.
_HEAD_STEP_FRACTION = 0.35  # Of the steps.
_WARM_UP = 5
_MAX_CONSECUTIVE_NONFINITE = 4  # This many nonfinite losses indicate divergence.
# A factor on a learning rate that has no effect, and that a multiplier can undo.
_NEGLIGIBLE_FACTOR = 2.0**-40

_Proposal = tuple[tuple[Curve, ...], tuple[float, ...]]


class UnusableLossError(Exception):
    """The loss gives no information about the learning rate."""


def _propose_head_rate(
    curve: Curve, center: float, unit_metrics: trials_lib.StepMetrics, *, alone: bool
) -> float:
    """Returns the head's learning rate. On fixed features it tolerates more than the backbone does.

    So its learning rate is capped where a linear estimate predicts that one step removes 70% of the
    loss. The center bounds that cap, since a constant in the loss would move it.
    """
    cap = min(
        max(0.7 * abs(unit_metrics.loss) / unit_metrics.linear_decrease, center / 2),
        4 * center,
    )
    return min(curve.divergence_threshold / 3, 3 * cap if alone else cap)


def _propose_backbone_rate(curve: Curve, unit_metrics: trials_lib.StepMetrics) -> float:
    """Returns the backbone's learning rate, capped since erasing weights can lower a high loss."""
    return min(
        curve.divergence_threshold / 5,
        0.065 / unit_metrics.change if unit_metrics.change else math.inf,
    )


def _make_head_only_setting(rate: float) -> trials_lib.Setting:
    return trials_lib.Setting(rate * _NEGLIGIBLE_FACTOR, 1 / _NEGLIGIBLE_FACTOR)


def _check_metrics(metrics: trials_lib.StepMetrics, group: str) -> trials_lib.StepMetrics:
    if math.isnan(metrics.loss):
        raise UnusableLossError(
            "the loss or its gradient is not finite on the first batches. Check the data, or look "
            "for the cause with jax.debug_nans."
        )
    if metrics.linear_decrease == 0:
        raise UnusableLossError(
            f"the loss has no gradient in the {group}. Check that `loss_fn` uses the parameters it "
            "is given, and that `head` and `frozen` name the right ones."
        )
    return metrics._replace(linear_decrease=abs(metrics.linear_decrease))


@dataclasses.dataclass
class RangeTests[Batch]:
    """Runs range tests. With `runs_follow`, a head that cannot learn alone follows the backbone."""

    trials: trials_lib.Trials[Batch]
    updates: Iterator[list[Batch]]
    runs_follow: bool

    def propose(self, groups: tuple[str, ...], steps: int) -> _Proposal:
        """Returns a curve and a learning rate for each of `groups`."""
        return (
            self._propose_for_one_group(steps, *groups)
            if len(groups) == 1
            else self._propose_for_both_groups(steps)
        )

    def _find_first_finite_batch(
        self, setting: trials_lib.Setting, group: str
    ) -> tuple[list[Batch], trials_lib.StepMetrics]:
        self.trials.restart()
        for _ in range(_MAX_CONSECUTIVE_NONFINITE):
            update = next(self.updates)
            metrics = self.trials.run_step(update, setting)
            if not math.isnan(metrics.loss):
                break
        return update, _check_metrics(metrics, group)

    def _find_center(
        self,
        update: list[Batch],
        setting: Callable[[float], trials_lib.Setting],
        unit_metrics: trials_lib.StepMetrics,
        steps: int,
    ) -> float:
        """Returns the learning rate of the single update that lowers the loss most on `update`."""
        # The first try aims at a quarter of the loss, unless a loss near 0 makes that too small.
        rate, low, high = (
            max(abs(unit_metrics.loss) / unit_metrics.linear_decrease / 4, 1e-5),
            0.0,
            math.inf,
        )
        for _ in range(min(steps // 10, 6)):
            self.trials.restart()
            self.trials.run_step(update, setting(rate))
            loss_decrease = unit_metrics.loss - self.trials.run_step(update, setting(rate)).loss
            schedule_factor = loss_decrease / (rate * unit_metrics.linear_decrease)
            # A parabola is lowest where it decreases by half of its tangent.
            if 0.1 < schedule_factor < 0.9:
                return rate * 0.5 / (1 - schedule_factor)
            low, high = (rate, high) if schedule_factor >= 0.9 else (low, rate)
            if low == 0:
                rate = high / 10
            elif high == math.inf:
                rate = low * 30
            else:
                rate = math.sqrt(low * high)
        return rate

    def _run_range_test(
        self,
        group: str,
        setting: Callable[[float], trials_lib.Setting],
        center: float,
        steps: int,
    ) -> Curve:
        self.trials.restart()
        rates, losses = center * np.geomspace(*_SPAN, steps), np.full(steps, np.nan)
        for i, rate in enumerate(rates):
            losses[i] = self.trials.run_step(next(self.updates), setting(rate)).loss
            if (
                i + 1 >= _MAX_CONSECUTIVE_NONFINITE
                and np.isnan(losses[i + 1 - _MAX_CONSECUTIVE_NONFINITE : i + 1]).all()
            ):
                break
        is_finite = np.isfinite(losses)
        if len(finite := losses[is_finite]) < 3:
            raise UnusableLossError(
                f"the loss is not finite even at the smallest learning rates of the {group}."
            )
        # Weights that have diverged never recover, so an earlier NaN was a bad batch.
        counts = is_finite | (np.arange(steps) > np.flatnonzero(is_finite)[-1])
        return Curve(group, rates[counts], losses[counts], start=finite[: max(3, len(finite) // 5)])

    def _propose_for_one_group(self, steps: int, group: str) -> _Proposal:
        update, unit_metrics = self._find_first_finite_batch(trials_lib.Setting(1.0), group)
        center = self._find_center(update, trials_lib.Setting, unit_metrics, steps)
        curve = self._run_range_test(
            group, trials_lib.Setting, center, steps - self.trials.step_count
        )
        if group == "head":
            return (curve,), (_propose_head_rate(curve, center, unit_metrics, alone=True),)
        return (curve,), (_propose_backbone_rate(curve, unit_metrics),)

    def _propose_for_both_groups(self, steps: int) -> _Proposal:
        trials = self.trials
        update, head_unit_metrics = self._find_first_finite_batch(
            _make_head_only_setting(1.0), "head"
        )
        head_center = self._find_center(update, _make_head_only_setting, head_unit_metrics, steps)
        trials.restart()
        # Until it has taken a step, a head of zeros propagates no gradient.
        trials.run_step(update, _make_head_only_setting(head_center))
        unit_metrics = _check_metrics(
            trials.run_step(update, trials_lib.Setting(1.0, head_mult=0.0)), "backbone"
        )
        center = head_center * head_unit_metrics.linear_decrease / unit_metrics.linear_decrease

        schedule_factor = round(_HEAD_STEP_FRACTION * (steps - trials.step_count))
        head = self._run_range_test("head", _make_head_only_setting, head_center, schedule_factor)
        head_rate, begun = (
            _propose_head_rate(head, head_center, head_unit_metrics, alone=False),
            trials.step_count,
        )

        def make_joint_setting(rate: float) -> trials_lib.Setting:
            if self.runs_follow and not head.decreases:
                return trials_lib.Setting(rate)
            return trials_lib.Setting(
                rate, min((trials.step_count + 1 - begun) / _WARM_UP, 1) * head_rate / rate
            )

        backbone = self._run_range_test("backbone", make_joint_setting, center, steps - begun)
        backbone = dataclasses.replace(backbone, start=head.start)  # The head learns immediately.
        return (head, backbone), (head_rate, _propose_backbone_rate(backbone, unit_metrics))


SCORED_FRACTION = 1 / 2  # The fraction of a run's last steps whose losses count.
_SIGNIFICANT_STDERRS = 3.0  # Standard errors.
# The ratios between neighbouring learning rates. The loss depends far less on the head's.
_BACKBONE_RATIO, _HEAD_RATIO = 3.0, 4.0

_Peaks = tuple[float, ...]  # The head's learning rate, if it is separate, and then the other.


def get_warm_up_steps(steps: int) -> int:
    return steps // 10


def make_schedule(peak: float, steps: int) -> optax.Schedule:
    return optax.warmup_cosine_decay_schedule(0.0, peak, get_warm_up_steps(steps), steps)


class Comparison(NamedTuple):
    """The result of comparing short runs.

    Attributes:
        learning rates: The best for a run of their length.
        loss_decrease: The fraction of the loss that the best run removed.
        is_significant: Whether that is more than chance explains.
        is_bracketed: Whether a higher and a lower learning rate both did worse.
        adapts: Whether the model had no new head, and still learned at the next higher learning
            rate.
    """

    rates: _Peaks
    loss_decrease: float
    is_significant: bool
    is_bracketed: bool
    adapts: bool


class _Runs[Batch]:
    """Runs each choice of learning rates once, until `trials` has taken `steps`."""

    def __init__(
        self, trials: trials_lib.Trials[Batch], updates: Sequence[list[Batch]], steps: int
    ) -> None:
        self._trials, self._updates, self._steps = trials, updates, steps
        self._schedule_factors = np.asarray(
            make_schedule(1.0, len(updates))(np.arange(len(updates)))
        )
        self._scored = slice(-int(SCORED_FRACTION * len(updates)), None)
        self._losses: dict[_Peaks, np.ndarray] = {}
        scored = updates[self._scored]
        untrained = self._run(scored, [trials_lib.Setting(0.0)] * len(scored))
        # The others are bad batches, at any learning rate.
        self._is_finite = np.isfinite(untrained)
        self.untrained = untrained[self._is_finite]

    def _run(
        self, updates: Sequence[list[Batch]], settings: Sequence[trials_lib.Setting]
    ) -> np.ndarray:
        self._trials.restart()
        return np.array(
            [self._trials.run_step(*x).loss for x in zip(updates, settings, strict=True)]
        )

    def get_losses(self, peaks: _Peaks) -> np.ndarray | None:
        """Returns the loss on each scored batch, or None if the run would exceed the step
        budget.
        """
        peaks = tuple(float(f"{peak:.6g}") for peak in peaks)  # Scaling up and down is inexact.
        if (
            peaks not in self._losses
            and self._trials.step_count + len(self._updates) <= self._steps
        ):
            settings = [
                trials_lib.Setting(schedule_factor * peaks[-1], peaks[0] / peaks[-1])
                for schedule_factor in self._schedule_factors
            ]
            self._losses[peaks] = self._run(self._updates, settings)[self._scored][self._is_finite]
        return self._losses.get(peaks)

    def compute_score(self, peaks: _Peaks) -> float:
        """Returns the mean loss: infinite if the run diverged, and NaN if it exceeds the budget."""
        losses = self.get_losses(peaks)
        if losses is None:
            return math.nan
        return float(losses.mean()) if np.isfinite(losses).all() else math.inf


def _scale_peak(peaks: _Peaks, group: int, factor: float) -> _Peaks:
    return tuple(peak * factor if i == group else peak for i, peak in enumerate(peaks))


def _descend[Batch](runs: _Runs[Batch], peaks: _Peaks, group: int, ratio: float) -> _Peaks:
    """Changes one group's learning rate while the score improves. Range tests err upwards."""
    for factor in (1 / ratio, ratio):
        while True:
            current_score, next_score = (
                runs.compute_score(peaks),
                runs.compute_score(_scale_peak(peaks, group, factor)),
            )
            is_leaving_divergence = current_score == next_score == math.inf and factor < 1
            if not (next_score < current_score or is_leaving_divergence):
                break
            peaks = _scale_peak(peaks, group, factor)
    return peaks


def _interpolate_minimum[Batch](
    runs: _Runs[Batch], peaks: _Peaks, group: int, ratio: float
) -> float | None:
    """Returns the minimum of the parabola through the best run and its two neighbours."""
    lower, middle, higher = (
        runs.compute_score(_scale_peak(peaks, group, f)) for f in (1 / ratio, 1, ratio)
    )
    if math.isnan(lower) or math.isnan(higher):
        return None
    curvature = lower - 2 * middle + higher
    return peaks[group] * ratio ** (
        (lower - higher) / (2 * curvature) if 0 < curvature < math.inf else 0
    )


def compare_runs[Batch](
    trials: trials_lib.Trials[Batch],
    updates: Sequence[list[Batch]],
    groups: tuple[str, ...],
    proposed: _Peaks,
    steps: int,
) -> Comparison | None:
    """Searches from the `proposed` learning rates. Returns None if too few losses are finite."""
    runs = _Runs(trials, updates, steps)
    if len(runs.untrained) < 2:
        return None
    # A new head needs a faster learning rate, and a pretrained one, as in a language model, does
    # not.
    best = min(proposed, (proposed[-1],) * len(proposed), key=runs.compute_score)
    has_a_new_head = groups == ("head",) or best[0] > best[-1]

    ratios = {len(best) - 1: _BACKBONE_RATIO} | ({0: _HEAD_RATIO} if len(best) > 1 else {})
    refined: dict[int, float] = {}
    # A new learning rate for one group can change the other's.
    for group, ratio in 2 * list(ratios.items()):
        start, best = best, _descend(runs, best, group, ratio)
        if best != start:
            refined.pop(group, None)
        if (rate := _interpolate_minimum(runs, best, group, ratio)) is not None:
            refined[group] = rate

    rates = [refined.get(group, peak) for group, peak in enumerate(best)]
    # What a pretrained head gains shows only in a longer run, so these runs do not limit it.
    rates[0] = max(rates[0], min(proposed[0], rates[-1]))
    gains = runs.untrained - runs.get_losses(best)
    higher = runs.compute_score(_scale_peak(best, len(best) - 1, _BACKBONE_RATIO))
    fails_when_raised = higher >= runs.untrained.mean()  # False if no steps were left to try.
    return Comparison(
        rates=tuple(rates),
        loss_decrease=gains.mean() / abs(runs.untrained.mean()),
        is_significant=gains.mean() > _SIGNIFICANT_STDERRS * gains.std(ddof=1) / len(gains) ** 0.5,
        is_bracketed=len(best) - 1 in refined,
        adapts=not has_a_new_head and not fails_when_raised,
    )


_TEST_STEPS = 60, 100  # The fewest and the most for the range tests.
_RUNS = {1: 5, 2: 6}  # By the number of trainable groups.
_MAX_LENGTH_EXPONENT = 0.3
# A pretrained model that adapts does best at twice the learning rate that wins a short run, in a
# run up to eight times as long. A short run is scored before its learning rate has fallen, and
# while Adam's updates are at their largest.
_ADAPTATION_RATE_FACTOR, _ADAPTATION_LENGTH_FACTOR = 2.0, 8
# A loss has no lower bound if it decreases by this many times its first value.
_UNBOUNDED_LOSS_FACTOR = 1e3
_logger = logging.getLogger("optax_discriminative")


class SearchResult(NamedTuple):
    """The learning rate for each curve, or a reason why there are none.

    Attributes:
        curves: Those of the range tests.
        learning rates: For a run of `run_steps`.
        ambiguity: Why the search failed.
        run_steps: The length of the run that was asked for.
        tried_steps: The length of the runs that the unadjusted learning rates suit.
        loss_decrease: The fraction of the loss that those removed.
    """

    curves: tuple[Curve, ...] = ()
    rates: tuple[float, ...] = ()
    failure_reason: str = ""
    run_steps: int = 1
    tried_steps: int = 1
    loss_decrease: float = 0.0

    def _compute_divisor(self, steps: int) -> float:
        """Returns the divisor for a run of `steps`: on a new task, longer runs need lower rates.

        Where a model starts near its lowest loss, the length hardly matters. docs/benchmarks.md
        has the tasks.
        """
        return max(steps / self.tried_steps, 1) ** float(
            np.clip(self.loss_decrease, 0, _MAX_LENGTH_EXPONENT)
        )

    def adjust_to_length(self, run_steps: int) -> "SearchResult":
        factor = self._compute_divisor(self.run_steps) / self._compute_divisor(run_steps)
        return self._replace(rates=tuple(factor * rate for rate in self.rates), run_steps=run_steps)


def _count_test_steps(steps: int) -> int:
    return int(np.clip(steps // 5, *_TEST_STEPS))


def get_short_run_length(groups: tuple[str, ...], steps: int, run_steps: int) -> int:
    """Returns the longest run that `steps` allow, or 0 if it would be too short to be
    informative.
    """
    afforded = (steps - _count_test_steps(steps)) / (_RUNS[len(groups)] + SCORED_FRACTION)
    length = min(int(afforded), run_steps)
    return length if length >= trials_lib.MIN_BATCH_COUNT else 0


def _report_no_decrease(curves: tuple[Curve, ...], fix: str) -> SearchResult:
    return SearchResult(
        curves,
        failure_reason=(
            "at no learning rate does the loss decrease by more than it varies between batches. "
            f"Check that the labels match the inputs, or {fix}."
        ),
    )


def _conclude_from_curves(curves: tuple[Curve, ...], rates: tuple[float, ...]) -> SearchResult:
    if not any(curve.decreases for curve in curves):
        return _report_no_decrease(
            curves,
            "pass at least 200 `steps`: the search then compares runs on the same batches, which "
            "detects a decrease as small as a language model's",
        )
    loss_decrease = max(curve.loss_decrease for curve in curves)
    return SearchResult(curves, rates, tried_steps=CALIBRATION_STEPS, loss_decrease=loss_decrease)


def _run_search[Batch](
    trials: trials_lib.Trials[Batch],
    updates: trials_lib.BatchSource[Batch],
    groups: tuple[str, ...],
    steps: int,
) -> SearchResult:
    kept = updates.cached
    tests = RangeTests(
        trials, updates.repeated, runs_follow=len(kept) >= trials_lib.MIN_BATCH_COUNT
    )
    test_steps = _count_test_steps(steps) if tests.runs_follow else min(steps, max(_TEST_STEPS))
    curves, rates = tests.propose(groups, test_steps)

    result = compare_runs(trials, kept, groups, rates, steps) if tests.runs_follow else None
    if result is None:
        return _conclude_from_curves(curves, rates)
    if not (
        result.is_significant
        or (result.loss_decrease > 0 and any(curve.decreases for curve in curves))
    ):
        return _report_no_decrease(curves, "use larger batches or more `steps`")
    if not result.is_bracketed:
        _logger.warning(
            "find_rates ran out of steps before it had tried a learning rate on each side of the "
            "best one. A better learning rate may lie further on: try a third of it, and three "
            "times it."
        )
    if result.adapts and result.loss_decrease < _MAX_LENGTH_EXPONENT:
        raised = tuple(_ADAPTATION_RATE_FACTOR * rate for rate in result.rates)
        return SearchResult(
            curves,
            raised,
            tried_steps=_ADAPTATION_LENGTH_FACTOR * len(kept),
            loss_decrease=result.loss_decrease,
        )
    return SearchResult(
        curves, result.rates, tried_steps=len(kept), loss_decrease=result.loss_decrease
    )


def search_rates[Batch](
    trials: trials_lib.Trials[Batch],
    updates: trials_lib.BatchSource[Batch],
    groups: tuple[str, ...],
    steps: int,
    run_steps: int,
) -> SearchResult:
    """Finds a learning rate for each of the `groups` that train: the head, the backbone, or
    both.
    """
    try:
        result = _run_search(trials, updates, groups, steps).adjust_to_length(run_steps)
    except UnusableLossError as error:
        result = SearchResult(failure_reason=str(error))
    first, lowest = (trials.losses[0], min(trials.losses)) if trials.losses else (0.0, 0.0)
    if first - lowest > _UNBOUNDED_LOSS_FACTOR * max(abs(first), 1):
        return SearchResult(
            result.curves,
            failure_reason=(
                f"the loss has no lower bound: it fell from {first:.3g} to {lowest:.3g}. Check "
                "its sign. Lower must be better."
            ),
        )
    if trials.has_nonfinite_batch:
        _logger.warning(
            "find_rates left out batches whose loss or gradient is not finite. Training will meet "
            "them too: fix the data, or wrap the optimizer in optax.apply_if_finite."
        )
    return result
