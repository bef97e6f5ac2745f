"""`add` as a row formula for the update kernel."""

from rowax._src.backends.formulas import add_to_row
from rowax._src.backends.triton.launch import implement
from rowax._src.kernels.entries import Entries, Table
from rowax._src.kernels.formula import Formula
from rowax._src.kernels.rows import base
from rowax._src.kernels.updates.triton import update_rows


@implement(base.add)
def add_entries(table: Table, entries: Entries, *, distinct: bool) -> Table:
    num_rows = base.count_rows(table, entries)
    formula = Formula.trace(add_to_row, (), entries.block, (), (table,), num_rows)
    options = {"formula": formula, "num_rows": num_rows, "distinct": distinct}
    return update_rows(entries, (), (), (table,), **options)[2][0]
