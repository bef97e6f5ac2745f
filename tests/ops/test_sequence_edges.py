"""Empty and very long sequences, extreme values, integers, nesting and invalid input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rowax as rx
from rowax.testing import assert_close, random_ragged

INT32_MIN = np.iinfo(np.int32).min


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_an_empty_sequence_gives_the_pad_value(dtype):
    x = rx.Ragged(np.array([-3, -1, 5], dtype), [0, 0, 2, 2, 3, 3])
    for mode, middle in {"sum": -4, "mean": -2, "first": -3, "max": -1, "last": -1}.items():
        assert rx.sequence_pool(x, mode, pad_value=7).tolist() == [7, middle, 7, 5, 7]


def test_the_gradient_of_means_skips_empty_sequences():
    def compute_loss(values):
        return rx.sequence_pool(rx.Ragged(values, [0, 0, 2, 2, 3, 3]), "mean", pad_value=7).sum()

    assert jax.grad(compute_loss)(np.float32([-3, -1, 5])).tolist() == [0.5, 0.5, 1]


def test_a_million_tokens_beside_short_sequences(kernel_set):
    size = 1_000_000
    x = rx.Ragged.from_lengths(np.full(size + 3, 0.1, np.float32), [1, size, 0, 2], 1 << 20)
    assert_close(rx.sequence_pool(x, "mean"), np.float32([0.1, 0.1, 0, 0.1]), rtol=1e-4, atol=0)
    weights = np.asarray(rx.sequence_softmax(x).values)
    assert_close(weights[: size + 4], np.r_[1, [1 / size] * size, 0.5, 0.5, 0], rtol=1e-4, atol=0)
    sums = np.asarray(rx.sequence_conv(x, np.full((3, 1), 10.0), window=3).values)[:, 0]
    assert_close(sums[: size + 4], np.r_[1.0, 2, [3] * (size - 2), 2, 2, 2, 0])


def test_padding_rows_of_a_large_result_are_zero_in_a_reused_buffer():
    @jax.jit(donate_argnums=0, keep_unused=True)
    def expand_rows(_, rows):
        return rx.sequence_expand(rows, [70_000, 1], capacity=1 << 21)

    result = np.asarray(expand_rows(jnp.full((1 << 21, 4), 9.0), jnp.ones((2, 4))))
    assert (result[:70_001] == 1).all() and not result[70_001:].any()


def test_results_are_finite_where_the_true_value_is(kernel_set):
    huge = rx.Ragged(np.float32([3e38, 3e38, 3e38, -3e38, 3e38]), [0, 3, 5])
    assert_close(rx.sequence_pool(huge, "mean"), np.float32([3e38, 0]))
    assert_close(rx.sequence_softmax(huge).values, np.float32([1 / 3, 1 / 3, 1 / 3, 0, 1]))
    halves = rx.Ragged(np.full(5000, 60_000, np.float16), [0, 5000])
    assert rx.sequence_pool(halves, "mean").tolist() == [60_000]


def test_infinite_and_nan_scores_stay_in_their_sequence(kernel_set):
    inf, nan = np.inf, np.nan
    x = rx.Ragged.from_lists([[-inf, 0], [-inf, -inf], [inf, 1], [1, nan], [90, 90]])
    assert_close(
        rx.sequence_softmax(x).values[:10], np.r_[0, 1, 0.5, 0.5, 1, 0, nan, nan, 0.5, 0.5]
    )
    assert_close(rx.sequence_pool(x, "max"), np.r_[0, -inf, inf, nan, 90])


@pytest.mark.parametrize(("width", "dtype"), [(1, "f"), (8, "f"), (3, "f"), (40, "f"), (2, "d")])
def test_softmax_is_accurate_for_small_weights_at_any_width(width, dtype):
    with jax.enable_x64(dtype == "d"):
        x = random_ragged((3, 50, width), dtype, min_length=20, low=-60, high=20)
        weights = rx.sequence_softmax(x).to_lists()
    for scores, actual in zip(x.to_lists(), weights, strict=True):
        powers = np.exp(scores)
        np.testing.assert_allclose(actual, powers / powers.sum(0), 100 * np.finfo(dtype).eps)


def test_integers_stay_exact(kernel_set):
    big = 2**30 + 1
    x = rx.Ragged.from_lists([[big, 2], [], [-big]])
    assert rx.sequence_pool(x, "sum").tolist() == [big + 2, 0, -big]
    assert rx.sequence_pool(x, "max").tolist() == [big, 0, -big]
    assert rx.sequence_reverse(x).to_lists() == [[2, big], [], [-big]]
    assert rx.sequence_unpad(*rx.sequence_pad(x, None)).to_lists() == x.to_lists()
    copies = rx.sequence_expand(x, [1, 2, 1], capacity=3)
    assert copies.to_lists() == [[big, 2], [], [], [-big]]
    flags = rx.Ragged.from_lists([[True, False, True], [False]])
    assert rx.sequence_pool(flags, "sum").tolist() == [2, 0]
    assert rx.sequence_reverse(flags).to_lists() == flags.to_lists()


def test_nested_sequences_use_the_innermost_level():
    # The last two inner sequences are padding.
    x = rx.Ragged(rx.Ragged(np.float32([1, 2, 4, np.nan]), [0, 2, 2, 3, 4, 4]), [0, 2, 2, 3])
    pooled = rx.sequence_pool(x, "sum", pad_value=7)
    assert pooled.to_lists() == [[3, 7], [], [4]]
    assert pooled.values.tolist() == [3, 7, 4, 0, 0]
    assert rx.sequence_pool(pooled, "max").tolist() == [7, 0, 4]
    assert rx.sequence_reverse(x).to_lists() == [[[2, 1], []], [], [[4]]]
    assert_close(
        rx.sequence_softmax(x).innermost.values, np.r_[1 / (1 + np.e), 1 / (1 + 1 / np.e), 1, 0]
    )


def test_traced_overflow_is_never_silent(kernel_set):
    x, counts = rx.Ragged.from_lists([[1.0, 2.0, 3.0], [4.0]]), np.int32([3, 1])

    @jax.jit
    def run_overflowing(x, counts):
        return [
            rx.sequence_pad(x, 2)[0],
            rx.sequence_unpad(jnp.ones((2, 2)), counts).values,
            rx.sequence_unpad(jnp.ones((2, 3)), counts, capacity=3).values,
            rx.sequence_expand(jnp.ones(2), counts, capacity=3),
            rx.sequence_expand(jnp.ones(2), counts * 0 + (2**31 - 1), capacity=3),
            rx.sequence_expand(x, counts, capacity=9).values,
            rx.sequence_pool(rx.sequence_expand(x, counts, capacity=16, num_sequences=3), "sum"),
        ], rx.sequence_expand(jnp.arange(2), counts, capacity=3)

    floats, integers = run_overflowing(x, counts)
    assert all(np.isnan(result).all() for result in floats)
    assert integers.tolist() == [INT32_MIN] * 3


WORDS = rx.Ragged.from_lists([[1.0, 2.0, 3.0], [4.0]])
NESTED = rx.Ragged.from_lists([[[1.0], [2.0, 3.0]]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rx.sequence_pool(np.ones(3), "sum"), "takes a Ragged"),
        (lambda: rx.sequence_pool(WORDS, "average"), "mode must be"),
        (lambda: rx.sequence_pool(WORDS, "sum", pad_value=[1, 2]), "scalar or one row"),
        (lambda: rx.sequence_conv(WORDS, np.ones((2, 1)), window=3), r"\[3 \* 1, M\]"),
        (lambda: rx.sequence_conv(WORDS, np.ones((0, 1)), window=0), "window must be at least 1"),
        (lambda: rx.sequence_conv(WORDS, np.ones((1, 2)), window=1, bias=[1.0]), "bias must"),
        (lambda: rx.sequence_pad(WORDS, 2), "Sequence 0 has 3 rows"),
        (lambda: rx.sequence_pad(NESTED, 2), "nested"),
        (lambda: jax.jit(rx.sequence_pad, static_argnums=1)(WORDS, -1), "fixed length"),
        (lambda: jax.jit(rx.sequence_pad)(WORDS, 3), "static argument"),
        (lambda: rx.sequence_unpad(np.ones((2, 2)), [1, 3]), "Sequence 1 has 3 rows"),
        (lambda: rx.sequence_unpad(np.ones((2, 2)), [1, -1]), "negative"),
        (lambda: rx.sequence_unpad(np.ones((2, 2)), [2, 2], capacity=3), "have 4 rows"),
        (lambda: rx.sequence_unpad([[2**40]], [1]), "int32 cannot hold"),
        (lambda: rx.sequence_expand(np.ones(2), [1], capacity=4), r"shape \[2\]"),
        (lambda: rx.sequence_expand(np.ones(2), [1.0, 2.0], capacity=4), "must be integers"),
        (lambda: rx.sequence_expand(np.ones(2), jnp.array([4, 1]), capacity=4), "make 5 rows"),
        (lambda: rx.sequence_expand(WORDS, [2, 1], capacity=6), "make 7 rows"),
        (lambda: rx.sequence_expand(WORDS, [2, 1], capacity=8, num_sequences=2), "3 sequences"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
