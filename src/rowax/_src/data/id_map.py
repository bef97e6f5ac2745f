"""Assigns a distinct table row to each raw id."""

from __future__ import annotations

import contextlib
import functools
import json
import operator
import zlib
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import ArrayLike, Int

from rowax._src import atomic
from rowax._src.atomic import StrPath
from rowax._src.containers import Ragged
from rowax._src.containers.host import INT32_MAX, as_integers, check_id_range
from rowax._src.data.hash_table import HashTable, Indices, grow_array
from rowax._src.data.hashing import hash_to_rows, map_ids
from rowax._src.data.read_write_lock import ReadWriteLock
from rowax._src.formats import Format

_FORMAT = Format("rowax.id_map", 2)
_SETTINGS = ("num_rows", "min_count", "shared_rows", "on_full")
_NON_NEGATIVE, _NEGATIVE, _UINT64_ONLY = (
    "integers",
    "negative integers",
    "integers of 2**63 or more",
)
_STRINGS = "strings"

OnFull = Literal["raise", "share"]


class IdMap:
    """Maps raw ids, which are 64-bit integers or strings, to rows of a table.

    Ids are compared exactly as given, and a row is never reassigned. One with no row hashes
    to one of the first `shared_rows`, and a missing value gets row 0. Values may be a list, a NumPy
    array, or an Arrow or pandas column. Nested lists give a `Ragged`, and an array keeps its shape.
    It is thread-safe: reads run in parallel, and wait while `add` runs.

    Args:
        num_rows: the rows of the table, shared ones included.
        min_count: how often `add` must see an id before it gets a row.
        shared_rows: the rows for ids without a dedicated row.
        on_full: what `add` does with an id that needs a row when none is free. `"raise"` raises
            `ValueError`, and `"share"` leaves the id in the shared rows. It is saved with the map,
            and can be assigned later.

    Example:
        >>> users = rx.data.IdMap(1000)
        >>> users.add(["ann", "bob", "ann"]).tolist(), users.rows(["bob", "eve", None]).tolist()
        ([1, 2, 1], [2, 0, 0])
    """

    def __init__(
        self, num_rows: int, *, min_count: int = 1, shared_rows: int = 1, on_full: OnFull = "raise"
    ) -> None:
        self.on_full, self._lock = on_full, ReadWriteLock()
        self.min_count, self.shared_rows = operator.index(min_count), operator.index(shared_rows)
        if not 1 <= min_count <= INT32_MAX or shared_rows < 1:
            raise ValueError(
                f"min_count and shared_rows must be at least 1, not {min_count} and {shared_rows}."
            )
        self._id_category: str | None = None
        self._admitted, self._counted = HashTable(), HashTable()
        self._counts = np.zeros(0, np.int64)  # Of the counted ids; 0 for those admitted since.
        self._stale_count = 0
        self.resize(num_rows)

    @property
    def num_rows(self) -> int:
        """The rows of the table, shared ones included."""
        return self._num_rows

    @property
    def on_full(self) -> OnFull:
        """Whether `add` raises when the rows run out, or sends the overflow to the shared rows."""
        return self._on_full

    @on_full.setter
    def on_full(self, value: OnFull) -> None:
        if value not in ("raise", "share"):
            raise ValueError(f"on_full must be 'raise' or 'share', not {value!r}.")
        self._on_full = value

    def __len__(self) -> int:
        """Return the number of ids that have a row."""
        return len(self._admitted)

    def __repr__(self) -> str:
        return f"IdMap({len(self)} ids in {self.num_rows} rows, {self.shared_rows} shared)"

    def resize(self, num_rows: int) -> None:
        """Allow `num_rows` rows. No id moves; `rowax.grow` extends the table to match."""
        with self._lock.acquire_exclusive():
            min_rows = self.shared_rows + len(self)
            if not min_rows <= operator.index(num_rows) <= INT32_MAX:
                raise ValueError(
                    f"num_rows must lie in [{min_rows}, 2**31), to contain the shared rows and the "
                    f"ids that have one, but is {num_rows}."
                )
            self._num_rows = operator.index(num_rows)

    def add(self, values: Any) -> Indices | Ragged:
        """Count these ids, admit those seen `min_count` times, and return `rows(values)`.

        If it raises, as it does by default when the rows run out, the map is unchanged.
        """
        with self._lock.acquire_exclusive(), contextlib.ExitStack() as rollback:
            rollback.callback(vars(self).update, dict(vars(self)))
            for table in (self._admitted, self._counted):
                rollback.callback(table.truncate, len(table))
            rows = map_ids(values, functools.partial(self._add_column, rollback=rollback))
            rollback.pop_all()
        return rows

    def rows(self, values: Any) -> Indices | Ragged:
        """Return the int32 row of each id. The map does not change."""
        return map_ids(values, self._find_rows)

    def keys(self, rows: Int[ArrayLike, "..."]) -> np.ndarray:
        """Return the id of each row as an object array, with None for -1 and unassigned rows."""
        requested = as_integers(np.asarray(rows), "rows")
        check_id_range(requested, self.num_rows, padding_idx=-1)
        positions = requested.ravel() - np.int64(self.shared_rows)
        with self._lock.acquire_shared():
            indices = pa.array(positions, mask=(positions < 0) | (positions >= len(self)))
            keys = self._admitted.to_arrow(self._id_type).take(indices).to_pylist()
        return np.array(keys, object).reshape(requested.shape)

    def save(self, path: StrPath) -> None:
        """Write a Parquet file with the columns `id`, `row` and, for ids with no row, `count`."""
        with self._lock.acquire_shared():
            pending, counts = self._get_pending()
            admitted = self._admitted.to_arrow(self._id_type)  # A view, but of append-only arrays.
            fields = {name: getattr(self, name) for name in _SETTINGS}
        rows = np.arange(len(admitted), dtype=np.int32) + self.shared_rows
        columns = {
            "id": [admitted, pending],
            "row": [pa.array(rows), pa.nulls(len(counts), pa.int32())],
            "count": [pa.nulls(len(rows), pa.int64()), pa.array(counts)],
        }
        table = pa.table({name: pa.chunked_array(parts) for name, parts in columns.items()})
        fields["checksum"] = _compute_checksum(fields, table)
        table = table.replace_schema_metadata({"rowax": _FORMAT.dumps(fields)})
        with atomic.open_file(path) as file:
            pq.write_table(table, file, use_dictionary=False, write_page_checksum=True)

    @classmethod
    def load(cls, path: StrPath) -> IdMap:
        """Read a file that `save` wrote."""
        file = Path(path)
        with file.open("rb") as stream:
            try:
                table = pq.ParquetFile(stream, page_checksum_verification=True).read()
                table.validate(full=True)
            except (pa.ArrowException, OSError) as error:
                raise ValueError(f"{file} is corrupt, or is not an id map ({error}).") from error
        metadata = (table.schema.metadata or {}).get(b"rowax", b"")
        with _FORMAT.parse_fields(metadata, file) as fields:
            has_checksum = json.loads(metadata)["version"] != 1
            if has_checksum and fields.pop("checksum") != _compute_checksum(fields, table):
                raise ValueError(f"{file} is corrupt: its metadata does not match its checksum.")
            loaded = cls(**fields)
            rows = np.asarray(table["row"].drop_null())
            loaded._counts = table["count"].drop_null().to_numpy().astype(np.int64)
            map_ids(table["id"][: len(rows)], lambda x: loaded._restore_ids(loaded._admitted, x))
            map_ids(table["id"][len(rows) :], lambda x: loaded._restore_ids(loaded._counted, x))
        loaded.resize(loaded.num_rows)  # Checks that the ids fit in `num_rows`.
        expected_rows = np.arange(len(loaded)) + loaded.shared_rows
        if not np.array_equal(rows, expected_rows) or len(loaded._counts) != len(loaded._counted):
            raise ValueError(f"{file} is corrupt: its ids repeat, or its rows are out of order.")
        return loaded

    @property
    def _id_type(self) -> pa.DataType:
        types = {_STRINGS: pa.large_string(), _UINT64_ONLY: pa.uint64()}
        return types.get(self._id_category or "", pa.int64())

    def _promote_category(self, column: pa.Array) -> str:
        """Return the common category of the map's ids and `column`. -1 and 2**64 - 1 conflict."""
        category = _STRINGS if column.type == pa.large_string() else _NON_NEGATIVE
        if category == _NON_NEGATIVE and column.to_numpy().view(np.int64).min() < 0:
            category = _UINT64_ONLY if column.type == pa.uint64() else _NEGATIVE
        categories = {category, self._id_category or category}
        if len(categories) > 1 and (_STRINGS in categories or _NON_NEGATIVE not in categories):
            raise TypeError(
                f"This map contains {self._id_category}, but received {category}, such as "
                f"{column[0]}. Convert the ids to that type, or use one map for each type."
            )
        return category if self._id_category in (None, _NON_NEGATIVE) else self._id_category

    def _restore_ids(self, table: HashTable, column: pa.Array) -> Indices:
        self._id_category = self._promote_category(column)
        return table.insert(column)

    def _find_rows(self, column: pa.Array) -> Indices:
        with self._lock.acquire_shared():
            self._promote_category(column)
            return self._as_rows(self._admitted.find(column), column)

    def _add_column(self, column: pa.Array, rollback: contextlib.ExitStack) -> Indices:
        self._id_category = self._promote_category(column)
        if self.min_count == 1:
            return self._as_rows(self._admit_ids(column), column)

        indices = self._admitted.find(column)
        new = np.flatnonzero(indices < 0)
        counted = self._counted.insert(column.take(new))
        self._counts = grow_array(self._counts, len(self._counted))
        rollback.callback(self._counts.put, counted, self._counts[counted])
        np.add.at(self._counts, counted, 1)
        is_ready, old_size = self._counts[counted] >= self.min_count, len(self)
        indices[new[is_ready]] = self._admit_ids(column.take(new[is_ready]))
        self._counts[counted[indices[new] >= 0]] = 0
        self._stale_count += len(self) - old_size
        if 2 * self._stale_count > len(self._counted):
            pending, self._counts = self._get_pending()
            self._counted, self._stale_count = HashTable(), 0
            self._counted.insert(pending)
        return self._as_rows(indices, column)

    def _admit_ids(self, column: pa.Array) -> Indices:
        """Return each id's index among the admitted ones, or -1 if the map is full."""
        capacity = self.num_rows - self.shared_rows
        indices = self._admitted.insert(column, capacity)
        if self.on_full == "raise" and len(self) == capacity and (indices < 0).any():
            required_rows = self.num_rows + len(column.filter(indices < 0).unique())
            raise ValueError(
                f"The IdMap is full: these ids need num_rows={required_rows}, but it has "
                f"{self.num_rows}. Nothing was added. Call resize({required_rows}) or more and "
                "extend the table with rowax.grow, or set on_full='share' to send the overflow to "
                "the shared rows."
            )
        return indices

    def _get_pending(self) -> tuple[pa.Array, np.ndarray]:
        """Return the ids that were counted but have no row, and their counts."""
        indices = np.flatnonzero(self._counts)
        return self._counted.to_arrow(self._id_type).take(indices), self._counts[indices]

    def _as_rows(self, indices: Indices, column: pa.Array) -> Indices:
        indices += self.shared_rows  # With one shared row, this takes -1 to it.
        if self.shared_rows > 1:
            unknown = np.flatnonzero(indices < self.shared_rows)
            indices[unknown] = hash_to_rows(column.take(unknown), self.shared_rows)
        return indices


def _compute_checksum(settings: dict[str, Any], table: pa.Table) -> int:
    """Return the CRC-32 of `settings` and of the fields outside Parquet's checksummed pages."""
    footer = {"id_type": str(table["id"].type), "id_count": len(table)}
    return zlib.crc32(json.dumps(settings | footer, sort_keys=True).encode())
