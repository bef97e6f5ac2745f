"""Cases for the kernels that take traced branches, which run through their public operators."""

import jax.numpy as jnp
import numpy as np
from kernels.cases.registry import (
    DTYPES,
    EMPTY_SEGMENTS,
    IDS,
    OVERFLOWING,
    Case,
    map_sequences,
    register_case,
)

import rowax as rx


def make_weights(generator):
    return (generator.make_table(generator.width) / generator.width).astype(generator.dtype)


@register_case("route", *DTYPES[:2], *IDS)
def build_route(generator):
    rows = generator.make_table(generator.get_row_count(150))
    index = generator.make_ids(len(rows), 2)
    if generator.name != "invalid_ids":
        index = abs(index)

    def run_switch(rows, weights, index):
        return rx.switch(index, [jnp.sin, lambda row: jnp.tanh(row @ weights)], rows)

    def compute_expected(rows, weights, index):
        conditions = [index[:, None] == 0, index[:, None] == 1]
        return np.select(conditions, [np.sin(rows), np.tanh(rows @ weights)], np.nan)

    operands = rows, make_weights(generator), index
    return Case(operands, {}, compute_expected, rounds_intermediates=True, function=run_switch)


@register_case("scan", *DTYPES[:2], IDS[0], EMPTY_SEGMENTS, OVERFLOWING)
def build_scan(generator):
    rows, offsets = generator.make_sequences()

    def run_scan(rows, weights, init, offsets):
        def run_step(carry, row):
            return (jnp.tanh(carry @ weights + row),) * 2

        return rx.sequence_scan(run_step, init, rx.Ragged.unchecked(rows, offsets))[1].values

    def compute_expected(rows, weights, init, offsets):
        def scan_sequence(index, sequence):
            carry = init[index]
            return [carry := np.tanh(carry @ weights + row) for row in rows[sequence]]

        return map_sequences(scan_sequence, offsets, *rows.shape)

    operands = rows, make_weights(generator), generator.make_table(len(offsets) - 1), offsets
    return Case(operands, {}, compute_expected, rounds_intermediates=True, function=run_scan)
