"""Runs the example, with a signal or a FULL disk at `step N`, or as `save N` is completed.

With `load N SLOW`, loading the model takes N seconds longer.
"""

import itertools
import os
import resource
import signal
import sys
import time

from optax_discriminative.examples import _checkpoints, _pretrained, _trainer, finetune_vit


def inject_fault(name):
    if name == "FULL":  # The logs still fit, and the weights do not.
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
    else:
        os.kill(os.getpid(), signal.Signals[name])


def inject_at_step(step, *names, patch=setattr):
    """Counts the steps of this process from 0. Earlier saves are complete by then."""
    real_step, real_save = _trainer.Trainer.step, _checkpoints.Checkpoints.save
    calls = itertools.count()

    def take_step(*args):
        for name in names if next(calls) == step else ():
            inject_fault(name)
        return real_step(*args)

    def save(self, *args, **kwargs):
        real_save(self, *args, **kwargs)
        self.wait()

    patch(_trainer.Trainer, "step", take_step)
    patch(_checkpoints.Checkpoints, "save", save)


def inject_during_save(step, name):
    """An audit hook cannot be removed, so it acts once."""
    pending = [name]

    def on_commit(event, args):
        if (
            pending
            and event == "open"
            and str(args[0]).endswith(f"{step}/state/commit_success.txt")
        ):
            inject_fault(pending.pop())

    sys.addaudithook(on_commit)


def delay_model_loading(seconds, _):
    load = _pretrained.load_model
    _pretrained.load_model = lambda *args: time.sleep(seconds) or load(*args)


if __name__ == "__main__":
    when, step, name, *flags = sys.argv[1:]
    {"save": inject_during_save, "step": inject_at_step, "load": delay_model_loading}[when](
        int(step), name
    )
    finetune_vit._exit(finetune_vit._main(flags))
