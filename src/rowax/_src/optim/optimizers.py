"""SGD, Adagrad, Adam, weight decay and clipping. Each formula is written once, for dense arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float

from rowax._src import kernels
from rowax._src.containers import Form, SparseRows, is_sparse, selection
from rowax._src.containers.selection import Selector, get_leaf_paths, get_row_axes, select_leaves
from rowax._src.containers.sparse_rows import map_sparse
from rowax._src.kernels import get_sum_dtype
from rowax._src.optim.lazy import lazy, restrict_to_rows
from rowax._src.optim.rounding import add_rounding_keys, round_dense_leaves

Gradient = Array | SparseRows


def _widen_array(array: ArrayLike) -> Array:
    return jnp.asarray(array, get_sum_dtype(jnp.result_type(array)))


def _jit_eager_calls(
    tx: optax.GradientTransformationExtraArgs, *hyperparameters: optax.ScalarOrSchedule
) -> optax.GradientTransformationExtraArgs:
    """Jit eager calls of `tx.update`, unless a schedule might read mutable state."""
    if not all(isinstance(value, int | float) for value in hyperparameters):
        return tx
    jitted = jax.jit(tx.update)

    def update(gradients: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        parts = [x.entries if is_sparse(x) else x for x in jax.tree.leaves(gradients, is_sparse)]
        traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(parts))
        return (tx.update if extra or traced else jitted)(gradients, state, params, **extra)

    return optax.GradientTransformationExtraArgs(tx.init, update)


def _add_dense_rounding(
    tx: optax.GradientTransformationExtraArgs, hashes_weights: bool = True
) -> optax.GradientTransformationExtraArgs:
    """Return `tx` with its dense updates of narrow weights rounded stochastically too."""

    def update(gradients: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        updates, new_state = tx.update(gradients, state, params, **extra)
        return round_dense_leaves(updates, state, params, hashes_weights), new_state

    return optax.GradientTransformationExtraArgs(tx.init, update)


def sgd(learning_rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    """Apply `w -= learning_rate * g`. For momentum, use `lazy(optax.sgd(...))`.

    Example:
        >>> tx, table = rx.optim.sgd(0.5), jnp.ones(3)
        >>> updates, _ = tx.update(rx.SparseRows([1, 1], [1.0, 3.0], 3), tx.init(table))
        >>> optax.apply_updates(table, updates).tolist()
        [1.0, -1.0, 1.0]
    """
    scaling = optax.scale_by_learning_rate(learning_rate)

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        factor, new_state = scaling.update(jnp.ones(()), state)

        def scale_gradient(gradient: Gradient) -> Gradient:
            if not is_sparse(gradient):
                gradient = _widen_array(gradient)
                return gradient * jnp.asarray(factor, gradient.dtype)
            # Adding these to the table coalesces them without materializing a block of updates.
            form = Form.DISTINCT if gradient.form is Form.DISTINCT else Form.DEFERRED
            return gradient.with_entries(gradient.entries, form) * factor

        gradients = add_rounding_keys(gradients, state, params)
        updates = jax.tree.map(scale_gradient, gradients, is_leaf=is_sparse)
        return round_dense_leaves(updates, state, params), new_state

    return optax.GradientTransformation(scaling.init, update)


class AdagradState(NamedTuple):
    """Sums of squared gradients, in at least float32: per weight, or per row where row-wise."""

    accumulator: optax.Updates


def _scale_by_adagrad(
    init_accumulators: Callable[[Any], Any], eps: float
) -> optax.GradientTransformation:
    """Scale by Adagrad. An accumulator without a gradient's last axes takes their mean."""

    def add_squares(gradient: Float[Array, "V ..."], sums: Float[Array, "V ..."]) -> Array:
        squares = jnp.square(_widen_array(gradient))
        if sums.ndim < squares.ndim:
            squares = squares.mean(axis=tuple(range(sums.ndim, squares.ndim)))
        return (sums + squares).astype(sums.dtype)

    def compute_direction(gradient: Float[Array, "V ..."], sums: Float[Array, "V ..."]) -> Array:
        sums = jnp.expand_dims(sums, range(sums.ndim, jnp.ndim(gradient)))
        return jnp.where(sums == 0, 0, _widen_array(gradient) / (jnp.sqrt(sums) + eps))

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, AdagradState]:
        sums = jax.tree.map(add_squares, gradients, state.accumulator)
        return jax.tree.map(compute_direction, gradients, sums), AdagradState(sums)

    return optax.GradientTransformation(lambda x: AdagradState(init_accumulators(x)), update)


