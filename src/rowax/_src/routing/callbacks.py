"""Finds host callbacks in a branch, and mutes those that its backward pass would repeat."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from rowax._src import compat, jaxprs

_DEBUG_CALLBACKS = ("debug_callback", "debug_print")
CALLBACK_PRIMITIVES = (*_DEBUG_CALLBACKS, "io_callback", "pure_callback")


def _ignore_arguments(*_: Any) -> tuple[()]:
    return ()


def find_callbacks(program: jaxprs.AnyJaxpr, names: Collection[str]) -> list[JaxprEqn]:
    """Return the equations, at any depth, of the primitives in `names`."""
    return [x for x in jaxprs.iterate_equations(program) if x.primitive.name in names]


def get_callback_effects(program: jaxprs.AnyJaxpr) -> set[Any]:
    """Return the effects of the unmuted callbacks, including those that kernels declare."""
    return {
        effect
        for equation in jaxprs.iterate_equations(program)
        if equation.primitive.name.startswith((*CALLBACK_PRIMITIVES, "rowax_"))
        and equation.params.get("callback") is not _ignore_arguments
        for effect in equation.effects
    }


def find_source_lines(program: jaxprs.AnyJaxpr, names: Collection[str]) -> set[str]:
    """Return keys that identify callbacks across traces, each of which rewraps the functions."""
    return set(map(jaxprs.get_source_line, find_callbacks(program, names)))


def mute_debug_callbacks(program: Any, already_run: jaxprs.AnyJaxpr) -> Any:
    """Return `program` with the debug callbacks of `already_run` replaced by no-ops.

    They keep their operands and all variables stay the same, so saved activations still match.
    """
    source_lines = find_source_lines(already_run, _DEBUG_CALLBACKS)
    if not source_lines:
        return program
    (template,) = jax.make_jaxpr(lambda: jax.debug.callback(print))().eqns

    def mute_equation(equation: JaxprEqn) -> JaxprEqn:
        if equation.primitive.name not in _DEBUG_CALLBACKS:
            params = {name: mute_value(value) for name, value in equation.params.items()}
            muted = equation.replace(params=params)
            if not equation.primitive.name.startswith("rowax_"):
                return muted
            avals = [x.aval for x in equation.invars]
            return muted.replace(effects=equation.primitive.abstract_eval(*avals, **params)[1])
        if jaxprs.get_source_line(equation) not in source_lines:
            return equation
        params = template.params | {"callback": _ignore_arguments}
        return equation.replace(primitive=template.primitive, params=params)

    def mute_value(value: Any) -> Any:
        if not any(find_callbacks(x, _DEBUG_CALLBACKS) for x in jaxprs.iterate_jaxprs(value)):
            return value
        if isinstance(value, jaxprs.AnyJaxpr):
            body, _ = compat.unwrap_jaxpr(value)
            muted = body.replace(eqns=list(map(mute_equation, body.eqns)))
            return muted if body is value else value.replace(jaxpr=muted)
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(mute_value, value))
        fields = {x.name: mute_value(getattr(value, x.name)) for x in dataclasses.fields(value)}
        return dataclasses.replace(value, **fields)

    return mute_value(program)


def reject_ordered_callbacks(program: jaxprs.AnyJaxpr) -> None:
    if any("Ordered" in type(effect).__name__ for effect in program.effects):
        raise ValueError(
            "A branch has a callback with ordered=True, but rows are sorted by branch and do not "
            "run in the order of the batch. Remove ordered=True, and pass the row's index to the "
            "callback."
        )
