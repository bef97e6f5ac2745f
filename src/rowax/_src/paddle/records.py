"""Paddle's binary records: Tensor, LoDTensor and SelectedRows."""

import contextlib
import math
import os
import struct
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import numpy as np
from google.protobuf.message import DecodeError
from jaxtyping import ArrayLike, DTypeLike

from rowax._src import atomic
from rowax._src.atomic import StrPath
from rowax._src.containers import Ragged, SparseRows
from rowax._src.containers.host import as_integers, check_id_range
from rowax._src.paddle import schema

_MAX_LEVELS = 32
_VERSION = struct.pack("<I", 0)
_DTYPE_CODES = {name: number for number, name in schema.DTYPES.items()}


def load_lod_tensor(path: StrPath) -> Ragged | np.ndarray:
    """Read one LoDTensor: a host `Ragged`, nested as deep as its LoD, or an array if it has none.

    The values keep the file's dtype, int64 included.

    >>> path = Path("words")
    >>> rx.io.paddle.save_lod_tensor(path, rx.Ragged.from_lists([[4, 5], [6]]), dtype="int64")
    >>> rx.io.paddle.load_lod_tensor(path).to_lists()
    [[4, 5], [6]]
    """
    with open_reader(path, "LoDTensor") as reader:
        return reader.read_lod_tensor()


def save_lod_tensor(
    path: StrPath, value: Ragged | ArrayLike, *, dtype: DTypeLike | None = None
) -> None:
    """Write a `Ragged`, without its padding, or an array. Paddle's ids need `dtype="int64"`."""
    with atomic.open_file(path) as file:
        write_lod_tensor(file, value, dtype)


def load_selected_rows(path: StrPath) -> SparseRows:
    """Read one SelectedRows record, with its rows in the file's order including duplicates."""
    with open_reader(path, "SelectedRows") as reader:
        reader.check_version()
        ids = as_integers(reader.read_array("<i8", [reader.read_integer("<u8")]), "the rows")
        height, values = reader.read_integer("<i8"), reader.read_tensor()
        check_id_range(ids, height)
        if values.shape[:1] != ids.shape:
            raise ValueError(f"it lists {len(ids)} rows, but its values have shape {values.shape}")
        with np.errstate(over="ignore"):
            rows = SparseRows(ids, values, height)
    if rows.dtype != values.dtype and not np.array_equal(rows.values, values, equal_nan=True):
        raise ValueError(
            f"{path} stores {values.dtype} values that {rows.dtype} cannot represent. Enable "
            "64-bit values with jax.config.update('jax_enable_x64', True)."
        )
    return rows


def save_selected_rows(path: StrPath, rows: SparseRows) -> None:
    """Write a `SparseRows`, without its padding, as a SelectedRows record."""
    ids, height = np.asarray(rows.ids), rows.shape[0]
    is_valid = (ids >= 0) & (ids < height)
    with atomic.open_file(path) as file:
        file.write(_VERSION + struct.pack("<Q", is_valid.sum()))
        file.write(ids[is_valid].astype("<i8").tobytes())
        file.write(struct.pack("<q", height))
        _write_tensor(file, np.asarray(rows.values)[is_valid])


class Reader:
    """Reads records from a file, checking each size against the bytes that are left."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.remaining = file, os.fstat(file.fileno()).st_size

    def read_array(self, dtype: str, shape: Sequence[int]) -> np.ndarray:
        if min(shape, default=0) < 0:
            raise ValueError(f"a size is negative: {list(shape)}")
        size = math.prod(shape) * jnp.dtype(dtype).itemsize
        if size > self.remaining:
            raise ValueError(f"it is truncated: {size} bytes are needed, {self.remaining} remain")
        self.remaining -= size
        return np.fromfile(self._file, np.uint8, size).view(jnp.dtype(dtype)).reshape(shape)

    def read_integer(self, dtype: str) -> int:
        return int(self.read_array(dtype, ()))

    def _read_sized(self, size_dtype: str) -> np.ndarray:
        return self.read_array("u1", [self.read_integer(size_dtype)])

    def check_version(self) -> None:
        if version := self.read_integer("<u4"):
            raise ValueError(f"its version is {version}, and only version 0 is supported")

    def read_tensor(self) -> np.ndarray:
        self.check_version()
        desc = schema.make_message("TensorDesc")
        desc.ParseFromString(self._read_sized("<i4").tobytes())
        if not desc.HasField("dtype") or desc.dtype not in schema.DTYPES:
            raise ValueError(f"its dtype, number {desc.dtype}, is unknown")
        if len(desc.dims) > _MAX_LEVELS:
            raise ValueError(f"its {len(desc.dims)} dimensions exceed the limit, {_MAX_LEVELS}")
        return self.read_array(schema.DTYPES[desc.dtype], list(desc.dims))

    def read_lod_tensor(self) -> Ragged | np.ndarray:
        self.check_version()
        if (depth := self.read_integer("<u8")) > _MAX_LEVELS:
            raise ValueError(f"its {depth} LoD levels exceed the limit, {_MAX_LEVELS}")
        levels = [self._read_sized("<u8").view("<u8") for _ in range(depth)]
        value: Any = self.read_tensor()
        for level in reversed(levels):
            rows = len(value) if isinstance(value, Ragged) or value.ndim else None
            if not len(level) or level[0] or level[-1] != rows or (level[1:] < level[:-1]).any():
                raise ValueError(f"its LoD offsets do not ascend from 0 to its {rows} rows")
            value = Ragged.unchecked(value, as_integers(level, "its LoD offsets"))
        return value


@contextlib.contextmanager
def open_reader(path: StrPath, expected: str) -> Iterator[Reader]:
    """Yield a `Reader` that must be read to the end, and whose errors name `path`."""
    with open(path, "rb") as file:
        reader = Reader(file)
        try:
            yield reader
            if reader.remaining:
                raise ValueError(f"{reader.remaining} bytes follow the last expected record")
        except (ValueError, DecodeError) as error:
            reason = str(error).removesuffix(".")
            raise ValueError(f"{path} is not a valid {expected} file: {reason}.") from None


def write_lod_tensor(file: BinaryIO, value: Any, dtype: DTypeLike | None = None) -> None:
    levels, row_count = [], None
    while isinstance(value, Ragged):
        offsets = Ragged(np.empty((value.capacity, 0)), jax.device_get(value.offsets)).offsets
        levels.append(offsets[: None if row_count is None else row_count + 1].astype("<u8"))
        value, row_count = value.values, int(levels[-1][-1])
    file.write(_VERSION + struct.pack("<Q", len(levels)))
    for level in levels:
        file.write(struct.pack("<Q", level.nbytes) + level.tobytes())
    original = np.asarray(value)[:row_count] if levels else np.asarray(value)
    array = np.asarray(original, dtype)
    if array.dtype.kind in "iu" and not np.array_equal(array, original):
        raise ValueError(f"dtype={array.dtype} cannot represent the {original.dtype} values.")
    _write_tensor(file, array)


def _write_tensor(file: BinaryIO, array: np.ndarray) -> None:
    if array.dtype.name not in _DTYPE_CODES:
        raise TypeError(f"Paddle has no dtype {array.dtype}. Pass numeric arrays.")
    desc = schema.make_message("TensorDesc", dtype=_DTYPE_CODES[array.dtype.name], dims=array.shape)
    file.write(_VERSION + struct.pack("<i", desc.ByteSize()) + desc.SerializeToString())
    file.write(np.ascontiguousarray(array, jnp.dtype(array.dtype.name)).ravel().view(np.uint8).data)
