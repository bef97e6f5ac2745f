"""`coalesce` and `sum_of_squares`, with their XLA references and composite implementations."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct
from jaxtyping import Array, Float

from rowax._src.kernels.bags.base import dots, pool
from rowax._src.kernels.entries import (
    Entries,
    EntryRows,
    Ids,
    gather_rows,
    get_sum_dtype,
    is_in_range,
    make_indices,
    make_int32_type,
    mask_rows,
)
from rowax._src.kernels.ids.base import group
from rowax._src.kernels.kernel import define_kernel
from rowax._src.kernels.rows.base import sum_duplicate_rows
from rowax._src.kernels.tiling import Schedule


def _get_coalesce_types(entries: Entries, *, num_rows: int, extra: int) -> Any:
    size, block = jax.core.min_dim(entries.ids.shape[0], num_rows) + extra, entries.block
    sums = ShapeDtypeStruct((size, block.shape[1]), get_sum_dtype(block.dtype))
    return sums, make_int32_type(size)


@define_kernel(_get_coalesce_types, version=1)
def coalesce(
    schedule: Schedule, entries: Entries, *, num_rows: int, extra: int
) -> tuple[EntryRows, Ids]:
    """Return `min(N, V) + extra` sums and ids: each id once, ascending, then zero padding."""
    if schedule.tiled or extra:
        return coalesce_by_bags(entries, num_rows=num_rows, extra=extra)
    ids, sums = sum_duplicate_rows(schedule, entries, num_rows, distinct=False, packed=True)
    return sums, ids


def coalesce_by_bags(entries: Entries, *, num_rows: int, extra: int) -> tuple[EntryRows, Ids]:
    ids, starts, order = group(entries.ids, num_rows=num_rows)
    if extra:
        ids = jnp.pad(ids, (0, extra), constant_values=num_rows)
        starts = jnp.pad(starts, (0, extra), mode="edge")
    return pool(entries.block, *entries.sort_entries(order, starts))[0], ids


coalesce.def_composite(coalesce_by_bags)


@define_kernel(
    lambda entries, **_: ShapeDtypeStruct((), get_sum_dtype(entries.block.dtype)), version=1
)
def sum_of_squares(
    schedule: Schedule, entries: Entries, *, num_rows: int, coalesced: bool
) -> Float[Array, ""]:
    """Return the squared norm of entries that have distinct ids, followed by padding.

    The padding's values are ignored. With `coalesced` they must be zero, as from `coalesce`.
    """
    if schedule.tiled:
        return _sum_squares_by_bags(entries, num_rows=num_rows)
    squares = jnp.square(entries.values())
    return (squares if coalesced else mask_rows(is_in_range(entries.ids, num_rows), squares)).sum()


def _sum_squares_by_bags(entries: Entries, *, num_rows: int, **_: bool) -> Float[Array, ""]:
    """Compute `sum_of_squares` without reading the block's padding, which may be most of it."""
    valid, block = is_in_range(entries.ids, num_rows), entries.block
    used = valid.sum(dtype=jnp.int32) if entries.source is None else block.shape[0]
    offsets = jnp.minimum(make_indices(block.shape[0] + 1), used)
    squares = dots(block, None, offsets, block.astype(get_sum_dtype(block.dtype)))
    valid &= is_in_range(entries.sources, block.shape[0])
    # Masking each factor, and not the product, keeps NaN padding out of the other's gradient.
    factors = 1 if entries.scale is None else mask_rows(valid, entries.scale) ** 2
    return (mask_rows(valid, gather_rows(squares, entries.sources)) * factors).sum()


sum_of_squares.def_composite(_sum_squares_by_bags)
