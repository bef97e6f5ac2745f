"""Compiles a row formula's jaxpr into a Triton function over a tile of rows."""

import functools
import hashlib
import linecache
from typing import Any

import numpy as np
import triton
import triton.language as tl
from jax.extend.core import JaxprEqn

from rowax._src import compat, jaxprs
from rowax._src.backends.formulas import COMPARISONS, check_row_wise
from rowax._src.kernels.formula import FLAT_INDICES, Formula

_DTYPES = {"float32": "tl.float32", "uint32": "tl.uint32", "bool": "tl.int1"}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_OPERATORS |= {"shift_right_logical": ">>", **COMPARISONS}
# A value is a scalar, a `[rows, 1]` column or a tile, and is broadcast only where it is used.
_EXPRESSIONS = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _OPERATORS.items()},
    **{name: f"tl.{name}({{0}})" for name in ("abs", "sqrt", "rsqrt", "floor")},
    **dict.fromkeys(jaxprs.RESHAPES, "{0}"),
    "neg": "{0} * -1.0",
    "square": "{0} * {0}",
    "sign": "tl.where({0} > 0, 1.0, tl.where({0} < 0, -1.0, {0}))",
    "max": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "min": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "select_n": "tl.where({0}, {2}, {1})",
    "convert_element_type": "{0}.to({dtype})",
    "bitcast_convert_type": "{0}.to({dtype}, bitcast=True)",
    "reduce_sum": "tl.sum(tl.where(mask, {0}, 0.0), 1, keep_dims=True)",
    FLAT_INDICES.name: "({0} + ids.to(tl.uint32)) * {size} + columns.to(tl.uint32)",
}


@functools.cache
def compile_formula(formula: Formula) -> Any:
    """Return a Triton function of `(inputs, ids, columns, mask)` that gives the formula's results.

    `inputs` is the tuple of the formula's inputs, and `mask` selects the tile's valid elements.
    """
    check_row_wise(formula, {*_EXPRESSIONS, "integer_pow"})
    lines = ["def evaluate_formula(inputs, ids, columns, mask):"]

    def assign_value(expression: str) -> str:
        lines.append(f"    value{len(lines)} = {expression}")
        return f"value{len(lines) - 1}"

    def emit_literal(value: Any) -> str:
        array = np.asarray(value)
        if array.dtype.kind != "f":
            return assign_value(f"tl.full((), {int(array.item())}, {_DTYPES[array.dtype.name]})")
        bits = array.astype(np.float32).view(np.uint32).item()
        return assign_value(f"tl.full((), {bits}, tl.uint32).to(tl.float32, bitcast=True)")

    def emit_equation(equation: JaxprEqn, operands: list[str]) -> list[str]:
        name, result = equation.primitive.name, equation.outvars[0].aval
        if name == "integer_pow":
            product = " * ".join(operands * abs(equation.params["y"])) or emit_literal(1.0)
            return [assign_value(product if equation.params["y"] >= 0 else f"1.0 / ({product})")]
        is_identity = name == "reduce_sum" and equation.invars[0].aval.size == 1
        template = "{0}" if is_identity else _EXPRESSIONS[name]
        dtype = _DTYPES[result.dtype.name]
        return [assign_value(template.format(*operands, dtype=dtype, size=int(result.size)))]

    inputs = [f"inputs[{n}]" for n in range(len(compat.unwrap_jaxpr(formula.jaxpr)[0].invars))]
    results = jaxprs.interpret_jaxpr(formula.jaxpr, inputs, emit_literal, emit_equation)
    source = "\n".join([*lines, f"    return ({', '.join(results)},)", ""])
    # Triton compiles a function's source, which it reads through `linecache`.
    filename = f"<rowax formula {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    namespace: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(source, filename, "exec"), namespace)
    return triton.jit(namespace["evaluate_formula"])
