"""Variable-length sequences packed into one array."""

from __future__ import annotations

import functools
import itertools
import math
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Int, Int32, Shaped

from rowax._src import kernels
from rowax._src.containers.host import as_array, as_integers, get_concrete, narrow_integers
from rowax._src.containers.row_arithmetic import RowArithmetic
from rowax._src.kernels import as_matrix, gather_rows, get_sum_dtype, mask_rows, mask_with_nan

_MAX_REPR_SEQUENCES = 6
_MAX_REPR_VALUES = 8
_MAX_REPR_WIDTH = 96


def round_up_capacity(size: int) -> int:
    """Return the smallest power of two that is at least `size`, to limit recompilation."""
    return 1 << max(int(size) - 1, 0).bit_length()


@jax.tree_util.register_pytree_with_keys_class
class Ragged(RowArithmetic):
    """B sequences packed contiguously: sequence `b` is `values[offsets[b]:offsets[b + 1]]`.

    Rows past `offsets[-1]` are padding. Operators ignore them and write zeros there, so batches
    of one capacity share a compiled program. NumPy inputs stay on the host until they are used.

    Arithmetic, comparison and bitwise operators and `@` apply to each row, as `map` does. The other
    operand is a scalar, an array that all rows share, or a `Ragged` of the same lengths.

    Args:
        values: `[capacity, ...]`, or a `Ragged` for sequences of sequences.
        offsets: `[B + 1]` integers that start at 0 and never decrease.

    Example:
        >>> words = rx.Ragged([4, 5, 6, 0], [0, 2, 2, 3])
        >>> words.to_lists()
        [[4, 5], [], [6]]
        >>> (10 * words + words).to_lists()
        [[44, 55], [], [66]]
    """

    __slots__ = ("offsets", "values")
    values: Any
    offsets: Any

    def __init__(self, values: Any, offsets: Int[ArrayLike, "B+1"] | Sequence[int]) -> None:
        self.values = _as_values(values)
        self.offsets = as_integers(offsets, "offsets")
        _check_offsets(self.offsets, count_rows(self.values))

    @classmethod
    def unchecked(cls, values: Any, offsets: Any) -> Ragged:
        """Wrap `values` and `offsets` without validation, which would synchronize with the host."""
        ragged = object.__new__(cls)
        ragged.values, ragged.offsets = values, offsets
        return ragged

    @classmethod
    def from_lists(cls, lists: Iterable[Any], capacity: int | None = None) -> Ragged:
        """Pack lists or arrays. The default capacity is the next power of two.

        Items that are themselves lists become rows if all have one length, and an inner level
        of sequences otherwise.

        >>> rx.Ragged.from_lists([[1, 2], [3]]).values
        array([1, 2, 3, 0], dtype=int32)
        """
        sequences = list(lists)
        if not all(hasattr(s, "__len__") and not isinstance(s, str) for s in sequences):
            raise TypeError("from_lists takes a list of sequences of numbers, as [[1, 2], [3]].")
        values = _concatenate_items(sequences)
        if capacity is None and not isinstance(values, Ragged):
            capacity = round_up_capacity(len(values))
        return cls.from_lengths(values, [len(sequence) for sequence in sequences], capacity)

    @classmethod
    def from_lengths(
        cls, values: Any, lengths: Int[ArrayLike, " B"] | Sequence[int], capacity: int | None = None
    ) -> Ragged:
        """Split `values` into sequences of `lengths` rows. The default capacity is `len(values)`.

        >>> rx.Ragged.from_lengths([1, 2, 3], [2, 1]).offsets
        array([0, 2, 3], dtype=int32)
        """
        values, counts = _as_values(values), as_integers(lengths, "lengths")
        if counts.ndim != 1:
            raise ValueError(f"lengths must have shape [B], but have {counts.shape}.")
        xp = counts.__array_namespace__()
        offsets = xp.concatenate([xp.zeros(1, np.int32), xp.cumsum(counts)])
        if capacity is not None and capacity > count_rows(values):
            _check_offsets(offsets, count_rows(values))
        return cls(values if capacity is None else _resize_values(values, capacity), offsets)

    @classmethod
    def from_arrow(cls, column: Any, capacity: int | None = None) -> Ragged:
        """Pack an Arrow list column. The default capacity is the next power of two.

        Inner lists become an inner level, and inner fixed-size lists become rows.

        >>> import pyarrow
        >>> rx.Ragged.from_arrow(pyarrow.array([[1, 2], [], [3]])).to_lists()
        [[1, 2], [], [3]]
        """
        values, levels = _flatten_arrow(column)
        for depth, lengths in reversed(list(enumerate(levels))):
            size = capacity if depth == 0 else None
            if size is None and not isinstance(values, Ragged):
                size = round_up_capacity(len(values))
            values = cls.from_lengths(values, lengths, size)
        return values

    @property
    def capacity(self) -> int:
        """The row count of `values`, including padding rows."""
        if isinstance(self.values, Ragged):
            return self.values.num_sequences
        return self.values.shape[self.offsets.ndim - 1]  # vmap and scan stack on leading axes.

    @property
    def num_sequences(self) -> int:
        """B. Unlike `len`, this may be a symbolic dimension."""
        return self.offsets.shape[-1] - 1

    @property
    def lengths(self) -> Int32[Array, " B"]:
        """The length of each sequence."""
        return self.offsets[..., 1:] - self.offsets[..., :-1]

    @property
    def mask(self) -> Bool[Array, " capacity"]:
        """True for the rows that belong to a sequence."""
        return jnp.arange(self.capacity) < self.offsets[..., -1:]

    @property
    def segment_ids(self) -> Int32[Array, " capacity"]:
        """The sequence of each row; B for padding rows, which `jax.ops.segment_sum` drops."""
        return kernels.get_segment_ids(jnp.asarray(self.offsets, jnp.int32), self.capacity)

    @property
    def positions(self) -> Int32[Array, " capacity"]:
        """Each row's index in its sequence; 0 for padding rows.

        >>> rx.Ragged.from_lists([[7, 7, 7], [], [7, 7]]).positions.tolist()
        [0, 1, 2, 0, 1, 0, 0, 0]
        """
        starts = gather_rows(jnp.asarray(self.offsets, jnp.int32), self.segment_ids)
        return jnp.where(self.mask, jnp.arange(self.capacity, dtype=jnp.int32) - starts, 0)

    def with_values(self, values: Any) -> Ragged:
        """Replace the innermost values with `values`, keeping the offsets of every level."""
        inner = self.values.with_values(values) if isinstance(self.values, Ragged) else values
        return Ragged.unchecked(inner, self.offsets)

    @property
    def innermost(self) -> Ragged:
        """The level that stores the array. Padding sequences of outer levels are empty in it."""
        return _get_inner_level(self).innermost if isinstance(self.values, Ragged) else self

    def map(self, fn: Callable[..., Array], *others: Ragged) -> Ragged:
        """Apply `fn` to the innermost `[capacity, ...]` values. It must treat rows independently.

        The contents of padding rows reach neither the result, which is zero there, nor a gradient.

        Args:
            fn: takes the values of this `Ragged`, and then those of each of `others`.
            *others: `Ragged`s of the same lengths and any capacity. Different lengths raise if
                they are concrete, and make the result NaN if they are traced.

        Example:
            >>> x = rx.Ragged.from_lists([[1, 5], [3]])
            >>> x.map(jnp.square).to_lists(), x.map(jnp.maximum, 6 - x).to_lists()
            ([[1, 25], [9]], [[5, 5], [3]])
        """
        comparisons = [x for other in others for x in _compare_lengths(self, other)]
        inner = self.innermost
        mask = inner.mask
        operands = (resize_rows(x.innermost.values, inner.capacity) for x in (self, *others))
        result = fn(*(_fill_padding_rows(mask, values) for values in operands))
        if (shape := jnp.shape(result))[:1] != mask.shape:
            raise ValueError(f"fn must keep the {inner.capacity} rows, but returned shape {shape}.")
        if comparisons:
            result = mask_with_nan(jnp.stack(comparisons).all(), result)
        return self.with_values(mask_rows(mask, result))

    def broadcast_to_rows(self, values: Shaped[ArrayLike, "B ..."]) -> Ragged:
        """Return a `Ragged` of these lengths, with `values[b]` in every row of sequence `b`.

        >>> rx.Ragged.from_lists([[0, 0], [], [0]]).broadcast_to_rows([7, 8, 9]).to_lists()
        [[7, 7], [], [9]]
        """
        if is_ragged(values):
            raise TypeError("values must be an array [B, ...], but is a Ragged.")
        array, capacity = jnp.asarray(_as_values(values)), self.capacity
        if array.shape[0] != self.num_sequences:
            raise ValueError(
                f"values must have one item for each of the {self.num_sequences} sequences, but "
                f"has shape {array.shape}."
            )
        matrix, offsets = kernels.replicate_tree((array, jnp.asarray(self.offsets, jnp.int32)))
        rows = kernels.broadcast_rows(as_matrix(matrix), offsets, None, None, capacity=capacity)
        rows = rows.reshape(capacity, *array.shape[1:])
        inner = self.values.broadcast_to_rows(rows) if is_ragged(self.values) else rows
        return Ragged.unchecked(inner, self.offsets)

    def astype(self, dtype: DTypeLike) -> Ragged:
        """Cast the values to `dtype`."""
        return self.map(lambda values: values.astype(dtype))

    def sum(self) -> Shaped[Array, ""]:
        """Sum all values outside the padding rows. `sequence_pool` gives one sum per sequence.

        >>> rx.Ragged([1, 2, 99], [0, 1, 2]).sum().item()
        3
        """
        levels = _get_levels(self)
        checks = [kernels.are_offsets_valid(jnp.asarray(x.offsets), x.capacity) for x in levels]
        total = mask_rows(levels[-1].mask, jnp.asarray(levels[-1].values)).sum()
        return mask_with_nan(jnp.stack(checks).all(), total)

    def mean(self) -> Shaped[Array, ""]:
        """Average all values outside the padding rows. The result is 0 if there are none.

        >>> rx.Ragged([1, 2, 99], [0, 1, 2]).mean().item()
        1.5
        """
        inner = self.innermost
        dtype = jnp.result_type(inner.values, float)
        total = self.with_values(jnp.asarray(inner.values, get_sum_dtype(dtype))).sum()
        count = jnp.asarray(inner.offsets[-1], total.dtype) * math.prod(inner.values.shape[1:])
        return (total / jnp.where(count == 0, 1, count)).astype(dtype)

    def to_lists(self) -> list[Any]:
        """Convert the sequences to Python lists."""
        offsets = np.asarray(self.offsets)
        _check_offsets(offsets, self.capacity)
        if isinstance(self.values, Ragged):
            rows = self.values.to_lists()
        else:
            rows = np.asarray(self.values)[: offsets[-1]].tolist()
        return [rows[start:end] for start, end in itertools.pairwise(offsets.tolist())]

    def __len__(self) -> int:
        return self.num_sequences

    def __bool__(self) -> bool:
        if any(getattr(leaf, "dtype", None) == np.bool_ for leaf in jax.tree.leaves(self)):
            raise ValueError(
                "The truth value of a boolean Ragged is ambiguous. Count its true values with "
                ".sum(), or compare two Raggeds with .to_lists()."
            )
        return len(self) > 0

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self)
        arrays = all(isinstance(leaf, jax.Array | np.ndarray) for leaf in leaves) and leaves
        if not arrays or self.offsets.ndim != 1 or any(get_concrete(x) is None for x in leaves):
            return f"Ragged(values={self.values!r}, offsets={self.offsets!r})"
        values = self.innermost.values
        row = f"{values.dtype}{list(values.shape[1:]) or ''}"
        texts = map(self._format_sequence, range(min(len(self), _MAX_REPR_SEQUENCES)))
        shorten = functools.partial(textwrap.shorten, width=_MAX_REPR_WIDTH, placeholder=" ...")
        lines = [f"  {shorten(text)}\n" for text in texts]
        ellipsis = "  ...\n" if len(self) > _MAX_REPR_SEQUENCES else ""
        usage = f"{self.offsets[-1]} of {self.capacity} rows used"
        return f"Ragged({len(self)} sequences of {row}, {usage}:\n{''.join(lines)}{ellipsis})"

    def _format_sequence(self, index: int) -> str:
        start, end = (int(offset) for offset in self.offsets[index : index + 2])
        if isinstance(self.values, Ragged):
            indices = range(start, min(end, start + _MAX_REPR_SEQUENCES, self.capacity))
            ellipsis = ["..."] if end - start > _MAX_REPR_SEQUENCES else []
            return f"[{', '.join([*map(self.values._format_sequence, indices), *ellipsis])}]"
        rows = np.asarray(self.values[start:end])
        return np.array2string(rows, separator=", ", precision=4, threshold=_MAX_REPR_VALUES)

    def tree_flatten(self) -> tuple[tuple[Any, Any], None]:
        return (self.values, self.offsets), None

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        key = jax.tree_util.GetAttrKey
        return [(key("values"), self.values), (key("offsets"), self.offsets)], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Sequence[Any]) -> Ragged:
        return cls.unchecked(*children)


