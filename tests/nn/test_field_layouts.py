"""A row of an `EmbedFields` keeps its field through growing, saving and loading."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose, assert_array_equal

import rowax as rx

OLD_ROWS = {"user": 4, "item": 3}
NEW_ROWS = {"item": 5, "user": 6}
BATCH = {"user": [0, 1, 3], "item": [0, 1, 2], "history": [2, 0, 1], "country": [0, 1, 0]}
SHARED = {"history": "item"}


def make_layer(num_rows, tables=None, seed=0):
    return rx.nn.EmbedFields(num_rows, 2, tables=tables, rngs=nnx.Rngs(seed))


def get_field_rows(layer, field):
    return np.asarray(layer.embedding.get_value())[layer.rows_of(field)]


def assert_fields_grown(grown, old, fresh):
    for field in fresh.fields.names:
        expected = get_field_rows(fresh, field).copy()
        source = field if field in old.fields.names else SHARED.get(field)
        if source:
            old_rows = get_field_rows(old, source)
            expected[: len(old_rows)] = old_rows
        assert_array_equal(get_field_rows(grown, field), expected)


@pytest.mark.parametrize(
    ("old_arguments", "fresh_arguments"),
    [
        ((OLD_ROWS,), ({"user": 6, "item": 3},)),
        ((OLD_ROWS,), ({"item": 3, "user": 4},)),
        ((OLD_ROWS,), ({"country": 2} | NEW_ROWS,)),
        ((OLD_ROWS,), ({"history": 5} | NEW_ROWS, SHARED)),
        ((OLD_ROWS | {"history": 3}, SHARED), (NEW_ROWS | {"history": 5}, SHARED)),
        ((OLD_ROWS | {"history": 3}, SHARED), (NEW_ROWS | {"history": 5}, {"item": "history"})),
        ((OLD_ROWS | {"history": 3}, SHARED), (NEW_ROWS | {"history": 4},)),
    ],
)
def test_grow_matches_fields_by_name(old_arguments, fresh_arguments):
    old, fresh = make_layer(*old_arguments), make_layer(*fresh_arguments, seed=1)
    assert_fields_grown(rx.grow(old, fresh), old, fresh)
    graph, state = nnx.split(fresh)
    assert_fields_grown(nnx.merge(graph, rx.grow(nnx.state(old), state)), old, fresh)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({"user": 9},), "lose trained rows of the field 'item'"),
        (({"user": 3, "item": 9},), "lose trained rows of the field 'user'"),
        (({"user": 9, "item": 9}, {"item": "user"}), "cannot share a table"),
    ],
)
def test_grow_rejects_a_loss_of_rows(arguments, message):
    with pytest.raises(ValueError, match=message):
        rx.grow(make_layer(OLD_ROWS), make_layer(*arguments))


def make_equivalent_layers():
    """Return a small and a large layer with equal values in the rows that both have."""
    small, large = make_layer(OLD_ROWS), make_layer(NEW_ROWS, seed=1)
    rows = [get_field_rows(large, field)[:count] for field, count in OLD_ROWS.items()]
    small.embedding[...] = jnp.concatenate(rows)
    return small, large


def compute_loss(layer, batch):
    return (layer(batch).sum(axis=1) ** 2).sum()


OLD_BATCHES = [{"user": [0, 3], "item": [2, 2]}, {"user": [1, 3], "item": [0, 1]}] * 2
NEW_BATCHES = [{"user": [5, 0], "item": [4, 0]}] * 3


@pytest.mark.parametrize(
    "tx",
    [
        rx.optim.rowwise_adagrad(0.1, tables="embedding"),
        rx.optim.accumulate(rx.optim.lazy_adam(0.1, tables="embedding"), 3),
        rx.optim.accumulate(rx.optim.lazy_adam(0.1, tables="embedding"), 3, capacity=2),
    ],
    ids=["rowwise", "pending gradients", "overflowed id list"],
)
def test_training_continues_as_if_the_fields_had_always_been_large(tx):
    @nnx.jit
    def run_step(layer, optimizer, batch):
        optimizer.update(layer, rx.nn.grad(compute_loss)(layer, batch))

    def train(model, batches):
        for batch in batches:
            run_step(*model, {field: np.array(ids) for field, ids in batch.items()})

    small, large = ((x, nnx.Optimizer(x, tx, wrt=nnx.Param)) for x in make_equivalent_layers())
    with rx.implementation("xla"):
        train(small, OLD_BATCHES)
        graph, fresh_state = nnx.split(nnx.clone(large))
        grown_models = [
            rx.grow(small, nnx.clone(large)),
            nnx.merge(graph, rx.grow(nnx.state(small), fresh_state)),
        ]
        train(large, OLD_BATCHES + NEW_BATCHES)
        for grown in grown_models:
            train(grown, NEW_BATCHES)
            pairs = zip(jax.tree.leaves(grown), jax.tree.leaves(large), strict=True)
            for actual, expected in pairs:
                assert_allclose(actual, expected, rtol=1e-5, equal_nan=False)


def test_optimizer_state_grows_without_its_parameters():
    old, fresh = (nnx.state(make_layer(rows)) for rows in (OLD_ROWS, NEW_ROWS))
    tx = rx.optim.rowwise_adagrad(0.1, tables="embedding")
    state = jax.tree.map(lambda _: jnp.arange(1.0, 8), tx.init(old))
    (accumulator,) = jax.tree.leaves(rx.grow(state, tx.init(fresh)))
    assert accumulator.tolist() == [5, 6, 7, 0, 0, 1, 2, 3, 4, 0, 0]


@pytest.mark.parametrize("item_rows", [4, 5])
def test_sharded_and_padded_fields_grow(item_rows):
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows"))
    old, fresh = make_layer(OLD_ROWS), make_layer({"item": item_rows, "user": 6}, seed=1)
    for layer in (old, fresh):
        layer.embedding = nnx.Param(rx.sharding.shard_table(layer.embedding[...], sharding))
    grown = rx.grow(old, fresh)
    assert_fields_grown(grown, old, fresh)
    assert jax.tree.leaves(grown)[0].sharding == sharding
    assert rx.nn.describe_fields(old) == rx.nn.describe_fields(make_layer(OLD_ROWS))


def test_grow_rejects_unknown_layouts():
    states = [nnx.state(make_layer(rows)) for rows in (OLD_ROWS, NEW_ROWS)]
    pure = list(map(nnx.to_pure_dict, states))
    tx = rx.optim.rowwise_adagrad(0.1, tables="embedding")
    flat = [{"embedding/value": x["embedding"]} for x in pure]
    for old, fresh in [pure, flat, (pure[0], states[1]), (states[0], pure[1]), map(tx.init, pure)]:
        with pytest.raises(ValueError, match="its fields are unknown"):
            rx.grow(old, fresh)
    with pytest.raises(TypeError, match="must be an array in fresh"):
        rx.grow(states[0], jax.eval_shape(lambda: states[1]))
    stacked = [jax.tree.map(lambda x: jnp.stack([x, x]), state) for state in states]
    with pytest.raises(ValueError, match="first axis is not the rows"):
        rx.grow(*stacked)


def test_pure_dict_of_a_single_table_grows():
    old, fresh = (linen.Embed(n, 13).init(jax.random.key(n), jnp.array(0)) for n in (7, 11))
    assert_array_equal(rx.grow(old, fresh)["params"]["embedding"][:7], old["params"]["embedding"])


def test_grow_rejects_reordered_inputs_of_a_linear_layer():
    def make_model(num_rows):
        return make_layer(num_rows), nnx.Linear(2 * len(num_rows), 1, rngs=nnx.Rngs(0))

    for num_rows in (NEW_ROWS, {"country": 2} | OLD_ROWS):
        with pytest.raises(ValueError, match="add new fields last"):
            rx.grow(make_model(OLD_ROWS), make_model(num_rows))
    old = make_model(OLD_ROWS)
    grown = rx.grow(old, make_model(OLD_ROWS | {"country": 2}))
    assert_array_equal(grown[1].kernel[:4], old[1].kernel[...])


@pytest.mark.parametrize(
    "num_rows", [{"item": 3, "user": 4}, {"user": 3, "item": 4}, {"user": 4, "history": 3}]
)
def test_state_of_other_fields_is_rejected(num_rows):
    state, updated = nnx.state(make_layer(OLD_ROWS)), make_layer(num_rows)
    nnx.update(updated, state)
    for layer in (updated, nnx.merge(nnx.graphdef(make_layer(num_rows)), state)):
        with pytest.raises(ValueError, match=r"'user'\[0:4\], 'item'\[4:7\].*rowax.grow"):
            layer(BATCH)
        with pytest.raises(ValueError, match="was loaded from a layer"):
            layer.rows_of("user")


def test_orbax_rejects_another_description_of_fields(tmp_path):
    def make_checkpoint(num_rows, seed):
        params = nnx.state(make_layer(num_rows, seed=seed))
        return {"params": params, "fields": rx.nn.describe_fields(params)}

    num_rows = {"user.id": 4, "item/é": 3}
    saved = make_checkpoint(num_rows, 0)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", saved)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", make_checkpoint(num_rows, 1))
        with pytest.raises(ValueError, match="item/é"):
            checkpointer.restore(tmp_path / "step", make_checkpoint({"item/é": 3, "user.id": 4}, 1))
    assert_array_equal(restored["params"]["embedding"][...], saved["params"]["embedding"][...])
    with pytest.raises(ValueError, match="not a pure dict"):
        rx.nn.describe_fields(nnx.to_pure_dict(saved["params"]))


def test_released_orbax_checkpoint_restores_and_grows():
    """8591d12 saved the table `arange(14)`, and the state after a step on user 1 and item 2."""
    graph, params = nnx.split(make_layer(OLD_ROWS | {"history": 3}, SHARED))
    tx = rx.optim.rowwise_adagrad(0.1, tables="embedding")
    path = Path(__file__).absolute().parents[1] / "fixtures" / "embed-fields-orbax-v1"
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(path, {"params": params, "state": tx.init(params)})
    batch = {"user": [1], "item": [2], "history": [0]}
    assert nnx.merge(graph, restored["params"])(batch).tolist() == [[[2, 3], [12, 13], [8, 9]]]

    graph, params = nnx.split(make_layer(NEW_ROWS | {"history": 5}, SHARED))
    grown = rx.grow(restored, {"params": params, "state": tx.init(params)})
    assert nnx.merge(graph, grown["params"])(batch).tolist() == [[[12, 13], [2, 3], [8, 9]]]
    accumulator = grown["state"][0].accumulator["embedding"][...]
    assert accumulator.tolist() == [0, 0, 4, 0, 0, 0, 1, 0, 0, 0, 0]
