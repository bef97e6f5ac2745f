"""The XLA references and rules of the grouped products, and uninitialized arrays."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jax.sharding import NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from rowax._src.kernels.entries import gather_rows, get_sum_dtype, mask_rows
from rowax._src.kernels.ids.base import get_segment_ids
from rowax._src.kernels.kernel import define_kernel, is_linear
from rowax._src.kernels.sequences.base import sum_sequences
from rowax._src.kernels.sharding import AxisSplit, Labels, Shard
from rowax._src.kernels.tiling import Schedule

Offsets = Int32[Array, " G+1"]
_OVER_ROWS = (((0,), (0,)), ((), ()))


def split_groups(
    offsets: Offsets, size: int, num_tiles: int
) -> tuple[Int32[Array, " T"], Int32[Array, " T"], Int32[Array, " T"], Offsets]:
    """Split each group into tiles of up to `size` rows.

    Returns:
        Each tile's group, first row and number of rows, and the offsets of each group's tiles.
        Surplus tiles are empty, and start where the last used one does.
    """
    tile_counts = -(-jnp.diff(offsets) // size)
    first_tiles = jnp.cumulative_sum(tile_counts, dtype=jnp.int32, include_initial=True)
    indices = jnp.arange(num_tiles, dtype=jnp.int32)
    clamped = jnp.minimum(indices, first_tiles[-1] - 1)
    groups = gather_rows(get_segment_ids(first_tiles, num_tiles), clamped)
    starts = gather_rows(offsets, groups) + (clamped - gather_rows(first_tiles, groups)) * size
    counts = jnp.minimum(gather_rows(offsets, groups + 1) - starts, size)
    return groups, starts, jnp.where(indices == clamped, counts, 0), first_tiles


class _Tiles:
    """The groups as a batch of tiles of one size, which any platform multiplies with no loop."""

    def __init__(self, offsets: Offsets, rows: int) -> None:
        count = offsets.shape[0] - 1
        mean_rows = -(-rows // count) if isinstance(rows, int) else 64
        # Small tiles waste few slots, but each has a copy of its group's matrix.
        self.size = max(min(mean_rows, 128), -(-mean_rows // 4), 1)
        tile_count = rows // self.size + jax.core.min_dim(count, rows)
        self.groups, self.starts, self.counts, self.first_tiles = split_groups(
            offsets, self.size, tile_count
        )

    def gather(self, rows: Float[Array, "N D"]) -> Float[Array, "T S D"]:
        slots = jnp.arange(self.size)
        return mask_rows(
            slots < self.counts[:, None], gather_rows(rows, self.starts[:, None] + slots)
        )


def _zero_padding(rows: Float[Array, "N D"], offsets: Offsets) -> Float[Array, "N D"]:
    return mask_rows(jnp.arange(rows.shape[0]) < offsets[-1], rows)


def _get_product_type(
    rows: Any, weights: Any, *_: Any, transposed: bool, dtype: Any, **__: Any
) -> Any:
    return ShapeDtypeStruct((rows.shape[0], weights.shape[1 if transposed else 2]), dtype)


@define_kernel(_get_product_type, version=1)
def grouped_matmul(
    _: Schedule,
    rows: Float[Array, "N K"],
    weights: Float[Array, "G K M"],
    offsets: Offsets,
    bias: Float[Array, "G M"] | None,
    *,
    transposed: bool,
    dtype: DTypeLike,
    precision: lax.PrecisionLike,
    placement: NamedSharding | None = None,
) -> Float[Array, "N M"]:
    """Multiply each row by its group's matrix and add the bias. `transposed` is `[G, M, K]`.

    Only a call without a bias can be differentiated. Under Explicit axes, `placement` is the
    weights' sharding, which their gradient needs.
    """
    weights = weights.swapaxes(1, 2) if transposed else weights
    options: dict[str, Any] = {"precision": precision, "preferred_element_type": dtype}
    if len(weights) == 1:
        result = lax.dot(rows, weights[0], **options)
        return _zero_padding(result if bias is None else result + bias, offsets)
    capacity = rows.shape[0]
    groups = get_segment_ids(offsets, capacity)

    def multiply_tiles() -> Array:
        tiles = _Tiles(offsets, capacity)
        products = jnp.matmul(tiles.gather(rows), gather_rows(weights, tiles.groups), **options)
        shifts = gather_rows(tiles.first_tiles * tiles.size - offsets, groups)
        return gather_rows(lax.collapse(products, 0, 2), jnp.arange(capacity) + shifts)

    def multiply_ragged() -> Array:
        return lax.ragged_dot(rows, weights, jnp.diff(offsets), **options)

    # Elsewhere XLA expands `ragged_dot` into a product of every row with every matrix.
    result = lax.platform_dependent(tpu=multiply_ragged, default=multiply_tiles)
    return _zero_padding(result if bias is None else result + gather_rows(bias, groups), offsets)


def _get_outer_type(left: Any, right: Any, offsets: Any, *_: Any, **options: Any) -> Any:
    shape = (offsets.shape[0] - 1, left.shape[1], right.shape[1])
    return ShapeDtypeStruct(shape, options.get("dtype") or get_sum_dtype(left.dtype, right.dtype))


@define_kernel(_get_outer_type, version=2)
def grouped_outer(
    _: Schedule,
    left: Float[Array, "N K"],
    right: Float[Array, "N M"],
    offsets: Offsets,
    like: Float[Array, "G K M"] | None,
    *,
    precision: lax.PrecisionLike,
    dtype: DTypeLike | None = None,
) -> Float[Array, "G K M"]:
    """`left.T @ right` over the rows of each group: the gradient of `grouped_matmul`'s weights.

    The result has the sharding of `like`, whose values are not read. Sums have 32 bits or more,
    and are then rounded to `dtype`.
    """
    result = _get_outer_type(left, right, offsets)
    options = {"precision": precision, "preferred_element_type": result.dtype}
    if result.shape[0] == 1:
        pair = _zero_padding(left, offsets), _zero_padding(right, offsets)
        return lax.dot_general(*pair, _OVER_ROWS, **options)[None].astype(dtype or result.dtype)

    def multiply_tiles() -> Array:
        tiles = _Tiles(offsets, left.shape[0])
        products = jnp.matmul(tiles.gather(left).swapaxes(1, 2), tiles.gather(right), **options)
        return sum_sequences(lax.collapse(products, 1), tiles.first_tiles, None).reshape(
            result.shape
        )

    def multiply_ragged() -> Array:
        dimensions = lax.RaggedDotDimensionNumbers(_OVER_ROWS, [0], [])
        return lax.ragged_dot_general(left, right, jnp.diff(offsets), dimensions, **options)

    sums = lax.platform_dependent(tpu=multiply_ragged, default=multiply_tiles)
    return sums.astype(dtype or result.dtype)


grouped_outer.migrations[1] = grouped_outer  # Version 1 has no `dtype`.
grouped_matmul.def_linear_in(0, 1)


@grouped_matmul.def_transpose
def _transpose_matmul(
    cotangent: Array,
    rows: Any,
    weights: Any,
    offsets: Offsets,
    _: None,
    *,
    transposed: bool,
    **options: Any,
) -> Array:
    if is_linear(rows):
        options |= {"dtype": rows.dtype, "transposed": not transposed}
        return grouped_matmul(cotangent, weights, offsets, None, **options)
    pair = (cotangent, rows) if transposed else (rows, cotangent)
    placement, dtype = options.get("placement"), weights.dtype
    like = placement and jnp.zeros(weights.shape, dtype, out_sharding=placement)
    return grouped_outer(*pair, offsets, like, precision=options["precision"], dtype=dtype)


def _get_local_groups(split: AxisSplit, offsets: Offsets, *arrays: Array) -> tuple[Array, ...]:
    """Return the local groups' offsets, their first row, and `arrays` rolled to start there."""
    count = (len(offsets) - 1) // split.count
    local = lax.dynamic_slice_in_dim(offsets, split.index * count, count + 1)
    return local - local[0], local[0], *(jnp.roll(x, -local[0], axis=0) for x in arrays)


