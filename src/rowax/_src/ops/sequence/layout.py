"""Operators that move or repeat rows without changing them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Int, Int32, Shaped

from rowax._src import kernels
from rowax._src.containers import Ragged, round_up_capacity
from rowax._src.containers.host import INT32_MAX, as_array, as_integers, get_concrete
from rowax._src.kernels import SKIP, are_offsets_valid, as_matrix, copy_runs, replicate_tree, take
from rowax._src.ops.sequence import arguments
from rowax._src.ops.sequence.arguments import Size, get_static_size, require_ragged, unpack_ragged

Counts = Int[ArrayLike, " B"] | Sequence[int]


def sequence_reverse(x: Ragged) -> Ragged:
    """Reverse the rows within each sequence. If `x` is nested, the innermost level is reversed.

    Example:
        >>> rx.sequence_reverse(rx.Ragged.from_lists([[1, 2, 3], [], [4, 5]])).to_lists()
        [[3, 2, 1], [], [5, 4]]
    """
    require_ragged(x, "sequence_reverse")
    return _sequence_reverse(x)


def sequence_pad(
    x: Ragged, length: int | None, *, pad_value: arguments.PadValue = 0
) -> tuple[Shaped[Array, "B length ..."], Int32[Array, " B"]]:
    """Pad each sequence on the right to one length. Nothing is ever truncated.

    Args:
        x: B sequences of rows `[...]`, not nested.
        length: at least the longest sequence's. Outside `jit`, -1 or None selects that length.
        pad_value: a scalar or one row.

    Returns:
        The padded array `[B, length, ...]` and the lengths `[B]`, as `sequence_unpad` takes them.

    Example:
        >>> padded, lengths = rx.sequence_pad(rx.Ragged.from_lists([[1, 2], [3]]), 3, pad_value=-1)
        >>> padded.tolist(), lengths.tolist()
        ([[1, 2, -1], [3, -1, -1]], [2, 1])
    """
    require_ragged(x, "sequence_pad", nested=False)
    offsets = get_concrete(x.offsets)
    lengths = None if offsets is None else np.diff(offsets)
    size = -1 if length is None else get_static_size(length, "length", minimum=-1)
    if size == -1:
        if lengths is None:
            raise ValueError("The longest length is unknown under jit. Pass a fixed length.")
        size = int(lengths.max(initial=0))
    _check_layout(x.num_sequences, size, lengths)
    return _sequence_pad(x, arguments.get_pad_value(pad_value), size)


def sequence_unpad(
    x: Shaped[ArrayLike, "B L ..."], lengths: Counts, *, capacity: int | None = None
) -> Ragged:
    """Pack the first `lengths[b]` rows of each `x[b]`. The padding is ignored, even NaN.

    Args:
        x: `[B, L, ...]`.
        lengths: `[B]` integers from 0 to L.
        capacity: of the result. The default, `B * L`, suffices for any lengths.

    Returns:
        B sequences of rows `[...]`.

    Example:
        >>> rx.sequence_unpad([[1, 2, 0], [3, 0, 0]], [2, 1]).to_lists()
        [[1, 2], [3]]
    """
    array = _validate_rows(as_array(x))
    if array.ndim < 2:
        raise ValueError(f"x must be a padded array [B, L, ...], but has shape {array.shape}.")
    count, length = array.shape[:2]
    lengths, concrete = _validate_counts(lengths, "lengths", count)
    _check_layout(count, length, concrete)
    size = count * length if capacity is None else get_static_size(capacity, "capacity")
    if concrete is not None and isinstance(size, int) and concrete.sum() > size:
        raise ValueError(f"The sequences have {concrete.sum()} rows, but the capacity is {size}.")
    return _sequence_unpad(array, lengths, size)


def _validate_rows(x: ArrayLike) -> Array:
    """Validate an array `[B, ...]` like the values of a `Ragged`: no text or oversized integers."""
    return Ragged(x, [0]).values


def _validate_counts(values: Counts, name: str, size: Size) -> tuple[Array, np.ndarray | None]:
    """Validate `size` nonnegative integers. Also return them in NumPy, unless they are traced."""
    counts = as_integers(values, name)
    if counts.shape != (size,):
        raise ValueError(f"{name} must have shape [{size}], one per item, but have {counts.shape}.")
    concrete = get_concrete(counts)
    if concrete is not None and (concrete < 0).any():
        raise ValueError(f"{name}[{concrete.argmin()}] is {concrete.min()}, which is negative.")
    return counts, concrete


def _compute_offsets(counts: Int[Array, " B"]) -> Int32[Array, " B+1"]:
    """Return the prefix sums of `counts`. An int32 overflow makes them decrease, so invalid."""
    counts = replicate_tree(counts)
    narrow = counts.astype(jnp.int32)
    narrow = jnp.where(narrow.astype(counts.dtype) == counts, narrow, -1)
    return jnp.pad(jnp.cumsum(narrow, dtype=jnp.int32), (1, 0))


def _check_layout(count: Size, length: Size, lengths: np.ndarray | None) -> None:
    if not isinstance(count * length, int):
        return
    if count * length > INT32_MAX:
        raise ValueError(f"{count} sequences of {length} rows exceed 2**31 rows. Split the batch.")
    if lengths is not None and (lengths > length).any():
        raise ValueError(
            f"Sequence {lengths.argmax()} has {lengths.max()} rows, but the padded length is "
            f"{length}. Nothing is truncated: pad to at least {lengths.max()}."
        )


@jax.jit
def _sequence_reverse(x: Ragged) -> Ragged:
    rows, offsets, row_shape = unpack_ragged(x)
    starts, capacity = offsets[:-1], rows.shape[0]
    rows = copy_runs(rows, starts, starts, jnp.diff(offsets), capacity=capacity, reverse=True)
    return x.with_values(rows.reshape(capacity, *row_shape))


@functools.partial(jax.jit, static_argnums=2)
def _sequence_pad(x: Ragged, pad_value: ArrayLike | None, length: int) -> tuple[Array, Array]:
    rows, offsets, row_shape = unpack_ragged(x)
    count, lengths = x.num_sequences, jnp.diff(offsets)
    targets = jnp.arange(count, dtype=jnp.int32) * length
    rows = copy_runs(rows, offsets[:-1], targets, lengths, capacity=count * length, reverse=False)
    result = rows.reshape(count, length, *row_shape)
    if pad_value is not None:
        is_pad = jnp.arange(length)[None] >= lengths[:, None]
        result = arguments.apply_padding(result, is_pad, pad_value)
    return result, lengths


@functools.partial(jax.jit, static_argnums=2)
def _sequence_unpad(x: Array, lengths: Array, capacity: int) -> Ragged:
    offsets = _compute_offsets(lengths)
    sources = jnp.arange(x.shape[0], dtype=jnp.int32) * x.shape[1]
    rows = as_matrix(lax.collapse(replicate_tree(x), 0, 2))
    targets, lengths = offsets[:-1], jnp.diff(offsets)
    rows = copy_runs(rows, sources, targets, lengths, capacity=capacity, reverse=False)
    return Ragged.unchecked(rows.reshape(capacity, *x.shape[2:]), offsets)


def sequence_expand(
    x: Ragged | Shaped[ArrayLike, "B ..."],
    counts: Counts,
    *,
    capacity: int,
    num_sequences: int | None = None,
) -> Any:
    """Repeat item `i` of `x`, a row or a sequence, `counts[i]` times.

    Args:
        x: an array `[B, ...]`, or a `Ragged` of B sequences that is not nested.
        counts: `[B]` integers; 0 drops the item. `y.lengths` gives one copy per row of `y`.
        capacity: the rows of the result.
        num_sequences: for a `Ragged` `x`, the sequences of the result; padding sequences are empty.
            The default is the sum of the counts, or `capacity` where they are traced.

    Returns:
        For an array, `[capacity, ...]` with zeros after the copies. For a `Ragged`, a `Ragged` in
        which each copy is a separate sequence.

    Example:
        >>> rx.sequence_expand([7, 8, 9], [2, 0, 1], capacity=4).tolist()
        [7, 7, 9, 0]
        >>> rx.sequence_expand(rx.Ragged.from_lists([[1, 2], [3]]), [2, 1], capacity=8).to_lists()
        [[1, 2], [1, 2], [3]]
    """
    capacity = get_static_size(capacity, "capacity")
    if not isinstance(x, Ragged):
        if num_sequences is not None:
            raise ValueError("num_sequences applies only where x is a Ragged.")
        rows = _validate_rows(x)
        counts, concrete = _validate_counts(counts, "counts", rows.shape[0])
        _check_capacity(concrete, "rows", "capacity", capacity)
        return _expand_rows(rows, counts, capacity)

    require_ragged(x, "sequence_expand", nested=False)
    counts, concrete = _validate_counts(counts, "counts", x.num_sequences)
    if concrete is not None and (offsets := get_concrete(x.offsets)) is not None:
        _check_capacity(concrete.astype(np.int64) * np.diff(offsets), "rows", "capacity", capacity)
    if num_sequences is not None:
        num_sequences = get_static_size(num_sequences, "num_sequences")
        _check_capacity(concrete, "sequences", "num_sequences", num_sequences)
        return _expand_sequences(x, counts, capacity, num_sequences)
    if concrete is None:
        return _expand_sequences(x, counts, capacity, capacity)
    copies = get_static_size(concrete.sum(), "The sum of the counts")
    # Rounding up the sequence count limits recompilation.
    expanded = _expand_sequences(x, counts, capacity, round_up_capacity(copies))
    return Ragged.unchecked(expanded.values, expanded.offsets[: copies + 1])


def _check_capacity(sizes: np.ndarray | None, unit: str, name: str, capacity: Size) -> None:
    if sizes is not None and isinstance(capacity, int) and sizes.sum() > capacity:
        raise ValueError(
            f"The copies make {sizes.sum()} {unit}, but {name} is {capacity}. "
            f"Pass {name}={sizes.sum()} or more."
        )


@functools.partial(jax.jit, static_argnums=2)
def _expand_rows(x: Array, counts: Array, capacity: int) -> Array:
    matrix = as_matrix(replicate_tree(x))
    rows = kernels.broadcast_rows(matrix, _compute_offsets(counts), None, None, capacity=capacity)
    return rows.reshape(capacity, *x.shape[1:])


@functools.partial(jax.jit, static_argnums=(2, 3))
def _expand_sequences(x: Ragged, counts: Array, capacity: int, num_sequences: int) -> Ragged:
    rows, offsets, row_shape = unpack_ragged(x)
    copies = _compute_offsets(counts)
    starts = _expand_rows(offsets[:-1], counts, num_sequences)
    lengths = _expand_rows(jnp.diff(offsets), counts, num_sequences)
    new_offsets = _compute_offsets(lengths)
    shifts = _expand_rows(starts - new_offsets[:-1], lengths, capacity)
    positions = jnp.arange(capacity, dtype=jnp.int32)
    expanded = take(rows, jnp.where(positions < new_offsets[-1], positions + shifts, SKIP))
    valid = are_offsets_valid(offsets, rows.shape[0]) & are_offsets_valid(copies, num_sequences)
    valid &= are_offsets_valid(new_offsets, capacity)
    expanded = kernels.mask_with_nan(valid, expanded).reshape(capacity, *row_shape)
    # Offsets beyond the capacity make the next operator give NaN too.
    overflowing = jnp.minimum(jnp.arange(num_sequences + 1, dtype=jnp.int32), 1) * (capacity + 1)
    return Ragged.unchecked(expanded, jnp.where(valid, new_offsets, overflowing))
