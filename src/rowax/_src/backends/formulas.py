"""The row formulas that back ends support: elementwise arithmetic and row sums."""

from collections.abc import Collection

from jax.extend.core import Literal
from jaxtyping import Array

from rowax._src import compat, jaxprs
from rowax._src.dispatch import UnsupportedError
from rowax._src.kernels.formula import FLAT_INDICES, Formula, Scalars, Tables

COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
# Stochastic rounding applies these to uint32. The others are compiled only for floats and booleans.
_UINT32_PRIMITIVES = {"add", "mul", "and", "xor", "shift_right_logical", "bitcast_convert_type"}


def check_row_wise(formula: Formula, primitives: Collection[str]) -> None:
    """Raise `UnsupportedError` unless a back end that compiles `primitives` supports `formula`."""
    body, arrays = compat.unwrap_jaxpr(formula.jaxpr)
    if arrays:
        raise UnsupportedError("the optimizer's formula closes over an array")
    for equation in body.eqns:
        name, variables = equation.primitive.name, (*equation.invars, *equation.outvars)
        dtypes, result = {x.aval.dtype.name for x in variables}, equation.outvars[0].aval
        is_to_float = name == "convert_element_type" and result.dtype == "float32"
        if name in _UINT32_PRIMITIVES or is_to_float or equation.primitive is FLAT_INDICES:
            dtypes.discard("uint32")
        if name == "reduce_sum":
            has_valid_sizes = result.size == 1
        else:
            has_valid_sizes = all(x.aval.size in (1, result.size) for x in equation.invars)
        if (
            name not in primitives
            or not has_valid_sizes
            or not dtypes <= {"float32", "float64", "bool"}
            or ("bool" in dtypes and name in ("max", "min"))
            or any(isinstance(x, Literal) and x.aval.size > 1 for x in variables)
            or (name == "reshape" and equation.params["dimensions"])
            or (name in jaxprs.CASTS and equation.invars[0].aval.size != result.size)
        ):
            operands = ", ".join(x.aval.str_short() for x in equation.invars)
            raise UnsupportedError(f"the optimizer's formula uses {name} on {operands}")


def is_columnwise(formula: Formula) -> bool:
    """Whether `formula` neither sums over a row nor writes one value for a full row."""
    body = compat.unwrap_jaxpr(formula.jaxpr)[0]
    sums = any(x.primitive.name == "reduce_sum" for x in body.eqns)
    return not sums and len({variable.aval.size for variable in body.outvars}) == 1


def add_to_row(_: Scalars, gradient: Array, __: Tables, state: Tables) -> tuple[None, Tables]:
    """Compute the `add` kernel as a row formula."""
    return None, ((state[0] + gradient).astype(state[0].dtype),)
