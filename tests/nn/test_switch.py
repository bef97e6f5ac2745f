import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import rowax as rx

INDEX = jnp.array([1, 0, 1, 1, 0])
X = jnp.arange(20.0).reshape(5, 4) / 10


def test_values_and_gradients_equal_those_of_running_every_module():
    rngs = nnx.Rngs(0)
    layer = rx.nn.Switch([nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs), jnp.sin])

    def compute_dense_loss(layer):
        return jnp.tanh(jnp.where(INDEX[:, None], layer.branches[1](X), layer.branches[0](X))).sum()

    routed = nnx.jit(nnx.value_and_grad(lambda layer: jnp.tanh(layer(INDEX, X)).sum()))(layer)
    jax.tree.map(
        lambda a, b: assert_allclose(a, b, atol=1e-5),
        routed,
        nnx.value_and_grad(compute_dense_loss)(layer),
    )


def test_an_eager_call_sees_changed_weights():
    layer = rx.nn.Switch([nnx.Linear(4, 1, rngs=nnx.Rngs(0))])
    before = layer(0 * INDEX, X)
    layer.branches[0].bias[...] += 1
    assert_allclose(layer(0 * INDEX, X), before + 1, atol=1e-6)


def test_embeddings_stay_sparse():
    rngs = nnx.Rngs(0)
    layer = rx.nn.Switch([nnx.Embed(50, 4, rngs=rngs), rx.nn.Embed(50, 4, rngs=rngs)])
    grads = rx.nn.grad(lambda layer: layer(INDEX, jnp.arange(5)).sum())(layer)
    for index in range(2):
        rows = grads["branches"][index]["embedding"].get_value().to_dense()
        assert rows[:5, 0].tolist() == (index == INDEX).tolist()


def test_dropout_differs_per_row_and_call_and_matches_the_gradient():
    layer = rx.nn.Switch([nnx.Dropout(0.5, rngs=nnx.Rngs(0)), lambda x, **_: x])

    @nnx.jit
    def run_layer(layer):
        def compute_total(layer, x):
            out = layer(jnp.zeros(5, int), x)
            return out.sum(), out

        return nnx.grad(compute_total, argnums=1, has_aux=True)(layer, jnp.ones((5, 64)))

    (gradient, first), (_, second) = run_layer(layer), run_layer(layer)
    assert_allclose(gradient, first)
    assert len(np.unique(np.concatenate([first, second]), axis=0)) == 10
    assert_allclose(layer(INDEX, X, deterministic=True), X)


def test_a_change_of_state_raises():
    layer = rx.nn.Switch([nnx.BatchNorm(4, rngs=nnx.Rngs(0))])
    with pytest.raises(ValueError, match="changes branches/0/mean"):
        layer(0 * INDEX, X)
    layer.eval()
    assert_allclose(layer(0 * INDEX, X), X, atol=1e-4)


def make_expert(rngs):
    return nnx.Sequential(nnx.Linear(4, 64, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))


def test_experts_match_their_modules_with_new_keys_per_row_and_call():
    layer = rx.nn.Experts(make_expert, 3, rngs=nnx.Rngs(0))
    linear, run_layer = layer.experts.layers[0], nnx.jit(lambda layer: layer(INDEX, X))
    assert len(np.unique(linear.kernel[:, 0, 0])) == 3
    expected = jnp.einsum("bd,bdh->bh", X, linear.kernel[...][INDEX])
    first, second = run_layer(layer), run_layer(layer)
    assert_allclose(first, 2 * expected * (first != 0), atol=1e-5)
    assert len(np.unique(np.concatenate([first, second]) != 0, axis=0)) == 10

    layer.eval()
    compute_total = lambda layer: layer(INDEX[:, None], X, jnp.full((5, 1), 2.0)).sum()  # noqa: E731
    value, grads = nnx.jit(rx.nn.value_and_grad(compute_total))(layer)
    assert_allclose(value, 2 * expected.sum(), rtol=1e-5)
    assert grads["experts"]["layers"][0]["bias"][:, 0].tolist() == [4, 6, 0]


def test_a_switch_over_identical_modules_compiles_one_branch():
    def count_matmuls(count):
        layer = rx.nn.Switch([make_expert(nnx.Rngs(n)) for n in range(count)])
        graph, state = nnx.split(layer)
        traced = jax.jit(lambda state: nnx.merge(graph, state, copy=True)(INDEX, X)).trace(state)
        return traced.lower(lowering_platforms=("cuda",)).as_text().count("dot_general")

    assert count_matmuls(2) == count_matmuls(6) == 2
