"""Tables that branches close over."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from numpy.testing import assert_allclose

import rowax as rx

TABLE = np.random.default_rng(0).standard_normal((200, 4), np.float32)
IDS = np.random.default_rng(1).integers(0, 200, (40, 3)).astype(np.int32)
INDEX = np.random.default_rng(2).integers(0, 2, 40).astype(np.int32)


def run_reference(index, branches, *operands):
    return jax.vmap(lambda i, *row: lax.switch(i, branches, *row))(index, *operands)


def return_ones(ids):
    return jnp.ones(4)


BRANCHES = {
    "indexing": lambda table, route: [return_ones, lambda ids: table[ids].sum(0)],
    "lookup": lambda table, route: [return_ones, lambda ids: rx.lookup(table, ids).prod(0)],
    "pooled": lambda table, route: [return_ones, lambda ids: rx.lookup_pool(table, ids, "mean")],
    "stopped elsewhere": lambda table, route: [
        lambda ids: lax.stop_gradient(table)[ids[0]],
        lambda ids: table[ids].max(0),
    ],
    "a stack": lambda table, route: [return_ones, lambda ids: table[None][0 * ids, ids].sum(0)],
    "nested": lambda table, route: [
        return_ones,
        lambda ids: route(ids % 2, [lambda i: table[i], lambda i: table[i] ** 2], ids).sum(0),
    ],
}


@pytest.mark.parametrize("name", BRANCHES)
def test_only_the_rows_that_a_branch_read_are_listed(name):
    def compute_loss(table, index, route):
        return jnp.sin(route(index, BRANCHES[name](table, route), IDS)).sum()

    sparse = jax.jit(rx.grad(compute_loss), static_argnums=2)
    dense = jax.jit(jax.grad(compute_loss), static_argnums=2)
    for index in (INDEX, 0 * INDEX, 0 * INDEX + 1):
        gradient, expected = sparse(TABLE, index, rx.switch), dense(TABLE, index, run_reference)
        assert set(gradient.ids.tolist()) - {len(TABLE)} == set(IDS[index == 1].ravel())
        assert_allclose(gradient.to_dense(), expected, atol=1e-5)


@pytest.mark.parametrize("tied", [False, True])
def test_a_table_that_both_branches_use(tied):
    def compute_loss(table, route):
        other = (lambda ids: table[ids[0]] * table.sum()) if tied else lambda ids: table[ids[0]]
        return route(INDEX, [other, lambda ids: table[ids].sum(0)], IDS).sum() + table[IDS].sum()

    table = jnp.asarray(TABLE)
    gradient = rx.grad(compute_loss)(table, rx.switch)
    assert isinstance(gradient, rx.SparseRows) != tied
    expected = jax.grad(compute_loss)(table, run_reference)
    assert_allclose(0 * table + gradient, expected, rtol=1e-4)
    assert_allclose(jax.grad(compute_loss)(table, rx.switch), expected, rtol=1e-4)


def test_a_training_step_allocates_no_table_sized_temporary(kernel_set):
    tx, table = rx.optim.adagrad(0.1), jax.ShapeDtypeStruct((1 << 20, 4), jnp.float32)

    def compute_loss(table, index):
        branches = [
            lambda ids: table.astype(jnp.bfloat16)[ids[0]].astype(float),
            lambda ids: jnp.tanh(rx.lookup_pool(table, ids)),
        ]
        return rx.switch(index, branches, IDS).sum()

    def run_step(table, state, index):
        value, gradient = rx.value_and_grad(compute_loss)(table, index)
        updates, state = tx.update(gradient, state, table)
        return optax.apply_updates(table, updates), state, value

    lowered = jax.jit(run_step, donate_argnums=(0, 1)).lower(
        table, jax.eval_shape(tx.init, table), INDEX
    )
    assert lowered.compile().memory_analysis().temp_size_in_bytes < table.size // 4


def test_a_second_eager_gradient_compiles_nothing(caplog):
    def compute_loss(table, index):
        return rx.switch(index, [return_ones, lambda ids: table[ids].sum(0)], IDS).sum()

    table = jnp.asarray(TABLE)
    rx.grad(compute_loss)(table, INDEX)
    with jax.log_compiles():
        rx.grad(compute_loss)(table, 1 - INDEX)
    assert "Compiling" not in caplog.text


def test_export_with_a_symbolic_batch():
    @jax.jit
    def compute_gradient(table, index, ids):
        return rx.grad(
            lambda t: rx.switch(index, [return_ones, lambda ids: t[ids].sum(0)], ids).sum()
        )(table).to_dense()

    shapes = jax.export.symbolic_args_specs((INDEX, IDS), ("b", "b, 3"))
    exported = jax.export.export(compute_gradient, platforms=("cpu", "cuda", "tpu"))(TABLE, *shapes)
    counts = np.bincount(IDS[INDEX == 1].ravel(), minlength=len(TABLE))
    assert_allclose(exported.call(TABLE, INDEX, IDS)[:, 0], counts)
