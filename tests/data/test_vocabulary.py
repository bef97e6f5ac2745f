import collections
import itertools
import os
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from rowax._src.data import scanning, tokens
from rowax.data import Vocabulary, hash_ids, tokenize

FRAGMENTS = [
    *"aBÉéİß中🎬€…¡\"':-<>/\0\x1b0",
    *("<br", "<br/>"),
    *";,.?!()    \t\n\r\x0b\x1c\x85\xa0\u1680\u2003\u2028\u3000\u200b",
    *("<br />", "<BR />", "abcdefg", "abcdefgh", "x" * 17, "x" * 14, "x" * 15, "x" * 16),
]


def tokenize_as_demo(text):
    pretokens = re.split(r"([;,.?!()\s])", text.lower().replace("<br />", " ").strip())
    return [pretoken for pretoken in pretokens if pretoken and pretoken != " "]


def make_random_texts(count, seed=0):
    rng = np.random.default_rng(seed)
    samples = (rng.integers(len(FRAGMENTS), size=rng.integers(12)) for _ in range(count))
    return ["".join(FRAGMENTS[index] for index in sample) for sample in samples]


def tokenize_texts(texts, rules):
    parts = tokens.Tokenizer(rules)(texts)
    words = iter([word for part in parts for word in part.words.take(part.codes).to_pylist()])
    return [[next(words) for _ in range(length)] for part in parts for length in part.lengths]


def test_paddles_tokens_are_the_demos_and_the_compiled_scan_agrees(monkeypatch):
    texts = make_random_texts(1000)
    by_unicode = tokenize_texts(texts, "unicode")
    assert tokenize_texts(texts, "paddle") == list(map(tokenize_as_demo, texts))
    monkeypatch.setattr(tokens, "_MIN_COMPILED_BYTES", 0)
    assert tokenize_texts(texts, "paddle") == list(map(tokenize_as_demo, texts))
    assert tokenize_texts(texts, "unicode") == by_unicode


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("房间很干净\uff0c服务也好。", "房 间 很 干 净 , 服 务 也 好 。"),
        ("iPhone15のカメラー", "iphone15 の カ メ ラ ー"),
        ("ที่นี่ดี", "ที่ นี่ ดี"),
        ("awful😡😡 👍🏽👩\u200d🔬❤\ufe0f🇫🇷🇩🇪", "awful 😡 😡 👍🏽 👩\u200d🔬 ❤ 🇫🇷 🇩🇪"),
        ("«Très» bien-¡sí! #yes", "« très » bien - ¡ sí ! # yes"),
        ("We\u2019re 'sure' l'amour", "we're ' sure ' l ' amour"),
        ("यह अच्छा है। 좋은 영화 جيد،", "यह अच्छा है । 좋은 영화 جيد ،"),
        ("co\xadop a\u200bb\tc\0<br />d", "coop a b c d"),
    ],
)
def test_tokens_of_every_script(text, expected):
    assert tokenize(text) == expected.split()


def test_capitals_give_the_lower_case_words_token():
    capitals = tokenize_texts(["İSTANBUL IŞIK", "STRASSE", "ΚΑΛΟΣ ΜΑΪΟΣ", "ПРИВЕТ"], "unicode")
    assert capitals == tokenize_texts(
        ["istanbul \u0131ş\u0131k", "straße", "καλός Μάιος", "привет"], "unicode"
    )
    letters = [chr(code) for code in range(0x20000) if chr(code).islower()]
    assert tokenize_texts([letter.upper() for letter in letters], "unicode") == tokenize_texts(
        letters, "unicode"
    )


@pytest.mark.parametrize("rules", ["unicode", "paddle"])
def test_listed_words_are_found_in_any_case(rules):
    vocabulary = Vocabulary(["M", "F", "SKU-A1", "ÉTÉ", "good", "Good"], tokens=rules)
    texts = ["M", "f", "SKU-A1, sku-a1", "Été", "GOOD"]
    assert vocabulary.encode(texts).to_lists() == [[0], [1], [2, 6, 2], [3], [4]]


def test_a_listed_word_is_not_split():
    vocabulary = Vocabulary(["C++", "1.5", "房间", "房", "c", "."])
    assert vocabulary.encode(["c++ 1.5 房间 房子 c."]).to_lists() == [[0, 1, 2, 3, 6, 4, 5]]


