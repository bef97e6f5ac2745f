"""Commands, from process start to exit, beside fastText or a time budget.

ROWAX_IMDB=DIRECTORY python benchmarks/commands.py [start_up] [imdb] [cnn]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from timing import Comparison, print_report, run_sections

ROWAX = ("-m", "rowax")


class Measurement(NamedTuple):
    ms: float
    memory_mb: float
    accuracy: str


def measure_command(*arguments, cache_directory=None):
    environment = os.environ | ({"NUMBA_CACHE_DIR": cache_directory} if cache_directory else {})
    start = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], env=environment, **pipes
    ) as process:
        stderr, stdout = process.stderr.read(), process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    ms = (time.perf_counter() - start) * 1e3
    if status:
        raise RuntimeError(stderr)
    accuracy = f"{json.loads(stdout)['test_accuracy']:.4f}" if "test_accuracy" in stdout else ""
    return Measurement(ms, usage.ru_maxrss / 1024, accuracy)


def compare_with_budget(budget_s, label, measurement):
    note = measurement.accuracy and f"test accuracy {measurement.accuracy}"
    return Comparison(
        label, measurement.ms, "budget", budget_s * 1e3, 1, None, measurement.memory_mb, note
    )


def benchmark_start_up():
    yield compare_with_budget(
        0.3, "rowax --help", min(measure_command(*ROWAX, "--help") for _ in range(3))
    )
    with tempfile.TemporaryDirectory() as cache_directory:
        for state, budget_s in [("cold", 40), ("warm", 10)]:
            measurement = measure_command(
                *ROWAX, "train", "bow", "--json", cache_directory=cache_directory
            )
            yield compare_with_budget(
                budget_s, f"rowax train bow, {state} kernel cache", measurement
            )


def get_imdb_files():
    if "ROWAX_IMDB" not in os.environ:
        print("Skipping IMDB: set ROWAX_IMDB to a directory with train.tsv.gz and test.tsv.gz.")
        return None
    return [Path(os.environ["ROWAX_IMDB"]) / f"{split}.tsv.gz" for split in ("train", "test")]


def benchmark_imdb():
    if not (files := get_imdb_files()):
        return
    train = (*ROWAX, "train", "bow", "--data", files[0], "--test", files[1], "--json")
    with tempfile.TemporaryDirectory() as directory:
        run, peer = Path(directory) / "run", Path(__file__).parent / "peers" / "fasttext_imdb.py"
        measure_command(*train, "--out", run)  # Fills the kernel cache too.
        rounds = [
            (measure_command(*train), measure_command(peer, *files, directory)) for _ in range(3)
        ]
        rowax_result, peer_result = map(min, zip(*rounds, strict=True))
        label = "rowax train bow, IMDB with its test"
        note = f"test accuracy {rowax_result.accuracy} against {peer_result.accuracy}"
        yield Comparison(
            label,
            rowax_result.ms,
            "fastText",
            peer_result.ms,
            1.5,
            None,
            rowax_result.memory_mb,
            note,
        )
        predictions = (
            measure_command(*ROWAX, "predict", run, "A wonderful film.") for _ in range(3)
        )
        yield compare_with_budget(1.5, "rowax predict, one text", min(predictions))


def benchmark_cnn():
    if files := get_imdb_files():
        measure_command(*ROWAX, "train", "cnn", "--epochs", 1)  # Fills the kernel cache.
        measurement = measure_command(
            *ROWAX, "train", "cnn", "--data", files[0], "--test", files[1], "--json"
        )
        yield compare_with_budget(30, "rowax train cnn, one IMDB epoch and its test", measurement)


def run_benchmarks():
    yield from run_sections(benchmark_start_up, benchmark_imdb, benchmark_cnn)


if __name__ == "__main__":
    print_report(run_benchmarks())
