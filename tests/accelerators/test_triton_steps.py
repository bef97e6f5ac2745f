"""Training steps on the Triton kernels for lookups, updates and experts, compiled without a GPU."""

import jax
import jax.numpy as jnp
import optax
import pytest
from accelerators import h100, steps
from accelerators.triton_report import SHARED_MEMORY, record_kernels
from jax import ShapeDtypeStruct, lax

import rowax as rx
from rowax._src import kernels

pytestmark = [pytest.mark.default_flags, h100.requires_cuda_plugin]

# [N, D] blocks of temporaries, launches, dynamic controls and host synchronizations.
BOUNDS = {
    ("lookup_pool", "sgd"): (0, 11),
    ("lookup_pool", "adagrad"): (0, 11),
    ("lookup_pool", "rowwise_adagrad"): (0, 11),
    ("lookup_pool", "lazy_adam"): (0, 13),
    ("lookup_pool", "apply_if_finite"): (0, 17),
    ("lookup_pool", "clipped"): (1, 22),
    ("lookup_pool", "accumulate"): (0.2, 35, 2, 2),
    ("EmbedFields, 32 fields", "adagrad"): (1, 10),
    ("nce", "adagrad"): (0.1, 24),
    ("experts", "adagrad"): (0.1, 38),
    ("sequence_attention", "adagrad"): (5, 18),
}
INDEX_KERNELS = {"_find_segments"}


def make_step(name, optimizer, mesh=None, sizes=steps.FULL, dtype=jnp.float32):
    function, params = steps.get_operator(name, sizes)
    params = jax.tree.map(lambda x: ShapeDtypeStruct(x.shape, dtype), params)
    mesh = mesh or h100.make_mesh(1)
    return steps.make_training_step(function, params, optimizer, mesh, "triton", sizes)


def check_reports(reports, capability, is_aligned):
    assert reports
    for report in reports:
        assert report.spilled_bytes == 0, report
        assert report.shared_bytes <= SHARED_MEMORY[capability], report
        assert report.has_wide_loads or not is_aligned or report.name in INDEX_KERNELS, report


@pytest.mark.parametrize(("name", "optimizer"), BOUNDS)
def test_step_is_in_place_and_within_its_bounds(name, optimizer):
    with record_kernels(90), kernels.record_choices() as choices:
        step = make_step(name, optimizer)
        h100.check_step(f"{name}, {optimizer}, Triton", step, *BOUNDS[name, optimizer])
    assert {x.backend for x in choices if x.kernel in ("pool", "dots", "update", "add")} == {
        "triton"
    }


def test_each_shard_of_a_table_is_updated_by_triton():
    mesh = h100.make_mesh(4, jax.sharding.AxisType.Explicit)
    with record_kernels(90), kernels.record_choices() as choices:
        h100.check_step("four GPUs, Triton", make_step("lookup_pool", "lazy_adam", mesh), 0, 13)
    assert ("update", "triton", "") in choices


@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize(
    ("optimizer", "width", "dtype"),
    [
        ("lazy_adam", 128, "bfloat16"),
        ("rowwise_adagrad", 1000, "float32"),
        ("adagrad", 5, "float32"),
    ],
)
def test_row_kernels_fit_each_architecture(capability, optimizer, width, dtype):
    sizes = steps.FULL._replace(rows=2**32 // max(width, 100), width=width)
    with record_kernels(capability) as reports:
        step, *arguments = make_step("lookup_pool, weighted", optimizer, sizes=sizes, dtype=dtype)
        jax.jit(step).lower(*arguments)
    assert {x.name for x in reports} >= {"_pool", "_compute_dots", "_update_rows"}
    check_reports(reports, capability, is_aligned=width % 8 == 0)


def test_every_primitive_of_a_formula_compiles(monkeypatch):
    def apply_formula(g):
        g = jnp.where((g > 0) & (g <= 2) | (g == -1), -(abs(g) ** 3), jnp.sign(g) * jnp.square(g))
        g = jnp.maximum(g, g**-2) + jnp.minimum(g**1, lax.rsqrt(g)) * (g != 0) - jnp.sqrt(g) / 3
        return jnp.floor(g) + ((g < 1) > (g >= 4))

    tx = optax.stateless(lambda tree, _: jax.tree.map(apply_formula, tree))
    monkeypatch.setitem(steps.OPTIMIZERS, "custom", rx.optim.lazy(tx, tables="embedding"))
    with record_kernels(90), kernels.record_choices() as choices:
        step, *arguments = make_step("lookup", "custom")
        jax.jit(step).lower(*arguments)
    assert ("update", "triton", "") in choices


def make_experts_step(count, top, width, hidden, dtype):
    def compute_loss(inputs, index):
        *weights, x, gates = inputs
        outputs = rx.experts(
            lambda w, row: jax.nn.relu(row @ w[0]) @ w[1], weights, index, x, gates=gates
        )
        return jnp.square(outputs).sum()

    def compute_gradients(_, __, inputs, index):  # `compile_step` donates the first two.
        with rx.implementation("triton"):
            return jax.grad(compute_loss)(inputs, index)

    sharding = jax.NamedSharding(h100.make_mesh(1), jax.P())
    shapes = [(count, width, hidden), (count, hidden, width), (16384, width), (16384, top)]
    inputs = [ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape in shapes]
    return (
        compute_gradients,
        (),
        (),
        inputs,
        ShapeDtypeStruct((16384, top), "int32", sharding=sharding),
    )


@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize(
    ("width", "dtype"), [(1024, "bfloat16"), (512, "float32"), (101, "bfloat16")]
)
def test_grouped_products_use_tensor_cores_on_each_architecture(capability, width, dtype):
    with record_kernels(capability) as reports, jax.default_matmul_precision("default"):
        step, *arguments = make_experts_step(64, 4, width, width, dtype)
        jax.jit(step).lower(*arguments)
    products = [x for x in reports if x.name in ("_multiply_tile", "_sum_outer_products")]
    assert len(products) == 3
    assert all(x.has_tensor_cores for x in products)
    check_reports(products, capability, is_aligned=width % 8 == 0)


@pytest.mark.parametrize(
    ("count", "top", "hidden", "max_mb"), [(64, 4, 1024, 690), (8, 2, 4096, 765)]
)
def test_experts_copy_no_weights(count, top, hidden, max_mb):
    with record_kernels(90):
        compiled = h100.compile_step(*make_experts_step(count, top, 1024, hidden, "bfloat16"))
    print(f"\n{count} experts: {compiled.temporary_bytes / 2**20:.0f} MB", end=" ")
    assert compiled.temporary_bytes <= max_mb * 2**20
    assert not compiled.synchronizations
