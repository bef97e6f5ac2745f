"""Distributions over classes, from which the sampled losses draw their negatives.

A float32 has 24 bits, too few to reach each of 2**31 classes. So the built-in samplers make every
draw from random 32-bit integers, with integer arithmetic that needs no x64.
"""

import abc
import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int, Int32, Int64, PRNGKeyArray, Real, UInt32

from rowax._src.containers.host import INT32_MAX, as_array, as_integers
from rowax._src.containers.ids import as_ids, as_kernel_ids
from rowax._src.kernels import gather_rows, is_in_range, threefry

Bits = UInt32[Array, "..."]

# A base-2 logarithm below 32, in fixed point, leaves this many bits for its fraction.
_FRACTION_BITS = 27
# Over a relative range of 2**-12, the density's slope and float32 rounding are negligible.
_LEADING_BITS = 12
# The mass of one slot of the alias table. Integer masses keep its running sums exact.
_SLOT = 2**32
_CHUNK, _ALIGNMENT = 1 << 15, 64


class Sampler(Protocol):
    """Any pytree with these three members is a sampler. It need not inherit from anything."""

    @property
    def num_classes(self) -> int:
        """V."""

    def sample(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Int[Array, "..."]:
        """Draw an array of `shape` independent ids from `[0, V)`."""

    def log_prob(self, ids: Int[Array, "..."]) -> Float[Array, "..."]:
        """Return the natural logarithm of each id's probability."""


def check_sampler(sampler: Sampler, num_classes: int) -> None:
    if not all(hasattr(sampler, name) for name in ("num_classes", "sample", "log_prob")):
        raise TypeError(
            "sampler must have num_classes, sample and log_prob, as rowax.samplers.Uniform(V) "
            f"does, but is a {type(sampler).__name__}."
        )
    # A user's pytree may store `num_classes` as a leaf, which jit then traces.
    if not isinstance(size := sampler.num_classes, jax.core.Tracer) and size != num_classes:
        raise ValueError(f"sampler.num_classes is {size}, but weight has {num_classes} rows.")


def check_num_sampled(num_sampled: int) -> int:
    if operator.index(num_sampled) < 1:
        raise ValueError(f"num_sampled must be at least 1, but is {num_sampled}.")
    return operator.index(num_sampled)


def draw_samples(sampler: Sampler, key: PRNGKeyArray, shape: tuple[int, ...]) -> Int[Array, "..."]:
    """Call `sampler.sample` and validate the result, since `sampler` may be user-defined."""
    ids = as_integers(sampler.sample(key, shape), "The sampler's draws")
    if ids.shape != shape:
        raise ValueError(f"sampler.sample must return shape {shape}, but returned {ids.shape}.")
    return ids


def get_log_probs(sampler: Sampler, ids: Int[Array, "..."]) -> Float[Array, "..."]:
    logs = as_array(sampler.log_prob(ids))
    if logs.shape != ids.shape:
        raise ValueError(f"sampler.log_prob gave shape {logs.shape} for ids of shape {ids.shape}.")
    return logs


class _BuiltInSampler(abc.ABC):
    """Validates and jits the two formulas that each built-in sampler defines."""

    num_classes: int
    _integers_per_draw = 2

    def sample(self, key: PRNGKeyArray, shape: int | Sequence[int] = ()) -> Int32[Array, "..."]:
        """Draw an array of `shape` independent ids from `[0, num_classes)`."""
        sizes = tuple(shape) if isinstance(shape, Sequence) else (operator.index(shape),)
        return _sample_ids(self, key, sizes)

    def log_prob(self, ids: Int[ArrayLike, "..."] | Sequence[int]) -> Float[Array, "..."]:
        """Return each id's log probability. An invalid id raises on the host, or gives NaN."""
        return _compute_log_probs(self, as_ids(ids, self.num_classes))

    @abc.abstractmethod
    def _draw_ids(self, bits: Sequence[Bits]) -> Bits:
        """Compute ids from `_integers_per_draw` arrays of random 32-bit integers."""

    @abc.abstractmethod
    def _compute_log_probs(self, ids: Int32[Array, "..."]) -> Float[Array, "..."]:
        """Return log probabilities, which are undefined for invalid `ids`."""


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _sample_ids(
    sampler: _BuiltInSampler, key: PRNGKeyArray, shape: tuple[int, ...]
) -> Int32[Array, "..."]:
    return sampler._draw_ids(draw_bits(key, sampler._integers_per_draw, shape)).astype(jnp.int32)


@functools.partial(jax.jit, inline=True)
def _compute_log_probs(sampler: _BuiltInSampler, ids: Int[Array, "..."]) -> Float[Array, "..."]:
    ids = as_kernel_ids(ids, sampler.num_classes)
    is_valid = is_in_range(ids, sampler.num_classes)
    return jnp.where(is_valid, sampler._compute_log_probs(ids), jnp.nan)


@dataclasses.dataclass(frozen=True)
class _StaticSampler(_BuiltInSampler):
    num_classes: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "num_classes", operator.index(self.num_classes))
        if not 1 <= self.num_classes <= INT32_MAX:
            raise ValueError(f"num_classes must lie in [1, 2**31), but is {self.num_classes}.")


