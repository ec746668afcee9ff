import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import jax
jax.distributed.initialize({address!r}, 2, {number}, coordinator_bind_address={address!r})
import tests.transforms.two_processes
"""


@pytest.mark.transforms
@pytest.mark.slow
def test_two_processes_on_loopback_equal_one(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {key: value for key, value in os.environ.items() if "proxy" not in key.lower()}
    env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    logs, processes = [tmp_path / f"{i}.log" for i in range(2)], []
    try:
        for i, path in enumerate(logs):
            command = [sys.executable, "-c", SCRIPT.format(address=address, number=i)]
            with path.open("w") as log:
                options = {"cwd": Path(__file__).parents[2], "stdout": log, "stderr": log}
                processes.append(subprocess.Popen(command, env=env, **options))
        for process, path in zip(processes, logs, strict=True):
            assert process.wait(timeout=300) == 0, path.read_text()
            assert "equal" in path.read_text()
    finally:
        for process in processes:
            process.kill()
