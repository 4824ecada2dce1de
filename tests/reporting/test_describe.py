import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training import train_state

import optax_discriminative as od
from tests.helpers import (
    fill_like,
    make_abstract_tree,
    make_small_vit,
    make_vit_shapes,
    stack_blocks,
    train_steps,
)

PARAMS, STACKED = make_small_vit(2), {"blocks": 0}
WARMUP = optax.linear_schedule(0.0, 0.1, 10)
SLOW = od.scale_by_layer_mult({"blocks": 0.1})
MASK = od.weight_decay_mask()


def describe_rows(tx, params=PARAMS, **options):
    return {(row.path, row.layer): row for row in od.describe(tx, params, **options).rows}


def list_finding_codes(tx, params=PARAMS, **options):
    return [warning.code for warning in od.describe(tx, params, **options).warnings]


@pytest.mark.parametrize("direction", [None, optax.trace(0.9)], ids=["adam", "momentum"])
def test_describe_matches_reference_on_abstract_parameters(direction):
    options = {"layer_decay": 0.5, "weight_decay": 0.05, "frozen": "cls_token", "clip_norm": 1.0}
    tx = od.finetune(0.1, direction=direction, **options)
    for (path, _), row in describe_rows(tx, make_abstract_tree(make_vit_shapes(2))).items():
        depth = {"blocks/0": 1, "blocks/1": 2}.get(path[:8], 3 * path.startswith(("head", "norm")))
        mult = 0.5 ** (3 - depth) * (path != "cls_token")
        assert (row.label, row.shape, row.frozen) == (depth, make_vit_shapes(2)[path], mult == 0)
        expected = (0.1 * mult, mult, 0.05 * path.endswith("kernel"))
        assert (row.lr, row.lr_mult, row.weight_decay) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("axis", [0, 1])
def test_describe_has_row_for_each_slice(axis):
    tx = od.finetune(0.1, layer_decay=0.5, frozen="blocks/[:1]", stacked={"blocks": axis})
    result = describe_rows(tx, stack_blocks(make_small_vit(3), axis))
    slices = [result["blocks/up/kernel", layer] for layer in range(3)]
    assert [(r.label, r.shape, r.frozen) for r in slices] == [
        (i, (8, 16), i == 1) for i in (1, 2, 3)
    ]
    assert [r.lr_mult for r in slices] == pytest.approx([0, 0.25, 0.5])


def test_describe_measures_optax_chains():
    groups = {True: optax.sgd(0.5), False: optax.adamw(0.01, weight_decay=0.3)}
    result = describe_rows(optax.partition(groups, od.select("head")))
    head, stem = result["head/kernel", None], result["pos_embed", None]
    expected = [0.5, 0, 0.01, 0.3]
    assert [head.lr, head.weight_decay, stem.lr, stem.weight_decay] == pytest.approx(
        expected, rel=1e-4
    )


def test_describe_weight_decay_is_none_if_not_separable():
    assert describe_rows(od.lamb(0.1, weight_decay=0.1))["head/kernel", None].weight_decay is None


def test_describe_runs_until_nonzero_update_or_step():
    tx = optax.MultiSteps(od.finetune(WARMUP), 3)
    first, later = od.describe(tx, PARAMS), od.describe(tx, PARAMS, step=18)
    assert (first.step, later.step) == (6, 18)
    assert [first.rows[0].lr, later.rows[0].lr] == pytest.approx([0.01, 0.05], rel=1e-4)


def test_describe_reads_step_and_overrides_without_consuming_state():
    tx = od.finetune(WARMUP, weight_decay=0.1)
    state = od.rescale(train_steps(tx, PARAMS, 4)[1], lr_scale=0.5, weight_decay=0.3)
    row = describe_rows(tx, state=state)["head/kernel", None]
    assert (row.lr, row.weight_decay) == pytest.approx((0.02, 0.3), rel=1e-4)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(state))
    with pytest.raises(ValueError, match="migrate_state"):
        od.describe(optax.adam(0.1), PARAMS, state=state)


def test_describe_accepts_labels_and_extra_args():
    tx = optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau())
    result = describe_rows(
        tx, labels=od.label_by_path({"head": "new"}, default="old"), extra_args={"value": 1.0}
    )
    assert [result[path, None].label for path in ("head/bias", "pos_embed")] == ["new", "old"]


