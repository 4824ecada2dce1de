"""Times `describe` on abstract models, each in a new process, and `layer_rates` in a step."""

import concurrent.futures
import functools
import multiprocessing
import resource
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_discriminative as od
from benchmarks.common import MODELS, abstract_params, print_table
from benchmarks.labelling import seconds
from optax_discriminative.examples._vit import ViT

SCHEDULE = optax.warmup_cosine_decay_schedule(0.0, 1e-3, 100, 10_000)
OPTIONS = {"layer_decay": 0.9, "weight_decay": 0.05, "clip_norm": 1.0}
KINDS = "finetune", "chain"
BATCH, ROUNDS = 4, 15


def decoder_70b(scanned: bool) -> optax.Params:
    """The shapes of Llama 3 70B."""
    width, shared, hidden, vocabulary = 8192, 1024, 28672, 128256

    def leaf(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    layers = (80,) if scanned else ()
    matrices = dict.fromkeys(("q", "o"), (width, width)) | dict.fromkeys(
        ("k", "v"), (width, shared)
    )
    matrices |= dict.fromkeys(("gate", "up"), (width, hidden)) | {"down": (hidden, width)}
    layer = {name: {"kernel": leaf(*layers, *shape)} for name, shape in matrices.items()}
    layer |= {name: {"scale": leaf(*layers, width)} for name in ("attention_norm", "mlp_norm")}
    return {
        "embed": {"embedding": leaf(vocabulary, width)},
        "layers": layer if scanned else {str(i): layer for i in range(80)},
        "norm": {"scale": leaf(width)},
        "lm_head": {"kernel": leaf(width, vocabulary)},
    }


def optimizer(kind: str) -> optax.GradientTransformation:
    """`finetune` states its rates, and the chain is measured."""
    if kind == "finetune":
        return od.finetune(SCHEDULE, **OPTIONS)
    adamw = optax.adamw(SCHEDULE, weight_decay=0.05, mask=od.weight_decay_mask())
    return optax.chain(optax.clip_by_global_norm(1.0), adamw, od.layerwise_decay(0.9))


def describing(name: str, kind: str, step: int | None) -> dict[str, str]:
    params = abstract_params(MODELS[name]) if name in MODELS else decoder_70b("scanned" in name)
    taken = seconds(lambda: str(od.describe(optimizer(kind), params, step=step)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    case = {"model": name, "optimizer": kind, "step": str(step)}
    return case | {"seconds": f"{taken:.1f}", "peak MB": f"{peak:.0f}"}


def logging_rates(kind: str) -> dict[str, str]:
    model, tx = ViT(MODELS["ViT-S"], classes=1000), optimizer(kind)
    x, y = np.ones((BATCH, 224, 224, 3), np.float32), np.zeros(BATCH, np.int32)
    params = jax.jit(model.init)(jax.random.key(0), x)["params"]

    def loss(params: optax.Params) -> jax.Array:
        logits = model.apply({"params": params}, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    def step(params: optax.Params, state: optax.OptState, logs: bool) -> optax.Params:
        rates = od.layer_rates(tx, state, params) if logs else {}
        updates, state = tx.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state, rates

    functions = [functools.partial(step, logs=logs) for logs in (False, True)]
    functions.append(lambda params, state: od.layer_rates(tx, state, params))
    state, compiled, compiling = tx.init(params), [], []
    for function in functions:
        started = time.perf_counter()
        compiled.append(jax.jit(function).lower(params, state).compile())
        compiling.append(time.perf_counter() - started)
    rounds = [
        [seconds(lambda f=f: jax.block_until_ready(f(params, state))) for f in compiled]
        for _ in range(ROUNDS)
    ]
    return {
        "optimizer": kind,
        "step, ms": f"{1e3 * statistics.median(r[0] for r in rounds):.0f}",
        "with rates, ratio": f"{statistics.median(r[1] / r[0] for r in rounds):.3f}",
        "rates alone, share of a step": f"{statistics.median(r[2] / r[0] for r in rounds):.2%}",
        "compile, ratio": f"{compiling[1] / compiling[0]:.2f}",
        "temporaries of the rates, bytes": str(compiled[2].memory_analysis().temp_size_in_bytes),
    }


def main() -> None:
    models = [(name, None) for name in ("ViT-B", "70B, scanned", "70B, unrolled")]
    models.append(("70B, unrolled", 10_000))
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        rows = [
            pool.submit(describing, name, kind, step).result()
            for name, step in models
            for kind in KINDS
        ]
    print_table("describe, in a new process", rows)
    print_table("layer_rates in a ViT-S training step", list(map(logging_rates, KINDS)))


if __name__ == "__main__":
    main()
