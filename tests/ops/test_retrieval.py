import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rowax as rx
from rowax.testing import assert_close, random_array


def rank_reference(queries, table, k, bias=0, exclude=()):
    """Sort on the host: NaN first, then descending scores, then ascending ids."""
    with np.errstate(invalid="ignore"):
        scores = (np.float64(queries)[:, None] * np.float64(table)).sum(axis=2) + bias
    for query, ids in enumerate(exclude):
        scores[query, ids] = -np.inf
    ids = np.lexsort((np.nan_to_num(-scores, nan=0, posinf=1e99, neginf=-1e99), ~np.isnan(scores)))[
        :, :k
    ]
    best = np.take_along_axis(scores, ids, axis=1)
    return best, np.where(best == -np.inf, -1, ids)


def make_inputs(batch, num_rows, width, seed=0):
    """Return small integers, so that every score is exact and many are equal."""
    rng = np.random.default_rng(seed)
    shapes = (batch, width), (num_rows, width), (num_rows,)
    queries, table, bias = (np.float32(rng.integers(-3, 4, shape)) for shape in shapes)
    seen = [rng.integers(0, num_rows, rng.integers(0, 40)) for _ in range(batch)]
    return queries, table, bias, seen


@pytest.mark.parametrize(
    ("batch", "num_rows", "width", "k"),
    [(2, 30_011, 19, 5), (16, 7, 2, 7), (5, 1000, 170, 200), (577, 8000, 1, 9)],
)
def test_top_k_equals_a_full_sort(kernel_set, batch, num_rows, width, k):
    queries, table, bias, seen = make_inputs(batch, num_rows, width)
    table[[1, -1], 0], bias[[2, 3]] = (np.nan, -np.nan), (np.inf, -np.inf)
    seen[0] = rank_reference(queries[:1], table, 4, bias)[1][0, 1:]
    exclude = rx.Ragged.from_lists(seen)
    exclude.values[exclude.offsets[-1] :] = 0
    actual = rx.top_k(queries, table, k, bias=bias[:, None], exclude=exclude)
    assert_close(actual, rank_reference(queries, table, k, bias, seen), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_top_k_in_other_dtypes_and_for_a_nan_query(dtype):
    queries, table, *_ = make_inputs(4, 100, 3)
    queries[2, 0] = np.nan
    with jax.enable_x64(dtype == "float64"):
        actual = rx.top_k(queries, jnp.asarray(table, dtype), 6)
    assert actual[0].dtype == (np.float64 if dtype == "float64" else np.float32)
    assert_close(actual, rank_reference(queries, table, 6), rtol=0, atol=0)


def test_top_k_ranks_float64_scores_that_tie_in_float32(kernel_set):
    table = 1 + 2.0**-40 * np.array([[1], [3], [0], [2]])
    with jax.enable_x64():
        scores, ids = rx.top_k(np.ones((1, 1)), table, 3)
    assert ids.tolist() == [[1, 3, 0]] and scores.tolist() == [table[[1, 3, 0], 0].tolist()]


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray, rx.Ragged.from_lists])
def test_top_k_excludes_an_incomplete_previous_result(kernel_set, convert):
    queries, table, bias, _ = make_inputs(3, 7, 2)
    first_page = rx.top_k(queries, table, 4, bias=np.float32([0, 0, *[-np.inf] * 5]))[1]
    assert (first_page[:, 2:] == -1).all()
    actual = rx.top_k(queries, table, 7, bias=bias, exclude=convert(first_page))
    assert_close(actual, rank_reference(queries, table, 7, bias, [[0, 1]] * 3))


def test_top_k_result_serves_as_ids_and_as_negatives():
    queries, table, *_ = make_inputs(2, 3, 2)
    ids = rx.top_k(queries, table, 3, exclude=[[0], [1]])[1]
    assert_close(rx.lookup_pool(table, ids, padding_idx=-1), table.sum(axis=0) - table[:2])
    options = {"sampler": rx.samplers.Uniform(3), "negatives": ids, "padding_idx": -1}
    expected = -np.diagonal(jax.nn.log_softmax(queries @ table.T))
    assert_close(rx.sampled_softmax(queries, [0, 1], table, **options).loss, expected)


def test_invalid_traced_exclusions_give_nan(kernel_set):
    queries, table, bias, _ = make_inputs(3, 7, 2)
    search = jax.jit(lambda seen: rx.top_k(queries, table, 7, bias=bias, exclude=seen))
    scores, ids = search(np.int32([[1, 7], [2, 2], [-2, 0]]))
    assert np.isnan(scores).all(axis=1).tolist() == (ids == -1).all(axis=1).tolist() == [1, 0, 1]
    assert_close((scores[1:2], ids[1:2]), rank_reference(queries[1:2], table, 7, bias, [[2]]))
    for offsets in ([0, 1, 2, 5], [0, 2, 1, 3], [-(2**31), 0, 1, 2**31 - 1]):
        assert np.isnan(
            search(rx.Ragged.unchecked(np.zeros(4, np.int32), np.int32(offsets)))[0]
        ).all()


