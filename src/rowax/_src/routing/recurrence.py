"""`sequence_scan`: a recurrence over packed sequences.

The sequences are sorted by length and split into tiles. A tile runs for the length of its longest
sequence, and finished sequences become its padding slots.

The backward pass iterates in reverse for the carries only, and records their cotangents per row.
The rows are then independent, so `route_back` computes all other gradients, in large products and
with sparse lookups.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct, lax
from jax.extend.core import ClosedJaxpr
from jax.tree_util import keystr
from jaxtyping import Array, Int32

from rowax._src import kernels
from rowax._src.containers import Ragged, is_ragged
from rowax._src.containers.host import as_array, get_concrete
from rowax._src.kernels import SKIP, Schedule, gather_rows, get_nan_value, mask_rows, replicate_tree
from rowax._src.kernels.grouped.base import allocate_arrays
from rowax._src.kernels.kernel import define_kernel
from rowax._src.routing import differentiation, tiles, windows
from rowax._src.routing.branches import Branch, Role
from rowax._src.routing.groups import check_rows
from rowax._src.routing.planning import Plan, make_batch_type
from rowax._src.routing.route import compute_gradients
from rowax._src.routing.tiles import BranchTile
from rowax._src.routing.tracing import as_branches, get_row_type, trace_function
from rowax._src.routing.windows import State, Window, as_dtype

Offsets = Int32[Array, " B+1"]
# On a CPU, smaller tiles have less padding, and larger ones read the weights less often.
_MIN_TILE_SIZE, _MAX_TILE_SIZE, _TILE_COUNT = 16, 32, 4
# A step of a cell this narrow costs little more than starting it, so its tiles are twice as large.
_NARROW_CELL = 256


def sequence_scan(
    fn: Callable[[Any, Any], tuple[Any, Any]], init: Any, x: Any, *, reverse: bool = False
) -> tuple[Any, Any]:
    """`lax.scan(fn, init[b], x[b])` for each sequence b, with no padding.

    Each time step runs only the sequences that have not ended. Gradients reach `init`, `x` and
    whatever `fn` closes over, and a table that it looks up stays sparse under `rowax.grad`.

    Args:
        fn: takes one sequence's carry and one row, and returns `(carry, output)`. All are pytrees.
        init: the first carries, a pytree of arrays `[B, ...]`.
        x: a `Ragged` of B sequences, or a pytree of them with the same offsets and capacity.
        reverse: whether to start from the end of each sequence. Outputs keep the order of `x`.

    Returns:
        The last carries, as `init`, and a `Ragged` like `x` for each leaf of the output. An empty
        sequence keeps its first carry.

    Example:
        >>> x = rx.Ragged.from_lists([[1, 2, 3], [], [10, 20]])
        >>> totals, running = rx.sequence_scan(lambda c, row: (c + row,) * 2, jnp.zeros(3, int), x)
        >>> totals.tolist(), running.to_lists()
        ([6, 0, 30], [[1, 3, 6], [], [10, 30]])
    """
    first, offsets, values = _unpack_sequences(x)
    for path, leaf in jax.tree.leaves_with_path(init):
        check_rows("x", first.num_sequences, "init", path, as_array(leaf).shape)
    traced, init, outputs = _trace_step(fn, replicate_tree(jax.tree.map(jnp.asarray, init)), values)
    carries, carry_structure = jax.tree.flatten(init)
    types, structure = jax.tree.flatten(outputs)
    if first.capacity == 0 or first.num_sequences == 0 or not (carries or types or traced.effects):
        ys = [jnp.zeros((first.capacity, *y.shape), y.dtype) for y in types]
    else:
        arguments = [(leaf, Role.ROW) for leaf in (*carries, *jax.tree.leaves(values))]
        (branch,), used = as_branches([traced], arguments, [y.dtype for y in (*carries, *types)])
        carried = tuple((n, list(used).index(n)) for n in range(len(carries)) if n in used)
        inputs = [None if key in range(len(carries)) else leaf for key, leaf in used.items()]
        cell = Cell(branch, carried, bool(reverse))
        carries, ys, _, _ = scan(offsets, carries, inputs, cell=cell, rows=first.capacity)
    ragged = (Ragged.unchecked(y, first.offsets) for y in ys)
    return jax.tree.unflatten(carry_structure, carries), jax.tree.unflatten(structure, ragged)


def require_sequences(x: Any, label: str = "x") -> None:
    if not is_ragged(x):
        raise TypeError(
            f"{label} must be a Ragged, not {type(x).__name__}. Pack the sequences with "
            "Ragged.from_lists, Ragged.from_lengths or sequence_unpad."
        )
    if is_ragged(x.values):
        raise ValueError(
            f"A scan takes one level of sequences, but {label} is nested. Pass x.innermost."
        )


def _unpack_sequences(x: Any) -> tuple[Ragged, Offsets, Any]:
    """Return the first `Ragged`, its offsets (invalid if other leaves differ) and all values."""
    leaves = jax.tree.leaves_with_path(x, is_ragged)
    for path, leaf in leaves or [((), x)]:
        require_sequences(leaf, f"x{keystr(path)}")
    (_, first), *others = leaves
    offsets = replicate_tree(jnp.asarray(first.offsets, jnp.int32))
    for path, leaf in others:
        expected, actual = get_concrete(first.offsets), get_concrete(leaf.offsets)
        same_shape = (leaf.capacity, leaf.num_sequences) == (first.capacity, first.num_sequences)
        same_offsets = expected is None or actual is None or np.array_equal(expected, actual)
        if not same_shape or not same_offsets:
            raise ValueError(
                f"The leaves of x must have the same lengths and capacity, but x{keystr(path)} "
                "differs from the first. Make it with the first's with_values."
            )
        offsets = jnp.where(offsets == replicate_tree(leaf.offsets), offsets, SKIP)
    values = jax.tree.map(lambda leaf: jnp.asarray(leaf.values), x, is_leaf=is_ragged)
    return first, offsets, replicate_tree(values)


def _trace_step(fn: Callable[..., Any], init: Any, values: Any) -> tuple[ClosedJaxpr, Any, Any]:
    """Return the traced step, `init` cast to the carry types, and the output types."""
    traced, results = trace_function("fn", fn, jax.tree.map(get_row_type, (init, values)))
    if not isinstance(results, tuple | list) or len(results) != 2:
        raise TypeError("fn must return a pair (carry, output), or (carry, None) for no output.")
    structure: Any = jax.tree.structure(init)
    if structure != (returned := jax.tree.structure(results[0])):
        raise TypeError(f"fn must return a carry like init, {structure}, but returns {returned}.")
    pairs = list(zip(jax.tree.leaves_with_path(init), jax.tree.leaves(results[0]), strict=True))
    # As in `lax.scan`, a carry that was made from a Python number adapts to the step.
    if any(x.weak_type and x.dtype != jnp.result_type(x, y) for (_, x), y in pairs):
        promoted = (x.astype(jnp.result_type(x, y)) if x.weak_type else x for (_, x), y in pairs)
        return _trace_step(fn, structure.unflatten(promoted), values)
    for (path, x), y in pairs:
        same_dtype = x.dtype == y.dtype or (y.weak_type and jnp.result_type(x, y) == x.dtype)
        if x.shape[1:] != y.shape or not same_dtype:
            raise TypeError(
                f"fn must keep the type of carry{keystr(path)}, which for one sequence is "
                f"{x.dtype} of shape {x.shape[1:]}, but returns {y.dtype} of shape {y.shape}."
            )
    return traced, init, results[1]


class Cell(NamedTuple):
    """The step of a recurrence.

    Attributes:
        branch: returns the carries and then the outputs. Each input's position is its index.
        carried: for each carry that the branch reads, its index and that of the input.
        reverse: whether time runs from the end of each sequence.
    """

    branch: Branch
    carried: tuple[tuple[int, int], ...]
    reverse: bool


class _Sequences(NamedTuple):
    """A tile of sequences, longest first."""

    window: Window
    starts: Int32[Array, " T"]
    lengths: Int32[Array, " T"]

    def get_window(self, time: Array, reverse: bool) -> Window:
        """Return the window of the rows that the unfinished sequences read at step `time`."""
        rows = self.starts + (self.lengths - 1 - time if reverse else time)
        tile = BranchTile.from_count((self.lengths > time).sum(dtype=jnp.int32), rows.shape[0])
        return Window(tile, rows, iteration=time)


def _run_steps(
    schedule: Schedule,
    cell: Cell,
    offsets: Offsets,
    step: Callable[[_Sequences, Array, Any, State], tuple[Any, State]],
    carries: Any,
    state: State,
) -> tuple[Any, State]:
    """Run `carry, state = step(sequences, count, carry, state)` for each tile and time step."""
    lengths, batch_size = jnp.diff(offsets), offsets.shape[0] - 1
    order = jnp.argsort(lengths, descending=True).astype(jnp.int32)
    size, nonempty = batch_size, (lengths > 0).sum(dtype=jnp.int32)
    if cell.branch.has_callbacks:
        size = 1
    elif schedule.tiled:
        size = jax.core.max_dim(-(-batch_size // _TILE_COUNT), _MIN_TILE_SIZE)
        factor = 2 if cell.branch.cost.max_width <= _NARROW_CELL else 1
        size = jax.core.min_dim(batch_size, factor * jax.core.min_dim(size, _MAX_TILE_SIZE))

    def run_tile(tile_index: Array, pair: tuple[Any, State]) -> tuple[Any, State]:
        tile = BranchTile.from_count(jnp.minimum(nonempty - tile_index * size, size), size)
        ids = gather_rows(order, tile_index * size + jnp.arange(size))
        window = Window(tile, ids, iteration=tile_index)
        tile_lengths = mask_rows(tile.valid, window.read_rows(lengths))
        sequences = _Sequences(window, window.read_rows(offsets), tile_lengths)
        carry = jax.tree.map(lambda x, y: as_dtype(window.read_rows(x), y.dtype), pair[0], carries)
        run_step = lambda count, pair: step(sequences, count, *pair)  # noqa: E731
        carry, state = lax.fori_loop(0, sequences.lengths[0], run_step, (carry, pair[1]))
        return jax.tree.map(window.write_rows, pair[0], carry), state

    tile_count = -(-nonempty // size) if schedule.tiled or cell.branch.has_callbacks else 1
    return windows.run_storage_loop(tile_count, run_tile, (carries, state))


def _sanitize_offsets(offsets: Offsets, capacity: int) -> tuple[Array, Offsets]:
    """Return whether `offsets` are valid for `capacity`, and `offsets` or else zeros."""
    valid = kernels.are_offsets_valid(offsets, capacity)
    return valid, jnp.where(valid, offsets, 0)


def _get_forward_types(_: Array, init: list[Array], *__: Any, cell: Cell, rows: int) -> Any:
    branch = cell.branch
    outputs = [make_batch_type(rows, x) for x in branch.jaxpr.outvars[len(init) :]]
    carries = [branch.jaxpr.invars[n] for _, n in cell.carried if branch.perturbed]
    history = [make_batch_type(rows, x) for x in carries]
    last = [ShapeDtypeStruct(x.shape, x.dtype) for x in init]
    return last, outputs, history, Plan(branch, rows, 1).get_saved_types()


@define_kernel(_get_forward_types, version=1)
def scan(
    schedule: Schedule,
    offsets: Offsets,
    init: list[Array],
    inputs: list[Array | None],
    *,
    cell: Cell,
    rows: int,
) -> tuple[list[Array], list[Array], list[Array], list[Array]]:
    """Return the last carries and the outputs, and each row's carries and saved activations.

    The inputs that are carries are None. `rows` is the capacity of the others.
    """
    _, outputs, *residuals = _get_forward_types(offsets, init, inputs, cell=cell, rows=rows)
    arrays = outputs, outputs, residuals  # The outputs are counted twice, for their cotangents.
    offsets = windows.reserve_memory(offsets, schedule, [Plan(cell.branch, rows, 1)], arrays)
    valid, offsets = _sanitize_offsets(offsets, rows)
    fills = [jnp.where(valid, jnp.zeros((), x.dtype), get_nan_value(x.dtype)) for x in outputs]
    outputs = [jnp.full(x.shape, fill) for x, fill in zip(outputs, fills, strict=True)]
    residuals = allocate_arrays(residuals, offsets, *jax.tree.leaves(inputs))
    init = [mask_rows(valid, x, get_nan_value(x.dtype)) for x in init]
    matrices = tiles.lay_out_matrices(cell.branch, inputs, backward=False)

    def run_step(sequences: _Sequences, time: Array, carry: list[Array], state: Any) -> Any:
        window = sequences.get_window(time, cell.reverse)
        operands = window.read_inputs(cell.branch, inputs)
        for k, n in cell.carried:
            operands[n] = carry[k]
        results, saved = tiles.run_forward(cell.branch, window.tile, operands, matrices)
        written = results[len(carry) :], [operands[n] for _, n in cell.carried], saved
        state = [list(map(window.write_rows, *pair)) for pair in zip(state, written, strict=True)]
        return list(map(functools.partial(mask_rows, window.tile.valid), results, carry)), state

    init, state = windows.vary_like_branches((cell.branch,), (init, [outputs, *residuals]))
    last, state = _run_steps(schedule, cell, offsets, run_step, init, state)
    return last, *state


def _get_backward_types(_: Array, last: dict[int, Array], *__: Any, cell: Cell, rows: int) -> Any:
    first = {n: ShapeDtypeStruct(x.shape, x.dtype) for n, x in last.items()}
    return first, {n: x.update(shape=(rows, *x.shape[1:])) for n, x in first.items()}


@define_kernel(_get_backward_types, version=1)
def scan_back(
    schedule: Schedule,
    offsets: Offsets,
    last: dict[int, Array],
    outputs: dict[int, Array],
    inputs: list[Array],
    saved: list[Array],
    *,
    cell: Cell,
    rows: int,
) -> tuple[dict[int, Array], dict[int, Array]]:
    """Map the cotangents of the last carries and the outputs to those of all earlier carries.

    Returns those of the first carries and of each row's. Carry `inputs` are those each row read.
    """
    branch, (_, offsets) = cell.branch.muted, _sanitize_offsets(offsets, rows)
    slots = {k: n for k, n in cell.carried if k in last and n in branch.perturbed}
    _, types = _get_backward_types(offsets, last, cell=cell, rows=rows)
    matrices = tiles.lay_out_matrices(branch, inputs, backward=True)

    def run_step(sequences: _Sequences, count: Array, carry: dict[int, Array], state: Any) -> Any:
        window = sequences.get_window(sequences.lengths[0] - 1 - count, cell.reverse)
        operands, pairs = window.read_inputs(branch, inputs), zip(saved, branch.saved, strict=False)
        activations = [as_dtype(window.read_rows(x), y.aval.dtype) for x, y in pairs]
        cotangents = carry | jax.tree.map(window.read_rows, outputs)
        terms = tiles.run_backward(
            branch, window.tile, operands, activations, cotangents, list(slots.values()), matrices
        )
        earlier = {n: terms[slots[n]] if n in slots else jnp.zeros_like(carry[n]) for n in carry}
        earlier = jax.tree.map(functools.partial(mask_rows, window.tile.valid), earlier, carry)
        return earlier, jax.tree.map(window.write_rows, state, carry)

    state = allocate_arrays(types, offsets, *last.values(), *outputs.values())
    last, state = windows.vary_like_branches((branch,), (last, state))
    return _run_steps(schedule, cell, offsets, run_step, last, state)


def _make_scan_vjp(
    perturbed: tuple[bool, list[bool], list[bool | None]], *, cell: Cell, rows: int
) -> Any:
    _, active, flags = perturbed
    # A carry needs a cotangent if it starts with one, or if a step propagates one to it.
    while True:
        initial = {n: active[k] for k, n in cell.carried}
        mask = [initial.get(n, x) for n, x in enumerate(flags)]
        branch = differentiation.perturb_branch(cell.branch, mask)
        pairs = zip(active, branch.jaxpr.outvars, strict=False)
        reached = [x or branch.is_active(y) for x, y in pairs]
        if reached == active:
            break
        active = reached
    if branch.backward_effects:
        raise NotImplementedError(
            "A derivative rule in fn has a callback, but sequence_scan runs those rules twice for "
            "each row: for the carries and for the weights. Apply the rule to the scan's inputs "
            "or outputs with Ragged.map, or use jax.vmap of lax.scan."
        )
    cell = cell._replace(branch=branch)

    def run_forward(offsets: Offsets, init: list[Array], inputs: list[Array | None]) -> Any:
        last, outputs, history, saved = scan(offsets, init, inputs, cell=cell, rows=rows)
        read = dict(zip(initial, history, strict=False))
        inputs = [read.get(n, x) for n, x in enumerate(inputs)]
        return [*last, *outputs], (offsets, init, inputs, saved)

    def run_backward(residuals: Any, nonzero: dict[int, Array]) -> Any:
        offsets, init, inputs, saved = residuals
        last = {n: nonzero.get(n, jnp.zeros_like(x)) for n, x in enumerate(init) if active[n]}
        outputs = {n: x for n, x in nonzero.items() if n >= len(init)}
        grads: list[Array | None] = [None] * len(inputs)
        if branch.perturbed:
            last, carries = scan_back(offsets, last, outputs, inputs, saved, cell=cell, rows=rows)
            used = jnp.arange(rows) < _sanitize_offsets(offsets, rows)[1][-1]
            index = jnp.where(used, 0, SKIP).astype(jnp.int32)
            grads = compute_gradients((branch,), index, inputs, [saved], carries | outputs, initial)
        return None, [last.get(n) for n in range(len(init))], grads

    return run_forward, run_backward


differentiation.def_vjp(scan, scan_back, _make_scan_vjp)
differentiation.declare_effects(scan, lambda cell, rows: cell.branch.forward_effects)
