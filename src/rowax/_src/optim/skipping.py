"""Updates that depend on a traced condition, and copy no table in either case.

`lax.cond` around an update, or `jnp.where` over its state, makes XLA copy every table of the state.
Instead the update always runs. The condition is passed as an Optax extra argument to each
transformation that writes rows, where it empties the list of rows. Only the rest of the state is
selected.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Int32

from rowax._src.containers import SparseRows, is_sparse
from rowax._src.containers.sparse_rows import get_scales, map_sparse
from rowax._src.kernels import Entries, gather_rows, get_sum_dtype, is_in_range
from rowax._src.kernels.formula import RowRule
from rowax._src.optim.fusion import update_rows

CONDITION = "rowax_condition"
"""The name of the extra argument."""


@dataclasses.dataclass(frozen=True)
class Condition:
    """A traced predicate, with a record of the arrays to which it has been applied.

    Attributes:
        predicate: whether to update.
        written: `(new, old)` tables that are equal if `predicate` is false.
        masked: ids that list no row if `predicate` is false.
    """

    predicate: Bool[Array, ""]
    written: list[tuple[Array, Array]]
    masked: list[Int32[Array, " N"]] = dataclasses.field(default_factory=list)

    def preserves_value(self, new: Array, old: Array) -> bool:
        """Return whether `new` is guaranteed to equal `old` when `predicate` is false."""
        return new is old or any(new is x and self.preserves_value(y, old) for x, y in self.written)

    def mask_rows(self, rows: SparseRows) -> SparseRows:
        """Return `rows` if `predicate` is true, and otherwise no rows."""
        entries = rows.entries
        # Masking ids a second time would hide from XLA that two kernels can share one sort.
        if any(entries.ids is ids for ids in self.masked):
            return rows
        self.masked.append(jnp.where(self.predicate, entries.ids, rows.num_rows))
        masked = rows.with_entries(entries._replace(ids=self.masked[-1]))
        if hasattr(rows, "total_norms"):
            masked.total_norms = rows.total_norms
        return masked


def write_rows(
    gradient: SparseRows,
    rule: RowRule,
    condition: Condition | None,
    *,
    constants: tuple[Array, ...],
    state: tuple[Array, ...],
    read: tuple[Array, ...] = (),
    weights: Array | None = None,
) -> tuple[SparseRows, tuple[Array, ...]]:
    """Call `update_rows` under `condition`, and return the updates of `rule` and the new state."""
    if condition is not None:
        gradient = condition.mask_rows(gradient)
    updates, new_state = update_rows(gradient, rule, constants, read, state, weights)
    if condition is not None:
        condition.written.extend(zip(new_state, state, strict=True))
        condition.masked.append(updates.entries.ids)
    return updates, new_state


def update_if(
    predicate: Bool[Array, ""],
    tx: optax.GradientTransformationExtraArgs,
    gradients: Any,
    state: Any,
    params: Any,
    **extra: Any,
) -> tuple[Any, Any]:
    """Call `tx.update` if `predicate`; otherwise return zero updates and the unchanged `state`."""
    outer = extra.pop(CONDITION, Condition(jnp.array(True), []))
    condition = Condition(predicate & outer.predicate, outer.written)
    gradients = map_sparse(condition.mask_rows, gradients)
    updates, new_state = tx.update(gradients, state, params, **extra, **{CONDITION: condition})

    def select_update(update: Array | SparseRows) -> Array | SparseRows:
        return condition.mask_rows(update) if is_sparse(update) else jnp.where(predicate, update, 0)

    def select_state(new: Array, old: Array) -> Array:
        return new if condition.preserves_value(new, old) else jnp.where(predicate, new, old)

    updates = jax.tree.map(select_update, updates, is_leaf=is_sparse)
    return updates, jax.tree.map(select_state, new_state, state)


@functools.partial(jax.jit, static_argnums=1)
def sum_magnitudes(entries: Entries, num_rows: int) -> Array:
    """Bound every row's sum, which detects overflow as well as NaN without coalescing."""
    block = entries.block
    sizes = jnp.abs(block).sum(axis=1, dtype=get_sum_dtype(block.dtype))
    is_valid = is_in_range(entries.ids, num_rows) & is_in_range(entries.sources, block.shape[0])
    magnitudes = gather_rows(sizes, entries.sources) * jnp.abs(get_scales(entries))
    return jnp.where(is_valid, magnitudes, 0).sum()


def _is_finite(leaf: Array | SparseRows) -> Bool[Array, ""]:
    if is_sparse(leaf) and hasattr(leaf, "total_norms"):
        return jnp.isfinite(leaf.total_norms[0])
    checked = sum_magnitudes(leaf.entries, leaf.num_rows) if is_sparse(leaf) else leaf
    return jnp.isfinite(checked).all()


def apply_if_finite(
    tx: optax.GradientTransformation, max_consecutive_errors: int
) -> optax.GradientTransformationExtraArgs:
    """Skip a step whose gradients contain NaN or infinity, as `optax.apply_if_finite` does.

    A skipped step has zero updates and leaves the state of `tx` unchanged. No table is copied.
    A sparse gradient also counts as infinite if the sum of its magnitudes overflows. The state is
    an `optax.ApplyIfFiniteState`, whose `last_finite` can drive a loss scale.

    Args:
        tx: the transformation, such as `lazy_adam`.
        max_consecutive_errors: after this many consecutive skipped steps, the next is applied.

    Example:
        >>> tx, table = rx.optim.apply_if_finite(rx.optim.adagrad(0.5), 3), jnp.ones(2)
        >>> updates, state = tx.update(rx.SparseRows([1], [jnp.nan], 2), tx.init(table), table)
        >>> optax.apply_updates(table, updates).tolist(), int(state.total_notfinite)
        ([1.0, 1.0], 1)
    """
    inner = optax.with_extra_args_support(tx)

    def update(gradients: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        finite = jnp.array([_is_finite(x) for x in jax.tree.leaves(gradients, is_sparse)]).all()
        errors = jnp.where(finite, 0, optax.safe_increment(state.notfinite_count))
        total = state.total_notfinite
        total = jnp.where(finite, total, optax.safe_increment(total))
        applies = finite | (errors > max_consecutive_errors)
        updates, new = update_if(applies, inner, gradients, state.inner_state, params, **extra)
        return updates, optax.ApplyIfFiniteState(errors, finite, total, new)

    init = optax.apply_if_finite(inner, max_consecutive_errors).init
    return optax.GradientTransformationExtraArgs(init, update)
