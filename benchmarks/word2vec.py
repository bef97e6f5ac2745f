"""`rowax train word2vec` beside gensim on the IMDB training reviews, for speed and for quality.

ROWAX_IMDB=DIRECTORY GENSIM_PYTHON=PYTHON python benchmarks/word2vec.py
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from timing import Comparison, print_report

import rowax as rx

SIZES = {"epochs": 5, "dim": 100, "window": 5, "negatives": 5}


def run_command(*command):
    """Return the JSON output of `command`, and its wall time in milliseconds."""
    start = time.perf_counter()
    stdout = subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout
    return json.loads(stdout), 1e3 * (time.perf_counter() - start)


def run_benchmarks():
    if not {"ROWAX_IMDB", "GENSIM_PYTHON"} <= set(os.environ):
        print("Skipped word2vec: set $ROWAX_IMDB and $GENSIM_PYTHON.")
        return
    peer = os.environ["GENSIM_PYTHON"], Path(__file__).parent / "peers" / "gensim_word2vec.py"
    texts = rx.data.read_labelled(Path(os.environ["ROWAX_IMDB"]) / "train.tsv.gz").texts.to_pylist()
    with tempfile.TemporaryDirectory() as directory:
        corpus, out, peer_file = (
            Path(directory) / part for part in ("imdb.txt", "run", "gensim.txt")
        )
        lines = (" ".join(rx.data.tokenize(text, tokens="paddle")) + "\n" for text in texts)
        corpus.write_text("".join(lines), "utf-8")
        command = [sys.executable, "-m", "rowax", "train", "word2vec", "--data", corpus, "--json"]
        rowax_summary, rowax_ms = run_command(
            *command, "--out", out, *(f"--{k}={v}" for k, v in SIZES.items())
        )
        peer_summary, peer_ms = run_command(*peer, "train", corpus, peer_file, *SIZES.values())
        scores = [run_command(*peer, "score", file)[0] for file in (out / "vectors.txt", peer_file)]
    quality = "; ".join(f"{x} {scores[0][x]:.3f} against {scores[1][x]:.3f}" for x in scores[0])
    epoch_ms = (
        1e3 * np.mean(rowax_summary["epoch_seconds"]),
        1e3 * peer_summary["seconds_per_epoch"],
    )
    yield Comparison(
        "word2vec, an epoch of IMDB", epoch_ms[0], "gensim", epoch_ms[1], 5, note=quality
    )
    yield Comparison("word2vec, the entire command, 5 epochs", rowax_ms, "gensim", peer_ms, 2)


if __name__ == "__main__":
    print_report(run_benchmarks())
