"""`explain`: reports dense gradients, kernel back ends and table-sized arrays in a step."""

import collections
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from rowax._src import contexts, jaxprs, kernels
from rowax._src.autodiff.findings import Finding, find_table_shapes
from rowax._src.autodiff.moves import Shape
from rowax._src.dispatch import Choice

# A parameter is reported from `_LARGE` values, or from `_SMALL` if no table is larger.
_LARGE, _SMALL = 1 << 20, 1 << 16
# An array counts as table-sized from this ratio, which allows for a removed padding row.
_SIZE_RATIO = 0.9

_DONATE = (
    "Donate the parameters and the optimizer state, as with jax.jit(step, donate_argnums=(0, 1)). "
    "nnx.jit also needs donate_argnums."
)
_REORDER = (
    "Return the new parameters and state in the order of the donated arguments, and read the old "
    "table only inside the loss function: return metrics through has_aux."
)


class Report(str):
    """The text that `explain` printed. A prompt or notebook does not show it a second time."""

    def __repr__(self) -> str:
        return ""


class _Log(list[Finding]):
    """Hashed by identity, so that `jit` traces and lowers again for each new log."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__


class _Write(NamedTuple):
    """An HLO instruction that writes a full array. `origin` is the name of its JAX primitive."""

    opcode: str
    shape: Shape
    origin: str


def explain(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Report:
    """Print the work of `step` that scales with the size of a table, not with the batch.

    It lists each table and each large parameter, with whether its gradient is sparse and why not;
    the back end of each kernel; and every copy or temporary that is as large as one of those
    parameters. The step is compiled but not run, so nothing is donated or changed.

    Args:
        step: a function under `jax.jit` or `nnx.jit`. Any other is jitted without donation.
        *args: its arguments.
        **kwargs: its keyword arguments.

    Returns:
        The report's text.

    Example:
        >>> def step(table, ids):
        ...     return table - rx.grad(lambda table: table[ids].sum())(table)
        >>> _ = rx.explain(jax.jit(step, donate_argnums=0), jnp.ones((999, 4)), jnp.arange(8))
        the array float32[999, 4]: sparse
        Kernels on ...
        No copy or temporary is as large as a table.
    """
    jitted: Any = step if hasattr(step, "trace") else jax.jit(step)
    findings = _Log()
    with contexts.explain_log(findings), kernels.record_choices() as choices:
        traced = jitted.trace(*args, **kwargs)
        traced = getattr(traced, "traced", traced)  # NNX wraps JAX's stages.
        compiled = traced.lower().compile()

    if findings:
        parameters = _select_reported(list(dict.fromkeys(findings)))
        lines = list(map(_format_finding, parameters))
        if not any(map(_is_table, parameters)):
            lines.append("No row lookup in a parameter was detected.")
    else:
        layouts = set(map(_get_row_layout, find_table_shapes(traced.jaxpr)))
        inputs = jax.tree.leaves(traced.args_info)
        tables = [x for x in inputs if _get_row_layout(x.shape) in layouts]
        parameters = [Finding("an argument", x.shape, x.dtype, None) for x in tables]
        lines = ["The step does not call rowax.grad. Use it instead of jax.grad or nnx.grad."]
    lines += _format_backends(choices)
    if parameters:
        costs = list(_format_costs(parameters, traced, compiled))
        lines += costs or ["No copy or temporary is as large as a table."]
    report = Report("\n".join(lines))
    print(report)
    return report


def _get_row_layout(shape: Shape) -> tuple[int, Shape]:
    """Return the size and the number of rows, which a table shares with its view as a matrix."""
    return math.prod(shape), shape[:1]


def _is_table(leaf: Finding) -> bool:
    return leaf.sparse or (leaf.cause is not None and leaf.cause.looked_up)


def _select_reported(findings: list[Finding]) -> list[Finding]:
    largest = max((leaf.size for leaf in findings if _is_table(leaf)), default=0)
    min_size = min(max(largest, _SMALL), _LARGE)
    return [leaf for leaf in findings if _is_table(leaf) or leaf.size >= min_size]


def _format_finding(leaf: Finding) -> str:
    status = "sparse" if leaf.sparse else f"dense\n  {leaf.format_cause()}"
    stack = f", as a stack of {math.prod(leaf.shape[: leaf.row_axes - 1])} tables"
    return f"{leaf.name} {leaf.dtype}{list(leaf.shape)}: {status}{stack * (leaf.row_axes > 1)}"


def _format_backends(choices: Sequence[Choice]) -> Iterator[str]:
    names = collections.defaultdict(set)
    for kernel, backend, reason in choices:
        names[backend, reason].add(kernel)
    for (backend, reason), group in sorted(names.items()):
        yield f"Kernels on {backend}: {', '.join(sorted(group))}{f' ({reason})' * bool(reason)}."


def _format_costs(parameters: list[Finding], traced: Any, compiled: Any) -> Iterator[str]:
    """Yield a line for each array that is as large as one of `parameters`, and a hint."""
    inputs = jax.tree.leaves(traced.args_info)
    shardings = jax.tree.leaves(compiled.input_shardings, is_leaf=lambda x: x is None)
    # A sharded table appears in the program with the shape of one shard.
    pairs = zip(inputs, shardings, strict=True) if len(inputs) == len(shardings) else ()
    shards = {x.shape: sharding.shard_shape(x.shape) for x, sharding in pairs if sharding}

    matches: dict[tuple[Finding, Shape], list[_Write]] = collections.defaultdict(list)
    for write in _parse_writes(compiled.as_text()):
        if match := _match_parameter(write.shape, parameters, shards):
            matches[match].append(write)

    results = [x.shape for x in traced.jaxpr.out_avals]
    donated = [x.shape for x in inputs if x.donated]
    # Retracing removes the unused dense forms.
    pruned = jax.make_jaxpr(jaxprs.prune_jaxpr(traced.jaxpr))(*traced.jaxpr.in_avals)
    equations = list(jaxprs.iterate_equations(pruned))
    for (leaf, shape), writes in matches.items():
        is_state = shape in results and any(x.shape == shape for x in inputs)
        copies = [x for x in writes if x.opcode == "copy" and x.origin != "transpose" and is_state]
        if copies:
            count = _format_count(len(copies))
            yield f"A table-sized copy, {list(shape)}, is made {count} per step."
            yield f"  {_DONATE if results.count(shape) > donated.count(shape) else _REORDER}"
        origins = collections.Counter(x.origin or x.opcode for x in writes if x not in copies)
        if origins:
            count, names = _format_count(origins.total()), ", ".join(origins)
            yield f"A table-sized temporary, {list(shape)}, is written {count}, by {names}."
            yield f"  {_format_hint(leaf, shape, list(origins), equations)}"


def _match_parameter(
    shape: Shape, parameters: list[Finding], shards: dict[Shape, Shape]
) -> tuple[Finding, Shape] | None:
    """Return the parameter whose size `shape` matches, and the shape to report."""
    by_size = sorted(parameters, key=lambda leaf: (leaf.sparse, -leaf.size))
    for leaf in by_size:
        stored = shards.get(leaf.shape, leaf.shape)
        if _get_extents(shape) in (_get_extents(leaf.shape), _get_extents(stored)):
            return leaf, leaf.shape
    for leaf in sorted(by_size, key=lambda leaf: -leaf.size):
        stored, one_table = shards.get(leaf.shape, leaf.shape), leaf.shape[leaf.row_axes - 1 :]
        if leaf.size >= _SMALL and math.prod(shape) >= _SIZE_RATIO * math.prod(stored):
            return leaf, shape
        if leaf.row_axes > 1 and _get_extents(shape) == _get_extents(one_table):
            return leaf, shape
    return None


def _format_hint(leaf: Finding, shape: Shape, origins: list[str], equations: list[JaxprEqn]) -> str:
    size = math.prod(shape)
    producers = [x for x in equations if any(getattr(v.aval, "size", 0) == size for v in x.outvars)]
    source = next((x for x in producers if x.primitive.name in origins), None)
    site = source and f"`{source.primitive.name}` at {jaxprs.get_source_line(source)}"
    if _SIZE_RATIO * size > leaf.size:
        return f"It is larger than {leaf.name}" + (f", and comes from {site}." if site else ".")
    if not leaf.sparse:
        return f"The gradient of {leaf.name} is dense, and so is its update."
    if leaf.entry_count * math.prod(leaf.shape[leaf.row_axes :]) >= _SIZE_RATIO * size:
        return f"The gradient of {leaf.name} has {leaf.entry_count} entries of that total size."
    if dense := next((x for x in producers if x.primitive is kernels.scatter.primitive), None):
        return (
            f"A sparse gradient is made dense at {jaxprs.get_source_line(dense)}. If the optimizer "
            "does that, name the table in the tables= of lazy and regularize, and a stack in the "
            "stacks= of accumulate."
        )
    if site is None:
        return f"It is as large as {leaf.name}, and the compiler introduces it."
    return (
        f"{site} creates an array as large as {leaf.name}. If it operates on the full table, apply "
        "it to the looked-up rows, or run it outside the step and less often."
    )


def _format_count(count: int) -> str:
    return "once" if count == 1 else f"{count} times"


_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) \(.*?^}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%\S+ = (.*?) ([a-z][\w-]*)\((.*)$", re.MULTILINE)
_NO_WRITE = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"),
    *("while", "conditional", "call"),
}
_IN_PLACE = {"scatter", "dynamic-update-slice"}


def _parse_writes(program: str) -> Iterator[_Write]:
    """Yield the instructions of the optimized HLO text `program` that write a full array."""
    bodies = {match[1]: match[0] for match in _COMPUTATION.finditer(program)}
    fused = set(re.findall(r" fusion\(.*calls=%([^\s,]+)", program))
    outer = "\n".join(body for name, body in bodies.items() if name not in fused)
    for result, opcode, rest in _INSTRUCTION.findall(outer):
        if opcode == "fusion":
            inner = _INSTRUCTION.findall(bodies[re.findall(r"calls=%([^\s,]+)", rest)[0]])
            sizes = set(map(math.prod, _parse_shapes(result)))
            writers = {x for out, x, _ in inner if sizes & set(map(math.prod, _parse_shapes(out)))}
            if writers & _IN_PLACE and writers <= _NO_WRITE | _IN_PLACE:
                continue
            opcode = "copy" if {name for _, name, _ in inner} - _NO_WRITE == {"copy"} else opcode
        if opcode not in _NO_WRITE | _IN_PLACE and "output_to_operand_aliasing" not in rest:
            origin = "".join(re.findall(r'op_name="(?:[^"]*/)?([^"/]*)"', rest)[:1])
            yield from (_Write(opcode, shape, origin) for shape in _parse_shapes(result))


def _parse_shapes(result: str) -> list[Shape]:
    sizes = re.findall(r"\w+\[([\d,]*)\]", result)
    return [tuple(map(int, re.findall(r"\d+", group))) for group in sizes]


def _get_extents(shape: Shape) -> Shape:
    """Return the sorted sizes other than 1, which are invariant under transpose and squeeze."""
    return tuple(sorted(size for size in shape if size != 1))
