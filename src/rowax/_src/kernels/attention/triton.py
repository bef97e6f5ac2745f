"""FlashAttention over tiles that each lie in one sequence.

A program owns one tile of one head, and loops over the other side's rows. The VJP takes one launch
for the queries and one for the keys and values, so that each sum has one writer.

The residuals are each query's largest unscaled score, and the base-2 logarithm of its divisor.
Scores are scaled after the largest is subtracted, so the difference is exact at any magnitude.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import triton
import triton.language as tl
from jax import ShapeDtypeStruct

from rowax._src.backends.triton import launch
from rowax._src.backends.triton.launch import get_dot_precision, implement, launch_kernel
from rowax._src.backends.triton.scores import pad_dot_size
from rowax._src.backends.triton.tiles import load_tile_bounds, locate_tiles
from rowax._src.dispatch import UnsupportedError
from rowax._src.kernels.attention import base
from rowax._src.kernels.entries import are_offsets_valid, get_types

_MAX_WIDTH = 256


class Config(NamedTuple):
    outer: int  # The rows that a program owns.
    inner: int  # The rows of the other side in one iteration.
    num_warps: int
    num_stages: int


def select_config(stage: str, columns: int, itemsize: int, mean_length: int) -> Config:
    """Choose the tiles of `stage`, which is "forward", "queries" or "keys"."""
    row_bytes = columns * itemsize
    if row_bytes > 512:
        return Config(16, 16, 8 if stage == "keys" else 4, 1)
    if columns > 128 or row_bytes > 256:
        return Config(32, 16, 8, 2) if stage != "forward" else Config(32, 32, 4, 2)
    if mean_length <= 24:
        return Config(16, 16, 2 if row_bytes > 128 else 1, 2)
    if mean_length <= 64:
        return Config(32, 32, 4 if row_bytes > 128 else 2, 2)
    if stage == "keys" and launch.get_compute_capability() < 90:  # Operands take registers there.
        return Config(64, 16 if row_bytes > 128 else 32, 4, 2)
    if row_bytes > 128:
        return Config(64, 64 if stage == "forward" and itemsize == 2 else 32, 4, 2)
    if stage == "forward" and mean_length >= 1024:
        return Config(128, 64, 8, 3)
    return Config(64, 64, 4, 3)


@triton.jit
def _address_tile(
    array, first_row, end, head, HEADS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """Return the addresses of `array[first_row : first_row + ROWS, head]`, and their mask."""
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    corner = array + (tl.cast(first_row, tl.int64) * HEADS + head) * WIDTH
    return corner + (rows * (HEADS * WIDTH) + columns), (rows < end - first_row) & (columns < WIDTH)


@triton.jit
def _load_tile(
    array, first_row, end, head, HEADS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    addresses, mask = _address_tile(array, first_row, end, head, HEADS, ROWS, WIDTH, COLUMNS)
    return tl.load(addresses, mask, 0.0)


@triton.jit
def _store_tile(array, first_row, end, head, tile, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    addresses, mask = _address_tile(
        array, first_row, end, head, HEADS, tile.shape[0], WIDTH, tile.shape[1]
    )
    tl.store(addresses, tile.to(array.dtype.element_ty), mask)


@triton.jit
def _load_other_side(offsets, shifts, sequence, sequence_count):
    """Return the other side's start and end, the shift, and a factor that is NaN if invalid."""
    exists = (sequence >= 0) & (sequence < sequence_count)
    start, end = tl.load(offsets + sequence, exists, 0), tl.load(offsets + sequence + 1, exists, 0)
    shift = 0 if shifts is None else tl.load(shifts + sequence, exists, 0)
    return start, end, shift, tl.where(sequence < 0, float("nan"), 1.0)


@triton.jit
def _get_key_limits(position, key_count, shift, CAUSAL: tl.constexpr, ROWS: tl.constexpr):
    """Count the keys that each query from `position` sees. Return the least and greatest too."""
    least = key_count
    if CAUSAL:
        least = position + 1 + tl.minimum(shift, key_count - position - 1)
    limits = least + tl.minimum(tl.arange(0, ROWS), key_count - least)
    return limits, least, least + tl.minimum(ROWS - 1, key_count - least)


