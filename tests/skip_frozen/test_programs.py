"""`skip_frozen` on small programs, against plain `jax.grad`."""

import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name

import optax_discriminative as od
from benchmarks.flops import matmul_flops
from tests.helpers import assert_close, assert_equal, sample_like

pytestmark = pytest.mark.many_cases

LAYERS, STACKED = 6, {"layers": 0}
PARAMS = sample_like(
    {"gain": jnp.ones(()), "layers": {"w": jnp.ones((LAYERS, 3, 3)), "b": jnp.ones((LAYERS, 3))}},
    scale=0.7,
)
X = sample_like(jnp.ones((2, 3)), seed=1)


@jax.custom_vjp
def double_gradient(x):
    return x


double_gradient.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))

# Each takes the stack `w` and all parameters, and returns another stack of the same shape.
KEEP_LAYERS_APART = {
    "cast": lambda w, p: w.astype(jnp.complex64).real,
    "transposes": lambda w, p: jnp.moveaxis(jnp.tanh(jnp.moveaxis(w, 0, 2)), 2, 0).mT,
    "reshapes": lambda w, p: w.reshape(1, LAYERS, 9)[0].reshape(w.shape),
    "reversal": lambda w, p: w[::-1, :, ::-1],
    "a constant per layer": lambda w, p: w * jnp.linspace(0.5, 1.0, LAYERS)[:, None, None],
    "weight norm": lambda w, p: w / jnp.linalg.norm(w, axis=1, keepdims=True),
    "low rank": lambda w, p: jnp.einsum("lij,lkj->lik", w[..., :2], w[..., 1:]),
    "a shared matrix": lambda w, p: jnp.einsum("ki,lij->lkj", jnp.eye(3)[::-1], w) @ jnp.eye(3),
    "split and join": lambda w, p: jnp.concatenate(jnp.split(w, [1], axis=2)[::-1], 2),
    "a choice": lambda w, p: jnp.where(w > 0, w, 0.5 * w),
    "jit": lambda w, p: jax.jit(lambda w: -w)(w),
    "a name and a barrier": lambda w, p: jax.lax.optimization_barrier(checkpoint_name(w, "w")),
}
SHARE_A_GRADIENT = {
    "a gain": lambda w, p: w * p["gain"],
    "another stack": lambda w, p: w + p["layers"]["b"][:, None, :],
}
MIX_LAYERS = {
    "cumsum": lambda w, p: 0.3 * jnp.cumsum(w, 0),
    "gather": lambda w, p: w[np.array([1, 0, 3, 2, 5, 4])],
    "custom_vjp": lambda w, p: double_gradient(w),
    "mean": lambda w, p: w - w.mean(0),
    "product": lambda w, p: jnp.einsum("kl,lij->kij", jnp.tri(LAYERS) / LAYERS, w),
    "roll": lambda w, p: jnp.roll(w, 2, 0),
    "remat": lambda w, p: jax.checkpoint(jnp.sin)(w),
}


def apply_layer(x, wb):
    x = jnp.tanh(x @ wb[0] + wb[1])
    return x, x.mean(0)


def run_scanned(x, *stacks, body=apply_layer, **options):
    return jax.lax.scan(body, x, stacks, **options)


def run_unrolled(x, ws, bs):
    for i, w in enumerate(ws):
        x, _ = apply_layer(x, (w, bs[i]))
    return x, ws[-1]


def run_in_two_segments(x, ws, bs):
    x, _ = run_scanned(x, ws[:4], bs[:4])
    return run_scanned(x, *(jnp.split(stack, [4])[1] for stack in (ws, bs)))


def run_with_keys(x, ws, bs):
    def body(x, step):
        return apply_layer(x * jax.random.uniform(step[2], x.shape), step)

    return run_scanned(x, ws, bs, jax.random.split(jax.random.key(0), LAYERS), body=body)


RUNS = {
    "scan": run_scanned,
    "reverse": lambda *a: run_scanned(*a, reverse=True),
    "unroll": lambda *a: run_scanned(*a, unroll=4),
    "remat in the body": lambda *a: run_scanned(*a, body=jax.checkpoint(apply_layer)),
    "remat around": jax.checkpoint(run_scanned, policy=jax.checkpoint_policies.dots_saveable),
    "jit": jax.jit(run_scanned),
    "cond": lambda *a: jax.lax.cond(a[0].sum() < 99, run_scanned, lambda *a: (a[0], a[2]), *a),
    "a loop over examples": lambda x, *s: jax.lax.map(lambda row: run_scanned(row[None], *s), x),
    "vmap": lambda x, *s: jax.vmap(lambda row: run_scanned(row[None], *s))(x),
    "keys": run_with_keys,
    "two parts": run_in_two_segments,
    "unrolled": run_unrolled,
}


