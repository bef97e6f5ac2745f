"""Layers for Flax Linen."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jax.typing import DTypeLike

from rowax._src.nn.embed import cast_rows, default_embedding_init
from rowax._src.ops.lookup import lookup_pool
from rowax._src.ops.pooling import Mode


class EmbedBag(linen.Module):
    """`rowax.lookup_pool` as a Linen layer, with the fields of `rowax.nn.EmbedBag`.

    Example:
        >>> bag, ids = rx.nn.linen.EmbedBag(10, 4), rx.Ragged.from_lists([[1, 2, 3], [4]])
        >>> bag.apply(bag.init(jax.random.key(0), ids), ids).shape
        (2, 4)
    """

    num_embeddings: int
    features: int
    mode: Mode = "sum"
    padding_idx: int | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    embedding_init: jax.nn.initializers.Initializer = default_embedding_init

    @linen.compact
    def __call__(self, ids: Any, weights: Any = None) -> Any:
        shape = (self.num_embeddings, self.features)
        table = self.param("embedding", self.embedding_init, shape, self.param_dtype)
        pooled = lookup_pool(table, ids, self.mode, weights=weights, padding_idx=self.padding_idx)
        return cast_rows(pooled, self.dtype)
