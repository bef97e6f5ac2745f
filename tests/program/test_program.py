import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xxhash

import rowax as rx
from rowax._src import kernels
from rowax._src.program import flat

ADAM = optax.adam(0.1)


def init(key):
    key, subkey = jax.random.split(key)
    params = {"table": jax.random.normal(subkey, (9, 4)), "out": jnp.ones((4, 3), jnp.bfloat16)}
    return {"params": params, "optimizer": ADAM.init(params), "key": key, "count": 0}


def compute_scores(params, batch):
    words = batch["words"]
    rows = jnp.where(words.mask[:, None], params["table"][words.values], 0)
    return jax.ops.segment_sum(rows, words.segment_ids, words.num_sequences) @ params["out"]


def step(state, batch):
    key, subkey = jax.random.split(state["key"])

    def compute_loss(params):
        noise = batch["scale"] * jax.random.normal(subkey, (3,))
        return jnp.mean(
            (compute_scores(params, batch) + noise + batch["shift"] - batch["target"]) ** 2
        )

    loss, grads = jax.value_and_grad(compute_loss)(state["params"])
    updates, optimizer = ADAM.update(grads, state["optimizer"])
    params = optax.apply_updates(state["params"], updates)
    state = {"params": params, "optimizer": optimizer, "key": key, "count": state["count"] + 1}
    return state, {"loss": loss}


def predict(state, batch):
    doubled = batch["words"].with_values(batch["words"].values * 2)
    return {"scores": compute_scores(state["params"], batch), "doubled": doubled}


def create_batch(lists):
    return {
        "words": rx.Ragged.from_lists(lists),
        "target": np.ones((len(lists), 3), np.float32),
        "shift": np.arange(3, dtype=np.float32),
        "scale": np.float32(0.5),
    }


BATCH = create_batch([[1, 2], [3]])
TRAINED = init(jax.random.key(5))
OPTIONS = {"feeds": BATCH, "fixed": ["shift"], "predict_feeds": ["words"], "bounds": {"words": 9}}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "program"
    rx.program.export(path, init, step, predict, state=TRAINED, metadata={"task": "toy"}, **OPTIONS)
    return path


@pytest.fixture(scope="module")
def program(saved):
    return rx.program.load(saved)


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def edit_manifest(directory, **fields):
    file = directory / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def test_matches_the_functions_on_any_batch_size_and_capacity(program):
    state, expected = program.init(7), init(jax.random.key(7))
    for lists in ([[8]], [[1, 1, 2], [], [3, 4, 5, 6, 7], [0], []]):
        state, fetches = program.step(state, create_batch(lists))
        expected, reference = jax.jit(step)(expected, create_batch(lists))
        np.testing.assert_allclose(fetches["loss"], reference["loss"], rtol=1e-5)
    np.testing.assert_allclose(state["params/table"], expected["params"]["table"], atol=1e-5)
    np.testing.assert_array_equal(state["key"], jax.random.key_data(expected["key"]))
    assert state["count"] == state["optimizer/0/count"] == 2
    fetches = program.predict(state, {"words": BATCH["words"]})
    np.testing.assert_allclose(
        fetches["scores"], compute_scores(expected["params"], BATCH), atol=1e-4
    )
    assert fetches["doubled"].to_lists() == [[2, 4], [6]]


def test_a_step_updates_its_state_in_place(program):
    state = program.init()
    address = state["params/table"].unsafe_buffer_pointer()
    state, _ = program.step(state, BATCH)
    assert state["params/table"].unsafe_buffer_pointer() == address


def test_manifest(saved):
    manifest, variable = rx.program.read_manifest(saved), rx.program.Variable
    assert variable("params/out", (4, 3), "bfloat16", persistable=True) in manifest.variables
    assert manifest.feeds == (
        variable("words", (-1,), "int32", lod_level=1),
        variable("target", (-1, 3), "float32"),
        variable("shift", (3,), "float32"),
        variable("scale", (), "float32"),
    )
    assert manifest.fetches == (variable("loss", (), "float32"),)
    assert variable("scores", (-1, 3), "float32") in manifest.predict_fetches
    assert manifest.metadata == {"task": "toy"}


def test_plain_jax_calls_it_on_three_platforms_and_it_contains_no_source_path(saved, program):
    for file in [*saved.glob("*.jax"), *saved.glob("*.mlirbc")]:
        assert b".py" not in file.read_bytes()
    exported = jax.export.deserialize(bytearray((saved / "predict.jax").read_bytes()))
    assert exported.platforms == ("cpu", "cuda", "tpu")
    fetches = exported.call(program.state, {"words": jax.tree.leaves(BATCH["words"])})
    np.testing.assert_allclose(
        fetches["scores"][0], compute_scores(TRAINED["params"], BATCH), atol=1e-4
    )


