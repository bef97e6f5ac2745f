"""The CPU back end: the runtime for Numba loops that XLA calls through its FFI.

The implementations are in `kernels/<family>/numba.py`: a `@loop` body, and an `@implement` function
that plans its `Launch` or raises `UnsupportedError` to fall back to the reference. A body receives
buffers (`buffers.py`) whose rows are vectors (`simd.py`), so it is compiled per dtype and width,
and cached on disk (`cache.py`). `runtime.py` runs its tasks on XLA's threads.
"""
