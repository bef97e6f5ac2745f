"""Result types, XLA references and transformation rules."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jaxtyping import Array, Bool, Float, Int32

from rowax._src.kernels.entries import (
    Offsets,
    add_batch_axis,
    are_offsets_valid,
    as_matrix,
    contract_arrays,
    gather_rows,
    get_sum_dtype,
    get_types,
    make_indices,
    mask_rows,
    mask_with_nan,
    merge_batch,
)
from rowax._src.kernels.ids.base import get_segment_ids
from rowax._src.kernels.kernel import Kernel, define_kernel
from rowax._src.kernels.selection import widen_floats
from rowax._src.kernels.sharding import Labels, Shard, label_replicated
from rowax._src.kernels.tiling import LoopIndex, Schedule

Queries = Float[Array, "N H D"]
Keys = Float[Array, "M G D"]
Shifts = Int32[Array, " B"] | None
Residuals = Float[Array, "N H 2"]
"""Defined by each implementation. The reference stores the max score and the softmax's divisor."""
Scores = Float[Array, "blocks G H/G queries keys"]
Mask = Bool[Array, "blocks 1 1 queries keys"]

_MAX_BLOCK_SIZE = 128
# Blocks with similar iteration counts run together: in a few large batches, or in many that stay
# in a CPU's cache.
_BATCH_COUNT, _CACHED_ROWS = 4, 256

_compute_scores = functools.partial(contract_arrays, "bqghd,bkgd->bghqk")


class _Blocks:
    """The queries or the keys, split into blocks that each lie in one sequence.

    No block mixes sequences, so a NaN stays in its own. A block is at most half as long as the
    capacity allows the mean sequence to be, so the blocks total at most 1.5 times the capacity.
    """

    def __init__(self, arrays: Any, offsets: Offsets, shifts: Shifts = None) -> None:
        self.arrays, self.capacity = arrays, arrays[0].shape[0]
        self.valid = are_offsets_valid(offsets, self.capacity)
        self.offsets = jnp.where(self.valid, offsets, 0)
        # The extra last sequence owns the padding blocks.
        self.lengths = jnp.pad(jnp.diff(self.offsets), (0, 1))
        self.shifts = jnp.zeros_like(offsets) if shifts is None else jnp.pad(shifts, (0, 1))
        half = self.capacity // jax.core.max_dim(2 * (offsets.shape[0] - 1), 1)
        half = min(max(half, 1), _MAX_BLOCK_SIZE) if isinstance(half, int) else 16
        self.size = 1 << (half.bit_length() - 1)

    def gather_rows(self, sequences: Array, starts: Array) -> tuple[Any, Array, Array]:
        """Return the blocks at `starts` in `sequences`, their shifted positions, and their mask."""
        indices = starts[:, None] + make_indices(self.size)
        mask = indices < self.lengths[sequences, None]
        rows = self.offsets[sequences, None] + indices
        blocks = [mask_rows(mask, gather_rows(x, rows)) for x in self.arrays]
        return blocks, indices + self.shifts[sequences, None], mask


