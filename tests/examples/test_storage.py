"""Runs whose --out is a bucket, mounted or not, or cannot be written. No test reaches a cloud."""

import contextlib
import errno
import os
import pathlib
import socket

import fsspec
import orbax.checkpoint as ocp
import pytest
from etils import epath
from fsspec.implementations.local import LocalFileSystem

from optax_discriminative.examples import _trainer
from tests.examples.runs import STEPS, list_saved_steps, read_metrics, read_saved_state, run_example
from tests.examples.test_finetune_vit import read_tensorboard_scalars
from tests.helpers import assert_equal


@pytest.fixture
def forbid_directory_renames(monkeypatch):
    """As under gcsfuse, on a bucket without a hierarchy."""

    def for_files_only(rename):
        def checked(old, new, **options):
            if os.path.isdir(old):
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE), str(old))
            return rename(old, new, **options)

        return checked

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, for_files_only(getattr(os, name)))


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """A file system that keeps gs://bucket in a directory, and lists the files opened for writing.

    Orbax has cloud clients of its own, so it is handed the directory that its gs:// path
    represents.
    """

    def local(path):
        return os.fspath(path).replace("gs://bucket", str(tmp_path))

    class Bucket(LocalFileSystem):
        written = []  # noqa: RUF012

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(local(path))

        def _open(self, path, mode="rb", **options):
            assert "a" not in mode, "A bucket cannot append."
            if "r" not in mode:
                self.written.append(pathlib.Path(path).name)
            return super()._open(path, mode, **options)

    def manager(directory, *, real=ocp.CheckpointManager, **options):
        assert os.fspath(directory) == "gs://bucket/run/checkpoints"
        return real(local(directory), **options)

    real_open = epath.backend.fsspec_backend.open

    @contextlib.contextmanager
    def opened(_, path, mode):
        """Where TensorFlow is installed, etils gives a context manager, and no file."""
        with real_open(path, mode) as file:
            yield file

    monkeypatch.setenv("EPATH_USE_TF", "0")  # TensorFlow would look for the real bucket.
    monkeypatch.setattr(type(epath.backend.fsspec_backend), "open", opened)
    monkeypatch.setattr(type(epath.backend.fsspec_backend), "fs", lambda *_: Bucket())
    monkeypatch.setattr(fsspec, "filesystem", lambda *_, **__: pytest.fail("A real client"))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("A connection"))
    monkeypatch.setattr(ocp, "CheckpointManager", manager)
    return Bucket


@pytest.mark.end_to_end
@pytest.mark.usefixtures("forbid_directory_renames")
def test_finetune_vit_in_bucket_equals_local_run_and_resumes(
    flags, uninterrupted_run, bucket, tmp_path, capsys
):
    out = tmp_path / "run"
    assert run_example("gs://bucket/run", *flags, "--log-every", 0) == 0
    assert "the model is in gs://bucket/run/model" in capsys.readouterr().out
    assert_equal(read_saved_state(out)["params"], read_saved_state(uninterrupted_run)["params"])
    assert (out / "model" / "model.safetensors").exists()
    assert list(read_tensorboard_scalars(out)["loss"].values()) == pytest.approx(
        read_metrics(uninterrupted_run)["losses"]
    )
    assert sum(name.startswith("events.") for name in bucket.written) == 1

    assert run_example("gs://bucket/run", *flags) == 2
    assert "contains another run" in capsys.readouterr().err
    assert run_example("gs://bucket/run/", "--resume", "--steps", STEPS + 1) == 0
    assert f"Resuming at step {STEPS}" in capsys.readouterr().out
    assert list_saved_steps(out) == [STEPS, STEPS + 1]


@pytest.mark.parametrize("method", ["exists", "_open", "mv"])
def test_finetune_vit_exits_early_if_bucket_is_not_writable(flags, bucket, capsys, method):
    def refuse(*_, **__):
        raise RuntimeError("401: anonymous caller")

    setattr(bucket, method, refuse)
    assert run_example("gs://bucket/run", *flags) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert "Cannot write to gs://bucket/run (401: anonymous caller)" in err


@pytest.mark.parametrize("file", ["out", "out/run/tensorboard"])
def test_finetune_vit_exits_early_if_output_path_is_a_file(
    flags, tmp_path, capsys, monkeypatch, file
):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("mine")
    monkeypatch.delattr(_trainer.Trainer, "step")
    assert run_example(tmp_path / "out/run", *flags) == 2
    assert "Cannot write to" in capsys.readouterr().err
    assert (tmp_path / file).read_text() == "mine"
