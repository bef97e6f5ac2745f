"""Pooling of bags of rows, shared by lookups and sequences."""

import functools
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from rowax._src import kernels
from rowax._src.containers import Ragged

Mode = Literal["sum", "mean", "sqrt", "max"]
POOL_MODES: tuple[Mode, ...] = get_args(Mode)
# The 32-bit words per id that a sparse gradient and its sort allocate.
_WORDS_PER_ID = 9


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _reserve_gradient_memory(size: int, table: Array, offsets: Int32[Array, " B+1"]) -> Array:
    return offsets


@_reserve_gradient_memory.defjvp
def _reserve_memory_jvp(size: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return kernels.make_room(primals[1], size=size), tangents[1]


def pool_bags(
    rows: Float[Array, "V D"],
    ids: Int32[Array, " N"] | None,
    offsets: Int32[Array, " B+1"],
    mode: str,
    scale: Float[Array, " N"] | None = None,
) -> tuple[Float[Array, "B D"], Bool[Array, "B 1"]]:
    """Return the bags pooled in at least float32, and a mask of the empty bags, which give 0."""
    if ids is not None:
        size = 4 * (_WORDS_PER_ID * ids.shape[0] + offsets.shape[0] * rows.shape[1])
        if isinstance(size, int) and size >= kernels.MMAP_BYTES:
            offsets = _reserve_gradient_memory(size, rows, offsets)
    if mode == "max":
        maxima, argmax = kernels.pool_max(rows, ids, offsets, scale)
        return maxima, argmax[:, :1] == kernels.SKIP
    sums, counts = kernels.pool(rows, ids, offsets, scale)
    empty = counts[:, None] == 0
    if mode == "sum":
        return sums, empty
    divisors = jnp.maximum(counts[:, None], 1).astype(sums.dtype)
    return sums / (divisors if mode == "mean" else jnp.sqrt(divisors)), empty


def replace_innermost(sequences: Ragged, pooled: Float[Array, "B ..."]) -> Any:
    if not isinstance(sequences.values, Ragged):
        return pooled
    return Ragged.unchecked(replace_innermost(sequences.values, pooled), sequences.offsets)
