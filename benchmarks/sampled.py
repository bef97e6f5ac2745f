"""Complete NCE steps (sampling, the gradients for x, weight and bias, and Adagrad) beside peers.

python benchmarks/sampled.py [per_example] [shared] [other_shapes] [unigram]

Paddle runs under $PADDLE_PYTHON and TensorFlow under $TF_PYTHON.
"""

import itertools
import math
import os
import subprocess
import tempfile
from pathlib import Path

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
from workloads import TrainingStep, draw_ids

import rowax as rx


def draw_inputs(classes, width, batch):
    rng = np.random.default_rng(0)
    return rng.standard_normal((batch, width), np.float32), draw_ids(rng, classes, (256, batch))


def draw_table(classes, width):
    return np.random.default_rng(0).random((classes, width), np.float32) * 0.2 - 0.1


def make_rowax_step(classes, width, batch, num_sampled, shared, bias=True):
    x, labels = draw_inputs(classes, width, batch)
    sampler = (rx.samplers.LogUniform if shared else rx.samplers.Uniform)(classes)
    params = {"x": x, "weight": draw_table(classes, width)}
    params |= {"bias": np.zeros(classes, np.float32)} if bias else {}

    def loss_fn(params, batch):
        options = {"sampler": sampler, "num_sampled": num_sampled, "shared": shared}
        return rx.nce(**params, **batch, **options).loss.mean()

    keys = jax.random.split(jax.random.key(0), len(labels))
    batches = [{"labels": row, "key": key} for row, key in zip(labels, keys, strict=True)]
    return TrainingStep(
        loss_fn, jax.tree.map(jax.numpy.array, params), rx.optim.adagrad(0.01), batches
    )


def make_torch_step(classes, width, batch, num_sampled, bias=True):
    import torch
    from torch.nn.functional import embedding, softplus

    torch.sparse.check_sparse_tensor_invariants.disable()
    x, labels = map(torch.from_numpy, draw_inputs(classes, width, batch))
    params = [x, torch.from_numpy(draw_table(classes, width)), torch.zeros(classes, 1)][: 2 + bias]
    optimizer = torch.optim.Adagrad([array.requires_grad_() for array in params], lr=0.01)
    batches, signs = itertools.cycle(labels.long()), torch.tensor([-1.0] + [1.0] * num_sampled)

    def step():
        ids = torch.cat([next(batches)[:, None], torch.randint(classes, (batch, num_sampled))], 1)
        logits = torch.bmm(embedding(ids, params[1], sparse=True), x[:, :, None])
        if bias:
            logits = logits + embedding(ids, params[2], sparse=True)
        optimizer.zero_grad()
        softplus(signs * (logits[..., 0] - math.log(num_sampled / classes))).sum(
            1
        ).mean().backward()
        optimizer.step()

    return step


def time_peer_ms(variable, script, classes, width, batch, *options):
    if variable not in os.environ:
        print(f"Skipped {script}: set ${variable}.")
        return None
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        x, labels = draw_inputs(classes, width, batch)
        np.savez(file.name, x=x, labels=labels)
        command = [os.environ[variable], Path(__file__).parent / "peers" / script, file.name]
        command += [str(int(option)) for option in (classes, *options)]
        return float(subprocess.run(command, check=True, capture_output=True).stdout.split()[-1])


def compare_steps(classes, width, batch, num_sampled, *, shared, bias=True, target=None):
    shape = (classes, width, batch, num_sampled)
    step = make_rowax_step(*shape, shared, bias)
    costs = time_call(step), measure_memory_mb(step.step, *step.get_arguments())
    times = benchmark_interleaved(
        {"rowax": step} | ({} if shared else {"PyTorch": make_torch_step(*shape, bias)})
    )
    del step
    if shared:
        times["TensorFlow"] = time_peer_ms("TF_PYTHON", "tf_nce.py", *shape)
    else:
        times["Paddle"] = time_peer_ms("PADDLE_PYTHON", "paddle_nce.py", *shape, bias)
    label = f"NCE, {classes:,} x {width}, batch {batch:,}, k = {num_sampled}"
    label += (" shared" if shared else " per example") + ("" if bias else ", no bias")
    rowax_ms = times.pop("rowax")
    yield from (
        Comparison(label, rowax_ms, peer, ms, target, *costs) for peer, ms in times.items() if ms
    )


def benchmark_per_example():
    yield from compare_steps(1_000_000, 128, 1024, 10, shared=False, target=8)


def benchmark_shared():
    yield from compare_steps(1_000_000, 128, 1024, 64, shared=True, target=4)


def benchmark_other_shapes():
    yield from compare_steps(200_000, 50, 256, 25, shared=False, bias=False)
    yield from compare_steps(400_000, 96, 700, 20, shared=False)
    yield from compare_steps(400_000, 96, 700, 200, shared=True)
    yield from compare_steps(300_000, 64, 4096, 512, shared=True)
    yield from compare_steps(50_000, 256, 128, 20, shared=True)


def benchmark_unigram():
    counts = np.random.default_rng(0).zipf(1.5, 10_000_000)
    build = benchmark_interleaved(
        {"build": lambda: jax.block_until_ready(rx.samplers.Unigram(counts))}, rounds=1
    )
    yield Comparison("Unigram over 10M classes, built", build["build"], "budget", 1000, 1)


def run_benchmarks():
    yield from run_sections(
        benchmark_per_example, benchmark_shared, benchmark_other_shapes, benchmark_unigram
    )


if __name__ == "__main__":
    print_report(run_benchmarks())
