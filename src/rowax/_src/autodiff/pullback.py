"""Interprets a backward pass with the rules of `rules.py`, to get sparse gradients."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun
from jax.typing import DTypeLike
from jaxtyping import Array

from rowax._src import compat, jaxprs
from rowax._src.autodiff import moves, rules
from rowax._src.autodiff.findings import Cause
from rowax._src.autodiff.moves import Shape
from rowax._src.autodiff.rules import DenseOrigin, SparseForm, Value
from rowax._src.containers import SparseRows
from rowax._src.containers.host import INT32_MAX
from rowax._src.containers.sparse_rows import concatenate_entries
from rowax._src.kernels import SKIP, Entries, join_entries, split_entries, stack_ids

# These primitives inherit the cause of a dense result from an operand.
_PASS_THROUGH = {
    *("add", "add_any", "neg", "convert_element_type", "copy", "reshape", "squeeze", "transpose"),
    *moves.EXTRACTING,
    *moves.INSERTING,
}
# A row that is read in at most this many parts is stored in full, with zeros in the other parts.
_MAX_PARTS = 64


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowGradient:
    """The fields of a `SparseRows`. Unlike one, it is not coalesced when it leaves a trace."""

    entries: Entries
    shape: Shape = dataclasses.field(metadata={"static": True})
    dtype: DTypeLike = dataclasses.field(metadata={"static": True})
    row_axes: int = dataclasses.field(metadata={"static": True})


def has_rows(gradient: object) -> TypeGuard[RowGradient]:
    return isinstance(gradient, RowGradient)


def as_sparse_rows(gradients: Any) -> Any:
    """Replace each `RowGradient` in `gradients` with a `SparseRows`."""

    def convert_leaf(x: Any) -> Array | SparseRows:
        if not has_rows(x):
            return x
        return SparseRows.from_entries(x.entries, x.shape, x.dtype, row_axes=x.row_axes)

    return jax.tree.map(convert_leaf, gradients, is_leaf=has_rows)


def run_sparse_pullback(pullback: Callable[[Any], Any], cotangent: Any) -> Any:
    """Return `pullback(cotangent)`, with `SparseRows` for each leaf that only lookups read."""
    return as_sparse_rows(run_row_pullback(pullback, cotangent)[0])


def run_row_pullback(
    pullback: Callable[[Any], Any], cotangent: Any, is_table: Sequence[bool] = ()
) -> tuple[Any, list[Cause | None]]:
    """Return `pullback(cotangent)` with `RowGradient`s, and the cause of each dense leaf, if any.

    The leaves marked in `is_table` are sparse even if they are only sliced, or unused.
    """
    # JAX names a traced object by printing it, and a pullback prints its full program.
    traced, shapes = jax.make_jaxpr(lambda x: pullback(x), return_shape=True)(cotangent)
    leaves, structure = jax.tree.flatten(shapes)
    is_table, equations = is_table or [False] * len(leaves), jaxprs.iterate_equations(traced)
    if not any(is_table) and not any(x.primitive.name in rules.SOURCES for x in equations):
        return pullback(cotangent), [None] * len(leaves)

    body, residuals = compat.unwrap_jaxpr(traced)
    backward, inputs = jaxprs.convert_constvars(body), [*residuals, *jax.tree.leaves(cotangent)]
    # Equal programs may differ in their derivatives, and in the source lines that a cause names.
    eager = not any(is_table) and not any(isinstance(x, jax.core.Tracer) for x in inputs)
    reusable = eager and not jaxprs.has_large_constants(backward)
    cached = _get_cache_slot(jaxprs.compute_fingerprint(backward)) if reusable else []
    if not cached:
        cached[:] = _trace_sparse(backward, inputs, is_table)
    function, causes = cached
    if function is None:
        return pullback(cotangent), causes
    return jax.tree.unflatten(structure, function(*inputs)), causes


@functools.lru_cache(maxsize=64)
def _get_cache_slot(key: Hashable) -> list[Any]:
    """Return the list that caches the result of `_trace_sparse` across eager calls."""
    return []


def _trace_sparse(
    backward: Jaxpr, inputs: list[Array], is_table: Sequence[bool]
) -> tuple[Callable[..., Any] | None, list[Cause | None]]:
    """Return `backward` with sparse results (None if all are dense), and the dense causes."""
    causes: list[Cause | None] = []

    def compute_gradients(*inputs: Array) -> list[Array | RowGradient]:
        values = _evaluate(backward, list(map(Value, inputs)))
        results = [_make_gradient(*pair) for pair in zip(values, is_table, strict=True)]
        for value, result in zip(values, results, strict=True):
            origin = None if has_rows(result) else value.origin
            causes.append(origin and origin.as_cause(value.has_lookup))
        return results

    traced, results = jax.make_jaxpr(compute_gradients, return_shape=True)(*inputs)
    if not any(map(has_rows, results)):
        return None, causes
    pruned, structure = jaxprs.prune_jaxpr(traced), jax.tree.structure(results)
    return lambda *inputs: jax.tree.unflatten(structure, pruned(*inputs)), causes


def _make_gradient(value: Value, is_table: bool) -> Array | RowGradient:
    """Return a leaf's gradient, with the minimum number of row axes that its entries allow."""
    rows, shape, dtype = value.rows, value.shape, jax.typeof(value.dense).dtype
    if rows is None or not shape or not (rows.looked_up or is_table):
        return value.dense
    terms, axes, width = rows.terms, 1, math.prod(shape[1:])
    if any(x != width for x in rows.widths):
        size = math.prod(shape)
        # An entry that covers the full array comes from broadcasting it, as a bias is.
        if not moves.is_static((*shape, *rows.widths)) or (shape[0] > 1 and size in rows.widths):
            return value.dense
        common = math.gcd(*rows.widths)
        while common % width and axes < len(shape) - 1:
            axes, width = axes + 1, width // shape[axes]
        part = math.gcd(common, width)
        if part == 1 < width or width // part > _MAX_PARTS or size // part > INT32_MAX:
            return value.dense
        terms = tuple(_change_width(term, size, width) for term in terms)
    empty = Entries(jnp.zeros(0, jnp.int32), None, None, jnp.zeros((0, width), dtype))
    return RowGradient(concatenate_entries(terms or [empty]), shape, dtype, axes)


