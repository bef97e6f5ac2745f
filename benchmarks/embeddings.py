"""Pooled lookups with sparse optimizers, beside PyTorch and FBGEMM.

Sections: headline, odd_shapes, guarded, floor, scale, shapes, forward, dispatch, eager.
"""

import itertools
import re
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from timing import (
    Comparison,
    benchmark_interleaved,
    measure_memory_mb,
    print_report,
    run_sections,
    time_call,
)
from workloads import TrainingStep, draw_bags, draw_ids

import rowax as rx

warnings.filterwarnings("ignore", "Sparse invariant checks")
LEARNING_RATE = 0.01
OPTIMIZERS = {
    "adagrad": (rx.optim.adagrad(LEARNING_RATE), torch.optim.Adagrad, EmbOptimType.EXACT_ADAGRAD),
    "lazy_adam": (rx.optim.lazy_adam(LEARNING_RATE, tables=True), torch.optim.SparseAdam, None),
    "sgd": (rx.optim.sgd(LEARNING_RATE), torch.optim.SGD, EmbOptimType.EXACT_SGD),
    "rowwise_adagrad": (
        rx.optim.rowwise_adagrad(LEARNING_RATE, tables=True),
        None,
        EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    ),
}


def make_rowax_step(tx, shape, bags, targets, dtype=jnp.float32, implementation="auto"):
    def loss_fn(table, ids):
        return ((rx.lookup_pool(table, ids) - targets) ** 2).mean()

    batches = [rx.Ragged(*bag) for bag in bags]
    table = jnp.full(shape, 0.1, dtype)
    return TrainingStep(loss_fn, table, tx, batches, implementation=implementation)


def make_torch_step(layer, optimizer, bags, targets):
    batches = itertools.cycle([[torch.from_numpy(x).long() for x in bag] for bag in bags])
    targets = torch.from_numpy(targets)

    def step():
        torch.nn.functional.mse_loss(layer(*next(batches)).float(), targets).backward()
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()

    return step


def make_peer_steps(optimizer, shape, bags, targets, low_precision=False, fused=True):
    _, optimizer_type, fused_type = OPTIMIZERS[optimizer]
    steps = {}
    if optimizer_type:
        # PyTorch's sparse optimizers take no bfloat16 on the CPU, so it keeps float32.
        layer = torch.nn.EmbeddingBag.from_pretrained(
            torch.full(shape, 0.1), False, mode="sum", sparse=True, include_last_offset=True
        )
        steps["PyTorch"] = make_torch_step(
            layer, optimizer_type(layer.parameters(), LEARNING_RATE), bags, targets
        )
    if fused_type and fused:
        layer = SplitTableBatchedEmbeddingBagsCodegen(
            [(*shape, EmbeddingLocation.HOST, ComputeDevice.CPU)],
            optimizer=fused_type,
            learning_rate=LEARNING_RATE,
            weights_precision=SparseType.FP16 if low_precision else SparseType.FP32,
        )
        steps["FBGEMM"] = make_torch_step(layer, None, bags, targets)
    return steps


def make_workload(num_rows=10**6, width=64, batch=1024, skew="zipf"):
    targets = np.random.default_rng(1).standard_normal((batch, width), np.float32)
    return (num_rows, width), draw_bags(num_rows, batch, skew=skew), targets


def compare_steps(optimizer, target=2, dtype=jnp.float32, implementation="auto", **sizes):
    workload = make_workload(**sizes)
    rowax_step = make_rowax_step(OPTIMIZERS[optimizer][0], *workload, dtype, implementation)
    compile_s = time_call(rowax_step)
    peers = make_peer_steps(
        optimizer, *workload, dtype != jnp.float32, fused=implementation == "auto"
    )
    times = benchmark_interleaved({"rowax": rowax_step, **peers})
    peer = min(peers, key=times.get)
    details = [f"{key} {value}" for key, value in sizes.items()]
    details += [jnp.dtype(dtype).name] * (dtype != jnp.float32) + ["xla"] * (
        implementation == "xla"
    )
    memory = measure_memory_mb(rowax_step.step, *rowax_step.get_arguments())
    label = ", ".join([optimizer, *details])
    return Comparison(label, times["rowax"], peer, times[peer], target, compile_s, memory)


