"""Selection of pytree leaves by the `tables=` and `sparse=` arguments."""

import fnmatch
from typing import Any

import jax
import numpy as np

from rowax._src.containers.sparse_rows import is_sparse, map_sparse

Path = tuple[str, ...]
Selector = Any
"""A path pattern, a list of patterns, a mask of booleans, or a function from the tree to a mask."""


def get_leaf_paths(tree: Any) -> list[Path]:
    """Return the path of each leaf. A `SparseRows` counts as one leaf."""
    paths = [path for path, _ in jax.tree.leaves_with_path(tree, is_leaf=is_sparse)]
    # An NNX variable adds this key in some of Flax's calls and not in others.
    unboxed = (p[:-1] if p[-1:] == (jax.tree_util.GetAttrKey("value"),) else p for p in paths)
    return [tuple(jax.tree_util.keystr((key,), simple=True) for key in path) for path in unboxed]


def get_leaves_by_path(tree: Any) -> dict[Path, Any]:
    return dict(zip(get_leaf_paths(tree), jax.tree.leaves(tree, is_sparse), strict=True))


def format_path(path: Path) -> str:
    return "/".join(path) or "the array"


def select_leaves(tree: Any, selector: Selector, argument: str) -> list[bool]:
    """Return whether `selector` selects each leaf. `argument` is its keyword in error messages."""
    paths = get_leaf_paths(tree)
    if selector is None or not paths:  # `optax.tree_map_params` passes a tree with no leaves.
        return [False] * len(paths)
    if callable(selector) and jax.tree_util.all_leaves([selector]):
        # The function must see a sparse gradient as it sees the parameter.
        selector = selector(map_sparse(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree))
    patterns = [selector] if isinstance(selector, str) else selector
    if isinstance(patterns, list | tuple | set) and {type(p) for p in patterns} == {str}:
        selections = {repr(p): [_is_match(p, path) for path in paths] for p in patterns}
    else:
        selections = {"the mask": _expand_mask(paths, selector, argument)}
    for label, selected in selections.items():
        if not any(selected):
            path_list = ", ".join([*map(format_path, paths[:12]), *["..."] * (len(paths) > 12)])
            hint = f"For a bare array, pass {argument}=True." if paths == [()] else ""
            raise ValueError(f"{argument}: {label} matches no leaf of: {path_list}. {hint}".strip())
    return [any(flags) for flags in zip(*selections.values(), strict=True)]


def get_row_axes(tree: Any, stacks: Selector) -> list[int]:
    """Return each leaf's number of row axes: `ndim - 1` if `stacks` selects it, otherwise 1."""
    is_stacked = select_leaves(tree, stacks, "stacks")
    pairs = zip(jax.tree.leaves(tree, is_sparse), is_stacked, strict=True)
    return [max(leaf.ndim - 1, 1) if is_stack else 1 for leaf, is_stack in pairs]


def _is_match(pattern: str, path: Path) -> bool:
    components = pattern.strip("/").split("/")
    parts = "/".join(path).split("/")
    suffixes = (parts[start:] for start in range(len(parts) - len(components) + 1))
    return bool(path) and any(all(map(fnmatch.fnmatchcase, x, components)) for x in suffixes)


def _expand_mask(paths: list[Path], mask: Any, argument: str) -> list[bool]:
    flags = jax.tree.leaves(mask)
    if not flags or not all(isinstance(flag, bool | np.bool_) for flag in flags):
        raise TypeError(
            f"{argument} must be a path pattern such as 'embedding', a list of patterns, or a mask "
            f"of booleans, but is {mask!r}."
        )
    by_prefix = dict(zip(get_leaf_paths(mask), flags, strict=True))
    selected = []
    for path in paths:
        covering = [by_prefix[path[:n]] for n in range(len(path) + 1) if path[:n] in by_prefix]
        if not covering:
            raise ValueError(f"{argument}: the mask has no entry for {format_path(path)}. Add one.")
        selected.append(bool(covering[0]))
    return selected
