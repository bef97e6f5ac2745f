"""`top_k` and `negatives_logsumexp` with several tiles in every dimension, against NumPy."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernels.implementations import use_implementation
from scipy.special import logsumexp, softmax

import rowax as rx
from rowax._src import kernels
from rowax._src.kernels.logsumexp import base as logsumexp_base
from rowax._src.kernels.top_k import base as top_k_base

pytestmark = pytest.mark.default_flags


@pytest.fixture(params=["one_pass", "triton"])
def run_tiled(request, monkeypatch):
    """Return a function that runs its argument on the implementation, with small tiles."""
    monkeypatch.setattr(logsumexp_base, "_TILE_SCORES", 5000)
    monkeypatch.setitem(top_k_base._TILE_SCORES, kernels.Schedule.ONE_PASS, 5000)

    def run_function(function, *arguments):
        with use_implementation(request.param), kernels.record_choices() as choices:
            results = jax.device_get(jax.jit(lambda *x: function(*x))(*arguments))
        backends = {x.backend for x in choices if x.kernel.startswith(("top_k", "negatives"))}
        assert backends == {request.param.replace("one_pass", "xla")}
        return results

    if request.param == "triton":
        pytest.importorskip("triton")
        top_k, reduction = (
            importlib.import_module(f"rowax._src.kernels.{family}.triton")
            for family in ("top_k", "logsumexp")
        )
        monkeypatch.setattr(top_k, "_MAX_MAXIMA", 2500)
        monkeypatch.setattr(
            top_k, "select_config", lambda *_: top_k.Config(32, 64, 16, 16, 4, 2, 64)
        )
        config = reduction.Config(64, 32, 16, 16, 4, 2, 24)
        monkeypatch.setattr(reduction, "select_config", lambda *_: config)
    jax.clear_caches()
    yield run_function
    jax.clear_caches()


@pytest.mark.parametrize(
    ("batch", "row_count", "width", "k", "dtype"),
    [(21, 2100, 3, 2, "float32"), (2, 8200, 20, 3, "bfloat16"), (1, 70, 1, 70, "float32")],
)
def test_top_k_is_exact(run_tiled, batch, row_count, width, k, dtype):
    """Small integers have exact products and many ties. Each query excludes its best rows twice."""
    rng = np.random.default_rng(0)
    queries, table = (rng.integers(-3, 4, (count, width)) for count in (batch, row_count))
    bias = rng.integers(-1, 2, row_count).astype(np.float32)
    bias[[5, 40, 69]] = np.inf, -np.inf, -np.nan
    scores = queries @ table.T + bias

    def rank_rows():
        return np.lexsort((-np.nan_to_num(scores), ~np.isnan(scores)))

    best = rank_rows()
    exclude = [[*best[n, n % 3 : 45][::-1], -1, *best[n, n % 3 : 45]] for n in range(batch)]
    for index, ids in enumerate(exclude):
        scores[index, [x for x in ids if x >= 0]] = -np.inf
    expected_ids = rank_rows()[:, :k]
    expected = np.take_along_axis(scores, expected_ids, 1)
    operands = jnp.asarray(queries, dtype), jnp.asarray(table, dtype), rx.Ragged.from_lists(exclude)
    actual = run_tiled(lambda x, y, z: rx.top_k(x, y, k, bias=bias, exclude=z), *operands)
    np.testing.assert_array_equal(actual[0], expected)
    np.testing.assert_array_equal(actual[1], np.where(expected == -np.inf, -1, expected_ids))


@pytest.mark.parametrize(("batch", "row_count", "width"), [(140, 150, 20), (20, 300, 5)])
def test_logsumexp_and_its_gradients(run_tiled, batch, row_count, width):
    rng = np.random.default_rng(0)
    queries, rows, bias, cotangent = (
        rng.normal(size=shape).astype(np.float32)
        for shape in [(batch, width), (row_count, width), row_count, batch]
    )
    ids = rng.integers(0, 9, row_count, np.int32)
    bias[:130] = -np.inf  # The first split of the rows has no finite score.

    def run_vjp(*operands):
        result, pullback = jax.vjp(
            lambda x, y, z, t: kernels.negatives_logsumexp(x, ids[:batch], y, z, ids, t), *operands
        )
        return result, *pullback(cotangent)

    products = np.float64(queries) @ rows.T
    scores = np.where(ids[:batch, None] == ids, -np.inf, products / 2 + bias)
    weights = softmax(scores, 1) * cotangent[:, None]
    gradients = weights @ rows / 2, weights.T @ queries / 2, weights.sum(0)
    expected = logsumexp(scores, 1), *gradients, -(weights * products).sum() / 4
    with jax.default_matmul_precision("highest"):
        actual = run_tiled(run_vjp, queries, rows, bias, np.float32(2))
    for result, target in zip(actual, expected, strict=True):
        np.testing.assert_allclose(result, target, rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # From the interpreter.
def test_logsumexp_propagates_infinity_and_nan(run_tiled):
    queries, rows = np.float32([[1], [-1], [np.nan]]), np.zeros((300, 1), np.float32)
    rows[7], ids = np.inf, np.arange(300, dtype=np.int32)
    operands = queries, ids[:3], rows, np.zeros(300, np.float32), ids, None
    actual = run_tiled(kernels.negatives_logsumexp, *operands)
    np.testing.assert_allclose(actual, [np.inf, np.log(298), np.nan], rtol=1e-6)
