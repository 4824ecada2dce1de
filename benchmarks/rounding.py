"""Fine-tunes DistilGPT2 on Python's own help texts, with float32 and with bfloat16 weights."""

import argparse
import functools
from pydoc_data.topics import topics
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tokenizers
from huggingface_hub import hf_hub_download

import optax_discriminative as od
from benchmarks import gpt2
from benchmarks.common import print_table, total_bytes

BATCH, LENGTH, HELD_OUT = 2, 64, 32
FROZEN = ["wte", "wpe"]
Rounding = Literal["exact", "nearest", "stochastic"] | None
SETUPS: list[tuple[str, Rounding]] = [
    ("float32", None),
    ("bfloat16", "nearest"),
    ("bfloat16", "exact"),
    ("bfloat16", "stochastic"),
]


class Rates(NamedTuple):
    peak: float
    layer_decay: float | None


RATES = [Rates(3e-5, None), Rates(5e-6, 0.65)]


def passages() -> np.ndarray:
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(gpt2.NAME, "tokenizer.json"))
    ids = np.array(
        tokenizer.compile().encode("\n".join(dict.fromkeys(topics.values()))).ids, np.int32
    )
    rows = ids[: len(ids) - len(ids) % (LENGTH + 1)].reshape(-1, LENGTH + 1)
    return np.random.default_rng(0).permutation(rows)


def run(
    dtype: str, rounding: Rounding, rates: Rates, rows: np.ndarray, steps: int
) -> tuple[float, float, int]:
    """The held-out loss before and after, and the bytes of the weights and the state."""
    params = jax.tree.map(lambda x: jnp.asarray(x, dtype), gpt2.pretrained())
    tx = od.finetune(
        optax.linear_schedule(rates.peak, 0.0, steps),
        layer_decay=rates.layer_decay,
        clip_norm=1.0,
        frozen=FROZEN,
        rounding=rounding,
    )

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(
        params: optax.Params, state: optax.OptState, ids: jax.Array
    ) -> tuple[optax.Params, optax.OptState]:
        updates, state = tx.update(jax.grad(gpt2.loss)(params, ids), state, params)
        return optax.apply_updates(params, updates), state

    def held_out(params: optax.Params) -> float:
        return float(np.mean([jax.jit(gpt2.loss)(params, x) for x in np.split(rows[:HELD_OUT], 4)]))

    before, state = held_out(params), tx.init(params)
    for places in np.arange(steps * BATCH).reshape(steps, BATCH):
        params, state = step(params, state, rows[HELD_OUT:].take(places, 0, mode="wrap"))
    return before, held_out(params), total_bytes((params, state))


def compare(rates: Rates, rows: np.ndarray, steps: int) -> None:
    results = [run(dtype, rounding, rates, rows, steps) for dtype, rounding in SETUPS]
    table = [
        {
            "weights": dtype,
            "rounding": str(rounding),
            "held-out loss": f"{before:.3f} to {after:.3f}",
            "over float32's": f"{after / results[0][1]:.3f}",
            "weights + state, MB": f"{size / 1e6:.0f}",
        }
        for (dtype, rounding), (before, after, size) in zip(SETUPS, results, strict=True)
    ]
    print_table(f"DistilGPT2 after {steps} steps, with {rates}", table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps, rows = parser.parse_args().steps, passages()
    for rates in RATES:
        compare(rates, rows, steps)


if __name__ == "__main__":
    main()
