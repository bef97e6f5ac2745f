"""`update`, with its XLA reference for each schedule and its sharding rule."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jaxtyping import Array, Int32

from rowax._src.kernels.coalescing.base import coalesce
from rowax._src.kernels.entries import (
    SKIP,
    Entries,
    EntryRows,
    Ids,
    as_matrix,
    as_rows,
    gather_rows,
    get_sum_dtype,
    is_in_range,
    make_indices,
    make_int32_type,
    mask_rows,
    write_distinct,
)
from rowax._src.kernels.formula import Formula, RowRule, Scalars, Tables
from rowax._src.kernels.ids.base import zero_after
from rowax._src.kernels.kernel import define_kernel
from rowax._src.kernels.rows import base as row_kernels
from rowax._src.kernels.rows.base import gather_floats, set_floats, sum_duplicate_rows, take
from rowax._src.kernels.sharding import Labels, Shard, label_replicated
from rowax._src.kernels.tiling import LoopIndex, Schedule, Tiling


def update_rows(
    entries: Entries,
    rule: RowRule,
    *,
    num_rows: int,
    distinct: bool,
    constants: Scalars = (),
    read: Tables = (),
    state: Tables = (),
) -> tuple[Entries, Tables]:
    """Sum each touched row's entries, and apply `rule` to that and the row of each table.

    Args:
        entries: the gradient.
        rule: the arithmetic on one row. Its update has the gradient's type.
        num_rows: V. Stacks of tables, `[F, V, ...]`, count as one table if it is `F * V`. They are
            passed as they are, because XLA copies an array that is reshaped on its way in.
        distinct: whether each id occurs once, and padding is last and has the id V.
        constants: scalars for the rule.
        read: tables that the rule reads, each row as a vector.
        state: tables that it rewrites, in place if they are donated and not reshaped.

    Returns:
        The updates, which have distinct ids and unspecified padding rows, and the new state.
        If `rule` returns no update, `entries` is returned unchanged.
    """
    formula = Formula.trace(rule, constants, entries.block, read, state, num_rows)
    options = {"formula": formula, "num_rows": num_rows, "distinct": distinct}
    ids, updates, state = update(entries, constants, read, state, **options)
    return entries if updates is None else Entries(ids, None, None, updates), state


def _get_update_types(
    entries: Entries, *tables: Tables, formula: Formula, num_rows: int, distinct: bool
) -> Any:
    state = tuple(ShapeDtypeStruct(table.shape, table.dtype) for table in tables[-1])
    if not formula.has_updates:
        return None, None, state
    size = entries.ids.shape[0] if distinct else jax.core.min_dim(entries.ids.shape[0], num_rows)
    updates = ShapeDtypeStruct((size, entries.block.shape[1]), get_sum_dtype(entries.block.dtype))
    return make_int32_type(size), updates, state


@define_kernel(_get_update_types, version=1)
def update(
    schedule: Schedule,
    entries: Entries,
    constants: Scalars,
    read: Tables,
    state: Tables,
    *,
    formula: Formula,
    num_rows: int,
    distinct: bool,
) -> tuple[Ids | None, EntryRows | None, Tables]:
    """Return the touched ids, their updates and the new state, as `update_rows` describes."""
    inputs, (read, state) = state, jax.tree.map(lambda x: as_rows(x, num_rows), (read, state))
    ids, sums = sum_duplicate_rows(schedule, entries, num_rows, distinct, formula.has_updates)
    tiling = Tiling(schedule, ids.shape[0], sums.shape[1])
    state = tuple(row_kernels.bitcast_for_scatter(schedule, table) for table in state)
    order = None if schedule.tiled else _find_write_order(formula, state)
    if order is not None:
        formula, tables = formula.reorder_state(order), [state[n] for n in order]
        updates, written = _update_sequentially(formula, ids, sums, constants, read, tables)
        state = tuple(written[order.index(n)] for n in range(len(order)))
    elif tiling.is_single_tile:
        old = [gather_floats(table, ids) for table in (*read, *state)]
        updates, rows = formula.evaluate_rows(constants, ids, sums, old)
        # XLA copies a table whose read and write are unordered, so the writes depend on the reads.
        ids += zero_after(updates, *rows)
        state = tuple(set_floats(x, ids, new) for x, new in zip(state, rows, strict=True))
    else:
        updates, state = _update_tiles(formula, ids, sums, constants, read, state, tiling, num_rows)
    state = tuple(x.view(y.dtype).reshape(y.shape) for x, y in zip(state, inputs, strict=True))
    return (ids, updates, state) if formula.has_updates else (None, None, state)


def _find_write_order(formula: Formula, state: Tables) -> list[int] | None:
    """Return an order in which the tables can be overwritten one at a time, or None.

    The last table may be the weights. They come earlier if, as in Lion, they need the old state.
    """
    indices = list(range(len(state)))
    for index in reversed(indices or [0]):
        order = indices[:index] + indices[-1:] + indices[index:-1]
        reread = order if formula.has_updates else order[:-1]
        unrounded = all(state[n].dtype == get_sum_dtype(state[n].dtype) for n in reread)
        if unrounded and formula.reorder_state(order).is_sequential:
            return order
    return None


def _update_sequentially(
    formula: Formula,
    ids: Ids,
    sums: EntryRows,
    constants: Scalars,
    read: Tables,
    state: Sequence[Array],
) -> tuple[EntryRows, list[Array]]:
    """Write one table at a time, with at most one block of new rows live besides the sums.

    XLA copies a table whose read and write are unordered, so each write depends on earlier reads.
    """

    def evaluate_rows(
        ids: Ids, written: Sequence[Array] = (), formula: Formula = formula
    ) -> tuple[EntryRows, list[Array]]:
        old = [gather_floats(table, ids) for table in (*read, *state)]
        new = [gather_floats(table, ids) for table in written]
        return formula.evaluate_rows(constants, ids, sums, old, new)

    written: list[Array] = []
    for table in state:
        is_unrounded = table.dtype == get_sum_dtype(table.dtype)
        split = formula.split_state(len(written)) if is_unrounded else None
        if split is None:
            new = evaluate_rows(ids, written)[1][len(written)]
            ids += zero_after(new)
            written.append(set_floats(table, ids, new))
        else:
            terms = evaluate_rows(ids, written, split.terms)[1][len(written)]
            written.append(write_distinct(table, ids, terms, split.combine))
            ids += zero_after(written[-1]) if split.reads_other_tables else 0
    updates = evaluate_rows(ids, written)[0]
    return lax.optimization_barrier(updates) if read else updates, written


def _update_tiles(
    formula: Formula,
    ids: Ids,
    sums: EntryRows,
    constants: Scalars,
    read: Tables,
    state: Tables,
    tiling: Tiling,
    num_rows: int,
) -> tuple[EntryRows, Tables]:
    """Read each tile's rows one iteration before writing them, or XLA would copy the tables."""

    def fetch_tile(
        index: LoopIndex, sums: EntryRows, state: Tables
    ) -> tuple[EntryRows, list[Array]]:
        tile = tiling[index]
        return tile.get_rows(sums), [
            gather_floats(table, tile.get_rows(ids)) for table in (*read, *state)
        ]

    def update_tile(index: LoopIndex, carry: Any) -> Any:
        (updates, state, rows), tile = carry, tiling[index]
        update, new_rows = formula.evaluate_rows(constants, tile.get_rows(ids), *rows)
        targets = jnp.where(tile.is_new, tile.get_rows(ids), SKIP)
        state = tuple(set_floats(x, targets, new) for x, new in zip(state, new_rows, strict=True))
        updates = tile.set_rows(updates, update)
        return updates, state, fetch_tile(index + 1, updates, state)

    carry = sums, state, fetch_tile(0, sums, state)
    return tiling.run_loop((ids < num_rows).sum(), update_tile, carry)[:2]


