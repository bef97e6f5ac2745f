"""Cases for the kernels on packed sequences."""

import numpy as np
from kernels.cases.registry import (
    DTYPES,
    EMPTY_SEGMENTS,
    IDS,
    INT_MAX,
    OFFSETS,
    ZERO_ROWS,
    Case,
    Variant,
    are_offsets_valid,
    list_slices,
    map_sequences,
    mask_all,
    mask_rows,
    register_case,
    take_rows,
)

from rowax._src.kernels import SKIP

FLOAT64 = DTYPES[1]
WINDOW, FEATURES = 3, 7


def make_divisors(generator, offsets):
    divisors = generator.rng.uniform(1, 9, len(offsets) - 1).astype(generator.sum_dtype)
    return divisors if generator.optional[1] else None


@register_case("sum_sequences", *DTYPES, *OFFSETS)
def build_sum_sequences(generator):
    rows, offsets = generator.make_sequences()

    def compute_expected(rows, offsets, divisors):
        sums = np.reshape([rows[x].sum(0) for x in list_slices(offsets)], (-1, rows.shape[1]))
        sums = sums if divisors is None else sums / divisors[:, None]
        return np.where(are_offsets_valid(offsets, len(rows)), sums, np.nan)

    operands = rows, offsets, make_divisors(generator, offsets)
    return Case(operands, {}, compute_expected, constants=(2,))


@register_case("broadcast_rows", *DTYPES, *OFFSETS)
def build_broadcast_rows(generator):
    offsets, valid_offsets, capacity = generator.make_layout()
    block, divisors = generator.make_table(len(offsets) - 1), make_divisors(generator, offsets)
    has_argmax = generator.optional == (True, False)
    argmax = generator.make_argmax(valid_offsets, generator.width) if has_argmax else None

    def compute_expected(block, offsets, argmax, divisors):
        def broadcast_row(index, rows):
            row = block[index] / (1 if divisors is None else divisors[index])
            indices = np.arange(rows.start, rows.stop)[:, None]
            return row if argmax is None else np.where(indices == argmax[index], row, 0)

        return map_sequences(broadcast_row, offsets, capacity, block.shape[1])

    operands = block, offsets, argmax, divisors
    return Case(operands, {"capacity": capacity}, compute_expected, constants=(3,))


@register_case("pick", *DTYPES, *OFFSETS[:3])
def build_pick(generator):
    rows, offsets = generator.make_sequences()

    def compute_expected(rows, _, argmax):
        return np.take_along_axis(
            np.pad(rows, ((0, 1), (0, 0))), argmax, 0
        )  # SKIP is the last row.

    operands = rows, offsets, generator.make_argmax(offsets, generator.width)
    return Case(operands, {}, compute_expected)


@register_case("copy_runs", *DTYPES, *OFFSETS)
def build_copy_runs(generator):
    offsets, valid_offsets, row_count = generator.make_layout()
    rows, lengths = generator.make_rows(valid_offsets, row_count), np.diff(valid_offsets)
    targets = valid_offsets[:-1] + 2 * np.arange(1, len(offsets), dtype=np.int32)
    capacity, reverse = row_count + 15, generator.optional[1]

    def compute_expected(rows, sources, targets, lengths):
        result = np.zeros((capacity, rows.shape[1]))
        if not are_offsets_valid(offsets, row_count):
            return result + np.nan
        for source, target, length in zip(sources, targets, lengths, strict=True):
            result[target : target + length] = rows[source : source + length][:: 1 - 2 * reverse]
        return result

    options = {"capacity": capacity, "reverse": reverse}
    return Case((rows, offsets[:-1], targets, lengths), options, compute_expected)


