"""What every transformation keeps to."""

import functools
import inspect
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import export

import optax_discriminative as od
from optax_discriminative._states import AverageState, InitialWeightsState
from tests.catalogue import ROUNDING, TRANSFORMATIONS
from tests.helpers import (
    FUNCTIONS,
    assert_close,
    assert_equal,
    is_parameter_shaped,
    make_small_vit,
    make_train_step,
    run_unfused,
    sample_gradients,
    sample_like,
    stack_blocks,
    train_steps,
    train_unfused,
)

PARAMS = make_small_vit(depth=2)
STACKED = {"blocks": 0}


@pytest.fixture(params=TRANSFORMATIONS)
def make(request):
    return TRANSFORMATIONS[request.param]


@functools.cache
def train_unwrapped(make, x=0.5):
    """The parameters after three steps, with nothing around the transformation."""
    return train_unfused(make(x), PARAMS)


def get_types(tree):
    return jax.tree.map(lambda x: (x.shape, x.dtype, getattr(x, "weak_type", False)), tree)


def test_catalogue_covers_every_public_transformation():
    returns = {name: inspect.signature(getattr(od, name)).return_annotation for name in FUNCTIONS}
    public = {
        name for name, case in returns.items() if case is optax.GradientTransformationExtraArgs
    }
    assert len(public) == 14
    assert public <= set(TRANSFORMATIONS)


def test_catalogue_transformations_change_updates(make):
    untouched = train_unfused(optax.identity(), PARAMS)
    assert optax.tree.norm(optax.tree.sub(train_unwrapped(make), untouched)) > 0.01


def test_update_eager_equals_jitted_with_one_trace(make):
    chex.clear_trace_counter()
    jitted = train_steps(make(), PARAMS, wrap=lambda f: jax.jit(chex.assert_max_traces(f, n=1)))
    assert_close(train_steps(make(), PARAMS, wrap=lambda f: f), jitted)
    assert not np.array_equal(jitted[0]["head"]["kernel"], PARAMS["head"]["kernel"])


def test_update_ignores_unknown_keywords(make):
    tx = make()
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    args = PARAMS, tx.init(PARAMS), PARAMS
    assert_equal(tx.update(*args, value=1.0, anything="else"), tx.update(*args))


def test_state_is_named_tuples_of_arrays_with_saturating_int32_counts(make):
    tx = make()
    state = tx.init(PARAMS)
    assert all(
        hasattr(substate, "_fields") for substate in (state if type(state) is tuple else [state])
    )
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(state))
    last = np.iinfo(np.int32).max

    def is_count(path):
        return jax.tree_util.keystr(path).endswith(".count")

    state = jax.tree.map_with_path(lambda p, x: jnp.full_like(x, last) if is_count(p) else x, state)
    for path, leaf in jax.tree.leaves_with_path(tx.update(PARAMS, state, PARAMS)[1]):
        assert not is_count(path) or (leaf.dtype, leaf) == (jnp.int32, last)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "complex64", "mixed"])
def test_update_preserves_dtypes_and_state_types(make, dtype, strict):
    """The tree has leaves both inside and outside a stack."""
    leaves, treedef = jax.tree.flatten(stack_blocks(PARAMS))
    dtypes = ["bfloat16", "float32"] if dtype == "mixed" else [dtype]
    params = treedef.unflatten(x.astype(dtypes[i % len(dtypes)]) for i, x in enumerate(leaves))
    tx = make(stacked=STACKED)
    state = tx.init(params)
    updates, new_state = jax.eval_shape(tx.update, params, state, params)
    assert get_types(updates) == get_types(params)
    assert get_types(new_state) == get_types(state)


