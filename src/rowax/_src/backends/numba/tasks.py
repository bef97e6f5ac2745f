"""The `@loop` decorator, and the partitioning of a loop into tasks.

A body is `@loop def body(task, ...)`, with the arguments that `Launch` lists. It runs once per part
of each phase, on several threads; a phase starts when the previous one has ended. If rows are split
into panels of columns, a part runs once per panel.
"""

from typing import Any, NamedTuple, TypeAlias

import numba

from rowax._src.backends.numba.cache import CALLEE_OPTIONS

loop: Any = numba.njit(
    error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, **CALLEE_OPTIONS
)
Buffer: TypeAlias = Any
"""An operand, result or scratch array inside a loop. `buffers.py` defines its operations."""
Buffers: TypeAlias = tuple[Buffer, ...]


class Task(NamedTuple):
    phase: int
    part: int
    parts: int
    panel: int


@loop
def split_range(task: Task, size: int) -> tuple[int, int]:
    """Return the bounds of this task's partition of `range(size)`."""
    return size * task.part // task.parts, size * (task.part + 1) // task.parts


@loop
def write_nothing(task: Task, *buffers: Buffer) -> None:
    """Do nothing, for a kernel that is called only so that XLA allocates its buffers."""


@loop
def fill_buffer(task: Task, buffer: Buffer, value: float) -> None:
    """Fill this task's partition of `buffer` with `value`."""
    first, last = split_range(task, len(buffer))
    for index in range(first, last):
        buffer[index] = value
