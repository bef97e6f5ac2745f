"""Reductions within sequences, and the broadcast of one row to each sequence.

A warp reduces a few tiles at once, and most sequences fit in one tile. So that a long one does not
delay the step, an earlier launch reduces each of its tiles, and those partial results are combined.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import triton
import triton.language as tl
from jax import ShapeDtypeStruct
from jaxtyping import Array

from rowax._src.backends.triton.launch import implement, launch_kernel
from rowax._src.backends.triton.rows import count_at_most, get_column_block, load_rows, store_rows
from rowax._src.backends.triton.tiles import load_tile_bounds, locate_tiles
from rowax._src.dispatch import UnsupportedError
from rowax._src.kernels.entries import EntryRows, Offsets, are_offsets_valid
from rowax._src.kernels.sequences import base

# The reductions: of rows, of rows scaled so that no sum overflows, and of exp(rows - maximum).
SUM, SCALED_SUM, EXPONENTIAL_SUM = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Config(NamedTuple):
    tile_rows: int
    tiles: int  # The tiles that one warp reduces.
    unroll: int  # The rows of each that it loads at once.
    columns: int


def select_config(capacity: int, sequence_count: int, width: int, itemsize: int) -> Config:
    columns = get_column_block(width, 128 // itemsize)
    rows = min(1024 // columns, 128)
    unroll = min(max(triton.next_power_of_2(capacity // sequence_count), 16), rows)
    # With this size, a sequence has no more partial results than a tile has rows.
    tile_rows = max(triton.next_power_of_2(math.isqrt(capacity)), 256)
    return Config(tile_rows, rows // unroll, unroll, columns)


@triton.jit
def get_indices(WIDTH: tl.constexpr, COLUMNS: tl.constexpr, COUNT: tl.constexpr):
    """Return this program's items, `[COUNT, 1, 1]`, and columns. Columns vary fastest."""
    block_count = (WIDTH + COLUMNS - 1) // COLUMNS
    items = tl.program_id(0) // block_count * COUNT + tl.arange(0, COUNT)[:, None, None]
    return items, tl.program_id(0) % block_count * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]


@triton.jit
def exponentiate_difference(values, maxima):
    """`exp(values - maxima)`, which is 1 for equal infinities."""
    return tl.exp(tl.where(values == maxima, 0.0, values - maxima))


