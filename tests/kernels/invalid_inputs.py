"""Runs every CPU kernel on random and invalid ids and offsets. Run with NUMBA_BOUNDSCHECK=1."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rowax as rx
from rowax._src.backends.numba.launch import Launch, implement
from rowax._src.backends.numba.tasks import loop
from rowax._src.kernels import Kernel
from rowax._src.ops.sequence import lookup_conv_max

ROWS, WIDTH, BAGS, CAPACITY = 50, 4, 9, 20_000
EXTREMES = [-(2**31), -2, -1, 0, ROWS - 1, ROWS, CAPACITY, CAPACITY + 1, 2**31 - 1]
TX = optax.chain(rx.optim.clip_by_global_norm(1), rx.optim.adagrad(0.1))


@loop
def read_out_of_bounds(task, values, copy):
    copy[0] = values[len(values)]


def compute_loss(table, ids, offsets):
    bags, filter_ = rx.Ragged.unchecked(ids, offsets), jnp.ones((3 * WIDTH, WIDTH)) * table[0]
    rows, weights = rx.lookup(table, bags), rx.lookup(table, ids)[:, 0]
    sampler, index = rx.samplers.Uniform(ROWS), ids[:BAGS]
    pooled = rx.lookup_pool(table, bags, weights=weights)
    heads = rx.Ragged.unchecked(rows.values[:800].reshape(800, 2, 2), offsets // 25)
    results = [
        rx.lookup_pool(table, bags, "max"),
        *(rx.sequence_pool(rows, mode) for mode in ("sum", "max", "last")),
        rx.sequence_conv(rows, filter_, window=3).values,
        rx.sequence_softmax(bags.with_values(weights)).values,
        rx.sequence_reverse(rows).values,
        rx.sequence_expand(pooled, bags.lengths, capacity=64),
        rx.sequence_pad(rows, 8)[0],
        lookup_conv_max(table, bags, filter_, window=3),
        lookup_conv_max(table, rx.Ragged.unchecked(ids[:20], offsets // 1000), filter_, window=3),
        rx.nce(pooled, index, table, sampler=sampler, negatives=ids[-3:]).loss,
        rx.switch(index, [jnp.sin, lambda row: row @ table[:WIDTH]], pooled),
        rx.skipgram(bags, table, table, sampler=sampler, key=jax.random.key(0)).values,
        rx.lookup_pool(jnp.tile(table, 75), bags),
        rx.merge(index, rx.split(index, pooled, num_groups=3)),
        rx.experts(jnp.matmul, table[:12].reshape(3, 4, 4), index, pooled),
        rx.sequence_scan(
            lambda c, row: (c @ table[:WIDTH] + row,) * 2,
            pooled,
            heads.map(lambda x: x.reshape(800, 4)),
        )[1].values,
        rx.top_k(pooled, table, 3, exclude=bags)[0],
        rx.in_batch_softmax(pooled, pooled, index),
        rx.sequence_attention(heads, heads, heads, causal=True).values,
    ]
    return sum(result.sum() for result in results)


@jax.jit
def run_step(table, ids, offsets):
    value, gradient = rx.value_and_grad(compute_loss)(table, ids, offsets)
    rows = rx.grad(lambda t: rx.lookup_pool(t, rx.Ragged.unchecked(ids, offsets)).sum())(table)
    updates, _ = TX.update(rows, TX.init(table), table)
    return value, table + updates + gradient, rx.optim.adagrad(1).update(rows, TX.init(table)[1])


def main():
    values = jnp.ones(3)
    faulty = Kernel("overrun", lambda x: x, lambda _, x: x, version=1)
    implement(faulty)(lambda values: Launch(read_out_of_bounds))
    with pytest.raises(Exception, match="bounds check"):
        faulty(values).block_until_ready()

    rng = np.random.default_rng(0)
    for trial in range(60):
        ids = rng.integers(0, ROWS, CAPACITY)
        offsets = np.sort([0, *rng.integers(0, CAPACITY, BAGS)])
        for array in (ids, offsets):
            is_invalid = rng.random(len(array)) < rng.choice([0, 0.1, 1]) * (trial > 0)
            array[is_invalid] = rng.choice(
                [*EXTREMES, *rng.integers(-9, CAPACITY, 9)], is_invalid.sum()
            )
        jax.block_until_ready(run_step(jnp.ones((ROWS, WIDTH)), ids, offsets))


if __name__ == "__main__":
    main()
