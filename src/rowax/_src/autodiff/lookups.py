"""Rewrites the lookups of a traced gradient, so that they read parameters with the row kernels.

XLA's CPU gather does not prefetch, which dominates a sparse step, and a lookup in a slice or a
concatenation of tables may copy them. The rewrite follows differentiation, so it changes no rule.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jaxtyping import Array, Float

from rowax._src import compat, jaxprs, kernels
from rowax._src.autodiff import moves
from rowax._src.autodiff.moves import Gather, Ids, Move
from rowax._src.containers.ids import make_even_offsets
from rowax._src.kernels import SKIP, mask_rows

# Smaller reads gain less than a kernel call costs.
_MIN_VALUES = 1 << 13
# Each of these takes a table and ids as its first two operands.
_READERS = {x.primitive.name for x in (kernels.take, kernels.pool, kernels.pool_max, kernels.dots)}
_MOVES = {*moves.EXTRACTING, *moves.INSERTING, "transpose"}


@dataclasses.dataclass(frozen=True)
class _Node:
    """An array, which XLA removes if only the other attributes are used.

    Attributes:
        array: its value.
        is_table: whether it is a parameter, or contains unchanged rows of one.
        parts: if it is a view, its base arrays, each with its id mapping. Later ones take priority.
        fill: the value of a view's rows that are in no part.
        lookup: the matrix, ids and weights, if it is the weighted rows of a lookup.
    """

    array: Array
    is_table: bool = False
    parts: tuple[tuple["_Node", Move], ...] = ()
    fill: Float[Array, ""] | None = None
    lookup: tuple[Array, Ids, Array | None] | None = None

    def get_common_width(self, width: int) -> int | None:
        """Return the widest divisor of `width` that is contiguous in the base arrays, or None."""
        common = width
        for part, move in self.parts:
            moved = move.get_common_width(width)
            inner = moved and part.get_common_width(moved)
            if inner is None:
                return None
            common = math.gcd(common, inner)
        return None if common == 1 < width else common

    def get_operands(self, ids: Ids, width: int) -> tuple[Float[Array, "V width"], Ids]:
        """Return a matrix and ids from which kernels read `ids` without materializing a view."""
        if not self.parts:
            return self.array.reshape(self.array.size // width, width), ids
        common = self.get_common_width(width) or width
        if common == width and len(self.parts) == 1 and self.fill is None:
            ((part, move),) = self.parts
            return part.get_operands(move.apply(ids, width), width)

        sub_ids = kernels.split_ids(ids, self.array.size // width, width // common)
        fill = 0 if self.fill is None else jnp.where(sub_ids == SKIP, 0, self.fill)[:, None]
        rows = jnp.full((sub_ids.shape[0], common), fill, self.array.dtype)
        for part, move in self.parts:
            inner = move.apply(sub_ids, common)
            rows = mask_rows(inner != SKIP, kernels.take(*part.get_operands(inner, common)), rows)
        in_order = jnp.arange(ids.shape[0], dtype=jnp.int32)
        return rows.reshape(ids.shape[0], width), jnp.where(ids == SKIP, SKIP, in_order)


def rewrite_lookups(function: Callable[[Any], Any], variables: Any) -> Any:
    """Return `function(variables)`, with its lookups rewritten if it is traced under `jit`."""
    leaves = jax.tree.leaves(variables)
    if not leaves or not all(map(compat.is_staged, leaves)):
        return function(variables)
    results: list[Any] = []
    marker = object()

    def get_tracers(variables: Any) -> list[Any]:
        flat, structure = jax.tree.flatten(function(variables))
        results[:] = structure, *(marker if isinstance(x, jax.core.Tracer) else x for x in flat)
        return [leaf for leaf in flat if isinstance(leaf, jax.core.Tracer)]

    jaxpr = jax.make_jaxpr(get_tracers)(variables)
    inputs = [_Node(x, is_table=_is_supported(x)) for x in leaves]
    computed = (value.array for value in _evaluate(jaxpr, inputs))
    structure, *flat = results
    return structure.unflatten([next(computed) if x is marker else x for x in flat])


def _is_supported(array: Array) -> bool:
    """Return whether `array` is on no mesh, and has a dtype and shape that the kernels support."""
    valid = array.dtype.name in ("float16", "bfloat16", "float32", "float64")
    return valid and jax.typeof(array).sharding.mesh.empty and moves.is_static(array.shape)


def _evaluate(jaxpr: jaxprs.AnyJaxpr, inputs: Sequence[_Node]) -> list[_Node]:
    return jaxprs.interpret_jaxpr(jaxpr, inputs, _Node, _run_equation)


def _run_equation(equation: JaxprEqn, operands: list[_Node]) -> list[_Node]:
    name, arrays = equation.primitive.name, [operand.array for operand in operands]
    if not any(operand.is_table or operand.lookup for operand in operands):
        return list(map(_Node, jaxprs.bind_equation(equation, arrays)))
    if name in ("jit", "scan") and _should_inline(equation, operands):
        body = equation.params["jaxpr"]
        return _evaluate(body, operands) if name == "jit" else _rewrite_scan(equation, operands)
    if name in _READERS and operands[0].parts:
        _, ids, *_ = equation.params["call"].unflatten(arrays)
        if ids is not None and operands[0].get_common_width(arrays[0].shape[1]):
            arrays[:2] = operands[0].get_operands(ids, arrays[0].shape[1])
    results = jaxprs.bind_equation(equation, arrays)
    if name == "optimization_barrier":  # `jax.checkpoint` emits one before a recomputed lookup.
        pairs = zip(results, operands, strict=True)
        return [_Node(result, x.is_table and not x.parts) for result, x in pairs]
    if name in _MOVES:
        return _make_views(equation, results, operands)
    value = _RULES[name](equation, results[0], *operands) if name in _RULES else None
    return [value] if value else list(map(_Node, results))


def _should_inline(equation: JaxprEqn, operands: list[_Node]) -> bool:
    """Return whether to interpret the body. Otherwise it is traced and lowered only once."""
    equations = jaxprs.iterate_equations(equation.params["jaxpr"])
    names = {x.primitive.name for x in equations if any(map(jaxprs.is_floating, x.outvars))}
    has_views = names & _MOVES or any(operand.parts for operand in operands)
    if equation.primitive.name == "scan":
        stacked = compat.split_scan_operands(equation, operands)[2]
        return bool((has_views or any(x.is_table for x in stacked)) and names & _READERS)
    only_moves = names <= {*_MOVES, *jaxprs.RESHAPES, "convert_element_type", "jit"}
    return bool(only_moves or "gather" in names or (has_views and names & _READERS))


def _rewrite_scan(equation: JaxprEqn, operands: list[_Node]) -> list[_Node]:
    """Rewrite a scan over a stack of tables to pass each iteration a view instead of a copy."""
    constants, initial, stacked = compat.split_scan_operands(equation, operands)

    def get_table(index: Array, stack: _Node) -> _Node:
        select = functools.partial(lax.dynamic_index_in_dim, keepdims=False)
        return _evaluate(jax.make_jaxpr(select)(stack.array, index), [stack, _Node(index)])[0]

    def run_step(carry: list[Array], step: tuple[Array, list[Array | None]]) -> Any:
        index, slices = step
        pairs = zip(stacked, slices, strict=True)
        inner = [get_table(index, stack) if x is None else _Node(x) for stack, x in pairs]
        values = _evaluate(equation.params["jaxpr"], [*constants, *map(_Node, carry), *inner])
        results = [value.array for value in values]
        return results[: len(carry)], results[len(carry) :]

    options = compat.get_scan_options(equation)
    steps = jnp.arange(options["length"]), [None if x.is_table else x.array for x in stacked]
    carry, outputs = lax.scan(run_step, [x.array for x in initial], steps, **options)
    return list(map(_Node, [*carry, *outputs]))


def _make_views(equation: JaxprEqn, results: list[Array], operands: list[_Node]) -> list[_Node]:
    name, first = equation.primitive.name, operands[0]

    def make_view(array: Array, parts: list[tuple[_Node, Move | None]]) -> _Node:
        valid = tuple((part, move) for part, move in parts if move is not None)
        has_table = any(part.is_table for part, _ in valid)
        if len(valid) < len(parts) or not has_table or not _is_supported(array):
            return _Node(array)
        return _Node(array, True, valid, operands[1].array if name == "pad" else None)

    if name == "transpose":
        order = equation.params["permutation"]
        inverse = sorted(range(len(order)), key=order.__getitem__)
        move = moves.make_transpose_move(results[0].shape, inverse)
        return [make_view(results[0], [(first, move)])]
    regions = moves.get_regions(equation, [operand.array for operand in operands])
    if name in moves.EXTRACTING:
        mappings = [region.as_move(to_outer=True) for region in regions.values()]
        return [make_view(x, [(first, move)]) for x, move in zip(results, mappings, strict=True)]
    if name == "dynamic_update_slice":
        return [_Node(results[0])]
    parts = [(operands[n], region.as_move(to_outer=False)) for n, region in regions.items()]
    return [make_view(results[0], [(part, move) for part, move in parts if part.array.size != 0])]


def _rewrite_reshape(equation: JaxprEqn, result: Array, table: _Node, *_: _Node) -> _Node | None:
    in_order = equation.primitive.name != "reshape" or equation.params["dimensions"] is None
    if not (table.is_table and in_order and result.size == table.array.size):
        return None
    return dataclasses.replace(table, array=result, lookup=None)


def _run_on_cpu(run_kernel: Callable[[], Array], result: Array) -> Array:
    return lax.platform_dependent(
        cpu=lambda: run_kernel().reshape(result.shape).astype(result.dtype), default=lambda: result
    )


def _rewrite_gather(
    equation: JaxprEqn, result: Array, table: _Node, indices: _Node
) -> _Node | None:
    fills = equation.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    if not table.is_table or (fills and not math.isnan(equation.params["fill_value"])):
        return None
    gather = Gather.from_equation(equation, indices.array)
    if gather is None or not gather.rows_are_last or not _is_supported(result):
        return None
    width, last_axis = gather.width, table.array.shape[-1]
    if (table.array.ndim > 1 and width < last_axis) or not table.get_common_width(width):
        return None
    # Tables gathered from a stack are a view, in which rows may be looked up next.
    move = gather.as_move() if table.array.ndim > 2 and width > last_axis else None
    view = _Node(result) if move is None else _Node(result, True, ((table, move),))
    if not table.parts and (result.size < _MIN_VALUES or result.dtype == jnp.float16):
        return view
    ids = gather.compute_ids()
    matrix, rows = table.get_operands(ids.ravel(), width)
    take = functools.partial(kernels.take, matrix, rows)
    array = take().reshape(result.shape) if table.parts else _run_on_cpu(take, result)
    return dataclasses.replace(view, array=array, lookup=(matrix, rows.reshape(ids.shape), None))


def _rewrite_mul(equation: JaxprEqn, result: Array, *operands: _Node) -> _Node | None:
    """Fuse a multiplication by a mask or weight per id into the lookup."""
    for rows, factor in (operands, operands[::-1]):
        if rows.lookup and rows.array.shape == result.shape and rows.array.dtype == result.dtype:
            matrix, ids, weights = rows.lookup
            per_id = (*ids.shape, *[1] * (result.ndim - ids.ndim))
            if weights is None and jnp.shape(factor.array) == per_id:
                return _Node(result, lookup=(matrix, ids, jnp.ravel(factor.array)))
    return None


def _rewrite_sum(equation: JaxprEqn, result: Array, rows: _Node) -> _Node | None:
    """Rewrite a sum of looked-up rows over the ids' last axis to the pooling kernel."""
    if rows.lookup is None:
        return None
    matrix, ids, weights = rows.lookup
    if tuple(equation.params["axes"]) != (ids.ndim - 1,):
        return None
    offsets = make_even_offsets(math.prod(ids.shape[:-1]), ids.shape[-1])
    scale = None if weights is None else weights.astype(kernels.get_sum_dtype(result.dtype))
    return _Node(_run_on_cpu(lambda: kernels.pool(matrix, ids.ravel(), offsets, scale)[0], result))


_RULES: dict[str, Callable[..., _Node | None]] = {
    **dict.fromkeys(jaxprs.RESHAPES, _rewrite_reshape),
    "gather": _rewrite_gather,
    "mul": _rewrite_mul,
    "reduce_sum": _rewrite_sum,
}
