import gzip

import numpy as np
import pytest

from rowax._src.data.vectors import load_vectors, save_vectors


def test_words_and_numbers_round_trip_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr("rowax._src.data.vectors._CHUNK_VALUES", 8)
    words = ["ice\u00a0cream", "ice", '"', "1.5", "a\u2028b\u0085", "\x1c", "\ufeff"]
    rng = np.random.default_rng(0)
    vectors = (rng.normal(size=(7, 3)) * 10.0 ** rng.integers(-30, 30, (7, 3))).astype(np.float32)
    save_vectors(tmp_path / "v.txt", words, vectors)
    loaded_words, loaded = load_vectors(tmp_path / "v.txt")
    assert loaded_words == words
    np.testing.assert_array_equal(loaded, vectors)


def test_the_format_is_word2vecs(tmp_path):
    save_vectors(tmp_path / "v.txt", ["a", "é"], [[0.5, -2], [0.1, 0]])
    assert (tmp_path / "v.txt").read_bytes() == "2 2\na 0.5 -2\né 0.1 0\n".encode()
    (tmp_path / "v.txt").write_bytes(b"1 2\r\na 1.000000 -2e-1 \r\n\r\n")
    np.testing.assert_allclose(load_vectors(tmp_path / "v.txt")[1], [[1, -0.2]])


@pytest.mark.parametrize("word", ["ice cream", "", "a\n", "twice"])
def test_a_word_that_the_format_cannot_store_raises_and_leaves_no_file(tmp_path, word):
    with pytest.raises(ValueError, match="cannot be saved") as error:
        save_vectors(tmp_path / "v.txt", ["twice", word], np.ones((2, 2)))
    assert repr(word) in str(error.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a 1 2\nb 1 2 3\n", ":2: expected a word and 2 numbers"),
        ("just some words\n", ":1: expected a word and 2 numbers"),
        ("2 2\na 1 2\nb 1", ":3: expected a word and 2 numbers"),
        ("1 2\na 1 two\n", ":2: .*two"),
        ("9999999999 2\na 1 2\n", "declares 9999999999 words, but it has 1"),
    ],
)
def test_corrupt_files_raise(tmp_path, text, message):
    (tmp_path / "v.txt").write_text(text)
    with pytest.raises(ValueError, match=f"v.txt.*{message}"):
        load_vectors(tmp_path / "v.txt")


WORDS = ["the", "1", "café", "房间"]
VECTORS = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)


def format_text(end="\n"):
    return "".join(f"{w} {' '.join(map(str, v))}{end}" for w, v in zip(WORDS, VECTORS, strict=True))


def format_binary(vectors=VECTORS, end=b"\n"):
    entries = (
        b"%b %b%b" % (w.encode(), v.tobytes(), end) for w, v in zip(WORDS, vectors, strict=True)
    )
    return b"4 3\n" + b"".join(entries)


FORMS = {
    "fastText": f"4 3\n{format_text(' ' + chr(10))}".encode(),
    "GloVe": format_text().encode(),
    "GloVe from Windows": format_text("\r\n").encode("utf-16"),
    "binary": format_binary(),
    "binary with no line ends": format_binary(end=b""),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_each_form_gives_the_same_vectors(tmp_path, monkeypatch, form, compress):
    monkeypatch.setattr("rowax._src.data.vectors._CHUNK_VALUES", 2)
    monkeypatch.setattr("rowax._src.data.files._BLOCK_BYTES", 50)
    (tmp_path / "v").write_bytes(compress(FORMS[form]))
    words, vectors = load_vectors(tmp_path / "v")
    assert words == WORDS and vectors.flags.writeable
    np.testing.assert_array_equal(vectors, VECTORS, strict=True)


@pytest.mark.parametrize("start", [b"\0\0\0\0", b"\n12?", b"1\n\x80?", b" \xff\xff="])
def test_binary_numbers_that_start_like_text(tmp_path, start):
    vectors = VECTORS.copy()
    vectors[0, 0] = np.frombuffer(start, np.float32)[0]
    (tmp_path / "v").write_bytes(format_binary(vectors))
    np.testing.assert_array_equal(load_vectors(tmp_path / "v")[1], vectors)


def test_gloves_words_with_spaces(tmp_path):
    (tmp_path / "v").write_text("a 1 2\n. . . 3 4\nat name@example.com 5 6\n")
    words, vectors = load_vectors(tmp_path / "v")
    assert words == ["a", ". . .", "at name@example.com"] and vectors[:, 0].tolist() == [1, 3, 5]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (format_binary()[:-5], "declares 4 words of 3 binary numbers, but it has 3"),
        (b"3" + format_binary()[1:], "but it has more"),
        (format_binary().replace("é".encode(), b"\xc3"), "word 3, .* is not utf-8"),
        (b"\xba\x16\x4f\x2f\x0c\0\0\0", "binary fastText model"),
    ],
    ids=["cut", "longer", "word", "model"],
)
def test_corrupt_binary_files_raise(tmp_path, data, message):
    (tmp_path / "v").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        load_vectors(tmp_path / "v")
