"""Loops that sum, repeat and move the rows of sequences."""

import numpy as np
from jaxtyping import Array

from rowax._src.backends.numba.buffers import enable_streaming, make_row
from rowax._src.backends.numba.lanes import copy_values, zero_values
from rowax._src.backends.numba.launch import FlatLaunch, Launch, count_parts, implement
from rowax._src.backends.numba.memory import clear_padding
from rowax._src.backends.numba.offsets import count_used_rows, find_segment, split_by_cost
from rowax._src.backends.numba.simd import select
from rowax._src.backends.numba.tasks import Buffer, Task, fill_buffer, loop, split_range
from rowax._src.kernels.entries import EntryRows, Offsets, get_nan_value
from rowax._src.kernels.sequences import base
from rowax._src.kernels.sequences.base import SUM_CHUNK, get_overflow_scale


@loop
def _check_offsets(task: Task, offsets: Buffer, capacity: Buffer, checked: Buffer) -> None:
    valid = count_used_rows(offsets, capacity[0]) >= 0
    for edge in range(len(offsets)):
        checked[edge] = offsets[edge] if valid else -1


@implement(base.checked_offsets)
def _plan_check(offsets: Offsets, *, capacity: int) -> Launch:
    return Launch(_check_offsets, extra=(np.int32(capacity),))


@loop
def _sum_sequences(
    task: Task, rows: Buffer, offsets: Buffer, divisors: Buffer, scale: Buffer | None, sums: Buffer
) -> None:
    if count_used_rows(offsets, len(rows)) < 0:
        fill_buffer(task, sums, np.nan)
        return
    first, last = split_by_cost(task, offsets, len(sums), 1)
    for sequence in range(first, last):
        total, end = make_row(sums, 0), offsets[sequence + 1]
        for start in range(offsets[sequence], end, SUM_CHUNK):
            partial = make_row(sums, 0)
            for row in range(start, min(start + SUM_CHUNK, end)):
                if scale is None:
                    partial += rows[row]
                else:
                    partial += rows[row] * scale[sequence]
            total += partial
        if scale is not None:
            total /= divisors[sequence] * scale[sequence]
        sums[sequence] = total


@implement(base.sum_sequences)
def _plan_sum(rows: EntryRows, offsets: Offsets, divisors: Array | None) -> Launch:
    scale = None if divisors is None else get_overflow_scale(offsets, divisors.dtype)
    parts = count_parts(len(rows) + len(offsets), rows.shape[1])
    return Launch(_sum_sequences, parts, extra=(scale,), by_columns=True)


@loop
def _broadcast_rows(
    task: Task,
    block: Buffer,
    offsets: Buffer,
    argmax: Buffer,
    divisors: Buffer | None,
    nan_value: Buffer,
    result: Buffer,
) -> None:
    used = count_used_rows(offsets, len(result))
    if used < 0:
        fill_buffer(task, result, nan_value[0])
        return
    rows, (row, last) = enable_streaming(result, used), split_range(task, used)
    sequence = find_segment(offsets, row)
    while row < last:
        end, values = min(offsets[sequence + 1], last), block[sequence]
        if divisors is not None:
            values /= divisors[sequence]
        if argmax is None:
            for position in range(row, end):
                rows[position] = values
        else:
            selected = argmax[sequence]
            for position in range(row, end):
                rows[position] = select(selected == position, values, 0)
        row, sequence = end, sequence + 1
    clear_padding(task, result, used)


@implement(base.broadcast_rows)
def _plan_broadcast(block: Array, *_: Array, capacity: int) -> Launch:
    parts = count_parts(capacity, block.shape[1], per_core=1)
    return Launch(_broadcast_rows, parts, extra=(get_nan_value(block.dtype),), by_columns=True)


@loop
def _are_runs_valid(starts: Buffer, lengths: Buffer, size: int) -> bool:
    last = len(starts) - 1
    is_invalid = (starts[0] < 0) | (lengths[last] < 0) | (starts[last] + lengths[last] > size)
    for run in range(last):
        is_invalid |= (lengths[run] < 0) | (starts[run] + lengths[run] > starts[run + 1])
    return not is_invalid


@loop
def _copy_runs(
    task: Task,
    rows: Buffer,
    sources: Buffer,
    targets: Buffer,
    lengths: Buffer,
    sizes: Buffer,
    nan_value: Buffer,
    result: Buffer,
) -> None:
    width, reverse, count = sizes[0], sizes[1], len(lengths)
    valid = _are_runs_valid(sources, lengths, len(rows) // width)
    if not (valid and _are_runs_valid(targets, lengths, len(result) // width)):
        fill_buffer(task, result, nan_value[0])
        return
    used = targets[count - 1] + lengths[count - 1]
    copies, (row, last) = enable_streaming(result, used * width), split_range(task, used)
    run = find_segment(targets, row)
    while row < last:
        start = min(max(targets[run], row), last)
        end = min(max(targets[run] + lengths[run], start), last)
        zero_values(copies, row * width, (start - row) * width)
        if reverse:
            mirror = sources[run] + targets[run] + lengths[run] - 1
            for position in range(end - 1, start - 1, -1):  # Reading forwards is faster.
                copy_values(copies, position * width, rows, (mirror - position) * width, width)
        else:
            origin = sources[run] + start - targets[run]
            copy_values(copies, start * width, rows, origin * width, (end - start) * width)
        row, run = end, run + 1
    clear_padding(task, result, used * width)


@implement(base.copy_runs)
def _plan_copy(rows: EntryRows, *_: Array, capacity: int, reverse: bool) -> Launch:
    parts, sizes = count_parts(capacity, rows.shape[1], per_core=1), (rows.shape[1], reverse)
    return FlatLaunch(_copy_runs, parts, extra=(get_nan_value(rows.dtype),), sizes=sizes)
