"""A saved program's step beside the same step under `jit`, and beside Paddle's; and loading one."""

import itertools
import os
import subprocess
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
from bow import draw_zipf_batches, load_imdb_batches
from flax import nnx
from timing import Comparison, benchmark_interleaved, print_report, run_sections, time_call

import rowax as rx

# A loaded program may take 1.5 times as long as the jitted step.
TARGET = 1 / 1.5


def make_functions(model_type, num_rows, tx):
    graph, _ = nnx.split(nnx.eval_shape(lambda: model_type(num_rows, rngs=nnx.Rngs(0))))

    def init(key):
        params = nnx.to_pure_dict(nnx.state(model_type(num_rows, rngs=nnx.Rngs(key))))
        return params, tx.init(params)

    def step(state, batch):
        def loss_fn(params):
            logits = nnx.merge(graph, params)(batch["words"])
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

        loss, grads = rx.value_and_grad(loss_fn)(state[0])
        updates, optimizer_state = tx.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), optimizer_state), {"loss": loss}

    return init, step


def make_warm_step(step, state, feeds):
    """Return a function that runs `step` on the next batch, and its first call's seconds."""
    cycle = itertools.cycle(feeds)

    def run_step():
        nonlocal state
        state, _ = jax.block_until_ready(step(state, next(cycle)))

    compile_s = time_call(run_step)
    for _ in feeds:
        run_step()
    return run_step, compile_s


def time_steps(model_type, num_rows, tx, batches):
    """Return the milliseconds of the saved and jitted steps, and the former's compile seconds."""
    init, step = make_functions(model_type, num_rows, tx)
    feeds = [{"words": ids, "label": labels} for ids, labels in batches]
    with tempfile.TemporaryDirectory() as directory:
        rx.program.export(directory, init, step, feeds=feeds[0], bounds={"words": num_rows})
        program = rx.program.load(directory)
    saved, compile_s = make_warm_step(program.step, program.init(), feeds)
    jitted, _ = make_warm_step(
        jax.jit(step, donate_argnums=0), jax.jit(init)(jax.random.key(0)), feeds
    )
    ms = benchmark_interleaved({"saved": saved, "jitted": jitted})
    return ms["saved"], ms["jitted"], compile_s


def time_paddle_ms(directory, vocabulary, batches):
    arrays = {"num_rows": len(vocabulary), "num_batches": len(batches)}
    for index, (ids, labels) in enumerate(batches):
        valid_ids = ids.values[: ids.offsets[-1]]
        arrays |= {
            f"ids{index}": valid_ids,
            f"lengths{index}": ids.lengths,
            f"labels{index}": labels,
        }
    np.savez(directory / "batches.npz", **arrays)
    script = Path(__file__).parent / "peers" / "paddle_bow.py"
    stdout = subprocess.check_output(
        [os.environ["PADDLE_PYTHON"], script, directory / "batches.npz"]
    )
    return float(stdout.split()[-1])


def benchmark_imdb():
    for batch_size, paddle_target in [(128, 2), (16, None)]:
        if not (dataset := load_imdb_batches(batch_size)):
            return
        vocabulary, batches = dataset
        tx, label = rx.optim.adagrad(0.01), f"saved BowNet step, IMDB batches of {batch_size}"
        ms, jitted_ms, compile_s = time_steps(rx.models.BowNet, len(vocabulary), tx, batches)
        yield Comparison(label, ms, "the step under jit", jitted_ms, TARGET, compile_s)
        if "PADDLE_PYTHON" in os.environ:  # A Python with Paddle 2.6.2.
            with tempfile.TemporaryDirectory() as directory:
                yield Comparison(
                    label,
                    ms,
                    "Paddle 2.6.2",
                    time_paddle_ms(Path(directory), *dataset),
                    paddle_target,
                )


def benchmark_others():
    adam = rx.optim.lazy_adam(0.01, tables="embedding")
    for model_type, num_rows, name, tx in [
        (rx.models.BowNet, 300_000, "lazy Adam", adam),
        (rx.models.CnnNet, 50_000, "Adagrad", rx.optim.adagrad(0.01)),
    ]:
        ms, jitted_ms, compile_s = time_steps(
            model_type, num_rows, tx, draw_zipf_batches(num_rows, 200, 40)
        )
        label = f"saved {model_type.__name__} step, {name}, {num_rows:,} rows, batches of 200"
        yield Comparison(label, ms, "the step under jit", jitted_ms, TARGET, compile_s)


def benchmark_verification():
    """Compare a verified `load` of weights in the page cache with a read at 1 GB/s."""
    table = np.random.default_rng(0).random((2_000_000, 64), np.float32)
    with tempfile.TemporaryDirectory() as directory:
        rx.program.export(
            directory,
            predict=lambda table, batch: rx.lookup(table, batch["ids"]),
            feeds={"ids": np.zeros(1, np.int32)},
            state=table,
        )
        load_ms = benchmark_interleaved({"load": lambda: rx.program.load(directory)})["load"]
    label = f"load and verify a program of {table.nbytes / 1e6:.0f} MB"
    note = f"{table.nbytes / load_ms / 1e6:.1f} GB/s"
    yield Comparison(label, load_ms, "1 GB/s", table.nbytes / 1e6, target=1, note=note)


def run_benchmarks():
    return run_sections(benchmark_imdb, benchmark_others, benchmark_verification)


if __name__ == "__main__":
    print_report(run_benchmarks())
