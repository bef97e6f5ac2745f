"""Data types that kernels share, and operations on them. Tables are `[V, D]` and ids int32."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct, lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int32, Shaped, UInt32

from rowax._src import compat
from rowax._src.kernels.sharding import get_varying_axes, unify_varying_axes

Table = Float[Array, "V D"]
EntryRows = Float[Array, "N D"]
Ids = Int32[Array, " N"]
Scales = Float[Array, " N"]
Offsets = Int32[Array, " B+1"]
"""The start of each of B bags or sequences among N packed entries, and the end of the last."""
Combine = Callable[[Shaped[Array, ""], Shaped[Array, ""]], Shaped[Array, ""]]

SKIP = -1
"""The id of an entry that reads as zeros. Any other id outside the table reads as NaN."""

DROP: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}
"""The options with which `array.at[ids]` writes nothing for an id outside the array."""

ASCENDING = {**DROP, "indices_are_sorted": True}
"""The same for ids that never decrease, whose runs an accelerator then combines in registers."""


class Entries(NamedTuple):
    """A sparse sum of rows: entry `i` adds `scale[i] * block[source[i]]` to row `ids[i]`.

    The gradient of a pooled lookup has this form over a block of one row per bag, so `[N, D]` is
    never written. An absent source is `i`, and an absent scale is 1. An entry whose id is out of
    range is padding, whatever its values. One whose source is `SKIP` touches its row, and adds 0.
    """

    ids: Ids
    source: Ids | None
    scale: Scales | None
    block: Float[Array, "M D"]

    @property
    def sources(self) -> Ids:
        return make_indices(self.ids.shape[0]) if self.source is None else self.source

    def values(self) -> EntryRows:
        """Return each entry's row, in float32 at least. A source out of range gives 0."""
        rows = self.block if self.source is None else gather_rows(self.block, self.source)
        rows = rows.astype(get_sum_dtype(rows.dtype))
        rows = rows if self.scale is None else rows * self.scale[:, None]
        if self.source is None:
            return rows
        return mask_rows(is_in_range(self.source, self.block.shape[0]), rows)

    def select(self, indices: Int32[Array, " T"]) -> "Entries":
        """Return the entries at `indices`."""
        ids, source, scale = jax.tree.map(lambda x: gather_rows(x, indices), self[:3])
        return Entries(ids, indices if source is None else source, scale, self.block)

    def sort_entries(self, order: Ids, starts: Offsets) -> tuple[Ids, Offsets, Scales | None]:
        """Return the `(ids, offsets, scale)` with which `pool` sums the block into `Groups`."""
        ordered = self.select(order)
        return ordered.sources, starts, ordered.scale


class Groups(NamedTuple):
    """Entries sorted by id: `order[starts[u]:starts[u + 1]]` are the positions of `ids[u]`.

    The distinct ids come first, ascending. Padding groups are empty and have the id `num_rows`.
    """

    ids: Int32[Array, " U"]
    starts: Int32[Array, " U+1"]
    order: Ids


def get_sum_dtype(*dtypes: DTypeLike) -> np.dtype:
    """Return the accumulation dtype of `dtypes`, which is float32 at least."""
    return np.result_type(*(jnp.promote_types(dtype, np.float32) for dtype in dtypes))


def contract_arrays(subscripts: str, left: Array, right: Array) -> Array:
    """Compute `jnp.einsum` without casting the operands, accumulated in `get_sum_dtype`."""
    dtype = get_sum_dtype(left.dtype, right.dtype)
    return jnp.einsum(subscripts, left, right, preferred_element_type=dtype)


def get_types(*arrays: Any) -> Any:
    return jax.tree.map(lambda array: ShapeDtypeStruct(array.shape, array.dtype), arrays)


def make_int32_type(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, jnp.int32)


def make_indices(count: int) -> Ids:
    return jnp.arange(count, dtype=jnp.int32)


def as_matrix(array: Shaped[Array, "V ..."]) -> Shaped[Array, "V D"]:
    return array.reshape(array.shape[0], math.prod(array.shape[1:]))


def as_rows(table: Array, num_rows: int) -> Shaped[Array, "num_rows ..."]:
    """Reshape a stack `[F, V, ...]` with `F * V == num_rows` to a matrix. Return others as is."""
    return table if table.shape[0] == num_rows else table.reshape(num_rows, -1)


def is_in_range(ids: Int32[Array, "*N"], size: ArrayLike) -> Bool[Array, "*N"]:
    return (ids >= 0) & (ids < size)


def are_offsets_valid(offsets: Offsets, capacity: int) -> Bool[Array, ""]:
    """Return whether `offsets` start at 0, never decrease and end within the capacity."""
    return (offsets[0] == 0) & (offsets[1:] >= offsets[:-1]).all() & (offsets[-1] <= capacity)


def gather_rows(table: Shaped[Array, "V ..."], ids: Int32[Array, "*N"]) -> Array:
    """Return `table[ids]`, with an unspecified row for an id out of range."""
    if table.shape[0] == 0:
        return jnp.zeros((*ids.shape, *table.shape[1:]), table.dtype)
    return table.at[ids].get(mode="clip", wrap_negative_indices=False)


