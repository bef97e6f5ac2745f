"""The latency of the README's example in a new process, beside its dense form in plain JAX."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import Comparison, print_report

README = (Path(__file__).parents[1] / "README.md").read_text()
SPARSE = re.findall(r"```python\n(.*?)```", README, re.S)[0]
DENSE = re.sub(r"rx\.optim\.lazy\((.*), tables.*", r"\1", SPARSE)
DENSE = DENSE.replace("import rowax as rx", "").replace("rx.", "jax.")


def time_process_ms(code, cache_directory):
    start, environment = time.perf_counter(), os.environ | {"NUMBA_CACHE_DIR": cache_directory}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True, capture_output=True)
    return (time.perf_counter() - start) * 1e3


def run_round():
    with tempfile.TemporaryDirectory() as cache_directory:
        wider = SPARSE.replace(", 16)", ", 20)")
        return [
            time_process_ms(code, cache_directory) for code in (DENSE, SPARSE, SPARSE, wider, wider)
        ]


def run_benchmarks():
    dense, cold, warm, uncached_width, cached_width = map(
        min, zip(*(run_round() for _ in range(3)), strict=True)
    )
    yield Comparison("the README's example, cold kernel cache", cold, "dense JAX", dense, 1 / 2)
    yield Comparison("the README's example, warm kernel cache", warm, "dense JAX", dense, 1 / 1.2)
    yield Comparison(
        "what a new width adds to a new process", uncached_width - cached_width, "budget", 1000, 1
    )


if __name__ == "__main__":
    print_report(run_benchmarks())
