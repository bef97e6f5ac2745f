"""Detects a table's header, and selects its text and label columns.

Explicit options take precedence over well-known names, and those over the cells' contents.
"""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowax._src.data.examples import NO_VALUE, NUMBER, Examples, get_class_key
from rowax._src.messages import format_excerpt, format_option, format_values

Cells = Sequence[str]

_NAMES = {
    "text": "text review reviewtext sentence content body document comment message tweet phrase",
    "label": "label class category sentiment target polarity",
    # Joined to the text, if they contain prose.
    "part": "title headline subject summary description abstract",
}
_ROLES = {name + s: role for role in _NAMES for name in _NAMES[role].split() for s in ("", "s")}
_MAX_NAME_LENGTH = 200
_MAX_LABEL_WORDS = 3
_SAMPLED_ROWS = 200
# Scripts without spaces: Chinese and Japanese, then Thai, Lao, Burmese and Khmer.
_HALF_WORD = re.compile("[\u3040-\u30ff\u3400-\u9fff]")
_QUARTER_WORD = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]")
_NESTED = re.compile(r"""\[\s*+(["'\d\[{-].*)?\]|\{["'].*\}""", re.DOTALL)
# Raised for binary data, or for a date or a timestamp that Python cannot represent.
_CONVERSION_ERRORS = (pa.ArrowException, ValueError, OverflowError)


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The options of `read_labelled`. Columns are names, or 1-based positions."""

    text_columns: Sequence[str | int] = ()
    label_column: str | int | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header: bool | None = None

    def get_requested_role(self, name: str) -> str | None:
        """Return the role for which the options name the column `name`, if any."""
        for role, requested in ("text", self.text_columns), ("label", [self.label_column]):
            names = (x for x in requested if isinstance(x, str) and not x.isdecimal())
            if _normalize_name(name) in map(_normalize_name, names):
                return role
        return None

    def select_candidates(self, names: Cells) -> list[bool]:
        """Return a mask of the columns whose cells `to_examples` may need, given only `names`."""
        roles = set(map(get_column_role, names))
        has_text = self.text_columns or "text" in roles
        has_label = self.label_column is not None or "label" in roles
        requested = {_normalize_name(str(x)) for x in (*self.text_columns, self.label_column)}
        return [
            not (has_text and has_label)
            or bool(requested & {_normalize_name(name), str(number)} or get_column_role(name))
            or _get_suffix_role(name) is not None
            for number, name in enumerate(names, 1)
        ]

    def are_named_in(self, row: Cells) -> bool:
        """Whether `row` names both a text and a label column."""
        names = [cell for cell in row if len(cell) <= _MAX_NAME_LENGTH]
        roles = {self.get_requested_role(name) or get_column_role(name) for name in names}
        return {"text", "label"} <= roles


class Column:
    """A column, with statistics of an evenly spaced sample of its cells.

    A column that cannot be converted to strings has an empty sample and a `conversion_error`.
    """

    def __init__(self, cells: pa.ChunkedArray, name: str | None = None) -> None:
        self.cells, self.name = cells, name
        self.conversion_error: Exception | None = None
        rows = np.linspace(0, len(cells) - 1, min(len(cells), _SAMPLED_ROWS)).astype(int).tolist()
        try:
            values = cells if pa.types.is_nested(cells.type) else self.strings
            sample = [(as_cell(values[row].as_py()) or "").strip() for row in rows]
        except _CONVERSION_ERRORS as error:
            self.conversion_error, sample = error, []
        self.sample = [cell for cell in sample if cell]
        self.is_sparse = 5 * len(self.sample) <= len(rows)
        self.mean_words = sum(map(count_words, self.sample)) / max(len(self.sample), 1)
        self.is_short = self.mean_words <= _MAX_LABEL_WORDS

    def has_majority(self, predicate: Callable[[str], object], fraction: float = 0.5) -> bool:
        return sum(bool(predicate(cell)) for cell in self.sample) > fraction * len(self.sample)

    @functools.cached_property
    def strings(self) -> pa.ChunkedArray:
        if not pa.types.is_nested(self.cells.type):
            return self.cells.cast(pa.large_string())
        return pa.chunked_array([list(map(as_cell, self.cells.to_pylist()))], pa.large_string())

    @functools.cached_property
    def counts(self) -> dict[str, int]:
        """The frequency of each value, by `get_class_key`."""
        values, counts = pc.value_counts(self.strings.drop_null()).flatten()
        totals: dict[str, int] = {}
        for value, count in zip(values.to_pylist(), counts.to_pylist(), strict=True):
            if key := get_class_key(value.strip()):
                totals[key] = totals.get(key, 0) + count
        return totals

    @functools.cached_property
    def has_repeats(self) -> bool:
        """Whether it has at most two distinct values per three rows."""
        keys = {get_class_key(cell[:_MAX_NAME_LENGTH]) for cell in self.sample}
        if 3 * len(keys) <= 2 * len(self.sample):
            return True
        # With many classes, a sample shows few repeats.
        is_dense = self.is_short and not self.is_sparse and not pa.types.is_nested(self.cells.type)
        return is_dense and 3 * len(self.strings.unique()) <= 2 * len(self.cells)

    @property
    def is_varying(self) -> bool:
        return len(set(self.sample)) > 1 or len(self.strings.unique()) > 1

    @property
    def is_alphabetic(self) -> bool:
        """Whether it contains words, rather than numbers, dates, ids or lists."""
        if pa.types.is_temporal(self.cells.type):
            return False
        start = " ".join(cell[:100] for cell in self.sample)
        letters, digits = sum(map(str.isalpha, start)), sum(map(str.isdigit, start))
        is_structured = self.has_majority(NUMBER.fullmatch) or self.has_majority(_NESTED.fullmatch)
        return letters > digits and not is_structured


def get_column_role(name: str) -> str | None:
    """Return "text", "label" or "part" (of a text) for a well-known column name."""
    return _ROLES.get(_normalize_name(name))


def split_name(name: str) -> list[str]:
    """Split a snake_case or CamelCase name into its Latin words and numbers."""
    return re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)


def count_words(cell: str) -> float:
    """Estimate the word count of the first 200 characters of `cell`."""
    cell, halves = _HALF_WORD.subn(" ", cell[:200])
    cell, quarters = _QUARTER_WORD.subn(" ", cell)
    return len(cell.split()) + halves / 2 + quarters / 4


def as_cell(value: object) -> str | None:
    """Convert a JSON or Arrow value to text. A list of one value is unwrapped."""
    if isinstance(value, list) and len(value) < 2:
        value = value[0] if value else None
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return None if value is None else str(value)


def has_header(table: pa.Table, options: ReadOptions, location: str) -> bool:
    """Whether the first row of a table of strings is a header. Raises if that is ambiguous."""
    if options.header is not None:
        return options.header
    first = [cells[0].as_py().strip() for cells in table.columns]
    names = [cell for cell in first if cell]
    if options.are_named_in(first) or any(map(options.get_requested_role, names)):
        return True
    if len(names) > 1 and names == [str(index) for index in range(len(names))]:
        return True  # What pandas writes for columns that have no names.
    columns = [(cell, Column(cells[1:])) for cell, cells in zip(first, table.columns, strict=True)]
    is_header = _detect_header([pair for pair in columns if pair[0] and pair[1].sample])
    if is_header is None:
        raise ValueError(
            f"{location}: the row {format_values(first)} may be a header or an example. Specify "
            f"which with {format_option('header')}."
        )
    return is_header


def _detect_header(columns: Sequence[tuple[str, Column]]) -> bool | None:
    """Compare each cell of the first row with the column below it. Return None if ambiguous."""
    first = [cell for cell, _ in columns]
    above_numbers = [cell for cell, column in columns if column.has_majority(NUMBER.fullmatch, 0.8)]
    if not first or any(map(NUMBER.fullmatch, above_numbers)):
        return False
    is_short = max(map(count_words, first)) <= _MAX_LABEL_WORDS
    repeating = [pair for pair in columns if pair[1].is_short and pair[1].has_repeats]
    recurring = {cell for cell, column in repeating if get_class_key(cell) in column.counts}
    has_role = any(get_column_role(cell) for cell in first if cell not in recurring)
    if recurring:
        return None if has_role and is_short else False
    if has_role or (is_short and {"text", "label"} <= set(map(_get_suffix_role, first))):
        return True
    if above_numbers:
        if NO_VALUE.intersection(map(str.lower, above_numbers)):
            return False
        return True if is_short else None

    # Otherwise, the first row's candidate label occurs in no other row.
    cell, labels = min(repeating or columns, key=lambda pair: pair[1].mean_words)
    texts = max((column for _, column in columns), key=lambda column: column.mean_words)
    if not labels.is_short or len(labels.sample) < 2 or labels.mean_words == texts.mean_words:
        return False
    is_outlier = labels.has_majority(lambda label: _get_style(label) != _get_style(cell), 0.9)
    is_outlier |= count_words(cell) > max(map(count_words, labels.sample))
    if not repeating or len(labels.counts) < 2:
        return None if is_short and is_outlier else False
    if is_short and (is_outlier or max(map(count_words, first)) <= 1 < texts.mean_words):
        return True
    counts = labels.counts.values()
    others_are_common = min(counts) > 1 and sum(counts) >= 10 * len(counts)
    return None if others_are_common or (is_short and not texts.is_short) else False


def to_examples(
    table: pa.Table,
    names: Cells | None,
    lines: Sequence[object] | np.ndarray,
    path: Path,
    options: ReadOptions,
    form: str,
    default_order: tuple[int, int] | None = None,
) -> Examples:
    """Select the texts and labels of `table`, whose row `i` starts on `lines[i]`.

    Args:
        form: the file's format, for `Examples.describe`.
        default_order: the positions of the text and the label, in a format that has such an order.
    """
    if not len(table):
        raise ValueError(f"{path}: there {'is a header, but' if names else 'are'} no examples.")
    columns = [Column(x, names[i] if names else None) for i, x in enumerate(table.columns)]
    description = f"columns {format_values(names) if names else f'1 to {len(columns)}'}"

    def find_column(requested: str | int, keyword: str) -> Column:
        key = _normalize_name(str(requested))
        matches = [c for c in columns if c.name is not None and _normalize_name(c.name) == key]
        matches = matches or [c for i, c in enumerate(columns, 1) if str(i) == str(requested)]
        if len(matches) != 1:
            raise ValueError(
                f"{path}: {format_option(keyword)} {format_excerpt(requested)} matches "
                f"{len(matches)} of the {description}. Pass a name, or a 1-based position."
            )
        return matches[0]

    texts = [find_column(requested, "text_column") for requested in options.text_columns]
    labels = _select_by_name([c for c in columns if c not in texts], "label")
    if options.label_column is not None:
        labels = [find_column(options.label_column, "label_column")]
    candidates = texts or _find_texts([c for c in columns if c not in labels])
    if not labels and not texts and len(candidates) == len(columns):
        # Too few rows for the labels to repeat.
        labels = [column for column in candidates if column.is_short]
    labels = labels or _find_labels([c for c in columns if c not in candidates])
    for column in (*candidates, *labels):
        if column.conversion_error:
            raise ValueError(
                f"{path}: cannot convert the column {format_excerpt(column.name)} to text "
                f"({format_excerpt(column.conversion_error)}). Select other columns with "
                f"{format_option('text_column')} and {format_option('label_column')}."
            )
    texts = [column for column in candidates if column not in labels and column.sample]
    if len(labels) != 1 or not texts:
        if not default_order or options.text_columns or options.label_column is not None:
            problem = "are ambiguous" if len(labels) > 1 else "lack a text or a label"
            raise ValueError(
                f"{path}: the {description} {problem}. Name them with "
                f"{format_option('text_column')} and {format_option('label_column')}. An example "
                "has one label."
            )
        texts, labels = [columns[default_order[0]]], [columns[default_order[1]]]

    def format_column(column: Column) -> str:
        return format_excerpt(column.name) if column.name else f"column {columns.index(column) + 1}"

    for text in texts:
        if text.has_majority(_NESTED.fullmatch):
            raise ValueError(f"{path}: {format_column(text)} contains lists or objects, not texts.")
    joined = functools.reduce(_join_texts, (column.strings for column in texts))
    if joined.null_count and not options.text_columns:
        # A missing text is an empty text, unless the record has it under another name.
        for column in columns:
            if column.name and get_column_role(column.name) == "text" and column not in labels:
                is_omitted = pc.and_(joined.is_null(), column.cells.is_valid())
                if (row := pc.index(is_omitted, True).as_py()) >= 0:
                    raise ValueError(
                        f"{path}:{lines[row]}: {format_column(texts[0])} is missing, but "
                        f"{format_column(column)} is present. Select one or both with "
                        f"{format_option('text_column')}."
                    )
    text_names = " + ".join(map(format_column, texts))
    form += f", text in {text_names}, label in {format_column(labels[0])}"
    return Examples.of(joined, labels[0].strings, path, lines, form=form)


def _select_by_name(columns: list[Column], role: str) -> list[Column]:
    """Return the columns with a well-known name for `role`, preferring `role` itself."""
    named = [c for c in columns if c.name and get_column_role(c.name) == role]
    named = [c for c in named if _normalize_name(c.name or "") == role] or named
    return _filter_columns(named, lambda column: not column.is_sparse)


def _find_texts(columns: list[Column]) -> list[Column]:
    """Return the columns to join as the text, or [] if that is ambiguous."""
    alphabetic = [c for c in columns if not c.is_sparse and c.is_alphabetic]
    varied = [c for c in alphabetic if not c.has_repeats]
    parts = [c for c in varied if _get_suffix_role(c.name) == "part"]
    suffixed = [c for c in varied if _get_suffix_role(c.name) == "text" and c.mean_words > 1]
    named = _select_by_name(columns, "text") or suffixed
    # Proper names often have two words. With a header, a short title is recognized by its name.
    prose = [c for c in varied if c.mean_words >= (_MAX_LABEL_WORDS if c.name else 2)]
    if candidates := _filter_columns(named, lambda column: column in varied) or prose:
        return [c for c in columns if c in candidates or c in parts]
    has_text = re.compile(r"[^\W\d]|\s").search
    candidates = alphabetic or [c for c in columns if c.has_majority(has_text, 0)]
    candidates = _filter_columns(
        candidates,
        lambda c: not c.is_short,
        lambda c: not c.has_repeats,
        lambda c: c.mean_words > 1,
    )
    return candidates if len(candidates) == 1 else []


def _find_labels(columns: list[Column]) -> list[Column]:
    candidates = [column for column in columns if not column.is_sparse]
    # A list may be several labels, so it remains a candidate.
    nested = [column for column in candidates if column.has_majority(_NESTED.fullmatch, 0)]
    flat = _filter_columns(
        [column for column in candidates if column not in nested],
        lambda column: column.is_varying,
        lambda column: column.has_repeats,
        lambda column: column.is_short,
    )
    return _filter_columns(flat + nested, lambda column: _get_suffix_role(column.name) == "label")


def _filter_columns(columns: list[Column], *predicates: Callable[[Column], bool]) -> list[Column]:
    """Apply `predicates` in order, skipping any that would reject every column."""
    for predicate in predicates:
        if len(columns) > 1:
            columns = list(filter(predicate, columns)) or columns
    return columns


def _join_texts(first: pa.ChunkedArray, second: pa.ChunkedArray) -> pa.ChunkedArray:
    trimmed = map(pc.utf8_trim_whitespace, (first, second))
    both = pc.binary_join_element_wise(*trimmed, pa.scalar(" ", pa.large_string()))
    return pc.coalesce(both, first, second)


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_\-'#:*\ufeff]", "", name).casefold() or name


def _get_suffix_role(name: str | None) -> str | None:
    """Return the role of the last word, as in `OriginalTweet` and `gold_label`."""
    words = split_name(name or "")
    return get_column_role(words[-1]) if words else None


def _get_style(cell: str) -> tuple[bool, bool]:
    return cell[0].isupper(), cell.isascii()
