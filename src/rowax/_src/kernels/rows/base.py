"""`take`, `add` and `scatter`, with their XLA references and transformation rules."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Shaped

from rowax._src.kernels.entries import (
    ASCENDING,
    DROP,
    SKIP,
    Entries,
    EntryRows,
    Ids,
    Table,
    add_batch_axis,
    as_rows,
    gather_rows,
    get_sum_dtype,
    is_in_range,
    join_entries,
    make_indices,
    merge_batch,
    stack_ids,
    write_distinct,
)
from rowax._src.kernels.ids import base as id_kernels
from rowax._src.kernels.kernel import define_kernel, is_linear, sum_tangents
from rowax._src.kernels.sharding import Labels, Shard, label_replicated
from rowax._src.kernels.tiling import LoopIndex, Schedule, Tiling


@define_kernel(
    lambda table, ids: ShapeDtypeStruct((ids.shape[0], table.shape[1]), table.dtype), version=1
)
def take(_: Schedule, table: Shaped[Array, "V D"], ids: Ids) -> Shaped[Array, "N D"]:
    """Return the table's row for each id: zeros for `SKIP`, and NaN for another invalid id."""
    missing = jnp.nan if jnp.issubdtype(table.dtype, jnp.inexact) else 0
    fill = jnp.where(ids == SKIP, 0, missing).astype(table.dtype)
    is_valid = is_in_range(ids, table.shape[0])[:, None]
    return jnp.where(is_valid, gather_rows(table, ids), fill[:, None])


take.def_linear_in(0)


@take.def_transpose
def _take_transpose(cotangent: EntryRows, table: Table, ids: Ids) -> Table:
    return scatter(Entries(ids, None, None, cotangent), num_rows=table.shape[0], dtype=table.dtype)


@take.def_vmap
def _take_vmap(size: int, mapped: tuple[bool, bool], table: Array, ids: Array) -> Array:
    ids = add_batch_axis(size, ids, mapped[1])
    if mapped[0]:
        table, ids = merge_batch(table), stack_ids(ids, table.shape[1])
    return take(table, merge_batch(ids)).reshape(*ids.shape, table.shape[1])


@take.def_sharding(lambda *_: (["VD", "B"], ["BD"]))
def _take_shard(shard: Shard, table: Table, ids: Ids) -> EntryRows:
    return shard.rows.sum(take(table, get_local_ids(shard, ids, len(table))))


def get_local_ids(shard: Shard, ids: Ids, local_rows: int) -> Ids:
    """Convert `ids` to this shard's. Other shards' become `SKIP`, and invalid ones stay invalid."""
    local = ids - shard.rows.index * local_rows
    skipped = is_in_range(ids, local_rows * shard.rows.count) | (ids == SKIP)
    return jnp.where(is_in_range(local, local_rows), local, jnp.where(skipped, SKIP, local_rows))


def get_local_entries(
    shard: Shard, entries: Entries, local_rows: int, distinct: bool
) -> tuple[Entries, bool]:
    """Return the entries for this shard's rows, and whether they still count as distinct.

    Other shards' entries become padding, and only loops need the padding to come last.
    """
    ids = get_local_ids(shard, entries.ids, local_rows)
    return entries._replace(ids=ids), distinct and not shard.has_cheap_loops


def get_table_label(table: Array, num_rows: int) -> str:
    """Return the sharding label. Only a matrix is split by columns, and a stack by tables."""
    return "VD" if table.ndim == 2 and table.shape[0] == num_rows else "V"


def count_rows(table: Array, entries: Entries) -> int:
    """Return the number of rows of the entries' width in `table`: V, or `F * V` for a stack."""
    width = entries.block.shape[1]
    return table.shape[0] if math.prod(table.shape[1:]) == width else table.size // width


def sum_duplicate_rows(
    schedule: Schedule, entries: Entries, num_rows: int, distinct: bool, packed: bool
) -> tuple[Ids, EntryRows]:
    """Return the distinct ids and their summed rows. Padding rows are unspecified.

    Without `packed`, padding entries may lie between the others in `ONE_PASS`.
    """
    size, (_, width) = entries.ids.shape[0], entries.block.shape
    positions, dtype = make_indices(size), get_sum_dtype(entries.block.dtype)
    if distinct:
        return entries.ids, entries.values()
    if not schedule.tiled:
        return _sum_by_sorting(entries, num_rows, packed)
    slots, ids = id_kernels.find_slots_by_hashing(entries.ids, num_rows)
    zeros, tiling = jnp.zeros((ids.shape[0], width), dtype), Tiling(schedule, size, width)

    def add_tile(index: LoopIndex, sums: EntryRows) -> EntryRows:
        tile = tiling[index]
        rows = entries.select(tile.positions).values()
        return sums.at[jnp.where(tile.is_new, tile.get_rows(slots), SKIP)].add(rows, **DROP)

    used = jnp.where(slots == SKIP, 0, positions + 1).max(initial=0)
    return ids, tiling.run_loop(used, add_tile, zeros)


def _sum_by_sorting(entries: Entries, num_rows: int, packed: bool) -> tuple[Ids, EntryRows]:
    ids, order = id_kernels.sort_ids(entries.ids, num_rows)
    entries = entries.select(order)
    # The scatter drops these anyway. Masked here, the sources share a launch with the slots.
    values = entries._replace(source=jnp.where(ids < num_rows, entries.sources, SKIP)).values()
    # Packed sums need no more rows than the table has.
    packed = packed or jax.core.min_dim(ids.shape[0], num_rows) != ids.shape[0]
    find_slots = id_kernels.find_packed_slots if packed else id_kernels.find_spaced_slots
    slots, distinct = find_slots(ids, num_rows)
    # XLA would share these zeros with any others of their shape, and write both blocks out.
    zero = lax.optimization_barrier(jnp.zeros((), values.dtype))
    zeros = jnp.full((distinct.shape[0], values.shape[1]), zero)
    return distinct, zeros.at[slots].add(values, **ASCENDING)


