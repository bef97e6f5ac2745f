"""Plain text that may be larger than memory, read once and streamed as word ids."""

import contextlib
import dataclasses
import itertools
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow.compute as pc
from jaxtyping import Int32, Int64
from numpy.typing import ArrayLike

from rowax._src.data.files import Paths, as_column, expand_paths, list_documents, read_blocks

LINE_END = -1
"""The id that follows each line's words."""

_DROPPED = -2
_BLOCK_BYTES = 1 << 22
_SPACES = b" \t\n\r\v\f"


@dataclasses.dataclass(frozen=True)
class Corpus:
    """The words of text files, by descending count, and the text as their ids.

    `open_corpus` makes one. `checksum` is the CRC of the text in UTF-8.
    """

    words: list[str]
    counts: Int64[np.ndarray, " V"]
    checksum: int
    _spool: IO[bytes]
    _ids: Int32[np.ndarray, " seen"]

    def stream(
        self, keep: ArrayLike | None = None, rng: np.random.Generator | None = None
    ) -> Iterator[Int32[np.ndarray, " n"]]:
        """Yield the ids in chunks, with `LINE_END` after each line. A line may span chunks.

        With `keep[V]` and a NumPy generator, each word is retained with its probability.
        """
        rng = rng or np.random.default_rng()
        keep_rates = np.ones(len(self.words)) if keep is None else keep
        probabilities = np.append(keep_rates, [0, 1]).astype(np.float32)[self._ids]
        position = self._spool.seek(0)
        while data := self._spool.read(_BLOCK_BYTES // 4):
            position += len(data)
            codes = np.frombuffer(data, np.int32)
            draws = 0 if keep is None else rng.random(len(codes), np.float32)
            yield self._ids.take(codes.compress(draws < probabilities.take(codes)))
            self._spool.seek(position)


@contextlib.contextmanager
def open_corpus(
    paths: Paths,
    *,
    min_count: int = 1,
    encoding: str | None = None,
    on_progress: Callable[[int], object] = lambda words: None,
) -> Iterator[Corpus]:
    """Read text files, directories or globs, plain or compressed, as a `Corpus`.

    Words are what ASCII white space separates, and keep their case. Those that occur fewer than
    `min_count` times are omitted. Only the distinct words are in memory: the text is stored in a
    temporary file, at 4 bytes a word, until the block ends.

    Example:
        >>> path = Path("text.txt")
        >>> _ = path.write_text("to be or\\nnot to be")
        >>> with rx.data.open_corpus(path, min_count=2) as corpus:
        ...     corpus.words, next(corpus.stream()).tolist()
        (['to', 'be'], [0, 1, -1, 0, 1, -1])
    """
    files = [file for path in expand_paths(paths) for file in list_documents(path)]
    with tempfile.TemporaryFile() as spool:
        # Splitting leaves an empty word at each end of a line that has spaces there.
        word_codes, counts, word_count, crc = {"\n": 0, "": 1}, np.zeros(2, np.int64), 0, 0
        for block in _merge_blocks(x for file in files for x in _read_word_blocks(file, encoding)):
            lines = pc.ascii_split_whitespace(pc.split_pattern(as_column(block), "\n").flatten())
            coded = lines.flatten().dictionary_encode()
            distinct, codes = coded.dictionary.to_pylist(), coded.indices.to_numpy()
            global_codes = np.array(
                [word_codes.setdefault(word, len(word_codes)) for word in distinct], np.int32
            )
            if len(word_codes) > len(counts):
                counts = np.pad(counts, (0, len(word_codes)))
            crc = zlib.crc32(block, crc)
            counts[global_codes] += np.bincount(codes)
            try:
                spool.write(np.insert(global_codes[codes], lines.offsets.to_numpy()[1:-1], 0).data)
            except OSError as error:
                hint = f"{error.strerror}. Set $TMPDIR to a directory with 4 free bytes per word"
                raise OSError(error.errno, hint, tempfile.gettempdir()) from error
            on_progress(word_count := word_count + len(codes))

        counts[:2] = 0
        frequent = np.flatnonzero(counts >= max(min_count, 1))
        frequent = frequent[np.argsort(-counts[frequent], kind="stable")]
        ids = np.full(len(word_codes), _DROPPED, np.int32)
        ids[0], ids[frequent] = LINE_END, np.arange(len(frequent))
        words = np.array(list(word_codes), object)[frequent].tolist()
        del word_codes
        yield Corpus(words, counts[frequent], crc, spool, ids)


def _read_word_blocks(path: Path, encoding: str | None) -> Iterator[bytes]:
    """Yield `path` as UTF-8, in blocks that end in whitespace. The last one ends a line."""
    remainder, line_count = b"", 0
    for block in itertools.chain(read_blocks(path, encoding=encoding), [b"\n"]):
        data = remainder + block
        end = 1 + max(map(data.rfind, _SPACES))
        if len(data) - end > _BLOCK_BYTES:
            raise ValueError(
                f"{path}:{line_count + 1}: a word is longer than {_BLOCK_BYTES >> 20} MiB. "
                "Separate the words with spaces."
            )
        remainder, line_count = data[end:], line_count + block.count(b"\n")
        yield data[:end]


def _merge_blocks(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Merge small `blocks`, since each has a fixed cost. No result ends within a word."""
    pending = bytearray()
    for block in blocks:
        pending += block
        if len(pending) >= _BLOCK_BYTES // 2 and pending[-1] in _SPACES:
            yield bytes(pending)
            pending.clear()
    yield bytes(pending)
