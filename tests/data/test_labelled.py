import csv
import gzip
import io
import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from rowax.data import Examples, find_test_split, read_labelled

TEXTS = [
    'A fine film, with "real" heart; see it.',
    "Dull plot | worse café acting",
    '"Casablanca" it is not',
    "It\u2019s good. 9 out of 10",
    '"Loved it"',
    "No, no, no",
]
CLASSES = [1, 0, 0, 1, 1, 0]
WORDS = [["negative", "positive"][index] for index in CLASSES]


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        (tmp_path / "data").write_bytes(data if isinstance(data, bytes) else data.encode())
        return get_contents(read_labelled(tmp_path / "data", **options))

    return read


def get_contents(examples):
    return examples.texts.to_pylist(), examples.label_indices(examples.classes()).tolist()


def format_table(rows, delimiter=",", **options):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n", **options).writerows(rows)
    return out.getvalue()


def format_lines(form, labels=CLASSES):
    return "".join(form.format(label=a, text=b) + "\n" for a, b in zip(labels, TEXTS, strict=True))


@pytest.mark.parametrize("delimiter", "\t,;")
@pytest.mark.parametrize("labels", [CLASSES, WORDS])
def test_tables_with_any_header_order_and_quoting(read, delimiter, labels):
    headers = [
        [],
        [("label", "text")],
        [("SENTIMENT ", "Review")],
        [("y", "x")],
        [("My label", "Words")],
    ]
    for header, step, quoting in itertools.product(
        headers, (1, -1), (csv.QUOTE_MINIMAL, csv.QUOTE_ALL)
    ):
        rows = [row[::step] for row in [*header, *zip(labels, TEXTS, strict=True)]]
        assert read(format_table(rows, delimiter, quoting=quoting)) == (TEXTS, CLASSES)


CSV = format_table([("label", "text"), *zip(CLASSES, TEXTS, strict=True)])
RECORDS = [
    {"id": i, "Text": t, "label": c} for i, (t, c) in enumerate(zip(TEXTS, CLASSES, strict=True))
]
FORMS = {
    "csv": CSV,
    "tsv with no quoting": "label\ttext\n" + format_lines("{label}\t{text}"),
    "tsv with no quoting or header": format_lines("{text}\t{label}", WORDS),
    "title": "Film reviews, 2024\n\nExported today,\n" + CSV,
    "title over other names": "Film reviews\n\n" + CSV.replace("label,text", "y,x"),
    "sep line": "sep=,\n" + CSV,
    "empty rows": "\n,\n" + CSV.replace("\n0", "\n\n \n,\n,,,\n0") + ",\n",
    "trailing separators": CSV.replace("\n", ",\n"),
    "spaces": CSV.replace("\n0,", "\n 0 , ").replace("\n1,", "\n1, "),
    "number spellings": format_lines("{label}\t{text}", ["1.0", "0", "-0", "+1", "1e+00", "0,0"]),
    "word spellings": format_lines(
        "{label}\t{text}", ["Pos", "neg", "NEG", "pos.", "\uff50os", "Neg"]
    ),
    "more columns": format_table(
        (i, t, "2024-01-31" + "0" * i, w) for i, (t, w) in enumerate(zip(TEXTS, WORDS, strict=True))
    ),
    "json lines": "".join(json.dumps(record, ensure_ascii=False) + "\n\n" for record in RECORDS),
    "json array": json.dumps(RECORDS, indent=2),
    "fasttext": format_lines("__label__{label} {text}", WORDS),
    "fasttext, label last": format_lines("{text}\t__label__{label}"),
    "label, space, text": format_lines("{label} {text}"),
    "word, space, text": format_lines("{label} {text}", WORDS),
    "apostrophes as quotes": format_table(zip(WORDS, TEXTS, strict=True), ";", quotechar="'"),
    "pandas without names": format_table([("", 0, 1), *zip(range(6), TEXTS, WORDS, strict=True)]),
    "json under a key": json.dumps({"version": 1, "data": RECORDS}),
    "json lists of one": json.dumps([r | {"label": [r["label"]]} for r in RECORDS]),
    "sep line and no header": "sep=;\n" + format_table(zip(CLASSES, TEXTS, strict=True), ";"),
    "quoted cells between bars": format_table(
        zip(TEXTS, CLASSES, strict=True), "|", quoting=csv.QUOTE_ALL
    ),
    "bars": format_lines("{text} | {label}"),
    "bars with a header": "text|label\n" + format_lines("{text}|{label}", WORDS),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_in_each_encoding_gives_the_clean_examples(read, form):
    text = FORMS[form]
    encodings = ["utf-8", "utf-8-sig", "utf-16", "cp1252"][: 3 if "\uff50" in text else 4]
    for encoding, end in itertools.product(encodings, ["\n", "\r\n", "\r"]):
        assert read(text.replace("\n", end).encode(encoding)) == (TEXTS, CLASSES)
    assert read(gzip.compress(text.rstrip("\n").encode())) == (TEXTS, CLASSES)


def test_parquet(read, tmp_path):
    records = pa.Table.from_pylist([record | {"tags": ["a"]} for record in RECORDS])
    pyarrow.parquet.write_table(records, tmp_path / "p", row_group_size=4)
    assert read((tmp_path / "p").read_bytes()) == (TEXTS, CLASSES)
    with pytest.raises(ValueError, match="Parquet data is corrupt"):
        read((tmp_path / "p").read_bytes()[:-9])


def serialize_parquet(columns):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pa.table(columns), buffer)
    return buffer.getvalue()


