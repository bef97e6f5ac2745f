"""Finds the tables that a function indexes with no ids.

For `table[empty_ids]`, JAX creates an empty array and does not read the table, so no jaxpr links
the two. The array's shape is the only evidence: it ends in the shape of one of the table's rows.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import Primitive, take_current_trace

from rowax._src import jaxprs
from rowax._src.autodiff.moves import Shape

# JAX must attribute each recorded operation to the caller's source line.
source_info_util.register_exclusion(__file__)

Operation = tuple[Primitive, Any, dict[str, Any]]
"""A primitive, the type of its first operand, and its parameters."""


@contextlib.contextmanager
def record_operations(operations: list[Operation]) -> Iterator[None]:
    """Append each operation of the function that `jax.vjp` is tracing to `operations`.

    Outside `jit` there is no jaxpr of the forward pass, and the function must run only once. The
    trace object belongs to this one call of `jax.vjp`, so wrapping its method affects no other.
    """
    with take_current_trace() as trace:
        process_primitive = trace.process_primitive

    def record_and_process(primitive: Primitive, operands: Any, params: dict[str, Any]) -> Any:
        operations.append((primitive, jax.typeof(operands[0]) if operands else None, params))
        return process_primitive(primitive, operands, params)

    vars(trace)["process_primitive"] = record_and_process
    try:
        yield
    finally:
        del vars(trace)["process_primitive"]


def _find_empty_shapes(operations: list[Operation]) -> set[Shape]:
    """Return the shapes of the empty float arrays that `operations` create from a scalar."""
    bodies = jaxprs.iterate_jaxprs(tuple(params for *_, params in operations))
    equations = (x for body in bodies for x in jaxprs.iterate_equations(body) if x.invars)
    nested = [(x.primitive, x.invars[0].aval, x.params) for x in equations]
    return {
        tuple(params["shape"])
        for primitive, operand, params in operations + nested
        if primitive.name == "broadcast_in_dim"
        and 0 in params["shape"]
        and operand.shape == ()
        and jnp.issubdtype(operand.dtype, jnp.floating)
    }


def find_tables(operations: list[Operation], leaves: list[Shape]) -> list[bool]:
    """Return, for each shape in `leaves`, whether `operations` may index it with no ids."""
    results = _find_empty_shapes(operations)
    # Any shape matches a vector, so exclude those that end in a row of a matrix, unless they are
    # also the shape of the ids in another lookup.
    row_shapes = {x for x in results if any(_ends_in_row(x, leaf) for leaf in leaves)}
    may_index_vector = bool(results - row_shapes or results & {x[:-1] for x in results})
    return [
        may_index_vector if len(leaf) == 1 else any(_ends_in_row(x, leaf) for x in results)
        for leaf in leaves
    ]


def _ends_in_row(result: Shape, table: Shape) -> bool:
    """Return whether the last axes of `result` have the size of a row of a table or stack."""
    widths = [math.prod(table[axis:]) for axis in range(1, len(table))]
    return any(math.prod(result[axis:]) in widths for axis in range(1, len(result)))