def test_stored_weights_are_mapped_and_are_all_that_predict_needs(program):
    assert sorted(program.state) == ["params/out", "params/table"]
    for name, stored in program.state.items():
        assert isinstance(stored, np.memmap) and not stored.flags.writeable
        reference = np.asarray(TRAINED["params"][name.removeprefix("params/")])
        np.testing.assert_array_equal(np.asarray(stored), reference, strict=True)
    fetches = program.predict(program.state, BATCH)
    np.testing.assert_allclose(
        fetches["scores"], compute_scores(TRAINED["params"], BATCH), atol=1e-4
    )
    table = program.state["params/table"]
    assert program._device_state["params/table"].unsafe_buffer_pointer() == table.ctypes.data
    with pytest.raises(ValueError, match="'params/out' is missing in the state argument"):
        program.predict({"params/table": table}, BATCH)


@pytest.mark.default_flags
def test_training_continues_from_stored_weights_without_modifying_their_files(saved, program):
    state, _ = program.step(program.init() | program.state, BATCH)
    change_per_row = np.abs(state["params/table"] - TRAINED["params"]["table"]).max(1)
    np.testing.assert_allclose(change_per_row, [0, 0.1, 0.1, 0.1, 0, 0, 0, 0, 0], atol=1e-5)
    stored = rx.program.read_state(saved)["params/table"]
    np.testing.assert_array_equal(stored, TRAINED["params"]["table"])


def test_a_program_that_only_serves(tmp_path):
    def predict(state, batch):
        noise = jax.random.normal(state["key"], ()) + state["shift"] + state["none"].sum()
        return jnp.linalg.solve(state["matrix"], batch["x"].T).T + noise

    state = {"matrix": np.array([[2.0, 0], [1, 1]]).T, "key": jax.random.key(1), "shift": 2}
    state |= {"none": np.zeros((0, 2)), "unread": np.ones(5)}
    words, batch = rx.data.Vocabulary(["a"]), {"x": np.ones((3, 2), np.float32)}
    rx.program.export(tmp_path, predict=predict, feeds=batch, state=state, assets={"words": words})
    program = rx.program.load(tmp_path)
    assert sorted(program.state) == ["key", "matrix", "none", "shift"]
    assert rx.data.Vocabulary.load(tmp_path / "words").words == words.words
    # A new process has not loaded LAPACK for any other reason.
    script = """
import sys, numpy as np, rowax as rx
program = rx.program.load(sys.argv[1])
print(program.predict(program.state, {"x": np.ones((3, 2))})["output"].tolist())
"""
    stdout = subprocess.check_output([sys.executable, "-c", script, tmp_path])
    np.testing.assert_allclose(json.loads(stdout), predict(state, batch), rtol=1e-5)
    with pytest.raises(ValueError, match="without a step"):
        program.step(program.state, batch)
    (tmp_path / "words").write_text("b\n")
    with pytest.raises(ValueError, match="words is corrupt"):
        rx.program.load(tmp_path)


def test_no_program_depends_on_jaxs_container(saved, monkeypatch):
    old = Path(__file__).parents[1] / "fixtures" / "program-v1"
    startup = jax.export.deserialize(bytearray((old / "startup.jax").read_bytes()))
    expected = startup.call(np.uint32(3))
    monkeypatch.delattr(jax.export, "deserialize")
    jax.tree.map(np.testing.assert_array_equal, rx.program.load(old).init(3), expected)
    assert rx.program.load(saved).init()["count"] == 0


def test_nested_sequences(tmp_path):
    def count_words(state, batch):
        return state + batch["documents"].values.offsets[-1], batch["documents"].lengths

    example = {"documents": rx.Ragged.from_lists([[[1], [2, 3]], [[4]]])}
    rx.program.export(tmp_path, lambda key: jnp.int32(0), count_words, feeds=example)
    program = rx.program.load(tmp_path)
    batch = {"documents": rx.Ragged.from_lists([[[1, 2, 3], [4]], [], [[5, 6], [7], [8, 9]]])}
    state, fetches = program.step(program.init(), batch)
    assert state["state"] == 9
    assert fetches["output"].tolist() == [2, 0, 3]
    with pytest.raises(ValueError, match="without a predict"):
        program.predict(state, batch)


def init_sparse_model(key):
    params = {"table": jax.random.normal(key, (9, 4)), "out": jnp.ones((9, 4))}
    return params, SPARSE.init(params)


