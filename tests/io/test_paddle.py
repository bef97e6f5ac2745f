import collections
import os
import pickle
import shutil
import struct
import subprocess
import sys
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rowax as rx
from rowax._src.paddle import schema
from rowax.io import paddle

FILES = Path(__file__).parents[1] / "golden" / "files"


def load_expected_params(stem):
    stored = np.load(FILES / f"{stem}.expected.npz")
    return {key.removeprefix("param__"): stored[key] for key in stored if "param__" in key}


def assert_identical(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, strict=True)


def write_program(path, shapes):
    variables = [
        {
            "name": name.encode(),
            "persistable": True,
            "type": {"kind": 7, "lod_tensor": {"tensor": {"dtype": 5, "dims": shape}}},
        }
        for name, shape in shapes.items()
    ]
    path.write_bytes(
        schema.make_message("ProgramDesc", blocks=[{"vars": variables}]).SerializeToString()
    )


@pytest.mark.parametrize(
    "name",
    [
        *("bow_v1", "bow_v1/__model__"),
        *("bow_v2", "bow_v2.pdmodel", "bow_v2.pdiparams", "name_order_v2.pdmodel"),
        *("bow_v3", "bow_v3.json", "bow_v3.pdiparams", "bow_v3.pdparams"),
    ],
)
def test_each_layout_gives_paddles_parameters(name):
    stem = name.replace("/", ".").partition(".")[0]
    assert_identical(paddle.load_params(str(FILES / name)), load_expected_params(stem))


@pytest.mark.parametrize(
    "copies",
    [
        {"bow_v2.pdmodel": "inference.pdmodel", "bow_v2.pdiparams": "inference.pdiparams"},
        {"bow_v2.pdmodel": "__model__", "bow_v2.pdiparams": "__params__"},
        {"bow_v2.pdmodel": "model", "bow_v2.pdiparams": "params"},
        {"bow_v3.json": "net.v1.json", "bow_v3.pdiparams": "net.v1.pdiparams"},
        {"bow_v3.pdparams": "best.pdparams"},
        {f"bow_v1/{name}": name for name in load_expected_params("bow_v1")},
    ],
)
def test_model_directories(tmp_path, copies):
    for source, name in copies.items():
        shutil.copy(FILES / source, tmp_path / name)
    assert_identical(paddle.load_params(tmp_path), load_expected_params(source[:6]))


@pytest.mark.parametrize("stem", ["bow_v2", "bow_v3", "name_order_v2"])
def test_save_params_writes_paddles_bytes(tmp_path, stem):
    paddle.save_params(
        tmp_path / "x", {k: jnp.asarray(v) for k, v in load_expected_params(stem).items()}
    )
    assert (tmp_path / "x").read_bytes() == (FILES / f"{stem}.pdiparams").read_bytes()


def test_every_dtype_both_ways(tmp_path, golden):
    expected = golden("files/dtypes_combined.expected")
    loaded = paddle.load_params(FILES / "dtypes_combined.bin", names=sorted(expected))
    assert_identical(loaded, expected)
    paddle.save_params(tmp_path / "x", loaded)
    assert (tmp_path / "x").read_bytes() == (FILES / "dtypes_combined.bin").read_bytes()


def test_odd_arrays_and_an_explicit_order_round_trip(tmp_path):
    params = {
        "z": np.arange(6, dtype=">f4").reshape(2, 3).T,
        "a": np.ones(3, jnp.bfloat16),
        "m": np.zeros((0, 2), np.int64),
    }
    paddle.save_params(tmp_path / "x.pdiparams", params, keep_order=True)
    loaded = paddle.load_params(tmp_path / "x.pdiparams", names=list(params), keep_order=True)
    assert_identical(loaded, params | {"z": params["z"].astype("f4")})
    with pytest.raises(ValueError, match="stores no names"):
        paddle.load_params(tmp_path / "x.pdiparams")


def test_unsorted_names_never_swap_arrays(tmp_path):
    path, params = tmp_path / "x.pdiparams", {"w": np.ones(2), "b": np.zeros(2)}
    with pytest.raises(ValueError, match="names is not sorted"):
        paddle.save_params(path, params, names=["w", "b"])
    assert not path.exists()
    paddle.save_params(path, params)
    with pytest.raises(ValueError, match=r"sorted\(names\)"):
        paddle.load_params(path, names=["w", "b"])
    assert_identical(paddle.load_params(path, names=["b", "w"]), params)


