"""The failures that the example reports in one line, and its handling of Ctrl-C and SIGTERM."""

import contextlib
import errno
import signal
import sys
from collections.abc import Callable, Iterator
from types import FrameType

FAILURE_STATUS = 2  # The exit status.
RESUME_HINT = (
    "The last checkpoint, if there is one, is complete: pass --resume to continue from it."
)


class UserError(Exception):
    """An error that the user can fix. The message gives the cause and the fix."""


class Interrupted(KeyboardInterrupt):
    """A signal has ended the work."""

    def __init__(self, number: int, outcome: str = "") -> None:
        name = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
        super().__init__(f"Interrupted by {name}. {outcome}".strip())
        self.status = 128 + number


class CoordinatedInterrupt(Interrupted):
    """All hosts have stopped for a signal, at the same step."""


def format_error(error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"{error}. Install optax-discriminative with its extra: pip install '.[examples]'"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"{error}. Free some space: a save needs room for up to three checkpoints. "
            f"{RESUME_HINT}"
        )
    return str(error)


def report_error(error: BaseException) -> int:
    """Reports an error, and returns the exit status for it."""
    if isinstance(error, Interrupted):
        print(error, file=sys.stderr, flush=True)
        return error.status
    if not isinstance(error, BrokenPipeError):  # A reader such as `head` has seen enough.
        print(f"error: {format_error(error)}", file=sys.stderr, flush=True)
    return FAILURE_STATUS


# A reason to stop that is not a signal. The others are their signal's number, and 0 is none.
UNREADABLE_IMAGES = 1


@contextlib.contextmanager
def _handle_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    earlier = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, old in earlier.items():
            signal.signal(number, old or signal.SIG_DFL)


def raise_on_signal(outcome: str = "") -> contextlib.AbstractContextManager[None]:
    """Returns a context in which a signal ends the program immediately, for when no work can be
    lost.
    """

    def interrupt(number: int, _: FrameType | None) -> None:
        raise Interrupted(number, outcome)

    return _handle_signals(interrupt)


class StopRequest:
    """The `reason` for which this host requests a stop, or 0."""

    reason = 0

    def request_for_unreadable_images(self) -> None:
        self.reason = UNREADABLE_IMAGES

    def defer_signals(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which a signal lets the current step or save finish.

        A second Ctrl-C does not.
        """

        def record_signal(number: int, _: FrameType | None) -> None:
            if number == self.reason == signal.SIGINT:
                raise Interrupted(number, RESUME_HINT)
            self.reason = number

        return _handle_signals(record_signal)


def make_stop_error(reason: int, step: int) -> BaseException:
    saved = f"The run is saved at step {step}."
    if reason != UNREADABLE_IMAGES:
        return CoordinatedInterrupt(reason, f"{saved} Pass --resume to continue.")
    return UserError(
        f"Too many images cannot be read. {saved} Check the disk that contains --data, or replace "
        "the images that were named, and pass --resume."
    )
