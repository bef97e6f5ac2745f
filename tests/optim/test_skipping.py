"""`apply_if_finite` and `accumulate`, which update only if a condition holds."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rowax as rx
from rowax import optim
from rowax._src.kernels import Entries

PARAMS = {"table": np.float32([[1], [2], [4], [8]]), "bias": np.zeros(1, np.float32)}
SCHEDULE = optax.linear_schedule(0.5, 0.1, 3)


def make_step(tx):
    def run_step(params, state, gradient):
        updates, state = tx.update(gradient, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(run_step)


def train(tx, gradients, params=PARAMS):
    run_step, state = make_step(tx), tx.init(params)
    for gradient in gradients:
        params, state = run_step(params, state, gradient)
    return params, state


def make_gradient(ids, value=1.0, bias=1.0):
    return {"table": rx.SparseRows(ids, [[1.0], [value]], 4), "bias": np.float32([bias])}


@pytest.mark.parametrize(
    "inner",
    [
        optim.sgd(SCHEDULE),
        optim.rowwise_adagrad(SCHEDULE, tables="table"),
        optax.chain(optim.clip_by_global_norm(1), optim.lazy_adam(SCHEDULE, tables="table")),
        optax.chain(optim.regularize(l2=0.1), optax.adam(SCHEDULE)),
        optim.accumulate(optim.lazy_adam(SCHEDULE, tables="table"), 2),
    ],
)
def test_a_skipped_step_changes_no_state(inner):
    finite = [
        make_gradient([0, 1]),
        make_gradient([1, 1]),
        make_gradient([2, 1]),
        make_gradient([0, 3]),
    ]
    nonfinite = [
        make_gradient([3, 1], np.nan),
        make_gradient([2, 3], np.inf),
        make_gradient([0, 1], bias=np.nan),
    ]
    mixed = [finite[0], nonfinite[0], finite[1], nonfinite[1], finite[2], nonfinite[2], finite[3]]
    params, state = train(optim.apply_if_finite(inner, 1), mixed)
    rx.testing.assert_close((params, state.inner_state), train(inner, finite))
    assert (state.total_notfinite, state.notfinite_count, state.last_finite) == (3, 0, True)


def test_error_counts_and_limit_match_optax():
    gradients = [make_gradient([0, 1]), *[make_gradient([2, 3], np.nan)] * 3]
    as_dense = [x | {"table": x["table"].to_dense()} for x in gradients]
    tx, stock = (module.apply_if_finite(optim.adagrad(0.5), 2) for module in (optim, optax))
    for count in (3, 4):
        expected = jax.tree.leaves(train(stock, as_dense[:count]))
        # Optax's version is correct on sparse gradients too, but copies the tables.
        for actual in (train(tx, gradients[:count]), train(stock, gradients[:count])):
            for one, other in zip(jax.tree.leaves(actual), expected, strict=True):
                assert_allclose(one, other, rtol=1e-6)


def test_only_what_reaches_a_row_counts_as_not_finite():
    tx, table = optim.apply_if_finite(optim.sgd(1.0), 9), jnp.ones((4, 1))

    def is_finite(ids, scale, block):
        entries = Entries(jnp.array(ids), jnp.array([0, 1]), jnp.array(scale), jnp.array(block))
        rows = rx.SparseRows.from_entries(entries, table.shape, table.dtype)
        return tx.update(rows, tx.init(table))[1].last_finite

    assert is_finite([1, 4], [1, np.nan], [[1], [np.nan], [np.inf]])
    assert not is_finite([1, 2], [1, np.nan], [[1.0], [1], [1]])
    assert not is_finite([1, 1], [1.0, 1], [[2e38], [2e38], [1]])


@pytest.mark.default_flags
def test_no_table_is_copied(kernel_set):
    adam = optax.chain(optim.clip_by_global_norm(1), optim.lazy_adam(0.1, tables=True))
    tx = optim.apply_if_finite(optim.accumulate(adam, 4, capacity=16), 3)

    def run_step(table, state, ids):
        rows = rx.grad(lambda table: jnp.sin(rx.lookup_pool(table, ids)).sum())(table)
        updates, state = tx.update(rows, state, table)
        return optax.apply_updates(table, updates), state

    table = jax.ShapeDtypeStruct((1_000_003, 8), jnp.float32)
    arguments = table, jax.eval_shape(tx.init, table), jnp.zeros((4, 4), jnp.int32)
    compiled = jax.jit(run_step, donate_argnums=(0, 1)).lower(*arguments).compile()
    assert not re.findall(r"f32\[1000003,8\]\S* copy\(", compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < 1_000_003 * 8 * 4


@pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")
def test_accumulation_finds_rows_past_its_capacity_and_restores(tmp_path):
    """Rows 5 and 6 are touched by zeros alone, and must still decay."""
    import orbax.checkpoint as ocp

    inner = optim.lazy(optax.adamw(0.1, weight_decay=0.5), tables=True)
    tx, table = optim.accumulate(inner, 3, capacity=2), jnp.ones((9, 1))
    batches = [([7, 5, 1], [1, 0, 2]), ([6, 6, 0], [1, -1, 3]), ([1, 1, 1], [1, 1, 1])]
    gradients = [rx.SparseRows(ids, np.float32(values)[:, None], 9) for ids, values in batches]
    _, state = train(tx, gradients[:2], table)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        state = checkpointer.restore(tmp_path / "state", tx.init(table))
    actual, state = make_step(tx)(table, state, gradients[2])
    assert_allclose(actual, train(inner, [sum(gradients) / 3], table)[0], rtol=1e-6)
    assert_array_equal(np.flatnonzero(actual != 1), [0, 1, 5, 6, 7])
    assert not np.asarray(state.sums).view(np.int32).any()
