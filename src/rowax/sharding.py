"""Tables and batches over several devices, on `jax.sharding`."""

from rowax._src.sharding import create_table, pmean, shard_batch, shard_table, stack_batch
from rowax._src.tables import PaddedTable

__all__ = ["PaddedTable", "create_table", "pmean", "shard_batch", "shard_table", "stack_batch"]
