"""An optimizer's arithmetic on one row, as a jaxpr that every back end can run."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Primitive, Var
from jaxtyping import Array, Shaped, UInt32

from rowax._src import compat, jaxprs
from rowax._src.kernels.entries import Combine, EntryRows, Ids, as_matrix, get_sum_dtype
from rowax._src.kernels.sharding import use_empty_mesh

Scalars = tuple[Shaped[Array, ""], ...]
Tables = tuple[Shaped[Array, "V ..."], ...]
RowRule = Callable[..., tuple[Array | None, tuple[Array, ...]]]
"""`(constants, gradient[D], read_rows, state_rows)` to `(update[D] or None, new_state_rows)`.

Rows arrive in float32 at least, and are rounded when they are stored.
"""

FLAT_INDICES = Primitive("rowax_flat_indices")
FLAT_INDICES.def_abstract_eval(lambda _, width: ShapedArray((width,), np.uint32))


def get_flat_indices(row_offset: UInt32[Array, ""], width: int) -> UInt32[Array, " width"]:
    """In a `RowRule`, return `(row_offset + id) * width + column` for the current row, mod 2**32.

    `row_offset` must be one of the rule's constants. On a shard, the kernel adds the shard's first
    row to it, so the result does not depend on the sharding.
    """
    return FLAT_INDICES.bind(row_offset, width=width)


@dataclasses.dataclass(frozen=True)
class Formula:
    """A traced `RowRule`, which every back end compiles. Those with equal text share the code.

    `static_values` has the value, as `float.hex`, of each constant that is known at trace time.
    """

    text: str
    has_updates: bool
    jaxpr: ClosedJaxpr = dataclasses.field(compare=False, repr=False)
    static_values: tuple[str | None, ...]

    @classmethod
    def trace(
        cls,
        rule: RowRule,
        constants: Scalars,
        block: EntryRows,
        read: Tables,
        state: Tables,
        num_rows: int,
    ) -> "Formula":
        def as_row(table: Array) -> ShapeDtypeStruct:
            is_stack = table is not block and table.shape[0] != num_rows
            width = table.size // num_rows if is_stack else math.prod(table.shape[1:])
            return ShapeDtypeStruct((width,), get_sum_dtype(table.dtype))

        def trace_rule(constants: Scalars, gradient: Array, *rows: Tables) -> Any:
            update, new_state = rule(constants, gradient, *rows)
            has_updates.append(update is not None)
            return gradient if update is None else update, new_state

        has_updates: list[bool] = []
        scalars = [ShapeDtypeStruct((), constant.dtype) for constant in constants]
        with use_empty_mesh(), jax.disable_jit():  # The back ends take no nested calls.
            jaxpr = jax.make_jaxpr(trace_rule)(scalars, *jax.tree.map(as_row, (block, read, state)))
        # A jaxpr's text leaves out the arrays that it closes over.
        body, arrays = compat.unwrap_jaxpr(jaxpr)
        literals = [x.val for eqn in body.eqns for x in eqn.invars if isinstance(x, Literal)]
        contents = "".join(np.asarray(x).tobytes().hex() for x in (*arrays, *literals))
        # Outside `jit`, each new learning rate would compile the kernel again.
        is_static = [compat.is_staged(block) and not isinstance(x, jax.Array) for x in constants]
        pairs = zip(constants, is_static, strict=True)
        static_values = tuple(float(x).hex() if flag else None for x, flag in pairs)
        return cls(f"{jaxpr}{contents}", has_updates[0], jaxpr, static_values)

    def add_row_offset(self, constants: Scalars, offset: Array) -> Scalars:
        """Return `constants` with `offset` added to each `row_offset` of `get_flat_indices`."""
        body = compat.unwrap_jaxpr(self.jaxpr)[0]
        offsets = [x.invars[0] for x in body.eqns if x.primitive is FLAT_INDICES]
        return tuple(
            constant + jnp.asarray(offset, jnp.uint32) if variable in offsets else constant
            for constant, variable in zip(constants, body.invars, strict=False)
        )

    def evaluate_rows(
        self,
        constants: Scalars,
        ids: Ids,
        gradient: EntryRows,
        rows: Sequence[Array],
        new: Sequence[Array] = (),
    ) -> tuple[EntryRows, list[Array]]:
        """Return the update and the new state. `rows` are the read-only rows, then the state.

        `new` contains the leading parts of the new state that are already computed.
        """

        def evaluate_row(row_id: Array, inputs: list[Array], computed: list[Array]) -> list[Array]:
            def bind_equation(equation: JaxprEqn, operands: list[Array]) -> list[Array]:
                if equation.primitive is not FLAT_INDICES:
                    return jaxprs.bind_equation(equation, operands)
                width, row = equation.params["width"], operands[0] + row_id.astype(jnp.uint32)
                return [row * jnp.uint32(width) + jnp.arange(width, dtype=jnp.uint32)]

            return self._interpret([*constants, *inputs], computed, lambda x: x, bind_equation)

        wide = jax.tree.map(
            lambda x: as_matrix(x).astype(get_sum_dtype(x.dtype)), ([gradient, *rows], [*new])
        )
        results = jax.vmap(evaluate_row)(ids, *wide)
        return results[0], results[1:]

    @property
    def is_sequential(self) -> bool:
        """Whether each part of the state can be overwritten in turn, with the update computed last.

        That is true if, as in Adam, later results read only the new value of an earlier part.
        """
        body = compat.unwrap_jaxpr(self.jaxpr)[0]
        count = len(body.outvars) - 1
        state = body.invars[len(body.invars) - count :]
        return all(
            self._get_dependencies(done)[(done + 1) % (count + 1)].isdisjoint(state[:done])
            for done in range(1, count + 1)
        )

    def reorder_state(self, order: Sequence[int]) -> "Formula":
        """Return the formula with its state inputs and outputs permuted by `order`."""
        body, arrays = compat.unwrap_jaxpr(self.jaxpr)
        first = len(body.invars) - len(order)
        invars = [*body.invars[:first], *(body.invars[first + n] for n in order)]
        outvars = [body.outvars[0], *(body.outvars[1 + n] for n in order)]
        jaxpr = ClosedJaxpr(body.replace(invars=invars, outvars=outvars), arrays)
        return dataclasses.replace(self, jaxpr=jaxpr)

    def _get_dependencies(self, written_count: int) -> list[frozenset[Var]]:
        """Return each result's inputs, once the first `written_count` state parts are written."""

        def join_operands(
            equation: JaxprEqn, operands: list[frozenset[Var]]
        ) -> list[frozenset[Var]]:
            return [frozenset().union(*operands)] * len(equation.outvars)

        inputs = [frozenset([x]) for x in compat.unwrap_jaxpr(self.jaxpr)[0].invars]
        written: list[Any] = [frozenset()] * written_count
        return self._interpret(inputs, written, lambda _: frozenset(), join_operands)

    def split_state(self, part: int) -> "ScatterUpdate | None":
        """Express state `part` as a function of its old value and one term, or return None.

        A scatter can then compute it as it writes. The earlier parts count as already written.
        """
        body, arrays = compat.unwrap_jaxpr(self.jaxpr)
        old_state: Any = body.invars[part + 1 - len(body.outvars)]

        def as_term(variable: Any) -> _Combiner:
            return _Combiner(lambda _, term: term, frozenset([variable]))

        def as_constant(value: Any) -> _Combiner | None:
            return None if np.ndim(value) else _Combiner(lambda *_: value)

        def join_operands(equation: JaxprEqn, operands: list[Any]) -> list[_Combiner | None]:
            name, size = equation.primitive.name, equation.outvars[0].aval.size
            reads_old = any(x is not None and x.reads_old for x in operands)
            is_constant = all(x is not None and not x.terms for x in operands)
            reshapes = name in jaxprs.RESHAPES and not equation.params.get("dimensions")
            is_elementwise = reshapes or name in (*jaxprs.ELEMENTWISE, "convert_element_type")
            if not reads_old and not (is_constant and is_elementwise):
                return list(map(as_term, equation.outvars))
            changes_size = reads_old and size != old_state.aval.size
            if not is_elementwise or None in operands or changes_size:
                return [_Combiner(None, reads_old=True)] * len(equation.outvars)

            def combine(old: Array, term: Array) -> Array:
                values = [x.combine(old, term) for x in operands]
                return values[0] if reshapes else jaxprs.bind_equation(equation, values)[0]

            is_supported = all(x.combine for x in operands)
            terms = frozenset().union(*(x.terms for x in operands))
            return [_Combiner(combine if is_supported else None, terms, reads_old)]

        inputs: list[Any] = list(map(as_term, body.invars))
        inputs[body.invars.index(old_state)] = _Combiner(lambda old, _: old, reads_old=True)
        for n, text in enumerate(self.static_values):
            if text is not None:
                inputs[n] = as_constant(np.asarray(float.fromhex(text), body.invars[n].aval.dtype))
        written = list(map(as_term, body.outvars[1 : part + 1]))
        new = self._interpret(inputs, written, as_constant, join_operands)[part + 1]
        if new is None or new.combine is None or len(new.terms) != 1:
            return None
        (term,) = new.terms
        if (term.aval.size, term.aval.dtype) != (old_state.aval.size, old_state.aval.dtype):
            return None
        results = [*body.outvars[: part + 1], term, *body.outvars[part + 2 :]]
        jaxpr = ClosedJaxpr(body.replace(outvars=results), arrays)
        non_tables = body.invars[: len(self.static_values) + 1]
        others = self._get_dependencies(part)[part + 1] - {old_state, *non_tables}
        return ScatterUpdate(dataclasses.replace(self, jaxpr=jaxpr), new.combine, bool(others))

    def _interpret(
        self, inputs: list[Any], new: list[Any], lift: Callable[..., Any], step: Callable[..., Any]
    ) -> list[Any]:
        results = compat.unwrap_jaxpr(self.jaxpr)[0].outvars[1:]
        pairs = zip(results, new, strict=False)
        computed = {x: value for x, value in pairs if not isinstance(x, Literal)}

        def reuse_computed(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
            pairs = zip(equation.outvars, step(equation, operands), strict=True)
            return [computed.get(variable, value) for variable, value in pairs]

        return jaxprs.interpret_jaxpr(self.jaxpr, inputs, lift, reuse_computed)


class ScatterUpdate(NamedTuple):
    """A part of the state, whose new value is `combine(old value, term)` elementwise.

    `terms` is the formula with the term as its result for that part.
    """

    terms: Formula
    combine: Combine
    reads_other_tables: bool


class _Combiner(NamedTuple):
    """A formula's value as a scatter's combiner. `combine` is None if it cannot be one."""

    combine: Combine | None
    terms: frozenset[Any] = frozenset()  # The variables that the combiner needs as inputs.
    reads_old: bool = False