def benchmark_headline():
    yield compare_steps("adagrad", 8)
    yield compare_steps("lazy_adam", 8)
    yield compare_steps("sgd")
    yield compare_steps("rowwise_adagrad")
    yield compare_steps("adagrad", 1, implementation="xla")


def benchmark_odd_shapes():
    for optimizer in ("adagrad", "lazy_adam"):
        yield compare_steps(optimizer, 8, num_rows=600_000, width=40, batch=1500)
        yield compare_steps(optimizer, 8, num_rows=1_500_000, width=96, batch=700)


def benchmark_guarded():
    """Measure the overhead of `apply_if_finite`."""
    shape, bags, targets = make_workload()
    for name, (tx, *_) in OPTIMIZERS.items():
        steps = [
            make_rowax_step(x, shape, bags, targets) for x in (tx, rx.optim.apply_if_finite(tx, 3))
        ]
        unguarded_ms, guarded_ms = benchmark_interleaved(
            dict(enumerate(steps)), rounds=10, seconds=0.1
        ).values()
        memory = measure_memory_mb(steps[1].step, *steps[1].get_arguments())
        yield Comparison(
            f"apply_if_finite({name})",
            guarded_ms,
            "rowax, unguarded",
            unguarded_ms,
            1 / 1.2,
            None,
            memory,
        )


def benchmark_floor():
    """Compare with a lower bound: one random-access read and write of each distinct row."""
    shape, bags, targets = make_workload()
    names = "sgd", "rowwise_adagrad"
    steps = {name: make_rowax_step(OPTIMIZERS[name][0], shape, bags, targets) for name in names}
    table, pool = jnp.full(shape, 0.1), jax.jit(rx.lookup_pool)
    ids = jnp.asarray(draw_ids(np.random.default_rng(0), shape[0], (16384, 32), "uniform"))
    times = benchmark_interleaved({"read": lambda: pool(table, ids).block_until_ready(), **steps})
    min_ms = 2 * len(np.unique(bags[0][0])) * times["read"] / ids.size
    note = f"random rows are read at {ids.size * table[0].nbytes / times['read'] / 1e6:.0f} GB/s"
    for name in steps:
        yield Comparison(name, times[name], "memory bandwidth bound", min_ms, note=note)


def benchmark_shapes():
    for width in (16, 100, 256, 300):
        yield compare_steps("adagrad", width=width)
    yield compare_steps("sgd", num_rows=50_000, width=2048, batch=128)
    yield compare_steps("lazy_adam", num_rows=30_000, width=4096, batch=32)
    for batch in (1, 64, 16384):
        yield compare_steps("adagrad", batch=batch)
    yield compare_steps("adagrad", skew="uniform")
    yield compare_steps("sgd", skew="uniform")
    yield compare_steps("sgd", batch=16384)
    yield compare_steps("rowwise_adagrad", width=128, batch=4096, skew="uniform")
    yield compare_steps("adagrad", num_rows=1000)
    yield compare_steps("adagrad", dtype=jnp.bfloat16)
    yield compare_steps("lazy_adam", dtype=jnp.bfloat16, width=48, batch=300)


def benchmark_scale():
    sizes = 10**6, 4 * 10**6, 10**7
    steps = {
        rows: make_rowax_step(OPTIMIZERS["adagrad"][0], *make_workload(rows)) for rows in sizes
    }
    small, middle, large = benchmark_interleaved(steps, rounds=8).values()
    del steps[sizes[1]]
    yield Comparison("adagrad, 4M rows", middle, "rowax, 1M rows", small, 1 / 1.3)
    steps[10**7].batches = steps[10**6].batches
    same_small, same_large = benchmark_interleaved(steps).values()
    del steps
    peak = subprocess.run([sys.executable, __file__, "--peak"], capture_output=True, check=True)
    note = f"the process peaks at {float(peak.stdout.split()[-1]):.3f}x table and state"
    note += f"; with the ids of the 1M table it takes {same_large / same_small:.2f}x as long"
    yield Comparison("adagrad, 10M rows", large, "rowax, 1M rows", small, 1 / 1.3, note=note)


