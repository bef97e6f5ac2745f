"""The FFI handler, which looks up a compiled loop and runs its tasks on XLA's thread pool.

The calling thread and the workers claim tasks from one counter, and the caller waits only for
claimed tasks. It therefore finishes even if the pool never runs a worker.
"""

import ctypes
import functools
import sys
from typing import Any

import jax
import llvmlite.binding
import numpy as np

from rowax._src.backends.numba import memory
from rowax._src.backends.numba.cache import IS_JIT_DISABLED, compile_entry, compute_cache_key
from rowax._src.backends.numba.memory import call_function, load_word, resolve_symbol, store_word
from rowax._src.backends.numba.tasks import loop

# Byte offsets in the structs of `xla/ffi/api/c_api.h`, which JAX ships, on 64-bit machines.
EXTENSION, API, CONTEXT, OPERANDS, RESULTS, ATTRIBUTES = 8, 16, 24, 72, 112, 160  # CallFrame
FRAME_SIZE = 168
BUFFER_DATA, BUFFER_DIMS = 24, 40  # Buffer
ARRAY_SIZE, ARRAY_DATA = 8, 16  # Array
API_VERSION, ERROR_CREATE, ERROR_DESTROY, POOL_SCHEDULE, POOL_THREADS = 32, 48, 64, 136, 144  # Api
EXTENSION_TYPE, EXTENSION_METADATA = 8, 24  # Metadata_Extension
METADATA_VERSION, METADATA_TRAITS = 24, 32  # Metadata
METADATA_TYPE, INTERNAL_ERROR, VERSION = 1, 13, (0, 3)

TARGET = "rowax_kernel"

# The handler's attribute is [key, phases, parts], then (buffer, bytes, is_table) for large buffers.
_KEY, _PHASES, _PARTS, _LARGE = 0, 8, 16, 24

_newest_kernel, _layout = np.zeros(1, np.int64), np.zeros(3, np.int64)
_failure = ctypes.create_string_buffer(
    b"a rowax kernel failed its bounds check, or was compiled in another process"
)
_live_objects: list[Any] = []

# A call's threads share a reference-counted record. Each task counter has its own cache line.
_FRAME, _ENTRY, _TASKS, _PER_PHASE, _FAILED, _THREADS, _REFERENCES = range(0, 56, 8)
_CLAIMED, _DONE, _RECORD_BYTES = 128, 256, 320


@loop
def _wait_until_done(record: int, tasks: int) -> None:
    spins = 0
    while load_word(record + _DONE) < tasks:
        spins += 1
        if spins > 4096:
            call_function(resolve_symbol("sched_yield"), (0,))


@loop
def _run_claimed_tasks(record: int) -> None:
    parts = load_word(record + _PER_PHASE)
    while True:
        task = memory.fetch_add(record + _CLAIMED, 1)
        if task >= load_word(record + _TASKS):
            return
        phase = task // parts
        _wait_until_done(record, phase * parts)
        # An entry that raises returns 0.
        if not call_function(
            load_word(record + _ENTRY), (load_word(record + _FRAME), phase, task % parts, parts)
        ):
            store_word(record + _FAILED, 1)
        memory.fetch_add(record + _DONE, 1)


@loop
def _release_record(record: int) -> None:
    if memory.fetch_add(record + _REFERENCES, -1) == 1:
        call_function(resolve_symbol("free"), (record,))


def _run_worker(record: int) -> int:
    """Run on a pool thread, as the C function `rowax_worker`."""
    _run_claimed_tasks(record)
    _release_record(record)
    return 0


@loop
def _start_workers(record: int, frame: int, parts: int) -> None:
    api, context = load_word(frame + API), load_word(frame + CONTEXT)
    error = memory.call_with_struct(load_word(api + POOL_THREADS), (context, record + _THREADS))
    remaining = min(load_word(record + _THREADS), parts) - 1
    while remaining > 0 and not error:
        remaining -= 1
        memory.fetch_add(record + _REFERENCES, 1)
        worker = resolve_symbol("rowax_worker")
        error = memory.call_with_struct(load_word(api + POOL_SCHEDULE), (context, worker, record))
        if error:
            memory.fetch_add(record + _REFERENCES, -1)
    if error:
        memory.call_with_struct(load_word(api + ERROR_DESTROY), (error,))


