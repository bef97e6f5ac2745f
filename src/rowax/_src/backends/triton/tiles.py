"""Splitting packed sequences into tiles of rows, on a grid whose size is static.

Sequence `b` owns the tiles from `b + offsets[b] // size`, so no prefix sum is needed, and its last
tile may be empty. The padding rows form sequence `B`. If the offsets are invalid, all rows form
sequence -1.
"""

import triton
import triton.language as tl
from jaxtyping import Array, Bool, Int32

from rowax._src.backends.triton.launch import launch_kernel
from rowax._src.kernels.entries import Offsets, make_int32_type

_TILES_PER_PROGRAM = 128


@triton.jit
def _locate_tiles(
    offsets, is_valid, sequence_count, capacity, tile_count, tiles, SIZE: tl.constexpr,
    TILES: tl.constexpr,
):  # fmt: skip
    indices = tl.program_id(0) * TILES + tl.arange(0, TILES)
    sequences, remaining = tl.zeros_like(indices), tl.full((), sequence_count + 1, tl.int32)
    while remaining > 1:
        middle = sequences + remaining // 2
        first_tiles = middle + tl.load(offsets + middle) // SIZE
        sequences = tl.where(first_tiles <= indices, middle, sequences)
        remaining -= remaining // 2
    sequences = tl.where(tl.load(is_valid), sequences, -1)
    starts = tl.load(offsets + sequences, sequences >= 0, 0)
    ends = tl.load(
        offsets + sequences + 1, (sequences >= 0) & (sequences < sequence_count), capacity
    )
    ranks = indices - tl.maximum(sequences, 0) - starts // SIZE
    first_rows = tl.minimum(starts + ranks.to(tl.int64) * SIZE, ends).to(tl.int32)
    fields = sequences, starts, ends, first_rows
    for field in tl.static_range(4):
        tl.store(tiles + 4 * indices.to(tl.int64) + field, fields[field], indices < tile_count)


def locate_tiles(
    offsets: Offsets, is_valid: Bool[Array, ""], capacity: int, size: int
) -> Int32[Array, "tiles 4"]:
    """Describe each tile of at most `size` rows, for `load_tile_bounds`."""
    tile_count = len(offsets) + capacity // size
    return launch_kernel(
        _locate_tiles,
        [triton.cdiv(tile_count, _TILES_PER_PROGRAM)],
        (offsets, is_valid, len(offsets) - 1, capacity, tile_count),
        [make_int32_type(tile_count, 4)],
        SIZE=size,
        TILES=_TILES_PER_PROGRAM,
    )[0]


@triton.jit
def load_tile_bounds(tiles, indices):
    """Return each tile's sequence, that sequence's start and end, and the tile's first row.

    The first row of an empty tile is the sequence's end.
    """
    fields = tiles + 4 * indices.to(tl.int64)
    return tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3)