@jax.tree_util.register_static
class Uniform(_StaticSampler):
    """Each of `num_classes` classes has the same probability."""

    def _draw_ids(self, bits: Sequence[Bits]) -> Bits:
        return scale_to_bound(self.num_classes, bits[0], bits[1])

    def _compute_log_probs(self, ids: Int32[Array, "..."]) -> Float[Array, "..."]:
        return jnp.full(ids.shape, -math.log(self.num_classes), float)


@jax.tree_util.register_static
class LogUniform(_StaticSampler):
    """Zipf's law, for classes sorted by descending frequency: `q(c) = ln((c+2)/(c+1)) / ln(V+1)`.

    Example:
        >>> print(np.exp(rx.samplers.LogUniform(3).log_prob([0, 1, 2])).round(3))
        [0.5   0.292 0.208]
    """

    def _draw_ids(self, bits: Sequence[Bits]) -> Bits:
        # The rank c + 1 is 2**t, rounded down, for t uniform below log2(V + 1). Floats give only
        # its leading bits; the others are uniform.
        span = np.uint32(math.log2(self.num_classes + 1) * 2**_FRACTION_BITS)
        exponent = _multiply_high(bits[0], span)
        octave = exponent >> _FRACTION_BITS
        fraction = (exponent % 2**_FRACTION_BITS).astype(jnp.float32) / 2**_FRACTION_BITS
        leading = (jnp.exp2(fraction) * 2**_LEADING_BITS).astype(jnp.uint32)
        leading = jnp.clip(leading, 2**_LEADING_BITS, 2 ** (_LEADING_BITS + 1) - 1)
        free_bits = jnp.maximum(octave, _LEADING_BITS) - _LEADING_BITS
        first = leading >> (_LEADING_BITS + free_bits - octave) << free_bits
        first = jnp.minimum(first, self.num_classes)
        count = jnp.minimum(1 << free_bits, self.num_classes - first + 1)
        return first - 1 + _multiply_high(bits[1], count)

    def _compute_log_probs(self, ids: Int32[Array, "..."]) -> Float[Array, "..."]:
        step = jnp.log1p(1 / (ids.astype(float) + 1))
        return jnp.log(step / math.log(self.num_classes + 1))