@triton.jit
def _get_overflow_scale(lengths):
    """The largest power of two that is less than `1 / lengths`."""
    exponents = lengths.to(tl.float32).to(tl.int32, bitcast=True) >> 23
    return ((253 - exponents) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _reduce_ranges(
    state, rows, factors, scales, starts, counts, columns, MODE: tl.constexpr, WIDTH: tl.constexpr,
    UNROLL: tl.constexpr,
):  # fmt: skip
    """Add `counts` rows from `starts`, times their `factors`, to `state`: maxima and sums."""
    maxima, sums = state
    for first in range(0, tl.max(counts), UNROLL):
        steps = first + tl.arange(0, UNROLL)[None, :, None]
        mask = steps < counts
        values = load_rows(rows, starts + steps, columns, mask, WIDTH).to(tl.float32)
        if factors is not None:
            multipliers = load_rows(factors, starts + steps, columns, mask, WIDTH)
        if MODE == EXPONENTIAL_SUM:
            largest = tl.max(tl.where(mask, values, -float("inf")), 1, keep_dims=True)
            largest = tl.maximum(maxima, largest)
            values = tl.where(mask, exponentiate_difference(values, largest), 0.0)
            maxima, sums = largest, sums * exponentiate_difference(maxima, largest)
        elif MODE == SCALED_SUM:
            values *= scales
        if factors is not None:
            values *= multipliers
        sums += tl.sum(values, 1, keep_dims=True)
    return maxima, sums


@triton.jit
def _reduce_rows(
    rows, factors, lengths, starts, counts, columns, MODE: tl.constexpr, WIDTH: tl.constexpr,
    UNROLL: tl.constexpr,
):  # fmt: skip
    zeros = tl.zeros((starts.shape[0], 1, columns.shape[2]), tl.float32)
    state, scales = (zeros - float("inf"), zeros), _get_overflow_scale(lengths)
    return _reduce_ranges(
        state, rows, factors, scales, starts, counts, columns, MODE, WIDTH, UNROLL
    )


@triton.jit
def reduce_sequences(
    rows, factors, partials, sequences, starts, lengths, columns, MODE: tl.constexpr,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """Return the maxima and sums of whole sequences. Only `EXPONENTIAL_SUM` computes maxima."""
    counts = tl.where(lengths > SIZE, 0, lengths)
    state = _reduce_rows(rows, factors, lengths, starts, counts, columns, MODE, WIDTH, UNROLL)
    if partials is not None:
        first, counts = (
            sequences + starts // SIZE,
            tl.where(lengths > SIZE, (lengths - 1) // SIZE + 1, 0),
        )
        if MODE == EXPONENTIAL_SUM:
            state = _reduce_ranges(
                state, partials[1], partials[0], None, first, counts, columns, MODE, WIDTH, UNROLL
            )
        else:
            state = _reduce_ranges(
                state, partials[0], None, None, first, counts, columns, SUM, WIDTH, UNROLL
            )
    return state


@triton.jit
def _reduce_tiles(
    rows, factors, tiles, tile_count, sequence_count, sums, maxima, MODE: tl.constexpr,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, TILES: tl.constexpr, UNROLL: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """Only the results for the tiles of sequences longer than `SIZE` are written, or read later."""
    indices, columns = get_indices(WIDTH, COLUMNS, TILES)
    sequences, starts, ends, first_rows = load_tile_bounds(
        tiles, tl.minimum(indices, tile_count - 1)
    )
    mask = (indices < tile_count) & (sequences >= 0) & (sequences < sequence_count)
    mask &= ends - starts > SIZE
    counts = tl.where(mask, tl.minimum(ends - first_rows, SIZE), 0)
    largest, total = _reduce_rows(
        rows, factors, ends - starts, first_rows, counts, columns, MODE, WIDTH, UNROLL
    )
    store_rows(sums, indices, columns, total, mask, WIDTH)
    if MODE == EXPONENTIAL_SUM:
        store_rows(maxima, indices, columns, largest, mask, WIDTH)


class Reduction:
    """The tiles of packed `rows`, and the partial results of the sequences that have several."""

    def __init__(self, mode: Any, rows: EntryRows, factors: Array | None, offsets: Offsets) -> None:
        (capacity, self.width), sequence_count = rows.shape, len(offsets) - 1
        self.config = select_config(capacity, max(sequence_count, 1), self.width, rows.itemsize)
        self.mode, self.is_valid = mode.value, are_offsets_valid(offsets, capacity)
        self.tiles = locate_tiles(offsets, self.is_valid, capacity, self.config.tile_rows)
        self.partials, count = None, len(self.tiles)
        if capacity > self.config.tile_rows:
            operands = rows, factors, self.tiles, count, sequence_count
            types = [ShapeDtypeStruct((count, self.width), jnp.float32)] * 2
            self.partials = tuple(self.launch_kernel(_reduce_tiles, count, operands, types))

    def launch_kernel(self, kernel: Any, item_count: int, operands: Any, result_types: Any) -> Any:
        """Run `kernel` on `item_count` tiles or sequences, which it finds with `get_indices`."""
        config = self.config
        return launch_kernel(
            kernel,
            [triton.cdiv(item_count, config.tiles) * triton.cdiv(self.width, config.columns)],
            operands,
            result_types,
            MODE=self.mode,
            WIDTH=self.width,
            SIZE=config.tile_rows,
            TILES=config.tiles,
            UNROLL=config.unroll,
            COLUMNS=config.columns,
            num_warps=1,
        )


@triton.jit
def _sum_sequences(
    rows, partials, offsets, is_valid, sequence_count, divisors, results, MODE: tl.constexpr,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, TILES: tl.constexpr, UNROLL: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    sequences, columns = get_indices(WIDTH, COLUMNS, TILES)
    mask, is_valid = sequences < sequence_count, tl.load(is_valid)
    starts = tl.load(offsets + sequences, mask, 0)
    lengths = tl.where(is_valid, tl.load(offsets + sequences + 1, mask, 0) - starts, 0)
    _, sums = reduce_sequences(
        rows, None, partials, sequences, starts, lengths, columns, MODE, WIDTH, SIZE, UNROLL
    )
    if divisors is not None:
        scales = _get_overflow_scale(tl.maximum(lengths, 1))
        sums = tl.div_rn(sums, scales * tl.load(divisors + sequences, mask, 1.0))
    store_rows(results, sequences, columns, tl.where(is_valid, sums, float("nan")), mask, WIDTH)


@implement(base.sum_sequences)
def sum_sequences(rows: EntryRows, offsets: Offsets, divisors: base.Divisors | None) -> Array:
    _require_floats(rows)
    reduction = Reduction(SUM if divisors is None else SCALED_SUM, rows, None, offsets)
    count, result_type = len(offsets) - 1, base.sum_sequences.get_result_types(rows, offsets, None)
    operands = rows, reduction.partials, offsets, reduction.is_valid, count, divisors
    return reduction.launch_kernel(_sum_sequences, count, operands, [result_type])[0]


@triton.jit
def _broadcast_rows(
    block, offsets, is_valid, sequence_count, argmax, divisors, capacity, results,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    rows, columns = get_indices(WIDTH, COLUMNS, ROWS)
    sequences = count_at_most(offsets + 1, sequence_count, rows)
    mask = sequences < sequence_count
    values = load_rows(block, sequences, columns, mask, WIDTH).to(tl.float32)
    if divisors is not None:
        values /= tl.load(divisors + sequences, mask, 1.0)
    if argmax is not None:
        values = tl.where(load_rows(argmax, sequences, columns, mask, WIDTH) == rows, values, 0.0)
    values = tl.where(tl.load(is_valid), values, float("nan"))
    store_rows(results, rows, columns, values, rows < capacity, WIDTH)


@implement(base.broadcast_rows)
def broadcast_rows(block: Array, offsets: Offsets, *others: Array | None, capacity: int) -> Array:
    _require_floats(block)
    (count, width), is_valid = block.shape, are_offsets_valid(offsets, capacity)
    columns = get_column_block(width)
    rows = min(4096 // columns, 512)
    return launch_kernel(
        _broadcast_rows,
        [triton.cdiv(capacity, rows) * triton.cdiv(width, columns)],
        (block, offsets, is_valid, count, *others, capacity),
        [ShapeDtypeStruct((capacity, width), block.dtype)],
        WIDTH=width,
        COLUMNS=columns,
        ROWS=rows,
    )[0]


def _require_floats(array: Array) -> None:
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise UnsupportedError(f"its Triton version takes only floats, not {array.dtype.name}")
