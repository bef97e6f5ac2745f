"""Embedding lookups."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Int32

from rowax._src import kernels
from rowax._src.containers import Form, Ragged, SparseRows
from rowax._src.containers.host import INT32_MAX, as_array
from rowax._src.containers.ids import as_ids, as_kernel_ids, get_static_padding, make_even_offsets
from rowax._src.kernels import SKIP, Entries, as_matrix, get_sum_dtype, replicate_tree, shard_like
from rowax._src.ops.pooling import POOL_MODES, Mode, pool_bags, replace_innermost
from rowax._src.tables import TableLike, as_table, get_kernel_operands, take_rows

Column = Array | Ragged


def lookup(table: TableLike, ids: Any, *, padding_idx: int | None = None) -> Any:
    """Gather the rows of `table` at `ids`. Under `rowax.grad` the table's gradient is `SparseRows`.

    Args:
        table: `[V, ...]` floats. A `SparseRows` acts as its dense form.
        ids: integers of any shape, a `Ragged`, or a `SparseRows`, which gives each of its distinct
            ids once. An id outside `[0, V)` raises if it is on the host, and otherwise gives NaN.
        padding_idx: an id that gives zeros and takes no gradient. A negative one is that literal
            id, not a count from the end.

    Returns:
        `[*ids.shape, ...]`, in the same container type as `ids`.

    Example:
        >>> table = jnp.array([[1.0], [2.0], [4.0]])
        >>> rx.lookup(table, [2, 0, 1], padding_idx=0).tolist()
        [[4.0], [0.0], [2.0]]
    """
    table, padding_idx = as_table(table), get_static_padding(padding_idx)
    if not isinstance(ids, SparseRows):
        ids = as_ids(ids, table.shape[0], padding_idx)
    return _lookup(table, ids, padding_idx)


def lookup_pool(
    table: TableLike,
    ids: Any,
    mode: Mode = "sum",
    *,
    weights: Any = None,
    padding_idx: int | None = None,
) -> Any:
    """Look up bags of ids and pool each bag, without writing the looked-up rows.

    Args:
        table: `[V, ...]` floats, or a `SparseRows`.
        ids: a `Ragged` of B bags, or integers `[B, L]`. The last axis or innermost level is pooled.
        mode: `"sum"`; `"mean"` and `"sqrt"`, which divide the sum by the number of ids or by its
            root; or `"max"`, where the first largest row takes the gradient. An empty bag gives 0.
        weights: one factor per id, with the layout of `ids`, applied before pooling. They do not
            affect the divisor, and are differentiable.
        padding_idx: an id that is excluded from divisors and from `"max"`, and gets no gradient.

    Returns:
        `[B, ...]`. Nested ids give a `Ragged` with one level fewer.

    Example:
        >>> table = jnp.array([[1.0], [2.0], [4.0]])
        >>> rx.lookup_pool(table, rx.Ragged.from_lists([[0, 2], [], [1]]), "mean").tolist()
        [[2.5], [0.0], [2.0]]
    """
    check_mode(mode)
    if isinstance(ids, SparseRows):
        raise TypeError("lookup_pool takes ids as a Ragged or as an array [B, L], not SparseRows.")
    table, padding_idx = as_table(table), get_static_padding(padding_idx)
    ids = as_ids(ids, table.shape[0], padding_idx)
    if weights is not None and not isinstance(weights, Ragged):
        weights = as_array(weights)
    return _lookup_pool(table, ids, weights, mode, padding_idx)


@functools.partial(jax.jit, static_argnums=2)
def _lookup(
    table: TableLike, ids: Column | SparseRows, padding_idx: int | None
) -> Column | SparseRows:
    num_rows = table.shape[0]
    if isinstance(ids, SparseRows):
        if ids.num_rows != num_rows:
            raise ValueError(f"ids has {ids.num_rows} rows, but table has {num_rows}.")
        distinct = kernels.group(ids.entries.ids, num_rows=num_rows).ids
        kernel_ids = as_kernel_ids(distinct, num_rows, padding_idx)
        row_ids = jnp.where(distinct < num_rows, kernel_ids, SKIP)
        entries = Entries(distinct, None, None, as_matrix(take_rows(table, row_ids)))
        return SparseRows.from_entries(entries, table.shape, table.dtype, Form.DISTINCT)
    if not isinstance(ids, Ragged):
        rows = take_rows(table, _flatten_ids(replicate_tree(ids), num_rows, padding_idx))
        return shard_like(rows.reshape(*ids.shape, *table.shape[1:]), ids, ids.ndim)
    inner = replicate_tree(ids).innermost
    row_ids = as_kernel_ids(inner.values, num_rows, padding_idx)
    row_ids = kernels.mask_rows(inner.mask, row_ids, SKIP)
    overflows = inner.offsets[-1] > inner.capacity
    return ids.with_values(take_rows(table, jnp.where(overflows, num_rows, row_ids)))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _lookup_pool(
    table: TableLike, ids: Column, weights: Column | None, mode: Mode, padding_idx: int | None
) -> Column:
    original_ids: Any = ids
    ids, weights = replicate_tree((ids, weights))
    if isinstance(ids, Ragged):
        inner = ids.innermost
        values, offsets, bags = inner.values, inner.offsets, (inner.num_sequences,)
        if values.shape[1:] not in ((), (1,)):
            raise ValueError(f"Ragged ids must have one id per row, not shape {values.shape[1:]}.")
    elif ids.ndim == 0:
        raise ValueError("ids must be a Ragged or an array [B, L], but are a scalar.")
    else:
        values, bags = ids, ids.shape[:-1]
        offsets = make_even_offsets(math.prod(bags), ids.shape[-1])
    matrix, rows = get_kernel_operands(table, _flatten_ids(values, table.shape[0], padding_idx))
    scale = None if weights is None else _compute_scales(weights, ids, get_sum_dtype(table.dtype))
    pooled, _ = pool_bags(matrix, rows, offsets.astype(jnp.int32), mode, scale)
    pooled = pooled.astype(table.dtype).reshape(*bags, *table.shape[1:])
    if isinstance(ids, Ragged):
        return replace_innermost(ids, pooled)
    return shard_like(pooled, original_ids, len(bags))


def _flatten_ids(
    ids: Int[Array, "..."], num_rows: int, padding_idx: int | None
) -> Int32[Array, " N"]:
    """Flatten `ids` for a kernel. XLA runs a small all-kernel program on the calling thread."""
    if ids.dtype != jnp.int32 or abs(padding_idx or 0) > INT32_MAX:
        return as_kernel_ids(ids, num_rows, padding_idx).ravel()
    return kernels.mark_padding(ids.ravel(), padding=padding_idx)


def check_mode(mode: Mode) -> Mode:
    if mode not in POOL_MODES:
        raise ValueError(f"mode must be one of {', '.join(POOL_MODES)}, not {mode!r}.")
    return mode


def align_weights(weights: Column, ids: Column) -> Column:
    """Reshape `weights` like `ids`, or to a vector of their capacity, padded with NaN.

    `Ragged` weights keep their offsets, which the caller compares with those of the ids.
    """
    if not isinstance(ids, Ragged):
        if isinstance(weights, Ragged) or weights.shape != ids.shape:
            actual = "are Ragged" if isinstance(weights, Ragged) else f"have {weights.shape}"
            raise ValueError(f"weights must have the shape of ids, {ids.shape}, but {actual}.")
        return weights
    if isinstance(weights, Ragged):
        bags, inner_weights = ids.innermost, weights.innermost
        if inner_weights.offsets.shape != bags.offsets.shape:
            raise ValueError(f"weights have {len(inner_weights)} bags, but ids have {len(bags)}.")
        return inner_weights.with_values(align_weights(inner_weights.values, ids))
    if weights.ndim == 0 or weights.shape[1:] not in ((), (1,)):
        raise ValueError(f"weights must have one value per id, but have shape {weights.shape}.")
    weights, missing = weights.reshape(weights.shape[0]), ids.innermost.capacity - weights.shape[0]
    if missing == 0:
        return weights
    dtype = get_sum_dtype(jnp.result_type(weights, float))
    return jax.lax.pad(jnp.asarray(weights, dtype), jnp.array(jnp.nan, dtype), [(0, missing, 0)])


def _compute_scales(weights: Column, ids: Column, dtype: DTypeLike) -> Float[Array, " N"]:
    """Return one weight per entry, or NaN if the offsets of `weights` and `ids` differ."""
    weights = align_weights(weights, ids)
    if isinstance(weights, Ragged) and isinstance(ids, Ragged):
        aligned = (weights.offsets == ids.innermost.offsets).all()
        return jnp.where(aligned, weights.values.astype(dtype), jnp.nan)
    return jnp.asarray(weights, dtype).ravel()
