"""Sums each touched row's gradient in registers, and applies a formula to that row in place.

The entries are sorted by id, and a program takes a tile of consecutive ones. It owns the runs of
equal ids that start in its tile. Only the last can continue past the tile, and if that is long,
most of it has been summed in chunks by an earlier launch.
"""

from typing import Any

import jax.numpy as jnp
import triton
import triton.language as tl
from jax import lax

from rowax._src.backends.formulas import is_columnwise
from rowax._src.backends.triton.formulas import compile_formula
from rowax._src.backends.triton.launch import implement, launch_kernel
from rowax._src.backends.triton.rows import get_column_block, load_rows, store_rows
from rowax._src.dispatch import UnsupportedError
from rowax._src.kernels.bags.triton import WARP_VALUES, load_entries, reduce_chunks, sum_ranges
from rowax._src.kernels.entries import SKIP, Entries, is_in_range
from rowax._src.kernels.formula import Formula, Scalars, Tables
from rowax._src.kernels.ids.base import find_packed_slots, sort_ids
from rowax._src.kernels.updates import base

# A formula that sums over a row needs the full row in one program's registers.
_MAX_ROW = 8192


@triton.jit
def _find_run_end(ids, start, count, run_id):
    """Search forward from `start`, 32 probes at a time, for the end of a run in sorted `ids`."""
    end, stride, is_bounded = start.to(tl.int64), tl.full((), 1, tl.int64), start < 0
    while stride > 0:
        probes = end + stride * (1 + tl.arange(0, 32)) - 1
        matches = tl.sum((tl.load(ids + probes, probes < count, -1) == run_id).to(tl.int32))
        end, is_bounded = end + stride * matches, is_bounded | (matches < 32)
        stride = tl.where(is_bounded, stride // 32, stride * 32)
    return end.to(tl.int32)


@triton.jit
def _load_table_rows(table, rows, columns, mask, WIDTH: tl.constexpr):
    if WIDTH == 1:
        values = tl.load(table + rows, mask, 0.0)
    else:
        values = load_rows(table, rows, columns, mask, WIDTH)
    return values.to(tl.float32)


@triton.jit
def _update_rows(
    ids, sources, scale, block, block_rows, partials, count, num_rows, constants, read, slots,
    written, FORMULA: tl.constexpr, WIDTH: tl.constexpr, IS_NARROW: tl.constexpr,
    HAS_UPDATES: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """`written` is the state, then the updates. Bit n of `IS_NARROW` marks table n's width as 1."""
    start, lanes = tl.program_id(0) * ROWS, tl.arange(0, ROWS)[:, None]
    indices, columns = start + lanes, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rows = tl.load(ids + indices, indices < count, -1)
    previous = tl.load(ids + indices - 1, (indices > 0) & (indices < count), -1)
    is_first = (rows != previous) & (rows >= 0) & (rows < num_rows)

    end, gradient = tl.minimum(start + ROWS, count), tl.zeros((ROWS, COLUMNS), tl.float32)
    next_id = tl.load(ids + end, end < count, -1)
    continues = is_first & (rows == next_id)
    if tl.max(continues.to(tl.int32)) > 0:
        starts = tl.full((1, 1, 1), end, tl.int32)
        ends = tl.full((1, 1, 1), _find_run_end(ids, end, count, next_id), tl.int32)
        tail_columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
        tail = sum_ranges(
            block, sources, scale, block_rows, partials, starts, ends, tail_columns, WIDTH, 2 * ROWS
        )[0]
        gradient += tl.where(continues, tl.reshape(tail, (1, COLUMNS)), 0.0)

    # These loads are issued early, so that their latency overlaps that of the tile's entries.
    tables, old_rows = read + written, ()
    for n in tl.static_range(len(read) + len(written) - HAS_UPDATES):
        old_rows += (
            _load_table_rows(
                tables[n], rows, columns, is_first, 1 if IS_NARROW >> n & 1 else WIDTH
            ),
        )

    cursors, in_run = indices, is_first
    while tl.max(in_run.to(tl.int32)) > 0:
        gradient += load_entries(
            block, sources, scale, block_rows, cursors, columns, in_run, WIDTH
        )[0]
        cursors += 1
        in_run &= tl.load(ids + cursors, in_run & (cursors < end), -1) == rows

    inputs = ()
    for n in tl.static_range(len(constants)):
        inputs += (tl.load(constants[n]),)
    results = FORMULA(inputs + (gradient,) + old_rows, rows, columns, is_first & (columns < WIDTH))
    tl.debug_barrier()  # Every thread reads a narrow table before one of them overwrites it.
    for n in tl.static_range(len(written) - HAS_UPDATES):
        if IS_NARROW >> (len(read) + n) & 1:
            tl.store(written[n] + rows, results[n + 1], is_first & (tl.program_id(1) == 0))
        else:
            store_rows(written[n], rows, columns, results[n + 1], is_first, WIDTH)
    if HAS_UPDATES:
        targets = indices if slots is None else tl.load(slots + indices, is_first, 0)
        store_rows(written[len(written) - 1], targets, columns, results[0], is_first, WIDTH)


@implement(base.update)
def update_rows(
    entries: Entries, constants: Scalars, read: Tables, state: Tables, **options: Any
) -> Any:
    formula: Formula = options["formula"]
    num_rows, (block_rows, width) = options["num_rows"], entries.block.shape
    widths = [table.size // num_rows for table in (*read, *state)]
    columns = get_column_block(width, 256 if is_columnwise(formula) else 2 * width)
    if columns > _MAX_ROW or not set(widths) <= {1, width}:
        raise UnsupportedError(f"its Triton version does not take this formula at width {width}")
    if not state and not formula.has_updates:
        return None, None, ()
    function, ids = compile_formula(formula), entries.ids
    partials, slots, distinct_ids = None, None, ids
    sources = jnp.where(is_in_range(entries.sources, block_rows), entries.sources, SKIP)
    entries = entries._replace(source=sources)
    if not options["distinct"]:
        if entries.scale is None:
            ids, sources = sort_ids(ids, num_rows, sources)
        else:
            ids, order = sort_ids(ids, num_rows)
            entries = entries.select(order)
            sources = entries.sources
        sources = jnp.where(ids < num_rows, sources, SKIP)
        partials = reduce_chunks(entries.block, sources, entries.scale, None, ids)
        slots, distinct_ids = (
            find_packed_slots(ids, num_rows) if formula.has_updates else (None, ids)
        )
    updates = base.update.get_result_types(entries, constants, read, state, **options)[1]
    rows = min(max(WARP_VALUES // 2 // columns, 1), 32)
    written = launch_kernel(
        _update_rows,
        (triton.cdiv(len(ids), rows), triton.cdiv(width, columns)),
        (ids, sources, entries.scale, entries.block, block_rows, partials, len(ids), num_rows)
        + (tuple(constants), tuple(read), slots),
        in_place=state if updates is None else (*state, lax.empty(updates.shape, updates.dtype)),
        FORMULA=function,
        WIDTH=width,
        IS_NARROW=sum(1 << n for n, x in enumerate(widths) if x != width),
        HAS_UPDATES=int(formula.has_updates),
        COLUMNS=columns,
        ROWS=rows,
        num_warps=max(2 * columns // WARP_VALUES, 1),
    )
    return (
        (distinct_ids, written[-1], written[:-1]) if formula.has_updates else (None, None, written)
    )
