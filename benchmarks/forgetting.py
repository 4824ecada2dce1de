"""What a language model forgets of general text while it learns Shakespeare, by each remedy.

Each remedy starts from the single rate that learns most, and gets a curve over its own strength.
benchmarks/accuracy/data.py says where the data comes from.
"""

import argparse
import dataclasses
import functools
import itertools
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import optax_discriminative as od
from benchmarks.accuracy import data, models
from benchmarks.accuracy.data import Examples
from benchmarks.accuracy.tasks import PREDICTED, Task, next_tokens
from benchmarks.accuracy.training import mean_over, schedule
from benchmarks.common import print_table
from benchmarks.results import remembered

NEW, GENERAL = "gutenberg/shakespeare-*.txt", ("abc/*.txt", "inaugural/*.txt", "webtext/*.txt")
STEPS, HELD_OUT = 300, 300
RATES = (4e-4, 2e-4, 1e-4, 5e-5, 2.5e-5, 1.2e-5, 6e-6, 3e-6)
SHARES_LEARNED = (0.95, 0.9, 0.8, 0.7)
BASELINE = "a lower rate"


class Losses(NamedTuple):
    new: float
    general: float


def load() -> tuple[Task, Examples]:
    """The new text as a task, and the general text, which counts as much for the vocabulary."""
    rng = np.random.default_rng(0)
    new = rng.permutation(data.windows(NEW))
    general = [rng.permutation(data.windows(files))[: len(new) // 3] for files in GENERAL]
    vocabulary, ids = data.by_frequency(np.concatenate([new, *general]))
    train, test = next_tokens(ids[HELD_OUT : len(new)]), next_tokens(ids[:HELD_OUT])
    task = Task(models.pythia(vocabulary, PREDICTED), models.pythia_logits, train, test, test, 4)
    return task, next_tokens(rng.permutation(ids[len(new) :])[:HELD_OUT])


def adamw(rate: float, frozen: Sequence[str] = (), **more: object) -> optax.GradientTransformation:
    return od.finetune(
        lambda step: rate * schedule(step, STEPS), frozen=["embed", *frozen], clip_norm=1.0, **more
    )


def with_selective_projection(
    inner: optax.GradientTransformation, initial: optax.Params, strength: float
) -> optax.GradientTransformation:
    """Selective Projection Decay (Tian et al., 2024), with each array as a layer."""

    def projected(step: jax.Array, g: jax.Array, w: jax.Array, w0: jax.Array) -> jax.Array:
        before, after = w - w0, w + step - w0
        growth = jnp.clip(1 - jnp.linalg.norm(before) / jnp.linalg.norm(after), 0, 1)
        return jnp.where(jnp.vdot(g, before) > 0, step - strength * growth * after, step)

    def update(
        grads: optax.Updates, state: optax.OptState, params: optax.Params
    ) -> tuple[optax.Updates, optax.OptState]:
        steps, state = inner.update(grads, state, params)
        return jax.tree.map(projected, steps, grads, params, initial), state

    return optax.GradientTransformation(inner.init, update)


def trained(task: Task, tx: optax.GradientTransformation) -> optax.Params:
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(
        params: optax.Params, state: optax.OptState, batch: Examples
    ) -> tuple[optax.Params, optax.OptState]:
        updates, state = tx.update(jax.grad(task.loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    params = jax.tree.map(jnp.array, task.params)
    state = tx.init(params)
    for batch in itertools.islice(task.batches(seed=0), STEPS):
        params, state = jax.block_until_ready(step(params, state, batch))
    return params


@dataclasses.dataclass
class Remedy:
    strengths: Sequence[float]
    weights: Callable[[float], optax.Params]


def remedies(task: Task, rate: float) -> dict[str, Remedy]:
    plain = functools.cache(lambda: trained(task, adamw(rate)))

    def run(**arguments: object) -> optax.Params:
        return trained(task, adamw(rate, **arguments))

    def projecting(strength: float) -> optax.Params:
        return trained(task, with_selective_projection(adamw(rate), task.params, strength))

    return {
        "layer decay": Remedy((0.8, 0.65, 0.5, 0.3), lambda decay: run(layer_decay=decay)),
        "frozen lower layers": Remedy((2, 4, 5, 6), lambda n: run(frozen=[f"blocks/[:{n}]"])),
        'decay_to="initial"': Remedy(
            (100, 300, 1000, 3000),
            lambda decay: run(weight_decay=decay, wd_mask=True, decay_to="initial"),
        ),
        "blend, one share": Remedy(
            (0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3), lambda k: od.blend(task.params, plain(), k)
        ),
        "blend, by depth": Remedy(
            (0.8, 0.6, 0.4, 0.2, 0.0, -0.3), lambda k: od.blend(task.params, plain(), 1, bottom=k)
        ),
        "Selective Projection Decay": Remedy((0.5, 1, 2, 4, 8, 16), projecting),
    }


def general_loss_at(curve: Sequence[Losses], new: float) -> str:
    """Where the curve first crosses a loss on the new text."""
    for a, b in itertools.pairwise(curve):
        if a.new <= new <= b.new:
            return f"{np.interp(new, [a.new, b.new], [a.general, b.general]):.3f}"
    return ""


def plot(start: Losses, curves: Mapping[str, Sequence[Losses]], path: pathlib.Path) -> None:
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    ax = figure.subplots()
    for name, curve in curves.items():
        style = {"color": "black", "linewidth": 2.5} if name == BASELINE else {"linewidth": 1.2}
        ax.plot(*np.transpose(curve), marker=".", label=name, **style)
    ax.plot(*curves[BASELINE][0], "ks", label="one rate, no remedy")
    ax.plot(*start, "k*", markersize=11, label="pretrained")
    ax.set(xlabel="loss on the new text", ylabel="loss on general text")
    ax.grid(alpha=0.3)
    ax.legend(fontsize=8)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=pathlib.Path, default="runs/forgetting.tsv")
    parser.add_argument("--plot", type=pathlib.Path, default="docs/forgetting.png")
    args = parser.parse_args()
    task, general = load()
    loss = jax.jit(task.loss)

    def scored(name: str, weights: Callable[[float], optax.Params], strength: float) -> Losses:
        def run() -> list[float]:
            params = weights(strength)
            return [mean_over(examples, loss, params) for examples in (task.test, general)]

        return Losses(*remembered(args.runs, run, name, strength))

    start = scored("pretrained", lambda _: task.params, 0)
    by_rate = {r: scored(BASELINE, lambda r: trained(task, adamw(r)), r) for r in RATES}
    rate = min(RATES, key=lambda r: by_rate[r].new)
    curves = {BASELINE: [by_rate[r] for r in RATES if r <= rate]}
    for name, remedy in remedies(task, rate).items():
        curves[name] = [by_rate[rate], *(scored(name, remedy.weights, x) for x in remedy.strengths)]

    learned = start.new - by_rate[rate].new
    rows = [
        {"Remedy": name}
        | {f"{x:.0%}": general_loss_at(curve, start.new - x * learned) for x in SHARES_LEARNED}
        for name, curve in curves.items()
    ]
    print(f"Pretrained: {start}. At the best rate, {rate:g}: {by_rate[rate]}.")
    print_table("The loss on general text, by the share that is learned of the new", rows)
    plot(start, curves, args.plot)


if __name__ == "__main__":
    main()
