"""A compiled pre-tokenizer for large texts.

Word boundaries defeat branch prediction, so common bytes take no branch. Hot indices are unsigned,
which omits Numba's check for negative indices.
"""

import numpy as np
import pyarrow as pa
from numba import int32, int64, uint8, uint64

from rowax._src.backends.numba.cache import jit_inline, jit_loop
from rowax._src.data import hash_table
from rowax._src.data.hash_table import KEY_ONLY, Bytes, Indices, Offsets, TableState, read_word

_INITIAL_CAPACITY = 2**17
_MASKS = np.array([(1 << 8 * size) - 1 for size in range(8)], np.uint64)

_LETTER, _SPACE, _PUNCTUATION, _WHITESPACE, _MULTIBYTE = range(5)
_BYTE_CLASSES = np.full(256, _LETTER, np.uint8)
_BYTE_CLASSES[ord(" ")] = _SPACE
_BYTE_CLASSES[list(b"\t\n\v\f\r\x1c\x1d\x1e\x1f")] = _WHITESPACE
_BYTE_CLASSES[list(b"<\xc2\xe1\xe2\xe3")] = _MULTIBYTE
_LOWER = np.frombuffer(bytes(range(256)).lower(), np.uint8)
_LINE_BREAK = np.frombuffer(b"<br />", np.uint8)
_WIDE_SPACES = np.array(
    [int.from_bytes(chr(c).encode()) for c in range(0x80, 0x3001) if chr(c).isspace()]
)


def scan_texts(data: Bytes, sizes: Offsets, punctuation: str) -> tuple[pa.Array, Indices, Indices]:
    """Split the concatenated texts in `data`, of `sizes` bytes, at whitespace and `punctuation`.

    Returns:
        The distinct pre-tokens, with ASCII in lower case; the index of every pre-token among
        those; and the number of pre-tokens in each text.
    """
    codes, lengths = np.empty(len(data), np.int32), np.empty(len(sizes), np.int32)
    classes, capacity = _BYTE_CLASSES.copy(), _INITIAL_CAPACITY
    classes[list(punctuation.encode())] = _PUNCTUATION
    while True:
        table = hash_table.HashTable(capacity, len(data))
        if (size := _encode_texts(table.state, data, sizes, classes, codes, lengths)) >= 0:
            table.size = size
            return table.to_arrow(pa.large_string()), codes[: lengths.sum()], lengths
        capacity *= 8


def start_numba() -> None:
    """Load a compiled loop now, since the first load takes about half a second."""
    hash_table.HashTable().find(pa.array([0]))


@jit_loop(hash_table.STATE_TYPE, uint8[::1], int64[::1], uint8[::1], int32[::1], int32[::1])
def _encode_texts(
    table: TableState, data: Bytes, sizes: Offsets, classes: Bytes, codes: Indices, lengths: Indices
) -> int:
    """Fill `table`, `codes` and `lengths`. Return the table's size, or -1 if it is too small."""
    packed = np.zeros(sizes.max() + 8, np.uint8)
    slots, starts = table[0], np.empty(len(packed), np.int64)
    offset = count = table_size = 0
    for text in range(len(sizes)):
        lengths[text] = _split_text(data, offset, offset + sizes[text], classes, packed, starts)
        for index in range(lengths[text]):
            start = starts[uint64(index)]
            size = starts[uint64(index + 1)] - start
            # Up to 7 bytes and their count form an exact key. Longer strings are hashed.
            key, compared_size = read_word(packed, start, 8), KEY_ONLY
            if size < 8:
                key = key & _MASKS[uint64(size)] | uint64(size << 56)
            else:
                for k in range(start + 8, start + size - 8):
                    key = key * uint64(257) + packed[k]
                key = key * uint64(0x1E3779B97F4A7C15) + read_word(packed, start + size - 8, 8)
                key, compared_size = key | uint64(1) << uint64(63), size
            slot = hash_table.find_slot(table, key, packed, start, compared_size)
            if slots[slot] < 0:
                if not hash_table.append_id(table, table_size, key, packed, start, size):
                    return -1
                slots[slot], table_size = table_size, table_size + 1
            codes[uint64(count + index)] = slots[slot]
        offset, count = offset + sizes[text], count + lengths[text]
    return table_size


@jit_inline
def _split_text(
    data: Bytes, offset: int, end: int, classes: Bytes, packed: Bytes, starts: Offsets
) -> int:
    """Store pre-token `i` in `packed[starts[i]:starts[i + 1]]`, and return their count."""
    count = size = in_word = space_run = run_end = 0
    while offset < end:
        byte = data[uint64(offset)]
        byte_class = int(classes[byte])
        if byte_class > _PUNCTUATION:
            byte_class, width = (
                (_WHITESPACE, 1)
                if byte_class == _WHITESPACE
                else _classify_character(data, offset, end)
            )
            if byte_class != _LETTER:
                if byte_class == _WHITESPACE and count:  # Whitespace at the start is stripped.
                    for k in range(width):
                        packed[size + k] = data[offset + k]
                    space_run = space_run + 1 if run_end == count else 1
                    starts[count], count, size = size, count + 1, size + width
                    run_end = count
                offset, in_word = offset + width, 0
                continue
        is_letter, is_emitted = int(byte_class == _LETTER), int(byte_class != _SPACE)
        packed[uint64(size)], starts[uint64(count)] = _LOWER[byte], size
        count += is_emitted - (is_letter & in_word)
        offset, size, in_word = offset + 1, size + is_emitted, is_letter
    starts[count] = size
    return count - space_run if run_end == count else count  # So is whitespace at the end.


@jit_inline
def _classify_character(data: Bytes, offset: int, end: int) -> tuple[int, int]:
    """Return the class and width of the character at `offset`, given an ambiguous first byte."""
    if data[offset] == _LINE_BREAK[0]:
        is_match = offset + len(_LINE_BREAK) <= end
        for k in range(len(_LINE_BREAK) if is_match else 0):
            is_match &= _LOWER[data[offset + k]] == _LINE_BREAK[k]
        return (_SPACE, len(_LINE_BREAK)) if is_match else (_LETTER, 1)
    width, packed, is_match = 2 if data[offset] < 0xE0 else 3, 0, False
    for k in range(offset, min(offset + width, end)):
        packed = packed * 256 + data[k]
    for k in range(len(_WIDE_SPACES)):
        is_match |= packed == _WIDE_SPACES[k]
    return (_WHITESPACE, width) if is_match else (_LETTER, 1)
