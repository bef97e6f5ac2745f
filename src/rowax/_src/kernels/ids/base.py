"""`segments`, `group` and the scheduling kernels, with their XLA references and rules."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32, UInt32

from rowax._src.kernels import entries
from rowax._src.kernels.entries import ASCENDING, DROP, SKIP, Groups, Ids, Offsets, make_indices
from rowax._src.kernels.kernel import define_kernel
from rowax._src.kernels.sharding import KEEP
from rowax._src.kernels.tiling import Schedule

# Multiplying by it spreads nearby ids over the upper bits.
GOLDEN_RATIO = 0x9E3779B1
_FAN_OUT = 128
# glibc reuses smaller blocks, and calls mmap for one of this size on each step.
MMAP_BYTES = 32 << 20


@define_kernel(lambda ids, padding: entries.make_int32_type(ids.shape[0]), version=1)
def mark_padding(_: Schedule, ids: Ids, *, padding: int | None) -> Ids:
    """Return `ids` with `SKIP` exactly where they equal `padding`.

    As a kernel it counts as no arithmetic, so XLA runs a small lookup on the caller's thread.
    """
    marked = jnp.where(ids == SKIP, SKIP - 1, ids)
    return marked if padding is None else jnp.where(ids == padding, SKIP, marked)


mark_padding.def_vmap(
    lambda _, __, ids, padding: mark_padding(ids.ravel(), padding=padding).reshape(ids.shape)
)


@define_kernel(lambda offsets, capacity: entries.make_int32_type(capacity), version=1)
def segments(schedule: Schedule, offsets: Offsets, *, capacity: int) -> Ids:
    """Return each entry's segment id. The result never decreases, even for invalid `offsets`."""
    if schedule.tiled or not isinstance(offsets.shape[0], int):
        ends = jnp.zeros(capacity, jnp.int32).at[offsets[1:]].add(1, **DROP)
        return jnp.cumsum(ends, dtype=jnp.int32)
    # The barrier stops XLA from constant-folding the search, which is slow.
    return _count_at_most(lax.optimization_barrier(offsets)[1:], make_indices(capacity))


def _count_at_most(ascending: Int32[Array, " B"], limits: Ids) -> Ids:
    """Count the values up to each limit in a wide tree: one GPU launch per level, no scatter."""
    if len(ascending) <= _FAN_OUT:
        return (ascending[None] <= limits[:, None]).sum(axis=1, dtype=jnp.int32)
    padding = _FAN_OUT - len(ascending) % _FAN_OUT
    nodes = jnp.pad(ascending, (0, padding), constant_values=2**31 - 1).reshape(-1, _FAN_OUT)
    node_index = _count_at_most(nodes[:-1, -1], limits)
    is_below = entries.gather_rows(nodes, node_index) <= limits[:, None]
    return node_index * _FAN_OUT + is_below.sum(1, dtype=jnp.int32)


segments.def_replicated()


def get_segment_ids(offsets: Offsets, capacity: int) -> Ids:
    """Return the bag of each of `capacity` entries, and B for those past the last offset."""
    return segments(offsets, capacity=capacity)


def _get_group_types(ids: Ids, *, num_rows: int) -> Groups:
    capacity = jax.core.min_dim(ids.shape[0], num_rows)
    return Groups._make(map(entries.make_int32_type, (capacity, capacity + 1, ids.shape[0])))


@define_kernel(_get_group_types, version=1)
def group(_: Schedule, ids: Ids, *, num_rows: int) -> Groups:
    """Return the `Groups` of the ids in `[0, num_rows)`, by a stable sort."""
    ids, order = sort_ids(ids, num_rows)
    slots, distinct = find_packed_slots(ids, num_rows)
    starts = jnp.full(distinct.shape[0] + 1, (ids < num_rows).sum(), jnp.int32)
    starts = starts.at[slots].min(make_indices(ids.shape[0]), **ASCENDING)
    return Groups(distinct, starts, jnp.where(ids < num_rows, order, 0))


group.def_replicated()


def sort_ids(ids: Ids, num_rows: int, payload: Ids | None = None) -> tuple[Ids, Ids]:
    """Stably sort `ids` with `payload`, or with their positions. Any outside the table become V."""
    # As unsigned numbers, those are larger than all the others.
    pairs = ids.view(jnp.uint32), make_indices(ids.shape[0]) if payload is None else payload
    keys, order = lax.sort(pairs, num_keys=1, is_stable=True)
    return jnp.minimum(keys, jnp.uint32(num_rows)).astype(jnp.int32), order


def find_packed_slots(ids: Ids, num_rows: int) -> tuple[Ids, Ids]:
    """For sorted `ids`, return `(slots, distinct)` with `ids == distinct[slots]` and padding last.

    An id outside the table has the slot N.
    """
    size = ids.shape[0]
    firsts = ids != lax.pad(ids, jnp.int32(SKIP), [(1, -1, 0)])
    slots = jnp.where(ids < num_rows, jnp.cumsum(firsts, dtype=jnp.int32) - 1, size)
    # These are all V. Computed from `ids`, they fuse into a pass that runs anyway.
    padding = jnp.maximum(ids[: jax.core.min_dim(size, num_rows)], num_rows)
    return slots, padding.at[slots].min(ids, **ASCENDING)


