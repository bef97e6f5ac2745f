"""Selects each implementation for the conformance suite, and lists what it may reject."""

import contextlib
import re
from unittest import mock

import jax
from kernels.triton_interpreter import enable_triton

import rowax as rx
from rowax._src import dispatch
from rowax._src.kernels import Kernel, Schedule
from rowax._src.kernels.selection import iterate_candidates

SCHEDULES = {"tiled": Schedule.TILED, "one_pass": Schedule.ONE_PASS}
PLATFORMS = dict(dispatch.BACKEND_PLATFORMS)

# For each back end, regular expressions that match "<kernel> <variant>: <reason>".
ALLOWED_FALLBACKS = {
    "numba": [
        r"\w+ float16: .*does not take float16",
        r"\w+ zero_\w+: it has (an empty array|no queries)",
        r"softplus (b?float16|float64): .*only float32",
        r"take integers: .*only floats",
    ],
    "triton": [r"\w+ float64: .*does not take float64", r"\w+ zero_\w+: it has an empty array"],
}

# For each back end that needs one, a function that returns a context manager. The suite lowers and
# runs the back end's kernels inside it.
BACKEND_HOOKS = {"triton": enable_triton}


def has_implementation(kernel, backend):
    owner = kernel.forward or kernel
    family = owner.reference.__module__.rpartition(".")[0]
    candidates = iterate_candidates(owner.implementations, family, PLATFORMS[backend], backend)
    return any(candidate.backend == backend for candidate in candidates)


def list_implementations(kernel):
    return [*SCHEDULES, *(name for name in PLATFORMS if has_implementation(kernel, name))]


def is_fallback_allowed(backend, variant_name, choice):
    description = f"{choice.kernel} {variant_name}: {choice.reason}"
    return any(re.match(pattern, description) for pattern in ALLOWED_FALLBACKS.get(backend, []))


def force_schedule(schedule):
    run_on_device = Kernel.run_on_device

    def run_with_schedule(kernel, call, platform, _, *arguments):
        return run_on_device(kernel, call, platform, schedule, *arguments)

    return mock.patch.object(Kernel, "run_on_device", run_with_schedule)


@contextlib.contextmanager
def use_implementation(name):
    """Lower all kernels with the schedule or back end `name`. Use it on new `jit` functions only.

    Without a GPU, a GPU back end is lowered for the CPU, where it uses its interpreter. Other back
    ends are disabled, so that an unsupported call uses the reference and records its reason.
    """
    is_cpu_only = name == "tiled" or PLATFORMS.get(name) == "cpu"
    on_cpu = is_cpu_only or jax.default_backend() != "gpu"
    platforms = {name: "cpu" if on_cpu else PLATFORMS[name]} if name in PLATFORMS else {}
    with (
        jax.default_device(jax.devices("cpu" if on_cpu else "gpu")[0]),
        mock.patch.dict(dispatch.BACKEND_PLATFORMS, platforms, clear=True),
        force_schedule(Schedule.TILED if is_cpu_only else Schedule.ONE_PASS),
        rx.implementation(name if platforms else "xla"),
        BACKEND_HOOKS.get(name, contextlib.nullcontext)(),
    ):
        yield
