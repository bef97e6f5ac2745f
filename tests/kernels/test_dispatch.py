import json
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from kernels.cases.registry import Variant, build_case
from numpy.testing import assert_array_equal

import rowax as rx
from rowax._src import dispatch, kernels
from rowax._src.kernels import selection
from rowax._src.kernels.kernel import KERNELS, restore_call

TABLE = jax.ShapeDtypeStruct((100_000, 8), jnp.float32)
BAGS = rx.Ragged.from_lengths(np.arange(8192, dtype=np.int32), [32] * 256)


def pooled(table):
    return rx.lookup_pool(table, BAGS)


def test_tuned_kernels_are_the_default_on_the_cpu_only_where_allowed():
    function = jax.jit(pooled)

    def text():
        return function.trace(TABLE).lower(lowering_platforms=("cpu",)).as_text()

    assert "rowax_kernel" in text()
    with rx.implementation("xla"):
        assert "rowax_kernel" not in text()
    assert "rowax_kernel" not in jax.export.export(function, platforms=["cpu"])(TABLE).mlir_module()
    with pytest.raises(ValueError, match="'auto', 'xla', 'numba'"), rx.implementation("cuda"):
        pass


@pytest.mark.parametrize(
    ("size", "num_rows"), [(0, 5), (1, 1), (7, 2**31 - 1), (300, 17), (70_000, 10**7), (70_000, 3)]
)
def test_grouping_equals_a_stable_sort(size, num_rows, kernel_set):
    ids = np.random.default_rng(0).integers(-1, num_rows + 1, size).astype(np.int32)
    valid = np.flatnonzero((ids >= 0) & (ids < num_rows))
    distinct, counts = np.unique(ids[valid], return_counts=True)
    groups = jax.device_get(kernels.group(jnp.asarray(ids), num_rows=num_rows))
    assert_array_equal(groups.ids, [*distinct, *[num_rows] * (min(size, num_rows) - len(distinct))])
    assert_array_equal(np.diff(groups.starts)[: len(counts)], counts)
    assert_array_equal(groups.order[: len(valid)], valid[np.argsort(ids[valid], kind="stable")])


@pytest.mark.parametrize("width", [3, 100])
def test_widths_that_fill_no_register(width, kernel_set):
    rng = np.random.default_rng(0)
    table, ids = rng.normal(size=(50, width)).astype(np.float32), rng.integers(0, 50, (900, 8))
    tx = rx.optim.rowwise_adagrad(1.0, tables=True, eps=0)
    gradient = rx.grad(lambda t: (rx.lookup_pool(t, ids) ** 2).sum())(table)
    dense = np.asarray(jax.grad(lambda t: (t[ids].sum(1) ** 2).sum())(table))
    actual = optax.apply_updates(table, tx.update(gradient, tx.init(table))[0])
    expected = table - dense / np.sqrt((dense**2).mean(1, keepdims=True))
    rx.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "width", "name", "backend", "reason"),
    [
        ("float32", 8, "auto", "numba", ""),
        ("float32", 8, "xla", "xla", "asks for it"),
        ("float16", 8, "auto", "xla", "does not take float16"),
        ("float32", 1031, "auto", "xla", "rows of 1031 values"),
    ],
)
def test_each_choice_of_back_end_is_recorded_with_its_reason(dtype, width, name, backend, reason):
    with rx.implementation(name), kernels.record_choices() as choices:
        traced = jax.jit(lambda table: pooled(table)).trace(
            jax.ShapeDtypeStruct((9000, width), dtype)
        )
        traced.lower(lowering_platforms=("cpu",))
    (choice,) = (choice for choice in choices if choice.kernel == "pool")
    assert choice.backend == backend
    assert reason in choice.reason


BACKEND_SOURCE = """
import jax.numpy as jnp

from rowax._src.dispatch import UnsupportedError
from rowax._src.kernels.logsumexp.base import negatives_logsumexp
from rowax._src.kernels.selection import Implementation


def run_forward(queries, *_):
    if queries.shape[1] != 2:
        raise UnsupportedError("its width must be 2")
    return jnp.full(len(queries), -7.0)


def run_backward(queries, _, rows, bias, *rest):
    return jnp.full_like(queries, rest[2][0]), 0 * rows, 0 * bias, None


negatives_logsumexp.implementations.append(
    Implementation("custom", run_forward, {is_default}, run_backward)
)
"""


