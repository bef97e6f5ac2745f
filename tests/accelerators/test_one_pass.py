"""The XLA references as an accelerator runs them: their values, and their scatters' hints."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from accelerators import steps

import rowax as rx
from rowax._src import compat, jaxprs
from rowax._src.kernels import Kernel, Schedule
from rowax.testing import assert_close

SIZES = steps.Sizes(rows=96, width=4, bags=8, ids=64)
# Repeats, an empty bag and padding entries, in a table that has more rows than there are ids.
BAGS = rx.Ragged(
    np.random.default_rng(0).zipf(1.3, SIZES.ids).astype(np.int32) % 24,
    np.int32([0, 5, 5, 6, 30, 32, 35, 47, 58]),
)


def is_hint_valid(equation, indices):
    """CPUs ignore the hints, but a GPU gives wrong sums if one is false."""
    batched = len(equation.params["dimension_numbers"].scatter_indices_batching_dims)
    if batched:
        (axis,) = equation.params["dimension_numbers"].scatter_indices_batching_dims
        indices = jnp.moveaxis(indices, axis, 0)
    targets = indices.reshape(len(indices) if batched else 1, -1, indices.shape[-1])
    if equation.params["unique_indices"]:
        return ((targets[:, None] == targets[:, :, None]).all(3).sum(2) == 1).all()
    if equation.params["indices_are_sorted"]:
        return (targets[:, 1:] >= targets[:, :-1]).all()
    return jnp.array(False)


def run_in_one_pass(function, *arguments):
    """The results with each kernel as its `ONE_PASS` reference, and whether each hint is valid."""
    hints = []

    def evaluate(function, *arguments):
        traced, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
        leaves = jaxprs.interpret_jaxpr(
            traced, jax.tree.leaves(arguments), lambda x: x, run_equation
        )
        return jax.tree.unflatten(jax.tree.structure(results), leaves)

    def run_equation(equation, operands):
        kernel = getattr(equation.primitive.impl, "__self__", None)
        if isinstance(kernel, Kernel):
            call = equation.params["call"]
            reference = functools.partial(call.apply, kernel.reference, Schedule.ONE_PASS)
            return jax.tree.leaves(evaluate(reference, *call.unflatten(operands)))
        if body := compat.get_call_body(equation) or equation.params.get("call_jaxpr"):
            return jaxprs.interpret_jaxpr(body, operands, lambda x: x, run_equation)
        if equation.primitive.name.startswith("scatter"):
            hints.append(is_hint_valid(equation, operands[1]))
        return jaxprs.bind_equation(equation, operands)

    def run_checked(*arguments):
        return evaluate(jaxprs.remove_dead_code(function), *arguments), hints

    results, validity = jax.jit(run_checked)(*arguments)
    return results, list(map(bool, validity))


def check_two_steps(name, optimizer, sizes=SIZES, dtype=np.float32):
    function, shapes = steps.get_operator(name, sizes)
    rng = np.random.default_rng(1)
    params = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(dtype), shapes)
    step = steps.make_training_step(function, shapes, optimizer, implementation="xla", sizes=sizes)[
        0
    ]
    # Adam and Adagrad would magnify the rounding errors of a first gradient that is nearly zero.
    state = jax.tree.map(
        lambda x: x + 0.5 if x.ndim and x.dtype == np.float32 and optimizer != "accumulate" else x,
        steps.OPTIMIZERS[optimizer].init(params),
    )
    params, state, _ = (compiled := jax.jit(step))(params, state, BAGS)
    results, hints = run_in_one_pass(step, params, state, BAGS)
    assert_close(results, compiled(params, state, BAGS), atol=1e-4)
    assert hints
    assert all(hints)


@pytest.mark.parametrize("name", steps.NAMES[1:-1])
def test_every_operator(name):
    check_two_steps(name, "adagrad")


@pytest.mark.parametrize("optimizer", steps.OPTIMIZERS)
def test_every_optimizer(optimizer):
    check_two_steps("lookup_pool", optimizer)


@pytest.mark.parametrize("optimizer", ["adamw", "clipped"])
def test_a_table_with_fewer_rows_than_there_are_ids(optimizer):
    check_two_steps("lookup_pool", optimizer, SIZES._replace(rows=24))


def test_bfloat16_weights():
    check_two_steps("lookup_pool", "adamw", dtype=jnp.bfloat16)


STOCK = {
    "nesterov": optax.sgd(0.1, momentum=0.9, nesterov=True),
    "decay first": optax.chain(optax.add_decayed_weights(0.1), optax.adam(0.1)),
    "scheduled adamw": optax.adamw(optax.linear_schedule(0.1, 0.01, 5), weight_decay=0.3),
    "injected": optax.inject_hyperparams(optax.adam)(0.1, b1=0.7),
    "adadelta": optax.adadelta(0.1),
    "amsgrad": optax.amsgrad(0.1),
    "centered rmsprop": optax.rmsprop(0.1, centered=True, momentum=0.5, initial_scale=1),
    "lion": optax.lion(0.1),
    "yogi": optax.yogi(0.1),
}


@pytest.mark.parametrize("name", STOCK)
def test_formulas_in_scatters_equal_dense_optax(name):
    """Every row is touched, so a lazy optimizer must equal the stock one."""
    dense, rng = STOCK[name], np.random.default_rng(0)
    table, first, second = rng.normal(size=(3, 6, 4)).astype(np.float32)
    ids = np.int32([3, 0, 5, 1, 4, 2])

    def step(tx, gradient, table, state):
        updates, state = tx.update(gradient, state, table)
        return optax.apply_updates(table, updates), state

    def sparse_step(rows, *arguments):
        return step(rx.optim.lazy(dense, tables=True), rx.SparseRows(ids, rows[ids], 6), *arguments)

    before = step(dense, first, table, dense.init(table))
    results, hints = run_in_one_pass(sparse_step, second, *before)
    assert_close(results, step(dense, second, *before))
    # One scatter sums the repeated ids, and one writes each table.
    assert hints == [True] * (1 + sum(x.shape == table.shape for x in jax.tree.leaves(before)))


def test_accumulate_updates_a_zero_row_beyond_its_capacity():
    tx = rx.optim.accumulate(
        rx.optim.lazy(optax.add_decayed_weights(1), tables=True), 2, capacity=2
    )

    def two_steps(table):
        state = tx.init(table)
        for ids in ([7, 1, 5], [5, 0, 0]):
            updates, state = tx.update(rx.SparseRows(ids, jnp.zeros((3, 2)), 9), state, table)
        return table + updates

    table, hints = run_in_one_pass(two_steps, np.ones((9, 2), np.float32))
    assert table[:, 1].tolist() == [2, 2, 1, 1, 1, 2, 1, 2, 1]
    assert hints
    assert all(hints)


def test_an_invalid_hint_is_detected():
    def add(ids, **hint):
        return run_in_one_pass(lambda ids: jnp.zeros(4).at[ids].add(1, **hint), np.int32(ids))[1]

    assert add([1, 0], unique_indices=True) == add([1, 1], indices_are_sorted=True) == [True]
    assert add([1, 1], unique_indices=True) == add([1, 0], indices_are_sorted=True) == [False]
    assert add([0, 1]) == [False]