def _change_width(term: Entries, size: int, width: int) -> Entries:
    """Convert `term`, a sum over an array of `size` values, to rows of `width` values."""
    term_width = term.block.shape[1]
    part = math.gcd(term_width, width)
    term = split_entries(term, size // term_width, term_width // part)
    if part == width:
        return term
    parts, count = width // part, term.ids.shape[0]
    selected = jax.nn.one_hot(term.ids % parts, parts, dtype=bool)
    block = jnp.where(selected[..., None], term.values()[:, None], 0)
    return Entries(term.ids // parts, None, None, block.reshape(count, width))


def _evaluate(jaxpr: jaxprs.AnyJaxpr, inputs: Sequence[Value]) -> list[Value]:
    return jaxprs.interpret_jaxpr(jaxpr, inputs, Value.from_constant, _run_equation)


def _run_equation(equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    name = equation.primitive.name
    if name == "scan":
        return _run_scan(equation, operands)
    if name == "cond" and equation.params.get("branches_platforms") is None:
        return _run_cond(equation, operands)
    if (body := compat.get_call_body(equation)) is not None:
        return _evaluate(body, _apply_barrier(equation, operands))
    results = jaxprs.bind_equation(equation, [operand.dense for operand in operands])
    has_lookup = _has_lookup(equation, operands)
    forms = rules.compute_sparse_results(equation, operands)
    origins = [_find_origin(equation, operands, x)._replace(has_lookup=has_lookup) for x in forms]
    return [Value(*x, equation, operands) for x in zip(results, forms, origins, strict=True)]


def _has_lookup(equation: JaxprEqn, operands: list[Value]) -> bool:
    """Return whether the equation transposes a lookup, or keeps the rows of an operand that has."""
    name = equation.primitive.name
    if name in _PASS_THROUGH or name in rules.SOURCES:
        return name == "scatter-add" or any(operand.has_lookup for operand in operands)
    # A weight's gradient sums over the rows of the layer's output, whatever their shapes.
    contracted = equation.params["dimension_numbers"][0] if name == "dot_general" else None
    shapes = [getattr(variable.aval, "shape", None) for variable in equation.outvars]
    return any(
        operand.has_lookup and operand.shape in shapes and not (contracted and 0 in contracted[n])
        for n, operand in enumerate(operands)
    )


def _find_origin(equation: JaxprEqn, operands: list[Value], rows: SparseForm | None) -> DenseOrigin:
    """Return `equation` as the origin, unless it only propagates a dense or too narrow operand."""
    default = DenseOrigin(equation, any(operand.looked_up for operand in operands))
    if equation.primitive.name not in _PASS_THROUGH:
        return default
    floats = [x for x in operands if jnp.issubdtype(jax.typeof(x.dense).dtype, jnp.inexact)]
    if dense := [x.origin for x in floats if x.origin and x.rows is None]:
        return max(dense, key=lambda origin: origin.before_lookup)
    widths = [(x.rows.widths, x.origin) for x in floats if x.rows and x.origin and x.rows.terms]
    if rows is None or not widths or not all(moves.is_static(tuple(x)) for x, _ in widths):
        return default
    return min(widths, key=lambda pair: min(pair[0]))[1]


def _apply_barrier(equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    """Keep the barrier of `remat`, without which XLA would retain the forward pass's values."""
    if not (equation.params.get("differentiated") and equation.params.get("prevent_cse")):
        return operands
    indices = [n for n, operand in enumerate(operands) if operand.rows is None and operand.shape]
    guarded = lax.optimization_barrier([operands[n].dense for n in indices])
    replaced = dict(zip(indices, map(Value, guarded), strict=True))
    return [replaced.get(n, operand) for n, operand in enumerate(operands)]


def _make_dense(array: Array, origin: DenseOrigin, terms: list[Value]) -> Value:
    """Return the dense result of a loop or conditional to which `terms` contribute."""
    return Value(array, origin=origin._replace(has_lookup=any(term.has_lookup for term in terms)))


def _run_scan(equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    """Run a scan, with the rows that each iteration adds to a carry or output as more outputs."""
    constants, initial, stacked = compat.split_scan_operands(equation, operands)
    num_carried, tokens = len(initial), [object() for _ in initial]
    last_step: list[Value] = []

    def is_sparse(index: int, value: Value) -> bool:
        if value.rows is None or index < num_carried:
            return value.rows is not None and value.rows.carried == (tokens[index],)
        shape = equation.outvars[index].aval.shape
        is_valid = moves.is_static((*shape, *value.rows.widths)) and all(
            math.prod(shape) // width <= INT32_MAX for width in value.rows.widths
        )
        return is_valid and value.looked_up and not value.rows.carried

    def run_step(carry: list[Array], slices: list[Array]) -> Any:
        carried = [Value(x, SparseForm(carried=(t,))) for x, t in zip(carry, tokens, strict=True)]
        values = _evaluate(equation.params["jaxpr"], [*constants, *carried, *map(Value, slices)])
        terms = [x.rows.terms if x.rows and is_sparse(n, x) else None for n, x in enumerate(values)]
        last_step[:] = [value.drop_arrays() for value in values]
        dense = [value.dense for value in values]
        return dense[:num_carried], (dense[num_carried:], terms)

    options = compat.get_scan_options(equation)
    first, slices = ([value.dense for value in values] for values in (initial, stacked))
    with jax.disable_jit(False):
        carry, (outputs, all_terms) = lax.scan(run_step, first, slices, **options)

    results = []
    for index, dense in enumerate([*carry, *outputs]):
        end, terms = last_step[index], all_terms[index]
        start = initial[index] if index < num_carried else Value(None, SparseForm())
        if start.rows is None or terms is None:
            origin = start.origin if start.rows is None else end.origin
            results.append(_make_dense(dense, origin or DenseOrigin(equation), [start, end]))
            continue
        if index >= num_carried:  # Each step's output is one table of a stack.
            size = math.prod(dense.shape[1:])
            terms = [x._replace(ids=stack_ids(x.ids, size // x.block.shape[2])) for x in terms]
        steps = SparseForm(tuple(map(join_entries, terms)), looked_up=end.looked_up)
        results.append(Value(dense, start.rows + steps, end.origin))
    return results


def _run_cond(equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    """Run a conditional. Each branch returns its entries, and padding for those of the others."""
    index, *arguments = operands
    branches = [_trace_branch(body, arguments) for body in equation.params["branches"]]

    def run_padded(taken: _TracedBranch) -> Any:
        dense, terms = taken.run_jaxpr()
        return dense, [terms if x is taken else x.make_padding() for x in branches]

    dense, terms = lax.switch(index.dense, [functools.partial(run_padded, x) for x in branches])
    results = []
    for position, array in enumerate(dense):
        ends = [branch.results[position] for branch in branches]
        forms = [end.rows for end in ends if end.rows is not None and not end.rows.carried]
        if len(forms) < len(ends):
            origins = (end.origin for end in ends if end.rows is None)
            results.append(_make_dense(array, next(origins, None) or DenseOrigin(equation), ends))
            continue
        joined = tuple(term for branch_terms in terms for term in branch_terms[position])
        origin = next((end.origin for end in ends if end.looked_up), None)
        rows = SparseForm(joined, looked_up=any(x.looked_up for x in forms))
        results.append(Value(array, rows, origin))
    return results


class _TracedBranch(NamedTuple):
    """A branch of a conditional, traced once to get the shapes of its entries."""

    jaxpr: ClosedJaxpr
    shapes: Any
    results: list[Value]

    def run_jaxpr(self) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self.shapes), jaxpr_as_fun(self.jaxpr)())

    def make_padding(self) -> list[tuple[Entries, ...]]:
        zeros = jax.tree.map(jnp.zeros_like, self.shapes[1])
        return [tuple(x._replace(ids=x.ids + SKIP) for x in terms) for terms in zeros]


def _trace_branch(body: ClosedJaxpr, arguments: list[Value]) -> _TracedBranch:
    results: list[Value] = []

    def run_body() -> Any:
        values = _evaluate(body, arguments)
        results.extend(value.drop_arrays() for value in values)
        return [x.dense for x in values], [x.rows.terms if x.rows else () for x in values]

    return _TracedBranch(*jax.make_jaxpr(run_body, return_shape=True)(), results)
