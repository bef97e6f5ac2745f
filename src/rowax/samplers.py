"""Distributions over classes, from which the sampled losses draw their negatives."""

from rowax._src.ops.sampled.samplers import LogUniform, Sampler, Uniform, Unigram

__all__ = ["LogUniform", "Sampler", "Uniform", "Unigram"]
