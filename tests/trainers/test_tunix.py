"""Tunix's own PeftTrainer, on a tiny Llama.

It logs to memory and saves to a temporary directory.
"""

import functools
import json
import os
import pathlib
import re
import shutil

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import qwix
import safetensors.numpy
import tokenizers
from flax import nnx
from tunix.models.llama3 import model as llama
from tunix.models.llama3.params import export_to_hf_state_dict
from tunix.sft.dpo import dpo_trainer
from tunix.sft.peft_trainer import PeftTrainer, TrainingConfig

import optax_discriminative as od
from benchmarks.flops import matmul_flops
from examples import tunix_finetune as script
from tests.manual import read_blocks

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "trainers.md"
BATCHES = np.random.default_rng(0).integers(0, 32, (8, 4, 8), np.int32)
SCHEDULE = optax.linear_schedule(1e-2, 1e-3, 6)
EPS = 1e-4  # Adam's usual one would magnify the rounding errors of the smallest gradients.


def make_tiny_model(layers=4, dtype=jnp.float32):
    config = llama.ModelConfig(layers, 32, 16, 64, 2, 8, 1, rope_theta=10_000, norm_eps=1e-5)
    model = nnx.eval_shape(lambda: llama.Llama3(config, rngs=nnx.Rngs(0)))
    draw = np.random.default_rng(1).normal

    def weights(x):
        return jnp.asarray(draw(x.ndim == 1, 0.2, x.shape), dtype)

    nnx.update(model, jax.tree.map(weights, nnx.state(model)))
    return model


def add_lora(model):
    provider = qwix.LoraProvider(module_path=".*(gate|down)_proj", rank=2, alpha=2.0)
    inputs = model.get_model_input()
    return qwix.apply_lora_to_model(model, provider, rngs=nnx.Rngs(0), **inputs)


def make_config(steps, directory=None, **options):
    root = directory and str(directory)
    return TrainingConfig(
        eval_every_n_steps=100, max_steps=steps, checkpoint_root_directory=root, **options
    )


def make_trainer(model, tx, config, skip=True):
    trainer = PeftTrainer(model, tx, config).with_gen_model_input_fn(script.model_inputs)
    if skip:
        trainer.loss_fn = od.skip_frozen(trainer.loss_fn, tx)
    return trainer


def get_weights(model):
    leaves_by_path = nnx.to_flat_state(nnx.state(model, nnx.Param))
    return {"/".join(map(str, path)): np.array(x[...], np.float32) for path, x in leaves_by_path}


def train_model(model, tx, steps=4, skip=True, batches=BATCHES, **options):
    make_trainer(model, tx, make_config(steps, **options), skip).train(batches)
    return get_weights(model)


def find_changed_layers(a, b):
    changed_paths = [path.split("/") for path in a if not np.array_equal(a[path], b[path])]
    return {"/".join(path[:2]) if path[0] == "layers" else path[0] for path in changed_paths}


def assert_close(actual, expected):
    assert actual.keys() == expected.keys()
    for path in expected:
        np.testing.assert_allclose(actual[path], expected[path], 1e-4, 2e-5, err_msg=path)


def make_reference_optimizer(multiplier, weight_decay=0.0):
    """AdamW from Optax's transformations, with a factor for each path."""

    def scaled(updates, params):
        def one(keys, u):
            return u * multiplier(jax.tree_util.keystr(keys, simple=True, separator="/"))

        return jax.tree.map_with_path(one, updates)

    def matrices(params):
        return jax.tree.map(lambda x: x.ndim > 1, params)

    adamw = optax.adamw(SCHEDULE, eps=EPS, weight_decay=weight_decay, mask=matrices)
    return optax.chain(adamw, optax.stateless(scaled))


def make_top_layers_optimizer(**options):
    frozen = options.pop("frozen", od.below_depth(-3))
    return od.finetune(SCHEDULE, layer_decay=0.5, eps=EPS, frozen=frozen, **options)


def test_tunix_full_fine_tuning_equals_reference_adamw():
    factors = {"layers/2": 0.25, "layers/3": 0.5, "final_norm": 1.0, "lm_head": 1.0}
    reference = make_reference_optimizer(
        lambda path: sum(k for p, k in factors.items() if p in path), 0.1
    )
    actual = train_model(make_tiny_model(), make_top_layers_optimizer(weight_decay=0.1))
    assert_close(actual, train_model(make_tiny_model(), reference, skip=False))
    assert find_changed_layers(actual, get_weights(make_tiny_model())) == set(factors)


