"""Device functions that address the rows of a matrix and search ascending indices."""

import triton
import triton.language as tl


def get_column_block(width: int, limit: int = 256) -> int:
    """Return how many columns one program handles: a power of two, of at most `limit`."""
    return min(triton.next_power_of_2(width), limit)


@triton.jit
def load_rows(matrix, rows, columns, mask, WIDTH: tl.constexpr):
    """Load `matrix[rows, columns]` in its own dtype, with zeros outside `mask` and the width."""
    return tl.load(matrix + rows.to(tl.int64) * WIDTH + columns, mask & (columns < WIDTH), 0.0)


@triton.jit
def store_rows(matrix, rows, columns, values, mask, WIDTH: tl.constexpr):
    addresses = matrix + rows.to(tl.int64) * WIDTH + columns
    tl.store(addresses, values.to(matrix.dtype.element_ty), mask & (columns < WIDTH))


@triton.jit
def count_at_most(ascending, count, limits):
    """Count the first `count` elements that are at most each limit, by binary search.

    The result never decreases with the limit, even if the elements are not sorted.
    """
    low, remaining = tl.zeros_like(limits), tl.full((), count, tl.int32)
    while remaining > 1:
        half = remaining // 2
        low += tl.where(tl.load(ascending + low + (half - 1)) <= limits, half, 0)
        remaining -= half
    return low + (tl.load(ascending + low) <= limits).to(tl.int32)
