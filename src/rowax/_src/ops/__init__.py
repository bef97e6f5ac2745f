"""The public operators.

Each checks its arguments where it is called, so that values on the host raise a clear error, and
then runs a jitted function that is written on the kernels. Derivatives, `vmap` and sharding come
from the kernels' rules, so most operators define no rules.
"""
