"""Shards tables and batches over a mesh, and averages sparse gradients over it."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from rowax._src.containers import Ragged, round_up_capacity
from rowax._src.containers.ragged import is_ragged
from rowax._src.containers.sparse_rows import Form, is_sparse
from rowax._src.kernels import gather_entries, get_varying_axes
from rowax._src.tables import PaddedTable


def _count_row_shards(sharding: NamedSharding) -> int:
    axes = jax.tree.leaves(tuple(sharding.spec[:1]))
    return math.prod(sharding.mesh.shape[axis] for axis in axes)


def _round_up(num_rows: int, multiple: int) -> int:
    return -(-num_rows // multiple) * multiple


def _wrap_table(array: Array, num_rows: int) -> Array | PaddedTable:
    return array if len(array) == num_rows else PaddedTable(array, num_rows)


def create_table(
    init: Callable[..., Float[Array, "V ..."]],
    key: PRNGKeyArray,
    shape: tuple[int, ...],
    sharding: NamedSharding,
    dtype: DTypeLike = jnp.float32,
    *,
    row_multiple: int = 1,
) -> Float[Array, "V ..."] | PaddedTable:
    """Return `init(key, shape, dtype)`, with each device computing only its local shard.

    Args:
        init: an initializer, as from `jax.nn.initializers`. The values do not depend on the mesh.
        key: its random key.
        shape: `[V, ...]`.
        sharding: by rows, by columns or both.
        dtype: the table's type.
        row_multiple: also pad the rows to a multiple of this. A checkpoint then restores onto any
            number of devices that divides it.

    Returns:
        An array, or a `PaddedTable` where the rows do not divide evenly.
    """
    padding = _round_up(shape[0], math.lcm(row_multiple, _count_row_shards(sharding))) - shape[0]

    def create_padded(key: PRNGKeyArray) -> Array:
        return jnp.pad(init(key, shape, dtype), [(0, padding)] + [(0, 0)] * (len(shape) - 1))

    return _wrap_table(jax.jit(create_padded, out_shardings=sharding)(key), shape[0])


def shard_table(
    table: Float[ArrayLike, "V ..."], sharding: NamedSharding, *, row_multiple: int = 1
) -> Float[Array, "V ..."] | PaddedTable:
    """Shard `table` as `create_table` would. Of a memory map, a process reads only its shards.

    Example:
        >>> by_rows = jax.NamedSharding(jax.make_mesh((1,), ("rows",)), jax.P("rows"))
        >>> table = rx.sharding.shard_table(np.ones((5, 4)), by_rows, row_multiple=8)
        >>> table.shape, table.array.shape
        ((5, 4), (8, 4))
    """
    rows = np.asarray(table)
    stored = _round_up(len(rows), math.lcm(row_multiple, _count_row_shards(sharding)))
    return _wrap_table(_shard_padded(rows, stored, sharding), len(rows))


def _shard_padded(rows: np.ndarray, stored: int, sharding: NamedSharding) -> Array:
    """Shard `rows`, padded with zeros to `stored` rows."""

    def read_shard(index: Any) -> np.ndarray:
        shard = rows[index]
        missing = len(range(stored)[index[0]]) - len(shard)
        return np.pad(shard, [(0, missing)] + [(0, 0)] * (rows.ndim - 1))

    return jax.make_array_from_callback((stored, *rows.shape[1:]), sharding, read_shard)


def shard_batch(batch: Any, sharding: NamedSharding) -> Any:
    """Shard a pytree of arrays and `Ragged`s for a step under `jit`. Each process passes all data.

    Arrays are split along the batch, or replicated if that is uneven, as a last batch may be. A
    `Ragged` has its values split, with padding rows added as needed, and its offsets replicated.
    """
    parts, replicated = _count_row_shards(sharding), NamedSharding(sharding.mesh, PartitionSpec())

    def replicate_array(x: ArrayLike) -> Array:
        return jax.make_array_from_callback(np.shape(x), replicated, lambda _: np.asarray(x))

    def shard_leaf(leaf: Any, pads: bool = False) -> Any:
        if isinstance(leaf, Ragged):
            return Ragged.unchecked(shard_leaf(leaf.values, True), replicate_array(leaf.offsets))
        array = np.asarray(leaf)
        if array.ndim == 0 or (len(array) % parts and not pads):
            return replicate_array(array)
        return _shard_padded(array, _round_up(len(array), parts), sharding)

    return jax.tree.map(shard_leaf, batch, is_leaf=is_ragged)


def stack_batch(batch: Ragged, parts: int) -> Ragged:
    """Split `batch` into `parts` complete `Ragged`s, concatenated for `shard_map` to distribute.

    With `in_specs=P(axis)` each device gets a partition of the sequences, with offsets from 0.
    The result is invalid outside `shard_map`.

    Example:
        >>> rx.sharding.stack_batch(rx.Ragged.from_lists([[1, 2], [3]]), 2).offsets
        array([0, 2, 0, 1], dtype=int32)
    """
    if len(batch) % parts:
        raise ValueError(
            f"{len(batch)} sequences do not divide over {parts} devices. Add empty sequences."
        )
    if isinstance(batch.values, Ragged):
        raise TypeError("stack_batch takes one level of sequences. Use shard_batch under jit.")
    values, lengths = np.asarray(batch.values), np.asarray(batch.lengths).reshape(parts, -1)
    totals = lengths.sum(axis=1)
    capacity = round_up_capacity(totals.max())
    chunks = zip(np.split(values, np.cumsum(totals)), lengths, strict=False)
    shards = [Ragged.from_lengths(*chunk, capacity) for chunk in chunks]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *shards)


def pmean(tree: Any, axis_name: Hashable) -> Any:
    """As `jax.lax.pmean`, for a tree that may contain `SparseRows`. Those send only their rows.

    Example:
        >>> rows = jax.vmap(lambda id_: rx.SparseRows(id_[None], jnp.ones(1), 3))(jnp.array([0, 2]))
        >>> mean = jax.vmap(lambda x: rx.sharding.pmean(x, "data").to_dense(), axis_name="data")
        >>> mean(rows)[0].tolist()
        [0.5, 0.0, 0.5]
    """
    axes = axis_name if isinstance(axis_name, tuple) else (axis_name,)

    def average_leaf(leaf: Any) -> Any:
        if not is_sparse(leaf):
            return lax.pmean(leaf, axis_name)
        entries = leaf.entries
        # If shard_map tracks varying axes, replicated rows need no communication.
        varying = frozenset().union(*map(get_varying_axes, jax.tree.leaves(entries)))
        names = tuple(x for x in axes if x in varying or not get_varying_axes(lax.axis_index(x)))
        if not names:
            return leaf
        return leaf.with_entries(gather_entries(entries, names), Form.UNCOALESCED) / lax.axis_size(
            names
        )

    return jax.tree.map(average_leaf, tree, is_leaf=is_sparse)
