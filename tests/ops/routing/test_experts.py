import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import rowax as rx
from rowax._src.kernels.grouped.base import grouped_matmul
from rowax.testing import assert_close

RNG = np.random.default_rng(0)


def sample_normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def run_reference(fn, params, index, x, *, gates):
    """Compute the reference, copying each row's expert weights."""
    apply_expert = lambda e, row: fn(jax.tree.map(lambda w: jnp.asarray(w)[e], params), row)  # noqa: E731
    terms = jax.vmap(jax.vmap(apply_expert, (0, None)))(index, x)
    return jnp.einsum("bk...,bk->b...", terms, gates)


def make_gradient(mixture, fn, grad=jax.value_and_grad):
    def compute_loss(params, shared, x, gates, index):
        return jnp.sin(mixture(functools.partial(fn, shared), params, index, x, gates=gates)).sum()

    return jax.jit(grad(compute_loss, (0, 1, 2, 3)))


def apply_mlp(shared, p, x):
    return jax.nn.gelu(x @ p["w"] + p["b"]) @ p["w"].T * (shared @ x)


FUNCTIONS = {
    "mlp": apply_mlp,
    "weights first": lambda shared, p, x: jnp.einsum("dh,ld->lh", p["w"], shared * x) * p["b"],
    "scaled weights": lambda shared, p, x: x @ (p["w"] / jnp.linalg.norm(p["w"])) + shared[0, 0],
    "loop": lambda shared, p, x: lax.scan(
        lambda x, _: (jnp.tanh(apply_mlp(shared, p, x)), x), x, length=2
    )[0],
    "lookups": lambda shared, p, x: p["w"][x.argmax()] * shared[x.argmin()].sum(),
}
PARAMS, SHARED, X, GATES = (
    {"w": sample_normal(8, 4, 6) / 2, "b": sample_normal(8, 6)},
    sample_normal(4, 4),
    sample_normal(21, 4),
    sample_normal(21, 2),
)
INDEX = RNG.integers(0, 8, (21, 2))


@pytest.mark.default_flags
@pytest.mark.parametrize("name", FUNCTIONS)
def test_equals_running_every_expert_at_any_imbalance(name):
    actual, expected = (
        make_gradient(mixture, FUNCTIONS[name]) for mixture in (rx.experts, run_reference)
    )
    for concentration in (1e-3, 0.1, 0.5, 100):
        index = RNG.choice(8, (21, 2), p=RNG.dirichlet([concentration] * 8))
        arguments = PARAMS, SHARED, X, GATES, index
        assert_close(actual(*arguments), expected(*arguments), rtol=1e-4, atol=1e-4)
    assert actual._cache_size() == 1


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.03), ("float64", 1e-12)]
)
def test_the_grouped_product_and_its_gradients(kernel_set, dtype, tolerance):
    """The sizes are not round, and cross a block of rows. Padding rows are NaN."""
    offsets, groups = np.int32([0, 0, 201, 202, 202, 215]), np.repeat([1, 2, 4], [201, 1, 13])

    @jax.jit
    def run_case(rows, weights, cotangent):
        options = {"transposed": False, "dtype": rows.dtype, "precision": None}
        product = lambda *factors: grouped_matmul(*factors, offsets, None, **options)  # noqa: E731
        result, pullback = jax.vjp(product, rows, weights)
        return result, *pullback(cotangent)

    with jax.enable_x64(dtype == "float64"):
        x, w, g = (
            jnp.asarray(a / 4, dtype)
            for a in (sample_normal(220, 75), sample_normal(5, 75, 21), sample_normal(220, 21))
        )
        actual = run_case(x.at[215:].set(np.nan), w.at[3].set(np.nan), g.at[215:].set(np.nan))
    x, w, g = np.float64(x)[:215], np.float64(w)[groups], np.float64(g)[:215]
    rows = [
        np.pad(np.einsum(spec, a, w), ((0, 5), (0, 0)))
        for spec, a in [("nk,nkm->nm", x), ("nm,nkm->nk", g)]
    ]
    outer = np.einsum("ng,nk,nm->gkm", np.eye(5)[groups], x, g, optimize=True)
    for result, expected in zip(actual, [*rows, outer], strict=True):
        np.testing.assert_allclose(np.float64(result), expected, tolerance, tolerance)


def test_an_unused_expert_gets_zeros_whatever_its_weights_and_an_invalid_index_gives_nan():
    def apply_experts(w, x):
        return rx.experts(lambda w, x: x @ (w / jnp.linalg.norm(w)), w, jnp.array([2, 3, -1, 2]), x)

    w = np.float32([[0, 0], [np.nan, 1], [0, 2]])
    result, pullback = jax.vjp(jax.jit(apply_experts), w, jnp.ones((4, 2)))
    w_gradient, x_gradient = pullback(jnp.ones(4))
    np.testing.assert_array_equal(result, [1, np.nan, np.nan, 1])
    assert w_gradient.tolist() == [[0, 0], [0, 0], [1, 0]]
    assert x_gradient.tolist() == [[0, 1], [0, 0], [0, 0], [0, 1]]


