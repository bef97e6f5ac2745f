import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import rowax as rx
from rowax.testing import assert_close

ROWS = np.random.default_rng(0).uniform(0.5, 2, (5, 3)).astype(np.float32)
FEATURES = np.float32([0.5, 1.5, 2.0])
ARITHMETIC = ["add", "sub", "mul", "truediv", "pow"]


def pack_rows(rows, capacity=8, padding=np.nan, lengths=(2, 0, 3)):
    rows = np.asarray(rows)
    padding_rows = np.full((capacity - len(rows), *rows.shape[1:]), padding, rows.dtype)
    return rx.Ragged.from_lengths(np.concatenate([rows, padding_rows]), lengths)


def assert_rows(actual, expected):
    assert actual.lengths.tolist() == [2, 0, 3]
    assert_close(actual.values, pack_rows(expected, actual.capacity, 0).values)


@pytest.mark.parametrize("name", [*ARITHMETIC, "floordiv", "mod", "lt", "le", "gt", "eq", "ne"])
def test_binary_operators_match_numpy(name):
    operation, x = getattr(operator, name), pack_rows(ROWS)
    operands = [(1.5, 1.5), (np.float32(2), 2), (FEATURES, FEATURES)]
    operands += [(jnp.asarray(FEATURES), FEATURES), (pack_rows(ROWS[:, 0]), ROWS[:, :1])]
    for operand, dense in operands:
        assert_rows(operation(x, operand), operation(ROWS, dense))
        assert_rows(operation(operand, x), operation(dense, ROWS))


def test_unary_and_bitwise_operators_and_dtypes():
    x = pack_rows(ROWS - 1)
    assert_rows(abs(-x), abs(ROWS - 1))
    assert_rows(~(x > 0) & (x > -0.3), (ROWS <= 1) & (ROWS > 0.7))
    assert_rows(x * nnx.Param(jnp.asarray(FEATURES)), (ROWS - 1) * FEATURES)
    assert (2.0 * x.astype(jnp.bfloat16)).values.dtype == jnp.bfloat16
    assert x not in (None, "text") and x in {x} and x


def test_matmul_applies_to_each_row():
    x, matrix = pack_rows(ROWS), ROWS[:3, :2]
    assert_rows(x @ matrix, ROWS @ matrix)
    assert_rows(matrix.T @ x, ROWS @ matrix)
    assert_rows(x @ x, (ROWS * ROWS).sum(axis=1))


@pytest.mark.parametrize("name", [*ARITHMETIC, "matmul"])
def test_padding_rows_reach_no_gradient(name):
    operation = getattr(operator, name)

    def compute_loss(weights, x):
        return (operation(x, weights) + operation(weights, x) + operation(x, x)).sum()

    expected = jax.grad(lambda w, rows: jax.vmap(compute_loss, (None, 0))(w, rows).sum(), (0, 1))(
        FEATURES, ROWS
    )
    compute_gradients = jax.jit(jax.grad(compute_loss, (0, 1), allow_int=True))
    for padding in (0, np.nan, -np.inf):
        weight_grads, row_grads = compute_gradients(FEATURES, pack_rows(ROWS, padding=padding))
        assert_close(weight_grads, expected[0])
        assert_close(row_grads.values, pack_rows(expected[1], padding=0).values)


@pytest.mark.parametrize(
    "normalize",
    [
        lambda rows: rows / jnp.linalg.norm(rows, axis=1, keepdims=True),
        lambda rows: (rows - rows.mean(1, keepdims=True)) / rows.std(1, keepdims=True),
    ],
)
def test_map_gives_finite_weight_gradients_for_a_row_normalization(normalize):
    def apply_layer(weights, rows):
        return jnp.sin(normalize(rows @ weights))

    compute_gradient = jax.jit(jax.grad(lambda w, x: x.map(lambda r: apply_layer(w, r)).sum()))
    weights = jnp.eye(3)
    expected = jax.grad(lambda w: apply_layer(w, ROWS).sum())(weights)
    for padding in (0, np.nan):
        assert_close(compute_gradient(weights, pack_rows(ROWS, padding=padding)), expected)
        empty = pack_rows(ROWS[:0], padding=padding, lengths=[0, 0, 0])
        assert_close(compute_gradient(weights, empty), np.zeros((3, 3)))


