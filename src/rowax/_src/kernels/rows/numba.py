"""Loops that gather rows of a table and add rows to it."""

import numpy as np

from rowax._src.backends.formulas import add_to_row
from rowax._src.backends.numba.buffers import enable_streaming, get_lookahead, prefetch
from rowax._src.backends.numba.formulas import FormulaType
from rowax._src.backends.numba.launch import Launch, count_parts, implement
from rowax._src.backends.numba.tasks import Buffer, Buffers, Task, loop, split_range
from rowax._src.dispatch import UnsupportedError
from rowax._src.kernels.entries import SKIP, Entries, Ids, Table
from rowax._src.kernels.formula import Formula
from rowax._src.kernels.rows import base
from rowax._src.kernels.rows.base import count_rows
from rowax._src.kernels.updates.numba import group_entries, update_groups


@loop
def prefetch_first_rows(table: Buffer, ids: Buffer, first: int, last: int) -> None:
    """Prefetch the first rows of a range of entries, which `read_id_and_prefetch` skips."""
    if ids is not None:
        for entry in range(max(first, 0), min(first + get_lookahead(table), last, len(ids))):
            prefetch(table, ids[entry])


@loop
def read_id_and_prefetch(table: Buffer, ids: Buffer, entry: int) -> int:
    """Return the id of `entry`, and prefetch the row of a later entry."""
    if ids is None:
        return entry
    if entry + get_lookahead(table) < len(ids):
        prefetch(table, ids[entry + get_lookahead(table)])
    return ids[entry]


@loop
def _take_rows(task: Task, table: Buffer, ids: Buffer, result: Buffer) -> None:
    rows, (first, last) = enable_streaming(result, len(ids)), split_range(task, len(ids))
    prefetch_first_rows(table, ids, first, last)
    for entry in range(first, last):
        row = read_id_and_prefetch(table, ids, entry)
        if 0 <= row < len(table):
            rows[entry] = table[row]
        else:
            rows[entry] = 0.0 if row == SKIP else np.nan


@implement(base.take)
def _plan_take(table: Table, ids: Ids) -> Launch:
    if table.dtype.kind in "biu":
        raise UnsupportedError("its Numba implementation supports only floats")
    parts = count_parts(len(ids), table.shape[1])
    return Launch(_take_rows, parts, tables=(table,), by_columns=True)


@loop
def _add_entries(
    task: Task,
    table: Buffer,
    entries: Buffers,
    groups: Buffers,
    num_rows: Buffer,
    total: Buffer,
    formula: FormulaType,
) -> None:
    operands = (task, *groups, entries[1], entries[2], entries[3])
    update_groups(*operands, (), (), num_rows[0], None, (total,), formula)


@implement(base.add)
def _plan_add(table: Table, entries: Entries, *, distinct: bool) -> Launch:
    num_rows = count_rows(table, entries)
    return Launch(
        _add_entries,
        count_parts(len(entries.ids), entries.block.shape[1]),
        extra=group_entries(entries, num_rows, distinct),
        static=(FormulaType(Formula.trace(add_to_row, (), entries.block, (), (table,), num_rows)),),
        tables=(table,),
        in_place=(table,),
        table_rows=num_rows,
        by_columns=True,
    )
