"""Times `examples/tunix_finetune.py` beside the same run with `optax.adamw` under `partition`.

Each run has a process of its own, so that its peak memory is its own.
"""

import argparse
import concurrent.futures
import multiprocessing
import resource
import statistics
import time
from collections.abc import Iterator

import jax
import numpy as np
import optax
import tabulate
from flax import nnx
from tunix.sft.peft_trainer import PeftTrainer

import optax_discriminative as od
from examples import tunix_finetune as script


def with_optax(model: nnx.Module, args: argparse.Namespace) -> PeftTrainer:
    adamw = optax.adamw(script.schedule_of(args), weight_decay=0.01)
    parts = {False: optax.chain(optax.clip_by_global_norm(1.0), adamw), True: optax.set_to_zero()}
    frozen = od.below_depth(-args.layers - 1)(nnx.state(model, nnx.Param))
    # With labels inside NNX's variables, Tunix fails on the placeholders in the state.
    labels = nnx.as_pure(frozen)
    return script.plain_trainer(model, optax.partition(parts, lambda _: labels), args)


TRAINERS = {"the script": script.make_trainer, "optax.adamw under optax.partition": with_optax}


def run(name: str, args: argparse.Namespace) -> list[object]:
    directory = script.download(args.model)
    train, held_out = script.load_batches(directory, args)
    trainer = TRAINERS[name](script.load_model(directory), args)
    before, times = script.held_out_loss(trainer, held_out), []

    def timed_batches() -> Iterator[np.ndarray]:
        for batch in train:
            jax.block_until_ready(nnx.state(trainer.model))
            times.append(time.perf_counter())
            yield batch

    trainer.train(timed_batches())
    total, step = time.perf_counter() - times[0], statistics.median(np.diff(times))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    return [name, total, step, peak, before, script.held_out_loss(trainer, held_out)]


def main() -> None:
    args, rows = script.parse_arguments(), []
    for name in TRAINERS:
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
            rows.append(pool.submit(run, name, args).result())
    headers = ["", "training, s", "step, s", "peak memory, MB", "loss before", "loss after"]
    print(tabulate.tabulate(rows, headers, floatfmt=".3f"))


if __name__ == "__main__":
    main()
