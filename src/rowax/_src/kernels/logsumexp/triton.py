"""The logsumexp of scores and its VJP, computed tile by tile as in FlashAttention.

A program keeps a block of vectors of the outer side, and loops over those of the inner side. The
queries are the outer side for the logsumexp and their cotangent, and the rows for theirs. If the
outer side has few blocks, several programs split the inner side, and XLA reduces their results.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import ShapeDtypeStruct
from jaxtyping import Array

from rowax._src.backends.triton import launch
from rowax._src.backends.triton.rows import load_rows, store_rows
from rowax._src.backends.triton.scores import (
    get_depth_block,
    load_factor,
    multiply_wide_rows,
    pad_dot_size,
)
from rowax._src.kernels.logsumexp import base

_LOG2_E, _MAX_FLOAT = tl.constexpr(1.4426950408889634), tl.constexpr(3.4028234663852886e38)


class Config(NamedTuple):
    outer: int  # A tile of scores is `[outer, inner]`.
    inner: int
    depth: int  # The columns that one product contracts.
    columns: int  # The columns of a cotangent that one program computes.
    num_warps: int
    num_stages: int
    programs: int  # The inner side is split until there are about this many programs.


def select_config(outer_count: int, width: int, itemsize: int, is_backward: bool) -> Config:
    is_split = itemsize == 4 and launch.get_dot_precision() != "tf32"
    is_large = launch.get_compute_capability() == 90 and not is_split and width % 16 == 0
    depth = get_depth_block(width, 32 if is_split else (512 if is_large else 256) // itemsize)
    columns = min(pad_dot_size(width), 256 if is_large else 128)
    outer = min(pad_dot_size(outer_count), 128 if is_large else 64)
    inner = 32 if is_backward and (itemsize == 4 or columns > 128 or not is_large) else 64
    num_warps = 8 if outer == 128 or not is_large else 4
    programs = 132 if is_backward or itemsize == 4 else 264
    return Config(outer, inner, depth, columns, num_warps, 3 if is_large else 2, programs)


@triton.jit
def _load_outer(
    side, temperature, COUNT: tl.constexpr, OUTER: tl.constexpr, WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
):  # fmt: skip
    """Return the block's indices, their mask, their ids, their first columns, and the scale."""
    indices = tl.program_id(0) * OUTER + tl.arange(0, OUTER)
    mask = indices < COUNT
    tile = load_factor(side[0], indices, mask, 0, WIDTH, DEPTH)
    scale = 1.0 if temperature is None else 1.0 / tl.load(temperature)
    return indices, mask, tl.load(side[1] + indices, mask, 0), tile, scale


