import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from cli.support import read_checkpoint_bytes, rowax, write_reviews

from rowax._cli import checkpoints, runs
from rowax._cli.texts import datasets

START = ("train", "bow", "--batch-size", 16, "--seed", 5, "--data", "train.tsv")
RESUME = ("train", "bow", "--out", "run", "--resume", "--json")
RUN = Path("run")


@pytest.fixture(autouse=True)
def _enter_data_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_reviews(Path("train.tsv"))


def assert_resume_matches_uninterrupted_run(epochs):
    resumed = rowax(*RESUME, "--epochs", epochs).json
    uninterrupted = rowax(*START, "--epochs", epochs, "--out", "uninterrupted", "--json").json
    assert resumed["history"] == uninterrupted["history"]
    assert read_checkpoint_bytes(RUN) == read_checkpoint_bytes(Path("uninterrupted"))
    assert sorted(os.listdir(RUN)) == ["checkpoint.npz", "run.json", "vocab.txt"]


def test_more_epochs():
    rowax(*START, "--epochs", 2, "--out", RUN)
    assert_resume_matches_uninterrupted_run(4)
    finished = rowax(*RESUME).json
    assert (finished["epochs"], finished["examples_per_second"]) == (4, 0)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_in_the_middle_of_an_epoch(signal_number, monkeypatch):
    epoch, handler = datasets.Batches.iterate_epoch, signal.getsignal(signal_number)

    def interrupt_epoch(self, epoch_index, start=0):
        for index, batch in enumerate(epoch(self, epoch_index, start)):
            if (epoch_index, index) == (1, 1):
                signal.raise_signal(signal_number)
            yield batch

    with monkeypatch.context() as patch:
        patch.setattr(datasets.Batches, "iterate_epoch", interrupt_epoch)
        result = rowax(*START, "--epochs", 3, "--out", RUN)
    assert result.status == 130
    assert "Saved after step 5" in result.err
    assert signal.getsignal(signal_number) is handler
    assert "unfinished" in rowax("predict", RUN, "a b c d", "e").err
    assert_resume_matches_uninterrupted_run(3)


