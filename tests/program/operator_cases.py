"""Every public operator as a function `(params, batch) -> pytree`, with random batches for them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import rowax as rx

ROW_COUNT, WIDTH, EXPERT_COUNT, MAX_LENGTH = 11, 4, 3, 3
SAMPLERS = [
    rx.samplers.Uniform(ROW_COUNT),
    rx.samplers.LogUniform(ROW_COUNT),
    rx.samplers.Unigram(np.arange(1, ROW_COUNT + 1)),
]


def create_params(key):
    shapes = {
        "table": (ROW_COUNT, WIDTH),
        "classes": (ROW_COUNT, WIDTH),
        "experts": (EXPERT_COUNT, WIDTH, WIDTH),
        "dense": (WIDTH, WIDTH),
    }
    values = jax.random.normal(key, (len(shapes), EXPERT_COUNT * WIDTH * WIDTH)) / 2
    return {
        name: row[: np.prod(shape)].reshape(shape)
        for row, (name, shape) in zip(values, shapes.items(), strict=True)
    }


def create_batch(rng, batch_size, capacity, other_capacity):
    """`documents` has `other_capacity` inner sequences, and `capacity` ids."""

    def create_offsets(sequence_count, capacity):
        ends = np.sort(rng.integers(0, capacity + 1, sequence_count))
        return np.append(0, ends).astype(np.int32)

    def create_ids(sequence_count, capacity):
        ids = rng.integers(0, ROW_COUNT, capacity, np.int32)
        return rx.Ragged(ids, create_offsets(sequence_count, capacity))

    return {
        "words": create_ids(batch_size, capacity),
        "seen": create_ids(batch_size, other_capacity),
        "documents": rx.Ragged(
            create_ids(other_capacity, capacity), create_offsets(batch_size, other_capacity)
        ),
        "ids": rng.integers(0, ROW_COUNT, (batch_size, MAX_LENGTH), np.int32),
        "index": rng.integers(0, EXPERT_COUNT, (batch_size, 2), np.int32),
        "x": rng.normal(size=(batch_size, WIDTH)).astype(np.float32),
    }


def embed(params, batch, name="words"):
    return rx.lookup(params["table"], batch[name])


def project(params, batch):
    return batch["x"] @ params["dense"]


def call_lookup(params, batch):
    table = params["table"]
    return rx.lookup(table, batch["ids"], padding_idx=0), embed(params, batch), table[batch["ids"]]


def call_lookup_pool(params, batch):
    table, weights = params["table"], batch["words"].map(jnp.cos)
    return (
        rx.lookup_pool(table, batch["words"], "mean", weights=weights, padding_idx=1),
        rx.lookup_pool(table, batch["seen"], "max"),
        rx.lookup_pool(table, batch["ids"], "sqrt"),
        rx.lookup_pool(table, batch["documents"]),
    )


def call_sequence_pool(params, batch):
    pooled = [rx.sequence_pool(embed(params, batch), mode) for mode in ("max", "first", "last")]
    return pooled, rx.sequence_pool(
        rx.sequence_pool(embed(params, batch, "documents"), "mean"), "sum"
    )


def call_sequence_softmax(params, batch):
    return rx.sequence_softmax(embed(params, batch))


def call_sequence_reverse(params, batch):
    return rx.sequence_reverse(embed(params, batch))


def call_sequence_conv(params, batch):
    kernel, bias = params["experts"].reshape(-1, WIDTH), params["dense"][0]
    convolved = rx.sequence_conv(embed(params, batch), kernel, window=3, bias=bias)
    return rx.sequence_pool(convolved, "max"), convolved


def call_sequence_expand(params, batch):
    words, counts = batch["words"], batch["index"][:, 0] % 2
    return (
        rx.sequence_expand(project(params, batch), words.lengths, capacity=words.capacity),
        rx.sequence_expand(embed(params, batch), counts, capacity=words.capacity),
    )


def call_sequence_pad(params, batch):
    return rx.sequence_pad(embed(params, batch), batch["words"].capacity)


def call_sequence_unpad(params, batch):
    return rx.sequence_unpad(embed(params, batch, "ids"), batch["index"][:, 0])


def call_sequence_attention(params, batch):
    queries, keys = (
        embed(params, batch, name).map(lambda rows: rows.reshape(-1, 2, 2))
        for name in ("words", "seen")
    )
    return rx.sequence_attention(queries, keys, keys, causal=True)


def call_sequence_scan(params, batch):
    def update_carry(carry, row):
        return (jnp.tanh(carry @ params["dense"] + row),) * 2

    return rx.sequence_scan(update_carry, batch["x"], embed(params, batch), reverse=True)


def call_nce(params, batch):
    x, key = project(params, batch), jax.random.key(1)
    return rx.nce(x, batch["ids"], params["classes"], sampler=SAMPLERS[1], key=key, num_sampled=3)


def call_sampled_softmax(params, batch):
    options = {"sampler": SAMPLERS[0], "key": jax.random.key(2), "num_sampled": 3, "shared": True}
    return rx.sampled_softmax(embed(params, batch), batch["words"], params["classes"], **options)


def call_skipgram(params, batch):
    options = {"sampler": SAMPLERS[2], "key": jax.random.key(3), "window": 2, "num_sampled": 2}
    return rx.skipgram(batch["words"], params["table"], params["classes"], **options)


def call_in_batch_softmax(params, batch):
    ids = batch["ids"][:, 0]
    return rx.in_batch_softmax(project(params, batch), rx.lookup(params["classes"], ids), ids)


def call_top_k(params, batch):
    scores, ids = rx.top_k(project(params, batch), params["classes"], 2, exclude=batch["seen"])
    return jnp.where(ids >= 0, scores, 0), ids


def call_cond(params, batch):
    def apply_dense(row):
        return jnp.tanh(row @ params["dense"])

    return rx.cond(batch["index"][:, 0] > 0, apply_dense, jnp.sin, batch["x"])


def call_switch(params, batch):
    branches = [
        lambda row, _: row @ params["dense"],
        lambda row, ids: row * rx.lookup(params["table"], ids).sum(0),
        lambda row, _: -row,
    ]
    return rx.switch(batch["index"][:, 0], branches, batch["x"], batch["ids"])


def call_experts(params, batch):
    x = project(params, batch)
    return rx.experts(jnp.matmul, params["experts"], batch["index"], x, gates=x[:, :2])


def call_split(params, batch):
    values = project(params, batch), embed(params, batch)
    return rx.split(batch["index"][:, 0], values, num_groups=EXPERT_COUNT)


def call_merge(params, batch):
    return rx.merge(batch["index"][:, 0], call_split(params, batch))


OPERATORS = {
    name.removeprefix("call_"): function
    for name, function in list(globals().items())
    if name.startswith("call_")
}
# The first result of each has the shape of `batch["x"]`, and is added to it for later operators.
CHAINED_OPERATORS = {"lookup_pool", "sequence_pool", "sequence_conv", "sequence_scan"}
CHAINED_OPERATORS |= {"cond", "switch", "experts", "merge"}

TABLES = ["table", "classes"]
OPTIMIZERS = {
    "sgd": rx.optim.sgd(0.1),
    "adagrad": rx.optim.adagrad(0.1, initial_accumulator_value=0.1),
    "rowwise_adagrad": rx.optim.rowwise_adagrad(0.1, tables=TABLES, eps=0.1),
    "lazy_adam": rx.optim.lazy_adam(0.1, eps=0.1, tables=TABLES),
    "lazy": rx.optim.lazy(optax.sgd(0.1, momentum=0.9), tables=TABLES),
    "accumulate": rx.optim.accumulate(rx.optim.sgd(0.1), 2),
    "apply_if_finite": rx.optim.apply_if_finite(rx.optim.sgd(0.1), 3),
    "clip_by_global_norm": optax.chain(rx.optim.clip_by_global_norm(1.0), rx.optim.sgd(0.1)),
    "regularize": optax.chain(rx.optim.regularize(l2=0.1, tables=TABLES), rx.optim.sgd(0.1)),
    "stochastic_round": optax.chain(rx.optim.sgd(0.1), rx.optim.stochastic_round()),
}


def create_functions(operators, optimizer):
    """Return `init`, `step` and `predict` of a model that calls each of `operators`."""

    def init(key):
        params = create_params(key)
        return {"params": params, "optimizer": optimizer.init(params)}

    def predict(state, batch):
        outputs = {}
        for name, operator in operators.items():
            outputs[name] = operator(state["params"], batch)
            if name in CHAINED_OPERATORS:
                batch = batch | {"x": jnp.tanh(batch["x"] + jax.tree.leaves(outputs[name])[0])}
        return outputs

    def compute_loss(params, batch):
        outputs = predict({"params": params}, batch)
        arrays = [mask_padding(output) for output in jax.tree.leaves(outputs, is_ragged)]
        loss = sum(jnp.sin(x).sum() for x in arrays if jnp.issubdtype(x.dtype, jnp.floating))
        # Lazy optimizers require a sparse gradient for each table.
        loss += sum(rx.lookup(params[name], batch["ids"]).mean() for name in TABLES)
        return loss, outputs

    def step(state, batch):
        differentiate = rx.value_and_grad(compute_loss, has_aux=True)
        (loss, outputs), gradients = differentiate(state["params"], batch)
        updates, optimizer_state = optimizer.update(gradients, state["optimizer"], state["params"])
        params = optax.apply_updates(state["params"], updates)
        return {"params": params, "optimizer": optimizer_state}, outputs | {"loss": loss}

    return init, step, predict


def is_ragged(value):
    return isinstance(value, rx.Ragged)


def mask_padding(value):
    if not is_ragged(value):
        return value
    rows = value.innermost
    return jnp.where(rows.mask.reshape(-1, *[1] * (rows.values.ndim - 1)), rows.values, 0)
