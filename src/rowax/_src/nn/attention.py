"""Multi-head attention over packed sequences, for NNX."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from rowax._src.containers import Ragged
from rowax._src.nn.embed import default_kernel_init
from rowax._src.ops.attention import sequence_attention
from rowax._src.ops.sequence.arguments import require_ragged


class SequenceAttention(nnx.Module):
    """`rowax.sequence_attention` between the projections of `nnx.MultiHeadAttention`.

    The parameters have that layer's names and shapes, so its weights load here.

    Args:
        num_heads: H.
        in_features: the width of the input's rows.
        qkv_features: H times the width of a head. The default is `in_features`.
        out_features: the width of the result's rows. The default is `in_features`.
        in_kv_features: the width of the context's rows. The default is `in_features`.
        num_kv_heads: the number of key and value heads. The default is H.
        causal: whether a row attends only to itself and earlier rows.
        dtype: the type of the computation. By default inputs and parameters are promoted.

    Example:
        >>> from flax import nnx
        >>> attention = rx.nn.SequenceAttention(2, 8, causal=True, rngs=nnx.Rngs(0))
        >>> attention(rx.Ragged(jnp.ones((5, 8)), [0, 2, 5])).values.shape
        (5, 8)
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        qkv_features: int | None = None,
        out_features: int | None = None,
        in_kv_features: int | None = None,
        *,
        num_kv_heads: int | None = None,
        causal: bool = False,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: jax.nn.initializers.Initializer = default_kernel_init,
        rngs: nnx.Rngs,
    ) -> None:
        features, groups = qkv_features or in_features, num_kv_heads or num_heads
        if num_heads < 1 or features % num_heads or num_heads % groups:
            raise ValueError(
                f"num_heads ({num_heads}) must divide qkv_features ({features}), and be a multiple "
                f"of num_kv_heads ({groups})."
            )
        linear = functools.partial(
            nnx.LinearGeneral,
            use_bias=use_bias,
            dtype=dtype,
            param_dtype=param_dtype,
            kernel_init=kernel_init,
            rngs=rngs,
        )
        width, self.causal = features // num_heads, causal
        self.query = linear(in_features, (num_heads, width))
        self.key = linear(in_kv_features or in_features, (groups, width))
        self.value = linear(in_kv_features or in_features, (groups, width))
        self.out = linear((num_heads, width), out_features or in_features, axis=(-2, -1))

    def __call__(self, x: Ragged, context: Ragged | None = None) -> Ragged:
        """Attend from each sequence of `x` to itself, or to the same sequence of `context`."""
        context = x if context is None else context
        for sequences in (x, context):
            require_ragged(sequences, "SequenceAttention")
        q, k, v = x.map(self.query), context.map(self.key), context.map(self.value)
        return sequence_attention(q, k, v, causal=self.causal).map(self.out)
