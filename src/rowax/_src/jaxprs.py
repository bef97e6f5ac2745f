"""Reading, interpreting and comparing jaxprs."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters import partial_eval

from rowax._src.compat import unwrap_jaxpr

AnyJaxpr: TypeAlias = Jaxpr | ClosedJaxpr
_T = TypeVar("_T")
# A cache may keep a constant of up to this many values alive.
_SMALL_CONSTANT = 1024
_CHEAP = """abs add add_any and ceil clamp eq floor ge gt integer_pow is_finite le lt max min mul ne
    neg not or round select_n shift_left shift_right_arithmetic shift_right_logical sign square sub
    xor"""
_EXPENSIVE = """acos asin atan atan2 cbrt cos cosh div erf erfc exp exp2 expm1 log log1p logistic
    pow rem rsqrt sin sinh sqrt tan tanh"""
ELEMENTWISE = dict.fromkeys(_CHEAP.split(), 1) | dict.fromkeys(_EXPENSIVE.split(), 6)
"""The elementwise primitives other than `CASTS`, with their cost per value in additions."""
CASTS = {"convert_element_type", "bitcast_convert_type"}
RESHAPES = {"broadcast_in_dim", "copy", "reshape", "squeeze"}


def iterate_jaxprs(value: object) -> Iterator[AnyJaxpr]:
    """Yield the jaxprs in equation parameters, including those in tuples and dataclasses."""
    if isinstance(value, AnyJaxpr):
        yield value
    elif isinstance(value, tuple | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from iterate_jaxprs(member)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from iterate_jaxprs(tuple(getattr(value, x.name) for x in dataclasses.fields(value)))


def iterate_equations(jaxpr: AnyJaxpr) -> Iterator[JaxprEqn]:
    """Yield the equations of `jaxpr`, at any depth."""
    for equation in unwrap_jaxpr(jaxpr)[0].eqns:
        yield from iterate_nested(equation)


def iterate_nested(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    """Yield `equation` and the equations of its bodies, at any depth."""
    yield equation
    for inner in iterate_jaxprs(equation.params):
        yield from iterate_equations(inner)


@contextlib.contextmanager
def use_equation_context(equation: JaxprEqn) -> Iterator[None]:
    """Trace with the source line, name stack and context of `equation`."""
    source = equation.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), equation.ctx.manager:
        yield


def bind_equation(equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def linearize_equation(
    equation: JaxprEqn, operands: Sequence[Any], indices: Iterable[int]
) -> tuple[list[Any], Callable[[list[Any]], tuple[dict[int, Any]]]]:
    """Return the results, and the pullback from the inexact ones to the operands at `indices`."""

    def run_primal(perturbed: dict[int, Any]) -> tuple[list[Any], list[Any]]:
        results = bind_equation(equation, [perturbed.get(n, x) for n, x in enumerate(operands)])
        return list(itertools.compress(results, map(is_inexact, equation.outvars))), results

    _, pullback, results = jax.vjp(run_primal, {n: operands[n] for n in indices}, has_aux=True)
    return results, pullback


def is_inexact(variable: Var | Literal) -> bool:
    return jax.dtypes.issubdtype(getattr(variable.aval, "dtype", int), np.inexact)


def is_floating(variable: Var | Literal) -> bool:
    return jax.dtypes.issubdtype(getattr(variable.aval, "dtype", int), np.floating)


def interpret_jaxpr(
    jaxpr: AnyJaxpr,
    inputs: Sequence[_T],
    lift: Callable[[Any], _T],
    step: Callable[[JaxprEqn, list[_T]], Sequence[_T]],
) -> list[_T]:
    """Evaluate `jaxpr` with `step(equation, operands)`, applying `lift` to its constants."""
    body, constants = unwrap_jaxpr(jaxpr)
    variables = [*body.constvars, *body.invars]
    values = dict(zip(variables, [*map(lift, constants), *inputs], strict=True))

    def read_value(variable: Var | Literal) -> _T:
        return lift(variable.val) if isinstance(variable, Literal) else values[variable]

    for equation in body.eqns:
        with use_equation_context(equation):
            results = step(equation, [read_value(variable) for variable in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [read_value(variable) for variable in body.outvars]


def convert_constvars(body: Jaxpr) -> Jaxpr:
    """Return `body` with its constants as its first inputs."""
    return body.replace(constvars=[], invars=[*body.constvars, *body.invars])


def prune_jaxpr(traced: ClosedJaxpr) -> Callable[..., list[Any]]:
    """Return `traced` as a function, after dead code elimination."""
    body, constants = unwrap_jaxpr(traced)
    body, used_constants, used = partial_eval.dce_jaxpr_consts(body, [True] * len(body.outvars))
    retained = list(itertools.compress(constants, used_constants))
    return lambda *inputs: jax.core.eval_jaxpr(body, retained, *itertools.compress(inputs, used))


def remove_dead_code(function: Callable[..., _T]) -> Callable[..., _T]:
    """Wrap `function`, of pytrees of arrays, to be traced and run through `prune_jaxpr`."""

    @functools.wraps(function)
    def run_pruned(*arguments: Any) -> _T:
        traced, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
        leaves = prune_jaxpr(traced)(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(results), leaves)

    return run_pruned


def get_source_line(equation: JaxprEqn) -> str:
    return source_info_util.summarize(equation.source_info)


def has_large_constants(value: object) -> bool:
    """Return whether a jaxpr in `value` has a constant of more than `_SMALL_CONSTANT` values.

    A jitted function's jaxpr stores its closure, which a cache of that jaxpr would keep alive.
    """
    for body, constants in map(unwrap_jaxpr, iterate_jaxprs(value)):
        operands = [*body.outvars, *(x for equation in body.eqns for x in equation.invars)]
        literals = [x.val for x in operands if isinstance(x, Literal)]
        if any(np.size(x) > _SMALL_CONSTANT for x in (*constants, *literals)):
            return True
        if any(has_large_constants(equation.params) for equation in body.eqns):
            return True
    return False


def compute_fingerprint(jaxpr: AnyJaxpr) -> Hashable:
    """Return a cache key for `jaxpr`. Check `has_large_constants` before storing it.

    It is equal for programs that compute the same values. Their derivatives may still differ.
    """
    body, constants = unwrap_jaxpr(jaxpr)
    indices: dict[Var, int] = {}

    def get_key(variable: Var | Literal) -> Hashable:
        if isinstance(variable, Literal):
            return _get_constant_key(variable.val)
        return indices.setdefault(variable, len(indices))

    def get_keys(variables: Sequence[Var | Literal]) -> Hashable:
        return tuple((x.aval, get_key(x)) for x in variables)

    inputs = get_keys([*body.constvars, *body.invars])
    equations = tuple(
        (x.primitive, x.ctx, _get_params_key(x), get_keys(x.invars), get_keys(x.outvars))
        for x in body.eqns
    )
    return tuple(map(_get_constant_key, constants)), inputs, equations, get_keys(body.outvars)


class _ByIdentity:
    """An array that is hashed and compared by identity."""

    def __init__(self, array: jax.Array) -> None:
        self.array = array

    def __hash__(self) -> int:
        return id(self.array)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.array is self.array


def _get_constant_key(value: Any) -> Hashable:
    """Compare host values by content, since each trace recreates them."""
    return _ByIdentity(value) if isinstance(value, jax.Array) else np.asarray(value).tobytes()


def _get_params_key(equation: JaxprEqn) -> Hashable:
    if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
        # The rules are new objects in every trace.
        return compute_fingerprint(equation.params["call_jaxpr"])
    return tuple((name, _get_param_key(value)) for name, value in equation.params.items())


def _get_param_key(value: Any) -> Hashable:
    if isinstance(value, AnyJaxpr):
        return compute_fingerprint(value)
    return tuple(map(_get_param_key, value)) if type(value) is tuple else value
