"""Output layers for NNX that train on samples of their classes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int32, PRNGKeyArray

from rowax._src.containers import Ragged
from rowax._src.containers.ids import as_ids, get_static_padding
from rowax._src.containers.sparse_rounding import hash_counter
from rowax._src.kernels import mask_rows, replicate_tree
from rowax._src.nn.embed import default_embedding_init
from rowax._src.ops.retrieval import top_k
from rowax._src.ops.sampled.losses import Ids, SampledLoss, Score, nce, sampled_softmax
from rowax._src.ops.sampled.samplers import Sampler, Uniform, check_num_sampled, check_sampler
from rowax._src.ops.scoring import check_layer, check_temperature, normalize_rows
from rowax._src.tables import TableLike, compute_all_products, get_stored_rows


class _SampledLayer(nnx.Module):
    def __init__(
        self,
        num_classes: int,
        features: int,
        *,
        sampler: Sampler | None = None,
        num_sampled: int = 10,
        shared: bool = False,
        remove_hits: bool = True,
        padding_idx: int | None = None,
        temperature: float = 1,
        normalize: bool = False,
        use_bias: bool = True,
        param_dtype: DTypeLike = jnp.float32,
        weight_init: Initializer = default_embedding_init,
        bias_init: Initializer = jax.nn.initializers.zeros,
        rngs: nnx.Rngs,
    ) -> None:
        sampler = Uniform(num_classes) if sampler is None else sampler
        check_sampler(sampler, num_classes)
        check_temperature(temperature)
        self.sampler, self.num_sampled = nnx.Variable(sampler), check_num_sampled(num_sampled)
        self.num_classes, self.features = num_classes, features
        self.shared, self.remove_hits, self.padding_idx = shared, remove_hits, padding_idx
        self.temperature, self.normalize = temperature, normalize
        self.weight = nnx.Param(weight_init(rngs.params(), (num_classes, features), param_dtype))
        bias = bias_init(rngs.params(), (num_classes,), param_dtype) if use_bias else None
        self.bias = nnx.data(None if bias is None else nnx.Param(bias))
        self.rngs = nnx.data(rngs["negatives"].fork())

    def __call__(
        self,
        x: Float[Array, "B D"] | Ragged,
        labels: Ids | Ragged,
        *,
        key: PRNGKeyArray | None = None,
        negatives: Ids | Ragged | None = None,
        sample_weight: ArrayLike | Ragged | None = None,
    ) -> SampledLoss:
        """Return `(loss, logits, samples)`. Without `key` or `negatives`, draw from `self.rngs`."""
        if key is None and negatives is None:
            ids = as_ids(labels, self.num_classes, get_static_padding(self.padding_idx), "labels")
            key = _fold_in_labels(self.rngs(), ids)
        return self._get_loss_function()(
            x,
            labels,
            *self._get_tables(),
            sampler=self.sampler.get_value(),
            key=key,
            num_sampled=self.num_sampled,
            negatives=negatives,
            shared=self.shared,
            sample_weight=sample_weight,
            remove_hits=self.remove_hits,
            padding_idx=self.padding_idx,
            temperature=self.temperature,
            normalize=self.normalize,
        )

    def logits(self, x: Float[Array, "B D"]) -> Float[Array, "B V"]:
        """Return the logits of all classes, for evaluation. Their gradient is dense."""
        return _compute_all_logits(*self._prepare_operands(x))

    def top_k(
        self, x: Float[Array, "B D"], k: int, *, exclude: Ragged | None = None
    ) -> tuple[Float[Array, "B k"], Int32[Array, "B k"]]:
        """Apply `rowax.top_k` to the logits. The result never contains `padding_idx`."""
        inputs, weight, bias = self._prepare_operands(x)
        if self.padding_idx is not None and 0 <= self.padding_idx < self.num_classes:
            biases = jnp.zeros(self.num_classes) if bias is None else _get_all_biases(bias)
            bias = biases.at[self.padding_idx].set(-jnp.inf)
        return top_k(inputs, weight, k, bias=bias, exclude=exclude)

    def _get_loss_function(self) -> Callable[..., SampledLoss]:
        return sampled_softmax

    def _prepare_operands(self, x: ArrayLike) -> tuple[Array, TableLike, TableLike | None]:
        inputs, weight, bias = check_layer(x, *self._get_tables())
        if self.normalize:
            inputs, weight = jax.tree.map(normalize_rows, (inputs, weight))
        return inputs, weight, bias

    def _get_tables(self) -> tuple[TableLike, TableLike | None]:
        return self.weight.get_value(), None if self.bias is None else self.bias.get_value()


class SampledSoftmax(_SampledLayer):
    """`rowax.sampled_softmax` as a layer, with the parameters `weight[V, D]` and `bias[V]`.

    `layer(x, labels)` trains; `layer.logits(x)` and `layer.top_k(x, k)` evaluate. The sampler is
    uniform by default. The negatives depend on the labels and on a stream of keys forked
    from `rngs.negatives`, so a new batch gets new ones even if a step discards the stream's state.

    Example:
        >>> from flax import nnx
        >>> layer, x = rx.nn.SampledSoftmax(1000, 8, rngs=nnx.Rngs(0)), jnp.ones((2, 8))
        >>> layer(x, [7, 3]).loss.shape, layer.logits(x).shape, layer.top_k(x, 5)[1].shape
        ((2,), (2, 1000), (2, 5))
    """


class NCE(_SampledLayer):
    """`rowax.nce` as a layer. Its methods and other keywords are those of `SampledSoftmax`.

    NCE learns logits that are log-probabilities, so the bias starts at `-log(num_classes)`, times
    the temperature.

    Example:
        >>> from flax import nnx
        >>> layer = rx.nn.NCE(1000, 8, sampler=rx.samplers.LogUniform(1000), rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 8)), [7, 3]).samples.shape
        (2, 11)
    """

    def __init__(
        self,
        num_classes: int,
        features: int,
        *,
        remove_hits: bool = False,
        score: Score = "logit",
        **options: Any,
    ) -> None:
        uniform = -math.log(max(num_classes, 1)) * options.get("temperature", 1)
        options.setdefault("bias_init", jax.nn.initializers.constant(uniform))
        super().__init__(num_classes, features, remove_hits=remove_hits, **options)
        self.score = score

    def _get_loss_function(self) -> Callable[..., SampledLoss]:
        return functools.partial(nce, score=self.score)


@jax.jit(inline=True)
def _fold_in_labels(key: PRNGKeyArray, labels: Array | Ragged) -> PRNGKeyArray:
    """Fold a hash of `labels` and their order into `key`. Padding rows do not affect it."""
    labels = replicate_tree(labels)
    inner = labels.innermost if isinstance(labels, Ragged) else None
    values = (labels if inner is None else inner.values).astype(jnp.uint32)
    hashes = hash_counter(values, jnp.arange(values.size, dtype=jnp.uint32).reshape(values.shape))
    hashes = hashes if inner is None else mask_rows(inner.mask, hashes)
    return jax.random.fold_in(key, hashes.sum(dtype=jnp.uint32))


@jax.jit
def _compute_all_logits(
    x: Array, weight: TableLike, bias: TableLike | None
) -> Float[Array, "... V"]:
    logits = compute_all_products(x, weight)
    if bias is None:
        return logits
    return logits + lax.broadcast_to_rank(_get_all_biases(bias), logits.ndim)


def _get_all_biases(bias: TableLike) -> Float[Array, " V"]:
    return replicate_tree(get_stored_rows(bias))[: bias.shape[0]].ravel()