def compute_softmax(scores, axis):
    weights = np.exp(scores - scores.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


SOFTMAX_VARIANTS = (FLOAT64, Variant("one_column", width=1), *OFFSETS)


@register_case("softmax", *SOFTMAX_VARIANTS)
def build_softmax(generator):
    def compute_expected(scores, offsets):
        return map_sequences(lambda _, x: compute_softmax(scores[x], 0), offsets, *scores.shape)

    scores, offsets = generator.make_sequences()
    return Case((scores + 100, offsets), {}, compute_expected)


@register_case("softmax_tangent", *SOFTMAX_VARIANTS)
def build_softmax_tangent(generator):
    def compute_expected(weights, offsets, tangent):
        def multiply_by_jacobian(_, rows):
            return weights[rows] * (tangent[rows] - (weights[rows] * tangent[rows]).sum(0))

        return map_sequences(multiply_by_jacobian, offsets, *weights.shape)

    return Case((*generator.make_sequences(), generator.make_sequences()[0]), {}, compute_expected)


def get_start(generator):
    return {"bfloat16": 1 - WINDOW, "float64": 1}.get(generator.name, -1)


def iterate_taps(offsets, row, start):
    """Yield each tap of `row` that lies in its sequence, with the row that the tap reads."""
    sequence = np.searchsorted(offsets, row, "right") - 1
    for tap in range(WINDOW):
        if offsets[sequence] <= row + start + tap < offsets[sequence + 1]:
            yield tap, row + start + tap


def gather_windows(rows, offsets, start):
    """Return `[N, WINDOW, D]`, which is NaN if the offsets are invalid."""
    windows = np.zeros((len(rows), WINDOW, rows.shape[1]))
    if not are_offsets_valid(offsets, len(rows)):
        return windows + np.nan
    for row in range(offsets[-1]):
        for tap, source in iterate_taps(offsets, row, start):
            windows[row, tap] = rows[source]
    return windows


@register_case("convolve", *DTYPES, *OFFSETS)
def build_convolve(generator):
    filters, start = generator.make_floats(WINDOW, generator.width, FEATURES), get_start(generator)
    bias = generator.make_floats(FEATURES) if generator.optional[0] else None

    def compute_expected(rows, offsets, filters, bias):
        features = np.tensordot(gather_windows(rows, offsets, start), filters, 2)
        features += 0 if bias is None else bias
        return map_sequences(lambda _, x: features[x], offsets, *features.shape)

    return Case((*generator.make_sequences(), filters, bias), {"start": start}, compute_expected)


@register_case("correlate", *DTYPES, *OFFSETS)
def build_correlate(generator):
    (offsets, *layout), start = generator.make_layout(), get_start(generator)

    def compute_expected(rows, offsets, outputs):
        windows = gather_windows(rows, offsets, start)
        return np.tensordot(windows, np.nan_to_num(outputs), (0, 0))

    operands = generator.make_rows(*layout), offsets, generator.make_rows(*layout, FEATURES)
    return Case(operands, {"window": WINDOW, "start": start}, compute_expected)


@register_case("conv_max", *DTYPES, *IDS, *OFFSETS)
def build_conv_max(generator):
    (offsets, valid_offsets, capacity), start = generator.make_layout(), get_start(generator)
    ids = generator.make_ids(capacity)
    ids[valid_offsets[-1] :] = INT_MAX
    filters = generator.make_floats(WINDOW, generator.width, FEATURES, dtype=generator.sum_dtype)

    def compute_expected(table, ids, offsets, filters):
        shape = len(offsets) - 1, FEATURES
        maxima, argmax = np.zeros(shape), np.full(shape, SKIP)
        if not are_offsets_valid(offsets, capacity):
            return maxima + np.nan, argmax
        features = np.tensordot(gather_windows(take_rows(table, ids), offsets, start), filters, 2)
        for index, rows in enumerate(list_slices(offsets)):
            if rows.stop > rows.start:
                maxima[index] = features[rows].max(0)
                argmax[index] = rows.start + features[rows].argmax(0)
        return maxima, argmax

    return Case((generator.make_table(), ids, offsets, filters), {"start": start}, compute_expected)


def make_max_cotangent(generator):
    """Return ids, offsets, argmax and cotangent. As in `conv_max`, invalid offsets give `SKIP`."""
    offsets, valid_offsets, capacity = generator.make_layout()
    ids, argmax = generator.make_ids(capacity), generator.make_argmax(valid_offsets, FEATURES)
    if not are_offsets_valid(offsets, capacity):
        argmax[:] = SKIP
    return ids, offsets, argmax, generator.make_floats(*argmax.shape, dtype=generator.sum_dtype)


def iterate_max_taps(offsets, argmax, start):
    for (sequence, feature), row in np.ndenumerate(argmax):
        for tap, source in () if row == SKIP else iterate_taps(offsets, row, start):
            yield sequence, feature, tap, source


@register_case("conv_max_entries", FLOAT64, *IDS, *OFFSETS)
def build_conv_max_entries(generator):
    start = get_start(generator)

    def compute_expected(ids, offsets, argmax, cotangent):
        shape = WINDOW, FEATURES, len(argmax)
        words, sources, scales = np.full(shape, SKIP), mask_all(*shape), mask_all(*shape)
        for sequence, feature, tap, row in iterate_max_taps(offsets, argmax, start):
            index = tap, feature, sequence
            words[index], sources[index] = ids[row], tap * FEATURES + feature
            scales[index] = cotangent[sequence, feature]
        used_ids = np.where(np.arange(len(ids)) < offsets[-1], ids, SKIP)
        if not are_offsets_valid(offsets, len(ids)):
            used_ids = mask_all(len(ids))
        tails = used_ids, np.full(len(ids), SKIP), np.zeros(len(ids))
        pairs = zip((words, sources, scales), tails, strict=True)
        return [np.ma.concatenate([head.ravel(), tail]) for head, tail in pairs]

    return Case(make_max_cotangent(generator), {"window": WINDOW, "start": start}, compute_expected)


@register_case("conv_max_gradient", *DTYPES, ZERO_ROWS, EMPTY_SEGMENTS, *OFFSETS[3:])
def build_conv_max_gradient(generator):
    (ids, offsets, argmax, cotangent), start = make_max_cotangent(generator), get_start(generator)
    ids[offsets[-1] :] = SKIP
    taps = generator.make_floats(WINDOW * FEATURES, generator.width, dtype=generator.sum_dtype)

    def compute_expected(table, ids, offsets, taps, _, cotangent):
        rows = take_rows(table, ids)
        if not are_offsets_valid(offsets, len(ids)):
            return mask_all(*rows.shape), mask_all(*taps.shape)
        row_gradient, tap_gradient = np.zeros_like(rows), np.zeros_like(taps)
        for sequence, feature, tap, row in iterate_max_taps(offsets, argmax, start):
            weight = cotangent[sequence * FEATURES + feature]
            row_gradient[row] += weight * taps[tap * FEATURES + feature]
            tap_gradient[tap * FEATURES + feature] += weight * rows[row]
        return mask_rows(row_gradient, slice(offsets[-1], None)), tap_gradient

    operands = generator.make_table(), ids, offsets, taps, argmax.ravel(), cotangent.ravel()
    return Case(operands, {"window": WINDOW, "start": start}, compute_expected)


def compute_attention(queries, keys, values, query_offsets, key_offsets, shifts, causal, scale):
    if not are_offsets_valid(key_offsets, len(keys)):
        return np.full(queries.shape, np.nan)
    keys, values = (np.repeat(x, queries.shape[1] // x.shape[1], 1) for x in (keys, values))

    def attend_sequence(index, query_rows):
        key_rows = list_slices(key_offsets)[index]
        if key_rows.start == key_rows.stop:
            return 0
        scores = scale * np.einsum("qhd,khd->hqk", queries[query_rows], keys[key_rows])
        if causal:
            visible = np.tri(*scores.shape[1:], 0 if shifts is None else shifts[index], bool)
            scores = np.where(visible, scores, -np.inf)
        return np.einsum("hqk,khd->qhd", compute_softmax(scores, 2), values[key_rows])

    return map_sequences(attend_sequence, query_offsets, *queries.shape)


@register_case(
    "attend", *DTYPES, *OFFSETS, Variant("invalid_key_offsets"), Variant("zero_key_rows")
)
def build_attend(generator):
    query_offsets, *query_layout = generator.make_layout()
    key_offsets, *key_layout = generator.make_layout((5, 2, 140, 40, 0, 0, 17))
    if generator.name == "invalid_key_offsets":
        key_offsets[-1] = key_layout[1] + 1
    elif generator.name == "zero_key_rows":
        key_offsets, key_layout = 0 * key_offsets, (0 * key_offsets, 0)
    else:
        key_offsets = key_layout[0]
    queries = generator.make_rows(*query_layout, 4, generator.width)
    keys, values = (generator.make_rows(*key_layout, 2, generator.width) for _ in range(2))
    shifts = np.int32([1, 0, 37, 200, 3, 0, 0])[: len(query_offsets) - 1]
    shifts = shifts if generator.optional[1] else None
    options = {"causal": generator.name != "float64", "scale": generator.width**-0.5}

    def compute_expected(*operands):
        return compute_attention(*operands, **options), mask_all(*queries.shape[:2], 2)

    operands = queries, keys, values, query_offsets, key_offsets, shifts
    return Case(operands, options, compute_expected, rounds_intermediates=True)
