"""Shared timing code: implementations run interleaved, and report their best round."""

import dataclasses
import json
import os
import platform
import statistics
import sys
import time
from pathlib import Path


@dataclasses.dataclass
class Comparison:
    """The times of rowax and one peer. `target` is the minimum expected `ratio`."""

    workload: str
    rowax_ms: float
    peer: str
    peer_ms: float
    target: float | None = None
    compile_s: float | None = None
    memory_mb: float | None = None
    note: str = ""

    @property
    def ratio(self):
        return self.peer_ms / self.rowax_ms


def time_call(step):
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def benchmark_interleaved(steps, *, rounds=3, seconds=0.3, min_calls=3):
    """Return the milliseconds per call for each of `{name: step}`. Steps must be synchronous.

    The result is the minimum over rounds of each round's median. The sleep lets the previous
    step's threads stop spinning.
    """
    best = dict.fromkeys(steps, float("inf"))
    for step in steps.values():
        step()
    for _ in range(rounds):
        for name, step in steps.items():
            time.sleep(0.03)
            times, deadline = [], time.perf_counter() + seconds
            while len(times) < min_calls or time.perf_counter() < deadline:
                times.append(time_call(step))
            best[name] = min(best[name], statistics.median(times) * 1e3)
    return best


def measure_memory_mb(jitted, *args):
    """Return the size of the temporaries and unaliased outputs of `jitted(*args)`."""
    memory = jitted.lower(*args).compile().memory_analysis()
    output_bytes = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return (memory.temp_size_in_bytes + output_bytes) / 2**20


def run_sections(*functions, arguments=()):
    """Run each function `benchmark_NAME` whose NAME is on the command line, or all by default."""
    for function in functions:
        if function.__name__.removeprefix("benchmark_") in sys.argv[1:] or not sys.argv[1:]:
            yield from function(*arguments)


def print_report(rows):
    """Print `rows` incrementally as a Markdown table, and append them to $ROWAX_BENCHMARK_LOG."""
    print(f"\n{platform.machine()}, {os.cpu_count()} cores\n")
    print("| workload | rowax ms | peer | peer ms | ratio | target | compile s | extra MB | note |")
    print("|---|--:|---|--:|--:|--:|--:|--:|---|")
    for row in rows:
        optional = [(row.target, "{:.3g}x"), (row.compile_s, "{:.1f}"), (row.memory_mb, "{:.1f}")]
        cells = [row.workload, f"{row.rowax_ms:.4g}", row.peer, f"{row.peer_ms:.4g}"]
        cells += [f"{row.ratio:.2f}x"]
        cells += ["" if value is None else template.format(value) for value, template in optional]
        print("| " + " | ".join([*cells, row.note]) + " |", flush=True)
        if log := os.environ.get("ROWAX_BENCHMARK_LOG"):
            with Path(log).open("a") as file:
                print(json.dumps(dataclasses.asdict(row)), file=file)