def is_ragged(value: Any) -> bool:
    return isinstance(value, Ragged)


def _get_inner_level(nested: Ragged) -> Ragged:
    """Return `nested.values`, with the sequences past `nested.offsets[-1]` made empty."""
    inner, used_count = nested.values, nested.offsets[-1]
    on_host = isinstance(inner.offsets, np.ndarray) and isinstance(used_count, np.integer)
    xp: Any = np if on_host else jnp
    ends = xp.asarray(inner.offsets)
    return Ragged.unchecked(inner.values, xp.minimum(ends, ends[used_count]))


def _get_levels(ragged: Ragged) -> list[Ragged]:
    """Return all nesting levels, outermost first."""
    return [ragged, *(_get_levels(_get_inner_level(ragged)) if is_ragged(ragged.values) else ())]


def _compare_lengths(ragged: Ragged, other: Ragged) -> list[Bool[Array, ""]]:
    """Raise if concrete lengths differ. For each traced level, return whether they are equal."""
    if not is_ragged(other):
        raise TypeError(
            f"map takes Raggeds after fn, but got {type(other).__name__}. Let fn close over an "
            "array that all rows share, and wrap one with an item per row in x.with_values."
        )
    levels, other_levels = _get_levels(ragged), _get_levels(other)
    if len(levels) != len(other_levels) or ragged.num_sequences != other.num_sequences:
        raise ValueError(
            f"Ragged operands must have the same lengths, but one has {ragged.num_sequences} "
            f"sequences at nesting depth {len(levels)}, and another {other.num_sequences} at "
            f"depth {len(other_levels)}."
        )
    comparisons = []
    for level, other_level in zip(levels, other_levels, strict=True):
        if level.offsets is other_level.offsets:
            continue
        # Inner levels may differ in their number of padding sequences, which are empty.
        expected, actual = get_concrete(level.offsets), get_concrete(other_level.offsets)
        if expected is None or actual is None:
            indices = jnp.arange(level.num_sequences + 1)
            is_equal = gather_rows(jnp.asarray(other_level.offsets), indices) == level.offsets
            comparisons.append(is_equal.all())
            continue
        actual = actual.take(np.arange(len(expected)), mode="clip")
        if (expected != actual).any():
            index = (expected != actual).argmax() - 1
            raise ValueError(
                f"Ragged operands must have the same lengths, but sequence {index} has "
                f"{np.diff(expected)[index]} rows in one and {np.diff(actual)[index]} in another."
            )
    return comparisons


