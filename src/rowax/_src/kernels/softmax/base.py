"""`softmax` and `softmax_tangent`, with their XLA references and derivatives."""

from typing import Any

import jax.numpy as jnp
from jax import ShapeDtypeStruct

from rowax._src.kernels import entries
from rowax._src.kernels.entries import ASCENDING, EntryRows, Offsets, make_indices, mask_rows
from rowax._src.kernels.ids.base import get_segment_ids
from rowax._src.kernels.kernel import define_kernel, sum_tangents
from rowax._src.kernels.sequences.base import broadcast_rows, sum_sequences
from rowax._src.kernels.tiling import Schedule


def _broadcast_sums(rows: EntryRows, offsets: Offsets) -> EntryRows:
    """Return each sequence's sum, broadcast to its rows."""
    sums = sum_sequences(rows, offsets, None)
    return broadcast_rows(sums, offsets, None, None, capacity=rows.shape[0])


def _mask_padding(rows: EntryRows, offsets: Offsets) -> EntryRows:
    used = mask_rows(make_indices(rows.shape[0]) < offsets[-1], rows)
    return entries.mask_with_nan(entries.are_offsets_valid(offsets, rows.shape[0]), used)


@define_kernel(lambda scores, _: ShapeDtypeStruct(scores.shape, scores.dtype), version=1)
def softmax(_: Schedule, scores: EntryRows, offsets: Offsets) -> EntryRows:
    """Compute each column's softmax within each sequence. `scores` is float32 or float64."""
    segment_ids = get_segment_ids(offsets, scores.shape[0])
    shape = (offsets.shape[0] - 1, scores.shape[1])
    lowest = jnp.full(shape, -jnp.inf, entries.get_sum_dtype(scores.dtype))
    maxima = entries.gather_rows(lowest.at[segment_ids].max(scores, **ASCENDING), segment_ids)
    weights = jnp.exp(jnp.where(scores == maxima, 0, scores - maxima))
    return _mask_padding(weights / _broadcast_sums(weights, offsets), offsets)


@define_kernel(lambda weights, *_: ShapeDtypeStruct(weights.shape, weights.dtype), version=1)
def softmax_tangent(
    _: Schedule, weights: EntryRows, offsets: Offsets, tangent: EntryRows
) -> EntryRows:
    """Multiply the symmetric Jacobian of `softmax` at the output `weights` by `tangent`."""
    return _mask_padding(weights * (tangent - _broadcast_sums(weights * tangent, offsets)), offsets)


softmax.def_jvp(lambda xs, tangents: softmax_tangent(softmax(*xs), xs[1], tangents[0]))
softmax_tangent.def_transpose(lambda cotangent, *primals: softmax_tangent(*primals[:2], cotangent))


@softmax_tangent.def_jvp
def _softmax_tangent_jvp(operands: Any, tangents: Any) -> EntryRows | None:
    (weights, offsets, tangent), perturbation = operands, tangents[0]
    linear = softmax_tangent.compute_linear_tangent([2], operands, tangents)
    if perturbation is None:
        return linear
    tangent = mask_rows(make_indices(weights.shape[0]) < offsets[-1], tangent)
    centred = tangent - _broadcast_sums(weights * tangent, offsets)
    sums = _broadcast_sums(perturbation * tangent, offsets)
    return sum_tangents([linear, perturbation * centred - weights * sums])
