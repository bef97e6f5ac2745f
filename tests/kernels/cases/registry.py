"""The registry of cases, their variants, and the generator of their operands."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from rowax._src.kernels import SKIP, get_sum_dtype

INT_MIN, INT_MAX = -(2**31), 2**31 - 1
TABLE_ROWS = 37
BAG_LENGTHS = (3, 0, 300, 1, 33, 0, 17)
SEQUENCE_LENGTHS = (3, 0, 150, 1, 33, 0, 17)
PADDING_ROWS = 5


@dataclasses.dataclass(frozen=True)
class Variant:
    """`optional` says whether a kernel's first and second optional operands are present."""

    name: str
    dtype: str = "float32"
    width: int = 5
    optional: tuple[bool, bool] = (True, True)


# Variants of one dtype, width and set of operands share a back end's compiled code.
BASE = Variant("float32")
DTYPES = (
    Variant("bfloat16", "bfloat16", 130, (False, False)),
    Variant("float64", "float64", 3, (True, False)),
    Variant("float16", "float16", 64),
)
ZERO_ROWS, ZERO_SEGMENTS = Variant("zero_rows"), Variant("zero_segments")
INVALID_IDS, EMPTY_SEGMENTS = Variant("invalid_ids"), Variant("empty_segments")
DECREASING, OVERFLOWING = Variant("decreasing_offsets"), Variant("overflowing_offsets")
IDS = (ZERO_ROWS, INVALID_IDS)
OFFSETS = (ZERO_ROWS, ZERO_SEGMENTS, EMPTY_SEGMENTS, DECREASING, OVERFLOWING)


class Case(NamedTuple):
    """One call of a kernel.

    Attributes:
        oracle: maps the operands, with floats as float64, to the expected results. Masked values
            are unspecified.
        normalize: maps the actual results to the oracle's form, where several results are valid.
        constants: indices of float operands that have no derivative.
        rounds_intermediates: whether 16-bit operands allow 16-bit intermediate values. Otherwise
            sums have float32 accuracy, and a result is rounded once.
        function: a public operator to call instead of the kernel.
    """

    operands: tuple
    options: dict
    oracle: Callable
    normalize: Callable = lambda results: results
    constants: tuple[int, ...] = ()
    rounds_intermediates: bool = False
    function: Callable | None = None


BUILDERS = {}
VARIANTS = {}


def register_case(kernel_name, *variants):
    """Register a function from a `Generator` to a `Case`, for `BASE` and for `variants`."""

    def register_builder(builder):
        BUILDERS[kernel_name] = builder
        VARIANTS[kernel_name] = list(dict.fromkeys([BASE, *variants]))
        return builder

    return register_builder


def build_case(kernel_name, variant, seed=0):
    return BUILDERS[kernel_name](Generator(variant, seed))


class Generator:
    """Makes a variant's operands. Their shapes do not depend on `seed`."""

    def __init__(self, variant, seed):
        self.name, self.width, self.optional = variant.name, variant.width, variant.optional
        self.dtype = jnp.dtype(variant.dtype)
        self.sum_dtype = get_sum_dtype(self.dtype)
        self.rng, self.seed = np.random.default_rng(seed), seed

    def get_row_count(self, default):
        return 0 if self.name == "zero_rows" else default

    def make_floats(self, *shape, dtype=None):
        return self.rng.normal(size=shape).astype(dtype or self.dtype)

    def make_table(self, row_count=TABLE_ROWS):
        return self.make_floats(row_count, self.width)

    def make_ids(self, count, row_count=TABLE_ROWS):
        ids = self.rng.integers(0, row_count, count).astype(np.int32)
        ids[1::23] = SKIP
        if self.name == "invalid_ids":
            ids[[2, 5, 6, 7, 8]] = row_count, INT_MIN, INT_MAX, SKIP - 1, row_count + 1
        return ids

    def make_layout(self, lengths=SEQUENCE_LENGTHS):
        """Return the variant's offsets, valid offsets of the same shape, and the capacity."""
        capacity = self.get_row_count(sum(lengths) + PADDING_ROWS)
        if self.name in ("zero_rows", "empty_segments"):
            lengths = [0] * len(lengths)
        lengths = [] if self.name == "zero_segments" else np.roll(lengths, 2 * self.seed)
        valid_offsets = np.cumsum([0, *lengths], dtype=np.int32)
        offsets = valid_offsets.copy()
        if self.name == "decreasing_offsets":
            offsets[[2, 5]] = INT_MIN, 1
        if self.name == "overflowing_offsets":
            offsets[-2:] = capacity + 1, INT_MAX
        return offsets, valid_offsets, capacity

    def make_rows(self, valid_offsets, capacity, *shape, dtype=None):
        """Return packed rows whose padding is NaN."""
        rows = self.make_floats(capacity, *(shape or [self.width]), dtype=dtype)
        rows[valid_offsets[-1] :] = np.nan
        return rows

    def make_sequences(self, dtype=None):
        offsets, valid_offsets, capacity = self.make_layout()
        return self.make_rows(valid_offsets, capacity, dtype=dtype), offsets

    def make_argmax(self, valid_offsets, width):
        starts, lengths = valid_offsets[:-1, None], np.diff(valid_offsets)[:, None]
        steps = self.rng.integers(0, np.maximum(lengths, 1), (len(lengths), width))
        return np.where(lengths > 0, starts + steps, SKIP).astype(np.int32)


def mask_all(*shape):
    return np.ma.masked_array(np.zeros(shape), True)


def mask_rows(array, row_mask):
    result = np.ma.masked_array(array)
    result[row_mask] = np.ma.masked
    return result


def are_offsets_valid(offsets, capacity):
    return offsets[0] == 0 and (offsets[:-1] <= offsets[1:]).all() and offsets[-1] <= capacity


def list_slices(offsets):
    return [slice(start, end) for start, end in itertools.pairwise(offsets.tolist())]


def map_sequences(function, offsets, capacity, *shape):
    """Return packed rows with `function(index, rows_slice)` in each nonempty sequence."""
    if not are_offsets_valid(offsets, capacity):
        return np.full((capacity, *shape), np.nan)
    result = np.zeros((capacity, *shape))
    for index, rows in enumerate(list_slices(offsets)):
        if rows.stop > rows.start:
            result[rows] = function(index, rows)
    return result


def take_rows(table, ids):
    rows = np.full((len(ids), table.shape[1]), np.nan)
    in_range = (ids >= 0) & (ids < len(table))
    rows[in_range], rows[ids == SKIP] = table[ids[in_range]], 0
    return rows