@triton.jit
def _compute_scores(
    outer, block, inner, indices, bias, COUNT: tl.constexpr, SPAN: tl.constexpr,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Return the scores of `block`, from `_load_outer`, against the inner side's `indices`."""
    outer_indices, outer_mask, outer_ids, outer_tile, scale = block
    mask = indices < COUNT
    if WIDTH <= DEPTH:
        inner_tile = load_factor(inner[0], indices, mask, 0, WIDTH, DEPTH)
        products = tl.dot(outer_tile, inner_tile.T, input_precision=PRECISION)
    else:
        products = multiply_wide_rows(
            outer[0], outer_indices, outer_mask, inner[0], indices, mask, WIDTH, DEPTH, PRECISION
        )
    is_included = outer_ids[:, None] != tl.load(inner[1] + indices, mask, 0)[None, :]
    if COUNT % SPAN:
        is_included &= mask[None, :]
    return tl.where(is_included, tl.fma(products, scale, bias), float("-inf"))


@triton.jit
def _reduce_scores(
    outer, inner, bias, temperature, logsumexps, OUTER_COUNT: tl.constexpr,
    INNER_COUNT: tl.constexpr, SPAN: tl.constexpr, WIDTH: tl.constexpr, OUTER: tl.constexpr,
    INNER: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    block = _load_outer(outer, temperature, OUTER_COUNT, OUTER, WIDTH, DEPTH)
    # The shift stays finite, so that no infinity is subtracted from another.
    shift, total = tl.full((OUTER,), -_MAX_FLOAT, tl.float32), tl.zeros((OUTER,), tl.float32)
    for first in range(0, SPAN, INNER):
        indices = tl.program_id(1) * SPAN + first + tl.arange(0, INNER)
        biases = tl.load(bias + indices, indices < INNER_COUNT, 0.0)[None, :]
        scores = _compute_scores(
            outer, block, inner, indices, biases, INNER_COUNT, SPAN, WIDTH, DEPTH, PRECISION
        )
        new_shift = tl.minimum(tl.maximum(shift, tl.max(scores, 1)), _MAX_FLOAT)
        total *= tl.exp2((shift - new_shift) * _LOG2_E)
        total += tl.sum(tl.exp2((scores - new_shift[:, None]) * _LOG2_E), 1)
        shift = new_shift
    offset = tl.program_id(1).to(tl.int64) * OUTER_COUNT
    tl.store(logsumexps + offset + block[0], shift + tl.log(total), block[1])


@triton.jit
def _load_softmax(logsumexps, cotangent, indices, mask):
    shifts = tl.load(logsumexps + indices, mask, 0.0)
    return tl.where(shifts == float("-inf"), 0.0, shifts), tl.load(cotangent + indices, mask, 0.0)


@triton.jit
def _sum_weighted(
    outer, inner, bias, temperature, transposed, logsumexps, cotangent, sums, weight_sums,
    OUTER_COUNT: tl.constexpr, INNER_COUNT: tl.constexpr, SPAN: tl.constexpr, WIDTH: tl.constexpr,
    OUTER: tl.constexpr, INNER: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
    COLUMNS: tl.constexpr, OUTER_IS_QUERIES: tl.constexpr,
):  # fmt: skip
    """Sum the inner vectors, weighted by softmax times cotangent. For rows, sum the weights too."""
    block = _load_outer(outer, temperature, OUTER_COUNT, OUTER, WIDTH, DEPTH)
    if OUTER_IS_QUERIES:
        shifts, factors = _load_softmax(logsumexps, cotangent, block[0][:, None], block[1][:, None])
    else:
        biases = tl.load(bias + block[0], block[1], 0.0)[:, None]
    first_column = 0 if WIDTH <= COLUMNS else tl.program_id(2) * COLUMNS
    columns = first_column + tl.arange(0, COLUMNS)
    total, weight_total = tl.zeros((OUTER, COLUMNS), tl.float32), tl.zeros((OUTER,), tl.float32)
    for first in range(0, SPAN, INNER):
        indices = tl.program_id(1) * SPAN + first + tl.arange(0, INNER)
        mask = indices < INNER_COUNT
        if OUTER_IS_QUERIES:
            biases = tl.load(bias + indices, mask, 0.0)[None, :]
        else:
            shifts, factors = _load_softmax(logsumexps, cotangent, indices[None, :], mask[None, :])
        scores = _compute_scores(
            outer, block, inner, indices, biases, INNER_COUNT, SPAN, WIDTH, DEPTH, PRECISION
        )
        weights = tl.exp2((scores - shifts) * _LOG2_E) * factors
        if transposed is None:
            vectors = load_factor(inner[0], indices, mask, first_column, WIDTH, COLUMNS)
        else:
            stride: tl.constexpr = (INNER_COUNT + SPAN - 1) // SPAN * SPAN
            is_column = columns[:, None] < WIDTH
            vectors = load_rows(transposed, columns[:, None], indices[None, :], is_column, stride).T
        total = tl.dot(weights.to(vectors.dtype), vectors, total, PRECISION)
        if not OUTER_IS_QUERIES:
            weight_total += tl.sum(weights, 1)
    rows = tl.program_id(1).to(tl.int64) * OUTER_COUNT + block[0]
    store_rows(sums, rows[:, None], columns[None, :], total, block[1][:, None], WIDTH)
    tl.store(weight_sums + rows, weight_total, block[1] & (tl.program_id(2) == 0))


def _plan_launch(outer: Array, inner: Array, is_backward: bool) -> tuple[tuple[int, ...], Any]:
    """Return the grid of outer blocks, splits and column blocks, and the kernel's options."""
    width = outer.shape[1]
    config = select_config(len(outer), width, outer.dtype.itemsize, is_backward)
    block_count = triton.cdiv(len(outer), config.outer)
    column_blocks = triton.cdiv(width, config.columns) if is_backward else 1
    max_splits = max(config.programs // (block_count * column_blocks), 1)
    split_count = min(max_splits, triton.cdiv(len(inner), 4 * config.inner))
    span = triton.cdiv(len(inner), split_count * config.inner) * config.inner
    options = {"OUTER_COUNT": len(outer), "INNER_COUNT": len(inner), "SPAN": span, "WIDTH": width}
    options |= {"OUTER": config.outer, "INNER": config.inner, "DEPTH": config.depth}
    options |= {"num_warps": config.num_warps, "num_stages": config.num_stages}
    options |= {"COLUMNS": config.columns} if is_backward else {}
    grid = block_count, triton.cdiv(len(inner), span), column_blocks
    return grid, {**options, "PRECISION": launch.get_dot_precision()}


def _split_operands(*operands: Any) -> Any:
    """Return the side of the queries, that of the rows, the bias and the temperature."""
    queries, query_ids, rows, bias, ids, temperature = operands[:6]
    dtype = jnp.result_type(queries, rows)
    temperature = None if temperature is None else temperature.reshape(1)
    return (queries.astype(dtype), query_ids), (rows.astype(dtype), ids), bias, temperature


def compute_vjp(*operands: Any) -> Any:
    queries, rows, bias, temperature = _split_operands(*operands)

    def sum_weighted(outer: Any, inner: Any, outer_is_queries: bool) -> list[Array]:
        grid, options = _plan_launch(outer[0], inner[0], is_backward=True)
        transposed = None
        if inner[0].dtype == jnp.float32:  # A TF32 product needs a contiguous contracted axis.
            transposed = jnp.pad(inner[0].T, ((0, 0), (0, -len(inner[0]) % options["SPAN"])))
        shape = grid[1], *outer[0].shape
        partials = launch.launch_kernel(
            _sum_weighted,
            grid,
            (outer, inner, bias, temperature, transposed, *operands[6:]),
            [ShapeDtypeStruct(x, jnp.float32) for x in (shape, shape[:2])],
            OUTER_IS_QUERIES=outer_is_queries,
            **options,
        )
        return [partial.sum(axis=0) for partial in partials]

    query_grad, _ = sum_weighted(queries, rows, outer_is_queries=True)
    row_grad, bias_grad = sum_weighted(rows, queries, outer_is_queries=False)
    row_grad = base.divide_by_temperature(row_grad, operands[5])
    return base.finish_cotangents(operands, query_grad, row_grad, bias_grad)


@launch.implement(base.negatives_logsumexp, backward=compute_vjp)
def compute_logsumexp(*operands: Any) -> base.PerQuery:
    queries, rows, *_ = inputs = _split_operands(*operands)
    grid, options = _plan_launch(queries[0], rows[0], is_backward=False)
    result_type = ShapeDtypeStruct((grid[1], len(queries[0])), jnp.float32)
    (partials,) = launch.launch_kernel(_reduce_scores, grid, inputs, [result_type], **options)
    return partials[0] if len(partials) == 1 else jax.nn.logsumexp(partials, axis=0)
