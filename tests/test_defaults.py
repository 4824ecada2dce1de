"""The shortest call gives the right run."""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_discriminative as od
from tests.helpers import (
    assert_close,
    assert_equal,
    compute_update,
    fill_like,
    flatten_paths,
    make_abstract_tree,
    make_train_step,
)


def make_model(dtype="float32"):
    return {
        name: {"kernel": jnp.full((4, 4), 0.02, dtype)} for name in ("embed", "block_0", "head")
    }


def run_updates(tx, params, steps, gradient=fill_like, state=None):
    def step(carry, _):
        return make_train_step(tx)(*carry, gradient(carry[0])), None

    return jax.lax.scan(step, (params, tx.init(params) if state is None else state), None, steps)[0]


@pytest.mark.parametrize(
    ("tx", "dtype", "right"),
    [
        (od.finetune(1e-5), "bfloat16", -500 * 1e-5),
        (od.finetune(5e-6), "float16", -500 * 5e-6),
        (od.finetune(1e-5, direction=optax.scale_by_lion()), "bfloat16", -500 * 1e-5),
        (od.lamb(1e-3), "bfloat16", 0.02 * (0.999**500 - 1)),
        (od.lars(1.0, momentum=0.0), "bfloat16", 0.02 * (0.999**500 - 1)),
    ],
)
def test_defaults_update_16_bit_weights(tx, dtype, right):
    start, end = (
        np.float32(x["embed"]["kernel"])
        for x in (make_model(dtype), run_updates(tx, make_model(dtype), 500)[0])
    )
    np.testing.assert_allclose(end - start, right, rtol=0.02)


def test_round_updates_preserves_small_updates():
    weight, _ = run_updates(
        optax.chain(optax.sgd(1e-6), od.round_updates()), jnp.ones((), "bfloat16"), 20_000
    )
    assert float(weight) == pytest.approx(1 - 20_000 * 1e-6, abs=2**-9)


def test_defaults_store_low_bits_only_for_trainable_16_bit_weights():
    mixed = make_model("bfloat16") | {"head": make_model()["head"]}
    state = od.finetune(0.1, frozen="embed").init(mixed)
    assert [x.dtype for x in jax.tree.leaves(optax.tree.get(state, "low_bits"))] == [jnp.int16]
    states = [od.finetune(0.1, frozen=["embed", "block_0"], rounding=x) for x in (None, "nearest")]
    assert_equal(*(tx.init(mixed) for tx in states))


@pytest.mark.parametrize(
    ("tx", "fraction"),
    [(od.lamb(0.01), -0.01), (od.lars(1.0), -0.001), (od.scale_by_trust_ratio(), 1.0)],
)
def test_defaults_give_each_layer_of_undeclared_stack_a_trust_ratio(tx, fraction):
    sizes = np.float32([0.1, 1.0, 10.0])
    layers = {"kernel": jnp.ones((3, 4, 6)) * sizes[:, None, None], "bias": jnp.ones((3, 6))}
    step = compute_update(tx, make_model() | {"layers": layers})["layers"]["kernel"]
    np.testing.assert_allclose(step[:, 0, 0], fraction * sizes, rtol=1e-3)


@pytest.mark.parametrize("make", [od.finetune, od.lars, od.lamb])
def test_defaults_store_no_state_for_frozen_layers(make):
    params = {"layers": {"kernel": jnp.ones((4, 2, 2))}}
    old, new = (make(1e-3, frozen=f"layers/[:{n}]") for n in (2, 1))
    assert {x.shape for x in jax.tree.leaves(old.init(params)) if x.ndim > 2} == {(2, 2, 2)}
    with pytest.raises(ValueError, match="keys"):
        flax.serialization.from_bytes(
            new.init(params), flax.serialization.to_bytes(old.init(params))
        )


def test_defaults_store_state_for_frozen_rows():
    params = {"embed": jnp.ones((6, 2))}
    state = od.finetune(0.1, frozen={"embed": np.arange(6)[:, None] < 4}).init(params)
    assert optax.tree.get(state, "mu")["embed"].shape == (6, 2)


