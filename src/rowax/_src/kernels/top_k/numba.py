"""The k best rows for each query, in one pass over the table.

Each lane of a vector is a query, so a row's scores are compared with all of their thresholds at
once. Those that exceed it enter their query's min-heap, whose root is the threshold.
A task searches a chunk of the table for a group of queries, and a last phase merges the chunks.
"""

from typing import NamedTuple

import numpy as np
from jax import ShapeDtypeStruct
from jaxtyping import Array
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros

from rowax._src.backends.numba.buffers import prefetch, ravel_buffer
from rowax._src.backends.numba.lanes import LANES, copy_values, fill_lanes, load_lanes
from rowax._src.backends.numba.launch import FlatLaunch, Launch, count_parts, implement
from rowax._src.backends.numba.llvm import Builder, Context, Intrinsic, Value, define_intrinsic
from rowax._src.backends.numba.matmul import TILE, add_product, as_panels, get_panel_layout
from rowax._src.backends.numba.offsets import count_used_rows
from rowax._src.backends.numba.simd import VectorType, sum_lanes
from rowax._src.backends.numba.tasks import Buffer, Buffers, Task, fill_buffer, loop, split_range
from rowax._src.dispatch import UnsupportedError
from rowax._src.kernels.entries import SKIP, Table, get_sum_dtype, make_int32_type
from rowax._src.kernels.ids.base import GOLDEN_RATIO
from rowax._src.kernels.top_k import base

# These rows and their scores share the L1 cache with a panel of queries.
_ROWS = 8 * TILE
# A group of queries stays in the L2 cache.
_GROUP_BYTES = 1 << 18
# So few queries would leave most lanes idle, so each is multiplied alone, with columns in lanes.
_FEW_QUERIES = 2
_VALUES_AHEAD = 1024
_EMPTY = -1


class _Sizes(NamedTuple):
    width: int
    batch: int
    k: int
    lanes: int
    chunks: int


@define_intrinsic
def _get_false_lanes(mask: VectorType) -> Intrinsic:
    """Return an integer with a bit set for each lane of the mask that is false."""

    def emit(context: Context, builder: Builder, *values: Value) -> Value:
        bits = builder.not_(builder.bitcast(values[0], ir.IntType(mask.lanes)))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(mask), emit


@loop
def _find_slot(slots: Buffer, offsets: Buffer, query: int, row: int) -> int:
    """Probe for `row` in the query's hash set, which has two slots per id plus one."""
    first, end = 2 * offsets[query] + query, 2 * offsets[query + 1] + query + 1
    slot = first + ((row * GOLDEN_RATIO & 0xFFFFFFFF) >> 1) * (end - first) // (1 << 31)
    while slots[slot] != _EMPTY and slots[slot] != row:
        slot = slot + 1 if slot + 1 < end else first
    return slot


@loop
def _hash_excluded(task: Task, excluded: Buffers | None, slots: Buffer) -> None:
    if excluded is not None:
        ids, offsets = excluded
        first, last = split_range(task, len(offsets) - 1)
        for slot in range(2 * offsets[first] + first, 2 * offsets[last] + last):
            slots[slot] = _EMPTY
        for query in range(first, last):
            for entry in range(offsets[query], offsets[query + 1]):
                slots[_find_slot(slots, offsets, query, ids[entry])] = ids[entry]


@loop
def _is_excluded(excluded: Buffers | None, slots: Buffer, query: int, row: int) -> bool:
    if excluded is None:
        return False
    return slots[_find_slot(slots, excluded[1], query, row)] == row


@loop
def _are_exclusions_valid(excluded: Buffers | None) -> bool:
    if excluded is None:
        return True
    return count_used_rows(excluded[1], len(excluded[0])) >= 0


@loop
def _ranks_lower(score: float, row: int, other: float, other_row: int) -> bool:
    later = row > other_row
    is_lower = (score < other) | ((score == other) & later)
    return is_lower | ((other != other) & ((score == score) | later))


