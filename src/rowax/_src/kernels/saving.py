"""Serializes a kernel call as JSON, so that a loaded program can select an implementation.

An exported program contains each kernel's XLA reference as a function. Its first argument is that
JSON, which XLA ignores. The loader passes it to `restore_call`, and lowers the kernel again.
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.core import ShapedArray
from jax.extend.core import Literal, Var

from rowax._src import compat, jaxprs
from rowax._src.kernels.entries import Entries, Groups
from rowax._src.kernels.formula import FLAT_INDICES, Formula, get_flat_indices

FlatFunction = Callable[..., Sequence[Array]]

FUNCTION_NAME = "rowax_saved_kernel"
# Programs of format 2 store this hash in place of a version. Every kernel was then at version 1.
_VERSION_ALIASES = {"743f59710fd7c183": 1}
_TUPLES = {tag.__name__: tag for tag in (Entries, Groups)}
_LAX_NAMES = {name: f"bitwise_{name}" for name in ("and", "or", "xor", "not")} | {"add_any": "add"}


def _call_lax(name: str, operands: list[Array], parameters: dict[str, Any], _: Any) -> Array:
    return getattr(lax, name)(*operands, *parameters.values())


# How to rebuild each equation of a formula from its operands, parameters and result type.
_STEPS: dict[str, Callable[..., Array]] = {
    **{
        name: functools.partial(_call_lax, _LAX_NAMES.get(name, name))
        for name in (*jaxprs.ELEMENTWISE, "reduce_sum")
    },
    **{
        name: lambda x, _, result, name=name: getattr(lax, name)(x[0], result.dtype)
        for name in jaxprs.CASTS
    },
    FLAT_INDICES.name: lambda x, _, result: get_flat_indices(x[0], result.size),
    "copy": lambda x, *_: x[0],
    "reshape": lambda x, parameters, result: lax.reshape(
        x[0], result.shape, parameters["dimensions"]
    ),
    "broadcast_in_dim": lambda x, parameters, result: lax.broadcast_in_dim(
        x[0], result.shape, parameters["broadcast_dimensions"]
    ),
}
_STEP_PARAMETERS = ("y", "axes", "dimensions", "broadcast_dimensions", "rounding_method")


class _NotSerializableError(Exception):
    """The call contains a value that JSON cannot represent, such as a conditional's branches."""


class SavedCall(NamedTuple):
    name: str
    version: int
    operands: Any  # The pytree of operands, with each leaf replaced by its index.
    options: dict[str, Any]


def attach_call_metadata(call: SavedCall, compute: FlatFunction) -> FlatFunction:
    """Wrap `compute` in a function whose leading arguments describe `call`, if serializable."""
    sizes: list[Any] = []
    try:
        operands = _encode_value(call.operands, sizes)
        options = {name: _encode_value(value, sizes) for name, value in call.options.items()}
    except _NotSerializableError:
        return compute
    text = json.dumps([call.version, call.name, operands, options])

    def run_described(description: Array, symbolic_sizes: Array, *leaves: Array) -> Sequence[Array]:
        return compute(*leaves)

    run_described.__name__ = FUNCTION_NAME
    # Options such as a capacity depend on the batch. The shape of an empty array carries them.
    return lambda *leaves: jax.jit(run_described)(
        np.frombuffer(text.encode(), np.uint8), jnp.zeros((*sizes, 0), np.uint8), *leaves
    )


def decode_call(description: bytes, sizes: Sequence[int]) -> SavedCall:
    version, *_, name, operands, options = json.loads(description)
    options = {key: _decode_value(value, sizes) for key, value in options.items()}
    version = _VERSION_ALIASES.get(version, version)
    return SavedCall(name, version, _decode_value(operands, sizes), options)


def _encode_value(value: Any, sizes: list[Any]) -> Any:
    if value is None or isinstance(value, bool | int | float | str | np.number):
        return value.item() if isinstance(value, np.number) else value
    if jax.export.is_symbolic_dim(value):
        sizes.append(value)
        return {"size": len(sizes) - 1}
    if type(value) in (tuple, *_TUPLES.values()):
        return {type(value).__name__: [_encode_value(member, sizes) for member in value]}
    if isinstance(value, np.dtype | type):
        return {"dtype": jnp.dtype(value).name}
    if isinstance(value, Formula):
        return {"formula": _encode_formula(value)}
    raise _NotSerializableError


def _decode_value(value: Any, sizes: Sequence[int]) -> Any:
    if not isinstance(value, dict):
        return value
    ((tag, contents),) = value.items()
    match tag:
        case "size":
            return sizes[contents]
        case "dtype":
            return jnp.dtype(contents)
        case "formula":
            return _decode_formula(*contents)
    members = [_decode_value(member, sizes) for member in contents]
    return tuple(members) if tag == "tuple" else _TUPLES[tag](*members)


def _encode_formula(formula: Formula) -> list[Any]:
    """Encode variables as indices in definition order, and literals as `[dtype, value]`."""
    body, arrays = compat.unwrap_jaxpr(formula.jaxpr)
    sizes = [cast(ShapedArray, x.aval).size for x in body.invars]
    is_symbolic = any(map(jax.export.is_symbolic_dim, sizes))
    if arrays or is_symbolic or any(step.primitive.name not in _STEPS for step in body.eqns):
        raise _NotSerializableError
    variables: list[Any] = [*body.invars, *(step.outvars[0] for step in body.eqns)]

    def encode_operand(value: Var | Literal) -> Any:
        if isinstance(value, Literal):
            return [cast(ShapedArray, value.aval).dtype.name, np.asarray(value.val).tolist()]
        return variables.index(value)

    steps = []
    for step in body.eqns:
        parameters = {key: step.params[key] for key in _STEP_PARAMETERS if key in step.params}
        steps.append([step.primitive.name, list(map(encode_operand, step.invars)), parameters])
    types = [[value.aval.shape, value.aval.dtype.name] for value in variables]
    return [types, steps, list(map(encode_operand, body.outvars)), formula.has_updates]


def _decode_formula(
    types: list[Any], steps: list[Any], results: list[Any], has_updates: bool
) -> Formula:
    variables = [ShapeDtypeStruct(tuple(shape), jnp.dtype(dtype)) for shape, dtype in types]
    inputs = variables[: len(variables) - len(steps)]

    def apply_rule(*arguments: Any) -> tuple[Array | None, tuple[Array, ...]]:
        values = jax.tree.leaves(arguments)

        def decode_operand(value: Any) -> Any:
            return values[value] if isinstance(value, int) else np.array(value[1], value[0])[()]

        for name, operands, parameters in steps:
            operands = list(map(decode_operand, operands))
            values.append(_STEPS[name](operands, parameters, variables[len(values)]))
        update, *state = map(decode_operand, results)
        return update if has_updates else None, tuple(state)

    constants: Any = tuple(x for x in inputs if not x.shape)
    tables: Any = [ShapeDtypeStruct((1, *x.shape), x.dtype) for x in inputs if x.shape]
    return Formula.trace(apply_rule, constants, tables[0], tuple(tables[1:]), (), num_rows=1)
