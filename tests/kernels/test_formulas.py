"""Row formulas, compiled or unsupported, against the same function mapped over dense rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernels.implementations import use_implementation

from rowax._src import kernels

pytestmark = pytest.mark.default_flags

GRADIENT = np.array([[1, 1, -1, -1], [2, -3, 0, 5]], np.float32)
TABLE = np.array([[1, -1, 1, -1], [9, 9, 9, 9], [-2, 0, 3, 4]], np.float32)
COMPARISONS = [jnp.greater, jnp.greater_equal, jnp.less, jnp.less_equal, jnp.equal, jnp.not_equal]

FORMULAS = {
    "comparing booleans": (
        True,
        lambda g, p: sum(2.0**n * f(g > 0, p > 0) for n, f in enumerate(COMPARISONS)),
    ),
    "signs and extrema": (
        True,
        lambda g, p: jnp.maximum(jnp.sign(p) * abs(g) ** 3, -jnp.square(p)) + jnp.minimum(g, p),
    ),
    "selection and a row sum": (
        True,
        lambda g, p: jnp.where((g > 0) & (p < 1) | (g == 0), jnp.floor(g / 2), (g * p).sum()),
    ),
    "the larger boolean": (False, lambda g, p: jnp.maximum(g > 0, p > 0) * g),
    "an outer product": (False, lambda g, p: (g[:, None] * p[None]).sum(1)),
    "a sum over an axis of one": (False, lambda g, p: g[:, None].sum(1) * p),
    "a constant array": (False, lambda g, p: g * np.arange(4, dtype=np.float32)),
    "another constant array": (False, lambda g, p: g * np.arange(1, 5, dtype=np.float32)),
}


@pytest.mark.parametrize("backend", ["numba", "triton"])
@pytest.mark.parametrize("name", FORMULAS)
def test_formulas_match_the_vmapped_function(name, backend):
    is_supported, formula = FORMULAS[name]

    def run_step(gradient, table):
        return kernels.update_rows(
            kernels.Entries(jnp.array([0, 2]), None, None, gradient),
            lambda _, row, read, __: (formula(row, read[0]).astype(row.dtype), ()),
            num_rows=3,
            distinct=True,
            read=(table,),
        )[0].block

    with kernels.record_choices() as choices, use_implementation(backend):
        actual = jax.jit(run_step)(GRADIENT, TABLE)
    np.testing.assert_array_equal(actual, jax.vmap(formula)(GRADIENT, TABLE[::2]))
    backends = [choice.backend for choice in choices if choice.kernel == "update"]
    assert backends == [backend if is_supported else "xla"]