def test_an_infinite_gradient_of_the_first_row_does_not_become_nan():
    gradient = jax.grad(lambda values: (rx.Ragged(values, [0, 2]) ** 0.5).sum())
    assert gradient(jnp.array([0.0, 1.0, 0.0])).tolist() == [np.inf, 0.5, 0]


def test_lengths_must_match_but_capacities_need_not():
    x, add = pack_rows(ROWS), jax.jit(operator.add)
    for capacity in (5, 11):
        assert_rows(add(x, pack_rows(ROWS, capacity)), 2 * ROWS)
    mismatched = pack_rows(ROWS, lengths=[2, 1, 2])
    with pytest.raises(ValueError, match="sequence 1 has 0 rows in one and 1 in another"):
        x + mismatched
    assert_rows(add(x, mismatched), ROWS * np.nan)


def test_nested_operands_are_compared_at_every_level():
    lists = [[[1.0, 2.0], [3.0]], [[4.0]]]
    x, add = rx.Ragged.from_lists(lists), jax.jit(operator.add)
    for run in (operator.add, add):
        assert run(x, rx.Ragged.from_lists(lists, 6)).to_lists() == [[[2, 4], [6]], [[8]]]
    for other in ([[[1.0, 2.0]], [[3.0], [4.0]]], [[[1.0], [2.0, 3.0]], [[4.0]]]):
        with pytest.raises(ValueError, match="same lengths"):
            x + rx.Ragged.from_lists(other)
        assert np.isnan(add(x, rx.Ragged.from_lists(other)).sum())
    assert x.broadcast_to_rows([7, 9]).to_lists() == [[[7, 7], [7]], [[9]]]
    assert rx.Ragged(x.values, [0, 2]).mean() == 2


def test_reductions_and_broadcast_to_rows():
    x = pack_rows(ROWS)
    assert_close((x.sum(), x.mean(), (x > 1).mean()), (ROWS.sum(), ROWS.mean(), (ROWS > 1).mean()))
    centered = np.concatenate([rows - rows.mean(axis=0) for rows in (ROWS[:2], ROWS[2:])])
    assert_rows(x - x.broadcast_to_rows(rx.sequence_pool(x, "mean")), centered)
    assert rx.Ragged(np.full(2, np.nan), [0, 0]).mean() == 0
    assert rx.Ragged(jnp.ones(1001, jnp.bfloat16), [0, 1001]).mean() == 1
    assert np.isnan(jax.jit(lambda end: rx.Ragged(jnp.ones(2), jnp.array([0, end])).sum())(3))


def test_arithmetic_accepts_rows_sharded_over_an_explicit_axis():
    x = pack_rows(ROWS)
    with jax.set_mesh(jax.make_mesh((2,), ("rows",))):
        sharded = x.with_values(jax.device_put(x.values, jax.P("rows")))
        assert_rows(jax.jit(operator.mul)(sharded, x), ROWS * ROWS)
        assert_close(jax.jit(rx.Ragged.mean)(sharded), ROWS.mean())


def test_arithmetic_exports_with_symbolic_sizes():
    def compute_mean(x, y):
        return (x * y - x.broadcast_to_rows(rx.sequence_pool(y, "sum"))).mean()

    operands = pack_rows(ROWS), pack_rows(ROWS, 6)
    shapes = [rx.Ragged.unchecked(f"{capacity}, _", "b + 1") for capacity in "nm"]
    specs = jax.export.symbolic_args_specs(jax.tree.leaves(operands), jax.tree.leaves(shapes))
    flat = jax.jit(lambda *leaves: compute_mean(*jax.tree.structure(operands).unflatten(leaves)))
    actual = jax.export.export(flat)(*specs).call(*jax.tree.leaves(operands))
    assert_close(actual, compute_mean(*operands))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x + ROWS[:3], "broadcast_to_rows"),
        (lambda x: x + rx.Ragged.from_lists([[1.0]]), "3 sequences"),
        (lambda x: x + "text", "unsupported operand"),
        (lambda x: x + np.full(3, 2**40), "int32 cannot hold"),
        (lambda x: x.map(jnp.add, ROWS), "with_values"),
        (lambda x: x.broadcast_to_rows(ROWS), "each of the 3 sequences"),
        (lambda x: bool(x == x), "ambiguous"),
    ],
)
def test_invalid_operands_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(pack_rows(ROWS))
