from pathlib import Path

import numpy as np
import pytest

import rowax as rx

GOLDEN = Path(__file__).parent / "golden"


@pytest.fixture(params=["auto", "xla"])
def kernel_set(request):
    """Run a test with the default implementations and with the XLA references."""
    with rx.implementation(request.param):
        yield request.param


@pytest.fixture
def golden():
    """Load a case recorded from Paddle or TensorFlow, by its path in `golden/` without `.npz`."""
    return lambda name: dict(np.load(GOLDEN / f"{name}.npz"))
