"""Starts or resumes a run, trains, and writes the results.

The loop dispatches a few updates ahead of the results that it reads, so no device waits for it.
"""

import collections
import contextlib
import dataclasses
import functools
import io
import json
import math
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
import optax
import tqdm
from etils import epath
from jax.experimental import multihost_utils
from matplotlib.figure import Figure
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

import optax_discriminative as od
from optax_discriminative.examples import (
    _checkpoints,
    _data,
    _errors,
    _old_formats,
    _pretrained,
    _runtime,
    _trainer,
)
from optax_discriminative.examples._config import Settings
from optax_discriminative.examples._errors import UserError
from optax_discriminative.examples._trainer import State

_SECONDS_BETWEEN_FLUSHES = 10


class Events:
    """Scalars for TensorBoard, from the first host. It hides those logged after step `start`.

    TensorBoard's own writer appends to the file, which a bucket cannot do, from a thread, where a
    full disk would go unnoticed. This file stays open, and is flushed only periodically, since on
    a bucket that may upload all of it.
    """

    def __init__(self, directory: epath.Path, start: int) -> None:
        self._writer, self._open, self._flushed = None, contextlib.ExitStack(), time.time()
        if _runtime.is_primary_host():
            directory.mkdir(exist_ok=True)
            path = directory / f"events.out.tfevents.{time.time():.0f}.{os.getpid()}"
            self._writer = RecordWriter(self._open.enter_context(path.open("wb")))
        self._append(Event(file_version="brain.Event:2"))
        self._append(Event(step=start + 1, session_log=SessionLog(status=SessionLog.START)))

    def write(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._append(Event(step=step, summary=Summary(value=values)))

    def close(self) -> None:
        self._open.close()

    def _append(self, event: Event) -> None:
        if self._writer:
            event.wall_time = time.time()
            self._writer.write(event.SerializeToString())
            if event.wall_time > self._flushed + _SECONDS_BETWEEN_FLUSHES:
                self._writer.flush()
                self._flushed = event.wall_time


def save_plot(losses: Sequence[float], report: od.Report, score: float, path: epath.Path) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(range(1, len(losses) + 1), losses)
    left.set(xlabel="step", ylabel="training loss", title=f"Held-out accuracy: {score:.1%}")
    left.grid(alpha=0.3)
    report.plot(right).set_title("Peak learning rate by depth")
    figure.savefig(png := io.BytesIO(), dpi=120)
    _runtime.write_atomically(path, png.getvalue())


_SPIKE_FACTOR = 10  # A spike is a loss of this many times that of the untrained model.
_RECOVERY_WINDOW = 20  # Steps.
_RECOVERY_FRACTION = 0.9  # Of the loss of the best constant prediction.


def find_divergence(losses: Sequence[float], labels: np.ndarray) -> int | None:
    """Returns the first step of a loss spike from which the run has not recovered, or None.

    A diverged model often collapses to a constant prediction, whose loss is moderate. So a run has
    recovered only when its mean loss is clearly below that of any constant prediction.

    Args:
        losses: For each step, the training loss of the parameters after that many updates.
        labels: The class index of each training image.
    """
    frequencies = np.unique(labels, return_counts=True)[1] / len(labels)
    constant_loss = -np.sum(frequencies * np.log(frequencies))
    spike_threshold = _SPIKE_FACTOR * max(math.log(len(frequencies)), losses[0])
    first_step = None
    for step, loss in enumerate(losses):
        is_spike = not math.isfinite(loss) or loss > spike_threshold
        if is_spike and first_step is None:
            first_step = step
        if first_step is not None:
            window = losses[max(step + 1 - _RECOVERY_WINDOW, 0) : step + 1]
            if sum(window) / len(window) < _RECOVERY_FRACTION * constant_loss:
                first_step = None
    return first_step


# All hosts read a result equally late, so all learn of a reason to stop at the same step.
_DISPATCH_AHEAD = 2


class Score(NamedTuple):
    accuracy: float
    images: int


class _Update(NamedTuple):
    micro_batches: list[_trainer.Totals]
    layers: _trainer.Layers


def _compute_mean(micro_batches: Iterable[_trainer.Totals]) -> tuple[float, int]:
    value, count = map(
        sum,
        zip(
            *(
                (_trainer.read_scalar(p.value), _trainer.read_scalar(p.images))
                for p in micro_batches
            ),
            strict=True,
        ),
    )
    return value / max(count, 1), int(count)


def _make_scalar_tags(layers: _trainer.Layers) -> dict[str, float]:
    """Returns scalars with tags such as 'rate/01_blocks.0', which TensorBoard sorts in the model's
    order.
    """
    scalars = {}
    for quantity, by_depth in layers.items():
        names = ["embeddings", *(f"blocks.{i}" for i in range(len(by_depth) - 2)), "head"]
        for depth, name in enumerate(names):
            scalars[f"{quantity}/{depth:02d}_{name}"] = _trainer.read_scalar(by_depth[depth])
    return scalars


@dataclasses.dataclass
class Training:
    """A run whose completed steps have `losses`, and which is saved up to the last of them."""

    settings: Settings
    data: _data.Dataset
    trainer: _trainer.Trainer
    loader: _data.Loader
    checkpoints: _checkpoints.Checkpoints
    events: Events
    stop: _errors.StopRequest
    losses: list[float]

    def __post_init__(self) -> None:
        self._saved, self._agreed = len(self.losses), 0

    def train(self) -> None:
        settings, start = self.settings, len(self.losses)
        eval_every = settings.eval_every or max(
            len(self.data.train.items) // settings.batch_size, 100
        )
        pending: collections.deque[_Update] = collections.deque()
        steps = range(start + 1, settings.steps + 1)
        with (
            contextlib.closing(
                self.loader.iter_training_batches(self.data.train, start)
            ) as batches,
            tqdm.tqdm(
                initial=start,
                total=settings.steps,
                unit="step",
                disable=not _runtime.is_primary_host(),
            ) as bar,
        ):
            for step in steps:
                micro_batches = [
                    self.trainer.step(next(batches), self.stop.reason)
                    for _ in range(settings.accumulate)
                ]
                logs = settings.log_every and (
                    step % settings.log_every == 0 or step in (1, settings.steps)
                )
                pending.append(
                    _Update(micro_batches, self.trainer.measure_layers() if logs else {})
                )
                saves = step % settings.save_every == 0 or step == settings.steps
                evaluates = step % eval_every == 0 and step < settings.steps
                while len(pending) > (
                    0 if saves or evaluates or self._stop_reason else _DISPATCH_AHEAD
                ):
                    self._record(pending.popleft(), bar)
                if saves:
                    self._save()
                if not pending:  # Only then do the losses belong to the state.
                    self._stop_if_requested()
                if evaluates:
                    _runtime.print_on_primary_host(
                        f"Held-out accuracy at step {step}: {self.evaluate().accuracy:.1%}"
                    )

    def check_not_diverged(self) -> None:
        """Raises `UserError` if the run has diverged, as judged on one more training batch."""
        step = len(self.losses)
        loader = dataclasses.replace(
            self.loader, settings=dataclasses.replace(self.settings, steps=step + 1)
        )
        weights = self.trainer.get_eval_params()
        with contextlib.closing(loader.iter_training_batches(self.data.train, step)) as batches:
            micro_batches = [self.trainer.evaluate(weights, batch).losses for batch in batches]
        self._check_losses([*self.losses, _compute_mean(micro_batches)[0]])

    def _check_losses(self, losses: list[float]) -> None:
        """If `losses` have diverged, deletes the diverged checkpoints and raises `UserError`."""
        first_step = find_divergence(losses, self.data.train.labels)
        if first_step is None:
            return
        usable_steps = [step for step in self.checkpoints.steps if step < first_step]
        self.checkpoints.delete_all_except(usable_steps)
        raise UserError(
            f"The run diverged: the loss is {losses[first_step]:.3g} at step {first_step}, and "
            f"{losses[-1]:.3g} at step {len(losses) - 1}. No model was exported. Pass --resume "
            f"with a lower --lr to continue from step {max(usable_steps, default=0)}."
        )

    def evaluate(self) -> Score:
        micro_batches: list[_trainer.Totals] = []
        weights = self.trainer.get_eval_params()
        with contextlib.closing(self.loader.iter_ordered_batches(self.data.test)) as batches:
            for batch in batches:
                micro_batches.append(self.trainer.evaluate(weights, batch, self.stop.reason).hits)
                if len(micro_batches) > _DISPATCH_AHEAD:
                    self._agreed = int(
                        _trainer.read_scalar(micro_batches[-1 - _DISPATCH_AHEAD].stop)
                    )
                self._stop_if_requested()
        score = Score(*_compute_mean(micro_batches))
        if not score.images:
            raise self._save_and_make_error(_errors.UNREADABLE_IMAGES)
        self.events.write(len(self.losses), {"test_accuracy": score.accuracy})
        return score

    @property
    def _stop_reason(self) -> int:
        """A reason to stop that every host has received."""
        return self._agreed if jax.process_count() > 1 else self.stop.reason

    def _record(self, update: _Update, bar: tqdm.tqdm) -> None:
        if not math.isfinite(loss := _compute_mean(update.micro_batches)[0]):
            self._check_losses([*self.losses, loss])
        self.losses.append(loss)
        self._agreed = max(self._agreed, int(_trainer.read_scalar(update.micro_batches[-1].stop)))
        self.events.write(len(self.losses), {"loss": loss} | _make_scalar_tags(update.layers))
        bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
        bar.update()

    def _save(self) -> None:
        if self._saved < (step := len(self.losses)):
            settings = dataclasses.asdict(self.settings)
            metadata = _checkpoints.CheckpointMetadata(
                state_format=_checkpoints.STATE_FORMAT,
                settings=settings,
                data=self.data.summary,
                losses=list(self.losses),
            )
            state = self.trainer.to_global(self.trainer.state)
            self.checkpoints.save(step, state, metadata, keep=self._select_steps_to_keep())
            self._saved = step

    def _select_steps_to_keep(self) -> set[int]:
        """Returns the newest saved step, and the newest from before a spike that continues."""
        steps = self.checkpoints.steps
        first_step = find_divergence(self.losses, self.data.train.labels)
        before_spike = [step for step in steps if first_step is None or step < first_step]
        return {*steps[-1:], *before_spike[-1:]}

    def _stop_if_requested(self) -> None:
        if self._stop_reason:
            raise self._save_and_make_error(self._stop_reason)

    def _save_and_make_error(self, reason: int) -> BaseException:
        self._save()
        self.checkpoints.wait()
        return _errors.make_stop_error(reason, len(self.losses))


def _search_learning_rates(
    settings: Settings,
    params: optax.Params,
    loader: _data.Loader,
    data: _data.Dataset,
    trainer: _trainer.Trainer,
) -> Settings:
    longer = dataclasses.replace(
        loader, settings=dataclasses.replace(settings, steps=_trainer.SEARCH_STEPS)
    )
    with contextlib.closing(longer.iter_training_batches(data.train)) as host_batches:
        batches = (jax.tree.map(trainer.shard_batch, host_batch) for host_batch in host_batches)
        return _trainer.search_learning_rates(
            settings, trainer.compute_loss, trainer.shard_tree(params), batches
        )


def _restore_checkpoint(
    settings: Settings,
    params: optax.Params,
    data: _data.Dataset,
    trainer: _trainer.Trainer,
    checkpoint: _checkpoints.Checkpoint,
) -> tuple[State, list[float]]:
    """Returns the state of `checkpoint`, migrated to the optimizer of `settings`, and its
    losses.
    """
    metadata = checkpoint.read_metadata()
    if metadata["data"] != data.summary:
        raise UserError(
            f"The run began with {metadata['data']}, but --data now has {data.summary}. Put the "
            "images back as they were, or start a new run."
        )
    if (done := len(metadata["losses"])) > settings.steps:
        raise UserError(f"The run has taken {done} steps already. Pass --steps {done} or more.")
    old = _old_formats.parse_settings(metadata["settings"])
    old_tx = _trainer.build_scheduled_optimizer(old)
    if metadata.get("state_format") == _checkpoints.STATE_FORMAT:
        template = trainer.make_abstract(State(params, jax.eval_shape(old_tx.init, params)))
        state = checkpoint.read_state(template)
    else:
        state = _old_formats.upgrade_checkpoint(metadata, old_tx, params, checkpoint, trainer)
    # Migrating restarts the moments of what has had no gradient, as an unbroken run does not.
    if _trainer.get_state_settings(old) != _trainer.get_state_settings(settings):
        state = State(state.params, od.migrate_state(state.opt_state, trainer.tx, state.params))
    return state, metadata["losses"]


def _check_export_replaceable(
    settings: Settings, output_directory: epath.Path, checkpoints: _checkpoints.Checkpoints
) -> None:
    """Raises `UserError` if the run would replace its exported model with a less trained one."""
    export = output_directory / settings.export
    if not _runtime.list_names(export):
        return
    fix = f"To train it further, start a run in another --out with --model {export}."
    if not checkpoints.steps:
        raise UserError(
            f"{output_directory} has no checkpoint, so the run would restart at step 0 and "
            f"replace the model in {export}. {fix}"
        )
    step_count = 0
    with contextlib.suppress(FileNotFoundError, ValueError):  # Resuming does not need this file.
        step_count = len(json.loads((output_directory / _runtime.METRICS).read_bytes())["losses"])
    if step_count > settings.steps:
        raise UserError(
            f"The model in {export} has taken {step_count} steps already. Pass --steps "
            f"{step_count} or more."
        )


def _start_trainer(
    settings: Settings,
    params: optax.Params,
    data: _data.Dataset,
    checkpoints: _checkpoints.Checkpoints,
    trainer: _trainer.Trainer,
) -> list[float]:
    """Gives `trainer` the state to continue from, and returns the losses so far."""
    if checkpoints.steps:
        restore = functools.partial(_restore_checkpoint, settings, params, data, trainer)
        state, losses = checkpoints.restore_newest(restore)
        _runtime.print_on_primary_host(f"Resuming at step {len(losses)}.")
    else:
        state, losses = (
            State(sharded := trainer.shard_tree(params), trainer.tx.init(sharded)),
            [],
        )
    state = state._replace(opt_state=od.rescale(state.opt_state, lr_scale=settings.lr_scale))
    trainer.start(state, params if settings.log_every else None)
    return losses


def _write_record(settings: Settings, output_directory: epath.Path, *, replace: bool) -> None:
    with _runtime.fail_on_all_hosts():
        if _runtime.is_primary_host() and (
            replace or not (output_directory / _runtime.RECORD).exists()
        ):
            _runtime.write_json(output_directory / _runtime.RECORD, dataclasses.asdict(settings))


def _train_and_export(
    training: Training,
    source: _pretrained.Pretrained,
    report: od.Report,
    output_directory: epath.Path,
) -> None:
    settings, data, trainer, started = (
        training.settings,
        training.data,
        training.trainer,
        time.perf_counter(),
    )
    training.train()
    seconds = time.perf_counter() - started
    training.check_not_diverged()
    score = training.evaluate()
    training.checkpoints.wait()
    params = multihost_utils.process_allgather(
        trainer.to_global(trainer.get_eval_params()), tiled=True
    )
    metrics = {"test_accuracy": score.accuracy, "train_seconds": seconds}
    metrics |= {"devices": jax.device_count()}
    details = data.summary | {
        "settings": dataclasses.asdict(settings),
        "losses": training.losses,
    }
    if _runtime.is_primary_host():
        _pretrained.save_model(source, params, output_directory / settings.export)
        save_plot(training.losses, report, score.accuracy, output_directory / _runtime.PLOT)
        _runtime.write_json(output_directory / _runtime.METRICS, metrics | details)
    if count := len(training.loader.unreadable):
        _runtime.print_warning(
            f"{count} unreadable image(s), named above, were left out.", on_any_host=True
        )
    _runtime.print_on_primary_host(
        f"Held-out accuracy: {score.accuracy:.1%} of {score.images} images. Results are in "
        f"{output_directory}, and the model is in {output_directory / settings.export}"
    )


def run_training(settings: Settings, output_directory: epath.Path) -> None:
    devices, stop = jax.device_count(), _errors.StopRequest()
    with _runtime.fail_on_all_hosts():
        if settings.batch_size % (devices * settings.accumulate):
            micro_batches = (
                f", times --accumulate, {settings.accumulate}" if settings.accumulate > 1 else ""
            )
            raise UserError(
                "--batch-size must be a multiple of the number of devices, "
                f"{devices}{micro_batches}."
            )
        data = _old_formats.load_dataset(settings)
        _data.check_classes_readable(data)
        preprocessor = functools.partial(_old_formats.read_preprocessor, settings.format)
        source = _pretrained.load_model(settings, data.classes, preprocessor)
        settings = dataclasses.replace(settings, image_size=source.size)
        report = _trainer.describe_optimizer(settings, source.params)
    # Each host may keep its copy of the images and the model at another path.
    _runtime.check_hosts_agree(
        dataclasses.asdict(settings) | data.summary | {"data": None, "model": None}
    )
    with _runtime.fail_on_all_hosts():
        if _runtime.is_primary_host():
            _runtime.check_writable(output_directory, settings.export)
    _write_record(settings, output_directory, replace=False)
    _runtime.check_file_shared(output_directory / _runtime.RECORD)

    trainer_class = _trainer.Pmap if settings.parallel == "pmap" else _trainer.ShardedJit
    framing = source.preprocessor.framing
    loader = _data.Loader(
        settings,
        source.size,
        framing,
        stop.request_for_unreadable_images,
        _old_formats.shuffle_indices,
    )
    if settings.search == "due":
        settings = _search_learning_rates(
            settings,
            source.params,
            loader,
            data,
            trainer_class(source.model, optax.identity(), settings),
        )
        report = _trainer.describe_optimizer(settings, source.params)
    _runtime.print_on_primary_host(f"{report}\n")
    trainer = trainer_class(source.model, _trainer.build_scheduled_optimizer(settings), settings)
    checkpoints = _checkpoints.Checkpoints(output_directory / _runtime.CHECKPOINTS)
    _check_export_replaceable(settings, output_directory, checkpoints)
    losses = _start_trainer(settings, source.params, data, checkpoints, trainer)
    # Only now are a resumed run's flags known to be valid.
    _write_record(settings, output_directory, replace=True)
    events = Events(output_directory / _runtime.LOGS, len(losses))
    with stop.defer_signals(), contextlib.closing(events), checkpoints.close_on_exit():
        _runtime.print_on_primary_host(
            f"Training on {len(data.train.items)} images, on {devices} device(s)."
        )
        training = Training(settings, data, trainer, loader, checkpoints, events, stop, losses)
        _train_and_export(training, source, report, output_directory)