def test_tunix_lora_plus_equals_reference_adamw():
    """The head has no adapter, and counts all the same."""
    tx = od.finetune(SCHEDULE, lr_mults={"*lora_b": 4}, eps=EPS, frozen=od.below_depth(-3))
    reference = make_reference_optimizer(
        lambda p: bool(re.match("layers/[23]", p)) * (4 if "lora_b" in p else 1)
    )
    actual = train_model(add_lora(make_tiny_model()), tx)
    assert_close(actual, train_model(add_lora(make_tiny_model()), reference, skip=False))
    assert find_changed_layers(actual, get_weights(add_lora(make_tiny_model()))) == {
        "layers/2",
        "layers/3",
    }


def test_tunix_accumulation_equals_full_batches():
    halves = BATCHES.reshape(-1, 2, 8)
    split = train_model(
        make_tiny_model(),
        make_top_layers_optimizer(),
        batches=halves,
        gradient_accumulation_steps=2,
    )
    assert_close(split, train_model(make_tiny_model(), make_top_layers_optimizer()))


@pytest.mark.parametrize("every", [1, 2])
def test_tunix_logs_active_learning_rate(every):
    config = make_config(4, gradient_accumulation_steps=every)
    trainer = make_trainer(make_tiny_model(), make_top_layers_optimizer(record=True), config)
    od.rescale(trainer.optimizer, lr_scale=0.5)
    trainer.train(BATCHES)
    logged = trainer.metrics_logger.get_metric_history("", "learning_rate", "train")
    # Tunix writes each step's metrics one step late, and the last at the end.
    np.testing.assert_allclose(logged, [0.5 * SCHEDULE(n) for n in (1, 2, 3, 3)], rtol=1e-6)


@pytest.mark.parametrize("lora", [False, True])
def test_tunix_bfloat16_resume_equals_uninterrupted_run(tmp_path, lora):
    def model():
        return (
            add_lora(make_tiny_model(dtype=jnp.bfloat16))
            if lora
            else make_tiny_model(dtype=jnp.bfloat16)
        )

    tx = make_top_layers_optimizer(record=True)
    halfway = train_model(model(), tx, 3, directory=tmp_path)
    resumed = train_model(model(), tx, 6, directory=tmp_path)
    assert not find_changed_layers(resumed, train_model(model(), tx, 6))
    assert find_changed_layers(resumed, halfway)


def test_tunix_resumes_muon_ema_and_windows(tmp_path):
    windows = od.gradual_unfreeze(2, layers=2)
    tx = od.muon(SCHEDULE, head_mult=2, frozen=od.below_depth(2), windows=windows, ema=0.5)

    def run(steps, directory):
        model = make_tiny_model(dtype=jnp.bfloat16)
        trainer = make_trainer(model, tx, make_config(steps, directory))
        trainer.train(BATCHES)
        return trainer, get_weights(model), get_weights(od.averaged(trainer.optimizer, model))

    start, seen = (
        get_weights(make_tiny_model(dtype=jnp.bfloat16)),
        [run(n, tmp_path)[1] for n in (1, 2, 3)],
    )
    assert find_changed_layers(seen[1], start) == {"layers/3", "final_norm", "lm_head"}
    assert find_changed_layers(seen[2], start) >= {"layers/1", "layers/2"}
    (trainer, resumed, average), (_, *uninterrupted) = run(4, tmp_path), run(4, None)
    assert not any(map(find_changed_layers, (resumed, average), uninterrupted))
    for path in start:
        mean = np.average([w[path] for w in (*seen, resumed)], 0, [1, 2, 4, 8])
        np.testing.assert_allclose(average[path], mean, 2**-7, 2e-4, err_msg=path)

    rows = od.describe(trainer.optimizer, trainer.model).rows
    matrices = {row.path.split("/")[3] for row in rows if row.muon}
    assert matrices == {f"{x}_proj" for x in ("q", "k", "v", "o", "gate", "up", "down")}
    assert not any(row.muon for row in rows if not row.path.startswith("layers"))


@pytest.mark.parametrize("every", [1, 2])
def test_tunix_apply_if_finite_skips_nan_batch(every):
    def run(tx, batches):
        model, steps = make_tiny_model(2), len(batches) // every
        trainer = make_trainer(model, tx, make_config(steps, gradient_accumulation_steps=every))
        loss_fn = trainer.loss_fn

        @functools.wraps(loss_fn)
        def poisoned(model, tokens, *rest):
            is_bad = (tokens == 0).all()
            return loss_fn(model, tokens, *rest).primary_loss.compute() * jnp.where(
                is_bad, jnp.nan, 1
            )

        trainer.with_loss_fn(poisoned).train(batches)
        return get_weights(model)

    tx, good = make_top_layers_optimizer(clip_norm=1.0), BATCHES[: 2 * every]
    with_bad = np.concatenate([good[:every], good[: every - 1], 0 * good[:1], good[every:]])
    assert_close(run(optax.apply_if_finite(tx, 5), with_bad), run(tx, good))


