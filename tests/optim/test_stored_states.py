"""Optimizer states that Orbax saved from earlier releases restore into `init` and continue."""

from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
from numpy.testing import assert_allclose
from optim import stored_states

FIXTURES = Path(__file__).parents[1] / "fixtures"
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")


@pytest.mark.parametrize("release", ["d8ea5b4", "8591d12"])
def test_the_next_step_equals_that_of_the_release(release):
    names = [x for x in stored_states.OPTIMIZERS if (x, release) != ("guarded", "d8ea5b4")]
    keys = [f"{name}-{dtype}" for name in names for dtype in ("float32", "bfloat16")]
    target = {
        "runs": {key: stored_states.init_run(*key.split("-")) for key in keys},
        "expected": {key: np.zeros((6, 2), np.float32) for key in keys},
    }
    with ocp.StandardCheckpointer() as checkpointer:
        stored = checkpointer.restore(FIXTURES / f"optimizer-states-{release}", target)
    for name in names:  # Every state is restored, and one of each optimizer is continued.
        dtype = "bfloat16" if name in ("sgd", "lazy_adam", "guarded") else "float32"
        key = f"{name}-{dtype}"
        actual = stored_states.train_run(name, stored["runs"][key], [3])["params"]["table"]
        # The releases rounded to the nearest bfloat16, unless `stochastic_round` was chained.
        tolerance = 2**-7 if dtype == "bfloat16" and name != "guarded" else 1e-6
        assert_allclose(np.float32(actual), stored["expected"][key], tolerance, err_msg=key)
