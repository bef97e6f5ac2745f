"""The model that click.py trains.

It is a factorization machine with a Gaussian prior (an L2 penalty) on each row. The first
file selects the strength of that prior by validation. Each later file uses the weights so far as
the prior's mean, with a precision that increases with each id's count, so that it does not
overwrite what earlier files contributed.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from click_data import encode_ids
from flax import nnx
from scipy.special import logit, softmax
from scipy.stats import gmean, rankdata

import rowax as rx

FACTOR_COUNT, BATCH_SIZE, LEARNING_RATE, DEFAULT_EPOCHS = 7, 256, 0.1, 2
# An epoch repeats the rows of a small file, so that the weights converge.
MIN_STEPS_PER_EPOCH = 300
# The L2 candidates for the linear weights, and for the factors as multiples of that value.
LINEAR_L2, FACTOR_L2_RATIOS = (300, 100, 30, 10, 3, 1, 0.3), (1000, 10, 3, 1)
MAX_TUNING_EXAMPLES = 100_000


class ClickNet(nnx.Module):
    """A factorization machine. Column 0 of a row is its linear weight, and the rest are factors."""

    def __init__(self, row_counts, *, rngs):
        initializer = nnx.initializers.normal(0.02)
        self.embed = rx.nn.EmbedFields(
            row_counts, 1 + FACTOR_COUNT, mode="sqrt", embedding_init=initializer, rngs=rngs
        )
        self.bias = nnx.Param(jnp.zeros(()))

    def __call__(self, ids):
        rows = self.embed(ids)
        linear, factors = rows[..., 0], rows[..., 1:]
        pairs = (factors.sum(axis=1) ** 2 - (factors**2).sum(axis=1)) / 2
        return self.bias[...] + linear.sum(axis=1) + pairs.sum(axis=1)


class Prior(NamedTuple):
    """The state of the penalty. Each member has the structure of the parameters."""

    mean: Any
    l2_per_step: Any
    curvature: Any  # For each row, the loss's second derivative over all files so far.


def init_prior(params):
    zeros = (jax.tree.map(jnp.zeros_like, params) for _ in range(2))
    return Prior(*zeros, jax.tree.map(lambda weights: jnp.zeros(weights.shape[:1]), params))


def add_prior_gradient(grads, prior, params):
    def add(gradient, weights, mean, l2):
        return gradient + l2 * (weights - mean)

    return jax.tree.map(add, grads, params, prior.mean, prior.l2_per_step), prior


tx = optax.chain(
    rx.optim.lazy(optax.GradientTransformation(init_prior, add_prior_gradient), tables="embedding"),
    rx.optim.adagrad(LEARNING_RATE, eps=0.1),
)


# Donation lets the step write the touched rows in place instead of copying the table.
@jax.jit(donate_argnums=1)
def train_step(graph, state, ids, labels):
    def compute_loss(params):
        return optax.sigmoid_binary_cross_entropy(nnx.merge(graph, params)(ids), labels).sum()

    params, optimizer_state = state
    loss, grads = rx.value_and_grad(compute_loss)(params)
    updates, optimizer_state = tx.update(grads, optimizer_state, params)
    return (optax.apply_updates(params, updates), optimizer_state), loss / len(labels)


@jax.jit
def compute_logits(graph, params, ids):
    return nnx.merge(graph, params)(ids)


class Dataset:
    """Examples with their ids mapped to table rows, and statistics of each row."""

    def __init__(self, id_maps, fields, labels):
        self.id_maps, self.fields, self.labels = id_maps, fields, labels
        self.ids = encode_ids(id_maps, fields)
        self.click_rate = (labels.sum() + 1) / (len(labels) + 2)
        self.counts = self.sum_by_row(1, length_power=0)
        self.residuals = self.sum_by_row(labels - self.click_rate, length_power=0.5)
        self.curvatures = self.sum_by_row(self.click_rate * (1 - self.click_rate), length_power=1)

    def sum_by_row(self, values, length_power):
        """For each field, the sum of `values / list_length**length_power` for each of its rows."""
        sums = []
        for name, rows in self.ids.items():
            weights = np.broadcast_to(values, len(self.labels))
            if isinstance(rows, rx.Ragged):
                weights = (weights / np.maximum(rows.lengths, 1) ** length_power).repeat(
                    rows.lengths
                )
                rows = rows.values[: len(weights)]
            sums.append(np.bincount(rows, weights, self.id_maps[name].num_rows))
        return sums

    def create_batcher(self):
        step_count = max(MIN_STEPS_PER_EPOCH, math.ceil(len(self.labels) / BATCH_SIZE))
        indices = np.arange(step_count * BATCH_SIZE) % len(self.labels)
        ids = encode_ids(self.id_maps, self.fields.take(indices))
        return rx.data.Batcher(ids, self.labels[indices], batch_size=BATCH_SIZE)

    def estimate_l2_scales(self):
        """A relative L2 strength for each field, which is high if its ids explain little.

        It is 1 / sqrt of the posterior mean of the variance of the field's marginal effects.
        """
        variances, scales = np.geomspace(1e-3, 4, 25), []
        for residual, curvature in zip(self.residuals, self.curvatures, strict=True):
            log_evidence = [
                np.sum(residual**2 / (curvature + 1 / v) - np.log1p(v * curvature)) / 2
                for v in variances
            ]
            scales.append((softmax(log_evidence) @ variances) ** -0.5)
        return np.array(scales) / gmean(scales)


def replace_arrays(params, table, bias=0):
    """A tree with the structure of `params`."""
    return jax.tree.map(lambda x: jnp.array(table if x.ndim else bias, jnp.float32), params)


def get_table(tree):
    return np.asarray(tree["embed"]["embedding"][...])


def create_model(id_maps):
    row_counts = {name: id_map.num_rows for name, id_map in id_maps.items()}
    return nnx.split(ClickNet(row_counts, rngs=nnx.Rngs(0)))


def create_state(dataset, field_l2, previous_state=None):
    """The state with which to start on `dataset`. `field_l2[f]` is (linear L2, factor L2)."""
    graph, params = create_model(dataset.id_maps)
    counts = np.concatenate(dataset.counts)[:, None]
    table = get_table(params) * (counts > 0)  # A row without examples must not affect a score.
    params = replace_arrays(params, table, logit(dataset.click_rate))
    prior, adagrad_state = tx.init(params)
    if previous_state is not None:
        previous_params, (previous_prior, previous_adagrad_state) = previous_state
        params, (prior, adagrad_state) = rx.grow(
            (
                previous_params,
                (previous_prior._replace(mean=previous_params), previous_adagrad_state),
            ),
            (params, (prior, adagrad_state)),
        )

    curvature = get_table(prior.curvature)
    l2 = np.repeat(field_l2, list(map(len, dataset.counts)), axis=0).repeat([1, FACTOR_COUNT], 1)
    # Divide each row's penalty among the steps that touch it in one pass over the examples.
    steps_per_row = np.minimum(np.maximum(counts, 1), len(dataset.labels) / BATCH_SIZE)
    prior = Prior(
        jax.tree.map(jnp.copy, prior.mean),  # Donated arguments must not share a buffer.
        replace_arrays(params, (l2 + curvature[:, None]) / steps_per_row),
        replace_arrays(params, curvature + np.concatenate(dataset.curvatures)),
    )
    return graph, (params, (prior, adagrad_state))


def predict_logits(graph, params, ids):
    batches = rx.data.Batcher(ids, batch_size=2**14, shuffle=False)
    return np.concatenate([compute_logits(graph, params, batch) for batch in batches])


def compute_log_loss(labels, logits):
    return np.mean(np.logaddexp(0, logits) - labels * logits)


def compute_auc(labels, scores):
    """The probability that a positive example scores above a negative one; NaN without both."""
    positive_count = labels.sum(dtype=float)
    pair_count = positive_count * (len(labels) - positive_count)
    wins = rankdata(scores)[labels == 1].sum() - positive_count * (positive_count + 1) / 2
    return wins / pair_count if pair_count else math.nan


def select_l2(dataset):
    """Select `field_l2` by the log loss on every fourth example, after training on the others."""
    indices = np.arange(len(dataset.labels))[-MAX_TUNING_EXAMPLES:]
    train, validation = (
        Dataset(dataset.id_maps, dataset.fields.take(part), dataset.labels[part])
        for part in (np.delete(indices, np.s_[::4]), indices[::4])
    )
    batcher, scales = train.create_batcher(), train.estimate_l2_scales()
    batches = [batch for epoch in range(DEFAULT_EPOCHS) for batch in batcher.epoch(epoch)]

    @functools.cache
    def validate_l2(linear_l2, ratio):
        graph, state = create_state(train, np.outer(scales, [linear_l2, linear_l2 * ratio]))
        for batch in batches:
            state, _ = train_step(graph, state, *batch)
        return compute_log_loss(validation.labels, predict_logits(graph, state[0], validation.ids))

    linear_l2 = min(LINEAR_L2, key=lambda l2: validate_l2(l2, FACTOR_L2_RATIOS[0]))
    ratio = min(FACTOR_L2_RATIOS, key=lambda ratio: validate_l2(linear_l2, ratio))
    print(
        f"selected L2 {linear_l2:g} for the linear weights, {linear_l2 * ratio:g} for the factors"
    )
    return np.outer(dataset.estimate_l2_scales(), [linear_l2, linear_l2 * ratio]).tolist()
