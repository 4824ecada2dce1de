"""`skip_frozen(fn, tx)`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import optax_discriminative as od

STACKED = {"layers": 0}
PARAMS = {"embed": jnp.ones(2), "layers": jnp.ones((4, 2)), "head": jnp.ones(2)}
SGD = optax.sgd(0.1)


def compute_loss(params):
    x, _ = jax.lax.scan(lambda x, w: (x * w, None), params["embed"], params["layers"])
    return x @ params["head"]


def find_nonzero_gradients(tx):
    grads = jax.jit(jax.grad(od.skip_frozen(compute_loss, tx)))(PARAMS)
    return [int(x) for x in (grads["embed"][0], *grads["layers"][:, 0], grads["head"][0])]


def freeze_lower_layers(inner=SGD, **options):
    return od.with_frozen(inner, ["embed", "layers/[:2]"], stacked=STACKED, **options)


OPTIMIZERS = {
    "finetune": lambda: od.finetune(0.1, frozen=od.below_depth(3), stacked=STACKED, accumulate=2),
    "lamb": lambda: od.lamb(0.1, frozen=od.below_depth(-3), stacked=STACKED, compact=True),
    "in a chain": lambda: optax.chain(optax.identity(), freeze_lower_layers(), od.rescalable()),
    "under MultiSteps": lambda: optax.MultiSteps(freeze_lower_layers(), 2),
    "injected": lambda: optax.inject_hyperparams(lambda rate: freeze_lower_layers(optax.sgd(rate)))(
        0.1
    ),
    "nested and compact": lambda: od.with_frozen(
        od.with_frozen(SGD, ["embed", "layers/1"]), "layers/0", stacked=STACKED, compact=True
    ),
    "in partitions": lambda: optax.partition(
        {"a": od.with_frozen(SGD, True), "b": od.with_frozen(SGD, "layers/[:2]", stacked=STACKED)},
        {"embed": "a", "layers": "b", "head": "b"},
    ),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_skip_frozen_skips_leaves_frozen_anywhere_in_chain(name):
    assert find_nonzero_gradients(OPTIMIZERS[name]()) == [0, 0, 0, 1, 1, 1]


def test_skip_frozen_ignores_warm_up_and_windows():
    inner = optax.chain(optax.sgd(lambda n: 0.1 * n), od.train_between({"head": (100, None)}))
    assert find_nonzero_gradients(freeze_lower_layers(inner)) == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("tx", [SGD, od.finetune(0.1), optax.set_to_zero()])
def test_skip_frozen_warns_if_nothing_is_frozen(tx):
    with pytest.warns(UserWarning, match="declares nothing frozen"):
        assert find_nonzero_gradients(tx) == [1] * 6


def test_skip_frozen_propagates_optimizer_errors():
    with pytest.raises(ValueError, match="'backbone' in `frozen` matches no parameter"):
        find_nonzero_gradients(od.finetune(0.1, frozen="backbone"))


def test_skip_frozen_accepts_model_with_function_leaves():
    model = eqx.nn.MLP(2, "scalar", 2, 2, jnp.tanh, key=jax.random.key(0))
    cheap = od.skip_frozen(lambda m: m(jnp.ones(2)), od.finetune(0.1, frozen=od.below_depth(-1)))
    grads = eqx.filter_grad(cheap)(model)
    assert [bool(layer.weight.any()) for layer in grads.layers] == [False, False, True]


class Adapted(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.layers = nnx.data([nnx.LoRALinear(2, 2, lora_rank=1, rngs=rngs) for _ in range(4)])
        self.head = nnx.Linear(2, 1, rngs=rngs)

    def __call__(self):
        return self.head(nnx.Sequential(*self.layers)(jnp.ones(2)))[0]


def is_in_first_three_layers(path, variable):
    return path[0] == "layers" and path[1] < 3


@pytest.mark.parametrize("whole_optimizer", [False, True])
@pytest.mark.parametrize(
    ("wrt", "trains"),
    [(nnx.Param, [3]), (nnx.LoRAParam, [3]), (is_in_first_three_layers, [1, 2])],
    ids=["all", "adapters", "by path"],
)
def test_skip_frozen_never_skips_leaves_trained_under_wrt(wrt, trains, whole_optimizer):
    """The top two depths are other layers if `wrt` hides the top."""
    model, tx = Adapted(), od.finetune(0.1, frozen=od.below_depth(-2))
    optimizer = nnx.Optimizer(model, tx, wrt=wrt)
    cheap = od.skip_frozen(Adapted.__call__, optimizer if whole_optimizer else tx)
    grads = nnx.grad(cheap, argnums=nnx.DiffState(0, wrt))(model)["layers"]
    reached = [i for i in grads if nnx.to_pure_dict(grads[i])["lora"]["lora_b"].any()]
    assert set(trains) <= set(reached) and 0 not in reached
    assert reached == trains or not whole_optimizer
