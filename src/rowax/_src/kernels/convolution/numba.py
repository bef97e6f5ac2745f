"""Convolution over packed sequences: gather a block of windows, then multiply it."""

import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct, lax
from jaxtyping import Array

from rowax._src.backends.numba.buffers import make_row
from rowax._src.backends.numba.lanes import copy_values, load_lanes, store_lanes, zero_values
from rowax._src.backends.numba.launch import FlatLaunch, Launch, count_parts, implement
from rowax._src.backends.numba.matmul import BLOCK, TILE, add_product, as_panels, get_panel_layout
from rowax._src.backends.numba.memory import clear_padding
from rowax._src.backends.numba.offsets import count_used_rows, find_segment
from rowax._src.backends.numba.tasks import Buffer, Task, fill_buffer, loop, split_range
from rowax._src.kernels.convolution import base
from rowax._src.kernels.entries import EntryRows, Offsets, get_sum_dtype


@loop
def _gather_windows(
    part: int,
    rows: Buffer,
    offsets: Buffer,
    sizes: Buffer,
    first: int,
    last: int,
    windows: Buffer,
    starts: Buffer,
) -> None:
    """Copy each sequence's rows with zero padding, and record the offset of each window."""
    width, window, start = sizes[0], sizes[1], sizes[2]
    index, slot = part * BLOCK * window * width, part * BLOCK
    sequence = find_segment(offsets, first)
    while first < last:
        count = min(offsets[sequence + 1], last) - first
        origin, span = first + start, count + window - 1 if count else 0
        low = min(max(offsets[sequence] - origin, 0), span) * width
        high = max(min(offsets[sequence + 1] - origin, span) * width, low)
        zero_values(windows, index, low)
        copy_values(windows, index + low, rows, origin * width + low, high - low)
        zero_values(windows, index + high, span * width - high)
        for row in range(count):
            starts[slot + row] = index + row * width
        index, slot = index + span * width, slot + count
        first, sequence = first + count, sequence + 1
    for padding in range(slot, (part + 1) * BLOCK):
        starts[padding] = starts[slot - 1]


@loop
def _convolve_rows(
    task: Task,
    rows: Buffer,
    offsets: Buffer,
    _filters: Buffer,
    _bias: Buffer,
    sizes: Buffer,
    panels: Buffer,
    outputs: Buffer,
    windows: Buffer,
    starts: Buffer,
    sums: Buffer,
) -> None:
    width, depth, features, columns = sizes[0], sizes[0] * sizes[1], sizes[3], sizes[4]
    offset = task.part * BLOCK
    used = count_used_rows(offsets, len(outputs) // features)
    if used < 0:
        fill_buffer(task, outputs, np.nan)
        return
    first, last = split_range(task, used)
    for block in range(first, last, BLOCK):
        count = min(BLOCK, last - block)
        _gather_windows(task.part, rows, offsets, sizes, block, block + count, windows, starts)
        for column in range(0, features, columns):
            panel = column // columns * (depth + 1)
            for row in range(count):
                sums[offset + row] = panels[panel + depth]
            # Prefetch the next block's rows and this block's outputs.
            ahead = 0 if column else count
            prefetches = (
                (rows, (block + count) * width, ahead * width),
                (outputs, block * features, ahead * features),
            )
            left = (windows, starts, offset, None, 0)
            add_product((sums, offset, 1), left, (panels, panel), count, depth, prefetches)
            for row in range(count):
                index = (block + row) * features + column
                store_lanes(outputs, index, features - column, sums[offset + row])
    clear_padding(task, outputs, used * features)


class _Plan:
    """The sizes and scratch buffers that both loops use."""

    def __init__(
        self, rows: EntryRows, window: int, start: int, features: int, per_core: int
    ) -> None:
        (capacity, width), self.dtype = rows.shape, get_sum_dtype(rows.dtype)
        self.panels, self.columns = get_panel_layout(features, self.dtype)
        work = window * width * (features + 32) // 32
        self.parts = min(count_parts(capacity, work, per_core), -(-capacity // BLOCK))
        self.sizes = (width, window, start, features, self.columns)
        self.windows = (
            ShapeDtypeStruct((self.parts * BLOCK * window * width + TILE,), self.dtype),
            ShapeDtypeStruct((self.parts * BLOCK,), np.int32),
        )

    def make_scratch(self, count: int) -> ShapeDtypeStruct:
        """Return a scratch type with `count` rows for each part."""
        return ShapeDtypeStruct((self.parts * count, self.columns), self.dtype)


@implement(base.convolve)
def _plan_convolve(
    rows: EntryRows, offsets: Offsets, filters: Array, bias: Array | None, *, start: int
) -> Launch:
    window, _, features = filters.shape
    plan = _Plan(rows, window, start, features, per_core=4)
    last_row = jnp.zeros(features, filters.dtype) if bias is None else bias
    matrix = jnp.concatenate([lax.collapse(filters, 0, 2), last_row[None]])
    extra = (as_panels(matrix.astype(plan.dtype)),)
    scratch = (*plan.windows, plan.make_scratch(BLOCK))
    return FlatLaunch(_convolve_rows, plan.parts, sizes=plan.sizes, extra=extra, scratch=scratch)


@loop
def _correlate_rows(
    task: Task,
    rows: Buffer,
    offsets: Buffer,
    outputs: Buffer,
    sizes: Buffer,
    filters: Buffer,
    windows: Buffer,
    starts: Buffer,
    panel: Buffer,
    sums: Buffer,
) -> None:
    """Sum over each task's rows in phase 0, and reduce the partial sums in order in phase 1."""
    width, depth, features, columns = sizes[0], sizes[0] * sizes[1], sizes[3], sizes[4]
    offset = task.part * BLOCK
    used, per_part = count_used_rows(offsets, len(outputs) // features), len(sums) // task.parts
    zeros = make_row(sums, 0)
    if used < 0:
        fill_buffer(task, filters, np.nan)
    elif task.phase == 0:
        for row in range(task.part * per_part, (task.part + 1) * per_part):
            sums[row] = zeros
        first, last = split_range(task, used)
        for block in range(first, last, BLOCK):
            count = min(BLOCK, last - block)
            _gather_windows(task.part, rows, offsets, sizes, block, block + count, windows, starts)
            for column in range(0, features, columns):
                for row in range(count):
                    index = (block + row) * features + column
                    panel[offset + row] = load_lanes(outputs, index, features - column, zeros)
                index = task.part * per_part + column // columns * (depth + TILE)
                next_row, ahead = block + count, 0 if column else count
                prefetches = (
                    (rows, next_row * width, ahead * width),
                    (outputs, next_row * features, ahead * features),
                )
                left = (windows, None, 0, starts, offset)
                add_product((sums, index, 1), left, (panel, offset), depth, count, prefetches)
    else:
        first, last = split_range(task, depth)
        for column in range(0, features, columns):
            for row in range(first, last):
                total = zeros
                for part in range(task.parts):
                    total += sums[part * per_part + column // columns * (depth + TILE) + row]
                store_lanes(filters, row * features + column, features - column, total)


@implement(base.correlate)
def _plan_correlate(
    rows: EntryRows, offsets: Offsets, outputs: Array, *, window: int, start: int
) -> Launch:
    plan = _Plan(rows, window, start, outputs.shape[1], per_core=1)
    sums = plan.make_scratch(plan.panels * (window * rows.shape[1] + TILE))
    scratch = (*plan.windows, plan.make_scratch(BLOCK), sums)
    return FlatLaunch(_correlate_rows, plan.parts, phases=2, sizes=plan.sizes, scratch=scratch)
