"""Gradient accumulation that keeps sparse gradients sparse.

The state lists a fixed number of touched rows, and marks every touched row in `sums`. A round may
touch more rows than the list stores, and its last gradient may be small. So that round's update is
traced in two equivalent forms, of which `fusion.select_by_use` keeps one:

- Updates with an entry for every row. They can be used in any way, but cost O(V).
- A loop that applies the marked rows to the weights in chunks (`chunking.py`). It has no
  iterations in other rounds, and serves where the updates are only added to the weights.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from rowax._src import compat, kernels
from rowax._src.containers import Form, SparseRows, is_sparse
from rowax._src.containers.host import get_concrete
from rowax._src.containers.selection import Selector, format_path, get_leaf_paths, get_row_axes
from rowax._src.kernels import Entries, get_sum_dtype, is_in_range
from rowax._src.kernels.formula import Scalars, Tables
from rowax._src.optim.chunking import ChunkIds, apply_in_chunks
from rowax._src.optim.fusion import select_by_use
from rowax._src.optim.skipping import CONDITION, Condition, sum_magnitudes, update_if, write_rows

_CAPACITY = 1 << 16
_MIN_CHUNK_SIZE, _CHUNKS_PER_WINDOW = 1 << 12, 32


class AccumulateState(NamedTuple):
    """The state of `accumulate`.

    Attributes:
        mini_step: the number of accumulated gradients.
        inner_state: the wrapped transformation's.
        sums: the sum of the accumulated gradients, in at least float32. A touched row has -0.0 for
            0.
        touched: per leaf, the distinct rows that they list, up to `capacity`, then padding entries.
        has_dense: per leaf, whether one of them was dense.
    """

    mini_step: Int32[Array, ""]
    inner_state: optax.OptState
    sums: optax.Updates
    touched: optax.Updates
    has_dense: optax.Updates


class _SparseSum(NamedTuple):
    """One table's part of the state, and its current gradient."""

    gradient: SparseRows
    sums: Float[Array, "V ..."]
    touched: Int32[Array, " capacity"]
    has_dense: Bool[Array, ""]

    def add_gradient(self, condition: Condition | None) -> "_SparseSum":
        negative_zero: Any = np.array(-0.0, self.sums.dtype)
        _, (sums,) = write_rows(
            self.gradient, _add_and_mark, condition, constants=(negative_zero,), state=(self.sums,)
        )
        ids = jnp.concatenate([self.touched, self.gradient.entries.ids])
        ids = kernels.group(ids, num_rows=self.gradient.num_rows).ids
        return self._replace(sums=sums, touched=lax.slice_in_dim(ids, 0, len(self.touched)))

    def may_omit_rows(self) -> Bool[Array, ""]:
        """Return whether `touched` may lack a touched row. A dense gradient touches all rows."""
        num_rows = self.gradient.num_rows
        return self.has_dense | ((len(self.touched) < num_rows) & (self.touched < num_rows).all())

    def count_marks(self, start: Any, size: int) -> Int32[Array, " size"]:
        """Return the running count of touched rows in `size` rows from `start`, one read each."""
        axes, ids = self.gradient.row_axes, start + jnp.arange(size, dtype=jnp.int32)
        indices = *jnp.unravel_index(ids, self.sums.shape[:axes]), *[0] * (self.sums.ndim - axes)
        mesh = kernels.get_explicit_mesh(jax.typeof(self.sums))
        sharding = jax.NamedSharding(mesh, jax.P()) if mesh else None
        values = kernels.replicate_tree(self.sums.at[indices].get(out_sharding=sharding))
        is_marked = (values != 0) | jnp.signbit(values) | self.has_dense
        return jnp.cumsum(is_marked & is_in_range(ids, self.gradient.num_rows), dtype=jnp.int32)

    def find_marked_rows(
        self, start: Any, counts: Array, skipped: Any, size: int
    ) -> Int32[Array, " size"]:
        """Return `size` of the rows in `counts` after the first `skipped`, padded with V."""
        ranks = skipped + jnp.arange(1, size + 1, dtype=jnp.int32)
        # Without a loop here, a GPU runs the enclosing conditional without a host synchronization.
        offsets = jnp.searchsorted(counts, ranks, method="scan_unrolled").astype(jnp.int32)
        return jnp.where(ranks <= counts[-1], start + offsets, self.gradient.num_rows)

    def list_all_rows(self) -> Int32[Array, " V"]:
        """Return every touched row, ascending, padded to one entry per row of the table."""
        num_rows = self.gradient.num_rows
        if len(self.touched) == num_rows:
            return jnp.where(self.has_dense, jnp.arange(num_rows, dtype=jnp.int32), self.touched)
        padding = (0, num_rows - len(self.touched))
        return lax.cond(
            self.may_omit_rows(),
            lambda: self.find_marked_rows(0, self.count_marks(0, num_rows), 0, num_rows),
            lambda: jnp.pad(self.touched, padding, constant_values=num_rows),
        )

    def take_mean(
        self, ids: Int32[Array, " N"], divisor: Any, condition: Condition | None
    ) -> tuple[SparseRows, Float[Array, "V ..."]]:
        """Return `sums / divisor` at the distinct `ids`, and `sums` with those rows zeroed."""
        # This pass only lists the rows, so one row of zeros serves as its block.
        zeros = jnp.zeros((1, self.gradient.entries.block.shape[1]), self.sums.dtype)
        entries = Entries(ids, jnp.zeros_like(ids), None, zeros)
        mean, (sums,) = write_rows(
            self.gradient.with_entries(entries, Form.DISTINCT),
            lambda divisor, _, __, rows: (rows[0] / divisor[0], (jnp.zeros_like(rows[0]),)),
            condition,
            constants=(jnp.asarray(divisor, self.sums.dtype),),
            state=(self.sums,),
        )
        return mean, sums


