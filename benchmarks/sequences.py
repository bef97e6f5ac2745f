"""The sequence operators, forward and backward, beside PyTorch and plain JAX.

python benchmarks/sequences.py [pool] [softmax] [conv] [capacity] [layout]

rowax uses the default capacity. Its peers get the exact length, and precomputed indices.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from timing import Comparison, benchmark_interleaved, print_report, run_sections, time_call
from torch.nn import functional

import rowax as rx
from rowax._src.containers import round_up_capacity

rng = np.random.default_rng(0)
# IMDB's lengths in tokens are close to log-normal, with a median of 200.
LENGTHS = {
    "128 reviews": rng.lognormal(5.36, 0.65, 128).astype(int),
    "4,096 phrases of 1 to 15": rng.integers(1, 16, 4096),
    "16 documents of 1,000 to 5,000": rng.integers(1000, 5000, 16),
}
WIDTHS = dict(zip(LENGTHS, (128, 64, 32), strict=True))


def draw_normal(*shape):
    return rng.standard_normal(shape, np.float32)


def draw_ragged(lengths, *row_shape, capacity_factor=1):
    capacity = capacity_factor * round_up_capacity(lengths.sum())
    return jax.device_put(
        rx.Ragged.from_lengths(draw_normal(lengths.sum(), *row_shape), lengths, capacity)
    )


def make_jax_step(function, inputs, *constants):
    """Return a step that computes the value of `function` and its VJP for `inputs`."""

    @jax.jit
    def run_vjp(inputs, constants, cotangent):
        out, pullback = jax.vjp(lambda *inputs: function(*inputs, *constants), *inputs)
        return out, pullback(cotangent)

    cotangent = draw_normal(*jax.eval_shape(function, *inputs, *constants).shape)
    arguments = jax.device_put((inputs, constants, cotangent))
    return lambda: jax.block_until_ready(run_vjp(*arguments))


def make_rowax_step(operator, x, *weights):
    def apply_operator(values, *rest):
        return jax.tree.leaves(operator(rx.Ragged(values, rest[-1]), *rest[:-1]))[0]

    return make_jax_step(apply_operator, (x.values, *weights), x.offsets)


def make_torch_step(function, *inputs):
    inputs = [torch.tensor(array, requires_grad=True) for array in inputs]
    cotangent = torch.randn(function(*inputs).shape)
    return lambda: torch.autograd.grad(function(*inputs), inputs, cotangent)


def select_fastest(steps):
    """Return the name and the function of the fastest of `steps`."""
    ms = benchmark_interleaved(steps, rounds=1, seconds=0.05, min_calls=2)
    name = min(ms, key=ms.get)
    return name, steps[name]


def compare_steps(label, step, *peer_groups):
    """Compare `step` with the fastest step in each of `peer_groups`: `({name: step}, target)`."""
    compile_s = time_call(step)
    peers = [(*select_fastest(steps), target) for steps, target in peer_groups]
    ms = benchmark_interleaved(
        {"rowax": step} | {name: call for name, call, _ in peers}, seconds=0.15
    )
    for name, _, target in peers:
        yield Comparison(label, ms["rowax"], name, ms[name], target, compile_s)


def make_segment_ids(lengths):
    return np.repeat(np.arange(len(lengths)), lengths)


def make_pooling_peers(lengths, width, mode):
    count, values = len(lengths), draw_normal(lengths.sum(), width)
    segment_ids, counts = torch.tensor(make_segment_ids(lengths)), torch.tensor(lengths)
    positions, starts = torch.arange(len(values)), counts.cumsum(0) - counts

    def pool_segments(x, segment_ids, counts):
        reduce = jax.ops.segment_max if mode == "max" else jax.ops.segment_sum
        pooled = reduce(x, segment_ids, count, indices_are_sorted=True)
        return pooled / counts[:, None] if mode == "mean" else pooled

    def index_add(x):
        sums = torch.zeros(count, width).index_add(0, segment_ids, x)
        return sums / counts[:, None] if mode == "mean" else sums

    variants = {
        "embedding_bag": lambda x: functional.embedding_bag(positions, x, starts, mode=mode),
        "segment_reduce": lambda x: torch.segment_reduce(x, mode, lengths=counts, unsafe=True),
    } | ({} if mode == "max" else {"index_add": index_add})
    steps = {
        f"PyTorch {name}": make_torch_step(variant, values) for name, variant in variants.items()
    }
    return steps | {
        "jax.ops.segment_*": make_jax_step(
            pool_segments, (values,), make_segment_ids(lengths), lengths
        )
    }


def benchmark_pool():
    for name, lengths in LENGTHS.items():
        for mode in ("sum", "mean", "max"):
            operator = functools.partial(rx.sequence_pool, mode=mode)
            yield from compare_steps(
                f"sequence_pool {mode}, {name}, D={WIDTHS[name]}",
                make_rowax_step(operator, draw_ragged(lengths, WIDTHS[name])),
                (make_pooling_peers(lengths, WIDTHS[name], mode), 2),
            )


def make_softmax_peers(lengths, *row_shape):
    count, scores = len(lengths), draw_normal(lengths.sum(), *row_shape)
    segment_ids, counts = torch.tensor(make_segment_ids(lengths)), torch.tensor(lengths)

    def normalize_segments(x, segment_ids):
        options = {"segment_ids": segment_ids, "num_segments": count, "indices_are_sorted": True}
        exponentials = jnp.exp(
            x - jax.ops.segment_max(jax.lax.stop_gradient(x), **options)[segment_ids]
        )
        return exponentials / jax.ops.segment_sum(exponentials, **options)[segment_ids]

    def normalize_with_index_add(x):
        maxima = torch.segment_reduce(x.detach(), "max", lengths=counts, unsafe=True)
        exponentials = (x - maxima.index_select(0, segment_ids)).exp()
        sums = torch.zeros_like(maxima).index_add(0, segment_ids, exponentials)
        return exponentials / sums.index_select(0, segment_ids)

    return {
        "jax.ops.segment_*": make_jax_step(
            normalize_segments, (scores,), make_segment_ids(lengths)
        ),
        "PyTorch index_add": make_torch_step(normalize_with_index_add, scores),
    }


def benchmark_softmax():
    for name, lengths in LENGTHS.items():
        for row_shape in ((), (8,)):
            yield from compare_steps(
                f"sequence_softmax, {name}, rows {list(row_shape)}",
                make_rowax_step(rx.sequence_softmax, draw_ragged(lengths, *row_shape)),
                (make_softmax_peers(lengths, *row_shape), 2),
            )


def make_torch_convolutions(window):
    """Return convolutions of zero-separated sequences `x[N, D]` with a filter `[W * D, M]`."""

    def conv2d(x, filter):
        kernel = filter.view(1, window, x.shape[1], -1).permute(3, 2, 0, 1)
        channels_last = x[None, None].permute(0, 3, 1, 2)
        return functional.conv2d(channels_last, kernel).permute(0, 2, 3, 1).flatten(0, 2)

    def multiply_windows(x, filter):
        return torch.cat([x[j : len(x) - window + 1 + j] for j in range(window)], 1) @ filter

    return {"conv2d": conv2d, "matmul": multiply_windows}


def benchmark_conv():
    for (name, lengths), window in zip(LENGTHS.items(), (3, 3, 5), strict=True):
        width = WIDTHS[name]
        filter = draw_normal(window * width, width)
        separated = draw_normal(lengths.sum() + (len(lengths) + 1) * (window // 2), width)
        variants = make_torch_convolutions(window).items()
        packed_torch = {
            f"PyTorch packed {n}": make_torch_step(variant, separated, filter)
            for n, variant in variants
        }
        layer = nnx.Conv(width, width, window, use_bias=False, rngs=nnx.Rngs(0))
        inputs = draw_normal(len(lengths), lengths.max(), width), layer
        padded = {"nnx.Conv padded": make_jax_step(lambda x, layer: layer(x), inputs)}
        operator = functools.partial(rx.sequence_conv, window=window)
        yield from compare_steps(
            f"sequence_conv, {name}, D=M={width}, window {window}",
            make_rowax_step(operator, draw_ragged(lengths, width), filter),
            (packed_torch, 1.3),
            (padded, 3),
        )


def benchmark_capacity():
    for name, lengths in list(LENGTHS.items())[:2]:
        width = WIDTHS[name]
        cases = {
            "sequence_pool sum": (functools.partial(rx.sequence_pool, mode="sum"), width),
            "sequence_pool max": (functools.partial(rx.sequence_pool, mode="max"), width),
            "sequence_softmax": (rx.sequence_softmax, 1),
            "sequence_reverse": (rx.sequence_reverse, width),
            "sequence_conv": (
                functools.partial(rx.sequence_conv, window=3),
                width,
                draw_normal(3 * width, width),
            ),
        }
        for label, (operator, row_width, *weights) in cases.items():
            once, twice = (
                make_rowax_step(
                    operator, draw_ragged(lengths, row_width, capacity_factor=factor), *weights
                )
                for factor in (1, 2)
            )
            peer_group = ({"rowax, default capacity": once}, 1 / 1.2)
            yield from compare_steps(f"{label}, {name}, twice the capacity", twice, peer_group)


def benchmark_layout():
    name, lengths = next(iter(LENGTHS.items()))
    x, values, max_length = (
        draw_ragged(lengths, 128),
        draw_normal(lengths.sum(), 128),
        int(lengths.max()),
    )
    segment_ids, ends = torch.tensor(make_segment_ids(lengths)), np.cumsum(lengths)
    reversed_indices = torch.tensor(
        np.repeat(2 * ends - lengths - 1, lengths) - np.arange(ends[-1])
    )
    padded_indices = segment_ids * max_length + torch.tensor(
        np.arange(ends[-1]) - np.repeat(ends - lengths, lengths)
    )
    expand = functools.partial(rx.sequence_expand, capacity=x.capacity)
    per_sequence = draw_normal(len(lengths), 128)
    cases = {
        "sequence_reverse": (
            make_rowax_step(rx.sequence_reverse, x),
            make_torch_step(lambda x: x.index_select(0, reversed_indices), values),
        ),
        "sequence_pad": (
            make_rowax_step(functools.partial(rx.sequence_pad, length=max_length), x),
            make_torch_step(
                lambda x: torch.zeros(len(lengths) * max_length, 128).index_copy_(
                    0, padded_indices, x
                ),
                values,
            ),
        ),
        "sequence_expand": (
            make_jax_step(expand, (per_sequence,), lengths),
            make_torch_step(lambda x: x.index_select(0, segment_ids), per_sequence),
        ),
    }
    for label, (step, peer) in cases.items():
        yield from compare_steps(
            f"{label}, {name}, D=128", step, ({"PyTorch indexing": peer}, None)
        )


def run_benchmarks():
    return run_sections(
        benchmark_pool, benchmark_softmax, benchmark_conv, benchmark_capacity, benchmark_layout
    )


if __name__ == "__main__":
    print_report(run_benchmarks())
