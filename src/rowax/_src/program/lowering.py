"""Lowering a function for export, so that it depends on neither this process nor this JAX."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.interpreters import mlir

from rowax._src import jaxprs

_Result = TypeVar("_Result")


def lower_function(
    function: Callable[..., Any], platforms: Sequence[str], *arguments: Any
) -> jax.export.Exported:
    """Export `function` for the shapes and dtypes of `arguments`."""
    # JAX eliminates no dead code when it exports, and the optimizers' single pass needs that.
    jitted = jax.jit(jaxprs.remove_dead_code(function), keep_unused=True)
    rules = ((lax.cumsum_p, _lower_cumsum),)
    export = jax.export.export(jitted, platforms=platforms, _override_lowering_rules=rules)
    with _omit_source_paths():
        return export(*arguments)


def call_without_mesh(trace_functions: Callable[[], _Result]) -> _Result:
    """Call `trace_functions` outside the current mesh, since a program runs on one device.

    A function that names the mesh's axes traces only inside it. The loader removes its shardings.
    """
    if not jax.sharding.get_abstract_mesh().empty:
        with contextlib.suppress(Exception), jax.set_mesh(None):
            return trace_functions()
    return trace_functions()


def _compute_cumsum(array: jax.Array, *, axis: int, reverse: bool) -> jax.Array:
    """Compute a cumulative sum as a window reduction, which XLA rewrites to take linear time.

    For a GPU, JAX 0.12 would emit `chlo.scan`, which the oldest supported JAX cannot read.
    """
    size = array.shape[axis]
    if size == 0:
        return array
    window, padding = [1] * array.ndim, [(0, 0)] * array.ndim
    window[axis], padding[axis] = size, (0, size - 1) if reverse else (size - 1, 0)
    zero = np.zeros((), array.dtype)
    return lax.reduce_window(array, zero, lax.add, window, [1] * array.ndim, padding)


_lower_cumsum = mlir.lower_fun(_compute_cumsum, multiple_results=False)


@contextlib.contextmanager
def _omit_source_paths() -> Iterator[None]:
    """Stop JAX from recording call stacks, which contain the exporter's file paths."""
    option = "jax_traceback_in_locations_limit"
    limit = getattr(jax.config, option)
    jax.config.update(option, 0)
    try:
        yield
    finally:
        jax.config.update(option, limit)
