"""Real Flax models that several test modules share."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx


class NnxTree(nnx.Module):
    """An NNX module with the parameters of a nested dict. `annotate` records their sharding."""

    def __init__(self, tree, annotate=False):
        for name, child in tree.items():
            if isinstance(child, dict):
                setattr(self, name, NnxTree(child, annotate))
            elif annotate:
                init = nnx.with_partitioning(lambda x: x, tuple(child.sharding.spec))
                setattr(self, name, nnx.Param(init(child)))
            else:
                setattr(self, name, nnx.Param(child))


@nnx.jit
def _run_nnx_step(model, optimizer, grads):
    optimizer.update(model, grads)


def train_nnx(model, optimizer, grads, annotate=False):
    for tree in grads:
        _run_nnx_step(model, optimizer, nnx.state(NnxTree(tree, annotate)))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return x + nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(16)(nn.LayerNorm()(x)))), None


class LinenScanned(nn.Module):
    axis: int = 0
    reverse: bool = False

    @nn.compact
    def __call__(self, ids):
        scan = nn.scan(
            nn.remat(Block),
            variable_axes={"params": self.axis},
            split_rngs={"params": True},
            length=3,
            reverse=self.reverse,
        )
        x, _ = scan(name="blocks")(nn.Embed(10, 8, name="embed")(ids), None)
        return nn.Dense(4, name="head")(x)


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(8, rngs=rngs)
        self.up, self.down = nnx.Linear(8, 16, rngs=rngs), nnx.Linear(16, 8, rngs=rngs)

    def __call__(self, x):
        return x + self.down(nnx.gelu(self.up(self.norm(x))))


class NnxScanned(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.embed, self.head = nnx.Embed(10, 8, rngs=rngs), nnx.Linear(8, 4, rngs=rngs)
        self.blocks = nnx.vmap(lambda key: NnxBlock(nnx.Rngs(key)))(jax.random.split(rngs(), 3))

    def __call__(self, ids):
        scan = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.head(scan(self.embed(ids), self.blocks))


IDS = jnp.arange(6).reshape(2, 3)
