"""Segment ids by binary search."""

import triton
import triton.language as tl

from rowax._src.backends.triton.launch import implement, launch_kernel
from rowax._src.backends.triton.rows import count_at_most
from rowax._src.kernels.entries import Ids, Offsets, make_int32_type
from rowax._src.kernels.ids import base

_BLOCK = 512


@triton.jit
def _find_segments(offsets, count, capacity, segments, BLOCK: tl.constexpr):
    entries = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(segments + entries, count_at_most(offsets + 1, count, entries), entries < capacity)


@implement(base.segments)
def find_segments(offsets: Offsets, *, capacity: int) -> Ids:
    if len(offsets) == 1:
        return base.make_indices(capacity) * 0
    grid, operands = [triton.cdiv(capacity, _BLOCK)], (offsets, len(offsets) - 1, capacity)
    return launch_kernel(_find_segments, grid, operands, [make_int32_type(capacity)], BLOCK=_BLOCK)[
        0
    ]
