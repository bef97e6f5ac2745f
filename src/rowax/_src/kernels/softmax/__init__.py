"""Softmax within packed sequences. Padding and invalid offsets behave as in `sequences`."""
