"""Coordinates the hosts of a run, and reads and writes its files. The first host prints and writes.

No directory is ever renamed, since a bucket cannot do that, even when it is mounted.
"""

import contextlib
import json
import logging
import os
import pathlib
import re
import sys
import traceback
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import fsspec
import jax
import numpy as np
import pydantic
import tqdm
from etils import epath
from jax.experimental import multihost_utils
from pydantic import JsonValue

from optax_discriminative.examples import _errors
from optax_discriminative.examples._errors import UserError


class Cluster(NamedTuple):
    """The hosts of a run. What is `None` is taken from the environment."""

    coordinator: str | None = None
    num_processes: int | None = None
    process_id: int | None = None


def _join_cluster(cluster: Cluster) -> None:
    try:
        if cluster.coordinator is None:
            jax.distributed.initialize()
        else:
            is_loopback = re.match(r"localhost:|127\.|\[::1]:", cluster.coordinator)
            jax.distributed.initialize(
                *cluster,
                cluster_detection_method="deactivate",
                coordinator_bind_address=cluster.coordinator if is_loopback else None,
            )
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"Cannot join the other hosts ({str(error).splitlines()[0]}). Outside a TPU pod, Slurm "
            "or Open MPI, give each host --coordinator, --num-processes and --process-id."
        ) from error
    if not is_primary_host():
        logging.getLogger("optax_discriminative").setLevel(logging.ERROR)


@contextlib.contextmanager
def join_hosts(cluster: Cluster | None) -> Iterator[None]:
    """Waits for the other hosts, if there are any. It must come before any array is made.

    A `UserError` is raised on all hosts. Any other failure may be this host's alone, so it
    ends the process at once: a normal exit would wait for hosts that are waiting for this one.
    """
    if cluster:
        _join_cluster(cluster)
    try:
        # JAX has just set a handler of its own for SIGTERM.
        with _errors.raise_on_signal(_errors.RESUME_HINT):
            if cluster:
                # CPU hosts connect at their first collective, and wait only 30 s for each other.
                # They have just met, whereas loading can leave one minutes behind.
                multihost_utils.sync_global_devices("joined")
            yield
    except (Exception, _errors.Interrupted) as error:
        if not cluster or isinstance(error, UserError | _errors.CoordinatedInterrupt):
            raise
        if re.search("Gloo|UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED", cause := str(error)):
            message = (
                f"Lost contact with another host ({cause.splitlines()[0]}). {_errors.RESUME_HINT}"
            )
            os._exit(_errors.report_error(UserError(message)))
        if not isinstance(error, OSError | _errors.Interrupted):
            traceback.print_exc()
        os._exit(_errors.report_error(error))


def is_primary_host() -> bool:
    return jax.process_index() == 0


def print_on_primary_host(text: str) -> None:
    if is_primary_host():
        tqdm.tqdm.write(text)
        sys.stdout.flush()


def print_warning(text: str, *, on_any_host: bool = False) -> None:
    if on_any_host or is_primary_host():
        tqdm.tqdm.write(f"warning: {text}", sys.stderr)


def gather_from_hosts(number: int) -> list[int]:
    return np.ravel(multihost_utils.process_allgather(np.uint32(number))).tolist()


@contextlib.contextmanager
def fail_on_all_hosts() -> Iterator[None]:
    """Raises on all hosts if the body raises on one. The body must not wait for other hosts."""
    try:
        yield
    except (UserError, OSError) as error:
        gather_from_hosts(True)
        raise UserError(_errors.format_error(error)) from error
    if any(failed := gather_from_hosts(False)):
        raise UserError(f"Process {failed.index(True)} has failed. Its output gives the cause.")


def check_hosts_agree(values: dict[str, object]) -> None:
    """Raises `UserError` unless all hosts have the same `values`.

    Hosts that differ would wait for each other for ever, or train on the wrong labels.
    """
    sums = np.array(
        [zlib.crc32(json.dumps(value).encode()) for value in values.values()], np.uint32
    )
    gathered = np.reshape(multihost_utils.process_allgather(sums), (-1, len(values)))
    if names := [
        name for name, host_sums in zip(values, gathered.T, strict=True) if len(set(host_sums)) > 1
    ]:
        raise UserError(f"The hosts differ in {names}. Give all the same flags, images and model.")


def check_file_shared(file: epath.Path) -> None:
    """Checks that each host sees what the first has written."""
    with fail_on_all_hosts():
        # Listing a directory, unlike asking for a name, refreshes what NFS has cached of it.
        if not file.parent.is_dir() or file not in file.parent.iterdir():
            raise UserError(
                f"This host does not see {file}, which the first one wrote. --out must be on a "
                "file system that all hosts share."
            )


RECORD, METRICS, PLOT = "run.json", "metrics.json", "training.png"
CHECKPOINTS, LOGS, MODEL = "checkpoints", "tensorboard", "model"


def parse_output_directory(location: str) -> epath.Path:
    # A bucket's listing must not be cached: other hosts write to it too.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return epath.Path(location)


@contextlib.contextmanager
def _report_unwritable(output_directory: epath.Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A bucket's client has errors of its own, in addition to OSError.
        raise UserError(
            f"Cannot write to {output_directory} ({error}). Pass an --out that you may write to."
        ) from error


def list_names(output_directory: epath.Path) -> set[str]:
    with _report_unwritable(output_directory):
        return (
            {path.name for path in output_directory.iterdir()}
            if output_directory.exists()
            else set()
        )


def check_writable(output_directory: epath.Path, export: str) -> None:
    """Creates `output_directory`, and writes a test file in it and in each of the run's existing
    subdirectories.
    """
    existing = list_names(output_directory) & {CHECKPOINTS, LOGS, export}
    with _report_unwritable(output_directory):
        output_directory.mkdir(parents=True, exist_ok=True)
        for directory in (
            output_directory,
            *(output_directory / name for name in existing),
        ):
            write_atomically(directory / "write-check", b"\n")
            (directory / "write-check").unlink()


def write_atomically(path: epath.Path, content: bytes) -> None:
    """Writes a file completely or not at all."""
    partial = path.with_name(path.name + ".partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def write_json(path: epath.Path, value: object) -> None:
    write_atomically(path, json.dumps(value, indent=2).encode() + b"\n")


class StrictFields(pydantic.BaseModel, strict=True, allow_inf_nan=False):
    pass


def read_json(path: pathlib.Path) -> dict[str, JsonValue]:
    try:
        content = json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        fields = re.findall(r'"([^"\n]+)"\s*:', error.doc[: error.pos])
        near = f", after the field {fields[-1]!r}" if fields else ""
        is_comma = re.search(r",\s*[]}]", error.doc)
        raise UserError(
            f"{path} is not valid JSON at line {error.lineno}{near} ({error.msg}). "
            + ("Remove the trailing comma." if is_comma else "Correct it, or download it again.")
        ) from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not in UTF-8 ({error}). Save it in UTF-8.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must contain an object of fields, in braces. Download it again.")
    return content


def validate_fields[Schema: StrictFields](
    schema: type[Schema], content: dict[str, JsonValue], path: pathlib.Path
) -> Schema:
    try:
        return schema.model_validate(content)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "missing":
            raise UserError(f"{path} is missing the field {first['loc'][0]!r}. Add it.") from error
        is_quoted = isinstance(first["input"], str) and first["type"].endswith("_type")
        raise UserError(
            f"The field {first['loc'][0]!r} of {path} has {json.dumps(first['input'])}. "
            f"{first['msg']}{', without quotes' if is_quoted else ''}."
        ) from error
