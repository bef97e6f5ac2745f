"""Finds, decompresses and decodes data files."""

import codecs
import contextlib
import glob
import io
import itertools
import os
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from encodings import utf_8
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int

from rowax._src.atomic import StrPath
from rowax._src.data.compression import open_decompressed
from rowax._src.messages import format_excerpt, format_option

Paths = StrPath | Iterable[StrPath]
ColumnSelector = Callable[[list[str]], list[bool]] | None

_BLOCK_BYTES = 2**22
_IGNORED_FILENAMES = {
    "_SUCCESS",
    "_metadata",
    "_common_metadata",
    "__MACOSX",
    "Thumbs.db",
    "desktop.ini",
}
# With every code page to choose from, chardet errs more often.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("gb18030", "big5", "cp932", "euc-jp", "cp949", "koi8-r", "mac-roman"),
    *(f"cp{number}" for number in (850, 866, 874, *range(1250, 1259))),
    *(f"iso-8859-{number}" for number in (2, 5, 7, 15)),
)


def expand_paths(paths: Paths) -> list[Path]:
    """Expand `paths` to files and directories, with each glob's matches in sorted order."""
    expanded: list[Path] = []
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        name = os.path.expanduser(path)
        matches = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
        if not matches:
            raise FileNotFoundError(f"{path}: no such file or directory.")
        expanded += map(Path, matches)
    if not expanded:
        raise ValueError("no data files were given.")
    return expanded


def list_entries(directory: Path) -> list[Path]:
    """Return the sorted entries of `directory`, except hidden files and `_IGNORED_FILENAMES`."""
    names = sorted(set(os.listdir(directory)) - _IGNORED_FILENAMES)
    return [directory / name for name in names if not name.startswith(".")]


def list_documents(path: Path) -> list[Path]:
    """Return `path` if it is a file, or else the visible files under it at any depth."""
    if not path.is_dir():
        return [path]
    return [document for entry in list_entries(path) for document in list_documents(entry)]


@contextlib.contextmanager
def open_bytes(source: StrPath | BinaryIO) -> Iterator[io.BufferedReader]:
    """Open a file or stream for reading, decompressing gzip, bzip2, xz or zstd."""
    with contextlib.ExitStack() as stack:
        file = source
        if isinstance(source, str | os.PathLike):
            file = stack.enter_context(open(source, "rb"))
        if (decompressed := open_decompressed(cast(BinaryIO, file))) is None:
            yield cast(io.BufferedReader, file)
            return
        try:
            yield stack.enter_context(decompressed)
        except Exception as error:
            # Each decompressor has different exception types.
            if isinstance(error, ValueError | MemoryError):
                raise
            raise ValueError(
                f"{_get_source_name(source)}: the compressed data is corrupt or truncated "
                f"({error})."
            ) from error


def read_bytes(path: StrPath) -> bytes:
    with open_bytes(path) as file:
        return file.read()


class Decoder:
    """Transcodes one file to UTF-8 with `\\n` line endings and no byte order mark.

    Attributes:
        encoding: the argument, or else the one detected in the first non-ASCII block.
    """

    def __init__(self, source: object, encoding: str | None = None) -> None:
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError(
                f"{format_excerpt(encoding)} is not an encoding. Set {format_option('encoding')} "
                "to a name such as utf-8, cp1252 or gb18030."
            ) from None
        self.source, self.encoding = source, encoding

    def decode_blocks(self, file: BinaryIO) -> Iterator[bytes]:
        """Yield the rest of `file`, in blocks that end on a character boundary."""
        decoder, line, pending = None, 1, b""
        for block in itertools.chain(iter(lambda: file.read(_BLOCK_BYTES), b""), [b""]):
            is_final = not block
            if not self.encoding and (not block.isascii() or b"\0" in block):
                block += file.readline(_BLOCK_BYTES)  # Completes the block's last character.
                self.encoding = self._detect_encoding(block)
            if self.encoding:
                decoder = decoder or codecs.getincrementaldecoder(self.encoding)()
                try:
                    block = _transcode_block(decoder, block, is_final)
                except UnicodeError as error:
                    raise self._make_decode_error(error, line) from None
            block = pending + (block.removeprefix(codecs.BOM_UTF8) if line == 1 else block)
            if b"\r" in block:
                # The next block may start with the LF of a CRLF.
                pending = b"" if is_final else block[-2:].removeprefix(block[-2:].rstrip(b"\r"))
                block = re.sub(rb"\r(\r?\n)?", b"\n", block.removesuffix(pending))
            line += block.count(b"\n")
            if block:
                yield block

    def decode(self, data: bytes) -> bytes:
        return b"".join(self.decode_blocks(io.BytesIO(data)))

    def _detect_encoding(self, block: bytes) -> str:
        import chardet

        # chardet reads only the start of its input, so ASCII lines are omitted, except from UTF-16
        # and UTF-32. The leading newline stops a word such as `OTTO` from matching a magic number.
        if b"\0" not in block:
            lines = (line for line in block.splitlines(keepends=True) if not line.isascii())
            block = b"\n" * block[:1].isascii() + b"".join(lines)
        encoding = chardet.detect(
            block, include_encodings=_ENCODINGS, no_match_encoding=None, compat_names=False
        )["encoding"]
        if encoding is None:
            raise ValueError(
                f"{self.source}: this is not text in a known encoding. Extract it if it is an "
                f"archive, save it as UTF-8, or pass its encoding as {format_option('encoding')}."
            )
        return "utf-8" if encoding in ("ascii", "utf-8-sig") else encoding

    def _make_decode_error(self, error: UnicodeError, line: int) -> ValueError:
        if isinstance(error, UnicodeDecodeError):
            before = error.object[: error.start].decode(error.encoding, "ignore")
            line += len(re.findall(r"\r\n?|\n", before))
        return ValueError(
            f"{self.source}:{line}: cannot decode this line as {self.encoding}. "
            f"Fix the line, or pass the file's encoding as {format_option('encoding')}."
        )


