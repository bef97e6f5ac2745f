"""Matrix products in which each group of rows has its own matrix, as `lax.ragged_dot` has.

Group g is the rows `offsets[g]:offsets[g + 1]`, from 0 on. Rows past the last offset are padding:
they are never read, and are zero in a result.
"""
