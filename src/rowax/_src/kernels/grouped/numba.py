"""Grouped matrix products: pack a panel of one factor, then multiply the other's rows by it."""

from typing import Any

import numba
import numpy as np
from jax import ShapeDtypeStruct
from jaxtyping import Array
from numba import int64

from rowax._src.backends.numba import tasks
from rowax._src.backends.numba.buffers import make_row, ravel_buffer
from rowax._src.backends.numba.lanes import LANES, copy_values, load_lanes, store_lanes, zero_values
from rowax._src.backends.numba.launch import FlatLaunch, Launch, implement
from rowax._src.backends.numba.matmul import TILE, get_panel_layout, multiply_tile
from rowax._src.backends.numba.offsets import count_used_rows, find_segment, split_by_cost
from rowax._src.backends.numba.tasks import Buffer, Task, fill_buffer, loop, split_range
from rowax._src.backends.numba.transpose import transpose
from rowax._src.dispatch import UnsupportedError
from rowax._src.kernels import get_sum_dtype
from rowax._src.kernels.grouped import base
from rowax._src.kernels.selection import Implementation

Strided = tuple[Buffer, int, int, int]
Sizes = tuple[int, int]

# An outer product takes this many rows of a group at a time.
_DEPTH = 192
# A group of up to this many rows is too small to amortize packing its matrix.
_MAX_UNPACKED_ROWS = 2 * TILE
# Waking a thread costs about as much as this many multiplications.
_WORK_PER_PART = 1 << 21
# A group costs as much as this many of its rows, for reading or writing its matrix.
_GROUP_OVERHEAD = 16


@loop
def _copy_panel(
    panel: Buffer, first: int, source: Buffer, src: int, stride: int, depth: int, count: int
) -> None:
    """Pack `depth` rows of up to `count` contiguous columns of `source` into `panel`."""
    zeros = make_row(panel, 0)
    for k in range(depth):
        panel[first + k] = load_lanes(source, src + k * stride, count, zeros)


