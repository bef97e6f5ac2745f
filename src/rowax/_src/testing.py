"""Seeded random inputs, and assertions on values and gradients."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike

from rowax._src import autodiff
from rowax._src.containers import Ragged, SparseRows, round_up_capacity
from rowax._src.program.loading import Program
from rowax._src.program.manifest import Manifest, read_manifest

Seed = int | np.random.Generator
Placement: TypeAlias = jax.Device | jax.sharding.Sharding | None

# Keyed by the item size of a float dtype.
_TOLERANCES = {1: 0.25, 2: 2e-2, 4: 2e-5, 8: 1e-10}
# By default a GPU multiplies float32 as TF32, and a TPU as bfloat16.
_PRODUCT_TOLERANCES = {"gpu": 2e-3, "tpu": 2e-2}
_FULL_PRECISION = ("highest", "float32", "F32_F32_F32")
_DIFFERENCE_STEPS = {4: 2e-3, 8: 1e-6}
_DIFFERENCE_TOLERANCES = {4: 2e-2, 8: 1e-5}


def random_array(
    shape: Sequence[int],
    dtype: DTypeLike = jnp.float32,
    *,
    seed: Seed = 0,
    low: float | None = None,
    high: float | None = None,
    device: Placement = None,
) -> Array:
    """Return a random array on `device`, which may also be a sharding."""
    return jax.device_put(_sample_array(seed, shape, dtype, low, high), device)


def random_ragged(
    shape: Sequence[int],
    dtype: DTypeLike = jnp.float32,
    *,
    levels: int = 1,
    min_length: int = 0,
    capacity: int | None = None,
    seed: Seed = 0,
    low: float | None = None,
    high: float | None = None,
    device: Placement = None,
) -> Ragged:
    """Return a random `Ragged` that pads to at most `shape`, which is `(B, max_length, ...)`.

    With `levels=2` the shape is `(B, max_sequences, max_length, ...)`. The default `capacity`, of
    the innermost values, suffices for any lengths. Padding rows are random too, to expose reads.

    >>> words = rx.testing.random_ragged((4, 6, 8), min_length=1)
    >>> len(words), words.values.shape
    (4, (32, 8))
    """
    if not 0 < levels < len(shape) or min_length > min(shape[1 : levels + 1]):
        raise ValueError(
            f"shape must be B, then {levels} maximum lengths of at least {min_length}, then the "
            f"shape of a row, but is {tuple(shape)}."
        )
    rng, count, lengths = np.random.default_rng(seed), shape[0], []
    for max_length in shape[1 : levels + 1]:
        lengths.append(rng.integers(min_length, max_length + 1, count))
        count = int(lengths[-1].sum())
    if capacity is None:
        capacity = round_up_capacity(int(np.prod(shape[: levels + 1])))
    ragged: Any = _sample_array(rng, (capacity, *shape[levels + 1 :]), dtype, low, high)
    for level in reversed(lengths):
        ragged = Ragged.from_lengths(ragged, level)
    return jax.device_put(ragged, device)


def random_sparse_rows(
    shape: Sequence[int],
    dtype: DTypeLike = jnp.float32,
    *,
    num_entries: int = 8,
    seed: Seed = 0,
    low: float | None = None,
    high: float | None = None,
    device: Placement = None,
) -> SparseRows:
    """Return a random `SparseRows` of `shape`, `(V, ...)`. If `num_entries > 1`, an id repeats."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(shape[0], size=num_entries)
    ids[-1:] = ids[:1]
    values = _sample_array(rng, (num_entries, *shape[1:]), dtype, low, high)
    return SparseRows(jax.device_put(ids, device), jax.device_put(values, device), shape[0])


