"""Coalescing through `pool`, whose sums, unlike a scatter's, have a fixed order."""

from rowax._src.backends.triton.launch import implement
from rowax._src.kernels.coalescing import base

implement(base.coalesce)(base.coalesce_by_bags)
