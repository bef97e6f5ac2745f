"""Compiles with Numba through its disk cache, which may be corrupt or read-only."""

import contextlib
import functools
import hashlib
import inspect
import re
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numba
from numba.core.compiler_lock import global_compiler_lock

IS_JIT_DISABLED = bool(numba.config.DISABLE_JIT)  # `_enable_jit` changes the setting temporarily.
CALLEE_OPTIONS: dict[str, Any] = {}
"""Options of `numba.njit` for a function that only other compiled code calls."""
skip_registry_loading: Callable[[], contextlib.AbstractContextManager[None]] = (
    contextlib.nullcontext
)
if numba.version_info.short <= (0, 68):
    from rowax._src.backends.numba import compiler as shortcuts

    CALLEE_OPTIONS["pipeline_class"] = shortcuts.CalleeCompiler
    skip_registry_loading = shortcuts.skip_registry_loading


def compute_cache_key(modules: Sequence[str], *key_parts: object) -> str:
    """Hash `modules`, their imports and `key_parts`. Numba's key omits the source of callees."""
    names = list(modules)
    for name in names:
        names += [imported for imported in _inspect_module(name)[1] if imported not in names]
    parts = [
        [_inspect_module(name)[0] for name in names],
        numba.__version__,
        numba.config.BOUNDSCHECK,
    ]
    return hashlib.sha256(repr([*parts, *key_parts]).encode()).hexdigest()[:15]


@functools.cache
def _inspect_module(name: str) -> tuple[str, list[str]]:
    """Return a hash of a module's source and numeric constants, and its Numba module imports."""
    module = sys.modules[name]
    source = inspect.getsource(module)
    constants = [pair for pair in vars(module).items() if isinstance(pair[1], int | float)]
    imported = re.findall(r"^from (rowax\.[\w.]*numba[\w.]*) import", source, re.M)
    return hashlib.sha256(f"{source}{constants}".encode()).hexdigest(), sorted(set(imported))


def compile_entry(function: Callable[..., int], name: str, **bindings: Any) -> Any:
    """Compile `function`, with `bindings` added to its globals, as a C function over int64."""
    signature = numba.int64(*[numba.int64] * function.__code__.co_argcount)
    compiler = functools.partial(numba.cfunc, signature, error_model="numpy")
    return compile_cached(compiler, function, name, **bindings)


@contextlib.contextmanager
def _enable_jit() -> Iterator[None]:
    """Override `NUMBA_DISABLE_JIT`, for code that needs wrapping integers or intrinsics."""
    with global_compiler_lock:
        numba.config.reload_config()  # Otherwise the compiler's reload could undo the override.
        previous, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, 0
        try:
            yield
        finally:
            numba.config.DISABLE_JIT = previous


@_enable_jit()
def jit_inline(function: Callable[..., Any]) -> Any:
    """Decorate a callee of a `jit_loop`. It does no reference counting, and cannot allocate."""
    return numba.njit(function, forceinline=True, _nrt=False)


def jit_loop(*parameter_types: Any) -> Callable[[Callable[..., int]], Callable[..., int]]:
    """Decorate a host loop. It is compiled, or loaded from the disk cache, on its first call."""
    compiler = functools.partial(numba.njit, numba.int64(*parameter_types), nogil=True)
    lock = threading.Lock()

    @functools.cache
    @_enable_jit()
    def compile_loop(function: Callable[..., int]) -> Any:
        callees = filter(numba.extending.is_jitted, function.__globals__.values())
        key = compute_cache_key(sorted({__name__, *(x.__module__ for x in (function, *callees))}))
        return compile_cached(compiler, function, f"{function.__name__}_{key}")

    def call_loop(function: Callable[..., int], *arguments: Any) -> int:
        with lock:
            loop = compile_loop(function)
        return loop(*arguments)

    return lambda function: functools.partial(call_loop, function)


def compile_cached(
    compiler: Callable[..., Any], function: Callable[..., Any], name: str, **bindings: Any
) -> Any:
    """Return `compiler(cache=True)(function)`, where `compiler` has an explicit signature.

    Each name has separate cache files, so concurrent processes cannot corrupt a shared index.
    """
    entry = types.FunctionType(function.__code__, {**function.__globals__, **bindings}, name)
    entry.__qualname__ = name
    try:
        directory = Path(numba.njit(cache=True)(entry).stats.cache_path)
    except RuntimeError:  # No cache directory is writable.
        return compiler()(entry)

    def get_checksum_path() -> Path:
        files = sorted(directory.glob(f"*.{name}-*.nb[ic]"))
        contents = hashlib.sha256(b"".join(file.read_bytes() for file in files))
        return directory / f"{name}.{contents.hexdigest()[:32]}.sealed"

    try:
        # Numba does not verify its cache, so delete files whose checksum was not recorded.
        if not get_checksum_path().exists():
            for file in directory.glob(f"*.{name}-*.nb[ic]"):
                file.unlink(missing_ok=True)
        with skip_registry_loading():
            compiled = compiler(cache=True)(entry)
    except OSError:
        return compiler()(entry)
    with contextlib.suppress(OSError):
        get_checksum_path().touch()
    return compiled
