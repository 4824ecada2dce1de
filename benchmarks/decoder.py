"""A scanned NNX language model, and its training step, as people run them on TPUs."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import optax_discriminative as od

STACKED = {"layers": 0}
Step = Callable[[optax.Params, optax.OptState, jax.Array], tuple[optax.Params, optax.OptState]]


@dataclasses.dataclass(frozen=True)
class Config:
    width: int = 2048
    mlp_width: int = 5632
    heads: int = 16
    depth: int = 22
    vocabulary: int = 32_000
    weights: str = "float32"
    compute: str = "bfloat16"


def _linear(c: Config, fan_in: int, fan_out: int, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(
        fan_in, fan_out, use_bias=False, dtype=c.compute, param_dtype=c.weights, rngs=rngs
    )


def _norm(c: Config, rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(c.width, dtype=c.compute, param_dtype=c.weights, rngs=rngs)


class Layer(nnx.Module):
    def __init__(self, c: Config, rngs: nnx.Rngs) -> None:
        self.heads, self.norm1, self.norm2 = c.heads, _norm(c, rngs), _norm(c, rngs)
        self.query, self.key, self.value, self.out = (
            _linear(c, c.width, c.width, rngs) for _ in range(4)
        )
        self.up, self.down = (
            _linear(c, c.width, c.mlp_width, rngs),
            _linear(c, c.mlp_width, c.width, rngs),
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        h = self.norm1(x)
        q, k, v = (
            f(h).reshape(*x.shape[:2], self.heads, -1) for f in (self.query, self.key, self.value)
        )
        x += self.out(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        return x + self.down(nnx.gelu(self.up(self.norm2(x))))


class Decoder(nnx.Module):
    def __init__(self, c: Config, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(
            c.vocabulary, c.width, dtype=c.compute, param_dtype=c.weights, rngs=rngs
        )
        self.layers = nnx.vmap(lambda key: Layer(c, nnx.Rngs(key)))(
            jax.random.split(rngs(), c.depth)
        )
        self.norm, self.head = _norm(c, rngs), _linear(c, c.width, c.vocabulary, rngs)

    def __call__(self, ids: jax.Array) -> jax.Array:
        layer = nnx.remat(lambda x, layer: layer(x))
        x = nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(
            self.embed(ids), self.layers
        )
        return self.head(self.norm(x)).astype(jnp.float32)


def training(
    c: Config, tx: optax.GradientTransformation, skipped: od.Selector = False
) -> tuple[Step, optax.Params]:
    """A training step, and the abstract parameters."""
    graphdef, params = nnx.split(nnx.eval_shape(lambda: Decoder(c, nnx.Rngs(0))))

    def loss(params: optax.Params, ids: jax.Array) -> jax.Array:
        logits = nnx.merge(graphdef, params)(ids)
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.roll(ids, -1, 1)).mean()

    def step(
        params: optax.Params, state: optax.OptState, ids: jax.Array
    ) -> tuple[optax.Params, optax.OptState]:
        grads = jax.grad(od.skip_frozen(loss, skipped, stacked=STACKED))(params, ids)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step, nnx.to_pure_dict(params)
