import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_array_equal

import rowax as rx
from rowax import optim
from rowax._src import kernels

pytestmark = pytest.mark.default_flags


def test_small_adam_steps_accumulate():
    tx = optax.chain(optim.lazy_adam(1e-3, tables=True), optim.stochastic_round())

    def run_step(carry, _):
        updates, state = tx.update(rows, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    table = jnp.ones((101, 8), jnp.bfloat16)
    rows = rx.SparseRows(np.arange(100), table[:100], 101)
    table = np.float32(jax.lax.scan(run_step, (table, tx.init(table)), length=500)[0][0])
    assert abs(table[:100].mean() - 0.5) < 0.005
    assert 0.02 < table[:100].std() < 0.06  # That of 500 independent choices is 0.038.
    assert (table[100] == 1).all()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_stochastic_round_is_unbiased(dtype):
    weights = np.array([1, 1, -3, 0, 2e-6, 5, 1, 1], dtype)
    steps = np.float32([1e-4, -1e-4, 0.31, 1e-6, 1e-8, 0, np.inf, np.nan])
    tx, count = optim.stochastic_round(3), 20_000

    @jax.jit
    def run_step(table, updates):
        return optax.apply_updates(table, tx.update(updates, tx.init(table), table)[0])

    actual = np.float64(run_step(np.tile(weights, (count, 1)), np.tile(steps, (count, 1))))
    exact = np.float64(weights) + steps
    assert_array_equal(actual[:, 5:], np.tile(exact[5:], (count, 1)))
    for column, expected in zip(actual.T[:5], exact, strict=False):
        below, above = np.unique(column)
        assert below < expected < above == np.nextafter(dtype(below), dtype(np.inf))
        assert abs(column.mean() - expected) < 0.015 * (above - below)


def test_sparse_and_dense_updates_get_the_same_choices_and_wide_weights_none(kernel_set):
    params = [jnp.ones((50, 8), jnp.bfloat16), jnp.ones(3)]
    rows = rx.SparseRows([*range(5, 40), 7], np.full((36, 8), 0.002, np.float32), 50)

    def run_step(seed, update):
        tx = optim.stochastic_round(seed)
        updates, _ = jax.jit(tx.update)([update, jnp.full(3, 1e-4)], tx.init(params), params)
        return optax.apply_updates(params, updates)

    table, bias = run_step(0, rows)
    assert_array_equal(table, run_step(0, rows.to_dense())[0])
    assert (table != run_step(1, rows.to_dense())[0]).any()
    assert_array_equal(bias, np.float32(1) + np.float32(1e-4))


OPTIMIZERS = {
    "sgd": optim.sgd(1e-3),
    "adagrad": optim.adagrad(1e-2, initial_accumulator_value=100),
    "rowwise_adagrad": optim.rowwise_adagrad(1e-3, tables="table"),
    "lazy_adam": optim.lazy_adam(1e-3, tables="table"),
    "momentum": optim.lazy(optax.sgd(1e-4, momentum=0.5), tables="table"),
    "wrapped": optim.apply_if_finite(optim.accumulate(optim.lazy_adam(1e-3, tables="table"), 2), 1),
}
ROWS = rx.SparseRows(np.arange(100), np.ones((100, 8), np.float32), 101)


def make_step(tx, gradients):
    def run_step(params, state):
        updates, state = tx.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    return run_step


def train(tx, params, gradients, step_count):
    run_step = make_step(tx, gradients)
    return jax.lax.scan(
        lambda x, _: (run_step(*x), None), (params, tx.init(params)), length=step_count
    )[0][0]


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, jnp.bfloat16) for name in OPTIMIZERS), ("momentum", jnp.float16)]
)
def test_narrow_weights_follow_float32_weights_by_default(name, dtype):
    actual, expected = (
        train(
            OPTIMIZERS[name],
            {"table": jnp.ones((101, 8), x), "bias": jnp.ones(800, x)},
            {"table": ROWS, "bias": jnp.ones(800, x)},
            200,
        )
        for x in (dtype, jnp.float32)
    )
    table = np.float32(actual["table"])
    assert expected["table"][0, 0] < 0.98
    assert abs(table[:100].mean() - expected["table"][0, 0]) < 0.003
    assert (table[100] == 1).all()
    # Rows and columns make independent choices.
    assert table[:100].std(0).all()
    assert table[:100].std(1).mean() > 0.001
    if name != "momentum":  # `lazy` leaves other leaves to the stock optimizer.
        assert abs(np.float32(actual["bias"]).mean() - expected["bias"][0]) < 0.02


@pytest.mark.parametrize("width", [8, 512])
def test_default_choices_do_not_depend_on_fusion_back_end_or_sparsity(width):
    # The updates are exactly -2**-10, so no back end's arithmetic can change their bits.
    tx, table = optim.adagrad(2**-10, eps=0), jnp.ones((40, width), jnp.bfloat16)
    rows, state = rx.SparseRows([30, 3, 7, 3], np.ones((4, width), np.float32), 40), tx.init(table)
    run_step = jax.jit(lambda gradient, *args: make_step(tx, gradient)(*args)[0])
    with kernels.record_choices() as choices:
        expected = run_step(rows, table, state)
    assert [x.backend for x in choices if x.kernel in ("update", "add")] == ["numba"]
    assert set(np.float32(expected).ravel()) == {1, 1 - 2**-8}
    assert_array_equal(make_step(tx, rows)(table, state)[0], expected)
    assert_array_equal(run_step(rows.to_dense(), table, state), expected)
    with rx.implementation("xla"):
        assert_array_equal(run_step(rows, table, state), expected)


@pytest.mark.parametrize("gradient", [ROWS, ROWS.to_dense()], ids=["sparse", "dense"])
def test_a_chained_stochastic_round_replaces_the_default_rounding(gradient):
    table = jnp.ones((101, 8), jnp.bfloat16)
    tx, stock = (optax.chain(x.sgd(1e-3), optim.stochastic_round(5)) for x in (optim, optax))
    assert_array_equal(train(tx, table, gradient, 5), train(stock, table, ROWS.to_dense(), 5))


def test_rows_from_no_optimizer_are_rounded_to_the_nearest():
    table = jnp.ones((101, 8), jnp.bfloat16)
    assert_array_equal(jax.jit(optax.apply_updates)(table, ROWS * -1e-3), table)


def test_a_rounded_step_has_the_derivative_of_the_exact_step():
    def compute_total(rate):
        tx, params = optim.sgd(rate), [jnp.ones((101, 8), jnp.bfloat16), jnp.ones(4, jnp.bfloat16)]
        params, _ = make_step(tx, [ROWS, jnp.ones(4)])(params, tx.init(params))
        return sum(x.sum(dtype=jnp.float32) for x in params)

    assert jax.grad(compute_total)(1e-3) == -804