def resize_rows(values: ArrayLike, capacity: int) -> Array:
    """Truncate `values`, or pad them with `get_nan_value`, to `capacity` rows."""
    array = jnp.asarray(values)
    if array.shape[0] == capacity:
        return array
    padding = [(0, capacity - array.shape[0], 0)] + [(0, 0, 0)] * (array.ndim - 1)
    return lax.pad(kernels.replicate_tree(array), kernels.get_nan_value(array.dtype), padding)


@jax.jit(inline=True)
def _fill_padding_rows(mask: Bool[Array, " capacity"], values: Array) -> Array:
    """Copy the first row of `values` into each padding row, so that `fn` is defined on them.

    Zero cotangents times a NaN computed from a padding row would make weight gradients NaN. If all
    rows are padding, floats become distinct values in (0, 1), whose norm and variance are positive.
    """
    if any(jax.typeof(values).sharding.spec[:1]):  # A sharded axis cannot be sliced.
        values = kernels.replicate_tree(values)
    fallback = jnp.ones((), values.dtype)
    if jnp.issubdtype(values.dtype, jnp.floating):
        row_size = math.prod(values.shape[1:])
        fallback = 0.25 + 0.5 * jnp.arange(row_size).reshape(1, *values.shape[1:]) / row_size
    first_row = jnp.where(mask[:1].any(), values[:1], fallback.astype(values.dtype))
    return mask_rows(mask, values, lax.stop_gradient(first_row))