def build_program(steps, run):
    def loss(params, x):
        w = params["layers"]["w"]
        for step in steps:
            w = step(w, params)
        x, per_layer = run(x, w, params["layers"]["b"])
        return (x**2).sum() * params["gain"] + jnp.sin(per_layer).sum(), per_layer

    return loss


def assert_agrees(loss, frozen, params=PARAMS):
    def both(params, x):
        cheap = od.skip_frozen(loss, frozen)
        return [jax.value_and_grad(f, (0, 1), has_aux=True)(params, x) for f in (cheap, loss)]

    (values, (grads, by_x)), (expected, (plain, plain_by_x)) = jax.jit(both)(params, X)
    assert_close((values, by_x), (expected, plain_by_x), rtol=1e-4, atol=1e-5)
    assert_close(grads, jax.tree.map(lambda m, g: np.where(m, 0, g), frozen, plain), 1e-4, 1e-5)
    assert not any(
        np.where(m, g, 0).any() for m, g in zip(*map(jax.tree.leaves, (frozen, grads)), strict=True)
    )


def sample_mask(rng, shape):
    case = rng.choice(["layers"] * 5 + ["all", "none", "rows", "elements"])
    varies = {"layers": [0], "rows": [1], "elements": range(len(shape))}.get(case)
    if varies is None:
        return case == "all"
    shape = [n if i in varies else 1 for i, n in enumerate(shape)]
    return np.random.default_rng(rng.randrange(1000)).random(shape) < 0.5


@pytest.mark.filterwarnings("ignore:skip_frozen cannot keep")
@pytest.mark.parametrize("seed", range(2 * len(RUNS)))
def test_skip_frozen_matches_backpropagation_on_random_programs(seed):
    """Whatever is drawn, the seeds go through every kind of step and of run."""
    rng = random.Random(seed)
    cases = [*(KEEP_LAYERS_APART | SHARE_A_GRADIENT | MIX_LAYERS).values()]
    steps = rng.sample([cases[seed % len(cases)], *rng.choices(cases, k=2)], k=3)
    frozen = {
        "gain": rng.random() < 0.5,
        "layers": {name: sample_mask(rng, x.shape) for name, x in PARAMS["layers"].items()},
    }
    assert_agrees(build_program(steps, list(RUNS.values())[seed % len(RUNS)]), frozen)


def compute_flop_fraction(loss, frozen="layers/[1:5]"):
    cheap = od.skip_frozen(loss, frozen, stacked=STACKED)
    actual, plain = (matmul_flops(jax.grad(f, has_aux=True), PARAMS, X) for f in (cheap, loss))
    return actual / plain


@pytest.mark.parametrize(
    "loss",
    [
        pytest.param(build_program([f], run_scanned), id=name)
        for name, f in KEEP_LAYERS_APART.items()
    ]
    + [pytest.param(build_program([], f), id=name) for name, f in RUNS.items()],
)
def test_skip_frozen_omits_weight_gradients_of_middle_layers(loss):
    assert compute_flop_fraction(loss) < 0.88
    assert_agrees(loss, od.select("layers/[1:5]", stacked=STACKED)(PARAMS))


def run_indexed(x, ws, bs):
    return jax.lax.scan(lambda x, i: apply_layer(x, (ws[i], bs[i])), x, jnp.arange(LAYERS))


def run_nested(x, *stacks):
    return jax.lax.scan(
        lambda x, s: run_scanned(x, *s), x, [s.reshape(2, 3, *s.shape[1:]) for s in stacks]
    )


@pytest.mark.parametrize(
    ("loss", "operation"),
    [
        (build_program([MIX_LAYERS["cumsum"]], run_scanned), "cumsum"),
        (
            build_program([MIX_LAYERS["gather"], KEEP_LAYERS_APART["jit"]], jax.jit(run_scanned)),
            "gather",
        ),
        (build_program([MIX_LAYERS["custom_vjp"]], run_scanned), "custom_vjp"),
        (build_program([MIX_LAYERS["product"]], run_scanned), "dot_general"),
        (build_program([MIX_LAYERS["cumsum"]], RUNS["a loop over examples"]), "cumsum"),
        (build_program([], run_indexed), "dynamic_slice"),
        (build_program([], run_nested), "reshape"),
    ],
)
def test_skip_frozen_warns_once_about_fallback(loss, operation):
    cheap = od.skip_frozen(loss, "layers/[:2]", stacked=STACKED)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jax.eval_shape(lambda: (cheap(PARAMS, X), cheap(PARAMS, X)))
    (warning,) = caught
    assert f"through `{operation}" in str(warning.message)


