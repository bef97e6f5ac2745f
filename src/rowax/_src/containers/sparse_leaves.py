"""The pytree leaves of a `SparseRows`, which are all that `jit` and `jax.tree.map` see of it.

Code that is unaware of rowax maps over gradients, so the leaves make it correct or raise:

- `values[U + 1, ...]` stores each listed row once, with its entries summed, and then zeros. So an
  elementwise map or a norm of it equals that of the dense array. Its last row is always zero, and
  shows afterwards whether a map would have changed the rows that are not listed.
- `guard` stores no data. It is a NumPy array whose methods raise with `HINT`.
- `ids[U + 1, 1, ...]` has the dtype of a PRNG key, the only one that a library can define and that
  rejects arithmetic. JAX prints the key's tag in its errors, so the tag contains `HINT` too. Its
  last entry lists no row, and stores the key for stochastic rounding.

All three have the table's rank, so that Optax labels made from ranks agree.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl
from jaxtyping import Array, Bool, Float, Int32, Key

from rowax._src import kernels
from rowax._src.containers.host import get_concrete
from rowax._src.containers.sparse_rounding import RoundingKey
from rowax._src.kernels import Entries, as_matrix, get_sum_dtype, replicate_tree

HINT = (
    "use rowax.optim.global_norm, clip_by_global_norm, apply_if_finite or accumulate; move stock "
    "Optax transformations inside rowax.optim.lazy(optax.chain(...), tables=...); map with the "
    "parameters first, as in jax.tree.map(lambda p, g: g / 2, params, grads); or call .to_dense()"
)


def _raise_leaf_error(*_: object, **__: object) -> NoReturn:
    raise TypeError(f"The leaves of a rowax.SparseRows are not its dense array: {HINT}.")


_IDS_KEY = define_prng_impl(
    key_shape=(1,),
    seed=_raise_leaf_error,
    split=_raise_leaf_error,
    random_bits=_raise_leaf_error,
    fold_in=_raise_leaf_error,
    name="rowax_ids",
    tag=f"the ids of a rowax.SparseRows, which take no arithmetic: {HINT}",
)


class Guard(np.ndarray):
    """Raises with `HINT` where a key array would succeed (indexing) or raise without it.

    It also lets `SparseRows` recognise its leaves when a map returns them unchanged.
    """

    _references: tuple[Callable[[], Any], ...] = ()

    @classmethod
    def from_rank(cls, ndim: int, *referents: object) -> "Guard":
        guard = np.zeros((1,) * ndim, np.int32).view(cls)
        # Weak, because JAX may keep the guard as a constant after the trace has ended.
        guard._references = tuple(map(weakref.ref, referents))
        return guard

    def get_referents(self) -> list[Any]:
        return [reference() for reference in self._references]

    def __getitem__(self, index: Any) -> Any:
        if index is not None and index != (None, ...):  # A new leading axis makes a stack of one.
            _raise_leaf_error()
        return np.asarray(self)[index]

    def astype(self, dtype: Any, *_: Any, **__: Any) -> Any:
        if dtype != self.dtype:  # JAX's own conversions cast an array to the dtype that it has.
            _raise_leaf_error()
        return np.asarray(self)

    def block_until_ready(self) -> "Guard":
        return self

    def __repr__(self) -> str:
        return "Guard()"

    __str__ = __repr__
    __array_ufunc__ = clip = conj = round = _raise_leaf_error
    at = real = imag = property(_raise_leaf_error)


class Leaves(NamedTuple):
    """The three leaves of the module docstring. A map may replace them with any values."""

    values: Float[Array, "U+1 ..."]  # First, since Optax takes a tree's dtype from its first leaf.
    guard: Any
    ids: Key[Array, "U+1 ..."]


def sum_repeats(entries: Entries, num_rows: int, extra: int = 0) -> Entries:
    """Coalesce `entries`: ascending distinct ids, then zero padding, `min(N, V) + extra` in all."""
    sums, ids = kernels.coalesce(entries, num_rows=num_rows, extra=extra)
    return Entries(ids, None, None, sums)


def get_rounding_key(source: RoundingKey | Key[Array, "U+1 ..."]) -> RoundingKey:
    """Return `source` if it is a rounding key, or the one that it stores if it is an `ids` leaf."""
    return jax.random.key_data(replicate_tree(source)).ravel()[-1] if source.ndim else source


@functools.partial(jax.jit, static_argnums=1)
def encode_leaves(
    entries: Entries, shape: tuple[int, ...], key_source: Array | None
) -> tuple[Float[Array, "U+1 ..."], Key[Array, "U+1 ..."]]:
    """Return the `values` and `ids` leaves. Under `jit`, they are eliminated if unused."""
    ids, _, _, sums = sum_repeats(entries, shape[0], extra=1)
    # Zero encodes a padding entry, so that `zeros_like` of the leaves lists no row.
    bits = jnp.where(ids < shape[0], ids + 1, 0).astype(jnp.uint32)
    if key_source is not None:  # As an int32 the key is not positive, so its entry stays padding.
        bits = jnp.append(bits[:-1], get_rounding_key(key_source))
    keys = jax.random.wrap_key_data(bits.reshape(-1, *[1] * len(shape)), impl=_IDS_KEY)
    return sums.reshape(ids.shape[0], *shape[1:]), keys


def decode_leaves(leaves: Leaves, shape: tuple[int, ...]) -> Entries:
    """Return the distinct entries that `leaves` encode.

    Leaves that a map has made invalid raise, or give NaN if only traced values reveal it.
    """
    values, guard, ids = leaves
    ones = (1,) * len(shape)
    if not (
        all(isinstance(leaf, jax.Array | np.ndarray) for leaf in leaves)
        and jnp.issubdtype(values.dtype, jnp.floating)
        and jnp.issubdtype(ids.dtype, jax.dtypes.prng_key)
        and (guard.shape, ids.shape[1:]) == (ones, ones[1:])
        and values.shape == (*ids.shape[:1], *shape[1:])
    ):
        raise ValueError(
            "A map over the leaves of this rowax.SparseRows dropped one, or changed its shape or "
            f"type. After equinox.partition, call equinox.combine. Otherwise {HINT}."
        )
    entries, valid = _decode_entries(values, ids, shape[0])
    concrete = get_concrete(valid)
    if concrete is not None and not concrete:
        raise ValueError(
            "A map over the leaves of this rowax.SparseRows moved rows, or turned zeros into "
            f"other values, so its result is not sparse: {HINT}."
        )
    return entries


@functools.partial(jax.jit, static_argnums=2)
def _decode_entries(
    values: Float[Array, "U+1 ..."], keys: Key[Array, "U+1 ..."], num_rows: int
) -> tuple[Entries, Bool[Array, ""]]:
    values, keys = replicate_tree((values, keys))
    bits = jax.random.key_data(keys).ravel().astype(jnp.int32)
    ids: Int32[Array, " U+1"] = jnp.where(bits > 0, bits - 1, num_rows)
    ascending = ((ids[:-1] < ids[1:]) | (ids[1:] == num_rows)).all()
    valid = ascending & (ids[-1] == num_rows) & (values[-1] == 0).all()
    ids = jnp.where(valid | (ids < num_rows), ids, 0)[:-1]  # So that the NaN reaches some row.
    block = as_matrix(values).astype(get_sum_dtype(values.dtype))
    scale = jnp.broadcast_to(jnp.where(valid, 1, jnp.nan).astype(block.dtype), ids.shape)
    # Explicit source indices exclude the last row without a copy of the others.
    return Entries(ids, jnp.arange(ids.shape[0], dtype=jnp.int32), scale, block), valid
