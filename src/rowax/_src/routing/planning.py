"""Selects the tile sizes of a branch, or masked execution, from its estimated cost."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct
from jax.extend.core import Var

from rowax._src.kernels import Schedule
from rowax._src.routing.branches import Branch

Branches = tuple[Branch, ...]

# In the units of `Cost.work`: routing one value, routing one row, and starting a loop on a CPU and
# on an accelerator.
_VALUE_OVERHEAD, _ROW_OVERHEAD, _LOOP_OVERHEAD, _SYNC_OVERHEAD = 12, 150, 1 << 19, 1 << 29
_TILE_VALUES, _MAX_TILE_ROWS = 1 << 20, 1024
# Sets the tile size for a symbolic batch. JAX takes minutes to compare nested symbolic sizes.
_ASSUMED_BATCH_SIZE = 512


class Plan(NamedTuple):
    """The platform-independent shapes for `branch`, if the index has `choice_count` values."""

    branch: Branch
    batch_size: int
    choice_count: int

    @property
    def is_masked(self) -> bool:
        """Whether running every row is safe, and faster than gathering the selected rows."""
        is_simple = self.branch.is_pure and self.branch.expert_count == 1
        return is_simple and self._is_cheaper_than(_LOOP_OVERHEAD)

    def _is_cheaper_than(self, overhead: int) -> bool:
        cost, per_row = self.branch.cost, overhead // self.batch_size if self._is_static else 0
        return cost.work <= _VALUE_OVERHEAD * cost.copied + _ROW_OVERHEAD + per_row

    @property
    def _is_static(self) -> bool:
        return isinstance(self.batch_size, int)

    @property
    def tile_size(self) -> int:
        """The slots per loop tile: few enough for the cache, enough to amortize the weights."""
        if self.branch.has_callbacks:
            return 1
        cost = self.branch.cost
        limit = max(min(max(_TILE_VALUES, cost.max_weights) // cost.max_width, _MAX_TILE_ROWS), 1)
        # Only products skip padding slots, so other work needs smaller tiles.
        batch_size = self.batch_size if self._is_static else _ASSUMED_BATCH_SIZE
        expected_rows = batch_size // (self.choice_count * (1 if self.branch.is_pure else 8))
        return min(max(expected_rows, 16), batch_size, limit)

    @property
    def max_tiles(self) -> int:
        count = self.branch.expert_count
        count = min(count, self.batch_size) if self._is_static else count
        return (self.batch_size + count * (self.tile_size - 1)) // self.tile_size

    @property
    def capacity(self) -> int:
        """The rows of each saved array: the batch, and one tile of padding."""
        return self.batch_size + self.tile_size

    def get_saved_types(self) -> list[ShapeDtypeStruct]:
        saved = [] if self.is_masked else self.branch.saved
        types = [make_batch_type(self.capacity, x) for x in saved]
        return [x.update(dtype=get_storage_dtype(x.dtype)) for x in types]

    def get_single_tile_sizes(self, schedule: Schedule) -> list[int]:
        """Return the candidate sizes if all of the branch's rows run as one tile, else []."""
        branch = self.branch
        if branch.has_callbacks:
            return []
        if branch.expert_count > 1:
            # Next to other branches the experts may get few rows, for which a CPU loop is faster.
            is_only_branch = branch.expert_count == self.choice_count or not schedule.tiled
            return [self.capacity] if is_only_branch and branch.can_mix_experts else []
        if schedule.tiled or not self._is_static:
            return []
        if branch.is_pure and self._is_cheaper_than(_SYNC_OVERHEAD):
            return [self.capacity]
        # Each size has a 6% margin, since row counts vary around their mean.
        mean = self.batch_size / self.choice_count
        counts = mean / 4, mean, (mean * self.batch_size) ** 0.5
        sizes = [-(-int(1.06 * x + 1) // 64) * 64 for x in counts]
        return [0, *sorted({self.batch_size, *(min(size, self.batch_size) for size in sizes)})]


def make_batch_type(count: int, variable: Var) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((count, *variable.aval.shape), variable.aval.dtype)


def make_plans(branches: Branches, batch_size: int) -> list[Plan]:
    return [Plan(x, batch_size, sum(branch.expert_count for branch in branches)) for x in branches]


def get_storage_dtype(dtype: np.dtype) -> np.dtype:
    """Return an integer dtype for narrow floats, which a CPU converts in full on every write."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return jnp.dtype(f"uint{jnp.finfo(dtype).bits}") if narrow else dtype