@pytest.fixture
def add_backend(tmp_path, monkeypatch):
    """Add the back end "custom", as one module and one entry in `BACKEND_PLATFORMS`."""
    family, kernel = "rowax._src.kernels.logsumexp", kernels.negatives_logsumexp
    run_logsumexp(2)  # Registers the other back ends before the list is copied.

    def install_module(order, is_default=True):
        (tmp_path / "custom.py").write_text(BACKEND_SOURCE.format(is_default=is_default))
        package = sys.modules[family]
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path)])
        monkeypatch.setattr(kernel, "implementations", list(kernel.implementations))
        for name in order:
            dispatch.BACKEND_PLATFORMS.pop(name, None)
            dispatch.BACKEND_PLATFORMS[name] = "cpu"

    with mock.patch.dict(dispatch.BACKEND_PLATFORMS):
        yield install_module
    sys.modules.pop(f"{family}.custom", None)
    selection._import_backend_module.cache_clear()


def run_logsumexp(width, batch=3):
    """Return the back ends of the forward and backward calls, the result and a gradient."""
    rows, ids = jnp.ones((3, width)), jnp.arange(3)

    def compute_loss(queries):
        return kernels.negatives_logsumexp(
            queries, ids[:1].repeat(batch), rows, rows[:, 0], ids, None
        )[0]

    with jax.default_device(jax.devices("cpu")[0]), kernels.record_choices() as choices:
        value, gradient = jax.jit(jax.value_and_grad(compute_loss))(rows[:1].repeat(batch, 0))
    return [choice.backend for choice in choices], value, gradient[0, 0]


@pytest.mark.parametrize(
    ("order", "is_default", "requested", "width", "batch", "expected"),
    [
        (["custom", "numba"], True, "auto", 2, 3, "custom"),
        (["numba", "custom"], True, "auto", 2, 3, "numba"),
        (["numba", "custom"], True, "custom", 2, 3, "custom"),
        (["custom", "numba"], False, "auto", 2, 3, "numba"),
        (["custom", "numba"], False, "custom", 2, 3, "custom"),
        (["custom", "numba"], True, "xla", 2, 3, "xla"),
        # In these, a forward call is unsupported although the backward function would accept it.
        (["custom", "numba"], True, "custom", 5, 3, "numba"),
        (["custom", "numba"], True, "auto", 5, 4, "xla"),
        # Numba declines more queries than rows.
        (["numba", "custom"], True, "auto", 2, 4, "custom"),
    ],
)
def test_a_new_back_end_is_selected_in_order_and_keeps_its_vjp(
    add_backend, order, is_default, requested, width, batch, expected
):
    add_backend(order, is_default)
    with rx.implementation(requested):
        backends, *results = run_logsumexp(width, batch)
    assert backends == [expected, expected]
    expected_results = [-7, -7] if expected == "custom" else [width + 1 + np.log(2), 1]
    np.testing.assert_allclose(results, expected_results, rtol=1e-5)


@pytest.mark.parametrize("name", ["attend", "negatives_logsumexp"])
def test_version_1_calls_migrate(name, kernel_set):
    """Version 1 of each lacks the sixth operand, as does version 1 of its VJP."""
    case, kernel = build_case(name, Variant("version_1", optional=(False, False))), KERNELS[name]

    def run_version_1(kernel, *operands):
        indices = {"tuple": list(range(len(operands)))}
        description = json.dumps([1, kernel.name, indices, case.options]).encode()
        return jax.jit(restore_call(description, ()))(*operands)

    results = run_version_1(kernel, *case.operands[:5])
    rx.testing.assert_close(results[0], jax.tree.leaves(case.oracle(*case.operands))[0])
    gradients = run_version_1(kernel.backward, *case.operands[:5], *results, results[0])
    expected = kernel.backward(*case.operands, *results, results[0], **case.options)
    rx.testing.assert_close(gradients, jax.tree.leaves(expected))


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="Triton may be able to run")
def test_requesting_triton_where_it_cannot_run_raises():
    def lower_for_gpu(implementation):
        with rx.implementation(implementation):
            return jax.jit(pooled).trace(TABLE).lower(lowering_platforms=("cuda",))

    assert "triton" not in lower_for_gpu("auto").as_text()
    with pytest.raises(RuntimeError, match=r"implementation\('triton'\) cannot run \w+: "):
        lower_for_gpu("triton")
