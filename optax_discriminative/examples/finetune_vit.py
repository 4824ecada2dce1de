"""Fine-tunes a pretrained ViT with layer-wise decay, or classifies images with the result.

Run it with `--help` for the flags. To learn from it, start with `examples/lesson.py` in the
repository, which has the same training in a hundred lines. Here `_train.py` sets a run up and
has the loop, and `_trainer.py` has the optimizer and the training step.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Sequence
from typing import NoReturn

from optax_discriminative.examples import _errors
from optax_discriminative.examples._errors import UserError


def _run_command(argv: Sequence[str] | None) -> None:
    # These imports come late, so that a missing package is reported as a line.
    import tqdm

    from optax_discriminative.examples import _cli

    # tqdm's default lock is a named semaphore, which `_exit` would leak, with a warning.
    tqdm.tqdm.set_lock(threading.RLock())
    command = _cli.parse_command(argv)
    if command.predict:
        _cli.run_prediction(command.settings, command.predict)
    else:
        from optax_discriminative.examples import _runtime, _train

        with _runtime.join_hosts(command.cluster):
            _train.run_training(command.settings, command.output_directory)


def _main(argv: Sequence[str] | None = None) -> int:
    try:
        with _errors.raise_on_signal():
            _run_command(argv)
    except (UserError, OSError, _errors.Interrupted, ModuleNotFoundError) as error:
        return _errors.report_error(error)
    return 0


def _exit(status: int) -> NoReturn:
    """Exits with `status`.

    After a failed save, each write that is still pending would print a traceback of its own.
    """
    if status == _errors.FAILURE_STATUS:
        with contextlib.suppress(BrokenPipeError):
            sys.stdout.flush()
        os._exit(status)
    sys.exit(status)


if __name__ == "__main__":
    _exit(_main())
