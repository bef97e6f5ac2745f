"""Conversion and validation of host values."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int32

INT32_MAX = 2**31 - 1


def as_array(values: Any) -> Any:
    """Return a JAX array unchanged, and convert any other `values` to a NumPy array."""
    if isinstance(values, jax.Array):
        return values
    array = np.asarray(values)
    # NumPy rounds a list of integers to floats if no single integer dtype represents them all.
    if isinstance(values, list | tuple) and array.dtype == float and (abs(array) >= 2**63).any():
        exact = np.array(values, object)
        return exact if _contains_python_integers(exact) else array
    return array


def _contains_python_integers(array: np.ndarray) -> bool:
    return array.dtype == object and all(isinstance(v, int | np.integer) for v in array.flat)


def narrow_integers(values: Any, name: str) -> Any:
    """Range-check and cast to int32 the host integers that JAX would otherwise wrap."""
    if not isinstance(values, np.ndarray):
        return values
    dtype = values.dtype
    is_wide = dtype.kind in "iu" and jax.dtypes.canonicalize_dtype(dtype) != dtype
    return as_integers(values, name) if is_wide or _contains_python_integers(values) else values


def get_concrete(values: Any) -> np.ndarray | None:
    """Return `values` in NumPy, or None if they are traced or not fully addressable."""
    if isinstance(values, jax.core.Tracer):
        return None
    if isinstance(values, jax.Array) and not values.is_fully_addressable:
        return None
    return np.asarray(values)


def as_integers(values: Any, name: str) -> Any:
    """Return an integer array. Host values become int32, because JAX would wrap larger ones."""
    values = as_array(values)
    on_host = isinstance(values, np.ndarray)
    if on_host and values.size == 0:
        return values.astype(np.int32)
    if values.dtype.kind not in "iu" and not _contains_python_integers(values):
        example = f" (the first is {values.flat[0]})" if on_host else ""
        raise TypeError(
            f"{name} must be integers, but have dtype {values.dtype}{example}. "
            "Convert them with .astype('int32')."
        )
    if not on_host or values.dtype == np.int32:
        return values
    for extreme in (values.max(), values.min()):
        if not -INT32_MAX - 1 <= int(extreme) <= INT32_MAX:
            raise ValueError(
                f"{name} contain {extreme}, which int32 cannot hold. "
                "Map raw ids to rows with rowax.data.IdMap or rowax.data.hash_ids."
            )
    return values.astype(np.int32)


def as_comparable_ids(values: Any, name: str) -> Any:
    """Return integers with the equalities of `values`. Wide host integers become ranks."""
    array = as_array(values)
    if isinstance(array, np.ndarray):
        is_wide = array.dtype.kind in "iu" and not np.can_cast(array.dtype, np.int32)
        if is_wide or _contains_python_integers(array):
            array = np.unique(array, return_inverse=True)[1].reshape(array.shape)
    return as_integers(array, name)


def check_id_range(
    ids: Int32[np.ndarray | Array, "..."], num_rows: int, padding_idx: int | None = None
) -> None:
    """Raise for the first id that is outside `[0, num_rows)` and is not `padding_idx`."""
    ids = np.asarray(ids)
    if ids.size == 0 or ids.view(np.uint32).max() < num_rows:
        return
    is_invalid = ((ids < 0) | (ids >= num_rows)) & (ids != padding_idx)
    if is_invalid.any():
        position = [int(axis) for axis in np.unravel_index(is_invalid.argmax(), ids.shape)]
        raise ValueError(
            f"id {ids[tuple(position)]} at position {position} is outside [0, {num_rows}). "
            "Use a table with more rows, map unknown ids to a row, or pass it as padding_idx."
        )
