"""Id validation: an out-of-range id raises on the host, and gives NaN on a device.

An operator passes its argument through `as_ids` before it enters `jit`, and through `as_kernel_ids`
inside. `check_ids` is the check of `as_ids`, for users whose ids reach the operator under `jit`.
"""

import operator
from typing import Any, SupportsIndex

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, Int32

from rowax._src.containers.host import as_integers, check_id_range
from rowax._src.containers.ragged import Ragged
from rowax._src.kernels import SKIP, is_in_range

_MAX_CONSTANT_BAGS = 1 << 16


def check_ids(ids: Any, num_rows: int, *, padding_idx: int | None = None) -> None:
    """Raise unless every id is an integer in `[0, num_rows)` or equals `padding_idx`.

    Operators run this check on NumPy arrays and lists, but cannot under `jit`. Call it in
    the input pipeline. A device array causes a host synchronization.

    Args:
        ids: an array or list of any shape, or a `Ragged`, whose padding entries are not checked.
        num_rows: V.
        padding_idx: an id that is allowed even outside the table.

    Example:
        >>> rx.check_ids([1, 4], num_rows=4)
        Traceback (most recent call last):
        ValueError: id 4 at position [1] is outside [0, 4). ...
    """
    if isinstance(ids, Ragged):
        inner = ids.innermost
        ids = np.asarray(inner.values)[: int(inner.offsets[-1])]
    check_id_range(as_integers(np.asarray(ids), "ids"), num_rows, padding_idx)


def as_ids(ids: Any, num_rows: int, padding_idx: int | None = None, name: str = "ids") -> Any:
    """Convert `ids` to an integer array or a `Ragged` of one, and range-check host values."""
    if not isinstance(ids, Ragged):
        ids = as_integers(ids, name)
        if isinstance(ids, np.ndarray):
            check_id_range(ids, num_rows, padding_idx)
        return ids
    inner = ids.innermost
    values = as_integers(inner.values, name)
    if isinstance(values, np.ndarray) and isinstance(inner.offsets, np.ndarray):
        check_id_range(values[: inner.offsets[-1]], num_rows, padding_idx)
    return ids if values is inner.values else ids.with_values(values)


def get_static_padding(padding_idx: SupportsIndex | None) -> int | None:
    """Convert `padding_idx` to a Python integer, for use as a static argument of `jit`."""
    return None if padding_idx is None else operator.index(padding_idx)


def as_kernel_ids(
    ids: Int[ArrayLike, "..."], num_rows: int, padding_idx: int | None = None
) -> Int32[Array, "..."]:
    """Convert `ids` to int32: `SKIP` for `padding_idx`, `num_rows` for other out-of-range ids."""
    ids = jnp.asarray(ids)
    # A uint32 that wraps becomes negative, and so stays outside the table.
    wide = ids if ids.dtype.itemsize == 8 else ids.astype(jnp.int32)
    narrow = jnp.where(is_in_range(wide, num_rows), wide, num_rows).astype(jnp.int32)
    limits = jnp.iinfo(ids.dtype)
    if padding_idx is None or not limits.min <= padding_idx <= limits.max:
        return narrow
    return jnp.where(ids == np.asarray(padding_idx, ids.dtype), SKIP, narrow)


def make_even_offsets(count: int, length: int) -> Int32[Array, " B+1"]:
    """Return the offsets of `count` bags of `length` ids, as a constant if they are few."""
    static = isinstance(count, int) and isinstance(length, int) and count <= _MAX_CONSTANT_BAGS
    xp: Any = np if static else jnp
    return xp.arange(count + 1, dtype=np.int32) * length
