"""Properties of single kernels and their helpers, beyond the conformance suite's small cases."""

import functools

import jax
import numpy as np
import pytest
from kernels.cases.rows import apply_adam_with_decay, apply_old_state
from numpy.testing import assert_array_equal

from rowax._src import kernels
from rowax._src.kernels import Schedule
from rowax._src.kernels.formula import Formula
from rowax._src.kernels.ids.base import find_spaced_slots

pytestmark = pytest.mark.default_flags


@pytest.mark.parametrize(
    ("rule", "expected"), [(apply_adam_with_decay, True), (apply_old_state, False)]
)
def test_a_formula_that_reads_overwritten_state_is_not_sequential(rule, expected):
    table = np.ones((7, 4), np.float32)
    formula = Formula.trace(rule, (np.float32(0.3),), table, (table,), (table, table), len(table))
    assert formula.is_sequential == expected


@pytest.mark.parametrize("bags", [0, 5, 128, 129, 20_000])
def test_segments_in_one_pass(bags):
    offsets = np.cumsum([0, *np.random.default_rng(bags).integers(0, 3, bags)], dtype=np.int32)
    capacity = int(offsets[-1]) + 3
    find_slots = functools.partial(kernels.segments.reference, Schedule.ONE_PASS, capacity=capacity)
    assert_array_equal(
        jax.jit(find_slots)(offsets), np.searchsorted(offsets[1:], range(capacity), "right")
    )
    # The scatters promise XLA that they ascend, even for offsets that do not.
    assert (np.diff(jax.jit(find_slots)(np.random.default_rng(0).permutation(offsets))) >= 0).all()


@pytest.mark.parametrize("size", [0, 1, 2, 64, 65, 1000])
def test_each_slot_is_a_position_of_its_id(size):
    rng, find_slots = np.random.default_rng(size), jax.jit(find_spaced_slots, static_argnums=1)
    for distinct_count in [1, 2, 3, 10, 100, 501] * 5:
        ids = np.sort(rng.choice(501, distinct_count)[rng.zipf(1.2, size) % distinct_count]).astype(
            np.int32
        )
        ids[size - rng.integers(0, size // 3 + 1) :] = 500
        (slots, distinct), is_valid = map(np.asarray, find_slots(ids, 500)), ids < 500
        assert_array_equal(distinct[distinct < 500], np.unique(ids[is_valid]))
        assert_array_equal(distinct[slots[is_valid]], ids[is_valid])
        assert (slots[~is_valid] == size).all()
        assert (np.diff(slots) >= 0).all()


@pytest.mark.parametrize("name", ["auto", "xla"])
def test_softplus_is_right_to_the_last_digits(name):
    x = np.float32([*np.linspace(-80, 80, 100_001), 0, -np.inf, np.inf, np.nan])
    with kernels.implementation(name), np.errstate(invalid="ignore"):
        value, slope = kernels.softplus(x)
        expected = np.logaddexp(0, np.float64(x)), 1 / (1 + np.exp(-np.float64(x)))
    np.testing.assert_allclose([value, slope], expected, rtol=1e-6)
