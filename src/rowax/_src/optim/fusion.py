"""Updating the state and adding the updates to the weights in one pass over the rows.

Optax makes these two calls, and the first cannot know whether its updates go straight to the
second. So the one-pass and two-pass forms are both traced, and a primitive that represents either
defers the choice to JAX's dead-code elimination. If nothing else reads the updates, the one-pass
form is selected, and they are never materialized. If JAX eliminates nothing, XLA drops the one-pass
form instead.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from rowax._src import compat, kernels
from rowax._src.containers import Form, SparseRows, is_sparse
from rowax._src.containers.sparse_rounding import make_rounding_constants, round_row
from rowax._src.kernels import Entries
from rowax._src.kernels.formula import RowRule, Scalars, Tables


def update_rows(
    gradient: SparseRows,
    rule: RowRule,
    constants: Scalars,
    read: Tables,
    state: Tables,
    weights: Float[Array, "V ..."] | None,
) -> tuple[SparseRows, Tables]:
    """Return the updates of `rule`, with their sum with `weights` cached, and the new state."""
    entries, distinct = gradient.entries, gradient.form is Form.DISTINCT
    options: Any = {"num_rows": gradient.num_rows, "distinct": distinct, "constants": constants}
    written, new_state = kernels.update_rows(entries, rule, read=read, state=state, **options)
    if written is entries:
        return gradient, new_state
    updates = gradient.with_entries(written, Form.DISTINCT)
    # Outside `jit` both forms would run, and no fast kernel writes float16.
    if weights is None or not compat.is_staged(weights) or weights.shape != gradient.shape:
        return updates, new_state
    if weights.dtype not in (jnp.float32, jnp.float64, jnp.bfloat16):
        return updates, new_state

    count, key = len(constants), updates.get_rounding_key(weights.dtype)
    if key is not None:
        options["constants"] = (*constants, *make_rounding_constants(key))

    def apply_rule_and_add(scalars: Scalars, summed: Array, read_rows: Tables, rows: Tables) -> Any:
        weight_row, others = rows[-1], iter(read_rows)
        inputs = tuple(weight_row if table is weights else next(others) for table in read)
        update, new_rows = rule(scalars[:count], summed, inputs, rows[:-1])
        assert update is not None
        if key is not None:
            return None, (*new_rows, round_row(scalars[count:], weight_row, update, weights.dtype))
        return None, (*new_rows, (weight_row + update).astype(weight_row.dtype))

    _, fused = kernels.update_rows(
        entries,
        apply_rule_and_add,
        read=tuple(table for table in read if table is not weights),
        state=(*state, lax.stop_gradient(weights)),  # Derivatives follow the two passes.
        **options,
    )
    unfused = (*new_state, updates + weights)
    if list(map(jax.typeof, fused)) != list(map(jax.typeof, unfused)):  # As under `shard_map`.
        return updates, new_state
    operands = written.ids, written.block, *unfused, *fused
    ids, block, *tables, total = _either.bind(*operands, alternatives=len(fused))
    updates = updates.with_entries(Entries(ids, None, None, block))
    updates.cached_sum = weights, total
    return updates, tuple(tables)


def select_by_use(
    updates: Any, params: Any, state: Any, other_updates: Any, other_params: Any, other_state: Any
) -> tuple[Any, Any]:
    """Return `updates` and `state`, computed as the others if sparse updates are only added.

    `other_params + other_updates` must equal `params + updates`, and `other_state` equal `state`.
    """

    def list_results(updates: Any, params: Any, state: Any) -> list[Array]:
        pairs = list(zip(jax.tree.leaves(updates, is_sparse), jax.tree.leaves(params), strict=True))
        totals = [weights + update for update, weights in pairs if is_sparse(update)]
        return [*jax.tree.leaves(state), *(x for x, _ in pairs if not is_sparse(x)), *totals]

    results = list_results(updates, params, state)
    alternatives = list_results(other_updates, other_params, other_state)
    if list(map(jax.typeof, results)) != list(map(jax.typeof, alternatives)):
        return updates, state
    leaves, structure = jax.tree.flatten(updates, is_sparse)
    sparse = {index: leaf.entries for index, leaf in enumerate(leaves) if is_sparse(leaf)}
    operands = *jax.tree.leaves(sparse), *results, *alternatives
    selected = iter(_either.bind(*operands, alternatives=len(alternatives)))
    sparse, state = jax.tree.map(lambda _: next(selected), (sparse, state))
    leaves = [x if index in sparse else next(selected) for index, x in enumerate(leaves)]
    for index, entries in sparse.items():
        leaves[index] = leaves[index].with_entries(entries)
        leaves[index].cached_sum = jax.tree.leaves(params)[index], next(selected)
    return jax.tree.unflatten(structure, leaves), state


def _drop_alternatives(*operands: Any, alternatives: int) -> list[Any]:
    return list(operands[: len(operands) - alternatives])


def _eliminate_unused_form(
    used: list[bool], equation: JaxprEqn
) -> tuple[list[bool], JaxprEqn | None]:
    """Select the alternatives if the last result is used, and none without an alternative."""
    count = equation.params["alternatives"]
    unpaired, others = used[: len(used) - count], used[len(used) - count :]
    if count and used[-1] and not any(unpaired):
        needed = [*[False] * len(used), *others]
    else:
        needed = [*used, *[False] * count]
    pruned = equation.replace(
        invars=list(itertools.compress(equation.invars, needed)),
        outvars=list(itertools.compress(equation.outvars, used)),
        params={"alternatives": 0},
    )
    return needed, pruned if any(used) else None


def _drop_paired_alternatives(
    values: Sequence[Any], companions: Sequence[Any], **options: int
) -> Any:
    """Apply the JVP or batching rule. `companions` are the tangents or the batch axes."""
    return _drop_alternatives(*values, **options), _drop_alternatives(*companions, **options)


# It returns its operands, without the last `alternatives`. Those equal the ones just before them.
_either = Primitive("rowax_either")
_either.multiple_results = True
_either.def_impl(_drop_alternatives)
_either.def_abstract_eval(_drop_alternatives)
mlir.register_lowering(_either, lambda _, *args, **options: _drop_alternatives(*args, **options))
ad.primitive_jvps[_either] = batching.primitive_batchers[_either] = _drop_paired_alternatives
compat.def_dead_code_rule(_either, _eliminate_unused_form)
