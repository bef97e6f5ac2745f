import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import rowax as rx
from rowax._cli import checkpoints

STATE = {
    "params/table": np.arange(6, dtype=np.float32).reshape(3, 2),
    "params/half": np.array([1.5, -2], jnp.bfloat16),
    "count": np.array(7, np.int32),
}
POSITION = checkpoints.Position(3, 1, 2, 7, 32, {"loss": 0.1 + 0.2}, [{"loss": 1 / 3}], [48])
TABLE = {"table": jnp.array([[1.0], [2.0], [4.0], [8.0]])}


def assert_intact(file):
    state, position = checkpoints.load_checkpoint(file, "id", bool)
    assert position == POSITION
    assert state.keys() == STATE.keys()
    for name, array in STATE.items():
        np.testing.assert_array_equal(state[name], array, strict=True)


def test_a_truncated_or_altered_file_loads_correctly_or_is_rejected_by_name(tmp_path):
    file = tmp_path / "checkpoint.npz"
    checkpoints.save_checkpoint(file, STATE, POSITION, "id")
    assert_intact(file)
    original, rng, rejected_count = file.read_bytes(), np.random.default_rng(0), 0
    offsets = range(0, len(original), 5)
    for index in offsets:
        altered = bytes([original[index] ^ rng.integers(1, 256)])
        for contents in (original[:index], original[:index] + altered + original[index + 1 :]):
            file.write_bytes(contents)
            try:
                assert_intact(file)
            except ValueError as error:
                assert f"{file} is corrupt" in str(error)
                rejected_count += 1
    assert rejected_count > 1.7 * len(offsets)


def test_a_pickle_is_not_loaded(tmp_path):
    np.savez(tmp_path / "checkpoint.npz", header=np.array([{}], object))
    with pytest.raises(ValueError, match="corrupt"):
        checkpoints.load_checkpoint(tmp_path / "checkpoint.npz", None, bool)


def update_row(tx, params, state, row):
    updates, state = tx.update({"table": rx.SparseRows([row], [[1.0]], 4)}, state, params)
    return optax.apply_updates(params, updates), state


@pytest.mark.parametrize(
    "create_optimizer",
    [
        lambda: rx.optim.sgd(optax.linear_schedule(0.1, 0.0, 4)),
        lambda: rx.optim.adagrad(0.1),
        lambda: rx.optim.rowwise_adagrad(0.1, tables="table"),
        lambda: rx.optim.lazy(optax.adamw(0.1), tables="table"),
        lambda: rx.optim.accumulate(rx.optim.adagrad(0.1), 2),
    ],
    ids=["sgd", "adagrad", "rowwise_adagrad", "lazy", "accumulate"],
)
def test_orbax_restores_an_optimizer_state(tmp_path, create_optimizer):
    tx = create_optimizer()
    saved = update_row(tx, TABLE, tx.init(TABLE), 0)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", saved)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "saved", (TABLE, tx.init(TABLE)))
    resumed, uninterrupted = update_row(tx, *restored, 0), update_row(tx, *saved, 0)
    np.testing.assert_array_equal(resumed[0]["table"], uninterrupted[0]["table"])
    assert jax.tree.structure(restored) == jax.tree.structure(saved)


def test_lazy_adam_keeps_its_step_count_in_a_new_process(tmp_path):
    tx = rx.optim.lazy_adam(0.1, tables="table")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", update_row(tx, TABLE, tx.init(TABLE), 0))
    script = """
import sys, jax.numpy as jnp, optax, orbax.checkpoint as ocp, rowax as rx
tx, template = rx.optim.lazy_adam(0.1, tables="table"), {"table": jnp.zeros((4, 1))}
params, state = ocp.StandardCheckpointer().restore(sys.argv[1], (template, tx.init(template)))
updates, _ = tx.update({"table": rx.SparseRows([1], [[1.0]], 4)}, state, params)
print(*optax.apply_updates(params, updates)["table"].ravel())
"""
    stdout = subprocess.check_output([sys.executable, "-c", script, tmp_path / "saved"])
    np.testing.assert_allclose(list(map(float, stdout.split())), [0.9, 1.92559, 4, 8], atol=1e-5)
