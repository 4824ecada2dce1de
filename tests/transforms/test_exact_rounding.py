"""`"exact"` against float32, and what may follow a rounded step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_discriminative as od
from tests.helpers import assert_close, assert_equal, make_train_step, train_steps

BF16 = jnp.bfloat16
SIZES = np.float32([1.0, -0.7, 0.02, -3e-3, 1e-4, 0.0])


def run_updates(tx, params, steps, gradient):
    """The weights and the state after many steps. `gradient` takes the step's number."""

    def step(carry, i):
        return make_train_step(tx)(*carry, gradient(i)), None

    return jax.lax.scan(step, (params, tx.init(params)), jnp.arange(steps))[0]


def list_finding_codes(tx, params, **options):
    return [warning.code for warning in od.describe(tx, params, **options).warnings]


@pytest.mark.parametrize("dtype", [BF16, jnp.float16])
@pytest.mark.parametrize("rate", [1e-7, 1e-6, 5e-6, 1e-5, 1e-4, 1e-3])
def test_exact_rounding_matches_float32_adamw(rate, dtype):
    start = jnp.asarray(np.tile(SIZES, (4, 1)), dtype)
    drift = np.float32([[1.0], [-1.0], [0.1], [0.0]])
    noise = np.random.default_rng(0).standard_normal((20_000, *start.shape), np.float32)
    grads = jnp.asarray((drift + 0.3 * noise).astype(dtype))

    def after(weights, **rounding):
        tx = od.finetune(rate, weight_decay=0.01, **rounding)
        return np.asarray(run_updates(tx, weights, 20_000, lambda i: grads[i])[0], np.float32)

    expected, eps = after(start.astype(jnp.float32)), float(jnp.finfo(dtype).eps)
    # A step that takes a weight through 0 is itself rounded to the dtype.
    assert_close(after(start, rounding="exact"), expected, rtol=eps, atol=20 * eps * rate + 6e-8)
    assert abs(expected - start)[0, 2] == pytest.approx(20_000 * rate, rel=0.15)


def test_exact_rounding_low_bits_reconstruct_float32_weight():
    start = jnp.asarray(SIZES[:3], BF16)
    steps = np.float32([2.0**-20, -1e-7, 3e-7])  # The first lands on ties.
    weights, state = run_updates(od.round_updates("exact"), start, 30_000, lambda _: steps)
    bits = np.asarray(weights, np.float32).view(np.int32) + state.low_bits.astype(np.int32)
    expected, _ = run_updates(optax.identity(), start.astype(jnp.float32), 30_000, lambda _: steps)
    assert_equal(np.asarray(bits).view(np.float32), expected)


def test_exact_rounding_decays_rows_without_gradient():
    params = jnp.full((4, 4), 0.02, BF16)
    tx = od.finetune(1e-4, weight_decay=0.01, rounding="exact")
    shrunk = run_updates(tx, params, 30_000, lambda _: jnp.zeros_like(params))[0]
    assert float(shrunk[0, 0]) / float(params[0, 0]) == pytest.approx(np.exp(-0.03), abs=2**-8)


def test_exact_rounding_stores_two_bytes_per_weight_and_one_temporary():
    params = {name: jax.ShapeDtypeStruct((256, 512), BF16) for name in ("a", "b", "frozen")}
    tx = od.finetune(1e-5, weight_decay=0.1, frozen="frozen")
    state = jax.eval_shape(tx.init, params)
    step = (
        jax.jit(make_train_step(tx), donate_argnums=(0, 1)).lower(params, state, params).compile()
    )
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state) if x.ndim)
    assert size == 2 * 256 * 512 * (4 + 4 + 2)
    assert step.memory_analysis().temp_size_in_bytes <= 2 * 256 * 512 * 4 + 4096


@pytest.mark.parametrize("actual", [True, False])
def test_exact_rounding_leaves_no_remainder_on_frozen_slices(actual):
    params, frozen = {"w": jnp.ones((2, 2, 2), BF16)}, {"frozen": "w/0", "stacked": {"w": 0}}
    tx = od.finetune(1e-2, weight_decay=0.1, compact=False, **frozen)
    if not actual:
        inner = optax.chain(optax.adamw(1e-2, weight_decay=0.1), od.round_updates())
        tx = od.with_frozen(inner, **frozen)
    state = train_steps(tx, params, 1)[1]
    remainder = optax.tree.get(state, "low_bits")["w"]
    assert (remainder[0].any(), remainder[1].any()) == (False, True)
    assert_equal(od.migrate_state(state, tx, params), state)


