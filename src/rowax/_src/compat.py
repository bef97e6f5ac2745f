"""Everything that differs between the supported versions of JAX, or that JAX may soon change."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive
from jax.interpreters import mlir, partial_eval
from jax.interpreters.partial_eval import DynamicJaxprTracer
from jax.sharding import AbstractMesh

_CALL_BODIES = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
}


def unwrap_jaxpr(jaxpr: Jaxpr | ClosedJaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """Return a body and its constants. Before JAX 0.11 some bodies are open and others closed."""
    body: Any = getattr(jaxpr, "jaxpr", jaxpr)
    return body, getattr(jaxpr, "consts", ())


def get_call_body(equation: JaxprEqn) -> Jaxpr | ClosedJaxpr | None:
    """Return the body of a call equation that has no custom derivative rule, or else None."""
    return equation.params.get(_CALL_BODIES.get(equation.primitive.name, ""))


def split_scan_operands(equation: JaxprEqn, operands: list[Any]) -> tuple[list[Any], ...]:
    """Split the `operands` of a scan into constants, initial carries and stacked inputs."""
    if "num_consts" in equation.params:
        start, count = equation.params["num_consts"], equation.params["num_carry"]
    else:  # From JAX 0.11.
        start, count = map(len, equation.params["ft_in"].unpack()[:2])
    return operands[:start], operands[start : start + count], operands[start + count :]


def get_scan_options(equation: JaxprEqn) -> dict[str, Any]:
    return {key: equation.params[key] for key in ("length", "reverse", "unroll")}


def def_dead_code_rule(primitive: Primitive, rule: Callable[[list[bool], JaxprEqn], Any]) -> None:
    """Register `rule(used_results, equation)`. JAX 0.12 passes another argument between those."""
    partial_eval.dce_rules[primitive] = lambda used, *others: rule(used, others[-1])


def scatter_combined(
    combine: Callable[..., jax.Array], scatter: Callable[..., jax.Array], *operands: jax.Array
) -> jax.Array:
    """Run `scatter`, a call of `lax.scatter`, but store `combine(old_value, update)`.

    XLA accepts any such function, but `lax.scatter_apply` passes it only the old value. The
    primitive's other parameters differ between versions, so they are taken from a trace.
    """
    (equation,) = jax.make_jaxpr(scatter)(*operands).eqns
    scalar = jax.ShapeDtypeStruct((), operands[0].dtype)
    body, constants = unwrap_jaxpr(jax.make_jaxpr(combine)(scalar, scalar))
    params = {"update_jaxpr": body, "update_consts": tuple(constants)}
    return equation.primitive.bind(*operands, **equation.params | params)


def is_staged(value: object) -> bool:
    """Return whether `value` is traced to a jaxpr, as under `jit`, with no other transform."""
    return isinstance(value, DynamicJaxprTracer)


def is_exporting(context: mlir.LoweringRuleContext) -> bool:
    """Return whether the lowering is for `jax.export`, which rejects rowax's custom calls."""
    return context.module_context.lowering_parameters.for_export


def may_be_partitioned(context: mlir.LoweringRuleContext) -> bool:
    """Return whether the compiler may still split the operands over several devices."""
    axes = context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return set(axes.manual_axes) != set(axes.mesh.axis_names)
    return getattr(axes, "num_devices", 1) > 1


def get_mesh(context: mlir.LoweringRuleContext, allow_flat: bool) -> AbstractMesh | None:
    """Return the mesh of all devices, if the types have one and none of its axes is manual."""
    axes = context.module_context.axis_context
    if not isinstance(axes, mlir.ShardingContext):
        return None
    meshes = [*(aval.sharding.mesh for aval in context.avals_in), jax.sharding.get_abstract_mesh()]
    if allow_flat:
        meshes.append(AbstractMesh((axes.num_devices,), ("devices",)))
    return next((mesh for mesh in meshes if not mesh.empty and mesh.size == axes.num_devices), None)


def enable_partitioning_callbacks(
    context: mlir.LoweringRuleContext, platform: str | None, mesh: AbstractMesh
) -> mlir.LoweringRuleContext | None:
    """Return a context that can lower `custom_partitioning`, or None if it is unsupported.

    libtpu has no such callbacks (jax-ml/jax#38196). Elsewhere JAX provides the mesh and its
    devices only if tracing used a mesh. The devices only index the shards, so any are valid.
    """
    module: Any = context.module_context
    devices = tuple(jax.devices("cpu" if platform == "cpu" else None)[: mesh.size])
    if platform not in ("cpu", "cuda") or len(devices) < mesh.size:
        return None
    axes = dataclasses.replace(module.axis_context, device_assignment=devices, abstract_mesh=mesh)
    return context.replace(module_context=module.replace(axis_context=axes))
