"""An update that goes straight to the weights takes one pass, and any other use stays correct."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import rowax as rx
from rowax._src import kernels
from rowax.testing import assert_close, random_array

pytestmark = pytest.mark.default_flags

TABLE, IDS = random_array((50_000, 8)), np.array([[3, 7], [7, 49_999]])
OPTIMIZERS = {
    "adagrad": rx.optim.adagrad(0.1),
    "rowwise": rx.optim.rowwise_adagrad(0.1, tables=True),
    "adamw": rx.optim.lazy(optax.adamw(0.1, weight_decay=0.5), tables=True),
    "guarded": rx.optim.apply_if_finite(rx.optim.lazy_adam(0.1, tables=True), 3),
}
ADAGRAD = OPTIMIZERS["adagrad"]


def compute_updates(tx, table, state):
    gradient = rx.grad(lambda table: jnp.sin(rx.lookup_pool(table, IDS)).sum())(table)
    return tx.update(gradient, state, table)


def make_step(tx, finish=optax.apply_updates):
    def run_step(table, state):
        updates, state = compute_updates(tx, table, state)
        return finish(table, updates), state

    return run_step


def list_kernels(run_step, *arguments):
    with kernels.record_choices() as choices:
        jax.jit(run_step).lower(*arguments)
    return {choice.kernel for choice in choices}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_fused_step_equals_the_eager_step(name, kernel_set):
    tx = OPTIMIZERS[name]
    run_step, arguments = make_step(tx), (TABLE, tx.init(TABLE))
    assert "add" not in list_kernels(run_step, *arguments)
    assert_close(jax.jit(run_step)(*arguments), run_step(*arguments))


@pytest.mark.parametrize(
    "finish",
    [
        lambda table, updates: table + updates / 2,
        lambda table, updates: 2 * table + updates,
        lambda table, updates: (table + updates, rx.optim.global_norm(updates)),
    ],
)
def test_other_uses_of_the_updates_take_two_passes(finish):
    run_step, arguments = make_step(ADAGRAD, finish), (TABLE, ADAGRAD.init(TABLE))
    assert "add" in list_kernels(run_step, *arguments)
    assert_close(jax.jit(run_step)(*arguments), run_step(*arguments))


@pytest.mark.parametrize("finish", [optax.apply_updates, lambda table, rows: table + rows / 2])
@pytest.mark.parametrize("iterations", [2, np.int32(2)], ids=["scan", "while"])
def test_a_loop_copies_no_table_for_the_eliminated_form(iterations, finish):
    run_step, arguments = make_step(ADAGRAD, finish), (TABLE, ADAGRAD.init(TABLE))

    def run_loop(table, state, count):
        end = iterations if isinstance(iterations, int) else count
        return lax.fori_loop(0, end, lambda _, both: run_step(*both), (table, state))

    compiled = jax.jit(run_loop, donate_argnums=(0, 1)).lower(*arguments, iterations).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < TABLE.nbytes / 10
    assert_close(
        compiled(*jax.tree.map(jnp.copy, arguments), iterations), run_step(*run_step(*arguments))
    )


def test_vmap_over_a_jitted_step():
    run_step, tables = jax.jit(make_step(ADAGRAD)), jnp.stack([TABLE, -TABLE])
    actual = jax.vmap(run_step)(tables, jax.vmap(ADAGRAD.init)(tables))
    assert_close(jax.tree.map(lambda x: x[1], actual), run_step(-TABLE, ADAGRAD.init(TABLE)))


def test_new_weights_are_differentiable_in_the_old():
    @jax.jit
    def compute_total(table):
        rows = rx.SparseRows([3], np.ones((1, 8), np.float32), len(table))
        return (table + ADAGRAD.update(rows, ADAGRAD.init(table), table)[0]).sum()

    assert_close(jax.grad(compute_total)(TABLE), jnp.ones_like(TABLE))
