"""Training steps on large tables: pooled lookups, fields and NCE."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx
from workloads import draw_bags, draw_ids

import rowax as rx
from gpu_cases.common import (
    DEVICE,
    LEARNING_RATE,
    SHRINK,
    Case,
    draw_jax,
    draw_torch,
    make_torch_step,
    make_training_case,
    to_torch,
)


def make_pooled_case(num_rows, width, batch_size, skew, dtype="float32"):
    num_rows, batch_size = num_rows // SHRINK, batch_size // SHRINK
    bags = draw_bags(num_rows, batch_size, skew=skew, count=8)

    def make_peer():
        layer = torch.nn.EmbeddingBag(
            num_rows, width, mode="sum", sparse=True, include_last_offset=True, device=DEVICE
        )  # In float32: PyTorch has no sparse bfloat16 gradient on a GPU.
        optimizer = torch.optim.Adagrad(layer.parameters(), LEARNING_RATE)
        return make_torch_step(lambda *x: layer(*x).square().mean(), optimizer, bags)

    # Each distinct row is read for the lookup, and read and written in the table and its state.
    row_bytes = width * (3 * jnp.dtype(dtype).itemsize + 8)
    return make_training_case(
        lambda table, ids: (rx.lookup_pool(table, ids).astype("float32") ** 2).mean(),
        lambda: draw_jax(num_rows, width, dtype=dtype),
        rx.optim.adagrad(LEARNING_RATE),
        batches=[rx.Ragged(*bag) for bag in bags],
        peers={"EmbeddingBag": (make_peer, 3)},
        min_bytes=row_bytes * np.mean([len(np.unique(ids)) for ids, _ in bags]),
    )


def make_fields_case(optimizer, field_count=10, width=128):
    """The workload for which FBGEMM's step on an H100 is published: 0.96 ms SGD, 1.35 ms Adam."""
    num_rows, batch_size, rng = 1_600_000 // SHRINK, 104_857 // SHRINK, np.random.default_rng(0)
    weights = np.arange(1, num_rows + 1) ** -1.05
    ids = rng.permutation(num_rows)[
        rng.choice(num_rows, (4, field_count, batch_size), p=weights / weights.sum())
    ].astype(np.int32)
    fields = {f"field{n}": num_rows for n in range(field_count)}

    def make_layer():
        return rx.nn.EmbedFields(fields, width, rngs=nnx.Rngs(jax.random.key(0, impl="rbg")))

    graph, shape = nnx.graphdef(nnx.eval_shape(make_layer)), (batch_size, field_count, width)
    tx = rx.optim.sgd(1e-4) if optimizer == "SGD" else rx.optim.lazy_adam(1e-4, tables="embedding")

    def make_state():
        params = nnx.state(make_layer())
        return params, tx.init(params), draw_jax(*shape)

    def run_step(state, batch):
        def compute_loss(params):
            outputs = nnx.merge(graph, params)(batch)
            return jnp.vdot(outputs, state[2]), outputs

        gradients, outputs = rx.grad(compute_loss, has_aux=True)(state[0])
        updates, optimizer_state = tx.update(gradients, state[1], state[0])
        return (optax.apply_updates(state[0], updates), optimizer_state, state[2]), outputs

    def make_peer():
        layer = torch.nn.Embedding(field_count * num_rows, width, sparse=True, device=DEVICE)
        torch_class = torch.optim.SGD if optimizer == "SGD" else torch.optim.SparseAdam
        update, cotangent = torch_class(layer.parameters(), 1e-4), draw_torch(*shape).detach()
        batches = itertools.cycle(to_torch([x.T + num_rows * np.arange(field_count) for x in ids]))

        def run_torch_step():
            layer(next(batches)).backward(cotangent)
            update.step()
            update.zero_grad()

        return run_torch_step

    distinct_count = sum(len(np.unique(x)) for x in ids[0])
    return Case(
        run_step,
        make_state,
        batches=[dict(zip(fields, x, strict=True)) for x in ids],
        peers={"Embedding": (make_peer, 3)},
        min_bytes=4 * width * (2 * ids[0].size + distinct_count * (3 if optimizer == "SGD" else 7)),
    )


def make_nce_case(batch_size, num_rows=10**6, width=128, count=10):
    batch_size, num_rows = batch_size // SHRINK, num_rows // SHRINK
    rng, sampler = np.random.default_rng(0), rx.samplers.Uniform(num_rows)
    labels = [draw_ids(rng, num_rows, batch_size) for _ in range(8)]
    shapes = {"x": (batch_size, width), "weight": (num_rows, width), "bias": (num_rows, 1)}

    def compute_loss(params, batch):
        tables = (params["weight"], params["bias"])
        return rx.nce(params["x"], batch[0], *tables, sampler=sampler, key=batch[1]).loss.mean()

    def make_peer():
        x, *tables = (draw_torch(*shape, scale=0.1) for shape in shapes.values())
        signs = torch.tensor([-1.0] + [1.0] * count, device=DEVICE)

        def compute_torch_loss(true_ids):
            negatives = torch.randint(num_rows, (batch_size, count), device=DEVICE)
            ids = torch.hstack([true_ids[:, None], negatives])
            rows, biases = (torch.nn.functional.embedding(ids, t, sparse=True) for t in tables)
            logits = torch.baddbmm(biases, rows, x[:, :, None])[..., 0] - np.log(count / num_rows)
            return torch.nn.functional.softplus(signs * logits).sum(1).mean()

        optimizer = torch.optim.Adagrad([x, *tables], LEARNING_RATE)
        return make_torch_step(compute_torch_loss, optimizer, [(ids,) for ids in labels])

    return make_training_case(
        compute_loss,
        lambda: {name: draw_jax(*shape, scale=0.1) for name, shape in shapes.items()},
        rx.optim.adagrad(LEARNING_RATE),
        batches=[(ids, jax.random.key(seed)) for seed, ids in enumerate(labels)],
        peers={"PyTorch": (make_peer, 3)},
        min_bytes=5 * 4 * width * batch_size * (count + 1),
    )


CASES = {
    "pooled Adagrad, 4M x 128, 16,384 bags, Zipf": partial(
        make_pooled_case, 4 * 10**6, 128, 16384, "zipf"
    ),
    "pooled Adagrad, 4M x 128, 16,384 bags, uniform": partial(
        make_pooled_case, 4 * 10**6, 128, 16384, "uniform"
    ),
    "pooled Adagrad, 1M x 50 bfloat16, 1,024 bags, Zipf": partial(
        make_pooled_case, 10**6, 50, 1024, "zipf", "bfloat16"
    ),
    "10 fields of 1.6M x 128, SGD": partial(make_fields_case, "SGD"),
    "10 fields of 1.6M x 128, Adam": partial(make_fields_case, "Adam"),
    "NCE, 1M x 128, batch 16,384": partial(make_nce_case, 16384),
}
