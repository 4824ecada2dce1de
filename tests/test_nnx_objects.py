"""Modules and `nnx.Optimizer`s are taken as they are."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optax_discriminative as od
from tests.helpers import assert_close, assert_equal, fill_like

X = np.random.default_rng(0).normal(size=(30, 256, 4)).astype(np.float32)


class Block(nnx.Module):
    def __init__(self, adapted, rngs):
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
        self.up = nnx.Linear(4, 4, rngs=rngs)
        self.down = nnx.Linear(4, 4, rngs=rngs)
        if adapted:
            self.up = nnx.LoRALinear(4, 4, lora_rank=2, rngs=rngs)
            self.down = nnx.LoRALinear(4, 4, lora_rank=2, rngs=rngs)

    def __call__(self, x):
        return x + self.dropout(self.down(nnx.gelu(self.up(self.norm(x)))))


class Model(nnx.Module):
    def __init__(self, adapted=(0, 1, 2), depth=3):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Linear(4, 4, rngs=rngs)
        self.layers = nnx.data([Block(i in adapted, rngs) for i in range(depth)])
        self.head = nnx.Linear(4, 1, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.Sequential(self.embed, *self.layers)(x))[:, 0]


def compute_loss(model, x):
    return jnp.mean((model(x) - x[:, 0]) ** 2)


@nnx.jit
def run_step(model, optimizer):
    optimizer.update(model, fill_like(nnx.state(model, optimizer.wrt)))


def list_arrays(model):
    leaves = jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngKey)))
    return [np.array(x) for x in leaves]


def test_describe_reads_only_parameters_of_module():
    model, tx = Model(), od.finetune(0.1, layer_decay=0.5)
    assert od.describe(tx, model).rows == od.describe(tx, nnx.state(model, nnx.Param)).rows


def test_describe_reads_nnx_optimizer_and_reports_base_as_frozen():
    model, tx = Model(), od.finetune(0.1, layer_decay=0.5, lr_mults={"*lora_b": 4})
    optimizer = od.rescale(nnx.Optimizer(model, tx, wrt=nnx.LoRAParam), lr_scale=0.5)
    report = od.describe(optimizer, model)
    before = nnx.to_flat_state(jax.tree.map(np.array, nnx.state(model, nnx.Param)))
    run_step(model, optimizer)
    after = nnx.to_flat_state(nnx.state(model, nnx.Param))
    for row, (path, a), (_, b) in zip(report.rows, before, after, strict=True):
        assert row.path == "/".join(map(str, path))
        assert row.frozen == ("lora" not in path)
        assert row.lr == pytest.approx(float(np.mean(a[...] - b[...])), rel=1e-3)
    assert [row.label for row in report.rows if "kernel" in row.path] == [0, 4, 1, 1, 2, 2, 3, 3]
    assert not report.warnings
    assert "layers/0: */lora/lora_a" in str(report) and "layers/0: */lora/lora_b" in str(report)


@pytest.mark.parametrize("adapted", [(0, 2), (1, 2), (2,)])
def test_adapter_rates_equal_those_in_full_model(adapted):
    report = od.describe(od.finetune(1.0, layer_decay=0.5), Model(adapted), wrt=nnx.LoRAParam)
    assert not report.warnings
    rates = {row.label: row.lr for row in report.rows if not row.frozen}
    assert rates == pytest.approx({i + 1: 0.5 ** (3 - i) for i in adapted}, rel=1e-4)


@pytest.mark.parametrize("adapted", [(0,), (0, 1)])
@pytest.mark.parametrize("options", [{"layer_decay": 0.5}, {"frozen": od.below_depth(-2)}])
def test_describe_warns_about_layers_above_last_adapter(adapted, options):
    model = Model(adapted)
    (warning,) = od.describe(od.finetune(0.1, **options), model, wrt=nnx.LoRAParam).warnings
    assert warning.code == "depths-renumbered"
    depth = eval(warning.message.partition("depth=")[2].removesuffix("."))
    report = od.describe(od.finetune(1.0, layer_decay=0.5, depth=depth), model, wrt=nnx.LoRAParam)
    assert not report.warnings
    rates = {row.label: row.lr for row in report.rows if not row.frozen}
    assert rates == pytest.approx({i + 1: 0.5 ** (3 - i) for i in adapted}, rel=1e-4)


def test_describe_does_not_warn_for_optimizer_without_depths():
    assert not od.describe(od.finetune(0.1), Model((0, 2)), wrt=nnx.LoRAParam).warnings


@pytest.mark.parametrize("as_function", [False, True])
def test_describe_orders_rows_by_optimizer_depths(as_function):
    params = {name: jnp.ones((2, 2)) for name in ("alpha", "beta", "gamma")}
    depth = {"gamma": 0, "alpha": 1, "beta": 2}
    tx = od.finetune(0.1, layer_decay=0.5, depth=(lambda _: depth) if as_function else depth)
    lines = str(od.describe(tx, params)).splitlines()[2:5]
    assert [line.split()[:2] for line in lines] == [[str(d), name] for name, d in depth.items()]
    assert sorted(od.layer_rates(tx, tx.init(params), params)) == [0, 1, 2]


@pytest.mark.parametrize(
    ("params", "error"), [({"w": jnp.ones(2)}, TypeError), (nnx.BatchNorm, ValueError)]
)
def test_describe_raises_if_wrt_matches_nothing(params, error):
    params = params(2, rngs=nnx.Rngs(0)) if callable(params) else params
    with pytest.raises(error, match="`wrt`"):
        od.describe(od.finetune(0.1), params, wrt=nnx.LoRAParam)


def test_rescale_applies_to_step_with_cached_optimizer():
    model = nnx.Linear(1, 1, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, od.finetune(lambda n: 1.0 + n), wrt=nnx.Param)
    cached = nnx.cached_partial(run_step, model, optimizer)
    cached()
    assert od.rescale(optimizer, lr_scale=0.5, step=9) is optimizer
    cached()
    assert model.kernel[...].item() == pytest.approx(-1 - 0.5 * 10, rel=1e-4)


@pytest.mark.parametrize("wrt", [nnx.Param, nnx.LoRAParam])
def test_layer_rates_and_migrate_state_follow_wrt(wrt):
    model, tx = Model(), od.finetune(0.1, layer_decay=0.5, frozen="layers/0")
    optimizer, params = nnx.Optimizer(model, tx, wrt=wrt), nnx.state(model, wrt)
    run_step(model, optimizer)
    expected = od.layer_rates(tx, optimizer.opt_state, params)
    assert_equal(od.layer_rates(tx, optimizer, model), expected)
    assert_equal(od.layer_rates(tx, optimizer.opt_state, model), expected)

    new = nnx.Optimizer(model, od.finetune(0.1), wrt=wrt)
    migrated = od.migrate_state(optimizer, new.tx, model)
    assert_equal(migrated, od.migrate_state(optimizer.opt_state, new.tx, params))
    new.opt_state = migrated
    run_step(model, new)
    assert new.opt_state.count[...] == 2


def test_state_initialized_from_module_keeps_its_structure():
    model, tx = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), optax.adam(0.1)
    state = od.migrate_state(tx.init(model), tx, model)
    assert jax.tree.structure(state) == jax.tree.structure(tx.init(model))


def test_layer_stats_accepts_modules():
    model, initial = Model(), Model()
    model.head.kernel[...] *= 3
    params, updates = nnx.state(model, nnx.Param), fill_like(nnx.state(model, nnx.LoRAParam))
    result = od.layer_stats(updates, model, initial=initial)
    assert_close(result, od.layer_stats(updates, params, initial=nnx.state(initial, nnx.Param)))
    assert result[4]["drift"] == pytest.approx(2)


@pytest.mark.parametrize("wrt", [None, nnx.LoRAParam])
def test_find_rates_does_not_mutate_model(wrt):
    model, counts = Model(depth=2), []
    before = list_arrays(model)

    def with_aux(model, x):
        jax.debug.callback(counts.append, model.layers[0].dropout.rngs.count[...])
        return compute_loss(model, x), {"size": len(x)}

    rates = od.find_rates(with_aux, model, X, wrt=wrt, has_aux=True, run_steps=60, steps=60)
    assert 1e-4 < rates.learning_rate < 1
    assert list(rates.lr_mults) == ([] if wrt else ["/head"])
    assert len(set(map(int, counts))) > 10  # Each step draws its own dropout mask.
    assert_equal(list_arrays(model), before)


def test_find_rates_error_names_has_aux():
    with pytest.raises(TypeError, match="has_aux=True"):
        od.find_rates(
            lambda model, x: (compute_loss(model, x), None), Model(depth=2), X, run_steps=60
        )
