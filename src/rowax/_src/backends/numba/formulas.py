"""Compiles a row formula's jaxpr into vector instructions."""

import functools
from collections.abc import Callable

import numpy as np
from jax.extend.core import Jaxpr, Literal, Var
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from rowax._src import jaxprs
from rowax._src.backends.formulas import COMPARISONS
from rowax._src.backends.numba import simd
from rowax._src.backends.numba.buffers import load_row, store_row, unpack_buffers
from rowax._src.backends.numba.llvm import Builder, Context, Intrinsic, Value, define_intrinsic
from rowax._src.backends.numba.simd import VectorType, call_llvm, make_constant, splat
from rowax._src.kernels.formula import FLAT_INDICES, Formula

_ELEMENTS = {
    "float32": ir.FloatType(),
    "float64": ir.DoubleType(),
    "bool": ir.IntType(1),
    "uint32": ir.IntType(32),
}
_emit_product = simd.make_arithmetic("mul")


def _emit_reciprocal(builder: Builder, value: Value) -> Value:
    return builder.fdiv(make_constant(value, 1), value)


def _emit_sign(builder: Builder, value: Value) -> Value:
    unit = call_llvm(builder, "copysign", make_constant(value, 1), value)
    return builder.select(builder.fcmp_ordered("!=", value, make_constant(value, 0)), unit, value)


def _emit_power(builder: Builder, value: Value, exponent: int) -> Value:
    multiply = functools.partial(_emit_product, builder)
    product = functools.reduce(multiply, [value] * abs(exponent), make_constant(value, 1))
    return product if exponent >= 0 else _emit_reciprocal(builder, product)


def _emit_conversion(builder: Builder, value: Value, element: ir.Type) -> Value:
    source, target = simd.get_element_type(value), simd.get_type_like(value, element)
    if source == element:
        return value
    if isinstance(element, ir.IntType):
        return builder.fcmp_unordered("!=", value, make_constant(value, 0))
    if isinstance(source, ir.IntType):
        return builder.uitofp(value, target)
    return (builder.fpext if isinstance(element, ir.DoubleType) else builder.fptrunc)(value, target)


def _make_llvm_call(name: str) -> Callable[..., Value]:
    return lambda builder, *values: call_llvm(builder, name, *values)


_ELEMENTWISE: dict[str, Callable[..., Value]] = {
    **{name: simd.make_arithmetic(name) for name in ("add", "sub", "mul", "div")},
    **{name: simd.make_comparison(symbol) for name, symbol in COMPARISONS.items()},
    # Every value is a vector as wide as its shape, so these only change the width.
    **dict.fromkeys(jaxprs.RESHAPES, lambda _, value: value),
    "abs": _make_llvm_call("fabs"),
    "sqrt": _make_llvm_call("sqrt"),
    "floor": _make_llvm_call("floor"),
    "max": _make_llvm_call("maximum"),
    "min": _make_llvm_call("minimum"),
    "sign": _emit_sign,
    "neg": lambda builder, value: builder.fneg(value),
    "square": lambda builder, value: _emit_product(builder, value, value),
    "rsqrt": lambda builder, value: _emit_reciprocal(builder, call_llvm(builder, "sqrt", value)),
    "and": lambda builder, left, right: builder.and_(left, right),
    "or": lambda builder, left, right: builder.or_(left, right),
    "xor": lambda builder, left, right: builder.xor(left, right),
    "shift_right_logical": lambda builder, value, count: builder.lshr(value, count),
    "select_n": lambda builder, mask, if_false, if_true: builder.select(mask, if_true, if_false),
}
PRIMITIVES = {*_ELEMENTWISE, *jaxprs.CASTS, "reduce_sum", "integer_pow", FLAT_INDICES.name}


