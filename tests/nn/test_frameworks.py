import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState
from numpy.testing import assert_allclose, assert_array_equal

import rowax as rx

IDS = jnp.array([[1, 5, 1], [6, 0, 3]])


class Net(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(9, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, ids):
        hidden = self.dropout(self.norm(self.embed(ids)))
        self.hidden = nnx.Intermediate(hidden)
        return jnp.sin(hidden).sum()


@pytest.mark.parametrize("jit", [nnx.jit, lambda run_step: run_step])
def test_nnx_training_equals_flax(jit):
    def train_model(transform):
        @jit
        def run_step(model, optimizer):
            (loss, twice), gradients = transform(lambda m: (m(IDS), 2 * m(IDS)), has_aux=True)(
                model
            )
            optimizer.update(model, gradients)
            return loss, twice, gradients["embed"]["embedding"].get_value()

        model = Net(nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, rx.optim.sgd(0.1), wrt=nnx.Param)
        outputs = [run_step(model, optimizer) for _ in range(2)]
        return outputs, nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngKey)))

    actual = train_model(rx.nn.value_and_grad)
    assert isinstance(actual[0][0][2], rx.SparseRows)
    rx.testing.assert_close(actual, train_model(nnx.value_and_grad), rtol=1e-4, atol=1e-4)


def test_nnx_argnums_filters_and_other_modules():
    def compute_loss(scale, model, *, rngs):
        return scale * model(IDS) * rngs.uniform(())

    def compute_gradients(transform):
        model, rngs = Net(nnx.Rngs(0)), nnx.Rngs(1)
        argnums = (0, nnx.DiffState(1, nnx.PathContains("embedding")))
        scale_grad, model_grads = transform(
            lambda s, m, rngs: compute_loss(s, m, rngs=rngs), argnums=argnums
        )(2.0, model, rngs=rngs)
        return scale_grad, nnx.to_pure_dict(model_grads), rngs.default.count[...]

    rx.testing.assert_close(
        compute_gradients(rx.nn.grad), compute_gradients(nnx.grad), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("mask", [False, True])
def test_nnx_optimizer_with_lazy_tables(mask):
    model = rx.nn.EmbedBag(9, 4, "mean", padding_idx=0, rngs=nnx.Rngs(0))
    before = np.array(model.embedding[...])
    tables = jax.tree.map(lambda _: True, nnx.state(model, nnx.Param)) if mask else "embedding"
    optimizer = nnx.Optimizer(model, rx.optim.lazy_adam(0.5, tables=tables), wrt=nnx.Param)
    optimizer.update(model, rx.nn.grad(lambda m: m(IDS).sum(), sparse="embedding")(model))
    is_touched = np.isin(np.arange(9), [1, 3, 5, 6])
    assert_allclose(model.embedding[...], before - 0.5 * is_touched[:, None], atol=1e-5)


def test_embed_casts_rows_not_the_table():
    layer = rx.nn.Embed(9, 4, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    rows = layer(rx.Ragged.from_lists([[2], [7]]))
    assert_array_equal(rows.values, layer.embedding[...][np.array([2, 7])].astype(jnp.bfloat16))
    assert layer.embedding.dtype == jnp.float32


@pytest.mark.parametrize("layer", [linen.Embed(9, 4), rx.nn.linen.EmbedBag(9, 4, "max")])
def test_linen_train_state(layer):
    def train_model(transform):
        params = layer.init(jax.random.key(0), IDS)
        state = TrainState.create(apply_fn=layer.apply, params=params, tx=rx.optim.adagrad(0.1))
        gradients = transform(lambda p: jnp.sin(state.apply_fn(p, IDS)).sum())(state.params)
        return gradients["params"]["embedding"], state.apply_gradients(grads=gradients).params

    actual = train_model(rx.grad)
    assert isinstance(actual[0], rx.SparseRows)
    rx.testing.assert_close(actual, train_model(jax.grad))


def test_equinox():
    keys = jax.random.split(jax.random.key(0))
    model = (eqx.nn.Embedding(9, 4, key=keys[0]), eqx.nn.MLP(4, 1, 4, 1, key=keys[1]))
    params, static = eqx.partition(model, eqx.is_inexact_array)

    def compute_loss(params):
        embed, mlp = eqx.combine(params, static)
        return jax.vmap(lambda id_: mlp(embed(id_)))(IDS.ravel()).sum()

    def train_model(transform, tx):
        gradients = eqx.filter_jit(transform(compute_loss))(params)
        updates, _ = tx.update(gradients, tx.init(params), params)
        return gradients[0].weight, optax.apply_updates(params, updates)

    actual = train_model(
        rx.grad,
        rx.optim.lazy_adam(0.1, tables=lambda p: jax.tree.map(lambda x: x.shape[0] == 9, p)),
    )
    assert isinstance(actual[0], rx.SparseRows)
    rx.testing.assert_close(actual, train_model(jax.grad, optax.adam(0.1)))


def test_attend_equals_flax_except_at_padding_idx():
    stock, query = nnx.Embed(9, 4, rngs=nnx.Rngs(0)), jnp.arange(24.0).reshape(2, 3, 4)
    layer = rx.nn.Embed(9, 4, padding_idx=2, rngs=nnx.Rngs(0))
    expected = stock.attend(query).at[..., 2].set(0)
    assert_allclose(layer.attend(query), expected, atol=1e-5)
    layer.embedding = nnx.Param(rx.sharding.PaddedTable(jnp.tile(stock.embedding[...], (2, 1)), 9))
    assert_allclose(layer.attend(query), expected, atol=1e-5)
