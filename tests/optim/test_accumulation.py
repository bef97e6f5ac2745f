"""`accumulate` on rounds that touch more rows than its state lists."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rowax as rx
from rowax import optim

ROW_COUNT = 10_000  # Three chunks at capacity=16.
PARAMS = {"table": jnp.ones((ROW_COUNT, 2)), "small": jnp.ones((5, 2)), "bias": jnp.ones(2)}
ADAMW = optim.lazy(
    optax.adamw(optax.linear_schedule(0.5, 0.1, 3), eps=0.01, weight_decay=0.1),
    tables=["table", "small"],
)


def make_step(tx, finish=optax.apply_updates):
    @jax.jit
    def run_step(params, state, gradient):
        updates, state = tx.update(gradient, state, params)
        return finish(params, updates), state

    return run_step


def train(tx, gradients, params=PARAMS):
    run_step, state = make_step(tx), tx.init(params)
    for gradient in gradients:
        params, state = run_step(params, state, gradient)
    return params, state


def make_gradient(size, seed):
    rng = np.random.default_rng(seed)
    values = np.float32(rng.integers(-1, 2, (size, 2)))  # Some rows are touched by zeros alone.
    return {
        "table": rx.SparseRows(rng.permutation(ROW_COUNT)[:size], values, ROW_COUNT),
        "small": rx.SparseRows([seed % 5], [[1.0, 2.0]], 5),
        "bias": np.float32([seed, 1]),
    }


def get_peak_bytes(tx, finish=optax.apply_updates, dtype=jnp.float32):
    def run_step(table, state, ids):
        updates, state = tx.update(rx.grad(lambda x: x[ids].sum())(table), state, table)
        return finish(table, updates), state

    table = jax.ShapeDtypeStruct((1_000_003, 32), dtype)
    arguments = table, jax.eval_shape(tx.init, table), jnp.arange(8)
    compiled = jax.jit(run_step, donate_argnums=(0, 1)).lower(*arguments).compile()
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    "inner",
    [
        optim.apply_if_finite(optax.chain(optim.clip_by_global_norm(1), ADAMW), 1),
        optax.chain(ADAMW, optim.clip_by_global_norm(1)),
    ],
    ids=["chunked", "coupled"],
)
def test_a_round_that_ends_on_a_small_gradient_equals_one_step_on_the_mean(inner):
    gradients = [make_gradient(size, seed) for seed, size in enumerate([3, 3, 9000, 3, 3, 3])]
    means = [
        {name: (first[name] + second[name]) / 2 for name in first}
        for first, second in zip(gradients[::2], gradients[1::2], strict=True)
    ]
    tx = optim.apply_if_finite(optim.accumulate(inner, 2, capacity=16), 1)
    skipped = gradients[3] | {"bias": np.float32([np.nan, 0])}
    params, state = train(tx, [*gradients[:3], skipped, *gradients[3:]])
    rx.testing.assert_close((params, state.inner_state.inner_state), train(inner, means))
    assert state.total_notfinite == 1
    assert not np.asarray(state.inner_state.sums["table"]).view(np.int32).any()


@pytest.mark.parametrize("use", ["eager", "added", "scaled"])
def test_a_new_optimizer_resumes_within_a_large_round(use):
    table = jnp.zeros(200_000)
    large, small = (rx.SparseRows(np.arange(n), np.ones(n), len(table)) for n in (150_000, 1))
    _, state = train(optim.accumulate(optim.sgd(2.0), 2), [large], table)
    tx = optim.accumulate(optim.sgd(2.0), 2)
    assert jax.tree.map(jnp.shape, state) == jax.tree.map(jnp.shape, tx.init(table))
    run_step = make_step(
        tx, (lambda x, rows: x + rows * 1) if use == "scaled" else optax.apply_updates
    )
    actual, _ = (run_step.__wrapped__ if use == "eager" else run_step)(table, state, small)
    assert_array_equal(actual, np.repeat([-2, -1, 0], [1, 149_999, 50_000]))


@pytest.mark.parametrize("row_count", [4, ROW_COUNT])
def test_a_sparse_gradient_may_follow_a_dense_one(row_count):
    table, tx = jnp.zeros(row_count), optim.accumulate(optim.sgd(2.0), 2, capacity=16)
    actual, _ = train(tx, [jnp.ones(row_count), rx.SparseRows([1], [3.0], row_count)], table)
    assert_array_equal(actual, (table - 1).at[1].add(-3))


def test_state_that_reads_a_whole_table_is_updated_once_per_round():
    def update(updates, total, params):
        return updates, total + params

    inner = optax.chain(optax.GradientTransformation(jnp.zeros_like, update), optim.sgd(1.0))
    gradient = rx.SparseRows(np.arange(9000), np.ones(9000), ROW_COUNT)
    _, state = train(optim.accumulate(inner, 1, capacity=16), [gradient], jnp.ones(ROW_COUNT))
    assert_allclose(state.inner_state[0], 1)


@pytest.mark.default_flags
def test_no_temporary_is_as_large_as_a_table():
    table_bytes = 1_000_003 * 32 * 4
    adam = optim.lazy_adam(0.1, tables=True)
    inner = optax.chain(optim.clip_by_global_norm(1), optim.regularize(l2=1, tables=True), adam)
    assert get_peak_bytes(optim.accumulate(inner, 2)) < table_bytes / 2
    assert get_peak_bytes(optim.accumulate(optim.sgd(0.1), 2), dtype=jnp.bfloat16) < table_bytes / 2
    bounded = optim.accumulate(adam, 2, capacity=16, bounded=True)
    assert get_peak_bytes(bounded, lambda x, rows: x + rows / 2) < 10_000


def test_bounded_rejects_a_large_gradient_when_it_is_traced():
    table, tx = jnp.zeros(100), optim.accumulate(optim.sgd(2.0), 2, capacity=4, bounded=True)
    actual, _ = train(tx, [rx.SparseRows(x, [1.0, 1.0], 100) for x in ([1, 2], [3, 4])], table)
    assert_array_equal(actual, table.at[1:5].set(-1))
    with pytest.raises(ValueError, match="need capacity=6"):
        jax.eval_shape(tx.update, rx.SparseRows([1, 2, 3], np.ones(3), 100), tx.init(table))


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_round_equals_one_device_and_gathers_no_table(axis_type):
    tx = optim.accumulate(
        optax.chain(optim.clip_by_global_norm(1), optim.adagrad(1e-3)), 2, capacity=16
    )
    table = jnp.ones((400_000, 2), jnp.bfloat16)
    gradients = [rx.SparseRows(np.arange(n) * 41, np.ones((n, 2)), len(table)) for n in (9000, 2)]
    expected, _ = train(tx, gradients, table)
    assert 0.2 < (expected[::41][:9000] != 1).mean() < 0.3
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), (axis_type,))):
        table, run_step = jax.device_put(table, jax.P("rows")), make_step(tx)
        table, state = run_step(table, tx.init(table), gradients[0])
        compiled = run_step.lower(table, state, gradients[1]).compile()
        assert_array_equal(compiled(table, state, gradients[1])[0], expected)
    assert "[400000" not in compiled.as_text()


def test_a_stack_of_tables_under_shard_map():
    stack, tx = (
        jnp.zeros((2, 5000, 2)),
        optim.accumulate(optim.sgd(1.0), 1, capacity=4, stacks=True),
    )

    def run_step(stack, state, ids):
        gradient = rx.grad(lambda x: jax.lax.psum(x[1][ids].sum(), "data"))(stack)
        return optax.apply_updates(stack, tx.update(gradient, state, stack)[0])

    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P(), jax.P(), jax.P("data")), "out_specs": jax.P()}
    actual = jax.jit(jax.shard_map(run_step, mesh=mesh, **specs))(
        stack, tx.init(stack), jnp.arange(4500)
    )
    assert_array_equal(actual, stack.at[1, :4500].set(-1))
