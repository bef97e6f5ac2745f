import collections
import gzip

import numpy as np
import pytest

import rowax as rx
from rowax._src.data.corpus import LINE_END

TEXT = " the café\u00a0bar\tis  the\u2028best \n\nThe end\u0085 is the end"
LINES = [["the", "café\u00a0bar", "is", "the\u2028best"], ["The", "end\u0085", "is", "the", "end"]]


@pytest.fixture(params=[32, 1 << 22], autouse=True)
def set_block_size(request, monkeypatch):
    monkeypatch.setattr("rowax._src.data.corpus._BLOCK_BYTES", request.param)
    monkeypatch.setattr("rowax._src.data.files._BLOCK_BYTES", request.param)


def read_corpus_lines(paths, **options):
    with rx.data.open_corpus(paths, **options) as corpus:
        ids = np.concatenate(list(corpus.stream()))
        chunks = np.split(ids, np.flatnonzero(ids == LINE_END))
        lines = [[corpus.words[n] for n in chunk if n != LINE_END] for chunk in chunks]
        counted = collections.Counter(word for line in lines for word in line)
        assert list(zip(corpus.words, corpus.counts, strict=True)) == counted.most_common()
        return [line for line in lines if line]


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        (TEXT + "\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.encode("utf-16"),
        gzip.compress(TEXT.encode()),
        gzip.compress(TEXT.encode("utf-16")),
    ],
    ids=["plain", "bom", "crlf", "cr", "utf16", "gzip", "gzip-utf16"],
)
def test_only_ascii_white_space_separates(tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    assert read_corpus_lines(tmp_path / "text") == LINES


def test_files_end_lines_and_rare_words_are_dropped(tmp_path):
    for name, text in enumerate(["a b", "", "b a c", "caf\xe9 " * 20]):
        (tmp_path / str(name)).write_bytes(text.encode("cp1252"))
    assert read_corpus_lines(tmp_path, min_count=2) == [["a", "b"], ["b", "a"], ["café"] * 20]


def test_words_are_retained_with_their_probabilities(tmp_path):
    (tmp_path / "text").write_text("a b c\n" * 1000)
    with rx.data.open_corpus(tmp_path) as corpus:
        ids = np.concatenate(list(corpus.stream([1, 0.3, 0], np.random.default_rng(0))))
    np.testing.assert_allclose(np.bincount(ids + 1, minlength=4), [1001, 1000, 300, 0], rtol=0.15)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (gzip.compress(b"a b c " * 99)[:-9], "truncated"),
        (b"\0\0\0\1 " * 99, "not text"),
        (TEXT.encode("utf-16")[:-1], "(?i:UTF-16)"),
    ],
    ids=["gzip", "binary", "utf16"],
)
def test_corrupt_files_raise(tmp_path, data, message):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(ValueError, match=f"text.*{message}"):
        read_corpus_lines(tmp_path)


def test_an_oversized_word_raises(tmp_path):
    (tmp_path / "text").write_bytes(b"a\n" + b"x" * (1 << 23))
    with pytest.raises(ValueError, match="text:2: a word is longer"):
        read_corpus_lines(tmp_path)
