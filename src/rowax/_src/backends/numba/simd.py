"""A full row as one Numba value, which LLVM keeps in vector registers.

Vectors take `+ - * /`, comparisons and `& |`, with each other and with scalars.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import lower_builtin, models, register_model, type_callable

from rowax._src.backends.formulas import COMPARISONS
from rowax._src.backends.numba.llvm import Builder, Context, Intrinsic, Value, define_intrinsic
from rowax._src.backends.numba.tasks import loop

# A loop is compiled for the types of its arguments, so this alias is only documentation.
Vector: TypeAlias = Any

_FUSE = ("contract",)
_REASSOC = ("reassoc",)


class VectorType(types.Type):
    def __init__(self, element: types.Type, width: int) -> None:
        self.element, self.width = element, width
        # LLVM scalarizes a loop-carried vector whose length is not a power of two.
        self.lanes = 1 << (width - 1).bit_length()
        super().__init__(f"VectorType({element}x{width})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: VectorType) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def get_type_like(value: Value, element: types.Type) -> ir.Type:
    """Return the LLVM type `element`, as a vector type if `value` is a vector."""
    is_vector = isinstance(value.type, ir.VectorType)
    return ir.VectorType(element, value.type.count) if is_vector else element


def get_element_type(value: Value) -> ir.Type:
    return getattr(value.type, "element", value.type)


def make_constant(value: Value, scalar: float) -> Value:
    is_vector = isinstance(value.type, ir.VectorType)
    return ir.Constant(value.type, [scalar] * value.type.count if is_vector else scalar)


def splat(builder: Builder, value: Value, width: int) -> Value:
    """Broadcast a scalar, or a vector of one lane, to `width` lanes."""
    if isinstance(value.type, ir.VectorType):
        if value.type.count == width:
            return value
        value = builder.extract_element(value, cgutils.int32_t(0))
    empty = ir.Constant(ir.VectorType(value.type, width), ir.Undefined)
    first = builder.insert_element(empty, value, cgutils.int32_t(0))
    lanes = ir.Constant(ir.VectorType(cgutils.int32_t, width), None)
    return builder.shuffle_vector(first, empty, lanes)


def resize_vector(builder: Builder, value: Value, lanes: int) -> Value:
    """Truncate the vector `value` to `lanes`, or extend it with zeros."""
    count = value.type.count
    if count == lanes:
        return value
    mask = ir.Constant(ir.VectorType(cgutils.int32_t, lanes), [min(n, count) for n in range(lanes)])
    return builder.shuffle_vector(value, ir.Constant(value.type, None), mask)


def call_llvm(
    builder: Builder, name: str, *values: Value, result: Any = None, flags: Any = ()
) -> Value:
    """Call the LLVM intrinsic that is overloaded on the type of the last value."""
    lanes = f"v{values[-1].type.count}" if isinstance(values[-1].type, ir.VectorType) else ""
    signature = ir.FunctionType(result or values[-1].type, [value.type for value in values])
    full_name = f"llvm.{name}.{lanes}{get_element_type(values[-1]).intrinsic_name}"
    function = cgutils.get_or_insert_function(builder.module, signature, full_name)
    return builder.call(function, values, fastmath=flags)


def add_lanes(builder: Builder, vector: Value) -> Value:
    zero = ir.Constant(vector.type.element, -0.0)
    return call_llvm(builder, "vector.reduce.fadd", zero, vector, result=zero.type, flags=_REASSOC)


def is_float(value: Value) -> bool:
    return not isinstance(get_element_type(value), ir.IntType)


def make_arithmetic(name: str) -> Callable[..., Any]:
    def emit(builder: Builder, left: Value, right: Value) -> Value:
        if is_float(left):
            return getattr(builder, f"f{name}")(left, right, flags=_FUSE)
        return getattr(builder, name)(left, right)

    return emit


def make_comparison(symbol: str) -> Callable[..., Any]:
    def emit(builder: Builder, left: Value, right: Value) -> Value:
        if get_element_type(left) == cgutils.bool_t:  # As a signed number, True would be -1.
            return builder.icmp_unsigned(symbol, left, right)
        if not is_float(left):
            return builder.icmp_signed(symbol, left, right)
        compare = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        return compare(symbol, left, right)

    return emit


def _as_vector(
    context: Context, builder: Builder, value: Value, source: types.Type, target: VectorType
) -> Value:
    if source == target:
        return value
    return splat(builder, context.cast(builder, value, source, target.element), target.lanes)


def _get_common_type(*operands: types.Type) -> VectorType | None:
    vectors = {operand for operand in operands if isinstance(operand, VectorType)}
    numeric = all(isinstance(x, VectorType | types.Number | types.Boolean) for x in operands)
    return vectors.pop() if numeric and len(vectors) == 1 else None


def _define_operator(
    function: Callable[..., object], emit: Callable[..., Any], compares: bool = False
) -> None:
    @type_callable(function)
    def infer(_: TypingContext) -> Callable[..., Any]:
        def get_result_type(left: types.Type, right: types.Type) -> VectorType | None:
            vector = _get_common_type(left, right)
            return VectorType(types.boolean, vector.width) if vector and compares else vector

        return get_result_type

    @lower_builtin(function, VectorType, VectorType)
    @lower_builtin(function, VectorType, types.Number)
    @lower_builtin(function, types.Number, VectorType)
    def lower(
        context: Context, builder: Builder, signature: Signature, values: list[Value]
    ) -> Value:
        vector: Any = _get_common_type(*signature.args)
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(_as_vector(context, builder, *pair, vector) for pair in pairs))


for _name, _instruction in [("add", "add"), ("sub", "sub"), ("mul", "mul"), ("truediv", "div")]:
    _define_operator(getattr(operator, _name), make_arithmetic(_instruction))
    _define_operator(getattr(operator, f"i{_name}"), make_arithmetic(_instruction))
for _name, _symbol in COMPARISONS.items():
    _define_operator(getattr(operator, _name), make_comparison(_symbol), compares=True)
_define_operator(operator.and_, lambda builder, left, right: builder.and_(left, right))
_define_operator(operator.or_, lambda builder, left, right: builder.or_(left, right))


@define_intrinsic
def select(mask: types.Type, if_true: types.Type, if_false: types.Type) -> Intrinsic:
    """Select `if_true` in the lanes where `mask` is set, else `if_false`. One may be a scalar."""
    vector: Any = _get_common_type(if_true, if_false)

    def emit(context: Context, builder: Builder, *values: Value) -> Value:
        pairs = zip(values[1:], (if_true, if_false), strict=True)
        return builder.select(values[0], *(_as_vector(context, builder, *p, vector) for p in pairs))

    return vector(mask, if_true, if_false), emit


@define_intrinsic
def sum_lanes(vector: VectorType) -> Intrinsic:
    def emit(context: Context, builder: Builder, *values: Value) -> Value:
        # Truncating the vector would let LLVM narrow its operands too, and then scalarize them.
        used = [lane < vector.width for lane in range(vector.lanes)]
        mask = ir.Constant(get_type_like(values[0], cgutils.bool_t), used)
        return add_lanes(builder, builder.select(mask, values[0], make_constant(values[0], -0.0)))

    return vector.element(vector), emit


# Taylor terms for a full-precision exp on [-0.35, 0.35], by the float's bit width.
_TERMS = {32: 8, 64: 14}
# The first part has so few digits that its product with any exponent is exact.
_LOG_2 = (0.693145751953125, 1.42860682030941723212e-6)


@define_intrinsic
def exp_nonpositive(vector: VectorType) -> Intrinsic:
    """Compute `exp` of lanes that are at most 0, or NaN. `llvm.exp` would call libm per lane."""
    bits, limits = vector.element.bitwidth, np.finfo(vector.element.name)

    def emit(context: Context, builder: Builder, *values: Value) -> Value:
        (x,) = values

        def multiply_add(left: Value, right: Value, addend: Value) -> Value:
            return call_llvm(builder, "fmuladd", left, right, addend)

        # Adding this rounds to an integer, and leaves the biased exponent in the low bits.
        rounder = make_constant(x, 1.5 * 2.0**limits.nmant + limits.maxexp - 1)
        biased = multiply_add(x, make_constant(x, 1 / math.log(2)), rounder)
        exponent, rest = builder.fsub(biased, rounder), x
        for part in _LOG_2:
            rest = multiply_add(exponent, make_constant(x, -part), rest)
        series = make_constant(x, 1 / math.factorial(_TERMS[bits] - 1))
        for power in reversed(range(_TERMS[bits] - 1)):
            series = multiply_add(series, rest, make_constant(x, 1 / math.factorial(power)))
        word = builder.bitcast(biased, get_type_like(x, ir.IntType(bits)))
        power_of_2 = builder.bitcast(builder.shl(word, make_constant(word, limits.nmant)), x.type)
        underflows = builder.fcmp_ordered("<", x, make_constant(x, math.log(limits.tiny)))
        return builder.select(underflows, make_constant(x, 0), builder.fmul(series, power_of_2))

    return vector(vector), emit


@loop
def max_lanes(left: Vector, right: Vector) -> Vector:
    return select(left > right, left, right)
