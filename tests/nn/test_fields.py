import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import rowax as rx
from rowax._src.jaxprs import iterate_equations

ROWS = {"tags": 6, "user": 9, "recent": 5, "item": 5, "words": 4}
MODES = {"tags": "mean", "recent": "sqrt", "words": "max"}
IDS = {
    "item": np.array([4, 0, 2]),
    "user": np.array([8, 1, 1], np.uint32),
    "recent": np.array([[4, 0], [1, 1], [3, 2]], np.int8),
    "tags": rx.Ragged.from_lists([[5, 0, 2], [], [1, 1]]),
    "words": rx.Ragged([3, 1, 0, 2, 77], [0, 2, 3, 4]),
    "label": np.array([0.5, 1, 0]),
}
WEIGHTS = {
    "user": np.array([2, -1, 3], np.float32),
    "tags": rx.Ragged.from_lists([[1.0, 2, 3], [], [4, 5]], capacity=6),
    "words": np.array([1, -2, 3, 4, np.nan], np.float32),
}


def make_layer(rows=ROWS, **options):
    return rx.nn.EmbedFields(rows, 4, **options, rngs=nnx.Rngs(0))


def replace_table(layer, table):
    layer = nnx.clone(layer)
    layer.embedding = nnx.Param(table)
    return layer


def pool_reference(table, ids, weights, modes, padding):
    """Pool one bag at a time, with `recent` in the rows of `item`."""
    fields = []
    for name, first in {"tags": 0, "user": 6, "recent": 15, "item": 15, "words": 20}.items():
        if isinstance(ids[name], rx.Ragged):
            values, offsets = ids[name].values, ids[name].offsets
        else:
            values, offsets = ids[name].ravel(), np.arange(4) * ids[name][0].size
        factors = weights.get(name, np.ones(len(values)))
        factors, bags = getattr(factors, "values", factors), []
        for bag in range(3):
            indices = np.array(
                [n for n in range(*offsets[bag : bag + 2]) if values[n] != padding], int
            )
            rows = table[first + values[indices].astype(int)] * factors[indices][:, None]
            count, mode = max(len(indices), 1), modes.get(name, "sum")
            divisor = {"mean": count, "sqrt": count**0.5}.get(mode, 1)
            bags.append(rows.max(0) if mode == "max" and len(indices) else rows.sum(0) / divisor)
        fields.append(jnp.stack(bags))
    return jnp.stack(fields, axis=1)


def test_values_and_gradients_match_the_reference(kernel_set):
    layer = make_layer(mode=MODES, tables={"recent": "item"}, padding_idx=0)

    def compute_gradients(transform, pool):
        def compute_loss(table, user, tags):
            weights = {**WEIGHTS, "user": user, "tags": WEIGHTS["tags"].with_values(tags)}
            pooled = pool(table, weights)
            return jnp.sin(pooled).sum(), pooled

        arguments = (layer.embedding[...], WEIGHTS["user"], np.float32(WEIGHTS["tags"].values))
        return jax.jit(transform(compute_loss, (0, 1, 2), has_aux=True))(*arguments)

    on_device = jax.device_put(IDS)
    actual = compute_gradients(
        rx.grad, lambda table, weights: replace_table(layer, table)(on_device, weights)
    )
    assert isinstance(actual[0][0], rx.SparseRows)
    expected = compute_gradients(
        jax.grad, lambda table, weights: pool_reference(table, IDS, weights, MODES, 0)
    )
    rx.testing.assert_close(actual, expected)


def test_a_batch_partitioned_across_threads():
    random, sizes = np.random.default_rng(0), {"a": 3, "b": 1000, "c": 40}
    layer, lengths = make_layer(sizes), random.integers(0, 4, 30_001)
    ids = {name: random.integers(0, size, len(lengths)) for name, size in sizes.items()}
    ids["b"] = rx.Ragged.from_lengths(random.integers(0, 1000, lengths.sum()), lengths, 1 << 16)
    table, pooled = np.asarray(layer.embedding[...]), np.asarray(layer(ids))
    assert_array_equal(pooled[:, 0], table[ids["a"]])
    assert_array_equal(pooled[:, 2], table[1003 + ids["c"]])
    sums = np.zeros((len(lengths), 4), np.float32)
    np.add.at(
        sums, np.repeat(np.arange(30_001), lengths), table[3 + ids["b"].values[: sum(lengths)]]
    )
    assert_allclose(pooled[:, 1], sums, atol=1e-5)