def read_blocks(source: StrPath | BinaryIO, *, encoding: str | None = None) -> Iterator[bytes]:
    """Yield the output of `Decoder` for a file or stream, in blocks of `_BLOCK_BYTES`."""
    with open_bytes(source) as file:
        yield from Decoder(_get_source_name(source), encoding).decode_blocks(file)


def read_text(path: StrPath, *, encoding: str | None = None) -> str:
    """Read a file, which may be compressed, with `\\n` for every line ending.

    Args:
        encoding: a codec's name. By default it is detected from the contents.

    Raises:
        ValueError: for an undecodable byte, naming its line.
    """
    return b"".join(read_blocks(path, encoding=encoding)).decode()


def read_lines(source: StrPath | BinaryIO, *, encoding: str | None = None) -> Iterator[str]:
    """Yield the lines of a file or binary stream, decoded as by `read_text`, without endings.

    Lines end at LF, CRLF or CR, and nowhere else. The file is streamed.

    Example:
        >>> _ = Path("lines.txt").write_bytes("déjà vu\\r\\rend".encode("utf-16"))
        >>> list(rx.data.read_lines("lines.txt"))
        ['déjà vu', '', 'end']
    """
    for lines in split_lines(read_blocks(source, encoding=encoding)):
        yield from map(bytes.decode, lines)


def split_lines(blocks: Iterable[bytes]) -> Iterator[list[bytes]]:
    """Yield the lines that end in each block, and then an unterminated last line."""
    pending: list[bytes] = []
    for block in blocks:
        *lines, remainder = block.split(b"\n")
        if lines:
            lines[0], pending = b"".join([*pending, lines[0]]), []
            yield lines
        pending.append(remainder)
    if any(pending):
        yield [b"".join(pending)]


def read_table_file(
    path: Path, encoding: str | None, select_columns: ColumnSelector = None
) -> tuple[pa.Table | bytes, str]:
    """Return a Parquet file as an unvalidated table, or any other as UTF-8 and its encoding.

    Args:
        select_columns: maps the column names to a mask. The other columns are skipped, as nulls.
    """
    decoder = Decoder(path, encoding)
    with open_bytes(path) as file:
        if file.peek(5).startswith(b"PAR1\x15"):
            return _read_parquet(file.read(), path, select_columns), "Parquet"
        text = b"".join(decoder.decode_blocks(file))
    if re.search(codecs.BOM_UTF8, text):  # Concatenated files retain their byte order marks.
        text = text.replace(b"\n" + codecs.BOM_UTF8, b"\n")
    return text, (decoder.encoding or "utf-8").upper()


def _read_parquet(data: bytes, path: Path, select_columns: ColumnSelector) -> pa.Table:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pa.BufferReader(data))
        names = file.schema_arrow.names
        if select_columns is None:
            return file.read()
        arrays = [pa.nulls(file.metadata.num_rows)] * len(names)
        for index in itertools.compress(range(len(names)), select_columns(names)):
            matches = file.read([names[index]], use_pandas_metadata=False)
            indices = matches.schema.get_all_field_indices(names[index])
            arrays[index] = matches.column(indices[names[:index].count(names[index])])
        return pa.table(arrays, names=names)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        reason = format_excerpt(error)
        raise ValueError(f"{path}: the Parquet data is corrupt or truncated ({reason}).") from None


def as_column(utf8: bytes) -> pa.LargeStringArray:
    """Wrap `utf8` as an Arrow column of one string, without copying."""
    offsets = pa.py_buffer(struct.pack("qq", 0, len(utf8)))
    return pa.LargeStringArray.from_buffers(1, offsets, pa.py_buffer(utf8))


def find_nonblank_lines(utf8: bytes) -> tuple[pa.Array, Int[np.ndarray, " lines"]]:
    """Return the non-blank lines, trimmed, and their 1-based line numbers."""
    lines = pc.utf8_trim_whitespace(pc.split_pattern(as_column(utf8), "\n").flatten())
    is_nonblank = pc.binary_length(lines).to_numpy() > 0
    return lines.filter(is_nonblank), np.flatnonzero(is_nonblank) + 1


def _transcode_block(decoder: codecs.IncrementalDecoder, block: bytes, is_final: bool) -> bytes:
    """Convert `block` to UTF-8. UTF-8 is only validated, unless a character spans two blocks."""
    unchanged = isinstance(decoder, utf_8.IncrementalDecoder) and not decoder.getstate()[0]
    text = decoder.decode(block, is_final)
    return block if unchanged and not decoder.getstate()[0] else text.encode()


def _get_source_name(source: StrPath | BinaryIO) -> object:
    return source if isinstance(source, str | os.PathLike) else getattr(source, "name", "input")
