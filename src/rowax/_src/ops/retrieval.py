"""Retrieval by inner product: the in-batch training loss and the top-k search."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, Int32

from rowax._src import kernels
from rowax._src.containers import Ragged
from rowax._src.containers.host import as_array, as_comparable_ids
from rowax._src.containers.ids import as_ids, as_kernel_ids
from rowax._src.containers.ragged import count_rows
from rowax._src.kernels import SKIP, get_sum_dtype, replicate_tree, shard_like, sum_sequences
from rowax._src.kernels.logsumexp.base import divide_by_temperature
from rowax._src.ops.sampled.objectives import softplus
from rowax._src.ops.scoring import check_factors, check_layer, check_temperature, clip_log_probs
from rowax._src.ops.sequence.arguments import get_float_dtype, get_static_size
from rowax._src.tables import TableLike, get_stored_rows


def top_k(
    queries: Float[ArrayLike, "B D"],
    table: TableLike,
    k: int,
    *,
    bias: TableLike | None = None,
    exclude: Ragged | Int[ArrayLike, "B L"] | None = None,
) -> tuple[Float[Array, "B k"], Int32[Array, "B k"]]:
    """Find, for each query, the exact `k` rows with the largest `query . table[v] + bias[v]`.

    No `[B, V]` array is materialized, and the rows of a sharded table stay on their devices. Of
    equal scores the lowest id comes first. NaN comes before every number, so that a corrupt row or
    query is visible. A row that scores `-inf` is omitted, like an excluded row. If fewer than `k`
    remain, the last positions contain the score `-inf` and the id -1.

    Args:
        queries: `[B, D]`.
        table: `[V, D]`.
        k: from 0 to V.
        bias: `[V]` or `[V, 1]`.
        exclude: the ids to exclude for each query, in any order: a `Ragged` of B sequences, or
            `[B, L]`. -1 is ignored, so an earlier result can be passed. Any other id outside
            `[0, V)` raises if it is on the host, and otherwise gives its query NaN and -1.

    Returns:
        `(scores[B, k], ids[B, k])`, in descending order of score. The scores are at least float32,
        and have gradients: under `rowax.grad` the table's is `SparseRows`.

    Example:
        >>> table, seen = jnp.array([[1.0], [4.0], [2.0], [3.0]]), rx.Ragged.from_lists([[1], []])
        >>> scores, ids = rx.top_k(jnp.array([[1.0], [-1.0]]), table, 2, exclude=seen)
        >>> scores.tolist(), ids.tolist()
        ([[3.0, 2.0], [-1.0, -2.0]], [[3, 2], [0, 2]])
    """
    inputs, table, bias = check_layer(queries, table, bias, ("queries", "table"))
    if (k := get_static_size(k, "k")) > table.shape[0]:
        raise ValueError(f"k must lie in [0, {table.shape[0]}], the table's rows, but is {k}.")
    if exclude is not None:
        exclude = _validate_exclusions(exclude, inputs.shape[0], table.shape[0])
    return _top_k(inputs, table, bias, exclude, k)


def _validate_exclusions(exclude: Any, batch: int, num_rows: int) -> Ragged | Int[Array, "B L"]:
    if isinstance(exclude, list | tuple):
        exclude = Ragged.from_lists(exclude)
    ids = as_ids(exclude, num_rows, SKIP, name="exclude")
    if isinstance(ids, Ragged):
        is_valid = not isinstance(ids.values, Ragged) and ids.values.shape[1:] in ((), (1,))
    else:
        is_valid = ids.ndim == 2
    if not is_valid:
        raise ValueError("exclude must be a Ragged with one level of ids, or an array [B, L].")
    if (count := count_rows(ids)) != batch:
        raise ValueError(f"There are {batch} queries, but exclude has ids for {count}.")
    return ids


@functools.partial(jax.jit, static_argnums=4)
def _top_k(
    queries: Array, table: TableLike, bias: TableLike | None, exclude: Ragged | Array | None, k: int
) -> tuple[Array, Array]:
    rows, num_rows = get_stored_rows(table), table.shape[0]
    rows = rows.astype(get_float_dtype(rows))
    dtype, biases, excluded = get_sum_dtype(rows.dtype), None, None
    if bias is not None:
        biases = get_stored_rows(bias).ravel().astype(dtype)
        if biases.shape[0] != rows.shape[0]:
            biases = jnp.pad(replicate_tree(biases)[:num_rows], (0, rows.shape[0] - num_rows))
    if isinstance(exclude := replicate_tree(exclude), Ragged):
        offsets = exclude.offsets.astype(jnp.int32)
        excluded = as_kernel_ids(exclude.values.ravel(), num_rows, SKIP), offsets
    elif exclude is not None:
        offsets = jnp.arange(exclude.shape[0] + 1, dtype=jnp.int32) * exclude.shape[1]
        excluded = as_kernel_ids(exclude.ravel(), num_rows, SKIP), offsets
    inputs = queries if queries.dtype == rows.dtype else queries.astype(dtype)
    scores, ids = kernels.select_top_k(rows, biases, inputs, jnp.int32(num_rows), excluded, k=k)
    if excluded is not None:
        # The count is NaN where the offsets are invalid.
        is_invalid = (excluded[0] == num_rows)[:, None].astype(dtype)
        has_invalid = sum_sequences(is_invalid, excluded[1], None) != 0
        scores, ids = jnp.where(has_invalid, jnp.nan, scores), jnp.where(has_invalid, SKIP, ids)
    return shard_like((scores, ids), queries)


def in_batch_softmax(
    queries: Float[ArrayLike, "B D"],
    candidates: Float[ArrayLike, "C D"],
    ids: Int[ArrayLike, " C"] | None = None,
    *,
    log_q: Float[ArrayLike, " C"] | None = None,
    temperature: ArrayLike = 1,
) -> Float[Array, " B"]:
    """Compute softmax cross-entropy with candidate `b` as query `b`'s label, the rest negatives.

    The logit of candidate `c` is `query . candidates[c] / temperature - log_q[c]`. It has reverse
    derivatives, for everything but `ids`.

    Args:
        queries: `[B, D]`.
        candidates: `[C, D]`, with `C >= B`. Those after the first B are negatives only.
        ids: `[C]` integers of any value that identify the candidates. Another candidate with the id
            of a query's label is excluded from that query's softmax.
        log_q: `[C]`, the logarithm of each candidate's probability of being in the batch, up to a
            constant. Without it, popular items are scored too low.
        temperature: a positive scalar.

    Returns:
        `loss[B]`, in at least float32.

    Example:
        >>> vectors = jnp.zeros((3, 8))
        >>> print(np.exp(rx.in_batch_softmax(vectors, vectors, ids=[7, 7, 4])).round(3))
        [2. 2. 3.]
    """
    inputs, rows = as_array(queries), as_array(candidates)
    check_factors(inputs, rows, ("queries", "candidates"))
    if jax.core.max_dim(inputs.shape[0], rows.shape[0]) != rows.shape[0]:
        raise ValueError(
            f"There are {inputs.shape[0]} queries, but only {rows.shape[0]} candidates. Candidate "
            "b must be the label of query b."
        )
    candidate_ids = None if ids is None else as_comparable_ids(ids, "ids")
    log_probs = None if log_q is None else as_array(log_q)
    for name, array in (("ids", candidate_ids), ("log_q", log_probs)):
        if array is not None and array.shape != rows.shape[:1]:
            raise ValueError(
                f"{name} must be [{rows.shape[0]}], like candidates, not {array.shape}."
            )
    return _in_batch_softmax(inputs, rows, candidate_ids, log_probs, check_temperature(temperature))


@jax.jit
def _in_batch_softmax(
    inputs: Array, rows: Array, ids: Array | None, log_q: Array | None, temperature: Array | None
) -> Array:
    queries, rows, ids, log_q = replicate_tree((inputs, rows, ids, log_q))
    batch, count, operand_dtype = queries.shape[0], rows.shape[0], get_float_dtype(queries, rows)
    dtype = get_sum_dtype(operand_dtype)
    queries, rows = queries.astype(operand_dtype), rows.astype(operand_dtype)
    temperature = None if temperature is None else temperature.astype(dtype)
    bias = jnp.zeros(count, dtype) if log_q is None else -clip_log_probs(log_q, dtype)
    if ids is None:
        ids = jnp.arange(count, dtype=jnp.int32)
    elif ids.dtype.itemsize == 8:  # Ranks preserve equality, and need only 32 bits.
        ids = jnp.searchsorted(jnp.sort(ids), ids)
    ids = ids.astype(jnp.int32)
    products = (queries.astype(dtype) * rows[:batch].astype(dtype)).sum(axis=1)
    label = divide_by_temperature(products, temperature) + bias[:batch]
    operands = shard_like(queries, inputs), ids[:batch], rows, bias, ids, temperature
    # Unlike logsumexp(all) - label, this stays accurate as the loss approaches 0.
    return shard_like(softplus(kernels.negatives_logsumexp(*operands) - label), inputs)
