"""Cases for the kernels that read a table by bags."""

import numpy as np
from kernels.cases.registry import (
    BAG_LENGTHS,
    DTYPES,
    IDS,
    INT_MAX,
    OFFSETS,
    Case,
    list_slices,
    mask_all,
    register_case,
    take_rows,
)

from rowax._src.kernels import SKIP


def make_bags(generator):
    offsets, valid_offsets, capacity = generator.make_layout(BAG_LENGTHS)
    if not generator.optional[0]:
        return generator.make_rows(valid_offsets, capacity), None, offsets, None
    ids, scale = generator.make_ids(capacity), None
    ids[valid_offsets[-1] :] = INT_MAX
    if generator.name == "float64":  # A shard's bags start after entry 0.
        offsets[0] = 1
    if generator.optional[1]:
        scale = generator.make_floats(capacity, dtype=generator.sum_dtype)
        scale[(ids == SKIP) | (ids == INT_MAX)] = np.nan
    return generator.make_table(), ids, offsets, scale


def iterate_bags(table, ids, offsets, scale):
    """Yield each specified bag's index, entries and scaled rows. An invalid bag has None for both.

    Decreasing offsets make the valid bags overlap, so those are unspecified.
    """
    ids = np.arange(len(table)) if ids is None else ids
    rows = take_rows(table, ids) * (1 if scale is None else scale[:, None])
    for index, bag in enumerate(list_slices(offsets)):
        if not 0 <= bag.start <= bag.stop <= len(ids):
            yield index, None, None
        elif (offsets[:-1] <= offsets[1:]).all():
            entries = np.arange(len(ids))[bag][ids[bag] != SKIP]
            yield index, entries, rows[entries]


@register_case("pool", *DTYPES, *IDS, *OFFSETS)
def build_pool(generator):
    def compute_expected(table, ids, offsets, scale):
        sums, counts = mask_all(len(offsets) - 1, table.shape[1]), mask_all(len(offsets) - 1)
        for index, entries, rows in iterate_bags(table, ids, offsets, scale):
            if entries is None:
                sums[index] = np.nan
            else:
                sums[index], counts[index] = rows.sum(0), len(entries)
        return sums, counts

    return Case(make_bags(generator), {}, compute_expected)


@register_case("pool_max", *DTYPES, *IDS, *OFFSETS)
def build_pool_max(generator):
    def compute_expected(table, ids, offsets, scale):
        maxima, argmax = (mask_all(len(offsets) - 1, table.shape[1]) for _ in range(2))
        for index, entries, rows in iterate_bags(table, ids, offsets, scale):
            if entries is None:
                maxima[index] = np.nan
            elif len(entries):
                maxima[index], argmax[index] = rows.max(0), entries[rows.argmax(0)]
            else:
                maxima[index], argmax[index] = 0, SKIP
        return maxima, argmax

    return Case(make_bags(generator), {}, compute_expected)


@register_case("dots", *DTYPES, *IDS, *OFFSETS)
def build_dots(generator):
    table, ids, offsets, _ = make_bags(generator)
    queries = generator.make_floats(len(offsets) - 1, generator.width, dtype=generator.sum_dtype)

    def compute_expected(table, ids, offsets, queries):
        bags = list(iterate_bags(table, ids, offsets, None))
        products = mask_all(len(table if ids is None else ids))
        if all(entries is not None for _, entries, _ in bags):
            products[:] = 0
        for index, entries, rows in bags:
            if entries is not None:
                products[entries] = rows @ queries[index]
        return products

    return Case((table, ids, offsets, queries), {}, compute_expected)
