"""Convolution along each sequence, and its fusion with a lookup and max pooling."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from rowax._src import kernels
from rowax._src.containers import Ragged
from rowax._src.containers.host import INT32_MAX, as_array
from rowax._src.containers.ids import as_ids, as_kernel_ids, get_static_padding
from rowax._src.kernels import Entries, get_sum_dtype, replicate_tree, shard_like
from rowax._src.kernels.conv_max.base import as_taps, mask_padding_ids
from rowax._src.ops.sequence import arguments
from rowax._src.ops.sequence.arguments import get_static_size, require_ragged, unpack_ragged
from rowax._src.tables import TableLike, as_table, get_kernel_operands

# A row for each word costs as much as 3 entries, and on a CPU as much as one for every 12 values.
_ENTRIES_PER_ROW, _VALUES_PER_ENTRY = 3, 12


def sequence_conv(
    x: Ragged,
    filter: Float[ArrayLike, "window*D M"],
    *,
    window: int,
    start: int | None = None,
    bias: Float[ArrayLike, " M"] | None = None,
) -> Ragged:
    """Convolve each sequence with `filter`, with zero padding at the sequence's boundaries.

    Args:
        x: sequences of rows of D values, in any shape. If it is nested, its innermost level.
        filter: `[window * D, M]`. Rows `j * D` to `(j + 1) * D` multiply `x[t + start + j]`.
        window: the number of input rows per output.
        start: where the window of row `t` begins, relative to `t`. The default is `-(window // 2)`,
            and `1 - window` is causal.
        bias: `[M]`, added to the rows that are not padding.

    Returns:
        The same sequences, with rows `[M]`.

    Example:
        >>> x = rx.Ragged.from_lists([[1.0, 2.0, 4.0], [8.0]])
        >>> rx.sequence_conv(x, jnp.ones((3, 1)), window=3).to_lists()
        [[[3.0], [7.0], [6.0]], [[8.0]]]
    """
    require_ragged(x, "sequence_conv")
    bias = None if bias is None else as_array(bias)
    return _sequence_conv(x, as_array(filter), bias, *check_window(window, start))


def check_window(window: int, start: int | None) -> tuple[int, int]:
    """Validate `window` and `start`, and resolve the default `start`."""
    window = get_static_size(window, "window", minimum=1)
    return window, -(window // 2) if start is None else get_static_size(start, "start", -INT32_MAX)


def _split_taps(filter: Array, window: int, width: int) -> Float[Array, "window D M"]:
    if filter.ndim != 2 or filter.shape[0] != window * width:
        raise ValueError(
            f"filter must have shape [window * D, M] = [{window} * {width}, M], "
            f"but has {filter.shape}."
        )
    return filter.reshape(window, width, filter.shape[1])


@functools.partial(jax.jit, static_argnums=(3, 4))
def _sequence_conv(x: Ragged, filter: Array, bias: Array | None, window: int, start: int) -> Ragged:
    (rows, offsets, _), (filter, bias) = unpack_ragged(x), replicate_tree((filter, bias))
    dtype = arguments.get_float_dtype(rows, filter)
    filters = _split_taps(filter, window, rows.shape[1]).astype(dtype)
    if bias is not None:
        if bias.shape != filter.shape[1:]:
            raise ValueError(f"bias must have shape {filter.shape[1:]}, but has {bias.shape}.")
        bias = jnp.asarray(bias, dtype)
    return x.with_values(kernels.convolve(rows.astype(dtype), offsets, filters, bias, start=start))


def lookup_conv_max(
    table: TableLike,
    ids: Ragged,
    filter: Float[Array, "window*D M"],
    *,
    window: int,
    start: int | None = None,
    padding_idx: int | None = None,
) -> Float[Array, "B M"]:
    """Fuse `sequence_pool(sequence_conv(lookup(table, ids), filter, ...), "max")`.

    The convolution is linear in the word vectors, so each distinct word is multiplied once, and
    only the window of each maximum gets a gradient. It has reverse derivatives only.
    """
    require_ragged(ids, "The text CNN", nested=False)
    table, padding_idx = as_table(table), get_static_padding(padding_idx)
    ids = as_ids(ids, table.shape[0], padding_idx)
    return _lookup_conv_max(table, ids, filter, *check_window(window, start), padding_idx)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _lookup_conv_max(
    table: TableLike, ids: Ragged, filter: Array, window: int, start: int, padding_idx: int | None
) -> Array:
    words, offsets, row_shape = unpack_ragged(ids)
    if words.shape[1] != 1:
        raise ValueError(f"Ragged ids must have one id per row, not shape {row_shape}.")
    words = as_kernel_ids(words[:, 0], table.shape[0], padding_idx)
    matrix, rows = get_kernel_operands(table, words)
    filters = _split_taps(replicate_tree(filter), window, matrix.shape[1])
    filters = filters.astype(get_sum_dtype(table.dtype))
    operands = kernels.unify_varying_axes([matrix, rows, offsets, filters])
    return _compute_maxima(*operands, start).astype(jnp.result_type(matrix, filter))


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _compute_maxima(table: Array, ids: Array, offsets: Array, filters: Array, start: int) -> Array:
    return kernels.lookup_conv_max(table, ids, offsets, filters, start=start)[0]


def _maxima_fwd(
    table: Array, ids: Array, offsets: Array, filters: Array, start: int
) -> tuple[Array, tuple[Array, ...]]:
    maxima, argmax = kernels.lookup_conv_max(table, ids, offsets, filters, start=start)
    return maxima, (table, ids, offsets, filters, argmax)


def _is_cheaper_by_words(taps: int, words: int, width: int) -> bool:
    """Return whether a gradient row per word costs less than an entry per tap of each maximum."""
    if not isinstance(taps + words + width, int):
        return False
    on_cpu = jax.default_backend() == "cpu"
    return taps > words * max(_ENTRIES_PER_ROW, on_cpu * width / _VALUES_PER_ENTRY) > 0


def _maxima_bwd(
    start: int, residuals: tuple[Array, ...], cotangent: Array
) -> tuple[Array | None, ...]:
    table, ids, offsets, filters, argmax = residuals
    (window, width, features), taps = filters.shape, as_taps(filters)
    options = {"window": window, "start": start}
    if _is_cheaper_by_words(window * argmax.size, ids.shape[0], width):
        words = mask_padding_ids(ids, offsets)
        operands = table, words, offsets, taps, argmax.ravel(), cotangent.ravel()
        row_grads, tap_grads = kernels.conv_max_gradient(*operands, **options)
        entries = Entries(words, None, None, row_grads)
    else:
        words, columns, scale = kernels.conv_max_entries(ids, offsets, argmax, cotangent, **options)
        entries = Entries(words, columns, scale, taps)
        bags = jnp.arange(window * features + 1, dtype=jnp.int32) * argmax.shape[0]
        tap_grads, _ = kernels.pool(table, words, bags, scale)
    table_grad = kernels.scatter(entries, num_rows=table.shape[0], dtype=table.dtype)
    filter_grads = tap_grads.reshape(window, features, width).swapaxes(1, 2)
    return shard_like(table_grad, table, 2), None, None, filter_grads


_compute_maxima.defvjp(_maxima_fwd, _maxima_bwd)
