import gzip
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from cli.support import (
    generate_reviews,
    predict_probabilities,
    read_checkpoint_bytes,
    rowax,
    write_reviews,
)

import rowax as rx
from rowax._cli import main, process
from rowax._cli.compiled import Classifier
from rowax._cli.models import bow, cnn

PADDLE = Path(__file__).parents[1] / "golden" / "files"
PROCESS_WIDE = ("ctypes", "gc", "atexit", "sys")
BOW = ("train", "bow", "--batch-size", 16)


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_reviews(tmp_path / "train.tsv")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    files = (
        write_reviews(directory / "train.tsv"),
        write_reviews(directory / "test.tsv", 16, seed=1),
    )
    options = ("--data", files[0], "--test", files[1], "--epochs", 3, "--out", directory / "run")
    return directory / "run", rowax(*BOW, *options, "--json").json


def test_summary(trained):
    summary = trained[1]
    assert summary["labels"] == ["bad", "good", "odd"]
    assert (summary["train_examples"], summary["test_examples"]) == (48, 16)
    assert (summary["vocab_size"], summary["steps"], summary["test_accuracy"]) == (47, 9, 1)
    assert summary["history"][0]["loss"] > summary["history"][2]["loss"] == summary["train_loss"]


def test_without_data_it_trains_on_a_synthetic_sample():
    result = rowax("train", "bow", "--json")
    assert "synthetic" in result.err
    assert result.json["test_accuracy"] > 0.9


def test_cnn_trains_and_predicts(data):
    result = rowax("train", "cnn", "--data", data, "--epochs", 10, "--out", "run")
    assert "accuracy 1.0000 in epoch 10" in result.out
    assert rowax("predict", "run", "film great fine lovely").out.startswith("good\t0.9")


def test_several_files_globs_and_named_columns_give_the_same_run(trained):
    rows = [f"{text};{label};{label[::-1]} {text}\n" for label, text in generate_reviews()]
    Path("a.csv").write_text("".join(["one;two;three\n", *rows[:20]]))
    Path("b.csv").write_bytes(gzip.compress("".join(["one;two;three\n", *rows[20:]]).encode()))
    columns = ("--text-column", "one", "--label-column", 2, "--epochs", 3, "--json")
    for files in (["a.csv", "b.csv"], ["a.csv", "--data", "b.csv"], ["*.csv"]):
        assert rowax(*BOW, "--data", *files, *columns).json["history"] == trained[1]["history"]


def test_the_seed_and_the_order_matter(trained, data):
    for option in (["--seed", 1], ["--no-shuffle"]):
        summary = rowax(*BOW, "--data", data, "--epochs", 1, "--json", *option).json
        assert summary["history"][0] != trained[1]["history"][0]


def test_an_epoch_compiles_at_most_four_shapes(monkeypatch):
    lengths = [2**power for power in range(11)] * 2 + [3]
    Path("skewed.tsv").write_text("".join(f"{n % 2}\t{'so ' * n}\n" for n in lengths))
    shapes = []

    def step(self, state, batch):
        shapes.append(jax.tree.map(np.shape, batch))
        return state, {"loss": jax.numpy.float32(0)}

    monkeypatch.setattr(Classifier, "step", step)
    assert (
        rowax("train", "bow", "--data", "skewed.tsv", "--batch-size", 2, "--epochs", 1).status == 0
    )
    assert 1 < len(shapes) <= 4


def test_predict(trained, monkeypatch):
    run = trained[0]
    lines = rowax(
        "predict", run, "Film great fine lovely", "weird film eerie eerie"
    ).out.splitlines()
    assert [line.split("\t")[0] for line in lines] == ["good", "odd"]
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO(b"film dull poor weak\rx y z w\r\n"))
    )
    result = rowax("predict", run, "--json")
    first, _ = map(json.loads, result.out.splitlines())
    assert first["label"] == "bad"
    assert first["probability"] == first["probabilities"]["bad"] > 0.9
    assert sum(first["probabilities"].values()) == pytest.approx(1)
    assert "1 of the texts had no known word" in result.err