def count_rows(values: Any) -> int:
    return values.num_sequences if isinstance(values, Ragged) else values.shape[0]


def _as_values(values: Any) -> Any:
    if isinstance(values, Ragged):
        return values
    try:
        values = as_array(values)
    except ValueError:  # Lists of unequal length.
        values = np.empty(len(values), object)
    values = narrow_integers(values, "values")
    if values.ndim == 0 or (isinstance(values, np.ndarray) and values.dtype.kind in "OSU"):
        raise TypeError(
            f"values must be a numeric array [capacity, ...] or a Ragged, but have dtype "
            f"{values.dtype} and shape {values.shape}. To pack lists, use Ragged.from_lists."
        )
    return values


def _concatenate_items(sequences: list[Any]) -> Any:
    nonempty = [sequence for sequence in sequences if len(sequence)]
    if sequences and all(isinstance(s, jax.Array | np.ndarray) for s in nonempty or sequences):
        xp: Any = jnp if any(isinstance(s, jax.Array) for s in nonempty) else np
        if xp is jnp or len({s.dtype for s in nonempty}) > 1:  # Joining would wrap or round int64.
            nonempty = [narrow_integers(sequence, "values") for sequence in nonempty]
        return xp.concatenate(nonempty or sequences)
    items = list(itertools.chain.from_iterable(nonempty))
    if not items:
        return np.zeros(0, np.int32)
    try:
        rows = as_array(items)
    except ValueError:  # Items of unequal length.
        return Ragged.from_lists(items)
    return rows if rows.size else Ragged.from_lists(items)


