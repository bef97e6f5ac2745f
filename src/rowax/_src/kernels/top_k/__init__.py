"""The k highest-scoring rows of a table for each query, with no `[B, V]` array.

A score is `queries[b] . rows[v] + bias[v]`. Biases and results have the rows' `sum_dtype`.
Queries have that dtype or the dtype of the rows.
"""
