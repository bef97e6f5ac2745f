import runpy
from pathlib import Path

from numpy.testing import assert_allclose

import rowax as rx

SCRIPT = runpy.run_path(Path(__file__).parents[2] / "models" / "experts.py")


def test_routed_losses_decrease_and_equal_dense_losses():
    texts = rx.data.synthetic_reviews(64).texts
    routed, dense = SCRIPT["main"](texts, 30, 4, batch_size=64, width=8, vocab_size=20)
    assert_allclose(routed, dense, rtol=1e-4)
    assert routed[-1, 0] < 0.9 * routed[0, 0]
