import jax
import jax.numpy as jnp
import optax
import pytest

import optax_discriminative as od
from tests.helpers import make_abstract_tree, make_dense_shapes, sample_like
from tests.sharding import STACKED, get_fsdp_spec, make_mesh, shard_tree

SHAPES = {
    "patch_embed/kernel": (12, 8),
    "blocks/up/kernel": (4, 8, 32),
    **make_dense_shapes("head", 8, 4),
}
PARAMS = sample_like(make_abstract_tree(SHAPES))
HALF = jax.tree.map(lambda x: x.astype(jnp.bfloat16), PARAMS)
FROZEN = {"frozen": ["patch_embed", "blocks/[:3]"], "stacked": STACKED}


def count_state_bytes(tx, params=HALF):
    return sum(x.nbytes for x in jax.tree.leaves(tx.init(params)))


@pytest.mark.parametrize(
    "options", [{"compact": False}, {"rounding": "nearest"}, {"accumulate": 2}]
)
def test_describe_state_bytes_match_real_state(options):
    tx, params = od.finetune(0.1, **FROZEN, **options), shard_tree(HALF, make_mesh(), get_fsdp_spec)
    on_one = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(tx.init(params)))
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), params
    )
    for kwargs in ({"params": shapes}, {"params": params, "state": tx.init(params)}):
        report = od.describe(tx, **kwargs)
        assert (report.state_bytes, report.state_bytes_per_device) == (
            count_state_bytes(tx),
            on_one,
        )
    assert "per device" in str(report)
    assert od.describe(tx, jax.eval_shape(lambda: HALF)).state_bytes_per_device is None


FROZEN_BLOCKS = {"frozen": "blocks"}


@pytest.mark.parametrize(
    ("before", "hint", "after"),
    [
        (od.finetune(0.1, **FROZEN, compact=False), "compact=True", od.finetune(0.1, **FROZEN)),
        (
            optax.MultiSteps(od.finetune(0.1, **FROZEN_BLOCKS), 2),
            "accumulate=",
            od.finetune(0.1, **FROZEN_BLOCKS, accumulate=2),
        ),
        (
            optax.MultiSteps(od.finetune(0.1, **FROZEN, compact=False), 2),
            "accumulate= in place of optax.MultiSteps and compact=True",
            od.finetune(0.1, **FROZEN, accumulate=2, compact=True),
        ),
        (
            od.finetune(0.1, lr_mults={"blocks": 0.0}),
            "with_frozen",
            od.finetune(0.1, **FROZEN_BLOCKS),
        ),
        (
            optax.chain(od.finetune(0.1, **FROZEN_BLOCKS, rounding="nearest"), od.round_updates()),
            "built-in rounding",
            od.finetune(0.1, **FROZEN_BLOCKS),
        ),
    ],
)
def test_describe_hint_matches_real_saving(before, hint, after):
    params = jax.eval_shape(lambda: HALF if hint == "built-in rounding" else PARAMS)
    old, new = od.describe(before, params), od.describe(after, params)
    line = str(old).partition("Hint: ")[2]
    assert hint in line
    said = float(line.split()[-2]) * 1000
    assert said == pytest.approx(old.state_bytes - new.state_bytes, abs=120)
    assert "Hint" not in str(new)