@pytest.mark.parametrize(
    ("tx", "code"),
    [
        (optax.chain(SLOW, optax.adam(0.1)), "no-effect"),
        (optax.chain(SLOW, optax.lion(WARMUP)), "no-effect"),
        (optax.chain(od.layerwise_decay(0.5), optax.lamb(0.1)), "no-effect"),
        (optax.chain(od.layerwise_decay(0.5), od.lars(0.1)), "no-effect"),
        (
            optax.chain(optax.masked(optax.set_to_zero(), od.select("blocks")), optax.adamw(0.1)),
            "frozen-decays",
        ),
        (optax.masked(optax.adam(0.1), od.select("head")), "ascent"),
        (optax.chain(optax.adam(0.1), optax.add_decayed_weights(0.1)), "weights-grow"),
        (
            optax.chain(optax.masked(optax.scale(0.1), od.select("blocks")), optax.adam(0.1)),
            "no-effect",
        ),
        (od.finetune(0.1, frozen="**"), "all-frozen"),
    ],
)
def test_describe_reports_chain_mistakes(tx, code):
    assert list_finding_codes(tx) == [code]


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(
            optax.adamw(WARMUP, mask=MASK), od.layerwise_decay(0.01), SLOW, od.rescalable()
        ),
        optax.chain(SLOW, optax.sgd(0.1, 0.9)),
        optax.chain(optax.scale(1 / 1024), optax.adam(0.1)),
        optax.partition({True: optax.sgd(0.1), False: optax.adam(0.1)}, od.select("head")),
        optax.chain(SLOW, optax.clip_by_global_norm(1.0), optax.sgd(0.1)),
        optax.chain(optax.scale_by_adam(), SLOW, optax.add_decayed_weights(0.1), optax.scale(-0.1)),
        optax.chain(od.with_frozen(optax.adamw(0.1), "blocks"), SLOW),
        optax.chain(optax.adamw(0.1), od.gradual_unfreeze(10, warmup_steps=5)),
        optax.chain(od.lars(0.1, 0.1), SLOW),
        optax.chain(optax.adafactor(0.1), SLOW),
        optax.inject_hyperparams(od.finetune)(WARMUP, layer_decay=0.5, weight_decay=0.1),
        od.finetune(0.1, lr_mults={"blocks": 0.0}, weight_decay=0.1),
    ],
)
def test_describe_has_no_findings_for_correct_chain(tx):
    assert list_finding_codes(tx) == []


def test_describe_reports_bfloat16_underflow():
    tx = od.finetune(1e-3, layer_decay=0.75, rounding="nearest")
    float32_params = fill_like(make_small_vit(12), 0.02)
    params = jax.tree.map(lambda x: x.astype(jnp.bfloat16), float32_params)
    (warning,) = od.describe(tx, params).warnings
    assert warning.code == "bf16-underflow"
    assert "float32" in warning.message
    trained = train_steps(tx, params, [fill_like(params)])[0]
    stuck = [
        path for path, x in jax.tree.leaves_with_path(trained) if (x == jnp.bfloat16(0.02)).all()
    ]
    assert set(warning.paths) == {"/".join(key.key for key in path) for path in stuck}
    assert "pos_embed" in warning.paths


def test_describe_reports_no_underflow_for_float32_abstract_parameters_or_warm_up():
    half = jax.tree.map(lambda x: x.astype(jnp.bfloat16), fill_like(PARAMS, 0.02))
    assert list_finding_codes(od.finetune(1e-6), fill_like(PARAMS, 0.02)) == []
    assert list_finding_codes(od.finetune(1e-6), jax.eval_shape(lambda: half)) == []
    assert list_finding_codes(od.finetune(optax.linear_schedule(0.0, 1e-3, 1000)), half) == []


def test_describe_raises_for_step_over_budget():
    with pytest.raises(ValueError, match="budget"):
        od.describe(optax.sgd(0.1), PARAMS, step=10**7)


def test_describe_reports_nan_only_for_muon_matrices():
    tx = od.with_frozen(optax.chain(optax.contrib.muon(0.1), SLOW), "blocks/0")
    report = od.describe(tx, PARAMS)
    (warning,) = report.warnings
    matrices = {r.path for r in report.rows if len(r.shape) == 2 and not r.frozen}
    assert (warning.code, set(warning.paths)) == ("not-measurable", matrices)
    assert {r.path[:8] for r in report.rows if r.frozen} == {"blocks/0"}


