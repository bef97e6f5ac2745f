"""Sums, maxima and dot products over the rows of bags.

A warp reduces a few bags at once. So that one long bag does not delay the step, an earlier launch
reduces each chunk of `CHUNK` entries that lies inside one bag, and the bag combines those results.
"""

import functools
from typing import Any

import jax.numpy as jnp
import triton
import triton.language as tl
from jax import ShapeDtypeStruct
from jaxtyping import Array, Float

from rowax._src.backends.triton.launch import implement, launch_kernel
from rowax._src.backends.triton.rows import count_at_most, get_column_block, load_rows, store_rows
from rowax._src.kernels import entries
from rowax._src.kernels.bags import base
from rowax._src.kernels.entries import Ids, Offsets, Scales, Table
from rowax._src.kernels.ids.base import get_segment_ids

SKIP, CHUNK = tl.constexpr(entries.SKIP), tl.constexpr(128)
INT_MIN, INT_MAX = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)
# The values that a warp loads at once: enough to hide the latency of memory in 32 registers.
WARP_VALUES = 1024


@triton.jit
def load_entries(table, ids, scale, row_count, indices, columns, mask, WIDTH: tl.constexpr):
    """Return the scaled rows of the entries at `indices`, and which of them are not `SKIP`."""
    rows = indices if ids is None else tl.load(ids + indices, mask, SKIP)
    is_present = mask & (rows != SKIP)
    is_valid = is_present & (rows >= 0) & (rows < row_count)
    values = load_rows(table, rows, columns, is_valid, WIDTH).to(tl.float32)
    factors = tl.where(is_present == is_valid, 1.0, float("nan"))
    if scale is not None:
        factors *= tl.load(scale + indices, is_present, 0.0)
    return values * factors, is_present


