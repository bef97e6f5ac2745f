"""Stock Optax transformations on the touched rows of tables.

`tx.update` is traced once as if the gradients were dense. Its jaxpr is then evaluated with a
`SymbolicRow` in place of each table's gradient, weights and state. Equations that no `SymbolicRow`
enters, such as step counts and the updates of other leaves, run as usual. The rest are recorded,
and become the formula that the update kernel applies to each listed row.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.extend.core import JaxprEqn
from jaxtyping import Array, ArrayLike

from rowax._src import compat, jaxprs
from rowax._src.containers import SparseRows, is_sparse, selection
from rowax._src.containers.selection import Path, Selector, format_path, get_leaf_paths
from rowax._src.kernels import get_sum_dtype
from rowax._src.kernels.formula import Scalars, Tables
from rowax._src.optim.rounding import add_rounding_keys
from rowax._src.optim.skipping import CONDITION, Condition, write_rows

_ACCUMULATE_HINT = (
    "cannot delay updates, since a later step touches other rows. Use "
    "rowax.optim.accumulate(lazy(tx, tables=...), steps)."
)
# Transformations that belong outside `lazy`, by the type of their state.
_UNSUPPORTED_STATES = {
    optax.MultiStepsState: _ACCUMULATE_HINT,
    optax.ApplyEvery: _ACCUMULATE_HINT,
    optax.ApplyIfFiniteState: (
        "cannot skip a step, since that depends on all rows. Use "
        "rowax.optim.apply_if_finite(lazy(tx, tables=...), max_consecutive_errors)."
    ),
    optax.ZeroNansState: (
        "cannot wrap zero_nans, whose state depends on all rows. Put it first: "
        "optax.chain(optax.zero_nans(), lazy(tx, tables=...))."
    ),
}
_IDENTITIES = {"copy", "stop_gradient", "real", "conj", "sharding_constraint", "reshard", "pvary"}
_REDUCTIONS: dict[str, Any] = {"reduce_sum": jnp.sum, "reduce_max": jnp.max, "reduce_min": jnp.min}


def lazy(
    tx: optax.GradientTransformation, *, tables: Selector
) -> optax.GradientTransformationExtraArgs:
    """Apply `tx` only to the touched rows of `tables`. Other leaves get its dense update.

    A row that a gradient does not list keeps its weights and its state: its moments do not decay,
    and it gets no weight decay. Step counts and schedules are shared by all rows. A table's state
    is at least float32, and a bfloat16 or float16 table is rounded stochastically.

    Args:
        tx: a transformation that treats rows independently. `init` rejects one that couples rows
            (LAMB, LARS, SM3, norm clipping) or delays updates (`MultiSteps`).
        tables: a path pattern (`"embedding"`), a list of patterns, or a mask (`True` for a bare
            array). A named table whose gradient arrives dense raises.

    Example:
        >>> tx = rx.optim.lazy(optax.sgd(0.5, momentum=0.9), tables=True)
        >>> table = jnp.ones(3)
        >>> updates, state = tx.update(rx.SparseRows([1], [1.0], 3), tx.init(table), table)
        >>> optax.apply_updates(table, updates).tolist()
        [1.0, 0.5, 1.0]
    """
    if tables is None:
        raise TypeError("tables must name the tables, as 'embedding', or be True for a bare array.")
    if isinstance(tx, optax.MultiSteps):
        tx = tx.gradient_transformation()
    inner = restrict_to_rows(tx)

    def init(params: Any) -> Any:
        if not jax.tree.leaves(params):  # As from `optax.tree_map_params`.
            return inner.init(params)
        state = inner.init(_map_tables(params, tables, lambda x: x.astype(get_sum_dtype(x.dtype))))
        for node in jax.tree.leaves(state, is_leaf=lambda node: type(node) in _UNSUPPORTED_STATES):
            if type(node) in _UNSUPPORTED_STATES:
                raise ValueError(f"lazy {_UNSUPPORTED_STATES[type(node)]}")

        def probe_update(state: Any, params: Any) -> Any:
            return inner.update(_map_tables(params, tables, _make_probe_gradient), state, params)

        # An update that needs extra arguments is checked only when it is called.
        with contextlib.suppress(TypeError):
            jax.eval_shape(probe_update, state, params)
        return state

    def update(gradients: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        leaves, structure = jax.tree.flatten(gradients, is_sparse)
        selected = selection.select_leaves(gradients, tables, "tables")
        for path, leaf, is_table in zip(get_leaf_paths(gradients), leaves, selected, strict=True):
            if is_table and not is_sparse(leaf):
                raise ValueError(
                    f"tables= names {format_path(path)}, but its gradient is dense, so the touched "
                    "rows are unknown. Take the gradient with rowax.grad, whose sparse= shows what "
                    "makes one dense. If it was sparse, a transformation around this one made it "
                    "dense: replace optax.MultiSteps with rowax.optim.accumulate, and give "
                    "regularize the same tables= (and accumulate stacks=, for a stack of tables). "
                    "Or leave this leaf out of tables=."
                )
        pairs = zip(leaves, selected, strict=True)
        leaves = [x.to_dense() if is_sparse(x) and not is_table else x for x, is_table in pairs]
        return inner.update(jax.tree.unflatten(structure, leaves), state, params, **extra)

    return optax.GradientTransformationExtraArgs(init, update)


def _map_tables(params: Any, tables: Selector, transform: Callable[[Array], Any]) -> Any:
    leaves, structure = jax.tree.flatten(params)
    selected = selection.select_leaves(params, tables, "tables")
    for path, leaf, is_table in zip(get_leaf_paths(params), leaves, selected, strict=True):
        if is_table and not jnp.ndim(leaf):
            raise ValueError(f"tables= names {format_path(path)}, a scalar. Narrow the pattern.")
    changed = [transform(x) if flag else x for x, flag in zip(leaves, selected, strict=True)]
    return jax.tree.unflatten(structure, changed)


def _make_probe_gradient(table: Array) -> SparseRows:
    return SparseRows(jnp.zeros(1, int), jnp.zeros((1, *table.shape[1:]), table.dtype), len(table))


def restrict_to_rows(
    tx: optax.GradientTransformation, hashes_weights: bool = True
) -> optax.GradientTransformationExtraArgs:
    """Restrict the update of `tx` to the listed rows of each sparse gradient."""
    inner = optax.with_extra_args_support(tx)

    def update(gradients: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        gradients = add_rounding_keys(gradients, state, params, hashes_weights)
        return _update_on_rows(inner, gradients, state, params, **extra)

    return optax.GradientTransformationExtraArgs(tx.init, update)


def _update_on_rows(
    tx: optax.GradientTransformationExtraArgs, gradients: Any, state: Any, params: Any, **extra: Any
) -> tuple[Any, Any]:
    """Call `tx.update` on only the listed rows of each leaf that has a sparse gradient."""
    condition = extra.pop(CONDITION, None)
    by_path = selection.get_leaves_by_path(gradients)
    if not any(map(is_sparse, by_path.values())):
        return tx.update(gradients, state, params, **extra)

    leaves, structure = jax.tree.flatten((gradients, state, params), is_sparse)
    paths = [path for tree in (gradients, state, params) for path in get_leaf_paths(tree)]
    table_paths = [_find_table(path, x, by_path) for path, x in zip(paths, leaves, strict=True)]
    pairs = zip(leaves, table_paths, strict=True)
    inputs = [leaf if path is None else SymbolicRow(format_path(path)) for leaf, path in pairs]

    def update_dense(*leaves: Any) -> Any:
        return tx.update(*jax.tree.unflatten(structure, leaves), **extra)

    def make_abstract(leaf: Any, table_path: Path | None) -> Any:
        if table_path is None:
            return leaf
        rows = by_path[table_path]
        shape = (*rows.shape_by_rows[: rows.row_axes], *leaf.shape[rows.row_axes :])
        return jax.ShapeDtypeStruct(shape, get_sum_dtype(leaf.dtype))

    abstract_leaves = map(make_abstract, leaves, table_paths)
    jaxpr, shapes = jax.make_jaxpr(update_dense, return_shape=True)(*abstract_leaves)
    results = jaxprs.interpret_jaxpr(jaxpr, inputs, lambda x: x, _interpret_equation)
    # The results are the updates and the state, in the order of the first operands.
    if len(results) != len(leaves) - len(jax.tree.leaves(params)):
        raise RowsCoupledError("its tables", "it changes the structure of its state")

    arrays = {x: leaf for x, leaf in zip(inputs, leaves, strict=True) if isinstance(x, SymbolicRow)}
    weights = dict(zip(table_paths[len(results) :], leaves[len(results) :], strict=True))
    for path, gradient in by_path.items():
        if is_sparse(gradient):
            indices = [n for n in range(len(results)) if table_paths[n] == path]
            formulas = {inputs[n]: _as_symbolic_row(format_path(path), results[n]) for n in indices}
            new = _apply_formulas(formulas, arrays, condition, weights.get(path))
            for position, result in zip(indices, new, strict=True):
                results[position] = result
    for result in results:
        if isinstance(result, SymbolicRow):
            raise RowsCoupledError(result.table, "its rows reach the state of another leaf")
    return jax.tree.unflatten(jax.tree.structure(shapes), map(_as_array, results))


def _find_table(path: Path, leaf: Any, gradients: dict[Path, Any]) -> Path | None:
    """Return the table whose rows `leaf` matches. A state's path ends in its parameter's path."""
    for start in range(len(path) + 1):
        gradient = gradients.get(path[start:])
        if gradient is not None:
            shape, axes = getattr(leaf, "shape", ()), getattr(gradient, "row_axes", 0)
            per_row = is_sparse(gradient) and shape[:axes] == gradient.shape[:axes]
            return path[start:] if per_row and jnp.issubdtype(leaf.dtype, jnp.floating) else None
    return None


def _apply_formulas(
    formulas: dict[SymbolicRow, SymbolicRow],
    arrays: dict[SymbolicRow, Any],
    condition: Condition | None,
    weights: Array | None,
) -> list[Any]:
    """Return the new value of each input in `formulas`. The first input is the gradient."""
    gradient_row, *state_rows = formulas
    gradient: SparseRows = arrays[gradient_row]
    changed = [row for row in state_rows if formulas[row] is not row]
    outputs = [formulas[row] for row in (gradient_row, *changed)]
    needed, passes_through = _find_inputs(outputs), outputs[0] is gradient_row
    scalars = {row: row.scalar for row in needed if row.scalar is not None}
    read = [x for x in needed if x.scalar is None and x is not gradient_row and x not in changed]

    def apply_rule(constants: Scalars, summed: Array, read_rows: Tables, rows: Tables) -> Any:
        gradient_values = summed.astype(get_sum_dtype(gradient.dtype))
        inputs = [*scalars, gradient_row, *read, *changed]
        bindings = zip(inputs, [*constants, gradient_values, *read_rows, *rows], strict=True)
        pairs = zip(_compute_rows(outputs, dict(bindings)), (summed, *rows), strict=True)
        update, *new_rows = (jnp.broadcast_to(x, old.shape).astype(old.dtype) for x, old in pairs)
        return None if passes_through else update, tuple(new_rows)

    updates, tables = write_rows(
        gradient,
        apply_rule,
        condition,
        constants=tuple(scalars.values()),
        read=tuple(arrays[row] for row in read),
        state=tuple(arrays[row] for row in changed),
        weights=weights,
    )
    written = dict(zip(changed, tables, strict=True))
    return [updates, *(written.get(row, arrays[row]) for row in state_rows)]


class RowsCoupledError(ValueError):
    """The update of one row depends on another."""

    def __init__(self, table: str, reason: str) -> None:
        super().__init__(
            f"This transformation cannot run on the touched rows of {table} only: {reason}. "
            "Clip outside, with optax.chain(rowax.optim.clip_by_global_norm(...), lazy(...)); "
            "give the table another optimizer with optax.partition; or use jax.grad and the "
            "transformation as it is."
        )


@dataclasses.dataclass(frozen=True, eq=False)
class SymbolicRow:
    """A symbolic row of a `[V, ...]` value: an input, a scalar, or a function of other rows."""

    table: str
    compute: Callable[..., Array] | None = None
    operands: Sequence[SymbolicRow] = ()
    scalar: Array | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class ConstantArray:
    """An array whose elements all equal `scalar`, so that it is the same in every row."""

    scalar: ArrayLike
    array: Callable[[], Array]


Value = SymbolicRow | ConstantArray | ArrayLike


def _widen_dtype(dtype: np.dtype) -> np.dtype:
    return get_sum_dtype(dtype) if jnp.issubdtype(dtype, jnp.floating) else dtype


def _as_array(value: Value) -> Any:
    return value.array() if isinstance(value, ConstantArray) else value


def _as_scalar(value: Value) -> Any:
    if isinstance(value, ConstantArray):
        return value.scalar
    return value if jax.typeof(value).shape == () else None


def _interpret_equation(equation: JaxprEqn, operands: list[Value]) -> Sequence[Value]:
    rows = [operand for operand in operands if isinstance(operand, SymbolicRow)]
    body = compat.get_call_body(equation) or (equation.params.get("call_jaxpr") if rows else None)
    if body is not None:
        return jaxprs.interpret_jaxpr(body, operands, lambda x: x, _interpret_equation)
    if rows:
        return [_record_equation(equation, operands, rows)]

    def compute_arrays() -> list[Any]:
        return jaxprs.bind_equation(equation, list(map(_as_array, operands)))

    scalar = _compute_fill_value(equation, list(map(_as_scalar, operands)))
    if scalar is None:
        return compute_arrays()
    return [ConstantArray(scalar, lambda: compute_arrays()[0])]


def _compute_fill_value(equation: JaxprEqn, scalars: list[ArrayLike | None]) -> ArrayLike | None:
    """Return the scalar that fills the result of `equation`, if `scalars` fill its operands."""
    name = equation.primitive.name
    result: Any = equation.outvars[0].aval if equation.outvars else None
    if any(scalar is None for scalar in scalars):
        return None
    if name in jaxprs.RESHAPES | _IDENTITIES:
        return scalars[0]
    if name == "convert_element_type" and result.shape:
        return jnp.asarray(scalars[0]).astype(result.dtype)
    is_array = name in jaxprs.ELEMENTWISE and result.shape
    return jaxprs.bind_equation(equation, scalars)[0] if is_array else None


def _record_equation(
    equation: JaxprEqn, operands: list[Value], rows: list[SymbolicRow]
) -> SymbolicRow:
    """Return the symbolic result of an `equation` that reads `rows`. Raise if it couples rows."""
    name, table = equation.primitive.name, rows[0].table
    if any(row.table != table for row in rows):
        raise RowsCoupledError(table, f"`{name}` mixes it with another table")
    avals: list[Any] = [variable.aval for variable in equation.invars]
    results: list[Any] = [variable.aval for variable in equation.outvars]
    if len(results) != 1 or not results[0].shape:
        raise RowsCoupledError(table, f"`{name}` combines its rows, as a norm does")
    (result,) = results
    width = math.prod(result.shape[1:])
    shapes = [avals[n].shape for n, x in enumerate(operands) if isinstance(x, SymbolicRow)]
    aligned = all(shape[0] == result.shape[0] for shape in shapes)
    broadcasts = aligned and all(math.prod(shape[1:]) in (1, width) for shape in shapes)

    if name in _IDENTITIES:
        return rows[0]
    if name == "convert_element_type":
        dtype = _widen_dtype(result.dtype)
        return SymbolicRow(table, lambda row: lax.convert_element_type(row, dtype), rows)
    if name in _REDUCTIONS and 0 not in equation.params["axes"] and width == 1:
        return SymbolicRow(table, functools.partial(_REDUCTIONS[name], keepdims=True), rows)
    first_axis = equation.params.get("broadcast_dimensions", (0,))[0]
    if name in jaxprs.RESHAPES and broadcasts and first_axis == 0:
        return SymbolicRow(table, lambda row: jnp.broadcast_to(row, (width,)), rows)
    if name not in jaxprs.ELEMENTWISE or not broadcasts:
        raise RowsCoupledError(table, f"`{name}` does not treat rows independently")

    def compute_row(*values: Array) -> Array:
        return jaxprs.bind_equation(equation, [jnp.broadcast_to(x, (width,)) for x in values])[0]

    return SymbolicRow(table, compute_row, [_as_symbolic_row(table, x) for x in operands])


def _as_symbolic_row(table: str, value: Value) -> SymbolicRow:
    """Convert `value`, which must be symbolic or constant across rows, to a `SymbolicRow`."""
    if isinstance(value, SymbolicRow):
        return value
    scalar = _as_scalar(value)
    if scalar is None:
        raise RowsCoupledError(table, "it uses a full array, such as noise or a factored moment")
    # A host scalar stays on the host, so that the kernel can specialize on its value.
    convert: Any = jnp.asarray if isinstance(scalar, jax.Array) else np.asarray
    return SymbolicRow(table, scalar=convert(scalar, _widen_dtype(jax.typeof(scalar).dtype)))


def _find_inputs(results: Sequence[SymbolicRow]) -> list[SymbolicRow]:
    visited: dict[SymbolicRow, None] = {}

    def visit_row(row: SymbolicRow) -> None:
        if row not in visited:
            visited[row] = None
            for operand in row.operands:
                visit_row(operand)

    for result in results:
        visit_row(result)
    return [row for row in visited if row.compute is None]


def _compute_rows(results: Sequence[SymbolicRow], values: dict[SymbolicRow, Array]) -> list[Array]:
    """Evaluate `results` from the input vectors in `values`, which caches intermediates."""

    def evaluate_row(row: SymbolicRow) -> Array:
        if row not in values:
            assert row.compute is not None
            values[row] = row.compute(*map(evaluate_row, row.operands))
        return values[row]

    return [evaluate_row(result) for result in results]
