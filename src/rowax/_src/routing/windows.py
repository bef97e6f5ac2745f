"""Iterates over the tiles of each branch, and moves rows between a tile and the batch."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var
from jaxtyping import Array, Int32

from rowax._src import kernels
from rowax._src.kernels import SKIP, Schedule, gather_rows, mask_rows
from rowax._src.kernels.entries import write_distinct
from rowax._src.kernels.grouped.base import split_groups
from rowax._src.routing.branches import Branch, Role
from rowax._src.routing.groups import invert_ids, sort_rows
from rowax._src.routing.planning import Branches, Plan, get_storage_dtype, make_plans
from rowax._src.routing.tiles import BranchTile, vary_like

State = TypeVar("State")
_slice: Any = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
_update_slice = functools.partial(lax.dynamic_update_slice_in_dim, allow_negative_indices=False)


class Window(NamedTuple):
    """A tile and its position in the batch.

    Attributes:
        ids: the row of the batch in each slot. None if the tile is the batch itself, in order.
        start: the number of the branch's rows before the tile.
        iteration: the loop index, or None outside a loop.
        expert: in a loop, the expert of the tile's rows.
    """

    tile: BranchTile
    ids: Int32[Array, " T"] | None
    start: Int32[Array, ""] | int = 0
    iteration: Int32[Array, ""] | None = None
    expert: Int32[Array, ""] | None = None

    def read_rows(self, batch: Array) -> Array:
        return batch if self.ids is None else gather_rows(batch, self.ids)

    def read_inputs(self, branch: Branch, inputs: Sequence[Array | None]) -> list[Array]:
        """Return the branch's inputs for this tile. None is passed through."""
        reads_tables = branch.has_lookup(Role.SHARED)

        def read_input(x: Any, role: Role) -> Array:
            if role is Role.ROW:
                return jax.tree.map(self.read_rows, x)
            if self.iteration is None:
                return x
            if role is Role.STACKED:
                return _slice(x, self.expert, 1)
            # Otherwise XLA moves a cast of the rows that are read out of the loop, onto the table.
            large = isinstance(x.size, int) and x.size > branch.cost.max_weights
            is_table = reads_tables and large and jnp.issubdtype(x.dtype, jnp.floating)
            return lax.optimization_barrier((x, self.iteration))[0] if is_table else x

        return list(map(read_input, (inputs[p] for p in branch.positions), branch.roles))

    def write_rows(self, batch: Array, rows: Array) -> Array:
        """Return `batch` with `rows` written at this tile's ids."""
        if self.ids is None:
            return mask_rows(self.tile.valid, rows, batch)
        targets = jnp.where(self.tile.valid, self.ids, SKIP)
        if self.iteration is not None:
            return write_distinct(batch, targets, as_dtype(rows, batch.dtype))
        slots = invert_ids(targets, batch.shape[0])
        return mask_rows(slots != SKIP, gather_rows(rows, slots), batch)

    def save_rows(self, saved: Array, rows: Array) -> Array:
        """Write `rows` at `start`. The next tile overwrites the padding slots."""
        rows = as_dtype(rows, saved.dtype)
        if self.iteration is None and rows.shape != saved.shape:
            # A bare copy would keep the conditional around this tile out of a GPU's CUDA graph.
            rows = mask_rows(self.tile.valid, rows)
        return _update_slice(saved, rows, self.start, 0)

    def load_rows(self, saved: Array, like: Var) -> Array:
        return as_dtype(_slice(saved, self.start, self.tile.size), like.aval.dtype)

    def add_gradient(self, total: Array, term: Array, role: Role) -> Array:
        if role is Role.SHARED or self.expert is None:
            return total + term
        return _update_slice(total, term + _slice(total, self.expert, 1), self.expert, 0)


def run_storage_loop(count: Any, body: Callable[[Array, State], State], state: State) -> State:
    """Run `fori_loop` over a partially updated `state`, which `body` gets in its storage dtype."""
    stored = jax.tree.map(lambda x: as_dtype(x, get_storage_dtype(x.dtype)), state)
    stored = lax.fori_loop(0, count, body, stored)
    return jax.tree.map(lambda x, like: as_dtype(x, like.dtype), stored, state)