def _get_update_labels(
    entries: Entries, constants: Scalars, read: Tables, state: Tables, **options: Any
) -> Labels:
    tables = [row_kernels.get_table_label(table, options["num_rows"]) for table in (*read, *state)]
    results = ["", ""] * options["formula"].has_updates + tables[len(read) :]
    return label_replicated(entries, constants) + tables, results


@update.def_sharding(_get_update_labels)
def _update_shard(
    shard: Shard, entries: Entries, constants: Scalars, read: Tables, state: Tables, **options: Any
) -> tuple[Ids | None, EntryRows | None, Tables]:
    if not shard.rows.axes and not shard.columns.axes:
        return update(entries, constants, read, state, **options)

    formula, num_rows = options["formula"], options["num_rows"]
    local_rows, index = num_rows // shard.rows.count, shard.rows.index
    constants = formula.add_row_offset(constants, index * local_rows)
    update_local = functools.partial(update, formula=formula, num_rows=local_rows)
    if not formula.has_updates and not shard.columns.axes:
        entries, distinct = row_kernels.get_local_entries(
            shard, entries, local_rows, options["distinct"]
        )
        return update_local(entries, constants, read, state, distinct=distinct)

    # Once the ids are sorted, each device's rows are one range, and all devices have its bounds.
    sums, ids = coalesce(entries, num_rows=num_rows, extra=0)
    limits = local_rows * make_indices(shard.rows.count + 1)
    edges = (ids < limits[:, None]).sum(axis=1, dtype=jnp.int32)
    slots = edges[index] + make_indices(len(ids))
    local_ids = gather_rows(ids, slots) - limits[index]
    local_ids = jnp.where(slots < edges[index + 1], local_ids, local_rows)
    local = (Entries(local_ids, slots, None, sums), constants, read, state)
    if shard.columns.axes:
        updates, state = _update_columns(shard, formula, local_rows, *local)
    else:
        _, updates, state = update_local(*local, distinct=True)

    if not formula.has_updates:
        return None, None, state
    capacity = len(entries.ids) if options["distinct"] else len(ids)
    ids = jnp.pad(ids, (0, capacity - len(ids)), constant_values=num_rows)
    return ids, _gather_updates(shard, updates, edges, capacity), state


