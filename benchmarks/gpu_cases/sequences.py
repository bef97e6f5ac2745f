"""Operators on packed sequences of long-tailed lengths."""

from functools import partial

import numpy as np
import torch

import rowax as rx
from gpu_cases.common import (
    DEVICE,
    IS_REHEARSAL,
    SHRINK,
    draw_jax,
    draw_torch,
    make_gradient_case,
    make_torch_gradient,
    to_torch,
)


def draw_offsets(sequence_count, row_count):
    """Log-normal lengths that add up to `row_count`."""
    ends = np.cumsum(np.random.default_rng(0).lognormal(0, 0.8, max(sequence_count // SHRINK, 2)))
    return np.int32([0, *np.round(ends / ends[-1] * (row_count // SHRINK))])


def make_attention_case(sequence_count, heads=8, width=64, dtype="bfloat16"):
    offsets = draw_offsets(sequence_count, 61440)
    shape, lengths = (offsets[-1], heads, width), np.diff(offsets)

    def make_peer():
        inputs, edges = [draw_torch(*shape, dtype=dtype) for _ in range(3)], to_torch(offsets)
        sizes = edges, edges, int(lengths.max()), int(lengths.max())

        def attend():
            if IS_REHEARSAL:  # FlashAttention has no CPU version.
                return sum(inputs)
            return torch.ops.aten._flash_attention_forward(*inputs, *sizes, 0.0, True, False)[0]

        return make_torch_gradient(attend, inputs)

    return make_gradient_case(
        lambda x, edges: (
            rx.sequence_attention(*(rx.Ragged(y, edges) for y in x), causal=True).values
        ),
        lambda: [draw_jax(*shape, dtype=dtype, seed=n) for n in range(3)],
        shape,
        batches=[offsets],
        peers={"FlashAttention": (make_peer, 1.2)},
        min_bytes=12 * 2 * np.prod(shape),
        min_flops=7 * heads * width * (lengths**2.0).sum(),
        dtype=dtype,
    )


def make_pool_case(mode, width=128):
    offsets = draw_offsets(16384, 2**20)
    shape = (offsets[-1], width)

    def make_peer():
        rows, edges = draw_torch(*shape), to_torch(offsets).long()
        reduce = partial(torch.segment_reduce, rows, mode, offsets=edges, unsafe=True)
        return make_torch_gradient(reduce, [rows])

    return make_gradient_case(
        lambda rows, edges: rx.sequence_pool(rx.Ragged(rows, edges), mode),
        lambda: draw_jax(*shape),
        (len(offsets) - 1, width),
        batches=[offsets],
        peers={"segment_reduce": (make_peer, 1.5)},
        min_bytes=2 * 4 * np.prod(shape),
    )


def make_softmax_case():
    offsets = draw_offsets(65536, 2**22)
    lengths = np.diff(offsets)

    def make_peer():
        scores, count = draw_torch(offsets[-1]), len(lengths)
        segments = to_torch(np.repeat(np.arange(count), lengths))

        def compute_softmax():
            maxima = torch.full((count,), -np.inf, device=DEVICE)
            maxima = maxima.scatter_reduce(0, segments, scores.detach(), "amax")
            weights = (scores - maxima[segments]).exp()
            totals = torch.zeros_like(maxima).index_add(0, segments, weights)
            return weights / totals.index_select(0, segments)

        return make_torch_gradient(compute_softmax, [scores])

    return make_gradient_case(
        lambda scores, edges: rx.sequence_softmax(rx.Ragged(scores, edges)).values,
        lambda: draw_jax(offsets[-1]),
        (offsets[-1],),
        batches=[offsets],
        peers={"scatter_reduce": (make_peer, 1.5)},
        min_bytes=5 * 4 * int(offsets[-1]),
    )


CASES = {
    "attention, 61,440 rows in 160 sequences": partial(make_attention_case, 160),
    "attention, 61,440 rows in 2,048 sequences": partial(make_attention_case, 2048),
    "sequence_pool mean, 1M x 128": partial(make_pool_case, "mean"),
    "sequence_pool max, 1M x 128": partial(make_pool_case, "max"),
    "sequence_softmax, 4M scores": make_softmax_case,
}
