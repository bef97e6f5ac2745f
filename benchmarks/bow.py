"""A `BowNet` training step beside the same net in PyTorch, on IMDB's batches and on others."""

import itertools
import os
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from timing import Comparison, benchmark_interleaved, measure_memory_mb, print_report, time_call

import rowax as rx

# Each implementation cycles through this many batches, so that its rows are not cached.
BATCH_COUNT = 32


def load_imdb_batches(batch_size):
    """Return the vocabulary and some batches of the reviews in $ROWAX_IMDB, or None."""
    if "ROWAX_IMDB" not in os.environ:
        print("Skipping IMDB: set ROWAX_IMDB to a directory with train.tsv.gz and imdb.vocab.")
        return None
    directory = Path(os.environ["ROWAX_IMDB"])
    examples = rx.data.read_labelled(directory / "train.tsv.gz")
    vocabulary = rx.data.Vocabulary.load(directory / "imdb.vocab")
    columns = vocabulary.encode(examples.texts), examples.label_indices(["0", "1"])
    batcher = rx.data.Batcher(*columns, batch_size=batch_size)
    return vocabulary, list(itertools.islice(batcher, min(BATCH_COUNT, len(batcher) - 1)))


def draw_zipf_batches(num_rows, batch_size, length):
    rng = np.random.default_rng(0)
    lengths = rng.poisson(length, BATCH_COUNT * batch_size)
    ids = rng.permutation(num_rows)[(num_rows ** rng.random(lengths.sum())).astype(int) - 1]
    columns = rx.Ragged.from_lengths(ids, lengths), rng.integers(2, size=len(lengths))
    return list(rx.data.Batcher(*columns, batch_size=batch_size))


def make_rowax_step(num_rows, batches):
    graph, params = nnx.split(rx.models.BowNet(num_rows, rngs=nnx.Rngs(0)))
    tx = rx.optim.adagrad(0.01)
    carry, cycle = [params, tx.init(params)], itertools.cycle(batches)

    def loss_fn(params, ids, labels):
        logits = nnx.merge(graph, params)(ids)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, ids, labels):
        loss, grads = rx.value_and_grad(loss_fn)(params, ids, labels)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    def run_step():
        *carry[:], loss = step(*carry, *next(cycle))
        jax.block_until_ready((loss, carry[0]["embed"]))

    compile_s = time_call(run_step)
    for _ in batches:
        run_step()
    return run_step, compile_s, measure_memory_mb(step, *carry, *batches[0])


def make_torch_step(num_rows, batches):
    import torch
    from torch import nn

    torch.sparse.check_sparse_tensor_invariants.disable()
    bag = nn.EmbeddingBag(num_rows, 128, mode="sum", sparse=True, include_last_offset=True)
    nn.init.xavier_uniform_(bag.weight)
    layers = [nn.Linear(128, 128), nn.Linear(128, 96), nn.Linear(96, 2)]
    head = nn.Sequential(*(module for layer in layers for module in (nn.Tanh(), layer)))
    optimizer = torch.optim.Adagrad([bag.weight, *head.parameters()], lr=0.01, eps=1e-6)
    arrays = [(ids.values[: ids.offsets[-1]], ids.offsets, labels) for ids, labels in batches]
    cycle = itertools.cycle([[torch.tensor(x).long() for x in batch] for batch in arrays])

    def run_step():
        ids, offsets, labels = next(cycle)
        optimizer.zero_grad()
        nn.functional.cross_entropy(head(bag(ids, offsets)), labels).backward()
        optimizer.step()

    return run_step


def compare_steps(label, num_rows, batches, target=None):
    run_step, compile_s, memory_mb = make_rowax_step(num_rows, batches)
    ms = benchmark_interleaved(
        {"rowax": run_step, "torch": make_torch_step(num_rows, batches)}, seconds=0.5
    )
    return Comparison(
        label, ms["rowax"], "PyTorch sparse", ms["torch"], target, compile_s, memory_mb
    )


def run_benchmarks():
    if imdb := load_imdb_batches(128):
        yield compare_steps("BowNet step, IMDB batches of 128", len(imdb[0]), imdb[1], target=5)
    for num_rows, batch_size, length in [(20_000, 32, 20), (1_000_000, 1024, 60)]:
        label = f"BowNet step, {num_rows:,} words, {batch_size:,} texts of {length}"
        yield compare_steps(label, num_rows, draw_zipf_batches(num_rows, batch_size, length))


if __name__ == "__main__":
    print_report(run_benchmarks())
