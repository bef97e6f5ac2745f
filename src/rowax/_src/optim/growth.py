"""Copies trained rows into larger tables, and into other field layouts."""

from typing import Any, NamedTuple

import jax
import numpy as np

from rowax._src.containers import field_layout
from rowax._src.containers.field_layout import MULTI_TABLE_SHAPES, FieldLayout, format_layout
from rowax._src.containers.selection import Path, format_path, get_leaf_paths
from rowax._src.tables import PaddedTable


def grow(old: Any, fresh: Any) -> Any:
    """Return `fresh`, with `old`'s rows in each table and in each field of an `nn.EmbedFields`.

    Use it on parameters and on optimizer state once a table has more rows: old rows keep their
    weights and moments, new ones keep their initial values, and leaves of unchanged shape, such as
    step counts, are `old`'s. Fields are matched by name, so any of them may grow, and they may be
    added or reordered. A change that would drop trained rows raises. Call it outside `jit`: the
    rows pass through the host's memory, and each result has the sharding that it has in `fresh`.

    Args:
        old: a pytree of arrays. An `nn.EmbedFields` must be passed as a module or an `nnx.State`,
            and its optimizer state must have been initialised from one: a pure dict has no fields.
        fresh: a newly initialised one with the same paths. Only a leaf's first axis may be longer.

    Example:
        >>> rx.grow({"table": jnp.ones(2)}, {"table": jnp.zeros(3)})["table"].tolist()
        [1.0, 1.0, 0.0]
    """
    old_leaves, fresh_leaves = _index_leaves(old), _index_leaves(fresh)
    if unmatched := old_leaves.keys() ^ fresh_leaves.keys():
        name = format_path(min(unmatched))
        raise ValueError(f"old and fresh must have the same leaves, but only one has {name}.")
    _check_positional_weights(old_leaves, fresh_leaves)
    id_lists = _find_accumulated_id_lists(fresh_leaves)
    arrays = {
        path: _grow_leaf(path, old_leaves[path], leaf)
        for path, leaf in fresh_leaves.items()
        if path not in id_lists
    }
    for path, (state_path, parameter_path) in id_lists.items():
        sums, has_dense = (arrays[*state_path, x, *parameter_path] for x in ("sums", "has_dense"))
        if np.any(fresh_leaves[*state_path, "mini_step"].array):
            raise ValueError("The accumulate state in fresh contains gradients. Use tx.init's.")
        arrays[path] = fresh_leaves[path].array
        if np.any(arrays[*state_path, "mini_step"]) and not np.any(has_dense):
            arrays[path] = _list_touched_rows(sums, arrays[path])
    return jax.tree.unflatten(jax.tree.structure(fresh), [arrays[path] for path in fresh_leaves])


class _Leaf(NamedTuple):
    array: Any
    shape: tuple[int, ...]  # Without the rows that pad a `PaddedTable`.
    layout: FieldLayout | None
    is_in_variable: bool


_RowRange = tuple[int, int, int]  # The start in `old`, the start in `fresh`, and the row count.


def _index_leaves(tree: Any) -> dict[Path, _Leaf]:
    """Map paths to leaves. A `PaddedTable` adds no path key, since only one tree may be padded."""
    nodes, structure = jax.tree.flatten(tree, lambda node: isinstance(node, PaddedTable))
    arrays = [node.array if isinstance(node, PaddedTable) else node for node in nodes]
    unpadded = jax.tree.unflatten(structure, arrays)
    layouts = field_layout.find_variable_layouts(unpadded)
    return {
        path: _Leaf(array, min(np.shape(array), np.shape(node)), layouts.get(path), path in layouts)
        for path, node, array in zip(get_leaf_paths(unpadded), nodes, arrays, strict=True)
    }


def _grow_leaf(path: Path, old: _Leaf, fresh: _Leaf) -> Any:
    name = format_path(path)
    _check_layout_is_known(path, old, fresh)
    if not isinstance(fresh.array, jax.Array | np.ndarray):
        if (old.shape, old.layout) != (fresh.shape, fresh.layout):
            raise TypeError(f"{name} must be an array in fresh, but is {fresh.array!r}.")
        return old.array
    ranges = _match_fields(name, old, fresh)
    same_rows = len(old.shape) == len(fresh.shape) and old.shape[1:] == fresh.shape[1:]
    if not same_rows or (ranges is None and old.shape > fresh.shape):
        raise ValueError(
            f"{name} can only gain rows, but is {old.shape} in old and {fresh.shape} in fresh."
        )
    dtypes = [jax.typeof(leaf.array).dtype for leaf in (old, fresh)]
    if dtypes[0] != dtypes[1]:
        raise TypeError(f"{name} is {dtypes[0]} in old and {dtypes[1]} in fresh. Cast one of them.")
    if ranges is None and old.shape == np.shape(old.array) == fresh.array.shape:
        return _put_like(old.array, fresh.array)
    source, result = np.asarray(old.array), np.array(fresh.array)
    for old_start, start, count in ranges or [(0, 0, old.shape[0])]:
        result[start : start + count] = source[old_start : old_start + count]
    return _put_like(result, fresh.array)