BINARY = pa.array([bytes([255, index]) for index in range(6)])
FAR_DATES = pa.array(range(2**30, 2**30 + 6), pa.date32())
UNCONVERTIBLE_COLUMNS = {
    "binary": BINARY,
    "invalid utf-8": BINARY.view(pa.string()),
    "binary dictionary": BINARY.dictionary_encode(),
    "far date": FAR_DATES,
    "nanoseconds": pa.array(range(1, 7), pa.timestamp("ns")),
    "unknown time zone": pa.array(range(6), pa.timestamp("ms", "Nowhere/Town")),
    "duration": pa.array(range(2**62, 2**62 + 6), pa.duration("s")),
    "struct": pa.StructArray.from_arrays([FAR_DATES, BINARY], ["day", "digest"]),
    "uuid": pa.array([bytes([255 - index] * 16) for index in range(6)], pa.uuid()),
}


@pytest.mark.parametrize("column_type", UNCONVERTIBLE_COLUMNS)
def test_an_unused_parquet_column_does_not_affect_the_result(read, column_type):
    for text_name, label_name in ("text", "label"), ("avis", "note"):
        unused = {"extra": UNCONVERTIBLE_COLUMNS[column_type]}
        data = serialize_parquet(unused | {text_name: TEXTS, label_name: CLASSES})
        for options in {}, {"text_column": 2, "label_column": label_name}:
            assert read(data, **options) == (TEXTS, CLASSES)


def test_a_parquet_text_column_must_be_utf8(read):
    columns = {"title": TEXTS, "text": BINARY.view(pa.string()), "label": CLASSES}
    with pytest.raises(ValueError, match="cannot convert the column 'text'"):
        read(serialize_parquet(columns))
    columns = {
        "text": [text.encode() for text in TEXTS],
        "label": pa.array(WORDS).dictionary_encode(),
    }
    assert read(serialize_parquet(columns)) == (TEXTS, CLASSES)