def test_escape_sequences_in_labels_are_escaped(trained):
    run = shutil.copytree(trained[0], Path("run"))
    (run / "run.json").write_text((run / "run.json").read_text().replace('"odd"', r'"\u001b[2J"'))
    for result in (rowax("inspect", run), rowax("predict", run, "--top", 3, "a b c d", "e")):
        assert r"\x1b[2J" in result.out
        assert "\x1b" not in result.out


def test_inspect_a_run(trained):
    description = rowax("inspect", trained[0], "--json").json
    table = {"name": "params/embed/embedding", "shape": [47, 3], "dtype": "float32"}
    assert table | {"persistable": True, "lod_level": 0} in description["variables"]
    assert (description["model"], description["step"]) == ("bow", 9)


@pytest.mark.parametrize(
    ("contents", "phrase"),
    [
        ("", "bad.tsv: the file is empty"),
        ("0\tdull\n1\tfine\nno label here\n1\tgreat\n", "bad.tsv:3"),
        ("1\tfine film\n1\tgreat film\n", "only one class"),
    ],
)
def test_bad_data_gets_one_line_and_no_output(contents, phrase):
    Path("bad.tsv").write_text(contents)
    rowax(*BOW, "--data", "bad.tsv", "--out", "new/run").assert_fails(phrase)
    assert not Path("new").exists()


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("train lstm", "unknown model 'lstm'. The models are bow, cnn"),
        ("train bow --data missing.tsv", "missing.tsv: no such file"),
        ("train bow --data train.tsv --test missing.tsv", "missing.tsv: no such file"),
        ("train bow --vocab missing.txt", "missing.txt: No such file"),
        ("train bow --epochs -1", "--epochs"),
        ("train bow --learning-rate nan", "nan is not a positive number"),
        ("train bow --data train.tsv --min-count 99", "no word occurs 99 or more times"),
        ("train bow --out train.tsv", "train.tsv exists and is not an empty"),
        ("train bow --out train.tsv/run", "train.tsv/run"),
        ("train bow --out . --overwrite", "not an empty"),
        ("train cnn --net linear", "--net must be paddle"),
        ("train cnn --ngrams 2", "does not support --ngrams"),
        ("train bow --data train.tsv --encoding runes", "Set --encoding to"),
        ("train word2vec", "--data"),
        ("train bow --resume", "need --out"),
        ("train bow --resume --out missing", "missing contains no run"),
        ("predict missing text", "missing contains no run"),
        ("inspect missing", "missing"),
    ],
)
def test_bad_options_get_one_line_and_no_output(words, phrase, tmp_path):
    rowax(*words.split()).assert_fails(phrase)
    assert [path.name for path in tmp_path.iterdir()] == ["train.tsv"]


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="there is a GPU")
def test_a_missing_gpu(data):
    rowax(*BOW, "--device", "gpu").assert_fails("no GPU", "rowax[cuda]")
    assert rowax(*BOW, "--data", data, "--epochs", 1, "--device", "cpu").status == 0


def test_an_existing_run_is_replaced_only_with_overwrite(trained, data):
    run = shutil.copytree(trained[0], Path("run"))
    before, command = read_checkpoint_bytes(run), (*BOW, "--epochs", 1, "--out", run)
    rowax(*command, "--data", data).assert_fails("already contains a run", "--overwrite")
    rowax(*command, "--data", "missing.tsv", "--overwrite").assert_fails("missing.tsv")
    assert read_checkpoint_bytes(run) == before
    assert rowax(*command, "--data", data, "--overwrite").status == 0
    assert rowax("inspect", run, "--json").json["step"] == 3


def test_init_from_a_run_keeps_its_weights_words_and_labels(trained, data):
    test = trained[0].parent / "test.tsv"
    summary = rowax(
        *BOW, "--init", trained[0], "--data", data, "--test", test, "--epochs", 0, "--json"
    )
    assert summary.json["test_loss"] == trained[1]["test_loss"]


def write_vocabulary(size):
    Path("words.txt").write_text("\n".join(f"w{index}" for index in range(size)))
    return "words.txt"


