"""Train skip-gram vectors with a custom training loop.

python models/word2vec.py [TEXT_FILE [WORD...]]

`rowax train word2vec` takes the same steps, and adds streaming and subsampling of frequent words.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import rowax as rx


def train_vectors(sentences, num_words, dim=64, epochs=5):
    counts = np.bincount(sentences.values[: sentences.offsets[-1]], minlength=num_words)
    sampler, key = rx.samplers.Unigram(counts), jax.random.key(0)
    tables = {
        "inputs": jax.random.normal(jax.random.key(1), (num_words, dim)) / dim,
        "outputs": jnp.zeros((num_words, dim)),
    }
    # Rare words get SGD at the rate 1 / 20, and frequent words a lower rate.
    tx = rx.optim.rowwise_adagrad(1.0, tables=["inputs", "outputs"], eps=20)
    state = tx.init(tables)

    def compute_loss(tables, batch, sampler, key):
        losses = rx.skipgram(batch, **tables, sampler=sampler, key=key, window=5, num_sampled=5)
        return losses.sum()

    # Donation lets the step write the touched rows in place instead of copying the tables.
    @jax.jit(donate_argnums=(0, 1))
    def train_step(tables, state, key, batch, sampler):
        key, noise_key = jax.random.split(key)
        loss, grads = rx.value_and_grad(compute_loss)(tables, batch, sampler, noise_key)
        updates, state = tx.update(grads, state, tables)
        return optax.apply_updates(tables, updates), state, key, loss

    batches = rx.data.Batcher(sentences, batch_size=32)
    for epoch in range(epochs):
        losses = []
        for batch in batches.epoch(epoch):
            tables, state, key, loss = train_step(tables, state, key, batch, sampler)
            losses.append(loss)
        print(f"epoch {epoch + 1}: loss per word {np.sum(losses) / counts.sum():.4f}")
    return np.asarray(tables["inputs"])


def main(texts, queries=()):
    vocabulary = rx.data.Vocabulary.build(texts)
    words = list(vocabulary.words)
    vectors = train_vectors(vocabulary.encode(texts), len(vocabulary))[: len(words)]
    vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    nearest = {}
    for word in queries or words[:: -(-len(words) // 5)]:
        order = np.argsort(-vectors @ vectors[words.index(word)])[1:6] if word in words else []
        nearest[word] = [words[row] for row in order]
        print(f"{word!r}: {nearest[word] or 'not in the text'}")
    return nearest


if __name__ == "__main__":
    if len(sys.argv) == 1:
        print("No file given: training on a synthetic sample.")
        main(rx.data.synthetic_reviews(2000).texts)
    elif sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    else:
        try:
            main(list(rx.data.read_lines(sys.argv[1])), sys.argv[2:])
        except (ValueError, OSError) as error:
            sys.exit(f"error: {error}")
