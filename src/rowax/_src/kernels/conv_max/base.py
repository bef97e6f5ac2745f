"""`conv_max` and its sparse and dense gradients, with their XLA references."""

from typing import Any

import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jaxtyping import Array, Float, Int32

from rowax._src.kernels import entries
from rowax._src.kernels.bags.base import pool_max
from rowax._src.kernels.convolution.base import Filters, convolve, convolve_transposed, correlate
from rowax._src.kernels.entries import SKIP, EntryRows, Ids, Offsets, Table, make_indices
from rowax._src.kernels.kernel import define_kernel
from rowax._src.kernels.rows.base import take
from rowax._src.kernels.sequences.base import broadcast_rows
from rowax._src.kernels.tiling import Schedule

Taps = Float[Array, "W*M D"]


def as_taps(filters: Filters) -> Taps:
    return lax.collapse(filters.swapaxes(1, 2), 0, 2)


def mask_padding_ids(ids: Ids, offsets: Offsets) -> Ids:
    """Return `ids` with `SKIP` past the last offset."""
    return jnp.where(make_indices(ids.shape[0]) < offsets[-1], ids, SKIP)


def _get_conv_max_types(
    table: Table, _: Ids, offsets: Offsets, filters: Filters, *, start: int
) -> Any:
    shape = (offsets.shape[0] - 1, filters.shape[2])
    maxima = ShapeDtypeStruct(shape, entries.get_sum_dtype(table.dtype))
    return maxima, entries.make_int32_type(*shape)


@define_kernel(_get_conv_max_types, version=1)
def conv_max(
    schedule: Schedule, table: Table, ids: Ids, offsets: Offsets, filters: Filters, *, start: int
) -> tuple[Float[Array, "B M"], Int32[Array, "B M"]]:
    """Fuse `take`, `convolve` and `pool_max`. `filters` has the table's `get_sum_dtype`."""
    dtype = entries.get_sum_dtype(table.dtype)
    valid = entries.are_offsets_valid(offsets, ids.shape[0])
    rows = take(table, mask_padding_ids(ids, offsets)).astype(dtype)
    features = convolve(rows, offsets, filters.astype(dtype), None, start=start)
    maxima, argmax = pool_max(features, None, offsets, None)
    return entries.mask_with_nan(valid, maxima), jnp.where(valid, argmax, SKIP)


def _get_entry_types(ids: Ids, _: Offsets, argmax: Array, cotangent: Array, **options: int) -> Any:
    size = options["window"] * argmax.shape[0] * argmax.shape[1] + ids.shape[0]
    indices = entries.make_int32_type(size)
    return indices, indices, ShapeDtypeStruct((size,), cotangent.dtype)


@define_kernel(_get_entry_types, version=1)
def conv_max_entries(
    _: Schedule,
    ids: Ids,
    offsets: Offsets,
    argmax: Int32[Array, "B M"],
    cotangent: Float[Array, "B M"],
    *,
    window: int,
    start: int,
) -> tuple[Int32[Array, " E"], Int32[Array, " E"], Float[Array, " E"]]:
    """Return the ids, sources and scales of `conv_max`'s gradient, as `Entries` over the `Taps`.

    First come `[W, M, B]` entries, for the words in the windows at the argmax. Then every used id
    is included with no source, since a lazy optimizer counts the other words as touched too.
    """
    positions = argmax.T[None] + (start + make_indices(window))[:, None, None]
    first, end = offsets[None, None, :-1], offsets[None, None, 1:]
    inside = (argmax.T != SKIP)[None] & (positions >= first) & (positions < end)
    words = jnp.where(inside, entries.gather_rows(ids, positions), SKIP)
    columns = make_indices(window * argmax.shape[1])
    sources = jnp.broadcast_to(columns[:, None], (columns.shape[0], argmax.shape[0]))
    return (
        jnp.concatenate([words.ravel(), mask_padding_ids(ids, offsets)]),
        jnp.pad(sources.ravel(), (0, ids.shape[0]), constant_values=SKIP),
        jnp.pad(jnp.broadcast_to(cotangent.T, positions.shape).ravel(), (0, ids.shape[0])),
    )


def _get_gradient_types(
    table: Table, ids: Ids, offsets: Offsets, taps: Taps, *_: Any, **__: int
) -> Any:
    shapes = (ids.shape[0], taps.shape[1]), taps.shape
    return tuple(ShapeDtypeStruct(shape, taps.dtype) for shape in shapes)


@define_kernel(_get_gradient_types, version=1)
def conv_max_gradient(
    _: Schedule,
    table: Table,
    ids: Ids,
    offsets: Offsets,
    taps: Taps,
    argmax: Int32[Array, " B*M"],
    cotangent: Float[Array, " B*M"],
    *,
    window: int,
    start: int,
) -> tuple[EntryRows, Taps]:
    """Return the cotangents of the rows and filters of `conv_max`. Padding ids are `SKIP`.

    For short sequences, there are far fewer of these rows than `conv_max_entries` has entries.
    Padding rows of the result are unspecified.
    """
    rows = take(table, ids).astype(taps.dtype)
    filters = taps.reshape(window, -1, rows.shape[1]).swapaxes(1, 2)
    argmax, cotangent = (x.reshape(-1, filters.shape[2]) for x in (argmax, cotangent))
    features = broadcast_rows(cotangent, offsets, argmax, None, capacity=rows.shape[0])
    d_filters = correlate(rows, offsets, features, window=window, start=start)
    return convolve_transposed(features, offsets, filters, start), as_taps(d_filters)
