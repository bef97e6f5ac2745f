"""`rowax.grad` over NNX modules."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import nnx

from rowax._src import autodiff
from rowax._src.autodiff.gradients import check_value_and_aux
from rowax._src.containers.selection import Selector

Argnums = int | nnx.DiffState | Sequence[int | nnx.DiffState]


def value_and_grad(
    fun: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False, *, sparse: Selector = None
) -> Callable[..., Any]:
    """Differentiate like `nnx.value_and_grad`, with `SparseRows` for tables used only in lookups.

    State that `fun` changes, such as BatchNorm's and dropout's, is written back to the modules.
    A module's gradient is an `nnx.State` of its `nnx.Param`s, or of what an `nnx.DiffState` in
    `argnums` selects. `sparse` is as in `rowax.grad`.

    Example:
        >>> from flax import nnx
        >>> layer = nnx.Embed(1000, 4, rngs=nnx.Rngs(0))
        >>> loss, grads = rx.nn.value_and_grad(lambda m: m(jnp.array([7])).sum())(layer)
        >>> grads["embedding"].get_value().ids
        Array([7], dtype=int32)
    """
    return _transform_with_state(autodiff.value_and_grad, fun, argnums, has_aux, sparse)


def grad(
    fun: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False, *, sparse: Selector = None
) -> Callable[..., Any]:
    """Differentiate like `rowax.nn.value_and_grad`, returning the gradient or `(gradient, aux)`.

    Example:
        >>> from flax import nnx
        >>> layer = nnx.Embed(1000, 4, rngs=nnx.Rngs(0))
        >>> rx.nn.grad(lambda m: m(jnp.array([7])).sum())(layer)["embedding"].get_value().shape
        (1000, 4)
    """
    return _transform_with_state(autodiff.grad, fun, argnums, has_aux, sparse)


def _is_node(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)


def _get_state(argument: Any, state_filter: Any) -> Any:
    def get_leaf_state(leaf: Any) -> Any:
        return nnx.state(leaf, state_filter) if isinstance(leaf, nnx.Pytree) else leaf

    return jax.tree.map(get_leaf_state, argument, is_leaf=_is_node)


def _set_values(node: Any, state: Any) -> Any:
    if not _is_node(node):
        return state
    nnx.update(node, state)
    return node


def _transform_with_state(
    transform: Callable[..., Any],
    fun: Callable[..., Any],
    argnums: Argnums,
    has_aux: bool,
    sparse: Selector,
) -> Callable[..., Any]:
    diff_states = [
        x if isinstance(x, nnx.DiffState) else nnx.DiffState(x, nnx.Param)
        for x in (argnums if isinstance(argnums, Sequence) else [argnums])
    ]
    positions = tuple(range(len(diff_states))) if isinstance(argnums, Sequence) else 0

    @functools.wraps(fun)
    def compute_gradients(*args: Any, **kwargs: Any) -> Any:
        nodes = list(filter(_is_node, jax.tree.leaves((args, kwargs), _is_node)))
        graph, state = nnx.split(nodes)

        def call_pure(*variables: Any) -> Any:
            # The copies belong to this trace, and share what the originals share.
            copies = nnx.merge(graph, state, copy=True)
            unused = iter(copies)
            new_args, new_kwargs = jax.tree.map(
                lambda x: next(unused) if _is_node(x) else x, (list(args), kwargs), is_leaf=_is_node
            )
            # Backwards, so that a shared parameter's gradient goes to the first argument with it.
            for diff_state, values in reversed(list(zip(diff_states, variables, strict=True))):
                n = diff_state.argnum
                new_args[n] = jax.tree.map(_set_values, new_args[n], values, is_leaf=_is_node)
            before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(nnx.state(copies))}
            value, aux = check_value_and_aux(fun(*new_args, **new_kwargs), has_aux)
            changed = [
                (path, variable)
                for path, variable in nnx.to_flat_state(nnx.state(copies))
                if list(map(id, jax.tree.leaves(variable))) != list(map(id, before.get(path, ())))
            ]
            return value, (aux, nnx.from_flat_state(changed))

        variables = [_get_state(args[x.argnum], x.filter) for x in diff_states]
        first, second = transform(call_pure, positions, True, sparse=sparse)(*variables)
        if transform is autodiff.grad:
            aux, changed = second
            result = (first, aux) if has_aux else first
        else:
            value, (aux, changed) = first
            result = ((value, aux) if has_aux else value), second
        for index, updates in changed.items():
            nnx.update(nodes[index], updates)
        return result

    return compute_gradients
