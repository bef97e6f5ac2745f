"""The loop that joins the ids of many fields into one list of bags."""

from jaxtyping import Array

from rowax._src.backends.numba.launch import Launch, count_parts, implement
from rowax._src.backends.numba.tasks import Buffer, Task, loop, split_range
from rowax._src.kernels.entries import SKIP, Ids
from rowax._src.kernels.fields import base


@loop
def _join_fields(
    task: Task,
    ids: Buffer,
    starts: Buffer,
    lengths: Buffer,
    first_rows: Buffer,
    num_rows: Buffer,
    rows: Buffer,
    offsets: Buffer,
    indices: Buffer | None,
) -> None:
    (first, last), entry = split_range(task, len(starts)), 0
    for bag in range(first):
        entry += max(lengths[bag], 0)
    field = first % len(first_rows)
    for bag in range(first, last):
        offsets[bag], start, length = entry, starts[bag], max(lengths[bag], 0)
        first_row, limit = first_rows[field], num_rows[field]
        for step in range(min(length, len(rows) - entry)):
            row, index = SKIP - 1, SKIP
            if 0 <= start + step < len(ids):
                index = start + step
                row = first_row + ids[index] if 0 <= ids[index] < limit else SKIP - 1
                row = SKIP if ids[index] == SKIP else row
            rows[entry + step] = row
            if indices is not None:
                indices[entry + step] = index
        entry, field = entry + length, field + 1 if field + 1 < len(first_rows) else 0
    if task.part == task.parts - 1:
        offsets[last] = entry
        for padding in range(entry, len(rows)):
            rows[padding] = SKIP
            if indices is not None:
                indices[padding] = SKIP


@implement(base.join_fields)
def _plan_join(ids: Ids, *_: Array, with_places: bool) -> Launch:
    return Launch(_join_fields, count_parts(len(ids) // 8, per_core=1))