def test_named_weights_list_the_experts_in_use_and_a_shared_table_stays_sparse():
    def compute_loss(params, mixture):
        fn = lambda p, x: params["table"][x.argmax()] @ p["w"] + p["b"]  # noqa: E731
        return jnp.sin(mixture(fn, params["experts"], INDEX % 3 * 2, X, gates=GATES)).sum()

    params = {"experts": PARAMS, "table": SHARED}
    actual = jax.jit(lambda p: rx.grad(compute_loss, sparse="w")(p, rx.experts))(params)
    assert set(actual["experts"]["w"].ids.tolist()) - {8} == {0, 2, 4}
    assert isinstance(actual["experts"]["b"], jax.Array)
    actual["table"], actual["experts"]["w"] = (
        x.to_dense() for x in (actual["table"], actual["experts"]["w"])
    )
    assert_close(
        actual, jax.jit(lambda p: jax.grad(compute_loss)(p, run_reference))(params), atol=1e-4
    )


def test_under_vmap_scan_and_checkpoint():
    def run_case(mixture):
        def apply_layer(params, index, x):
            return mixture(
                lambda p, x: jnp.tanh(p["w"] @ (x @ p["w"])), params, index, x, gates=GATES[:7]
            )

        def compute_loss(params, x):
            mapped = jax.checkpoint(
                lambda x: jax.vmap(apply_layer, (None, 0, 0))(params, INDEX.reshape(3, 7, 2), x)
            )
            return lax.scan(lambda x, _: (mapped(x), None), x, length=2)[0].sum()

        return jax.jit(jax.grad(compute_loss, (0, 1)))(PARAMS, X.reshape(3, 7, 4))

    assert_close(run_case(rx.experts), run_case(run_reference), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_program_neither_grows_with_the_experts_nor_synchronizes_with_the_host(platform):
    def lower_step(experts):
        params = jax.tree.map(
            lambda w: jax.ShapeDtypeStruct((experts, *w.shape[1:]), w.dtype), PARAMS
        )
        traced = make_gradient(rx.experts, apply_mlp).trace(params, SHARED, X, GATES, INDEX)
        return traced.lower(lowering_platforms=(platform,)).as_text()

    small, large = lower_step(200), lower_step(5000)
    assert large.count("\n") < 1.02 * small.count("\n")
    assert "stablehlo.while" not in large
    assert ("ragged_dot" in large) == (platform == "tpu")


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_experts_give_the_same_results_and_are_never_gathered(axis_type):
    mesh = jax.make_mesh((4,), ("experts",), (axis_type,), devices=jax.devices("cpu")[:4])
    arguments = PARAMS, SHARED, X, GATES, INDEX
    expected = make_gradient(run_reference, apply_mlp)(*arguments)
    with jax.set_mesh(mesh):
        sharded = jax.device_put(PARAMS, P("experts")), *jax.device_put(arguments[1:], P())
        step = make_gradient(rx.experts, apply_mlp).lower(*sharded).compile()
        actual = step(*sharded)
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert actual[1][0]["w"].sharding.is_equivalent_to(NamedSharding(mesh, P("experts")), 3)
    assert "[8,4,6]" not in step.as_text() and "[8,6,4]" not in step.as_text()


def test_pytrees_integers_and_an_empty_batch():
    fn = lambda p, x: {"sum": p + x["a"], "none": None}  # noqa: E731
    assert rx.experts(fn, np.int32([10, 20]), [[0, 1], [1, 1]], {"a": np.int32([1, 2])})[
        "sum"
    ].tolist() == [32, 44]
    assert rx.experts(jnp.dot, PARAMS["b"], np.zeros((0, 2), int), np.ones((0, 6))).shape == (0,)


@pytest.mark.parametrize(
    ("params", "index", "gates", "message"),
    [
        ([X, SHARED], [0] * 21, None, r"params\[0\] \(21, 4\), params\[1\] \(4, 4\)"),
        ({}, [0] * 21, None, "no array"),
        (SHARED, INDEX, None, r"index \d at position \d+, \d is outside \[0, 4\)"),
        (X, INDEX, GATES[:, 0], r"gates must have the shape of index, \(21, 2\)"),
        (X, INDEX[:5], None, "index has length 5, but x has 21 rows"),
        (X, 0, None, r"index must have shape \[B\] or \[B, K\]"),
        (X, INDEX, None, "dtype bool, which cannot be weighted"),
    ],
)
def test_errors_name_the_invalid_argument(params, index, gates, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rx.experts(jnp.less, params, index, X, gates=gates)
