"""Programs that release 8591d12 exported."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from program import stored_model

import rowax as rx
from rowax._src import kernels
from rowax._src.program.flat import flatten_state

FIXTURES = Path(__file__).parents[1] / "fixtures"


def get_numba_kernels(choices):
    return {choice.kernel for choice in choices if choice.backend == "numba"}


@pytest.mark.parametrize(
    ("recent", "seen", "capacities"),
    [([[5]], [[7]], (1, 1)), ([[1, 2], [], [3]], [[4], [5, 5], []], (3, 3))],
)
def test_equal_sizes_run_on_the_numba_kernels(recent, seen, capacities):
    program = rx.program.load(FIXTURES / "program-v2-kernels")
    batch, state = stored_model.create_batch(recent, seen, capacities), stored_model.init(None)
    with kernels.record_choices() as choices:
        fetches = program.predict(program.state, batch)
        new_state, step_fetches = program.step(program.init(), batch)
    expected_state, expected_step_fetches = jax.jit(stored_model.step)(state, batch)
    jax.tree.map(
        lambda actual, expected: np.testing.assert_allclose(actual, expected, 1e-5, 1e-5),
        (fetches, new_state, step_fetches),
        (
            jax.jit(stored_model.predict)(state, batch),
            flatten_state(expected_state),
            expected_step_fetches,
        ),
    )
    assert get_numba_kernels(choices) >= {"pool", "update", "top_k", "attend", "attend_gradient"}


def test_the_saved_references_run_at_equal_sizes():
    program = rx.program.load(FIXTURES / "program-v2-kernels")
    batch = stored_model.create_batch([[5]], [[7]], (1, 1))
    with rx.implementation("xla"), kernels.record_choices() as choices:
        fetches = program.predict(program.state, batch)
    expected = jax.jit(stored_model.predict)(stored_model.init(None), batch)
    assert not choices and fetches["ids"].tolist() == expected["ids"].tolist()
    np.testing.assert_allclose(fetches["scores"], expected["scores"], rtol=1e-5)


def test_a_program_exported_inside_an_explicit_mesh_runs():
    program = rx.program.load(FIXTURES / "program-v2-mesh")
    fetches = program.predict(program.state, {"ids": rx.Ragged.from_lists([[1, 3], [2]])})
    assert fetches["y"].tolist() == [[4], [2]]


@pytest.mark.parametrize("open_program", [rx.program.load, rx.program.read_state])
def test_sha256_checksums_of_weights_are_verified(tmp_path, open_program):
    path = shutil.copytree(FIXTURES / "program-v2", tmp_path / "program")
    open_program(path)
    (path / "state-0.npy").write_bytes((path / "state-0.npy").read_bytes()[:-4] + bytes(4))
    with pytest.raises(ValueError, match=r"state-0\.npy is corrupt"):
        open_program(path)
