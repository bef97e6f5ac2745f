"""Stacks of tables, and tables that are reshaped, sliced or concatenated before they are read."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import rowax as rx

RANDOM = np.random.default_rng(0)
STACK = RANDOM.normal(size=(3, 7, 4)).astype(np.float32)
# JAX indexing wraps -2, and clamps 9 without giving that row a gradient.
IDS = np.array([[1, 5, 1, -2], [4, 0, 3, 9], [2, 2, 0, 4]], np.int32)
PAD = np.full((1, 4), 0.5, np.float32)
FIELDS = np.arange(3)[:, None]


def pool_rows(table, ids, mode="mean"):
    return rx.lookup_pool(table, ids % 6, mode, weights=table[ids % 6, 0:4].sum(-1), padding_idx=0)


READS_OF_A_STACK = {
    "static table": lambda t, i: t[1][i],
    "traced table": lambda t, i: t[i[2, 0]][i],
    "each table": lambda t, i: jnp.stack([table[ids] for table, ids in zip(t, i, strict=True)]),
    "unstacked": lambda t, i: jnp.unstack(t)[2][i],
    "with an empty part": lambda t, i: jnp.concatenate(jnp.split(t, [0], 1), 1)[FIELDS, i],
    "two indices": lambda t, i: t[FIELDS, i],
    "scalars": lambda t, i: t[i[2, 0], i[0, 1]],
    "same ids": lambda t, i: t[:, i[0]],
    "take_along_axis": lambda t, i: jnp.take_along_axis(t, i[..., None], axis=1),
    "vmap": lambda t, i: jax.vmap(lambda table, ids: table[ids].sum(0))(t, i),
    "vmap of lookup": lambda t, i: jax.vmap(rx.lookup)(t, i),
    "vmap of pooling": lambda t, i: jax.vmap(pool_rows)(t, i),
    "vmap over axis 1": lambda t, i: jax.vmap(rx.lookup, (1, None))(t, i % 3),
    "table per example": lambda t, i: jax.vmap(lambda f, ids: t[f][ids])(i[:, 0] % 3, i),
    "lookup per example": lambda t, i: jax.vmap(lambda f, j: rx.lookup(t[f], j))(i[:, 0] % 3, i),
    "scan": lambda t, i: lax.map(lambda pair: rx.lookup(*pair), (t, i)),
    "scan by index": lambda t, i: lax.map(lambda f: rx.lookup(t[f], i[f]), jnp.arange(3)),
    "flattened": lambda t, i: rx.lookup(t.reshape(-1, 4), i),
    "remat": lambda t, i: jax.checkpoint(lambda t: jnp.sin(pool_rows(t[2], i, "max")))(t),
}
READS_OF_A_TABLE = {
    "sliced": lambda t, i: t[1:][i],
    "strided": lambda t, i: rx.lookup(t[1::2], i),
    "dynamic slice": lambda t, i: rx.lookup(lax.dynamic_slice_in_dim(t, i[0, 0], 6), i),
    "concatenated": lambda t, i: jnp.concatenate([PAD, t])[i],
    "with itself": lambda t, i: pool_rows(jnp.vstack([t[:2], PAD, t[1:]]), i),
    "padded": lambda t, i: pool_rows(jnp.pad(t, ((2, 0), (0, 0)), constant_values=3), i, "max"),
    "shifted": lambda t, i: rx.lookup(lax.pad(t, 0.0, [(-1, 1, 0), (0, 0, 0)]), i),
    "split": lambda t, i: rx.lookup(jnp.split(t, [1])[1], i, padding_idx=1),
    "joined rows": lambda t, i: t[1:].reshape(-1, 8)[i],
    "halves of rows": lambda t, i: rx.lookup(t.reshape(-1, 2), i),
}
READS = {**READS_OF_A_STACK, **READS_OF_A_TABLE}


def make_loss(read):
    def compute_loss(table, ids):
        rows = read(table, ids)
        return jnp.sin(jnp.nan_to_num(rows) + 1).sum(), rows

    return compute_loss


@pytest.mark.parametrize("name", READS)
def test_values_and_gradients_equal_jax(name):
    table, loss = STACK if name in READS_OF_A_STACK else STACK[0], make_loss(READS[name])

    @jax.jit
    def compute_both(table, ids):
        actual = rx.value_and_grad(loss, has_aux=True)(table, ids)
        assert actual[1].row_axes == table.ndim - 1
        return (actual[0], actual[1].to_dense()), jax.value_and_grad(loss, has_aux=True)(table, ids)

    (((_, rows), gradient), ((_, expected_rows), expected)) = compute_both(table, IDS)
    np.testing.assert_allclose(rows, expected_rows, atol=1e-5)
    np.testing.assert_allclose(gradient, expected, atol=1e-5, equal_nan=False)


@pytest.mark.default_flags
@pytest.mark.parametrize(
    ("shape", "names"),
    [
        ((3, 20_011, 4), ["each table", "lookup per example", "scan", "remat"]),
        ((20_011, 4), ["concatenated", "with itself", "dynamic slice", "joined rows"]),
    ],
    ids=["stack", "table"],
)
def test_no_read_copies_the_table(shape, names):
    def compute_loss(table, ids):
        return sum(make_loss(READS[name])(table, ids)[0] for name in names)

    def run_step(table, ids):
        value, gradient = rx.value_and_grad(compute_loss)(table, ids)
        return table - gradient, value

    jitted = jax.jit(run_step, donate_argnums=0)
    compiled = jitted.lower(jax.ShapeDtypeStruct(shape, jnp.float32), IDS).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 20_011 * 4


def test_only_the_rows_that_were_read_are_listed_without_jit():
    gradient = rx.grad(lambda t: t[2][1:][np.array([3, 0])].sum())(jnp.asarray(STACK))
    assert gradient.shape == STACK.shape
    assert gradient.ids.tolist() == [2 * 7 + 4, 2 * 7 + 1]


def test_rows_of_several_axes_are_not_split():
    def compute_loss(table):
        return table[IDS % 3][..., 0, :].sum() + table[jnp.asarray(1)][:2].sum()

    assert rx.grad(compute_loss)(jnp.asarray(STACK)).values.shape[1:] == (7, 4)


def test_a_broadcast_bias_is_no_table():
    def compute_loss(bias):
        return (STACK[0] + bias)[IDS].sum()

    assert isinstance(rx.grad(compute_loss)(jnp.ones(4)), jax.Array)


OPTIMIZERS = {
    "sgd": lambda stacks: rx.optim.sgd(0.1),
    "adamw": lambda stacks: rx.optim.lazy(optax.adamw(0.1), tables=True),
    "rowwise": lambda stacks: rx.optim.rowwise_adagrad(0.1, tables=True, stacks=stacks),
    "accumulated": lambda stacks: rx.optim.accumulate(
        optax.chain(rx.optim.clip_by_global_norm(1), rx.optim.adagrad(0.1)),
        2,
        capacity=24,
        stacks=stacks,
    ),
}


def make_step(tx, read):
    def run_step(table, state, ids):
        gradient = rx.grad(lambda table: jnp.sin(read(table, ids)).sum())(table)
        updates, state = tx.update(gradient, state, table)
        return optax.apply_updates(table, updates), state

    return jax.jit(run_step, donate_argnums=(0, 1))


def train_table(tx, table, read):
    step, state = make_step(tx, read), tx.init(table)
    for shift in range(2):
        table, state = step(table, state, (IDS + shift) % 7)
    return np.asarray(table)


def train_flattened(tx, stack):
    table = jnp.asarray(stack.reshape(-1, 4))
    return train_table(tx, table, lambda t, i: t[7 * FIELDS + i]).reshape(stack.shape)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_stack_trains_as_one_long_table(name):
    actual = train_table(OPTIMIZERS[name](True), jnp.asarray(STACK), READS["two indices"])
    np.testing.assert_allclose(actual, train_flattened(OPTIMIZERS[name](None), STACK), atol=1e-5)
    assert_array_equal(actual[2, 6], STACK[2, 6])


@pytest.mark.parametrize("spec", [jax.P("x"), jax.P(None, None, "y")], ids=["tables", "columns"])
def test_a_sharded_stack_trains_as_one_long_table(spec):
    mesh = jax.make_mesh((3, 2), ("x", "y"), (jax.sharding.AxisType.Auto,) * 2)
    stack = jax.device_put(STACK, jax.NamedSharding(mesh, spec))
    actual = train_table(OPTIMIZERS["rowwise"](True), stack, jax.vmap(rx.lookup))
    np.testing.assert_allclose(
        actual, train_flattened(OPTIMIZERS["rowwise"](None), STACK), atol=1e-5
    )


@pytest.mark.default_flags
@pytest.mark.parametrize("name", ["adamw", "rowwise"])
def test_a_stack_is_updated_in_place(name, kernel_set):
    tx, stack = OPTIMIZERS[name](True), jnp.ones((3, 20_011, 4))
    ids = np.zeros((3, 4096), np.int32)
    text = rx.explain(make_step(tx, READS["two indices"]), stack, tx.init(stack), ids)
    assert text.startswith("the array float32[3, 20011, 4]: sparse, as a stack of 3 tables")
    assert text.endswith("No copy or temporary is as large as a table.")