def find_spaced_slots(ids: Ids, num_rows: int) -> tuple[Ids, Ids]:
    """Like `find_packed_slots`, but an id's slot is one of its positions; the others are padding.

    It is the position that is a multiple of the highest power of two. Each entry finds that
    independently, whereas numbering the ids takes a cumulative sum: several launches on a GPU.
    """
    size, positions = ids.shape[0], make_indices(ids.shape[0])

    def find_multiple(bits: Array, positions: Array, query: Array) -> tuple[Array, Array]:
        """Return the nearest multiple of `2**bits` that could have this id, and whether it does."""
        below = positions >> bits << bits
        above = below + (1 << bits)
        is_below = entries.gather_rows(ids, below) == query
        is_above = entries.is_in_range(above, size) & (entries.gather_rows(ids, above) == query)
        return jnp.where(is_below, below, above), is_below | is_above

    max_bits = (size - 1).bit_length() if isinstance(size, int) else 31
    matches = find_multiple(1 + make_indices(max_bits)[:, None], positions[None], ids[None])[1]
    slots = find_multiple(matches.sum(0, dtype=jnp.int32), positions, ids)[0]
    return jnp.where(ids < num_rows, slots, size), jnp.where(slots == positions, ids, num_rows)


def find_slots_by_hashing(ids: Ids, num_rows: int) -> tuple[Ids, Ids]:
    """Return `(slots, distinct)` with `ids == distinct[slots]`. An invalid id's slot is `SKIP`.

    It needs a loop with a dynamic trip count, but no sort, which is slow in XLA on the CPU.
    """
    valid = entries.is_in_range(ids, num_rows)
    firsts = _find_first_occurrences(ids, valid)
    is_first = firsts == make_indices(ids.shape[0])
    slots = jnp.cumsum(is_first, dtype=jnp.int32) - 1
    padding = jnp.full(jax.core.min_dim(ids.shape[0], num_rows), num_rows, jnp.int32)
    distinct = padding.at[jnp.where(is_first, slots, SKIP)].set(ids, **DROP)
    return jnp.where(valid, entries.gather_rows(slots, firsts), SKIP), distinct


def _find_first_occurrences(ids: Ids, valid: Bool[Array, " N"]) -> Ids:
    """Return the first position of each valid id. Ids that collide retry with another hash."""
    size = ids.shape[0]

    def try_hash(carry: tuple[Ids, UInt32[Array, " N"]]) -> tuple[Ids, UInt32[Array, " N"]]:
        firsts, hashes = carry
        hashes = (hashes ^ (hashes >> 15)) * jnp.uint32(GOLDEN_RATIO)
        buckets = ((hashes >> 2) % jnp.uint32(3 * size + 1)).astype(jnp.int32)
        pending = firsts == SKIP
        claims = jnp.full(3 * size + 1, size, jnp.int32)
        claims = claims.at[jnp.where(pending, buckets, SKIP)].min(make_indices(size), **DROP)
        winners = entries.gather_rows(claims, buckets)
        is_resolved = pending & (entries.gather_rows(ids, winners) == ids)
        return jnp.where(is_resolved, winners, firsts), hashes

    start = (jnp.where(valid, SKIP, size).astype(jnp.int32), ids.astype(jnp.uint32))
    return lax.while_loop(lambda carry: (carry[0] == SKIP).any(), try_hash, start)[0]


@define_kernel(lambda ids, size: entries.make_int32_type(ids.shape[0]), version=1)
def make_room(_: Schedule, ids: Ids, *, size: int) -> Ids:
    """Return `ids` unchanged. An implementation may request `size` bytes of huge pages first.

    That is faster if an operator's temporaries take `MMAP_BYTES` or more.
    """
    return ids


@define_kernel(lambda *arrays: entries.make_int32_type(), version=1, uniform=True)
def zero_after(_: Schedule, *arrays: Array) -> Int32[Array, ""]:
    """Return a zero that depends on `arrays`. Added to ids, it orders a write after them.

    XLA updates a table in place only if every read of the old table comes before the write in the
    data flow. Otherwise it copies the table, twice.
    """
    zero, arrays = lax.optimization_barrier((jnp.int32(0), arrays))

    # The CPU compiler drops barriers before it places copies, but it keeps a branch whose
    # predicate it cannot see. The loop stops it from turning the branch into a select.
    def count_down() -> Int32[Array, ""]:
        nonzero = sum((jnp.count_nonzero(x).astype(jnp.int32) for x in arrays), jnp.int32(0))
        return lax.while_loop(lambda count: count > 0, lambda count: count // 2, nonzero)

    return lax.platform_dependent(
        cpu=lambda: lax.cond(zero != 0, count_down, lambda: jnp.int32(0)), default=lambda: zero
    )


zero_after.def_jvp(lambda operands, tangents: None)
zero_after.def_vmap(lambda size, _, *arrays: jnp.full(size, zero_after(*arrays)))
zero_after.def_sharding(lambda *arrays: ([KEEP] * len(arrays), [""]))(
    lambda _, *arrays: zero_after(*arrays)
)


@define_kernel(lambda value: entries.make_int32_type(), version=1)
def cpu_only(schedule: Schedule, value: Int32[Array, ""]) -> Int32[Array, ""]:
    """Return `value` on a CPU, and on an accelerator a 0 that does not depend on it."""
    return value if schedule.tiled else jnp.int32(0)


cpu_only.def_composite(lambda value: value)
