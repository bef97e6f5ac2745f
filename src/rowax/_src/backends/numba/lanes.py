"""Vectors at any index of a flat buffer, for loops that are compiled once for all row widths."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.typing import Signature

from rowax._src.backends.numba.buffers import BufferType, load_row, make_buffer, store_row
from rowax._src.backends.numba.llvm import Builder, Context, Intrinsic, Value, define_intrinsic
from rowax._src.backends.numba.simd import VectorType, splat
from rowax._src.backends.numba.tasks import Buffer, loop

LANES = 16


class _Access:
    """Emits a read or write of the first `count` lanes at `buffer[index]`."""

    def __init__(
        self, context: Context, builder: Builder, *values: Value, signature: Signature
    ) -> None:
        self.context, self.builder = context, builder
        buffer, index, count, _ = values
        storage, width = signature.args[0].storage, signature.args[3].width
        self.layout = BufferType(storage, width, may_stream=signature.args[0].may_stream)
        self.zero = index.type(0)
        self.streams = builder.extract_value(buffer, 2)
        self.is_full = builder.icmp_signed(">=", count, count.type(width))
        count = builder.select(self.is_full, count.type(width), count)
        if config.BOUNDSCHECK:
            with builder.if_then(builder.icmp_signed(">", count, self.zero)):
                for edge in (index, builder.sub(builder.add(index, count), count.type(1))):
                    cgutils.do_boundscheck(context, builder, edge, builder.extract_value(buffer, 1))
        self.address = builder.gep(builder.extract_value(buffer, 0), [index])
        indices = ir.Constant(ir.VectorType(cgutils.int32_t, width), list(range(width)))
        limit = splat(builder, builder.trunc(count, cgutils.int32_t), width)
        self.mask = builder.icmp_signed("<", indices, limit)
        stored = ir.VectorType(context.get_value_type(self.layout.stored), width)
        # A partial row is staged here, to be widened or rounded like a full row.
        self.staging = cgutils.alloca_once(builder, stored)

    def _get_row_operands(
        self, address: Value, *streams: Value
    ) -> tuple[Any, Any, BufferType, Any, Any]:
        operands = (self.context, self.builder, self.layout)
        return *operands, make_buffer(*operands, address, self.zero.type(1), *streams), self.zero

    def _call_masked(self, name: str, result: types.Type | None, *values: Value) -> Value:
        element = self.layout.stored
        suffix = f"v{self.layout.width}{self.context.get_value_type(element).intrinsic_name}.p0"
        signature = ir.FunctionType(result, [value.type for value in values])
        module = self.builder.module
        function = cgutils.get_or_insert_function(module, signature, f"llvm.masked.{name}.{suffix}")
        return self.builder.call(function, values)

    def load(self, fill: Value) -> Value:
        builder, result = self.builder, cgutils.alloca_once(self.builder, fill.type)
        with builder.if_else(self.is_full) as (full, partial):
            with full:
                builder.store(load_row(*self._get_row_operands(self.address)), result)
            with partial:
                zeros = ir.Constant(self.staging.allocated_type, None)
                operands = (self.address, cgutils.int32_t(1), self.mask, zeros)
                builder.store(self._call_masked("load", zeros.type, *operands), self.staging)
                row = load_row(*self._get_row_operands(self.staging))
                builder.store(builder.select(self.mask, row, fill), result)
        return builder.load(result)

    def store(self, row: Value) -> Value:
        with self.builder.if_else(self.is_full) as (full, partial):
            with full:
                store_row(*self._get_row_operands(self.address, self.streams), row)
            with partial:
                store_row(*self._get_row_operands(self.staging), row)
                operands = (self.address, cgutils.int32_t(1), self.mask)
                staged = self.builder.load(self.staging)
                self._call_masked("store", ir.VoidType(), staged, *operands)
        return self.context.get_dummy_value()


@define_intrinsic
def load_lanes(
    buffer: BufferType, index: types.Type, count: types.Type, fill: VectorType
) -> Intrinsic:
    """Return `fill`, with at most its first `count` lanes read from `buffer[index:]`."""
    signature = fill(buffer, types.int64, types.int64, fill)
    return signature, lambda *args: _Access(*args, signature=signature).load(args[-1])


@define_intrinsic
def store_lanes(
    buffer: BufferType, index: types.Type, count: types.Type, vector: VectorType
) -> Intrinsic:
    """Write at most the first `count` lanes of `vector` to `buffer[index:]`."""
    signature = types.none(buffer, types.int64, types.int64, vector)
    return signature, lambda *args: _Access(*args, signature=signature).store(args[-1])


@define_intrinsic
def fill_lanes(buffer: BufferType, value: types.Type) -> Intrinsic:
    """Return `LANES` copies of `value`, in the element type of `buffer`."""
    signature = VectorType(buffer.element, LANES)(buffer, buffer.element)
    return signature, lambda _, builder, __, scalar: splat(builder, scalar, LANES)


@loop
def copy_values(target: Buffer, dst: int, source: Buffer | None, src: int, count: int) -> None:
    zeros = fill_lanes(source, 0)
    for offset in range(0, count, LANES):
        rest = count - offset
        store_lanes(target, dst + offset, rest, load_lanes(source, src + offset, rest, zeros))


@loop
def zero_values(target: Buffer, dst: int, count: int) -> None:
    for offset in range(0, count, LANES):
        store_lanes(target, dst + offset, count - offset, fill_lanes(target, 0))
