"""Exact top-k in two passes: the k best rows lie in the k runs of rows with the largest maxima.

The first pass stores only each run's maximum score. The second computes the scores of the selected
runs again, with the same products in the same order, so the passes agree. Both leave out excluded
rows. Runs are contiguous and every selection is stable, so ties go to the lowest id.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import triton
import triton.language as tl
from jax import ShapeDtypeStruct, lax
from jaxtyping import Array, Float, Int32

from rowax._src.backends.triton import launch
from rowax._src.backends.triton.scores import (
    get_depth_block,
    load_factor,
    multiply_wide_rows,
    pad_dot_size,
)
from rowax._src.kernels.entries import DROP, SKIP, Ids, Table, make_indices, make_int32_type
from rowax._src.kernels.ids.base import get_segment_ids
from rowax._src.kernels.top_k import base

# Queries are processed in chunks that have at most this many maxima.
_MAX_MAXIMA = 1 << 26
_MIN_KEY, _MAX_KEY = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)


class Config(NamedTuple):
    run_size: int  # At most 32, since one int32 marks the excluded rows of a run.
    runs: int  # The first pass multiplies tiles of `[runs, depth]` and `[queries, depth]`.
    queries: int
    depth: int
    num_warps: int
    num_stages: int
    select_block: int = 4096


def select_config(table: Table, queries: base.Queries, k: int, has_exclusions: bool) -> Config:
    (row_count, width), itemsize = table.shape, queries.dtype.itemsize
    # This balances the memory traffic of the maxima against that of the second pass.
    run_size = math.isqrt(12 * row_count // (k * width * table.dtype.itemsize))
    run_size = min(triton.next_power_of_2(max(run_size, 8)), 32)
    is_split = itemsize == 4 and launch.get_dot_precision() != "tf32"
    is_large = launch.get_compute_capability() == 90 and not is_split
    block = min(pad_dot_size(len(queries)), 128 if is_large else 64)
    depth = get_depth_block(width, 32 if is_split else (512 if is_large else 256) // itemsize)
    is_simple = is_large and not has_exclusions and width % 16 == 0
    return Config(run_size, 64, block, depth, 4 if is_simple or block < 64 else 8, 3)


@triton.jit
def _compute_maxima(
    table, bias, queries, num_rows, excluded, maxima, BATCH: tl.constexpr, WIDTH: tl.constexpr,
    RUN_COUNT: tl.constexpr, RUN_SIZE: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
    RUNS: tl.constexpr, QUERIES: tl.constexpr,
):  # fmt: skip
    """Each step multiplies one row of every run, so the maximum is elementwise."""
    # Consecutive programs read the same rows, which stay in the L2 cache.
    block_count: tl.constexpr = (BATCH + QUERIES - 1) // QUERIES
    indices = tl.program_id(0) % block_count * QUERIES + tl.arange(0, QUERIES)
    first_run = tl.program_id(0) // block_count * RUNS
    runs, first_row = first_run + tl.arange(0, RUNS), first_run.to(tl.int64) * RUN_SIZE
    is_query, row_count = indices < BATCH, tl.load(num_rows) - first_run * RUN_SIZE
    # Offsets from a scalar address are constants, which saves registers.
    rows = tl.arange(0, RUNS) * RUN_SIZE
    if WIDTH <= DEPTH:
        # A transpose inside the loop would copy the tile to shared memory in every step.
        query_tile = load_factor(queries, indices, is_query, 0, WIDTH, DEPTH).T
    if excluded is not None:
        addresses = excluded + indices[None, :].to(tl.int64) * RUN_COUNT + runs[:, None]
        bits = tl.load(addresses, is_query[None, :], 0)
    largest = tl.full((RUNS, QUERIES), float("-inf"), tl.float32)
    for step in range(RUN_SIZE):
        start, is_row = table + (first_row + step) * WIDTH, rows < row_count - step
        if WIDTH <= DEPTH:
            row_tile = load_factor(start, rows, is_row, 0, WIDTH, DEPTH).to(query_tile.dtype)
            scores = tl.dot(row_tile, query_tile, input_precision=PRECISION)
        else:
            scores = multiply_wide_rows(
                start, rows, is_row, queries, indices, is_query, WIDTH, DEPTH, PRECISION
            )
        if bias is not None:
            scores = _add_bias(scores, tl.load(bias + (first_row + step) + rows, is_row, 0.0))
        is_included = is_row[:, None]
        if excluded is not None:
            is_included = is_included & (bits & (tl.full((), 1, tl.int32) << step) == 0)
        scores = tl.where(is_included, scores, float("-inf"))
        largest = tl.maximum(largest, scores, tl.PropagateNan.ALL)
    addresses = maxima + indices[None, :].to(tl.int64) * RUN_COUNT + runs[:, None]
    tl.store(addresses, largest, is_query[None, :])


@triton.jit
def _add_bias(products, bias):
    """Triton would make a plain sum the product's accumulator, which changes the rounding."""
    return tl.fma(products, 1.0, bias[:, None])


