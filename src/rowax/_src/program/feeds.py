"""Conversion of feeds and fetches between arrays or `Ragged` and flat leaves, and validation."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from rowax._src.containers import Ragged
from rowax._src.containers.host import as_array
from rowax._src.formats import Variable
from rowax._src.program.manifest import SYMBOLIC_SIZE

Leaf = jax.Array | np.ndarray | jax.ShapeDtypeStruct
Leaves = dict[str, list[Any]]
"""For each feed or fetch, its arrays in the order of `get_feed_leaves`."""


def get_feed_leaves(value: Any) -> list[Any]:
    """Return the values, then the offsets of each level, innermost first."""
    return jax.tree.leaves(value) if isinstance(value, Ragged) else [as_array(value)]


def from_leaves(flat: Leaves) -> dict[str, Any]:
    """Invert `get_feed_leaves` for each entry of `flat`."""
    values = {}
    for name, (value, *levels) in flat.items():
        for offsets in levels:
            value = Ragged.unchecked(value, offsets)
        values[name] = value
    return values


def get_batch_size(batch: Mapping[str, Any]) -> int:
    """Return B for a `batch` whose feeds all have one row or sequence per example."""
    return len(next(iter(batch.values())))


def describe_variable(name: str, leaves: Sequence[Leaf], *, persistable: bool = False) -> Variable:
    values = leaves[0]
    shape = tuple(SYMBOLIC_SIZE if jax.export.is_symbolic_dim(n) else n for n in values.shape)
    return Variable(name, shape, values.dtype.name, persistable, lod_level=len(leaves) - 1)


def make_symbolic_leaves(examples: Mapping[str, Any], fixed: Sequence[str]) -> Leaves:
    """Return the shapes and dtypes of `examples`, with symbolic batch size and capacities."""
    scope = jax.export.SymbolicScope()
    batch_sizes, flat = {}, {}
    for index, (name, example) in enumerate(examples.items()):
        leaves = get_feed_leaves(example)
        shapes = [leaf.shape for leaf in leaves]
        if name not in fixed and shapes[0]:
            batch_sizes[name] = _count_examples(leaves)
            # Each inner level has a separate size; offsets are one longer than their level.
            sizes = [f"n{index}_{level}" for level in range(len(leaves) - 1)] + ["batch"]
            dimensions = [sizes[0], *(f"{size} + 1" for size in sizes[1:])]
            symbolic_sizes = jax.export.symbolic_shape(", ".join(dimensions), scope=scope)
            shapes = [(n, *shape[1:]) for n, shape in zip(symbolic_sizes, shapes, strict=True)]
        dtypes = [jax.dtypes.canonicalize_dtype(leaves[0].dtype)] + [np.int32] * (len(leaves) - 1)
        flat[name] = list(map(jax.ShapeDtypeStruct, shapes, dtypes))
    _check_one_batch_size(batch_sizes, "Name in `fixed` any feed that has no row per example.")
    return flat


def check_leaves(
    batch: Mapping[str, Any], feeds: Sequence[Variable], bounds: Mapping[str, int]
) -> Leaves:
    """Validate the entries of `batch` that `feeds` lists, and return their converted leaves."""
    batch_sizes, flat = {}, {}
    for feed in feeds:
        if feed.name not in batch:
            raise ValueError(f"the feed {feed.name!r}, {feed}, is missing from the batch.")
        values, *levels = leaves = get_feed_leaves(batch[feed.name])
        _check_shape(feed, leaves)
        flat[feed.name] = [_convert_values(feed, values), *(x.astype(np.int32) for x in levels)]
        if feed.name in bounds and not any(isinstance(x, jax.core.Tracer) for x in leaves):
            _check_bound(feed.name, list(map(np.asarray, flat[feed.name])), bounds[feed.name])
        if SYMBOLIC_SIZE in feed.shape:
            batch_sizes[feed.name] = _count_examples(leaves)
    _check_one_batch_size(batch_sizes, "Each needs one row or sequence per example.")
    return flat


def _count_examples(leaves: Sequence[Leaf]) -> int:
    return leaves[-1].shape[0] - (len(leaves) > 1)


def _check_one_batch_size(sizes: dict[str, int], hint: str) -> None:
    if len(set(sizes.values())) > 1:
        raise ValueError(f"the feeds differ in batch size: {sizes}. {hint}")


def _check_shape(feed: Variable, leaves: Sequence[Any]) -> None:
    actual = describe_variable(feed.name, leaves)
    same_rank = (actual.lod_level, len(actual.shape)) == (feed.lod_level, len(feed.shape))
    if not same_rank or any(
        expected not in (SYMBOLIC_SIZE, size)
        for expected, size in zip(feed.shape, actual.shape, strict=True)
    ):
        raise ValueError(f"the feed {feed.name!r} must be {feed}, but is {actual}.")
    if SYMBOLIC_SIZE in feed.shape and _count_examples(leaves) == 0:
        raise ValueError(f"the feed {feed.name!r} is empty. Pass at least one example.")
    if SYMBOLIC_SIZE in feed.shape and (len(leaves[0]) == 0 or any(len(x) < 2 for x in leaves[1:])):
        raise ValueError(
            f"the feed {feed.name!r} has capacity 0, and a saved program needs at least 1. Its "
            "sequences may all be empty: pass capacity=1, or build it with Ragged.from_lists."
        )


def _check_bound(name: str, leaves: Sequence[Any], bound: int) -> None:
    values, *levels = leaves
    valid_count = len(levels[-1]) - 1 if levels else None
    for offsets in reversed(levels):
        valid_count = int(offsets[valid_count])
    ids = np.atleast_1d(values)[:valid_count]
    if not ids.size or (ids.min() >= 0 and ids.max() < bound):
        return
    index = tuple(np.argwhere((ids < 0) | (ids >= bound))[0])
    example = index[0]
    for offsets in levels:
        example = np.searchsorted(offsets, example, side="right") - 1
    raise ValueError(
        f"the feed {name!r} contains {ids[index]}, outside [0, {bound}), in example "
        f"{example} (counting from 0)."
    )


def _convert_values(feed: Variable, values: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
    """Cast `values` to `feed.dtype`. NumPy values are narrowed as in JAX, but overflow raises."""
    expected = jax.numpy.dtype(feed.dtype)
    if values.dtype == expected:
        return values
    if isinstance(values, np.ndarray):
        if values.dtype == np.float64 and jax.dtypes.issubdtype(expected, np.floating):
            return values.astype(expected)
        if values.dtype == np.complex128 and expected == np.complex64:
            return values.astype(expected)
        if values.dtype.kind in "iu" and expected.kind in "iu":
            if (overflows := values[values.astype(expected) != values]).size:
                raise ValueError(f"{feed.name!r} value {overflows[0]} overflows {expected}.")
            return values.astype(expected)
    raise TypeError(f"the feed {feed.name!r} must have dtype {expected}, but has {values.dtype}.")
