"""Rules that compute the sparse form of an equation's results from those of its operands.

The transposes of lookups and slices create sparse forms, and linear equations propagate them. A
rule returns None if it cannot prove sparsity, and the result is then dense.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from rowax._src import jaxprs, kernels
from rowax._src.autodiff import moves
from rowax._src.autodiff.findings import Cause
from rowax._src.autodiff.moves import Gather, Ids, Move, Shape
from rowax._src.kernels import SKIP, Entries, as_matrix, get_sum_dtype, replicate_tree

_sparse_form_p = Primitive("rowax_sparse_if_named")
_sparse_form_p.def_impl(lambda dense, *_: dense)
_sparse_form_p.def_abstract_eval(lambda dense, *_: dense)
mlir.register_lowering(_sparse_form_p, lambda _, dense, *__: [dense])
ad.primitive_jvps[_sparse_form_p] = lambda primals, tangents: (primals[0], tangents[0])
batching.primitive_batchers[_sparse_form_p] = lambda operands, axes: (operands[0], axes[0])


def attach_sparse_form(
    dense: Float[Array, "V ..."], ids: Ids, rows: Float[Array, "N ..."]
) -> Float[Array, "V ..."]:
    """Return `dense`, annotated by a backward rule with its sparse form: `rows` at `ids`.

    A parameter with this gradient gets `SparseRows` if `sparse=` names it, and else `dense`.
    """
    return _sparse_form_p.bind(dense, ids, rows)


@dataclasses.dataclass(frozen=True)
class SparseForm:
    """An array as a sum of entries. With no entries, it is zero.

    Each term's ids count rows of the array reshaped to that term's width, as in `moves.py`.

    Attributes:
        terms: the entries.
        carried: a token for each scan carry that is part of the sum, with a coefficient of 1.
        looked_up: whether a term comes from ids. Slices do not count: dense weights have them too.
    """

    terms: tuple[Entries, ...] = ()
    carried: tuple[object, ...] = ()
    looked_up: bool = False

    def __add__(self, other: SparseForm) -> SparseForm:
        looked_up = self.looked_up or other.looked_up
        return SparseForm(self.terms + other.terms, self.carried + other.carried, looked_up)

    @property
    def is_zero(self) -> bool:
        return not self.terms and not self.carried

    @property
    def widths(self) -> list[int]:
        return [term.block.shape[1] for term in self.terms]

    def apply_move(self, move: Move | None) -> SparseForm | None:
        """Return the rows with ids mapped by `move`, split where they are not contiguous."""
        if self.is_zero:
            return self
        is_static = moves.is_static(tuple(self.widths))
        if move is None or not is_static or not all(map(move.get_common_width, self.widths)):
            return None

        def move_term(term: Entries) -> Entries:
            width = term.block.shape[1]
            common = math.gcd(width, move.width)
            term = kernels.split_entries(term, move.num_rows * move.width // width, width // common)
            return term._replace(ids=move.apply(term.ids, common))

        return self.map(move_term)

    def map(self, function: Callable[[Entries], Entries]) -> SparseForm | None:
        """Apply `function` to each term. Return None with a carry, whose terms are unavailable."""
        if self.carried:
            return None
        return SparseForm(tuple(map(function, self.terms)), (), self.looked_up)


class DenseOrigin(NamedTuple):
    """The equation that made an array dense, and whether an operand had looked-up rows.

    `has_lookup` is whether the array also contains the gradient of a lookup in its rows.
    """

    equation: JaxprEqn
    before_lookup: bool = False
    has_lookup: bool = False

    def as_cause(self, looked_up: bool) -> Cause:
        line = jaxprs.get_source_line(self.equation)
        return Cause(self.equation.primitive.name, line, self.before_lookup, looked_up)


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """An array of the backward pass. Its dense form is removed later unless it is used.

    Attributes:
        dense: the array.
        rows: its sparse form, if it has one.
        origin: the cause to report if it becomes a dense gradient.
        equation: the equation that computed it.
        operands: that equation's operands.
    """

    dense: Any
    rows: SparseForm | None = None
    origin: DenseOrigin | None = None
    equation: JaxprEqn | None = None
    operands: Sequence[Value] = ()

    @classmethod
    def from_constant(cls, dense: Any) -> Value:
        """Wrap a literal or a residual of the forward pass. Only a zero scalar is sparse."""
        is_scalar = not isinstance(dense, jax.Array) and np.ndim(dense) == 0
        is_number = is_scalar and np.asarray(dense).dtype != jax.dtypes.float0
        return cls(dense, SparseForm() if is_number and np.asarray(dense) == 0 else None)

    @property
    def shape(self) -> Shape:
        return jax.typeof(self.dense).shape

    @property
    def looked_up(self) -> bool:
        return self.rows is not None and self.rows.looked_up

    @property
    def has_lookup(self) -> bool:
        """Whether a lookup in its rows contributes to it, even if it is dense."""
        return self.looked_up or (self.origin is not None and self.origin.has_lookup)

    def drop_arrays(self) -> Value:
        """Return only the metadata, which may leave the trace of the arrays."""
        return Value(None, self.rows and dataclasses.replace(self.rows, terms=()), self.origin)

    def get_factors(self, depth: int = 6) -> list[Array]:
        """Return arrays of this rank whose product, with broadcasting, is this value.

        A pooled lookup's cotangent is one row per bag, broadcast, times one weight per id.
        """
        producer = self.equation.primitive.name if self.equation and depth else None
        if self.equation and producer == "broadcast_in_dim" and len(self.operands) == 1:
            retained = self.equation.params["broadcast_dimensions"]
            added = [axis for axis in range(len(self.shape)) if axis not in retained]
            return [jnp.expand_dims(x, added) for x in self.operands[0].get_factors(depth - 1)]
        if producer == "mul":
            parts = [x for operand in self.operands for x in operand.get_factors(depth - 1)]
            if all(part.shape != self.shape for part in parts):
                return [jax.lax.broadcast_to_rank(part, len(self.shape)) for part in parts]
        return [replicate_tree(jnp.asarray(self.dense))]

    def as_scalar(self) -> Array | None:
        """Return the scalar of which this value is a broadcast, or None."""
        factors = self.get_factors()
        if any(factor.size != 1 for factor in factors):
            return None
        return jnp.prod(jnp.stack([factor.reshape(()) for factor in factors]))


def compute_sparse_results(
    equation: JaxprEqn, operands: Sequence[Value]
) -> list[SparseForm | None]:
    """Return the sparse form of each result of `equation`, or None for a dense one."""
    name, results = equation.primitive.name, equation.outvars
    if results and jaxprs.is_floating(results[0]):
        if name in _RULES:
            return [_RULES[name](equation, *operands)]
        if name in moves.EXTRACTING and (rows := operands[0].rows) is not None:
            regions = moves.get_regions(equation, [operand.dense for operand in operands])
            return [
                SparseForm() if 0 in x.inner else rows.apply_move(x.as_move(to_outer=False))
                for x in regions.values()
            ]
    return [None] * len(results)


def _read_attached(equation: JaxprEqn, _: Value, ids: Value, rows: Value) -> SparseForm:
    return SparseForm((replicate_tree(Entries(ids.dense, None, None, as_matrix(rows.dense))),))


def _read_scatter(equation: JaxprEqn, *operands: Value) -> SparseForm:
    (entries,) = equation.params["call"].unflatten([operand.dense for operand in operands])
    return SparseForm((replicate_tree(entries),), looked_up=True)


def _is_nested_lookup(part: Value, width: int, table: Shape) -> bool:
    """Return whether `part` is the gradient of a lookup within rows of `width` values of `table`.

    That occurs if a table is first selected from a stack. Otherwise the first lookup counts.
    """
    widths = part.rows.widths if part.rows and part.looked_up else []
    if not widths or not moves.is_static((width, table[-1], *widths)) or len(table) < 3:
        return False
    return min(widths) < width and all(extent % table[-1] == 0 for extent in widths)


def _scatter_add(
    equation: JaxprEqn, table: Value, indices: Value, updates: Value
) -> SparseForm | None:
    """Handle the transpose of `gather`."""
    gather = None if table.rows is None else Gather.from_equation(equation, indices.dense)
    if table.rows is None or gather is None:
        return None
    inner = updates.rows if _is_nested_lookup(updates, gather.width, table.shape) else None
    rows = inner and inner.apply_move(gather.as_move())
    if rows is None:
        entries = _factor_entries(gather.compute_ids(), updates, gather.row_axes)
        rows = SparseForm((entries,), looked_up=True)
    return table.rows + rows


def _factor_entries(ids: Ids, updates: Value, window_axes: Sequence[int]) -> Entries:
    """Return the entries of `updates`, without materializing its broadcast axes."""
    rank = ids.ndim
    order = [*(axis for axis in range(len(updates.shape)) if axis not in window_axes), *window_axes]
    row_shape = [updates.shape[axis] for axis in window_axes]
    factors = [factor.transpose(order) for factor in updates.get_factors()]
    if len(factors) == 1 and factors[0].shape[:rank] == ids.shape:
        block = jnp.broadcast_to(factors[0], (*ids.shape, *row_shape))
        return Entries(ids.ravel(), None, None, block.reshape(ids.size, math.prod(row_shape)))

    dtype = get_sum_dtype(updates.dense.dtype)
    factors = [factor.astype(dtype) for factor in factors]
    per_id = [math.prod(x.shape[rank:]) == 1 and x.size != 1 for x in factors]
    rows = [x for x, flag in zip(factors, per_id, strict=True) if not flag]
    block = functools.reduce(operator.mul, rows, jnp.ones([1] * len(order), dtype))
    block = jnp.broadcast_to(block, (*block.shape[:rank], *row_shape))
    count = math.prod(block.shape[:rank])
    source = jnp.arange(count, dtype=jnp.int32).reshape(block.shape[:rank])
    weights = [x.reshape(x.shape[:rank]) for x, flag in zip(factors, per_id, strict=True) if flag]
    scale = functools.reduce(operator.mul, weights) if weights else None
    return Entries(
        ids.ravel(),
        jnp.broadcast_to(source, ids.shape).ravel(),
        None if scale is None else jnp.broadcast_to(scale, ids.shape).ravel(),
        block.reshape(count, math.prod(row_shape)),
    )


def _insert_rows(
    equation: JaxprEqn, operands: Sequence[Value], by_id: bool = False
) -> SparseForm | None:
    """Return the sparse form of an array of zeros into which `operands` are inserted."""
    total = SparseForm(looked_up=by_id)
    for index, region in moves.get_regions(equation, [x.dense for x in operands]).items():
        part, move = operands[index], region.as_move(to_outer=True)
        if 0 in part.shape:
            continue
        if move is None:
            return None
        inner = part.rows
        if by_id:
            is_aligned = _is_nested_lookup(part, move.width, region.outer)
        else:
            # Slices and lookups of single values produce full rows.
            min_width = region.outer[-1] if len(region.outer) > 1 else 1
            min_width = min_width if part.looked_up else move.width
            is_aligned = inner is not None and all(width % min_width == 0 for width in inner.widths)
        rows = inner.apply_move(move) if inner and is_aligned else None
        if rows is None:
            if not move.get_common_width(math.prod(region.outer[1:])):
                return None
            block = replicate_tree(jnp.asarray(part.dense)).reshape(move.num_rows, move.width)
            ids = move.map_ids(jnp.arange(move.num_rows, dtype=jnp.int32))
            rows = SparseForm((Entries(ids, None, None, block),))
        total += rows
    return total


def _dynamic_update_slice(equation: JaxprEqn, *operands: Value) -> SparseForm | None:
    """Handle the transpose of `dynamic_slice`, which JAX emits for `table[i]` with a scalar."""
    table, part, *_ = operands
    if table.rows is None or not table.rows.is_zero:
        return None
    along = list(zip(table.shape, part.shape, equation.invars[2:], strict=True))
    sliced = [(size, extent, start) for size, extent, start in along if extent != size] or along[:1]
    by_id = any(extent == 1 and not isinstance(start, Literal) for _, extent, start in sliced)
    return _insert_rows(equation, operands, by_id)


def _pad(equation: JaxprEqn, part: Value, fill: Value) -> SparseForm | None:
    """Handle the transpose of a static slice, and of `pad`, whose edges are then negative."""
    is_zero_fill = fill.rows is not None and fill.rows.is_zero
    return _insert_rows(equation, [part, fill]) if is_zero_fill else None


def _concatenate(equation: JaxprEqn, *parts: Value) -> SparseForm | None:
    """Handle the transpose of `split` and `unstack`."""
    return _insert_rows(equation, parts) if any(part.looked_up for part in parts) else None


def _transpose(equation: JaxprEqn, operand: Value) -> SparseForm | None:
    order = equation.params["permutation"]
    return operand.rows and operand.rows.apply_move(moves.make_transpose_move(operand.shape, order))


def _scale_rows(rows: SparseForm | None, scale: Callable[[Array], Array]) -> SparseForm | None:
    def scale_term(term: Entries) -> Entries:
        wide = get_sum_dtype(term.block.dtype)
        return term._replace(block=scale(term.block.astype(wide)).astype(wide))

    return None if rows is None else rows.map(scale_term)


def _reshard(equation: JaxprEqn, operand: Value) -> SparseForm | None:
    """Replicate the entries on the mesh of the result."""
    if operand.rows is None:
        return None
    terms = replicate_tree(operand.rows.terms, equation.outvars[0].aval.sharding.mesh)
    return dataclasses.replace(operand.rows, terms=terms)


def _psum(equation: JaxprEqn, operand: Value, *others: Value) -> SparseForm | None:
    """Handle the transpose of reading a replicated table under `shard_map`."""
    axes = tuple(equation.params["axes"])
    is_simple = not others and not equation.params.get("axis_index_groups")
    if operand.rows is None or not is_simple or any(isinstance(axis, int) for axis in axes):
        return None
    return operand.rows.map(lambda term: kernels.gather_entries(term, axes))


def _keep_rows(equation: JaxprEqn, operand: Value, *_: Value) -> SparseForm | None:
    """Handle an equation that preserves the order of values, as a reshape without `dimensions`."""
    is_permuted = equation.primitive.name == "reshape" and equation.params["dimensions"] is not None
    return None if is_permuted else operand.rows


def _broadcast(equation: JaxprEqn, operand: Value, *_: Value) -> SparseForm | None:
    same_size = math.prod(operand.shape) == equation.outvars[0].aval.size
    return operand.rows if operand.rows and (same_size or operand.rows.is_zero) else None


def _convert_rows(equation: JaxprEqn, operand: Value) -> SparseForm | None:
    """Widen the blocks but never narrow them, so that the sum is rounded once."""
    dtype = equation.outvars[0].aval.dtype
    if operand.rows is None:
        return None

    def widen_term(term: Entries) -> Entries:
        if get_sum_dtype(term.block.dtype, dtype) == get_sum_dtype(term.block.dtype):
            return term
        scale = None if term.scale is None else term.scale.astype(dtype)
        return term._replace(scale=scale, block=term.block.astype(dtype))

    return operand.rows.map(widen_term)


def _add_rows(equation: JaxprEqn, left: Value, right: Value) -> SparseForm | None:
    if left.rows is None or right.rows is None:
        return None
    shape = equation.outvars[0].aval.shape
    aligned = all(x.shape == shape or (x.rows and x.rows.is_zero) for x in (left, right))
    return left.rows + right.rows if aligned else None


def _apply_scalar(
    equation: JaxprEqn, operand: Value, other: Value, apply: Callable[[Array, Array], Array]
) -> SparseForm | None:
    if operand.rows is None or operand.shape != equation.outvars[0].aval.shape:
        return None
    scalar = other.as_scalar()
    return None if scalar is None else _scale_rows(operand.rows, lambda block: apply(block, scalar))


def _multiply(equation: JaxprEqn, left: Value, right: Value) -> SparseForm | None:
    rows = _apply_scalar(equation, left, right, jnp.multiply)
    return rows or _apply_scalar(equation, right, left, jnp.multiply)


def _reduce_sum(equation: JaxprEqn, stack: Value) -> SparseForm | None:
    """Handle the transpose of `vmap` broadcasting a table."""
    axes = tuple(equation.params["axes"])
    size, total = equation.outvars[0].aval.size, math.prod(stack.shape)
    if stack.rows is None or axes != tuple(range(len(axes))) or not size:
        return None
    if any(size % term.block.shape[1] for term in stack.rows.terms):
        return None

    def unstack_term(term: Entries) -> Entries:
        width = term.block.shape[1]
        valid = kernels.is_in_range(term.ids, total // width)
        return term._replace(ids=jnp.where(valid, term.ids % (size // width), SKIP))

    return stack.rows.map(unstack_term)


def _select(equation: JaxprEqn, selector: Value, *cases: Value) -> SparseForm | None:
    """Handle `cond` under `vmap`: each example takes the gradient of its selected branch."""
    shape, total = equation.outvars[0].aval.shape, SparseForm()

    def select_entries(index: int, term: Entries) -> Entries:
        choices = replicate_tree(jnp.broadcast_to(selector.dense, shape))
        choices = choices.reshape(-1, term.block.shape[1])
        retained = kernels.gather_rows(choices, term.ids).astype(jnp.int32) == index
        values = jnp.where(retained, term.values(), 0)
        return Entries(jnp.where(retained.any(axis=1), term.ids, SKIP), None, None, values)

    for index, case in enumerate(cases):
        retained = case.rows and case.rows.map(functools.partial(select_entries, index))
        if retained is None:
            return None
        total += retained
    return total


SOURCES: dict[str, Callable[..., SparseForm | None]] = {
    kernels.scatter.primitive.name: _read_scatter,
    _sparse_form_p.name: _read_attached,
    "scatter-add": _scatter_add,
    "dynamic_update_slice": _dynamic_update_slice,
    "pad": _pad,
}
"""The primitives that create sparse forms. A backward pass without any runs unchanged."""

_RULES: dict[str, Callable[..., SparseForm | None]] = {
    **SOURCES,
    **dict.fromkeys(("concatenate", "stack"), _concatenate),
    "transpose": _transpose,
    **dict.fromkeys(("copy", "squeeze", "name", "sharding_constraint", "pvary"), _keep_rows),
    **dict.fromkeys(("psum", "psum_invariant"), _psum),
    "reshard": _reshard,
    "reshape": _keep_rows,
    "broadcast_in_dim": _broadcast,
    "convert_element_type": _convert_rows,
    **dict.fromkeys(("add", "add_any"), _add_rows),
    "neg": lambda _, operand: _scale_rows(operand.rows, jnp.negative),
    "mul": _multiply,
    "div": functools.partial(_apply_scalar, apply=jnp.divide),
    "reduce_sum": _reduce_sum,
    "select_n": _select,
}