def list_ngrams(words, max_size):
    ends = range(1, len(words) + 1)
    return [
        " ".join(words[end - n : end]) for end in ends for n in range(1, min(max_size, end) + 1)
    ]


@pytest.mark.parametrize(("ngrams", "compiled"), [(2, False), (3, False), (3, True)])
def test_ngrams_are_counted_matched_saved_and_extended(ngrams, compiled, tmp_path, monkeypatch):
    if compiled:
        monkeypatch.setattr("rowax._src.data.vocabulary._MIN_COMPILED_KEYS", 0)
    rng = np.random.default_rng(0)
    texts = [" ".join(map(str, rng.zipf(1.5, rng.integers(6)))) for _ in range(300)]

    def find_frequent(texts):
        counts = collections.Counter(x for text in texts for x in list_ngrams(text.split(), ngrams))
        return {entry for entry in counts if counts[entry] >= 2}

    first = Vocabulary.build(texts[:100], min_count=2, ngrams=ngrams)
    assert sorted(first.words) == sorted(find_frequent(texts[:100]))
    first.extend_entries(first.tokenize_texts(texts[100:]), min_count=2).save(tmp_path / "vocab")
    extended = Vocabulary.load(tmp_path / "vocab")
    assert extended.words[: len(first)] == (*first.words, "<unk>")
    assert sorted(extended.words) == sorted({"<unk>", *first.words, *find_frequent(texts[100:])})
    ids = {word: index for index, word in enumerate(extended.words)}
    sequences = [list_ngrams(text.split(), ngrams) for text in texts]
    expected_skipped = [[ids[x] for x in sequence if x in ids] for sequence in sequences]
    assert extended.encode(texts, skip_unknown=True).to_lists() == expected_skipped
    expected_all = [
        [ids.get(x, first.unknown_id) for x in sequence if x in ids or " " not in x]
        for sequence in sequences
    ]
    assert extended.encode(texts).to_lists() == expected_all


def test_only_the_most_frequent_ngrams_are_retained():
    empty = Vocabulary([], ngrams=2)
    parts = empty.tokenize_texts(["a b", "c a", "b c", "c a", "b c", "b c"])
    assert set(empty.extend_entries(parts, max_ngrams=2).words[3:]) == {"b c", "c a"}


def test_a_file_records_its_tokenizer(tmp_path):
    file, text = tmp_path / "vocab", ['"good" 很好']
    file.write_text("good\n")
    assert Vocabulary.load(file).encode(text).to_lists() == [[1, 1]]
    assert Vocabulary.load(file, tokens="unicode").encode(text).to_lists() == [[1, 0, 1, 1, 1]]
    file.write_bytes("好\n".encode())
    assert Vocabulary.load(file).encode(text, skip_unknown=True).to_lists() == [[0]]
    for words, rules in itertools.product([["good"], ["好"]], ["unicode", "paddle"]):
        Vocabulary(words, tokens=rules).save(file)
        assert (Vocabulary.load(file).words, Vocabulary.load(file).tokens) == (tuple(words), rules)


@pytest.mark.parametrize("container", [list, pa.array, "chunks"])
def test_many_parts_and_a_growing_table_give_the_same_ids(monkeypatch, container):
    monkeypatch.setattr(tokens, "_MIN_COMPILED_BYTES", 0)
    monkeypatch.setattr(tokens, "_MIN_CHUNK_BYTES", 1)
    monkeypatch.setattr(tokens, "_MAX_CHUNK_BYTES", 20_000)
    monkeypatch.setattr(scanning, "_INITIAL_CAPACITY", 2)
    texts = [*make_random_texts(5000), "word " * 50_000, ""]
    counts = collections.Counter(word for text in texts for word in tokenize_as_demo(text))
    words = sorted(
        (w for w in counts if counts[w] > 1 and w.strip()), key=lambda w: (-counts[w], w)
    )
    padded = pa.array(["skipped", *texts])
    column = (
        pa.chunked_array([padded[1:9], padded[9:9], padded[9:]])
        if container == "chunks"
        else container(texts)
    )
    vocabulary = Vocabulary.build(column, min_count=2, tokens="paddle")
    assert list(vocabulary.words) == words
    assert list(Vocabulary.build(column, max_size=5, tokens="paddle").words) == words[:5]
    ids = {word: index for index, word in enumerate(words)}
    expected = [[ids.get(word, len(words)) for word in tokenize_as_demo(text)] for text in texts]
    encoded = vocabulary.encode(column)
    assert encoded.to_lists() == expected and encoded.values.dtype == np.int32


