"""`top_k` beside faiss's exact index, and `in_batch_softmax` beside PyTorch.

python benchmarks/retrieval.py [search] [other_searches] [in_batch]
"""

import functools

import jax
import numpy as np
from timing import (
    Comparison,
    benchmark_interleaved,
    measure_memory_mb,
    print_report,
    run_sections,
    time_call,
)
from workloads import draw_ids

import rowax as rx


def compare_searches(num_rows, width, cases):
    """Compare each of `cases`: `(query count, k, excluded ids per query, target)`."""
    import faiss

    rng = np.random.default_rng(0)
    rows = rng.random((num_rows, width), np.float32) - 0.5
    index, table = faiss.IndexFlatIP(width), jax.device_put(rows)
    index.add(rows)
    for batch, k, excluded_count, target in cases:
        queries = rng.standard_normal((batch, width), np.float32)
        seen = rx.Ragged.from_lists(rng.integers(0, num_rows, (batch, excluded_count)))
        arguments = jax.device_put((queries, table, seen if excluded_count else None))
        search = jax.jit(
            lambda queries, table, seen, k=k: rx.top_k(queries, table, k, exclude=seen)
        )

        def run_rowax(search=search, arguments=arguments):
            return jax.block_until_ready(search(*arguments))

        costs = time_call(run_rowax), measure_memory_mb(search, *arguments)
        run_peer = functools.partial(index.search, queries, k)
        if not excluded_count:
            np.testing.assert_allclose(run_rowax()[0], run_peer()[0], rtol=1e-4)
        times = benchmark_interleaved(
            {"rowax": run_rowax, "faiss": run_peer}, rounds=2, seconds=0.1, min_calls=1
        )
        label = f"top_k, {num_rows:,} x {width}, {batch:,} queries, k = {k}"
        note = f"{excluded_count} ids excluded per query, none in faiss" if excluded_count else ""
        yield Comparison(label, times["rowax"], "faiss", times["faiss"], target, *costs, note)


def benchmark_search():
    yield from compare_searches(
        1_000_000, 64, [(512, 10, 0, 1.2), (512, 100, 0, 1.2), (1, 10, 0, 1)]
    )


def benchmark_other_searches():
    yield from compare_searches(
        200_000, 100, [(20, 10, 0, None), (150, 1000, 0, None), (512, 20, 500, None)]
    )
    yield from compare_searches(50_000, 768, [(1, 10, 0, None), (128, 10, 0, None)])
    yield from compare_searches(3_000, 32, [(10_000, 50, 0, None)])


def make_torch_step(queries, candidates, ids, log_q):
    import torch

    queries, candidates, ids, log_q = map(torch.from_numpy, (queries, candidates, ids, log_q))
    inputs, labels = (queries.requires_grad_(), candidates.requires_grad_()), torch.arange(len(ids))

    def step():
        logits = torch.addmm(-log_q, queries / 0.1, candidates.T)
        logits.masked_fill_((ids[:, None] == ids).fill_diagonal_(False), -np.inf)
        loss = torch.nn.functional.cross_entropy(logits, labels)
        return loss.item(), torch.autograd.grad(loss, inputs)

    return step


@jax.jit
@jax.value_and_grad
def compute_loss_and_grads(vectors, ids, log_q):
    return rx.in_batch_softmax(*vectors, ids, log_q=log_q, temperature=0.1).mean()


def compare_losses(batch, width):
    rng = np.random.default_rng(0)
    vectors = tuple(rng.standard_normal((2, batch, width), np.float32) / np.float32(width**0.5))
    ids, log_q = draw_ids(rng, 1_000_000, batch), -10 * rng.random(batch, np.float32)
    arguments, run_peer = (
        jax.device_put((vectors, ids, log_q)),
        make_torch_step(*vectors, ids, log_q),
    )

    def run_rowax():
        return jax.block_until_ready(compute_loss_and_grads(*arguments))

    costs = time_call(run_rowax), measure_memory_mb(compute_loss_and_grads, *arguments)
    np.testing.assert_allclose(run_rowax()[0], run_peer()[0], rtol=1e-4)
    times = benchmark_interleaved({"rowax": run_rowax, "PyTorch": run_peer}, rounds=2, seconds=0.15)
    label = f"in_batch_softmax and its gradients, batch {batch:,} x {width}"
    return Comparison(label, times["rowax"], "PyTorch", times["PyTorch"], 2, *costs)


def benchmark_in_batch():
    for shape in [(256, 64), (1024, 64), (4096, 64), (1000, 100), (2048, 256)]:
        yield compare_losses(*shape)


def run_benchmarks():
    yield from run_sections(benchmark_search, benchmark_other_searches, benchmark_in_batch)


if __name__ == "__main__":
    print_report(run_benchmarks())