@loop
def _replace_root(
    scores: Buffer, rows: Buffer, root: int, size: int, score: float, row: int
) -> None:
    """Replace the root with `(score, row)`, and sift it down the heap `[root, root + size)`."""
    index, end = root, root + size
    while 2 * index - root + 1 < end:
        left = 2 * index - root + 1
        right = min(left + 1, end - 1)
        child = left + _ranks_lower(scores[right], rows[right], scores[left], rows[left])
        if not _ranks_lower(scores[child], rows[child], score, row):
            break
        scores[index], rows[index] = scores[child], rows[child]
        index = child
    scores[index], rows[index] = score, row


@loop
def _get_bias(bias: Buffer | None, row: int) -> np.floating:
    if bias is None:
        return np.float32(0)
    return bias[row]


@loop
def _compute_dot(table: Buffer, row: int, queries: Buffer, query: int, width: int) -> float:
    sums = zeros = fill_lanes(queries, 0)
    for column in range(0, width, LANES):
        prefetch(table, row * width + column + _VALUES_AHEAD)
        values = load_lanes(table, row * width + column, width - column, zeros)
        sums += values * load_lanes(queries, query * width + column, width - column, zeros)
    return sum_lanes(sums)


@loop
def _search_chunk(task: Task, sizes: _Sizes, operands: tuple[Buffer, ...], memory: Buffers) -> None:
    table, bias, queries, num_rows, excluded, panels, row_starts = operands
    slots, heap_scores, heap_rows, thresholds, block, products = memory
    width, batch, k, lanes, chunks = sizes
    group, chunk = divmod(task.part, chunks)
    num_panels = -(-batch // lanes)
    first_panel, last_panel = split_range(Task(0, group, task.parts // chunks, 0), num_panels)
    row_count = max(min(num_rows[0], len(table) // width), 0)
    start, end = split_range(Task(0, chunk, chunks, 0), row_count)
    heaps, slot = chunk * batch, task.part * _ROWS
    last_query = min(last_panel * lanes, batch)
    for entry in range((heaps + first_panel * lanes) * k, (heaps + last_query) * k):
        heap_scores[entry], heap_rows[entry] = -np.inf, SKIP
    limits, scores = ravel_buffer(thresholds), ravel_buffer(products)
    first_limit = chunk * num_panels * lanes
    for query in range(first_panel * lanes, last_panel * lanes):
        limits[first_limit + query] = -np.inf if query < batch else np.inf

    step = -(-_ROWS * width // (last_panel - first_panel))
    for first in range(start, end, _ROWS):
        count = min(_ROWS, end - first)
        if batch > _FEW_QUERIES:
            copy_values(block, slot * width, table, first * width, count * width)
        for panel in range(first_panel, last_panel):
            for row in range(count):
                products[slot + row] = _get_bias(bias, first + row)
            if batch > _FEW_QUERIES:
                # Each panel prefetches one partition of a later block.
                ahead = (first + 2 * _ROWS) * width + (panel - first_panel) * step
                for index in range(ahead, ahead + step, LANES):
                    prefetch(table, index)
                left, right = (block, row_starts, slot, None, 0), (panels, panel * width)
                add_product((products, slot, 1), left, right, count, width, None)
            else:
                for row in range(count):
                    for query in range(batch):
                        index = (slot + row) * lanes + query
                        scores[index] += _compute_dot(table, first + row, queries, query, width)
            threshold = thresholds[chunk * num_panels + panel]
            below = products[slot] <= threshold
            for row in range(1, count):
                below = below & (products[slot + row] <= threshold)
            for row in range(count if _get_false_lanes(below) else 0):
                passing = _get_false_lanes(products[slot + row] <= threshold)
                while passing:
                    lane = trailing_zeros(passing)
                    passing &= passing - 1
                    query, score = panel * lanes + lane, scores[(slot + row) * lanes + lane]
                    root = (heaps + query) * k
                    if (
                        query < batch
                        and _ranks_lower(heap_scores[root], heap_rows[root], score, first + row)
                        and not _is_excluded(excluded, slots, query, first + row)
                    ):
                        _replace_root(heap_scores, heap_rows, root, k, score, first + row)
                        minimum = heap_scores[root]
                        limits[first_limit + query] = minimum if minimum == minimum else np.inf


@loop
def _merge_heaps(task: Task, sizes: _Sizes, heaps: Buffers, scores: Buffer, ids: Buffer) -> None:
    (heap_scores, heap_rows), k = heaps, sizes.k
    first, last = split_range(task, sizes.batch)
    for root in range(first * k, last * k, k):
        for other in range(root + len(ids), len(heap_rows), len(ids)):
            for entry in range(other, other + k):
                score, row = heap_scores[entry], heap_rows[entry] + 0
                if _ranks_lower(heap_scores[root], heap_rows[root], score, row):
                    _replace_root(heap_scores, heap_rows, root, k, score, row)
        for size in range(k - 1, -1, -1):
            scores[root + size], ids[root + size] = heap_scores[root], heap_rows[root]
            score, row = heap_scores[root + size], heap_rows[root + size] + 0
            _replace_root(heap_scores, heap_rows, root, size, score, row)


@loop
def _select_top_k(
    task: Task,
    table: Buffer,
    bias: Buffer | None,
    queries: Buffer,
    num_rows: Buffer,
    excluded: Buffers | None,
    plan: Buffer,
    panels: Buffer,
    row_starts: Buffer,
    scores: Buffer,
    ids: Buffer,
    *memory: Buffer,
) -> None:
    sizes = _Sizes(plan[0] + 0, plan[1] + 0, plan[2] + 0, plan[3] + 0, plan[4] + 0)
    if not _are_exclusions_valid(excluded):
        fill_buffer(task, scores, np.nan)
        fill_buffer(task, ids, SKIP)
    elif task.phase == 0:
        _hash_excluded(task, excluded, memory[0])
    elif task.phase == 1:
        operands = table, bias, queries, num_rows, excluded, panels, row_starts
        _search_chunk(task, sizes, operands, memory)
    else:
        _merge_heaps(task, sizes, memory[1:3], scores, ids)


@implement(base.top_k)
def _plan_top_k(
    table: Table, bias: Array | None, queries: Array, _: Array, excluded: base.Excluded, *, k: int
) -> Launch:
    (batch, width), dtype = queries.shape, get_sum_dtype(table.dtype)
    if not queries.size:
        raise UnsupportedError("it has an empty array")
    num_panels, lanes = get_panel_layout(batch, dtype)
    cores = count_parts(len(table) * num_panels, width * lanes // 16, per_core=1)
    # Each chunk needs separate heaps, so the table is split only if there are too few queries.
    groups = min(num_panels, cores * -(-queries.size * dtype.itemsize // (cores * _GROUP_BYTES)))
    chunks = -(-cores // groups)
    parts, entries = groups * chunks, chunks * batch * k
    sizes = _Sizes(width, batch, k, lanes, chunks)
    extra = as_panels(queries.T.astype(dtype)), np.arange(parts * _ROWS, dtype=np.int32) * width
    scratch = (
        make_int32_type(1 if excluded is None else 2 * len(excluded[0]) + batch),
        ShapeDtypeStruct((entries,), dtype),
        make_int32_type(entries),
        ShapeDtypeStruct((chunks * num_panels, lanes), dtype),
        ShapeDtypeStruct((parts * _ROWS * width,), dtype),
        ShapeDtypeStruct((parts * _ROWS, lanes), dtype),
    )
    return FlatLaunch(_select_top_k, parts, phases=3, sizes=sizes, extra=extra, scratch=scratch)
