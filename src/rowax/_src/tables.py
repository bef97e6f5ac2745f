"""The table types that operators accept, and all dispatch on them.

A `TableLike` has `.ndim`, `.dtype` and `.shape`, which starts with the unpadded row count. An
operator converts its argument with `as_table`, and reads it by id with `take_rows` or
`get_kernel_operands`, or in full with `get_stored_rows` or `compute_all_products`.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from rowax._src import kernels
from rowax._src.containers import SparseRows
from rowax._src.containers.host import INT32_MAX, as_array
from rowax._src.kernels import SKIP, as_matrix, get_sum_dtype, replicate_tree, shard_like


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PaddedTable:
    """A `[V, ...]` table stored with trailing rows of zeros, as `rowax.sharding` creates it.

    rowax's operators take it as they take an array, and ids from V on stay out of range. It is a
    pytree with one leaf, so gradients and optimizer states are `PaddedTable`s too.

    Attributes:
        array: the stored rows; in a sparse gradient, `SparseRows`.
        num_rows: V.

    Example:
        >>> table = rx.sharding.PaddedTable(jnp.array([1.0, 2.0, 4.0, 0.0]), 3)
        >>> rx.lookup(table, jnp.array([2, 3])).tolist()
        [4.0, nan]
    """

    array: Float[Array, "stored ..."] | SparseRows
    num_rows: int = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.num_rows, *self.array.shape[1:])

    @property
    def ndim(self) -> int:
        return self.array.ndim

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def to_dense(self) -> Float[Array, "V ..."]:
        """Return the V unpadded rows as one array, gathered from all devices."""
        return replicate_tree(get_stored_rows(self))[: self.num_rows]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.array, dtype)[: self.num_rows]


TableLike = Float[Array, "V ..."] | SparseRows | PaddedTable


def as_table(table: Any) -> TableLike:
    """Convert an operator's argument, which may be a list or an NNX variable, to a `TableLike`."""
    if not isinstance(table, jax.Array | SparseRows | PaddedTable):
        table = table.__jax_array__() if hasattr(table, "__jax_array__") else as_array(table)
    if not table.shape or (isinstance(table.shape[0], int) and table.shape[0] > INT32_MAX):
        raise ValueError(f"table must be [V, ...] with V below 2**31, but is {table.shape}.")
    return table


def get_stored_rows(table: TableLike) -> Float[Array, "stored ..."]:
    """Return an array whose first V rows are the table's. The caller must ignore further rows.

    Slicing those off here would copy the table, and gather it if it is sharded.
    """
    if isinstance(table, PaddedTable):
        return get_stored_rows(table.array)
    return table.to_dense() if isinstance(table, SparseRows) else table


def get_kernel_operands(
    table: TableLike, ids: Int32[Array, " N"]
) -> tuple[Float[Array, "stored D"], Int32[Array, " N"]]:
    """Return a matrix for the kernels, and ids into it. `SKIP` and invalid ids are preserved."""
    if not jnp.issubdtype(table.dtype, jnp.floating):
        raise TypeError(
            f"table must have a float dtype, but has {table.dtype}. Cast it, or use table[ids]."
        )
    if isinstance(table, PaddedTable):
        past_end = table.array.shape[0]
        return get_kernel_operands(table.array, jnp.where(ids < table.num_rows, ids, past_end))
    if not isinstance(table, SparseRows):
        return as_matrix(table), ids
    stored = table.coalesce()
    # An extra row of zeros represents every row that is not stored.
    rows = jnp.pad(as_matrix(stored.values), ((0, 1), (0, 0)))
    keys = jnp.append(stored.ids, table.num_rows)
    slots = jnp.searchsorted(keys, ids).astype(jnp.int32)
    slots = jnp.where(keys[slots] == ids, slots, len(rows) - 1)
    slots = jnp.where(kernels.is_in_range(ids, table.num_rows), slots, len(rows))
    return rows, jnp.where(ids == SKIP, SKIP, slots)


def take_rows(table: TableLike, ids: Int32[Array, "..."]) -> Float[Array, "..."]:
    """Return the rows at `ids`: zeros for `SKIP`, and NaN for any other id outside the table."""
    rows = kernels.take(*get_kernel_operands(table, ids.ravel()))
    return rows.reshape(*ids.shape, *table.shape[1:])


@jax.jit
def compute_all_products(queries: Float[Array, "... D"], table: TableLike) -> Float[Array, "... V"]:
    """Return each query's inner product with every row, in at least float32."""
    if table.ndim != 2 or queries.shape[-1:] != table.shape[1:]:
        raise ValueError(f"The table is {table.shape}, so queries cannot be {queries.shape}.")
    rows, dtype = get_stored_rows(table), get_sum_dtype(queries.dtype, table.dtype)
    products = jnp.inner(queries, rows, preferred_element_type=dtype)
    if rows.shape[0] == table.shape[0]:
        return products
    return shard_like(replicate_tree(products)[..., : table.shape[0]], queries, queries.ndim - 1)
