"""Runs the Triton kernels on a CPU, in Triton's interpreter, with every memory access checked.

Each buffer gets its own range of virtual addresses. An access outside its buffer fails, as does a
race: an element that one program writes and another reads or writes. Results start as NaN, or as
the least integer, so that an element which no program writes is visible.
"""

import contextlib
import importlib.util
import os
import threading

import jax
import ml_dtypes
import numpy as np
import pytest

from rowax._src import dispatch

ADDRESS_BITS, NO_PROGRAM, SEVERAL_PROGRAMS = 48, -1, -2
POINTER_TYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "bool": "u1"}
POINTER_TYPES |= {"int32": "i32", "uint32": "u32"}
_interpreter_lock = threading.Lock()  # The interpreter patches `triton.language` while it runs.


class Memory:
    def __init__(self, arrays, builder):
        self.arrays, self.builder = arrays, builder
        self.readers, self.writers = ([np.full(x.size, NO_PROGRAM) for x in arrays] for _ in "rw")

    def get_address(self, index):
        return (2 * index + 1) << ADDRESS_BITS

    def locate_elements(self, pointers, mask, is_write):
        addresses = pointers[mask].astype(np.int64)
        index = int(addresses[0] >> ADDRESS_BITS + 1)
        array = self.arrays[index].reshape(-1)
        elements = (addresses - self.get_address(index)) // array.itemsize
        assert ((elements >= 0) & (elements < array.size)).all(), f"buffer {index}: out of bounds"
        program = np.ravel_multi_index(self.builder.grid_idx, self.builder.grid_dim)
        readers, writers = self.readers[index], self.writers[index]
        for accessors in (writers, readers) if is_write else (writers,):
            is_exclusive = (accessors[elements] == NO_PROGRAM) | (accessors[elements] == program)
            assert is_exclusive.all(), f"buffer {index}: race between programs"
        accessors = writers if is_write else readers
        is_first = (accessors[elements] == NO_PROGRAM) | (accessors[elements] == program)
        accessors[elements] = np.where(is_first, program, SEVERAL_PROGRAMS)
        return array, elements

    def load(self, pointers, mask, other, dtype):
        mask, values = np.broadcast_to(mask != 0, pointers.shape), np.empty(pointers.shape, dtype)
        values[...] = other
        if mask.any():
            array, elements = self.locate_elements(pointers, mask, is_write=False)
            values[mask] = array.view(dtype)[elements]
        return values

    def store(self, pointers, values, mask):
        mask, values = (np.broadcast_to(x, pointers.shape) for x in (mask != 0, values))
        if mask.any():
            array, elements = self.locate_elements(pointers, mask, is_write=True)
            array.view(values.dtype)[elements] = values[mask]


def patch_bfloat16(patch, interpreter):
    """The interpreter stores bfloat16 as uint16, truncates to it, and multiplies those integers."""
    import triton.language as tl

    dtypes = {tl.bfloat16: ml_dtypes.bfloat16, tl.float16: np.float16, tl.float32: np.float32}

    def convert_float(data, source, target, _):
        return np.ascontiguousarray(data).view(dtypes[source]).astype(dtypes[target])

    def create_dot(left, right, total, *_):
        factors = [convert_float(x.data, x.dtype.scalar, tl.float32, None) for x in (left, right)]
        return interpreter.TensorHandle(np.matmul(*factors) + total.data, total.dtype.scalar)

    patch.setattr(interpreter, "_convert_float", convert_float)
    patch.setattr(interpreter.interpreter_builder, "create_dot", create_dot)


def skip_repeated_patching(patch, interpreter):
    """The interpreter patches `triton.language` again for every call of a device function."""
    patch_language, modules = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in modules:
            modules.add(function.__module__)
            return patch_language(function)
        return None

    patch.setattr(interpreter, "_patch_lang", patch_once)


def call_interpreter(kernel, grid, operands, result_types, in_place, options):
    import triton.language as tl
    from triton.runtime import interpreter

    arguments = (*operands, *([tuple(in_place)] if in_place else []))
    leaves, structure = jax.tree.flatten(arguments)
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (*result_types, *in_place)]

    def run_kernel(*inputs):
        arrays = [np.array(x, order="C") for x in inputs]
        for x in result_types:
            fill = np.iinfo(x.dtype).min if np.issubdtype(x.dtype, np.integer) else np.nan
            arrays.append(np.full(x.shape, fill, x.dtype))
        memory = Memory(arrays, interpreter.interpreter_builder)

        def make_pointer(index):
            pointer_type = tl.str_to_ty(f"*{POINTER_TYPES[arrays[index].dtype.name]}", None)
            address = np.array([memory.get_address(index)], np.uint64)
            return tl.tensor(interpreter.TensorHandle(address, pointer_type), pointer_type)

        pointers = map(make_pointer, range(len(arrays)))
        bound = structure.unflatten(x if isinstance(x, int) else next(pointers) for x in leaves)
        with _interpreter_lock, pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
            patch.setattr(interpreter._interpreter, "load", memory.load)
            patch.setattr(interpreter._interpreter, "store", memory.store)
            patch_bfloat16(patch, interpreter)
            skip_repeated_patching(patch, interpreter)
            kernel[grid](*bound, *pointers, **options)
        return [*arrays[len(inputs) :], *arrays[len(inputs) - len(in_place) : len(inputs)]]

    arrays = [x for x in leaves if not isinstance(x, int)]
    return tuple(jax.pure_callback(run_kernel, types, *arrays))


@contextlib.contextmanager
def enable_triton(compute_capability=90):
    """Let `rowax.implementation("triton")` select the Triton kernels, with or without a GPU."""
    if not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton")
    with pytest.MonkeyPatch.context() as patch:
        if jax.default_backend() != "gpu":
            if os.environ.get("TRITON_INTERPRET") != "1":
                pytest.skip("needs a GPU, or TRITON_INTERPRET=1")
            from rowax._src.backends.triton import launch

            patch.setitem(dispatch.BACKEND_PLATFORMS, "triton", "cpu")
            patch.setattr(launch, "_call_triton", call_interpreter)
            patch.setattr(launch, "get_compute_capability", lambda: compute_capability)
        yield