@pytest.mark.parametrize(("make", "rate"), [(od.lamb, 0.01), (od.lars, 10.0)])
def test_freezing_old_rows_keeps_updates_of_new_rows(make, rate):
    params = {"embed": {"embedding": jnp.ones((32_000, 4))}}
    tx = make(rate, frozen={"embed": np.arange(32_000)[:, None] < 31_998})
    assert float(compute_update(tx, params)["embed"]["embedding"][-1, 0]) == pytest.approx(
        -0.01, rel=1e-3
    )


def test_decay_to_initial_uses_weights_loaded_after_init():
    tx, zeros = (
        od.finetune(1e-4, weight_decay=300.0, decay_to="initial"),
        fill_like(make_model(), 0.0),
    )
    end, _ = run_updates(tx, fill_like(zeros), 100, lambda _: zeros, state=tx.init(zeros))
    assert_equal(end, fill_like(zeros))


def test_rescale_applies_to_lamb_partitioned_with_finetune():
    params, labels = make_model(), od.label_by_path({"head": "head"}, default="body")
    tx = optax.partition({"head": od.finetune(0.01), "body": od.lamb(0.01)}, labels)
    step = tx.update(fill_like(params), od.rescale(tx.init(params), lr_scale=0.1), params)[0]
    assert float(step["embed"]["kernel"][0, 0]) == pytest.approx(-0.1 * 0.01 * 0.02, rel=1e-3)


SCANNED = {"embed/embedding": (6, 4), "layers/kernel": (3, 4, 4), "layers/bias": (3, 4)}


@pytest.mark.parametrize("make", [od.finetune, od.lars, od.lamb])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", {}),
        ("bfloat16", {"rounding": "exact"}),
        ("float32", {"frozen": "layers/0", "compact": False}),
    ],
)
def test_tree_map_params_shards_state(make, dtype, options):
    params = optax.tree.cast(fill_like(make_abstract_tree(SCANNED)), dtype)
    tx, specs = make(0.1, **options), jax.tree.map(lambda x: str(x.shape), params)
    state = tx.init(params)
    mapped = optax.tree_map_params(
        tx, lambda _, spec: spec, state, specs, transform_non_params=lambda _: "replicated"
    )
    for x, spec in zip(jax.tree.leaves(state), jax.tree.leaves(mapped), strict=True):
        assert spec == (str(x.shape) if x.shape in SCANNED.values() else "replicated")


def make_adapters(*names):
    shapes = {f"{name}/q/lora_{x}": (4, 2) for name in names for x in "ab"}
    return fill_like(make_abstract_tree(shapes))


@pytest.mark.parametrize(
    ("params", "below_the_head"),
    [
        (make_adapters("layers/0", "layers/2", "layers/5"), [6, 4, 1]),
        (make_adapters("model/block_10", "model/block_3"), [1, 8]),
        (make_adapters("h/7"), [1]),
        (make_adapters("encoder/layers_1", "decoder/layers_0", "decoder/layers_2"), [3, 1, 4]),
        (make_adapters("layers/1", "layers/3") | {"head": {"kernel": jnp.ones((4, 2))}}, [3, 1]),
    ],
)
def test_adapter_depths_keep_gaps_below_head(params, below_the_head):
    steps = flatten_paths(compute_update(od.finetune(1.0, layer_decay=0.5), params))
    rates = [-step[0, 0] for path, step in steps.items() if path.endswith("lora_a")]
    assert_close(np.array(rates), 0.5 ** np.array(below_the_head), rtol=1e-4)


def test_scanned_adapter_depths_are_below_head():
    params = fill_like(
        make_abstract_tree({"layers/q/lora_a": (3, 8, 2), "layers/q/lora_b": (3, 2, 8)})
    )
    step = compute_update(od.finetune(1.0, layer_decay=0.5), params)["layers"]["q"]["lora_a"]
    assert_close(step[:, 0, 0], -(0.5 ** np.array([3, 2, 1])), rtol=1e-4)


def test_below_depth_counts_head_and_gaps_and_requires_trainable_adapter():
    params = make_adapters("layers/0", "layers/2", "layers/3")
    for n, trained in {-2: "3", -3: "23", -4: "23", -5: "023"}.items():
        frozen = od.below_depth(n)(params)["layers"]
        assert (
            "".join(i for i, layer_mask in frozen.items() if not layer_mask["q"]["lora_a"])
            == trained
        )
    with pytest.raises(ValueError, match="none would train"):
        od.finetune(0.1, frozen=od.below_depth(-1)).init(params)
