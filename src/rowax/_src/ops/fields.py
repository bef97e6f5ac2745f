"""Pooled lookups for many fields, whose tables are concatenated in one array.

The fields' ids are concatenated once, and all later work is on arrays with one column per
field. So the number of operations does not depend on the number of fields.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from rowax._src import kernels
from rowax._src.containers import Ragged
from rowax._src.containers.field_layout import FieldLayout
from rowax._src.containers.host import INT32_MAX, as_array
from rowax._src.containers.ids import as_ids, as_kernel_ids, get_static_padding
from rowax._src.containers.ragged import count_rows
from rowax._src.kernels import SKIP, get_sum_dtype, replicate_tree, shard_like
from rowax._src.ops.lookup import Column, align_weights, check_mode
from rowax._src.ops.pooling import Mode, pool_bags
from rowax._src.tables import TableLike, as_table, get_kernel_operands, take_rows


@dataclasses.dataclass(frozen=True)
class Fields:
    """Each field's name, first row, number of rows and pooling mode, and the total row count."""

    names: tuple[str, ...]
    first_rows: tuple[int, ...]
    num_rows: tuple[int, ...]
    modes: tuple[Mode, ...]
    total_rows: int

    @property
    def layout(self) -> FieldLayout:
        return tuple(zip(self.names, self.first_rows, self.num_rows, strict=True))

    @classmethod
    def from_config(
        cls, num_rows: Mapping[str, int], mode: Mode | Mapping[str, Mode], tables: Mapping[str, str]
    ) -> "Fields":
        sizes = {name: operator.index(count) for name, count in num_rows.items()}
        if not sizes or min(sizes.values()) < 1:
            raise ValueError(f"num_rows must give one or more fields at least 1 row each: {sizes}.")
        by_field = mode if isinstance(mode, Mapping) else dict.fromkeys(sizes, mode)
        _check_names("mode", by_field, sizes)
        _check_names("tables", [*tables, *tables.values()], sizes)
        modes = tuple(check_mode(by_field.get(name, "sum")) for name in sizes)
        sources = {name: tables.get(name, name) for name in sizes}
        for name, source in sources.items():
            if sources[source] != source:
                raise ValueError(
                    f"tables gives {name!r} the rows of {source!r}, which has those of "
                    f"{sources[source]!r}. Name a field that has rows that are not shared."
                )
            if sizes[name] > sizes[source]:
                raise ValueError(
                    f"{name!r} has {sizes[name]} rows, but shares those of {source!r}, which has "
                    f"only {sizes[source]}."
                )
        stored = [name for name in sizes if sources[name] == name]
        *starts, total = itertools.accumulate((sizes[name] for name in stored), initial=0)
        if total > INT32_MAX:
            raise ValueError(f"The fields have {total} rows in all, but the limit is 2**31 - 1.")
        first = dict(zip(stored, starts, strict=True))
        first_rows = tuple(first[source] for source in sources.values())
        return cls(tuple(sizes), first_rows, tuple(sizes.values()), modes, total)


def _check_names(argument: str, names: Any, fields: Any) -> None:
    if unknown := [name for name in names if name not in fields]:
        raise ValueError(f"{argument} names {unknown[0]!r}, but the fields are {list(fields)}.")


def lookup_fields(
    table: TableLike,
    fields: Fields,
    ids: Mapping[str, Any],
    weights: Mapping[str, Any],
    padding_idx: int | None,
) -> Float[Array, "B F ..."]:
    """Apply `lookup_pool` to each field's `ids` and rows, and stack the results on axis 1."""
    table, padding_idx = as_table(table), get_static_padding(padding_idx)
    if table.shape[0] != fields.total_rows:
        raise ValueError(f"The fields have {fields.total_rows} rows, but the table {table.shape}.")
    if not isinstance(ids, Mapping) or not isinstance(weights, Mapping):
        raise TypeError("ids and weights must be dicts from each field's name to its values.")
    if missing := [name for name in fields.names if name not in ids]:
        raise ValueError(f"ids is missing the fields {missing}. It has {list(ids)}.")
    _check_names("weights", weights, fields.names)

    columns: list[Column] = []
    factors = []
    for name, num_rows in zip(fields.names, fields.num_rows, strict=True):
        try:
            column, factor = as_ids(ids[name], num_rows, padding_idx), weights.get(name)
            _check_shape(column, columns[0] if columns else column)
            if factor is not None:
                factor = factor if isinstance(factor, Ragged) else as_array(factor)
                factor = align_weights(factor, column)
        except (TypeError, ValueError) as error:
            raise type(error)(f"In the field {name!r}: {error}") from None
        columns.append(column)
        factors.append(factor)
    return _lookup_fields(table, columns, factors, fields, padding_idx)


