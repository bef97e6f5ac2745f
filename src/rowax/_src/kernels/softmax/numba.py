"""Softmax within sequences. A vector contains several narrow rows, or part of a wide row."""

import functools
from collections.abc import Callable

import numpy as np
from jaxtyping import Array
from llvmlite import ir
from numba import types

from rowax._src.backends.numba.lanes import LANES, fill_lanes, load_lanes, store_lanes
from rowax._src.backends.numba.launch import FlatLaunch, Launch, count_parts, implement
from rowax._src.backends.numba.llvm import Builder, Context, Intrinsic, Value, define_intrinsic
from rowax._src.backends.numba.memory import clear_padding
from rowax._src.backends.numba.offsets import count_used_rows, split_by_cost
from rowax._src.backends.numba.simd import Vector, VectorType, exp_nonpositive, max_lanes, select
from rowax._src.backends.numba.tasks import Buffer, Task, fill_buffer, loop
from rowax._src.kernels.entries import EntryRows, Offsets
from rowax._src.kernels.sequences.base import SUM_CHUNK
from rowax._src.kernels.softmax import base


@functools.partial(define_intrinsic, prefer_literal=True)
def _swap_lanes(vector: VectorType, distance: types.Type) -> Intrinsic:
    def emit(context: Context, builder: Builder, *values: Value) -> Value:
        order = [lane ^ distance.literal_value for lane in range(LANES)]
        lanes = ir.Constant(ir.VectorType(ir.IntType(32), LANES), order)
        return builder.shuffle_vector(values[0], values[0], lanes)

    return vector(vector, distance), emit


@loop
def _max_columns(v: Vector, period: int) -> Vector:
    """Reduce each lane with the other lanes of its column, which recurs every `period` lanes."""
    v = max_lanes(v, _swap_lanes(v, 8)) if period <= 8 else v
    v = max_lanes(v, _swap_lanes(v, 4)) if period <= 4 else v
    v = max_lanes(v, _swap_lanes(v, 2)) if period <= 2 else v
    return max_lanes(v, _swap_lanes(v, 1)) if period == 1 else v


@loop
def _sum_columns(v: Vector, period: int) -> Vector:
    v = v + _swap_lanes(v, 8) if period <= 8 else v
    v = v + _swap_lanes(v, 4) if period <= 4 else v
    v = v + _swap_lanes(v, 2) if period <= 2 else v
    return v + _swap_lanes(v, 1) if period == 1 else v


@loop
def _exp_scores(scores: Buffer, index: int, count: int, maxima: Vector) -> Vector:
    """Return `exp(score - largest)` in the first `count` lanes, and 0 in the others."""
    lowest = fill_lanes(scores, -np.inf)
    # Unlike -inf, this never equals the largest score, so the lanes past the end get weight 0.
    values = load_lanes(scores, index, count, select(maxima == lowest, 0, lowest))
    below = select(values > maxima, lowest, values - maxima)
    return exp_nonpositive(select(values == maxima, 0, below))


@loop
def _compute_weights(
    scores: Buffer, weights: Buffer, start: int, end: int, step: int, lanes: int, period: int
) -> None:
    lowest, zeros = fill_lanes(scores, -np.inf), fill_lanes(scores, 0)
    maxima = lowest
    for index in range(start, end, step):
        maxima = max_lanes(load_lanes(scores, index, min(lanes, end - index), lowest), maxima)
    maxima = _max_columns(maxima, period)
    sums = zeros
    for chunk in range(start, end, SUM_CHUNK * step):
        chunk_sums = zeros
        for index in range(chunk, min(chunk + SUM_CHUNK * step, end), step):
            count = min(lanes, end - index)
            powers = _exp_scores(scores, index, count, maxima)
            store_lanes(weights, index, count, powers)
            chunk_sums += powers
        sums += chunk_sums
    factors = 1 / _sum_columns(sums, period)
    for index in range(start, end, step):
        count = min(lanes, end - index)
        store_lanes(weights, index, count, load_lanes(weights, index, count, zeros) * factors)


@loop
def _compute_tangent(
    weights: Buffer,
    tangent: Buffer,
    result: Buffer,
    start: int,
    end: int,
    step: int,
    lanes: int,
    period: int,
) -> None:
    sums = zeros = fill_lanes(weights, 0)
    for chunk in range(start, end, SUM_CHUNK * step):
        chunk_sums = zeros
        for index in range(chunk, min(chunk + SUM_CHUNK * step, end), step):
            count = min(lanes, end - index)
            values = load_lanes(weights, index, count, zeros)
            chunk_sums += values * load_lanes(tangent, index, count, zeros)
        sums += chunk_sums
    sums = _sum_columns(sums, period)
    for index in range(start, end, step):
        count = min(lanes, end - index)
        centred = load_lanes(tangent, index, count, zeros) - sums
        store_lanes(result, index, count, load_lanes(weights, index, count, zeros) * centred)


@loop
def _process_vector(
    values: Buffer, tangent: Buffer, result: Buffer, index: int, count: int, period: int
) -> None:
    """Process a sequence in one vector. Without a loop, consecutive sequences are pipelined."""
    if tangent is None:
        maxima = _max_columns(load_lanes(values, index, count, fill_lanes(values, -np.inf)), period)
        powers = _exp_scores(values, index, count, maxima)
        store_lanes(result, index, count, powers / _sum_columns(powers, period))
    else:
        weights = load_lanes(values, index, count, fill_lanes(values, 0))
        tangents = load_lanes(tangent, index, count, fill_lanes(values, 0))
        centred = tangents - _sum_columns(weights * tangents, period)
        store_lanes(result, index, count, weights * centred)


@loop
def _process_sequences(
    task: Task, values: Buffer, offsets: Buffer, tangent: Buffer, sizes: Buffer, result: Buffer
) -> None:
    width = sizes[0]
    used = count_used_rows(offsets, len(values) // width)
    if used < 0:
        fill_buffer(task, result, np.nan)
        return
    first, last = split_by_cost(task, offsets, len(offsets) - 1, -(-LANES // width))
    period = width + 0 if LANES % width == 0 else LANES
    step = LANES if period == width else width + 0
    for sequence in range(first, last):
        start, end = offsets[sequence] * width, offsets[sequence + 1] * width
        if period == width and end - start <= LANES:
            _process_vector(values, tangent, result, start, end - start, period)
            continue
        for column in range(0, width, LANES):
            lanes = min(step - column, LANES)
            if tangent is None:
                _compute_weights(values, result, start + column, end, step, lanes, period)
            else:
                _compute_tangent(values, tangent, result, start + column, end, step, lanes, period)
    clear_padding(task, result, used * width)


@loop
def _compute_softmax(
    task: Task, scores: Buffer, offsets: Buffer, sizes: Buffer, weights: Buffer
) -> None:
    _process_sequences(task, scores, offsets, None, sizes, weights)


def _make_launch(body: Callable[..., None], values: EntryRows, offsets: Offsets) -> Launch:
    width = values.shape[1]
    vectors = values.size // LANES + len(offsets)
    return FlatLaunch(body, count_parts(vectors, LANES), sizes=(width,))


@implement(base.softmax)
def _plan_softmax(scores: EntryRows, offsets: Offsets) -> Launch:
    return _make_launch(_compute_softmax, scores, offsets)


@implement(base.softmax_tangent)
def _plan_tangent(weights: Array, offsets: Offsets, tangent: EntryRows) -> Launch:
    return _make_launch(_process_sequences, weights, offsets)
