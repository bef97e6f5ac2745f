"""Labelled texts, and their classes."""

from __future__ import annotations

import dataclasses
import decimal
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int32

from rowax._src.data.tags import find_tag_lists
from rowax._src.messages import escape_controls, format_excerpt, format_option, format_values

NUMBER = re.compile(r"[+-]?(\d++([.,]\d*+)?|\.\d++)([eE][+-]?\d{1,2})?", re.ASCII)
# Spellings that can only mean an integer. Three zeros may be a group of thousands.
_INTEGER = re.compile(
    r"[+-]?(0|[1-9]\d{0,17})([.,](00?|0{4,20}))?|[+-]?\d(\.\d{1,20})?[eE]\+\d\d", re.ASCII
)
_LIST = re.compile(r"\[.*,.*\]|\{.*\}", re.DOTALL)
NO_VALUE = {"nan", "na", "n/a", "#n/a", "null", "none"}
# Past this many examples, labels that never repeat are ids or texts.
_MAX_UNIQUE_LABELS = 20


Strings: TypeAlias = Sequence[object] | np.ndarray | pa.Array | pa.ChunkedArray


class _Source(NamedTuple):
    name: str
    lines: Sequence[object] | np.ndarray
    form: str


@dataclasses.dataclass(frozen=True, repr=False)
class Examples:
    """N texts and their labels, as Arrow string columns.

    Labels that differ only in letter case, Unicode form, a final full stop or the spelling of an
    integer (`1`, `+1`, `1.0`) are one class. `01` and `1`, or `1.1` and `1.10`, are two.

    Example:
        >>> examples = rx.data.Examples.of(["fine", "dull", "great"], ["pos", "neg", "POS"])
        >>> examples.classes()
        ['neg', 'pos']
        >>> examples.label_indices(examples.classes())
        array([1, 0, 1], dtype=int32)
    """

    texts: pa.ChunkedArray
    labels: pa.ChunkedArray
    _sources: tuple[_Source, ...]

    @classmethod
    def of(
        cls,
        texts: Strings,
        labels: Strings,
        source: object = "examples",
        lines: Sequence[object] | np.ndarray | None = None,
        *,
        form: str = "",
    ) -> Examples:
        """Wrap lists or Arrow columns. Messages point to example `i` as `source:lines[i]`.

        `form` is the description of the source's format that `describe` prints.
        """
        texts, labels = (_to_strings(column) for column in (texts, labels))
        if len(texts) != len(labels):
            raise ValueError(f"{source}: {len(texts)} texts, but {len(labels)} labels.")
        if not len(texts):
            raise ValueError(f"{source}: there are no examples.")
        lines = range(1, len(texts) + 1) if lines is None else lines
        examples = cls(texts, labels, (_Source(str(source), lines, form),))
        examples._check_single_labels()
        return examples

    @classmethod
    def concatenate(cls, parts: Sequence[Examples]) -> Examples:
        """Concatenate `parts`, in order."""
        return cls(
            pa.chunked_array([chunk for part in parts for chunk in part.texts.chunks]),
            pa.chunked_array([chunk for part in parts for chunk in part.labels.chunks]),
            tuple(source for part in parts for source in part._sources),
        )

    def classes(self) -> list[str]:
        """Return the sorted class names, by value if all are numbers. Raises for fewer than two."""
        labels, names = self.labels.unique().to_pylist(), self._get_class_names()
        if len(names) < 2:
            raise ValueError(
                f"{self._format_sources()}: there is only one class, {format_excerpt(labels[0])}. "
                "Training needs at least two classes."
            )
        if len(names) == len(self) > _MAX_UNIQUE_LABELS:
            raise ValueError(
                f"{self._format_sources()}: no label occurs twice ({format_values(labels)}). "
                f"Name the label column with {format_option('label_column')}."
            )
        if tag_lists := find_tag_lists({get_class_key(label): label for label in labels}):
            raise ValueError(
                f"{self._locate_label(tag_lists[0])}: {format_excerpt(tag_lists[0])} contains "
                f"several labels: {len(tag_lists)} of the {len(names)} classes would be "
                "combinations of tags. An example has one label. Keep one tag, or, if each "
                "combination is a class, join its words with underscores."
            )
        words = [label for label in labels if not NUMBER.fullmatch(_normalize_label(label))]
        if 0 < len(words) < len(labels):
            is_singleton = len(words) == 1 and len(self) > 2 and self._count_label(words[0]) == 1
            if is_singleton or NO_VALUE.issuperset(map(str.lower, words)):
                raise ValueError(
                    f"{self._locate_label(words[0])}: the label {format_excerpt(words[0])} is not "
                    "a number, but all the others are."
                )
        for row in (0, len(self) - 1) if len(self) > 2 * len(names) else ():
            label, text = self.labels[row].as_py(), self.texts[row].as_py()
            if text.lower() in ("", "total", "total:", "sum") and self._count_label(label) == 1:
                raise ValueError(
                    f"{self._locate_label(label)}: this row alone has the label "
                    f"{format_excerpt(label)}, and its text is {format_excerpt(text)}. Remove it "
                    "if it is a title or a total."
                )
        return names

    def label_indices(self, classes: Sequence[str]) -> Int32[np.ndarray, " N"]:
        """Return each example's index in `classes`. Raises for any other label."""
        index_by_key = {get_class_key(str(name)): index for index, name in enumerate(classes)}
        encoded = self.labels.combine_chunks().dictionary_encode()
        labels = encoded.dictionary.to_pylist()
        keys = list(map(get_class_key, labels))
        # Stored runs may name each class by its value, as `1` and `2` for `01` and `02`.
        values = list(map(_normalize_number, keys))
        if set(values) == index_by_key.keys() and len(set(keys)) == len(index_by_key):
            keys = values
        for label, key in zip(labels, keys, strict=True):
            if key not in index_by_key:
                raise ValueError(
                    f"{self._locate_label(label)}: the label {format_excerpt(label)} is not among "
                    f"the training classes ({format_values(classes)})."
                )
        return np.array([index_by_key[key] for key in keys], np.int32)[encoded.indices.to_numpy()]

    def describe(self) -> str:
        """Summarize the files, format, encoding, header, columns, classes and empty texts."""
        forms = "; ".join(dict.fromkeys(source.form for source in self._sources if source.form))
        names = self._get_class_names()
        summary = f"{len(names)} class{'es' * (len(names) > 1)} ({format_values(names)})"
        if empty_count := pc.sum(pc.equal(self.texts, "")).as_py():
            summary += f", {empty_count} empty or missing text{'s' * (empty_count > 1)}"
        return escape_controls(
            f"{len(self)} examples from {self._format_sources()}: "
            f"{forms}{', ' * bool(forms)}{summary}"
        )

    def _get_class_names(self) -> list[str]:
        """Return the first spelling of each class."""
        labels = self.labels.unique().to_pylist()
        names = {get_class_key(label): _normalize_label(label) for label in reversed(labels)}
        ordered = [names[key] for key in sorted(names)]
        numbers = all(map(NUMBER.fullmatch, ordered))
        return sorted(ordered, key=lambda x: float(x.replace(",", "."))) if numbers else ordered

    def _check_single_labels(self) -> None:
        labels = self.labels.unique().to_pylist()
        keys = set(map(get_class_key, labels))
        for label in labels:
            if not label:
                raise ValueError(f"{self._locate_label(label)}: the label is missing.")
            # `Food, Drink` is one class unless both of its parts are also labels.
            parts = {get_class_key(part.strip()) for part in re.split("[,;|]", label[:1000])}
            if _LIST.fullmatch(label[:1000]) or (len(parts) > 1 and parts <= keys):
                raise ValueError(
                    f"{self._locate_label(label)}: {format_excerpt(label)} contains several "
                    "labels. An example has one label: keep one, or give each combination a name."
                )

    def _count_label(self, label: str) -> int:
        return pc.sum(pc.equal(self.labels, label)).as_py()

    def _format_sources(self) -> str:
        names = [source.name for source in self._sources]
        return ", ".join(names[:3]) + ", ..." * (len(names) > 3)

    def _locate_label(self, label: str) -> str:
        """Return `source:line` for the first occurrence of `label`."""
        row = pc.index(self.labels, label).as_py()
        for source in self._sources:
            if row < len(source.lines):
                break
            row -= len(source.lines)
        return f"{source.name}:{source.lines[row]}"

    def __len__(self) -> int:
        return len(self.texts)

    def __repr__(self) -> str:
        return f"Examples({len(self)} texts, labels {format_values(self.labels.unique())})"


def _to_strings(column: Strings) -> pa.ChunkedArray:
    if isinstance(column, np.ndarray) and column.dtype.kind in "SUT":
        # Arrow truncates fixed-width strings at a NUL, and before 26.0 rejects StringDType.
        column = pa.array(column.tolist(), pa.large_string())
    chunked = column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])
    return pc.utf8_trim_whitespace(chunked.cast(pa.large_string()).fill_null(""))


def get_class_key(label: str) -> str:
    """Return a key that is equal for all spellings of one class."""
    return _normalize_label(label).casefold()


def _normalize_label(label: str) -> str:
    label = re.sub(r"(?<=\w)\.$", "", unicodedata.normalize("NFKC", label))
    return _normalize_number(label) if _INTEGER.fullmatch(label) else label


def _normalize_number(label: str) -> str:
    if not NUMBER.fullmatch(label) or len(label) > 100:
        return label
    return format(decimal.Decimal(label.replace(",", ".")).normalize() + 0, "f")