def _emit_jaxpr(
    builder: Builder, jaxpr: Jaxpr, inputs: list[Value], panel: int, row: Value, panel_index: Value
) -> list[Value]:
    """Emit the jaxpr's results for `row`, on `panel` columns from `panel * panel_index`."""
    values = dict(zip(jaxpr.invars, inputs, strict=True))

    def get_width(variable: Var | Literal) -> int:
        return panel if variable.aval.size == jaxpr.outvars[0].aval.size else variable.aval.size

    def read_value(variable: Var | Literal, width: int) -> Value:
        if not isinstance(variable, Literal):
            return splat(builder, values[variable], width)
        element = _ELEMENTS[variable.aval.dtype.name]
        return splat(builder, ir.Constant(element, np.asarray(variable.val).item()), width)

    for equation in jaxpr.eqns:
        name, (result,) = equation.primitive.name, equation.outvars
        width = max(map(get_width, (*equation.invars, result)))
        operands = [read_value(variable, width) for variable in equation.invars]
        element = _ELEMENTS[result.aval.dtype.name]
        if name == "reduce_sum":
            values[result] = simd.add_lanes(builder, *operands)
        elif name == "integer_pow":
            values[result] = _emit_power(builder, operands[0], equation.params["y"])
        elif name == "convert_element_type":
            values[result] = _emit_conversion(builder, operands[0], element)
        elif name == "bitcast_convert_type":
            values[result] = builder.bitcast(operands[0], simd.get_type_like(operands[0], element))
        elif name == FLAT_INDICES.name:
            (offset,) = operands
            row_id, first_column = (
                splat(builder, builder.trunc(x, _ELEMENTS["uint32"]), width)
                for x in (row, builder.mul(panel_index, panel_index.type(panel)))
            )
            row_width = make_constant(offset, result.aval.size)
            start = builder.mul(builder.add(offset, row_id), row_width)
            columns = builder.add(first_column, ir.Constant(offset.type, list(range(width))))
            values[result] = builder.add(start, columns)
        else:
            values[result] = _ELEMENTWISE[name](builder, *operands)
    return [read_value(variable, get_width(variable)) for variable in jaxpr.outvars]


class FormulaType(types.Dummy):
    """Carries a formula to `apply_formula` at compile time."""

    def __init__(self, formula: Formula) -> None:
        self.formula = formula
        super().__init__(f"Formula({formula.text})")


register_model(FormulaType)(models.OpaqueModel)


@define_intrinsic
def apply_formula(
    formula_type: FormulaType,
    constants: types.Type,
    gradient: VectorType,
    read: types.Type,
    state: types.Type,
    row: types.Type,
    panel_index: types.Type,
) -> Intrinsic:
    """Rewrite row `row` of each state buffer, and return the update."""

    def emit(context: Context, builder: Builder, *values: Value) -> Value:
        inputs = unpack_buffers(builder, constants, values[1])
        outputs = unpack_buffers(builder, state, values[4])
        scalars = [load_row(context, builder, *pair, values[5].type(0)) for pair in inputs]
        scalars = [
            builder.trunc(scalar, _ELEMENTS["bool"]) if layout.storage == "bool" else scalar
            for layout, scalar in zip(constants, scalars, strict=True)
        ]
        tables = unpack_buffers(builder, read, values[3]) + outputs
        rows = [load_row(context, builder, *pair, values[5]) for pair in tables]
        summed = simd.resize_vector(builder, values[2], gradient.width)
        inputs = [*scalars, summed, *rows]
        jaxpr = formula_type.formula.jaxpr.jaxpr
        results = _emit_jaxpr(builder, jaxpr, inputs, gradient.width, *values[5:])
        update = results.pop(0)
        for pair, new_row in zip(outputs, results, strict=True):
            is_scalar = pair[0].width is None
            stored = builder.extract_element(new_row, cgutils.int32_t(0)) if is_scalar else new_row
            store_row(context, builder, *pair, values[5], stored)
        return simd.resize_vector(builder, update, gradient.lanes)

    return gradient(formula_type, constants, gradient, read, state, types.int64, types.int64), emit
