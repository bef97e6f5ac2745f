"""Result types, XLA references and transformation rules."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jaxtyping import Array, Float, Int32

from rowax._src.kernels import entries
from rowax._src.kernels.bags.base import dots
from rowax._src.kernels.entries import DROP, SKIP, Ids, Offsets, Table, get_sum_dtype, make_indices
from rowax._src.kernels.ids.base import segments
from rowax._src.kernels.kernel import define_kernel, sum_tangents
from rowax._src.kernels.logsumexp.base import make_even_tiling
from rowax._src.kernels.rows.base import take
from rowax._src.kernels.selection import widen_floats
from rowax._src.kernels.sharding import Shard, label_replicated
from rowax._src.kernels.tiling import LoopIndex, Schedule

Queries = Float[Array, "B D"]
Bias = Float[Array, " V"]
Excluded = tuple[Ids, Offsets] | None
Ranking = tuple[Float[Array, "B k"], Int32[Array, "B k"]]

_TILE_SCORES = {Schedule.TILED: 1 << 22, Schedule.ONE_PASS: 1 << 27}
# Tiles are sized for this batch size if the actual one is symbolic.
_DEFAULT_BATCH = 256


def _find_largest(scores: Float[Array, "B n"], k: int) -> Ranking:
    """Apply `lax.top_k`, which compares bits, after clearing the signs of NaN and zero."""
    return lax.top_k(jnp.where(jnp.isnan(scores), jnp.nan, jnp.where(scores == 0, 0, scores)), k)


def select_largest(scores: Float[Array, "B n"], ids: Int32[Array, "B n"], k: int) -> Ranking:
    largest, indices = _find_largest(scores, k)
    return largest, jnp.take_along_axis(ids, indices, axis=1)


def _find_columns(scores: Float[Array, "B n"], k: int) -> Int32[Array, "B k"]:
    return jnp.sort(_find_largest(scores, k)[1], axis=1)


def select_candidates(
    scores: Float[Array, "B n"], k: int, find_columns: Callable[[Array, int], Array] = _find_columns
) -> tuple[Array, Array]:
    """Return a subset of `scores` that contains the k largest, and its ascending columns.

    The k largest scores lie in the k runs with the largest maxima, which are cheap to compute.
    `find_columns` returns the ascending columns of the k largest values in each row.
    """
    batch, count = scores.shape
    size = 1 << math.isqrt(count // k).bit_length() >> 1
    if size < 4:
        return scores, jnp.broadcast_to(make_indices(count), scores.shape)
    runs = jnp.pad(scores, ((0, 0), (0, -count % size)), constant_values=-jnp.inf)
    runs = runs.reshape(batch, -(-count // size), size)
    # XLA's maximum on the CPU ignores NaN.
    maxima = jnp.where(jnp.isnan(runs).any(axis=2), jnp.nan, runs.max(axis=2))
    selected = find_columns(maxima, k)[..., None]
    candidates = jnp.take_along_axis(runs, selected, axis=1)
    columns = selected * size + make_indices(size)[None, None]
    return lax.collapse(candidates, 1, 3), lax.collapse(columns, 1, 3)


def _get_result_types(table: Table, bias: Bias | None, queries: Queries, *_: Any, k: int) -> Any:
    shape = queries.shape[0], k
    return ShapeDtypeStruct(shape, get_sum_dtype(table.dtype)), entries.make_int32_type(*shape)


@define_kernel(_get_result_types, version=1)
def top_k(
    schedule: Schedule,
    table: Table,
    bias: Bias | None,
    queries: Queries,
    num_rows: Int32[Array, ""],
    excluded: Excluded,
    *,
    k: int,
    sum_columns: Callable[[Array], Array] = lambda products: products,
) -> Ranking:
    """Return each query's k largest scores in the first `num_rows` rows, descending, with ids.

    NaN ranks highest, and ties go to the lowest id. A row that scores -inf, or is in the
    query's bag of `excluded`, is never selected; unused positions contain -inf and `SKIP`.
    `sum_columns` sums the partial products of a table that is sharded by columns.
    """
    batch, dtype = queries.shape[0], get_sum_dtype(table.dtype)
    ranking = jnp.full((batch, k), -jnp.inf, dtype), jnp.full((batch, k), SKIP, jnp.int32)
    if 0 in (batch, k, table.shape[0]):
        return ranking
    height = _DEFAULT_BATCH if jax.export.is_symbolic_dim(batch) else batch
    height = max(height, 16) if schedule.tiled else height
    tile_size = max(_TILE_SCORES[schedule] // height, 4 * k)
    # The trip count is static, so an accelerator needs no host synchronization.
    tiling = make_even_tiling(table.shape[0], tile_size)
    if excluded is not None:
        segment_ids = segments.reference(schedule, excluded[1], capacity=excluded[0].shape[0])

    def merge_tile(index: LoopIndex, ranking: Ranking) -> Ranking:
        tile = tiling[index]
        factors = queries, tile.get_rows(table)
        factors = widen_floats(factors) if schedule.tiled else factors
        scores = sum_columns(entries.contract_arrays("bd,vd->bv", *factors))
        scores = scores if bias is None else scores + tile.get_rows(bias)[None]
        scores = jnp.where((tile.is_new & (tile.positions < num_rows))[None], scores, -jnp.inf)
        if excluded is not None:
            scores = scores.at[segment_ids, excluded[0] - tile.start].set(-jnp.inf, **DROP)
        scores, columns = select_candidates(scores, k)
        return select_largest(
            jnp.hstack([ranking[0], scores]), jnp.hstack([ranking[1], tile.start + columns]), k
        )

    return lax.fori_loop(0, -(-table.shape[0] // tiling.size), merge_tile, ranking)


@top_k.def_jvp
def _compute_jvp(operands: Any, tangents: Any, *, k: int) -> Float[Array, "B k"] | None:
    table, _, queries, *_ = operands
    ids = top_k(*operands, k=k)[1]
    bags = ids.ravel(), make_indices(ids.shape[0] + 1) * k
    queries, query_tangent = jax.tree.map(
        lambda x: x.astype(get_sum_dtype(x.dtype)), (queries, tangents[2])
    )
    perturbations = tangents[0], None, None, query_tangent
    terms = [dots.compute_linear_tangent((0, 3), (table, *bags, queries), perturbations)]
    if tangents[1] is not None:
        terms.append(take(entries.as_matrix(tangents[1]), bags[0]).ravel())
    tangent = sum_tangents(terms)
    return None if tangent is None else tangent.reshape(ids.shape)


@top_k.def_vmap
def _batch_queries(
    size: int, mapped: Any, table: Table, bias: Bias | None, queries: Array, *rest: Any, k: int
) -> Ranking | None:
    """Merge the mapped axis into the queries' batch axis, so that the table is read once."""
    if rest[1] is not None or mapped[0] or mapped[1] or mapped[3]:
        return None
    scores, ids = top_k(table, bias, entries.merge_batch(queries), *rest, k=k)
    return scores.reshape(*queries.shape[:2], k), ids.reshape(*queries.shape[:2], k)


