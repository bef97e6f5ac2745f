"""A row-sparse array."""

from __future__ import annotations

import contextlib
import enum
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int, Int32

from rowax._src import kernels
from rowax._src.containers import sparse_leaves
from rowax._src.containers.host import INT32_MAX, as_integers, check_id_range
from rowax._src.containers.ids import as_kernel_ids
from rowax._src.containers.sparse_leaves import HINT, Guard, Leaves, decode_leaves, encode_leaves
from rowax._src.containers.sparse_rounding import RoundingKey, add_rounded, is_narrow
from rowax._src.kernels import SKIP, Entries, as_matrix, get_sum_dtype, is_in_range, replicate_tree

if TYPE_CHECKING:
    from typing_extensions import TypeIs


class Form(enum.Enum):
    """The invariant of the ids in `SparseRows.entries`."""

    UNCOALESCED = "in any order, with repeats"
    DISTINCT = "each once, then padding entries with the id V, whose rows are undefined"
    DEFERRED = "stored as UNCOALESCED, and coalesced when `.ids` or `.values` is read"


class _DenseType(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    row_axes: int = 1

    @property
    def num_rows(self) -> int:
        return math.prod(self.shape[: self.row_axes])


class _HintMetaclass(type):
    """Puts the hint in the class repr, which JAX prints when a map pairs it with an array."""

    def __repr__(cls) -> str:
        return (
            "<class 'rowax.SparseRows': apply updates with optax.apply_updates; give optax.masked "
            f"a tree of booleans, not a function; {HINT}>"
        )


@jax.tree_util.register_pytree_with_keys_class
class SparseRows(metaclass=_HintMetaclass):
    """A `[V, ...]` array that is zero except in the listed rows. Repeated ids add up.

    It takes `+` and `-` with another `SparseRows` or with an array of its shape, and `*` and `/`
    by a scalar. As a pytree it has one float leaf, which stores the coalesced rows, and others that
    reject arithmetic. So it is coalesced when it enters or leaves a jitted function.

    Args:
        ids: `[N]` row indices. On the host, one outside `[0, V)` raises; on a device it turns its
            entry into padding.
        values: `[N, ...]` floats.
        num_rows: V.

    Example:
        >>> rows = rx.SparseRows([2, 0, 2], [[1.0], [5.0], [2.0]], 4)
        >>> rows.to_dense().tolist()
        [[5.0], [0.0], [3.0], [0.0]]
    """

    # An instance is built from entries or from pytree leaves, and derives the other on demand.
    __slots__ = (
        "__weakref__",
        "_dense",
        "_entries",
        "_key_source",
        "_leaves",
        "cached_sum",
        "form",
        "total_norms",
    )
    __array_ufunc__ = None  # NumPy then leaves `array + rows` to `__radd__`.
    _dense: _DenseType
    _entries: Entries | None
    _leaves: Leaves | None
    _key_source: Array | None  # The rounding key, or the `ids` leaf that stores it.
    form: Form
    # If these rows are one chunk of a gradient, the L1 norm and the squared L2 norm of all chunks.
    total_norms: tuple[Array, Array]
    cached_sum: tuple[Array, Array]  # An optimizer may set it: a table, and that plus these rows.

    def __init__(
        self, ids: Int[ArrayLike, " N"] | Sequence[int], values: Any, num_rows: int
    ) -> None:
        num_rows = operator.index(num_rows)
        if not 0 <= num_rows <= INT32_MAX:
            raise ValueError(f"num_rows must lie in [0, 2**31), but is {num_rows}.")
        row_ids, values = as_integers(ids, "ids"), jnp.asarray(values)
        if row_ids.ndim != 1 or values.shape[:1] != row_ids.shape:
            raise ValueError(
                f"ids must be [N] and values [N, ...], but they are {row_ids.shape} and "
                f"{values.shape}."
            )
        if isinstance(row_ids, np.ndarray):
            check_id_range(row_ids, num_rows)
        if jnp.issubdtype(values.dtype, jnp.complexfloating):
            raise TypeError(f"values must be real, but have dtype {values.dtype}.")
        if not jnp.issubdtype(values.dtype, jnp.floating):
            values = values.astype(float)
        self._dense = _DenseType((num_rows, *values.shape[1:]), values.dtype)
        entries = Entries(as_kernel_ids(row_ids, num_rows), None, None, as_matrix(values))
        self._entries, self._leaves, self.form = replicate_tree(entries), None, Form.UNCOALESCED
        self._key_source = None

    @classmethod
    def from_entries(
        cls,
        entries: Entries,
        shape: Sequence[int],
        dtype: DTypeLike,
        form: Form = Form.UNCOALESCED,
        *,
        row_axes: int = 1,
    ) -> SparseRows:
        """Wrap kernel `entries`, whose block may have a wider type than `dtype`."""
        rows = object.__new__(cls)
        rows._dense = _DenseType(tuple(shape), jnp.dtype(dtype), row_axes)
        rows._entries, rows._leaves, rows.form = replicate_tree(entries), None, form
        rows._key_source = None
        return rows

    @property
    def entries(self) -> Entries:
        if self._entries is not None:
            return self._entries
        if self._stack_shape:
            raise ValueError(
                "This is a stack of SparseRows from vmap or scan. Use it under jax.vmap, or call "
                ".to_dense()."
            )
        return decode_leaves(self._as_leaves(), self.shape_by_rows)

    def with_entries(self, entries: Entries, form: Form | None = None) -> SparseRows:
        """Return a `SparseRows` of this shape and dtype with other `entries`."""
        form = form or self.form
        rows = self.from_entries(entries, self.shape, self.dtype, form, row_axes=self.row_axes)
        rows._key_source = self._key_source
        return rows

    def with_rounding_key(self, key: RoundingKey | None) -> SparseRows:
        """Return these rows with the key by which their sum with a narrow table is rounded."""
        rows = self.with_entries(self.entries)
        rows._key_source = key
        return rows

    def get_rounding_key(self, dtype: DTypeLike) -> RoundingKey | None:
        """Return the key for a table of `dtype`, or None if the sum is rounded to the nearest."""
        if self._key_source is None or not is_narrow(dtype):
            return None
        return sparse_leaves.get_rounding_key(self._key_source)

    def with_row_axes(self, row_axes: int) -> SparseRows:
        """Return the same array with entries split, so that ids index at least `row_axes` axes."""
        if row_axes <= self.row_axes:
            return self
        parts = math.prod(self.shape[self.row_axes : row_axes])
        split = kernels.split_entries(self.entries, self.num_rows, parts)
        rows = self.with_entries(split)
        rows._dense = self._dense._replace(row_axes=row_axes)
        return rows

    @property
    def row_axes(self) -> int:
        """The leading axes over which ids count rows: 1, or 2 for a stack of tables `[F, V, D]`."""
        return self._dense.row_axes

    @property
    def num_rows(self) -> int:
        """V, or `F * V` for a stack of tables."""
        return self._dense.num_rows

    @property
    def shape_by_rows(self) -> tuple[int, ...]:
        """`shape` with all rows on the first axis, at the same rank: `[F * V, 1, D]` in a stack."""
        return (self.num_rows, *[1] * (self.row_axes - 1), *self._dense.shape[self.row_axes :])

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense array."""
        return (*self._stack_shape, *self._dense.shape)

    @property
    def _stack_shape(self) -> tuple[int, ...]:
        """The leading axes that `vmap` and `scan` add to the leaves."""
        stored = getattr(self._leaves and self._leaves.values, "shape", ())
        return stored[: -len(self._dense.shape)]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self._dense.dtype

    @property
    def ids(self) -> Int32[Array, " N"]:
        """The row of each entry. Padding entries, as for `padding_idx`, have the id `num_rows`."""
        return self._map_stack(lambda x: as_kernel_ids(x._resolve_entries().ids, x.num_rows))

    @property
    def values(self) -> Float[Array, "N ..."]:
        """The value that each entry adds to its row. Padding entries are zero."""
        return self._map_stack(lambda rows: _compute_values(rows._resolve_entries(), rows._dense))

    def coalesce(self) -> SparseRows:
        """Return the same array in `min(N, V)` entries: distinct ascending ids, then padding.

        >>> rx.SparseRows([2, 0, 2], [1.0, 5.0, 2.0], 4).coalesce()
        SparseRows(ids=[0 2 4], values=[5. 3. 0.], num_rows=4)
        """
        return self._map_stack(
            lambda rows: rows.with_entries(_sum_repeats(rows.entries, rows.num_rows), Form.DISTINCT)
        )

    def to_dense(self) -> Float[Array, "V ..."]:
        """Return the dense array. Repeated ids are summed in at least float32."""
        return self._map_stack(lambda rows: _to_dense(rows.entries, rows._dense))

    def __add__(self, other: Any) -> Any:
        if isinstance(other, int | float) and other == 0:  # So that `sum` works.
            return self
        if not isinstance(other, SparseRows | jax.Array | np.ndarray):
            return NotImplemented
        if other.shape != self.shape:
            raise ValueError(f"Cannot add shape {other.shape} to SparseRows of shape {self.shape}.")
        if hasattr(self, "cached_sum") and other is self.cached_sum[0]:
            return self.cached_sum[1]
        if not isinstance(other, SparseRows):
            entries, distinct = self.entries, self.form is Form.DISTINCT
            if (key := self.get_rounding_key(other.dtype)) is not None:
                return add_rounded(self.num_rows, distinct, other, entries, key)
            return _add_to_table(other, entries, distinct)
        axes, dtype = max(self.row_axes, other.row_axes), jnp.promote_types(self.dtype, other.dtype)
        entries = concatenate_entries([rows.with_row_axes(axes).entries for rows in (self, other)])
        total = self.from_entries(entries, self.shape, dtype, row_axes=axes)
        total._key_source = other._key_source if self._key_source is None else self._key_source
        return total

    __radd__ = __add__

    def __neg__(self) -> SparseRows:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __mul__(self, scalar: ArrayLike) -> SparseRows:
        return self._apply_scalar(operator.mul, scalar)

    __rmul__ = __mul__

    def __truediv__(self, scalar: ArrayLike) -> SparseRows:
        return self._apply_scalar(operator.truediv, scalar)

    def __pow__(self, _: Any) -> NoReturn:
        raise TypeError(f"Repeated ids must be summed before a power is taken: {HINT}.")

    def _apply_scalar(
        self, operation: Callable[[Array, Array], Array], scalar: ArrayLike
    ) -> SparseRows:
        if isinstance(scalar, SparseRows) or jnp.ndim(scalar) != 0:
            raise TypeError(
                "SparseRows can be multiplied or divided only by a scalar. For anything else, call "
                ".to_dense() or work on .coalesce().values."
            )

        def scale_rows(rows: SparseRows) -> SparseRows:
            entries = rows.entries
            sum_dtype = get_sum_dtype(entries.block.dtype)
            factor = jnp.asarray(scalar, sum_dtype)
            # The block is larger than the scales, and among distinct rows it may be mostly padding.
            if entries.scale is not None or rows.form is Form.DISTINCT:
                scale = operation(get_scales(entries), factor)
                return rows.with_entries(entries._replace(scale=scale))
            block = operation(entries.block.astype(sum_dtype), factor)
            return rows.with_entries(entries._replace(block=block))

        return self._map_stack(scale_rows)

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise TypeError("SparseRows is not converted implicitly. Call .to_dense().")

    def __repr__(self) -> str:
        parts = jax.tree.leaves(self._entries or self._leaves)
        if not any(isinstance(part, jax.core.Tracer) for part in parts):
            with contextlib.suppress(ValueError):  # The leaves may be invalid after a map.
                return f"SparseRows(ids={self.ids}, values={self.values}, num_rows={self.num_rows})"
        stored = self._entries.block if self._entries else self._as_leaves().values
        return f"SparseRows({stored!r}, num_rows={self.num_rows})"

    def _map_stack(self, read: Callable[[SparseRows], Any]) -> Any:
        return jax.vmap(lambda x: x._map_stack(read))(self) if self._stack_shape else read(self)

    def _resolve_entries(self) -> Entries:
        return (self.coalesce() if self.form is Form.DEFERRED else self).entries

    def _as_leaves(self) -> Leaves:
        if self._leaves is not None:
            return self._leaves
        values, ids = encode_leaves(self.entries, self.shape_by_rows, self._key_source)
        leaves = Leaves(values, Guard.from_rank(self.ndim, self, values, ids), ids)
        if not isinstance(values, jax.core.Tracer):  # This object may outlive the current trace.
            self._leaves = leaves
        return leaves

    def tree_flatten(self) -> tuple[Leaves, _DenseType]:
        return self._as_leaves(), self._dense

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], _DenseType]:
        keys = map(jax.tree_util.GetAttrKey, Leaves._fields)
        return list(zip(keys, self._as_leaves(), strict=True)), self._dense

    @classmethod
    def tree_unflatten(cls, dense: _DenseType, children: Sequence[Any]) -> Any:
        values, guard, ids = children
        # A label or a reduction represents the full array, so it must match the parameters' tree.
        # Python booleans stay separate: Equinox partitions a tree by them, leaf by leaf.
        is_label = isinstance(values, str) and all(x in (None, values) for x in children)
        is_array = isinstance(values, jax.Array | np.ndarray | np.generic)
        if is_label or isinstance(values, float) or (is_array and not values.ndim):
            return values
        if isinstance(guard, Guard):
            origin, *originals = guard.get_referents() or [None]
            if origin is not None and originals[0] is values and originals[1] is ids:
                return origin  # Its entries cost less to use than the coalesced rows.
        elif isinstance(guard, jax.Array | np.ndarray):
            new_guard = Guard.from_rank(len(dense.shape))
            if (guard.shape, guard.dtype) == (new_guard.shape, new_guard.dtype):
                guard = new_guard
        rows = object.__new__(cls)
        rows._dense, rows._entries, rows.form = dense, None, Form.DISTINCT
        rows._leaves, rows._key_source = Leaves(values, guard, ids), ids
        return rows


def is_sparse(value: object) -> TypeIs[SparseRows]:
    return isinstance(value, SparseRows)


def map_sparse(function: Callable[[SparseRows], Any], tree: Any) -> Any:
    """Apply `function` to each `SparseRows` in `tree`, and keep the other leaves."""
    return jax.tree.map(lambda x: function(x) if is_sparse(x) else x, tree, is_leaf=is_sparse)


def get_scales(entries: Entries) -> Float[Array, " N"]:
    """Return each entry's scale, which defaults to 1."""
    if entries.scale is None:
        return jnp.ones(entries.ids.shape, get_sum_dtype(entries.block.dtype))
    return entries.scale


def concatenate_entries(lists: Sequence[Entries]) -> Entries:
    if len(lists) == 1:
        return lists[0]
    ids, sources, stored_scales, blocks = zip(*lists, strict=True)
    block = jnp.concatenate(blocks, dtype=get_sum_dtype(*(block.dtype for block in blocks)))
    source = scale = None
    if any(part is not None for part in sources):
        starts = np.cumsum([0, *(part.shape[0] for part in blocks)], dtype=object)
        shifted = [
            jnp.where(is_in_range(x.sources, x.block.shape[0]), x.sources + start, SKIP)
            for x, start in zip(lists, starts, strict=False)
        ]
        source = jnp.concatenate(shifted)
    if any(part is not None for part in stored_scales):
        scale = jnp.concatenate(list(map(get_scales, lists)), dtype=block.dtype)
    return Entries(jnp.concatenate(ids), source, scale, block)


_sum_repeats = jax.jit(sparse_leaves.sum_repeats, static_argnums=1)


@functools.partial(jax.jit, static_argnums=1)
def _compute_values(entries: Entries, dense: _DenseType) -> Float[Array, "N ..."]:
    is_valid = is_in_range(entries.ids, dense.num_rows)
    values = kernels.take(entries.block, jnp.where(is_valid, entries.sources, SKIP))
    if entries.scale is not None:
        values = values * jnp.where(is_valid, entries.scale, 0)[:, None]
    return values.astype(dense.dtype).reshape(is_valid.shape[0], *dense.shape[dense.row_axes :])


@functools.partial(jax.jit, static_argnums=1)
def _to_dense(entries: Entries, dense: _DenseType) -> Float[Array, "V ..."]:
    return kernels.scatter(entries, num_rows=dense.num_rows, dtype=dense.dtype).reshape(dense.shape)


@functools.partial(jax.jit, static_argnums=2)
def _add_to_table(
    table: Float[Array, "V ..."], rows: Entries, distinct: bool
) -> Float[Array, "V ..."]:
    """Add `rows` to `table`. As with `table.at[ids].add`, a float table keeps its dtype."""
    if not jnp.issubdtype(table.dtype, jnp.floating):
        table = table.astype(get_sum_dtype(rows.block.dtype))
    return kernels.add(table, rows, distinct=distinct)
