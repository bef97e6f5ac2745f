"""Cases for the kernels on integers."""

import numpy as np
from kernels.cases.registry import (
    BAG_LENGTHS,
    IDS,
    INT_MAX,
    INT_MIN,
    OFFSETS,
    TABLE_ROWS,
    ZERO_ROWS,
    Case,
    Variant,
    are_offsets_valid,
    mask_all,
    mask_rows,
    register_case,
)
from kernels.cases.rows import ALL_SKIPPED, make_entries, pad_rows

from rowax._src.kernels import SKIP


@register_case("mark_padding", *IDS, Variant("no_padding"))
def build_mark_padding(generator):
    ids = generator.make_ids(generator.get_row_count(150))
    padding = None if generator.name == "no_padding" else 0
    return Case(
        (ids,),
        {"padding": padding},
        lambda ids: np.select([ids == padding, ids == SKIP], [SKIP, SKIP - 1], ids),
    )


@register_case("segments", *OFFSETS, Variant("many_segments"))
def build_segments(generator):
    lengths = generator.rng.integers(0, 3, 300) if generator.name == "many_segments" else None
    offsets, _, capacity = generator.make_layout(BAG_LENGTHS if lengths is None else list(lengths))

    def compute_expected(offsets):
        if (offsets[1:] < offsets[:-1]).any():
            return mask_all(capacity)
        return np.searchsorted(offsets[1:], np.arange(capacity), "right")

    def check_ascending(segment_ids):
        assert (np.diff(segment_ids) >= 0).all()
        return segment_ids

    return Case((offsets,), {"capacity": capacity}, compute_expected, check_ascending)


@register_case("checked_offsets", *OFFSETS)
def build_checked_offsets(generator):
    offsets, _, capacity = generator.make_layout()
    return Case(
        (offsets,),
        {"capacity": capacity},
        lambda offsets: np.where(are_offsets_valid(offsets, capacity), offsets, -1),
    )


@register_case("group", *IDS, ALL_SKIPPED, Variant("largest_table"))
def build_group(generator):
    ids, row_count = make_entries(generator).ids, TABLE_ROWS
    if generator.name == "largest_table":
        ids, row_count = generator.make_ids(150, INT_MAX), INT_MAX

    def compute_expected(ids):
        entries = np.flatnonzero((ids >= 0) & (ids < row_count))
        distinct, counts = np.unique(ids[entries], return_counts=True)
        capacity, order = min(len(ids), row_count), entries[np.argsort(ids[entries], kind="stable")]
        return (
            pad_rows(distinct, capacity, row_count),
            pad_rows(np.cumsum([0, *counts]), capacity + 1, len(entries)),
            mask_rows(pad_rows(order, len(ids)), slice(len(order), None)),
        )

    return Case((ids,), {"num_rows": row_count}, compute_expected)


@register_case("make_room", ZERO_ROWS)
def build_make_room(generator):
    return Case((generator.make_ids(generator.get_row_count(50)),), {"size": 4096}, lambda ids: ids)


@register_case("zero_after", ZERO_ROWS)
def build_zero_after(generator):
    operands = generator.make_table(generator.get_row_count(9)), generator.make_ids(9)
    return Case(operands, {}, lambda *_: np.int32(0))


@register_case("cpu_only")
def build_cpu_only(_):
    return Case((np.int32(7),), {}, lambda _: np.True_, lambda result: np.isin(result, [0, 7]))


@register_case("allocate", ZERO_ROWS)
def build_allocate(generator):
    options = {"size": generator.get_row_count(33), "dtype": generator.dtype, "number": 0}
    return Case((generator.make_table(1),), options, lambda _: mask_all(options["size"]))


@register_case("join_fields", *IDS, Variant("invalid_bags"), Variant("no_places"))
def build_join_fields(generator):
    offsets, _, capacity = generator.make_layout((3, 0, 300, 1, 33, 17))
    order, with_places = generator.rng.permutation(6), generator.name != "no_places"
    starts, lengths = offsets[:-1][order], np.diff(offsets)[order]
    if generator.name == "invalid_bags":
        starts[:3], lengths[3] = [capacity - 1, -2, INT_MAX - 400], INT_MIN
    fields = np.int32([0, TABLE_ROWS, 100]), np.int32([TABLE_ROWS, 30, TABLE_ROWS])

    def compute_expected(ids, starts, lengths, first_rows, row_counts):
        rows, indices = [], []
        for bag, (start, length) in enumerate(zip(starts.tolist(), lengths.tolist(), strict=True)):
            for index in range(start, start + length):
                value = ids[index] if 0 <= index < capacity else SKIP - 1
                in_field = 0 <= value < row_counts[bag % 3]
                rows.append(value + first_rows[bag % 3] if in_field else SKIP - (value != SKIP))
                indices.append(index if 0 <= index < capacity else SKIP)
        rows, indices = (pad_rows(np.int32(x), capacity, SKIP) for x in (rows, indices))
        return rows, np.cumsum([0, *np.maximum(lengths, 0)]), indices if with_places else None

    operands = generator.make_ids(capacity), starts, lengths, *fields
    return Case(operands, {"with_places": with_places}, compute_expected)


@register_case("threefry", ZERO_ROWS)
def build_threefry(generator):
    pairs = generator.get_row_count(77)

    def compute_expected(key):
        """Threefry-2x32 with 20 rounds (Salmon et al., 2011)."""
        keys = [key[:1], key[1:], key[:1] ^ key[1:] ^ np.uint32(0x1BD11BDA)]
        low, high = np.arange(2 * pairs, dtype=np.uint32).reshape(2, pairs) + key[:, None]
        for step in range(1, 6):
            for bits in (13, 15, 26, 6) if step % 2 else (17, 29, 16, 24):
                low = low + high
                high = (high << np.uint32(bits) | high >> np.uint32(32 - bits)) ^ low
            low, high = low + keys[step % 3], high + keys[(step + 1) % 3] + np.uint32(step)
        return np.concatenate([low, high])

    key = generator.rng.integers(0, 2**32, 2, np.uint32)
    return Case((key,), {"pairs": pairs}, compute_expected)
