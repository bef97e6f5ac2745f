"""Embedding layers for NNX."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float

from rowax._src.containers import Ragged
from rowax._src.ops.lookup import lookup, lookup_pool
from rowax._src.ops.pooling import Mode
from rowax._src.tables import as_table, compute_all_products

# Flax's default initializers.
default_kernel_init = jax.nn.initializers.lecun_normal()
default_embedding_init = jax.nn.initializers.variance_scaling(1.0, "fan_in", "normal", out_axis=0)


def cast_rows(rows: Any, dtype: DTypeLike | None) -> Any:
    """Cast looked-up `rows` to `dtype`, which costs less than casting the table."""
    if dtype is None:
        return rows
    if isinstance(rows, Ragged):
        return rows.with_values(rows.innermost.values.astype(dtype))
    return rows.astype(dtype)


class _Table(nnx.Module):
    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        padding_idx: int | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        embedding_init: jax.nn.initializers.Initializer = default_embedding_init,
        rngs: nnx.Rngs,
    ) -> None:
        shape = (num_embeddings, features)
        self.embedding = nnx.Param(embedding_init(rngs.params(), shape, param_dtype))
        self.num_embeddings, self.features = shape
        self.padding_idx, self.dtype = padding_idx, dtype


class Embed(_Table):
    """`rowax.lookup` as a layer, with the parameter `embedding[num_embeddings, features]`.

    Unlike `nnx.Embed`, it takes `Ragged` ids and a `padding_idx`, and never wraps an invalid id.
    `dtype` is the result's type, and `param_dtype` the table's.

    Example:
        >>> from flax import nnx
        >>> rx.nn.Embed(10, 4, rngs=nnx.Rngs(0))([[1, 2, 3]]).shape
        (1, 3, 4)
    """

    def __call__(self, ids: Any) -> Any:
        rows = lookup(self.embedding.get_value(), ids, padding_idx=self.padding_idx)
        return cast_rows(rows, self.dtype)

    def attend(self, query: Float[ArrayLike, "... D"]) -> Float[Array, "... V"]:
        """Return the inner product of `query` with every row, as `nnx.Embed.attend` does.

        The `padding_idx` row counts as zeros, as it does in a lookup. The table's gradient is
        dense, so train tied weights with `rowax.sampled_softmax`, and serve them with
        `rowax.top_k`.
        """
        table, query = as_table(self.embedding.get_value()), jnp.asarray(query)
        products = compute_all_products(query, table)
        if self.padding_idx is not None and 0 <= self.padding_idx < self.num_embeddings:
            columns = jax.lax.broadcasted_iota(jnp.int32, products.shape, products.ndim - 1)
            products = jnp.where(columns == self.padding_idx, 0, products)
        return products.astype(self.dtype or jnp.promote_types(query.dtype, table.dtype))


class EmbedBag(_Table):
    """`rowax.lookup_pool` as a layer. Its keywords are those of `Embed`.

    Example:
        >>> from flax import nnx
        >>> bag = rx.nn.EmbedBag(10, 4, "mean", rngs=nnx.Rngs(0))
        >>> bag(rx.Ragged.from_lists([[1, 2, 3], [4]])).shape
        (2, 4)
    """

    def __init__(
        self, num_embeddings: int, features: int, mode: Mode = "sum", **options: Any
    ) -> None:
        super().__init__(num_embeddings, features, **options)
        self.mode = mode

    def __call__(self, ids: Any, weights: Any = None) -> Any:
        table = self.embedding.get_value()
        pooled = lookup_pool(table, ids, self.mode, weights=weights, padding_idx=self.padding_idx)
        return cast_rows(pooled, self.dtype)
