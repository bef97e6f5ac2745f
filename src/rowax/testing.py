"""Seeded random inputs and checks, for tests of code that uses rowax.

The same seed gives the same values on every device. Floats are uniform in `[low, high)`, by
default `[-1, 1)`; integers are uniform in `[low, high)`, by default `[0, 10)`.
"""

from rowax._src.testing import (
    assert_close,
    check_grads,
    random_array,
    random_feeds,
    random_ragged,
    random_sparse_rows,
)

__all__ = [
    "assert_close",
    "check_grads",
    "random_array",
    "random_feeds",
    "random_ragged",
    "random_sparse_rows",
]
