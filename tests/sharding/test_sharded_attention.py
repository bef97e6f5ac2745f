"""`sequence_attention` on a mesh, against one device."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import rowax as rx

RNG = np.random.default_rng(0)
QUERIES, COTANGENT = RNG.normal(size=(2, 64, 4, 5)).astype(np.float32)
KEYS, VALUES = RNG.normal(size=(2, 48, 2, 5)).astype(np.float32)
# On four devices, the third sequence of queries spans three shards, and the last shard has padding.
QUERY_OFFSETS, KEY_OFFSETS = np.int32([[0, 5, 5, 41, 48, 59], [0, 9, 11, 40, 40, 45]])
QUERIES[59:] = COTANGENT[59:] = KEYS[45:] = VALUES[45:] = np.nan
ARRAYS = QUERIES, KEYS, VALUES, COTANGENT


def compute_outputs_and_gradients(queries, keys, values, cotangent, offsets, scale=None):
    def compute_outputs(queries, keys, values, scale):
        k, v = (rx.Ragged.unchecked(x, jnp.asarray(KEY_OFFSETS)) for x in (keys, values))
        q = rx.Ragged.unchecked(queries, offsets)
        return rx.sequence_attention(q, k, v, causal=True, scale=scale).values

    outputs, pullback = jax.vjp(compute_outputs, queries, keys, values, scale)
    return outputs, pullback(cotangent)


@functools.cache
def run_on_one_device(scale=None):
    return jax.jit(compute_outputs_and_gradients)(*ARRAYS, QUERY_OFFSETS, scale)


def create_mesh(axis_type, shape):
    devices = jax.devices("cpu")[: math.prod(shape)]
    return jax.make_mesh(shape, ("rows", "heads"), (axis_type,) * 2, devices=devices)


def list_gathered_sizes(compiled):
    results = re.findall(r"= (.*?) all-gather[\w-]*\(", compiled.as_text())
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(results))
    return [math.prod(map(int, shape.split(","))) for shape in shapes]


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("shape", [(4, 1), (1, 2), (4, 2)], ids=["rows", "heads", "both"])
def test_sharded_queries_stay_on_their_devices(axis_type, shape):
    mesh = create_mesh(axis_type, shape)
    sharding = NamedSharding(mesh, P("rows", "heads"))
    arrays = jax.device_put(ARRAYS, sharding)
    with jax.set_mesh(mesh):
        function = jax.jit(lambda *x: compute_outputs_and_gradients(*x))
        compiled = function.lower(*arrays, QUERY_OFFSETS).compile()
        actual = compiled(*arrays, QUERY_OFFSETS)
        invalid = compiled(*arrays, np.int32([0, 5, 5, 41, 48, 65]))
    rx.testing.assert_close(jax.device_get(actual), run_on_one_device())
    assert all(np.isnan(x).all() for x in jax.tree.leaves(jax.device_get(invalid)))
    assert actual[0].sharding.is_equivalent_to(sharding, 3)
    assert compiled.as_text().count('custom_call_target="rowax_kernel"') == 2  # Both use Numba.
    # Only the local heads of the keys and values are gathered, and only if rows are sharded.
    assert set(list_gathered_sizes(compiled)) == (
        {KEYS.size // shape[1]} if shape[0] > 1 else set()
    )


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_more_head_shards_than_key_heads_with_a_learned_scale(axis_type, kernel_set):
    mesh = create_mesh(axis_type, (2, 4))
    specs = P("rows", "heads"), P(), P(), P("rows", "heads")
    arrays = jax.device_put(ARRAYS, tuple(NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(mesh):
        actual = jax.jit(compute_outputs_and_gradients)(*arrays, QUERY_OFFSETS, 0.3)
    rx.testing.assert_close(jax.device_get(actual), run_on_one_device(0.3), rtol=1e-4, atol=1e-4)
