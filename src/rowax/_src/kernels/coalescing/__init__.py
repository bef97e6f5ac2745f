"""Kernels that sum the rows of duplicate ids, and compute the norm of the result.

On a CPU they are composed of the `bags` kernels. On an accelerator, a separate reference that
searches no bags needs half as many launches.
"""
