"""The bag-of-words sentiment net of Paddle's IMDB demo."""

import functools

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from rowax._src.containers import Ragged
from rowax._src.nn.embed import EmbedBag


class BowNet(nnx.Module):
    """The sum of a text's word vectors, then two hidden layers, all through tanh.

    Args:
        vocab_size: V, the rows of the table, including the row for unknown words.
        num_classes: C.
        features: the width of a word vector.
        hidden: the widths of the two hidden layers.

    Example:
        >>> from flax import nnx
        >>> net = rx.models.BowNet(100, features=8, rngs=nnx.Rngs(0))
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
    ) -> None:
        glorot = nnx.initializers.glorot_uniform()
        linear = functools.partial(nnx.Linear, kernel_init=glorot, rngs=rngs)
        self.embed = EmbedBag(vocab_size, features, embedding_init=glorot, rngs=rngs)
        self.fc0 = linear(features, hidden[0])
        self.fc1 = linear(hidden[0], hidden[1])
        self.fc2 = linear(hidden[1], num_classes)

    def __call__(self, ids: Ragged) -> Float[Array, "B C"]:
        """Return the logits of B sequences of word ids."""
        x = jnp.tanh(self.embed(ids))
        x = jnp.tanh(self.fc0(x))
        x = jnp.tanh(self.fc1(x))
        return self.fc2(x)
