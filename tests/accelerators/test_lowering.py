"""Steps lower for a GPU and a TPU, and contain nothing that a TPU's compiler lacks."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerators import steps
from jax.sharding import AxisType

import rowax as rx
from rowax._src import compat

# Other targets need a handler from the host, which libtpu does not have.
BUILT_IN = {"AllocateBuffer", "Sharding", "ApproxTopK", "TopK", "mhlo.topk"}


def make_cpu_mesh(axis_type):
    return jax.sharding.Mesh(np.array(jax.devices("cpu")[:4]), ("chips",), axis_types=(axis_type,))


def lower_step(platform, step, *arguments):
    return jax.jit(step).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def find_custom_calls(text):
    return set(re.findall(r"custom_call @([\w.]+)", text))


@pytest.mark.parametrize(("index", "name"), list(enumerate(steps.NAMES)))
def test_steps_lower_for_a_tpu(index, name):
    optimizer = list(steps.OPTIMIZERS)[index % len(steps.OPTIMIZERS)]
    mesh = make_cpu_mesh(AxisType.Auto if index % 2 else AxisType.Explicit)
    text = lower_step(
        "tpu",
        *steps.make_training_step(
            *steps.get_operator(name), optimizer, None if index % 3 == 2 else mesh
        ),
    )
    assert find_custom_calls(text) <= BUILT_IN


def test_a_gpu_step_has_no_loop_and_no_cpu_kernel():
    text = lower_step("cuda", *steps.make_training_step(*steps.get_operator("lookup_pool")))
    assert not find_custom_calls(text)
    assert "stablehlo.while" not in text


def test_xla_partitions_a_step_without_callbacks_or_table_copies(monkeypatch):
    """A TPU's path on a mesh of Auto axes, run on CPUs."""
    monkeypatch.setattr(compat, "enable_partitioning_callbacks", lambda *_: None)
    rng, tx, mesh = (
        np.random.default_rng(0),
        rx.optim.lazy_adam(0.1, eps=0.1, tables=True),
        make_cpu_mesh(AxisType.Auto),
    )
    table, ids = (
        rng.normal(size=(80_000, 8)).astype("f"),
        rng.choice([0, 5, 41_000, 79_999], (8, 4)),
    )

    def step(table, state, ids):
        gradient = rx.grad(lambda table: jnp.sin(rx.lookup_pool(table, ids)).sum())(table)
        updates, state = tx.update(gradient, state)
        return table + updates, state

    expected = jax.jit(step)(table, tx.init(table), ids)
    sharding = jax.NamedSharding(mesh, jax.P("chips"))
    table, ids = jax.device_put((table, ids), sharding)
    arguments = table, tx.init(table), ids
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*arguments).compile()
    assert "rowax_kernel" not in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 20_000 * 8
    rx.testing.assert_close(jax.device_get(compiled(*arguments)), expected)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_programs_differ_by_formula(axis_type, monkeypatch):
    """JAX's persistent cache is keyed by the program, and can be told to ignore callbacks."""

    def lower_program(eps):
        monkeypatch.setitem(steps.OPTIMIZERS, "adagrad", rx.optim.adagrad(0.1, eps=eps))
        text = lower_step(
            "cpu",
            *steps.make_training_step(
                *steps.get_operator("lookup_pool"), mesh=make_cpu_mesh(axis_type)
            ),
        )
        assert ("CustomSPMDPartitioning" in text) == (axis_type == AxisType.Auto)
        return re.sub(r'backend_config = "\d+"', "", text)

    assert lower_program(0.5) == lower_program(0.5) != lower_program(0.25)
