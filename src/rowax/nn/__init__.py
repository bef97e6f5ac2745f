"""Flax layers, and sparse gradients of NNX modules."""

from rowax._src.nn.attention import SequenceAttention
from rowax._src.nn.embed import Embed, EmbedBag
from rowax._src.nn.experts import Experts
from rowax._src.nn.fields import EmbedFields, describe_fields
from rowax._src.nn.gradients import grad, value_and_grad
from rowax._src.nn.recurrent import SequenceRNN
from rowax._src.nn.sampled import NCE, SampledSoftmax
from rowax._src.nn.sequence_conv import SequenceConv
from rowax._src.nn.switch import Switch
from rowax.nn import linen

__all__ = [
    "NCE",
    "Embed",
    "EmbedBag",
    "EmbedFields",
    "Experts",
    "SampledSoftmax",
    "SequenceAttention",
    "SequenceConv",
    "SequenceRNN",
    "Switch",
    "describe_fields",
    "grad",
    "linen",
    "value_and_grad",
]