def test_describe_handles_70_billion_parameters():
    params = make_abstract_tree({"embed": (128256, 8192), "layers/up/kernel": (80, 8192, 100_000)})
    rows_to_keep = np.arange(128256)[:, None] % 1000 > 0
    for compact in (False, True):
        frozen = {"embed": rows_to_keep, "layers": np.arange(80)[:, None, None] % 2 == 0}
        options = {"frozen": frozen, "stacked": {"layers": 0}, "compact": compact}
        tx = od.finetune(1.0, layer_decay=0.9, weight_decay=0.1, clip_norm=1.0, **options)
        embed, *layers = od.describe(tx, params).rows
        assert (embed.frozen, embed.frozen_size) == (False, (128256 - 129) * 8192)
        expected = [0.9 ** (79 - i) * (i % 2) for i in range(80)]
        assert [row.lr for row in layers] == pytest.approx(expected, rel=1e-4)
        assert [row.frozen for row in layers] == [True, False] * 40


def _strip_extra_args(tx):
    return optax.GradientTransformation(tx.init, lambda g, s, p=None: tx.update(g, s, p))


def _make_wrapper(control):
    def wrap(tx):
        return optax.GradientTransformation(tx.init, control(lambda *args: tx.update(*args)))

    return wrap


def _run_in_scan(update):
    def once(g, s, p):
        s, updates = jax.lax.scan(lambda s, _: update(g, s, p)[::-1], s, length=1)
        return jax.tree.map(lambda u: u[0], updates), s

    return once


def _run_in_while(update):
    def once(g, s, p):
        return jax.lax.while_loop(
            lambda c: c[0], lambda c: (False, *update(*c[1:], p)), (True, g, s)
        )[1:]

    return once


def _wrap_with_list(tx):
    def update(g, leaves, p):
        structure = jax.tree.structure(jax.eval_shape(tx.init, p))
        updates, state = tx.update(g, jax.tree.unflatten(structure, leaves), p)
        return updates, jax.tree.leaves(state)

    return optax.GradientTransformation(lambda p: jax.tree.leaves(tx.init(p)), update)


@pytest.mark.parametrize(
    "wrap",
    [
        _strip_extra_args,
        _wrap_with_list,
        *map(_make_wrapper, (jax.jit, jax.checkpoint, _run_in_scan, _run_in_while)),
    ],
)
def test_describe_detects_stacks_clipping_and_no_effect_inside_wrappers(wrap):
    params = stack_blocks(make_small_vit(2))
    tx = od.finetune(0.1, direction=optax.identity(), clip_norm=1.0, stacked=STACKED)
    result = describe_rows(wrap(tx), params)
    assert [result["blocks/up/kernel", i].lr for i in range(2)] == pytest.approx([0.1, 0.1])
    assert list_finding_codes(wrap(optax.chain(SLOW, optax.adam(0.1))), params) == ["no-effect"]


@pytest.mark.parametrize(
    "tx",
    [
        optax.contrib.prodigy(),
        optax.contrib.schedule_free_sgd(0.1),
        _wrap_with_list(optax.adam(WARMUP)),
    ],
)
def test_describe_reports_nan_if_rate_depends_on_moments(tx):
    assert set(list_finding_codes(tx, state=train_steps(tx, PARAMS, 3)[1])) == {"not-measurable"}


@pytest.mark.parametrize(
    ("tx", "frozen"),
    [
        (od.finetune(0.1, lr_mults={"blocks": WARMUP}), False),
        (optax.chain(optax.sgd(0.1), od.train_between({"blocks": (10**6, 10**6 + 1)})), False),
        (od.finetune(0.1, lr_mults={"blocks": 0.0}, weight_decay=0.1), True),
        (
            optax.chain(
                optax.masked(optax.set_to_zero(), od.select("blocks")),
                optax.clip(1.0),
                optax.adam(0.1),
            ),
            True,
        ),
        (optax.apply_if_finite(optax.MultiSteps(od.finetune(0.1, frozen="blocks"), 2), 1), True),
    ],
)
def test_describe_reports_frozen_only_if_never_updated(tx, frozen):
    row = describe_rows(tx)["blocks/0/up/kernel", None]
    assert (row.lr, row.frozen, row.frozen_size) == (0, frozen, 128 * frozen)


@pytest.mark.parametrize("start", [3, 700])
def test_describe_finds_late_first_update(start):
    tx = optax.chain(optax.sgd(0.1), od.train_between({"**": (start, None)}))
    assert od.describe(tx, PARAMS).step == start + 1


