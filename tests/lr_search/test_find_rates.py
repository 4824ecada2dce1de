import functools
import itertools
import logging
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from matplotlib.figure import Figure

import optax_discriminative as od
from tests.helpers import assert_equal, stack_blocks
from tests.lr_search.network import compute_loss, make_pretrained, measure_accuracy, sample_batches

STACKED = {"layers": 0}

# Too short for short runs, so that the range tests decide.
find_rates = functools.partial(od.find_rates, run_steps=60)


def get_rate_pair(rates):
    """The backbone's rate and the head's."""
    (mult,) = set(dict(rates.lr_mults).values()) or [1.0]
    return rates.learning_rate, rates.learning_rate * mult


def is_within_factor(rates, expected, factor=1.5):
    return np.all(np.abs(np.log(np.divide(rates, expected))) < np.log(factor))


@pytest.fixture(scope="module")
def default_rates():
    return find_rates(compute_loss, make_pretrained(), sample_batches())


@pytest.mark.end_to_end
@pytest.mark.parametrize("scale", [0.1, 1.0, 30.0])
def test_find_rates_is_within_three_points_of_grid_search(scale):
    params = make_pretrained()
    grid = np.geomspace(1e-3, 1e-1, 5), np.geomspace(1e-4, 1, 9) / scale
    scores = np.array(
        [[measure_accuracy(params, r, h, 0.75, scale) for h in grid[1]] for r in grid[0]]
    )
    assert scores.max() == scores[1:-1, 1:-1].max() > 90
    for seed in (4, 5):
        rates = find_rates(
            functools.partial(compute_loss, scale=scale), params, sample_batches(seed=seed)
        )
        assert (
            measure_accuracy(params, *get_rate_pair(rates), rates.layer_decay, scale)
            > scores.max() - 3
        )


def test_find_rates_caps_backbone_rate_for_high_initial_loss():
    kernel = np.float32(np.random.default_rng(0).normal(size=(40, 10)) / 6)
    params = make_pretrained() | {"head": {"kernel": kernel, "bias": np.zeros(10, np.float32)}}
    rates = find_rates(functools.partial(compute_loss, scale=30.0), params, sample_batches())
    assert measure_accuracy(params, *get_rate_pair(rates), rates.layer_decay, 30.0) > 80


@pytest.mark.parametrize("factor", [1e-3, 1e5])
def test_find_rates_is_invariant_to_loss_scale(default_rates, factor):
    rates = find_rates(
        lambda p, b: factor * compute_loss(p, b), make_pretrained(), sample_batches()
    )
    assert is_within_factor(get_rate_pair(rates), get_rate_pair(default_rates), 1.2)


@pytest.mark.parametrize("constant", [500, -np.log(10), -500])
def test_find_rates_tolerates_loss_offset(default_rates, constant):
    rates = find_rates(
        lambda p, b: compute_loss(p, b) + constant, make_pretrained(), sample_batches()
    )
    shifted, plain = (
        measure_accuracy(make_pretrained(), *get_rate_pair(r), 0.75, 1.0)
        for r in (rates, default_rates)
    )
    assert shifted > plain - 3


def test_find_rates_compiles_once_respects_budget_and_keeps_parameters(default_rates, caplog):
    mesh = jax.sharding.Mesh(jax.devices()[:4], ("x",))
    by_row, scanned = (
        jax.NamedSharding(mesh, P("x")),
        stack_blocks(make_pretrained(), name="layers"),
    )
    params = scanned | {"embed": jax.device_put(scanned["embed"], by_row)}
    data, traces, seen = iter(jax.device_put(sample_batches(150), by_row)), [], []

    def counted(params, batch):
        traces.append(1)
        return compute_loss(params, batch)

    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        rates = find_rates(
            counted, params, data, stacked=STACKED, progress=lambda *at: seen.append(at)
        )
    assert (
        sum(bool(re.match(r"Compiling \S*_compute_step\b", text)) for text in caplog.messages) == 1
    )
    assert (len(traces), seen) == (1, [(i, 100) for i in range(1, 101)])
    assert len(list(data)) >= 50
    assert_equal(params, stack_blocks(make_pretrained(), name="layers"))
    assert is_within_factor(get_rate_pair(rates), get_rate_pair(default_rates))


def test_find_rates_suggested_call_matches_attributes(default_rates):
    assert (default_rates.layer_decay, list(default_rates.lr_mults)) == (0.75, ["/head"])
    kwargs = {"weight_decay": 0.1, "frozen": "embed", "direction": optax.scale_by_lion()}
    params = make_pretrained()
    rates = find_rates(
        compute_loss,
        params,
        sample_batches(),
        layer_decay=0.5,
        lr_mults=[("layers/**/bias", 2.0)],
        **kwargs,
    )
    assert (rates.layer_decay, rates.lr_mults[0]) == (0.5, ("layers/**/bias", 2.0))
    evaluated = eval(str(rates), {"od": od, "direction": kwargs["direction"]})
    built = od.finetune(rates.learning_rate, lr_mults=rates.lr_mults, layer_decay=0.5, **kwargs)
    assert_equal(*(tx.update(params, tx.init(params), params)[0] for tx in (evaluated, built)))


