"""Paddle's files, read and written without Paddle. Reading one never runs code from it.

`models` finds a model's files and lists the variables of its program. Their values are binary
`records` or, in a `.pdparams`, `pickles`. `multislot` reads Paddle's training data. `schema` has
the few protobuf fields that these need.
"""
