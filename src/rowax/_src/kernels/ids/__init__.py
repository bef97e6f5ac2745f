"""Kernels on ids alone: marking padding, computing segment ids, and grouping duplicates."""
