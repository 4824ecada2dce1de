"""Compiles for a TPU v5e without one, and prints the compiler's estimates. Use `make bench-tpu`."""

import argparse
import dataclasses
import os
import re
from collections.abc import Callable, Iterator

# These must be set before libtpu loads. Without the second, it asks a cloud metadata server.
os.environ.update(
    JAX_PLATFORMS="cpu",
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_LOG_DIR="disabled",
)

import jax
import jax.numpy as jnp
import optax
from jax.experimental import topologies

import optax_discriminative as od
from benchmarks import decoder
from benchmarks.common import MODELS, abstract_params, print_table
from benchmarks.flops import matmul_flops
from benchmarks.speed import CASES

WHERE = "estimates of the TPU v5e compiler"
FROZEN = ["embed", "layers/[:16]"]


def mesh_of(chips: int) -> jax.sharding.Mesh:
    return jax.sharding.Mesh(topologies.get_topology_desc("v5e:2x2", "tpu").devices[:chips], "x")


def compiled(step: Callable[..., object], chips: int, *args: optax.Params) -> jax.stages.Compiled:
    """Splits matrices on their last axis and a batch on its first, and donates two arguments."""
    mesh = mesh_of(chips)

    def sharding(x: jax.ShapeDtypeStruct) -> jax.NamedSharding:
        axis = 0 if x.dtype == jnp.int32 else x.ndim - 1
        return jax.NamedSharding(mesh, jax.P(*[None] * axis, "x") if x.ndim > 1 else jax.P())

    placed = jax.tree.map(sharding, args)
    jitted = jax.jit(step, in_shardings=placed, out_shardings=placed[:2], donate_argnums=(0, 1))
    return jitted.lower(*args).compile()


def optimizer_cost(tx: optax.GradientTransformation, params: optax.Params) -> tuple[float, float]:
    """The cycles of all kernels, and the bytes of temporaries for each parameter."""

    def step(params: optax.Params, state: optax.OptState, grads: optax.Updates) -> object:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    program = compiled(step, 1, params, jax.eval_shape(tx.init, params), params)
    size = sum(x.size for x in jax.tree.leaves(params))
    kernels = re.findall(r'"estimated_cycles":"(\d+)"', program.as_text().partition("\nENTRY")[2])
    return sum(map(int, kernels)), program.memory_analysis().temp_size_in_bytes / size


def optimizers() -> Iterator[dict[str, str]]:
    _, scanned = decoder.training(decoder.Config(depth=8), optax.identity())
    for model, params in {
        "ViT-S": abstract_params(MODELS["ViT-S"]),
        "8 scanned layers": scanned,
    }.items():
        for case, (ours, peer, _) in CASES.items():
            own = ours(stacked=decoder.STACKED) if params is scanned else ours()
            (a, b), (c, d) = optimizer_cost(own, params), optimizer_cost(peer(), params)
            yield {
                "model": model,
                "ours : Optax": case,
                "cycles, ratio": f"{a / c:.2f}",
                "temporaries, B/param": f"{b:.2f} : {d:.2f}",
            }


def training_steps() -> Iterator[dict[str, str]]:
    def finetune(**options: od.Scalar | bool | str) -> optax.GradientTransformation:
        return od.finetune(
            1e-4, weight_decay=0.1, clip_norm=1.0, frozen=FROZEN, stacked=decoder.STACKED, **options
        )

    wide = decoder.Config()
    narrow = dataclasses.replace(wide, weights="bfloat16")
    setups = {
        "frozen=": (wide, finetune(compact=False), False),
        "with compact": (wide, finetune(compact=True), False),
        "with skip_frozen": (wide, finetune(compact=False), FROZEN),
        "with both": (wide, finetune(compact=True), FROZEN),
        "both, accumulate=4": (wide, finetune(compact=True, accumulate=4), FROZEN),
        "both, bf16 weights, exact": (narrow, finetune(compact=True), FROZEN),
        "both, bf16 weights, stochastic": (
            narrow,
            finetune(compact=True, rounding="stochastic"),
            FROZEN,
        ),
    }
    for name, (config, tx, skipped) in setups.items():
        step, params = decoder.training(config, tx, skipped)
        state, row = jax.eval_shape(tx.init, params), {"setup": name}
        for chips in (1, 4):
            ids = jax.ShapeDtypeStruct((2 * chips, 512), jnp.int32)
            try:
                memory = compiled(step, chips, params, state, ids).memory_analysis()
                held, spare = memory.argument_size_in_bytes / 1e9, memory.temp_size_in_bytes / 1e9
                text = f"{held:.2f} + {spare:.2f} = {held + spare:.2f}"
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                text = "does not fit"
            row[f"GB on each of {chips}"] = text
        yield row | {"matmul TFLOP a chip": f"{matmul_flops(step, params, state, ids) / 4e12:.2f}"}


def main() -> None:
    tables = {
        "optimizers": ("Update and apply", optimizers),
        "steps": ("1B model, 16 of 22 layers frozen: arguments + temporaries", training_steps),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(tables), help="print this table alone")
    only = parser.parse_args().only
    for name, (title, rows) in tables.items():
        if only in (None, name):
            print_table(title, list(rows()), WHERE)


if __name__ == "__main__":
    main()
