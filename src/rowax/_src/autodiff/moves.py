"""Maps row ids through data movement equations: slices, concatenations, transposes and gathers.

A row is any `width` consecutive values, and its id is its index in the array reshaped to
`[-1, width]`. So a reshape preserves ids, and a stack of tables is one long table.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jaxtyping import Array, Bool, Int, Int32

from rowax._src.containers.host import INT32_MAX
from rowax._src.kernels import SKIP, is_in_range, replicate_tree

Shape = tuple[int, ...]
Ids = Int32[Array, "..."]

OUTSIDE = SKIP - 1
"""An id that is outside every table. Kernels read it as NaN, and write nothing for it."""

EXTRACTING: tuple[str, ...] = ("slice", "dynamic_slice", "split", "unstack")
"""The primitives whose results are each a `Region` of their first operand."""

INSERTING: tuple[str, ...] = ("pad", "dynamic_update_slice", "concatenate", "stack")
"""The primitives whose result contains operands as `Region`s."""


class Move(NamedTuple):
    """A mapping from the row ids of a source array to those of a destination.

    Attributes:
        width: the number of consecutive values that stay contiguous.
        num_rows: the number of such rows in the source.
        map_ids: returns the destination's ids, or `SKIP` for rows that it does not contain.
        size: the size of the larger array.
    """

    width: int
    num_rows: int
    map_ids: Callable[[Ids], Ids]
    size: int

    def get_common_width(self, width: int) -> int | None:
        """Return the widest divisor of `width` that stays contiguous, or None if that is 1."""
        common = math.gcd(width, self.width)
        return None if common == 1 < width or self.size // common > INT32_MAX else common

    def apply(self, ids: Ids, width: int) -> Ids:
        """Map the `ids` of rows whose `width` divides `self.width`. Invalid ids stay invalid."""
        parts = self.width // width
        mapped = self.map_ids(ids // parts)
        moved = jnp.where(mapped < 0, mapped, mapped * parts + ids % parts)
        invalid = jnp.where(ids == SKIP, SKIP, OUTSIDE)
        return jnp.where(is_in_range(ids, self.num_rows * parts), moved, invalid)


def is_static(shape: Shape) -> bool:
    """Return whether all sizes are positive integers, and not symbolic as in an export."""
    return all(isinstance(size, int) and size > 0 for size in shape)


def _unravel(ids: Ids, shape: Shape) -> list[Ids]:
    coords = []
    for size in reversed(shape[1:]):
        ids, coord = ids // size, ids % size
        coords.append(coord)
    return [ids, *reversed(coords)]


def _ravel(coords: Sequence[Ids], shape: Shape) -> Ids:
    ids = coords[0]
    for coord, size in zip(coords[1:], shape[1:], strict=True):
        ids = ids * size + coord
    return ids


def _count_id_axes(differs: Sequence[bool]) -> int:
    """Return the number of leading axes that ids enumerate: up to the last that `differs`."""
    return max([1, *(axis + 1 for axis, flag in enumerate(differs) if flag)])


def _convert_index(
    index: Int[Array, "..."], last: int, clip: bool
) -> tuple[Ids, Bool[Array, "..."]]:
    """Return `index` as int32, and whether it is in `[0, last]` under XLA's comparison."""
    if index.dtype.itemsize < 4:  # `last` would wrap in such a type.
        index = index.astype(jnp.int32)
    if clip:
        index = jnp.clip(index, 0, last)
    return index.astype(jnp.int32), (index >= 0) & (index <= last)


def _clip_start(start: Int[Array, ""], last: int) -> Ids:
    return _convert_index(replicate_tree(jnp.asarray(start)), last, clip=True)[0]


