"""Attention on packed sequences, forward and backward, beside PyTorch and plain JAX.

python benchmarks/attention.py [causal] [equal] [candidates]

rowax uses the default capacity. PyTorch's batches are padded and bucketed before timing.
"""

import functools

import jax
import numpy as np
import torch
from timing import (
    Comparison,
    benchmark_interleaved,
    measure_memory_mb,
    print_report,
    run_sections,
    time_call,
)
from torch.nn.functional import scaled_dot_product_attention

import rowax as rx

rng = np.random.default_rng(0)


def draw_normal(*shape):
    return rng.standard_normal(shape, np.float32)


def draw_reviews(batch):
    """Draw lengths like IMDB's, which are close to log-normal with a median of 200 tokens."""
    return rng.lognormal(5.36, 0.65, batch).astype(int)


def draw_histories(batch):
    """Draw long-tailed lengths, whose mean is about a fifth of their maximum."""
    return np.clip(rng.lognormal(3.1, 1.1, batch), 1, 200).astype(int)


def make_jax_step(function, arrays, *constants):
    """Return a step that computes the value and VJP of `function`, and its memory measurement."""

    @jax.jit
    def run_vjp(arrays, cotangent, constants):
        outputs, pullback = jax.vjp(lambda *x: function(*x, *constants), *arrays)
        return outputs, pullback(cotangent)

    arguments = jax.device_put((arrays, draw_normal(*arrays[0].shape), constants))
    return lambda: jax.block_until_ready(run_vjp(*arguments)), lambda: measure_memory_mb(
        run_vjp, *arguments
    )


def make_rowax_step(query_lengths, lengths, heads, width, causal):
    def attend(q, k, v, query_offsets, key_offsets):
        q, k, v = rx.Ragged(q, query_offsets), rx.Ragged(k, key_offsets), rx.Ragged(v, key_offsets)
        return rx.sequence_attention(q, k, v, causal=causal).values

    q, k = (
        rx.Ragged.from_lists([draw_normal(n, heads, width) for n in x])
        for x in (query_lengths, lengths)
    )
    return make_jax_step(attend, (q.values, k.values, k.values[::-1].copy()), q.offsets, k.offsets)


def make_torch_step(lengths, heads, width, buckets, queries=None):
    """Return a step on PyTorch's fastest path: causal attention needs no mask for right padding."""
    batches = []
    for bucket in np.array_split(np.sort(lengths), buckets):
        sizes = (queries or bucket.max(), bucket.max(), bucket.max())
        inputs = [torch.randn(len(bucket), heads, n, width, requires_grad=True) for n in sizes]
        mask = torch.tensor(np.arange(bucket.max()) < bucket[:, None, None, None])
        options = {"attn_mask": mask} if queries else {"is_causal": True}
        batches.append((inputs, options, torch.randn_like(inputs[0])))

    def step():
        for inputs, options, cotangent in batches:
            torch.autograd.grad(scaled_dot_product_attention(*inputs, **options), inputs, cotangent)

    return step


def compare_steps(label, rowax_step, peers):
    step, measure_memory = rowax_step
    compile_s = time_call(step)
    times = benchmark_interleaved(
        {"rowax": step, **{name: x for name, (x, _) in peers.items()}}, rounds=2, min_calls=1
    )
    for name, (_, target) in peers.items():
        yield Comparison(
            label, times["rowax"], name, times[name], target, compile_s, measure_memory()
        )


def benchmark_causal():
    for draw, batch, heads, width in [
        (draw_reviews, 32, 8, 64),
        (draw_reviews, 128, 2, 16),
        (draw_histories, 32, 4, 24),
        (draw_histories, 512, 2, 32),
    ]:
        lengths = draw(batch)
        peers = {
            "PyTorch, 8 buckets": (make_torch_step(lengths, heads, width, 8), 2),
            "PyTorch, padded": (make_torch_step(lengths, heads, width, 1), 10),
        }
        label = f"causal, {batch} {draw.__name__.removeprefix('draw_')}, {heads} heads of {width}"
        yield from compare_steps(
            label, make_rowax_step(lengths, lengths, heads, width, True), peers
        )


def benchmark_equal():
    for batch, length, heads, width in [(32, 256, 4, 64), (512, 16, 2, 32)]:
        attend = functools.partial(jax.nn.dot_product_attention, is_causal=True)
        peer, _ = make_jax_step(attend, tuple(draw_normal(3, batch, length, heads, width)))
        rowax_step = make_rowax_step([length] * batch, [length] * batch, heads, width, True)
        yield from compare_steps(
            f"causal, {batch} of {length}, {heads} heads of {width}", rowax_step, {"JAX": (peer, 1)}
        )


def benchmark_candidates():
    lengths = draw_histories(512)
    peers = {"PyTorch, 8 buckets": (make_torch_step(lengths, 4, 32, 8, queries=1), 2)}
    yield from compare_steps(
        "one query each, 512 histories", make_rowax_step([1] * 512, lengths, 4, 32, False), peers
    )


def run_benchmarks():
    return run_sections(benchmark_causal, benchmark_equal, benchmark_candidates)


if __name__ == "__main__":
    print_report(run_benchmarks())
