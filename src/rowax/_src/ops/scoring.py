"""Validation and arithmetic for the operators that score queries against table rows."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from rowax._src.containers.host import as_array
from rowax._src.kernels import get_sum_dtype
from rowax._src.tables import TableLike, as_table

# The derivative of rsqrt overflows float32 slightly below this.
_MIN_SQUARED_NORM = 1e-24


def check_factors(inputs: Array, weight: TableLike, names: tuple[str, str]) -> None:
    """Raise unless `inputs @ weight.T` is a product of real matrices."""
    if inputs.ndim != 2 or weight.ndim != 2:
        raise ValueError(
            f"{names[0]} must be [B, D] and {names[1]} [V, D], but they are {inputs.shape} and "
            f"{weight.shape}. Flatten further batch axes, or use jax.vmap."
        )
    if inputs.shape[1] != weight.shape[1]:
        raise ValueError(
            f"{names[0]} has width {inputs.shape[1]}, but {names[1]} has width {weight.shape[1]}. "
            f"{names[1]} must be [V, D], with one row per class."
        )
    for name, array in zip(names, (inputs, weight), strict=True):
        if jnp.issubdtype(array.dtype, jnp.complexfloating):
            raise TypeError(f"{name} must be real, but has dtype {array.dtype}.")


def check_layer(
    x: ArrayLike,
    weight: TableLike,
    bias: TableLike | None,
    names: tuple[str, str] = ("x", "weight"),
) -> tuple[Float[Array, "B D"], TableLike, TableLike | None]:
    """Validate the operands of `x @ weight.T + bias`. Errors use `names` for the first two."""
    inputs, weight = as_array(x), as_table(weight)
    check_factors(inputs, weight, names)
    if bias is None:
        return inputs, weight, None
    bias = as_table(bias)
    if bias.shape[1:] not in ((), (1,)):
        raise ValueError(f"bias must be [V] or [V, 1], but has shape {bias.shape}.")
    if bias.shape[0] != weight.shape[0]:
        raise ValueError(f"bias has {bias.shape[0]} rows, but {names[1]} has {weight.shape[0]}.")
    return inputs, weight, bias


def check_temperature(temperature: ArrayLike) -> Float[Array | np.ndarray, ""] | None:
    """Return `temperature` as a scalar, or None for 1. A host value must be positive."""
    on_host = isinstance(temperature, int | float | np.generic | np.ndarray)
    value = np.asarray(temperature, float) if on_host else jnp.asarray(temperature)
    if value.shape != ():
        raise ValueError(f"temperature must be a scalar, but has shape {value.shape}.")
    if on_host and not value > 0:
        raise ValueError(f"temperature must be positive, but is {temperature}.")
    return None if on_host and value == 1 else value


@jax.jit(inline=True)
def normalize_rows(rows: Float[Array, "... D"]) -> Float[Array, "... D"]:
    """Scale `rows` to unit norm in at least float32. Zero rows stay zero, with finite gradients."""
    rows = rows.astype(get_sum_dtype(rows.dtype))
    squares = (rows * rows).sum(axis=-1, keepdims=True)
    return rows * lax.rsqrt(jnp.where(squares > _MIN_SQUARED_NORM, squares, 1))


def clip_log_probs(log_probs: Float[Array, "..."], dtype: np.dtype) -> Float[Array, "..."]:
    """Clip `log_probs` from below at the logarithm of the smallest normal number of `dtype`."""
    return jnp.maximum(log_probs.astype(dtype), math.log(jnp.finfo(dtype).tiny))
