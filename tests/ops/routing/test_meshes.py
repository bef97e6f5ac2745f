"""A batch that is sharded over devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding
from numpy.testing import assert_allclose

import rowax as rx

W, TABLE, X = np.split(np.random.default_rng(0).standard_normal((28, 4), np.float32), [4, 12])


def compute_loss(params, x):
    def run_tiled(x):
        return jax.nn.relu(x @ params["w"]) + rx.lookup(params["table"], x.argmax())

    y = rx.cond(x[:, 0] > 0, run_tiled, lambda x: x * params["w"][0] + jnp.ones(4), x)
    return jnp.square(rx.merge(x[:, 1] > 0, rx.split(x[:, 1] > 0, y, num_groups=2))).sum()


@pytest.fixture(scope="module")
def expected():
    return jax.jit(jax.grad(compute_loss, (0, 1)))({"w": W, "table": TABLE}, X)


def make_mesh(axis_type):
    return jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu")[:4])


def assert_same(actual, expected):
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4), actual, expected)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("ambient", [False, True])
def test_a_sharded_batch_and_table(expected, axis_type, ambient):
    mesh = make_mesh(axis_type)
    table, x = jax.device_put((TABLE, X), NamedSharding(mesh, P("data")))
    params = {"w": jax.device_put(W, NamedSharding(mesh, P())), "table": table}
    with jax.set_mesh(mesh if ambient else None):
        gradients, rows = jax.jit(rx.grad(compute_loss, (0, 1)))(params, x)
        assert_same((gradients | {"table": gradients["table"].to_dense()}, rows), expected)


@pytest.mark.parametrize("varying", [False, True])
def test_under_shard_map(expected, varying):
    @jax.shard_map(
        mesh=make_mesh(AxisType.Auto), in_specs=(P(), P("data")), out_specs=(P(), P("data"))
    )
    def run_step(params, x):
        if not varying:
            return jax.grad(compute_loss, (0, 1))(params, x)
        gradients, rows = jax.grad(compute_loss, (0, 1))(lax.pcast(params, "data", to="varying"), x)
        return lax.psum(gradients, "data"), rows

    assert_same(jax.jit(run_step)({"w": W, "table": TABLE}, X), expected)


def test_a_gradient_that_would_need_other_devices_raises():
    @jax.shard_map(mesh=make_mesh(AxisType.Auto), in_specs=(P(), P("data")), out_specs=P())
    def run_step(w, x):
        return jax.grad(lambda w: rx.switch([0] * 4, [lambda row: row @ w + x[0]], x).sum())(w)

    with pytest.raises(TypeError, match="pcast"):
        jax.eval_shape(run_step, W, X)
