"""Reads the columns of a delimited text file or a Parquet file as an Arrow table."""

import collections
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowax._src.atomic import StrPath
from rowax._src.data import delimited, files
from rowax._src.data.columns import Column, ReadOptions
from rowax._src.data.examples import NO_VALUE, NUMBER
from rowax._src.messages import format_excerpt, format_option, format_values

_INDEX_NAME = re.compile(r"|Unnamed: 0|__index_level_0__")


def read_table(
    path: StrPath,
    *,
    header: bool | None = None,
    known_columns: Collection[str] = (),
    delimiter: str | None = None,
    encoding: str | None = None,
    strip: bool | None = None,
) -> pa.Table:
    """Read a CSV, TSV or Parquet file, which may be compressed, as an Arrow table.

    Every column of a text file has the type `large_string`, so `007`, `7` and `NA` are distinct
    values, and only an empty cell is null. Parquet columns keep their types. A column without a
    name is named by its position, from `"1"`. The row index that pandas writes is dropped.

    Args:
        path: the file. Its format is detected from the contents.
        header: whether the first row contains the column names. By default this is detected.
        known_columns: names, in any letter case, of which any one identifies the header row.
            In Parquet, only these columns are validated, for example as UTF-8.
        delimiter: the character between cells, or `"tab"`, `"comma"`, `"semicolon"`, `"bar"` or
            `"space"`. By default one of these, or `::`, is detected.
        encoding: a codec name, such as `"cp1252"`. By default it is detected.
        strip: whether to remove the whitespace around each cell. By default it is removed, unless
            that would merge two values of a column, which raises.

    Raises:
        ValueError, OSError: with one line that names the file and the cause.

    Example:
        >>> _ = Path("log.csv").write_text("user;click\\n007;1\\n;0\\n")
        >>> rx.data.read_table("log.csv").to_pydict()
        {'user': ['007', None], 'click': ['1', '0']}
    """
    path = Path(path).expanduser()
    text, _ = files.read_table_file(path, encoding)
    known_names = set(map(str.casefold, known_columns))
    if not isinstance(text, bytes):
        table = _name_columns(text, text.column_names, path)
        for name in table.column_names:
            if name.casefold() in known_names:
                _validate_column(table[name], name, path)
        return table
    text, layout = _detect_layout(text, path, delimiter and delimited.parse_delimiter(delimiter))

    start, is_header = _find_first_row(layout, set() if header is False else known_names)
    column_count = len(layout.rows[start]) if is_header else layout.width
    table, lines = layout.parse_rows(text, column_count, path, start)
    if header is None:
        header = is_header or _detect_header(table, f"{path}:{lines[0]}")
    names = [""] * column_count
    if header:
        names, (table, lines) = delimited.split_header((table, lines))
    elif layout.head[:start].strip():
        table, lines = layout.parse_rows(text, column_count, path)

    columns = [_clean_cells(cells, strip, lines, path) for cells in table.columns]
    return _name_columns(pa.table(columns, table.column_names), names, path)


def _validate_column(cells: pa.ChunkedArray, name: str, path: Path) -> None:
    try:
        cells.validate(full=True)
    except pa.ArrowException as error:
        column, reason = format_excerpt(name), format_excerpt(error)
        raise ValueError(f"{path}: the Parquet column {column} is corrupt ({reason}).") from None


def _detect_layout(
    text: bytes, path: Path, delimiter: str | None
) -> tuple[bytes, delimited.Layout]:
    """Return the text to parse, and the layout that gives its first rows equal lengths."""
    text, lines, delimiter = delimited.parse_head(text, path, delimiter)

    def select_layout(text: bytes, delimiters: str) -> delimited.Layout:
        head = text[: text.find(b"\n", delimited.MIN_HEAD_BYTES) + 1 or None].decode()
        options = ReadOptions(header=False)
        layouts = [delimited.Layout(head, d, quote, options) for d in delimiters for quote in "\"'"]
        return max(
            layouts,
            key=lambda layout: (layout.compute_rank()[0], layout.width, layout.compute_rank()),
        )

    layout = select_layout(text, delimiter or "".join(delimited.DELIMITERS))
    if layout.regularity < 0.5 and not delimiter and b"\t" not in text:
        separator = b"::" if "::" in lines[-1] else rb"(?<=\S) ++(?=\S)"
        tabbed_text = re.sub(separator, b"\t", text)
        if (tabbed_layout := select_layout(tabbed_text, "\t")).regularity > layout.regularity:
            text, layout = tabbed_text, tabbed_layout
    if not 1 < layout.width <= delimited.MAX_COLUMNS:
        raise ValueError(
            f"{path}: expected 2 to {delimited.MAX_COLUMNS} columns, but the first line is "
            f"{format_excerpt(lines[0])}. Pass the character between cells as "
            f"{format_option('delimiter')}."
        )
    return text, layout


