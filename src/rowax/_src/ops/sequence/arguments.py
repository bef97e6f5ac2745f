"""Checks and conversions that the sequence operators share."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int32, Shaped

from rowax._src.containers import Ragged
from rowax._src.containers.host import INT32_MAX
from rowax._src.kernels import as_matrix, mask_rows, replicate_tree

PadValue = ArrayLike | Sequence[float]
Size = Any
"""An integer, or a symbolic dimension of `jax.export`, which has no public type."""


def require_ragged(x: object, operator_name: str, *, nested: bool = True) -> None:
    if not isinstance(x, Ragged):
        raise TypeError(
            f"{operator_name} takes a Ragged, not {type(x).__name__}. Pack the sequences with "
            "Ragged.from_lists, Ragged.from_lengths or sequence_unpad."
        )
    if not nested and isinstance(x.values, Ragged):
        raise ValueError(
            f"{operator_name} takes one level of sequences, but x is nested. Pass x.innermost."
        )


def unpack_ragged(x: Ragged) -> tuple[Shaped[Array, "N D"], Int32[Array, " B+1"], tuple[int, ...]]:
    """Return the innermost level of `x` as a matrix and int32 offsets, and its row shape."""
    inner = replicate_tree(x).innermost
    return as_matrix(inner.values), inner.offsets.astype(jnp.int32), inner.values.shape[1:]


def get_float_dtype(*arrays: ArrayLike) -> np.dtype:
    """Return the float dtype in which `arrays` are multiplied or averaged."""
    dtype = jnp.result_type(*arrays, float)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"The values must be real, but have dtype {dtype}.")
    return dtype


def get_static_size(size: Size, name: str, minimum: int = 0) -> Size:
    """Validate a `size` that determines a shape, and so must not be traced."""
    if jax.export.is_symbolic_dim(size):
        return size
    try:
        size = operator.index(size)
    except TypeError:
        raise TypeError(
            f"{name} determines a shape, so it must be a Python integer, not {size!r}. "
            "Under jit, make it a static argument."
        ) from None
    if not minimum <= size <= INT32_MAX:
        raise ValueError(f"{name} must be at least {minimum} and below 2**31, not {size}.")
    return size


def get_pad_value(pad_value: PadValue) -> ArrayLike | None:
    """Return `pad_value` as an array, or None for the default 0, which the kernels write."""
    if type(pad_value) is int and pad_value == 0:
        return None
    return np.asarray(pad_value) if isinstance(pad_value, Sequence) else pad_value


def apply_padding(rows: Array, is_pad: Bool[Array, "..."], pad_value: ArrayLike) -> Array:
    """Write `pad_value` into `rows` where `is_pad`, a mask over their leading axes, is true."""
    row_shape, pad_shape = rows.shape[is_pad.ndim :], jnp.shape(pad_value)
    if jnp.size(pad_value) != 1 and pad_shape != row_shape:
        raise ValueError(f"pad_value must be a scalar or one row {row_shape}, but is {pad_shape}.")
    keeps_type = jnp.issubdtype(rows.dtype, jnp.inexact)
    pad = jnp.asarray(pad_value, rows.dtype if keeps_type else jnp.result_type(rows, pad_value))
    pad = jnp.broadcast_to(pad if pad_shape == row_shape else pad.reshape(()), rows.shape)
    return mask_rows(is_pad, pad, rows)
