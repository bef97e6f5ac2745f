"""A table sharded by rows over two processes, which communicate through gloo on loopback."""

import json
import socket
import statistics
import subprocess
import sys

import jax
import jax.numpy as jnp
from timing import Comparison, print_report, time_call
from workloads import TrainingStep, draw_bags

import rowax as rx

WIDTH, BATCH = 64, 1024


def time_step_ms(num_rows, dense, steps):
    """Time a fixed number of `steps`, because both processes must run equally many."""
    row_sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "rows"), jax.P("rows"))
    init, key = jax.nn.initializers.constant(0.1), jax.random.key(0)
    table = rx.sharding.create_table(init, key, (num_rows, WIDTH), row_sharding)
    batches = [ids.reshape(BATCH, -1) for ids, _ in draw_bags(num_rows, BATCH)]

    def loss_fn(table, ids):
        return jnp.mean((table[ids].sum(1) if dense else rx.lookup_pool(table, ids)) ** 2)

    transform = jax.value_and_grad if dense else rx.value_and_grad
    sharded_batches = rx.sharding.shard_batch(batches, row_sharding)
    step = TrainingStep(loss_fn, table, rx.optim.adagrad(0.01), sharded_batches, transform)
    step(3)
    return 1e3 * statistics.median(time_call(step) for _ in range(steps))


def run_worker(address, process_id):
    jax.distributed.initialize(address, 2, process_id, coordinator_bind_address=address)
    cases = [(2 * 10**6, False, 200), (2 * 10**7, False, 200), (2 * 10**6, True, 10)]
    print(json.dumps([time_step_ms(*case) for case in cases]))


def run_benchmarks():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    commands = [[sys.executable, __file__, "--worker", address, str(n)] for n in range(2)]
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    outputs = [process.communicate()[0] for process in workers]
    small, large, dense = json.loads(outputs[0].splitlines()[-1])
    yield Comparison("two processes, 2M x 64, Adagrad", small, "dense sharded JAX", dense, 10)
    yield Comparison("two processes, 20M x 64, Adagrad", large, "rowax, 2M rows", small, 1 / 1.3)


if __name__ == "__main__":
    run_worker(sys.argv[2], int(sys.argv[3])) if "--worker" in sys.argv else print_report(
        run_benchmarks()
    )