@top_k.def_sharding(
    lambda table, bias, queries, *rest, k: (
        ["VD", *["V"] * (bias is not None), "BD", *label_replicated(rest)],
        ["B", "B"],
    )
)
def _select_on_shard(
    shard: Shard,
    table: Table,
    bias: Bias | None,
    queries: Queries,
    num_rows: Array,
    excluded: Excluded,
    *,
    k: int,
) -> Ranking:
    """Rank the local rows, and communicate only k results for each query."""
    first_row = shard.rows.index * len(table)
    if excluded is not None:
        batch = len(queries)
        offsets = lax.dynamic_slice_in_dim(excluded[1], shard.batch.index * batch, batch + 1)
        excluded = jnp.roll(excluded[0] - first_row, -offsets[0]), offsets - offsets[0]
    operands = table, bias, queries, num_rows - first_row, excluded
    if shard.columns.axes:
        schedule = Schedule.TILED if shard.has_cheap_loops else Schedule.ONE_PASS
        scores, ids = top_k.reference(schedule, *operands, k=k, sum_columns=shard.columns.sum)
    else:
        scores, ids = top_k(*operands, k=k)
    ids = jnp.where(ids == SKIP, SKIP, first_row + ids)
    return select_largest(shard.rows.gather(scores, 1), shard.rows.gather(ids, 1), k)
