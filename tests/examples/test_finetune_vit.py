"""Runs the example on a tiny model and the real digits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from optax_discriminative.examples import _cli, _train, _trainer
from tests.examples.runs import (
    STEPS,
    assert_same_training,
    read_metrics,
    read_saved_state,
    run_example,
)
from tests.helpers import assert_equal, stack_blocks


def read_tensorboard_scalars(out):
    events = EventAccumulator(str(out / "tensorboard")).Reload()
    return {tag: {e.step: e.value for e in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


@pytest.mark.end_to_end
def test_finetune_vit_writes_metrics_and_plot(uninterrupted_run):
    assert 0 < read_metrics(uninterrupted_run)["test_accuracy"] < 1
    assert read_metrics(uninterrupted_run)["losses"][0] == pytest.approx(np.log(10))
    assert read_metrics(uninterrupted_run)["devices"] == jax.device_count()
    assert (uninterrupted_run / "training.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.end_to_end
def test_finetune_vit_writes_tensorboard_scalars(uninterrupted_run):
    scalars = read_tensorboard_scalars(uninterrupted_run)
    assert list(scalars["loss"].values()) == pytest.approx(
        read_metrics(uninterrupted_run)["losses"]
    )
    assert list(scalars["test_accuracy"]) == [5, 10, STEPS]
    layers = ["00_embeddings", "01_blocks.0", "02_blocks.1", "03_head"]
    # After one update the warm-up is over.
    rates = [scalars[f"rate/{layer}"][1] for layer in layers]
    assert rates == pytest.approx([*(0.0003 * 0.75**k for k in (3, 2, 1)), 0.003], rel=1e-4)
    for layer in layers:
        assert scalars[f"drift/{layer}"][1] == 0 < scalars[f"drift/{layer}"][STEPS]


@pytest.mark.parametrize(("more", "head"), [([], 3e-3), (["--lr", "0.5"], 0.5)])
def test_finetune_vit_applies_head_multiplier(tmp_path, more, head):
    s = _cli.parse_command(["--out", str(tmp_path), *more]).settings
    layer = {"kernel": jnp.ones((2, 2))}
    rows = _trainer.describe_optimizer(s, {"blocks": {"0": layer, "1": layer}, "head": layer}).rows
    expected = [head / 10 * 0.75**2, head / 10 * 0.75, head]
    assert [row.lr for row in rows] == pytest.approx(expected, rel=1e-4)


@pytest.mark.end_to_end
@pytest.mark.parametrize("more", [["--scan"], ["--parallel", "jit", "--accumulate", 2]])
def test_finetune_vit_result_is_invariant_to_scanning_sharding_and_accumulation(
    flags, uninterrupted_run, tmp_path, more
):
    assert run_example(tmp_path, *flags, *more, "--log-every", 0) == 0
    expected = read_saved_state(uninterrupted_run)["params"]
    assert_same_training(
        read_saved_state(tmp_path)["params"],
        stack_blocks(expected) if "--scan" in more else expected,
    )
    for name, tolerance in {"losses": 1e-4, "test_accuracy": 0.01}.items():
        assert read_metrics(tmp_path)[name] == pytest.approx(
            read_metrics(uninterrupted_run)[name], abs=tolerance
        )


@pytest.mark.end_to_end
@pytest.mark.parametrize("parallel", ["pmap", "jit"])
def test_finetune_vit_exports_averaged_weights(flags, tmp_path, parallel):
    def exported():
        return safetensors.numpy.load_file(tmp_path / "model/model.safetensors")["classifier.bias"]

    heads, options = [], ["--ema", 0.5, "--parallel", parallel, "--log-every", 0]
    for steps in (1, 2, 3):
        assert (
            run_example(tmp_path, *flags, *options, "--steps", steps, *["--resume"] * (steps > 1))
            == 0
        )
        heads.append(read_saved_state(tmp_path)["params"]["head"]["bias"])
    np.testing.assert_allclose(exported(), np.average(heads, 0, [1, 2, 4]), atol=1e-7)
    assert run_example(tmp_path, "--resume", "--ema", 0) == 0
    np.testing.assert_array_equal(exported(), heads[-1])


@pytest.mark.end_to_end
def test_finetune_vit_dispatches_steps_asynchronously(flags, tmp_path, monkeypatch, capsys):
    taken, behind = [], []
    step, record = _trainer.Trainer.step, _train.Training._record

    def note_lag(self, *args):
        behind.append(len(taken) - len(self.losses) - 1)
        record(self, *args)

    monkeypatch.setattr(_trainer.Trainer, "step", lambda *a: taken.append(1) or step(*a))
    monkeypatch.setattr(_train.Training, "_record", note_lag)
    assert run_example(tmp_path, *flags, "--save-every", 100, "--log-every", 0) == 0
    assert behind == [2] * (STEPS - 2) + [1, 0]
    out, err = capsys.readouterr()
    assert out.index("lr mult") < out.index("on 4 device(s)")
    assert f"{STEPS}/{STEPS}" in err


@pytest.mark.end_to_end
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "more",
    [
        ["--optimizer", "adamw", "--param-dtype", "bfloat16", "--augment"],
        ["--optimizer", "lamb", "--dtype", "bfloat16", "--accumulate", 2],
        ["--optimizer", "lars", "--param-dtype", "bfloat16", "--rounding", "stochastic"],
    ],
    ids=lambda more: more[1],
)
def test_finetune_vit_accepts_changed_flags_on_resume(flags, tmp_path, more):
    assert (
        run_example(tmp_path, *flags, *more, "--scan", "--frozen", "blocks/[:1]", "--log-every", 0)
        == 0
    )
    before, state = (read_saved_state(tmp_path)[name] for name in ("params", "opt_state"))
    kernel = before["blocks"]["fc1"]["kernel"]
    assert kernel.dtype == (jnp.bfloat16 if "--param-dtype" in more else jnp.float32)
    shapes = {np.shape(x) for x in jax.tree.leaves(state)}
    assert (1, *kernel.shape[1:]) in shapes
    assert kernel.shape not in shapes
    assert np.mean(read_metrics(tmp_path)["losses"]) < 2.4

    changes = ["--lr-scale", 100, "--weight-decay", 0.2, "--frozen", "embeddings", "head"]
    assert run_example(tmp_path, "--resume", "--steps", 20, *changes) == 0
    after = read_saved_state(tmp_path)["params"]
    assert_equal([after["embeddings"], after["head"]], [before["embeddings"], before["head"]])
    assert (after["blocks"]["fc1"]["kernel"][0] != kernel[0]).any()
    assert read_metrics(tmp_path)["settings"]["weight_decay"] == 0.2


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ([], "contains another run"),
        (["--resume", "--scan"], "cannot change on resume"),
        (["--resume", "--steps", "3"], "12 steps already"),
        (["--resume", "--frozen", "bloks"], "nearest paths are 'blocks"),
    ],
)
@pytest.mark.end_to_end
def test_finetune_vit_error_leaves_run_unchanged(uninterrupted_run, capsys, more, message):
    def files():
        return {path: path.read_bytes() for path in uninterrupted_run.rglob("*") if path.is_file()}

    before = files()
    assert run_example(uninterrupted_run, *more) == 2
    assert message in capsys.readouterr().err
    assert files() == before


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--lr", "fast"], "expected a number"),
        (["--layer-decay", "75"], "from 0 to 1"),
        (["--steps", "0"], "at least 1"),
        (["--epochs", "3"], "unrecognized"),
        (["--image-size", "10"], "multiple of the patch size, 4"),
        (["--frozen", ".*/bias$"], "regular expression"),
        (["--data", "nowhere"], "Cannot read --data"),
        (["--data", "gs://bucket/images"], "Mount it"),
        (["--resume"], "no run to resume"),
        (["--accumulate", "3"], "devices, 4, times --accumulate, 3"),
        (["--rounding", "exact"], "--param-dtype bfloat16"),
        (["--lr", "auto", "--head-mult", "10"], "Leave out --head-mult"),
        (["--coordinator", "localhost"], "HOST:PORT"),
        (["--num-processes", "2"], "go together"),
        (["--coordinator", "localhost:1", "--num-processes", "2", "--process-id", "2"], "below 2"),
        (["--predict", "a.png"], "not for --predict"),
    ],
)
def test_finetune_vit_invalid_flag_prints_one_line_and_writes_nothing(
    flags, tmp_path, capsys, more, message
):
    assert run_example(tmp_path / "out", *flags, *more) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()
