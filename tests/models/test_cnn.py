import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import rowax as rx
from rowax._src.ops.sequence import lookup_conv_max
from rowax._src.tables import PaddedTable
from rowax.testing import assert_close, random_array

PADDLE_NAMES = {("embed", "embedding"): "embedding_0.w_0"} | {
    (layer, leaf): f"{name}.{leaf_name}"
    for layer, name in (("conv", "sequence_conv_0"), ("fc0", "fc_0"), ("fc1", "fc_1"))
    for leaf, leaf_name in (("kernel", "w_0"), ("bias", "b_0"))
}


@pytest.fixture(scope="module")
def net():
    net = rx.models.CnnNet(30, features=8, hidden=(7, 6), rngs=nnx.Rngs(0))
    net.conv.bias[...] = random_array((7,))
    return net


def test_five_adagrad_steps_match_paddle(golden, kernel_set, net):
    case = golden("cnn_net")
    graph, params = nnx.graphdef(net), {}
    for (layer, leaf), name in PADDLE_NAMES.items():
        params.setdefault(layer, {})[leaf] = case[f"init__{name}"]
    tx = rx.optim.adagrad(float(case["learning_rate"]), eps=float(case["epsilon"]))

    def compute_loss(params, ids, labels):
        logits = nnx.merge(graph, params)(ids)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), logits

    @jax.jit
    def run_step(params, state, ids, labels):
        gradient = rx.value_and_grad(compute_loss, has_aux=True, sparse="embedding")
        (loss, logits), grads = gradient(params, ids, labels)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss, jax.nn.softmax(logits), grads

    def assert_equals(prefix, tree):
        for (layer, leaf), name in PADDLE_NAMES.items():
            assert_close(tree[layer][leaf], case[prefix + name])

    state = tx.init(params)
    for i in range(5):
        lengths = np.diff(case[f"batch{i}_offsets"])
        ids = rx.Ragged.from_lengths(case[f"batch{i}_ids"][:, 0], lengths, capacity=64)
        params, state, loss, probs, grads = run_step(
            params, state, ids, case[f"batch{i}_label"][:, 0]
        )
        assert_close((loss, probs), (case["losses"][i], case["probs"][i]))
        if i == 0:
            assert_equals("grad0__", grads)
    assert_equals("final__", params)


def run_layers(net, ids):
    features = net.conv(net.embed(ids)).map(jnp.tanh)
    return net.fc1(net.fc0(rx.sequence_pool(features, "max")))


def test_the_net_equals_its_layers_and_lists_every_word(net):
    words = [*range(3, 30), 3, 3, 3, 3, 2]
    ids = rx.Ragged(np.array([*words, 0, 99], np.int32), [0, 0, 27, 31, 31, 32])

    def compute_results(forward):
        run_step = rx.nn.value_and_grad(lambda net: jnp.sin(forward(net, ids)).sum())
        return jax.jit(run_step)(net)

    fused = compute_results(type(net).__call__)
    assert_close(fused, compute_results(run_layers))
    row_ids = np.asarray(fused[1]["embed"]["embedding"].get_value().coalesce().ids)
    assert row_ids[row_ids < 30].tolist() == list(range(2, 30))


@pytest.mark.parametrize(
    ("num_rows", "lengths", "width", "features", "window", "start"),
    [
        (40_000, [700, 0, 1, 2, 60_000, 513, 0], 8, 70, 4, None),
        (50, [3] * 400, 8, 7, 2, 1),
        (50, [600, 40, 900], 8, 7, 3, -700),
        (50, [], 8, 7, 3, None),
        # Short texts, whose gradient has a row for each word.
        (50, [5, 0, 1, 9, 2] * 15, 8, 70, 4, None),
        (50, [3, 8, 0, 1], 300, 200, 3, 1),
        (50, [4, 6, 2], 8, 8, 3, -4),
    ],
)
def test_the_fused_operator_on_other_shapes(num_rows, lengths, width, features, window, start):
    words = np.random.default_rng(0).integers(num_rows, size=sum(lengths))
    ids = rx.Ragged.from_lengths(words, lengths)
    # Small integers make every sum exact, so that both sides break ties alike.
    table = jnp.round(9 * random_array((num_rows, width)))
    filter = jnp.round(9 * random_array((window * width, features), seed=1))
    cotangent = random_array((len(lengths), features), seed=2)

    def run_unfused(table, ids, filter, **options):
        return rx.sequence_pool(rx.sequence_conv(rx.lookup(table, ids), filter, **options), "max")

    @jax.jit(static_argnums=0)
    def compute_results(operator, ids):
        out, pullback = jax.vjp(
            lambda table, filter: operator(table, ids, filter, window=window, start=start),
            table,
            filter,
        )
        return out, pullback(cotangent)

    fused = compute_results(lookup_conv_max, ids)
    with rx.implementation("xla"):
        assert_close(fused, compute_results(run_unfused, ids), atol=1e-3)


