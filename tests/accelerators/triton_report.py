"""Compiles a step's Triton kernels for a compute capability, without a GPU, and inspects them."""

import contextlib
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

# The shared memory that one block may use, in bytes.
SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}


class KernelReport(NamedTuple):
    name: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    has_wide_loads: bool  # Whether it loads 16 bytes at a time from global memory.
    has_tensor_cores: bool


def inspect_kernel(result):
    import triton

    ptx = result.binary
    architecture = re.search(r"\.target (\w+)", ptx)[1]
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, "kernel.ptx")
        source.write_text(ptx)
        command = [triton.knobs.nvidia.ptxas.path, "-v", f"-arch={architecture}", source]
        log = subprocess.run(
            [*command, "-o", source.with_suffix(".o")], capture_output=True, text=True, check=True
        ).stderr
    return KernelReport(
        result.name,
        int(re.search(r"Used (\d+) registers", log)[1]),
        int(re.search(r"(\d+) bytes spill stores", log)[1]),
        result.shared_mem_bytes,
        bool(re.search(r"ld\.global\S*\.(v4\.[bf]32|v2\.b64)|cp\.async\.c[ag].*\], 0x10", ptx)),
        bool(re.search(r"mma\.sync|wgmma\.mma_async", ptx)),
    )


@contextlib.contextmanager
def record_kernels(compute_capability):
    """Target `compute_capability`, and collect a `KernelReport` of each kernel that is lowered."""
    import jax
    from jax_triton import triton_lib

    from rowax._src.backends.triton import launch

    reports, compile_ttir = [], triton_lib.compile_ttir_inplace

    def compile_and_inspect(*arguments):
        result = compile_ttir(*arguments)
        reports.append(inspect_kernel(result))
        return result

    jax.clear_caches()  # The capability is no part of a cache key.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "get_compute_capability", lambda: compute_capability)
        patch.setattr(triton_lib, "compile_ttir_inplace", compile_and_inspect)
        patch.setattr(triton_lib.TritonFunction, "_kernel_cache", {})
        yield reports