def run_block(index, **kwargs):
    """Runs a Python block of the page, after the first, with the names that it leaves to users."""
    blocks = [code for code, _ in read_blocks(PAGE, "Tunix")]
    names = {"model": make_tiny_model(1), "config": make_config(4)} | kwargs
    exec(blocks[0] + blocks[index] * bool(index), names)
    return names


def enable_documented_skipping(trainer, tx):
    first_block, _ = read_blocks(PAGE, "Tunix")[0]
    exec(first_block.splitlines()[-1], {"od": od, "trainer": trainer, "tx": tx})


def test_tunix_manual_supports_loss_with_auxiliary_output():
    model, tx = make_tiny_model(), make_top_layers_optimizer()
    trainer = make_trainer(model, tx, make_config(4), skip=False)
    usual = trainer.loss_fn

    @functools.wraps(usual)  # Tunix reads the names of the arguments.
    def own_loss(model, *inputs):
        return usual(model, *inputs).primary_loss.compute(), {"layers": 4.0}

    enable_documented_skipping(trainer.with_loss_fn(own_loss, has_aux=True), tx)
    trainer.train(BATCHES)
    assert_close(get_weights(model), train_model(make_tiny_model(), tx))


def test_tunix_skip_frozen_in_dpo_trainer():
    def run(skip):
        model, tx = make_tiny_model(), make_top_layers_optimizer()
        config = dpo_trainer.DPOTrainingConfig(eval_every_n_steps=100, max_steps=3)
        trainer = dpo_trainer.DPOTrainer(model, make_tiny_model(), tx, config)
        if skip:
            enable_documented_skipping(trainer, tx)
        ids = dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), BATCHES, strict=False))
        masks = {name.replace("ids", "mask"): np.ones_like(x) for name, x in ids.items()}
        trainer.train([dpo_trainer.TrainingInput(**ids, **masks)] * 3)
        return get_weights(model), trainer.metrics_logger.get_metric_history(
            "", "grad_norm", "train"
        )

    (skipped, smaller), (plain, larger) = run(skip=True), run(skip=False)
    assert_close(skipped, plain)
    assert find_changed_layers(skipped, get_weights(make_tiny_model())) >= {"layers/2", "layers/3"}
    assert smaller[0] < larger[0]  # The frozen layers have no gradients.


def test_tunix_manual_sets_lora_plus_ratio():
    trainer = run_block(1, lora_model=add_lora(make_tiny_model(2)))["lora_trainer"]
    report = od.describe(trainer.optimizer, trainer.model)
    rates = {row.path: row.lr for row in report.rows if "layers/0/mlp/gate_proj" in row.path}
    assert list(rates.values()) == pytest.approx([0, 0.81e-4, 16 * 0.81e-4], rel=1e-3)
    assert not report.warnings


def test_tunix_manual_resumes_with_other_layers_frozen(tmp_path):
    """Its two optimizers train 8 and 10 layers, here of 10."""
    first = run_block(0, model=make_tiny_model(10), config=make_config(4, tmp_path))["trainer"]
    first.with_gen_model_input_fn(script.model_inputs).train(BATCHES[:2])
    halfway = get_weights(first.model)
    assert find_changed_layers(halfway, get_weights(make_tiny_model(10))).isdisjoint(
        {"embedder", "layers/0"}
    )

    again = run_block(2, model=make_tiny_model(10), config=make_config(4, tmp_path))
    resumed = again["resumed"].with_gen_model_input_fn(script.model_inputs)
    assert not find_changed_layers(get_weights(resumed.model), halfway)
    assert resumed.optimizer.opt_state.count[...] == 2
    resumed.train(BATCHES[:3])

    after, rate = get_weights(resumed.model), float(again["schedule"](2))
    assert {"layers/0", "layers/9"} <= find_changed_layers(after, halfway)
    # A layer that has just been unfrozen takes Adam's first step, whose size is its rate.
    path = "layers/0/mlp/up_proj/kernel"
    assert np.median(abs(after[path] - halfway[path])) == pytest.approx(rate * 0.9**10, rel=0.01)
    assert (
        PeftTrainer(make_tiny_model(10), again["new_tx"], make_config(4, tmp_path)).train_steps == 3
    )


@pytest.fixture
def old_runs(tmp_path):
    """Release 0.3.0's checkpoints of `tiny(2, bfloat16)` at step 2, and its weights at step 4."""
    shutil.unpack_archive(PAGE.parents[1] / "tests/data/format_3/tunix_runs.zip", tmp_path)
    return tmp_path


