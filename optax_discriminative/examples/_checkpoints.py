"""Saves and restores a run with Orbax.

An interrupted save leaves the previous checkpoint intact.
"""

import contextlib
import errno
import functools
import logging
import os
import re
import sys
import textwrap
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple, NotRequired, TypedDict, cast

import jax
import optax
import orbax.checkpoint as ocp
from etils import epath

from optax_discriminative.examples import _config, _errors, _runtime
from optax_discriminative.examples._errors import UserError
from optax_discriminative.examples._trainer import State

STATE_FORMAT = 4
_COMMIT_FILE, _METADATA = "commit_success.txt", "_CHECKPOINT_METADATA"
_CAUSES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO)


class CheckpointMetadata(TypedDict):
    """`state_format` is that of the optimizer's state. Releases before 0.3.0 did not write it."""

    state_format: NotRequired[int]
    settings: _config.Fields
    data: dict[str, object]
    losses: list[float]


@functools.cache
def _suppress_save_tracebacks() -> None:
    """Filters the tracebacks of a failed save from Orbax's log.

    A failure that is raised anyway is also printed, with a traceback, by each pending write.
    """
    logging.getLogger("absl").addFilter(lambda record: not record.exc_info)


def _suppress_read_tracebacks() -> None:
    """After one read fails, ignores the errors of the pending ones and of their closed event
    loop.
    """
    logging.getLogger("asyncio").addFilter(lambda record: not record.exc_info)
    default_hook = sys.unraisablehook

    def report_others(unraisable: "sys.UnraisableHookArgs") -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            default_hook(unraisable)

    sys.unraisablehook = report_others


def _is_complete(step: epath.Path) -> bool:
    """Returns whether the checkpoint in `step` was saved completely.

    Older versions of Orbax wrote no commit file. All record the time once the arrays are saved.
    """
    if (step / _COMMIT_FILE).exists():
        return True
    metadata = (step / _METADATA).read_text() if (step / _METADATA).exists() else ""
    return bool(re.search(r'"commit_timestamp_nsecs": \d+[,}]', metadata))


def _remove_incomplete(directory: epath.Path) -> None:
    """Removes the interrupted saves, and gives each complete checkpoint its commit file.

    Orbax's own clean-up would remove a complete checkpoint that has no such file.
    """
    for step in directory.iterdir() if directory.exists() else ():
        if step.name.isdigit() and _is_complete(step):
            if not (step / _COMMIT_FILE).exists():
                (step / _COMMIT_FILE).write_text("")
        elif re.fullmatch(r"\d+(\.orbax-checkpoint-tmp.*)?", step.name):
            step.rmtree()


class UnreadableCheckpointError(UserError):
    """A checkpoint cannot be read on at least one host. All hosts raise this."""


class Checkpoint(NamedTuple):
    """The directory of one step.

    The methods use Orbax's handlers, which do not wait for other hosts, so all hosts can agree on
    a failure afterwards.
    """

    directory: epath.Path

    def read_metadata(self) -> CheckpointMetadata:
        with self._report_unreadable():
            return cast(
                CheckpointMetadata, ocp.JsonCheckpointHandler().restore(self.directory / "notes")
            )

    def read_optimizer_shapes(self) -> optax.OptState:
        """Returns the shapes of the optimizer state, in plain dicts and lists."""
        with self._report_unreadable():
            metadata = ocp.StandardCheckpointHandler().metadata(self.directory / "state")
            return metadata.tree["opt_state"]

    def read_state(self, template: State) -> State:
        """Returns the state, with the shardings of `template`, which may be abstract."""
        with self._report_unreadable():
            arguments = ocp.args.StandardRestore(template)
            return ocp.StandardCheckpointHandler().restore(self.directory / "state", args=arguments)

    @contextlib.contextmanager
    def _report_unreadable(self) -> Iterator[None]:
        cause = ""
        try:
            yield
        except Exception as error:  # Orbax, TensorStore and JSON each raise other classes.
            _suppress_read_tracebacks()
            cause = textwrap.shorten(f"{type(error).__name__}: {error}", 200)
        if any(_runtime.gather_from_hosts(bool(cause))):
            raise UnreadableCheckpointError(
                f"Cannot read the checkpoint {self.directory} ({cause or 'on another host'})."
            )


class Checkpoints:
    """The saved states of a run, with metadata in JSON. They do not depend on the devices.

    A checkpoint is written in place, and a commit file then marks it as complete, since a bucket
    cannot rename a directory. Each host writes its own shards, in the background. A failure shows
    as an `OSError` at the next `save` or `wait`. Do not poll Orbax's `check_for_errors`: it takes
    the failure from the thread that would keep the older checkpoint.

    Attributes:
        steps: The steps of the checkpoints from which the run can resume, in ascending order.
    """

    def __init__(self, directory: epath.Path) -> None:
        _suppress_save_tracebacks()
        with _runtime.fail_on_all_hosts():
            if _runtime.is_primary_host():
                _remove_incomplete(directory)
        options = ocp.CheckpointManagerOptions(
            temporary_path_class=ocp.path.atomicity.CommitFileTemporaryPath
        )
        self._directory, self._manager = (
            directory,
            ocp.CheckpointManager(directory, options=options),
        )
        self.steps = sorted(self._manager.all_steps())

    def save(
        self, step: int, state: State, metadata: CheckpointMetadata, keep: Collection[int]
    ) -> None:
        """Starts to save `state`, after deleting the checkpoints whose steps are not in `keep`."""
        self.delete_all_except(keep)
        items = {
            "state": ocp.args.StandardSave(state),
            "notes": ocp.args.JsonSave(dict(metadata)),
        }
        with self._translate_errors():
            self._manager.save(step, args=ocp.args.Composite(**items))
        self.steps.append(step)

    def delete_all_except(self, keep: Collection[int]) -> None:
        self.wait()
        for step in sorted(set(self._manager.all_steps()) - set(keep)):
            self._manager.delete(step)
        self.steps = sorted(keep)

    def wait(self) -> None:
        with self._translate_errors():
            self._manager.wait_until_finished()

    def restore_newest[T](self, restore: Callable[[Checkpoint], T]) -> T:
        """Returns the result of `restore` for the newest checkpoint that is readable.

        Raises:
            UserError: If no checkpoint is readable.
        """
        problems = []
        while self.steps:
            try:
                result = restore(Checkpoint(self._manager.directory / str(self.steps[-1])))
            except UnreadableCheckpointError as error:
                problems.append(str(error))
                self.steps.pop()
            else:
                for problem in problems:
                    _runtime.print_warning(
                        f"{problem} The checkpoint of step {self.steps[-1]} is used."
                    )
                return result
        raise UserError(
            f"{problems[0]} No older checkpoint is readable. Restore it from a backup, or start a "
            "new run in another --out."
        )

    @contextlib.contextmanager
    def close_on_exit(self) -> Iterator[None]:
        """Lets a save finish at the end, unless it could wait for a host that has gone."""
        try:
            yield
        except BaseException as error:
            if (
                isinstance(error, UserError | _errors.CoordinatedInterrupt)
                or jax.process_count() == 1
            ):
                self._close()
            raise
        self._close()

    def _close(self) -> None:
        with self._translate_errors():
            self._manager.close()

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # TensorStore reports a full disk in a ValueError's text.
            code = next((code for code in _CAUSES if os.strerror(code) in str(error)), None)
            if code is None:
                raise
            raise OSError(code, os.strerror(code), str(self._directory)) from error
