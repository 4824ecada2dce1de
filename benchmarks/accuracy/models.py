"""Three small pretrained transformers, with weights from the Hugging Face hub.

Each tree has `embed`, numbered `blocks` and a `head`. Names inside them are the checkpoint's own.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
from huggingface_hub import hf_hub_download

BERT = "google/bert_uncased_L-2_H-128_A-2"
VIT = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
PYTHIA = "EleutherAI/pythia-14m"

IMAGE_SIZE, _PATCH, _VIT_BLOCKS = 32, 16, 4
_LORA_RANK = 8

Weights = dict[str, np.ndarray]


def _download(name: str) -> Weights:
    saved = safetensors.numpy.load_file(hf_hub_download(name, "model.safetensors"))
    return {key: x.astype(np.float32) for key, x in saved.items()}


def _under(saved: Weights, prefix: str) -> Weights:
    return {key.removeprefix(prefix): x for key, x in saved.items() if key.startswith(prefix)}


def _blocks(saved: Weights, prefix: str, count: int) -> list[Weights]:
    return [_under(saved, f"{prefix}.{i}.") for i in range(count)]


def _new_head(width: int, classes: int) -> Weights:
    weight, bias = np.zeros((classes, width), np.float32), np.zeros(classes, np.float32)
    return {"out.weight": weight, "out.bias": bias}


def _dense(p: optax.Params, name: str, x: jax.Array) -> jax.Array:
    y = x @ p[f"{name}.weight"].T + p[f"{name}.bias"]
    if f"{name}.lora_a" in p:
        y += x @ p[f"{name}.lora_a"] @ p[f"{name}.lora_b"]
    return y


def _norm(p: optax.Params, name: str, x: jax.Array, epsilon: float) -> jax.Array:
    return jax.nn.standardize(x, epsilon=epsilon) * p[f"{name}.weight"] + p[f"{name}.bias"]


def _mlp(p: optax.Params, first: str, second: str, x: jax.Array) -> jax.Array:
    return _dense(p, second, jax.nn.gelu(_dense(p, first, x), approximate=False))


def bert(vocabulary: np.ndarray, classes: int) -> optax.Params:
    """BERT-Tiny (Turc et al., 2019), with embeddings for only the tokens in `vocabulary`."""
    saved = _download(BERT)
    embed = _under(saved, "bert.embeddings.")
    embed["word_embeddings.weight"] = embed["word_embeddings.weight"][vocabulary]
    blocks = _blocks(saved, "bert.encoder.layer", 2)
    return {"embed": embed, "blocks": blocks, "head": _new_head(128, classes)}


def bert_logits(params: optax.Params, ids: jax.Array) -> jax.Array:
    """Classifies the mean of the last layer's tokens. Token 0 is padding."""
    is_token, e = ids > 0, params["embed"]
    x = e["word_embeddings.weight"][ids] + e["position_embeddings.weight"][: ids.shape[1]]
    x = _norm(e, "LayerNorm", x + e["token_type_embeddings.weight"][0], 1e-12)
    for p in params["blocks"]:
        q, k, v = (
            _dense(p, f"attention.self.{name}", x).reshape(*ids.shape, 2, -1)
            for name in ("query", "key", "value")
        )
        mixed = jax.nn.dot_product_attention(q, k, v, mask=is_token[:, None, None])
        x += _dense(p, "attention.output.dense", mixed.reshape(x.shape))
        x = _norm(p, "attention.output.LayerNorm", x, 1e-12)
        x += _mlp(p, "intermediate.dense", "output.dense", x)
        x = _norm(p, "output.LayerNorm", x, 1e-12)
    return _dense(params["head"], "out", jnp.mean(x, axis=1, where=is_token[..., None]))


