import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rowax as rx
from rowax import optim
from rowax._src.optim.lazy import RowsCoupledError

TABLE = np.array([[1.0], [2.0], [4.0], [8.0]], np.float32)


def train(tx, params, gradients):
    """Return the parameters after each gradient, and the last state."""

    @jax.jit
    def run_step(params, state, gradient):
        updates, state = tx.update(gradient, state, params)
        return optax.apply_updates(params, updates), state

    params = jax.tree.map(jnp.asarray, params)
    state, history = tx.init(params), []
    for gradient in gradients:
        params, state = run_step(params, state, gradient)
        history.append(params)
    return history, state


def make_unit_gradient(*ids):
    return rx.SparseRows(list(ids), np.ones((len(ids), 1)), 4)


def make_paddle_optimizer(name, case):
    value = {key: array.item() for key, array in case.items() if array.ndim == 0}
    rate, steps = value["learning_rate"], []
    if "clip_norm" in value:
        steps.append(optim.clip_by_global_norm(value["clip_norm"]))
    if "l2_touched" in value:
        steps.append(optim.regularize(l2=value["l2_touched"], tables=True))
    if "l1" in value or "l2" in value:
        steps.append(optim.regularize(l1=value.get("l1", 0), l2=value.get("l2", 0)))
    if name.startswith("sgd"):
        return optax.chain(*steps, optim.sgd(rate))
    if name.startswith("adagrad"):
        start = value.get("initial_accumulator", 0)
        return optax.chain(*steps, optim.adagrad(rate, initial_accumulator_value=start))
    if name.startswith("adam_lazy"):
        return optax.chain(*steps, optim.lazy_adam(rate, tables=True))
    # Paddle's momentum and its dense Adam update every row, so they get the dense gradient.
    if name.startswith("adam"):
        return optax.chain(optim.regularize(), optax.adam(rate))
    momentum = optax.sgd(rate, value["momentum"], bool(value.get("nesterov")))
    return optax.chain(*steps, optim.regularize(), momentum)


@pytest.mark.parametrize(
    "name",
    [
        *("sgd", "sgd_l1", "sgd_l2", "sgd_l2_touched", "sgd_clip", "sgd_clip_l2"),
        *("adagrad", "adagrad_initial_accumulator", "adagrad_l2", "adagrad_l2_touched"),
        *("adagrad_clip", "adam_textbook", "adam_lazy_textbook", "adam_lazy_l2_touched_textbook"),
        *("momentum", "momentum_nesterov", "momentum_l2", "momentum_l2_touched"),
    ],
)
def test_matches_paddle(golden, name, kernel_set):
    case = golden(f"optim_{name}")
    table = case["initial_table"]
    pairs = zip(case["grad_rows"], case["grad_values"], strict=True)
    gradients = [rx.SparseRows(ids, values, len(table)) for ids, values in pairs]
    history, _ = train(make_paddle_optimizer(name, case), table, gradients)
    assert_allclose(history, case["table_after_step"], rtol=2e-5, atol=2e-5)


def test_repeated_ids_are_summed_before_squaring(kernel_set):
    (table,), state = train(optim.adagrad(0.1), TABLE, [rx.SparseRows([2, 2], [[3], [4]], 4)])
    assert_allclose(table[:, 0], [1, 2, 3.9, 8], rtol=1e-6)
    assert_array_equal(state[0].accumulator[:, 0], [0, 0, 49, 0])


@pytest.mark.parametrize(
    "tx", [optim.sgd(0.1), optim.adagrad(0.1), optim.lazy_adam(1, tables=True)]
)
def test_updates_are_coalesced_and_do_not_modify_the_parameters(tx, kernel_set):
    table = jnp.asarray(TABLE)
    updates, _ = tx.update(make_unit_gradient(3, 1, 3), tx.init(table), table)
    assert sorted(updates.ids.tolist()) == [1, 3, 4]
    assert (updates.values[:2] < 0).all()
    assert not updates.values[2].any()
    assert_array_equal(table, TABLE)


