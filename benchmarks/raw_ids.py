"""`IdMap` and `hash_ids`, beside TensorFlow, pandas, a dict and scikit-learn.

Sections: integers, strings, adding, hashing. Set $TF_PYTHON to a Python that has TensorFlow.
"""

import itertools
import os
import subprocess
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from sklearn.feature_extraction import FeatureHasher
from timing import Comparison, benchmark_interleaved, print_report, run_sections
from workloads import draw_ids

import rowax as rx

BATCH = 65_536


def make_workload(count, batch=BATCH, skew="zipf"):
    """Return `count` raw ids, and batches drawn from them."""
    rng = np.random.default_rng(0)
    keys = rng.integers(2**62, size=count)
    return keys, [keys[draw_ids(rng, count, batch, skew)] for _ in range(16)]


def as_strings(ids):
    return pc.cast(pa.array(ids), pa.large_string())


def make_cycling_step(function, batches):
    cycle = itertools.cycle(batches)
    return lambda: function(next(cycle))


def build_id_map(keys):
    """Return an `IdMap` of `keys`, and a note with its bytes per id."""
    rx.data.IdMap(99).add(keys[:64])  # Loads the compiled loops.
    tracemalloc.start()
    ids = rx.data.IdMap(len(keys) + 1)
    for start in range(0, len(keys), BATCH):
        ids.add(keys[start : start + BATCH])
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return ids, f"{size / len(keys):.0f} bytes per id"


def time_tensorflow_ms(keys, batches):
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file.name, keys=keys, batches=batches)
        script = Path(__file__).parent / "peers" / "tf_hash_table.py"
        command = [os.environ["TF_PYTHON"], script, file.name]
        return float(subprocess.run(command, check=True, capture_output=True).stdout.split()[-1])


def benchmark_integers():
    # Just past a power of two, the table has doubled, and takes the most memory per id.
    for count, skew in [(4_200_000, "zipf"), (4_000_000, "uniform"), (100_000, "zipf")]:
        keys, batches = make_workload(count, skew=skew)
        ids, note = build_id_map(keys)
        peer = make_cycling_step(pd.Index(keys).get_indexer, batches)
        times = benchmark_interleaved(
            {"rowax": make_cycling_step(ids.rows, batches), "pandas": peer}
        )
        label = f"IdMap.rows, {count:,} integers, {skew}"
        yield Comparison(label, times["rowax"], "pandas", times["pandas"], note=note)
        if "TF_PYTHON" in os.environ:
            yield Comparison(
                label, times["rowax"], "TensorFlow", time_tensorflow_ms(keys, batches), 2
            )


def benchmark_strings():
    """Time string lookups, with each peer's fastest input type."""
    keys, batches = make_workload(2_000_000)
    keys, columns = as_strings(keys), list(map(as_strings, batches))
    (ids, note), lists = build_id_map(keys), [column.to_pylist() for column in columns]
    row_by_key = dict(zip(keys.to_pylist(), itertools.count(1)))
    index = pd.Index(list(row_by_key), dtype=object)
    steps = {
        "Arrow": make_cycling_step(ids.rows, columns),
        "list": make_cycling_step(ids.rows, lists),
        "dict": make_cycling_step(
            lambda x: np.fromiter(map(row_by_key.get, x), np.int32, len(x)), lists
        ),
        "pandas": make_cycling_step(index.get_indexer, [pd.Index(x, dtype=object) for x in lists]),
    }
    times = benchmark_interleaved(steps)
    peer = min("dict", "pandas", key=times.get)
    for input_type in ("Arrow", "list"):
        label = f"IdMap.rows, {len(keys):,} strings, zipf, from {input_type}"
        yield Comparison(label, times[input_type], peer, times[peer], 2, note=note)


def benchmark_adding():
    values = np.concatenate(make_workload(2_000_000)[1])
    for name, column in [("integers", values), ("strings", as_strings(values))]:
        series = pd.Series(pa.array(column).to_pandas())
        steps = {
            "rowax": lambda x=column: rx.data.IdMap(2**30).add(x),
            "pandas": series.factorize,
        }
        times = benchmark_interleaved(steps, rounds=2)
        yield Comparison(
            f"IdMap.add, {len(values):,} {name}", times["rowax"], "pandas", times["pandas"], 2
        )


def benchmark_hashing():
    column = as_strings(make_workload(2_000_000)[1][0])
    texts, hasher = [column.to_pylist()], FeatureHasher(2**20, input_type="string")
    steps = {
        "rowax": lambda: rx.data.hash_ids(column, 2**20),
        "scikit-learn": lambda: hasher.transform(texts),
    }
    times = benchmark_interleaved(steps)
    yield Comparison(
        f"hash_ids, {BATCH:,} strings", times["rowax"], "scikit-learn", times["scikit-learn"], 2
    )


def run_benchmarks():
    return run_sections(benchmark_integers, benchmark_strings, benchmark_adding, benchmark_hashing)


if __name__ == "__main__":
    print_report(run_benchmarks())
