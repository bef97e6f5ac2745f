"""Tensor-core products between selected rows of two matrices."""

import triton
import triton.language as tl

from rowax._src.backends.triton.rows import load_rows


def pad_dot_size(size: int) -> int:
    """Round `size` up to a dimension that `tl.dot` accepts: a power of 2, at least 16."""
    return max(triton.next_power_of_2(size), 16)


def get_depth_block(width: int, limit: int) -> int:
    """Return how many columns one `tl.dot` contracts: all, if `width` is at most `limit`."""
    return pad_dot_size(width) if width <= limit else max(limit // 4, 32)


@triton.jit
def load_factor(matrix, rows, mask, first, WIDTH: tl.constexpr, DEPTH: tl.constexpr):
    """Load `DEPTH` columns of `matrix[rows]`, starting at column `first`."""
    columns = first + tl.arange(0, DEPTH)[None, :]
    return load_rows(matrix, rows[:, None], columns, mask[:, None], WIDTH)


@triton.jit
def multiply_wide_rows(
    left, left_rows, left_mask, right, right_rows, right_mask, WIDTH: tl.constexpr,
    DEPTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Return `left[left_rows] @ right[right_rows].T`, multiplied in the dtype of `right`."""
    products = tl.zeros((left_rows.shape[0], right_rows.shape[0]), tl.float32)
    for first in range(0, WIDTH, DEPTH):
        left_tile = load_factor(left, left_rows, left_mask, first, WIDTH, DEPTH)
        right_tile = load_factor(right, right_rows, right_mask, first, WIDTH, DEPTH)
        products = tl.dot(left_tile.to(right_tile.dtype), right_tile.T, products, PRECISION)
    return products