@pytest.mark.parametrize(
    ("name", "num_words"),
    [("bow_v1", 19), ("bow_v2.pdmodel", 20), ("bow_v3.json", 19), ("bow_v3.pdparams", 19)],
)
def test_init_from_paddle_gives_paddles_probabilities(golden, name, num_words):
    case = golden(f"files/{Path(name).stem}.expected")
    if "ids" in case:
        texts = rx.Ragged(case["ids"][:, 0], case["offsets"]).to_lists()
    else:
        texts = [
            ids[mask.ravel() > 0]
            for ids, mask in zip(case["padded_ids"], case["mask"], strict=True)
        ]
    start = ("--init", PADDLE / name, "--vocab", write_vocabulary(num_words))
    assert rowax("train", "bow", *start, "--epochs", 0, "--out", "run", "--json").json
    actual = predict_probabilities("run", *(" ".join(f"w{i}" for i in ids) for ids in texts))
    np.testing.assert_allclose(actual, case["probs"], atol=2e-6)


def test_init_from_a_paddle_cnn(golden, monkeypatch):
    case = golden("cnn_net")
    params = {key[6:]: array for key, array in case.items() if key.startswith("init__")}
    directory = Path("model")
    directory.mkdir()
    for name, array in params.items():
        rx.io.paddle.save_params(directory / name, {name: array})
    start = ("--init", directory, "--vocab", write_vocabulary(29))
    assert rowax("train", "cnn", *start, "--epochs", 0, "--out", "run", "--json").json
    texts = rx.Ragged(case["batch0_ids"][:, 0], case["batch0_offsets"]).to_lists()
    texts = [" ".join(f"w{i}" for i in ids) for ids in texts]
    np.testing.assert_allclose(predict_probabilities("run", *texts), case["probs"][0], atol=2e-6)
    in_numpy = predict_probabilities("run", *texts, "", "w3")
    monkeypatch.setattr(cnn, "_MAX_NUMPY_WORDS", 0)
    np.testing.assert_allclose(predict_probabilities("run", *texts, "", "w3"), in_numpy, atol=2e-6)


def test_an_incompatible_init_is_rejected(data):
    start = ("--init", PADDLE / "bow_v1")
    rowax("train", "bow", *start).assert_fails("has no vocabulary", "--vocab")
    rowax("train", "bow", *start, "--vocab", write_vocabulary(7)).assert_fails("20 rows", "needs 8")
    start += ("--vocab", write_vocabulary(19))
    rowax("train", "cnn", *start).assert_fails("another net", "conv")
    rowax("train", "bow", *start, "--data", data).assert_fails("3 classes", "model has 2")


def test_help_loads_no_arrays_and_predict_no_jax(trained):
    script = """
import sys, rowax._cli
rowax._cli.main(["train", "bow", "--help"])
assert not {"jax", "numpy", "pyarrow"} & set(sys.modules)
rowax._cli.main(["predict", sys.argv[1], "great"])
assert not {"jax", "numba"} & set(sys.modules)
"""
    stdout = subprocess.check_output([sys.executable, "-c", script, trained[0]], text=True)
    assert "--text-column" in stdout and stdout.splitlines()[-1].startswith("good")


def test_the_linear_net_is_logistic_regression_on_tf_idf(trained, monkeypatch):
    run, texts = trained[0], ["film fine fine great", "weak", ""]
    arrays, words = (
        np.load(run / "checkpoint.npz"),
        rx.data.Vocabulary.load(run / "vocab.txt").words,
    )
    idf, table = arrays["state/idf"], arrays["state/params/embed/embedding"]
    assert idf[words.index("film")] < idf[words.index("film fine")]
    features = ["film", "fine", "fine", "great", "film fine", "fine fine", "fine great"]
    rows = [words.index(feature) for feature in features]
    logits = idf[rows] @ table[rows] / np.linalg.norm(idf[rows]) + arrays["state/params/bias"]
    in_numpy = predict_probabilities(run, *texts)
    np.testing.assert_allclose(in_numpy[0], jax.nn.softmax(64 * logits), atol=1e-6)
    monkeypatch.setattr(bow.Linear, "compute_numpy_logits", lambda *_: None)
    np.testing.assert_allclose(predict_probabilities(run, *texts), in_numpy, atol=1e-6)


def test_padding_a_short_batch_changes_no_result(data):
    options = ("--data", data, "--epochs", 1, "--no-shuffle", "--json")
    padded = rowax("train", "bow", *options, "--batch-size", 32).json["history"]
    with mock.patch("rowax._cli.compiled.pad_batch", lambda batch, **_: batch):
        short = rowax("train", "bow", *options, "--batch-size", 32).json["history"]
    assert padded == [pytest.approx(short[0])]


