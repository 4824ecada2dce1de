import os
import socket
import subprocess
import sys

import pytest

from tests.catalogue import TRANSFORMATIONS
from tests.helpers import ROOT

pytestmark = pytest.mark.end_to_end


def test_update_in_two_processes_equals_one_device():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.devices.worker", address, str(rank)],
            cwd=ROOT,
            env=env | {"JAX_PLATFORMS": "cpu"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        outputs = [worker.communicate(timeout=600)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    for worker, output in zip(workers, outputs, strict=True):
        assert worker.returncode == 0, output
        assert output.count(" is right") == len(TRANSFORMATIONS) + 1