def test_a_missing_text_is_empty_and_counted(read, tmp_path):
    texts, labels = [*TEXTS, "", ""], [*CLASSES, 0, 1]
    for data in (
        json.dumps([*RECORDS, {"label": 0}, {"Text": None, "label": 1}]),
        serialize_parquet({"text": [*TEXTS, None, None], "label": labels}),
        CSV + "0,\n1, \n",
        format_lines("__label__{label} {text}") + "__label__0\n__label__1\n",
    ):
        assert read(data) == (texts, labels)
        assert read_labelled(tmp_path / "data").describe().endswith("2 empty or missing texts")
    assert read(format_lines("{label} {text}") * 2 + "0 \n") == (
        [*TEXTS * 2, ""],
        [*CLASSES * 2, 0],
    )
    with pytest.raises(ValueError, match="data:13: expected `label text`"):
        read(format_lines("{label} {text}") * 2 + "word\n")


TAGS = ["art", "law", "news", "sport", "tech", "travel"]


@pytest.mark.parametrize("separator", [" ", "  ", ", ", ";", "/", " + "])
@pytest.mark.parametrize("tag_counts", [(1, 2), (1, 2, 3), (2,), (2, 3)])
@pytest.mark.parametrize("template", ["{}", "[{}]"])
def test_tag_lists_are_not_classes(separator, tag_counts, template):
    tag_sets = [tags for count in tag_counts for tags in itertools.combinations(TAGS, count)]
    labels = [template.format(separator.join(tags)) for tags in tag_sets] * 2
    with pytest.raises(ValueError, match=r"examples:\d+: .* contains several labels"):
        Examples.of(["a text"] * len(labels), labels).classes()


@pytest.mark.parametrize(
    "labels",
    [
        ["very negative", "negative", "neutral", "positive", "very positive"],
        ["science", "fiction", "science fiction"],
        ["spam", "not spam"],
        ["card arrival", "lost card", "top up", "pending top up", "top up by card", "transfer"],
        ["0 0 1", "0 1 0", "1 0 0"],
        ["Sci/Tech", "Food, Drink", "Arts & Crafts"],
        [f"{degree}{tag}" for degree in ("", "some ", "mostly ") for tag in TAGS],
        [f"{section}/{tag}" for section in ("local", "world", "opinion") for tag in TAGS],
    ],
)
def test_class_names_may_have_several_words(labels):
    assert sorted(Examples.of(["a text"] * 2 * len(labels), labels * 2).classes()) == sorted(labels)


def test_a_data_file_may_start_with_the_word_license(tmp_path):
    write_tree(tmp_path, {"a.csv": TRAIN, "license-plates.csv": TEST, "LICENSE-MIT.txt": "x"})
    assert len(read_labelled(tmp_path)) == 3


