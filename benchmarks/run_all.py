"""Run every benchmark in a separate process, and plot the results.

The tables go to stdout. The output directory gets `results.jsonl`, `all.png` and `headline.png`.
"""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt
from timing import Comparison

SCRIPT_DIRECTORY = Path(__file__).parent
TOPICS = sorted(
    path.stem
    for path in SCRIPT_DIRECTORY.glob("*.py")
    if "\ndef run_benchmarks(" in path.read_text()
)
HEADLINES = {
    "adagrad": "Pooled lookup with Adagrad",
    "rowwise_adagrad": "Pooled lookup with row-wise Adagrad",
    "linen.Embed, lazy(adam)": "Stock linen.Embed with lazy Adam",
    "NCE, 1,000,000 x 128, batch 1,024, k = 10 per example": "NCE",
    "BowNet step, IMDB batches of 128": "Bag-of-words net",
    "CnnNet step, IMDB batches of 128": "Text CNN",
    "two MLPs, half each": "Per-example cond over two MLPs",
    "experts, top 2 of 128, 4,096 rows, 128-256-128": "Top 2 of 128 experts",
    "causal, 512 histories, 2 heads of 32": "Causal attention on packed sequences",
    "GRU of 256, 128 long-tailed sequences": "GRU on packed sequences",
    "top_k, 1,000,000 x 64, 512 queries, k = 10": "Exact top 10 of a million",
    "word2vec, an epoch of IMDB": "word2vec",
}
# Environment variables that restrict each library to AVX2.
AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c,+bmi2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
}


def plot_ratios(rows, path, title):
    figure, axes = plt.subplots(figsize=(10, 1.2 + 0.28 * len(rows)), layout="constrained")
    colours = ["tab:blue" if row.ratio >= (row.target or 1) else "tab:orange" for row in rows]
    bars = axes.barh(range(len(rows)), [row.ratio - 1 for row in rows], left=1, color=colours)
    axes.bar_label(bars, [f"{row.ratio:.1f}x" for row in rows], padding=3)
    axes.set_yticks(range(len(rows)), [f"{row.workload} ({row.peer})" for row in rows])
    axes.set(xscale="log", xlabel="times as fast as the peer")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.12, y=0.01)
    axes.invert_yaxis()
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topics", nargs="*", help=f"of {', '.join(TOPICS)}; or TOPIC:SECTION")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--plot-only", action="store_true", help="plot the results in --out")
    parser.add_argument("--avx2", action="store_true", help="restrict all libraries to AVX2")
    options = parser.parse_args()
    log, failed = options.out / "results.jsonl", []
    if not options.plot_only:
        options.out.mkdir(parents=True, exist_ok=True)
        log.write_text("")
        environment = {**os.environ, "ROWAX_BENCHMARK_LOG": str(log.absolute())}
        environment |= AVX2 if options.avx2 else {}
        for topic in options.topics or TOPICS:
            print(f"\n## {topic}", flush=True)
            script, *sections = topic.split(":")
            command = [sys.executable, SCRIPT_DIRECTORY / f"{script}.py", *sections]
            if subprocess.run(command, env=environment).returncode:
                failed.append(topic)
    if rows := [Comparison(**json.loads(line)) for line in log.read_text().splitlines()]:
        plot_ratios(
            rows, options.out / "all.png", "rowax beside its peers (orange: below its target)"
        )
    # Select each workload's fastest peer.
    ranked = sorted((row for row in rows if row.target), key=lambda row: -row.ratio)
    closest = {row.workload: row for row in ranked}
    headlines = [
        replace(closest[workload], workload=name, target=None)
        for workload, name in HEADLINES.items()
        if workload in closest
    ]
    if headlines:
        plot_ratios(
            headlines, options.out / "headline.png", "On two CPU cores, beside the fastest peer"
        )
    if failed:
        sys.exit(f"These benchmarks failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
