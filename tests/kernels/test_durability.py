import concurrent.futures
import multiprocessing
import os
import resource
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_array_equal

import rowax as rx

TX = rx.optim.adagrad(0.1)
CACHED_CODE = """
import numpy, rowax
assert rowax.lookup(numpy.eye(4, dtype="f"), [2])[0, 2] == 1
assert rowax.data.tokenize("A film") == ["a", "film"]
"""


def start_python(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "JAX_PLATFORMS": "cpu", **{k: str(v) for k, v in environment.items()}},
        stderr=subprocess.PIPE,
        text=True,
    )


def assert_success(*processes):
    for process in processes:
        errors = process.communicate(timeout=900)[1]
        assert process.returncode == 0, errors


@jax.jit(donate_argnums=(0, 1))
def run_step(tables, state, ids):
    def compute_loss(tables):
        return sum(jnp.sin(rx.lookup_pool(table, ids)).sum() for table in tables)

    updates, state = TX.update(rx.grad(compute_loss)(tables), state)
    return optax.apply_updates(tables, updates), state


def train_tables(batches, count=4):
    with jax.default_device(jax.devices("cpu")[0]):
        tables = [jnp.full((1000, 8), 0.1 * n) for n in range(count)]
        state = TX.init(tables)
        for ids in batches:
            tables, state = run_step(tables, state, ids)
        return np.asarray(tables)


def test_steps_from_several_threads_are_bitwise_identical():
    batches = np.random.default_rng(0).integers(0, 1000, (20, 1024, 32), np.int32)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(train_tables, [batches] * 4))
    assert_array_equal(results, [train_tables(batches)] * 4)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_repeated_steps_do_not_leak_memory():
    def get_resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    ids = np.zeros((128, 32), np.int32)
    train_tables([ids] * 2000, count=1)
    before = get_resident_bytes()
    train_tables([ids] * 20_000, count=1)
    assert get_resident_bytes() - before < 5 * 2**20


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_loader_processes_can_pack_batches_while_kernels_are_loaded(method):
    lists = [[[1, 2], [3]], [[4], [5, 6]]]
    expected = train_tables(map(rx.Ragged.from_lists, lists), count=1)
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert_array_equal(train_tables(pool.imap(rx.Ragged.from_lists, lists), count=1), expected)


@pytest.mark.skipif(
    os.sysconf("SC_PHYS_PAGES") * resource.getpagesize() < 12 * 2**30, reason="needs 4 GiB"
)
def test_a_table_of_more_than_two_billion_elements():
    @jax.jit(donate_argnums=0)
    def add_ones(table, ids):
        return table + rx.grad(lambda table: rx.lookup_pool(table, ids).sum())(table)

    last = 2**25 + 6
    table = add_ones(jnp.zeros((last + 1, 64), jnp.bfloat16), np.array([[last, last, 1]]))
    assert_array_equal(rx.lookup(table, [last, last - 1, 6, 1]).sum(1), [128, 0, 0, 64])


def test_kernel_cache_is_shared_and_recovers_from_corruption(tmp_path):
    assert_success(*(start_python("-c", CACHED_CODE, NUMBA_CACHE_DIR=tmp_path) for _ in range(2)))
    assert_success(start_python("-c", CACHED_CODE, NUMBA_CACHE_DIR=tmp_path))
    written = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*.nbc")}
    assert_success(start_python("-c", CACHED_CODE, NUMBA_CACHE_DIR=tmp_path))
    assert written
    assert written == {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*.nbc")}

    for index, file in enumerate(written):
        contents = file.read_bytes()
        half = len(contents) // 2
        file.write_bytes(contents[:half] + (bytes(64) + contents[half + 64 :]) * (index % 2))
    assert_success(start_python("-c", CACHED_CODE, NUMBA_CACHE_DIR=tmp_path))


def test_kernels_compile_where_no_cache_can_be_written(tmp_path):
    # Permissions do not stop root, but nobody can create a directory inside a file.
    (tmp_path / "file").touch()
    locator = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}
    assert_success(
        start_python("-c", CACHED_CODE, NUMBA_CACHE_DIR=tmp_path / "file" / "cache", **locator)
    )


@pytest.mark.parametrize(
    ("setup", "environment"),
    [("", {"NUMBA_DISABLE_JIT": 1}), ("import numba.extending; del numba.extending.intrinsic", {})],
)
def test_operators_fall_back_to_xla_without_a_usable_numba(setup, environment):
    code = f"""{setup}
import numpy, rowax
from rowax._src import kernels
with kernels.record_choices() as choices:
    assert rowax.lookup(numpy.eye(4, dtype="f"), [2])[0, 2] == 1
assert {{choice.backend for choice in choices}} == {{"xla"}}
"""
    assert_success(start_python("-c", code, **environment))


def test_an_untested_numba_version_gets_no_private_overrides(tmp_path):
    code = f"""import sys, numba
numba.version_info = numba.version_info._replace(short=(9, 0))
{CACHED_CODE}
assert "rowax._src.backends.numba.compiler" not in sys.modules
"""
    assert_success(start_python("-c", code, NUMBA_CACHE_DIR=tmp_path))


def test_invalid_inputs_cause_no_out_of_bounds_access():
    assert_success(start_python(Path(__file__).with_name("invalid_inputs.py"), NUMBA_BOUNDSCHECK=1))
