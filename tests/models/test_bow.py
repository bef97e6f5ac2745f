import runpy
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import rowax as rx

PADDLE_NAMES = {("embed", "embedding"): "embedding_0.w_0"} | {
    (f"fc{layer}", leaf): f"fc_{layer}.{leaf_name}"
    for layer in range(3)
    for leaf, leaf_name in (("kernel", "w_0"), ("bias", "b_0"))
}


def test_five_adagrad_steps_match_paddle(golden, kernel_set):
    case = golden("bow_net")
    net = nnx.eval_shape(lambda: rx.models.BowNet(30, features=8, hidden=(7, 6), rngs=nnx.Rngs(0)))
    graph, params = nnx.graphdef(net), {}
    for (layer, leaf), name in PADDLE_NAMES.items():
        params.setdefault(layer, {})[leaf] = case[f"init__{name}"]
    tx = rx.optim.adagrad(float(case["learning_rate"]), eps=float(case["epsilon"]))

    def compute_loss(params, ids, labels):
        logits = nnx.merge(graph, params)(ids)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), logits

    @jax.jit
    def run_step(params, state, ids, labels):
        (loss, logits), grads = rx.value_and_grad(compute_loss, has_aux=True)(params, ids, labels)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss, jax.nn.softmax(logits), grads

    def assert_equals(prefix, tree):
        for (layer, leaf), name in PADDLE_NAMES.items():
            np.testing.assert_allclose(tree[layer][leaf], case[prefix + name], 2e-5, 2e-5)

    state = tx.init(params)
    for i in range(5):
        lengths = np.diff(case[f"batch{i}_offsets"])
        ids = rx.Ragged.from_lengths(case[f"batch{i}_ids"][:, 0], lengths, capacity=64)
        params, state, loss, probs, grads = run_step(
            params, state, ids, case[f"batch{i}_label"][:, 0]
        )
        np.testing.assert_allclose(loss, case["losses"][i], 2e-5, 2e-5)
        np.testing.assert_allclose(probs, case["probs"][i], 2e-5, 2e-5)
        if i == 0:
            grads["embed"]["embedding"] = grads["embed"]["embedding"].to_dense()
            assert_equals("grad0__", grads)
    assert_equals("final__", params)


def test_initialization_matches_paddle():
    build = jax.jit(lambda: nnx.to_pure_dict(nnx.state(rx.models.BowNet(1000, rngs=nnx.Rngs(0)))))
    params = jax.device_get(build())
    matrices = [params["embed"]["embedding"], *(params[f"fc{i}"]["kernel"] for i in range(3))]
    assert [matrix.shape for matrix in matrices] == [(1000, 128), (128, 128), (128, 96), (96, 2)]
    for matrix in matrices:
        assert 0.95 < np.abs(matrix).max() / np.sqrt(6 / sum(matrix.shape)) <= 1
    assert not any(params[f"fc{i}"]["bias"].any() for i in range(3))


def test_the_example_script_learns():
    main = runpy.run_path(Path(__file__).parents[2] / "models" / "bow.py")["main"]
    assert main(rx.data.synthetic_reviews(512), rx.data.synthetic_reviews(128, seed=1), 8) > 0.85
