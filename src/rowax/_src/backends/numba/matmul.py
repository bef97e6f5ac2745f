"""Matrix products inside a loop, for sizes that are known only at run time.

The left factor is a flat buffer. The right factor and the result are *panels*: a few columns of
the matrix, whose rows are vectors.
"""

import functools

import jax.numpy as jnp
import numba
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float
from numba.core import cgutils, types
from numba.core.codegen import get_host_cpu_features

from rowax._src.backends.numba import buffers
from rowax._src.backends.numba.buffers import load_row, make_row, prefetch, prefetch_row
from rowax._src.backends.numba.lanes import LANES
from rowax._src.backends.numba.llvm import Builder, Context, Intrinsic, Value, define_intrinsic
from rowax._src.backends.numba.simd import make_arithmetic, splat
from rowax._src.backends.numba.tasks import Buffer, loop

Factor = tuple[Buffer, Buffer | None, int, Buffer | None, int]
Prefetches = tuple[tuple[Buffer, int, int], ...] | None

# Rows are multiplied this many at a time, so buffers are padded to a multiple of it.
TILE = 6
# How many rows of the left factor to gather before multiplying. They stay in the L2 cache.
BLOCK = 16 * TILE
# This many rows of the right panel stay in the L1 cache.
_DEPTH = 160


@functools.cache
def _get_panel_bytes() -> tuple[int, ...]:
    """Return the row sizes whose tile fits in registers. LLVM needs powers of two for that."""
    features = numba.config.CPU_FEATURES or get_host_cpu_features()
    return (256, 128, 64) if "+avx512f" in features else (64, 32)


