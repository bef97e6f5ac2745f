import runpy
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from cli.support import read_checkpoint_bytes, rowax

from rowax._cli.models import word2vec
from rowax._src.data.vectors import load_vectors

TOPICS = [[f"{topic}{index}" for index in range(8)] for topic in ("cat", "sea", "\x1b[1m")]


def generate_sentences(count):
    rng = np.random.default_rng(0)
    return [" ".join(rng.choice(TOPICS[line % 3], 10)) for line in range(count)]


def train_vectors(data, out, *options):
    return rowax("train", "word2vec", "--data", data, "--out", out, "--dim", 8, "--json", *options)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("word2vec")
    (directory / "text.txt").write_text("\n".join([*generate_sentences(600), "rare"]))
    return directory / "run", train_vectors(
        directory / "text.txt", directory / "run", "--sample", 0.01
    ).json


def test_training_reports_and_saves(run):
    directory, summary = run
    assert (summary["vocab_size"], summary["words"], len(summary["losses"])) == (24, 6000, 5)
    np.testing.assert_allclose(summary["words_per_epoch"], 6000 * (0.24**0.5 + 0.24), rtol=0.04)
    assert summary["losses"][-1] < summary["losses"][0]
    assert load_vectors(directory / "vectors.txt")[1].shape == (24, 8)


def test_the_nearest_words_share_a_topic(run):
    nearest = rowax("predict", run[0], "sea3", "--top", 7, "--json").json["nearest"]
    assert {entry["word"] for entry in nearest} == set(TOPICS[1]) - {"sea3"}
    listing = rowax("predict", run[0], "cat0").out
    assert len(listing.splitlines()) == 10
    assert "\x1b" not in rowax("predict", run[0], TOPICS[2][0]).out
    rowax("predict", run[0], "rare").assert_fails("'rare'", "--min-count")


def test_a_long_line_is_not_truncated_and_resume_matches_an_uninterrupted_run(
    tmp_path, monkeypatch
):
    words = " ".join(generate_sentences(2800)).split() + ["north", "south"] * 1000
    (tmp_path / "text.txt").write_text(" ".join(words))
    monkeypatch.setattr(word2vec, "_WORDS_PER_CALL", 4096)
    batches = word2vec.Word2vecTask.iterate_batches

    def start(name, epochs=2):
        return train_vectors(
            tmp_path / "text.txt", tmp_path / name, "--sample", 0.1, "--epochs", epochs
        )

    def read_vectors(name):
        return dict(zip(*load_vectors(tmp_path / name / "vectors.txt"), strict=True))

    def interrupt_epoch(self, epoch, start):
        for index, batch in enumerate(batches(self, epoch, start)):
            if (epoch, index) == (1, 2):
                signal.raise_signal(signal.SIGINT)
            yield batch

    start("first", epochs=0)
    uninterrupted = start("uninterrupted")
    assert uninterrupted.json["words_per_epoch"] == [30_000] * 2
    # Only the two epoch reports: no warning about the long line.
    assert [line.split(":")[0] for line in uninterrupted.err.splitlines()] == [
        "epoch 1/2",
        "epoch 2/2",
    ]
    first, trained = read_vectors("first"), read_vectors("uninterrupted")
    assert all(abs(trained[word] - first[word]).max() > 0.05 for word in ("north", "south"))

    with monkeypatch.context() as patch:
        patch.setattr(word2vec.Word2vecTask, "iterate_batches", interrupt_epoch)
        assert start("run").status == 130
    rowax("predict", tmp_path / "run", "north").assert_fails("unfinished", "--resume")
    resume = ("train", "word2vec", "--out", tmp_path / "run", "--resume", "--json")
    rowax(*resume, "--epochs", 3).assert_fails("epochs 2", "with 3")
    (tmp_path / "other.txt").write_text(" ".join(words[::-1]))
    rowax(*resume, "--data", tmp_path / "other.txt").assert_fails("the data is not what")
    assert rowax(*resume).json["losses"] == uninterrupted.json["losses"]
    assert read_checkpoint_bytes(tmp_path / "run") == read_checkpoint_bytes(
        tmp_path / "uninterrupted"
    )
    np.testing.assert_equal(read_vectors("run"), trained)


def test_unrelated_vectors_are_neither_read_nor_overwritten(run, tmp_path):
    directory = shutil.copytree(run[0], tmp_path / "run")
    (directory / "vectors.txt").write_text("2 1\nsea3 1\nsea4 2\n")
    rowax("predict", directory, "sea3").assert_fails("vectors.txt", "another run")
    train_vectors(run[0].parent / "text.txt", directory, "--overwrite").assert_fails(
        "vectors.txt", "lost"
    )


def test_bad_requests_fail_in_one_line_and_save_nothing(run, tmp_path):
    text, out = tmp_path / "text.txt", tmp_path / "out"
    train_vectors(text, out).assert_fails(text, "no such file")
    text.write_text("too few words")
    train_vectors(text, out).assert_fails("--min-count")
    train_vectors(text, run[0]).assert_fails(run[0])
    train_vectors(text, out, "--sample", "nan").assert_fails("--sample")
    train_vectors(text, out, "--window", 1000, "--negatives", 11).assert_fails("at most 10,000")
    text.write_text("one\nword\nper\nline\n" * 9)
    train_vectors(text, out, "--sample", 0).assert_fails("no line has two words")
    assert not out.exists()


def test_the_script_finds_the_topics():
    script = runpy.run_path(str(Path(__file__).parents[2] / "models" / "word2vec.py"))
    assert set(script["main"](generate_sentences(600), ["sea3"])["sea3"]) < set(TOPICS[1])