@jax.tree_util.register_pytree_node_class
class Unigram(_BuiltInSampler):
    """Class `c` has a probability proportional to `counts[c] ** power`. A draw takes constant time.

    It is an alias table of 12 bytes per class, built on the host. Pass a large one to a jitted
    function as an argument: JAX compiles an array that is closed over into the program.

    Args:
        counts: `[V]` finite numbers, none negative and not all zero. A class with a count of
            zero is never drawn, whatever the power.
        power: 1 keeps the frequencies, and 0 makes them equal. The default is word2vec's.

    Example:
        >>> sampler = rx.samplers.Unigram([1, 0, 9], power=0.5)
        >>> print(np.exp(sampler.log_prob([0, 1, 2])).round(3))
        [0.25 0.   0.75]
    """

    _integers_per_draw = 3
    _slots: UInt32[Array, "V 2"]
    _log_probs: Float[Array, " V"]

    def __init__(
        self, counts: Real[ArrayLike, " V"] | Sequence[float], power: float = 0.75
    ) -> None:
        if not math.isfinite(power):
            raise ValueError(f"power must be finite, but is {power}.")
        masses, logs = _compute_masses_and_logs(_validate_counts(counts), power)
        slots = _build_alias_table(masses)
        with jax.ensure_compile_time_eval():
            self._slots, self._log_probs = jax.device_put((slots, logs))

    @property
    def num_classes(self) -> int:  # type: ignore[override]
        return self._log_probs.shape[-1]

    def _draw_ids(self, bits: Sequence[Bits]) -> Bits:
        slot = scale_to_bound(self.num_classes, bits[0], bits[1])
        threshold, alias = jnp.moveaxis(gather_rows(self._slots, slot), -1, 0)
        return jnp.where(bits[2] < threshold, slot, alias)

    def _compute_log_probs(self, ids: Int32[Array, "..."]) -> Float[Array, "..."]:
        return gather_rows(self._log_probs, ids)

    def __repr__(self) -> str:
        return f"Unigram({self._log_probs!r})"

    def tree_flatten(self) -> tuple[tuple[Array, Array], None]:
        return (self._slots, self._log_probs), None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Sequence[Array]) -> Self:
        sampler = object.__new__(cls)
        sampler._slots, sampler._log_probs = leaves
        return sampler


def _validate_counts(counts: ArrayLike | Sequence[float]) -> Real[np.ndarray, " V"]:
    if isinstance(counts, jax.core.Tracer):
        raise TypeError("Unigram is built on the host. Build it outside jit and pass it in.")
    counts = np.asarray(counts)
    if counts.ndim != 1 or not 1 <= len(counts) <= INT32_MAX:
        raise ValueError(f"counts must be [V] with V in [1, 2**31), but have shape {counts.shape}.")
    if not np.can_cast(counts.dtype, np.float64, "same_kind"):
        raise TypeError(f"counts must be real numbers, but have dtype {counts.dtype}.")
    largest = counts.max()
    if not (counts.min() >= 0 and largest < math.inf):
        index = np.argmin((counts >= 0) & (counts < math.inf))
        raise ValueError(f"counts must be finite and >= 0, but counts[{index}] is {counts[index]}.")
    if largest == 0:
        raise ValueError("counts are all zero. At least one must be positive.")
    return counts


def _make_chunks(size: int) -> list[slice]:
    """Split `range(size)` into slices. Allocating large temporaries would dominate the time."""
    return [slice(start, start + _CHUNK) for start in range(0, size, _CHUNK)]


def _allocate_aligned(size: int, dtype: DTypeLike) -> np.ndarray:
    """Allocate an uninitialized array that JAX can use on CPU without a copy."""
    length = size * np.dtype(dtype).itemsize
    memory = np.empty(length + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:length].view(dtype)