def test_an_id_never_reaches_the_rows_of_another_field(kernel_set):
    layer = make_layer({"a": 2, "b": 3, "c": 4})
    overflowing = rx.Ragged.unchecked(jnp.array([0, 1, 2, 2]), jnp.array([0, 1, 5]))
    ids = {"a": jnp.array([2, 1]), "b": overflowing, "c": jnp.array([[-1], [3]])}
    assert np.isnan(layer(ids)).all(axis=2).tolist() == [[True, False, True], [False, True, False]]
    gradient = rx.nn.grad(lambda layer: layer(ids).sum())(layer)["embedding"].get_value()
    assert np.flatnonzero(gradient.to_dense()[:, 0]).tolist() == [1, 2, 8]


def test_fields_of_one_id_each():
    layer = make_layer({"a": 2, "b": 3}, padding_idx=-1, dtype=jnp.bfloat16)
    table = layer.embedding[...].astype(jnp.bfloat16)
    pooled = layer({"a": jnp.array([1, 2]), "b": jnp.array([-1, 2])})
    expected = jnp.stack([table[1], 0 * table[0], jnp.nan * table[0], table[4]])
    assert_array_equal(pooled.reshape(4, 4).astype(float), expected.astype(float))


def test_weights_of_other_bags_give_nan():
    ids, weights = (jax.device_put(rx.Ragged([1, 1], [0, n, 2])) for n in (1, 2))
    assert np.isnan(make_layer({"a": 2})({"a": ids}, {"a": weights})).all()


def make_step(layer):
    tx = rx.optim.rowwise_adagrad(0.1, tables=True)

    def run_step(table, state, ids):
        gradient = rx.grad(lambda table: jnp.sin(replace_table(layer, table)(ids)).sum())(table)
        updates, state = tx.update(gradient, state, table)
        return optax.apply_updates(table, updates), state

    return jax.jit(run_step), tx.init


def test_the_program_does_not_grow_with_the_fields():
    def count_equations(copies):
        names = ("item", "recent", "tags")
        ids = {f"{name}{n}": IDS[name] for n in range(copies) for name in names}
        ids = jax.tree.map(lambda x: x.astype(np.int32), ids)
        layer = make_layer(dict.fromkeys(ids, 6), mode={"tags0": "mean"})
        (run_step, init), table = make_step(layer), layer.embedding[...]
        return len(list(iterate_equations(run_step.trace(table, init(table), ids).jaxpr)))

    assert count_equations(2) == count_equations(30)


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_step_equals_one_device(axis_type):
    layer = make_layer()
    (run_step, init), table = make_step(layer), np.asarray(layer.embedding[...])
    expected, _ = run_step(table, init(table), IDS)
    mesh = jax.make_mesh((3,), ("x",), (axis_type,))
    with jax.set_mesh(mesh):
        split = jax.NamedSharding(mesh, jax.P("x"))
        table = rx.sharding.shard_table(table, split)
        actual, _ = run_step(table, init(table), rx.sharding.shard_batch(IDS, split))
    assert actual.array.sharding.shard_shape((30, 4)) == (10, 4)
    assert_allclose(actual, expected, atol=1e-5)


def test_export_with_symbolic_sizes_and_an_empty_batch():
    layer = make_layer({"item": 5, "recent": 5, "tags": 6})
    ids = {name: jax.tree.map(np.int32, IDS[name]) for name in layer.fields.names}
    shapes = {"item": "b", "recent": "b, 2", "tags": rx.Ragged.unchecked("n", "b + 1")}
    specs = jax.export.symbolic_args_specs((ids,), (shapes,))
    leaves, structure = jax.tree.flatten(specs[0])
    exported = jax.export.export(jax.jit(lambda *x: layer(structure.unflatten(x))))(*leaves)
    assert_allclose(exported.call(*jax.tree.leaves(ids)), layer(ids), atol=1e-6)
    empty = {"item": [], "recent": np.zeros((0, 2), int), "tags": rx.Ragged.from_lists([])}
    assert layer(empty).shape == (0, 3, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_layer({}), "one or more fields"),
        (lambda: make_layer(mode={"tag": "mean"}), "mode names 'tag'"),
        (lambda: make_layer(mode="avg"), "mode must be"),
        (lambda: make_layer(tables={"user": "item"}), "which has only 5"),
        (lambda: make_layer(tables={"recent": "item", "item": "recent"}), "not shared"),
        (lambda: make_layer({"a": 2**30, "b": 2**30}), "rows in all"),
        (lambda: make_layer()({"user": [1]}), "missing the fields"),
        (lambda: make_layer()({**IDS, "item": [4, 5, 0]}), "field 'item': id 5"),
        (lambda: make_layer()({**IDS, "item": [4]}), "field 'item': ids have batch size 1"),
        (lambda: make_layer()({**IDS, "item": [0.5] * 3}), "field 'item': ids must be integers"),
        (lambda: make_layer()(IDS, {"item": [1.0]}), "field 'item': weights must have"),
        (lambda: make_layer()(IDS, {"label": [1.0]}), "weights names 'label'"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
