import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rowax as rx

pytestmark = pytest.mark.usefixtures("kernel_set")
TABLE = np.array([[1.0], [2.0], [4.0], [8.0]], np.float32)
MODES = ["sum", "mean", "sqrt", "max"]
NAN = np.nan


def apply_step(tx, table, gradient):
    return optax.apply_updates(table, tx.update(gradient, tx.init(table), table)[0])


def pool_reference(table, bags, mode, weights, padding):
    rows, start = [], 0
    for bag in bags:
        indices = np.array([start + n for n, id_ in enumerate(bag) if id_ != padding], int)
        terms = (
            table[np.array([id_ for id_ in bag if id_ != padding], int)] * weights[indices, None]
        )
        start += len(bag)
        if not len(indices):
            rows.append(jnp.zeros(table.shape[1]))
        elif mode == "max":
            rows.append(jnp.take_along_axis(terms, terms.argmax(0)[None], 0)[0])
        else:
            rows.append(terms.sum(0) / len(indices) ** {"sum": 0, "mean": 1, "sqrt": 0.5}[mode])
    return jnp.stack(rows)


@pytest.mark.parametrize("name", ["no_padding", "padding_idx", "padding_negative"])
def test_lookup_matches_paddle(golden, name):
    case = golden(f"lookup_{name}")
    table, ids = jnp.asarray(case["table"]), case["ids"][:, 0]
    padding = int(case["padding_idx"]) % len(table) if "padding_idx" in case else None

    def compute_loss(table):
        return (rx.lookup(table, ids, padding_idx=padding) * case["cotangent"]).sum()

    assert_array_equal(rx.lookup(table, ids, padding_idx=padding), case["out"])
    assert_allclose(jax.grad(compute_loss)(table), case["dense_grad_table"], atol=2e-6)
    assert_allclose(rx.grad(compute_loss)(table).to_dense(), case["dense_grad_table"], atol=2e-6)


def test_sparse_table_matches_paddle(golden):
    case = golden("lookup_selected_rows_table")
    table = rx.SparseRows(case["table_rows"], case["table_values"], int(case["table_height"]))
    assert_array_equal(rx.lookup(table, case["ids"].ravel()), case["out"])


def test_sparse_table_acts_as_its_dense_form():
    def read_rows(values):
        table = rx.SparseRows([3, 1, 3], values, 5)
        return rx.lookup(table, jnp.array([3, 0, 1, 4, 5, -7]), padding_idx=-7)

    values = jnp.array([[1.0], [2.0], [4.0]])
    assert_array_equal(read_rows(values)[:, 0], [5, 0, 2, 0, NAN, 0])
    assert_array_equal(jax.grad(lambda v: read_rows(v)[0, 0])(values)[:, 0], [1, 0, 1])
    assert rx.lookup_pool(rx.SparseRows([3, 1, 3], values, 5), [[3, 1, 0]]).item() == 7


def test_sparse_ids_give_each_row_once():
    rows = rx.lookup(TABLE, rx.SparseRows([3, 1, 3], np.ones((3, 7)), 4))
    assert_array_equal(rows.to_dense()[:, 0], [0, 2, 0, 8])


def test_ragged_ids_give_ragged_rows_with_zero_padding():
    rows = rx.lookup(TABLE, rx.Ragged([3, 1, 99], [0, 1, 1, 2]))
    assert rows.to_lists() == [[[8]], [], [[2]]]
    assert_array_equal(rows.values[2], [0])


@pytest.mark.parametrize("invalid_id", [4, -1, 2**31 - 1, -(2**31)])
def test_invalid_id_raises_on_the_host_and_writes_nothing_on_a_device(invalid_id):
    for ids in (
        [1, invalid_id],
        np.array([1, invalid_id]),
        rx.Ragged.from_lists([[1, invalid_id]]),
    ):
        for function in (rx.lookup, rx.lookup_pool, lambda _, ids: rx.check_ids(ids, 4)):
            with pytest.raises(ValueError, match=f"id {invalid_id} "):
                function(TABLE, ids)
    ids = jnp.array([1, invalid_id])
    assert_array_equal(rx.lookup(TABLE, ids), [[2], [NAN]])
    for mode in MODES:
        assert_array_equal(rx.lookup_pool(TABLE, ids[:, None], mode), [[2], [NAN]])
    gradient = rx.grad(lambda table: rx.lookup(table, ids).sum())(TABLE)
    assert_array_equal(apply_step(rx.optim.sgd(0.5), TABLE, gradient)[:, 0], [1, 1.5, 4, 8])


