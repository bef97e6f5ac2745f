"""Loops of the sampled losses: softplus, skip-gram's windows, and random words.

The words are Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011).
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Array
from numpy import uint32

from rowax._src.backends.numba.buffers import make_row
from rowax._src.backends.numba.lanes import LANES, fill_lanes, load_lanes, store_lanes
from rowax._src.backends.numba.launch import FlatLaunch, Launch, count_parts, implement
from rowax._src.backends.numba.simd import exp_nonpositive, select, sum_lanes
from rowax._src.backends.numba.tasks import Buffer, Task, loop, split_range
from rowax._src.dispatch import UnsupportedError
from rowax._src.kernels.entries import EntryRows
from rowax._src.kernels.sampling import base


@loop
def _compute_softplus(
    task: Task, logits: Buffer, _: Buffer, values: Buffer, derivatives: Buffer
) -> None:
    first, last = split_range(task, len(logits))
    for index in range(first, last, LANES):
        x = load_lanes(logits, index, last - index, fill_lanes(logits, 0))
        decay = exp_nonpositive(select(x > 0, 0 - x, x))
        # log(1 + decay) is 2 atanh(z). With z at most 1/3, seven terms reach float32 precision.
        z, series = decay / (decay + 2), fill_lanes(logits, 0)
        for power in range(13, 0, -2):
            series = series * (z * z) + 2 / power
        store_lanes(values, index, last - index, select(x > 0, x, 0) + z * series)
        store_lanes(derivatives, index, last - index, select(x > 0, 1, decay) / (decay + 1))


@implement(base.softplus)
def _plan_softplus(logits: Array) -> Launch:
    if logits.dtype != np.float32:
        raise UnsupportedError("its Numba implementation supports only float32")
    return FlatLaunch(_compute_softplus, count_parts(logits.size // 8))


@loop
def _get_starts(layout: Buffer, count: int, query: int) -> tuple[int, int]:
    """Return the offsets of the query's products and of its block's shared rows."""
    span, block, shared = layout[0], layout[1], layout[2]
    return query * (span + shared), count + span - 1 + query // block * shared


@loop
def _compute_dots(task: Task, queries: Buffer, rows: Buffer, layout: Buffer, dots: Buffer) -> None:
    span, shared = layout[0], layout[2]
    first, last = split_range(task, len(queries))
    for query in range(first, last):
        vector, (slot, first_shared) = queries[query], _get_starts(layout, len(queries), query)
        for step in range(span):
            dots[slot + step] = sum_lanes(vector * rows[query + step])
        for step in range(shared):
            dots[slot + span + step] = sum_lanes(vector * rows[first_shared + step])


@loop
def _pool_windows(task: Task, weights: Buffer, rows: Buffer, layout: Buffer, sums: Buffer) -> None:
    span, shared = layout[0], layout[2]
    first, last = split_range(task, len(sums))
    for query in range(first, last):
        summed, (slot, first_shared) = make_row(sums, 0), _get_starts(layout, len(sums), query)
        for step in range(span):
            summed += rows[query + step] * weights[slot + step]
        for step in range(shared):
            summed += rows[first_shared + step] * weights[slot + span + step]
        sums[query] = summed


@loop
def _scatter_windows(
    task: Task, weights: Buffer, queries: Buffer, layout: Buffer, sums: Buffer
) -> None:
    span, block, shared = layout[0], layout[1], layout[2]
    count, stride = len(queries), span + shared
    first, last = split_range(task, count + span - 1)
    for row in range(first, last):
        summed = make_row(sums, 0)
        for query in range(max(row - span + 1, 0), min(row + 1, count)):
            summed += queries[query] * weights[query * stride + row - query]
        sums[row] = summed
    first, last = split_range(task, count // block)
    for start in range(first * block, last * block, block):
        first_shared = _get_starts(layout, count, start)[1]
        for step in range(shared):
            summed = make_row(sums, 0)
            for query in range(start, start + block):
                summed += queries[query] * weights[query * stride + span + step]
            sums[first_shared + step] = summed


def _make_launch(
    body: Callable[..., None], products: int, width: int, span: int, block: int, shared: int
) -> Launch:
    layout = np.array([span, block, shared], np.int32)
    # The rows are in the cache, so a product costs a fraction of a row from a table.
    return Launch(body, count_parts(products // 4, width), extra=(layout,))


@implement(base.window_dots)
def _plan_dots(queries: Array, rows: EntryRows, *, span: int, block: int, shared: int) -> Launch:
    products = len(queries) * (span + shared)
    return _make_launch(_compute_dots, products, rows.shape[1], span, block, shared)


@implement(base.window_pool)
def _plan_pool(weights: Array, rows: EntryRows, **layout: int) -> Launch:
    return _make_launch(_pool_windows, len(weights), rows.shape[1], **layout)


@implement(base.window_scatter)
def _plan_scatter(weights: Array, queries: Array, **layout: int) -> Launch:
    return _make_launch(_scatter_windows, len(weights), queries.shape[1], **layout)


Words = tuple[uint32, uint32]
_PARITY = 0x1BD11BDA
_EVEN, _ODD = (13, 15, 26, 6), (17, 29, 16, 24)


@loop
def _apply_round(pair: Words, bits: int) -> Words:
    left, right = uint32(pair[0] + pair[1]), pair[1]
    return left, uint32(left ^ (uint32(right << bits) | uint32(right >> (32 - bits))))


@loop
def _apply_rounds(pair: Words, bits: tuple[int, ...], first: int, second: int) -> Words:
    pair = _apply_round(_apply_round(pair, bits[0]), bits[1])
    left, right = _apply_round(_apply_round(pair, bits[2]), bits[3])
    return uint32(left + first), uint32(right + second)


@loop
def _compute_threefry(task: Task, key: Buffer, words: Buffer) -> None:
    a, b, c, pairs = key[0], key[1], key[0] ^ key[1] ^ _PARITY, len(words) // 2
    first, last = split_range(task, pairs)
    for index in range(first, last):
        pair = _apply_rounds((uint32(index + a), uint32(pairs + index + b)), _EVEN, b, c + 1)
        pair = _apply_rounds(_apply_rounds(pair, _ODD, c, a + 2), _EVEN, a, b + 3)
        pair = _apply_rounds(_apply_rounds(pair, _ODD, b, c + 4), _EVEN, c, a + 5)
        words[index], words[pairs + index] = pair


@implement(base.threefry)
def _plan_threefry(key: Array, *, pairs: int) -> Launch:
    return Launch(_compute_threefry, count_parts(pairs // 16))
