import collections
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rowax as rx
from rowax._src.data import hash_table, id_map
from rowax.data import IdMap, hash_ids

ROWS = 2**31 - 1


def test_hashes_are_those_of_the_xxhash_library():
    texts = [("é" + "abcdefghij" * 8)[:n] for n in (0, 1, 3, 7, 12, 31, 70)]
    expected = [451610858, 439907053, 1458529737, 594010946, 634664591, 1244299585, 808452983]
    assert hash_ids(texts, ROWS, seed=7).tolist() == expected
    assert hash_ids([0, 5, -1], ROWS).tolist() == [879620439, 1765699482, 1125528614]
    assert hash_ids([2**63], ROWS).tolist() == [1855586874]


@pytest.mark.parametrize(
    ("reference", "variants"),
    [
        (
            [7, 3, 7],
            [
                *(np.array([7, 3, 7], dtype) for dtype in ("i1", "u4", "u8", "O")),
                np.array([7, 0, 3, 0, 7])[::2],
                jnp.array([7, 3, 7]),
                pa.chunked_array([[7], [], [3, 7]], pa.int16()),
                pa.array([0, 7, 3, 7])[1:],
                (np.int64(7), 3, 7),
            ],
        ),
        (
            ["é", "", "é"],
            [
                *(np.array(["é", "", "é"], dtype) for dtype in ("U", "O", "T")),
                pa.array(["x", "é", "", "é"], pa.large_string())[1:],
                pa.array(["é", "", "é"], pa.string_view()),
                pa.chunked_array([pa.array(x).dictionary_encode() for x in (["é"], ["", "é"])]),
                ["é".encode(), b"", "é".encode()],
            ],
        ),
    ],
)
def test_every_representation_of_a_column_gives_the_same_rows(reference, variants):
    ids = IdMap(9)
    assert ids.add(reference).tolist() == [1, 2, 1]
    for values in variants:
        assert ids.rows(values).tolist() == [1, 2, 1]
        assert hash_ids(values, ROWS).tolist() == hash_ids(reference, ROWS).tolist()


def test_nested_values_keep_their_layout_and_missing_ones_get_row_0():
    ids = IdMap(9)
    assert ids.add([["a", None], [], None, ["b", np.nan]]).to_lists() == [[1, 0], [], [], [2, 0]]
    assert ids.rows(pa.array([[["x"]], [["b"], ["a", "b"]]])[1:]).to_lists() == [[[2], [1, 2]]]
    assert ids.rows(np.array([["b", "a"]])).tolist() == [[2, 1]]
    assert (ids.rows([]).tolist(), ids.rows([None]).tolist(), len(ids)) == ([], [0], 2)
    assert IdMap(9).add([[], [2**64 - 1, 1]]).to_lists() == [[], [1, 2]]
    integer_ids = IdMap(9)
    assert integer_ids.add(rx.Ragged([5, 6, 99], [0, 2])).to_lists() == [[1, 2]]
    assert len(integer_ids) == 2
    assert integer_ids.rows(np.ma.array([[5, 6]], mask=[[1, 0]])).tolist() == [[0, 2]]


@pytest.mark.parametrize("make_id", [lambda n: n * 2**40 - 2**50, lambda n: f"{n}é" * (n % 7)])
@pytest.mark.parametrize(("min_count", "shared_rows"), [(1, 1), (3, 5)])
def test_it_behaves_as_a_dict_would(make_id, min_count, shared_rows, tmp_path):
    rng = np.random.default_rng(0)
    ids = IdMap(300, min_count=min_count, shared_rows=shared_rows, on_full="share")
    rows, counts = {}, collections.Counter()
    for step in range(8):
        batch = [make_id(n) for n in rng.integers(0, 400 * (1 + step), 1500).tolist()]
        counts.update(batch)
        for key in batch:
            if counts[key] >= min_count and shared_rows + len(rows) < ids.num_rows:
                rows.setdefault(key, shared_rows + len(rows))
        shared = hash_ids(batch, shared_rows).tolist()
        expected = [rows.get(key, row) for key, row in zip(batch, shared, strict=True)]
        assert ids.add(batch).tolist() == ids.rows(batch).tolist() == expected
        assert len(ids) == len(rows)
        if step == 2:
            ids.resize(5000)
        if step % 3 == 1:
            ids.save(tmp_path / "ids")
            ids = pickle.loads(pickle.dumps(IdMap.load(tmp_path / "ids")))
    assert ids.keys(list(rows.values())).tolist() == list(rows)
    assert ids.keys([[0, -1], [4999, shared_rows]]).tolist() == [
        [None] * 2,
        [None, next(iter(rows))],
    ]


