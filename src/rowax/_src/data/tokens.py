"""Tokenizes texts, by Unicode properties or as Paddle's IMDB demo does.

Texts are first split into pre-tokens, at whitespace and ASCII punctuation. The expensive steps,
case folding and splitting by script, run once for each distinct pre-token.
"""

import functools
import itertools
import re
import string
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex
from jaxtyping import Int32, UInt8

from rowax._src.messages import format_option

Texts: TypeAlias = Iterable[str] | pa.Array | pa.ChunkedArray
Rules: TypeAlias = Literal["unicode", "paddle"]
Codes = Int32[np.ndarray, " N"]
Lengths = Int32[np.ndarray, " B"]
Item = TypeVar("Item")
Result = TypeVar("Result")

# The ASCII characters that are always a separate token.
_PUNCTUATION = {"paddle": ";,.?!()", "unicode": re.sub("['<]", "", string.punctuation)}
# Below this size, loading the compiled scan takes longer than a regular expression does.
_MIN_COMPILED_BYTES = 2**21
_MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES = 2**22, 2**23

# Scripts that put no spaces between words: Chinese, Japanese, Thai, Lao, Khmer, Burmese and others.
_UNSPACED = r"[[\p{Han}\p{Katakana}\p{lb=ID}\p{lb=CJ}\p{lb=SA}]&&[\p{L}\p{N}]]"
_LETTER = rf"[[\p{{L}}\p{{N}}\p{{M}}]--{_UNSPACED}]"
_TOKEN = regex.compile(
    rf"""
    (?=[{_UNSPACED}\p{{Extended_Pictographic}}\p{{RI}}])\X    # One character, with its modifiers.
    | {_LETTER}++(?:'{_LETTER}{{1,2}}(?!{_LETTER}))?          # Matches "we're", not "l'amour".
    | [^\s\p{{Cc}}\p{{Cf}}]
    """,
    regex.VERSION1 | regex.VERBOSE,
)
_IGNORED = regex.compile(
    r"""
    \p{M}(?<=\p{Greek}\p{M}{1,3})  # Greek capitals are written without their accents.
    | \u0307(?<=i.)                # The dot of a Turkish capital I.
    | [\p{Default_Ignorable_Code_Point}--[\u200b\u200d]]
    | \u200d(?!\p{Extended_Pictographic})
    """,
    regex.VERSION1 | regex.VERBOSE,
)
UNSPACED = regex.compile(_UNSPACED, regex.VERSION1)

# macOS stores an accent as a combining character.
normalize_text = functools.partial(unicodedata.normalize, "NFC")


class Tokens(NamedTuple):
    """The concatenated tokens of B texts: token `i` is `words[codes[i]]`. `words` may repeat."""

    words: pa.LargeStringArray
    codes: Codes
    lengths: Lengths


def tokenize(text: str, *, tokens: Rules = "unicode") -> list[str]:
    """Split a text into lower-case words, punctuation marks and emoji.

    Args:
        tokens: `"unicode"` works for any script, and splits unspaced ones by character. `"paddle"`
            follows Paddle's IMDB demo: it splits only at white space, `<br />` and `; , . ? ! ( )`.

    Example:
        >>> rx.data.tokenize('It\\'s "GOOD"😀<br />很好')
        ["it's", '"', 'good', '"', '😀', '很', '好']
        >>> rx.data.tokenize('It\\'s "GOOD".', tokens="paddle")
        ["it's", '"good"', '.']
    """
    (part,) = Tokenizer(tokens)([text])
    return part.words.take(part.codes).to_pylist()


