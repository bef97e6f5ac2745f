"""`grad` and `value_and_grad`."""

import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import valid_jaxtype

from rowax._src import contexts, kernels
from rowax._src.autodiff import empty_lookups
from rowax._src.autodiff.findings import Cause, Finding
from rowax._src.autodiff.lookups import rewrite_lookups
from rowax._src.autodiff.pullback import as_sparse_rows, has_rows, run_row_pullback
from rowax._src.containers.selection import Selector, format_path, get_leaf_paths, select_leaves
from rowax._src.containers.sparse_rows import is_sparse


def grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    sparse: Selector = None,
) -> Callable[..., Any]:
    """As `jax.grad`, but a leaf that is used only through row lookups gets `SparseRows`.

    Lookups are `table[ids]`, `jnp.take`, Flax's `Embed` and rowax's operators. The result always
    equals `jax.grad`'s, except that low-precision sums are done in float32.

    Args:
        fun: returns a scalar, or `(scalar, aux)` with `has_aux`.
        argnums: the positional arguments to differentiate.
        has_aux: whether `fun` returns a pair; the result is then `(gradient, aux)`.
        sparse: leaves that must be sparse, as a path pattern (`"embedding"`), a list of patterns
            or a mask. If one is dense, the error names the operation that caused it.

    Example:
        >>> rx.grad(lambda table: table[jnp.array([2, 0])].sum())(jnp.ones((1000, 1))).ids
        Array([2, 0], dtype=int32)
    """

    @functools.wraps(fun)
    def compute_gradient(*args: Any, **kwargs: Any) -> Any:
        _, aux, gradients = _differentiate(fun, argnums, has_aux, sparse, args, kwargs)
        gradients = as_sparse_rows(_order_after(aux, gradients))
        return (gradients, aux) if has_aux else gradients

    return compute_gradient


def value_and_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    sparse: Selector = None,
) -> Callable[..., Any]:
    """As `rowax.grad`, returning `(value, gradient)` or `((value, aux), gradient)`.

    A step may return the value and `aux` without causing a copy of the table.

    Example:
        >>> loss, rows = rx.value_and_grad(lambda table: table[jnp.array([2])].sum())(jnp.ones(9))
        >>> float(loss), rows.shape
        (1.0, (9,))
    """

    @functools.wraps(fun)
    def compute_value_and_gradient(*args: Any, **kwargs: Any) -> Any:
        value, aux, gradients = _differentiate(fun, argnums, has_aux, sparse, args, kwargs)
        result = (value, aux) if has_aux else value
        return result, as_sparse_rows(_order_after(result, gradients))

    return compute_value_and_gradient


