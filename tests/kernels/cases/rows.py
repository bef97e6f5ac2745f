"""Cases for the kernels that gather rows, or that sum entries into rows."""

import jax
import jax.numpy as jnp
import numpy as np
from kernels.cases.registry import (
    DTYPES,
    IDS,
    TABLE_ROWS,
    Case,
    Variant,
    mask_rows,
    register_case,
    take_rows,
)

from rowax._src.kernels import SKIP, Entries
from rowax._src.kernels.formula import Formula

DISTINCT = Variant("distinct", optional=(False, False))
STACKED, ALL_SKIPPED = Variant("stacked"), Variant("all_skipped")
ENTRIES = (*DTYPES, *IDS, ALL_SKIPPED)
# Rows from this one on are in no entry.
TOUCHED_ROWS = TABLE_ROWS - 7


def make_entries(generator, distinct=False):
    """Unless `distinct`, one id occurs about 300 times. Entries outside the table are NaN."""
    count = generator.get_row_count(24 if distinct else 360)
    if distinct:
        ids = generator.rng.permutation(TABLE_ROWS)[:count].astype(np.int32)
        ids[20:] = TABLE_ROWS
    else:
        ids = generator.make_ids(count)
        ids[(ids >= TOUCHED_ROWS) & (ids < TABLE_ROWS)] = 0
        ids[9:][generator.rng.random(len(ids[9:])) < 0.85] = 4
    if generator.name == "all_skipped":
        ids[:] = TABLE_ROWS if distinct else SKIP
    is_padding, source, scale = (ids < 0) | (ids >= TABLE_ROWS), None, None
    block = generator.make_table(11 if generator.optional[0] else count)
    if generator.optional[0]:
        source = generator.rng.integers(SKIP, len(block), count).astype(np.int32)
    else:
        block[is_padding] = np.nan
    if generator.optional[1]:
        scale = generator.make_floats(count, dtype=generator.sum_dtype)
        scale[is_padding] = np.nan
    return Entries(ids, source, scale, block)


def sum_entries(entries):
    """Return the dense sum of the entries, and their distinct ids in ascending order."""
    ids, source, scale, block = entries
    values = block if source is None else take_rows(block, source)
    values = values if scale is None else values * scale[:, None]
    in_range, dense = (ids >= 0) & (ids < TABLE_ROWS), np.zeros((TABLE_ROWS, block.shape[1]))
    np.add.at(dense, ids[in_range], values[in_range])
    return dense, np.unique(ids[in_range])


def pad_rows(array, row_count, value=0):
    widths = [(0, row_count - len(array))] + [(0, 0)] * (array.ndim - 1)
    return np.pad(array, widths, constant_values=value)


@register_case("take", *DTYPES, *IDS, Variant("integers"), Variant("zero_table_rows"))
def build_take(generator):
    table, ids = generator.make_table(), generator.make_ids(generator.get_row_count(150))
    if generator.name == "integers":
        table = (100 * table).astype(np.int32)
    return Case((table[:0] if generator.name == "zero_table_rows" else table, ids), {}, take_rows)


@register_case("add", *ENTRIES, DISTINCT, STACKED)
def build_add(generator):
    table, distinct = generator.make_table(), generator.name == "distinct"
    return Case(
        (table[None] if generator.name == "stacked" else table, make_entries(generator, distinct)),
        {"distinct": distinct},
        lambda table, entries: table + sum_entries(entries)[0],
    )


@register_case("scatter", *ENTRIES)
def build_scatter(generator):
    options = {"num_rows": TABLE_ROWS, "dtype": generator.dtype}
    return Case((make_entries(generator),), options, lambda entries: sum_entries(entries)[0])