@pytest.mark.parametrize("ending", ["", "\n"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_only_newlines_end_lines(read, ending, newline):
    texts, labels = read(f"fine\u2028film|1\ndull\u0085plot|0{ending}".replace("\n", newline))
    assert (texts, labels) == (["fine\u2028film", "dull\u0085plot"], [1, 0])


def test_stray_quotes_in_tsv_never_merge_lines(read):
    assert read('1\t"Great\n0\tdull\n1\tfilm"\n') == (['"Great', "dull", 'film"'], [1, 0, 1])


@pytest.mark.parametrize("delimiter", "\t,;")
def test_random_tables_round_trip(read, delimiter):
    rng, fragments = np.random.default_rng(0), [*'",;\t\n| ', "word", "é", "1", "two words"]
    for _ in range(60):
        texts = [f"a{''.join(rng.choice(fragments, rng.integers(6)))}z" for _ in range(5)]
        texts.append("two\nlines")
        rows = [("text", "label"), *zip(texts, CLASSES, strict=True)]
        assert read(format_table(rows, delimiter).replace("\n", "\r\n")) == (texts, CLASSES)


def test_large_files_long_rows_and_empty_texts(read):
    texts = ["", "long, " * 700_000 + "end", *(f"row {i},\nends" for i in range(90_000))]
    labels = [i % 12 for i in range(len(texts))]
    text = format_table([("label", "text"), *zip(labels, texts, strict=True)])
    assert read(text) == (texts, labels)
    with pytest.raises(ValueError, match="data:180005: the label is missing"):
        read(text + " \n,late\n")


def test_a_first_cell_of_many_lines(read):
    texts = ["one, two; three\n" * 500 + "end", "short"]
    assert read(format_table(zip(texts, ["b", "a"], strict=True))) == (texts, [1, 0])


def test_joined_files_repeat_their_header(read):
    assert read(CSV.encode("utf-8-sig") * 2) == (TEXTS * 2, CLASSES * 2)


def test_a_first_row_that_resembles_a_header_is_retained(read):
    rows = [("review", "great film"), ("news", "a storm hit"), ("review", "text"), ("news", "rain")]
    assert read(format_table(rows)) == ([text for _, text in rows], [1, 0, 1, 0])


def test_options_resolve_ambiguous_columns(read):
    text = format_table(
        [
            ("Title", "Story", "stars", "useful"),
            *((f"t {i}", t, c, 1 - c) for i, (t, c) in enumerate(zip(TEXTS, CLASSES, strict=True))),
        ]
    )
    for options in {}, {"text_column": "story"}:
        with pytest.raises(ValueError, match=r"ambiguous.*`text_column=` and `label_column=`"):
            read(text, **options)
    assert read(text, text_column="STORY", label_column="stars") == (TEXTS, CLASSES)
    assert read(text, text_column=[2, "title"], label_column=3)[0][1] == f"{TEXTS[1]} t 1"
    assert read(text, text_column=2, label_column="3") == (TEXTS, CLASSES)
    for options in {"text_column": "plot"}, {"label_column": 0}, {"label_column": 5}:
        with pytest.raises(ValueError, match="matches 0 of the columns 'Title', 'Story'"):
            read(text, **options)
    with pytest.raises(ValueError, match="lack a text or a label"):
        read(text, text_column=2, label_column=2)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("", "data: the file is empty"),
        ("\ufeff \n\n", "data: the file is empty"),
        ("label\ttext\n", "data: there is a header, but no examples"),
        ("1\tgood\n1\tfine\n", "data: there is only one class, '1'"),
        ("\njust words\n", "data:2: expected a label and a text"),
        ("no tab\x1b[2J\n1\tgood\n0\tbad\n", "data:1: expected 2 cells with a tab"),
        (
            "label\ttext\n1\tgood, fun\n\nno, tab\n0\tbad, dull\n",
            "data:4: expected 2 cells with a tab",
        ),
        ('label,text\n1,"a\nb"\n0,bad, dull\n', "data:4: expected 2 cells with a comma"),
        ('label,text\n1,"a, b"\n0,"c, d\n', "data:3: the quoted cell"),
        ('"1","a"\n"0","b"\n"1","cut', "data:3: the quoted cell"),
        ('"1"\t"a"\n"0"\t"b"\n"1"\t"cut', "data:3: the quoted cell"),
        ('label,text\n1,"a\nb"\n \n,bad\n', "data:5: the label is missing"),
        ("1\tgood\n0\tbad\nabout 1\tfine\n", "data:3: the label 'about 1' is not a number"),
        ("1\tgood\nNaN\tfine\n0\tbad\nNaN\tso so\n", "data:2: the label 'NaN' is not a number"),
        ("id,text\n" + "".join(f"{i},a film\n" for i in range(30)), "no label occurs twice"),
        ("3 5 0 7 1 1\n1 4 1 0\n", "data:1: expected a label and a text"),
        ("1,a\n0,b\n1,c\n0,d\n1,'tis good, fun\n0,the dogs'\n", "data:5: expected 2 cells"),
        (CSV + "3,Total\n", "data:8: this row alone has the label '3'"),
        (
            "Report\t\n" + format_lines("{label}\t{text}", WORDS),
            "data:1: this row alone has the label",
        ),
        ("label,text\n1,\n0,\n", "lack a text or a label"),
        (
            '[{"text": "a", "label": 1},\n{"text": "b", "label": 0},\n',
            "data:2: the JSON array is truncated",
        ),
        ('{"text": "a", "label": null, "lang": "en"}\n' * 2, "data:1: the label is missing"),
        ('{"text": "a", "label": [1, 2], "lang": "en"}', "contains several labels"),
        ('{"text": "a b", "tags": [1, 2], "lang": "en"}\n' * 3, "are ambiguous"),
        ('{"text": ["a", "b"], "label": 1}', "'text' contains lists or objects"),
        ("a b\t1\nc d\t2\ne f\t1,2\n", "data:3: '1,2' contains several labels"),
        ("text,label\na,news\nb,sport\nc,sport; news\n", "data:4: 'sport; news' contains several"),
        ("text,label\na,\"['x', 'y']\"\n", "contains several labels"),
        ("pos,Great win | BBC News\nneg,Bad loss | CNN\n", "Specify which with `delimiter=`"),
        ("The film is fine\nThe plot is dull\nA mess\nThe end\n", "`delimiter=`, such as space"),
        ('{"text": "a", "label": 1}\n{"text": "b",\n', "data:2: this is not valid JSON"),
        ('{"text": "a", "label": 1}\n\n{"body": "b", "label": 0}', "data:3: 'text' is missing"),
        ('{"text": "a", "label": 1}\n{"text": "b"}\n', "data:2: the label is missing"),
        pytest.param('{"text": ' + "[" * 10**5, "nested too deeply", id="deep"),
        ("__label__a x\n__label__a __label__b y\n", "data:2: expected one __label__, but found 2"),
        ("good | 1\nbad | 0\nno bar\n", "data:3: expected `text | label`"),
        ("1\tcafé\n0\t".encode() + b"\xc3", "data:2: cannot decode this line as utf-8"),
        pytest.param(gzip.compress(CSV.encode())[:-12], "compressed data is corrupt", id="gzip"),
        pytest.param(
            gzip.compress(CSV.encode())[:-8] + bytes(8), "compressed data is corrupt", id="crc"
        ),
        pytest.param(
            gzip.compress(b"")[:10] + b"\xff" * 50, "compressed data is corrupt", id="deflate"
        ),
        pytest.param("," * 20_000 + "a", "exceeds the limit", id="wide"),
    ],
)
def test_bad_input_raises_one_line_with_its_location(read, data, cause):
    with pytest.raises(ValueError) as raised:
        read(data)
    assert cause in str(raised.value) and str(raised.value).isprintable()


