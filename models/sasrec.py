"""SASRec (Kang and McAuley, 2018) predicts a user's next item, here on packed sequences.

Histories stay packed from the batch to the loss. One table embeds the items and scores them, by a
sampled softmax in training and by rx.top_k afterwards. Each user's last item is held out.

Without --data, the path of MovieLens, it runs on a small synthetic sample.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from movielens import load_histories

import rowax as rx

FEATURES, HEADS, BLOCKS, MAX_LENGTH, DROPOUT = 64, 2, 2, 200, 0.2
BATCH_SIZE, NUM_SAMPLED, LEARNING_RATE = 20, 256, 3e-3


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(FEATURES, rngs=rngs)
        self.attention = rx.nn.SequenceAttention(HEADS, FEATURES, causal=True, rngs=rngs)
        self.mlp = nnx.Sequential(
            nnx.LayerNorm(FEATURES, rngs=rngs),
            nnx.Linear(FEATURES, FEATURES, rngs=rngs),
            nnx.relu,
            nnx.Linear(FEATURES, FEATURES, rngs=rngs),
        )
        self.dropout = nnx.Dropout(DROPOUT, rngs=rngs)

    def __call__(self, x):
        x += self.attention(x.map(self.norm)).map(self.dropout)
        return x + x.map(self.mlp).map(self.dropout)


class SASRec(nnx.Module):
    def __init__(self, num_items, *, rngs):
        weight_init = nnx.initializers.normal(0.05)
        self.items = rx.nn.SampledSoftmax(
            num_items,
            FEATURES,
            num_sampled=NUM_SAMPLED,
            shared=True,
            use_bias=False,
            weight_init=weight_init,
            rngs=rngs,
        )
        self.positions = rx.nn.Embed(
            MAX_LENGTH, FEATURES, embedding_init=nnx.initializers.zeros, rngs=rngs
        )
        self.dropout = nnx.Dropout(DROPOUT, rngs=rngs)
        self.blocks = nnx.Sequential(*(Block(rngs) for _ in range(BLOCKS)))
        self.norm = nnx.LayerNorm(FEATURES, rngs=rngs)

    def __call__(self, history):
        """Return the query for the next item at each position of `history`."""
        positions = history.with_values(history.positions)
        x = rx.lookup(self.items.weight, history) + self.positions(positions)
        return self.blocks(x.map(self.dropout)).map(self.norm)


def loss_fn(model, history, targets):
    return model.items(model(history), targets).loss.mean()


def make_trainer(model, loss_fn):
    """Return a function that runs one step per batch, updates `model` and returns the mean loss."""
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    tx = rx.optim.lazy_adam(LEARNING_RATE, tables=["weight", "embedding"])
    carry = params, tx.init(params), rest

    @jax.jit(donate_argnums=0)
    def step(carry, batch):
        params, state, rest = carry
        model = nnx.merge(graph, params, rest)
        loss, grads = rx.nn.value_and_grad(loss_fn)(model, *batch)
        updates, state = tx.update(grads, state, params)
        rest = nnx.split(model, nnx.Param, ...)[2]
        return (optax.apply_updates(params, updates), state, rest), loss

    def train_epoch(batches):
        nonlocal carry
        losses = []
        for batch in batches:
            carry, loss = step(carry, batch)
            losses.append(loss)
        nnx.update(model, carry[0], carry[2])
        return np.mean(losses)

    return train_epoch


def make_training_batches(histories, seed):
    training_histories = [
        history[:-1][-MAX_LENGTH - 1 :] for history in histories if len(history) > 2
    ]
    columns = (
        [items[:-1] for items in training_histories],
        [items[1:] for items in training_histories],
    )
    return rx.data.Batcher(*columns, batch_size=BATCH_SIZE, seed=seed)


@jax.jit
def recommend_items(model, recent, seen):
    return model.items.top_k(rx.sequence_pool(model(recent), "last"), 10, exclude=seen)[1]


def compute_hit_rate(model, histories):
    """Return the fraction of users whose last item ranks in the top 10 of their unseen items."""
    model.eval()
    seen, last = [items[:-1] for items in histories], [items[-1] for items in histories]
    columns = [items[-MAX_LENGTH:] for items in seen], seen, last
    batches = rx.data.Batcher(*columns, batch_size=1024, shuffle=False)
    hits = sum(
        (recommend_items(model, *batch) == targets[:, None]).sum() for *batch, targets in batches
    )
    return int(hits) / len(histories)


def generate_histories(num_users=256, num_items=300):
    """Generate histories that follow one permutation of the items, in random strides of 1 to 3."""
    rng = np.random.default_rng(0)
    order, lengths = rng.permutation(num_items), rng.integers(3, 30, num_users)
    walks = (rng.integers(num_items) + rng.integers(1, 4, n).cumsum() for n in lengths)
    return [order[walk % num_items] for walk in walks]


def main(histories, epochs, seed=0):
    model = SASRec(int(max(map(max, histories))) + 1, rngs=nnx.Rngs(seed))
    train_epoch, batches = make_trainer(model, loss_fn), make_training_batches(histories, seed)
    for epoch in range(epochs):
        print(f"epoch {epoch + 1}: loss {train_epoch(batches.epoch(epoch)):.4f}", flush=True)
    rate = compute_hit_rate(model, histories)
    print(f"hit rate at 10: {rate:.4f}")
    return rate


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a MovieLens directory, or its ratings file")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    main(load_histories(parser, options.data, generate_histories), options.epochs, options.seed)
