import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optax_discriminative as od
from tests import sharding
from tests.helpers import (
    assert_close,
    assert_equal,
    flatten_paths,
    make_small_vit,
    nest_paths,
    sample_like,
    stack_blocks,
)

INITIAL, TRAINED = make_small_vit(seed=0), make_small_vit(seed=1)


def blend_reference(share_at_depth):
    def depth(path):
        first, *rest = path.split("/")
        return 1 + int(rest[0]) if first == "blocks" else 4 * (first == "head")

    w0, w = (jax.tree.map(np.float64, flatten_paths(tree)) for tree in (INITIAL, TRAINED))
    return nest_paths({p: w0[p] + share_at_depth[depth(p)] * (w[p] - w0[p]) for p in w})


@pytest.mark.parametrize("top", [0.3, 1.5, -1])
def test_blend_with_constant_fraction(top, strict):
    assert_close(od.blend(INITIAL, TRAINED, top), blend_reference([top] * 5))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_blend_with_depth_dependent_fraction_unrolled_and_scanned(wrap, strict):
    expected = blend_reference([0.1, 0.3, 0.5, 0.7, 0.9])
    assert_close(wrap(od.blend)(INITIAL, TRAINED, 0.9, bottom=0.1), expected)
    scanned = wrap(lambda a, b, top: od.blend(a, b, top, bottom=0.1, stacked={"blocks": 1}))
    assert_close(
        scanned(stack_blocks(INITIAL, 1), stack_blocks(TRAINED, 1), 0.9), stack_blocks(expected, 1)
    )


def test_blend_accepts_explicit_depths():
    depth = {name: 1 if name == "blocks" else 2 * (name == "head") for name in INITIAL}
    blended = od.blend(INITIAL, TRAINED, 1.0, bottom=0.0, depth=depth)
    assert_close(blended, blend_reference([0.0, 0.5, 0.5, 0.5, 1.0]))
    with pytest.warns(UserWarning, match="no effect without `bottom`"):
        od.blend(INITIAL, TRAINED, 1.0, depth=depth)


def test_blend_is_exact_at_endpoints_and_for_unchanged_weights():
    assert_equal(od.blend(INITIAL, TRAINED, 1), TRAINED)
    assert_equal(od.blend(INITIAL, TRAINED, 0), INITIAL)
    assert_equal(od.blend(INITIAL, INITIAL, 0.37), INITIAL)


def test_blend_rounds_bfloat16_once():
    trained = optax.tree.cast(TRAINED, jnp.bfloat16)
    blended = od.blend(INITIAL, trained, 0.25)
    exact = jax.tree.map(lambda a, b: a + 0.25 * (np.float32(b) - a), INITIAL, trained)
    assert_equal(blended, optax.tree.cast(exact, jnp.bfloat16))
    assert optax.tree.dtype(blended) == jnp.bfloat16


@pytest.mark.parametrize(
    "to_device", [jax.device_get, lambda x: jax.device_put(x, jax.devices()[1])]
)
def test_blend_is_sharded_like_trained_weights(to_device):
    initial, options = sample_like(sharding.PARAMS, 1), {"bottom": 0.2, "stacked": {"blocks": 0}}
    params = sharding.shard_tree(sharding.PARAMS, sharding.make_mesh(), sharding.get_layer_spec)
    blended = od.blend(to_device(initial), params, 0.8, **options)
    assert_close(blended, od.blend(initial, sharding.PARAMS, 0.8, **options))
    for new, old in zip(jax.tree.leaves(blended), jax.tree.leaves(params), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)


def test_blend_keeps_and_logs_leaves_missing_from_initial(caplog):
    initial = {
        "body": jnp.zeros(2),
        "head": jnp.zeros(5),
        "pooler": jnp.zeros(1),
        "n": jnp.array(0),
    }
    params = {"body": jnp.ones(2), "head": jnp.ones(3), "adapter": jnp.ones(1), "n": jnp.array(9)}
    assert_equal(od.blend(initial, params, 0.5), params | {"body": jnp.full(2, 0.5)})
    assert caplog.text.endswith("stay as trained: 'adapter', 'head'\n")