def _compute_masses_and_logs(
    counts: Real[np.ndarray, " V"], power: float
) -> tuple[Int64[np.ndarray, " V"], Float[np.ndarray, " V"]]:
    """Return each class's integer mass, out of `V * _SLOT`, and its log probability."""
    logs, chunks = _allocate_aligned(len(counts), np.float64), _make_chunks(len(counts))
    for chunk in chunks:
        values = counts[chunk].astype(np.float64)
        logs[chunk] = np.where(values == 0, -math.inf, power * np.log(values + (values == 0)))
    logs -= logs.max()
    total = math.fsum(np.exp(logs[chunk]).sum() for chunk in chunks)
    masses, log_probs = logs.view("<i8"), _allocate_aligned(len(counts), jnp.result_type(float))
    for chunk in chunks:
        log_probs[chunk] = logs[chunk] - math.log(total)
        masses[chunk] = np.rint(np.exp(logs[chunk]) * (len(counts) * _SLOT / total))
    masses[masses.argmax()] += len(masses) * _SLOT - int(masses.sum())
    return masses, log_probs


def _build_alias_table(masses: Int64[np.ndarray, " V"]) -> UInt32[np.ndarray, "V 2"]:
    """Build Walker's alias table: for each slot, its threshold and its alias class.

    Classes with a mass of at least `_SLOT` (heavy) fill the slots of the others (light) in order.
    Each heavy class ends below `_SLOT`, and the next one fills its slot. So two prefix sums give
    every pairing. The table is written over the masses, whose low halves are the light classes'
    thresholds.
    """
    is_heavy = masses >= _SLOT
    heavy = np.flatnonzero(is_heavy)
    surplus = masses[heavy]
    np.cumsum(np.subtract(surplus, _SLOT, out=surplus), out=surplus)
    slots = masses.view("<u4").reshape(-1, 2)
    thresholds, aliases = slots.T
    aliases[heavy], transferred = heavy, 0
    for chunk in _make_chunks(len(masses)):
        light = chunk.start + np.flatnonzero(~is_heavy[chunk])
        deficit = np.cumsum(np.append(transferred, _SLOT - masses[light]))
        first, last = np.searchsorted(surplus, deficit[[0, -1]], "right")
        exhausted, filled = heavy[first:last], np.searchsorted(deficit, surplus[first:last])
        donors = heavy.take(np.arange(first, last + 1), mode="clip")
        aliases[light] = np.repeat(donors, np.diff(filled, prepend=0, append=len(light)))
        excess, transferred = deficit[filled] - surplus[first:last], deficit[-1]
        # A full slot's threshold wraps to 0, so it aliases itself.
        thresholds[exhausted] = _SLOT - excess
        aliases[exhausted] = np.where(excess > 0, donors[1:], exhausted)
    return slots


def draw_bits(key: PRNGKeyArray, count: int, shape: tuple[int, ...]) -> list[Bits]:
    """Draw `count` arrays of independent 32-bit integers."""
    seed = jax.random.key_data(key)
    if seed.shape != (2,):  # Not a Threefry key. For several keys, the next line raises.
        seed = jax.random.bits(key, (2,), jnp.uint32)
    even = count + count % 2
    bits = threefry(seed, pairs=even // 2 * math.prod(shape))
    return list(bits.reshape(even, *shape))[:count]


def _multiply_high(left: Bits, right: Bits | np.uint32) -> Bits:
    """Return the high 32 bits of the product. `lax.mulhi` does not compile for several devices."""
    left_high, left_low = left >> 16, left & 0xFFFF
    right_high, right_low = right >> 16, right & 0xFFFF
    first = left_high * right_low + (left_low * right_low >> 16)
    second = left_low * right_high + (first & 0xFFFF)
    return left_high * right_high + (first >> 16) + (second >> 16)


def scale_to_bound(bound: int, high: Bits, low: Bits) -> Bits:
    """Map the 64-bit fraction `0.high low` to a uniform integer in `[0, bound)`.

    `jax.random.randint` takes 32 bits modulo a large bound, which favours some ids by up to half.
    """
    factor = np.uint32(bound)
    middle = high * factor
    carry = middle + _multiply_high(low, factor) < middle
    return _multiply_high(high, factor) + carry.astype(jnp.uint32)
