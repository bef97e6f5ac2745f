"""Sizes at which the CPU kernels change their method: wide rows, and results beyond the cache."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_array_equal

import rowax as rx
from rowax._src import kernels
from rowax.testing import assert_close, random_array

pytestmark = pytest.mark.default_flags

IDS = np.array([[1, 5, 1], [6, 0, 3]], np.int32)
WIDE = 1100


def lookup_packed(table):
    return rx.lookup(table, rx.Ragged([*IDS.ravel(), 0, 0], [0, 3, 6]))


READS = {
    "sum": (
        lambda t, w: rx.lookup_pool(t, IDS, weights=w),
        lambda t, w: jnp.einsum("bl,bld->bd", w, t[IDS]),
    ),
    "max": (lambda t, w: rx.lookup_pool(t, IDS, "max"), lambda t, w: t[IDS].max(1)),
    "sequences": (
        lambda t, w: rx.sequence_pool(lookup_packed(t), "mean"),
        lambda t, w: t[IDS].mean(1),
    ),
}


@pytest.mark.parametrize("name", READS)
def test_wide_rows_match_dense_jax_values_and_gradients(name):
    def make_loss(read):
        return lambda *arguments: jnp.sin(read(*arguments)).mean()

    (sparse_read, dense_read), arguments = (
        READS[name],
        (random_array((7, WIDE)), random_array(IDS.shape)),
    )
    assert "rowax_kernel" in jax.jit(sparse_read).lower(*arguments).as_text()
    assert_close(sparse_read(*arguments), dense_read(*arguments))
    actual = jax.jit(rx.grad(make_loss(sparse_read), (0, 1)))(*arguments)
    assert_close(actual, jax.grad(make_loss(dense_read), (0, 1))(*arguments), atol=1e-8, rtol=1e-4)


@pytest.mark.parametrize(
    ("make", "width"),
    [
        (lambda: rx.optim.lazy(optax.adamw(0.1), tables=True), WIDE),
        (lambda: rx.optim.rowwise_adagrad(0.1, tables=True), 300),
    ],
)
def test_wide_rows_are_updated_as_by_the_reference(make, width):
    table, rows = random_array((7, width)), rx.testing.random_sparse_rows((7, width), seed=1)

    def run_step(tx):
        updates, state = tx.update(rows, tx.update(rows, tx.init(table), table)[1], table)
        return optax.apply_updates(table, updates), state

    with rx.implementation("xla"):
        expected = run_step(make())
    assert_close(run_step(make()), expected)


def test_state_may_be_wider_than_its_table():
    def update(gradient, state, params=None):
        state = state + gradient[:, None]
        return -state.sum(1), state

    widening = optax.GradientTransformation(lambda table: jnp.ones((len(table), 3)), update)
    tx = rx.optim.lazy(widening, tables=True)
    updates, state = tx.update(rx.SparseRows([1], [2.0], 2), tx.init(jnp.ones(2)))
    assert_close((updates, state), (np.array([0, -9.0]), np.array([[1.0] * 3, [3.0] * 3])))


@pytest.mark.parametrize("width", [64, 72, 512])
def test_results_beyond_the_cache_are_complete_and_have_zero_padding(width):
    length = (17 << 20) // (4 * width * 4)
    table, counts = np.asarray(random_array((4, width))), [length] * 4
    ids = np.repeat(np.arange(4, dtype=np.int32), length)
    expected = np.pad(table[ids], ((0, 2 * length), (0, 0)))
    assert_array_equal(rx.lookup(table, ids), table[ids])
    rows = rx.sequence_expand(table, counts, capacity=len(expected))
    assert_array_equal(rows, expected)
    reversed_rows = rx.sequence_reverse(rx.Ragged(rows, [0, len(ids)])).values
    assert_array_equal(reversed_rows, np.pad(table[ids[::-1]], ((0, 2 * length), (0, 0))))


@pytest.mark.default_flags
def test_requesting_huge_pages_for_a_large_step_changes_no_result(monkeypatch):
    table, ids = rx.testing.random_array((50, 32)), rx.testing.random_ragged((40, 5), "int32")

    def compute_loss(table):
        weights, pooled = table[:32], rx.lookup_pool(table, ids)
        mixed = rx.experts(jnp.matmul, jnp.stack([weights, -weights]), ids.lengths % 2, pooled)
        cell = lambda carry, row: (jnp.tanh(carry @ weights + row), None)  # noqa: E731
        return rx.sequence_scan(cell, mixed, rx.lookup(table, ids))[0].sum()

    expected = jax.jit(jax.value_and_grad(compute_loss))(table)
    monkeypatch.setattr(kernels, "MMAP_BYTES", 0)
    jax.clear_caches()
    with kernels.record_choices() as choices:
        rx.testing.assert_close(jax.jit(jax.value_and_grad(compute_loss))(table), expected)
    assert choices.count(("make_room", "numba", "")) == 3
    jax.clear_caches()
