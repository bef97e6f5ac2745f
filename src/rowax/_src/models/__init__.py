"""Ready-made NNX models."""
