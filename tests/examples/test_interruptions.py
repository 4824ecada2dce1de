"""Signals, a full disk and a lost host."""

import shutil
import signal
import socket

import jax
import pytest

from optax_discriminative.examples import _train
from tests.examples import faults
from tests.examples.runs import (
    assert_same_training,
    list_saved_steps,
    read_metrics,
    read_saved_state,
    run_example,
    spawn_example,
    wait_for_processes,
)
from tests.helpers import assert_equal

pytestmark = pytest.mark.end_to_end

QUIET = ("--log-every", 0)


def test_finetune_vit_equals_uninterrupted_run_after_each_fault(
    flags, uninterrupted_run, tmp_path, capsys
):
    def stopped(name, step, *more):
        assert run_example(tmp_path, *more) == 128 + signal.Signals[name]
        assert list_saved_steps(tmp_path) == sorted({2, step})
        return capsys.readouterr().err.splitlines()[-1]

    with pytest.MonkeyPatch.context() as patch:
        faults.inject_at_step(1, "SIGINT", patch=patch.setattr)
        message = stopped("SIGINT", 2, *flags, *QUIET)
    assert (
        message == "Interrupted by Ctrl-C. The run is saved at step 2. Pass --resume to continue."
    )

    with pytest.MonkeyPatch.context() as patch:
        faults.inject_at_step(100, patch=patch.setattr)
        faults.inject_during_save(4, "SIGTERM")
        assert "SIGTERM. The run is saved at step 4." in stopped("SIGTERM", 4, "--resume")

    with pytest.MonkeyPatch.context() as patch:
        faults.inject_at_step(1, "SIGINT", "SIGINT", patch=patch.setattr)
        assert "The last checkpoint, if there is one, is complete" in stopped(
            "SIGINT", 4, "--resume"
        )

    (full,) = wait_for_processes(spawn_example(tmp_path, "--resume", fault="step 1 FULL"))
    assert (full.returncode, list_saved_steps(tmp_path)) == (2, [4])
    assert "Traceback" not in full.stderr
    assert "Free some space" in full.stderr.splitlines()[-1]

    (killed,) = wait_for_processes(spawn_example(tmp_path, "--resume", fault="save 8 SIGKILL"))
    assert (killed.returncode, list_saved_steps(tmp_path)) == (-signal.SIGKILL, [4])
    assert (tmp_path / "checkpoints" / "8").exists()

    assert run_example(tmp_path, "--resume") == 0
    assert_equal(
        read_saved_state(tmp_path)["params"], read_saved_state(uninterrupted_run)["params"]
    )
    assert read_metrics(tmp_path)["losses"] == read_metrics(uninterrupted_run)["losses"]


def run_on_two_hosts(out, *flags, fault=None):
    """Each has one device. The fault is injected into the second."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        cluster = ["--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--num-processes", 2]
    # Orbax compares the hosts' waits, so the first must wait for its saves as the second does.
    hosts = enumerate(["step 100 SIGKILL" if str(fault).startswith("step") else None, fault])
    return wait_for_processes(
        *(
            spawn_example(out, *flags, *cluster, "--process-id", i, fault=m, devices=1)
            for i, m in hosts
        )
    )


def test_finetune_vit_on_two_hosts_survives_kill_and_preemption(
    flags, uninterrupted_run, tmp_path, capsys
):
    out, copy = tmp_path / "two", tmp_path / "one"
    first, second = run_on_two_hosts(out, *flags, fault="step 6 SIGKILL")
    assert (first.returncode, second.returncode) == (2, -signal.SIGKILL), first.stderr
    assert "Lost contact with another host" in first.stderr
    assert list_saved_steps(out) == [4]

    both = run_on_two_hosts(out, "--resume", "--parallel", "jit", fault="step 0 SIGTERM")
    for host in both:
        assert host.returncode == 128 + signal.SIGTERM, host.stderr
        assert "The run is saved at step 8." in host.stderr
    shutil.copytree(out, copy)

    first, second = run_on_two_hosts(out, "--resume", "--eval-every", 10)
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert "accuracy at step 10" in first.stdout
    assert [line for line in second.stdout.splitlines() if "Gloo" not in line] == []

    assert run_example(copy, "--resume", "--parallel", "pmap", *QUIET) == 0
    assert "Resuming at step 8" in capsys.readouterr().out
    assert (read_metrics(out)["devices"], read_metrics(copy)["devices"]) == (2, 4)
    for resumed in (out, copy):
        assert_same_training(
            read_saved_state(resumed)["params"], read_saved_state(uninterrupted_run)["params"]
        )
        for name, tolerance in {"losses": 1e-5, "test_accuracy": 0.01}.items():
            assert read_metrics(resumed)[name] == pytest.approx(
                read_metrics(uninterrupted_run)[name], abs=tolerance
            )
        assert (resumed / "model" / "model.safetensors").exists()


def test_auto_lr_on_two_hosts_equals_one_host(flags, auto_lr_run, tmp_path):
    more = ("--lr", "auto", "--parallel", "jit")
    first, second = run_on_two_hosts(tmp_path, *flags, *QUIET, *more, fault="load 35 SLOW")
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    for name in ("lr", "head_mult"):
        assert read_metrics(tmp_path)["settings"][name] == pytest.approx(
            read_metrics(auto_lr_run)["settings"][name], rel=0.1
        )


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ([], []),
        (["--distributed"], [((), None)]),
        (
            [
                "--distributed",
                "--coordinator",
                "localhost:9",
                "--num-processes",
                2,
                "--process-id",
                1,
            ],
            [(("localhost:9", 2, 1), "deactivate")],
        ),
    ],
)
def test_finetune_vit_detects_cluster_only_on_request(tmp_path, monkeypatch, more, expected):
    calls = []

    def initialize(*args, cluster_detection_method=None, **_):
        calls.append((args, cluster_detection_method))

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    monkeypatch.setattr(_train, "run_training", lambda *_: None)
    assert run_example(tmp_path, *more) == 0
    assert calls == expected
