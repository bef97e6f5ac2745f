"""Attention, for one sequence and key head at a time.

A vector's lanes are consecutive queries, so the softmax needs no sum across lanes. Keys and values
are copied in chunks that fit in the L2 cache, and each block of queries processes a chunk in slices
whose scores fit in the L1 cache.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import ShapeDtypeStruct
from jaxtyping import Array

from rowax._src.backends.numba.buffers import make_row, prefetch, ravel_buffer
from rowax._src.backends.numba.lanes import LANES, copy_values, fill_lanes, load_lanes, store_lanes
from rowax._src.backends.numba.launch import FlatLaunch, Launch, count_parts, implement
from rowax._src.backends.numba.matmul import TILE, add_product, get_panel_layout
from rowax._src.backends.numba.memory import clear_padding
from rowax._src.backends.numba.offsets import count_used_rows
from rowax._src.backends.numba.simd import Vector, exp_nonpositive, max_lanes, select, sum_lanes
from rowax._src.backends.numba.tasks import Buffer, Buffers, Task, fill_buffer, loop, split_range
from rowax._src.backends.numba.transpose import transpose
from rowax._src.kernels.attention import base
from rowax._src.kernels.attention.base import Keys, Queries

_SLICE = 16 * TILE
_CHUNK = 4 * _SLICE
_CAPACITY = _CHUNK + TILE  # A product reads and writes full tiles of rows.
_MAX_QUERIES, _AHEAD = 32, 16


class _Sizes(NamedTuple):
    heads: int
    groups: int  # Of key heads.
    width: int
    causal: int
    lanes: int  # The queries of a block.
    columns: int  # The width of a panel of rows.


class _Block(NamedTuple):
    """A block of queries and its chunk of keys. Positions are relative to the sequence."""

    row: int  # Of its first query and its head, in `[N * H, D]`.
    queries: int
    position: int
    chunk_start: int
    chunk_count: int  # Excludes the keys that are masked for every query of the block.


@loop
def _get_shift(shifts: Buffer | None, sequence: int) -> int:
    if shifts is None:
        return 0
    return max(shifts[sequence] + 0, 0)


@loop
def _estimate_cost(query_offsets: Buffer, key_offsets: Buffer, sequence: int, sizes: _Sizes) -> int:
    queries = query_offsets[sequence + 1] - query_offsets[sequence]
    keys = key_offsets[sequence + 1] - key_offsets[sequence]
    visible = min(keys, queries) // 2 if sizes.causal else keys + 0
    return (queries + sizes.lanes) * (visible + 16) // 16 + keys


@loop
def _split_units(task: Task, query_offsets: Buffer, key_offsets: Buffer, sizes: _Sizes) -> range:
    """Return this task's range of (sequence, key head) pairs, partitioned by cost."""
    total = done = first = last = 0
    for sequence in range(len(key_offsets) - 1):
        total += _estimate_cost(query_offsets, key_offsets, sequence, sizes) * sizes.groups
    start, end = split_range(task, total)
    for sequence in range(len(key_offsets) - 1):
        cost = _estimate_cost(query_offsets, key_offsets, sequence, sizes)
        for _ in range(sizes.groups):
            first, last = first + (done + cost // 2 < start), last + (done + cost // 2 < end)
            done += cost
    return range(first, last)


@loop
def _copy_chunk(
    part: int, keys: Buffer, values: Buffer, row: int, count: int, sizes: _Sizes, chunk: Buffer
) -> tuple[int, int]:
    """Copy a head's rows from `row` of `[M * G, D]`. Return the keys' and values' offsets."""
    width = sizes.width
    key_base, value_base = 2 * part * _CAPACITY * width, (2 * part + 1) * _CAPACITY * width
    for key in range(count):
        src = (row + key * sizes.groups) * width
        _prefetch_rows((keys, values), row + (key + _AHEAD) * sizes.groups, 0, 1, width)
        copy_values(chunk, key_base + key * width, keys, src, width)
        copy_values(chunk, value_base + key * width, values, src, width)
    return key_base, value_base


@loop
def _make_block(
    start: int, position: int, end: int, head: int, chunk: Buffers, sizes: _Sizes
) -> _Block:
    count = min(sizes.lanes, end - start - position)
    visible = min(chunk[1], position + count - chunk[0]) if sizes.causal else chunk[1]
    return _Block((start + position) * sizes.heads + head, count, position, chunk[0], visible)


@loop
def _zero_rows(vectors: Buffer, offset: int, count: int) -> None:
    for index in range(offset, offset + count):
        vectors[index] = 0


@loop
def _read_block(
    vectors: Buffer, dst: int, rows: Buffer, width: int, block: _Block, sizes: _Sizes, scale: float
) -> None:
    """Transpose the block's rows into `width` vectors, times `scale`. Padding lanes are 0."""
    _zero_rows(vectors, dst, width)
    target = (ravel_buffer(vectors), dst * sizes.lanes, sizes.lanes)
    transpose(target, (rows, block.row * width, sizes.heads * width), block.queries, width)
    for index in range(dst, dst + width):
        vectors[index] *= scale


@loop
def _write_block(
    vectors: Buffer, offset: int, rows: Buffer, width: int, block: _Block, sizes: _Sizes
) -> None:
    columns = (ravel_buffer(vectors), offset * sizes.lanes, sizes.lanes)
    transpose((rows, block.row * width, sizes.heads * width), columns, width, block.queries)


@loop
def _prefetch_rows(arrays: Buffers, row: int, step: int, count: int, width: int) -> None:
    """Prefetch a head's rows, which are strided and so defeat the hardware prefetcher."""
    for index in range(count):
        for column in range(0, width, LANES):
            prefetch(arrays, (row + index * step) * width + column)


@loop
def _compute_dots(
    vectors: Buffer, dst: int, offset: int, keys: Buffers, first: int, count: int, sizes: _Sizes
) -> None:
    """Write the dot products of `count` chunk rows from `first` with the block at `offset`."""
    chunk, key_base, row_starts = keys
    _zero_rows(vectors, dst, count)
    left = (chunk, row_starts, first, None, key_base)
    add_product((vectors, dst, 1), left, (vectors, offset), count, sizes.width, None)


@loop
def _add_rows(
    vectors: Buffer, dst: int, offset: int, keys: Buffers, first: int, count: int, sizes: _Sizes
) -> None:
    """Add chunk rows from `first`, weighted by the vectors at `offset`, to the sums at `dst`."""
    chunk, key_base, row_starts = keys
    left = (chunk, None, key_base, row_starts, first)
    add_product((vectors, dst, 1), left, (vectors, offset), sizes.width, count, None)


@loop
def _mask_future_keys(
    vectors: Buffer, offset: int, first: int, count: int, block: _Block, lane_ids: Vector
) -> None:
    ahead = block.chunk_start + first - block.position
    for key in range(max(1 - ahead, 0), count):
        vectors[offset + key] = select(lane_ids < ahead + key, -np.inf, vectors[offset + key])


@loop
def _attend_block(
    block: _Block, arrays: Buffers, keys: Buffers, values: Buffers, memory: Buffers, sizes: _Sizes
) -> None:
    (queries, outputs, normalizers), (vectors, offset, scale, lane_ids) = arrays, memory
    width = sizes.width
    sums, scores = offset + width, offset + 2 * width + TILE
    _read_block(vectors, offset, queries, width, block, sizes, scale)
    next_row = block.row + block.queries * sizes.heads
    _prefetch_rows((queries, outputs), next_row, sizes.heads, block.queries, width)
    maxima, weight = make_row(vectors, -np.inf), make_row(vectors, 0)
    _zero_rows(vectors, sums, width)
    if block.chunk_start:  # Resume the online softmax of the previous chunk.
        _read_block(vectors, scores, normalizers, 2, block, sizes, 1.0)
        maxima, weight = vectors[scores], vectors[scores + 1]
        _read_block(vectors, sums, outputs, width, block, sizes, 1.0)
        for index in range(sums, sums + width):
            vectors[index] *= weight
    for first in range(0, block.chunk_count, _SLICE):
        count, previous = min(_SLICE, block.chunk_count - first), maxima
        _compute_dots(vectors, scores, offset, keys, first, count, sizes)
        if sizes.causal:
            _mask_future_keys(vectors, scores, first, count, block, lane_ids)
        for index in range(scores, scores + count):
            maxima = max_lanes(vectors[index], maxima)
        shift = select(maxima == -np.inf, 0, maxima)
        decay, total = exp_nonpositive(previous - shift), make_row(vectors, 0)
        for index in range(scores, scores + count):
            vectors[index] = power = exp_nonpositive(vectors[index] - shift)
            total += power
        weight = weight * decay + total
        for index in range(sums, sums + width):
            vectors[index] *= decay
        _add_rows(vectors, sums, scores, values, first, count, sizes)
    inverse = select(weight == 0, 0, 1 / weight)
    for index in range(sums, sums + width):
        vectors[index] *= inverse
    _write_block(vectors, sums, outputs, width, block, sizes)
    vectors[scores], vectors[scores + 1] = maxima, weight
    _write_block(vectors, scores, normalizers, 2, block, sizes)


@loop
def _attend(
    task: Task,
    queries: Buffer,
    keys: Buffer,
    values: Buffer,
    query_offsets: Buffer,
    key_offsets: Buffer,
    shifts: Buffer | None,
    plan: Buffer,
    constants: Buffers,
    outputs: Buffer,
    normalizers: Buffer,
    chunk: Buffer,
    vectors: Buffer,
) -> None:
    sizes = _Sizes(*_read_sizes(plan))
    scale, lane_ids, row_starts, _ = constants
    used = count_used_rows(query_offsets, len(queries) // (sizes.heads * sizes.width))
    if used < 0 or count_used_rows(key_offsets, len(keys) // (sizes.groups * sizes.width)) < 0:
        fill_buffer(task, outputs, np.nan)
        fill_buffer(task, normalizers, np.nan)
        return
    memory = (vectors, task.part * (len(vectors) // task.parts), scale[0], lane_ids[0])
    group_size = sizes.heads // sizes.groups
    for unit in _split_units(task, query_offsets, key_offsets, sizes):
        sequence, group = divmod(unit, sizes.groups)
        shift = _get_shift(shifts, sequence)
        start, end = query_offsets[sequence] - shift, query_offsets[sequence + 1] + 0
        length = key_offsets[sequence + 1] - key_offsets[sequence]
        for first in range(0, max(length, 1), _CHUNK):
            row = (key_offsets[sequence] + first) * sizes.groups + group
            count = min(_CHUNK, length - first)
            key_base, value_base = _copy_chunk(task.part, keys, values, row, count, sizes, chunk)
            copies = (chunk, key_base, row_starts), (chunk, value_base, row_starts)
            for head in range(group * group_size, (group + 1) * group_size):
                for position in range(max(first * sizes.causal, shift), end - start, sizes.lanes):
                    block = _make_block(start, position, end, head, (first, count), sizes)
                    arrays = queries, outputs, normalizers
                    _attend_block(block, arrays, copies[0], copies[1], memory, sizes)
    clear_padding(task, outputs, used * sizes.heads * sizes.width)
    clear_padding(task, normalizers, used * sizes.heads * 2)


@loop
def _read_sizes(plan: Buffer) -> tuple[int, ...]:
    return plan[0] + 0, plan[1] + 0, plan[2] + 0, plan[3] + 0, plan[4] + 0, plan[5] + 0


@loop
def _get_panel_starts(part: int, column: int, sizes: _Sizes) -> tuple[int, int, int, int]:
    """Return a panel's offsets of the key sums, value sums, queries and cotangents."""
    panel = part * -(-sizes.width // sizes.columns) + column // sizes.columns
    offset = panel * 2 * (_CAPACITY + sizes.lanes)
    return offset, offset + _CAPACITY, offset + 2 * _CAPACITY, offset + 2 * _CAPACITY + sizes.lanes


@loop
def _backpropagate_block(
    block: _Block, arrays: Buffers, keys: Buffers, values: Buffers, memory: Buffers, sizes: _Sizes
) -> None:
    queries, outputs, normalizers, cotangent, d_queries = arrays
    vectors, offset, scale, lane_ids, part, panels, vector_starts = memory
    width, flat, zero_row = sizes.width, ravel_buffer(vectors), make_row(panels, 0)
    d_outputs, sums, weights = offset + width, offset + 2 * width, offset + 3 * width + TILE
    d_scores = weights + _SLICE  # The cotangents of the scores.
    _read_block(vectors, offset, queries, width, block, sizes, scale)
    _read_block(vectors, d_outputs, cotangent, width, block, sizes, 1.0)
    _read_block(vectors, weights, normalizers, 2, block, sizes, 1.0)
    maxima, weight = vectors[weights], vectors[weights + 1]
    maxima, inverse = select(weight == 0, 0, maxima), select(weight == 0, 0, 1 / weight)
    for query in range(block.queries):
        src, dot = (block.row + query * sizes.heads) * width, fill_lanes(outputs, 0)
        for column in range(0, width, LANES):
            rest, zeros = width - column, fill_lanes(outputs, 0)
            output = load_lanes(outputs, src + column, rest, zeros)
            dot += output * load_lanes(cotangent, src + column, rest, zeros)
        flat[weights * sizes.lanes + query] = sum_lanes(dot)
        for column in range(0, width, sizes.columns):
            _, _, query_base, d_output_base = _get_panel_starts(part, column, sizes)
            rest = width - column
            panels[query_base + query] = load_lanes(queries, src + column, rest, zero_row) * scale
            panels[d_output_base + query] = load_lanes(cotangent, src + column, rest, zero_row)
    mean, next_row = vectors[weights], block.row + block.queries * sizes.heads
    strided = queries, outputs, cotangent, d_queries
    _prefetch_rows(strided, next_row, sizes.heads, block.queries, width)
    _zero_rows(vectors, sums, width)
    for first in range(0, block.chunk_count, _SLICE):
        count = min(_SLICE, block.chunk_count - first)
        _compute_dots(vectors, weights, offset, keys, first, count, sizes)
        _compute_dots(vectors, d_scores, d_outputs, values, first, count, sizes)
        if sizes.causal:
            _mask_future_keys(vectors, weights, first, count, block, lane_ids)
        for key in range(count):
            probability = exp_nonpositive(vectors[weights + key] - maxima) * inverse
            vectors[weights + key] = probability
            vectors[d_scores + key] = probability * (vectors[d_scores + key] - mean)
        _add_rows(vectors, sums, d_scores, keys, first, count, sizes)
        for side in range(2):
            # The rest of the last tile would otherwise add to keys that are masked for this block.
            factors = weights if side else d_scores
            _zero_rows(vectors, factors + count, -count % TILE)
            left_factor = (flat, vector_starts, 0, None, factors * sizes.lanes)
            for column in range(0, width, sizes.columns):
                starts = _get_panel_starts(part, column, sizes)
                target, right = (panels, starts[side] + first, 1), (panels, starts[2 + side])
                add_product(target, left_factor, right, count, block.queries, None)
    _zero_rows(vectors, offset, width)
    if block.chunk_start:
        _read_block(vectors, offset, d_queries, width, block, sizes, 1.0)
    for column in range(width):
        vectors[offset + column] += vectors[sums + column] * scale
    _write_block(vectors, offset, d_queries, width, block, sizes)


@loop
def _backpropagate_attention(
    task: Task,
    queries: Buffer,
    keys: Buffer,
    values: Buffer,
    query_offsets: Buffer,
    key_offsets: Buffer,
    shifts: Buffer | None,
    outputs: Buffer,
    normalizers: Buffer,
    cotangent: Buffer,
    plan: Buffer,
    constants: Buffers,
    d_queries: Buffer,
    d_keys: Buffer,
    d_values: Buffer,
    chunk: Buffer,
    vectors: Buffer,
    panels: Buffer,
) -> None:
    sizes = _Sizes(*_read_sizes(plan))
    (scale, lane_ids, row_starts, vector_starts), width = constants, sizes.width
    used = count_used_rows(query_offsets, len(queries) // (sizes.heads * width))
    used_keys = count_used_rows(key_offsets, len(keys) // (sizes.groups * width))
    if used < 0 or used_keys < 0:
        for result in (d_queries, d_keys, d_values):
            fill_buffer(task, result, np.nan)
        return
    offset = task.part * (len(vectors) // task.parts)
    memory = (vectors, offset, scale[0], lane_ids[0], task.part, panels, vector_starts)
    arrays = queries, outputs, normalizers, cotangent, d_queries
    group_size = sizes.heads // sizes.groups
    for unit in _split_units(task, query_offsets, key_offsets, sizes):
        sequence, group = divmod(unit, sizes.groups)
        shift = _get_shift(shifts, sequence)
        start, end = query_offsets[sequence] - shift, query_offsets[sequence + 1] + 0
        length = key_offsets[sequence + 1] - key_offsets[sequence]
        for first in range(0, max(length, 1), _CHUNK):
            row = (key_offsets[sequence] + first) * sizes.groups + group
            count = min(_CHUNK, length - first)
            key_base, value_base = _copy_chunk(task.part, keys, values, row, count, sizes, chunk)
            copies = (chunk, key_base, row_starts), (chunk, value_base, row_starts)
            for column in range(0, width, sizes.columns):
                for sums in _get_panel_starts(task.part, column, sizes)[:2]:
                    _zero_rows(panels, sums, count)
            for head in range(group * group_size, (group + 1) * group_size):
                for position in range(max(first * sizes.causal, shift), end - start, sizes.lanes):
                    block = _make_block(start, position, end, head, (first, count), sizes)
                    _backpropagate_block(block, arrays, copies[0], copies[1], memory, sizes)
            for column in range(0, width, sizes.columns):
                key_sums, value_sums, _, _ = _get_panel_starts(task.part, column, sizes)
                for key in range(count):
                    target = (row + key * sizes.groups) * width + column
                    prefetch((d_keys, d_values), target + _AHEAD * sizes.groups * width)
                    store_lanes(d_keys, target, width - column, panels[key_sums + key])
                    store_lanes(d_values, target, width - column, panels[value_sums + key])
    clear_padding(task, d_queries, used * sizes.heads * width)
    clear_padding(task, d_keys, used_keys * sizes.groups * width)
    clear_padding(task, d_values, used_keys * sizes.groups * width)


def _plan_attention(
    body: Callable[..., None],
    queries: Queries,
    keys: Keys,
    _: Keys,
    offsets: Array,
    *__: Array | None,
    causal: bool,
    scale: float,
) -> Launch:
    (capacity, heads, width), dtype, count = queries.shape, queries.dtype, max(len(offsets) - 1, 1)
    lanes = get_panel_layout(min(max(capacity // count, 1), _MAX_QUERIES), dtype)[1]
    num_panels, columns = get_panel_layout(width, dtype)
    scores = capacity * heads * (len(keys) // count + 16)
    parts = min(count_parts(scores // 8, width, per_core=4), count * keys.shape[1])
    scratch = [(parts * 2 * _CAPACITY * width,), (parts * (3 * width + TILE + 2 * _SLICE), lanes)]
    if body is _backpropagate_attention:
        scratch.append((parts * num_panels * 2 * (_CAPACITY + lanes), columns))
    indices = np.arange(_CAPACITY, dtype=np.int32)
    lane_ids = np.arange(lanes, dtype=dtype)[None]
    return FlatLaunch(
        body,
        parts,
        sizes=_Sizes(heads, keys.shape[1], width, causal, lanes, columns),
        extra=((np.array(scale, dtype), lane_ids, indices * width, indices * lanes),),
        scratch=tuple(ShapeDtypeStruct(shape, dtype) for shape in scratch),
    )


_plan_backward = functools.partial(_plan_attention, _backpropagate_attention)
implement(base.attend, _plan_backward, widen=True)(functools.partial(_plan_attention, _attend))