def test_a_sparse_variable_is_not_silently_omitted(tmp_path):
    write_program(tmp_path / "__model__", {"w": [1]})
    program = schema.make_message("ProgramDesc")
    program.ParseFromString((tmp_path / "__model__").read_bytes())
    program.blocks[0].vars.add(name=b"table", persistable=True, type={"kind": 8})
    (tmp_path / "__model__").write_bytes(program.SerializeToString())
    paddle.save_lod_tensor(tmp_path / "w", np.ones(1, np.float32))
    with pytest.raises(ValueError, match="SelectedRows variables 'table'"):
        paddle.load_params(tmp_path)
    assert paddle.load_params(tmp_path, names=["w"])["w"].tolist() == [1]


def test_records_are_not_silently_narrowed(tmp_path):
    with jax.enable_x64():
        paddle.save_selected_rows(tmp_path / "x", rx.SparseRows([0], np.array([[0.1]]), 1))
        assert paddle.load_selected_rows(tmp_path / "x").values.tolist() == [[0.1]]
    with pytest.raises(ValueError, match=r"float64 values.*jax_enable_x64"):
        paddle.load_selected_rows(tmp_path / "x")
    with pytest.raises(ValueError, match="dtype=int32 cannot represent"):
        paddle.save_lod_tensor(tmp_path / "y", np.array([2**40]), dtype="int32")


@pytest.mark.parametrize("stem", ["lod_tensor", "lod_tensor_nested_int64"])
def test_lod_tensors(tmp_path, golden, stem):
    expected, ragged = (
        golden(f"files/{stem}.expected"),
        paddle.load_lod_tensor(FILES / f"{stem}.bin"),
    )
    np.testing.assert_array_equal(ragged.offsets, expected["lod0"])
    np.testing.assert_array_equal(ragged.innermost.offsets, expected.get("lod1", expected["lod0"]))
    np.testing.assert_array_equal(ragged.innermost.values, expected["data"], strict=True)
    padded = rx.Ragged.from_lengths(ragged.values, ragged.lengths, capacity=16)
    paddle.save_lod_tensor(tmp_path / "x", padded, dtype=expected["data"].dtype)
    assert (tmp_path / "x").read_bytes() == (FILES / f"{stem}.bin").read_bytes()


def test_selected_rows(tmp_path, golden):
    expected = golden("files/selected_rows.expected")
    rows = paddle.load_selected_rows(FILES / "selected_rows.bin")
    np.testing.assert_array_equal(rows.ids, expected["rows"])
    np.testing.assert_array_equal(rows.values, expected["values"])
    assert rows.shape[0] == expected["height"]
    padding = rx.SparseRows(jnp.array([rows.shape[0]]), jnp.ones((1, 2)), rows.shape[0])
    paddle.save_selected_rows(tmp_path / "x", rows + padding)
    assert (tmp_path / "x").read_bytes() == (FILES / "selected_rows.bin").read_bytes()


@pytest.mark.parametrize(
    ("name", "feeds"), [("bow_v1", 1), ("bow_v2.pdmodel", 1), ("bow_v3.json", 2)]
)
def test_describe(name, feeds):
    model = paddle.describe(FILES / name)
    stored = {v.name: (v.shape, v.dtype) for v in model.variables if v.persistable}
    assert stored == {k: (v.shape, "float32") for k, v in load_expected_params(name[:6]).items()}
    by_name = {v.name: v for v in model.variables}
    assert len(model.feeds) == feeds and by_name[model.feeds[0]].dtype == "int64"
    assert [by_name[fetch].shape for fetch in model.fetches] == [(-1, 2)]


def test_a_combined_file_must_match_its_program(tmp_path):
    write_program(tmp_path / "m.pdmodel", {"fc_2.w_0": [2], "fc_10.w_0": [2]})
    path = tmp_path / "m.pdiparams"

    def load(*arrays, size=None):
        paddle.save_params(path, {str(i): np.float32(array) for i, array in enumerate(arrays)})
        path.write_bytes(path.read_bytes()[:size])
        return paddle.load_params(path)

    assert load([1, 2], [3, 4])["fc_10.w_0"].tolist() == [1, 2]
    with pytest.raises(ValueError, match=r"m.pdiparams.*1 of 2 records.*'fc_2.w_0' is missing"):
        load([1, 2])
    with pytest.raises(ValueError, match=r"m.pdiparams.*more than the 2 records"):
        load([1, 2], [3, 4], [5, 6])
    with pytest.raises(ValueError, match=r"m.pdiparams.*'fc_2.w_0'.*truncated"):
        load([1, 2], [3, 4], size=-1)
    with pytest.raises(ValueError, match=r"m.pdiparams.*'fc_2.w_0' is float32\[3\]"):
        load([1, 2], [3, 4, 5])


