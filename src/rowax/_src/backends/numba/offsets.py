"""Searching, partitioning and validating offsets inside a loop."""

from rowax._src.backends.numba.tasks import Buffer, Task, loop, split_range


@loop
def search_left(values: Buffer, count: int, target: int, slope: int) -> int:
    """Return the first `n < count` with `values[n] + slope * n >= target`, by bisection."""
    low, high = 0, count
    while low < high:
        middle = (low + high) >> 1
        if values[middle] + slope * middle < target:
            low = middle + 1
        else:
            high = middle
    return low


@loop
def find_segment(starts: Buffer, row: int) -> int:
    """Return the index of the last of the ascending `starts` that is at most `row`, or 0."""
    return max(search_left(starts, len(starts), row + 1, 0) - 1, 0)


@loop
def split_by_cost(task: Task, offsets: Buffer, count: int, overhead: int) -> tuple[int, int]:
    """Return this task's range of `count` sequences, each costing its length plus `overhead`.

    The ranges partition `range(count)` even if `offsets` is invalid.
    """
    start, end = split_range(task, max(offsets[count], 0) + overhead * count)
    first = search_left(offsets, count, start, overhead) if task.part else 0
    is_last = task.part == task.parts - 1
    return first, count if is_last else search_left(offsets, count, end, overhead)


@loop
def count_used_rows(offsets: Buffer, capacity: int) -> int:
    """Return the last offset, or -1 if `offsets` is invalid for `capacity`."""
    is_invalid = (offsets[0] != 0) | (offsets[len(offsets) - 1] > capacity)
    for sequence in range(len(offsets) - 1):
        is_invalid |= offsets[sequence] > offsets[sequence + 1]
    return -1 if is_invalid else offsets[len(offsets) - 1]
