"""The Triton kernels of `top_k` and `in_batch_softmax`, compiled without a GPU."""

import jax
import jax.numpy as jnp
import pytest
from accelerators import h100
from accelerators.triton_report import SHARED_MEMORY, record_kernels

import rowax as rx

pytest.importorskip("jax_cuda13_plugin")
pytest.importorskip("jax_triton")

PRODUCT_KERNELS = "_compute_maxima", "_score_runs", "_reduce_scores", "_sum_weighted"


def make_type(shape, dtype):
    return jax.ShapeDtypeStruct(
        shape, dtype, sharding=jax.NamedSharding(h100.make_mesh(1), jax.P())
    )


def make_search(dtype, width=128, batch=512, has_options=False, implementation="triton"):
    def search(queries, table, options):
        with rx.implementation(implementation):
            return rx.top_k(queries, table, 50, **options)

    options = {"bias": make_type((10**6,), "float32"), "exclude": make_type((batch, 20), "int32")}
    factors = make_type((batch, width), dtype), make_type((10**6, width), dtype)
    return search, *factors, options if has_options else {}


def make_training(dtype, width=128, batch=16384, has_options=False, implementation="triton"):
    def compute_loss(queries, candidates):
        temperature = 0.1 if has_options else 1
        return rx.in_batch_softmax(queries, candidates, temperature=temperature).mean()

    def compute_gradients(queries, candidates):
        with rx.implementation(implementation):
            return jax.grad(compute_loss, (0, 1))(queries, candidates)

    return compute_gradients, make_type((batch, width), dtype), make_type((16384, width), dtype)


@pytest.mark.parametrize("make_step", [make_search, make_training])
@pytest.mark.parametrize(
    ("capability", "dtype", "width", "batch", "has_options"),
    [
        (90, "float32", 128, 512, True),
        (90, "bfloat16", 512, 512, False),
        (90, "bfloat16", 77, 1, True),
        (89, "float32", 128, 512, False),
        (80, "bfloat16", 128, 512, True),
    ],
)
def test_kernels_fit_the_device(make_step, capability, dtype, width, batch, has_options):
    step, *types = make_step(dtype, width, batch, has_options)
    with record_kernels(capability) as reports:
        jax.jit(step).lower(*types)
    products = [x for x in reports if x.name in PRODUCT_KERNELS]
    assert len(products) >= 2
    assert all(x.has_tensor_cores and (x.has_wide_loads or width % 2) for x in products), products
    for report in reports:
        assert not report.spilled_bytes, report
        assert report.shared_bytes <= SHARED_MEMORY[capability], report


@pytest.mark.parametrize(
    ("make_step", "implementation", "megabytes"),
    [(make_search, "triton", 100), (make_training, "triton", 64), (make_training, "xla", 341)],
)
@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_temporaries_are_bounded(make_step, implementation, megabytes):
    with record_kernels(90):
        compiled = h100.compile_step(*make_step(jnp.float32, implementation=implementation))
    assert compiled.temporary_bytes <= megabytes * 2**20
    assert not compiled.synchronizations