def _update_columns(
    shard: Shard,
    formula: Formula,
    num_rows: int,
    local: Entries,
    constants: Scalars,
    read: Tables,
    state: Tables,
) -> tuple[EntryRows, Tables]:
    """Update a table that is sharded by columns, on all-gathered rows: a formula may sum a row."""
    valid_ids = jnp.where(local.ids < num_rows, local.ids, SKIP)

    def gather_full_rows(table: Array) -> EntryRows:
        part = take(as_matrix(table), valid_ids)
        return shard.columns.gather(part, 1) if table.ndim == 2 else part

    def write_rows(table: Array, new: EntryRows) -> Array:
        block = shard.columns.get_local_slice(new, 1) if table.ndim == 2 else new
        entries = Entries(ids, None, None, block)
        options: Any = {"num_rows": num_rows, "distinct": True, "state": (table,)}
        return update_rows(entries, lambda _, row, *__: (None, (row,)), **options)[1][0]

    old = list(map(gather_full_rows, (*read, *state)))
    ids = local.ids + zero_after(*old)
    gradient = gather_rows(local.block, local.sources)
    updates, new = formula.evaluate_rows(constants, local.ids, gradient, old)
    return updates, tuple(map(write_rows, state, new))


def _gather_updates(
    shard: Shard, local: EntryRows, edges: Int32[Array, " devices+1"], capacity: int
) -> EntryRows:
    """Concatenate all devices' updates. If loops are cheap, only used rows are communicated."""
    counts, size = jnp.diff(edges), -(-len(local) // (2 * shard.rows.count))
    if not shard.has_cheap_loops:
        indices = make_indices(capacity) - edges[shard.rows.index]
        is_local = is_in_range(indices, counts[shard.rows.index])
        return shard.rows.sum(mask_rows(is_local, gather_rows(local, indices)))

    def exchange_chunk(chunk: LoopIndex, updates: EntryRows) -> EntryRows:
        indices = chunk * size + make_indices(size)
        sent = take(local, jnp.where(indices < counts[shard.rows.index], indices, SKIP))
        targets = jnp.where(indices < counts[:, None], edges[:-1, None] + indices, capacity)
        return updates.at[targets.ravel()].set(shard.rows.gather(sent, 0), mode="drop")

    updates = jnp.zeros((capacity, local.shape[1]), local.dtype)
    return lax.fori_loop(0, -(-counts.max() // size), exchange_chunk, updates) if size else updates
