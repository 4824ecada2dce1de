"""The models that the benchmarks run on, and how their results are printed."""

import os
import platform
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
import tabulate

from optax_discriminative.examples._vit import Config, ViT

MODELS = {
    "ViT-S": Config(width=384, depth=12, heads=6, mlp_width=1536, patch=16),
    "ViT-B": Config(width=768, depth=12, heads=12, mlp_width=3072, patch=16),
    "120 blocks": Config(width=128, depth=120, heads=4, mlp_width=512, patch=16),
}


def images(count: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((count, 224, 224, 3), jnp.float32)


def abstract_params(config: Config) -> optax.Params:
    return jax.eval_shape(ViT(config, classes=1000).init, jax.random.key(0), images(1))["params"]


def total_bytes(tree: optax.Params | optax.OptState) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def print_table(title: str, rows: Sequence[dict[str, str]], where: str = "") -> None:
    where = where or f"{jax.devices()[0].device_kind}, {os.cpu_count()} {platform.machine()} cores"
    print(f"\n{title} (jax {jax.__version__}, optax {optax.__version__}, {where})\n")
    print(tabulate.tabulate(rows, "keys", "github", disable_numparse=True), flush=True)
