"""Rebuilds a custom derivative rule from jaxprs, so that it no longer refers to its closure.

A branch is a key of compilation caches, which would keep alive any array that a rule closes over.
In the rebuilt rule those arrays are operands, and its forward pass repeats no debug callback.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn

from rowax._src import compat, jaxprs
from rowax._src.jaxprs import is_inexact
from rowax._src.routing.callbacks import mute_debug_callbacks

CUSTOM_RULE_PRIMITIVES = ("custom_jvp_call", "custom_vjp_call")


class TracedRule(NamedTuple):
    """A function with a custom rule.

    Attributes:
        primal: from the operands to the results.
        forward: from the operands to the results and then the residuals.
        backward: from the residuals and the inexact results' cotangents to the operands' gradients.
    """

    primal: ClosedJaxpr
    forward: ClosedJaxpr
    backward: ClosedJaxpr


def _get_differentiable_indices(equation: JaxprEqn) -> list[int]:
    first = equation.params["num_consts"]
    return [n for n, x in enumerate(equation.invars) if n >= first and is_inexact(x)]


def trace_rule_to_rebuild(equation: JaxprEqn) -> TracedRule | None:
    """Trace the equation's custom rule, if it has one that closes over arrays or runs callbacks."""
    if equation.primitive.name not in CUSTOM_RULE_PRIMITIVES:
        return None
    indices = _get_differentiable_indices(equation)
    structure: Any = None  # Not a result of `run_forward`: JAX caches those, with the closure.

    def run_forward(*operands: Array) -> Any:
        nonlocal structure
        results, pullback = jaxprs.linearize_equation(equation, operands, indices)
        residuals, structure = jax.tree.flatten(pullback)
        return results, residuals

    try:
        with equation.ctx.manager:  # `use_equation_context` would change callbacks' source lines.
            avals = [x.aval for x in equation.invars]
            forward = jax.make_jaxpr(run_forward)(*avals)
            backward = jax.make_jaxpr(lambda saved, y: structure.unflatten(saved)(y))(
                forward.out_avals[len(equation.outvars) :],
                [x.aval for x in equation.outvars if is_inexact(x)],
            )
    except Exception:  # A rule may raise anything, and that matters only if a gradient is taken.
        return None
    constants, primal = [*forward.consts, *backward.consts], equation.params["call_jaxpr"]
    if any(isinstance(x, jax.core.Tracer) for x in constants):
        return None
    rule = TracedRule(primal, mute_debug_callbacks(forward, primal), backward)
    has_closure = equation.params["num_consts"] or constants or jaxprs.has_large_constants(rule)
    return rule if has_closure or primal.effects else None


def bind_rebuilt_rule(
    equation: JaxprEqn, rule: TracedRule, operands: list[Array], run: Callable[..., list[Array]]
) -> list[Array]:
    """Bind the equation with `rule`. `run(program, *inputs)` must inline calls and custom rules."""
    bodies, constants = [], []
    for program in rule:
        inlined = jax.make_jaxpr(lambda *inputs, x=program: run(x, *inputs))(*program.in_avals)
        body, body_constants = compat.unwrap_jaxpr(inlined)
        bodies.append(jaxprs.convert_constvars(body))
        constants.append(list(body_constants))
    # The functions below must not refer to `equation`, `rule` or `constants`.
    primal, forward, backward = bodies
    indices, operand_count = _get_differentiable_indices(equation), len(operands)
    inexact_mask = list(map(is_inexact, equation.outvars))

    @jax.custom_vjp
    def run_primal(arrays: list[list[Array]], inputs: list[Array]) -> list[Array]:
        return jax.core.eval_jaxpr(primal, (), *arrays[0], *inputs)

    def run_forward(arrays: list[list[Array]], inputs: list[Array]) -> Any:
        outputs = jax.core.eval_jaxpr(forward, (), *arrays[1], *inputs)
        return outputs[: len(inexact_mask)], [*arrays[2], *outputs[len(inexact_mask) :]]

    def run_backward(residuals: list[Array], cotangents: list[Array]) -> Any:
        inputs = *residuals, *itertools.compress(cotangents, inexact_mask)
        gradients = dict(zip(indices, jax.core.eval_jaxpr(backward, (), *inputs), strict=True))
        return None, [gradients.get(n) for n in range(operand_count)]

    run_primal.defvjp(run_forward, run_backward)
    return run_primal(constants, operands)
