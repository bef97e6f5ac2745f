"""Word vectors in the files that other tools read and write."""

from rowax._src.data.vectors import load_vectors, save_vectors

__all__ = ["load_vectors", "save_vectors"]