def test_update_in_half_precision_is_close_to_float32(make):
    params = jax.tree.map(lambda x: x.astype(jnp.bfloat16), PARAMS)
    float32_params = jax.tree.map(lambda x: x.astype(jnp.float32), params)
    half, state = jax.jit(make().update)(params, make().init(params), params)
    full, _ = run_unfused(make().update)(
        float32_params, make().init(float32_params), float32_params
    )
    if not optax.tree.get(state, "low_bits"):
        assert_close(half, full, rtol=2**-8, atol=0)
        return
    # A rounded step lands on the value next to the float32 weight, but for the step's own error.
    for w, step, exact in zip(*map(jax.tree.leaves, (float32_params, half, full)), strict=True):
        error = abs(np.float32(step) - exact)
        assert (error <= 2**-8 * (abs(w + exact) + abs(exact))).all()


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_update_is_equivariant_to_complex_phase(name):
    def turned(tree):
        return jax.tree.map(lambda x: x * np.complex64(0.6 + 0.8j), tree)

    grads = sample_gradients(PARAMS, 2)
    tx = TRANSFORMATIONS[name]()
    on_real_leaves = optax.identity() if name in ROUNDING else tx  # No complex leaf is rounded.
    result = train_steps(tx, turned(PARAMS), turned(grads))[0]
    assert_close(result, turned(train_unfused(on_real_leaves, PARAMS, grads)), atol=1e-5)


def test_update_preserves_float64(make):
    with jax.enable_x64():
        for dtype in (jnp.float64, jnp.float32):
            params, tx = (
                jax.tree.map(lambda x, d=dtype: x.astype(d), stack_blocks(PARAMS)),
                make(stacked=STACKED),
            )
            state = tx.init(params)
            assert get_types(jax.eval_shape(tx.update, params, state, params)) == get_types(
                (params, state)
            )


def test_update_skips_none_leaves(make):
    params = PARAMS | {"dropout": None}
    result = train_unfused(make(), params)
    assert result.pop("dropout") is None
    assert_equal(result, train_unwrapped(make))


def drop_initial_weights(state):
    """A copy of abstract weights has only their types."""

    def holds_them(x):
        return isinstance(x, InitialWeightsState | AverageState)

    return jax.tree.map(lambda x: x.inner_state if holds_them(x) else x, state, is_leaf=holds_them)


def test_init_accepts_abstract_parameters(make):
    tx, shapes = make(), jax.eval_shape(lambda: PARAMS)
    assert get_types(jax.eval_shape(tx.init, shapes)) == get_types(tx.init(PARAMS))
    assert get_types(tx.init(shapes)) == get_types(tx.init(PARAMS))
    assert_equal(*(drop_initial_weights(tx.init(x)) for x in (shapes, PARAMS)))


def test_update_depends_on_no_side_effect_of_init(make):
    state = make().init(PARAMS)
    used = make()
    used.init(make_small_vit(depth=4))
    assert_equal(*(train_steps(tx, PARAMS, state=state, wrap=run_unfused) for tx in (used, make())))


def test_update_under_inject_hyperparams(make):
    tx = optax.inject_hyperparams(lambda x: make(x))(x=0.5)
    assert_close(train_unfused(tx, PARAMS), train_unwrapped(make))
    state = optax.tree_utils.tree_set(tx.init(PARAMS), x=jnp.float32(1.0))
    assert_close(train_unfused(tx, PARAMS, state=state), train_unwrapped(make, 1.0))


def test_update_under_vmap_over_hyperparameter(make):
    numbers = np.float32([0.5, 1.0])
    params, state = jax.vmap(lambda x: (PARAMS, make(x).init(PARAMS)))(numbers)
    step = jax.jit(jax.vmap(lambda x, *args: make_train_step(make(x))(*args), (0, 0, 0, None)))
    for grads in sample_gradients(PARAMS, 3):
        params, state = step(numbers, params, state, grads)
    assert_close(
        params,
        jax.tree.map(lambda *x: np.stack(x), train_unwrapped(make), train_unwrapped(make, 1.0)),
    )


def test_update_under_multi_steps_counts_updates(make):
    twice = [g for g in sample_gradients(PARAMS, 3) for _ in range(2)]
    assert_close(train_unfused(optax.MultiSteps(make(), 2), PARAMS, twice), train_unwrapped(make))


