import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import rowax as rx

SCRIPT = Path(__file__).parents[2] / "models" / "two_tower.py"
TIMEOUT_SECONDS = 600


@pytest.fixture
def start_processes():
    """Start the two-tower model on some processes, and kill them on teardown."""
    started = []

    def start_processes(count, *arguments):
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = f"127.0.0.1:{server.getsockname()[1]}"
        cluster = ["--coordinator", address, "--processes", count]
        for index in range(count):
            options = [*arguments, *([*cluster, "--process-id", index] if count > 1 else [])]
            process = subprocess.Popen(
                [sys.executable, SCRIPT, *map(str, options)],
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                env={**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"},
            )
            started.append(process)
        return started[-count:]

    yield start_processes
    for process in started:
        process.kill()
        process.communicate()


def wait_for_output(processes):
    outputs = [process.communicate(timeout=TIMEOUT_SECONDS)[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), outputs
    return outputs[0]


def load_params(directory, epoch):
    """Restore to the host, independently of the devices that saved the checkpoint."""
    path, checkpointer = directory / str(epoch) / "default", ocp.PyTreeCheckpointer()
    tree = checkpointer.metadata(path).item_metadata.tree
    as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
    return checkpointer.restore(path, restore_args=as_numpy)[:2]


def test_two_processes_resume_after_a_kill_and_equal_one(start_processes, tmp_path):
    remaining, killed = start_processes(2, "--epochs", 10**6, "--checkpoints", tmp_path / "two")
    assert any("saved epoch 1" in line for line in killed.stdout)
    killed.kill()
    remaining.communicate(timeout=TIMEOUT_SECONDS)
    assert remaining.returncode != 0

    epochs = 1 + max(int(x.name) for x in (tmp_path / "two").iterdir() if x.name.isdigit())
    output = wait_for_output(
        start_processes(2, "--epochs", epochs, "--checkpoints", tmp_path / "two")
    )
    assert f"resumed after epoch {epochs - 1}" in output
    wait_for_output(start_processes(1, "--epochs", epochs, "--checkpoints", tmp_path / "one"))
    actual, expected = (load_params(tmp_path / name, epochs) for name in ("two", "one"))
    rx.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