def run_sparse_step(state, batch):
    def compute_loss(params):
        rows = rx.lookup(params["table"], batch["words"])  # Its gradient needs the capacity.
        pooled = rx.sequence_pool(rows, "mean") * rx.lookup_pool(params["out"], batch["words"])
        return jnp.sum(jnp.tanh(pooled))

    loss, grads = rx.value_and_grad(compute_loss)(state[0])
    updates, moments = SPARSE.update(grads, state[1], state[0])
    return (optax.apply_updates(state[0], updates), moments), {"loss": loss}


SPARSE = optax.chain(
    rx.optim.lazy_adam(0.1, tables="table"), rx.optim.rowwise_adagrad(-0.1, tables="table")
)


@pytest.mark.default_flags
def test_kernels_are_lowered_again_only_if_their_versions_match(tmp_path, monkeypatch):
    batch = {"words": rx.Ragged.from_lists([[1, 1, 2], [], [3, 8]], capacity=8)}
    example = {"words": BATCH["words"]}
    rx.program.export(
        tmp_path, init_sparse_model, run_sparse_step, feeds=example, platforms=["cpu"]
    )
    with kernels.record_choices() as jitted:
        expected = jax.jit(run_sparse_step)(init_sparse_model(jax.random.key(0)), batch)

    def get_lowered_kernels():
        program = rx.program.load(tmp_path)
        state = program.init()
        address = state["0/table"].unsafe_buffer_pointer()
        with kernels.record_choices() as choices:
            state, fetches = program.step(state, batch)
        assert state["0/table"].unsafe_buffer_pointer() == address
        np.testing.assert_allclose(fetches["loss"], expected[1]["loss"], rtol=1e-5)
        for name, reference in flat.flatten_state(expected[0]).items():
            np.testing.assert_allclose(state[name], reference, rtol=1e-4, atol=1e-6)
        return set(choices)

    assert get_lowered_kernels() >= set(jitted) and "update" in {choice.kernel for choice in jitted}
    monkeypatch.setattr(kernels.update, "version", kernels.update.version + 1)
    with pytest.warns(UserWarning, match="kernel update, .* Export the program again"):
        assert "update" not in {choice.kernel for choice in get_lowered_kernels()}


def test_a_sparse_step_runs_in_a_new_process_that_registers_nothing(tmp_path):
    tx = rx.optim.adagrad(0.1)

    def init(key):
        table = jnp.array([[1.0], [2.0], [4.0], [8.0]])
        return table, tx.init(table)

    def step(state, batch):
        table, moments = state
        loss, grads = rx.value_and_grad(lambda t: rx.lookup_pool(t, batch["ids"]).sum())(table)
        updates, moments = tx.update(grads, moments, table)
        return (optax.apply_updates(table, updates), moments), {"loss": loss}

    rx.program.export(tmp_path, init, step, feeds={"ids": rx.Ragged.from_lists([[1]])})
    script = """
import json, sys, rowax as rx
program = rx.program.load(sys.argv[1])
state, fetches = program.step(program.init(), {"ids": rx.Ragged.from_lists([[0, 2], [2]])})
assert not {"flax", "optax"} & sys.modules.keys()
print(json.dumps([float(fetches["loss"]), *state["0"].ravel().tolist()]))
"""
    stdout = subprocess.check_output([sys.executable, "-c", script, tmp_path])
    np.testing.assert_allclose(json.loads(stdout), [9, 0.9, 2, 3.9, 8], atol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"word": 1}, "no feed 'word'; its feeds are ['words', "),
        ({"target": None}, "'target', float32[-1, 3], is missing"),
        ({"target": np.ones((2, 4))}, "must be float32[-1, 3], but is float64[2, 4]"),
        ({"target": np.ones(2, np.float32)}, "must be float32[-1, 3], but is float32[2]"),
        ({"target": np.ones((2, 3), int)}, "must have dtype float32, but has int64"),
        ({"target": jnp.ones((2, 3), jnp.bfloat16)}, "must have dtype float32, but has bfloat16"),
        ({"target": np.ones((3, 3))}, "differ in batch size: {'words': 2, 'target': 3}"),
        ({"target": np.ones((0, 3))}, "'target' is empty"),
        ({"shift": np.ones(2)}, "must be float32[3]"),
        ({"words": np.ones(2, int)}, "must be Ragged of int32[-1], but is int64[2]"),
        ({"words": rx.Ragged.from_lists([[1.5], [2]])}, "must have dtype int32"),
        ({"words": rx.Ragged.from_lists([[1], [9]])}, "contains 9, outside [0, 9), in example 1"),
        ({"words": jax.device_put(rx.Ragged.from_lists([[1], [9]]))}, "contains 9, outside"),
        ({"words": rx.Ragged.from_lengths(np.zeros(0, int), [0, 0])}, "'words' has capacity 0"),
        (
            {"words": rx.Ragged.unchecked(np.array([1, 2**32]), np.arange(3))},
            "4294967296 overflows",
        ),
    ],
)
def test_an_invalid_feed_is_named_and_the_state_is_not_donated(program, change, message):
    state = program.init()
    batch = {name: feed for name, feed in (BATCH | change).items() if feed is not None}
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        program.step(state, batch)
    assert not state["params/table"].is_deleted()


