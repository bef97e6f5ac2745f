"""Evaluates a branch, forward or backward, on a tile of rows.

This is `vmap`, one equation at a time, with two differences. A product with weights becomes
`grouped_matmul`, in which each row uses the matrix of its expert. And where rows meet weights,
the cotangents of padding slots are dropped, so their contents reach no gradient.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Var
from jaxtyping import Array, Bool, Int32, Shaped

from rowax._src import jaxprs, kernels
from rowax._src.autodiff import run_sparse_pullback
from rowax._src.containers import is_sparse
from rowax._src.kernels import SKIP, Entries, as_matrix, get_explicit_mesh, mask_rows, reshard_like
from rowax._src.routing.branches import Branch, Role, Use, has_batched_rng, has_custom_vjp

Matrices = dict[JaxprEqn, tuple[Array, bool]]
"""For each product, its weights as `grouped_matmul` takes them, and whether they are transposed."""


class BranchTile(NamedTuple):
    """The occupancy of a tile's T slots.

    Attributes:
        valid: true for rows, false for padding. Unless the branch is pure, the first slot must
            contain a row on which it may run.
        offsets: the rows of expert g fill the slots `offsets[g]:offsets[g + 1]`, from 0 on. Rows of
            a single expert may instead lie anywhere, and then this is None.
    """

    valid: Bool[Array, " T"]
    offsets: Int32[Array, " G+1"] | None

    @classmethod
    def from_offsets(cls, offsets: Int32[Array, " G+1"], size: int) -> "BranchTile":
        return cls(jnp.arange(size) < offsets[-1], offsets)

    @classmethod
    def from_count(cls, count: Int32[Array, ""], size: int) -> "BranchTile":
        return cls.from_offsets(jnp.array([0, 1], jnp.int32) * count, size)

    @property
    def size(self) -> int:
        return self.valid.shape[0]

    @property
    def expert_count(self) -> int:
        return 1 if self.offsets is None else self.offsets.shape[0] - 1


def run_forward(
    branch: Branch, tile: BranchTile, inputs: Sequence[Array], matrices: Matrices | None = None
) -> tuple[list[Shaped[Array, "T ..."]], list[Shaped[Array, "T ..."]]]:
    """Return the branch's results and `saved` activations, with undefined padding slots."""

    def run_tile(tile: BranchTile, inputs: list[Array]) -> tuple[list[Array], list[Array]]:
        evaluation = _Evaluation(branch, tile, matrices or {}, backward=False)
        values: dict[Var, Array] = {}
        factors: dict[JaxprEqn, list[Array]] = {}

        def apply_equation(equation: JaxprEqn, operands: list[Array]) -> list[Array]:
            product = None if tile.offsets is None else branch.bias_products.get(equation)
            if product is None:
                results = evaluation.apply_equation(equation, operands)
            else:  # XLA drops the product that was made without the bias.
                results = [evaluation.apply_product(product, factors[product], operands[1])]
            factors[equation] = operands
            values.update(zip(equation.outvars, results, strict=True))
            return results

        results = evaluation.compute_results(inputs, apply_equation)
        return results, [values[x] for x in branch.saved]

    return _run_on_mesh(branch, run_tile, tile, inputs)


def run_backward(
    branch: Branch,
    tile: BranchTile,
    inputs: Sequence[Array],
    saved: Sequence[Shaped[Array, "T ..."]],
    cotangents: dict[int, Shaped[Array, "T ..."]],
    perturbed: Sequence[int],
    matrices: Matrices | None = None,
) -> dict[int, Array | Entries]:
    """Return the gradients of the `perturbed` inputs, by index, from some results' `cotangents`.

    Those of weights are summed over the rows, and those of shared tables are `Entries`. With no
    `saved` activations, the forward pass runs again.
    """

    def run_tile(tile: BranchTile, inputs: list[Array], saved: list[Array], cotangents: Any) -> Any:
        evaluation = _Evaluation(branch, tile, matrices or {}, backward=True)
        cached = {
            x: evaluation.fill_padding(vary_like(value, x.aval))
            for x, value in zip(branch.saved, saved, strict=False)
        }

        def run_primal(arrays: dict[int, Array]) -> dict[int, Array]:
            operands = [arrays.get(n, x) for n, x in enumerate(inputs)]
            results = evaluation.compute_results(operands, evaluation.apply_equation, cached)
            return {n: results[n] for n in cotangents}

        results, pullback = jax.vjp(run_primal, {n: inputs[n] for n in perturbed})
        arrays = jax.tree.map(lambda x, y: vary_like(x, jax.typeof(y)), cotangents, results)
        sparse = branch.has_lookup(Role.SHARED)
        (gradients,) = run_sparse_pullback(pullback, arrays) if sparse else pullback(arrays)
        return {n: _mask_gradient(branch, tile, branch.roles[n], x) for n, x in gradients.items()}

    return _run_on_mesh(branch, run_tile, tile, inputs, saved, cotangents)