def _make_accumulator(weights: Array, value: float = 0) -> Array:
    return jnp.full_like(weights, value, get_sum_dtype(jnp.result_type(weights)))


def adagrad(
    learning_rate: optax.ScalarOrSchedule,
    *,
    eps: float = 1e-6,
    initial_accumulator_value: float = 0,
) -> optax.GradientTransformation:
    """Apply Paddle's and PyTorch's Adagrad: `a += g**2; w -= learning_rate * g / (sqrt(a) + eps)`.

    Sparse and dense gradients give the same result. `optax.adagrad` differs: it has `eps` under
    the root, and its accumulator starts at 0.1.

    Example:
        >>> tx, table = rx.optim.adagrad(0.5, eps=0), jnp.ones(3)
        >>> updates, _ = tx.update(rx.SparseRows([1, 1], [1.0, 3.0], 3), tx.init(table))
        >>> optax.apply_updates(table, updates).tolist()
        [1.0, 0.5, 1.0]
    """

    def init_accumulators(params: Any) -> Any:
        return jax.tree.map(lambda x: _make_accumulator(x, initial_accumulator_value), params)

    scaling = _scale_by_adagrad(init_accumulators, eps)
    dense = optax.chain(scaling, optax.scale_by_learning_rate(learning_rate))
    tx = _jit_eager_calls(restrict_to_rows(dense, hashes_weights=False), learning_rate, eps)
    return _add_dense_rounding(tx, hashes_weights=False)


def rowwise_adagrad(
    learning_rate: optax.ScalarOrSchedule,
    *,
    tables: Selector,
    eps: float = 1e-6,
    stacks: Selector = None,
) -> optax.GradientTransformation:
    """Apply Adagrad with one accumulator per row of each leaf in `tables`, as in FBGEMM.

    The accumulator grows by the mean of the row's squared gradient. Other leaves get `adagrad`.
    `stacks` names those of the tables that are stacks `[F, V, D]`: they get `[F, V]` accumulators.

    Example:
        >>> rx.optim.rowwise_adagrad(0.1, tables=True).init(jnp.ones((5, 64)))[0].accumulator.shape
        (5,)
    """

    def init_accumulators(params: Any) -> Any:
        leaves, structure = jax.tree.flatten(params)
        selected, row_axes = select_leaves(params, tables, "tables"), get_row_axes(params, stacks)
        sums = [
            _make_accumulator(x[(..., *[0] * (x.ndim - axes))] if is_table else x)
            for x, is_table, axes in zip(leaves, selected, row_axes, strict=True)
        ]
        return jax.tree.unflatten(structure, sums)

    scaling = _scale_by_adagrad(init_accumulators, eps)
    dense = optax.chain(scaling, optax.scale_by_learning_rate(learning_rate))
    on_tables = lazy(dense, tables=tables)

    def update(gradients: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        leaves, structure = jax.tree.flatten(gradients, is_sparse)
        selected = select_leaves(gradients, tables, "tables")
        declared = get_row_axes(gradients, stacks)
        for n, (path, leaf) in enumerate(zip(get_leaf_paths(gradients), leaves, strict=True)):
            if not (selected[n] and is_sparse(leaf)):
                continue
            if leaf.row_axes > declared[n]:
                raise ValueError(
                    f"{selection.format_path(path)} is read as a stack of tables, but has one "
                    "accumulator per table. Name it in rowwise_adagrad's stacks= and tables=."
                )
            leaves[n] = leaf.with_row_axes(declared[n])
        return on_tables.update(jax.tree.unflatten(structure, leaves), state, params, **extra)

    tx = optax.GradientTransformationExtraArgs(dense.init, update)
    return _add_dense_rounding(_jit_eager_calls(tx, learning_rate, eps))


def lazy_adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    tables: Selector,
) -> optax.GradientTransformation:
    """Apply `lazy(optax.adam(...))`: only touched rows change, and all rows share one step count.

    Example:
        >>> tx, table = rx.optim.lazy_adam(0.5, tables=True), jnp.ones(3)
        >>> updates, _ = tx.update(rx.SparseRows([1], [9.0], 3), tx.init(table))
        >>> optax.apply_updates(table, updates).round(3).tolist()
        [1.0, 0.5, 1.0]
    """
    tx = lazy(optax.adam(learning_rate, b1, b2, eps), tables=tables)
    return _add_dense_rounding(_jit_eager_calls(tx, learning_rate, b1, b2, eps))


