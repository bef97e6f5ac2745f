"""XLA's buffers as Numba values: `buffer[i]` is a scalar at rank 0 or 1, and otherwise a Vector.

bfloat16 is widened to float32 on reading and rounded on writing. Indices never wrap, and are
checked only under `NUMBA_BOUNDSCHECK=1`.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import lower_builtin, models, register_model, type_callable

from rowax._src.backends.numba import simd
from rowax._src.backends.numba.llvm import Builder, Context, Intrinsic, Value, define_intrinsic
from rowax._src.backends.numba.simd import VectorType, get_type_like, make_constant, splat

STORAGE_TYPES = {
    "float32": types.float32,
    "float64": types.float64,
    "bfloat16": types.uint16,
    "uint16": types.uint16,
    "int32": types.int32,
    "uint32": types.uint32,
    "bool": types.uint8,
}
CACHE_LINE = 64
Members = list[tuple["BufferType", Value]]


class BufferType(types.Type):
    """Rows of `width` values, `stride` apart. A stride beyond the width makes it a panel."""

    def __init__(
        self, dtype: str, width: int | None, stride: int | None = None, may_stream: bool = False
    ) -> None:
        self.storage, self.width, self.may_stream = dtype, width, may_stream
        self.stride = stride or width or 1
        self.stored = types.int64 if dtype == "int64" else STORAGE_TYPES[dtype]
        self.element = types.float32 if dtype == "bfloat16" else self.stored
        self.row = self.element if width is None else VectorType(self.element, width)
        self.itemsize = self.stored.bitwidth // 8
        self.row_bytes = (width or 1) * self.itemsize
        super().__init__(f"Buffer({dtype}x{width} of {self.stride}{', streamed' * may_stream})")


@register_model(BufferType)
class _BufferModel(models.StructModel):
    def __init__(self, manager: DataModelManager, buffer: BufferType) -> None:
        members = {"data": types.CPointer(buffer.stored), "rows": types.int64}
        super().__init__(manager, buffer, [*members.items(), ("streams", types.boolean)])


def make_buffer(
    context: Context,
    builder: Builder,
    layout: BufferType,
    data: Value,
    rows: Value,
    streams: Value = cgutils.false_bit,
) -> Value:
    buffer = cgutils.create_struct_proxy(layout)(context, builder)
    buffer.data = builder.bitcast(data, buffer.data.type)
    buffer.rows, buffer.streams = rows, streams
    return buffer._getvalue()


def unpack_buffers(builder: Builder, layouts: types.BaseTuple, value: Value) -> Members:
    """Return the type and value of each buffer in the tuple `value`."""
    return list(zip(layouts, cgutils.unpack_tuple(builder, value, len(layouts)), strict=True))


def get_row_address(builder: Builder, layout: BufferType, buffer: Value, index: Value) -> Value:
    start = builder.mul(index, index.type(layout.stride))
    return builder.gep(builder.extract_value(buffer, 0), [start])


def _get_row_pointer(
    context: Context, builder: Builder, layout: BufferType, buffer: Value, index: Value
) -> Value:
    if config.BOUNDSCHECK:
        cgutils.do_boundscheck(context, builder, index, builder.extract_value(buffer, 1))
    stored = context.get_value_type(layout.stored)
    row = stored if layout.width is None else ir.VectorType(stored, layout.width)
    return builder.bitcast(get_row_address(builder, layout, buffer, index), row.as_pointer())


def load_row(
    context: Context, builder: Builder, layout: BufferType, buffer: Value, index: Value
) -> Value:
    pointer = _get_row_pointer(context, builder, layout, buffer, index)
    row = builder.load(pointer, align=layout.itemsize)
    if layout.storage != "bfloat16":
        return row
    bits = builder.zext(row, get_type_like(row, cgutils.int32_t))
    bits = builder.shl(bits, make_constant(bits, 16))
    return builder.bitcast(bits, get_type_like(row, ir.FloatType()))


def load_vector(
    context: Context, builder: Builder, layout: BufferType, buffer: Value, index: Value, result: Any
) -> Value:
    """Load a `VectorType` `result` from row `index`, or from value `index` of a flat buffer."""
    if config.BOUNDSCHECK:
        for last in (0, 0 if layout.width else result.width - 1):
            _get_row_pointer(context, builder, layout, buffer, builder.add(index, index.type(last)))
    row = context, builder, BufferType(layout.storage, result.width)
    address = get_row_address(builder, layout, buffer, index)
    return load_row(*row, make_buffer(*row, address, index.type(1)), index.type(0))


def store_row(
    context: Context, builder: Builder, layout: BufferType, buffer: Value, index: Value, row: Value
) -> None:
    if layout.storage == "bfloat16":
        row = _round_to_bfloat16(builder, row)
    pointer = _get_row_pointer(context, builder, layout, buffer, index)
    if not layout.may_stream or layout.row_bytes % CACHE_LINE:
        builder.store(row, pointer, align=layout.itemsize)
        return
    line_offset = builder.and_(builder.ptrtoint(pointer, index.type), index.type(CACHE_LINE - 1))
    streams = builder.and_(builder.extract_value(buffer, 2), cgutils.is_null(builder, line_offset))
    with builder.if_else(streams) as (non_temporal, temporal):
        with non_temporal:
            hint = builder.module.add_metadata([cgutils.int32_t(1)])
            builder.store(row, pointer, align=CACHE_LINE).set_metadata("nontemporal", hint)
            # Without this, LLVM merges the two stores and drops the hint.
            builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], True)
        with temporal:
            builder.store(row, pointer, align=layout.itemsize)


def _round_to_bfloat16(builder: Builder, row: Value) -> Value:
    """Round to nearest, ties to even. NaN stays NaN."""
    bits = builder.bitcast(row, get_type_like(row, cgutils.int32_t))
    odd = builder.and_(builder.lshr(bits, make_constant(bits, 16)), make_constant(bits, 1))
    biased = builder.add(bits, builder.add(odd, make_constant(bits, 0x7FFF)))
    rounded = builder.lshr(biased, make_constant(bits, 16))
    is_nan = builder.fcmp_unordered("uno", row, row)
    result = builder.select(is_nan, make_constant(bits, 0x7FC0), rounded)
    return builder.trunc(result, get_type_like(row, ir.IntType(16)))


@type_callable(len)
def _type_len(_: TypingContext) -> Callable[..., Any]:
    return lambda buffer: types.int64 if isinstance(buffer, BufferType) else None


@lower_builtin(len, BufferType)
def _lower_len(
    context: Context, builder: Builder, signature: Signature, values: list[Value]
) -> Value:
    return builder.extract_value(values[0], 1)


@type_callable(operator.getitem)
def _type_getitem(_: TypingContext) -> Callable[..., Any]:
    return lambda buffer, index: buffer.row if isinstance(buffer, BufferType) else None


@lower_builtin(operator.getitem, BufferType, types.Integer)
def _lower_getitem(
    context: Context, builder: Builder, signature: Signature, values: list[Value]
) -> Value:
    index = context.cast(builder, values[1], signature.args[1], types.int64)
    layout = signature.args[0]
    row = load_row(context, builder, layout, values[0], index)
    return row if layout.width is None else simd.resize_vector(builder, row, layout.row.lanes)


@type_callable(operator.setitem)
def _type_setitem(_: TypingContext) -> Callable[..., Any]:
    return lambda buffer, index, row: types.none if isinstance(buffer, BufferType) else None


def _as_row(
    context: Context, builder: Builder, layout: BufferType, value: Value, value_type: types.Type
) -> Value:
    if isinstance(value_type, VectorType):
        return value
    scalar = context.cast(builder, value, value_type, layout.element)
    return scalar if layout.width is None else splat(builder, scalar, layout.row.lanes)


@lower_builtin(operator.setitem, BufferType, types.Integer, types.Any)
def _lower_setitem(
    context: Context, builder: Builder, signature: Signature, values: list[Value]
) -> Value:
    layout, index_type, value_type = signature.args
    index = context.cast(builder, values[1], index_type, types.int64)
    row = _as_row(context, builder, layout, values[2], value_type)
    row = row if layout.width is None else simd.resize_vector(builder, row, layout.width)
    store_row(context, builder, layout, values[0], index, row)
    return context.get_dummy_value()


@define_intrinsic
def make_row(buffer: BufferType, value: types.Type) -> Intrinsic:
    """Return a row of the type of `buffer[i]`, with `value` in every lane."""
    signature = buffer.row(buffer, value)
    return signature, lambda context, builder, _, x: _as_row(context, builder, buffer, x, value)


@define_intrinsic
def as_words(pairs: BufferType) -> Intrinsic:
    """View an int32 buffer `[N, 2]` as N int64 values, which JAX has only with x64 enabled."""
    words = BufferType("int64", None)

    def emit(context: Context, builder: Builder, *values: Value) -> Value:
        data, rows, _ = cgutils.unpack_tuple(builder, values[0], 3)
        return make_buffer(context, builder, words, data, rows)

    return words(pairs), emit


@define_intrinsic
def get_address(buffer: BufferType, index: types.Type) -> Intrinsic:
    def emit(context: Context, builder: Builder, *values: Value) -> Value:
        return builder.ptrtoint(get_row_address(builder, buffer, *values), values[1].type)

    return types.int64(buffer, types.int64), emit


# A result of this size would evict its operands from the last-level cache.
BEYOND_CACHE_BYTES = 16 << 20
# Enough loads in flight to hide the latency of main memory, and few enough for the L1 cache.
_BYTES_AHEAD, _MIN_AHEAD, _MAX_AHEAD = 16 << 10, 8, 96


def prefetch_row(builder: Builder, layout: BufferType, buffer: Value, index: Value) -> None:
    """Emit prefetches of row `index`, which may be out of range: a prefetch never faults."""
    start = builder.bitcast(get_row_address(builder, layout, buffer, index), cgutils.voidptr_t)
    signature = ir.FunctionType(ir.VoidType(), [start.type, *[cgutils.int32_t] * 3])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    size = layout.row_bytes
    straddles = size % CACHE_LINE and CACHE_LINE % size
    for offset in [*range(0, size, CACHE_LINE), *([size - 1] if straddles else [])]:
        line = builder.gep(start, [cgutils.int32_t(offset)])
        builder.call(function, [line, *map(cgutils.int32_t, (0, 3, 1))])


@define_intrinsic
def enable_streaming(buffer: BufferType, used: types.Type) -> Intrinsic:
    """Return a view of a write-once `buffer` whose stores are non-temporal if `used` is large.

    That avoids reading each cache line before writing it. A task's final atomic orders the stores.
    """
    layout = BufferType(buffer.storage, buffer.width, buffer.stride, may_stream=True)
    min_rows = BEYOND_CACHE_BYTES // (layout.stride * layout.itemsize)

    def emit(context: Context, builder: Builder, *values: Value) -> Value:
        data, rows, _ = cgutils.unpack_tuple(builder, values[0], 3)
        is_large = builder.icmp_signed(">=", values[1], rows.type(min_rows))
        return make_buffer(context, builder, layout, data, rows, is_large)

    return layout(buffer, types.int64), emit


@define_intrinsic
def get_lookahead(buffers: types.Type) -> Intrinsic:
    """Return the prefetch distance in rows for a buffer, or for a tuple of buffers."""
    layouts = [buffers] if isinstance(buffers, BufferType) else buffers
    size = sum(layout.row_bytes for layout in layouts)
    rows = min(max(_BYTES_AHEAD // max(size, 1), _MIN_AHEAD), _MAX_AHEAD)
    return types.int64(buffers), lambda context, *_: context.get_constant(types.int64, rows)


@define_intrinsic
def prefetch(buffers: types.Type, index: types.Type) -> Intrinsic:
    """Prefetch row `index` of a buffer, or of each in a tuple."""

    def emit(context: Context, builder: Builder, *values: Value) -> Value:
        pairs = [(buffers, values[0])]
        if not isinstance(buffers, BufferType):
            pairs = unpack_buffers(builder, buffers, values[0])
        for layout, member in pairs:
            prefetch_row(builder, layout, member, values[1])
        return context.get_dummy_value()

    return types.none(buffers, types.int64), emit


@define_intrinsic
def ravel_buffer(buffer: BufferType) -> Intrinsic:
    """View a buffer of contiguous rows as a flat buffer."""
    values_type = BufferType(buffer.storage, None)

    def emit(context: Context, builder: Builder, *values: Value) -> Value:
        data, rows, _ = cgutils.unpack_tuple(builder, values[0], 3)
        count = builder.mul(rows, rows.type(buffer.stride))
        return make_buffer(context, builder, values_type, data, count)

    return values_type(buffer), emit
