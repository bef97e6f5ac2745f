import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import rowax as rx

X = jnp.asarray(np.random.default_rng(0).normal(size=(7, 4)), jnp.float32)
LABELS = jnp.arange(7)


@pytest.mark.parametrize(
    ("layer_class", "loss", "options"),
    [
        (rx.nn.NCE, rx.nce, {}),
        (rx.nn.NCE, rx.nce, {"score": "sigmoid", "shared": True, "num_sampled": 3}),
        (rx.nn.SampledSoftmax, rx.sampled_softmax, {}),
        (rx.nn.SampledSoftmax, rx.sampled_softmax, {"normalize": True, "temperature": 0.1}),
    ],
)
def test_layers_match_their_operators(layer_class, loss, options):
    options = {"sampler": rx.samplers.LogUniform(12), **options}
    layer, key = layer_class(12, 4, rngs=nnx.Rngs(0), **options), jax.random.key(3)
    result = layer(X, LABELS, key=key)
    expected = loss(X, LABELS, layer.weight[...], layer.bias[...], key=key, **options)
    jax.tree.map(np.testing.assert_array_equal, result, expected)
    selected = np.take_along_axis(layer.logits(X), result.samples, axis=1)
    np.testing.assert_allclose(selected, result.logits, atol=1e-5)


@pytest.mark.parametrize(
    ("layer_class", "sampler"),
    [(rx.nn.NCE, rx.samplers.Unigram(np.arange(1, 13))), (rx.nn.SampledSoftmax, None)],
)
def test_training_is_sparse_resamples_and_converges(layer_class, sampler):
    layer = layer_class(12, 4, sampler=sampler, rngs=nnx.Rngs(0))
    inputs = X / jnp.linalg.norm(X, axis=1, keepdims=True) * 3
    optimizer = nnx.Optimizer(layer, rx.optim.adagrad(0.5), wrt=nnx.Param)

    def compute_loss(layer):
        result = layer(inputs, LABELS)
        return result.loss.mean(), result.samples

    @nnx.jit
    def run_step(layer, optimizer):
        grads, samples = rx.nn.grad(compute_loss, has_aux=True, sparse=["weight", "bias"])(layer)
        optimizer.update(layer, grads)
        return samples

    assert len({run_step(layer, optimizer).tobytes() for _ in range(200)}) == 200
    nnx.update(layer, nnx.state(layer))
    np.testing.assert_array_equal(layer.top_k(inputs, 1)[1][:, 0], LABELS)


@pytest.mark.parametrize(
    ("layer_class", "shared"), [(rx.nn.NCE, False), (rx.nn.SampledSoftmax, True)]
)
def test_negatives_follow_the_labels_if_the_stream_state_is_discarded(layer_class, shared):
    graph, state = nnx.split(layer_class(1000, 4, shared=shared, rngs=nnx.Rngs(0)))

    @jax.jit
    def draw_negatives(state, labels):
        x = labels.with_values(X[:3])
        return nnx.merge(graph, state)(x, labels).samples.values[0, 1:]

    def count_distinct_draws(batches):
        return len({draw_negatives(state, rx.Ragged(x, [0, 2])).tobytes() for x in batches})

    assert count_distinct_draws([[a, b, 0] for a in range(8) for b in range(8)]) == 64
    assert count_distinct_draws([[1, 2, padding] for padding in (0, 5, -1)]) == 1


@pytest.mark.parametrize("use_bias", [True, False])
def test_top_k_is_that_of_the_logits_without_padding_or_excluded_classes(use_bias):
    options = {"use_bias": use_bias, "bias_init": nnx.initializers.normal(1), "padding_idx": 5}
    layer = rx.nn.SampledSoftmax(12, 4, **options, rngs=nnx.Rngs(0))
    logits, classes = layer.top_k(X, 10, exclude=rx.Ragged.from_lists([[2]] * 7))
    expected = np.array(layer.logits(X))
    expected[:, [2, 5]] = -np.inf
    np.testing.assert_array_equal(classes, np.argsort(-expected)[:, :10])
    np.testing.assert_allclose(logits, -np.sort(-expected)[:, :10], atol=1e-6)


@pytest.mark.parametrize("stored", [(16, 12), (12, 16), (16, 24)])
def test_weight_and_bias_may_each_be_padded(stored):
    layer = rx.nn.NCE(12, 4, bias_init=nnx.initializers.normal(1), rngs=nnx.Rngs(0))
    layer.bias[...] -= 99  # A row of padding would now score best.

    def compute_results():
        return layer.logits(X), layer.top_k(X, 3), layer(X, LABELS, key=jax.random.key(0))

    expected = compute_results()
    row_sharding = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows"))
    for param, rows in zip((layer.weight, layer.bias), stored, strict=True):
        param.set_value(rx.sharding.shard_table(param[...], row_sharding, row_multiple=rows))
    with jax.set_mesh(row_sharding.mesh):
        rx.testing.assert_close(compute_results(), expected)


def test_invalid_sizes_raise():
    with pytest.raises(ValueError, match="is 5, but weight has 12"):
        rx.nn.NCE(12, 4, sampler=rx.samplers.Uniform(5), rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="but is 13"):
        rx.nn.NCE(12, 4, rngs=nnx.Rngs(0)).top_k(X, 13)