@pytest.mark.parametrize(("batch", "k"), [(0, 2), (2, 0)])
def test_empty_searches(batch, k):
    actual = rx.top_k(np.ones((batch, 2)), np.ones((5, 2)), k, exclude=[[]] * batch)
    assert [x.shape for x in actual] == [(batch, k)] * 2


@pytest.mark.default_flags
def test_top_k_under_vmap_has_sparse_gradients():
    params = random_array((2, 3, 4)), random_array((12, 4), seed=1), random_array((12,), seed=2)

    def compute_actual(params):
        search = functools.partial(rx.top_k, table=params[1], k=2, bias=params[2])
        return jnp.sin(jax.vmap(search)(params[0])[0]).sum()

    def compute_expected(params):
        return jnp.sin(jax.lax.top_k(params[0] @ params[1].T + params[2], 2)[0]).sum()

    actual = jax.jit(rx.value_and_grad(compute_actual, sparse=(False, True, True)))(params)
    assert_close(actual, jax.jit(jax.value_and_grad(compute_expected))(params))


@pytest.mark.parametrize(
    ("axis_type", "table_spec", "batch_spec"),
    [("Explicit", ("x",), ("y",)), ("Auto", (("x", "y"),), ()), ("Auto", ("x", "y"), ())],
)
def test_top_k_of_a_sharded_and_padded_table(axis_type, table_spec, batch_spec):
    queries, table, bias, seen = make_inputs(6, 101, 4)
    bias -= 99  # A row of padding would now score best.
    mesh = jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType[axis_type],) * 2)
    tables = [
        rx.sharding.shard_table(
            array, jax.NamedSharding(mesh, jax.P(*table_spec[: array.ndim])), row_multiple=multiple
        )
        for array, multiple in ((table, 40), (bias, 40 if batch_spec else 1))
    ]
    search = jax.jit(lambda x, table, bias, seen: rx.top_k(x, table, 35, bias=bias, exclude=seen))
    with jax.set_mesh(mesh):
        arguments = jax.device_put(queries, jax.P(*batch_spec)), *tables, rx.Ragged.from_lists(seen)
        compiled = search.lower(*arguments).compile()
        assert_close(
            compiled(*arguments), rank_reference(queries, table, 35, bias, seen), rtol=0, atol=0
        )
    assert "f32[120,4]" not in compiled.as_text()


def test_top_k_uses_bounded_memory_and_exports_with_any_batch():
    shapes = jax.ShapeDtypeStruct((512, 8), "f"), jax.ShapeDtypeStruct((1_000_000, 8), "f")
    search = jax.jit(functools.partial(rx.top_k, k=100))
    with rx.implementation("xla"):
        assert search.lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 64 << 20

    queries, table, _, seen = make_inputs(3, 20_000, 2)
    search = jax.jit(lambda x, *seen: rx.top_k(x, table, 3, exclude=rx.Ragged(*seen)))
    arguments = queries, *jax.tree.leaves(rx.Ragged.from_lists(seen))
    specs = jax.export.symbolic_args_specs(arguments, ("b, _", "n", "b + 1"))
    exported = jax.export.export(search, platforms=["cpu", "cuda", "tpu"])(*specs)
    assert_close(exported.call(*arguments), rank_reference(queries, table, 3, 0, seen))


def compute_reference_loss(queries, candidates, ids, *, log_q, temperature):
    batch = len(queries)
    logits = queries @ candidates.T / temperature - log_q
    repeats = (ids[:batch, None] == ids) & ~jnp.eye(batch, len(ids), dtype=bool)
    return -jnp.diagonal(jax.nn.log_softmax(jnp.where(repeats, -jnp.inf, logits)))


def make_gradient_function(loss, ids):
    def compute_total(params):
        losses = loss(*params[:2], ids, log_q=params[2], temperature=params[3])
        return (losses * jnp.cos(np.arange(len(losses)))).sum(), losses

    return jax.jit(jax.grad(compute_total, has_aux=True))


def make_softmax_inputs(batch, count, width, temperature=0.7):
    shapes = (batch, width), (count, width), (count,)
    return *(np.asarray(random_array(s, seed=n)) for n, s in enumerate(shapes)), np.float32(
        temperature
    )


