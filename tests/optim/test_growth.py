import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_array_equal

import rowax as rx


def test_training_after_grow_equals_training_the_large_table():
    tx = rx.optim.accumulate(rx.optim.lazy_adam(0.1, tables=True), 2)

    @jax.jit
    def run_step(table, state, ids):
        updates, state = tx.update(rx.SparseRows(ids, jnp.ones((2, 1)), len(table)), state, table)
        return optax.apply_updates(table, updates), state

    def train(carry, *batches):
        for ids in batches:
            carry = run_step(*carry, jnp.array(ids))
        return carry

    large = jnp.arange(4.0)[:, None]
    small, fresh = ((table, tx.init(table)) for table in (large[:2], large))
    first, second = ([0, 1], [1, 1]), ([3, 0], [3, 3])
    grown = rx.grow(train(small, *first), fresh)
    rx.testing.assert_close(train(grown, *second), train(fresh, *first, *second), rtol=0, atol=0)
    with pytest.raises(ValueError, match="state in fresh contains gradients"):
        rx.grow(small, train(fresh, [0, 1]))


def test_nnx_modules_and_their_optimizers():
    def make_modules(rows, seed):
        layer = nnx.Embed(rows, 2, rngs=nnx.Rngs(seed))
        return layer, nnx.Optimizer(layer, optax.adagrad(0.1, seed), wrt=nnx.Param), nnx.Rngs(seed)

    old, fresh = make_modules(2, 1), make_modules(3, 2)
    layer, optimizer, rngs = rx.grow(old, fresh)
    assert layer.num_embeddings == 3
    assert_array_equal(layer.embedding[...], [*old[0].embedding[...], fresh[0].embedding[2]])
    assert_array_equal(jax.tree.leaves(optimizer.opt_state)[0][:, 0], [1, 1, 2])
    assert rngs() == old[2]()


@pytest.mark.parametrize("rows", [6, 7])
def test_padded_tables_keep_only_their_true_rows_and_take_the_new_sharding(rows):
    row_sharding = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows"))
    old, fresh = (rx.sharding.shard_table(np.full(n, float(n)), row_sharding) for n in (3, rows))
    grown = rx.grow({"table": old}, {"table": fresh})["table"]
    assert np.asarray(grown).tolist() == [3] * 3 + [rows] * (rows - 3)
    assert jax.tree.leaves(grown)[0].sharding == row_sharding


@pytest.mark.parametrize(
    ("fresh", "message"),
    [
        ({"a": np.ones((1, 2))}, "a can only gain rows"),
        ({"a": np.ones((3, 3))}, "a can only gain rows"),
        ({"a": np.ones((3, 2), np.float16)}, "float32 in old and float16"),
        ({"a": np.ones((3, 2)), "b": np.ones(1)}, "only one has b"),
    ],
)
def test_changes_other_than_added_rows_raise(fresh, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rx.grow({"a": np.ones((2, 2))}, fresh)
