"""Stochastic rounding of `weights + update` to bfloat16 or float16.

The random bits are a hash of a key and the flat index of each weight. `jax.random` cannot draw the
same bits for selected rows as for the full array, and does not run inside a row formula.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, UInt32

from rowax._src import kernels
from rowax._src.kernels import Entries
from rowax._src.kernels.formula import Scalars, Tables, get_flat_indices

RoundingKey = UInt32[Array, ""]
"""A key with `KEY_BIT` set, or 0 for rounding to the nearest value."""
KEY_BIT = np.uint32(1 << 31)


def is_narrow(dtype: DTypeLike) -> bool:
    """Return whether `dtype` is a float of fewer than 32 bits."""
    return jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4


def get_bits(values: Float[Array, "..."]) -> UInt32[Array, "..."]:
    """Return the bit patterns of `values` in float32."""
    return lax.bitcast_convert_type(lax.convert_element_type(values, jnp.float32), jnp.uint32)


def hash_counter(key: UInt32[Array, "..."], counter: Array) -> UInt32[Array, "..."]:
    """Return random bits for each counter, by MurmurHash3's finaliser."""
    bits = key + (counter.astype(jnp.uint32) + np.uint32(1)) * np.uint32(0x9E3779B9)
    bits = (bits ^ bits >> np.uint32(16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> np.uint32(13)) * np.uint32(0xC2B2AE35)
    return bits ^ bits >> np.uint32(16)


def round_sum(
    weights: Float[Array, "..."],
    update: Float[Array, "..."],
    bits: UInt32[Array, "..."],
    dtype: DTypeLike,
) -> Float32[Array, "..."]:
    """Return one of the two neighbours of `weights + update` in `dtype`, unbiased over `bits`."""
    narrow = jnp.finfo(dtype)
    exact = weights.astype(jnp.float32) + update.astype(jnp.float32)
    # Casts cannot find the neighbours, since XLA may drop one that is followed by its inverse.
    power = lax.bitcast_convert_type(get_bits(exact) & np.uint32(0x7F800000), jnp.float32)
    spacing = jnp.maximum(power, np.float32(narrow.tiny)) * np.float32(narrow.eps)
    spacing = jnp.maximum(spacing, jnp.finfo(jnp.float32).tiny)
    below = lax.floor(scaled := exact / spacing)
    rounds_up = (bits >> np.uint32(8)).astype(jnp.float32) * np.float32(2**-24) < scaled - below
    rounded = (below + rounds_up.astype(jnp.float32)) * spacing
    return lax.select(power < np.float32(np.inf), rounded, exact)


def hash_update(key: RoundingKey, update: Array, indices: Array) -> UInt32[Array, "..."]:
    """Return random bits that also depend on `update`, for optimizers that have no step count."""
    return hash_counter(key + get_bits(update), indices)


def make_rounding_constants(key: RoundingKey) -> Scalars:
    return key, key != 0, jnp.zeros((), jnp.uint32)


def round_row(
    constants: Scalars, weights: Float32[Array, " D"], update: Float[Array, " D"], dtype: DTypeLike
) -> Float32[Array, " D"]:
    """In a row formula, return `weights + update` rounded stochastically to `dtype`."""
    key, is_stochastic, row_offset = constants
    bits = hash_update(key, update, get_flat_indices(row_offset, len(update)))
    exact = (weights + update).astype(jnp.float32)
    return jnp.where(is_stochastic, round_sum(weights, update, bits, dtype), exact)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _add_rounded(
    num_rows: int, distinct: bool, table: Array, entries: Entries, key: RoundingKey
) -> Array:
    def add_row(constants: Scalars, update: Array, _: Tables, rows: Tables) -> tuple[None, Tables]:
        return None, (round_row(constants, rows[0], update, table.dtype),)

    options: Any = {"num_rows": num_rows, "distinct": distinct, "state": (table,)}
    constants = make_rounding_constants(key)
    return kernels.update_rows(entries, add_row, constants=constants, **options)[1][0]


@_add_rounded.defjvp
def _differentiate_sum(num_rows: int, distinct: bool, primals: Any, tangents: Any) -> Any:
    add = functools.partial(kernels.add, distinct=distinct)
    return _add_rounded(num_rows, distinct, *primals), jax.jvp(add, primals[:2], tangents[:2])[1]


add_rounded = jax.jit(_add_rounded, static_argnums=(0, 1))
"""`kernels.add` with stochastic rounding. Its derivative is that of the exact sum."""