def test_find_rates_returns_head_rate_for_frozen_backbone():
    params = make_pretrained()
    rates = find_rates(compute_loss, params, sample_batches(), frozen=["embed", "layers"])
    assert (rates.lr_mults, rates.layer_decay) == ({}, None)
    best = max(measure_accuracy(params, 0.0, rate, 1.0, 1.0) for rate in np.geomspace(1e-3, 1, 7))
    assert measure_accuracy(params, 0.0, rates.learning_rate, 1.0, 1.0) > best - 3


def test_find_rates_returns_backbone_rate_for_frozen_head():
    kernel = np.float32(np.random.default_rng(0).normal(size=(40, 10)) / 6)
    params = make_pretrained() | {"head": {"kernel": kernel, "bias": np.zeros(10, np.float32)}}
    rates = find_rates(compute_loss, params, sample_batches(), frozen="head")
    assert rates.lr_mults == {}
    best = max(measure_accuracy(params, rate, 0.0, 0.75, 1.0) for rate in np.geomspace(1e-3, 1, 7))
    assert measure_accuracy(params, rates.learning_rate, 0.0, rates.layer_decay, 1.0) > best - 3


def test_find_rates_is_similar_with_large_model_options():
    frozen = {"frozen": ["embed", "layers/[:1]"]}
    plain = find_rates(compute_loss, make_pretrained(), sample_batches(), **frozen)
    params = jax.tree.map(
        lambda x: x.astype(jnp.bfloat16), stack_blocks(make_pretrained(), name="layers")
    )
    halves = (
        (x[index], y[index]) for x, y in sample_batches() for index in (slice(16), slice(16, None))
    )
    options = {"stacked": STACKED, "accumulate": 2}
    assert is_within_factor(
        get_rate_pair(find_rates(compute_loss, params, halves, **frozen, **options)),
        get_rate_pair(plain),
        2,
    )


def test_find_rates_stays_below_divergence_threshold(default_rates):
    start = make_pretrained()["embed"]["kernel"]

    def brittle(params, batch):
        return compute_loss(params, batch) + 0 * jnp.sqrt(
            0.01 - abs(params["embed"]["kernel"] - start).max()
        )

    assert (
        find_rates(brittle, make_pretrained(), sample_batches()).learning_rate
        < default_rates.learning_rate / 5
    )


@pytest.mark.parametrize(("every", "first"), [(9, 4), (7, 0), (3, 1)])
def test_find_rates_skips_and_reports_nan_batches(default_rates, every, first, caplog):
    data = [
        (x * np.nan if i % every == first else x, y) for i, (x, y) in enumerate(sample_batches())
    ]
    assert is_within_factor(
        get_rate_pair(find_rates(compute_loss, make_pretrained(), data)),
        get_rate_pair(default_rates),
        2,
    )
    assert "left out batches whose loss or gradient is not finite" in caplog.text


def test_find_rates_replaces_nan_micro_batch(default_rates):
    halves = [
        (x[index], y[index]) for x, y in sample_batches() for index in (slice(16), slice(16, None))
    ]
    data = [(x * np.nan if i % 5 == 0 else x, y) for i, (x, y) in enumerate(halves)]
    assert is_within_factor(
        get_rate_pair(find_rates(compute_loss, make_pretrained(), data, accumulate=2)),
        get_rate_pair(default_rates),
        2,
    )


def test_find_rates_accepts_frozen_int8_weight():
    codes = np.int8(100 * make_pretrained()["embed"]["kernel"].clip(-1, 1))

    def dequantized(params, batch):
        return compute_loss(params | {"embed": {"kernel": params["embed"]["kernel"] / 100}}, batch)

    result = (
        find_rates(
            dequantized,
            make_pretrained() | {"embed": {"kernel": x}},
            sample_batches(),
            frozen="embed",
        )
        for x in (codes, np.float32(codes))
    )
    assert is_within_factor(*map(get_rate_pair, result), 1.1)


@pytest.mark.parametrize("arguments", [{}, {"steps": 20}, {"run_steps": 300}, {"frozen": "layers"}])
def test_find_rates_suggests_nothing_for_negated_loss(arguments, caplog):
    rates = find_rates(
        lambda p, b: -compute_loss(p, b), make_pretrained(), sample_batches(), **arguments
    )
    assert rates.learning_rate is None
    assert "Check its sign" in caplog.text


def test_find_rates_detects_decrease_despite_outlier_batch():
    data = [(x, y, np.float32(9 * (i == 3))) for i, (x, y) in enumerate(sample_batches())]
    assert find_rates(
        lambda p, b: compute_loss(p, b[:2]) + b[2], make_pretrained(), data
    ).learning_rate


def sample_random_labels(seed):
    rng = np.random.default_rng(seed)
    return [(x, rng.integers(10, size=len(y), dtype=np.int32)) for x, y in sample_batches()]


