"""Layers for Flax Linen."""

from rowax._src.nn.linen import EmbedBag

__all__ = ["EmbedBag"]
