"""The embedding layer for models with many tables."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from rowax._src.containers import field_layout
from rowax._src.containers.field_layout import MULTI_TABLE_SHAPES, format_layout, get_layout
from rowax._src.containers.selection import format_path
from rowax._src.nn.embed import cast_rows, default_embedding_init
from rowax._src.ops.fields import Fields, lookup_fields
from rowax._src.ops.pooling import Mode


class EmbedFields(nnx.Module):
    """A table for each of F fields, all read in one lookup and written in one update.

    The tables are concatenated in the one parameter, `embedding`, whose NNX metadata records each
    field's rows. The layer raises if it receives the state of a layer with other fields, sizes or
    order; `rowax.grow` converts such a state by field name. Orbax does not save that metadata, so
    save `describe_fields(params)` in each checkpoint.

    Args:
        num_rows: the rows of each field, by its name. The result has the fields in this order.
        features: D, the width of every row.
        mode: how a bag of ids is pooled, as in `rowax.lookup_pool`. It may be a dict by field,
            where a field that is omitted is summed.
        tables: `{field: other}` makes a field read the rows of another, and allocates none for it.
        padding_idx: an id that gives zeros, is excluded from divisors and gets no gradient, in
            every field.
        dtype: the result's type.
        param_dtype: the parameter's type.
        embedding_init: its initializer.
        rngs: gives the initializer's key.

    Example:
        >>> from flax import nnx
        >>> rows = {"user": 1000, "item": 500, "history": 500}
        >>> layer = rx.nn.EmbedFields(rows, 8, tables={"history": "item"}, rngs=nnx.Rngs(0))
        >>> history = rx.Ragged.from_lists([[4, 8, 15], []])
        >>> layer({"user": [7, 3], "item": [16, 23], "history": history}).shape
        (2, 3, 8)
        >>> layer.embedding.shape, layer.rows_of("history")
        ((1500, 8), slice(1000, 1500, None))
    """

    def __init__(
        self,
        num_rows: Mapping[str, int],
        features: int,
        *,
        mode: Mode | Mapping[str, Mode] = "sum",
        tables: Mapping[str, str] | None = None,
        padding_idx: int | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        embedding_init: Initializer = default_embedding_init,
        rngs: nnx.Rngs,
    ) -> None:
        self.fields = Fields.from_config(num_rows, mode, tables or {})
        shape = (self.fields.total_rows, features)
        self.embedding = nnx.Param(embedding_init(rngs.params(), shape, param_dtype))
        self.features, self.padding_idx, self.dtype = features, padding_idx, dtype
        if any(self.fields.first_rows):
            MULTI_TABLE_SHAPES.add(shape)

    def __setattr__(self, name: str, value: Any) -> None:
        # A replacement for the parameter, such as a sharded copy, needs the layout too.
        if name == "embedding" and isinstance(value, nnx.Variable) and not get_layout(value):
            value.set_metadata(field_layout.METADATA_KEY, self.fields.layout)
        super().__setattr__(name, value)

    def __call__(
        self, ids: Mapping[str, Any], weights: Mapping[str, Any] | None = None
    ) -> Float[Array, "B F D"]:
        """Look up and pool each field's rows.

        Args:
            ids: by field, integers `[B]` or `[B, L]`, or a `Ragged` of B bags. Other keys are
                ignored. An id outside its field's rows raises on the host, and otherwise gives NaN.
            weights: for some of the fields, one factor per id, with the layout of that field's ids.
        """
        self._check_layout()
        table, weights = self.embedding.get_value(), {} if weights is None else weights
        pooled = lookup_fields(table, self.fields, ids, weights, self.padding_idx)
        return cast_rows(pooled, self.dtype)

    def rows_of(self, field: str) -> slice:
        """Return the rows of `embedding` that store the table of `field`."""
        self._check_layout()
        if field not in self.fields.names:
            raise ValueError(f"There is no field {field!r}, only {list(self.fields.names)}.")
        index = self.fields.names.index(field)
        first = self.fields.first_rows[index]
        return slice(first, first + self.fields.num_rows[index])

    def _check_layout(self) -> None:
        layout = get_layout(self.embedding)
        if layout and layout != self.fields.layout:
            raise ValueError(
                f"embedding was loaded from a layer with the fields {format_layout(layout)}, but "
                f"this layer has {format_layout(self.fields.layout)}. To match them by name, load "
                "rowax.grow(old_state, nnx.state(new_model)) into a new model."
            )


def describe_fields(tree: Any) -> dict[str, dict[str, None]]:
    """Describe the fields of each `EmbedFields` in a model or `nnx.State`, for a checkpoint.

    The description is in the keys of the result, which has no leaves and is valid JSON. Orbax
    compares keys, so with this in the checkpoint and in the target, `restore` raises if the
    fields, their sizes or their order differ. For other formats, compare two results with `==`.

    Example:
        >>> from flax import nnx
        >>> layer = rx.nn.EmbedFields({"user": 4, "item": 3}, 8, rngs=nnx.Rngs(0))
        >>> rx.nn.describe_fields(layer)
        {'embedding': {"'user'[0:4], 'item'[4:7]": None}}
    """
    # With one leaf in each variable, a path does not depend on the table's padding.
    nodes, structure = jax.tree.flatten(tree, field_layout.is_variable)
    nodes = [node.replace(0) if isinstance(node, nnx.Variable) else node for node in nodes]
    layouts = field_layout.find_variable_layouts(jax.tree.unflatten(structure, nodes)).items()
    description = {format_path(path): {format_layout(x): None} for path, x in layouts if x}
    if not description:
        raise ValueError("tree has no EmbedFields. Pass a model or its nnx.State, not a pure dict.")
    return description
