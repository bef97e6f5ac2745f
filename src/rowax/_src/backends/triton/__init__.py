"""Machinery for the Triton kernels, which `jax-triton` launches on NVIDIA GPUs from Ampere on.

Every kernel writes each element of its results from exactly one program, with no atomics, so
results are deterministic. Grids are static, lengths are values, and addresses are 64-bit.
"""