def random_feeds(
    program: Program | Manifest | str | os.PathLike[str],
    batch_size: int = 4,
    *,
    predict: bool = False,
    max_length: int = 8,
    seed: Seed = 0,
    device: Placement = None,
) -> dict[str, Array | Ragged]:
    """Return a batch for a saved program's step, or with `predict=True` for its prediction.

    `program` is a loaded program, its manifest or its directory. Integers are below the
    manifest's bound for their feed; where it has none, they are 0 or 1.
    """
    manifest = program.manifest if isinstance(program, Program) else program
    if not isinstance(manifest, Manifest):
        manifest = read_manifest(manifest)
    rng, batch = np.random.default_rng(seed), {}
    for feed in manifest.predict_feeds if predict else manifest.feeds:
        high = manifest.bounds.get(feed.name, 2) if jnp.issubdtype(feed.dtype, np.integer) else None
        options: Any = {"dtype": feed.dtype, "seed": rng, "high": high, "device": device}
        shape = [batch_size if size == -1 else size for size in feed.shape]
        if feed.lod_level:
            shape = [batch_size, *[max_length] * feed.lod_level, *shape[1:]]
            value: Any = random_ragged(shape, levels=feed.lod_level, min_length=1, **options)
        else:
            value = random_array(shape, **options)
        batch[feed.name] = value
    return batch


def _sample_array(
    seed: Seed, shape: Sequence[int], dtype: DTypeLike, low: float | None, high: float | None
) -> np.ndarray:
    rng = np.random.default_rng(seed)
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if dtype == np.bool_:
        return np.asarray(rng.random(shape) < 0.5)
    if jnp.issubdtype(dtype, jnp.integer):
        low, high = int(low or 0), int(10 if high is None else high)
        return np.asarray(rng.integers(low, high, shape, dtype))
    low, high = -1 if low is None else low, 1 if high is None else high
    return np.asarray(rng.uniform(low, high, shape), dtype)


def assert_close(
    actual: Any, expected: Any, *, rtol: float | None = None, atol: float | None = None
) -> None:
    """Assert that two pytrees represent the same arrays, and name the first leaf that differs.

    `Ragged` leaves need equal lengths, and their padding is ignored. `SparseRows` count as
    their dense form, and two of them are compared without building it. Shapes must be equal, and
    NaN equals NaN. The default tolerances follow the coarser dtype: 2e-5 for float32, and 0 for
    two integer arrays. A GPU or TPU rounds the factors of float32 products, so there float32 gets
    2e-3 or 2e-2, unless `jax.default_matmul_precision` is `"highest"`.

    >>> rx.testing.assert_close(rx.SparseRows([1, 1], [2.0, 3.0], 3), np.array([0.0, 5.0, 0.0]))
    """

    def is_container(value: Any) -> bool:
        return isinstance(value, Ragged | SparseRows)

    structure: Any
    leaves, structure = jax.tree.flatten_with_path(actual, is_container)
    try:
        expected_leaves = structure.flatten_up_to(expected)
    except ValueError as error:
        raise AssertionError(f"the trees differ in structure: {error}") from None
    for (path, leaf), expected_leaf in zip(leaves, expected_leaves, strict=True):
        location = f"at {jax.tree_util.keystr(path) or 'the root'}"
        left, right = _to_comparable_arrays(leaf, expected_leaf, location)
        _assert_same_shape(left, right, location)
        floats = [jnp.finfo(x.dtype) for x in (left, right) if jnp.issubdtype(x.dtype, jnp.inexact)]
        if not floats and rtol is None and atol is None:
            np.testing.assert_array_equal(left, right, err_msg=location)
            continue
        default = max((_get_tolerance(info.dtype.itemsize) for info in floats), default=0)
        wide_dtype = complex if np.iscomplexobj(left) or np.iscomplexobj(right) else float
        np.testing.assert_allclose(
            left.astype(wide_dtype),
            right.astype(wide_dtype),
            rtol=default if rtol is None else rtol,
            atol=default if atol is None else atol,
            err_msg=location,
        )


