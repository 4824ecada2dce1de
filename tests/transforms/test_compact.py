"""The compact layout takes the steps of the full one, with state only for what trains."""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optax_discriminative as od
from tests.catalogue import TRANSFORMATIONS
from tests.helpers import (
    assert_close,
    assert_equal,
    make_abstract_tree,
    make_small_vit,
    make_train_step,
    sample_gradients,
    sample_like,
    stack_blocks,
    train_steps,
)
from tests.models import NnxTree, train_nnx
from tests.sharding import PARAMS, STACKED, get_fsdp_spec, get_layer_spec, make_mesh, shard_tree

TABLE = sample_like({"table": jnp.ones((600, 4)), "head": jnp.ones((4, 4))})
ROWS = {"the last two": np.arange(600) < 598, "scattered": np.arange(600) % 3 > 0}


def make_row_mask(name):
    return {"table": ROWS[name][:, None], "head": False}


def make_optimizer(frozen, compact=True, stacked=STACKED, **options):
    decay = {"layer_decay": 0.5} if stacked else {}
    return od.finetune(
        0.1,
        weight_decay=0.1,
        clip_norm=1.0,
        frozen=frozen,
        stacked=stacked,
        compact=compact,
        **decay,
        **options,
    )


def get_moment(state, *path):
    mu = optax.tree_utils.tree_get(state, "mu")
    return mu[path[0]] if len(path) == 1 else mu[path[0]][path[1]][path[2]]


@pytest.mark.parametrize("name", sorted(set(TRANSFORMATIONS) - {"scale_by_trust_ratio_shared"}))
def test_compact_inner_transformations_use_original_layer_indices(name):
    """On axis 1, where a transformation that takes the layers for the leading axis goes wrong."""
    params, stacked = stack_blocks(make_small_vit(depth=4), axis=1), {"blocks": 1}
    if name == "per_layer":
        inner = od.per_layer(optax.adafactor(0.1, min_dim_size_to_factor=2), stacked)
    else:
        inner = TRANSFORMATIONS[name](stacked=stacked)
    frozen = ["blocks/1", "blocks/3/up"]
    full, compact = (
        od.with_frozen(inner, frozen, stacked=stacked, compact=c) for c in (False, True)
    )
    assert_close(train_steps(compact, params, 2)[0], train_steps(full, params, 2)[0])


def test_compact_inner_labels_and_masks_see_full_model():
    def by_layer(params):
        return jax.tree.map(
            lambda x: np.arange(1.0, len(x) + 1).reshape(-1, *[1] * (x.ndim - 1)), params
        )

    inner = optax.chain(
        optax.adamw(0.1, weight_decay=0.5, mask=od.weight_decay_mask(stacked=STACKED)),
        od.layerwise_decay(0.5, od.label_by_depth(stacked=STACKED)(PARAMS)),
        od.scale_by_layer_mult(by_layer),
        od.scale_by_trust_ratio(labels=od.label_by_depth(stacked=STACKED)),
    )
    full, compact = (
        od.with_frozen(inner, "blocks/[:2]", stacked=STACKED, compact=c) for c in (False, True)
    )
    assert_close(train_steps(compact, PARAMS)[0], train_steps(full, PARAMS)[0])


def test_compact_retraces_jitted_inner_for_another_mask():
    decay = od.layerwise_decay(0.5, od.label_by_depth(stacked=STACKED))
    jitted = optax.GradientTransformation(decay.init, jax.jit(decay.update))
    for frozen in ("blocks/[:2]", "blocks/[2:]"):
        actual, plain = (
            od.with_frozen(tx, frozen, stacked=STACKED, compact=True) for tx in (jitted, decay)
        )
        assert_close(train_steps(actual, PARAMS, 1)[0], train_steps(plain, PARAMS, 1)[0])


@pytest.mark.parametrize("name", ROWS)
def test_compact_slices_table_rows(name):
    (result, state), (expected, _) = (
        train_steps(make_optimizer(make_row_mask(name), c, None), TABLE) for c in (True, False)
    )
    assert_close(result, expected)
    assert_equal(result["table"][ROWS[name]], TABLE["table"][ROWS[name]])
    assert get_moment(state, "table").shape == ((~ROWS[name]).sum(), 4)


