"""Times a ViT-S training step with the stem and 9 of 12 blocks frozen, scanned and unrolled."""

import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_discriminative as od
from benchmarks.common import MODELS, images, print_table, total_bytes
from benchmarks.flops import matmul_flops
from benchmarks.speed import interleaved
from optax_discriminative.examples._vit import ViT

BATCH, ROUNDS, FROZEN = 4, 9, ["embeddings", "blocks/[:9]"]


class Training:
    """One model with its compiled step. `large` turns on `skip_frozen` and `compact`."""

    def __init__(self, *, scan: bool, large: bool) -> None:
        model, stacked = ViT(MODELS["ViT-S"], 1000, scan), {"blocks": 0} if scan else None
        tx = od.finetune(
            1e-3, layer_decay=0.75, frozen=FROZEN, clip_norm=1.0, stacked=stacked, compact=large
        )

        def loss(params: optax.Params, x: jax.Array) -> jax.Array:
            logits = model.apply({"params": params}, x)
            return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(BATCH)).mean()

        gradient = jax.grad(od.skip_frozen(loss, FROZEN, stacked=stacked) if large else loss)

        def step(
            params: optax.Params, state: optax.OptState, x: jax.Array
        ) -> tuple[optax.Params, optax.OptState]:
            updates, state = tx.update(gradient(params, x), state, params)
            return optax.apply_updates(params, updates), state

        self.x = jax.random.normal(jax.random.key(0), images(BATCH).shape)
        params = jax.jit(model.init)(jax.random.key(0), self.x)["params"]
        self.carry = params, tx.init(params)
        self.compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*self.carry, self.x).compile()
        self.counts = {
            "matmul FLOPs": matmul_flops(step, *self.carry, self.x),
            "state": total_bytes(self.carry[1]),
            "temporaries": self.compiled.memory_analysis().temp_size_in_bytes,
        }

    def step(self) -> float:
        started = time.perf_counter()
        self.carry = jax.block_until_ready(self.compiled(*self.carry, self.x))
        return time.perf_counter() - started


def main() -> None:
    runs = {
        "scanned": Training(scan=True, large=False),
        "scanned, skip_frozen and compact": Training(scan=True, large=True),
        "unrolled": Training(scan=False, large=False),
    }
    seconds = interleaved([run.step for run in runs.values()], ROUNDS + 1)[:, 1:]
    rows = [
        {"model": name, "step, ms": f"{1e3 * np.median(own):.0f}"}
        | {"time": f"{statistics.median(own / seconds[0]):.2f}"}
        | {key: f"{count / runs['scanned'].counts[key]:.2f}" for key, count in run.counts.items()}
        for (name, run), own in zip(runs.items(), seconds, strict=True)
    ]
    print_table("A training step, over the plain scanned one", rows)


if __name__ == "__main__":
    main()
