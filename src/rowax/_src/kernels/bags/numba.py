"""Loops that read rows of a table by bags."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Array

from rowax._src.backends.numba.buffers import make_row
from rowax._src.backends.numba.launch import Launch, count_parts, implement
from rowax._src.backends.numba.offsets import split_by_cost
from rowax._src.backends.numba.simd import select, sum_lanes
from rowax._src.backends.numba.tasks import Buffer, Task, loop, split_range
from rowax._src.kernels.bags import base
from rowax._src.kernels.entries import SKIP, Ids, Offsets, Scales, Table
from rowax._src.kernels.rows.numba import prefetch_first_rows, read_id_and_prefetch


@loop
def _split_bags(task: Task, table: Buffer, ids: Buffer, offsets: Buffer) -> range:
    first, last = split_by_cost(task, offsets, len(offsets) - 1, 1)
    prefetch_first_rows(table, ids, offsets[first], offsets[last])
    return range(first, last)


@loop
def _get_bag_bounds(table: Buffer, ids: Buffer, offsets: Buffer, bag: int) -> tuple[int, int, bool]:
    """Return the bag's range of entries and whether it is valid. An invalid range is empty."""
    start, end = offsets[bag], offsets[bag + 1]
    size = len(table)
    if ids is not None:
        size = len(ids)
    valid = 0 <= start <= end <= size
    return start, end if valid else start, valid


@loop
def _sum_bags(
    task: Task,
    table: Buffer,
    ids: Buffer,
    offsets: Buffer,
    scale: Buffer | None,
    sums: Buffer,
    counts: Buffer,
) -> None:
    for bag in _split_bags(task, table, ids, offsets):
        start, end, valid = _get_bag_bounds(table, ids, offsets, bag)
        pooled, count = make_row(sums, 0), end - start
        for entry in range(start, end):
            row = read_id_and_prefetch(table, ids, entry)
            if 0 <= row < len(table):
                if scale is None:
                    pooled += table[row]
                else:
                    pooled += table[row] * scale[entry]
            elif row == SKIP:
                count -= 1
            else:
                valid = False
        sums[bag] = pooled if valid else make_row(sums, np.nan)
        counts[bag] = count


def _make_launch(
    body: Callable[..., None], table: Table, ids: Ids, offsets: Offsets, phases: int = 1
) -> Launch:
    rows = len(table if ids is None else ids) + len(offsets)
    tables = () if ids is None else (table,)
    return Launch(body, count_parts(rows, table.shape[1]), phases, tables=tables, by_columns=True)


@implement(base.pool)
def _plan_pool(table: Table, ids: Ids, offsets: Offsets, scale: Scales | None) -> Launch:
    return _make_launch(_sum_bags, table, ids, offsets)


@loop
def _max_bags(
    task: Task,
    table: Buffer,
    ids: Buffer,
    offsets: Buffer,
    scale: Buffer | None,
    maxima: Buffer,
    argmax: Buffer,
) -> None:
    for bag in _split_bags(task, table, ids, offsets):
        start, end, valid = _get_bag_bounds(table, ids, offsets, bag)
        best, entries, empty = make_row(maxima, 0), make_row(argmax, SKIP), True
        for entry in range(start, end):
            row = read_id_and_prefetch(table, ids, entry)
            if row == SKIP:
                continue
            values = table[row] if 0 <= row < len(table) else make_row(maxima, np.nan)
            if scale is not None:
                values = values * scale[entry]
            if empty:
                best, entries, empty = values, make_row(argmax, entry), False
            else:
                is_greater = (values > best) | ((values != values) & (best == best))
                best, entries = select(is_greater, values, best), select(is_greater, entry, entries)
        maxima[bag] = best if valid else make_row(maxima, np.nan)
        argmax[bag] = entries


@implement(base.pool_max)
def _plan_pool_max(table: Table, ids: Ids, offsets: Offsets, scale: Scales | None) -> Launch:
    return _make_launch(_max_bags, table, ids, offsets)


@loop
def _compute_dots(
    task: Task, table: Buffer, ids: Buffer, offsets: Buffer, queries: Buffer, dots: Buffer
) -> None:
    if task.phase == 0:
        first, last = split_range(task, len(dots))
        for entry in range(first, last):
            dots[entry] = 0
        return
    for bag in _split_bags(task, table, ids, offsets):
        start, end, _ = _get_bag_bounds(table, ids, offsets, bag)
        query = queries[bag]
        for entry in range(start, end):
            row = read_id_and_prefetch(table, ids, entry)
            if 0 <= row < len(table):
                dots[entry] += sum_lanes(table[row] * query)
            elif row != SKIP:
                dots[entry] = np.nan


@implement(base.dots)
def _plan_dots(table: Table, ids: Ids, offsets: Offsets, queries: Array) -> Launch:
    return _make_launch(_compute_dots, table, ids, offsets, phases=2)
