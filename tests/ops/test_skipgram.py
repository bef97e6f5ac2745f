import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rowax as rx
from rowax.testing import assert_close

V, D, WINDOW, K = 9, 4, 3, 2
KEY = jax.random.key(0)
LISTS = [np.random.default_rng(n).integers(0, V, n).tolist() for n in (5, 0, 1, 40, 2, 22)]


class CyclicSampler(NamedTuple):
    """Draws the classes in turn, so that a test knows the negatives."""

    num_classes = V

    def sample(self, key, shape):
        return (2 * jnp.arange(math.prod(shape)) % V).reshape(shape)

    def log_prob(self, ids):
        return jnp.full(ids.shape, -math.log(V))


def make_tables(dtype=jnp.float32):
    return tuple(jnp.asarray(x, dtype) for x in np.random.default_rng(0).normal(size=(2, V, D)))


def compute_losses(tables, sentences, **options):
    options = {"sampler": CyclicSampler(), "key": KEY, "window": WINDOW, "num_sampled": K} | options
    return rx.skipgram(sentences, *tables, **options).values


def compute_reference(tables, capacity):
    negatives = 2 * np.arange(18).reshape(3, 6) % V
    true, noise, position = np.zeros((capacity, V, V)), np.zeros((capacity, V, V)), 0
    for words in LISTS:
        for centre, word in enumerate(words):
            for radius in range(1, WINDOW + 1):  # word2vec draws one of these.
                for other in words[max(centre - radius, 0) : centre] + words[centre + 1 :][:radius]:
                    true[position, word, other] += 1 / WINDOW
                    np.add.at(noise[position, word], negatives[position // 32], K / 6 / WINDOW)
            position += 1
    logits = (tables[0] @ tables[1].T)[None]
    return (true * jax.nn.softplus(-logits) + noise * jax.nn.softplus(logits)).sum(axis=(1, 2))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 5e-2)])
def test_values_and_gradients_match_the_reference(kernel_set, dtype, tolerance):
    sentences, cotangent = rx.Ragged.from_lists(LISTS, capacity=75), jnp.linspace(1, 2, 75)
    compute_actual = rx.value_and_grad(
        lambda x: compute_losses(x, sentences) @ cotangent, sparse=(True, True)
    )
    compute_expected = jax.value_and_grad(lambda x: compute_reference(x, 75) @ cotangent)
    value, gradients = jax.jit(compute_actual)(make_tables(dtype))
    actual = value, tuple(rows.to_dense().astype(float) for rows in gradients)
    expected = jax.jit(compute_expected)(tuple(table.astype(float) for table in make_tables(dtype)))
    assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def test_an_invalid_id_gives_nan_for_its_word_and_finite_gradients():
    sentences = rx.Ragged(jnp.array([1, V, 2, 3, -7]), jnp.array([0, 4]))
    assert np.isnan(compute_losses(make_tables(), sentences)).tolist() == [
        False,
        True,
        False,
        False,
        False,
    ]
    assert np.isfinite(jax.grad(lambda x: compute_losses(x, sentences).sum())(make_tables())).all()
    with pytest.raises(ValueError, match=f"id {V}"):
        compute_losses(make_tables(), rx.Ragged(np.array([1, V]), np.array([0, 2])))


def test_empty_batches(kernel_set):
    sentences = rx.Ragged(np.zeros(0, np.int32), np.zeros(1, np.int32))
    assert compute_losses(make_tables(), sentences).shape == (0,)
    assert (
        not rx.grad(lambda x: compute_losses(x, sentences).sum())(make_tables())[1].to_dense().any()
    )


def test_vmap_remat_and_export():
    sentences = rx.Ragged.from_lists(LISTS, capacity=75)
    expected = compute_reference(make_tables(), 75)

    def compute_word_losses(words):
        return jax.remat(compute_losses)(make_tables(), rx.Ragged(words, sentences.offsets))

    assert_close(
        jax.vmap(compute_word_losses)(jnp.stack([sentences.values] * 2))[1], expected, rtol=1e-5
    )
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), jnp.int32)
    exported = jax.export.export(jax.jit(compute_word_losses), platforms=["cpu", "cuda", "tpu"])(
        spec
    )
    assert_close(exported.call(sentences.values), expected, rtol=1e-5)


def test_padding_entries_list_no_rows():
    sentences = rx.Ragged.from_lists([[1, 2]], capacity=75)
    inputs, outputs = rx.grad(lambda x: compute_losses(x, sentences).sum())(make_tables())
    assert ((inputs.ids < V).sum(), (outputs.ids < V).sum()) == (2, 2 + 6)


def test_explicitly_sharded_tables_and_words():
    sentences = rx.Ragged.from_lists(LISTS, capacity=75)
    gradient = jax.jit(jax.grad(lambda x, sentences: compute_losses(x, sentences).sum()))
    expected = gradient(make_tables(), sentences)
    with jax.set_mesh(jax.make_mesh((3,), ("rows",))):
        sharded, words = jax.device_put((make_tables(), sentences.values), jax.P("rows"))
        actual = gradient(sharded, rx.Ragged(words, sentences.offsets))
    assert_close(jax.device_get(actual), expected, rtol=1e-4, atol=1e-4)


def test_invalid_arguments_raise():
    sentences = rx.Ragged.from_lists(LISTS)
    with pytest.raises(ValueError, match=r"\(9, 4\) and \(8, 4\)"):
        compute_losses((make_tables()[0], make_tables()[1][1:]), sentences)
    with pytest.raises(ValueError, match="window"):
        compute_losses(make_tables(), sentences, window=0)
    with pytest.raises(TypeError, match="Ragged"):
        compute_losses(make_tables(), np.zeros((2, 3), int))
