"""Python's operators for `Ragged`, each defined as `Ragged.map` of an operation on one row."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rowax._src.containers.host import as_array, narrow_integers

_Operation = Callable[[Any, Any], Any]
_SHARED_OPERAND_TYPES = (jax.Array, np.ndarray, np.generic, int, float, complex, list, tuple)


def _apply_binary(operation: _Operation, ragged: Any, other: Any, is_matmul: bool) -> Any:
    """Apply `operation(row, other)` to each row. A `Ragged` `other` supplies its matching row."""
    if isinstance(other, RowArithmetic):
        return ragged.map(jax.vmap(operation), other)
    if getattr(other, "__jax_array__", None):  # Such as `nnx.Param`.
        other = other.__jax_array__()
    if not isinstance(other, _SHARED_OPERAND_TYPES):
        return NotImplemented
    if isinstance(other, np.ndarray | list | tuple):
        other = jnp.asarray(narrow_integers(as_array(other), "The operand's values"))
    row_shape = ragged.innermost.values.shape[1:]
    if not is_matmul and jnp.ndim(other) > len(row_shape):
        raise ValueError(
            f"An array operand is broadcast against each row, of shape {row_shape}, but has shape "
            f"{other.shape}. For one item per sequence use x.broadcast_to_rows(array), and for "
            "one per row x.with_values(array)."
        )
    return ragged.map(jax.vmap(lambda row: operation(row, other)))


def _make_binary(operation: _Operation, *, reflected: bool = False) -> Callable[[Any, Any], Any]:
    ordered = (lambda row, other: operation(other, row)) if reflected else operation
    return lambda self, other: _apply_binary(ordered, self, other, operation is operator.matmul)


def _make_binary_pair(operation: _Operation) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _make_binary(operation), _make_binary(operation, reflected=True)


def _make_unary(operation: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda self: self.map(operation)


class RowArithmetic:
    """The operators of `Ragged`, its only subclass."""

    __slots__ = ()
    __array_ufunc__ = None  # NumPy then defers to the reflected operators.
    __hash__ = object.__hash__

    __add__, __radd__ = _make_binary_pair(operator.add)
    __sub__, __rsub__ = _make_binary_pair(operator.sub)
    __mul__, __rmul__ = _make_binary_pair(operator.mul)
    __truediv__, __rtruediv__ = _make_binary_pair(operator.truediv)
    __floordiv__, __rfloordiv__ = _make_binary_pair(operator.floordiv)
    __mod__, __rmod__ = _make_binary_pair(operator.mod)
    __pow__, __rpow__ = _make_binary_pair(operator.pow)
    __matmul__, __rmatmul__ = _make_binary_pair(operator.matmul)
    __and__, __rand__ = _make_binary_pair(operator.and_)
    __or__, __ror__ = _make_binary_pair(operator.or_)
    __xor__, __rxor__ = _make_binary_pair(operator.xor)
    __lt__, __gt__ = _make_binary_pair(operator.lt)
    __le__, __ge__ = _make_binary_pair(operator.le)
    __eq__ = _make_binary(operator.eq)
    __ne__ = _make_binary(operator.ne)
    __neg__ = _make_unary(operator.neg)
    __pos__ = _make_unary(operator.pos)
    __abs__ = _make_unary(operator.abs)
    __invert__ = _make_unary(operator.invert)
