"""Kernels that read a table by bags, with no `[N, D]` array of rows in between.

Bag `b` is the entries `offsets[b]` to `offsets[b + 1]` of `ids`. Absent ids are the table's rows in
order. Scales, queries and results have the table's `get_sum_dtype`. A bag that overruns the entries
is NaN. `pool` and `dots` are each other's transposes, so their gradients are single kernels too.
"""
