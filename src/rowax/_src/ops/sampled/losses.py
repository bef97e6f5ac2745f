"""Noise-contrastive estimation and sampled softmax."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, Int32, PRNGKeyArray

from rowax._src import kernels
from rowax._src.containers import Ragged
from rowax._src.containers.host import get_concrete
from rowax._src.containers.ids import as_ids, as_kernel_ids, get_static_padding
from rowax._src.containers.ragged import resize_rows
from rowax._src.kernels import SKIP, get_sum_dtype, mask_rows, replicate_tree, shard_like
from rowax._src.ops.sampled import objectives, samplers
from rowax._src.ops.sampled.objectives import Candidates, Objective, compute_softmax_loss
from rowax._src.ops.sampled.samplers import Sampler, check_num_sampled, check_sampler, draw_samples
from rowax._src.ops.scoring import check_layer, check_temperature, clip_log_probs, normalize_rows
from rowax._src.tables import TableLike, get_kernel_operands, take_rows

Ids = Int[ArrayLike, "..."] | Sequence[int] | Sequence[Sequence[int]]
Score = Literal["logit", "sigmoid"]
_NCE_OBJECTIVES = {
    "logit": objectives.compute_logistic_loss,
    "sigmoid": objectives.compute_sigmoid_loss,
}


class SampledLoss(NamedTuple):
    """The result of `nce` and `sampled_softmax`. Its floats are at least float32.

    Where `x` is a `Ragged`, so is each of these, with a row for each of its rows.

    Attributes:
        loss: `[B]`, each example's loss, times its sample weight.
        logits: `[B, T + k]`, each sample's raw `x . weight[c] + bias[c]`, before any temperature.
        samples: `[B, T + k]`, the true labels and then the negatives.
    """

    loss: Any
    logits: Any
    samples: Any


def nce(
    x: Float[ArrayLike, "B D"] | Ragged,
    labels: Ids | Ragged,
    weight: TableLike,
    bias: TableLike | None = None,
    *,
    sampler: Sampler,
    key: PRNGKeyArray | None = None,
    num_sampled: int = 10,
    negatives: Ids | Ragged | None = None,
    shared: bool = False,
    sample_weight: ArrayLike | Ragged | None = None,
    remove_hits: bool = False,
    score: Score = "logit",
    padding_idx: int | None = None,
    temperature: ArrayLike = 1,
    normalize: bool = False,
) -> SampledLoss:
    """Compute noise-contrastive estimation: classify each true label against `k` noise samples.

    With `u(c) = x . weight[c] + bias[c] - log(k q(c))`, an example's loss is the sum of
    `softplus(-u)` over its labels and of `softplus(u)` over its negatives. Under `rowax.grad`,
    `weight` and `bias` get `SparseRows`.

    Args:
        x: `[B, D]` inputs, or a `Ragged` of rows `[D]`, each of which is an example.
        labels: `[B]` or `[B, T]` true classes. One outside `[0, V)` raises if it is on the host.
            Otherwise its example has a NaN loss and gives no gradient. The same applies to
            negatives. With a `Ragged` `x`, a `Ragged` of the same lengths, as `sample_weight` may
            be too.
        weight: `[V, D]`, one row per class.
        bias: `[V]` or `[V, 1]`.
        sampler: the distribution `q` of the negatives; see `rowax.samplers`.
        key: draws the negatives, with replacement. Use a new one in each step.
        num_sampled: the number of negatives, `k`. It may exceed `V`.
        negatives: `[k]` or `[B, k]` classes drawn from `q`, in place of `key` and `num_sampled`.
        shared: draw one set of negatives for the batch, instead of one per example.
        sample_weight: `[B]` or `[B, 1]` factors on the losses.
        remove_hits: exclude each negative that is one of its example's labels.
        score: `"sigmoid"` replaces the logit with `log(sigmoid(logit))`, as Paddle does.
        padding_idx: an id that is not a class. As a label or a negative it is excluded. An example
            with no other label has the loss 0, whatever its `x`, and touches no row.
        temperature: a positive scalar that divides the logits in the loss. It gets a gradient.
        normalize: score by the cosine of `x` and `weight[c]`, in place of their product.

    Returns:
        The named tuple `(loss[B], logits[B, T + k], samples[B, T + k])`. With a `Ragged` `x`,
        each is a `Ragged` with the layout of `x`.

    Example:
        >>> x, weight = jnp.ones((2, 8)), jnp.zeros((4, 8))
        >>> sampler, key = rx.samplers.Uniform(4), jax.random.key(0)
        >>> result = rx.nce(x, [3, 1], weight, sampler=sampler, key=key, num_sampled=8)
        >>> print(f"{result.loss.mean():.3f}", result.samples.shape)
        4.342 (2, 9)
    """
    if score not in _NCE_OBJECTIVES:
        raise ValueError(f"score must be 'logit' or 'sigmoid', not {score!r}.")
    noise = sampler, key, num_sampled, negatives, shared
    options = sample_weight, remove_hits, padding_idx, temperature, normalize
    return _compute_sampled_loss(_NCE_OBJECTIVES[score], x, labels, weight, bias, *noise, *options)


def sampled_softmax(
    x: Float[ArrayLike, "B D"] | Ragged,
    labels: Ids | Ragged,
    weight: TableLike,
    bias: TableLike | None = None,
    *,
    sampler: Sampler,
    key: PRNGKeyArray | None = None,
    num_sampled: int = 10,
    negatives: Ids | Ragged | None = None,
    shared: bool = False,
    sample_weight: ArrayLike | Ragged | None = None,
    remove_hits: bool = True,
    padding_idx: int | None = None,
    temperature: ArrayLike = 1,
    normalize: bool = False,
) -> SampledLoss:
    """Compute softmax cross-entropy over the true labels and `k` samples of the `V` classes.

    With `u(c) = x . weight[c] + bias[c] - log(k q(c))`, an example's loss is the logsumexp of `u`
    over its labels and negatives, minus the mean of `u` over its labels. The arguments and the
    result are those of `nce`, but negatives that equal a label are removed by default.

    Example:
        >>> x, weight, sampler = jnp.ones((2, 8)), jnp.zeros((4, 8)), rx.samplers.Uniform(4)
        >>> result = rx.sampled_softmax(x, [2, 1], weight, sampler=sampler, negatives=[2, 0, 2])
        >>> print(np.exp(result.loss).round(3))
        [2. 4.]
    """
    noise = sampler, key, num_sampled, negatives, shared
    options = sample_weight, remove_hits, padding_idx, temperature, normalize
    return _compute_sampled_loss(compute_softmax_loss, x, labels, weight, bias, *noise, *options)


def _compute_sampled_loss(
    objective: Objective,
    x: Float[ArrayLike, "B D"] | Ragged,
    labels: Ids | Ragged,
    weight: TableLike,
    bias: TableLike | None,
    sampler: Sampler,
    key: PRNGKeyArray | None,
    num_sampled: int,
    negatives: Ids | Ragged | None,
    shared: bool,
    sample_weight: ArrayLike | Ragged | None,
    remove_hits: bool,
    padding_idx: int | None,
    temperature: ArrayLike,
    normalize: bool,
) -> SampledLoss:
    """Validate and sample outside `jit`, so that `sampler` may store any Python value."""
    rows = x.innermost.values if isinstance(x, Ragged) else x
    inputs, weight, bias = check_layer(rows, weight, bias)
    batch, num_classes = inputs.shape[0], weight.shape[0]
    padding_idx = get_static_padding(padding_idx)
    check_sampler(sampler, num_classes)
    if (key is None) == (negatives is None):
        raise ValueError("Pass exactly one of key, to draw the negatives, and negatives.")
    arguments = {"labels": as_ids(labels, num_classes, padding_idx, "labels")}
    if key is not None:
        count = check_num_sampled(num_sampled)
        samples = draw_samples(sampler, key, (count,) if shared else (batch, count))
        if shared and samples.dtype == jnp.int32:
            # This changes no id, but without a kernel XLA draws them again for each example.
            samples = kernels.mark_padding(jnp.asarray(samples), padding=SKIP)
        arguments["negatives"] = samples
    else:
        arguments["negatives"] = as_ids(negatives, num_classes, padding_idx, "negatives")
    if sample_weight is not None:
        arguments["sample_weight"] = sample_weight
    arrays = {name: _align_to_examples(x, value, name) for name, value in arguments.items()}
    _check_shapes(batch, shared, **arrays)
    ids = Candidates(arrays["labels"], arrays["negatives"])
    log_probs = Candidates(*(samplers.get_log_probs(sampler, part) for part in ids))
    layouts = [y.innermost.offsets for y in (x, *arguments.values()) if isinstance(y, Ragged)]
    factors = arrays.get("sample_weight"), check_temperature(temperature)
    options = objective, bool(remove_hits), padding_idx, bool(normalize)
    result = _evaluate_loss(inputs, weight, bias, ids, log_probs, layouts, *factors, *options)
    return SampledLoss(*map(x.with_values, result)) if isinstance(x, Ragged) else result


@functools.partial(jax.jit, static_argnums=(8, 9, 10, 11))
def _evaluate_loss(
    x: Float[Array, "B D"],
    weight: TableLike,
    bias: TableLike | None,
    classes: Candidates,
    log_probs: Candidates,
    layouts: list[Int[Array, " sequences+1"]],
    sample_weight: Array | None,
    temperature: Array | None,
    objective: Objective,
    remove_hits: bool,
    padding_idx: int | None,
    normalize: bool,
) -> SampledLoss:
    """Compute the loss. `layouts` has the offsets of each `Ragged` argument, `x` first."""
    batch, shared, num_classes = x, classes.negative.ndim == 1, weight.shape[0]
    x, classes, log_probs = replicate_tree((x, classes, log_probs))
    layouts, sample_weight = replicate_tree((layouts, sample_weight))
    classes, log_probs = _as_matrices(classes), _as_matrices(log_probs)
    true, negative = (as_kernel_ids(part, num_classes, padding_idx) for part in classes)
    samples = _concatenate_candidates(Candidates(*(part.astype(jnp.int32) for part in classes)))
    if layouts:
        used = jnp.arange(x.shape[0]) < layouts[0][-1]
        is_aligned = kernels.are_offsets_valid(layouts[0], x.shape[0])
        is_aligned &= (jnp.stack(layouts) == layouts[0][None]).all()
        true = jnp.where(is_aligned, mask_rows(used, true, SKIP), num_classes)
        samples = mask_rows(used, samples)
    # Without `padding_idx` or padding rows every example has a label, and XLA drops the masks.
    may_skip = bool(layouts) or padding_idx is not None
    has_label = (true != SKIP).any(axis=1) if may_skip else jnp.ones(x.shape[0], bool)
    if may_skip:
        negative = jnp.where(has_label.any() if shared else has_label[:, None], negative, SKIP)
    ids = Candidates(true, negative)
    valid = Candidates(*(part != num_classes for part in ids))

    # An invalid id is skipped and its NaN inserted last, so that no gradient passes through a NaN.
    x = mask_rows(has_label, x)
    logits = _compute_logits(x, weight, bias, _mask_candidates(valid, ids, SKIP), shared, normalize)
    offsets = _mask_candidates(valid, _compute_corrections(log_probs, logits.true.dtype), 0)
    if may_skip:
        offsets = _mask_candidates(Candidates(true != SKIP, negative != SKIP), offsets, jnp.inf)
        offsets = offsets._replace(true=mask_rows(has_label, offsets.true))
    if remove_hits:
        hits = (negative[:, None, :] == true[:, :, None]).any(axis=1)
        offsets = offsets._replace(negative=jnp.where(hits, jnp.inf, offsets.negative))
    scaled = logits
    if temperature is not None:
        scaled = Candidates(*(part / temperature.astype(part.dtype) for part in logits))
    loss = objectives.compute_losses(objective, scaled, offsets)
    if sample_weight is not None:
        loss = loss * mask_rows(has_label, sample_weight.ravel().astype(loss.dtype))
    loss = jnp.where(valid.true.all(axis=1) & valid.negative.all(axis=1), loss, jnp.nan)
    raw = _concatenate_candidates(_mask_candidates(valid, logits, jnp.nan))
    result = mask_rows(has_label, loss), mask_rows(has_label, raw), samples
    return SampledLoss(*(shard_like(part, batch) for part in result))


def _compute_logits(
    x: Array,
    weight: TableLike,
    bias: TableLike | None,
    ids: Candidates,
    shared: bool,
    normalize: bool,
) -> Candidates:
    dtype = get_sum_dtype(x.dtype, *(table.dtype for table in (weight, bias) if table is not None))
    queries = x.astype(get_sum_dtype(weight.dtype))
    queries = normalize_rows(queries) if normalize else queries

    def take_class_rows(classes: Int32[Array, "..."]) -> Float[Array, "... D"]:
        rows = take_rows(weight, classes).astype(queries.dtype)
        return normalize_rows(rows) if normalize else rows

    def add_bias(products: Array, classes: Array) -> Array:
        products = products.astype(dtype)
        if bias is None:
            return products
        return products + take_rows(bias, classes).reshape(classes.shape).astype(dtype)

    def compute_example_logits(classes: Int32[Array, "B n"]) -> Float[Array, "B n"]:
        if normalize:
            return add_bias((take_class_rows(classes) * queries[:, None]).sum(axis=2), classes)
        offsets = jnp.arange(classes.shape[0] + 1, dtype=jnp.int32) * classes.shape[1]
        products = kernels.dots(*get_kernel_operands(weight, classes.ravel()), offsets, queries)
        return add_bias(products.reshape(classes.shape), classes)

    if not shared:
        logits = compute_example_logits(_concatenate_candidates(ids))
        return Candidates(*jnp.split(logits, [ids.true.shape[1]], axis=1))
    products = queries @ take_class_rows(ids.negative[0]).T
    return Candidates(compute_example_logits(ids.true), add_bias(products, ids.negative))


def _compute_corrections(log_probs: Candidates, dtype: np.dtype) -> Candidates:
    """Return `log(k q)`, which is finite even for a class of probability 0."""
    log_count = jnp.log(jnp.asarray(log_probs.negative.shape[1], dtype))
    return Candidates(*(clip_log_probs(lax.stop_gradient(x), dtype) + log_count for x in log_probs))


def _as_matrices(values: Candidates) -> Candidates:
    true, negative = values
    return Candidates(true[:, None] if true.ndim == 1 else true, jnp.atleast_2d(negative))


def _mask_candidates(valid: Candidates, values: Candidates, fill_value: float) -> Candidates:
    return Candidates(*(jnp.where(*pair, fill_value) for pair in zip(valid, values, strict=True)))


def _concatenate_candidates(values: Candidates) -> Array:
    true, negative = values
    return jnp.hstack([true, jnp.broadcast_to(negative, (true.shape[0], negative.shape[1]))])


def _align_to_examples(x: ArrayLike | Ragged, value: ArrayLike | Ragged, name: str) -> Array:
    """Convert `value` to an array. A `Ragged` is truncated or padded to the capacity of `x`."""
    if not isinstance(value, Ragged):
        return jnp.asarray(value)
    if not isinstance(x, Ragged):
        raise TypeError(
            f"{name} may be a Ragged only where x is one, with an item for each of its rows. For "
            "a varying number of labels, pad them to [B, T] and pass padding_idx."
        )
    inner, other = x.innermost, value.innermost
    if other.num_sequences != inner.num_sequences:
        raise ValueError(f"x has {len(inner)} sequences, but {name} has {len(other)}.")
    expected, actual = get_concrete(inner.offsets), get_concrete(other.offsets)
    if expected is not None and actual is not None and (expected != actual).any():
        index = (expected != actual).argmax() - 1
        raise ValueError(
            f"Sequence {index} has {inner.lengths[index]} rows in x, but {other.lengths[index]} in "
            f"{name}. Their lengths must be equal."
        )
    return resize_rows(other.values, inner.capacity)


def _check_shapes(
    batch: int, shared: bool, labels: Array, negatives: Array, sample_weight: Array | None = None
) -> None:
    if labels.ndim not in (1, 2) or labels.shape[1:] == (0,):
        raise ValueError(f"labels must be [B] or [B, T] with T >= 1, but are {labels.shape}.")
    if negatives.ndim not in (1, 2) or negatives.shape[-1] == 0:
        raise ValueError(f"negatives must be [k] or [B, k] with k >= 1, but are {negatives.shape}.")
    if negatives.ndim == 2 and shared:
        raise ValueError(f"With shared=True negatives must be [k], but are {negatives.shape}.")
    batched = {"labels": labels} | ({"negatives": negatives} if negatives.ndim == 2 else {})
    if sample_weight is not None:
        if sample_weight.ndim == 0 or sample_weight.shape[1:] not in ((), (1,)):
            raise ValueError(f"sample_weight must be [B] or [B, 1], but is {sample_weight.shape}.")
        batched["sample_weight"] = sample_weight
    for name, array in batched.items():
        if (size := array.shape[0]) != batch:
            raise ValueError(f"x has batch size {batch}, but {name} has batch size {size}.")
