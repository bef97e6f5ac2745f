"""Transposing a small matrix between flat buffers, a square tile at a time."""

from llvmlite import ir
from numba.core import cgutils, types

from rowax._src.backends.numba.buffers import BufferType
from rowax._src.backends.numba.lanes import load_lanes, store_lanes
from rowax._src.backends.numba.llvm import Builder, Context, Intrinsic, Value, define_intrinsic
from rowax._src.backends.numba.simd import Vector, VectorType
from rowax._src.backends.numba.tasks import Buffer, loop

Matrix = tuple[Buffer, int, int]
"""A flat buffer, the index of the first row, and the row stride."""

_SIDE = 8


@define_intrinsic
def _make_zeros(buffer: BufferType) -> Intrinsic:
    vector = VectorType(buffer.element, _SIDE)
    return vector(buffer), lambda context, *_: ir.Constant(context.get_value_type(vector), None)


@define_intrinsic
def _transpose_square(square: types.UniTuple) -> Intrinsic:
    def emit(context: Context, builder: Builder, *values: Value) -> Value:
        rows, half = cgutils.unpack_tuple(builder, values[0]), _SIDE // 2
        mask_type = ir.VectorType(cgutils.int32_t, _SIDE)
        indices = [n // 2 + n % 2 * _SIDE for n in range(_SIDE)]
        masks = [ir.Constant(mask_type, [start + n for n in indices]) for start in (0, half)]
        for _ in range(_SIDE.bit_length() - 1):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [builder.shuffle_vector(*pair, mask) for pair in pairs for mask in masks]
        return context.make_tuple(builder, square, rows)

    return square(square), emit


@loop
def _load_rows(source: Buffer, src: int, step: int) -> tuple[Vector, ...]:
    return (
        load_lanes(source, src, _SIDE, _make_zeros(source)),
        load_lanes(source, src + step, _SIDE, _make_zeros(source)),
        load_lanes(source, src + 2 * step, _SIDE, _make_zeros(source)),
        load_lanes(source, src + 3 * step, _SIDE, _make_zeros(source)),
    )


@loop
def transpose(destination: Matrix, matrix: Matrix, rows: int, columns: int) -> None:
    (target, dst, target_step), (source, src, step) = destination, matrix
    full_rows, full_columns = rows & -_SIDE, columns & -_SIDE
    for row in range(0, full_rows, _SIDE):
        for column in range(0, full_columns, _SIDE):
            first = src + row * step + column
            square = _load_rows(source, first, step) + _load_rows(source, first + 4 * step, step)
            square = _transpose_square(square)
            for n in range(_SIDE):
                store_lanes(target, dst + (column + n) * target_step + row, _SIDE, square[n])
    for row in range(rows):
        for column in range(full_columns if row < full_rows else 0, columns):
            target[dst + column * target_step + row] = source[src + row * step + column]
