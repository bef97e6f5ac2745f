"""A GPU benchmark case, and its timing."""

import dataclasses
import itertools
import statistics
import sys
import time
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import rowax as rx

IS_REHEARSAL = "--rehearse" in sys.argv
DEVICE, SHRINK = ("cpu", 128) if IS_REHEARSAL else ("cuda", 1)
STEP_COUNT, LEARNING_RATE = 10, 0.01

warnings.filterwarnings("ignore", "Sparse invariant checks")
torch.set_float32_matmul_precision("high")  # TF32, which is JAX's default.


def time_steps(step):
    """Return the median milliseconds of `step()`, which starts work and returns its result."""
    times = []
    for _ in range(2 if IS_REHEARSAL else 8):
        start = time.perf_counter()
        for _ in range(STEP_COUNT):
            result = step()
        jax.block_until_ready(result)
        torch.get_device_module(DEVICE).synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[1:]) / STEP_COUNT


def draw_jax(*shape, dtype="float32", scale=1.0, seed=0):
    return scale * jax.random.normal(jax.random.key(seed, impl="rbg"), shape, dtype)


def draw_torch(*shape, dtype="float32", scale=1.0):
    values = scale * torch.randn(shape, dtype=getattr(torch, dtype), device=DEVICE)
    return values.requires_grad_()


def to_torch(tree):
    return jax.tree.map(lambda x: torch.from_numpy(np.array(x)).to(DEVICE), tree)


def make_torch_step(compute_loss, optimizer, batches):
    batches = itertools.cycle(to_torch(batches))

    def run_step():
        compute_loss(*next(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


@dataclasses.dataclass
class Case:
    """`step(state, batch)` gives the next state and a result, on a state from `make_state()`.

    `peers` maps a name to a function that builds the peer's step, and to the target ratio.
    """

    step: Callable
    make_state: Callable
    batches: list
    peers: dict
    min_bytes: float
    min_flops: float = 0
    dtype: str = "float32"

    def compile(self, implementation):
        with rx.implementation(implementation):
            step = jax.jit(self.step, donate_argnums=0)
            return step.lower(jax.eval_shape(self.make_state), self.batches[0]).compile()

    def make_step(self, executable):
        state, batches = jax.jit(self.make_state)(), itertools.cycle(jax.device_put(self.batches))

        def run_step():
            nonlocal state
            state, result = executable(state, next(batches))
            return result

        return run_step

    def measure(self, executables):
        """Return the relative difference of the executables' second results, and their times."""
        results, times = [], {}
        for name, executable in executables.items():
            step = self.make_step(executable)
            step()
            results.append(np.asarray(jax.tree.leaves(step())[0], np.float32))
            times[name] = time_steps(step)
            del step
        return np.linalg.norm(results[0] - results[1]) / np.linalg.norm(results[1]), times

    def compute_floor_ms(self):
        with torch.no_grad():
            array = draw_torch(2**28 // SHRINK)
            matrix = draw_torch(8192 // SHRINK, 8192 // SHRINK, dtype=self.dtype)
            copy_ms, product_ms = time_steps(array.clone), time_steps(lambda: matrix @ matrix)
        return max(
            self.min_bytes / (2 * array.nbytes) * copy_ms,
            self.min_flops / (2 * len(matrix) ** 3) * product_ms,
        )


def make_training_case(compute_loss, make_params, tx, value_and_grad=rx.value_and_grad, **fields):
    def make_state():
        params = make_params()
        return params, tx.init(params)

    def run_step(state, batch):
        loss, gradients = value_and_grad(compute_loss)(state[0], batch)
        updates, optimizer_state = tx.update(gradients, state[1], state[0])
        return (optax.apply_updates(state[0], updates), optimizer_state), loss

    return Case(run_step, make_state, **fields)


def make_gradient_case(function, make_inputs, output_shape, **fields):
    """A forward and backward pass of `function(inputs, batch)`, with a random cotangent."""

    def make_state():
        return make_inputs(), draw_jax(*output_shape, dtype=fields.get("dtype", "float32"), seed=9)

    def run_step(state, batch):
        outputs, pullback = jax.vjp(lambda inputs: function(inputs, batch), state[0])
        return state, (pullback(state[1].astype(jnp.result_type(outputs))), outputs)

    return Case(run_step, make_state, **fields)


def make_torch_gradient(function, inputs):
    cotangent = torch.randn_like(function())
    return lambda: torch.autograd.grad(function(), inputs, cotangent)
