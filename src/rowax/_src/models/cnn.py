"""The convolutional sentiment net of Paddle's IMDB demo."""

import functools

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from rowax._src.containers import Ragged
from rowax._src.nn.embed import Embed
from rowax._src.nn.sequence_conv import SequenceConv
from rowax._src.ops.sequence import lookup_conv_max


class CnnNet(nnx.Module):
    """Word vectors, a convolution through tanh, the maximum over the text, and two linear layers.

    Args:
        vocab_size: V, the rows of the table, including the row for unknown words.
        num_classes: C.
        features: the width of a word vector.
        hidden: the number of filters, and the width of the hidden layer.
        window: the filter length in words.

    Example:
        >>> from flax import nnx
        >>> net = rx.models.CnnNet(100, features=8, rngs=nnx.Rngs(0))
        >>> net(rx.Ragged.from_lists([[4, 8, 15], [16]])).shape
        (2, 2)
    """

    def __init__(
        self,
        vocab_size: int,
        *,
        rngs: nnx.Rngs,
        num_classes: int = 2,
        features: int = 128,
        hidden: tuple[int, int] = (128, 96),
        window: int = 3,
    ) -> None:
        glorot = nnx.initializers.glorot_uniform()
        linear = functools.partial(nnx.Linear, kernel_init=glorot, rngs=rngs)
        self.embed = Embed(vocab_size, features, embedding_init=glorot, rngs=rngs)
        self.conv = SequenceConv(features, hidden[0], window, kernel_init=glorot, rngs=rngs)
        self.fc0 = linear(hidden[0], hidden[1])
        self.fc1 = linear(hidden[1], num_classes)

    def __call__(self, ids: Ragged) -> Float[Array, "B C"]:
        """Return the logits of B sequences of word ids."""
        embed, conv = self.embed, self.conv
        table, kernel = embed.embedding.get_value(), conv.kernel.get_value()
        x = lookup_conv_max(
            table, ids, kernel, window=conv.window, start=conv.start, padding_idx=embed.padding_idx
        )
        # The bias and tanh are monotonic, so they can be applied after the maximum.
        x = jnp.tanh(x if conv.bias is None else x + conv.bias.get_value()[None])
        x = jnp.where(ids.lengths[:, None] == 0, 0, x)
        return self.fc1(self.fc0(x))