def test_ids_outside_int32_never_wrap():
    with pytest.raises(ValueError, match=str(2**32 + 1)):
        rx.lookup(TABLE, np.array([2**32 + 1]))
    with pytest.raises(TypeError, match=r"1\.5"):
        rx.lookup(TABLE, [1.5])
    assert_array_equal(
        rx.lookup(TABLE, jnp.array([2**32 - 1], jnp.uint32), padding_idx=-1), [[NAN]]
    )
    assert_array_equal(rx.lookup(jnp.ones((300, 1)), jnp.array([255], jnp.uint8)), [[1]])
    with jax.enable_x64():
        assert_array_equal(rx.lookup(TABLE, jnp.array([2**32 + 1, 1])), [[NAN], [2]])


@pytest.mark.parametrize(
    "tx", [rx.optim.sgd(0.1), rx.optim.adagrad(0.1), rx.optim.lazy_adam(0.1, tables="table")]
)
def test_padding_row_is_never_updated(tx):
    def compute_loss(params):
        return rx.lookup_pool(params["table"], [[2, 0, 3], [1, 0, 0]], padding_idx=0).sum()

    params = {"table": jnp.asarray(TABLE)}
    gradient = rx.grad(compute_loss)(params)
    assert compute_loss(params) == 14
    assert 0 not in gradient["table"].ids
    assert_array_equal(gradient["table"].to_dense()[:, 0], [0, 1, 1, 1])
    assert_array_equal(jax.grad(compute_loss)(params)["table"][:, 0], [0, 1, 1, 1])
    assert apply_step(tx, params, gradient)["table"][0, 0] == 1


@pytest.mark.parametrize("padding", [3, 99])
@pytest.mark.parametrize(("mode", "expected"), [("sum", 5), ("mean", 2.5), ("max", 4)])
def test_padding_entries_are_ignored(mode, expected, padding):
    def compute_loss(table, weights):
        return rx.lookup_pool(
            table, rx.Ragged([0, 2, padding], [0, 2]), mode, weights=weights
        ).sum()

    value, (rows, weights) = rx.value_and_grad(compute_loss, (0, 1))(TABLE, jnp.array([1, 1, NAN]))
    assert value == expected
    assert set(rows.ids.tolist()) == {0, 2, 4}
    assert np.isfinite(rows.values).all()
    assert weights[2] == 0


@pytest.mark.parametrize(("mode", "full"), [("sum", -4), ("mean", -2), ("max", -1)])
def test_empty_bags_give_zero(mode, full):
    bags = rx.Ragged.from_lists([[], [0, 1], [], [2], []])
    pooled = rx.lookup_pool(jnp.array([-3.0, -1.0, 5.0]), bags, mode)
    assert_array_equal(pooled, [0, full, 0, 5, 0])


@pytest.mark.parametrize("mode", MODES)
def test_pooling_and_gradients_match_the_reference(mode):
    rng = np.random.default_rng(0)
    bags = [rng.integers(0, 9, size).tolist() for size in (3, 0, 700, 1, 1500)] + [[2, 2]]
    ids = rx.Ragged.from_lists(bags)
    table, weights, cotangent = (
        jnp.asarray(rng.normal(size=shape), jnp.float32) for shape in [(9, 4), ids.capacity, (6, 4)]
    )

    def compute_actual(table, weights):
        return (rx.lookup_pool(table, ids, mode, weights=weights, padding_idx=2) * cotangent).sum()

    def compute_expected(table, weights):
        return (pool_reference(table, bags, mode, weights, 2) * cotangent).sum()

    expected = jax.jit(jax.value_and_grad(compute_expected, (0, 1)))(table, weights)
    for transform in (rx.value_and_grad, jax.value_and_grad):
        actual = jax.jit(transform(compute_actual, (0, 1)))(table, weights)
        rx.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_max_gives_ties_to_the_first_and_keeps_nan_and_infinity():
    table = jnp.array([1.0, 1.0, NAN, -np.inf])
    assert_array_equal(rx.lookup_pool(table, [[0, 2], [2, 0], [3, 3]], "max"), [NAN, NAN, -np.inf])
    gradient = jax.grad(lambda table: rx.lookup_pool(table, [[1, 0]], "max").sum())(table)
    assert_array_equal(gradient, [0, 1, 0, 0])


@pytest.mark.parametrize("mode", ["mean", "max"])
@pytest.mark.parametrize("table_axis", [None, 0])
def test_vmap_equals_a_loop(mode, table_axis):
    rng = np.random.default_rng(1)
    tables = jnp.asarray(rng.normal(size=(3, 6, 4) if table_axis == 0 else (6, 4)), jnp.float32)
    ids, weights = rng.integers(0, 6, (3, 5)), jnp.asarray(rng.normal(size=(3, 5)), jnp.float32)
    offsets = np.array([[0, 2, 5], [0, 0, 1], [0, 3, 3]])

    def compute_example_loss(table, ids, offsets, weights):
        pooled = rx.lookup_pool(table, rx.Ragged(ids, offsets), mode, weights=weights)
        return jnp.sin(pooled).sum() + jnp.sin(rx.lookup(table, ids)).sum()

    def compute_vmap_loss(tables, weights):
        return jax.vmap(compute_example_loss, (table_axis, 0, 0, 0))(
            tables, ids, offsets, weights
        ).sum()

    def compute_loop_loss(tables, weights):
        example_tables = tables if table_axis == 0 else [tables] * 3
        return sum(map(compute_example_loss, example_tables, ids, offsets, weights))

    actual = jax.jit(rx.value_and_grad(compute_vmap_loss, (0, 1)))(tables, weights)
    rx.testing.assert_close(
        actual, jax.jit(jax.value_and_grad(compute_loop_loss, (0, 1)))(tables, weights)
    )
    assert isinstance(actual[1][0], rx.SparseRows)


