"""Sparse gradients for tables that are read by row lookups, and a report on dense ones.

`gradients.py` differentiates with `jax.vjp`, whose backward pass scatters a table's rows into
zeros. `pullback.py` interprets that pass with the rules of `rules.py`, which track each array as a
list of rows and fall back to the dense array. Under `jit`, `lookups.py` then rewrites JAX indexing
to row kernels. Both map row ids through slices, concatenations and stacks with `moves.py`.
"""

from rowax._src.autodiff.explain import explain
from rowax._src.autodiff.gradients import grad, value_and_grad
from rowax._src.autodiff.pullback import run_sparse_pullback
from rowax._src.autodiff.rules import attach_sparse_form