@define_kernel(lambda table, *_, **__: ShapeDtypeStruct(table.shape, table.dtype), version=1)
def add(
    schedule: Schedule, table: Float[Array, "V ..."], entries: Entries, *, distinct: bool
) -> Float[Array, "V ..."]:
    """Return `table` plus `entries`, with each row rounded once.

    `distinct` asserts that each id occurs once, and that padding is last and has the id V.
    The table may be a stack, as in `update_rows`.
    """
    shape, table = table.shape, as_rows(table, count_rows(table, entries))
    ids, sums = sum_duplicate_rows(schedule, entries, table.shape[0], distinct, packed=False)
    tiling, dtype = Tiling(schedule, ids.shape[0], sums.shape[1]), table.dtype

    def add_tile(index: LoopIndex, table: Array) -> Array:
        tile = tiling[index]
        targets = jnp.where(tile.is_new, tile.get_rows(ids), SKIP)
        rows = tile.get_rows(sums).reshape(tile.size, *table.shape[1:])
        if rows.dtype == dtype:
            return write_distinct(table, targets, rows, lax.add)
        return set_floats(table, targets, gather_floats(table, targets) + rows)

    used = (ids < table.shape[0]).sum()
    added = tiling.run_loop(used, add_tile, bitcast_for_scatter(schedule, table))
    return added.view(dtype).reshape(shape)


def bitcast_for_scatter(schedule: Schedule, table: Array) -> Array:
    """Bitcast a bfloat16 table to uint16 on a CPU. `gather_floats` and `set_floats` take either.

    For each tile that it scatters into bfloat16, the CPU compiler converts the full table to
    float32 and back. Writing the bits instead costs two passes in all.
    """
    return table.view(jnp.uint16) if schedule.tiled and table.dtype == jnp.bfloat16 else table


def gather_floats(table: Array, ids: Ids) -> Float[Array, "N ..."]:
    rows = gather_rows(table, ids)
    return rows.view(jnp.bfloat16) if table.dtype == jnp.uint16 else rows


def set_floats(table: Array, ids: Ids, rows: Float[Array, "N ..."]) -> Array:
    stored = rows.astype(jnp.bfloat16).view(jnp.uint16) if table.dtype == jnp.uint16 else rows
    return write_distinct(table, ids, stored)


@add.def_jvp
def _add_jvp(operands: Any, tangents: Any, *, distinct: bool) -> Array | None:
    table, entries = operands
    num_rows = count_rows(table, entries)
    tangent = _scatter_jvp([entries], tangents[1:], num_rows=num_rows, dtype=table.dtype)
    return sum_tangents([tangents[0], None if tangent is None else tangent.reshape(table.shape)])


def _get_add_labels(table: Array, entries: Entries, *, distinct: bool) -> Labels:
    label = get_table_label(table, count_rows(table, entries))
    return [label, *label_replicated(entries[:3]), "-D" if "D" in label else ""], [label]


@add.def_sharding(_get_add_labels)
def _add_shard(shard: Shard, table: Array, entries: Entries, *, distinct: bool) -> Array:
    if shard.rows.axes:
        entries, distinct = get_local_entries(shard, entries, count_rows(table, entries), distinct)
    return add(table, entries, distinct=distinct)


@define_kernel(
    lambda rows, num_rows, dtype: ShapeDtypeStruct((num_rows, rows.block.shape[1]), dtype),
    version=1,
)
def scatter(_: Schedule, entries: Entries, *, num_rows: int, dtype: DTypeLike) -> Table:
    """Return the sum of `entries` as a dense array.

    It is the gradient of every kernel that reads a table. `rowax.grad` looks for it in a backward
    pass, and keeps the entries instead of running it.
    """
    return add(jnp.zeros((num_rows, entries.block.shape[1]), dtype), entries, distinct=False)


@scatter.def_jvp
def _scatter_jvp(operands: Any, tangents: Any, **options: Any) -> Table | None:
    (entries,), (tangent,) = operands, tangents
    terms = [] if tangent.block is None else [entries._replace(block=tangent.block)]
    terms += [] if tangent.scale is None else [entries._replace(scale=tangent.scale)]
    return sum_tangents([scatter(term, **options) for term in terms])


@scatter.def_transpose
def _scatter_transpose(cotangent: Table, entries: Entries, *, num_rows: int, **_: Any) -> Array:
    ids, _source, scale, block = entries
    valid = is_in_range(ids, num_rows)
    source = jnp.where(valid, entries.sources, SKIP)
    cotangent = cotangent.astype(get_sum_dtype(block.dtype))
    if is_linear(block):
        swapped = Entries(source, ids, scale, cotangent)
        return scatter(swapped, num_rows=block.shape[0], dtype=block.dtype)
    return (take(cotangent, jnp.where(valid, ids, SKIP)) * take(block, source)).sum(axis=1)


@scatter.def_vmap
def _scatter_vmap(
    size: int, mapped: Any, entries: Entries, *, num_rows: int, dtype: DTypeLike
) -> Float[Array, "size V D"]:
    stack = add_batch_axis(size, entries, mapped[0])
    entries = join_entries(stack._replace(ids=stack_ids(stack.ids, num_rows)))
    dense = scatter(entries, num_rows=size * num_rows, dtype=dtype)
    return dense.reshape(size, num_rows, dense.shape[1])
