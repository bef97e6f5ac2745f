"""The interface of a text classifier's net, and an adapter for the nets of `rowax.models`."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from rowax._cli.texts.datasets import EncodedTexts

if TYPE_CHECKING:
    import jax
    from flax import nnx

    from rowax._src.containers import Ragged

Logits = Float[np.ndarray, "B C"]
TABLE = "params/embed/embedding"
Sizes = dict[str, Any]
"""`vocab_size`, `num_classes`, and any other arguments of a net."""
Arrays = Mapping[str, np.ndarray]
"""A state on the host, under the checkpoint's names."""


class Net(abc.ABC):
    """Maps word ids to logits. Its state has `params`, including the table `embed/embedding`."""

    ngrams = 1
    """The default of `--ngrams`."""
    is_sequential = False
    """Whether it reads a sequence of single words, and so does not support n-grams."""
    has_zero_init = False
    """Whether `init` returns only zeros and statistics, so that it need not be compiled."""
    eps, sums_losses = 1e-6, False
    """Adagrad's epsilon, and whether its gradient is of a batch's total loss or of the mean."""

    @abc.abstractmethod
    def init(self, sizes: Sizes, key: "jax.Array") -> dict[str, Any]: ...

    @abc.abstractmethod
    def compute_logits(self, sizes: Sizes, state: dict[str, Any], ids: "Ragged") -> "jax.Array": ...

    @abc.abstractmethod
    def infer_sizes(self, arrays: Arrays) -> Sizes:
        """Infer the sizes from the shapes of `arrays`. Raise KeyError if they are another net's."""

    def compute_numpy_logits(self, arrays: Arrays, texts: EncodedTexts) -> Logits | None:
        """Compute the logits without JAX's slow startup, or return None if JAX is faster."""
        return None

    def compute_statistics(self, texts: EncodedTexts, vocab_size: int) -> dict[str, np.ndarray]:
        """Return the per-word state variables that are computed from the training `texts`."""
        return {}

    def supports_size(self, vocab_size: int, num_classes: int) -> bool:
        return True


@dataclasses.dataclass(frozen=True)
class FlaxNet(Net):
    """A class in `rowax.models`, and the names of the three layers that follow its table."""

    name: str
    layers: tuple[str, str, str]

    def init(self, sizes: Sizes, key: "jax.Array") -> dict[str, Any]:
        from flax import nnx

        return {"params": nnx.to_pure_dict(nnx.state(self._build_module(sizes, key)))}

    def compute_logits(self, sizes: Sizes, state: dict[str, Any], ids: "Ragged") -> "jax.Array":
        from flax import nnx

        graph = nnx.graphdef(nnx.eval_shape(lambda: self._build_module(sizes, 0)))
        return nnx.merge(graph, state["params"])(ids)

    def infer_sizes(self, arrays: Arrays) -> Sizes:
        *hidden, classes = (arrays[f"params/{layer}/kernel"].shape[-1] for layer in self.layers)
        return {"num_classes": classes, "features": arrays[TABLE].shape[-1], "hidden": hidden}

    def _build_module(self, sizes: Sizes, key: "jax.Array | int") -> "nnx.Module":
        from flax import nnx

        from rowax import models

        return getattr(models, self.name)(**sizes, rngs=nnx.Rngs(key))


def apply_dense(arrays: Arrays, name: str, x: Float[np.ndarray, "B D"]) -> Float[np.ndarray, "B M"]:
    return x @ arrays[f"params/{name}/kernel"] + arrays[f"params/{name}/bias"]
