import itertools

import numpy as np
import pytest

from rowax._cli.models.word2vec import compute_keep_probabilities, split_steps
from rowax._src.data.corpus import LINE_END


def get_contexts(words, offsets, window):
    """Return, for each index, its word and the window contexts it within its line."""
    return {
        index: (words[index], words[max(index - window, start) : min(index + window + 1, end)])
        for start, end in itertools.pairwise(offsets)
        for index in range(start, end)
    }


@pytest.mark.parametrize("seed", range(30))
def test_each_word_is_a_centre_once_with_its_full_window(seed):
    rng, size, window = np.random.default_rng(seed), 12, 1 + seed % 3
    ids = np.arange(1, rng.integers(1, 200), dtype=np.int32)
    ids[rng.random(len(ids)) < rng.choice([0, 0.1, 0.7])] = LINE_END
    words = ids[ids != LINE_END].tolist()
    offsets = [0, *np.cumsum(ids != LINE_END)[ids == LINE_END], len(words)]

    actual, centres = [], 0
    for steps in split_steps(np.split(ids, np.sort(rng.integers(0, 200, 6))), size, window, 3):
        centres += steps.centres
        for step in range(-(-steps.centres // (size - 2 * window))):
            contexts = get_contexts(steps.words[step].tolist(), steps.offsets[step], window)
            actual += [
                contexts[index] for index in range(window, size - window) if index in contexts
            ]
    assert actual == list(get_contexts(words, offsets, window).values())
    assert centres == len(words)


def test_subsampling_is_gensims():
    counts = np.array([900, 90, 10])
    np.testing.assert_allclose(compute_keep_probabilities(counts, 0.009), [0.11, 0.1**0.5 + 0.1, 1])
    np.testing.assert_allclose(
        compute_keep_probabilities(counts, 3.5), compute_keep_probabilities(counts, 0.009)
    )
    assert compute_keep_probabilities(counts, 0).tolist() == [1, 1, 1]
