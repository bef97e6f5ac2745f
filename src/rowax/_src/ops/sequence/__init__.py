"""Operators on packed sequences.

Each checks its arguments on the host, and then calls a jitted function that passes the innermost
level of the `Ragged`, as a matrix of rows and its offsets, to a kernel. Padding rows, those past
the last offset, are never read, and results have zeros there.

Sequences that overflow a capacity raise if their lengths are concrete. Under a trace the result is
NaN instead, or for integers the lowest value of the type (the highest, if it is unsigned).
"""

from rowax._src.ops.sequence.conv import lookup_conv_max