def test_host_values_are_narrowed_and_padding_ids_ignored(program):
    host_batch = {
        "words": rx.Ragged([1, 2, 3, 99], [0, 2, 3]),
        "target": [[1.0] * 3] * 2,
        "scale": 0.5,
    }
    assert (
        program.step(program.init(), BATCH | host_batch)[1]
        == program.step(program.init(), BATCH)[1]
    )


def test_a_wrong_state_is_named(program):
    state = program.init() | {"params/table": jnp.ones((8, 4))}
    with pytest.raises(ValueError, match=re.escape("'params/table' is float32[8, 4] in the state")):
        program.step(state, BATCH)


@pytest.mark.parametrize(
    ("wrong_step", "options", "message"),
    [
        (lambda state, batch: state, {}, "must return the pair"),
        (lambda state, batch: (state | {"count": 0.5}, {}), {}, "'count' is float32"),
        (step, {"state": TRAINED}, "state together with predict"),
        (step, {"predict": predict, "state": {"count": 1}}, "'params/out' is missing"),
        (step, {"assets": {"main.jax": None}}, "needs an unused file name"),
        (step, {"fixed": []}, "Name in `fixed`"),
        (step, {"bounds": {"wrods": 3}}, "no feed 'wrods'"),
    ],
)
def test_a_failed_export_leaves_nothing(tmp_path, wrong_step, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rx.program.export(tmp_path / "out", init, wrong_step, **OPTIONS | options)
    assert not list(tmp_path.iterdir())


def test_overwrite_is_required_and_replaces_only_a_program(copy):
    def export(path, **options):
        feeds = {"x": np.ones(1)}
        rx.program.export(path, lambda _: 0.0, lambda s, b: (s, {}), feeds=feeds, **options)

    with pytest.raises(FileExistsError, match="already contains a program"):
        export(copy)
    with pytest.raises(FileExistsError, match="not an empty"):
        export(copy.parent, overwrite=True)
    (copy / "vocab.txt").write_text("unrelated")
    with pytest.raises(FileExistsError, match=r"vocab\.txt is not part of the program"):
        export(copy, overwrite=True)
    (copy / "vocab.txt").unlink()
    (copy.parent / "other").mkdir()
    (copy.parent / "other" / "manifest.json").write_text('{"name": "someone else"}')
    with pytest.raises(FileExistsError, match="not an empty"):
        export(copy.parent / "other", overwrite=True)
    export(copy, overwrite=True)
    assert [feed.name for feed in rx.program.read_manifest(copy).feeds] == ["x"]


def test_a_program_too_new_for_this_jax_still_gives_its_weights(copy):
    # The producer string and each operation name carry StableHLO's versions.
    contents = re.sub(rb"StableHLO_v\d", b"StableHLO_v9", (copy / "main.mlirbc").read_bytes())
    contents = contents.replace(b"func_v1", b"func_v9")
    (copy / "main.mlirbc").write_bytes(contents)
    checksums = rx.program.read_manifest(copy).checksums
    checksums["main.mlirbc"] = xxhash.xxh3_128_hexdigest(contents)
    edit_manifest(copy, checksums=checksums, jax_version="9.0.0")
    with pytest.raises(ValueError, match=r"exported by JAX 9\.0\.0, and the installed JAX"):
        rx.program.load(copy)
    stored = rx.program.read_state(copy)["params/table"]
    np.testing.assert_array_equal(stored, TRAINED["params"]["table"])


def test_a_manifest_too_new_for_this_rowax(copy):
    edit_manifest(copy, version=4)
    with pytest.raises(ValueError, match=r"format version 4.*Upgrade rowax"):
        rx.program.load(copy)


@pytest.mark.parametrize("name", ["manifest.json", "main.mlirbc", "predict.jax", "state-1.npy"])
def test_a_corrupt_file_is_named(copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:-20])
    with pytest.raises(ValueError, match=f"{name} is corrupt"):
        rx.program.load(copy)


