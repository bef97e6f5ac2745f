"""An open-addressing hash table of integers or strings, and XXH64. This imports no JAX."""

import secrets
from typing import Any

import numba
import numpy as np
import pyarrow as pa
from jaxtyping import Int32, Int64, UInt8, UInt64
from llvmlite import ir
from numba import int32, int64, uint8, uint64
from numba.core import cgutils
from numba.extending import intrinsic

from rowax._src.backends.numba.cache import jit_inline, jit_loop

Bytes = UInt8[np.ndarray, "_"]
Offsets = Int64[np.ndarray, "_"]
Keys = UInt64[np.ndarray, "_"]
Indices = Int32[np.ndarray, "..."]
TableState = tuple[Indices, Keys, Bytes, Offsets, np.uint64]
IdBatch = tuple[Keys, Bytes, Offsets]

STATE_TYPE = numba.types.Tuple((int32[::1], uint64[::1], uint8[::1], int64[::1], uint64))
_BATCH_TYPE = numba.types.Tuple([x[::1].copy(readonly=True) for x in (uint64, uint8, int64)])

KEY_ONLY, _NO_MATCH = -1, -2  # Special values of the `size` of `find_slot`.
_BLOCK_SIZE, _PREFETCH_DISTANCE = 256, 12
_P1, _P2, _P3 = map(np.uint64, (0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9))
_P4, _P5 = map(np.uint64, (0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5))


class HashTable:
    """Assigns consecutive indices to distinct ids, in insertion order.

    `slots` stores those indices, or -1, at a load factor of at most 1/2. An id's key is the integer
    or the string's hash, and string `i` is `text[ends[i]:ends[i + 1]]`.
    """

    def __init__(self, capacity: int = 8, text_bytes: int = 64) -> None:
        # A random seed prevents crafted collisions. No index depends on it.
        self.seed, self.size = np.uint64(secrets.randbits(63)), 0
        self.slots, self.keys = np.full(2 * capacity, -1, np.int32), np.zeros(capacity, np.uint64)
        self.text, self.ends = np.empty(text_bytes, np.uint8), np.zeros(capacity + 1, np.int64)

    def __len__(self) -> int:
        return self.size

    @property
    def state(self) -> TableState:
        return self.slots, self.keys, self.text, self.ends, self.seed

    def truncate(self, size: int) -> None:
        """Remove the ids with indices from `size`. No earlier id's probe sequence includes them."""
        self.slots[self.slots >= size] = -1
        self.size = size

    def to_arrow(self, id_type: pa.DataType) -> pa.Array:
        buffers = (self.ends, self.text) if id_type == pa.large_string() else (self.keys,)
        return pa.Array.from_buffers(id_type, self.size, [None, *map(pa.py_buffer, buffers)])

    def find(self, column: pa.Array) -> Indices:
        """Return the index of each id, or -1."""
        indices = np.empty(len(column), np.int32)
        has_collision = _find_batch(self.state, self._make_batch(column), indices)
        return self.insert(column, max_size=0) if has_collision else indices

    def insert(self, column: pa.Array, max_size: int = 2**31 - 1) -> Indices:
        """Like `find`, but insert new ids while the table has fewer than `max_size`."""
        indices, (keys, data, offsets) = np.empty(len(column), np.int32), self._make_batch(column)
        start = 0
        while True:
            if len(offsets):
                self.ends = grow_array(self.ends, len(self.keys) + 1)
            batch = keys[start:], data, offsets[start:]
            count = _insert_batch(self.state, batch, indices[start:], self.size, max_size)
            self.size = max(self.size, int(indices[start:][:count].max(initial=-1)) + 1)
            start += count
            if start == len(column):
                return indices
            if self.size == len(self.keys):
                slots = np.full(4 * self.size, -1, np.int32)
                _rehash_keys((slots, *self.state[1:]))
                self.slots, self.keys = slots, grow_array(self.keys, 2 * self.size)
            if len(offsets):
                length = offsets[start + 1] - offsets[start]
                self.text = grow_array(self.text, self.ends[self.size] + length)

    def _make_batch(self, column: pa.Array) -> IdBatch:
        data, offsets = _get_buffers(column)
        keys = compute_hashes(column, self.seed) if len(offsets) else data.view(np.uint64)
        return keys, data, offsets


def grow_array(array: np.ndarray, size: int) -> np.ndarray:
    """Return `array`, zero-padded to at least twice its length if it is shorter than `size`."""
    if size <= len(array):
        return array
    result = np.zeros(max(size, 2 * len(array)), array.dtype)
    result[: len(array)] = array
    return result


def compute_hashes(column: pa.Array, seed: int | np.uint64) -> Keys:
    """Return the XXH64 of each id."""
    hashes = np.empty(len(column), np.uint64)
    _hash_batch(*_get_buffers(column), np.uint64(seed), hashes)
    return hashes


