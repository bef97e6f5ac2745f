"""Rewrites of a saved StableHLO module: removing its shardings, and replacing its saved kernels."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir

from rowax._src.kernels import saving
from rowax._src.kernels.kernel import restore_call

_DTYPES = [np.dtype(x) for x in vars(jnp).values() if isinstance(x, type(jnp.float32))]
_MARKER_ATTRIBUTE = "rowax.kernel_result_count"
_SHARDING_ATTRIBUTES = ("mhlo.sharding", "sdy.sharding")
# These return their operands. Shardy's operations are custom calls in a portable artifact.
_SHARDING_PREFIXES = ("Sharding", "xla.sdy.", "sdy.sharding_constraint", "sdy.reshard")
_SHARD_MAP_NAMES = ("xla.sdy.GlobalToLocalShape", "sdy.manual_computation")


def remove_shardings(module: ir.Module) -> None:
    """Make `module` a program for one device. Only `shard_map` lets a sharding affect a result."""
    attributes: Any = module.operation.attributes
    name = "mhlo.num_partitions"
    device_count = attributes[name].value if name in attributes else 1
    for operation in list(_walk_operations(module.operation)):
        attributes = operation.attributes
        is_custom_call = isinstance(operation, stablehlo.CustomCallOp)
        name = attributes["call_target_name"].value if is_custom_call else operation.operation.name
        if name in _SHARD_MAP_NAMES and device_count > 1:
            raise ValueError(
                f"a saved program runs on one device, but this function calls shard_map over "
                f"{device_count} devices. Export it without shard_map, or on a 1-device mesh."
            )
        for attribute in _SHARDING_ATTRIBUTES:
            if attribute in attributes:
                del attributes[attribute]
        if name.startswith(_SHARDING_PREFIXES):
            _replace_operation(operation, list(operation.operands)[: len(operation.results)])


def mark_kernel_calls(module: ir.Module) -> None:
    """Pass the arguments and results of each saved kernel through a marker operation.

    Shape refinement inlines all calls, and fails for some sizes if one is kept. The marker is an
    `optimization_barrier`, which it refines and keeps. `resolve_kernel_markers` removes it.
    """
    for call in list(_walk_operations(module.operation)):
        callee = call.callee.value if isinstance(call, func.CallOp) else ""
        if not callee.startswith(saving.FUNCTION_NAME):
            continue
        # The platform index and the symbolic sizes are scalars that precede the description.
        operands = list(call.operands)
        start = next(index for index, operand in enumerate(operands) if operand.type.rank)
        with ir.InsertionPoint(call):
            results = list(func.CallOp(list(call.results.types), call.callee, operands).results)
            marker = stablehlo.OptimizationBarrierOp([*operands[start:], *results])
        result_count = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), len(results))
        marker.attributes[_MARKER_ATTRIBUTE] = result_count
        _replace_operation(call, list(marker.results)[len(operands) - start :])


def resolve_kernel_markers(
    context: mlir.LoweringRuleContext, parent: ir.OpView, relower_kernels: bool
) -> None:
    """Replace each marker in `parent` by its kernel, lowered now, or by its saved reference.

    Operations are visited last to first, and unused ones are erased. So the reference of a
    replaced kernel is erased before the markers inside it are reached.
    """
    for operation in reversed(_get_children(parent)):
        results = list(operation.results)
        if results and not any(next(iter(result.uses), None) for result in results):
            operation.erase()
        elif _MARKER_ATTRIBUTE in operation.attributes:
            _resolve_marker(context, operation, relower_kernels)
        else:
            resolve_kernel_markers(context, operation, relower_kernels)


def get_aval(tensor: ir.RankedTensorType) -> jax.core.ShapedArray:
    dtypes = (dtype for dtype in _DTYPES if mlir.dtype_to_ir_type(dtype) == tensor.element_type)
    return jax.core.ShapedArray(tuple(tensor.shape), next(dtypes))


def _resolve_marker(context: mlir.LoweringRuleContext, marker: Any, relower_kernel: bool) -> None:
    values = list(marker.operands)
    argument_count = len(values) - marker.attributes[_MARKER_ATTRIBUTE].value
    (description, sizes, *operands), results = values[:argument_count], values[argument_count:]
    constant = ir.DenseElementsAttr(cast(ir.OpView, description.owner).attributes["value"])
    if relower_kernel and (kernel := restore_call(np.array(constant).tobytes(), sizes.type.shape)):
        kernel_context = context.replace(
            avals_in=[get_aval(operand.type) for operand in operands],
            avals_out=[get_aval(result.type) for result in results],
            const_lowering={},
        )
        with ir.InsertionPoint(marker):
            results = mlir.lower_fun(kernel, multiple_results=True)(kernel_context, *operands)
    _replace_operation(marker, [*values[:argument_count], *results])


def _replace_operation(operation: Any, values: Sequence[ir.Value]) -> None:
    for result, value in zip(operation.results, values, strict=True):
        result.replace_all_uses_with(value)
    operation.erase()


def _get_children(parent: Any) -> list[Any]:
    return [operation for region in parent.regions for block in region for operation in block]


def _walk_operations(parent: Any) -> Iterator[Any]:
    for operation in _get_children(parent):
        yield from _walk_operations(operation)
        yield operation
