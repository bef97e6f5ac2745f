"""Sums, broadcasts and copies of sequences, with their XLA references and transposes."""

from typing import Any

import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int32, Shaped

from rowax._src.kernels import entries
from rowax._src.kernels.bags.base import pool
from rowax._src.kernels.entries import SKIP, EntryRows, Offsets, gather_rows, make_indices
from rowax._src.kernels.ids.base import get_segment_ids
from rowax._src.kernels.kernel import define_kernel
from rowax._src.kernels.tiling import Schedule

PerSequence = Float[Array, "B D"]
Argmax = Int32[Array, "B D"]
Divisors = Float[Array, " B"]
Runs = Int32[Array, " B"]

# A long sequence is summed in chunks of this many rows, so that late terms are not rounded away.
SUM_CHUNK = 512


def _mask_invalid(result: Array, offsets: Offsets, capacity: int) -> Array:
    return entries.mask_with_nan(entries.are_offsets_valid(offsets, capacity), result)


def _make_rows_type(count: int, like: Array, dtype: DTypeLike | None = None) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((count, like.shape[1]), dtype or like.dtype)


@define_kernel(lambda offsets, capacity: offsets, version=1)
def checked_offsets(_: Schedule, offsets: Offsets, *, capacity: int) -> Offsets:
    """Return `offsets` if they are valid for `capacity`, or else -1s, which pool to NaN."""
    return jnp.where(entries.are_offsets_valid(offsets, capacity), offsets, -1)


def get_overflow_scale(offsets: Offsets, dtype: DTypeLike) -> Float[Array, " B"]:
    """Return a power of two per sequence that scales it exactly, so its sum cannot overflow."""
    lengths = jnp.maximum(jnp.diff(offsets), 1).astype(jnp.uint32)
    return 1 / (jnp.uint32(1) << (32 - lax.clz(lengths - 1))).astype(dtype)


def _get_sum_type(rows: EntryRows, offsets: Offsets, _: Any) -> ShapeDtypeStruct:
    return _make_rows_type(offsets.shape[0] - 1, rows, entries.get_sum_dtype(rows.dtype))


@define_kernel(_get_sum_type, version=1)
def sum_sequences(
    _: Schedule, rows: EntryRows, offsets: Offsets, divisors: Divisors | None
) -> Array:
    """Return each sequence's sum over its divisor, finite even if the sum alone overflows.

    Divisors are constants of the rows' `get_sum_dtype`.
    """
    capacity, count = rows.shape[0], offsets.shape[0] - 1
    first_chunks = make_indices(count + 1) + offsets // SUM_CHUNK
    num_edges = count + capacity // SUM_CHUNK + 1
    segment_ids = get_segment_ids(first_chunks, num_edges)
    starts = (make_indices(num_edges) - segment_ids) * SUM_CHUNK
    edges = jnp.clip(starts, gather_rows(offsets, segment_ids), offsets[-1])
    scale = None if divisors is None else get_overflow_scale(offsets, divisors.dtype)
    factors = None if scale is None else gather_rows(scale, get_segment_ids(offsets, capacity))
    sums = pool(pool(rows, None, edges, factors)[0], None, first_chunks, None)[0]
    sums = sums if scale is None or divisors is None else sums / (scale * divisors)[:, None]
    return _mask_invalid(sums, offsets, capacity)


sum_sequences.def_linear_in(0)


@sum_sequences.def_transpose
def _sum_transpose(
    cotangent: Array, rows: EntryRows, offsets: Offsets, divisors: Divisors
) -> EntryRows:
    block = cotangent.astype(rows.dtype)
    return broadcast_rows(block, offsets, None, divisors, capacity=rows.shape[0])


@define_kernel(lambda block, *_, capacity: _make_rows_type(capacity, block), version=1)
def broadcast_rows(
    _: Schedule,
    block: Shaped[Array, "B D"],
    offsets: Offsets,
    argmax: Argmax | None,
    divisors: Divisors | None,
    *,
    capacity: int,
) -> Shaped[Array, "capacity D"]:
    """Broadcast row `b` of `block` to each row of sequence `b`.

    It is the transpose of `sum_sequences` with those divisors, or of `pick` with that argmax.
    """
    block = block if divisors is None else (block / divisors[:, None]).astype(block.dtype)
    segment_ids = get_segment_ids(offsets, capacity)
    mask = (segment_ids < block.shape[0])[:, None]
    if argmax is not None:
        mask &= gather_rows(argmax, segment_ids) == make_indices(capacity)[:, None]
    rows = entries.mask_rows(mask, gather_rows(block, segment_ids))
    return _mask_invalid(rows, offsets, capacity)


broadcast_rows.def_linear_in(0)


@broadcast_rows.def_transpose
def _broadcast_transpose(
    cotangent: EntryRows, block: Array, *others: Any, capacity: int
) -> PerSequence:
    offsets, argmax, divisors = others
    if argmax is None:
        return sum_sequences(cotangent, offsets, divisors).astype(block.dtype)
    return pick(cotangent, offsets, argmax)


@define_kernel(lambda rows, offsets, argmax: _make_rows_type(argmax.shape[0], rows), version=1)
def pick(_: Schedule, rows: EntryRows, offsets: Offsets, argmax: Argmax) -> PerSequence:
    """Return `rows[argmax[b, d], d]`, which lies in sequence `b`, or 0 for `SKIP`."""
    if rows.shape[0] == 0:
        return jnp.zeros(argmax.shape, rows.dtype)
    return entries.mask_rows(argmax != SKIP, jnp.take_along_axis(rows, argmax, axis=0, mode="clip"))


pick.def_linear_in(0)


@pick.def_transpose
def _pick_transpose(
    cotangent: PerSequence, rows: EntryRows, offsets: Offsets, argmax: Argmax
) -> EntryRows:
    return broadcast_rows(cotangent, offsets, argmax, None, capacity=rows.shape[0])


def _are_runs_valid(starts: Runs, lengths: Runs, size: int) -> Bool[Array, ""]:
    limits = jnp.append(starts, jnp.asarray(size, jnp.int32))[1:]
    is_ordered = (starts >= 0) & (starts <= limits)
    return jnp.all(is_ordered & (lengths >= 0) & (lengths <= limits - starts))


@define_kernel(lambda rows, *runs, capacity, reverse: _make_rows_type(capacity, rows), version=1)
def copy_runs(_: Schedule, rows: Array, *runs: Runs, capacity: int, reverse: bool) -> Array:
    """Copy `runs = sources, targets, lengths` of `rows` into zeros of shape `[capacity, D]`.

    On both sides the runs must lie in order and within the array, without overlap.
    """
    sources, targets, lengths = runs
    run = get_segment_ids(jnp.pad(targets, (1, 0)), capacity) - 1
    steps, length = make_indices(capacity) - gather_rows(targets, run), gather_rows(lengths, run)
    origins = gather_rows(sources, run) + (length - 1 - steps if reverse else steps)
    copied = entries.mask_rows((run >= 0) & (steps < length), gather_rows(rows, origins))
    valid = _are_runs_valid(sources, lengths, rows.shape[0])
    valid &= _are_runs_valid(targets, lengths, capacity)
    return entries.mask_with_nan(valid, copied)


copy_runs.def_linear_in(0)


@copy_runs.def_transpose
def _copy_transpose(
    cotangent: EntryRows, rows: EntryRows, *runs: Runs, capacity: int, reverse: bool
) -> EntryRows:
    sources, targets, lengths = runs
    return copy_runs(cotangent, targets, sources, lengths, capacity=rows.shape[0], reverse=reverse)