def _get_buffers(column: pa.Array) -> tuple[Bytes, Offsets]:
    """Return the data and the offsets of `column`. Integers have no offsets."""
    if column.type != pa.large_string():
        return column.to_numpy().view(np.uint8), np.zeros(0, np.int64)
    _, offsets, data = column.buffers()
    starts = np.frombuffer(offsets, np.int64, len(column) + 1, 8 * column.offset)
    return np.frombuffer(data or b"", np.uint8), starts


@jit_inline
def read_word(data: Bytes, start: int, size: int) -> Any:
    """Read `size` bytes in little-endian order. LLVM emits one load for a constant `size`."""
    word = uint64(0)
    for byte in range(size):
        word |= uint64(data[uint64(start) + uint64(byte)]) << uint64(8 * byte)
    return word


@jit_inline
def _rotate_left(word: Any, bits: int) -> Any:
    return word << uint64(bits) | word >> uint64(64 - bits)


@jit_inline
def _mix_lane(state: Any, word: Any) -> Any:
    return _rotate_left(state + word * _P2, 31) * _P1


@jit_inline
def _compute_xxh64(data: Bytes, start: int, end: int, seed: Any) -> Any:
    size, state = end - start, seed + _P5
    if size >= 32:
        a, b, c, d = seed + _P1 + _P2, seed + _P2, seed, seed - _P1
        while start + 32 <= end:
            a = _mix_lane(a, read_word(data, start, 8))
            b = _mix_lane(b, read_word(data, start + 8, 8))
            c = _mix_lane(c, read_word(data, start + 16, 8))
            d = _mix_lane(d, read_word(data, start + 24, 8))
            start += 32
        state = _rotate_left(a, 1) + _rotate_left(b, 7) + _rotate_left(c, 12) + _rotate_left(d, 18)
        for lane in (a, b, c, d):
            state = (state ^ _mix_lane(uint64(0), lane)) * _P1 + _P4
    state += uint64(size)
    while start + 8 <= end:
        state ^= _mix_lane(uint64(0), read_word(data, start, 8))
        state = _rotate_left(state, 27) * _P1 + _P4
        start += 8
    if start + 4 <= end:
        state = _rotate_left(state ^ read_word(data, start, 4) * _P1, 23) * _P2 + _P3
        start += 4
    while start < end:
        state = _rotate_left(state ^ read_word(data, start, 1) * _P5, 11) * _P1
        start += 1
    state = (state ^ state >> uint64(33)) * _P2
    state = (state ^ state >> uint64(29)) * _P3
    return state ^ state >> uint64(32)


@jit_loop(*_BATCH_TYPE[1:], uint64, uint64[::1])
def _hash_batch(data: Bytes, offsets: Offsets, seed: np.uint64, hashes: Keys) -> int:
    for n in range(len(hashes)):
        start, end = (offsets[n], offsets[n + 1]) if len(offsets) else (8 * n, 8 * n + 8)
        hashes[n] = _compute_xxh64(data, start, end, seed)
    return 0


@intrinsic
def _prefetch_item(_: Any, array: Any, index: Any) -> Any:
    """Start loading `array[index]`. An index outside the array is safe."""

    def emit_call(context: Any, builder: Any, _: Any, values: Any) -> Any:
        data = context.make_array(array)(context, builder, values[0]).data
        address = builder.gep(data, values[1:])
        arguments = [builder.bitcast(address, cgutils.voidptr_t), *map(cgutils.int32_t, (0, 3, 1))]
        callee_type = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        callee = cgutils.get_or_insert_function(builder.module, callee_type, "llvm.prefetch.p0")
        builder.call(callee, arguments)
        return context.get_dummy_value()

    return numba.none(array, int64), emit_call


@jit_inline
def _get_first_slot(table: TableState, key: Any) -> Any:
    key = (key ^ table[4]) * uint64(0x9E3779B97F4A7C15)
    key = (key ^ key >> uint64(32)) * uint64(0xD6E8FEB86659FD93)
    return (key ^ key >> uint64(32)) & uint64(len(table[0]) - 1)


@jit_inline
def _is_same_text(table: TableState, index: int, data: Bytes, start: int, size: int) -> bool:
    _, _, text, ends, _ = table
    offset = ends[uint64(index)]
    if size != ends[uint64(index + 1)] - offset:
        return False
    if size < 8:
        return read_word(text, offset, size) == read_word(data, start, size)
    difference = read_word(text, offset + size - 8, 8) ^ read_word(data, start + size - 8, 8)
    for step in range(0, size - 8, 8):
        difference |= read_word(text, offset + step, 8) ^ read_word(data, start + step, 8)
    return not difference


@jit_inline
def find_slot(table: TableState, key: Any, data: Bytes, start: int, size: int) -> Any:
    """Return the slot of the string `data[start:start + size]`, or the empty slot to store it in.

    With `size=KEY_ONLY`, only `key` is compared. With `_NO_MATCH`, the id is known to be absent.
    """
    slots, keys, _, _, _ = table
    slot = _get_first_slot(table, key)
    while slots[slot] >= 0:
        index = slots[slot]
        if size != _NO_MATCH and keys[uint64(index)] == key:  # noqa: SIM102 (Numba's typing.)
            if size == KEY_ONLY or _is_same_text(table, index, data, start, size):
                break
        slot = (slot + uint64(1)) & uint64(len(slots) - 1)
    return slot


