"""Times tracing and compiling an update for a long scanned stack, against that of `finetune`."""

import statistics

import jax.numpy as jnp
import optax

import optax_discriminative as od
from benchmarks.common import print_table
from benchmarks.speed import Runner, interleaved

LAYERS, WIDTH, ROUNDS = 1000, 16, 5
STACKED = {"layers": 0}
DEPTH = od.label_by_depth(stacked=STACKED)
FINETUNE = od.finetune(1e-3, layer_decay=0.99, weight_decay=0.05, stacked=STACKED)
OPTIMIZERS = {
    "finetune": FINETUNE,
    "finetune, then gradual_unfreeze": optax.chain(
        FINETUNE, od.gradual_unfreeze(10, DEPTH, warmup_steps=5)
    ),
    "finetune, with a schedule for layer_decay": od.finetune(
        1e-3, layer_decay=optax.linear_schedule(0.99, 1.0, 100), weight_decay=0.05, stacked=STACKED
    ),
    "finetune, then a trust ratio for each depth": optax.chain(
        FINETUNE, od.scale_by_trust_ratio(labels=DEPTH, stacked=STACKED)
    ),
}


def main() -> None:
    params = {
        "embed": {"embedding": jnp.ones((100, WIDTH))},
        "layers": {"kernel": jnp.ones((LAYERS, WIDTH, WIDTH)), "bias": jnp.ones((LAYERS, WIDTH))},
        "head": {"kernel": jnp.ones((WIDTH, 10))},
    }
    runners = [Runner(tx, params, params) for tx in OPTIMIZERS.values()]
    seconds = interleaved([runner.compile for runner in runners], ROUNDS)
    rows = [
        {
            "optimizer": name,
            "seconds": f"{statistics.median(own):.2f}",
            "over finetune's": f"{statistics.median(own / seconds[0]):.2f}",
        }
        for name, own in zip(OPTIMIZERS, seconds, strict=True)
    ]
    print_table(f"Trace and compile, for a stack of {LAYERS:,} layers", rows)


if __name__ == "__main__":
    main()
