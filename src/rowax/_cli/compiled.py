"""Models as jitted functions, with the interface of a saved program. This module imports JAX."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rowax import optim
from rowax._cli.texts.datasets import LABEL, WORDS
from rowax._cli.texts.nets import Net, Sizes
from rowax._src.autodiff import value_and_grad
from rowax._src.containers import Ragged
from rowax._src.program.flat import Batch, FlatFunctions, Init, Predict, State, Step

_NO_LABEL = -1


class CompiledModel:
    """A `training.Model` whose functions are compiled with `jax.jit`."""

    def __init__(self, init: Init, step: Step, predict: Predict | None = None) -> None:
        functions = FlatFunctions(init, step, predict)
        self.state_shapes = functions.state_shapes
        self._init = jax.jit(functions.init)
        self.step = jax.jit(functions.step, donate_argnums=0)
        self.predict = jax.jit(functions.predict)

    def init(self, seed: int) -> State:
        return self._init(np.uint32(seed))


@dataclasses.dataclass(frozen=True)
class Classifier:
    """A text classifier's functions, to compile or to export: Adagrad on the cross-entropy."""

    net: Net
    sizes: Sizes
    learning_rate: float
    unknown_id: int

    def compile(self) -> CompiledModel:
        return CompiledModel(self.init, self.step, self.predict)

    def init(self, key: jax.Array) -> dict[str, Any]:
        state = self.net.init(self.sizes, key)
        # The unknown-word row may never be trained, so random values would perturb predictions.
        embed = state["params"]["embed"]
        embed["embedding"] = embed["embedding"].at[self.unknown_id].set(0)
        return state | {"optimizer": self._optimizer.init(state["params"])}

    def step(self, state: dict[str, Any], batch: Batch) -> tuple[dict[str, Any], dict[str, Any]]:
        labels = batch[LABEL][:, 0]
        count = jnp.sum(labels != _NO_LABEL)

        def compute_loss(params: Any) -> tuple[jax.Array, dict[str, jax.Array]]:
            logits = self.net.compute_logits(self.sizes, state | {"params": params}, batch[WORDS])
            total = -jnp.sum(jax.nn.one_hot(labels, logits.shape[1]) * jax.nn.log_softmax(logits))
            means = {"loss": total / count, "accuracy": jnp.sum(logits.argmax(1) == labels) / count}
            return total if self.net.sums_losses else means["loss"], means

        (_, means), grads = value_and_grad(compute_loss, has_aux=True)(state["params"])
        updates, optimizer = self._optimizer.update(grads, state["optimizer"], state["params"])
        params = optax.apply_updates(state["params"], updates)
        return state | {"params": params, "optimizer": optimizer}, means

    def predict(self, state: dict[str, Any], batch: Batch) -> dict[str, Any]:
        logits = self.net.compute_logits(self.sizes, state, batch[WORDS])
        return {"probabilities": jax.nn.softmax(logits)}

    @property
    def _optimizer(self) -> optax.GradientTransformation:
        return optim.adagrad(self.learning_rate, eps=self.net.eps)


def pad_batch(batch: Batch, size: int, capacity: int) -> Batch:
    """Pad `batch` to `size` texts and `capacity` words, so that the step compiles once."""
    words, missing_count = batch[WORDS], size - len(batch[LABEL])
    padding = np.zeros(max(capacity - words.capacity, 0), np.int32)
    offsets = np.append(words.offsets, words.offsets[-1:].repeat(missing_count))
    labels = np.append(batch[LABEL], np.full((missing_count, 1), _NO_LABEL, np.int32), axis=0)
    return {WORDS: Ragged.unchecked(np.append(words.values, padding), offsets), LABEL: labels}