def accumulate(
    tx: optax.GradientTransformation,
    steps: int,
    *,
    capacity: int = _CAPACITY,
    bounded: bool = False,
    stacks: Selector = None,
) -> optax.GradientTransformationExtraArgs:
    """Apply `tx` to the mean of every `steps` gradients, as `optax.MultiSteps` does.

    Updates are zero in between. The state stores one array the size of each leaf, and keeps the
    shapes that `init` gave, but a step touches only the listed rows. Gradients may have any sizes.

    Args:
        tx: the transformation, such as `lazy_adam`.
        steps: the number of gradients per update.
        capacity: the touched rows per table that the state lists. A round that touches more finds
            them by reading one element from every row.
        bounded: whether to compile no code for such a round. A gradient with more than
            `capacity / steps` entries then raises, also under `jit`, and a table's gradients must
            be sparse throughout a round.
        stacks: the leaves that are stacks of tables, `[F, V, D]`. One that is not named here is
            accumulated as a dense array.

    Example:
        >>> tx, table = rx.optim.accumulate(rx.optim.sgd(1.0), 2), jnp.ones(3)
        >>> state = tx.init(table)
        >>> for row in (0, 2):
        ...     updates, state = tx.update(rx.SparseRows([row], [1.0], 3), state, table)
        >>> optax.apply_updates(table, updates).tolist()
        [0.5, 1.0, 0.5]
    """
    if operator.index(steps) < 1:
        raise ValueError(f"steps must be at least 1, not {steps}.")
    inner, chunk_size = optax.with_extra_args_support(tx), max(capacity, _MIN_CHUNK_SIZE)

    def make_empty_list(weights: Array, axes: int) -> Int32[Array, " capacity"]:
        num_rows = math.prod((jnp.shape(weights) or (0,))[:axes])
        return jnp.full(min(num_rows, capacity), num_rows, jnp.int32)

    def init(params: Any) -> AccumulateState:
        id_lists = map(make_empty_list, jax.tree.leaves(params), get_row_axes(params, stacks))
        return AccumulateState(
            jnp.zeros((), jnp.int32),
            inner.init(params),
            jax.tree.map(lambda x: jnp.zeros_like(x, get_sum_dtype(jnp.result_type(x))), params),
            jax.tree.unflatten(jax.tree.structure(params), id_lists),
            jax.tree.map(lambda _: jnp.zeros((), bool), params),
        )

    def update(gradients: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        is_due, condition = state.mini_step == steps - 1, extra.get(CONDITION)
        leaves, structure = jax.tree.flatten(gradients, is_sparse)
        sums, touched, has_dense = map(jax.tree.leaves, state[2:])
        means: list[Any] = [None] * len(leaves)
        large_tables: dict[int, _SparseSum] = {}  # Their means depend on the form of the update.

        row_axes = get_row_axes(gradients, stacks)
        columns = get_leaf_paths(gradients), leaves, row_axes, sums, touched, has_dense
        for index, (path, gradient, axes, *parts) in enumerate(zip(*columns, strict=True)):
            if not is_sparse(gradient) or gradient.row_axes > axes:
                dense = gradient.to_dense() if is_sparse(gradient) else gradient
                results = _add_dense(dense, parts[0], parts[1], steps, is_due, axes)
                means[index], sums[index], touched[index] = results
                has_dense[index] = ~is_due
                continue
            table = _SparseSum(gradient.with_row_axes(axes), *parts).add_gradient(condition)
            num_rows = table.gradient.num_rows
            touched[index] = jnp.where(is_due, num_rows, table.touched)
            has_dense[index] = table.has_dense & ~is_due
            if bounded and len(table.touched) < num_rows:
                ids, divisor = table.touched, _check_bound(table, steps, format_path(path))
            elif num_rows <= max(len(table.touched), chunk_size):
                ids, divisor = table.list_all_rows(), jnp.asarray(steps)
            else:
                large_tables[index] = table
                continue
            due_ids = jnp.where(is_due, ids, num_rows)
            means[index], sums[index] = table.take_mean(due_ids, divisor, condition)

        def merge_means(large_means: dict[int, SparseRows]) -> Any:
            return jax.tree.unflatten(structure, [large_means.get(*x) for x in enumerate(means)])

        last_step = _LastStep(inner, steps, chunk_size, is_due, merge_means, extra)
        updates, inner_state, large_sums = last_step.apply(large_tables, state.inner_state, params)
        sums = [large_sums.get(*x) for x in enumerate(sums)]
        trees = (jax.tree.unflatten(structure, x) for x in (sums, touched, has_dense))
        return updates, AccumulateState((state.mini_step + 1) % steps, inner_state, *trees)

    return optax.GradientTransformationExtraArgs(init, update)


_Result = tuple[Any, optax.OptState, dict[int, Array]]
"""The updates, the state of the wrapped transformation, and each large table's new `sums`."""


class _LastStep(NamedTuple):
    """The call of the wrapped transformation, which has an effect only if `is_due`.

    A large table, keyed by its leaf index, has more rows than the list or one chunk. `merge_means`
    makes the gradient tree from the means of those.
    """

    tx: optax.GradientTransformationExtraArgs
    steps: int
    chunk_size: int
    is_due: Bool[Array, ""]
    merge_means: Callable[[dict[int, SparseRows]], Any]
    extra: dict[str, Any]

    def apply(self, tables: dict[int, _SparseSum], state: Any, params: Any) -> _Result:
        condition = self.extra.get(CONDITION)
        may_omit_rows = jnp.array([x.may_omit_rows() for x in tables.values()], bool)
        overflows = self.is_due & may_omit_rows.any()
        overflows &= True if condition is None else condition.predicate
        if not tables or get_concrete(~overflows):
            touched = {index: table.touched for index, table in tables.items()}
            return self._apply_rows(tables, touched, state, params)

        all_rows = {index: table.list_all_rows() for index, table in tables.items()}
        full = self._apply_rows(tables, all_rows, state, params)
        if params is None or not all(compat.is_staged(x.sums) for x in tables.values()):
            return full
        chunked = self._apply_chunks(tables, overflows, state, lax.stop_gradient(params))
        if chunked is None:
            return full
        updates, results = select_by_use(full[0], params, full[1:], *chunked)
        if condition is not None:
            condition.written.extend(zip(*map(jax.tree.leaves, (results, full[1:])), strict=True))
            leaves = jax.tree.leaves(updates, is_sparse)
            condition.masked.extend(x.entries.ids for x in leaves if is_sparse(x))
        return updates, *results

    def _apply_rows(
        self,
        tables: dict[int, _SparseSum],
        ids: dict[int, Array],
        state: Any,
        params: Any,
        get_norms: Callable[[int, SparseRows], tuple[Array, Array]] | None = None,
    ) -> _Result:
        means, sums, condition = {}, {}, self.extra.get(CONDITION)
        for index, table in tables.items():
            due_ids = jnp.where(self.is_due, ids[index], table.gradient.num_rows)
            means[index], sums[index] = table.take_mean(due_ids, self.steps, condition)
            if get_norms is not None:
                means[index].total_norms = get_norms(index, means[index])
        gradients = self.merge_means(means)
        return *update_if(self.is_due, self.tx, gradients, state, params, **self.extra), sums

    def _apply_chunks(
        self, tables: dict[int, _SparseSum], overflows: Array, state: Any, params: Any
    ) -> tuple[Any, Any, Any] | None:
        """Return updates, the weights to add them to, and the state; None if `tx` couples rows.

        If `overflows`, a loop writes the rows of all large tables. The call after it then lists
        none of their rows, and advances the step counts and the other leaves.
        """
        norms = {n: _compute_norms(x.sums, self.steps, overflows) for n, x in tables.items()}
        extra = {name: value for name, value in self.extra.items() if name != CONDITION}
        (weights, structure), chunk_size = jax.tree.flatten(params), self.chunk_size

        def merge_weights(large: dict[int, Array]) -> Any:
            return jax.tree.unflatten(structure, [large.get(*x) for x in enumerate(weights)])

        def apply_chunk(ids: dict[int, Array], arrays: Any, state: Any) -> tuple[Any, Any, Any]:
            (old_sums, old_weights), means, sums = arrays, {}, {}
            for index, table in tables.items():
                table = table._replace(sums=old_sums[index])
                means[index], sums[index] = table.take_mean(ids[index], self.steps, None)
                means[index].total_norms = norms[index]
            gradients = self.merge_means(means)
            updates, state = self.tx.update(gradients, state, merge_weights(old_weights), **extra)
            updates = dict(enumerate(jax.tree.leaves(updates, is_sparse)))
            new_weights = {index: x + updates.pop(index) for index, x in old_weights.items()}
            other_updates = [x.entries if is_sparse(x) else x for x in updates.values()]
            return (sums, new_weights), state, other_updates

        # Reading the marks by windows keeps each device's temporaries independent of the table.
        max_rows = max(table.gradient.num_rows for table in tables.values())
        window_size = min(max_rows, _CHUNKS_PER_WINDOW * chunk_size)

        def list_chunks(window: Array, arrays: Any) -> tuple[Array, Callable[[Array], ChunkIds]]:
            start = window * window_size
            counts = {
                n: x._replace(sums=arrays[0][n]).count_marks(start, window_size)
                for n, x in tables.items()
            }
            row_count = functools.reduce(jnp.maximum, [x[-1] for x in counts.values()])
            return (row_count - 1) // chunk_size + 1, lambda chunk: {
                n: tables[n].find_marked_rows(start, x, chunk * chunk_size, chunk_size)
                for n, x in counts.items()
            }

        arrays = {n: x.sums for n, x in tables.items()}, {n: weights[n] for n in tables}
        window_count = overflows.astype(jnp.int32) * -(-max_rows // window_size)
        results = apply_in_chunks(window_count, list_chunks, apply_chunk, arrays, state)
        if results is None:
            return None
        (sums, new_weights), state = results

        def get_norms(index: int, mean: SparseRows) -> tuple[Array, Array]:
            squares = kernels.sum_of_squares(mean.entries, num_rows=mean.num_rows, coalesced=False)
            magnitudes = sum_magnitudes(mean.entries, mean.num_rows)
            l1, l2 = norms[index]
            return jnp.where(overflows, l1, magnitudes), jnp.where(overflows, l2, squares)

        ids = {n: jnp.where(overflows, x.gradient.num_rows, x.touched) for n, x in tables.items()}
        remaining = {n: x._replace(sums=sums[n]) for n, x in tables.items()}
        params = merge_weights(new_weights)
        updates, *new_state = self._apply_rows(remaining, ids, state, params, get_norms)
        return updates, params, tuple(new_state)


def _add_dense(
    gradient: Array, sums: Array, touched: Array, steps: int, is_due: Bool[Array, ""], axes: int
) -> tuple[Array, Array, Array]:
    """Return the mean so far, and the leaf's next `sums` and `touched`."""
    total = (sums + gradient).astype(sums.dtype)
    mean = (total / steps).astype(jnp.result_type(gradient))
    num_rows = math.prod((total.shape or (0,))[:axes])
    return mean, jnp.where(is_due, 0, total), jnp.where(is_due, num_rows, touched)


def _check_bound(table: _SparseSum, steps: int, name: str) -> Array:
    """Raise unless `touched` stores a round of such gradients, and return the mean's divisor."""
    entry_count = table.gradient.entries.ids.shape[0]
    if jax.export.is_symbolic_dim(entry_count):
        raise ValueError(
            f"accumulate has bounded=True, but the exported gradient of {name} has any number of "
            "entries. Pass bounded=False, or list the feeds under `fixed`."
        )
    if steps * entry_count > len(table.touched):
        raise ValueError(
            f"accumulate has bounded=True and capacity={len(table.touched)}, but {steps} gradients "
            f"of {name} with {entry_count} entries need capacity={steps * entry_count}."
        )
    if get_concrete(table.has_dense):
        raise ValueError(f"{name} had a dense gradient in this round. Pass bounded=False.")
    return jnp.where(table.has_dense, jnp.nan, steps)


def _add_and_mark(
    constants: Scalars, gradient: Array, _: object, sums: Tables
) -> tuple[None, tuple[Array]]:
    """Write -0.0 for 0, so that a row's bits record that it was touched."""
    total = sums[0] + gradient.astype(sums[0].dtype)
    return None, (jnp.where(total == 0, constants[0], total),)


def _compute_norms(sums: Array, steps: int, is_needed: Bool[Array, ""]) -> tuple[Array, Array]:
    """Return the L1 norm and the squared L2 norm of `sums / steps`, or zeros unless `is_needed`."""

    def reduce_table() -> tuple[Array, Array]:
        return jnp.abs(sums / steps).sum(), jnp.square(sums / steps).sum()

    return lax.cond(is_needed, reduce_table, lambda: (jnp.zeros_like(sums, shape=()),) * 2)