def test_returned_updates_contain_no_stale_memory():
    tx, table = optim.adagrad(0.1), jnp.ones((4000, 8))
    update = jax.jit(lambda rows: tx.update(rows, tx.init(table))[0])
    update(rx.SparseRows(np.arange(4000), table, 4000))
    block = jax.tree.leaves(update(rx.SparseRows(np.zeros(4000, int), table, 4000)))[0]
    assert block[0].all()
    assert not block[1:].any()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("make", [optim.sgd, lambda rate: optim.adagrad(rate, eps=0)])
def test_sparse_and_dense_gradients_give_the_same_steps(make, dtype, kernel_set):
    rng = np.random.default_rng(0)
    table = jnp.asarray(rng.normal(size=(3000, 8)), dtype)
    values = jnp.asarray(rng.integers(-2, 3, (5000, 8)), dtype)
    gradients = [rx.SparseRows(rng.integers(0, 2900, 5000), values, 3000) for _ in range(2)]
    tx = make(optax.linear_schedule(0.5, 0.1, 2))
    sparse, state = train(tx, table, gradients)
    dense, _ = train(tx, table, [gradient.to_dense() for gradient in gradients])
    assert sparse[-1].dtype == dtype
    assert jnp.bfloat16 not in [leaf.dtype for leaf in jax.tree.leaves(state)]
    rx.testing.assert_close(sparse, dense)


def test_rowwise_adagrad_keeps_one_mean_square_per_row(kernel_set):
    params = {"table": np.zeros((3, 4), np.float32), "bias": np.zeros(2, np.float32)}
    gradient = {"table": rx.SparseRows([1, 1], [[1, 0, 0, 0], [5, 8, 0, 0]], 3), "bias": np.ones(2)}
    (new,), state = train(optim.rowwise_adagrad(0.5, tables="table"), params, [gradient])
    assert_array_equal(state[0].accumulator["table"], [0, 25, 0])
    assert_allclose(new["table"][1], [-0.6, -0.8, 0, 0], rtol=1e-5)
    assert_allclose(new["bias"], [-0.5, -0.5], rtol=1e-5)


def test_lazy_adam_shares_one_step_count(kernel_set):
    history, _ = train(
        optim.lazy_adam(0.1, tables=True), TABLE, [make_unit_gradient(0), make_unit_gradient(1)]
    )
    assert_allclose(history[1][:, 0], [0.9, 1.92559, 4, 8], rtol=1e-5)


def test_a_listed_row_is_touched_even_by_a_zero_gradient(kernel_set):
    history, _ = train(
        optim.lazy(optax.adamw(1, weight_decay=0.5), tables=True),
        TABLE,
        [0 * make_unit_gradient(2)],
    )
    assert_array_equal(history[0][:, 0], [1, 2, 2, 8])


def test_only_named_tables_are_lazy():
    gradients = [{"a": make_unit_gradient(n), "b": make_unit_gradient(n)} for n in (0, 1)]
    history, _ = train(optim.lazy_adam(0.1, tables="a"), {"a": TABLE, "b": TABLE}, gradients)
    dense, _ = train(optax.adam(0.1), TABLE, [gradient["b"].to_dense() for gradient in gradients])
    assert_allclose(history[1]["b"], dense[1], rtol=1e-6)
    assert history[1]["a"][0] == history[0]["a"][0] != history[1]["b"][0]


def test_clipping_takes_the_norm_of_summed_rows(kernel_set):
    gradients = [rx.SparseRows([1, 1], [[1], [2]], 4), jnp.array([4.0])]
    assert optim.global_norm(gradients) == 5
    (rows, dense), _ = optim.clip_by_global_norm(1).update(gradients, optax.EmptyState())
    assert_allclose(rows.to_dense()[:, 0], [0, 0.6, 0, 0], rtol=1e-6)
    assert_allclose(dense, [0.8], rtol=1e-6)
    with pytest.raises(TypeError, match="clip_by_global_norm"):
        optax.clip_by_global_norm(1).update(gradients, optax.EmptyState())