def test_per_example_gradients_stack():
    gradient = rx.grad(lambda table, ids: rx.lookup_pool(table, ids, "mean").sum())
    stack = jax.vmap(gradient, (None, 0))(TABLE, jnp.array([[0, 1], [3, 3]]))
    assert stack.shape == (2, 4, 1)
    assert_array_equal(stack.to_dense()[..., 0], [[0.5, 0.5, 0, 0], [0, 0, 0, 1]])


def test_forward_mode_and_second_derivatives():
    def compute_loss(table):
        return (rx.lookup_pool(table, [[0, 2, 2]]) ** 2).sum()

    assert jax.jvp(compute_loss, (TABLE,), (np.ones_like(TABLE),))[1] == 2 * 9 * 3
    assert_array_equal(jax.hessian(compute_loss)(TABLE[:, 0])[2], [4, 0, 8, 0])


def test_nested_ids_pool_the_inner_level():
    ids = rx.Ragged.from_lists([[[0, 1], [2]], [], [[3]]])
    assert rx.lookup_pool(TABLE, ids).to_lists() == [[[3], [4]], [], [[8]]]
    assert rx.lookup(TABLE[:, 0], ids).to_lists() == [[[1, 2], [4]], [], [[8]]]


def test_traced_overflow_gives_nan():
    def read_rows(offsets):
        ids = rx.Ragged(jnp.array([0, 1]), offsets)
        return rx.lookup_pool(TABLE, ids), rx.lookup(TABLE, ids).values

    pooled, rows = jax.jit(read_rows)(jnp.array([0, 1, 3]))
    assert_array_equal(pooled, [[1], [NAN]])
    assert np.isnan(rows).all()


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
@pytest.mark.parametrize("mode", ["mean", "max"])
def test_empty_batches(shape, mode):
    def compute_loss(table):
        ids = np.zeros(shape, int)
        return rx.lookup_pool(table, ids, mode).sum() + rx.lookup(table, ids).sum()

    gradient = jax.jit(rx.grad(compute_loss))(TABLE)
    assert_array_equal(apply_step(rx.optim.adagrad(0.1), TABLE, gradient), TABLE)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_low_precision_is_summed_in_float32(dtype):
    table, ids = jnp.ones((2, 4), dtype), np.zeros((4096, 1), int)
    pooled = rx.lookup_pool(table, ids.T)
    gradient = rx.grad(lambda table: rx.lookup(table, ids).sum())(table).to_dense()
    assert pooled.dtype == gradient.dtype == dtype
    assert pooled[0, 0] == gradient[0, 0] == 4096


def test_float64_keeps_its_precision():
    with jax.enable_x64():
        table, weights = jnp.array([[1.0], [1e-12]]), jnp.array([[1 + 1e-12, 1.0]])
        value, gradient = rx.value_and_grad(
            lambda table: rx.lookup_pool(table, [[0, 1]], weights=weights).sum()
        )(table)
        assert_allclose(value, 1 + 2e-12, rtol=1e-15)
        assert_allclose(apply_step(rx.optim.sgd(1.0), table, gradient)[0], -1e-12, rtol=1e-3)


@pytest.mark.parametrize("shape", [(5, 2, 2), (5, 1100)])
def test_rows_of_any_shape(shape):
    table = jnp.arange(np.prod(shape), dtype=jnp.float32).reshape(shape)
    assert_array_equal(rx.lookup_pool(table, [[4, 1]])[0], table[4] + table[1])
    gradient = rx.grad(lambda table: rx.lookup(table, [4, 4]).sum())(table)
    actual = apply_step(rx.optim.rowwise_adagrad(1.0, tables=True), table, gradient)
    assert_allclose(actual, table.at[4].add(-1), rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rx.lookup_pool(TABLE, [[0]], "min"), "mode must be one of"),
        (lambda: rx.lookup_pool(TABLE, [[0]], weights=[1.0, 2.0]), "shape of ids"),
        (lambda: rx.lookup_pool(TABLE, 0), "scalar"),
        (lambda: rx.lookup(np.arange(3), [0]), "must have a float dtype"),
        (lambda: rx.lookup(TABLE, jnp.array([True])), "must be integers"),
        (lambda: rx.lookup(TABLE, rx.SparseRows([0], [1.0], 9)), "9 rows"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
