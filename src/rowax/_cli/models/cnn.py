"""`rowax train cnn`: the convolutional net of Paddle's IMDB demo."""

import functools
import itertools

import numpy as np

from rowax._cli.texts import classifier
from rowax._cli.texts.datasets import EncodedTexts
from rowax._cli.texts.nets import TABLE, Arrays, FlaxNet, Logits, Sizes, apply_dense

_MAX_NUMPY_WORDS = 50_000


class Cnn(FlaxNet):
    is_sequential = True

    def infer_sizes(self, arrays: Arrays) -> Sizes:
        sizes = super().infer_sizes(arrays)
        return sizes | {"window": max(len(arrays["params/conv/kernel"]) // sizes["features"], 1)}

    def compute_numpy_logits(self, arrays: Arrays, texts: EncodedTexts) -> Logits | None:
        if len(texts.ids) > _MAX_NUMPY_WORDS:
            return None
        sizes = self.infer_sizes(arrays)
        window, pooled = sizes["window"], np.zeros((len(texts), sizes["hidden"][0]), np.float32)
        for text, (start, end) in enumerate(itertools.pairwise(texts.offsets)):
            if end > start:
                padding = [(window // 2, (window - 1) // 2), (0, 0)]
                rows = np.pad(arrays[TABLE][texts.ids[start:end]], padding)
                windows = np.hstack([rows[tap : tap + end - start] for tap in range(window)])
                pooled[text] = np.tanh(apply_dense(arrays, "conv", windows).max(axis=0))
        return apply_dense(arrays, "fc1", apply_dense(arrays, "fc0", pooled))


NETS = {"paddle": Cnn("CnnNet", ("conv", "fc0", "fc1"))}
prepare_task = functools.partial(classifier.prepare_task, NETS)
generate_predictions = functools.partial(classifier.generate_predictions, NETS)
