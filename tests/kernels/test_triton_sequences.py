"""Triton's attention and sequence reductions on the shapes and values that conformance omits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernels.implementations import use_implementation

from rowax._src import kernels

pytestmark = pytest.mark.default_flags


def run_kernels(implementation, function, *operands):
    with use_implementation(implementation), kernels.record_choices() as choices:
        results = jax.device_get(jax.jit(lambda *x: function(*x))(*operands))
    if implementation == "triton":
        assert {choice.backend for choice in choices} == {"triton"}
    return jax.tree.leaves(results)


def assert_matches_reference(function, *operands, tolerance=1e-5):
    results = [run_kernels(name, function, *operands) for name in ("triton", "one_pass")]
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def make_sequences(lengths, *row_shape, seed=0):
    rows = np.random.default_rng(seed).normal(size=(sum(lengths) + 3, *row_shape))
    rows[sum(lengths) :] = np.nan
    return np.float32(rows), np.int32(np.cumsum([0, *lengths]))


def differentiate_attention(queries, keys, values, cotangent, *layout, **options):
    def compute_outputs(*arrays):
        return kernels.attend(*arrays, *layout, **options)[0]

    outputs, pullback = jax.vjp(compute_outputs, queries, keys, values)
    return outputs, pullback(cotangent)


@pytest.mark.parametrize(
    ("width", "causal", "scale"),
    [(5, False, -0.5), (5, True, 0.0), (64, True, 0.1), (130, True, 0.1)],
)
def test_attention_with_several_tiles_and_any_scale(width, causal, scale):
    factor = 3 if width == 64 else 1  # Long enough for unequal tiles of queries and keys.
    query_lengths, key_lengths = [40 * factor, 33 * factor], [35 * factor, 50 * factor]
    (queries, query_offsets), (cotangent, _) = (
        make_sequences(query_lengths, 2, width, seed=seed) for seed in (0, 1)
    )
    (keys, key_offsets), (values, _) = (
        make_sequences(key_lengths, 1, width, seed=seed) for seed in (2, 3)
    )
    function = functools.partial(differentiate_attention, causal=causal, scale=scale)
    layout = query_offsets, key_offsets, np.int32([0, 7])
    assert_matches_reference(function, queries, keys, values, cotangent, *layout, tolerance=1e-4)


def test_attention_weighs_equal_large_scores_equally_and_isolates_a_nan():
    values, offsets = make_sequences([40, 9], 1, 12)
    cotangent, ones = make_sequences([40, 9], 1, 12, seed=1)[0], np.ones_like(values)
    values[45] = np.nan
    function = functools.partial(differentiate_attention, causal=False, scale=2.0**40)
    outputs, _, _, value_gradient = run_kernels(
        "triton", function, ones, ones, values, cotangent, offsets, offsets, None
    )
    for actual, rows in ((outputs, values), (value_gradient, cotangent)):
        np.testing.assert_allclose(actual[:40] - rows[:40].mean(0), 0, atol=1e-5)
    assert np.isnan(outputs[40:49]).all()


def test_attention_accepts_queries_wider_than_its_keys():
    rows, offsets = make_sequences([5, 9], 1, 8)
    keys = rows.astype(jnp.bfloat16)
    function = functools.partial(differentiate_attention, causal=True, scale=0.3)
    operands = rows, keys, keys, rows, offsets, offsets, None
    results = [run_kernels(name, function, *operands) for name in ("triton", "one_pass")]
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(np.float32(actual), np.float32(expected), atol=0.05)


@pytest.mark.parametrize("width", [1, 37])
def test_reductions_of_long_sequences_with_infinities(width):
    rows, offsets = make_sequences([3, 600, 0, 256, 257, 4, 4], width)
    tangent = make_sequences(np.diff(offsets), width, seed=1)[0]
    scores = 30 * rows
    scores[3:300], scores[[860, 1115], 0] = -np.inf, np.inf
    scores[1116:1120], scores[1121, 0] = -np.inf, np.nan

    def reduce_rows(rows, scores, tangent, offsets, divisors):
        return (
            kernels.sum_sequences(rows, offsets, None),
            kernels.sum_sequences(rows, offsets, divisors),
            jax.jvp(lambda x: kernels.sequence_softmax(x, offsets), [scores], [tangent]),
        )

    divisors = np.float32(np.maximum(np.diff(offsets), 1))
    assert_matches_reference(reduce_rows, rows, scores, tangent, offsets, divisors, tolerance=1e-4)


def test_a_mean_is_finite_where_the_sum_overflows():
    rows, offsets = np.full((603, 2), 3e38, np.float32), np.int32([0, 3, 603])
    (means,) = run_kernels("triton", kernels.sum_sequences, rows, offsets, np.float32([3, 600]))
    np.testing.assert_allclose(means, 3e38, rtol=1e-5)


def test_pool_max_selects_the_first_nan_or_the_first_largest_entry():
    rows, offsets = make_sequences([5, 600, 0, 300], 6)
    rows = np.round(rows)
    rows[:, 1], rows[:, 2], rows[[200, 590, 600], 3] = -np.inf, -0.0, np.nan
    rows[300:, 2], rows[:, 4], rows[[300, 604], 5] = 0.0, -np.abs(rows[:, 4]) - 1, np.inf
    ids = np.arange(len(rows), dtype=np.int32)
    ids[620:900] = kernels.SKIP
    assert_matches_reference(kernels.pool_max, rows, ids, offsets, None, tolerance=0)