def test_strings_with_equal_hashes_get_distinct_rows(monkeypatch):
    monkeypatch.setattr(
        hash_table, "compute_hashes", lambda column, _: np.zeros(len(column), np.uint64)
    )
    ids, texts = IdMap(9), ["a", "b", "", "a long one, 1st", "a long one, 2nd", "A long one, 1st"]
    assert ids.add(texts).tolist() == [1, 2, 3, 4, 5, 6]
    assert ids.rows([*texts[::-1], "c"]).tolist() == [6, 5, 4, 3, 2, 1, 0]


def test_integers_are_compared_by_value(tmp_path):
    ids = IdMap(9)
    ids.add([1])
    ids.add(np.array([2**64 - 1, 1], np.uint64))
    ids.save(tmp_path / "ids")
    ids = IdMap.load(tmp_path / "ids")
    assert ids.keys([1, 2]).tolist() == [1, 2**64 - 1]
    for other in ([-1], ["1"]):
        with pytest.raises(TypeError, match="This map contains integers of 2"):
            ids.rows(other)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1.0], "Floats round"),
        (np.array([1, np.nan]), "Floats round"),
        ([True], "they are bool"),
        ([1, "1"], "all strings, or all integers"),
        (["1", 1], "all strings, or all integers"),
        ([2**63, -1], "all strings, or all integers"),
        ([2**64], "all strings, or all integers"),
        ("ann", r"pass \['ann'\]"),
    ],
)
def test_invalid_ids_raise(values, message):
    for read in (IdMap(9).add, lambda values: hash_ids(values, 9)):
        with pytest.raises(TypeError, match=message):
            read(values)


