"""The library has no side effects on its process."""

import mmap
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from rowax._src.backends.numba import memory
from rowax._src.backends.numba.cache import compile_entry, compute_cache_key

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

FIRST_USE = """
import mmap, pathlib, sys
import jax, numpy as np, rowax as rx

traces = []
@jax.jit
def run_step(table):
    traces.append(rx.grad(lambda t: rx.lookup(t, [1]).sum())(table).shape)
    return rx.lookup(table, [1])

for _ in range(2):
    run_step(np.ones((4, 4), "f")).block_until_ready()
assert len(traces) == 1, "loading rowax inside a trace made the step compile again"
assert not {"flax", "optax", "pyarrow", "typer"} & set(sys.modules)

def get_resident_bytes():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

before = get_resident_bytes()
arrays = [np.ones(40 << 20, np.uint8) for _ in range(6)]
del arrays[:-1]
assert get_resident_bytes() - before < 60 << 20, "freed arrays stayed in the process"
"""


def test_first_use_compiles_once_loads_little_and_keeps_no_freed_memory():
    subprocess.run([sys.executable, "-c", FIRST_USE], check=True)


def advise_result(start, end):
    memory.fault_in_huge_pages(start, end)
    return 0


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no huge pages"
)
def test_only_pages_inside_a_buffer_are_advised():
    advise = compile_entry(advise_result, f"advise_{compute_cache_key([memory.__name__])}").ctypes
    region = np.frombuffer(mmap.mmap(-1, 6 * memory.HUGE_PAGE, mmap.MAP_PRIVATE), np.uint8)
    aligned = -(-region.ctypes.data // memory.HUGE_PAGE) * memory.HUGE_PAGE
    advise(aligned + 64, aligned + 3 * memory.HUGE_PAGE + 64)

    areas = re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    advised = [
        (int(a, 16) - aligned, int(b, 16) - aligned) for a, b, flags in areas if " hg" in flags
    ]
    near = [(a, b) for a, b in advised if b > 0 and a < 4 * memory.HUGE_PAGE]
    assert near == [(memory.HUGE_PAGE, 3 * memory.HUGE_PAGE)]
