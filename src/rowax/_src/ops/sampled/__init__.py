"""Losses over many classes whose cost depends only on the sample count.

A sampler (`samplers.py`) draws negative classes. `losses.py` reads the rows of the labels and the
negatives through the row kernels, so that `rowax.grad` gives the table a sparse gradient, and turns
their logits into losses by one of the formulas in `objectives.py`. `skipgram.py` does the same for
every pair of nearby words in a sentence.
"""
