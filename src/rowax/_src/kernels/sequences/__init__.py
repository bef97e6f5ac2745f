"""Kernels over packed sequences: sequence `b` is the rows `offsets[b]` to `offsets[b + 1]`.

They never read the padding rows past the last offset, and write zeros there. If the offsets are
invalid for the capacity, the entire result is `get_nan_value`.
"""
