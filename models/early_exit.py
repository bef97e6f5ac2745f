"""Early exit: a CNN classifies only the reviews on which a bag-of-words net is not confident.

Trains both nets, then plots accuracy against time for increasing confidence thresholds.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure

import rowax as rx

THRESHOLDS = (0.0, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1.0)


def train_model(net, batches, epochs):
    graph, params = nnx.split(net)
    tx = rx.optim.adagrad(0.01)
    state = tx.init(params)

    def compute_loss(params, ids, labels):
        logits = nnx.merge(graph, params)(ids)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit(donate_argnums=(0, 1))
    def train_step(params, state, ids, labels):
        updates, state = tx.update(rx.grad(compute_loss)(params, ids, labels), state, params)
        return optax.apply_updates(params, updates), state

    for epoch in range(epochs):
        for ids, labels in batches.epoch(epoch):
            params, state = train_step(params, state, ids, labels)
    return nnx.merge(graph, params)


@jax.jit
def predict_cascade(bow, cnn, ids, threshold):
    """The class of each review, and whether it exited early, after the bag-of-words net.

    The threshold and the number of reviews that reach the CNN are traced, so this compiles once.
    """
    bow_logits = bow(ids)
    exited = jax.nn.softmax(bow_logits).max(axis=1) > threshold
    groups = rx.split(exited, ids, num_groups=2)
    # Truncated to group 0, the batch ends after the remaining reviews, which bounds the CNN's work.
    remaining_reviews = rx.Ragged(groups.values, groups.offsets[:2]).innermost
    cnn_logits = rx.merge(exited, rx.Ragged(cnn(remaining_reviews), groups.offsets))
    return jnp.where(exited[:, None], bow_logits, cnn_logits).argmax(axis=1), exited


def measure_cascade(bow, cnn, batches, threshold):
    """Accuracy, the fraction of reviews that reach the CNN, and the minimum time of three runs."""
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        results = jax.device_get([predict_cascade(bow, cnn, ids, threshold) for ids, _ in batches])
        seconds.append(time.perf_counter() - start)
    classes, exited = map(np.concatenate, zip(*results, strict=True))
    labels = np.concatenate([labels for _, labels in batches])
    return (classes == labels).mean(), 1 - exited.mean(), min(seconds)


def plot_results(points, path):
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    accuracies, _, seconds = zip(*points, strict=True)
    axes.plot(seconds, accuracies, marker="o")
    for accuracy, cnn_fraction, duration in points:
        axes.annotate(
            f"{cnn_fraction:.0%}", (duration, accuracy), (4, -12), textcoords="offset points"
        )
    axes.set(xlabel="seconds for the test set", ylabel="accuracy")
    axes.set_title("Early exit, labelled with the fraction that reaches the CNN")
    figure.savefig(path)


def main(train, test, epochs, path):
    classes, vocabulary = train.classes(), rx.data.Vocabulary.build(train.texts)

    def create_batcher(examples, batch_size):
        # The row for unknown words is never trained.
        ids = vocabulary.encode(examples.texts, skip_unknown=True)
        return rx.data.Batcher(ids, examples.label_indices(classes), batch_size=batch_size)

    train_batches = create_batcher(train, 128)
    test_batches = jax.device_put(list(create_batcher(test, 512)))
    bow, cnn = (
        train_model(
            net(len(vocabulary), num_classes=len(classes), rngs=nnx.Rngs(0)), train_batches, epochs
        )
        for net in (rx.models.BowNet, rx.models.CnnNet)
    )
    points = [measure_cascade(bow, cnn, test_batches, threshold) for threshold in THRESHOLDS]
    print("threshold  accuracy  to the CNN  seconds")
    for threshold, (accuracy, cnn_fraction, seconds) in zip(THRESHOLDS, points, strict=True):
        print(f"{threshold:9.2f}  {accuracy:8.4f}  {cnn_fraction:10.1%}  {seconds:7.3f}")
    plot_results(points, path)
    print(f"Wrote {path}")
    return points


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="labelled reviews to train on (default: a synthetic sample)")
    parser.add_argument("--test", help="reviews to test on (default: the test split in --data)")
    parser.add_argument("--epochs", type=int, help="default: 1, or 5 on the synthetic sample")
    parser.add_argument("--plot", default="early_exit.png", help="default: %(default)s")
    options = parser.parse_args()
    try:
        if options.data is None:
            print("No --data given: training on a synthetic sample.")
            data = rx.data.synthetic_reviews(2000), rx.data.synthetic_reviews(500, seed=1)
        elif test := options.test or rx.data.find_test_split(options.data):
            data = rx.data.read_labelled(options.data), rx.data.read_labelled(test)
        else:
            parser.error(f"{options.data} has no test split. Name one with --test.")
        main(*data, options.epochs or (1 if options.data else 5), options.plot)
    except (ValueError, OSError) as error:
        parser.exit(1, f"error: {error}\n")
