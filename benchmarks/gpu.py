"""Times every operator family on an NVIDIA GPU beside PyTorch, in under nine minutes.

python benchmarks/gpu.py [--out results.md] [--rehearse] [substring of a case's name ...]

Each case is a process. All cases compile in parallel, and then take turns on the GPU. A timing
covers ten steps and one synchronization. The floor is the larger of the least memory traffic over a
copy's bandwidth, and the least arithmetic over a large product's rate. `--rehearse` runs all cases
on a CPU at a small size, where `implementation("triton")` is the same as the default.
"""

import argparse
import concurrent.futures
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import filelock
import jax
import torch
from gpu_cases import common, embeddings, products, sequences

CASES = {**embeddings.CASES, **products.CASES, **sequences.CASES}
TIMEOUT_S, MAX_PROCESSES = 520, 8
HEADER = """| work | Triton ms | XLA ms | peer | peer ms | ratio | target | floor ms | error | \
Triton MB | XLA MB | compile s |
|---|--:|--:|---|--:|--:|--:|--:|--:|--:|--:|--:|"""


def run_case(name, lock_path):
    """Print one row for each peer. `error` is that of Triton's first result relative to XLA's."""
    case = CASES[name]()
    start = time.perf_counter()
    executables = {"triton": case.compile("triton")}
    compile_s = time.perf_counter() - start
    executables["xla"] = case.compile("xla")
    with filelock.FileLock(lock_path):
        error, times = case.measure(executables)
        peer_times = {peer: common.time_steps(make()) for peer, (make, _) in case.peers.items()}
        floor_ms = case.compute_floor_ms()
    memory = [x.memory_analysis().temp_size_in_bytes / 2**20 for x in executables.values()]
    for peer, (_, target) in case.peers.items():
        print(
            f"| {name} | {times['triton']:.3f} | {times['xla']:.3f} | {peer} "
            f"| {peer_times[peer]:.3f} | {peer_times[peer] / times['triton']:.2f}x | {target}x "
            f"| {floor_ms:.3f} | {error:.0e} | {memory[0]:.0f} | {memory[1]:.0f} "
            f"| {compile_s:.1f} |"
        )


def run_cases(names, output_path):
    """Run each case in a subprocess, and return whether all of them succeeded."""
    deadline = time.monotonic() + TIMEOUT_S
    with tempfile.TemporaryDirectory() as directory, output_path.open("w", buffering=1) as file:

        def run_subprocess(name):
            command = ["timeout", "--signal=KILL", str(max(int(deadline - time.monotonic()), 1))]
            command += [sys.executable, __file__, f"--lock={directory}/gpu", name]
            command += ["--rehearse"] * common.IS_REHEARSAL
            process = subprocess.run(command, capture_output=True, text=True)
            failure = f"| {name} | failed |\n{process.stderr[-1500:]}\n"
            for stream in (file, sys.stdout):
                print(failure if process.returncode else process.stdout, end="", file=stream)
            return process.returncode == 0

        device = "a CPU" if common.IS_REHEARSAL else torch.cuda.get_device_name()
        print(f"{device}, JAX {jax.__version__}, PyTorch {torch.__version__}\n", file=file)
        print(HEADER, file=file)
        with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count(), MAX_PROCESSES)) as pool:
            return all(list(pool.map(run_subprocess, names)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=[""])
    parser.add_argument("--out", type=Path, default=Path("gpu-results.md"))
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--lock", help="run one case, holding this lock while it uses the GPU")
    options = parser.parse_args()
    if not common.IS_REHEARSAL and not torch.cuda.is_available():
        sys.exit("This needs a GPU, and JAX and PyTorch with CUDA. --rehearse runs it on a CPU.")
    if options.lock:
        run_case(options.patterns[0], options.lock)
    else:
        selected = [name for name in CASES if any(x in name for x in options.patterns)]
        sys.exit(not run_cases(selected, options.out))