def test_blend_returns_new_module():
    initial, model = (nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    before = np.array(model.kernel[...])
    for pretrained in (initial, nnx.to_pure_dict(nnx.state(initial))):
        blended = od.blend(pretrained, model, 0.5)
        assert_close(blended.kernel[...], (initial.kernel[...] + before) / 2)
        assert_equal(model.kernel[...], before)


@pytest.mark.parametrize(
    ("initial", "options", "error", "message"),
    [
        ({"params": INITIAL}, {"top": 0.5}, ValueError, "share no weight. One has 'params/"),
        (INITIAL, {"top": "0.5"}, TypeError, "`top` must be a number"),
        (INITIAL, {"top": 1, "bottom": np.nan}, ValueError, "`bottom` must be finite"),
        (INITIAL, {"top": 1, "stacked": {"layers": 0}}, ValueError, "`stacked`"),
    ],
)
def test_blend_invalid_arguments_raise(initial, options, error, message):
    with pytest.raises(error, match=message):
        od.blend(initial, TRAINED, **options)


def make_adapted_params(a, b, names=("lora_a", "lora_b")):
    return nest_paths({"fc/kernel": jnp.eye(4), f"fc/{names[0]}": a, f"fc/{names[1]}": b})


A0, A, B0, B = sample_like([jnp.zeros((4, 2))] * 2 + [jnp.zeros((2, 4))] * 2)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize("k", [0.0, 0.3, 1.0, 1.5])
@pytest.mark.parametrize(
    "names",
    [
        ("lora_a", "lora_b"),
        ("lora_A/default/weight", "lora_B/default/weight"),
        ("lora/a", "lora/b"),
        ("lora_down/kernel", "lora_up/kernel"),
        ("lora_kernel_a", "lora_kernel_b"),
    ],
)
def test_blend_scales_adapter_product_by_fraction(names, k, wrap):
    starts = [(A0, 0 * B0), (0 * A0, B0), (A, B0)]
    initials = [make_adapted_params(a, b, names) for a, b in starts] + [
        {"fc": {"kernel": jnp.eye(4)}}
    ]
    for initial, before in zip(initials, [0, 0, A @ B0, 0], strict=True):
        blended = flatten_paths(wrap(od.blend)(initial, make_adapted_params(A, B, names), k)["fc"])
        assert_close(
            blended[names[0]] @ blended[names[1]], before + k * (A @ B - before), atol=1e-5
        )


def test_blend_raises_for_nonzero_initial_adapters():
    with pytest.raises(ValueError, match="Neither factor"):
        od.blend(make_adapted_params(A0, B0), make_adapted_params(A, B), 0.5)
    assert_equal(
        od.blend(make_adapted_params(A0, B0), make_adapted_params(A, B), 0.0),
        make_adapted_params(A0, B0),
    )


class Normed(nnx.Module):
    def __init__(self):
        self.embed = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        self.norm = nnx.BatchNorm(2, momentum=0.0, rngs=nnx.Rngs(0))


def test_blend_gives_statistics_the_fraction_of_their_norm():
    initial, tuned = Normed(), Normed()
    tuned.norm(jnp.array([[4.0, 0.0], [8.0, 0.0]]), use_running_average=False)
    blended = od.blend(initial, tuned, 0.25, bottom=1.0, depth={"embed": 0, "norm": 1}).norm
    assert_close([blended.mean[...], blended.var[...]], [np.r_[1.5, 0], np.r_[1.75, 0.75]])
    assert (od.blend(initial, tuned, 2.0).norm.var[...] >= 0).all()
    with pytest.raises(ValueError, match="missing the running statistics 'norm/mean'"):
        od.blend(nnx.state(initial, nnx.Param), tuned, 0.5)


def test_blend_raises_for_shared_variables_but_accepts_copy():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    live, copy = nnx.state(model), jax.tree.map(jnp.copy, nnx.state(model))
    before = np.array(model.kernel[...])
    nnx.Optimizer(model, od.finetune(0.1), wrt=nnx.Param).update(model, copy)
    assert_equal(od.blend(copy, model, 0.0).kernel[...], before)
    for params in model, nnx.state(model):
        with pytest.raises(ValueError, match="training has changed it"):
            od.blend(live, params, 0.5)
        with pytest.raises(ValueError, match="training has changed it"):
            od.layer_stats(copy, params, "all", initial=live)


def test_blend_keeps_unchanged_infinite_element():
    params = {"mask": jnp.array([0.0, -jnp.inf])}
    assert od.blend(params, params, 0.7)["mask"].tolist() == [0.0, -np.inf]
