"""With one declaration of its stacks, a scanned model gets what the unrolled one does."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_discriminative as od
from tests.helpers import (
    FUNCTIONS,
    assert_close,
    flatten_paths,
    make_abstract_tree,
    make_dense_shapes,
    run_unfused,
    sample_like,
    stack_blocks,
)

AXIS = 1
STACKED = {"blocks": AXIS}
SHAPES = {"embed/embedding": (5, 4), **make_dense_shapes("head", 4, 2)}
for i in range(3):
    SHAPES |= {f"blocks/{i}/mix": (4,), **make_dense_shapes(f"blocks/{i}/fc", 4, 4)}
PARAMS, GRADS = (sample_like(make_abstract_tree(SHAPES), seed) for seed in (0, 1))
LOWER = "blocks/[:1]"


def make_group_labels(**stacked):
    return od.label_by_path({"blocks/[1:]": 1, "head": 2}, default=0, **stacked)


def make_label_scaling(labels, **stacked):
    """A transformation whose steps show the labels."""
    return od.scale_by_layer_mult(lambda p: jax.tree.map(lambda x: x + 1.0, labels(p)), **stacked)


def apply_model(params, x):
    blocks, x = params["blocks"], params["embed"]["embedding"][x]
    if "0" in blocks:
        layers = [blocks[str(i)] for i in range(3)]
    else:
        layers = [jax.tree.map(lambda w, i=i: w[:, i], blocks) for i in range(3)]
    for layer in layers:
        x = layer["mix"] * jnp.tanh(x @ layer["fc"]["kernel"] + layer["fc"]["bias"])
    return x @ params["head"]["kernel"] + params["head"]["bias"]


def compute_loss(params, x):
    return jnp.mean((apply_model(params, x) - 1) ** 2)


def trace_depths(**stacked):
    # A wrapper hides the frozen leaves, which the model needs.
    def depths(params):
        full = PARAMS if "0" in params["blocks"] else stack_blocks(PARAMS, AXIS)
        return od.trace_depth(apply_model, full, jnp.arange(2), **stacked)

    return depths


def make_per_layer(stacked=None):
    return od.per_layer(od.scale_by_trust_ratio(mask=od.weight_decay_mask()), stacked)


ALL_LABELS = {
    "layer_decay": 0.5,
    "depth": make_group_labels(),
    "frozen": od.select(LOWER),
    "lr_mults": {"blocks/[2:]/mix": 3.0},
}
# Each takes `stacked` or nothing. What it is given has no `stacked` of its own.
TRANSFORMATIONS = {
    "accumulate": lambda **s: od.accumulate(od.lamb(0.1, **s), 1),
    "below_depth": lambda **s: make_label_scaling(od.below_depth(-2, **s)),
    "finetune": lambda **s: od.finetune(
        0.1,
        direction=od.scale_by_trust_ratio(),
        weight_decay=0.5,
        wd_mask=od.weight_decay_mask(exclude="head"),
        **ALL_LABELS,
        **s,
    ),
    "gradual_unfreeze": lambda **s: od.gradual_unfreeze(1, **s),
    "label_by_depth": lambda **s: make_label_scaling(od.label_by_depth(**s)),
    "label_by_path": lambda **s: make_label_scaling(make_group_labels(**s)),
    "lamb": lambda **s: od.lamb(0.1, adapt_mask=od.weight_decay_mask(), **ALL_LABELS, **s),
    "lars": lambda **s: od.lars(1.0, 0.1, trust_coefficient=0.1, layer_decay=0.5, **s),
    "layerwise_decay": lambda **s: od.layerwise_decay({LOWER: 0.5, "blocks/[1:]": 0.9}, **s),
    "muon": lambda **s: od.muon(0.1, head_mult=2.0, windows=od.gradual_unfreeze(1, layers=2), **s),
    "per_layer": make_per_layer,
    "scale_by_layer_mult": lambda **s: od.scale_by_layer_mult({1: 0.5}, make_group_labels(), **s),
    "scale_by_trust_ratio": lambda **s: od.scale_by_trust_ratio(mask=od.select("blocks/[1:]"), **s),
    "select": lambda **s: make_label_scaling(od.select(LOWER, **s)),
    "trace_depth": lambda **s: make_label_scaling(trace_depths(**s)),
    "train_between": lambda **s: od.train_between({0: (1, None)}, make_group_labels(), **s),
    "weight_decay_mask": lambda **s: optax.add_decayed_weights(1.0, od.weight_decay_mask(**s)),
    "with_frozen": lambda **s: od.with_frozen(od.lamb(0.1, layer_decay=0.5), LOWER, **s),
}
WAYS_TO_DECLARE = {
    "on the function": lambda make, **s: make(**s),
    "on a wrapper": lambda make, **s: od.with_frozen(make(), "embed", **s),
    "on a compact wrapper": lambda make, **s: od.with_frozen(make(), "blocks/1", compact=True, **s),
}


def compute_two_updates(tx, params, grads):
    update = run_unfused(tx.update)
    first, state = update(grads, run_unfused(tx.init)(params), params)
    return first, update(grads, state, params)[0]


@pytest.mark.parametrize("method", WAYS_TO_DECLARE)
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_stacked_is_inherited_by_transformations_and_label_functions(name, method):
    make, declare = TRANSFORMATIONS[name], WAYS_TO_DECLARE[method]
    expected = compute_two_updates(declare(make), PARAMS, GRADS)
    scanned = compute_two_updates(
        declare(make, stacked=STACKED), stack_blocks(PARAMS, AXIS), stack_blocks(GRADS, AXIS)
    )
    assert_close(scanned, tuple(stack_blocks(updates, AXIS) for updates in expected), atol=1e-5)


def make_optimizer(**stacked):
    return od.finetune(0.1, layer_decay=0.5, weight_decay=0.1, frozen=LOWER, **stacked)


def run_describe(params, _, **s):
    report = od.describe(make_optimizer(**s), params, labels=make_group_labels())
    return sorted((r.label, r.shape, round(r.lr, 5), round(r.weight_decay, 3)) for r in report.rows)


def run_layer_rates(params, _, **s):
    tx = make_optimizer(**s)
    result = od.layer_rates(tx, tx.init(params), params, make_group_labels())
    return {label: round(float(rate), 5) for label, rate in result.items()}


def run_layer_stats(params, grads, **s):
    result = od.layer_stats(grads, params, **s)
    return {label: round(float(layer_stats["ratio"]), 4) for label, layer_stats in result.items()}


def run_skip_frozen(params, _, **s):
    cheap = od.skip_frozen(compute_loss, make_optimizer(**s))
    return round(float(optax.tree.norm(jax.jit(jax.grad(cheap))(params, jnp.arange(5)))), 4)


def run_find_rates(params, _, **s):
    batches = np.random.default_rng(0).integers(0, 5, (30, 4))
    result = od.find_rates(
        compute_loss, params, batches, run_steps=60, steps=30, frozen=od.below_depth(2), **s
    )
    return result.learning_rate, result.lr_mults


def run_migrate_state(params, grads, **s):
    old, new = make_optimizer(**s), od.finetune(0.1, frozen=od.below_depth(1), **s)
    state = od.migrate_state(jax.jit(old.update)(grads, old.init(params), params)[1], new, params)
    return round(float(optax.tree.norm(jax.jit(new.update)(grads, state, params)[0])), 4)


def run_explain_depth(params, _, **s):
    table = od.explain_depth(params, **s).split("\n\n")[0]
    return [line.split()[:2] for line in table.splitlines()[2:]]


def run_blend(params, other, **s):
    return round(float(optax.tree.norm(od.blend(other, params, 0.9, bottom=0.1, **s))), 4)


OTHERS = {
    "blend": run_blend,
    "describe": run_describe,
    "explain_depth": run_explain_depth,
    "find_rates": run_find_rates,
    "layer_rates": run_layer_rates,
    "layer_stats": run_layer_stats,
    "migrate_state": run_migrate_state,
    "skip_frozen": run_skip_frozen,
}


@pytest.mark.parametrize("name", OTHERS)
def test_stacked_is_inherited_by_other_functions(name):
    scanned = OTHERS[name](stack_blocks(PARAMS, AXIS), stack_blocks(GRADS, AXIS), stacked=STACKED)
    assert scanned == OTHERS[name](PARAMS, GRADS)


def test_stacked_tests_cover_every_layer_aware_function():
    assert set(FUNCTIONS) - {*TRANSFORMATIONS, *OTHERS} == {
        "averaged",
        "rescalable",
        "rescale",
        "round_updates",
        "upgrade_state",
    }
    without = {
        n for n in TRANSFORMATIONS if "stacked" not in inspect.signature(getattr(od, n)).parameters
    }
    assert without == {"accumulate"}


def test_stacked_empty_declaration_inherits_nothing():
    params, grads = stack_blocks(PARAMS, AXIS), stack_blocks(GRADS, AXIS)
    wrapped = od.with_frozen(od.lamb(0.1, stacked={}), False, stacked=STACKED)
    assert_close(
        compute_two_updates(wrapped, params, grads),
        compute_two_updates(od.lamb(0.1, stacked={}), params, grads),
    )


def test_stacked_counts_layers_of_entirely_frozen_stack():
    inner = optax.chain(optax.sgd(1.0), od.layerwise_decay(0.5))
    params = stack_blocks(PARAMS, AXIS)
    ones = jax.tree.map(jnp.ones_like, params)
    updates, _ = compute_two_updates(od.with_frozen(inner, "blocks", stacked=STACKED), params, ones)
    assert (flatten_paths(updates)["embed/embedding"] == -(0.5**4)).all()


def test_stacked_is_inherited_by_jitted_inner_optimizer():
    params, grads, lamb = stack_blocks(PARAMS, AXIS), stack_blocks(GRADS, AXIS), od.lamb(0.1)
    jitted = optax.GradientTransformation(lamb.init, jax.jit(lamb.update))
    for stacked in (STACKED, None):
        wrapped = compute_two_updates(od.with_frozen(jitted, False, stacked=stacked), params, grads)
        assert_close(wrapped, compute_two_updates(od.lamb(0.1, stacked=stacked), params, grads))