def _fold_blocks(
    schedule: Schedule,
    queries: _Blocks,
    keys: _Blocks,
    causal: bool,
    visit: Callable[[Any, Any, Any, Mask], Any],
    init_carry: Callable[[Any], Any],
    by_keys: bool = False,
) -> Any:
    """For each block of queries (or of keys), fold `visit` over the other side's blocks.

    The carry starts as `init_carry(outer rows)`, and its arrays have the leading axes
    `[blocks, size]`. They are returned packed as the outer side was, with zeros in padding rows.
    """
    outer, inner = (keys, queries) if by_keys else (queries, keys)
    count, batch_count = outer.capacity // outer.size + outer.offsets.shape[0], _BATCH_COUNT
    if schedule.tiled and isinstance(count, int):
        batch_count = -(-count * outer.size // _CACHED_ROWS)
    count = -(-count // batch_count) * batch_count
    block_counts = -(-outer.lengths[:-1] // outer.size)
    first_blocks = jnp.cumsum(jnp.pad(block_counts, (1, 0)), dtype=jnp.int32)
    sequences = get_segment_ids(first_blocks, count)
    starts = (make_indices(count) - first_blocks[sequences]) * outer.size
    low, high, shifts = jnp.zeros_like(starts), inner.lengths[sequences], queries.shifts[sequences]
    if causal and by_keys:
        low = jnp.maximum(starts - shifts, 0)
    elif causal:
        high = jnp.minimum(high, starts + shifts + outer.size)
    iterations = -(-jnp.maximum(high - low, 0) // inner.size)
    order = jnp.argsort(iterations).astype(jnp.int32)

    def run_batch(blocks: Int32[Array, " blocks"]) -> Any:
        fixed = outer.gather_rows(sequences[blocks], starts[blocks])

        def visit_block(index: LoopIndex, carry: Any) -> Any:
            current = inner.gather_rows(sequences[blocks], low[blocks] + index * inner.size)
            q, k = (current, fixed) if by_keys else (fixed, current)
            mask = q[2][:, :, None] & k[2][:, None]
            if causal:
                mask &= q[1][:, :, None] >= k[1][:, None]
            return visit(carry, q[0], k[0], mask[:, None, None])

        carry = lax.fori_loop(0, iterations[blocks].max(), visit_block, init_carry(fixed[0]))
        # As matrices, or a GPU would store them head by head and then transpose them all.
        return jax.tree.map(as_matrix, merge_batch(carry))

    results = merge_batch(lax.map(run_batch, order.reshape(batch_count, count // batch_count)))
    segments = get_segment_ids(outer.offsets, outer.capacity)
    block, row = divmod(make_indices(outer.capacity) - outer.offsets[segments], outer.size)
    ranks = jnp.argsort(order).astype(jnp.int32)
    slots = gather_rows(ranks, first_blocks[segments] + block) * outer.size + row
    used = make_indices(outer.capacity) < outer.offsets[-1]
    types = jax.eval_shape(init_carry, [x[None] for x in outer.arrays])
    return jax.tree.map(
        lambda x, y: mask_rows(used, gather_rows(x, slots)).reshape(y.shape[1:]), results, types
    )


def _group_heads(array: Float[Array, "N H D"], keys: Keys) -> Float[Array, "N G H/G D"]:
    rows, heads, width = array.shape
    return array.reshape(rows, keys.shape[1], heads // keys.shape[1], width)


def _sum_over_keys(weights: Scores, rows: Array) -> Float[Array, "blocks queries G H/G D"]:
    return contract_arrays("bghqk,bkgd->bqghd", weights.astype(rows.dtype), rows)


def _sum_over_queries(weights: Scores, rows: Array) -> Float[Array, "blocks keys G D"]:
    return contract_arrays("bghqk,bqghd->bkgd", weights.astype(rows.dtype), rows)


def _get_attend_types(queries: Queries, keys: Keys, values: Keys, *_: Any, **__: Any) -> Any:
    dtype = jnp.result_type(queries.dtype, keys.dtype, values.dtype)
    residuals = ShapeDtypeStruct((*queries.shape[:2], 2), get_sum_dtype(dtype))
    return ShapeDtypeStruct(queries.shape, dtype), residuals


@define_kernel(_get_attend_types, version=2)
def attend(
    schedule: Schedule,
    queries: Queries,
    keys: Keys,
    values: Keys,
    query_offsets: Offsets,
    key_offsets: Offsets,
    shifts: Shifts,
    *,
    causal: bool,
    scale: float,
) -> tuple[Queries, Residuals]:
    """`softmax(scale * queries @ keys.T) @ values`, with sums in float32 at least."""
    dtype = _get_attend_types(queries, keys, values)[0].dtype
    arrays = _group_heads(queries, keys), keys, values
    arrays = widen_floats(arrays) if schedule.tiled else arrays
    sides = _Blocks(arrays[:1], query_offsets, shifts), _Blocks(arrays[1:], key_offsets)

    def init_carry(rows: list[Array]) -> tuple[Array, Array, Array]:
        zeros = jnp.zeros_like(rows[0], get_sum_dtype(dtype))
        return zeros, zeros[..., :1] - jnp.inf, zeros[..., :1]

    def add_keys(carry: Any, q_rows: list[Array], k_rows: list[Array], mask: Mask) -> Any:
        sums, old_max, total = carry
        scores = jnp.where(mask, scale * _compute_scores(q_rows[0], k_rows[0]), -jnp.inf)
        new_max = jnp.maximum(old_max, jnp.moveaxis(scores.max(4, keepdims=True), 3, 1))
        offset = jnp.where(new_max == -jnp.inf, 0, new_max)
        weights, decay = jnp.exp(scores - jnp.moveaxis(offset, 1, 3)), jnp.exp(old_max - offset)
        total = total * decay + jnp.moveaxis(weights.sum(4, keepdims=True), 3, 1)
        return sums * decay + _sum_over_keys(weights, k_rows[1]), new_max, total

    sums, maxima, total = _fold_blocks(schedule, *sides, causal, add_keys, init_carry)
    outputs = jnp.where(total == 0, 0, sums / jnp.where(total == 0, 1, total)).astype(dtype)
    residuals = lax.collapse(jnp.concatenate([maxima, total], axis=3), 1, 3)
    return mask_with_nan(sides[0].valid & sides[1].valid, outputs.reshape(queries.shape)), residuals


@define_kernel(lambda *operands, **_: get_types(*operands[:3]), version=2)
def attend_gradient(
    schedule: Schedule, *operands: Any, causal: bool, scale: float
) -> tuple[Array, ...]:
    """The VJP of `attend`: the cotangents of the queries, keys and values."""
    queries, keys, values, query_offsets, key_offsets, shifts, outputs, residuals, cotangent = (
        widen_floats(operands) if schedule.tiled else operands
    )
    means = (outputs.astype(residuals.dtype) * cotangent).sum(2, keepdims=True)
    per_query = [queries, cotangent, jnp.concatenate([residuals, means], axis=2)]
    sides = (
        _Blocks([_group_heads(x, keys) for x in per_query], query_offsets, shifts),
        _Blocks([keys, values], key_offsets),
    )

    def compute_weights(q_rows: list[Array], k_rows: list[Array], mask: Mask) -> tuple[Scores, ...]:
        """Return the softmax, and the cotangent of the unscaled scores."""
        maxima, total, mean = jnp.split(jnp.moveaxis(q_rows[2], 1, 3), 3, axis=4)
        mask &= total != 0
        scores = jnp.where(mask, scale * _compute_scores(q_rows[0], k_rows[0]), maxima)
        weights = jnp.where(mask, jnp.exp(scores - maxima) / total, 0)
        score_cotangent = scale * weights * (_compute_scores(q_rows[1], k_rows[1]) - mean)
        return weights, jnp.where(mask, score_cotangent, 0)

    def add_to_queries(sums: Any, q_rows: list[Array], k_rows: list[Array], mask: Mask) -> Any:
        return [sums[0] + _sum_over_keys(compute_weights(q_rows, k_rows, mask)[1], k_rows[0])]

    def add_to_keys(sums: Any, q_rows: list[Array], k_rows: list[Array], mask: Mask) -> Any:
        factors = compute_weights(q_rows, k_rows, mask)[::-1]
        return [sums[n] + _sum_over_queries(factors[n], q_rows[n]) for n in range(2)]

    def make_zeros(rows: list[Array]) -> list[Array]:
        return [jnp.zeros_like(x, residuals.dtype) for x in rows]

    # Two passes, so that each sum has one writer and the results are deterministic.
    results = _fold_blocks(schedule, *sides, causal, add_to_queries, lambda x: make_zeros(x[:1]))
    results += _fold_blocks(schedule, *sides, causal, add_to_keys, make_zeros, by_keys=True)
    valid, pairs = sides[0].valid & sides[1].valid, zip(results, operands, strict=False)
    return tuple(mask_with_nan(valid, x.reshape(y.shape).astype(y.dtype)) for x, y in pairs)


def _vmap_attention(kernel: Kernel, size: int, mapped: Any, *operands: Any, **options: Any) -> Any:
    """Concatenate the examples. Each side's padding becomes a sequence with an empty other side."""
    queries, keys, values, *offsets, shifts = add_batch_axis(size, operands[:6], mapped[:6])
    capacities = queries.shape[1], keys.shape[1]
    valid = jax.vmap(
        lambda x, y: are_offsets_valid(x, capacities[0]) & are_offsets_valid(y, capacities[1])
    )(*offsets)

    def join_offsets(offsets: Array, capacity: int, pads_first: bool) -> Offsets:
        offsets = mask_rows(valid, offsets)
        middle = jnp.full((size, 1), capacity, jnp.int32) if pads_first else offsets[:, -1:]
        edges = jnp.hstack([offsets, middle]) + capacity * make_indices(size)[:, None]
        return jnp.append(edges, jnp.asarray(size * capacity, jnp.int32))

    results = kernel(
        *merge_batch((queries, keys, values)),
        *map(join_offsets, offsets, capacities, (True, False)),
        None if shifts is None else jnp.pad(shifts, ((0, 0), (0, 2))).ravel(),
        *merge_batch(add_batch_axis(size, operands[6:], mapped[6:])),
        **options,
    )
    pairs = zip(
        results, (queries, queries) if kernel is attend else (queries, keys, keys), strict=True
    )
    return [mask_rows(valid, x.reshape(*y.shape[:3], x.shape[2]), jnp.nan) for x, y in pairs]


def _get_labels(*operands: Any, **_: Any) -> Labels:
    """Heads (D) and rows of queries (B) stay on their devices. Rows of keys are gathered."""
    labels = ["BD", "-D", "-D", *label_replicated(operands[3:6]), *["BD"] * len(operands[6:])]
    return labels, labels[:3] if operands[6:] else ["BD", "BD"]


def _attend_on_shard(kernel: Kernel, shard: Shard, *operands: Any, **options: Any) -> Any:
    queries, keys, values, offsets, key_offsets, shifts = operands[:6]
    if shard.batch.axes:
        start, valid = (
            shard.batch.index * len(queries),
            are_offsets_valid(offsets, shard.batch.count * len(queries)),
        )
        shifts = jnp.maximum(start - offsets[:-1], 0) + (0 if shifts is None else shifts)
        offsets = jnp.where(valid, jnp.clip(offsets - start, 0, len(queries)), -1)
    results = kernel(queries, keys, values, offsets, key_offsets, shifts, *operands[6:], **options)
    return results if kernel is attend else (results[0], *shard.batch.sum(results[1:]))


def _add_shifts(kernel: Kernel, *operands: Array, **options: Any) -> Any:
    return kernel(*operands[:5], None, *operands[5:], **options)


attend.def_vjp(attend_gradient, operand_count=6)
for _kernel in (attend, attend_gradient):
    _kernel.def_vmap(functools.partial(_vmap_attention, _kernel))
    _kernel.def_sharding(_get_labels, True)(functools.partial(_attend_on_shard, _kernel))
    _kernel.migrations[1] = functools.partial(_add_shifts, _kernel)
