"""`experts`: one branch with stacked weights, on a copy of each row for each of its experts."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath, keystr
from jaxtyping import Array, ArrayLike, Bool, Float, Int32

from rowax._src.autodiff import attach_sparse_form
from rowax._src.containers.host import as_array
from rowax._src.contexts import in_branch
from rowax._src.kernels import SKIP, get_sum_dtype, group, replicate_tree, shard_like
from rowax._src.kernels.entries import write_distinct
from rowax._src.routing.branches import Role
from rowax._src.routing.groups import GroupIndex, as_kernel_index, check_index
from rowax._src.routing.route import route
from rowax._src.routing.tracing import as_branches, get_row_type, get_row_types, trace_function


def experts(
    fn: Callable[[Any, Any], Any],
    params: Any,
    index: GroupIndex,
    x: Any,
    *,
    gates: Float[ArrayLike, "B K"] | None = None,
) -> Any:
    """A mixture of experts: row b gives `sum_k gates[b, k] * fn(params[index[b, k]], x[b])`.

    Each row runs only its selected experts, and none is dropped however uneven their loads are.
    Gradients reach `params`, `x`, `gates` and whatever `fn` closes over. Under `rowax.grad`, the
    leaves of `params` that `sparse=` names get `SparseRows` that list the experts in use.

    Args:
        fn: takes one expert's `params` and one row of `x`, and returns a pytree for that row.
        params: a pytree of arrays `[E, ...]`.
        index: `[B]` or `[B, K]` integers. One outside `[0, E)` raises if it is on the host, and
            otherwise makes its row NaN.
        x: a pytree of arrays `[B, ...]`.
        gates: weights of the shape of `index`. The default is 1.

    Returns:
        `fn`'s pytree, with arrays `[B, ...]`.

    Example:
        >>> slopes, x = jnp.array([1.0, 10.0, 100.0]), jnp.array([1.0, 2.0])
        >>> gates = jnp.array([[0.5, 0.5], [1.0, 2.0]])
        >>> rx.experts(jnp.multiply, slopes, [[0, 1], [2, 0]], x, gates=gates).tolist()
        [5.5, 204.0]
    """
    count = _count_experts(params)
    indices: Any = as_array(index)
    if indices.ndim not in (1, 2) or indices.shape[1:] == (0,):
        raise ValueError(f"index must have shape [B] or [B, K], K > 0, but has {indices.shape}.")
    if gates is not None and (gates := as_array(gates)).shape != indices.shape:
        raise ValueError(
            f"gates must have the shape of index, {indices.shape}, but has {jnp.shape(gates)}."
        )
    indices = check_index(indices, count, "experts")
    batch, per_row = indices.shape[0], indices.shape[1] if indices.ndim == 2 else 1
    get_row_types("index", batch, "x", x)

    # Choice k of all rows comes before choice k + 1, so the sum adds contiguous blocks.
    flat = jnp.asarray(as_kernel_index(indices, count)).reshape(batch, per_row).T.ravel()
    rows = jax.tree.map(lambda y: jnp.concatenate([jnp.asarray(y)] * per_row), replicate_tree(x))
    params = jax.tree.map(jnp.asarray, params)
    if not in_branch.value:  # In a branch, each row would need a separate list of experts.
        used = _reduce_over_examples(_mark_used_experts(flat, count))
        params = jax.tree.map(lambda weights: _attach_expert_ids(weights, used), params)

    def sum_outputs(path: KeyPath, output: Array) -> Array:
        if per_row == 1 and gates is None:
            return output
        if not jnp.issubdtype(output.dtype, jnp.number):
            raise TypeError(
                f"fn's result{keystr(path)} has dtype {output.dtype}, which cannot be weighted or "
                "summed over experts. Return numbers, or pass an index [B] and no gates."
            )
        dtype = output.dtype if gates is None else jnp.result_type(output, gates)
        sum_dtype = get_sum_dtype(dtype) if jnp.issubdtype(dtype, jnp.inexact) else dtype
        terms = jnp.split(output.astype(sum_dtype), per_row)
        if gates is not None:
            weights = jnp.reshape(replicate_tree(gates), (batch, per_row, *[1] * (output.ndim - 1)))
            terms = [term * weights[:, k].astype(sum_dtype) for k, term in enumerate(terms)]
        return functools.reduce(jnp.add, terms).astype(dtype)

    results = jax.tree.map_with_path(sum_outputs, _apply_experts(fn, params, flat, rows))
    return jax.tree.map(lambda result: shard_like(result, indices), results)


@functools.partial(jax.jit, static_argnums=1)
def _mark_used_experts(index: Int32[Array, " N"], count: int) -> Bool[Array, " E"]:
    ids = group(index, num_rows=count).ids
    return write_distinct(jnp.zeros(count, bool), ids, jnp.ones(ids.shape, bool))


def _apply_experts(
    fn: Callable[[Any, Any], Any], params: Any, index: Int32[Array, " N"], rows: Any
) -> Any:
    """Compute `fn(params[index[n]], rows[n])` for each n."""
    traced, results = trace_function("fn", fn, jax.tree.map(get_row_type, (params, rows)))
    types, structure = jax.tree.flatten(results)
    if index.shape[0] == 0 or not (types or traced.effects):
        return jax.tree.map(lambda x: jnp.zeros((0, *x.shape), x.dtype), results)
    arguments = [(x, Role.STACKED) for x in jax.tree.leaves(params)]
    arguments += [(x, Role.ROW) for x in jax.tree.leaves(rows)]
    (branch,), inputs = as_branches([traced], arguments, [x.dtype for x in types])
    specs = (jax.typeof(x).sharding.spec for x in jax.tree.leaves(params))
    axes = next((spec[0] for spec in specs if spec and spec[0]), None)
    branch = dataclasses.replace(branch, expert_count=_count_experts(params), expert_axes=axes)
    return jax.tree.unflatten(structure, route(index, list(inputs.values()), branches=(branch,))[0])


def _count_experts(params: Any) -> int:
    shapes = {keystr(path): jnp.shape(x) for path, x in jax.tree.leaves_with_path(params)}
    lengths = {shape[:1] for shape in shapes.values()}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        actual = ", ".join(f"params{name} {shape}" for name, shape in shapes.items()) or "no array"
        raise ValueError(
            f"params must contain arrays [E, ...] for E > 0 experts, but has {actual}. Stack the "
            "experts' arrays, and let fn close over what they share."
        )
    return lengths.pop()[0]


_reduce_over_examples = jax.custom_batching.custom_vmap(lambda used: used)
_reduce_over_examples.def_vmap(lambda _, __, used: (_reduce_over_examples(used.any(axis=0)), False))


@jax.custom_vjp
def _attach_expert_ids(weights: Array, used: Bool[Array, " E"]) -> Array:
    """Return `weights`, whose gradient has only the `used` experts if `sparse=` selects it."""
    return weights


def _make_sparse_gradient(used: Bool[Array, " E"], gradient: Array) -> tuple[Array, None]:
    ids = jnp.where(used, jnp.arange(len(used), dtype=jnp.int32), SKIP)
    return attach_sparse_form(gradient, ids, gradient), None


_attach_expert_ids.defvjp(lambda weights, used: (weights, used), _make_sparse_gradient)
