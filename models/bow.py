"""Train the bag-of-words sentiment net with a custom training loop.

python models/bow.py [TRAIN_FILE TEST_FILE]
"""

import sys

import jax
import numpy as np
import optax
from flax import nnx

import rowax as rx


def main(train, test, epochs):
    classes = train.classes()
    vocabulary = rx.data.Vocabulary.build(train.texts)

    def create_batcher(examples):
        ids = vocabulary.encode(examples.texts, skip_unknown=True)
        return rx.data.Batcher(ids, examples.label_indices(classes), batch_size=128)

    net = rx.models.BowNet(len(vocabulary), num_classes=len(classes), rngs=nnx.Rngs(0))
    graph, params = nnx.split(net)
    tx = rx.optim.adagrad(0.01)
    state = tx.init(params)

    def compute_loss(params, ids, labels):
        logits = nnx.merge(graph, params)(ids)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    # Donation lets the step write the touched rows in place instead of copying the table.
    @jax.jit(donate_argnums=(0, 1))
    def train_step(params, state, ids, labels):
        loss, grads = rx.value_and_grad(compute_loss)(params, ids, labels)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    @jax.jit
    def count_correct(params, ids, labels):
        return (nnx.merge(graph, params)(ids).argmax(axis=1) == labels).sum()

    train_batches = create_batcher(train)
    for epoch in range(epochs):
        losses = []
        for ids, labels in train_batches.epoch(epoch):
            params, state, loss = train_step(params, state, ids, labels)
            losses.append(loss)
        print(f"epoch {epoch + 1}: loss {np.mean(losses):.4f}")
    accuracy = sum(int(count_correct(params, *batch)) for batch in create_batcher(test)) / len(test)
    print(f"test accuracy {accuracy:.4f}")
    return accuracy


if __name__ == "__main__":
    if len(sys.argv) == 1:
        print("No files given: training on a synthetic sample.")
        main(rx.data.synthetic_reviews(2000), rx.data.synthetic_reviews(500, seed=1), epochs=5)
    elif len(sys.argv) == 3:
        try:
            main(*map(rx.data.read_labelled, sys.argv[1:]), epochs=1)
        except (ValueError, OSError) as error:
            sys.exit(f"error: {error}")
    else:
        sys.exit(__doc__)