def test_kill_9_while_it_saves():
    words = [*START, "--epochs", 10**6, "--checkpoint-every", 1, "--out", RUN]
    command = [sys.executable, "-m", "rowax", *map(str, words)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None and not RUN.exists():
                time.sleep(0.1)
            # Each stop shows the directory as a kill at that moment would leave it.
            rowax(*START, "--out", RUN, "--overwrite").assert_fails("another rowax command")
            rowax(*RESUME).assert_fails("another rowax command is writing run")
            saves_in_progress = 0
            while saves_in_progress < 10:
                process.send_signal(signal.SIGCONT)
                time.sleep(0.003)
                process.send_signal(signal.SIGSTOP)
                assert process.returncode is None
                assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
                runs.read_run(RUN).load_checkpoint()
                saves_in_progress += len(os.listdir(RUN)) > 3
        finally:
            process.kill()
    assert_resume_matches_uninterrupted_run(runs.read_run(RUN).load_checkpoint()[1].epoch + 2)


def test_a_failed_write_preserves_the_last_checkpoint():
    rowax(*START, "--epochs", 1, "--out", RUN)
    before, limits = read_checkpoint_bytes(RUN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        resumed, fresh = rowax(*RESUME, "--epochs", 2), rowax(*START, "--out", "fresh")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (resumed.status, fresh.status) == (1, 1)
    assert resumed.err.endswith("error: run/checkpoint.npz: File too large.\n")
    assert sorted(os.listdir()) == ["run", "train.tsv"]
    assert read_checkpoint_bytes(RUN) == before
    assert_resume_matches_uninterrupted_run(2)


@pytest.mark.parametrize("name", ["checkpoint.npz", "run.json", "vocab.txt"])
def test_a_corrupt_file_is_rejected_by_name(name):
    rowax(*START, "--epochs", 1, "--out", RUN)
    contents = bytearray((RUN / name).read_bytes())
    contents[len(contents) // 2] ^= 0xFF
    (RUN / name).write_bytes(contents)
    for result in (rowax(*RESUME), rowax("predict", RUN, "fine")):
        result.assert_fails(RUN / name)
        assert re.search("is corrupt", result.err)


def test_resume_rejects_changed_options_and_data():
    rowax(*START, "--epochs", 2, "--out", RUN)
    rowax(*RESUME, "--seed", 6).assert_fails("seed 5", "with 6")
    rowax(*RESUME, "--ngrams", 1).assert_fails("ngrams 2", "with 1")
    rowax(*RESUME, "--epochs", 1).assert_fails("past epoch 1")
    rowax(*RESUME, "--overwrite").assert_fails("not both")
    rowax("train", "cnn", *RESUME[2:]).assert_fails("a run of bow, not of cnn")
    shutil.move("train.tsv", "moved.tsv")
    assert rowax(*RESUME, "--data", "moved.tsv").json["steps"] == 6
    write_reviews(Path("train.tsv"), seed=1)
    rowax(*RESUME).assert_fails("not what run was trained on")


def test_texts_that_differ_only_in_unknown_words_are_rejected():
    rowax(*START, "--epochs", 0, "--out", RUN)
    text = Path("train.tsv").read_text()
    lines = text.splitlines(keepends=True)
    Path("part-0").write_text("".join(lines[:20]))
    Path("part-1").write_text("".join(lines[20:]))
    assert rowax(*RESUME, "--data", "part-*").status == 0
    Path("train.tsv").write_text(text.replace("\n", " unlisted\n", 1))
    rowax(*RESUME).assert_fails("not what run was trained on")


def test_edited_settings_are_rejected():
    rowax(*START, "--epochs", 0, "--out", RUN)
    file = RUN / "run.json"
    file.write_text(file.read_text().replace('"learning_rate": 0.01', '"learning_rate": 0.09'))
    rowax(*RESUME).assert_fails(file, "do not match its run id")


def test_resume_accepts_only_the_original_init():
    rowax(*START, "--epochs", 0, "--out", "base")
    rowax(*START, "--epochs", 1, "--out", "other")
    rowax(*START, "--epochs", 0, "--out", RUN, "--init", "base")
    assert rowax(*RESUME, "--init", "base").status == 0
    rowax(*RESUME, "--init", "other").assert_fails("did not start from the weights in other")


@pytest.mark.parametrize("options", [[], ["--out", "new/run"], ["--out", RUN, "--batch-size", 48]])
def test_a_run_that_diverges_fails_and_saves_nothing(options):
    result = rowax(*START, "--learning-rate", 1e38, "--epochs", 1, *options)
    assert result.status == 1
    assert result.err.endswith("Try a lower learning rate.\n")
    assert os.listdir() == ["train.tsv"]


def test_predict_rejects_stored_weights_that_overflow():
    rowax(*START, "--epochs", 0, "--out", RUN)
    run = runs.read_run(RUN)
    state, position = run.load_checkpoint()
    state["params/bias"] += np.float32(1e38)
    checkpoints.save_checkpoint(RUN / "checkpoint.npz", state, position, run.id)
    rowax("predict", RUN, "fine", "--json").assert_fails("diverged")


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "name", ["run.json", "vocab.txt", "checkpoint.npz", "vectors.txt", "program/src/main.py"]
)
def test_overwrite_removes_nothing_that_rowax_did_not_write(name):
    rowax(*START, "--epochs", 0, "--out", RUN)
    (RUN / name).parent.mkdir(parents=True, exist_ok=True)
    (RUN / name).write_text('{"unrelated": true}')
    before = read_files(RUN)
    rowax(*START, "--epochs", 0, "--out", RUN, "--overwrite").assert_fails(RUN)
    assert read_files(RUN) == before


def test_a_checkpoint_of_another_run_is_rejected():
    rowax(*START, "--epochs", 0, "--out", RUN)
    rowax(*START, "--epochs", 0, "--out", "other", "--seed", 6)
    shutil.copy("other/checkpoint.npz", RUN)
    for words in (RESUME, ("predict", RUN, "fine"), (*START, "--init", RUN), ("inspect", RUN)):
        rowax(*words).assert_fails("checkpoint.npz is from another run")


def test_a_run_does_not_write_to_a_replaced_directory(monkeypatch):
    rowax(*START, "--epochs", 0, "--out", "other", "--seed", 6)
    epoch, expected = datasets.Batches.iterate_epoch, read_checkpoint_bytes(Path("other"))

    def replace_run(self, epoch_index, start=0):
        if epoch_index == 1:
            shutil.rmtree(RUN)
            os.rename("other", RUN)
        return epoch(self, epoch_index, start)

    monkeypatch.setattr(datasets.Batches, "iterate_epoch", replace_run)
    assert "another process replaced run" in rowax(*START, "--epochs", 2, "--out", RUN).err
    assert read_checkpoint_bytes(RUN) == expected
