"""Property: an exported program gives what its functions give under `jit`, at any size.

Set `ROWAX_TEST_SEED` to draw other compositions, sizes and values.
"""

import inspect
import os
from unittest import mock

import jax
import numpy as np
import pytest
from program import operator_cases as cases

import rowax as rx
from rowax._src.program import exporting
from rowax._src.program.flat import flatten_state, get_named_leaves

SEED = int(os.environ.get("ROWAX_TEST_SEED", "0"))
COMPOSITION_COUNT = 3


def assert_fetches_close(actual, expected):
    expected = get_named_leaves(expected, "output", cases.is_ragged)
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        actual_leaves, expected_leaves = map(get_used_arrays, (actual[name], value))
        for actual_leaf, expected_leaf in zip(actual_leaves, expected_leaves, strict=True):
            options = {"equal_nan": False, "err_msg": name, "strict": True}
            np.testing.assert_allclose(actual_leaf, expected_leaf, 1e-3, 1e-3, **options)


def get_used_arrays(value):
    """A fetch's arrays on the host, without the padding rows of a `Ragged`."""
    values, *levels = jax.device_get(jax.tree.leaves(value))
    used_count = len(levels[-1]) - 1 if levels else None
    for index in reversed(range(len(levels))):
        levels[index] = levels[index][: used_count + 1]
        used_count = levels[index][-1]
    return [values[:used_count] if levels else values, *levels]


def export_and_load(path, functions, rng):
    """Skip `export`'s example run, which would compile every function for one more size."""
    with mock.patch.object(exporting, "_run_example"):
        feeds = cases.create_batch(rng, 2, 3, 5)
        rx.program.export(path, *functions, feeds=feeds, platforms=["cpu"])
    return rx.program.load(path)


def check_training(program, init, step, batch, step_count):
    """Compare `init` and `step` with the program's, on this device's kernels and the saved ones."""
    state, step = jax.jit(init)(jax.random.key(SEED)), jax.jit(step)
    assert_fetches_close(program.init(SEED), flatten_state(state))
    # Refining the symbolic sizes has special cases at size 1, and needs no compilation.
    unit_batch = cases.create_batch(np.random.default_rng(SEED), 1, 1, 1)
    jax.eval_shape(lambda: program.step(flatten_state(state), unit_batch))
    for _ in range(step_count):
        flat_state = jax.device_get(flatten_state(state))
        state, expected_fetches = step(state, batch)
        for implementation in ("auto", "xla"):
            with rx.implementation(implementation):
                new_state, fetches = program.step(jax.tree.map(np.copy, flat_state), batch)
            assert_fetches_close(fetches, expected_fetches)
            assert_fetches_close(new_state, flatten_state(state))


def test_every_public_operator_and_optimizer_has_a_case():
    def get_function_names(module):
        return {name for name in module.__all__ if inspect.isfunction(getattr(module, name))}

    others = {"check_ids", "explain", "grad", "value_and_grad", "grow", "implementation"}
    assert get_function_names(rx) - others == cases.OPERATORS.keys()
    assert get_function_names(rx.optim) - {"global_norm"} == cases.OPTIMIZERS.keys()


@pytest.mark.parametrize("index", range(COMPOSITION_COUNT))
def test_compositions_of_operators(tmp_path, index):
    names = np.random.default_rng(SEED).permutation(list(cases.OPERATORS))
    operators = {str(name): cases.OPERATORS[name] for name in names[index::COMPOSITION_COUNT]}
    init, step, predict = cases.create_functions(operators, cases.OPTIMIZERS["sgd"])
    rng = np.random.default_rng([SEED, index])
    program = export_and_load(tmp_path, (init, step, predict), rng)
    state = {"params": cases.create_params(jax.random.key(SEED))}
    batch = cases.create_batch(rng, 1, 1, 1)
    expected = jax.jit(predict)(state, batch)
    assert_fetches_close(program.predict(flatten_state(state), batch), expected)
    # More rows than a tile has. The step's fetches include every operator's output.
    size = int(rng.integers(520, 600))
    sizes = [(size, size, size), (size // 9, size, size), (size // 9, size // 9, size)][index]
    check_training(program, init, step, cases.create_batch(rng, *sizes), step_count=1)


def test_optimizers(tmp_path):
    operators = {"lookup": cases.embed}
    models = {name: cases.create_functions(operators, tx) for name, tx in cases.OPTIMIZERS.items()}

    def init(key):
        return {name: model[0](key) for name, model in models.items()}

    def step(state, batch):
        return {name: model[1](state[name], batch)[0] for name, model in models.items()}, {}

    rng = np.random.default_rng(SEED)
    program = export_and_load(tmp_path, (init, step), rng)
    batch = cases.create_batch(rng, *[cases.ROW_COUNT] * 3)
    check_training(program, init, step, batch, step_count=2)