class Region(NamedTuple):
    """A strided slice of shape `inner` in an array of shape `outer`."""

    outer: Shape
    inner: Shape
    starts: Sequence[int | Int32[Array, ""]]  # Traced only on an axis that is sliced.
    strides: Sequence[int]

    def as_move(self, to_outer: bool) -> Move | None:
        """Return the mapping from the inner to the outer array, or else its inverse."""
        if not self.outer or not is_static(self.outer + self.inner[1:]):
            return None
        differs = [
            size != length or stride != 1 or bool(start != 0)
            for size, length, start, stride in zip(*self, strict=True)
        ]
        axes = _count_id_axes(differs)
        outer, inner = self.outer[:axes], self.inner[:axes]
        source, destination = (inner, outer) if to_outer else (outer, inner)

        def map_ids(ids: Ids) -> Ids:
            coords, inside = [], jnp.ones(ids.shape, bool)
            along = zip(_unravel(ids, source), self.starts, self.strides, destination, strict=False)
            for coord, start, stride, size in along:
                if to_outer:
                    coords.append(start + stride * coord)
                else:
                    coords.append((coord - start) // stride)
                    inside &= (coord - start) % stride == 0
                inside &= is_in_range(coords[-1], size)
            return jnp.where(inside, _ravel(coords, destination), SKIP)

        return Move(math.prod(self.outer[axes:]), math.prod(source), map_ids, math.prod(self.outer))


def get_regions(equation: JaxprEqn, operands: Sequence[Array]) -> dict[int, Region]:
    """Return the region of each `EXTRACTING` result or `INSERTING` operand, by its index."""
    name, options = equation.primitive.name, equation.params
    extracts = name in EXTRACTING
    outer = (equation.invars if extracts else equation.outvars)[0].aval.shape
    parts = [x.aval.shape for x in (equation.outvars if extracts else equation.invars)]
    ones = [1] * len(outer)
    if name == "slice":
        return {0: Region(outer, parts[0], options["start_indices"], options["strides"] or ones)}
    if name == "pad":
        edges = options["padding_config"]
        return {0: Region(outer, parts[0], [x[0] for x in edges], [x[2] + 1 for x in edges])}
    if name.startswith("dynamic"):
        index = int(name in INSERTING)
        along = zip(operands[index + 1 :], outer, parts[index], strict=False)
        starts = [0 if size == n else _clip_start(x, size - n) for x, size, n in along]
        return {index: Region(outer, parts[index], starts, ones)}
    axis = options["dimension" if name == "concatenate" else "axis"]
    if name.endswith("stack"):
        parts = [(*part[:axis], 1, *part[axis:]) for part in parts]
    offsets = itertools.accumulate((part[axis] for part in parts), initial=0)
    return {
        index: Region(outer, part, [offset * (n == axis) for n in range(len(outer))], ones)
        for index, (part, offset) in enumerate(zip(parts, offsets, strict=False))
    }


def make_transpose_move(shape: Shape, order: Sequence[int]) -> Move | None:
    """Return the mapping from an array of `shape` to its transpose by `order`."""
    if not shape or not is_static(shape):
        return None
    axes = _count_id_axes([axis != source for axis, source in enumerate(order)])

    def map_ids(ids: Ids) -> Ids:
        coords = _unravel(ids, shape[:axes])
        return _ravel([coords[n] for n in order[:axes]], tuple(shape[n] for n in order[:axes]))

    return Move(math.prod(shape[axes:]), math.prod(shape[:axes]), map_ids, math.prod(shape))


class Gather(NamedTuple):
    """The rows that a `gather` reads from a table, or that its transpose, `scatter-add`, adds to.

    Attributes:
        table: the table's shape.
        part: the shape of the gathered rows, or of the updates.
        first: for each index, the id of the first row that it selects, or `OUTSIDE`.
        strides: the axes of `part` along which one index selects several rows, with id strides.
        row_axes: the axes of `part` that lie within a row.
    """

    table: Shape
    part: Shape
    first: Ids
    strides: dict[int, int]
    row_axes: tuple[int, ...]

    @classmethod
    def from_equation(cls, equation: JaxprEqn, indices: Int[Array, "..."]) -> "Gather | None":
        """Return None if `equation` selects columns, or if its ids would overflow int32."""
        reads, mode = equation.primitive.name == "gather", equation.params["mode"]
        table = equation.invars[0].aval.shape
        part = (equation.outvars[0] if reads else equation.invars[2]).aval.shape
        # Both primitives list their dimension numbers in this order.
        window_axes, collapsed, indexed, batched, index_axes = equation.params["dimension_numbers"]
        retained = [axis for axis in range(len(table)) if axis not in (*collapsed, *batched)]
        in_part = dict(zip(retained, window_axes, strict=True))
        window = [part[in_part[axis]] if axis in retained else 1 for axis in range(len(table))]
        axes = _count_id_axes([length != size for length, size in zip(window, table, strict=True)])
        count, by_columns = math.prod(table[:axes]), 1 < axes == len(table)
        if not table or not isinstance(count, int) or count > INT32_MAX:
            return None
        if by_columns and math.prod(window) != 1:
            return None

        indices, batch = replicate_tree(jnp.asarray(indices)), indices.shape[:-1]
        coords = {axis: indices[..., n] for n, axis in enumerate(indexed)}
        for axis, index_axis in zip(batched, index_axes, strict=True):
            coords[axis] = lax.broadcasted_iota(jnp.int32, batch, index_axis)
        # With PROMISE_IN_BOUNDS, a gather clips an out-of-range index and a scatter drops it.
        modes = lax.GatherScatterMode
        clip = mode == modes.CLIP or (reads and mode != modes.FILL_OR_DROP)
        steps = [math.prod(table[axis + 1 : axes]) for axis in range(len(table))]
        first, valid = jnp.zeros(batch, jnp.int32), jnp.ones(batch, bool)
        for axis, coord in coords.items():
            start, inside = _convert_index(coord, table[axis] - window[axis], clip)
            first, valid = first + start * steps[axis], valid & inside
        strides = {in_part[axis]: steps[axis] for axis in retained if axis < axes}
        row_axes = tuple(in_part[axis] for axis in retained if axis >= axes)
        return cls(table, part, jnp.where(valid, first, OUTSIDE), strides, row_axes)

    @property
    def width(self) -> int:
        return math.prod(self.part[axis] for axis in self.row_axes)

    @property
    def rows_are_last(self) -> bool:
        """Whether each row is a run of consecutive values in `part`."""
        return all(axis >= len(self.part) - len(self.row_axes) for axis in self.row_axes)

    def compute_ids(self) -> Ids:
        """Return the id of each row, in the shape of `part` without its `row_axes`."""
        axes = [axis for axis in range(len(self.part)) if axis not in self.row_axes]
        shape = [self.part[axis] for axis in axes]
        ids = first = jnp.expand_dims(self.first, [axes.index(axis) for axis in self.strides])
        for axis, stride in self.strides.items():
            steps = stride * lax.broadcasted_iota(jnp.int32, shape, axes.index(axis))
            ids = jnp.where(first < 0, first, ids + steps)
        return ids

    def as_move(self) -> Move | None:
        """Return the mapping from `part` to the table."""
        shape = self.part[: len(self.part) - len(self.row_axes)]
        if not self.rows_are_last or not shape or not is_static(self.part + self.table):
            return None

        def map_ids(ids: Ids) -> Ids:
            coords = dict(enumerate(_unravel(ids, shape)))
            steps = sum(stride * coords.pop(axis) for axis, stride in self.strides.items())
            first = self.first.at[tuple(coords.values())].get(mode="clip")
            return jnp.where(first < 0, first, first + steps) + jnp.zeros_like(ids)

        size = max(math.prod(self.part), math.prod(self.table))
        return Move(self.width, math.prod(shape), map_ids, size)
