"""Flax layers, and sparse gradients of NNX modules.

A layer stores parameters and options, and leaves all arithmetic to an operator. `gradients.py`
splits a module into its state, differentiates that with `rowax.grad`, and writes changes back.
"""