@pytest.mark.parametrize(
    ("loss_fn", "data", "cause"),
    [
        (compute_loss, sample_random_labels(0), "at no learning rate"),
        (compute_loss, sample_random_labels(1), "at no learning rate"),
        (lambda p, b: b[0].sum(), sample_batches(), "no gradient in the head"),
        (lambda p, b: compute_loss(p, b) * jnp.nan, sample_batches(), "not finite"),
    ],
)
def test_find_rates_suggests_nothing_for_flat_curves(loss_fn, data, cause, caplog):
    rates = find_rates(loss_fn, make_pretrained(), data)
    assert (rates.learning_rate, rates.lr_mults) == (None, None)
    assert cause in str(rates)
    assert caplog.messages == [str(rates)]
    assert rates.plot(Figure().subplots()).get_title() == "No learning rate is suggested"


def test_find_rates_plot_shows_each_suggestion(default_rates):
    lines = {line.get_label(): line for line in default_rates.plot(Figure().subplots()).lines}
    marks = [line.get_xdata()[0] for line in lines.values() if line.get_linestyle() == "--"]
    assert is_within_factor(marks[::-1], get_rate_pair(default_rates), 1.1)
    for mark, name in zip(marks, ("head", "backbone"), strict=True):
        assert lines[name].get_xdata()[0] < mark < lines[name].get_xdata()[-1]


def test_find_rates_repeats_short_list_and_prints_progress_to_stderr(default_rates, capsys):
    assert is_within_factor(
        get_rate_pair(
            find_rates(compute_loss, make_pretrained(), sample_batches(30), progress=True)
        ),
        get_rate_pair(default_rates),
        2,
    )
    printed = capsys.readouterr()
    assert (printed.out, printed.err.splitlines()[-1]) == (
        "",
        "find_rates: step 100 of at most 100",
    )


@pytest.mark.parametrize("data", [[], sample_batches(5), itertools.islice(sample_batches(), 50)])
def test_find_rates_raises_for_too_few_batches(data):
    with pytest.raises(ValueError, match=r"`batches` ended after \d+, which is too few"):
        find_rates(compute_loss, make_pretrained(), data)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"learning_rate": 1e-3}, TypeError, "chooses the learning rate"),
        ({"weight_dekay": 0.1}, TypeError, "weight_dekay"),
        ({"steps": 5}, ValueError, "at least 20"),
        ({"progress": "yes"}, TypeError, "`progress`"),
        ({"head": "classifier"}, ValueError, "`head` matches no parameter"),
        ({"head": []}, ValueError, "`head` selects nothing"),
        ({"frozen": True}, ValueError, "No parameter trains"),
        ({"lr_mults": {"bias": 2.0}}, ValueError, "'head/bias', in the head"),
        ({"lr_mults": lambda p: p}, TypeError, "rules, not a function"),
    ],
)
def test_find_rates_invalid_arguments_raise(arguments, error, message):
    with pytest.raises(error, match=message):
        find_rates(compute_loss, make_pretrained(), sample_batches(), **arguments)


def make_regression(apply):
    x = np.float32(np.random.default_rng(0).normal(size=(100, 32, 4)))
    return lambda params, x: jnp.mean((apply(params, x)[:, 0] - 2 * x[:, 1]) ** 2), x


def test_find_rates_requires_head_for_ambiguous_depths():
    params = {name: {"kernel": jnp.eye(4)} for name in ("foo", "bar", "baz")}
    loss_fn, x = make_regression(
        lambda p, x: functools.reduce(jnp.dot, (p[n]["kernel"] for n in params), x)
    )
    with pytest.raises(ValueError, match="if you name the `head`"):
        find_rates(loss_fn, params, x)
    rates = find_rates(loss_fn, params, x, head="baz")
    assert (rates.layer_decay, list(rates.lr_mults)) == (None, ["baz"])


def test_find_rates_uses_no_head_and_mild_decay_for_deep_stack():
    def apply(params, x):
        return jax.lax.scan(lambda x, w: (x + jnp.tanh(x) @ w, None), x, params["layers"])[0]

    params, (loss_fn, x) = {"layers": jnp.zeros((26, 4, 4))}, make_regression(apply)
    rates = find_rates(loss_fn, params, x, stacked=STACKED)
    assert (list(rates.lr_mults), rates.layer_decay) == ([], round(0.75**0.5, 2))
    rates = find_rates(loss_fn, params, x, stacked=STACKED, head=["layers/[-1:]"])
    assert list(rates.lr_mults) == ["/layers/25"]


def test_find_rates_accepts_nnx_and_equinox_models():
    rngs = nnx.Rngs(0)
    graph, state = nnx.split(
        nnx.Sequential(nnx.Linear(4, 8, rngs=rngs), nnx.Linear(8, 1, rngs=rngs))
    )
    arrays, rest = eqx.partition(eqx.nn.MLP(4, 1, 8, 1, key=jax.random.key(0)), eqx.is_array)
    for params, apply in [
        (state, lambda p, x: nnx.merge(graph, p)(x)),
        (arrays, lambda p, x: jax.vmap(eqx.combine(p, rest))(x)),
    ]:
        loss_fn, x = make_regression(apply)
        assert list(find_rates(loss_fn, params, x).lr_mults) == ["/layers/1"]
