"""Maps words and n-grams to ids."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int32, Int64

from rowax._src import atomic
from rowax._src.atomic import StrPath
from rowax._src.data import files
from rowax._src.data import tokens as tokenization
from rowax._src.data.tokens import Lengths, Rules, Texts, Tokenizer, Tokens, compute_offsets
from rowax._src.messages import format_excerpt, format_option

if TYPE_CHECKING:
    from rowax._src.containers import Ragged
    from rowax._src.data.hash_table import HashTable

_UNKNOWN = "<unk>"
_VERSION = 2
_LAST_LINE = re.compile(r"# rowax\.vocabulary (\d+)(?: tokens=(\w+) ngrams=(\d+))?.*")
# Small data learns from n-grams that occur once. On large data they only make the table larger.
_TOKENS_PER_COUNT, _MAX_COUNT_THRESHOLD = 2_000_000, 3
MAX_NGRAMS = 2**21
_MIN_COMPILED_KEYS = 2**19

# Inside this file, -1 stands for a word or an n-gram that is not listed.
Ids = Int32[np.ndarray, " N"]
Keys = Int64[np.ndarray, " N"]


class Vocabulary:
    """Gives entry `i` of `words` the id `i`, and every other word `unknown_id`.

    That is the id of `<unk>` if it is listed, and the one after the last entry otherwise.
    `len(vocabulary)` counts it, and so is the number of rows that an embedding table needs.
    Letter case does not matter. Of entries that differ only in it, the lower-case one is used.

    Args:
        tokens: how texts are split, as for `tokenize`. With `"unicode"`, a listed word such as
            `C++` is not split when it is delimited by spaces.
        ngrams: entries of up to this many listed words, with a space between them, are matched too.

    Example:
        >>> vocabulary = rx.data.Vocabulary(["good", "film"])
        >>> vocabulary.encode(["Good film", "", "dull film"]).to_lists()
        [[0, 1], [], [2, 1]]
        >>> len(vocabulary)
        3
    """

    def __init__(self, words: Iterable[str], *, tokens: Rules = "unicode", ngrams: int = 1) -> None:
        if ngrams < 1:
            raise ValueError(f"{format_option('ngrams')} must be at least 1, not {ngrams}.")
        self.tokens, self.ngrams = tokens, ngrams
        entries = words if isinstance(words, pa.Array) else pa.array(list(words), pa.string())
        self._entries = entries.cast(pa.large_string())
        unknown = np.flatnonzero(pc.equal(self._entries, _UNKNOWN))
        self.unknown_id = int(unknown[-1]) if len(unknown) else len(self._entries)

        is_ngram = np.asarray(pc.match_substring(self._entries, " "))
        ids = np.flatnonzero(~is_ngram).astype(np.int32)[::-1]
        forms, is_changed = self._fold_words(self._entries.take(ids))
        # A search finds the first match: a word in lower case, and of those the last listed.
        order = np.argsort(is_changed, kind="stable")
        order = order[ids[order] != self.unknown_id]
        self._words = _KeyIndex(forms.take(order), ids[order])
        self._tokenizer = Tokenizer(tokens, self._words.keys)
        self._ngram_indexes = self._index_ngrams(np.flatnonzero(is_ngram).astype(np.int32))

    @functools.cached_property
    def words(self) -> tuple[str, ...]:
        """The entries, in the order of their ids."""
        return tuple(self._entries.to_pylist())

    @classmethod
    def build(
        cls,
        texts: Texts,
        *,
        min_count: int = 1,
        max_size: int | None = None,
        tokens: Rules = "unicode",
        ngrams: int = 1,
    ) -> Vocabulary:
        """Select up to `max_size` most frequent words seen `min_count` times; ties by spelling.

        With `ngrams=2` the pairs of adjacent words follow, and so on. Those need two occurrences
        in texts of 2 million tokens, and three from 4 million. At most 2**21 are retained.

        >>> rx.data.Vocabulary.build(["a good film", "a good plot"], min_count=2, ngrams=2).words
        ('a', 'good', 'a good')
        """
        empty = cls([], tokens=tokens, ngrams=ngrams)
        return empty.extend_entries(
            empty.tokenize_texts(texts), min_count=min_count, max_size=max_size
        )

    @classmethod
    def load(
        cls, path: StrPath, *, tokens: Rules | None = None, encoding: str | None = None
    ) -> Vocabulary:
        """Read one entry per line. An entry's id is its line number, from 0.

        A file from `save` records `tokens`. For any other list the default is `"paddle"`, unless
        it has words of an unspaced script. `encoding` is as for `read_text`.
        """
        text = files.read_text(path, encoding=encoding).rstrip()
        body, _, last = text.rpartition("\n")
        header = _LAST_LINE.fullmatch(last)
        if header and int(header[1]) > _VERSION:
            raise ValueError(f"{path} has format version {header[1]}. Upgrade rowax to read it.")
        text = body if header else text
        if not text:
            raise ValueError(f"{path}: the vocabulary is empty. It needs one word per line.")
        lines = pc.split_pattern(pa.array([text], pa.large_string()), "\n").values
        words = pc.utf8_trim_whitespace(lines)
        if header:
            return cls(words, tokens=tokens or header[2], ngrams=int(header[3] or 0))  # type: ignore[arg-type]
        if pc.all(pc.match_substring_regex(words, r"^$|[ \t]")).as_py():
            raise ValueError(f"{path}:1: expected one word, but found {format_excerpt(words[0])}.")
        has_count = np.asarray(pc.match_substring_regex(words, r"\S[ \t]+-?\d[\d.]*$"))
        if has_count.mean() > 0.5:
            index = has_count.argmax()
            raise ValueError(
                f"{path}:{index + 1}: expected one word, but found {format_excerpt(words[index])}. "
                "Remove the column of counts or ids."
            )
        return cls(words, tokens=tokens or _get_default_rules(text))

    def save(self, path: StrPath) -> None:
        """Write one entry per line, in UTF-8. Where `load` needs it, a last line names the tokens.

        >>> rx.data.Vocabulary(["good", "film"]).save("vocab.txt")
        >>> print(Path("vocab.txt").read_text())
        good
        film
        # rowax.vocabulary 2 tokens=unicode ngrams=1
        <BLANKLINE>
        """
        entries = self._entries
        is_invalid = pc.not_equal(entries, pc.utf8_trim_whitespace(entries))
        for line_end in "\n\r":
            is_invalid = pc.or_(is_invalid, pc.match_substring(entries, line_end))
        if len(words := entries.filter(is_invalid)):
            raise ValueError(f"the word {format_excerpt(words[0])} cannot be saved as one line.")
        text = tokenization.join_strings(entries, "\n") + "\n"
        is_default = self.tokens == "paddle" == _get_default_rules(text) and self.ngrams == 1
        if not is_default or text.endswith("\n\n"):
            text += f"# rowax.vocabulary {_VERSION} tokens={self.tokens} ngrams={self.ngrams}\n"
        # Readers drop one leading byte order mark, so a word that starts with one needs another.
        atomic.write_bytes(path, text.encode("utf-8-sig" if text[:1] == "\ufeff" else "utf-8"))

    def encode(self, texts: Texts, *, skip_unknown: bool = False) -> Ragged:
        """Tokenise B texts (strings or an Arrow column) into B sequences of int32 ids.

        Each word's id is followed by those of the listed n-grams that end with it.
        `skip_unknown` omits unknown words instead of giving them `unknown_id`.

        >>> vocabulary = rx.data.Vocabulary(["good", "film", "good film"], ngrams=2)
        >>> vocabulary.encode(["A good film"], skip_unknown=True).to_lists()
        [[0, 1, 2]]
        """
        from rowax._src.containers import Ragged

        return Ragged.from_lengths(
            *self.encode_tokens(self.tokenize_texts(texts), skip_unknown=skip_unknown)
        )

    def __len__(self) -> int:
        return max(len(self._entries), self.unknown_id + 1)

    def __repr__(self) -> str:
        return f"Vocabulary({len(self._entries)} words, unknown_id={self.unknown_id})"

    # The steps of `build` and `encode`, for a caller that tokenizes once and needs no JAX.

    def tokenize_texts(self, texts: Texts) -> list[Tokens]:
        return self._tokenizer(texts)

    def encode_tokens(self, parts: list[Tokens], *, skip_unknown: bool) -> tuple[Ids, Lengths]:
        def encode_part(part: Tokens) -> tuple[Ids, Lengths]:
            columns = self._find_ngram_ids(part, self.ngrams)
            if not skip_unknown:
                columns[0][columns[0] < 0] = self.unknown_id
                if self.ngrams == 1:
                    return columns[0], part.lengths
            ids = np.stack(columns, axis=1).ravel()
            bounds = compute_offsets(part.lengths).astype(np.int64) * self.ngrams
            missing_counts = np.diff(np.searchsorted(np.flatnonzero(ids < 0), bounds))
            valid_ids = pc.filter(ids, ids >= 0).to_numpy()
            return valid_ids, (np.diff(bounds) - missing_counts).astype(np.int32)

        encoded_parts = tokenization.map_in_threads(encode_part, parts)
        ids, lengths = map(np.concatenate, zip(*encoded_parts, strict=True))
        if len(ids) >= 2**31:
            raise ValueError(f"the texts have {len(ids):,} ids, but a Ragged's limit is 2**31 - 1.")
        return ids, lengths

    def extend_entries(
        self,
        parts: list[Tokens],
        *,
        min_count: int = 1,
        max_size: int | None = None,
        max_ngrams: int = MAX_NGRAMS,
    ) -> Vocabulary:
        """Return a copy with the new words and n-grams of `parts` appended. Existing ids remain."""
        if max_size is not None and max_size < 0:
            raise ValueError(f"max_size must be at least 0, not {max_size}.")
        extended = self._append_entries(self._find_new_words(parts, min_count)[:max_size])
        num_tokens = sum(len(part.codes) for part in parts)
        threshold = max(min_count, min(1 + num_tokens // _TOKENS_PER_COUNT, _MAX_COUNT_THRESHOLD))
        for size in range(2, self.ngrams + 1):
            ngrams = extended._find_new_ngrams(parts, size, threshold, max_ngrams)
            extended, max_ngrams = extended._append_entries(ngrams), max_ngrams - len(ngrams)
        if 0 < self.unknown_id == len(self._entries) < len(extended._entries):
            new = extended._entries[self.unknown_id :]
            return self._append_entries(pa.concat_arrays([pa.array([_UNKNOWN], new.type), new]))
        return extended

    def _append_entries(self, entries: pa.Array) -> Vocabulary:
        entries = pa.concat_arrays([self._entries, entries])
        return Vocabulary(entries, tokens=self.tokens, ngrams=self.ngrams)

    def _find_new_words(self, parts: list[Tokens], min_count: int) -> pa.Array:
        encoded = pa.concat_arrays([part.words for part in parts]).dictionary_encode()
        part_counts = [np.bincount(part.codes, minlength=len(part.words)) for part in parts]
        words = encoded.dictionary
        counts = np.bincount(encoded.indices.to_numpy(), np.concatenate(part_counts), len(words))
        is_blank = np.asarray(pc.or_(pc.utf8_is_space(words), pc.equal(words, _UNKNOWN)))
        is_new = (counts >= max(min_count, 1)) & (self._words.find(words) < 0) & ~is_blank
        words, counts = words.filter(is_new), counts[is_new]
        order = pc.sort_indices(words).to_numpy()
        return words.take(order[np.argsort(-counts[order], kind="stable")])

    def _find_new_ngrams(
        self, parts: list[Tokens], size: int, threshold: int, limit: int
    ) -> pa.Array:
        """Return up to `limit` most frequent new n-grams of `size` words seen `threshold` times."""

        def make_keys(part: Tokens) -> Keys:
            columns = self._find_ngram_ids(part, size - 1)
            return _make_ngram_keys(columns[-1], columns[0], part.lengths)

        keys, counts = _count_keys(map(make_keys, parts), sum(len(part.codes) for part in parts))
        keys, counts = keys[counts >= threshold], counts[counts >= threshold]
        is_new = self._ngram_indexes[size - 2].find(keys) < 0
        keys = keys[is_new][np.lexsort((keys[is_new], -counts[is_new]))[:limit]]
        first, last = (self._entries.take(ids) for ids in (keys >> 32, keys & 0xFFFFFFFF))
        return pc.binary_join_element_wise(first, last, pa.scalar(" ", first.type))

    def _find_ngram_ids(self, part: Tokens, count: int) -> list[Ids]:
        """Return the ids of the 1-gram to the `count`-gram that end at each token."""
        columns = [pc.take(self._words.find(part.words), part.codes).to_numpy(False, True)]
        for index in self._ngram_indexes[: count - 1]:
            columns.append(index.find(_make_ngram_keys(columns[-1], columns[0], part.lengths)))
        return columns

    def _index_ngrams(self, ids: Ids) -> list[_KeyIndex]:
        """Index the entries `ids` by n-gram size, from 2. Each entry is treated as a text."""
        split = pc.split_pattern(self._entries.take(ids), " ")
        encoded, lengths = split.values.dictionary_encode(), split.value_lengths().to_numpy()
        distinct_ids = self._words.find(self._fold_words(encoded.dictionary)[0])
        words = distinct_ids[encoded.indices.to_numpy()]
        indexes, column = [], words
        for size in range(2, self.ngrams + 1):
            keys = _make_ngram_keys(column, words, lengths)
            entry_keys = keys[lengths.cumsum() - 1]
            usable = (lengths == size) & (entry_keys >= 0)
            distinct, first = np.unique(entry_keys[usable], return_index=True)
            indexes.append(_KeyIndex(pa.array(distinct), ids[usable][first]))
            column = indexes[-1].find(keys) if size < self.ngrams else column
        return indexes

    def _fold_words(self, words: pa.Array) -> tuple[pa.Array, np.ndarray]:
        """Return the case-folded `words`, and a mask of those that folding changed."""
        is_other = pc.invert(pc.string_is_ascii(words))
        others = words.filter(is_other).to_pylist()

        def replace_others(base: pa.Array, forms: list[str]) -> pa.Array:
            return pc.replace_with_mask(base, is_other, pa.array(forms, words.type))

        folded = replace_others(pc.ascii_lower(words), Tokenizer(self.tokens).fold_words(others))
        written = replace_others(words, list(map(tokenization.normalize_text, others)))
        return folded, np.asarray(pc.not_equal(folded, written))


class _KeyIndex:
    """Maps batches of `keys` to `ids`, or to -1."""

    def __init__(self, keys: pa.Array, ids: Ids) -> None:
        self.keys, self._ids = keys, np.append(ids, np.int32(-1))

    def find(self, keys: pa.Array | np.ndarray) -> Ids:
        if isinstance(keys, pa.Array) or len(keys) < _MIN_COMPILED_KEYS:
            return self._ids.take(pc.index_in(keys, self.keys).fill_null(-1).to_numpy())
        return self._ids.take(self._table.find(pa.array(keys)))

    @functools.cached_property
    def _table(self) -> HashTable:
        from rowax._src.data.hash_table import HashTable

        table = HashTable(1 << len(self.keys).bit_length())
        table.insert(self.keys)
        return table


def _count_keys(parts: Iterable[Keys], total: int) -> Sequence[Int64[np.ndarray, " distinct"]]:
    """Return the distinct non-negative keys and their counts."""
    if total < _MIN_COMPILED_KEYS:
        return np.unique(np.concatenate([keys[keys >= 0] for keys in parts]), return_counts=True)
    from rowax._src.data.hash_table import HashTable, grow_array

    table, counts = HashTable(), np.zeros(0, np.int64)
    for keys in parts:
        indices = table.insert(pa.array(keys))
        counts = grow_array(counts, len(table))
        np.add.at(counts, indices, 1)
    keys = table.to_arrow(pa.int64()).to_numpy()
    return keys[keys >= 0], counts[: len(keys)][keys >= 0]


def _make_ngram_keys(prefixes: Ids, words: Ids, lengths: Lengths) -> Keys:
    """Pack n-gram `prefixes[i - 1]` and `words[i]` into a key, negative if either is absent."""
    keys = np.empty(len(words) + 1, np.int64)
    np.left_shift(prefixes, 32, out=keys[1:], dtype=np.int64)
    keys[compute_offsets(lengths)] = -1
    keys[:-1] |= words
    return keys[:-1]


def _get_default_rules(text: str) -> Rules:
    return "unicode" if not text.isascii() and tokenization.UNSPACED.search(text) else "paddle"
