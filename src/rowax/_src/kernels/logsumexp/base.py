"""Result types, XLA references and transformation rules."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jaxtyping import Array, Float

from rowax._src.kernels.entries import Table, contract_arrays, get_types
from rowax._src.kernels.kernel import define_kernel
from rowax._src.kernels.selection import widen_floats
from rowax._src.kernels.sharding import Labels, Shard, label_replicated
from rowax._src.kernels.tiling import LoopIndex, Schedule, Tile, Tiling

Queries = Float[Array, "B D"]
Bias = Float[Array, " V"]
PerQuery = Float[Array, " B"]
Temperature = Float[Array, ""] | None

_TILE_SCORES = 1 << 26


def make_even_tiling(row_count: int, max_size: int) -> Tiling:
    """Split rows into the fewest tiles of about `max_size`, with little overlap in the last one."""
    size = max_size
    if not jax.export.is_symbolic_dim(row_count):
        size = math.ceil(row_count / math.ceil(row_count / max_size) / 128) * 128
    return Tiling(Schedule.TILED, row_count, width=16, values=16 * size)


def _fold_scores(update: Callable[[Any, Tile, Array], Any], carry: Any, *operands: Any) -> Any:
    """Run `carry = update(carry, tile, scores[B, tile.size])` over tiles of the rows."""
    queries, query_ids, rows, bias, ids, temperature = operands
    batch, count = queries.shape[0], rows.shape[0]
    tiling = Tiling(Schedule.ONE_PASS, count, 1)
    if not any(map(jax.export.is_symbolic_dim, (batch, count))) and batch * count > _TILE_SCORES:
        tiling = make_even_tiling(count, max(_TILE_SCORES // batch, 1))

    def update_tile(index: LoopIndex, carry: Any) -> Any:
        tile = tiling[index]
        products = contract_arrays("bd,vd->bv", queries, tile.get_rows(rows))
        scores = divide_by_temperature(products, temperature) + tile.get_rows(bias)[None]
        is_included = (query_ids[:, None] != tile.get_rows(ids)[None]) & tile.is_new[None]
        return update(carry, tile, jnp.where(is_included, scores, -jnp.inf))

    if tiling.is_single_tile:
        return update_tile(0, carry)
    return lax.fori_loop(0, -(-count // tiling.size), update_tile, carry)


def divide_by_temperature(array: Array, temperature: Temperature) -> Array:
    return array if temperature is None else array / temperature


def finish_cotangents(operands: Any, query_grad: Queries, row_grad: Table, bias_grad: Bias) -> Any:
    """Return the VJP's results, where `query_grad` is that of `queries / temperature`."""
    queries, _, rows, _, _, temperature = operands[:6]
    query_grad = divide_by_temperature(query_grad, temperature)
    temperature_grad = None if temperature is None else -(query_grad * queries).sum() / temperature
    return (
        query_grad.astype(queries.dtype),
        row_grad.astype(rows.dtype),
        bias_grad,
        temperature_grad,
    )


@define_kernel(lambda *x: ShapeDtypeStruct(x[0].shape[:1], x[3].dtype), version=2)
def negatives_logsumexp(schedule: Schedule, *operands: Any) -> PerQuery:
    """Reduce over the rows, given `queries, query_ids, rows, bias, ids, temperature`."""

    def add_tile(logsumexps: PerQuery, _: Tile, scores: Array) -> PerQuery:
        return jnp.logaddexp(logsumexps, jax.nn.logsumexp(scores, axis=1))

    initial = jnp.full(operands[0].shape[:1], -jnp.inf, operands[3].dtype)
    return _fold_scores(
        add_tile, initial, *(widen_floats(operands) if schedule.tiled else operands)
    )


@define_kernel(lambda *x: get_types(x[0], x[2], x[3], x[5]), version=2)
def negatives_logsumexp_vjp(schedule: Schedule, *operands: Any) -> Any:
    """Return the cotangents of the queries, rows, bias and temperature."""
    *inputs, logsumexps, cotangent = widen_floats(operands) if schedule.tiled else operands
    queries, _, rows, bias, _, temperature = inputs
    offsets = jnp.where(logsumexps == -jnp.inf, 0, logsumexps)

    def add_tile(grads: Any, tile: Tile, scores: Array) -> Any:
        weights = jnp.exp(scores - offsets[:, None]) * cotangent[:, None]
        query_grad = contract_arrays("bv,vd->bd", weights.astype(rows.dtype), tile.get_rows(rows))
        row_grad = contract_arrays("bv,bd->vd", weights.astype(queries.dtype), queries)
        row_grad = tile.set_rows(grads[1], divide_by_temperature(row_grad, temperature))
        return grads[0] + query_grad, row_grad, tile.set_rows(grads[2], weights.sum(axis=0))

    zeros = jnp.zeros(queries.shape, bias.dtype), jnp.zeros_like(rows), jnp.zeros_like(bias)
    return finish_cotangents(operands, *_fold_scores(add_tile, zeros, *inputs))


def _get_labels(*operands: Any) -> Labels:
    labels = ["B", "B", *label_replicated(operands[2:6]), *["B"] * len(operands[6:])]
    return labels, ["B", "", "", *label_replicated(operands[5])] if operands[6:] else ["B"]


@negatives_logsumexp_vjp.def_sharding(_get_labels)
def _compute_vjp_on_shard(shard: Shard, *operands: Array) -> Any:
    query_grad, *replicated = negatives_logsumexp_vjp(*operands)
    return query_grad, *shard.batch.sum(replicated)


negatives_logsumexp.def_sharding(_get_labels)(lambda _, *x: negatives_logsumexp(*x))
negatives_logsumexp.def_vjp(negatives_logsumexp_vjp, operand_count=6)
# Version 1 has no temperature.
negatives_logsumexp.migrations[1] = lambda *x: negatives_logsumexp(*x, None)
negatives_logsumexp_vjp.migrations[1] = lambda *x: negatives_logsumexp_vjp(*x[:5], None, *x[5:])
