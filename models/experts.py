"""A small language model whose hidden layer is a top-2 mixture of experts.

It predicts each word from the preceding four. A load-balancing loss (Fedus et al., Switch
Transformers) prevents the router from sending every word to the same experts. The script trains the
same initial weights with routing and with every expert, and prints both losses and step times.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import rowax as rx

CONTEXT_LENGTH, TOP_K, BALANCE_WEIGHT = 4, 2, 0.01


class Expert(nnx.Module):
    def __init__(self, width, rngs):
        self.up = nnx.Linear(width, 2 * width, rngs=rngs)
        self.down = nnx.Linear(2 * width, width, rngs=rngs)

    def __call__(self, x):
        return self.down(jax.nn.gelu(self.up(x)))


class Model(nnx.Module):
    def __init__(self, vocab_size, width, num_experts, *, rngs):
        self.embed = rx.nn.Embed(vocab_size, width, rngs=rngs)
        self.mix = nnx.Linear(CONTEXT_LENGTH * width, width, rngs=rngs)
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.router = nnx.Linear(width, num_experts, rngs=rngs)
        self.mixture = rx.nn.Experts(lambda rngs: Expert(width, rngs), num_experts, rngs=rngs)
        self.head = nnx.Linear(width, vocab_size, rngs=rngs)

    def __call__(self, contexts, routed):
        """Return the next words' logits, and the balancing loss, which is 1 for uniform loads."""
        x = self.norm(self.mix(self.embed(contexts).reshape(len(contexts), -1)))
        scores = jax.nn.softmax(self.router(x))
        gates, index = jax.lax.top_k(scores, TOP_K)
        selected = jax.nn.one_hot(index, self.mixture.num_experts)
        if routed:
            x += self.mixture(index, x, gates)
        else:
            expert_outputs = nnx.vmap(lambda expert: expert(x))(self.mixture.experts)
            x += jnp.einsum("be,ebd->bd", jnp.einsum("bke,bk->be", selected, gates), expert_outputs)
        return self.head(x), self.mixture.num_experts * selected.mean((0, 1)) @ scores.mean(0)


def train_model(model, windows, steps, batch_size, routed):
    """Return each step's cross-entropy and balancing loss, and the median seconds per step."""
    graph, params = nnx.split(model)
    params, tx = jax.tree.map(jnp.copy, params), rx.optim.lazy_adam(3e-3, tables="embedding")
    state = tx.init(params)

    def loss_fn(params, windows):
        logits, balance_loss = nnx.merge(graph, params)(windows[:, :-1], routed)
        cross_entropy = optax.softmax_cross_entropy_with_integer_labels(
            logits, windows[:, -1]
        ).mean()
        return cross_entropy + BALANCE_WEIGHT * balance_loss, jnp.stack(
            [cross_entropy, balance_loss]
        )

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, windows):
        grads, losses = rx.grad(loss_fn, has_aux=True)(params, windows)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, losses

    history, seconds = [], []
    for rows in np.random.default_rng(0).integers(0, len(windows), (steps, batch_size)):
        start = time.perf_counter()
        params, state, losses = step(params, state, windows[rows])
        history.append(np.asarray(losses))
        seconds.append(time.perf_counter() - start)
    return np.array(history), np.median(seconds)


def main(texts, steps, num_experts, batch_size=1024, width=64, vocab_size=1000):
    vocabulary = rx.data.Vocabulary.build(texts, max_size=vocab_size)
    ids = vocabulary.encode(texts)
    words = ids.values[: ids.offsets[-1]]
    windows = np.lib.stride_tricks.sliding_window_view(words, CONTEXT_LENGTH + 1)
    model = Model(len(vocabulary), width, num_experts, rngs=nnx.Rngs(0))
    (routed, routed_seconds), (dense, dense_seconds) = (
        train_model(model, windows, steps, batch_size, x) for x in (True, False)
    )
    print("step  cross-entropy: routed, every expert  balancing loss")
    for step in np.unique(np.linspace(0, steps - 1, 6).astype(int)):
        print(f"{step:4}  {routed[step, 0]:21.4f}  {dense[step, 0]:12.4f}  {routed[step, 1]:14.3f}")
    print(f"ms per step: {1e3 * routed_seconds:.1f} routed, {1e3 * dense_seconds:.1f} dense")
    return routed, dense


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="labelled texts; the default is a synthetic sample")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--experts", type=int, default=32)
    options = parser.parse_args()
    data = rx.data.read_labelled(options.data) if options.data else rx.data.synthetic_reviews(2048)
    main(data.texts, options.steps, options.experts)