def measure_peak_memory():
    def read_peak_bytes():
        # getrusage would report the parent's peak.
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024

    import_bytes = read_peak_bytes()
    step = make_rowax_step(OPTIMIZERS["adagrad"][0], *make_workload(10**7))
    for _ in range(50):
        step()
    return (read_peak_bytes() - import_bytes) / (2 * step.params.nbytes)


def benchmark_forward():
    rng = np.random.default_rng(0)
    table, peer_table = jnp.full((10**6, 64), 0.1), torch.full((10**6, 64), 0.1)
    for size, pooled in itertools.product((32, 256, 1024, 4096, 32768, 524288), (False, True)):
        count = min(max(2**21 // size, 4), 1024)
        ids = [draw_ids(rng, 10**6, (size // 32, 32)) for _ in range(count)]
        rowax_ids = itertools.cycle(jax.device_put(ids))
        peer_ids = itertools.cycle([torch.from_numpy(x).long() for x in ids])
        operator = rx.lookup_pool if pooled else rx.lookup
        functional = torch.nn.functional
        peer = functional.embedding_bag if pooled else functional.embedding
        options = {"mode": "sum"} if pooled else {}
        jitted = jax.jit(operator)
        times = benchmark_interleaved(
            {
                "jit": lambda f=jitted, x=rowax_ids: f(table, next(x)).block_until_ready(),
                "eager": lambda f=operator, x=rowax_ids: f(table, next(x)).block_until_ready(),
                "PyTorch": lambda f=peer, x=peer_ids, o=options: f(next(x), peer_table, **o),
            },
            seconds=0.1,
        )
        note = f"eager: {times['eager']:.3g} ms"
        label = f"{operator.__name__}, {size} ids, forward"
        yield Comparison(label, times["jit"], "PyTorch", times["PyTorch"], 1, note=note)


def benchmark_dispatch():
    """Compare JAX's dispatch overhead with PyTorch's smallest lookup."""
    ids, negate = jnp.zeros((1, 32), jnp.int32), jax.jit(jnp.negative)
    peer_ids, table = torch.zeros((1, 32), dtype=torch.long), torch.ones((1000, 64))
    steps = {
        "JAX": lambda: negate(ids).block_until_ready(),
        "PyTorch": lambda: torch.nn.functional.embedding(peer_ids, table),
    }
    times = benchmark_interleaved(steps)
    yield Comparison(
        "lookup, 32 ids, JAX's dispatch alone", times["JAX"], "PyTorch", times["PyTorch"]
    )


def benchmark_eager():
    """Time only the gradient, because nothing is donated without `jit`."""
    shape, bags, _ = make_workload()
    table, ids = jnp.full(shape, 0.1), jnp.asarray(bags[0][0]).reshape(-1, 32)
    steps = {
        "rowax": lambda: rx.grad(lambda t: rx.lookup_pool(t, ids).sum())(table),
        "jax.grad": lambda: jax.grad(lambda t: t[ids].sum())(table),
    }
    times = benchmark_interleaved(
        {name: lambda f=f: jax.block_until_ready(f()) for name, f in steps.items()}
    )
    yield Comparison("rx.grad without jit", times["rowax"], "jax.grad", times["jax.grad"], 2)


def run_benchmarks():
    return run_sections(
        benchmark_headline,
        benchmark_odd_shapes,
        benchmark_guarded,
        benchmark_floor,
        benchmark_scale,
        benchmark_shapes,
        benchmark_forward,
        benchmark_dispatch,
        benchmark_eager,
    )


if __name__ == "__main__":
    print(measure_peak_memory()) if "--peak" in sys.argv else print_report(run_benchmarks())