@triton.jit
def _score_runs(
    table, bias, queries, num_rows, excluded, selected, scores, ids, WIDTH: tl.constexpr,
    RUN_COUNT: tl.constexpr, RUN_SIZE: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
    COUNT: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    block_count: tl.constexpr = (COUNT + ROWS - 1) // ROWS
    query = (tl.program_id(0) // block_count).to(tl.int64)
    slots = tl.program_id(0) % block_count * ROWS + tl.arange(0, ROWS)
    runs = tl.load(selected + query * (COUNT // RUN_SIZE) + slots // RUN_SIZE, slots < COUNT, 0)
    rows = runs * RUN_SIZE + slots % RUN_SIZE
    is_row = (slots < COUNT) & (rows < tl.load(num_rows))
    if excluded is not None:
        bits = tl.load(excluded + query * RUN_COUNT + runs, is_row, 0)
        is_row &= (bits >> slots % RUN_SIZE) & 1 == 0
    # A tensor-core product has at least 16 columns. Only the first is used.
    columns = tl.arange(0, 16)
    products = multiply_wide_rows(
        table, rows, is_row, queries, query + columns, columns == 0, WIDTH, DEPTH, PRECISION
    )
    if bias is not None:
        products = _add_bias(products, tl.load(bias + rows, is_row, 0.0))
    values = tl.sum(tl.where(columns[None, :] == 0, products, 0.0), 1)
    tl.store(scores + query * COUNT + slots, tl.where(is_row, values, float("-inf")), slots < COUNT)
    tl.store(ids + query * COUNT + slots, rows, slots < COUNT)


@triton.jit
def _load_keys(scores, columns, COUNT: tl.constexpr):
    """Return integers that are ordered like the scores, with NaN highest and padding lowest."""
    values = tl.load(scores + columns, columns < COUNT, 0.0)
    bits = values.to(tl.int32, bitcast=True)
    keys = tl.where(values != values, _MAX_KEY, tl.where(bits < 0, -(bits & _MAX_KEY), bits))
    return tl.where(columns < COUNT, keys, _MIN_KEY)


@triton.jit
def _count_above(scores, first_keys, limit, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    counts = (first_keys > limit).to(tl.int32)
    for first in range(BLOCK, COUNT, BLOCK):
        counts += (_load_keys(scores, first + tl.arange(0, BLOCK), COUNT) > limit).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def _select_row(
    scores, ids, top_scores, top_ids, COUNT: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr
):
    """Find the K-th largest key bit by bit, then compact the larger keys and the first ties."""
    row = tl.program_id(0).to(tl.int64)
    scores += row * COUNT
    first_keys = _load_keys(scores, tl.arange(0, BLOCK), COUNT)
    threshold = tl.full((), _MIN_KEY, tl.int32)
    for step in range(32):
        trial = threshold ^ (tl.full((), 1, tl.int32) << (31 - step))
        count = _count_above(scores, first_keys, trial - 1, COUNT, BLOCK)
        threshold = tl.where(count >= K, trial, threshold)
    remaining_ties = K - _count_above(scores, first_keys, threshold, COUNT, BLOCK)
    offset = row * K
    for first in range(0, COUNT, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        keys = _load_keys(scores, columns, COUNT)
        ties = (keys == threshold).to(tl.int32)
        mask = (keys > threshold) | ((keys == threshold) & (tl.cumsum(ties) <= remaining_ties))
        slots = offset + (tl.cumsum(mask.to(tl.int32)) - 1)
        tl.store(top_scores + slots, tl.load(scores + columns, mask, 0.0), mask)
        if ids is not None:
            columns = tl.load(ids + row * COUNT + columns, mask, 0)
        tl.store(top_ids + slots, columns, mask)
        remaining_ties -= tl.sum(ties)
        offset += tl.sum(mask.to(tl.int32))


def _select_unsorted(
    scores: Float[Array, "B n"], ids: Int32[Array, "B n"] | None, k: int, max_block: int
) -> Any:
    """Return the k largest scores of each row, in their input order, and their ids or columns."""
    batch, count = scores.shape
    block = min(triton.next_power_of_2(max(count, 32)), max_block)
    types = ShapeDtypeStruct((batch, k), jnp.float32), make_int32_type(batch, k)
    options: Any = {"COUNT": count, "K": k, "BLOCK": block, "num_warps": max(block // 256, 1)}
    return launch.launch_kernel(_select_row, [batch], (scores, ids), types, **options)


def _sort_exclusions(excluded: Any, row_count: int) -> tuple[Ids, Ids]:
    """Return the query and the id of each exclusion. Repeated and invalid ones have query -1."""
    ids, offsets = excluded
    indices, ids = lax.sort((get_segment_ids(offsets, len(ids)), ids), num_keys=2, is_stable=False)
    is_repeat = jnp.pad((indices[1:] == indices[:-1]) & (ids[1:] == ids[:-1]), (1, 0))
    return jnp.where(is_repeat | (ids < 0) | (ids >= row_count), -1, indices), ids


@launch.implement(base.top_k)
def select_top_k(
    table: Table,
    bias: base.Bias | None,
    queries: base.Queries,
    num_rows: Int32[Array, ""],
    excluded: base.Excluded,
    *,
    k: int,
) -> base.Ranking:
    config = select_config(table, queries, k, excluded is not None)
    run_size, max_block = config.run_size, config.select_block
    run_count = triton.cdiv(max(len(table), k), run_size * config.runs) * config.runs
    chunk_count = triton.cdiv(len(queries), max(_MAX_MAXIMA // run_count, 1))
    batch, selected_count = triton.cdiv(len(queries), chunk_count), min(k, run_count)
    num_rows = jnp.minimum(num_rows, len(table)).reshape(1)
    exclusions = None if excluded is None else _sort_exclusions(excluded, len(table))
    constants = {"WIDTH": table.shape[1], "RUN_COUNT": run_count, "RUN_SIZE": run_size}
    constants |= {"DEPTH": config.depth, "PRECISION": launch.get_dot_precision()}

    def select_chunk(first: Array, chunk: base.Queries) -> Any:
        bits = None
        if exclusions is not None:
            indices, ids = exclusions
            bits = jnp.zeros((batch, run_count), jnp.int32)
            bits = bits.at[indices - first, ids // run_size].add(1 << ids % run_size, **DROP)
        operands = table, bias, chunk, num_rows, bits
        (maxima,) = launch.launch_kernel(
            _compute_maxima,
            [triton.cdiv(batch, config.queries) * run_count // config.runs],
            operands,
            [ShapeDtypeStruct((batch, run_count), jnp.float32)],
            BATCH=batch,
            RUNS=config.runs,
            QUERIES=config.queries,
            num_warps=config.num_warps,
            num_stages=config.num_stages,
            **constants,
        )
        runs = None
        if run_count > max_block:
            maxima, runs = base.select_candidates(
                maxima, selected_count, lambda x, k: _select_unsorted(x, None, k, max_block)[1]
            )
        _, runs = _select_unsorted(maxima, runs, selected_count, max_block)
        count = selected_count * run_size
        scores, ids = launch.launch_kernel(
            _score_runs,
            [batch * triton.cdiv(count, 64)],
            (*operands, runs),
            [ShapeDtypeStruct((batch, count), jnp.float32), make_int32_type(batch, count)],
            COUNT=count,
            ROWS=64,
            num_warps=4,
            num_stages=2,
            **constants,
        )
        return _select_unsorted(scores, ids, k, max_block)

    if chunk_count == 1:
        scores, ids = select_chunk(jnp.int32(0), queries)
    else:
        padded = jnp.pad(queries, ((0, chunk_count * batch - len(queries)), (0, 0)))
        chunks = make_indices(chunk_count) * batch, padded.reshape(chunk_count, batch, -1)
        results = lax.map(lambda x: select_chunk(*x), chunks)
        scores, ids = (x.reshape(-1, k)[: len(queries)] for x in results)
    return base.select_largest(scores, jnp.where(scores == -jnp.inf, SKIP, ids), k)
