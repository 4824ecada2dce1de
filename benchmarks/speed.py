"""Times our optimizers against Optax's: one jitted update and apply, with donation."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_discriminative as od
from benchmarks.common import MODELS, abstract_params, print_table

LR, WD = 1e-3, 0.05
Carry = tuple[optax.Params, optax.OptState]
Factory = Callable[..., optax.GradientTransformation]


def _matrices_in_the_blocks(params: optax.Params) -> optax.Params:
    def axes(path: tuple[object, ...], x: jax.Array) -> optax.contrib.MuonDimensionNumbers | None:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        if not (name.startswith("blocks") and name.endswith("kernel")):
            return None
        inputs = 2 if name.endswith("out/kernel") else 1
        every = tuple(range(x.ndim))
        return optax.contrib.MuonDimensionNumbers(every[:inputs], every[inputs:])

    return jax.tree.map_with_path(axes, params)


def _with_average(tx: optax.GradientTransformation) -> optax.GradientTransformation:
    def update(
        grads: optax.Updates, state: optax.OptState, params: optax.Params
    ) -> tuple[optax.Updates, optax.OptState]:
        updates, inner = tx.update(grads, state[0], params)
        new = optax.apply_updates(params, updates)
        return updates, (inner, optax.incremental_update(new, state[1], 0.001))

    return optax.GradientTransformation(lambda p: (tx.init(p), jax.tree.map(jnp.copy, p)), update)


# Ours, its peer, and how many buffers each keeps per parameter.
CASES: dict[str, tuple[Factory, Factory, int]] = {
    "finetune : adamw": (
        lambda **stacked: od.finetune(LR, layer_decay=0.75, weight_decay=WD, **stacked),
        lambda: optax.adamw(LR, weight_decay=WD),
        2,
    ),
    "finetune : adamw, both clipped": (
        lambda **stacked: od.finetune(
            LR, layer_decay=0.75, weight_decay=WD, clip_norm=1.0, **stacked
        ),
        lambda: optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(LR, weight_decay=WD)),
        2,
    ),
    "lars (paper) : lars": (
        lambda **stacked: od.lars(LR, WD, adapt_mask=True, **stacked),
        lambda: optax.lars(LR, WD),
        1,
    ),
    "lars (optax) : lars": (
        lambda **stacked: od.lars(LR, WD, variant="optax", adapt_mask=True, **stacked),
        lambda: optax.lars(LR, WD),
        1,
    ),
    "lamb : lamb": (
        lambda **stacked: od.lamb(LR, weight_decay=WD, adapt_mask=True, **stacked),
        lambda: optax.lamb(LR, weight_decay=WD),
        2,
    ),
}
# These two are not estimated for a TPU.
MORE_CASES: dict[str, tuple[Factory, Factory, int]] = {
    "muon : muon": (
        lambda: od.muon(LR, weight_decay=WD),
        lambda: optax.contrib.muon(
            LR,
            weight_decay=WD,
            consistent_rms=0.2,
            muon_weight_dimension_numbers=_matrices_in_the_blocks,
        ),
        1,
    ),
    "finetune with ema : adamw and incremental_update": (
        lambda: od.finetune(LR, layer_decay=0.75, weight_decay=WD, ema=0.999),
        lambda: _with_average(optax.adamw(LR, weight_decay=WD)),
        3,
    ),
}
BFLOAT16 = "finetune : adamw on master weights, bfloat16"


def bare_pass(buffers: int) -> optax.GradientTransformation:
    """Reads and writes what an optimizer must, and does one addition per value."""

    def init(params: optax.Params) -> optax.OptState:
        return [jax.tree.map(jnp.zeros_like, params) for _ in range(buffers)]

    def update(
        grads: optax.Updates, state: optax.OptState, params: optax.Params = None
    ) -> tuple[optax.Updates, optax.OptState]:
        return grads, [jax.tree.map(jnp.add, buffer, grads) for buffer in state]

    return optax.GradientTransformation(init, update)


class Runner:
    """One optimizer with its own parameters and state."""

    def __init__(
        self, tx: optax.GradientTransformation, params: optax.Params, grads: optax.Updates
    ) -> None:
        self.tx, self.grads = tx, grads
        self.carry = jax.tree.map(jnp.copy, params), tx.init(params)

    def _step(self, carry: Carry, grads: optax.Updates) -> Carry:
        params, state = carry
        updates, state = self.tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def compile(self) -> float:
        jax.clear_caches()
        started = time.perf_counter()
        step = jax.jit(self._step, donate_argnums=0, keep_unused=True)
        self.compiled = step.lower(self.carry, self.grads).compile()
        return time.perf_counter() - started

    def step(self) -> float:
        started = time.perf_counter()
        self.carry = jax.block_until_ready(self.compiled(self.carry, self.grads))
        return time.perf_counter() - started

    @property
    def temporary_bytes(self) -> int:
        return self.compiled.memory_analysis().temp_size_in_bytes


class MasterWeights(Runner):
    """Keeps float32 weights beside the state, and writes the model's bfloat16 copy of them."""

    def __init__(
        self, tx: optax.GradientTransformation, params: optax.Params, grads: optax.Updates
    ) -> None:
        super().__init__(tx, optax.tree.cast(params, jnp.float32), grads)
        self.carry = jax.tree.map(jnp.copy, params), self.carry

    def _step(self, carry: Carry, grads: optax.Updates) -> Carry:
        master, state = super()._step(carry[1], optax.tree.cast(grads, jnp.float32))
        return optax.tree.cast(master, jnp.bfloat16), (master, state)


