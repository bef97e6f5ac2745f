"""Loops in XLA over the used part of an array, so that the work is proportional to it."""

import enum
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32, Shaped

from rowax._src.kernels.entries import mask_rows

Carry = TypeVar("Carry")
LoopIndex = Int32[Array, ""] | int

# XLA would split larger tiles over threads, and wake them for each.
_TILE_VALUES = 1 << 13


class Schedule(enum.Enum):
    """How a kernel's XLA reference iterates over its rows. The results are the same."""

    TILED = "in a loop over tiles that stay in the cache, which suits one CPU"
    ONE_PASS = "all at once, since a loop with a dynamic trip count synchronizes with the host"

    @property
    def tiled(self) -> bool:
        return self is Schedule.TILED


class Tile(NamedTuple):
    """Rows `start` to `start + size`. The last tile overlaps its neighbour instead of the end.

    `is_new` marks the rows that are in no earlier tile.
    """

    start: LoopIndex
    size: int
    is_new: Bool[Array, " size"]

    @property
    def positions(self) -> Int32[Array, " size"]:
        return self.start + jnp.arange(self.size, dtype=jnp.int32)

    def get_rows(self, array: Shaped[Array, "N ..."]) -> Shaped[Array, "size ..."]:
        return lax.dynamic_slice_in_dim(array, self.start, self.size, allow_negative_indices=False)

    def set_rows(self, array: Shaped[Array, "N ..."], rows: Shaped[Array, "size ..."]) -> Array:
        """Return `array` with this tile's `is_new` rows replaced by `rows`."""
        rows = mask_rows(self.is_new, rows.astype(array.dtype), self.get_rows(array))
        return lax.dynamic_update_slice_in_dim(
            array, rows, self.start, 0, allow_negative_indices=False
        )


def is_compound_size(size: int) -> bool:
    """Whether `size` is symbolic, with several of `min`, `max`, `floordiv` and `mod` in it.

    The time that JAX takes to compare two sizes is exponential in the number of those terms.
    """
    return jax.export.is_symbolic_dim(size) and str(size).count("(") > 1


class Tiling:
    """Splits `capacity` rows into tiles of about `values` values, or into a single tile."""

    def __init__(
        self, schedule: Schedule, capacity: int, width: int, values: int = _TILE_VALUES
    ) -> None:
        rows = max(values // max(width, 16), 8)
        self.capacity = capacity
        is_tiled = schedule.tiled and not is_compound_size(capacity)
        self.size = jax.core.min_dim(capacity, rows) if is_tiled else capacity
        self.is_single_tile = self.size == capacity

    def __getitem__(self, index: LoopIndex) -> Tile:
        if self.is_single_tile:
            return Tile(0, self.size, jnp.ones(self.size, bool))
        start = jnp.minimum(index * self.size, self.capacity - self.size)
        return Tile(start, self.size, start + jnp.arange(self.size) >= index * self.size)

    def run_loop(
        self, used: LoopIndex, body: Callable[[LoopIndex, Carry], Carry], carry: Carry
    ) -> Carry:
        """Run `carry = body(index, carry)` on the tiles that contain the first `used` rows."""
        if self.is_single_tile:
            return body(0, carry)
        return lax.fori_loop(0, -(-jnp.minimum(used, self.capacity) // self.size), body, carry)
