import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from cli.support import WORDS, generate_reviews, read_checkpoint_bytes, rowax, write_reviews

import rowax as rx

PADDLE = Path(__file__).parents[1] / "golden" / "files"
VOCABULARY = ["film", *" ".join(WORDS.values()).split()]


@pytest.fixture(autouse=True)
def _enter_data_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_reviews(Path("train.tsv"))


def export_model(model, directory):
    (directory / "words.txt").write_text("\n".join(VOCABULARY))
    options = ("--vocab", directory / "words.txt", "--classes", 3, "--batch-size", 16)
    assert rowax("export", model, *options, "--out", directory / model).status == 0
    return directory / model


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return export_model("bow", tmp_path_factory.mktemp("exported"))


def get_losses(summary):
    return [epoch["loss"] for epoch in summary["history"]]


def get_trained_losses(program):
    options = ("--vocab", program / "vocab.txt", "--data", "train.tsv", "--batch-size", 16)
    return get_losses(rowax("train", program.name, *options, "--epochs", 3, "--json").json)


def write_multislot(path):
    with path.open("w") as file:
        for label, text in generate_reviews():
            ids = [VOCABULARY.index(word) for word in text.split()]
            print(len(ids), *ids, 1, list(WORDS).index(label), file=file)
    return path


def test_it_trains_and_predicts_as_train_does_without_flax_or_the_model(program):
    script = """
import sys
from rowax._cli import main
main(["run", sys.argv[1], "--data", "train.tsv", "--epochs", "3", "--out", "run", "--json"])
main(["predict", "run", "film fine great lovely"])
assert not {"flax", "rowax._src.nn", "rowax._src.models"} & sys.modules.keys()
"""
    stdout = subprocess.check_output([sys.executable, "-c", script, program], text=True)
    summary, prediction = stdout.splitlines()
    np.testing.assert_allclose(
        get_losses(json.loads(summary)), get_trained_losses(program), atol=1e-5
    )
    assert prediction.startswith("good\t0.9")


def test_cnn(tmp_path):
    program = export_model("cnn", tmp_path)
    summary = rowax("run", program, "--data", "train.tsv", "--epochs", 3, "--json").json
    np.testing.assert_allclose(get_losses(summary), get_trained_losses(program), atol=1e-4)


def test_multislot_lines_and_only_the_command_lines_pipe_is_run(program):
    copy = shutil.copytree(program, Path("program"))
    with (copy / "data.proto").open("a") as file:
        file.write('pipe_command: "touch was-run; cat"\n')
    slots = write_multislot(Path("slots.txt"))
    direct = rowax("run", copy, "--data", slots, "--epochs", 3, "--json")
    np.testing.assert_allclose(get_losses(direct.json), get_trained_losses(program), atol=1e-5)
    assert "Not running the pipe_command" in direct.err
    Path("commas.txt").write_text(slots.read_text().replace(" ", ","))
    piped = ("--data", "commas.txt", "--pipe-command", "tr , ' '")
    assert (
        rowax("run", copy, *piped, "--epochs", 3, "--json").json["history"]
        == direct.json["history"]
    )
    assert not Path("was-run").exists()


def test_resume(program):
    start = ("run", program, "--data", "train.tsv", "--batch-size", 48)
    rowax(*start, "--epochs", 1, "--out", "run")
    rowax("run", "--out", "run", "--resume", "--epochs", 2, program)
    rowax(*start, "--epochs", 2, "--out", "uninterrupted")
    assert read_checkpoint_bytes(Path("run")) == read_checkpoint_bytes(Path("uninterrupted"))


def test_a_custom_program_runs_from_multislot():
    def step(state, batch):
        return state + 1, {"mean": batch["x"].mean(), "rows": batch["x"]}

    rx.program.export("program", lambda _: jnp.int32(0), step, feeds={"x": np.ones((2, 2))})
    Path("x.txt").write_text("2 1 2\n2 3 4\n2 5 9\n")
    summary = rowax("run", "program", "--data", "x.txt", "--epochs", 1, "--json").json
    assert (summary["steps"], summary["history"]) == (2, [{"mean": pytest.approx(4)}])


@pytest.mark.parametrize(
    ("lines", "phrases"),
    [
        ("2 1 2 1 0\n2 3 11 1 1\n", ["bad.txt", "'words' contains 11"]),
        ("2 1 2 1 0\n2 3 4 1 3\n", ["bad.txt", "'label' contains 3"]),
        ("2 1 2 1 0\n5 3 4 1 1\n", ["bad.txt:2"]),
        ("1\t1 1 2\n1\t2 1 0\n", ["bad.txt", "only one class"]),
        ("label\ttext\na\tx y\nb\tx y\nc\tx z\nd\tx z\n", ["4 classes", "model has 3"]),
    ],
)
def test_incompatible_data_is_rejected(program, lines, phrases):
    Path("bad.txt").write_text(lines)
    rowax("run", program, "--data", "bad.txt", "--out", "run").assert_fails(*phrases)
    assert not Path("run").exists()


def test_bad_options(program):
    rowax("run", program).assert_fails("--data")
    rowax("run", ".", "--data", "train.tsv").assert_fails("not a saved program")
    rowax("run", program, "--data", "train.tsv", "--out", program).assert_fails("not an empty")
    vocab = ("--vocab", program / "vocab.txt")
    rowax("export", "lstm", *vocab, "--out", "new").assert_fails("'lstm'")
    rowax("export", "bow", *vocab, "--out", program).assert_fails("already contains a program")


def test_inspect_a_program(program):
    rows = [line.split() for line in rowax("inspect", program).out.splitlines()]
    assert ["params/embed/embedding", "[11,", "128]", "float32", "persistable"] in rows
    assert ["words", "[-1]", "int32", "ragged"] in rows
    assert ["probabilities", "[-1,", "3]", "float32"] in rows
    desc = rx.data.read_feed_desc(program / "data.proto")
    assert desc.slots == rx.data.read_feed_desc(PADDLE / "imdb.data.proto").slots


@pytest.mark.parametrize("name", ["bow_v1", "bow_v2.pdmodel", "bow_v3.json", "bow_v3.pdparams"])
def test_inspect_a_paddle_model(name):
    rows = [line.split() for line in rowax("inspect", PADDLE / name).out.splitlines()]
    assert ["embedding_0.w_0", "[20,", "6]", "float32", "persistable"] in rows
