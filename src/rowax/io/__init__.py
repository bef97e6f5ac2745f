"""The file formats of other tools."""

from rowax.io import paddle, vectors

__all__ = ["paddle", "vectors"]
