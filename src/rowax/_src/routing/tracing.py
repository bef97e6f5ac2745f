"""Traces a function of one row to a `Branch`."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from jax.interpreters import partial_eval
from jax.tree_util import keystr

from rowax._src import compat, jaxprs
from rowax._src.containers import is_ragged
from rowax._src.containers.host import as_array
from rowax._src.contexts import in_branch
from rowax._src.kernels import get_varying_axes
from rowax._src.routing import custom_rules
from rowax._src.routing.branches import Branch, Role
from rowax._src.routing.callbacks import reject_ordered_callbacks
from rowax._src.routing.groups import check_rows


def get_row_type(array: Any) -> ShapedArray:
    """Return the replicated type of `array[0]`."""
    aval = jax.typeof(array)
    attributes = {"weak_type": aval.weak_type, "manual_axis_type": aval.manual_axis_type}
    replicated = jax.NamedSharding(aval.sharding.mesh, jax.P())
    return ShapedArray(aval.shape[1:], aval.dtype, sharding=replicated, **attributes)


def get_row_types(name: str, batch_size: int, label: str, operands: Any) -> Any:
    """Return the row types of the argument `label`, which must have the length of `name`."""
    for path, leaf in jax.tree.leaves_with_path(operands, is_ragged):
        if is_ragged(leaf) and leaf.offsets.ndim == 1:
            raise TypeError(
                f"{label}{keystr(path)} is a Ragged, whose sequences have no common shape. Pad it "
                "with rowax.sequence_pad, or route it with rowax.split and rowax.merge."
            )
    for path, leaf in jax.tree.leaves_with_path(operands):
        check_rows(name, batch_size, label, path, as_array(leaf).shape)
    return jax.tree.map(get_row_type, operands)


def trace_function(label: str, function: Callable[..., Any], types: Any) -> tuple[ClosedJaxpr, Any]:
    """Trace `function(*types)`, and return its jaxpr and result types."""
    if not callable(function):
        raise TypeError(f"{label} must be a function of one row, but is {type(function).__name__}.")
    # JAX caches traces by function, so without the lambda a module would keep its old weights.
    with in_branch(True):
        traced, shapes = jax.make_jaxpr(lambda *row: function(*row), return_shape=True)(*types)
    reject_ordered_callbacks(traced)
    # Under `shard_map`, weights that meet a varying row would be summed over devices in each tile.
    varying = any(x.manual_axis_type.varying for x in traced.in_avals)
    if varying and not any(map(get_varying_axes, traced.consts)):
        invariant = jax.sharding.ManualAxisType()
        types = jax.tree.map(lambda x: x.update(manual_axis_type=invariant), types)
        return trace_function(label, function, types)
    return traced, shapes


def as_branches(
    traces: Sequence[ClosedJaxpr],
    arguments: Sequence[tuple[Array, Role]],
    dtypes: Sequence[np.dtype],
) -> tuple[tuple[Branch, ...], dict[Hashable, Array]]:
    """Return the branches, and the distinct arrays that they use.

    An argument's key is its index. The other arrays are closed-over constants.
    """
    inputs: dict[Hashable, Array] = {}
    positions: dict[Hashable, int] = {}
    branches = []
    for traced in traces:
        body, constants, used = _inline_calls(traced, dtypes)
        sources: list[Any] = [(("closed over", id(x)), x, Role.SHARED) for x in constants]
        sources += [(n, x, role) for n, (x, role) in enumerate(arguments)]
        sources = list(itertools.compress(sources, used))
        inputs |= {key: x for key, x, _ in sources}
        indices = tuple(positions.setdefault(key, len(positions)) for key, _, _ in sources)
        branches.append(Branch(body, indices, tuple(role for _, _, role in sources)))
    return tuple(branches), inputs


def _inline_calls(
    traced: ClosedJaxpr, dtypes: Sequence[np.dtype]
) -> tuple[Jaxpr, list[Any], list[bool]]:
    """Inline the `jit` calls of `traced`, and convert its results to `dtypes`.

    Returns the jaxpr, its constants, and a mask of the constants and arguments that it uses.
    """
    transposed: dict[int, tuple[Array, Array]] = {}

    def run_jaxpr(jaxpr: jaxprs.AnyJaxpr, *inputs: Array) -> list[Array]:
        return jaxprs.interpret_jaxpr(jaxpr, inputs, lambda constant: constant, run_equation)

    equations = jaxprs.iterate_equations(traced)
    rules = {x: rule for x in equations if (rule := custom_rules.trace_rule_to_rebuild(x))}

    def needs_retracing(equation: JaxprEqn) -> bool:
        has_rules = bool(rules) and any(x in rules for x in jaxprs.iterate_nested(equation))
        return has_rules or jaxprs.has_large_constants(equation.params)

    def run_equation(equation: JaxprEqn, operands: list[Array]) -> list[Array]:
        name = equation.primitive.name
        if name == "jit":
            return run_jaxpr(compat.get_call_body(equation), *operands)
        if equation in rules:
            return custom_rules.bind_rebuilt_rule(equation, rules[equation], operands, _run_primal)
        if needs_retracing(equation):
            return _retrace_equation(equation, operands, run_jaxpr)
        if name == "dot_general" and not any(equation.params["dimension_numbers"][1]):
            # A product reads a matrix in either layout, which saves copying every expert's.
            axes, batch_axes = equation.params["dimension_numbers"]
            axes, operands = list(axes), list(operands)
            for side, operand in enumerate(operands):
                if id(operand) in transposed and len(axes[side]) == 1:
                    operands[side], axes[side] = transposed[id(operand)][1], (1 - axes[side][0],)
            params = {"dimension_numbers": (tuple(axes), batch_axes)}
            equation = equation.replace(params=equation.params | params)
        results = jaxprs.bind_equation(equation, operands)
        if name == "transpose" and tuple(equation.params["permutation"]) == (1, 0):
            transposed[id(results[0])] = results[0], operands[0]
        return results

    def run_inlined(*arguments: Array) -> list[Array]:
        results = zip(run_jaxpr(traced, *arguments), dtypes, strict=True)
        return [x if jax.typeof(x).dtype == to else jnp.astype(x, to) for x, to in results]

    rewritten = any(x.primitive.name in ("jit", "transpose") for x in traced.eqns)
    converted = [x.dtype for x in traced.out_avals] != list(dtypes)
    if rewritten or converted or any(map(needs_retracing, traced.eqns)):
        traced = jax.make_jaxpr(run_inlined)(*traced.in_avals)
    body, constants = compat.unwrap_jaxpr(traced)
    body, used = partial_eval.dce_jaxpr(jaxprs.convert_constvars(body), [True] * len(dtypes))
    return body, list(constants), used


def _run_primal(jaxpr: jaxprs.AnyJaxpr, *inputs: Array) -> list[Array]:
    """Evaluate a program that is never differentiated, with calls and custom rules inlined."""

    def run_equation(equation: JaxprEqn, operands: list[Array]) -> list[Array]:
        if equation.primitive.name in custom_rules.CUSTOM_RULE_PRIMITIVES:
            return _run_primal(equation.params["call_jaxpr"], *operands)
        if (body := compat.get_call_body(equation)) is not None:
            return _run_primal(body, *operands)
        return _retrace_equation(equation, operands, _run_primal)

    return jaxprs.interpret_jaxpr(jaxpr, inputs, lambda constant: constant, run_equation)


def _retrace_equation(
    equation: JaxprEqn, operands: list[Array], run: Callable[..., Any]
) -> list[Array]:
    """Retrace control flow with `run(body, *inputs)`, so that its constants become operands.

    Otherwise every cache that stores the branch would keep them alive.
    """
    name, options = equation.primitive.name, equation.params
    if name == "cond" and options.get("branches_platforms") is None:
        branches = [functools.partial(run, x) for x in options["branches"]]
        return lax.switch(operands[0], branches, *operands[1:])
    if name == "while":
        first, second = options["cond_nconsts"], options["cond_nconsts"] + options["body_nconsts"]
        return lax.while_loop(
            lambda carry: run(options["cond_jaxpr"], *operands[:first], *carry)[0],
            lambda carry: run(options["body_jaxpr"], *operands[first:second], *carry),
            operands[second:],
        )
    if name == "scan":
        constants, initial, stacked = compat.split_scan_operands(equation, operands)

        def run_step(carry: list[Array], slices: list[Array]) -> tuple[list[Array], list[Array]]:
            results = run(options["jaxpr"], *constants, *carry, *slices)
            return results[: len(carry)], results[len(carry) :]

        carry, outputs = lax.scan(run_step, initial, stacked, **compat.get_scan_options(equation))
        return [*carry, *outputs]
    if (inner := compat.get_call_body(equation)) is not None:
        body = jax.checkpoint(functools.partial(run, inner), policy=options.get("policy"))
        return body(*operands)
    return jaxprs.bind_equation(equation, operands)