def _check_shape(column: Column, first: Column) -> None:
    if isinstance(column, Ragged):
        if isinstance(column.values, Ragged) or column.values.shape[1:] not in ((), (1,)):
            raise ValueError("Ragged ids must have one level, and one id per row.")
    elif column.ndim not in (1, 2):
        raise ValueError(f"ids must be [B], [B, L] or Ragged, but have shape {column.shape}.")
    if (size := count_rows(column)) != count_rows(first):
        raise ValueError(f"ids have batch size {size}, but earlier fields {count_rows(first)}.")


@functools.partial(jax.jit, static_argnums=(3, 4))
def _lookup_fields(
    table: TableLike,
    columns: list[Column],
    weights: list[Column | None],
    fields: Fields,
    padding_idx: int | None,
) -> Float[Array, "B F ..."]:
    template = next((column for column in columns if not isinstance(column, Ragged)), None)
    columns, weights = replicate_tree((columns, weights))
    packing, weighted = _Packing(columns), any(x is not None for x in weights)
    narrow_ids = functools.partial(as_kernel_ids, num_rows=INT32_MAX, padding_idx=padding_idx)
    values = list(map(_get_values, columns))
    if len({x.dtype for x in values}) == 1:
        ids = narrow_ids(packing.join(values))
    else:
        ids = packing.join(list(map(narrow_ids, values)))
    first_rows, num_rows = np.array([fields.first_rows, fields.num_rows], np.int32)
    if len(packing.single) == len(columns) and not weighted:
        by_example = ids.reshape(len(columns), packing.batch).T
        rows = kernels.offset_field_ids(by_example, first_rows[None], num_rows[None])
        pooled = take_rows(table, rows.ravel())  # Pooling one row is the identity.
    else:
        operands = ids, *packing.locate_bags(weights), first_rows, num_rows
        rows, offsets, indices = kernels.join_fields(*operands, with_places=weighted)
        scale = None
        if weighted:
            joined = packing.concatenate_weights(weights, get_sum_dtype(table.dtype))
            scale = kernels.take(joined[:, None], indices)[:, 0]
        pooled = _pool_fields(*get_kernel_operands(table, rows), offsets, scale, fields.modes)
    pooled = pooled.astype(table.dtype).reshape(packing.batch, len(columns), *table.shape[1:])
    return pooled if template is None else shard_like(pooled, template)


def _get_values(column: Column) -> Array:
    """Return the array of `column`, flattened for a `Ragged`."""
    return column.values.reshape(column.capacity) if isinstance(column, Ragged) else column


