"""Convolutions over packed sequences.

Tap `j` of row `t` reads row `t + start + j`, or zeros outside the sequence. Padding rows and
invalid offsets behave as in `sequences`.
"""
