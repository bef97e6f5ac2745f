"""Registering a Triton implementation, and launching a Triton kernel from JAX."""

import importlib.util
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl
from jaxtyping import Array

from rowax._src.dispatch import UnavailableError, UnsupportedError
from rowax._src.kernels.kernel import Function, Kernel
from rowax._src.kernels.selection import Implementation

_DTYPES = ("float32", "bfloat16", "float16", "int32", "uint32", "bool")
# Triton's default PTX version is newer than the assembler in JAX's CUDA wheels accepts.
_PTX_VERSION = 87
_MAX_GRID = (2**31 - 1, 2**16 - 1, 2**16 - 1)


def get_compute_capability() -> int:
    """Return the first GPU's compute capability, such as 90 for an H100."""
    if not importlib.util.find_spec("jax_triton") or jax.default_backend() != "gpu":
        raise UnavailableError('Triton needs an NVIDIA GPU, Python 3.12 and "rowax[cuda]"')
    capability = round(10 * float(jax.local_devices()[0].compute_capability))
    if capability < 80:
        message = f"Triton needs compute capability 8.0 or later, not {capability / 10}"
        raise UnavailableError(message)
    return capability


def implement(
    kernel: Kernel, backward: Callable[..., Any] | None = None, is_default: bool = False
) -> Callable[[Function], Function]:
    """Register a function from the kernel's operands and options to its results.

    Args:
        kernel: the kernel to implement.
        backward: the same function for its VJP.
        is_default: whether it has passed its tests and beaten the reference on a GPU.
    """

    def register_function(function: Function) -> Function:
        def run_checked(*operands: Any, **options: Any) -> Any:
            get_compute_capability()
            for array in jax.tree.leaves((operands, kernel.get_result_types(*operands, **options))):
                if array.dtype.name not in _DTYPES:
                    raise UnsupportedError(f"its Triton version does not take {array.dtype.name}")
                if not math.prod(array.shape):
                    raise UnsupportedError("it has an empty array")
            return function(*operands, **options)

        kernel.implementations.append(Implementation("triton", run_checked, is_default, backward))
        return function

    return register_function


def launch_kernel(
    kernel: Any,
    grid: Sequence[int],
    operands: Sequence[Any],
    result_types: Sequence[Any] = (),
    in_place: Sequence[Array] = (),
    **options: Any,
) -> tuple[Array, ...]:
    """Run `kernel(*operands, *results, **constants)` on each point of `grid`.

    Args:
        kernel: a `triton.jit` function.
        grid: one to three sizes. Only the first may exceed 65,535.
        operands: arrays, tuples of arrays, Nones or Python integers.
        result_types: the shape and dtype of each result, which starts uninitialized.
        in_place: arrays that the kernel updates, and takes as one tuple instead of results.
        **options: `num_warps`, `num_stages` and the kernel's `tl.constexpr` arguments.

    Returns:
        The results, or the new values of `in_place`.
    """
    if any(size > limit for size, limit in zip(grid, _MAX_GRID, strict=False)):
        raise UnsupportedError(f"its grid of {tuple(grid)} programs exceeds the limit {_MAX_GRID}")
    operands = [int(x) if isinstance(x, np.integer) else x for x in operands]
    return _call_triton(kernel, tuple(grid), operands, tuple(result_types), in_place, options)


def _call_triton(
    kernel: Any, grid: Any, operands: Any, result_types: Any, in_place: Any, options: Any
) -> tuple[Array, ...]:
    import jax_triton

    def call_kernel(*references: Any) -> tuple[Array, ...]:
        return jax_triton.triton_call(
            *operands,
            *references,
            kernel=kernel,
            grid=grid,
            out_type=result_types,
            name=kernel.fn.__name__,
            compute_capability=get_compute_capability(),
            backend_options={"ptx_version": _PTX_VERSION, "enable_fp_fusion": True},
            **options,
        )

    def update_references(references: Any) -> None:
        call_kernel(references)

    return pl.run_state(update_references)(tuple(in_place)) if in_place else call_kernel()


def get_dot_precision(precision: Any = None) -> str:
    """Return `tl.dot`'s `input_precision` for float32 under `precision`, or JAX's default one."""
    settings = jax.tree.leaves(precision or jax.config.values["jax_default_matmul_precision"])
    names = [str(getattr(setting, "name", setting)).lower() for setting in settings]
    is_fast = set(names) <= {"default", "high", "bfloat16", "bfloat16_3x", "tensorfloat32"}
    return "tf32" if is_fast else "tf32x3"
