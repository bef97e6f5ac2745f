"""Triton's attention and sequence reductions compile for each GPU, within its resources."""

import jax
import pytest
from accelerators import h100
from accelerators.triton_report import SHARED_MEMORY, record_kernels

import rowax as rx

pytest.importorskip("jax_cuda13_plugin")
pytestmark = pytest.mark.default_flags

SEQUENCE_COUNT = 160


def attend(queries, keys, values):
    return rx.sequence_attention(queries, keys, values, causal=True).values


def reduce_rows(x):
    pooled = [rx.sequence_pool(x, mode) for mode in ("sum", "mean", "max")]
    return pooled, rx.sequence_softmax(x).values


def make_step(function):
    def run_step(arrays, offsets):
        with rx.implementation("triton"):
            outputs, pullback = jax.vjp(
                lambda x: function(*(rx.Ragged.unchecked(y, offsets) for y in x)), arrays
            )
            return outputs, pullback(outputs), offsets

    return run_step


def make_types(array_count, mean_length, row_shape, dtype, sharding=None):
    shape = SEQUENCE_COUNT * mean_length, *row_shape
    return (
        [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)] * array_count,
        jax.ShapeDtypeStruct((SEQUENCE_COUNT + 1,), "int32", sharding=sharding),
    )


def compile_kernels(capability, function, types):
    with record_kernels(capability) as reports, jax.default_matmul_precision("default"):
        jax.jit(make_step(function)).trace(*types).lower(lowering_platforms=("cuda",))
    for report in reports:
        assert report.spilled_bytes == 0, report
        assert report.shared_bytes <= SHARED_MEMORY[capability], report
    return {report.name: report for report in reports}


@pytest.mark.parametrize(
    ("capability", "dtype", "width", "mean_length"),
    [
        (80, "bfloat16", 64, 384),
        (90, "bfloat16", 50, 40),
        (89, "float32", 256, 384),
        (90, "float32", 64, 20),
    ],
)
def test_attention_uses_tensor_cores(capability, dtype, width, mean_length):
    reports = compile_kernels(capability, attend, make_types(3, mean_length, (2, width), dtype))
    for name in ("_attend", "_differentiate_queries", "_differentiate_keys"):
        assert reports[name].has_tensor_cores
        assert reports[name].has_wide_loads or width % 8


def test_attention_needs_few_launches_and_temporaries():
    types = make_types(3, 384, (8, 64), "bfloat16", jax.NamedSharding(h100.make_mesh(1), jax.P()))
    with record_kernels(90) as reports:
        compiled = h100.compile_step(lambda *x: make_step(attend)(*x[2:]), None, None, *types)
    assert not any(report.spilled_bytes for report in reports)
    assert not compiled.dynamic_controls
    assert len(compiled.launches) <= 8, compiled.launches
    assert compiled.temporary_bytes <= 70 * 2**20


@pytest.mark.parametrize(
    ("capability", "dtype", "width"),
    [(80, "float32", 1), (89, "bfloat16", 37), (90, "float32", 128)],
)
def test_reductions_compile(capability, dtype, width):
    reports = compile_kernels(capability, reduce_rows, make_types(1, 40, (width,), dtype))
    for name in ("_sum_sequences", "_broadcast_rows", "_normalize_tiles", "_pool"):
        assert reports[name].has_wide_loads or width % 8
