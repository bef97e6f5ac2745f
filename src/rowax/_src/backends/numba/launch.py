"""Compiles a Numba loop for the operands' dtypes and row widths, and calls it from XLA."""

import dataclasses
import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import jax
import numba
import numpy as np
from jax import ShapeDtypeStruct
from jaxtyping import Array
from numba import types
from numba.core import cgutils

from rowax._src.backends.numba import runtime
from rowax._src.backends.numba.buffers import STORAGE_TYPES, BufferType, make_buffer
from rowax._src.backends.numba.cache import compile_entry, compute_cache_key
from rowax._src.backends.numba.llvm import Builder, Context, Intrinsic, Value, define_intrinsic
from rowax._src.backends.numba.memory import HUGE_PAGE, WORD, get_word_pointer
from rowax._src.backends.numba.runtime import BUFFER_DATA, BUFFER_DIMS, OPERANDS, RESULTS
from rowax._src.backends.numba.tasks import Task
from rowax._src.dispatch import UnsupportedError
from rowax._src.kernels.kernel import Function, Kernel
from rowax._src.kernels.selection import Implementation, widen_operands

# A row as one vector compiles slowly beyond this width, and spills registers well before it.
_MAX_ROW_WIDTH, _MAX_PANEL_WIDTH, _MIN_PANEL_WIDTH = 1024, 256, 24
# Waking a thread costs about as much as moving this many values.
_VALUES_PER_PART = 1 << 16
_compile_lock = threading.Lock()


def count_parts(rows: int, width: int = 1, per_core: int = 8) -> int:
    """Return the number of tasks into which to split a loop over `rows` rows."""
    useful_count = rows * (width + 16) // _VALUES_PER_PART
    return max(1, min(useful_count, per_core * numba.config.NUMBA_DEFAULT_NUM_THREADS))


@dataclasses.dataclass(frozen=True)
class _View:
    """An array as rows, indexed by its first `row_axes` axes. Without `width` they are scalars."""

    dtype: str
    row_axes: int
    width: int | None
    is_empty: bool


def _make_view(array: Array | ShapeDtypeStruct, rows: int | None = None) -> _View:
    matching = (n for n in range(1, array.ndim + 1) if math.prod(array.shape[:n]) == rows)
    axes = next(matching, min(array.ndim, 1))
    width = math.prod(array.shape[axes:]) if array.ndim > axes else None
    return _View(array.dtype.name, axes, width, is_empty=width == 0)


