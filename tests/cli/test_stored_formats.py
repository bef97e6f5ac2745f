"""The directories in `fixtures/` were written by rowax 0.1. Every later release must open them."""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from cli.support import predict_probabilities, rowax

import rowax as rx

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_a_version_1_program_runs():
    program = rx.program.load(FIXTURES / "program-v1")
    state, fetches = program.step(program.init(), {"ids": rx.Ragged.from_lists([[0, 2], [2]])})
    assert fetches["loss"] == 9
    np.testing.assert_allclose(state["table"][:, 0], [0.9, 2, 3.9, 8], atol=1e-6)
    assert rx.data.read_feed_desc(FIXTURES / "program-v1" / "data.proto").batch_size == 2


def test_a_version_1_run_predicts_as_its_paddle_model(golden):
    case = golden("files/bow_v1.expected")
    texts = rx.Ragged(case["ids"][:, 0], case["offsets"]).to_lists()
    actual = predict_probabilities(
        FIXTURES / "run-v1", *(" ".join(f"w{i}" for i in ids) for ids in texts)
    )
    np.testing.assert_allclose(actual, case["probs"], atol=2e-6)


def test_a_version_1_run_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURES / "run-v1", "run")
    Path("train.tsv").write_text("0\tw1 w2\n1\tw3 w4\n")
    summary = rowax("train", "bow", "--out", "run", "--resume", "--epochs", 2, "--json").json
    assert summary["history"][1]["loss"] < summary["history"][0]["loss"]
    assert rowax("predict", "run", "w1").status == 0
    assert rowax("train", "bow", "--out", "run", "--overwrite", "--epochs", 0).status == 0


def test_a_version_1_run_keeps_its_tokens_and_its_row_for_unknown_words(tmp_path):
    run = shutil.copytree(FIXTURES / "run-v1", tmp_path / "run")
    words = ["Good", '"fine"', "很好", *(run / "vocab.txt").read_text().split()[3:]]
    (run / "vocab.txt").write_bytes("".join(f"{word}\r\n" for word in words).encode())
    fields = json.loads((run / "run.json").read_text())
    fields["settings"]["checksums"]["vocabulary"] = zlib.crc32("\n".join(words).encode())
    (run / "run.json").write_text(json.dumps(fields))
    expected = predict_probabilities(FIXTURES / "run-v1", "unlisted w1 w2", "w1 w2")
    np.testing.assert_array_equal(
        predict_probabilities(run, 'Good "fine" 很好', '"fine" 很好'), expected
    )
    assert expected[0] != expected[1]


def load_expected(name):
    """Return the outputs of the release that wrote the fixture `name`."""
    return json.loads((FIXTURES / f"{name}.expected.json").read_bytes())


def test_a_version_2_run_predicts_and_resumes_as_in_its_release(tmp_path):
    expected, run = load_expected("run-v2"), shutil.copytree(FIXTURES / "run-v2", tmp_path / "run")

    def assert_predictions(predictions):
        lines = rowax("predict", run, "--json", *expected["texts"]).out.splitlines()
        actual = [json.loads(line)["probabilities"] for line in lines]
        assert actual == [pytest.approx(row, abs=1e-5) for row in predictions]

    assert_predictions(expected["predictions"])
    options = ("--data", FIXTURES / "reviews.tsv", "--epochs", 4, "--json")
    history = rowax("train", "bow", "--out", run, "--resume", *options).json["history"]
    assert [epoch["loss"] for epoch in history] == pytest.approx(expected["resumed_losses"], 1e-4)
    assert_predictions(expected["resumed_predictions"])


@pytest.mark.parametrize("name", ["run-word2vec-v1", "run-word2vec-v2"])
def test_a_word2vec_run_predicts_as_in_its_release(name):
    nearest = rowax("predict", FIXTURES / name, "cat", "--json").json["nearest"]
    assert nearest == [pytest.approx(entry, abs=1e-6) for entry in load_expected(name)["nearest"]]


@pytest.mark.parametrize("name", ["run-word2vec-v2-unfinished", "run-word2vec-v2"])
def test_a_version_2_word2vec_run_resumes_to_the_vectors_of_its_release(tmp_path, name):
    run = shutil.copytree(FIXTURES / name, tmp_path / "run")
    options = ("--data", FIXTURES / "corpus.txt", "--json")
    assert rowax("train", "word2vec", "--out", run, "--resume", *options).json["epochs"] == 2
    words, vectors = rx.io.vectors.load_vectors(run / "vectors.txt")
    expected = rx.io.vectors.load_vectors(FIXTURES / "run-word2vec-v2" / "vectors.txt")
    assert words == expected[0]
    np.testing.assert_allclose(vectors, expected[1], atol=1e-4)