def test_update_under_partition_ignores_masked_leaves(make):
    labels = od.label_by_path({"pos_embed": "other"}, default="tested")
    tx = optax.partition({"tested": make(), "other": optax.set_to_zero()}, labels)
    visible = {name: x for name, x in PARAMS.items() if name != "pos_embed"}
    grads = sample_gradients(visible, 3)
    result = train_unfused(tx, PARAMS, [g | {"pos_embed": PARAMS["pos_embed"]} for g in grads])
    assert_equal(result.pop("pos_embed"), PARAMS["pos_embed"])
    assert_close(result, train_unfused(make(), visible, grads))


def test_tree_map_params_visits_parameter_shaped_state(make):
    tx = make()
    state = tx.init(PARAMS)
    mapped = optax.tree_map_params(tx, lambda x: x + 7, state)
    pairs = zip(jax.tree.leaves_with_path(state), jax.tree.leaves(mapped), strict=True)
    for (path, before), after in pairs:
        np.testing.assert_array_equal(after, before + 7 * is_parameter_shaped(path, before))


def test_init_returns_distinct_buffers(make):
    tx, params = make(), jax.tree.map(jnp.copy, PARAMS)
    donating = functools.partial(jax.jit, donate_argnums=(0, 1))
    assert_close(train_steps(tx, params, wrap=donating), train_steps(tx, PARAMS, wrap=run_unfused))


def test_update_lowers_for_accelerators_without_callbacks_or_float64(make):
    tx, params = make(stacked=STACKED), stack_blocks(PARAMS)
    leaves, treedef = jax.tree.flatten((params, tx.init(params), params))

    def step(*leaves):
        return jax.tree.leaves(make_train_step(tx)(*treedef.unflatten(leaves)))

    text = export.export(jax.jit(step), platforms=["tpu", "cuda"])(*leaves).mlir_module()
    assert "stablehlo.add" in text
    assert not any(word in text for word in ("xf64>", "<f64>", "callback(", "custom_call"))


@pytest.mark.parametrize(
    ("tx", "reference"),
    [
        (od.scale_by_layer_mult({}, default=0.5), optax.scale(0.5)),
        (od.layerwise_decay(0.5), optax.identity()),
        (od.scale_by_trust_ratio(), optax.scale_by_trust_ratio()),
        (od.with_frozen(optax.adam(0.1), False), optax.adam(0.1)),
        (od.with_frozen(optax.adam(0.1), True), optax.set_to_zero()),
        (od.train_between({"**": (None, 0)}), optax.set_to_zero()),
        (od.gradual_unfreeze(5), optax.identity()),
        (od.per_layer(optax.adam(0.1), {"**": 0}), optax.adam(0.1)),
        (od.rescalable(), optax.identity()),
        (od.finetune(0.1, layer_decay=0.5, weight_decay=0.1), optax.adamw(0.1, weight_decay=0.1)),
        (od.lars(0.1, 0.1, variant="optax"), optax.lars(0.1, 0.1)),
        (od.lamb(0.1, weight_decay=0.1), optax.lamb(0.1, weight_decay=0.1)),
    ],
)
def test_update_accepts_bare_array(tx, reference):
    params = sample_like(jnp.ones((3, 4)))
    assert_close(train_steps(tx, params)[0], train_steps(reference, params)[0])


def test_core_imports_only_jax_optax_and_numpy():
    code = """if True:
        import sys, jax, optax
        before = set(sys.modules)
        import optax_discriminative as od
        od.finetune(0.1).init({"w": jax.numpy.ones(2)})
        new = {name.split(".")[0] for name in set(sys.modules) - before}
        print(*sorted(new - set(sys.stdlib_module_names) - {"jax", "jaxlib", "numpy", "optax"}))
    """
    printed = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert printed.stdout.split() == ["optax_discriminative"]