def check_grads(
    fun: Callable[..., Any],
    *args: Any,
    argnums: int | Sequence[int] = 0,
    sparse: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
    eps: float | None = None,
) -> None:
    """Assert that `rx.grad` of a scalar `fun` equals `jax.grad`, and that finite differences agree.

    Products use full precision on every device, since rounding would dominate the differences.

    Args:
        argnums: as for `rx.grad`.
        sparse: the leaves that must be `SparseRows`, as for `rx.grad`.
        rtol: the relative tolerance between sparse and dense gradients, as in `assert_close`.
        atol: the corresponding absolute tolerance.
        eps: the step of the differences, which are taken along a random direction in float32 at
            least. Keep inputs further than this from a discontinuous derivative, as in `max`.

    Example:
        >>> table = rx.testing.random_array((10, 4))
        >>> ids = np.array([1, 1, 7])
        >>> rx.testing.check_grads(lambda t: jnp.sin(t[ids]).sum(), table, sparse=True)
    """
    positions = [argnums] if isinstance(argnums, int) else list(argnums)

    def call_with_selected(*selected: Any) -> Any:
        arguments = list(args)
        for position, value in zip(positions, selected, strict=True):
            arguments[position] = jax.tree.map(jnp.asarray, value)
        return fun(*arguments)

    def promote_leaf(leaf: ArrayLike) -> Array:
        return jnp.asarray(leaf, jnp.promote_types(jnp.result_type(leaf), jnp.float32))

    point = jax.tree.map(promote_leaf, tuple(args[position] for position in positions))
    itemsize = min(jnp.finfo(leaf.dtype).dtype.itemsize for leaf in jax.tree.leaves(point))
    tolerance, step = _DIFFERENCE_TOLERANCES[itemsize], eps or _DIFFERENCE_STEPS[itemsize]
    with jax.default_matmul_precision("highest"):
        dense = jax.grad(fun, argnums)(*args)
        assert_close(autodiff.grad(fun, argnums, sparse=sparse)(*args), dense, rtol=rtol, atol=atol)
        jax.test_util.check_grads(call_with_selected, point, 1, ["rev"], tolerance, tolerance, step)


def _get_tolerance(itemsize: int) -> float:
    if itemsize != 4 or jax.config.values["jax_default_matmul_precision"] in _FULL_PRECISION:
        return _TOLERANCES[itemsize]
    return _PRODUCT_TOLERANCES.get(jax.default_backend(), _TOLERANCES[itemsize])


def _to_comparable_arrays(left: Any, right: Any, location: str) -> list[np.ndarray]:
    """Return two leaves as arrays, without padding rows or rows that neither `SparseRows` has."""
    valid_count = None
    while isinstance(left, Ragged) and isinstance(right, Ragged):
        lengths = [np.asarray(x.lengths)[:valid_count] for x in (left, right)]
        np.testing.assert_array_equal(lengths[0], lengths[1], f"{location}, the lengths differ")
        left, right, valid_count = left.values, right.values, int(lengths[0].sum())
    if isinstance(left, Ragged) or isinstance(right, Ragged):
        raise AssertionError(f"{location}, cannot compare a Ragged with an array")
    if isinstance(left, SparseRows) and isinstance(right, SparseRows) and left.ids.ndim == 1:
        _assert_same_shape(left, right, location)
        touched = np.union1d(left.ids, right.ids)
        return [_sum_rows(rows, touched) for rows in (left, right)]
    arrays = [np.asarray(x.to_dense() if isinstance(x, SparseRows) else x) for x in (left, right)]
    return arrays if valid_count is None else [array[:valid_count] for array in arrays]


def _sum_rows(rows: SparseRows, ids: np.ndarray) -> np.ndarray:
    sums = np.zeros((len(ids), *rows.shape[1:]))
    np.add.at(sums, np.searchsorted(ids, rows.ids), np.asarray(rows.values, float))
    return sums.astype(rows.dtype)


def _assert_same_shape(left: Any, right: Any, location: str) -> None:
    if left.shape != right.shape:
        raise AssertionError(f"{location}, shape {left.shape} is not {right.shape}")