def test_a_missing_variable_is_named(tmp_path):
    for name in ("bow_v1", "bow_v2", "bow_v3.pdparams"):
        assert list(paddle.load_params(FILES / name, names=["embedding_0.w_0"])) == [
            "embedding_0.w_0"
        ]
        with pytest.raises(ValueError, match=r"no variable 'fc_9.w_0'"):
            paddle.load_params(FILES / name, names=["fc_9.w_0"])
    assert paddle.load_params(FILES / "bow_v3.pdparams", names=["emb.weight"])["emb.weight"].any()
    with pytest.raises(ValueError, match="no variable 'b'"):
        paddle.save_params(tmp_path / "x", {"a": np.ones(1)}, names=["b"])
    shutil.copytree(FILES / "bow_v1", tmp_path / "v1", ignore=shutil.ignore_patterns("fc_1.b_0"))
    with pytest.raises(FileNotFoundError, match=r"'fc_1.b_0'"):
        paddle.load_params(tmp_path / "v1")


def test_a_variable_cannot_name_a_file_outside_its_model(tmp_path):
    (tmp_path / "model").mkdir()
    paddle.save_lod_tensor(tmp_path / "outside", np.ones(1, np.float32))
    write_program(tmp_path / "model" / "__model__", {"../outside": [1]})
    with pytest.raises(ValueError, match="names no file in the directory"):
        paddle.load_params(tmp_path / "model")


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_pickles_of_each_protocol(tmp_path, protocol):
    arrays = {"f": np.arange(6.0).reshape(2, 3).T, "e": np.zeros(0, "i8"), "s": np.array(True)}
    stored = collections.OrderedDict(arrays | {"t@@.0": np.ones(4), "t@@.1": np.zeros(2)})
    stored["UnpackBigParamInfor@@"] = {"t": {"OriginShape": (3, 2), "slices": ["t@@.0", "t@@.1"]}}
    (tmp_path / "x.pdparams").write_bytes(pickle.dumps(stored, protocol))
    joined = np.array([[1.0, 1], [1, 1], [0, 0]])
    assert_identical(paddle.load_params(tmp_path / "x.pdparams"), arrays | {"t": joined})


def test_layers_that_share_variable_names_are_distinct(golden):
    path, expected = FILES / "same_names.pdparams", golden("files/same_names.expected")
    assert_identical(paddle.load_params(path), expected)
    for name, array in expected.items():
        assert_identical(paddle.load_params(path, names=[name]), {name: array})
    with pytest.raises(ValueError, match=r"several arrays.*'0.weight', '1.weight'"):
        paddle.load_params(path, names=["linear_0.w_0"])


def test_a_parameter_that_is_not_persistable_has_no_record(golden):
    assert_identical(paddle.load_params(FILES / "lstm_v3.json"), golden("files/lstm_v3.expected"))


@pytest.mark.parametrize("protocol", [2, 4])
def test_nested_checkpoints(tmp_path, protocol):
    class Tensor:  # As `paddle.save` pickles one that is not in a plain state dict.
        def __reduce__(self):
            return tuple, (("linear_0.w_0", np.eye(2)),)

    def load(stored, **options):
        (tmp_path / "x.pdparams").write_bytes(pickle.dumps(stored, protocol))
        return paddle.load_params(tmp_path / "x.pdparams", **options)

    metadata = {"epoch": 3, "best": np.float64(0.5), "history": {1: [0.2, "a"]}, "tag": b"x"}
    model = {"model": {"fc.weight": Tensor()}} | metadata
    assert_identical(load(model), {"linear_0.w_0": np.eye(2)})
    assert_identical(load(model, names=["fc.weight"]), {"fc.weight": np.eye(2)})
    assert_identical(load({"model": {"w": np.ones(2)}}), {"w": np.ones(2)})
    two = {"model": {"w": np.ones(2)}, "ema": [{"w": np.zeros(2)}]}
    assert_identical(load(two), {"model/w": np.ones(2), "ema/0/w": np.zeros(2)})


