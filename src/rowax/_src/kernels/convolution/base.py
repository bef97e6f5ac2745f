"""`convolve` and its transposes, with their XLA references and derivatives."""

from typing import Any

import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jaxtyping import Array, Bool, Float

from rowax._src.kernels import entries
from rowax._src.kernels.entries import EntryRows, Offsets, gather_rows, get_sum_dtype, mask_with_nan
from rowax._src.kernels.ids.base import get_segment_ids
from rowax._src.kernels.kernel import define_kernel, is_linear, sum_tangents
from rowax._src.kernels.sequences.base import broadcast_rows
from rowax._src.kernels.tiling import LoopIndex, Schedule, Tile, Tiling

Filters = Float[Array, "W D M"]
Features = Float[Array, "N M"]

# Matrix products need larger tiles than copies do.
_TILE_VALUES = 1 << 19


class _Windows:
    """The window of each row, a tile at a time."""

    def __init__(self, schedule: Schedule, rows: EntryRows, offsets: Offsets, taps: range) -> None:
        self.rows, self.offsets, self.taps = rows, offsets, jnp.array(taps, jnp.int32)
        self.segment_ids = get_segment_ids(offsets, rows.shape[0])
        self.tiling = Tiling(schedule, rows.shape[0], len(taps) * rows.shape[1], _TILE_VALUES)

    def gather_tile(self, tile: Tile) -> tuple[Float[Array, "size W*D"], Bool[Array, "size 1"]]:
        """Return the tile's windows, and a mask of its rows that are used and `is_new`."""
        segment_ids = tile.get_rows(self.segment_ids)
        used = (tile.is_new & (segment_ids < self.offsets.shape[0] - 1))[:, None]
        first, end = (gather_rows(self.offsets, segment_ids + side)[:, None] for side in (0, 1))
        positions = tile.positions[:, None] + self.taps
        inside = used & (positions >= first) & (positions < end)
        windows = jnp.where(inside[..., None], gather_rows(self.rows, positions), 0)
        return lax.collapse(windows, 1, 3), used


def _multiply_matrices(left: Array, right: Array) -> Array:
    return jnp.dot(left, right, preferred_element_type=get_sum_dtype(left.dtype))


def convolve_transposed(
    outputs: Features, offsets: Offsets, filters: Filters, start: int
) -> EntryRows:
    """Apply the transpose of `convolve` in its rows."""
    mirrored = filters[::-1].swapaxes(1, 2)
    return convolve(outputs, offsets, mirrored, None, start=1 - filters.shape[0] - start)


@define_kernel(
    lambda x, _, filters, __, start: ShapeDtypeStruct((x.shape[0], filters.shape[2]), x.dtype),
    version=1,
)
def convolve(
    schedule: Schedule,
    rows: EntryRows,
    offsets: Offsets,
    filters: Filters,
    bias: Float[Array, " M"] | None,
    *,
    start: int,
) -> Features:
    """Multiply each row's window by `filters`, and add `bias`. All have one float dtype."""
    windows = _Windows(schedule, rows, offsets, range(start, start + filters.shape[0]))
    valid = entries.are_offsets_valid(offsets, rows.shape[0])

    def process_tile(index: LoopIndex, result: Features) -> Features:
        tile = windows.tiling[index]
        inputs, used = windows.gather_tile(tile)
        outputs = _multiply_matrices(inputs, lax.collapse(filters, 0, 2))
        outputs = outputs if bias is None else outputs + bias[None]
        return tile.set_rows(result, mask_with_nan(valid, jnp.where(used, outputs, 0)))

    initial = mask_with_nan(valid, jnp.zeros((rows.shape[0], filters.shape[2]), rows.dtype))
    return windows.tiling.run_loop(offsets[-1], process_tile, initial)


@convolve.def_jvp
def _convolve_jvp(operands: Any, tangents: Any, *, start: int) -> Features | None:
    rows, offsets, filters, _ = operands
    unbiased = rows, offsets, filters, None
    tangent = convolve.compute_linear_tangent((0, 2), unbiased, tangents, start=start)
    if tangents[3] is None:
        return tangent
    block = jnp.broadcast_to(tangents[3], (offsets.shape[0] - 1, filters.shape[2]))
    bias_tangent = broadcast_rows(block, offsets, None, None, capacity=rows.shape[0])
    return sum_tangents([tangent, bias_tangent])


@convolve.def_transpose
def _convolve_transpose(
    cotangent: Features, rows: EntryRows, offsets: Offsets, filters: Filters, _: None, *, start: int
) -> EntryRows | Filters:
    if is_linear(rows):
        return convolve_transposed(cotangent, offsets, filters, start)
    return correlate(rows, offsets, cotangent, window=filters.shape[0], start=start)


@define_kernel(
    lambda x, _, y, window, start: ShapeDtypeStruct((window, x.shape[1], y.shape[1]), x.dtype),
    version=1,
)
def correlate(
    schedule: Schedule,
    rows: EntryRows,
    offsets: Offsets,
    outputs: Features,
    *,
    window: int,
    start: int,
) -> Filters:
    """Apply the transpose of `convolve` in its filters."""
    windows = _Windows(schedule, rows, offsets, range(start, start + window))

    def process_tile(index: LoopIndex, sums: Float[Array, "W*D M"]) -> Float[Array, "W*D M"]:
        tile = windows.tiling[index]
        inputs, used = windows.gather_tile(tile)
        return sums + _multiply_matrices(inputs.T, jnp.where(used, tile.get_rows(outputs), 0))

    zeros = jnp.zeros((window * rows.shape[1], outputs.shape[1]), get_sum_dtype(rows.dtype))
    sums = windows.tiling.run_loop(offsets[-1], process_tile, zeros).astype(rows.dtype)
    sums = sums.reshape(window, rows.shape[1], outputs.shape[1])
    return mask_with_nan(entries.are_offsets_valid(offsets, rows.shape[0]), sums)


correlate.def_linear_in(0, 2)


@correlate.def_transpose
def _correlate_transpose(
    cotangent: Filters, rows: EntryRows, offsets: Offsets, outputs: Features, start: int, **_: int
) -> EntryRows | Features:
    if is_linear(rows):
        return convolve_transposed(outputs, offsets, cotangent, start)
    return convolve(rows, offsets, cotangent, None, start=start)
