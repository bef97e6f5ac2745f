"""Grouped matrix products on tensor cores, which read each group's matrix in place."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from jaxtyping import Array

from rowax._src.backends.triton import launch
from rowax._src.backends.triton.rows import load_rows, store_rows
from rowax._src.backends.triton.scores import pad_dot_size
from rowax._src.backends.triton.tiles import load_tile_bounds, locate_tiles
from rowax._src.kernels.entries import are_offsets_valid
from rowax._src.kernels.grouped import base


class Config(NamedTuple):
    ROWS: int
    COLUMNS: int
    DEPTH: int
    num_warps: int
    num_stages: int


def select_config(shape: tuple[int, int, int], dtype: np.dtype, is_depth_major: bool) -> Config:
    """Choose tiles for products of about `shape`, which is `(rows, columns, depth)`.

    `is_depth_major` says whether both factors are contiguous along the depth.
    """
    limits = Config(128, 128, 128 // dtype.itemsize, num_warps=8, num_stages=3)
    if dtype.itemsize == 4 and not is_depth_major and launch.get_compute_capability() >= 90:
        # Hopper's warpgroup instruction would need 4-byte copies to transpose float32 factors.
        limits = Config(128, 64, 16, num_warps=2, num_stages=4)
    sizes = zip(shape, limits, strict=False)
    rows, columns, depth = (min(pad_dot_size(x), limit) for x, limit in sizes)
    warp_count = min(limits.num_warps, 8 if rows * columns == 128 * 128 else 4)
    return Config(rows, columns, depth, warp_count, limits.num_stages)


def _limit_size(size: int, *widths: int) -> int:
    """Unaligned rows need an address for each element, which leaves registers for small tiles."""
    return min(size, 32) if any(width % 8 for width in widths) else size


@triton.jit
def _multiply_tile(
    rows, weights, tiles, bias, group_count, result, K: tl.constexpr, M: tl.constexpr,
    TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):  # fmt: skip
    # Consecutive programs share a tile of rows, and nearby tiles share a matrix, in the L2 cache.
    tile, block = tl.program_id(0) // tl.cdiv(M, COLUMNS), tl.program_id(0) % tl.cdiv(M, COLUMNS)
    group, _, end, start = load_tile_bounds(tiles, tile)
    has_matrix = (group >= 0) & (group < group_count)
    if start < end:
        indices, columns = (
            start + tl.arange(0, ROWS)[:, None],
            block * COLUMNS + tl.arange(0, COLUMNS),
        )
        matrix = weights + group.to(tl.int64) * K * M
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(0, tl.where(has_matrix, K, 0), DEPTH):
            inner = first + tl.arange(0, DEPTH)
            left = load_rows(rows, indices, inner[None, :], indices < end, K)
            if TRANSPOSED:
                right = load_rows(matrix, columns[None, :], inner[:, None], columns[None, :] < M, K)
            else:
                right = load_rows(matrix, inner[:, None], columns[None, :], inner[:, None] < K, M)
            total = tl.dot(left, right.to(left.dtype), total, input_precision=PRECISION)
        if bias is not None:
            total += load_rows(bias, group, columns[None, :], has_matrix, M).to(tl.float32)
        total = tl.where(group >= 0, total, float("nan"))
        store_rows(result, indices, columns[None, :], total, indices < end, M)


@launch.implement(base.grouped_matmul)
def multiply_groups(
    rows: Array, weights: Array, offsets: Array, bias: Array | None, **options: Any
) -> Array:
    result = base.grouped_matmul.get_result_types(rows, weights, offsets, bias, **options)
    rows = rows.astype(jnp.result_type(rows, weights))
    (capacity, depth), width, group_count = rows.shape, result.shape[1], len(weights)
    height = _limit_size(triton.cdiv(capacity, group_count), depth, width)
    config = select_config((height, width, depth), rows.dtype, options["transposed"])
    tiles = locate_tiles(offsets, are_offsets_valid(offsets, capacity), capacity, config.ROWS)
    return launch.launch_kernel(
        _multiply_tile,
        [len(tiles) * triton.cdiv(width, config.COLUMNS)],
        (rows, weights, tiles, bias, group_count),
        [result],
        K=depth,
        M=width,
        TRANSPOSED=options["transposed"],
        PRECISION=launch.get_dot_precision(options["precision"]),
        **config._asdict(),
    )[0]


@triton.jit
def _sum_outer_products(
    left, right, offsets, validity, result, K: tl.constexpr, M: tl.constexpr,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    tile, block = tl.program_id(0) // tl.cdiv(M, COLUMNS), tl.program_id(0) % tl.cdiv(M, COLUMNS)
    group, columns = tile // tl.cdiv(K, ROWS), block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inputs = tile % tl.cdiv(K, ROWS) * ROWS + tl.arange(0, ROWS)[:, None]
    is_valid = tl.load(validity)
    start, end = tl.load(offsets + group, is_valid, 0), tl.load(offsets + group + 1, is_valid, 0)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(start, end, DEPTH):
        indices = first + tl.arange(0, DEPTH)
        transposed = load_rows(left, indices[None, :], inputs, indices[None, :] < end, K)
        factor = load_rows(right, indices[:, None], columns, indices[:, None] < end, M)
        total = tl.dot(transposed, factor, total, input_precision=PRECISION)
    matrix = result + group.to(tl.int64) * K * M
    store_rows(matrix, inputs, columns, tl.where(is_valid, total, float("nan")), inputs < K, M)


@launch.implement(base.grouped_outer)
def sum_outer_products(left: Array, right: Array, offsets: Array, *_: Any, **options: Any) -> Array:
    result = base.grouped_outer.get_result_types(left, right, offsets, **options)
    (group_count, height, width), dtype = result.shape, jnp.result_type(left, right)
    shape = _limit_size(height, height, width), width, triton.cdiv(len(left), group_count)
    config = select_config(shape, dtype, False)
    return launch.launch_kernel(
        _sum_outer_products,
        [group_count * triton.cdiv(height, config.ROWS) * triton.cdiv(width, config.COLUMNS)],
        (left.astype(dtype), right.astype(dtype), offsets, are_offsets_valid(offsets, len(left))),
        [result],
        K=height,
        M=width,
        PRECISION=launch.get_dot_precision(options["precision"]),
        **config._asdict(),
    )[0]
