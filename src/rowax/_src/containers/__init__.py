"""The containers `Ragged` and `SparseRows`, and the validation of their inputs.

A `Ragged` packs sequences contiguously in one array of fixed capacity. A `SparseRows` represents a
table of which only some rows are nonzero, such as the gradient of a lookup. It stores the kernels'
`Entries`; `sparse_leaves.py` defines its pytree leaves. The shapes of both do not depend on their
contents. Host values are validated on the host (`host.py`, `ids.py`), because device code cannot
raise.
"""

from rowax._src.containers.ragged import Ragged, is_ragged, round_up_capacity
from rowax._src.containers.sparse_rows import Form, SparseRows, concatenate_entries, is_sparse
