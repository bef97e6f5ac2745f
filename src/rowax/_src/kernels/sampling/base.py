"""`threefry`, `softplus` and the window kernels, with their XLA references and rules."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct
from jax.extend.random import threefry_2x32
from jaxtyping import Array, Float, UInt32

from rowax._src.kernels.kernel import define_kernel, is_linear
from rowax._src.kernels.tiling import Schedule

Queries = Float[Array, "N D"]
Context = Float[Array, "M D"]
Products = Float[Array, " N*(span+shared)"]


@define_kernel(lambda key, pairs: ShapeDtypeStruct((2 * pairs,), jnp.uint32), version=1)
def threefry(_: Schedule, key: UInt32[Array, " 2"], *, pairs: int) -> UInt32[Array, " 2*pairs"]:
    """Compute Threefry-2x32 of the counters `(i, pairs + i)`.

    On the CPU, JAX lowers its own generator to a loop that costs more than the lookups.
    """
    return threefry_2x32((key[0], key[1]), jnp.arange(2 * pairs, dtype=jnp.uint32))


@threefry.def_vmap
def _threefry_vmap(_: int, __: tuple[bool], keys: Array, *, pairs: int) -> Array:
    return jax.vmap(lambda key: threefry.reference(Schedule.ONE_PASS, key, pairs=pairs))(keys)


@define_kernel(lambda logits: (ShapeDtypeStruct(logits.shape, logits.dtype),) * 2, version=1)
def softplus(_: Schedule, logits: Float[Array, "*N"]) -> tuple[Array, Array]:
    """Return `log(1 + exp(logits))` and its derivative, from one `exp` that cannot overflow."""
    positive = logits > 0
    decay = jnp.exp(-jnp.abs(logits))
    value = jnp.where(positive, logits, 0) + jnp.log1p(decay)
    return value, jnp.where(positive, 1, decay) / (1 + decay)


softplus.def_vmap(lambda _, __, logits: softplus(logits))


def _get_dots_type(
    queries: Queries, _: Context, span: int, shared: int, **__: int
) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((queries.shape[0] * (span + shared),), queries.dtype)


def _get_queries_type(
    weights: Products, x: Context, span: int, block: int, shared: int
) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((weights.shape[0] // (span + shared), x.shape[1]), x.dtype)


def _get_context_type(
    _: Products, queries: Queries, span: int, block: int, shared: int
) -> ShapeDtypeStruct:
    count, width = queries.shape
    return ShapeDtypeStruct((count + span - 1 + count // block * shared, width), queries.dtype)


@define_kernel(_get_dots_type, version=1)
def window_dots(
    _: Schedule, queries: Queries, rows: Context, *, span: int, block: int, shared: int
) -> Products:
    """Multiply each query by each of its rows, as one small matrix product per block."""
    count, width = queries.shape
    blocks, extent = count // block, block + span - 1
    indices = jnp.arange(blocks)[:, None]
    window_ids = block * indices + np.arange(extent)
    shared_ids = shared * indices + np.arange(shared)
    context = rows[jnp.hstack([window_ids, count + span - 1 + shared_ids])]
    products = jnp.einsum("gid,gjd->gij", queries.reshape(blocks, block, width), context)
    # Reading the rows with a stride that is one longer lines up each query's window.
    flat = products[..., :extent].reshape(blocks, block * extent)
    band = jnp.pad(flat, ((0, 0), (0, block))).reshape(blocks, block, extent + 1)[..., :span]
    return jnp.concatenate([band, products[..., extent:]], axis=2).ravel()


window_dots.def_linear_in(0, 1)


@window_dots.def_transpose
def _dots_transpose(cotangent: Products, queries: Queries, rows: Context, **layout: int) -> Array:
    if is_linear(queries):
        return window_pool(cotangent, rows, **layout)
    return window_scatter(cotangent, queries, **layout)


@define_kernel(_get_queries_type, version=1)
def window_pool(schedule: Schedule, weights: Products, rows: Context, **layout: int) -> Queries:
    """Return each query's weighted sum of rows: the transpose of `window_dots` in its queries."""
    dots = functools.partial(window_dots.reference, schedule, rows=rows, **layout)
    return jax.linear_transpose(dots, _get_queries_type(weights, rows, **layout))(weights)[0]


@define_kernel(_get_context_type, version=1)
def window_scatter(schedule: Schedule, weights: Products, queries: Queries, **layout: int) -> Array:
    """Return each row's weighted sum of queries: the transpose of `window_dots` in its rows."""
    dots = functools.partial(window_dots.reference, schedule, queries, **layout)
    return jax.linear_transpose(dots, _get_context_type(weights, queries, **layout))(weights)[0]
