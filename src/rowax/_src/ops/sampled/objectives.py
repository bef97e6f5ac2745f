"""The sampled losses as functions of the logits, each with its derivative in closed form.

An objective maps `(logits, offsets)` to the losses `[B]` and their gradients with respect to the
logits. An offset is subtracted from its logit. It is `log(k * q)`, or +inf for a class that is
excluded. Each example keeps at least one label.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rowax._src import kernels


class Candidates(NamedTuple):
    """A value for each true label and for each negative of each example."""

    true: Array
    negative: Array


Pair = tuple[Array, Array]
Result = tuple[Float[Array, " B"], Candidates]
Objective = Callable[[Candidates, Candidates], Result]


@jax.custom_jvp
def compute_softplus_and_slope(logits: Float[Array, "..."]) -> Pair:
    return kernels.softplus(logits)


@compute_softplus_and_slope.defjvp
def _softplus_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Pair, Pair]:
    value, slope = compute_softplus_and_slope(*primals)
    return (value, slope), (tangents[0] * slope, tangents[0] * slope * jnp.exp(-value))


def softplus(logits: Float[Array, "..."]) -> Float[Array, "..."]:
    return compute_softplus_and_slope(logits)[0]


def compute_logistic_loss(logits: Candidates, offsets: Candidates) -> Result:
    margin = jnp.where(offsets.true == jnp.inf, -jnp.inf, offsets.true - logits.true)
    true_loss, true = compute_softplus_and_slope(margin)
    negative_loss, negative = compute_softplus_and_slope(logits.negative - offsets.negative)
    return true_loss.sum(axis=1) + negative_loss.sum(axis=1), Candidates(-true, negative)


def compute_sigmoid_loss(logits: Candidates, offsets: Candidates) -> Result:
    """Compute Paddle's objective, whose score is `log(sigmoid(logit))`."""
    costs, slopes = zip(*(compute_softplus_and_slope(-part) for part in logits), strict=True)
    loss, outer = compute_logistic_loss(Candidates(-costs[0], -costs[1]), offsets)
    return loss, Candidates(*map(jnp.multiply, outer, slopes))


def compute_softmax_loss(logits: Candidates, offsets: Candidates) -> Result:
    true, negative = map(jnp.subtract, logits, offsets)
    max_logit = jnp.maximum(true.max(axis=1), negative.max(axis=1))[:, None]
    true_mass, negative_mass = jnp.exp(true - max_logit), jnp.exp(negative - max_logit)
    total = true_mass.sum(axis=1, keepdims=True) + negative_mass.sum(axis=1, keepdims=True)
    is_label = offsets.true != jnp.inf
    targets = is_label.astype(true.dtype) / is_label.sum(axis=1, keepdims=True, dtype=true.dtype)
    loss = jnp.log(total[:, 0]) + (targets * jnp.where(is_label, max_logit - true, 0)).sum(axis=1)
    return loss, Candidates(true_mass / total - targets, negative_mass / total)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def compute_losses(
    objective: Objective, logits: Candidates, offsets: Candidates
) -> Float[Array, " B"]:
    """Return each example's loss. `offsets` are treated as constants."""
    return _evaluate_clipped(objective, logits, offsets)[0]


@compute_losses.defjvp
def _losses_jvp(
    objective: Objective, primals: tuple[Candidates, ...], tangents: tuple[Candidates, ...]
) -> tuple[Array, Array]:
    loss, slopes = _evaluate_clipped(objective, *primals)
    true, negative = (part.sum(axis=1) for part in map(jnp.multiply, slopes, tangents[0]))
    return loss, true + negative


def _evaluate_clipped(objective: Objective, logits: Candidates, offsets: Candidates) -> Result:
    """Evaluate `objective` and clip its losses, since finite logits can sum to infinity."""
    loss, slopes = objective(logits, offsets)
    return jnp.minimum(loss, jnp.finfo(loss.dtype).max), slopes
