"""Process-wide settings and forking, used only when `rowax` is the process's entry point."""

import atexit
import contextlib
import ctypes
import gc
import os
import pickle
import platform
import signal
import sys
import traceback
from collections.abc import Iterator
from typing import Any, BinaryIO, NoReturn

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_MMAP_THRESHOLD_BYTES, _OLD_GLIBC_LIMIT = 256 << 20, 32 << 20
# Threads allocate from 64 MiB heaps. glibc retains an empty one while less than this is free.
_TOP_PAD_BYTES = 56 << 20
_DETERMINISTIC = "xla_gpu_deterministic_ops"
_is_configured = False


def configure_process() -> None:
    global _is_configured
    _is_configured = True
    # Imports create a million long-lived objects, which the collector would scan repeatedly.
    gc.set_threshold(2_000_000)
    atexit.register(gc.freeze)
    # The thread that reads data needs the GIL briefly but often, while another one imports.
    sys.setswitchinterval(0.0002)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Idle BLAS threads would busy-wait.
    # On a GPU, sums over repeated rows would otherwise differ from run to run, and after a resume.
    flags = os.environ.get("XLA_FLAGS", "")
    if _DETERMINISTIC not in flags and flags.lstrip()[:1] in ("", "-"):  # Otherwise it is a path.
        os.environ["XLA_FLAGS"] = f"{flags} --{_DETERMINISTIC}=true".strip()
    if platform.libc_ver()[0] == "glibc" and not _has_malloc_settings():
        _reuse_large_blocks()
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")


@contextlib.contextmanager
def prefetch_in_fork(items: Iterator[Any]) -> Iterator[Iterator[Any]]:
    """Yield an iterator over `items`, computed by a forked process while this one imports JAX.

    A thread would not overlap, since importing holds the GIL. Where forking is unsafe, `items` is
    evaluated lazily in this process.
    """
    if sys.platform != "linux" or not _is_configured or "jax" in sys.modules:
        yield items
        return
    import fcntl

    import pyarrow as pa

    reader, writer = os.pipe()
    with contextlib.suppress(OSError):
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 2**20)
    if not (child := os.fork()):
        os.close(reader)
        pa.set_cpu_count(max(pa.cpu_count() - 1, 1))  # Reserve one core for the parent.
        _send_items(items, writer)
    os.close(writer)
    try:
        with open(reader, "rb") as pipe:
            yield _receive_items(pipe)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def _send_items(items: Iterator[Any], descriptor: int) -> NoReturn:
    try:
        with open(descriptor, "wb") as pipe:
            try:
                for item in items:
                    pickle.dump(item, pipe, pickle.HIGHEST_PROTOCOL)
                    pipe.flush()
            except Exception as error:
                error.add_note(traceback.format_exc())
                pickle.dump(error, pipe)
    finally:
        os._exit(0)  # The parent runs the exit handlers.


def _receive_items(pipe: BinaryIO) -> Iterator[Any]:
    while True:
        try:
            item = pickle.load(pipe)
        except (EOFError, pickle.UnpicklingError):
            raise MemoryError("the encoding process was killed, perhaps out of memory.") from None
        if isinstance(item, Exception):
            raise item
        yield item


def _has_malloc_settings() -> bool:
    has_variable = any(name.startswith("MALLOC_") for name in os.environ)
    return has_variable or "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "")


def _reuse_large_blocks() -> None:
    """Stop glibc from mapping each large block anew: the page faults can cost more than a step."""
    mallopt = ctypes.CDLL(None).mallopt
    if not mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES):
        mallopt(_M_MMAP_THRESHOLD, _OLD_GLIBC_LIMIT)
    mallopt(_M_TRIM_THRESHOLD, 2 * _MMAP_THRESHOLD_BYTES)
    mallopt(_M_TOP_PAD, _TOP_PAD_BYTES)