def get_panel_layout(columns: int, dtype: DTypeLike) -> tuple[int, int]:
    """Return the panel count and panel width for `columns` columns."""
    widths = [size // np.dtype(dtype).itemsize for size in _get_panel_bytes()]
    # Besides its columns, a panel costs the reading of the left factor: about half a register.
    width = min(widths, key=lambda width: -(-columns // width) * (width + widths[-1] / 2))
    return -(-columns // width), width


def as_panels(matrix: Float[Array, "K M"]) -> Float[Array, "panels*K P"]:
    panels, width = get_panel_layout(matrix.shape[1], matrix.dtype)
    padded = jnp.pad(matrix, ((0, 0), (0, panels * width - matrix.shape[1])))
    return padded.reshape(len(matrix), panels, width).swapaxes(0, 1).reshape(-1, width)


@define_intrinsic
def multiply_tile(
    sums: types.UniTuple, left: types.Type, right: types.Type, depth: types.Type, ahead: types.Type
) -> Intrinsic:
    """Return `sums[i] + left[i, k] * right[k]`, summed over `k < depth` in registers.

    Args:
        sums: a vector for each row of the tile.
        left: `(values, row_starts, offsets, first, stride)`. `left[i, k]` is at `row_starts[i]`
            plus `offsets[first + k * stride]`, or plus that index itself if `offsets` is None.
        right: `(buffer, first, stride)`. `right[k]` is at `first + k * stride`, which counts the
            rows of a panel, or the values of a flat buffer.
        depth: the length of the sum.
        ahead: None, or `(buffer, first, stride)` of two cache lines to prefetch for each `k`.
    """

    def emit(context: Context, builder: Builder, *values: Value) -> Value:
        def get_index(first: Value, stride: Value) -> Value:
            return builder.add(first, builder.mul(k_loop.index, stride))

        source, row_starts, offsets, *left_steps = cgutils.unpack_tuple(builder, values[1])
        panel, *right_steps = cgutils.unpack_tuple(builder, values[2])
        initial = cgutils.unpack_tuple(builder, values[0])
        totals = [cgutils.alloca_once_value(builder, vector) for vector in initial]
        with cgutils.for_range(builder, values[3]) as k_loop:
            index = get_index(*left_steps)
            if left[2] != types.none:
                offset = load_row(context, builder, left[2], offsets, index)
                index = builder.sext(offset, index.type)
            right_index = get_index(*right_steps)
            vector = buffers.load_vector(context, builder, right[0], panel, right_index, sums[0])
            if ahead != types.none:
                upcoming, *steps = cgutils.unpack_tuple(builder, values[4])
                for line in (0, LANES):
                    line_index = builder.add(get_index(*steps), index.type(line))
                    prefetch_row(builder, ahead[0], upcoming, line_index)
            for total, start in zip(totals, cgutils.unpack_tuple(builder, row_starts), strict=True):
                factor = load_row(context, builder, left[0], source, builder.add(start, index))
                factor = splat(builder, factor, sums[0].lanes)
                product = make_arithmetic("mul")(builder, vector, factor)
                builder.store(make_arithmetic("add")(builder, builder.load(total), product), total)
            latch = builder.block
        _disable_unrolling(builder, latch.terminator)
        return context.make_tuple(builder, sums, [builder.load(total) for total in totals])

    return sums(sums, left, right, types.int64, ahead), emit


def _disable_unrolling(builder: Builder, back_edge: Value) -> None:
    """Stop LLVM from unrolling the loop, which spills the sums on processors such as Zen 3."""
    option = builder.module.add_metadata(["llvm.loop.unroll.disable"])
    loop_id = builder.module.add_metadata([f"loop {len(builder.module.metadata)}"])
    loop_id.operands = (loop_id, option)
    back_edge.set_metadata("llvm.loop", loop_id)


@loop
def _get_offset(offsets: Buffer, first: int, index: int) -> int:
    if offsets is None:
        return first + index
    return offsets[first + index]


@loop
def _prefetch_partition(span: tuple[Buffer, int, int], part: int, parts: int) -> None:
    values, first, count = span
    for index in range(first + count * part // parts, first + count * (part + 1) // parts, LANES):
        prefetch(values, index)


@loop
def add_product(
    result: tuple[Buffer, int, int],
    left: Factor,
    right: tuple[Buffer, int],
    rows: int,
    depth: int,
    prefetches: Prefetches,
) -> None:
    """Compute `result[i] += left[i, k] * right[k]`, for `i < rows` and `k < depth`.

    Args:
        result: `(panel, first row, step)`.
        left: `(values, row_offsets, first, depth_offsets, first)`. A value's index is the sum of
            two terms, each `offsets[first + n]`, or `first + n` if those offsets are None.
        right: `(panel, first row)`.
        prefetches: None, or two ranges `(values, first, count)` to prefetch during the product.
    """
    (sums, first_sum, step), (panel, first_row) = result, right
    values, row_offsets, first_i, depth_offsets, first_k = left
    chunks, tiles = -(-depth // _DEPTH), -(-rows // TILE)
    for chunk in range(chunks):
        low, high = depth * chunk // chunks, depth * (chunk + 1) // chunks
        zero = make_row(panel, 0)
        for i in range(0, rows, TILE):
            if prefetches is not None:
                part, parts = chunk * tiles + i // TILE, chunks * tiles
                _prefetch_partition(prefetches[0], part, parts)
                _prefetch_partition(prefetches[1], part, parts)
            starts = (
                _get_offset(row_offsets, first_i, i),
                _get_offset(row_offsets, first_i, i + 1),
                _get_offset(row_offsets, first_i, i + 2),
                _get_offset(row_offsets, first_i, i + 3),
                _get_offset(row_offsets, first_i, i + 4),
                _get_offset(row_offsets, first_i, i + 5),
            )
            factors = (values, starts, depth_offsets, first_k + low, 1), (panel, first_row + low, 1)
            tile = multiply_tile((zero, zero, zero, zero, zero, zero), *factors, high - low, None)
            index = first_sum + i * step
            for row in range(TILE):
                sums[index + row * step] += tile[row]
