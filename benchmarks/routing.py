"""Per-example conditionals, beside PyTorch and plain JAX.

Usage: python benchmarks/routing.py [mlps] [cheap] [shapes] [bfloat16] [eager] [split]
Each step takes the loss and its gradient for the inputs and the weights.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from timing import (
    Comparison,
    benchmark_interleaved,
    measure_memory_mb,
    print_report,
    run_sections,
    time_call,
)

import rowax as rx
from rowax._src.kernels.grouped.base import grouped_matmul

TORCH_DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
UNEVEN_FRACTIONS = (0.35, 0.2, 0.15, 0.1, 0.08, 0.06, 0.04, 0.02)


def apply_mlp(layers, x):
    """Apply `layers` to `x`. With no layers, this is the identity."""
    for depth, (kernel, bias) in enumerate(layers):
        x = (jax.nn.relu(x) if depth else x) @ kernel + bias
    return x


def make_workload(fractions, batch, widths, identity=False, dtype=jnp.float32):
    rng = np.random.default_rng(0)

    def draw_normal(*shape):
        return jnp.asarray(rng.standard_normal(shape) / np.sqrt(shape[0]), dtype)

    params = [
        [(draw_normal(m, n), draw_normal(n)) for m, n in itertools.pairwise(widths)]
        for _ in fractions
    ]
    if identity:
        params[0] = []
    index = rng.choice(len(fractions), batch, p=fractions).astype(np.int32)
    return params, jnp.asarray(rng.standard_normal((batch, widths[0])), dtype), jnp.asarray(index)


def run_all_branches(index, branches, x):
    """Compute `vmap(lax.switch)` without its gradient's copy of the weights for each row."""
    results = [jax.vmap(branch)(x) for branch in branches]
    if len(results) == 2:
        return jnp.where(index[:, None] == 0, *results)
    return lax.select_n(jnp.broadcast_to(index[:, None], results[0].shape), *results)


def make_gradient_fn(route, apply=apply_mlp):
    def loss_fn(params, x, index):
        return jnp.square(route(index, [functools.partial(apply, p) for p in params], x)).sum()

    return jax.value_and_grad(loss_fn, (0, 1))


def make_blocking_call(function, *args):
    return lambda: jax.block_until_ready(function(*args))


def make_torch_step(params, x, index):
    """Return a step that runs each branch on its gathered rows, and its residuals' size in MB."""

    def to_tensor(array):
        values = torch.tensor(np.asarray(array, np.float32), device=TORCH_DEVICE)
        return values.to(getattr(torch, array.dtype.name)).requires_grad_()

    params, x = jax.tree.map(to_tensor, (params, x))
    index = torch.tensor(np.asarray(index), device=TORCH_DEVICE)
    leaves = [x, *jax.tree.leaves(params)]

    def forward():
        result = x.clone() if not params[0] else torch.empty_like(x)
        for branch_index, layers in enumerate(params):
            if layers:
                rows = (index == branch_index).nonzero()[:, 0]
                activations = x.index_select(0, rows)
                for depth, (kernel, bias) in enumerate(layers):
                    activations = torch.addmm(
                        bias, activations.relu_() if depth else activations, kernel
                    )
                result.index_copy_(0, rows, activations)
        return result

    def step():
        torch.autograd.grad(forward().square().sum(), leaves)[0][0, 0].item()

    saved = {}

    def record_residual(value):
        saved[value.untyped_storage().data_ptr()] = value.untyped_storage().nbytes()
        return value

    with torch.autograd.graph.saved_tensors_hooks(record_residual, lambda value: value):
        forward()
    input_addresses = {leaf.untyped_storage().data_ptr() for leaf in leaves}
    return step, sum(
        size for address, size in saved.items() if address not in input_addresses
    ) / 2**20


@functools.cache
def measure_multiplications_per_ms():
    """Return the throughput of the fastest large float32 matmul: XLA's, PyTorch's or rowax's."""
    rows, weights = np.ones((2, 1024, 1024), np.float32)
    options = {"transposed": False, "dtype": rows.dtype, "precision": None}
    rowax_matmul = jax.jit(
        lambda x, w: grouped_matmul(x, w[None], jnp.array([0, len(x)]), None, **options)
    )
    arrays = jnp.asarray(rows), jnp.asarray(weights)
    tensors = [torch.tensor(x, device=TORCH_DEVICE) for x in (rows, weights)]
    steps = {
        "xla": make_blocking_call(jax.jit(jnp.matmul), *arrays),
        "rowax": make_blocking_call(rowax_matmul, *arrays),
        "torch": lambda: torch.mm(*tensors)[0, 0].item(),
    }
    return 1024**3 / min(benchmark_interleaved(steps, rounds=2, seconds=0.1).values())


def estimate_min_ms(rows, kernels):
    """Return the time of the three matmuls per layer that any method needs, at peak throughput."""
    return 3 * rows * sum(kernel.size for kernel in kernels) / measure_multiplications_per_ms()


