import runpy
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import rowax as rx

SCRIPT = runpy.run_path(Path(__file__).parents[2] / "models" / "early_exit.py")


def test_each_review_gets_the_prediction_of_the_selected_net():
    rng = np.random.default_rng(0)
    ids = rx.Ragged.from_lists([rng.integers(0, 50, n) for n in rng.integers(0, 9, 24)])
    sizes = {"features": 8, "hidden": (8, 8), "num_classes": 4}
    bow, cnn = (net(50, rngs=nnx.Rngs(0), **sizes) for net in (rx.models.BowNet, rx.models.CnnNet))
    bow_logits, cnn_logits = bow(ids), cnn(ids)
    for threshold in (0.0, float(jax.nn.softmax(bow_logits).max(axis=1).mean()), 1.0):
        classes, exited = SCRIPT["predict_cascade"](bow, cnn, ids, threshold)
        assert (exited == (jax.nn.softmax(bow_logits).max(axis=1) > threshold)).all()
        assert (
            classes == np.where(exited, bow_logits.argmax(axis=1), cnn_logits.argmax(axis=1))
        ).all()


def test_main_reaches_accuracy_and_saves_plot(tmp_path):
    data = rx.data.synthetic_reviews(512), rx.data.synthetic_reviews(128, seed=1)
    accuracies, cnn_fractions, _ = zip(
        *SCRIPT["main"](*data, 8, tmp_path / "plot.png"), strict=True
    )
    assert min(accuracies) > 0.8
    assert (cnn_fractions[0], cnn_fractions[-1]) == (0, 1)
    assert (tmp_path / "plot.png").stat().st_size > 0
