import csv
import gzip
import io

import pyarrow as pa
import pyarrow.parquet
import pytest

import rowax as rx

COLUMNS = {
    "user": ["007", "7", "NA", None, "18446744073709551616", "7"],
    "item": ["café", "a,b", "tea", "tea", "1e3", "café"],
    "click": ["1", "0", "0", "1", "0", "1"],
}
ROWS = list(zip(*COLUMNS.values(), strict=True))


def format_rows(rows, **options):
    output = io.StringIO()
    csv.writer(output, **{"lineterminator": "\n", **options}).writerows(rows)
    return output.getvalue()


CSV = format_rows([COLUMNS, *ROWS])


@pytest.fixture
def read_columns(tmp_path):
    def read_columns(contents, **options):
        path = tmp_path / "log.txt"
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return rx.data.read_table(path, **options).to_pydict()

    return read_columns


VARIANTS = {
    "plain": CSV,
    "semicolons": format_rows([COLUMNS, *ROWS], delimiter=";", lineterminator="\r\n"),
    "quoted": format_rows([COLUMNS, *ROWS], quoting=csv.QUOTE_ALL),
    "double_colons": format_rows([COLUMNS, *ROWS], delimiter="\t").replace("\t", "::"),
    "spaces_after_delimiters": format_rows([COLUMNS, *ROWS], delimiter=";").replace(";", "; "),
    "excel_hint": "sep=,\n" + CSV,
    "title": "Click log\n\nExported,,\n" + CSV,
    "empty_rows": CSV.replace("\n", "\n,,\n\n"),
    "trailing_delimiter": CSV.replace("\n", ",\n"),
    "concatenated": format_rows([COLUMNS, *ROWS[:2]])
    + "\ufeff"
    + format_rows([COLUMNS, *ROWS[2:]]),
    "pandas_index": format_rows([["", *COLUMNS], *([i, *row] for i, row in enumerate(ROWS))]),
    "utf16": CSV.encode("utf-16"),
    "gzip": gzip.compress(CSV.encode("utf-8-sig")),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_give_the_exact_text(read_columns, name):
    assert read_columns(VARIANTS[name]) == COLUMNS


@pytest.mark.parametrize("first_row", [0, 2, 3])
def test_columns_without_header_are_numbered(read_columns, first_row):
    rows = [(click, None, user, item, None) for user, item, click in ROWS[first_row:]]
    expected = {str(i): list(cells) for i, cells in enumerate(zip(*rows, strict=True), 1)}
    assert read_columns(format_rows(rows, delimiter="\t")) == expected


def test_aligned_columns(read_columns):
    assert read_columns("1  20 3\n10 2  3\n") == {
        "1": ["1", "10"],
        "2": ["20", "2"],
        "3": ["3"] * 2,
    }


def test_unclosed_quote_loses_no_rows(read_columns):
    users = [f"user{index}" for index in range(1000)]
    users[10] = '"user10'
    assert read_columns("user,click\n" + "".join(f"{x},1\n" for x in users))["user"] == users


def test_ambiguous_header_requires_an_option(read_columns):
    text = "user,item\nann,tea\nbob,cup\n"
    with pytest.raises(ValueError, match=r"log.txt:1: .* header or data.*`header=`"):
        read_columns(text)
    expected = {"user": ["ann", "bob"], "item": ["tea", "cup"]}
    assert read_columns(text, header=True) == expected
    assert read_columns("Exported,today\n" + text, known_columns=["USER"]) == expected
    assert read_columns(text, header=False)["1"] == ["user", "ann", "bob"]


def test_numbered_header_is_detected_only_after_an_index(read_columns):
    assert read_columns(",0,1\n0,5,6\n1,5,7\n") == {"0": ["5", "5"], "1": ["6", "7"]}
    with pytest.raises(ValueError, match="header or data"):
        read_columns("0,1\n5,6\n5,7\n")


def test_stripping_never_merges_ids_by_default(read_columns):
    text = "user,click\n7,1\n7 ,0\n"
    with pytest.raises(ValueError, match=r"log.txt:3: '7 ' differs from '7'.*`strip=`"):
        read_columns(text)
    assert read_columns(text, strip=True)["user"] == ["7", "7"]
    assert read_columns(text, strip=False)["user"] == ["7", "7 "]


def test_unnamed_column_of_repeated_ids_is_retained(read_columns):
    assert read_columns(",click\n5,1\n5,0\n") == {"1": ["5", "5"], "click": ["1", "0"]}


def test_parquet_keeps_types_and_drops_the_index(read_columns):
    columns, output = {"user": [2**62, None], "tags": [["a", "b"], []]}, io.BytesIO()
    pyarrow.parquet.write_table(pa.table({**columns, "__index_level_0__": [9, 4]}), output)
    assert read_columns(output.getvalue()) == columns
    with pytest.raises(ValueError, match=r"log.txt: .*Parquet"):
        read_columns(output.getvalue()[:-20])


def test_parquet_validates_only_known_columns(tmp_path):
    path, digests = tmp_path / "log", pa.array([b"\xff", b"\xfe"]).view(pa.string())
    pyarrow.parquet.write_table(pa.table({"user": ["a", "b"], "Digest": digests}), path)
    for known_columns in [], ["user"]:
        table = rx.data.read_table(path, known_columns=known_columns)
        assert table["user"].to_pylist() == ["a", "b"]
    with pytest.raises(ValueError, match="log: the Parquet column 'Digest' is corrupt"):
        rx.data.read_table(path, known_columns=["user", "digest"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "empty"),
        ("user\nann\n", "`delimiter=`"),
        (CSV + "ann,tea\n", "log.txt:8: expected 3"),
        ("user,user\n1,2\n", "two columns are named 'user'"),
    ],
)
def test_invalid_files_raise(read_columns, text, message):
    with pytest.raises(ValueError, match=message):
        read_columns(text)