def _put_like(array: Any, template: Any) -> jax.Array:
    is_committed = isinstance(template, jax.Array) and template.committed
    return jax.device_put(array, template.sharding if is_committed else None)


def _check_layout_is_known(path: Path, old: _Leaf, fresh: _Leaf) -> None:
    is_pure_fields_array = (
        not fresh.is_in_variable
        # A saved program joins a path into one key, such as "embed/embedding/value".
        and "embedding" in format_path(path).split("/")[-2:]
        and any(fresh.shape in (shape, shape[:1]) for shape in MULTI_TABLE_SHAPES)
    )
    if is_pure_fields_array or (old.layout is None) != (fresh.layout is None):
        raise ValueError(
            f"{format_path(path)} matches an EmbedFields, but its fields are unknown in "
            f"{'fresh' if old.layout else 'old'}, as in a pure dict. Pass nnx.State objects, and "
            "optimizer states initialised from them. nnx.replace_by_pure_dict loads a pure dict "
            "into the state of a model that has the fields with which it was trained."
        )


def _match_fields(name: str, old: _Leaf, fresh: _Leaf) -> list[_RowRange] | None:
    """Return the rows to copy for each field of `old`, or None if no field affects this leaf."""
    if old.layout is None or fresh.layout is None or old.layout == fresh.layout:
        return None
    layouts = f"It has {format_layout(old.layout)} in old, {format_layout(fresh.layout)} in fresh."
    fresh_fields = {field: (start, count) for field, start, count in fresh.layout}
    ranges, sources = [], dict[int, tuple[str, int]]()
    for field, old_start, old_count in old.layout:
        start, count = fresh_fields.get(field, (0, 0))
        if count < old_count:
            raise ValueError(
                f"{name} would lose trained rows of the field {field!r}. {layouts} Keep each field "
                "and its rows, or copy the rows that you need with EmbedFields.rows_of."
            )
        other_field, other_start = sources.setdefault(start, (field, old_start))
        if other_start != old_start:
            raise ValueError(
                f"{name}: the fields {other_field!r} and {field!r} have separate rows in old, so "
                f"they cannot share a table in fresh. {layouts}"
            )
        ranges.append((old_start, start, old_count))
    totals = [max(start + count for _, start, count in x) for x in (old.layout, fresh.layout)]
    if [*old.shape[:1], *fresh.shape[:1]] == totals:
        return ranges
    if old.shape == fresh.shape and totals not in ([size, size] for size in old.shape):
        return None  # State that is not per row, such as a flag or a statistic of each column.
    raise ValueError(
        f"{name} is {old.shape} in old and {fresh.shape} in fresh, so its first axis is not the "
        f"rows of its fields. {layouts}"
    )


def _check_positional_weights(old: dict[Path, _Leaf], fresh: dict[Path, _Leaf]) -> None:
    """Raise if fields change their index in `[B, F, D]`, and a kernel has that as its input."""
    for path, table in old.items():
        layouts = table.layout, fresh[path].layout
        if len(table.shape) != 2 or None in layouts:
            continue
        old_names, fresh_names = ([field for field, _, _ in x or ()] for x in layouts)
        if old_names == fresh_names[: len(old_names)] or not set(old_names) <= set(fresh_names):
            continue
        for kernel_path in (other for other in old if other[-1:] == ("kernel",)):
            pairs = (old[kernel_path].shape, old_names), (fresh[kernel_path].shape, fresh_names)
            if all(
                shape[:-1] in ((len(names) * table.shape[1],), (len(names), table.shape[1]))
                for shape, names in pairs
            ):
                raise ValueError(
                    f"{format_path(kernel_path)} has weights per field of {format_path(path)}, "
                    f"in the order {old_names}, but fresh has {fresh_names}. Keep the order and "
                    "add new fields last, or grow the EmbedFields without this layer."
                )


def _find_accumulated_id_lists(leaves: dict[Path, _Leaf]) -> dict[Path, tuple[Path, Path]]:
    """Map each `touched` leaf of an `AccumulateState` to the paths of that state and parameter.

    The match is by path, because `nnx.state` turns the named tuple into a mapping.
    """
    return {
        path: (path[:index], path[index + 1 :])
        for path in leaves
        for index, key in enumerate(path)
        if key == "touched" and (*path[:index], "mini_step") in leaves
    }


def _list_touched_rows(sums: jax.Array, empty_list: jax.Array) -> jax.Array:
    """Rebuild `AccumulateState.touched` from `sums`, in which a touched row has -0.0 for 0."""
    ids = np.array(empty_list)
    if not ids.size or not sums.size:
        return empty_list
    row_count = ids[0]  # The value that pads the list.
    first_column = np.asarray(sums).reshape(row_count, -1)[:, 0]
    touched = np.flatnonzero((first_column != 0) | np.signbit(first_column))[: len(ids)]
    ids[: len(touched)] = touched
    return _put_like(ids, empty_list)
