"""The logsumexp of each query's scores against all rows, and its VJP.

A score is `queries[b] . rows[v] / temperature + bias[v]`, and an absent temperature is 1. Rows
whose id equals the query's are excluded. The bias, temperature and result have the `sum_dtype`.
"""
