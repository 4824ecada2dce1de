"""Fine-tunes DINOv2-small on handwritten digits, with layer decay and a faster head."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import constants, hf_hub_download
from safetensors.numpy import load_file
from sklearn.datasets import load_digits

import optax_discriminative as od

STEPS, BATCH = 60, 32
LAYERS, HEADS, WIDTH, PATCH, GRID = 12, 6, 384, 14, 4  # An image is GRID patches wide.
Weights = dict[str, jax.Array]
# The HTTP client overflows on a timeout of more than 24 days, which some proxies recommend.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 86_400)


def load_pretrained(classes: int) -> dict[str, Weights]:
    """The checkpoint under its own names, with its layers stacked and a new head."""
    saved = load_file(hf_hub_download("facebook/dinov2-small", "model.safetensors"))

    def under(prefix: str) -> Weights:
        return {k[len(prefix) :]: jnp.asarray(x) for k, x in saved.items() if k.startswith(prefix)}

    layers = [under(f"encoder.layer.{i}.") for i in range(LAYERS)]
    return {
        "embeddings": under("embeddings."),
        "layers": jax.tree.map(lambda *xs: jnp.stack(xs), *layers),
        "norm": under("layernorm."),
        "head": {"weight": jnp.zeros((classes, 2 * WIDTH)), "bias": jnp.zeros(classes)},
    }


def dense(w: Weights, x: jax.Array, name: str = "") -> jax.Array:
    return x @ w[name + "weight"].T + w[name + "bias"]


def norm(w: Weights, x: jax.Array, name: str = "") -> jax.Array:
    return jax.nn.standardize(x, epsilon=1e-6) * w[name + "weight"] + w[name + "bias"]


def block(x: jax.Array, w: Weights) -> tuple[jax.Array, None]:
    y, split = norm(w, x, "norm1."), (*x.shape[:2], HEADS, -1)
    q, k, v = (dense(w, y, f"attention.attention.{n}.") for n in ("query", "key", "value"))
    y = jax.nn.dot_product_attention(q.reshape(split), k.reshape(split), v.reshape(split))
    x += dense(w, y.reshape(x.shape), "attention.output.dense.") * w["layer_scale1.lambda1"]
    y = jax.nn.gelu(dense(w, norm(w, x, "norm2."), "mlp.fc1."), approximate=False)
    return x + dense(w, y, "mlp.fc2.") * w["layer_scale2.lambda1"], None


def vit(params: dict[str, Weights], grey: jax.Array) -> jax.Array:
    """The logits for grey images with values from 0 to 1."""
    w, n, size = params["embeddings"], len(grey), GRID * PATCH
    x = jax.image.resize(grey, (n, size, size), "cubic")[..., None]
    x = (x - jnp.array([0.485, 0.456, 0.406])) / jnp.array([0.229, 0.224, 0.225])
    kernel, bias = (w[f"patch_embeddings.projection.{name}"] for name in ("weight", "bias"))
    x = jnp.einsum("niajbc,dcab->nijd", x.reshape(n, GRID, PATCH, GRID, PATCH, 3), kernel) + bias
    first, rest = jnp.split(w["position_embeddings"], [1], axis=1)
    x += jax.image.resize(rest.reshape(37, 37, WIDTH), x.shape[1:], "cubic", antialias=False)
    x = jnp.hstack([jnp.repeat(w["cls_token"] + first, n, axis=0), x.reshape(n, -1, WIDTH)])
    x = norm(params["norm"], jax.lax.scan(block, x, params["layers"])[0])
    return dense(params["head"], jnp.hstack([x[:, 0], x[:, 1:].mean(axis=1)]))


if __name__ == "__main__":
    params = load_pretrained(classes=10)

    schedule = optax.warmup_cosine_decay_schedule(0.0, 2e-4, warmup_steps=6, decay_steps=STEPS)
    tx = od.finetune(  # AdamW.
        schedule,
        layer_decay=0.75,  # Each layer learns at 0.75 of the rate of the one above it.
        head_mult=10,  # The new head has more to learn than the pretrained layers.
        weight_decay=0.05,  # Biases and norms get none.
        clip_norm=1.0,
    )
    report = od.describe(tx, params, step=7)  # What each parameter gets after the warm-up.
    print(report)

    @functools.partial(jax.pmap, axis_name="batch", donate_argnums=(0, 1))
    def step(
        params: dict[str, Weights], state: optax.OptState, images: jax.Array, labels: jax.Array
    ) -> tuple[dict[str, Weights], optax.OptState, jax.Array]:
        def loss_fn(params: dict[str, Weights]) -> jax.Array:
            return optax.softmax_cross_entropy_with_integer_labels(
                vit(params, images), labels
            ).mean()

        loss, grads = jax.lax.pmean(jax.value_and_grad(loss_fn)(params), "batch")
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    digits, rng, devices = load_digits(), np.random.default_rng(0), jax.local_device_count()
    images, labels = digits.images / 16, digits.target
    test, train = np.split(rng.permutation(len(labels)), [200])

    replicate = jax.pmap(lambda _, params: (params, tx.init(params)), in_axes=(0, None))
    params, state = replicate(np.arange(devices), params)
    for i, batch in enumerate(np.resize(train, (STEPS, devices, BATCH // devices)), start=1):
        params, state, loss = step(params, state, images[batch], labels[batch])
        if i % 10 == 0:  # Reading the loss waits for the devices.
            print(f"step {i}: loss {np.mean(loss):.3f}")

    logits = jax.jit(vit)(jax.tree.map(lambda x: np.asarray(x)[0], params), images[test])
    print(f"Held-out accuracy: {np.mean(logits.argmax(-1) == labels[test]):.1%}")
