"""A `CnnNet` training step beside the same net in PyTorch, on IMDB's batches and on others."""

import itertools

import numpy as np
import optax
import torch
from bow import draw_zipf_batches, load_imdb_batches
from flax import nnx
from sequences import make_torch_convolutions, select_fastest
from timing import Comparison, benchmark_interleaved, measure_memory_mb, print_report, time_call
from torch import nn
from workloads import TrainingStep

import rowax as rx


def make_rowax_step(num_rows, batches):
    graph, params = nnx.split(rx.models.CnnNet(num_rows, rngs=nnx.Rngs(0)))

    def loss(params, batch):
        logits = nnx.merge(graph, params)(batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    return TrainingStep(loss, params, rx.optim.adagrad(0.01), batches)


def insert_separators(ids, labels, separator_id):
    """Return ids with `separator_id` around each text, window indices, offsets and labels."""
    token_count = ids.offsets[-1]
    window_indices = np.arange(token_count) + np.repeat(np.arange(len(ids)), ids.lengths)
    words = np.insert(ids.values[:token_count], ids.offsets, separator_id)
    return [torch.tensor(x).long() for x in (words, window_indices, ids.offsets[:-1], labels)]


def make_torch_step(num_rows, batches, convolve):
    """Return a step on packed texts, with a sparse table and with tanh after the max pooling."""
    torch.sparse.check_sparse_tensor_invariants.disable()
    table = nn.Embedding(num_rows + 1, 128, padding_idx=num_rows, sparse=True)
    nn.init.xavier_uniform_(table.weight[:num_rows])
    filter = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * 128, 128)))
    bias = nn.Parameter(torch.zeros(128))
    head = nn.Sequential(nn.Tanh(), nn.Linear(128, 96), nn.Linear(96, 2))
    parameters = [table.weight, filter, bias, *head.parameters()]
    optimizer = torch.optim.Adagrad(parameters, lr=0.01, eps=1e-6)
    cycle = itertools.cycle([insert_separators(*batch, num_rows) for batch in batches])

    def run_step():
        words, window_indices, starts, labels = next(cycle)
        optimizer.zero_grad()
        features = convolve(table(words), filter)
        maxima = nn.functional.embedding_bag(window_indices, features, starts, mode="max")
        nn.functional.cross_entropy(head(maxima + bias), labels).backward()
        optimizer.step()

    return run_step


def make_warm_step(num_rows, batches):
    step = make_rowax_step(num_rows, batches)
    compile_s = time_call(step)
    for _ in batches:
        step()
    return step, compile_s, measure_memory_mb(step.step, *step.get_arguments())


def compare_steps(label, num_rows, batches, target=None):
    step, *costs = make_warm_step(num_rows, batches)
    convolutions = make_torch_convolutions(3).items()
    name, peer = select_fastest(
        {name: make_torch_step(num_rows, batches, convolve) for name, convolve in convolutions}
    )
    ms = benchmark_interleaved({"rowax": step, "torch": peer}, seconds=0.6)
    return Comparison(
        label, ms["rowax"], f"PyTorch packed {name}, sparse", ms["torch"], target, *costs
    )


def compare_double_capacity(num_rows, batches):
    padded_batches = [
        (rx.Ragged.from_lengths(ids.values, ids.lengths, 2 * ids.capacity), labels)
        for ids, labels in batches
    ]
    (once, *_), (twice, *costs) = (
        make_warm_step(num_rows, inputs) for inputs in (batches, padded_batches)
    )
    ms = benchmark_interleaved({"once": once, "twice": twice})
    label = "CnnNet step, IMDB, twice the capacity"
    return Comparison(label, ms["twice"], "rowax, default capacity", ms["once"], 1 / 1.2, *costs)


def run_benchmarks():
    if imdb := load_imdb_batches(128):
        yield compare_steps("CnnNet step, IMDB batches of 128", len(imdb[0]), imdb[1], target=10)
        yield compare_double_capacity(len(imdb[0]), imdb[1])
    for num_rows, batch_size, length in [(20_000, 128, 20), (500_000, 128, 400)]:
        label = f"CnnNet step, {num_rows:,} words, {batch_size:,} texts of {length}"
        yield compare_steps(label, num_rows, draw_zipf_batches(num_rows, batch_size, length))


if __name__ == "__main__":
    print_report(run_benchmarks())
