"""Unchanged Flax models under `rx.grad`. Sections: linen_embed, nnx_loop, dlrm, no_table."""

import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import linen, nnx
from timing import (
    Comparison,
    benchmark_interleaved,
    measure_memory_mb,
    print_report,
    run_sections,
    time_call,
)
from workloads import TrainingStep, draw_ids

import rowax as rx

warnings.filterwarnings("ignore", "Sparse invariant checks")
RNG = np.random.default_rng(0)
ROWS, WIDTH, BATCH, LENGTH = 10**6, 64, 1024, 32
CONSTANT = jax.nn.initializers.constant(0.1)
# The Criteo Kaggle tables, capped at two million rows.
DLRM_ROWS = [
    *(1460, 583, 2_000_000, 2_000_000, 305, 24, 12517, 633, 3, 93145, 5683, 2_000_000, 3194),
    *(27, 14992, 2_000_000, 10, 5652, 2173, 4, 2_000_000, 18, 15, 286181, 105, 142572),
]


def draw_id_batches(count=32):
    return [draw_ids(RNG, ROWS, (BATCH, LENGTH)) for _ in range(count)]


def make_torch_step(loss, optimizer, batches):
    batches = itertools.cycle(jax.tree.map(torch.from_numpy, batches))

    def step():
        loss(next(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def benchmark_linen_embed():
    batches, layer = draw_id_batches(), linen.Embed(ROWS, WIDTH, embedding_init=CONSTANT)

    def make_training_step(tx, transform):
        def loss(params, ids):
            return (layer.apply(params, ids).sum(1) ** 2).mean()

        return TrainingStep(loss, layer.init(jax.random.key(0), batches[0]), tx, batches, transform)

    rowax_step = make_training_step(
        rx.optim.lazy(optax.adam(0.01), tables="embedding"), rx.value_and_grad
    )
    compile_s = time_call(rowax_step)
    bag = torch.nn.EmbeddingBag(ROWS, WIDTH, mode="sum", sparse=True)
    adam = torch.optim.SparseAdam(bag.parameters(), 0.01)
    peers = {
        "PyTorch": make_torch_step(lambda ids: bag(ids).square().mean(), adam, batches),
        "jax.grad": make_training_step(optax.adam(0.01), jax.value_and_grad),
    }
    times = benchmark_interleaved({"rowax": rowax_step, **peers})
    memory = measure_memory_mb(rowax_step.step, *rowax_step.get_arguments())
    for peer, target in zip(peers, (3, 30), strict=True):
        yield Comparison(
            "linen.Embed, lazy(adam)", times["rowax"], peer, times[peer], target, compile_s, memory
        )


class Classifier(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(ROWS, WIDTH, embedding_init=CONSTANT, rngs=rngs)
        self.hidden, self.out = nnx.Linear(WIDTH, 64, rngs=rngs), nnx.Linear(64, 1, rngs=rngs)

    def loss(self, ids):
        return (self.out(jnp.tanh(self.hidden(self.embed(ids).sum(1)))) ** 2).mean()


def benchmark_nnx_loop():
    batches, tx = draw_id_batches(), rx.optim.lazy_adam(0.01, tables="embedding")
    cycle = itertools.cycle(jax.device_put(batches))

    def train_step(model, optimizer, ids):
        loss, gradients = rx.nn.value_and_grad(Classifier.loss)(model, ids)
        optimizer.update(model, gradients)
        return loss

    def make_modules():
        model = Classifier(nnx.Rngs(0))
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    graph, state = nnx.split(make_modules())
    state = nnx.to_pure_dict(state)

    @jax.jit(donate_argnums=0)
    def merged_step(state, ids):
        modules = nnx.merge(graph, state)
        loss = train_step(*modules, ids)
        return nnx.to_pure_dict(nnx.state(modules)), loss

    def run_merged_step():
        nonlocal state
        state, loss = merged_step(state, next(cycle))
        loss.block_until_ready()

    nnx_step, modules = nnx.jit(train_step, donate_argnums=(0, 1)), make_modules()
    model_graph, params = nnx.split(Classifier(nnx.Rngs(0)))
    steps = {
        "plain jit": TrainingStep(
            lambda p, ids: nnx.merge(model_graph, p).loss(ids),
            nnx.to_pure_dict(params),
            tx,
            batches,
        ),
        "NNX, split once": run_merged_step,
        "NNX, nnx.jit": lambda: nnx_step(*modules, next(cycle)).block_until_ready(),
    }
    times = benchmark_interleaved(steps)
    yield Comparison(
        "NNX, split once", times["NNX, split once"], "plain jit", times["plain jit"], 1 / 1.2
    )
    yield Comparison("NNX, nnx.jit", times["NNX, nnx.jit"], "plain jit", times["plain jit"])


class Dlrm(linen.Module):
    """With `pairwise`, features interact by dot products; otherwise they are concatenated."""

    width: int
    pairwise: bool
    with_tables: bool = True

    @linen.compact
    def __call__(self, dense, ids):
        for size in (64, self.width):
            dense = linen.relu(linen.Dense(size)(dense))
        if self.with_tables:
            tables = [linen.Embed(rows, self.width, embedding_init=CONSTANT) for rows in DLRM_ROWS]
            rows = [table(ids[:, n]) for n, table in enumerate(tables)]
        else:
            rows = [self.param(f"rows{n}", CONSTANT, dense.shape) for n in range(len(DLRM_ROWS))]
        features = jnp.stack([dense, *rows], 1)
        if self.pairwise:
            features = jnp.einsum("bid,bjd->bij", features, features)
        hidden = linen.Dense(64)(jnp.hstack([dense, features.reshape(len(ids), -1)]))
        return linen.Dense(1)(linen.relu(hidden))


class TorchDlrm(torch.nn.Module):
    def __init__(self, width, pairwise):
        super().__init__()
        nn, self.pairwise = torch.nn, pairwise
        self.bottom = nn.Sequential(nn.Linear(13, 64), nn.ReLU(), nn.Linear(64, width), nn.ReLU())
        self.tables = nn.ModuleList(nn.Embedding(rows, width, sparse=True) for rows in DLRM_ROWS)
        inputs = width + 27 * (27 if pairwise else width)
        self.top = nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, dense, ids):
        dense = self.bottom(dense)
        features = torch.stack(
            [dense, *(table(ids[:, n]) for n, table in enumerate(self.tables))], 1
        )
        if self.pairwise:
            features = torch.bmm(features, features.mT)
        return self.top(torch.hstack([dense, features.flatten(1)]))


def compare_dlrm(batch, width, pairwise):
    dense = RNG.standard_normal((batch, 13), np.float32)
    columns = [[draw_ids(RNG, rows, batch) for rows in DLRM_ROWS] for _ in range(64)]
    batches = [(dense, np.stack(ids, 1)) for ids in columns]

    def make_training_step(model, tx):
        params = jax.jit(model.init)(jax.random.key(0), *batches[0])
        return TrainingStep(lambda p, x: (model.apply(p, *x) ** 2).mean(), params, tx, batches)

    rowax_step, peer = (
        make_training_step(Dlrm(width, pairwise), rx.optim.adagrad(0.01)),
        TorchDlrm(width, pairwise),
    )
    compile_s = time_call(rowax_step)
    adagrad = torch.optim.Adagrad(peer.parameters(), 0.01)
    steps = {
        "rowax": rowax_step,
        "PyTorch": make_torch_step(lambda x: peer(*x).square().mean(), adagrad, batches),
        "floor": make_training_step(Dlrm(width, pairwise, with_tables=False), optax.sgd(0.01)),
    }
    times, memory = (
        benchmark_interleaved(steps),
        measure_memory_mb(rowax_step.step, *rowax_step.get_arguments()),
    )
    label = f"DLRM, {'pairwise' if pairwise else 'concatenated'}, width {width}, batch {batch}"
    note = f"XLA's dense layers alone: {times['floor']:.3g} ms"
    return Comparison(
        label, times["rowax"], "PyTorch", times["PyTorch"], 3, compile_s, memory, note
    )


def benchmark_dlrm():
    for case in [(1024, 32, False), (1024, 32, True), (128, 16, True)]:
        yield compare_dlrm(*case)


def benchmark_no_table():
    model = linen.Sequential(
        [linen.Dense(512), jnp.tanh, linen.Dense(512), jnp.tanh, linen.Dense(1)]
    )
    batches = [RNG.standard_normal((256, 128), np.float32)]

    def make_training_step(transform):
        params = model.init(jax.random.key(0), batches[0])
        return TrainingStep(
            lambda p, x: (model.apply(p, x) ** 2).mean(),
            params,
            optax.sgd(0.01),
            batches,
            transform,
        )

    times = benchmark_interleaved(
        {
            "rowax": make_training_step(rx.value_and_grad),
            "jax": make_training_step(jax.value_and_grad),
        },
        rounds=5,
    )
    yield Comparison("an MLP with no table", times["rowax"], "jax.grad", times["jax"], 1)


def run_benchmarks():
    return run_sections(
        benchmark_linen_embed, benchmark_nnx_loop, benchmark_dlrm, benchmark_no_table
    )


if __name__ == "__main__":
    print_report(run_benchmarks())
