"""Every operator, optimizer and model eagerly, under `jit` and under `nnx.jit`, beside plain JAX.

Sections: operators, optimizers, models. All read a table, so plain JAX has to write a dense
gradient. The other benchmarks time the jitted steps beside other libraries.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from timing import (
    Comparison,
    benchmark_interleaved,
    measure_memory_mb,
    print_report,
    run_sections,
    time_call,
)
from workloads import draw_ids

import rowax as rx

LENGTH, NEGATIVES = 16, 5
CASES = {
    "small, float32, zipf": (2_000, 24, 8, jnp.float32, "zipf"),
    "small, bfloat16, uniform": (2_000, 24, 8, jnp.bfloat16, "uniform"),
    "large, float32, uniform": (300_000, 72, 512, jnp.float32, "uniform"),
    "large, bfloat16, zipf": (300_000, 72, 512, jnp.bfloat16, "zipf"),
}


def as_ragged(ids):
    return rx.Ragged(ids.ravel(), np.arange(len(ids) + 1, dtype=np.int32) * LENGTH)


def lookup_packed(table, ids):
    return rx.lookup(table, as_ragged(ids))


def make_filter(table):
    return jnp.full((3 * table.shape[1], 32), 0.1, table.dtype)


def gather_windows(table, ids):
    rows = jnp.pad(table[ids], ((0, 0), (1, 1), (0, 0)))
    return jnp.concatenate([rows[:, n : n + LENGTH] for n in range(3)], -1)


def make_sampled_loss(operator):
    def loss_fn(table, ids):
        options = {"sampler": rx.samplers.Uniform(len(table)), "negatives": ids[:, -NEGATIVES:]}
        return operator(rx.lookup(table, ids[:, 0]), ids[:, 1], table, **options).loss

    return loss_fn


def compute_jax_logits(table, ids):
    classes = jnp.hstack([ids[:, 1:2], ids[:, -NEGATIVES:]])
    return jnp.einsum("bd,bkd->bk", table[ids[:, 0]], table[classes])


def apply_hidden_layer(rows):
    return jnp.tanh(rows @ jnp.full((rows.shape[-1], 512), 0.1, rows.dtype)).sum(-1)


def sum_features(rows):
    return rows.sum(-1)


def split_and_merge(table, ids):
    return rx.merge(ids[:, 0] % 3, rx.split(ids[:, 0] % 3, rx.lookup(table, ids), num_groups=3))


def sort_and_unsort(table, ids):
    order = jnp.argsort(ids[:, 0] % 3)
    return table[ids][order][jnp.argsort(order)]


def expand_rows(table, ids):
    return rx.sequence_expand(rx.lookup(table, ids[:, 0]), ids[:, 1] % LENGTH, capacity=ids.size)


OPERATORS = {
    "lookup": (rx.lookup, lambda t, i: t[i]),
    "lookup_pool": (rx.lookup_pool, lambda t, i: t[i].sum(1)),
    "sequence_pool": (
        lambda t, i: rx.sequence_pool(lookup_packed(t, i), "max"),
        lambda t, i: t[i].max(1),
    ),
    "sequence_softmax": (
        lambda t, i: rx.sequence_softmax(lookup_packed(t, i)).values,
        lambda t, i: jax.nn.softmax(t[i], axis=1),
    ),
    "sequence_conv": (
        lambda t, i: rx.sequence_conv(lookup_packed(t, i), make_filter(t), window=3).values,
        lambda t, i: gather_windows(t, i) @ make_filter(t),
    ),
    "sequence_reverse": (
        lambda t, i: rx.sequence_reverse(lookup_packed(t, i)).values,
        lambda t, i: t[i][:, ::-1],
    ),
    "sequence_expand": (
        expand_rows,
        lambda t, i: jnp.repeat(t[i[:, 0]], i[:, 1] % LENGTH, 0, total_repeat_length=i.size),
    ),
    "sequence_pad": (
        lambda t, i: rx.sequence_pad(lookup_packed(t, i), LENGTH + 4)[0],
        lambda t, i: jnp.pad(t[i], ((0, 0), (0, 4), (0, 0))),
    ),
    "sequence_unpad": (
        lambda t, i: rx.sequence_unpad(rx.lookup(t, i), np.full(len(i), LENGTH - 4)).values,
        lambda t, i: t[i][:, :-4],
    ),
    "split and merge": (split_and_merge, sort_and_unsort),
    "nce": (make_sampled_loss(rx.nce), lambda t, i: jax.nn.softplus(compute_jax_logits(t, i))),
    "sampled_softmax": (
        make_sampled_loss(rx.sampled_softmax),
        lambda t, i: jax.nn.log_softmax(compute_jax_logits(t, i))[:, 0],
    ),
    "cond": (
        lambda t, i: rx.cond(
            i.ravel() % 4 == 0, apply_hidden_layer, sum_features, rx.lookup(t, i.ravel())
        ),
        lambda t, i: jnp.where(i % 4 == 0, apply_hidden_layer(t[i]), sum_features(t[i])),
    ),
}
OPTIMIZERS = {
    "sgd": (rx.optim.sgd(0.01), optax.sgd(0.01)),
    "adagrad": (rx.optim.adagrad(0.01), optax.adagrad(0.01)),
    "rowwise_adagrad": (rx.optim.rowwise_adagrad(0.01, tables=True), optax.adagrad(0.01)),
    "lazy_adam": (rx.optim.lazy_adam(0.01, tables=True), optax.adam(0.01)),
    "lazy(adamw)": (rx.optim.lazy(optax.adamw(0.01), tables=True), optax.adamw(0.01)),
}


class Table(nnx.Module):
    def __init__(self, num_rows, width, dtype):
        self.embedding = nnx.Param(jnp.full((num_rows, width), 0.1, dtype))


def bind_table(operator):
    return lambda model, ids: operator(model.embedding[...], ids)


def make_model(model_type, num_rows, width, dtype):
    model = model_type(num_rows, features=width, rngs=nnx.Rngs(0))
    model.embed.embedding.set_value(model.embed.embedding[...].astype(dtype))
    return model


def apply_packed(model, ids):
    return model(as_ragged(ids))


def apply_jax_bow(model, ids):
    x = jnp.tanh(model.embed.embedding[...][ids].sum(1))
    return model.fc2(jnp.tanh(model.fc1(jnp.tanh(model.fc0(x)))))


def apply_jax_cnn(model, ids):
    x = (
        gather_windows(model.embed.embedding[...], ids) @ model.conv.kernel[...]
        + model.conv.bias[...]
    )
    return model.fc1(model.fc0(jnp.tanh(x).max(1)))


def make_steps(build, forward, tx, ids, grad, nnx_grad):
    """Return `{interface: (step, measure_memory)}`. Without `tx`, a step is only a gradient."""

    def loss_fn(model, ids):
        return jnp.square(forward(model, ids).astype(jnp.float32)).mean()

    graph, params = nnx.split(build())
    params, model = nnx.to_pure_dict(params), build()

    def step(carry, ids):
        value, gradients = grad(lambda params: loss_fn(nnx.merge(graph, params), ids))(carry[0])
        if tx is None:
            return None, (value, gradients)
        updates, state = tx.update(gradients, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), value

    def nnx_step(model, optimizer, ids):
        value, gradients = nnx_grad(loss_fn)(model, ids)
        if tx is None:
            return value, gradients
        optimizer.update(model, gradients)
        return value

    carry, modules = (
        (params, tx and tx.init(params)),
        (model, tx and nnx.Optimizer(model, tx, wrt=nnx.Param)),
    )
    jitted = jax.jit(step, donate_argnums=0 if tx else ())
    nnx_step = nnx.jit(nnx_step, donate_argnums=(0, 1))

    def run_step(function):
        nonlocal carry
        new_carry, _ = jax.block_until_ready(function(carry, ids))
        carry = new_carry or carry

    return {
        "eager": (lambda: run_step(step), lambda: None),
        "jit": (lambda: run_step(jitted), lambda: measure_memory_mb(jitted, carry, ids)),
        "NNX": (
            lambda: jax.block_until_ready(nnx_step(*modules, ids)),
            lambda: measure_memory_mb(nnx_step, *modules, ids),
        ),
    }


def compare_steps(name, build, forwards, optimizers=(None, None)):
    for case, (num_rows, width, batch, dtype, skew) in CASES.items():
        ids = jnp.asarray(draw_ids(np.random.default_rng(0), num_rows, (batch, LENGTH), skew))
        build_model = functools.partial(build, num_rows, width, dtype)
        rowax_steps = make_steps(
            build_model, forwards[0], optimizers[0], ids, rx.value_and_grad, rx.nn.value_and_grad
        )
        jax_steps = make_steps(
            build_model, forwards[1], optimizers[1], ids, jax.value_and_grad, nnx.value_and_grad
        )
        for interface, (step, measure_memory) in rowax_steps.items():
            compile_s = time_call(step)
            times = benchmark_interleaved(
                {"rowax": step, "JAX": jax_steps[interface][0]}, rounds=2, seconds=0.05
            )
            label = f"{name}, {interface}, {case}"
            yield Comparison(
                label, times["rowax"], "plain JAX", times["JAX"], None, compile_s, measure_memory()
            )


def benchmark_operators():
    for name, pair in OPERATORS.items():
        yield from compare_steps(name, Table, list(map(bind_table, pair)))


def benchmark_optimizers():
    for name, pair in OPTIMIZERS.items():
        yield from compare_steps(name, Table, list(map(bind_table, OPERATORS["lookup_pool"])), pair)


def benchmark_models():
    for model_type, apply_jax in [
        (rx.models.BowNet, apply_jax_bow),
        (rx.models.CnnNet, apply_jax_cnn),
    ]:
        build = functools.partial(make_model, model_type)
        yield from compare_steps(
            model_type.__name__, build, (apply_packed, apply_jax), OPTIMIZERS["adagrad"]
        )


def run_benchmarks():
    return run_sections(benchmark_operators, benchmark_optimizers, benchmark_models)


if __name__ == "__main__":
    print_report(run_benchmarks())
