"""`rowax train bow`: a linear model on TF-IDF vectors, or the net of Paddle's IMDB demo."""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

import rowax as rx
from rowax._cli.texts import classifier
from rowax._cli.texts.datasets import EncodedTexts
from rowax._cli.texts.nets import TABLE, Arrays, FlaxNet, Logits, Net, Sizes, apply_dense

if TYPE_CHECKING:
    import jax

# The logits are multiplied by this, so that the same learning rate suits every net.
_GAIN = 64
_MAX_WEIGHTS = 2**28


class Linear(Net):
    """Logistic regression. Each word or n-gram has a row of logits, which starts at zero.

    A text's rows are weighted by their inverse document frequency, and divided by the norm of
    those weights. The loss is convex, so the seed hardly matters and the rate need not decay.
    """

    ngrams, has_zero_init = 2, True
    # With a small epsilon, Adagrad takes a full step for any gradient. This is a tenth of the
    # largest gradient of one text.
    eps, sums_losses = 0.1 * _GAIN, True

    def init(self, sizes: Sizes, key: "jax.Array") -> dict[str, Any]:
        import jax.numpy as jnp

        rows, classes = sizes["vocab_size"], sizes["num_classes"]
        table, bias = jnp.zeros((rows, classes), jnp.float32), jnp.zeros(classes, jnp.float32)
        params = {"embed": {"embedding": table}, "bias": bias}
        return {"params": params, "idf": jnp.ones(rows, jnp.float32)}

    def compute_logits(self, sizes: Sizes, state: dict[str, Any], ids: "rx.Ragged") -> "jax.Array":
        params, weights = state["params"], rx.lookup(state["idf"], ids)
        sums = rx.lookup_pool(params["embed"]["embedding"], ids, weights=weights)
        squares = rx.sequence_pool(weights.with_values(weights.values**2), "sum")
        return _normalize_logits(sums, squares, params["bias"])

    def compute_numpy_logits(self, arrays: Arrays, texts: EncodedTexts) -> Logits:
        idf = arrays["idf"]
        weighted = texts.to_matrix(len(idf), idf)
        return _normalize_logits(weighted @ arrays[TABLE], weighted @ idf, arrays["params/bias"])

    def compute_statistics(self, texts: EncodedTexts, vocab_size: int) -> dict[str, np.ndarray]:
        # Estimate document frequencies as if occurrences were independent, which avoids a sort.
        occurrences = np.ones(len(texts), np.float32) @ texts.to_matrix(vocab_size)
        frequencies = -len(texts) * np.expm1(-occurrences / len(texts))
        return {"idf": (1 + np.log((1 + len(texts)) / (1 + frequencies))).astype(np.float32)}

    def infer_sizes(self, arrays: Arrays) -> Sizes:
        return {"num_classes": len(arrays["params/bias"])}

    def supports_size(self, vocab_size: int, num_classes: int) -> bool:
        return vocab_size * num_classes <= _MAX_WEIGHTS


def _normalize_logits(sums: Any, squares: Any, bias: Any) -> Any:
    """Accept NumPy or JAX arrays. No weight is below 1, so the clip affects only empty texts."""
    return _GAIN * (sums / squares.clip(min=1)[:, None] ** 0.5 + bias[None])


class Paddle(FlaxNet):
    def compute_numpy_logits(self, arrays: Arrays, texts: EncodedTexts) -> Logits:
        x = texts.to_matrix(len(arrays[TABLE])) @ arrays[TABLE]
        for layer in self.layers:
            x = apply_dense(arrays, layer, np.tanh(x))
        return x


NETS = {"linear": Linear(), "paddle": Paddle("BowNet", ("fc0", "fc1", "fc2"))}
prepare_task = functools.partial(classifier.prepare_task, NETS)
generate_predictions = functools.partial(classifier.generate_predictions, NETS)
