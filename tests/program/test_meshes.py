"""A program runs on one device, whatever mesh its functions were exported with."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import rowax as rx
from rowax._src import kernels

BATCH = {"ids": rx.Ragged.from_lists([[1, 3], [2]])}
TABLE = np.arange(4, dtype=np.float32)[:, None]


def export_pooling(path, mesh, transform_table):
    def predict(state, batch):
        return rx.lookup_pool(transform_table(state["table"]), batch["ids"])

    state = {"table": jax.device_put(TABLE, jax.NamedSharding(mesh, jax.P("x")))}
    with jax.set_mesh(mesh):
        rx.program.export(path, predict=predict, feeds=BATCH, state=state)


@pytest.mark.parametrize("device_count", [1, 2])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("constraint", ["none", "partition_spec", "named_sharding"])
def test_shardings_are_removed(tmp_path, device_count, axis_type, constraint):
    mesh = jax.make_mesh((device_count,), ("x",), axis_types=(axis_type,))
    constrain = jax.lax.with_sharding_constraint if axis_type == AxisType.Auto else jax.reshard
    transforms = {
        "none": lambda table: table,
        "partition_spec": lambda table: constrain(table, jax.P("x")),
        "named_sharding": lambda table: constrain(table, jax.NamedSharding(mesh, jax.P("x"))),
    }
    export_pooling(tmp_path, mesh, transforms[constraint])
    program = rx.program.load(tmp_path)
    with kernels.record_choices() as choices:
        assert program.predict(program.state, BATCH)["output"].tolist() == [[4], [2]]
    assert ("pool", "numba") in {(choice.kernel, choice.backend) for choice in choices}
    with jax.set_mesh(mesh):
        assert program.predict(program.state, BATCH)["output"].tolist() == [[4], [2]]


def test_shard_map_over_several_devices_is_rejected(tmp_path):
    mesh = jax.make_mesh((2,), ("x",), axis_types=(AxisType.Auto,))
    center = jax.shard_map(
        lambda shard: shard - shard.mean(), mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x")
    )
    with pytest.raises(ValueError, match="calls shard_map over 2 devices"):
        export_pooling(tmp_path / "program", mesh, center)
    assert not list(tmp_path.iterdir())
