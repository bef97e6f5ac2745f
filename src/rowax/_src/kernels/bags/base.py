"""`pool`, `pool_max` and `dots`, with their XLA references and transformation rules."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int32

from rowax._src.kernels import entries
from rowax._src.kernels.entries import ASCENDING, SKIP, EntryRows, Ids, Offsets, Scales, Table
from rowax._src.kernels.ids.base import get_segment_ids, segments
from rowax._src.kernels.kernel import Kernel, define_kernel, is_linear, sum_tangents
from rowax._src.kernels.rows.base import get_local_ids, scatter, take
from rowax._src.kernels.sharding import Shard, label_replicated
from rowax._src.kernels.tiling import LoopIndex, Schedule, Tile, Tiling

PerBag = Float[Array, "B D"]
Mask = Bool[Array, " N"]
Visit = Callable[[Array, Tile, Ids, EntryRows, Mask], Array]
_INT32_MAX = jnp.iinfo(jnp.int32).max


class _BagLoop:
    """Iterates over the entries of bags, a tile at a time."""

    def __init__(self, schedule: Schedule, table: Table, ids: Ids | None, offsets: Offsets) -> None:
        self.schedule, self.table, self.ids, self.used = schedule, table, ids, offsets[-1]
        self.size, self.count = (table if ids is None else ids).shape[0], offsets.shape[0] - 1
        bags = segments.reference(schedule, offsets, capacity=self.size)
        self.bags = jnp.where(entries.make_indices(self.size) < offsets[0], SKIP, bags)
        starts, ends = offsets[:-1], offsets[1:]
        self.valid: Bool[Array, " B"] = (starts >= 0) & (starts <= ends) & (ends <= self.size)

    def reduce(self, visit: Visit, start: Array, scale: Scales | None) -> Array:
        """Apply `visit(carry, tile, bags, rows, mask)`, where the bags never decrease."""
        tiling = Tiling(self.schedule, self.size, self.table.shape[1])

        def process_tile(index: LoopIndex, carry: Array) -> Array:
            tile = tiling[index]
            if self.ids is None:
                rows, mask = tile.get_rows(self.table), tile.is_new
            else:
                ids = tile.get_rows(self.ids)
                rows = take.reference(self.schedule, self.table, ids)
                mask = tile.is_new & (ids != SKIP)
            rows = rows.astype(entries.get_sum_dtype(rows.dtype))
            rows = rows if scale is None else rows * tile.get_rows(scale)[:, None]
            return visit(carry, tile, tile.get_rows(self.bags), rows, mask)

        return tiling.run_loop(self.used, process_tile, start)

    def make_full(self, value: float, dtype: DTypeLike | None = None) -> PerBag:
        shape = (self.count, self.table.shape[1])
        return jnp.full(shape, value, dtype or entries.get_sum_dtype(self.table.dtype))


def _get_pool_types(table: Table, _: Any, offsets: Offsets, __: Any, is_max: bool = False) -> Any:
    shape = (offsets.shape[0] - 1, table.shape[1])
    pooled = ShapeDtypeStruct(shape, entries.get_sum_dtype(table.dtype))
    return pooled, entries.make_int32_type(*(shape if is_max else shape[:1]))


def _vmap_bags(size: int, mapped: Any, table: Array, ids: Array | None, offsets: Array) -> Any:
    """Merge the batch into one set of bags. Each example gains a last bag, over its padding."""
    offsets = entries.add_batch_axis(size, offsets, mapped[2])
    ids = entries.make_indices(table.shape[-2]) if ids is None else ids
    capacity = ids.shape[-1]
    is_used = entries.make_indices(capacity) < offsets[:, -1:]
    ids = jnp.where(is_used, entries.add_batch_axis(size, ids, mapped[1]), SKIP)
    if mapped[0]:
        table, ids = entries.merge_batch(table), entries.stack_ids(ids, table.shape[1])
    starts = capacity * entries.make_indices(size)[:, None]
    edges = jnp.append(jnp.clip(offsets, 0, capacity) + starts, jnp.int32(size * capacity))
    in_range = entries.is_in_range(offsets, capacity + 1)
    valid = in_range[:, :-1] & in_range[:, 1:]
    return (table, entries.merge_batch(ids), edges), valid, starts


def _vmap_pooling(pooling: Kernel, size: int, mapped: Any, *operands: Any) -> tuple[Array, Array]:
    bags, valid, starts = _vmap_bags(size, mapped, *operands[:3])
    results = pooling(
        *bags, entries.merge_batch(entries.add_batch_axis(size, operands[3], mapped[3]))
    )
    pooled, other = (x.reshape(size, valid.shape[1] + 1, *x.shape[1:])[:, :-1] for x in results)
    if pooling is pool_max:
        other = jnp.where(other == SKIP, SKIP, other - starts[:, None])
    return pooled * jnp.where(valid, 1, jnp.nan).astype(pooled.dtype)[..., None], other


def _get_local_bags(
    shard: Shard, table: Table, ids: Ids | None, offsets: Offsets
) -> tuple[Table, Ids, Offsets]:
    ids = entries.make_indices(len(table) * shard.rows.count) if ids is None else ids
    bags = (len(offsets) - 1) // shard.batch.count
    offsets = lax.dynamic_slice_in_dim(offsets, shard.batch.index * bags, bags + 1)
    return table, get_local_ids(shard, ids, len(table)), offsets


def _compute_table_cotangent(
    table: Table, ids: Ids | None, offsets: Offsets, scale: Scales | None, per_bag: PerBag
) -> Table:
    bags = get_segment_ids(offsets, (table if ids is None else ids).shape[0])
    in_bag = bags < per_bag.shape[0]
    if ids is not None:
        gradient = entries.Entries(jnp.where(in_bag, ids, SKIP), bags, scale, per_bag)
        return scatter(gradient, num_rows=table.shape[0], dtype=table.dtype)
    sources = jnp.where(in_bag, bags, SKIP)
    if scale is None:
        return take(per_bag.astype(table.dtype), sources)
    return (take(per_bag, sources) * jnp.where(in_bag, scale, 0)[:, None]).astype(table.dtype)


@define_kernel(_get_pool_types, version=1)
def pool(
    schedule: Schedule, table: Table, ids: Ids | None, offsets: Offsets, scale: Scales | None
) -> tuple[PerBag, Int32[Array, " B"]]:
    """Return each bag's sum of scaled rows, and its count of entries that are not `SKIP`."""
    loop = _BagLoop(schedule, table, ids, offsets)

    def add_tile(sums: PerBag, _: Tile, bags: Ids, rows: EntryRows, mask: Mask) -> PerBag:
        return sums.at[bags].add(entries.mask_rows(mask, rows), **ASCENDING)

    sums = loop.reduce(add_tile, entries.mask_rows(loop.valid, loop.make_full(0), jnp.nan), scale)
    counts = offsets[1:] - offsets[:-1]
    if ids is not None:
        counts = counts.at[loop.bags].add(-(ids == SKIP).astype(jnp.int32), **ASCENDING)
    return sums, jnp.where(loop.valid, counts, 0)


