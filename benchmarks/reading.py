"""Reading, tokenising and batching IMDB, beside plain Python. Needs $ROWAX_IMDB."""

import collections
import csv
import gzip
import json
import os
import re
import tempfile
from pathlib import Path

import numpy as np
from timing import Comparison, benchmark_interleaved, print_report, run_sections, time_call

import rowax as rx

SEPARATORS = re.compile(r"([;,.?!()\s])")


def tokenize_with_regex(text):
    """Tokenize as Paddle's demo does."""
    tokens = SEPARATORS.split(text.lower().replace("<br />", " ").strip())
    return [token for token in tokens if token and token != " "]


def tokenize_with_split(text):
    """Tokenize by the fastest known pure-Python method, which drops the rare whitespace tokens."""
    text = text.lower().replace("<br />", " ")
    for mark in ";,.?!()":
        text = text.replace(mark, f" {mark} ")
    return text.split()


def read_rows(path):
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", encoding="utf-8", newline="\n") as file:
        if path.suffix == ".jsonl":
            yield from (json.loads(line).values() for line in file)
        else:
            next(file)
            yield from csv.reader(file) if path.suffix == ".csv" else (x.split("\t") for x in file)


def make_python_reader(path, vocabulary, tokenize):
    get, unknown = {word: i for i, word in enumerate(vocabulary.words)}.get, vocabulary.unknown_id
    return lambda: [
        (int(label), [get(word, unknown) for word in tokenize(text)])
        for label, text in read_rows(path)
    ]


def make_rowax_reader(path, vocabulary):
    def read_examples():
        examples = rx.data.read_labelled(path)
        return examples.label_indices(examples.classes()), vocabulary.encode(examples.texts)

    return read_examples


def time_steps(steps):
    return benchmark_interleaved(steps, rounds=2, seconds=0, min_calls=1)


def benchmark_imdb(source, vocabulary, _):
    read = make_rowax_reader(source, vocabulary)
    compile_s = time_call(read)
    peers = {
        "Python, the demo's regex": tokenize_with_regex,
        "Python, replace and split": tokenize_with_split,
    }
    ms = time_steps(
        {"rowax": read}
        | {name: make_python_reader(source, vocabulary, f) for name, f in peers.items()}
    )
    for name in peers:
        yield Comparison(
            "read and tokenise train.tsv.gz", ms["rowax"], name, ms[name], 4, compile_s
        )


def benchmark_formats(source, vocabulary, directory):
    table = [(label, text.strip()) for label, text in read_rows(source)]
    with (directory / "train.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("label", "text"), *table])
    lines = (json.dumps({"label": int(label), "text": text}) + "\n" for label, text in table)
    (directory / "train.jsonl").write_text("".join(lines))
    for path in directory / "train.csv", directory / "train.jsonl":
        ms = time_steps(
            {
                "rowax": make_rowax_reader(path, vocabulary),
                "peer": make_python_reader(path, vocabulary, tokenize_with_regex),
            }
        )
        yield Comparison(
            f"the same as {path.suffix}", ms["rowax"], "Python, the demo's regex", ms["peer"]
        )


def benchmark_scale(source, vocabulary, directory):
    header, body = gzip.decompress(source.read_bytes()).split(b"\n", 1)
    for copies in 1, 10:
        (directory / f"{copies}.tsv").write_bytes(header + b"\n" + body * copies)
    ms = time_steps(
        {copies: make_rowax_reader(directory / f"{copies}.tsv", vocabulary) for copies in (1, 10)}
    )
    yield Comparison("ten times the data, plain TSV", ms[10], "ten times one copy", 10 * ms[1])


def benchmark_batches(source, vocabulary, _):
    examples = rx.data.read_labelled(source)
    texts = examples.texts.to_pylist()
    labels, ids = make_rowax_reader(source, vocabulary)()
    batcher, lists = rx.data.Batcher(ids, labels, batch_size=128), ids.to_lists()

    def pack_batches():
        for indices in np.array_split(np.random.permutation(len(lists)), len(batcher)):
            rx.Ragged.from_lists([lists[row] for row in indices]), labels[indices]

    def count_words():
        return collections.Counter(
            w for text in texts for w in tokenize_with_split(text)
        ).most_common()

    ms = time_steps({"rowax": lambda: collections.deque(batcher.epoch(1), 0), "peer": pack_batches})
    count = len(batcher)
    yield Comparison(
        "one batch of 128", ms["rowax"] / count, "Ragged.from_lists", ms["peer"] / count
    )
    ms = time_steps(
        {
            "rowax": lambda: rx.data.Vocabulary.build(examples.texts, tokens="paddle"),
            "peer": count_words,
        }
    )
    yield Comparison("build a vocabulary", ms["rowax"], "Python, Counter", ms["peer"])


def run_benchmarks():
    if "ROWAX_IMDB" not in os.environ:
        print("Skipped: $ROWAX_IMDB is not set.")
        return
    imdb_directory = Path(os.environ["ROWAX_IMDB"])
    source, vocabulary_path = imdb_directory / "train.tsv.gz", imdb_directory / "imdb.vocab"
    if vocabulary_path.exists():
        vocabulary = rx.data.Vocabulary.load(vocabulary_path)
    else:
        vocabulary = rx.data.Vocabulary.build(rx.data.read_labelled(source).texts, tokens="paddle")
    with tempfile.TemporaryDirectory() as directory:
        sections = benchmark_imdb, benchmark_formats, benchmark_scale, benchmark_batches
        yield from run_sections(*sections, arguments=(source, vocabulary, Path(directory)))


if __name__ == "__main__":
    print_report(run_benchmarks())