@pytest.mark.parametrize("corruption", ["zeroed", "swapped"])
def test_weights_are_verified_unless_verify_is_false(tmp_path, corruption):
    def predict(state, batch):
        return state["scale"] * batch["x"] + state["shift"]

    state = {"scale": np.full(2, 3, np.float32), "shift": np.ones(2, np.float32)}
    rx.program.export(tmp_path, predict=predict, feeds={"x": np.ones((1, 2))}, state=state)
    scale_file, shift_file = tmp_path / "state-0.npy", tmp_path / "state-1.npy"
    scale_bytes, shift_bytes = scale_file.read_bytes(), shift_file.read_bytes()
    if corruption == "zeroed":
        scale_file.write_bytes(scale_bytes[:-8] + bytes(8))
    else:
        scale_file.write_bytes(shift_bytes)
        shift_file.write_bytes(scale_bytes)
    for open_program in (rx.program.load, rx.program.read_state):
        with pytest.raises(ValueError, match=r"state-0\.npy is corrupt"):
            open_program(tmp_path)
    expected = [0, 0] if corruption == "zeroed" else [1, 1]
    assert rx.program.load(tmp_path, verify=False).state["scale"].tolist() == expected
    assert rx.program.read_state(tmp_path, verify=False)["scale"].tolist() == expected


@pytest.mark.parametrize("function", ["step", "predict"])
def test_export_writes_nothing_if_a_function_fails_on_the_example(tmp_path, monkeypatch, function):
    def raise_error(*_):
        raise RuntimeError(f"{function} failed")

    monkeypatch.setattr(rx.program.Program, function, raise_error)
    functions = lambda _: 0.0, lambda state, _: (state, {}), lambda _, batch: batch["x"]
    with pytest.raises(RuntimeError, match=f"{function} failed"):
        rx.program.export(tmp_path / "parent" / "program", *functions, feeds={"x": np.ones(1)})
    assert not list(tmp_path.iterdir())


def test_export_for_a_platform_that_is_absent(tmp_path):
    options = {"feeds": {"x": np.ones(1)}, "state": {}, "platforms": ["tpu"]}
    rx.program.export(tmp_path, predict=lambda _, batch: batch["x"] + 1, **options)
    with pytest.raises(ValueError, match=r"exported for \['tpu'\], not for cpu"):
        rx.program.load(tmp_path).predict({}, options["feeds"])


def test_cumulative_sums_need_no_newer_stablehlo(tmp_path):
    def predict(state, batch):
        return jnp.cumsum(state) + jax.lax.cumsum(batch["x"], axis=0, reverse=True)

    batch = {"x": np.ones((2, 3), np.float32)}
    rx.program.export(tmp_path, predict=predict, feeds=batch, state=np.arange(3.0))
    bytecode = (tmp_path / "predict.mlirbc").read_bytes()
    assert b"StableHLO_v1.17.0" in bytecode and b"chlo.scan" not in bytecode
    program = rx.program.load(tmp_path)
    assert program.predict(program.state, batch)["output"].tolist() == [[2, 3, 5], [1, 2, 4]]


def test_load_rejects_a_directory_without_a_program():
    with pytest.raises(FileNotFoundError, match="not a saved program"):
        rx.program.load(Path(__file__).parent)


# This fixture is older than any kernel version, so it runs its saved reference implementations.
@pytest.mark.filterwarnings("ignore:The program uses version 04d016bd84092fab")
def test_a_stored_program_of_version_2_trains_and_serves():
    program = rx.program.load(Path(__file__).parents[1] / "fixtures" / "program-v2")
    batch = {"ids": rx.Ragged.from_lists([[0, 2], [2]])}
    assert program.predict(program.state, batch)["pooled"].tolist() == [[17, 34], [16, 32]]
    state, fetches = program.step(program.init(), batch)
    assert fetches["loss"] == 19 and state["table"].tolist() == [[-0.5, 0.5], [2, 3], [3, 4]]


def test_a_feed_may_be_the_table_of_a_lookup(tmp_path):
    def predict(_, batch):
        return rx.lookup(batch["rows"], batch["ids"])

    example = {"rows": np.ones((1, 1)), "ids": [0]}
    rx.program.export(tmp_path, predict=predict, feeds=example, state={})
    batch = {"rows": [[1.0], [2.0], [4.0]], "ids": [2, 0, 2]}
    assert rx.program.load(tmp_path).predict({}, batch)["output"].tolist() == [[4], [1], [4]]