def test_compact_slices_only_masks_that_vary_along_one_axis():
    along_one = np.broadcast_to(np.arange(4) < 3, (600, 4))
    state = make_optimizer({"table": along_one, "head": np.eye(4, dtype=bool)}, stacked=None).init(
        TABLE
    )
    assert (get_moment(state, "table").shape, get_moment(state, "head").shape) == ((600, 1), (4, 4))
    states = [make_optimizer("head", compact).init(PARAMS) for compact in (False, True)]
    assert jax.tree.structure(states[0]) == jax.tree.structure(states[1])


def test_compact_state_of_abstract_parameters_has_8_of_32_layers():
    params = {"layers": jax.ShapeDtypeStruct((32, 4096, 49152), jnp.bfloat16)}
    tx = od.finetune(
        0.1,
        frozen="layers/[:24]",
        stacked={"layers": 0},
        compact=True,
        accumulate=4,
    )
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(jax.eval_shape(tx.init, params)))
    assert size == pytest.approx(8 * 4096 * 49152 * (4 + 4 + 4 + 2), rel=1e-6)


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda lr: od.lars(lr, 0.1),
        lambda lr: od.lamb(lr, weight_decay=0.1),
        lambda lr: od.scale_by_trust_ratio(),
        lambda lr: od.scale_by_trust_ratio(labels="all"),
        lambda lr: optax.chain(optax.add_decayed_weights(0.1), od.scale_by_trust_ratio()),
    ],
)
def test_compact_trust_ratio_uses_only_trainable_rows(make, compact):
    tx = od.with_frozen(make(0.1), make_row_mask("the last two"), compact=compact)

    def short(tree):
        return tree | {"table": tree["table"][598:]}

    grads = sample_gradients(TABLE, 2)
    assert_close(
        short(train_steps(tx, TABLE, grads)[0]),
        train_steps(make(0.1), short(TABLE), map(short, grads))[0],
    )


@pytest.mark.parametrize("layouts", [(True, True, True), (False, True, False), (True, False, True)])
@pytest.mark.parametrize(
    ("params", "stacked", "masks"),
    [
        (PARAMS, STACKED, ["blocks/[:2]", ["blocks/0", "blocks/3", "head"], "blocks/1"]),
        (
            TABLE,
            None,
            [make_row_mask("scattered"), make_row_mask("the last two"), make_row_mask("scattered")],
        ),
    ],
    ids=["layers", "rows"],
)
def test_compact_migration_preserves_moments_of_each_slice(params, stacked, masks, layouts):
    """An element follows an Adam that starts whenever it begins to train."""
    grads, expected = sample_gradients(params, 9), jax.tree.map(np.array, params)
    mu, nu, age = (jax.tree.map(np.zeros_like, expected) for _ in range(3))
    state = None
    for stage, (frozen, compact) in enumerate(zip(masks, layouts, strict=True)):
        tx = od.finetune(0.1, b2=0.9, frozen=frozen, stacked=stacked, compact=compact)
        stage_grads = grads[3 * stage : 3 * stage + 3]
        params, state = train_steps(
            tx, params, stage_grads, state and od.migrate_state(state, tx, params)
        )
        mask = od.select(frozen, stacked=stacked)(params) if stacked else frozen
        for g in stage_grads:
            for w, m, v, n, x, is_frozen in zip(
                *map(jax.tree.leaves, (expected, mu, nu, age, g, mask)), strict=True
            ):
                m[:], v[:], n[:] = np.where(
                    is_frozen, 0, [0.9 * m + 0.1 * x, 0.9 * v + 0.1 * x**2, n + 1]
                )
                w -= 0.1 * m / (np.sqrt(v * (1 - 0.9 ** np.maximum(n, 1))) + 1e-12)
    assert_close(params, expected, atol=1e-4)


def test_compact_migration_reslices_state_of_another_shape():
    inner = od.per_layer(optax.adafactor(0.1, min_dim_size_to_factor=2), STACKED)

    def run(compact):
        old, new = (
            od.with_frozen(inner, f, stacked=STACKED, compact=compact)
            for f in ("blocks/0", "blocks/[:2]")
        )
        params, state = train_steps(old, PARAMS)
        return train_steps(new, params, 2, od.migrate_state(state, new, params))[0]

    assert_close(run(True), run(False))


