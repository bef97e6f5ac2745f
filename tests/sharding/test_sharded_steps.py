import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding
from numpy.testing import assert_array_equal

import rowax as rx

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
ROWS, WIDTH = 80_000, 8
RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(ROWS, WIDTH)).astype(np.float32)
# Repeats, both ends of the table, and a bag whose ids all fall on the first shard.
IDS = RNG.choice([0, 1, 2, ROWS - 1, *RNG.integers(0, ROWS, 12)], (8, 4)).astype(np.int32)
IDS[0] = [0, 1, 1, 2]
BATCH = {
    "ids": IDS,
    "bags": rx.Ragged.from_lengths(IDS.ravel(), [4, 0, 9, 1, 3, 2, 5, 1]),
    "weights": RNG.normal(size=IDS.shape).astype(np.float32),
}
OPTIMIZERS = {
    "sgd": rx.optim.sgd(0.1),
    "adagrad": rx.optim.adagrad(0.1, initial_accumulator_value=1),
    "rowwise": rx.optim.rowwise_adagrad(0.1, tables=["table", "bias"], eps=0.1),
    "adamw": optax.chain(
        rx.optim.clip_by_global_norm(1),
        rx.optim.lazy(optax.adamw(0.1, eps=0.1), tables=["table", "bias"]),
    ),
    "accumulate": rx.optim.accumulate(rx.optim.sgd(0.1), 2, capacity=1024, bounded=True),
}


def create_mesh(axis_type, **sizes):
    devices = jax.devices("cpu")[: math.prod(sizes.values())]
    return jax.make_mesh(
        tuple(sizes.values()), tuple(sizes), (axis_type,) * len(sizes), devices=devices
    )


def compute_operator_loss(params, batch):
    table, bias, ids = params["table"], params["bias"], batch["ids"]
    x = rx.lookup(table, ids).sum(1) + rx.lookup_pool(table, batch["bags"], "max")
    x += rx.lookup_pool(table, ids, "mean", weights=batch["weights"] + x[:, :1], padding_idx=2)
    options = {"sampler": rx.samplers.Uniform(ROWS), "key": jax.random.key(0)}
    per_example = rx.nce(jnp.tanh(x), ids[:, 0], table, bias, **options)
    shared = rx.sampled_softmax(jnp.tanh(x), ids[:, :2], table, bias, shared=True, **options)
    return (per_example.loss + shared.loss).mean()


def compute_indexing_loss(params, batch):
    explicit = jax.typeof(params["table"]).sharding.mesh.explicit_axes
    sharding = {"out_sharding": P()} if explicit else {}
    rows, bias = (params[name].at[batch["ids"]].get(**sharding) for name in ("table", "bias"))
    return jnp.sin(rows.sum(1) + bias.sum()).mean()


def make_step(loss, tx, reduce=lambda tree: tree):
    def run_step(params, state, batch):
        value, gradients = reduce(rx.value_and_grad(loss)(params, batch))
        updates, state = tx.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    return run_step


def run_twice(step, params, state, batch):
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, batch).compile()
    for _ in range(2):
        params, state, value = compiled(params, state, batch)
    return (params, value), state, compiled


@functools.cache
def run_on_one_device(loss, optimizer):
    tx, params = OPTIMIZERS[optimizer], {"table": jnp.array(TABLE), "bias": jnp.zeros(ROWS)}
    return run_twice(make_step(loss, tx), params, tx.init(params), BATCH)[0]


def assert_only_rows_are_communicated(compiled):
    """The smallest shard of the table has 80,000 values, and of the bias 10,000."""
    collective = r"= (.*?) (?:all-|collective-|reduce-scatter)[\w-]*\("
    for result in re.findall(collective, compiled.as_text()):
        for sizes in re.findall(r"\[([\d,]+)\]", result):
            assert math.prod(map(int, sizes.split(","))) < 10_000
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 60_000


@pytest.mark.parametrize(
    ("axis_type", "sizes", "spec", "loss", "optimizer"),
    [
        (AUTO, {"data": 1}, P("data"), compute_operator_loss, "adagrad"),
        (AUTO, {"data": 2}, P("data"), compute_operator_loss, "adagrad"),
        (AUTO, {"data": 8}, P("data"), compute_operator_loss, "adamw"),
        (AUTO, {"data": 2}, P(None, "data"), compute_operator_loss, "rowwise"),
        (AUTO, {"data": 4}, P(), compute_operator_loss, "adagrad"),
        (AUTO, {"data": 2, "model": 2}, P("model"), compute_indexing_loss, "accumulate"),
        (AUTO, {"data": 4}, P(), compute_indexing_loss, "sgd"),
        (EXPLICIT, {"data": 4}, P("data"), compute_operator_loss, "rowwise"),
        (EXPLICIT, {"data": 2, "model": 2}, P("data", "model"), compute_operator_loss, "adamw"),
        (EXPLICIT, {"data": 2}, P(), compute_operator_loss, "adagrad"),
        (EXPLICIT, {"data": 2}, P("data"), compute_indexing_loss, "accumulate"),
    ],
)
def test_step_equals_one_device_and_communicates_only_rows(axis_type, sizes, spec, loss, optimizer):
    mesh, tx = create_mesh(axis_type, **sizes), OPTIMIZERS[optimizer]
    expected, sharding = run_on_one_device(loss, optimizer), NamedSharding(mesh, spec)
    with jax.set_mesh(mesh):
        params = {
            "table": rx.sharding.shard_table(TABLE, sharding),
            "bias": jnp.zeros(ROWS, device=NamedSharding(mesh, P(*spec[:1]))),
        }
        batch = rx.sharding.shard_batch(BATCH, NamedSharding(mesh, P("data")))
        actual, state, compiled = run_twice(make_step(loss, tx), params, tx.init(params), batch)
    rx.testing.assert_close(jax.device_get(actual), expected, rtol=1e-4, atol=1e-5)
    for leaf in jax.tree.leaves((actual, state)):
        if leaf.shape[:1] == (ROWS,):
            assert (
                leaf.sharding.shard_shape(leaf.shape)
                == sharding.shard_shape(TABLE.shape)[: leaf.ndim]
            )
    assert_only_rows_are_communicated(compiled)