def interleaved(jobs: list[Callable[[], float]], rounds: int) -> np.ndarray:
    """The seconds that each job took in each round. The order within a round is shuffled."""
    seconds, rng = np.zeros((len(jobs), rounds)), np.random.default_rng(0)
    for i in range(rounds):
        for job in rng.permutation(len(jobs)):
            seconds[job, i] = jobs[job]()
    return seconds


def measure(model: str, cases: list[str], rounds: int, compiles: int) -> Iterator[dict[str, str]]:
    rng, shapes = np.random.default_rng(0), abstract_params(MODELS[model])
    params, grads = (
        jax.tree.map(lambda x: jnp.asarray(0.02 * rng.standard_normal(x.shape, "f4")), shapes)
        for _ in range(2)
    )
    size = sum(x.size for x in jax.tree.leaves(shapes))
    for case in cases:
        is_bfloat16 = case == BFLOAT16
        make_ours, make_peer, buffers = (CASES | MORE_CASES)[
            "finetune : adamw" if is_bfloat16 else case
        ]
        trees = optax.tree.cast((params, grads), jnp.bfloat16 if is_bfloat16 else None)
        runners = [
            Runner(make_ours(), *trees),
            (MasterWeights if is_bfloat16 else Runner)(make_peer(), *trees),
            Runner(bare_pass(buffers), params, grads),
        ]
        our_compile, peer_compile = interleaved([r.compile for r in runners[:2]], compiles)
        runners[2].compile()
        ours, peer, bare = interleaved([r.step for r in runners], rounds + 2)[:, 2:]
        median = statistics.median
        yield {
            "model": model,
            "ours : Optax": case,
            "step, ms": f"{1e3 * median(ours):.1f} : {1e3 * median(peer):.1f}",
            "ratio": f"{median(ours / peer):.2f}",
            "over bare": f"{median(ours / bare):.2f}",
            "trace + compile, s": f"{median(our_compile):.1f} : {median(peer_compile):.1f}",
            "its ratio": f"{median(our_compile / peer_compile):.2f}",
            "temporaries, B/param": " : ".join(
                f"{r.temporary_bytes / size:.2f}" for r in runners[:2]
            ),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--only", default="", help="run the cases whose name holds this text")
    parser.add_argument("--rounds", type=int, default=40, help="timed steps of each optimizer")
    parser.add_argument("--compiles", type=int, default=3, help="timed compilations of each")
    args = parser.parse_args()
    cases = [case for case in [*CASES, BFLOAT16, *MORE_CASES] if args.only in case]
    rows: list[dict[str, str]] = []
    for model in args.models:
        # Depth tests layer decay. The other cases would only take minutes to compile.
        chosen = cases[:1] if model == "120 blocks" else cases
        rows += measure(model, chosen, args.rounds, args.compiles)
    print_table("Update and apply", rows)


if __name__ == "__main__":
    main()