def test_describe_completes_pending_accumulation():
    for tx in (optax.MultiSteps(od.finetune(WARMUP), 4), od.finetune(WARMUP, accumulate=4)):
        report = od.describe(tx, PARAMS, step=10)
        assert (report.step, report.rows[0].lr) == (12, pytest.approx(0.02, rel=1e-4))


def test_describe_sums_weight_decay_over_micro_batches():
    gather = optax.MultiSteps(optax.identity(), 4).gradient_transformation()
    row = describe_rows(optax.chain(gather, optax.add_decayed_weights(0.1), optax.scale(-0.5)))[
        "head/bias", None
    ]
    assert (row.lr, row.weight_decay) == pytest.approx((0.5, 0.4))


def test_describe_ignores_gradient_clipping_but_not_update_clipping():
    clip, params = optax.clip_by_global_norm(1.0), {"w": jnp.ones(100)}
    row = describe_rows(optax.chain(clip, optax.add_decayed_weights(0.01), optax.sgd(0.5)), params)[
        "w", None
    ]
    assert (row.lr, row.weight_decay) == pytest.approx((0.5, 0.01))
    assert np.isnan(describe_rows(optax.chain(optax.adam(0.5), clip), params)["w", None].lr)


def test_describe_has_row_for_each_slice_of_custom_factor():
    scale = optax.stateless_with_tree_map(lambda g, _: -g * np.float32([[1], [2], [2]]))
    assert [r.lr for r in od.describe(scale, {"w": jnp.ones((3, 5))}).rows] == [1, 2, 2]


def test_describe_reports_rounding_that_is_not_last():
    half = jax.eval_shape(lambda: jax.tree.map(lambda x: x.astype(jnp.bfloat16), PARAMS))
    assert list_finding_codes(optax.chain(od.finetune(0.1), SLOW), half) == ["rounding-undone"]
    assert list_finding_codes(od.finetune(0.1, accumulate=2, layer_decay=0.5), half) == []


@pytest.mark.parametrize("wrap", [_strip_extra_args, _wrap_with_list])
def test_describe_and_layer_rates_use_optimizer_depths(wrap):
    depth = od.label_by_path({"head": 7, "blocks": 3}, default=0)
    tx = wrap(od.finetune(0.1, direction=optax.identity(), layer_decay=0.5, depth=depth))
    expected = pytest.approx({0: 0.1 / 2**7, 3: 0.1 / 2**4, 7: 0.1})
    assert {row.label: row.lr for row in od.describe(tx, PARAMS).rows} == expected
    assert jax.tree.map(float, od.layer_rates(tx, tx.init(PARAMS), PARAMS)) == expected


@pytest.mark.parametrize("tx", [od.finetune(WARMUP), optax.adam(WARMUP)])
def test_describe_reports_next_update_of_train_state(tx):
    state = train_state.TrainState.create(apply_fn=None, params=PARAMS, tx=tx)
    for _ in range(4):
        state = state.apply_gradients(grads=fill_like(PARAMS))
    report = od.describe(state)
    assert (report.step, report.rows[0].lr) == (5, pytest.approx(0.04, 1e-4))
    assert "at update 5." in str(report)


def test_describe_groups_by_stack_if_depths_are_ambiguous():
    def tower(layers):
        return {"layers": {name: jnp.ones((layers, 4, 4)) for name in ("up", "down")}}

    params = {"model": {"alpha": tower(3), "beta": tower(5), "gamma": {"kernel": jnp.ones((4, 4))}}}
    text = str(od.describe(od.finetune(0.1, stacked={"layers": 0}), params))
    assert re.findall(r"model/\S+(?: \[\S+)?", text) == [
        "model/alpha/layers [0..2]",
        "model/beta/layers [0..4]",
        "model/gamma/kernel",
    ]
    assert "depth column is empty" in text and "od.explain_depth" in text


def test_describe_raises_for_pmap_replicas():
    copies = jax.tree.map(lambda x: jnp.stack([x] * 4), PARAMS)
    with pytest.raises(ValueError, match="4 copies, as for pmap"):
        od.describe(od.finetune(0.1), copies)


def test_describe_reports_no_wrong_rate_for_size_dependent_mask():
    tx = optax.adamw(0.1, weight_decay=0.5, mask=lambda p: jax.tree.map(lambda x: x.size > 99, p))
    result = describe_rows(tx, {"large": jnp.ones((10, 10)), "small": jnp.ones((4, 4))})
    assert np.isnan(result["large", None].lr)
    assert (result["small", None].lr, result["small", None].weight_decay) == pytest.approx(
        (0.1, 0), 1e-4
    )
