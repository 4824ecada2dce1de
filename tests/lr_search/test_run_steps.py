"""`find_rates` for a run of a given length, and the optimizer that it then gives."""

import itertools
import logging
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_discriminative as od
from optax_discriminative._lr_search import search, trials
from tests.helpers import assert_close, optimized_jit
from tests.lr_search.network import (
    IMAGES,
    LABELS,
    TRAIN,
    compute_logits,
    compute_loss,
    make_pretrained,
    sample_batches,
    stack_batches,
    train_network,
)
from tests.lr_search.test_find_rates import get_rate_pair, is_within_factor, sample_random_labels


def make_cosine_schedule(peak, steps):
    return optax.warmup_cosine_decay_schedule(0.0, peak, steps // 10, steps)


@pytest.fixture(scope="module")
def rates_for_300_steps():
    return od.find_rates(
        compute_loss, make_pretrained(), sample_batches(300), run_steps=300, clip_norm=1.0
    )


@pytest.mark.end_to_end
@pytest.mark.parametrize("steps", [300, 2000])
def test_find_rates_is_within_two_points_of_grid_search_for_run_length(steps):
    params, data = make_pretrained(), stack_batches(sample_batches(steps, seed=1))

    @optimized_jit
    def score(rate, head_rate):
        rates = {"embed": rate, "layers": rate, "head": head_rate}
        tx = od.finetune(make_cosine_schedule(1.0, steps), layer_decay=0.75, lr_mults=rates)
        scores = compute_logits(train_network(tx, params, data), IMAGES[TRAIN:])
        return 100 * jnp.mean(scores.argmax(-1) == LABELS[TRAIN:])

    grid = itertools.product(np.geomspace(1e-3, 1e-1, 5), repeat=2)
    rates = od.find_rates(compute_loss, make_pretrained(), sample_batches(steps), run_steps=steps)
    assert score(*get_rate_pair(rates)) > max(score(*point) for point in grid) - 2


def make_noisy_regression(seed=0):
    """Like a language model: it is near its best, and batches differ by more than it can gain."""
    rng = np.random.default_rng(seed)
    params = {"embed": np.eye(8, dtype="f4"), "head": np.ones(8, "f4")}
    x = np.float32(rng.normal(size=(300, 16, 8)))
    y = np.float32(x @ (1 + 0.1 * rng.normal(size=8)))

    def loss_fn(p, batch):
        x, y, difficulty = batch
        return jnp.mean((x @ p["embed"] @ p["head"] - y) ** 2) + difficulty

    return loss_fn, params, list(zip(x, y, np.float32(rng.normal(4, 0.5, 300)), strict=True))


def test_find_rates_detects_small_decrease_with_short_runs():
    loss_fn, params, data = make_noisy_regression()
    assert "at least 200 `steps`" in str(od.find_rates(loss_fn, params, data, run_steps=60))
    tx = od.find_rates(loss_fn, params, data, run_steps=300).optimizer()
    state, first = tx.init(params), loss_fn(params, (*data[0][:2], 0))

    @jax.jit
    def step(params, state, batch):
        updates, state = tx.update(jax.grad(loss_fn)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    for batch in data:
        params, state = step(params, state, batch)
    assert loss_fn(params, (*data[0][:2], 0)) < first / 100


@pytest.mark.parametrize(
    ("arguments", "most"),
    [({"run_steps": 400}, 400), ({"run_steps": 5000, "steps": 250}, 250), ({"run_steps": 30}, 100)],
)
def test_find_rates_costs_at_most_run_steps_and_compiles_once(arguments, most, caplog):
    seen, data = [], iter(sample_batches(most))
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        rates = od.find_rates(
            compute_loss, make_pretrained(), data, progress=lambda *at: seen.append(at), **arguments
        )
    assert (
        sum(bool(re.match(r"Compiling \S*_compute_step\b", text)) for text in caplog.messages) == 1
    )
    assert seen == [(i + 1, most) for i in range(len(seen))]
    assert rates.learning_rate and most / 2 < len(seen) <= most


def test_find_rates_lowers_rates_for_longer_run_without_short_runs():
    short, long = (
        od.find_rates(compute_loss, make_pretrained(), sample_batches(), run_steps=n, steps=100)
        for n in (60, 6000)
    )
    assert is_within_factor(np.divide(get_rate_pair(long), get_rate_pair(short)), 100**-0.3, 1.1)

    def peak(tx, steps):
        state = od.rescale(tx.init(make_pretrained()), step=steps // 10)
        return od.layer_rates(tx, state, make_pretrained())[2]

    assert is_within_factor(peak(short.optimizer(6000), 6000), peak(long.optimizer(), 6000), 1.1)
    assert is_within_factor(peak(long.optimizer(60), 60), peak(short.optimizer(), 60), 1.1)


def test_find_rates_requires_run_length():
    with pytest.raises(TypeError, match="run_steps"):
        od.find_rates(compute_loss, make_pretrained(), sample_batches())


def test_find_rates_caches_at_most_one_epoch_of_bounded_size(monkeypatch):
    data = [np.full(25, i, np.float32) for i in range(90)]
    kept = trials.BatchSource(data, size=2, steps=1000, keep=100).cached
    assert [[x[0] for x in update] for update in kept] == np.arange(90).reshape(45, 2).tolist()
    monkeypatch.setattr(trials, "_MAX_CACHED_BYTES", 3000)
    assert len(trials.BatchSource(data, size=1, steps=1000, keep=100).cached) == 30


def test_find_rates_short_runs_ignore_nonfinite_batches(rates_for_300_steps):
    data = [(x * np.nan if i % 7 == 0 else x, y) for i, (x, y) in enumerate(sample_batches(300))]
    rates = od.find_rates(compute_loss, make_pretrained(), data, run_steps=300, clip_norm=1.0)
    assert is_within_factor(get_rate_pair(rates), get_rate_pair(rates_for_300_steps), 3)


def test_find_rates_suggests_nothing_for_random_labels():
    rates = od.find_rates(compute_loss, make_pretrained(), sample_random_labels(0), run_steps=300)
    with pytest.raises(
        ValueError, match=r"no optimizer.*at no learning rate does the loss decrease"
    ):
        rates.optimizer(300)


def test_find_rates_optimizer_has_rates_schedule_and_arguments(rates_for_300_steps):
    by_hand = od.finetune(
        make_cosine_schedule(rates_for_300_steps.learning_rate, 300),
        lr_mults=rates_for_300_steps.lr_mults,
        layer_decay=0.75,
        clip_norm=1.0,
    )
    data = stack_batches(sample_batches(40))
    assert_close(
        *(
            train_network(tx, make_pretrained(), data)
            for tx in (rates_for_300_steps.optimizer(), by_hand)
        )
    )


@pytest.mark.parametrize("steps", [0, 1.5, "many"])
def test_find_rates_raises_for_invalid_run_length(rates_for_300_steps, steps):
    with pytest.raises((TypeError, ValueError), match="run_steps"):
        od.find_rates(compute_loss, make_pretrained(), sample_batches(), run_steps=steps)
    with pytest.raises((TypeError, ValueError), match="run_steps"):
        rates_for_300_steps.optimizer(steps)


@pytest.mark.parametrize("accumulate", [None, 2])
def test_find_rates_accepts_loader_that_reuses_buffers(accumulate):
    data = sample_batches(300)

    class Reusing:
        def __iter__(self):
            images, labels = map(np.copy, data[0])
            for images[:], labels[:] in data:
                yield images, labels

    options = {"run_steps": 200, "accumulate": accumulate}
    actual, expected = (
        od.find_rates(compute_loss, make_pretrained(), x, **options) for x in (Reusing(), data)
    )
    assert get_rate_pair(actual) == get_rate_pair(expected)


def test_find_rates_finds_no_head_in_tied_model():
    params = make_pretrained()
    params = {"embed": params["embed"], "layers": params["layers"], "norm": {"scale": jnp.ones(40)}}

    def tied(p, batch):
        head = {"kernel": p["norm"]["scale"][:, None] * p["embed"]["kernel"][:10].T, "bias": 0}
        return compute_loss(p | {"head": head}, batch)

    rates = od.find_rates(tied, params, sample_batches(), run_steps=60)
    assert rates.learning_rate and rates.lr_mults == {}


def test_find_rates_doubles_rate_for_adapting_model(monkeypatch):
    def find_rate():
        return od.find_rates(*make_noisy_regression(), run_steps=300, head=False).learning_rate

    raised = find_rate()
    monkeypatch.setattr(search, "_ADAPTATION_RATE_FACTOR", 1.0)
    assert is_within_factor(raised, 2 * find_rate(), 1.1)
