"""A row-wise Adagrad step of `nn.EmbedFields`, beside FBGEMM's batched tables.

Sections: headline, shapes, stacks.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from flax import nnx
from timing import (
    Comparison,
    benchmark_interleaved,
    measure_memory_mb,
    print_report,
    run_sections,
    time_call,
)
from workloads import TrainingStep, draw_ids

import rowax as rx

LEARNING_RATE = 0.01
BATCH_COUNT = 8


def draw_batch(rng, sizes, batch, max_length):
    """Draw bags of up to `max_length` ids for even fields, and one id per example for odd ones."""
    fields = {}
    for index, (name, size) in enumerate(sizes.items()):
        if max_length == 1 or index % 2:
            fields[name] = draw_ids(rng, size, batch)
            continue
        lengths = rng.permutation(np.arange(batch) % (max_length + 1))
        ids = draw_ids(rng, size, lengths.sum())
        fields[name] = rx.Ragged.from_lengths(ids, lengths, 1 << (len(ids) - 1).bit_length())
    return fields


def make_fbgemm_step(sizes, width, batches, targets):
    """Return a step whose batches are converted to FBGEMM's `(indices, offsets)` before timing."""

    def concatenate_fields(batch):
        bags = [
            x if isinstance(x, rx.Ragged) else rx.Ragged(x, np.arange(len(x) + 1)) for x in batch
        ]
        ids = np.concatenate([x.values[: x.offsets[-1]] for x in bags])
        offsets = np.cumsum(np.concatenate([[0], *(x.lengths for x in bags)]))
        return torch.from_numpy(ids).long(), torch.from_numpy(offsets).long()

    layer = SplitTableBatchedEmbeddingBagsCodegen(
        [(size, width, EmbeddingLocation.HOST, ComputeDevice.CPU) for size in sizes],
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=LEARNING_RATE,
    )
    inputs = itertools.cycle([concatenate_fields(batch) for batch in batches])
    targets = torch.from_numpy(targets).flatten(1)
    return lambda: torch.nn.functional.mse_loss(layer(*next(inputs)), targets).backward()


def compare_with_fbgemm(label, rowax_step, peer, targets, target):
    jax.block_until_ready(rowax_step.get_arguments())
    compile_s = time_call(rowax_step)
    loss_fn, rows = jax.jit(jax.value_and_grad(lambda x, y: ((x - y) ** 2).mean())), targets + 1
    steps = {
        "rowax": rowax_step,
        "FBGEMM": peer,
        "loss": lambda: jax.block_until_ready(loss_fn(rows, targets)),
    }
    times = benchmark_interleaved(steps, seconds=0.2)
    note = f"the loss and its gradient alone take {times['loss']:.2g} ms"
    memory = measure_memory_mb(rowax_step.step, *rowax_step.get_arguments())
    return Comparison(
        label, times["rowax"], "FBGEMM", times["FBGEMM"], target, compile_s, memory, note
    )


def compare_steps(count, width, batch, max_length, target=6):
    rng = np.random.default_rng(0)
    rows = rng.permutation(np.geomspace(3, 2e6, count).astype(int)).tolist()
    sizes = {f"field {index:03}": size for index, size in enumerate(rows)}
    batches = [draw_batch(rng, sizes, batch, max_length) for _ in range(BATCH_COUNT)]
    targets = rng.standard_normal((batch, count, width), np.float32)
    init = jax.nn.initializers.constant(0.1)
    layer = rx.nn.EmbedFields(sizes, width, embedding_init=init, rngs=nnx.Rngs(0))
    graph, params = nnx.split(layer)

    def loss_fn(params, batch):
        ids, targets = batch
        return ((nnx.merge(graph, params)(ids) - targets) ** 2).mean()

    tx, device_targets = (
        rx.optim.rowwise_adagrad(LEARNING_RATE, tables="embedding"),
        jnp.asarray(targets),
    )
    rowax_step = TrainingStep(
        loss_fn, nnx.to_pure_dict(params), tx, [(ids, device_targets) for ids in batches]
    )
    peer = make_fbgemm_step(rows, width, [ids.values() for ids in batches], targets)
    description = "one-hot" if max_length == 1 else f"half with bags of up to {max_length}"
    return compare_with_fbgemm(
        f"{count} fields, {description}, width {width}, batch {batch}",
        rowax_step,
        peer,
        device_targets,
        target,
    )


def benchmark_headline():
    yield compare_steps(26, 16, 2048, 1)
    yield compare_steps(26, 64, 2048, 1)
    yield compare_steps(26, 32, 2048, 20)
    yield compare_steps(100, 16, 2048, 1)
    yield compare_steps(100, 32, 1024, 20)


def benchmark_shapes():
    yield compare_steps(26, 16, 128, 1)
    yield compare_steps(40, 48, 8192, 5)
    yield compare_steps(60, 64, 512, 100)
    yield compare_steps(300, 16, 512, 1)


def benchmark_stacks():
    """Time a stack of tables `[F, V, D]`, read by JAX's indexing and by `vmap(rx.lookup)`."""
    rng, (count, rows, width), batch = np.random.default_rng(0), (26, 100_000, 32), 2048
    batches = [draw_ids(rng, rows, (batch, count)) for _ in range(BATCH_COUNT)]
    targets = rng.standard_normal((batch, count, width), np.float32)
    peer = make_fbgemm_step([rows] * count, width, [ids.T for ids in batches], targets)
    reads = {
        "t[arange(F), ids]": lambda stack, ids: stack[jnp.arange(count), ids],
        "vmap(rx.lookup)": jax.vmap(rx.lookup, (0, 1), 1),
    }

    def loss_fn(read, stack, batch):
        return ((read(stack, batch[0]) - batch[1]) ** 2).mean()

    tx, device_targets = (
        rx.optim.rowwise_adagrad(LEARNING_RATE, tables=True, stacks=True),
        jnp.asarray(targets),
    )
    for name, read in reads.items():
        stack, inputs = jnp.full((count, rows, width), 0.1), [(x, device_targets) for x in batches]
        rowax_step = TrainingStep(functools.partial(loss_fn, read), stack, tx, inputs)
        yield compare_with_fbgemm(
            f"a stack of 26 tables, {name}", rowax_step, peer, device_targets, 2
        )


def run_benchmarks():
    return run_sections(benchmark_headline, benchmark_shapes, benchmark_stacks)


if __name__ == "__main__":
    print_report(run_benchmarks())
