"""Times the host-side work: labelling large trees, and an abstract 7B `init`."""

import dataclasses
import time
import tracemalloc
from collections.abc import Callable

import jax
import optax

import optax_discriminative as od
from benchmarks.common import MODELS, abstract_params, print_table, total_bytes

REPEATS = 5


def seconds(function: Callable[..., object], *args: object) -> float:
    started = time.perf_counter()
    function(*args)
    return time.perf_counter() - started


def labelling() -> None:
    vit, rows = abstract_params(MODELS["ViT-S"]), []
    block = vit["blocks"]["0"]
    functions = {
        "label_by_depth": od.label_by_depth(),
        "weight_decay_mask": od.weight_decay_mask(),
        "label_by_path": od.label_by_path({"blocks/[:6]": 0, "head": 1}, default=2),
        "jax.tree.map_with_path": lambda t: jax.tree.map_with_path(lambda p, _: str(p), t),
    }
    for leaves in (2_500, 5_000, 10_000, 20_000, 40_000):
        count = leaves // len(jax.tree.leaves(block))
        times: dict[str, list[float]] = {name: [] for name in functions}
        for name, function in list(functions.items()) * REPEATS:
            count += 1  # A tree that no cache has seen.
            tree = vit | {"blocks": {str(i): block for i in range(count)}}
            times[name].append(seconds(function, tree))
        medians = {name: f"{sorted(t)[REPEATS // 2]:.3f}" for name, t in times.items()}
        rows.append({"leaves": f"{leaves:,}"} | medians)
    print_table("Seconds to label a tree for the first time", rows)


def abstract_init() -> None:
    config = dataclasses.replace(MODELS["ViT-B"], width=4096, depth=35, heads=32, mlp_width=16384)
    params, rows = abstract_params(config), []
    optimizers = {
        "od.finetune": od.finetune(1e-3, layer_decay=0.9, weight_decay=0.1, frozen="embeddings"),
        "od.lamb": od.lamb(1e-3),
        "optax.adamw": optax.adamw(1e-3),
    }
    for name, tx in optimizers.items():
        before = total_bytes(jax.live_arrays())
        tracemalloc.start()
        state = jax.eval_shape(tx.init, params)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        rows.append(
            {
                "optimizer": name,
                "state described, GB": f"{total_bytes(state) / 1e9:.0f}",
                "arrays allocated, bytes": total_bytes(jax.live_arrays()) - before,
                "peak of Python objects, MB": f"{peak / 1e6:.1f}",
            }
        )
    print_table(f"jax.eval_shape(tx.init) on {total_bytes(params) / 4e9:.1f}B parameters", rows)


if __name__ == "__main__":
    labelling()
    abstract_init()