def _mask_gradient(branch: Branch, tile: BranchTile, role: Role, gradient: Any) -> Array | Entries:
    if is_sparse(gradient) and role is Role.SHARED:
        entries = gradient.entries
        return entries._replace(ids=jnp.where(tile.valid.any(), entries.ids, SKIP))
    gradient = gradient.to_dense() if is_sparse(gradient) else gradient
    if role is Role.ROW or not branch.multiplies_gradients:
        return gradient
    if role is Role.STACKED and tile.offsets is not None:
        return mask_rows(jnp.diff(tile.offsets) > 0, gradient)
    return mask_rows(tile.valid.any(), gradient)


def _run_on_mesh(
    branch: Branch, run: Callable[..., Any], tile: BranchTile, inputs: Sequence[Array], *rest: Any
) -> Any:
    """Call `run` with the mesh types that `branch` was traced with, which kernels discard."""
    types = [x.aval for x in branch.jaxpr.invars]
    inputs = list(map(vary_like, inputs, types))
    if branch.mesh is None:
        return run(tile, inputs, *rest)
    # The results of kernels are typed as replicated, so sharded weights use XLA's operations.
    tile = tile if tile.expert_count > 1 else tile._replace(offsets=None)
    pairs = zip(types, branch.roles, strict=True)
    expert_spec = jax.P(branch.expert_axes if tile.expert_count > 1 else None)
    by_role = {Role.ROW: jax.P(), Role.STACKED: expert_spec}
    specs = [by_role.get(role, x.sharding.spec) for x, role in pairs]
    tile_spec, *rest_specs = jax.tree.map(lambda _: jax.P(), (tile, *rest))
    axes, shardings = branch.mesh.explicit_axes, (tile_spec, specs, *rest_specs)
    return jax.sharding.explicit_axes(run, axes=axes, in_sharding=shardings)(tile, inputs, *rest)


def vary_like(array: Array, *types: ShapedArray) -> Array:
    """Under `shard_map`, cast `array` to vary over every axis that one of `types` varies over."""
    varying = frozenset().union(*(x.manual_axis_type.varying for x in types))
    axes = varying - kernels.get_varying_axes(array)
    return lax.pcast(array, tuple(sorted(axes)), to="varying") if axes else array


