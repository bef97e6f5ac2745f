"""Pooling and softmax within each sequence."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int32, Shaped

from rowax._src import kernels
from rowax._src.containers import Ragged
from rowax._src.kernels import are_offsets_valid, get_sum_dtype, mask_with_nan
from rowax._src.ops.pooling import POOL_MODES, replace_innermost
from rowax._src.ops.sequence import arguments
from rowax._src.ops.sequence.arguments import get_float_dtype, require_ragged, unpack_ragged

_MODES = (*POOL_MODES, "first", "last")


def sequence_pool(
    x: Ragged,
    mode: Literal["sum", "mean", "sqrt", "max", "first", "last"],
    *,
    pad_value: arguments.PadValue = 0,
) -> Any:
    """Reduce each sequence to one row.

    Args:
        x: B sequences of rows `[...]`. If it is nested, the innermost level is pooled.
        mode: `"sum"`; `"mean"` and `"sqrt"`, which divide the sum by the length or by its root;
            `"max"`, where the first largest row takes each column's gradient; `"first"`; `"last"`.
        pad_value: the result for an empty sequence, in every mode: a scalar or one row.

    Returns:
        `[B, ...]`. A nested `x` gives a `Ragged` with one level fewer.

    Example:
        >>> x = rx.Ragged.from_lists([[1.0, 2.0], [], [4.0]])
        >>> rx.sequence_pool(x, "mean", pad_value=-1).tolist()
        [1.5, -1.0, 4.0]
    """
    require_ragged(x, "sequence_pool")
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {', '.join(_MODES)}, not {mode!r}.")
    return _sequence_pool(x, arguments.get_pad_value(pad_value), mode)


def sequence_softmax(x: Ragged) -> Ragged:
    """Apply softmax over the rows of each sequence, per column. It is stable at any scale.

    Args:
        x: sequences of scores `[...]`. If it is nested, the innermost level is used. A score of
            `-inf` gets the weight 0, unless all are `-inf`: equal scores always get equal weights.

    Returns:
        The weights, with the layout of `x`.

    Example:
        >>> rx.sequence_softmax(rx.Ragged.from_lists([[900.0, 900.0], [], [-5.0]])).to_lists()
        [[0.5, 0.5], [], [1.0]]
    """
    require_ragged(x, "sequence_softmax")
    return _sequence_softmax(x)


@jax.jit
def _sequence_softmax(x: Ragged) -> Ragged:
    scores, offsets, row_shape = unpack_ragged(x)
    dtype = get_float_dtype(scores)
    weights = kernels.sequence_softmax(scores.astype(get_sum_dtype(dtype)), offsets)
    return x.with_values(weights.astype(dtype).reshape(scores.shape[0], *row_shape))


@functools.partial(jax.jit, static_argnums=2)
def _sequence_pool(x: Ragged, pad_value: ArrayLike | None, mode: str) -> Any:
    rows, offsets, row_shape = unpack_ragged(x)
    if mode in ("first", "last"):
        lengths, count = jnp.minimum(jnp.diff(offsets), 1), offsets.shape[0] - 1
        sources = offsets[:-1] if mode == "first" else offsets[1:] - lengths
        lengths = jnp.where(are_offsets_valid(offsets, rows.shape[0]), lengths, -1)
        targets = jnp.arange(count, dtype=jnp.int32)
        pooled = kernels.copy_runs(rows, sources, targets, lengths, capacity=count, reverse=False)
    elif mode in ("mean", "sqrt"):
        rows = rows.astype(get_float_dtype(rows))
        lengths = jnp.maximum(jnp.diff(offsets), 1).astype(get_sum_dtype(rows.dtype))
        divisors = lengths if mode == "mean" else jnp.sqrt(lengths)
        pooled = kernels.sum_sequences(rows, offsets, divisors).astype(rows.dtype)
    elif rows.dtype != get_float_dtype(rows):
        pooled = _pool_integers(rows, offsets, mode)
    elif mode == "max":
        pooled = _compute_max_and_argmax(rows, offsets)[0]
    else:
        pooled = kernels.sum_sequences(rows, offsets, None).astype(rows.dtype)
    pooled = pooled.reshape(pooled.shape[0], *row_shape)
    if pad_value is not None:
        empty = (offsets[1:] == offsets[:-1]) & are_offsets_valid(offsets, rows.shape[0])
        if isinstance(x.values, Ragged):
            empty &= replace_innermost(x, pooled).innermost.mask
        pooled = arguments.apply_padding(pooled, empty, pad_value)
    return replace_innermost(x, pooled)


@jax.custom_jvp
def _compute_max_and_argmax(
    rows: Array, offsets: Array
) -> tuple[Float[Array, "B D"], Int32[Array, "B D"]]:
    offsets = kernels.checked_offsets(offsets, capacity=rows.shape[0])
    maxima, argmax = kernels.pool_max(rows, None, offsets, None)
    return maxima.astype(rows.dtype), argmax


@_compute_max_and_argmax.defjvp
def _max_and_argmax_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Any, Any]:
    maxima, argmax = _compute_max_and_argmax(*primals)
    tangent = kernels.pick(tangents[0], primals[1], argmax)
    return (maxima, argmax), (tangent, jax.custom_derivatives.zero_from_primal(argmax))


def _pool_integers(rows: Array, offsets: Array, mode: str) -> Shaped[Array, "B D"]:
    """Pool integer `rows` exactly, without float sums. Narrow dtypes widen as in `jnp.sum`."""
    segment_ids, count = kernels.get_segment_ids(offsets, rows.shape[0]), offsets.shape[0] - 1
    wide = rows.astype(jax.eval_shape(jnp.sum, rows).dtype)
    if mode == "sum":
        pooled = jax.ops.segment_sum(wide, segment_ids, count, indices_are_sorted=True)
    else:
        maxima = jax.ops.segment_max(wide, segment_ids, count, indices_are_sorted=True)
        pooled = jnp.where((jnp.diff(offsets) > 0)[:, None], maxima, 0).astype(rows.dtype)
    return mask_with_nan(are_offsets_valid(offsets, rows.shape[0]), pooled)
