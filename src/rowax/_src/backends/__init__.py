"""The machinery that each back end's implementations share.

The implementations themselves are in `kernels/<family>/<back end>.py`.
"""
