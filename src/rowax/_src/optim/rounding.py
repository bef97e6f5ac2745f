"""Stochastic rounding of bfloat16 and float16 weights, so that small updates count on average.

A sparse update stays exact and carries a key, with which `table + update` rounds. A dense update
has no such attribute, so it is replaced by the difference between the rounded and the old weights.
"""

import itertools
import operator
import weakref
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, Float32, Int32, UInt32

from rowax._src import kernels
from rowax._src.containers import Form, SparseRows, is_sparse, sparse_rounding
from rowax._src.containers.selection import get_leaf_paths, get_leaves_by_path
from rowax._src.containers.sparse_rounding import KEY_BIT, RoundingKey, hash_counter, is_narrow
from rowax._src.kernels import SKIP, Entries, as_matrix, is_in_range

# The number of weights that are hashed into the key of a sparse update.
_SAMPLE_SIZE = 4096
# By the `id` of a live dense update that an optimizer rounded, the exact update. With it,
# `stochastic_round` later in the same chain replaces that rounding.
_exact_updates: dict[int, Array] = {}


class StochasticRoundState(NamedTuple):
    """The number of steps so far. With the seed, it fixes the random choices."""

    count: Int32[Array, ""]  # type: ignore[assignment]


def stochastic_round(seed: int = 0) -> optax.GradientTransformation:
    """Round each new bfloat16 or float16 weight up or down at random. Put it last in a chain.

    Rounding to the nearest value loses any update below half the spacing of the weights, which is
    0.004 for a bfloat16 near 1. This selects either neighbour, the nearer one more often, so that
    the expected weight is exact. Wider weights are not affected. Sparse and dense updates get the
    same choices, and so does a resumed run.

    rowax's optimizers round stochastically without it. Chain it after a stock optimizer, or to
    select the choices by `seed`. Each weight is still rounded once.

    Example:
        >>> tx = optax.chain(optax.sgd(0.001), rx.optim.stochastic_round())
        >>> weights = jnp.ones(10_000, jnp.bfloat16)
        >>> updates, _ = tx.update(jnp.ones(10_000), tx.init(weights), weights)
        >>> round(float(optax.apply_updates(weights, updates).mean(dtype="float32")), 3)
        0.999
    """
    key = np.uint32(operator.index(seed) % 2**32)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, StochasticRoundState]:
        if params is None:
            raise ValueError("stochastic_round needs the weights: tx.update(grads, state, params).")
        step_key, leaf_indices = hash_counter(jnp.asarray(key), state.count), itertools.count()

        def round_leaf(update: Array | SparseRows, weights: Array) -> Array | SparseRows:
            leaf_index = next(leaf_indices)
            if not is_narrow(jnp.result_type(weights)):
                return update
            leaf_key = hash_counter(step_key, jnp.int32(leaf_index))
            if is_sparse(update):
                return _round_rows(update, weights, leaf_key)
            bits = hash_counter(leaf_key, _make_indices(weights))
            return _round_update(_exact_updates.get(id(update), update), weights, bits)

        updates = jax.tree.map(round_leaf, updates, params, is_leaf=is_sparse)
        return updates, StochasticRoundState(optax.safe_increment(state.count))

    return optax.GradientTransformation(lambda _: StochasticRoundState(jnp.int32(0)), update)


def _make_indices(weights: Array) -> UInt32[Array, "..."]:
    return jnp.arange(jnp.size(weights), dtype=jnp.uint32).reshape(jnp.shape(weights))


def _round_rows(update: SparseRows, weights: Array, key: RoundingKey) -> SparseRows:
    rows = update if update.form is Form.DISTINCT else update.coalesce()
    entries = rows.entries
    ids, width = entries.ids, entries.block.shape[1]
    bits = hash_counter(key, ids[:, None] * width + jnp.arange(width, dtype=jnp.int32))
    block = _round_update(entries.values(), _take_rows(weights, ids, rows.num_rows), bits)
    return rows.with_entries(Entries(ids, None, None, block)).with_rounding_key(None)