def test_exact_rounding_low_bits_migrate_with_their_slices():
    params, stacked = {"w": jnp.ones((3, 2), BF16)}, {"w": 0}
    old, new = (
        od.finetune(1e-4, frozen=frozen, stacked=stacked, compact=compact, rounding="exact")
        for frozen, compact in (("w/0", False), ("w/[:2]", True))
    )
    params, state = train_steps(old, params)
    migrated = od.migrate_state(od.rescale(state, lr_scale=0.5), new, params)
    assert_equal(
        optax.tree.get(migrated, "low_bits")["w"], optax.tree.get(state, "low_bits")["w"][2:]
    )
    assert od.describe(new, params, state=migrated).rows[2].lr == pytest.approx(5e-5, rel=1e-3)
    with pytest.raises(ValueError, match="migrate_state"):
        od.round_updates("exact").update(
            params, od.round_updates("stochastic").init(params), params
        )


MODEL = {"embed": jnp.ones((2, 2), BF16), "layers": {"kernel": jnp.ones((3, 2, 2), BF16)}}
ROUNDED = {
    "finetune": od.finetune(1e-4),
    "compact and accumulated": od.lamb(1e-4, frozen="layers/0", accumulate=2),
    "stochastic": od.lars(1e-4, rounding="stochastic"),
    "round_updates": optax.chain(optax.adam(1e-4), od.round_updates()),
    "in a partition": optax.partition({0: od.finetune(1e-4)}, {"embed": 0, "layers": 0}),
    "per_layer": od.per_layer(optax.chain(optax.sgd(1.0), od.round_updates()), None),
    "behind a gate": optax.chain(od.finetune(1e-4), od.train_between({"layers": (2, None)})),
}
CHANGING = {
    "a multiplier": od.scale_by_layer_mult({"layers": 0.3}),
    "a schedule": od.scale_by_layer_mult({"layers": optax.linear_schedule(1.0, 0.0, 9)}),
    "layer decay": od.layerwise_decay(0.5),
    "a ramp": od.gradual_unfreeze(5, warmup_steps=10),
    "a trust ratio": od.scale_by_trust_ratio(),
    "rounding again": od.round_updates(),
    "inside with_frozen": od.with_frozen(od.layerwise_decay(0.5), "layers/0", compact=True),
}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("first", "later"),
    [*((name, "a multiplier") for name in ROUNDED), *(("finetune", name) for name in CHANGING)],
)
def test_scaling_rounded_updates_raises(first, later, wrap):
    tx = optax.chain(ROUNDED[first], CHANGING[later])
    with pytest.raises(ValueError, match=r'to the optimizer itself.*rounding="nearest"'):
        wrap(tx.update)(MODEL, tx.init(MODEL), MODEL)
    float32_params = optax.tree.cast(MODEL, jnp.float32)
    assert (
        jax.eval_shape(tx.update, float32_params, tx.init(float32_params), float32_params)[0][
            "embed"
        ].dtype
        == jnp.float32
    )


def test_scaling_after_round_updates_raises():
    tx = optax.chain(ROUNDED["round_updates"], od.rescalable())
    with pytest.raises(ValueError, match="rescalable would change"):
        tx.update(MODEL, tx.init(MODEL), MODEL)


@pytest.mark.parametrize(
    ("tx", "factor"),
    [
        (od.finetune(1e-4, lr_mults={"embed": 0.3}), 0.3),
        (
            optax.chain(
                od.finetune(1e-4, rounding="nearest"),
                od.scale_by_layer_mult({"embed": 0.3}),
                od.round_updates(),
            ),
            0.3,
        ),
        (optax.chain(od.finetune(1e-4), od.scale_by_layer_mult({"layers/0": 0.0})), 1.0),
        (optax.chain(od.finetune(1e-4), od.train_between({"embed": (1000, None)})), 0.5),
    ],
)
def test_suggested_fixes_and_factors_of_0_and_1_are_accepted(tx, factor):
    weights, _ = run_updates(tx, MODEL, 2000, lambda _: MODEL)
    assert float(weights["embed"][0, 0]) == pytest.approx(1 - 0.2 * factor, abs=2**-8)


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        (od.train_between({"a": (5000, None)}, warmup_steps=10), ["rounding-undone"]),
        (optax.scale_by_schedule(optax.linear_schedule(1.0, 0.1, 500, 100)), ["rounding-undone"]),
        (od.train_between({"a": (5000, None)}), []),
        (od.rescalable(), []),
    ],
)
def test_describe_reports_rounding_undone_at_later_step(later, expected):
    params = dict.fromkeys("ab", jnp.ones(2, BF16))
    assert (
        list_finding_codes(optax.chain(od.finetune(1e-4, rounding="exact"), later), params)
        == expected
    )