def test_every_format_is_reached_from_the_package_alone():
    script = "import rowax as rx; rx.io.vectors.load_vectors, rx.io.paddle.load_params"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_pickle_may_contain_only_arrays(tmp_path):
    class Command:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for stored, cause in [
        ({"w": Command()}, "mkdir, which is not allowed"),
        ({"w": np.array([1, None])}, "w is not numeric"),
        ({"w": 3}, "contains no dict of arrays"),
        ([np.ones(2)], "not a dict"),
    ]:
        (tmp_path / "x.pdparams").write_bytes(pickle.dumps(stored, 4))
        with pytest.raises(ValueError, match=cause):
            paddle.load_params(tmp_path / "x.pdparams")
    assert not (tmp_path / "ran").exists()


def make_tensor_header(dims):
    desc = schema.make_message("TensorDesc", dtype=5, dims=dims).SerializeToString()
    return struct.pack("<IQIi", 0, 0, 0, len(desc)) + desc


@pytest.mark.parametrize(
    ("load", "data"),
    [
        (paddle.load_lod_tensor, make_tensor_header([2**28])),
        (paddle.load_lod_tensor, make_tensor_header([2**62, 4])),
        (paddle.load_lod_tensor, make_tensor_header([-1, -1])),
        (paddle.load_lod_tensor, struct.pack("<IQ", 0, 2**40)),
        (paddle.load_lod_tensor, struct.pack("<IQQ", 0, 1, 2**30)),
        (paddle.load_lod_tensor, struct.pack("<IQIi", 0, 0, 0, 2**30)),
        (paddle.load_selected_rows, struct.pack("<IQ", 0, 2**27)),
        (paddle.load_params, b"\x80\x04\x8e" + struct.pack("<Q", 2**30)),
        (paddle.load_params, b"\x80\x04Nr" + struct.pack("<I", 2**26)),
    ],
)
def test_sizes_larger_than_the_file_allocate_nothing(tmp_path, load, data):
    (tmp_path / "x.pdparams").write_bytes(data + bytes(4))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"x.pdparams"):
            load(tmp_path / "x.pdparams")
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


LOADERS = {
    "lod_tensor.bin": paddle.load_lod_tensor,
    "lod_tensor_nested_int64.bin": paddle.load_lod_tensor,
    "selected_rows.bin": paddle.load_selected_rows,
    **dict.fromkeys(
        ["bow_v2.pdiparams", "bow_v2.pdmodel", "bow_v3.json", "bow_v3.pdparams"], paddle.load_params
    ),
}


@pytest.mark.parametrize("name", LOADERS)
def test_truncated_and_altered_files_read_correctly_or_raise(tmp_path, name):
    for file in FILES.glob(f"{Path(name).stem}.*"):
        shutil.copy(file, tmp_path)
    path, load, rng = tmp_path / name, LOADERS[name], np.random.default_rng(0)
    contents, original = path.read_bytes(), load(path)

    def try_load(data):
        path.write_bytes(data)
        try:
            return load(path)
        except ValueError as error:
            assert Path(name).stem in str(error) and str(error).isprintable()

    for size in rng.choice(len(contents), min(len(contents), 100), replace=False):
        if (loaded := try_load(contents[:size])) is not None:
            assert_identical(loaded, original)
    for position in rng.integers(len(contents), size=300):
        altered = bytearray(contents)
        altered[position] ^= rng.integers(1, 256)
        if (loaded := try_load(altered)) is None:
            continue
        if isinstance(loaded, dict):
            # The formats have no checksum, so one byte of a value or one name may change.
            assert len(loaded) == len(original)
            shared_names = loaded.keys() & original.keys()
            assert len(shared_names) >= len(original) - 1 or not shared_names
            expected, actual = ([x.tobytes() for x in p.values()] for p in (original, loaded))
            if len(shared_names) < len(original):
                assert sorted(actual) == sorted(expected)
                continue
            expected, actual = (
                np.frombuffer(b"".join(params[key].tobytes() for key in original), np.uint8)
                for params in (original, loaded)
            )
            assert (expected != actual).sum() <= 1
        elif isinstance(loaded, rx.Ragged):
            assert len(loaded.to_lists()) == len(original)
        else:
            assert loaded.values.shape == original.values.shape