@grouped_matmul.def_sharding(
    lambda *operands, **_: (["", "V", ""] + ["V"] * (operands[3] is not None), [""])
)
def _multiply_on_shard(
    shard: Shard, rows: Array, weights: Array, offsets: Offsets, bias: Array | None, **options: Any
) -> Array:
    offsets, start, rows = _get_local_groups(shard.rows, offsets, rows)
    result = grouped_matmul(rows, weights, offsets, bias, **options)
    return shard.rows.sum(jnp.roll(result, start, axis=0))


def _get_outer_labels(*operands: Any, **_: Any) -> Labels:
    """With no `like`, the groups are split wherever the compiler places the result."""
    return (["", "", ""], ["B"]) if operands[3] is None else (["", "", "", "V"], ["V"])


@grouped_outer.def_sharding(_get_outer_labels)
def _sum_outer_on_shard(
    shard: Shard, left: Array, right: Array, offsets: Offsets, like: Array | None, **options: Any
) -> Array:
    split = shard.batch if like is None else shard.rows
    offsets, _, left, right = _get_local_groups(split, offsets, left, right)
    return grouped_outer(left, right, offsets, None, **options)


@define_kernel(lambda *_, size, dtype, number: ShapeDtypeStruct((size,), dtype), version=1)
def allocate(_: Schedule, *arrays: Array, size: int, dtype: DTypeLike, number: int) -> Array:
    """An uninitialized array, whose unwritten pages cost nothing. `number` distinguishes calls."""
    return lax.empty((size,), dtype)


def allocate_arrays(types: Any, *arrays: Array) -> Any:
    """Return uninitialized arrays of these `types`.

    XLA merges equal calls, and would then copy their one result. Calls differ by the first rows of
    `arrays`, which are not read.
    """
    leaves, structure = jax.tree.flatten(types)
    markers = [x[:1] for x in arrays if x.ndim]
    return jax.tree.unflatten(
        structure,
        [
            allocate(*markers, size=x.size, dtype=x.dtype, number=index).reshape(x.shape)
            for index, x in enumerate(leaves)
        ],
    )