def compare_steps(label, arguments, torch_target=None, jax_target=None):
    rowax_step, jax_step = (
        jax.jit(make_gradient_fn(rx.switch)),
        jax.jit(make_gradient_fn(run_all_branches)),
    )
    compile_s = time_call(make_blocking_call(rowax_step, *arguments))
    step, saved_mb = make_torch_step(*arguments)
    steps = {
        "rowax": make_blocking_call(rowax_step, *arguments),
        "torch": step,
        "jax": make_blocking_call(jax_step, *arguments),
    }
    times = benchmark_interleaved(steps, rounds=2)
    params, _, index = arguments
    routed_count = sum(int((index == n).sum()) for n, layers in enumerate(params) if layers)
    min_ms = estimate_min_ms(routed_count, [kernel for kernel, _ in params[-1]])
    note = f"matmul floor {min_ms:.3g} ms; PyTorch saves {saved_mb:.0f} MB"
    memory = measure_memory_mb(rowax_step, *arguments)
    yield Comparison(
        label, times["rowax"], "PyTorch", times["torch"], torch_target, compile_s, memory, note
    )
    peer = "jnp.where" if len(arguments[0]) == 2 else "vmap(lax.switch)"
    yield Comparison(label, times["rowax"], peer, times["jax"], jax_target)


def benchmark_mlps():
    sizes = 8192, (256, 1024, 256)
    where_target = 1.7 if TORCH_DEVICE == "cpu" else 1.5
    yield from compare_steps(
        "two MLPs, half each", make_workload((0.5, 0.5), *sizes), 1.15, where_target
    )
    yield from compare_steps(
        "MLP for 10%, else identity", make_workload((0.9, 0.1), *sizes, True), 1.3, 7
    )
    yield from compare_steps(
        "8 MLPs, uneven loads", make_workload(UNEVEN_FRACTIONS, *sizes), 1.15, 6
    )


def benchmark_shapes():
    halves = (0.5, 0.5)
    yield from compare_steps("256 rows, 64-256-64", make_workload(halves, 256, (64, 256, 64)), 1)
    yield from compare_steps(
        "50,000 rows, 32-128-32", make_workload((0.7, 0.3), 50_000, (32, 128, 32))
    )
    yield from compare_steps(
        "2,000 rows, four layers of 768", make_workload(halves, 2000, (768,) * 5)
    )


def benchmark_bfloat16():
    label, step = "4,096 rows, 256-1024-256, bfloat16", jax.jit(make_gradient_fn(rx.switch))
    narrow, wide = (
        make_workload((0.5, 0.5), 4096, (256, 1024, 256), dtype=x) for x in ("bfloat16", "float32")
    )
    steps = {
        "rowax": make_blocking_call(step, *narrow),
        "float32": make_blocking_call(step, *wide),
        "torch": make_torch_step(*narrow)[0],
    }
    times = benchmark_interleaved(steps, rounds=2)
    yield Comparison(label, times["rowax"], "rowax in float32", times["float32"], 1)
    yield Comparison(label, times["rowax"], "PyTorch", times["torch"])


def benchmark_cheap():
    for batch, width in [(8192, 256), (8192, 1), (128, 16)]:
        _, x, index = make_workload((0.5, 0.5), batch, (width,))
        cases = {
            "2x or -2x": ([None, ()], lambda p, x: 2 * x if p is None else -2 * x),
            "a * tanh(x)": ([jnp.ones(width), -jnp.ones(width)], lambda a, x: a * jnp.tanh(x)),
        }
        for name, (params, apply) in cases.items():
            routes = {"rowax": rx.switch, "where": run_all_branches}
            jitted = {key: jax.jit(make_gradient_fn(route, apply)) for key, route in routes.items()}
            times = benchmark_interleaved(
                {key: make_blocking_call(f, params, x, index) for key, f in jitted.items()},
                seconds=0.1,
            )
            yield Comparison(
                f"{name}, {batch} x {width}", times["rowax"], "jnp.where", times["where"], 0.5
            )


def benchmark_eager():
    for batch, widths in [(2048, (256, 1024, 256)), (256, (64, 256, 64))]:
        arguments = make_workload((0.5, 0.5), batch, widths)
        routes = {"rowax": rx.switch, "where": run_all_branches}
        times = benchmark_interleaved(
            {
                key: make_blocking_call(make_gradient_fn(route), *arguments)
                for key, route in routes.items()
            }
        )
        label = f"eager, two MLPs, {batch:,} rows"
        yield Comparison(label, times["rowax"], "jnp.where", times["where"], 1)


def benchmark_split():
    _, x, index = make_workload(UNEVEN_FRACTIONS, 8192, (256,))
    rowax_step = jax.jit(lambda index, x: rx.split(index, x, num_groups=8))
    groups, rows, keys = (
        rowax_step(index, x),
        torch.tensor(np.asarray(x)),
        torch.tensor(np.asarray(index)),
    )
    steps = {
        "split": make_blocking_call(rowax_step, index, x),
        "merge": make_blocking_call(jax.jit(rx.merge), index, groups),
        "torch": lambda: rows.index_select(0, keys.argsort(stable=True)),
    }
    times = benchmark_interleaved(steps)
    for name in ("split", "merge"):
        yield Comparison(
            f"{name}, 8,192 x 256", times[name], "PyTorch sort and gather", times["torch"], 1
        )


def run_benchmarks():
    yield from run_sections(
        benchmark_mlps,
        benchmark_cheap,
        benchmark_shapes,
        benchmark_bfloat16,
        benchmark_eager,
        benchmark_split,
    )


if __name__ == "__main__":
    print_report(run_benchmarks())