@pytest.mark.parametrize(
    ("params", "stacked", "frozen", "others"),
    [
        (PARAMS, STACKED, "blocks/[:2]", ["blocks/[2:]", "blocks/[:2]/up", False]),
        (
            TABLE,
            None,
            make_row_mask("scattered"),
            [{"table": np.arange(600)[:, None] % 3 < 2, "head": False}],
        ),
    ],
)
def test_compact_checkpoint_loads_only_under_same_mask(params, stacked, frozen, others, tmp_path):
    tx = make_optimizer(frozen, stacked=stacked)
    state = train_steps(tx, params)[1]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        loaders = [
            lambda like: checkpointer.restore(tmp_path / "state", like),
            lambda like: flax.serialization.from_bytes(like, flax.serialization.to_bytes(state)),
        ]
        for load in loaders:
            assert_equal(load(tx.init(params)), state)
        for other in (make_optimizer(mask, stacked=stacked) for mask in others):
            for load in loaders:
                with pytest.raises(ValueError, match=r"match|keys|field"):
                    load(other.init(params))
            with pytest.raises(ValueError, match=r"od\.migrate_state"):
                other.update(params, state, params)


EIGHT_LAYERS = {"blocks/up/kernel": (8, 4, 4), "blocks/up/bias": (8, 4), "head/kernel": (4, 4)}


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("spec_of", "kept"), [(get_fsdp_spec, 3), (get_layer_spec, 4), (get_layer_spec, 3)]
)
def test_compact_state_is_sharded_like_parameter_if_divisible(axis_type, spec_of, kept):
    full, mesh = sample_like(make_abstract_tree(EIGHT_LAYERS)), make_mesh(axis_type)
    old, new = make_optimizer(f"blocks/[:{8 - kept}]"), make_optimizer(f"blocks/[{kept}:]")

    def run(params, grads):
        first = old.init(params)
        params, state = train_steps(old, params, grads, first)
        migrated = od.migrate_state(state, new, params)
        return train_steps(new, params, grads, migrated)[0], [first, state, migrated]

    with jax.set_mesh(mesh):
        params, grads = shard_tree((full, sample_gradients(full, 2)), mesh, spec_of)
        result, states = run(params, grads)
    assert_close(result, run(full, sample_gradients(full, 2))[0])
    spec = (
        P()
        if (spec_of, kept) == (get_layer_spec, 3)
        else params["blocks"]["up"]["kernel"].sharding.spec
    )
    for state in states:
        assert get_moment(state, "blocks", "up", "kernel").sharding.is_equivalent_to(
            jax.NamedSharding(mesh, spec), 3
        )


def test_compact_migrates_in_nnx_optimizer():
    old, new, grads = (
        make_optimizer("blocks/[:2]"),
        make_optimizer("blocks/[:1]"),
        sample_gradients(PARAMS, 2),
    )
    model = NnxTree(PARAMS)
    first, second = (nnx.Optimizer(model, tx, wrt=nnx.Param) for tx in (old, new))
    train_nnx(model, first, grads)
    second.opt_state = od.migrate_state(first.opt_state, new, nnx.state(model, nnx.Param))
    train_nnx(model, second, grads)
    params, state = train_steps(old, PARAMS, grads)
    expected, _ = train_steps(new, params, grads, od.migrate_state(state, new, params))
    assert_close(nnx.to_pure_dict(nnx.state(model)), expected)


def test_compact_equals_full_layout_for_describe_and_rescale():
    def rates(tx):
        state = od.rescale(
            jax.jit(make_train_step(tx))(PARAMS, tx.init(PARAMS), PARAMS)[1], lr_scale=0.5
        )
        return [(r.lr, r.weight_decay, r.frozen) for r in od.describe(tx, PARAMS, state=state).rows]

    np.testing.assert_allclose(
        rates(make_optimizer("blocks/[:2]")), rates(make_optimizer("blocks/[:2]", False)), rtol=1e-5
    )
