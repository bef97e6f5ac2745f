"""Shuffled batches of packed sequences, in few shapes."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import pyarrow as pa
from jaxtyping import Int

from rowax._src.containers import Ragged, round_up_capacity
from rowax._src.containers.host import INT32_MAX, as_array, narrow_integers
from rowax._src.containers.ragged import is_arrow_list

HostColumn = Ragged | np.ndarray
BatchVector = Int[np.ndarray, " B"]
Capacities = Int[np.ndarray, "batches columns"]

# With the last, short batch, an epoch has one shape more.
_MAX_SHAPES = 3


class Batcher:
    """Splits aligned columns into batches. Nothing is truncated.

    A column of sequences (a `Ragged`, a list of lists or an Arrow list column) gives host `Ragged`
    batches; an array `[examples, ...]`, a flat list or a flat Arrow column gives NumPy arrays. A
    dict of columns, or an Arrow table, gives dicts. Each ragged column has separate capacities.
    They are powers of two, selected so that an epoch has at most four shapes, the last short batch
    included. Later epochs reuse them unless a batch outgrows the largest.

    Args:
        *columns: each with one item per example.
        batch_size: B, the examples in each batch but the last.
        seed: with the epoch index, this determines the order.
        shuffle: False keeps the order of the columns.
        drop_remainder: omit the last batch if it is short.

    Example:
        >>> batcher = rx.data.Batcher([[1, 2], [3], [4]], [0, 1, 0], batch_size=2, shuffle=False)
        >>> [(ids.to_lists(), labels.tolist()) for ids, labels in batcher.epoch(0)]
        [([[1, 2], [3]], [0, 1]), ([[4]], [0])]
    """

    def __init__(
        self,
        *columns: Any,
        batch_size: int,
        seed: int = 0,
        shuffle: bool = True,
        drop_remainder: bool = False,
    ) -> None:
        if batch_size < 1 or seed < 0:
            raise ValueError(f"need batch_size >= 1 and seed >= 0, got {batch_size} and {seed}.")
        self._columns: list[HostColumn] = []

        def register_column(column: Any) -> int:
            self._columns.append(_to_host(column))
            return len(self._columns) - 1

        self._layout = [_map_columns(register_column, column) for column in columns]
        sizes = [len(column) for column in self._columns]
        if len(set(sizes)) != 1:
            raise ValueError(f"Batcher takes columns of one length, but the lengths are {sizes}.")
        if drop_remainder and 0 < sizes[0] < batch_size:
            raise ValueError(
                f"drop_remainder would drop all {sizes[0]} examples. Lower batch_size from "
                f"{batch_size}."
            )
        self.num_examples, self.batch_size = sizes[0], batch_size
        self.seed, self.shuffle, self.drop_remainder = seed, shuffle, drop_remainder
        self._lengths = [list(_iterate_level_lengths(column)) for column in self._columns]
        self._shapes = _select_shapes(self._compute_capacities(self._make_order(0)))

    def __len__(self) -> int:
        """Return the number of batches in an epoch."""
        full, remainder = divmod(self.num_examples, self.batch_size)
        return full + bool(remainder and not self.drop_remainder)

    def __iter__(self) -> Iterator[Any]:
        """Iterate over the batches of epoch 0."""
        return self.epoch(0)

    def epoch(self, number: int = 0, *, start: int = 0) -> Iterator[Any]:
        """Yield epoch `number` from batch `start`: tuples like `columns`, or a single column."""
        if number < 0 or not 0 <= start <= len(self):
            raise ValueError(f"no batch {start} in epoch {number}: an epoch has {len(self)}.")
        order = self._make_order(number)
        required, shapes = self._compute_capacities(order), self._shapes
        largest = np.vstack([required, shapes]).max(axis=0)
        if (largest > shapes[-1]).any():
            shapes = np.vstack([shapes[: _MAX_SHAPES - 1], largest])
        capacities = shapes[(required[:, None] <= shapes).all(axis=2).argmax(axis=1)]
        if len(order) % self.batch_size:  # The short batch keeps one shape across epochs.
            capacities[-1] = np.maximum(required[-1], self._shapes[-1])
        for index in range(start, len(self)):
            rows = order[index * self.batch_size :][: self.batch_size]
            pairs = zip(self._columns, capacities[index].tolist(), strict=True)
            gathered = [_take_rows(column, rows, capacity) for column, capacity in pairs]
            batch = tuple(_map_columns(gathered.__getitem__, part) for part in self._layout)
            yield batch if len(batch) > 1 else batch[0]

    def _make_order(self, epoch: int) -> Int[np.ndarray, " examples"]:
        order = np.arange(self.num_examples)
        if self.shuffle:
            # NumPy keeps RandomState's stream fixed across releases, so a run resumes under any.
            np.random.RandomState(np.random.PCG64([self.seed, epoch])).shuffle(order)
        return order[: len(self) * self.batch_size]

    def _compute_capacities(self, order: Int[np.ndarray, " examples"]) -> Capacities:
        """Return the power-of-two capacity of each column of each batch, over all its levels."""
        starts = np.arange(0, len(order), self.batch_size)
        totals = np.zeros((len(starts), len(self._columns)), np.int64)
        for total, levels in zip(totals.T, self._lengths, strict=True):
            for lengths in levels:
                level_total = np.add.reduceat(lengths[order], starts, dtype=np.int64)
                np.maximum(total, level_total, out=total)
        sizes, inverse = np.unique(totals, return_inverse=True)
        powers = np.array([min(round_up_capacity(size), INT32_MAX) for size in sizes], np.int64)
        return powers[inverse].reshape(totals.shape)


def _map_columns(function: Callable[[Any], Any], columns: Any) -> Any:
    """Unlike `jax.tree.map`, this treats a list as a leaf, and preserves the order of a dict."""
    if isinstance(columns, pa.Table | pa.RecordBatch):
        columns = dict(zip(columns.column_names, columns.columns, strict=True))
    if isinstance(columns, Mapping):
        return {name: _map_columns(function, column) for name, column in columns.items()}
    return function(columns)


def _select_shapes(required: Capacities) -> Capacities:
    """Return up to `_MAX_SHAPES` ascending sets of capacities, which cover all of `required`.

    Batches are bucketed by their largest column, at the bounds that minimize its padding.
    """
    if not required.size:
        return np.ones((1, required.shape[1]), np.int64)
    largest = required.max(axis=1)
    sizes, counts = np.unique(largest, return_counts=True)
    choices = itertools.combinations(sizes[:-1], min(_MAX_SHAPES, len(sizes)) - 1)
    candidates = (np.array([*lower, sizes[-1]]) for lower in choices)
    best = min(candidates, key=lambda bounds: bounds[np.searchsorted(bounds, sizes)] @ counts)
    return np.array([required[largest <= bound].max(axis=0) for bound in best])


def _to_host(column: Any) -> HostColumn:
    if isinstance(column, Ragged):
        host = jax.tree.map(np.ascontiguousarray, column)
        return Ragged(host.values, host.offsets)
    if is_arrow_list(column):
        return _to_host(Ragged.from_arrow(column))
    if isinstance(column, pa.Array | pa.ChunkedArray):
        if column.null_count:
            raise ValueError(f"a column has {column.null_count} nulls. Fill or drop them first.")
    elif not hasattr(column, "dtype") or column.dtype == object:
        column = list(column)
        if column and hasattr(column[0], "__iter__") and getattr(column[0], "ndim", 1):
            return _to_host(Ragged.from_lists(column))
    return narrow_integers(np.asarray(as_array(column)), "a column's values")


def _iterate_level_lengths(column: HostColumn) -> Iterator[Int[np.ndarray, " examples"]]:
    """Yield each example's row count at each level of nesting."""
    bounds: Any = slice(None)
    while isinstance(column, Ragged):
        bounds = column.offsets[bounds]
        yield np.diff(bounds)
        column = column.values


def _take_rows(column: HostColumn, rows: BatchVector, capacity: int) -> HostColumn:
    if not isinstance(column, Ragged):
        return column.take(rows, axis=0)
    starts = column.offsets[rows]
    lengths = column.offsets[rows + 1] - starts
    inner = _take_rows(column.values, concatenate_ranges(starts, lengths), capacity)
    return Ragged.from_lengths(inner, lengths, capacity)


def concatenate_ranges(starts: BatchVector, lengths: BatchVector) -> Int[np.ndarray, " N"]:
    """Concatenate `arange(start, start + length)` for each pair."""
    return np.repeat(starts + lengths - lengths.cumsum(), lengths) + np.arange(lengths.sum())
