"""Retrieval with two towers: trained by rx.in_batch_softmax, and served by rx.top_k.

Without --data, which names MovieLens, it runs on a small synthetic sample.

The tables are split by rows over all devices. For several processes, start the script once for
each, with the same --coordinator and --processes and its own --process-id.
"""

import argparse
import functools
import hashlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from movielens import load_histories

import rowax as rx

FEATURES, BATCH_SIZE, TEMPERATURE, LEARNING_RATE = 64, 512, 0.2, 0.02
# A checkpoint restores onto any number of devices that divides this.
ROW_MULTIPLE = 840
tx = rx.optim.adagrad(LEARNING_RATE)


def embed_users(params, users):
    vectors = rx.lookup(params["users"], users)
    return vectors / jnp.linalg.norm(vectors, axis=1, keepdims=True)


def compute_loss(params, users, items, log_q):
    queries, candidates = embed_users(params, users), rx.lookup(params["items"], items)
    return rx.in_batch_softmax(
        queries, candidates, items, log_q=log_q, temperature=TEMPERATURE
    ).mean()


@jax.jit(donate_argnums=(0, 1))
def train_step(params, state, batch):
    updates, state = tx.update(rx.grad(compute_loss)(params, *batch), state, params)
    return optax.apply_updates(params, updates), state


def open_checkpoints(directory):
    return ocp.CheckpointManager(
        directory.absolute(),
        options=ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True),
        item_handlers=ocp.StandardCheckpointHandler(),
    )


def check_resumable(checkpoints, run):
    """Raise if the latest checkpoint has other data or another seed, and so another test split."""
    saved_run = checkpoints.metadata(checkpoints.latest_step()).custom_metadata
    if not saved_run:
        print("The checkpoint does not record its --data and --seed, so they cannot be verified.")
    for option, value in (saved_run or {}).items():
        if value != run[option]:
            raise ValueError(
                f"{checkpoints.directory} was trained with a different --{option} (saved: {value}, "
                f"now: {run[option]}). Pass the same --{option}, or another --checkpoints."
            )


def train_model(params, batches, epochs, row_sharding, checkpoints, run):
    carry, completed_epochs = (params, tx.init(params)), 0
    if checkpoints and (completed_epochs := checkpoints.latest_step() or 0):
        check_resumable(checkpoints, run)
        carry = checkpoints.restore(completed_epochs, args=ocp.args.StandardRestore(carry))
        print(f"resumed after epoch {completed_epochs}", flush=True)
    for epoch in range(completed_epochs, epochs):
        for batch in batches.epoch(epoch):
            # Blocking prevents the collectives of consecutive steps from overlapping on a CPU.
            carry = jax.block_until_ready(
                train_step(*carry, rx.sharding.shard_batch(batch, row_sharding))
            )
        if checkpoints:
            checkpoints.save(epoch + 1, args=ocp.args.StandardSave(carry), custom_metadata=run)
            checkpoints.wait_until_finished()
            print(f"saved epoch {epoch + 1}", flush=True)
    return carry[0]


def generate_histories(num_users=400, num_items=600, items_per_user=40):
    """Each user selects items by their popularity and by latent factors."""
    rng = np.random.default_rng(0)
    affinities = rng.normal(size=(num_users, 4)) @ rng.normal(size=(4, num_items))
    utilities = affinities + rng.normal(size=num_items) + rng.gumbel(size=affinities.shape)
    return list(np.argsort(-utilities)[:, :items_per_user])


def main(histories, epochs, devices, seed=0, checkpoints=None):
    mesh, rng = jax.sharding.Mesh(devices, "rows"), np.random.default_rng(seed)
    row_sharding, replicated = (jax.NamedSharding(mesh, spec) for spec in (jax.P("rows"), jax.P()))
    held_out, seen = zip(
        *(np.split(rng.permutation(h), [len(h) // 5]) for h in histories), strict=True
    )
    seen, all_users = rx.Ragged.from_lists(seen), np.arange(len(histories))
    users = np.repeat(all_users, seen.lengths)
    items = seen.values[: len(users)]
    counts = np.bincount(items, minlength=max(map(max, histories)) + 1).astype(np.float32)

    create_table = functools.partial(
        rx.sharding.create_table,
        jax.nn.initializers.normal(0.01),
        sharding=row_sharding,
        row_multiple=ROW_MULTIPLE,
    )
    keys = jax.random.split(jax.random.key(seed))
    params = {
        "users": create_table(keys[0], (len(all_users), FEATURES)),
        "items": create_table(keys[1], (len(counts), FEATURES)),
    }
    # Popular items are the negatives most often, which log_q corrects.
    log_q = np.log(counts[items] / len(items))
    batches = rx.data.Batcher(users, items, log_q, batch_size=BATCH_SIZE, seed=seed)
    checksum = hashlib.sha256(np.concatenate([np.r_[len(h), h] for h in histories], dtype=np.int64))
    run = {"data": f"checksum {checksum.hexdigest()[:16]}", "seed": seed}
    params = train_model(params, batches, epochs, row_sharding, checkpoints, run)

    @jax.jit(out_shardings=replicated)
    def recommend_items(params, seen):
        queries, items = embed_users(params, all_users), params["items"]
        return {
            "popular items": rx.top_k(0 * queries, items, 10, bias=counts, exclude=seen)[1],
            "two towers": rx.top_k(queries, items, 10, exclude=seen)[1],
        }

    recalls = {}
    for name, top_items in jax.device_get(recommend_items(params, seen)).items():
        pairs = zip(held_out, top_items, strict=True)
        recalls[name] = np.mean(
            [np.isin(expected, actual).mean() for expected, actual in pairs if len(expected)]
        )
        print(f"recall@10, {name}: {recalls[name]:.4f}")
    return recalls


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a MovieLens directory or ratings file")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoints", type=Path, help="a directory to save to and resume from")
    parser.add_argument("--coordinator", help="HOST:PORT of process 0")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process-id", type=int)
    options = parser.parse_args()
    if options.coordinator:
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.process_id,
            coordinator_bind_address=options.coordinator,  # The default is every interface.
            heartbeat_timeout_seconds=60,
            shutdown_timeout_seconds=10,
        )
    histories = load_histories(parser, options.data, generate_histories)
    manager = options.checkpoints and open_checkpoints(options.checkpoints)
    try:
        main(histories, options.epochs, jax.devices(), options.seed, manager)
    except (ValueError, OSError) as error:
        parser.exit(1, f"error: {error}\n")
