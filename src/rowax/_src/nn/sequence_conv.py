"""A convolution layer over packed sequences, for NNX."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from rowax._src.containers import Ragged
from rowax._src.nn.embed import cast_rows, default_kernel_init
from rowax._src.ops.sequence.arguments import require_ragged
from rowax._src.ops.sequence.conv import check_window, sequence_conv


class SequenceConv(nnx.Module):
    """`rowax.sequence_conv` as a layer, with `kernel[window * D, M]` and `bias[M]`.

    Args:
        in_features: D.
        out_features: M.
        window: the number of input rows per output.
        start: where the window of a row begins, relative to it. The default centres it.
        dtype: the type of the computation. By default inputs and parameters are promoted.
        param_dtype: the parameters' type.

    Example:
        >>> from flax import nnx
        >>> conv = rx.nn.SequenceConv(4, 8, window=3, rngs=nnx.Rngs(0))
        >>> conv(rx.Ragged(jnp.ones((5, 4)), [0, 2, 5])).values.shape
        (5, 8)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        window: int = 3,
        *,
        start: int | None = None,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: jax.nn.initializers.Initializer = default_kernel_init,
        bias_init: jax.nn.initializers.Initializer = jax.nn.initializers.zeros,
        rngs: nnx.Rngs,
    ) -> None:
        self.window, self.start = check_window(window, start)
        self.in_features, self.out_features, self.dtype = in_features, out_features, dtype
        shape = (window * in_features, out_features)
        self.kernel = nnx.Param(kernel_init(rngs.params(), shape, param_dtype))
        bias = nnx.Param(bias_init(rngs.params(), shape[1:], param_dtype)) if use_bias else None
        self.bias = nnx.data(bias)

    def __call__(self, x: Ragged) -> Ragged:
        require_ragged(x, "SequenceConv")
        x, kernel = (cast_rows(array, self.dtype) for array in (x, self.kernel.get_value()))
        bias = None if self.bias is None else self.bias.get_value()
        return sequence_conv(x, kernel, window=self.window, start=self.start, bias=bias)
