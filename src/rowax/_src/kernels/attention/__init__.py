"""Attention within packed sequences, and its VJP.

Sequence `b` of the queries attends to sequence `b` of the keys and values. H query heads share G
key heads, in runs of `H / G`. With `causal`, query `i` of sequence `b` sees its keys 0 to
`i + shifts[b]`; absent shifts are 0, and none is negative. A query with no key gives zeros.
Padding rows and invalid offsets behave as in `sequences`.

No score matrix is stored. As in FlashAttention (Dao et al., 2022), a block of queries visits one
block of keys at a time under an online softmax, and the VJP recomputes the scores.
"""
