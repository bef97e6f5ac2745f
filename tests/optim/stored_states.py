"""The runs in `fixtures/optimizer-states-*`, which each release saved by running this file."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

import rowax as rx
from rowax import optim

ADAM = optim.lazy_adam(optax.linear_schedule(0.2, 0.1, 5), tables="table")
OPTIMIZERS = {
    "sgd": optim.sgd(0.1),
    "adagrad": optim.adagrad(0.1),
    "rowwise_adagrad": optim.rowwise_adagrad(0.1, tables="table"),
    "scheduled_adagrad": optim.adagrad(optax.linear_schedule(0.2, 0.1, 5)),
    "lazy_adam": ADAM,
    "chain": optax.chain(
        optim.clip_by_global_norm(1),
        optim.regularize(l2=0.1, tables="table"),
        optim.lazy(optax.sgd(0.1, momentum=0.5), tables="table"),
    ),
    "accumulate": optim.accumulate(ADAM, 2),
}
if hasattr(optim, "stochastic_round"):  # d8ea5b4 has neither of these.
    OPTIMIZERS["guarded"] = optim.apply_if_finite(optax.chain(ADAM, optim.stochastic_round(1)), 2)


def init_run(name, dtype):
    params = {"table": jnp.ones((6, 2), dtype), "bias": jnp.ones(2)}
    return {"params": params, "state": OPTIMIZERS[name].init(params)}


def train_run(name, run, step_indices):
    @jax.jit
    def run_step(params, state, ids):
        gradients = rx.grad(lambda p: jnp.sin(p["table"][ids] * p["bias"]).sum())(params)
        updates, state = OPTIMIZERS[name].update(gradients, state, params)
        return {"params": optax.apply_updates(params, updates), "state": state}

    for index in step_indices:
        run = run_step(run["params"], run["state"], np.int32([index, 5, 5]))
    return run


if __name__ == "__main__":
    runs, expected = {}, {}
    for name in OPTIMIZERS:
        for dtype in ("float32", "bfloat16"):
            # Three steps end within a round of `accumulate`.
            runs[f"{name}-{dtype}"] = run = train_run(name, init_run(name, dtype), range(3))
            expected[f"{name}-{dtype}"] = np.float32(train_run(name, run, [3])["params"]["table"])
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(sys.argv[1], {"runs": runs, "expected": expected})
