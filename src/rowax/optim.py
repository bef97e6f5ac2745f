"""Optax transformations that take `SparseRows` as well as arrays."""

from rowax._src.optim.accumulation import AccumulateState, accumulate
from rowax._src.optim.lazy import lazy
from rowax._src.optim.optimizers import (
    AdagradState,
    adagrad,
    clip_by_global_norm,
    global_norm,
    lazy_adam,
    regularize,
    rowwise_adagrad,
    sgd,
)
from rowax._src.optim.rounding import StochasticRoundState, stochastic_round
from rowax._src.optim.skipping import apply_if_finite

__all__ = [
    "AccumulateState",
    "AdagradState",
    "StochasticRoundState",
    "accumulate",
    "adagrad",
    "apply_if_finite",
    "clip_by_global_norm",
    "global_norm",
    "lazy",
    "lazy_adam",
    "regularize",
    "rowwise_adagrad",
    "sgd",
    "stochastic_round",
]