class _Packing:
    """The order of the fields in one vector: `[B]` fields, `[B, L]` fields, then `Ragged` ones."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns, self.batch = columns, count_rows(columns[0])
        self.ragged = {n: x for n, x in enumerate(columns) if isinstance(x, Ragged)}
        shapes = {n: x.shape for n, x in enumerate(columns) if not isinstance(x, Ragged)}
        self.single = [n for n, shape in shapes.items() if len(shape) == 1]
        self.multiple = {n: shape[1] for n, shape in shapes.items() if len(shape) == 2}

    def join(self, arrays: Sequence[Array]) -> Array:
        """Concatenate `arrays`, each in the shape of its field, into the vector."""
        parts = [arrays[n] for n in self.single]
        if self.multiple:
            parts.append(lax.concatenate([arrays[n] for n in self.multiple], 1).ravel())
        return lax.concatenate([*parts, *(arrays[n] for n in self.ragged)], 0)

    def concatenate_weights(self, weights: Sequence[Column | None], dtype: DTypeLike) -> Array:
        """Return the weight of each element of the vector, which is 1 in an unweighted field."""
        ones = functools.cache(functools.partial(jnp.ones, dtype=dtype))
        pairs = zip(weights, self.columns, strict=True)
        arrays = [ones(_get_values(ids).shape) if x is None else _get_values(x) for x, ids in pairs]
        return self.join([x if x.dtype == dtype else x.astype(dtype) for x in arrays])

    def locate_bags(self, weights: Sequence[Column | None]) -> tuple[Int32[Array, " B*F"], ...]:
        """Return the start and length of the bag of each example and field."""
        # The first bag's start, the step from one example to the next, and the length or capacity.
        layout: dict[int, tuple[int, int, int]] = {}
        width, start = sum(self.multiple.values()), 0
        for n in self.single:
            layout[n], start = (start, 1, 1), start + self.batch
        end = start + width * self.batch
        for n, size in self.multiple.items():
            layout[n], start = (start, width, size), start + size
        for n, column in self.ragged.items():
            layout[n], end = (end, 0, column.capacity), end + column.capacity
        by_field = zip(*(layout[n] for n in range(len(layout))), strict=True)
        first, step, length = (jnp.array([part], jnp.int32) for part in by_field)
        starts = first + step * jnp.arange(self.batch, dtype=jnp.int32)[:, None]
        if not self.ragged:
            return starts.ravel(), jnp.broadcast_to(length, starts.shape).ravel()

        is_ragged = np.isin(np.arange(len(layout)), list(self.ragged))[None]

        def stack_offsets(columns: Sequence[Ragged]) -> Int32[Array, "B+1 F"]:
            joined = lax.concatenate([x.offsets.astype(jnp.int32) for x in columns], 0)
            return joined.reshape(len(columns), self.batch + 1)[np.cumsum(is_ragged) - 1].T

        bounds = stack_offsets(list(self.ragged.values()))
        valid = (bounds[:-1] >= 0) & (bounds[:-1] <= bounds[1:]) & (bounds[1:] <= length)
        if any(isinstance(x, Ragged) for x in weights):
            pairs = ((weights[n], column) for n, column in self.ragged.items())
            others = stack_offsets([x if isinstance(x, Ragged) else column for x, column in pairs])
            valid &= (others == bounds).all(axis=0, keepdims=True)
        # A bag that overruns its field gets one id from outside the vector, and so is NaN.
        starts = jnp.where(is_ragged, jnp.where(valid, starts + bounds[:-1], -1), starts)
        lengths = jnp.where(is_ragged, jnp.where(valid, bounds[1:] - bounds[:-1], 1), length)
        return starts.ravel(), lengths.ravel()


def _pool_fields(
    matrix: Float[Array, "V D"],
    rows: Int32[Array, " N"],
    offsets: Int32[Array, " B*F+1"],
    scale: Float[Array, " N"] | None,
    modes: Sequence[Mode],
) -> Float[Array, "B*F D"]:
    if len(set(modes)) == 1:
        return pool_bags(matrix, rows, offsets, modes[0], scale)[0]

    def has_mode(mode: Mode, bags: Int32[Array, " n"]) -> Array:
        return jnp.asarray(np.array(modes) == mode)[bags % len(modes)]

    bags, maxima = jnp.arange(offsets.shape[0] - 1, dtype=jnp.int32), None
    if "max" in modes:
        in_maximum = has_mode("max", kernels.get_segment_ids(offsets, rows.shape[0]))
        maxima, _ = kernels.pool_max(matrix, jnp.where(in_maximum, rows, SKIP), offsets, scale)
        rows = jnp.where(in_maximum, SKIP, rows)
    sums, counts = kernels.pool(matrix, rows, offsets, scale)
    counts = jnp.maximum(counts, 1).astype(sums.dtype)
    conditions = [has_mode("mean", bags), has_mode("sqrt", bags)]
    divisors = jnp.select(conditions, [counts, jnp.sqrt(counts)], 1.0)
    pooled = sums / divisors[:, None]
    return pooled if maxima is None else pooled + maxima
