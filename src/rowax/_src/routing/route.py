"""The kernels that run each row of a batch through its selected branch, forward and backward."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct, lax
from jaxtyping import Array, Int32

from rowax._src import kernels
from rowax._src.kernels import SKIP, Entries, Schedule, reshard_like
from rowax._src.kernels.grouped.base import allocate_arrays
from rowax._src.kernels.kernel import define_kernel
from rowax._src.routing import tiles, windows
from rowax._src.routing.branches import Branch, Role
from rowax._src.routing.differentiation import declare_effects, def_vjp, perturb_branch
from rowax._src.routing.planning import Branches, Plan, make_batch_type, make_plans
from rowax._src.routing.tiles import BranchTile
from rowax._src.routing.windows import Window, as_dtype

GradientSpec = tuple[tuple[int, Entries | None], ...]
"""The differentiated inputs of a branch, each with its per-tile `Entries` type or None if dense."""

# Under `vmap`, mapped weights are copied to each row of their example, up to this many values.
_MAX_COPIED_VALUES = 1 << 14


def _get_result_types(index: Array, inputs: list[Array], *, branches: Branches) -> Any:
    results = [make_batch_type(index.shape[0], x) for x in branches[0].jaxpr.outvars]
    return results, [plan.get_saved_types() for plan in make_plans(branches, index.shape[0])]


@define_kernel(_get_result_types, version=1)
def route(
    schedule: Schedule, index: Int32[Array, " B"], inputs: list[Array], *, branches: Branches
) -> tuple[list[Array], list[list[Array]]]:
    """Return each row's results, and each branch's saved activations in the order of its rows.

    `index` enumerates the experts of all branches. Any other value gives NaN. B is at least 1.
    """
    types, saved_types = _get_result_types(index, inputs, branches=branches)
    plans = make_plans(branches, index.shape[0])
    index = windows.reserve_memory(index, schedule, plans, (types, saved_types))
    results = [jnp.broadcast_to(kernels.get_nan_value(x.dtype), x.shape) for x in types]
    saved = allocate_arrays(saved_types, index, *inputs)
    results, saved = windows.vary_like_branches(branches, (results, saved))

    def run_tile(branch: Branch, window: Window, state: Any) -> Any:
        operands = window.read_inputs(branch, inputs)
        rows, activations = tiles.run_forward(branch, window.tile, operands)
        outputs = list(map(window.write_rows, state[0], rows))
        return outputs, list(map(window.save_rows, state[1], activations))

    for n, partition in windows.iterate_partitions(index, branches):
        step = functools.partial(run_tile, branches[n])
        results, saved[n] = partition.run_tiles(schedule, step, (results, saved[n]), loop=False)
    return results, saved


def _get_gradient_types(
    index: Array, inputs: list[Array], *_: Any, branches: Branches, specs: tuple[GradientSpec, ...]
) -> Any:
    dense, entries = {}, []
    for plan, spec in zip(make_plans(branches, index.shape[0]), specs, strict=True):
        for n in (n for n, entry in spec if entry is None):
            position, is_row = plan.branch.positions[n], plan.branch.roles[n] is Role.ROW
            x = inputs[position]
            dtype = x.dtype if is_row else kernels.get_sum_dtype(x.dtype)
            dense[position] = ShapeDtypeStruct(x.shape, dtype)
        stack_type = lambda x, count=plan.max_tiles: ShapeDtypeStruct((count, *x.shape), x.dtype)  # noqa: E731
        entries.append({n: jax.tree.map(stack_type, x) for n, x in spec if x is not None})
    return dense, entries


@define_kernel(_get_gradient_types, version=1)
def route_back(
    schedule: Schedule,
    index: Int32[Array, " B"],
    inputs: list[Array],
    saved: list[list[Array]],
    cotangents: dict[int, Array],
    *,
    branches: Branches,
    specs: tuple[GradientSpec, ...],
) -> tuple[dict[int, Array], list[dict[int, Entries]]]:
    """Return the dense gradients by kernel input, and per-tile `Entries` by branch and input."""
    types = _get_gradient_types(index, inputs, branches=branches, specs=specs)
    dense, entries = windows.vary_like_branches(branches, jax.tree.map(jnp.zeros_like, types))

    def run_tile(branch: Branch, saved: list[Array], window: Window, state: Any) -> Any:
        operands = window.read_inputs(branch, inputs)
        rows = jax.tree.map(window.read_rows, cotangents)
        activations = list(map(window.load_rows, saved, branch.saved))
        terms: dict[int, Any] = tiles.run_backward(
            branch.muted, window.tile, operands, activations, rows, list(state)
        )

        def write_entries(stack: Array, part: Array) -> Array:
            part = as_dtype(part, stack.dtype)
            return lax.dynamic_update_index_in_dim(stack, part, window.iteration, 0)

        def accumulate_gradient(n: int, total: Any) -> Any:
            if isinstance(total, Entries):
                return jax.tree.map(write_entries, total, terms[n])
            if branch.roles[n] is Role.ROW:
                return window.write_rows(total, terms[n])
            return window.add_gradient(total, terms[n], branch.roles[n])

        return {n: accumulate_gradient(n, total) for n, total in state.items()}

    for branch_index, partition in windows.iterate_partitions(index, branches):
        branch = branches[branch_index]
        sparse = {n: x._replace(ids=x.ids + SKIP) for n, x in entries[branch_index].items()}
        positions = {n: branch.positions[n] for n, entry in specs[branch_index] if entry is None}
        if state := sparse | {n: dense[position] for n, position in positions.items()}:
            step = functools.partial(run_tile, branch, saved[branch_index])
            state = partition.run_tiles(schedule, step, state, loop=bool(sparse))
            for n, position in positions.items():
                dense[position] = state[n]
                if branch.roles[n] is Role.STACKED and not schedule.tiled:
                    # A no-op that makes the compiler shard the gradient like the weights.
                    dense[position] = jnp.where(True, state[n], inputs[position])
            entries[branch_index] = {n: state[n] for n in sparse}
    return dense, entries


def _infer_gradient_spec(
    plan: Plan, cotangents: dict[int, Array], skipped: Collection[int]
) -> GradientSpec:
    branch = plan.branch
    contributing = branch.find_contributing_inputs(cotangents)
    perturbed = [n for n in contributing if branch.positions[n] not in skipped]
    if not perturbed or not branch.has_lookup(Role.SHARED):
        return tuple((n, None) for n in perturbed)
    leading = {Role.ROW: (plan.tile_size,), Role.STACKED: (1,), Role.SHARED: ()}
    inputs = [
        ShapeDtypeStruct(leading[role] + x.aval.shape, x.aval.dtype)
        for x, role in zip(branch.jaxpr.invars, branch.roles, strict=True)
    ]
    saved = [make_batch_type(plan.tile_size, x) for x in branch.saved]
    nonzero = {n: make_batch_type(plan.tile_size, branch.jaxpr.outvars[n]) for n in cotangents}

    def run_backward(count: Array, inputs: Any, saved: Any, nonzero: Any) -> Any:
        tile = BranchTile.from_count(count, plan.tile_size)
        return tiles.run_backward(branch, tile, inputs, saved, nonzero, perturbed)

    with kernels.use_auto_mesh(branch.mesh):
        types = jax.eval_shape(run_backward, np.int32(0), inputs, saved, nonzero)
    types = jax.tree.map(lambda x: ShapeDtypeStruct(x.shape, x.dtype), types)
    return tuple((n, x if isinstance(x, Entries) else None) for n, x in types.items())


def compute_gradients(
    branches: Branches,
    index: Int32[Array, " B"],
    inputs: list[Array],
    saved: list[list[Array]],
    cotangents: dict[int, Array],
    skipped: Collection[int] = (),
) -> list[Array | None]:
    """Return the gradient of each input of `route`, or None if it is zero or in `skipped`."""
    plans = make_plans(branches, index.shape[0])
    specs = tuple(_infer_gradient_spec(plan, cotangents, skipped) for plan in plans)
    dense, entries = route_back(index, inputs, saved, cotangents, branches=branches, specs=specs)
    by_position = [
        {branch.positions[n]: kernels.join_entries(x) for n, x in sparse.items()}
        for branch, sparse in zip(branches, entries, strict=True)
    ]

    def sum_gradient(position: int, x: Array) -> Array | None:
        aval = jax.typeof(x)
        terms = [reshard_like(dense[position], aval).astype(x.dtype)] if position in dense else []
        for entry in (sparse[position] for sparse in by_position if position in sparse):
            # `rowax.grad` takes the entries of this scatter, and never runs it.
            rows = x.size // entry.block.shape[1]
            terms.append(kernels.scatter(entry, num_rows=rows, dtype=x.dtype).reshape(x.shape))
        return reshard_like(functools.reduce(jnp.add, terms), aval) if terms else None

    return list(itertools.starmap(sum_gradient, enumerate(inputs)))


def _make_route_vjp(perturbed: tuple[bool, list[bool]], *, branches: Branches) -> Any:
    branches = tuple(perturb_branch(branch, perturbed[1]) for branch in branches)

    def run_forward(index: Array, inputs: list[Array]) -> Any:
        results, saved = route(index, inputs, branches=branches)
        return results, (index, inputs, saved)

    def run_backward(residuals: Any, nonzero: dict[int, Array]) -> Any:
        index, inputs, saved = residuals
        return None, compute_gradients(branches, index, inputs, saved, nonzero)

    return run_forward, run_backward


def_vjp(route, route_back, _make_route_vjp)
declare_effects(route, lambda branches: {x for branch in branches for x in branch.forward_effects})
declare_effects(route_back, lambda branches, **_: {x for y in branches for x in y.backward_effects})


@route.def_vmap
def _fold_batch(
    size: int, mapped: Any, index: Array, inputs: list[Array], *, branches: Branches
) -> Any:
    """Run the rows of all examples as one batch."""
    batch_size, is_mapped = index.shape[-1], mapped[1]
    roles = {p: role for x in branches for p, role in zip(x.positions, x.roles, strict=True)}
    weights = [p for p, role in roles.items() if is_mapped[p] and role is not Role.ROW]
    copied = (batch_size - 1) * sum(math.prod(inputs[p].shape[1:]) for p in weights)
    stacked = any(roles[p] is Role.STACKED for p in weights)
    if size == 0 or stacked or copied > _MAX_COPIED_VALUES or any(x.perturbed for x in branches):
        return None

    def fold_operand(x: Array, is_mapped: bool, role: Role) -> Array:
        if not is_mapped and role is not Role.ROW:
            return x
        x = x[:, None] if role is not Role.ROW else x if is_mapped else x[None]
        return lax.collapse(jnp.broadcast_to(x, (size, batch_size, *x.shape[2:])), 0, 2)

    def update_roles(branch: Branch) -> Branch:
        new_roles = tuple(Role.ROW if is_mapped[p] else roles[p] for p in branch.positions)
        return dataclasses.replace(branch, roles=new_roles)

    index = fold_operand(index, mapped[0], Role.ROW)
    inputs = [fold_operand(x, is_mapped[p], roles[p]) for p, x in enumerate(inputs)]
    results, _ = route(index, inputs, branches=tuple(map(update_roles, branches)))
    return [x.reshape(size, batch_size, *x.shape[1:]) for x in results]