def _find_first_row(layout: delimited.Layout, known_names: set[str]) -> tuple[int, bool]:
    """Return the offset of the first row below any title, and whether it has a known name."""
    rows = list(layout.rows.items())
    for start, row in rows[: delimited.MAX_TITLE_ROWS]:
        if sum(map(bool, row)) > 1 and known_names.intersection(map(str.casefold, row)):
            return start, True
    for start, row in rows:
        if len(row) == layout.width and (2 * sum(map(bool, row)) > len(row) or all(row[1:])):
            return start, False
    return rows[0][0], False


def _detect_header(table: pa.Table, location: str) -> bool:
    """Whether the first row differs from the columns below it. Raises if that is ambiguous."""
    first_row, (body, _) = delimited.split_header((table, np.arange(len(table))))
    names = [cell for cell in first_row if cell]
    is_header = is_data = False
    for cell, cells in zip(first_row, body.columns, strict=True):
        column = Column(cells)
        if not cell or not column.sample:
            continue
        if column.has_majority(NUMBER.fullmatch, 0.8):
            is_data |= bool(NUMBER.fullmatch(cell))
            is_header |= not NUMBER.fullmatch(cell) and cell.lower() not in NO_VALUE
        elif pc.any(pc.equal(pc.utf8_trim_whitespace(cells), cell)).as_py():
            is_data = True
        else:
            is_header |= min(collections.Counter(column.sample).values()) > 1
    # pandas writes 0, 1, 2, ... for columns without names, and an empty cell for its index.
    is_numbered = len(names) > 1 and names == [str(index) for index in range(len(names))]
    if is_numbered and not first_row[0]:
        return True
    if is_header == is_data or is_numbered:
        raise ValueError(
            f"{location}: the row {format_values(first_row)} may be a header or data. Specify "
            f"which with {format_option('header')}."
        )
    return is_header


def _clean_cells(
    cells: pa.ChunkedArray, strip: bool | None, lines: np.ndarray, path: Path
) -> pa.ChunkedArray:
    """Strip `cells` as `read_table` describes, and replace empty cells with null."""
    stripped = cells if strip is False else pc.utf8_trim_whitespace(cells)
    if strip is None and not stripped.equals(cells):
        seen: dict[str, str] = {}
        for value in cells.unique().to_pylist():
            if value.strip() and seen.setdefault(value.strip(), value) != value:
                raise ValueError(
                    f"{path}:{lines[pc.index(cells, value).as_py()]}: {format_excerpt(value)} "
                    f"differs from {format_excerpt(seen[value.strip()])} only in surrounding "
                    f"whitespace. Specify whether to remove it with {format_option('strip')}."
                )
    return pc.if_else(pc.equal(stripped, ""), None, stripped)


def _name_columns(table: pa.Table, names: Sequence[str], path: Path) -> pa.Table:
    """Apply `names`. If there are any, drop a row index and the empty columns without a name."""
    columns = {}
    for position, (name, cells) in enumerate(zip(names, table.columns, strict=True), 1):
        if any(names) and _INDEX_NAME.fullmatch(name) and _is_index_or_empty(cells):
            continue
        name = name or str(position)
        if name in columns:
            raise ValueError(f"{path}: two columns are named {format_excerpt(name)}. Rename one.")
        columns[name] = cells
    return pa.table(columns)


def _is_index_or_empty(cells: pa.ChunkedArray) -> bool:
    if cells.null_count == len(cells):
        return True
    is_text = cells.type == pa.large_string()
    is_integer = pc.all(pc.utf8_is_digit(cells)).as_py() if is_text else cells.type == pa.int64()
    return is_integer and len(cells.unique()) == len(cells)
