"""`join_fields`, with its XLA reference."""

import jax.numpy as jnp
from jaxtyping import Array, Int32

from rowax._src.kernels import entries
from rowax._src.kernels.entries import SKIP, Ids, Offsets, gather_rows, is_in_range, make_indices
from rowax._src.kernels.ids.base import segments
from rowax._src.kernels.kernel import define_kernel
from rowax._src.kernels.tiling import Schedule

PerBag = Int32[Array, " B*F"]
PerField = Int32[Array, " F"]


def offset_field_ids(ids: Array, first_rows: Array, num_rows: Array) -> Array:
    """Convert ids into their fields' tables to ids into the concatenated table."""
    rows = jnp.where(is_in_range(ids, num_rows), ids + first_rows, SKIP - 1)
    return jnp.where(ids == SKIP, SKIP, rows)


def _get_result_types(ids: Ids, starts: PerBag, *_: Array, with_places: bool) -> object:
    rows = entries.make_int32_type(ids.shape[0])
    return rows, entries.make_int32_type(starts.shape[0] + 1), rows if with_places else None


@define_kernel(_get_result_types, version=1)
def join_fields(
    schedule: Schedule,
    ids: Ids,
    starts: PerBag,
    lengths: PerBag,
    first_rows: PerField,
    num_rows: PerField,
    *,
    with_places: bool,
) -> tuple[Ids, Offsets, Ids | None]:
    """Concatenate the bags. Return their table rows, their offsets, and their indices in `ids`.

    Bag `n` belongs to field `n % F`, and contains the `lengths[n]` ids from `starts[n]` on, which
    are relative to that field's first row. `SKIP` is preserved, and fills the padding. An id
    outside its field's rows, or an index outside `ids`, becomes a row outside the table.
    """
    capacity = ids.shape[0]
    offsets = jnp.cumsum(jnp.pad(jnp.maximum(lengths, 0), (1, 0)), dtype=jnp.int32)
    bags = segments.reference(schedule, offsets, capacity=capacity)
    indices = gather_rows(starts, bags) + make_indices(capacity) - gather_rows(offsets, bags)
    used, valid = bags < starts.shape[0], is_in_range(indices, capacity)
    first, limit = (gather_rows(x, bags % first_rows.shape[0]) for x in (first_rows, num_rows))
    rows = offset_field_ids(gather_rows(ids, indices), first, limit)
    rows = jnp.where(used, jnp.where(valid, rows, SKIP - 1), SKIP)
    return rows, offsets, jnp.where(used & valid, indices, SKIP) if with_places else None


join_fields.def_replicated()
