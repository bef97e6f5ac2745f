"""A layer that routes each row to one of several modules, and the per-row module call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from rowax._src.containers.host import as_array
from rowax._src.routing import switch
from rowax._src.routing.groups import GroupIndex


class Switch(nnx.Module):
    """`rowax.switch` as a layer: row `b` runs `branches[index[b]]`, and no other.

    Each branch is a module or a function that is called with one row of each operand, and with
    the call's keywords unchanged. Random layers such as dropout use a new key for each row. A
    module that changes any other state, as `BatchNorm` does in training, raises.

    Example:
        >>> from flax import nnx
        >>> rngs = nnx.Rngs(0)
        >>> experts = rx.nn.Switch([nnx.Linear(4, 2, rngs=rngs) for _ in range(3)])
        >>> experts(jnp.array([2, 0, 2, 1, 0]), jnp.ones((5, 4))).shape
        (5, 2)
    """

    def __init__(self, branches: Sequence[Callable[..., Any]]) -> None:
        self.branches = nnx.List(branches)

    def __call__(self, index: GroupIndex, *operands: Any, **options: Any) -> Any:
        """Map `index[B]` and operands `[B, ...]` to results `[B, ...]`."""
        modules = [PerRowModule(x, f"branches/{n}") for n, x in enumerate(self.branches)]
        branches = [functools.partial(module, module.state, **options) for module in modules]
        indices = as_array(index)
        row_indices = jnp.arange(indices.shape[0]) if indices.ndim else 0
        results = switch(indices, branches, row_indices, *operands)
        for module in modules:
            module.advance_streams()
        return results


class PerRowModule:
    """Calls copies of a module on single rows, each with separate random keys."""

    def __init__(self, module: Callable[..., Any], name: str) -> None:
        wrapper = nnx.List([module])  # `nnx.split` does not accept a bare function.
        self._graph, self.state = nnx.split(wrapper)
        self._name, self._streams = name, _find_streams(wrapper)
        self._used_streams: set[int] = set()

    def __call__(self, state: Any, row_index: Int[Array, ""], /, *row: Any, **options: Any) -> Any:
        copy = nnx.merge(self._graph, state, copy=True)
        streams = _find_streams(copy)
        for stream in streams:
            key = jax.random.fold_in(stream.key[...], stream.count[...])
            stream.key.set_value(jax.random.fold_in(key, row_index))
        counts = [stream.count.get_value() for stream in streams]
        before = _get_variable_leaves(copy)
        result = copy[0](*row, **options)
        for path, values in _get_variable_leaves(copy).items():
            if list(map(id, values)) != list(map(id, before.get(path, ()))):
                raise ValueError(
                    f"The call changes {'/'.join(map(str, (self._name, *path[1:])))}, but each row "
                    "runs separately, so no state is shared. Use LayerNorm in place of BatchNorm, "
                    "call .eval(), or route the batch with rowax.split and rowax.merge."
                )
        new_counts = (stream.count.get_value() for stream in streams)
        self._used_streams.update(n for n, count in enumerate(new_counts) if count is not counts[n])
        return result

    def advance_streams(self) -> None:
        """Advance the streams from which row keys were derived, so that no key is reused."""
        for position in self._used_streams:
            self._streams[position].count[...] += 1


def _find_streams(node: nnx.Module) -> list[nnx.RngStream]:
    return [child for _, child in nnx.iter_graph(node) if isinstance(child, nnx.RngStream)]


def _get_variable_leaves(node: nnx.Module) -> dict[tuple[Any, ...], list[Array]]:
    state = nnx.to_flat_state(nnx.state(node, nnx.Not(nnx.RngState)))
    return {path: jax.tree.leaves(variable) for path, variable in state}
