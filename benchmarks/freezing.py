"""Counts what freezing saves in a whole ViT training step, from the compiled program."""

import jax
import jax.numpy as jnp
import optax

import optax_discriminative as od
from benchmarks.common import MODELS, abstract_params, images, print_table, total_bytes
from optax_discriminative.examples._vit import Config, ViT

BATCH = 8


def cost(config: Config, frozen: list[str]) -> dict[str, float]:
    model, params = ViT(config, classes=1000), abstract_params(config)
    tx = od.finetune(1e-3, layer_decay=0.75, weight_decay=0.05, frozen=frozen, clip_norm=1.0)

    def loss(params: optax.Params, x: jax.Array, y: jax.Array) -> jax.Array:
        logits = model.apply({"params": params}, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    def step(
        params: optax.Params, state: optax.OptState, x: jax.Array, y: jax.Array
    ) -> tuple[optax.Params, optax.OptState]:
        updates, state = tx.update(jax.grad(loss)(params, x, y), state, params)
        return optax.apply_updates(params, updates), state

    state, labels = jax.eval_shape(tx.init, params), jax.ShapeDtypeStruct((BATCH,), jnp.int32)
    compiled = (
        jax.jit(step, donate_argnums=(0, 1)).lower(params, state, images(BATCH), labels).compile()
    )
    return {
        "FLOPs": compiled.cost_analysis()["flops"],
        "state": total_bytes(state),
        "temporaries": compiled.memory_analysis().temp_size_in_bytes,
    }


def main() -> None:
    rows = []
    for name in ("ViT-S", "ViT-B"):
        frozen, full = (cost(MODELS[name], f) for f in (["embeddings", "blocks/[:9]"], []))
        rows.append({"model": name} | {key: f"{frozen[key] / full[key]:.2f}" for key in full})
    print_table("The stem and 9 of 12 blocks frozen, over unfrozen", rows)


if __name__ == "__main__":
    main()
