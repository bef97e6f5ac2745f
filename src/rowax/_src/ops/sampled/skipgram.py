"""word2vec's loss: skip-gram with negative sampling."""

import functools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Int32, PRNGKeyArray

from rowax._src import kernels
from rowax._src.containers import Ragged
from rowax._src.containers.ids import as_ids, as_kernel_ids
from rowax._src.kernels import SKIP, gather_rows, get_sum_dtype, is_in_range, take, window_dots
from rowax._src.ops.sampled.objectives import softplus
from rowax._src.ops.sampled.samplers import Sampler, check_num_sampled, check_sampler, draw_samples
from rowax._src.tables import TableLike, as_table, take_rows

BLOCK = 32
"""The number of consecutive words that share negatives."""


def skipgram(
    sentences: Ragged,
    inputs: TableLike,
    outputs: TableLike,
    *,
    sampler: Sampler,
    key: PRNGKeyArray,
    window: int = 5,
    num_sampled: int = 5,
) -> Ragged:
    """Compute each word's skip-gram loss with negative sampling. Its expectation is word2vec's.

    A word `w` and a word `c` at distance `d <= window` in its sentence form a pair of weight
    `(window + 1 - d) / window`, the probability that word2vec's random window contains both. The
    pair costs `softplus(-inputs[w] . outputs[c])`, plus `num_sampled` times the mean of
    `softplus(inputs[w] . outputs[n])` over negatives `n`. Each run of 32 words shares its
    negatives, so that few rows are read. Under `rowax.grad` both tables get `SparseRows`.

    Args:
        sentences: word ids. One outside `[0, V)` raises if it is on the host. Otherwise its loss
            is NaN, and its neighbours treat it as a vector of zeros.
        inputs: `[V, D]`, the vectors of centre words.
        outputs: `[V, D]`, the vectors of context words and negatives.
        sampler: the distribution of the negatives. word2vec's is `Unigram(counts)`.
        key: draws the negatives. Use a new one in each step.
        window: the largest distance within a pair.
        num_sampled: the number of negatives per pair.

    Returns:
        The losses, with the layout of `sentences`, in at least float32.

    Example:
        >>> sentences, table = rx.Ragged.from_lists([[0, 1, 2], [3]]), jnp.zeros((4, 8))
        >>> options = dict(sampler=rx.samplers.Uniform(4), key=jax.random.key(0), window=1)
        >>> losses = rx.skipgram(sentences, table, table, **options)
        >>> (losses / np.log(2)).map(jnp.round).to_lists()
        [[6.0, 12.0, 6.0], [0.0]]
    """
    inputs, outputs = as_table(inputs), as_table(outputs)
    if inputs.ndim != 2 or inputs.shape != outputs.shape:
        raise ValueError(
            f"inputs and outputs must both be [V, D], but are {inputs.shape} and {outputs.shape}."
        )
    if not isinstance(sentences, Ragged) or sentences.innermost.values.ndim != 1:
        raise TypeError("sentences must be a Ragged of ids, as from Ragged.from_lists.")
    if (window := operator.index(window)) < 1:
        raise ValueError(f"window must be at least 1, but is {window}.")
    check_sampler(sampler, inputs.shape[0])
    sentences = as_ids(sentences, inputs.shape[0], name="sentences")
    num_sampled = check_num_sampled(num_sampled)
    # word2vec draws `num_sampled * (window + 1)` for each word. A third trains equally well.
    shared = 3 + math.ceil(num_sampled * (window + 1) / 3)
    blocks = (sentences.innermost.capacity + BLOCK - 1) // BLOCK
    negatives = draw_samples(sampler, key, (blocks, shared))
    return _skipgram(sentences, inputs, outputs, negatives, window, num_sampled)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _skipgram(
    sentences: Ragged,
    inputs: TableLike,
    outputs: TableLike,
    negatives: Int[Array, "blocks shared"],
    window: int,
    num_sampled: int,
) -> Ragged:
    sentences, negatives = kernels.replicate_tree((sentences, negatives))
    inner, num_rows = sentences.innermost, inputs.shape[0]
    (blocks, shared), span = negatives.shape, 2 * window + 1
    words, negatives = as_kernel_ids(inner.values, num_rows), as_kernel_ids(negatives, num_rows)
    is_word = inner.mask & is_in_range(words, num_rows)
    is_negative = is_in_range(negatives, num_rows)

    def pad_to_blocks(values: Int32[Array, " capacity"], fill_value: int) -> Int32[Array, " N"]:
        padding = (0, blocks * BLOCK - inner.capacity)
        return jnp.pad(jnp.where(is_word, values, fill_value), padding, constant_values=fill_value)

    centres, dtype = pad_to_blocks(words, SKIP), get_sum_dtype(inputs.dtype, outputs.dtype)
    contexts = jnp.pad(centres, window, constant_values=SKIP)
    needed = is_negative & (BLOCK * jnp.arange(blocks)[:, None] < inner.offsets[-1])
    rows = take_rows(outputs, jnp.append(contexts, jnp.where(needed, negatives, SKIP)))
    queries = take_rows(inputs, centres).astype(dtype)
    logits = window_dots(queries, rows.astype(dtype), span=span, block=BLOCK, shared=shared)

    indices, sentence = jnp.arange(inner.capacity, dtype=jnp.int32), inner.segment_ids
    before = indices - gather_rows(inner.offsets, sentence)
    after = gather_rows(inner.offsets, sentence + 1) - 1 - indices
    sides = zip(_compute_side_weights(window, num_sampled, shared), (before, after), strict=True)
    parts = (take(x.astype(dtype), pad_to_blocks(jnp.minimum(n, window), 0)) for x, n in sides)
    weights = jnp.add(*parts)
    signs = np.repeat(np.array([[-1, 1]], dtype), [span, shared], axis=1)
    losses = (weights * softplus(signs * logits.reshape(weights.shape))).sum(axis=1)
    valid = is_word & is_negative.all() & (inner.offsets[-1] <= inner.capacity)
    nan_fill = jnp.where(inner.mask, jnp.nan, 0)
    return sentences.with_values(jnp.where(valid, losses[: inner.capacity], nan_fill))


def _compute_side_weights(
    window: int, num_sampled: int, shared: int
) -> Float[np.ndarray, "2 reach logit"]:
    """Return each logit's weight from the words before a centre, and from those after it."""
    distances, max_distances = np.arange(-window, window + 1), np.arange(window + 1)[:, None]
    is_in_window = (distances > 0) & (distances <= max_distances)
    after = np.where(is_in_window, (window + 1 - distances) / window, 0)
    noise = np.repeat(after.sum(axis=1, keepdims=True) * num_sampled / shared, shared, axis=1)
    return np.stack([np.hstack([near, noise]) for near in (after[:, ::-1], after)])
