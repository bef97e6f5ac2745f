"""Ids and step wrappers that several benchmarks share."""

import itertools

import jax
import numpy as np
import optax

import rowax as rx


def draw_ids(rng, num_rows, size, skew="zipf"):
    """Draw uniform ids, or Zipf ids whose ranks are scattered over the table."""
    if skew == "uniform":
        return rng.integers(0, num_rows, size).astype(np.int32)
    ranks = np.floor((num_rows + 1.0) ** rng.random(size)).astype(np.int64) - 1
    return (ranks * 2_654_435_761 % num_rows).astype(np.int32)


def draw_bags(num_rows, batch, length=32, skew="zipf", count=None):
    """Draw batches of `(ids, offsets)`, by default enough that their rows exceed the cache."""
    rng = np.random.default_rng(0)
    batches = []
    for _ in range(count or min(max(2**20 // (batch * length), 4), 512)):
        deviations = rng.integers(0, length // 2 + 1, batch // 2)
        lengths = np.concatenate([length + deviations, length - deviations, [length] * (batch % 2)])
        offsets = np.concatenate([[0], np.cumsum(rng.permutation(lengths))]).astype(np.int32)
        batches.append((draw_ids(rng, num_rows, offsets[-1], skew), offsets))
    return batches


class TrainingStep:
    """A jitted, donating step over `batches`. A call blocks until its steps finish."""

    def __init__(self, loss, params, tx, batches, value_and_grad=None, implementation="auto"):
        value_and_grad = value_and_grad or rx.value_and_grad

        def step(params, state, batch):
            with rx.implementation(implementation):
                value, gradients = value_and_grad(loss)(params, batch)
                updates, state = tx.update(gradients, state, params)
                return optax.apply_updates(params, updates), state, value

        self.step = jax.jit(step, donate_argnums=(0, 1))
        self.params, self.state = params, tx.init(params)
        self.batches = itertools.cycle(jax.tree.map(jax.numpy.asarray, batches))

    def get_arguments(self):
        return self.params, self.state, next(self.batches)

    def __call__(self, steps=1):
        for _ in range(steps):
            self.params, self.state, loss = self.step(*self.get_arguments())
        loss.block_until_ready()