@pytest.mark.parametrize("check_vma", [True, False])
def test_data_parallel_under_shard_map(check_vma, kernel_set):
    def compute_loss(table, bags):
        return jnp.sin(rx.lookup_pool(table, bags) + table[bags.lengths]).mean()

    tx, mesh = OPTIMIZERS["adagrad"], create_mesh(EXPLICIT, data=4)
    expected = run_twice(
        make_step(compute_loss, tx), jnp.array(TABLE), tx.init(TABLE), BATCH["bags"]
    )[0]
    # If JAX tracks varying axes, the gradient of a replicated table arrives summed.
    mean_loss = (lambda *x: jax.lax.pmean(compute_loss(*x), "data")) if check_vma else compute_loss
    step = make_step(mean_loss, tx, lambda tree: rx.sharding.pmean(tree, "data"))
    specs = {"in_specs": (P(), P(), P("data")), "out_specs": P(), "check_vma": check_vma}
    with jax.set_mesh(mesh):
        table = jax.device_put(TABLE, P())
        bags = jax.device_put(rx.sharding.stack_batch(BATCH["bags"], 4), P("data"))
        actual, _, compiled = run_twice(jax.shard_map(step, **specs), table, tx.init(table), bags)
    rx.testing.assert_close(jax.device_get(actual), expected, rtol=1e-4, atol=1e-5)
    assert_only_rows_are_communicated(compiled)


@pytest.mark.parametrize(("axis_type", "devices"), [(AUTO, 2), (EXPLICIT, 3), (AUTO, 4)])
def test_uneven_shards(axis_type, devices):
    """Without `set_mesh`, and without `jit`."""
    rows = np.array([[1], [2], [4], [8], [16]], np.float32)
    table = rx.sharding.shard_table(
        rows, NamedSharding(create_mesh(axis_type, rows=devices), P("rows"))
    )
    bags = rx.Ragged.from_lists([[0, 1, 2, 4], [2, 3]])
    pool_bags = jax.jit(
        lambda table: [rx.lookup_pool(table, bags, mode) for mode in ("sum", "mean")]
    )
    assert_array_equal(pool_bags(table), [[[23], [12]], [[5.75], [6]]])
    with pytest.raises(ValueError, match="id 5 "):
        rx.lookup(table, [5])
    assert_array_equal(rx.lookup(table, jnp.array([4, 5])), [[16], [np.nan]])

    tx = rx.optim.lazy(optax.sgd(1.0, momentum=0.5), tables=True)
    gradient = rx.grad(lambda table: rx.lookup(table, jnp.array([4, 5, 0])).sum())(table)
    table = optax.apply_updates(table, tx.update(gradient, tx.init(table), table)[0])
    assert_array_equal(table, [[0], [2], [4], [8], [15]])
    assert not np.asarray(table.array)[5:].any()


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
def test_jax_grad_of_a_sharded_table(axis_type):
    def compute_loss(table):
        return jnp.sin(rx.lookup_pool(table, IDS)).sum()

    table = jax.device_put(TABLE, NamedSharding(create_mesh(axis_type, rows=2), P("rows")))
    gradient = jax.jit(jax.grad(compute_loss))
    rx.testing.assert_close(np.asarray(gradient(table)), gradient(TABLE))


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
def test_created_table_does_not_depend_on_the_mesh(axis_type):
    init, key = jax.nn.initializers.glorot_uniform(), jax.random.key(0)
    table = rx.sharding.create_table(
        init, key, (10, 4), NamedSharding(create_mesh(axis_type, x=4), P("x"))
    )
    assert {shard.data.shape for shard in table.array.addressable_shards} == {(3, 4)}
    rx.testing.assert_close(np.asarray(table), init(key, (10, 4)))


def test_orbax_restores_onto_other_devices(tmp_path):
    def create_state(devices, rows):
        by_rows = NamedSharding(create_mesh(AUTO, rows=devices), P("rows"))
        table = rx.sharding.shard_table(rows, by_rows, row_multiple=8)
        return {"table": table, "state": OPTIMIZERS["adagrad"].init(table)}

    saved, target = create_state(2, TABLE[:5]), create_state(8, 0 * TABLE[:5])
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", saved)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", target)
    assert len(restored["state"][0].accumulator.array.sharding.device_set) == 8
    assert_array_equal(restored["table"], TABLE[:5])