def _take_rows(weights: Array, ids: Int32[Array, " N"], num_rows: int) -> Float[Array, "N D"]:
    matrix = as_matrix(weights) if len(weights) == num_rows else weights.reshape(num_rows, -1)
    return kernels.take(matrix, jnp.where(is_in_range(ids, num_rows), ids, SKIP))


@jax.jit
def _round_update(
    update: Float[Array, "..."], weights: Float[Array, "..."], bits: UInt32[Array, "..."]
) -> Float32[Array, "..."]:
    """Return the update that takes each weight to a neighbour of `weights + update`."""
    update = update.astype(jnp.float32)
    total = sparse_rounding.round_sum(weights, update, bits, weights.dtype)
    rounded = total - weights.astype(jnp.float32)
    rounded = lax.stop_gradient(rounded) + (update - lax.stop_gradient(update))
    return jnp.where(jnp.isfinite(rounded), rounded, update)


def _make_rounding_key(
    leaf_index: int, state: Any, gradient: Array | SparseRows, weights: Array | None
) -> RoundingKey:
    """Return a key that changes at each step, without additional state.

    It is a hash of the step counts in `state`, or if there is none, of a sample of `weights`.
    The bits of each update are mixed in later, which suffices for Adagrad.
    """
    key = hash_counter(jnp.uint32(0), jnp.int32(leaf_index))
    scalars = [x for x in jax.tree.leaves(state) if not jnp.ndim(x)]
    counts = [x for x in scalars if jnp.issubdtype(jnp.result_type(x), jnp.integer)]
    for count in counts:
        key = hash_counter(key, jnp.asarray(count))
    if counts or weights is None:
        return key | KEY_BIT
    rows = (gradient.entries.ids, gradient.num_rows) if is_sparse(gradient) else (None, 0)
    return (key + hash_weights(weights, *rows)) | KEY_BIT


@jax.jit(static_argnums=2)
def hash_weights(weights: Array, ids: Int32[Array, " N"] | None, num_rows: int) -> RoundingKey:
    """Return a checksum of the rows of `weights` at the first `ids`, or of all rows for None."""
    sample = lax.stop_gradient(weights)
    if ids is not None:
        row_count = max(_SAMPLE_SIZE * num_rows // max(sample.size, 1), 1)
        ids = lax.slice_in_dim(ids, 0, jax.core.min_dim(ids.shape[0], row_count))
        sample = _take_rows(sample, ids, num_rows)
    hashes = hash_counter(sparse_rounding.get_bits(sample), _make_indices(sample))
    return hashes.sum(dtype=jnp.uint32)


def add_rounding_keys(gradients: Any, state: Any, params: Any, hashes_weights: bool = True) -> Any:
    """Return `gradients` with a rounding key on each `SparseRows` whose table may be narrow."""
    leaves, structure = jax.tree.flatten(gradients, is_sparse)
    tables = get_leaves_by_path(params)
    for index, (path, leaf) in enumerate(zip(get_leaf_paths(gradients), leaves, strict=True)):
        if is_sparse(leaf) and is_narrow(tables.get(path, leaf).dtype):
            weights = tables.get(path) if hashes_weights else None
            leaves[index] = leaf.with_rounding_key(_make_rounding_key(index, state, leaf, weights))
    return jax.tree.unflatten(structure, leaves)


def round_dense_leaves(updates: Any, state: Any, params: Any, hashes_weights: bool = True) -> Any:
    """Return `updates` with each array that updates narrow weights rounded stochastically."""
    if not any(is_narrow(jnp.result_type(x)) for x in jax.tree.leaves(params)):
        return updates
    leaves, structure = jax.tree.flatten(updates, is_sparse)
    for index, (update, weights) in enumerate(zip(leaves, jax.tree.leaves(params), strict=True)):
        if not is_sparse(update) and is_narrow(jnp.result_type(weights)):
            key = _make_rounding_key(index, state, update, weights if hashes_weights else None)
            bits = sparse_rounding.hash_update(key, update, _make_indices(weights))
            leaves[index] = rounded = _round_update(update, weights, bits)
            _exact_updates[id(rounded)] = update
            weakref.finalize(rounded, _exact_updates.pop, id(rounded), None)
    return jax.tree.unflatten(structure, leaves)