def _make_unique_indices(ids: Int32[Array, "N ..."], size: int) -> UInt32[Array, "N ... 1"]:
    """Make out-of-range ids distinct too, so that `unique_indices` (no atomics) is valid."""
    out_of_range = lax.broadcasted_iota(jnp.uint32, ids.shape, 0) + jnp.uint32(size)
    return jnp.where(is_in_range(ids, size), ids.astype(jnp.uint32), out_of_range)[..., None]


def read_distinct(table: Table, ids: Int32[Array, "B D"]) -> Float[Array, "B D"]:
    """Return `table[ids[b, d], d]`, or 0 out of range. No id may repeat within a column."""
    axes = lax.GatherDimensionNumbers((), (0,), (0,), (1,), (1,))
    indices = _make_unique_indices(ids, table.shape[0])
    return lax.gather(table, indices, axes, (1, 1), unique_indices=True, mode="fill", fill_value=0)


def write_distinct(table: Array, ids: Ids, rows: Array, combine: Combine | None = None) -> Array:
    """Set `table[ids]` to `rows`, or to `combine(old, rows)` elementwise. No id may repeat."""
    rows = rows.astype(table.dtype).reshape(ids.shape[0], *table.shape[1:])
    targets = _make_unique_indices(ids, table.shape[0])
    axes = lax.ScatterDimensionNumbers(tuple(range(1, table.ndim)), (0,), (0,))
    write = functools.partial(lax.scatter, dimension_numbers=axes, unique_indices=True, mode="drop")
    if combine is None:
        return write(table, targets, rows)
    return compat.scatter_combined(combine, write, table, targets, rows)


def mask_rows(mask: Bool[Array, "*N"], rows: Array, other: ArrayLike | None = None) -> Array:
    """Return `rows` where `mask` (over the leading axes) is true, else `other` or zeros."""
    other = jnp.zeros((), rows.dtype) if other is None else other
    return jnp.where(jnp.expand_dims(mask, range(mask.ndim, rows.ndim)), rows, other)


def get_nan_value(dtype: DTypeLike) -> Shaped[Array, ""]:
    """Return the value of an invalid result: NaN, or an extreme value of an integer dtype."""
    if jnp.issubdtype(dtype, jnp.inexact):
        return jnp.array(jnp.nan, dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype)
        return jnp.array(limits.min or limits.max, dtype)
    return jnp.zeros((), dtype)


def mask_with_nan(valid: Bool[Array, ""], array: Array) -> Array:
    return jnp.where(valid, array, get_nan_value(array.dtype))


def add_batch_axis(size: int, tree: Any, mapped: Any) -> Any:
    """In a `vmap` rule, broadcast the leaves that are not `mapped` along a new batch axis."""
    return jax.tree.map(lambda x, flag: x if flag else lax.broadcast(x, (size,)), tree, mapped)


def merge_batch(tree: Any) -> Any:
    """Reshape each `[G, N, ...]` array to `[G * N, ...]`."""
    return jax.tree.map(lambda array: lax.collapse(array, 0, 2), tree)


def stack_ids(ids: Int32[Array, "G N"], rows: int) -> Int32[Array, "G N"]:
    """Convert ids into G tables of `rows` rows each to ids into their concatenation."""
    starts = rows * make_indices(ids.shape[0])[:, None]
    return jnp.where(is_in_range(ids, rows), ids + starts, jnp.where(ids == SKIP, SKIP, SKIP - 1))


def split_ids(ids: Ids, num_rows: int, parts: int) -> Int32[Array, " N*parts"]:
    """Return the ids after each row is split into `parts` rows. An invalid id stays invalid."""
    split_rows = ids[:, None] * parts + make_indices(parts)[None]
    invalid = jnp.where(ids == SKIP, SKIP, num_rows * parts)
    return mask_rows(is_in_range(ids, num_rows), split_rows, invalid[:, None]).ravel()


def split_entries(entries: Entries, num_rows: int, parts: int) -> Entries:
    """Return the same sum with each row split into `parts` rows."""
    if parts == 1:
        return entries
    ids, source, scale, block = entries
    return Entries(
        split_ids(ids, num_rows, parts),
        None if source is None else split_ids(source, block.shape[0], parts),
        None if scale is None else jnp.repeat(scale, parts),
        block.reshape(block.shape[0] * parts, block.shape[1] // parts),
    )


def join_entries(entries: Entries) -> Entries:
    """Concatenate a stack of entries, whose arrays all have a leading axis."""
    source = None if entries.source is None else stack_ids(entries.source, entries.block.shape[1])
    return merge_batch(entries._replace(source=source))


def gather_entries(entries: Entries, axes: Hashable) -> Entries:
    """Under `shard_map`, concatenate the entries of all devices along the mesh `axes`."""
    parts, structure = jax.tree.flatten(entries)
    parts = unify_varying_axes(parts)
    variance = "invarying" if get_varying_axes(parts[0]) else "varying"
    return join_entries(jax.tree.unflatten(structure, lax.all_gather(parts, axes, to=variance)))
