import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import optax_discriminative as od
from tests.helpers import assert_close, make_vit, stack_blocks
from tests.sharding import get_mixed_spec, make_mesh, make_specs

PARAMS, UPDATES = make_vit(2), make_vit(2, seed=1)


def compute_reference_stats():
    def norms(t):
        layers = [
            [t["cls_token"], t["pos_embed"], t["patch_embed"]],
            *t["blocks"].values(),
            [t["norm"], t["head"]],
        ]
        return [
            np.linalg.norm(np.concatenate([np.ravel(x) for x in jax.tree.leaves(g)]))
            for g in layers
        ]

    pairs = enumerate(zip(norms(UPDATES), norms(PARAMS), strict=True))
    return {depth: {"update_norm": u, "param_norm": w, "ratio": u / w} for depth, (u, w) in pairs}


def test_layer_stats_computes_norms_by_depth_under_jit():
    assert_close(jax.jit(od.layer_stats)(UPDATES, PARAMS), compute_reference_stats())


def test_layer_stats_of_scanned_model_under_shard_map():
    stats = functools.partial(od.layer_stats, labels=od.label_by_depth(stacked={"blocks": 0}))
    specs = make_specs(stack_blocks(PARAMS), get_mixed_spec)
    mapped = jax.shard_map(stats, mesh=make_mesh(), in_specs=(specs, specs), out_specs=P())
    assert_close(
        jax.jit(mapped)(stack_blocks(UPDATES), stack_blocks(PARAMS)), compute_reference_stats()
    )


def test_layer_stats_handles_float16_and_zero_weights():
    stats = od.layer_stats(jnp.full(4, 300, jnp.float16), jnp.zeros(4, jnp.float16), "all")
    assert_close(stats, {"all": {"update_norm": 600, "param_norm": 0, "ratio": 0}})


def test_layer_stats_computes_drift_if_initial_omits_head():
    params = {"body": {"a": jnp.array([3.0, 0.0]), "b": jnp.array([5.0])}, "head": jnp.ones(2)}
    initial = {
        "body/a": jnp.array([3.0, 0.0], jnp.bfloat16),
        "body/b": jnp.array([4.0]),
        "old": 1.0,
    }
    labels = {"body": "body", "head": "head"}
    stats = jax.jit(lambda p, w0: od.layer_stats(p, p, labels, initial=w0))(params, initial)
    assert_close({k: x["drift"] for k, x in stats.items()}, {"body": 0.2, "head": 0})
    for wrong, cause in [({"params": initial}, "same root"), ({"head": jnp.ones(3)}, "shape")]:
        with pytest.raises(ValueError, match=cause):
            od.layer_stats(params, params, labels, initial=wrong)


def test_layer_stats_computes_drift_of_each_slice():
    initial = {"blocks": {"kernel": jnp.ones((2, 3, 3))}}
    params = {"blocks": {"kernel": initial["blocks"]["kernel"] * jnp.array([[[1.5]], [[3.0]]])}}
    stats = od.layer_stats(
        params, params, od.label_by_depth(stacked={"blocks": 0}), initial=initial
    )
    assert_close([stats[depth]["drift"] for depth in (1, 2)], [0.5, 2.0])