@register_case("coalesce", *ENTRIES, Variant("extra_rows"))
def build_coalesce(generator):
    extra = 3 if generator.name == "extra_rows" else 0

    def compute_expected(entries):
        (dense, ids), count = sum_entries(entries), min(len(entries.ids), TABLE_ROWS) + extra
        return pad_rows(dense[ids], count), pad_rows(ids, count, TABLE_ROWS)

    options = {"num_rows": TABLE_ROWS, "extra": extra}
    return Case((make_entries(generator),), options, compute_expected)


@register_case("sum_of_squares", *ENTRIES, Variant("coalesced", optional=(False, False)))
def build_sum_of_squares(generator):
    entries, coalesced = make_entries(generator, distinct=True), generator.name == "coalesced"
    if coalesced:
        entries = entries._replace(block=np.nan_to_num(entries.block))
    options = {"num_rows": TABLE_ROWS, "coalesced": coalesced}
    return Case((entries,), options, lambda entries: np.square(sum_entries(entries)[0]).sum())


def compute_sqrt(array):
    """The oracle runs the rules in NumPy, and the kernel traces them with JAX."""
    return (jnp if isinstance(array, jax.Array) else np).sqrt(array)


def apply_adam_with_decay(constants, gradient, read, state):
    mean, square = 0.9 * state[0] + 0.1 * gradient, 0.5 * state[1] + gradient**2
    return constants[0] * mean / (compute_sqrt(square) + 1) - 0.1 * read[0], (mean, square)


def apply_old_state(constants, gradient, read, state):
    return state[0] * constants[0] + read[0], (state[1] + gradient, state[0])


def apply_row_wise(constants, gradient, read, state):
    total = state[0] + (gradient * gradient).mean()
    return gradient * constants[0] / compute_sqrt(total), (total,)


def apply_momentum_in_place(constants, gradient, read, state):
    velocity = 0.9 * state[0] + gradient
    return None, (velocity, state[1] - constants[0] * velocity)


RULES = {
    "old_state": apply_old_state,
    "row_wise": apply_row_wise,
    "no_updates": apply_momentum_in_place,
}


@register_case("update", *ENTRIES, DISTINCT, STACKED, *map(Variant, RULES))
def build_update(generator):
    rule, distinct = RULES.get(generator.name, apply_adam_with_decay), generator.name == "distinct"
    entries, constants = make_entries(generator, distinct), (generator.sum_dtype.type(0.3),)
    read, state = (generator.make_table(),), (generator.make_table(), abs(generator.make_table()))
    if rule is apply_row_wise:
        state = (state[1][:, 0].copy(),)
    if generator.name == "stacked":
        read, state = jax.tree.map(lambda table: table[None], (read, state))
    constants = tuple(map(jnp.asarray, constants))
    formula = Formula.trace(rule, constants, entries.block, read, state, TABLE_ROWS)

    def compute_expected(entries, constants, read, state):
        (dense, ids), new_state = sum_entries(entries), tuple(table.copy() for table in state)
        count = len(entries.ids) if distinct else min(len(entries.ids), TABLE_ROWS)
        updates = mask_rows(np.zeros((count, dense.shape[1])), slice(None))
        for slot, row_id in enumerate(ids):
            rows = [[x.reshape(TABLE_ROWS, -1)[row_id] for x in xs] for xs in (read, state)]
            update, new_rows = rule(constants, dense[row_id], *rows)
            updates[slot] = 0 if update is None else update
            for table, row in zip(new_state, new_rows, strict=True):
                table.reshape(TABLE_ROWS, -1)[row_id] = row
        if not formula.has_updates:
            return None, None, new_state
        return pad_rows(ids, count, TABLE_ROWS), updates, new_state

    def sort_by_id(results):
        ids, updates, new_state = results
        if ids is None:
            return results
        assert (np.diff((ids == TABLE_ROWS).astype(int)) >= 0).all(), "padding ids must be last"
        return np.sort(ids), updates[np.argsort(ids)], new_state

    options = {"formula": formula, "num_rows": TABLE_ROWS, "distinct": distinct}
    return Case((entries, constants, read, state), options, compute_expected, sort_by_id)