@pytest.mark.parametrize("make", [rx.models.CnnNet, rx.models.BowNet])
def test_the_nets_honour_padding_and_take_a_padded_table(make):
    net = make(30, features=8, hidden=(7, 6), rngs=nnx.Rngs(0))
    ids, table = rx.Ragged.from_lists([[4, 0, 5], [0], [29]]), net.embed.embedding[...]
    forward = jax.jit(type(net).__call__)
    net.embed.embedding[...] = table.at[0].set(0)
    expected = forward(net, ids)
    net.embed.padding_idx = 0
    net.embed.embedding = nnx.Param(PaddedTable(jnp.pad(table, ((0, 2), (0, 0))), 30))
    assert_close(forward(net, ids), expected)


def test_invalid_ids_and_offsets_raise_or_give_nan(kernel_set, net):
    with pytest.raises(ValueError, match="id 30"):
        net(rx.Ragged.from_lists([[1], [30]]))
    forward = jax.jit(type(net).__call__)
    words = jnp.array([1, 2, 3, -1, 4, 30])
    logits = forward(net, rx.Ragged(words, [0, 3, 5, 6]))
    assert np.isnan(logits).all(axis=1).tolist() == [False, True, True]
    for offsets in ([0, 1, 2, 7], [0, 2, 1, 3], [-9, 1, 2, 2**31 - 1]):
        assert np.isnan(forward(net, rx.Ragged.unchecked(words, jnp.array(offsets)))).all()


def test_a_step_exports_with_a_symbolic_batch_and_capacity(net):
    graph, params = nnx.split(net)

    @jax.jit
    def compute_gradients(words, offsets):
        loss = lambda params: nnx.merge(graph, params)(rx.Ragged(words, offsets)).sum()  # noqa: E731
        return jax.tree.leaves(jax.grad(loss)(params))

    capacity, count = jax.export.symbolic_shape("capacity, count")
    shapes = (jax.ShapeDtypeStruct((size,), np.int32) for size in (capacity, count + 1))
    exported = jax.export.export(compute_gradients, platforms=["cpu", "cuda", "tpu"])(*shapes)
    batch = np.int32([4, 5, 6, 7, 0]), np.int32([0, 3, 3, 4])
    assert_close(exported.call(*batch), compute_gradients(*batch))


def test_the_fused_operator_under_vmap_and_on_a_mesh():
    table, filter = np.asarray(random_array((30, 8))), np.asarray(random_array((24, 7), seed=1))
    batches = rx.Ragged.unchecked(
        np.int32([[1, 2, 3], [3, 4, 0]]), np.int32([[0, 1, 3], [0, 2, 2]])
    )

    def get_example(ids, index):
        return jax.tree.map(lambda leaf: leaf[index], ids)

    def compute_example_loss(params, ids):
        return jnp.sin(lookup_conv_max(params[0], ids, params[1], window=3)).sum()

    def compute_loop_loss(params, ids):
        return compute_example_loss(params, get_example(ids, 0)) + compute_example_loss(
            params, get_example(ids, 1)
        )

    def compute_vmap_loss(params, ids):
        return jax.vmap(compute_example_loss, (None, 0))(params, ids).sum()

    @jax.shard_map(in_specs=(jax.P(), jax.P("x")), out_specs=jax.P())
    def compute_sharded_loss(params, ids):
        return jax.lax.psum(compute_example_loss(params, get_example(ids, 0)), "x")

    expected = jax.jit(jax.grad(compute_loop_loss))((table, filter), batches)
    assert_close(
        jax.jit(rx.grad(compute_vmap_loss, sparse="0"))((table, filter), batches), expected
    )
    with jax.set_mesh(jax.make_mesh((2,), ("x",))):
        split_table, split_ids = jax.device_put((table, batches), jax.P("x"))
        assert_close(jax.jit(rx.grad(compute_loop_loss))((split_table, filter), batches), expected)
        assert_close(jax.jit(jax.grad(compute_sharded_loss))((table, filter), split_ids), expected)


def test_the_layer_takes_flaxs_options():
    x = rx.Ragged(random_array((6, 4)), [0, 2, 5])
    options = {"start": -1, "use_bias": False, "dtype": jnp.bfloat16}
    conv = rx.nn.SequenceConv(4, 8, 2, **options, rngs=nnx.Rngs(0))
    assert conv(x).values.dtype == jnp.bfloat16
    assert_close(conv(x), rx.sequence_conv(x, conv.kernel[...], window=2, start=-1))


def test_the_example_script_learns():
    main = runpy.run_path(Path(__file__).parents[2] / "models" / "cnn.py")["main"]
    assert main(rx.data.synthetic_reviews(512), rx.data.synthetic_reviews(128, seed=1), 8) > 0.85
