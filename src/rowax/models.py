"""Ready-made NNX models."""

from rowax._src.models.bow import BowNet
from rowax._src.models.cnn import CnnNet

__all__ = ["BowNet", "CnnNet"]