def test_bad_sizes():
    ids = IdMap(4)
    ids.add([5, 6])
    for call, message in [
        (lambda: ids.resize(2), r"\[3, 2\*\*31\)"),
        (lambda: ids.keys([4]), "outside"),
        (lambda: IdMap(4, shared_rows=0), "at least 1"),
        (lambda: IdMap(4, on_full="evict"), "on_full must be"),
        (lambda: hash_ids([b"\xff"], 4), "must be UTF-8"),
        (lambda: hash_ids([1], 0), "1 <= num_rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_corrupt_or_newer_file_is_rejected(tmp_path):
    path, ids = tmp_path / "ids", IdMap(99)
    ids.save(path)
    assert IdMap.load(path).add(["empty maps take any kind"]).tolist() == [1]
    ids.add(["first id", "second id"])
    ids.save(path)
    original, table = path.read_bytes(), pq.read_table(path)
    assert table.to_pydict() == {
        "id": ["first id", "second id"],
        "row": [1, 2],
        "count": [None] * 2,
    }
    for corrupt in (original[:-9], b"", original.replace(b"first", b"fIrst")):
        path.write_bytes(corrupt)
        with pytest.raises(ValueError, match="is corrupt"):
            IdMap.load(path)
    later = table.schema.metadata[b"rowax"].replace(b'"version": 2', b'"version": 3')
    for other, message in [
        (table.take([1, 0]), "out of order"),
        (table.replace_schema_metadata(), "is not a 'rowax.id_map' file"),
        (table.replace_schema_metadata({"rowax": later}), "Upgrade rowax"),
    ]:
        pq.write_table(other, path)
        with pytest.raises(ValueError, match=message):
            IdMap.load(path)


def serialize_map(ids, path):
    ids.save(path)
    return path.read_bytes()


@pytest.mark.parametrize("make_id", [int, str])
@pytest.mark.parametrize("min_count", [1, 2])
def test_full_map_raises_and_is_unchanged(make_id, min_count, tmp_path):
    ids, reference = IdMap(40, min_count=min_count), IdMap(101, min_count=min_count)
    first_batch, overflow = [make_id(n) for n in (3, 3, 70)], [make_id(n) for n in range(100)] * 2
    ids.add(first_batch)
    before = serialize_map(ids, tmp_path / "ids")
    with pytest.raises(ValueError, match=r"resize\(101\)"):
        ids.add([overflow])
    assert serialize_map(ids, tmp_path / "ids") == before
    assert ids.rows([make_id(0), make_id(3)]).tolist() == [0, 1]

    ids.resize(101)
    reference.add(first_batch)
    for batch in (overflow[:50], overflow[::-1], first_batch):
        assert ids.add(batch).tolist() == reference.add(batch).tolist()


def test_full_map_counts_ids_that_need_no_row_yet():
    ids = IdMap(2, min_count=2)
    assert ids.add(["a", "a", "b"]).tolist() == [1, 1, 0]
    assert ids.add(["a", "c"]).tolist() == [1, 0]
    with pytest.raises(ValueError, match="resize"):
        ids.add(["b"])


def test_failed_add_does_not_fix_the_id_type():
    ids = IdMap(50)
    with pytest.raises(ValueError, match="resize"):
        ids.add(range(60))
    texts = [f"id {n}" for n in range(49)]
    assert ids.keys(ids.add(texts)).tolist() == texts


@pytest.mark.parametrize("min_count", [1, 2])
def test_interrupted_add_leaves_the_map_unchanged(min_count, monkeypatch, tmp_path):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    ids = IdMap(99, min_count=min_count, shared_rows=2)
    ids.add(["a", "a", "b"])
    before = serialize_map(ids, tmp_path / "ids")
    monkeypatch.setattr(id_map, "hash_to_rows", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        ids.add(["b", "c", "c", "d", "d", "e"])
    assert serialize_map(ids, tmp_path / "ids") == before


@pytest.mark.parametrize("on_full", ["raise", "share"])
@pytest.mark.parametrize("batch", [["b", "a"], ["a"], ["b"], ["c", "d", "d"], [], [None]])
def test_loaded_map_behaves_as_the_saved_one(batch, on_full, tmp_path):
    ids = IdMap(4, min_count=2, on_full=on_full)
    ids.add(["a", "a", "b", "c"])
    ids.save(tmp_path / "ids")
    loaded = IdMap.load(tmp_path / "ids")
    assert loaded.on_full == on_full
    assert loaded.add(batch).tolist() == ids.add(batch).tolist()
    assert loaded.keys(range(4)).tolist() == ids.keys(range(4)).tolist()
    assert serialize_map(loaded, tmp_path / "a") == serialize_map(ids, tmp_path / "b")


EMBEDDED_NULS = ["eu\0tea", "eu\0cup", "eu", "\0eu"]
TRAILING_NULS = ["eu\0", "eu\0\0", "eu", "\0", ""]


@pytest.mark.parametrize(
    ("texts", "values"),
    [
        *((EMBEDDED_NULS, np.array(EMBEDDED_NULS, dtype)) for dtype in ("U", "S")),
        *(
            (TRAILING_NULS, np.array(TRAILING_NULS, dtype))
            for dtype in ("O", "T", np.dtypes.StringDType(na_object=None))
        ),
        *(
            (TRAILING_NULS, pa.array(TRAILING_NULS, arrow_type))
            for arrow_type in (pa.string(), pa.string_view(), pa.binary(), pa.large_binary())
        ),
        (["a\0", "\0\0", "ab"], pa.array([b"a\0", b"\0\0", b"ab"], pa.binary(2))),
    ],
)
def test_ids_with_nul_characters_are_exact(texts, values, tmp_path):
    ids = IdMap(9)
    rows = ids.add(values)
    ids.save(tmp_path / "ids")
    assert IdMap.load(tmp_path / "ids").keys(rows).tolist() == texts
    assert hash_ids(values, ROWS).tolist() == hash_ids(texts, ROWS).tolist()
    assert len(set(hash_ids(values, ROWS))) == len(texts)
    if isinstance(values, np.ndarray):
        assert ids.rows(values[None]).tolist() == ids.rows([values]).to_lists() == [rows.tolist()]


def test_corrupt_metadata_is_rejected(tmp_path):
    path, ids = tmp_path / "ids", IdMap(99, min_count=2)
    ids.add([5, 5, 6])
    ids.save(path)
    table = pq.read_table(path)
    metadata = json.loads(table.schema.metadata[b"rowax"])
    changes = [{"num_rows": 98}, {"min_count": 3}, {"on_full": "share"}, {"version": 1}]
    variants = [metadata | change for change in changes]
    variants.append({key: value for key, value in metadata.items() if key != "checksum"})
    corrupt_tables = [table.replace_schema_metadata({"rowax": json.dumps(x)}) for x in variants]
    corrupt_tables += [table[:1], table.set_column(0, "id", table["id"].cast(pa.uint64()))]
    for corrupt_table in corrupt_tables:
        pq.write_table(corrupt_table, path)
        with pytest.raises(ValueError, match=r"is corrupt"):
            IdMap.load(path)


def test_version_1_file_opens():
    """8591d12 saved it after `add(["tea", "cup", "tea", "é", "cup", "tent"])`."""
    ids = IdMap.load(Path(__file__).parents[1] / "fixtures" / "id-map-v1.parquet")
    assert (ids.num_rows, ids.min_count, ids.shared_rows, ids.on_full) == (8, 2, 2, "raise")
    assert ids.add(["tent", "cup", "é", "tea"]).tolist() == [4, 3, 5, 2]


@pytest.mark.parametrize("min_count", [1, 2])
def test_concurrent_adds_and_reads_agree(min_count):
    ids = IdMap(2**20, min_count=min_count)
    batches = [pa.array(np.arange(20_000) + 10_000 * n).cast(pa.string()) for n in range(8)]

    def add_and_read(batch):
        ids.add(batch)
        rows = ids.add(batch)
        assert np.array_equal(ids.rows(batch), rows)
        return rows

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(add_and_read, batches))
    assert len(ids) == 90_000
    for batch, rows in zip(batches, results, strict=True):
        assert ids.keys(rows).tolist() == batch.to_pylist()
