"""Seeded operands and NumPy oracles for every kernel. Importing a module registers its cases."""

from kernels.cases import bags, ids, products, routing, rows, sequences  # noqa: F401
