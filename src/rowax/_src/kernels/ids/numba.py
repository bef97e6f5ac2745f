"""Loops over ids. XLA would dispatch each small one to another thread.

Grouping is a radix sort. It is stable, so sums never depend on the threads. A pass moves words,
with an id in the upper half and the entry that it came from in the lower.
"""

import jax
import numpy as np
from jaxtyping import Array

from rowax._src.backends.numba.buffers import as_words
from rowax._src.backends.numba.lanes import LANES, fill_lanes, store_lanes
from rowax._src.backends.numba.launch import Launch, count_parts, implement
from rowax._src.backends.numba.offsets import find_segment
from rowax._src.backends.numba.tasks import Buffer, Buffers, Task, loop, split_range, write_nothing
from rowax._src.kernels.entries import SKIP, Ids, Offsets
from rowax._src.kernels.ids import base


@loop
def _compute_segment_ids(task: Task, offsets: Buffer, segments: Buffer) -> None:
    entry, end = split_range(task, len(segments))
    segment = find_segment(offsets, entry)
    while entry < end:
        stop = min(offsets[segment + 1], end) if segment < len(offsets) - 1 else end
        # Full vectors avoid a mispredicted branch per segment. The next overwrites the excess.
        for position in range(entry, stop, LANES):
            store_lanes(segments, position, end - position, fill_lanes(segments, segment))
        entry, segment = max(entry, stop), segment + 1


@implement(base.segments)
def _plan_segments(offsets: Offsets, *, capacity: int) -> Launch:
    return Launch(_compute_segment_ids, count_parts(capacity // 64 + len(offsets) // 4))


@loop
def _mark_padding(task: Task, ids: Buffer, padding: Buffer, marked: Buffer) -> None:
    first, last = split_range(task, len(ids))
    is_set, value = padding[0] != 0, padding[1]
    for entry in range(first, last):
        row = ids[entry]
        marked[entry] = SKIP if is_set & (row == value) else SKIP - 1 if row == SKIP else row


@implement(base.mark_padding)
def _plan_mark_padding(ids: Ids, *, padding: int | None) -> Launch:
    options = np.array([padding is not None, padding or 0], np.int32)
    return Launch(_mark_padding, count_parts(len(ids) // 64), extra=(options,))


@implement(base.make_room)
def _plan_make_room(ids: Ids, *, size: int) -> Launch:
    """Allocate scratch, which requests huge pages. Those fault 20 times as fast.

    The scratch is dead immediately, so XLA assigns its later temporaries to the same pages.
    """
    scratch = jax.ShapeDtypeStruct((size // 4,), np.int32)
    return Launch(write_nothing, scratch=(scratch,), in_place=(ids,))


@loop
def _write_zero(task: Task, zero: Buffer) -> None:
    zero[0] = 0


@implement(base.zero_after)
def _plan_zero_after(*arrays: Array) -> Launch:
    return Launch(_write_zero, reads_operands=False)


_MAX_DIGIT_BITS = 12


@loop
def _read_word(ids: Buffer, words: Buffer, slot: int, num_rows: int) -> tuple[int, bool]:
    """Return a word and whether its id is valid, from `ids` in the first pass or `words`."""
    if ids is None:
        return words[slot], True
    return ids[slot] * (1 << 32) + slot, 0 <= ids[slot] < num_rows


@loop
def _sort_by_digit(
    task: Task,
    ids: Buffer,
    words: Buffer,
    size: int,
    plan: Buffer,
    target: Buffer,
    counts: Buffer,
    cursors: Buffer,
) -> int:
    """Count the digits in an even phase. Move the words in an odd one, and return their count."""
    num_rows, bits, total = plan[0], plan[2], 0
    base, mask, shift = task.part << bits, (1 << bits) - 1, 32 + (task.phase >> 1) * bits
    first, last = split_range(task, size)
    if not task.phase & 1:
        for digit in range(1 << bits):
            counts[base + digit] = 0
        for slot in range(first, last):
            word, is_valid = _read_word(ids, words, slot, num_rows)
            if is_valid:
                counts[base + ((word >> shift) & mask)] += 1
        return 0
    for digit in range(1 << bits):
        for part in range(task.parts):
            if part == task.part:
                cursors[base + digit] = total
            total += counts[(part << bits) + digit]
    for slot in range(first, last):
        word, is_valid = _read_word(ids, words, slot, num_rows)
        if is_valid:
            digit = base + ((word >> shift) & mask)
            index = cursors[digit]
            cursors[digit], target[index] = index + 1, word
    return total


@loop
def _write_groups(
    task: Task, words: Buffer, size: int, num_rows: int, groups: Buffers, totals: Buffer
) -> None:
    """Count this task's distinct ids in an even phase, and write them in an odd one."""
    (distinct, starts, order), (first, last) = groups, split_range(task, size)
    if not task.phase & 1:
        count = int(first == 0 and last > 0)
        for slot in range(max(first, 1), last):
            count += words[slot] >> 32 != words[slot - 1] >> 32
        for slot in range(first, last):
            order[slot] = words[slot] & 0xFFFFFFFF
        totals[task.part] = count
        return
    begin = used = 0
    for part in range(task.parts):
        begin += totals[part] if part < task.part else 0
        used += totals[part]
    group, end, slot = begin, begin + totals[task.part], first
    previous = words[first - 1] >> 32 if first else -1
    # Each start is overwritten until the id changes, since a branch here would be mispredicted.
    while group < end:
        key, starts[group] = words[slot] >> 32, slot
        group, previous, slot = group + (key != previous), key, slot + 1
    for group in range(begin, end):
        distinct[group] = words[starts[group]] >> 32
    first, last = split_range(task, len(distinct) - used)
    for group in range(used + first, used + last):
        distinct[group], starts[group] = num_rows, size
    first, last = split_range(task, len(order) - size)
    for slot in range(size + first, size + last):
        order[slot] = 0
    starts[len(distinct)] = size


@loop
def _group_ids(
    task: Task,
    ids: Buffer,
    plan: Buffer,
    groups: Buffers,
    even: Buffer,
    odd: Buffer,
    counts: Buffer,
    cursors: Buffer,
    totals: Buffer,
) -> None:
    step, passes, size_slot = task.phase >> 1, plan[1], task.parts
    words, target = as_words(even if step & 1 else odd), as_words(odd if step & 1 else even)
    if step == 0:
        size = _sort_by_digit(task, ids, words, len(ids), plan, target, counts, cursors)
        if task.part == 0:
            totals[size_slot] = size
    elif step < passes:
        _sort_by_digit(task, None, words, totals[size_slot], plan, target, counts, cursors)
    else:
        _write_groups(task, words, totals[size_slot], plan[0], groups, totals)


@implement(base.group)
def _plan_group(ids: Ids, *, num_rows: int) -> Launch:
    parts = count_parts(len(ids) // 2, per_core=1)
    key_bits = max(num_rows - 1, 1).bit_length()
    max_bits = min(max((len(ids) // parts).bit_length() - 1, 4), _MAX_DIGIT_BITS)
    passes = -(-key_bits // max_bits)
    bits = -(-key_bits // passes)
    shapes = [(len(ids), 2)] * 2 + [(parts << bits,)] * 2 + [(parts + 1,)]
    plan = np.array([num_rows, passes, bits], np.int32)
    scratch = tuple(jax.ShapeDtypeStruct(shape, np.int32) for shape in shapes)
    return Launch(_group_ids, parts, phases=2 * passes + 2, extra=(plan,), scratch=scratch)
