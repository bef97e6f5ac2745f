"""The logsumexp of all queries' scores, and its gradient, with no `[B, V]` array.

Each lane of a vector is a query. A task scores panels of queries against one block of rows at a
time, and the backward pass recomputes the scores.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct
from jaxtyping import Array

from rowax._src.backends.numba.buffers import make_row, ravel_buffer
from rowax._src.backends.numba.lanes import load_lanes, store_lanes, zero_values
from rowax._src.backends.numba.launch import FlatLaunch, count_parts
from rowax._src.backends.numba.matmul import TILE, add_product, as_panels, get_panel_layout
from rowax._src.backends.numba.simd import exp_nonpositive, max_lanes, select, sum_lanes
from rowax._src.backends.numba.tasks import Buffer, Buffers, Task, loop, split_range
from rowax._src.backends.numba.transpose import transpose
from rowax._src.dispatch import UnsupportedError
from rowax._src.kernels.entries import get_types
from rowax._src.kernels.logsumexp import base
from rowax._src.kernels.selection import Implementation, widen_floats

_ROWS = 8 * TILE
# Finite, so that a query without a negative so far does not compute inf - inf.
_LOWEST = float(np.finfo(np.float32).min)


@loop
def _compute_scores(
    scores: Buffer, offset: int, operands: Buffers, panel: int, first: int, count: int
) -> None:
    """Write a panel's scores for these rows, with -inf where a row has the query's id."""
    rows, bias, ids, panels, query_ids, starts = operands
    width = len(rows) // len(ids)
    for row in range(count):
        scores[offset + row] = bias[first + row]
    left = (rows, starts, first, None, 0)
    add_product((scores, offset, 1), left, (panels, panel * width), count, width, None)
    for row in range(count):
        is_excluded = query_ids[panel] == ids[first + row]
        scores[offset + row] = select(is_excluded, -np.inf, scores[offset + row])


@loop
def _compute_logsumexp(
    task: Task,
    rows: Buffer,
    bias: Buffer,
    ids: Buffer,
    sizes: Buffer,
    layout: Buffers,
    result: Buffer,
    scores: Buffer,
) -> None:
    operands, lanes, offset = (rows, bias, ids, *layout), sizes[0], task.part * _ROWS
    first_panel, last_panel = split_range(task, len(layout[1]))
    for panel in range(first_panel, last_panel):
        maxima, sums = make_row(scores, _LOWEST), make_row(scores, 0)
        for first in range(0, len(ids), _ROWS):
            count, previous = min(_ROWS, len(ids) - first), maxima
            _compute_scores(scores, offset, operands, panel, first, count)
            for row in range(offset, offset + count):
                maxima = max_lanes(scores[row], maxima)
            sums *= exp_nonpositive(previous - maxima)
            for row in range(offset, offset + count):
                sums += exp_nonpositive(scores[row] - maxima)
        scores[offset], scores[offset + 1], values = maxima, sums, ravel_buffer(scores)
        for lane in range(min(lanes, len(result) - panel * lanes)):
            log = math.log(values[(offset + 1) * lanes + lane])
            result[panel * lanes + lane] = values[offset * lanes + lane] + log


@loop
def _backpropagate(
    task: Task,
    rows: Buffer,
    bias: Buffer,
    ids: Buffer,
    logsumexps: Buffer,
    cotangent: Buffer,
    sizes: Buffer,
    layout: Buffers,
    by_width: Buffers,
    d_queries: Buffer,
    d_rows: Buffer,
    d_bias: Buffer,
    weights: Buffer,
    query_sums: Buffer,
    row_sums: Buffer,
    bias_sums: Buffer,
) -> None:
    """Accumulate per-task sums for all rows in phase 0, and reduce them in phase 1."""
    (lanes, columns), (query_rows, column_starts, weight_starts) = (sizes[0], sizes[1]), by_width
    batch, num_rows, width = len(cotangent), len(ids), len(rows) // len(ids)
    slices, height = -(-width // columns), num_rows + TILE
    if task.phase == 1:
        first, last = split_range(task, num_rows)
        for row in range(first, last):
            d_bias[row] = 0
            for part in range(task.parts):
                d_bias[row] += bias_sums[part * num_rows + row]
            for index in range(slices):
                sums, column = make_row(row_sums, 0), index * columns
                for part in range(task.parts):
                    sums += row_sums[(part * slices + index) * height + row]
                store_lanes(d_rows, row * width + column, width - column, sums)
        return

    operands, offset = (rows, bias, ids, *layout), task.part * _ROWS
    query_base, row_base = task.part * (width + TILE), task.part * slices * height
    for row in range(row_base, row_base + slices * height):
        row_sums[row] = 0
    zero_values(bias_sums, task.part * num_rows, num_rows)
    first_panel, last_panel = split_range(task, len(layout[1]))
    for panel in range(first_panel, last_panel):
        query, lane_count = panel * lanes, min(lanes, batch - panel * lanes)
        maxima = load_lanes(logsumexps, query, lane_count, make_row(weights, np.inf))
        factor = load_lanes(cotangent, query, lane_count, make_row(weights, 0))
        for column in range(width + TILE):
            query_sums[query_base + column] = 0
        for first in range(0, num_rows, _ROWS):
            count = min(_ROWS, num_rows - first)
            _compute_scores(weights, offset, operands, panel, first, count)
            for row in range(count):
                weight = exp_nonpositive(weights[offset + row] - maxima) * factor
                weights[offset + row] = weight
                bias_sums[task.part * num_rows + first + row] += sum_lanes(weight)
            transposed = (rows, column_starts, 0, layout[2], first)
            add_product(
                (query_sums, query_base, 1), transposed, (weights, offset), width, count, None
            )
            left = (ravel_buffer(weights), weight_starts, offset, None, 0)
            for index in range(slices):
                target = (row_sums, row_base + index * height + first, 1)
                add_product(
                    target, left, (query_rows, index * batch + query), count, lane_count, None
                )
        by_column = (ravel_buffer(query_sums), query_base * lanes, lanes)
        transpose((d_queries, query * width, width), by_column, width, lane_count)


def _make_row_starts(count: int, step: int) -> np.ndarray:
    """Return the offsets of `count` rows, repeating the last for a tile that overruns them."""
    return np.minimum(np.arange(count + TILE, dtype=np.int32), count - 1) * np.int32(step)


def _plan_tasks(
    queries: Array, query_ids: Array, rows: Array
) -> tuple[int, int, tuple[Array, Array, np.ndarray]]:
    """Return the task count, the queries per panel, and the operands in the loops' layout."""
    if not 0 < queries.size <= rows.size < 2**31:
        raise UnsupportedError("it has no queries, or 2**31 values or more")
    num_panels, lanes = get_panel_layout(len(queries), queries.dtype)
    parts = count_parts(num_panels * len(rows), rows.shape[1] * lanes // 16, per_core=1)
    padded = jnp.pad(query_ids, (0, num_panels * lanes - len(query_ids)))
    layout = as_panels(queries.T), padded.reshape(num_panels, lanes), _make_row_starts(*rows.shape)
    return min(num_panels, parts), lanes, layout


def _run_forward(*operands: Any) -> Array:
    queries, query_ids, rows, bias, ids, temperature = widen_floats(operands)
    queries = base.divide_by_temperature(queries, temperature)
    parts, lanes, layout = _plan_tasks(queries, query_ids, rows)
    scratch = (ShapeDtypeStruct((parts * _ROWS, lanes), queries.dtype),)
    launch = FlatLaunch(_compute_logsumexp, parts, sizes=(lanes,), extra=(layout,), scratch=scratch)
    return launch.run((rows, bias, ids), base.negatives_logsumexp.get_result_types(*operands))


def _run_backward(*operands: Any) -> Any:
    queries, query_ids, rows, bias, ids, temperature, logsumexps, cotangent = widen_floats(operands)
    queries = base.divide_by_temperature(queries, temperature)
    (parts, lanes, layout), (num_rows, width) = _plan_tasks(queries, query_ids, rows), rows.shape
    slices, columns = get_panel_layout(width, queries.dtype)
    shapes = [
        (parts * _ROWS, lanes),
        (parts * (width + TILE), lanes),
        (parts * slices * (num_rows + TILE), columns),
        (parts * num_rows,),
    ]
    starts = _make_row_starts(width, 1), _make_row_starts(parts * _ROWS, lanes)
    sizes, extra = (lanes, columns), (layout, (as_panels(queries), *starts))
    scratch = tuple(ShapeDtypeStruct(shape, queries.dtype) for shape in shapes)
    launch = FlatLaunch(_backpropagate, parts, phases=2, sizes=sizes, extra=extra, scratch=scratch)
    inputs = rows, bias, ids, jnp.where(logsumexps == -jnp.inf, 0, logsumexps), cotangent
    return base.finish_cotangents(operands, *launch.run(inputs, get_types(queries, rows, bias)))


base.negatives_logsumexp.implementations.append(
    Implementation("numba", _run_forward, backward=_run_backward)
)