def _differentiate(
    fun: Callable[..., Any],
    argnums: int | Sequence[int],
    has_aux: bool,
    sparse: Selector,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[Any, Any, Any]:
    is_single = not isinstance(argnums, Sequence)
    positions = _resolve_argnums(argnums if isinstance(argnums, Sequence) else [argnums], len(args))
    variables = args[positions[0]] if is_single else tuple(args[position] for position in positions)
    _check_variables(variables)

    operations: list[empty_lookups.Operation] = []

    def run_primal(variables: Any) -> tuple[Any, Any]:
        inputs = dict(zip(positions, [variables] if is_single else variables, strict=True))
        with empty_lookups.record_operations(operations):
            result = fun(*(inputs.get(n, argument) for n, argument in enumerate(args)), **kwargs)
        return check_value_and_aux(result, has_aux)

    leaves, log = jax.tree.leaves(variables), contexts.explain_log.value
    mask = [False] * len(leaves) if sparse is None else select_leaves(variables, sparse, "sparse")
    causes: list[Cause | None] = []

    def run_passes(variables: Any) -> tuple[Any, Any, Any]:
        value, pullback, aux = jax.vjp(run_primal, variables, has_aux=True)
        is_indexed = empty_lookups.find_tables(operations, list(map(jnp.shape, leaves)))
        is_table = list(map(operator.or_, mask, is_indexed))
        (gradients,), causes[:] = run_row_pullback(pullback, jnp.ones_like(value), is_table)
        return value, aux, gradients

    value, aux, gradients = rewrite_lookups(run_passes, variables)
    if sparse is None and log is None:
        return value, aux, gradients

    results = jax.tree.leaves(gradients, is_leaf=has_rows)
    paths = get_leaf_paths(variables)
    for path, result, cause, required in zip(paths, results, causes, mask, strict=True):
        rows = (result.row_axes, result.entries.ids.shape[0]) if has_rows(result) else ()
        finding = Finding(format_path(path), result.shape, result.dtype, cause, *rows)
        if required and not finding.sparse:
            raise ValueError(
                f"sparse= names {finding.name}, but its gradient is dense: {finding.format_cause()}"
            )
        if log is not None:
            log.append(finding)
    return value, aux, gradients


def _resolve_argnums(argnums: Sequence[int], count: int) -> list[int]:
    if not all(-count <= position < count for position in argnums):
        raise TypeError(f"argnums is {list(argnums)}, but there are {count} positional arguments.")
    positions = [position % count for position in argnums]
    if len(set(positions)) < len(positions):
        raise ValueError(f"argnums names an argument twice: {list(argnums)}.")
    return positions


def _check_variables(variables: Any) -> None:
    # Updates that `fun` makes to a module, such as to BatchNorm's statistics, would be lost.
    module_type = getattr(sys.modules.get("flax.nnx"), "Module", ())
    nodes = jax.tree.leaves(variables, is_leaf=lambda node: isinstance(node, module_type))
    if any(isinstance(node, module_type) for node in nodes):
        raise TypeError(
            "rowax.grad takes pytrees of arrays, not NNX modules. Use rowax.nn.grad or "
            "rowax.nn.value_and_grad, which also update the module's state."
        )
    for leaf in jax.tree.leaves(variables, is_leaf=is_sparse):
        if is_sparse(leaf):
            raise TypeError("Cannot differentiate with respect to a SparseRows. Pass its values.")
        if not jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact):
            raise TypeError(
                f"grad requires float inputs, but got {jax.typeof(leaf).dtype}. Cast it, or pass "
                "it in an argument that argnums does not name."
            )


def check_value_and_aux(result: Any, has_aux: bool) -> tuple[Any, Any]:
    """Validate the `result` of a differentiated function, and return `(value, aux)`."""
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError("With has_aux=True, the function must return a pair (loss, aux).")
    value, aux = result if has_aux else (result, None)
    is_array = valid_jaxtype(value)
    if not is_array or jnp.shape(value) or not jnp.issubdtype(jnp.result_type(value), jnp.floating):
        actual = jax.typeof(value) if is_array else type(value).__name__
        raise TypeError(
            f"Gradient only defined for functions that return a real scalar, but got {actual}. "
            "Reduce it, or return (loss, aux) with has_aux=True."
        )
    return value, aux


def _order_after(results: Any, gradients: Any) -> Any:
    """Make the sparse `gradients` depend on all other results, which may still read the tables.

    XLA writes a table in place only if every read of it comes before the write in the data flow.
    """
    tracers = [x for x in jax.tree.leaves((results, gradients)) if isinstance(x, jax.core.Tracer)]
    traced = [x for x in tracers if not jnp.issubdtype(x.dtype, jax.dtypes.extended)]
    if not traced or not any(map(has_rows, jax.tree.leaves(gradients, is_leaf=has_rows))):
        return gradients
    zero = kernels.zero_after(*traced)
    # An accelerator saves a launch if the ids are sorted early, so only `source` gets the
    # dependency. On a CPU, a sort concurrent with the forward pass slows both.
    cpu_zero = kernels.cpu_only(zero)

    def add_dependency(leaf: Any) -> Any:
        if not has_rows(leaf):
            return leaf
        ids, source, scale, block = leaf.entries
        ids = ids + (zero if source is None else cpu_zero)
        source = None if source is None else source + (zero - cpu_zero)
        return dataclasses.replace(leaf, entries=kernels.Entries(ids, source, scale, block))

    return jax.tree.map(add_dependency, gradients, is_leaf=has_rows)