@pytest.mark.parametrize("form", ["csv", "tsv with no quoting", "json lines", "fasttext", "bars"])
def test_truncated_and_altered_files_read_or_raise(read, form):
    original, rng = FORMS[form].encode(), np.random.default_rng(0)
    for trial, offset in enumerate(rng.integers(len(original), size=100)):
        try:
            data = original[:offset] + (rng.bytes(1) + original[offset + 1 :]) * (trial % 2)
            texts, _ = read(data, encoding="utf-8")
        except ValueError as error:
            assert "data" in str(error) and str(error).isprintable()
        else:
            assert len(set(texts) - set(TEXTS)) <= 2


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_aclimdb(tmp_path):
    reviews = {"train/pos/0_9": "good", "train/neg/0_1": "bad", "test/pos/0_8": "fine"}
    others = ["imdb.vocab", "README", "train/unsup/0_0.txt", "train/urls_pos.txt", "train/a.feat"]
    write_tree(tmp_path, {f"{k}.txt": v for k, v in reviews.items()} | dict.fromkeys(others, "x"))
    for path in tmp_path, tmp_path / "train":
        assert get_contents(read_labelled(path)) == (["bad", "good"], [0, 1])
    assert read_labelled(find_test_split(tmp_path)).label_indices(["neg", "pos"]).tolist() == [1]
    assert find_test_split(tmp_path / "train") is None