@pytest.mark.parametrize(
    ("tables", "expected"), [(True, [1, 1.7, 4, 8]), (None, [0.95, 1.7, 3.8, 7.6])]
)
def test_decay_reaches_a_touched_row_once(tables, expected, kernel_set):
    tx = optax.chain(optim.regularize(l2=0.5, tables=tables), optim.sgd(0.1))
    assert_allclose(train(tx, TABLE, [make_unit_gradient(1, 1)])[0][0][:, 0], expected, rtol=1e-6)


def test_accumulation_equals_a_step_on_the_mean(kernel_set):
    tx = optim.lazy_adam(optax.linear_schedule(0.5, 0.1, 2), tables="table")
    params = {"table": TABLE, "bias": np.float32(0)}
    batches = [(0, 2, 2), (2,), (3,), (1, 3)]
    gradients = [
        {"table": make_unit_gradient(*ids), "bias": np.float32(len(ids))} for ids in batches
    ]
    means = [{k: (a[k] + b[k]) / 2 for k in a} for a, b in (gradients[:2], gradients[2:])]
    history, _ = train(optim.accumulate(tx, 2, capacity=1), params, gradients)
    first, second = train(tx, params, means)[0]
    rx.testing.assert_close(history, [params, first, first, second])


def test_accumulation_runs_in_scan_where_multisteps_raises():
    def run_scan(tx):
        def run_step(carry, ids):
            updates, state = tx.update(rx.SparseRows(ids, jnp.ones((2, 1)), 4), carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(run_step, (TABLE, tx.init(TABLE)), jnp.array([[0, 2], [2, 3]]))[0][0]

    assert_array_equal(run_scan(optim.accumulate(optim.sgd(1.0), 2))[:, 0], [0.5, 2, 3, 7.5])
    with pytest.raises((TypeError, ValueError)):
        run_scan(optax.MultiSteps(optax.sgd(1.0), 2))


def label_by_rank(tree):
    return jax.tree.map(lambda leaf: leaf.ndim > 1, tree)


def label_by_name(tree):
    return jax.tree.map_with_path(lambda path, _: path[0].key, tree)


COMBINATIONS = {
    "partition": lambda: optax.partition(
        {"table": optim.lazy(optax.sgd(0.5), tables="table"), "bias": optax.sgd(0.5)}, label_by_name
    ),
    "masked": lambda: optax.chain(
        optax.masked(optim.sgd(0.5), {"table": True, "bias": False}),
        optax.masked(optax.sgd(0.5), {"table": False, "bias": True}),
    ),
    "inject sgd": lambda: optax.inject_hyperparams(optim.sgd)(lambda count: 0.5 + count),
    "inject adagrad": lambda: optax.inject_hyperparams(optim.adagrad)(learning_rate=0.5),
    "inject lazy_adam": lambda: optax.inject_hyperparams(optim.lazy_adam)(0.5, tables="table"),
    "inject inside": lambda: optim.lazy(optax.inject_hyperparams(optax.adam)(0.5), tables="table"),
    "partition inside": lambda: optim.lazy(
        optax.partition({"table": optax.adam(0.5), "bias": optax.lamb(0.5)}, label_by_name),
        tables=label_by_rank,
    ),
    "glob": lambda: optim.lazy(optax.sgd(0.5), tables=["tab*"]),
    "mask": lambda: optim.lazy(optax.sgd(0.5), tables={"table": True, "bias": False}),
}


@pytest.mark.parametrize("name", COMBINATIONS)
def test_works_with_optax_combinators(name):
    params = {"table": TABLE, "bias": np.ones(1, np.float32)}
    (new,), _ = train(
        COMBINATIONS[name](), params, [{"table": make_unit_gradient(1), "bias": np.ones(1)}]
    )
    assert_allclose(new["table"][:, 0], [1, 1.5, 4, 8], rtol=1e-5)
    assert_allclose(new["bias"], [0.5], rtol=1e-4)


def list_optax_optimizers():
    for module in (optax, optax.contrib):
        for name, function in sorted(vars(module).items()):
            if inspect.isfunction(function) and not name.startswith(("_", "scale_by")):
                parameters = inspect.signature(function).parameters
                required = {k for k, p in parameters.items() if p.default is p.empty}
                if "learning_rate" in parameters and required <= {"learning_rate", "kwargs"}:
                    yield pytest.param(function, id=f"{module.__name__}.{name}")


ROW_WISE = {
    *("adabelief", "adadelta", "adagrad", "adam", "adamax", "adamw", "adan", "amsgrad", "lion"),
    *("nadam", "radam", "rmsprop", "sgd", "yogi"),
}


@pytest.mark.filterwarnings("ignore:`optimistic_adam` is deprecated")
@pytest.mark.parametrize("make", list(list_optax_optimizers()))
def test_every_optax_optimizer_is_correct_or_raises(make):
    tx = make(learning_rate=0.1, **({"key": 0} if make is optax.noisy_sgd else {}))
    rng = np.random.default_rng(0)
    table, touched = jnp.asarray(rng.normal(size=(6, 4)), jnp.float32), np.array([1, 4, 5])
    gradients = [rx.SparseRows([4, 1, 5, 4], rng.normal(size=(4, 4)), 6) for _ in range(3)]
    dense = [gradient.to_dense() for gradient in gradients]
    try:
        jax.eval_shape(tx.update, dense[0], tx.init(table), table)
    except (
        TypeError,
        ValueError,
    ) as error:  # It needs extra arguments, and must raise the same error.
        with pytest.raises(type(error), match=re.escape(str(error))):
            train(optim.lazy(tx, tables=True), table, gradients)
        return
    with pytest.raises((TypeError, ValueError), match=r"rowax\.optim\.lazy"):
        train(tx, table, gradients)
    try:
        actual = train(optim.lazy(tx, tables=True), table, gradients)[0][-1]
    except RowsCoupledError:
        assert make.__name__ not in ROW_WISE
        return
    # A transformation that treats rows independently gives them the dense result.
    dense_result = train(tx, table, dense)[0][-1]
    assert_allclose(actual, table.at[touched].set(dense_result[touched]), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("tx", "hint"),
    [
        (optax.lamb(0.1), "Clip outside"),
        (optax.lars(0.1), "Clip outside"),
        (optax.sm3(0.1), "Clip outside"),
        (optax.chain(optax.clip_by_global_norm(1), optax.adam(0.1)), "Clip outside"),
        (optax.MultiSteps(optax.sgd(0.1), 2), "accumulate"),
        (optax.chain(optax.apply_every(2), optax.sgd(0.1)), "accumulate"),
        (optax.apply_if_finite(optax.sgd(0.1), 2), "rowax.optim.apply_if_finite"),
        (optax.zero_nans(), "Put it first"),
    ],
)
def test_lazy_rejects_unsupported_transformations_at_init(tx, hint):
    with pytest.raises(ValueError, match=hint):
        optim.lazy(tx, tables=True).init(jnp.ones((4, 4)))


def test_tables_must_match_and_be_sparse():
    params = {"layer": {"embedding": TABLE}}
    with pytest.raises(ValueError, match="'embed' matches no leaf of: layer/embedding"):
        optim.lazy_adam(0.1, tables="embed").init(params)
    with pytest.raises(ValueError, match="names layer/embedding, but its gradient is dense"):
        train(optim.lazy_adam(0.1, tables="layer/embedding"), params, [params])


def test_a_schedule_is_read_at_every_eager_step():
    config = {"rate": 1.0}
    tx, table = optim.lazy(optax.sgd(lambda _: config["rate"]), tables=True), jnp.asarray(TABLE)
    for wrapped in (tx, optim.accumulate(tx, 1), optim.adagrad(lambda _: config["rate"], eps=0)):
        for config["rate"] in (1.0, 0.25):
            updates, _ = wrapped.update(make_unit_gradient(1), wrapped.init(table), table)
            assert updates.to_dense()[1, 0] == -config["rate"]


def test_the_norm_of_factored_updates():
    params = {"pooled": jnp.ones((9, 64)), "coalesced": jnp.ones((9, 64))}
    pooled = rx.grad(lambda table: rx.lookup_pool(table, [[1, 2], [2, 2]]).sum())(params["pooled"])
    tx = optim.rowwise_adagrad(0.1, tables="*")
    updates, _ = tx.update(
        {"pooled": pooled, "coalesced": (7 * pooled).coalesce()}, tx.init(params)
    )
    assert_allclose(optim.global_norm(updates), 0.1 * np.sqrt(4 * 64), rtol=1e-5)


def test_zero_nans_fixes_a_masked_mean_and_keeps_its_state():
    def compute_loss(table, ids):
        mask = ids != 0
        return ((table[ids] * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)).sum()

    table = jnp.ones((4, 2))
    tx = optax.chain(optax.zero_nans(), optim.lazy(optax.adam(0.1), tables=True))
    (new,), state = train(tx, table, [rx.grad(compute_loss)(table, jnp.array([[1, 2], [0, 0]]))])
    assert_allclose(new[:, 0], [1, 0.9, 0.9, 1], rtol=1e-5)
    assert jax.tree.structure(state) == jax.tree.structure(tx.init(table))
    assert state[0].found_nan


@pytest.mark.parametrize(
    ("tx", "hint"),
    [
        (
            optax.chain(
                optim.lazy(optax.scale_by_adam(), tables=True),
                optax.scale_by_learning_rate(lambda _: 0.1),
            ),
            r"inside rowax.optim.lazy\(optax.chain",
        ),
        (optax.MultiSteps(optim.lazy_adam(0.1, tables=True), 2), "accumulate"),
        (optax.masked(optim.sgd(0.1), label_by_rank), "give optax.masked a tree of booleans"),
        (optax.clip_by_global_norm(1), "rowax.optim.global_norm, clip_by_global_norm"),
    ],
)
def test_stock_code_around_lazy_raises_with_a_hint(tx, hint):
    table = jnp.asarray(TABLE)
    for update in (tx.update, jax.jit(tx.update)):
        with pytest.raises((TypeError, ValueError), match=hint):
            update(make_unit_gradient(1), tx.init(table), table)


def test_rowwise_adagrad_on_a_stack_of_tables():
    stack, ids = jnp.ones((2, 3, 2)), jnp.array([2, 2])
    rows = rx.grad(lambda stack: (stack[1][ids] * jnp.array([3.0, 4.0])).sum())(stack)
    (new,), state = train(optim.rowwise_adagrad(1.0, tables=True, stacks=True), stack, [rows])
    assert_array_equal(state[0].accumulator, [[0, 0, 0], [0, 0, 50]])
    assert_allclose(new, stack.at[1, 2].add(-np.array([6, 8]) / 50**0.5), rtol=1e-5)
    with pytest.raises(ValueError, match="stacks="):
        train(optim.rowwise_adagrad(1.0, tables=True), stack, [rows])


def test_the_norm_of_repeated_rows_has_the_dense_derivatives_under_vmap(kernel_set):
    ids = np.int32([[3, 1, 3], [0, 0, 0]])
    values = np.random.default_rng(0).normal(size=(2, 3, 2)).astype(np.float32)

    def compute_sparse_norm(values, ids):
        return optim.global_norm(rx.SparseRows(ids, values, 5))

    def compute_dense_norm(values, ids):
        return jnp.linalg.norm(jnp.zeros((5, 2)).at[ids].add(values))

    for transform in (jax.value_and_grad, jax.hessian):
        actual, expected = (
            jax.jit(jax.vmap(transform(f)))(values, ids)
            for f in (compute_sparse_norm, compute_dense_norm)
        )
        rx.testing.assert_close(actual, expected)
