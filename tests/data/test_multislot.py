import dataclasses
import gzip
from pathlib import Path

import numpy as np
import pytest

from rowax import Ragged, data

FILES = Path(__file__).parents[1] / "golden" / "files"
IMDB = data.FeedDesc(
    [data.Slot("words"), data.Slot("label", is_dense=True, shape=(-1, 1))],
    batch_size=128,
    pipe_command="python imdb_reader.py",
)


@pytest.fixture
def read(tmp_path):
    def read(text, desc=IMDB, **options):
        (tmp_path / "part").write_bytes(text if isinstance(text, bytes) else text.encode())
        return data.read_multislot(tmp_path / "part", desc, **options)

    return read


@pytest.mark.parametrize("stem", ["imdb", "mixed"])
def test_paddles_files_give_paddles_batches(tmp_path, golden, stem):
    desc = data.read_feed_desc(FILES / f"{stem}.data.proto")
    data.write_feed_desc(tmp_path / "data.proto", desc)
    assert (tmp_path / "data.proto").read_bytes() == (FILES / f"{stem}.data.proto").read_bytes()
    expected = golden(f"files/{stem}.multislot.expected")
    columns = data.read_multislot(FILES / f"{stem}.multislot.txt", desc)
    batches = data.Batcher(*columns.values(), batch_size=desc.batch_size, shuffle=False)
    assert len(batches) == expected["num_batches"]
    for index, batch in enumerate(batches):
        for name, value in zip(columns, batch, strict=True):
            if isinstance(value, Ragged):
                np.testing.assert_array_equal(
                    value.offsets, expected[f"batch{index}_{name}_offsets"]
                )
                value = value.values[: value.offsets[-1], None]
            np.testing.assert_array_equal(value, expected[f"batch{index}_{name}"])


def test_paddles_defaults(tmp_path):
    assert data.read_feed_desc(FILES / "imdb.data.proto") == IMDB
    (tmp_path / "d").write_text('# note\nmulti_slot_desc { slots { name: "a" type: "float" } }')
    assert data.read_feed_desc(tmp_path / "d") == data.FeedDesc(
        [data.Slot("a", "float", is_used=False)]
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "needs slots"),
        ('name: "x"\nbatch_sise: 3', "d:2: "),
        ('multi_slot_desc { slots { name: "a" type: "text" } }', "slot 'a'"),
    ],
)
def test_bad_descriptions(tmp_path, text, cause):
    (tmp_path / "d").write_text(text)
    with pytest.raises(ValueError, match=cause):
        data.read_feed_desc(tmp_path / "d")


def test_loose_spacing_and_empty_slots(read):
    columns = read(gzip.compress(b" 2  5\t0 1 1 \r\n\r\n0 1 0\r\n1 18446744073709551615 1 1"))
    assert columns["words"].to_lists() == [[5, 0], [], [-1]]
    assert columns["label"].tolist() == [[1], [0], [1]]


def test_unused_slots_are_skipped_and_long_files_are_read_completely(read):
    slots = [data.Slot("sign", is_used=False), data.Slot("x", "float", is_dense=True)]
    columns = read("".join(f"1 {2**60} 2 {i} 1e-1\n" for i in range(9000)), data.FeedDesc(slots))
    assert list(columns) == ["x"]
    np.testing.assert_array_equal(columns["x"], np.float32([[i, 0.1] for i in range(9000)]))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("3 5 6", "'words', the line has fewer than '3' values"),
        ("1 5 1 1 1 9 1 0", "'label', which is the last, '1' follows the values"),
        ("1 5 1 1 note", "'note' follows the values"),
        ("2000000000 5", "fewer than"),
        ("1 5", "'label', the count is missing"),
        ("1 5 2 0 1", "'label', the count is '2', but must be 1"),
        ("2 5 x{} 1 1", "'x{}' is not a uint64"),
        ("1 1.5 1 1", "'1.5' is not a uint64"),
        ("1 4294967297 1 1", "'4294967297' overflows int32"),
    ],
)
def test_bad_lines_are_named(read, line, cause):
    with pytest.raises(ValueError, match="part:3: ") as raised:
        read(f"1 4 1 0\n\n{line}\n1 4 1 0\n")
    assert cause in str(raised.value)


def test_a_float_that_overflows_is_rejected(read):
    desc = data.FeedDesc([data.Slot("x", "float")])
    assert read("1 -inf\n", desc)["x"].to_lists() == [[-np.inf]]
    with pytest.raises(ValueError, match=r"part:2: .*'1e39'"):
        read("1 0.5\n1 1e39\n", desc)


def test_only_the_callers_pipe_command_runs(read, tmp_path):
    desc = dataclasses.replace(IMDB, pipe_command=f"touch {tmp_path / 'ran'}")
    assert read("1 4 1 0\n", desc)["words"].to_lists() == [[4]]
    assert read("1 4 1 0\n", desc, pipe_command="tr 4 7")["words"].to_lists() == [[7]]
    assert not (tmp_path / "ran").exists()
    with pytest.raises(OSError, match=r"status 3: 'broken'"):
        read("1 4 1 0\n", pipe_command="echo broken >&2; exit 3")


@pytest.mark.parametrize("name", ["mixed.data.proto", "mixed.multislot.txt"])
def test_truncated_and_altered_files_read_or_raise(tmp_path, name):
    desc, original = data.read_feed_desc(FILES / "mixed.data.proto"), (FILES / name).read_bytes()
    rng, path = np.random.default_rng(0), tmp_path / name
    for trial, offset in enumerate(rng.integers(len(original), size=300)):
        path.write_bytes(original[:offset] + (rng.bytes(1) + original[offset + 1 :]) * (trial % 2))
        try:
            if "proto" in name:
                assert len(data.read_feed_desc(path).slots) <= len(desc.slots)
            else:
                actual = data.read_multislot(path, desc)["words"].to_lists()
                lines = [line.split() for line in path.read_bytes().splitlines() if line.strip()]
                words = [list(map(int, line[1 : 1 + int(line[0])])) for line in lines]
                assert actual == words
        except ValueError as error:
            assert name in str(error) and str(error).isprintable()


def test_raw_ids_keep_their_64_bits(read):
    ids = [[2**64 - 1, 2**63, 7], [], [2**32 + 7]]
    text = "".join(f"{len(x)} {' '.join(map(str, x))} 1 {i % 2}\n" for i, x in enumerate(ids))
    columns = read(text, raw_ids=["words"])
    assert columns["words"].to_pylist() == ids and columns["label"].dtype == np.int32
    assert read(f"0 1 {2**63 + 1}\n", raw_ids=True)["label"].tolist() == [[2**63 + 1]]
    with pytest.raises(ValueError, match="raw_ids names 'word', but the used slots"):
        read(text, raw_ids=["word"])
