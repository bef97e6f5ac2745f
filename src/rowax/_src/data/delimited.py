"""Parses CSV, TSV, and the unquoted line formats `text | label` and `label text`."""

import collections
import contextlib
import functools
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from jaxtyping import Int

from rowax._src.data import columns, files
from rowax._src.data.columns import Cells, ReadOptions
from rowax._src.data.examples import NUMBER, Examples
from rowax._src.messages import format_excerpt, format_option

NumberedRows = tuple[pa.Table, Int[np.ndarray, " rows"]]
"""A table of strings, and the line on which each row starts."""

DELIMITERS = {"\t": "tab", ";": "semicolon", ",": "comma", "|": "bar"}
_FORMAT_NAMES = {"\t": "TSV", ",": "CSV"}
MAX_COLUMNS = 10_000
MAX_TITLE_ROWS, _SAMPLED_ROWS = 30, 100
_FIRST_LINES = re.compile(rb"(?:\s*+[^\n]++){1,%d}" % _SAMPLED_ROWS)
MIN_HEAD_BYTES = 2**18  # A quoted cell may span many lines.
# Small blocks parse faster, but a row must fit in one.
_BLOCK_BYTES = (2**20, 2**30)

_EXCEL_HINT = re.compile(rb"sep=([\t,;|])(?=\n)")
_SHORT_CELL = re.compile(r"\s*+[^|,;\s]++( [^|,;\s]++){0,2}\s*+")
_FIRST_WORD = re.compile(r"\s*+([^\s|,;]++) ++(?![\t|,;]).*?[^\W\d_eE]")
# Such as `DESC:manner`, `SPAM` or `card_arrival`.
_TAG = re.compile(r"[A-Z]{2,}|\w+[:_][\w:]+")


def parse_delimiter(name: str) -> str:
    """Return the delimiter character for `name`, such as `"tab"` or `";"`."""
    characters = {alias: character for character, alias in DELIMITERS.items()}
    character = (characters | {"space": " ", r"\t": "\t"}).get(name, name)
    if len(character) != 1 or not character.isascii() or character in '"\n\r':
        raise ValueError(
            f"{format_option('delimiter')} must be one ASCII character other than a quote, or tab, "
            f"comma, semicolon, bar or space, not {format_excerpt(name)}."
        )
    return character


def read_first_lines(text: bytes) -> list[str]:
    """Return the first `_SAMPLED_ROWS` non-blank lines."""
    return [line for line in _slice_first_lines(text).decode().split("\n") if line.strip()]


def _slice_first_lines(text: bytes) -> bytes:
    return match[0] if (match := _FIRST_LINES.match(text)) else b""


def parse_head(text: bytes, path: Path, delimiter: str | None) -> tuple[bytes, Cells, str | None]:
    """Return `text` without Excel's `sep=` line, its first lines, and the delimiter if known."""
    if hint := _EXCEL_HINT.match(text):
        delimiter, text = delimiter or hint[1].decode(), text[hint.end() :]
    if not (lines := read_first_lines(text)):
        raise ValueError(f"{path}: the file is empty.")
    return text, lines, delimiter


