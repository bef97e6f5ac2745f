"""Attention within packed sequences."""

import functools
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from rowax._src.containers import Ragged
from rowax._src.containers.host import get_concrete
from rowax._src.kernels import get_sum_dtype, mask_rows, replicate_tree, shard_like
from rowax._src.kernels.attention.base import attend
from rowax._src.ops.sequence.arguments import get_float_dtype, require_ragged


def sequence_attention(
    q: Ragged, k: Ragged, v: Ragged, *, causal: bool = False, scale: ArrayLike | None = None
) -> Ragged:
    """Apply `jax.nn.dot_product_attention` within each sequence.

    It costs the sum over sequences of queries times keys, and its memory is linear in the rows.

    Args:
        q: B sequences of queries, with rows `[H, D]`. If it is nested, its innermost level.
        k: B sequences of keys, of any lengths, with rows `[G, D]`. G divides H, and each key head
            serves `H / G` consecutive query heads.
        v: the values, with the lengths and the shape of `k`.
        causal: whether query `i` of a sequence attends only to its keys 0 to `i`.
        scale: multiplies the scores. The default is `1 / sqrt(D)`.

    Returns:
        The sequences of `q`, with rows `[H, D]`. A query whose sequence has no key gives zeros.

    Example:
        >>> v = rx.Ragged.from_lists([[1.0, 3.0], [8.0]]).map(lambda rows: rows[:, None, None])
        >>> rx.sequence_attention(0 * v, 0 * v, v, causal=True).map(jnp.ravel).to_lists()
        [[1.0, 2.0], [8.0]]
    """
    for x in (q, k, v):
        require_ragged(x, "sequence_attention")
    _check_shapes(q.innermost, k.innermost, v.innermost)
    if scale is None:
        scale = max(q.innermost.values.shape[2], 1) ** -0.5
    if isinstance(scale, numbers.Real):
        return _sequence_attention(q, k, v, None, bool(causal), float(scale))
    if jnp.ndim(scale) != 0:
        raise ValueError(f"scale must be a scalar, but has shape {jnp.shape(scale)}.")
    return _sequence_attention(q, k, v, scale, bool(causal), 1.0)


def _check_shapes(q: Ragged, k: Ragged, v: Ragged) -> None:
    shapes = [x.values.shape for x in (q, k, v)]
    if any(len(shape) != 3 for shape in shapes):
        raise ValueError(
            f"q, k and v must have rows [heads, D], but their values have shapes {shapes}. "
            "For one head, add an axis: x.map(lambda rows: rows[:, None])."
        )
    (_, heads, width), (_, groups, key_width) = shapes[:2]
    if shapes[1] != shapes[2] or width != key_width or not groups or heads % groups:
        raise ValueError(
            f"q must be [N, H, D], and k and v [M, G, D], where G divides H, but they are {shapes}."
        )
    counts = [x.num_sequences for x in (q, k, v)]
    if any(count != counts[0] for count in counts):
        raise ValueError(f"q, k and v must have equally many sequences, but have {counts}.")
    if k.offsets is not v.offsets:
        expected, actual = get_concrete(k.offsets), get_concrete(v.offsets)
        if expected is not None and actual is not None and np.any(expected != actual):
            raise ValueError("k and v must have the same lengths. Use k.with_values(values) as v.")


@functools.partial(jax.jit, static_argnums=(4, 5))
def _sequence_attention(
    q: Ragged, k: Ragged, v: Ragged, learned_scale: Array | None, causal: bool, scale: float
) -> Ragged:
    inner = [x.innermost for x in (q, k, v)]
    dtype = get_float_dtype(*(x.values for x in inner))
    queries, keys, values = (x.values.astype(dtype) for x in inner)
    if learned_scale is not None:
        queries = mask_rows(inner[0].mask, queries).astype(get_sum_dtype(dtype))
        queries *= learned_scale.astype(queries.dtype)
    offsets = (replicate_tree(x.offsets).astype(jnp.int32) for x in inner)
    query_offsets, key_offsets, value_offsets = offsets
    key_offsets = jnp.where(key_offsets == value_offsets, key_offsets, -1)  # -1 gives NaN.
    operands = queries, keys, values, query_offsets, key_offsets, None
    outputs = attend(*operands, causal=causal, scale=scale)[0].astype(dtype)
    return q.with_values(shard_like(outputs, queries, axes=2))