def regularize(
    *, l1: float = 0, l2: float = 0, tables: Selector = None
) -> optax.GradientTransformation:
    """Add `l2 * w + l1 * sign(w)` to the gradients. Chain it before an optimizer.

    Args:
        l1: the weight of the L1 penalty.
        l2: the weight of the L2 penalty.
        tables: leaves that get it once per touched row, and so stay sparse. Every other leaf gets
            it in every row, which makes its gradient dense.

    Example:
        >>> tx, table = rx.optim.regularize(l2=0.5, tables=True), jnp.array([2.0, 4.0])
        >>> rows, _ = tx.update(rx.SparseRows([1, 1], [1.0, 1.0], 2), tx.init(table), table)
        >>> rows.to_dense().tolist()
        [0.0, 4.0]
    """

    def add_penalty(gradient: Array, weights: Array) -> Array:
        weights = _widen_array(weights)
        total = _widen_array(gradient) + l2 * weights + l1 * jnp.sign(weights)
        return total.astype(jnp.result_type(gradient))

    def decay_tree(gradients: Any, params: Any) -> Any:
        if params is None:
            raise ValueError("regularize needs the weights. Call tx.update(grads, state, params).")
        return jax.tree.map(add_penalty, map_sparse(SparseRows.to_dense, gradients), params)

    tx = optax.stateless(decay_tree)
    return tx if tables is None else lazy(tx, tables=tables)


def _coalesce_with_norm(tree: Any) -> tuple[Any, Float[Array, ""]]:
    """Return `tree` with its sparse leaves coalesced, and its L2 norm."""
    leaves, structure = jax.tree.flatten(tree, is_sparse)
    total: Any = 0.0
    for index, leaf in enumerate(leaves):
        if not is_sparse(leaf):
            total += jnp.square(jnp.abs(_widen_array(leaf))).sum()
        elif hasattr(leaf, "total_norms"):
            total += leaf.total_norms[1]
        else:
            repeats = leaf.form is not Form.DISTINCT
            leaves[index] = leaf = leaf.coalesce() if repeats else leaf
            total += kernels.sum_of_squares(leaf.entries, num_rows=leaf.num_rows, coalesced=repeats)
    return jax.tree.unflatten(structure, leaves), jnp.sqrt(total)


def global_norm(tree: Any) -> Float[Array, ""]:
    """Return the L2 norm of all leaves of `tree` together, in at least float32.

    Example:
        >>> float(rx.optim.global_norm([rx.SparseRows([1, 1], [1.0, 2.0], 4), jnp.array([4.0])]))
        5.0
    """
    return _coalesce_with_norm(tree)[1]


def clip_by_global_norm(max_norm: float) -> optax.GradientTransformation:
    """Scale all gradients by `max_norm / max(max_norm, global_norm)`. Sparse ones stay sparse.

    Example:
        >>> tx = rx.optim.clip_by_global_norm(1.0)
        >>> rows, _ = tx.update(rx.SparseRows([1, 1], [1.0, 3.0], 2), tx.init(None))
        >>> rows.to_dense().tolist()
        [0.0, 1.0]
    """

    def clip_gradients(gradients: Any, _: Any) -> Any:
        gradients, norm = _coalesce_with_norm(gradients)
        factor = jnp.where(norm <= max_norm, 1, max_norm / norm)
        return jax.tree.map(
            lambda x: x * factor if is_sparse(x) else (x * factor).astype(jnp.result_type(x)),
            gradients,
            is_leaf=is_sparse,
        )

    return optax.stateless(clip_gradients)
