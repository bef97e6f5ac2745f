"""Word vectors in the files of word2vec, fastText and GloVe.

Each entry is a word and D numbers, as a line of text or, in word2vec's binary form, as float32.
A first line `V D` gives the sizes. GloVe's files have none.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowax._src import atomic
from rowax._src.atomic import StrPath
from rowax._src.data import files
from rowax._src.data.examples import NUMBER
from rowax._src.messages import format_excerpt, format_option

if TYPE_CHECKING:  # `ArrayLike` would import JAX.
    from jaxtyping import ArrayLike, Float, Float32

    WordVectors = tuple[list[str], Float32[np.ndarray, "V D"]]

_CHUNK_VALUES = 1 << 19
_WORD = re.compile(r"\S+", re.ASCII)
_HEADER = re.compile(rb"[ \t]*+(\d{1,10})[ \t]++([1-9]\d{0,8})[ \t\r]*+\n?")
_BINARY_WORD = re.compile(rb"\s*+([^ ]++) ")
_SNIFFED_BYTES = 4096
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_FASTTEXT_MODEL = (793712314).to_bytes(4, "little")


def save_vectors(path: StrPath, words: Sequence[str], vectors: Float[ArrayLike, "V D"]) -> None:
    """Write a file that gensim's `load_word2vec_format` opens, with every float32 exact.

    The format cannot store a word that is empty, repeated or has ASCII white space in it. Such a
    word raises, and nothing is written.

    Example:
        >>> path = Path("vectors.txt")
        >>> rx.io.vectors.save_vectors(path, ["up", "down"], [[0.5, 1], [-0.5, 1]])
        >>> words, vectors = rx.io.vectors.load_vectors(path)
        >>> words, vectors.tolist()
        (['up', 'down'], [[0.5, 1.0], [-0.5, 1.0]])
    """
    table = np.asarray(vectors)
    if table.ndim != 2 or len(table) != len(words) or not table.shape[1]:
        raise ValueError(f"vectors must be [{len(words)}, D], one per word, but are {table.shape}.")
    seen: set[str] = set()
    for word in words:
        if not _WORD.fullmatch(word) or word in seen:
            reason = "occurs twice" if word in seen else "is empty or contains whitespace"
            raise ValueError(
                f"The word {format_excerpt(word)} {reason}, so it cannot be saved. Rename it."
            )
        seen.add(word)
    count, width = table.shape
    rows = -(-_CHUNK_VALUES // width)
    with atomic.open_file(path) as file:
        file.write(f"{count} {width}\n".encode())
        for start in range(0, count, rows):
            components = pa.array(table[start : start + rows].astype(np.float32).ravel())
            offsets = np.arange(0, len(components) + 1, width)
            lists = pa.ListArray.from_arrays(offsets, components.cast("string"))
            pairs = zip(
                words[start : start + rows], pc.binary_join(lists, " ").to_pylist(), strict=True
            )
            file.write("".join(f"{word} {text}\n" for word, text in pairs).encode())


def load_vectors(
    path: StrPath, *, encoding: str | None = None
) -> tuple[list[str], Float32[np.ndarray, "V D"]]:
    """Read the words and vectors of a word2vec (text or binary), fastText `.vec` or GloVe file.

    The format is detected from the contents, and the file may be compressed.

    Args:
        encoding: of the words. By default it is detected, and is UTF-8 in binary.
    """
    decoder = files.Decoder(path, encoding)
    with files.open_bytes(path) as file:
        start = file.peek(_SNIFFED_BYTES)
        if start.startswith(_FASTTEXT_MODEL):
            raise ValueError(f"{path} is a binary fastText model. Load its .vec file instead.")
        if (header := _HEADER.match(start)) and _is_binary(start[header.end() :], int(header[2])):
            file.read(header.end())
            return _read_binary(file, int(header[1]), int(header[2]), decoder)
        return _read_text(files.split_lines(decoder.decode_blocks(file)), path)


def _is_binary(entries: bytes, width: int) -> bool:
    """Whether the first vector has bytes that decimal text lacks. The next word may have any."""
    word = _BINARY_WORD.match(entries)
    vector = entries[word.end() :][: 4 * width] if word else b""
    line = re.split(rb"[\r\n]", vector)[0]
    is_truncated = len(line) < min(len(vector), 2 * width - 1)
    return bool(
        _CONTROL.search(vector) or not line.isascii() or (is_truncated and not vector.isascii())
    )


def _read_binary(file: BinaryIO, count: int, width: int, decoder: files.Decoder) -> WordVectors:
    words: list[str] = []
    components, data, size = bytearray(), b"", 4 * width
    while len(words) < count and (chunk := file.read(max(4 * _CHUNK_VALUES, len(data)))):
        data, offset = data + chunk, 0
        while len(words) < count and (word := _BINARY_WORD.match(data, offset)):
            if word.end() + size > len(data):
                break
            try:
                words.append(word[1].decode(decoder.encoding or "utf-8"))
            except UnicodeDecodeError as error:
                raise ValueError(
                    f"{decoder.source}: word {len(words) + 1}, {word[1][:60]!r}, is not "
                    f"{error.encoding}. Name the {format_option('encoding')}; latin-1 reads any "
                    "bytes."
                ) from None
            offset = word.end() + size
            components += data[word.end() : offset]
        data = data[offset:]
    if len(words) < count or (data + file.read(64)).strip():
        raise ValueError(
            f"{decoder.source}: its first line declares {count} words of {width} binary numbers, "
            f"but it has {len(words) if len(words) < count else 'more'}."
        )
    return words, np.frombuffer(components, "<f4").reshape(count, width)


def _read_text(blocks: Iterator[list[bytes]], path: StrPath) -> WordVectors:
    words: list[str] = []
    components, count, width, line_count = bytearray(), None, 0, 0
    for block in blocks:
        lines = {n: line for n, line in enumerate(map(bytes.strip, block), line_count + 1) if line}
        line_count += len(block)
        if lines and not width:
            first = min(lines)
            if header := _HEADER.fullmatch(lines[first]):
                count, width = map(int, header.groups())
                del lines[first]
            else:
                width = max(len(lines[first].split()) - 1, 1)
        for block_words, values in _parse_lines(list(lines.items()), width, path) if lines else ():
            words += block_words
            components += values.data
    if not width:
        raise ValueError(f"{path}: the file is empty.")
    if count not in (None, len(words)):
        raise ValueError(f"{path}: its first line declares {count} words, but it has {len(words)}.")
    return words, np.frombuffer(components, np.float32).reshape(len(words), width)


def _parse_lines(
    lines: Sequence[tuple[int, bytes]], width: int, path: StrPath
) -> Iterator[tuple[list[str], Float32[np.ndarray, " numbers"]]]:
    """Yield the words and components of numbered `lines`, bisecting to locate an invalid one."""
    halves = [[*line.split(None, 1), b""] for _, line in lines]
    words = [half[0] for half in halves]
    cells = pc.ascii_split_whitespace(pa.array([half[1] for half in halves], pa.large_string()))
    # A few of GloVe's words contain spaces, as `. . .`. A surplus number is no part of a word.
    word, *rest = lines[0][1].rsplit(None, width)
    if len(lines) == 1 and rest and not NUMBER.fullmatch(word.split()[-1].decode()):
        words, cells = [word], pa.array([rest], pa.list_(pa.large_string()))
    values = None
    if (cells.value_lengths().to_numpy() == width).all():
        with contextlib.suppress(pa.ArrowInvalid):
            values = cells.flatten().cast("float32").to_numpy()
    if values is not None:
        yield [word.decode() for word in words], values
    elif len(lines) > 1:
        yield from _parse_lines(lines[: len(lines) // 2], width, path)
        yield from _parse_lines(lines[len(lines) // 2 :], width, path)
    else:
        line_number, line = lines[0]
        raise ValueError(
            f"{path}:{line_number}: expected a word and {width} numbers, but found "
            f"{format_excerpt(line.decode())}."
        )