@loop
def _run_tasks(entry: int, frame: int, phases: int, parts: int) -> bool:
    """Call `entry(frame, phase, part, parts)` for each task, and return whether all succeeded."""
    record = call_function(resolve_symbol("calloc"), (1, _RECORD_BYTES))
    if not record:
        return False
    store_word(record + _FRAME, frame)
    store_word(record + _ENTRY, entry)
    store_word(record + _TASKS, phases * parts)
    store_word(record + _PER_PHASE, parts)
    store_word(record + _REFERENCES, 1)
    if parts > 1:
        _start_workers(record, frame, parts)
    _run_claimed_tasks(record)
    _wait_until_done(record, phases * parts)
    failed = load_word(record + _FAILED)
    _release_record(record)
    return not failed


@loop
def _request_huge_pages(frame: int, buffer: int, size: int, is_table: int) -> None:
    buffers = load_word(frame + (OPERANDS if is_table else RESULTS))
    data = load_word(load_word(buffers + 8 * buffer) + BUFFER_DATA)
    if is_table:
        memory.move_to_huge_pages(data, data + size)
    else:
        memory.fault_in_huge_pages(data, data + size)


@loop
def _record_layout(frame: int) -> None:
    """Record the struct sizes and API version in the frame with which XLA registers a handler."""
    layout = resolve_symbol("rowax_layout")
    store_word(layout, load_word(frame))
    if load_word(frame) == FRAME_SIZE and load_word(frame + API):
        store_word(layout + 8, load_word(load_word(frame + API)))
        store_word(layout + 16, load_word(load_word(frame + API) + API_VERSION) & 0xFFFFFFFF)


def _handle_call(frame: int) -> int:
    extension = load_word(frame + EXTENSION)
    if extension and load_word(extension + EXTENSION_TYPE) & 0xFFFFFFFF == METADATA_TYPE:
        _record_layout(frame)
        metadata = load_word(extension + EXTENSION_METADATA)
        store_word(metadata + METADATA_VERSION, VERSION[0] | VERSION[1] << 32)
        store_word(metadata + METADATA_TRAITS, 0)
        return 0

    attribute = load_word(load_word(frame + ATTRIBUTES))
    launch = load_word(attribute + ARRAY_DATA)
    kernel = load_word(resolve_symbol("rowax_newest_kernel"))
    while kernel and load_word(kernel) != load_word(launch + _KEY):
        kernel = load_word(kernel + 16)
    for item in range(launch + _LARGE, launch + 8 * load_word(attribute + ARRAY_SIZE), 24):
        _request_huge_pages(frame, load_word(item), load_word(item + 8), load_word(item + 16))
    if kernel and _run_tasks(
        load_word(kernel + 8), frame, load_word(launch + _PHASES), load_word(launch + _PARTS)
    ):
        return 0
    create_error = load_word(load_word(frame + API) + ERROR_CREATE)
    return memory.call_with_struct(create_error, (resolve_symbol("rowax_failure"), INTERNAL_ERROR))


@functools.cache
def install_handler() -> str:
    """Register the handler, and return "" or the reason why no loop can run in this process."""
    if sys.platform == "win32":
        return "the Numba implementations need a POSIX C library"
    if IS_JIT_DISABLED:
        return "NUMBA_DISABLE_JIT is set"
    add_symbol = llvmlite.binding.add_symbol
    add_symbol("rowax_layout", _layout.ctypes.data)
    add_symbol("rowax_newest_kernel", _newest_kernel.ctypes.data)
    add_symbol("rowax_failure", ctypes.addressof(_failure))
    worker = compile_entry(_run_worker, f"worker_{compute_cache_key([__name__])}")
    add_symbol("rowax_worker", worker.address)
    handler = compile_entry(_handle_call, f"handler_{compute_cache_key([__name__])}")
    _live_objects.extend([worker, handler])
    try:
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler.ctypes), platform="cpu")
    except jax.errors.JaxRuntimeError as error:
        return f"this XLA rejects rowax's handler ({error}); upgrade rowax"
    return "" if is_known_layout(*_layout) else "this XLA's call frame is unknown; upgrade rowax"


def is_known_layout(frame_size: int, api_size: int, major_version: int) -> bool:
    """Check the sizes: within a major version, XLA only appends fields."""
    return frame_size == FRAME_SIZE and api_size > POOL_THREADS and major_version == VERSION[0]


def register_entry(key: int, entry: Any) -> None:
    """Register `entry(frame, phase, part, parts)` under `key`. This is not thread-safe.

    Programs store the key, not an address, so they stay valid in JAX's persistent cache.
    """
    node = np.array([key, entry.address, _newest_kernel[0]], np.int64)
    _live_objects.extend([node, entry])
    _newest_kernel[0] = node.ctypes.data