@pytest.mark.default_flags
@pytest.mark.parametrize(("batch", "count", "width"), [(5, 5, 3), (130, 700, 200)])
def test_in_batch_softmax_is_the_cross_entropy(batch, count, width):
    params, ids = make_softmax_inputs(batch, count, width), np.arange(count) % (batch - 2)
    expected = make_gradient_function(compute_reference_loss, ids)(params)
    for kernels in ("auto", "xla"):
        with rx.implementation(kernels):
            assert_close(
                make_gradient_function(rx.in_batch_softmax, ids)(params),
                expected,
                rtol=1e-4,
                atol=1e-4,
            )


def test_in_batch_softmax_at_the_extremes(kernel_set):
    def compute_results(ids, params):
        return make_gradient_function(rx.in_batch_softmax, ids)(params)

    gradients, losses = compute_results(np.zeros(5, int), make_softmax_inputs(5, 5, 3))
    assert not any(np.any(x) for x in (*gradients, losses))
    sharp = make_softmax_inputs(5, 5, 3, temperature=1e-4)
    gradients, losses = compute_results(
        np.arange(5), (*sharp[:2], np.float32([0, -np.inf, 0, 0, 0]), sharp[3])
    )
    assert all(np.isfinite(x).all() for x in (*gradients, losses)) and losses.max() > 1000
    easy = 30**0.5 * np.eye(5, 5, dtype=np.float32)
    assert_close(
        rx.in_batch_softmax(easy, easy), np.full(5, 4 * np.exp(-30), "f"), rtol=1e-4, atol=0
    )
    assert rx.in_batch_softmax(easy[:0], easy[:0]).shape == (0,)


def test_in_batch_softmax_distinguishes_int64_ids():
    with jax.enable_x64():
        vectors, ids = jnp.zeros((3, 2), jnp.float32), jnp.array([1, 2**32 + 1, 1])
        assert_close(rx.in_batch_softmax(vectors, vectors, ids), np.log([2, 3, 2]))


@pytest.mark.parametrize(
    "ids",
    [
        np.array([5, 2**32 + 5, 5]),
        np.array([2**64 - 1, 2**64 - 2, 2**64 - 1], np.uint64),
        np.array([2**32 - 1, 7, 2**32 - 1], np.uint32),
        [2**63 + 1, -1, 2**63 + 1],
        [2**70, 2**70 + 1, 2**70],
    ],
)
def test_in_batch_softmax_compares_host_ids_of_any_value(ids):
    vectors = jnp.zeros((3, 2))
    assert_close(rx.in_batch_softmax(vectors, vectors, ids), np.log([2, 3, 2]))


def test_in_batch_softmax_on_a_mesh_and_exported():
    params, ids = make_softmax_inputs(6, 6, 3), np.int32([1, 2, 1, 4, 5, 4])
    step, expected = (
        make_gradient_function(rx.in_batch_softmax, ids),
        make_gradient_function(compute_reference_loss, ids)(params),
    )
    with jax.set_mesh(jax.make_mesh((2,), ("x",))):
        assert_close(step(jax.device_put(params, (*[jax.P("x")] * 3, jax.P()))), expected)
    loss = jax.jit(jax.grad(lambda x: rx.in_batch_softmax(x, jnp.sin(x)).sum()))
    specs = jax.export.symbolic_args_specs(params[:1], "b, _")
    exported = jax.export.export(loss, platforms=["cpu", "cuda", "tpu"])(*specs)
    assert_close(exported.call(params[0]), loss(params[0]))


ONES = np.ones((3, 2), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rx.top_k(ONES, ONES, 4), "but is 4"),
        (lambda: jax.jit(rx.top_k)(ONES, ONES, 2), "static argument"),
        (lambda: rx.top_k(ONES[0], ONES, 1), r"queries must be \[B, D\]"),
        (lambda: rx.top_k(ONES, ONES.T, 1), "width 2, but table has width 3"),
        (lambda: rx.top_k(ONES, ONES, 1, bias=np.ones(2)), "2 rows, but table has 3"),
        (lambda: rx.top_k(ONES, ONES, 1, exclude=[[0], [3], []]), "id 3"),
        (lambda: rx.top_k(ONES, ONES, 1, exclude=[[0]]), "3 queries, but exclude has ids for 1"),
        (lambda: rx.top_k(ONES, ONES, 1, exclude=np.arange(3)), "exclude must be"),
        (lambda: rx.in_batch_softmax(ONES, ONES[:2]), "only 2 candidates"),
        (lambda: rx.in_batch_softmax(ONES, ONES, [1, 2]), r"ids must be \[3\]"),
        (lambda: rx.in_batch_softmax(ONES, ONES, np.ones(3)), "must be integers"),
        (lambda: rx.in_batch_softmax(ONES, ONES, log_q=ONES), r"log_q must be \[3\]"),
        (lambda: rx.in_batch_softmax(ONES, ONES, temperature=-1), "must be positive"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