@jit_inline
def append_id(table: TableState, index: int, key: Any, data: Bytes, start: int, size: int) -> bool:
    """Store an id, as passed to `find_slot`, at `index`. Return False if the arrays are full."""
    _, keys, text, ends, _ = table
    if index == len(keys) or (size != KEY_ONLY and ends[index] + size > len(text)):
        return False
    keys[index] = key
    if size != KEY_ONLY:
        offset, ends[index + 1] = ends[index], ends[index] + size
        for byte in range(size):
            text[uint64(offset + byte)] = data[uint64(start + byte)]
    return True


@jit_loop(STATE_TYPE)
def _rehash_keys(table: TableState) -> int:
    slots, keys, text, _, _ = table
    for index in range(len(keys)):
        upcoming_key = keys[min(index + _PREFETCH_DISTANCE, len(keys) - 1)]
        _prefetch_item(slots, _get_first_slot(table, upcoming_key))
        slots[find_slot(table, keys[index], text, 0, _NO_MATCH)] = index
    return 0


@jit_loop(STATE_TYPE, _BATCH_TYPE, int32[::1], int64, int64)
def _insert_batch(table: TableState, ids: IdBatch, indices: Indices, count: int, limit: int) -> int:
    """Fill `indices`, assigning those in `range(count, limit)` to new ids.

    Returns the number of ids processed, which is less than all if the table must grow.
    """
    if len(ids[2]):  # A constant `is_text` removes the string branches from the integer loop.
        return _insert_ids(table, ids, indices, count, limit, True)
    return _insert_ids(table, ids, indices, count, limit, False)


@jit_inline
def _insert_ids(
    table: TableState, ids: IdBatch, indices: Indices, count: int, limit: int, is_text: bool
) -> int:
    (slots, stored_keys, _, ends, _), (keys, data, offsets) = table, ids
    for n in range(len(keys)):
        far_key = keys[uint64(min(n + 2 * _PREFETCH_DISTANCE, len(keys) - 1))]
        near_key = keys[uint64(min(n + _PREFETCH_DISTANCE, len(keys) - 1))]
        near_index, start, size = slots[_get_first_slot(table, near_key)], 0, KEY_ONLY
        _prefetch_item(slots, _get_first_slot(table, far_key))
        _prefetch_item(stored_keys, near_index)
        if is_text:
            _prefetch_item(ends, near_index)
            start, size = offsets[n], offsets[n + 1] - offsets[n]
        slot = find_slot(table, keys[n], data, start, size)
        if slots[slot] < 0 and count < limit:
            if not append_id(table, count, keys[n], data, start, size):
                return n
            slots[slot], count = count, count + 1
        indices[n] = slots[slot]
    return len(keys)


@jit_loop(STATE_TYPE, _BATCH_TYPE, int32[::1])
def _find_batch(table: TableState, ids: IdBatch, indices: Indices) -> int:
    """Fill `indices` by key only. Return whether two different strings had the same key.

    This is `find_slot` for a block of ids in lockstep. It is branch-free, so loads overlap.
    """
    (slots, stored_keys, text, ends, _), (keys, data, offsets) = table, ids
    mask, has_collision = uint64(len(slots) - 1), False
    pending, positions, candidates = np.empty((3, _BLOCK_SIZE), np.uint64)
    for first in range(0, len(keys), _BLOCK_SIZE):
        last = min(first + _BLOCK_SIZE, len(keys))
        count = last - first
        for n in range(count):
            pending[n], positions[n] = first + n, _get_first_slot(table, keys[uint64(first + n)])
            _prefetch_item(slots, positions[n])
        while count:
            for n in range(count):
                indices[pending[n]] = index = slots[positions[n] & mask]
                _prefetch_item(stored_keys, index)
            for n in range(count):
                candidates[n] = stored_keys[uint64(max(indices[pending[n]], 0))]
            remaining = uint64(0)
            for n in range(count):
                entry = pending[n]
                pending[remaining], positions[remaining] = entry, positions[n] + uint64(1)
                remaining += uint64((indices[entry] >= 0) & (candidates[n] != keys[entry]))
            count = int64(remaining)
        if len(offsets):
            for n in range(first, last):
                _prefetch_item(ends, indices[n])
            for n in range(first, last):
                _prefetch_item(text, ends[max(indices[n], 0)])
                _prefetch_item(text, ends[indices[n] + 1])
            for n in range(first, last):
                if indices[n] >= 0:
                    size = offsets[n + 1] - offsets[n]
                    has_collision |= not _is_same_text(table, indices[n], data, offsets[n], size)
    return has_collision
