"""Lookup, convolution and max pooling in one pass, which multiplies each distinct word once.

A unit of work is one panel of filters over a chunk of sequences. It caches each word's products
in a slot, located through a hash table, and clears the cache when the slots run out.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jax import ShapeDtypeStruct, lax
from jaxtyping import Array

from rowax._src.backends.numba.buffers import make_row, prefetch
from rowax._src.backends.numba.lanes import LANES, copy_values, store_lanes
from rowax._src.backends.numba.launch import FlatLaunch, Launch, count_parts, implement
from rowax._src.backends.numba.matmul import BLOCK, TILE, add_product, as_panels, get_panel_layout
from rowax._src.backends.numba.offsets import count_used_rows, split_by_cost
from rowax._src.backends.numba.simd import select
from rowax._src.backends.numba.tasks import Buffer, Buffers, Task, fill_buffer, loop, split_range
from rowax._src.kernels.conv_max import base
from rowax._src.kernels.conv_max.base import Taps
from rowax._src.kernels.entries import SKIP, Ids, Offsets, Table, make_int32_type
from rowax._src.kernels.ids.base import GOLDEN_RATIO

# The words of this many positions are multiplied together, before any of their windows is summed.
_CHUNK = 512
_SLOT_BYTES_PER_PART = 6 << 20
_EMPTY = -1


class _Sizes(NamedTuple):
    width: int
    window: int
    start: int
    features: int
    columns: int
    chunks: int
    slots: int
    hash_bits: int


@loop
def _assign_slots(
    part: int, sizes: _Sizes, ids: Buffer, first: int, last: int, filled: int, memory: Buffers
) -> int:
    """Assign a slot to each word in the windows of `[first, last)`. Return the slot count."""
    buckets, words, slots = memory[:3]
    bucket_base, word_base = part << sizes.hash_bits, part * sizes.slots
    origin, mask = first + sizes.start, (1 << sizes.hash_bits) - 1
    if filled == 0:
        for bucket in range(mask + 1):
            buckets[bucket_base + bucket] = _EMPTY
    for position in range(max(origin, 0), min(last + sizes.start + sizes.window - 1, len(ids))):
        word = ids[position]
        bucket = (word * GOLDEN_RATIO & 0xFFFFFFFF) >> (32 - sizes.hash_bits)
        slot = buckets[bucket_base + bucket]
        while slot != _EMPTY and words[word_base + slot] != word:
            bucket = (bucket + 1) & mask
            slot = buckets[bucket_base + bucket]
        if slot == _EMPTY:
            slot, filled = filled, filled + 1
            buckets[bucket_base + bucket], words[word_base + slot] = slot, word
        slots[part * (_CHUNK + sizes.window) + position - origin] = word_base + slot
    return filled


@loop
def _multiply_words(
    part: int,
    sizes: _Sizes,
    table: Buffer,
    panels: Buffer,
    panel: int,
    first: int,
    last: int,
    memory: Buffers,
) -> None:
    """Fill the slots `[first, last)`, each with one row per tap."""
    _, words, _, vectors, starts, products = memory
    width, window, offset = sizes.width, sizes.window, part * BLOCK
    for block in range(part * sizes.slots + first, part * sizes.slots + last, BLOCK):
        count = min(BLOCK, part * sizes.slots + last - block)
        for slot in range(block, block + count):
            for value in range(0, width, LANES):
                prefetch(table, words[min(slot + 8, block + count - 1)] * width + value)
            word, index = words[slot], starts[offset + slot - block]
            if 0 <= word * width < len(table):
                copy_values(vectors, index, table, word * width, width)
            else:
                for value in range(width):
                    vectors[index + value] = 0 if word == SKIP else np.nan
        for row in range(block * window, (block + count) * window):
            products[row] = 0
        for tap in range(window):
            taps = (panels, (panel * window + tap) * width)
            target = (products, block * window + tap, window)
            add_product(target, (vectors, starts, offset, None, 0), taps, count, width, None)


@loop
def _compute_conv_max(
    task: Task,
    table: Buffer,
    ids: Buffer,
    offsets: Buffer,
    _filters: Buffer,
    plan: Buffer,
    panels: Buffer,
    no_argmax: Buffer,
    starts: Buffer,
    maxima: Buffer,
    argmax: Buffer,
    buckets: Buffer,
    words: Buffer,
    slots: Buffer,
    vectors: Buffer,
    products: Buffer,
) -> None:
    if count_used_rows(offsets, len(ids)) < 0:
        fill_buffer(task, maxima, np.nan)
        fill_buffer(task, argmax, SKIP)
        return
    sizes = _Sizes(plan[0], plan[1], plan[2], plan[3], plan[4], plan[5], plan[6], plan[7])
    memory, window = (buckets, words, slots, vectors, starts, products), sizes.window
    zeros, num_panels = make_row(products, 0), -(-sizes.features // sizes.columns)
    first_unit, last_unit = split_range(task, num_panels * sizes.chunks)
    for unit in range(first_unit, last_unit):
        chunk, panel = divmod(unit, num_panels)
        chunk_task = Task(0, chunk, sizes.chunks, 0)
        first, last = split_by_cost(chunk_task, offsets, len(offsets) - 1, 1)
        filled = ready = origin = 0
        for sequence in range(first, last):
            start, end = offsets[sequence] + 0, offsets[sequence + 1] + 0
            best, best_row = zeros, no_argmax[0]
            if start < end:
                best, best_row = make_row(products, -np.inf), make_row(no_argmax, start)
            position = start
            while position < end:
                if position >= ready:
                    ready = min(position + _CHUNK, offsets[last])
                    origin = position - task.part * (_CHUNK + window)
                    cached = filled if filled + _CHUNK + window + TILE <= sizes.slots else 0
                    filled = _assign_slots(task.part, sizes, ids, position, ready, cached, memory)
                    _multiply_words(task.part, sizes, table, panels, panel, cached, filled, memory)
                for row in range(position, min(end, ready)):
                    values, low = zeros, row + sizes.start
                    for tap in range(max(start - low, 0), min(end - low, window)):
                        values += products[slots[row - origin + tap] * window + tap]
                    is_greater = (values > best) | ((values != values) & (best == best))
                    best = select(is_greater, values, best)
                    best_row = select(is_greater, row, best_row)
                position = min(end, ready)
            column = panel * sizes.columns
            index = sequence * sizes.features + column
            store_lanes(maxima, index, sizes.features - column, best)
            store_lanes(argmax, index, sizes.features - column, best_row)


@implement(base.conv_max)
def _plan_conv_max(
    table: Table, ids: Ids, offsets: Offsets, filters: Array, *, start: int
) -> Launch:
    (window, width, features), dtype = filters.shape, filters.dtype
    num_panels, columns = get_panel_layout(features, dtype)
    # Each additional chunk multiplies the frequent words again, so there is one task per core.
    parts = count_parts(len(ids), window * width * features // 64, per_core=1)
    chunks = parts // math.gcd(parts, num_panels)
    max_slots = _SLOT_BYTES_PER_PART // (window * columns * dtype.itemsize)
    slots = min(max_slots, len(ids) // chunks, len(table)) + _CHUNK + window + TILE
    hash_bits = (2 * slots).bit_length()
    sizes = _Sizes(width, window, start, features, columns, chunks, slots, hash_bits)
    no_argmax = np.full((1, columns), SKIP, np.int32)
    panels = as_panels(lax.collapse(filters, 0, 2))
    extra = panels, no_argmax, np.arange(parts * BLOCK, dtype=np.int32) * width
    scratch = (
        make_int32_type(parts << hash_bits),
        make_int32_type(parts * slots),
        make_int32_type(parts * (_CHUNK + window)),
        ShapeDtypeStruct((parts * BLOCK * width,), dtype),
        ShapeDtypeStruct((parts * slots * window, columns), dtype),
    )
    return FlatLaunch(
        _compute_conv_max, parts, sizes=sizes, extra=extra, scratch=scratch, tables=(table,)
    )


# The rows of this many sequences stay in the cache while every tap visits them.
_SEQUENCE_BLOCK = 32


@loop
def _get_tap_row(offsets: Buffer, sequence: int, best_row: int, shift: int, capacity: int) -> int:
    """Return the row that a tap reads in the window of `best_row`, or `SKIP` if there is none."""
    row = best_row + shift
    inside = max(offsets[sequence], 0) <= row < min(offsets[sequence + 1], capacity)
    return row if inside and best_row != SKIP else SKIP


@loop
def _compute_entries(
    task: Task,
    ids: Buffer,
    offsets: Buffer,
    argmax: Buffer,
    cotangent: Buffer,
    sizes: Buffer,
    words: Buffer,
    sources: Buffer,
    scale: Buffer,
) -> None:
    features, window, start, count = sizes[0], sizes[1], sizes[2], len(offsets) - 1
    first, last = split_range(task, window * features)
    for column in range(first, last):
        tap, feature = divmod(column, features)
        for sequence in range(count):
            entry, best_row = column * count + sequence, argmax[sequence * features + feature]
            position = _get_tap_row(offsets, sequence, best_row, start + tap, len(ids))
            words[entry] = SKIP if position == SKIP else ids[position]
            sources[entry], scale[entry] = column, cotangent[sequence * features + feature]
    window_entries, used = len(words) - len(ids), offsets[count]
    first, last = split_range(task, len(ids))
    for position in range(first, last):
        word = ids[position]
        words[window_entries + position] = word if position < used else SKIP
        sources[window_entries + position], scale[window_entries + position] = SKIP, 0


@implement(base.conv_max_entries)
def _plan_entries(
    ids: Ids, offsets: Offsets, argmax: Array, cotangent: Array, *, window: int, start: int
) -> Launch:
    parts = count_parts(window * argmax.size // 4, per_core=1)
    return FlatLaunch(_compute_entries, parts, sizes=(argmax.shape[1], window, start))


@loop
def _compute_gradient(
    task: Task,
    table: Buffer,
    ids: Buffer,
    offsets: Buffer,
    taps: Buffer,
    argmax: Buffer,
    cotangent: Buffer,
    sizes: Buffer,
    d_rows: Buffer,
    d_taps: Buffer,
    first_filter: Buffer,
    next_filter: Buffer,
) -> None:
    if count_used_rows(offsets, len(ids)) < 0:
        fill_buffer(task, d_rows, np.nan)
        fill_buffer(task, d_taps, np.nan)
        return
    features, window, start, count = sizes[0], sizes[1], sizes[2], len(offsets) - 1
    first, last = split_range(task, count)
    for sequence in range(first, last):
        # A linked list of the filters whose maximum is in each row keeps its sum in registers.
        begin, end, offset = offsets[sequence], offsets[sequence + 1], sequence * features
        for row in range(begin, end):
            first_filter[row] = SKIP
        for feature in range(features):
            best_row = argmax[offset + feature]
            if begin <= best_row < end:
                next_filter[offset + feature] = first_filter[best_row]
                first_filter[best_row] = feature
        for row in range(begin, end):
            total = make_row(d_rows, 0)
            for tap in range(max(row - start - end + 1, 0), min(row - start - begin + 1, window)):
                feature = first_filter[row - start - tap]
                while feature != SKIP:
                    total += taps[tap * features + feature] * cotangent[offset + feature]
                    feature = next_filter[offset + feature]
            d_rows[row] = total
    first, last = split_range(task, len(taps))
    fill_buffer(task, d_taps, 0)
    for block in range(0, count, _SEQUENCE_BLOCK):
        for column in range(first, last):
            (tap, feature), total = divmod(column, features), d_taps[column]
            for sequence in range(block, min(block + _SEQUENCE_BLOCK, count)):
                index = sequence * features + feature
                row = _get_tap_row(offsets, sequence, argmax[index], start + tap, len(ids))
                word = SKIP if row == SKIP else ids[row]
                if 0 <= word < len(table):
                    total += table[word] * cotangent[index]
                elif word != SKIP:
                    total = make_row(d_taps, np.nan)
            d_taps[column] = total


@implement(base.conv_max_gradient)
def _plan_gradient(
    table: Table, ids: Ids, _: Offsets, taps: Taps, argmax: Array, *__: Any, window: int, start: int
) -> Launch:
    parts = count_parts(window * len(argmax), table.shape[1], per_core=1)
    sizes = np.array([len(taps) // window, window, start], np.int32)
    scratch = make_int32_type(len(ids)), make_int32_type(len(argmax))
    return Launch(
        _compute_gradient, parts, extra=(sizes,), scratch=scratch, tables=(table,), by_columns=True
    )
