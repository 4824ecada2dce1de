"""Every transformation, set up for `helpers.small_vit`. A new one goes here, to get every test.

Each entry takes a number, which `inject_hyperparams` can replace, and optionally `stacked` and
`axis_name`.
"""

import functools

import jax
import jax.numpy as jnp
import optax

import optax_discriminative as od


def _make_decaying_schedule(x):
    return lambda count: x / (1 + count.astype("float32"))


def _make_depth_labels(stacked):
    return od.label_by_depth(stacked=stacked)


def _make_lars_factory(**options):
    return lambda x=0.5, **kw: od.lars(
        _make_decaying_schedule(x), 0.1, trust_coefficient=0.1, **options, **kw
    )


def _halve_learning_rate(tx):
    """`rescalable` does nothing until a scale is set."""
    return optax.GradientTransformationExtraArgs(
        lambda params: od.rescale(tx.init(params), lr_scale=0.5), tx.update
    )


def _wrap_in_bfloat16(tx):
    """Rounding does nothing to float32 weights, so it is shown their bfloat16 neighbours."""

    def cast_to_bfloat16(w):
        if getattr(w, "dtype", None) != jnp.float32:
            return w
        if isinstance(w, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(w.shape, jnp.bfloat16)
        return w[...].astype(jnp.bfloat16)

    def update(updates, state, params, **extra_args):
        return tx.update(updates, state, jax.tree.map(cast_to_bfloat16, params), **extra_args)

    return optax.GradientTransformationExtraArgs(
        lambda params: tx.init(jax.tree.map(cast_to_bfloat16, params)), update
    )


def _add_batch_weights(tx):
    return optax.GradientTransformationExtraArgs(
        tx.init, functools.partial(tx.update, batch_weight=3.0)
    )


def _make_stage_kwargs(x):
    """The keywords that `lars` and `lamb` share with `finetune`."""
    frozen = ["patch_embed", "blocks/[:1]"]
    return {"layer_decay": x, "lr_mults": {"head": 2.0}, "frozen": frozen, "clip_norm": 1.0}


TRANSFORMATIONS = {
    "scale_by_layer_mult": lambda x=0.5, stacked=None, axis_name=None: od.scale_by_layer_mult(
        {"blocks": x, "blocks/[:1]": 0.25, "head": _make_decaying_schedule(2.0)}, stacked=stacked
    ),
    "layerwise_decay": lambda x=0.5, stacked=None, axis_name=None: od.layerwise_decay(
        x, _make_depth_labels(stacked), min_scale=0.1
    ),
    "layerwise_decay_scheduled": lambda x=0.5, stacked=None, axis_name=None: od.layerwise_decay(
        _make_decaying_schedule(x), _make_depth_labels(stacked)
    ),
    "scale_by_trust_ratio": lambda x=0.5, **kw: od.scale_by_trust_ratio(
        0.0, x, 1e-3, weight_decay=0.1, mask=od.select(exclude="bias"), **kw
    ),
    "scale_by_trust_ratio_shared": lambda x=0.5, stacked=None, **kw: od.scale_by_trust_ratio(
        trust_coefficient=x, labels=_make_depth_labels(stacked), stacked=stacked, **kw
    ),
    "with_frozen": lambda x=0.5, stacked=None, axis_name=None: od.with_frozen(
        optax.sgd(x, momentum=0.5), ["patch_embed", "blocks/[:1]"], stacked=stacked
    ),
    "train_between": lambda x=0.5, stacked=None, axis_name=None: od.train_between(
        {"blocks/[:1]": (2 * x, None), "head": (None, 2)}, warmup_steps=2, stacked=stacked
    ),
    "gradual_unfreeze": lambda x=0.5, stacked=None, axis_name=None: od.gradual_unfreeze(
        2 * x, _make_depth_labels(stacked), warmup_steps=2
    ),
    "per_layer": lambda x=0.5, stacked=None, axis_name=None: od.per_layer(
        optax.sgd(_make_decaying_schedule(x), momentum=0.5), stacked or {"head/kernel": 0}
    ),
    "rescalable": lambda x=0.5, stacked=None, axis_name=None: _halve_learning_rate(od.rescalable()),
    "finetune": lambda x=0.5, stacked=None, axis_name=None: od.finetune(
        _make_decaying_schedule(0.1),
        layer_decay=x,
        lr_mults={"head": 2.0},
        weight_decay=0.1,
        frozen=["patch_embed", "blocks/[:1]"],
        clip_norm=1.0,
        stacked=stacked,
        compact=False,
    ),
    "finetune_large": lambda x=0.5, stacked=None, axis_name=None: od.finetune(
        _make_decaying_schedule(0.1),
        layer_decay=x,
        b2=0.95,
        weight_decay=0.1,
        decay_to="initial",
        frozen=["patch_embed", "blocks/[:1]"],
        clip_norm=1.0,
        stacked=stacked,
        accumulate=2,
    ),
    "finetune_timed_and_averaged": lambda x=0.5, stacked=None, axis_name=None: od.finetune(
        0.1,
        head_mult=_make_decaying_schedule(4 * x),
        windows=od.gradual_unfreeze(1, layers=2, warmup_steps=2),
        ema=x / 2,
        frozen=["patch_embed", "blocks/[:1]"],
        stacked=stacked,
        compact=False,
    ),
    "muon": lambda x=0.5, stacked=None, axis_name=None: od.muon(
        _make_decaying_schedule(0.1),
        momentum=x / 2,
        weight_decay=0.1,
        stacked=stacked,
        **_make_stage_kwargs(x) | {"clip_norm": None},
        compact=False,
    ),
    "accumulate": lambda x=0.5, **_: od.accumulate(
        od.lars(_make_decaying_schedule(x), adapt_mask=False), 2
    ),
    "finetune_weighted": lambda x=0.5, stacked=None, axis_name=None: _add_batch_weights(
        od.finetune(x, clip_norm=1.0, stacked=stacked, weigh_batches=True, record=True)
    ),
    "round_updates": lambda x=0.5, **_: _wrap_in_bfloat16(od.round_updates()),
    "round_updates_stochastic": lambda x=0.5, **_: _wrap_in_bfloat16(
        od.round_updates("stochastic")
    ),
    "lars": _make_lars_factory(),
    "lars_mae": _make_lars_factory(variant="mae", nesterov=True, clip=True),
    "lamb": lambda x=0.5, **kw: od.lamb(_make_decaying_schedule(x), weight_decay=0.1, **kw),
    "lamb_with_stages": lambda x=0.5, **kw: od.lamb(
        0.1, weight_decay=0.1, compact=False, **_make_stage_kwargs(x), **kw
    ),
}
# These land each weight on a bfloat16 value, so their results are no smooth function of the input.
ROUNDING = [name for name in TRANSFORMATIONS if name.startswith("round_updates")]
# How far three steps with other noise can end apart: a bfloat16 gap each, for weights below 8.
ROUNDING_NOISE = 3 * 2**-5
