"""Runs an optimizer step on one chunk of rows at a time, if that equals one step on all of them.

They are equal if a chunk's rows affect only the same rows of tables. The step's jaxpr shows
it: values that depend on the chunk may enter only the row kernels and elementwise arithmetic.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jaxtyping import Array, Int32

from rowax._src import compat, jaxprs, kernels

ChunkIds = dict[int, Int32[Array, " chunk_size"]]

_ROW_PRIMITIVES = {
    *(kernel.primitive.name for kernel in (kernels.update, kernels.add, kernels.take)),
    *("rowax_either", "stop_gradient", "sharding_constraint", "reshard", "pvary"),
    *jaxprs.RESHAPES,
}
_ELEMENTWISE = {*jaxprs.ELEMENTWISE, *jaxprs.CASTS}


class _CoupledRowsError(Exception):
    """A chunk's rows affect other rows, or a value that is not a table."""


def apply_in_chunks(
    window_count: Int32[Array, ""],
    list_chunks: Callable[[Array, Any], tuple[Int32[Array, ""], Callable[[Array], ChunkIds]]],
    apply_chunk: Callable[[ChunkIds, Any, Any], tuple[Any, Any, Any]],
    tables: Any,
    state: Any,
) -> tuple[Any, Any] | None:
    """Return `tables` and `state` after every chunk, or None if rows are coupled.

    Leaves of `state` that do not depend on the rows, such as step counts, keep their old values.

    Args:
        window_count: the number of row ranges to process. With 0, nothing changes.
        list_chunks: `(window index, tables)` to the window's number of chunks, and a function from
            a chunk index to its ids.
        apply_chunk: `(ids, tables, state)` to `(tables, state, other results)`.
        tables: a pytree of arrays that each chunk rewrites.
        state: the optimizer's state.
    """
    structure: Any
    leaves, structure = jax.tree.flatten(state)
    ids = jax.eval_shape(lambda x: list_chunks(jnp.int32(0), x)[1](jnp.int32(0)), tables)
    chunk_size = len(jax.tree.leaves(ids)[0])
    trace = jax.make_jaxpr(jaxprs.remove_dead_code(apply_chunk), return_shape=True)
    step, shapes = trace(ids, tables, state)
    id_count, table_count = len(ids), len(jax.tree.leaves(tables))
    if jax.tree.structure(shapes[1]) != structure:
        return None
    is_table = [False] * len(leaves)
    try:
        for _ in range(2):  # The first pass finds the tables in `state`; the second checks them.
            is_dependent = [True] * (id_count + table_count) + is_table
            results = _trace_dependence(step, is_dependent, chunk_size)
            is_table = results[table_count : table_count + len(leaves)]
    except _CoupledRowsError:
        return None
    carried = [n for n, flag in enumerate([True] * table_count + is_table) if flag]
    if any(step.in_avals[id_count + n] != step.out_avals[n] for n in carried):
        return None  # As under `shard_map`, where a replicated table may become varying.
    arrays = [*jax.tree.leaves(tables), *leaves]

    def merge_arrays(carry: dict[int, Array]) -> tuple[Any, Any]:
        merged = [carry.get(*x) for x in enumerate(arrays)]
        return jax.tree.unflatten(jax.tree.structure((tables, state)), merged)

    @jaxprs.remove_dead_code
    def run_chunk(ids: ChunkIds, carry: dict[int, Array]) -> dict[int, Array]:
        inputs = jax.tree.leaves((ids, merge_arrays(carry)))
        results = jaxprs.interpret_jaxpr(step, inputs, lambda x: x, jaxprs.bind_equation)
        return {n: results[n] for n in carried}

    def run_window(window: Array, carry: dict[int, Array]) -> dict[int, Array]:
        chunk_count, get_ids = list_chunks(window, merge_arrays(carry)[0])
        return lax.fori_loop(0, chunk_count, lambda n, x: run_chunk(get_ids(n), x), carry)

    carry = {n: arrays[n] for n in carried}
    return merge_arrays(lax.fori_loop(0, window_count, run_window, carry))


def _trace_dependence(
    jaxpr: jaxprs.AnyJaxpr, inputs: Sequence[bool], chunk_size: int
) -> list[bool]:
    """Return which results depend on the flagged inputs. Raise if any combines their rows."""

    def propagate_flags(equation: JaxprEqn, operands: list[bool]) -> list[bool]:
        name = equation.primitive.name
        # Any key from `rounding.hash_weights` is valid, so it may differ between chunks.
        if not any(operands) or equation.params.get("name") == "hash_weights":
            return [False] * len(equation.outvars)
        if body := compat.get_call_body(equation) or equation.params.get("call_jaxpr"):
            return _trace_dependence(body, operands, chunk_size)
        # Arithmetic on a full table would be repeated for each chunk.
        if name in _ROW_PRIMITIVES or (
            name in _ELEMENTWISE and jnp.shape(equation.outvars[0].aval)[:1] == (chunk_size,)
        ):
            return [True] * len(equation.outvars)
        raise _CoupledRowsError(name)

    return jaxprs.interpret_jaxpr(jaxpr, inputs, lambda _: False, propagate_flags)