def test_a_directory_per_class(tmp_path):
    files = {
        "b/1": "two\nlines\n",
        "a/_2.txt": "x",
        "c/deep/3": "y",
        "a/.DS_Store": "",
        ".git/x": "",
    }
    write_tree(tmp_path, files)
    assert get_contents(read_labelled(tmp_path)) == (["x", "two\nlines", "y"], [0, 1, 2])


def test_several_files_a_glob_or_their_directory(tmp_path):
    write_tree(tmp_path, {"p-0": "good | 1\n", "p-1 [x]": "text,label\n\nbad,0\n", "_SUCCESS": ""})
    for paths in [tmp_path / "p-0", tmp_path / "p-1 [x]"], f"{tmp_path}/p-*", tmp_path:
        assert get_contents(read_labelled(paths)) == (["good", "bad"], [1, 0])
    with pytest.raises(ValueError, match=r"p-1 \[x\]:3: the label '0' is not among .*'1', '2'"):
        read_labelled(tmp_path).label_indices(["1", "2"])
    with pytest.raises(FileNotFoundError, match=r"q-\*: no such file"):
        read_labelled(tmp_path / "q-*")


def test_a_further_column_between_bars_is_not_taken_for_the_label(read):
    lines = [f"the film number {n} | {'neg' if n % 2 else 'pos'} | {100 + n}\n" for n in range(9)]
    texts, labels = read("".join(lines))
    assert (texts[:2], labels[:2]) == (["the film number 0", "the film number 1"], [1, 0])


def write_and_read(tmp_path, text, **options):
    (tmp_path / "data").write_text(text, encoding=options.get("encoding", "utf-8"))
    return read_labelled(tmp_path / "data", **options)


FRENCH = [
    "Un très bon film, à voir",
    "Je me suis ennuyé du début à la fin",
    "Nul",
    "Pas mal du tout",
]
CHINESE = ["房间很干净服务也好", "等了两个小时饭都凉了", "难吃", "味道不错送得也快"]


@pytest.mark.parametrize(
    ("header", "texts", "labels"),
    [
        (("Avis client", "Note finale"), FRENCH, "1001"),
        (("Avis client", "Note finale"), FRENCH, ["bon", "mauvais", "mauvais", "bon"]),
        (("评论", "标签"), CHINESE, "1001"),
        (("评论", "标签"), CHINESE, ["好评", "差评", "差评", "好评"]),
        (("评论内容", "情感标签"), CHINESE, ["好评", "差评", "差评", "好评"]),
        (None, ["Great content", *FRENCH[1:]], ["pos", "neg", "neg", "pos"]),
        (None, ["Great content", *FRENCH[1:3]], ["pos", "neg", "neg"]),
        (None, CHINESE[::-1], ["好评", "差评", "差评", "好评"]),
        (None, ["Great win | BBC News", "Bad loss | BBC News", "A draw"], ["pos", "neg", "pos"]),
        (None, ["Great win | BBC News", "Bad loss | BBC News"], ["pos", "neg"]),
        (None, ["good film", "bad film"] * 4, ["pos", "neg"] * 4),
        (None, ["10 great films", "5 dull ones", "7 fine plots"], ["pos", "neg", "pos"]),
    ],
)
def test_a_header_is_detected_in_any_language(tmp_path, header, texts, labels):
    for step in 1, -1:
        rows = [row[::step] for row in [*filter(None, [header]), *zip(texts, labels, strict=True)]]
        examples = write_and_read(tmp_path, format_table(rows))
        assert (examples.texts.to_pylist(), examples.labels.to_pylist()) == (texts, list(labels))


@pytest.mark.parametrize("first", [("comments", "hate"), ("It was fine", "neutral")])
def test_an_ambiguous_first_row_requires_an_option(tmp_path, first):
    text = format_table([first, *zip(FRENCH, ["hate", "none"] * 2, strict=True)], "\t")
    with pytest.raises(ValueError, match=r"data:1: .* may be a header or an example.*`header=`"):
        write_and_read(tmp_path, text)
    assert write_and_read(tmp_path, text, header=True).texts.to_pylist() == FRENCH
    assert write_and_read(tmp_path, text, header=False).texts.to_pylist() == [first[0], *FRENCH]