def as_dtype(array: Array, dtype: np.dtype) -> Array:
    return array if array.dtype == dtype else lax.bitcast_convert_type(array, dtype)


class Partition(NamedTuple):
    """One branch's rows. Its expert g has the rows `order[offsets[g]:offsets[g + 1]]`."""

    plan: Plan
    mask: Array
    order: Int32[Array, " B"]
    offsets: Int32[Array, " G+1"]

    def run_tiles(
        self, schedule: Schedule, run: Callable[[Window, State], State], state: State, loop: bool
    ) -> State:
        """Run `state = run(window, state)` per tile. With `loop`, each has `tile_size` slots."""
        if self.plan.is_masked and not loop:
            return run(Window(BranchTile(self.mask, None), None), state)
        sizes = [] if loop else self.plan.get_single_tile_sizes(schedule)
        if not sizes:
            return self._run_loop(schedule, run, state)
        start, offsets = self.offsets[0], self.offsets - self.offsets[0]

        def run_tile(size: int, state: State) -> State:
            if size == 0:
                return state
            ids = self._get_ids(start, offsets[-1], size)
            return run(Window(BranchTile.from_offsets(offsets, size), ids), state)

        if len(sizes) == 1:
            return run_tile(sizes[0], state)
        # On an accelerator, this costs one host synchronization.
        too_small = (offsets[-1] > jnp.array(sizes[:-1])).sum()
        return lax.switch(too_small, [functools.partial(run_tile, size) for size in sizes], state)

    def _get_ids(self, start: Array, count: Array, size: int) -> Int32[Array, " T"]:
        slots = jnp.arange(size, dtype=jnp.int32)
        return gather_rows(self.order, start + jnp.where(slots < count, slots, 0))

    def _run_loop(
        self, schedule: Schedule, run: Callable[[Window, State], State], state: State
    ) -> State:
        size, offsets = self.plan.tile_size, self.offsets
        # With a single tile to choose from, XLA would run it before a loop with no iterations.
        experts, starts, counts, tile_offsets = split_groups(offsets, size, self.plan.max_tiles + 1)

        def run_iteration(iteration: Array, state: State) -> State:
            start, count = starts[iteration], counts[iteration]
            before = jnp.where(count > 0, start, offsets[-1]) - offsets[0]
            tile, ids = BranchTile.from_count(count, size), self._get_ids(start, count, size)
            return run(Window(tile, ids, before, iteration, experts[iteration]), state)

        # A static iteration count needs no host synchronization. The last tiles are then empty.
        branch = self.plan.branch
        is_static = not schedule.tiled and branch.expert_count > 1 and not branch.has_callbacks
        iteration_count = self.plan.max_tiles if is_static else tile_offsets[-1]
        return run_storage_loop(iteration_count, run_iteration, state)


def iterate_partitions(
    index: Int32[Array, " B"], branches: Branches
) -> Iterator[tuple[int, Partition]]:
    """Yield the partitions, masked ones first: those fuse into one pass that the others update."""
    ends = [0, *itertools.accumulate(branch.expert_count for branch in branches)]
    order, offsets = sort_rows(index, ends[-1])
    plans = enumerate(make_plans(branches, index.shape[0]))
    for n, plan in sorted(plans, key=lambda pair: not pair[1].is_masked):
        yield n, Partition(plan, index == ends[n], order, offsets[ends[n] : ends[n + 1] + 1])


def vary_like_branches(branches: Branches, tree: Any) -> Any:
    types = [x.aval for branch in branches for x in (*branch.jaxpr.invars, *branch.jaxpr.outvars)]
    return jax.tree.map(lambda x: vary_like(x, *types), tree)


def reserve_memory(ids: Array, schedule: Schedule, plans: list[Plan], results: Any) -> Array:
    """Return `ids`. On CPU, first request huge pages if `results` and two activations need them."""
    if not schedule.tiled or not isinstance(plans[0].batch_size, int):
        return ids
    tile_sizes = [max([x.tile_size, *x.get_single_tile_sizes(schedule)]) for x in plans]
    max_width = max(x.branch.cost.max_width * n for x, n in zip(plans, tile_sizes, strict=True))
    size = 8 * max_width + sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(results))
    return kernels.make_room(ids, size=size) if size >= kernels.MMAP_BYTES else ids
