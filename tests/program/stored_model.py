"""The model in `fixtures/program-v2-kernels`. Release 8591d12 exported it by running this file."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import rowax as rx

OPTIMIZER = rx.optim.adagrad(0.1)


def init(key):
    table = jnp.sin(jnp.arange(48.0)).reshape(12, 4)
    return {"table": table, "optimizer": OPTIMIZER.init(table)}


def encode_users(table, batch):
    rows = rx.lookup(table, batch["recent"])
    heads = rows.with_values(rows.values[:, None])
    attended = rx.sequence_attention(heads, heads, heads, causal=True)
    return rx.sequence_pool(attended, "max")[:, 0] + rx.lookup_pool(table, batch["seen"], "mean")


def step(state, batch):
    def compute_loss(table):
        return jnp.square(encode_users(table, batch) - batch["target"]).sum()

    loss, gradient = rx.value_and_grad(compute_loss)(state["table"])
    updates, optimizer = OPTIMIZER.update(gradient, state["optimizer"], state["table"])
    table = optax.apply_updates(state["table"], updates)
    return {"table": table, "optimizer": optimizer}, {"loss": loss}


def predict(state, batch):
    users = encode_users(state["table"], batch)
    scores, ids = rx.top_k(users, state["table"], 3, exclude=batch["seen"])
    return {"scores": scores, "ids": ids}


def create_batch(recent, seen, capacities=(None, None)):
    return {
        "recent": rx.Ragged.from_lists(recent, capacities[0]),
        "seen": rx.Ragged.from_lists(seen, capacities[1]),
        "target": np.ones((len(recent), 4), np.float32),
    }


if __name__ == "__main__":
    example, state = create_batch([[1, 2]], [[1, 2, 3]]), init(jax.random.key(0))
    rx.program.export(
        sys.argv[1],
        init,
        step,
        predict,
        feeds=example,
        state=state,
        predict_feeds=["recent", "seen"],
    )