@pytest.mark.parametrize(
    ("header", "row", "text"),
    [
        (None, ("{label}", "Title {word}", "{text}"), "Title {word} {text}"),
        ("title,text,label", ("{word}", "{text}", "{label}"), "{word} {text}"),
        ("Class Index,Title,Description", ("{label}", "{word}", "{text}"), "{word} {text}"),
        (
            "Location,OriginalTweet,Sentiment",
            ("{word}, New South Wales", "{text}", "{label}"),
            "{text}",
        ),
        ("Nom,Avis,Note,Remarque", ("Jean {word}", "{text}", "{label}", "{rare}"), "{text}"),
        ("text,selected_text,label_text,label", ("{text}", "a {word} b", "x", "{label}"), "{text}"),
        (
            None,
            ("{label}", "{i}", "Mon Apr 06 22:19:4{i} PDT 2009", "NO_QUERY", "{text}"),
            "{text}",
        ),
    ],
)
def test_prose_columns_are_joined_and_others_are_ignored(read, header, row, text):
    words = ["Paris", "Rome", "Oslo", "Bern", "Riga", "Lima"]
    records = [
        {"i": i, "word": word, "text": t, "label": c, "rare": "see me later" * (i == 3)}
        for i, (word, t, c) in enumerate(zip(words, TEXTS, CLASSES, strict=True))
    ]
    body = format_table([cell.format(**record) for cell in row] for record in records)
    assert read(f"{header or ''}\n{body}") == (
        [text.format(**record) for record in records],
        CLASSES,
    )


def test_delimiter_and_encoding_options_are_applied_and_described(tmp_path):
    examples = write_and_read(
        tmp_path, "x^y\ntrès bon^1\nnul^0\n", delimiter="^", encoding="mac-roman"
    )
    assert examples.texts.to_pylist() == ["très bon", "nul"]
    assert examples.describe() == (
        f"2 examples from {tmp_path / 'data'}: CSV delimited by '^', MAC-ROMAN, with a header, "
        "text in 'x', label in 'y', 2 classes ('0', '1')"
    )
    news = "pos,Great win | BBC News\nneg,Bad loss | CNN\n"
    assert write_and_read(tmp_path, news, delimiter="comma").classes() == ["neg", "pos"]
    assert write_and_read(tmp_path, news, delimiter="|").classes() == ["BBC News", "CNN"]
    assert write_and_read(tmp_path, "Good a, b\nBad c, d\n", delimiter="space").classes() == [
        "Bad",
        "Good",
    ]
    with pytest.raises(ValueError, match="must be one ASCII character"):
        write_and_read(tmp_path, news, delimiter="::")


def test_apostrophes_that_quote_only_late_in_the_file(tmp_path):
    texts = [*(f'"Zitat" Nummer {i}, sagte er' for i in range(150)), "text; 'more'"]
    rows = zip(itertools.cycle(["Web", "Sport"]), texts)
    assert (
        write_and_read(tmp_path, format_table(rows, ";", quotechar="'")).texts.to_pylist() == texts
    )


@pytest.mark.parametrize(
    "labels", [["1.1", "1.10"], ["1", "1,000"], ["1", "1.000"], ["01", "1"], ["1000", "1e3"]]
)
def test_labels_that_differ_as_written_are_distinct(labels):
    examples = Examples.of(["a", "b"], labels)
    assert examples.classes() == labels and examples.label_indices(labels).tolist() == [0, 1]
    with pytest.raises(ValueError, match="not among the training classes"):
        examples.label_indices(labels[:1])