def assert_goes_on_as_it_did(trainer, file):
    """That release rounded small steps away, so a weight may differ by a gap for each step."""
    assert trainer.train_steps == 2
    halfway, expected = get_weights(trainer.model), np.load(file)
    trainer.train(BATCHES)
    for path, weights in get_weights(trainer.model).items():
        np.testing.assert_allclose(weights, expected[path], 2**-6, 3e-4, err_msg=path)
    assert "layers/1" in find_changed_layers(get_weights(trainer.model), halfway)


@pytest.mark.parametrize(
    ("name", "tx"), [("finetune", make_top_layers_optimizer()), ("lamb", od.lamb(SCHEDULE))]
)
def test_tunix_manual_upgrades_earlier_checkpoint(name, tx, old_runs):
    with pytest.raises(ValueError):
        PeftTrainer(make_tiny_model(2, jnp.bfloat16), tx, make_config(4, old_runs / name))
    config, block = make_config(4, old_runs / "new"), read_blocks(PAGE, "Tunix")[3][0]
    kwargs = {"model": make_tiny_model(2, jnp.bfloat16), "old_directory": str(old_runs / name)}
    exec(block, {"od": od, "tx": tx, "config": config} | kwargs)
    trainer = make_trainer(make_tiny_model(2, jnp.bfloat16), tx, config, skip=False)
    assert_goes_on_as_it_did(trainer, old_runs / f"{name}_after_4.npz")


def test_tunix_old_layout_restores_by_template(old_runs):
    tx, config = (
        make_top_layers_optimizer(rounding="nearest"),
        make_config(4, old_runs / "finetune"),
    )
    trainer = make_trainer(make_tiny_model(2, jnp.bfloat16), tx, config, skip=False)
    assert (
        od.migrate_state(trainer.optimizer, make_top_layers_optimizer(), trainer.model).count[...]
        == 2
    )
    assert_goes_on_as_it_did(trainer, old_runs / "finetune_after_4.npz")


def test_tunix_skip_frozen_halves_flops():
    def flops(frozen, skip):
        trainer = make_trainer(
            make_tiny_model(), od.finetune(1e-3, frozen=frozen), make_config(1), skip
        )
        graph, state = nnx.split((trainer.model, trainer.optimizer, trainer.grad_accumulator))

        def step(state):
            objects = nnx.merge(graph, state, copy=True)
            loss, _, norm = trainer.create_train_step_fn()(*objects, BATCHES[0], True)
            return loss, norm, nnx.state(objects)

        in_all = jax.jit(step).lower(state).compile().cost_analysis()["flops"]
        return np.array([in_all, matmul_flops(step, state)])

    full = flops(None, skip=False)
    frozen, skipped = (flops(od.below_depth(4), skip) / full for skip in (False, True))
    print(f"All FLOPs, and the products', over the unfrozen step's: {frozen}, skipped {skipped}")
    assert skipped[0] <= 0.5 < frozen[0]


@pytest.fixture(scope="module")
def saved_llama(tmp_path_factory):
    directory, model = tmp_path_factory.mktemp("llama"), make_tiny_model(2)
    tensors = export_to_hf_state_dict(model, model.config)
    tensors = {name: np.ascontiguousarray(x) for name, x in tensors.items()}
    safetensors.numpy.save_file(tensors, directory / "model.safetensors")
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "rope_theta": 10_000}
    rest = {"model_type": "llama", "rms_norm_eps": 1e-5, "tie_word_embeddings": False}
    (directory / "config.json").write_text(json.dumps(sizes | heads | rest))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(32)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(directory / "tokenizer.json"))
    return directory


def run_script(model, text, out):
    flags = ["--layers", "1", "--lr", "3e-2", "--steps", "30", "--length", "8"]
    script.main(["--model", str(model), "--text", str(text), "--out", str(out), *flags])


def test_tunix_script_learns_text_and_logs_learning_rate(saved_llama, tmp_path, capsys):
    (tmp_path / "text").write_text("1 2 3 4 5 " * 200, "utf-8-sig")
    run_script(saved_llama, tmp_path / "text", tmp_path / "log")
    before, after = map(float, re.findall(r"Held-out loss \w+: (\S+)", capsys.readouterr().out))
    assert after < before / 2
    (events,) = (tmp_path / "log").glob("events.*")
    assert b"learning_rate" in events.read_bytes()


@pytest.mark.parametrize(
    ("content", "message"), [(b"1 2 3", "has 3 tokens"), ("1 2".encode("utf-16"), "UTF-8")]
)
def test_tunix_script_reports_invalid_text(saved_llama, tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run_script(saved_llama, tmp_path / "text", tmp_path / "log")