pool.def_linear_in(0, 3)
pool.def_vmap(functools.partial(_vmap_pooling, pool))


@pool.def_transpose
def _pool_transpose(
    cotangent: PerBag, table: Table, ids: Ids | None, offsets: Offsets, scale: Scales | None
) -> Table | Scales:
    if is_linear(table):
        return _compute_table_cotangent(table, ids, offsets, scale, cotangent)
    return dots(table, ids, offsets, cotangent)


@pool.def_sharding(lambda table, *others: (["VD", *label_replicated(others)], ["BD", "B"]))
def _pool_shard(shard: Shard, *operands: Any) -> tuple[PerBag, Int32[Array, " B"]]:
    return shard.rows.sum(pool(*_get_local_bags(shard, *operands[:3]), operands[3]))


@define_kernel(functools.partial(_get_pool_types, is_max=True), version=1)
def pool_max(
    schedule: Schedule, table: Table, ids: Ids | None, offsets: Offsets, scale: Scales | None
) -> tuple[PerBag, Int32[Array, "B D"]]:
    """Return each bag's maxima and argmax: the first NaN, or else the first largest entry.

    An empty bag gives 0 and `SKIP`.
    """
    loop = _BagLoop(schedule, table, ids, offsets)

    def update_maxima(maxima: PerBag, _: Tile, bags: Ids, rows: EntryRows, mask: Mask) -> PerBag:
        return maxima.at[bags].max(entries.mask_rows(mask, rows, -jnp.inf), **ASCENDING)

    def update_argmax(argmax: Array, tile: Tile, bags: Ids, rows: EntryRows, mask: Mask) -> Array:
        is_max = mask[:, None] & ((rows == entries.gather_rows(maxima, bags)) | jnp.isnan(rows))
        candidates = jnp.where(is_max, tile.positions[:, None], loop.size)
        return argmax.at[bags].min(candidates, **ASCENDING)

    maxima = loop.reduce(update_maxima, loop.make_full(-jnp.inf), scale)
    argmax = loop.reduce(update_argmax, loop.make_full(loop.size, jnp.int32), scale)
    valid = (argmax < loop.size) & loop.valid[:, None]
    maxima = jnp.where(loop.valid[:, None], jnp.where(valid, maxima, 0), jnp.nan)
    return maxima, jnp.where(valid, argmax, SKIP)


