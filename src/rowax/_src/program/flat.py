"""Wrappers of a user's functions over `{name: array}`, the form that is saved and checkpointed."""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from rowax._src.containers import Ragged

State = dict[str, jax.Array]
Batch = Mapping[str, Any]
Init = Callable[[jax.Array], Any]
Step = Callable[[Any, Batch], tuple[Any, Any]]
Predict = Callable[[Any, Batch], Any]

SEED = jax.ShapeDtypeStruct((), np.uint32)


class FlatFunctions:
    """`init`, `step` and `predict` with `{name: array}` for the state and for the fetches."""

    def __init__(self, init: Init, step: Step | None, predict: Predict | None = None) -> None:
        self._init, self._step, self._predict = init, step, predict
        self._template = jax.eval_shape(lambda seed: init(jax.random.key(seed)), SEED)
        self.state_shapes = {
            name: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
            for name, leaf in jax.eval_shape(flatten_state, self._template).items()
        }

    def init(self, seed: jax.Array) -> State:
        return flatten_state(self._init(jax.random.key(seed)))

    def step(self, state: State, batch: Batch) -> tuple[State, dict[str, Any]]:
        assert self._step is not None
        result = self._step(self._unflatten(state), batch)
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError("step must return the pair (state, fetches), as (state, {'loss': x}).")
        new_state = flatten_state(result[0])
        check_state(new_state, self.state_shapes, "the state that step returns", "init")
        return new_state, _flatten_fetches(result[1])

    def predict(self, state: State, batch: Batch) -> dict[str, Any]:
        assert self._predict is not None
        return _flatten_fetches(self._predict(self._unflatten(state), batch))

    def _unflatten(self, state: State) -> Any:
        leaves = [
            jax.random.wrap_key_data(state[name], dtype=template.dtype)
            if _is_key(template)
            else state[name]
            for name, template in get_named_leaves(self._template, "state").items()
        ]
        return jax.tree.unflatten(jax.tree.structure(self._template), leaves)


def get_named_leaves(
    tree: Any, root_name: str, is_leaf: Callable[[Any], bool] | None = None
) -> dict[str, Any]:
    """Return the leaves of `tree` by path. If `tree` is itself a leaf, its key is `root_name`."""
    pairs = [
        (jax.tree_util.keystr(path, simple=True, separator="/") or root_name, leaf)
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_leaf)
    ]
    for name, count in collections.Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{count} leaves have the path {name!r}. Rename one of them.")
    return dict(pairs)


def check_state(
    state: Mapping[str, Any], expected: Mapping[str, Any], subject: str, source: str
) -> None:
    """Raise unless `state` has the names, shapes and dtypes of `expected`."""
    for name in sorted(state.keys() | expected.keys()):
        actual, required = _format_type(state.get(name)), _format_type(expected.get(name))
        if actual != required:
            raise ValueError(f"{name!r} is {actual} in {subject}, but {required} in {source}.")


def _format_type(leaf: Any) -> str:
    return "missing" if leaf is None else f"{np.dtype(leaf.dtype).name}{list(leaf.shape)}"


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def flatten_state(state: Any) -> State:
    """Return the arrays of `state` by path, with each PRNG key as its raw data."""
    leaves = get_named_leaves(jax.tree.map(jax.numpy.asarray, state), "state")
    # A weak type would make the second step compile again.
    return {
        name: jax.random.key_data(leaf) if _is_key(leaf) else leaf.astype(leaf.dtype)
        for name, leaf in leaves.items()
    }


def _flatten_fetches(fetches: Any) -> dict[str, Any]:
    return get_named_leaves(fetches, "output", is_leaf=lambda node: isinstance(node, Ragged))
