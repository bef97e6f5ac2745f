"""Optax transformations that take `SparseRows` as well as arrays.

An optimizer's formula is ordinary Optax arithmetic on dense arrays. `lazy.py` traces it, and passes
the part that concerns one row to the update kernel, which sums repeated ids and rewrites the listed
rows of the state in place. The updates are returned as `SparseRows`, and `optax.apply_updates` adds
them to the table. `skipping.py` makes all of that conditional without copying a table.
"""