@loop
def _split_task(task: Task, splits: int) -> tuple[Task, Task]:
    """Split `task` into a task over rows and one of `splits` tasks over the other axis."""
    outer = Task(0, task.part // splits, task.parts // splits, 0)
    return outer, Task(0, task.part % splits, splits, 0)


@loop
def _multiply_rows(
    result: Strided,
    left: Strided,
    right: Strided,
    sizes: Sizes,
    first: Any,
    add: bool,
    hint: Strided,
) -> None:
    """Multiply `left[rows, depth]` by a panel, six rows at a time with the sums in registers.

    Args:
        result: `(buffer, start, row stride, columns)`.
        left: `(buffer, start, row stride, column stride)`.
        right: `(buffer, start, row stride, 0)`, with rows as wide as `first`.
        sizes: `(rows, depth)`.
        first: the vector from which each row's sum starts.
        add: whether to start from the values in `result` instead.
        hint: `(buffer, start, end, 0)`, a range to prefetch during the product.
    """
    (out, dst, width, count), (values, src, stride, step) = result, left
    (rows, depth), (upcoming, ahead, end, _) = sizes, hint
    while rows > 0:
        s0 = s1 = s2 = s3 = s4 = s5 = first
        height = min(rows, TILE if rows >= TILE - 1 else 2)
        # Where a tile is one row short, its last row is computed twice.
        second, last_row = min(height - 1, 1), height - 1
        if add:
            s0 = load_lanes(out, dst, count, s0)
            s1 = load_lanes(out, dst + second * width, count, s1)
        if height > 2:
            if add:
                s2 = load_lanes(out, dst + 2 * width, count, s2)
                s3 = load_lanes(out, dst + 3 * width, count, s3)
                s4 = load_lanes(out, dst + 4 * width, count, s4)
                s5 = load_lanes(out, dst + last_row * width, count, s5)
            advance = 2 * LANES if ahead < end else 0
            starts = src, src + stride, src + 2 * stride, src + 3 * stride, src + 4 * stride
            factors = (values, (*starts, src + last_row * stride), None, 0, step), right[:3]
            tile = s0, s1, s2, s3, s4, s5
            tile = multiply_tile(tile, *factors, depth, (upcoming, ahead, advance))
            s0, s1, s2, s3, s4, s5 = tile
            ahead += depth * advance
            store_lanes(out, dst + 2 * width, count, s2)
            store_lanes(out, dst + 3 * width, count, s3)
            store_lanes(out, dst + 4 * width, count, s4)
            store_lanes(out, dst + last_row * width, count, s5)
        else:
            pair = (values, (src, src + second * stride), None, 0, step)
            s0, s1 = multiply_tile((s0, s1), pair, right[:3], depth, None)
        store_lanes(out, dst, count, s0)
        store_lanes(out, dst + second * width, count, s1)
        rows, dst, src = rows - height, dst + height * width, src + height * stride


@loop
def _load_bias(bias: Buffer | None, src: int, count: int, zeros: Any) -> Any:
    if bias is None:
        return zeros
    return load_lanes(bias, src, count, zeros)


@loop
def _multiply_groups(
    task: Task,
    rows: Buffer,
    weights: Buffer,
    offsets: Buffer,
    bias: Buffer | None,
    sizes: Buffer,
    result: Buffer,
    panel: Buffer,
) -> None:
    depth, width, columns = int64(sizes[0]), int64(sizes[1]), int64(sizes[2])
    used, transposed = count_used_rows(offsets, len(rows) // depth), sizes[4]
    if used < 0:
        fill_buffer(task, result, np.nan)
        return
    by_rows, by_panels = _split_task(task, sizes[3])
    first, last = split_range(by_rows, used)
    low, high = split_range(by_panels, -(-width // columns))
    slot, zeros, flat_panel = task.part * depth, make_row(panel, 0), ravel_buffer(panel)
    while first < last:
        group = find_segment(offsets, first)
        end, matrix = min(offsets[group + 1], last), group * depth * width
        left, shape = (rows, first * depth, depth, int64(1)), (end - first, depth)
        for column in range(low * columns, high * columns, columns):
            count = min(columns, width - column)
            out = (result, first * width + column, width, count)
            start = _load_bias(bias, group * width + column, count, zeros)
            # The next group's matrix is rarely cached.
            ahead = matrix + (width + column) * depth
            hint = (weights, ahead, ahead + (columns * depth if end < last else 0), int64(0))
            if transposed:
                zero_values(flat_panel, slot * columns, depth * columns if count < columns else 0)
                source = (weights, matrix + column * depth, depth)
                transpose((flat_panel, slot * columns, columns), source, count, depth)
            elif count < columns or end - first > _MAX_UNPACKED_ROWS:
                _copy_panel(panel, slot, weights, matrix + column, width, depth, count)
            else:
                right = (weights, matrix + column, width, int64(0))
                _multiply_rows(out, left, right, shape, start, False, hint)
                continue
            copied = (flat_panel, slot * columns, columns, int64(0))
            _multiply_rows(out, left, copied, shape, start, False, hint)
        first = end
    begin, stop = split_range(task, len(result) - used * width)
    zero_values(result, used * width + begin, stop - begin)


@loop
def _sum_outer_products(
    task: Task,
    left: Buffer,
    right: Buffer,
    offsets: Buffer,
    _like: Buffer | None,
    sizes: Buffer,
    result: Buffer,
    panel: Buffer,
    lines: Buffer,
) -> None:
    height, width, columns, block = int64(sizes[0]), int64(sizes[1]), int64(sizes[2]), sizes[4]
    if count_used_rows(offsets, len(left) // height) < 0:
        fill_buffer(task, result, np.nan)
        return
    by_groups, by_tiles = _split_task(task, sizes[3])
    first, last = split_by_cost(by_groups, offsets, len(offsets) - 1, _GROUP_OVERHEAD)
    panels, slot, zeros = -(-width // columns), task.part * _DEPTH, make_row(panel, 0)
    low, high = split_range(by_tiles, panels * -(-height // block))
    copied = (ravel_buffer(panel), slot * columns, columns, int64(0))
    # The left factor is read by columns. With this stride they spread over the cache's sets.
    stride = int64(len(lines) // (task.parts * _DEPTH))
    factor = (lines, slot * stride, int64(1), stride)
    for group in range(first, last):
        start, end = offsets[group], offsets[group + 1]
        for row in range(start, max(end, start + 1), _DEPTH):
            depth = min(_DEPTH, end - row)
            for tile_index in range(low, high):
                top, column = tile_index // panels * block, tile_index % panels * columns
                count, shape = min(columns, width - column), (min(block, height - top), depth)
                for k in range(depth if tile_index == low or column == 0 else 0):
                    src = (row + k) * height + top
                    copy_values(lines, (slot + k) * stride, left, src, shape[0])
                _copy_panel(panel, slot, right, row * width + column, width, depth, count)
                out = (result, (group * height + top) * width + column, width, count)
                ahead = (row + depth) * height
                is_last = tile_index == high - 1
                hint = (left, ahead, ahead + (depth * height if is_last else 0), int64(0))
                _multiply_rows(out, factor, copied, shape, zeros, row > start, hint)


def _plan_tasks(left: Array, right: Array, width: int, work: int) -> tuple[int, int, int]:
    """Return the panel count, the panel width and the task count."""
    if get_sum_dtype(left.dtype) != get_sum_dtype(right.dtype):
        raise UnsupportedError("its factors differ in precision")
    parts = max(1, min(work // _WORK_PER_PART, 4 * numba.config.NUMBA_DEFAULT_NUM_THREADS))
    return *get_panel_layout(max(width, 1), get_sum_dtype(left.dtype)), parts


@implement(base.grouped_matmul)
def _plan_matmul(rows: Array, weights: Array, *_: Array, transposed: bool, **__: Any) -> Launch:
    (capacity, depth), width = rows.shape, weights.shape[1 if transposed else 2]
    work = (capacity + _GROUP_OVERHEAD * len(weights)) * depth * width
    panels, columns, parts = _plan_tasks(rows, weights, width, work)
    # Parts that share a group's rows each copy its matrix, so those of one matrix share columns.
    splits = min(panels, -(-parts // len(weights)))
    parts = max(min(parts // splits, capacity // TILE), 1) * splits
    panel = ShapeDtypeStruct((parts * depth, columns), get_sum_dtype(rows.dtype))
    sizes = depth, width, columns, splits, transposed
    return FlatLaunch(_multiply_groups, parts, sizes=sizes, scratch=(panel,))


def _plan_outer(left: Array, right: Array, offsets: Array, _: Array | None) -> Launch:
    (capacity, height), width, groups = left.shape, right.shape[1], len(offsets) - 1
    work = (capacity + _GROUP_OVERHEAD * groups) * height * width
    panels, columns, parts = _plan_tasks(left, right, width, work)
    # One group may contain most rows, so several parts share its result even where there are many.
    splits = min(parts, max(-(-parts // groups), min(panels, parts // 4)))
    blocks = max(-(-height // _DEPTH), -(-splits // panels))
    block = max(-(-height // (blocks * TILE)), 1) * TILE
    parts = min(parts // splits, groups) * splits
    stride = (-(-block // LANES) | 1) * LANES
    shapes = (parts * _DEPTH, columns), (parts * _DEPTH * stride,)
    scratch = tuple(ShapeDtypeStruct(shape, get_sum_dtype(left.dtype)) for shape in shapes)
    sizes = height, width, columns, splits, block
    return FlatLaunch(_sum_outer_products, parts, sizes=sizes, scratch=scratch)


def _run_outer(*operands: Any, dtype: Any = None, **_: Any) -> Array:
    """The loop accumulates in its result, so that is rounded to `dtype` only afterwards."""
    sums = _plan_outer(*operands).run(operands, base.grouped_outer.get_result_types(*operands))
    return sums.astype(dtype or sums.dtype)


base.grouped_outer.implementations.append(Implementation("numba", _run_outer))


@implement(base.allocate)
def _plan_allocate(*_: Array, number: int, **__: Any) -> Launch:
    return Launch(tasks.write_nothing, extra=(np.int32(number),), reads_operands=False)