class Tokenizer:
    """Splits texts by `rules`. `"unicode"` never splits a space-delimited word of `vocabulary`."""

    def __init__(self, rules: Rules, vocabulary: pa.Array | None = None) -> None:
        if rules not in _PUNCTUATION:
            option = format_option("tokens")
            raise ValueError(f"{option} must be 'unicode' or 'paddle', not {rules!r}.")
        self.rules, self._punctuation = rules, _PUNCTUATION[rules]
        self._unsplit_words: frozenset[str] = frozenset()
        if rules == "unicode" and vocabulary is not None:
            words = vocabulary.filter(pc.invert(pc.ascii_is_alnum(vocabulary))).to_pylist()
            self._unsplit_words = frozenset(word for word in words if len(word) > 1)
            word_characters = set("".join(self._unsplit_words))
            self._punctuation = "".join(sorted(set(self._punctuation) - word_characters))

    def fold_words(self, words: list[str]) -> list[str]:
        """Return the case-folded, normalized form of each word."""
        if self.rules == "paddle":
            return [normalize_text(word.lower()) for word in words]
        text = "".join(word.replace("\n", " ") + "\n" for word in words)
        text = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())
        # Turkish I is the capital of the dotless i, and editors turn apostrophes into quotes.
        text = _IGNORED.sub("", text.replace("\u0131", "i").replace("\u2019", "'"))
        return normalize_text(text).split("\n")[:-1]

    def __call__(self, texts: Texts) -> list[Tokens]:
        """Tokenize consecutive chunks of `texts` in parallel."""
        column = _as_column(texts)
        sizes = pc.binary_length(column).to_numpy().astype(np.int64)
        total = sizes.sum()
        if total < _MIN_COMPILED_BYTES:
            return [self._split_pretokens(*_pretokenize(column.to_pylist(), self._punctuation))]
        from rowax._src.data.scanning import scan_texts

        def tokenize_chunk(rows: tuple[int, int]) -> Tokens:
            data = [get_utf8_bytes(chunk) for chunk in column[slice(*rows)].chunks if len(chunk)]
            scanned = scan_texts(np.concatenate(data), sizes[slice(*rows)], self._punctuation)
            return self._split_pretokens(*scanned)

        chunk_bytes = np.clip(total // pa.cpu_count() + 1, _MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES)
        bounds = {
            0,
            *np.searchsorted(sizes.cumsum(), np.arange(chunk_bytes, total, chunk_bytes)),
            len(sizes),
        }
        return map_in_threads(tokenize_chunk, list(itertools.pairwise(sorted(bounds))))

    def _split_pretokens(self, pretokens: pa.Array, codes: Codes, lengths: Lengths) -> Tokens:
        """Convert the distinct pre-tokens, their codes and the texts' lengths to `Tokens`."""
        if self.rules == "paddle":
            text = pa.array([normalize_text(join_strings(pretokens, " ").lower())], pretokens.type)
            return Tokens(pc.split_pattern(text, " ").values[: len(pretokens)], codes, lengths)
        pretokens = pc.ascii_lower(pretokens)
        is_word = pc.ascii_is_alnum(pretokens).to_numpy(zero_copy_only=False)
        others = self.fold_words(pretokens.filter(~is_word).to_pylist())
        # Releasing the GIL for each pre-token would take longer than splitting it.
        find = functools.partial(_TOKEN.findall, concurrent=False)
        is_spaced = not UNSPACED.search("".join(others))
        subtokens = [
            [x] if (is_spaced and x.isalnum()) or x in self._unsplit_words else find(x)
            for x in others
        ]

        # Map each pre-token to a list of token indices, and gather those lists by `codes`.
        counts = np.ones(len(pretokens), np.int32)
        counts[~is_word] = list(map(len, subtokens))
        extra = pa.array(list(itertools.chain(*subtokens)), pa.large_string()).dictionary_encode()
        words = pa.concat_arrays([pretokens.filter(is_word), extra.dictionary])
        indices = np.cumsum(is_word, dtype=np.int32).repeat(counts) - 1
        indices[~is_word.repeat(counts)] = extra.indices.to_numpy() + is_word.sum()
        lists = pa.ListArray.from_arrays(compute_offsets(counts), indices).take(codes)
        ends = lists.offsets.to_numpy()[compute_offsets(lengths)]
        return Tokens(words, lists.values.to_numpy(), np.diff(ends))


def map_in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Map `function`, which should release the GIL, over `items` in a thread pool."""
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        return list(pool.map(function, items) if len(items) > 1 else map(function, items))


def compute_offsets(lengths: Lengths) -> Int32[np.ndarray, " B+1"]:
    return np.append(np.int32(0), lengths.cumsum(dtype=np.int32))


def _pretokenize(texts: list[str], punctuation: str) -> tuple[pa.Array, Codes, Lengths]:
    """Pre-tokenize `texts`. This is the reference implementation of `scanning.scan_texts`."""
    # White space other than a plain space is a pre-token too, as it is a token in Paddle's demo.
    pattern = re.compile(rf"[^{re.escape(punctuation)}\s]+|[^ ]")
    splits = [pattern.findall(re.sub("<[bB][rR] />", " ", text).strip()) for text in texts]
    encoded = pa.array(list(itertools.chain(*splits)), pa.large_string()).dictionary_encode()
    return (
        encoded.dictionary,
        encoded.indices.to_numpy(),
        np.array(list(map(len, splits)), np.int32),
    )


def join_strings(strings: pa.LargeStringArray, separator: str) -> str:
    lists = pa.LargeListArray.from_arrays([0, len(strings)], strings)
    return pc.binary_join(lists, pa.scalar(separator, strings.type))[0].as_py()


def _as_column(texts: Texts) -> pa.ChunkedArray:
    if isinstance(texts, str | bytes):
        raise TypeError("texts must be a list of strings. For one text, pass [text].")
    if not isinstance(texts, pa.Array | pa.ChunkedArray):
        # Command lines carry undecodable bytes as lone surrogates, which UTF-8 cannot encode.
        texts = pa.array([str.encode(text, errors="replace") for text in texts], pa.large_string())
    if texts.null_count:
        raise ValueError(f"{texts.null_count} texts are null. Fill or drop them first.")
    column = texts if isinstance(texts, pa.ChunkedArray) else pa.chunked_array([texts])
    return column.cast(pa.large_string())


def get_utf8_bytes(texts: pa.LargeStringArray) -> UInt8[np.ndarray, " bytes"]:
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(texts) + 1, 8 * texts.offset)
    return np.frombuffer(data, np.uint8)[bounds[0] : bounds[-1]]
