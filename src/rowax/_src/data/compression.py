"""Streaming decompression of gzip, bzip2, xz and zstd, selected by the magic number."""

import bz2
import io
import lzma
import re
from collections.abc import Callable
from typing import Any, BinaryIO, cast

from xopen import xopen

_CHUNK_BYTES = 2**16
_MAGIC_NUMBER = re.compile(
    rb"(?P<gz>\x1f\x8b)|(?P<bz2>BZh[1-9])|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<zst>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"  # A data frame or a skippable frame.
)

Decompressor = bz2.BZ2Decompressor | lzma.LZMADecompressor


def open_decompressed(file: BinaryIO) -> io.BufferedReader | None:
    """Return a reader of the decompressed bytes of `file`, or None if it is not compressed."""
    if hasattr(file, "peek"):
        header = file.peek(6)
    else:
        header = file.read(6) if file.seekable() else b""
        if header:
            file.seek(-len(header), io.SEEK_CUR)
    match = _MAGIC_NUMBER.match(header)
    if not match:
        return None
    if match.lastgroup in ("gz", "zst"):
        return cast(io.BufferedReader, xopen(file, "rb", threads=0, format=match.lastgroup))
    factory = bz2.BZ2Decompressor if match.lastgroup == "bz2" else lzma.LZMADecompressor
    return io.BufferedReader(_MultiStreamReader(file, factory))


class _MultiStreamReader(io.RawIOBase):
    """Decompresses concatenated streams, and raises if any of them is corrupt.

    `bz2.open` and `lzma.open` treat an error at the start of a later stream as the end of the file.
    """

    def __init__(self, file: BinaryIO, factory: Callable[[], Decompressor]) -> None:
        self._file, self._factory, self._decompressor = file, factory, factory()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        output = b""
        while not output:
            data = b""
            if self._decompressor.eof:
                data = self._decompressor.unused_data
                while not (data := data.lstrip(b"\0")):  # Null padding may follow a stream.
                    if not (data := self._file.read(_CHUNK_BYTES)):
                        return 0
                self._decompressor = self._factory()
            elif self._decompressor.needs_input and not (data := self._file.read(_CHUNK_BYTES)):
                raise EOFError("the file ends before the end-of-stream marker")
            output = self._decompressor.decompress(data, len(buffer))
        buffer[: len(output)] = output
        return len(output)