def vit(classes: int) -> optax.Params:
    """The first blocks of ViT-Ti/16 (Steiner et al., 2021), for small images."""
    saved = _download(VIT)
    side = IMAGE_SIZE // _PATCH
    positions = saved["pos_embed"][0, 1:].reshape(14, 14, -1)
    embed = {
        "proj.weight": saved["patch_embed.proj.weight"].reshape(192, -1),
        "proj.bias": saved["patch_embed.proj.bias"],
        "cls_token": saved["cls_token"][0, 0] + saved["pos_embed"][0, 0],
        "pos_embed": jax.image.resize(positions, (side, side, 192), "cubic").reshape(-1, 192),
    }
    blocks = _blocks(saved, "blocks", _VIT_BLOCKS)
    return {"embed": embed, "blocks": blocks, "head": _new_head(192, classes)}


def vit_logits(params: optax.Params, images: jax.Array) -> jax.Array:
    """Classifies the mean of the patches of grey 8-bit images."""
    e, count, side = params["embed"], len(images), IMAGE_SIZE // _PATCH
    patches = (images / 127.5 - 1).reshape(count, side, _PATCH, side, _PATCH).swapaxes(2, 3)
    x = _dense(e, "proj", jnp.tile(patches.reshape(count, side**2, -1), 3)) + e["pos_embed"]
    x = jnp.concatenate([jnp.tile(e["cls_token"], (count, 1, 1)), x], axis=1)
    for p in params["blocks"]:
        heads = _dense(p, "attn.qkv", _norm(p, "norm1", x, 1e-6)).reshape(count, -1, 9, 64)
        mixed = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2))
        x += _dense(p, "attn.proj", mixed.reshape(x.shape))
        x += _mlp(p, "mlp.fc1", "mlp.fc2", _norm(p, "norm2", x, 1e-6))
    return _dense(params["head"], "out", jax.nn.standardize(x[:, 1:].mean(axis=1)))


def pythia(vocabulary: np.ndarray, predicted: int) -> optax.Params:
    """Pythia-14M (Biderman et al., 2023). It reads `vocabulary`, and predicts the first of it."""
    saved = _download(PYTHIA)
    head = _under(saved, "gpt_neox.final_layer_")
    head["out.weight"] = saved["embed_out.weight"][vocabulary[:predicted]]
    embed = {"weight": saved["gpt_neox.embed_in.weight"][vocabulary]}
    return {"embed": embed, "blocks": _blocks(saved, "gpt_neox.layers", 6), "head": head}


def with_lora(params: optax.Params) -> optax.Params:
    """`params` with an adapter on each matrix of its blocks, which changes nothing at first."""
    rng = np.random.default_rng(0)

    def adapted(block: Weights) -> Weights:
        adapters = {}
        for name, weight in block.items():
            if weight.ndim == 2:
                (outputs, inputs), layer = weight.shape, name.removesuffix(".weight")
                a = rng.normal(size=(inputs, _LORA_RANK)) / inputs**0.5
                adapters[f"{layer}.lora_a"] = a.astype(np.float32)
                adapters[f"{layer}.lora_b"] = np.zeros((_LORA_RANK, outputs), np.float32)
        return block | adapters

    return params | {"blocks": [adapted(block) for block in params["blocks"]]}


def _rotated(x: jax.Array) -> jax.Array:
    """Rotary positions, on the first quarter of each head's 32 features."""
    angles = np.arange(x.shape[1])[:, None, None] * 10000 ** (-np.arange(4) / 4)
    cos, sin = np.float32(np.cos(angles)), np.float32(np.sin(angles))
    a, b, rest = jnp.split(x, [4, 8], axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)


def pythia_logits(params: optax.Params, ids: jax.Array) -> jax.Array:
    x = params["embed"]["weight"][ids]
    for p in params["blocks"]:
        heads = _dense(p, "attention.query_key_value", _norm(p, "input_layernorm", x, 1e-5))
        q, k, v = jnp.split(heads.reshape(*ids.shape, 4, -1), 3, axis=-1)
        mixed = jax.nn.dot_product_attention(_rotated(q), _rotated(k), v, is_causal=True)
        normed = _norm(p, "post_attention_layernorm", x, 1e-5)
        x += _dense(p, "attention.dense", mixed.reshape(x.shape))
        x += _mlp(p, "mlp.dense_h_to_4h", "mlp.dense_4h_to_h", normed)
    return _norm(params["head"], "norm", x, 1e-5) @ params["head"]["out.weight"].T
