"""Sorting the rows of a batch by an index: `split`, `merge`, and the checks of such an index."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import KeyPath, keystr
from jaxtyping import Array, ArrayLike, Int32, Shaped

from rowax._src import kernels
from rowax._src.containers import Ragged, is_ragged
from rowax._src.containers.host import as_array, as_integers, get_concrete
from rowax._src.containers.ids import as_kernel_ids
from rowax._src.kernels import SKIP, gather_rows, is_in_range, mask_rows, replicate_tree
from rowax._src.kernels.entries import write_distinct

GroupIndex = ArrayLike | Sequence[Any]
"""One value for each row, as `[B]` or `[B, 1]`, on the host or on a device."""

_INVALID_ID = SKIP - 1


def split(index: GroupIndex, x: Any, *, num_groups: int) -> Any:
    """Sort the rows of `x` into groups, keeping their order within each. `merge` is its gradient.

    Args:
        index: `[B]` or `[B, 1]` integers in `[0, num_groups)`, or booleans, where False is 0. One
            outside that range raises if it is on the host. On a device nothing is written for its
            row, and `merge` gives NaN for it.
        x: `[B, ...]`, a `Ragged` of B sequences, or a pytree of those.
        num_groups: G.

    Returns:
        For each leaf, a `Ragged` of capacity B whose sequence `g` contains the rows with
        `index == g`. A `Ragged` leaf gives a nested one.

    Example:
        >>> rx.split([1, 0, 1], jnp.array([1.0, 2.0, 3.0]), num_groups=2).to_lists()
        [[2.0], [1.0, 3.0]]
    """
    num_groups = operator.index(num_groups)
    if num_groups < 1:
        raise ValueError(f"num_groups must be at least 1, but is {num_groups}.")
    index = check_index(as_vector(index, "index"), num_groups, "groups")
    for path, leaf in jax.tree.leaves_with_path(x, is_ragged):
        shape = (leaf.num_sequences,) if is_ragged(leaf) else as_array(leaf).shape
        check_rows("index", index.shape[0], "x", path, shape)
    return _split_tree(index, x, num_groups)


def merge(index: GroupIndex, groups: Any) -> Any:
    """Restore the rows of `groups` to batch order: the inverse of `split`.

    Args:
        index: as passed to `split`. On a device, one outside `[0, G)` gives NaN.
        groups: a `Ragged` of G sequences, or a pytree of them. Sequence `g` must have as many rows
            as there are with `index == g`. If not, a host index raises, and a device index gives
            NaN for that group.

    Returns:
        `[B, ...]` for each `Ragged`, or a `Ragged` of B sequences for a nested one.

    Example:
        >>> rx.merge([1, 0, 1], rx.Ragged.from_lists([[2.0], [1.0, 3.0]])).tolist()
        [1.0, 2.0, 3.0]
    """
    for path, leaf in jax.tree.leaves_with_path(groups, is_ragged):
        label = f"groups{keystr(path)}"
        if not is_ragged(leaf):
            raise TypeError(
                f"{label} must be a Ragged with one sequence for each group, as split returns, "
                f"but is a {type(leaf).__name__}. Ragged.from_lists packs a list of arrays."
            )
        index = check_index(as_vector(index, "index"), leaf.num_sequences, "groups")
        if isinstance(index, np.ndarray) and (offsets := get_concrete(leaf.offsets)) is not None:
            counts, lengths = np.bincount(index, minlength=len(leaf)), np.diff(offsets)
            if (mismatched := counts != lengths).any():
                group = mismatched.argmax()
                raise ValueError(
                    f"index names group {group} {counts[group]} times, but that group of {label} "
                    f"has {lengths[group]} rows. Pass the index that was passed to split."
                )
    return _merge_tree(index, groups)


def as_vector(index: GroupIndex, name: str) -> Array | np.ndarray:
    """Reshape `[B]` or `[B, 1]` to `[B]`. A host array stays on the host."""
    array = as_array(index)
    if array.ndim == 0 or array.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"{name} must have shape [B] or [B, 1], one value for each row, but has {array.shape}."
        )
    return array if array.ndim == 1 else array.reshape(array.shape[0])


def check_index(index: Array | np.ndarray, count: int, choices: str) -> Array | np.ndarray:
    """Return `index` as integers or booleans. A host index must be in `[0, count)`."""
    if index.dtype != bool:
        index = as_integers(index, "index")
    if isinstance(index, np.ndarray) and (invalid := (index < 0) | (index >= count)).any():
        position = tuple(np.argwhere(invalid)[0])
        raise ValueError(
            f"index {index[position]} at position {', '.join(map(str, position))} is outside "
            f"[0, {count}), the range of the {count} {choices}. To clamp as lax.switch does, clip "
            "it first."
        )
    return index


def as_kernel_index(index: Array | np.ndarray, count: int) -> Int32[Array, "..."]:
    """Return `index` as replicated int32. No value wraps into `[0, count)`."""
    index = replicate_tree(index)
    return as_kernel_ids(index, count) if index.dtype.itemsize > 4 else index.astype(np.int32)


def check_rows(
    name: str, batch_size: int, label: str, path: KeyPath, shape: tuple[int, ...]
) -> None:
    """Raise unless the leaf at `path` of the argument `label` has a row for each index."""
    if shape[:1] != (batch_size,):
        actual = f"has {shape[0]} rows (shape {shape})" if shape else "is a scalar"
        raise ValueError(
            f"{name} has length {batch_size}, but {label}{keystr(path)} {actual}. "
            "Pass only arrays with one row for each example, not ones that all examples share."
        )


def sort_rows(
    index: Int32[Array, " B"], num_groups: int
) -> tuple[Int32[Array, " B"], Int32[Array, " G+1"]]:
    """Sort by `index`: group g is `order[offsets[g]:offsets[g + 1]]`, and the rest is `SKIP`."""
    ids, starts, order = kernels.group(index, num_rows=num_groups)
    ends = write_distinct(jnp.zeros(num_groups + 1, jnp.int32), ids + 1, starts[1:])
    offsets = lax.cummax(ends)
    return jnp.where(jnp.arange(order.shape[0]) < offsets[-1], order, SKIP), offsets


def invert_ids(ids: Int32[Array, " N"], size: int) -> Int32[Array, " size"]:
    """Return the position of each of `size` rows in the distinct `ids`, or `SKIP` if absent."""
    positions = jnp.arange(ids.shape[0], dtype=jnp.int32)
    return write_distinct(jnp.full(size, SKIP, jnp.int32), ids, positions)


@functools.partial(jax.jit, static_argnums=2)
def _split_tree(index: Array, x: Any, num_groups: int) -> Any:
    order, offsets = sort_rows(as_kernel_index(index, num_groups), num_groups)
    leaves, structure = jax.tree.flatten(replicate_tree(x), is_ragged)
    groups = [Ragged.unchecked(_gather_items(leaf, order), offsets) for leaf in leaves]
    return jax.tree.unflatten(structure, groups)


@jax.jit
def _merge_tree(index: Array, groups: Any) -> Any:
    def merge_leaf(leaf: Ragged) -> Array | Ragged:
        num_groups, batch_size = leaf.num_sequences, index.shape[0]
        group = as_kernel_index(index, num_groups)
        order, offsets = sort_rows(group, num_groups)
        ids = invert_ids(order, batch_size) + gather_rows(leaf.offsets - offsets, group)
        lengths_match = leaf.lengths == jnp.diff(offsets)
        valid = is_in_range(group, num_groups) & gather_rows(lengths_match, group)
        rows = _gather_items(leaf.values, jnp.where(valid & (ids >= 0), ids, _INVALID_ID))
        return rows if is_ragged(rows) else kernels.shard_like(rows, index)

    return jax.tree.map(merge_leaf, replicate_tree(groups), is_leaf=is_ragged)


def _gather_items(x: Array | Ragged, ids: Int32[Array, " N"]) -> Array | Ragged:
    """Gather rows or sequences at distinct `ids`. `SKIP` gives nothing, and invalid ids NaN."""
    if not isinstance(x, Ragged):
        return _permute_rows(*kernels.unify_varying_axes([x, ids.astype(jnp.int32)]))
    valid = is_in_range(ids, x.num_sequences)
    lengths = jnp.where(valid, gather_rows(x.lengths, ids), 0)
    # An invalid id gives a sequence of one NaN, while the capacity allows.
    invalid = ~valid & (ids != SKIP)
    lengths += invalid & (lengths.sum() + jnp.cumsum(invalid) <= x.capacity)
    offsets = jnp.cumulative_sum(lengths, dtype=jnp.int32, include_initial=True)
    sequence = kernels.get_segment_ids(offsets, x.capacity)
    shifts = gather_rows(x.offsets, ids) - offsets[:-1]
    inner = jnp.arange(x.capacity, dtype=jnp.int32) + gather_rows(shifts, sequence)
    inner = jnp.where(gather_rows(valid, sequence), inner, _INVALID_ID)
    values = _gather_items(x.values, jnp.where(sequence < ids.shape[0], inner, SKIP))
    return Ragged.unchecked(values, offsets)


# The transpose of `take` is a scatter, which is slower, and which `rowax.grad` would keep sparse.
@jax.custom_vjp
def _permute_rows(x: Shaped[Array, "M ..."], ids: Int32[Array, " N"]) -> Shaped[Array, "N ..."]:
    if jnp.issubdtype(x.dtype, jnp.floating):
        return kernels.take(kernels.as_matrix(x), ids).reshape(ids.shape[0], *x.shape[1:])
    nan, valid = kernels.get_nan_value(x.dtype), is_in_range(ids, x.shape[0])
    return mask_rows(ids != SKIP, mask_rows(valid, gather_rows(x, ids), nan))


_permute_rows.defvjp(
    lambda x, ids: (_permute_rows(x, ids), invert_ids(ids, x.shape[0])),
    lambda positions, cotangent: (_permute_rows(cotangent, positions), None),
)