@pytest.mark.parametrize("dtype", [str, np.dtypes.StringDType()])
def test_numpy_strings_are_preserved(dtype):
    texts = ["a\0b", "é"]
    assert (
        Examples.of(np.array(texts, dtype), np.array(["x", "y"], dtype)).texts.to_pylist() == texts
    )


def test_classes_that_a_run_stored_by_value_still_match():
    assert Examples.of(["a", "b"], ["02", "0,50"]).label_indices(["0.5", "2"]).tolist() == [1, 0]


def test_several_labels_in_parquet(read, tmp_path):
    for label, cause in ([1, 2], "several labels"), (None, "label is missing"):
        records = pa.Table.from_pylist([r | {"label": label, "k": r["label"]} for r in RECORDS])
        pyarrow.parquet.write_table(records, tmp_path / "p")
        with pytest.raises(ValueError, match=f"data:1: .*{cause}"):
            read((tmp_path / "p").read_bytes())


@pytest.mark.parametrize("character", ["1", " ", "|", "[", "a_"])
def test_a_very_long_cell(read, character):
    """Patterns that backtrack would take many minutes on it."""
    texts = [f"{character * 300_000}x", *TEXTS[1:]]
    assert read(format_table(zip(CLASSES, texts, strict=True), "\t"))[1] == CLASSES


TRAIN, TEST = "text,label\ngood,1\nbad,0\n", "text,label\nfine,1\n"


def make_class_files(directory, good="good"):
    return {f"{directory}/1/a.txt": good} | (
        {f"{directory}/0/a.txt": "bad"} if good == "good" else {}
    )


@pytest.mark.parametrize(
    "files",
    [
        make_class_files("train") | make_class_files("val", "fine"),
        make_class_files("Train")
        | make_class_files("Test", "fine")
        | make_class_files("Dev", "other"),
        make_class_files("x/news-bydate-train") | make_class_files("x/news-bydate-test", "fine"),
        make_class_files(".") | make_class_files("test", "fine"),
        {"train.csv": TRAIN, "test.csv": TEST, "README.md": "x", "sample_submission.csv": "x"},
        {"reviews.csv": TRAIN, "reviews_test.csv": TEST},
        {"train/part.csv": TRAIN, "test/test-0.csv": TEST},
        {"a[1]/train-0.csv": TRAIN, "a[1]/test-0.csv": TEST, "a[1]/test-1.csv": TEST},
    ],
)
def test_splits_are_never_classes_and_only_one_is_trained_on(tmp_path, files):
    write_tree(tmp_path, files)
    texts, labels = get_contents(read_labelled(tmp_path))
    assert sorted(zip(texts, labels, strict=True)) == [("bad", 0), ("good", 1)]
    assert set(read_labelled(find_test_split(tmp_path)).texts.to_pylist()) == {"fine"}


def test_tables_in_subdirectories_are_tables_and_a_class_may_be_called_train(tmp_path):
    write_tree(tmp_path / "a", {"2023/part.csv": TRAIN, "2024/part.csv": TEST})
    assert get_contents(read_labelled(tmp_path / "a")) == (["good", "bad", "fine"], [1, 0, 1])
    write_tree(tmp_path / "b", {"car/1.txt": "road", "train/1.txt": "rail"})
    assert read_labelled(tmp_path / "b").classes() == ["car", "train"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"data.csv": TRAIN, "logs/a.txt": "x", "notes/b.txt": "y"}, "both tables .*data.csv"),
        ({"test.csv": TEST, "dev.csv": TEST}, "no training split"),
        ({"pos/all.txt": "a\nb\n", "neg/all.txt": "c\nd\n"}, "each class would have one text"),
        ({"label=1/part.csv": "text,lang\na,en\n"}, "the label is in the directory's name"),
    ],
)
def test_ambiguous_directories_are_rejected(tmp_path, files, cause):
    write_tree(tmp_path, files)
    with pytest.raises(ValueError, match=cause):
        read_labelled(tmp_path)