def test_skip_frozen_does_not_warn_for_penalty_or_table_rows():
    def loss(params, x):
        x = x + params["table"][jnp.array([0, 11])]
        return build_program([], run_scanned)(params, x)[0] + (
            params["layers"]["w"] ** 2
        ).sum(), None

    params = PARAMS | {"table": sample_like(jnp.ones((12, 3)))}
    frozen = od.select("layers/[:2]", stacked=STACKED)(params) | {
        "table": np.arange(12)[:, None] < 10
    }
    assert_agrees(loss, frozen, params)


@pytest.mark.skipif(jax.config.jax_remat3, reason="JAX's own work is the same under each policy")
def test_skip_frozen_preserves_remat_policy():
    def work(policy):
        loss = build_program(
            [], lambda *a: run_scanned(*a, body=jax.checkpoint(apply_layer, policy=policy))
        )
        wrapped = build_program([], jax.checkpoint(run_scanned, policy=policy))
        cheap = (od.skip_frozen(f, "layers/[:2]", stacked=STACKED) for f in (loss, wrapped))
        return np.array([matmul_flops(jax.grad(f, has_aux=True), PARAMS, X) for f in cheap])

    assert (work(jax.checkpoint_policies.dots_saveable) < work(None)).all()


def test_skip_frozen_accepts_non_array_arguments_and_outputs():
    def loss(params, mode, *, power):
        value = build_program([], run_scanned)(params, X)[0] if mode == "train" else None
        return value**power, {"mode": mode, "power": power, "none": None, "constant": jnp.ones(2)}

    cheap = od.skip_frozen(loss, "layers/[:2]", stacked=STACKED)
    (value, aux), (expected, _) = cheap(PARAMS, "train", power=2), loss(PARAMS, "train", power=2)
    assert value == pytest.approx(float(expected), rel=1e-5)
    assert_equal(aux.pop("constant"), jnp.ones(2))
    assert aux == {"mode": "train", "power": 2, "none": None}


def test_skip_frozen_supports_second_derivatives_and_forward_mode():
    def loss(params):
        return build_program([], run_scanned)(params, X)[0]

    masks = od.select("layers/[:2]", stacked=STACKED)(PARAMS)

    def zeroed(tree):
        return jax.tree.map(lambda m, x: jnp.where(m, 0, x), masks, tree)

    cheap = od.skip_frozen(loss, masks)
    actual = jax.jit(lambda p: jax.jvp(jax.grad(cheap), (p,), (p,))[1])(PARAMS)
    expected = jax.jit(lambda p: jax.jvp(jax.grad(loss), (p,), (zeroed(p),))[1])(PARAMS)
    assert_close(actual, zeroed(expected), rtol=1e-4, atol=1e-5)


def test_skip_frozen_returns_zero_gradients_for_nan_and_integer_stacks():
    params = {"layers": {"w": jnp.full((4, 2), jnp.nan), "codes": jnp.ones((4, 2), jnp.int8)}}

    def loss(params):
        return jax.lax.scan(
            lambda x, p: (x * p["w"] * p["codes"], None), jnp.ones(2), params["layers"]
        )[0].sum()

    grads = jax.grad(od.skip_frozen(loss, "layers/[:3]", stacked=STACKED), allow_int=True)(params)
    assert (grads["layers"]["w"][:3] == 0).all()
    assert np.isnan(grads["layers"]["w"][3]).all()


def test_skip_frozen_does_not_trace_for_entirely_frozen_leaves():
    def loss(params):
        return params["a"] * params["b"] if params["a"] > 0 else 0.0

    assert jax.grad(od.skip_frozen(loss, "a"))({"a": 2.0, "b": 3.0}) == {"a": 0.0, "b": 2.0}


def test_skip_frozen_invalid_arguments_raise():
    with pytest.raises(ValueError, match="declare it with `stacked`"):
        od.skip_frozen(build_program([], run_scanned), "layers/[:2]", stacked={})(PARAMS, X)
    with pytest.raises(TypeError, match="first positional"):
        od.skip_frozen(build_program([], run_scanned), "gain")(params=PARAMS, x=X)
