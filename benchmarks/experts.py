"""Mixtures of experts, beside PyTorch's loop and grouped product and beside `lax.ragged_dot`.

Usage: python benchmarks/experts.py [small] [large] [switch]
Each row takes its top 2 experts, whose loads are uneven. A step takes the loss and its gradient for
the rows, the gates and the weights. The peer is whichever of the three is fastest.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from routing import TORCH_DEVICE, apply_mlp, estimate_min_ms, make_blocking_call
from timing import (
    Comparison,
    benchmark_interleaved,
    measure_memory_mb,
    print_report,
    run_sections,
    time_call,
)

import rowax as rx


def make_workload(experts, batch, width, hidden):
    """Return inputs in which each expert's load is inversely proportional to its rank."""
    rng = np.random.default_rng(0)

    def draw_normal(*shape):
        return jnp.asarray(rng.standard_normal(shape, np.float32) / np.sqrt(shape[1], dtype="f"))

    sizes = (width, hidden), (hidden, width)
    params = [(draw_normal(experts, m, n), draw_normal(experts, n)) for m, n in sizes]
    scores = rng.gumbel(size=(batch, experts)) - np.log(1 + rng.permutation(experts))
    index = jnp.asarray(np.argsort(-scores)[:, :2], jnp.int32)
    return params, draw_normal(batch, width), jax.nn.softmax(draw_normal(batch, 2)), index


def apply_experts(params, x, gates, index):
    return rx.experts(apply_mlp, params, index, x, gates=gates)


def apply_switch(params, x, gates, index):
    """Apply the experts as branches. Each item of `params` is one expert's weights."""
    rows = rx.switch(
        index.ravel(), [functools.partial(apply_mlp, weights) for weights in params], x.repeat(2, 0)
    )
    return (rows.reshape(*index.shape, -1) * gates[..., None]).sum(1)


def apply_ragged_dot(params, x, gates, index):
    order = index.ravel().argsort()
    experts, rows = index.ravel()[order], x[order // 2]
    sizes = jnp.bincount(experts, length=len(params[0][0]))
    for depth, (kernel, bias) in enumerate(params):
        rows = lax.ragged_dot(jax.nn.relu(rows) if depth else rows, kernel, sizes) + bias[experts]
    return jnp.zeros_like(x).at[order // 2].add(rows * gates.ravel()[order, None])


def make_gradient_fn(apply):
    return jax.jit(jax.value_and_grad(lambda *args: jnp.square(apply(*args)).sum(), (0, 1, 2)))


def make_torch_step(params, x, gates, index, grouped):
    """Return a step that sorts rows by expert. The loop is faster with unstacked weights."""

    def to_tensor(array):
        return torch.tensor(np.asarray(array), device=TORCH_DEVICE).requires_grad_()

    count, index = len(params[0][0]), torch.tensor(np.asarray(index), device=TORCH_DEVICE).ravel()
    params = params if grouped else unstack_params(params)
    params, x, gates = jax.tree.map(to_tensor, (params, x, gates))

    def apply_expert(layers, rows):
        for depth, (kernel, bias) in enumerate(layers):
            rows = torch.addmm(bias, rows.relu_() if depth else rows, kernel)
        return rows

    def step():
        experts, order = index.sort(stable=True)
        rows, sizes = x.index_select(0, order // 2), experts.bincount(minlength=count)
        if grouped:
            for depth, (kernel, bias) in enumerate(params):
                rows = rows.relu_() if depth else rows
                rows = torch._grouped_mm(rows, kernel, sizes.cumsum(0, dtype=torch.int32))
                rows = rows + bias.index_select(0, experts)
        else:
            parts = zip(params, rows.split(sizes.tolist()), strict=True)
            rows = torch.cat([apply_expert(layers, part) for layers, part in parts if len(part)])
        result = torch.zeros_like(x).index_add_(0, order // 2, rows * gates.ravel()[order, None])
        loss, leaves = result.square().sum(), [x, gates, *jax.tree.leaves(params)]
        torch.autograd.grad(loss, leaves, allow_unused=True)[0][0, 0].item()
        return loss.item()

    return step


def unstack_params(params):
    params = jax.tree.map(np.asarray, params)
    return [jax.tree.map(lambda x, n=n: x[n], params) for n in range(len(params[0][0]))]


def compare_steps(experts, batch, width, hidden, target=None, apply=apply_experts):
    params, *rest = make_workload(experts, batch, width, hidden)
    rowax_params = jax.device_put(unstack_params(params)) if apply is apply_switch else params
    rowax_step = make_gradient_fn(apply)
    compile_s = time_call(make_blocking_call(rowax_step, rowax_params, *rest))
    peers = {
        "PyTorch loop": make_torch_step(params, *rest, grouped=False),
        "PyTorch grouped": make_torch_step(params, *rest, grouped=True),
    }
    np.testing.assert_allclose(
        rowax_step(rowax_params, *rest)[0], peers["PyTorch loop"](), rtol=1e-2
    )
    # On a CPU, `ragged_dot` runs every expert on every row, which for many takes gigabytes.
    if experts <= 8 or jax.default_backend() != "cpu":
        peers["lax.ragged_dot"] = make_blocking_call(
            make_gradient_fn(apply_ragged_dot), params, *rest
        )
    estimates = {name: min(time_call(step) for _ in range(2)) for name, step in peers.items()}
    peers = {
        name: step for name, step in peers.items() if estimates[name] < 2 * min(estimates.values())
    }
    times = benchmark_interleaved(
        {"rowax": make_blocking_call(rowax_step, rowax_params, *rest), **peers}, rounds=2
    )
    peer = min(peers, key=times.get)
    min_ms = estimate_min_ms(2 * batch, [kernel[0] for kernel, _ in params])
    name = apply.__name__.removeprefix("apply_")
    label = f"{name}, top 2 of {experts}, {batch:,} rows, {width}-{hidden}-{width}"
    memory, note = (
        measure_memory_mb(rowax_step, rowax_params, *rest),
        f"matmul floor {min_ms:.3g} ms",
    )
    return Comparison(label, times["rowax"], peer, times[peer], target, compile_s, memory, note)


def benchmark_small():
    for experts in (64, 128, 256):
        yield compare_steps(experts, 4096, 128, 256, 1.5)


def benchmark_large():
    yield compare_steps(8, 4096, 256, 1024, 1.15)


def benchmark_switch():
    yield compare_steps(96, 4096, 128, 256, apply=apply_switch)
    yield compare_steps(24, 3000, 200, 360)


def run_benchmarks():
    yield from run_sections(benchmark_small, benchmark_large, benchmark_switch)


if __name__ == "__main__":
    print_report(run_benchmarks())