@triton.jit
def _split_ranges(partials, starts, ends):
    """Return each range's first chunk in `partials`, and its counts of chunks and other entries."""
    first_chunks, chunk_counts = starts // CHUNK + (starts % CHUNK > 0), tl.zeros_like(starts)
    if partials is not None:
        chunk_counts = tl.maximum(ends // CHUNK - first_chunks, 0)
    return first_chunks, chunk_counts, ends - starts - chunk_counts * CHUNK


@triton.jit
def _skip_chunks(starts, steps, chunk_counts):
    """Return the index of entry number `steps` among a range's entries outside its chunks."""
    return starts + steps + tl.where(steps >= -starts & (CHUNK - 1), chunk_counts * CHUNK, 0)


@triton.jit
def sum_ranges(
    table, ids, scale, row_count, partials, starts, ends, columns, WIDTH: tl.constexpr,
    UNROLL: tl.constexpr,
):  # fmt: skip
    """Sum and count the entries in the ranges `[starts, ends)`, which have shape `[G, 1, 1]`.

    Each complete chunk in a range is read from `partials`, a tuple of sums and counts.
    """
    steps = tl.arange(0, UNROLL)[None, :, None]
    first_chunks, chunk_counts, lengths = _split_ranges(partials, starts, ends)
    sums = tl.zeros((starts.shape[0], UNROLL, columns.shape[2]), tl.float32)
    counts = tl.zeros((starts.shape[0], UNROLL, 1), tl.int32)
    for first in range(0, tl.max(lengths), UNROLL):
        step = first + steps
        indices = _skip_chunks(starts, step, chunk_counts)
        values, is_present = load_entries(
            table, ids, scale, row_count, indices, columns, step < lengths, WIDTH
        )
        sums, counts = sums + values, counts + is_present.to(tl.int32)
    if partials is not None:
        for first in range(0, tl.max(chunk_counts), UNROLL):
            chunks, mask = first_chunks + first + steps, first + steps < chunk_counts
            sums += load_rows(partials[0], chunks, columns, mask, WIDTH)
            counts += tl.load(partials[1] + chunks, mask, 0)
    return tl.sum(sums, 1, keep_dims=True), tl.sum(counts, 1, keep_dims=True)


@triton.jit
def _flip_negative(bits):
    """Convert float32 bits to integers in the floats' order, or back."""
    return bits ^ ((bits >> 31) & INT_MAX)


@triton.jit
def _merge_maxima(best_keys, argmax, values, indices, mask):
    keys = _flip_negative(tl.where(values == 0, 0.0, values).to(tl.int32, bitcast=True))
    keys = tl.where(mask, tl.where(values != values, INT_MAX, keys), INT_MIN)
    largest = tl.maximum(best_keys, tl.max(keys, 1, keep_dims=True))
    first = tl.min(tl.where(keys == largest, indices, INT_MAX), 1, keep_dims=True)
    return largest, tl.minimum(first, tl.where(best_keys == largest, argmax, INT_MAX))


@triton.jit
def _maximize_ranges(
    table, ids, scale, row_count, partials, starts, ends, columns, WIDTH: tl.constexpr,
    UNROLL: tl.constexpr,
):  # fmt: skip
    """As `sum_ranges`, for the maxima and argmax of `pool_max`."""
    steps = tl.arange(0, UNROLL)[None, :, None]
    first_chunks, chunk_counts, lengths = _split_ranges(partials, starts, ends)
    keys = tl.full((starts.shape[0], 1, columns.shape[2]), INT_MIN, tl.int32)
    argmax = tl.zeros_like(keys)
    for first in range(0, tl.max(lengths), UNROLL):
        indices = _skip_chunks(starts, first + steps, chunk_counts)
        values, is_present = load_entries(
            table, ids, scale, row_count, indices, columns, first + steps < lengths, WIDTH
        )
        keys, argmax = _merge_maxima(keys, argmax, values, indices, is_present)
    if partials is not None:
        for first in range(0, tl.max(chunk_counts), UNROLL):
            chunks, mask = first_chunks + first + steps, first + steps < chunk_counts
            maxima = load_rows(partials[0], chunks, columns, mask, WIDTH)
            entry = load_rows(partials[1], chunks, columns, mask, WIDTH)
            is_present = mask & ((entry != SKIP) | (maxima != maxima))
            keys, argmax = _merge_maxima(keys, argmax, maxima, entry, is_present)
    largest = _flip_negative(keys).to(tl.float32, bitcast=True)
    return tl.where(keys == INT_MIN, 0.0, largest), tl.where(keys == INT_MIN, SKIP, argmax)


@triton.jit
def _reduce_ranges(
    table, ids, scale, row_count, partials, starts, ends, is_valid, results, integers, rows,
    columns, mask, IS_MAX: tl.constexpr, WIDTH: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """Store the ranges' sums and counts, or maxima and argmax, at `rows`. Invalid ones give NaN."""
    starts, ends = tl.where(is_valid, starts, 0), tl.where(is_valid, ends, 0)
    if IS_MAX:
        values, argmax = _maximize_ranges(
            table, ids, scale, row_count, partials, starts, ends, columns, WIDTH, UNROLL
        )
        store_rows(integers, rows, columns, argmax, mask, WIDTH)
    else:
        values, counts = sum_ranges(
            table, ids, scale, row_count, partials, starts, ends, columns, WIDTH, UNROLL
        )
        tl.store(integers + rows, counts, mask & (tl.program_id(1) == 0))
    store_rows(results, rows, columns, tl.where(is_valid, values, float("nan")), mask, WIDTH)


@triton.jit
def _reduce_chunks(
    table, ids, scale, row_count, offsets, bag_count, keys, results, integers,
    IS_MAX: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    chunk, start = tl.full((1, 1, 1), tl.program_id(0), tl.int32), tl.program_id(0) * CHUNK
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    if keys is None:
        bag = tl.minimum(count_at_most(offsets + 1, bag_count, start), bag_count - 1)
        is_inside = tl.load(offsets + bag + 1) >= start + CHUNK
    else:
        is_inside = tl.load(keys + start) == tl.load(keys + start + CHUNK - 1)
    # Only decreasing offsets make a bag read a chunk that was not reduced.
    _reduce_ranges(
        table, ids, scale, row_count, None, chunk * CHUNK, (chunk + 1) * CHUNK, is_inside, results,
        integers, chunk, columns, chunk >= 0, IS_MAX, WIDTH, UNROLL,
    )  # fmt: skip


def reduce_chunks(
    table: Table,
    ids: Ids | None,
    scale: Scales | None,
    offsets: Offsets | None,
    keys: Ids | None,
    is_max: bool = False,
) -> tuple[Float[Array, "chunks D"], Ids] | None:
    """Sum and count each chunk that lies in one bag of `offsets`, or in one run of equal `keys`.

    With `is_max`, return the maxima and argmax instead.
    """
    count, width = len(table if ids is None else ids) // CHUNK.value, table.shape[1]
    if not count:
        return None
    columns, bag_count = get_column_block(width), 0 if offsets is None else len(offsets) - 1
    integer_type = entries.make_int32_type(*((count, width) if is_max else (count,)))
    results, integers = launch_kernel(
        _reduce_chunks,
        (count, triton.cdiv(width, columns)),
        (table, ids, scale, len(table), offsets, bag_count, keys),
        (ShapeDtypeStruct((count, width), jnp.float32), integer_type),
        IS_MAX=is_max,
        WIDTH=width,
        COLUMNS=columns,
        UNROLL=min((1 if is_max else 2) * WARP_VALUES // columns, CHUNK.value),
        num_warps=1,
    )
    return results, integers


@triton.jit
def _pool(
    table, ids, scale, row_count, partials, offsets, bag_count, capacity, results, integers,
    IS_MAX: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, BAGS: tl.constexpr,
    UNROLL: tl.constexpr,
):  # fmt: skip
    bags = tl.program_id(0) * BAGS + tl.arange(0, BAGS)[:, None, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    mask = bags < bag_count
    starts, ends = tl.load(offsets + bags, mask, 0), tl.load(offsets + bags + 1, mask, 0)
    is_valid = (starts >= 0) & (starts <= ends) & (ends <= capacity)
    _reduce_ranges(
        table, ids, scale, row_count, partials, starts, ends, is_valid, results, integers, bags,
        columns, mask, IS_MAX, WIDTH, UNROLL,
    )  # fmt: skip


@implement(base.pool)
def pool_bags(
    table: Table, ids: Ids | None, offsets: Offsets, scale: Scales | None, is_max: bool = False
) -> Any:
    capacity, bag_count, width = (
        len(table if ids is None else ids),
        len(offsets) - 1,
        table.shape[1],
    )
    columns = get_column_block(width)
    rows = min(WARP_VALUES // columns, CHUNK.value)
    unroll = min(triton.next_power_of_2(triton.cdiv(capacity, bag_count)), rows)
    partials = reduce_chunks(table, ids, scale, offsets, None, is_max)
    return launch_kernel(
        _pool,
        (triton.cdiv(bag_count, rows // unroll), triton.cdiv(width, columns)),
        (table, ids, scale, len(table), partials, offsets, bag_count, capacity),
        (base.pool_max if is_max else base.pool).get_result_types(table, ids, offsets, scale),
        IS_MAX=is_max,
        WIDTH=width,
        COLUMNS=columns,
        BAGS=rows // unroll,
        UNROLL=unroll,
        num_warps=1,
    )


implement(base.pool_max)(functools.partial(pool_bags, is_max=True))


@triton.jit
def _compute_dots(
    table, ids, row_count, offsets, segments, queries, bag_count, capacity, products,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    indices = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    bags = tl.load(segments + indices, indices < capacity, bag_count)
    mask = bags < bag_count
    starts, ends = tl.load(offsets + bags, mask, 0), tl.load(offsets + bags + 1, mask, 0)
    mask &= (starts >= 0) & (starts <= indices) & (indices < ends) & (ends <= capacity)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        rows, is_present = load_entries(table, ids, None, row_count, indices, columns, mask, WIDTH)
        total += rows * load_rows(queries, bags, columns, is_present, WIDTH)
    tl.store(products + indices, tl.sum(total, 1, keep_dims=True), indices < capacity)


@implement(base.dots)
def compute_dots(table: Table, ids: Ids | None, offsets: Offsets, queries: base.PerBag) -> Scales:
    capacity, columns = len(table if ids is None else ids), get_column_block(table.shape[1])
    rows, segments = min(WARP_VALUES // columns, CHUNK.value), get_segment_ids(offsets, capacity)
    return launch_kernel(
        _compute_dots,
        [triton.cdiv(capacity, rows)],
        (table, ids, len(table), offsets, segments, queries, len(queries), capacity),
        [ShapeDtypeStruct((capacity,), queries.dtype)],
        WIDTH=table.shape[1],
        COLUMNS=columns,
        ROWS=rows,
        num_warps=2,
    )[0]
