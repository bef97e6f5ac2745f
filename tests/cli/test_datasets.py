import numpy as np
import pytest

from rowax._cli.texts.datasets import Batches


@pytest.mark.parametrize(
    ("count", "seed", "sizes"),
    [(9, 0, [1, 4, 4]), (9, None, [4, 4, 1]), (8, 0, [4, 4]), (3, 0, [3])],
)
def test_an_epoch_has_every_example_once_and_resumes_anywhere(count, seed, sizes):
    batches = Batches({"x": np.arange(count)}, 4, seed)

    def get_batches(start):
        return [batch["x"].tolist() for batch in batches.iterate_epoch(1, start)]

    assert list(map(len, get_batches(0))) == sizes
    assert sorted(np.concatenate(get_batches(0))) == list(range(count))
    assert all(get_batches(start) == get_batches(0)[start:] for start in range(len(sizes) + 1))