def test_long_words_whose_keys_collide_are_distinct(monkeypatch):
    monkeypatch.setattr(tokens, "_MIN_COMPILED_BYTES", 0)
    # Thue-Morse strings have equal polynomial hashes modulo a power of two.
    bits = [index.bit_count() % 2 for index in range(2048)]
    pair = ["x" * 15 + "".join(letters[bit] for bit in bits) + "x" * 8 for letters in ("ab", "ba")]
    assert tokenize(" ".join(pair)) == pair


def test_nothing_to_encode():
    vocabulary = Vocabulary(["a"])
    assert vocabulary.encode([]).to_lists() == []
    assert vocabulary.encode(["", " "]).to_lists() == [[], []]
    assert len(Vocabulary.build([""], ngrams=2)) == 1


def test_odd_texts():
    vocabulary = Vocabulary(["café", "the\u0301"])
    assert vocabulary.encode(["CAFE\u0301 thé", "a\udcffb"]).to_lists() == [[0, 1], [2, 2, 2]]
    with pytest.raises(TypeError, match=r"pass \[text\]"):
        vocabulary.encode("café")
    with pytest.raises(ValueError, match="1 texts are null"):
        vocabulary.encode(pa.array(["a", None]))


@pytest.mark.parametrize(
    ("data", "ids", "size"),
    [
        (b"good\nfilm", [0, 1, 2], 3),
        (b"\xef\xbb\xbfgood \r\nfilm\r\n\r\n", [0, 1, 2], 3),
        ("good\nx\x85y\n\nfilm\n".encode("utf-16"), [0, 3, 4], 5),
        (b"good\ngood\nfilm\n", [1, 2, 3], 4),
        (b"<unk>\ngood\nfilm\n", [1, 2, 0], 3),
    ],
)
def test_ids_are_line_numbers_and_the_unknown_id_is_distinct(tmp_path, data, ids, size):
    (tmp_path / "vocab").write_bytes(data)
    vocabulary = Vocabulary.load(tmp_path / "vocab")
    assert vocabulary.encode(["good film novel"]).to_lists() == [ids]
    assert len(vocabulary) == size


def test_saved_words_round_trip_or_the_save_raises(tmp_path):
    built = Vocabulary.build(["\ufeffa " * 999, *make_random_texts(50)], tokens="paddle")
    built.save(tmp_path / "vocab")
    assert Vocabulary.load(tmp_path / "vocab").words == built.words
    with pytest.raises(ValueError, match="cannot be saved"):
        Vocabulary(["two\nlines"]).save(tmp_path / "other")
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [("\n", "is empty"), ("the\t9\na\t4", "one word"), ("a\n# rowax.vocabulary 3", "Upgrade")],
)
def test_bad_vocabularies(tmp_path, text, cause):
    (tmp_path / "vocab").write_text(text)
    with pytest.raises(ValueError, match=cause):
        Vocabulary.load(tmp_path / "vocab")


def test_a_column_of_counts_is_rejected_after_a_line_without_one(tmp_path):
    (tmp_path / "vocab").write_text("<unk>\nthe\t120\nfilm\t37\n")
    with pytest.raises(ValueError, match=r"vocab:2: .*column of counts"):
        Vocabulary.load(tmp_path / "vocab")


def test_load_accepts_an_encoding(tmp_path):
    (tmp_path / "vocab").write_text("þú\nég\n", encoding="cp861")
    assert Vocabulary.load(tmp_path / "vocab", encoding="cp861").words == ("þú", "ég")


def test_compiled_loops_ignore_numba_disable_jit(tmp_path):
    script = f"""
import numba
from rowax._src.data import tokens, vocabulary
from rowax.data import IdMap, hash_ids
tokens._MIN_COMPILED_BYTES = vocabulary._MIN_COMPILED_KEYS = 0
words = vocabulary.Vocabulary.build(["A wonderful film"] * 2, ngrams=2)
assert words.encode(["wonderful FILM"]).to_lists() == [[2, 1, 4]]
assert hash_ids(["red", "blue"], 1000).tolist() == {hash_ids(["red", "blue"], 1000).tolist()}
assert IdMap(99).add(range(50)).tolist() == list(range(1, 51))
assert numba.config.DISABLE_JIT
"""
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
