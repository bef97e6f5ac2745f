"""Softmax and its Jacobian. A warp reduces a tile's sequence, then reads the cached tile again."""

from typing import Any

import triton
import triton.language as tl
from jax import ShapeDtypeStruct

from rowax._src.backends.triton.launch import implement
from rowax._src.backends.triton.rows import load_rows, store_rows
from rowax._src.backends.triton.tiles import load_tile_bounds
from rowax._src.kernels.entries import EntryRows, Offsets
from rowax._src.kernels.sequences.triton import (
    EXPONENTIAL_SUM,
    SUM,
    Reduction,
    exponentiate_difference,
    get_indices,
    reduce_sequences,
)
from rowax._src.kernels.softmax import base


@triton.jit
def _normalize_tiles(
    rows, tangent, partials, tiles, tile_count, sequence_count, results, MODE: tl.constexpr,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, TILES: tl.constexpr, UNROLL: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """`rows` holds scores, or with a `tangent` their softmax."""
    indices, columns = get_indices(WIDTH, COLUMNS, TILES)
    sequences, starts, ends, first_rows = load_tile_bounds(
        tiles, tl.minimum(indices, tile_count - 1)
    )
    counts = tl.where(indices < tile_count, tl.minimum(ends - first_rows, SIZE), 0)
    is_used = (counts > 0) & (sequences >= 0) & (sequences < sequence_count)
    lengths = tl.where(is_used, ends - starts, 0)
    maxima, sums = reduce_sequences(
        rows, tangent, partials, sequences, starts, lengths, columns, MODE, WIDTH, SIZE, UNROLL
    )
    fill = tl.where(sequences < 0, float("nan"), 0.0)
    for first in range(0, tl.max(counts), UNROLL):
        steps = first + tl.arange(0, UNROLL)[None, :, None]
        mask = steps < counts
        values = load_rows(rows, first_rows + steps, columns, mask & is_used, WIDTH).to(tl.float32)
        if tangent is None:
            values = exponentiate_difference(values, maxima) * (1 / sums)
        else:
            values *= load_rows(tangent, first_rows + steps, columns, mask & is_used, WIDTH) - sums
        store_rows(
            results, first_rows + steps, columns, tl.where(is_used, values, fill), mask, WIDTH
        )


@implement(base.softmax)
@implement(base.softmax_tangent)
def normalize_rows(rows: EntryRows, offsets: Offsets, tangent: EntryRows | None = None) -> Any:
    reduction = Reduction(EXPONENTIAL_SUM if tangent is None else SUM, rows, tangent, offsets)
    count, result_type = len(reduction.tiles), ShapeDtypeStruct(rows.shape, rows.dtype)
    operands = rows, tangent, reduction.partials, reduction.tiles, count, len(offsets) - 1
    return reduction.launch_kernel(_normalize_tiles, count, operands, [result_type])[0]
