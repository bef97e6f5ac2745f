"""The sparsity of each leaf's gradient, and the messages that explain a dense one."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

from rowax._src import jaxprs, kernels
from rowax._src.autodiff import moves
from rowax._src.autodiff.moves import Shape

_INDEXING = {"scatter-add", "transpose", *moves.EXTRACTING, *moves.INSERTING}


def find_table_shapes(program: jaxprs.AnyJaxpr) -> set[Shape]:
    """Return the shapes of the arrays that `program` builds from rows, as lookups' transposes do.

    A scatter of single values into a matrix, as for the labels' logits, does not count.
    """
    shapes = set()
    for equation in jaxprs.iterate_equations(program):
        if equation.primitive.name in ("scatter-add", kernels.scatter.primitive.name):
            shape, axes = equation.outvars[0].aval.shape, equation.params.get("dimension_numbers")
            if axes is None or axes.update_window_dims or len(shape) == 1:
                shapes.add(shape)
    return shapes


class Cause(NamedTuple):
    """The cause of a dense gradient.

    Attributes:
        primitive: the primitive of the backward pass that made it dense.
        line: the source line that it differentiates.
        before_lookup: whether that line's result is the operand of a lookup.
        looked_up: whether rows are looked up in the leaf, which makes it a table.
    """

    primitive: str
    line: str
    before_lookup: bool
    looked_up: bool


class Finding(NamedTuple):
    """The gradient of one leaf. If it is sparse, it has `entry_count` entries."""

    name: str
    shape: Shape
    dtype: DTypeLike
    cause: Cause | None
    row_axes: int = 0
    entry_count: int = 0

    @property
    def sparse(self) -> bool:
        return self.row_axes > 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def format_cause(self) -> str:
        if jnp.issubdtype(self.dtype, jnp.complexfloating):
            return (
                "it is complex, and sparse gradients are real. Store the real and imaginary parts "
                "in a real table, and combine the looked-up rows."
            )
        if self.cause is None:
            return "it is not read through a row lookup, so every step updates all of it."
        primitive, line, before_lookup, looked_up = self.cause
        if primitive in _INDEXING:
            hint = (
                "it is indexed along its last axis, by column or by single value. Look up full "
                "rows, then index those. Give a stack of vectors [F, V] the shape [F, V, 1]."
            )
        elif before_lookup:
            hint = (
                "this operates on a full array before a row lookup. If that array is a table, "
                "look up the rows first and apply the operation to them."
            )
        elif not looked_up:
            hint = "this reads every element, so every step updates all of them."
        elif primitive == "dot_general":
            hint = (
                "a matrix product uses every row, as tied output weights do. Untie the weights, "
                "or use rowax.sampled_softmax or rowax.nce for the output layer."
            )
        else:
            hint = (
                "this reads the full table, as a norm or a penalty does. Apply it to the "
                "looked-up rows, or for a penalty use rowax.optim.regularize(tables=...)."
            )
        return f"`{primitive}`{f' at {line}' if line else ''}: {hint}"
