"""Converts raw ids, which are 64-bit integers or strings, to Arrow columns, and hashes them."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowax._src.containers import Ragged, round_up_capacity
from rowax._src.containers.host import INT32_MAX
from rowax._src.containers.ragged import is_arrow_list
from rowax._src.data.hash_table import Indices, compute_hashes

_ID_TYPE_MESSAGE = "ids must be all strings, or all integers in the range of int64 or uint64"


def hash_ids(values: Any, num_rows: int, *, seed: int = 0) -> Indices | Ragged:
    """Map raw ids to rows by hashing. Different ids may share a row; `IdMap` never does.

    The row is `XXH64(bytes, seed) % num_rows`, over a string's UTF-8 or an integer's eight
    little-endian bytes. It is the same in every process and release.

    Args:
        values: integers or strings, in a list, a NumPy array, or an Arrow or pandas column. Nested
            lists give a `Ragged`, and an array keeps its shape. A missing value gets row 0.
        num_rows: V.
        seed: from 0 to 2**64 - 1. Another seed makes other ids collide.

    Example:
        >>> rx.data.hash_ids(["red", "blue", "red"], 1000).tolist()
        [506, 607, 506]
    """
    num_rows, seed = operator.index(num_rows), operator.index(seed)
    if not (1 <= num_rows <= INT32_MAX and 0 <= seed < 2**64):
        raise ValueError(f"need 1 <= num_rows < 2**31 and 0 <= seed < 2**64: {num_rows}, {seed}.")
    return map_ids(values, lambda column: hash_to_rows(column, num_rows, seed))


def hash_to_rows(column: pa.Array, num_rows: int, seed: int = 0) -> Indices:
    return (compute_hashes(column, seed) % np.uint64(num_rows)).astype(np.int32)


def map_ids(values: Any, get_rows: Callable[[pa.Array], Indices]) -> Any:
    """Return rows in the layout of `values`, with 0 for missing values.

    `get_rows` gets the others as a column of int64, uint64 or large strings, which is not empty.
    """
    if isinstance(values, Ragged):
        inner = values.innermost
        rows = np.zeros(inner.capacity, np.int32)
        value_count = int(inner.offsets[-1])
        rows[:value_count] = map_ids(np.asarray(inner.values)[:value_count], get_rows)
        return values.with_values(rows)
    if getattr(values, "ndim", 1) > 1:
        return map_ids(np.ravel(values), get_rows).reshape(values.shape)
    column = _as_column(values)
    if is_arrow_list(column):
        inner = map_ids(column.flatten(), get_rows)
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        capacity = None if isinstance(inner, Ragged) else round_up_capacity(len(inner))
        return Ragged.from_lengths(inner, lengths, capacity)
    if len(column) and not column.null_count:
        return get_rows(_widen_column(column))
    rows = np.zeros(len(column), np.int32)
    if column.null_count < len(column):
        rows[np.asarray(column.is_valid())] = get_rows(_widen_column(column.drop_null()))
    return rows


def _as_column(values: Any) -> pa.Array:
    if isinstance(values, str | bytes) or not np.iterable(values):
        raise TypeError(f"values must be a list or a column of ids. For one id, pass [{values!r}].")
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        try:
            values = _to_arrow(values)
        except (pa.ArrowException, OverflowError, TypeError) as error:
            raise TypeError(f"{_ID_TYPE_MESSAGE} ({error}). Convert them with str().") from error
    if isinstance(values, pa.ChunkedArray):
        values = _to_large_string(values).combine_chunks()
    return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values


def _to_arrow(values: Any) -> pa.Array | pa.ChunkedArray:
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind in "SUT":
        values = values.tolist()  # Arrow truncates NumPy's fixed-width strings at the first NUL.
    elif hasattr(values, "__array_namespace__") and dtype != np.object_:
        return pa.array(np.asanyarray(values))  # NumPy or JAX. Only among objects is NaN missing.
    elif not hasattr(values, "__len__"):
        values = list(values)
    try:
        return pa.array(values, from_pandas=True)
    except OverflowError:  # Arrow never infers uint64.
        return pa.array(values, _infer_unsigned_type(values), from_pandas=True)


def _infer_unsigned_type(items: Any) -> pa.DataType:
    inner = [x for item in items if np.iterable(item) and not isinstance(item, str) for x in item]
    return pa.large_list(_infer_unsigned_type(inner)) if inner else pa.uint64()


def _to_large_string(column: Any) -> Any:
    """Text of any layout, or bytes that must be UTF-8, as strings with 64-bit offsets."""
    text_types = pa.string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view()
    if column.type not in text_types and not pa.types.is_fixed_size_binary(column.type):
        return column
    try:
        return column.cast(pa.large_string())
    except pa.ArrowInvalid as error:
        raise ValueError(f"bytes ids must be UTF-8 ({error}). Use bytes.hex() on all.") from error


def _widen_column(column: pa.Array) -> pa.Array:
    column = _to_large_string(column)
    if column.type in (pa.int64(), pa.uint64(), pa.large_string()):
        return column
    if pa.types.is_integer(column.type):
        return column.cast(pa.int64())
    raise TypeError(
        f"{_ID_TYPE_MESSAGE}, but they are {column.type} (the first is {column[0]}). Floats round "
        "large ids, so read the column as strings, or as integers that may be null (pandas's "
        "'Int64')."
    )