@dataclasses.dataclass(frozen=True)
class Launch:
    """How to run a kernel's `@loop` body.

    Attributes:
        body: takes the task, operands, extra operands, results, scratch and static values.
            Operands and results keep their tuples and Nones; a single result is one argument.
        parts: tasks per phase.
        phases: the number of phases, which run sequentially.
        extra: more operands, for sizes and options that the compiled loop should not depend on.
        scratch: the shapes of working buffers. Like results, they start uninitialised.
        static: Numba types that carry compile-time facts. Their names key the cache.
        tables: operands that persist across steps and are accessed randomly.
        in_place: operands whose memory becomes that of the last results, in order.
        table_rows: the rows of each table, if those may span several axes, as in a stack.
        reads_operands: False for a body that only depends on the operands and does not take them.
        by_columns: whether the body can process the widest rows in panels of columns.
    """

    body: Callable[..., None]
    parts: int = 1
    phases: int = 1
    extra: tuple[Any, ...] = ()
    scratch: tuple[ShapeDtypeStruct, ...] = ()
    static: tuple[types.Type, ...] = ()
    tables: tuple[Array, ...] = ()
    in_place: tuple[Array, ...] = ()
    table_rows: int | None = None
    reads_operands: bool = True
    by_columns: bool = False

    def _choose_panel_width(self, row_width: int) -> int:
        """Return how many of the `row_width` columns of the widest rows form one panel."""
        if not self.by_columns or row_width <= _MAX_PANEL_WIDTH:
            return row_width

        def estimate_cost(width: int) -> int:
            """Estimate from the lanes (a power of two) and one pass over the ids per panel."""
            return row_width // width * ((1 << (width - 1).bit_length()) + 64)

        widths = [n for n in range(_MAX_PANEL_WIDTH, _MIN_PANEL_WIDTH, -1) if row_width % n == 0]
        return min(widths, key=estimate_cost, default=row_width)

    def _get_extra_operands(self) -> tuple[Any, ...]:
        return self.extra

    def _get_view(self, array: Array | ShapeDtypeStruct, is_table: bool) -> _View:
        """Return the body's view of an operand or result of the kernel."""
        return _make_view(array, self.table_rows if is_table else None)

    def run(self, operands: Any, results: Any) -> Any:
        """Call the compiled loop. `results` is a pytree of their types."""
        extra, returned = self._get_extra_operands(), jax.tree.leaves(results)
        inputs, outputs = jax.tree.leaves((operands, extra)), [*returned, *self.scratch]
        position = {id(leaf): index for index, leaf in enumerate(inputs)}
        aliases = {
            position[id(leaf)]: index
            for index, leaf in enumerate(self.in_place, len(returned) - len(self.in_place))
        }
        tables = {id(x) for x in (*self.tables, *(outputs[i] for i in aliases.values()))}
        operands, extra = (operands, extra) if self.reads_operands else ((), ())
        arrays = operands, results if type(results) is tuple else (results,)
        in_views, out_views = jax.tree.map(lambda x: self._get_view(x, id(x) in tables), arrays)
        _check_supported(jax.tree.leaves((in_views, out_views)))
        in_views = (*in_views, *jax.tree.map(_make_view, extra))
        views = (*in_views, *out_views, *map(_make_view, self.scratch))

        row_width = max(view.width or 1 for view in jax.tree.leaves(views))
        panel = self._choose_panel_width(row_width)
        if panel > _MAX_ROW_WIDTH:
            raise UnsupportedError(f"its rows of {row_width} values cannot be split into panels")
        arg_types = _to_numba_type((*views, *self.static), {row_width: panel}).types
        axes = tuple(view.row_axes for view in jax.tree.leaves(views))
        with _compile_lock:
            if reason := runtime.install_handler():
                raise UnsupportedError(reason)
            key = _compile_loop(self.body, arg_types, len(outputs), axes, row_width // panel)

        advised = [(position[id(table)], _count_bytes(table), True) for table in self.tables]
        unaliased = [i for i in range(len(outputs)) if i not in aliases.values()]
        advised += [(i, _count_bytes(outputs[i]), False) for i in unaliased]
        advice = [word for buffer in advised if buffer[1] >= HUGE_PAGE for word in buffer]
        launch = np.array([key, self.phases, self.parts, *advice], np.int64)
        call = jax.ffi.ffi_call(runtime.TARGET, outputs, input_output_aliases=aliases)
        leaves = call(*inputs, launch=launch)[: len(returned)]
        return jax.tree.unflatten(jax.tree.structure(results), leaves)


@dataclasses.dataclass(frozen=True)
class FlatLaunch(Launch):
    """A launch whose body takes raveled operands and results, and `sizes` after the operands."""

    sizes: tuple[int, ...] = ()

    def _get_extra_operands(self) -> tuple[Any, ...]:
        return np.array(self.sizes, np.int32), *self.extra

    def _get_view(self, array: Array | ShapeDtypeStruct, is_table: bool) -> _View:
        # XLA would fuse a real reshape into what computes the array, and then not vectorise that.
        return _View(array.dtype.name, array.ndim, None, is_empty=not array.size)


def implement(
    kernel: Kernel, backward: Callable[..., Launch] | None = None, widen: bool = False
) -> Callable[[Function], Function]:
    """Register a function from the kernel's operands and options to a `Launch`.

    Args:
        kernel: the kernel to implement.
        backward: the same function for its VJP.
        widen: whether to cast the float operands to one dtype of 32 bits or more.
    """

    def make_runner(target: Any, plan: Callable[..., Launch]) -> Callable[..., Any]:
        def run_plan(*operands: Any, **options: Any) -> Any:
            result_types = target.get_result_types(*operands, **options)
            return plan(*operands, **options).run(operands, result_types)

        return widen_operands(run_plan, target.get_result_types) if widen else run_plan

    def register_plan(plan: Function) -> Function:
        vjp = None if backward is None else make_runner(kernel.backward, backward)
        implementation = Implementation("numba", make_runner(kernel, plan), backward=vjp)
        kernel.implementations.append(implementation)
        return plan

    return register_plan


def _check_supported(views: list[_View]) -> None:
    for view in views:
        if view.dtype not in STORAGE_TYPES:
            raise UnsupportedError(f"its Numba implementation does not take {view.dtype}")
        if view.is_empty:
            raise UnsupportedError("it has an empty array")


def _count_bytes(array: Array | ShapeDtypeStruct) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def _to_numba_type(value: Any, panels: dict[int, int]) -> types.Type:
    if value is None:
        return types.none
    if isinstance(value, types.Type):
        return value
    if isinstance(value, tuple | list):
        return types.Tuple([_to_numba_type(member, panels) for member in value])
    return BufferType(value.dtype, panels.get(value.width, value.width), value.width)


def _run_task(frame: int, phase: int, part: int, parts: int) -> int:
    for panel in range(panels):  # type: ignore[name-defined]
        body(Task(phase, part, parts, panel), *arguments(frame, panel))  # type: ignore[name-defined]
    return 1


@functools.cache
def _compile_loop(
    body: Callable[..., None],
    arg_types: tuple[types.Type, ...],
    num_outputs: int,
    row_axes: tuple[int, ...],
    panels: int,
) -> int:
    num_inputs = len(row_axes) - num_outputs
    facts = body.__name__, list(map(str, arg_types)), num_inputs, row_axes
    name = compute_cache_key([__name__, body.__module__], *facts)
    bindings = {"body": body, "panels": panels}
    arguments = _make_frame_reader(arg_types, num_inputs, row_axes)
    entry = compile_entry(_run_task, f"{body.__name__}_{name}", arguments=arguments, **bindings)
    runtime.register_entry(int(name, 16), entry)
    return int(name, 16)


def _make_frame_reader(
    arg_types: tuple[types.Type, ...], num_inputs: int, row_axes: tuple[int, ...]
) -> Any:
    """Make an intrinsic from XLA's call frame and a panel index to a tuple of `arg_types`."""

    def emit(context: Context, builder: Builder, *values: Value) -> Value:
        indices = iter(range(len(row_axes)))

        def load_word(address: Value, offset: int) -> Value:
            return builder.load(get_word_pointer(builder, address, offset))

        def build_value(numba_type: types.Type) -> Value:
            if isinstance(numba_type, types.BaseTuple):
                return context.make_tuple(builder, numba_type, list(map(build_value, numba_type)))
            if not isinstance(numba_type, BufferType):
                return context.get_dummy_value()
            index = next(indices)
            side, slot = (OPERANDS, index) if index < num_inputs else (RESULTS, index - num_inputs)
            source = load_word(load_word(values[0], side), 8 * slot)
            data = builder.inttoptr(load_word(source, BUFFER_DATA), cgutils.voidptr_t)
            if numba_type.stride != (numba_type.width or 1):
                data = builder.gep(data, [builder.mul(values[1], WORD(numba_type.row_bytes))])
            dims = load_word(source, BUFFER_DIMS)
            sizes = (load_word(dims, 8 * axis) for axis in range(row_axes[index]))
            rows = functools.reduce(builder.mul, sizes, WORD(1))
            return make_buffer(context, builder, numba_type, data, rows)

        return build_value(types.Tuple(arg_types))

    @define_intrinsic
    def read_arguments(frame: types.Type, panel: types.Type) -> Intrinsic:
        return types.Tuple(arg_types)(types.int64, types.int64), emit

    return read_arguments