@triton.jit
def _compute_scores(left, right, SIGN: tl.constexpr, PRECISION: tl.constexpr):
    scores = tl.dot(left, tl.trans(right), input_precision=PRECISION)
    return scores if SIGN == 1 else scores * SIGN


@triton.jit
def _recompute_weights(scores, maxima, log_totals, RATE: tl.constexpr, PRECISION: tl.constexpr):
    differences = scores - maxima
    if PRECISION == "tf32x3":  # Its rounding depends on the order of the operands.
        differences = tl.minimum(differences, 0.0)
    return tl.exp2(differences * RATE - log_totals)


@triton.jit
def _attend(
    queries, keys, values, tiles, key_offsets, shifts, sequence_count, outputs, residuals,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
    CAUSAL: tl.constexpr, SIGN: tl.constexpr, RATE: tl.constexpr, PRECISION: tl.constexpr,
    OUTER: tl.constexpr, INNER: tl.constexpr,
):  # fmt: skip
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # Late queries see the most keys.
    head, key_head = program % HEADS, program % HEADS // (HEADS // KEY_HEADS)
    sequence, start, end, first_row = load_tile_bounds(tiles, program // HEADS)
    if first_row == end:
        return
    q = _load_tile(queries, first_row, end, head, HEADS, OUTER, WIDTH, COLUMNS)
    key_start, key_end, shift, factor = _load_other_side(
        key_offsets, shifts, sequence, sequence_count
    )
    limits, least, greatest = _get_key_limits(
        first_row - start, key_end - key_start, shift, CAUSAL, OUTER
    )
    maxima, totals = tl.full((OUTER,), -float("inf"), tl.float32), tl.zeros((OUTER,), tl.float32)
    sums = tl.zeros((OUTER, COLUMNS), tl.float32)
    for position in range(0, greatest, INNER):
        row = key_start + position
        k = _load_tile(keys, row, key_end, key_head, KEY_HEADS, INNER, WIDTH, COLUMNS)
        v = _load_tile(values, row, key_end, key_head, KEY_HEADS, INNER, WIDTH, COLUMNS)
        scores = _compute_scores(q, k, SIGN, PRECISION)
        if least - position < INNER:
            is_visible = tl.arange(0, INNER)[None, :] < (limits - position)[:, None]
            scores = tl.where(is_visible, scores, -float("inf"))
        new_maxima = tl.maximum(maxima, tl.max(scores, 1))
        origins = tl.where(new_maxima == -float("inf"), 0.0, new_maxima)
        weights = tl.exp2((scores - origins[:, None]) * RATE)
        decay = tl.exp2((maxima - origins) * RATE)
        maxima, totals = new_maxima, totals * decay + tl.sum(weights, 1)
        sums = tl.dot(weights.to(v.dtype), v, sums * decay[:, None], input_precision=PRECISION)
    is_empty = totals == 0
    totals = tl.where(is_empty, float("inf"), totals)
    _store_tile(outputs, first_row, end, head, sums * (factor / totals)[:, None], HEADS, WIDTH)
    rows = first_row.to(tl.int64) + tl.arange(0, OUTER)
    tl.store(residuals + 2 * (rows * HEADS + head), tl.where(is_empty, 0.0, maxima), rows < end)
    tl.store(residuals + 2 * (rows * HEADS + head) + 1, tl.log2(totals), rows < end)


@triton.jit
def _differentiate_queries(
    queries, keys, values, tiles, key_offsets, shifts, sequence_count, outputs, residuals,
    cotangent, capacity, query_gradient, statistics, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, CAUSAL: tl.constexpr, SIGN: tl.constexpr,
    RATE: tl.constexpr, PRECISION: tl.constexpr, OUTER: tl.constexpr, INNER: tl.constexpr,
    SCALE: tl.constexpr,
):  # fmt: skip
    """Also write `statistics[H, 3, N]`: the residuals, and each output's dot with its cotangent."""
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    head, key_head = program % HEADS, program % HEADS // (HEADS // KEY_HEADS)
    sequence, start, end, first_row = load_tile_bounds(tiles, program // HEADS)
    if first_row == end:
        return
    q = _load_tile(queries, first_row, end, head, HEADS, OUTER, WIDTH, COLUMNS)
    upstream = _load_tile(cotangent, first_row, end, head, HEADS, OUTER, WIDTH, COLUMNS)
    output = _load_tile(outputs, first_row, end, head, HEADS, OUTER, WIDTH, COLUMNS)
    rows = first_row.to(tl.int64) + tl.arange(0, OUTER)
    maxima = tl.load(residuals + 2 * (rows * HEADS + head), rows < end, 0.0)
    log_totals = tl.load(residuals + 2 * (rows * HEADS + head) + 1, rows < end, 0.0)
    key_start, key_end, shift, factor = _load_other_side(
        key_offsets, shifts, sequence, sequence_count
    )
    means = tl.sum(output.to(tl.float32) * upstream.to(tl.float32), 1)
    addresses = statistics + 3 * head.to(tl.int64) * capacity + rows
    tl.store(addresses, maxima, rows < end)
    tl.store(addresses + capacity, log_totals, rows < end)
    tl.store(addresses + capacity + capacity, means, rows < end)
    limits, least, greatest = _get_key_limits(
        first_row - start, key_end - key_start, shift, CAUSAL, OUTER
    )
    sums = tl.zeros((OUTER, COLUMNS), tl.float32)
    for position in range(0, greatest, INNER):
        row = key_start + position
        k = _load_tile(keys, row, key_end, key_head, KEY_HEADS, INNER, WIDTH, COLUMNS)
        v = _load_tile(values, row, key_end, key_head, KEY_HEADS, INNER, WIDTH, COLUMNS)
        scores = _compute_scores(q, k, SIGN, PRECISION)
        weights = _recompute_weights(scores, maxima[:, None], log_totals[:, None], RATE, PRECISION)
        if least - position < INNER:
            is_visible = tl.arange(0, INNER)[None, :] < (limits - position)[:, None]
            weights = tl.where(is_visible, weights, 0.0)
        score_gradient = weights * (_compute_scores(upstream, v, 1, PRECISION) - means[:, None])
        sums = tl.dot(score_gradient.to(k.dtype), k, sums, input_precision=PRECISION)
    _store_tile(query_gradient, first_row, end, head, sums * (factor * SCALE), HEADS, WIDTH)


@triton.jit
def _differentiate_keys(
    queries, keys, values, tiles, query_offsets, shifts, sequence_count, statistics, cotangent,
    capacity, key_gradient, value_gradient, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, CAUSAL: tl.constexpr, SIGN: tl.constexpr,
    RATE: tl.constexpr, PRECISION: tl.constexpr, OUTER: tl.constexpr, INNER: tl.constexpr,
    SCALE: tl.constexpr,
):  # fmt: skip
    key_head = tl.program_id(0) % KEY_HEADS
    sequence, start, end, first_row = load_tile_bounds(tiles, tl.program_id(0) // KEY_HEADS)
    if first_row == end:
        return
    k = _load_tile(keys, first_row, end, key_head, KEY_HEADS, OUTER, WIDTH, COLUMNS)
    v = _load_tile(values, first_row, end, key_head, KEY_HEADS, OUTER, WIDTH, COLUMNS)
    query_start, query_end, shift, factor = _load_other_side(
        query_offsets, shifts, sequence, sequence_count
    )
    # The position of the first query that sees the tile's first key. It may be negative.
    diagonal = first_row - start - tl.minimum(shift, end - start)
    first_position = tl.maximum(diagonal, 0) if CAUSAL else 0
    key_sums = tl.zeros((OUTER, COLUMNS), tl.float32)
    value_sums = tl.zeros((OUTER, COLUMNS), tl.float32)
    for member in range(HEADS // KEY_HEADS):
        head = key_head * (HEADS // KEY_HEADS) + member
        head_statistics = statistics + 3 * head.to(tl.int64) * capacity
        for position in range(first_position, query_end - query_start, INNER):
            row, steps = query_start + position, tl.arange(0, INNER)
            q = _load_tile(queries, row, query_end, head, HEADS, INNER, WIDTH, COLUMNS)
            upstream = _load_tile(cotangent, row, query_end, head, HEADS, INNER, WIDTH, COLUMNS)
            addresses, mask = head_statistics + row + steps, steps < query_end - row
            # Rows outside `mask` have zero scores and cotangents, so they add nothing.
            maxima = tl.load(addresses, mask, 0.0)[None, :]
            log_totals = tl.load(addresses + capacity, mask, 0.0)[None, :]
            means = tl.load(addresses + capacity + capacity, mask, 0.0)[None, :]
            scores = _compute_scores(k, q, SIGN, PRECISION)
            weights = _recompute_weights(scores, maxima, log_totals, RATE, PRECISION)
            if CAUSAL:  # noqa: SIM102 (the outer condition is resolved by the compiler)
                if position - diagonal < OUTER:
                    is_visible = (
                        tl.arange(0, OUTER)[:, None] - (position - diagonal) <= steps[None, :]
                    )
                    weights = tl.where(is_visible, weights, 0.0)
            value_sums = tl.dot(
                weights.to(q.dtype), upstream, value_sums, input_precision=PRECISION
            )
            score_gradient = weights * (_compute_scores(v, upstream, 1, PRECISION) - means)
            key_sums = tl.dot(score_gradient.to(q.dtype), q, key_sums, input_precision=PRECISION)
    _store_tile(
        key_gradient, first_row, end, key_head, key_sums * (factor * SCALE), KEY_HEADS, WIDTH
    )
    _store_tile(value_gradient, first_row, end, key_head, value_sums * factor, KEY_HEADS, WIDTH)


def _launch_stage(
    stage: str, operands: Any, extras: Any, result_types: Any, causal: bool, scale: float
) -> Any:
    """Launch the kernel of `stage` on the six operands of `attend`, followed by `extras`."""
    queries, keys, values, *offsets, shifts = operands
    (_, heads, width), sequence_count = queries.shape, len(offsets[0]) - 1
    if width > _MAX_WIDTH:
        raise UnsupportedError(f"its head width of {width} exceeds {_MAX_WIDTH}")
    dtype, columns = jnp.result_type(queries, keys, values), pad_dot_size(width)
    is_valid = are_offsets_valid(offsets[0], len(queries)) & are_offsets_valid(
        offsets[1], len(keys)
    )
    outer, (outer_offsets, inner_offsets) = (
        (keys, offsets[::-1]) if stage == "keys" else (queries, offsets)
    )
    config = select_config(stage, columns, dtype.itemsize, len(outer) // max(sequence_count, 1))
    tiles = locate_tiles(outer_offsets, is_valid, len(outer), config.outer)
    arrays = [x.astype(dtype) for x in (queries, keys, values)]
    constants: dict[str, Any] = {} if stage == "forward" else {"SCALE": float(scale)}
    return launch_kernel(
        {"forward": _attend, "queries": _differentiate_queries, "keys": _differentiate_keys}[stage],
        [len(tiles) * outer.shape[1]],
        (*arrays, tiles, inner_offsets, shifts, sequence_count, *extras),
        result_types,
        HEADS=heads,
        KEY_HEADS=keys.shape[1],
        WIDTH=width,
        COLUMNS=columns,
        CAUSAL=causal,
        # exp(scale * x) is exp2(RATE * SIGN * x), and RATE is positive so that -inf stays -inf.
        SIGN=(scale > 0) - (scale < 0),
        RATE=abs(scale or 1) * math.log2(math.e),
        PRECISION=get_dot_precision() if dtype == jnp.float32 else "tf32",
        OUTER=config.outer,
        INNER=config.inner,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        **constants,
    )


def compute_gradients(*operands: Any, causal: bool, scale: float) -> Any:
    inputs, (outputs, residuals, cotangent) = operands[:6], operands[6:]
    (capacity, heads, _), types = outputs.shape, get_types(*inputs[:3])
    extras = cotangent.astype(outputs.dtype), capacity
    result_types = types[0], ShapeDtypeStruct((heads, 3, capacity), jnp.float32)
    query_gradient, statistics = _launch_stage(
        "queries", inputs, (outputs, residuals, *extras), result_types, causal, scale
    )
    key_gradients = _launch_stage("keys", inputs, (statistics, *extras), types[1:], causal, scale)
    return query_gradient, *key_gradients


@implement(base.attend, compute_gradients)
def compute_attention(*operands: Any, causal: bool, scale: float) -> Any:
    result_types = base.attend.get_result_types(*operands)
    return _launch_stage("forward", operands, (), result_types, causal, scale)
