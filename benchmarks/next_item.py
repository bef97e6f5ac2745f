"""models/sasrec.py beside the same model on padded batches, with Flax's attention.

MOVIELENS=path/to/ml-100k python benchmarks/next_item.py [speed] [hit_rate]

Both start from the same weights and take the same batches, loss and optimizer.
"""

import itertools
import os
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from timing import Comparison, benchmark_interleaved, print_report, run_sections, time_call

import rowax as rx

sys.path.append(str(Path(__file__).parents[1] / "models"))
import sasrec
from movielens import read_histories

EPOCHS, PADDING = 20, -1


def compute_padded_loss(model, history, targets):
    x = rx.lookup(model.items.weight, history, padding_idx=PADDING)
    x = model.dropout(x + model.positions(jnp.arange(sasrec.MAX_LENGTH)))
    # The padding is on the right, so the causal mask excludes it.
    mask = nnx.make_causal_mask(history[:1], dtype=bool)
    for block in model.blocks.layers:
        x += block.dropout(block.attention(block.norm(x), mask=mask))
        x += block.dropout(block.mlp(x))
    result = model.items(model.norm(x).reshape(-1, sasrec.FEATURES), targets.ravel())
    return result.loss.sum() / (targets != PADDING).sum()


def pad_batch(batch):
    return tuple(
        rx.sequence_pad(column, sasrec.MAX_LENGTH, pad_value=PADDING)[0] for column in batch
    )


def make_model(histories):
    return sasrec.SASRec(int(max(map(max, histories))) + 1, rngs=nnx.Rngs(0))


def make_model_pair(histories):
    packed, padded = make_model(histories), make_model(histories)
    padded.items.padding_idx = PADDING
    for block in padded.blocks.layers:
        weights = nnx.state(block.attention)
        block.attention = nnx.MultiHeadAttention(
            sasrec.HEADS, sasrec.FEATURES, decode=False, rngs=nnx.Rngs(0)
        )
        nnx.update(block.attention, weights)
    return packed, padded


def benchmark_speed():
    histories = read_histories(Path(os.environ["MOVIELENS"]))
    packed, padded = make_model_pair(histories)
    batches = jax.device_put(list(itertools.islice(sasrec.make_training_batches(histories, 0), 20)))
    padded_batches = list(map(pad_batch, batches))
    train_packed, train_padded = (
        sasrec.make_trainer(packed, sasrec.loss_fn),
        sasrec.make_trainer(padded, compute_padded_loss),
    )
    steps = {
        "packed": lambda: train_packed(batches),
        "padded": lambda: train_padded(padded_batches),
    }
    compile_s = time_call(steps["packed"])
    times = {
        name: ms / len(batches) for name, ms in benchmark_interleaved(steps, min_calls=1).items()
    }
    fill_ratio = np.mean([batch[0].lengths.mean() for batch in batches]) / sasrec.MAX_LENGTH
    label = f"SASRec step on MovieLens, batch {sasrec.BATCH_SIZE}"
    note = f"items fill {fill_ratio:.0%} of the padded batch"
    yield Comparison(label, times["packed"], "padded", times["padded"], None, compile_s, note=note)


def benchmark_hit_rate():
    """Print the hit rate of both sets of weights in the packed model. Return no timings."""
    histories = read_histories(Path(os.environ["MOVIELENS"]))
    (packed, padded), evaluation_model = make_model_pair(histories), make_model(histories)
    batches = sasrec.make_training_batches(histories, 0)
    runs = {
        "packed": (packed, sasrec.loss_fn, tuple),
        "padded": (padded, compute_padded_loss, pad_batch),
    }
    for name, (model, loss_fn, prepare) in runs.items():
        train = sasrec.make_trainer(model, loss_fn)
        losses = [train(map(prepare, batches.epoch(epoch))) for epoch in range(EPOCHS)]
        nnx.update(evaluation_model, nnx.state(model, nnx.Param))
        rate = sasrec.compute_hit_rate(evaluation_model, histories)
        print(f"{name}: loss {losses[-1]:.4f}, hit rate at 10 {rate:.4f}", flush=True)
    return ()


def run_benchmarks():
    if "MOVIELENS" not in os.environ:
        print("Skipped SASRec: set $MOVIELENS.")
        return
    yield from run_sections(benchmark_speed, benchmark_hit_rate)


if __name__ == "__main__":
    print_report(run_benchmarks())