def read_delimited(text: bytes, path: Path, options: ReadOptions, encoding: str) -> Examples:
    """Parse UTF-8 `text` with the delimiter that makes its first rows most regular."""
    text, lines, requested = parse_head(text, path, options.delimiter)
    if requested == " ":
        return _read_split_lines(text, " ", path, options, encoding)
    min_size = max(MIN_HEAD_BYTES, len(_slice_first_lines(text)))
    head = text[: text.find(b"\n", min_size) + 1 or None].decode()
    layouts = [Layout(head, x, quote, options) for x in requested or DELIMITERS for quote in "\"'"]
    best = max(layouts, key=Layout.compute_rank)
    separator = _detect_line_separator(lines, layouts, best)
    if separator and requested in (None, separator):
        # A headline may end in ` | BBC News`, or start with a number.
        tables = [x for x in layouts if x.delimiter != separator and x.is_table()]
        if not tables:
            return _read_split_lines(text, separator, path, options, encoding)
        best = max(tables, key=Layout.compute_rank)
        if separator == "|" and best.delimiter != "\t" and _has_label_suffixes(lines):
            raise ValueError(
                f"{path}: a bar or a {_format_delimiter(best.delimiter)} may delimit the label in "
                f"{format_excerpt(lines[0])}. Specify which with {format_option('delimiter')}."
            )
    if not best.regularity:
        line = head.count("\n", 0, len(head) - len(head.lstrip())) + 1
        name = _format_delimiter(requested) if requested else "tab, comma or semicolon"
        raise ValueError(
            f"{path}:{line}: expected a label and a text with a {name} between them, but found "
            f"{format_excerpt(lines[0])}. Name any other {format_option('delimiter')}, such as "
            "space."
        )
    return best.read(text, path, encoding)


def _format_delimiter(delimiter: str) -> str:
    return "space" if delimiter == " " else DELIMITERS.get(delimiter, format_excerpt(delimiter))


def _detect_line_separator(lines: Cells, layouts: list["Layout"], best: "Layout") -> str | None:
    """Return a bar if `lines` match `text | label`, and a space if they match `label text`."""
    offset = best.header_offset
    if offset is not None and (best.delimiter != "|" or len(best.rows[offset]) > 2):
        return None
    parts = [line.rsplit("|", 2) for line in lines]
    short = [[bool(_SHORT_CELL.fullmatch(cell)) for cell in cells[1:]] for cells in parts]
    # Quoted cells make a table, and so does a third cell, as in `text | label | id`.
    regular = [x for x in layouts if x.delimiter == "|" and x.regularity == 1]
    if any(x.quoted_cells >= len(lines) or short == [[True, True]] * len(lines) for x in regular):
        return None
    texts = [cells[0] for cells, flags in zip(parts, short, strict=True) if flags[-1:] == [True]]
    bar_fraction = sum(not NUMBER.fullmatch(text.strip()) for text in texts) / len(lines)
    if bar_fraction >= 0.5:
        return "|" if best.delimiter != "\t" or bar_fraction > best.regularity else None
    words = [match[1] for match in map(_FIRST_WORD.match, lines) if match]
    if len(words) <= 0.9 * len(lines) or (best.delimiter == "\t" and best.regularity >= 0.5):
        return None
    # Unlabelled sentences also have first words, so these must be unambiguous labels.
    has_few_words = len(set(words)) <= min(5, len(words) / 2) and all(map(str.islower, words))
    other_count = sum(not (NUMBER.fullmatch(word) or _TAG.fullmatch(word[:100])) for word in words)
    return (
        " "
        if (has_few_words and best.regularity < 0.5) or other_count <= (len(words) > 2)
        else None
    )


