"""Cases for the kernels of matrix products, retrieval and sampled losses."""

import numpy as np
from kernels.cases.registry import (
    DTYPES,
    EMPTY_SEGMENTS,
    IDS,
    INT_MAX,
    INT_MIN,
    OFFSETS,
    ZERO_ROWS,
    Case,
    Variant,
    list_slices,
    map_sequences,
    mask_all,
    register_case,
)

from rowax._src.kernels import SKIP

GROUPED_VARIANTS = (*DTYPES, ZERO_ROWS, EMPTY_SEGMENTS, Variant("one_group"))


def make_groups(generator):
    if generator.name == "one_group":
        return generator.make_layout([150])
    return generator.make_layout()


@register_case("grouped_matmul", *GROUPED_VARIANTS)
def build_grouped_matmul(generator):
    (offsets, *layout), transposed = make_groups(generator), generator.name == "float64"
    shape = (7, generator.width) if transposed else (generator.width, 7)
    weights = generator.make_floats(len(offsets) - 1, *shape)
    # A call with a bias has no derivative, so the base variant has none.
    has_bias = generator.name in ("float64", "one_group")
    bias = generator.make_floats(len(weights), 7) if has_bias else None

    def compute_expected(rows, weights, offsets, bias):
        def multiply_group(index, group):
            products = rows[group] @ (weights[index].T if transposed else weights[index])
            return products if bias is None else products + bias[index]

        return map_sequences(multiply_group, offsets, len(rows), 7)

    options = {"transposed": transposed, "dtype": generator.dtype, "precision": None}
    return Case((generator.make_rows(*layout), weights, offsets, bias), options, compute_expected)


@register_case("grouped_outer", *GROUPED_VARIANTS)
def build_grouped_outer(generator):
    offsets, *layout = make_groups(generator)

    def compute_expected(left, right, offsets, _):
        return np.stack([left[group].T @ right[group] for group in list_slices(offsets)])

    operands = generator.make_rows(*layout), generator.make_rows(*layout, 7), offsets, None
    return Case(operands, {"precision": None}, compute_expected)


@register_case("negatives_logsumexp", *DTYPES, *IDS, Variant("all_excluded"))
def build_negatives_logsumexp(generator):
    ids, count = generator.make_ids(150, 20), generator.get_row_count(70)
    if generator.name == "all_excluded":
        ids[:] = INT_MIN
    queries = (generator.make_table(count) * generator.width**-0.5).astype(generator.dtype)
    bias = generator.make_floats(150, dtype=generator.sum_dtype)
    temperature = np.array(0.7, generator.sum_dtype) if generator.optional[0] else None

    def compute_expected(queries, query_ids, rows, bias, ids, temperature):
        scores = queries @ rows.T / (1 if temperature is None else temperature) + bias
        return np.logaddexp.reduce(np.where(query_ids[:, None] == ids, -np.inf, scores), axis=1)

    operands = queries, ids[:count], generator.make_table(150), bias, ids, temperature
    return Case(operands, {}, compute_expected, rounds_intermediates=True)


@register_case("top_k", *DTYPES, *IDS, *OFFSETS[1:], Variant("ties"), Variant("few_rows"))
def build_top_k(generator):
    (offsets, _, capacity), k = generator.make_layout(), 6
    table, queries = generator.make_table(300), generator.make_table(len(offsets) - 1)
    bias = generator.make_floats(300, dtype=generator.sum_dtype)
    row_count = np.int32(4 if generator.name == "few_rows" else 290)
    table[row_count:] = np.nan
    if generator.name == "ties":
        table, queries, bias = map(np.round, (table, queries, bias))
        table[200], bias[::3] = np.nan, -np.inf
    excluded = (generator.make_ids(capacity, 300), offsets) if generator.optional[1] else None

    def compute_expected(table, bias, queries, row_count, excluded):
        if generator.name.endswith("_offsets"):
            return mask_all(len(queries), k), mask_all(len(queries), k)
        scores = queries @ table.T + (0 if bias is None else bias)
        scores[:, row_count:] = -np.inf
        for query, bag in enumerate([] if excluded is None else list_slices(excluded[1])):
            scores[query, np.isin(np.arange(len(table)), excluded[0][bag])] = -np.inf
        ids = np.argsort(np.where(np.isnan(scores), -INT_MAX, -scores), 1, kind="stable")[:, :k]
        best = np.take_along_axis(scores, ids, 1)
        return best, np.where(best == -np.inf, SKIP, ids)

    operands = table, bias if generator.optional[0] else None, queries, row_count, excluded
    return Case(operands, {"k": k}, compute_expected)


@register_case("softplus", *DTYPES, ZERO_ROWS)
def build_softplus(generator):
    logits = generator.make_table(generator.get_row_count(50))
    logits[:1, :3], logits[1:2, :3] = [0, 80, -80], [np.inf, -np.inf, np.nan]
    return Case(
        (logits,),
        {},
        lambda logits: (np.logaddexp(0, logits), np.exp(-np.logaddexp(0, -logits))),
        rounds_intermediates=True,
    )


WINDOW_OPTIONS = {"span": 5, "block": 8, "shared": 3}


def make_windows(generator):
    """Return the queries, the rows, the weights, and the `[N, span + shared]` indices of rows."""
    count, (span, block, shared) = generator.get_row_count(152), WINDOW_OPTIONS.values()
    queries = np.arange(count)[:, None]
    first_shared = count + span - 1 + queries // block * shared
    indices = np.hstack([queries + np.arange(span), first_shared + np.arange(shared)])
    rows = generator.make_table(count + span - 1 + count // block * shared)
    return generator.make_table(count), rows, generator.make_floats(indices.size), indices


@register_case("window_dots", *DTYPES, ZERO_ROWS)
def build_window_dots(generator):
    queries, rows, _, indices = make_windows(generator)

    def compute_expected(queries, rows):
        return np.einsum("nd,nwd->nw", queries, rows[indices]).ravel()

    return Case((queries, rows), WINDOW_OPTIONS, compute_expected, rounds_intermediates=True)


@register_case("window_pool", *DTYPES, ZERO_ROWS)
def build_window_pool(generator):
    _, rows, weights, indices = make_windows(generator)

    def compute_expected(weights, rows):
        return np.einsum("nw,nwd->nd", weights.reshape(indices.shape), rows[indices])

    return Case((weights, rows), WINDOW_OPTIONS, compute_expected, rounds_intermediates=True)


@register_case("window_scatter", *DTYPES, ZERO_ROWS)
def build_window_scatter(generator):
    queries, rows, weights, indices = make_windows(generator)

    def compute_expected(weights, queries):
        sums = np.zeros(rows.shape)
        np.add.at(sums, indices, weights.reshape(*indices.shape, 1) * queries[:, None])
        return sums

    return Case((weights, queries), WINDOW_OPTIONS, compute_expected, rounds_intermediates=True)
