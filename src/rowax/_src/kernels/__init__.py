"""Kernels: the performance-critical loops over rows, as JAX primitives on arrays.

Each package is a family of kernels. Its `base.py` has their result types, their XLA references,
which run on any platform, and their rules for derivatives, `vmap` and sharding. Its `numba.py` and
`triton.py` have implementations, one of which is selected when a kernel is lowered. If none
supports the operands (`UnsupportedError`), the reference runs.
"""

from rowax._src.contexts import implementation
from rowax._src.dispatch import record_choices
from rowax._src.kernels.attention.base import attend
from rowax._src.kernels.bags.base import dots, pool, pool_max
from rowax._src.kernels.coalescing.base import coalesce, sum_of_squares
from rowax._src.kernels.conv_max.base import conv_max as lookup_conv_max
from rowax._src.kernels.conv_max.base import conv_max_entries, conv_max_gradient
from rowax._src.kernels.convolution.base import convolve, correlate
from rowax._src.kernels.entries import (
    DROP,
    SKIP,
    Entries,
    Groups,
    are_offsets_valid,
    as_matrix,
    gather_entries,
    gather_rows,
    get_nan_value,
    get_sum_dtype,
    is_in_range,
    join_entries,
    mask_rows,
    mask_with_nan,
    split_entries,
    split_ids,
    stack_ids,
)
from rowax._src.kernels.fields.base import join_fields, offset_field_ids
from rowax._src.kernels.grouped.base import grouped_matmul
from rowax._src.kernels.ids.base import (
    MMAP_BYTES,
    cpu_only,
    get_segment_ids,
    group,
    make_room,
    mark_padding,
    segments,
    zero_after,
)
from rowax._src.kernels.kernel import Kernel
from rowax._src.kernels.logsumexp.base import negatives_logsumexp
from rowax._src.kernels.rows.base import add, scatter, take
from rowax._src.kernels.sampling.base import (
    softplus,
    threefry,
    window_dots,
    window_pool,
    window_scatter,
)
from rowax._src.kernels.sequences.base import (
    broadcast_rows,
    checked_offsets,
    copy_runs,
    pick,
    sum_sequences,
)
from rowax._src.kernels.sharding import (
    get_explicit_mesh,
    get_varying_axes,
    replicate_tree,
    reshard_like,
    shard_like,
    unify_varying_axes,
    use_auto_mesh,
)
from rowax._src.kernels.softmax.base import softmax as sequence_softmax
from rowax._src.kernels.tiling import Schedule, Tiling
from rowax._src.kernels.top_k.base import top_k as select_top_k
from rowax._src.kernels.updates.base import update, update_rows
