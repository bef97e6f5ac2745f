"""Selection of a kernel's implementation, which happens when the kernel is lowered."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rowax._src import dispatch
from rowax._src.dispatch import UnavailableError
from rowax._src.kernels.entries import get_sum_dtype


class Implementation(NamedTuple):
    """One back end's code for a kernel.

    Attributes:
        run: maps the kernel's operands and options to its results. It raises `UnsupportedError`
            while tracing if it does not support them on this device.
        is_default: whether it is used without `rowax.implementation` naming its back end.
        backward: runs the kernel's VJP, if it has one, on the residuals of `run`. It must support
            every call that `run` supports.
    """

    backend: str
    run: Callable[..., Any]
    is_default: bool = True
    backward: Callable[..., Any] | None = None


def iterate_candidates(
    implementations: list[Implementation], family: str, platform: str | None, requested: str
) -> Iterator[Implementation]:
    """Yield the implementations to try in order, importing those of the package `family`."""
    backends = [name for name, x in dispatch.BACKEND_PLATFORMS.items() if x == platform]
    for backend in sorted(backends, key=lambda name: name != requested):
        if error := family and _import_backend_module(f"{family}.{backend}"):
            yield Implementation(backend, functools.partial(_raise_unavailable, error))
        for candidate in () if error else implementations:
            if candidate.backend == backend and (candidate.is_default or backend == requested):
                yield candidate


def _raise_unavailable(message: str, *operands: Any, **options: Any) -> None:
    raise UnavailableError(message)


@functools.cache
def _import_backend_module(name: str) -> str:
    """Import the module, which registers its implementations. Return the error message, or ""."""
    try:
        if importlib.util.find_spec(name):
            importlib.import_module(name)
    except ImportError as error:
        return f"its back end cannot be imported: {error}"
    return ""


def widen_floats(tree: Any) -> Any:
    """Cast all float arrays in `tree` to one dtype of 32 bits or more."""
    dtypes = {x.dtype for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)}
    return jax.tree.map(
        lambda x: x.astype(get_sum_dtype(*dtypes)) if x.dtype in dtypes else x, tree
    )


def widen_operands(
    run: Callable[..., Any], get_result_types: Callable[..., Any]
) -> Callable[..., Any]:
    """Adapt a function that needs all float operands in one dtype, of 32 bits or more."""

    def run_widened(*operands: Any, **options: Any) -> Any:
        results = run(*widen_floats(operands), **options)
        result_types = get_result_types(*operands, **options)
        return jax.tree.map(lambda x, y: x.astype(y.dtype), results, result_types)

    return run_widened
