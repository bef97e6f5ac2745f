"""A training step for each operator, on shapes alone, by default at an accelerator's sizes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import ShapeDtypeStruct

import rowax as rx


class Sizes(NamedTuple):
    rows: int = 10_000_000
    width: int = 128
    bags: int = 8192
    ids: int = 262_144


FULL = Sizes()
BLOCK_BYTES = 4 * FULL.ids * FULL.width
OPTIMIZERS = {
    "sgd": rx.optim.sgd(0.1),
    "adagrad": rx.optim.adagrad(0.1),
    "lazy_adam": rx.optim.lazy_adam(0.1, tables="embedding"),
    "adamw": rx.optim.lazy(optax.adamw(0.1), tables="embedding"),
    "rowwise_adagrad": rx.optim.rowwise_adagrad(0.1, tables="embedding"),
    "scheduled": rx.optim.lazy_adam(optax.cosine_decay_schedule(0.1, 100), tables="embedding"),
    "momentum": rx.optim.lazy(optax.sgd(0.1, momentum=0.9), tables="embedding"),
    "clipped": optax.chain(rx.optim.clip_by_global_norm(1), rx.optim.adagrad(0.1)),
    "accumulate": rx.optim.accumulate(rx.optim.lazy_adam(0.1, tables="embedding"), 2),
    "apply_if_finite": rx.optim.apply_if_finite(rx.optim.adagrad(0.1), 3),
}


def pool_rows(p, bags):
    return rx.lookup_pool(p["embedding"], bags)


def look_up_rows(p, bags):
    return rx.lookup(p["embedding"], bags)


def make_sampled_loss(loss, **options):
    def compute_outputs(p, bags):
        key, sampler = jax.random.key(bags.values[0]), rx.samplers.LogUniform(len(p["embedding"]))
        return loss(
            pool_rows(p, bags), bags.lengths, p["embedding"], sampler=sampler, key=key, **options
        ).loss

    return compute_outputs


def apply_attention(p, bags):
    x = look_up_rows(p, bags).map(lambda rows: rows.reshape(len(rows), 2, -1))
    return rx.sequence_attention(x, x, x, causal=True).values


def split_and_merge(p, bags):
    index = bags.lengths % 2
    return rx.merge(index, rx.split(index, pool_rows(p, bags), num_groups=2))


def apply_switch(p, bags):
    branches = [lambda x, n=n: jnp.tanh(x @ p["experts"][n]) for n in range(8)]
    return rx.switch(bags.lengths % 8, branches, pool_rows(p, bags))


def apply_cond(p, bags):
    """One branch is expensive enough to be routed rather than masked."""

    def apply_mlp(x):
        return jnp.tanh(jnp.tanh(p["filter"] @ x) @ p["filter"]) @ p["filter"].T @ p["filter"]

    return rx.cond(bags.lengths > 5, apply_mlp, jnp.sin, pool_rows(p, bags))


OPERATORS = {
    "lookup_pool": pool_rows,
    "lookup_pool, fixed bags": lambda p, bags: pool_rows(p, bags.values.reshape(len(bags), -1)),
    "lookup_pool, weighted": lambda p, bags: rx.lookup_pool(
        p["embedding"], bags, "mean", weights=p["weights"]
    ),
    "lookup_pool, max": lambda p, bags: rx.lookup_pool(p["embedding"], bags, "max"),
    "lookup": lambda p, bags: look_up_rows(p, bags).values,
    "sequence_pool": lambda p, bags: rx.sequence_pool(look_up_rows(p, bags), "max"),
    "sequence_conv": lambda p, bags: (
        rx.sequence_conv(look_up_rows(p, bags), p["filter"], window=3).values
    ),
    "sequence_softmax": lambda p, bags: (
        rx.sequence_softmax(look_up_rows(p, bags).map(lambda x: x[:, 0])).values
    ),
    "sequence_reverse": lambda p, bags: rx.sequence_reverse(look_up_rows(p, bags)).values,
    "sequence_expand": lambda p, bags: rx.sequence_expand(
        pool_rows(p, bags), bags.lengths, capacity=bags.capacity
    ),
    "sequence_pad": lambda p, bags: (
        rx.sequence_unpad(*rx.sequence_pad(look_up_rows(p, bags), 32)).values
    ),
    "sequence_attention": apply_attention,
    "nce": make_sampled_loss(rx.nce),
    "sampled_softmax": make_sampled_loss(rx.sampled_softmax, shared=True),
    "in_batch_softmax": lambda p, bags: rx.in_batch_softmax(
        pool_rows(p, bags), pool_rows(p, bags), bags.lengths
    ),
    "merge": split_and_merge,
    "cond": apply_cond,
    "switch": apply_switch,
    "experts": lambda p, bags: rx.experts(
        jnp.matmul, p["stack"], bags.values[: 2 * len(bags)].reshape(-1, 2) % 64, pool_rows(p, bags)
    ),
    "sequence_scan": lambda p, bags: rx.sequence_scan(
        lambda carry, row: (jnp.tanh(carry @ p["filter"][: len(row)] + row), None),
        jnp.zeros((len(bags), p["filter"].shape[1])),
        look_up_rows(p, bags),
    )[0],
}


def make_parameter_types(sizes):
    return {
        "embedding": ShapeDtypeStruct((sizes.rows, sizes.width), jnp.float32),
        "weights": ShapeDtypeStruct((sizes.ids,), jnp.float32),
        "filter": ShapeDtypeStruct((3 * sizes.width, sizes.width), jnp.float32),
        "experts": [ShapeDtypeStruct((sizes.width, sizes.width), jnp.float32)] * 8,
        "stack": ShapeDtypeStruct((64, sizes.width, sizes.width), jnp.float32),
    }


def split_model(make, call=lambda model, bags: model(bags)):
    """An operator and its parameters, from an NNX model."""
    graph, params = nnx.split(nnx.eval_shape(lambda: make(nnx.Rngs(0))))
    return lambda p, bags: call(nnx.merge(graph, p), bags), params


def get_operator(name, sizes=FULL):
    """The operator, and the parameters that it reads."""
    if name.startswith("EmbedFields"):
        count = int(name.split()[1])
        fields = {f"field{n}": sizes.rows // count for n in range(count)}
        return split_model(
            lambda rngs: rx.nn.EmbedFields(fields, sizes.width, rngs=rngs),
            lambda layer, bags: layer(
                dict(zip(fields, bags.values.reshape(count, -1), strict=True))
            ),
        )
    if name in ("BowNet", "CnnNet"):
        return split_model(
            lambda rngs: getattr(rx.models, name)(sizes.rows, features=sizes.width, rngs=rngs)
        )
    used = {"switch": "experts", "sequence_conv": "filter", "lookup_pool, weighted": "weights"}
    used |= {"experts": "stack", "sequence_scan": "filter", "cond": "filter"}
    params = make_parameter_types(sizes)
    return OPERATORS[name], {x: params[x] for x in ("embedding", used.get(name, "embedding"))}


NAMES = [*OPERATORS, "BowNet", "CnnNet", "EmbedFields, 4 fields", "EmbedFields, 32 fields"]


def make_training_step(
    compute_outputs, params, optimizer="adagrad", mesh=None, implementation="auto", sizes=FULL
):
    """`(step, *arguments)`. On a mesh, tables are split by rows."""
    tx = OPTIMIZERS[optimizer]

    def step(params, state, bags):
        with rx.implementation(implementation):
            loss, gradients = rx.value_and_grad(lambda p: (compute_outputs(p, bags) ** 2).sum())(
                params
            )
            updates, state = tx.update(gradients, state, params)
            return optax.apply_updates(params, updates), state, loss

    def add_sharding(x):
        spec = jax.P(*mesh.axis_names) if x.shape[:1] == (sizes.rows,) else jax.P()
        return ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec))

    bags = rx.Ragged.unchecked(
        *(ShapeDtypeStruct((n,), jnp.int32) for n in (sizes.ids, sizes.bags + 1))
    )
    arguments = params, jax.eval_shape(tx.init, params), bags
    return step, *(arguments if mesh is None else jax.tree.map(add_sharding, arguments))
