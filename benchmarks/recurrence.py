"""GRUs and LSTMs on packed sequences, beside PyTorch's `PackedSequence` and a padded `lax.scan`.

Usage: python benchmarks/recurrence.py [reviews] [long_tailed] [equal]
Each step takes a loss over all outputs, and its gradient for the inputs and the weights. Padding is
to the longest sequence of the batch.
"""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from jax import lax
from routing import TORCH_DEVICE, make_blocking_call
from timing import (
    Comparison,
    benchmark_interleaved,
    measure_memory_mb,
    print_report,
    run_sections,
    time_call,
)

import rowax as rx

CELLS = {"GRU": (nnx.GRUCell, torch.nn.GRU), "LSTM": (nnx.OptimizedLSTMCell, torch.nn.LSTM)}


def draw_lengths(distribution, batch):
    """Draw equal lengths, log-normal ones like IMDB's, or heavy-tailed ones like user histories."""
    rng = np.random.default_rng(0)
    if distribution == "equal":
        return np.full(batch, 100)
    if distribution == "reviews":
        return rng.lognormal(5.36, 0.65, batch).astype(int)
    return np.minimum(10 * (1 + rng.pareto(1.1, batch)), 500).astype(int)


def make_jax_steps(name, width, lengths):
    """Return a jitted step and its arguments, for rowax and for the padded scan."""
    graph, weights = nnx.split(CELLS[name][0](width, width, rngs=nnx.Rngs(0)))
    rng = np.random.default_rng(1)
    x = rx.Ragged.from_lists([rng.standard_normal((n, width), np.float32) for n in lengths])

    def compute_packed_loss(weights, values, offsets):
        outputs = rx.nn.SequenceRNN(nnx.merge(graph, weights))(rx.Ragged(values, offsets))
        return jnp.square(outputs.values).sum()

    def compute_padded_loss(weights, rows, mask):
        cell = nnx.merge(graph, weights)
        _, outputs = lax.scan(
            cell.__call__, cell.initialize_carry(rows.shape[1:], nnx.Rngs(0)), rows
        )
        return jnp.square(outputs * mask[..., None]).sum()

    rows = rx.sequence_pad(x, int(lengths.max()))[0].swapaxes(0, 1)
    mask = np.arange(len(rows))[:, None] < lengths
    arguments = {compute_packed_loss: (x.values, x.offsets), compute_padded_loss: (rows, mask)}
    return [
        (jax.jit(jax.value_and_grad(loss, (0, 1))), weights, *jax.device_put(inputs))
        for loss, inputs in arguments.items()
    ]


def make_torch_step(name, width, lengths):
    layer = CELLS[name][1](width, width).to(TORCH_DEVICE)
    rows = [torch.randn(n, width, device=TORCH_DEVICE) for n in lengths]
    x = torch.nn.utils.rnn.pack_sequence(rows, enforce_sorted=False)
    leaves = [x.data.requires_grad_(), *layer.parameters()]
    return lambda: torch.autograd.grad(layer(x)[0].data.square().sum(), leaves)[0][0, 0].item()


def compare_steps(distribution, name, width, batch):
    lengths = draw_lengths(distribution, batch)
    packed, padded = make_jax_steps(name, width, lengths)
    compile_s = time_call(make_blocking_call(*packed))
    np.testing.assert_allclose(
        make_blocking_call(*packed)()[0], make_blocking_call(*padded)()[0], rtol=1e-2
    )
    times = benchmark_interleaved(
        {"rowax": make_blocking_call(*packed), "padded": make_blocking_call(*padded)},
        rounds=2,
        min_calls=1,
    )
    label = f"{name} of {width}, {batch} {distribution} sequences"
    note = f"mean length {lengths.mean():.0f}, longest {lengths.max()}"
    peer = "padded lax.scan", times["padded"], 1 if distribution == "equal" else 3
    yield Comparison(label, times["rowax"], *peer, compile_s, measure_memory_mb(*packed), note)
    if distribution != "equal":
        peer_ms = benchmark_interleaved(
            {"": make_torch_step(name, width, lengths)}, rounds=1, min_calls=1
        )[""]
        yield Comparison(label, times["rowax"], "PyTorch PackedSequence", peer_ms, 4)


def benchmark_reviews():
    for case in [("GRU", 64, 32), ("LSTM", 256, 32), ("LSTM", 64, 128)]:
        yield from compare_steps("reviews", *case)


def benchmark_long_tailed():
    for case in [("LSTM", 64, 32), ("GRU", 256, 128), ("GRU", 128, 512)]:
        yield from compare_steps("long-tailed", *case)


def benchmark_equal():
    for case in [("GRU", 64, 32), ("LSTM", 256, 128)]:
        yield from compare_steps("equal", *case)


def run_benchmarks():
    yield from run_sections(benchmark_reviews, benchmark_long_tailed, benchmark_equal)


if __name__ == "__main__":
    print_report(run_benchmarks())
