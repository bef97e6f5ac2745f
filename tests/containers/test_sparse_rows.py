import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rowax as rx
from rowax._src.kernels import SKIP, Entries


@pytest.fixture
def rows():
    return rx.SparseRows([2, 0, 2], [[1.0], [5.0], [2.0]], 4)


def test_coalesce_matches_paddle(golden, kernel_set):
    case = golden("selected_rows_merge")
    merged = rx.SparseRows(case["rows"], case["values"], int(case["height"])).coalesce()
    count = len(case["merged_rows"])
    assert_array_equal(merged.ids[:count], case["merged_rows"])
    assert_allclose(merged.values[:count], case["merged_values"], atol=1e-6)
    assert (merged.ids[count:] == case["height"]).all()
    assert not merged.values[count:].any()


def test_arithmetic_equals_the_dense_form(rows, kernel_set):
    other = rx.grad(lambda table: rx.lookup_pool(table, [[1, 2]], weights=[[3, 4]]).sum())(
        jnp.ones((4, 1))
    )
    a, b, array = np.array([[5], [0], [3], [0]]), np.array([[0], [3], [4], [0]]), np.ones((4, 1))
    sparse = [rows + other, other - rows, -rows, 2 * rows, rows / jnp.array(4.0), sum([rows] * 2)]
    for actual, expected in zip(sparse, [a + b, b - a, -a, 2 * a, a / 4, 2 * a], strict=True):
        assert_array_equal(actual.to_dense(), expected)
    assert_array_equal(array + rows, array + a)
    assert_array_equal(jnp.asarray(array) - rows, array - a)
    assert_array_equal(rows - array, a - array)


def test_gradient_flows_to_the_values(kernel_set):
    def compute_loss(values):
        rows = rx.SparseRows([2, 0, 2], values, 4)
        return (jnp.arange(4.0) + rows)[2] + 10 * rows.to_dense()[0] + rows.coalesce().values[1]

    assert_array_equal(jax.grad(compute_loss)(jnp.ones(3)), [2, 10, 2])


@pytest.mark.parametrize(
    "misuse",
    [
        lambda rows: rows * rows,
        lambda rows: rows * jnp.ones((4, 1)),
        lambda rows: rows + 1,
        lambda rows: rows + jnp.ones(4),
        np.asarray,
    ],
)
def test_unsupported_operations_raise(rows, misuse):
    with pytest.raises((TypeError, ValueError)):
        misuse(rows)


def test_stock_optimizer_raises_with_a_hint(rows):
    with pytest.raises(TypeError, match=r"rowax\.optim\.lazy"):
        optax.sgd(0.1).update(rows, optax.sgd(0.1).init(jnp.ones((4, 1))))


def test_invalid_ids_raise_or_become_padding():
    with pytest.raises(ValueError, match="id 4 "):
        rx.SparseRows([4], [1.0], 4)
    with pytest.raises(ValueError, match=r"\(2,\) and \(1,\)"):
        rx.SparseRows([0, 1], [1.0], 4)
    for wide in (np.array([2**32 + 1]), [2**64 + 1], np.array([2**32 - 1], np.uint32)):
        with pytest.raises(ValueError, match="int32 cannot hold"):
            rx.SparseRows(wide, [1.0], 4)
    rows = rx.SparseRows(jnp.array([-1, 1]), [np.nan, 2.0], 4)
    assert (rows.ids.tolist(), rows.values.tolist()) == ([4, 1], [0, 2])
    assert_array_equal(rows.to_dense(), [0, 2, 0, 0])


def test_pickle_device_get_and_jit_round_trip(rows):
    for copy in (
        pickle.loads(pickle.dumps(rows)),
        jax.device_get(rows),
        jax.jit(lambda x: x)(rows),
    ):
        assert_array_equal(copy.to_dense(), rows.to_dense())


def test_an_entry_without_a_source_adds_nothing_to_a_sum(kernel_set):
    entries = Entries(jnp.array([1]), jnp.array([SKIP]), None, jnp.ones((1, 1)))
    listed_only = rx.SparseRows.from_entries(entries, (2, 1), jnp.float32)
    assert_array_equal((rx.SparseRows([0], [[5.0]], 2) + listed_only).to_dense(), [[5], [0]])


def test_with_row_axes_splits_entries():
    block = jnp.arange(12.0).reshape(2, 6)
    entries = Entries(jnp.array([2, 0, 9]), jnp.array([1, 0, 0]), jnp.array([2.0, 1, 5]), block)
    coarse = rx.SparseRows.from_entries(entries, (3, 2, 3), jnp.float32)
    fine = coarse.with_row_axes(2)
    assert fine.ids.tolist() == [4, 5, 0, 1, 6, 6]
    assert_array_equal(jax.jit(lambda x: x)(fine).to_dense(), coarse.to_dense())
    assert_array_equal((coarse + fine).to_dense(), 2 * coarse.to_dense())