@pytest.mark.parametrize("model", [["bow"], ["bow", "--net", "paddle"], ["cnn"]])
def test_unknown_words_do_not_affect_predictions(model, data):
    assert rowax("train", *model, "--data", data, "--epochs", 0, "--out", "run").status == 0
    arrays = dict(np.load("run/checkpoint.npz"))
    arrays["state/params/embed/embedding"][-1] = np.nan
    arrays["state/params/embed/embedding"][:-1, 0] += 0.01
    np.savez("run/checkpoint.npz", **arrays)
    alone, among_others, none = predict_probabilities(
        "run", "great", "so great" + " new" * 30, "new"
    )
    assert alone == pytest.approx(among_others) != none


def test_unspaced_text_is_learnt_by_character():
    cues = {"好评": "很好吃", "差评": "太慢了", "中评": "还行吧"}
    rows = [f"{label}\t{other}{cue}\n" for label, cue in cues.items() for other in "饭菜汤面"]
    Path("zh.tsv").write_bytes("".join(["label\ttext\n", *rows * 4]).encode())
    assert rowax(*BOW, "--data", "zh.tsv", "--epochs", 2, "--out", "run").status == 0
    lines = rowax("predict", "run", "这家的包子很好吃😀", "外卖太慢了").out.splitlines()
    assert [line.split("\t")[0] for line in lines] == ["好评", "差评"]


def test_init_adds_new_words_and_keeps_the_old(trained):
    rows = ["good\tsuperb\n", "bad\tawful\n", "odd\tuncanny\n"]
    Path("more.tsv").write_text("".join(["label\ttext\n", *rows * 16]))
    result = rowax(*BOW, "--init", trained[0], "--data", "more.tsv", "--epochs", 2, "--out", "run")
    assert "Added 3 entries" in result.err
    actual = predict_probabilities("run", "awful", "superb", "uncanny", "weak", "great", "eerie")
    assert np.argmax(actual, axis=1).tolist() == [0, 1, 2] * 2


def test_a_new_word_starts_as_paddles_unknown_word():
    Path("more.tsv").write_text("label\ttext\n0\tw1 novel\n1\tw2 w3\n")
    start = ("train", "bow", "--init", PADDLE / "bow_v1", "--vocab", write_vocabulary(19))
    rowax(*start, "--data", "more.tsv", "--epochs", 1, "--learning-rate", 1e-9, "--out", "run")
    table = np.load("run/checkpoint.npz")["state/params/embed/embedding"]
    assert rx.data.Vocabulary.load("run/vocab.txt").words[18:] == ("w18", "<unk>", "novel")
    np.testing.assert_allclose(table[20], table[19], atol=1e-6)
    assert table[19].any()


def test_the_options_choose_the_features_and_the_net(data, monkeypatch):
    def get_selection(*options):
        rowax(*BOW, "--data", data, "--epochs", 0, "--out", "run", "--overwrite", *options)
        run = rowax("inspect", "run", "--json").json
        return run["net"], run["tokens"], run["sizes"]["vocab_size"]

    Path("words.txt").write_text("film\nfine")
    assert get_selection("--ngrams", 1, "--tokens", "paddle") == ("linear", "paddle", 11)
    assert get_selection("--vocab", "words.txt") == ("paddle", "paddle", 3)
    assert get_selection("--vocab", "words.txt", "--net", "linear", "--ngrams", 2)[2] == 5
    monkeypatch.setattr(bow, "_MAX_WEIGHTS", 100)
    assert get_selection() == ("paddle", "unicode", 47)


@pytest.mark.parametrize(
    ("variable", "is_configured"),
    [("OTHER", True), ("MALLOC_TOP_PAD_", False), ("GLIBC_TUNABLES", False)],
)
def test_malloc_is_configured_only_by_the_entry_point_and_without_user_settings(
    monkeypatch, variable, is_configured
):
    monkeypatch.setattr(os, "environ", {variable: "glibc.malloc.trim_threshold=1"})
    monkeypatch.setattr(process.platform, "libc_ver", lambda: ("glibc", ""))
    monkeypatch.setattr(sys, "argv", ["rowax", "--version"])
    names = dict.fromkeys(PROCESS_WIDE, mock.DEFAULT)
    with mock.patch.multiple(process, **names) as mocks:
        rowax("--version")
        assert not any(module.mock_calls for module in mocks.values())
        assert main() == 0
        assert mocks["ctypes"].CDLL().mallopt.called == is_configured


