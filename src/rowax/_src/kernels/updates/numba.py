"""The loop that sums each touched row's gradient and applies a formula to it in place."""

from typing import Any

import numpy as np

from rowax._src import kernels
from rowax._src.backends.formulas import check_row_wise, is_columnwise
from rowax._src.backends.numba.buffers import get_lookahead, make_row, prefetch
from rowax._src.backends.numba.formulas import PRIMITIVES, FormulaType, apply_formula
from rowax._src.backends.numba.launch import Launch, count_parts, implement
from rowax._src.backends.numba.offsets import search_left, split_by_cost
from rowax._src.backends.numba.tasks import Buffer, Buffers, Task, loop, split_range
from rowax._src.kernels.entries import Entries
from rowax._src.kernels.formula import Formula, Scalars, Tables
from rowax._src.kernels.updates import base

# The block is usually in the cache, so its rows need a shorter prefetch distance.
_BLOCK_AHEAD = 20
# A row from main memory costs about as much as adding this many from the cache.
_ROW_COST = 8


@loop
def _get_source(order: Buffer | None, source: Buffer | None, slot: int) -> tuple[int, int]:
    entry = slot
    if order is not None:
        entry = order[slot]
    if source is None:
        return entry, entry
    return entry, source[entry]


@loop
def _update_rows(
    task: Task,
    entries: Buffers,
    constants: Buffers,
    read: Buffers,
    state: Buffers,
    groups: Buffers,
    num_rows: Buffer,
    new_ids: Buffer,
    updates: Buffer,
    new_state: Buffers,
    formula: FormulaType,
) -> None:
    ids = groups[0]
    if new_ids is not None:
        first, last = split_range(task, len(ids))
        for group in range(first, last):
            new_ids[group] = ids[group]
    operands = (task, *groups, entries[1], entries[2], entries[3])
    update_groups(*operands, constants, read, num_rows[0], updates, new_state, formula)


# Numba prunes an `is None` branch only for a direct argument, so the tuples are unpacked.
@loop
def update_groups(
    task: Task,
    ids: Buffer,
    starts: Buffer,
    order: Buffer | None,
    source: Buffer | None,
    scale: Buffer | None,
    block: Buffer,
    constants: Buffers,
    read: Buffers,
    limit: int,
    updates: Buffer,
    state: Buffers,
    formula: FormulaType,
) -> None:
    used = search_left(ids, len(ids), limit, 0)
    if starts is None:
        first, last = split_range(task, used)
    else:
        first, last = split_by_cost(task, starts, used, _ROW_COST)

    ahead = get_lookahead(read + state)
    for group in range(first, min(first + ahead, last)):
        prefetch(read + state, ids[group])
    for group in range(first, last):
        prefetch(read + state, ids[min(group + ahead, last - 1)])
        start, end = group, group + 1
        if starts is not None:
            start, end = starts[group], starts[group + 1]
        gradient = make_row(block, 0)
        for slot in range(start, end):
            if order is not None:
                later = min(slot + _BLOCK_AHEAD, len(order) - 1)
                prefetch(block, _get_source(order, source, later)[1])
            entry, origin = _get_source(order, source, slot)
            if 0 <= origin < len(block):
                if scale is None:
                    gradient += block[origin]
                else:
                    gradient += block[origin] * scale[entry]
        if 0 <= ids[group] < limit:
            row = ids[group]
            update = apply_formula(formula, constants, gradient, read, state, row, task.panel)
            if updates is not None:
                updates[group] = update


def group_entries(entries: Entries, num_rows: int, distinct: bool) -> tuple[Any, np.ndarray]:
    ids = entries.ids
    groups = (ids, None, None) if distinct else kernels.group(ids, num_rows=num_rows)
    return groups, np.array([num_rows], np.int32)


@implement(base.update)
def _plan_update(
    entries: Entries,
    constants: Scalars,
    read: Tables,
    state: Tables,
    *,
    formula: Formula,
    num_rows: int,
    distinct: bool,
) -> Launch:
    check_row_wise(formula, PRIMITIVES)
    return Launch(
        _update_rows,
        count_parts(len(entries.ids), entries.block.shape[1] * (1 + len(state))),
        extra=group_entries(entries, num_rows, distinct),
        static=(FormulaType(formula),),
        tables=(*read, *state),
        in_place=state,
        table_rows=num_rows,
        by_columns=is_columnwise(formula),
    )
