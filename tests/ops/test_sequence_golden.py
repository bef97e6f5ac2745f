"""The sequence operators against values and gradients recorded from Paddle."""

import jax
import numpy as np
import pytest

import rowax as rx
from rowax.testing import assert_close

pytestmark = pytest.mark.usefixtures("kernel_set")


def assert_matches(case, operator, names=("x",)):
    @jax.jit
    def compute_results(*inputs):
        out, pullback = jax.vjp(operator, *inputs)
        return out, *pullback(case["cotangent"])

    expected = (case["out"], *(case[f"grad_{name}"] for name in names))
    assert_close(compute_results(*(case[name] for name in names)), expected)


@pytest.mark.parametrize("name", ["sum", "average", "sqrt", "max", "max_ties", "first", "last"])
def test_pool(golden, name):
    case = golden(f"sequence_pool_{name}")
    mode = {"average": "mean", "max_ties": "max"}.get(name, name)
    offsets, pad = case["offsets"], case["pad_value"]
    assert_matches(case, lambda x: rx.sequence_pool(rx.Ragged(x, offsets), mode, pad_value=pad))


def test_pool_nested(golden):
    case = golden("sequence_pool_sum_nested")

    def pool_nested(x):
        nested = rx.Ragged(rx.Ragged(x, case["offsets"]), case["outer_offsets"])
        return rx.sequence_pool(nested, "sum", pad_value=case["pad_value"])

    assert_matches(case, lambda x: pool_nested(x).values)
    assert_close(pool_nested(case["x"]).offsets, case["out_offsets"])


@pytest.mark.parametrize("name", ["odd", "even", "causal", "lookahead"])
def test_conv(golden, name):
    case = golden(f"sequence_conv_{name}")
    start = None if name in ("odd", "even") else case["context_start"]

    def convolve_rows(x, filter):
        x = rx.Ragged(x, case["offsets"])
        return rx.sequence_conv(x, filter, window=case["context_length"], start=start).values

    assert_matches(case, convolve_rows, ("x", "filter"))


def test_expand_rows(golden):
    case = golden("sequence_expand_rows")
    counts = np.diff(case["y_offsets"])
    assert_matches(case, lambda x: rx.sequence_expand(x, counts, capacity=len(case["out"])))


def test_expand_sequences(golden):
    case = golden("sequence_expand_sequences")

    def expand_sequences(x):
        counts = np.diff(case["y_offsets"])
        return rx.sequence_expand(rx.Ragged(x, case["offsets"]), counts, capacity=len(case["out"]))

    assert_matches(case, lambda x: expand_sequences(x).values)
    assert_close(expand_sequences(case["x"]).offsets, case["out_offsets"])


@pytest.mark.parametrize("name", ["sequence_softmax", "sequence_reverse"])
def test_softmax_and_reverse(golden, name):
    case = golden(name)
    assert_matches(case, lambda x: getattr(rx, name)(rx.Ragged(x, case["offsets"])).values)


@pytest.mark.parametrize("name", ["sequence_pad", "sequence_pad_maxlen"])
def test_pad(golden, name):
    case = golden(name)

    def pad_sequences(x):
        x = rx.Ragged(x, case["offsets"])
        return rx.sequence_pad(x, case["padded_length"], pad_value=case["pad_value"])

    assert_matches(case, lambda x: pad_sequences(x)[0])
    assert_close(pad_sequences(case["x"])[1], case["out_lengths"])


def test_unpad(golden):
    case = golden("sequence_unpad")
    assert_matches(case, lambda x: rx.sequence_unpad(x, case["lengths"], capacity=11).values)
    assert_close(rx.sequence_unpad(case["x"], case["lengths"]).offsets, case["out_offsets"])