class _Evaluation(NamedTuple):
    """The rules by which each `Use` of an equation is evaluated on a tile."""

    branch: Branch
    tile: BranchTile
    matrices: Matrices
    backward: bool

    def compute_results(
        self,
        inputs: Sequence[Array],
        apply: Callable[[JaxprEqn, list[Array]], list[Array]],
        cached: dict[Var, Array] | None = None,
    ) -> list[Array]:
        def prepare_input(x: Array, role: Role) -> Array:
            if role is Role.STACKED and self.tile.expert_count == 1:
                return x.reshape(x.shape[1:])
            return self.fill_padding(x) if role is Role.ROW else x

        operands = list(map(prepare_input, inputs, self.branch.roles))
        results = self.branch.evaluate_jaxpr(operands, apply, cached)
        return list(map(self._broadcast, results, self.branch.jaxpr.outvars))

    def apply_equation(self, equation: JaxprEqn, operands: list[Array]) -> list[Array]:
        use, roles = self.branch.get_use(equation), list(map(self._get_role, equation.invars))
        bind = functools.partial(jaxprs.bind_equation, equation)
        if use is Use.WEIGHTS:
            return _vmap_equation(equation, bind, operands, [x is Role.STACKED for x in roles])
        if use is Use.PRODUCT and self.tile.offsets is not None:
            return [self.apply_product(equation, operands, None)]

        active = [self.backward and self.branch.is_active(x) for x in equation.invars]
        # With no row among its operands, the equation has a custom rule that must see each row.
        per_row = [
            role is not Role.SHARED or (use is Use.ROWWISE and (flag or Role.ROW not in roles))
            for role, flag in zip(roles, active, strict=True)
        ]
        operands = [
            self._broadcast(x, variable) if flag else x
            for x, variable, flag in zip(operands, equation.invars, per_row, strict=True)
        ]
        summed = any(flag and not mapped for flag, mapped in zip(active, per_row, strict=True))
        if summed and has_custom_vjp(equation):
            bind = functools.partial(_bind_with_masked_vjp, equation, active)
            return _vmap_equation(equation, bind, [self.tile.valid, *operands], [True, *per_row])
        if summed and use is Use.PRODUCT:
            pairs = zip(operands, per_row, strict=True)
            operands = [mask_rows(self.tile.valid, x) if flag else x for x, flag in pairs]
        results = _vmap_equation(equation, bind, operands, per_row)
        return [_mask_cotangent(self.tile.valid, x) for x in results] if summed else results

    def fill_padding(self, rows: Array) -> Array:
        """Copy the first row to the padding slots, if a loop or a callback could read them."""
        if self.branch.is_pure:
            return rows
        return mask_rows(self.tile.valid, rows, lax.stop_gradient(rows)[0])

    def _get_role(self, variable: Var) -> Role:
        role = self.branch.get_role(variable)
        return Role.SHARED if role is Role.STACKED and self.tile.expert_count == 1 else role

    def _broadcast(self, value: Array, variable: Var) -> Array:
        """Broadcast weights to every slot."""
        role, tile = self._get_role(variable), self.tile
        if role is Role.ROW:
            return value
        stack = value if role is Role.STACKED else jnp.expand_dims(value, 0)
        if tile.offsets is None or not jnp.issubdtype(stack.dtype, jnp.floating):
            return _mask_cotangent(tile.valid, _repeat_stack(stack, tile))
        return _repeat_weights(stack, tile)

    def apply_product(self, equation: JaxprEqn, operands: list[Array], bias: Array | None) -> Array:
        """Evaluate a `dot_general` of the row and weights as a grouped matrix product."""
        side = int(self._get_role(equation.invars[1]) is Role.ROW)
        rows, weights = operands[side], operands[1 - side]
        if self._get_role(equation.invars[1 - side]) is Role.SHARED:
            weights = jnp.expand_dims(weights, 0)
        precomputed = self.matrices.get(equation)
        weights, transposed = precomputed or _as_matrices(equation, 1 - side, weights)
        summed = [n + 1 for n in equation.params["dimension_numbers"][0][side]]
        rows = jnp.moveaxis(rows, summed, range(-len(summed), 0))
        row_shape, shape = rows.shape[1 : rows.ndim - len(summed)], equation.outvars[0].aval.shape
        column_shape = shape[: len(shape) - len(row_shape)] if side else shape[len(row_shape) :]
        count = math.prod(row_shape)
        result = kernels.grouped_matmul(
            rows.reshape(self.tile.size * count, weights.shape[2 if transposed else 1]),
            weights,
            _get_offsets(weights, self.tile) * count,
            None if bias is None else bias.reshape(len(weights), math.prod(column_shape)),
            transposed=transposed,
            dtype=equation.outvars[0].aval.dtype,
            precision=equation.params["precision"],
            placement=jax.typeof(weights).sharding if self.branch.mesh else None,
        ).reshape(self.tile.size, *row_shape, *column_shape)
        if side:
            result = jnp.moveaxis(result, range(1, 1 + len(row_shape)), range(-len(row_shape), 0))
        return self.fill_padding(result)


def _as_matrices(equation: JaxprEqn, side: int, stack: Array) -> tuple[Array, bool]:
    """Reshape the operand on `side` to `[G, K, M]`, or to `[G, M, K]` if that avoids a copy."""
    summed = [n + 1 for n in equation.params["dimension_numbers"][0][side]]
    depth = math.prod(stack.shape[n] for n in summed)
    width = math.prod(size for n, size in enumerate(stack.shape) if n and n not in summed)
    if summed == list(range(stack.ndim - len(summed), stack.ndim)):
        return stack.reshape(len(stack), width, depth), True
    stack = jnp.moveaxis(stack, summed, range(1, 1 + len(summed)))
    return stack.reshape(len(stack), depth, width), False