def test_a_vocabulary_with_low_coverage_prints_a_warning(data):
    Path("sparse.vocab").write_text("".join(f"w{index}\n" for index in range(45)) + "film\n")
    options = ("--vocab", "sparse.vocab", "--net", "linear", "--ngrams", 1, "--epochs", 1)
    result = rowax(*BOW, "--data", data, *options, "--json")
    assert "Most words of the training texts are not in the vocabulary" in result.err
    assert result.json["train_accuracy"] < 0.5


def test_a_vocabulary_without_any_word_of_the_texts_is_rejected(data):
    Path("other.vocab").write_text("alpha\nbeta\n")
    rowax(*BOW, "--data", data, "--vocab", "other.vocab").assert_fails("no word of the training")


def test_predict_escapes_only_control_characters_in_labels():
    labels = {"a\tb": "a\\tb", "می\u200cرود": "می\u200cرود", "c\u202e\x1bd": "c\\u202e\\x1bd"}
    records = [{"text": f"word{index}", "label": label} for index, label in enumerate(labels)]
    Path("labels.json").write_text(json.dumps(records))
    assert rowax(*BOW, "--data", "labels.json", "--epochs", 0, "--out", "run").status == 0
    fields = rowax("predict", "run", "word0", "--top", 3).out.split("\t")
    assert sorted(fields[::2]) == sorted(labels.values())


def test_a_test_split_is_never_trained_on():
    Path("split").mkdir()
    write_reviews(Path("split/train.tsv")), write_reviews(Path("split/test.tsv"), 16, seed=1)
    write_reviews(Path("more.tsv"), 16, seed=1)
    for words in (["split"], ["split/*.tsv"], ["train.tsv", "more.tsv", "--test", "more.tsv"]):
        summary = rowax(*BOW, "--data", *words, "--epochs", 0, "--json").json
        assert (summary["train_examples"], summary["test_examples"]) == (48, 16)


def test_parser_options_are_applied_and_reported(trained):
    rows = [f"{label}#{text.replace(' ', '#', 1)}\n" for label, text in generate_reviews()]
    Path("odd.txt").write_bytes("".join(rows).encode("utf-16-be"))
    options = ("--encoding", "utf-16-be", "--delimiter", "#", "--no-header", "--label-column", 1)
    columns = ("--text-column", 2, "--text-column", 3)
    result = rowax(*BOW, "--data", "odd.txt", *options, *columns, "--epochs", 3, "--json")
    assert result.json["history"] == trained[1]["history"]
    line = result.err.splitlines()[0]
    assert all(fact in line for fact in ("Read 48 examples", "UTF-16-BE", "header", "3 classes"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_prefetch_in_fork_forwards_items_and_errors():
    script = """
import os, signal
from rowax._cli import process

def generate_items(end):
    yield os.getpid()
    end()

process.configure_process()
for end in (lambda: int("x"), lambda: os.kill(os.getpid(), signal.SIGKILL)):
    with process.prefetch_in_fork(generate_items(end)) as results:
        assert next(results) != os.getpid()
        try:
            next(results)
        except Exception as error:
            print(type(error).__name__)
"""
    stdout = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert stdout.split() == ["ValueError", "MemoryError"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--xla_dump_to=x", "--xla_dump_to=x --xla_gpu_deterministic_ops=true"),
        ("--xla_gpu_deterministic_ops=false", "--xla_gpu_deterministic_ops=false"),
        ("flags.txt", "flags.txt"),
    ],
)
def test_deterministic_gpu_ops_are_enabled_unless_xla_flags_decide(monkeypatch, flags, expected):
    monkeypatch.setattr(os, "environ", {"XLA_FLAGS": flags})
    with mock.patch.multiple(process, **dict.fromkeys(PROCESS_WIDE, mock.DEFAULT)):
        process.configure_process()
    assert os.environ["XLA_FLAGS"] == expected
