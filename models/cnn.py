"""Train the convolutional sentiment net with `nnx.Optimizer` and `nnx.jit`.

python models/cnn.py [TRAIN_FILE TEST_FILE]
"""

import argparse

import numpy as np
import optax
from flax import nnx

import rowax as rx


def compute_loss(net, ids, labels):
    return optax.softmax_cross_entropy_with_integer_labels(net(ids), labels).mean()


# Without donation, every step would copy the table.
@nnx.jit(donate_argnums=(0, 1))
def train_step(net, optimizer, ids, labels):
    loss, grads = rx.nn.value_and_grad(compute_loss)(net, ids, labels)
    optimizer.update(net, grads)
    return loss


@nnx.jit
def predict_classes(net, ids):
    return net(ids).argmax(axis=1)


def main(train, test, epochs):
    vocabulary, classes = rx.data.Vocabulary.build(train.texts), train.classes()
    net = rx.models.CnnNet(len(vocabulary), num_classes=len(classes), rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(net, rx.optim.adagrad(0.01), wrt=nnx.Param)

    columns = vocabulary.encode(train.texts), train.label_indices(classes)
    batcher = rx.data.Batcher(*columns, batch_size=128)
    for epoch in range(epochs):
        losses = [train_step(net, optimizer, *batch) for batch in batcher.epoch(epoch)]
        print(f"epoch {epoch + 1}: loss {np.mean(losses):.4f}")

    # The row for unknown words was never trained.
    test_ids = vocabulary.encode(test.texts, skip_unknown=True)
    test_batches = rx.data.Batcher(test_ids, batch_size=128, shuffle=False)
    predicted = np.concatenate([predict_classes(net, ids) for ids in test_batches])
    accuracy = np.mean(predicted == test.label_indices(classes))
    print(f"test accuracy {accuracy:.4f}")
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help="without any, a synthetic sample is used")
    files = parser.parse_args().files
    if len(files) not in (0, 2):
        parser.error("pass a training file and a test file")
    if files:
        try:
            main(*map(rx.data.read_labelled, files), epochs=1)
        except (ValueError, OSError) as error:
            parser.exit(1, f"error: {error}\n")
    else:
        main(rx.data.synthetic_reviews(2000), rx.data.synthetic_reviews(500, seed=1), epochs=5)
