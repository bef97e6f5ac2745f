"""A mixture of experts as a layer."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import ArrayLike, Float

from rowax._src.containers.host import as_array
from rowax._src.nn.switch import PerRowModule
from rowax._src.routing import experts
from rowax._src.routing.groups import GroupIndex


class Experts(nnx.Module):
    """`rowax.experts` as a layer, over modules that differ only in their weights.

    An expert is called with one row. Random layers and other state behave as in `Switch`.

    Args:
        make: builds one expert from an `nnx.Rngs`. Each expert gets separate random streams.
        num_experts: E.
        rngs: the source of those streams.

    Attributes:
        experts: one module, whose variables have a first axis of length E.

    Example:
        >>> from flax import nnx
        >>> layer = rx.nn.Experts(lambda rngs: nnx.Linear(4, 2, rngs=rngs), 8, rngs=nnx.Rngs(0))
        >>> gates, index = jax.lax.top_k(jax.nn.softmax(jnp.eye(5, 8)), 2)
        >>> layer(index, jnp.ones((5, 4)), gates).shape, layer.experts.kernel.shape
        ((5, 2), (8, 4, 2))
    """

    def __init__(
        self, make: Callable[[nnx.Rngs], nnx.Module], num_experts: int, *, rngs: nnx.Rngs
    ) -> None:
        if num_experts < 1:
            raise ValueError(f"num_experts must be at least 1, but is {num_experts}.")
        keys = {name: jax.random.split(stream(), num_experts) for name, stream in rngs.items()}
        self.num_experts = num_experts
        self.experts = nnx.vmap(
            lambda keys: make(nnx.Rngs(**keys)),
            axis_size=num_experts,
            transform_metadata={nnx.PARTITION_NAME: None},
        )(keys)

    def __call__(
        self,
        index: GroupIndex,
        x: Any,
        gates: Float[ArrayLike, "B K"] | None = None,
        **options: Any,
    ) -> Any:
        """Map `index[B]` or `[B, K]` and `x[B, ...]` to `[B, ...]`. Experts get the `options`."""
        module, indices = PerRowModule(self.experts, "experts"), as_array(index)
        rows = jnp.arange(indices.shape[0] if indices.ndim else 0), x
        run_expert = lambda state, row: module(state, *row, **options)  # noqa: E731
        results = experts(run_expert, module.state, indices, rows, gates=gates)
        module.advance_streams()
        return results
