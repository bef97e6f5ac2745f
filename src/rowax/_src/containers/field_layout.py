"""The row range of each field in an `EmbedFields` parameter.

The layout is metadata of the NNX variable, so gradients and optimizer states inherit it.
"""

from typing import Any

import jax

from rowax._src.containers.selection import Path, get_leaf_paths

FieldLayout = tuple[tuple[str, int, int], ...]
"""Each field's name, first row and row count, in the order of the layer's result."""

METADATA_KEY = "field_layout"

MULTI_TABLE_SHAPES: set[tuple[int, ...]] = set()
"""The shapes of the `EmbedFields` parameters with several tables that this process has created.

A pure dict drops the metadata. `grow` rejects an array of such a shape; no result depends on this.
"""


def is_variable(node: object) -> bool:
    """Return whether `node` is an NNX variable. This layer must not import Flax."""
    return hasattr(type(node), "get_metadata")


def get_layout(node: Any) -> FieldLayout | None:
    return node.get_metadata(METADATA_KEY, None) if is_variable(node) else None


def find_variable_layouts(tree: Any) -> dict[Path, FieldLayout | None]:
    """Map the path of each leaf inside an NNX variable to that variable's layout."""
    nodes = jax.tree.leaves(tree, is_variable)
    parents = (node for node in nodes for _ in jax.tree.leaves(node))
    pairs = zip(get_leaf_paths(tree), parents, strict=True)
    return {path: get_layout(node) for path, node in pairs if is_variable(node)}


def format_layout(layout: FieldLayout) -> str:
    return ", ".join(f"{name!r}[{start}:{start + count}]" for name, start, count in layout)
