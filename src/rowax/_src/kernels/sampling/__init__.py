"""Kernels of the sampled losses: random words, softplus, and skip-gram's sliding windows.

For N queries, the window kernels take `N + span - 1` rows for the windows, then `shared` rows for
each block of `block` queries. Query `i` pairs with rows `i` to `i + span`, then with its block's.
"""