def _resize_values(values: Any, capacity: int) -> Any:
    """Truncate `values`, or append padding rows, to `capacity` rows."""
    extra = capacity - count_rows(values)
    if isinstance(values, Ragged):
        offsets = values.offsets[: capacity + 1]
        xp = offsets.__array_namespace__()
        return Ragged.unchecked(values.values, xp.pad(offsets, (0, max(extra, 0)), mode="edge"))
    if extra <= 0:
        return values[:capacity]
    xp = values.__array_namespace__()
    return xp.concatenate([values, xp.zeros((extra, *values.shape[1:]), values.dtype)])


def _check_offsets(offsets: Any, capacity: int) -> None:
    if offsets.ndim != 1 or offsets.shape[0] == 0:
        raise ValueError(f"offsets must have shape [B + 1], but have {offsets.shape}.")
    if (concrete := get_concrete(offsets)) is None:
        return
    if concrete[0] != 0:
        raise ValueError(f"offsets must start at 0, not {concrete[0]}. See Ragged.from_lengths.")
    if (is_decreasing := concrete[1:] < concrete[:-1]).any():
        index = is_decreasing.argmax()
        raise ValueError(f"sequence {index} has a negative length: offsets must never decrease.")
    if isinstance(capacity, int) and concrete[-1] > capacity:
        raise ValueError(
            f"the sequences contain {concrete[-1]} rows, but the capacity is {capacity}. "
            f"Pass values or a capacity of at least {concrete[-1]} rows."
        )


def is_arrow_list(column: Any) -> bool:
    """Return whether `column` is an Arrow array or chunked array of any list type."""
    import pyarrow as pa  # Slow to import, and needed only for Arrow inputs.

    list_types = pa.ListType | pa.LargeListType | pa.FixedSizeListType
    is_arrow = isinstance(column, pa.Array | pa.ChunkedArray)
    return is_arrow and isinstance(column.type, list_types | pa.ListViewType | pa.LargeListViewType)


def _flatten_arrow(column: Any) -> tuple[Any, list[np.ndarray]]:
    """Return the innermost values of `column`, and each level's lengths, outermost first."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if not is_arrow_list(column):
        actual_type = getattr(column, "type", type(column).__name__)
        raise TypeError(f"from_arrow takes an Arrow column of lists, but got {actual_type}.")
    levels: list[np.ndarray] = []
    row_shape: list[int] = []
    while True:
        if column.null_count:
            raise ValueError(
                f"the column has {column.null_count} nulls. Fill them (pyarrow.compute.fill_null)"
                " or drop them first."
            )
        if not is_arrow_list(column):
            break
        if levels and pa.types.is_fixed_size_list(column.type):
            row_shape.append(column.type.list_size)
        elif row_shape:
            raise TypeError("lists of varying length inside fixed-size lists are not supported.")
        else:
            levels.append(np.asarray(pc.list_value_length(column)))
        column = pc.list_flatten(column)
    values = np.asarray(column.cast(pa.int32()) if pa.types.is_null(column.type) else column)
    return values.reshape(int(levels[-1].sum()), *row_shape), levels
