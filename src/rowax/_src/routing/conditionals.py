"""`cond` and `switch`: argument validation, tracing, and the call of `route`."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath, keystr
from jaxtyping import Array, Int32

from rowax._src import compat, jaxprs
from rowax._src.containers.host import as_array
from rowax._src.containers.ids import as_kernel_ids
from rowax._src.contexts import in_branch
from rowax._src.kernels import SKIP, gather_rows, replicate_tree, shard_like
from rowax._src.routing.branches import Branch, Role, contains_primitive
from rowax._src.routing.groups import GroupIndex, as_kernel_index, as_vector, check_index
from rowax._src.routing.planning import Plan
from rowax._src.routing.route import route
from rowax._src.routing.tracing import as_branches, get_row_types, trace_function

_MAX_UNSTACKED = 4


def cond(
    pred: GroupIndex, true_fn: Callable[..., Any], false_fn: Callable[..., Any], *operands: Any
) -> Any:
    """`jax.vmap` of `lax.cond`, except that each row runs only its selected branch.

    This applies to both passes, so a branch may be undefined on the other's rows. Gradients
    reach the operands and whatever the branches close over.

    Args:
        pred: `[B]` or `[B, 1]`; non-zero is true. Inside a branch it may be a scalar, and the
            operands are then one row.
        true_fn: takes one row of each operand, and returns a pytree for that row.
        false_fn: likewise, with results of the same shapes and types.
        *operands: pytrees of arrays `[B, ...]`. Close over what all rows share.

    Returns:
        The branches' pytree, with arrays `[B, ...]`.

    Example:
        >>> x = jnp.array([1.0, -4.0])
        >>> rx.cond(x > 0, jnp.log, lambda x: jnp.sqrt(-x), x).tolist()
        [0.0, 2.0]
    """
    index = as_array(pred)
    if not (index.dtype == bool or jnp.issubdtype(index.dtype, jnp.number)):
        raise TypeError(f"pred must be booleans or numbers, but has dtype {index.dtype}.")
    index = index if index.dtype == bool else index != 0
    return _run_conditional("pred", index, {"false_fn": false_fn, "true_fn": true_fn}, operands)


def switch(index: GroupIndex, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    """`jax.vmap` of `lax.switch`, except that each row runs only its selected branch. See `cond`.

    Args:
        index: `[B]` or `[B, 1]` integers. One outside `[0, len(branches))` is never clamped: it
            raises if it is on the host, and otherwise gives NaN and takes no gradient.
        branches: functions that take one row of each operand, and return pytrees of the same
            shapes and types.
        *operands: pytrees of arrays `[B, ...]`.

    Returns:
        The branches' pytree, with arrays `[B, ...]`.

    Example:
        >>> rx.switch([2, 0, 1], [jnp.negative, jnp.square, jnp.sqrt], jnp.full(3, 4.0)).tolist()
        [2.0, -4.0, 16.0]
    """
    functions = {f"branches[{n}]": function for n, function in enumerate(branches)}
    if not functions:
        raise ValueError("switch needs at least one branch.")
    return _run_conditional("index", as_array(index), functions, operands)


def _run_conditional(name: str, index: Any, functions: dict[str, Any], operands: Any) -> Any:
    if index.ndim == 0 and in_branch.value:
        batched = jax.tree.map(lambda x: jnp.asarray(x)[None], operands)
        results = _run_conditional(name, index[None], functions, batched)
        return jax.tree.map(lambda x: x[0], results)

    index = check_index(as_vector(index, name), len(functions), "branches")
    batch_size = index.shape[0]
    rows = get_row_types(name, batch_size, "operands", operands)
    traces = {label: trace_function(label, function, rows) for label, function in functions.items()}
    results = _unify_results({label: shapes for label, (_, shapes) in traces.items()})
    types, structure = jax.tree.flatten(results)
    if batch_size == 0 or not (types or any(traced.effects for traced, _ in traces.values())):
        return jax.tree.map(lambda x: jnp.zeros((batch_size, *x.shape), x.dtype), results)

    arguments = [(x, Role.ROW) for x in replicate_tree(jax.tree.leaves(operands))]
    programs = [traced for traced, _ in traces.values()]
    branches, inputs = as_branches(programs, arguments, [x.dtype for x in types])
    ids = as_kernel_index(index, len(branches))
    ids, branches, arrays = _stack_equal_branches(ids, branches, list(inputs.values()))
    outputs, _ = route(ids, arrays, branches=branches)
    return jax.tree.unflatten(structure, [shard_like(x, index) for x in outputs])


def _stack_equal_branches(
    index: Int32[Array, " B"], branches: tuple[Branch, ...], inputs: list[Array]
) -> tuple[Int32[Array, " B"], tuple[Branch, ...], list[Array]]:
    """Return the arguments of `route`, with branches that differ only in weights as experts."""
    # An eager call would stack the weights each time, which costs more than a few branches do.
    if len(branches) <= _MAX_UNSTACKED and not any(map(compat.is_staged, (index, *inputs))):
        return index, branches, inputs
    families = collections.defaultdict(list)
    for n, branch in enumerate(branches):
        pairs = zip(branch.positions, branch.roles, strict=True)
        rows = tuple(position for position, role in pairs if role is Role.ROW)
        families[branch.fingerprint, rows].append(n)
    order: list[int] = []
    merged: list[tuple[Branch, list[tuple[int, ...]]]] = []
    for group in families.values():
        order += group
        family = [branches[n] for n in group]
        if stacked := _as_experts(family, index.shape[0]):
            merged.append(stacked)
        else:
            merged += [(x, [(position,) for position in x.positions]) for x in family]
    if len(merged) == len(branches):
        return index, branches, inputs

    sources = list(dict.fromkeys(source for _, group in merged for source in group))
    inputs = [jnp.stack([inputs[p] for p in x]) if x[1:] else inputs[x[0]] for x in sources]
    branches = tuple(
        dataclasses.replace(x, positions=tuple(map(sources.index, group))) for x, group in merged
    )
    if order != sorted(order):
        renumbered = jnp.asarray([*np.argsort(order), SKIP], jnp.int32)
        index = gather_rows(renumbered, as_kernel_ids(index, len(order)))
    return index, branches, inputs


def _as_experts(
    family: list[Branch], batch_size: int
) -> tuple[Branch, list[tuple[int, ...]]] | None:
    """Return one branch for `family`, and per input the positions of the arrays to stack."""
    first = family[0]
    # A few cheap branches are fastest on the full batch, and stacking would reshard weights.
    if len(family) == 1 or (len(family) <= _MAX_UNSTACKED and Plan(first, batch_size, 1).is_masked):
        return None
    if any(any(x.aval.sharding.spec) for x in first.jaxpr.invars if first.mesh):
        return None
    columns = zip(*(x.positions for x in family), strict=True)
    sources = [x if len(set(x)) > 1 else x[:1] for x in columns]
    roles = tuple(Role.STACKED if x[1:] else y for x, y in zip(sources, first.roles, strict=True))
    branch = dataclasses.replace(first, roles=roles, expert_count=len(family))
    # Stacking would copy tables, and make their gradients dense.
    if branch.has_lookup(Role.STACKED) or not _have_equal_rules(family):
        return None
    return branch, sources


def _have_equal_rules(family: list[Branch]) -> bool:
    """Return whether branches that compute the same values also have the same custom rules."""
    jaxpr = family[0].jaxpr
    if not any(contains_primitive(equation, "custom_") for equation in jaxpr.eqns):
        return True
    perturbed = tuple(n for n, x in enumerate(jaxpr.invars) if jaxprs.is_inexact(x))
    try:
        return len({dataclasses.replace(x, perturbed=perturbed).fingerprint for x in family}) == 1
    except Exception:  # A rule may raise anything, and that matters only if a gradient is taken.
        return False


def _unify_results(results: dict[str, Any]) -> Any:
    """Return the result types of all branches. A Python scalar takes the others' precision."""
    structures: dict[str, Any] = {label: jax.tree.structure(x) for label, x in results.items()}
    (first, reference), *others = structures.items()
    for label, structure in others:
        if structure != reference:
            raise TypeError(
                f"The branches must return the same structure, but {first} returns {reference} "
                f"and {label} {structure}."
            )

    def unify_leaves(path: KeyPath, *leaves: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        named = dict(zip(results, leaves, strict=True))
        source, expected = min(named.items(), key=lambda item: item[1].weak_type)
        for label, x in named.items():
            adapts = x.weak_type and _classify_dtype(x.dtype) == _classify_dtype(expected.dtype)
            if x.shape != expected.shape or not (x.dtype == expected.dtype or adapts):
                field = "dtype" if x.shape == expected.shape else "shape"
                raise TypeError(
                    f"The branches must agree in the {field} of result{keystr(path)} for one row, "
                    f"but {source} returns {expected.dtype} of shape {expected.shape} and {label} "
                    f"{x.dtype} of shape {x.shape}."
                )
        return expected

    return jax.tree.map_with_path(unify_leaves, *results.values())


def _classify_dtype(dtype: np.dtype) -> list[bool]:
    return [jnp.issubdtype(dtype, x) for x in (jnp.integer, jnp.floating, jnp.inexact)]
