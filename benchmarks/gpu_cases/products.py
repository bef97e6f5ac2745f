"""Operators that matrix products dominate: experts, conditionals and retrieval."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch

import rowax as rx
from gpu_cases.common import (
    DEVICE,
    SHRINK,
    Case,
    draw_jax,
    draw_torch,
    make_gradient_case,
    make_torch_gradient,
    to_torch,
)


def apply_mlp(weights, row):
    return jax.nn.relu(row @ weights[0]) @ weights[1]


def make_experts_case(expert_count, top, hidden, width=1024, row_count=16384, dtype="bfloat16"):
    row_count, hidden, width = (
        row_count // SHRINK,
        max(hidden // SHRINK, 16),
        max(width // SHRINK, 16),
    )
    logits = np.random.default_rng(0).gumbel(size=(row_count, expert_count))
    index = np.argsort(logits + np.linspace(0, 1, expert_count))[:, -top:].astype(np.int32)
    shapes = [(expert_count, width, hidden), (expert_count, hidden, width)]
    shapes += [(row_count, width), (row_count, top)]

    def make_peer():
        up, down, x, gates = inputs = [draw_torch(*s, dtype=dtype, scale=0.03) for s in shapes]
        experts, limits = to_torch(index).ravel(), torch.arange(expert_count, device=DEVICE)

        def run_experts():
            sorted_experts, order = experts.sort(stable=True)
            ends = torch.searchsorted(sorted_experts, limits, right=True).int()
            activations = torch._grouped_mm(x.index_select(0, order // top), up, ends).relu()
            outputs = torch._grouped_mm(activations, down, ends).index_select(0, order.argsort())
            return torch.bmm(gates[:, None], outputs.view(row_count, top, width))[:, 0]

        return make_torch_gradient(run_experts, inputs)

    return make_gradient_case(
        lambda x, index: rx.experts(apply_mlp, x[:2], index, x[2], gates=x[3]),
        lambda: [draw_jax(*s, dtype=dtype, scale=0.03, seed=n) for n, s in enumerate(shapes)],
        (row_count, width),
        batches=[index],
        peers={"_grouped_mm": (make_peer, 1.2)},
        min_bytes=3 * 2 * 2 * expert_count * width * hidden,
        min_flops=3 * 2 * 2 * row_count * top * width * hidden,
        dtype=dtype,
    )


def make_cond_case(row_count=32768, width=1024, dtype="bfloat16"):
    row_count, width = row_count // SHRINK, max(width // SHRINK, 16)
    predicate = np.random.default_rng(0).random(row_count) < 0.5
    shapes = [(width, 2 * width), (2 * width, width)] * 2 + [(row_count, width)]

    def make_peer():
        *weights, x = inputs = [draw_torch(*s, dtype=dtype, scale=0.03) for s in shapes]
        mask = to_torch(predicate)

        def run_branches():
            result = torch.empty_like(x)
            for selected, (up, down) in ((mask, weights[:2]), (~mask, weights[2:])):
                rows = selected.nonzero()[:, 0]
                result.index_copy_(0, rows, (x.index_select(0, rows) @ up).relu() @ down)
            return result

        return make_torch_gradient(run_branches, inputs)

    return make_gradient_case(
        lambda x, mask: rx.cond(mask, partial(apply_mlp, x[:2]), partial(apply_mlp, x[2:4]), x[4]),
        lambda: [draw_jax(*s, dtype=dtype, scale=0.03, seed=n) for n, s in enumerate(shapes)],
        (row_count, width),
        batches=[predicate],
        peers={"indexing by hand": (make_peer, 1.2)},
        min_bytes=4 * 2 * row_count * width,
        min_flops=3 * 2 * 2 * row_count * 2 * width * width,
        dtype=dtype,
    )


def make_top_k_case(dtype, batch_size=512, num_rows=10**6, width=128, k=50):
    shapes = (batch_size, width), (num_rows // SHRINK, width)

    def make_peer():
        queries, table = (draw_torch(*shape, dtype=dtype).detach() for shape in shapes)
        return lambda: (queries @ table.T).topk(k)

    def make_inputs():
        return [draw_jax(*shape, dtype=dtype, seed=n) for n, shape in enumerate(shapes)]

    def make_plain_jax():
        return partial(jax.jit(lambda q, table: jax.lax.top_k(q @ table.T, k)), *make_inputs())

    return Case(
        lambda inputs, _: (inputs, rx.top_k(*inputs, k)),
        make_inputs,
        batches=[None],
        peers={"PyTorch": (make_peer, 3), "plain JAX": (make_plain_jax, 1)},
        min_bytes=jnp.dtype(dtype).itemsize * np.prod(shapes[1]),
        min_flops=2 * batch_size * np.prod(shapes[1]),
        dtype=dtype,
    )


def make_in_batch_case(dtype, batch_size=16384, width=128):
    shape = (batch_size // SHRINK, width)

    def make_peer():
        queries, rows = inputs = [draw_torch(*shape, dtype=dtype, scale=0.3) for _ in range(2)]
        labels, loss = torch.arange(shape[0], device=DEVICE), torch.nn.functional.cross_entropy
        return make_torch_gradient(lambda: loss(queries @ rows.T, labels, reduction="none"), inputs)

    return make_gradient_case(
        lambda inputs, _: rx.in_batch_softmax(*inputs),
        lambda: [draw_jax(*shape, dtype=dtype, scale=0.3, seed=n) for n in range(2)],
        shape[:1],
        batches=[None],
        peers={"PyTorch": (make_peer, 2)},
        min_bytes=0,
        min_flops=3 * 2 * shape[0] ** 2 * width,
        dtype=dtype,
    )


CASES = {
    "top 4 of 64 experts of 1024-1024-1024": partial(make_experts_case, 64, 4, 1024),
    "top 2 of 8 experts of 1024-4096-1024": partial(make_experts_case, 8, 2, 4096),
    "cond, two MLPs of 1024-2048-1024": make_cond_case,
    "top_k, 512 x 1M x 128, float32": partial(make_top_k_case, "float32"),
    "top_k, 512 x 1M x 128, bfloat16": partial(make_top_k_case, "bfloat16"),
    "in_batch_softmax, 16,384 x 128, float32": partial(make_in_batch_case, "float32"),
    "in_batch_softmax, 16,384 x 128, bfloat16": partial(make_in_batch_case, "bfloat16"),
}