def lay_out_matrices(branch: Branch, inputs: Sequence[Any], backward: bool) -> Matrices:
    """Cast and transpose the shared weights of each product to the pass's fastest layout.

    In a loop over tiles, XLA would repeat that every iteration. The results carry no gradient.
    """
    matrices: Matrices = {}

    def apply_equation(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        missing = [x is None for x in operands]
        if branch.get_use(equation) is Use.WEIGHTS and not any(missing) and not equation.effects:
            return jaxprs.bind_equation(equation, operands)
        if branch.get_use(equation) is Use.PRODUCT and not all(missing):
            side = missing.index(False)
            stack, transposed = _as_matrices(equation, side, jnp.expand_dims(operands[side], 0))
            matrices[equation] = stack if transposed == backward else stack.swapaxes(1, 2), backward
        return [None] * len(equation.outvars)

    if branch.mesh is None:
        typed = zip(inputs, branch.jaxpr.invars, branch.roles, strict=True)
        weights: Any = [None if role is Role.ROW else vary_like(x, y.aval) for x, y, role in typed]
        branch.evaluate_jaxpr(weights, apply_equation)
    return matrices


def _vmap_equation(
    equation: JaxprEqn, run: Callable[[list[Array]], list[Array]], operands: Any, mapped: list[bool]
) -> list[Array]:
    """Apply `vmap` to `run`, with results that do not depend on how rows are assigned to tiles."""
    if not any(mapped):
        return run(operands)
    # The bits themselves may depend on it, since they are saved for the backward pass.
    if has_batched_rng(equation) and equation.primitive.name != "random_bits":
        rows = {n: x for n, x in enumerate(operands) if mapped[n]}
        return lax.map(lambda row: run([row.get(n, x) for n, x in enumerate(operands)]), rows)
    return jax.vmap(run, ([0 if flag else None for flag in mapped],))(operands)


def _mask_cotangent(valid: Bool[Array, "..."], rows: Array) -> Array:
    """Return `rows`, with no gradient through the slots that are not `valid`."""
    if not jnp.issubdtype(rows.dtype, jnp.inexact):
        return rows
    return mask_rows(valid, rows, lax.stop_gradient(rows))


def _get_offsets(stack: Array, tile: BranchTile) -> Int32[Array, " G+1"]:
    """Return the slot offsets for each element of `stack`. Shared weights span all experts."""
    assert tile.offsets is not None
    return tile.offsets[:: tile.expert_count if len(stack) == 1 else 1]


def _repeat_stack(stack: Shaped[Array, "G ..."], tile: BranchTile) -> Shaped[Array, "T ..."]:
    if len(stack) == 1 or tile.offsets is None:
        return jnp.broadcast_to(stack, (tile.size, *stack.shape[1:]))
    experts = kernels.get_segment_ids(tile.offsets, tile.size)
    experts = jnp.where(tile.valid, experts, experts[0])
    if get_explicit_mesh(jax.typeof(stack)) and jnp.issubdtype(stack.dtype, jnp.floating):
        return kernels.take(as_matrix(stack), experts).reshape(tile.size, *stack.shape[1:])
    return kernels.gather_rows(kernels.replicate_tree(stack), experts)


def _sum_by_expert(residuals: tuple[Array, BranchTile], cotangent: Array) -> tuple[Array, None]:
    stack, tile = residuals
    sums = kernels.sum_sequences(as_matrix(cotangent), _get_offsets(stack, tile), None)
    return reshard_like(sums.reshape(stack.shape), jax.typeof(stack)).astype(stack.dtype), None


# XLA fuses the copies into what reads them, but it is slow to add up their cotangents.
_repeat_weights = jax.custom_vjp(_repeat_stack)
_repeat_weights.defvjp(lambda *inputs: (_repeat_stack(*inputs), inputs), _sum_by_expert)


def _bind_with_masked_vjp(
    equation: JaxprEqn, active: Sequence[bool], operands: list[Array]
) -> list[Array]:
    """Bind `equation` on `operands[1:]`, with zero gradients unless `operands[0]` is true."""
    inexact = list(map(jaxprs.is_inexact, equation.outvars))

    def run_primal(valid: Array, perturbed: dict[int, Array], fixed: dict[int, Array]) -> Any:
        inputs = [(fixed | perturbed)[n] for n in range(len(active))]
        results, pullback = jaxprs.linearize_equation(equation, inputs, perturbed)
        # The select makes `vmap` keep a cotangent for each row, even of a result that all share.
        return [jnp.where(valid, x, x) for x in results], (valid, pullback)

    def run_pullback(residuals: Any, cotangents: list[Array]) -> Any:
        valid, pullback = residuals
        (gradients,) = pullback(list(itertools.compress(cotangents, inexact)))
        return None, jax.tree.map(lambda x: jnp.where(valid, x, 0), gradients), None

    run_tile = jax.custom_vjp(lambda *inputs: run_primal(*inputs)[0])
    run_tile.defvjp(run_primal, run_pullback)
    valid, *operands = operands
    perturbed = {n: x for n, x in enumerate(operands) if active[n]}
    return run_tile(valid, perturbed, {n: x for n, x in enumerate(operands) if n not in perturbed})