def _has_label_suffixes(lines: Sequence[str]) -> bool:
    """Whether the text after the last bar varies, and repeats if there are enough `lines`."""
    ends = {line.rpartition("|")[2].strip() for line in lines}
    return all("|" in line for line in lines) and 1 < len(ends) <= max(2, len(lines) * 2 // 3)


def _read_split_lines(
    text: bytes, separator: str, path: Path, options: ReadOptions, encoding: str
) -> Examples:
    """Split each line at its last bar, as in Paddle's IMDB demo, or at its first space."""
    form = "`text | label`" if separator == "|" else "`label text`"
    lines, line_numbers = files.find_nonblank_lines(text)
    halves = pc.split_pattern(lines, separator, max_splits=1, reverse=separator == "|")
    is_unsplit = halves.value_lengths().to_numpy() < 2
    if separator == " " and is_unsplit.any():
        # A line that is only a label of other lines has an empty text.
        labels = pc.list_element(halves, 0).filter(~is_unsplit)
        is_unsplit &= ~pc.is_in(lines, labels).to_numpy(zero_copy_only=False)
        space, empty = (pa.scalar(value, lines.type) for value in (" ", ""))
        padded = pc.binary_join_element_wise(lines, empty, space)
        halves = pc.split_pattern(padded, " ", max_splits=1)
    if is_unsplit.any():
        row = is_unsplit.argmax()
        excerpt = format_excerpt(lines[row])
        raise ValueError(f"{path}:{line_numbers[row]}: expected {form}, but found {excerpt}.")
    table = pa.table([pc.list_element(halves, index) for index in (0, 1)], ["0", "1"])
    header = columns.has_header(table, options, f"{path}:{line_numbers[0]}")
    default_order = (0, 1) if separator == "|" else (1, 0)
    form += f" lines, {encoding}"
    return _to_examples((table, line_numbers), header, path, options, form, default_order)


def _to_examples(
    rows: NumberedRows,
    header: bool,
    path: Path,
    options: ReadOptions,
    form: str,
    default_order: tuple[int, int] | None = None,
) -> Examples:
    names, (table, lines) = split_header(rows) if header else (None, rows)
    form += ", with a header" if header else ", no header"
    return columns.to_examples(table, names, lines, path, options, form, default_order)


def split_header(rows: NumberedRows) -> tuple[list[str], NumberedRows]:
    """Return the first row, and the rows that differ from it: concatenated files repeat it."""
    names = [cells[0].as_py().strip() for cells in rows[0].columns]
    return names, _drop_rows(rows, [pc.equal(cells, cells[0]) for cells in rows[0].columns])


def _drop_rows(rows: NumberedRows, masks: Sequence[pa.ChunkedArray]) -> NumberedRows:
    """Remove the rows for which all `masks` are true."""
    table, lines = rows
    mask = ~functools.reduce(pc.and_, masks).to_numpy(zero_copy_only=False)
    first = mask.argmax()
    return table[first:] if mask[first:].all() else table.filter(mask), lines[mask]


class Layout:
    """The first rows of a file, parsed from `head` with one `delimiter` and `quote` character."""

    def __init__(self, head: str, delimiter: str, quote: str, options: ReadOptions) -> None:
        self.head, self.delimiter, self.quote, self.options = head, delimiter, quote, options
        self.rows: dict[int, list[str]] = {}  # By their position in the text.
        self.quoted_cells = self.spaced_cells = 0
        cells: list[str] = []
        start, sep = 0, re.escape(delimiter)
        field = rf"(?: *+({_make_quoted_pattern(quote)}) *+|([^{sep}\n]*+))([{sep}\n])"
        for match in re.finditer(field, head + "\n"):
            self.quoted_cells += bool(match[1])
            self.spaced_cells += bool(cells) and match[0].startswith(" ")
            cells.append((match[1][1:-1] if match[1] else match[2]).strip())
            if match[3] == "\n" or len(cells) > MAX_COLUMNS:
                if any(cells) or len(cells) > MAX_COLUMNS:
                    self.rows[start] = cells
                if len(self.rows) == _SAMPLED_ROWS or len(cells) > MAX_COLUMNS:
                    break
                start, cells = match.end(), []
        widths = collections.Counter(len(row) for row in self.rows.values() if len(row) > 1)
        self.width, regular = widths.most_common(1)[0] if widths else (0, 0)
        self.regularity = regular / max(len(self.rows), 1)
        may_have_header = regular and options.header is not False
        self.header_offset = self._find_header() if may_have_header else None

    def compute_rank(self) -> tuple[float, bool, bool]:
        """Rank by regularity. Commas are common in prose, so tabs need only be in half the rows."""
        is_tsv = self.delimiter == "\t" and self.regularity >= 0.5
        score = self.regularity + (self.header_offset is not None) + is_tsv / 2
        # An apostrophe is a quote only where that equalizes rows, or where most rows use it so.
        is_quoted = self.quoted_cells > (0 if self.quote == '"' else len(self.rows) / 2)
        return score, is_quoted, not self.spaced_cells

    def is_table(self) -> bool:
        """Whether the rows have equal lengths, other than through one comma in each sentence."""
        if self.regularity <= 0.9:
            return False
        cells = zip(*(row for row in self.rows.values() if len(row) == self.width), strict=True)
        labels = [column for column in cells if all(map(_SHORT_CELL.fullmatch, column))]
        has_repeats = any(3 * len(set(column)) <= 2 * len(column) for column in labels)
        return has_repeats or (bool(labels) and not self.spaced_cells)

    def read(self, text: bytes, path: Path, encoding: str) -> Examples:
        """Parse all of `text`. Only a header may have a title above it."""
        if self.width > MAX_COLUMNS:
            raise ValueError(f"{path}: the column count exceeds the limit, {MAX_COLUMNS}.")
        full_rows = (
            offset
            for offset, r in self.rows.items()
            if len(r) == self.width and sum(map(bool, r)) > 1
        )
        start = next(full_rows, 0) if self.header_offset is None else self.header_offset
        width = len(self.rows[start]) if self.header_offset is not None else self.width
        rows = self.parse_rows(text, width, path, start)
        header = columns.has_header(rows[0], self.options, f"{path}:{rows[1][0]}")
        if self.head[:start].strip() and not header:
            rows = self.parse_rows(text, width, path)
        default_name = f"CSV delimited by {_format_delimiter(self.delimiter)}"
        format_name = _FORMAT_NAMES.get(self.delimiter, default_name)
        return _to_examples(rows, header, path, self.options, f"{format_name}, {encoding}")

    def _find_header(self) -> int | None:
        """Return the offset of a row of well-known names, unless the rows above it are data."""
        rows = list(self.rows.items())
        for index, (start, row) in enumerate(rows[:MAX_TITLE_ROWS]):
            if self.options.are_named_in(row):
                above, below = (
                    {cell for _, x in part if len(x) == len(row) for cell in enumerate(x)}
                    for part in (rows[:index], rows[index + 1 :])
                )
                return None if any(cell for _, cell in above & below) else start
        return None

    def parse_rows(self, text: bytes, width: int, path: Path, start: int = 0) -> NumberedRows:
        """Parse the non-blank rows of `text`, from offset `start` of `head`."""
        if title := self.head[:start].encode():
            # Blank lines replace the title, so that line numbers stay correct.
            text = b"\n" * title.count(b"\n") + text[len(title) :]
        try:
            rows = self._parse_detecting_quotes(text, width, path, self.quote)
        except ValueError as error:
            # The first apostrophes that quote a cell may come late in the file.
            other = "'" if self.quote == '"' else '"'
            if f"{self.delimiter}{other}".encode() not in text:
                raise
            try:
                rows = self._parse_detecting_quotes(text, width, path, other)
            except ValueError:
                raise error from None
        blank = [pc.or_(pc.equal(cells, ""), pc.utf8_is_space(cells)) for cells in rows[0].columns]
        return _drop_rows(rows, blank)

    def _parse_detecting_quotes(
        self, text: bytes, width: int, path: Path, quote: str
    ) -> NumberedRows:
        """Treat `quote` as quoting if that is valid throughout `text`, and as text otherwise.

        TSV is often written with no quoting at all. There, quotes are text if a bare cell contains
        one or they would join lines, provided that the rows have equal lengths.
        """
        sep, is_tsv = re.escape(self.delimiter), self.delimiter == "\t"
        parse = functools.partial(self._parse_csv, text, width, path)
        pattern = rf" *+{_make_quoted_pattern(quote)} *+|(?! *+{quote})[^{sep}\n]*+"
        error_offset = _find_invalid_cell(text, pattern, sep)
        valid = error_offset == len(text)
        strict = r'"(?:[^"\n]++|"")*+"|[^"\t\n]*+'.replace('"', quote)
        if valid and (not is_tsv or _find_invalid_cell(text, strict, sep) == len(text)):
            return parse(quote)
        rarely_quoted = self.quoted_cells <= len(self.rows) * (1 if is_tsv else 0.5)
        try:
            if valid or (rarely_quoted and quote == self.quote):
                return parse(None)
        except ValueError:
            if valid:
                return parse(quote)
            if is_tsv:
                raise
        line, cell = (
            text.count(b"\n", 0, error_offset) + 1,
            text[error_offset:][:80].decode(errors="ignore"),
        )
        raise ValueError(
            f"{path}:{line}: the quoted cell {format_excerpt(cell)} does not end "
            f"with a quote. Inside quotes, write a quote as {quote * 2}."
        )

    def _parse_csv(self, text: bytes, width: int, path: Path, quote: str | None) -> NumberedRows:
        """Parse `text` with Arrow, including blank rows."""
        sep, names = self.delimiter, [str(index) for index in range(width)]
        # Arrow allows no space before a quote.
        if quote and re.search(rf"{re.escape(sep)} ++{quote}(?!{quote})".encode(), text):
            padded_cell = rf"(?<![^{re.escape(sep)}\n]) *+({_make_quoted_pattern(quote)})"
            text = re.sub(padded_cell.encode(), rb"\1", text)
        skipped: set[int] = set()
        bad_rows = []

        def skip_if_blank(row: pyarrow.csv.InvalidRow) -> str:
            if row.text.replace(sep, "").strip():
                bad_rows.append(row)
                return "error"
            skipped.add(row.number)
            return "skip"

        parsing = pyarrow.csv.ParseOptions(
            delimiter=sep,
            quote_char=quote or False,
            newlines_in_values=bool(quote),
            ignore_empty_lines=False,
            invalid_row_handler=skip_if_blank,
        )
        types = dict.fromkeys(names, pa.large_string())
        converting = pyarrow.csv.ConvertOptions(check_utf8=False, column_types=types)
        for size in _BLOCK_BYTES:
            reading = pyarrow.csv.ReadOptions(use_threads=False, block_size=size)
            reading.column_names = names
            with contextlib.suppress(pa.ArrowInvalid):
                table = pyarrow.csv.read_csv(pa.BufferReader(text), reading, parsing, converting)
                break
            if bad_rows:
                raise self._make_width_error(bad_rows[0], text, path)
        else:
            raise ValueError(f"{path}: a row is longer than the limit, {size} bytes.")
        lines = np.setdiff1d(np.arange(1, len(table) + len(skipped) + 1), list(skipped), True)
        for cells in table.columns if quote else ():
            lines[1:] += np.cumsum(pc.count_substring_regex(cells, "\n").to_numpy()[:-1])
        return table, lines

    def _make_width_error(self, row: pyarrow.csv.InvalidRow, text: bytes, path: Path) -> ValueError:
        line = text.count(b"\n", 0, (b"\n%b\n" % text).find(f"\n{row.text}\n".encode())) + 1
        hint = " Quote a text that contains one." * (row.actual_columns > row.expected_columns)
        return ValueError(
            f"{path}:{line}: expected {row.expected_columns} cells with a "
            f"{_format_delimiter(self.delimiter)} between them, but found {row.actual_columns} in "
            f"{format_excerpt(row.text)}.{hint}"
        )


def _make_quoted_pattern(quote: str) -> str:
    """Return the regex of a quoted cell. Apostrophes are too common to quote across lines."""
    return '"(?:[^"]++|"")*+"' if quote == '"' else r"'(?:[^'\n]++|'')*+'"


def _find_invalid_cell(text: bytes, cell: str, delimiter: str) -> int:
    """Return the offset of the first cell that does not match `cell`, or else `len(text)`."""
    match = re.match(rf"(?:(?:{cell})(?:[{delimiter}\n]|\Z))*+".encode(), text)
    return match.end() if match else 0
