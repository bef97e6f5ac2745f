"""JAX indexing with no ids, for which JAX does not read the table."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from numpy.testing import assert_array_equal

import rowax as rx

TABLE = jnp.ones((6, 4))
LOOKUPS = {
    "index": lambda table, ids: table[ids],
    "host ids": lambda table, ids: table[np.zeros(ids.shape, int)],
    "at": lambda table, ids: table.at[ids].get(mode="fill"),
    "take": lambda table, ids: jnp.take(table, ids, axis=0),
    "mask": lambda table, ids: table[np.zeros(6, bool)],
    "take_along_axis": lambda table, ids: jnp.take_along_axis(table, ids.reshape(0, 1), 0),
    "cast and scaled": lambda table, ids: (2 * table.astype(jnp.bfloat16))[ids],
    "reshaped": lambda table, ids: table.reshape(6, 2, 2)[ids],
    "with a static row": lambda table, ids: table[ids].sum() + 0 * table[2],
    "jit": jax.jit(lambda table, ids: table[ids]),
    "remat": jax.checkpoint(lambda table, ids: table[ids]),
    "vmap": jax.vmap(lambda table, ids: table[ids], (None, 0)),
    "scan": lambda table, ids: jax.lax.map(lambda row: table[row], ids),
    "cond": lambda table, ids: jax.lax.cond(
        ids.sum() == 0, lambda: table[ids], lambda: -table[ids]
    ),
    "linen": lambda table, ids: linen.Embed(6, 4).apply({"params": {"embedding": table}}, ids),
    "equinox": lambda table, ids: jax.vmap(eqx.nn.Embedding(weight=table))(ids.ravel()),
    "lookup_pool": lambda table, ids: rx.lookup_pool(table, ids.reshape(3, 0)),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_the_gradient_is_sparse(name):
    compute_gradient = rx.grad(lambda table, ids: LOOKUPS[name](table, ids).sum())
    for shape in ((0,), (3, 0), (0, 3)):
        ids = jnp.zeros(shape, int)
        assert isinstance(jax.eval_shape(compute_gradient, TABLE, ids), rx.SparseRows)
    assert_array_equal(compute_gradient(TABLE, ids).to_dense(), 0)


@pytest.mark.parametrize("shape", [(6,), (2, 6, 4), (6, 0)])
def test_tables_of_other_shapes(shape):
    ids = jnp.zeros(0, int)
    gradient = rx.grad(lambda x: (x[1, ids] if x.ndim == 3 else x[ids]).sum())(jnp.ones(shape))
    assert_array_equal(gradient.to_dense(), np.zeros(shape))


def test_an_unused_layer_stays_dense_and_the_loss_runs_once():
    calls = []

    def compute_loss(params):
        calls.append(None)
        return (params["table"][jnp.zeros(0, int)] @ params["head"]).sum()

    params = {
        "table": TABLE,
        "head": jnp.ones((4, 3)),
        "unused": jnp.ones((4, 3)),
        "bias": jnp.ones(3),
    }
    gradients = rx.grad(compute_loss)(params)
    assert [name for name, x in gradients.items() if isinstance(x, rx.SparseRows)] == ["table"]
    assert len(calls) == 1


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_lazy_step_on_an_empty_batch_changes_no_row(dtype, kernel_set):
    model = nnx.Embed(6, 4, param_dtype=dtype, rngs=nnx.Rngs(0))
    adamw = rx.optim.lazy(optax.adamw(0.1, weight_decay=1), tables="embedding")
    tx = rx.optim.accumulate(optax.chain(rx.optim.clip_by_global_norm(1), adamw), 1)
    optimizer, before = nnx.Optimizer(model, tx, wrt=nnx.Param), model.embedding[...]

    @nnx.jit
    def run_step(model, optimizer, ids):
        optimizer.update(model, rx.nn.grad(lambda model: model(ids).sum())(model))

    run_step(model, optimizer, jnp.zeros((2, 0), int))
    assert_array_equal(model.embedding[...], before)
