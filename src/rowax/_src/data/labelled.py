"""Reads labelled texts from files and directories."""

import glob
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from rowax._src.atomic import StrPath
from rowax._src.data import columns, delimited, files
from rowax._src.data.columns import ReadOptions
from rowax._src.data.examples import Examples
from rowax._src.messages import format_excerpt, format_values

_JSON_START = re.compile(r'\s*+(\[\s*+)?\{\s*+"')
_FASTTEXT_LINE = re.compile(r"__label__(?<!\S__label__)")
_FASTTEXT_LABEL = r"__label__(?P<name>[^\s\pZ]*)[\s\pZ]*"
_MAX_KEYS = 1000

_TRAIN, _TEST, _VALIDATION = "train", "test", "validation"
_SPLITS = {
    **dict.fromkeys(["train", "training", "trainset"], _TRAIN),
    **dict.fromkeys(["test", "testing", "testset", "holdout", "heldout"], _TEST),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval"], _VALIDATION),
}
_TABLE_FILE = re.compile(r"\.([ct]sv|jsonl?|ndjson|parquet)(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)
_NOTES_FILE = re.compile(rf"(readme|licen[cs]e)\b(?!.*{_TABLE_FILE.pattern})", re.IGNORECASE)
# The aclImdb download keeps its unlabelled reviews beside the classes.
_UNLABELLED_DIRECTORY = "unsup"


def read_labelled(
    paths: files.Paths,
    *,
    text_column: str | int | Sequence[str | int] | None = None,
    label_column: str | int | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    header: bool | None = None,
) -> Examples:
    """Read texts and their labels, detecting the format from the contents.

    Files are CSV, TSV, JSON, Parquet, or lines of `__label__name text`, `text | label` or
    `label text`, and may be compressed. A directory contains such files, or a subdirectory of text
    files for each class. If it has splits, only the training split is read.

    Options are needed only where an error asks for one. `Examples.describe` reports the format.

    Args:
        paths: one or several files, directories or globs.
        text_column: a name in the header, or a number from 1. Several are joined with a space.
        label_column: a name or a number.
        encoding: a codec's name, such as `"cp1252"`.
        delimiter: the character between cells, or `"tab"`, `"comma"`, `"semicolon"` or `"bar"`.
            With `"space"`, the first word of each line is its label.
        header: whether the first row names the columns.

    Raises:
        ValueError, OSError: with one line that names the cause, the file and the line.

    Example:
        >>> path = Path("reviews.csv")
        >>> _ = path.write_text('Review;Label\\n"Fine; see it";pos\\nDull;neg\\n')
        >>> examples = rx.data.read_labelled(path)
        >>> examples.texts.to_pylist(), examples.classes()
        (['Fine; see it', 'Dull'], ['neg', 'pos'])
    """
    texts = [text_column] if isinstance(text_column, str | int) else text_column or ()
    delimiter = None if delimiter is None else delimited.parse_delimiter(delimiter)
    options = ReadOptions(texts, label_column, encoding, delimiter, header)
    return _read_paths(files.expand_paths(paths), options)


def find_test_split(path: StrPath) -> Path | None:
    """Return a directory's test split, or else its validation split, for `read_labelled`.

    It is a directory or a file, or a glob where the split has several files. None if there is none.
    """
    directory = Path(path).expanduser()
    splits = _find_splits(directory) if directory.is_dir() else {}
    matches = splits.get(_TEST) or splits.get(_VALIDATION)
    if not matches or len(matches) == 1:
        return matches[0] if matches else None
    names = [entry.name for entry in matches]
    # The names are compared letter by letter on purpose.
    start = os.path.commonprefix(names)  # noqa: RUF071
    end = os.path.commonprefix([name[len(start) :][::-1] for name in names])[::-1]  # noqa: RUF071
    pattern = Path(f"{glob.escape(str(matches[0].parent))}/{glob.escape(start)}*{glob.escape(end)}")
    if files.expand_paths(pattern) != matches:
        raise ValueError(
            f"{path} has several test sets ({format_values(names)}). Name the files to use."
        )
    return pattern


def _read_paths(paths: Sequence[Path], options: ReadOptions) -> Examples:
    readers = (_read_directory if path.is_dir() else _read_file for path in paths)
    return Examples.concatenate([read(p, options) for read, p in zip(readers, paths, strict=True)])


def _find_splits(directory: Path) -> dict[str, list[Path]]:
    """Group the entries of `directory` by split name. Return {} if it has no splits."""
    entries = _list_data_entries(directory)
    entries_by_split: dict[str, list[Path]] = {}
    for entry in entries:
        if split := get_split_name(entry):
            entries_by_split.setdefault(split, []).append(entry)
    if not entries_by_split:
        return _find_splits(entries[0]) if len(entries) == 1 and entries[0].is_dir() else {}
    if len(entries_by_split) == 1:
        ((split, matches),) = entries_by_split.items()
        if matches == entries and split != _TRAIN:
            return {}  # The directory is itself that split.
        # Among `car` and `plane`, a directory of texts called `train` is a class.
        others = [entry for entry in entries if entry.is_dir() and entry not in matches]
        if others and all(entry.is_dir() and _has_only_texts(entry) for entry in matches):
            return {}
    splits = {
        split: [e for e in matches if e.is_dir()] or matches
        for split, matches in entries_by_split.items()
    }
    return {_TRAIN: [entry for entry in entries if not get_split_name(entry)]} | splits


def get_split_name(entry: Path) -> str | None:
    """Return the last split that the name of `entry` contains, as in `reviews_train-01.csv`."""
    words = map(str.lower, reversed(columns.split_name(entry.name)))
    return next((_SPLITS[word] for word in words if word in _SPLITS), None)


def _list_data_entries(directory: Path) -> list[Path]:
    entries = files.list_entries(directory)
    return [entry for entry in entries if not _NOTES_FILE.match(entry.name) or entry.is_dir()]


def _has_only_texts(directory: Path) -> bool:
    return not any(_TABLE_FILE.search(x.name) or x.is_dir() for x in _list_data_entries(directory))


def _read_directory(directory: Path, options: ReadOptions) -> Examples:
    splits = _find_splits(directory)
    entries = splits[_TRAIN] if splits else _list_data_entries(directory)
    if not entries:
        problem = "has no training split" if splits else "is empty"
        raise ValueError(f"{directory}: the directory {problem}.")
    subdirectories = [entry for entry in entries if entry.is_dir()]
    if not subdirectories or (splits and all(map(get_split_name, subdirectories))):
        return _read_paths(entries, options)
    if {child.name for child in subdirectories} == {"neg", "pos", _UNLABELLED_DIRECTORY}:
        subdirectories = [child for child in subdirectories if child.name != _UNLABELLED_DIRECTORY]

    files_by_child = {child: files.list_documents(child) for child in subdirectories}
    nested_files = [file for documents in files_by_child.values() for file in documents]
    tables = [file for file in entries + nested_files if _TABLE_FILE.search(file.name)]
    if not tables:
        return _read_classes(files_by_child, options)
    if texts := [
        f for f in nested_files if not _TABLE_FILE.search(f.name) and not _NOTES_FILE.match(f.name)
    ]:
        raise ValueError(
            f"{directory} contains both tables ({tables[0]}) and directories that may be classes "
            f"({texts[0].parent}). Name the tables to read, or move them out of the directory."
        )
    for child in subdirectories:
        if "=" in child.name and columns.get_column_role(child.name.partition("=")[0]) == "label":
            raise ValueError(f"{child}: the label is in the directory's name. Make it a column.")
    return _read_paths([x for x in entries if x in tables or files_by_child.get(x)], options)


def _read_classes(files_by_child: dict[Path, list[Path]], options: ReadOptions) -> Examples:
    """Read each directory as a class, and each file in it as a text."""
    parts = []
    for child, documents in files_by_child.items():
        decoders = [files.Decoder(document, options.encoding) for document in documents]
        texts = [d.decode(files.read_bytes(f)) for d, f in zip(decoders, documents, strict=True)]
        encodings = sorted({decoder.encoding or "utf-8" for decoder in decoders})
        form = f"a directory for each class, {' and '.join(encodings).upper()}"
        names = [document.name for document in documents]
        parts.append(Examples.of(texts, [child.name] * len(texts), child, names, form=form))
    if len(parts) > 1 and all(len(part) == 1 and "\n" in part.texts[0].as_py() for part in parts):
        raise ValueError(
            f"{child.parent}: each directory contains one file of several lines, so each class "
            "would have one text. Name the files if they contain labels, or store each text in a "
            "separate file."
        )
    return Examples.concatenate(parts)


def _read_file(path: Path, options: ReadOptions) -> Examples:
    text, encoding = files.read_table_file(path, options.encoding, options.select_candidates)
    if not isinstance(text, bytes):
        table = pa.table(list(map(_to_binary, text.columns)), names=text.column_names)
        row_numbers = range(1, len(table) + 1)
        return columns.to_examples(table, table.column_names, row_numbers, path, options, "Parquet")
    if not (lines := delimited.read_first_lines(text)):
        raise ValueError(f"{path}: the file is empty.")
    json_lines = sum(bool(_JSON_START.match(line)) for line in lines)
    if _JSON_START.match("".join(lines[:3])) or 2 * json_lines > len(lines):
        return _read_json(text.decode(), path, options, f"JSON, {encoding}")
    has_header = options.are_named_in(re.split(r'[\t,;|"]', lines[0]))
    fasttext_lines = sum(bool(_FASTTEXT_LINE.search(line)) for line in lines)
    if not has_header and 2 * fasttext_lines >= len(lines):
        return _read_fasttext(text, path, f"fastText lines, {encoding}")
    return delimited.read_delimited(text, path, options, encoding)


def _to_binary(array: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast Parquet's unvalidated strings to binary. `Column` validates them in its cast back."""
    value_type = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
    is_string = value_type in (pa.string(), pa.large_string(), pa.string_view())
    return array.cast(pa.large_binary()) if is_string else array


def _read_json(text: str, path: Path, options: ReadOptions, form: str) -> Examples:
    """Parse consecutive objects or an array of them, which may be the only list in an object."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
    separator = re.compile(r"[\s,\[\]]*")
    lines: list[object] = []
    records, line, start, end, depth = [], 1, 0, 0, 0
    while match := separator.match(text, end):
        line, start = line + text.count("\n", start, match.end()), match.end()
        depth += match[0].count("[") - match[0].count("]")
        if start == len(text):
            break
        try:
            record, end = decoder.raw_decode(text, start)
        except (json.JSONDecodeError, RecursionError) as error:
            reason = getattr(error, "msg", "nested too deeply")
            line = getattr(error, "lineno", line) if depth else line
            raise ValueError(f"{path}:{line}: this is not valid JSON ({reason}).") from None
        if not isinstance(record, dict):
            raise ValueError(f"{path}:{line}: {format_excerpt(record)} is not a JSON object.")
        records.append(record)
        lines.append(line)
    if depth:
        raise ValueError(f"{path}:{lines[-1]}: the JSON array is truncated after this record.")
    lists = [v for v in records[0].values() if isinstance(v, list) and v] if len(lines) == 1 else []
    if len(lists) == 1 and all(isinstance(record, dict) for record in lists[0]):
        records, lines = lists[0], [f"record {index + 1}" for index in range(len(lists[0]))]

    keys = list(dict.fromkeys(key for record in records for key in record))
    if len(keys) > _MAX_KEYS:
        raise ValueError(f"{path}: {len(keys)} keys exceed the limit, {_MAX_KEYS}.")

    def make_column(key: str) -> pa.Array:
        cells = (columns.as_cell(record.get(key)) for record in records)
        # JSON can contain a lone surrogate, which UTF-8 cannot encode.
        encoded = [cell and cell.encode(errors="replace") for cell in cells]
        return pa.array(encoded, pa.large_string())

    table = pa.table(list(map(make_column, keys)), names=list(map(str, range(len(keys)))))
    return columns.to_examples(table, keys, lines, path, options, form)


def _read_fasttext(text: bytes, path: Path, form: str) -> Examples:
    """Parse lines that contain one `__label__name`, at any position."""
    lines, line_numbers = files.find_nonblank_lines(text)
    counts = pc.count_substring(lines, "__label__").to_numpy()
    if (counts != 1).any():
        row = (counts != 1).argmax()
        raise ValueError(
            f"{path}:{line_numbers[row]}: expected one __label__, but found {counts[row]} in "
            f"{format_excerpt(lines[row])}. An example has one label."
        )
    labels = pc.extract_regex(lines, _FASTTEXT_LABEL).field("name")
    texts = pc.replace_substring_regex(lines, _FASTTEXT_LABEL, "", max_replacements=1)
    return Examples.of(texts, labels, path, line_numbers, form=form)