pool_max.def_vmap(functools.partial(_vmap_pooling, pool_max))


@pool_max.def_jvp
def _pool_max_jvp(operands: Any, tangents: Any) -> PerBag | None:
    table, ids, offsets, scale = operands
    argmax = pool_max(*operands)[1]

    def take_argmax(values: EntryRows) -> PerBag:
        if values.shape[0] == 0:
            return jnp.zeros(argmax.shape, values.dtype)
        # No element is read twice, so the gradient's scatter needs no atomics.
        values = jnp.broadcast_to(values, (values.shape[0], argmax.shape[1]))
        return entries.read_distinct(values, argmax)

    def take_max_rows(rows: Table) -> PerBag:
        if ids is not None:
            in_bag = get_segment_ids(offsets, ids.shape[0]) < argmax.shape[0]
            rows = take(rows, jnp.where(in_bag, ids, SKIP))
        return take_argmax(rows).astype(entries.get_sum_dtype(table.dtype))

    terms = []
    if tangents[0] is not None:
        tangent = take_max_rows(tangents[0])
        terms.append(tangent if scale is None else tangent * take_argmax(scale[:, None]))
    if tangents[3] is not None:
        terms.append(take_max_rows(table) * take_argmax(tangents[3][:, None]))
    return sum_tangents(terms)


@pool_max.def_sharding(lambda table, *others: (["VD", *label_replicated(others)], ["BD", "BD"]))
def _pool_max_shard(shard: Shard, *operands: Any) -> tuple[PerBag, Int32[Array, "B D"]]:
    maxima, argmax = pool_max(*_get_local_bags(shard, *operands[:3]), operands[3])
    if not shard.rows.axes:
        return maxima, argmax
    axes, valid, is_nan = shard.rows.axes, argmax != SKIP, jnp.isnan(maxima)
    any_nan = shard.rows.sum(is_nan.astype(jnp.int32)) > 0
    best = lax.pmax(jnp.where(valid & ~is_nan, maxima, -jnp.inf), axes)
    is_max = valid & jnp.where(any_nan, is_nan, maxima == best)
    first = lax.pmin(jnp.where(is_max, argmax, _INT32_MAX), axes)
    best = jnp.where(any_nan, jnp.nan, jnp.where(first == _INT32_MAX, 0, best))
    return best, jnp.where(first == _INT32_MAX, SKIP, first)


def _get_dots_type(table: Table, ids: Ids | None, _: Offsets, queries: PerBag) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((table if ids is None else ids).shape[:1], queries.dtype)


@define_kernel(_get_dots_type, version=1)
def dots(
    schedule: Schedule, table: Table, ids: Ids | None, offsets: Offsets, queries: PerBag
) -> Scales:
    """Return the dot product of each entry's row and its bag's query, and 0 outside the bags."""
    loop = _BagLoop(schedule, table, ids, offsets)

    def write_tile(dots: Scales, tile: Tile, bags: Ids, rows: EntryRows, mask: Mask) -> Scales:
        products = (rows * entries.gather_rows(queries, bags)).sum(axis=1)
        mask &= entries.is_in_range(bags, loop.count) & entries.gather_rows(loop.valid, bags)
        return tile.set_rows(dots, jnp.where(mask, products, 0))

    return loop.reduce(write_tile, jnp.zeros(loop.size, queries.dtype), None)


dots.def_linear_in(0, 3)


@dots.def_transpose
def _dots_transpose(
    cotangent: Scales, table: Table, ids: Ids | None, offsets: Offsets, queries: PerBag
) -> Table | PerBag:
    if is_linear(table):
        return _compute_table_cotangent(table, ids, offsets, cotangent, queries)
    return pool(table, ids, offsets, cotangent)[0]


@dots.def_vmap
def _dots_vmap(
    size: int, mapped: Any, table: Array, ids: Array | None, offsets: Array, queries: Array
) -> Float[Array, "size N"]:
    capacity = table.shape[-2] if ids is None else ids.shape[-1]
    bags, _, _ = _vmap_bags(size, mapped, table, ids, offsets)
    queries = jnp.pad(entries.add_batch_axis(size, queries, mapped[3]), ((0, 0), (0, 1), (0, 0)))
    return dots(*bags, entries.merge_batch(queries)).reshape(size, capacity)


@dots.def_sharding(
    lambda table, ids, offsets, _: (["VD", *label_replicated(ids, offsets), "BD"], [""])
)
def _dots_shard(shard: Shard, *operands: Any) -> Scales:
    products = dots(*_get_local_bags(shard, *operands[:3]), operands[3])
    axes = shard.rows.axes + shard.columns.axes + shard.batch.axes
    return lax.psum(products, axes) if axes else products
